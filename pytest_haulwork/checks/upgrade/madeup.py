"""Made-up rows for an empty table, and whether they are why a new file fails. The file is tried without them."""

from collections.abc import Iterable
from contextlib import suppress
from itertools import product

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
    # A table is reached through its task, which this one need not have.
    folder = project.routes / "any" / table.schema / table.name
    task = Task(f"any.{table.full_name}", folder, empty_map(Position("")), empty_map(Position("")))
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


class MadeUpRowsCheck(Struct, frozen=True):
    """Tries failed files again, and rolls that back."""

    database: Database
    made_up: dict[int, set[int]]  # the numbers of the columns that hold made-up values, by their table's OID
    rewritten: set[int]  # the tables whose rows a file has changed

    def certain_fault(self, scripts: Iterable[Script]) -> Fault | None:
        """Return a fault that real rows would meet too, in the failed file or in one after it."""
        statements = []
        for script in scripts:
            statements += [(script, one) for part in script.transactions() if part.is_kept for one in part.statements]
        return self._with_any_rows(statements) or self._without_made_up_rows(statements)

    def _with_any_rows(self, statements: list[tuple[Script, Statement]]) -> Fault | None:
        is_as_written = True  # no statement has been passed over
        with self.database.trial():
            for script, statement in statements:
                refusal = self._try(script, statement)
                if refusal is None:
                    continue
                if self._gives_no_value(refusal) or (is_as_written and self._needs_no_value(script, refusal)):
                    return self.database.fault_for(script, refusal)
                is_as_written = False
        return None

    def _gives_no_value(self, refusal: Refused) -> bool:
        """Whether a statement adds a NOT NULL column without a value, or inserts none into one."""
        if refusal.statement and always_inserts_null(self.database, refusal.statement, refusal.error):
            return True
        column = refusal.error.diag.column_name
        if not isinstance(refusal.error, NotNullViolation) or column is None:
            return False
        names = [name for _, _, name in self._columns(refusal)]
        return bool(names) and column not in names

    def _needs_no_value(self, script: Script, refusal: Refused) -> bool:
        """Whether the statement fails in the same way once the columns with made-up values are gone."""
        columns = self._columns(refusal)
        oid = columns[0][0] if columns else 0
        if oid not in self.made_up or refusal.statement is None or isinstance(refusal.error, ForeignKeyViolation):
            return False
        rewritten = {lock.relation for lock in self.database.locks() if lock.mode == "RowExclusiveLock"}
        if not is_about_data(refusal.error) or oid in rewritten | self.rewritten:
            return False
        with suppress(psycopg.Error), self.database.trial():
            for _, number, name in columns:
                if number in self.made_up[oid]:
                    self.database.execute(f"ALTER TABLE {_table_of(refusal)} DROP COLUMN {quoted(name)} CASCADE")
            again = self._try(script, refusal.statement)
            return again is not None and again.error.diag.message_primary == refusal.error.diag.message_primary
        return False

    def _without_made_up_rows(self, statements: list[tuple[Script, Statement]]) -> Fault | None:
        tables = self.database.execute(_TABLES, (list(self.made_up),)).fetchall()
        with suppress(psycopg.Error), self.database.trial():
            if tables:
                self.database.execute(f"TRUNCATE {', '.join(name for name, _ in tables)} CASCADE")
            for script, statement in statements:
                if refusal := self._try(script, statement):
                    detail = refusal.error.diag.message_detail or ""
                    names_emptied_table = any(f'"{name}"' in detail for _, name in tables)
                    lacks_parent = isinstance(refusal.error, ForeignKeyViolation) and names_emptied_table
                    return None if lacks_parent else self.database.fault_for(script, refusal)
        return None

    def _try(self, script: Script, statement: Statement) -> Refused | None:
        try:
            self.database.run_transaction(script, [statement], is_kept=True)
        except Refused as refusal:
            return refusal
        return None

    def _columns(self, refusal: Refused) -> list[tuple[int, int, str]]:
        """Those of the table that the error names: its OID, and each column's number and name."""
        if refusal.error.diag.table_name is None:
            return []
        return self.database.execute(_COLUMNS, (_table_of(refusal),)).fetchall()


def _table_of(refusal: Refused) -> str:
    facts = refusal.error.diag
    return f"{quoted(facts.schema_name or '')}.{quoted(facts.table_name or '')}"
