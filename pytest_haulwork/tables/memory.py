"""The table of a task that has no SQL: held in the process, typed by `cols`."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from pytest_haulwork.columns.kind import BadValue
from pytest_haulwork.definitions.actions.jsonload import Column, JsonLoad
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.tables.table import Batch, Row, TableColumn, by_item, refusal, unconverted


def key_of(task: Task) -> tuple[str, ...]:
    """The unique key of a table that is made from `cols` and `pkcols`."""
    return next((load.keys for load in task.loads if load.keys and load.strategy != "append"), ())


def fits_in_memory(task: Task) -> bool:
    """Whether PostgreSQL is sure to give the same verdicts."""
    key = key_of(task)
    types: dict[str, str] = {}
    for load in task.loads:
        names = {column.name for column in load.columns}
        if key and (load.strategy == "append" or load.keys != key or not names.issuperset(key)):
            return False
        for column in load.columns:
            kind = column.type
            if not kind.is_judged_in_process:
                return False
            if types.setdefault(column.name, kind.sql) != kind.sql:
                return False
            if column.name in key and (kind.is_array or not kind.kind.can_be_key):
                return False
    return True


class MemoryTable:
    def __init__(self, task: Task) -> None:
        self._columns = {column.name: _described(column) for load in task.loads for column in load.columns}
        self._key, self._constraint = key_of(task), task.constraint
        self._values: dict[str, list[Any]] = {name: [] for name in self._columns}
        self._row_of: dict[Row, int] = {}
        self._count = 0

    def columns(self) -> dict[str, TableColumn]:
        return self._columns

    def has_constraint(self, name: str) -> bool:
        return name == self._constraint and bool(self._key)

    def limits(self) -> dict[str, str]:
        return {}

    def is_empty(self) -> bool:
        return not self._count

    def count(self) -> int:
        return self._count

    def rows(self, names: Sequence[str], limit: int | None = None) -> list[Row]:
        return list(zip(*(self._read(name, limit) for name in names), strict=True))

    def stored(self) -> dict[str, list[Any]]:
        """The values by column, in forms that PostgreSQL takes as parameters."""
        return self._values

    def load(self, load: JsonLoad, batches: Iterable[Batch], verify: Callable[[], None] = lambda: None) -> None:
        incoming: dict[str, list[Any]] = {column.name: [] for column in load.columns}
        for batch in batches:
            for column, values in zip(load.columns, batch.columns, strict=True):
                try:
                    incoming[column.name] += _stored(self._columns[column.name], values)
                except BadValue as error:
                    origin = batch.origins.describe(batch.first_row + error.index)
                    raise refusal(column, unconverted(column, values[error.index]), error, origin) from None
        if load.strategy == "replace":
            self._values, self._row_of, self._count = {name: [] for name in self._columns}, {}, 0
        self._merge(incoming, len(incoming[load.columns[0].name]))
        verify()

    def _merge(self, incoming: dict[str, list[Any]], size: int) -> None:
        added = [] if self._key else list(range(size))
        updates: list[tuple[int, int]] = []
        for index, key in enumerate(zip(*(incoming[name] for name in self._key), strict=True)):
            new_row = self._count + len(added)
            row = new_row if None in key else self._row_of.setdefault(key, new_row)
            if row == new_row:
                added.append(index)
            else:
                updates.append((row, index))
        for name, stored in self._values.items():
            values = incoming.get(name)
            if values is None:
                stored += [None] * len(added)
                continue
            stored += [values[index] for index in added] if updates else values
            for row, index in updates if name not in self._key else ():
                stored[row] = values[index]
        self._count += len(added)

    def _read(self, name: str, limit: int | None) -> Sequence[Any]:
        column = self._columns[name]
        return by_item(column, column.kind.restore, self._values[name][:limit])


def _described(column: Column) -> TableColumn:
    declared = column.type
    return TableColumn(column.name, declared.sql, declared.base, declared.is_array, declared.length)


def _stored(column: TableColumn, values: list[Any]) -> Sequence[Any]:
    return by_item(column, partial(column.kind.store, target=column), values)
