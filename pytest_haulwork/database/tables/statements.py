"""Sending statements that PostgreSQL may refuse, and finding the row that it refuses."""

from collections.abc import Callable

import psycopg

from pytest_haulwork.database.sql.database import Database, is_about_data, is_lost_connection

_INTERRUPTED = ("40", "53", "55P03", "57")  # a deadlock, a full disk, a time-out: no row is to blame


def try_in_savepoint(database: Database, attempt: Callable[[], object]) -> psycopg.Error | None:
    """Make an attempt under a savepoint, and return the error that undid it, if any."""
    try:
        with database.connection.transaction():
            attempt()
    except psycopg.Error as error:
        if is_lost_connection(error) or (error.sqlstate or "").startswith(_INTERRUPTED):
            raise
        return error
    return None


def find_refused_row(rows: range, refusal: Callable[[range], psycopg.Error | None]) -> tuple[int, psycopg.Error] | None:
    """Return the first refused row and its error, by halving rows that were refused together.

    This names the row in any server's language. The rows before it are applied. None where the halves pass, one
    after the other.
    """
    middle = len(rows) // 2
    for half in filter(None, (rows[:middle], rows[middle:])):
        error = refusal(half)
        if error is None:
            continue
        if len(half) == 1 or not is_about_data(error):
            return half[0], error
        if found := find_refused_row(half, refusal):
            return found
    return None
