"""A repeated request: a reply file for each set of params, listed in an index."""

import contextvars
import os
from collections.abc import Generator, Iterator
from contextlib import closing
from decimal import Decimal
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from pytest_haulwork.actions.context import ActionContext, RunState
from pytest_haulwork.actions.replies.files import Entry, IndexWriter, mark_partial, read_index, write_index
from pytest_haulwork.actions.replies.inbox import ReplyNamer, superseded_files
from pytest_haulwork.actions.replies.pointers import loads_fed_by
from pytest_haulwork.actions.restapi.fetching import Fetched, Fetcher
from pytest_haulwork.actions.workspace import Workspace
from pytest_haulwork.core.findings import Fault, Finding, NothingToDo, RequestFault, cause_of, counted
from pytest_haulwork.core.masking import show
from pytest_haulwork.database.sql.scripts import read_task_script
from pytest_haulwork.definitions.actions import SqlFile
from pytest_haulwork.definitions.analysis.secrets import secret_params
from pytest_haulwork.definitions.analysis.windowuse import names_in_request
from pytest_haulwork.definitions.expressions.paths import json_path
from pytest_haulwork.definitions.restapi import Repeat, RestApi
from pytest_haulwork.http.client import StatusFault, Stopped
from pytest_haulwork.http.paging.envelope import Envelope
from pytest_haulwork.rules.codes import rule
from pytest_haulwork.rules.dapu.restapi import check_queried_params


class _Result(Struct):
    """What became of one set of params. It is empty if the action was stopped before its request."""

    repeat: Repeat
    fetched: Fetched | None = None
    file: str | None = None
    fault: Fault | None = None
    succeeded: bool = False


class RepeatedFetch:
    """One run of a restapi action that has `repeat` or `repeat_sql`."""

    def __init__(self, context: ActionContext, fetch: RestApi) -> None:
        assert fetch.output
        self._context = context
        self._workspace = context.workspace
        self._fetch = fetch
        self._fetcher = Fetcher(context, fetch)
        self._index = context.workspace.path_of(fetch.output.place)
        self._index_named_at = fetch.output.where
        self._folder = os.path.dirname(context.workspace.stored(self._index))
        self._is_shared = context.workspace.outlives_run(self._index)
        waits_for_its_window = self._is_shared and context.task.runner == "haulwork" and names_in_request(fetch)
        self._namer = ReplyNamer(context, fetch, with_window=bool(waits_for_its_window))
        self._secret_names: set[str] = set()

    def run(self) -> None:
        """Send the requests and write the index, which is marked as partial until all have succeeded."""
        repeats, is_sample = _collect_repeats(self._context, self._fetch)
        self._secret_names = self._unread_secrets(repeats)
        earlier = self._earlier_entries()
        mark_partial(self._workspace, self._index, "was interrupted")
        results = self._fetch_all(repeats, earlier)
        failures = [(result, result.fault) for result in results if result.fault and not self._tolerates(result.fault)]
        rejected = list(self._odd_replies(results))
        if not (failures or is_sample):
            rejected += self._incomplete_replies(results)
        self._write_index(earlier, results, {result.file for result, _ in rejected})
        if failures or rejected:
            result, fault = [*failures, *rejected][0]
            first, *others = fault.findings
            params = f"params: {show(result.repeat.params)} ({result.repeat.where})"
            fault.findings = (replace(first, details=(params, *first.details)), *others)
            raise fault
        self._finish(results)

    def _fetch_all(self, repeats: list[Repeat], earlier: list[Entry]) -> list[_Result]:
        writer = IndexWriter(self._workspace, self._index, earlier)
        results = []
        with closing(writer), closing(self._attempts(repeats)) as attempts:
            for result in attempts:
                results.append(result)
                if result.file and self._is_shared:  # then a kill must leave no file that is not listed
                    writer.add(self._entry(result))
                elif result.fault and self._tolerates(result.fault):
                    _note_tolerated(self._context.state, result.repeat, result.fault)
        return results

    def _attempts(self, repeats: list[Repeat]) -> Generator[_Result, None, None]:
        """Yield the results in the order of the repeats. A real API may have several requests in flight."""
        threads = min(self._context.settings.concurrency or self._fetch.concurrency, len(repeats))
        if threads <= 1 or not self._context.transport.is_real:
            yield from map(self._fetch_one, repeats)
            return
        from concurrent.futures import ThreadPoolExecutor

        variables = contextvars.copy_context()
        pool = ThreadPoolExecutor(threads)
        try:
            yield from pool.map(lambda repeat: variables.copy().run(self._fetch_one, repeat), repeats)
        finally:
            self._fetcher.client.stopping.set()
            pool.shutdown(cancel_futures=True)

    def _fetch_one(self, repeat: Repeat) -> _Result:
        result = _Result(repeat)
        fetcher = self._fetcher
        stopping = fetcher.client.stopping
        if stopping.is_set():
            return result
        path = f"{self._folder}{os.sep}{self._namer.next_name(repeat.params)}"
        try:
            fetched = result.fetched = fetcher.prepare(repeat.params)
            create = self._workspace.create
            if fetcher.save(fetched, lambda: create(path, is_small=fetcher.may_stay_in_memory(fetched))):
                result.file = path
            result.succeeded = True
        except Stopped:
            pass
        except Fault as fault:
            if not self._tolerates(fault):
                stopping.set()
            result.fault = fault
        return result

    def _entry(self, result: _Result) -> Entry:
        assert result.file
        params: dict[str, Any] = result.repeat.params
        if self._secret_names:
            params = {name: value for name, value in params.items() if name not in self._secret_names}
        return Entry(result.file, params)

    def _unread_secrets(self, repeats: list[Repeat]) -> set[str]:
        """Return the secret params that no column loads, and which therefore stay out of the index."""
        names = {name for name, _, _ in secret_params(self._fetch, repeats)}
        for load in loads_fed_by(self._context, self._fetch) if names else ():
            for column in load.columns:
                if column.origin != "params":
                    continue
                for read in json_path(column.path or "@").reads:
                    names -= {read.steps[0]} if read.steps else set(names)
        return names

    def _odd_replies(self, results: list[_Result]) -> Iterator[tuple[_Result, Fault]]:
        """Yield the replies that look like errors beside the others."""
        if not self._context.applies("error-reply"):
            return
        errors = self._fetcher.errors
        saved = [(result, result.fetched) for result in results if result.file and result.fetched]
        for index in errors.find_odd_replies([fetched.fields for _, fetched in saved]):
            result, fetched = saved[index]
            yield result, Fault.of([errors.odd_reply_finding(fetched.request, fetched.fields)])

    def _incomplete_replies(self, results: list[_Result]) -> Iterator[tuple[_Result, Fault]]:
        """Yield the replies that show a page which no request has asked for."""
        sent = [(result, result.fetched) for result in results if result.fetched]
        asked = [(fetched.request, fetched.envelope) for _, fetched in sent]
        if self._context.state.outcome.tolerated:  # a page that failed explains a total that is not reached
            asked = [(request, Envelope(envelope.signs)) for request, envelope in asked]
        for index, shortfall in self._fetcher.unread_pages(asked).items():
            result, fetched = sent[index]
            if shortfall.finding.warning:
                fetched.partial = shortfall.outcome
                self._context.report(shortfall.finding, once=True)
            elif result.succeeded:
                yield result, Fault.of([shortfall.finding])

    def _write_index(self, earlier: list[Entry], results: list[_Result], rejected: set[str | None]) -> None:
        """Write the final index. Replies that this run has fetched again, or has rejected, are deleted."""
        entries = earlier + [self._entry(result) for result in results if result.file]
        kept = [entry for entry in entries if entry.file not in rejected]
        if earlier:
            superseded = superseded_files(self._workspace, kept)
            kept = [entry for entry in kept if entry.file not in superseded]
        # With no params at all, the load must meet a whole read of nothing.
        if entries or not results:
            write_index(self._workspace, self._index, kept)
        for file in {entry.file for entry in entries} - {entry.file for entry in kept}:
            self._workspace.delete(file)

    def _finish(self, results: list[_Result]) -> None:
        """Mark whether the read is whole. Raises RequestFault if every request has failed."""
        state = self._context.state
        if tolerated := state.outcome.tolerated:
            state.partial_reads[self._index] = f"had {counted(len(tolerated), 'tolerated failure')}"
        for result in results:
            if result.fetched and result.fetched.partial:
                state.partial_reads.setdefault(self._index, result.fetched.partial)
        if results and not any(result.succeeded for result in results):
            state.outcome.tolerated = []
            message = f"no param succeeded, which `continue_on_error` does not tolerate; {len(tolerated):,} failed"
            details = (f"the first: {tolerated[0].message}", *tolerated[0].details)
            first = next(result.fault.findings[0] for result in results if result.fault)
            raise RequestFault(self._fetch.where, message, first.remedy, *details, cause=cause_of(first))
        if skipped := sum(1 for result in results if result.fetched and result.fetched.is_skipped):
            requests = counted(len(results), "request")
            state.outcome.notes.append(f"{skipped:,} of {requests} found no record (`skip_status`)")
        mark_partial(self._workspace, self._index, state.partial_reads.get(self._index))

    def _earlier_entries(self) -> list[Entry]:
        """Return what the index lists already. With `override`, delete all that instead."""
        self._workspace.ignore_leftover(self._index)
        if not self._fetch.override:
            return read_index(self._workspace, self._index, self._index_named_at)
        workspaces = [self._workspace]
        if self._workspace.is_work_file(self._index):
            workspaces.append(Workspace(self._context.files.project))  # dapu may have left an index at the pointer
        for workspace in workspaces:
            entries = read_index(workspace, self._index, self._index_named_at)
            for path in (self._index, *(entry.file for entry in entries)):
                workspace.delete(path)
        self._context.state.partial_reads.pop(self._index, None)
        return []

    def _tolerates(self, fault: Fault) -> bool:
        return self._fetch.continue_on_error and isinstance(fault, RequestFault)


def _note_tolerated(state: RunState, repeat: Repeat, fault: Fault) -> None:
    state.failed_params.append(repeat.params)
    state.failed_statuses.append(fault.status if isinstance(fault, StatusFault) else 0)
    error = fault.findings[0]
    params = show(repeat.params)
    message = f"params {params} failed: {error.message}"
    remedy = "if that is expected, list them in the scenario's `expect.failed_params`"
    cause = f"tolerated at {error.where}: {cause_of(error)}"
    warning = Finding(repeat.where, message, remedy, error.details, warning=True, cause=cause, params=params)
    state.outcome.tolerated.append(warning)


def _collect_repeats(context: ActionContext, fetch: RestApi) -> tuple[list[Repeat], bool]:
    """Return the params to use, and whether they are only a sample. `repeat_sql` may give none."""
    repeats = list(fetch.repeats)
    if fetch.repeat_sql:
        queried = _query_repeats(context, fetch, fetch.repeat_sql)
        for observer in context.observers:
            queried = observer.queried(context, fetch, queried)
        repeats += queried
    if not repeats:
        _check_no_params_allowed(context, fetch)
    if 0 < context.settings.limit < len(repeats):
        context.state.sampled = True
        note = f"sampled the first {context.settings.limit} of {len(repeats):,} repeats (--haulwork-limit)"
        context.state.outcome.notes.append(note)
        return repeats[: context.settings.limit], True
    return repeats, False


def _check_no_params_allowed(context: ActionContext, fetch: RestApi) -> None:
    """Raise NothingToDo for a repeat without params, unless the contract allows a load without rows."""
    where = fetch.source.at("repeat_sql")
    if not (fetch.repeat_sql and context.files.tests.contract.may_be_empty):
        remedy = "fill the table that it reads: in a scenario, with `given` or `setup`"
        if context.task.runner == "haulwork":
            remedy += "; if a night may have nothing to ask for, set `contract.min_rows: 0`"
        raise NothingToDo(where, "there are no params: `repeat_sql` gave no row", remedy)
    message = "there are no params: `repeat_sql` gave no row, and dapu would fail even with `min_rows: 0`"
    context.report(rule("dapu-repeat-sql", where, message, "have the query give a row, or set `runner: haulwork`"))
    context.state.outcome.notes.append("`repeat_sql` gave no row, so nothing was asked for")


def _query_repeats(context: ActionContext, fetch: RestApi, file: SqlFile) -> list[Repeat]:
    script = read_task_script(file, context.task.id, window=context.settings.window)
    result = context.store.database().queries(script.at_time(context.settings.now))[-1]
    for name, position in fetch.mapping.items():
        if position > len(result.names):
            columns = counted(len(result.names), "column")
            message = f"`{name}` takes column {position}, but {file.path.name} gives {columns}"
            raise Fault(fetch.mapped_at(name), message, "count the columns from 1")
    repeats = []
    for row in result.rows:
        params = {name: _as_json(row[position - 1]) for name, position in fetch.mapping.items()}
        repeats.append(Repeat(params, file.named_at))
    for _, secret, _ in secret_params(fetch, repeats):
        context.secrets.add(secret)
    if context.task.is_under_dapu:
        context.report_all(check_queried_params(context.task, fetch, result.types, repeats))
    return repeats


def _as_json(value: Any) -> Any:
    if isinstance(value, list):
        return [_as_json(item) for item in value]
    if isinstance(value, float | Decimal):
        number = Decimal(str(value))
        return number if number.is_finite() else str(value)
    return value if isinstance(value, str | int | dict | None) else str(value)
