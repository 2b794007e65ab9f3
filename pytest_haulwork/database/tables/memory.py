"""The table of a task that has no SQL: held in the process, typed by `cols`.

It refuses no value. Where it is not sure what PostgreSQL would store, it raises Doubt.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from pytest_haulwork.database.tables.fromcols import columns_of, key_of
from pytest_haulwork.database.tables.memorymerge import Cells, MemoryMerger, to_cells, to_rows
from pytest_haulwork.database.tables.table import (
    ROWS_IN_A_PART,
    Batch,
    Doubt,
    Layout,
    Load,
    Matches,
    Merged,
    R,
    Row,
    Selectors,
    Staged,
    Table,
    TableColumn,
)
from pytest_haulwork.definitions.actions import Column
from pytest_haulwork.definitions.columns.numbers import DECIMAL
from pytest_haulwork.definitions.columns.texts import TEXT
from pytest_haulwork.definitions.columns.types import ColumnType
from pytest_haulwork.definitions.task import Task

# Below these, PostgreSQL has room for any row and any key.
_FEW_COLUMNS = 300
_FEW_KEY_COLUMNS = 32
_SHORT_KEY = 500  # characters


def fits_in_memory(task: Task) -> bool:
    """Whether the in-process table would store the task's usual rows as PostgreSQL does."""
    key = key_of(task)
    first = columns_of(task)
    if len(first) > _FEW_COLUMNS or len(key) > _FEW_KEY_COLUMNS:
        return False
    for load in task.loads:
        names = {column.name for column in load.columns}
        if key and (load.strategy == "append" or load.keys != key or not names.issuperset(key)):
            return False
        for column in load.columns:
            declared = column.type
            if not declared.fits_in_process or declared.sql != first[column.name].type.sql:
                return False
            is_compared = column.name in key or column.name in load.within
            if is_compared and (declared.is_array or not declared.kind.can_be_key):
                return False
    return True


class MemoryTable(Table):
    """A table that is held in the process, for a task that `fits_in_memory`."""

    def __init__(self, task: Task) -> None:
        self._columns = {name: _table_column(column) for name, column in columns_of(task).items()}
        self._key = key_of(task)
        self._values: Cells = {name: [] for name in self._columns}

    def columns(self) -> dict[str, TableColumn]:
        return self._columns

    def limits(self) -> dict[str, str]:
        return {}

    def is_empty(self) -> bool:
        return not self.count()

    def count(self) -> int:
        return len(next(iter(self._values.values()), ()))

    def rows(self, names: Sequence[str], limit: int | None = None) -> list[Row]:
        return to_rows(self._columns, {name: self._values[name][:limit] for name in names}, names)

    def parts(self, columns: Sequence[TableColumn]) -> Iterator[list[Row]]:
        names = [column.name for column in columns]
        for start in range(0, self.count(), ROWS_IN_A_PART):
            cells = {name: self._values[name][start : start + ROWS_IN_A_PART] for name in names}
            yield to_rows(self._columns, cells, names)

    def stored(self) -> Cells:
        """Return the values by column, in forms that PostgreSQL takes as parameters."""
        return self._values

    @contextmanager
    def stage(self, load: Load, new_reader: Callable[[Layout], R]) -> Iterator[Staged[R]]:
        layout = Layout(self._columns, self._key, has_constraint=bool(self._key))
        staged = _MemoryStaged(load, layout, new_reader, self._values)
        yield staged
        self._values = staged.table


class _MemoryStaged(Staged[R]):
    """A load on its way into the in-process table. `merge` leaves the new rows in `table`."""

    _merger: MemoryMerger

    def __init__(self, load: Load, layout: Layout, new_reader: Callable[[Layout], R], table: Cells) -> None:
        super().__init__(load, layout, new_reader)
        self.table = table
        self._rows = Selectors(load.columns, Batch.empty(len(load.columns)))

    def read(self) -> None:
        self.reading = self._start_reading()
        for batch in self.reading:
            self._rows.batch.extend(batch)

    def _find_matches(self) -> Matches:
        incoming = to_cells(self.layout.columns, self._rows)
        self._check_key_length(incoming)
        self._merger = MemoryMerger(self.load, self.layout, self.table, incoming)
        return self._merger.match(self.reading.removals)

    def _merge(self, repeated_keys: list[list[int]]) -> Merged:
        stored = self._merger.merge(repeated_keys)
        self.table = self._merger.table
        return Merged(stored)

    def _check_key_length(self, incoming: Cells) -> None:
        """Raise Doubt for a key that may be too long for PostgreSQL's index."""
        rows = self._rows
        key = self.layout.key
        unsized = [column for column in rows.columns if column.name in key and not _has_fixed_size(column.type)]
        for column in unsized:
            texts: list[Any] = incoming[column.name]
            if column.type.kind is not TEXT or None in texts:
                texts = list(map(str, texts))
            longest = max(texts, key=len, default="")
            if len(longest) * len(unsized) > _SHORT_KEY:
                raise Doubt(column, longest, rows.batch.origins.describe(texts.index(longest)))


def _table_column(column: Column) -> TableColumn:
    declared = column.type
    return TableColumn(
        column.name, declared.sql, declared.base, declared.is_array, declared.length, reads_month_first=True
    )


def _has_fixed_size(declared: ColumnType) -> bool:
    return declared.kind not in (TEXT, DECIMAL)
