"""A task's table in PostgreSQL."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import psycopg
from psycopg import errors

from pytest_haulwork.core.findings import Fault, listing
from pytest_haulwork.database.catalog.model import CatalogColumn
from pytest_haulwork.database.catalog.snapshot import outline_columns, outline_table
from pytest_haulwork.database.sql.database import Database, fault_from
from pytest_haulwork.database.sql.names import quoted, quoted_table
from pytest_haulwork.database.tables.mergesql import TableTraits
from pytest_haulwork.database.tables.merging import PostgresLoad
from pytest_haulwork.database.tables.table import (
    ROWS_IN_A_PART,
    Layout,
    Load,
    R,
    Row,
    Staged,
    Table,
    TableColumn,
    parse_rows,
)
from pytest_haulwork.definitions.columns.types import column_type
from pytest_haulwork.definitions.task import Task

_LIMITS = """SELECT attname, concat_ws(' ',
        (SELECT string_agg(pg_get_constraintdef(c.oid), ' ') FROM pg_constraint c
         WHERE contype = 'c' AND conrelid = attrelid AND conkey = ARRAY[attnum]),
        (SELECT string_agg(pg_get_constraintdef(c.oid), ' ') FROM pg_constraint c
         WHERE contype = 'c' AND conrelid = 0 AND contypid = atttypid),
        (SELECT string_agg('= ' || quote_literal(enumlabel), ' ' ORDER BY enumsortorder) FROM pg_enum
         WHERE enumtypid IN (t.oid, typbasetype, typelem)))
    FROM pg_attribute JOIN pg_type t ON t.oid = atttypid WHERE attrelid = to_regclass(%s) AND attnum > 0"""
_REMEDIES: dict[type[psycopg.Error], str] = {
    errors.ReadOnlySqlTransaction: "connect to a server that takes writes",
    errors.SerializationFailure: "run it again: another transaction was in the way",
    errors.DeadlockDetected: "run it again: another transaction was in the way",
    errors.InsufficientPrivilege: "grant that right to the user that loads the table",
    errors.DiskFull: "free some space on the server's disk, and run it again",
    errors.LockNotAvailable: "run it again when nothing else holds the table",
}


class PostgresTable(Table):
    """A task's table in PostgreSQL. It remembers nothing between calls, because a runsql may change the table."""

    def __init__(self, database: Database, task: Task) -> None:
        self.database = database
        self.task = task
        self.sql_name = quoted_table(task)

    def columns(self) -> dict[str, TableColumn]:
        columns = read_columns(self.database, self.sql_name)
        if not columns:
            raise self._missing()
        return columns

    def limits(self) -> dict[str, str]:
        return dict(self.database.execute(_LIMITS, (self.sql_name,)).fetchall())

    @contextmanager
    def stage(self, load: Load, new_reader: Callable[[Layout], R]) -> Iterator[Staged[R]]:
        try:
            with self.database.transaction():
                found = outline_table(self.database, self.sql_name)
                if not (found and found.columns):
                    raise self._missing()
                traits = TableTraits(found, _columns(self.database, self.sql_name, found.columns.values()))
                staged = PostgresLoad(self.database, self.task, load, traits, new_reader)
                yield staged
                staged.close()
        except psycopg.Error as error:
            lead = f"PostgreSQL refuses the load into {self.task.table_name}"
            remedy = _REMEDIES.get(type(error), "correct the table's DDL, or `cols`")
            raise fault_from(error, load.where, lead, remedy) from None

    def is_empty(self) -> bool:
        return not self.database.execute(f"SELECT FROM {self.sql_name} LIMIT 1").rowcount

    def count(self) -> int:
        self.columns()
        count: int = self.database.execute(f"SELECT count(*) FROM {self.sql_name}").fetchall()[0][0]
        return count

    def rows(self, names: Sequence[str], limit: int | None = None) -> list[Row]:
        known = self.columns()
        return [row for part in self.parts([known[name] for name in names], limit) for row in part]

    def parts(self, columns: Sequence[TableColumn], limit: int | None = None) -> Iterator[list[Row]]:
        selected = ", ".join(column.select_sql(quoted(column.name)) for column in columns)
        most = "ALL" if limit is None else limit
        cursor = self.database.execute(f"SELECT {selected} FROM {self.sql_name} LIMIT {most}")
        while rows := cursor.fetchmany(ROWS_IN_A_PART):
            yield parse_rows(columns, rows) if columns else rows

    def _missing(self) -> Fault:
        query = """SELECT schemaname || '.' || tablename FROM pg_tables
            WHERE schemaname NOT IN ('pg_catalog', 'information_schema')
            ORDER BY tablename <> %s, schemaname <> %s, 1"""
        tables = [name for (name,) in self.database.execute(query, (self.task.table, self.task.schema))]
        details = [f"the database has {listing(tables)}"] if tables else []
        where = self.task.loads[0].where if self.task.loads else self.task.where
        remedy = "create it in ver/001.sql, as {{target_schema}}.{{target_table}}"
        return Fault(where, f"the table {self.task.table_name} does not exist", remedy, *details)


def read_columns(database: Database, table: str) -> dict[str, TableColumn]:
    """Return the columns of a table that is named as in SQL; none where it does not exist."""
    return _columns(database, table, outline_columns(database, table))


def _columns(database: Database, table: str, attributes: Iterable[CatalogColumn]) -> dict[str, TableColumn]:
    built_in = database.connection.adapters.types
    described: list[psycopg.Column] = []
    session = database.connection.info
    columns = {}
    for index, column in enumerate(attributes):
        oid = column.type_oid
        declared = underneath = column.type
        if built_in.get(oid) is None:
            # A result's description names the type under a domain.
            described = described or database.execute(f"SELECT * FROM {table} LIMIT 0").description or []
            oid = described[index].type_code
            underneath = described[index].type_display
        known = built_in.get(oid)
        sized = column_type(underneath if known else "")
        columns[column.name] = TableColumn(
            name=column.name,
            declared=declared,
            base=known.name if known else declared.removesuffix("[]"),
            is_array=oid == known.array_oid if known else declared.endswith("[]"),
            length=sized.length,
            precision=sized.precision,
            scale=sized.scale,
            not_null=column.not_null,
            has_default=column.has_default,
            zone=session.timezone,
            reads_month_first="MDY" in (session.parameter_status("DateStyle") or ""),
        )
    return columns
