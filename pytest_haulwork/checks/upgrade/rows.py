"""A table's rows at several moments, each kept in a temporary table so that PostgreSQL can compare them."""

import itertools
from collections import Counter
from contextlib import suppress
from typing import Any

import psycopg
from msgspec import Struct, field

from pytest_haulwork.checks.upgrade.retyping import is_plain
from pytest_haulwork.database.catalog.model import CatalogTable
from pytest_haulwork.database.sql.database import FIRST_USER_OID, READING_SETTINGS
from pytest_haulwork.database.sql.names import quoted
from pytest_haulwork.database.warehouse.images import copy_rows
from pytest_haulwork.scenarios.sandbox import Sandbox

# Some values are kept as text, since a new file may drop their type. These settings fix how they are spelt.
_SPELLING = READING_SETTINGS | {"extra_float_digits": "1", "bytea_output": "hex"}
_SET = "SELECT set_config(name, value, false) FROM unnest(%s::text[], %s::text[]) AS wanted (name, value)"
_STORED = f"""SELECT coalesce(pg_partition_root(oid)::oid, oid) FROM pg_catalog.pg_class
    WHERE oid >= {FIRST_USER_OID} AND relkind IN ('r', 'm') AND (pg_relation_size(oid) > 0 OR relhassubclass)"""
_READS = f"""WITH RECURSIVE direct AS (
        SELECT DISTINCT ev_class, refobjid FROM pg_catalog.pg_rewrite r JOIN pg_catalog.pg_depend ON objid = r.oid
        WHERE classid = 'pg_rewrite'::regclass AND refclassid = 'pg_class'::regclass
            AND ev_class >= {FIRST_USER_OID} AND refobjid <> ev_class),
    reads AS (
        TABLE direct UNION SELECT r.ev_class, d.refobjid FROM reads r JOIN direct d ON d.ev_class = r.refobjid)
    SELECT ev_class, array_agg(refobjid) FROM reads GROUP BY ev_class"""


class Rows(Struct, frozen=True):
    """A table's rows at one moment. `relation` is SQL for them, with the table's column names."""

    table: CatalogTable
    relation: str
    is_text: bool = False  # or else the columns of plain types have those types

    def where(self, condition: str) -> "Rows":
        """Return those of the rows that meet a condition."""
        return Rows(self.table, f"(SELECT * FROM {self.relation} WHERE {condition}) chosen", self.is_text)


class Counts(Struct, frozen=True):
    """How many rows a table has, and how many values that are not NULL each column has."""

    rows: int = 0
    values: Counter[str] = field(default_factory=Counter)


def sql_name(table: CatalogTable) -> str:
    """Return the table's name with its schema, quoted."""
    return f"{quoted(table.schema)}.{quoted(table.name)}"


def present_rows(table: CatalogTable) -> Rows:
    """Return the rows that the table holds whenever they are read."""
    return Rows(table, sql_name(table))


def no_rows(table: CatalogTable) -> Rows:
    """Return the rows of an empty table, which need no copy."""
    columns = ", ".join(f"NULL::text AS {quoted(name)}" for name in table.columns)
    return Rows(table, f"(SELECT {columns} WHERE false) nothing", is_text=True)


class RowStore:
    """A superuser's session beside a sandbox's own, whose temporary tables no task can see. Close it first."""

    def __init__(self, sandbox: Sandbox) -> None:
        self.connection = sandbox.warehouse.as_dba(sandbox.database())
        self._numbers = itertools.count()
        limits = {"statement_timeout": f"{sandbox.session.options.sql_timeout}s", "jit": "off", "work_mem": "16MB"}
        wanted = sandbox.built.settings | _SPELLING | limits
        self.connection.execute(_SET, (list(wanted), list(wanted.values())))

    def close(self) -> None:
        """End the session, which drops all that it has kept."""
        self.connection.close()

    def keep(self, table: CatalogTable) -> tuple[Rows | None, int]:
        """Keep a table's present rows, and count them. A view that cannot be read gives None."""
        columns = [quoted(name) + ("" if is_plain(column) else "::text") for name, column in table.columns.items()]
        with suppress(psycopg.Error):
            relation, count = self.store(f"SELECT {', '.join(columns)} FROM {sql_name(table)}")
            return Rows(table, relation), count
        return None, 0

    def store(self, query: str) -> tuple[str, int]:
        """Keep a query's rows, and return their table's name and their number."""
        name = f"pg_temp.haulwork_rows_{next(self._numbers)}"
        return name, self.connection.execute(f"CREATE TEMP TABLE {name} AS {query}".encode()).rowcount

    def bring(self, other: "RowStore", table: CatalogTable) -> Rows:
        """Keep the rows of a table of another database."""
        name, _ = self.store(f"SELECT * FROM {no_rows(table).relation}")
        columns = ", ".join(f"{quoted(column)}::text" for column in table.columns)
        copy_rows(other.connection, f"SELECT {columns} FROM {sql_name(table)}", self.connection, name)
        return Rows(table, name, is_text=True)

    def count(self, rows: Rows) -> Counts | None:
        """Count the rows and each column's values. A view that cannot be read gives None."""
        counts = ", ".join(["count(*)", *(f"count({quoted(name)})" for name in rows.table.columns)])
        with suppress(psycopg.Error):
            total, *values = self.one_row(f"SELECT {counts} FROM {rows.relation}")
            return Counts(total, Counter(dict(zip(rows.table.columns, values, strict=True))))
        return None

    def filled_tables(self) -> set[int]:
        """Return the OIDs of the tables and materialized views that may hold a row."""
        return {oid for (oid,) in self.connection.execute(_STORED)}

    def read_by_views(self) -> dict[int, set[int]]:
        """Return the relations that each view reads, also through other views."""
        return {view: set(relations) for view, relations in self.connection.execute(_READS)}

    def one_row(self, query: str) -> tuple[Any, ...]:
        """Return the first row of a query."""
        return self.connection.execute(query.encode()).fetchall()[0]
