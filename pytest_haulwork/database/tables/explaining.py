"""From PostgreSQL's refusal of a load to the record, the column and a remedy."""

import re
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import psycopg
from psycopg import errors

from pytest_haulwork.core.findings import DataFault, Fault
from pytest_haulwork.core.masking import excerpt, hide_value, show
from pytest_haulwork.database.catalog.model import CatalogConstraint
from pytest_haulwork.database.sql.database import Database, fault_from, is_about_data, reason_of
from pytest_haulwork.database.sql.names import text_literal
from pytest_haulwork.database.tables.incoming import ALIAS, NUMBER, IncomingRows, InlineRows, field_of
from pytest_haulwork.database.tables.statements import find_refused_row, try_in_savepoint
from pytest_haulwork.database.tables.table import Batch, Load, LoadColumn, MissingParent, RowOrigins, cannot_hold
from pytest_haulwork.database.tables.traits import TableTraits
from pytest_haulwork.definitions.columns.kind import EMPTY_AS_NULL, BadValue
from pytest_haulwork.definitions.task import Task

_ROW_REMEDIES: dict[type[psycopg.Error], str] = {
    errors.StringDataRightTruncation: "widen the column in a new ver/ file, or make it text",
    errors.NumericValueOutOfRange: "widen the column in a new ver/ file: bigint, or numeric",
    errors.NotNullViolation: "allow NULL in the column, or give a default in `data`, as in \"name || 'none'\"",
    errors.UniqueViolation: "make `pkcols` and the table's unique constraints agree",
    errors.CheckViolation: "change the CHECK in a new ver/ file, or map the value in `data`",
    errors.ProgramLimitExceeded: "leave the long column out of the key or index, or shorten the value in `data`",
}
_OTHER_REMEDY = "correct the path or the column's type"
_PARENT = """SELECT (pg_identify_object_as_address('pg_class'::regclass, confrelid, 0)).object_names, ARRAY(
        SELECT attname::text FROM unnest(confkey) WITH ORDINALITY AS listed(number, place)
        JOIN pg_attribute ON attrelid = confrelid AND attnum = number ORDER BY place)
    FROM pg_constraint WHERE conrelid = to_regclass(quote_ident(%s) || '.' || quote_ident(%s)) AND conname = %s"""


class RefusalExplainer:
    """Turns PostgreSQL's errors into faults. It sends queries, so the transaction must still be usable."""

    def __init__(self, database: Database, task: Task, load: Load, table: TableTraits) -> None:
        self._database = database
        self._task = task
        self._load = load
        self._table = table
        self._columns = load.value_columns
        self._fields = {column.name: field_of(index) for index, column in enumerate(self._columns)}

    def check_values(self, batches: Iterable[Batch], columns: Sequence[LoadColumn] | None = None) -> None:
        """Raise for the first value that its column's type refuses. The batches hold `columns`, by default all."""
        columns = self._columns if columns is None else columns
        for batch in batches:
            inline = InlineRows(columns, self._table.columns, batch)
            unreadable = partial(self._unreadable, inline)
            if unreadable(batch.rows) and (refused := find_refused_row(batch.rows, unreadable)):
                raise self._bad_value(inline, columns, batch, *refused)

    def own_foreign_key(self, error: psycopg.Error) -> CatalogConstraint | None:
        """Return the table's foreign key that the error is about, if any."""
        constraint = self._table.constraints.get(error.diag.constraint_name or "")
        is_missed = isinstance(error, errors.ForeignKeyViolation)
        return constraint if constraint and constraint.parent and is_missed else None

    def bad_row(self, incoming: IncomingRows, origins: RowOrigins, row: int, error: psycopg.Error) -> Fault:
        """Return the fault for a row whose values the types take, but not the table."""
        if not is_about_data(error):
            raise error
        origin = origins.describe(row)
        name = error.diag.column_name if error.diag.table_name == self._task.table else None
        if isinstance(error, errors.NotNullViolation) and name and name not in self._fields:
            message = f"column `{name}` is NOT NULL, and `cols` gives it no value"
            return Fault(self._load.source.at("cols"), message, "add it to `cols`, or give it a DEFAULT")
        constraint = self._table.constraints.get(error.diag.constraint_name or "")
        names = constraint.columns if constraint else (name,)
        blamed = [column for column in self._columns if column.name in names]
        values = self._values_of(incoming, row)
        if len(blamed) == 1:
            return self._value_fault(blamed[0], values[blamed[0].name], error, origin)
        remedy = self._remedy_for(error) or "correct the record's path, or the table's DDL"
        fault = fault_from(error, self._load.where, f"PostgreSQL refuses {origin}", remedy, f"row: {show(values, 400)}")
        if isinstance(fault, DataFault):
            fault.columns = tuple(column.name for column in blamed)
        return fault

    def find_orphan(self, incoming: IncomingRows, error: psycopg.Error) -> int | None:
        """Return the first row with the key that a foreign key misses, if it can be found."""
        constraint = self.own_foreign_key(error)
        key = _key_in(error)
        if not (constraint and key and all(name in self._fields for name in constraint.columns)):
            return None
        fields = ", ".join(self._fields[name] for name in constraint.columns)
        query = f"SELECT min({NUMBER}) FROM {incoming.relation(incoming.rows)} WHERE concat_ws(', ', {fields}) = "
        row: int | None = self._database.execute(query + text_literal(key)).fetchall()[0][0]
        return row

    def missing_parent(self, incoming: IncomingRows, origins: RowOrigins, error: psycopg.Error) -> Fault:
        """Return the fault for a row that lacks its parent, also where a trigger has written that row."""
        diag = error.diag
        found = self._database.execute(_PARENT, (diag.schema_name, diag.table_name, diag.constraint_name)).fetchall()
        if not found:  # a trigger has raised it
            raise error
        address, parent_columns = found[0]
        parent = ".".join(address)
        constraint = self.own_foreign_key(error)
        columns = [column for column in self._columns if constraint and column.name in constraint.columns]
        key = _key_in(error)
        wanted = f"with {_grouped(', '.join(parent_columns), parent_columns)}"
        if key:
            shown = hide_value(key, *parent_columns, *(column.name for column in columns))
            wanted += f" = {_grouped(excerpt(shown), parent_columns)}"
        else:
            wanted += " as given"
        child = f"{diag.schema_name}.{diag.table_name}"
        message = f"{parent} has no row {wanted}, which the foreign key {diag.constraint_name} of {child} needs"
        row = self.find_orphan(incoming, error)
        details = [] if row is None else [f"in {origins.describe(row)}"]
        where = columns[0].where if columns else self._load.where
        fault = MissingParent(where, message, "load that row first", *details)
        fault.parent = parent
        fault.columns = tuple(column.name for column in columns)
        return fault

    def row_still_needed(self, error: psycopg.Error, key: str) -> Fault:
        """Return the fault for a row that another refers to, and that the action's `key` would delete."""
        if not isinstance(error, errors.ForeignKeyViolation | errors.RestrictViolation):
            raise error
        cause = "`strategy: replace`"
        remedy = "give the foreign key an ON DELETE rule in a new ver/ file"
        if key == "strategy":
            remedy = f"use `strategy: merge`, or {remedy}"
        else:
            cause = f"`{key}`"
        lead = f"{cause} would delete a row that {error.diag.schema_name}.{error.diag.table_name} refers to"
        return fault_from(error, self._load.source.at(key), lead, remedy)

    def _remedy_for(self, error: psycopg.Error) -> str | None:
        if isinstance(error, errors.UniqueViolation) and self._load.strategy == "append":
            return "use `strategy: merge`, or drop the unique constraint in a new ver/ file"
        if isinstance(error, errors.CheckViolation) and not error.diag.constraint_name:
            return "add a partition for that value, or a DEFAULT one, in a new ver/ file"
        return _ROW_REMEDIES.get(type(error))

    def _unreadable(self, inline: InlineRows, rows: range, only: int | None = None) -> psycopg.Error | None:
        query = f"SELECT count({ALIAS}.*) FROM {inline.relation(rows, only)}"
        return try_in_savepoint(self._database, lambda: self._database.execute(query))

    def _bad_value(
        self, inline: InlineRows, columns: Sequence[LoadColumn], batch: Batch, row: int, error: psycopg.Error
    ) -> Fault:
        origin = batch.origins.describe(row)
        for index, column in enumerate(columns):
            if own_error := self._unreadable(inline, range(row, row + 1), only=index):
                value = batch.columns[index][row - batch.first_row]
                return self._value_fault(column, column.type.converter.unconverted(value), own_error, origin)
        return fault_from(error, self._load.where, f"PostgreSQL refuses {origin}", _OTHER_REMEDY)

    def _value_fault(self, column: LoadColumn, value: Any, error: psycopg.Error, origin: str) -> DataFault:
        target = self._table.columns[column.name]
        sqlstate = error.sqlstate or ""
        remedy = self._remedy_for(error) or _OTHER_REMEDY
        if value == "" and isinstance(error, errors.InvalidDatetimeFormat | errors.InvalidTextRepresentation):
            remedy = EMPTY_AS_NULL
        elif target.is_array and not column.type.is_array:
            remedy = "add [] to the column's `type`"
        return cannot_hold(self._task, column, target, value, BadValue(reason_of(error), remedy, sqlstate), origin)

    def _values_of(self, incoming: IncomingRows, row: int) -> dict[str, Any]:
        selected = ", ".join(f"to_json({field})" for field in self._fields.values())
        cursor = self._database.execute(f"SELECT {selected} FROM {incoming.relation(range(row, row + 1))}")
        return dict(zip(self._fields, cursor.fetchall()[0], strict=True))


def _key_in(error: psycopg.Error) -> str | None:
    """Return the key's value in the error. PostgreSQL leaves it out for a user who may not read those columns."""
    found = re.search(r"(?s)\)=\((.*)\)", error.diag.message_detail or "")
    return found[1] if found else None


def _grouped(text: str, columns: list[str]) -> str:
    return f"({text})" if len(columns) > 1 else text
