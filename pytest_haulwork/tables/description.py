"""What PostgreSQL's catalog says of one table. Each query finds it by an index."""

import psycopg
from msgspec import Struct

from pytest_haulwork.columns.types import column_type
from pytest_haulwork.sql.database import Database
from pytest_haulwork.sql.names import text_literal
from pytest_haulwork.tables.statements import results_of
from pytest_haulwork.tables.table import Row, TableColumn

_COLUMNS = """SELECT attnum, attname, atttypid, format_type(atttypid, atttypmod), attnotnull,
        atthasdef OR attidentity <> ''
    FROM pg_attribute WHERE attrelid = {table} AND attnum > 0 AND NOT attisdropped ORDER BY attnum"""
# Only PostgreSQL 15 and later have a column for NULLS NOT DISTINCT.
_CONSTRAINTS = """SELECT conname, conkey, condeferrable, confrelid, confrelid = conrelid,
        contype = 'u' AND pg_get_constraintdef(oid) LIKE 'UNIQUE NULLS NOT%'
    FROM pg_constraint WHERE conrelid = {table}"""
_INDEXES = """SELECT (indkey::int2[])[0:indnkeyatts - 1], indisunique AND indimmediate
    FROM pg_index WHERE indrelid = {table} AND indisvalid AND indpred IS NULL"""
# The bits of tgtype are 1 for each row, 4 for INSERT and 16 for UPDATE. A rule acts like a row's trigger.
_TRIGGERS = """SELECT tgtype & 1 = 1 FROM pg_trigger
    WHERE tgrelid = {table} AND NOT tgisinternal AND tgenabled <> 'D' AND tgtype & 20 <> 0"""
_RELATION = """SELECT relkind IN ('r', 'p'), relhasrules, relhassubclass OR relrowsecurity
    FROM pg_class WHERE oid = {table}"""
_EVERYTHING = ";".join([_COLUMNS, _CONSTRAINTS, _INDEXES, _TRIGGERS, _RELATION])


class Constraint(Struct, frozen=True):
    columns: tuple[str, ...]
    is_deferrable: bool
    parent: int  # the oid of the table that a foreign key refers to, else 0
    refers_to_own_table: bool
    merges_nulls: bool


class Index(Struct, frozen=True):
    columns: tuple[str, ...]  # "" stands for an expression
    is_unique: bool  # and checked at once


class Description(Struct, frozen=True):
    """All that decides how rows are put into a table."""

    columns: dict[str, TableColumn]
    constraints: dict[str, Constraint]
    indexes: list[Index]
    has_triggers: bool
    has_row_triggers: bool
    is_table: bool  # as opposed to a view
    stores_all: bool  # nothing can send a row elsewhere, drop it or hide it

    @property
    def refers_to_itself(self) -> bool:
        return any(constraint.refers_to_own_table for constraint in self.constraints.values())


def read_columns(database: Database, table: str) -> dict[str, TableColumn]:
    """Empty where the table, named as in SQL, does not exist."""
    attributes = database.execute(_COLUMNS.format(table=_oid_of(table))).fetchall()
    return _columns(database, table, attributes)


def describe(database: Database, table: str) -> Description | None:
    """In one round trip. None where the table, named as in SQL, does not exist."""
    cursor = database.execute(_EVERYTHING.format(table=_oid_of(table)))
    attributes, constraints, indexes, triggers, relation = results_of(cursor)
    if not attributes:
        return None
    names = {number: name for number, name, *_ in attributes}

    def named(numbers: list[int] | None) -> tuple[str, ...]:
        return tuple(names.get(number, "") for number in numbers or ())

    is_table, has_rules, has_parts_or_policies = relation[0]
    return Description(
        columns=_columns(database, table, attributes),
        constraints={name: Constraint(named(numbers), *rest) for name, numbers, *rest in constraints},
        indexes=[Index(named(numbers), is_unique) for numbers, is_unique in indexes],
        has_triggers=has_rules or bool(triggers),
        has_row_triggers=has_rules or (True,) in triggers,
        is_table=is_table,
        stores_all=is_table and not (triggers or has_rules or has_parts_or_policies),
    )


def _oid_of(table: str) -> str:
    return f"to_regclass({text_literal(table)})"


def _columns(database: Database, table: str, attributes: list[Row]) -> dict[str, TableColumn]:
    built_in = database.connection.adapters.types
    described: list[psycopg.Column] = []
    session = database.connection.info
    columns = {}
    for place, (_, name, oid, declared, not_null, has_default) in enumerate(attributes):
        underneath = declared
        if built_in.get(oid) is None:
            # A result's description names the type under a domain.
            described = described or database.execute(f"SELECT * FROM {table} LIMIT 0").description or []
            oid = described[place].type_code
            underneath = described[place].type_display
        known = built_in.get(oid)
        sized = column_type(underneath if known else "")
        columns[name] = TableColumn(
            name=name,
            declared=declared,
            base=known.name if known else declared.removesuffix("[]"),
            is_array=oid == known.array_oid if known else declared.endswith("[]"),
            length=sized.length,
            precision=sized.precision,
            scale=sized.scale,
            not_null=not_null,
            has_default=has_default,
            zone=session.timezone,
            reads_month_first="MDY" in (session.parameter_status("DateStyle") or ""),
        )
    return columns
