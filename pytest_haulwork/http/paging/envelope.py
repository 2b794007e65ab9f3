"""What one reply says, beside the records that a task reads, of the records that it does not hold."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import takewhile
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from pytest_haulwork.definitions.actions import JsonLoad
from pytest_haulwork.definitions.analysis.feeds import Feed, ObjectShape, reply_feeds
from pytest_haulwork.definitions.expressions.paths import SEARCH_ERRORS, PathError, json_path
from pytest_haulwork.definitions.expressions.reads import Steps, as_jmespath
from pytest_haulwork.definitions.restapi import RestApi
from pytest_haulwork.http.decoding import ListStart, Records
from pytest_haulwork.http.messages import Reply, Request
from pytest_haulwork.http.paging.signs import (
    ReplyField,
    Sign,
    fields_beside,
    fields_in,
    find_signs,
    flag_says_more,
    header_fields,
    is_bare_cursor,
    lists_in,
    means,
)

_CLEAREST_FIRST = ("url", "token", "range", "flag")

_PAGE_IN_A_QUERY = r"(?i)[?&](?:page|offset|cursor)="
_OWN_ID = ("id", "_id", "uuid", "guid")


class Envelope(Struct, frozen=True):
    """What one reply says of its list: whether it goes on, how long it is, and where this page lies in it."""

    signs: Sequence[Sign] = ()  # that there is a next page
    items: int = 0  # on this page
    total: ReplyField | None = None  # of items in the list
    pages: ReplyField | None = None  # the number of pages
    position: ReplyField | None = None  # this page's offset or number
    size: ReplyField | None = None  # of a full page
    # These two are read only where no `pagination` says how the list ends.
    is_last: bool = False  # a flag says so, as `has_more: false` does
    doubt: ReplyField | None = None  # a cursor, or the limit that the page fills: more may follow, or not

    @property
    def states_length(self) -> bool:
        return bool(self.total or self.pages)

    @property
    def is_of_a_page(self) -> bool:
        """Whether the reply calls itself a page, by giving its position or its size."""
        return bool(self.position or self.size)

    @property
    def clearest_sign(self) -> Sign | None:
        """The sign that says most about the way to the next page."""
        return min(self.signs, key=lambda sign: (sign.may_be_data, _CLEAREST_FIRST.index(sign.kind)), default=None)

    @property
    def proves_more(self) -> ReplyField | None:
        """The field that proves that this reply alone is not the whole list."""
        return self.clearest_sign if self.signs else self.unreached(self.items, pages=1)

    @property
    def shows_more(self) -> ReplyField | None:
        """The field that proves that there is more, or else the one that raises a doubt."""
        return self.proves_more or self.doubt

    def is_whole(self, items: int, pages: int) -> bool:
        """Return whether the reply says that a read of so many items and pages has come to the list's end."""
        # A `count` that equals the page's length may be just that length.
        has_length = self.pages or (self.total and not self.counts_own_items)
        return self.is_last or (bool(has_length) and not self.unreached(items, pages))

    @property
    def counts_own_items(self) -> bool:
        """Whether its total is a `count` that may be only the length of this page."""
        return self.total is not None and self.total.means("count") and 0 < self.items == self.total.number

    def unreached(self, items: int, pages: int) -> ReplyField | None:
        """Return the total, or else the number of pages, if a read of so many items and pages falls short of it."""
        if self.is_last:
            return None
        if self.total:
            return self.total if items < (self.total.number or 0) else None
        return self.pages if self.pages and max(pages, 1) < (self.pages.number or 0) else None


EMPTY_ENVELOPE = Envelope()


class RecordList(Struct, frozen=True):
    """The list of records in one reply."""

    steps: Steps
    length: int
    beside: list[ReplyField]  # what may speak of it: no field that a column reads, and no echo of a param
    records_around: Sequence[Steps] = ()  # the objects around it that have an id, and so are records themselves
    asked_limit: ReplyField | None = None  # the request's param that limits its length

    @property
    def is_part_of_a_record(self) -> bool:
        """Whether it is like an order's lines, so that a `status` beside it is the order's."""
        return self.steps[:-1] in self.records_around


def _read_envelope(record_list: RecordList, page: Any, signs: Sequence[Sign] = ()) -> Envelope:
    """Return the envelope that has these signs, and the numbers that stand beside a list."""
    items = record_list.length
    numbers = [field for field in record_list.beside if field.number is not None]

    def first(*meanings: str) -> ReplyField | None:
        return next((field for meaning in meanings for field in numbers if field.means(meaning)), None)

    # Beside a total, `count` is the length or the size of the page.
    totals = [field for field in numbers if field.means("total") or _is_total_of(field, record_list.steps)]
    totals = totals or [field for field in numbers if field.means("count")]
    total = max(totals, key=lambda field: field.number or 0, default=None)
    if total and total.number != items and total.number in _lengths_of_lists(page):
        total = None
    position = first("offset", "page")
    if position and total and (position.number or 0) > (total.number or 0):
        position = None  # such as the start of a span of time
    if position and position.key == "number" and not first("size"):
        position = None  # such as an invoice's
    return Envelope(signs, items, total, first("pages"), position, first("size"))


def _with_ending(envelope: Envelope, record_list: RecordList, request: Request) -> Envelope:
    """Return the envelope of a request without `pagination`, with what says or doubts that its page is the last."""
    beside = record_list.beside
    if envelope.signs:
        return envelope
    if any(flag_says_more(field) is False for field in beside):
        return replace(envelope, is_last=True)
    doubts = [field for field in beside if is_bare_cursor(field) and not _is_sent(field, request)]
    # By `next: null` and its like, a reply says that no page follows.
    empty = [field for field in beside if field.value in (None, "")]
    if record_list.length and not any(field.leads_on_as("link") or field.leads_on_as("token") for field in empty):
        limits = [field for field in (*beside, record_list.asked_limit) if field and field.means("limit")]
        doubts += [field for field in limits if field.number == record_list.length]
    if doubts and not envelope.is_whole(envelope.items, pages=1):
        return replace(envelope, doubt=doubts[0])
    return envelope


def envelope_at(request: Request, reply: Reply, records_path: str | None) -> Envelope:
    """Return the envelope of the list at a path, where there is no task yet. Raises Undecodable."""
    page = reply.json
    record_list = _find_record_list(request, reply, page, [(records_path,) if records_path else ()])
    if record_list is None:
        return EMPTY_ENVELOPE
    signs = [sign for sign in find_signs(reply, page) if _starts_with(record_list.steps, sign.owner or ())]
    return _with_ending(_read_envelope(record_list, page, signs), record_list, request)


def _find_record_list(request: Request, reply: Reply, page: Any, ways: Iterable[tuple[str, ...]]) -> RecordList | None:
    """Return the longest list that any of `ways` leads to. A way is JMESPaths that apply one after the other."""
    lists = [found for paths in ways if (found := _list_at(page, paths))]
    if not lists:
        return None
    steps, records = max(lists, key=lambda found: _length(found[1]))
    beside = [field for field in header_fields(reply) if _may_count(field.key)]  # not `X-RateLimit-Limit`, say
    is_outline = isinstance(reply.content, Records) and records is page
    limit = _limit_in(request, "" if is_outline else str(_length(records)))
    if records is not page:
        beside += [field for field in fields_beside(page, steps) if not _echoes_a_param(field, request)]
    elif (beside or limit) and is_outline:
        records = reply.json  # its outline does not know its length
    return RecordList(steps, _length(records), beside, asked_limit=limit)


def params_in(request: Request) -> list[tuple[str, str]]:
    """Return the names and values in a request's query or form, and at the top of its JSON body."""
    body = request.json if request.body else None
    fields = request.query | request.form if body is None else request.query
    params = [(name, value) for name, values in fields.items() for value in values]
    if isinstance(body, dict):
        params += [(name, str(value)) for name, value in body.items()]
    return params


def _starts_with(steps: Steps, start: Steps) -> bool:
    """Return whether `steps` lead to `start`, or to something inside it."""
    return steps[: len(start)] == start


def _is_total_of(field: ReplyField, records: Steps) -> bool:
    """Return whether it is named like `totalUsers` or `user_count` beside `users`, or is Elasticsearch's total."""
    if field.steps[-3:] == ("hits", "total", "value"):
        return True
    named = re.fullmatch(r"total_?(\w+?)s?|(\w+?)s?_?count", field.key.lower())
    return named is not None and records != () and str(records[-1]).lower() == f"{named[1] or named[2]}s"


def _lengths_of_lists(page: Any) -> list[int]:
    """Return the length of each list in a reply, and their sum. A total may count any of those."""
    lists = [field.value for field in fields_in(page) if isinstance(field.value, list)]
    lengths = [_length(items) for items in lists if items and isinstance(items[0], dict)]
    return [*lengths, sum(lengths)]


def _list_at(page: Any, paths: tuple[str, ...]) -> tuple[Steps, list[Any]] | None:
    """Return the API's own list and the steps to it, whatever the paths filter or flatten. A missing one is empty."""
    steps: Steps = ()
    value = page
    for path in paths:
        if not isinstance(value, dict) and value is not page:
            break
        try:
            compiled = json_path(path)
            value = compiled.search_source(value)
        except (*SEARCH_ERRORS, PathError):  # whatever reads it says so
            return None
        for read in compiled.reads[:1]:
            steps += tuple(takewhile(lambda step: isinstance(step, str), read.steps))
    if value is None:
        return steps, []
    return (steps, value) if isinstance(value, list) else None


def _length(items: list[Any]) -> int:
    return items.whole_length if isinstance(items, ListStart) else len(items)


@lru_cache(maxsize=1024)
def _may_count(name: str) -> bool:
    """Return whether a name may be that of a count, or of an object that holds one. It is a quick first test."""
    return any(stem in name.lower() for stem in ("total", "count", "pag", "meta"))


def _echoes_a_param(field: ReplyField, request: Request) -> bool:
    """Return whether the field only repeats what the task has asked for, such as `count=50` or `status=failed`."""
    if not (means(field.key, "count") or means(field.key, "status")):
        return False
    return _is_sent(field, request) or (field.number is None and str(field.value) in request.path.split("/"))


def _is_sent(field: ReplyField, request: Request) -> bool:
    return (field.key, str(field.value)) in params_in(request)


def _limit_in(request: Request, length: str) -> ReplyField | None:
    """Return the param that limits a request's page, if the page may fill it. `length` is empty where unknown."""
    if f"={length}" not in request.url and not (request.body and length.encode() in request.body):
        return None  # which settles most requests without parsing them
    limits = (ReplyField((name,), value, ()) for name, value in params_in(request) if means(name, "limit"))
    return next((limit for limit in limits if limit.number != 1), None)  # `limit=1` asks for a record, not a page


class WantedData:
    """What the loads of one restapi action read from its replies.

    `loads` gives those json actions. Finding them may open every task, so it is called only when it is needed.
    """

    def __init__(self, fetch: RestApi, loads: Callable[[], list[JsonLoad]]) -> None:
        self._fetch = fetch
        self._find_loads = loads

    @cached_property
    def loads(self) -> list[JsonLoad]:
        return self._find_loads()

    @property
    def replaces(self) -> bool:
        """Whether a load deletes the rows that do not come."""
        return any(load.strategy == "replace" for load in self.loads)

    @cached_property
    def feeds(self) -> list[Feed]:
        """The paths that are read from a reply that is an object."""
        with suppress(PathError):  # the gate of the other task reports it
            return reply_feeds(self._fetch, self.loads, ObjectShape())
        return []

    @cached_property
    def key_paths(self) -> list[str]:
        """The paths in a record from which the first load with a key reads that key."""
        for load in self.loads:
            columns = [column for column in load.columns if column.name in load.keys and column.origin == "data"]
            if paths := [column.path for column in columns if column.path]:
                return paths
        return []

    def record_list(self, request: Request, reply: Reply, page: Any) -> RecordList | None:
        """Return the list that gives the rows, or None where the reply is one record. `page` may be an outline."""
        whole = _find_record_list(request, reply, page, self._paths_to_lists(page))
        if whole is None or not whole.beside:
            return whole
        filled = [field for field in whole.beside if field.value is not None and not field.is_header]
        ids = [field for field in filled if field.key.lower() in _OWN_ID or field.steps in self._steps_of_keys]
        records = [field.steps[:-1] for field in ids if _starts_with(whole.steps, field.steps[:-1])]
        beside = [field for field in whole.beside if field.steps not in self._steps_read_as_data]
        return replace(whole, beside=beside, records_around=records)

    def envelope(self, request: Request, reply: Reply, page: Any, record_list: RecordList | None) -> Envelope:
        """Return what a reply says of the records that the task reads. `page` may be an outline."""
        if reply.is_made_up:  # what it says beside its records is chance
            return EMPTY_ENVELOPE
        signs = [sign for sign in find_signs(reply, page) if self.is_concerned(sign, page)]
        if record_list is None or not (record_list.beside or record_list.asked_limit):
            return Envelope(signs) if signs else EMPTY_ENVELOPE
        if self._fetch.paging:
            envelope = _read_envelope(record_list, page, signs)
        else:
            record_list = self._without_a_records_fields(record_list, page)
            envelope = _with_ending(_read_envelope(record_list, page, signs), record_list, request)
        if not envelope.states_length:  # then a `start` or a `page` may be anything
            return replace(envelope, position=None) if envelope.position else envelope
        if not (self._fetch.paging or envelope.unreached(envelope.items, pages=1)):
            # The list is whole, so a number under `next` is only where it ends.
            return replace(envelope, signs=[sign for sign in signs if not (sign.may_be_data and sign.kind == "token")])
        return envelope

    def is_concerned(self, sign: Sign, page: Any) -> bool:
        """Return whether a sign speaks of records that the task reads.

        An album's reply may cut its list of tracks short, and name the next album, when only its title is wanted.
        """
        if sign.owner is None:
            return True
        if sign.may_be_data and sign.steps in self._steps_read_as_data:
            return False
        if any(feed.column is None and _starts_with(feed.steps, sign.owner) for feed in self.feeds):
            return True
        wanted = [feed.steps for feed in self.feeds] or [()]
        is_plainly_a_page = self._fetch.paging or (sign.kind == "url" and re.search(_PAGE_IN_A_QUERY, sign.value))
        if is_plainly_a_page and not sign.owner and sign.steps not in wanted:
            return True
        for records in lists_in(page):
            is_wanted = any(_starts_with(steps, records) or _starts_with(records, steps) for steps in wanted)
            if is_wanted and _starts_with(records, sign.owner):
                return True
        return False

    @cached_property
    def _steps_read_as_data(self) -> set[Steps]:
        steps = {feed.steps for feed in self.feeds if feed.column}
        if error_path := self._fetch.request.error_path:  # what it reads is for it to judge
            steps.update(read.steps for read in json_path(error_path.value).reads)
        return steps

    @cached_property
    def _steps_of_keys(self) -> set[Steps]:
        return {feed.steps for feed in self.feeds if feed.column and feed.load and feed.column.name in feed.load.keys}

    def _without_a_records_fields(self, record_list: RecordList, page: Any) -> RecordList:
        """Leave out the fields of an object that is a record with an id, such as an order's `total` beside its lines.

        An envelope may have an id too. It is known by giving the page's position and size.
        """
        records = record_list.records_around
        if not records:
            return record_list
        envelope = _read_envelope(record_list, page)
        if envelope.position and envelope.size and envelope.size.means("limit"):
            return record_list
        others = [field for field in record_list.beside if field.is_header or field.steps[:-1] not in records]
        return replace(record_list, beside=others)

    def _paths_to_lists(self, page: Any) -> list[tuple[str, ...]]:
        """Return the paths that lead to the rows, for each way in which rows are made."""
        start = (self._fetch.records_path,) if self._fetch.records_path else ()
        if isinstance(page, list):
            return [start]
        ways = [(*start, load.extract) for load in self.loads if load.extract]
        if start:
            return [start, *ways]
        if ways or not isinstance(page, dict):
            return ways
        if self._fetch.paging:
            return [(field.name,) for field in fields_in(page) if isinstance(field.value, list)]
        if not any(map(_may_count, page)):
            return []
        # A list may go into one row, although the reply says that it is only a page.
        stored = [steps for steps in lists_in(page) if any(_starts_with(steps, feed.steps) for feed in self.feeds)]
        lists = [RecordList(steps, 0, list(fields_beside(page, steps))) for steps in stored]
        return [(as_jmespath(found.steps),) for found in lists if _read_envelope(found, page).is_of_a_page]
