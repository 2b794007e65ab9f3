"""Applying the new ver/ files to the base's loaded warehouse, and noting what each of them does."""

from collections.abc import Iterable
from contextlib import suppress
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from pytest_haulwork.actions.imports.watermark import set_watermark, stored_watermark
from pytest_haulwork.checks.upgrade.comparison import column_sources
from pytest_haulwork.checks.upgrade.contract import Breach, breaches_of
from pytest_haulwork.checks.upgrade.dapusession import SessionWatcher
from pytest_haulwork.checks.upgrade.madeup import MadeUpRowsCheck, MadeUpTable
from pytest_haulwork.checks.upgrade.revisions.base import Base
from pytest_haulwork.checks.upgrade.revisions.deployed import pending_project_files, pending_versions, repeated_versions
from pytest_haulwork.checks.upgrade.rows import sql_name
from pytest_haulwork.checks.upgrade.scope import passes_gate
from pytest_haulwork.checks.upgrade.start import Start
from pytest_haulwork.checks.upgrade.writes import ROWS, Write, noting_writes
from pytest_haulwork.core.findings import Fault, Finding, Position
from pytest_haulwork.database.catalog.diff import Difference, diff_snapshots
from pytest_haulwork.database.catalog.model import CatalogTable, Snapshot
from pytest_haulwork.database.catalog.snapshot import take_snapshot
from pytest_haulwork.database.sql.database import Lock
from pytest_haulwork.database.sql.nameindex import NameIndex
from pytest_haulwork.database.sql.names import quoted_table
from pytest_haulwork.database.tables.fromcols import table_from_cols
from pytest_haulwork.database.versions.plan import (
    PROJECT,
    FileStep,
    Queues,
    project_steps,
    readable_scripts,
    task_steps,
)
from pytest_haulwork.database.warehouse.advice import Adviser
from pytest_haulwork.database.warehouse.build import Builder, BuildResult, FileWatcher
from pytest_haulwork.database.warehouse.scratch import ScratchDatabase
from pytest_haulwork.definitions.actions import Export
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.scenarios.origins import Blame, Origin, judge_fault

_ANY_WATERMARK = "2026-01-01 00:00:00"
_PARTITIONS = """SELECT oid, pg_partition_root(oid)::oid FROM pg_catalog.pg_class
    WHERE relispartition AND relkind IN ('r', 'p')"""


class AppliedFile(Struct, frozen=True, eq=False):
    """A new file that has been applied, with the locks that it took and the statements that wrote."""

    step: FileStep
    locks: list[Lock]
    writes: list[Write]

    def relations(self, *modes: str) -> set[int]:
        """Return the relations that it has locked in one of these modes, or in any."""
        return {lock.relation for lock in self.locks if lock.mode in modes or not modes}

    def mention(self, *names: str) -> Position | None:
        """Return its last line with the first of the names that it has."""
        index = NameIndex([self.step.script()])
        return next((max(found) for name in names if name and (found := list(index.mentions(name)))), None)

    def place_of(self, *names: str) -> Position:
        """Return that line, or else the file's first."""
        return self.mention(*names) or Position(str(self.step.file.path))


class Migration(Struct, frozen=True, kw_only=True):
    """What the new files have done to the base's warehouse."""

    old_breaches: dict[str, list[Breach]]  # the checks that each task's table broke before them
    queues: Queues  # the new files, for each affected task whose definition passes
    applied: list[AppliedFile]
    files_by_table: dict[int, list[AppliedFile]]  # those that may have changed it, by its OID
    built: BuildResult
    certain: dict[str, Fault]  # those of its faults that real rows would meet too
    catalog: Snapshot
    removals: list[Difference]  # what was dropped or renamed
    reset_watermarks: frozenset[str]  # the exports that will read everything again
    session_warnings: list[tuple[str, Finding]]

    def relations(self, *modes: str) -> set[int]:
        """Return the relations that any file has locked in one of these modes, or in any."""
        return {oid for file in self.applied for oid in file.relations(*modes)}

    def may_have_changed_rows(self, old: CatalogTable, new: CatalogTable | None) -> bool:
        """Whether the files have done more to a table than add to its description."""
        files = self.files_by_table.get(old.oid)
        if not files:
            return False
        if new is None or (new.oid, new.file) != (old.oid, old.file) or old.has_children:
            return True
        kept = [new.columns[name].number == column.number for name, column in column_sources(old, new).items()]
        return sum(kept) < len(old.columns) or any(old.oid in file.relations("RowExclusiveLock") for file in files)


class _Recorder(FileWatcher):
    """Collects the locks and writes of each file. What it does to a partition counts for the whole table."""

    def __init__(self, database: ScratchDatabase) -> None:
        self._roots: dict[int, int] = dict(database.execute(_PARTITIONS).fetchall())
        self.locks: list[Lock] = []
        self.writes: list[Write] = []
        self.applied: list[AppliedFile] = []

    def before(self, step: FileStep, database: ScratchDatabase) -> None:
        self.locks.clear()
        self.writes.clear()

    def after(self, step: FileStep, database: ScratchDatabase) -> None:
        roots = self._roots
        locks = [*self.locks, *(Lock(roots[lock.relation], lock.mode) for lock in self.locks if lock.relation in roots)]
        writes = [
            replace(one, table=roots[one.table], picks_rows=True) if one.table in roots else one for one in self.writes
        ]
        if roots:
            self._roots = dict(database.execute(_PARTITIONS).fetchall())
        for root in sorted({roots[partition] for partition in roots.keys() - self._roots.keys()}):
            writes.append(Write("DROP", root, ROWS, Position(str(step.file.path))))
        self.applied.append(AppliedFile(step, locks, writes))


def migrate(start: Start) -> Migration:
    """Apply the new files of the project, and of each affected task whose definition passes."""
    project = start.scope.projects()[1]
    database = start.sandbox.database()
    database.reset_session()
    affected = project.in_dependency_order(start.scope.affected)
    task_ids = [task_id for task_id in affected if passes_gate(start.sandbox.session, project.files(task_id))]
    deployed = [files for files in map(start.base.deployed, task_ids) if files]
    with_table = [files for files in deployed if (files.task.schema, files.task.table) in start.catalog.tables]
    old_breaches = {files.task.id: breaches_of(database, files) for files in with_table}
    recorder = _Recorder(database)
    session_watcher = SessionWatcher(project)
    builder = Builder(project, database, recorder, session_watcher)
    builder.take_over(start.sandbox.built)
    database.advice = Adviser(project, builder.built.faults)
    queues, repeated = _plan(start, task_ids)
    watermarks = _watermarks(start, deployed)
    for task_id in task_ids:
        _drop_outdated_guess(start, builder.built, project.files(task_id).task)
    filled = [old.table for old in start.tables.values() if old.count and old.table.kind == "table"]
    large_tables = list(map(sql_name, filled)) if start.sandbox.has_real_values else []
    database.on_locks = recorder.locks.extend
    database.around_statement = partial(noting_writes, database, writes=recorder.writes, large_tables=large_tables)
    try:
        for step in repeated:
            with suppress(Fault):  # dapu passes over its failure, and the file has done its work before
                recorder.before(step, database)
                database.run(step.script())
                recorder.after(step, database)
        builder.apply({task_id: steps for task_id, steps in queues.items() if steps})
    finally:
        database.on_locks = database.around_statement = None
    catalog = take_snapshot(database.connection)
    files_by_table: dict[int, list[AppliedFile]] = {}
    for file in recorder.applied:
        for oid in {lock.relation for lock in file.locks if not lock.is_read}:
            files_by_table.setdefault(oid, []).append(file)
    differences = diff_snapshots(start.catalog, catalog, follow_renames=True)
    later = _watermarks_of(start, watermarks)
    return Migration(
        old_breaches=old_breaches,
        queues=queues,
        applied=recorder.applied,
        files_by_table=files_by_table,
        built=builder.built,
        certain=_certain_faults(start, builder.built.faults, queues, recorder.applied),
        catalog=catalog,
        removals=[one for one in differences if one.aspect in ("dropped", "renamed")],
        reset_watermarks=frozenset(task_id for task_id in watermarks if later[task_id] < watermarks[task_id]),
        session_warnings=list(session_watcher.warnings(queues)),
    )


def has_other_cols(base: Base, task: Task) -> bool:
    """Whether `cols` and `pkcols` describe another table than on the base."""
    deployed = base.deployed(task.id)
    old = table_from_cols(deployed.task) if deployed else None
    new = table_from_cols(task)
    return bool(old and new and old.text != new.text)


def _plan(start: Start, task_ids: list[str]) -> tuple[Queues, list[FileStep]]:
    """Return the files that are new, and those that dapu applies once more."""
    base = start.base
    new_files = pending_project_files(base)
    steps = project_steps(base.project, start.sandbox.database().roles.owner)
    queues = {PROJECT: [step for step in steps if step.file.path in new_files]}
    repeated = []
    for task_id in task_ids:
        files = base.project.files(task_id)
        again = repeated_versions(base, files)
        pending = {version.path for version in pending_versions(base, files)} - again
        queues[task_id] = [step for step in task_steps(files) if step.file.path in pending]
        repeated += [step for step in task_steps(files) if step.file.path in again]
    return queues, repeated


def _drop_outdated_guess(start: Start, built: BuildResult, task: Task) -> None:
    """A table that only `cols` describe stands for an unknown one, so it follows the change."""
    name = (task.schema, task.table)
    if name in built.from_cols and (start.base.project.has_ddl(task) or has_other_cols(start.base, task)):
        start.sandbox.database().execute(f"DROP TABLE IF EXISTS {quoted_table(task)} CASCADE")
        built.from_cols.discard(name)


def _watermarks(start: Start, tasks: list[TaskFiles]) -> dict[str, str]:
    """Give each incremental export a watermark, as production has one, and return them."""
    exports = []
    for deployed in tasks:
        if any(isinstance(action, Export) and action.is_incremental for action in deployed.task.actions):
            exports.append(deployed.task.id)
            if stored_watermark(start.sandbox.database(), deployed) is None:
                set_watermark(start.sandbox.database(), deployed, _ANY_WATERMARK)
    return _watermarks_of(start, exports)


def _watermarks_of(start: Start, task_ids: Iterable[str]) -> dict[str, str]:
    database = start.sandbox.database()
    return {task_id: stored_watermark(database, start.base.project.files(task_id)) or "" for task_id in task_ids}


def _certain_faults(
    start: Start, faults: dict[str, Fault], queues: Queues, applied: list[AppliedFile]
) -> dict[str, Fault]:
    made_up = []
    for old in start.tables.values() if faults else ():
        if old.table.kind == "table" and old.origin in (Origin.MADE_UP, Origin.PARTIAL):
            made_up.append(MadeUpTable.of(start.base.old, old.table))
    written = {oid for file in applied for oid in file.relations("RowExclusiveLock")}
    check = MadeUpRowsCheck(start.sandbox.database(), made_up, written)
    done = {file.step for file in applied}
    certain = {}
    for task_id, fault in faults.items():
        left_over = readable_scripts(step for step in queues.get(task_id, []) if step not in done)
        if judge_fault(fault, [Origin.MADE_UP] if made_up else [], start.sandbox.origins) is not Blame.ROWS:
            certain[task_id] = fault
        elif found := check.certain_fault(list(left_over)):
            certain[task_id] = found
    return certain
