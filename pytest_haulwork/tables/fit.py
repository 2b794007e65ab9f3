"""Whether a table can take what `cols` describes, before any row is sent."""

from collections.abc import Iterator

import psycopg

from pytest_haulwork.columns.texts import TEXT
from pytest_haulwork.core.findings import Fault, Finding, suggest
from pytest_haulwork.definitions.actions.jsonload import Column, JsonLoad
from pytest_haulwork.sql.database import fault_from
from pytest_haulwork.sql.names import quoted
from pytest_haulwork.tables.postgres import PostgresTable
from pytest_haulwork.tables.table import TableColumn


def expression_of(column: Column) -> str:
    """A raw column's SQL. The line break ends a trailing comment."""
    return "NULL" if column.data is None else f"({column.data}\n)"


def check_fit(table: PostgresTable, columns: dict[str, TableColumn], load: JsonLoad, on_conflict: str) -> None:
    if findings := list(_mismatches(table, columns, load)):
        raise Fault.of(findings)
    if (error := _plan(table, load.columns, on_conflict)) is None:
        return
    for column in load.columns:
        if own_error := _plan(table, (column,), ""):
            if not column.type.is_raw and own_error.sqlstate == "42804":
                findings.append(_wrong_type(column, columns[column.name]))
            else:
                lead = f"column `{column.name}` cannot be written"
                findings += fault_from(own_error, column.where, lead, "correct it, or the table's DDL").findings
    if not findings:
        raise error
    raise Fault.of(findings)


def _mismatches(table: PostgresTable, columns: dict[str, TableColumn], load: JsonLoad) -> Iterator[Finding]:
    unfilled = [name for name in columns if all(name != column.name for column in load.columns)]
    for column in load.columns:
        target = columns.get(column.name)
        if target is None:
            remedy = suggest(column.name, unfilled, "add it to the table in a new ver/ file, or correct the name")
            if any(name != column.name == name.lower() for name in unfilled):
                remedy += " A name with capitals is written '\"Name\"'."
            yield Finding(column.where, f"{table.task.table_name} has no column `{column.name}`", remedy)
        elif column.type.converter is TEXT and not target.kind.may_hold(column.type.kind):
            yield _wrong_type(column, target)


def _wrong_type(column: Column, target: TableColumn) -> Finding:
    fitting = (target.kind.type_name or target.base) + "[]" * target.is_array
    message = f"column `{column.name}` has `type: {column.type.name}`, but in the table it is {target.declared}"
    return Finding(column.source.at("type"), message, f"use `type: {fitting}`, or change the table")


def _plan(table: PostgresTable, columns: tuple[Column, ...], on_conflict: str) -> psycopg.Error | None:
    """Plan the INSERT that dapu would send. COPY alone would take a number for a boolean, or fill an identity."""
    names = ", ".join(quoted(column.name) for column in columns)
    values = ", ".join(map(_typed_null, columns))
    try:
        with table.database.connection.transaction():
            table.database.execute(f"EXPLAIN INSERT INTO {table.sql_name} ({names}) VALUES ({values}) {on_conflict}")
    except psycopg.Error as error:
        return error
    return None


def _typed_null(column: Column) -> str:
    if column.type.is_raw:
        return expression_of(column)
    is_typed = column.type.converter is not TEXT or column.type.sql in ("text[]", "varchar[]")
    return f"NULL::{column.type.sql}" if is_typed else "NULL"
