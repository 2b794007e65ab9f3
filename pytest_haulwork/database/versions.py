"""The ver/ files as steps, and applying them to any database: the tests' warehouse, an upgrade, `deploy` and `run`.

The true order of history is unknown, so the files go in rounds. The first has the project's files and every task's
first one, the second every task's second one, and so on. A file that fails waits, and is tried again whenever another
has been applied. After the first round, a task gets the schema and the table from `cols` that no file has made.
"""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain

import psycopg
from msgspec import Struct
from msgspec.structs import replace
from psycopg import errors

from pytest_haulwork.core.findings import DataFault, Fault, Position, SetupFault, short_path
from pytest_haulwork.core.sqltext import Statement
from pytest_haulwork.database.sql.database import Database, Refused
from pytest_haulwork.database.sql.nameindex import NameIndex
from pytest_haulwork.database.sql.names import quoted, text_literal
from pytest_haulwork.database.sql.scripts import Script, Transaction, read_script, read_task_script
from pytest_haulwork.database.tables.memory import table_from_cols
from pytest_haulwork.definitions.actions import SqlFile
from pytest_haulwork.definitions.project import Project, TaskFiles
from pytest_haulwork.definitions.task import DEFINITION_FILE, Task
from pytest_haulwork.definitions.taskid import TaskId

PROJECT = ""  # in place of a task's id, for the project's own files

# From the catalog's rows, because `to_regclass` fails in a schema that this user may not use.
_EXISTING = """SELECT position FROM unnest(%s::name[], %s::name[]) WITH ORDINALITY AS wanted (schema, name, position)
    WHERE EXISTS (SELECT FROM pg_catalog.pg_class WHERE relname = name AND relkind IN ('r', 'p', 'v', 'm', 'f')
        AND relnamespace = (SELECT oid FROM pg_catalog.pg_namespace WHERE nspname = schema))"""

_INVALID_INDEXES = """SELECT indexrelid::regclass::text, relname
    FROM pg_catalog.pg_index JOIN pg_catalog.pg_class c ON c.oid = indexrelid
    WHERE indrelid = to_regclass(%s) AND NOT indisvalid"""
_REFUSE_PARTITIONS = """DO $check$ BEGIN
    IF EXISTS (SELECT FROM pg_catalog.pg_class WHERE oid = to_regclass({}) AND relkind = 'p') THEN
        RAISE wrong_object_type USING MESSAGE = 'cannot create an index on a partitioned table concurrently';
    END IF; END $check$"""


class FileStep(Struct, frozen=True):
    """One ver/ file. It is read when it is applied, so that an unreadable one fails only its own task."""

    task_id: str
    name: str  # in its ver/ folder
    file: SqlFile
    placeholders: tuple[tuple[str, str], ...] = ()
    from_cols: Script | None = None  # in place of a file, the table that the task's `cols` describe

    @property
    def is_from_cols(self) -> bool:
        return self.from_cols is not None

    def __str__(self) -> str:
        path = short_path(self.file.path)
        return f"the `cols` of {path}" if self.is_from_cols else path

    def script(self) -> Script:
        """Read the file, and fill its placeholders. Raises Fault."""
        if self.from_cols:
            return self.from_cols
        if self.task_id == PROJECT:
            return read_script(self.file, dict(self.placeholders))
        return read_task_script(self.file, self.task_id)

    # What the text suggests only decides which file waits for which. PostgreSQL still judges every file.

    def created_tables(self) -> set[tuple[str, str]]:
        """Return the schema and name of each table and view that the file creates."""
        return NameIndex(readable_scripts([self])).created_tables()

    def created_schemas(self) -> set[str]:
        """Return the schemas that the file creates, and on which it would fail if they were there already."""
        creations = NameIndex(readable_scripts([self])).creations()
        return {creation.name for creation in creations if creation.kind == "schema" and not creation.may_exist}

    def reads_rows(self) -> bool:
        """Whether a statement of the file has a query inside it, as INSERT ... SELECT has."""
        return any({"select", "table"}.intersection(statement.words[2:]) for statement in self._statements())

    def deletes_rows(self) -> bool:
        return any(statement.verb in ("delete", "truncate") for statement in self._statements())

    def _statements(self) -> list[Statement]:
        return [statement for script in readable_scripts([self]) for statement in script.statements]


Queues = dict[str, list[FileStep]]  # by task: the project first, and each task after those that it depends on


def readable_scripts(steps: Iterable[FileStep]) -> Iterator[Script]:
    """Yield the steps' SQL. A file that cannot be read is left out, since applying it reports that."""
    for step in steps:
        with suppress(Fault):
            yield step.script()


def names_in(queues: Queues) -> NameIndex:
    return NameIndex(readable_scripts(step for steps in queues.values() for step in steps))


def project_steps(project: Project, owner: str) -> list[FileStep]:
    """Return the project's own files. `owner` is the role that applies them, as it is written in SQL."""
    conf = project.conf
    placeholders = (("{owner}", owner), ("{schema}", conf.schema), ("{prefix}", conf.prefix))
    folder = f"{project.root / 'ver'}/"
    names = {str(file.path).removeprefix(folder): file for file in project.sql_files}
    return [FileStep(PROJECT, name, file, placeholders) for name, file in names.items()]


def task_steps(files: TaskFiles) -> list[FileStep]:
    """Return a task's ver/ files, in the order of their numbers."""
    paths = (version.path for version in files.versions)
    return [FileStep(files.task.id, path.name, SqlFile(path, Position(str(path)))) for path in paths]


def cols_steps(files: TaskFiles) -> list[FileStep]:
    """Return the one step that makes the table from `cols`, or none if a route has files for that table."""
    task = files.task
    script = None if files.project.has_ddl(task) else table_from_cols(task)
    if script is None:
        return []
    return [FileStep(task.id, DEFINITION_FILE, SqlFile(task.folder / DEFINITION_FILE, task.where), from_cols=script)]


def queues_of(project: Project, owner: str, task_ids: Iterable[str]) -> Queues:
    """Return the files of the project and of these tasks. A task without files gets no queue."""
    queues = {PROJECT: project_steps(project, owner)}
    for task_id in project.in_dependency_order(task_ids):
        queues[task_id] = task_steps(project.files(task_id))
    return {task_id: steps for task_id, steps in queues.items() if steps}


class Applier:
    """Finds an order in which the files apply, by trying them. Each instance is used once.

    `commit` applies one file, or else raises Fault and leaves nothing of it.
    """

    def __init__(self, project: Project, database: Database, commit: Callable[[FileStep], None]) -> None:
        self._project = project
        self._database = database
        self._commit = commit
        self._queues: Queues = {}
        self._applied: dict[str, int] = {}  # how many of each queue
        self._changes = 0  # to the database, so far
        self._failed_after: dict[FileStep, int] = {}  # how many changes
        self._waiting_for: dict[str, list[str]] = {}  # tasks, by the name of the table that they lack
        self._schemas: dict[str, Fault | None] = {}  # those that were provided, or could not be
        self._faults: dict[str, Fault] = {}

    def apply(self, queues: Queues, task_ids: Iterable[str]) -> dict[str, Fault]:
        """Apply the files, and give these tasks the schemas and tables that no file makes.

        Return the fault of each queue whose next file still fails at the end. A SetupFault ends everything.
        """
        tasks = [self._project.files(task_id).task for task_id in task_ids]
        self._queues = {name: steps for name, steps in queues.items() if steps and not steps[0].is_from_cols}
        self._applied = dict.fromkeys(self._queues, 0)
        lengths = [len(steps) for name, steps in self._queues.items() if name != PROJECT]
        self._apply_round(1)
        self._complete(tasks)
        for number in range(1, max(lengths, default=1) + 1):
            self._apply_round(number)
        for task in tasks:
            fault = self._faults.get(task.id)
            if fault and fault.sqlstate == errors.InvalidSchemaName.sqlstate:
                self._faults[task.id] = self._schemas.get(task.schema) or fault
        return self._faults

    def _apply_round(self, number: int) -> None:
        """Apply each task's file of this number, until no file that waits can be applied.

        Those that wait are tried again before the next round, which might rename what they need.
        """
        pending = deque(self._queues)
        has_progressed = False
        while pending:
            name = pending.popleft()
            if self._advance(name, number):
                has_progressed = True
                if name != PROJECT:  # without this, a chain of keys in the wrong order would gain one table a sweep
                    pending.extendleft(self._waiting_for.pop(TaskId.parse(name).table, []))
            if has_progressed and not pending:  # another sweep, of those that wait
                pending.extend(name for name in self._queues if name in self._faults)
                has_progressed = False

    def _advance(self, name: str, number: int) -> bool:
        """Apply one queue's files up to this round, and return whether any was applied."""
        first = self._applied[name]
        last = None if name == PROJECT else number
        for step in self._queues[name][first:last]:
            if self._failed_after.get(step, -1) >= self._changes:  # it may rewrite a large table before it fails again
                break
            try:
                self._try(step)
            except SetupFault:
                raise
            except Fault as fault:
                self._faults[name] = fault
                is_final = fault.sqlstate == errors.LockNotAvailable.sqlstate  # no other file will free that lock
                self._failed_after[step] = sys.maxsize if is_final else self._changes
                self._waiting_for.setdefault(fault.missing.rpartition(".")[2], []).append(name)
                break
            self._faults.pop(name, None)
            self._applied[name] += 1
            self._changes += 1
        return self._applied[name] > first

    def _try(self, step: FileStep) -> None:
        if step.task_id == PROJECT:
            self._commit(step)
            return
        task = self._project.files(step.task_id).task
        if step.is_from_cols:
            if step in self._failed_after and tasks_with_tables(self._database, [task.id]):
                return
            for fault, waiting in self._waiting_files():
                if (task.schema, task.table) in waiting.created_tables():  # then `cols` must not create it
                    raise Fault.of(fault.findings)
        else:
            self._wait_for_a_copy_of_rows(step)
        if task.is_under_dapu:  # dapu registers no task whose schema is missing
            self._provide_schema(task)
        self._commit(step)

    def _complete(self, tasks: list[Task]) -> None:
        """Create the schemas, and the tables from `cols`, that the first round of files has not created."""
        promised = set().union(*(step.created_schemas() for _, step in self._waiting_files()))
        for task in tasks:
            if task.schema not in promised:  # the file would fail on it, even once it has been corrected
                self._provide_schema(task)
        existing = tasks_with_tables(self._database, [task.id for task in tasks])
        by_table: dict[str, list[FileStep]] = {}
        for task in tasks:
            if task.id not in existing and (steps := cols_steps(self._project.files(task.id))):
                by_table.setdefault(task.table_name, steps)
        for steps in by_table.values():
            task_id = steps[0].task_id
            self._queues[task_id] = steps
            self._applied[task_id] = 0
            self._advance(task_id, 1)

    def _waiting_files(self) -> list[tuple[Fault, FileStep]]:
        """Return each file that fails, and the project's files behind one that does, with the fault."""
        waiting = []
        for name, fault in self._faults.items():
            left = self._queues[name][self._applied[name] :]
            if name != PROJECT:
                left = left[:1]
            waiting += [(fault, step) for step in left if not step.is_from_cols]
        return waiting

    def _wait_for_a_copy_of_rows(self, step: FileStep) -> None:
        """Hold back a file that deletes rows while a file of the project fails to read some.

        That file may be saving what this one deletes, and would succeed afterwards by finding nothing.
        """
        fault = self._faults.get(PROJECT)
        if not isinstance(fault, DataFault):
            return
        failing = self._queues[PROJECT][self._applied[PROJECT]]
        if failing.reads_rows() and step.deletes_rows():
            raise Fault.of(fault.findings)

    def _provide_schema(self, task: Task) -> None:
        if task.schema in self._schemas:
            return
        self._schemas[task.schema] = None
        if has_schema(self._database, task.schema):
            return
        try:
            self._database.run(Script.at(task.source.at(), f"CREATE SCHEMA {quoted(task.schema)}"))
            self._changes += 1
        except SetupFault:
            raise
        except Fault as fault:  # the task's SQL may well not use its schema
            self._schemas[task.schema] = fault


def heeds_commits(project: Project, step: FileStep) -> bool:
    """Return whether the file is one of dapu's, which commits wherever a file says so."""
    task_ids = project.built_task_ids if step.task_id == PROJECT else [step.task_id]
    return any(project.files(task_id).task.is_under_dapu for task_id in task_ids)


def as_one_transaction(script: Script) -> list[Transaction]:
    """Return the statements that a file keeps, as a single transaction.

    A file commits whole, with its line in the ledger, so its own COMMITs commit nothing.
    """
    if index := ConcurrentIndex.of(script):
        return [Transaction(index.in_a_transaction())]
    kept = list(chain.from_iterable(part.statements for part in script.transactions() if part.is_kept))
    return [Transaction(kept)] if kept else []


def tasks_with_tables(database: Database, task_ids: Iterable[str]) -> set[str]:
    task_ids = list(task_ids)
    parts = list(map(TaskId.parse, task_ids))
    schemas = [part.schema for part in parts]
    tables = [part.table for part in parts]
    return {task_ids[position - 1] for (position,) in database.execute(_EXISTING, (schemas, tables))}


def has_schema(database: Database, name: str) -> bool:
    """Return whether the schema exists, even if this user may not use it."""
    return database.execute("SELECT FROM pg_catalog.pg_namespace WHERE nspname = %s", (name,)).rowcount > 0


class ConcurrentIndex(Struct, frozen=True):
    """The one statement of such a file."""

    script: Script
    name: str  # cut as PostgreSQL cuts it; empty where it chooses one
    table: str  # as the statement spells it

    @staticmethod
    def of(script: Script) -> "ConcurrentIndex | None":
        """Return the index that the file creates, or None for any other file."""
        if len(script.statements) != 1 or "concurrently" not in script.statements[0].text.lower():
            return None
        tokens = [token for token in script.statements[0].scan() if token.word not in ("unique", "only")]
        words = [token.word or token.text for token in tokens]
        if words[:3] != ["create", "index", "concurrently"] or "on" not in words:
            return None
        on = words.index("on")
        table = tokens[on + 1 : on + (4 if words[on + 2 : on + 3] == ["."] else 2)]
        name = tokens[on - 1].identifier.encode()[:63].decode(errors="ignore") if on > 3 else ""
        return ConcurrentIndex(script, name, "".join(token.text for token in table))

    def in_a_transaction(self) -> list[Statement]:
        """Return statements that make the same index in a transaction, for a table that nobody else uses."""
        [statement] = self.script.statements
        word = next(token for token in statement.scan() if token.word == "concurrently")
        before = statement.text[: word.offset - statement.offset]
        after = statement.text[word.end - statement.offset :]
        check = Statement(_REFUSE_PARTITIONS.format(text_literal(self.table)), statement.offset, "do")
        return [replace(statement, text=before + " " * len(word.text) + after), check]

    def create(self, database: Database) -> None:
        """Create the index outside a transaction. Raises Fault.

        A try that fails leaves an invalid index, which IF NOT EXISTS would take for the real one. So that is dropped.
        """
        [statement] = self.script.statements
        earlier = self._invalid_indexes(database)
        for index, name in earlier.items():
            if name == self.name:
                database.execute(f"DROP INDEX CONCURRENTLY {index}")
        try:
            database.run_statement(self.script, statement)
        except psycopg.Error as error:
            with suppress(psycopg.Error):  # the next try drops it
                for index, name in self._invalid_indexes(database).items():
                    if name == self.name or index not in earlier:
                        database.execute(f"DROP INDEX CONCURRENTLY {index}")
            raise database.fault_for(self.script, Refused(error, statement)) from None

    def _invalid_indexes(self, database: Database) -> dict[str, str]:
        """Return the bare name of each invalid index of the table, by its name in SQL."""
        return dict(database.execute(_INVALID_INDEXES, (self.table,)).fetchall())
