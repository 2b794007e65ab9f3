"""Locks in the database, by which commands take turns from any checkout and any machine."""

import hashlib
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psycopg
from psycopg.pq import TransactionStatus

from pytest_haulwork import HaulworkError
from pytest_haulwork.database.sql.database import Connection, reason_of
from pytest_haulwork.production.events import Emit, Waiting

LEDGER_LOCK = "the ledger"  # held while files are applied; always taken before a table's lock

_OURS = int.from_bytes(b"haul")  # the first half of each key, which keeps ours apart from other programs'
_TRY_MILLISECONDS = 800  # under the default `deadlock_timeout`
_OWN_LIMIT = """SELECT min(nullif(setting::int, 0)) FROM pg_catalog.pg_settings
    WHERE name IN ('lock_timeout', 'statement_timeout')"""
_HOLDER = """SELECT pid, usename, application_name, host(client_addr)
    FROM pg_locks JOIN pg_stat_activity USING (pid)
    WHERE locktype = 'advisory' AND granted AND (classid, objid, objsubid) = (%s::oid, %s::oid, 2)
        AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"""


@contextmanager
def holding_lock(connection: Connection, name: str, emit: Emit) -> Iterator[None]:
    """Hold a table's lock or the ledger's. It belongs to the connection, so a kill releases it."""
    key = (_OURS, int.from_bytes(hashlib.sha256(name.encode()).digest()[:4]) >> 1)
    if connection.execute("SELECT pg_try_advisory_lock(%s, %s)", key).fetchone() != (True,):
        if holder := connection.execute(_HOLDER, key).fetchone():
            process, user, program, address = holder
            origin = f" from {address}" if address else ""
            emit(Waiting(name, f"`{program}` (user {user}{origin}, server process {process})", process))
        try:
            _wait_for_lock(connection, key)
        except psycopg.Error as error:
            raise HaulworkError(f"gave up waiting for {name}: {reason_of(error)}") from None
    try:
        yield
    finally:
        with suppress(psycopg.Error):  # a connection that is lost holds nothing
            connection.execute("SELECT pg_advisory_unlock(%s, %s)", key)


def _wait_for_lock(connection: Connection, key: tuple[int, int]) -> None:
    """Wait for the lock, for as long as the user's `lock_timeout` allows.

    The holder may be creating an index concurrently, which waits for every older query. One long wait here would
    be a deadlock with that, so this is many short ones.
    """
    take = "SELECT pg_advisory_lock(%s, %s)"
    if connection.info.transaction_status != TransactionStatus.IDLE:  # it holds locks, so a deadlock would be real
        connection.execute(take, key)
        return
    [(limit,)] = connection.execute(_OWN_LIMIT).fetchall()
    milliseconds_left = limit or math.inf
    while True:
        try:
            with connection.transaction():
                connection.execute(f"SET LOCAL lock_timeout = {min(milliseconds_left, _TRY_MILLISECONDS)}".encode())
                connection.execute(take, key)
            return
        except psycopg.errors.LockNotAvailable:
            milliseconds_left -= _TRY_MILLISECONDS
            if milliseconds_left <= 0:
                raise
