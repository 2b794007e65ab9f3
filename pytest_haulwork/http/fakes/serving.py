"""Serving fakes through the responses library, and refusing every other connection."""

import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import wraps
from types import FrameType
from typing import Any
from unittest.mock import patch

import requests
import responses
from requests.adapters import HTTPAdapter

from pytest_haulwork.http.fakes.matching import body_kind
from pytest_haulwork.http.messages import Reply, Request, TransportError, split_origin
from pytest_haulwork.http.wire import from_prepared, to_prepared, to_reply, wire_headers, with_cookies

Answer = Callable[[Request], Reply]

_NO_MATCH = "Connection refused by Responses"

_OPENING_OURS = ("pytest_haulwork.database.sql.", "pytest_haulwork.database.warehouse.")
_ENGINE = "pytest_haulwork.actions.engine"
_SCRATCH_PREFIX = "haulwork_"

Target = Callable[..., str | None]  # from a call's arguments: where it would connect to; None lets it


class _Callback(responses.CallbackResponse):
    """Takes every request that `accepts` does. One serves all fakes, since responses scans its list at each call."""

    def __init__(
        self, answer: Callable[[requests.PreparedRequest], Reply], accepts: Callable[[requests.PreparedRequest], bool]
    ) -> None:
        def callback(prepared: requests.PreparedRequest) -> tuple[int, list[tuple[str, str]], bytes]:
            reply = answer(prepared)
            return reply.status, wire_headers(reply), reply.body

        super().__init__("", "", callback, content_type=None)
        self._accepts = accepts

    def matches(self, request: requests.PreparedRequest) -> tuple[bool, str]:
        return self._accepts(request), ""


def serve(request: Request, answer: Answer) -> Reply:
    """Answer one of our own requests. Nothing is patched for it, so no mock of the user's is disturbed.

    The fake is known by now, so the callback is asked directly: a mock's matching and its log would double the
    time.
    """
    sent = with_cookies(request)
    answered = answer(sent)
    raw = _Callback(lambda _: answered, lambda _: True).get_response(to_prepared(sent))
    reply = to_reply(request, raw, raw.read())
    reply.is_made_up = answered.is_made_up
    return reply


def ask_mock(send: Callable[..., requests.Response], request: Request) -> Reply | None:
    """Return the reply of a `responses` mock's `send`, or None if nothing in it matches. It may raise anything."""
    prepared = to_prepared(request)
    if request.body and body_kind(request) != "json":  # the matchers expect text, as requests makes of a form
        prepared.body = request.body.decode(errors="replace")
    try:
        response = send(HTTPAdapter(), prepared, timeout=request.timeout)
    except requests.ConnectionError as error:
        if str(error).startswith(_NO_MATCH):
            return None
        raise
    return Reply(response.status_code, response.raw.headers.items(), response.content)


@contextmanager
def serving_plugins(answer: Answer, find_fake: Callable[[Request], object]) -> Iterator[None]:
    """Answer every call that is made with requests. What no fake matches goes to the user's own mock, if any."""
    earlier_send: Any = HTTPAdapter.send
    is_mocked = getattr(earlier_send, "__module__", None) != HTTPAdapter.__module__

    def accepts(prepared: requests.PreparedRequest) -> bool:
        return not is_mocked or find_fake(_plugins_request(prepared)) is not None

    def answer_as_requests_would(prepared: requests.PreparedRequest) -> Reply:
        try:
            return answer(_plugins_request(prepared))
        except TransportError as error:
            kind = requests.ReadTimeout if error.kind == "timeout" else requests.ConnectionError
            raise kind(str(error), request=prepared) from None

    with responses.RequestsMock(False, real_adapter_send=earlier_send) as mock:
        mock.add(_Callback(answer_as_requests_would, accepts))
        mock.add_passthru("")
        yield


def _plugins_request(prepared: requests.PreparedRequest) -> Request:
    """Return a plugin's call as a Request. It has no alias, so a fake's `path` is counted from the host."""
    origin, _ = split_origin(str(prepared.url))
    return from_prepared(prepared, Request("", "", {}, base=origin))


@contextmanager
def refusing_connections(refusal: Callable[[str], Exception]) -> Iterator[None]:
    """Raise what `refusal` gives at each attempt to connect. Only the scratch databases stay open."""
    import psycopg.connection

    def guard(owner: object, name: str, target: Target) -> AbstractContextManager[Any]:
        opener = getattr(owner, name)

        @wraps(opener)
        def guarded(*arguments: Any, **named: Any) -> Any:
            address = target(*arguments, **named)
            if address is not None and not _is_called_from(_OPENING_OURS):
                raise refusal(address)
            return opener(*arguments, **named)

        return patch.object(owner, name, guarded)

    with (
        guard(socket, "getaddrinfo", _host_of_lookup),
        guard(socket.socket, "connect", _last_argument),
        guard(socket.socket, "connect_ex", _last_argument),
        guard(socket.socket, "sendto", _last_argument),
        guard(psycopg.connection, "conninfo_attempts", _other_database),  # libpq opens its sockets itself
    ):
        yield


def _host_of_lookup(host: object, port: object, *_: object, **__: object) -> str | None:
    """Return the host that is looked up, unless psycopg asks: it does so only for a database that it may open."""
    return None if _is_called_from(("psycopg.",)) else f"{host}:{port}"


def _last_argument(*arguments: Any) -> str:
    address = arguments[-1]
    return ":".join(map(str, address[:2])) if isinstance(address, tuple) else str(address)


def _other_database(settings: dict[str, Any]) -> str | None:
    name = str(settings.get("dbname", ""))
    return None if name.startswith(_SCRATCH_PREFIX) else f"the database `{name}`"


def _is_called_from(packages: tuple[str, ...]) -> bool:
    """Whether the running action has made the call through one of these packages. What runs the action is ignored."""
    frame: FrameType | None = sys._getframe()
    while frame:
        module = frame.f_globals.get("__name__", "")
        if module == _ENGINE:
            return False
        if module.startswith(packages):
            return True
        frame = frame.f_back
    return False
