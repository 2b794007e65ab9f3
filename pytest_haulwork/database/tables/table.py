"""What both kinds of table offer: their columns and rows, the steps of a load, and the faults that refuse a row."""

from abc import ABC, abstractmethod
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from datetime import UTC, tzinfo
from typing import Any, Generic, Protocol, TypeVar

from msgspec import Struct
from msgspec.structs import astuple

from pytest_haulwork import HaulworkError
from pytest_haulwork.core.findings import DataFault, Position
from pytest_haulwork.core.masking import show, show_value
from pytest_haulwork.core.sqlstates import FOREIGN_KEY, MISREAD
from pytest_haulwork.definitions.actions import LoadColumn
from pytest_haulwork.definitions.columns.kind import BadValue, Kind, convert_each
from pytest_haulwork.definitions.columns.types import kind_of_type
from pytest_haulwork.definitions.sqlnames import sql_name
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.definitions.yamlfile import Map
from pytest_haulwork.rules.codes import with_own_runner

Row = tuple[Any, ...]
# Takes the numbers of some of a load's rows, and the names of columns. Gives the values as the table would hold them.
ReadRows = Callable[[Sequence[int], Sequence[str]], Mapping[int, Row]]

ROWS_IN_A_PART = 1000


class Load(Struct, frozen=True):
    """How rows are put into a table."""

    columns: tuple[LoadColumn, ...]
    keys: tuple[str, ...]
    strategy: str
    source: Map  # the action, whose lines the findings name
    newest: str | None = None  # a row never replaces one that has a later value in this column
    within: tuple[str, ...] = ()  # `replace` deletes only among the rows whose values in these columns came
    has_markers: bool = False  # whether some records may delete rows
    is_late: bool = False  # the table has had a later read, so only `newest` can touch a stored row
    needs_written_sql: bool = False  # for `Merged.written_sql`, which rules out the quickest way to append

    @property
    def where(self) -> Position:
        return self.source.at("do")

    @property
    def value_columns(self) -> tuple[LoadColumn, ...]:
        """The columns that get a value, as opposed to an SQL expression."""
        return tuple(column for column in self.columns if not column.type.is_raw)

    @property
    def replaces(self) -> bool:
        """Whether it deletes the rows that do not come."""
        return self.strategy == "replace" and not self.is_late

    @property
    def keeps_stored_rows(self) -> bool:
        """Whether it only adds rows, because it is late and has no `newest` to tell which version is later."""
        return self.is_late and not self.newest


class Stored(Struct, frozen=True):
    """What a load has done, in rows."""

    rows: int = 0  # written, whether they differ or not
    added: int = 0
    changed: int = 0
    deleted: int = 0

    def __add__(self, other: "Stored") -> "Stored":
        return Stored(*map(sum, zip(astuple(self), astuple(other), strict=True)))


class RowOrigins:
    """Which record each row came from, in a few bytes a row."""

    def __init__(self, noun: str = "record") -> None:
        self._noun = noun
        self._file_starts: list[int] = []
        self._files: list[tuple[str, dict[str, Any]]] = []
        self._page_starts = array("Q")
        self.record_numbers = array("I")

    def start_file(self, name: str, params: dict[str, Any]) -> None:
        """Note that the rows from here on come from this file, which was fetched with these params."""
        self._file_starts.append(len(self.record_numbers))
        self._files.append((name, params))

    def start_page(self) -> None:
        """Note that the rows from here on come from another reply, or another page of a file."""
        self._page_starts.append(len(self.record_numbers))

    def page_of(self, row: int) -> int:
        """Return a number that the rows of one page share."""
        return bisect_right(self._page_starts, row)

    def describe(self, row: int) -> str:
        """Return where a row came from, such as "record 3 of r.json"."""
        name, params = self._files[bisect_right(self._file_starts, row) - 1]
        return self.describe_record(self.record_numbers[row], name, params)

    def describe_record(self, number: int, name: str, params: dict[str, Any]) -> str:
        """Return the same words for a record that has no row."""
        origin = f"{self._noun} {number} of {name}"
        return f"{origin} (params {show(params)})" if params else origin


class Batch(Struct):
    """Converted values, a list for each of a load's `value_columns`."""

    columns: list[list[Any]]
    first_row: int
    size: int
    origins: RowOrigins

    @property
    def rows(self) -> range:
        """The numbers of its rows in the load."""
        return range(self.first_row, self.first_row + self.size)

    def describe(self, index: int) -> str:
        return self.origins.describe(self.first_row + index)

    @staticmethod
    def empty(width: int) -> "Batch":
        return Batch([[] for _ in range(width)], 0, 0, RowOrigins())

    def extend(self, following: "Batch") -> None:
        for values, more in zip(self.columns, following.columns, strict=True):
            values += more
        self.size += following.size
        self.origins = following.origins


class Selectors(Struct):
    """Values of some of a load's columns. Each row of them picks the table's rows that have those values."""

    columns: tuple[LoadColumn, ...]
    batch: Batch


class Markers(Selectors):
    """Records that delete rows. They hold the key, or a parent's part of it, and may hold `newest`."""

    rows_before: list[int]  # how many of the load's rows came before each


class Removals(Struct):
    """What a load deletes, as `deleted` and `within` say."""

    markers: list[Markers] = []
    scopes: Selectors | None = None  # the values that came in the columns of `within`, and a parent's `newest`
    scope_is_one_parent: bool = True  # unless the key tells several parents apart that share their `within`


class TableColumn(Struct, frozen=True):
    """A column as the table has it."""

    name: str
    declared: str  # the SQL type, which may be a domain
    base: str  # the type under any domain, without its size and []
    is_array: bool = False
    length: int | None = None  # of text
    precision: int | None = None  # the most digits of a number
    scale: int | None = None  # how many of those come after the point
    not_null: bool = False
    has_default: bool = False
    zone: tzinfo = UTC  # in which a time without an offset is read
    reads_month_first: bool = False  # in a date that is not ISO 8601

    @property
    def kind(self) -> Kind:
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
        names = [column.name for column in load.value_columns]
        self._key_indexes = {name: index for index, name in enumerate(names) if name in nullable_keys}
        self._unread = self._read()

    def __iter__(self) -> Iterator[Batch]:
        return self._unread

    def _read(self) -> Iterator[Batch]:
        for batch in self.reader.batches():
            self.size += batch.size
            self.origins = batch.origins
            for name, index in self._key_indexes.items():
                if name not in self.first_nulls and None in batch.columns[index]:
                    self.first_nulls[name] = batch.first_row + batch.columns[index].index(None)
            yield batch
        self.removals = self.reader.removals()


class Matches(Struct, frozen=True):
    """Which of a load's rows share a key, with each other or with a stored row. Outdated rows are left out."""

    repeated_keys: list[list[int]]  # for each key that comes more than once, the numbers of its rows in order
    read_incoming: ReadRows  # for rows that share a key
    read_stored: ReadRows  # the table's row for each incoming one that has it; only before the merge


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

    @abstractmethod
    def merge(self) -> Merged:
        """Write the rows, with the result of storing them one by one."""

    def _start_reading(self) -> Reading[R]:
        return Reading(self._new_reader(self.layout), self.load, self.nullable_keys)

    @abstractmethod
    def _find_matches(self) -> Matches: ...


class Table(Protocol):
    """A task's table."""

    def columns(self) -> dict[str, TableColumn]: ...
    def count(self) -> int: ...
    def is_empty(self) -> bool: ...

    def stage(self, load: Load, new_reader: Callable[[Layout], R]) -> AbstractContextManager[Staged[R]]:
        """Open the transaction of a load. It stores every row or, if anything raises, none.

        `new_reader` is called again where the table has to read the rows a second time.
        """

    def limits(self) -> dict[str, str]:
        """Return each column's CHECKs, its domain's, and its enum's labels, as SQL."""

    def rows(self, names: Sequence[str], limit: int | None = None) -> list[Row]:
        """Return the named columns of all rows, or of at most `limit`."""

    def parts(self, columns: Sequence[TableColumn]) -> Iterator[list[Row]]:
        """Yield all rows, ROWS_IN_A_PART at a time."""


def rows_as_dicts(table: Table) -> list[dict[str, Any]]:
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


class Doubt(HaulworkError):
    """A value that only PostgreSQL can judge. The in-process table is left as it was before the load."""

    def __init__(self, column: LoadColumn, value: Any, place: str = "") -> None:
        shown = show_value(value, column.name)
        super().__init__(f"only PostgreSQL can say how column `{column.name}` would store {shown}")
        self.where: Position = column.where
        self.details = [f"in {place}"] if place else []


class MissingParent(DataFault):
    """A row refers to one that another table, or its own, does not have."""

    sqlstate = FOREIGN_KEY
    parent = ""  # as schema.table


def cannot_hold(
    task: Task, column: LoadColumn, target: TableColumn, value: Any, why: BadValue, origin: str
) -> DataFault:
    """Return the fault for a value that its column refuses. Give `value` as the reply had it."""
    remedy = _format_remedy(task, column, target, value, why) or why.remedy
    message = f"column `{column.name}` cannot hold {show_value(value, column.name)}: {why}"
    fault = DataFault(column.where, message, remedy, f"in {origin}")
    fault.columns = (column.name,)
    fault.sqlstate = why.sqlstate
    return fault


def _format_remedy(task: Task, column: LoadColumn, target: TableColumn, value: Any, why: BadValue) -> str | None:
    if column.type.format or why.sqlstate not in MISREAD:
        return None
    example = value[0] if isinstance(value, list) and value else value
    written_as = target.kind.format_for(example)
    if written_as is None:
        return None
    remedy = f"tell the column how to read it, such as with `format: {written_as}`"
    if column.type.kind is not target.kind:
        brackets = "[]" if column.type.is_array else ""
        remedy += f" and `type: {target.kind.name}{brackets}`"
    return with_own_runner(task.runner, remedy)


def parse_rows(columns: Sequence[TableColumn], rows: Iterable[Row]) -> list[Row]:
    """Return rows that were read with `TableColumn.select_sql` as Python's values."""
    cells = zip(*rows, strict=True)
    values = [apply_to_items(column, column.kind.parse, texts) for column, texts in zip(columns, cells, strict=False)]
    return list(zip(*values, strict=True))
