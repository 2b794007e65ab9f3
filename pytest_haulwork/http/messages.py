"""Requests, replies, and the transport that carries them."""

import re
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol
from urllib.parse import parse_qs, quote, quote_plus, unquote_plus, urlsplit

from msgspec import Struct

from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Position
from pytest_haulwork.core.masking import excerpt
from pytest_haulwork.http.decoding import Content, Csv, decode

if TYPE_CHECKING:
    from http.cookiejar import CookieJar

_ORIGIN = re.compile(r"(?:[^/]*//[^/?#]*)?")
_LONE_PERCENT = re.compile(r"%(?![0-9A-Fa-f]{2})")
_UP_TO_A_HEADER = r"[^,;\t|]*[^\r\n]*"
_DEFAULT_PORTS = {"http": 80, "https": 443}


class Request(Struct, frozen=True):
    """One HTTP request. Its URL is already encoded."""

    method: str
    url: str
    headers: dict[str, str]
    body: bytes | None = None
    timeout: tuple[float, float] = (30, 30)
    api: str = ""  # the alias
    base: str = ""  # the alias's URL
    action: int = 0
    is_login: bool = False
    cookies: "CookieJar | None" = None  # sent with it, and updated by its reply
    as_dapu: bool = False  # sent with the headers that dapu adds
    unsigned: "Request | None" = None  # as it was before auth added to it

    def __str__(self) -> str:
        return f"{self.method} {excerpt(self.url, 400)}"

    def header(self, name: str) -> str | None:
        """Return a header's value, whatever the case of its name."""
        return next((value for key, value in self.headers.items() if key.lower() == name.lower()), None)

    @property
    def address(self) -> str:
        """The URL without its query."""
        return self.url.partition("?")[0]

    @property
    def path(self) -> str:
        """The URL's path, still encoded."""
        return urlsplit(self.url).path

    @property
    def query(self) -> dict[str, list[str]]:
        """The values of each param in the query."""
        return parse_qs(urlsplit(self.url).query, keep_blank_values=True)

    @property
    def form(self) -> dict[str, list[str]]:
        """The values of each field in the body, read as a form."""
        return parse_qs((self.body or b"").decode(errors="replace"), keep_blank_values=True)

    @property
    def json(self) -> Any:
        """The body's value; None where it is not JSON."""
        try:
            return jsontext.loads(self.body or b"")
        except jsontext.NotJson:
            return None


class Reply:
    """One HTTP reply, read whole. The names of its headers are in lower case."""

    url = ""  # the one that has answered, after any redirects
    is_made_up = False
    is_pending = False  # a 202 to a GET, which says that the data is not ready
    cookies: "CookieJar | None" = None  # those that it set, where its request had no jar
    declared_format: str | None = None  # the task's, which wins over Content-Type
    _content: Content | None = None

    def __init__(self, status: int, headers: Iterable[tuple[str, str]], body: bytes) -> None:
        self.status = status
        self.body = body
        self.headers = [(name.lower(), value) for name, value in headers]

    def header(self, name: str) -> str | None:
        """Return a header's values, joined by commas, or None if it is absent or empty."""
        name = name.lower()
        return ", ".join([value for key, value in self.headers if key == name]) or None

    @property
    def ok(self) -> bool:
        """Whether the status is 2xx and the data is ready."""
        return 200 <= self.status < 300 and not self.is_pending

    @property
    def content(self) -> Content:
        """The body in its format: JSON, NDJSON or CSV."""
        if self._content is None:
            self._content = decode(self.body, self.header("content-type"), self.declared_format)
        return self._content

    @property
    def utf8(self) -> bytes:
        """The body without a BOM. Raises Undecodable."""
        return self.content.utf8

    @property
    def json(self) -> Any:
        """The body as a JSON value: for NDJSON and CSV, the list of its records. Raises Undecodable."""
        return self.content.value

    def start(self, most: int = 600) -> str:
        """Return the body's beginning on one line, for a message.

        What may be a table ends with its header, since nothing beside a cell tells that it is to be hidden.
        """
        text = self.body[:30_000].removeprefix(jsontext.BOM).decode(errors="replace").strip()
        if not text or "\0" in text:
            return ""
        if isinstance(self.content, Csv):
            text = text.splitlines()[0]
        elif not text.startswith(("{", "[", "<")):
            text = re.findall(_UP_TO_A_HEADER, text)[0]
        return excerpt(" ".join(text.split()), most)


class TransportError(Exception):
    """The failure of a request that got no reply. Its text is one plain sentence."""

    def __init__(self, reason: str, remedy: str, transient: bool = True, kind: str = "connection") -> None:
        super().__init__(reason)
        self.remedy = remedy
        self.transient = transient
        self.kind = kind


class Transport(Protocol):
    """What carries a request and brings its reply: the network, or the fakes."""

    is_real: bool  # only then does waiting or sending in parallel make sense

    def send(self, request: Request) -> Reply:
        """Make one attempt. Raises TransportError."""

    def confined(self, where: Position) -> AbstractContextManager[None]:
        """Return the context in which a plugin's code runs. Offline, it then reaches the fakes and nothing else."""


def split_origin(url: str) -> tuple[str, str]:
    """Split a URL into `scheme://host:port`, as it is written, and the rest."""
    found = _ORIGIN.match(url)
    end = found.end() if found else 0
    return url[:end], url[end:]


def origin_of(url: str) -> tuple[str, str, int]:
    """Return the scheme, the host in punycode, and the port. Raises ValueError."""
    parts = urlsplit(url)
    if parts.scheme not in _DEFAULT_PORTS or not parts.hostname or "\\" in parts.netloc:
        raise ValueError("it does not start with http:// or https:// and a host")
    host = parts.hostname
    if not host.isascii():
        import idna

        host = idna.encode(host, uts46=True).decode()
    return parts.scheme, host, parts.port or _DEFAULT_PORTS[parts.scheme]


def in_query(text: str) -> str:
    """Escape a text for a query. A space becomes %20, since not every server reads + as one."""
    return quote(text, safe="")


def encoded(pairs: Iterable[tuple[str, Any]], escape: Callable[[str], str] = quote_plus) -> str:
    """Return a form, or with `in_query` a query string. A list repeats its name, and null leaves it out."""
    texts: list[str] = []
    for name, value in pairs:
        items = value if isinstance(value, list) else [value]
        texts += [f"{escape(name)}={escape(jsontext.as_text(item))}" for item in items if item is not None]
    return "&".join(texts)


def with_query(url: str, query: str) -> str:
    """Return the URL with an encoded query added to the one that it has."""
    if not query:
        return url
    separator = "&" if "?" in url else "?"
    return url + separator + query


def with_params(url: str, params: dict[str, Any]) -> str:
    """Set parameters, leaving the spelling of all others as it is."""
    address, _, query = url.partition("?")
    kept = [pair for pair in query.split("&") if pair and unquote_plus(pair.partition("=")[0]) not in params]
    without_them = with_query(address, "&".join(kept))
    return with_query(without_them, encoded(params.items(), in_query))


def sendable(url: str) -> str:
    """Encode only what cannot stand in a URL, and drop the fragment."""
    origin, rest = split_origin(url)
    target = _LONE_PERCENT.sub("%25", rest.partition("#")[0])
    return origin + quote(target, safe="!$%&'()*+,/:;=?@[]~")
