"""Reading PostgreSQL's catalog, in one query. Each row has the fields of a class of the model, by their names."""

from collections.abc import Iterable

import msgspec

from pytest_haulwork.database.catalog.model import CatalogColumn, CatalogObject, CatalogTable, Snapshot, TableName
from pytest_haulwork.database.sql.database import FIRST_USER_OID, Connection, Database
from pytest_haulwork.database.sql.names import text_literal

DISABLED = "disabled: "  # starts the definition of a trigger or policy that is switched off

# A catalog row gets another place and transaction whenever it is written.
_STAMP = "concat({0}.xmin, {0}.ctid) AS stamp"

# Each part's query has a place for the fields that an outline leaves out, since planning them takes most of the time.
_COLUMNS = """SELECT attname AS name, attnum AS number, format_type(atttypid, atttypmod) AS type,
        atttypid::int8 AS type_oid, attnotnull AS not_null, atthasdef OR attidentity <> '' AS has_default {}
    FROM pg_attribute {} WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum"""
_FULL_COLUMNS = _COLUMNS.format(
    """, CASE WHEN attidentity <> '' THEN 'identity' WHEN atthasdef THEN
        (SELECT pg_get_expr(adbin, adrelid) FROM pg_attrdef WHERE adrelid = attrelid AND adnum = attnum)
    END AS default,
    attgenerated <> '' AS is_generated, col_description(attrelid, attnum) AS comment, typnotnull AS is_type_not_null,
    ARRAY(SELECT enumlabel FROM pg_enum WHERE enumtypid = ANY(ARRAY[t.oid, typelem, typbasetype]) ORDER BY 1) AS labels,
    CASE typtype WHEN 'd' THEN format_type(typbasetype, typtypmod) END AS base_type,
    (SELECT quote_ident(collname) FROM pg_collation WHERE oid = attcollation AND oid <> typcollation) AS collation""",
    "JOIN pg_type t ON t.oid = atttypid",
)

# A foreign key to a partitioned table has a copy for each partition, which is no constraint of its own.
# Only PostgreSQL 15 and later have a column for NULLS NOT DISTINCT.
_CONSTRAINTS = """SELECT conname AS name,
        CASE contype WHEN 'p' THEN 'primary key' WHEN 'u' THEN 'unique' WHEN 'f' THEN 'foreign key'
            WHEN 'c' THEN 'check' ELSE 'exclusion' END AS kind,
        coalesce(conkey, ARRAY[]::int2[]) AS numbers, confrelid::int8 AS parent, condeferrable AS is_deferrable,
        contype = 'u' AND starts_with(pg_get_constraintdef(oid), 'UNIQUE NULLS NOT') AS merges_nulls {}
    FROM pg_constraint k
    WHERE conrelid = c.oid AND contype IN ('p', 'u', 'f', 'c', 'x') AND (conparentid = 0 OR relispartition)
    ORDER BY conname"""
_FULL_CONSTRAINTS = _CONSTRAINTS.format(f", pg_get_constraintdef(oid) AS definition, {_STAMP.format('k')}")

_INDEXES = """SELECT (SELECT relname FROM pg_class WHERE oid = indexrelid) AS name,
        CASE WHEN indisunique THEN 'unique index' ELSE 'index' END AS kind,
        (indkey::int2[])[0:indnkeyatts - 1] AS numbers, indpred IS NOT NULL AS is_partial {}
    FROM pg_index i WHERE indrelid = c.oid AND indisvalid ORDER BY 1"""
_FULL_INDEXES = _INDEXES.format(
    f", substring(pg_get_indexdef(indexrelid) FROM ' (USING .*)') AS definition, {_STAMP.format('i')}"
)

# The bits of tgtype are 1 for each row, 4 for INSERT and 16 for UPDATE.
_TRIGGERS = """SELECT tgname AS name, 'trigger' AS kind, tgdeferrable AS is_deferrable,
        CASE WHEN tgenabled = 'D' OR tgtype & 20 = 0 THEN '' WHEN tgtype & 1 = 1 THEN 'row' ELSE 'statement' END
            AS fires_for {}
    FROM pg_trigger g WHERE tgrelid = c.oid AND NOT tgisinternal"""
_TRIGGER_TEXT = f""", {_STAMP.format("g")},
    CASE tgenabled WHEN 'D' THEN '{DISABLED}' WHEN 'R' THEN 'only on a replica: ' ELSE '' END
        || regexp_replace(pg_get_triggerdef(oid), '^CREATE (CONSTRAINT )?TRIGGER ("([^"]|"")*"|\\S+) ', '')
        AS definition"""
_FULL_TRIGGERS = f"""{_TRIGGERS.format(_TRIGGER_TEXT)}
    UNION ALL SELECT rulename, 'rule', false, '', {_STAMP.format("r")},
        substring(pg_get_ruledef(oid) FROM ' AS\\s+(ON .*);')
    FROM pg_rewrite r WHERE ev_class = c.oid AND rulename <> '_RETURN'
    UNION ALL SELECT polname, 'policy', false, '', {_STAMP.format("p")}, concat(
            CASE WHEN NOT relrowsecurity THEN '{DISABLED}' END, CASE WHEN NOT polpermissive THEN 'AS RESTRICTIVE ' END,
            'FOR ', CASE polcmd WHEN 'r' THEN 'SELECT' WHEN 'a' THEN 'INSERT' WHEN 'w' THEN 'UPDATE'
                WHEN 'd' THEN 'DELETE' ELSE 'ALL' END,
            ' USING (' || pg_get_expr(polqual, polrelid) || ')',
            ' WITH CHECK (' || pg_get_expr(polwithcheck, polrelid) || ')')
    FROM pg_policy p WHERE polrelid = c.oid ORDER BY 1"""

# Only PostgreSQL 17 and later have MAINTAIN, which GRANT ALL gives there. A scratch warehouse gives CREATE on its
# schemas to each role that it makes up, so that right says nothing of the files.
_GRANTS = """(SELECT coalesce(json_agg(json_build_object(
        'role', CASE grantee WHEN 0 THEN 'PUBLIC' ELSE pg_get_userbyid(grantee) END,
        'right', privilege_type, 'column', attname)), '[]')
    FROM ({lists}) AS lists (list, attname), aclexplode(list)
    WHERE grantee <> {owner} AND privilege_type NOT IN ('MAINTAIN', 'CREATE')) AS grants"""
_TABLE_GRANTS = _GRANTS.format(
    owner="relowner",
    lists="""SELECT relacl, '' UNION ALL SELECT attacl, attname FROM pg_attribute
        WHERE attrelid = c.oid AND attacl IS NOT NULL AND NOT attisdropped""",
)

# PostgreSQL spells names and constants as these settings say.
SAME_SPELLING = """SET LOCAL search_path = pg_catalog; SET LOCAL TimeZone = 'UTC'; SET LOCAL DateStyle = 'ISO';
    SET LOCAL IntervalStyle = 'postgres'; SET LOCAL quote_all_identifiers = off; SET LOCAL jit = off;
    SET LOCAL extra_float_digits = 1; SET LOCAL bytea_output = hex"""

_tables = msgspec.json.Decoder(list[CatalogTable])
_objects = msgspec.json.Decoder(list[CatalogObject])


def _by_name(query: str, field: str, key: str = "name") -> str:
    return f"(SELECT coalesce(json_object_agg({key}, part), '{{}}') FROM ({query}) AS part) AS {field}"


def _table_fields(columns: str, constraints: str, indexes: str, triggers: str) -> str:
    return f"""c.oid::int8 AS oid, relname AS name,
        CASE relkind WHEN 'v' THEN 'view' WHEN 'm' THEN 'materialized view' ELSE 'table' END AS kind,
        relkind = 'f' AS is_foreign, relispartition AS is_partition, relkind = 'p' AS is_partitioned,
        relhassubclass AS has_children, relhasrules AS has_rules, relrowsecurity AS has_row_security,
        {_by_name(columns, "columns")}, {_by_name(constraints, "constraints")}, {_by_name(indexes, "indexes")},
        {_by_name(triggers, "triggers", "kind || ' ' || name")}"""


_OUTLINE = _table_fields(_COLUMNS.format("", ""), _CONSTRAINTS.format(""), _INDEXES.format(""), _TRIGGERS.format(""))
_TABLES = f"""SELECT {_table_fields(_FULL_COLUMNS, _FULL_CONSTRAINTS, _FULL_INDEXES, _FULL_TRIGGERS)},
        nspname AS schema, pg_get_userbyid(relowner) AS owner, obj_description(c.oid, 'pg_class') AS comment,
        relfilenode::int8 AS file, relforcerowsecurity AS forces_row_security, {_TABLE_GRANTS},
        CASE WHEN relkind IN ('v', 'm') THEN trim(pg_get_viewdef(c.oid), ' ;') END AS query,
        (SELECT {_STAMP.format("r")} FROM pg_rewrite r WHERE ev_class = c.oid AND rulename = '_RETURN')
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE relkind IN ('r', 'p', 'f', 'v', 'm')"""

_USERS_SCHEMA = "nspname !~ '^pg_' AND nspname <> 'information_schema'"
_OUTSIDE_EXTENSIONS = """NOT EXISTS (
    SELECT FROM pg_depend WHERE classid = {catalog}::regclass AND objid = {oid} AND deptype IN ({kinds}))"""
_USERS_TABLE = _OUTSIDE_EXTENSIONS.format(catalog="'pg_class'", oid="c.oid", kinds="'e'")
_USERS_TABLES = f"{_USERS_SCHEMA} AND NOT relispartition AND {_USERS_TABLE}"

# A function's text is without its name and arguments. An aggregate has none. What is internal goes with its owner,
# as the sequence of an identity does.
_OBJECTS = f"""SELECT o.oid::int8 AS oid, CASE kind WHEN 'schema' THEN '' ELSE nspname END AS schema, name, kind,
        pg_get_userbyid(owner) AS owner, arguments, definition, stamp,
        {_GRANTS.format(owner="owner", lists="SELECT acl, ''")}
    FROM (
        SELECT 'pg_proc', oid, pronamespace, proname, 'function', proowner, '(' || oidvectortypes(proargtypes) || ')',
            CASE WHEN prokind <> 'a' THEN substring(pg_get_functiondef(oid) FROM '\\(.*') END, {_STAMP.format("p")},
            coalesce(proacl, acldefault('f', proowner)), xmin
        FROM pg_proc p WHERE oid >= {FIRST_USER_OID}
        UNION ALL SELECT 'pg_class', oid, relnamespace, relname, 'sequence', relowner, '', NULL, '', relacl, xmin
        FROM pg_class WHERE relkind = 'S'
        UNION ALL SELECT 'pg_type', oid, typnamespace, typname, 'type', typowner, '', NULL, '', NULL, xmin
        FROM pg_type WHERE oid >= {FIRST_USER_OID} AND typtype IN ('d', 'e', 'r')
        UNION ALL SELECT 'pg_namespace', oid, oid, nspname, 'schema', nspowner, '', NULL, '', nspacl, xmin
        FROM pg_namespace WHERE nspname <> 'public'
    ) AS o (catalog, oid, namespace, name, kind, owner, arguments, definition, stamp, acl, written)
    JOIN pg_namespace n ON n.oid = namespace
    WHERE {_USERS_SCHEMA} AND {_OUTSIDE_EXTENSIONS.format(catalog="catalog", oid="o.oid", kinds="'e', 'i'")}"""


def take_snapshot(
    connection: Connection, names: Iterable[TableName] | None = None, *, with_objects: bool = False
) -> Snapshot:
    """Read the catalog: the named tables and views, or else all that users have made.

    It works inside a transaction and outside one, and leaves no setting or lock behind.
    """
    return _read(connection, names, "true" if names is None or with_objects else None)


def take_changes(connection: Connection, names: Iterable[TableName], since: str) -> Snapshot:
    """Read the named tables, and the other objects that the transaction `since` or a later one has written."""
    return _read(connection, names, f"age(written) <= age({text_literal(since)}::xid)")


def describe_table(connection: Connection, schema: str, name: str) -> CatalogTable | None:
    """Read one table or view from the catalog. Return None if it does not exist."""
    return take_snapshot(connection, [(schema, name)]).tables.get((schema, name))


def outline_table(database: Database, table: str) -> CatalogTable | None:
    """Read only what a load must know of a table, which is quicker than `describe_table`.

    `table` is quoted as in SQL. Types are spelt as this session spells them.
    """
    query = f"SELECT {_OUTLINE} FROM pg_class c WHERE c.oid = to_regclass({text_literal(table)})"
    ((found,),) = database.execute(f"SELECT {_as_json(query)}")
    return next(iter(_tables.decode(found)), None)


def outline_columns(database: Database, table: str) -> list[CatalogColumn]:
    """Read only the columns of a table's outline. The list is empty if the table does not exist."""
    query = _COLUMNS.format("", "").replace("c.oid", f"to_regclass({text_literal(table)})")
    return [CatalogColumn(*row) for row in database.execute(query)]


def _read(connection: Connection, names: Iterable[TableName] | None, object_test: str | None) -> Snapshot:
    table_test = _USERS_TABLES
    if names is not None:
        names = list(names)
        schemas = ", ".join(text_literal(schema) for schema, _ in names)
        tables = ", ".join(text_literal(table) for _, table in names)
        table_test = f"(nspname, relname) IN (SELECT * FROM unnest(ARRAY[{schemas}]::name[], ARRAY[{tables}]::name[]))"
    of_tables = _as_json(f"{_TABLES} AND {table_test} ORDER BY nspname, relname")
    of_objects = _as_json(f"{_OBJECTS} AND {object_test} ORDER BY kind, nspname, name, arguments")
    of_owner = "(SELECT pg_get_userbyid(datdba) FROM pg_database WHERE datname = current_database())"
    selected = ", ".join([of_tables, of_objects if object_test else "'[]'", of_owner])
    with connection.transaction(force_rollback=True):  # which undoes the settings
        connection.execute(SAME_SPELLING)
        ((tables, objects, owner),) = connection.execute(f"SELECT {selected}".encode())
    return Snapshot(
        tables={(table.schema, table.name): table for table in _tables.decode(tables)},
        objects={(found.kind, found.full_name): found for found in _objects.decode(objects)},
        owner=owner,
    )


def _as_json(query: str) -> str:
    """Return an SQL expression that gives the query's rows as one JSON array."""
    return f"(SELECT coalesce(json_agg(found), '[]')::text FROM ({query}) AS found)"
