"""The shared database, lent whole to a Python test, which may run any SQL on it.

Such SQL commits without showing us its locks. So PostgreSQL's statistics tell which tables it has written, and the
catalogs tell what it has defined. All of that is one layer, and is undone as a scenario's is.
"""

from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from typing import Any, Self

import psycopg
from msgspec import Struct
from psycopg.sql import Composable

from pytest_haulwork.database.sql.database import FIRST_USER_OID, Cursor
from pytest_haulwork.database.warehouse.cluster import Cluster
from pytest_haulwork.database.warehouse.images import Name, Restorer
from pytest_haulwork.database.warehouse.layers import LayeredDatabase
from pytest_haulwork.database.warehouse.scratch import Changes, ScratchDatabase
from pytest_haulwork.database.warehouse.sharing import SharedDatabase

FIRST_WITH_PROMPT_STATISTICS = 15  # earlier versions send them to another process, which takes its time

_OUR_CONNECTIONS = 2
_REPORT_STATISTICS = "SELECT pg_catalog.pg_stat_force_next_flush() WHERE current_setting('track_counts')::bool"
_DATABASE = """SELECT pg_stat_get_db_numbackends(oid), pg_snapshot_xmax(pg_current_snapshot())::xid::text,
        pg_stat_get_tuples_updated('pg_attribute'::regclass),
        concat(xmin, shobj_description(oid, 'pg_database'),
            ARRAY(SELECT xmin::text FROM pg_db_role_setting WHERE setdatabase = d.oid ORDER BY 1))
    FROM pg_database d WHERE datname = current_database()"""
# A sequence has no rows to count, but each use reads its block.
_WRITES = """SELECT oid, relname, writes FROM pg_class, LATERAL (SELECT CASE relkind
        WHEN 'S' THEN pg_stat_get_blocks_fetched(oid)
        ELSE pg_stat_get_tuples_inserted(oid) + pg_stat_get_tuples_updated(oid) + pg_stat_get_tuples_deleted(oid)
    END OFFSET 0) AS counted (writes) WHERE relkind IN ('r', 'm', 'S') AND NOT relisshared AND writes > 0"""
# The catalogs that hold parts of a relation's definition, each with the column that names the relation.
_PARTS = {
    "pg_class": "oid",
    "pg_attrdef": "adrelid",
    "pg_constraint": "conrelid",
    "pg_description": "objoid",
    "pg_index": "indrelid",
    "pg_inherits": "inhrelid",
    "pg_policy": "polrelid",
    "pg_rewrite": "ev_class",
    "pg_sequence": "seqrelid",
    "pg_statistic": "starelid",
    "pg_trigger": "tgrelid",
}
_DEFINITIONS = " UNION ALL ".join(
    f"SELECT {column}, xmin FROM {catalog} WHERE {column} >= {FIRST_USER_OID}" for catalog, column in _PARTS.items()
)
# pg_attribute is too large to fetch. It gains or loses a row only together with a change in pg_class.
_WITH_CHANGED_COLUMNS = "SELECT attrelid FROM pg_attribute WHERE age(xmin) <= (SELECT age(%s::text::xid))"


class _Status(Struct, frozen=True):
    """What PostgreSQL says of a database at one moment."""

    connections: int
    next_transaction: str
    column_changes: int
    properties: str  # changes with the database's own grants, settings and comment
    writes: set[tuple[int, str, int]]  # the OID, name and count of each relation that was ever written


class BorrowedDatabase(LayeredDatabase):
    """A shared database without layers, which one test uses as if it were a copy of its own."""

    def __init__(self, cluster: Cluster, shared: SharedDatabase) -> None:
        super().__init__(cluster, shared.database)
        self.restorer = shared.restorer
        self._shared = shared
        self._changes = shared.push((), has_plugin=False)
        self.restorer.compact()
        self._status = _read_status(self.restorer)
        self._definitions = Counter(self.restorer.run_prepared(_DEFINITIONS))
        # The test may hold a cursor, so its connection is not replaced before it ends.
        self._log_in_again = self.database.log_in_again
        self.database.log_in_again = None
        self.database.connection.cursor_factory = _noting_settings(self.database)

    def push(self, tables: Collection[Name], *, has_plugin: bool) -> Changes:
        self.database.needs_new_session |= has_plugin
        return super().push(tables, has_plugin=has_plugin)

    def give_back(self) -> SharedDatabase:
        """Undo all that the test has done, and return the shared database. It is unusable if that has failed."""
        shared = self._shared
        self._changes.is_untracked = True
        if self.database is not shared.database:  # the test has closed the first connection
            self.database.connection.close()
        elif self.database.is_idle:
            with suppress(psycopg.Error):
                self._end_session()
                self._changes.is_untracked = not self._note_changes()
        shared.database.connection.cursor_factory = psycopg.Cursor
        shared.database.log_in_again = self._log_in_again
        shared.finish()
        shared.undo_all()
        return shared

    def _note_changes(self) -> bool:
        """Note what has changed since the start. Return False if that cannot be told, or cannot be undone."""
        is_counted = self.database.connection.execute(_REPORT_STATISTICS).rowcount > 0
        before = self._status
        after = _read_status(self.restorer)
        if not is_counted or after.connections > _OUR_CONNECTIONS or after.properties != before.properties:
            return False
        written = after.writes - before.writes
        catalogs = {name for oid, name, _ in written if oid < FIRST_USER_OID}
        self._changes.written = {oid for oid, _, _ in written if oid >= FIRST_USER_OID}
        self._changes.catalogs = catalogs & self.database.local_catalogs
        if catalogs:
            definitions = Counter(self.restorer.run_prepared(_DEFINITIONS))
            changed = definitions.items() ^ self._definitions.items()
            self._changes.altered = {oid for (oid, _), _ in changed}
        if after.column_changes != before.column_changes:
            tables = self.restorer.run_prepared(_WITH_CHANGED_COLUMNS, before.next_transaction)
            self._changes.altered.update(oid for (oid,) in tables)
        return True


def _read_status(restorer: Restorer) -> _Status:
    # The connections are counted first, because one that has ended has reported its writes.
    [(connections, next_transaction, column_changes, properties)] = restorer.run_prepared(_DATABASE)
    return _Status(connections, next_transaction, column_changes, properties, set(restorer.run_prepared(_WRITES)))


def _noting_settings(database: ScratchDatabase) -> type[Cursor]:
    """Return a cursor class that looks for custom settings in its SQL. PostgreSQL lists them nowhere."""

    class NotingCursor(Cursor):
        def execute(self, query: Any, *params: Any, **options: Any) -> Self:
            text = query.as_bytes(self) if isinstance(query, Composable) else query
            database.note_settings(text.decode(errors="replace") if isinstance(text, bytes) else str(text))
            return super().execute(query, *params, **options)

    return NotingCursor
