"""A connection to a scratch database. It asks PostgreSQL, before each commit, what the transaction has done."""

import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import psycopg
from msgspec import Struct
from msgspec.structs import replace
from psycopg import errors
from psycopg.pq import TransactionStatus

from pytest_haulwork.core.findings import DataFault, Fault, Position
from pytest_haulwork.core.sqltext import Statement
from pytest_haulwork.database.sql.database import (
    FIRST_USER_OID,
    Connection,
    Cursor,
    Database,
    Lock,
    Refused,
    is_about_data,
    results_of,
)
from pytest_haulwork.database.sql.names import quoted
from pytest_haulwork.database.sql.scripts import Script
from pytest_haulwork.database.warehouse.cluster import Roles

# The catalogs in which a query finds other tasks' tables: pg_attribute, pg_class, pg_constraint and pg_index.
_LISTING_CATALOGS = (1249, 1259, 2606, 2610)
LOCKS_WITH_CATALOGS = f"""SELECT relation, mode FROM pg_catalog.pg_lock_status()
    WHERE pid = pg_catalog.pg_backend_pid() AND (relation >= {FIRST_USER_OID} OR relation IN {_LISTING_CATALOGS})"""

_LOCKS_FOR_ROWS = ("AccessShareLock", "RowShareLock", "RowExclusiveLock")
_TESTS_A_NAME = re.compile(r"to_reg|regclass|if\s+not\s+exists|_privilege|_size\s*\(", re.IGNORECASE)
_MAY_USE_ANY = re.compile(
    r"information_schema|\bpg_(class|tables|views|matviews|indexes|stat)|exception\s+when", re.IGNORECASE
)
# `to_regclass` takes no lock, and a caught error releases the locks of its block.
LEAVES_NO_LOCK = re.compile(r"to_regclass|exception\s+when", re.IGNORECASE)


_ROLE_CATALOGS = frozenset({"pg_authid", "pg_auth_members", "pg_db_role_setting", "pg_shdescription"})
_CATALOGS = """SELECT oid::int, relname FROM pg_catalog.pg_class
    WHERE relnamespace = 11 AND relkind = 'r' AND relname !~ '^pg_statistic(_ext_data)?$'
    AND (NOT relisshared OR relname = 'pg_database' OR relname = ANY(%s))"""
_CATALOG_WRITES = """SELECT * FROM (
    SELECT o::int, pg_catalog.pg_stat_get_xact_tuples_inserted(o) + pg_catalog.pg_stat_get_xact_tuples_updated(o)
        + pg_catalog.pg_stat_get_xact_tuples_deleted(o) AS n FROM pg_catalog.unnest('{{{}}}'::oid[]) o) c WHERE n > 0"""
_RESET = """RESET ROLE; RESET ALL; CLOSE ALL; DEALLOCATE ALL; UNLISTEN *; DISCARD TEMP; DISCARD SEQUENCES;
    SELECT pg_catalog.pg_advisory_unlock_all()"""
_SETTING_CALLS = """SELECT format('SELECT pg_catalog.set_config(%%L, %%L, false)', name, value)
    FROM unnest(%s::text[], %s::text[]) w (name, value) WHERE current_setting(name, true) IS DISTINCT FROM value"""
# A custom setting has a dot in its name. Once set, it is '' and no longer NULL, until the session ends.
_CUSTOM_SETTING = re.compile(
    r"""(?:\bset\s+(?:local\s+|session\s+)?|\b(?:set_config|current_setting)\s*\(\s*'+)"?(\w+(?:"?\."?\w+)+)""",
    re.IGNORECASE,
)
_SEED_OR_UNNAMED_SETTING = re.compile(r"setseed|\bset\s+seed\b|set_config\s*\(\s*[^'\s]")
# These touch no role, and leave nothing in the session.
_PLAIN_DDL = re.compile(
    r"(create\s+(table|(unique\s+)?index|(or\s+replace\s+)?view)|alter\s+table|comment)\s", re.IGNORECASE
)
_MAY_BE_MORE = re.compile(r"pg_temp|concurrently|\b(role|database)\b|set_config", re.IGNORECASE)
_CHANGE_NOTHING = ("SELECT", "SHOW", "EXPLAIN", "SET", "RESET")
_MAX_RACES = 5

_COLUMN_NUMBER = """SELECT attnum FROM pg_catalog.pg_attribute
    WHERE attrelid = to_regclass(format('%%I.%%I', %s::text, %s::text)) AND attname = %s"""


class Changes(Struct):
    """The relations and catalogs that one layer's transactions have used. Relations are given by their OIDs."""

    read: set[int] = set()  # by the transactions that have committed, since it was last cleared
    written: set[int] = set()
    altered: set[int] = set()  # locked more strongly than their rows need
    used: set[int] = set()  # in any way, also by a transaction that was undone
    words: set[str] = set()  # of the statements that may have asked for a relation without locking it
    catalogs: set[str] = set()
    first_transaction: int | None = None  # the id of the first one that has written anything
    writes: int = 0  # transactions that changed anything
    rolled_back: bool = False  # a rollback does not turn sequences back
    may_have_used_all: bool = False  # its locks do not show all that it has depended on
    is_untracked: bool = False  # something may have been committed that is not noted here

    def note_catalog_reads(self, locks: list[Lock]) -> None:
        """Note whether a catalog that lists tables was read. Pass only the locks of the user's SQL."""
        if any(lock.is_read and lock.relation < FIRST_USER_OID for lock in locks):
            self.may_have_used_all = True

    def note_commit(self, locks: list[Lock], catalogs: set[str], transaction: int | None) -> None:
        """Note the locks and the written catalogs of a transaction that is about to commit."""
        self.used.update(lock.relation for lock in locks)
        written = {lock.relation for lock in locks if lock.may_change_rows}
        self.read.update(lock.relation for lock in locks if lock.is_read)
        self.written |= written
        self.altered.update(lock.relation for lock in locks if lock.mode not in _LOCKS_FOR_ROWS)
        self.catalogs |= catalogs
        self.writes += bool(written or catalogs)
        self.first_transaction = self.first_transaction or transaction

    def note_statement(self, statement: Statement) -> None:
        """Note what a statement may use or change without its locks showing that."""
        if _TESTS_A_NAME.search(statement.text):
            self.note_words(statement)
        if _MAY_USE_ANY.search(statement.text):
            self.may_have_used_all = True
        if statement.verb in ("grant", "revoke"):
            privileges = re.split(r"(?i)\son\s", statement.text, maxsplit=1)[0]
            self.is_untracked |= "(" in privileges  # on columns

    def note_words(self, statement: Statement) -> None:
        """Note each word of a statement as the name of a relation that it may have used."""
        self.words.update(re.findall(r"\w+", statement.text.lower()))


class ScratchDatabase(Database):
    """A connection that notes in `changes` what its transactions do, and makes up the roles that SQL needs."""

    def __init__(self, connection: Connection, roles: Roles, settings: dict[str, str], timeout: int) -> None:
        """`settings` are what a new session would start with."""
        super().__init__(connection)
        self.roles = roles
        self.changes = Changes()
        self.log_in_again: Callable[[], Connection] | None = None  # for what only a new session forgets
        self.custom_settings: set[str] = set()  # the names that any SQL so far has used, also in a function's body
        self.untraceable_names: set[str] = set()  # of the functions and views whose locks do not tell all
        self.advice: Callable[[Fault, Script, Refused], None] | None = None
        self.on_locks: Callable[[list[Lock]], None] | None = None  # told what each transaction has used
        self.around_statement: Callable[[Script, Statement], AbstractContextManager[None]] | None = None
        self.refused: tuple[Script, Statement] | None = None  # the last statement that has failed on some value
        self._timeout = f"{timeout}s"
        self._catalogs: dict[int, str] = dict(connection.execute(_CATALOGS, (list(_ROLE_CATALOGS),)).fetchall())
        self.local_catalogs = set(self._catalogs.values()) - _ROLE_CATALOGS  # those of roles are the whole server's
        self._running = Position("")
        self._has_read_catalogs = False  # by a query of ours, in the open transaction
        self.needs_new_session = False  # for something that no RESET undoes, such as a seed
        self.set_building(is_building=False)
        self.start_with(settings)

    def set_building(self, *, is_building: bool) -> None:
        """Say whether ver/ files are being applied. A build is never undone, so then only roles are watched."""
        self._is_building = is_building
        watched = (str(oid) for oid, name in self._catalogs.items() if name in _ROLE_CATALOGS or not is_building)
        self._watched_writes = _CATALOG_WRITES.format(",".join(watched))
        self._earlier_writes: dict[int, int] | None = None  # counts go on until the server reports them

    def start_with(self, settings: dict[str, str]) -> None:
        """Make these the settings that each session starts with, and reset the session."""
        self.connection.execute(_RESET)
        wanted = settings | {"statement_timeout": self._timeout}
        calls = [call for (call,) in self.execute(_SETTING_CALLS, (list(wanted), list(wanted.values())))]
        self._settings = {name.lower() for name in settings}
        self._reset = "; ".join([_RESET, *calls])
        self._is_session_new = False
        self.reset_session()

    def reset_session(self) -> None:
        """Make the session like a new one. If RESET cannot do that, log in again."""
        if self._is_building and self._is_session_new:
            return
        self._is_session_new = True
        self.connection.execute(self._reset.encode())
        if self.log_in_again and self.is_idle and self._differs_from_a_new_session():
            self.connection.close()
            self.connection = self.log_in_again()
            self.connection.execute(self._reset.encode())
            self._earlier_writes = None
            self.needs_new_session = False

    def execute(self, sql: str, params: tuple[Any, ...] | None = None) -> Cursor:
        commits_alone = self.is_idle
        self._has_read_catalogs |= not commits_alone
        cursor = super().execute(sql, params)
        if commits_alone and not (cursor.statusmessage or "").startswith(_CHANGE_NOTHING):
            self.changes.is_untracked = True
        return cursor

    @contextmanager
    def transaction(self, *, is_kept: bool = True) -> Iterator[None]:
        commits = is_kept and self.is_idle
        is_undone = True
        try:
            with super().transaction(is_kept=is_kept):
                if commits:
                    self._note_begin()
                try:
                    yield
                except Exception:
                    self._note_use()
                    raise
                if commits:
                    self._note_commit()
                elif not is_kept:
                    self._note_use()
            is_undone = not is_kept
        except psycopg.Error as error:
            self.changes.may_have_used_all |= _may_stem_from_elsewhere(error)
            raise
        finally:
            if is_undone:
                self.changes.rolled_back = True
                self._earlier_writes = None

    def run_transaction(self, script: Script, statements: list[Statement], is_kept: bool) -> list[Cursor]:
        """Run a transaction, and try again if it has failed only because the test server's roles differ."""
        if is_kept and self._build_in_one_trip(statements):
            return []
        self._running = script.position(statements[0].offset)
        races = 0
        while True:
            try:
                return super().run_transaction(script, statements, is_kept)
            except Refused as refusal:
                for tried in statements:  # an error releases the locks
                    self.changes.note_words(tried)
                statement = refusal.statement
                if statement is None or self.connection.closed:
                    raise
                if self.roles.adopt_existing(refusal.error):
                    statements = [other for other in statements if other is not statement]
                elif role := self.roles.missing_role(refusal.error):
                    self._make_up(role, script.position(statement.offset))
                elif _is_race(refusal.error) and races < _MAX_RACES:
                    races += 1
                else:
                    raise

    def run_statement(self, script: Script, statement: Statement) -> Cursor:
        self._is_session_new = False
        if not self._is_building:
            self.changes.note_statement(statement)
        text = statement.text.lower()
        if self.untraceable_names and not self.untraceable_names.isdisjoint(re.findall(r"\w+", text)):
            self.changes.may_have_used_all = True
        self.note_settings(text)
        with self.around_statement(script, statement) if self.around_statement else nullcontext():
            cursor = super().run_statement(script, self._on_this_database(statement))
        if statement.verb in ("set", "reset"):  # pg_dump's files start by switching the limit off
            self.connection.execute(f"SET statement_timeout = '{self._timeout}'".encode())
        return cursor

    def fault_for(self, script: Script, refusal: Refused) -> Fault:
        fault = super().fault_for(script, refusal)
        if isinstance(fault, DataFault) and refusal.statement and not self._is_building:
            self.refused = script, refusal.statement
            fault.tables_read = self._read_up_to(script, refusal.statement, refusal.error)
            self.changes.may_have_used_all |= fault.tables_read is None
        if self.advice and not self.connection.closed:
            self.advice(fault, script, refusal)
        return fault

    def note_settings(self, text: str) -> None:
        """Note the settings in some SQL that may outlast a reset of the session."""
        text = text.lower()
        if "set" in text:
            self.custom_settings.update(name.replace('"', "") for name in _CUSTOM_SETTING.findall(text))
            self.needs_new_session |= _SEED_OR_UNNAMED_SETTING.search(text) is not None

    def _build_in_one_trip(self, statements: list[Statement]) -> bool:
        """Run plain DDL in one round trip instead of five. If this returns False, run it in the usual way."""
        if not self._is_building or self.on_locks or not self.is_idle:
            return False
        texts = [statement.text for statement in statements]
        if all(_PLAIN_DDL.match(text) and not _MAY_BE_MORE.search(text) for text in texts):
            with suppress(psycopg.Error):
                self.connection.execute("\n;".join(texts).encode())
                return True
        return False

    def _note_begin(self) -> None:
        if self._earlier_writes != {}:
            self._earlier_writes = dict(self.execute(self._watched_writes).fetchall())
        self._has_read_catalogs = False

    def _note_commit(self) -> None:
        """Note what the transaction has done, with its deferred triggers. Raising undoes it."""
        locks_query = "SELECT WHERE false" if self._is_building and not self.on_locks else LOCKS_WITH_CATALOGS
        questions = f"{locks_query}; {self._watched_writes}; SELECT pg_catalog.txid_current_if_assigned()"
        cursor = self.connection.execute(f"SET CONSTRAINTS ALL IMMEDIATE; {questions}".encode())
        cursor.nextset()
        locked, counts, [(transaction,)] = results_of(cursor)
        locks = [Lock(*row) for row in locked if row[0] >= FIRST_USER_OID]
        earlier = self._earlier_writes or {}
        self._earlier_writes = dict(counts)
        catalogs = {self._catalogs[oid] for oid, count in self._earlier_writes.items() if count != earlier.get(oid)}
        if catalogs & _ROLE_CATALOGS:
            self.roles.check(self.connection, self._running)
        if self.on_locks:
            self.on_locks(locks)
        if not self._has_read_catalogs:
            self.changes.note_catalog_reads([Lock(*row) for row in locked])
        self.changes.note_commit(locks, catalogs - _ROLE_CATALOGS, transaction)

    def _note_use(self) -> None:
        """Note what a transaction has used, before it is undone."""
        if not self._is_building and self.connection.info.transaction_status == TransactionStatus.INTRANS:
            self.changes.used.update(lock.relation for lock in self.locks())

    def _differs_from_a_new_session(self) -> bool:
        names = sorted(self.custom_settings - self._settings)
        if self.needs_new_session or not names:
            return self.needs_new_session
        query = "SELECT FROM pg_catalog.unnest(%s::text[]) name WHERE pg_catalog.current_setting(name, true) = ''"
        return self.connection.execute(query, (names,)).rowcount > 0

    def _make_up(self, role: str, used_at: Position) -> None:
        self.roles.make_up(role, used_at)
        if not self.is_idle:  # an open transaction learns of the new role only when it takes a new lock
            with self.connection.transaction(force_rollback=True):
                self.connection.execute("SELECT FROM pg_catalog.pg_roles LIMIT 0")
        if not self._is_building:
            return
        # A role needs this right to be given a table, and what a DBA has granted it is unknown.
        query = "SELECT nspname FROM pg_catalog.pg_namespace WHERE pg_has_role(nspowner, 'USAGE') AND nspname !~ '^pg_'"
        with suppress(psycopg.Error), self.connection.transaction():
            self.execute(f"ALTER DEFAULT PRIVILEGES GRANT CREATE ON SCHEMAS TO {quoted(role)}")
            for (schema,) in self.execute(query).fetchall():
                self.execute(f"GRANT CREATE ON SCHEMA {quoted(schema)} TO {quoted(role)}")

    def _on_this_database(self, statement: Statement) -> Statement:
        """Put this database's name in place of production's, which is absent here or must not be touched."""
        if statement.verb not in ("alter", "grant", "revoke", "comment"):
            return statement
        words = statement.words
        for index in range(1, len(words) - 1):
            follows = words[index - 1] in ("on", "in") or (index == 1 and statement.verb == "alter")
            if words[index] == "database" and follows and words[index + 1] not in ("to", "is", "from"):
                name = statement.tokens[index + 1]
                start = name.offset - statement.offset
                text = statement.text[:start] + self.name + statement.text[start + len(name.text) :]
                return replace(statement, text=text)
        return statement

    def _read_up_to(self, script: Script, failing: Statement, cause: psycopg.Error) -> set[int] | None:
        """Return the relations that a failed statement may have read, by planning it. Its locks are gone."""
        part = next(part for part in script.transactions() if failing in part.statements)
        try:
            with self.trial():
                for statement in part.statements[: part.statements.index(failing)]:
                    self.run_statement(script, statement)
                if always_inserts_null(self, failing, cause):
                    return set()
                self.execute(f"EXPLAIN {failing.text}")
                meets_its_target = failing.verb != "insert"
                return {lock.relation for lock in self.locks() if lock.is_read or meets_its_target}
        except psycopg.Error as error:
            # What fails while it is planned fails on any rows.
            return set() if (error.sqlstate or "").startswith("22") else None


def _may_stem_from_elsewhere(error: psycopg.Error) -> bool:
    """Whether a relation outside the statement may have caused the error. Its locks are gone by now."""
    if isinstance(error, errors.ForeignKeyViolation | errors.DuplicateTable | errors.DuplicateObject):
        return True
    return not (is_about_data(error) or isinstance(error, psycopg.ProgrammingError | errors.QueryCanceled))


def _is_race(error: psycopg.Error) -> bool:
    """Whether another run has changed the same role at the same moment."""
    if isinstance(error, errors.UniqueViolation):
        return error.diag.table_name in _ROLE_CATALOGS
    return isinstance(error, errors.DeadlockDetected) or error.diag.source_function == "simple_heap_update"


def always_inserts_null(database: Database, statement: Statement, error: psycopg.Error) -> bool:
    """Return whether the INSERT gives the refusing NOT NULL column a NULL in every row, whatever the data."""
    if not isinstance(error, psycopg.errors.NotNullViolation):
        return False
    table = (error.diag.schema_name, error.diag.table_name)
    with suppress(psycopg.Error, LookupError), database.trial():
        plan = database.execute(f"EXPLAIN (VERBOSE, FORMAT JSON) {statement.text}").fetchall()[0][0][0]["Plan"]
        if plan["Operation"] != "Insert" or (plan["Schema"], plan["Relation Name"]) != table:
            return False
        number = database.execute(_COLUMN_NUMBER, (*table, error.diag.column_name)).fetchall()[0][0]
        # The rows to insert have a value for each of the table's columns, in their order.
        rows = next(inner for inner in plan["Plans"] if inner["Parent Relationship"] in ("Outer", "Member"))
        return str(rows["Output"][number - 1]).startswith("NULL::")
    return False
