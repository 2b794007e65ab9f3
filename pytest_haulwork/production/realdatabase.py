"""The connection of `haulwork run` and `haulwork deploy` to the real database."""

import select
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress

import psycopg

from pytest_haulwork import HaulworkError
from pytest_haulwork.database.sql.database import Connection, Database, connect, reason_of
from pytest_haulwork.database.sql.names import quoted, text_literal
from pytest_haulwork.database.versions.applier import tasks_with_tables
from pytest_haulwork.definitions.project import Project
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.rules.dapu.meta import meta_schema_of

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
        """Close the connection, which releases its locks."""
        self.connection.close()

    def has_table(self, task: Task) -> bool:
        """Return whether the task's table or view exists."""
        return bool(tasks_with_tables(self, [task.id]))

    def registered_by_dapu(self, project: Project) -> set[str]:
        """Return the project's tasks in dapu's registry. Raises psycopg's error if this user may not read it."""
        place = meta_schema_of(project)
        if not self.execute(_REGISTRY, (place.schema.lower(), f"{place.prefix}registry".lower())).rowcount:
            return set()
        rows = self.execute(f"SELECT to_jsonb(line) ->> 'task_id' FROM {place.table('registry')} line")
        return {task_id for (task_id,) in rows if task_id and project.has_task(task_id)}

    def is_used_by_dapu(self, project: Project) -> bool:
        """Return whether dapu applies the project's own files here. An unreadable registry counts as yes."""
        try:
            return bool(self.registered_by_dapu(project))
        except psycopg.errors.InsufficientPrivilege:
            return True


def open_real_database(url: str, program: str, settings: Mapping[str, str]) -> RealDatabase:
    """Connect to the database. Others who wait for its locks are told `program`. Raises HaulworkError."""
    connection = connect(url, fallback_application_name=program, **_keepalives_for(url))
    try:
        with explaining_errors(program):
            _refuse_transaction_pooling(connection, url)
            return RealDatabase(connection, {**settings, **_apply_session_settings(connection)})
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


def _keepalives_for(url: str) -> dict[str, int]:
    """Return libpq's keepalive option. A firewall forgets a silent connection long before the usual two hours."""
    return {} if "keepalives" in url else {"keepalives_idle": 30}


def _apply_session_settings(connection: Connection) -> dict[str, str]:
    """Set those of the session's settings that this server knows, and return them."""
    known = {}
    for name, value in _SESSION_SETTINGS.items():
        with suppress(psycopg.errors.UndefinedObject, psycopg.errors.InvalidParameterValue):
            connection.execute("SELECT set_config(%s, %s, false)", (name, value))
            known[name] = value
    return known


def _refuse_transaction_pooling(connection: Connection, url: str) -> None:
    """Raise HaulworkError behind a pooler in transaction mode. Call it before anything is set or locked.

    Such a pooler would hand this session's locks and settings to other clients.
    """
    process = _process_of(connection)
    if process == connection.info.backend_pid:  # a pooler makes that number up
        return
    if _shares_its_process(connection, process, url):
        raise HaulworkError(
            "--db leads to a pooler in transaction mode, which would hand this command's locks to other clients: "
            "connect to PostgreSQL directly, or through a pool in session mode"
        )


def _shares_its_process(connection: Connection, process: int, url: str) -> bool:
    """Return whether the connection gets another server process, or a second connection gets this one."""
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
