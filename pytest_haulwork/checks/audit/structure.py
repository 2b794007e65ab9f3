"""The audit's comparison of production with the warehouse that the project's files build."""

from collections.abc import Iterator
from contextlib import closing
from functools import cached_property, partial
from itertools import chain

from msgspec import Struct

from pytest_haulwork.checks.audit.differences import as_finding, is_respelling, is_worth_reporting
from pytest_haulwork.checks.audit.server import USUAL_ZONE, Server, other_server, other_zone, production_of, read_server
from pytest_haulwork.core.findings import Finding, Position
from pytest_haulwork.database.catalog.diff import Difference, diff_snapshots
from pytest_haulwork.database.catalog.model import CatalogTable, Snapshot
from pytest_haulwork.database.catalog.snapshot import take_changes, take_snapshot
from pytest_haulwork.database.sql.database import FIRST_USER_OID, Database
from pytest_haulwork.database.sql.nameindex import NameIndex
from pytest_haulwork.database.versions import PROJECT, FileStep, queues_of, readable_scripts
from pytest_haulwork.database.warehouse.build import FileWatcher
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.definitions.taskid import TaskId
from pytest_haulwork.rules.codes import rule
from pytest_haulwork.rules.dapu.meta import meta_tables
from pytest_haulwork.scenarios.runner import start_scenario
from pytest_haulwork.scenarios.sandbox import Sandbox
from pytest_haulwork.scenarios.session import Session
from pytest_haulwork.scenarios.store import ScratchStore

_NOW = "SELECT (pg_catalog.txid_snapshot_xmin(pg_catalog.txid_current_snapshot()) % 4294967296)::text"
_CHANGED_SINCE = f"""SELECT nspname, relname
    FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace
    WHERE c.oid IN (
        SELECT oid FROM (
            SELECT oid, xmin FROM pg_catalog.pg_class
            UNION ALL SELECT attrelid, xmin FROM pg_catalog.pg_attribute
            UNION ALL SELECT conrelid, xmin FROM pg_catalog.pg_constraint
            UNION ALL SELECT indrelid, xmin FROM pg_catalog.pg_index
            UNION ALL SELECT tgrelid, xmin FROM pg_catalog.pg_trigger
            UNION ALL SELECT ev_class, xmin FROM pg_catalog.pg_rewrite
            UNION ALL SELECT polrelid, xmin FROM pg_catalog.pg_policy
            UNION ALL SELECT attrelid, e.xmin FROM pg_catalog.pg_enum e
                JOIN pg_catalog.pg_attribute ON atttypid = enumtypid
        ) AS catalog_rows (oid, written)
        WHERE oid >= {FIRST_USER_OID} AND age(written) <= age(%s::text::xid))"""
_CHANGED_ALONE = ("type", "labels", "nullable", "default", "row security")


class _Provenance(FileWatcher):
    """Records which ver/ file last changed each table, column, constraint and grant while the warehouse is built."""

    def __init__(self) -> None:
        self._known: Snapshot | None = None
        self._since = ""
        self._steps: list[FileStep] = []
        self._last_changes: dict[tuple[str, ...], int] = {}  # as indexes of `_steps`

    def before(self, step: FileStep, database: Database) -> None:
        if self._known is None:  # what is there now comes from `setup`
            self._known = take_snapshot(database.connection)
            ((self._since,),) = database.execute(_NOW)

    def after(self, step: FileStep, database: Database) -> None:
        """Note what the file has changed.

        Only tables with new catalog rows are read, and the task's own table, which may have lost some.
        """
        assert self._known
        changed = set(database.execute(_CHANGED_SINCE, (self._since,)))
        if step.task_id != PROJECT:
            task = TaskId.parse(step.task_id)
            changed.add((task.schema, task.table))
        new = take_changes(database.connection, changed, self._since)
        ((self._since,),) = database.execute(_NOW)
        known = self._known
        old_objects = {name: known.objects[name] for name in new.objects if name in known.objects}
        for difference in diff_snapshots(Snapshot(known.only(changed).tables, old_objects), new):
            self._last_changes[_key_of(difference)] = len(self._steps)
        self._steps.append(step)
        for name in changed:
            known.tables.pop(name, None)
        known.tables.update(new.tables)
        known.objects.update(new.objects)

    def step_of(self, difference: Difference) -> FileStep | None:
        """Return the last file that changed what a difference is about, or None if no file did."""
        key = _key_of(difference)
        keys = [key, key[:3]]
        if difference.old is not None:
            keys.append((key[0], "", ""))
        found = [self._last_changes[one] for one in keys if one in self._last_changes]
        return self._steps[max(found)] if found else None


def _key_of(difference: Difference) -> tuple[str, ...]:
    """The subject and the part, and the aspect where a file can change that alone."""
    key = (difference.subject.full_name, difference.part, difference.name if difference.part else "")
    is_alone = difference.aspect in _CHANGED_ALONE or (difference.aspect == "definition" and not difference.part)
    return (*key, difference.aspect) if is_alone else key


class _ExpectedWarehouse:
    """The tables and other objects that a project's files make. No task may have run in `database`."""

    def __init__(self, sandbox: Sandbox, database: Database) -> None:
        self._project = sandbox.project
        self._warehouse = sandbox.warehouse
        self._production = production_of(sandbox.session)
        self._others: list[tuple[Difference, FileStep]] | None = None
        self._reporter = ""  # the task that reports what the project's own files should have made
        self.server = read_server(database.connection)
        self.snapshot = take_snapshot(database.connection)
        if any(table.has_children for table in self.snapshot.tables.values()):
            unlisted = self._warehouse.built.relations - self.snapshot.tables.keys()
            found = take_snapshot(database.connection, unlisted).tables
            self.snapshot.tables.update({name: table for name, table in found.items() if table.is_partition})

    @cached_property
    def provenance(self) -> _Provenance:
        """Which file made what. Finding out takes a second build, so ask only to explain a difference."""
        provenance = _Provenance()
        self._warehouse.replay(provenance)
        return provenance

    def differences(self, expected: Snapshot, real: Snapshot, database: Database) -> list[Difference]:
        """Return the differences that matter. A grant matters only if a ver/ file has given or revoked it."""
        found = []
        for difference in diff_snapshots(expected, real, is_respelling=partial(is_respelling, database)):
            if is_worth_reporting(difference) and (difference.part != "grant" or self._is_by_a_file(difference)):
                found.append(difference)
        return found

    def others_of(self, task_id: str, database: Database) -> list[tuple[Difference, FileStep]]:
        """Return the differences in what the task's files make beside tasks' tables, such as views and functions.

        The first task to ask also gets those of the project's own files.
        """
        if self._others is None:
            self._others = []  # so that a failure is met once
            self._others = self._compare_others(database)
            self._reporter = task_id
        owners = (task_id, PROJECT) if task_id == self._reporter else (task_id,)
        return [(difference, step) for difference, step in self._others if step.task_id in owners]

    def _compare_others(self, database: Database) -> list[tuple[Difference, FileStep]]:
        expected = self.snapshot.without(self._project.tasks_by_table)
        if self._warehouse.built.has_dapu:  # whose own tables the warehouse only imitates
            expected = expected.without(meta_tables(self._project))
        objects = expected.objects.values()
        with_objects = any(one.kind == "function" or one.grants for one in objects) or self._has_revoke
        if not (expected.tables or with_objects):
            return []
        with self._production.reading() as production:
            real = take_snapshot(production.connection, expected.tables, with_objects=with_objects)
        for name, table in list(expected.tables.items()):
            if table.is_partition and name in real.tables:  # its parent says how it is
                real.tables[name] = table
        found = []
        for difference in self.differences(expected, real, database):
            if step := self.provenance.step_of(difference):
                found.append((difference, step))
        return found

    def _is_by_a_file(self, grant: Difference) -> bool:
        if grant.aspect == "added" and not self._has_revoke:  # most warehouses have such, and need no second build
            return False
        return self.provenance.step_of(grant) is not None

    @cached_property
    def _has_revoke(self) -> bool:
        queues = queues_of(self._project, "", self._project.built_task_ids)
        return any("revoke" in script.text.lower() for script in readable_scripts(chain(*queues.values())))


class Observed(Struct, frozen=True):
    """What the audit has read of production."""

    snapshot: Snapshot  # of the task's table
    server: Server
    version: int | None  # the number of the last ver/ file that dapu takes for applied

    @property
    def table(self) -> CatalogTable | None:
        """The task's table, or None if production lacks it."""
        return next(iter(self.snapshot.tables.values()), None)


def has_warehouse(files: TaskFiles) -> bool:
    """Return whether any SQL of the project may describe the task's table."""
    return files.project.has_ddl(files.task) or files.project.has_sql or bool(files.task.sql_actions)


def compare_with_warehouse(sandbox: Sandbox, files: TaskFiles, observed: Observed) -> Iterator[Finding]:
    """Compare production's table with its DDL, or else with what the task's SQL makes, or else with `cols`."""
    task = files.task
    if not has_warehouse(files):
        yield from _compare_with_cols(files, observed.table)
        yield from _compare_servers(sandbox.session, files, observed.server, None)
        return
    try:
        database = ScratchStore(sandbox, files, setup=(), needs_sql=True).database()
        read = partial(_ExpectedWarehouse, sandbox, database)
        expected = sandbox.session.once((_ExpectedWarehouse, sandbox.warehouse), read)
        has_ddl = sandbox.warehouse.built.has_real_table(task)
        own = _own_differences(expected, task, observed, database) if has_ddl else []
        others = expected.others_of(task.id, database)
    finally:
        sandbox.give_back()
    for difference in _not_by_own_sql(own, sandbox, files, observed):
        yield _explained(difference, task, expected.provenance.step_of(difference), files, observed.version)
    for difference, step in others:
        yield _explained(difference, None, step, files, observed.version)
    if task.sql_actions and (task.schema, task.table) not in expected.snapshot.tables:
        yield from _compare_with_run(sandbox, files, observed)
    elif not has_ddl:
        yield from _compare_with_cols(files, observed.table)
    yield from _compare_servers(sandbox.session, files, observed.server, expected.server)


def _compare_servers(session: Session, files: TaskFiles, real: Server, tested: Server | None) -> Iterator[Finding]:
    """Yield how production's server differs from the tests'. Only the project's first task to find it says so."""
    task_id = files.task.id
    zone = tested.zone if tested else USUAL_ZONE
    for finding in (*other_zone(files, real.zone, zone), *other_server(files, real, tested)):
        key = (str(files.project.root), finding.message)
        if finding.code not in files.ignored and session.once(key, lambda: task_id, shared_as=str) == task_id:
            yield finding


def _own_differences(
    expected: _ExpectedWarehouse, task: Task, observed: Observed, database: Database
) -> list[Difference]:
    """Return how production differs in the task's own table.

    A constraint may have another name in production, except the one that loads merge on.
    """
    wanted = expected.snapshot.only([(task.schema, task.table)])
    found = expected.differences(wanted, observed.snapshot, database)
    real = observed.table
    for table in wanted.tables.values():
        merged_on = table.constraints.get(task.constraint)
        is_reported = any(difference.old is merged_on for difference in found)
        if merged_on and real and task.constraint not in real.constraints and not is_reported:
            found.append(Difference(real, "constraint", "dropped", merged_on, None))
    return found


def _not_by_own_sql(
    found: list[Difference], sandbox: Sandbox, files: TaskFiles, observed: Observed
) -> list[Difference]:
    """Return the differences that remain once the task's SQL has run, since that may add to its table or view."""
    doubtful = [difference for difference in found if difference.aspect in ("added", "definition")]
    if not (doubtful and files.task.sql_actions):
        return found
    remaining, _ = _run_and_compare(sandbox, files, observed)
    if remaining is None:
        return found
    names = {(difference.part, difference.name, difference.aspect) for difference in remaining}
    return [one for one in found if one not in doubtful or (one.part, one.name, one.aspect) in names]


def _run_and_compare(sandbox: Sandbox, files: TaskFiles, observed: Observed) -> tuple[list[Difference] | None, str]:
    """Return how production differs from the table that the usual scenario leaves, if any, and where that stops."""
    task = files.task
    with closing(start_scenario(sandbox, files, files.tests.usual)) as run:
        stopped = [outcome.name for outcome in run.run_actions() if outcome.status in ("failed", "skipped")]
        database = run.store.database()
        made = take_snapshot(database.connection, [(task.schema, task.table)])
        differences = diff_snapshots(made, observed.snapshot, is_respelling=partial(is_respelling, database))
    days = [value[:10] for value in run.context.settings.window.values().values()]
    if any(day in (table.query or "") for table in made.tables.values() for day in days):  # each night has its own
        differences = [one for one in differences if one.part or one.aspect != "definition"]
    return differences if made.tables else None, next(iter(stopped), "")


def _compare_with_run(sandbox: Sandbox, files: TaskFiles, observed: Observed) -> Iterator[Finding]:
    """Compare production with the table or view that the task's usual scenario creates."""
    task = files.task
    differences, stopped_at = _run_and_compare(sandbox, files, observed)
    for difference in differences or ():
        if difference.part != "grant" or difference.aspect == "dropped":
            remedy = "the task's own SQL makes this table: find out whether it has run, and what has changed it since"
            yield as_finding(difference, task, task.sql_actions[0].where, remedy)
    if differences is None:
        yield from _compare_with_cols(files, observed.table)
    if differences is None and stopped_at:
        message = f"{task.table_name} is not compared, because the task's usual scenario stops at {stopped_at}"
        yield rule("unchecked", task.where, message, "make that scenario pass, or add the table's DDL in ver/")


def _compare_with_cols(files: TaskFiles, real: CatalogTable | None) -> Iterator[Finding]:
    """Report the table, columns and merge constraint that the task needs and production lacks."""
    task = files.task
    remedy = "put its CREATE TABLE into a ver/ file, and deploy that"
    if real is None:
        if task.loads and not task.is_under_dapu:
            remedy = f"load it with `haulwork run {task.id}`"
        if task.loads or task.imports or files.tests.contract.needs_table:
            yield rule("table-differs", task.where, f"production has no table {task.table_name}", remedy)
        return
    columns = {column.name: column for load in task.loads for column in load.columns}
    for name, column in columns.items():
        if name not in real.columns:
            message = f"production lacks the column `{name}` of {real.full_name}"
            yield rule("table-differs", column.where, message, remedy)
    if task.is_under_dapu and task.keys and task.constraint not in real.constraints:
        message = f"production lacks the constraint `{task.constraint}`, on which dapu merges rows"
        yield rule("table-differs", task.loads[0].where, message, remedy)


def _explained(
    difference: Difference, task: Task | None, step: FileStep | None, files: TaskFiles, version: int | None
) -> Finding:
    """Return a difference as a finding, at the line on which `step` first names what it is about."""
    if step is None:
        where = Position(str(files.versions[-1].path)) if files.versions else files.task.where
        return as_finding(difference, task, where, "add the same change in a new ver/ file, or undo it in production")
    name = (difference.old or difference.new).role if difference.part == "grant" else difference.name
    names = NameIndex(readable_scripts([step]))
    where = names.first_mention(name) or names.first_mention(difference.subject.name) or Position(str(step.file.path))
    number = next((one.number for one in files.versions if one.path == step.file.path), None)
    if version is None or number is None or number > version:
        remedy = "deploy this file; if it has been applied already, make the change there by hand"
        return as_finding(difference, task, where, remedy)
    recorded = "dapu has recorded this file as applied, and will not try it again"
    remedy = "find out whether it failed or was undone, and make the change in production by hand"
    return as_finding(difference, task, where, remedy, recorded)
