"""The export action in a test, as dapu runs it. Where dapu would pass over a row, it fails."""

from collections.abc import Iterator
from functools import partial
from itertools import groupby, pairwise
from typing import Any

import psycopg
from msgspec import Struct

from pytest_haulwork.actions.context import ActionContext
from pytest_haulwork.actions.exportsource import ExportedRows, ExportSource
from pytest_haulwork.actions.imports.values import lost_values
from pytest_haulwork.actions.imports.watermark import FIRST_WATERMARK, as_watermarks, set_watermark, stored_watermark
from pytest_haulwork.actions.load.action import checked_load, count_in_outcome
from pytest_haulwork.actions.load.checks import EXPORT_CHECKS
from pytest_haulwork.actions.load.losses import ColumnConverter
from pytest_haulwork.actions.replies.datafiles import PART_SIZE
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Fault, Position, counted
from pytest_haulwork.database.sql.database import reason_of
from pytest_haulwork.database.sql.scripts import Script, read_task_script
from pytest_haulwork.database.tables.table import Batch, Layout, Load, Removals, RowOrigins, Stored
from pytest_haulwork.definitions.actions import Export
from pytest_haulwork.definitions.analysis.exportquery import WATERMARK, ExportQuery
from pytest_haulwork.definitions.columns.types import ColumnType, column_type
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.rules.codes import rule
from pytest_haulwork.rules.dapu.actions import ORDER_MATTERS, check_columns

_FULL_RESULT = 3000  # after so many rows, dapu asks again at once


def query_of(task: Task, export: Export, watermark: str = FIRST_WATERMARK) -> Script:
    """Return the export's query, with its placeholders filled."""
    assert export.query
    return read_task_script(export.query, task.id, {"{{ts_column}}": export.time_column or "", WATERMARK: watermark})


def run_export(context: ActionContext, export: Export, source: ExportSource) -> None:
    """Load the rows of the export's query. An incremental export asks again until it has caught up."""
    database = context.store.database()
    watermark = FIRST_WATERMARK
    if export.is_incremental:
        watermark = stored_watermark(database, context.files) or FIRST_WATERMARK
    total = Stored()
    records = 0
    while True:
        rows = read_rows(context, export, source, watermark)
        times = _Times(context, export, rows)
        times.check()
        total += _load_rows(context, export, rows, times.values)
        records += rows.size
        count_in_outcome(context, total, records)
        following = times.store_watermark()
        if following is None or following == watermark or rows.size < _FULL_RESULT or not rows.is_from_query:
            return
        watermark = following


def load_no_rows(context: ActionContext, export: Export) -> None:
    """Report what a load would say of the table and its keys, even where no row will come."""
    nothing = ExportedRows([[] for _ in export.columns], "", export.where)
    _load_rows(context, export, nothing, times=[])


def read_rows(
    context: ActionContext, export: Export, source: ExportSource, watermark: str = FIRST_WATERMARK
) -> ExportedRows:
    """Return one result of the query, with a column for each of `cols`."""
    rows = source.read(export, query_of(context.task, export, watermark).at_time(context.settings.now))
    if rows.is_from_query:
        for finding in check_columns(export, rows.names, rows.where):
            context.report(finding, once=True)
    if len(rows.columns) < len(export.columns):  # and that rule is switched off
        raise Fault(rows.where, "the query gives fewer columns than `cols` names", "make the two agree")
    return rows


class _Times:
    """The times of last change in one result of an incremental export."""

    def __init__(self, context: ActionContext, export: Export, rows: ExportedRows) -> None:
        self._context = context
        self._export = export
        self._rows = rows
        has_times = export.is_incremental and export.time_index < len(rows.columns)
        self.values: list[Any] = rows.columns[export.time_index] if has_times else []
        self._seconds: list[str] = []

    def check(self) -> None:
        """Report the times with which dapu would lose rows, or never finish. Call it before `store_watermark`."""
        if self.values and self._has_no_gap():
            self._seconds = self._in_seconds()
        if self._seconds and self._rows.is_from_query:
            self._check_order()
            self._check_progress()

    def store_watermark(self) -> str | None:
        """Store the last time as the watermark, and return it as the next query gets it; None if there is none."""
        if not self._seconds:
            return None
        set_watermark(self._context.store.database(), self._context.files, jsontext.as_text(self.values[-1]))
        return self._seconds[-1]

    def _has_no_gap(self) -> bool:
        gap = next((number for number, value in enumerate(self.values, 1) if value in (None, "")), None)
        if gap is None:
            return True
        message = (
            "a row has no time of its last change, so dapu would stop there, store no later row and report success"
        )
        remedy = "give such rows a time in the query, as with coalesce(updated_at, created_at)"
        finding = rule("dapu-export", self._export.source.at("ts_col"), message, remedy, self._origin(gap))
        self._context.report_data_finding(finding)
        return False

    def _in_seconds(self) -> list[str]:
        try:
            return as_watermarks(self._context.store.database(), list(map(jsontext.as_text, self.values)))
        except psycopg.DataError as error:
            message = f"the query's column {self._export.time_index + 1} holds no time for the watermark"
            remedy = "name the time of a row's last change in `ts_col`"
            self._context.report(
                rule("export-query", self._export.source.at("ts_col"), message, remedy, reason_of(error))
            )
            return []

    def _check_order(self) -> None:
        # Where the clocks go back, the same hour comes twice, so only a longer step back is sure.
        for number, (earlier, later) in enumerate(pairwise(self._seconds), 2):
            if later and earlier and later[:13] < earlier[:13]:
                message = f"the rows do not come oldest first: {ORDER_MATTERS}"
                remedy = "order them by the time that `ts_col` names"
                self._context.report(rule("export-query", self._rows.where, message, remedy, self._origin(number)))
                return

    def _check_progress(self) -> None:
        """Report so many rows in the last second that the watermark, which has whole seconds, never passes them."""
        query = ExportQuery(self._export)
        tied = self._seconds.count(self._seconds[-1])
        has_fraction = "." in jsontext.as_text(self.values[-1])
        if query.skips_watermark and not has_fraction:
            return
        remedy = "remove `changedetection`, so that every run reads all rows; or give those rows different times"
        if tied >= _FULL_RESULT:
            effect = "read them again without end"
        elif query.limit and tied >= query.limit[0]:
            effect = "get only those at each run, and never a later row"
            remedy = f"raise the limit, {remedy}"
        else:
            return
        message = f"the last {counted(tied, 'row')} changed within one second, so dapu would {effect}"
        self._context.report_data_finding(rule("dapu-export", self._rows.where, message, remedy))

    def _origin(self, number: int) -> str:
        return f"in row {number} of {self._rows.label}"


class _Column(Struct, frozen=True):
    """An item of `cols`. The table's own type reads its text."""

    name: str
    where: Position
    type: ColumnType = column_type("text")
    expression: None = None

    @property
    def type_where(self) -> Position:
        return self.where


def _load_rows(context: ActionContext, export: Export, rows: ExportedRows, times: list[Any]) -> Stored:
    columns = tuple(_Column(column.name, column.where) for column in export.columns)
    keys = tuple(key.name for key in export.keys)
    load = Load(columns, keys, "merge", export.source)
    new_reader = partial(_ExportReader, context, export, columns, rows, times)
    with checked_load(context, context.store.table(), load, new_reader, EXPORT_CHECKS) as (_, stored):
        return stored


class _ExportReader(Struct, frozen=True):
    """Turns one result of an export's query into batches."""

    context: ActionContext
    export: Export
    columns: tuple[_Column, ...]
    rows: ExportedRows
    times: list[Any]  # of an incremental export
    layout: Layout

    def removals(self) -> Removals:
        """Return nothing, since an export deletes no row."""
        return Removals()

    def batches(self) -> Iterator[Batch]:
        """Yield the rows, and report the values that dapu would lose."""
        rows = self.rows
        targets = self.layout.columns
        for index, written in enumerate(self.export.columns):
            for finding in lost_values(written, targets[written.name], rows, index):
                self.context.report(finding, once=True)
        converters = [ColumnConverter(self.context, column, targets[column.name]) for column in self.columns]
        origins = self._origins()
        for start in range(0, rows.size, PART_SIZE):
            batch = Batch([], start, min(PART_SIZE, rows.size - start), origins)
            for converter, values in zip(converters, rows.columns, strict=False):
                batch.columns.append(converter.convert(values[start : start + PART_SIZE], batch))
            yield batch
        for converter in converters:
            converter.report_losses(origins)

    def _origins(self) -> RowOrigins:
        """Number the rows. Each time counts as a page, since a key may come again later, as in a log of changes."""
        origins = RowOrigins("row")
        origins.start_file(self.rows.label, {})
        sizes = [len(list(same)) for _, same in groupby(self.times)] or [self.rows.size]
        for size in sizes:
            origins.start_page()
            first = len(origins.record_numbers) + 1
            origins.record_numbers.extend(range(first, first + size))
        return origins
