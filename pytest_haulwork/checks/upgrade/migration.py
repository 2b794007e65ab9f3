"""Applying the new ver/ files to the base's loaded warehouse, and noting what each of them does."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psycopg
from msgspec import Struct
from msgspec.structs import replace

from pytest_haulwork.actions.exports import set_watermark, stored_watermark
from pytest_haulwork.checks.upgrade.contract import Breach, breaches_of
from pytest_haulwork.checks.upgrade.madeup import MadeUpRowsCheck, filled_columns
from pytest_haulwork.checks.upgrade.revisions.base import Base
from pytest_haulwork.checks.upgrade.revisions.deployed import pending_project_files, pending_versions, repeated_versions
from pytest_haulwork.checks.upgrade.rows import column_sources, sql_name
from pytest_haulwork.checks.upgrade.scope import passes_gate, table_of
from pytest_haulwork.checks.upgrade.start import Start
from pytest_haulwork.core.findings import Fault, Position
from pytest_haulwork.core.sqltext import Statement
from pytest_haulwork.database.catalog.diff import Difference, diff_snapshots
from pytest_haulwork.database.catalog.model import CatalogTable, Snapshot, TableName
from pytest_haulwork.database.catalog.snapshot import take_snapshot
from pytest_haulwork.database.sql.database import Database, Lock
from pytest_haulwork.database.sql.nameindex import NameIndex
from pytest_haulwork.database.sql.names import quoted_table
from pytest_haulwork.database.sql.scripts import Script
from pytest_haulwork.database.tables.memory import table_from_cols
from pytest_haulwork.database.versions import (
    PROJECT,
    FileStep,
    Queues,
    project_steps,
    readable_scripts,
    task_steps,
)
from pytest_haulwork.database.warehouse.build import Builder, BuildResult, FileWatcher
from pytest_haulwork.database.warehouse.scratch import ScratchDatabase
from pytest_haulwork.definitions.actions import Export
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.scenarios.dapurules import Leftovers, SessionState, read_state, tasks_under_dapu
from pytest_haulwork.scenarios.origins import Blame, Origin, judge_fault

_ANY_WATERMARK = "2026-01-01 00:00:00"
_MAY_LEAVE_SOMETHING = re.compile(r"\b(set|set_config|temp|temporary|pg_temp|select|do|call)\b", re.IGNORECASE)
_PARTITIONS = """SELECT oid, pg_partition_root(oid)::oid FROM pg_catalog.pg_class
    WHERE relispartition AND relkind IN ('r', 'p')"""

_MAY_WRITE = ("update", "delete", "truncate", "merge", "insert", "with", "do", "call", "select")
_NOTE = """CREATE FUNCTION pg_temp.haulwork_note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    PERFORM set_config('haulwork.writes', concat(current_setting('haulwork.writes'), ' ', TG_ARGV[0]), true);
    RETURN NULL; END $$; SET LOCAL haulwork.writes = ''"""
_TRIGGERS = """SELECT format('CREATE TRIGGER %%I BEFORE %%s ON %%s EXECUTE FUNCTION pg_temp.haulwork_note(%%L)',
        'haulwork_' || verb || number, event, c.oid::regclass, concat_ws(':', verb, c.oid, number))
    FROM pg_catalog.pg_class c, LATERAL (
        VALUES ('DELETE', 0, 'DELETE'), ('TRUNCATE', 0, 'TRUNCATE')
        UNION ALL SELECT 'UPDATE', attnum, 'UPDATE OF ' || quote_ident(attname) FROM pg_catalog.pg_attribute
        WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped AND attgenerated = ''
    ) AS watched (verb, number, event)
    WHERE c.oid = ANY(%s::oid[]) AND relkind IN ('r', 'p')"""
_NAME = "SELECT attname FROM pg_catalog.pg_attribute WHERE attrelid = %s::oid AND attnum = %s"
_ROWS_HIT = """SELECT sum(pg_catalog.pg_stat_get_xact_tuples_{counter}(oid))::int8
    FROM (SELECT {oid}::oid UNION SELECT relid FROM pg_catalog.pg_partition_tree({oid}::oid)) AS parts (oid)"""
_PLAIN_SCANS = ("ModifyTable", "Seq Scan", "Append", "Result")
_CONDITIONS = ("Filter", "Index Cond", "Recheck Cond")
_CONSTANT = re.compile(r"(?:'(?:[^']|'')*'|NULL|true|false|[-\d.]+|now\(\)|CURRENT_\w+)(?:::[\w ()\[\],.]+)?|.*\bctid")

ROWS = 0  # in place of a column's number

_Node = dict[str, Any]


class Write(Struct, frozen=True):
    """A statement that deletes from a table, or updates one of its columns."""

    verb: str  # DELETE, TRUNCATE or UPDATE; or DROP, for a partition
    table: int  # its OID
    column: int  # its number, or ROWS
    where: Position
    names: frozenset[str] = frozenset()  # the words of the statement
    picks_rows: bool = True  # their values decide which rows it touches
    is_constant: bool = False  # it writes the same value into every row
    fills_nulls: bool = False  # it leaves the column's other values as they are
    rows_hit: int = 0  # by a DELETE or an UPDATE


class AppliedFile(Struct, frozen=True, eq=False):
    """A new file that has been applied, with the locks that it took and the statements that wrote."""

    step: FileStep
    locks: list[Lock]
    writes: list[Write]
    leftovers: Leftovers | None  # in its session, which dapu shares among files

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
    reset_watermarks: set[str]  # the exports that will read everything again
    used_tables: set[TableName]  # those of the base that any file has locked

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
    """Collects what each file locks, writes and leaves in its session. A partition counts for its whole table."""

    def __init__(self, start: Start) -> None:
        self._database = start.sandbox.database()
        self._project = start.scope.projects[1]
        filled = [old.table for old in start.tables.values() if old.count and old.table.kind == "table"]
        self._large_tables = ", ".join(map(sql_name, filled)) if start.sandbox.has_real_values else ""
        self._roots: dict[int, int] = dict(self._database.execute(_PARTITIONS).fetchall())
        self._session: SessionState | None = None  # before the file
        self._leftovers: Leftovers | None = None
        self._writes: list[Write] = []
        self.locks: list[Lock] = []
        self.applied: list[AppliedFile] = []

    def before(self, step: FileStep, database: ScratchDatabase) -> None:
        self.locks.clear()
        self._writes.clear()
        self._session = self._leftovers = None
        under_dapu = tasks_under_dapu(self._project)
        is_dapus = bool(under_dapu) if step.task_id == PROJECT else step.task_id in under_dapu
        if is_dapus and _MAY_LEAVE_SOMETHING.search(step.script().text):
            self._session = read_state(database)

    @contextmanager
    def around_statement(self, script: Script, statement: Statement) -> Iterator[None]:
        """Note the writes of the statement that runs inside the block. It is first tried without large tables."""
        database = self._database
        found = []
        if statement.verb in _MAY_WRITE and (statement.verb != "insert" or "update" in statement.words):
            with suppress(psycopg.Error), database.connection.transaction(force_rollback=True):
                if self._large_tables:
                    with suppress(psycopg.Error), database.connection.transaction():
                        database.execute(f"TRUNCATE {self._large_tables} CASCADE")
                found = _writes_of(database, script, statement)
        before = [_rows_hit(database, write) for write in found]
        yield
        for write, earlier in zip(found, before, strict=True):
            self._writes.append(replace(write, rows_hit=_rows_hit(database, write) - earlier))

    def committed(self, step: FileStep, database: ScratchDatabase) -> None:
        if self._session:
            self._leftovers = Leftovers.since(self._session, database, self._project)

    def after(self, step: FileStep, database: ScratchDatabase) -> None:
        roots = self._roots
        locks = [*self.locks, *(Lock(roots[lock.relation], lock.mode) for lock in self.locks if lock.relation in roots)]
        writes = []
        for write in self._writes:
            writes.append(replace(write, table=roots[write.table], picks_rows=True) if write.table in roots else write)
        if roots:
            self._roots = dict(database.execute(_PARTITIONS).fetchall())
        for root in sorted({roots[partition] for partition in roots.keys() - self._roots.keys()}):
            writes.append(Write("DROP", root, ROWS, Position(str(step.file.path))))
        self.applied.append(AppliedFile(step, locks, writes, self._leftovers))


def migrate(start: Start) -> Migration:
    """Apply the new files of the project, and of each affected task whose definition passes."""
    project = start.scope.projects[1]
    database = start.sandbox.database()
    database.reset_session()
    affected = project.in_dependency_order(start.scope.affected)
    task_ids = [task_id for task_id in affected if passes_gate(start.sandbox.session, project.files(task_id))]
    deployed = [files for files in map(start.base.deployed, task_ids) if files]
    with_table = [files for files in deployed if table_of(files) in start.catalog.tables]
    old_breaches = {files.task.id: breaches_of(database, files) for files in with_table}
    recorder = _Recorder(start)
    builder = Builder(project, database, recorder)
    builder.take_over(start.sandbox.built)
    queues, repeated = _plan(start, task_ids)
    watermarks = _set_watermarks(start, deployed)
    for task_id in task_ids:
        _drop_outdated_guess(start, builder.built, project.files(task_id).task)
    database.on_locks = recorder.locks.extend
    database.around_statement = recorder.around_statement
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
    locked = {oid for file in recorder.applied for oid in file.relations()}
    return Migration(
        old_breaches=old_breaches,
        queues=queues,
        applied=recorder.applied,
        files_by_table=files_by_table,
        built=builder.built,
        certain=_certain_faults(start, builder.built.faults, queues, recorder.applied),
        catalog=catalog,
        removals=[one for one in differences if one.aspect in ("dropped", "renamed")],
        reset_watermarks={task_id for task_id, old in watermarks.items() if _watermark(start, task_id) < old},
        used_tables={name for name, table in start.catalog.tables.items() if table.oid in locked},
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


def _set_watermarks(start: Start, tasks: list[TaskFiles]) -> dict[str, str]:
    """Give each incremental export a watermark, as production has one, and return them."""
    watermarks = {}
    for deployed in tasks:
        if any(isinstance(action, Export) and action.is_incremental for action in deployed.task.actions):
            if stored_watermark(start.sandbox.database(), deployed) is None:
                set_watermark(start.sandbox.database(), deployed, _ANY_WATERMARK)
            watermarks[deployed.task.id] = _watermark(start, deployed.task.id)
    return watermarks


def _watermark(start: Start, task_id: str) -> str:
    return stored_watermark(start.sandbox.database(), start.base.project.files(task_id)) or ""


def _certain_faults(
    start: Start, faults: dict[str, Fault], queues: Queues, applied: list[AppliedFile]
) -> dict[str, Fault]:
    made_up = {}
    for old in start.tables.values() if faults else ():
        if old.table.kind == "table" and old.origin in (Origin.MADE_UP, Origin.PARTIAL):
            made_up[old.table.oid] = {column.number for column in filled_columns(start.base.old, old.table)}
    written = {oid for file in applied for oid in file.relations("RowExclusiveLock")}
    check = MadeUpRowsCheck(start.sandbox.database(), made_up, written)
    done = {file.step for file in applied}
    certain = {}
    for task_id, fault in faults.items():
        left_over = readable_scripts(step for step in queues.get(task_id, []) if step not in done)
        if judge_fault(fault, [Origin.MADE_UP] if made_up else [], start.sandbox.origins) is not Blame.ROWS:
            certain[task_id] = fault
        elif found := check.certain_fault(left_over):
            certain[task_id] = found
    return certain


def _rows_hit(database: Database, write: Write) -> int:
    counter = "updated" if write.verb == "UPDATE" else "deleted"
    return int(database.execute(_ROWS_HIT.format(counter=counter, oid=write.table)).fetchall()[0][0])


def _writes_of(database: Database, script: Script, statement: Statement) -> list[Write]:
    """Return which rows and columns a statement deletes or updates. Triggers on whole statements tell."""
    with database.connection.transaction(force_rollback=True):
        database.execute(statement.text)
        tables = [lock.relation for lock in database.locks() if lock.may_change_rows]
    nodes = _plan_of(database, statement)
    picks_rows = any(node["Node Type"] not in _PLAIN_SCANS or "Filter" in node for node in nodes)
    outputs = [output for node in nodes for output in node.get("Output", [])]
    is_constant = bool(nodes) and not picks_rows and all(map(_CONSTANT.fullmatch, outputs))
    database.execute(_NOTE)
    for (creation,) in database.execute(_TRIGGERS, (tables,)).fetchall():
        database.execute(creation)
    database.execute(statement.text)
    ((noted,),) = database.execute("SELECT current_setting('haulwork.writes')")
    where = script.position(statement.offset)
    names = frozenset((*re.findall(r"\w+", statement.text.lower()), *(token.identifier for token in statement.tokens)))
    writes = []
    for entry in dict.fromkeys(noted.split()):
        verb, table, column = entry.split(":")
        fills_nulls = any(_fills_nulls(nodes, name) for (name,) in database.execute(_NAME, (table, int(column))))
        writes.append(Write(verb, int(table), int(column), where, names, picks_rows, is_constant, fills_nulls))
    return writes


def _plan_of(database: Database, statement: Statement) -> list[_Node]:
    """Return all nodes of the statement's plan. A DO block has none."""
    with suppress(psycopg.Error), database.connection.transaction(force_rollback=True):
        ((plans,),) = database.execute(f"EXPLAIN (VERBOSE, FORMAT JSON) {statement.text}")
        nodes = [plans[0]["Plan"]]
        for node in nodes:
            nodes += node.get("Plans", [])
        return nodes
    return []


def _fills_nulls(nodes: list[_Node], name: str) -> bool:
    """Whether an UPDATE's plan picks only rows where the column is NULL, or keeps its other values."""
    alias = next((node["Alias"] for node in nodes if node.get("Operation") == "Update"), None)
    if alias is None:
        return False
    column = rf'(?:"?{re.escape(alias)}(?:_\d+)?"?\.)?"?{re.escape(name)}"?'
    is_null = rf"\({column} IS NULL\)"
    keeps_values = (
        rf"\(*(COALESCE\(\(?{column}[,)]|CASE WHEN {is_null} THEN ((?!WHEN).)* ELSE \(?{column}\)?(::\w+)? END)"
    )
    for node in nodes:
        if node.get("One-Time Filter") == "false":  # the column is NOT NULL
            return True
        if any(_requires(condition, is_null) for condition in filter(None, map(node.get, _CONDITIONS))):
            return True
        if any(re.match(keeps_values, output) for output in node.get("Output", [])):
            return True
    return False


def _requires(condition: str, test: str) -> bool:
    """Whether a plan's condition is the test alone, or the test AND others."""
    top_level = re.sub(test, "\0", condition)
    while (shorter := re.sub(r"(?<!^)\([^()]*\)", "", top_level)) != top_level:
        top_level = shorter
    return "\0" in top_level and " OR " not in top_level
