"""`haulwork deploy`: applying the pending ver/ files of some tasks to the real database, a file at a time."""

from collections.abc import Collection
from contextlib import ExitStack, closing, nullcontext

import psycopg

from pytest_haulwork import HaulworkError
from pytest_haulwork.core.findings import Fault
from pytest_haulwork.database.sql.database import reason_of
from pytest_haulwork.database.sql.lockwait import with_brief_lock_waits
from pytest_haulwork.database.versions.applier import Applier, ConcurrentIndex, heeds_commits, tasks_with_tables
from pytest_haulwork.database.versions.plan import PROJECT, FileStep
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.taskid import TaskId
from pytest_haulwork.production.deployment import Deployment, TaskSkipped
from pytest_haulwork.production.events import Emit, Event, Found
from pytest_haulwork.production.filerunner import (
    LOCK_WAIT_SECONDS,
    ChangesOldTable,
    FileRunner,
    blaming_file,
    needs_a_commit,
    tasks_lacked_by,
)
from pytest_haulwork.production.gate import pass_gate
from pytest_haulwork.production.ledger import LEDGER, How, delete_lines, line_for, open_for_writing, write_line
from pytest_haulwork.production.locks import LEDGER_LOCK, holding_lock
from pytest_haulwork.production.realdatabase import RealDatabase, explaining_errors, open_real_database
from pytest_haulwork.production.settings import reading_settings
from pytest_haulwork.production.windows.record import recorded_actions
from pytest_haulwork.production.windows.table import create_if_missing
from pytest_haulwork.scenarios.session import Session

_PROGRAM = "haulwork deploy"


class DeployRefused(Event, frozen=True):
    """The files and the database disagree, so nothing is applied."""


class NothingPending(Event, frozen=True):
    """The database has had every file."""


class WouldDeploy(Event, frozen=True):
    """A dry run has found these files pending."""

    to_assume: list[FileStep]
    to_apply: list[FileStep]


class FileAssumed(Event, frozen=True):
    """A file is recorded in the ledger without having been run."""

    step: FileStep


class FileApplied(Event, frozen=True):
    """A file is committed, with its line in the ledger."""

    step: FileStep


class FilePartlyApplied(Event, frozen=True):
    """A file has failed after one of its own COMMITs, and stays pending."""

    step: FileStep


class DeployEnded(Event, frozen=True):
    """Every file that could be applied has been."""

    applied: int
    assumed: int
    pending: int | None  # None where no file has failed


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
            emit(TaskSkipped(task_id, reason))
    settings = reading_settings(project, session.postgres, url)
    with (
        closing(open_real_database(url, _PROGRAM, settings)) as database,
        explaining_errors(_PROGRAM),
        nullcontext() if dry_run else holding_lock(database.connection, LEDGER_LOCK, emit),
    ):
        deployment = Deployment(database, project, task_ids, retired, assume_applied=assume_applied)
        if deployment.refusals:
            emit(Found(deployment.refusals))
            emit(DeployRefused())
            return False
        for note in deployment.notes:
            emit(note)
        if not dry_run and any(map(recorded_actions, tasks)):
            create_if_missing(database.connection)  # so that a user who only loads can be granted it
        if not (deployment.to_apply or deployment.to_assume):
            emit(NothingPending())
            return True
        if dry_run:
            emit(WouldDeploy(deployment.to_assume, [step for steps in deployment.to_apply.values() for step in steps]))
            return True
        return _Deployer(database, deployment, emit).deploy()


class _Deployer:
    """Applies a deployment's files, and commits each with its line in the ledger.

    The tasks' files were written to follow the project's. So while a file of the project fails, they are applied
    provisionally: they commit once it succeeds, and otherwise not at all. That is not needed where it only lacks
    something that they create.
    """

    def __init__(self, database: RealDatabase, deployment: Deployment, emit: Emit) -> None:
        self._database = database
        self._deployment = deployment
        self._project = deployment.project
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
        pending = sum(map(len, self._deployment.to_apply.values())) - self._applied
        self._emit(DeployEnded(self._applied, len(self._deployment.to_assume), pending if faults else None))
        return not faults

    def _apply_all(self) -> dict[str, Fault]:
        """Return the fault of each task, and of the project, that has a file left."""
        try:
            open_for_writing(self._database.connection)
        except (psycopg.errors.InsufficientPrivilege, psycopg.errors.ReadOnlySqlTransaction) as error:
            remedy = "it needs CREATE on the database or on the schema _haulwork, or the right to write that table"
            raise HaulworkError(
                f"this user cannot keep {LEDGER}, the list of applied files: {reason_of(error)}; {remedy}"
            ) from None
        self._assume(self._deployment.to_assume)
        applier = Applier(self._project, self._database, self._apply)
        with self._provisional:
            faults = applier.apply(self._deployment.to_apply, self._deployment.task_ids)
            if not self._database.is_idle:
                raise psycopg.Rollback
        for step in self._in_parts:
            self._emit(FilePartlyApplied(step))
        for task_id, fault in faults.items():
            self._adjust_remedy(task_id, fault, faults)
        return faults

    def _assume(self, steps: list[FileStep]) -> None:
        """Record files as applied, in one transaction, since any that a kill left out would count as pending."""
        with self._database.transaction():
            for step in steps:
                self._record_as(step, "assumed")
        for step in steps:
            self._emit(FileAssumed(step))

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
            self._emit(FileApplied(step))
        self._applied += len(self._uncommitted)
        self._uncommitted.clear()

    def _run_under_lock(self, step: FileStep) -> None:
        with ExitStack() as stack:
            if step.task_id != PROJECT:
                table = TaskId.parse(step.task_id).table_name
                stack.enter_context(holding_lock(self._database.connection, table, self._emit))
            with blaming_file(step):
                index = ConcurrentIndex.of(step.script())
                if index and step.task_id not in self._deployment.dropped:
                    self._create_index(step, index)
                    return
                if step in self._in_parts:
                    self._runner.commit_first_parts(step)
                with_brief_lock_waits(self._database, lambda: self._run_and_record(step), LOCK_WAIT_SECONDS)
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
        write_line(self._database.connection, line_for(self._project, step, tables, how))

    def _run_and_record(self, step: FileStep) -> None:
        starts_over = step.task_id in self._deployment.dropped
        # What such files did to other tables has been done once already.
        line = self._runner.run(step, may_change_old=not starts_over)
        if starts_over and step.task_id not in self._recorded_tasks:
            delete_lines(self._database.connection, step.task_id)
        write_line(self._database.connection, line)

    def _adjust_remedy(self, task_id: str, fault: Fault, failed: Collection[str]) -> None:
        if isinstance(fault, ChangesOldTable):
            restore = f"the table of {task_id} was dropped, so its files are applied again: restore that table"
            fault.amend(remedy=f"{restore}; or, to allow this change, delete {task_id} from {LEDGER}")
        makers = tasks_lacked_by(self._project, fault)
        if not makers or task_id in makers or tasks_with_tables(self._database, makers):
            return
        if makers[0] in failed:
            fault.amend(remedy=f"correct the file of {makers[0]} first")
        elif makers[0] not in self._deployment.task_ids:
            fault.amend(remedy=f"deploy {makers[0]} too")
