"""Counting the rows that break a table check in PostgreSQL, which sends back only the sample."""

import psycopg

from pytest_haulwork.contracts.rows.cells import SAMPLE
from pytest_haulwork.contracts.table.conditions import Condition, comparable_sql
from pytest_haulwork.contracts.table.counting import Duplicates
from pytest_haulwork.core.findings import Position
from pytest_haulwork.database.sql.database import Database, fault_from, remedy_for
from pytest_haulwork.database.sql.names import quoted, quoted_table
from pytest_haulwork.database.tables.table import Row, TableColumn
from pytest_haulwork.definitions.columns.texts import TEXT
from pytest_haulwork.definitions.task import Task

_COUNTS_IN_A_SCAN = 1000  # a query has at most 1,664 columns

# Rows of a table that inherits from this one are outside its indexes.
_HAS_UNIQUE_INDEX = """SELECT FROM pg_catalog.pg_index JOIN pg_catalog.pg_class c ON c.oid = indrelid
    WHERE indrelid = to_regclass(%s) AND indisunique AND indisvalid AND indimmediate
        AND indpred IS NULL AND indexprs IS NULL AND (relkind = 'p' OR NOT relhassubclass)
        AND indkey::int2[] <@ ARRAY(
            SELECT attnum FROM pg_catalog.pg_attribute WHERE attrelid = indrelid AND attname = ANY(%s::name[]))"""


class SqlRowCounter:
    """A RowCounter that queries a task's table. It raises Fault at `where` for what PostgreSQL refuses."""

    def __init__(self, database: Database, task: Task, where: Position, relation: str | None = None) -> None:
        self._database = database
        self._task = task
        self._table = relation or quoted_table(task)
        self._where = where

    def count(self, conditions: list[Condition]) -> tuple[int, list[int]]:
        """Count the rows and the breaches of up to a thousand conditions in each scan."""
        counters = ["count(*)", *(f"count(*) FILTER (WHERE {condition.sql()})" for condition in conditions)]
        counts: list[int] = []
        for start in range(0, len(counters), _COUNTS_IN_A_SCAN):
            listed = ", ".join(counters[start : start + _COUNTS_IN_A_SCAN])
            counts += self._fetch(f"SELECT {listed} FROM {self._table}")[0]
        return counts[0], counts[1:]

    def sample(self, condition: Condition, names: list[str]) -> list[Row]:
        """Return some rows that break a condition, as JSON values."""
        return self._fetch(f"SELECT {select_as_json(names)} FROM {self._table} WHERE {condition.sql()} LIMIT {SAMPLE}")

    def count_duplicates(self, key: list[TableColumn]) -> Duplicates:
        """Count the repeated values of a key by grouping, unless a cheaper test shows that there are none."""
        if self._is_surely_unique(key):
            return Duplicates(0, 0)
        groups = repeated_values(self._table, key, "count(*)")
        ((values, rows),) = self._fetch(f"SELECT count(*), coalesce(sum(size), 0) FROM ({groups}) AS groups (size)")
        return Duplicates(values, int(rows))

    def sample_duplicates(self, key: list[TableColumn], names: list[str]) -> list[Row]:
        """Return some rows whose key is repeated, in the order of that key."""
        value = ", ".join(map(comparable_sql, key))
        is_repeated = f"({value}) IN ({repeated_values(self._table, key, value)} LIMIT {SAMPLE})"
        return self._fetch(
            f"SELECT {select_as_json(names)} FROM {self._table} WHERE {is_repeated} ORDER BY {value} LIMIT {SAMPLE}"
        )

    def _is_surely_unique(self, key: list[TableColumn]) -> bool:
        """Whether an index, or a count of one column's values, shows that a key is unique. Grouping is slower."""
        if self._fetch(_HAS_UNIQUE_INDEX, (self._table, [column.name for column in key])):
            return True
        if len(key) > 1:
            return False
        value = comparable_sql(key[0])
        if key[0].kind is TEXT and not key[0].is_array:  # texts differ where their hashes do, and those sort faster
            value = f"pg_catalog.hashtextextended({value}, 0)"
        query = f"SELECT count({quoted(key[0].name)}) = count(DISTINCT {value}) FROM {self._table}"
        return self._fetch(query) == [(True,)]

    def _fetch(self, query: str, params: tuple[object, ...] | None = None) -> list[Row]:
        try:
            with self._database.trial():
                return self._database.execute(query, params).fetchall()
        except psycopg.Error as error:
            lead = f"{self._task.table_name} cannot be checked"
            raise fault_from(error, self._where, lead, remedy_for(error)) from None


def repeated_values(table: str, key: list[TableColumn], selected: str) -> str:
    """Return a query with a row for each value of the key that occurs more than once."""
    is_whole = " AND ".join(f"{quoted(column.name)} IS NOT NULL" for column in key)
    value = ", ".join(map(comparable_sql, key))
    return f"SELECT {selected} FROM {table} WHERE {is_whole} GROUP BY {value} HAVING count(*) > 1"


def select_as_json(names: list[str]) -> str:
    """Return a select list with each column as JSON, which every type can be shown in."""
    return ", ".join(f"to_json({quoted(name)}) AS shown_{number}" for number, name in enumerate(names))
