"""The transport of offline runs: fakes answer, and nothing leaves the process."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from msgspec import UNSET

from pytest_haulwork import HaulworkError
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Position, SetupFault
from pytest_haulwork.core.masking import excerpt
from pytest_haulwork.core.textfiles import read_bytes
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.definitions.testfiles.testfile import Fake, FakeReply
from pytest_haulwork.http.decoding import Csv, Ndjson
from pytest_haulwork.http.fakes.fakeapi import FakeApi, FakeRequest, ReplyFunction
from pytest_haulwork.http.fakes.matching import FakeIndex, checked_fake, fake_path
from pytest_haulwork.http.messages import Reply, Request, TransportError

_BY_SUFFIX = {".csv": Csv.media_type, ".tsv": Csv.media_type, ".ndjson": Ndjson.media_type, ".jsonl": Ndjson.media_type}


class FakeTransport:
    """The transport that answers one run of a task from fakes."""

    is_real = False

    def __init__(self, api: FakeApi, task: Task) -> None:
        self._api = api
        self._task = task
        self._index = FakeIndex([])
        self._users_mock = _active_mock()
        self.otherwise: Callable[[Request], Reply] | None = None
        self.remedy = ""

    def serve(self, own: list[Fake]) -> None:
        """Answer from a scenario's own fakes, and then from those that fixtures have added."""
        self._index = FakeIndex([*own, *self._api.fakes])

    def send(self, request: Request) -> Reply:
        """Return the reply of the first fake that matches, or of `otherwise` or the user's mock. Raises SetupFault."""
        from pytest_haulwork.http.fakes.serving import serve

        return serve(request, self._answer)

    @contextmanager
    def confined(self, where: Position) -> Iterator[None]:
        """Let the fakes answer what a plugin sends with requests, and refuse its other connections."""
        from pytest_haulwork.http.fakes.serving import refusing_connections, serving_plugins

        # Remembered, because a plugin may well catch what is raised, and go on as if nothing had been wrong.
        faults: list[SetupFault] = []

        def answer(request: Request) -> Reply:
            if reply := self._reply_of_fake(request):
                return reply
            address = excerpt(request.address)
            remedy = f"add a fake with `path: {address}`, to the scenario or with `haulwork_api.add` in a fixture"
            faults.append(self._unmatched(request, where, remedy))
            raise faults[-1]

        def refusal(address: str) -> SetupFault:
            message = f"a plugin opens a connection to {excerpt(address)}, though the test is offline"
            faults.append(SetupFault(where, message, "send it with `requests`, which fakes answer, or mock that call"))
            return faults[-1]

        try:
            with serving_plugins(answer, self._index.first_match), refusing_connections(refusal):
                yield
        finally:
            if faults:
                raise faults[0]

    def _answer(self, request: Request) -> Reply:
        if reply := self._reply_of_fake(request):
            return reply
        if self.otherwise:
            return self.otherwise(request)
        senders = (fetch.request.where for fetch in self._task.fetches if fetch.number == request.action)
        where = next(senders, self._task.where)
        if reply := self._reply_of_mock(request, where):
            return reply
        either = "correct that one, or " if self._index.fakes else ""
        remedy = self.remedy or f"{either}add a fake with `path: {fake_path(request)}`"
        if self._users_mock:
            remedy += "; nothing in the test's `responses` mock matches it either"
        raise self._unmatched(request, where, remedy)

    def _reply_of_fake(self, request: Request) -> Reply | None:
        __tracebackhide__ = True
        self._api.requests.append(request)
        fake = self._index.first_match(request)
        if fake is None:
            return None
        used = self._api.times_used.get(fake, 0)
        self._api.times_used[fake] = used + 1
        self._api.ever_used.add(fake)
        listed = fake.replies[min(used, len(fake.replies) - 1)]
        if fake.function:
            with self._running_users_code(fake.where):
                listed = _reply_of_function(fake.function, request, fake.where)
        return reply_of(listed, fake.folder or self._task.folder, fake.where)

    def _reply_of_mock(self, request: Request, where: Position) -> Reply | None:
        if self._users_mock is None:
            return None
        from pytest_haulwork.http.fakes.serving import ask_mock, refusing_connections

        def refusal(_: str) -> SetupFault:
            message = f"the `responses` mock passes {request} through, though the test is offline"
            return SetupFault(where, message, "give that request a reply")

        with self._running_users_code(where), refusing_connections(refusal):
            try:
                return ask_mock(self._users_mock, request)
            except OSError as error:  # as all errors of requests are
                raise fake_error("timeout" if "Timeout" in type(error).__name__ else "connection") from None

    @contextmanager
    def _running_users_code(self, where: Position) -> Iterator[None]:
        """Stop the task if the test's own code raises, and keep the error for `haulwork_run` to raise again."""
        __tracebackhide__ = True
        try:
            yield
        except (SetupFault, TransportError):
            raise
        except Exception as error:
            self._api.errors.append(error)
            message = f"the function that answers a request raised {type(error).__name__}: {excerpt(str(error), 400)}"
            raise SetupFault(where, message, "correct that function") from error

    def _unmatched(self, request: Request, where: Position, remedy: str) -> SetupFault:
        details = self._index.nearest_miss(request, used=self._api.times_used)
        return SetupFault(where, f"no fake matches {request}", remedy, *details)


def reply_of(listed: FakeReply, folder: Path, where: Position) -> Reply:
    """Return the reply that a fake lists. Raises TransportError for one that is an `error`."""
    if listed.error:
        raise fake_error(listed.error)
    content_type = "application/json"
    if listed.json is not UNSET:
        body = jsontext.dumps(listed.json)
    elif listed.file:
        body = read_bytes(folder / listed.file, where)
        content_type = _BY_SUFFIX.get(Path(listed.file).suffix.lower(), content_type)
    else:
        body = listed.text.encode()
        content_type = "text/plain; charset=utf-8"
    reply = Reply(listed.status, listed.headers, body)
    if (body or listed.file) and reply.header("content-type") is None:
        reply.headers.append(("content-type", content_type))
    return reply


def fake_error(kind: str) -> TransportError:
    """Return the error that a fake's `error` stands for: a timeout, or a lost connection."""
    if kind == "timeout":
        return TransportError("a timeout: the API did not answer in time", "raise `timeout`", kind=kind)
    return TransportError("the connection was lost", "check the API")


def _reply_of_function(function: ReplyFunction, request: Request, where: Position) -> FakeReply:
    __tracebackhide__ = True
    from requests.structures import CaseInsensitiveDict

    asked = FakeRequest(
        method=request.method,
        url=request.url,
        path=request.path,
        query=_single_values(request.query),
        headers=CaseInsensitiveDict(request.headers),
        body=request.body,
        json=request.json,
        form=_single_values(request.form),
    )
    keys = function(asked)
    if not isinstance(keys, Mapping):
        raise HaulworkError(f'{where}: the function in `reply` must return a reply\'s keys, such as {{"json": [...]}}')
    return checked_fake({"reply": dict(keys)}, where).replies[0]


def _single_values(values: dict[str, list[str]]) -> dict[str, Any]:
    return {name: texts[0] if len(texts) == 1 else texts for name, texts in values.items()}


def _active_mock() -> Callable[..., Any] | None:
    """Return what a started `responses` mock has put in place of the method with which requests sends."""
    if "responses" not in sys.modules:
        return None
    from requests.adapters import HTTPAdapter

    return HTTPAdapter.send if HTTPAdapter.send.__module__ == "responses" else None
