"""A table's rows at several moments, kept in temporary tables, and compared there by PostgreSQL.

Only counts and a few differing rows are fetched. A column may have another name or type at each moment.
"""

import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from decimal import Decimal
from functools import cached_property
from typing import Any

import psycopg
from msgspec import Struct, field

from pytest_haulwork.contracts.rows.diff import RowDiff, RowPart, compare_rows
from pytest_haulwork.database.catalog.model import CatalogColumn, CatalogTable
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

_MOST_FETCHED = 20_000  # differing rows without a key; more are only counted
_MOST_RESULTS = 1000  # of one query, in which PostgreSQL allows 1,664
_EXAMPLES = 3

_DIGITS = {"smallint": 5, "integer": 10, "bigint": 19}
_FLOATS = ("real", "double precision")
_NUMBERS = (*_DIGITS, "numeric", *_FLOATS)
_TEXTS = ("text", "character varying", "character", "citext")
_MOMENTS = ("date", "timestamp without time zone", "timestamp with time zone")
_DOCUMENTS = ("json", "jsonb")


class Rows(Struct, frozen=True):
    """A table's rows at one moment. `relation` is SQL for them, with the table's column names."""

    table: CatalogTable
    relation: str
    is_text: bool = False  # or else the columns of plain types have those types

    def where(self, condition: str) -> "Rows":
        return Rows(self.table, f"(SELECT * FROM {self.relation} WHERE {condition}) chosen", self.is_text)


class Counts(Struct, frozen=True):
    """How many rows a table has, and how many values that are not NULL each column has."""

    rows: int = 0
    values: Counter[str] = field(default_factory=Counter)


def sql_name(table: CatalogTable) -> str:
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
        self.connection = sandbox.warehouse.cluster.as_superuser(sandbox.database().name)
        self._numbers = itertools.count()
        limits = {"statement_timeout": f"{sandbox.session.options.sql_timeout}s", "jit": "off", "work_mem": "16MB"}
        wanted = sandbox.built.settings | _SPELLING | limits
        self.connection.execute(_SET, (list(wanted), list(wanted.values())))

    def close(self) -> None:
        """End the session, which drops all that it has kept."""
        self.connection.close()

    def keep(self, table: CatalogTable) -> tuple[Rows | None, int]:
        """Keep a table's present rows, and count them. A view that cannot be read gives None."""
        columns = [quoted(name) + ("" if _is_plain(column) else "::text") for name, column in table.columns.items()]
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
        return self.connection.execute(query.encode()).fetchall()[0]


class Tally(Struct, frozen=True):
    """What has become of a table's old rows. The counters are by the column's new name."""

    removed: int = 0
    altered: Counter[str] = field(default_factory=Counter)  # values that are now other ones, or NULL
    emptied: Counter[str] = field(default_factory=Counter)
    # Beside a new warehouse that has had the same replies:
    as_new: Counter[str] = field(default_factory=Counter)  # the altered values that it has too
    lacking: Counter[str] = field(default_factory=Counter)  # NULL as before, where it has a value
    outdated: Counter[str] = field(default_factory=Counter)  # as before, where it has another value


def column_sources(old: CatalogTable, new: CatalogTable) -> dict[str, CatalogColumn]:
    """Return the old column that each new one stands for: the same under any name, or else one of its name."""
    sources = {}
    if old.oid == new.oid:
        by_number = {column.number: column for column in old.columns.values()}
        sources = {name: by_number[column.number] for name, column in new.columns.items() if column.number in by_number}
    for name, column in old.columns.items():
        if name in new.columns and name not in sources and column not in sources.values():
            sources[name] = column
    return sources


class Comparison:
    """Old rows beside new ones. They are paired by the first of `keys` that is unique on both sides, if any is.

    In its SQL, `o` is an old row, `n` a new one, and `f` one of a new warehouse.
    """

    def __init__(self, store: RowStore, old: Rows, new: Rows, keys: list[Sequence[str]], left_out: set[str]) -> None:
        self._store = store
        self._old = old
        self._new = new
        self._sources = column_sources(old.table, new.table)
        self._all_names = [name for name in new.table.columns if name not in left_out]
        self._names = [name for name in self._all_names if name in self._sources]
        self._spellings = {name: self._spelling(name) for name in self._all_names}
        self._key = next((tuple(key) for key in keys if self._is_key(key)), ())

    def tally(self, in_new_warehouse: Rows | None) -> Tally:
        """Count what has become of the old rows, and how they stand beside a new warehouse's."""
        counts = self._counts.copy()
        if in_new_warehouse:
            sides = [self._select(rows, self._all_names) for rows in (self._old, self._new, in_new_warehouse)]
            counts.update(self._beside_by_key(*sides) if self._key else self._beside_by_values(*sides))
        measures = ("altered", "emptied", "as_new", "lacking", "outdated")
        columns = {one: +Counter({name: counts[one, name] for name in self._all_names}) for one in measures}
        return Tally(removed=counts["removed", ""], **columns)

    def diff(self, *, with_examples: bool) -> RowDiff:
        """Return the rows that are added, removed and changed, in the columns that both sides have."""
        diff = RowDiff(self._names, self._key, _EXAMPLES)
        if not self._key:
            (gone, diff.removed), (come, diff.added) = self._unmatched
            return self._fetch(gone, come) if 0 < diff.removed + diff.added <= _MOST_FETCHED else diff
        counts = self._counts
        totals = counts["removed", ""], counts["added", ""], counts["changed", ""]
        if any(totals) and with_examples:
            diff = self._fetch(*self._first_differences())
        diff.removed, diff.added, diff.changed = totals
        diff.columns = +Counter({name: counts["differs", name] for name in self._names})
        return diff

    def count_uncopied(self, dropped: str, copies: Collection[str]) -> int:
        """Count the rows that had a value in a dropped column, and have none in any of its copies."""
        has_no_copy = " AND ".join(f"{quoted(name)} IS NULL" for name in copies)
        had_value = self._old.where(f"{quoted(dropped)} IS NOT NULL")
        if self._key:
            old_keys = self._select(had_value, self._key, is_old=True)
            return self._size(f"({old_keys} INTERSECT {self._select(self._new.where(has_no_copy), self._key)})")
        copied = self._select(self._new.where(f"NOT ({has_no_copy})"), [])
        return max(self._size(self._select(had_value, [])) - self._size(copied), 0)

    @cached_property
    def _counts(self) -> Counter[tuple[str, str]]:
        """There may be a million rows, so they are passed over as seldom as can be."""
        if not self._key:
            return self._count_by_values()
        first = quoted(self._key[0])
        is_pair = f"o.{first} = n.{first}"
        conditions = {("removed", ""): f"n.{first} IS NULL AND o.{first} IS NOT NULL", ("changed", ""): is_pair}
        conditions["added", ""] = f"o.{first} IS NULL"
        for name in self._names:
            conditions["differs", name] = differs = f"{is_pair} AND {_differs(name)}"
            conditions["altered", name] = altered = f"{differs} AND o.{quoted(name)} IS NOT NULL"
            conditions["emptied", name] = f"{altered} AND n.{quoted(name)} IS NULL"
        return self._count(conditions, self._differing_pairs(is_typed=True))

    def _differing_pairs(self, *, is_typed: bool) -> str:
        old, new = (self._select(rows, self._names, is_typed=is_typed) for rows in (self._old, self._new))
        return f"{old} o FULL JOIN {new} n ON {self._joined('o', 'n')} WHERE {' OR '.join(map(_differs, self._names))}"

    def _first_differences(self) -> list[str]:
        """Return SQL for the old and the new side of the first few differing rows of each kind."""
        first = quoted(self._key[0])
        values = [f"coalesce(o.{quoted(name)}, n.{quoted(name)})" for name in self._key]
        order = ", ".join(f"length({value}), {value}" for value in values)
        rank = f"row_number() OVER (PARTITION BY o.{first} IS NULL, n.{first} IS NULL ORDER BY {order})"
        columns = ", ".join(f"{value} AS key_{index}" for index, value in enumerate(values))
        ranked = f"SELECT {columns}, {rank} AS rank FROM {self._differing_pairs(is_typed=False)}"
        keys, _ = self._store.store(f"SELECT * FROM ({ranked}) ranked WHERE rank <= {_EXAMPLES}")
        chosen = ", ".join(f"key_{index}" for index in range(len(values)))
        is_chosen = f"({', '.join(map(quoted, self._key))}) IN (SELECT {chosen} FROM {keys})"
        return [f"{self._select(rows, self._names)} side WHERE {is_chosen}" for rows in (self._old, self._new)]

    def _fetch(self, *sides: str) -> RowDiff:
        columns = [self._new.table.columns[name] for name in self._names]
        texts = ", ".join(f"{quoted(name)}::text" for name in self._names)
        order = ", ".join(f"length({quoted(name)}::text), {quoted(name)}" for name in self._key or self._names)
        parts = []
        for side in sides:
            query = f"SELECT {texts} FROM {side} ORDER BY {order or 'NULL::int'}"
            forms = self._store.connection.execute(query.encode()).fetchall()
            parts.append(RowPart([tuple(map(_shown_form, columns, form)) for form in forms], forms))
        return compare_rows(self._names, parts[:1], parts[1:], self._key, keep=_EXAMPLES)

    @cached_property
    def _unmatched(self) -> list[tuple[str, int]]:
        """The table and the number of the rows that only the old side has, and of those that only the new has."""
        old, new = (self._select(rows, self._names, is_typed=True) for rows in (self._old, self._new))
        return [self._store.store(f"{old} EXCEPT ALL {new}"), self._store.store(f"{new} EXCEPT ALL {old}")]

    def _count_by_values(self) -> Counter[tuple[str, str]]:
        """Without a key, each column's values are compared, whichever rows they stand in."""
        (gone, removed), (come, added) = self._unmatched
        shortfall = max(removed - added, 0)
        counts = Counter({("removed", ""): shortfall})
        for name in self._names if removed and added else ():
            before, after = _values(gone, name), _values(come, name)
            counts["altered", name] = max(self._size(f"({before} EXCEPT ALL {after})") - shortfall, 0)
            counts["emptied", name] = max(self._size(before) - self._size(after) - shortfall, 0)
        return counts

    def _beside_by_key(self, old: str, new: str, fresh: str) -> Counter[tuple[str, str]]:
        conditions = {}
        for name in self._all_names:
            o, n, f = (f"{side}.{quoted(name)}" for side in "onf")
            conditions["as_new", name] = f"{o} IS NOT NULL AND {_differs(name)} AND {f} IS NOT DISTINCT FROM {n}"
            conditions["lacking", name] = f"{o} IS NULL AND {n} IS NULL AND {f} IS NOT NULL"
            conditions["outdated", name] = f"{o} = {n} AND {f} IS DISTINCT FROM {n}"
        rows = f"{fresh} f JOIN {new} n ON {self._joined('f', 'n')} JOIN {old} o ON {self._joined('f', 'o')}"
        return self._count(conditions, rows)

    def _beside_by_values(self, old: str, new: str, fresh: str) -> Counter[tuple[str, str]]:
        missing = max(self._size(fresh) - self._size(new), 0)
        counts: Counter[tuple[str, str]] = Counter()
        for name in self._all_names:
            values, fresh_values = _values(new, name), _values(fresh, name)
            only_here = self._size(f"({values} EXCEPT ALL {fresh_values})")
            only_fresh = self._size(f"({fresh_values} EXCEPT ALL {values})")
            if not (only_here or only_fresh):
                counts["as_new", name] = self._counts["altered", name]
            elif not (self._counts["altered", name] or self._counts["removed", ""]):
                counts["lacking", name] = max(only_fresh - only_here - missing, 0)
                counts["outdated", name] = min(only_here, only_fresh, self._size(_values(old, name)))
        return counts

    def _select(self, rows: Rows, names: Sequence[str], *, is_typed: bool = False, is_old: bool = False) -> str:
        """Return SQL for the rows under the new names, as texts that are equal where the values are."""
        sources = self._sources if is_old or rows is self._old else rows.table.columns
        columns = []
        for name in names:
            source = sources.get(name)
            if source is None:
                value = "NULL::text"
            elif is_typed and self._keeps_type(name):
                value = quoted(source.name)
            else:
                value = f'({self._spellings[name].format(f"{quoted(source.name)}::text")}) COLLATE "C"'
            columns.append(f"{value} AS {quoted(name)}")
        return f"(SELECT {', '.join(columns)} FROM {rows.relation})"

    def _keeps_type(self, name: str) -> bool:
        """Whether the column's values can be compared as they are, which is several times as fast."""
        old, new = self._sources[name], self._new.table.columns[name]
        is_alike = old.full_type == new.full_type or (old.type in _DIGITS and new.type in _DIGITS)
        return is_alike and _is_plain(old) and not (self._old.is_text or self._new.is_text)

    def _spelling(self, name: str) -> str:
        new = self._new.table.columns[name]
        old = self._sources.get(name, new)
        spelling = _same_spelling(old, new)
        if spelling == "{}" or old.type == new.type or (is_number(old) and is_number(new)):
            return spelling
        with suppress(psycopg.Error):  # a file may have converted the values in a way of its own
            for rows, column in ((self._old, old.name), (self._new, name)):
                self._store.one_row(f"SELECT count({spelling.format(f'{quoted(column)}::text')}) FROM {rows.relation}")
            return spelling
        return "{}"

    def _is_key(self, key: Sequence[str]) -> bool:
        if not (key and set(key) <= set(self._names)):
            return False
        old_names = tuple(self._sources[name].name for name in key)
        is_unique_before = old_names == self._old.table.key or self._is_unique(self._old, key)
        return is_unique_before and (tuple(key) == self._new.table.key or self._is_unique(self._new, key))

    def _is_unique(self, rows: Rows, key: Sequence[str]) -> bool:
        values = self._select(rows, key, is_typed=True)
        distinct = f"(SELECT DISTINCT * FROM {values} side WHERE ROW({', '.join(map(quoted, key))}) IS NOT NULL)"
        return self._size(distinct) == self._size(values)

    def _count(self, conditions: dict[tuple[str, str], str], rows: str) -> Counter[tuple[str, str]]:
        """Count the rows that meet each condition. Its key is what it counts, and for which column."""
        counts = [f"count(*) FILTER (WHERE {condition})" for condition in conditions.values()]
        found: list[int] = []
        for start in range(0, len(counts), _MOST_RESULTS):
            found += self._store.one_row(f"SELECT {', '.join(counts[start : start + _MOST_RESULTS])} FROM {rows}")
        return Counter(dict(zip(conditions, found, strict=True)))

    def _size(self, rows: str) -> int:
        return int(self._store.one_row(f"SELECT count(*) FROM {rows} side")[0])

    def _joined(self, left: str, right: str) -> str:
        return " AND ".join(f"{left}.{quoted(name)} = {right}.{quoted(name)}" for name in self._key)


def _differs(name: str) -> str:
    return f"o.{quoted(name)} IS DISTINCT FROM n.{quoted(name)}"


def _values(rows: str, name: str) -> str:
    return f"(SELECT {quoted(name)} FROM {rows} side WHERE {quoted(name)} IS NOT NULL)"


def _shown_form(column: CatalogColumn, text: str | None) -> Any:
    if text is None:
        return None
    if is_number(column):
        with suppress(ArithmeticError):
            number = Decimal(text)
            return number if number.is_finite() and str(number) == text else text
    return {"true": True, "false": False}.get(text, text) if column.type == "boolean" else text


def _same_spelling(old: CatalogColumn, new: CatalogColumn) -> str:
    """SQL around `{}`, the text of a value of either type, that spells equal values alike. It may fail on a value."""
    names = [_type_name(old), _type_name(new)]
    if old.type == new.type and "numeric" not in names:
        return "{}"
    typed = [name for name in names if name not in _TEXTS]
    if not typed:
        return "{}"
    if all(name in _NUMBERS for name in typed):
        through = f"::{names[0]}" if names[0] in _FLOATS else ""
        # A code such as 007 is not the number 7.
        return f"CASE WHEN {{0}} ~ '^0[0-9]' THEN {{0}} ELSE trim_scale({{0}}{through}::numeric)::text END"
    if all(name in _MOMENTS for name in typed):
        return "{}::timestamptz::text"  # loads store a `timestamp` as the clock in UTC, which is this session's zone
    if all(name in _DOCUMENTS for name in typed):
        return "{}::jsonb::text"
    if "boolean" in typed:
        return "{}::boolean::text"
    if names[0] in _TEXTS:
        return "{}::" + names[1].replace("{", "{{").replace("}", "}}") + "::text"
    return "{}"


def is_moment(column: CatalogColumn) -> bool:
    return _type_name(column) in _MOMENTS


def is_number(column: CatalogColumn) -> bool:
    return _type_name(column) in _NUMBERS


def _is_plain(column: CatalogColumn) -> bool:
    """Whether the type is PostgreSQL's own, so that no file can drop it, and equal values of it are the same."""
    names = (*_NUMBERS, *_MOMENTS, "text", "character varying", "boolean", "uuid", "jsonb", "bytea")
    return _type_name(column) in names and not (column.base_type or column.collation)


def is_text(column: CatalogColumn) -> bool:
    return _type_name(column) in _TEXTS


def holds_every_value(old: CatalogColumn, new: CatalogColumn) -> bool:
    """Whether the new type is as wide as the old one."""
    if old.type == new.type:
        return set(old.labels) <= set(new.labels)
    if new.base_type:  # a domain may have checks
        return False
    old_name, new_name = _type_name(old), _type_name(new)
    if old_name.endswith("[]") and new_name.endswith("[]"):
        old_name, new_name = old_name.removesuffix("[]"), new_name.removesuffix("[]")
    old_sizes, new_sizes = _sizes(old), _sizes(new)
    if new_name in _TEXTS:
        return not new_sizes or (old_name in _TEXTS and bool(old_sizes) and old_sizes <= new_sizes)
    if old_name in _DIGITS:
        if new_name in _DIGITS:
            return _DIGITS[old_name] <= _DIGITS[new_name]
        old_name, old_sizes = "numeric", [_DIGITS[old_name], 0]
    if old_name == "numeric" and new_name == "double precision":
        return bool(old_sizes) and old_sizes[0] <= 15
    if old_name == new_name == "numeric" and old_sizes and new_sizes:
        return old_sizes[1] <= new_sizes[1] and old_sizes[0] - old_sizes[1] <= new_sizes[0] - new_sizes[1]
    if new_sizes:
        return old_name == new_name and bool(old_sizes) and old_sizes <= new_sizes
    if old_name in _MOMENTS:
        return new_name in _MOMENTS[1:]
    if old_name in _FLOATS:
        return new_name in ("double precision", "numeric")
    return old_name == new_name or {old_name, new_name} == set(_DOCUMENTS)


def rounds_values(old: CatalogColumn, new: CatalogColumn) -> bool:
    """Whether the new type drops digits of a number or a time. One that is only too small refuses the value."""
    if is_number(old) and is_number(new) and new.type not in _FLOATS:
        return _decimals(new) < _decimals(old)
    is_same_kind = (is_number(old) and is_number(new)) or (is_moment(old) and is_moment(new))
    return is_same_kind and not holds_every_value(old, new)


def _decimals(column: CatalogColumn) -> float:
    sizes = _sizes(column)
    return 0 if _type_name(column) in _DIGITS else sizes[1] if sizes else math.inf


def _type_name(column: CatalogColumn) -> str:
    """The type without its sizes."""
    return re.sub(r"\([-\d,]+\)", "", column.base_type or column.type)


def _sizes(column: CatalogColumn) -> list[int]:
    written = re.search(r"\(([-\d,]+)\)", column.base_type or column.type)
    return [int(size) for size in written[1].split(",")] if written else []
