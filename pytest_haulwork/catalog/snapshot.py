"""What PostgreSQL's catalog says of tables, in words that compare equal between databases."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from msgspec import Struct

if TYPE_CHECKING:
    from pytest_haulwork.sql.database import Connection

TableName = tuple[str, str]  # schema and table

_RELATION_KINDS = {"r": "table", "p": "table", "f": "table", "v": "view", "m": "materialized view"}
_CONSTRAINT_KINDS = {"p": "primary key", "u": "unique", "f": "foreign key", "c": "check", "x": "exclusion"}

# PostgreSQL spells names and constants as these settings say.
_SAME_SPELLING = """SET LOCAL search_path = pg_catalog; SET LOCAL TimeZone = 'UTC'; SET LOCAL DateStyle = 'ISO';
    SET LOCAL IntervalStyle = 'postgres'; SET LOCAL quote_all_identifiers = off"""

_RELATIONS = """SELECT c.oid, nspname, relname, relkind, obj_description(c.oid, 'pg_class')
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE relkind IN ('r', 'p', 'f', 'v', 'm') AND {} ORDER BY nspname, relname"""
_NAMED = "(nspname, relname) IN (SELECT * FROM unnest(%s::name[], %s::name[]))"
_USERS_OWN = """nspname !~ '^pg_' AND nspname <> 'information_schema' AND NOT relispartition
    AND NOT EXISTS (SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = c.oid AND deptype = 'e')"""

_COLUMNS = """SELECT attrelid, attname, attnum, format_type(atttypid, atttypmod), NOT (attnotnull OR typnotnull),
        CASE WHEN attidentity <> '' THEN 'identity' ELSE pg_get_expr(adbin, adrelid) END,
        col_description(attrelid, attnum),
        ARRAY(SELECT enumlabel::text FROM pg_enum WHERE enumtypid IN (t.oid, typelem, typbasetype) ORDER BY 1),
        CASE typtype WHEN 'd' THEN format_type(typbasetype, typtypmod) END
    FROM pg_attribute JOIN pg_type t ON t.oid = atttypid LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
    WHERE attrelid = ANY(%s::oid[]) AND attnum > 0 AND NOT attisdropped ORDER BY attrelid, attnum"""

_COLUMN_NAMES = """ARRAY(SELECT attname::text FROM unnest({numbers}) WITH ORDINALITY AS k(number, place)
    JOIN pg_attribute ON attrelid = {table} AND attnum = number ORDER BY place)"""

# A foreign key to a partitioned table has a copy for each partition, which `conparentid` tells.
_CONSTRAINTS = f"""SELECT conrelid, conname, contype, {_COLUMN_NAMES.format(numbers="conkey", table="conrelid")},
        pg_get_constraintdef(oid)
    FROM pg_constraint WHERE conrelid = ANY(%s::oid[]) AND contype IN ('p', 'u', 'f', 'c', 'x') AND conparentid = 0
    ORDER BY conname"""

_INDEXES = f"""SELECT indrelid, relname, indisunique,
        {_COLUMN_NAMES.format(numbers="indkey::int2[]", table="indrelid")},
        substring(pg_get_indexdef(indexrelid) FROM ' (USING .*)')
    FROM pg_index JOIN pg_class c ON c.oid = indexrelid
    WHERE indrelid = ANY(%s::oid[]) AND indisvalid
        AND NOT EXISTS (SELECT FROM pg_constraint WHERE conindid = indexrelid AND contype IN ('p', 'u', 'x'))
    ORDER BY relname"""


class CatalogColumn(Struct, frozen=True):
    """A column. Within one database, `number` stays the same when it is renamed or retyped."""

    name: str
    number: int
    type: str  # as in `character varying(8)`
    nullable: bool
    default: str | None
    comment: str | None
    labels: list[str]  # of an enum
    base_type: str | None  # of a domain


class CatalogConstraint(Struct, frozen=True):
    """A constraint, or an index that belongs to none."""

    name: str
    kind: str  # primary key, unique, foreign key, check, exclusion, unique index or index
    columns: tuple[str, ...]
    definition: str  # as in `UNIQUE (id)`, or for an index `USING btree (id)`


class CatalogTable(Struct, frozen=True):
    """A table or view. Within one database, `oid` stays the same when it is renamed or moved."""

    oid: int
    schema: str
    name: str
    kind: str  # table, view or materialized view
    comment: str | None
    columns: dict[str, CatalogColumn] = {}
    constraints: dict[str, CatalogConstraint] = {}
    indexes: dict[str, CatalogConstraint] = {}

    @property
    def full_name(self) -> str:
        return f"{self.schema}.{self.name}"


def describe_tables(
    connection: "Connection", names: Iterable[TableName] | None = None
) -> dict[TableName, CatalogTable]:
    """Those of the named tables and views that exist, or else all but PostgreSQL's and its extensions' own.

    It works inside a transaction and outside one, and leaves no setting or lock behind.
    """
    with connection.transaction(force_rollback=True):
        connection.execute(_SAME_SPELLING)
        tables = _relations(connection, names)
        if tables:
            _add_parts(connection, tables)
    return {(table.schema, table.name): table for table in tables.values()}


def describe_table(connection: "Connection", schema: str, name: str) -> CatalogTable | None:
    """One table or view, if it exists."""
    return describe_tables(connection, [(schema, name)]).get((schema, name))


def _relations(connection: "Connection", names: Iterable[TableName] | None) -> dict[int, CatalogTable]:
    if names is None:
        rows = connection.execute(_RELATIONS.format(_USERS_OWN))
    else:
        wanted = list(names)
        schemas = [schema for schema, _ in wanted]
        tables = [table for _, table in wanted]
        rows = connection.execute(_RELATIONS.format(_NAMED), (schemas, tables))
    return {
        oid: CatalogTable(oid, schema, name, _RELATION_KINDS[kind], comment)
        for oid, schema, name, kind, comment in rows
    }


def _add_parts(connection: "Connection", tables: dict[int, CatalogTable]) -> None:
    oids = [list(tables)]
    for oid, name, *facts in connection.execute(_COLUMNS, oids):
        tables[oid].columns[name] = CatalogColumn(name, *facts)
    for oid, name, letter, columns, definition in connection.execute(_CONSTRAINTS, oids):
        tables[oid].constraints[name] = CatalogConstraint(name, _CONSTRAINT_KINDS[letter], tuple(columns), definition)
    for oid, name, is_unique, columns, definition in connection.execute(_INDEXES, oids):
        kind = "unique index" if is_unique else "index"
        tables[oid].indexes[name] = CatalogConstraint(name, kind, tuple(columns), definition)
