"""Reading `deleted` and `within`: the records that delete rows, and the parents whose rows are replaced."""

from collections.abc import Sequence
from typing import Any

from pytest_haulwork.actions.context import ActionContext
from pytest_haulwork.actions.load.queue import RecordQueue
from pytest_haulwork.actions.replies.datafiles import PART_SIZE
from pytest_haulwork.actions.replies.index import Entry
from pytest_haulwork.database.tables.table import Batch, Layout, Markers, Removals, Selectors
from pytest_haulwork.definitions.actions import Column, JsonLoad
from pytest_haulwork.definitions.expressions.paths import Deletion

_ONCE = (None,)  # stands for the children where a record, or its params, gives a single row


class RemovalReader:
    """Separates the records that delete rows from those that bring them, and notes which parents have come."""

    def __init__(self, context: ActionContext, load: JsonLoad, layout: Layout) -> None:
        def queue_of(columns: list[Column]) -> _SelectorQueue:
            return _SelectorQueue(context, load, columns, layout)

        self._deletion = Deletion(load.deleted) if load.deleted else None
        self._has_children = load.extract is not None
        marker_columns = [column for column in load.value_columns if column.name in (*layout.key, load.newest)]
        parent_columns = [column for column in marker_columns if column.origin != "extract"]
        parent_key = {column.name for column in parent_columns if column.origin == "data" and column.name in layout.key}
        self._parent_has_key = bool(parent_key)
        self._markers = queue_of(marker_columns)
        self._parent_markers = queue_of(parent_columns)
        scope_columns = [column for column in load.value_columns if column.name in load.within]
        self._scope_origins = {column.origin for column in scope_columns}
        if self._has_children and "data" in self._scope_origins and "extract" not in self._scope_origins:
            version = [column for column in parent_columns if column.name == load.newest]
            scope_columns += [column for column in version if column not in scope_columns]
        self._scopes = queue_of(scope_columns) if load.within else None
        self._scope_is_one_parent = parent_key <= set(load.within)

    @property
    def marked(self) -> int:
        """How many deletion markers have been read."""
        return self._markers.total + self._parent_markers.total

    def start_file(self, entry: Entry) -> None:
        """Note the parent where only the request names it, since a reply without a record then counts too."""
        if self._scopes and self._scope_origins.isdisjoint(["data", "extract"]):
            self._scopes.add(entry, 1, None, _ONCE)

    def take_markers(self, entry: Entry, number: int, record: Any, children: list[Any], rows_before: int) -> list[Any]:
        """Keep a record's markers and scope, and return the children that are rows. Raises one of SEARCH_ERRORS."""
        if self._scopes and "extract" in self._scope_origins:
            self._scopes.add(entry, number, record, children)
        elif self._scopes and "data" in self._scope_origins:
            self._scopes.add(entry, number, record, _ONCE)
        deletion = self._deletion
        if deletion is None:
            return children
        if self._has_children and deletion.applies_to(record):
            if not deletion.marks_deleted(record):
                return children
            if self._parent_has_key:
                self._parent_markers.add(entry, number, record, _ONCE, rows_before)
            else:
                self._markers.add(entry, number, record, children, rows_before)
            return []
        rows: list[Any] = []
        for child in children:
            if deletion.marks_deleted(child):
                self._markers.add(entry, number, record, [child], rows_before + len(rows))
            else:
                rows.append(child)
        return rows

    def removals(self) -> Removals:
        """Return the markers and the scopes. Call it once, after the last record."""
        markers = [queue.markers() for queue in (self._markers, self._parent_markers) if queue.total]
        scopes = self._scopes.selectors() if self._scopes and self._scopes.total else None
        return Removals(markers, scopes, self._scope_is_one_parent)


class _SelectorQueue:
    """Keeps the values of a few columns for all the records that it is given."""

    def __init__(self, context: ActionContext, load: JsonLoad, columns: list[Column], layout: Layout) -> None:
        self._columns = tuple(columns)
        self._queue = RecordQueue(context, load, columns, layout.columns)
        self._all = Batch.empty(len(columns))
        self._rows_before: list[int] = []

    @property
    def total(self) -> int:
        return self._queue.total

    def add(self, entry: Entry, number: int, record: Any, children: Sequence[Any], rows_before: int = 0) -> None:
        """Add a row for each of `children`."""
        count = len(children)
        self._queue.add(entry, [number] * count, [record] * count, children)
        self._rows_before += [rows_before] * count
        if self._queue.waiting >= PART_SIZE:
            self._convert()

    def selectors(self) -> Selectors:
        """Return the converted values. Call it after the last record."""
        self._convert()
        self._queue.report_losses()
        return Selectors(self._columns, self._all)

    def markers(self) -> Markers:
        return Markers(self._columns, self.selectors().batch, self._rows_before)

    def _convert(self) -> None:
        if self._queue.waiting:
            self._all.extend(self._queue.batch())
            self._queue.clear()
