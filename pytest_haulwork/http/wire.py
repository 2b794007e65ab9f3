"""Converting to and from the requests library: its requests, its replies and its auth classes."""

from collections.abc import Callable
from functools import lru_cache
from io import BytesIO
from typing import Any

import urllib3
from msgspec.structs import replace
from requests import PreparedRequest, Response
from requests.adapters import HTTPAdapter
from requests.auth import AuthBase
from requests.cookies import RequestsCookieJar, extract_cookies_to_jar, get_cookie_header
from requests.hooks import dispatch_hook
from requests.structures import CaseInsensitiveDict
from requests.utils import default_headers

from pytest_haulwork.core.findings import SetupFault
from pytest_haulwork.core.masking import LONG_ENOUGH
from pytest_haulwork.http.auth import AuthContext, Authenticator, Send
from pytest_haulwork.http.messages import Reply, Request, split_origin

_DEFAULT_HEADERS = {"User-Agent": "pytest-haulwork", "Accept": "*/*", "Accept-Encoding": "gzip, deflate"}
_DAPUS_HEADERS = dict(default_headers())  # it leaves them to requests
_ABOUT_THE_TRANSFER = ("content-encoding", "content-length", "transfer-encoding")

_PLAIN_HEADERS = ("host", "date", "timestamp", "content-type", "accept", "version")


@lru_cache(maxsize=256)
def prepared_origin(origin: str) -> str:
    """Return `scheme://host:port` as it is sent: in punycode, and without a user. Raises ValueError."""
    scheme, _, address = origin.partition("//")
    prepared = PreparedRequest()
    prepared.prepare_url(f"{scheme}//{address.rpartition('@')[2]}", None)
    return str(prepared.url).removesuffix("/")


def to_prepared(request: Request) -> PreparedRequest:
    """Return the request as requests sends it.

    Only the origin is left to requests to prepare, since it would turn a value's %2E%2E back into `..`.
    """
    origin, target = split_origin(request.url)
    prepared = PreparedRequest()
    prepared.method = request.method
    prepared.url = prepared_origin(origin) + (target if target.startswith("/") else f"/{target}")
    prepared.headers = CaseInsensitiveDict((_DAPUS_HEADERS if request.as_dapu else _DEFAULT_HEADERS) | request.headers)
    prepared.body = request.body
    prepared.prepare_content_length(request.body)
    return prepared


def from_prepared(prepared: PreparedRequest, like: Request) -> Request:
    """Return the request that a plugin has made or changed. All that requests does not know of comes from `like`."""
    sent = {name: value for name, value in prepared.headers.items() if name.lower() != "content-length"}
    headers = {name: value if isinstance(value, str) else value.decode("latin-1") for name, value in sent.items()}
    body = prepared.body
    if not (body is None or isinstance(body, bytes)):
        chunks = [body] if isinstance(body, str) else body
        body = b"".join(chunk.encode() if isinstance(chunk, str) else chunk for chunk in chunks)
    return replace(like, method=str(prepared.method), url=str(prepared.url), headers=headers, body=body)


def with_cookies(request: Request) -> Request:
    """Return the request with its jar's cookies after any that its own header has."""
    if not request.cookies:
        return request
    others = {name: value for name, value in request.headers.items() if name.lower() != "cookie"}
    stored = get_cookie_header(request.cookies, to_prepared(replace(request, headers=others)))  # type: ignore[no-untyped-call]
    if not stored:
        return request
    own = request.header("cookie")
    headers = others | {"Cookie": f"{own}; {stored}" if own else stored}
    return replace(request, headers=headers, unsigned=request.unsigned or request)


def to_reply(request: Request, raw: urllib3.BaseHTTPResponse, body: bytes) -> Reply:
    """Return urllib3's response as a Reply. The cookies that it sets go into the request's jar, or into a new one."""
    reply = Reply(raw.status, [(name, _header_as_utf8(value)) for name, value in raw.headers.iteritems()], body)
    if "set-cookie" in raw.headers:
        jar = request.cookies
        if jar is None:
            jar = reply.cookies = RequestsCookieJar()
        extract_cookies_to_jar(jar, to_prepared(request), raw)  # type: ignore[no-untyped-call]
    return reply


def wire_headers(reply: Reply) -> list[tuple[str, str]]:
    """Return a reply's headers as http.client would give them, for a body that is already whole and unpacked."""
    kept = [(name, value) for name, value in reply.headers if name not in _ABOUT_THE_TRANSFER]
    return [(name, value.encode().decode("latin-1")) for name, value in kept]


def _header_as_utf8(value: str) -> str:
    """Read a header as UTF-8 where it is that. http.client reads Latin-1, but servers write URLs in UTF-8."""
    if value.isascii():
        return value
    try:
        return value.encode("latin-1").decode()
    except UnicodeError:
        return value


class _RequestsAuth(Authenticator):
    """An Authenticator that signs with an AuthBase of requests.

    Its response hooks may answer a challenge, as digest and NTLM do. Each of their requests is an attempt.
    """

    def __init__(self, context: AuthContext, auth: Callable[[PreparedRequest], PreparedRequest]) -> None:
        super().__init__(context)
        self._auth = auth

    def send_signed(self, request: Request, send: Send) -> Reply:
        prepared = to_prepared(request)
        unsigned_values = set(prepared.headers.values())

        def send_masked(signed: Request) -> Reply:
            """Mask each header that the AuthBase has added, since it does not tell which are credentials."""
            for name, value in signed.headers.items():
                is_plain = name.lower().endswith(_PLAIN_HEADERS) or len(value) < LONG_ENOUGH
                if not is_plain and value not in unsigned_values:
                    self.context.secrets.add_credential(value)
            self.context.secrets.add_from_url(signed.url)
            return send(signed)

        prepared.prepare_cookies({})  # hooks add to this jar
        prepared.prepare_auth(self._auth)
        adapter = _Resender(request, send_masked)
        response = dispatch_hook("response", prepared.hooks, adapter.send(prepared), **adapter.options)  # type: ignore[no-untyped-call]
        if response.raw in adapter.replies:
            return adapter.replies[response.raw]
        return Reply(response.status_code, response.headers.items(), response.content)


def adapted(given: Callable[[AuthContext], object], context: AuthContext) -> Authenticator:
    """Return an Authenticator for what `haulwork_auth` gave: a factory, or an AuthBase that needs no settings."""
    auth = given if isinstance(given, AuthBase) else given(context)
    if isinstance(auth, Authenticator):
        return auth
    if not callable(auth):
        message = f"the plugin gives {type(auth).__name__} for this auth method"
        raise SetupFault(context.fetch.auth.source.at("method"), message, "give an Authenticator or an AuthBase")
    return _RequestsAuth(context, auth)


class _Resender(HTTPAdapter):
    """The `connection` of a response, through which hooks send."""

    def __init__(self, request: Request, send: Send) -> None:
        super().__init__()
        self._request = request
        self._send = send
        self.replies: dict[object, Reply] = {}
        self.options = {"stream": False, "timeout": request.timeout, "verify": True, "cert": None, "proxies": {}}

    def send(self, request: PreparedRequest, *arguments: Any, **options: Any) -> Response:
        reply = self._send(from_prepared(request, self._request))
        headers = urllib3.HTTPHeaderDict(wire_headers(reply))
        raw = urllib3.HTTPResponse(BytesIO(reply.body), headers, reply.status, preload_content=False)
        self.replies[raw] = reply
        response = self.build_response(request, raw)
        if reply.cookies is not None:
            self._request = replace(self._request, cookies=reply.cookies)  # a challenge may come with a cookie
        return response
