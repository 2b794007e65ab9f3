"""Rows into PostgreSQL, with the result of storing them one by one.

A few rows travel inside the statement that merges them. Many are copied: straight into the table where none can
meet another, else into a temporary table.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, islice

from pytest_haulwork.sql.database import Database
from pytest_haulwork.sql.names import quoted
from pytest_haulwork.tables.fit import check_fit
from pytest_haulwork.tables.incoming import Inline, Stage, copy_in
from pytest_haulwork.tables.job import CHECK_CONSTRAINTS, FEW_ROWS, Job
from pytest_haulwork.tables.merging import Merger
from pytest_haulwork.tables.statements import refusal_of
from pytest_haulwork.tables.table import Batch


def load_rows(job: Job, batches: Iterable[Batch]) -> int:
    """Gives the number of rows stored."""
    check_fit(job)
    job.watcher.begin(job.sql.layout)
    unread = iter(batches)
    first = list(islice(unread, 2))
    if job.load.strategy == "replace" and not (first and job.sql.knows_keys):
        job.delete(f"DELETE FROM {job.sql.table}")
    if not first:
        return 0
    if len(first) == 1 and first[0].size <= FEW_ROWS:
        inline = Inline(job.load.value_columns, job.table.columns, first[0])
        return Merger(job, inline, first[0].origins, unchecked=first).run()
    many = _Rereading(first, unread, batches)
    if _may_copy_straight(job) and not refusal_of(job.database, partial(_copy_straight, job, many)):
        return many.rows
    return _copy_and_merge(job, many)


def is_empty(database: Database, table: str) -> bool:
    """Of a table that is named as in SQL."""
    return not database.execute(f"SELECT FROM {table} LIMIT 1").rowcount


class _Rereading:
    """Goes on with batches of which the first have been taken, and starts anew each further time."""

    def __init__(self, taken: list[Batch], unread: Iterator[Batch], batches: Iterable[Batch]) -> None:
        self._next: Iterable[Batch] = chain(taken, unread)
        self._batches = batches
        self.origins = taken[0].origins
        self.rows = 0

    def __iter__(self) -> Iterator[Batch]:
        current = self._next
        self._next = self._batches
        for batch in current:
            self.origins = batch.origins
            self.rows = batch.rows.stop
            yield batch


def _may_copy_straight(job: Job) -> bool:
    if job.order_matters or any(column.type.is_raw for column in job.load.columns):
        return False
    if not job.sql.key:
        return True
    return job.key_is_unique and is_empty(job.database, job.sql.table)


def _copy_straight(job: Job, batches: _Rereading) -> None:
    columns = job.load.value_columns
    names = [quoted(column.name) for column in columns]
    copy_in(job.database, job.sql.table, names, columns, batches)
    job.database.execute(CHECK_CONSTRAINTS)


def _copy_and_merge(job: Job, batches: _Rereading) -> int:
    stage = Stage(job.database, job.sql.table, job.load.value_columns)
    if error := refusal_of(job.database, partial(stage.fill, batches)):
        job.blame.check_values(batches)
        raise error
    stage.analyze(job.sql.key)
    stored = Merger(job, stage, batches.origins, unchecked=[]).run()
    stage.drop()
    return stored
