"""Keeping secrets out of all that is shown or stored, and the one filter that reports, logs and streams pass."""

import logging
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from contextvars import ContextVar
from functools import cached_property, partial
from traceback import format_exc
from typing import TYPE_CHECKING, Any, TextIO
from urllib.parse import unquote

from msgspec.structs import replace

from pytest_haulwork.core import jsontext
from pytest_haulwork.core.escapes import Edit, ValueIndex, fold_case, rewrite, unescape
from pytest_haulwork.core.findings import Finding, printable
from pytest_haulwork.core.sensitive import (
    Span,
    credentials_in,
    is_credential,
    may_hold_a_password,
    named_values,
    names_a_secret,
    passwords_in,
)

if TYPE_CHECKING:
    from pytest_haulwork.core.hiding import Field, HiddenFields, ValueTest

MASK = "***"
LONG_ENOUGH = 8  # shorter values of ordinary variables are left alone; shorter secrets are masked as whole words
SHORTEST_HIDDEN = 3  # a shorter value is hidden in its own place, but would be found elsewhere by chance

_SHORTEST_REMNANT = 4
_BEYOND_THE_CUT = 20_000  # characters, in which a secret that starts before the cut may end
_MOST_SHOWN_PARTS = 1000  # of a large value, which is cut long before that
_ELLIPSIS = re.compile(r"\.\.\.|…")
_MOMENT = r"(\d{4}-\d\d-\d\d)[T ](\d\d:\d\d:\d\d).*"
_SCHEME = re.compile(r"^(?:bearer|basic|token|apikey) +", re.IGNORECASE)
# PostgreSQL cuts each value here at 64 bytes, and psycopg logs it.
_FAILING_ROW = re.compile(r"(?<=Failing row contains \().*(?=\)\.)", re.DOTALL)
# urllib3 logs it before the tables have told which of its params are hidden.
_REQUEST_TARGET = re.compile(r"\S+(?= HTTP/)")
_LOOSE_URL_PASSWORD = re.compile(r"://[^/:@]*:(.+)@")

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
        return text if is_clean else _mask_text(text, [self])

    def mask_foreign(self, text: str) -> str:
        """Mask a text from an API or a table, where names and shapes also show what to hide."""
        return _mask_text(text, [self], self._foreign_spans)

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
        if _watchers:
            _watchers[-1](self)
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)


_active: ContextVar[Secrets | None] = ContextVar("secrets", default=None)
_watchers: list[Callable[[Secrets], None]] = []  # a list, because one pytest run may start another


@contextmanager
def secrets_in_use() -> Iterator[list[Secrets]]:
    """Collect the secrets that become active inside the block, in that order."""
    used: list[Secrets] = []
    outer = _watchers[-1:]

    def collect(secrets: Secrets) -> None:
        if secrets not in used:
            used.append(secrets)
        for watcher in outer:
            watcher(secrets)

    _watchers.append(collect)
    try:
        yield used
    finally:
        _watchers.remove(collect)


def _mask_text(text: str, known: Iterable[Secrets], find_unknown: SpanFinder = passwords_in) -> str:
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
    return _cut(_mask_text(text, [secrets], credentials_in), most)


def hide_value(value: Any, *names: str) -> Any:
    """Return a copy of a JSON value with MASK for each hidden part. Known secrets are left for `Secrets.mask`."""
    from pytest_haulwork.core.hiding import copy_start, fields_in  # a run that passes shows no value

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
            field.put(index, _mask_text(value[:_BEYOND_THE_CUT], [], find))
    field.rename_keys({key: _mask_text(key[:_BEYOND_THE_CUT], [], find) for key in field.inner_keys})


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


class OutputFilter:
    """Masks the databases' passwords, and the secrets of each task that has run since `forget_tasks`."""

    def __init__(self, database_urls: Iterable[str | None]) -> None:
        self._passwords = [os.environ.get("PGPASSWORD", "")]
        for url in filter(None, database_urls):
            self._passwords += [unquote(url[start:end]) for start, end in passwords_in(url)]
            self._passwords += _LOOSE_URL_PASSWORD.findall(url)  # one with a / that should have been encoded
        self._known = [_distinctive_secrets(self._passwords)]
        self._log_filter = ExitStack()

    def __enter__(self) -> "OutputFilter":
        _watchers.append(self.learn)
        return self

    def __exit__(self, *_: object) -> None:
        _watchers.remove(self.learn)
        self.forget_tasks()

    def mask(self, text: str) -> str:
        """Return a text without those passwords and secrets."""
        has_no_secret = all(secrets.is_empty for secrets in self._known) and not may_hold_a_password(text)
        if has_no_secret or len(text) == 1:  # such as the dot of each test that passes
            return text
        return _mask_text(text, self._known, self._password_spans)

    def forget_tasks(self) -> None:
        """Stop masking the tasks' secrets and filtering logs. One scenario's `abc` is no secret in the next test."""
        del self._known[1:]
        self._log_filter.close()

    def learn(self, secrets: Secrets) -> None:
        """Mask the secrets of a task that begins to run, also in logs."""
        if not self._has_tasks:
            # Each log record is masked as it is made, because a filter would be needed on each logger or handler.
            make_record = logging.getLogRecordFactory()
            logging.setLogRecordFactory(lambda *arguments, **named: self._mask_record(make_record(*arguments, **named)))
            self._log_filter.callback(logging.setLogRecordFactory, make_record)
        if secrets not in self._known:
            self._known.append(secrets)

    @property
    def _has_tasks(self) -> bool:
        return len(self._known) > 1

    def _password_spans(self, text: str) -> Iterator[Span]:
        """Yield where passwords stand. Outside a task only ours count, as another test may compare its own."""
        for start, end in passwords_in(text):
            if self._has_tasks or text[start:end] in self._passwords:
                yield start, end

    def _mask_record(self, record: logging.LogRecord) -> logging.LogRecord:
        try:
            message = record.getMessage()
        except (TypeError, ValueError, KeyError):  # logging would print the arguments that do not fit
            message = f"{record.msg} {record.args}"
        clean = self._mask_log(message)
        if record.name.startswith("urllib3") and any(secrets.has_real_values for secrets in self._known):
            clean = _REQUEST_TARGET.sub(MASK, clean)
        if clean != message:
            record.msg = clean
            record.args = ()
        if record.exc_info:
            traceback = logging.Formatter().formatException(record.exc_info)
            record.exc_text = self._mask_log(traceback)
            if record.exc_text != traceback:
                record.exc_info = None
        return record

    def _mask_log(self, text: str) -> str:
        return _mask_text(_FAILING_ROW.sub(MASK, text), self._known, credentials_in)

    @contextmanager
    def on_streams(self) -> Iterator[None]:
        """Mask whatever is printed."""
        with redirect_stdout(_MaskedStream(sys.stdout, self)), redirect_stderr(_MaskedStream(sys.stderr, self)):
            yield


@contextmanager
def filtered_output(*database_urls: str | None) -> Iterator[OutputFilter]:
    """Mask all the output of a command. A crash's traceback is printed here, while it can still be masked."""
    with OutputFilter(database_urls) as output, output.on_streams():
        output.learn(Secrets())  # all that a command prints is ours
        try:
            yield output
        except Exception:
            print(format_exc(), end="", file=sys.stderr)
            raise SystemExit(1) from None


class _MaskedStream:
    """A text stream that masks what is written to it."""

    def __init__(self, stream: TextIO, output: OutputFilter) -> None:
        self._stream = stream
        self._output = output

    def write(self, text: str) -> int:
        self._stream.write(self._output.mask(text))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _distinctive_secrets(passwords: list[str]) -> Secrets:
    """Return the passwords that can be masked anywhere. Masking one such as `postgres` would garble the output."""
    secrets = Secrets()
    for password in passwords:
        is_a_word = len(password) <= LONG_ENOUGH and (password.isdecimal() or re.fullmatch("[a-z]*", password))
        if not is_a_word:
            secrets.add(password)
    return secrets
