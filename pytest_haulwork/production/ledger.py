"""The ledger of the ver/ files that the real database has had, and which files it shows as pending or edited.

The manual describes its format. The record of windows is stored beside it, and shares `Access`.
"""

from collections.abc import Iterable, Iterator
from typing import Literal

import msgspec
from msgspec import Struct

from pytest_haulwork import HaulworkError
from pytest_haulwork.core.findings import Finding, Position
from pytest_haulwork.core.sqltext import digest_of
from pytest_haulwork.core.textfiles import read_text
from pytest_haulwork.database.sql.database import Connection
from pytest_haulwork.database.versions import PROJECT, FileStep, task_steps
from pytest_haulwork.definitions.project import Project, TaskFiles, Version
from pytest_haulwork.definitions.taskid import TaskId

FORMAT = 1
# Not the schema `haulwork`, which would come first in the search path of a role with that name.
LEDGER = "_haulwork.ledger"
GRANT_READING = f"GRANT USAGE ON SCHEMA _haulwork and SELECT ON {LEDGER} to this user"

How = Literal["deploy", "run", "assumed"]

_RIGHTS = ("SELECT", "INSERT", "UPDATE", "DELETE")
_ACCESS = f"""SELECT quote_ident(current_user), quote_ident(current_database()), n.oid IS NOT NULL, c.oid IS NOT NULL,
        has_schema_privilege(n.oid, 'USAGE'),
        ARRAY(SELECT name FROM unnest('{{{",".join(_RIGHTS)}}}'::text[]) name WHERE has_table_privilege(c.oid, name))
    FROM (SELECT) one LEFT JOIN pg_catalog.pg_namespace n ON nspname = '_haulwork'
        LEFT JOIN pg_catalog.pg_class c ON relnamespace = n.oid AND relname = %s"""

_CREATE = f"""CREATE TABLE {LEDGER} (
        source text NOT NULL,
        file text NOT NULL,
        number numeric,
        hash text NOT NULL,
        tables text[] NOT NULL,
        how text NOT NULL,
        format smallint NOT NULL,
        recorded_at timestamptz NOT NULL DEFAULT clock_timestamp(),
        recorded_by text NOT NULL DEFAULT session_user,
        PRIMARY KEY (source, file));
    COMMENT ON TABLE {LEDGER} IS 'The ver/ files that pytest-haulwork has applied'"""

_INSERT = f"""INSERT INTO {LEDGER} (source, file, number, hash, tables, how, format)
    VALUES (%s, %s, %s, %s, %s, %s, {FORMAT})"""


class Access(Struct, frozen=True):
    """What the connected user may do with one of the stored tables."""

    table: str
    user: str
    database: str
    has_schema: bool
    exists: bool
    may_use_schema: bool | None
    rights: list[str]

    @staticmethod
    def of(connection: Connection, table: str) -> "Access":
        return Access(table, *connection.execute(_ACCESS, (table.partition(".")[2],)).fetchall()[0])

    @property
    def may_read(self) -> bool:
        """Whether the table exists, and this user may select from it."""
        return bool(self.may_use_schema) and "SELECT" in self.rights

    @property
    def may_write(self) -> bool:
        """Whether this user may also insert, update and delete its lines."""
        return self.may_read and len(self.rights) == len(_RIGHTS)

    def grant(self, rights: Iterable[str] = _RIGHTS) -> str:
        """Return the statements that would give this user these rights, or let it create the table."""
        if not self.has_schema:
            return f"GRANT CREATE ON DATABASE {self.database} TO {self.user}"
        if not self.exists:
            return f"GRANT USAGE, CREATE ON SCHEMA _haulwork TO {self.user}"
        on_table = f"GRANT {', '.join(rights)} ON {self.table} TO {self.user}"
        return on_table if self.may_use_schema else f"GRANT USAGE ON SCHEMA _haulwork TO {self.user}; {on_table}"


def create_stored_table(connection: Connection, table: str, statement: str) -> None:
    """Create the table if it is missing. Everybody may read it, so that a user who loads or audits needs no grant."""
    access = Access.of(connection, table)
    if not access.has_schema:
        connection.execute("CREATE SCHEMA _haulwork; GRANT USAGE ON SCHEMA _haulwork TO PUBLIC")
    if not access.exists:
        connection.execute(f"{statement}; GRANT SELECT ON {table} TO PUBLIC")


class LedgerLine(Struct, frozen=True):
    """One file that the database has had."""

    source: str  # a task's id, or PROJECT
    file: str
    number: int | None  # None for the project's files, and for a table that the task's definition made
    hash: str
    tables: tuple[str, ...]  # those that the file created, and its task's own if that was there afterwards
    how: How

    @property
    def is_from_cols(self) -> bool:
        """Whether the line records a table that was made from a task's `cols`."""
        return self.source != PROJECT and self.number is None and bool(self.tables)


class FileState(Struct):
    """How the ver/ files of a task, or of the project, compare with the ledger."""

    pending: list[FileStep] = []
    edited: list[Finding] = []  # applied files that have changed, and new ones among them
    removed: list[Finding] = []  # applied files that this checkout lacks
    is_begun: bool = False  # the database has had some of the files
    is_from_cols: bool = False  # the table was made before the task had files
    is_unrecorded: bool = False  # the table is there, and the ledger does not say that these files made it
    is_dropped: bool = False  # the files made a table that is gone, so all of them are pending again


class Ledger:
    """The ledger's lines, as they were when they were read. Writing changes the table, and not these."""

    def __init__(self, connection: Connection, task_id: str | None = None) -> None:
        """Read every line, or only those about the project and one task's table."""
        access = Access.of(connection, LEDGER)
        self.is_unreadable = access.exists and not access.may_read  # so it seems empty
        self.has_been_deployed = False  # `haulwork deploy` has recorded a file, and not only `haulwork run`
        self._connection = connection
        self._by_source: dict[str, list[LedgerLine]] = {}
        self._by_table: dict[str, list[LedgerLine]] = {}
        for line in _read_lines(connection, task_id) if access.may_read else ():
            self.has_been_deployed |= line.how != "run"
            self._by_source.setdefault(line.source, []).append(line)
            for table in line.tables:
                self._by_table.setdefault(table, []).append(line)
        self._routes: dict[str, list[str]] = {}  # the tasks of each table, whether or not the project still has them
        for source in self._by_source:
            if source != PROJECT:
                self._routes.setdefault(TaskId.parse(source).table_name, []).append(source)

    def of(self, source: str) -> list[LedgerLine]:
        """Return the lines of a task or of the project, oldest first."""
        return self._by_source.get(source, [])

    def lines_naming(self, table: str) -> list[LedgerLine]:
        """Return the lines that have this table among their `tables`."""
        return self._by_table.get(table, [])

    def state_of_task(self, files: TaskFiles, *, table_exists: bool) -> FileState:
        """Compare a task's files with its lines in the ledger."""
        task = files.task
        steps = task_steps(files)
        lines = self._history(files, steps)
        if lines and task.table_name in lines[-1].tables and not table_exists:
            return FileState(steps, is_dropped=True)
        applied = [line for line in lines if line.number is not None]
        if not applied:
            is_from_cols = table_exists and any(line.is_from_cols for line in lines)
            is_accounted_for = not is_from_cols and (bool(lines) or self._is_made_by_others(files, steps))
            return FileState(steps, is_from_cols=is_from_cols, is_unrecorded=table_exists and not is_accounted_for)
        line_of, unmatched = _match_files_to_lines(files.project.versions(task.id), applied)
        state = FileState(is_begun=True, removed=[_removed_finding(line, task.where) for line in unmatched])
        latest = max(line.number or 0 for line in applied)
        for version, step in zip(files.versions, steps, strict=True):
            line = line_of.get(version)
            if line is None and version.number < latest:
                message = f"this file is new, but the database has already had number {latest}"
                state.edited.append(Finding(step.file.named_at, message, f"give it a number above {latest}"))
            elif line is None:
                state.pending.append(step)
            elif line.hash != _hash_of(step):
                state.edited.append(_edited_finding(step))
        return state

    def state_of_project(self, project: Project, steps: list[FileStep]) -> FileState:
        """Compare the project's own files with the ledger.

        They are matched by name and not by order, because earlier releases of `haulwork run` have left gaps.
        """
        state = FileState()
        applied = {line.file: line for line in self.of(PROJECT)}
        for step in steps:
            line = applied.pop(step.name, None)
            if line is None:
                state.pending.append(step)
            elif line.hash != _hash_of(step):
                state.edited.append(_edited_finding(step))
        changes = Position(project.changes.content.file)
        state.removed = [_removed_finding(line, changes) for line in applied.values()]
        return state

    def is_younger_than_tables(self, project: Project, tasks_with_tables: set[str]) -> bool:
        """Return whether the database may have had the project's files unrecorded. A first deploy settles that."""
        if self.has_been_deployed:
            return False
        tasks = (project.files(task_id).task for task_id in tasks_with_tables)
        return any(not (task.makes_table or self.lines_naming(task.table_name)) for task in tasks)

    def open_for_writing(self) -> None:
        """Create the ledger if it is missing. Raises psycopg's error where this user may not read and write it."""
        with self._connection.transaction():
            create_stored_table(self._connection, LEDGER, _CREATE)
            self._connection.execute(f"INSERT INTO {LEDGER} SELECT * FROM {LEDGER} WHERE false")

    def write_line(self, line: LedgerLine) -> None:
        self._connection.execute(_INSERT, (line.source, line.file, line.number, line.hash, list(line.tables), line.how))

    def delete_lines(self, source: str) -> None:
        """Delete a task's lines, which makes all its files pending."""
        self._connection.execute(f"DELETE FROM {LEDGER} WHERE source = %s", (source,))

    def _history(self, files: TaskFiles, steps: list[FileStep]) -> list[LedgerLine]:
        """Return the task's lines, after those that it got under an earlier name of its route."""
        own = self.of(files.task.id)
        gone = [name for name in self._routes.get(files.task.table_name, []) if not files.project.has_task(name)]
        if not (gone and steps) or any(line.file == steps[0].name for line in own):
            return own
        first = _hash_of(steps[0])
        earlier = [line for name in gone for line in self.of(name)]
        is_ours = any(line.hash == first or line.is_from_cols for line in earlier)
        return earlier + own if is_ours else own

    def _is_made_by_others(self, files: TaskFiles, steps: list[FileStep]) -> bool:
        """Return whether recorded files of the project or of another task have made the task's table.

        The task's own files are then pending, although the table exists.
        """
        lines = self.lines_naming(files.task.table_name)
        if any(line.how == "assumed" or line.is_from_cols for line in lines):
            return False
        if steps and any(line.hash == _hash_of(steps[0]) for line in lines):
            return False  # another route's copy of the same history
        return any(line.source == PROJECT or files.project.has_task(line.source) for line in lines)


def _read_lines(connection: Connection, task_id: str | None) -> Iterator[LedgerLine]:
    query = f"SELECT to_jsonb(line) FROM {LEDGER} line"
    if task_id is None:
        rows = connection.execute(f"{query} ORDER BY recorded_at")
    else:
        table = TaskId.parse(task_id).table_name
        query += " WHERE source = %s OR substr(source, strpos(source, '.') + 1) = %s OR %s = ANY(tables)"
        rows = connection.execute(f"{query} ORDER BY recorded_at", (PROJECT, table, table))
    for (fields,) in rows:
        check_format(LEDGER, fields.get("format"), FORMAT)
        try:
            yield msgspec.convert(fields, LedgerLine)
        except msgspec.ValidationError as error:
            raise HaulworkError(f"{LEDGER} has a line that cannot be read: {error}; correct or delete it") from None


def check_format(table: str, found: object, known: int) -> None:
    """Raise HaulworkError for a line of a stored table that a later version has written."""
    if found != known:
        knows = f"this version of pytest-haulwork knows only format {known}"
        raise HaulworkError(f"{table} has format {found}, and {knows}: upgrade it")


def line_for(project: Project, step: FileStep, tables: list[str], how: How) -> LedgerLine:
    """Return the line that records a file as applied."""
    if step.is_from_cols:
        return LedgerLine(step.task_id, step.name, None, "", tuple(tables), how)
    versions = [] if step.task_id == PROJECT else project.versions(step.task_id)
    number = next((version.number for version in versions if version.path.name == step.name), None)
    return LedgerLine(step.task_id, step.name, number, _hash_of(step), tuple(tables), how)


def _hash_of(step: FileStep) -> str:
    """Return the hash of a file's tokens. Its placeholders are not filled, since `{owner}` depends on who connects."""
    return digest_of(read_text(step.file.path, step.file.named_at).replace("\r\n", "\n"))


def _match_files_to_lines(
    versions: list[Version], lines: list[LedgerLine]
) -> tuple[dict[Version, LedgerLine], list[LedgerLine]]:
    """Return each file's line, and the lines without a file. A file may be renamed if it keeps its number."""
    by_name = {line.file: line for line in lines}
    line_of = {version: by_name.pop(version.path.name) for version in versions if version.path.name in by_name}
    unmatched = []
    for line in by_name.values():
        renamed = (version for version in versions if version.number == line.number and version not in line_of)
        if version := next(renamed, None):
            line_of[version] = line
        else:
            unmatched.append(line)
    return line_of, unmatched


def _edited_finding(step: FileStep) -> Finding:
    where = Position(str(step.file.path))
    return Finding(where, "this file was edited after it was applied", "restore it, and put the change in a new file")


def _removed_finding(line: LedgerLine, where: Position) -> Finding:
    message = f"ver/{line.file} has been applied, but is removed or renumbered here"
    return Finding(where, message, "update this checkout, or restore the file and undo it in a new one")
