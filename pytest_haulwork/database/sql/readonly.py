"""A connection to production that can change nothing, and waits for no lock for long."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

import psycopg
from msgspec.structs import replace

from pytest_haulwork.core.findings import Fault
from pytest_haulwork.core.sqltext import Statement
from pytest_haulwork.database.sql.database import Connection, Database, FirstRows, Refused, connect
from pytest_haulwork.database.sql.scripts import Script

LOCK_SECONDS = 3

_QUERY_VERBS = ("select", "with", "values", "table", "")  # the last for a query in parentheses
_SETTINGS = "SET LOCAL cursor_tuple_fraction = 1; SET LOCAL DateStyle = 'ISO'; SET LOCAL jit = off"
_CURSOR = "haulwork_check"


def is_query(statement: Statement) -> bool:
    """Return whether the statement starts as a query does. PostgreSQL judges the rest of it."""
    return statement.verb in _QUERY_VERBS


class ReadOnlyDatabase(Database):
    """A connection on which everything runs in one read-only transaction, which is never committed."""

    def __init__(self, connection: Connection, timeout: int, one_snapshot: bool = False) -> None:
        super().__init__(connection)
        # Settings of the transaction, not of the session, because a pooler may hand the session on.
        self._guard = f"""SET TRANSACTION READ ONLY; SET LOCAL lock_timeout = '{LOCK_SECONDS}s';
            SET LOCAL statement_timeout = '{timeout}s'"""
        level = "REPEATABLE READ" if one_snapshot else "READ COMMITTED"
        # After a first query, PostgreSQL refuses to make the transaction writable.
        self.execute(f"BEGIN ISOLATION LEVEL {level} READ ONLY; {self._guard}; {_SETTINGS}; SELECT 1")

    def first_rows(self, script: Script, most: int) -> list[FirstRows]:
        """Run a file of queries, and return the column names, first rows and number of rows of each.

        Apart from queries, the file may hold only SET statements.
        """
        statements = [statement for part in script.transactions() for statement in part.statements]
        results = []
        with self.trial():
            for statement in statements:
                try:
                    self.execute(self._guard)
                    if statement.verb == "set":
                        self.connection.execute(statement.text.encode(), binary=True)  # see `_first_rows_of`
                    else:
                        results.append(self._first_rows_of(script, statement, most))
                except psycopg.Error as error:
                    raise self.fault_for(script, Refused(error, statement)) from None
        if not results:
            raise Fault(script.position(0), "the file holds no query", "write a SELECT")
        return results

    def _first_rows_of(self, script: Script, statement: Statement, most: int) -> FirstRows:
        if not is_query(statement):
            message = f"an audit runs only queries, not {statement.verb.upper()}"
            remedy = "write the check as a SELECT, and use WITH in place of temporary tables"
            raise Fault(script.position(statement.offset), message, remedy)
        declaration = f"DECLARE {_CURSOR} NO SCROLL CURSOR FOR "
        try:
            # A cursor takes only a query that writes nothing. With `binary`, the text is sent in the protocol
            # that takes a single statement, so no COMMIT can hide in it, wherever we took it to end.
            self.connection.execute((declaration + statement.text).encode(), binary=True)
        except psycopg.Error as error:
            if error.diag.statement_position:
                statement = replace(statement, offset=statement.offset - len(declaration))
            raise self.fault_for(script, Refused(error, statement)) from None
        fetched = self.run_statement(script, replace(statement, text=f"FETCH {most} FROM {_CURSOR}", offset=0))
        rows = fetched.fetchall()
        others = self.execute(f"MOVE ALL IN {_CURSOR}").rowcount
        self.execute(f"CLOSE {_CURSOR}")
        return [column.name for column in fetched.description or ()], rows, len(rows) + others


def connect_to_read(url: str) -> Connection:
    """Connect to production under an application name that shows its DBA who is reading."""
    __tracebackhide__ = True
    return connect(url, fallback_application_name="haulwork audit")


@contextmanager
def open_production(url: str, timeout: int) -> Iterator[ReadOnlyDatabase]:
    """Open one snapshot of production for reading, with `timeout` seconds for each statement."""
    __tracebackhide__ = True  # the frame holds the password
    with closing(connect_to_read(url)) as connection:
        yield ReadOnlyDatabase(connection, timeout, one_snapshot=True)
