"""The model of a json action."""

from typing import Any

from msgspec import Struct

from pytest_haulwork.core.findings import Position
from pytest_haulwork.definitions.actions.base import Action, Pointer, Surroundings
from pytest_haulwork.definitions.coltypes import ColumnType, column_type, sql_name
from pytest_haulwork.definitions.yamlfile import Map


class Column(Struct, frozen=True):
    name: str
    origin: str
    data: Any
    type: ColumnType
    source: Map

    @property
    def where(self) -> Position:
        return self.source.at("name")

    @property
    def path(self) -> str | None:
        return None if self.origin == "const" else self.data


class JsonLoad(Action, frozen=True):
    origin: Pointer | None
    is_index: bool
    extract: str | None
    columns: tuple[Column, ...]
    keys: tuple[str, ...]
    strategy: str

    @property
    def value_columns(self) -> tuple[Column, ...]:
        """The columns that get a value, as opposed to an SQL expression."""
        return tuple(column for column in self.columns if column.type.conversion != "raw")


def read_json_load(number: int, source: Map, around: Surroundings) -> JsonLoad:
    columns = tuple(
        Column(sql_name(col["name"]), col.get("from", ""), col.get("data"), column_type(col.get("type", "text")), col)
        for col, _ in source.entries("cols")
        if "name" in col
    )
    return JsonLoad(
        number,
        "json",
        source,
        origin=around.pointer(source.child("origin")),
        is_index=source.child("origin").get("file_is_index", False),
        extract=source.get("extract"),
        columns=columns,
        keys=tuple(dict.fromkeys(sql_name(name) for name, _ in source.entries("pkcols"))),
        strategy=source.get("strategy", "merge"),
    )
