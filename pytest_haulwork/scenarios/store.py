"""A scenario's table, in the process or in the warehouse, and what is put into the database before it runs."""

import re
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_haulwork.actions.plugins import is_from_plugin
from pytest_haulwork.actions.sql.runsql import script_of
from pytest_haulwork.core.findings import Fault, Finding, SetupFault
from pytest_haulwork.database.sql.names import quoted_table
from pytest_haulwork.database.sql.scripts import Script, read_task_script
from pytest_haulwork.database.tables.memory import fits_in_memory
from pytest_haulwork.database.tables.table import Table
from pytest_haulwork.definitions.actions import Shadow, SqlFile
from pytest_haulwork.definitions.project import Project, TaskFiles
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
        self._failures: tuple[Finding, ...] | None = None  # of the DDL and `setup`; None until those have run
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
        if self.sandbox.has_database:
            self._changes = self.sandbox.scenario_database().push(tables, has_plugin=has_plugin)
        else:
            is_given_rows = bool(self.sandbox.origins.runs)
            self._changes = self.sandbox.lease.start_layer(tables, has_plugin=has_plugin, is_given_rows=is_given_rows)

    def table(self) -> Table:
        if not self.in_postgres:
            return self.sandbox.memory_table(self.files.task)
        from pytest_haulwork.database.tables.postgres import PostgresTable

        return PostgresTable(self.database(), self.files.task)

    def database(self) -> "ScratchDatabase":
        """Return the database, with the scenario's `setup` run. Raises SetupFault if that or the DDL fails."""
        database = self._layered().database
        if self._failures is None:
            self._failures = ()
            try:
                self._prepare(database)
            except Fault as fault:
                self._failures = fault.findings
        if self._failures:
            raise SetupFault.of(self._failures)
        return database

    def _prepare(self, database: "ScratchDatabase") -> None:
        if findings := self.sandbox.built.faults_for(self.files):
            raise Fault.of(findings)
        if old := _old_shadows(self.files.project):
            _create_old_tables(database, self.files, self._setup, old)
        for file in self._setup:
            database.run(read_task_script(file, self.files.task.id).at_time(self.now))
        self.forget_reads()
        if self._setup:
            self._after_setup = database.execute("SELECT txid_current()").fetchall()[0][0]

    def open_database(self) -> "ScratchDatabase | None":
        return self._layered().database if self.has_layer else None

    def has_rows(self, sql_name: str = "") -> bool:
        """Whether a relation, by default the task's table, holds any row. It is False before the layer starts."""
        return self.has_layer and self._layered().restorer.has_rows(sql_name or quoted_table(self.files.task))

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
        self._layered().switch_off_foreign_keys(quoted_table(self.files.task), unless=is_whole)

    def server_warnings(self) -> list[Finding]:
        """Return warnings on how the server differs from production's, and on unknown roles in the task's SQL."""
        if not self.has_layer:
            return []
        # With production's rows its roles are known, and the upgrade names exactly those that it lacks.
        roles = [] if self.sandbox.session.options.rows_from else self.sandbox.warehouse.unknown_roles()
        project = self.files.project
        warnings = list(self.sandbox.session.postgres.server_mismatches(project))
        for finding in roles:
            path = Path(finding.where.file)
            is_shared = any(file.path == path for file in (*project.sql_files, *project.setup))
            if is_shared or path.is_relative_to(self.files.task.folder):
                warnings.append(finding)
        return warnings

    def _layered(self) -> "LayeredDatabase":
        self.start_layer()
        return self.sandbox.scenario_database()


def _create_old_tables(
    database: "ScratchDatabase", files: TaskFiles, setup: Iterable[SqlFile], old: dict[str, Task]
) -> None:
    """Create, without rows, the old shadows' tables that the scenario's SQL names and does not create."""
    from pytest_haulwork.database.sql.nameindex import NameIndex

    scripts = []
    for file in (*setup, *files.task.sql_files):
        with suppress(Fault):
            scripts.append(read_task_script(file, files.task.id))
    words = {word for script in scripts for word in re.findall(r"\w+", script.text.lower())}
    words -= {name.lower() for _, name in NameIndex(scripts).created_tables()}
    named = [task.id for task in old.values() if task.table.lower() in words]
    for task in filter(None, map(old.get, files.project.with_dependencies(named))):
        shadow = next(action for action in reversed(task.actions) if isinstance(action, Shadow))
        with suppress(Fault):  # whoever reads the table then says that it is missing
            query = script_of(task, shadow, shadow.query).text if shadow.query else ""
            create = f"CREATE TABLE IF NOT EXISTS {quoted_table(task)} AS (\n{query}\n) WITH NO DATA"
            database.run(Script.at(shadow.where, create))


@lru_cache(maxsize=4)
def _old_shadows(project: Project) -> dict[str, Task]:
    """Return, by id, the shadows with `status: old` whose table production keeps, though nothing makes it here."""
    old = {}
    for task_id in project.built_task_ids:
        task = project.files(task_id).task
        if task.is_active or not task.makes_table:
            continue
        loaders = project.tasks_by_table[task.schema, task.table]
        if not any(project.files(loader).task.is_active for loader in loaders):
            old[task_id] = task
    return old
