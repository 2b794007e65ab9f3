"""A task's table in PostgreSQL, and how a load's rows get there.

A few rows travel inside the statement that merges them. Many are copied: straight into the table where none can
match another, else into a temporary table.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import psycopg
from psycopg import errors

from pytest_haulwork.core.findings import Fault, Finding, listing, suggest
from pytest_haulwork.database.sql.database import Database, fault_from
from pytest_haulwork.database.sql.names import quoted, quoted_table
from pytest_haulwork.database.tables.incoming import InlineRows, TemporaryRows, copy_in
from pytest_haulwork.database.tables.job import CHECK_CONSTRAINTS, FEW_ROWS, LoadJob
from pytest_haulwork.database.tables.mergesql import expression_of
from pytest_haulwork.database.tables.merging import Merger
from pytest_haulwork.database.tables.statements import try_in_savepoint
from pytest_haulwork.database.tables.table import (
    ROWS_IN_A_PART,
    Batch,
    Layout,
    Load,
    LoadColumn,
    Matches,
    Merged,
    R,
    Row,
    Staged,
    Stored,
    Table,
    TableColumn,
    parse_rows,
)
from pytest_haulwork.database.tables.traits import read_columns, read_traits
from pytest_haulwork.definitions.columns.texts import TEXT
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.rules.dapu.jsonload import ARRAY_TYPES
from pytest_haulwork.rules.dapu.wording import with_own_runner

_LIMITS = """SELECT attname, concat_ws(' ',
        (SELECT string_agg(pg_get_constraintdef(c.oid), ' ') FROM pg_constraint c
         WHERE contype = 'c' AND conrelid = attrelid AND conkey = ARRAY[attnum]),
        (SELECT string_agg(pg_get_constraintdef(c.oid), ' ') FROM pg_constraint c
         WHERE contype = 'c' AND conrelid = 0 AND contypid = atttypid),
        (SELECT string_agg('= ' || quote_literal(enumlabel), ' ' ORDER BY enumsortorder) FROM pg_enum
         WHERE enumtypid IN (t.oid, typbasetype, typelem)))
    FROM pg_attribute JOIN pg_type t ON t.oid = atttypid WHERE attrelid = to_regclass(%s) AND attnum > 0"""
_REMEDIES: dict[type[psycopg.Error], str] = {
    errors.ReadOnlySqlTransaction: "connect to a server that takes writes",
    errors.SerializationFailure: "run it again: another transaction was in the way",
    errors.DeadlockDetected: "run it again: another transaction was in the way",
    errors.InsufficientPrivilege: "grant that right to the user that loads the table",
    errors.DiskFull: "free some space on the server's disk, and run it again",
    errors.LockNotAvailable: "run it again when nothing else holds the table",
}
_TEXT_ARRAYS = ("text[]", "varchar[]")


class PostgresTable(Table):
    """A task's table in PostgreSQL. It remembers nothing between calls, because a runsql may change the table."""

    def __init__(self, database: Database, task: Task) -> None:
        self.database = database
        self.task = task
        self.sql_name = quoted_table(task)

    def columns(self) -> dict[str, TableColumn]:
        columns = read_columns(self.database, self.sql_name)
        if not columns:
            raise self._missing()
        return columns

    def limits(self) -> dict[str, str]:
        return dict(self.database.execute(_LIMITS, (self.sql_name,)).fetchall())

    @contextmanager
    def stage(self, load: Load, new_reader: Callable[[Layout], R]) -> Iterator[Staged[R]]:
        try:
            with self.database.transaction():
                traits = read_traits(self.database, self.sql_name)
                if traits is None:
                    raise self._missing()
                job = LoadJob(self.database, self.task, load, traits)
                _check_fit(job)
                staged = _PostgresStaged(job, new_reader)
                yield staged
                staged.drop_temporary_table()
        except psycopg.Error as error:
            lead = f"PostgreSQL refuses the load into {self.task.table_name}"
            remedy = _REMEDIES.get(type(error), "correct the table's DDL, or `cols`")
            raise fault_from(error, load.where, lead, remedy) from None

    def is_empty(self) -> bool:
        return _is_empty(self.database, self.sql_name)

    def count(self) -> int:
        self.columns()
        count: int = self.database.execute(f"SELECT count(*) FROM {self.sql_name}").fetchall()[0][0]
        return count

    def rows(self, names: Sequence[str], limit: int | None = None) -> list[Row]:
        known = self.columns()
        return [row for part in self.parts([known[name] for name in names], limit) for row in part]

    def parts(self, columns: Sequence[TableColumn], limit: int | None = None) -> Iterator[list[Row]]:
        selected = ", ".join(column.select_sql(quoted(column.name)) for column in columns)
        most = "ALL" if limit is None else limit
        cursor = self.database.execute(f"SELECT {selected} FROM {self.sql_name} LIMIT {most}")
        while rows := cursor.fetchmany(ROWS_IN_A_PART):
            yield parse_rows(columns, rows) if columns else rows

    def _missing(self) -> Fault:
        query = """SELECT schemaname || '.' || tablename FROM pg_tables
            WHERE schemaname NOT IN ('pg_catalog', 'information_schema')
            ORDER BY tablename <> %s, schemaname <> %s, 1"""
        tables = [name for (name,) in self.database.execute(query, (self.task.table, self.task.schema))]
        details = [f"the database has {listing(tables)}"] if tables else []
        return Fault(
            self.task.loads[0].where if self.task.loads else self.task.where,
            f"the table {self.task.table_name} does not exist",
            "create it in ver/001.sql, as {{target_schema}}.{{target_table}}",
            *details,
        )


class _PostgresStaged(Staged[R]):
    """A load on its way into a table of PostgreSQL."""

    def __init__(self, job: LoadJob, new_reader: Callable[[Layout], R]) -> None:
        super().__init__(job.load, job.sql.layout, new_reader)
        self._job = job
        self._is_copied = False  # as opposed to travelling inside the statement
        self._merger: Merger | None = None  # None where there is nothing to merge, or COPY has stored it all
        self._temporary: TemporaryRows | None = None
        self._copy_error: psycopg.Error | None = None

    def read(self) -> None:
        """Keep a few rows for the merging statement, or send many by COPY."""
        self.reading = self._start_reading()
        first = self.reading.peek(2)
        removals = self.reading.removals
        self._is_copied = len(first) > 1 or self.reading.size > FEW_ROWS
        if self._is_copied:
            first.clear()  # so that each batch is freed once it is sent
            self._copy_rows()
        elif first or removals.markers or removals.scopes:
            batch = first[0] if first else Batch.empty(len(self.load.value_columns))
            inline = InlineRows(self.load.value_columns, self.layout.columns, batch)
            self._merger = Merger(self._job, inline, batch.origins, removals, unchecked=[batch])

    def drop_temporary_table(self) -> None:
        """Drop the table that the rows were copied into, if there is one."""
        if self._temporary:
            self._temporary.drop()

    def _copy_rows(self) -> None:
        job = self._job
        self._empty_table_for_replace()
        if _may_copy_straight(job) and not try_in_savepoint(job.database, self._copy_straight):
            return
        if self.reading.is_spent:
            self.reading = self._start_reading()
        temporary = self._temporary = TemporaryRows(job.database, job.sql.table, self.load.value_columns)
        self._copy_error = try_in_savepoint(job.database, partial(temporary.fill, self.reading))
        if self._copy_error:
            for _ in self.reading:  # the checks before the merge speak of all the rows
                pass
            return
        temporary.analyze(job.sql.key)
        self._merger = Merger(job, temporary, self.reading.origins, self.reading.removals, unchecked=[])

    def _copy_straight(self) -> None:
        job = self._job
        columns = self.load.value_columns
        names = [quoted(column.name) for column in columns]
        copy_in(job.database, job.sql.table, names, columns, self.reading)
        job.database.execute(CHECK_CONSTRAINTS)

    def _empty_table_for_replace(self) -> None:
        """Delete all stored rows, where `replace` has no incoming keys by which to keep some."""
        job = self._job
        has_keys = self.reading.size and job.sql.knows_keys
        if self.load.replaces and not self.load.within and not has_keys:
            job.delete(f"DELETE FROM {job.sql.table}")

    def _find_matches(self) -> Matches:
        if self._copy_error:
            self._job.explainer.check_values(self._start_reading())
            raise self._copy_error
        if not self._is_copied:
            self._empty_table_for_replace()
        return self._merger.match() if self._merger else Matches()

    def _merge(self, repeated_keys: list[list[int]]) -> Merged:
        if self._merger:
            return self._merger.merge(repeated_keys)
        copied = self.reading.size
        stored = Stored(copied, added=copied, deleted=self._job.deleted)
        return Merged(stored, written_sql=f"{self._job.sql.table} written" if copied else None)


def _is_empty(database: Database, table: str) -> bool:
    """Whether a table, named as in SQL, has no row."""
    return not database.execute(f"SELECT FROM {table} LIMIT 1").rowcount


def _may_copy_straight(job: LoadJob) -> bool:
    """Whether COPY into the table itself gives what a merge would give, or else is refused."""
    if job.order_matters or any(column.type.is_raw for column in job.load.columns):
        return False
    if job.load.has_markers:
        return False
    if not job.sql.key:
        meets_no_row = not (job.load.within or job.load.needs_written_sql)
        return meets_no_row or _is_empty(job.database, job.sql.table)
    return job.key_is_unique and _is_empty(job.database, job.sql.table)


def _check_fit(job: LoadJob) -> None:
    """Raise Fault for each column that the table cannot take, or PostgreSQL's error where none is to blame."""
    task = job.task
    load = job.load
    targets = job.table.columns
    if findings := list(_mismatches(task, load, targets)):
        raise Fault.of(findings)
    if _plainly_fits(job):
        return
    error = _plan(job, load.columns, job.sql.on_conflict)
    if error is None:
        return
    for column in load.columns:
        own_error = _plan(job, [column], on_conflict="")
        if own_error is None:
            continue
        if isinstance(own_error, errors.DatatypeMismatch) and not column.type.is_raw:
            findings.append(_wrong_type(task, column, targets[column.name]))
        else:
            lead = f"column `{column.name}` cannot be written"
            findings += fault_from(own_error, column.where, lead, "correct it, or the table's DDL").findings
    if not findings:
        raise error
    raise Fault.of(findings)


def _plainly_fits(job: LoadJob) -> bool:
    """Whether the columns fit without asking PostgreSQL. One with a default may be generated, and take no value."""
    for column in job.load.columns:
        declared = column.type
        target = job.table.columns[column.name]
        if declared.is_array or target.is_array or target.has_default or declared.converter not in (TEXT, target.kind):
            return False
    return job.table.stores_all and (job.key_is_unique or not job.sql.on_constraint)


def _mismatches(task: Task, load: Load, targets: dict[str, TableColumn]) -> Iterator[Finding]:
    for column in load.columns:
        target = targets.get(column.name)
        if target is None:
            yield _no_such_column(task, load, column, targets)
        # These pass as text, so PostgreSQL would object only when a value comes.
        elif column.type.converter is TEXT and not target.kind.may_hold(column.type.kind):
            yield _wrong_type(task, column, target)


def _no_such_column(task: Task, load: Load, column: LoadColumn, targets: dict[str, TableColumn]) -> Finding:
    filled = {other.name for other in load.columns}
    unfilled = [name for name in targets if name not in filled]
    remedy = suggest(column.name, unfilled, "add it to the table in a new ver/ file, or correct the name")
    if any(name.lower() == column.name for name in unfilled):
        remedy += " A name with capitals is written '\"Name\"'."
    return Finding(column.where, f"{task.table_name} has no column `{column.name}`", remedy)


def _wrong_type(task: Task, column: LoadColumn, target: TableColumn) -> Finding:
    message = f"column `{column.name}` has `type: {column.type.name}`, but in the table it is {target.declared}"
    fitting = target.kind.type_name or target.base
    remedy = f"use `type: {fitting}[]`" if target.is_array else f"use `type: {fitting}`"
    if target.is_array and fitting not in ARRAY_TYPES:
        remedy = with_own_runner(task.runner, remedy)
    return Finding(column.type_where, message, f"{remedy}, or change the table")


def _plan(job: LoadJob, columns: Sequence[LoadColumn], on_conflict: str) -> psycopg.Error | None:
    """Plan the INSERT that dapu would send. COPY alone would take a number for a boolean, or fill an identity."""
    names = ", ".join(quoted(column.name) for column in columns)
    values = ", ".join(map(_typed_null, columns))
    statement = f"EXPLAIN INSERT INTO {job.sql.table} ({names}) VALUES ({values}) {on_conflict}"
    return job.refusal(statement)


def _typed_null(column: LoadColumn) -> str:
    if column.type.is_raw:
        return expression_of(column)
    if column.type.converter is TEXT and column.type.sql not in _TEXT_ARRAYS:
        return "NULL"
    return f"NULL::{column.type.sql}"
