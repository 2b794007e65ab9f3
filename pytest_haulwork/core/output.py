"""The one filter that all output passes: reports, logs and streams."""

import logging
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from traceback import format_exc
from typing import Any, TextIO
from urllib.parse import unquote

from pytest_haulwork.core import masking
from pytest_haulwork.core.masking import LONG_ENOUGH, MASK, Secrets, mask_text
from pytest_haulwork.core.sensitive import Span, credentials_in, may_hold_a_password, passwords_in

# PostgreSQL cuts each value here at 64 bytes, and psycopg logs it.
_FAILING_ROW = re.compile(r"(?<=Failing row contains \().*(?=\)\.)", re.DOTALL)
# urllib3 logs it before the tables have told which of its params are hidden.
_REQUEST_TARGET = re.compile(r"\S+(?= HTTP/)")
_LOOSE_URL_PASSWORD = re.compile(r"://[^/:@]*:(.+)@")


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
        masking.watchers.append(self.learn)
        return self

    def __exit__(self, *_: object) -> None:
        masking.watchers.remove(self.learn)
        self.forget_tasks()

    def mask(self, text: str) -> str:
        """Return a text without those passwords and secrets."""
        has_no_secret = all(secrets.is_empty for secrets in self._known) and not may_hold_a_password(text)
        if has_no_secret or len(text) == 1:  # such as the dot of each test that passes
            return text
        return mask_text(text, self._known, self._password_spans)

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
        return mask_text(_FAILING_ROW.sub(MASK, text), self._known, credentials_in)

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
