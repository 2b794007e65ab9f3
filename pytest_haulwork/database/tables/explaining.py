"""From PostgreSQL's refusal of a load to the column, the record and a remedy."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import psycopg
from msgspec import Struct
from psycopg import errors

from pytest_haulwork.core.findings import DataFault, Fault, Finding, suggest
from pytest_haulwork.core.masking import excerpt, hide_value, show
from pytest_haulwork.database.catalog.model import CatalogConstraint
from pytest_haulwork.database.sql.database import Database, fault_from, is_about_data, is_lost_connection, reason_of
from pytest_haulwork.database.sql.names import quoted, text_literal
from pytest_haulwork.database.tables.incoming import ALIAS, NUMBER, inline_source, is_among
from pytest_haulwork.database.tables.mergesql import MergeSql, TableTraits, expression_of
from pytest_haulwork.database.tables.table import Batch, Load, MissingParent, RowOrigins, cannot_hold
from pytest_haulwork.definitions.actions import LoadColumn
from pytest_haulwork.definitions.columns.kind import EMPTY_AS_NULL, BadValue
from pytest_haulwork.definitions.columns.texts import TEXT
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.rules.codes import with_own_runner
from pytest_haulwork.rules.dapu.load import ARRAY_TYPES

_ROW_REMEDIES: dict[type[psycopg.Error], str] = {
    errors.StringDataRightTruncation: "widen the column in a new ver/ file, or make it text",
    errors.NumericValueOutOfRange: "widen the column in a new ver/ file: bigint, or numeric",
    errors.NotNullViolation: "allow NULL in the column, or give a default in `data`, as in \"name || 'none'\"",
    errors.UniqueViolation: "make `pkcols` and the table's unique constraints agree",
    errors.CheckViolation: "change the CHECK in a new ver/ file, or map the value in `data`",
    errors.ProgramLimitExceeded: "leave the long column out of the key or index, or shorten the value in `data`",
}
_OTHER_REMEDY = "correct the path or the column's type"
_INTERRUPTED = ("40", "53", "55P03", "57")  # a deadlock, a full disk, a time-out: no row is to blame
_PARENT = """SELECT (pg_identify_object_as_address('pg_class'::regclass, confrelid, 0)).object_names, ARRAY(
        SELECT attname::text FROM unnest(confkey) WITH ORDINALITY AS listed(number, place)
        JOIN pg_attribute ON attrelid = confrelid AND attnum = number ORDER BY place)
    FROM pg_constraint WHERE conrelid = to_regclass(quote_ident(%s) || '.' || quote_ident(%s)) AND conname = %s"""


def try_in_savepoint(database: Database, attempt: Callable[[], object]) -> psycopg.Error | None:
    """Make an attempt under a savepoint, and return the error that undid it, if any."""
    try:
        with database.connection.transaction():
            attempt()
    except psycopg.Error as error:
        if is_lost_connection(error) or (error.sqlstate or "").startswith(_INTERRUPTED):
            raise
        return error
    return None


def find_refused_row(rows: range, refusal: Callable[[range], psycopg.Error | None]) -> tuple[int, psycopg.Error] | None:
    """Return the first refused row and its error, by halving rows that were refused together.

    This names the row in any server's language. The rows before it are applied. None where the halves pass, one
    after the other.
    """
    middle = len(rows) // 2
    for half in filter(None, (rows[:middle], rows[middle:])):
        error = refusal(half)
        if error is None:
            continue
        if len(half) == 1 or not is_about_data(error):
            return half[0], error
        if found := find_refused_row(half, refusal):
            return found
    return None


class RefusalExplainer(Struct, frozen=True):
    """Turns PostgreSQL's errors into faults. It sends queries, so the transaction must still be usable."""

    database: Database
    task: Task
    load: Load
    table: TableTraits
    sql: MergeSql

    def refusal_of(self, statement: str) -> psycopg.Error | None:
        """Run a statement under a savepoint, and return the error that undid it, if any."""
        return try_in_savepoint(self.database, lambda: self.database.execute(statement))

    def check_columns(self) -> None:
        """Raise Fault for each column that the table cannot take, or PostgreSQL's error where none is to blame."""
        findings = []
        for column in self.load.columns:
            target = self.table.columns.get(column.name)
            if target is None:
                findings.append(self._no_such_column(column))
            # These pass as text, so PostgreSQL would object only when a value comes.
            elif column.type.converter is TEXT and not target.kind.may_hold(column.type.kind):
                findings.append(self._wrong_type(column))
        if findings:
            raise Fault.of(findings)
        if self._plainly_fits() or not (error := self._plan(self.load.columns, self.sql.on_conflict)):
            return
        for column in self.load.columns:
            own_error = self._plan([column], on_conflict="")
            if isinstance(own_error, errors.DatatypeMismatch) and not column.type.is_raw:
                findings.append(self._wrong_type(column))
            elif own_error:
                lead = f"column `{column.name}` cannot be written"
                findings += fault_from(own_error, column.where, lead, "correct it, or the table's DDL").findings
        raise Fault.of(findings) if findings else error

    def check_values(self, batches: Iterable[Batch], columns: Sequence[LoadColumn]) -> None:
        """Raise for the first value in these batches that its column's type refuses."""
        for batch in batches:
            unreadable = partial(self._unreadable, columns, batch)
            if not (unreadable(batch.rows) and (refused := find_refused_row(batch.rows, unreadable))):
                continue
            row, error = refused
            origin = batch.origins.describe(row)
            for column, values in zip(columns, batch.columns, strict=True):
                value = values[row - batch.first_row]
                alone = Batch([[value]], row, 1, batch.origins)
                if own_error := self._unreadable([column], alone, alone.rows):
                    raise self._value_fault(column, column.type.converter.unconverted(value), own_error, origin)
            raise fault_from(error, self.load.where, f"PostgreSQL refuses {origin}", _OTHER_REMEDY)

    def own_foreign_key(self, error: psycopg.Error) -> CatalogConstraint | None:
        """Return the table's foreign key that the error is about, if any."""
        constraint = self.table.constraints.get(error.diag.constraint_name or "")
        is_missed = isinstance(error, errors.ForeignKeyViolation)
        return constraint if constraint and constraint.parent and is_missed else None

    def bad_row(self, source: str, origins: RowOrigins, row: int, error: psycopg.Error) -> Fault:
        """Return the fault for a row whose values the types take, but not the table."""
        if not is_about_data(error):
            raise error
        origin = origins.describe(row)
        name = error.diag.column_name if error.diag.table_name == self.task.table else None
        if isinstance(error, errors.NotNullViolation) and name and name not in self.sql.fields:
            message = f"column `{name}` is NOT NULL, and `cols` gives it no value"
            return Fault(self.load.source.at("cols"), message, "add it to `cols`, or give it a DEFAULT")
        constraint = self.table.constraints.get(error.diag.constraint_name or "")
        names = constraint.columns if constraint else (name,)
        blamed = [column for column in self.load.value_columns if column.name in names]
        selected = ", ".join(f"to_json({field})" for field in self.sql.fields.values())
        [found] = self.database.execute(f"SELECT {selected} FROM {source} WHERE {is_among([row])}")
        values = dict(zip(self.sql.fields, found, strict=True))
        if len(blamed) == 1:
            return self._value_fault(blamed[0], values[blamed[0].name], error, origin)
        remedy = self._remedy_for(error) or "correct the record's path, or the table's DDL"
        fault = fault_from(error, self.load.where, f"PostgreSQL refuses {origin}", remedy, f"row: {show(values, 400)}")
        if isinstance(fault, DataFault):
            fault.columns = tuple(column.name for column in blamed)
        return fault

    def find_orphan(self, source: str, error: psycopg.Error) -> int | None:
        """Return the first row with the key that a foreign key misses, if it can be found."""
        constraint = self.own_foreign_key(error)
        key = _key_in(error)
        if not (constraint and key and all(name in self.sql.fields for name in constraint.columns)):
            return None
        fields = ", ".join(self.sql.fields[name] for name in constraint.columns)
        query = f"SELECT min({NUMBER}) FROM {source} WHERE concat_ws(', ', {fields}) = "
        row: int | None = self.database.execute(query + text_literal(key)).fetchall()[0][0]
        return row

    def missing_parent(self, source: str, origins: RowOrigins, error: psycopg.Error) -> Fault:
        """Return the fault for a row that lacks its parent, also where a trigger has written that row."""
        diag = error.diag
        found = self.database.execute(_PARENT, (diag.schema_name, diag.table_name, diag.constraint_name)).fetchall()
        if not found:  # a trigger has raised it
            raise error
        address, parent_columns = found[0]
        parent = ".".join(address)
        constraint = self.own_foreign_key(error)
        columns = [column for column in self.load.value_columns if constraint and column.name in constraint.columns]
        grouped = "({})" if len(parent_columns) > 1 else "{}"
        wanted = f"with {grouped.format(', '.join(parent_columns))}"
        if key := _key_in(error):
            shown = hide_value(key, *parent_columns, *(column.name for column in columns))
            wanted += f" = {grouped.format(excerpt(shown))}"
        else:
            wanted += " as given"
        child = f"{diag.schema_name}.{diag.table_name}"
        message = f"{parent} has no row {wanted}, which the foreign key {diag.constraint_name} of {child} needs"
        row = self.find_orphan(source, error)
        details = [] if row is None else [f"in {origins.describe(row)}"]
        where = columns[0].where if columns else self.load.where
        fault = MissingParent(where, message, "load that row first", *details)
        fault.parent = parent
        fault.columns = tuple(column.name for column in columns)
        return fault

    def row_still_needed(self, error: psycopg.Error, key: str) -> Fault:
        """Return the fault for a row that another refers to, and that the action's `key` would delete."""
        if not isinstance(error, errors.ForeignKeyViolation | errors.RestrictViolation):
            raise error
        cause = "`strategy: replace`" if key == "strategy" else f"`{key}`"
        remedy = "give the foreign key an ON DELETE rule in a new ver/ file"
        if key == "strategy":
            remedy = f"use `strategy: merge`, or {remedy}"
        lead = f"{cause} would delete a row that {error.diag.schema_name}.{error.diag.table_name} refers to"
        return fault_from(error, self.load.source.at(key), lead, remedy)

    def _remedy_for(self, error: psycopg.Error) -> str | None:
        if isinstance(error, errors.UniqueViolation) and self.load.strategy == "append":
            return "use `strategy: merge`, or drop the unique constraint in a new ver/ file"
        if isinstance(error, errors.CheckViolation) and not error.diag.constraint_name:
            return "add a partition for that value, or a DEFAULT one, in a new ver/ file"
        return _ROW_REMEDIES.get(type(error))

    def _plainly_fits(self) -> bool:
        """Whether the columns fit without asking PostgreSQL. One with a default may be generated, and take no value."""
        for column in self.load.columns:
            target = self.table.columns[column.name]
            has_arrays = column.type.is_array or target.is_array
            if has_arrays or target.has_default or column.type.converter not in (TEXT, target.kind):
                return False
        return self.table.stores_all and (self.sql.key_is_unique or not self.sql.on_constraint)

    def _plan(self, columns: Sequence[LoadColumn], on_conflict: str) -> psycopg.Error | None:
        """Plan the INSERT that dapu would send. COPY alone would take a number for a boolean, or fill an identity."""
        names = ", ".join(quoted(column.name) for column in columns)
        values = ", ".join(map(_typed_null, columns))
        return self.refusal_of(f"EXPLAIN INSERT INTO {self.sql.table} ({names}) VALUES ({values}) {on_conflict}")

    def _no_such_column(self, column: LoadColumn) -> Finding:
        unfilled = [name for name in self.table.columns if name not in self.sql.values]
        remedy = suggest(column.name, unfilled, "add it to the table in a new ver/ file, or correct the name")
        if any(name.lower() == column.name for name in unfilled):
            remedy += " A name with capitals is written '\"Name\"'."
        return Finding(column.where, f"{self.task.table_name} has no column `{column.name}`", remedy)

    def _wrong_type(self, column: LoadColumn) -> Finding:
        target = self.table.columns[column.name]
        message = f"column `{column.name}` has `type: {column.type.name}`, but in the table it is {target.declared}"
        fitting = target.kind.type_name or target.base
        remedy = f"use `type: {fitting}[]`" if target.is_array else f"use `type: {fitting}`"
        if target.is_array and fitting not in ARRAY_TYPES:
            remedy = with_own_runner(self.task.runner, remedy)
        return Finding(column.type_where, message, f"{remedy}, or change the table")

    def _unreadable(self, columns: Sequence[LoadColumn], batch: Batch, rows: range) -> psycopg.Error | None:
        start = rows.start - batch.first_row
        cells = [values[start : start + len(rows)] for values in batch.columns]
        source = inline_source(columns, self.table.columns, Batch(cells, rows.start, len(rows), batch.origins))
        return self.refusal_of(f"SELECT count({ALIAS}.*) FROM {source}")

    def _value_fault(self, column: LoadColumn, value: Any, error: psycopg.Error, origin: str) -> DataFault:
        target = self.table.columns[column.name]
        sqlstate = error.sqlstate or ""
        remedy = self._remedy_for(error) or _OTHER_REMEDY
        if value == "" and isinstance(error, errors.InvalidDatetimeFormat | errors.InvalidTextRepresentation):
            remedy = EMPTY_AS_NULL
        elif target.is_array and not column.type.is_array:
            remedy = "add [] to the column's `type`"
        return cannot_hold(self.task, column, target, value, BadValue(reason_of(error), remedy, sqlstate), origin)


def _key_in(error: psycopg.Error) -> str | None:
    """Return the key's value in the error. PostgreSQL leaves it out for a user who may not read those columns."""
    found = re.search(r"(?s)\)=\((.*)\)", error.diag.message_detail or "")
    return found[1] if found else None


def _typed_null(column: LoadColumn) -> str:
    if column.type.is_raw:
        return expression_of(column)
    if column.type.converter is TEXT and column.type.sql not in ("text[]", "varchar[]"):
        return "NULL"
    return f"NULL::{column.type.sql}"
