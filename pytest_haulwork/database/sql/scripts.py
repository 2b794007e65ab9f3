"""Users' SQL files: their placeholders, statements and transactions."""

from collections.abc import Mapping
from datetime import datetime
from functools import cached_property

from msgspec import Struct

from pytest_haulwork.core import sqltext
from pytest_haulwork.core.findings import Position
from pytest_haulwork.core.sqltext import Statement
from pytest_haulwork.definitions.actions import SqlFile
from pytest_haulwork.definitions.taskid import TaskId
from pytest_haulwork.definitions.window import Window


class Transaction(Struct):
    """The statements of a file up to its next COMMIT or ROLLBACK."""

    statements: list[Statement]
    is_kept: bool = True  # else the file rolls it back


class Script:
    """The text of an SQL file with its placeholders filled in, and the means to find a line in it."""

    def __init__(self, file: str, text: str, lines: tuple[int, ...] = ()) -> None:
        """`lines` gives generated SQL the lines of the file that it was made from."""
        self.file = file
        self.text = text
        self._lines = lines
        self._as_written: str | None = None

    @staticmethod
    def at(where: Position, text: str) -> "Script":
        """Return generated SQL whose errors are all reported at one line of a file."""
        return Script(where.file, text, (where.line,) * (text.count("\n") + 1))

    def position(self, offset: int) -> Position:
        index = self.text.count("\n", 0, offset)
        return Position(self.file, self._lines[index] if self._lines else index + 1)

    def line_at(self, offset: int) -> str:
        index = self.text.count("\n", 0, offset)
        return (self._as_written or self.text).split("\n")[index].strip()

    def at_time(self, now: datetime | None) -> "Script":
        """Return the script that sees a scenario's `now` as the time. With None, it keeps the real clock."""
        if now is None:
            return self
        from pytest_haulwork.database.sql.clock import with_fixed_clock

        script = Script(self.file, with_fixed_clock(self.text, now), self._lines)
        script._as_written = self.text
        return script

    @cached_property
    def statements(self) -> list[Statement]:
        return list(sqltext.statements(self.text))

    def transactions(self) -> list[Transaction]:
        """Split the file at its own COMMITs and ROLLBACKs."""
        parts = [Transaction([])]
        for statement in self.statements:
            rolls_back = statement.verb in ("rollback", "abort") and "to" not in statement.words
            if rolls_back or statement.verb in ("commit", "end"):
                parts[-1].is_kept = not rolls_back
                parts.append(Transaction([]))
            elif statement.verb not in ("begin", "start"):
                parts[-1].statements.append(statement)
        return [part for part in parts if part.statements]


def read_script(file: SqlFile, replacements: Mapping[str, str]) -> Script:
    """Read an SQL file, and replace its placeholders. Raises Fault if it cannot be read."""
    text = file.read(owner=replacements.get("{owner}"))
    for placeholder, value in replacements.items():
        text = text.replace(placeholder, value)
    return Script(str(file.path), text)


def read_task_script(
    file: SqlFile, task_id: str, more: Mapping[str, str] | None = None, window: Window | None = None
) -> Script:
    """Read a task's SQL file, and fill in the task's table, the window and `more` placeholders."""
    _, schema, table = TaskId.parse(task_id)
    script = read_script(file, {"{{target_schema}}": schema, "{{target_table}}": table, **(more or {})})
    if window:
        script.text = window.fill(script.text)
    return script
