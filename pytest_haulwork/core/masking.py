"""Keeping secrets out of everything that is shown or stored."""

import base64
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, lru_cache
from html.entities import codepoint2name
from typing import Any

from msgspec.structs import replace

from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Finding, printable

MASK = "***"
LONG_ENOUGH = 8  # shorter values of ordinary variables are left alone; shorter secrets are masked as whole words

_SECRET_NAME = re.compile(
    r"(^|[^a-z])(auth|authorization|cookie|credentials?|key|pass|pwd|sig|signature|jwt)$"
    r"|(password|passwd|passphrase|secret|token|apikey|accesskey|secretkey|session_?id)$"
)
_HARMLESS_NAME = re.compile(r"page|next|cursor|continuation|sync|sort|order|group|partition|primary|idempotency")


@lru_cache(maxsize=4096)
def names_a_secret(name: str) -> bool:
    """Whether a header, parameter, field or variable of this name usually holds a credential."""
    name = name.lower()
    return bool(_SECRET_NAME.search(name)) and not _HARMLESS_NAME.search(name)


class Secrets:
    """The secrets met so far, each with the label that is shown in its place."""

    def __init__(self) -> None:
        self._labels: dict[str, str] = {}

    def add(self, value: object, label: str = MASK) -> None:
        text = jsontext.as_text(value).strip()
        if text and value is not None:
            self._labels.setdefault(text, label)

    def mask(self, text: str) -> str:
        return self.substitute(text, self.label_of)

    def label_of(self, secret: str) -> str:
        return self._labels[secret]

    def substitute(self, text: str, stand_in: Callable[[str], str]) -> str:
        # An API can send a new cookie with each of thousands of replies, and one pattern for all would be slow to make.
        likely = tuple(secret for secret in list(self._labels) if any(trace in text for trace in _traces(secret)))
        if not likely:
            return text
        pattern, secrets = _pattern(likely)
        return pattern.sub(lambda match: stand_in(secrets[(match.lastindex or 1) - 1]), text)

    def mask_finding(self, finding: Finding) -> Finding:
        details = tuple(map(self.mask, finding.details))
        return replace(finding, message=self.mask(finding.message), remedy=self.mask(finding.remedy), details=details)

    @contextmanager
    def active(self) -> Iterator[None]:
        """Let `excerpt` know these secrets, so that it never cuts one in half."""
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)


_active: ContextVar[Secrets | None] = ContextVar("secrets", default=None)


def excerpt(text: str, most: int = 160) -> str:
    """The start of a text on one line, masked before it is cut."""
    text = text[: most + 20_000]
    if secrets := _active.get():
        text = secrets.mask(text)
    text = printable(text)
    return text if len(text) <= most else text[:most] + "…"


def show(value: Any, most: int = 160) -> str:
    return excerpt(jsontext.spaced(value), most)


@cache
def _traces(secret: str) -> tuple[str, ...]:
    """One of these stands unchanged in any spelling of the secret."""
    forms = (secret, *_base64_cores(secret))
    return tuple(max(re.findall(r"[A-Za-z0-9]*", form), key=len) for form in forms)


@lru_cache(maxsize=256)
def _pattern(secrets: tuple[str, ...]) -> tuple[re.Pattern[str], list[str]]:
    longest_first = sorted(secrets, key=len, reverse=True)
    return re.compile("|".join(f"({_spellings(secret)})" for secret in longest_first)), longest_first


def _spellings(secret: str) -> str:
    plain = "".join(map(_character_spellings, secret))
    if len(secret) < LONG_ENOUGH:
        return rf"(?:(?<![^\W_])|(?<=%[0-9A-F]{{2}})){plain}(?![^\W_])"
    cores = (core.replace("+", "(?:[+-]|%2B)").replace("/", r"(?:\\?/|_|%2F)") for core in _base64_cores(secret))
    return "|".join([plain, *cores])


def _character_spellings(character: str) -> str:
    """A character as URLs, JSON, SQL and HTML write it."""
    if character.isascii() and character.isalnum():
        return character
    code = ord(character)
    units = character.encode("utf-16-be", "surrogatepass").hex(" ", 2).split()
    forms = [
        "".join(f"%(?:25)?{byte:02x}" for byte in character.encode(errors="replace")),
        "".join(rf"\\{{1,2}}u{unit}" for unit in units),
        rf"&#0*{code};|&#x0*{code:x};|&{codepoint2name.get(code, 'apos')};",
        *{" ": [r"\+"], "'": ["''"], "\n": [r"\\n"], "\t": [r"\\t"]}.get(character, []),
    ]
    return rf"(?:(?i:{'|'.join(forms)})|\\{{0,3}}{re.escape(character)})"


def _base64_cores(secret: str) -> Iterator[str]:
    """The characters that depend on the secret alone, at each of the three alignments."""
    data = secret.encode(errors="replace")
    for shift in range(3):
        yield base64.b64encode(bytes(shift) + data).decode()[(shift * 4 + 2) // 3 : (shift + len(data)) * 4 // 3]
