"""A task's table in PostgreSQL: what it looks like, and reading it."""

from collections.abc import Callable, Iterable, Sequence

import psycopg
from msgspec import Struct

from pytest_haulwork.core.findings import Fault, listing
from pytest_haulwork.definitions.actions.jsonload import JsonLoad
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.sql.database import Database, fault_from
from pytest_haulwork.sql.names import quoted, quoted_table
from pytest_haulwork.tables.table import Batch, Row, TableColumn, by_item


class Constraint(Struct, frozen=True):
    kind: str  # as pg_constraint.contype
    columns: tuple[str, ...]
    deferrable: bool


class PostgresTable:
    """Nothing is remembered between calls, because a runsql may change the table."""

    def __init__(self, database: Database, task: Task) -> None:
        self.database, self.task = database, task
        self.sql_name = quoted_table(task)

    def columns(self) -> dict[str, TableColumn]:
        query = """SELECT attname, format_type(atttypid, atttypmod), attnotnull AND NOT atthasdef AND attidentity = ''
            FROM pg_attribute WHERE attrelid = to_regclass(%s) AND attnum > 0 AND NOT attisdropped ORDER BY attnum"""
        attributes = self.database.execute(query, (self.sql_name,)).fetchall()
        if not attributes:
            raise self._missing()
        # A result's description names the type under a domain.
        described = self.database.execute(f"SELECT * FROM {self.sql_name} LIMIT 0").description or []
        return {row[0]: self._column(column, *row) for row, column in zip(attributes, described, strict=True)}

    def constraints(self) -> dict[str, Constraint]:
        query = """SELECT conname, contype, condeferrable,
                ARRAY(SELECT attname::text FROM pg_attribute WHERE attrelid = conrelid AND attnum = ANY(conkey))
            FROM pg_constraint WHERE conrelid = to_regclass(%s)"""
        rows = self.database.execute(query, (self.sql_name,))
        return {name: Constraint(kind, tuple(columns), deferrable) for name, kind, deferrable, columns in rows}

    def has_constraint(self, name: str) -> bool:
        query = "SELECT FROM pg_constraint WHERE conrelid = to_regclass(%s) AND conname = %s"
        return self.database.execute(query, (self.sql_name, name)).rowcount > 0

    def limits(self) -> dict[str, str]:
        query = """SELECT attname, concat_ws(' ',
                (SELECT string_agg(pg_get_constraintdef(c.oid), ' ') FROM pg_constraint c
                 WHERE contype = 'c' AND (conrelid = attrelid AND conkey = ARRAY[attnum] OR contypid = atttypid)),
                (SELECT string_agg('= ' || quote_literal(enumlabel), ' ' ORDER BY enumsortorder) FROM pg_enum
                 WHERE enumtypid IN (t.oid, typbasetype, typelem)))
            FROM pg_attribute JOIN pg_type t ON t.oid = atttypid WHERE attrelid = to_regclass(%s) AND attnum > 0"""
        return dict(self.database.execute(query, (self.sql_name,)).fetchall())

    def load(self, load: JsonLoad, batches: Iterable[Batch], verify: Callable[[], None] = lambda: None) -> None:
        from pytest_haulwork.tables.loading import Loader

        try:
            with self.database.transaction():
                Loader(self, load).run(batches)
                verify()
        except psycopg.Error as error:
            lead = f"PostgreSQL refuses the load into {self.task.table_name}"
            raise fault_from(error, load.where, lead, "correct the table's DDL, or `cols`") from None

    def is_empty(self) -> bool:
        return not self.database.execute(f"SELECT FROM {self.sql_name} LIMIT 1").rowcount

    def count(self) -> int:
        self.columns()
        return int(self.database.execute(f"SELECT count(*) FROM {self.sql_name}").fetchall()[0][0])

    def rows(self, names: Sequence[str], limit: int | None = None) -> list[Row]:
        known = self.columns()
        columns = [known[name] for name in names]
        query = f"SELECT {', '.join(map(_readable, columns))} FROM {self.sql_name} LIMIT {limit or 'ALL'}"
        rows = self.database.execute(query).fetchall()
        cells = map(list, zip(*rows, strict=True))
        parsed = [by_item(column, column.kind.parse, values) for column, values in zip(columns, cells, strict=False)]
        return list(zip(*parsed, strict=True)) if parsed else rows

    def _column(self, described: psycopg.Column, name: str, declared: str, required: bool) -> TableColumn:
        known = self.database.connection.adapters.types.get(described.type_code)
        base = known.name if known else declared.removesuffix("[]")
        is_array = described.type_code == known.array_oid if known else declared.endswith("[]")
        length = described.display_size if base in ("varchar", "bpchar") else None
        precision, scale = (described.precision, described.scale) if base == "numeric" else (None, None)
        return TableColumn(name, declared, base, is_array, length, precision, scale, required)

    def _missing(self) -> Fault:
        query = """SELECT schemaname || '.' || tablename FROM pg_tables
            WHERE schemaname NOT IN ('pg_catalog', 'information_schema') ORDER BY tablename <> %s, 1"""
        tables = [name for (name,) in self.database.execute(query, (self.task.table,))]
        return Fault(
            self.task.loads[0].where if self.task.loads else self.task.where,
            f"the table {self.task.table_name} does not exist",
            "create it in ver/001.sql, as {{target_schema}}.{{target_table}}",
            *([f"there is {listing(tables)}"] if tables else []),
        )


def _readable(column: TableColumn) -> str:
    brackets = "[]" if column.is_array else ""
    return quoted(column.name) + "".join(f"::{cast}{brackets}" for cast in column.kind.read_through)
