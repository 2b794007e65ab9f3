"""A made-up row in place of those that an export or a spreadsheet would bring."""

from contextlib import suppress

import psycopg
from psycopg import sql

from pytest_haulwork.columns.types import column_type
from pytest_haulwork.core import jsontext
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.samples.values import fitting_values
from pytest_haulwork.sql.database import Database
from pytest_haulwork.sql.names import quoted, quoted_table
from pytest_haulwork.tables.table import Table, TableColumn


def insert_made_up_row(database: Database, task: Task, table: Table, names: list[str], number: int = 1) -> None:
    """A row that the table refuses is left out: it is made up, so that proves nothing."""
    columns = table.columns()
    limits = table.limits()
    values = [_literal(columns[name], limits.get(name, ""), number) for name in names]
    insert = f"INSERT INTO {quoted_table(task)} ({', '.join(map(quoted, names))}) VALUES ({', '.join(values)})"
    with suppress(psycopg.Error), database.transaction():
        database.execute(f"{insert} ON CONFLICT DO NOTHING")


def _literal(column: TableColumn, limits: str, number: int) -> str:
    if column.is_array:
        return "'{}'"
    value = fitting_values(column_type("text"), column, limits, number)[0]
    return sql.quote(jsontext.as_text(value))
