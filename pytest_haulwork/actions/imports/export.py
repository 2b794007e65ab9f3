"""The export and excel actions in a test. Without a source, only the table that they fill is checked.

An export runs as dapu runs it, but where dapu would pass over a row, it fails.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import groupby, pairwise
from typing import Any

import psycopg
from msgspec import Struct

from pytest_haulwork.actions.context import ActionContext, ExportedRows, ExportSource
from pytest_haulwork.actions.imports.values import lost_values
from pytest_haulwork.actions.imports.watermark import FIRST_WATERMARK, as_watermarks, set_watermark, stored_watermark
from pytest_haulwork.actions.load.action import checked_load, count_in_outcome
from pytest_haulwork.actions.load.checks import EXPORT_CHECKS
from pytest_haulwork.actions.load.losses import ColumnConverter
from pytest_haulwork.actions.replies.datafiles import PART_SIZE
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import CheckedOnly, Fault, Finding, NoDatabase, Position, counted, suggest
from pytest_haulwork.database.sql.database import reason_of
from pytest_haulwork.database.sql.scripts import Script, read_task_script
from pytest_haulwork.database.tables.table import Batch, Layout, Load, Removals, RowOrigins, Stored, Table
from pytest_haulwork.definitions.actions import Export, Import
from pytest_haulwork.definitions.analysis.exportquery import WATERMARK, ExportQuery
from pytest_haulwork.definitions.columns.types import ColumnType, column_type
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.rules.codes import rule
from pytest_haulwork.rules.dapu.actions import ORDER_MATTERS, check_columns
from pytest_haulwork.rules.dapu.table import all_keys

_FULL_RESULT = 3000  # after so many rows, dapu asks again at once


def run_import(context: ActionContext, action: Import) -> None:
    """Run an export on its source. Without one, and for excel, check the table and raise CheckedOnly."""
    table_name = context.task.table_name
    reason = f"`{action.do}` is valid, but only dapu or a plugin can read its spreadsheet"
    if isinstance(action, Export):
        if context.files.project.conf.driver_of(context.files.route.content.get("alias") or "") == "pg":
            with suppress(NoDatabase):  # the warehouse can parse the query, as the source is PostgreSQL too
                context.store.database().check_syntax(_query_of(context.task, action))
        source = context.settings.export_source
        if source and source.exists:
            _run_export(context, action, source)
            return
        reason = "`export` is valid, but only dapu or a plugin can read its source database"
        reason += " (name the route's alias in `sources`, or give `source_rows`)"
    if not context.store.knows_table:
        raise CheckedOnly(f"{reason}; no ver/ file creates {table_name}, so its columns are not checked")
    try:
        _check_table(context, action)
    except NoDatabase as absence:
        raise CheckedOnly(f"{reason}; its columns are not checked: {absence}") from None
    raise CheckedOnly(reason)


def _check_table(context: ActionContext, action: Import) -> None:
    """Check `cols` against the table, and report what a load would say of its keys, even where no row will come."""
    if findings := list(_check_columns(context.task, action, context.store.table())):
        raise Fault.of(findings)
    if isinstance(action, Export):
        _load_rows(context, action, ExportedRows([[] for _ in action.columns], "", action.where), times=[])
        if {key.name for key in action.keys}.issuperset(column.name for column in action.columns):
            context.report(all_keys(action.source.at("pkcols")))


def _check_columns(task: Task, action: Import, table: Table) -> Iterator[Finding]:
    columns = table.columns()
    filled = {column.name for column in action.columns}
    unknown = [column for column in action.columns if column.name not in columns]
    for column in unknown:
        remedy = suggest(column.text, columns.keys() - filled, "add it in a new ver/ file, or take it out of `cols`")
        yield Finding(column.where, f"{task.table_name} has no column `{column.name}`", remedy)
    if unknown:
        return
    for name, target in columns.items():
        if target.required and name not in filled:
            message = f"column `{name}` is NOT NULL and has no default, but `cols` does not fill it"
            yield Finding(action.source.at("cols"), message, "add it to `cols`, or give it a default")


def _query_of(task: Task, export: Export, watermark: str = FIRST_WATERMARK) -> Script:
    assert export.query
    return read_task_script(export.query, task.id, {"{{ts_column}}": export.time_column or "", WATERMARK: watermark})


def _run_export(context: ActionContext, export: Export, source: ExportSource) -> None:
    """Load the rows of the export's query. An incremental export asks again until it has caught up."""
    watermark = FIRST_WATERMARK
    if not context.store.knows_table:
        _read_rows(context, export, source, watermark)
        raise CheckedOnly(f"the export's rows cannot be stored, because no ver/ file creates {context.task.table_name}")
    _check_table(context, export)
    database = context.store.database()
    if export.is_incremental:
        watermark = stored_watermark(database, context.files) or FIRST_WATERMARK
    total = Stored()
    records = 0
    while True:
        rows = _read_rows(context, export, source, watermark)
        has_times = export.is_incremental and export.time_index < len(rows.columns)
        times = rows.columns[export.time_index] if has_times else []
        seconds = _checked_seconds(context, export, rows, times) if times else []
        total += _load_rows(context, export, rows, times)
        records += rows.size
        count_in_outcome(context, total, records)
        if not seconds:
            return
        set_watermark(database, context.files, jsontext.as_text(times[-1]))
        if seconds[-1] in (None, watermark) or rows.size < _FULL_RESULT or not rows.is_from_query:
            return
        watermark = seconds[-1]


def _read_rows(context: ActionContext, export: Export, source: ExportSource, watermark: str) -> ExportedRows:
    """Return one result of the query, with a column for each of `cols`."""
    rows = source.read(export, _query_of(context.task, export, watermark).at_time(context.settings.now))
    if rows.is_from_query:
        context.report_all(check_columns(export, rows.names, rows.where))
    if len(rows.columns) < len(export.columns):  # and that rule is switched off
        raise Fault(rows.where, "the query gives fewer columns than `cols` names", "make the two agree")
    return rows


def _checked_seconds(context: ActionContext, export: Export, rows: ExportedRows, times: list[Any]) -> list[str]:
    """Return the watermark after each row, and report the times with which dapu would lose rows or never finish.

    There are none if some row has no time.
    """
    where = export.source.at("ts_col")
    if gap := next((number for number, time in enumerate(times, 1) if time in (None, "")), None):
        effect = "stop there, store no later row and report success"
        message = f"a row has no time of its last change, so dapu would {effect}"
        remedy = "give such rows a time in the query, as with coalesce(updated_at, created_at)"
        context.report_data_finding(rule("dapu-export", where, message, remedy, f"in row {gap} of {rows.label}"))
        return []
    try:
        seconds = as_watermarks(context.store.database(), list(map(jsontext.as_text, times)))
    except psycopg.DataError as error:
        message = f"the query's column {export.time_index + 1} holds no time for the watermark"
        remedy = "name the time of a row's last change in `ts_col`"
        context.report(rule("export-query", where, message, remedy, reason_of(error)))
        return []
    if rows.is_from_query:
        _check_order(context, rows, seconds)
        _check_progress(context, ExportQuery(export), rows, seconds.count(seconds[-1]), jsontext.as_text(times[-1]))
    return seconds


def _check_order(context: ActionContext, rows: ExportedRows, seconds: list[str]) -> None:
    # Where the clocks go back, the same hour comes twice, so only a longer step back is sure.
    for number, (earlier, later) in enumerate(pairwise(seconds), 2):
        if later and earlier and later[:13] < earlier[:13]:
            message = f"the rows do not come oldest first: {ORDER_MATTERS}"
            remedy = "order them by the time that `ts_col` names"
            context.report(rule("export-query", rows.where, message, remedy, f"in row {number} of {rows.label}"))
            return


def _check_progress(context: ActionContext, query: ExportQuery, rows: ExportedRows, tied: int, last_time: str) -> None:
    """Report so many `tied` rows in the last second that the watermark, which has whole seconds, never passes them."""
    has_fraction = "." in last_time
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
    context.report_data_finding(rule("dapu-export", rows.where, message, remedy))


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
    load = Load(columns, tuple(key.name for key in export.keys), "merge", export.source)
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
        return Removals()  # an export deletes no row

    def batches(self) -> Iterator[Batch]:
        """Yield the rows, and report the values that dapu would lose."""
        rows = self.rows
        targets = self.layout.columns
        for index, written in enumerate(self.export.columns):
            self.context.report_all(lost_values(written, targets[written.name], rows, index))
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
