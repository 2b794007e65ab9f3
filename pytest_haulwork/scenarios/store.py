"""A scenario's table: in the process where there is no SQL, else in a scratch database."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from pytest_haulwork.actions.runsql import scripts_of
from pytest_haulwork.core.findings import Fault, SetupFault
from pytest_haulwork.definitions.actions.base import Action, SqlFile
from pytest_haulwork.definitions.actions.runsql import RunSql
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.scenarios.sandbox import Sandbox
from pytest_haulwork.sql.scripts import Script, needs_real_commits, read_task_script
from pytest_haulwork.tables.memory import fits_in_memory
from pytest_haulwork.tables.table import Table

if TYPE_CHECKING:
    from pytest_haulwork.sql.database import Database


def scripts_run_by(files: TaskFiles) -> list[Script]:
    task = files.task
    queries = [read_task_script(f.repeat_sql, task.id) for f in task.fetches if f.repeat_sql]
    return [*queries, *(s for action in task.actions if isinstance(action, RunSql) for s in scripts_of(task, action))]


def raw_expressions(files: TaskFiles) -> list[str]:
    return [str(column.data) for load in files.task.loads for column in load.columns if column.type.conversion == "raw"]


class ScratchStore:
    def __init__(self, sandbox: Sandbox, files: TaskFiles, setup: tuple[SqlFile, ...], lasting: bool = False) -> None:
        """With `lasting`, the rows stay in the sandbox for its next run."""
        self._sandbox, self._files, self._setup, self._lasting = sandbox, files, setup, lasting
        self._postgres, self._ddl = sandbox.session.postgres, sandbox.session.ddl(files.project)
        self._database: Database | None = None
        self._failure: Fault | None = None
        self._release: Callable[[], None] | None = None
        task = files.task
        self.knows_table = self._ddl.defines(task)
        self._has_runsql = any(isinstance(action, RunSql) for action in task.actions)
        self._needs_sql = bool(
            self.knows_table
            or self._has_runsql
            or setup
            or files.tests.sql_checks
            or any(fetch.repeat_sql for fetch in task.fetches)
            or not fits_in_memory(task)
        )

    @property
    def in_postgres(self) -> bool:
        return self._needs_sql or self._sandbox.has_database

    def warm_up(self) -> None:
        if self._needs_sql and (self._has_runsql or self._files.task.loads):
            self._postgres.start()

    def prepare_meanwhile(self) -> None:
        if self._needs_sql and (self._has_runsql or self._files.task.loads):
            self._postgres.prepare_meanwhile(self._ddl)

    def table(self) -> Table:
        if not self.in_postgres:
            return self._sandbox.memory_table(self._files.task)
        from pytest_haulwork.tables.postgres import PostgresTable

        return PostgresTable(self.database(), self._files.task)

    def database(self) -> "Database":
        if self._database is None and self._failure is None:
            try:
                self._database = self._prepare()
            except Fault as fault:
                self._failure = fault
        if self._failure or self._database is None:
            raise SetupFault.of(self._failure.findings if self._failure else ())
        return self._database

    def close(self) -> None:
        if self._release:
            self._release()
            self._release = None

    def _prepare(self) -> "Database":
        task, databases = self._files.task, self._postgres.databases()
        setup = [read_task_script(file, task.id) for file in self._setup]
        # A plugin's action may run any SQL, and name any table.
        if self._lasting or self._sandbox.has_database or not self._needs_sql:
            database = self._sandbox.database()
            faults = databases.ddl_faults[self._ddl]
        else:
            checks = [read_task_script(file, task.id) for file in self._files.tests.sql_checks]
            scripts = [*setup, *checks, *scripts_run_by(self._files)]
            raw = [Script("", text) for text in raw_expressions(self._files)]
            ddl = self._ddl.needed_by(task, (script.text for script in (*scripts, *raw)))
            database = self._open([*scripts, *raw, *(script for own in ddl.values() for script in own)])
            faults = database.apply(ddl)
        if task.id in faults:
            raise Fault.of(finding for fault in (faults[task.id], *faults.values()) for finding in fault.findings)
        database.broken_ddl = [fault.findings[0] for fault in faults.values()]
        for script in setup:
            database.run(script)
        return database

    def _open(self, scripts: list[Script]) -> "Database":
        databases = self._postgres.databases()
        has_plugin_action = any(type(action) is Action for action in self._files.task.actions)
        project_needs = self._ddl.project_needs_commits(self._has_runsql)
        if has_plugin_action or project_needs or needs_real_commits(scripts, self._has_runsql):
            database = databases.own(self._ddl)
            self._release = lambda: databases.discard(database)
            return database
        database = databases.shared(self._ddl)
        self._release = lambda: databases.release_shared(self._ddl)
        return database
