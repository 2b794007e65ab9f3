"""One request of a restapi action, from its params to its checked content in a file."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from http import HTTPStatus
from typing import TYPE_CHECKING, Any, BinaryIO

from msgspec import Struct

from pytest_haulwork.actions.context import ActionContext
from pytest_haulwork.actions.outcome import LAST_REQUESTS, MAX_LOGGED_REQUESTS, LoggedRequest
from pytest_haulwork.actions.replies.files import mark_partial, write_pages, write_parts
from pytest_haulwork.actions.replies.pointers import loads_fed_by
from pytest_haulwork.actions.restapi.replyerrors import Fields, ReplyErrors, check_error_path, fields_of
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Fault, Finding, RequestFault, counted
from pytest_haulwork.core.textfiles import MEGABYTE
from pytest_haulwork.definitions.expressions.templates import template
from pytest_haulwork.definitions.restapi import RestApi
from pytest_haulwork.http.auth import AuthContext
from pytest_haulwork.http.building import RequestBuilder
from pytest_haulwork.http.client import Client, Exchange, reply_details
from pytest_haulwork.http.decoding import Records
from pytest_haulwork.http.messages import Reply, Request
from pytest_haulwork.http.paging.envelope import EMPTY_ENVELOPE, Envelope, WantedData
from pytest_haulwork.http.paging.records import null_reply, records_in, undecodable
from pytest_haulwork.rules.codes import rule, with_own_runner

if TYPE_CHECKING:
    from pytest_haulwork.http.paging.shortfalls import Shortfall

_MOST_BYTES_HELD = 8 * MEGABYTE


class Fetched(Struct):
    """What is known of one request's reply, or of all its pages."""

    request: Request
    size: int | None = None  # of a single reply, in bytes
    is_skipped: bool = False  # by `skip_status`
    partial: str | None = None  # why it is not a whole read, as the end of a sentence about it
    fields: Fields = frozenset()
    envelope: Envelope = EMPTY_ENVELOPE  # where there is no `pagination`


class Fetcher:
    """Sends the requests of one restapi action, and checks and saves their replies. Threads may share it."""

    def __init__(self, context: ActionContext, fetch: RestApi) -> None:
        self._context = context
        self._fetch = fetch
        self._window = context.settings.window.values()
        self._builder = RequestBuilder(fetch.request, fetch.number, context.variables)
        self._lock = threading.Lock()
        self._was_sampled = False
        self._bytes_held = 0
        self._wanted = WantedData(fetch, partial(loads_fed_by, context, fetch))
        self.errors = ReplyErrors(context, fetch, self._wanted)
        self.client = Client(fetch.request, context.transport, context.secrets, self._note_exchange)
        settings = jsontext.map_leaves(self._fill_variables, {each.key: each.value for each in fetch.auth.settings})
        make_auth = context.plugins.auth(fetch.auth.method)
        if make_auth is None:
            raise Fault(fetch.auth.source.at("method"), "no plugin supplies this auth method", "install that plugin")
        auth = AuthContext(fetch, settings, context.secrets, self._send_for_auth, context.variables, self._window)
        auth.report = partial(context.report, once=True)
        auth.keeps_tokens = context.transport.is_real
        self.client.auth = make_auth(auth)

    def prepare(self, params: dict[str, Any]) -> Fetched:
        return Fetched(self._builder.build({**self._window, **params}))

    def save_single_reply(self) -> None:
        """Send the one request of an action without a repeat, save its reply, and mark whether the read is whole."""
        workspace = self._context.workspace
        path = workspace.output_of(self._fetch)
        fetched = self.prepare({})

        @contextmanager
        def destination() -> Iterator[BinaryIO]:
            with workspace.replace(path, is_small=self.may_stay_in_memory(fetched)) as file:
                yield file
                # Marked before and cleared after, so that a kill in between never passes a part off as whole.
                if fetched.partial:
                    mark_partial(workspace, path, fetched.partial)
            if not fetched.partial:
                mark_partial(workspace, path, None)

        self.save(fetched, destination if path else _nowhere)

    def save(self, fetched: Fetched, open_file: Callable[[], AbstractContextManager[BinaryIO]]) -> bool:
        """Send the request, write its reply or its pages to a file, and return whether there is such a file.

        `fetched` is filled in before that file is closed.
        """
        if self._fetch.paging:
            with open_file() as file:
                write_pages(file, self._read_pages(fetched))
            return True
        request = fetched.request
        reply = self.client.send(request, self._fetch.request.skip_status)
        fetched.size = len(reply.body)
        fetched.is_skipped = reply.status in self._fetch.request.skip_status
        if not fetched.is_skipped:
            self._refuse_accepted(request, reply)
        if fetched.is_skipped or self._is_bare_receipt(request, reply):
            if self._wanted.loads:  # they must meet this run's lack of records, and not an earlier reply
                with open_file() as file:
                    file.write(b"[]")
            return bool(self._wanted.loads)
        fetched.envelope = self._check_reply(fetched, request, reply)
        if not self._fetch.repeated:  # the requests of a repeat are judged together
            for shortfall in self.unread_pages([(request, fetched.envelope)]).values():
                fetched.partial = shortfall.outcome
                self._context.report(shortfall.finding)
        if self._fetch.records_path:
            records = records_in(self._fetch, request, reply.json)
            with open_file() as file:
                write_pages(file, [records])
            return True
        self._context.report_all(self._dapu_findings(request, reply))
        with open_file() as file:
            self._write_reply(request, reply, file)
        return True

    def may_stay_in_memory(self, fetched: Fetched) -> bool:
        """Whether a test may keep this reply in memory, which spares it a file. Fakes are in memory anyway."""
        if not self._context.transport.is_real:
            return True
        if fetched.size is None:
            return False
        self._bytes_held += fetched.size
        return self._bytes_held <= _MOST_BYTES_HELD

    def unread_pages(self, asked: Sequence[tuple[Request, Envelope]]) -> "dict[int, Shortfall]":
        """Return a shortfall, by its index, for each request whose reply shows a page that none of them has read."""
        if not (self._context.applies("paging-cut-short") and any(envelope.shows_more for _, envelope in asked)):
            return {}
        from pytest_haulwork.http.paging.unpaged import find_unread_pages

        return find_unread_pages(self._fetch, asked)

    def _write_reply(self, request: Request, reply: Reply, file: BinaryIO) -> None:
        """Write a reply as JSON, whatever format it came in."""
        if not isinstance(reply.content, Records):
            file.write(reply.utf8)
            return
        try:
            write_parts(file, reply.content.json_parts())
        except jsontext.NotJson as reason:
            raise undecodable(self._fetch, request, reply, reason) from None

    def _send_for_auth(self, request: Request) -> Reply:
        reply = self.client.send(request)
        if login := self._fetch.auth.login:
            with suppress(jsontext.NotJson):  # a login may answer with a page and a cookie
                check_error_path(login, request, reply)
        return reply

    def _check_reply(self, fetched: Fetched, request: Request, reply: Reply) -> Envelope:
        """Check a single reply or a page, and return its envelope. If no path searches it, its outline is enough."""
        fetch = self._fetch
        try:
            is_searched = fetch.paging or fetch.records_path or fetch.request.error_path
            content = reply.json if is_searched else reply.content.outline
        except jsontext.NotJson as reason:
            raise undecodable(fetch, request, reply, reason) from None
        if content is None and not fetch.records_path:
            raise null_reply(fetch, request)
        record_list = self._wanted.record_list(request, reply, content)
        self.errors.check(request, reply, content, record_list)
        if fetch.repeated and not (fetched.fields or reply.is_made_up):
            fetched.fields = fields_of(content)
        return self._wanted.envelope(request, reply, content, record_list)

    def _refuse_accepted(self, request: Request, reply: Reply) -> None:
        """Raise RequestFault for a 202 that a load would get. Unlike a GET, a write is not sent again unasked."""
        if reply.status == HTTPStatus.ACCEPTED and self._wanted.loads:
            message = f"{request} got 202 Accepted, so its reply is a receipt and not the data to load"
            retry = with_own_runner(self._context.task.runner, "add `retry_on: [202]` beside `retry`")
            remedy = f"fetch the result in a later action; if the same request gives it once it is ready, {retry}"
            raise RequestFault(self._fetch.request.where, message, remedy, *reply_details(reply))

    def _is_bare_receipt(self, request: Request, reply: Reply) -> bool:
        """Whether a write was answered with nothing, or, where no reply is wanted, with a word such as OK."""
        if not self._fetch.request.is_write:
            return False
        start = reply.body.removeprefix(jsontext.BOM).lstrip()[:1]
        if start and (self._fetch.output or start in (b"{", b"[", b"<")):
            return False
        if not self._context.applies("dapu-unsupported"):
            # A search by POST whose body got lost must not pass for one that found nothing.
            expects_records = self._fetch.records_path or self._wanted.replaces
            return reply.status == HTTPStatus.NO_CONTENT or not expects_records
        if findings := self._dapu_findings(request, reply):
            raise RequestFault.of(findings)
        return False

    def _dapu_findings(self, request: Request, reply: Reply) -> list[Finding]:
        """Return what dapu would do wrong with this reply, if dapu runs the task."""
        if not self._context.task.is_under_dapu:
            return []
        from pytest_haulwork.rules.dapu.restapi import check_reply

        return list(check_reply(self._fetch, str(request), reply.body, reply.header("content-type")))

    def _read_pages(self, fetched: Fetched) -> Iterator[list[Any]]:
        """Yield the records of each page. It runs while the file is being written, so that an error leaves no file."""
        from pytest_haulwork.http.paging.reader import Pages

        context = self._context

        def check_page(request: Request, reply: Reply) -> Envelope:
            self._refuse_accepted(request, reply)
            return self._check_reply(fetched, request, reply)

        pages = Pages(self._fetch, self._wanted, self.client, fetched.request, check_page, context.settings.limit)
        yield from pages
        fetched.is_skipped = pages.is_skipped
        if pages.sampled and not self._was_sampled:
            self._was_sampled = True
            context.state.sampled = True
            note = f"sampled the first {counted(context.settings.limit, 'page')} (--haulwork-limit)"
            context.state.outcome.notes.append(note)
        if pages.unchecked:
            context.report(pages.unchecked, once=True)
        if pages.shortfall:
            if context.applies("paging-cut-short") or not pages.shortfall.is_inferred:
                fetched.partial = pages.shortfall.outcome
            context.report(pages.shortfall.finding)

    def _fill_variables(self, value: Any) -> str:
        return template(jsontext.as_text(value), any_case=True, jinja=False).render({}, self._context.variables)

    def _note_exchange(self, exchange: Exchange) -> None:
        context = self._context
        with self._lock:
            context.state.outcome.requests += 1
            self._log(exchange)
            if isinstance(exchange.reply, Reply) and exchange.reply.is_pending:
                message = f"{exchange.request} got 202, and dapu would load that reply as if it were the data"
                remedy = "set `runner: haulwork`, which waits for the data with `retry`"
                context.report(rule("dapu-may-differ", self._fetch.request.where, message, remedy), once=True)
            if context.settings.progress:
                context.settings.progress(counted(context.state.outcome.requests, "request"))
            for observer in context.observers:
                observer.exchanged(context, self._fetch, exchange)

    def _log(self, exchange: Exchange) -> None:
        outcome = self._context.state.outcome
        reply = exchange.reply
        status = str(reply.status) if isinstance(reply, Reply) else reply.kind
        logged = LoggedRequest(exchange.request.method, exchange.request.url, status, round(exchange.seconds * 1000))
        outcome.last_requests.append(logged)
        del outcome.last_requests[:-LAST_REQUESTS]
        succeeded = isinstance(reply, Reply) and reply.ok
        room = MAX_LOGGED_REQUESTS if succeeded else 2 * MAX_LOGGED_REQUESTS  # a late failure is still worth seeing
        if len(outcome.log) < room:
            outcome.log.append(logged)
        if self._context.log:
            self._context.log.exchanged(self._fetch.name, exchange)


def _nowhere() -> BinaryIO:
    """Open the file for a reply that the action does not save."""
    return open(os.devnull, "wb")
