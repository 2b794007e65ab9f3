"""Requests, replies, and the transport that carries them."""

import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any, Protocol
from urllib.parse import parse_qsl, quote, unquote_plus, urlencode, urlsplit

from msgspec import Struct

from pytest_haulwork.core import jsontext
from pytest_haulwork.core.masking import excerpt


class Request(Struct, frozen=True):
    method: str
    url: str
    headers: dict[str, str]
    body: bytes | None = None
    timeout: tuple[float, float] = (30, 30)
    api: str = ""  # the alias
    base: str = ""  # the alias's URL
    action: int = 0
    is_login: bool = False

    def __str__(self) -> str:
        return f"{self.method} {excerpt(self.url, 400)}"

    def header(self, name: str) -> str | None:
        return next((value for key, value in self.headers.items() if key.lower() == name.lower()), None)

    @property
    def path(self) -> str:
        return urlsplit(self.url).path

    @property
    def query(self) -> dict[str, list[str]]:
        return grouped(urlsplit(self.url).query)

    @property
    def form(self) -> dict[str, list[str]]:
        return grouped((self.body or b"").decode(errors="replace"))

    @property
    def json(self) -> Any:
        """The body's value; None where it is not JSON."""
        try:
            return jsontext.loads(self.body or b"")
        except jsontext.NotJson:
            return None


class Reply:
    is_made_up = False

    def __init__(self, status: int, headers: Iterable[tuple[str, str]], body: bytes) -> None:
        self.status, self.body = status, body
        self.headers = [(name.lower(), value) for name, value in headers]

    def header(self, name: str) -> str | None:
        name = name.lower()
        return ", ".join(value for key, value in self.headers if key == name) or None

    @property
    def ok(self) -> bool:
        return 200 <= self.status < 300

    @property
    def charset(self) -> str | None:
        found = re.search(r"charset=\"?([\w-]+)", self.header("content-type") or "", re.IGNORECASE)
        return found[1].lower() if found else None

    @cached_property
    def utf8(self) -> bytes:
        """The body without a BOM. JSON is UTF-8, so a declared charset counts only for bytes that are not."""
        body = self.body.removeprefix(jsontext.BOM)
        if body.isascii():
            return body
        for charset in ("utf-8", self.charset or "utf-8"):
            try:
                text = body.decode(charset)
            except (ValueError, LookupError):
                continue
            return body if charset == "utf-8" else text.encode(errors="replace")
        raise jsontext.NotJson("it is not UTF-8, and Content-Type names no charset that fits")

    @cached_property
    def json(self) -> Any:
        """Raises NotJson."""
        return jsontext.loads(self.utf8)

    def start(self, most: int = 600) -> str:
        return excerpt(" ".join(self.body[:30_000].decode(errors="replace").split()), most)


class TransportError(Exception):
    """No reply came. The text is one plain sentence."""

    def __init__(self, reason: str, remedy: str, transient: bool = True, kind: str = "connection") -> None:
        super().__init__(reason)
        self.remedy, self.transient, self.kind = remedy, transient, kind


class Transport(Protocol):
    is_real: bool  # only then does waiting or sending in parallel make sense

    def send(self, request: Request) -> Reply: ...


def grouped(query: str) -> dict[str, list[str]]:
    values: dict[str, list[str]] = {}
    for name, value in parse_qsl(query, keep_blank_values=True):
        values.setdefault(name, []).append(value)
    return values


def origin_of(url: str) -> tuple[str, str, int]:
    """Raises ValueError."""
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or "\\" in parts.netloc:
        raise ValueError("it does not start with http:// or https:// and a host")
    return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)


def encoded(pairs: Iterable[tuple[str, Any]]) -> str:
    """A query string or form: a list repeats its name, and null leaves it out."""
    items = ((name, item) for name, value in pairs for item in (value if isinstance(value, list) else [value]))
    return urlencode([(name, jsontext.as_text(item)) for name, item in items if item is not None])


def with_query(url: str, query: str) -> str:
    return f"{url}{'&' if '?' in url else '?'}{query}" if query else url


def with_params(url: str, params: dict[str, Any]) -> str:
    """Set parameters, leaving the spelling of all others as it is."""
    address, _, query = url.partition("?")
    kept = [pair for pair in query.split("&") if pair and unquote_plus(pair.partition("=")[0]) not in params]
    return with_query(with_query(address, "&".join(kept)), encoded(params.items()))


def sendable(url: str) -> str:
    """Encode only what cannot stand in a URL, and drop the fragment."""
    address = re.match(r"[^/]*//[^/?#]*|", url)
    start = address.end() if address else 0
    rest = re.sub(r"%(?![0-9A-Fa-f]{2})", "%25", url[start:].partition("#")[0])
    return url[:start] + quote(rest, safe="!$%&'()*+,/:;=?@[]~")
