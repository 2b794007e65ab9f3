"""The export and excel actions in a test. Without a source, only the table that they fill is checked.

An export runs as dapu runs it, but where dapu would pass over a row, it fails. dapu writes each value into an INSERT as
Python prints it. The watermark lies in dapu's registry, where a ver/ file or `setup` can reset it.
"""

from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from functools import partial
from itertools import groupby, pairwise
from typing import Any

import psycopg
from msgspec import Struct

from pytest_haulwork.actions.context import ActionContext, ExportedRows, ExportSource
from pytest_haulwork.actions.load.action import checked_load, count_in_outcome
from pytest_haulwork.actions.load.checks import EXPORT_CHECKS
from pytest_haulwork.actions.load.losses import ColumnConverter
from pytest_haulwork.actions.replies.files import PART_SIZE
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import CheckedOnly, Fault, Finding, NoDatabase, counted, suggest
from pytest_haulwork.core.masking import show_value
from pytest_haulwork.database.sql.database import Database, reason_of
from pytest_haulwork.database.sql.scripts import Script, read_task_script
from pytest_haulwork.database.tables.table import Batch, Layout, Load, Removals, RowOrigins, Stored, Table, TableColumn
from pytest_haulwork.definitions.actions import Export, Import, LoadColumn
from pytest_haulwork.definitions.analysis.exportquery import WATERMARK, ExportQuery
from pytest_haulwork.definitions.columns.kind import convert_each
from pytest_haulwork.definitions.columns.numbers import BOOL, DECIMAL, INT, not_finite
from pytest_haulwork.definitions.columns.texts import JSON, TEXT
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.sqlnames import WrittenName
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.rules.codes import rule
from pytest_haulwork.rules.dapu.actions import ORDER_MATTERS, check_columns
from pytest_haulwork.rules.dapu.load import all_keys

_FULL_RESULT = 3000  # after so many rows, dapu asks again at once
_FIRST_WATERMARK = "1990-01-01 00:00:00"
_IN_SECONDS = "to_char({}, 'YYYY-MM-DD HH24:MI:SS')"  # as dapu writes it into the query

# PostgreSQL's types by OID, as psycopg2 treats them under dapu.
_FLOATS = frozenset([700, 701])
_NUMERIC = 1700
_NUMBERS = _FLOATS | {20, 21, 23, 26, _NUMERIC}
_BYTEA = 17
_WHOLE_NUMBER_ARRAYS = frozenset([1005, 1007, 1016])  # which Python prints as JSON does
_ARRAYS = _WHOLE_NUMBER_ARRAYS | {651, 1000, 1001, 1002, 1003, 1006, 1009, 1013, 1014, 1015, 1021, 1022, 1028, 1040}
_ARRAYS |= {1041, 1115, 1182, 1183, 1185, 1187, 1231, 1270}
_AS_A_LIST = str.maketrans({"{": "[", "}": "]", ",": ", "})
_TAKE_A_NUMBER = ("citext", "money", "oid")

_DROP = "drop the row and report success"
_AS_TEXT = "select it as text, as with ::text"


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


def _query_of(task: Task, export: Export, watermark: str = _FIRST_WATERMARK) -> Script:
    assert export.query
    return read_task_script(export.query, task.id, {"{{ts_column}}": export.time_column or "", WATERMARK: watermark})


def _run_export(context: ActionContext, export: Export, source: ExportSource) -> None:
    """Load the rows of the export's query. An incremental export asks again until it has caught up."""
    watermark = _FIRST_WATERMARK
    if not context.store.knows_table:
        _read_rows(context, export, source, watermark)
        raise CheckedOnly(f"the export's rows cannot be stored, because no ver/ file creates {context.task.table_name}")
    _check_table(context, export)
    database = context.store.database()
    if export.is_incremental:
        watermark = stored_watermark(database, context.files) or _FIRST_WATERMARK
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
        seconds = _as_watermarks(context.store.database(), list(map(jsontext.as_text, times)))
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


def _load_rows(context: ActionContext, export: Export, rows: ExportedRows, times: list[Any]) -> Stored:
    columns = tuple(LoadColumn(column.name, column.where) for column in export.columns)
    load = Load(columns, tuple(key.name for key in export.keys), "merge", export.source)
    new_reader = partial(_ExportReader, context, export, columns, rows, times)
    with checked_load(context, context.store.table(), load, new_reader, EXPORT_CHECKS) as (_, stored):
        return stored


class _ExportReader(Struct, frozen=True):
    """Turns one result of an export's query into batches."""

    context: ActionContext
    export: Export
    columns: tuple[LoadColumn, ...]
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
            self.context.report_all(_lost_values(written, targets[written.name], rows, index))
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


def as_dapu_reads(texts: list[str | None], source_type: int) -> list[Any]:
    """Return a column of a query's result as dapu's driver gives it. Most types stay PostgreSQL's text."""
    if source_type in _FLOATS:
        return convert_each(lambda text: not_finite(text) or Decimal(repr(float(text))), texts)
    if source_type == _NUMERIC:  # 3.0 then fits an integer column
        return convert_each(lambda text: not_finite(text) or Decimal(text), texts)
    if source_type in _WHOLE_NUMBER_ARRAYS:
        return convert_each(lambda text: text.translate(_AS_A_LIST).replace("NULL", "None"), texts)
    return texts


def _lost_values(column: WrittenName, target: TableColumn, rows: ExportedRows, index: int) -> Iterator[Finding]:
    """Yield at most one finding for the column at `index`. A source's type shows some even without a row."""
    source_type = rows.types[index] if rows.is_from_query else None
    if source_type and (problem := _problem_of_type(source_type, target)):
        yield _finding(column, *problem)
        return
    if source_type and source_type not in _NUMBERS:
        return
    for number, value in enumerate(rows.columns[index], 1):
        if value is not None and (problem := _problem_of_value(value, target, rows.is_from_query)):
            yield _finding(column, *problem, f"{show_value(value, column.name)} in row {number} of {rows.label}")
            return


def _problem_of_type(source_type: int, target: TableColumn) -> tuple[str, str] | None:
    if source_type == _BYTEA:
        return "store the address of a bytea value in memory, and not its bytes", _AS_TEXT
    if source_type in _WHOLE_NUMBER_ARRAYS and target.kind is JSON and not target.is_array:
        return None
    if source_type in _ARRAYS:
        return _array_problem(target)
    return _unquoted_number(target) if source_type in _NUMBERS else None


def _problem_of_value(value: Any, target: TableColumn, is_from_query: bool) -> tuple[str, str] | None:
    if isinstance(value, list):
        return None if target.kind is JSON and not target.is_array else _array_problem(target)
    if isinstance(value, bool):
        fits = target.kind in (BOOL, TEXT) and not target.is_array
        return None if fits else (f"write a boolean, which {target.declared} refuses, {_DROP}", "cast it in the query")
    if isinstance(value, int | Decimal):
        return _unquoted_number(target)
    if (is_from_query or target.kind is DECIMAL) and (spelling := not_finite(value)):
        return f"write {spelling} without quotes, {_DROP}", _AS_TEXT
    return None


def _array_problem(target: TableColumn) -> tuple[str, str]:
    if target.kind is TEXT and not target.is_array:
        return "store an array as Python prints a list", _AS_TEXT
    remedy = "select it with to_json()" if target.kind is JSON else _AS_TEXT
    return f"write an array as Python prints a list, {_DROP}", remedy


def _unquoted_number(target: TableColumn) -> tuple[str, str] | None:
    if (target.kind in (TEXT, INT, DECIMAL) or target.base in _TAKE_A_NUMBER) and not target.is_array:
        return None
    return f"write a number, which {target.declared} refuses, {_DROP}", f"cast it in the query, or {_AS_TEXT}"


def _finding(column: WrittenName, effect: str, remedy: str, *details: str) -> Finding:
    return rule("dapu-export", column.where, f"for column `{column.name}`, dapu would {effect}", remedy, *details)


def stored_watermark(database: Database, files: TaskFiles) -> str | None:
    """Return the watermark in whole seconds of the session's zone; None where the next run reads everything."""
    registry = _registry(database, files)
    if registry is None:
        return None
    query = f"SELECT {_IN_SECONDS.format('synced_until_ts')} FROM {registry} WHERE task_id = %s"
    row = database.execute(query, (files.task.id,)).fetchone()
    return row[0] if row else None


def set_watermark(database: Database, files: TaskFiles, time: str | None) -> None:
    """Store the watermark, if dapu's registry exists. None resets it."""
    if registry := _registry(database, files):
        with database.transaction():
            database.execute(f"UPDATE {registry} SET synced_until_ts = %s WHERE task_id = %s", (time, files.task.id))


def _as_watermarks(database: Database, times: list[str]) -> list[str]:
    """Return the watermark that the next query would be given after each of these times."""
    listed = "unnest(%s::text[]) WITH ORDINALITY AS listed(at, place)"
    query = f"SELECT {_IN_SECONDS.format('at::timestamptz')} FROM {listed} ORDER BY place"
    with database.transaction():
        return [text for (text,) in database.execute(query, (times,))]


def _registry(database: Database, files: TaskFiles) -> str | None:
    name = files.project.conf.meta_table("registry")
    exists = database.execute("SELECT to_regclass(%s) IS NOT NULL", (name,)).fetchall()[0][0]
    return name if exists else None
