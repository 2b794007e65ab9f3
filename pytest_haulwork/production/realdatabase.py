"""The connection of `haulwork run` and `haulwork deploy` to the real database, with its settings and its locks."""

import hashlib
import os
import re
import select
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from functools import partial

import psycopg

from pytest_haulwork import HaulworkError
from pytest_haulwork.core.sqltext import Statement, without_comments
from pytest_haulwork.database.sql.database import READING_SETTINGS, Connection, Database, connect, reason_of
from pytest_haulwork.database.sql.lockwait import with_brief_lock_waits
from pytest_haulwork.database.sql.names import quoted, text_literal
from pytest_haulwork.database.sql.scripts import read_script
from pytest_haulwork.database.versions import PROJECT, tasks_with_tables
from pytest_haulwork.database.warehouse.provider import Postgres
from pytest_haulwork.definitions.project import Project
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.production.events import Emit, Waiting

_REGISTRY = "SELECT FROM pg_tables WHERE schemaname = %s AND tablename = %s"
_RESET = "SET SESSION AUTHORIZATION DEFAULT; RESET ROLE; RESET ALL; DISCARD TEMP"
# DISCARD ALL itself would need a round trip of its own.
_REST_OF_DISCARD_ALL = "CLOSE ALL; DEALLOCATE ALL; UNLISTEN *; DISCARD SEQUENCES; SELECT pg_advisory_unlock_all()"
_SESSION_SETTINGS = {
    "idle_session_timeout": "0",  # the session holds the table's lock while the API is read
    "idle_in_transaction_session_timeout": "0",  # and a load reads its replies inside its transaction
    "client_connection_check_interval": "1s",  # or the statement of a killed command would run on, with its locks
}

_PROCESS = b"SELECT pg_catalog.pg_backend_pid()"
_TRIES = 3  # a busy pool may hide it once
_SECONDS_TO_ANSWER = 1

_NAMES_A_SETTING = re.compile(r"(?<!with )(?<!without )time\s*zone|datestyle|intervalstyle", re.IGNORECASE)

LEDGER_LOCK = "the ledger"  # held while files are applied; always taken before a table's lock

_OURS = int.from_bytes(b"haul")  # the first half of each key, which keeps ours apart from other programs'
# The holder may be creating an index concurrently, which waits for every older query. One long wait for the lock
# would be a deadlock with that, so each try ends before the default `deadlock_timeout`.
_TRY_SECONDS = 0.8
_HOLDER = """SELECT pid, usename, application_name, host(client_addr)
    FROM pg_locks JOIN pg_stat_activity USING (pid)
    WHERE locktype = 'advisory' AND granted AND (classid, objid, objsubid) = (%s::oid, %s::oid, 2)
        AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"""


class RealDatabase(Database):
    """The database that --db names, with a session that can be reset to the given settings."""

    def __init__(self, connection: Connection, settings: Mapping[str, str]) -> None:
        super().__init__(connection)
        calls = (f"set_config({text_literal(name)}, {text_literal(value)}, false)" for name, value in settings.items())
        self._reset = f"{_RESET}; SELECT {', '.join(calls)}"
        self.reset_session()
        self.owner = quoted(self.execute("SELECT current_user").fetchall()[0][0])

    def reset_session(self) -> None:
        """Undo what a file has set, as if the next had a connection of its own."""
        self.execute(self._reset)

    def discard_all(self) -> None:
        """Make the session like a new one, which also releases its locks."""
        self.execute(f"{self._reset}; {_REST_OF_DISCARD_ALL}")

    def close(self) -> None:
        self.connection.close()

    def has_table(self, task: Task) -> bool:
        """Return whether the task's table or view exists."""
        return bool(tasks_with_tables(self, [task.id]))

    def registered_by_dapu(self, project: Project) -> set[str]:
        """Return the project's tasks in dapu's registry. Raises psycopg's error if this user may not read it."""
        conf = project.conf
        if not self.execute(_REGISTRY, (conf.schema.lower(), f"{conf.prefix}registry".lower())).rowcount:
            return set()
        rows = self.execute(f"SELECT to_jsonb(line) ->> 'task_id' FROM {conf.meta_table('registry')} line")
        return {task_id for (task_id,) in rows if task_id and project.has_task(task_id)}

    def is_used_by_dapu(self, project: Project) -> bool:
        """Return whether dapu applies the project's own files here. An unreadable registry counts as yes."""
        try:
            return bool(self.registered_by_dapu(project))
        except psycopg.errors.InsufficientPrivilege:
            return True


def open_real_database(url: str, program: str, settings: Mapping[str, str]) -> RealDatabase:
    """Connect to the database. Others who wait for its locks are told `program`. Raises HaulworkError."""
    # A firewall forgets a silent connection long before libpq's usual two hours.
    keepalives = {} if "keepalives" in url else {"keepalives_idle": 30}
    connection = connect(url, fallback_application_name=program, **keepalives)
    try:
        with explaining_errors(program):
            if _is_pooled_by_transaction(connection, url):
                raise HaulworkError(
                    "--db leads to a pooler in transaction mode, which would hand this command's locks to other "
                    "clients: connect to PostgreSQL directly, or through a pool in session mode"
                )
            known = dict(settings)
            for name, value in _SESSION_SETTINGS.items():  # an older server lacks some
                with suppress(psycopg.errors.UndefinedObject, psycopg.errors.InvalidParameterValue):
                    connection.execute("SELECT set_config(%s, %s, false)", (name, value))
                    known[name] = value
            return RealDatabase(connection, known)
    except BaseException:
        connection.close()
        raise


@contextmanager
def explaining_errors(program: str) -> Iterator[None]:
    """Turn an error of PostgreSQL that no file explains into HaulworkError."""
    try:
        yield
    except psycopg.Error as error:
        raise HaulworkError(f"PostgreSQL stopped `{program}`: {reason_of(error)}") from None


def _is_pooled_by_transaction(connection: Connection, url: str) -> bool:
    """Return whether the connection gets another server process, or a second connection gets this one.

    Ask before anything is set or locked, since such a pooler would hand that to other clients.
    """
    process = _process_of(connection)
    if process == connection.info.backend_pid:  # a pooler makes that number up
        return False
    if any(_process_of(connection) != process for _ in range(_TRIES)):
        return True
    try:
        with closing(connect(url)) as second:
            return _process_if_free(second) == process or _process_of(connection) != process
    except (HaulworkError, psycopg.Error):  # only one connection is allowed, which a pool of sessions may well do
        return False


def _process_of(connection: Connection) -> int:
    process: int = connection.execute(_PROCESS).fetchall()[0][0]
    return process


def _process_if_free(connection: Connection) -> int | None:
    """Return the server process, or None if the pool has none to spare and keeps the query waiting."""
    raw = connection.pgconn
    raw.send_query(_PROCESS)
    while raw.is_busy():
        if not select.select([raw.socket], [], [], _SECONDS_TO_ANSWER)[0]:
            return None
        raw.consume_input()
    result = raw.get_result()
    return int(result.get_value(0, 0) or 0) if result and result.ntuples else None


def reading_settings(project: Project, postgres: Postgres, url: str) -> dict[str, str]:
    """Return the settings for dates and times that the tests have after the project's `setup`.

    The tests' warehouse is built and asked only if `setup` might change them by anything but a plain SET.
    """
    statements = []
    for file in project.setup:
        for statement in read_script(file, {}).statements:
            if _NAMES_A_SETTING.search(without_comments(statement.text)):
                statements.append(statement)
    if not statements:
        return READING_SETTINGS
    plain = [statement for statement in statements if statement.verb == "set" and "local" not in statement.words]
    if plain == statements:
        return _settings_after(plain, url, READING_SETTINGS)
    # `setup` stands for what was done in the real database. libpq would put these variables in place of that.
    for name in ("PGTZ", "PGDATESTYLE"):
        os.environ.pop(name, None)
    return _settings_in_the_tests(project, postgres) or _settings_after(plain, url, {})


def _settings_in_the_tests(project: Project, postgres: Postgres) -> dict[str, str] | None:
    """Return the settings of the tests' warehouse.

    Return None if `setup` cannot be tried there, as with an extension that only the real server has.
    """
    if not postgres.is_available:
        return None
    try:
        built = postgres.warehouse(project).built
    finally:
        postgres.close()
    fault = built.faults.get(PROJECT)
    if fault and fault.findings[0].where.file in {str(file.path) for file in project.setup}:
        return None
    return {name: built.settings[name] for name in READING_SETTINGS}


def _settings_after(statements: list[Statement], url: str, start: dict[str, str]) -> dict[str, str]:
    """Return what these SET statements make of the settings in the real database. They are rolled back."""
    with closing(connect(url)) as connection, connection.transaction(force_rollback=True):
        for name, value in start.items():
            connection.execute("SELECT set_config(%s, %s, true)", (name, value))
        for statement in statements:
            with suppress(psycopg.Error), connection.transaction():  # the tests report it
                connection.execute(statement.text.encode())
        query = "SELECT name, current_setting(name) FROM unnest(%s::text[]) name"
        return dict(connection.execute(query, (list(READING_SETTINGS),)).fetchall())


@contextmanager
def holding_lock(database: Database, name: str, emit: Emit) -> Iterator[None]:
    """Hold a table's lock or the ledger's. It belongs to the connection, so a kill releases it."""
    key = (_OURS, int.from_bytes(hashlib.sha256(name.encode()).digest()[:4]) >> 1)
    if database.execute("SELECT pg_try_advisory_lock(%s, %s)", key).fetchone() != (True,):
        if holder := database.execute(_HOLDER, key).fetchone():
            process, user, program, address = holder
            origin = f" from {address}" if address else ""
            emit(Waiting(name, f"`{program}` (user {user}{origin}, server process {process})", process))
        take = partial(database.execute, "SELECT pg_advisory_lock(%s, %s)", key)
        try:
            if database.is_idle:
                with_brief_lock_waits(database, take, try_seconds=_TRY_SECONDS)
            else:  # it holds locks, so a deadlock would be real
                take()
        except psycopg.Error as error:
            raise HaulworkError(f"gave up waiting for {name}: {reason_of(error)}") from None
    try:
        yield
    finally:
        with suppress(psycopg.Error):  # a connection that is lost holds nothing
            database.execute("SELECT pg_advisory_unlock(%s, %s)", key)
