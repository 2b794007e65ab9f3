"""The restapi action: requests in, response files and an index out."""

import itertools
import os
import threading
from contextlib import closing
from datetime import UTC, datetime
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from pytest_haulwork.actions.context import ActionContext
from pytest_haulwork.actions.datafiles import write_pages
from pytest_haulwork.actions.index import Entry, IndexWriter, mark_partial, read_index
from pytest_haulwork.actions.outcome import MAX_LOGGED_REQUESTS, LoggedRequest
from pytest_haulwork.actions.parallel import in_order
from pytest_haulwork.actions.repeats import collect_repeats
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Fault, Finding, RequestFault, counted
from pytest_haulwork.core.masking import show
from pytest_haulwork.core.textfiles import replacing
from pytest_haulwork.definitions.actions.restapi import Repeat, RestApi, Setting
from pytest_haulwork.definitions.templates import template
from pytest_haulwork.http.auth import AuthContext
from pytest_haulwork.http.building import RequestBuilder
from pytest_haulwork.http.client import Client, Exchange, Stopped
from pytest_haulwork.http.messages import Reply, Request
from pytest_haulwork.http.paging import Pages, has_no_content, not_json
from pytest_haulwork.rules.codes import rule

_CUT_SHORT = "was cut short before its last page"


class _Result(Struct):
    repeat: Repeat
    file: str | None = None
    fault: Fault | None = None
    succeeded: bool = False


def run_restapi(context: ActionContext, fetch: RestApi) -> None:
    assert fetch.output
    fetcher = _Fetcher(context, fetch)
    path = context.workspace.path_of(fetch.output.place)
    if fetch.repeated:
        _Repeater(context, fetch, fetcher, path).run()
        return
    if not context.workspace.is_scratch and context.workspace.readable(path) and context.task.loads_of(fetch):
        message = f"{fetch.output.place.file} was never loaded by an earlier run, and is fetched anew"
        remedy = "if that run had another window, run it again with --start and --end"
        context.report(Finding(fetch.output.where, message, remedy, warning=True))
    partial = fetcher.save({}, path)
    if partial is not None:
        mark_partial(context.workspace, path, _CUT_SHORT if partial else None)


class _Fetcher:
    def __init__(self, context: ActionContext, fetch: RestApi) -> None:
        self._context, self._fetch = context, fetch
        self._window = context.settings.window.values()
        self._builder = RequestBuilder(fetch.request, fetch.number, context.variables)
        self._lock = threading.Lock()
        self.was_cut_short = self._was_sampled = False
        self.client = Client(fetch.request, context.transport, context.secrets, self._observe)
        settings = {setting.key: self._expanded(setting, setting.value) for setting in fetch.auth.settings}
        make_auth = context.plugins.auth(fetch.auth.method)
        if make_auth is None:
            raise Fault(fetch.auth.source.at("method"), "no plugin supplies this auth method", "install that plugin")
        auth = AuthContext(fetch, settings, context.secrets, self.client.send, context.variables, self._window)
        self.client.auth = make_auth(auth)

    def save(self, params: dict[str, Any], path: str) -> bool | None:
        """Whether the read was cut short; None where there was nothing to save."""
        request = self._builder.build({**self._window, **params})
        stored = self._context.workspace.writable(path)
        if self._fetch.records_path or self._fetch.pagination:
            return self._save_pages(request, stored)
        reply = self.client.send(request)
        if has_no_content(request, reply):
            return None
        try:
            jsontext.check(reply.utf8)
        except jsontext.NotJson as reason:
            raise not_json(self._fetch, request, reply, reason) from None
        self._check_encoding(request, reply)
        # A repeat's file counts only once it is in the index, and a scratch file outlives no kill.
        in_place = self._fetch.repeated or self._context.workspace.is_scratch
        with open(stored, "wb") if in_place else replacing(stored) as file:
            file.write(reply.utf8)
        return False

    def _save_pages(self, request: Request, stored: str) -> bool | None:
        context = self._context
        pages = Pages(self._fetch, self.client, request, context.settings.limit)
        with replacing(stored) as file:
            write_pages(file, pages)
        if pages.no_content:
            os.unlink(stored)
            return None
        if pages.sampled and not self._was_sampled:
            context.state.sampled = self._was_sampled = True
            context.state.outcome.notes.append(
                f"sampled the first {counted(context.settings.limit, 'page')} (--haulwork-limit)"
            )
        if pages.cut_short:
            self.was_cut_short = True
            context.report(pages.cut_short)
        return pages.cut_short is not None

    def _expanded(self, setting: Setting, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._expanded(setting, item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._expanded(setting, item) for item in value]
        return template(jsontext.as_text(value), True, False).render({}, self._context.variables)

    def _observe(self, exchange: Exchange) -> None:
        context, outcome = self._context, self._context.state.outcome
        request, reply = exchange.request, exchange.reply
        with self._lock:
            outcome.requests += 1
            failed = not (isinstance(reply, Reply) and reply.ok)
            if len(outcome.log) < MAX_LOGGED_REQUESTS * (2 if failed else 1):
                status = str(reply.status) if isinstance(reply, Reply) else reply.kind
                outcome.log.append(LoggedRequest(request.method, request.url, status, round(exchange.seconds * 1000)))
            if context.settings.progress:
                context.settings.progress(counted(outcome.requests, "request"))
            for observer in context.observers:
                observer.exchanged(context, self._fetch, exchange)

    def _check_encoding(self, request: Request, reply: Reply) -> None:
        where = self._fetch.request.where
        if reply.body.startswith(jsontext.BOM):
            message = f"the reply to {request} starts with a BOM, so dapu would refuse it as not JSON"
            self._context.report(rule("dapu-bom", where, message, "have it sent without, or set `runner: haulwork`"))
        elif reply.utf8 is reply.body and not reply.body.isascii():
            # Without a charset, dapu's HTTP library reads text/* as Latin-1.
            charset = reply.charset or ("latin-1" if "text" in (reply.header("content-type") or "") else "utf-8")
            if charset not in ("utf-8", "utf8"):
                message = f"the reply to {request} is UTF-8, but by its Content-Type dapu would garble it as {charset}"
                remedy = "ask for `Accept: application/json`, or set `runner: haulwork`"
                self._context.report(rule("dapu-charset", where, message, remedy), once=True)


class _Repeater:
    def __init__(self, context: ActionContext, fetch: RestApi, fetcher: _Fetcher, index: str) -> None:
        self._context, self._fetch, self._fetcher, self._index = context, fetch, fetcher, index
        self._stamp = f"{datetime.now(UTC):%Y%m%d_%H%M%S_%f}"
        self._numbers = itertools.count(1)
        self._folder = os.path.dirname(index)

    def run(self) -> None:
        context, fetch, workspace = self._context, self._fetch, self._context.workspace
        repeats = collect_repeats(context, fetch)
        writer = IndexWriter(workspace, self._index, self._earlier_entries())
        mark_partial(workspace, self._index, "was interrupted")
        threads = (context.settings.concurrency or fetch.concurrency) if context.transport.is_real else 1
        successes, stopper = 0, None
        results = in_order(self._attempt, repeats, min(threads, len(repeats)), self._fetcher.client.stopping)
        with closing(writer), closing(results):
            for result in results:
                successes += result.succeeded
                if result.file:
                    writer.add(Entry(result.file, result.repeat.params))
                    context.state.saved_files.add(result.file)
                elif self._tolerates(result.fault):
                    context.state.failed_params.append(result.repeat.params)
                    context.state.outcome.tolerated.append(_with_params(result, tolerated=True))
                elif result.fault and stopper is None:
                    stopper = result
        if stopper and stopper.fault:
            stopper.fault.findings = (_with_params(stopper, tolerated=False), *stopper.fault.findings[1:])
            raise stopper.fault
        self._finish(successes)

    def _finish(self, successes: int) -> None:
        context = self._context
        if tolerated := context.state.outcome.tolerated:
            context.state.partial_reads[self._index] = f"had {counted(len(tolerated), 'tolerated failure')}"
        elif self._fetcher.was_cut_short:
            context.state.partial_reads[self._index] = _CUT_SHORT
        if not successes:
            first, context.state.outcome.tolerated = tolerated[0], []
            message = f"no param succeeded, which `continue_on_error` does not tolerate; {len(tolerated):,} failed"
            remedy = "check `path` and the params"
            raise RequestFault(self._fetch.where, message, remedy, f"the first: {first.message}", *first.details)
        mark_partial(context.workspace, self._index, context.state.partial_reads.get(self._index))

    def _earlier_entries(self) -> list[Entry]:
        assert self._fetch.output
        workspace = self._context.workspace
        entries = read_index(workspace, self._index, self._fetch.output.where)
        if not self._fetch.override:
            return entries
        for path in (self._index, *(entry.file for entry in entries)):
            workspace.delete(path)
        self._context.state.partial_reads.pop(self._index, None)
        return []

    def _tolerates(self, fault: Fault | None) -> bool:
        return self._fetch.continue_on_error and isinstance(fault, RequestFault)

    def _attempt(self, repeat: Repeat) -> _Result:
        stopping = self._fetcher.client.stopping
        if stopping.is_set():
            return _Result(repeat)
        path = f"{self._folder}{os.sep}restapi_{self._stamp}_{next(self._numbers)}.json"
        try:
            saved = self._fetcher.save(repeat.params, path) is not None
        except Stopped:
            return _Result(repeat)
        except Fault as fault:
            if not self._tolerates(fault):
                stopping.set()
            return _Result(repeat, fault=fault)
        return _Result(repeat, path if saved else None, succeeded=True)


def _with_params(result: _Result, tolerated: bool) -> Finding:
    assert result.fault
    finding, params = result.fault.findings[0], show(result.repeat.params)
    if tolerated:
        remedy = "if that is expected, list them in the scenario's `expect.failed_params`"
        return Finding(
            result.repeat.where, f"params {params} failed: {finding.message}", remedy, finding.details, "", True
        )
    return replace(finding, details=(f"params: {params} ({result.repeat.where})", *finding.details))
