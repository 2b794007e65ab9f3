"""The table of a task that has no SQL: held in the process, typed by `cols`."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from pytest_haulwork.columns.kind import BadValue
from pytest_haulwork.core.findings import DataFault, Fault
from pytest_haulwork.definitions.actions.jsonload import Column, JsonLoad
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.tables import sizes
from pytest_haulwork.tables.fromcols import columns_of, key_of
from pytest_haulwork.tables.refusals import cannot_hold
from pytest_haulwork.tables.table import ROWS_IN_A_PART, UNWATCHED, Batch, Layout, Row, TableColumn, Watcher, by_item

Cells = dict[str, list[Any]]  # the values of each column

_TOO_LARGE = "54000"
_BYTES_IN_A_CHARACTER = 4


def fits_in_memory(task: Task) -> bool:
    """Whether PostgreSQL is sure to give the same verdicts."""
    key = key_of(task)
    first = columns_of(task)
    for load in task.loads:
        names = {column.name for column in load.columns}
        if key and (load.strategy == "append" or load.keys != key or not names.issuperset(key)):
            return False
        for column in load.columns:
            declared = column.type
            if not declared.is_judged_in_process or declared.sql != first[column.name].type.sql:
                return False
            if column.name in key and (declared.is_array or not declared.kind.can_be_key):
                return False
    return True


class MemoryTable:
    """For a task that `fits_in_memory`."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._columns = {name: _described(column) for name, column in columns_of(task).items()}
        self._key = key_of(task)
        self._values: Cells = {name: [] for name in self._columns}
        self._count = 0

    def columns(self) -> dict[str, TableColumn]:
        return self._columns

    def has_constraint(self, name: str) -> bool:
        return name == self._task.constraint and bool(self._key)

    def limits(self) -> dict[str, str]:
        return {}

    def is_empty(self) -> bool:
        return not self._count

    def count(self) -> int:
        return self._count

    def rows(self, names: Sequence[str], limit: int | None = None) -> list[Row]:
        return self._restored({name: self._values[name][:limit] for name in names}, names)

    def parts(self, columns: Sequence[TableColumn]) -> Iterator[list[Row]]:
        names = [column.name for column in columns]
        for start in range(0, self._count, ROWS_IN_A_PART):
            cells = {name: self._values[name][start : start + ROWS_IN_A_PART] for name in names}
            yield self._restored(cells, names)

    def stored(self) -> Cells:
        """The values by column, in forms that PostgreSQL takes as parameters."""
        return self._values

    def load(self, load: JsonLoad, batches: Iterable[Batch], watcher: Watcher = UNWATCHED) -> int:
        self._check_width(load)
        watcher.begin(Layout(self._columns, self._key, has_constraint=bool(self._key)))
        incoming: Cells = {column.name: [] for column in load.columns}
        size = 0
        for batch in batches:
            for name, values in self._judged(load, batch).items():
                incoming[name] += values
            size += batch.size
        keys = self._keys_in(incoming)
        groups = _repeated(keys)
        if groups:
            watcher.keys_repeat(groups, partial(self._read_incoming, incoming))
        if load.strategy == "replace":
            self._keep_only(set(keys))
        self._merge(incoming, keys, size, has_repeats=bool(groups))
        watcher.finish()
        return size - sum(len(group) - 1 for group in groups)

    def _check_width(self, load: JsonLoad) -> None:
        if len(self._columns) > sizes.MOST_COLUMNS:
            message = f"a table can have at most {sizes.MOST_COLUMNS} columns, not {len(self._columns)}"
            raise Fault(load.source.at("cols"), message, "load some of the fields together, into a `jsonb` column")
        if len(self._key) > sizes.MOST_KEY_COLUMNS:
            message = f"a key can have at most {sizes.MOST_KEY_COLUMNS} columns, not {len(self._key)}"
            raise Fault(load.source.at("pkcols"), message, "list only the columns that tell rows apart")

    def _judged(self, load: JsonLoad, batch: Batch) -> dict[str, Sequence[Any]]:
        judged = {}
        for column, values in zip(load.columns, batch.columns, strict=True):
            target = self._columns[column.name]
            try:
                judged[column.name] = by_item(target, partial(target.kind.store, target=target), values)
            except BadValue as error:
                value = column.type.converter.unconverted(values[error.index])
                origin = batch.origins.describe(batch.first_row + error.index)
                raise cannot_hold(self._task, column, target, value, error, origin) from None
        self._check_key_sizes(load, batch, judged)
        self._check_row_sizes(load, batch, judged)
        return judged

    def _check_key_sizes(self, load: JsonLoad, batch: Batch, judged: dict[str, Sequence[Any]]) -> None:
        targets = [self._columns[name] for name in self._key]
        unsized = [judged[target.name] for target in targets if not target.kind.width(target)]
        characters = sum(max(map(len, map(str, values))) for values in unsized)
        if characters * _BYTES_IN_A_CHARACTER < sizes.LARGEST_KEY // 2:
            return
        for row, key in zip(batch.rows, zip(*(judged[name] for name in self._key), strict=True), strict=True):
            if sizes.key_size(targets, key) > sizes.LARGEST_KEY:
                message = f"the key is too long: PostgreSQL's index takes at most {sizes.LARGEST_KEY} bytes"
                remedy = "leave the long column out of `pkcols`, or shorten the value in `data`"
                fault = DataFault(load.source.at("pkcols"), message, remedy, f"in {batch.origins.describe(row)}")
                fault.columns = self._key
                fault.sqlstate = _TOO_LARGE
                raise fault

    def _check_row_sizes(self, load: JsonLoad, batch: Batch, judged: dict[str, Sequence[Any]]) -> None:
        if (len(judged) + 1) * sizes.LONGEST_UNPACKED <= sizes.LARGEST_ROW:
            return
        targets = [self._columns[name] for name in judged]
        for row, values in zip(batch.rows, zip(*judged.values(), strict=True), strict=True):
            if sizes.least_row_size(targets, values) > sizes.LARGEST_ROW:
                message = f"the row is too big: PostgreSQL takes at most {sizes.LARGEST_ROW} bytes of short values"
                remedy = "load some of the fields together, into a `jsonb` column"
                fault = DataFault(load.source.at("cols"), message, remedy, f"in {batch.origins.describe(row)}")
                fault.sqlstate = _TOO_LARGE
                raise fault

    def _keys_in(self, cells: Cells) -> list[Any]:
        """The key of each row; None for one that holds a NULL, and so meets no other."""
        if len(self._key) == 1:
            return cells[self._key[0]]
        keys = zip(*(cells[name] for name in self._key), strict=True)
        return [None if None in key else key for key in keys]

    def _keep_only(self, keys: set[Any]) -> None:
        keys.discard(None)
        kept = [row for row, key in enumerate(self._keys_in(self._values)) if key in keys]
        self._values = {name: [values[row] for row in kept] for name, values in self._values.items()}
        self._count = len(kept)

    def _merge(self, incoming: Cells, keys: list[Any], size: int, has_repeats: bool) -> None:
        if not (self._key and (self._count or has_repeats)):
            self._append(incoming, size)
            return
        row_of = {key: row for row, key in enumerate(self._keys_in(self._values))}
        added: list[int] = []
        updates: list[tuple[int, int]] = []
        for index, key in enumerate(keys):
            if key is not None and key in row_of:
                updates.append((row_of[key], index))
            else:
                row_of[key] = self._count + len(added)
                added.append(index)
        self._append({name: [values[index] for index in added] for name, values in incoming.items()}, len(added))
        for name in incoming.keys() - self._key:
            stored = self._values[name]
            for row, index in updates:
                stored[row] = incoming[name][index]

    def _append(self, cells: Cells, size: int) -> None:
        for name, stored in self._values.items():
            stored += cells.get(name) or [None] * size
        self._count += size

    def _read_incoming(self, incoming: Cells, rows: list[int]) -> dict[int, Row]:
        chosen = {name: [values[row] for row in rows] for name, values in incoming.items()}
        return dict(zip(rows, self._restored(chosen, list(chosen)), strict=True))

    def _restored(self, cells: Cells, names: Sequence[str]) -> list[Row]:
        columns = [self._columns[name] for name in names]
        restored = [by_item(column, column.kind.restore, cells[column.name]) for column in columns]
        return list(zip(*restored, strict=True))


def _described(column: Column) -> TableColumn:
    declared = column.type
    return TableColumn(column.name, declared.sql, declared.base, declared.is_array, declared.length)


def _repeated(keys: list[Any]) -> list[list[int]]:
    """The rows of each key that comes more than once."""
    if len(set(keys)) == len(keys):
        return []
    rows_of: dict[Any, list[int]] = {}
    for row, key in enumerate(keys):
        if key is not None:
            rows_of.setdefault(key, []).append(row)
    return [rows for rows in rows_of.values() if len(rows) > 1]
