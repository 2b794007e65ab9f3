"""Stored values as a person would write them, and written values as the table would hold them."""

import csv
from collections.abc import Callable, Iterable
from datetime import date, datetime, time
from decimal import Decimal
from types import NoneType
from typing import Any

from pytest_haulwork.core import jsontext
from pytest_haulwork.core.masking import show
from pytest_haulwork.tables.isotime import MOMENT_KINDS, parse_moment
from pytest_haulwork.tables.table import Row, Table, TableColumn
from pytest_haulwork.tables.values import parse_number

UNLISTED: Any = type("Unlisted", (), {})()  # a column that an expected row leaves out

_AS_STORED: dict[str, set[type]] = {
    "text": {str, NoneType},
    "bool": {bool, NoneType},
    "int": {int, NoneType},
    "decimal": {int, Decimal, NoneType},
}
_TRUTH = {"true": True, "t": True, "false": False, "f": False}


class Cell(str):
    """Text from a CSV file, which has no other type."""


def plain(value: Any) -> Any:
    """A stored value as JSON."""
    if isinstance(value, datetime | date | time):
        return value.isoformat()
    if isinstance(value, Decimal) and not value.is_finite():
        return str(value)
    return [plain(item) for item in value] if isinstance(value, list) else value


def show_row(names: Iterable[str], row: Iterable[Any]) -> str:
    cells = (str(value) if isinstance(value, Cell) else plain(value) for value in row)
    return "{" + ", ".join(f"{name}: {show(value, 120)}" for name, value in zip(names, cells, strict=True)) + "}"


def stored_keys(column: TableColumn, values: Iterable[Any]) -> Iterable[Any]:
    """Stored values in a hashable form that `written_keys` also gives."""
    if column.kind == "json" or column.is_array:
        return map(jsontext.frozen, values)
    if column.base == "bpchar":
        return (value and value.rstrip(" ") for value in values)
    if column.kind == "decimal":
        return (value if value is None or value.is_finite() else str(value) for value in values)
    return values


def comparable_rows(columns: list[TableColumn], rows: list[Row]) -> list[Row]:
    if not (rows and columns):
        return rows
    return list(zip(*map(stored_keys, columns, zip(*rows, strict=True)), strict=True))


def written_keys(column: TableColumn, values: list[Any]) -> list[Any]:
    """Never rounds or trims to fit: what is no value of the column equals nothing in it."""
    if not column.is_array and column.base != "bpchar" and set(map(type, values)) <= _AS_STORED.get(column.kind, set()):
        return values
    read = _scalar_reader(column)

    def items(value: Any) -> Any:
        is_nested = isinstance(value, list) and column.kind != "json"
        return None if value is None else list(map(items, value)) if is_nested else read(value)

    def array(value: Any) -> Any:
        value = _array_in_a_cell(value) if isinstance(value, Cell) else value
        return list(map(items, value)) if isinstance(value, list) else _unequal(value)

    convert = array if column.is_array else read
    keys = [value if value is None or value is UNLISTED else convert(value) for value in values]
    return list(map(jsontext.frozen, keys)) if column.is_array or column.kind == "json" else keys


def plain_rows(table: Table, names: list[str]) -> list[dict[str, Any]]:
    known, cells = table.columns(), zip(*table.rows(names), strict=True)
    columns = [
        map(plain, values) if known[name].kind in (*MOMENT_KINDS, "decimal") else values
        for name, values in zip(names, cells, strict=False)
    ]
    return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]


def _unequal(value: Any) -> Any:
    return ("no value of this column", jsontext.as_text(value))


def _scalar_reader(column: TableColumn) -> Callable[[Any], Any]:
    kind = column.kind
    if kind in ("int", "decimal"):
        return _number
    if kind == "bool":
        return lambda value: _TRUTH.get(value.lower(), value) if isinstance(value, str) else _truth(value)
    if kind == "json":
        return _json
    if kind in MOMENT_KINDS:
        return lambda value: _moment(kind, _text(value))
    if kind == "uuid":
        return lambda value: _text(value).lower()
    return (lambda value: _text(value).rstrip(" ")) if column.base == "bpchar" else _text


def _text(value: Any) -> str:
    return value if isinstance(value, str) else jsontext.as_text(value)


def _truth(value: Any) -> Any:
    return value if isinstance(value, bool) else _unequal(value)


def _number(value: Any) -> Any:
    if isinstance(value, str):
        return value if (number := parse_number(value)) is None else number
    return value if type(value) in (int, Decimal) else _unequal(value)


def _moment(kind: str, text: str) -> Any:
    return text if (moment := parse_moment(kind, text, exactly=True)) is None else moment


def _json(value: Any) -> Any:
    try:
        return jsontext.loads(str(value)) if isinstance(value, Cell) else value
    except jsontext.NotJson:
        return str(value)


def _array_in_a_cell(text: Cell) -> Any:
    """As JSON, or as PostgreSQL prints it."""
    if text.startswith("{") and text.endswith("}"):
        return [None if item == "NULL" else item for item in next(csv.reader([text[1:-1]], escapechar="\\"), [])]
    return _json(text)
