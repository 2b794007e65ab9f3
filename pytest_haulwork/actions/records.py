"""From response files to batches of converted rows, as `extract` and `cols` say."""

import os
from collections.abc import Iterable, Iterator
from typing import Any

from pytest_haulwork.actions.context import ActionContext
from pytest_haulwork.actions.dapuvalues import DapuValues
from pytest_haulwork.actions.datafiles import PART_SIZE, DataReader
from pytest_haulwork.actions.index import Entry
from pytest_haulwork.columns.kind import BadValue
from pytest_haulwork.columns.texts import TEXT
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import DataFault, Fault, Finding, NothingToDo, counted, short_path
from pytest_haulwork.core.masking import excerpt, show
from pytest_haulwork.definitions.actions.jsonload import Column, JsonLoad
from pytest_haulwork.definitions.paths import SEARCH_ERRORS, json_path
from pytest_haulwork.definitions.reads import Presence, first_missing
from pytest_haulwork.rules.codes import rule
from pytest_haulwork.tables.table import Batch, Origins, refusal


class RowReader:
    def __init__(self, context: ActionContext, load: JsonLoad) -> None:
        self._context, self._load = context, load
        self._reader = DataReader()
        self._origins = Origins()
        self._pending: dict[str, list[Any]] = {"data": [], "params": [], "extract": []}
        self._presences = {column.name: _presences(column.path) for column in load.value_columns}
        self._extract_presences = _presences(load.extract)
        self.records = self.rows = 0
        self._targets = context.store.table().columns()
        self._dapu = DapuValues(context) if context.task.runner == "dapu" else None

    def batches(self, entries: Iterable[Entry]) -> Iterator[Batch]:
        for entry in entries:
            for _ in self._read(entry):
                if len(self._pending["data"]) >= PART_SIZE:
                    yield self._batch()
        if self._pending["data"]:
            yield self._batch()

    def check_totals(self) -> None:
        """Loading nothing, or nothing but NULLs, is how a wrong path looks."""
        if not self.rows and not (self._context.may_load_nothing or self._context.state.sampled):
            raise self._nothing_loaded()
        optional = self._context.files.tests.optional
        absent = {
            column.name: _absent(column, missing, self.rows)
            for column in self._load.value_columns
            if column.name not in optional and (missing := first_missing(self._presences[column.name]))
        }
        if absent:
            fault = DataFault.of(absent.values())
            fault.columns = tuple(absent)
            raise fault

    def _read(self, entry: Entry) -> Iterator[None]:
        """Queue a file's rows, pausing after each part."""
        name, first = os.path.basename(entry.file), 1
        self._origins.start_file(name, entry.params)
        try:
            for part in self._reader.parts(self._context.workspace.readable(entry.file) or entry.file):
                records = part if isinstance(part, list) else [part]
                self._check_records(records, first, name if isinstance(part, list) else None, entry)
                self._queue(records, first, entry.params)
                first += len(records)
                yield
        except jsontext.NotJson as reason:
            message = f"{short_path(entry.file)} is not JSON: {reason}"
            raise Fault(self._load.source.at("origin"), message, "correct the file, or fetch it again") from None
        if self._reader.met_bom:
            message = f"{name} starts with a BOM, so dapu would refuse it as not JSON"
            self._context.report(rule("dapu-bom", self._load.source.at("origin"), message, "save it without a BOM"))

    def _check_records(self, records: list[Any], first: int, list_name: str | None, entry: Entry) -> None:
        if set(map(type, records)) <= {dict}:
            return
        number, odd = next((number, record) for number, record in enumerate(records, first) if type(record) is not dict)
        subject = f"record {number} of {list_name}" if list_name else os.path.basename(entry.file)
        raise DataFault(
            self._load.source.at("origin"),
            f"{subject} is {jsontext.kind_of(odd)}, not an object: {show(odd)}",
            "load a file that holds an object or a list of objects",
            *([f"params: {show(entry.params)}"] if entry.params else []),
        )

    def _queue(self, records: list[Any], first: int, params: dict[str, Any]) -> None:
        pending, numbers = self._pending, self._origins.record_numbers
        self.records += len(records)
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
        pending["params"] += [params] * (len(pending["data"]) - len(pending["params"]))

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
        self._origins.record_numbers.append(number)
        origin = self._origins.describe(len(self._origins.record_numbers) - 1)
        raise DataFault(self._load.source.at("extract"), f"`extract` {problem}", "correct the path", f"in {origin}")

    def _batch(self) -> Batch:
        size = len(self._pending["data"])
        batch = Batch(
            [self._column(column, size) for column in self._load.value_columns], self.rows, size, self._origins
        )
        self.rows += size
        self._pending = {origin: [] for origin in self._pending}
        if self._context.settings.progress:
            self._context.settings.progress(counted(self.rows, "row"))
        return batch

    def _column(self, column: Column, size: int) -> list[Any]:
        values = [column.data] * size if column.origin == "const" else self._values(column)
        try:
            converted = column.type.convert_column(values, self._targets[column.name])
        except BadValue as error:
            raise refusal(column, values[error.index], error, self._origin(error.index)) from None
        if self._dapu and (converted is not values or self._reader.met_long_fraction or column.origin == "const"):
            self._dapu.check(column, values, self._reader.met_long_fraction, self._origin)
        return converted

    def _values(self, column: Column) -> list[Any]:
        sources = self._pending[column.origin]
        if column.path is None:
            if column.type.converter is TEXT and isinstance(sources[0], dict) and column.name in sources[0]:
                message = f"column `{column.name}` has no `data`, so it gets the whole object as text"
                remedy = f'add `data: {column.name}`, or `data: "@"` if the whole is meant'
                self._context.report(rule("whole-record", column.where, message, remedy), once=True)
            return sources
        path = json_path(column.path)
        try:
            values = path.search_each(sources)
        except SEARCH_ERRORS:
            raise self._search_fault(column, sources) from None
        presences = self._presences[column.name]
        has_fallback = all(presence.read.optional for presence in presences)
        for presence in presences:
            if not presence.found:
                presence.found = any(value is not None for value in values) if has_fallback else False
                presence.found |= len(presences) == 1 and presence.read.is_result and any(values)
                presence.look(sources)
        return values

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
        return self._origins.describe(self.rows + index)

    def _nothing_loaded(self) -> NothingToDo:
        load, otherwise = self._load, "If no rows are fine, set `contract.min_rows: 0` in haulwork.test.yaml."
        if not (load.extract and self.records):
            return NothingToDo(load.where, "no row was loaded: there are no records", f"check the request. {otherwise}")
        missing = first_missing(self._extract_presences)
        message = f"no row was loaded: `{load.extract}` gives no children in {counted(self.records, 'record')}"
        return NothingToDo(
            load.source.at("extract"), message, f"{missing.hint() if missing else 'check it.'} {otherwise}"
        )


def _presences(path: str | None) -> list[Presence]:
    return [Presence(read) for read in json_path(path).reads] if path else []


def _absent(column: Column, missing: Presence, rows: int) -> Finding:
    return Finding(
        column.source.at("data"),
        f"column `{column.name}` reads `{column.path}`, which is absent from every record ({counted(rows, 'row')})",
        f"{missing.hint()} If it may be absent, list `{column.name}` in `contract.optional`.",
    )
