"""Made-up rows in PostgreSQL: inserting one, and looking past a statement that they have stopped."""

from contextlib import suppress

import psycopg
from psycopg import sql

from pytest_haulwork.contracts.samples.values import fitting_values
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import DataFault, Fault
from pytest_haulwork.core.sqltext import Statement
from pytest_haulwork.database.sql.database import Database, Refused, fault_from, is_about_data, remedy_for
from pytest_haulwork.database.sql.names import quoted, quoted_table
from pytest_haulwork.database.sql.scripts import Script
from pytest_haulwork.database.tables.table import Table, TableColumn
from pytest_haulwork.database.warehouse.scratch import ScratchDatabase
from pytest_haulwork.definitions.columns.types import column_type
from pytest_haulwork.definitions.task import Task

_CHANGE_ONLY_ROWS = ("insert", "update", "delete", "merge", "with")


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
        is_in_a_trigger = error.diag.context and not error.diag.statement_position
        if is_in_a_trigger and not is_about_data(error):
            message = f"{task.table_name} has a trigger that fails on every row"
            raise fault_from(error, task.where, message, remedy_for(error)) from None


def _literal(column: TableColumn, limits: str, number: int) -> str:
    if column.is_array:
        return "'{}'"
    value = fitting_values(column_type("text"), column, limits, number)[0]
    return sql.quote(jsontext.as_text(value))


def fault_after_refusal(database: ScratchDatabase, scripts: list[Script]) -> Fault | None:
    """Return the first fault in the rest of an action's SQL that no value causes. Nothing is committed."""
    with suppress(psycopg.Error), database.trial():
        for script, statement in _uncommitted(database, scripts):
            try:
                database.run_transaction(script, [statement], is_kept=True)
            except Refused as refusal:
                if isinstance(refusal.error, psycopg.ProgrammingError):
                    fault = database.fault_for(script, refusal)
                    return None if isinstance(fault, DataFault) else fault
                if statement.verb not in _CHANGE_ONLY_ROWS:  # later ones may need what it creates
                    return None
    return None


def _uncommitted(database: ScratchDatabase, scripts: list[Script]) -> list[tuple[Script, Statement]]:
    """Return the statements from the start of the transaction that was refused."""
    if database.refused is None:
        return []
    refused_script, refused = database.refused
    statements: list[tuple[Script, Statement]] = []
    for script in scripts:
        for part in script.transactions():
            offsets = [statement.offset for statement in part.statements]
            if statements or (script.file == refused_script.file and refused.offset in offsets):
                statements += [(script, statement) for statement in part.statements if part.is_kept]
    return statements
