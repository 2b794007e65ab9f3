"""The json action: response files into the table, in one transaction."""

import filecmp
import os
from collections.abc import Iterator

from msgspec.structs import replace

from pytest_haulwork.actions.context import ActionContext
from pytest_haulwork.actions.filecopy import existing_file
from pytest_haulwork.actions.index import Entry, mark_partial, partial_reason, read_index
from pytest_haulwork.actions.records import RowReader
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Fault, Finding, NothingToDo, counted, short_path
from pytest_haulwork.definitions.actions.base import Pointer
from pytest_haulwork.definitions.actions.jsonload import JsonLoad
from pytest_haulwork.rules.codes import rule
from pytest_haulwork.sql.names import quoted
from pytest_haulwork.tables.table import Batch, Table


def run_json(context: ActionContext, load: JsonLoad) -> None:
    assert load.origin
    workspace, table = context.workspace, context.store.table()
    path, _ = existing_file(context, load.origin)
    entries = _indexed(context, load.origin, path) if load.is_index else [Entry(path, {})]
    if load.strategy == "replace" and (reason := partial_reason(workspace, path)):
        message = f"`strategy: replace` would lose rows, because the read {reason}; the old rows stay"
        raise Fault(load.source.at("strategy"), message, "make the read complete, or use `strategy: merge`")
    reader = RowReader(context, load)
    current = _without_superseded(context, load, entries)

    def require_rows() -> None:
        if reader.rows and not context.may_load_nothing and table.is_empty():
            message = f"{counted(reader.rows, 'row')} went in, but {context.task.table_name} is empty"
            raise NothingToDo(load.where, message, "check the table's triggers, or set `contract.min_rows: 0`")

    try:
        table.load(load, _checked_batches(context, load, table, reader, current), require_rows)
    except Fault as fault:
        fault.findings = tuple(_with_leftover_hint(context, finding, current) for finding in fault.findings)
        raise
    context.state.outcome.rows = reader.rows
    # The index goes first: after a kill here, a stray file is harmless and a listed but missing one is not.
    for done in dict.fromkeys([path, *(entry.file for entry in entries)]):
        workspace.delete(done)
    mark_partial(workspace, path, None)
    context.state.partial_reads.pop(path, None)


def _checked_batches(
    context: ActionContext, load: JsonLoad, table: Table, reader: RowReader, entries: list[Entry]
) -> Iterator[Batch]:
    """Runs inside the table's transaction, so whatever it raises undoes the load."""
    _check_constraint(context, load, table)
    yield from reader.batches(entries)
    reader.check_totals()


def _check_constraint(context: ActionContext, load: JsonLoad, table: Table) -> None:
    task = context.task
    if context.applies("dapu-constraint") and context.store.knows_table and not table.has_constraint(task.constraint):
        key = ", ".join(name if name.islower() and name.isidentifier() else quoted(name) for name in load.keys) or "..."
        message = f"{task.table_name} has no constraint {task.constraint}, so dapu would load no row and report success"
        remedy = f"in a new ver/ file: ALTER TABLE {task.table_name} ADD CONSTRAINT {task.constraint} UNIQUE ({key})"
        context.report(rule("dapu-constraint", load.source.at("pkcols"), message, remedy))


def _indexed(context: ActionContext, origin: Pointer, path: str) -> list[Entry]:
    entries = []
    for entry in read_index(context.workspace, path, origin.where):
        if context.workspace.readable(entry.file):
            entries.append(entry)
            continue
        message = f"the index lists {short_path(entry.file)}, which does not exist"
        if context.workspace.is_scratch:
            raise Fault(origin.where, message, "supply the file; a load deletes it, so a copied index is no use")
        # dapu deletes a file before its entry, so a kill leaves this behind. Failing would block the task for good.
        context.state.outcome.add(
            Finding(origin.where, message, "fetch it again if its rows are missing", warning=True)
        )
    return entries


def _without_superseded(context: ActionContext, load: JsonLoad, entries: list[Entry]) -> list[Entry]:
    """A run that failed leaves its replies, and this run has fetched them again: loading both would double rows."""
    fresh = [entry for entry in entries if entry.file in context.state.saved_files]
    if len(fresh) in (0, len(entries)):
        return entries
    if load.strategy == "replace":
        return fresh
    newer = {jsontext.frozen(entry.params): entry.file for entry in fresh}

    def is_superseded(entry: Entry) -> bool:
        if entry.file in context.state.saved_files or not (file := newer.get(jsontext.frozen(entry.params))):
            return False
        old, new = (context.workspace.readable(path) or path for path in (entry.file, file))
        return filecmp.cmp(old, new, shallow=False)

    return [entry for entry in entries if not is_superseded(entry)]


def _with_leftover_hint(context: ActionContext, finding: Finding, entries: list[Entry]) -> Finding:
    old = (entry.file for entry in entries if context.state.saved_files and entry.file not in context.state.saved_files)
    if (file := next((file for file in old if os.path.basename(file) in finding.text), None)) is None:
        return finding
    return replace(finding, remedy=f"{finding.remedy}; or delete {short_path(file)}, which an earlier run left")
