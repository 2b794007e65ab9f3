"""Copying, saving and restoring the contents of relations. The saved contents of one relation are its image."""

import sys
from collections.abc import Collection, Generator, Iterable
from contextlib import closing
from typing import Any

import psycopg
from msgspec import Struct

from pytest_haulwork.database.sql.database import FIRST_USER_OID, Connection, Cursor, results_of

Name = tuple[str, str]  # a relation's schema, and its own name
# A sequence's state, or rows as COPY gives them; None for a materialized view that was never filled.
Image = tuple[int, bool] | list[bytes] | None

_RELATIONS = """SELECT oid, relkind, oid::regclass::text, (SELECT nspname FROM pg_namespace WHERE oid = relnamespace),
        relname, coalesce((SELECT indrelid FROM pg_index WHERE indexrelid = c.oid), 0)
    FROM pg_class c WHERE {} AND relpersistence <> 't' AND relnamespace <> 'pg_toast'::regnamespace"""
_EVERY_RELATION = _RELATIONS.format(f"oid >= {FIRST_USER_OID}")
_SOME_RELATIONS = _RELATIONS.format("oid = ANY(%s::oid[])")
_CHANGED_RELATIONS = _RELATIONS.format(f"oid >= {FIRST_USER_OID} AND age(xmin) <= age(%s::text::xid)")
_PARENT_KEYS = """SELECT child.attname,
        format('SELECT to_jsonb(%%1$I) FROM %%2$s WHERE %%1$I IS NOT NULL LIMIT 1', parent.attname, confrelid::regclass)
    FROM pg_constraint, unnest(conkey, confkey) AS pair (own, other), pg_attribute child, pg_attribute parent
    WHERE conrelid = to_regclass(%s) AND contype = 'f' AND child.attrelid = conrelid AND child.attnum = own
    AND parent.attrelid = confrelid AND parent.attnum = other"""
_MANY_ROWS = 1000

_CHUNK_BYTES = 2**17


class Relation(Struct, frozen=True):
    """A table, view, sequence, index or composite type, as pg_class lists it."""

    oid: int
    kind: str  # as pg_class.relkind
    sql_name: str
    schema: str
    name: str
    table: int  # the OID of an index's table, else 0

    @property
    def key(self) -> Name:
        """The schema and the name, which stay the same when the relation is created again."""
        return self.schema, self.name


class Restorer:
    """A superuser's connection to a scratch database, on which no trigger fires and no foreign key is checked."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._with_gaps: set[int] = set()  # the tables in which deleted rows have left room
        connection.execute(
            "SET session_replication_role = replica; SET search_path = pg_catalog; SET lock_timeout = '5s';"
            "SET statement_timeout = 0; SET extra_float_digits = 3; SET client_min_messages = error;"
            "SET plan_cache_mode = force_generic_plan; SET random_page_cost = 1"  # else it scans all of pg_class
        )
        connection.prepare_threshold = sys.maxsize  # only `run_prepared` prepares

    def run(self, sql: str) -> Cursor:
        return self.connection.execute(sql.encode())

    def run_prepared(self, query: str, *params: object) -> list[tuple[Any, ...]]:
        """Return the rows of a query that is run often, and that takes longer to plan than to run."""
        return self.connection.execute(query.encode(), params, prepare=True).fetchall()

    def relations(self, oids: Collection[int] | None = None) -> list[Relation]:
        """Return those of these relations that exist and are not temporary; by default, all of the user's."""
        if oids is None:
            return [Relation(*row) for row in self.run(_EVERY_RELATION)]
        return [Relation(*row) for row in self.run_prepared(_SOME_RELATIONS, list(oids))] if oids else []

    def changed_since(self, transaction: int) -> list[Relation]:
        """Return the relations that were created, renamed or granted from that transaction on."""
        return [Relation(*row) for row in self.run_prepared(_CHANGED_RELATIONS, transaction % 2**32)]

    def has_rows(self, table: str, since: int | None = None) -> bool:
        """Whether a table or view can be read and has a row. With `since`, only rows from that transaction on count."""
        is_new = "true" if since is None else f"age(xmin) <= age('{since % 2**32}'::xid)"
        try:
            return self.run(f"SELECT FROM {table} WHERE {is_new} LIMIT 1").rowcount > 0
        except psycopg.Error:  # it is missing, or a view that fails
            return False

    def parent_keys(self, table: str) -> dict[str, list[Any]]:
        """Return, for each column of the table's foreign keys, a value that the parent holds."""
        keys = {}
        for name, query in self.connection.execute(_PARENT_KEYS, (table,)).fetchall():
            if found := [value for (value,) in self.run(query)]:
                keys[name] = found
        return keys

    def save(self, relations: Iterable[Relation]) -> dict[Name, Image]:
        """Return the images of the tables, materialized views and sequences among these relations."""
        images: dict[Name, Image] = {}
        sequences = []
        for relation in relations:
            if relation.kind == "S":
                sequences.append(relation)
            elif relation.kind in ("r", "m"):
                images[relation.key] = self._rows_of(relation)
        if sequences:
            cursor = self.run("; ".join(f"SELECT last_value, is_called FROM {one.sql_name}" for one in sequences))
            for sequence, rows in zip(sequences, results_of(cursor), strict=True):
                images[sequence.key] = rows[0]
        return images

    def restore(self, images: dict[Relation, Image], *, vacuum: bool = False) -> None:
        """Replace the contents of each relation with its image."""
        tables = []
        settings = []
        for relation, image in images.items():
            if isinstance(image, tuple):
                settings.append(f"SELECT setval({relation.oid}, {image[0]}, {image[1]})")
            elif relation.kind == "m":
                self._restore_materialized_view(relation, image)
            else:
                tables.append((relation, image))
        if not (tables or settings):
            return
        cursor = self.run("; ".join([*(f"DELETE FROM ONLY {table.sql_name}" for table, _ in tables), *settings]))
        for table, image in tables:
            if vacuum or cursor.rowcount > _MANY_ROWS:  # later scenarios would wade through so many
                self._vacuum(table)
            else:
                self._with_gaps.add(table.oid)
            if image:
                _copy_in(self.connection, table.sql_name, image)
            cursor.nextset()

    def compact(self) -> None:
        """Close the gaps that `restore` has left, so that new rows are read in their order, as from a new table."""
        tables = self.relations(self._with_gaps)
        images = self.save(tables)
        self.restore({table: images[table.key] for table in tables}, vacuum=True)
        self._with_gaps.clear()

    def _rows_of(self, relation: Relation) -> list[bytes] | None:
        source = relation.sql_name
        if relation.kind == "m":
            if self.run(f"SELECT FROM pg_class WHERE oid = {relation.oid} AND NOT relispopulated").rowcount:
                return None
            source = f"(TABLE {source})"
        return list(_copy_out(self.connection, source))

    def _vacuum(self, table: Relation) -> None:
        """Vacuum a table, but keep the size that the planner knows, so that no later scenario notices."""
        [(pages, rows)] = self.run(f"SELECT relpages, reltuples FROM pg_class WHERE oid = {table.oid}").fetchall()
        self.run(f"VACUUM {table.sql_name}")
        self.run(f"UPDATE pg_class SET relpages = {pages}, reltuples = {rows} WHERE oid = {table.oid}")

    def _restore_materialized_view(self, view: Relation, image: list[bytes] | None) -> None:
        """Restore a materialized view. No statement puts rows into one, so it is made a table for a moment."""
        change = f"UPDATE pg_class SET relkind = '{{}}', relispopulated = {{}} WHERE oid = {view.oid}"
        with self.connection.transaction():
            self.run(f"{change.format('r', True)}; TRUNCATE {view.sql_name}")
            if image:
                _copy_in(self.connection, view.sql_name, image)
            self.run(change.format("m", image is not None))


def copy_rows(source: Connection, query: str, target: Connection, table: str) -> None:
    """Stream a query's rows into a table, whose name may be followed by a list of its columns."""
    with closing(_copy_out(source, f"({query})")) as chunks:
        _copy_in(target, table, chunks)


def _copy_out(connection: Connection, source: str) -> Generator[bytes, None, None]:
    """Yield, in chunks, the rows of a table or of a query in parentheses."""
    chunk = bytearray()
    with connection.cursor().copy(f"COPY {source} TO STDOUT".encode()) as copy:
        for row in copy:
            chunk += row
            if len(chunk) > _CHUNK_BYTES:
                yield bytes(chunk)
                chunk.clear()
    if chunk:
        yield bytes(chunk)


def _copy_in(connection: Connection, table: str, chunks: Iterable[bytes]) -> None:
    with connection.cursor().copy(f"COPY {table} FROM STDIN".encode()) as copy:
        for chunk in chunks:
            copy.write(chunk)
