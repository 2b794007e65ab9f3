"""The queue in which records wait until they are converted to a batch of rows."""

import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from pytest_haulwork.actions.context import ActionContext, RecordWatcher
from pytest_haulwork.actions.load.columnreader import ColumnReader
from pytest_haulwork.actions.replies.index import Entry
from pytest_haulwork.database.tables.table import Batch, RowOrigins, TableColumn
from pytest_haulwork.definitions.actions import Column, JsonLoad
from pytest_haulwork.definitions.columns.documents import JSON

if TYPE_CHECKING:
    from pytest_haulwork.actions.load.projection import Projection


class RecordQueue:
    """Collects records, and converts them to a batch that has the given columns."""

    def __init__(
        self, context: ActionContext, load: JsonLoad, columns: Iterable[Column], targets: dict[str, TableColumn]
    ) -> None:
        self.readers = [ColumnReader(context, load, column, targets[column.name]) for column in columns]
        self.origins = RowOrigins()
        self.projection: Projection | None = None  # set once the records come as its structs, not as dicts
        self.watcher: RecordWatcher | None = None
        self._entry: Entry | None = None
        self._sources = _no_sources()

    @property
    def waiting(self) -> int:
        """The number of rows that have been added since `clear`."""
        return len(self._sources["data"])

    @property
    def total(self) -> int:
        """The number of rows that have ever been added."""
        return len(self.origins.record_numbers)

    def add(self, entry: Entry, numbers: Iterable[int], records: list[Any], children: Sequence[Any] = ()) -> None:
        """Add a row for each record. With `children`, `records` repeats each parent once for each child."""
        if entry is not self._entry:
            self._entry = entry
            self.origins.start_file(os.path.basename(entry.file), entry.params)
        self.origins.record_numbers.extend(numbers)
        self._sources["data"] += records
        self._sources["extract"] += children
        self._sources["params"] += [entry.params] * len(records)

    def source_of(self, origin: str, index: int) -> Any:
        """Return the record, child or params that a column's `from` reads in one waiting row."""
        source = self._sources[origin][index] if self._sources[origin] else None
        return self.projection.as_object(source) if self.projection and origin == "data" else source

    def batch(self, *, may_round: bool = False) -> Batch:
        """Convert the waiting rows to a batch. They stay in the queue until `clear`."""
        batch = Batch([], first_row=self.total - self.waiting, size=self.waiting, origins=self.origins)
        values = {}
        for reader in self.readers:
            column = reader.column
            sources = self._sources.get(column.origin, [])
            if self.projection and column.origin == "data":
                values[column.name] = self.projection.values(column, sources)
            else:
                values[column.name] = reader.values(sources, batch)
        # A column that takes its values as they are has checked their type, and a JSON column takes any type.
        unsure = {reader.column.name for reader in self.readers if reader.column.type.converter is not JSON}
        try:
            for reader in self.readers:
                name = reader.column.name
                batch.columns.append(reader.convert(values[name], batch, may_round=may_round))
                if batch.columns[-1] is values[name]:
                    unsure.discard(name)
        finally:  # a change of type may explain why a value is refused
            if self.watcher:
                self.watcher.note(values, batch.size, self.source_of, sorted(unsure))
        return batch

    def clear(self) -> None:
        """Forget the waiting rows."""
        self._sources = _no_sources()

    def report_losses(self) -> None:
        """Report the values that have lost something in their conversion. Call it after the last batch."""
        for reader in self.readers:
            reader.converter.report_losses(self.origins)


def _no_sources() -> dict[str, list[Any]]:
    return {"data": [], "params": [], "extract": []}
