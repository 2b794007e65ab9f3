"""Applying one ver/ file to the real database, together with its line in the ledger."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import psycopg
from msgspec.structs import replace

from pytest_haulwork.core.findings import Fault, Position, listing
from pytest_haulwork.definitions.project import Project
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.production.footprint import names, watching
from pytest_haulwork.production.ledger import LEDGER, How, Line, read_ledger
from pytest_haulwork.production.realdatabase import RealDatabase
from pytest_haulwork.production.steps import is_from_cols, line_for, seems_to_create
from pytest_haulwork.sql.errors import fault_from, remedy_for
from pytest_haulwork.sql.scripts import Script
from pytest_haulwork.versions.plan import PROJECT, Queues, Step
from pytest_haulwork.versions.rounds import apply_in_rounds

NEEDS_A_COMMIT = "55P04"  # an enum's new value is used in the transaction that added it
NO_SCHEMA = "3F000"
NO_TABLE = "42P01"
GAVE_UP_WAITING = "55P03"

_NO_FUNCTION_OR_TYPE = ("42883", "42704")
_DAPUS_EXTENSIONS = "create it; the tests have dapu's roles and its extensions pgcrypto and hstore, which this may lack"
_REMEDIES = {
    NEEDS_A_COMMIT: "use the value in a later file: a file is one transaction, whatever COMMIT it holds",
    GAVE_UP_WAITING: "another session is using the table: try again when it has ended, or SET lock_timeout in the file",
}


class ChangesOldTable(Fault):
    """The file would work, but is not for this command to apply."""


def give_remedy(fault: Fault, remedy: str) -> None:
    fault.findings = tuple(replace(finding, remedy=remedy) for finding in fault.findings)


def tasks_of_table(project: Project, name: str) -> list[str]:
    """`name` is as PostgreSQL's errors give it."""
    schema, _, table = name.rpartition(".")
    return project.tasks_by_table.get((schema or "public", table), [])


class Applier:
    """As in the warehouse, a task's schema and a table from `cols` are made only once no file has made them."""

    def __init__(self, database: RealDatabase, project: Project, task_ids: list[str], how: How) -> None:
        self._database = database
        self._task_ids = task_ids
        self._project = project
        self._how: How = how
        self._schemas: set[str] = set()  # those that may be made up
        self._is_late = False
        self._failed: dict[Step, Fault] = {}  # of the project's files
        self._created: set[int] = set()  # the relations that were not there before
        self._old_names: dict[int, str] = {}

    def in_rounds(self, queues: Queues, apply: Callable[[Step], None], makes_up: bool = True) -> dict[str, Fault]:
        def after_first_round() -> None:
            self._is_late = makes_up

        owners = [*self._task_ids, *(steps[0].task_id for steps in queues.values())] if makes_up else []
        self._schemas = {task_id.split(".")[1] for task_id in owners if task_id != PROJECT}
        self._is_late = False
        return apply_in_rounds(queues, apply, after_first_round)

    @contextmanager
    def transaction(self, step: Step) -> Iterator[None]:
        """Around a file and its line. Within it, a COMMIT in the file commits nothing."""
        try:
            try:
                with self._database.transaction():
                    yield
            except psycopg.Error as error:
                where = Position(str(step.file.path))
                raise fault_from(error, where, "PostgreSQL refuses this file", remedy_for(error)) from None
        except Fault as fault:
            if step.task_id == PROJECT:
                self._failed[step] = fault
            raise
        self._failed.pop(step, None)

    def run(self, step: Step, may_change_old: bool) -> Line | None:
        """Gives the line to record; none for a table from `cols` that a file has made meanwhile."""
        database = self._database
        task = None if step.task_id == PROJECT else self._project.files(step.task_id).task
        if task and is_from_cols(step):
            if database.has_table(task):
                return None
            self._check_that_no_file_makes(task)
        if not (may_change_old or self._old_names):
            self._old_names = names(database.connection)
        with watching(database.connection, self._created) as footprint:
            self._run_with_schemas(step.script(), task)
            # Deferred triggers belong to this file, also where the transaction goes on.
            database.execute("SET CONSTRAINTS ALL IMMEDIATE; SET CONSTRAINTS ALL DEFERRED")
        database.reset_session()
        if not may_change_old:
            self._refuse_changes(step, footprint.changed_tables)
        self._created |= footprint.created
        tables = footprint.new_tables
        if task and task.schema == "public" and task.table_name not in tables:
            self._refuse_a_stray_table(step, task, tables)
        if task and task.table_name not in tables and database.has_table(task):
            tables.append(task.table_name)
        return line_for(self._project, step, tables, self._how)

    def _refuse_changes(self, step: Step, changed_tables: list[str]) -> None:
        present = names(self._database.connection)
        renamed = [name for oid, name in self._old_names.items() if present.get(oid, name) != name]
        if changed := sorted(changed_tables) + renamed:
            message = f"this file changes {listing(changed)}, which was there before, so it was rolled back"
            remedy = "apply it with `haulwork deploy`, or move that change to a file of its own"
            raise ChangesOldTable(Position(str(step.file.path)), message, remedy)

    def _refuse_a_stray_table(self, step: Step, task: Task, new_tables: list[str]) -> None:
        """A name without a schema is in public in the tests, and here wherever the user's search path starts."""
        schema = self._database.execute("SELECT current_schema()").fetchall()[0][0]
        if f"{schema}.{task.table}" in new_tables and not self._database.has_table(task):
            message = f"this file creates {schema}.{task.table}, since this user's search path starts with {schema}"
            raise Fault(step.file.named_at, message, "write {{target_schema}}.{{target_table}}")

    def _check_that_no_file_makes(self, task: Task) -> None:
        if not self._is_late:
            raise Fault(task.where, f"{task.table_name} waits for the files that might create it")
        for step, fault in self._failed.items():
            if seems_to_create(step, task):
                raise Fault.of(fault.findings)
        for line in read_ledger(self._database.connection, task.id).naming(task.table_name):
            if line.source == PROJECT:
                message = f"{task.table_name} is gone, and it was the project's ver/{line.file} that created it"
                remedy = f"restore the table, or delete that file's line in {LEDGER} to have it applied again"
                raise Fault(task.where, message, remedy)

    def _run_with_schemas(self, script: Script, task: Task | None) -> None:
        """A schema commits with the file that needed it, so that a failure leaves none for a correction to trip on."""
        if task and task.runner == "dapu":  # dapu needs it before the first file
            self._make_up(task.schema)
        while True:
            try:
                with self._database.transaction():
                    self._run_whole(script)
                return
            except Fault as fault:
                if task and task.runner == "dapu" and fault.sqlstate in _NO_FUNCTION_OR_TYPE:
                    give_remedy(fault, _DAPUS_EXTENSIONS)
                # The error names no schema where it is the search path that has none.
                lacking = fault.missing or (task.schema if task else "")
                if not (fault.sqlstate == NO_SCHEMA and self._is_late and self._make_up(lacking)):
                    raise

    def _make_up(self, schema: str) -> bool:
        if schema not in self._schemas or self._database.has_schema(schema):
            return False
        self._database.create_schema(schema)
        return True

    def _run_whole(self, script: Script) -> None:
        try:
            self._database.run(script)
        except Fault as fault:
            if fault.sqlstate in _REMEDIES:
                give_remedy(fault, _REMEDIES[fault.sqlstate])
            raise
