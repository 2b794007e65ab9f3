"""One table's rows before an upgrade, after it, and in a new warehouse, compared by PostgreSQL."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

import psycopg
from msgspec import Struct, field

from pytest_haulwork.catalog.model import CatalogColumn, CatalogTable, Snapshot
from pytest_haulwork.contracts.rowdiff import RowDiff, RowPart, compare_rows
from pytest_haulwork.sql.names import quoted
from pytest_haulwork.upgrade.retyping import is_number, same_spelling
from pytest_haulwork.upgrade.rows import RowKeeper, Rows

_MOST_READ_ROWS = 20_000  # more are only counted
_EXAMPLES = 3


class Tally(Struct):
    """What has become of the old rows. The counters are by the column's new name."""

    total: int = 0
    removed: int = 0
    held: Counter[str] = field(default_factory=Counter)  # the values that it had
    altered: Counter[str] = field(default_factory=Counter)  # those that are now other ones, or NULL
    emptied: Counter[str] = field(default_factory=Counter)
    lost: Counter[str] = field(default_factory=Counter)  # the altered ones that a new warehouse would not hold either
    lacking: Counter[str] = field(default_factory=Counter)  # NULL as before, where a new warehouse has a value
    outdated: Counter[str] = field(default_factory=Counter)  # as before, where a new warehouse has another value
    dropped_by_loads: int = 0  # removed rows that a new warehouse lacks too
    missing: int = 0  # rows of a new warehouse that the table lacks


def successor_of(old: CatalogTable, catalog: Snapshot, start: Snapshot | None = None) -> CatalogTable | None:
    """The table itself under any name, or one of its name, or one that is new since `start` and has its columns."""
    same = next((table for table in catalog.tables.values() if table.oid == old.oid), None)
    if table := same or catalog.tables.get((old.schema, old.name)):
        return table
    if start is None or old.kind != "table":
        return None
    known = {table.oid for table in start.tables.values()}
    for name, table in catalog.tables.items():
        if table.oid not in known and name not in start.tables and table.columns.keys() >= old.columns.keys():
            return table
    return None


def keys_of(table: CatalogTable) -> list[tuple[str, ...]]:
    """Its unique keys. Those come last that a default fills, since a row that is loaded again gets another one."""
    keys = [key.columns for key in table.unique_keys]
    return sorted(keys, key=lambda key: any(table.columns[name].default for name in key))


def column_sources(old: CatalogTable, new: CatalogTable) -> dict[str, CatalogColumn]:
    """The old column that each new one stands for: the same under any name, or else one of its name."""
    sources = {}
    if old.oid == new.oid:
        by_number = {column.number: column for column in old.columns.values()}
        sources = {name: by_number[column.number] for name, column in new.columns.items() if column.number in by_number}
    for name, column in old.columns.items():
        if name in new.columns and name not in sources and column not in sources.values():
            sources[name] = column
    return sources


class Comparison:
    """The first of `keys` that tells the old rows apart is used to find them again."""

    def __init__(self, keeper: RowKeeper, old: Rows, new: Rows, keys: Iterable[Sequence[str]]) -> None:
        self._keeper = keeper
        self.old = old
        self.new = new
        self.sources = column_sources(old.table, new.table)
        self._spellings = {name: self._spelling(name) for name in new.table.columns}
        self.key = next((tuple(key) for key in keys if self._is_key(key)), ())

    def tally(self, fresh: Rows | None = None) -> Tally:
        """`fresh` are a new warehouse's rows from the same replies, where those are known."""
        tally = Tally()
        if self.key:
            self._tally_by_key(tally, fresh)
        else:
            self._tally_by_values(tally, fresh)
        return tally

    def diff(self, left_out: Collection[str] = ()) -> RowDiff:
        """The rows that are added, removed and changed, in the columns that both sides have."""
        names = [name for name in self.sources if name not in left_out]
        return self._diff(names, self._old_side(names), self._side(self.new, names))

    def _diff(self, names: list[str], old: str, new: str) -> RowDiff:
        key = self.key if set(self.key) <= set(names) else ()
        digest = "SELECT count(*), sum(hashtextextended(ROW(side.*)::text, 0)) FROM {} side"
        digests = [self._keeper.one_row(digest.format(side)) for side in (old, new)]
        if digests[0] == digests[1]:
            return RowDiff(names, key, _EXAMPLES)
        if max(count for count, _ in digests) > _MOST_READ_ROWS:
            return self._counted_diff(names, key, old, new)
        return compare_rows(names, [self._read(names, key, old)], [self._read(names, key, new)], key, keep=_EXAMPLES)

    def _read(self, names: list[str], key: Sequence[str], side: str) -> RowPart:
        order = ", ".join(f"length({quoted(name)}), {quoted(name)}" for name in key or names) or "NULL::int"
        forms = self._keeper.connection.execute(f"SELECT * FROM {side} side ORDER BY {order}".encode()).fetchall()
        columns = [self.new.table.columns[name] for name in names]
        return RowPart([tuple(map(_shown_form, columns, form)) for form in forms], forms)

    def _counted_diff(self, names: list[str], key: Sequence[str], old: str, new: str) -> RowDiff:
        diff = RowDiff(names, key, _EXAMPLES)
        if not key:
            diff.removed, diff.added = self._keeper.one_row(f"SELECT {_surplus(old, new)}, {_surplus(new, old)}")
            return diff
        first = quoted(key[0])
        is_pair = f"o.{first} = n.{first}"
        is_changed = f"{is_pair} AND ROW(o.*) IS DISTINCT FROM ROW(n.*)"
        conditions = [f"n.{first} IS NULL AND o.{first} IS NOT NULL", f"o.{first} IS NULL", is_changed]
        conditions += [f"{is_pair} AND o.{quoted(name)} IS DISTINCT FROM n.{quoted(name)}" for name in names]
        counts = self._count(conditions, f"{old} o FULL JOIN {new} n ON {_joined(key, 'o', 'n')}")
        diff.removed, diff.added, diff.changed, *by_column = counts
        diff.columns.update({name: count for name, count in zip(names, by_column, strict=True) if count})
        return diff

    def _tally_by_key(self, tally: Tally, fresh_rows: Rows | None) -> None:
        names = list(self.new.table.columns)
        old, new, fresh = self._sides(names, fresh_rows)
        first = quoted(self.key[0])
        stays, is_fresh = f"n.{first} IS NOT NULL", f"f.{first} IS NOT NULL"
        rows = f"{old} o LEFT JOIN {new} n ON {_joined(self.key, 'o', 'n')}"
        rows += f" LEFT JOIN {fresh} f ON {_joined(self.key, 'o', 'f')}"
        tally.total, tally.removed, tally.dropped_by_loads = self._count(
            ["true", f"NOT {stays}", f"NOT {stays} AND NOT {is_fresh}"], rows
        )
        # PostgreSQL allows a query 1,664 results.
        for start in range(0, len(names), 200):
            conditions: list[tuple[Counter[str], str, str]] = []
            for name in names[start : start + 200]:
                o, n, f = (f"{side}.{quoted(name)}" for side in "onf")
                altered = f"{stays} AND {o} IS NOT NULL AND {o} IS DISTINCT FROM {n}"
                conditions += [
                    (tally.held, name, f"{o} IS NOT NULL"),
                    (tally.altered, name, altered),
                    (tally.emptied, name, f"{altered} AND {n} IS NULL"),
                    (tally.lost, name, f"{altered} AND NOT ({is_fresh} AND {f} IS NOT DISTINCT FROM {n})"),
                    (tally.lacking, name, f"{stays} AND {o} IS NULL AND {n} IS NULL AND {f} IS NOT NULL"),
                    (tally.outdated, name, f"{is_fresh} AND {o} = {n} AND {f} IS DISTINCT FROM {n}"),
                ]
            counts = self._count([condition for _, _, condition in conditions], rows)
            for (counter, name, _), count in zip(conditions, counts, strict=True):
                counter[name] = count
        if fresh_rows:
            unmatched = f"{fresh} f LEFT JOIN {new} n ON {_joined(self.key, 'f', 'n')}"
            (tally.missing,) = self._count([f"{is_fresh} AND NOT {stays}"], unmatched)

    def _tally_by_values(self, tally: Tally, fresh_rows: Rows | None) -> None:
        """Without a key, each column's values are compared, whichever rows they stand in."""
        sides = self._sides(list(self.new.table.columns), fresh_rows)
        tally.total, now, fresh_count = (self._count(["true"], f"{side} side")[0] for side in sides)
        tally.removed = max(tally.total - now, 0)
        if fresh_rows:
            tally.missing = max(fresh_count - now, 0)
            tally.dropped_by_loads = min(tally.removed, max(tally.total - fresh_count, 0))
        for name in self.new.table.columns:
            column = quoted(name)
            old, new, fresh = (f"(SELECT {column} FROM {side} side WHERE {column} IS NOT NULL)" for side in sides)
            sizes = [f"(SELECT count(*) FROM {values} side)" for values in (old, new, fresh)]
            query = f"SELECT {', '.join(sizes)}, {_surplus(old, new)}, {_surplus(new, fresh)}, {_surplus(fresh, new)}"
            held, holds, fresh_holds, gone, not_fresh, only_fresh = self._keeper.one_row(query)
            tally.held[name] = held
            tally.altered[name] = max(gone - tally.removed, 0)
            tally.emptied[name] = max(held - holds - tally.removed, 0)
            if not fresh_rows or not_fresh or only_fresh:
                tally.lost[name] = tally.altered[name]
            if fresh_rows and not gone:
                tally.lacking[name] = max(fresh_holds - holds - tally.missing, 0)
                tally.outdated[name] = min(not_fresh, only_fresh, held)

    def _sides(self, names: list[str], fresh_rows: Rows | None) -> tuple[str, str, str]:
        nothing = f"(SELECT {', '.join(f'NULL::text AS {quoted(name)}' for name in names)} WHERE false)"
        fresh = self._side(fresh_rows, names) if fresh_rows else nothing
        return self._old_side(names), self._side(self.new, names), fresh

    def _old_side(self, names: Sequence[str]) -> str:
        sources = {name: column.name for name, column in self.sources.items()}
        return self._select(self.old.relation, {name: sources.get(name) for name in names})

    def _side(self, rows: Rows, names: Sequence[str]) -> str:
        return self._select(rows.relation, {name: name if name in rows.table.columns else None for name in names})

    def _select(self, relation: str, sources: dict[str, str | None]) -> str:
        """The rows as text, under the new table's names."""
        columns = []
        for name, source in sources.items():
            value = self._spellings[name].format(f"{quoted(source)}::text") if source else "NULL::text"
            columns.append(f'({value}) COLLATE "C" AS {quoted(name)}')
        return f"(SELECT {', '.join(columns)} FROM {relation})"

    def _spelling(self, name: str) -> str:
        if name not in self.sources:
            return "{}"
        old = self.sources[name]
        new = self.new.table.columns[name]
        spelling = same_spelling(old, new)
        if old.type == new.type or spelling == "{}":
            return spelling
        with suppress(psycopg.Error):  # a file has converted the values in a way of its own
            for rows, column in ((self.old, old.name), (self.new, name)):
                value = spelling.format(f"{quoted(column)}::text")
                self._keeper.one_row(f"SELECT count({value}) FROM {rows.relation}")
            return spelling
        return "{}"

    def _is_key(self, key: Sequence[str]) -> bool:
        if not key or not all(name in self.sources for name in key):
            return False
        if tuple(self.sources[name].name for name in key) == self.old.table.key:
            return True
        listed = ", ".join(map(quoted, key))
        whole = f"SELECT DISTINCT {listed} FROM {self._old_side(key)} side WHERE ROW({listed}) IS NOT NULL"
        query = f"SELECT (SELECT count(*) FROM ({whole}) keys) = (SELECT count(*) FROM {self.old.relation})"
        return bool(self._keeper.one_row(query)[0])

    def _count(self, conditions: list[str], rows: str) -> tuple[int, ...]:
        counts = ", ".join(f"count(*) FILTER (WHERE {condition})" for condition in conditions)
        return self._keeper.one_row(f"SELECT {counts} FROM {rows}")


def _joined(key: Sequence[str], left: str, right: str) -> str:
    return " AND ".join(f"{left}.{quoted(name)} = {right}.{quoted(name)}" for name in key)


def _surplus(rows: str, others: str) -> str:
    """SQL for how many of the rows the others lack."""
    return f"(SELECT count(*) FROM ({rows} EXCEPT ALL {others}) surplus)"


def _shown_form(column: CatalogColumn, text: str | None) -> Any:
    if text is None:
        return None
    if is_number(column):
        with suppress(ArithmeticError):
            number = Decimal(text)
            return number if number.is_finite() and str(number) == text else text
    return {"true": True, "false": False}.get(text, text) if column.type == "boolean" else text
