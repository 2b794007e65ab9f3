"""Keeping secrets out of everything that is shown or stored."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from urllib.parse import unquote

from msgspec.structs import replace

from pytest_haulwork.core import jsontext
from pytest_haulwork.core.escapes import Edit, folded, rewritten, unescaped
from pytest_haulwork.core.findings import Finding, printable
from pytest_haulwork.core.sensitive import Span, credentials_in, may_hold_a_password, named_values, passwords_in

MASK = "***"
LONG_ENOUGH = 8  # shorter values of ordinary variables are left alone; shorter secrets are masked as whole words

_SHORTEST_REMNANT = 4
_ELLIPSIS = re.compile(r"\.\.\.|…")
_SCHEME = re.compile(r"(?:bearer|basic|token|apikey) +", re.IGNORECASE)

Shapes = Callable[[str], Iterable[Span]]


class Secrets:
    """The secrets met so far, each with the label that is shown in its place."""

    def __init__(self) -> None:
        self._labels: dict[str, str] = {}
        self._long_forms: dict[str, str] = {}  # each folded form, with its secret
        self._short: list[str] = []

    def add(self, value: object, label: str = MASK) -> None:
        """Mask this value from now on."""
        secret = "" if value is None else jsontext.as_text(value).strip()
        if not secret or secret in self._labels:
            return
        self._labels[secret] = label
        if len(secret) < LONG_ENOUGH:
            self._short.append(secret)
            return
        self._long_forms.setdefault(folded(secret), secret)
        if len(plain := unescaped(secret)) >= _SHORTEST_REMNANT:
            self._long_forms.setdefault(folded(plain), secret)

    def add_credential(self, value: str) -> None:
        """A header's value, which is as secret without its scheme."""
        self.add(without_scheme(value))

    def add_from_url(self, url: str) -> None:
        """A URL that the API gives may carry a token or a signature of its own."""
        for _, (start, end) in named_values(url):
            if end - start >= LONG_ENOUGH:
                self.add(unquote(url[start:end]))

    @property
    def is_empty(self) -> bool:
        return not self._labels

    def __contains__(self, value: str) -> bool:
        return value in self._labels

    def find(self, text: str) -> Iterator[tuple[Span, str]]:
        """Where each secret stands in the text as it is, with that secret."""
        comparable = folded(text) if self._long_forms else ""
        for form, secret in list(self._long_forms.items()):  # another thread may add one
            start = comparable.find(form)
            while start >= 0:
                yield (start, start + len(form)), secret
                start = comparable.find(form, start + len(form))
        for secret in self._short:
            if secret in text:
                whole_word = rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])"
                yield from ((match.span(), secret) for match in re.finditer(whole_word, text))

    def masks_in(self, text: str) -> Iterator[Edit]:
        """Also for what is left of a secret where another program has cut the text."""
        for (start, end), secret in self.find(text):
            yield Edit(start, end, self._labels[secret])
        for cut in _ELLIPSIS.finditer(text):
            for form in list(self._long_forms):
                yield from _remnants(form, text, cut)

    def mask(self, text: str) -> str:
        is_clean = self.is_empty and not may_hold_a_password(text)
        return text if is_clean else masked(text, [self])

    def mask_finding(self, finding: Finding) -> Finding:
        details = tuple(map(self.mask, finding.details))
        return replace(finding, message=self.mask(finding.message), remedy=self.mask(finding.remedy), details=details)

    @contextmanager
    def active(self) -> Iterator[None]:
        """Let `excerpt` know these secrets, so that it never cuts one in half, and so the output filter."""
        if watchers:
            watchers[-1](self)
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)


_active: ContextVar[Secrets | None] = ContextVar("secrets", default=None)
watchers: list[Callable[[Secrets], None]] = []  # a list, because one pytest run may start another


def masked(text: str, known: Iterable[Secrets], shapes: Shapes = passwords_in) -> str:
    """The text without the known secrets, and without what `shapes` finds."""

    def find(level: str) -> Iterator[Edit]:
        for secrets in known:
            yield from secrets.masks_in(level)
        for start, end in shapes(level):
            yield Edit(start, end, MASK)

    return rewritten(text, find, lambda _, edit: edit.text) if text else text


def without_scheme(credential: str) -> str:
    scheme = _SCHEME.match(credential)
    return credential[scheme.end() :] if scheme else credential


def excerpt(text: str, most: int = 160) -> str:
    """The start of a foreign text on one line. It is masked before it is cut, also of credentials not met before."""
    secrets = _active.get()
    text = masked(text[: most + 20_000], [secrets] if secrets else [], credentials_in)
    text = printable(text)
    return text if len(text) <= most else text[:most] + "…"


def show(value: Any, most: int = 160) -> str:
    """A JSON value, for a message."""
    return excerpt(jsontext.spaced(value), most)


def show_value(value: Any, *names: str, most: int = 160) -> str:
    """A value of a reply or a table, for any output. `names` are its column and the path of its field."""
    return show(value, most)


def _remnants(form: str, text: str, cut: re.Match[str]) -> Iterator[Edit]:
    before = folded(text[max(cut.start() - len(form), 0) : cut.start()])
    after = folded(text[cut.end() : cut.end() + len(form)])
    sizes = range(len(form) - 1, _SHORTEST_REMNANT - 1, -1)
    if form[:_SHORTEST_REMNANT] in before and (size := next((n for n in sizes if before.endswith(form[:n])), 0)):
        yield Edit(cut.start() - size, cut.start(), MASK)
    if form[-_SHORTEST_REMNANT:] in after and (size := next((n for n in sizes if after.startswith(form[-n:])), 0)):
        yield Edit(cut.end(), cut.end() + size, MASK)
