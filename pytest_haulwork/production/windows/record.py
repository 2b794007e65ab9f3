"""The table in the real database that records windows. The manual describes its format.

A task's record follows the task through renames, and ends with its table's rows.
"""

import hashlib
import re
from contextlib import suppress
from datetime import UTC, datetime
from functools import cached_property

import psycopg
from msgspec.structs import replace

from pytest_haulwork import HaulworkError
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Fault
from pytest_haulwork.core.textfiles import read_text
from pytest_haulwork.database.sql.database import Connection, Database
from pytest_haulwork.database.sql.names import quoted_table
from pytest_haulwork.definitions.analysis.windowuse import WindowedAction, windowed_actions
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.window import Window, midnight_before, utc_now
from pytest_haulwork.production.events import Emit
from pytest_haulwork.production.ledger import Access, check_format, create_stored_table
from pytest_haulwork.production.realdatabase import LEDGER_LOCK, holding_lock
from pytest_haulwork.production.windows.coverage import Coverage, WindowLine, WindowState

FORMAT = 1
WINDOWS = "_haulwork.windows"

_CREATE = f"""CREATE TABLE {WINDOWS} (
        id bigint GENERATED ALWAYS AS IDENTITY,
        task text NOT NULL,
        action text NOT NULL,
        start_at timestamptz NOT NULL,
        end_at timestamptz NOT NULL,
        state text NOT NULL,
        request text NOT NULL,
        relation oid,
        format smallint NOT NULL,
        recorded_at timestamptz NOT NULL DEFAULT clock_timestamp(),
        recorded_by text NOT NULL DEFAULT session_user,
        PRIMARY KEY (task, id));
    COMMENT ON TABLE {WINDOWS} IS 'The windows that pytest-haulwork has tried and loaded'"""

_AS_TEXT = """to_char({} AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.US')"""  # whatever DateStyle says
_SELECT = f"""SELECT format, id, action, {_AS_TEXT.format("start_at")}, {_AS_TEXT.format("end_at")}, state, relation
    FROM {WINDOWS} WHERE task = %s AND id > %s ORDER BY id"""
# From the catalog's rows, because `to_regclass` fails in a schema that this user may not use.
_RELATION = """SELECT c.oid FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace
    WHERE nspname = %s AND relname = %s"""
_INSERT = f"""INSERT INTO {WINDOWS} (task, action, start_at, end_at, state, request, relation, format)
    VALUES (%s, %s, %s, %s, %s, %s, ({_RELATION}), {FORMAT})"""
# A crash that loses such a line loses the load after it too, so it need not wait for the disk.
_INSERT_TRIED = f"{_INSERT} RETURNING set_config('synchronous_commit', 'off', true)"
_OF_TABLE = "substr(task, strpos(task, '.') + 1) = %s"
# Of each task that has lines for a table, even of a removed task.
_LAST_REQUESTS = f"SELECT DISTINCT ON (task) task, request FROM {WINDOWS} WHERE {_OF_TABLE} ORDER BY task, id DESC"
# A task that has only tried has lost nothing, and keeps the start of its count.
_FORGET = f"""DELETE FROM {WINDOWS}
    WHERE task IN (SELECT task FROM {WINDOWS} WHERE {_OF_TABLE} AND state <> 'tried')"""

_BEGINNING = datetime(1, 1, 1, tzinfo=UTC)


def create_if_missing(connection: Connection) -> None:
    """Create the table, unless it exists or this user may not. Call it under the ledger's lock."""
    with suppress(psycopg.errors.InsufficientPrivilege), connection.transaction():
        create_stored_table(connection, WINDOWS, _CREATE)


def _select_lines(connection: Connection, task_id: str, after: int = 0) -> list[WindowLine]:
    """Return a task's lines with an id above `after`, in the order in which they were written."""
    lines = []
    for number, line_id, action, start, end, state, relation in connection.execute(_SELECT, (task_id, after)):
        check_format(WINDOWS, number, FORMAT)
        try:
            lines.append(WindowLine(line_id, action, Window.parse(start or "", end or ""), state, relation))
        except ValueError as error:
            raise HaulworkError(f"line {line_id} of {WINDOWS} cannot be read: {error}; correct or delete it") from None
    return lines


def forget_table(connection: Connection, table_name: str) -> None:
    """Delete the lines of a table whose rows are gone.

    If this user may not, the next run sees by itself that the table is another, empty one.
    """
    if Access.of(connection, WINDOWS).may_write:
        connection.execute(_FORGET, (table_name,))


def recorded_actions(files: TaskFiles) -> list[WindowedAction]:
    """Return the actions whose windows are recorded. A task that is inactive or run by dapu has none."""
    is_ours = files.task.runner == "haulwork" and files.task.is_active
    return windowed_actions(files) if is_ours else []


class WindowRecord:
    """One task's lines in the table of windows, and the `coverage` that they add up to.

    Reading it changes nothing. Whoever writes or refreshes it must hold the lock of the task's table.
    """

    def __init__(self, files: TaskFiles, actions: list[WindowedAction]) -> None:
        self._project = files.project
        self.task = files.task
        self.actions = actions
        self.coverage = Coverage(self.task, actions)
        self.is_unreadable = False  # this user may not read it
        self._last_id = 0
        self._has_stored_corrections = False
        self._is_outdated = False
        self._old_task_id: str | None = None
        self._new_names: dict[str, str] = {}  # of the actions that were renamed
        self._rows_from_before: WindowLine | None = None

    @staticmethod
    def read_for(connection: Connection, files: TaskFiles) -> "WindowRecord | None":
        """Read a task's record. Return None for a task that records no windows."""
        actions = recorded_actions(files)
        if not actions:
            return None
        record = WindowRecord(files, actions)
        record._read(connection)
        is_first_append = record.coverage.appends and record.coverage.is_empty and not record.is_unreadable
        if is_first_append and record._has_rows(connection):
            until_today = Window(_BEGINNING, midnight_before(utc_now()))
            record._rows_from_before = WindowLine(0, "", until_today, "unrecorded", None)
            record.coverage.add_line(record._rows_from_before)
        return record

    def check_rights(self, database: Database, emit: Emit) -> None:
        """Create the table if it is missing. Raises Fault where this user may not write it."""
        access = Access.of(database.connection, WINDOWS)
        if not access.exists:
            with holding_lock(database, LEDGER_LOCK, emit):
                create_if_missing(database.connection)
            access = Access.of(database.connection, WINDOWS)
        if not access.may_write:
            message = f"this user may not write {WINDOWS}, which records the windows that the task has loaded"
            raise Fault(self.task.where, message, f"have a DBA run: {access.grant()}")

    def refresh(self, connection: Connection) -> None:
        """Take in the lines that have been written since the last time, by this run or another."""
        if not self._has_stored_corrections:
            self._store_corrections(connection)
        for line in _select_lines(connection, self.task.id, self._last_id):
            self._add_line(line)

    def write(self, connection: Connection, window: Window, state: WindowState, action: str = "") -> None:
        """Add a line about one action, or about the whole task. `coverage` shows it after the next `refresh`."""
        task = self.task
        values = (task.id, action, window.start, window.end, state, self._request_hash, task.schema, task.table)
        connection.execute(_INSERT_TRIED if state == "tried" else _INSERT, values)

    @cached_property
    def _request_hash(self) -> str:
        """A hash of the task's requests, which tells a renamed route from another that loads the same table."""
        requests = [(fetch.request.url, fetch.request.path, fetch.request.params) for fetch in self.task.fetches]
        values = [[setting.value for setting in request] for request in requests]
        return hashlib.sha256(jsontext.dumps(values)).hexdigest()[:16]

    def _read(self, connection: Connection) -> None:
        access = Access.of(connection, WINDOWS)
        self.is_unreadable = access.exists and not access.may_read
        self.coverage = Coverage(self.task, self.actions)
        self._last_id = 0
        lines = self._read_lines(connection) if access.may_read else []
        self._is_outdated = self._is_of_another_table(connection, lines)
        self._new_names = self._renamed_actions(lines)
        for line in [] if self._is_outdated else lines:
            self._add_line(replace(line, action=self._new_names.get(line.action, line.action)))

    def _add_line(self, line: WindowLine) -> None:
        self.coverage.add_line(line)
        self._last_id = line.id

    def _store_corrections(self, connection: Connection) -> None:
        """Store the renames, and delete the outdated lines, that reading has found, before new lines follow."""
        self._read(connection)
        with connection.transaction():
            if self._old_task_id:
                connection.execute(f"UPDATE {WINDOWS} SET task = %s WHERE task = %s", (self.task.id, self._old_task_id))
            for old, new in self._new_names.items():
                renaming = f"UPDATE {WINDOWS} SET action = %s WHERE task = %s AND action = %s"
                connection.execute(renaming, (new, self.task.id, old))
            if self._is_outdated:
                forget_table(connection, self.task.table_name)
            if self._rows_from_before and self.coverage.is_empty:
                self.write(connection, self._rows_from_before.window, "unrecorded")
        self._has_stored_corrections = True

    def _read_lines(self, connection: Connection) -> list[WindowLine]:
        """Return the task's own lines, or else those that it got under an earlier name of its route."""
        self._old_task_id = None
        if lines := _select_lines(connection, self.task.id):
            return lines
        for task_id, request in connection.execute(_LAST_REQUESTS, (self.task.table_name,)).fetchall():
            if request == self._request_hash and not self._project.has_task(task_id):
                self._old_task_id = task_id
                return _select_lines(connection, task_id)
        return []

    def _renamed_actions(self, lines: list[WindowLine]) -> dict[str, str]:
        """Return the new name of each action whose file was renamed.

        An action without lines takes those of an action of its kind that is gone.
        """
        recorded = dict.fromkeys(line.action for line in lines if line.action)
        present = [action.name for action in self.actions]
        gone = [name for name in recorded if name not in present]
        new_names = {}
        for name in present:
            alike = [old for old in gone if old.split()[0] == name.split()[0] and old not in new_names]
            if name not in recorded and alike:
                new_names[alike[0]] = name
        return new_names

    def _is_of_another_table(self, connection: Connection, lines: list[WindowLine]) -> bool:
        """Return whether the table that got these windows is gone.

        A restored or rewritten table has a new oid too, but it still has the rows.
        """
        loaded_into = next((line.relation for line in reversed(lines) if line.state in ("loaded", "assumed")), None)
        if loaded_into is None:
            return False
        present = self._relation(connection)
        if present is None:
            return bool(self.task.loads or self.task.makes_table)
        return present != loaded_into and not self._makes_table_anew() and not self._has_rows(connection)

    def _makes_table_anew(self) -> bool:
        """Return whether the task's own actions may put another table in its place."""
        dropping = rf"(?i)\b(drop|alter)\s+table\b[^;]*\b({re.escape(self.task.table)}|target_table)\b"
        for file in self.task.sql_files:
            with suppress(Fault):  # the gate reports it
                if re.search(dropping, read_text(file.path)):
                    return True
        return self.task.makes_table

    def _relation(self, connection: Connection) -> int | None:
        found = connection.execute(_RELATION, (self.task.schema, self.task.table)).fetchone()
        return found[0] if found else None

    def _has_rows(self, connection: Connection) -> bool:
        """Return whether the table has a row. One that this user may not read counts as having some."""
        if self._relation(connection) is None:
            return False
        try:
            with connection.transaction():
                return connection.execute(f"SELECT FROM {quoted_table(self.task)} LIMIT 1".encode()).rowcount > 0
        except psycopg.errors.InsufficientPrivilege:
            return True
