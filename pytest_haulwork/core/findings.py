"""What went wrong, where, and what to do about it."""

import os
import re
from collections.abc import Iterable
from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from pytest_haulwork import HaulworkError

MAX_PAGES_REACHED = "max_pages"  # a read is cut short, but the user has asked for that

_URL_OR_NUMBER = r"(?:https?://|%\w+%)\S*|\b[\w-]*\d[\w-]*"  # a variable may stand for the start of a URL


class Position(Struct, frozen=True, order=True):
    """A line of a user's file."""

    file: str
    line: int = 1

    def __str__(self) -> str:
        return f"{short_path(self.file)}:{self.line}"


class Finding(Struct, frozen=True):
    """An error or a warning, with the line to fix and a remedy."""

    where: Position
    message: str
    remedy: str = ""
    details: tuple[str, ...] = ()
    code: str = ""  # set where a rule found it, which can then be switched off
    warning: bool = False
    structural: bool = False  # any rows would meet it, so made-up ones are no excuse, and one report is enough
    cause: str = ""  # equal for findings that one fix ends, whatever their lines and words; it is never shown
    params: str = ""  # those of a tolerated failure, as its message shows them

    def __str__(self) -> str:
        return f"{self.where}: {self.text}"

    @property
    def file(self) -> str:
        """The path of the file to fix."""
        return self.where.file

    @property
    def line(self) -> int:
        """The line to fix, from 1."""
        return self.where.line

    @property
    def text(self) -> str:
        """The message, the details and the remedy, each on its own line."""
        lines = [f"{self.message} [{self.code}]" if self.code else self.message, *self.details]
        if self.remedy:
            lines.append(f"fix: {self.remedy}")
        # Names come from users' files, and a line break in one could pass for a CI command.
        return "\n    ".join(map(printable, lines))


class Fault(HaulworkError):
    """An error that stops an action, with its findings.

    This class blames the task's files, and its subclasses blame something else.
    """

    sqlstate = ""  # PostgreSQL's code for it, where there is one
    missing = ""  # the name of what PostgreSQL did not find

    def __init__(self, where: Position, message: str, remedy: str = "", *details: str, cause: str = "") -> None:
        super().__init__(message)
        self.findings: tuple[Finding, ...] = (Finding(where, message, remedy, details, cause=cause),)

    @classmethod
    def of(cls, findings: Iterable[Finding]) -> Self:
        """Return a fault that holds these findings, each once."""
        fault = cls(Position(""), "")
        fault.findings = tuple(dict.fromkeys(findings))
        return fault

    def amend(self, **changes: object) -> Self:
        """Change these fields in each of its findings, and return the fault."""
        self.findings = tuple(replace(finding, **changes) for finding in self.findings)
        return self

    def __str__(self) -> str:
        return "\n".join(map(str, self.findings))


class DataFault(Fault):
    """A fault that depends on the data. Other data might pass, so made-up data proves nothing by causing it."""

    columns: tuple[str, ...] = ()
    tables_read: set[int] | None = None  # by the SQL that failed, as OIDs; None where that is not known

    def in_columns(self, columns: Iterable[str]) -> Self:
        """Note the columns whose values have caused it, and return the fault."""
        self.columns = tuple(columns)
        return self


class NothingToDo(DataFault):
    """An action got no params, or loaded no row."""


class RequestFault(Fault):
    """One request failed. This is the only fault that `continue_on_error` tolerates."""


class UnbuildableRequest(RequestFault):
    """A request could not be built from its params, so the API is not at fault."""


class SetupFault(Fault):
    """The test itself is incomplete, so this never counts as an expected error."""


class NotRun(HaulworkError):
    """An action cannot be tried here. The text is the reason."""


class OnlyInProduction(NotRun):
    """An action can run only in production, because nothing here supplies it."""


class CheckedOnly(OnlyInProduction):
    """The action was checked as far as it can be without its source, so the actions after it run."""


class NoDatabase(NotRun):
    """There is no PostgreSQL to run SQL on."""


def printable(text: str) -> str:
    """Return the text with its control characters and lone surrogates escaped."""
    if text.isprintable():
        return text
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: repr(match[0])[1:-1], text)


def short_path(path: str | os.PathLike[str]) -> str:
    """Return a path relative to the current folder, if it lies inside that."""
    return os.fspath(path).removeprefix(os.getcwd() + os.sep)


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    """Return the choice that is spelled most like a word, in any case, or None if none is close."""
    from difflib import get_close_matches

    by_lower_case = {choice.lower(): choice for choice in choices}
    matches = get_close_matches(word.lower()[:200], by_lower_case, n=1, cutoff=cutoff)
    return by_lower_case[matches[0]] if matches else None


def suggest(word: str, choices: Iterable[str], otherwise: str = "") -> str:
    """Return a remedy for a name that is not among `choices`."""
    choices = list(choices)
    if match := nearest(word, choices):
        return f"did you mean `{match}`?"
    if otherwise or not choices:
        return otherwise or "remove it"
    if len(choices) == 1:
        return f"use `{choices[0]}`"
    return f"use one of {listing(choices, 20)}"


def listing(names: Iterable[str], most: int = 8) -> str:
    """Return names for a message, as in `a, b and 3 more`."""
    names = list(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def counted(number: int, noun: str) -> str:
    """Return a number with its noun, as in `1 row` or `2,000 rows`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def cause_of(finding: Finding) -> str:
    """Return the cause that a finding states, or else its line and the lasting part of its message."""
    return finding.cause or f"{finding.where} {without_urls_and_numbers(finding.message)}"


def without_urls_and_numbers(text: str) -> str:
    """Return a text without the parts that change from one request to the next, such as dates and ids."""
    return re.sub(_URL_OR_NUMBER, "", text)
