"""What a task reads from a reply. That tells its records from their envelope, and its data from a sign."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

from msgspec.structs import replace

from pytest_haulwork.definitions.actions import JsonLoad
from pytest_haulwork.definitions.analysis.feeds import Feed, ObjectShape, reply_feeds
from pytest_haulwork.definitions.expressions.paths import PathError, json_path
from pytest_haulwork.definitions.expressions.reads import Steps, as_jmespath
from pytest_haulwork.definitions.restapi import RestApi
from pytest_haulwork.http.messages import Reply, Request
from pytest_haulwork.http.paging.envelope import (
    EMPTY_ENVELOPE,
    Envelope,
    RecordList,
    find_record_list,
    may_count,
    read_envelope,
    starts_with,
    with_ending,
)
from pytest_haulwork.http.paging.signs import ReplyField, Sign, fields_beside, fields_in, find_signs, lists_in

_PAGE_IN_A_QUERY = r"(?i)[?&](?:page|offset|cursor)="
_OWN_ID = ("id", "_id", "uuid", "guid")


class WantedData:
    """What the loads of one restapi action read from its replies.

    `loads` gives those json actions. Finding them may open every task, so it is called only when it is needed.
    """

    def __init__(self, fetch: RestApi, loads: Callable[[], list[JsonLoad]]) -> None:
        self._fetch = fetch
        self._find_loads = loads

    @cached_property
    def loads(self) -> list[JsonLoad]:
        """The json actions that load the replies."""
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
        whole = find_record_list(request, reply, page, self._paths_to_lists(page))
        if whole is None or not whole.beside:
            return whole
        with_ids = [field.steps[:-1] for field in whole.beside if self._identifies_a_record(field)]
        records = [steps for steps in with_ids if starts_with(whole.steps, steps)]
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
            envelope = read_envelope(record_list, page, signs)
        else:
            record_list = self._without_a_records_fields(record_list, page)
            envelope = with_ending(read_envelope(record_list, page, signs), record_list, request)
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
        if any(feed.column is None and starts_with(feed.steps, sign.owner) for feed in self.feeds):
            return True
        wanted = [feed.steps for feed in self.feeds] or [()]
        is_plainly_a_page = self._fetch.paging or (sign.kind == "url" and re.search(_PAGE_IN_A_QUERY, sign.value))
        if is_plainly_a_page and not sign.owner and sign.steps not in wanted:
            return True
        for records in lists_in(page):
            is_wanted = any(starts_with(steps, records) or starts_with(records, steps) for steps in wanted)
            if is_wanted and starts_with(records, sign.owner):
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
        envelope = read_envelope(record_list, page)
        if envelope.position and envelope.size and envelope.size.means("limit"):
            return record_list
        others = [field for field in record_list.beside if field.is_header or field.steps[:-1] not in records]
        return replace(record_list, beside=others)

    def _identifies_a_record(self, field: ReplyField) -> bool:
        if field.value is None or field.is_header:
            return False
        return field.key.lower() in _OWN_ID or field.steps in self._steps_of_keys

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
        return [(as_jmespath(steps),) for steps in self._lists_stored_whole(page)]

    def _lists_stored_whole(self, page: dict[str, Any]) -> list[Steps]:
        """Return the lists that go into one row, but of which the reply says that they are only a page."""
        if not any(map(may_count, page)):
            return []
        stored = [steps for steps in lists_in(page) if any(starts_with(steps, feed.steps) for feed in self.feeds)]
        lists = [RecordList(steps, 0, list(fields_beside(page, steps))) for steps in stored]
        return [found.steps for found in lists if read_envelope(found, page).is_of_a_page]
