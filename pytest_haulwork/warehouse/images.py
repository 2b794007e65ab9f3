"""Taking and restoring what a scratch database holds, as a superuser whom no trigger and no key stops."""

from collections.abc import Collection, Iterable
from typing import Any

import psycopg
from msgspec import Struct

from pytest_haulwork.sql.database import FIRST_USER_OID, Connection
from pytest_haulwork.tables.statements import results_of

Image = bytes | tuple[int, bool]  # a table's rows as COPY gives them, or a sequence's state

_RELATIONS = """SELECT c.oid, relkind, c.oid::regclass::text, nspname, relname
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE c.oid = ANY(%s::oid[]) AND relpersistence <> 't'"""
_HOLDING_ANYTHING = f"""SELECT oid FROM pg_class WHERE oid >= {FIRST_USER_OID} AND relpersistence <> 't'
    AND (relkind = 'S' OR (relkind = 'r' AND pg_relation_size(oid) > 0))"""
# A row's xmin tells that it was replaced. These two are also rewritten by what leaves no trace, such as TRUNCATE.
_FINGERPRINTS = {
    "pg_class": """sum(hashtext(row(oid, relname, relnamespace, relowner, relacl, relkind, relpersistence, relnatts,
        relrowsecurity, relforcerowsecurity, reloptions, relreplident, relispartition)::text)) FROM pg_class
        WHERE oid >= 16384""",
    "pg_trigger": "sum(hashtext(row(oid, tgname, tgenabled, tgtype, tgfoid, tgargs, tgqual)::text)) FROM pg_trigger",
    "pg_namespace": "sum(xmin::text::bigint) FROM pg_namespace WHERE nspname !~ '^pg_(toast_)?temp_'",
}
_NEWEST = """SELECT greatest((SELECT max(oid) FROM pg_class), (SELECT max(oid) FROM pg_proc),
    (SELECT max(oid) FROM pg_namespace))"""
_DROPS = """SELECT format('DROP %%s IF EXISTS %%s CASCADE', type, identity) FROM (
        SELECT 1, tableoid, oid FROM pg_namespace WHERE oid > %(newest)s::oid AND nspname !~ '^pg_'
        UNION ALL SELECT 2, tableoid, oid FROM pg_class WHERE oid > %(newest)s::oid AND relkind IN ('r', 'p', 'v', 'm')
        UNION ALL SELECT 3, tableoid, oid FROM pg_class WHERE oid > %(newest)s::oid AND relkind IN ('S', 'i')
            AND relnamespace <> 'pg_toast'::regnamespace
        UNION ALL SELECT 4, tableoid, oid FROM pg_proc WHERE oid > %(newest)s::oid
    ) AS made (turn, catalog, id), pg_identify_object(catalog, id, 0) ORDER BY turn"""
_PARENT_KEYS = """SELECT child.attname,
        format('SELECT to_jsonb(%%1$I) FROM %%2$s WHERE %%1$I IS NOT NULL LIMIT 1', parent.attname, confrelid::regclass)
    FROM pg_constraint, unnest(conkey, confkey) AS pair (own, other), pg_attribute child, pg_attribute parent
    WHERE conrelid = to_regclass(%s) AND contype = 'f' AND child.attrelid = conrelid AND child.attnum = own
    AND parent.attrelid = confrelid AND parent.attnum = other"""
_MANY_ROWS = 1000


class Relation(Struct, frozen=True):
    oid: int
    kind: str  # as pg_class.relkind
    sql_name: str
    schema: str
    name: str


class Restorer:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._relations: dict[int, Relation | None] = {}
        connection.execute(
            "SET session_replication_role = replica; SET search_path = pg_catalog; SET lock_timeout = '5s';"
            "SET statement_timeout = 0; SET extra_float_digits = 3; SET client_min_messages = error"
        )

    def relations(self, oids: Collection[int]) -> list[Relation]:
        """Those that still exist and are not temporary."""
        if unknown := [oid for oid in oids if oid not in self._relations]:
            self._relations.update(dict.fromkeys(unknown))
            for row in self.connection.execute(_RELATIONS, (unknown,)):
                self._relations[row[0]] = Relation(*row)
        return [relation for oid in oids if (relation := self._relations[oid])]

    def learn_names(self) -> None:
        """Of all relations at once, which is quicker than a few for each scenario."""
        every = f"SELECT ARRAY(SELECT oid FROM pg_class WHERE oid >= {FIRST_USER_OID} AND relkind <> 't')"
        self.relations(self.connection.execute(every).fetchall()[0][0])

    def forget_names(self) -> None:
        self._relations.clear()

    def holding_anything(self) -> list[int]:
        return [oid for (oid,) in self.connection.execute(_HOLDING_ANYTHING)]

    def has_rows(self, table: str) -> bool:
        try:
            return self.connection.execute(f"SELECT FROM {table} LIMIT 1".encode()).rowcount > 0
        except psycopg.Error:  # it is missing, or a view that fails
            return False

    def parent_keys(self, table: str) -> dict[str, list[Any]]:
        """For each column of the table's foreign keys, a value that the parent holds."""
        keys = {}
        for name, query in self.connection.execute(_PARENT_KEYS, (table,)).fetchall():
            if found := [value for (value,) in self.connection.execute(query.encode())]:
                keys[name] = found
        return keys

    def sequences(self) -> set[int]:
        return {oid for (oid,) in self.connection.execute("SELECT seqrelid FROM pg_sequence")}

    def take(self, relations: list[Relation]) -> dict[int, Image]:
        images: dict[int, Image] = {}
        sequences = [relation for relation in relations if relation.kind == "S"]
        if sequences:
            states = "; ".join(f"SELECT last_value, is_called FROM {sequence.sql_name}" for sequence in sequences)
            cursor = self.connection.execute(states.encode())
            for sequence, rows in zip(sequences, results_of(cursor), strict=True):
                images[sequence.oid] = rows[0]
        for table in (relation for relation in relations if relation.kind == "r"):
            with self.connection.cursor().copy(f"COPY {table.sql_name} TO STDOUT".encode()) as copy:
                images[table.oid] = b"".join(copy)
        return images

    def restore(self, images: list[tuple[Relation, Image]]) -> None:
        if not images:
            return
        cursor = self.connection.execute("; ".join(_clearing(*pair) for pair in images).encode())
        for relation, image in images:
            if cursor.rowcount > _MANY_ROWS:  # later scenarios would wade through them
                self.connection.execute(f"VACUUM {relation.sql_name}".encode())
            if image and isinstance(image, bytes):
                with self.connection.cursor().copy(f"COPY {relation.sql_name} FROM STDIN".encode()) as copy:
                    copy.write(image)
            cursor.nextset()

    def fingerprints(self, catalogs: Iterable[str]) -> dict[str, str]:
        """Equal fingerprints mean that a catalog is as it was."""
        queries = []
        for name in catalogs:
            digest = _FINGERPRINTS.get(name, f"sum(xmin::text::bigint) FROM {name}")
            queries.append(f"SELECT '{name}', count(*) || ' ' || {digest}")
        return dict(self.connection.execute(" UNION ALL ".join(queries).encode()).fetchall())

    def newest_object(self) -> int:
        return int(self.connection.execute(_NEWEST).fetchall()[0][0])

    def drop_newer_than(self, newest: int) -> None:
        drops = [statement for (statement,) in self.connection.execute(_DROPS, {"newest": newest})]
        self.connection.execute("; ".join(drops).encode())
        self.forget_names()


def _clearing(relation: Relation, image: Image) -> str:
    if isinstance(image, bytes):
        return f"DELETE FROM ONLY {relation.sql_name}"
    return f"SELECT setval({relation.oid}, {image[0]}, {image[1]})"
