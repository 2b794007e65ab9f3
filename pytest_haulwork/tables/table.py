"""What the engine needs from a table, in the process or in PostgreSQL."""

from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

from msgspec import Struct

from pytest_haulwork.columns.kind import BadValue, Kind, each
from pytest_haulwork.columns.kinds import kind_of_type
from pytest_haulwork.core.findings import DataFault
from pytest_haulwork.core.masking import show
from pytest_haulwork.definitions.actions.jsonload import Column, JsonLoad
from pytest_haulwork.definitions.coltypes import sql_name

Row = tuple[Any, ...]


class TableColumn(Struct, frozen=True):
    name: str
    declared: str  # the SQL type, which may be a domain
    base: str  # the type under any domain, without its size and []
    is_array: bool = False
    length: int | None = None  # of text
    precision: int | None = None
    scale: int | None = None
    required: bool = False  # NOT NULL, with no default

    @property
    def kind(self) -> Kind:
        return kind_of_type(self.base)

    @property
    def bounds(self) -> tuple[int, int] | None:
        """The least and the greatest whole number that fit."""
        return self.kind.bounds(self)


class Origins:
    """Which record each row came from, in a few bytes a row."""

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._files: list[tuple[str, dict[str, Any]]] = []
        self.record_numbers = array("I")

    def start_file(self, name: str, params: dict[str, Any]) -> None:
        self._starts.append(len(self.record_numbers))
        self._files.append((name, params))

    def describe(self, row: int) -> str:
        name, params = self._files[bisect_right(self._starts, row) - 1]
        return f"record {self.record_numbers[row]} of {name}" + (f" (params {show(params)})" if params else "")


class Batch(Struct):
    """Converted values, a list for each of an action's `value_columns`."""

    columns: list[list[Any]]
    first_row: int
    size: int
    origins: Origins


class Table(Protocol):
    def columns(self) -> dict[str, TableColumn]: ...

    def load(self, load: JsonLoad, batches: Iterable[Batch], verify: Callable[[], None] = lambda: None) -> None:
        """Store every row or, if anything raises, none. `verify` sees the table before that is final.

        Once it has given a batch, `batches` must not use the table.
        """

    def has_constraint(self, name: str) -> bool: ...

    def limits(self) -> dict[str, str]:
        """Each column's CHECKs, its domain's, and its enum's labels, as SQL."""

    def count(self) -> int: ...

    def is_empty(self) -> bool: ...

    def rows(self, names: Sequence[str], limit: int | None = None) -> list[Row]: ...


def find_column(columns: dict[str, TableColumn], written: str) -> TableColumn | None:
    return columns.get(written) or columns.get(sql_name(written))


def unconverted(column: Column, value: Any) -> Any:
    """A converted value as the reply had it, for messages."""
    return column.type.converter.unconverted(value)


def refusal(column: Column, value: Any, why: BadValue, origin: str) -> DataFault:
    fault = DataFault(
        column.where, f"column `{column.name}` cannot hold {show(value)}: {why}", why.remedy, f"in {origin}"
    )
    fault.columns, fault.sqlstate = (column.name,), why.sqlstate
    return fault


def by_item(column: TableColumn, change: Callable[[list[Any]], Sequence[Any]], values: list[Any]) -> Sequence[Any]:
    """Apply what a kind does to a column of values, also to the items of arrays."""
    if not column.is_array:
        return change(values)

    def change_items(items: list[Any]) -> list[Any]:
        if items and isinstance(items[0], list):  # a further dimension
            return each(change_items, items)
        return list(change(items))

    return each(change_items, values)
