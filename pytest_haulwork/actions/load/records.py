"""From response files to batches of converted rows, as `extract` and `cols` say."""

import os
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from pytest_haulwork.actions.context import ActionContext
from pytest_haulwork.actions.load.losses import report_of_data, watches_for
from pytest_haulwork.actions.load.projection import Projection, can_project
from pytest_haulwork.actions.replies.datafiles import PART_SIZE, DataReader
from pytest_haulwork.actions.replies.index import Entry
from pytest_haulwork.columns.kind import BadValue
from pytest_haulwork.columns.texts import TEXT
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import DataFault, Fault, Finding, NothingToDo, counted, short_path
from pytest_haulwork.core.masking import excerpt, show
from pytest_haulwork.definitions.actions.jsonload import Column, JsonLoad
from pytest_haulwork.definitions.paths import SEARCH_ERRORS, json_path
from pytest_haulwork.definitions.reads import Presence, first_missing
from pytest_haulwork.rules.codes import rule
from pytest_haulwork.tables.refusals import cannot_hold
from pytest_haulwork.tables.table import Batch, Origins, TableColumn

_IF_NONE_IS_FINE = "If no rows are fine, set `contract.min_rows: 0` in haulwork.test.yaml."


class RowReader:
    """One reading of an action's files. `targets` are the table's columns."""

    def __init__(self, context: ActionContext, load: JsonLoad, targets: dict[str, TableColumn]) -> None:
        self.origins = Origins()
        self.rows = 0
        self._records = 0
        self._context = context
        self._load = load
        self._columns = load.value_columns
        self._targets = targets
        self._reader = DataReader()
        self._page = 0
        self._projection: Projection | None = None
        self._pending: dict[str, list[Any]] = {"data": [], "params": [], "extract": []}  # by `from`, one for each row
        self._presences = {column.name: _presences(column.path) for column in self._columns}
        self._extract_presences = _presences(load.extract)
        self._watches = {
            column.name: watches_for(context.task, column, targets[column.name]) for column in self._columns
        }

    def batches(self, entries: Iterable[Entry]) -> Iterator[Batch]:
        for entry in entries:
            for _ in self._read(entry):
                if len(self._pending["data"]) >= PART_SIZE:
                    yield self._batch()
                    self._project_when_safe()
        if self._pending["data"]:
            yield self._batch()
        for name, watches in self._watches.items():
            for loss in filter(None, (watch.loss(self.origins) for watch in watches)):
                report_of_data(self._context, loss, [name])

    def check_totals(self) -> None:
        """Loading nothing, or nothing but NULLs, is how a wrong path looks."""
        if not (self.rows or self._context.may_load_nothing or self._context.state.sampled):
            raise self._nothing_loaded()
        optional = self._context.files.tests.contract.optional_columns
        absent = {}
        for column in self._columns:
            if column.name not in optional and (missing := first_missing(self._presences[column.name])):
                absent[column.name] = _absent(column, missing, self.rows)
        if absent:
            fault = DataFault.of(absent.values())
            fault.columns = tuple(absent)
            raise fault

    def _project_when_safe(self) -> None:
        """Until each path has been found, the other fields are needed to say what might have been meant."""
        if self._projection or not can_project(self._load):
            return
        optional = self._context.files.tests.contract.optional_columns
        for name, presences in self._presences.items():
            if name not in optional and not all(presence.found for presence in presences):
                return
        watch_fraction = self._reader.fraction if self._context.task.runner == "dapu" else None
        self._projection = Projection(self._load, self._targets, watch_fraction)
        self._reader.decoder = self._projection.decoder

    def _read(self, entry: Entry) -> Iterator[None]:
        """Queue a file's rows, pausing after each part."""
        name = os.path.basename(entry.file)
        first = 1
        self.origins.start_file(name, entry.params)
        try:
            for part in self._reader.parts(self._context.workspace.readable(entry.file) or entry.file):
                if self._page != self._reader.page:
                    self._page = self._reader.page
                    self.origins.start_page()
                in_list = isinstance(part, list)
                records = part if in_list else [part]
                self._check_records(records, first, entry, in_list)
                self._queue(records, first, entry.params)
                first += len(records)
                yield
        except jsontext.NotJson as reason:
            message = f"{short_path(entry.file)} is not JSON: {reason}"
            raise Fault(self._load.source.at("origin"), message, "correct the file, or fetch it again") from None
        if self._reader.met_bom:
            from pytest_haulwork.rules.dapu.values import file_with_bom

            self._context.report(file_with_bom(self._load, name), once=True)

    def _check_records(self, records: list[Any], first: int, entry: Entry, in_list: bool) -> None:
        record_type = self._projection.record_type if self._projection else dict
        if set(map(type, records)) <= {record_type}:
            return
        from pytest_haulwork.actions.load.wrapping import wrapping_remedy

        place = next(place for place, record in enumerate(records) if type(record) is not record_type)
        odd = records[place]
        subject = os.path.basename(entry.file)
        if in_list:
            subject = f"record {first + place} of {subject}"
        message = f"{subject} is {jsontext.kind_of(odd)}, not an object: {show(odd)}"
        remedy = wrapping_remedy(self._context.task, self._load, odd, in_list=in_list)
        details = [f"params: {show(entry.params)}"] if entry.params else []
        raise DataFault(self._load.source.at("origin"), message, remedy, *details)

    def _queue(self, records: list[Any], first: int, params: dict[str, Any]) -> None:
        pending = self._pending
        numbers = self.origins.record_numbers
        self._records += len(records)
        if self._load.extract is None:
            pending["data"] += records
            numbers.extend(range(first, first + len(records)))
        else:
            for presence in self._extract_presences:
                presence.look(records)
            for number, record in enumerate(records, first):
                children = self._children(record, number, self._load.extract)
                pending["extract"] += children
                pending["data"] += [record] * len(children)
                numbers.extend([number] * len(children))
        added = len(pending["data"]) - len(pending["params"])
        pending["params"] += [params] * added

    def _children(self, record: Any, number: int, extract: str) -> list[Any]:
        try:
            children = json_path(extract).search(record)
            if children is None or isinstance(children, list):
                return children or []
            if isinstance(children, dict):
                return [children]
            problem = f"gives {jsontext.kind_of(children)}, {show(children)}, not a list of rows"
        except SEARCH_ERRORS as error:
            problem = f"fails: {excerpt(str(error))}"
        self.origins.record_numbers.append(number)
        origin = self.origins.describe(len(self.origins.record_numbers) - 1)
        raise DataFault(self._load.source.at("extract"), f"`extract` {problem}", "correct the path", f"in {origin}")

    def _batch(self) -> Batch:
        size = len(self._pending["data"])
        columns = [self._column(column, size) for column in self._columns]
        batch = Batch(columns, first_row=self.rows, size=size, origins=self.origins)
        self.rows += size
        self._pending = {origin: [] for origin in self._pending}
        if self._context.settings.progress:
            self._context.settings.progress(counted(self.rows, "record"))
        return batch

    def _column(self, column: Column, size: int) -> list[Any]:
        is_const = column.origin == "const"
        target = self._targets[column.name]
        values = [column.data] * size if is_const else self._values(column)
        try:
            converted = column.type.convert_column(values, target)
        except BadValue as error:
            value = values[error.index]
            if isinstance(value, msgspec.Raw):
                value = bytes(value).decode(errors="replace")
            raise cannot_hold(self._context.task, column, target, value, error, self._origin(error.index)) from None
        for watch in self._watches[column.name]:
            watch.look(values, converted, self.rows)
        may_round = self._reader.met_long_fraction
        if self._context.task.runner == "dapu" and (converted is not values or may_round or is_const):
            from pytest_haulwork.rules.dapu.values import check_values

            for finding in check_values(column, target, values, may_round, self._origin):
                self._context.report(finding, once=True)
        return converted

    def _values(self, column: Column) -> list[Any]:
        sources = self._pending[column.origin]
        if self._projection and column.origin == "data":
            return self._projection.values(column, sources)
        if column.path is None:
            self._check_whole_is_meant(column, sources[0])
            return sources
        try:
            values = json_path(column.path).search_each(sources)
        except SEARCH_ERRORS:
            raise self._search_fault(column, sources) from None
        _look_for(self._presences[column.name], sources, values)
        return values

    def _check_whole_is_meant(self, column: Column, source: Any) -> None:
        if column.type.converter is TEXT and isinstance(source, dict) and column.name in source:
            message = f"column `{column.name}` has no `data`, so it gets the whole object as text"
            remedy = f'add `data: {column.name}`, or `data: "@"` if the whole is meant'
            self._context.report(rule("whole-record", column.where, message, remedy), once=True)

    def _search_fault(self, column: Column, sources: list[Any]) -> DataFault:
        for index, source in enumerate(sources):
            try:
                json_path(column.data).search(source)
            except SEARCH_ERRORS as error:
                message = f"the path of column `{column.name}` fails: {excerpt(str(error))}"
                remedy = "give the function a default, as in length(tags || `[]`)"
                fault = DataFault(column.source.at("data"), message, remedy, f"in {self._origin(index)}")
                fault.columns = (column.name,)
                return fault
        raise AssertionError("a search that failed has passed")

    def _origin(self, index: int) -> str:
        return self.origins.describe(self.rows + index)

    def _nothing_loaded(self) -> NothingToDo:
        load = self._load
        if not (load.extract and self._records):
            remedy = f"check the request. {_IF_NONE_IS_FINE}"
            return NothingToDo(load.where, "no row was loaded: there are no records", remedy)
        missing = first_missing(self._extract_presences)
        hint = missing.hint() if missing else "check it."
        message = f"no row was loaded: `{load.extract}` gives no children in {counted(self._records, 'record')}"
        return NothingToDo(load.source.at("extract"), message, f"{hint} {_IF_NONE_IS_FINE}")


def _presences(path: str | None) -> list[Presence]:
    return [Presence(read) for read in json_path(path).reads] if path else []


def _look_for(presences: list[Presence], sources: list[Any], results: list[Any]) -> None:
    """The results of a path often prove that it is there, which saves walking the sources."""
    unfound = [presence for presence in presences if not presence.found]
    if not unfound:
        return
    if all(presence.read.optional for presence in presences):
        is_proven = any(result is not None for result in results)
    else:
        is_proven = len(presences) == 1 and presences[0].read.is_result and any(results)
    for presence in unfound:
        presence.found = is_proven
        presence.look(sources)


def _absent(column: Column, missing: Presence, rows: int) -> Finding:
    return Finding(
        column.source.at("data"),
        f"column `{column.name}` reads `{column.path}`, which is absent from every record ({counted(rows, 'row')})",
        f"{missing.hint()} If it may be absent, list `{column.name}` in `contract.optional`.",
    )
