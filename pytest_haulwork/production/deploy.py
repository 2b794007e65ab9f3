"""`haulwork deploy`: finding the pending ver/ files of some tasks, and applying them to the real database."""

from collections.abc import Collection
from contextlib import ExitStack, closing, nullcontext
from itertools import chain

import psycopg

from pytest_haulwork import HaulworkError
from pytest_haulwork.core.findings import Fault, Finding, Position, counted, listing
from pytest_haulwork.database.catalog.snapshot import describe_table
from pytest_haulwork.database.sql.database import reason_of
from pytest_haulwork.database.versions import (
    PROJECT,
    Applier,
    ConcurrentIndex,
    FileStep,
    Queues,
    cols_steps,
    heeds_commits,
    project_steps,
    tasks_with_tables,
)
from pytest_haulwork.definitions.project import Project, TaskFiles
from pytest_haulwork.definitions.taskid import TaskId
from pytest_haulwork.production.events import Emit, Found, Notice, Remark, dropped_notice
from pytest_haulwork.production.filerunner import ChangesOldTable, FileRunner, blaming, needs_a_commit
from pytest_haulwork.production.gate import pass_gate
from pytest_haulwork.production.ledger import GRANT_READING, LEDGER, How, Ledger, line_for
from pytest_haulwork.production.realdatabase import (
    LEDGER_LOCK,
    RealDatabase,
    explaining_errors,
    holding_lock,
    open_real_database,
    reading_settings,
)
from pytest_haulwork.production.windows.record import create_if_missing, recorded_actions
from pytest_haulwork.scenarios.session import Session

_PROGRAM = "haulwork deploy"


def deploy_tasks(
    session: Session, tasks: list[TaskFiles], url: str, emit: Emit, *, dry_run: bool, assume_applied: bool
) -> bool:
    """Deploy these tasks of one project, and return whether all went well. Raises HaulworkError."""
    project = tasks[0].project
    skipped = pass_gate(session, tasks, emit, with_warnings=False)  # the warnings are about requests and loads
    if skipped is None:
        return False
    task_ids = [files.task.id for files in tasks if files.task.id not in skipped]
    retired = []
    for task_id, reason in skipped.items():
        if project.files(task_id).task.status == "old":
            retired.append(task_id)
        else:
            emit(Notice(f"skipped {task_id}: {reason}"))
    settings = reading_settings(project, session.postgres, url)
    with (
        closing(open_real_database(url, _PROGRAM, settings)) as database,
        explaining_errors(_PROGRAM),
        nullcontext() if dry_run else holding_lock(database, LEDGER_LOCK, emit),
    ):
        deployment = _Deployment(database, project, task_ids, retired, assume_applied=assume_applied)
        if deployment.refusals:
            emit(Found(deployment.refusals))
            emit(Remark("nothing was applied"))
            return False
        for note in deployment.notes:
            emit(note)
        if not dry_run and any(map(recorded_actions, tasks)):
            create_if_missing(database.connection)  # so that a user who only loads can be granted it
        if not (deployment.to_apply or deployment.to_assume):
            emit(Notice("nothing to apply"))
            return True
        if dry_run:
            for step in deployment.to_assume:
                emit(Notice(f"would assume {step}"))
            for step in chain(*deployment.to_apply.values()):
                emit(Notice(f"would apply {step}"))
            return True
        return _Deployer(database, deployment, emit).deploy()


class _Deployment:
    """The files to apply or assume, found without changing anything. Nothing is done while there are `refusals`."""

    def __init__(
        self, database: RealDatabase, project: Project, task_ids: list[str], retired: list[str], *, assume_applied: bool
    ) -> None:
        """Read the ledger and plan. `retired` tasks get their tables only on a new database, for others to read."""
        self._database = database
        self.project = project
        self._assume_applied = assume_applied
        self.ledger = Ledger(database.connection)
        if self.ledger.is_unreadable:
            raise HaulworkError(f"this user may not read {LEDGER}: {GRANT_READING}")
        self._tasks_with_tables = tasks_with_tables(database, project.task_ids)
        self._is_older_than_ledger = self.ledger.is_younger_than_tables(project, self._tasks_with_tables)
        self.refusals: list[Finding] = []
        self.notes: list[Notice] = []
        self.to_assume: list[FileStep] = []
        self.to_apply: Queues = {}
        self.dropped: set[str] = set()  # the tasks whose table has to be made again
        self.task_ids = list(task_ids)
        self._plan(retired)

    def _plan(self, retired: list[str]) -> None:
        project = self.project
        registry = project.conf.meta_table("registry")
        try:
            registered = self._database.registered_by_dapu(project)
        except psycopg.errors.InsufficientPrivilege as error:
            message = f"cannot tell which tasks dapu has registered: {reason_of(error)}"
            raise HaulworkError(f"{message}; let this user read {registry}") from None
        self._plan_project(is_used_by_dapu=bool(registered))
        is_new = not (self.ledger.has_been_deployed or self._is_older_than_ledger)
        for task_id in retired:
            if is_new and task_id not in self._tasks_with_tables and task_id not in registered:
                self.task_ids.append(task_id)
            else:
                self.notes.append(Notice(f"skipped {task_id}: the task's status is old"))
        for task_id in project.in_dependency_order(self.task_ids):
            files = project.files(task_id)
            if task_id in registered:
                message = f"dapu has registered {task_id}, and applies its ver/ files itself"
                take_over = f"take it from dapu, delete its row in {registry}, and use --assume-applied"
                self.refusals.append(Finding(files.task.where, message, f"leave the task out; or {take_over}"))
            else:
                self._plan_task(files)

    def _plan_project(self, *, is_used_by_dapu: bool) -> None:
        steps = project_steps(self.project, self._database.owner)
        if is_used_by_dapu:
            if steps:
                self.notes.append(Notice("the project's own ver/ files are left to dapu, which runs on this database"))
            return
        state = self.ledger.state_of_project(self.project, steps)
        self.refusals += state.edited + state.removed
        if not state.pending:
            return
        if not self._is_older_than_ledger:
            self.to_apply[PROJECT] = state.pending
        elif self._assume_applied:
            self.to_assume += state.pending
        else:
            message = "the database has tables from before the ledger of applied files, so it may have had this one too"
            files = counted(len(state.pending), "file")
            remedy = f"if it has had all {files} of the project's ver/, record that with --assume-applied"
            self.refusals.append(Finding(state.pending[0].file.named_at, message, remedy))

    def _plan_task(self, files: TaskFiles) -> None:
        task = files.task
        table_exists = task.id in self._tasks_with_tables
        state = self.ledger.state_of_task(files, table_exists=table_exists)
        self.refusals += state.edited + state.removed
        steps = state.pending
        if not (steps or table_exists):
            steps = cols_steps(files)
        if state.is_dropped and steps:
            self.dropped.add(task.id)
            self.notes.append(dropped_notice(task.table_name))
        if state.is_from_cols:
            self._plan_first_files(files, steps)
        elif state.is_unrecorded and steps:
            self._plan_unrecorded(files, steps)
        elif steps:
            self.to_apply[task.id] = steps

    def _plan_first_files(self, files: TaskFiles, steps: list[FileStep]) -> None:
        """Plan the files of a table that was made from `cols`. The first of them stands for that."""
        task = files.task
        lacking = self._lacking_columns(files) if len(steps) < 2 else ""
        if lacking:
            message = f"{task.table_name} was made from `cols`, and lacks {lacking}"
            remedy = "create it as it is now in ver/001.sql, alter it in ver/002.sql, and use --assume-applied"
            self.refusals.append(Finding(task.where, message, remedy))
        elif steps and not self._assume_applied:
            message = f"{task.table_name} was made from `cols` before there was this file"
            remedy = "if the file describes the table as it is now, use --assume-applied; later files are then run"
            self.refusals.append(Finding(steps[0].file.named_at, message, remedy))
        elif steps:
            self.to_assume.append(steps[0])
            if steps[1:]:
                self.to_apply[task.id] = steps[1:]

    def _plan_unrecorded(self, files: TaskFiles, steps: list[FileStep]) -> None:
        table = files.task.table_name
        some = "set `upgrade: N` in haulwork.yaml to the last file that it has had, while you use --assume-applied"
        is_limited = len(steps) < len(self.project.versions(files.task.id))
        if not is_limited and (lacking := self._lacking_columns(files)):
            message = f"{table} is not in the ledger and lacks {lacking}, so it has not had all of these files"
            self.refusals.append(Finding(steps[-1].file.named_at, message, some))
        elif self._assume_applied:
            self.to_assume += steps
        else:
            message = f"{table} exists, but the ledger does not say which of its ver/ files it has had"
            remedy = "if it has had all of them, record that with --assume-applied"
            if len(steps) > 1:
                remedy += f"; otherwise {some}"
            self.refusals.append(Finding(steps[0].file.named_at, message, remedy))

    def _lacking_columns(self, files: TaskFiles) -> str:
        """Return the columns that the task loads and the real table lacks, as a list to show."""
        task = files.task
        if task.sql_actions:
            return ""  # its SQL may add them as it runs
        table = describe_table(self._database.connection, task.schema, task.table)
        loaded = dict.fromkeys(column.name for load in task.loads for column in load.columns)
        return listing(f"`{name}`" for name in loaded if table and name not in table.columns)


class _Deployer:
    """Applies a deployment's files, and commits each with its line in the ledger.

    The tasks' files were written to follow the project's. So while a file of the project fails, they are applied
    provisionally: they commit once it succeeds, and otherwise not at all. That is not needed where it only lacks
    something that they create.
    """

    def __init__(self, database: RealDatabase, deployment: _Deployment, emit: Emit) -> None:
        self._database = database
        self._deployment = deployment
        self._project = deployment.project
        self._ledger = deployment.ledger
        self._emit = emit
        self._runner = FileRunner(database, deployment.project, "deploy")
        self._recorded_tasks: set[str] = set()
        self._provisional = ExitStack()  # their transaction
        self._uncommitted: list[FileStep] = []
        self._in_parts: set[FileStep] = set()  # the files whose own COMMITs are heeded, until they are whole
        self._applied = 0

    def deploy(self) -> bool:
        """Apply and assume the deployment's files, and return whether none has failed."""
        try:
            faults = list(self._apply_all().values())
        except Fault as fault:
            faults = [fault]
        self._emit(Found([finding for fault in faults for finding in fault.findings]))
        totals = f"{counted(self._applied, 'file')} applied"
        if self._deployment.to_assume:
            totals += f", {len(self._deployment.to_assume):,} assumed"
        if faults:
            pending = sum(map(len, self._deployment.to_apply.values())) - self._applied
            totals += f", {pending:,} still pending"
        self._emit(Notice(totals))
        return not faults

    def _apply_all(self) -> dict[str, Fault]:
        """Return the fault of each task, and of the project, that has a file left."""
        try:
            self._ledger.open_for_writing()
        except (psycopg.errors.InsufficientPrivilege, psycopg.errors.ReadOnlySqlTransaction) as error:
            remedy = "it needs CREATE on the database or on the schema _haulwork, or the right to write that table"
            message = f"this user cannot keep {LEDGER}, the list of applied files: {reason_of(error)}"
            raise HaulworkError(f"{message}; {remedy}") from None
        with self._database.transaction():  # all or none, since any that a kill left out would count as pending
            for step in self._deployment.to_assume:
                self._record_as(step, "assumed")
        for step in self._deployment.to_assume:
            self._emit(Notice(f"assumed {step}"))
        applier = Applier(self._project, self._database, self._apply)
        with self._provisional:
            faults = applier.apply(self._deployment.to_apply, self._deployment.task_ids)
            if not self._database.is_idle:
                raise psycopg.Rollback
        for step in self._in_parts:
            text = f"{step} stays pending, but the statements up to its last successful COMMIT have been applied"
            self._emit(Notice(f"{text}: the next deploy runs the whole file, so undo them or make them safe to repeat"))
        for task_id, fault in faults.items():
            self._adjust_remedy(task_id, fault, faults)
        return faults

    def _apply(self, step: FileStep) -> None:
        try:
            self._run_under_lock(step)
        except Fault as fault:
            if needs_a_commit(fault) and self._uncommitted:
                self._commit()
                self._apply(step)
                return
            if self._needs_its_commits(step, fault):
                self._commit()
                self._in_parts.add(step)
                self._apply(step)
                return
            if step.task_id == PROJECT and not fault.missing and self._database.is_idle:
                self._provisional.enter_context(self._database.transaction())
            raise
        self._in_parts.discard(step)
        self._uncommitted.append(step)
        if step.task_id == PROJECT or self._database.is_idle:
            self._commit()

    def _needs_its_commits(self, step: FileStep, fault: Fault) -> bool:
        """Return whether to try a file of dapu's again, committing where it says so.

        That helps where PostgreSQL refuses one transaction because of a new enum value or a deferred key.
        """
        if step in self._in_parts or step.task_id in self._deployment.dropped:
            return False
        if not (needs_a_commit(fault) or fault.sqlstate == psycopg.errors.ObjectInUse.sqlstate):
            return False
        return heeds_commits(self._project, step) and len(step.script().transactions()) > 1

    def _commit(self) -> None:
        self._provisional.close()
        for step in self._uncommitted:
            self._emit(Notice(f"applied {step}"))
        self._applied += len(self._uncommitted)
        self._uncommitted.clear()

    def _run_under_lock(self, step: FileStep) -> None:
        with ExitStack() as stack:
            if step.task_id != PROJECT:
                table = TaskId.parse(step.task_id).table_name
                stack.enter_context(holding_lock(self._database, table, self._emit))
            with blaming(Position(str(step.file.path))):
                index = ConcurrentIndex.of(step.script())
                if index and step.task_id not in self._deployment.dropped:
                    self._create_index(step, index)
                    return
                if step in self._in_parts:
                    self._runner.commit_first_parts(step)
                self._runner.in_transaction(lambda: self._run_and_record(step))
        self._recorded_tasks.add(step.task_id)

    def _create_index(self, step: FileStep, index: ConcurrentIndex) -> None:
        """Apply a file outside a transaction, and then record it."""
        if not self._database.is_idle:
            message = "this file cannot run in a transaction, so it waits for the project's file that fails"
            raise Fault(step.file.named_at, message, "correct that file")
        try:
            index.create(self._database)
        except Fault as fault:
            if fault.sqlstate == psycopg.errors.DuplicateTable.sqlstate:
                fault.amend(remedy="if a deploy that was interrupted has made this index, add IF NOT EXISTS")
            raise
        self._record_as(step, "deploy")

    def _record_as(self, step: FileStep, how: How) -> None:
        """Write the ledger's line for a file that has created no table."""
        tables = [] if step.task_id == PROJECT else [TaskId.parse(step.task_id).table_name]
        self._ledger.write_line(line_for(self._project, step, tables, how))

    def _run_and_record(self, step: FileStep) -> None:
        starts_over = step.task_id in self._deployment.dropped
        # What such files did to other tables has been done once already.
        line = self._runner.run(step, may_change_old=not starts_over)
        if starts_over and step.task_id not in self._recorded_tasks:
            self._ledger.delete_lines(step.task_id)
        self._ledger.write_line(line)

    def _adjust_remedy(self, task_id: str, fault: Fault, failed: Collection[str]) -> None:
        if isinstance(fault, ChangesOldTable):
            restore = f"the table of {task_id} was dropped, so its files are applied again: restore that table"
            fault.amend(remedy=f"{restore}; or, to allow this change, delete {task_id} from {LEDGER}")
        makers = self._runner.tasks_lacked_by(fault)
        if not makers or task_id in makers or tasks_with_tables(self._database, makers):
            return
        if makers[0] in failed:
            fault.amend(remedy=f"correct the file of {makers[0]} first")
        elif makers[0] not in self._deployment.task_ids:
            fault.amend(remedy=f"deploy {makers[0]} too")
