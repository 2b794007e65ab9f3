"""A connection that runs users' SQL files as production does, and reports PostgreSQL's errors at their line."""

import re
from contextlib import AbstractContextManager
from logging import DEBUG
from typing import Any

import psycopg
from msgspec import Struct
from psycopg import errors
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import TransactionStatus
from psycopg.types.json import set_json_loads
from psycopg.types.string import TextLoader

from pytest_haulwork import HaulworkError
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import DataFault, Fault, Position, SetupFault
from pytest_haulwork.core.masking import Secrets, excerpt
from pytest_haulwork.core.process import LOGGER
from pytest_haulwork.core.sqltext import Statement, without_comments
from pytest_haulwork.database.sql.scripts import Script, Transaction

Connection = psycopg.Connection[tuple[Any, ...]]
Cursor = psycopg.Cursor[tuple[Any, ...]]
FirstRows = tuple[list[str], list[tuple[Any, ...]], int]  # a query's column names, first rows and number of rows

FIRST_USER_OID = 16384
_LOGGED_OF_A_STATEMENT = 10_000
# How text becomes a date or a time, unless the project's `setup` says otherwise.
READING_SETTINGS = {"TimeZone": "UTC", "DateStyle": "ISO, MDY", "IntervalStyle": "postgres"}

_READ_AS_TEXT = ("date", "time", "timetz", "timestamp", "timestamptz", "interval", "inet", "bytea")

_DATA_CLASSES = ("21", "22", "23", "44", "54", "P0")  # SQLSTATE classes that depend on the rows
UNDEFINED = (
    errors.InvalidSchemaName.sqlstate,
    errors.UndefinedTable.sqlstate,
    errors.UndefinedColumn.sqlstate,
    errors.UndefinedFunction.sqlstate,
    errors.UndefinedObject.sqlstate,
)
_SHUTDOWNS = ("08", "57P")
# Their detail is "Failing row contains …", which would defeat masking.
_CUTS_VALUES_SHORT = (errors.NotNullViolation.sqlstate, errors.CheckViolation.sqlstate)
_QUOTED_NAME = re.compile(r'["«»]\s?(.+?)\s?["»«]')
# The innermost function comes first. A DO block has no brackets after its name.
_FUNCTION = re.compile(r'^(?:PL/pgSQL function ([^(\n]+)\(|SQL function "([^"]+)")', re.MULTILINE)
IN_FUNCTION = "It fails inside the function "
# By SQLSTATE, or by its class.
_REMEDIES = {
    errors.FeatureNotSupported.sqlstate: (
        "if a view is in the way, drop it first and create it again afterwards; otherwise rewrite the statement"
    ),
    "21": "change the query so that it gives only one row where one is needed",
    "22": "convert or leave out that value, or change the column's type",
    errors.NotNullViolation.sqlstate: "give that column a value, or allow NULL in it",
    errors.ForeignKeyViolation.sqlstate: "load the parent row first, and do not delete it while other rows refer to it",
    errors.UniqueViolation.sqlstate: (
        "to add rows, delete the old rows first, or merge with ON CONFLICT; to add a key, remove its duplicates first"
    ),
    "23": "leave out those rows, or change the constraint in a new ver/ file",
    errors.ActiveSqlTransaction.sqlstate: (
        "a file runs as one transaction, so do without that statement; "
        "under `runner: haulwork`, CREATE INDEX CONCURRENTLY may stand alone in a ver/ file"
    ),
    errors.ReadOnlySqlTransaction.sqlstate: "make it a query that changes nothing",
    errors.DependentObjectsStillExist.sqlstate: "drop what depends on it first, and create that again afterwards",
    errors.InvalidTransactionTermination.sqlstate: (
        "a file runs as one transaction: commit between its statements, not inside one"
    ),
    errors.InvalidSchemaName.sqlstate: "create the schema in a ver/ file, or correct the name",
    errors.InsufficientPrivilege.sqlstate: "grant that right to the user that runs this file",
    errors.SyntaxError.sqlstate: "correct the syntax",
    errors.UndefinedColumn.sqlstate: "add the column in a new ver/ file, or correct the name",
    errors.UndefinedObject.sqlstate: "create it, or its extension, in a ver/ file; or correct the name",
    errors.DatatypeMismatch.sqlstate: "cast the value, or change the column's type",
    errors.UndefinedFunction.sqlstate: (
        "create it, or its extension, in a ver/ file; or correct the name or the arguments' types"
    ),
    errors.UndefinedTable.sqlstate: "create the table in a ver/ file, or correct the name",
    errors.DuplicateSchema.sqlstate: "remove the statement, or write IF NOT EXISTS",
    errors.DuplicateTable.sqlstate: "give it another name",
    errors.DuplicateObject.sqlstate: "give it another name",
    errors.LockNotAvailable.sqlstate: "another session holds a lock on it: try again when that has ended",
}


class Lock(Struct, frozen=True):
    """A lock that the open transaction holds on a relation, also one taken through a view, function or trigger."""

    relation: int
    mode: str

    @property
    def is_read(self) -> bool:
        return self.mode == "AccessShareLock"  # that of a plain SELECT

    @property
    def may_change_rows(self) -> bool:
        """Whether the lock allows writing the relation's rows, or advancing it if it is a sequence."""
        return self.mode in ("RowExclusiveLock", "ExclusiveLock", "AccessExclusiveLock")


class QueryResult(Struct, frozen=True):
    """The columns and rows that one query returned."""

    names: list[str]
    types: list[int]  # OIDs
    rows: list[tuple[Any, ...]]


class Refused(Exception):
    """PostgreSQL's error, with the statement that caused it. `statement` is None where the COMMIT failed."""

    def __init__(self, error: psycopg.Error, statement: Statement | None) -> None:
        super().__init__()
        self.error = error
        self.statement = statement


def connect(url: str, **overrides: Any) -> Connection:
    """Open a connection in autocommit mode. A failure raises HaulworkError, whose text never holds the password."""
    __tracebackhide__ = True  # the frame holds the password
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


class Database:
    """A connection that runs SQL files."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.name = connection.info.dbname
        self.logs_sql = True

    @property
    def is_idle(self) -> bool:
        return self.connection.pgconn.transaction_status == TransactionStatus.IDLE

    def execute(self, sql: str, params: tuple[Any, ...] | None = None) -> Cursor:
        """Run SQL of our own, and return its cursor. Errors are psycopg's."""
        return self.connection.execute(sql.encode(), params)

    def locks(self) -> list[Lock]:
        """Return the locks that the open transaction holds on users' relations."""
        query = "SELECT relation, mode FROM pg_catalog.pg_lock_status() WHERE pid = pg_catalog.pg_backend_pid()"
        return [Lock(*row) for row in self.execute(f"{query} AND relation >= {FIRST_USER_OID}")]

    def transaction(self, *, is_kept: bool = True) -> AbstractContextManager[object]:
        """Open a transaction, or a savepoint inside another. Everything that commits goes through here."""
        return self.connection.transaction(force_rollback=not is_kept)

    def trial(self) -> AbstractContextManager[object]:
        """Open a transaction that is always rolled back."""
        return self.transaction(is_kept=False)

    def run(self, script: Script) -> list[Cursor]:
        """Run a file as one transaction, as dapu does, and give its queries' results.

        A COMMIT in the file ends that transaction. Inside another, each part of the file is a savepoint.
        """
        return self.run_parts(script, script.transactions())

    def run_parts(self, script: Script, parts: list[Transaction]) -> list[Cursor]:
        """Run these transactions of a file, and return the cursors of their queries. Raises Fault."""
        cursors = []
        try:
            for part in parts:
                cursors += self.run_transaction(script, part.statements, part.is_kept)
        except Refused as refusal:
            raise self.fault_for(script, refusal) from None
        return cursors

    def queries(self, script: Script) -> list[QueryResult]:
        """Run a file, and return the result of each query in it.

        A value that JSON has no type for comes as PostgreSQL spells it, as it does under dapu.
        """
        results = []
        for cursor in self._query_cursors(script):
            columns = cursor.description or []
            names = [column.name for column in columns]
            results.append(QueryResult(names, [column.type_code for column in columns], cursor.fetchall()))
        return results

    def first_rows(self, script: Script, most: int) -> list[FirstRows]:
        """Run a file, undo what it has changed, and return the start of each query's result."""
        results = []
        with self.trial():
            for cursor in self._query_cursors(script):
                names = [column.name for column in cursor.description or ()]
                results.append((names, cursor.fetchmany(most), cursor.rowcount))
        return results

    def _query_cursors(self, script: Script) -> list[Cursor]:
        if cursors := self.run(script):
            return cursors
        raise Fault(script.position(0), "the file holds no query", "write a SELECT")

    def check_syntax(self, script: Script) -> None:
        """Raise Fault if the file has a syntax error, without running any of it.

        PostgreSQL parses a whole text before it runs it, so a first statement that fails stops the rest.
        """
        guard = "SELECT 1/0;"
        try:
            with self.connection.transaction():
                self.execute(guard + script.text)
        except errors.SyntaxError as error:
            raise _fault_at(error, script, -len(guard)) from None
        except errors.DivisionByZero:
            return

    def run_transaction(self, script: Script, statements: list[Statement], is_kept: bool) -> list[Cursor]:
        """Run statements as one transaction, and return the cursors of their queries. Raises Refused."""
        cursors = []
        running = None
        try:
            with self.transaction(is_kept=is_kept):
                for running in statements:
                    if LOGGER.isEnabledFor(DEBUG) and self.logs_sql:
                        text = excerpt(" ".join(without_comments(running.text).split()), _LOGGED_OF_A_STATEMENT)
                        LOGGER.debug("%s: %s", script.position(running.offset), text)
                    cursor = self.run_statement(script, running)
                    if cursor.description is not None:  # a file may have many thousands of other statements
                        cursors.append(cursor)
                running = None
        except psycopg.Error as error:
            raise Refused(error, running) from None
        return cursors

    def run_statement(self, script: Script, statement: Statement) -> Cursor:
        """Run one statement of a file, reading its times and bytes as text."""
        if statement.verb == "copy" and {"stdin", "stdout"}.intersection(statement.words):
            raise Fault(script.position(statement.offset), "COPY with STDIN or STDOUT works only in psql", "use INSERT")
        cursor = self.connection.cursor()
        gives_no_rows = statement.verb in ("insert", "update", "delete") and "returning" not in statement.text.lower()
        for name in () if gives_no_rows else _READ_AS_TEXT:
            cursor.adapters.register_loader(name, TextLoader)
        return cursor.execute(statement.text.encode())

    def fault_for(self, script: Script, refusal: Refused) -> Fault:
        """Return the fault that reports PostgreSQL's error at its line of the file."""
        offset = refusal.statement.offset if refusal.statement else len(script.text)
        return _fault_at(refusal.error, script, offset)


def _fault_at(error: psycopg.Error, script: Script, offset: int) -> Fault:
    offset += int(error.diag.statement_position or 1) - 1
    offset = min(offset, len(script.text.rstrip()))
    line = excerpt(script.line_at(offset))
    return fault_from(error, script.position(offset), "PostgreSQL refuses this", remedy_for(error), line)


def fault_from(error: psycopg.Error, where: Position, lead: str, remedy: str, *details: str) -> Fault:
    """Turn PostgreSQL's error into a fault whose message starts with `lead`.

    `remedy` is used where the file or the data is to blame, and PostgreSQL has no hint of its own.
    """
    sqlstate = error.sqlstate or ""
    if is_lost_connection(error):
        message = f"the connection to PostgreSQL was lost: {reason_of(error)}"
        return SetupFault(where, message, "check that the server runs and has memory and disk left; then run again")
    if sqlstate == errors.QueryCanceled.sqlstate:
        remedy = "make it faster, or allow more time: in tests and audits, with `haulwork_sql_timeout`"
    if error.diag.message_detail and sqlstate not in _CUTS_VALUES_SHORT:
        details = (*details, excerpt(error.diag.message_detail, 300))
    if function := _FUNCTION.search(error.diag.context or ""):
        details = (*details, f"{IN_FUNCTION}{function[1] or function[2]}")
    kind = DataFault if is_about_data(error) else Fault
    fault = kind(where, f"{lead}: {reason_of(error)}", error.diag.message_hint or remedy, *details)
    fault.sqlstate = sqlstate
    if sqlstate in UNDEFINED:
        fault.missing = name_in(error)
    return fault


def unplaced_fault(error: Exception, where: Position) -> Fault:
    """Turn an error that no SQL file caused, such as that of a plugin's statement, into a fault."""
    if not isinstance(error, psycopg.Error):
        return SetupFault(where, f"unexpected {type(error).__name__}: {excerpt(str(error))}")
    return fault_from(error, where, "PostgreSQL refuses this", remedy_for(error))


def remedy_for(error: psycopg.Error) -> str:
    """Return what usually cures this error in a user's file."""
    sqlstate = error.sqlstate or ""
    return _REMEDIES.get(sqlstate) or _REMEDIES.get(sqlstate[:2], "change the statement as PostgreSQL says")


def is_lost_connection(error: psycopg.Error) -> bool:
    if error.sqlstate is None:
        return isinstance(error, psycopg.OperationalError)
    return error.sqlstate.startswith(_SHUTDOWNS)


def depends_on_rows(sqlstate: str) -> bool:
    """Whether errors with this SQLSTATE are of a class that rows can cause."""
    return sqlstate.startswith(_DATA_CLASSES)


def is_about_data(error: psycopg.Error) -> bool:
    """Return whether the error depends on the rows, and not on the statement's own text."""
    return depends_on_rows(error.sqlstate or "") and not error.diag.statement_position


def reason_of(error: psycopg.Error) -> str:
    return excerpt(error.diag.message_primary or " ".join(str(error).split()), 300)


def name_in(error: psycopg.Error) -> str:
    """Return the first name that the message quotes, in any of the server's languages, or "" if it quotes none."""
    found = _QUOTED_NAME.search(error.diag.message_primary or "")
    return found[1] if found else ""


def results_of(cursor: Cursor) -> list[list[tuple[Any, ...]]]:
    """Return the rows of each of the queries that were sent together."""
    results = [cursor.fetchall()]
    while cursor.nextset():
        results.append(cursor.fetchall())
    return results
