"""The API's present records, loaded into a scratch table as any live run loads them."""

from typing import Any

from msgspec import Struct

from pytest_haulwork.actions.context import ActionContext, Observer
from pytest_haulwork.contracts.rows.cells import as_json_value
from pytest_haulwork.contracts.rows.diff import RowPart, compare_rows, stored_parts
from pytest_haulwork.database.tables.table import Markers, Row, TableColumn
from pytest_haulwork.definitions.actions import Action, JsonLoad, SqlAction
from pytest_haulwork.definitions.task import Task


class NamedRows(Struct):
    """Rows of some of the table's columns."""

    names: list[str]
    rows: list[Row]

    def only(self, names: list[str]) -> "NamedRows":
        """Return the rows with only these columns."""
        indexes = [self.names.index(name) for name in names]
        return NamedRows(names, [tuple([row[index] for index in indexes]) for row in self.rows])

    def as_json(self) -> list[dict[str, Any]]:
        """Return each row as a JSON object."""
        return [dict(zip(self.names, map(as_json_value, row), strict=True)) for row in self.rows]


def keyed_load(task: Task) -> JsonLoad:
    """Return the last load that has a key."""
    return [load for load in task.loads if load.keys][-1]


def actions_to_run(task: Task) -> int:
    """Return how many actions bear on the rows: those up to the last load, and the SQL just after it."""
    count = task.loads[-1].number
    while count < len(task.actions) and isinstance(task.actions[count], SqlAction):
        count += 1
    return count


class SourceRows(Observer):
    """Follows a live run, to tell the rows that the API gave from those that SQL has put there."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._key = keyed_load(task).keys
        self._columns: list[TableColumn] = []
        self._seeded: list[RowPart] = []
        self._loaded: list[RowPart] = []
        self.deletions: list[NamedRows] = []

    def before(self, context: ActionContext, action: Action) -> None:
        if action is self._task.loads[0]:
            known = context.store.table().columns()
            self._columns = [known[name] for name in self._task.loaded_columns if name in known]
            self._seeded = self._read(context)

    def after(self, context: ActionContext, action: Action) -> None:
        if action is self._task.loads[-1]:
            self._loaded = self._read(context)

    def deleting(self, context: ActionContext, markers: list[Markers]) -> None:
        for marked in markers:
            rows = list(zip(*marked.batch.columns, strict=True))
            self.deletions.append(NamedRows([column.name for column in marked.columns], rows))

    def all_keys(self) -> NamedRows:
        """Return the key of every row that the loads have left, including rows that SQL put there first."""
        return NamedRows(self._names, [row for part in self._loaded for row in part.rows]).only(list(self._key))

    def records(self, context: ActionContext) -> NamedRows:
        """Return the rows that the API gave, without those rows and columns that the task's SQL has changed since."""
        names = self._names
        by_loads = compare_rows(names, self._seeded, self._loaded, self._key, keep=None)
        loaded = NamedRows(names, by_loads.added_rows + [row for _, row in by_loads.changed_rows])
        if actions_to_run(self._task) == self._task.loads[-1].number:
            return loaded
        by_sql = compare_rows(names, self._loaded, self._read(context), self._key, keep=None)
        removed = set(NamedRows(names, by_sql.removed_rows).only(list(self._key)).rows)
        keys = loaded.only(list(self._key)).rows
        rows = [row for row, key in zip(loaded.rows, keys, strict=True) if key not in removed]
        return NamedRows(names, rows).only([name for name in names if name not in by_sql.columns])

    @property
    def _names(self) -> list[str]:
        return [column.name for column in self._columns]

    def _read(self, context: ActionContext) -> list[RowPart]:
        table = context.store.table()
        known = table.columns()
        if any(name not in known for name in self._names):
            return []
        return list(stored_parts(table, self._columns))
