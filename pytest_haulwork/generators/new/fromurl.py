"""A new task from what a URL really answers."""

import re
from collections import Counter, defaultdict
from contextlib import AbstractContextManager, suppress
from http import HTTPStatus
from typing import Any

from msgspec.structs import replace

from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Fault, Position, counted
from pytest_haulwork.definitions.expressions.paths import SEARCH_ERRORS, json_path
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.generators.infer.evidence import from_samples
from pytest_haulwork.generators.infer.proposal import LoadProposal
from pytest_haulwork.generators.new.draft import Draft
from pytest_haulwork.generators.new.records import FoundRecords, find_records, take_records, write_load, write_table
from pytest_haulwork.generators.trials import (
    CollectedReplies,
    collect_replies,
    reopen_task,
    require_passing,
)
from pytest_haulwork.http.messages import Reply, Request, Transport, TransportError
from pytest_haulwork.http.paging.envelope import Envelope, envelope_at, params_in
from pytest_haulwork.http.paging.records import with_paging_params
from pytest_haulwork.http.paging.shortfalls import identities_of
from pytest_haulwork.http.paging.signs import Sign, possible_pointers
from pytest_haulwork.http.paging.unpaged import (
    KnownParams,
    guess_paginations,
    in_yaml,
    is_complete,
    propose_pagination,
)
from pytest_haulwork.scenarios.runner import definition_of
from pytest_haulwork.scenarios.session import Options, Session

_FORMAT_BY_SUFFIX = {"csv": "csv", "tsv": "csv", "ndjson": "ndjson", "jsonl": "ndjson"}
_PAST_THE_LAST_PAGE = (404, 416)
_FAR_PAGE = 1_000_000  # as a page's number or an offset
_USUAL_PAGE_SIZES = (10, 15, 20, 25, 30, 50, 100, 200, 250, 500, 1000, 2000, 5000, 10_000)
_LONGEST_ODD_PAGE = 1000
_CUT_SHORT = "paging-cut-short"


class TaskFromUrl:
    """Writes the task a step at a time, and lets the engine try each step on the real API."""

    def __init__(self, session: Session, draft: Draft) -> None:
        self._session = session
        self._draft = draft
        self._network = _CachingTransport(session.network())

    def make(self) -> None:
        """Write the request, its paging, the load, a recording and the table. Raises Fault where a step fails."""
        draft = self._draft
        collected = self._first_reply()
        request, reply = collected.exchanges[0]
        records = find_records(reply.json, draft.nouns)
        take_records(draft, records)
        if records.doubt:
            return
        collected = self._try_paging(request, reply, records) or collected
        task = collected.files.task
        fetch = task.fetches[0].changed(records_path=records.path)
        evidence = from_samples({"live": collected.replies}, collected.files, fetch, None)
        if not evidence.records.fields:
            take_records(draft, FoundRecords(doubt="the reply's objects hold no fields"))
            return
        proposal = LoadProposal(task, fetch, None, evidence)
        write_load(draft, proposal, records)
        # Before the table is described, so that a recording needs no PostgreSQL.
        if not draft.doubts:
            self._record()
        write_table(draft, proposal)

    def _first_reply(self) -> CollectedReplies:
        source = self._draft.source
        collected = self._ask()
        if collected.outcome.errors and collected.last and (accepted := _media_type_to_ask_for(collected.last)):
            self._draft.add_header("Accept", accepted)
            collected = self._ask()
        named_format = _FORMAT_BY_SUFFIX.get(source["path"].partition("?")[0].rpartition(".")[2].lower())
        if collected.replies and collected.outcome.errors and named_format and not self._draft.is_under_dapu:
            source["format"] = named_format  # its Content-Type may say only that it is a file
            collected = self._ask()
        if errors := collected.outcome.errors:
            if collected.last and collected.last.status in (401, 403):
                remedy = "check the credentials: --token-env NAME sends a bearer token; other auth goes in route.yaml"
                errors[0] = replace(errors[0], remedy=remedy)
            raise Fault.of(errors)
        if not collected.replies:
            raise Fault(Position(str(self._draft.folder)), collected.outcome.reason, "give another URL")
        if (form := collected.replies[0].content.format) != "json":
            source["format"] = form
        return collected

    def _try_paging(self, request: Request, reply: Reply, records: FoundRecords) -> CollectedReplies | None:
        """Follow the paging that the first reply shows, or else try the usual ones. Return None if none works."""
        draft = self._draft
        first_page = _records_in(reply, records)
        pointers = list(possible_pointers(reply, reply.json, request.url)) if first_page else []
        envelope = envelope_at(request, reply, records.path)
        reason = ""  # why the task may miss records
        if shown := envelope.shows_more:
            verb = "shows" if envelope.proves_more else "may mean"
            reason = f"{shown} {verb} more records, and none of the usual paging params brings them"
        proposed = propose_pagination(envelope, KnownParams(dict(params_in(request))))
        candidates = [proposed] if shown and is_complete(proposed) else []
        if first_page and (shown or _may_be_a_page(envelope, len(first_page))):
            candidates += guess_paginations(envelope, pointers, _params_in_use(request))
        if request.body:
            candidates = [keys | {"in": "body"} for keys in candidates if keys["type"] != "next_url"] + candidates
        for keys in () if draft.is_under_dapu else candidates:
            collected = self._page_by(keys)
            cut_short = [finding for finding in collected.outcome.warnings if finding.code == _CUT_SHORT]
            failures = [*collected.outcome.errors, *cut_short]
            pages = [_records_in(page, records) for page in collected.replies[:2]]
            # An API may ignore a param that it does not know, or take it for a filter and give an empty page.
            goes_on = _goes_on_from(first_page, pages)
            is_sure = keys is proposed and envelope.proves_more
            if not failures and (goes_on or (is_sure and any(pages))):
                tried = counted(len(collected.replies), "page")
                draft.notes.append(f"It pages by {in_yaml(keys)}, which was tried on {tried}.")
                return collected
            del draft.source["pagination"]
            if failures and (goes_on or is_sure):
                reason = f"`pagination: {in_yaml(keys)}` was tried, but {failures[0].message}"
        if reason:
            draft.doubt_paging(reason)
            draft.is_usable = False
        else:
            draft.notes.append(_note_on_one_page(len(first_page), pointers))
        return None

    def _page_by(self, keys: dict[str, Any]) -> CollectedReplies:
        self._draft.source["pagination"] = keys
        collected = self._ask(judges_paging=True)
        status = self._status_past_the_last_page(collected)
        if status not in _PAST_THE_LAST_PAGE:
            return collected
        keys["end_status"] = [status]
        return self._ask(judges_paging=True)

    def _status_past_the_last_page(self, collected: CollectedReplies) -> int | None:
        """Return the status that ends a numbered read. For a list that is longer than the sample, ask far ahead."""
        paging = collected.files.task.fetches[0].paging
        if not (paging and paging.is_numbered and paging.param and collected.last and len(collected.replies) > 1):
            return None
        if len(collected.replies) < Options().limit or paging.marks:
            return collected.last.status
        request, _ = collected.exchanges[-1]
        try:
            return self._network.send(with_paging_params(paging, request, {paging.param: _FAR_PAGE})).status
        except TransportError:
            return None

    def _ask(self, *, judges_paging: bool = False) -> CollectedReplies:
        self._draft.write()
        with self._live() as (session, files):
            if errors := definition_of(session, files).errors:
                raise Fault.of(errors)
            ignored = frozenset() if judges_paging else frozenset([_CUT_SHORT])
            return collect_replies(session, files, files.tests.live, files.task.fetches[0], ignored)

    def _record(self) -> None:
        try:
            with self._live() as (session, files):
                notes = [note for outcome in require_passing(session, files) for note in outcome.notes]
        except Fault as fault:
            self._draft.doubts.append(f"the replies do not load, so nothing was recorded.\n{fault.findings[0]}")
            self._draft.is_usable = False
            return
        for note in notes:
            self._draft.notes.append(f"{note[0].upper()}{note[1:].removesuffix(' (--haulwork-limit)')}.")

    def _live(self) -> AbstractContextManager[tuple[Session, TaskFiles]]:
        self._network.start_again()
        return reopen_task(self._session, self._draft.project.routes, self._draft.task_id, self._network)


def _media_type_to_ask_for(reply: Reply) -> str | None:
    """Return an `Accept`, where a reply suggests that the API gives JSON only on request.

    A JSON:API server names its media type as it refuses.
    """
    if reply.status == HTTPStatus.NOT_ACCEPTABLE:
        named = re.search(r"application/[\w.+-]*json", f"{reply.start()} {reply.header('content-type')}")
        return named[0] if named else "application/json"
    is_markup = reply.ok and reply.body.lstrip().startswith(b"<")
    return "application/json" if is_markup else None


def _records_in(reply: Reply, records: FoundRecords) -> list[Any]:
    """Return a reply's list of records. It is empty where the reply has none, as that to a wrong param may not."""
    with suppress(*SEARCH_ERRORS, jsontext.NotJson):
        found = json_path(records.path or "@").search(reply.json)
        return found if isinstance(found, list) else []
    return []


def _params_in_use(request: Request) -> list[str]:
    """Return the params that the user has given a value, other than that of a first page."""
    return [name for name, value in params_in(request) if value not in ("0", "1", "None")]


def _may_be_a_page(envelope: Envelope, count: int) -> bool:
    """Return whether a list that shows no next page may have one. A long one of an odd length is a whole file."""
    return not envelope.is_whole(count, pages=1) and (count <= _LONGEST_ODD_PAGE or count in _USUAL_PAGE_SIZES)


def _goes_on_from(records: list[Any], pages: list[list[Any]]) -> bool:
    """Return whether a read's first page has these records, and its second one mostly new ones."""
    if len(pages) < 2:
        return False
    known, first, second = (identities_of(page, []) or set(map(jsontext.dumps, page)) for page in (records, *pages))
    return bool(known & first) and len(second - known - first) > len(second) / 2


def _note_on_one_page(count: int, pointers: list[Sign]) -> str:
    """Return the note for a task that reads one page. Some APIs cut a list short and give no sure sign of it."""
    if pointers:
        return f"Only one page is read, though {pointers[0]} may lead to another. If it does, add `pagination`."
    if count in _USUAL_PAGE_SIZES:
        note = f"The reply shows no next page, but it has exactly {count:,} records."
        return f"{note} If the API has more, add `pagination`."
    return "The reply shows no next page."


class _CachingTransport:
    """Answers from memory what an earlier step has asked, so that the API is read once and the steps agree."""

    is_real = True

    def __init__(self, network: Transport) -> None:
        self._network = network
        self._replies: dict[object, list[Reply]] = defaultdict(list)
        self._asked: Counter[object] = Counter()
        self.confined = network.confined

    def start_again(self) -> None:
        self._asked.clear()

    def send(self, request: Request) -> Reply:
        if request.is_login:
            return self._network.send(request)
        key = (request.method, request.url, request.body, request.header("accept"))
        known = self._replies[key]
        if self._asked[key] == len(known):  # a cursor that stays the same gives another page each time
            reply = self._network.send(request)
            if not (reply.status == 200 or reply.status in _PAST_THE_LAST_PAGE):
                return reply
            known.append(reply)
        reply = known[self._asked[key]]
        self._asked[key] += 1
        return Reply(reply.status, reply.headers, reply.body)
