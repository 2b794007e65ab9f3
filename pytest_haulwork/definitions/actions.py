"""The model of each kind of action but restapi.

Each model reads itself from a checked mapping, and keeps that as `source`, which knows its lines.
Anything may be missing from the mapping, because the gate judges broken files too.
"""

import os
from copy import copy
from pathlib import Path
from typing import Any, Self

from msgspec import Struct

from pytest_haulwork.core.findings import Position
from pytest_haulwork.core.textfiles import read_text
from pytest_haulwork.definitions.columns.types import column_type
from pytest_haulwork.definitions.keys import SHADOW_STEPS
from pytest_haulwork.definitions.sqlnames import WrittenName, sql_name, written_names
from pytest_haulwork.definitions.yamlfile import Map

COLUMN_LISTS = ("key_columns", "data_columns")


class Place(Struct, frozen=True):
    """Where a file lies: in a task's folder, or in any folder of the file system."""

    in_task: bool
    folder: str  # a task's id, or any folder
    file: str


class Pointer(Struct, frozen=True):
    """A mapping that names a file, such as `origin` or `single_destination`."""

    place: Place
    source: Map

    @property
    def where(self) -> Position:
        return self.source.at("file")


class SqlFile(Struct, frozen=True):
    """An SQL file, and the line that names it."""

    path: Path
    named_at: Position
    may_be_a_dump: bool = False  # pg_dump's output

    def read(self, owner: str | None = None) -> str:
        """Return the file's SQL. `owner` is the role that gets a dump's tables. Raises Fault."""
        text = read_text(self.path, self.named_at).replace("\r\n", "\n")
        if not self.may_be_a_dump:
            return text
        from pytest_haulwork.core.sqldump import as_plain_sql

        return as_plain_sql(text, owner)


def sql_files(source: Map, key: str, folder: Path) -> tuple[SqlFile, ...]:
    """Return the files under a key that holds one name or a list of them, relative to `folder`."""
    return tuple(SqlFile(folder / name, where, may_be_a_dump=key == "setup") for name, where in source.entries(key))


class ActionOwner(Struct, frozen=True):
    """The task and the route that an action belongs to, which its names refer to."""

    task_id: str
    folder: Path
    route: Map

    def pointer(self, source: Map, default_file: str | None = None) -> Pointer | None:
        """Return the model of a pointer's mapping, or None if it names no file."""
        file = source.get("file", default_file)
        if file is None:
            return None
        file = os.path.normpath(file)
        if source.get("type") == "fs":
            return Pointer(Place(False, source.get("dir", "."), file), source)
        task_id = source.get("dir", "").lower() or self.task_id
        return Pointer(Place(True, task_id, file), source)


class Action:
    """An item of a task's `actions`. An action that a plugin or an agent supplies has only this class."""

    origin: Pointer | None = None  # the file that it reads
    output: Pointer | None = None  # the file that it writes

    def __init__(self, number: int, source: Map) -> None:
        self.number = number
        self.source = source
        self.do: str = source.get("do", "")
        self.name = f"{number}-{self.do}"  # in test ids and messages
        self.where = source.at("do")

    @property
    def pointers(self) -> list[Pointer]:
        return [pointer for pointer in (self.origin, self.output) if pointer]

    def changed(self, **attributes: Any) -> Self:
        """Return a copy with other values for some attributes, or the action itself if it has those values."""
        if attributes.items() <= vars(self).items():
            return self
        action = copy(self)
        vars(action).update(attributes)
        return action


class FileCopy(Action):
    """A filecopy action, which copies a file from one pointer to another. By default the copy keeps its name."""

    def __init__(self, number: int, source: Map, owner: ActionOwner) -> None:
        super().__init__(number, source)
        self.origin = owner.pointer(source.child("origin"))
        name = os.path.basename(self.origin.place.file) if self.origin else None
        self.output = owner.pointer(source.child("destination"), name)


class LoadColumn:
    """A column that a load fills. An export gives it no `type`, so the table's own type reads its text."""

    type = column_type("text")
    expression: str | None = None  # the SQL of a raw column

    def __init__(self, name: str, where: Position) -> None:
        self.name = name
        self.where = where
        self.type_where = where


class Column(LoadColumn):
    """One entry of a json action's `cols`."""

    def __init__(self, source: Map) -> None:
        super().__init__(sql_name(source["name"]), source.at("name"))
        self.source = source
        self.type = column_type(source.get("type", "text"), source.get("format"))
        self.type_where = source.at("type")
        self.origin: str = source.get("from", "")
        self.data: Any = source.get("data")
        # The JMESPath. It is None too for a column that gets the whole value.
        self.path: str | None = None if self.origin == "const" else self.data
        if self.type.is_raw and self.data is not None:
            self.expression = str(self.data)


class JsonLoad(Action):
    """A json action, which loads saved replies into the task's table."""

    def __init__(self, number: int, source: Map, owner: ActionOwner) -> None:
        super().__init__(number, source)
        self.origin = owner.pointer(source.child("origin"))
        self.is_index: bool = source.child("origin").get("file_is_index", False)
        self.extract: str | None = source.get("extract")
        self.columns = tuple(Column(entry) for entry, _ in source.entries("cols") if "name" in entry)
        self.value_columns = tuple(column for column in self.columns if not column.type.is_raw)
        self.keys = _column_names(source, "pkcols")
        self.strategy: str = source.get("strategy", "merge")
        self.deleted: str | None = source.get("deleted")  # a JMESPath
        self.newest = next(iter(_column_names(source, "newest")), None)
        self.within = _column_names(source, "within")


def _column_names(source: Map, key: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(sql_name(name) for name, _ in source.entries(key)))


class Import(Action):
    """An action that fills the task's table from a source other than an API."""

    columns: tuple[WrittenName, ...]
    keys: tuple[WrittenName, ...] = ()  # none where rows are only inserted


class Export(Import):
    """An export action, which copies the result of a query on another database."""

    def __init__(self, number: int, source: Map, owner: ActionOwner) -> None:
        super().__init__(number, source)
        self.columns = written_names(source, "cols")
        self.keys = written_names(source, "pkcols")
        self.query = next(iter(sql_files(source, "file", owner.folder)), None)  # in the dialect of the source
        self.is_direct = source.get("to") == "direct"
        self.is_incremental = source.get("changedetection") == "ts"
        self.time_column: str | None = source.get("ts_col")
        # The query's column that gives dapu its watermark is `ts_col`, or else the one after `cols`.
        written = [column.text for column in self.columns]
        self.time_index = written.index(self.time_column) if self.time_column in written else len(written)
        has_own_time = self.is_incremental and self.time_index == len(written)
        self.width = len(written) + has_own_time  # how many columns the query must give


class Excel(Import):
    """An excel action, which loads the rows of a workbook."""

    def __init__(self, number: int, source: Map, owner: ActionOwner) -> None:
        super().__init__(number, source)
        filled = [column for column, _ in source.entries("cols") if "from" in column]
        self.columns = tuple(name for column in filled for name in written_names(column, "name"))
        deletes_a_period = source.get("delete", "month") in ("day", "month", "year")
        date_columns = written_names(source, "delete_date_column") if deletes_a_period else ()
        self.date_column = next(iter(date_columns), None)


class SqlAction(Action):
    """An action that runs SQL in the warehouse."""

    files: tuple[SqlFile, ...] = ()  # all that it may run
    placeholders: dict[str, str]  # what it fills beside the task's schema and table, by the name in the braces


class RunSql(SqlAction):
    """A runsql action, which runs SQL files in the warehouse."""

    def __init__(self, number: int, source: Map, owner: ActionOwner) -> None:
        super().__init__(number, source)
        self.files = sql_files(source, "file", owner.folder)
        self.placeholders = {key: ", ".join(name for name, _ in source.entries(key)) for key in COLUMN_LISTS}


class Shadow(SqlAction):
    """A shadow action, which builds a new table beside the task's and then swaps the two."""

    def __init__(self, number: int, source: Map, owner: ActionOwner) -> None:
        super().__init__(number, source)
        queries = sql_files(source, "input", owner.folder)[:1]
        self.query = next(iter(queries), None)
        self.steps = {step: sql_files(source, step, owner.folder) for step in SHADOW_STEPS}
        self.files = queries + tuple(file for files in self.steps.values() for file in files)
        self.keys = written_names(source, "pkcol")
        self.table = f"{owner.folder.name}__shadow"
        self.placeholders = {"target_table_shadow": self.table}


class History(SqlAction):
    """A history action, which keeps every version of the rows of the table `today` in the task's table."""

    def __init__(self, number: int, source: Map, owner: ActionOwner) -> None:
        super().__init__(number, source)
        self.placeholders = {}
        self.keys = written_names(source, "key_columns")
        self.columns = self.keys + written_names(source, "data_columns")
        self.today = next(iter(written_names(source, "imp") + written_names(source, "curr")), None)
        if self.today and "." not in self.today.text:
            self.today = WrittenName(f"{owner.folder.parent.name}.{self.today.text}", self.today.where)
