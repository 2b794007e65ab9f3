"""Where a trial starts: the base's warehouse, loaded, with a copy of each table's rows."""

from collections.abc import Collection
from contextlib import ExitStack, closing, suppress

import psycopg
from msgspec import Struct, field
from msgspec.structs import replace

from pytest_haulwork.actions.engine import as_fault
from pytest_haulwork.actions.hiding import secrets_for
from pytest_haulwork.checks.upgrade.loadmode import LoadMode, load_mode_of
from pytest_haulwork.checks.upgrade.madeup import fill_with_made_up_rows
from pytest_haulwork.checks.upgrade.nights import Night, NightlyRun
from pytest_haulwork.checks.upgrade.revisions.base import Base
from pytest_haulwork.checks.upgrade.revisions.deployed import earlier_self, pending_versions
from pytest_haulwork.checks.upgrade.rows import Rows, RowStore, no_rows, sql_name
from pytest_haulwork.checks.upgrade.scope import UpgradeScope, table_of, usual_sources
from pytest_haulwork.core.findings import Finding
from pytest_haulwork.core.masking import Secrets
from pytest_haulwork.database.catalog.model import CatalogTable, Snapshot, TableName
from pytest_haulwork.database.catalog.snapshot import describe_table, take_snapshot
from pytest_haulwork.database.sql.names import quoted_table
from pytest_haulwork.definitions.analysis.given import Source
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.rules.codes import is_fatal
from pytest_haulwork.rules.files import files_of
from pytest_haulwork.scenarios.checking import gate_findings
from pytest_haulwork.scenarios.origins import Origin, TaskRows
from pytest_haulwork.scenarios.sandbox import Sandbox


class OldTable(Struct, frozen=True):
    """A table or view of the base, as the new files will meet it."""

    table: CatalogTable
    origin: Origin
    rows: Rows | None  # None where they are not kept
    count: int


class Start(Struct, frozen=True):
    """The base's warehouse before the change. Its rows are the base's usual ones, or production's."""

    base: Base
    scope: UpgradeScope
    sandbox: Sandbox
    store: RowStore
    night: Night  # which has filled it
    catalog: Snapshot = field(default_factory=Snapshot)
    tables: dict[int, OldTable] = {}  # by OID
    old_modes: dict[TableName, LoadMode] = {}  # on the base, of the tables whose tasks have changed or gone
    topped_up: set[str] = set()  # the tasks whose tables got made-up rows after their runs
    not_copied: dict[TableName, str] = {}  # from production, each with the reason
    roles: frozenset[str] | None = None  # of production, where they are known
    warnings: tuple[Finding, ...] = ()

    def run_of(self, files: TaskFiles) -> NightlyRun | None:
        """Return the task's run on the base, also if it has moved since."""
        deployed = earlier_self(self.base, files)
        return self.night.runs.get(deployed.task.id) if deployed else None

    def replayable_run(self, files: TaskFiles) -> NightlyRun | None:
        """Return that run if its replies can be given again. An export needs its source as the base had it."""
        run = self.run_of(files)
        if not (run and run.is_complete):
            return None
        sources = (file.path for listed in self.base.project.sources.values() for file in listed)
        return None if run.files.task.imports and any(map(self.base.has_changed, sources)) else run

    def secrets_of(self, files: TaskFiles) -> Secrets:
        """Return what a message about the task must not show."""
        return secrets_for(files, self.sandbox.environment, has_real_values=self.sandbox.has_real_values)


def open_base(fixtures: Sandbox, scope: UpgradeScope, secrets: Secrets, cleanups: ExitStack) -> Start:
    """Return the base's empty warehouse. `fixtures` is an item's sandbox, whose fakes and variables it borrows."""
    sandbox = cleanups.enter_context(closing(fixtures.with_same_fakes(scope.projects[0])))
    sandbox.take_database()
    store = cleanups.enter_context(closing(RowStore(sandbox)))
    return Start(scope.base, scope, sandbox, store, Night(sandbox, secrets))


def runnable_sources(start: Start) -> list[Source]:
    """Return the base's usual scenarios, also of tasks that have gone. Its night is told of those that cannot run."""
    base = start.base
    runnable = []
    for source in usual_sources(base.old, start.scope.task_ids | {files.task.id for files in base.retired}):
        files = source.files
        try:
            fatal = _files_outside(base, files) or list(filter(is_fatal, gate_findings(start.sandbox.session, files)))
        except Exception as error:
            fatal = list(as_fault(error, files.task.where).findings)
        if fatal:
            start.night.refuse(source, fatal)
        else:
            runnable.append(source)
    return runnable


def load_usual_rows(fixtures: Sandbox, scope: UpgradeScope, cleanups: ExitStack) -> Start:
    """Run the base's tasks with their usual scenarios."""
    start = open_base(fixtures, scope, Secrets(), cleanups)
    topped_up = set()
    for source in runnable_sources(start):
        start.night.run(source, with_seeds=True)
        if _top_up(start, source.files):
            topped_up.add(source.files.task.id)
    catalog = take_snapshot(start.sandbox.database().connection)
    base = start.base
    edited = [task_id for task_id in scope.affected if base.edited_files(base.project.files(task_id))]
    old_modes = {}
    for files in (*base.retired, *filter(None, map(base.deployed, edited))):
        name = table_of(files)
        if name in catalog.tables and start.night.has_completed(files.task.id):
            old_modes[name] = load_mode_of(start.sandbox, files, catalog.tables[name], start.night.runs[files.task.id])
    tables = keep_tables(start, catalog, catalog.tables)
    return replace(start, catalog=catalog, tables=tables, old_modes=old_modes, topped_up=topped_up)


def keep_tables(start: Start, catalog: Snapshot, kept: Collection[TableName]) -> dict[int, OldTable]:
    """Keep the rows of some tables, and note for all tables how many they have, and from where."""
    sandbox = start.sandbox
    store = start.store
    filled = store.filled_tables()
    reads = store.read_by_views()
    stored = {table.oid for table in catalog.tables.values() if table.kind != "view"}
    tables = {}
    for name, table in catalog.tables.items():
        behind = reads.get(table.oid, set()) & stored if table.kind == "view" else {table.oid}
        rows, count = None, 0
        if behind and filled.isdisjoint(behind):
            rows = no_rows(table) if table.kind != "view" else None
        elif name in kept:
            rows, count = store.keep(table)
        elif table.kind == "table":
            (count,) = store.one_row(f"SELECT count(*) FROM {sql_name(table)}")
        origin = sandbox.origins.of_table(table.oid, sandbox.project.tasks_by_table.get(name, []))
        if not sandbox.has_real_values and not count:
            origin = Origin.ABSENT
        elif not sandbox.has_real_values and origin in (None, Origin.ABSENT):
            origin = Origin.REAL  # a ver/ file or a seed has filled it
        tables[table.oid] = OldTable(table, origin or Origin.ABSENT, rows, count)
    return tables


def _files_outside(base: Base, files: TaskFiles) -> list[Finding]:
    if not base.is_affected(files.task.id) and base.project.has_task(files.task.id):
        return []
    named = [file for action in files.task.actions for file in files_of(action)]
    outside = [file for file in (*named, *files.tests.usual.setup) if base.mirror.is_outside(file.path)]
    return [Finding(file.named_at, f"{file.path.name} lies outside the repository") for file in outside]


def _top_up(start: Start, deployed: TaskFiles) -> bool:
    """Give made-up rows to a table that has no real ones, if a new file may meet it. Return whether it took any."""
    project = start.base.project
    loaders = [] if deployed.tests.contract.may_be_empty else project.tasks_by_table.get(table_of(deployed), [])
    if not any(one in start.scope.owners or pending_versions(start.base, project.files(one)) for one in loaders):
        return False
    task = deployed.task
    sandbox = start.sandbox
    database = sandbox.database()
    query = f"SELECT tableoid::int8 FROM {quoted_table(task)} LIMIT 1"
    with suppress(psycopg.Error):
        if any(sandbox.origins.of_table(oid) in (Origin.REAL, None) for (oid,) in database.execute(query)):
            return False
    table = describe_table(database.connection, task.schema, task.table)
    if not (table and table.kind == "table" and fill_with_made_up_rows(database, deployed.project, table)):
        return False
    sandbox.origins.add(TaskRows(task.id, Origin.MADE_UP, tables=frozenset({table.oid})))
    return True
