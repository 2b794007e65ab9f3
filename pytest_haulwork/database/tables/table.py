"""What both kinds of table offer: their columns, their rows, and the steps of a load."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from datetime import UTC, tzinfo
from itertools import islice
from typing import Any, Generic, Protocol, TypeVar

from msgspec import Struct

from pytest_haulwork.database.tables.load import Batch, Load, Removals, RowOrigins, Stored
from pytest_haulwork.definitions.columns.kind import Kind, convert_each
from pytest_haulwork.definitions.columns.types import kind_of_type
from pytest_haulwork.definitions.sqlnames import sql_name

Row = tuple[Any, ...]
# Takes the numbers of some of a load's rows, and the names of columns. Gives the values as the table would hold them.
ReadRows = Callable[[Sequence[int], Sequence[str]], Mapping[int, Row]]

ROWS_IN_A_PART = 1000


class TableColumn(Struct, frozen=True):
    """A column as the table has it."""

    name: str
    declared: str  # the SQL type, which may be a domain
    base: str  # the type under any domain, without its size and []
    is_array: bool = False
    length: int | None = None  # of text
    precision: int | None = None
    scale: int | None = None
    not_null: bool = False
    has_default: bool = False
    zone: tzinfo = UTC  # in which a time without an offset is read
    reads_month_first: bool = False  # in a date that is not ISO 8601

    @property
    def kind(self) -> Kind:
        """The family of types that the column's belongs to."""
        return kind_of_type(self.base)

    @property
    def required(self) -> bool:
        """Whether each new row must give it a value."""
        return self.not_null and not self.has_default

    @property
    def bounds(self) -> tuple[int, int] | None:
        """The least and the greatest whole number that fit."""
        return self.kind.bounds(self)

    def select_sql(self, expression: str) -> str:
        """Return SQL that reads an expression of this column's type in the form that its kind parses."""
        return self.kind.select_sql(expression, "[]" if self.is_array else "")


class Layout(Struct, frozen=True):
    """The table's columns and key, as they are when a load begins."""

    columns: dict[str, TableColumn]
    key: tuple[str, ...]  # the columns that rows merge on; none where rows are appended
    has_constraint: bool  # whether it has `ak_<table>_4_uniq`, which is then the key
    merges_nulls: bool = False  # NULLS NOT DISTINCT
    stores_all: bool = True  # false where a trigger, a view or the like may move, drop or hide a row


class Reader(Protocol):
    """Reads a load's rows, once. It must not use the table."""

    def batches(self) -> Iterator[Batch]:
        """Yield the rows in order, converted for the table's columns."""

    def removals(self) -> Removals:
        """Return what the load deletes. It is called once, after the last batch."""


R = TypeVar("R", bound=Reader, covariant=True)


class Reading(Generic[R]):
    """One pass over a reader's batches, and what was noted on the way."""

    def __init__(self, reader: R, load: Load, nullable_keys: Sequence[str]) -> None:
        self.reader = reader
        self.size = 0
        self.origins = RowOrigins()
        self.removals = Removals()
        self.first_nulls: dict[str, int] = {}  # the first row with a NULL in each of `nullable_keys`
        self.is_spent = False  # whether batches have been handed out, and so cannot be had again
        names = [column.name for column in load.value_columns]
        self._key_indexes = {name: index for index, name in enumerate(names) if name in nullable_keys}
        self._peeked: list[Batch] = []
        self._unread = self._read()

    def peek(self, count: int) -> list[Batch]:
        """Return the first batches, and keep them for iteration. If there are fewer, the reading is complete."""
        self._peeked = list(islice(self._unread, count))
        return self._peeked.copy()

    def __iter__(self) -> Iterator[Batch]:
        self.is_spent = True
        while self._peeked:
            yield self._peeked.pop(0)
        yield from self._unread

    def _read(self) -> Iterator[Batch]:
        for batch in self.reader.batches():
            self.size += batch.size
            self.origins = batch.origins
            for name, index in self._key_indexes.items():
                if name not in self.first_nulls and None in batch.columns[index]:
                    self.first_nulls[name] = batch.first_row + batch.columns[index].index(None)
            yield batch
        self.removals = self.reader.removals()


def _no_rows(rows: Sequence[int], names: Sequence[str]) -> dict[int, Row]:
    return {}


class Matches(Struct, frozen=True):
    """Which of a load's rows share a key, with each other or with a stored row. Outdated rows are left out."""

    repeated_keys: list[list[int]] = []  # for each key that comes more than once, the numbers of its rows in order
    read_incoming: ReadRows = _no_rows  # for rows that share a key
    read_stored: ReadRows = _no_rows  # the table's row for each incoming one that has it; only before the merge


class EarlyChild(Struct, frozen=True):
    """A row that refers to a later row of the same load, and so could not have been stored on its own."""

    foreign_key: str
    row: int | None  # None where PostgreSQL does not show the key


class Merged(Struct, frozen=True):
    """What a merge has done, and what only the merge could find out. It is not committed yet."""

    stored: Stored
    repeated_keys: list[list[int]] = []  # as in `Matches`, but after the table's triggers and defaults
    early_child: EarlyChild | None = None
    written_sql: str | None = None  # in PostgreSQL, a FROM item for the written rows; it may lack unloaded columns


class Staged(ABC, Generic[R]):
    """One load inside its transaction. Call `read`, then `merge`; in between, `match` says what will be replaced."""

    reading: Reading[R]  # complete after `read`

    def __init__(self, load: Load, layout: Layout, new_reader: Callable[[Layout], R]) -> None:
        self.load = load
        self.layout = layout
        self._new_reader = new_reader
        self._matches: Matches | None = None

    @property
    def nullable_keys(self) -> list[str]:
        """The key columns in which a NULL would make each run add the row again."""
        layout = self.layout
        if self.load.strategy != "merge" or layout.merges_nulls:  # `replace` deletes such rows each time
            return []
        return [name for name in layout.key if not layout.columns[name].not_null]

    @abstractmethod
    def read(self) -> None:
        """Take in all the rows. A value that the table refuses is not raised here, but by `match`."""

    def match(self) -> Matches:
        """Return which rows share a key. The first call raises DataFault or Doubt for a value that does not fit."""
        if self._matches is None:
            self._matches = self._find_matches()
        return self._matches

    def merge(self) -> Merged:
        """Write the rows, with the result of storing them one by one."""
        return self._merge(self.match().repeated_keys)

    def _start_reading(self) -> Reading[R]:
        return Reading(self._new_reader(self.layout), self.load, self.nullable_keys)

    @abstractmethod
    def _find_matches(self) -> Matches: ...

    @abstractmethod
    def _merge(self, repeated_keys: list[list[int]]) -> Merged: ...


class Table(Protocol):
    """A task's table."""

    def columns(self) -> dict[str, TableColumn]:
        """Return the table's columns by name."""

    def stage(self, load: Load, new_reader: Callable[[Layout], R]) -> AbstractContextManager[Staged[R]]:
        """Open the transaction of a load. It stores every row or, if anything raises, none.

        `new_reader` is called again where the table has to read the rows a second time.
        """

    def limits(self) -> dict[str, str]:
        """Return each column's CHECKs, its domain's, and its enum's labels, as SQL."""

    def count(self) -> int:
        """Return the number of rows."""

    def is_empty(self) -> bool:
        """Whether the table has no row."""

    def rows(self, names: Sequence[str], limit: int | None = None) -> list[Row]:
        """Return the named columns of all rows, or of at most `limit`."""

    def parts(self, columns: Sequence[TableColumn]) -> Iterator[list[Row]]:
        """Yield all rows, ROWS_IN_A_PART at a time."""


def rows_as_dicts(table: Table) -> list[dict[str, Any]]:
    """Return all rows of a table, each by its columns' names."""
    names = list(table.columns())
    return [dict(zip(names, row, strict=True)) for row in table.rows(names)] if names else []


def find_column(columns: dict[str, TableColumn], written: str) -> TableColumn | None:
    """Return the column that a user means by a name, or None."""
    return columns.get(written) or columns.get(sql_name(written))


def apply_to_items(column: TableColumn, change: Callable[[Any], Sequence[Any]], values: Sequence[Any]) -> Sequence[Any]:
    """Apply a function to a column's values or, if those are arrays, to the items of each."""
    if not column.is_array:
        return change(values)

    def change_items(items: list[Any]) -> list[Any]:
        if items and isinstance(items[0], list):  # a further dimension
            return convert_each(change_items, items)
        return list(change(items))

    return convert_each(change_items, values)
