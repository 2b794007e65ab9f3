"""A load's rows as SQL sees them before they are merged: inside the statement, or in a temporary table.

Such a FROM item is called a source. Each of its rows has a NUMBER, and a field of the table's type for each column.
"""

from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any

from pytest_haulwork.core import jsontext
from pytest_haulwork.database.sql.database import Database
from pytest_haulwork.database.sql.names import text_literal
from pytest_haulwork.database.tables.table import Batch, TableColumn
from pytest_haulwork.definitions.actions import LoadColumn
from pytest_haulwork.definitions.columns.texts import JSON

ALIAS = "haulwork"
NUMBER = "haulwork_row"

_NULL = "\\N"
_ESCAPES = {"\\": "\\\\", "\t": "\\t", "\n": "\\n", "\r": "\\r"}


def field_of(index: int) -> str:
    return f"haulwork_{index}"


def inline_source(columns: Sequence[LoadColumn], targets: dict[str, TableColumn], batch: Batch) -> str:
    """Return a source that holds a batch as JSON. Each type reads its text as it would in COPY."""
    names = [NUMBER, *map(field_of, range(len(columns)))]
    rows = zip(batch.rows, *_with_arrays_as_text(columns, batch), strict=True)
    records = [dict(zip(names, row, strict=True)) for row in rows]
    selected = [NUMBER]
    typed = [f"{NUMBER} int"]
    for column, field in zip(columns, names[1:], strict=True):
        target = targets[column.name]
        is_json = target.kind is JSON  # the function would take JSON's text for a JSON string
        selected.append(f"{field}::{target.declared}" if is_json else field)
        typed.append(f"{field} {'text' if is_json else target.declared}")
    function = f"json_to_recordset({text_literal(jsontext.dumps(records).decode())})"
    return f"(SELECT {', '.join(selected)} FROM {function} AS r({', '.join(typed)})) {ALIAS}"


def filtered(source: str, condition: str) -> str:
    """Return a source of those rows that meet the condition."""
    return f"(SELECT * FROM {source} WHERE {condition}) {ALIAS}"


def is_among(rows: Iterable[int]) -> str:
    """Return the condition that an incoming row is one of these, which PostgreSQL tests with a hash table."""
    if isinstance(rows, range):
        return f"{ALIAS}.{NUMBER} >= {rows.start} AND {ALIAS}.{NUMBER} < {rows.stop}"
    numbers = ",".join(map(str, rows))
    return f"EXISTS (SELECT FROM unnest('{{{numbers}}}'::int[]) AS listed(n) WHERE n = {ALIAS}.{NUMBER})"


def copy_batches(
    database: Database, target: str, columns: Sequence[LoadColumn], batches: Iterable[Batch], *, numbered: bool
) -> None:
    """COPY batches into a table and its list of columns. The server stores one while the next is converted."""
    with database.connection.cursor().copy(f"COPY {target} FROM STDIN".encode()) as copy:
        for batch in batches:
            cells = _with_arrays_as_text(columns, batch)
            rows = zip(*map(_copy_fields, [list(batch.rows), *cells] if numbered else cells), strict=True)
            copy.write(("\n".join(map("\t".join, rows)) + "\n").encode())


def _with_arrays_as_text(columns: Sequence[LoadColumn], batch: Batch) -> list[list[Any]]:
    sendable = []
    for column, values in zip(columns, batch.columns, strict=True):
        if column.type.is_array:
            values = [None if items is None else "{" + ",".join(map(_item_text, items)) + "}" for items in values]
        sendable.append(values)
    return sendable


def _item_text(item: Any) -> str:
    if item is None:
        return "NULL"
    escaped = jsontext.as_text(item).replace("\\", "\\\\").replace('"', '\\"')
    return f'"{escaped}"'


def _copy_fields(values: list[Any]) -> list[str]:
    """Return a column in COPY's text format. Beside NULLs, it holds only text, or only numbers and booleans."""
    first = next((value for value in values if value is not None), None)
    if isinstance(first, str):
        return _escaped(values)
    if isinstance(first, Decimal):
        return [_NULL if value is None else str(value) for value in values]
    # PostgreSQL reads JSON's spelling, and the encoder is quicker than str() on each.
    return jsontext.dumps(values)[1:-1].decode().replace("null", _NULL).split(",")


def _escaped(texts: list[Any]) -> list[str]:
    has_gaps = not all(texts)
    joined = "\0".join([text or "" for text in texts] if has_gaps else texts)  # no value holds a NUL
    fields = texts
    if any(special in joined for special in _ESCAPES):
        for special, escape in _ESCAPES.items():
            joined = joined.replace(special, escape)
        fields = joined.split("\0")
    if not has_gaps:
        return fields
    return [_NULL if text is None else field for text, field in zip(texts, fields, strict=True)]
