"""Finding what it takes to bring the real database up to the ver/ files of some tasks."""

import psycopg

from pytest_haulwork import HaulworkError
from pytest_haulwork.core.findings import Finding, counted, listing
from pytest_haulwork.database.catalog.snapshot import describe_table
from pytest_haulwork.database.sql.database import reason_of
from pytest_haulwork.database.versions.applier import tasks_with_tables
from pytest_haulwork.database.versions.plan import PROJECT, FileStep, Queues, cols_steps, project_steps
from pytest_haulwork.definitions.project import Project, TaskFiles
from pytest_haulwork.production.events import Event, TableWasDropped
from pytest_haulwork.production.filestate import is_older_than_the_ledger, state_of_project, state_of_task
from pytest_haulwork.production.ledger import GRANT_READING, LEDGER, read_ledger
from pytest_haulwork.production.realdatabase import RealDatabase
from pytest_haulwork.rules.dapu.meta import meta_schema_of


class TaskSkipped(Event, frozen=True):
    """A task's files are not deployed, because the task does not run."""

    task_id: str
    reason: str


class ProjectLeftToDapu(Event, frozen=True):
    """The project's own files are not deployed, because dapu applies them on this database."""


class Deployment:
    """The files to apply or assume, found without changing anything.

    Nothing may be done while there are `refusals`.
    """

    def __init__(
        self, database: RealDatabase, project: Project, task_ids: list[str], retired: list[str], *, assume_applied: bool
    ) -> None:
        """Read the ledger and plan. `retired` tasks get their tables only on a new database, for others to read."""
        self._database = database
        self.project = project
        self._assume_applied = assume_applied
        self._ledger = read_ledger(database.connection)
        if self._ledger.is_unreadable:
            raise HaulworkError(f"this user may not read {LEDGER}: {GRANT_READING}")
        self._tasks_with_tables = tasks_with_tables(database, project.task_ids)
        self._is_older_than_ledger = is_older_than_the_ledger(project, self._tasks_with_tables, self._ledger)
        self.refusals: list[Finding] = []
        self.notes: list[Event] = []
        self.to_assume: list[FileStep] = []
        self.to_apply: Queues = {}
        self.dropped: set[str] = set()  # the tasks whose table has to be made again
        registered = self._registered_by_dapu()
        self._plan_project(is_used_by_dapu=bool(registered))
        self.task_ids = list(task_ids)
        is_new = not (self._ledger.has_been_deployed or self._is_older_than_ledger)
        for task_id in retired:
            if is_new and task_id not in self._tasks_with_tables and task_id not in registered:
                self.task_ids.append(task_id)
            else:
                self.notes.append(TaskSkipped(task_id, "the task's status is old"))
        for task_id in project.in_dependency_order(self.task_ids):
            if task_id in registered:
                self._refuse_registered(project.files(task_id))
            else:
                self._plan_task(project.files(task_id))

    def _registered_by_dapu(self) -> set[str]:
        try:
            return self._database.registered_by_dapu(self.project)
        except psycopg.errors.InsufficientPrivilege as error:
            registry = meta_schema_of(self.project).table("registry")
            message = f"cannot tell which tasks dapu has registered: {reason_of(error)}"
            raise HaulworkError(f"{message}; let this user read {registry}") from None

    def _refuse_registered(self, files: TaskFiles) -> None:
        registry = meta_schema_of(self.project).table("registry")
        message = f"dapu has registered {files.task.id}, and applies its ver/ files itself"
        remedy = f"leave the task out; or take it from dapu, delete its row in {registry}, and use --assume-applied"
        self.refusals.append(Finding(files.task.where, message, remedy))

    def _plan_project(self, *, is_used_by_dapu: bool) -> None:
        steps = project_steps(self.project, self._database.owner)
        if is_used_by_dapu:
            if steps:
                self.notes.append(ProjectLeftToDapu())
            return
        state = state_of_project(self.project, steps, self._ledger)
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
        state = state_of_task(files, self._ledger, table_exists)
        self.refusals += state.edited + state.removed
        steps = state.pending
        if not (steps or table_exists):
            steps = cols_steps(files)
        if state.is_dropped and steps:
            self.dropped.add(task.id)
            self.notes.append(TableWasDropped(task.table_name))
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
