"""Reading `deleted` and `within`: the records that delete rows, and the parents whose rows are replaced."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from pytest_haulwork.actions.context import ActionContext
from pytest_haulwork.actions.load.queue import RecordQueue
from pytest_haulwork.actions.replies.datafiles import PART_SIZE
from pytest_haulwork.actions.replies.index import Entry
from pytest_haulwork.database.tables.table import Batch, Layout, Markers, Removals
from pytest_haulwork.definitions.actions import Column, JsonLoad
from pytest_haulwork.definitions.expressions.paths import Deletion

_ONCE = (None,)  # stands for the children where a record, or its params, gives a single row


class RemovalReader:
    """Separates the records that delete rows from those that bring them, and notes which parents have come."""

    def __init__(self, context: ActionContext, load: JsonLoad, layout: Layout) -> None:
        queue_of = partial(_SelectorQueue, context, load, layout)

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
        return self._markers.total + self._parent_markers.total

    def start_file(self, entry: Entry) -> None:
        """Note the parent where only the request names it, since a reply without a record then counts too."""
        if self._scopes and self._scope_origins.isdisjoint(["data", "extract"]):
            self._scopes.add_rows(entry, 1, None, _ONCE)

    def take_markers(self, entry: Entry, number: int, record: Any, children: list[Any], rows_before: int) -> list[Any]:
        """Keep a record's markers and scope, and return the children that are rows. Raises one of SEARCH_ERRORS."""
        if self._scopes and "extract" in self._scope_origins:
            self._scopes.add_rows(entry, number, record, children)
        elif self._scopes and "data" in self._scope_origins:
            self._scopes.add_rows(entry, number, record, _ONCE)
        deletion = self._deletion
        if deletion is None:
            return children
        if self._has_children and deletion.applies_to(record):
            if not deletion.marks_deleted(record):
                return children
            if self._parent_has_key:
                self._parent_markers.add_rows(entry, number, record, _ONCE, rows_before)
            else:
                self._markers.add_rows(entry, number, record, children, rows_before)
            return []
        rows: list[Any] = []
        for child in children:
            if deletion.marks_deleted(child):
                self._markers.add_rows(entry, number, record, [child], rows_before + len(rows))
            else:
                rows.append(child)
        return rows

    def removals(self) -> Removals:
        """Return the markers and the scopes. Call it once, after the last record."""
        markers = [queue.finish() for queue in (self._markers, self._parent_markers) if queue.total]
        scopes = self._scopes.finish() if self._scopes and self._scopes.total else None
        return Removals(markers, scopes, self._scope_is_one_parent)


class _SelectorQueue(RecordQueue):
    """Keeps the values of a few columns for all the records that it is given."""

    def __init__(self, context: ActionContext, load: JsonLoad, layout: Layout, columns: list[Column]) -> None:
        super().__init__(context, load, columns, layout.columns)
        self._selectors = Markers(tuple(columns), Batch.empty(len(columns)), rows_before=[])

    def add_rows(self, entry: Entry, number: int, record: Any, children: Sequence[Any], rows_before: int = 0) -> None:
        """Add a row for each of `children`."""
        count = len(children)
        self.add(entry, [number] * count, [record] * count, children)
        self._selectors.rows_before += [rows_before] * count
        if self.waiting >= PART_SIZE:
            self._convert()

    def finish(self) -> Markers:
        """Return the converted values. Call it after the last record."""
        self._convert()
        self.report_losses()
        return self._selectors

    def _convert(self) -> None:
        if self.waiting:
            self._selectors.batch.extend(self.batch())
            self.clear()
