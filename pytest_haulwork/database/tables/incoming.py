"""A load's rows as SQL sees them before they are merged: inside the statement, or in a temporary table."""

from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any, Protocol

from pytest_haulwork.core import jsontext
from pytest_haulwork.database.sql.database import Database
from pytest_haulwork.database.sql.names import quoted, text_literal
from pytest_haulwork.database.tables.table import Batch, LoadColumn, TableColumn
from pytest_haulwork.definitions.columns.documents import JSON

ALIAS = "haulwork"
NUMBER = "haulwork_row"

_TEMPORARY = "pg_temp.haulwork_stage"
_NULL = "\\N"
_ESCAPES = {"\\": "\\\\", "\t": "\\t", "\n": "\\n", "\r": "\\r"}


def field_of(index: int) -> str:
    """Return the name in SQL of the field that holds one of the `value_columns`."""
    return f"haulwork_{index}"


class IncomingRows(Protocol):
    """A load's rows in SQL. Each has its NUMBER, and a field of the table's type for each of the `value_columns`."""

    rows: range

    def relation(self, rows: range) -> str:
        """Return the FROM item for some of the rows."""


class InlineRows:
    """One batch, as JSON in the statement. Each type reads its text as it would in COPY."""

    def __init__(self, columns: Sequence[LoadColumn], targets: dict[str, TableColumn], batch: Batch) -> None:
        self.rows = batch.rows
        self._targets = [targets[column.name] for column in columns]
        self._values = _with_arrays_as_text(columns, batch)

    def relation(self, rows: range, only: int | None = None) -> str:
        """Return the FROM item for some of the rows. `only` is the index of the one column that is wanted."""
        indexes = range(len(self._targets)) if only is None else [only]
        names = [NUMBER, *map(field_of, indexes)]
        start = rows.start - self.rows.start
        cells = [self._values[index][start : start + len(rows)] for index in indexes]
        records = [dict(zip(names, row, strict=True)) for row in zip(rows, *cells, strict=True)]
        selected = [NUMBER]
        typed = [f"{NUMBER} int"]
        for index in indexes:
            target = self._targets[index]
            field = field_of(index)
            # The function would take JSON's text for a JSON string.
            is_json = target.kind is JSON
            selected.append(f"{field}::{target.declared}" if is_json else field)
            typed.append(f"{field} {'text' if is_json else target.declared}")
        function = f"json_to_recordset({text_literal(jsontext.dumps(records).decode())})"
        return f"(SELECT {', '.join(selected)} FROM {function} AS r({', '.join(typed)})) {ALIAS}"


class TemporaryRows:
    """Any number of batches, in a temporary table."""

    def __init__(self, database: Database, table: str, columns: Sequence[LoadColumn]) -> None:
        self.rows = range(0)
        self._database = database
        self._columns = columns
        self._fields = [field_of(index) for index in range(len(columns))]
        selected = [f"0 AS {NUMBER}"]
        for column, field in zip(columns, self._fields, strict=True):
            selected.append(f"{quoted(column.name)} AS {field}")
        database.execute(f"CREATE TEMP TABLE {_TEMPORARY} AS SELECT {', '.join(selected)} FROM {table} WITH NO DATA")

    def fill(self, batches: Iterable[Batch]) -> None:
        """Copy the batches into the temporary table."""
        count = copy_in(self._database, _TEMPORARY, [NUMBER, *self._fields], self._columns, batches, numbered=True)
        self.rows = range(count)

    def analyze(self, key: Iterable[str]) -> None:
        """Tell the planner about the columns that rows are found by."""
        fields = [field for column, field in zip(self._columns, self._fields, strict=True) if column.name in key]
        self._database.execute(f"ANALYZE {_TEMPORARY} ({', '.join([NUMBER, *fields])})")

    def relation(self, rows: range) -> str:
        """Return the FROM item for some of the rows."""
        return f"(SELECT * FROM {_TEMPORARY} WHERE {NUMBER} >= {rows.start} AND {NUMBER} < {rows.stop}) {ALIAS}"

    def drop(self) -> None:
        """Drop the temporary table."""
        self._database.execute(f"DROP TABLE {_TEMPORARY}")


class RemainingRows:
    """Incoming rows, of which some are left out."""

    def __init__(self, incoming: IncomingRows, left_out: list[int]) -> None:
        self.rows = incoming.rows
        self._incoming = incoming
        self._is_kept = f"NOT {is_among(left_out)}"

    def relation(self, rows: range) -> str:
        """Return the FROM item for those of `rows` that remain."""
        return f"(SELECT * FROM {self._incoming.relation(rows)} WHERE {self._is_kept}) {ALIAS}"


def is_among(rows: Iterable[int]) -> str:
    """Return the condition that an incoming row is one of these, which PostgreSQL tests with a hash table."""
    if isinstance(rows, range):
        return f"{ALIAS}.{NUMBER} >= {rows.start} AND {ALIAS}.{NUMBER} < {rows.stop}"
    numbers = ",".join(map(str, rows))
    return f"EXISTS (SELECT FROM unnest('{{{numbers}}}'::int[]) AS listed(n) WHERE n = {ALIAS}.{NUMBER})"


def copy_in(
    database: Database,
    table: str,
    names: Iterable[str],
    columns: Sequence[LoadColumn],
    batches: Iterable[Batch],
    *,
    numbered: bool = False,
) -> int:
    """Send batches by COPY, and return the number of rows. The server stores one while the next is converted."""
    statement = f"COPY {table} ({', '.join(names)}) FROM STDIN"
    count = 0
    with database.connection.cursor().copy(statement.encode()) as copy:
        for batch in batches:
            cells = _with_arrays_as_text(columns, batch)
            copy.write(_copy_text([list(batch.rows), *cells] if numbered else cells))
            count += batch.size
    return count


def _with_arrays_as_text(columns: Sequence[LoadColumn], batch: Batch) -> list[list[Any]]:
    sendable = []
    for column, values in zip(columns, batch.columns, strict=True):
        if column.type.is_array:
            values = [None if items is None else _array_text(items) for items in values]
        sendable.append(values)
    return sendable


def _array_text(items: list[Any]) -> str:
    return "{" + ",".join(map(_item_text, items)) + "}"


def _item_text(item: Any) -> str:
    if item is None:
        return "NULL"
    escaped = jsontext.as_text(item).replace("\\", "\\\\").replace('"', '\\"')
    return f'"{escaped}"'


def _copy_text(columns: list[list[Any]]) -> bytes:
    """Return rows in COPY's text format. Beside NULLs, a column holds only text, or only numbers and booleans."""
    rows = zip(*map(_copy_fields, columns), strict=True)
    return ("\n".join(map("\t".join, rows)) + "\n").encode()


def _copy_fields(values: list[Any]) -> list[str]:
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
