"""One table in two databases: whether they differ, how, and making one like the other."""

from collections.abc import Collection
from contextlib import suppress

import psycopg

from pytest_haulwork.contracts.rows.diff import RowDiff, compare_rows, plain_parts, stored_parts
from pytest_haulwork.database.catalog.model import CatalogTable, TableName
from pytest_haulwork.database.catalog.snapshot import describe_table
from pytest_haulwork.database.sql.database import FIRST_USER_OID, Connection
from pytest_haulwork.database.sql.names import quoted
from pytest_haulwork.database.tables.postgres import PostgresTable
from pytest_haulwork.database.warehouse import images
from pytest_haulwork.database.warehouse.layers import LayeredDatabase
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.scenarios.stablecolumns import stable_columns_of_two_runs

_STORED = f"""SELECT nspname::text, relname::text FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE c.oid >= {FIRST_USER_OID} AND relkind = 'r' AND relpersistence <> 't'"""
_SEQUENCES = """SELECT d.objid::regclass::text, pg_sequence_last_value(d.objid) FROM pg_depend d
    JOIN pg_sequence ON seqrelid = d.objid WHERE d.classid = 'pg_class'::regclass AND d.refobjid = to_regclass(%s)"""


def has_same_rows(table: TableName, one: LayeredDatabase, other: LayeredDatabase) -> bool:
    """Whether a table has the same rows in both databases.

    It compares quick digests, so a value that is only spelled otherwise counts as a difference.
    """
    return _digest(table, one.restorer.connection) == _digest(table, other.restorer.connection)


def stored_tables(database: LayeredDatabase) -> list[TableName]:
    """Return the names of the database's ordinary tables."""
    return list(database.restorer.connection.execute(_STORED))


def row_differences(
    task: Task, table: CatalogTable, ours: LayeredDatabase, dapus: LayeredDatabase, sql: str
) -> RowDiff:
    """Return how dapu's rows differ from ours, without the columns that differ between any two runs.

    `sql` is the task's own.
    """
    sides = [PostgresTable(side.database, task) for side in (ours, dapus)]
    columns = stable_columns_of_two_runs(task, sql, table, ours.restorer.connection, sides)
    if not columns:
        old, new = (plain_parts([()] * side.count()) for side in sides)
        return compare_rows([], old, new)
    old, new = (stored_parts(side, columns) for side in sides)
    return compare_rows([column.name for column in columns], old, new, task.keys or table.key)


def copy_rows(name: TableName, source: LayeredDatabase, target: LayeredDatabase) -> None:
    """Give the target's table the source's rows, as far as its columns allow. A missing table is made."""
    reader = source.restorer.connection
    writer = target.restorer.connection
    table = describe_table(reader, *name)
    if table is None:
        return
    with suppress(psycopg.Error), writer.transaction():
        other = describe_table(writer, *name) or _create_like(table, writer, target.database.roles.owner)
        if other.kind != "table":
            return
        stored = [column.name for column in other.columns.values() if not column.is_generated]
        columns = ", ".join(quoted(column) for column in stored if column in table.columns)
        writer.execute(f"DELETE FROM {_sql_name(name)}".encode())
        query = f"SELECT {columns} FROM {_sql_name(name)}"
        images.copy_rows(reader, query, writer, f"{_sql_name(name)} ({columns})")
        for sequence, value in reader.execute(_SEQUENCES, (_sql_name(name),)).fetchall():
            writer.execute("SELECT setval(to_regclass(%s), %s)", (sequence, value))


def copy_changed(names: Collection[TableName], source: LayeredDatabase, target: LayeredDatabase) -> None:
    """Copy the rows of those tables that differ between the two databases."""
    for name in names:
        if not has_same_rows(name, source, target):
            copy_rows(name, source, target)


def _create_like(table: CatalogTable, connection: Connection, owner: str) -> CatalogTable:
    name = _sql_name((table.schema, table.name))
    columns = ", ".join(f"{quoted(column.name)} {column.type}" for column in table.columns.values())
    connection.execute(f"CREATE TABLE {name} ({columns}); ALTER TABLE {name} OWNER TO {owner}".encode())
    created = describe_table(connection, table.schema, table.name)
    assert created
    return created


def _digest(table: TableName, connection: Connection) -> object:
    query = f"SELECT count(*), sum(hashtextextended(ROW(whole.*)::text, 0)) FROM {_sql_name(table)} whole"
    try:
        return connection.execute(query.encode()).fetchone()
    except psycopg.Error as error:  # there is no such table, or it is a view that fails
        return error.sqlstate


def _sql_name(table: TableName) -> str:
    return ".".join(map(quoted, table))
