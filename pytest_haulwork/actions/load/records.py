"""From saved replies to the rows that `extract` and `cols` give, and to those that `deleted` and `within` delete."""

import os
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any

from pytest_haulwork.actions.context import ActionContext, SourceOf
from pytest_haulwork.actions.load.queue import Projection, RecordQueue, can_project, reads_of
from pytest_haulwork.actions.replies.files import PART_SIZE, DataReader, Entry
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import DataFault, Fault, Finding, counted, short_path
from pytest_haulwork.core.masking import excerpt, show, show_value
from pytest_haulwork.database.tables.table import Batch, Layout, Markers, Removals
from pytest_haulwork.definitions.actions import Column, JsonLoad
from pytest_haulwork.definitions.expressions.paths import SEARCH_ERRORS, Deletion, json_path
from pytest_haulwork.definitions.expressions.reads import FieldSearch, Steps, first_missing
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.rules.codes import with_own_runner

_FEW_PARENTS = 10  # up to this many parents may all lack children by chance
_ONCE = (None,)  # stands for the children where a record, or its params, gives a single row


class RowReader:
    """Reads an action's saved replies, once, as batches of converted rows."""

    def __init__(self, context: ActionContext, load: JsonLoad, entries: list[Entry], layout: Layout) -> None:
        self.action = load
        self.records = 0  # with `extract`, these are the parents
        self.empty_records = EmptyRecords(context, load, layout.key)
        self._context = context
        self._entries = entries
        self._targets = layout.columns
        self._queue = RecordQueue(context, load, load.value_columns, layout.columns)
        self._reader = DataReader(self._queue.origins.start_page)
        watchers = (observer.watch_records(context, load) for observer in context.observers)
        self.watcher = self._queue.watcher = next(filter(None, watchers), None)
        self.extract_fields = list(map(FieldSearch, reads_of(load.extract)))
        self._deleted_fields = list(map(FieldSearch, reads_of(load.deleted)))
        self._has_another_list = False
        self._removals = _RemovalReader(context, load, layout) if load.deleted or load.within else None

    @property
    def rows(self) -> int:
        """How many rows have been read. With `extract`, these are the children."""
        return self._queue.total

    @property
    def marked(self) -> int:
        """How many records delete their row."""
        return self._removals.marked if self._removals else 0

    @cached_property
    def optional_columns(self) -> set[str]:
        """The columns whose field may be absent: those in `optional`, and those that a recording shows as sparse."""
        context = self._context
        sparse = (observer.sparse_columns(context, self.action) for observer in context.observers)
        return context.files.tests.contract.optional_columns.union(*sparse)

    def batches(self) -> Iterator[Batch]:
        """Yield the rows of all the files, in order."""
        for entry in self._entries:
            for _ in self._read_file(entry):
                if self._queue.waiting >= PART_SIZE:
                    yield self._next_batch()
                    self._project_when_safe()
        if self._queue.waiting:
            yield self._next_batch()
        self._queue.report_losses()

    def removals(self) -> Removals:
        """Return what `deleted` and `within` delete. Call it once, after the last batch."""
        return self._removals.removals() if self._removals else Removals()

    def absences(self) -> dict[str, Finding]:
        """Return a finding for each column whose path no record has."""
        found = {reader.column.name: reader.absence(self.rows) for reader in self._queue.readers}
        return {name: finding for name, finding in found.items() if finding}

    def missing_from_deleted(self) -> FieldSearch | None:
        """Return the first field that `deleted` reads and no record or child has."""
        return None if self.marked else first_missing(self._deleted_fields)

    def lost_list(self) -> FieldSearch | None:
        """Return the field of `extract` that no record has, unless the API may just have left out a few empty lists."""
        return first_missing(self.extract_fields) if self._has_another_list or self.records > _FEW_PARENTS else None

    def _project_when_safe(self) -> None:
        """Decode only the needed fields once each path has been found. Until then, the others give the hints."""
        if self._queue.projection or self._removals or not can_project(self.action):
            return
        for column in (reader.column for reader in self._queue.readers if not reader.is_found):
            if column.name not in self.optional_columns or (self.watcher and self.watcher.expects(column)):
                return
        watch_fraction = self._reader.fraction if self._context.task.is_under_dapu else None
        self._queue.projection = Projection(self.action, self._targets, watch_fraction)
        self._reader.decoder = self._queue.projection.decoder

    def _read_file(self, entry: Entry) -> Iterator[None]:
        """Queue a file's rows, pausing after each part."""
        first = 1
        if self._removals:
            self._removals.start_file(entry)
        try:
            with self._context.workspace.open(entry.file) as file:
                for part in self._reader.parts(file):
                    records = self._records_in(part, entry, first)
                    self._add_records(entry, records, first)
                    first += len(records)
                    yield
        except jsontext.NotJson as reason:
            message = f"{short_path(entry.file)} is not JSON: {reason}"
            raise Fault(self.action.source.at("origin"), message, "correct the file, or fetch it again") from None
        if self._reader.has_bom:
            from pytest_haulwork.rules.dapu.load import file_with_bom

            self._context.report(file_with_bom(self.action, os.path.basename(entry.file)), once=True)

    def _records_in(self, part: Any, entry: Entry, first: int) -> list[Any]:
        """Return the records of a file's part, the first of which has the number `first`. Each must be an object."""
        in_list = isinstance(part, list)
        records = part if in_list else [part]
        record_type = self._queue.projection.record_type if self._queue.projection else dict
        if set(map(type, records)) <= {record_type}:
            return records

        index = next(index for index, record in enumerate(records) if type(record) is not record_type)
        record = records[index]
        file = os.path.basename(entry.file)
        subject = f"record {first + index} of {file}" if in_list else file
        message = f"{subject} is {jsontext.kind_of(record)}, not an object: {show_value(record)}"
        remedy = _wrapping_remedy(self._context.task, self.action, record, in_list=in_list)
        details = [f"params: {show(entry.params)}"] if entry.params else []
        raise DataFault(self.action.source.at("origin"), message, remedy, *details)

    def _add_records(self, entry: Entry, records: list[Any], first: int) -> None:
        self.records += len(records)
        if self.action.extract is None and self._removals is None:
            self._queue.add(entry, range(first, first + len(records)), records)
            return
        for search in self.extract_fields:
            search.look(records)
        if self.action.within and self.records <= _FEW_PARENTS:
            self._has_another_list |= any(map(_holds_a_list, records))
        if self.watcher and self.action.deleted:
            self.watcher.note_records(records)
        rows_before = self.rows
        numbers: list[int] = []
        parents: list[Any] = []
        children: list[Any] = []
        for number, record in enumerate(records, first):
            own = self._children(entry, number, record)
            if self._removals:
                try:
                    own = self._removals.take_markers(entry, number, record, own, rows_before + len(children))
                except SEARCH_ERRORS as error:
                    raise self._path_fault("deleted", f"fails: {excerpt(str(error))}", entry, number) from None
            numbers += [number] * len(own)
            parents += [record] * len(own)
            children += own
        if self._context.workspace.is_scratch:  # only tests ask
            for search in self._deleted_fields:
                search.look([*records, *children] if self.action.extract else records)
        self._queue.add(entry, numbers, parents, children)

    def _children(self, entry: Entry, number: int, record: Any) -> list[Any]:
        """Return what `extract` gives for a record. Without `extract`, a record is its own only child."""
        extract = self.action.extract
        if extract is None:
            return [record]
        try:
            children = json_path(extract).search(record)
            if children is None or isinstance(children, list):
                return children or []
            if isinstance(children, dict):
                return [children]
            problem = f"gives {jsontext.kind_of(children)}, {show_value(children, extract)}, not a list of rows"
        except SEARCH_ERRORS as error:
            problem = f"fails: {excerpt(str(error))}"
        raise self._path_fault("extract", problem, entry, number)

    def _path_fault(self, key: str, problem: str, entry: Entry, number: int) -> DataFault:
        origin = self._queue.origins.describe_record(number, os.path.basename(entry.file), entry.params)
        return DataFault(self.action.source.at(key), f"`{key}` {problem}", "correct the path", f"in {origin}")

    def _next_batch(self) -> Batch:
        try:
            batch = self._queue.batch(may_round=self._reader.has_long_fraction)
        except DataFault as fault:
            if self.watcher and self._context.applies("field-drift"):
                fault.findings = (*self.watcher.changed_types(), *fault.findings)
            raise
        self.empty_records.note(batch, self._queue.source_of)
        self._queue.clear()
        if self._context.settings.progress:
            self._context.settings.progress(counted(self.rows, "record"))
        return batch


def _wrapping_remedy(task: Task, load: JsonLoad, record: Any, *, in_list: bool) -> str:
    """Return how to make an object of `record`, which without `in_list` is the whole file."""
    fetches = task.fetches_for(load)
    if not fetches:
        return "load a file that holds an object or a list of objects"
    fetch = fetches[-1]
    wrapper = "[*].{value: @}" if in_list else "{value: @}"
    then = "and read it with `data: value`"
    if record is None:
        wrapper = "[?@]"
        then = "which leaves out empty records"
    elif isinstance(record, list):
        then = "and read its items with `data: 'value[0]'`, `data: 'value[1]'` and so on"
    path = f"{fetch.records_path} | {wrapper}" if fetch.records_path else wrapper
    remedy = f"write `records_path: {jsontext.one_line(path)}` in the `api_source` of action {fetch.name}, {then}"
    return with_own_runner(task.runner, remedy)


def _holds_a_list(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_holds_a_list, value.values()))
    return isinstance(value, list)


class EmptyRecords:
    """The records that have no field but their key, noted while they are read.

    A field that is there and null counts as sent, because the source has then emptied it.
    """

    def __init__(self, context: ActionContext, load: JsonLoad, key: tuple[str, ...]) -> None:
        self.rows: list[int] = []
        self.columns: dict[int, Column] = {}  # those that a record should fill, by their index in a batch
        if not (key and context.applies("empty-record")):
            return
        left_out = {*key, *load.keys, *context.files.tests.contract.optional_columns}
        for index, column in enumerate(load.value_columns):
            if column.origin in ("data", "extract") and column.name not in left_out and reads_of(column.path):
                self.columns[index] = column

    def note(self, batch: Batch, source_of: SourceOf) -> None:
        """Add the empty records of a batch to `rows`."""
        suspects: Sequence[int] = range(batch.size) if self.columns else ()
        for column_index, column in self.columns.items():
            first, *others = reads_of(column.path)
            # The quick test: one field, without a default or a function, is absent only where its value is NULL.
            if first.is_result and not (first.optional or others):
                values = batch.columns[column_index]
                suspects = () if all(values) else [index for index in suspects if values[index] is None]
            if not suspects:
                return
        for column in self.columns.values():
            for read in reads_of(column.path):
                suspects = [index for index in suspects if lacks(source_of(column.origin, index), read.steps)]
        self.rows += [batch.first_row + index for index in suspects]


def lacks(value: Any, steps: Steps) -> bool:
    """Whether an object on the way to a field has no such key."""
    for step in steps:
        if isinstance(step, int) or not isinstance(value, dict):
            return False
        if step not in value:
            return True
        value = value[step]
    return False


class _RemovalReader:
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
