"""A scenario's table: in the process where there is no SQL, else in the warehouse."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_haulwork.actions.builtin import is_from_plugin
from pytest_haulwork.core.findings import Fault, Finding, SetupFault
from pytest_haulwork.definitions.actions.base import SqlFile
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.testfile import Scenario
from pytest_haulwork.scenarios.sandbox import Sandbox
from pytest_haulwork.scenarios.session import Session
from pytest_haulwork.sql.names import quoted_table
from pytest_haulwork.sql.scripts import read_task_script
from pytest_haulwork.tables.memory import fits_in_memory
from pytest_haulwork.tables.table import Table

if TYPE_CHECKING:
    from pytest_haulwork.warehouse.images import Relation
    from pytest_haulwork.warehouse.layers import Layer, LayeredDatabase
    from pytest_haulwork.warehouse.scratch import ScratchDatabase


def needs_postgres(session: Session, files: TaskFiles, scenario: Scenario) -> bool:
    task = files.task
    if files.project.has_ddl(task) or task.sql_actions or task.sql_files:
        return True
    if scenario.setup or files.tests.contract.sql or not fits_in_memory(task):
        return True
    # The project's own SQL may create this table, or bear on it. PostgreSQL is asked, if it is there.
    return files.project.has_sql and bool(task.loads or task.imports) and session.postgres.is_available


class ScratchStore:
    def __init__(self, sandbox: Sandbox, files: TaskFiles, setup: tuple[SqlFile, ...], needs_sql: bool) -> None:
        self._sandbox = sandbox
        self._files = files
        self._setup = setup
        self._needs_sql = needs_sql
        self._failure: Fault | None = None
        self._is_prepared = False
        self.layer: Layer | None = None

    @property
    def in_postgres(self) -> bool:
        return self._needs_sql or self._sandbox.has_database

    @property
    def knows_table(self) -> bool:
        task = self._files.task
        if self._files.project.has_ddl(task):
            return True
        if not (self.in_postgres and self._files.project.has_sql):
            return False
        self.database()
        return self._sandbox.built.has_real_table(task)

    @property
    def bench(self) -> "LayeredDatabase":
        """The database, on which this scenario has a layer of its own from now on."""
        if not self._needs_sql:  # a plugin asks, and may do anything
            self._sandbox.database()
        bench = self._sandbox.bench()
        if self.layer is None:
            self.layer = bench.push()
            plugins = self._sandbox.session.plugins
            self.layer.changes.unseen = any(is_from_plugin(plugins.action(one.do)) for one in self._files.task.actions)
        return bench

    def table(self) -> Table:
        if not self.in_postgres:
            return self._sandbox.memory_table(self._files.task)
        from pytest_haulwork.tables.postgres import PostgresTable

        return PostgresTable(self.database(), self._files.task)

    def database(self) -> "ScratchDatabase":
        database = self.bench.database
        if not self._is_prepared:
            self._is_prepared = True
            try:
                self._prepare(database)
            except Fault as fault:
                self._failure = fault
        if self._failure:
            raise SetupFault.of(self._failure.findings)
        return database

    def excuse_missing_parents(self, is_whole: "Callable[[Relation], bool]" = lambda _: False) -> None:
        """Stop checking the table's foreign keys, apart from those whose parent has all its rows."""
        if not self.in_postgres:
            return
        self.database()
        for parent, checks in self.bench.foreign_keys(quoted_table(self._files.task)).items():
            if not is_whole(parent):
                self.bench.switch_off(checks)

    def unknown_roles(self) -> list[Finding]:
        """Those in the task's own files and in the project's."""
        if self.layer is None:
            return []
        findings = self._sandbox.warehouse.unknown_roles()
        return [finding for finding in findings if self._is_own_file(Path(finding.where.file))]

    def _is_own_file(self, path: Path) -> bool:
        project = self._files.project
        shared = [file.path for file in (*project.sql_files, *project.setup)]
        return path in shared or path.is_relative_to(self._files.task.folder)

    def _prepare(self, database: "ScratchDatabase") -> None:
        task = self._files.task
        if findings := self._sandbox.built.faults_for(self._files):
            raise Fault.of(findings)
        for file in self._setup:
            database.run(read_task_script(file, task.id))
        database.changes.read.clear()
