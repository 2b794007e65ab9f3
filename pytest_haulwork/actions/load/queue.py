"""From records to a batch of rows: the queue in which they wait, and the reading of each column from them."""

import os
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal
from functools import partial
from operator import attrgetter
from typing import Any

import msgspec

from pytest_haulwork.actions.context import ActionContext, RecordWatcher
from pytest_haulwork.actions.load.losses import ColumnConverter
from pytest_haulwork.actions.replies.files import Entry
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import DataFault, Finding, counted
from pytest_haulwork.core.masking import excerpt
from pytest_haulwork.database.tables.table import Batch, RowOrigins, TableColumn
from pytest_haulwork.definitions.actions import Column, JsonLoad
from pytest_haulwork.definitions.columns.texts import JSON, TEXT
from pytest_haulwork.definitions.expressions.paths import SEARCH_ERRORS, json_path
from pytest_haulwork.definitions.expressions.reads import FieldSearch, Read, as_jmespath, first_missing, keys_of
from pytest_haulwork.rules.codes import rule

_SCALAR = str | int | float | bool | None


class RecordQueue:
    """Collects records, and converts them to a batch that has the given columns."""

    def __init__(
        self, context: ActionContext, load: JsonLoad, columns: Iterable[Column], targets: dict[str, TableColumn]
    ) -> None:
        self.readers = [_ColumnReader(context, load, column, targets[column.name]) for column in columns]
        self.origins = RowOrigins()
        self.projection: Projection | None = None  # set once the records come as its structs, not as dicts
        self.watcher: RecordWatcher | None = None
        self._entry: Entry | None = None
        self._sources: dict[str, list[Any]] = {"data": [], "params": [], "extract": []}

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
        self._sources = {origin: [] for origin in self._sources}

    def report_losses(self) -> None:
        """Report the values that have lost something in their conversion. Call it after the last batch."""
        for reader in self.readers:
            reader.converter.report_losses(self.origins)


class _ColumnReader:
    """Reads and converts the values of one column, batch by batch, and notes which fields it has found."""

    def __init__(self, context: ActionContext, load: JsonLoad, column: Column, target: TableColumn) -> None:
        self.column = column
        self._context = context
        self._target = target
        self._searches = list(map(FieldSearch, reads_of(column.path)))
        self.converter = ColumnConverter(context, column, target, is_version=column.name == load.newest)

    @property
    def is_found(self) -> bool:
        """Whether some record has had each field that the path reads."""
        return all(search.found for search in self._searches)

    def values(self, sources: list[Any], batch: Batch) -> list[Any]:
        """Return what the column's path gives for each source. `batch` is the one that the values are for."""
        column = self.column
        if column.origin == "const":
            return [column.data] * batch.size
        if column.path is None:
            if column.type.converter is TEXT and isinstance(sources[0], dict) and column.name in sources[0]:
                message = f"column `{column.name}` has no `data`, so it gets the whole object as text"
                remedy = f'add `data: {column.name}`, or `data: "@"` if the whole is meant'
                self._context.report(rule("whole-record", column.where, message, remedy), once=True)
            return sources
        try:
            values = json_path(column.path).search_each(sources)
        except SEARCH_ERRORS:
            raise self._search_fault(sources, batch) from None
        self._look_for_fields(sources, values)
        return values

    def convert(self, values: list[Any], batch: Batch, *, may_round: bool) -> list[Any]:
        """Return the values as the table takes them. `may_round` says that some number has more digits than a float."""
        column = self.column
        converted = self.converter.convert(values, batch)
        if self._context.task.is_under_dapu and (converted is not values or may_round or column.origin == "const"):
            from pytest_haulwork.rules.dapu.load import check_values

            self._context.report_all(check_values(column, self._target, values, may_round, batch.describe))
        return converted

    def absence(self, rows: int) -> Finding | None:
        """Return the finding for a path that no record has, or None."""
        column = self.column
        missing = first_missing(self._searches)
        if missing is None:
            return None
        count = counted(rows, "row")
        message = f"column `{column.name}` reads `{column.path}`, which is absent from every record ({count})"
        remedy = f"{missing.hint()} If it may be absent, list `{column.name}` in `contract.optional`."
        return rule("field-drift", column.source.at("data"), message, remedy)

    def _look_for_fields(self, sources: list[Any], results: list[Any]) -> None:
        """Note which fields are there. The path's results often prove it, which saves walking the sources."""
        searches = self._searches
        unfound = [search for search in searches if not search.found]
        if not unfound:
            return
        if all(search.read.optional for search in searches):
            is_proven = any(result is not None for result in results)
        else:
            is_proven = len(searches) == 1 and searches[0].read.is_result and any(results)
        for search in unfound:
            search.found = is_proven
            search.look(sources)

    def _search_fault(self, sources: list[Any], batch: Batch) -> DataFault:
        column = self.column
        for index, source in enumerate(sources):
            try:
                json_path(column.data).search(source)
            except SEARCH_ERRORS as error:
                message = f"the path of column `{column.name}` fails: {excerpt(str(error))}"
                remedy = "give the function a default, as in length(tags || `[]`)"
                origin = f"in {batch.describe(index)}"
                return DataFault(column.source.at("data"), message, remedy, origin).in_columns([column.name])
        raise AssertionError("a search that failed has passed")


def reads_of(path: str | None) -> tuple[Read, ...]:
    return json_path(path).reads if path else ()


def can_project(load: JsonLoad) -> bool:
    """Whether each path into a record is a plain one, such as `a.b`."""
    return load.extract is None and all(map(_plain_path, _from_records(load)))


class Projection:
    """A decoder that keeps only the fields that `cols` reads, and the means to get their values.

    A field that goes whole into jsonb stays undecoded, unless `watch_fraction` must see each number.
    """

    def __init__(
        self, load: JsonLoad, targets: dict[str, TableColumn], watch_fraction: Callable[[str], Decimal] | None
    ) -> None:
        self._keys = {column.name: _plain_path(column) for column in _from_records(load)}
        self._attributes = {keys[0]: f"field_{index}" for index, keys in enumerate(self._keys.values())}
        types: dict[str, Any] = dict.fromkeys(self._attributes, msgspec.Raw)
        for column in _from_records(load):
            first, *inner = self._keys[column.name]
            is_jsonb = targets[column.name].base == "jsonb" and not column.type.is_array
            if inner or watch_fraction or not (is_jsonb and column.type.converter is JSON):
                types[first] = Any
        self._sometimes_absent: set[str] = set()
        fields = []
        for key, attribute in self._attributes.items():
            fields.append((attribute, types[key], msgspec.field(default_factory=partial(self._absent, key))))
        keys = {attribute: key for key, attribute in self._attributes.items()}
        record: Any = msgspec.defstruct("Record", fields, rename=keys, gc=False)
        self.record_type: type = record
        # What is no object is decoded as it is, to be refused with its value.
        reply = list[record | list[Any] | _SCALAR] | record | _SCALAR
        self.decoder: msgspec.json.Decoder[Any] = msgspec.json.Decoder(reply, float_hook=watch_fraction or Decimal)

    def values(self, column: Column, records: list[Any]) -> list[Any]:
        """Return what the column's path gives for each record."""
        first, *inner = self._keys[column.name]
        values = list(map(attrgetter(self._attributes[first]), records))
        if first in self._sometimes_absent:
            values = [None if value is msgspec.UNSET else value for value in values]
        return json_path(as_jmespath(tuple(inner))).search_each(values) if inner else values

    def as_object(self, record: Any) -> dict[str, Any]:
        """Return a record as a dict of the fields that it has, among those that are read."""
        fields = {key: getattr(record, attribute) for key, attribute in self._attributes.items()}
        return {key: value for key, value in fields.items() if value is not msgspec.UNSET}

    def _absent(self, key: str) -> Any:
        """Return the value for a field that a record lacks, and note that its column must be searched for it."""
        self._sometimes_absent.add(key)
        return msgspec.UNSET


def _from_records(load: JsonLoad) -> list[Column]:
    return [column for column in load.value_columns if column.origin == "data"]


def _plain_path(column: Column) -> list[str]:
    """Return the keys of a plain path such as `a.b`, and none for any other."""
    reads = reads_of(column.path)
    if len(reads) != 1 or as_jmespath(reads[0].steps) != column.path or "*" in column.path:
        return []
    keys = list(keys_of(reads[0].steps))
    needs_escapes = b"\\" in jsontext.dumps(keys)  # a struct's field cannot have such a name
    return keys if len(keys) == len(reads[0].steps) and not needs_escapes else []
