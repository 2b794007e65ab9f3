"""A connection that runs users' SQL and turns PostgreSQL's errors into findings at the right line."""

import re
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import psycopg
from psycopg import errors
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import TransactionStatus
from psycopg.types.json import set_json_loads
from psycopg.types.string import TextLoader

from pytest_haulwork import HaulworkError
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import DataFault, Fault, Finding, Position
from pytest_haulwork.core.masking import Secrets, excerpt
from pytest_haulwork.definitions.coltypes import sql_name
from pytest_haulwork.sql.names import quoted
from pytest_haulwork.sql.scripts import Script, Statement

Connection = psycopg.Connection[tuple[Any, ...]]
Cursor = psycopg.Cursor[tuple[Any, ...]]

_DATA_CLASSES = ("21", "22", "23", "44", "54", "P0")  # SQLSTATE classes that depend on the rows
_MAY_NAME_WHAT_IS_MISSING = {"create", "alter", "grant", "revoke", "comment", "do", "drop", "reassign"}
_READ_AS_TEXT = ("date", "time", "timetz", "timestamp", "timestamptz", "interval", "inet", "bytea")
_OPENS_OR_COMMITS = {"begin", "start", "commit", "end"}
_ABOUT_A_DATABASE = re.compile(r"(?is)(?:(?:grant|revoke|comment)\b[^']*?\bon|alter)\s+database\s")
_NEW_ROLE = re.compile(r'\bcreate\s+(?:role|group|user(?!\s+mapping))\s+("[^"]+"|\w+)', re.IGNORECASE)
_QUOTED_NAME = re.compile(r'["«»]\s?(.+?)\s?["»«]')


def connect(url: str, **overrides: Any) -> Connection:
    """Raises HaulworkError, without the URL's password."""
    try:
        settings = {"connect_timeout": 15, **conninfo_to_dict(url), **overrides, "client_encoding": "utf8"}
    except psycopg.Error:
        raise HaulworkError("the database URL is invalid: write postgresql://user:password@host:5432/name") from None
    try:
        connection = psycopg.connect("", autocommit=True, prepare_threshold=None, **settings)
    except psycopg.Error as error:
        secrets = Secrets()
        secrets.add(settings.get("password"))
        reason = secrets.mask(" ".join(str(error).split()))
        raise HaulworkError(f"cannot connect to PostgreSQL: {reason}") from None
    set_json_loads(jsontext.loads, connection)
    return connection


def fault_from(error: psycopg.Error, where: Position, lead: str, remedy: str, *details: str) -> Fault:
    sqlstate = error.sqlstate or ""
    # "Failing row contains" cuts values short, which would defeat masking.
    if error.diag.message_detail and sqlstate not in ("23502", "23514"):
        details = (*details, excerpt(error.diag.message_detail, 300))
    message = f"{lead}: {reason_of(error)}"
    remedy = error.diag.message_hint or remedy
    if not is_about_data(error):
        return Fault(where, message, remedy, *details)
    fault = DataFault(where, message, remedy, *details)
    fault.sqlstate = sqlstate
    return fault


def is_about_data(error: psycopg.Error) -> bool:
    """An error with a position is about the statement's own text."""
    return (error.sqlstate or "").startswith(_DATA_CLASSES) and not error.diag.statement_position


def reason_of(error: psycopg.Error) -> str:
    return excerpt(error.diag.message_primary or str(error), 300)


class Database:
    """`create_role` is given on a scratch server, where roles that the DDL names need not exist."""

    def __init__(self, connection: Connection, create_role: Callable[[str], None] | None = None) -> None:
        self.connection, self.name = connection, connection.info.dbname
        self._create_role = create_role
        self.broken_ddl: list[Finding] = []  # other tasks', which may be why a table is missing

    def execute(self, sql: str, params: tuple[Any, ...] | None = None) -> Cursor:
        return self.connection.execute(sql.encode(), params)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Whatever commits goes through here, so that a scratch database can undo it."""
        with self.connection.transaction():
            yield

    def exists(self, schema: str, name: str) -> bool:
        query = """SELECT FROM pg_namespace n WHERE nspname = %s AND (
            EXISTS (SELECT FROM pg_class WHERE relnamespace = n.oid AND relname = %s)
            OR EXISTS (SELECT FROM pg_type WHERE typnamespace = n.oid AND typname = %s)
            OR EXISTS (SELECT FROM pg_proc WHERE pronamespace = n.oid AND proname = %s))"""
        return self.execute(query, (schema, name, name, name)).rowcount > 0

    def run(self, script: Script) -> list[Cursor]:
        """Run a file as one transaction, as dapu does, and give its queries' results."""
        cursors = []
        with self._whole_file(script) as is_outermost:
            for statement in script.statements:
                if self._is_idle:  # the file has a COMMIT of its own
                    self.execute("BEGIN")
                if is_outermost or statement.verb not in _OPENS_OR_COMMITS:
                    cursors.append(self._run_statement(script, statement))
        return [cursor for cursor in cursors if cursor and cursor.description is not None]

    def queries(self, script: Script) -> list[tuple[list[str], list[tuple[Any, ...]]]]:
        """Each query's names and rows. What JSON has no type for comes as PostgreSQL spells it, as under dapu."""
        if not (cursors := self.run(script)):
            raise Fault(script.position(0), "the file holds no query", "write a SELECT")
        return [([column.name for column in cursor.description or ()], cursor.fetchall()) for cursor in cursors]

    def check_syntax(self, script: Script) -> None:
        """PostgreSQL parses a whole text before it runs any of it, so a first statement that fails stops the rest."""
        guard = "SELECT 1/0;"
        try:
            with self.connection.transaction():
                self.execute(guard + script.text)
        except errors.SyntaxError as error:
            raise _script_fault(error, script, -len(guard)) from None
        except errors.DivisionByZero:
            return

    def apply(self, ddl: Mapping[str, list[Script]]) -> dict[str, Fault]:
        """Apply each task's files in turn, going round again while that helps. Gives the tasks that still fail."""
        for schema in sorted({task_id.split(".")[1] for task_id, scripts in ddl.items() if scripts} - {"public"}):
            if not self.execute("SELECT FROM pg_namespace WHERE nspname = %s", (schema,)).rowcount:
                self.run(Script("", f"CREATE SCHEMA {quoted(schema)}"))
        pending = {task_id: deque(scripts) for task_id, scripts in ddl.items()}
        while True:
            faults, progressed = {}, False
            for task_id, scripts in pending.items():
                try:
                    while scripts:
                        self.apply_file(scripts[0])
                        scripts.popleft()
                        progressed = len(pending) > 1
                except Fault as fault:
                    faults[task_id] = fault
            if not (faults and progressed):
                return faults

    def try_each(self, scripts: list[Script]) -> None:
        """For extensions: one that the server lacks fails only the SQL that needs it."""
        for script in scripts:
            with suppress(Fault):
                self.run(script)

    def apply_file(self, script: Script) -> None:
        self.run(script)
        if re.search(r"(?i)\bset\s+(role|session|search_path)|set_config", script.text):
            self.execute("SET SESSION AUTHORIZATION DEFAULT; RESET ALL")  # DDL has a session of its own in production

    @property
    def _is_idle(self) -> bool:
        return self.connection.info.transaction_status == TransactionStatus.IDLE

    @contextmanager
    def _whole_file(self, script: Script) -> Iterator[bool]:
        """Not psycopg's transaction block, which a COMMIT in the file would upset."""
        outermost = self._is_idle
        try:
            self.execute("BEGIN" if outermost else "SAVEPOINT haulwork_file")
            yield outermost
            if not self._is_idle:
                self.execute("COMMIT" if outermost else "RELEASE haulwork_file")
        except BaseException as error:
            if not (self._is_idle or self.connection.closed):
                self.execute("ROLLBACK" if outermost else "ROLLBACK TO haulwork_file; RELEASE haulwork_file")
            if isinstance(error, psycopg.Error):
                raise _script_fault(error, script, len(script.text.rstrip())) from None
            raise

    def _run_statement(self, script: Script, statement: Statement) -> Cursor | None:
        if statement.verb == "copy" and re.search(r"(?i)\b(stdin|stdout)\b", statement.text):
            raise Fault(script.position(statement.offset), "COPY with STDIN or STDOUT works only in psql", "use INSERT")
        if self._create_role and _ABOUT_A_DATABASE.match(statement.text):
            return None  # it names production's database, which is absent here or must not be touched
        is_set_role = statement.verb == "set" and re.search(r"(?i)\b(role|authorization)\b", statement.text)
        try:
            if statement.verb in _MAY_NAME_WHAT_IS_MISSING or is_set_role:
                self._run_providing(statement.text)
                return None
            cursor = self.connection.cursor()
            for name in _READ_AS_TEXT:
                cursor.adapters.register_loader(name, TextLoader)
            return cursor.execute(statement.text.encode())
        except psycopg.Error as error:
            fault = _script_fault(error, script, statement.offset)
            if isinstance(fault, DataFault):
                fault.depends_on_tables = bool(re.search(r"(?i)\b(from|update|merge|call|do)\b", statement.text))
            if isinstance(error, errors.UndefinedTable | errors.UndefinedColumn):
                fault.findings += tuple(self.broken_ddl[:3])
            raise fault from None

    def _run_providing(self, sql: str) -> None:
        """Run a statement, creating the schemas and roles that it turns out to need."""
        new_roles = _NEW_ROLE.findall(sql) if self._create_role else []
        for role in new_roles:
            self._provide_role(sql_name(role))
        provided = set()
        while True:
            try:
                with self.connection.transaction():
                    self.execute(sql)
                return
            except errors.DuplicateSchema:
                return
            except errors.DuplicateObject:
                if not (new_roles or re.match(r"(?i)create\s+extension", sql)):
                    raise
                return
            except (errors.InvalidSchemaName, errors.UndefinedObject, errors.InvalidParameterValue) as error:
                message = error.diag.message_primary or ""
                name = _QUOTED_NAME.search(message)
                if not name or message in provided or not self._provide(error, name[1]):
                    raise
                provided.add(message)

    def _provide(self, error: psycopg.Error, name: str) -> bool:
        if isinstance(error, errors.InvalidSchemaName):
            self.execute(f"CREATE SCHEMA {quoted(name)}")
            return True
        is_role = (error.diag.message_primary or "").startswith("role ") or error.diag.source_function == "get_role_oid"
        return is_role and self._provide_role(name)

    def _provide_role(self, name: str) -> bool:
        if self._create_role:
            self._create_role(name)
            # A transaction hears of another's new role only when it takes a new lock.
            with self.connection.transaction(force_rollback=True):
                self.execute("SELECT FROM pg_shseclabel LIMIT 0")
        return self._create_role is not None


def _script_fault(error: psycopg.Error, script: Script, offset: int) -> Fault:
    offset = min(offset + int(error.diag.statement_position or 1) - 1, len(script.text.rstrip()))
    line = script.text[script.text.rfind("\n", 0, offset) + 1 :].partition("\n")[0].strip()
    remedy = "create it in the database, or correct the name" if error.sqlstate == "42704" else "correct the SQL"
    return fault_from(error, script.position(offset), "PostgreSQL refuses this", remedy, excerpt(line))
