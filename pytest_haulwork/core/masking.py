"""Keeping secrets out of everything that is shown or stored."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from msgspec.structs import replace

from pytest_haulwork.core import jsontext
from pytest_haulwork.core.escapes import Edit, fold_case, rewrite, unescape
from pytest_haulwork.core.findings import Finding, printable
from pytest_haulwork.core.secretnames import names_a_secret
from pytest_haulwork.core.sensitive import (
    Span,
    credentials_in,
    is_credential,
    may_hold_a_password,
    named_values,
    passwords_in,
)
from pytest_haulwork.core.valueindex import ValueIndex

if TYPE_CHECKING:
    from pytest_haulwork.core.fields import Field
    from pytest_haulwork.core.hiding import HiddenFields, ValueTest

MASK = "***"
LONG_ENOUGH = 8  # shorter values of ordinary variables are left alone; shorter secrets are masked as whole words

SHORTEST_HIDDEN = 3  # a shorter value is hidden in its own place, but would be found elsewhere by chance
_SHORTEST_REMNANT = 4
_BEYOND_THE_CUT = 20_000  # characters, in which a secret that starts before the cut may end
_MOST_SHOWN_PARTS = 1000  # of a large value, which is cut long before that
_ELLIPSIS = re.compile(r"\.\.\.|…")
_MOMENT = r"(\d{4}-\d\d-\d\d)[T ](\d\d:\d\d:\d\d).*"
_SCHEME = re.compile(r"^(?:bearer|basic|token|apikey) +", re.IGNORECASE)

SpanFinder = Callable[[str], Iterable[Span]]


class Secrets:
    """The secrets that are known so far, each with the label that is shown in its place."""

    def __init__(self) -> None:
        self._labels: dict[str, str] = {}
        self._long_forms: dict[str, str] = {}  # each folded form, with its secret
        self._index = ValueIndex()  # of those forms
        self._short: list[str] = []
        self._make_rule: Callable[[], HiddenFields] | None = None

    def hide_fields(self, make_rule: Callable[[], "HiddenFields"]) -> None:
        """Hide personal data too, as the values are real. `make_rule` is called only once a value is shown."""
        self._make_rule = make_rule

    @property
    def has_real_values(self) -> bool:
        """Whether the values come from a real API or database, and not from a test file."""
        return self._make_rule is not None

    @cached_property
    def hidden_fields(self) -> "HiddenFields":
        """The rule for personal data. There is one only if `has_real_values`."""
        assert self._make_rule
        return self._make_rule()

    def add_hidden(self, value: object) -> None:
        """Mask a hidden field's value also where it stands without its name, as in PostgreSQL's messages."""
        text = jsontext.as_text(value)
        is_common = len(text) < SHORTEST_HIDDEN or (text.isdecimal() and len(text) < _SHORTEST_REMNANT)
        if is_common or isinstance(value, bool):
            return
        self.add(text)
        if moment := re.fullmatch(_MOMENT, text):  # JSON and PostgreSQL spell it differently
            day, clock = moment.groups()
            for form in [day] if clock == "00:00:00" else [f"{day}T{clock}", f"{day} {clock}"]:
                self.add(form)

    def add(self, value: object, label: str = MASK) -> None:
        """Mask this value from now on."""
        secret = "" if value is None else jsontext.as_text(value).strip()
        if not secret or secret in self._labels:
            return
        self._labels[secret] = label
        if len(secret) < LONG_ENOUGH:
            self._short.append(secret)
            return
        for form in map(fold_case, (secret, unescape(secret))):
            if len(form) >= _SHORTEST_REMNANT:
                self._long_forms.setdefault(form, secret)
                self._index.add(form)

    def add_credential(self, value: str) -> None:
        """Mask a header's value, which is as secret without a scheme such as `Bearer`."""
        self.add(without_scheme(value))

    def add_from_url(self, url: str) -> None:
        """Mask the tokens, signatures and password that a URL carries."""
        for _, (start, end) in named_values(url):
            if end - start >= LONG_ENOUGH:
                self.add(unquote(url[start:end]))

    def labels_by_secret(self) -> dict[str, str]:
        """Return each secret with its label, for the tasks that this one feeds."""
        return dict(self._labels)

    @property
    def is_empty(self) -> bool:
        return not self._labels

    def __contains__(self, value: str) -> bool:
        return value in self._labels

    def find(self, text: str) -> Iterator[tuple[Span, str]]:
        """Yield where each secret stands in a text, with that secret. Escapes are not undone here."""
        # A recording numbers its stand-ins in this order.
        for start, _, form in sorted(self._index.find(text), key=lambda found: self._index.rank(found[2])):
            yield (start, start + len(form)), self._long_forms[form]
        for secret in self._short:
            if secret in text:
                whole_word = rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])"
                yield from ((match.span(), secret) for match in re.finditer(whole_word, text))

    def masks_in(self, text: str) -> Iterator[Edit]:
        """Yield an edit for each secret, and for what is left of one where another program has cut the text."""
        for (start, end), secret in self.find(text):
            yield Edit(start, end, self._labels[secret])
        for cut in _ELLIPSIS.finditer(text):
            for form in list(self._long_forms):  # another thread may add one
                yield from _remnants(form, text, cut)

    def mask(self, text: str) -> str:
        """Return a text without the known secrets and without any password."""
        is_clean = self.is_empty and not may_hold_a_password(text)
        return text if is_clean else mask_text(text, [self])

    def mask_foreign(self, text: str) -> str:
        """Mask a text from an API or a table, where names and shapes also show what to hide."""
        return mask_text(text, [self], self._foreign_spans)

    def _foreign_spans(self, text: str) -> Iterator[Span]:
        yield from credentials_in(text)
        if self.has_real_values:
            yield from self.hidden_fields.find_in_message(text)

    def mask_finding(self, finding: Finding) -> Finding:
        texts = {name: self.mask(getattr(finding, name)) for name in ("message", "remedy", "cause", "params")}
        return replace(finding, details=tuple(map(self.mask, finding.details)), **texts)

    @contextmanager
    def active(self) -> Iterator[None]:
        """Make these the secrets that `excerpt`, `show_value` and the output filter mask."""
        if watchers:
            watchers[-1](self)
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)


_active: ContextVar[Secrets | None] = ContextVar("secrets", default=None)
watchers: list[Callable[[Secrets], None]] = []  # a list, because one pytest run may start another


@contextmanager
def secrets_in_use() -> Iterator[list[Secrets]]:
    """Collect the secrets that become active inside the block, in that order."""
    used: list[Secrets] = []
    outer = watchers[-1:]

    def collect(secrets: Secrets) -> None:
        if secrets not in used:
            used.append(secrets)
        for watcher in outer:
            watcher(secrets)

    watchers.append(collect)
    try:
        yield used
    finally:
        watchers.remove(collect)


def mask_text(text: str, known: Iterable[Secrets], find_unknown: SpanFinder = passwords_in) -> str:
    """Return a text without the known secrets, and without what `find_unknown` finds."""

    def find(level: str) -> Iterator[Edit]:
        for secrets in known:
            yield from secrets.masks_in(level)
        for start, end in find_unknown(level):
            yield Edit(start, end, MASK)

    return rewrite(text, find, lambda _, edit: edit.text) if text else text


def without_scheme(credential: str) -> str:
    """Return a credential without a leading scheme such as `Bearer`."""
    return _SCHEME.sub("", credential)


def excerpt(text: str, most: int = 160) -> str:
    """Return the start of a foreign text on one line. It is masked first, so no secret is cut in half."""
    secrets = _active.get() or Secrets()
    return _cut(secrets.mask_foreign(text[: most + _BEYOND_THE_CUT]), most)


def show(value: Any, most: int = 160) -> str:
    """Return a JSON value for a message. The keys of its objects decide what is hidden."""
    return show_value(value, most=most)


def show_value(value: Any, *names: str, most: int = 160) -> str:
    """Return a value of a reply or a table for any output. `names` are its column and the fields that feed it."""
    secrets = _active.get() or Secrets()
    text = jsontext.one_line(hide_value(value, *names))[: most + _BEYOND_THE_CUT]
    return _cut(mask_text(text, [secrets], credentials_in), most)


def hide_value(value: Any, *names: str) -> Any:
    """Return a copy of a JSON value with MASK for each hidden part. Known secrets are left for `Secrets.mask`."""
    from pytest_haulwork.core.fields import copy_start, fields_in  # a run that passes shows no value

    secrets = _active.get() or Secrets()
    is_telling = secrets.hidden_fields.is_telling if secrets.has_real_values else names_a_secret
    trees = [copy_start(value, _MOST_SHOWN_PARTS)]
    for field in fields_in(trees, is_telling, merges_maps=False):
        keys = field.path_with_labels
        if not secrets.has_real_values:  # what a test file gives is the user's own, unless it is a credential
            _mask_values(field, partial(_is_named_credential, keys[-1:] or names), secrets)
        elif not secrets.hidden_fields.is_kept_in_value(keys, names):
            _mask_inside_texts(field, secrets.hidden_fields.find_in_message)
            if is_hidden := secrets.hidden_fields.test_in_value(keys, names):
                _mask_values(field, is_hidden, secrets)
    return trees[0]


def _mask_values(field: "Field", is_hidden: "ValueTest", secrets: Secrets) -> None:
    """Replace each hidden value of a field by MASK, and have `secrets` mask it elsewhere too."""
    for index, value in enumerate(field.values):
        if value is None or isinstance(value, dict | list):
            continue
        scalar = value if isinstance(value, str | int) else jsontext.as_text(value)
        if is_hidden(scalar):
            secrets.add_hidden(scalar)
            field.put(index, MASK)


def _mask_inside_texts(field: "Field", find: SpanFinder) -> None:
    """Mask what `find` finds in a field's texts, and in the keys of its objects."""
    for index, value in enumerate(field.values):
        if isinstance(value, str):
            field.put(index, mask_text(value[:_BEYOND_THE_CUT], [], find))
    field.rename_keys({key: mask_text(key[:_BEYOND_THE_CUT], [], find) for key in field.inner_keys})


def _is_named_credential(names: Iterable[str], value: object) -> bool:
    return isinstance(value, str) and value != "" and any(is_credential(name, value) for name in names)


def _cut(text: str, most: int) -> str:
    text = printable(text)
    return text if len(text) <= most else text[:most] + "…"


def _remnants(form: str, text: str, cut: re.Match[str]) -> Iterator[Edit]:
    """Yield an edit for the start of a secret just before an ellipsis, and for its end just after one."""
    before = fold_case(text[max(cut.start() - len(form), 0) : cut.start()])
    after = fold_case(text[cut.end() : cut.end() + len(form)])
    sizes = range(len(form) - 1, _SHORTEST_REMNANT - 1, -1)
    if form[:_SHORTEST_REMNANT] in before and (size := next((n for n in sizes if before.endswith(form[:n])), 0)):
        yield Edit(cut.start() - size, cut.start(), MASK)
    if form[-_SHORTEST_REMNANT:] in after and (size := next((n for n in sizes if after.startswith(form[-n:])), 0)):
        yield Edit(cut.end(), cut.end() + size, MASK)
