"""Showing stored values as a person would write them, and reading written values as the table would hold them."""

import csv
from collections.abc import Iterable, Sequence
from datetime import date, datetime, time
from decimal import Decimal
from typing import Any

from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Fault, Position, suggest
from pytest_haulwork.core.masking import show_value
from pytest_haulwork.database.tables.table import Row, Table, TableColumn, find_column
from pytest_haulwork.definitions.columns.kind import never_equal, types_in
from pytest_haulwork.definitions.columns.texts import JSON

UNLISTED: Any = type("Unlisted", (), {})()  # a column that an expected row leaves out
SAMPLE = 5  # the most rows that a finding shows

_SHOWN_OF_A_VALUE = 120


class Cell(str):
    """Text from a CSV file, which has no other type."""

    __slots__ = ()


def named_column(columns: dict[str, TableColumn], name: str, where: Position) -> TableColumn:
    """Return the column of this name. Raises Fault if the table has none."""
    if (column := find_column(columns, name)) is None:
        raise Fault(where, f"the table has no column `{name}`", suggest(name, columns))
    return column


def as_json_value(value: Any) -> Any:
    """Return a stored value as a JSON value."""
    if isinstance(value, datetime | date | time):
        return value.isoformat()
    if isinstance(value, Decimal) and not value.is_finite():
        return str(value)
    if isinstance(value, list):
        return [as_json_value(item) for item in value]
    return str(value) if isinstance(value, Cell) else value


def show_cell(name: str, value: Any, most: int = _SHOWN_OF_A_VALUE) -> str:
    """Return a value of the named column for a message, masked if it is hidden."""
    return show_value(as_json_value(value), name, most=most)


def show_row(names: Iterable[str], row: Iterable[Any]) -> str:
    """Return a row as it would be written in `expect.rows`."""
    cells = [f"{name}: {show_cell(name, value)}" for name, value in zip(names, row, strict=True)]
    return "{" + ", ".join(cells) + "}"


def sample_lines(names: Sequence[str], rows: Sequence[Row], count: int | None = None) -> tuple[str, ...]:
    """Return the first rows as a finding's details. `count` is the number of all rows, if `rows` are only some."""
    lines = [show_row(names, row) for row in rows[:SAMPLE]]
    others = (len(rows) if count is None else count) - len(lines)
    if others > 0:
        lines.append(f"and {others:,} more")
    return tuple(lines)


def read_json_rows(table: Table, names: list[str]) -> list[Row]:
    """Return the named columns of a table's rows, as JSON values."""
    known = table.columns()
    columns = [known[name] for name in names]
    rows: list[Row] = []
    for part in table.parts(columns):
        cells = zip(columns, zip(*part, strict=True), strict=True)
        plain_cells = [values if column.kind.is_plain else map(as_json_value, values) for column, values in cells]
        rows += zip(*plain_cells, strict=True)
    return rows


def comparable_stored(column: TableColumn, values: Iterable[Any]) -> Iterable[Any]:
    """Return stored values in a hashable form, to compare with those of `comparable_written`."""
    if column.is_array:
        return map(jsontext.frozen, values)
    return column.kind.comparable(values, column)


def comparable_rows(columns: list[TableColumn], rows: list[Row]) -> list[Row]:
    """Return stored rows in a hashable form."""
    if not (rows and columns):
        return rows
    cells = zip(*rows, strict=True)
    return list(zip(*map(comparable_stored, columns, cells), strict=True))


def comparable_written(column: TableColumn, values: Sequence[Any]) -> Sequence[Any]:
    """Return the values that a user has written for a column, in the form of `comparable_stored`.

    Nothing is rounded or trimmed to fit: what is no value of the column equals nothing in it.
    """
    if not column.is_array and types_in(values) <= column.kind.directly_comparable_types(column):
        return values
    return [value if value is None or value is UNLISTED else _written_value(column, value) for value in values]


def _written_value(column: TableColumn, value: Any) -> Any:
    if not column.is_array:
        typed = column.kind.read_cell(str(value)) if isinstance(value, Cell) else value
        return column.kind.read_written(typed, column)
    if isinstance(value, Cell) and value.startswith("{") and value.endswith("}"):  # as PostgreSQL prints an array
        items = next(csv.reader([value[1:-1]], escapechar="\\"), [])
        value = [None if item == "NULL" else item for item in items]
    elif isinstance(value, Cell):
        value = JSON.read_cell(str(value))
    return jsontext.frozen(_written_item(column, value)) if isinstance(value, list) else never_equal(value)


def _written_item(column: TableColumn, item: Any) -> Any:
    if item is None:
        return None
    if isinstance(item, list):  # a further dimension, or a JSON list
        return [_written_item(column, inner) for inner in item]
    return column.kind.read_written(item, column)
