"""Making a task's table ready for `haulwork run`: checking it against the ledger, and creating it if it is missing."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

import psycopg
from msgspec.structs import replace
from psycopg import errors

from pytest_haulwork.core.findings import Fault, Finding, Position, counted
from pytest_haulwork.database.sql.database import UNDEFINED
from pytest_haulwork.database.versions import (
    PROJECT,
    Applier,
    FileStep,
    Queues,
    has_schema,
    project_steps,
    tasks_with_tables,
)
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.task import DEFINITION_FILE
from pytest_haulwork.definitions.taskid import TaskId
from pytest_haulwork.production.events import Emit, Notice, dropped_notice
from pytest_haulwork.production.filerunner import FileRunner, blaming, needs_a_commit
from pytest_haulwork.production.ledger import GRANT_READING, FileState, Ledger, LedgerLine
from pytest_haulwork.production.realdatabase import LEDGER_LOCK, RealDatabase, holding_lock

_DUPLICATES = (errors.DuplicateTable.sqlstate, errors.DuplicateObject.sqlstate, errors.DuplicateColumn.sqlstate)
# Any other fault might be cured by another file's object, key or row.
_INCURABLE = (errors.SyntaxError.sqlstate, errors.InsufficientPrivilege.sqlstate, *_DUPLICATES)
_TO_DEPLOY = "if a pending ver/ file creates what is missing, run `haulwork deploy` on the whole project first"


def make_ready(database: RealDatabase, files: TaskFiles, emit: Emit) -> list[Finding]:
    """Create the table if it is missing, and return warnings. Raises Fault if files are pending or edited."""
    task = files.task
    with blaming(task.where, "PostgreSQL refuses to prepare the table"):
        findings = _check_ledger(database, files)
        if database.has_table(task) and all(finding.warning for finding in findings):
            return findings
        # A deploy may be under way, or another run may be creating the table.
        with holding_lock(database, LEDGER_LOCK, emit):
            findings = _check_ledger(database, files)
            if refusals := [finding for finding in findings if not finding.warning]:
                raise Fault.of(refusals)
            if database.has_table(task):
                return findings
            if Ledger(database.connection, task.id).state_of_task(files, table_exists=False).is_dropped:
                emit(dropped_notice(task.table_name))
            creation = _Creation(database, files)
            creation.create()
    for table in dict.fromkeys(table for line in creation.applied for table in line.tables):
        emit(Notice(f"created {table}"))
    return findings + creation.warnings


def _check_ledger(database: RealDatabase, files: TaskFiles) -> list[Finding]:
    ledger = Ledger(database.connection, files.task.id)
    if ledger.is_unreadable:
        message = "this user may not read the ledger, so pending ver/ files go unseen"
        return [Finding(files.task.where, message, GRANT_READING, warning=True)]
    findings = _check_table_files(database, files, ledger)
    with suppress(errors.InsufficientPrivilege):
        if findings and files.task.id in database.registered_by_dapu(files.project):
            return []  # dapu applies its files now, and keeps its own record
    return findings


def _check_table_files(database: RealDatabase, files: TaskFiles, ledger: Ledger) -> list[Finding]:
    """Compare the ledger with the files of every route that loads the table, and with the project's."""
    task = files.task
    table_exists = database.has_table(task)
    findings = []
    is_recorded = not table_exists
    for route in map(files.project.files, files.project.tasks_by_table[task.schema, task.table]):
        state = ledger.state_of_task(route, table_exists=table_exists)
        if not route.task.is_active or (state.is_unrecorded and not state.is_from_cols):
            continue
        is_recorded = True
        findings += _conflicts(state)
        if state.pending and (table_exists or state.is_begun):
            findings.append(_pending_finding(state.pending, route.task.id))
    return findings + _check_project_files(database, files, ledger) if is_recorded else []


def _check_project_files(database: RealDatabase, files: TaskFiles, ledger: Ledger) -> list[Finding]:
    """Compare the ledger with the project's own files.

    Until a first deploy they are applied only where a table needs them, so a pending one is no error.
    """
    steps = project_steps(files.project, database.owner)
    state = ledger.state_of_project(files.project, steps)
    findings = _conflicts(state)
    if not state.pending:
        return findings
    pending = _pending_finding(state.pending, files.task.id)
    if ledger.has_been_deployed:
        if not database.is_used_by_dapu(files.project):
            findings.append(pending)
    elif any(line.source == PROJECT for line in ledger.lines_naming(files.task.table_name)):
        findings.append(replace(pending, warning=True))
    return findings


def _conflicts(state: FileState) -> list[Finding]:
    """Return errors for edited files, and warnings for removed ones.

    An older checkout may go on loading while a newer one is being rolled out.
    """
    return state.edited + [replace(finding, warning=True) for finding in state.removed]


def _pending_finding(steps: list[FileStep], task_id: str) -> Finding:
    remedy = f"run `haulwork deploy {task_id} --db URL` first"
    later = f", nor {counted(len(steps) - 1, 'later one')}" if len(steps) > 1 else ""
    return Finding(Position(str(steps[0].file.path)), f"the database has not had this file{later}", remedy)


class _Creation:
    """Creates a task's missing table. Whatever else the database lacks is for `haulwork deploy`.

    It applies the table's own files. If they lack something, it adds the files of other missing tables: those in
    `depends`, those that PostgreSQL names, and on a new database the project's own files.
    """

    def __init__(self, database: RealDatabase, files: TaskFiles) -> None:
        self._database = database
        self._project = files.project
        self._task = files.task
        self._ledger = Ledger(database.connection)
        self._existing = tasks_with_tables(database, self._project.task_ids)
        self._runner = FileRunner(database, self._project, "run")
        self._routes = self._project.tasks_by_table[self._task.schema, self._task.table]
        self._queues: Queues = {}  # what is left of each queue
        self._lines: dict[FileStep, LedgerLine] = {}  # of the open transaction
        self.applied: list[LedgerLine] = []
        self.warnings: list[Finding] = []

    def create(self) -> None:
        """Create the table, or raise Fault. All commits at once, unless a new enum value needs an earlier commit."""
        self._add_queues([name for name in self._routes if self._project.files(name).task.is_active])
        self._add_files_that_create_it()
        while faults := self._apply():
            if not self._add_what_is_lacking(faults):
                raise Fault.of(_findings_of(faults.values()))
        if self._task.makes_table and not self._project.files(self._task.id).versions:
            # Without this line, the table would later pass for one that has had the task's first files.
            self._record([LedgerLine(self._task.id, DEFINITION_FILE, None, "", (), "run")])

    def _add_queues(self, names: list[str]) -> bool:
        """Add the files of these tasks, or of the project, and return whether any of them is new."""
        before = len(self._queues)
        for name in names:
            if name not in self._queues and (steps := self._steps_of(name)) is not None:
                self._queues[name] = steps
        return len(self._queues) > before

    def _steps_of(self, name: str) -> list[FileStep] | None:
        """Return the files to apply for a task or the project, or None if that is for `haulwork deploy`."""
        if name == PROJECT:
            return self._project_steps() or None
        files = self._project.files(name)
        if name in self._existing or name not in self._project.built_task_ids:
            return None
        state = self._ledger.state_of_task(files, table_exists=False)
        if state.is_begun:
            return [] if name == self._task.id else None
        return state.pending

    def _project_steps(self) -> list[FileStep]:
        steps = project_steps(self._project, self._database.owner)
        if not steps or self._ledger.is_younger_than_tables(self._project, self._existing):
            return []
        if self._database.is_used_by_dapu(self._project):
            return []
        return self._ledger.state_of_project(self._project, steps).pending

    def _add_files_that_create_it(self) -> None:
        """Add the files that create the task's table or schema. They would fail later if we made that up."""
        task = self._task
        names = [PROJECT, *self._project.with_dependencies([task.id])]
        lacks_schema = not has_schema(self._database, task.schema)
        if lacks_schema:
            names += self._tasks_in(task.schema)
        elif any(self._queues.values()):
            return
        for name in names:
            for step in self._steps_of(name) or []:
                makes_schema = lacks_schema and task.schema in step.created_schemas()
                if makes_schema or (task.schema, task.table) in step.created_tables():
                    self._add_queues([name])

    def _add_what_is_lacking(self, faults: dict[str, Fault]) -> bool:
        """Add the files that might cure these faults, and return whether there is more to try."""
        named = []
        for name, fault in faults.items():
            named += self._runner.tasks_lacked_by(fault)
            if fault.sqlstate == errors.InvalidSchemaName.sqlstate:  # PostgreSQL names only the table's schema then
                text = " ".join(step.script().text.lower() for step in self._queues[name])
                named += [other for other in self._tasks_in(fault.missing) if TaskId.parse(other).table in text]
        if self._add_queues(named):
            return True
        if all(fault.sqlstate in _INCURABLE for fault in faults.values()):
            return False
        tasks = [name for name in self._queues if name != PROJECT]
        return self._add_queues([PROJECT, *self._project.with_dependencies(tasks)])

    def _tasks_in(self, schema: str) -> list[str]:
        return [name for name in self._project.task_ids if TaskId.parse(name).schema == schema]

    def _apply(self) -> dict[str, Fault]:
        """Commit the queued files, or else return their faults."""
        self._lines = {}
        with self._database.transaction():
            faults = self._try_queues()
            is_halfway = bool(self._lines) and any(map(needs_a_commit, faults.values()))
            is_kept = is_halfway or self._is_done(faults)
            if not is_kept:
                raise psycopg.Rollback
            self._record(list(self._lines.values()))
        if not is_kept:
            return faults
        self.applied += self._lines.values()
        for name, steps in self._queues.items():
            self._queues[name] = [step for step in steps if step not in self._lines]
        if is_halfway:
            return self._apply()
        if PROJECT in faults:
            remedy = "this file and the project's later ones are left for `haulwork deploy`"
            self.warnings += faults[PROJECT].amend(remedy=remedy, warning=True).findings
        return {}

    def _try_queues(self) -> dict[str, Fault]:
        task_ids = self._project.in_dependency_order(name for name in self._queues if name != PROJECT)
        queues = {name: self._queues.get(name, []) for name in (PROJECT, *task_ids)}
        faults = Applier(self._project, self._database, self._run).apply(queues, task_ids)
        task = self._task
        needs_table = task.loads and not task.makes_table
        if needs_table and faults.keys().isdisjoint(self._routes) and not self._database.has_table(task):
            remedy = "create it in ver/001.sql, as {{target_schema}}.{{target_table}}"
            faults[task.id] = Fault(task.where, f"no ver/ file creates the table {task.table_name}", remedy)
        return faults

    def _run(self, step: FileStep) -> None:
        with blaming(Position(str(step.file.path))):
            self._lines[step] = self._runner.in_transaction(lambda: self._runner.run(step, may_change_old=False))

    def _is_done(self, faults: dict[str, Fault]) -> bool:
        """Return whether no table is left half made.

        The project's later files can wait, and so can another route's CREATE of the same table.
        """
        for name, fault in faults.items():
            is_a_copy = name in self._routes and fault.sqlstate in _DUPLICATES and self._database.has_table(self._task)
            has_begun = any(step.task_id == name for step in self._lines)
            if name != PROJECT and (has_begun or not is_a_copy):
                return False
        return True

    def _record(self, lines: list[LedgerLine]) -> None:
        if not lines:
            return
        begun = {line.source for line in self.applied}
        with suppress(errors.InsufficientPrivilege), self._database.transaction():
            self._ledger.open_for_writing()
            for source in {line.source for line in lines} - begun - {PROJECT}:
                self._ledger.delete_lines(source)  # the lines of a table that was dropped
            for line in lines:
                self._ledger.write_line(line)
            return
        message = f"this user may not write the ledger, so {self._task.table_name} is not recorded there"
        remedy = "before adding a ver/ file, run `haulwork deploy --assume-applied` as a user who may"
        self.warnings.append(Finding(self._task.where, message, remedy, warning=True))


def _findings_of(faults: Iterable[Fault]) -> Iterator[Finding]:
    for fault in faults:
        hint = f"; {_TO_DEPLOY}" if fault.sqlstate in UNDEFINED else ""
        yield from (replace(finding, remedy=finding.remedy + hint) for finding in fault.findings)
