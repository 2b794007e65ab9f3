"""The model of each kind of action but restapi, and how it is read from a checked mapping.

Anything may be missing from that mapping, because the gate judges broken files too.
Each part keeps the mapping it was read from, which knows its lines.
"""

import os
from pathlib import Path
from typing import Any

from msgspec import Struct

from pytest_haulwork.core.findings import Position
from pytest_haulwork.core.textfiles import read_text
from pytest_haulwork.definitions.columns.types import ColumnType, column_type
from pytest_haulwork.definitions.keys.task import SHADOW_STEPS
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
        """The line of the pointer's `file`."""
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


class Action(Struct, frozen=True):
    """An item of a task's `actions`. An action that a plugin or an agent supplies has only this class."""

    number: int
    do: str
    source: Map

    @property
    def name(self) -> str:
        """The action's name in test ids and messages, such as `1-restapi`."""
        return f"{self.number}-{self.do}"

    @property
    def where(self) -> Position:
        """The line of the action's `do`."""
        return self.source.at("do")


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


def sql_files(source: Map, key: str, folder: Path) -> tuple[SqlFile, ...]:
    """Return the files under a key that holds one name or a list of them, relative to `folder`."""
    return tuple(SqlFile(folder / name, where, may_be_a_dump=key == "setup") for name, where in source.entries(key))


class FileCopy(Action, frozen=True):
    """A filecopy action, which copies a file from one pointer to another."""

    origin: Pointer | None
    destination: Pointer | None


def read_filecopy(number: int, source: Map, owner: ActionOwner) -> FileCopy:
    """Return the model of a filecopy action. By default the copy keeps the file's name."""
    origin = owner.pointer(source.child("origin"))
    name = os.path.basename(origin.place.file) if origin else None
    destination = owner.pointer(source.child("destination"), name)
    return FileCopy(number, "filecopy", source, origin, destination)


class Column(Struct, frozen=True):
    """One entry of `cols`. `origin` is its `from`."""

    name: str
    origin: str
    data: Any
    type: ColumnType
    source: Map

    @property
    def where(self) -> Position:
        """The line of the column's `name`."""
        return self.source.at("name")

    @property
    def type_where(self) -> Position:
        """The line of the column's `type`."""
        return self.source.at("type")

    @property
    def expression(self) -> str | None:
        """The SQL of a raw column."""
        return None if self.data is None else str(self.data)

    @property
    def path(self) -> str | None:
        """The JMESPath in `data`. None for a constant, and for a column that gets the whole value."""
        return None if self.origin == "const" else self.data


class JsonLoad(Action, frozen=True):
    """A json action, which loads saved replies into the task's table. `keys` are its `pkcols`."""

    origin: Pointer | None
    is_index: bool
    extract: str | None
    columns: tuple[Column, ...]
    keys: tuple[str, ...]
    strategy: str
    deleted: str | None = None  # a JMESPath
    newest: str | None = None  # a column's name
    within: tuple[str, ...] = ()  # columns' names

    @property
    def value_columns(self) -> tuple[Column, ...]:
        """The columns that get a value, as opposed to an SQL expression."""
        return tuple(column for column in self.columns if not column.type.is_raw)


def read_json_load(number: int, source: Map, owner: ActionOwner) -> JsonLoad:
    """Return the model of a json action."""
    columns = tuple(_read_column(entry) for entry, _ in source.entries("cols") if "name" in entry)
    return JsonLoad(
        number,
        "json",
        source,
        origin=owner.pointer(source.child("origin")),
        is_index=source.child("origin").get("file_is_index", False),
        extract=source.get("extract"),
        columns=columns,
        keys=_column_names(source, "pkcols"),
        strategy=source.get("strategy", "merge"),
        deleted=source.get("deleted"),
        newest=next(iter(_column_names(source, "newest")), None),
        within=_column_names(source, "within"),
    )


def _column_names(source: Map, key: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(sql_name(name) for name, _ in source.entries(key)))


def _read_column(source: Map) -> Column:
    return Column(
        name=sql_name(source["name"]),
        origin=source.get("from", ""),
        data=source.get("data"),
        type=column_type(source.get("type", "text"), source.get("format")),
        source=source,
    )


class Import(Action, frozen=True):
    """An action that fills the task's table from a source other than an API."""

    columns: tuple[WrittenName, ...]
    keys: tuple[WrittenName, ...]  # none where rows are only inserted


class Export(Import, frozen=True):
    """An export action, which copies the result of a query on another database."""

    query: SqlFile | None  # for the source's database, in its dialect
    is_direct: bool
    is_incremental: bool
    time_column: str | None

    @property
    def time_index(self) -> int:
        """The index of the query's column that gives dapu its watermark: `ts_col`, or else the one after `cols`."""
        written = [column.text for column in self.columns]
        return written.index(self.time_column) if self.time_column in written else len(written)

    @property
    def width(self) -> int:
        """How many columns its query must give."""
        has_own_time = self.is_incremental and self.time_index == len(self.columns)
        return len(self.columns) + has_own_time


class Excel(Import, frozen=True):
    """An excel action, which loads the rows of a workbook."""

    date_column: WrittenName | None  # where old rows are deleted by their period


def read_export(number: int, source: Map, owner: ActionOwner) -> Export:
    """Return the model of an export action."""
    return Export(
        number,
        "export",
        source,
        columns=written_names(source, "cols"),
        keys=written_names(source, "pkcols"),
        query=next(iter(sql_files(source, "file", owner.folder)), None),
        is_direct=source.get("to") == "direct",
        is_incremental=source.get("changedetection") == "ts",
        time_column=source.get("ts_col"),
    )


def read_excel(number: int, source: Map, owner: ActionOwner) -> Excel:
    """Return the model of an excel action."""
    filled = [column for column, _ in source.entries("cols") if "from" in column]
    deletes_a_period = source.get("delete", "month") in ("day", "month", "year")
    date_columns = written_names(source, "delete_date_column") if deletes_a_period else ()
    return Excel(
        number,
        "excel",
        source,
        columns=tuple(name for column in filled for name in written_names(column, "name")),
        keys=(),
        date_column=next(iter(date_columns), None),
    )


class SqlAction(Action, frozen=True):
    """An action that runs SQL in the warehouse."""

    files: tuple[SqlFile, ...]  # all that it may run
    placeholders: dict[str, str]  # what it fills beside the task's schema and table, by the name in the braces


class RunSql(SqlAction, frozen=True):
    """A runsql action, which runs SQL files in the warehouse."""


def read_runsql(number: int, source: Map, owner: ActionOwner) -> RunSql:
    """Return the model of a runsql action."""
    placeholders = {key: ", ".join(name for name, _ in source.entries(key)) for key in COLUMN_LISTS}
    return RunSql(number, "runsql", source, files=sql_files(source, "file", owner.folder), placeholders=placeholders)


class Shadow(SqlAction, frozen=True):
    """A shadow action, which builds a new table beside the task's and then swaps the two."""

    table: str  # the name of that table
    query: SqlFile | None
    keys: tuple[WrittenName, ...]
    steps: dict[str, tuple[SqlFile, ...]]  # by their key, such as `afternew`


def read_shadow(number: int, source: Map, owner: ActionOwner) -> Shadow:
    """Return the model of a shadow action."""
    table = f"{owner.folder.name}__shadow"
    queries = sql_files(source, "input", owner.folder)[:1]
    steps = {step: sql_files(source, step, owner.folder) for step in SHADOW_STEPS}
    step_files = [file for files in steps.values() for file in files]
    return Shadow(
        number,
        "shadow",
        source,
        files=(*queries, *step_files),
        placeholders={"target_table_shadow": table},
        table=table,
        query=next(iter(queries), None),
        keys=written_names(source, "pkcol"),
        steps=steps,
    )


class History(SqlAction, frozen=True):
    """A history action, which keeps every version of the rows of the table `today` in the task's table."""

    today: WrittenName | None  # with its schema
    keys: tuple[WrittenName, ...]
    columns: tuple[WrittenName, ...]  # the keys, and then the others


def read_history(number: int, source: Map, owner: ActionOwner) -> History:
    """Return the model of a history action."""
    keys = written_names(source, "key_columns")
    return History(
        number,
        "history",
        source,
        files=(),
        placeholders={},
        today=_today(source, owner),
        keys=keys,
        columns=keys + written_names(source, "data_columns"),
    )


def _today(source: Map, owner: ActionOwner) -> WrittenName | None:
    for table in written_names(source, "imp") + written_names(source, "curr"):
        if "." in table.text:
            return table
        return WrittenName(f"{owner.folder.parent.name}.{table.text}", table.where)
    return None
