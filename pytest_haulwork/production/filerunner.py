"""Running one ver/ file on the real database, and saying what the ledger should keep of it."""

from collections.abc import Iterator
from contextlib import contextmanager

import psycopg
from msgspec import Struct
from psycopg import errors

from pytest_haulwork.core.findings import Fault, Position, listing
from pytest_haulwork.database.sql.database import fault_from, remedy_for
from pytest_haulwork.database.sql.lockwait import with_brief_lock_waits
from pytest_haulwork.database.sql.scripts import Script, Transaction
from pytest_haulwork.database.versions.applier import as_one_transaction, tasks_with_tables
from pytest_haulwork.database.versions.plan import PROJECT, FileStep
from pytest_haulwork.definitions.project import Project
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.definitions.taskid import TaskId
from pytest_haulwork.production.footprint import schema_and_enum_names, take_footprint
from pytest_haulwork.production.ledger import LEDGER, How, LedgerLine, line_for, read_ledger
from pytest_haulwork.production.realdatabase import RealDatabase
from pytest_haulwork.production.windows.table import forget_table

LOCK_WAIT_SECONDS = 30  # the seconds that a file waits for a table which others are using

_NO_FUNCTION_OR_TYPE = (errors.UndefinedFunction.sqlstate, errors.UndefinedObject.sqlstate)
_DAPUS_EXTENSIONS = "create it; this database may lack dapu's roles or its extensions, pgcrypto and hstore"
_REMEDIES = {
    errors.UnsafeNewEnumValueUsage.sqlstate: (
        "use the new value in a later file; a COMMIT in between helps only in `haulwork deploy`, for a task of dapu's"
    ),
    errors.LockNotAvailable.sqlstate: (
        "another session is using the table: try again when it has ended, or raise this user's lock_timeout"
    ),
}


class ChangesOldTable(Fault):
    """A file changes a table that was there before, which this command may not do."""


class _FileInParts(Struct):
    """A file that is being committed part by part."""

    parts: list[Transaction]  # those that are left
    tables: list[str] = []  # that the others have created


class FileRunner:
    """Runs ver/ files for one command, and remembers which relations they have created."""

    def __init__(self, database: RealDatabase, project: Project, how: How) -> None:
        self._database = database
        self._project = project
        self._how: How = how
        existing = tasks_with_tables(database, project.task_ids)
        self._missing_tables = {TaskId.parse(name).table_name for name in project.task_ids if name not in existing}
        self._created: set[int] = set()  # the relations that were not there before
        self._old_names: dict[int, str] = {}
        self._in_parts: dict[FileStep, _FileInParts] = {}

    def commit_first_parts(self, step: FileStep) -> None:
        """Commit what comes before the file's last COMMIT, as dapu does. `run` then applies only the rest."""
        script = step.script()
        in_parts = self._in_parts.setdefault(step, _FileInParts(script.transactions()))

        def run_part() -> list[str]:
            with take_footprint(self._database.connection, self._created) as footprint:
                self._database.run_parts(script, in_parts.parts[:1])
            return footprint.new_tables

        while len(in_parts.parts) > 1:
            in_parts.tables += with_brief_lock_waits(self._database, run_part, LOCK_WAIT_SECONDS)
            del in_parts.parts[0]

    def run(self, step: FileStep, *, may_change_old: bool) -> LedgerLine:
        """Run a file, and return its line for the ledger.

        Call it in a transaction, and roll that back if it raises.
        """
        database = self._database
        task = None if step.task_id == PROJECT else self._project.files(step.task_id).task
        if task and step.is_from_cols:
            self._check_that_no_file_made(task)
        if not (may_change_old or self._old_names):
            self._old_names = schema_and_enum_names(database.connection)
        script = step.script()
        in_parts = self._in_parts.get(step) or _FileInParts(as_one_transaction(script))
        with take_footprint(database.connection, self._created) as footprint:
            self._run_parts(script, in_parts.parts, task)
            # Deferred triggers belong to this file, also where the transaction goes on.
            database.execute("SET CONSTRAINTS ALL IMMEDIATE; SET CONSTRAINTS ALL DEFERRED")
        database.reset_session()
        if not may_change_old:
            self._refuse_changes(step, footprint.changed_tables)
        self._created |= footprint.created
        tables = in_parts.tables + footprint.new_tables
        for table in self._missing_tables.intersection(tables):
            forget_table(database.connection, table)
        if task and task.table_name not in tables:
            if database.has_table(task):
                tables.append(task.table_name)
            elif task.schema == "public":
                self._refuse_table_in_another_schema(step, task, tables)
        return line_for(self._project, step, tables, self._how)

    def _run_parts(self, script: Script, parts: list[Transaction], task: Task | None) -> None:
        try:
            self._database.run_parts(script, parts)
        except Fault as fault:
            if fault.sqlstate in _REMEDIES:
                fault.amend(remedy=_REMEDIES[fault.sqlstate])
            elif task and task.is_under_dapu and fault.sqlstate in _NO_FUNCTION_OR_TYPE:
                fault.amend(remedy=_DAPUS_EXTENSIONS)
            raise

    def _refuse_changes(self, step: FileStep, changed_tables: list[str]) -> None:
        present = schema_and_enum_names(self._database.connection)
        renamed = [name for oid, name in self._old_names.items() if present.get(oid, name) != name]
        if changed := sorted(changed_tables) + renamed:
            message = f"this file changes {listing(changed)}, which was there before, so it was rolled back"
            remedy = "apply it with `haulwork deploy`, or move that change to a file of its own"
            raise ChangesOldTable(Position(str(step.file.path)), message, remedy)

    def _refuse_table_in_another_schema(self, step: FileStep, task: Task, new_tables: list[str]) -> None:
        """Raise Fault if the file has created the task's table outside `public`.

        A name without a schema is in public in the tests, but here it is wherever the user's search path starts.
        """
        schema = self._database.execute("SELECT current_schema()").fetchall()[0][0]
        if f"{schema}.{task.table}" in new_tables:
            message = f"this file creates {schema}.{task.table}, since this user's search path starts with {schema}"
            raise Fault(step.file.named_at, message, "write {{target_schema}}.{{target_table}}")

    def _check_that_no_file_made(self, task: Task) -> None:
        for line in read_ledger(self._database.connection, task.id).lines_naming(task.table_name):
            if line.source == PROJECT:
                message = f"{task.table_name} is gone, and it was the project's ver/{line.file} that created it"
                remedy = f"restore the table, or delete that file's line in {LEDGER} to have it applied again"
                raise Fault(task.where, message, remedy)


@contextmanager
def blaming_file(step: FileStep) -> Iterator[None]:
    """Turn what PostgreSQL refuses around a file, such as a deferred key, into a Fault of that file."""
    try:
        yield
    except psycopg.Error as error:
        where = Position(str(step.file.path))
        raise fault_from(error, where, "PostgreSQL refuses this file", remedy_for(error)) from None


def needs_a_commit(fault: Fault) -> bool:
    """Return whether an enum's new value was used in the transaction that added it."""
    return fault.sqlstate == errors.UnsafeNewEnumValueUsage.sqlstate


def tasks_lacked_by(project: Project, fault: Fault) -> list[str]:
    """Return the tasks that load the table which PostgreSQL did not find."""
    if fault.sqlstate != errors.UndefinedTable.sqlstate:
        return []
    schema, _, table = fault.missing.rpartition(".")
    return project.tasks_by_table.get((schema or "public", table), [])
