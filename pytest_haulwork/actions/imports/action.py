"""The export and excel actions. Their sources are out of reach, so only the table that they fill is checked."""

from collections.abc import Iterator

from pytest_haulwork.actions.context import ActionContext
from pytest_haulwork.actions.uniquekeys import unique_keys
from pytest_haulwork.core.findings import CheckedOnly, Fault, Finding, NoDatabase, suggest
from pytest_haulwork.definitions.actions.imports import Export, Import
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.rules.codes import rule
from pytest_haulwork.rules.dapu.table import all_keys, missing_constraint
from pytest_haulwork.tables.table import Table


def check_import(context: ActionContext, action: Import) -> None:
    source = "source database" if isinstance(action, Export) else "spreadsheet"
    reason = f"`{action.do}` is valid, but only dapu or a plugin can read its {source}"
    if not context.store.knows_table:
        raise CheckedOnly(f"{reason}; no ver/ file creates {context.task.table_name}, so its columns are not checked")
    try:
        table = context.store.table()
    except NoDatabase as absence:
        raise CheckedOnly(f"{reason}; its columns are not checked: {absence}") from None
    if findings := list(_check_columns(context.task, action, table)):
        raise Fault.of(findings)
    if isinstance(action, Export):
        _check_merge(context, action)
    raise CheckedOnly(reason)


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


def _check_merge(context: ActionContext, export: Export) -> None:
    task = context.task
    keys = [key.name for key in export.keys]
    where = export.source.at("pkcols")
    merged_on = unique_keys(context).get(task.constraint)
    if merged_on is None:
        context.report(missing_constraint(task, keys, where))
    for key in export.keys:
        if merged_on and key.name not in merged_on:
            message = f"`pkcols` holds `{key.name}`, which {task.constraint} lacks, so it would never be updated"
            context.report(rule("key-mismatch", key.where, message, "take it out of `pkcols`"))
    if all(column.name in keys for column in export.columns):
        context.report(all_keys(where))
