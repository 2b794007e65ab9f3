"""Waiting for a table's exclusive lock without holding its readers up.

While ALTER or DROP waits for a long query, every new reader of the table waits behind it. So it waits only briefly,
lets those readers pass, and tries again.
"""

import time
from collections.abc import Callable
from typing import TypeVar

from psycopg.errors import LockNotAvailable

from pytest_haulwork.core.findings import Fault
from pytest_haulwork.database.sql.database import Database

_Result = TypeVar("_Result")

_TRY_SECONDS = 1.25  # above the default `deadlock_timeout`, after which autovacuum gives way
_PAUSE_SECONDS = 0.5
_OWN_LIMIT = "SELECT setting::int FROM pg_catalog.pg_settings WHERE name = 'lock_timeout'"


def with_brief_lock_waits(
    database: Database, work: Callable[[], _Result], patience: float = float("inf"), try_seconds: float = _TRY_SECONDS
) -> _Result:
    """Run `work` as one transaction, and start it again whenever it has waited `try_seconds` for a lock.

    It gives up after `patience` seconds, or after the `lock_timeout` of the user or the database where that is set.
    """
    ((own_milliseconds,),) = database.execute(_OWN_LIMIT)
    if own_milliseconds:
        patience = own_milliseconds / 1000
    try_seconds = min(patience, try_seconds)
    deadline = time.monotonic() + patience
    while True:
        started = time.monotonic()
        try:
            with database.transaction():
                database.execute(f"SET LOCAL lock_timeout = {round(try_seconds * 1000)}")
                return work()
        except (Fault, LockNotAvailable) as error:
            now = time.monotonic()
            has_own_limit = now - started < try_seconds  # NOWAIT, or a shorter `lock_timeout` in the file
            if error.sqlstate != LockNotAvailable.sqlstate or has_own_limit or now >= deadline:
                raise
        time.sleep(_PAUSE_SECONDS)
