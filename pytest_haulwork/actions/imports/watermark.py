"""An incremental export's watermark. It lies in dapu's registry, where a ver/ file or `setup` can reset it."""

from pytest_haulwork.database.sql.database import Database
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.rules.dapu.meta import meta_schema_of

FIRST_WATERMARK = "1990-01-01 00:00:00"

_IN_SECONDS = "to_char({}, 'YYYY-MM-DD HH24:MI:SS')"  # as dapu writes it into the query


def stored_watermark(database: Database, files: TaskFiles) -> str | None:
    """Return the watermark in whole seconds of the session's zone; None where the next run reads everything."""
    registry = _registry(database, files)
    if registry is None:
        return None
    query = f"SELECT {_IN_SECONDS.format('synced_until_ts')} FROM {registry} WHERE task_id = %s"
    row = database.execute(query, (files.task.id,)).fetchone()
    return row[0] if row else None


def set_watermark(database: Database, files: TaskFiles, time: str | None) -> None:
    """Store the watermark, if dapu's registry exists. None resets it."""
    if registry := _registry(database, files):
        with database.transaction():
            database.execute(f"UPDATE {registry} SET synced_until_ts = %s WHERE task_id = %s", (time, files.task.id))


def as_watermarks(database: Database, times: list[str]) -> list[str]:
    """Return the watermark that the next query would be given after each of these times."""
    listed = "unnest(%s::text[]) WITH ORDINALITY AS listed(at, place)"
    query = f"SELECT {_IN_SECONDS.format('at::timestamptz')} FROM {listed} ORDER BY place"
    with database.transaction():
        return [text for (text,) in database.execute(query, (times,))]


def _registry(database: Database, files: TaskFiles) -> str | None:
    name = meta_schema_of(files.project).table("registry")
    exists = database.execute("SELECT to_regclass(%s) IS NOT NULL", (name,)).fetchall()[0][0]
    return name if exists else None
