"""Comparing the API's records with production's rows.

The records are sent to production, so that PostgreSQL gives them the types of the real columns.
"""

from collections.abc import Iterator

from msgspec import Struct

from pytest_haulwork.checks.audit.sourcerows import NamedRows
from pytest_haulwork.contracts.rows.cells import SAMPLE, comparable_rows
from pytest_haulwork.contracts.rows.diff import RowPart, compare_rows
from pytest_haulwork.core import jsontext
from pytest_haulwork.database.sql.names import quoted, text_literal
from pytest_haulwork.database.tables.postgres import PostgresTable
from pytest_haulwork.database.tables.table import Row, parse_rows
from pytest_haulwork.definitions.actions import JsonLoad

# A table without an index on its key is scanned once for each.
_RECORDS_IN_A_QUERY = 50_000


class CountedRows(Struct):
    """A number of rows, with the first few of their keys."""

    count: int = 0
    keys: list[Row] = []
    columns: dict[str, None] = {}  # in which they differ

    def add(self, count: int, keys: list[Row]) -> None:
        """Count more rows, and keep their keys while there is room."""
        self.count += count
        self.keys = [*self.keys, *keys][:SAMPLE]


class ProductionRows:
    """A task's table in production. `load` gives the key, and the column `newest`."""

    def __init__(self, table: PostgresTable, load: JsonLoad) -> None:
        self._database = table.database
        self._table = table.sql_name
        self.columns = table.columns()
        self._key = list(load.keys)
        self._newest = load.newest if load.newest in self.columns else None

    def compare(self, records: NamedRows, *, are_old: bool) -> tuple[CountedRows, CountedRows]:
        """Return the records that production lacks, and those that it holds with other values.

        `are_old` chooses the records that are no later than the table's latest `newest`, or else the rest.
        """
        missing = CountedRows()
        stale = CountedRows()
        if are_old and self._newest not in records.names:
            return missing, stale
        indexes = [records.names.index(name) for name in self._key]
        for start in range(0, len(records.rows), _RECORDS_IN_A_QUERY):
            sent = NamedRows(records.names, records.rows[start : start + _RECORDS_IN_A_QUERY])
            source, stored = self._sides(sent, are_old)
            diff = compare_rows(records.names, [source], [stored], self._key, keep=SAMPLE)
            missing.add(diff.removed, [tuple(row[index] for index in indexes) for row in diff.removed_rows])
            stale.add(diff.changed, [tuple(row[index] for index in indexes) for row, _ in diff.changed_rows])
            stale.columns |= dict.fromkeys(diff.columns)
        return missing, stale

    def deleted(self, markers: NamedRows, kept: NamedRows) -> CountedRows:
        """Return the rows that deletion markers name, unless a later record or a later version has them."""
        matched = [name for name in markers.names if name in self._key]
        test = self._is_same(matched)
        if self._newest in markers.names:
            test += f" AND NOT {self._is_later()}"
        return self._counted(f"EXISTS (SELECT FROM {self._relation(markers)} WHERE {test}) AND {self._is_not_in(kept)}")

    def without_keys(self, keys: NamedRows) -> CountedRows:
        """Return the rows that have none of these keys."""
        return self._counted(self._is_not_in(keys))

    def _sides(self, records: NamedRows, are_old: bool) -> Iterator[RowPart]:
        """The records in production's types, and then its rows of their keys."""
        tests = [f"source.{quoted(name)} IS NOT NULL" for name in self._key]
        same_key = self._is_same(self._key)
        if self._newest in records.names:
            newest = quoted(self._newest or "")
            is_old = f"source.{newest} <= (SELECT max({newest}) FROM {self._table})"
            tests.append(f"({is_old}) IS {'TRUE' if are_old else 'NOT TRUE'}")
            # No load would put a record in place of a later version.
            tests.append(f"NOT EXISTS (SELECT FROM {self._table} AS stored WHERE {same_key} AND {self._is_later()})")
        query = f"""WITH source AS MATERIALIZED (SELECT * FROM {self._relation(records)} WHERE {" AND ".join(tests)})
            SELECT true, {self._selected("source", records.names)} FROM source
            UNION ALL SELECT false, {self._selected("stored", records.names)} FROM {self._table} AS stored
                WHERE EXISTS (SELECT FROM source WHERE {same_key})"""
        found = self._database.execute(query).fetchall()
        columns = [self.columns[name] for name in records.names]
        for is_source in (True, False):
            rows = parse_rows(columns, [row[1:] for row in found if row[0] is is_source])
            yield RowPart(rows, comparable_rows(columns, rows))

    def _counted(self, test: str) -> CountedRows:
        keys = ", ".join(f"to_json(stored.{quoted(name)})" for name in self._key)
        order = ", ".join(f"stored.{quoted(name)}" for name in self._key)
        query = f"SELECT count(*) OVER (), {keys} FROM {self._table} AS stored WHERE {test} ORDER BY {order}"
        rows = self._database.execute(f"{query} LIMIT {SAMPLE}").fetchall()
        return CountedRows(rows[0][0], [row[1:] for row in rows]) if rows else CountedRows()

    def _relation(self, records: NamedRows) -> str:
        columns = ", ".join(f"{quoted(name)} {self.columns[name].declared}" for name in records.names)
        document = text_literal(jsontext.one_line(records.as_json()))
        return f"jsonb_to_recordset({document}) AS source ({columns})"

    def _selected(self, side: str, names: list[str]) -> str:
        return ", ".join(self.columns[name].select_sql(f"{side}.{quoted(name)}") for name in names)

    def _is_same(self, names: list[str]) -> str:
        return " AND ".join(f"stored.{quoted(name)} = source.{quoted(name)}" for name in names)

    def _is_not_in(self, keys: NamedRows) -> str:
        return f"NOT EXISTS (SELECT FROM {self._relation(keys)} WHERE {self._is_same(self._key)})"

    def _is_later(self) -> str:
        newest = quoted(self._newest or "")
        return f"coalesce(stored.{newest} > source.{newest}, false)"
