"""Rules for dapu's own actions: shadow, history, export, excel and stream."""

from collections.abc import Iterator, Sequence

from pytest_haulwork.core.findings import Fault, Finding, Position, counted, suggest
from pytest_haulwork.definitions.actions import Action, Excel, Export, History, Import, Shadow
from pytest_haulwork.definitions.analysis.exportquery import WATERMARK, ExportQuery, Order
from pytest_haulwork.definitions.schemacheck.validation import check_action
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.definitions.yamlfile import Map
from pytest_haulwork.rules.actions import check_duplicates
from pytest_haulwork.rules.codes import rule, with_level
from pytest_haulwork.rules.dapu.load import check_column_name

_ONE_FILE = {"shadow": "input", "export": "file"}
_TRANSFORMS = ("to_date", "to_hash")
_NEVER_READ_IN_A_COLUMN = {
    "action": "write `transform: to_date` or `transform: to_hash`",
    "fixed": "give the column a DEFAULT in a ver/ file",
    "value": "give the column a DEFAULT in a ver/ file",
}

ORDER_MATTERS = (
    "dapu starts its next read at the last row's time (the watermark), so it would skip rows that it has not stored"
)


def check_keys(action: Action) -> Iterator[Finding]:
    """Yield what is wrong with an action's keys. They mean what they mean to dapu, whoever runs the route."""
    if action.do == "stream":
        message = "nothing can run `stream`: dapu's module for it does not compile"
        yield rule("unknown-action", action.where, message, "use `export` with `to: direct`")
        return
    checked = check_action(action.source)
    yield from map(with_level, checked.findings)
    if not checked.whole:
        return
    if key := _ONE_FILE.get(action.do):
        for name, where in action.source.entries(key)[1:]:
            yield rule("unused-key", where, f"only the first file of `{key}` is read, not {name}", "name one file")
    if isinstance(action, History):
        yield from _check_history(action)
    elif isinstance(action, Shadow) and not action.keys:
        for step in filter(action.steps.get, ("hash_before", "hash_after", "afterold")):
            message = f"`{step}` never runs without `pkcol`"
            yield rule("unused-key", action.source.at(step), message, "add `pkcol`, or remove the key")
    elif isinstance(action, Export):
        yield from _check_export(action)
    elif isinstance(action, Excel):
        yield from _check_excel(action)


def check_not_empty(holder: Map, key: str, effect: str = "fail") -> Iterator[Finding]:
    """Yield a finding if a key is there but empty. dapu takes its default only where the key is absent."""
    if key in holder and holder[key] is None:
        yield rule("dapu-empty-key", holder.at(key), f"with an empty `{key}:`, dapu would {effect}", "remove the key")


def check_import(task: Task, action: Import) -> Iterator[Finding]:
    """Yield what dapu would get wrong in an export or excel action."""
    for column in action.columns:
        yield from check_column_name(column.text, column.where)
    if isinstance(action, Export) and not action.is_direct:
        message = "without `to: direct`, dapu would fail to save the rows to its temporary file"
        yield rule("dapu-differs", action.source.at("to"), message, "write `to: direct`")
    if isinstance(action, Excel):
        yield from _check_deleted_period(task, action)


def _check_deleted_period(task: Task, excel: Excel) -> Iterator[Finding]:
    source = excel.source
    if source.get("delete", "month") not in ("day", "month", "year"):
        return
    if date := excel.date_column:
        for column, _ in source.entries("cols"):
            letter = str(column.get("from", "a")).upper()
            if column.get("name") == date.text and letter != "A":
                misreading = f"dapu would read the period of `delete_date_column` from the column left of {letter}"
                message = f"{misreading}, and so delete other rows or none"
                yield rule("dapu-excel", date.where, message, "move the date to column A, or write `delete: all`")
        return
    message = "without `delete_date_column` dapu deletes nothing, so each edit of the workbook would add its rows again"
    remedy = "add that key, or write `delete: all`; if the rows should be added again, write `delete: none`"
    is_cleared_by_sql = any(action.number < excel.number for action in task.sql_actions)
    if "delete" in source:
        yield rule("dapu-excel", source.at("delete"), message, remedy)
    elif source.get("management", "hash") == "hash" and not is_cleared_by_sql:
        yield rule("dapu-may-differ", excel.where, message, remedy)


def _check_history(history: History) -> Iterator[Finding]:
    source = history.source
    if history.today is None:
        remedy = "add `imp`, the table with today's rows"
        yield rule("missing-key", history.where, "the history action lacks `imp` and `curr`", remedy)
    elif "imp" in source and "curr" in source:
        yield rule("unused-key", source.at("curr"), "`curr` does nothing beside `imp`", "keep one of them")
    if not history.columns:
        message = "the history action has no column to copy"
        yield rule("missing-key", history.where, message, "add `key_columns` and `data_columns`")
    yield from check_duplicates(history.columns)


def _check_export(export: Export) -> Iterator[Finding]:
    source = export.source
    yield from check_duplicates(export.columns)
    yield from _check_query(export)
    names = [column.name for column in export.columns]
    for key in export.keys:
        if key.name not in names:
            message = f"`pkcols` names `{key.text}`, which is not in `cols`"
            yield rule("pkcol-not-in-cols", key.where, message, suggest(key.text, names))
    if "pkcol" in source:
        yield rule("unused-key", source.at("pkcol"), "`pkcol` does nothing in an export", "write `pkcols`")
    if export.time_column and not export.is_incremental:
        message = "`ts_col` does nothing without `changedetection: ts`"
        yield rule("unused-key", source.at("ts_col"), message, "add that, or remove the key")


def _check_excel(excel: Excel) -> Iterator[Finding]:
    yield from check_duplicates(excel.columns)
    for column, _ in excel.source.entries("cols"):
        unread = [key for key in _NEVER_READ_IN_A_COLUMN if key in column]
        for key in unread:
            yield rule("unused-key", column.at(key), f"`{key}` does nothing in a column", _NEVER_READ_IN_A_COLUMN[key])
        if "from" not in column and not unread:
            message = f"column `{column['name']}` has no `from`, so it is not filled"
            yield rule("unused-key", column.at("name"), message, "add `from` with the letter of the sheet's column")
        transform = column.get("transform")
        if transform and transform.strip() not in _TRANSFORMS:
            message = f"`transform: {transform}` does nothing, so the cell is stored as it is"
            yield rule("unused-key", column.at("transform"), message, suggest(transform, _TRANSFORMS))
    names = [column.text for column in excel.columns]
    date_column = excel.date_column
    if date_column and date_column.text not in names:
        message = f"the sheet fills no column `{date_column.text}`, so no old row would be deleted"
        yield rule("wrong-value", date_column.where, message, suggest(date_column.text, names))


def _check_query(export: Export) -> Iterator[Finding]:
    """Yield the faults that the text of an export's query shows, without its source database.

    dapu stores its columns by position, and takes the last row's time as its watermark.
    """
    if export.query is None or not export.columns:
        return
    try:
        query = ExportQuery(export)
    except Fault:  # the rules about SQL files report it
        return
    misfits = list(check_columns(export, [item.name for item in query.selected], query.where)) if query.selected else []
    yield from misfits
    if not export.is_incremental:
        return
    if not query.uses_watermark:
        message = (
            f"the query never uses {WATERMARK}, so with 3,000 rows or more dapu would read the same rows without end"
        )
        remedy = f"add WHERE {export.time_column or 'changed_at'} >= '{WATERMARK}', or remove `changedetection`"
        yield rule("export-query", query.where, message, remedy)
    if not misfits:
        yield from _check_order(export, query)
    if query.limit and query.skips_watermark:
        message = "dapu would lose the rows beyond this limit that have the same time as the last row before it"
        remedy = "compare with >= and not >, or fetch the rows WITH TIES"
        yield rule("dapu-export", query.limit[1], message, remedy)


def check_columns(export: Export, names: Sequence[str | None], where: Position) -> Iterator[Finding]:
    """Yield a finding if the query's columns do not line up with `cols`. A column without a name is None."""
    listed = [column.name.lower() for column in export.columns]
    names = [name and name.lower() for name in names]
    if len(names) == len(listed) < export.width:
        yield _no_time_column(export)
    elif len(names) != export.width:
        effect = "refuse every row and report success" if len(names) < len(listed) else "drop the last ones"
        message = (
            f"the query gives {counted(len(names), 'column')} for the {len(listed)} in `cols`, so dapu would {effect}"
        )
        details = [f"query: {', '.join(name or '?' for name in names)}", f"cols: {', '.join(listed)}"]
        yield rule("export-query", where, message, "give the query one column for each of `cols`, in order", *details)
        return
    for index, (name, wanted) in enumerate(zip(names, listed, strict=False)):
        if name != wanted and name in listed and names[listed.index(name)] != name:
            message = f"the query's column {index + 1} is `{name}`, which dapu would store in `{wanted}`"
            remedy = f"put `cols` and the query in the same order; if it is meant, write `AS {wanted}`"
            yield rule("export-query", where, message, remedy)
            return


def _no_time_column(export: Export) -> Finding:
    effect = "and the query has no further column, so dapu would never keep a watermark"
    names = [column.text for column in export.columns]
    remedy = "name one of `cols` in `ts_col`, or add the time as the query's last column"
    if export.time_column is None:
        return rule("export-query", export.source.at("changedetection"), f"there is no `ts_col`, {effect}", remedy)
    message = f"`ts_col: {export.time_column}` is not in `cols`, {effect}"
    return rule("export-query", export.source.at("ts_col"), message, suggest(export.time_column, names, remedy))


def _check_order(export: Export, query: ExportQuery) -> Iterator[Finding]:
    time = export.time_column or "the time of the last change"
    order = query.order
    remedy = f"end the query with ORDER BY {time}"
    if order is None and not query.may_order_inside:
        yield rule("export-query", query.where, f"the query has no ORDER BY: {ORDER_MATTERS}", remedy)
    elif order and (order.is_descending or _is_by_another_column(export, query, order)):
        yield rule("export-query", order.where, f"the rows do not come oldest first by {time}: {ORDER_MATTERS}", remedy)


def _is_by_another_column(export: Export, query: ExportQuery, order: Order) -> bool:
    item = order.item
    if item.code.isdigit():
        return int(item.code) != export.time_index + 1
    if item.column is None or query.selected is None:  # only the rows can tell
        return False
    time = query.selected[export.time_index]
    if item.column in (time.name, time.column, (export.time_column or "").lower()):
        return False
    return item.column not in time.code  # a cast keeps the order
