"""A scenario's table: in the process where there is no SQL, else in the warehouse."""

from collections.abc import Callable, Collection
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_haulwork.actions.builtin import is_from_plugin
from pytest_haulwork.core.findings import Fault, Finding, SetupFault
from pytest_haulwork.database.sql.names import quoted_table
from pytest_haulwork.database.sql.scripts import read_task_script
from pytest_haulwork.database.tables.memory import fits_in_memory
from pytest_haulwork.database.tables.table import Table
from pytest_haulwork.definitions.actions import SqlFile
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.definitions.testfiles.testfile import Scenario
from pytest_haulwork.scenarios.sandbox import Sandbox
from pytest_haulwork.scenarios.session import Session

if TYPE_CHECKING:
    from pytest_haulwork.database.warehouse.images import Relation
    from pytest_haulwork.database.warehouse.layers import LayeredDatabase
    from pytest_haulwork.database.warehouse.scratch import Changes, ScratchDatabase


def needs_postgres(session: Session, files: TaskFiles, scenario: Scenario) -> bool:
    """Whether the scenario needs PostgreSQL, as opposed to a table in the process."""
    task = files.task
    if files.project.has_ddl(task) or task.sql_actions or task.sql_files:
        return True
    if scenario.setup or files.tests.contract.sql or not fits_in_memory(task):
        return True
    # The project's own SQL may create this table, or bear on it. PostgreSQL is asked, if it is there.
    return files.project.has_sql and bool(task.loads or task.imports) and session.postgres.is_available


class ScratchStore:
    """One scenario's table, and its layer in the database from when it first needs one."""

    def __init__(
        self,
        sandbox: Sandbox,
        files: TaskFiles,
        setup: tuple[SqlFile, ...],
        *,
        needs_sql: bool,
        now: datetime | None = None,
    ) -> None:
        self.sandbox = sandbox
        self.files = files
        self.needs_sql = needs_sql
        self.now = now  # the time that `setup` and the task's SQL files see
        self._setup = setup
        self._failure: Fault | None = None
        self._is_prepared = False
        self._changes: Changes | None = None
        self._after_setup: int | None = None  # a transaction id

    @property
    def has_layer(self) -> bool:
        """Whether the scenario has begun to use a database."""
        return self._changes is not None

    @property
    def written_tables(self) -> frozenset[int]:
        """The OIDs of the relations that the scenario has written."""
        return frozenset(self._changes.written if self._changes else ())

    @property
    def writing_commits(self) -> int:
        """How many of the scenario's transactions have changed anything."""
        return self._changes.writes if self._changes else 0

    @property
    def recent_reads(self) -> frozenset[int]:
        """The OIDs of the relations that were read since `forget_reads` was last called."""
        return frozenset(self._changes.read if self._changes else ())

    def forget_reads(self) -> None:
        """Empty `recent_reads`, so that it tells what the next action reads."""
        if self._changes:
            self._changes.read.clear()

    @property
    def in_postgres(self) -> bool:
        """Whether the table is in PostgreSQL."""
        return self.needs_sql or self.sandbox.has_database

    @property
    def knows_table(self) -> bool:
        """Whether SQL describes the table, so that its real columns are known."""
        task = self.files.task
        if self.files.project.has_ddl(task):
            return True
        if not (self.in_postgres and self.files.project.has_sql):
            return False
        self.database()
        return self.sandbox.built.has_real_table(task)

    def start_layer(self) -> None:
        """Give the scenario a layer of its own in the database, unless it has one."""
        if self.has_layer:
            return
        if not self.needs_sql:  # a plugin asks, and may do anything
            self.sandbox.database()
        task = self.files.task
        plugins = self.sandbox.session.plugins
        has_plugin = any(is_from_plugin(plugins.action(action.do)) for action in task.actions)
        parents = [self.files.project.files(task_id).task for task_id in self.files.project.depends(task.id)]
        tables = [(one.schema, one.table) for one in (task, *parents)]
        self._changes = self.sandbox.start_layer(tables, has_plugin=has_plugin)

    def table(self) -> Table:
        """Return the task's table."""
        if not self.in_postgres:
            return self.sandbox.memory_table(self.files.task)
        from pytest_haulwork.database.tables.postgres import PostgresTable

        return PostgresTable(self.database(), self.files.task)

    def database(self) -> "ScratchDatabase":
        """Return the database, with the scenario's `setup` run. Raises SetupFault if that or the DDL fails."""
        database = self._layered().database
        if not self._is_prepared:
            self._is_prepared = True
            try:
                self._prepare(database)
                if self._setup:
                    self._after_setup = database.execute("SELECT txid_current()").fetchall()[0][0]
            except Fault as fault:
                self._failure = fault
        if self._failure:
            raise SetupFault.of(self._failure.findings)
        return database

    def open_database(self) -> "ScratchDatabase | None":
        """Return the database if the scenario has begun to use it."""
        return self._layered().database if self.has_layer else None

    def has_rows(self, relation: "Relation | None" = None) -> bool:
        """Whether a relation, by default the task's table, holds any row. It is False before the layer starts."""
        name = relation.sql_name if relation else quoted_table(self.files.task)
        return self.has_layer and self._layered().restorer.has_rows(name)

    def task_has_rows(self, task: Task) -> bool:
        """Whether another task's table holds any row."""
        return self._layered().restorer.has_rows(quoted_table(task))

    def has_new_rows(self) -> bool:
        """Whether the task has left a row of its own making. Those of ver/ files, `given` and `setup` do not count."""
        if self._changes is None:
            return False
        since = self._after_setup or self._changes.first_transaction
        task = self.files.task
        has_rows = self._layered().restorer.has_rows
        if since and has_rows(quoted_table(task), since):
            return True
        tables = [table for table in self.relations(self.written_tables) if table.kind in ("r", "p", "m")]
        if any(table.key == (task.schema, task.table) for table in tables):
            return False
        # Its own relation is a view, or its SQL fills other tables.
        return self.has_rows() or any(since and has_rows(table.sql_name, since) for table in tables)

    def relations(self, oids: Collection[int]) -> list["Relation"]:
        """Return those of these relations that exist now."""
        return self._layered().relations(oids)

    def recently_read_relations(self) -> list["Relation"]:
        """Return the relations of `recent_reads`. Those that the scenario has created itself may be missing."""
        return self._layered().earlier_relations(self.recent_reads)

    def parent_keys(self) -> dict[str, list[Any]]:
        """Return, for each column of the table's foreign keys, a value that the parent holds."""
        self.database()
        return self._layered().restorer.parent_keys(quoted_table(self.files.task))

    def excuse_missing_parents(self, is_whole: "Callable[[Relation], bool]" = lambda _: False) -> None:
        """Stop checking the table's foreign keys, apart from those whose parent has all its rows."""
        if not self.in_postgres:
            return
        self.database()
        for parent, checks in self._layered().foreign_keys(quoted_table(self.files.task)).items():
            if not is_whole(parent):
                self._layered().switch_off(checks)

    def server_warnings(self) -> list[Finding]:
        """Return warnings on how the server differs from production's, and on unknown roles in the task's SQL."""
        if not self.has_layer:
            return []
        # With production's rows its roles are known, and the upgrade names exactly those that it lacks.
        roles = [] if self.sandbox.session.options.rows_from else self.sandbox.warehouse.unknown_roles()
        own_roles = [finding for finding in roles if self._is_own_file(Path(finding.where.file))]
        return [*self.sandbox.session.postgres.server_mismatches(self.files.project), *own_roles]

    def _layered(self) -> "LayeredDatabase":
        self.start_layer()
        return self.sandbox.scenario_database()

    def _is_own_file(self, path: Path) -> bool:
        project = self.files.project
        shared = [file.path for file in (*project.sql_files, *project.setup)]
        return path in shared or path.is_relative_to(self.files.task.folder)

    def _prepare(self, database: "ScratchDatabase") -> None:
        from pytest_haulwork.scenarios.oldtables import create_old_tables

        task = self.files.task
        if findings := self.sandbox.built.faults_for(self.files):
            raise Fault.of(findings)
        create_old_tables(database, self.files, self._setup)
        for file in self._setup:
            database.run(read_task_script(file, task.id).at_time(self.now))
        self.forget_reads()
