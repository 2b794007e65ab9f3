"""A repeated request: a reply file for each set of params, listed in an index."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cached_property
from typing import BinaryIO

from msgspec import Struct
from msgspec.structs import replace

from pytest_haulwork.actions.context import ActionContext
from pytest_haulwork.actions.replies.index import Entry, IndexWriter, mark_partial, read_index, write_index
from pytest_haulwork.actions.replies.readers import loads_fed_by
from pytest_haulwork.actions.replies.saved import ReplyNames, SavedReply, not_superseded
from pytest_haulwork.actions.restapi.fetching import CUT_SHORT, Fetched, Fetcher
from pytest_haulwork.actions.restapi.nextpages import never_followed
from pytest_haulwork.actions.restapi.parallel import in_order
from pytest_haulwork.actions.restapi.params import collect_repeats
from pytest_haulwork.core.findings import Fault, Finding, RequestFault, counted
from pytest_haulwork.core.masking import show
from pytest_haulwork.definitions.actions.restapi import Repeat, RestApi
from pytest_haulwork.http.client import Stopped


class _Result(Struct):
    repeat: Repeat
    fetched: Fetched | None = None
    file: str | None = None
    fault: Fault | None = None
    succeeded: bool = False


class Repeater:
    def __init__(self, context: ActionContext, fetch: RestApi, fetcher: Fetcher) -> None:
        assert fetch.output
        self._context = context
        self._workspace = context.workspace
        self._fetch = fetch
        self._fetcher = fetcher
        self._index = context.workspace.path_of(fetch.output.place)
        self._index_named_at = fetch.output.where
        self._folder = os.path.dirname(self._index)
        self._names = ReplyNames(context, fetch)

    def run(self) -> None:
        repeats, is_sample = collect_repeats(self._context, self._fetch)
        earlier = self._earlier_entries()
        mark_partial(self._workspace, self._index, "was interrupted")
        results = self._fetch_all(repeats, earlier)
        failures = [result for result in results if result.fault and not self._tolerates(result.fault)]
        rejected = self._odd_replies(results)
        if not (failures or is_sample):
            rejected += self._incomplete_replies(results)
        self._tidy_index(earlier, results, {result.file for result in rejected})
        if failures or rejected:
            raise _with_params([*failures, *rejected][0])
        self._finish(results)

    def _fetch_all(self, repeats: list[Repeat], earlier: list[Entry]) -> list[_Result]:
        context = self._context
        threads = 1
        if context.transport.is_real:
            threads = min(context.settings.concurrency or self._fetch.concurrency, len(repeats))
        writer = IndexWriter(self._workspace, self._index, earlier)
        attempts = in_order(self._attempt, repeats, threads, self._fetcher.client.stopping)
        results = []
        with closing(writer), closing(attempts):
            for result in attempts:
                results.append(result)
                if result.file:
                    writer.add(Entry(result.file, result.repeat.params))
                elif self._tolerates(result.fault):
                    context.state.failed_params.append(result.repeat.params)
                    context.state.outcome.tolerated.append(_as_tolerated(result))
        return results

    def _attempt(self, repeat: Repeat) -> _Result:
        result = _Result(repeat)
        stopping = self._fetcher.client.stopping
        if stopping.is_set():
            return result
        path = f"{self._folder}{os.sep}{self._names.next(repeat.params)}"
        try:
            result.fetched = self._fetcher.prepare(repeat.params)
            self._fetcher.save(result.fetched, lambda: self._new_file(path))
        except Stopped:
            return result
        except Fault as fault:
            if not self._tolerates(fault):
                stopping.set()
            result.fault = fault
            return result
        result.succeeded = True
        if result.fetched.has_content:
            result.file = path
        elif self._is_loaded:
            # A lack of records supersedes an earlier reply, as any other reply does.
            with self._new_file(path) as file:
                file.write(b"[]")
            result.file = path
        return result

    @contextmanager
    def _new_file(self, path: str) -> Iterator[BinaryIO]:
        """It is written in place, since it counts only once it is in the index."""
        try:
            with open(self._workspace.writable(path), "wb") as file:
                yield file
        except BaseException:
            self._workspace.delete(path)
            raise

    @cached_property
    def _is_loaded(self) -> bool:
        return bool(loads_fed_by(self._context, self._fetch))

    def _odd_replies(self, results: list[_Result]) -> list[_Result]:
        if not self._context.applies("error-reply"):
            return []
        errors = self._fetcher.errors
        saved = [(result, result.fetched) for result in results if result.file and result.fetched]
        odd = [saved[place] for place in errors.odd_ones([fetched.fields for _, fetched in saved])]
        return [_failed(result, errors.odd_reply(fetched.request, fetched.fields)) for result, fetched in odd]

    def _incomplete_replies(self, results: list[_Result]) -> list[_Result]:
        if not self._context.applies("paging-cut-short"):
            return []
        sent = [(result, result.fetched) for result in results if result.fetched]
        incomplete = []
        for place in never_followed([(fetched.request, fetched.sign) for _, fetched in sent]):
            result, fetched = sent[place]
            if fetched.sign and result.succeeded:
                incomplete.append(_failed(result, self._fetcher.next_pages.finding(fetched.request, fetched.sign)))
        return incomplete

    def _tidy_index(self, earlier: list[Entry], results: list[_Result], rejected: set[str | None]) -> None:
        """Drop what this run has fetched again, and what it has found to be wrong, before a later run loads it."""
        if not (earlier or rejected):
            return
        entries = earlier + [Entry(result.file, result.repeat.params) for result in results if result.file]
        sound = [SavedReply.of(entry) for entry in entries if entry.file not in rejected]
        kept = [reply.entry for reply in not_superseded(self._workspace, sound)]
        if len(kept) == len(entries):
            return
        write_index(self._workspace, self._index, kept)
        for file in {entry.file for entry in entries} - {entry.file for entry in kept}:
            self._workspace.delete(file)

    def _finish(self, results: list[_Result]) -> None:
        state = self._context.state
        if tolerated := state.outcome.tolerated:
            state.partial_reads[self._index] = f"had {counted(len(tolerated), 'tolerated failure')}"
        elif any(result.fetched and result.fetched.cut_short for result in results):
            state.partial_reads[self._index] = CUT_SHORT
        if not any(result.succeeded for result in results):
            state.outcome.tolerated = []
            message = f"no param succeeded, which `continue_on_error` does not tolerate; {len(tolerated):,} failed"
            details = (f"the first: {tolerated[0].message}", *tolerated[0].details)
            raise RequestFault(self._fetch.where, message, "check `path` and the params", *details)
        mark_partial(self._workspace, self._index, state.partial_reads.get(self._index))

    def _earlier_entries(self) -> list[Entry]:
        entries = read_index(self._workspace, self._index, self._index_named_at)
        if not self._fetch.override:
            return entries
        for path in (self._index, *(entry.file for entry in entries)):
            self._workspace.delete(path)
        self._context.state.partial_reads.pop(self._index, None)
        return []

    def _tolerates(self, fault: Fault | None) -> bool:
        return self._fetch.continue_on_error and isinstance(fault, RequestFault)


def _failed(result: _Result, finding: Finding) -> _Result:
    return replace(result, fault=Fault.of([finding]))


def _as_tolerated(result: _Result) -> Finding:
    assert result.fault
    cause = result.fault.findings[0]
    message = f"params {show(result.repeat.params)} failed: {cause.message}"
    remedy = "if that is expected, list them in the scenario's `expect.failed_params`"
    return Finding(result.repeat.where, message, remedy, cause.details, warning=True)


def _with_params(result: _Result) -> Fault:
    assert result.fault
    first, *others = result.fault.findings
    params = f"params: {show(result.repeat.params)} ({result.repeat.where})"
    result.fault.findings = (replace(first, details=(params, *first.details)), *others)
    return result.fault
