"""Whether made-up rows are why a new file fails. PostgreSQL is asked, by trying the file without them."""

from collections.abc import Collection
from contextlib import suppress
from itertools import product
from typing import Self

import psycopg
from msgspec import Struct
from psycopg.errors import ForeignKeyViolation, NotNullViolation

from pytest_haulwork.core.findings import Fault, Position
from pytest_haulwork.core.sqltext import Statement
from pytest_haulwork.database.catalog.model import CatalogColumn, CatalogTable
from pytest_haulwork.database.sql.database import Database, Refused, is_about_data
from pytest_haulwork.database.sql.names import quoted
from pytest_haulwork.database.sql.scripts import Script
from pytest_haulwork.database.tables.postgres import PostgresTable
from pytest_haulwork.database.warehouse.scratch import always_inserts_null
from pytest_haulwork.definitions.project import Project
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.definitions.yamlfile import empty_map
from pytest_haulwork.scenarios.madeuprow import insert_made_up_row

_ENOUGH_ROWS = 2
_TRIES = 3  # a row may have the key of one that is there
_COLUMNS = """SELECT attrelid::int, attnum, attname FROM pg_catalog.pg_attribute
    WHERE attrelid = to_regclass(%s) AND attnum > 0 AND NOT attisdropped"""
_TABLES = "SELECT oid::regclass::text, relname FROM pg_catalog.pg_class WHERE oid = ANY(%s::oid[])"


class MadeUpTable(Struct, frozen=True):
    """A table whose rows are made up."""

    oid: int
    columns: frozenset[int]  # the numbers of those that hold made-up values

    @classmethod
    def of(cls, project: Project, table: CatalogTable) -> Self:
        """Describe a table whose filled columns are all made up."""
        return cls(table.oid, frozenset(column.number for column in filled_columns(project, table)))


def filled_columns(project: Project, table: CatalogTable) -> list[CatalogColumn]:
    """Return the columns that hold values. One that a table's json actions leave out is NULL in real rows too."""
    tasks = [project.files(task_id).task for task_id in project.tasks_by_table.get((table.schema, table.name), [])]
    columns = list(table.columns.values())
    if not tasks or any(not task.loads or task.sql_actions or task.imports for task in tasks):
        return columns
    loaded = {column.name for task in tasks for load in task.loads for column in load.columns}
    return [column for column in columns if column.name in loaded or column.default is not None]


def fill_with_made_up_rows(database: Database, project: Project, table: CatalogTable) -> bool:
    """Give a table two rows, since any unique key holds on one. Return whether it took any."""
    task = _as_task(project, table)
    stored = PostgresTable(database, task)
    count = stored.count()
    columns = [column for column in filled_columns(project, table) if column.default is None]
    every_name = [column.name for column in columns]
    required_names = [column.name for column in columns if not column.nullable]
    for names, number in product((every_name, required_names), range(1, _TRIES + 1)):
        if stored.count() < _ENOUGH_ROWS:
            with suppress(Fault):
                insert_made_up_row(database, task, stored, names, number)
    return stored.count() > count


def _as_task(project: Project, table: CatalogTable) -> Task:
    """A table is reached through its task, which this one need not have."""
    folder = project.routes / "any" / table.schema / table.name
    return Task(f"any.{table.full_name}", folder, empty_map(Position("")), empty_map(Position("")))


class MadeUpRowsCheck:
    """Tries failed files again, and rolls that back. `rewritten` are the tables whose rows a file has changed."""

    def __init__(self, database: Database, made_up: Collection[MadeUpTable], rewritten: set[int]) -> None:
        self._database = database
        self._made_up = {table.oid: table for table in made_up}
        self._rewritten = rewritten

    def certain_fault(self, scripts: list[Script]) -> Fault | None:
        """Return a fault that real rows would meet too, in the failed file or in one after it."""
        return self._with_any_rows(scripts) or self._without_made_up_rows(scripts)

    def _with_any_rows(self, scripts: list[Script]) -> Fault | None:
        is_as_written = True  # no statement has been passed over
        with self._database.trial():
            for script in scripts:
                for statement in _kept_statements(script):
                    refusal = self._try(script, statement)
                    if refusal is None:
                        continue
                    if self._gives_no_value(refusal) or (is_as_written and self._needs_no_value(script, refusal)):
                        return self._database.fault_for(script, refusal)
                    is_as_written = False
        return None

    def _gives_no_value(self, refusal: Refused) -> bool:
        """Whether a statement adds a NOT NULL column without a value, or inserts none into one."""
        if refusal.statement and always_inserts_null(self._database, refusal.statement, refusal.error):
            return True
        column = refusal.error.diag.column_name
        if not isinstance(refusal.error, NotNullViolation) or column is None:
            return False
        names = [name for _, _, name in self._columns(refusal)]
        return bool(names) and column not in names

    def _needs_no_value(self, script: Script, refusal: Refused) -> bool:
        """Whether the statement fails in the same way once the columns with made-up values are gone."""
        columns = self._columns(refusal)
        table = self._made_up.get(columns[0][0]) if columns else None
        if table is None or refusal.statement is None or isinstance(refusal.error, ForeignKeyViolation):
            return False
        rewritten = {lock.relation for lock in self._database.locks() if lock.mode == "RowExclusiveLock"}
        if not is_about_data(refusal.error) or table.oid in rewritten | self._rewritten:
            return False
        with suppress(psycopg.Error), self._database.trial():
            for _, number, name in columns:
                if number in table.columns:
                    self._database.execute(f"ALTER TABLE {_table_of(refusal)} DROP COLUMN {quoted(name)} CASCADE")
            again = self._try(script, refusal.statement)
            return again is not None and again.error.diag.message_primary == refusal.error.diag.message_primary
        return False

    def _without_made_up_rows(self, scripts: list[Script]) -> Fault | None:
        tables = self._database.execute(_TABLES, (list(self._made_up),)).fetchall()
        with suppress(psycopg.Error), self._database.trial():
            if tables:
                self._database.execute(f"TRUNCATE {', '.join(name for name, _ in tables)} CASCADE")
            for script in scripts:
                for statement in _kept_statements(script):
                    if refusal := self._try(script, statement):
                        is_excused = _lacks_parent_in(refusal, [name for _, name in tables])
                        return None if is_excused else self._database.fault_for(script, refusal)
        return None

    def _try(self, script: Script, statement: Statement) -> Refused | None:
        try:
            self._database.run_transaction(script, [statement], is_kept=True)
        except Refused as refusal:
            return refusal
        return None

    def _columns(self, refusal: Refused) -> list[tuple[int, int, str]]:
        """Those of the table that the error names: its OID, and each column's number and name."""
        if refusal.error.diag.table_name is None:
            return []
        return self._database.execute(_COLUMNS, (_table_of(refusal),)).fetchall()


def _kept_statements(script: Script) -> list[Statement]:
    return [statement for part in script.transactions() if part.is_kept for statement in part.statements]


def _table_of(refusal: Refused) -> str:
    facts = refusal.error.diag
    return f"{quoted(facts.schema_name or '')}.{quoted(facts.table_name or '')}"


def _lacks_parent_in(refusal: Refused, tables: list[str]) -> bool:
    detail = refusal.error.diag.message_detail or ""
    return isinstance(refusal.error, ForeignKeyViolation) and any(f'"{name}"' in detail for name in tables)
