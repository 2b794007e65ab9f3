"""A made-up row in place of those that an export or a spreadsheet would bring."""

import psycopg
from psycopg import sql

from pytest_haulwork.contracts.samples.values import fitting_values
from pytest_haulwork.core import jsontext
from pytest_haulwork.database.sql.database import Database, fault_from, is_about_data, remedy_for
from pytest_haulwork.database.sql.names import quoted, quoted_table
from pytest_haulwork.database.tables.table import Table, TableColumn
from pytest_haulwork.definitions.columns.types import column_type
from pytest_haulwork.definitions.task import Task


def insert_made_up_row(database: Database, task: Task, table: Table, names: list[str], number: int = 1) -> None:
    """Insert one made-up row, unless the table refuses its values. A broken trigger raises Fault."""
    columns = table.columns()
    limits = table.limits()
    values = [_literal(columns[name], limits.get(name, ""), number) for name in names]
    insert = f"INSERT INTO {quoted_table(task)} ({', '.join(map(quoted, names))}) VALUES ({', '.join(values)})"
    try:
        with database.transaction():
            database.execute(f"{insert} ON CONFLICT DO NOTHING")
    except psycopg.Error as error:
        if not is_about_data(error) and _is_in_a_trigger(error):
            raise fault_from(
                error, task.where, f"{task.table_name} has a trigger that fails on every row", remedy_for(error)
            ) from None


def _is_in_a_trigger(error: psycopg.Error) -> bool:
    """Whether a trigger has raised the error, and not the INSERT itself."""
    return bool(error.diag.context) and not error.diag.statement_position


def _literal(column: TableColumn, limits: str, number: int) -> str:
    if column.is_array:
        return "'{}'"
    value = fitting_values(column_type("text"), column, limits, number)[0]
    return sql.quote(jsontext.as_text(value))
