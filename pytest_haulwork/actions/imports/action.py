"""The export and excel actions. Without a source, only the table that they fill is checked."""

from collections.abc import Iterator
from contextlib import suppress

from pytest_haulwork.actions.context import ActionContext
from pytest_haulwork.actions.exportsource import ExportSource
from pytest_haulwork.actions.imports.export import load_no_rows, query_of, read_rows, run_export
from pytest_haulwork.core.findings import CheckedOnly, Fault, Finding, NoDatabase, suggest
from pytest_haulwork.database.tables.table import Table
from pytest_haulwork.definitions.actions import Export, Import
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.rules.dapu.table import all_keys


def run_import(context: ActionContext, action: Import) -> None:
    """Run an export on its source. Without one, and for excel, check the table and raise CheckedOnly."""
    source = context.settings.export_source
    if isinstance(action, Export) and source and source.exists:
        _run_on_source(context, action, source)
        return
    reason = f"`{action.do}` is valid, but only dapu or a plugin can read its spreadsheet"
    if isinstance(action, Export):
        reason = "`export` is valid, but only dapu or a plugin can read its source database"
        reason += " (name the route's alias in `sources`, or give `source_rows`)"
    _check_syntax(context, action)
    if not context.store.knows_table:
        raise CheckedOnly(f"{reason}; no ver/ file creates {context.task.table_name}, so its columns are not checked")
    try:
        _check_table(context, action)
    except NoDatabase as absence:
        raise CheckedOnly(f"{reason}; its columns are not checked: {absence}") from None
    raise CheckedOnly(reason)


def _run_on_source(context: ActionContext, export: Export, source: ExportSource) -> None:
    _check_syntax(context, export)
    if not context.store.knows_table:
        read_rows(context, export, source)
        raise CheckedOnly(f"the export's rows cannot be stored, because no ver/ file creates {context.task.table_name}")
    _check_table(context, export)
    run_export(context, export, source)


def _check_table(context: ActionContext, action: Import) -> None:
    if findings := list(_check_columns(context.task, action, context.store.table())):
        raise Fault.of(findings)
    if isinstance(action, Export):
        load_no_rows(context, action)
        if {key.name for key in action.keys}.issuperset(column.name for column in action.columns):
            context.report(all_keys(action.source.at("pkcols")))


def _check_syntax(context: ActionContext, action: Import) -> None:
    """Have the warehouse parse the export's query, where the source is PostgreSQL too."""
    alias = context.files.route.content.get("alias") or ""
    if isinstance(action, Export) and context.files.project.conf.driver_of(alias) == "pg":
        with suppress(NoDatabase):
            context.store.database().check_syntax(query_of(context.task, action))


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
