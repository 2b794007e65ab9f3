"""Which statement of the project's SQL files creates, removes or mentions a name.

The index reads the files' text, so it also serves for a file that has failed or has not run yet. It words messages
and orders work, and never decides a verdict. The audit asks the catalog instead, in `checks/audit/structure.py`.
"""

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import dropwhile, islice, takewhile

from msgspec import Struct

from pytest_haulwork.core.findings import Position
from pytest_haulwork.core.sqltext import Statement
from pytest_haulwork.database.sql.scripts import Script

_BEFORE_THE_KIND = ("create", "or", "replace", "unlogged", "foreign", "materialized", "constraint")
_BEFORE_A_REMOVED_NAME = ("", "column", "if", "exists")
_ROUTINES = ("function", "procedure")
_LONGEST_HEAD = 12  # tokens, up to the end of the created name


class Creation(Struct, frozen=True):
    """What one CREATE statement makes."""

    kind: str  # as the statement says it: table, view, schema, function, trigger and so on
    schema: str  # empty where the statement names none
    name: str
    may_exist: bool  # the statement says IF NOT EXISTS
    script: Script
    statement: Statement

    @property
    def where(self) -> Position:
        return self.script.position(self.statement.offset)

    @property
    def function(self) -> str:
        """The name of the function or procedure that the statement defines, or that its trigger calls."""
        if self.kind != "trigger":
            return self.name if self.kind in _ROUTINES else ""
        call = dropwhile(lambda token: token.word not in _ROUTINES, self.statement.scan())
        name = list(takewhile(lambda token: token.text != "(", call))
        return name[-1].identifier if name else ""


class NameIndex:
    """The names in some SQL files. Each answer is in the order of the files and their statements."""

    def __init__(self, scripts: Iterable[Script]) -> None:
        self._scripts = list(scripts)

    def mentions(self, name: str) -> Iterator[Position]:
        """Yield each line on which the name stands as an identifier."""
        for script, statement in self._statements_with(name):
            yield from (script.position(token.offset) for token in statement.scan() if token.identifier == name)

    def first_mention(self, name: str) -> Position | None:
        return next(self.mentions(name), None)

    def creations(self, containing: str = "create") -> Iterator[Creation]:
        """Yield what the files create. `containing` leaves out the files whose text lacks that word."""
        for script, statement in self._statements_with(containing):
            if statement.verb == "create" and (creation := _read_creation(script, statement)):
                yield creation

    def created_tables(self) -> set[tuple[str, str]]:
        """Return the schema and name of each table and view that the files create."""
        tables = (creation for creation in self.creations() if creation.kind in ("table", "view"))
        return {(table.schema or "public", table.name) for table in tables}

    def removals(self, name: str) -> list[Position]:
        """Return the statements that drop or rename something of that name."""
        return self._removals.get(name, [])

    @cached_property
    def _removals(self) -> dict[str, list[Position]]:
        """Where each name is dropped or renamed. Many waiting files ask, so it is gathered only once."""
        removals: dict[str, list[Position]] = {}
        for verb in ("drop", "rename"):
            for script, statement in self._statements_with(verb):
                for name in _removed_names(statement):
                    removals.setdefault(name, []).append(script.position(statement.offset))
        return removals

    def _statements_with(self, word: str) -> Iterator[tuple[Script, Statement]]:
        """Yield the statements of the files that have this word. The other files are never tokenised."""
        for script in self._scripts:
            if word.lower() in script.text.lower():
                yield from ((script, statement) for statement in script.statements)


def _read_creation(script: Script, statement: Statement) -> Creation | None:
    head = [token.identifier or token.text for token in islice(statement.scan(), _LONGEST_HEAD)]
    while head and head[0] in _BEFORE_THE_KIND:
        del head[0]
    may_exist = head[1:4] == ["if", "not", "exists"]
    if may_exist:
        del head[1:4]
    match head:
        case [kind, schema, ".", name, *_]:
            return Creation(kind, schema, name, may_exist, script, statement)
        case [kind, name, *_]:
            return Creation(kind, "", name, may_exist, script, statement)
    return None


def _removed_names(statement: Statement) -> Iterator[str]:
    if statement.verb not in ("drop", "alter"):
        return
    names = [token.identifier for token in statement.tokens if token.identifier not in _BEFORE_A_REMOVED_NAME]
    if statement.verb == "drop":
        yield from names
        return
    for first, second, third in zip(names, names[1:], [*names[2:], ""], strict=False):
        if first in ("drop", "rename"):
            yield second
        if (second, third) == ("rename", "to"):
            yield first
