"""The values of an export that dapu would lose. It writes each into an INSERT as Python prints it."""

from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from pytest_haulwork.actions.context import ExportedRows
from pytest_haulwork.core.findings import Finding
from pytest_haulwork.core.masking import show_value
from pytest_haulwork.database.tables.table import TableColumn
from pytest_haulwork.definitions.columns.documents import JSON
from pytest_haulwork.definitions.columns.kind import convert_each
from pytest_haulwork.definitions.columns.numbers import BOOL, DECIMAL, INT, not_finite
from pytest_haulwork.definitions.columns.texts import TEXT
from pytest_haulwork.definitions.sqlnames import WrittenName
from pytest_haulwork.rules.codes import rule

# PostgreSQL's types by OID, as psycopg2 treats them under dapu.
_FLOATS = frozenset([700, 701])
_NUMERIC = 1700
_NUMBERS = _FLOATS | {20, 21, 23, 26, _NUMERIC}
_BYTEA = 17
_WHOLE_NUMBER_ARRAYS = frozenset([1005, 1007, 1016])  # which Python prints as JSON does
_ARRAYS = _WHOLE_NUMBER_ARRAYS | {651, 1000, 1001, 1002, 1003, 1006, 1009, 1013, 1014, 1015, 1021, 1022, 1028, 1040}
_ARRAYS |= {1041, 1115, 1182, 1183, 1185, 1187, 1231, 1270}
_AS_A_LIST = str.maketrans({"{": "[", "}": "]", ",": ", "})
_TAKE_A_NUMBER = ("citext", "money", "oid")

_DROP = "drop the row and report success"
_AS_TEXT = "select it as text, as with ::text"


def as_dapu_reads(texts: list[str | None], source_type: int) -> list[Any]:
    """Return a column of a query's result as dapu's driver gives it. Most types stay PostgreSQL's text."""
    if source_type in _FLOATS:
        return convert_each(lambda text: not_finite(text) or Decimal(repr(float(text))), texts)
    if source_type == _NUMERIC:  # 3.0 then fits an integer column
        return convert_each(lambda text: not_finite(text) or Decimal(text), texts)
    if source_type in _WHOLE_NUMBER_ARRAYS:
        return convert_each(lambda text: text.translate(_AS_A_LIST).replace("NULL", "None"), texts)
    return texts


def lost_values(column: WrittenName, target: TableColumn, rows: ExportedRows, index: int) -> Iterator[Finding]:
    """Yield at most one finding for the column at `index`. A source's type shows some even without a row."""
    source_type = rows.types[index] if rows.is_from_query else None
    if source_type and (problem := _problem_of_type(source_type, target)):
        yield _finding(column, *problem)
        return
    if source_type and source_type not in _NUMBERS:
        return
    for number, value in enumerate(rows.columns[index], 1):
        if value is not None and (problem := _problem_of_value(value, target, rows.is_from_query)):
            yield _finding(column, *problem, f"{show_value(value, column.name)} in row {number} of {rows.label}")
            return


def _problem_of_type(source_type: int, target: TableColumn) -> tuple[str, str] | None:
    if source_type == _BYTEA:
        return "store the address of a bytea value in memory, and not its bytes", _AS_TEXT
    if source_type in _WHOLE_NUMBER_ARRAYS and target.kind is JSON and not target.is_array:
        return None
    if source_type in _ARRAYS:
        return _array_problem(target)
    return _unquoted_number(target) if source_type in _NUMBERS else None


def _problem_of_value(value: Any, target: TableColumn, is_from_query: bool) -> tuple[str, str] | None:
    if isinstance(value, list):
        return None if target.kind is JSON and not target.is_array else _array_problem(target)
    if isinstance(value, bool):
        fits = target.kind in (BOOL, TEXT) and not target.is_array
        return None if fits else (f"write a boolean, which {target.declared} refuses, {_DROP}", "cast it in the query")
    if isinstance(value, int | Decimal):
        return _unquoted_number(target)
    if (is_from_query or target.kind is DECIMAL) and (spelling := not_finite(value)):
        return f"write {spelling} without quotes, {_DROP}", _AS_TEXT
    return None


def _array_problem(target: TableColumn) -> tuple[str, str]:
    if target.kind is TEXT and not target.is_array:
        return "store an array as Python prints a list", _AS_TEXT
    remedy = "select it with to_json()" if target.kind is JSON else _AS_TEXT
    return f"write an array as Python prints a list, {_DROP}", remedy


def _unquoted_number(target: TableColumn) -> tuple[str, str] | None:
    if (target.kind in (TEXT, INT, DECIMAL) or target.base in _TAKE_A_NUMBER) and not target.is_array:
        return None
    return f"write a number, which {target.declared} refuses, {_DROP}", f"cast it in the query, or {_AS_TEXT}"


def _finding(column: WrittenName, effect: str, remedy: str, *details: str) -> Finding:
    return rule("dapu-export", column.where, f"for column `{column.name}`, dapu would {effect}", remedy, *details)
