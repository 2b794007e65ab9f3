"""The real transport: requests, with the environment's proxy and CA settings."""

import http.client
import io
import os
import socket
import ssl
import threading
import time
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from io import BytesIO
from typing import Any, cast

import requests
import urllib3
from requests.adapters import HTTPAdapter
from urllib3 import exceptions
from urllib3.connection import HTTPConnection

from pytest_haulwork.core.findings import Position
from pytest_haulwork.core.textfiles import MAX_DATA_BYTES, MEGABYTE
from pytest_haulwork.http.messages import Reply, Request, TransportError, origin_of, split_origin
from pytest_haulwork.http.wire import prepared_origin, to_prepared, to_reply, with_cookies

_MAX_CONNECTIONS = 256
_STEP_BYTES = 64 * 1024  # each step has `timeout` seconds, so a large reply may take longer and a trickle may not
_PROXY_ERRORS = (
    requests.exceptions.ProxyError,
    requests.exceptions.InvalidProxyURL,
    requests.exceptions.InvalidSchema,  # a SOCKS proxy without PySocks
    exceptions.ProxySchemeUnknown,
)


class Network:
    """The transport that reaches real APIs. It keeps a pool of connections for each origin."""

    is_real = True

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._adapters: dict[str, _OriginAdapter] = {}

    def send(self, request: Request) -> Reply:
        """Make one attempt, and read the whole reply. Raises TransportError."""
        origin, _ = split_origin(request.url)
        try:
            with self._lock:
                if origin not in self._adapters:
                    self._adapters[origin] = _OriginAdapter(origin)
            raw = self._adapters[origin].respond(with_cookies(request)).raw
            return to_reply(request, raw, _read_body(raw))
        except (exceptions.HTTPError, OSError, ValueError) as error:
            raise _as_transport_error(error, request) from None

    def confined(self, where: Position) -> AbstractContextManager[None]:
        """Leave a plugin's code free to open any connection."""
        return nullcontext()

    def close(self) -> None:
        for adapter in self._adapters.values():
            adapter.close()


class _OriginAdapter(HTTPAdapter):
    """Sends to one origin, whose settings and pool it looks up once. A Session does so each time, at twice the CPU."""

    def __init__(self, origin: str) -> None:
        super().__init__(pool_maxsize=_MAX_CONNECTIONS)
        root = to_prepared(Request("GET", origin, {}))
        with requests.Session() as session:
            settings: Any = session.merge_environment_settings(prepared_origin(origin), {}, True, None, None)
        self._proxies = settings["proxies"]
        self._verify: Any = settings["verify"]
        if self._verify is True:
            self._verify = os.environ.get("SSL_CERT_FILE") or os.environ.get("SSL_CERT_DIR") or True
        self._pool = cast(Any, super().get_connection_with_tls_context(root, self._verify, self._proxies))
        self._pool.ConnectionCls = _watched_class(self._pool.ConnectionCls)
        try:
            super().cert_verify(self._pool, root.url, self._verify, None)  # type: ignore[no-untyped-call]
        except OSError:
            remedy = "correct REQUESTS_CA_BUNDLE, CURL_CA_BUNDLE, SSL_CERT_FILE or SSL_CERT_DIR"
            raise TransportError(f"the CA bundle {self._verify} cannot be read", remedy, transient=False) from None
        self._wants_whole_url = super().request_url(root, self._proxies) != "/"

    def respond(self, request: Request) -> requests.Response:
        """Send a request. A GET changes nothing, so it is sent again where the server had closed a kept connection."""
        prepared = to_prepared(request)
        resends = _MAX_CONNECTIONS if request.method == "GET" else 0
        while True:
            try:
                return self.send(prepared, True, request.timeout, self._verify, proxies=self._proxies)
            except requests.ConnectionError as error:
                if not (resends and _among_causes(error, _StaleConnection)):
                    raise
                resends -= 1

    def get_connection_with_tls_context(self, *arguments: Any, **named: Any) -> Any:
        return self._pool

    def cert_verify(self, *arguments: Any, **named: Any) -> None:
        """Do nothing, since the pool has its CA settings already."""

    def request_url(self, request: requests.PreparedRequest, proxies: object) -> str:
        url = str(request.url)
        return url if self._wants_whole_url else split_origin(url)[1]

    def build_response(self, req: requests.PreparedRequest, resp: urllib3.BaseHTTPResponse) -> requests.Response:
        return _BareResponse(resp)

    def close(self) -> None:
        self._pool.close()
        super().close()


class _BareResponse(requests.Response):
    """A response that has only `raw`. Filling in the rest takes a tenth of a request's time."""

    def __init__(self, raw: urllib3.BaseHTTPResponse) -> None:
        self.raw = raw


def _read_body(raw: urllib3.BaseHTTPResponse) -> bytes:
    """Read in steps, so that a trickle and a small body that unpacks to gigabytes are both stopped."""
    connection = raw.connection
    reader = connection.reader if isinstance(connection, _WatchedConnection) else None
    announced = raw.length_remaining or 0
    is_one_step = 0 < announced <= _STEP_BYTES and "content-encoding" not in raw.headers
    body = BytesIO()
    while max(announced, body.tell()) <= MAX_DATA_BYTES:
        if reader:
            reader.extend()
        if is_one_step:
            return raw.read()
        chunk = raw.read(_STEP_BYTES, decode_content=True)
        body.write(chunk)
        if len(chunk) < _STEP_BYTES:
            raw.release_conn()
            return body.getvalue()
    raw.close()
    reason = f"the reply is larger than the limit of {MAX_DATA_BYTES // MEGABYTE} MB"
    raise TransportError(reason, "ask for less at a time, with `pagination` or `repeat`", transient=False)


def _among_causes(error: BaseException, *kinds: type[BaseException]) -> BaseException | None:
    """Return the error, or its first cause, of these kinds. requests wraps urllib3's errors, which wrap a socket's."""
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, kinds):
        wrapped = (argument for argument in cause.args if isinstance(argument, BaseException))
        cause = next(wrapped, cause.__cause__)
    return cause


def _as_transport_error(error: BaseException, request: Request) -> TransportError:
    host = origin_of(request.url)[1]
    connect_seconds, read_seconds = request.timeout
    if _among_causes(error, *_PROXY_ERRORS):
        return TransportError("the proxy did not let it through", "check HTTPS_PROXY, HTTP_PROXY and NO_PROXY")
    if _among_causes(error, socket.gaierror):
        return TransportError(f"DNS does not know the host {host}", "check the alias's `url`")
    if refusal := _among_causes(error, exceptions.NewConnectionError):
        reason = getattr(refusal.__cause__, "strerror", None) or "no answer"
        return TransportError(f"cannot connect to {host}: {reason.lower()}", "check the alias's `url`")
    if _among_causes(error, _Trickling):
        return _timeout(f"the reply came too slowly, and only trickled in for {read_seconds:g} s")
    if _among_causes(error, exceptions.ConnectTimeoutError):
        return _timeout(f"the API did not answer in {connect_seconds:g} s")
    if _among_causes(error, exceptions.TimeoutError, TimeoutError):
        return _timeout(f"the API did not answer in {read_seconds:g} s")
    if distrust := _among_causes(error, ssl.CertificateError):
        reason = f"the TLS certificate of {host} is not trusted: {getattr(distrust, 'verify_message', distrust)}"
        return TransportError(reason, "name your CA's file in SSL_CERT_FILE or REQUESTS_CA_BUNDLE", transient=False)
    if _among_causes(error, exceptions.SSLError):
        return TransportError(f"the TLS connection to {host} failed", "check that this port speaks https")
    if isinstance(error, exceptions.DecodeError):
        return TransportError("the reply's compression is damaged", "set the header `Accept-Encoding: identity`")
    if isinstance(error, ValueError):
        return TransportError("the URL is not valid", "check the alias's `url` and `path`", transient=False)
    if "IncompleteRead" in repr(error) or "ended prematurely" in str(error):
        return TransportError("the reply was cut off", "check the API")
    return TransportError("the connection was lost", "check the API")


def _timeout(reason: str) -> TransportError:
    return TransportError(f"a timeout: {reason}", "raise `timeout`", kind="timeout")


class _Trickling(TimeoutError):
    """A reply comes too slowly. Bytes keep coming, so the socket's own timeout never fires."""


class _StaleConnection(ConnectionResetError):
    """A connection that had served before was closed without a byte in reply."""


class _DeadlineReader(io.RawIOBase):
    """Reads a socket until a deadline, which only `extend` moves."""

    def __init__(self, raw: io.RawIOBase, seconds: float) -> None:
        self._raw = raw
        self._seconds = seconds
        self.has_read = False
        self.extend()

    def extend(self) -> None:
        self._deadline = time.monotonic() + self._seconds

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int | None:
        if time.monotonic() > self._deadline:
            raise _Trickling
        size = self._raw.readinto(buffer)
        self.has_read |= bool(size)
        return size

    def close(self) -> None:
        self._raw.close()
        super().close()


class _WatchedConnection(HTTPConnection):
    """A connection that notices what urllib3's do not: a reply that trickles, and a server that has hung up."""

    reader: _DeadlineReader | None = None
    _has_served = False

    def response_class(self, sock: socket.socket, *arguments: Any, **named: Any) -> http.client.HTTPResponse:  # type: ignore[override]
        """Make a response that has a deadline. http.client also calls this for a proxy's answer to CONNECT."""
        response = http.client.HTTPResponse(sock, *arguments, **named)
        self.reader = _DeadlineReader(response.fp.detach(), sock.gettimeout() or float("inf"))
        response.fp = io.BufferedReader(self.reader)
        return response

    def connect(self) -> None:
        self._has_served = False
        super().connect()

    def getresponse(self) -> Any:
        try:
            response = super().getresponse()
        except ConnectionError as error:
            if self._has_served and not (self.reader and self.reader.has_read):
                raise _StaleConnection from error
            raise
        self._has_served = True
        return response


@cache
def _watched_class(base: type) -> type:
    """Return urllib3's class for plain, TLS or SOCKS connections, with `_WatchedConnection` mixed in."""
    return _WatchedConnection if base is HTTPConnection else type(base.__name__, (_WatchedConnection, base), {})
