"""Counting the rows that break a table check, in the process or in PostgreSQL, which sends back only a sample."""

from collections import Counter
from itertools import compress
from typing import TYPE_CHECKING

from msgspec import Struct

from pytest_haulwork.contracts.rows.cells import SAMPLE, comparable_rows
from pytest_haulwork.contracts.table.conditions import Condition, comparable_sql
from pytest_haulwork.core.findings import Fault, Finding, Position, suggest
from pytest_haulwork.database.sql.names import quoted, quoted_table
from pytest_haulwork.database.tables.table import Row, Table, TableColumn, find_column
from pytest_haulwork.definitions.columns.numbers import DECIMAL, INT
from pytest_haulwork.definitions.columns.texts import TEXT
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.definitions.testfiles.contract import Reference

if TYPE_CHECKING:
    from pytest_haulwork.database.sql.database import Database

_COUNTS_IN_A_SCAN = 1000  # a query has at most 1,664 columns

# Rows of a table that inherits from this one are outside its indexes.
_HAS_UNIQUE_INDEX = """SELECT FROM pg_catalog.pg_index JOIN pg_catalog.pg_class c ON c.oid = indrelid
    WHERE indrelid = to_regclass(%s) AND indisunique AND indisvalid AND indimmediate
        AND indpred IS NULL AND indexprs IS NULL AND (relkind = 'p' OR NOT relhassubclass)
        AND indkey::int2[] <@ ARRAY(
            SELECT attnum FROM pg_catalog.pg_attribute WHERE attrelid = indrelid AND attname = ANY(%s::name[]))"""


class MemoryRowCounter(Struct, frozen=True):
    """Counts and samples the rows that break a check. A sample has at most SAMPLE rows, with the named columns."""

    table: Table

    def count(self, conditions: list[Condition]) -> tuple[int, list[int]]:
        """Return the number of rows, and for each condition the number that break it."""
        return self.table.count(), [sum(self._breaches(condition)) for condition in conditions]

    def sample(self, condition: Condition, names: list[str]) -> list[Row]:
        return list(compress(self.table.rows(names), self._breaches(condition)))[:SAMPLE]

    def count_duplicates(self, key: list[TableColumn]) -> tuple[int, int]:
        """Return how many values of a key are repeated, and in how many rows. A key with a NULL is no value."""
        repeated = _repeated(self._values_of(key))
        return len(repeated), sum(repeated.values())

    def sample_duplicates(self, key: list[TableColumn], names: list[str]) -> list[Row]:
        """Return some rows whose key is repeated. Rows that share a value are next to each other."""
        values = self._values_of(key)
        groups: dict[Row, list[Row]] = {value: [] for value in _repeated(values)}
        for value, row in zip(values, self.table.rows(names), strict=True):
            if value in groups:
                groups[value].append(row)
        return [row for group in groups.values() for row in group][:SAMPLE]

    def _breaches(self, condition: Condition) -> list[bool]:
        return condition.breaches([value for (value,) in self.table.rows([condition.column.name])])

    def _values_of(self, key: list[TableColumn]) -> list[Row]:
        return comparable_rows(key, self.table.rows([column.name for column in key]))


def _repeated(values: list[Row]) -> dict[Row, int]:
    return {value: times for value, times in Counter(values).items() if times > 1 and None not in value}


class SqlRowCounter(Struct, frozen=True):
    """Answers as MemoryRowCounter does, by queries. It raises Fault at `where` for what PostgreSQL refuses."""

    database: "Database"
    task: Task
    where: Position
    relation: str  # SQL for the rows to count

    def count(self, conditions: list[Condition]) -> tuple[int, list[int]]:
        counters = ["count(*)", *(f"count(*) FILTER (WHERE {condition.sql()})" for condition in conditions)]
        counts: list[int] = []
        for start in range(0, len(counters), _COUNTS_IN_A_SCAN):
            listed = ", ".join(counters[start : start + _COUNTS_IN_A_SCAN])
            counts += self._fetch(f"SELECT {listed} FROM {self.relation}")[0]
        return counts[0], counts[1:]

    def sample(self, condition: Condition, names: list[str]) -> list[Row]:
        return self._sample(names, condition.sql())

    def count_duplicates(self, key: list[TableColumn]) -> tuple[int, int]:
        if self._is_surely_unique(key):
            return 0, 0
        groups = repeated_values(self.relation, key, "count(*)")
        ((values, rows),) = self._fetch(f"SELECT count(*), coalesce(sum(size), 0) FROM ({groups}) AS groups (size)")
        return values, int(rows)

    def sample_duplicates(self, key: list[TableColumn], names: list[str]) -> list[Row]:
        value = ", ".join(map(comparable_sql, key))
        is_repeated = f"({value}) IN ({repeated_values(self.relation, key, value)} LIMIT {SAMPLE})"
        return self._sample(names, f"{is_repeated} ORDER BY {value}")

    def _sample(self, names: list[str], clause: str) -> list[Row]:
        return self._fetch(f"SELECT {_as_json(names)} FROM {self.relation} WHERE {clause} LIMIT {SAMPLE}")

    def _is_surely_unique(self, key: list[TableColumn]) -> bool:
        """Whether an index, or a count of one column's values, shows that a key is unique. Grouping is slower."""
        if self._fetch(_HAS_UNIQUE_INDEX, (self.relation, [column.name for column in key])):
            return True
        if len(key) > 1:
            return False
        value = comparable_sql(key[0])
        if key[0].kind is TEXT and not key[0].is_array:  # texts differ where their hashes do, and those sort faster
            value = f"pg_catalog.hashtextextended({value}, 0)"
        query = f"SELECT count({quoted(key[0].name)}) = count(DISTINCT {value}) FROM {self.relation}"
        return self._fetch(query) == [(True,)]

    def _fetch(self, query: str, params: tuple[object, ...] | None = None) -> list[Row]:
        import psycopg

        from pytest_haulwork.database.sql.database import fault_from, remedy_for

        try:
            with self.database.trial():
                return self.database.execute(query, params).fetchall()
        except psycopg.Error as error:
            lead = f"{self.task.table_name} cannot be checked"
            raise fault_from(error, self.where, lead, remedy_for(error)) from None


def repeated_values(table: str, key: list[TableColumn], selected: str) -> str:
    """Return a query with a row for each value of the key that occurs more than once."""
    is_whole = " AND ".join(f"{quoted(column.name)} IS NOT NULL" for column in key)
    value = ", ".join(map(comparable_sql, key))
    return f"SELECT {selected} FROM {table} WHERE {is_whole} GROUP BY {value} HAVING count(*) > 1"


def _as_json(names: list[str]) -> str:
    """Return a select list with each column as JSON, which every type can be shown in."""
    return ", ".join(f"to_json({quoted(name)}) AS shown_{number}" for number, name in enumerate(names))


def target_columns(database: "Database", reference: Reference, target: Task) -> list[TableColumn]:
    """Return the columns that a reference names in the target's table. Raises Fault if one is missing."""
    from pytest_haulwork.database.tables.traits import read_columns

    known = read_columns(database, quoted_table(target))
    if not known:
        message = f"the reference needs the table {target.table_name}, and there is no such table"
        raise Fault(reference.where, message, f"run {target.id} first, or correct the reference")
    found = []
    for name in reference.target_columns:
        if (column := find_column(known, name)) is None:
            message = f"{target.id} has no column `{name}`"
            raise Fault.of([Finding(reference.where, message, suggest(name, known), structural=True)])
        found.append(column)
    return found


def count_orphans(
    database: "Database", task: Task, own: list[TableColumn], target: Task, theirs: list[TableColumn], shown: list[str]
) -> tuple[int, list[Row]]:
    """Return how many rows have values that the target lacks, and some of them. As in a foreign key, NULLs pass."""
    is_list = len(own) == 1 and own[0].is_array and not theirs[0].is_array
    values = ["listed.item"] if is_list else [f"own.{quoted(column.name)}" for column in own]
    is_same = " AND ".join(map(_equality, values, own, theirs))
    tests = [f"{value} IS NOT NULL" for value in values]
    is_orphan = " AND ".join([*tests, f"NOT EXISTS (SELECT FROM {quoted_table(target)} AS other WHERE {is_same})"])
    if is_list:
        is_orphan = f"EXISTS (SELECT FROM unnest(own.{quoted(own[0].name)}) AS listed (item) WHERE {is_orphan})"
    query = f"SELECT count(*) OVER (), {_as_json(shown)} FROM {quoted_table(task)} AS own WHERE {is_orphan}"
    with database.trial():
        rows = database.execute(f"{query} LIMIT {SAMPLE}").fetchall()
    return rows[0][0] if rows else 0, [row[1:] for row in rows]


def _equality(value: str, own: TableColumn, theirs: TableColumn) -> str:
    """Return SQL that compares a value with the other table's. An API may give one id as a number and as text."""
    is_comparable = own.base == theirs.base or {own.kind, theirs.kind} <= {INT, DECIMAL}
    cast = "" if is_comparable else "::text"
    return f"other.{quoted(theirs.name)}{cast} = {value}{cast}"
