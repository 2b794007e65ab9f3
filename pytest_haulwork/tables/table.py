"""What the engine needs from a table, in the process or in PostgreSQL."""

from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

from msgspec import Struct

from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import DataFault
from pytest_haulwork.core.masking import show
from pytest_haulwork.definitions.actions.jsonload import Column, JsonLoad
from pytest_haulwork.definitions.coltypes import kind_of_type, sql_name
from pytest_haulwork.tables.isotime import MOMENT_KINDS, parse_moment
from pytest_haulwork.tables.values import BadValue

Row = tuple[Any, ...]

_INT_BITS = {"smallint": 16, "int2": 16, "integer": 32, "int4": 32, "bigint": 64, "int8": 64}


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
    def kind(self) -> str:
        return kind_of_type(self.base)

    @property
    def bounds(self) -> tuple[int, int] | None:
        """The least and the greatest whole number that fit."""
        if bits := _INT_BITS.get(self.base):
            return -(2 ** (bits - 1)), 2 ** (bits - 1) - 1
        if self.precision is None:
            return None
        greatest = 10 ** max(self.precision - (self.scale or 0), 0) - 1
        return -greatest, greatest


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
    return jsontext.loads(value) if column.type.conversion == "json" and isinstance(value, str) else value


def refusal(column: Column, value: Any, why: BadValue, origin: str) -> DataFault:
    fault = DataFault(
        column.where, f"column `{column.name}` cannot hold {show(value)}: {why}", why.remedy, f"in {origin}"
    )
    fault.columns, fault.sqlstate = (column.name,), why.sqlstate
    return fault


def from_text(kind: str, text: str) -> Any:
    """The Python value of what a table keeps as text."""
    if kind == "json":
        return jsontext.loads(text)
    moment = parse_moment(kind, text) if kind in MOMENT_KINDS else None
    return text if moment is None else moment
