"""Rules for the keys of dapu's shadow, history, export, excel and stream."""

from collections.abc import Iterator

from pytest_haulwork.core.findings import Finding, suggest
from pytest_haulwork.definitions.actions import COLUMN_LISTS, Action, Excel, Export, History, Import, Shadow
from pytest_haulwork.definitions.schemacheck.validation import check_action
from pytest_haulwork.definitions.sqlnames import WrittenName
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.definitions.yamlfile import Map
from pytest_haulwork.rules.actions import check_duplicates
from pytest_haulwork.rules.codes import rule, with_level
from pytest_haulwork.rules.dapu.names import check_column_name
from pytest_haulwork.rules.exports import check_query

_MAY_NOT_BE_EMPTY = {"json": ("pkcols",), "export": ("pkcols",), "runsql": COLUMN_LISTS, "history": COLUMN_LISTS}
_ONE_FILE = {"shadow": "input", "export": "file"}
_TRANSFORMS = ("to_date", "to_hash")
_NEVER_READ_IN_A_COLUMN = {
    "action": "write `transform: to_date` or `transform: to_hash`",
    "fixed": "give the column a DEFAULT in a ver/ file",
    "value": "give the column a DEFAULT in a ver/ file",
}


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
    elif isinstance(action, Shadow):
        yield from _check_shadow(action)
    elif isinstance(action, Export):
        yield from _check_export(action)
    elif isinstance(action, Excel):
        yield from _check_excel(action)


def check_empty_keys(action: Action) -> Iterator[Finding]:
    """Yield a finding for each of an action's keys that dapu cannot take empty."""
    for key in _MAY_NOT_BE_EMPTY.get(action.do, ()):
        yield from check_not_empty(action.source, key)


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
    if excel.date_column:
        yield from _check_date_column(excel, excel.date_column)
        return
    message = "without `delete_date_column` dapu deletes nothing, so each edit of the workbook would add its rows again"
    remedy = "add that key, or write `delete: all`; if the rows should be added again, write `delete: none`"
    is_cleared_by_sql = any(action.number < excel.number for action in task.sql_actions)
    if "delete" in source:
        yield rule("dapu-excel", source.at("delete"), message, remedy)
    elif source.get("management", "hash") == "hash" and not is_cleared_by_sql:
        yield rule("dapu-may-differ", excel.where, message, remedy)


def _check_date_column(excel: Excel, date: WrittenName) -> Iterator[Finding]:
    for column, _ in excel.source.entries("cols"):
        letter = str(column.get("from", "a")).upper()
        if column.get("name") == date.text and letter != "A":
            message = (
                f"dapu would read the period of `delete_date_column` from the column left of {letter}, "
                "and so delete other rows or none"
            )
            yield rule("dapu-excel", date.where, message, "move the date to column A, or write `delete: all`")


def _check_shadow(shadow: Shadow) -> Iterator[Finding]:
    for step in ("hash_before", "hash_after", "afterold"):
        if shadow.steps[step] and not shadow.keys:
            message = f"`{step}` never runs without `pkcol`"
            yield rule("unused-key", shadow.source.at(step), message, "add `pkcol`, or remove the key")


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
    yield from check_query(export)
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
        yield from _check_excel_column(column)
    names = [column.text for column in excel.columns]
    date_column = excel.date_column
    if date_column and date_column.text not in names:
        message = f"the sheet fills no column `{date_column.text}`, so no old row would be deleted"
        yield rule("wrong-value", date_column.where, message, suggest(date_column.text, names))


def _check_excel_column(column: Map) -> Iterator[Finding]:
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
