"""Users' SQL files: their placeholders, their statements, and what they could do to a surrounding transaction."""

import re
from collections.abc import Iterator, Mapping
from functools import cached_property

from msgspec import Struct

from pytest_haulwork.core.findings import Position
from pytest_haulwork.core.textfiles import read_text
from pytest_haulwork.definitions.actions.base import SqlFile

_TOKEN = re.compile(
    r"""(?P<comment>--[^\n]*|/\*)
    |(?<![\w$])[eE]'(?:[^'\\]|\\.|'')*+'|'[^']*+'|"[^"]*+"
    |(?<![\w$])\$(?P<tag>(?:[^\W\d]\w*)?)\$.*?(?:\$(?P=tag)\$|\Z)
    |(?P<mark>[();]|\b(?i:begin\s+atomic|case|end)\b)""",
    re.DOTALL | re.VERBOSE,
)
_COMMENT_EDGE = re.compile(r"/\*|\*/")
_TRANSACTION_VERBS = {"set", "begin", "start", "commit", "end", "rollback", "abort", "prepare", "call", "discard"}
_NEEDS_COMMITS = re.compile(r"\b(commit|rollback|deferr(ed|able)|add\s+value|pg_advisory_lock)\b", re.IGNORECASE)
_READS_THE_CLOCK = re.compile(r"\b(now|(current_|transaction_|local)time(stamp)?|txid_current|xmin)\b", re.IGNORECASE)


class Statement(Struct, frozen=True):
    text: str
    offset: int

    @property
    def verb(self) -> str:
        word = re.match(r"\w+", self.text)
        return word[0].lower() if word else ""


class Script:
    def __init__(self, file: str, text: str, lines: tuple[int, ...] = ()) -> None:
        """`lines` gives generated SQL the lines of the file that it was made from."""
        self.file, self.text, self._lines = file, text, lines

    def position(self, offset: int) -> Position:
        index = self.text.count("\n", 0, offset)
        return Position(self.file, self._lines[index] if self._lines else index + 1)

    @cached_property
    def statements(self) -> list[Statement]:
        return list(_split(self.text))


def read_script(file: SqlFile, replacements: Mapping[str, str]) -> Script:
    text = read_text(file.path, file.named_at).replace("\r\n", "\n")
    for placeholder, value in replacements.items():
        text = text.replace(placeholder, value)
    return Script(str(file.path), text)


def read_task_script(file: SqlFile, task_id: str, more: Mapping[str, str] | None = None) -> Script:
    _, schema, table = task_id.split(".")
    return read_script(file, {"{{target_schema}}": schema, "{{target_table}}": table, **(more or {})})


def needs_real_commits(scripts: list[Script], changes_rows: bool) -> bool:
    """Whether running everything in one rolled-back transaction could leak or give another result.

    A false yes only costs time.
    """
    verbs = {statement.verb for script in scripts for statement in script.statements}
    return bool(verbs & _TRANSACTION_VERBS) or acts_across_commits(scripts, changes_rows)


def acts_across_commits(scripts: list[Script], changes_rows: bool) -> bool:
    """`now()` stands still in a transaction, which matters once SQL can compare times."""
    patterns = (_NEEDS_COMMITS, _READS_THE_CLOCK) if changes_rows else (_NEEDS_COMMITS,)
    return any(pattern.search(script.text) for script in scripts for pattern in patterns)


def _split(text: str) -> Iterator[Statement]:
    start: int | None = None
    depth = atomic = position = 0
    while match := _TOKEN.search(text, position):
        if start is None and (code := text[position : match.start()].lstrip()):
            start = match.start() - len(code)
        position = _comment_end(text, match.start()) if match[0] == "/*" else match.end()
        if not position:  # a comment that never closes is left for PostgreSQL to refuse
            start = match.start() if start is None else start
            break
        mark = (match["mark"] or "").lower()
        if mark == ";" and depth <= 0 and not atomic:
            if start is not None:
                yield Statement(text[start : match.start()], start)
            start, depth = None, 0
        elif not match["comment"]:
            start = match.start() if start is None else start
            depth += {"(": 1, ")": -1}.get(mark, 0)
            atomic += 1 if mark.startswith("begin") or (atomic and mark == "case") else -(atomic > 0 and mark == "end")
    if start is None and (code := text[position:].lstrip()):
        start = len(text) - len(code)
    if start is not None:
        yield Statement(text[start:], start)


def _comment_end(text: str, start: int) -> int:
    depth = 0
    for edge in _COMMENT_EDGE.finditer(text, start):
        depth += 1 if edge[0] == "/*" else -1
        if not depth:
            return edge.end()
    return 0
