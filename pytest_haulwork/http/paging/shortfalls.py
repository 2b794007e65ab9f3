"""Whether a read by `pagination` was cut short: what its pages say, their tally, and the rules that judge those."""

from collections.abc import Callable
from decimal import Decimal
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import MAX_PAGES_REACHED, Finding, Position, RequestFault, counted, listing
from pytest_haulwork.core.masking import show, show_value
from pytest_haulwork.definitions.analysis.feeds import paging_reads
from pytest_haulwork.definitions.expressions.paths import SEARCH_ERRORS, json_path
from pytest_haulwork.definitions.expressions.reads import missing_from
from pytest_haulwork.definitions.pagination import Mark, Pagination, Token
from pytest_haulwork.definitions.restapi import RestApi
from pytest_haulwork.http.messages import Reply, Request
from pytest_haulwork.http.paging.envelope import EMPTY_ENVELOPE, Envelope, WantedData
from pytest_haulwork.http.paging.records import search, takes_json
from pytest_haulwork.http.paging.signs import Sign, means, next_url_in, possible_pointers
from pytest_haulwork.rules.codes import rule

_NO = ("false", "no", "0", "")

Ending = Literal["last page", "status", "same page", "cycle", "max_pages", "sample"]


class Page(Struct, dict=True):
    """One reply of a paged read, with the values at the paths and headers that `pagination` names."""

    paging: Pagination
    request: Request
    reply: Reply
    items: list[Any]
    envelope: Envelope

    def value_at(self, mark: Mark) -> Any:
        if mark.is_header:
            return self.reply.header(mark.name)
        return search(mark.key, mark.name, mark.where, self.request, self.reply.json)

    def lacks(self, mark: Mark) -> bool:
        """Return whether the path or header is absent, as opposed to holding null."""
        if mark.is_header:
            return all(name != mark.name.lower() for name, _ in self.reply.headers)
        return missing_from(json_path(mark.name).reads, [self.reply.json]) is not None

    @cached_property
    def pointer(self) -> Token | None:
        """The next cursor or URL that the page gives."""
        paging = self.paging
        if paging.pointer is None:
            return None
        value: Token | None = self.value_at(paging.pointer)
        if isinstance(value, str) and value and paging.follows_urls and paging.pointer.is_header:
            value = next_url_in(paging.pointer.name, value)
        if value is None or value is False or value == "":
            return None
        if isinstance(value, dict | list) and takes_json(paging, self.request) and not paging.follows_urls:
            return value or None  # such as the sort values of the last hit
        if isinstance(value, dict | list | bool) or (paging.follows_urls and not isinstance(value, str)):
            raise self._wrong_value(paging.pointer, value, "point it at the value itself")
        return value

    @cached_property
    def has_more(self) -> bool | None:
        """What `has_more_path` says. It is None where the page lacks it, so that a mistyped path never ends a read."""
        mark = self.paging.has_more
        if mark is None:
            return None
        value = self.value_at(mark)
        says_more = value.lower() not in _NO if isinstance(value, str) else bool(value)
        if not says_more and self.lacks(mark):
            return None
        return says_more

    @cached_property
    def total(self) -> Decimal | None:
        """The number at `total_path` or `total_header`, if the page gives an exact one."""
        mark = self.paging.total
        if mark is None or (value := self.value_at(mark)) is None:
            return None
        parent, _, name = mark.name.rpartition(".")
        has_relation = parent and name == "value" and not mark.is_header
        if has_relation and self.value_at(replace(mark, name=f"{parent}.relation")) == "gte":
            return None  # it is only a minimum, as where Elasticsearch stops counting at 10,000
        if isinstance(value, str):
            value = value.rpartition("/")[2].strip()  # Content-Range has it after the slash
            if value in ("*", ""):
                return None
            if value.removeprefix("-").isdecimal():
                return Decimal(value)
        elif type(value) in (int, Decimal):
            return Decimal(value)
        raise self._wrong_value(mark, value, "point it at the number of items")

    def _wrong_value(self, mark: Mark, value: Any, remedy: str) -> RequestFault:
        shown = show_value(value, mark.name)
        message = f"`{mark.key}` gives {jsontext.kind_of(value)} in the reply to {self.request}: {shown}"
        return RequestFault(mark.where, message, remedy)


class Tally:
    """Counts a read's pages and items, and notes its totals. Rows may come and go meanwhile, so a total may change."""

    def __init__(self, paging: Pagination, key_paths: list[str]) -> None:
        self.requested_pages = 0
        self.items = 0  # with those before the first page, as a total counts them
        self.pages = 0  # up to the last one with items, and with those before the first
        self.named_total: Decimal | None = None  # the latest at `total_path` or `total_header`
        self.lowest_stated = EMPTY_ENVELOPE  # with the lowest length that a page states elsewhere
        self.totals: list[Decimal | int] = []  # of each page, named or not
        self.overlapping = 0  # items that end one page and start the next
        self.repeated_keys = 0  # items whose key an earlier page had
        self.doubts_total = False  # the named total may count only the first page, which the next one will tell
        self.has_wrong_total = False  # it counts pages, or the items of one page
        self._paging = paging
        self._pages_before = 0
        self._highest_total = Decimal(0)
        self._key_paths = key_paths
        self._keys: set[bytes] | None = set()  # None where they do not tell the items apart

    def add(self, page: Page, token: Token, before: Page | None) -> None:
        """Count one more page, which `token` has asked for."""
        if before is None:
            self.items = self._paging.items_before(token, len(page.items))
            self._pages_before = self.items // max(len(page.items), 1)
        self.items += len(page.items)
        self.requested_pages += 1
        if before and self.totals:
            self.overlapping += _overlap(before.items, page.items)
        if self.doubts_total and page.items:
            self._forget_named_total()
        self.doubts_total = before is None and _may_count_only_this_page(page)
        if before and not page.items and not self._has_shrunk(page):
            return
        self.has_wrong_total |= _counts_pages(page)
        self.pages = self._pages_before + self.requested_pages
        # A number below the page's own size counts something else.
        if page.total is not None and page.total >= len(page.items) and not self.has_wrong_total:
            self.named_total = page.total
            self._highest_total = max(self._highest_total, page.total)
            self.totals.append(page.total)
        elif page.envelope.states_length and self.named_total is None:
            self._add_stated(page.envelope)
        if self.totals and self._paging.is_numbered:
            self._add_keys(page.items)

    @property
    def reaches_total(self) -> bool:
        """Whether at least as many items came as the named total says."""
        return self.named_total is not None and self.items - self.overlapping >= self._highest_total

    @property
    def equals_total(self) -> bool:
        """Whether just as many items came as the named total says. A total that is passed may count something else."""
        return self.named_total is not None and self.items - self.overlapping == self._highest_total

    def has_every_page(self, page: Page) -> bool:
        """Return whether the named total is a number of pages, and that many have come."""
        return _counts_pages(page) and page.total == self.pages

    def _forget_named_total(self) -> None:
        self.has_wrong_total = True
        self.named_total = None
        self.totals.clear()

    def _has_shrunk(self, page: Page) -> bool:
        """Return whether a numbered page has a lower total than the one before. Some APIs say 0 past the last page."""
        total = page.total or (page.envelope.total and page.envelope.total.number) or 0
        return self._paging.is_numbered and bool(self.totals) and 0 < total < self.totals[-1]

    def _add_stated(self, envelope: Envelope) -> None:
        """Keep the lowest length, because an item that is added during the read need not be in it."""
        length = _stated_length(envelope)
        if not self.lowest_stated.states_length or length <= _stated_length(self.lowest_stated):
            self.lowest_stated = envelope
        if envelope.total is None:
            return
        # `count` is often the length of the page, which shrinks on the last one.
        is_later_total = self.totals and envelope.total.means("total") and self.items > envelope.items
        if length > envelope.items or is_later_total:
            self.totals.append(length)

    def _add_keys(self, items: list[Any]) -> None:
        keys = None if self._keys is None else identities_of(items, self._key_paths)
        if keys is None or self._keys is None:
            self._keys = None
            self.repeated_keys = 0
            return
        self.repeated_keys += len(keys & self._keys)
        self._keys |= keys


def _counts_pages(page: Page) -> bool:
    """Return whether the total that `pagination` names is a number of pages, and the records are not those pages."""
    name = page.paging.total.name if page.paging.total else ""
    is_the_total = page.envelope.total is not None and page.envelope.total.name == name
    return means(name.rpartition(".")[2], "pages") and not is_the_total


def _may_count_only_this_page(page: Page) -> bool:
    """Return whether the named total is a `count` or `size` that equals the page's length, while more seems to come."""
    if not (page.paging.total and page.items and page.total == len(page.items)):
        return False
    name = page.paging.total.name.rpartition(".")[2]
    has_more_pages = page.envelope.pages and page.envelope.pages.number != 1
    shows_more = (page.envelope.proves_more or has_more_pages) if page.paging.is_numbered else page.pointer
    return (means(name, "count") or means(name, "size")) and bool(shows_more)


def identities_of(items: list[Any], key_paths: list[str]) -> set[bytes] | None:
    """Return each item's `id` with its key in the table, or None where those do not tell the items apart."""
    try:
        columns = [json_path(path).search_each(items) for path in dict.fromkeys(["id", *key_paths])]
    except SEARCH_ERRORS:  # the load says so
        return None
    keys = set(jsontext.dump_lines(list(zip(*columns, strict=True))).splitlines())
    is_blank = jsontext.dumps([None] * len(columns)) in keys
    return keys if len(keys) == len(items) and not is_blank else None


def _stated_length(envelope: Envelope) -> int:
    field = envelope.total or envelope.pages
    return (field and field.number) or 0


def _overlap(before: list[Any], items: list[Any]) -> int:
    """Count the items that end one page and start the next, as when a row is added during the read."""
    if not items or items[0] not in before:
        return 0
    end = before[before.index(items[0]) :]
    return len(end) if items[: len(end)] == end else 0


class PagedRead(Struct, frozen=True):
    """A read by `pagination` that has ended."""

    fetch: RestApi
    paging: Pagination
    wanted: WantedData
    first: Request
    last: Page
    tally: Tally
    ending: Ending


class Shortfall(Struct, frozen=True):
    """Why a read cannot have been whole."""

    finding: Finding
    is_inferred: bool = False  # from a sign that an API may also give of a whole read, so `ignore` overrules it
    outcome: str = "was cut short before its last page"  # as the end of a sentence about the read


def judge_read(read: PagedRead) -> Shortfall | None:
    """Return why a read was not whole, by the first rule that finds a reason. The rules are listed at the end."""
    found = (check(read) for check in _RULES_BY_ENDING[read.ending])
    return next(filter(None, found), None)


def unchecked_total(read: PagedRead) -> Finding | None:
    """Return the `unchecked` finding of a read in which no page had the total that `pagination` names."""
    total = read.paging.total
    if read.ending != "last page" or total is None or read.tally.named_total is not None or not read.tally.items:
        return None
    message = f"no page of {read.first} has its total at `{total.name}`, so the read is not checked"
    if read.tally.has_wrong_total:
        message = f"`{total.name}` is not the number of all items, so nothing checks that {read.first} gave them all"
    return rule("unchecked", total.where, message, f"correct `{total.key}`")


def check_the_param(fetch: RestApi, first: Request) -> str:
    """Return the start of the remedy for an API that does not move on."""
    paging = fetch.paging
    if paging is None or paging.param is None:
        return "check the API's paging"
    keys = listing(f"`{key}`" for key in paging.own_keys if not key.endswith(("_path", "_header")))
    remedy = f"check that the API takes `{paging.param}` as it is sent (see {keys})"
    if not paging.in_body and (first.body or fetch.request.is_write):
        remedy += ", and add `in: body` if it looks for it there"
    return remedy


def _has_more_is_true(read: PagedRead) -> Shortfall | None:
    paging, page = read.paging, read.last
    if not (paging.has_more and page.has_more):
        return None
    if paging.pointer is None:
        remedy = "check the path; if the API does give empty pages before its last, use its cursor or next URL"
        return Shortfall(_stopped(read, paging.has_more.where, "the last page says that there is more", remedy))
    other = next(possible_pointers(page.reply, page.reply.json, page.request.url), None)
    remedy = f"check `{paging.pointer.key}`"
    if other and page.lacks(paging.pointer):
        remedy = _did_you_mean(paging.pointer, other)
    reason = "the API says that there is more, but gives no way to the next page"
    return Shortfall(_stopped(read, paging.pointer.where, reason, remedy))


def _named_total_is_not_reached(read: PagedRead) -> Shortfall | None:
    reason = _gap_to_named_total(read)
    if reason is None or read.paging.total is None:
        return None
    remedy = "check where the read starts, and that the total counts just these items"
    return Shortfall(_stopped(read, read.paging.total.where, reason, remedy))


def _pointer_is_misnamed(read: PagedRead) -> Shortfall | None:
    """Find a mistyped or renamed pointer. It looks just like the last page, unless the page shows another."""
    pointer, page = read.paging.pointer, read.last
    if pointer is None or page.has_more is not None or read.tally.equals_total or not page.lacks(pointer):
        return None
    is_first = read.tally.requested_pages == 1
    if not (is_first or _unexplained_signs(read)):
        return None
    for other in possible_pointers(page.reply, page.reply.json, page.request.url):
        is_of_its_kind = other.kind == "url" or not read.paging.follows_urls  # some APIs give cursors beside URLs
        if is_of_its_kind and _is_unexplained(read, other) and read.wanted.is_concerned(other, page.reply.json):
            reason = f"the {'first' if is_first else 'last'} page has no `{pointer.name}`"
            return Shortfall(_stopped(read, pointer.where, reason, _did_you_mean(pointer, other)))
    missing = None if pointer.is_header else missing_from(json_path(pointer.name).reads, [page.reply.json])
    spelling = missing and missing.respelled(cutoff=0.85)
    if spelling and json_path(spelling).search(page.reply.json):
        return Shortfall(_stopped(read, pointer.where, f"no page has `{pointer.name}`", f"did you mean `{spelling}`?"))
    return None


def _last_page_shows_more(read: PagedRead) -> Shortfall | None:
    """Find a sign outside the places that `pagination` names. Only a flag outweighs a total that is met."""
    if read.last.has_more is not None:
        return None
    signs = [sign for sign in _unexplained_signs(read) if sign.kind == "flag" or not read.tally.equals_total]
    if not signs:
        return None
    remedy = (
        "check the `type` of `pagination`, and its path to the next page; "
        "if the API says so even on an empty last page, point `has_more_path` at the list of records"
    )
    return Shortfall(_stopped(read, read.paging.where, f"{signs[0]} of the last page says that there is more", remedy))


def _stated_length_is_not_reached(read: PagedRead) -> Shortfall | None:
    reason = _gap_to_stated_length(read)
    if reason is None:
        return None
    remedy = (
        "check where the read starts; if the API serves only its first results, ask for less at a time; "
        "if that number counts something else, add the rule to `ignore`"
    )
    return Shortfall(_stopped(read, read.paging.where, reason, remedy), is_inferred=True)


def _list_was_changing(read: PagedRead) -> Shortfall | None:
    """Find a list that changed under a numbered read, where an item may slide on to a page that was read already."""
    tally = read.tally
    if not (read.paging.is_numbered and tally.totals):
        return None
    twice = max(tally.overlapping, tally.repeated_keys)
    shrinks = [(before, after) for before, after in pairwise(tally.totals) if after < before]
    if shrinks:
        change = f"its total shrank from {shrinks[0][0]} to {shrinks[0][1]}"
    elif twice and tally.items - twice < tally.totals[-1]:
        change = f"it reached its total of {tally.totals[-1]} with {counted(twice, 'item')} that came twice"
    else:
        return None
    remedy = "run it again; to prevent it, sort by a field that never changes, or page by a cursor"
    reason = f"{change}, so the list changed during the read and an item may have been passed over"
    finding = _stopped(read, read.paging.where, reason, remedy, is_warning=True)
    return Shortfall(finding, is_inferred=True, outcome="may have missed items of a changing list")


def _page_came_again(read: PagedRead) -> Shortfall:
    where = read.paging.source.at(read.paging.param_key)
    keys = "`has_more_path`" if read.paging.total else "`total_path` or `has_more_path`"
    remedy = f"{check_the_param(read.fetch, read.first)}; if it repeats its last page, add {keys}"
    return Shortfall(_stopped(read, where, "the next page equals the one before", remedy))


def _pointer_came_again(read: PagedRead) -> Shortfall:
    """Report a cycle. That is only a warning, because some APIs end in this way."""
    reason = f"the API gave a {'next URL' if read.paging.follows_urls else 'cursor'} for the second time"
    if gap := _gap_to_named_total(read) or _gap_to_stated_length(read):
        reason += f", and {gap}"
    remedy = f"{check_the_param(read.fetch, read.first)}, or add `has_more_path`"
    return Shortfall(_stopped(read, read.paging.where, reason, remedy, is_warning=True))


def _max_pages_is_reached(read: PagedRead) -> Shortfall:
    where = read.paging.source.at("max_pages")
    reason = "`max_pages` is reached, and more may be left"
    finding = _stopped(read, where, reason, "raise `max_pages`, or remove it", is_warning=True)
    return Shortfall(replace(finding, cause=MAX_PAGES_REACHED))


def _gap_to_named_total(read: PagedRead) -> str | None:
    mark, tally = read.paging.total, read.tally
    if mark is None or tally.named_total is None or tally.items >= tally.named_total:
        return None
    return f"it has {counted(tally.items, 'item')}, but `{mark.name}` says {show(tally.named_total)}"


def _gap_to_stated_length(read: PagedRead) -> str | None:
    tally = read.tally
    field = tally.lowest_stated.unreached(tally.items, tally.pages)
    if field is None or tally.named_total is not None:
        return None
    return f"it has {counted(tally.items, 'item')}, but {field} says {field.number}"


def _unexplained_signs(read: PagedRead) -> list[Sign]:
    return [sign for sign in read.last.envelope.signs if _is_unexplained(read, sign)]


def _is_unexplained(read: PagedRead, sign: Sign) -> bool:
    """Return whether a sign on the last page has no harmless reason to be there."""
    if sign.value is None:  # a bare 206, which some APIs give for every page
        return False
    if sign.kind == "token" and sign.number and not read.last.items:  # often just its own number plus one
        return False
    # What the task's own expressions read, they have judged.
    return not any(own.steps == sign.steps for reads in paging_reads(read.fetch).values() for own in reads)


def _did_you_mean(mark: Mark, pointer: Sign) -> str:
    if pointer.is_header == mark.is_header:
        return f"did you mean `{pointer.name}`?"
    stem = mark.key.rpartition("_")[0]
    return f"did you mean `{stem}_{'header' if pointer.is_header else 'path'}: {pointer.name}`?"


def _stopped(read: PagedRead, where: Position, reason: str, remedy: str, *, is_warning: bool = False) -> Finding:
    message = f"{read.first} stopped after {counted(read.tally.requested_pages, 'page')}: {reason}"
    return replace(rule("paging-cut-short", where, message, remedy), warning=is_warning)


_RULES_BY_ENDING: dict[Ending, tuple[Callable[[PagedRead], Shortfall | None], ...]] = {
    "last page": (
        _has_more_is_true,
        _named_total_is_not_reached,
        _pointer_is_misnamed,
        _last_page_shows_more,
        _stated_length_is_not_reached,
        _list_was_changing,
    ),
    # The page before an ending status may well have led on, so its signs say nothing.
    "status": (_named_total_is_not_reached, _has_more_is_true, _stated_length_is_not_reached, _list_was_changing),
    "same page": (_page_came_again,),
    "cycle": (_pointer_came_again,),
    "max_pages": (_max_pages_is_reached,),
    "sample": (),
}
