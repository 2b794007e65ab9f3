"""Rows into PostgreSQL by COPY, with the result of inserting them one by one.

Rows go straight into the table while none can collide. The others are staged and merged in one statement.
What PostgreSQL refuses is halved until one row is left, so the record is named in any server's language.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import islice
from typing import Any

import psycopg
from msgspec import Struct
from psycopg import errors

from pytest_haulwork.columns.kind import BadValue
from pytest_haulwork.core.findings import DataFault, Fault
from pytest_haulwork.core.masking import show
from pytest_haulwork.definitions.actions.jsonload import Column, JsonLoad
from pytest_haulwork.sql.database import fault_from, is_about_data, reason_of
from pytest_haulwork.sql.names import quoted
from pytest_haulwork.tables.copytext import copy_data, copy_fields
from pytest_haulwork.tables.fit import check_fit, expression_of
from pytest_haulwork.tables.postgres import PostgresTable
from pytest_haulwork.tables.table import Batch, Origins, refusal, unconverted

_BATCHES_PER_COPY = 20
_STAGE = "pg_temp.haulwork_stage"
_REMEDIES = {
    "22001": "widen the column in a new ver/ file, or make it text",
    "22003": "widen the column in a new ver/ file: bigint, or numeric",
    "23502": "allow NULL in the column, or give a default in `data`, as in \"name || 'none'\"",
    "23503": "load the referenced table first: list its task in `depends`, or add its rows to `setup`",
    "23505": "make `pkcols` and the table's unique constraints agree",
    "23514": "change the CHECK in a new ver/ file, or map the value in `data`",
}
_OTHER_REMEDY = "correct the path or the column's type"


class _Part(Struct):
    batch: Batch
    fields: list[list[str]]

    @property
    def rows(self) -> range:
        return range(self.batch.first_row, self.batch.first_row + self.batch.size)

    @property
    def numbered(self) -> list[list[str]]:
        return [list(map(str, self.rows)), *self.fields]


class Loader:
    def __init__(self, table: PostgresTable, load: JsonLoad) -> None:
        self.table, self.load = table, load
        self.execute, self.connection = table.database.execute, table.database.connection
        self.targets, self.constraints = table.columns(), table.constraints()
        self.columns = load.value_columns
        self.staged_as = {column.name: f"haulwork_{index}" for index, column in enumerate(self.columns)}
        self.unique = None if load.strategy == "append" else self.constraints.get(table.task.constraint)
        self.key = self.unique.columns if self.unique else () if load.strategy == "append" else load.keys
        self.updated = [column for column in load.columns if column.name not in load.keys]
        self._staged_names = ["haulwork_row", *self.staged_as.values()]
        self.origins = Origins()
        self.staged = range(0)

    def run(self, batches: Iterable[Batch]) -> None:
        check_fit(self.table, self.targets, self.load, self._on_conflict())
        if self.load.strategy == "replace":
            self.execute(f"DELETE FROM {self.table.sql_name}")
        direct, parts = self._can_copy_directly(), map(self._encoded, batches)
        for first in parts:
            sent = [first]
            rest = islice(parts, _BATCHES_PER_COPY - 1)
            # A refused COPY uses up serial numbers, so one that is sure to be refused is not tried.
            direct = direct and not self._has_duplicates(first)
            if direct and not self._refusal(partial(self._stream, sent, rest, staging=False)):
                continue
            direct = False
            self._stage(sent, rest)
        if self.staged:
            self._merge()

    def _encoded(self, batch: Batch) -> _Part:
        self.origins = batch.origins
        pairs = zip(self.columns, batch.columns, strict=True)
        return _Part(batch, [copy_fields(values, column.type) for column, values in pairs])

    def _can_copy_directly(self) -> bool:
        if len(self.columns) < len(self.load.columns):
            return False
        if not self.key:
            return True
        if self.unique is None or self.unique.deferrable:
            return False
        return self.table.is_empty()

    def _has_duplicates(self, part: _Part) -> bool:
        keys = [texts for column, texts in zip(self.columns, part.fields, strict=True) if column.name in self.key]
        return bool(keys) and len(set(zip(*keys, strict=True))) < part.batch.size

    def _stream(self, sent: list[_Part], rest: Iterator[_Part], staging: bool) -> None:
        """The server stores one batch while the next is converted. `sent` keeps them, in case it refuses one."""
        names = self._staged_names if staging else [quoted(column.name) for column in self.columns]
        with self._copying(_STAGE if staging else self.table.sql_name, names) as copy:
            for part in sent:
                copy.write(copy_data(part.numbered if staging else part.fields))
            for part in rest:
                sent.append(part)
                copy.write(copy_data(part.numbered if staging else part.fields))

    def _copying(self, table: str, names: Iterable[str]) -> AbstractContextManager[psycopg.Copy]:
        return self.connection.cursor().copy(f"COPY {table} ({', '.join(names)}) FROM STDIN".encode())

    def _copy_to_stage(self, names: list[str], fields: Sequence[Sequence[str]], rows: range) -> None:
        with self._copying(_STAGE, names) as copy:
            copy.write(copy_data([texts[rows.start : rows.stop] for texts in fields]))

    def _refusal(self, attempt: Callable[[], object]) -> psycopg.Error | None:
        try:
            with self.connection.transaction():
                attempt()
        except psycopg.Error as error:
            if self.connection.closed:
                raise
            return error
        return None

    def _first_refused(self, rows: range, attempt: Callable[[range], object]) -> tuple[int, psycopg.Error] | None:
        """Apply the rows in order, up to the first that PostgreSQL refuses."""
        if (error := self._refusal(lambda: attempt(rows))) is None:
            return None
        if len(rows) == 1:
            return rows[0], error
        middle = len(rows) // 2
        return self._first_refused(rows[:middle], attempt) or self._first_refused(rows[middle:], attempt)

    def _stage(self, sent: list[_Part], rest: Iterator[_Part]) -> None:
        if not self.staged:
            typed = "".join(f", {quoted(name)} AS {staged}" for name, staged in self.staged_as.items())
            self.execute(
                f"CREATE TEMP TABLE haulwork_stage AS SELECT 0 AS haulwork_row, 0 AS haulwork_pass{typed} "
                f"FROM {self.table.sql_name} WITH NO DATA"
            )
        if self._refusal(partial(self._stream, sent, rest, staging=True)):
            for part in sent:
                attempt = partial(self._copy_to_stage, self._staged_names, part.numbered)
                if refused := self._first_refused(range(part.batch.size), attempt):
                    raise self._bad_value(part.batch, part.fields, *refused)
        self.staged = range(self.staged.start if self.staged else sent[0].rows.start, sent[-1].rows.stop)

    def _bad_value(self, batch: Batch, fields: list[list[str]], index: int, error: psycopg.Error) -> Fault:
        origin = self.origins.describe(batch.first_row + index)
        for column, values, texts in zip(self.columns, batch.columns, fields, strict=True):
            own = self._refusal(partial(self._copy_to_stage, [self.staged_as[column.name]], [[texts[index]]], range(1)))
            if own and own.diag.message_primary == error.diag.message_primary:
                return self._column_fault(column, unconverted(column, values[index]), own, origin)
        return fault_from(error, self.load.where, f"PostgreSQL refuses {origin}", _OTHER_REMEDY)

    def _column_fault(self, column: Column, value: Any, error: psycopg.Error, origin: str) -> DataFault:
        remedy = _REMEDIES.get(error.sqlstate or "", _OTHER_REMEDY)
        if value == "" and error.sqlstate in ("22007", "22P02"):
            remedy = 'read "" as NULL: add || `null` to the path'
        elif self.targets[column.name].is_array and not column.type.is_array:
            remedy = "add [] to the column's `type`"
        return refusal(column, value, BadValue(reason_of(error), remedy, error.sqlstate or ""), origin)

    def _merge(self) -> None:
        passes = ["IS NULL", "= 2"] if self._mark_duplicates() else ["IS NULL"]
        for chosen in passes:
            if refused := self._first_refused(self.staged, partial(self._merge_rows, chosen)):
                raise self._bad_row(*refused)
        self.execute(f"DROP TABLE {_STAGE}")

    def _mark_duplicates(self) -> bool:
        """One statement cannot touch a row twice. So a key's first row goes in pass one, and its last in pass two."""
        if not self.key or (self.unique and not self.staged_as.keys() >= set(self.key)):
            return False
        keys = [self.staged_as[name] for name in self.key if name in self.staged_as]
        if len(self.staged) > 1000:
            self.execute(f"ANALYZE {_STAGE} ({', '.join(['haulwork_row', 'haulwork_pass', *keys])})")
        marked = self.execute(
            f"UPDATE {_STAGE} s SET haulwork_pass = CASE WHEN s.haulwork_row = d.last THEN 2 ELSE 0 END "
            f"FROM (SELECT {''.join(f'{key}, ' for key in keys)}min(haulwork_row) AS first, max(haulwork_row) AS last "
            f"FROM {_STAGE} GROUP BY {', '.join(keys) or '()'} HAVING count(*) > 1) d "
            f"WHERE {''.join(f's.{key} = d.{key} AND ' for key in keys)}s.haulwork_row > d.first"
        )
        return marked.rowcount > 0

    def _merge_rows(self, chosen: str, rows: range) -> None:
        table = self.table.sql_name
        value = {column.name: self._value(column) for column in self.load.columns}
        wanted = f"s.haulwork_row >= {rows.start} AND s.haulwork_row < {rows.stop} AND s.haulwork_pass {chosen}"
        if self.key and not self.unique:
            same_key = " AND ".join(f"t.{quoted(name)} = {value[name]}" for name in self.key)
            if changes := ", ".join(f"{quoted(column.name)} = {value[column.name]}" for column in self.updated):
                self.execute(f"UPDATE {table} t SET {changes} FROM {_STAGE} s WHERE {wanted} AND {same_key}")
            wanted += f" AND NOT EXISTS (SELECT FROM {table} t WHERE {same_key})"
        self.execute(
            f"INSERT INTO {table} ({', '.join(map(quoted, value))}) SELECT {', '.join(value.values())} "
            f"FROM {_STAGE} s WHERE {wanted} ORDER BY s.haulwork_row {self._on_conflict()}"
        )

    def _value(self, column: Column) -> str:
        return f"s.{self.staged_as[column.name]}" if column.name in self.staged_as else expression_of(column)

    def _on_conflict(self) -> str:
        if not self.unique:
            return ""
        changes = ", ".join(f"{name} = EXCLUDED.{name}" for name in (quoted(column.name) for column in self.updated))
        action = f"UPDATE SET {changes}" if changes else "NOTHING"
        return f"ON CONFLICT ON CONSTRAINT {quoted(self.table.task.constraint)} DO {action}"

    def _bad_row(self, row: int, error: psycopg.Error) -> Fault:
        if not is_about_data(error):
            raise error
        origin, name = self.origins.describe(row), error.diag.column_name
        is_own_table = error.diag.table_name == self.table.task.table
        if isinstance(error, errors.NotNullViolation) and is_own_table and name not in self.staged_as:
            message = f"column `{name}` is NOT NULL, and `cols` gives it no value"
            return Fault(self.load.source.at("cols"), message, "add it to `cols`, or give it a DEFAULT")
        constraint = self.constraints.get(error.diag.constraint_name or "")
        names = constraint.columns if constraint else (name,) if is_own_table else ()
        blamed = [column for column in self.columns if column.name in names]
        selected = ", ".join(f"to_jsonb({self.staged_as[column.name]})" for column in self.columns)
        staged = self.execute(f"SELECT {selected} FROM {_STAGE} WHERE haulwork_row = {row}").fetchall()[0]
        values = dict(zip(self.staged_as, staged, strict=True))
        if len(blamed) == 1:
            return self._column_fault(blamed[0], values[blamed[0].name], error, origin)
        remedy = _REMEDIES.get(error.sqlstate or "", "correct the record's path, or the table's DDL")
        fault = fault_from(error, self.load.where, f"PostgreSQL refuses {origin}", remedy, f"row: {show(values, 400)}")
        if isinstance(fault, DataFault):
            fault.columns = tuple(column.name for column in blamed)
        return fault
