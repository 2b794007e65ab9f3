"""Which checks a load runs, and when. To add one, write a function that yields findings, and list it at the end.

A check may ask `staged.match()` which rows share a key. The first to ask also gets the table's refusal of a bad value,
so the checks that need only the records stand before it.
"""

from contextlib import suppress

from pytest_haulwork.actions.context import ActionContext
from pytest_haulwork.actions.load import keychecks
from pytest_haulwork.actions.load.emptyrecords import blanking_finding
from pytest_haulwork.actions.load.losses import dropped_offset
from pytest_haulwork.actions.load.olderversions import older_versions
from pytest_haulwork.actions.load.records import RowReader
from pytest_haulwork.actions.load.steps import Checks, DataFinding, Findings
from pytest_haulwork.core.findings import DataFault, NothingToDo, counted
from pytest_haulwork.database.tables.table import Doubt, Merged, Reader, Staged
from pytest_haulwork.rules.codes import rule

_IF_NONE_IS_FINE = "If no rows are fine, set `contract.min_rows: 0` in haulwork.test.yaml."


def dropped_offsets(context: ActionContext, staged: Staged[Reader]) -> Findings:
    """Find columns of instants that the table would store without their offset."""
    for column in staged.load.value_columns:
        if finding := dropped_offset(column, staged.layout.columns[column.name]):
            yield finding


def nothing_loaded(context: ActionContext, staged: Staged[RowReader]) -> Findings:
    """Find a load without a row, which is how a wrong path looks."""
    reader = staged.reading.reader
    action = reader.action
    has_childless_parents = action.within and reader.records and not reader.lost_list()
    has_loaded = reader.rows or reader.marked or has_childless_parents
    if has_loaded or context.may_load_nothing or context.state.sampled:
        return
    if action.extract and reader.records:
        missing = reader.missing_from_extract()
        hint = missing.hint() if missing else "check it."
        message = f"no row was loaded: `{action.extract}` gives no children in {counted(reader.records, 'record')}"
        yield NothingToDo(action.source.at("extract"), message, f"{hint} {_IF_NONE_IS_FINE}")
    else:
        remedy = f"check the request. {_IF_NONE_IS_FINE}"
        yield NothingToDo(action.where, "no row was loaded: there are no records", remedy)


def drifted_fields(context: ActionContext, staged: Staged[RowReader]) -> Findings:
    """Find where the records are not as the task expects. Without a recording, it expects only its columns' fields."""
    reader = staged.reading.reader
    absent = reader.absences()
    findings = reader.watcher.findings(staged, absent) if reader.watcher else []
    explained = {finding.where for finding in findings if finding.code == "field-drift"}
    required = [name for name in absent if name not in reader.optional_columns]
    findings += [absent[name] for name in required if absent[name].where not in explained]
    yield from (finding for finding in findings if finding.warning)
    errors = [finding for finding in findings if not finding.warning and context.applies(finding.code)]
    if not errors:
        return
    if required:
        # A night of only deletion markers lacks its fields too, and `empty-record` has the better remedy for that.
        with suppress(DataFault, Doubt):
            yield from empty_records(context, staged)
    fault = DataFault.of(errors)
    fault.columns = tuple(required)
    yield fault


def empty_records(context: ActionContext, staged: Staged[RowReader]) -> Findings:
    """Find records that have only their key, and would blank a stored row."""
    reader = staged.reading.reader
    found = reader.empty_records
    if found.rows and (finding := blanking_finding(context, staged, found, reader.optional_columns)):
        yield finding


def child_before_parent(context: ActionContext, staged: Staged[Reader], merged: Merged) -> Findings:
    """Find a row that came before the row that it refers to. dapu, which commits each row, would lose it."""
    if child := merged.early_child:
        from pytest_haulwork.rules.dapu import table

        details = [] if child.row is None else [f"in {staged.reading.origins.describe(child.row)}"]
        yield DataFinding(table.child_before_parent(staged.load.where, child.foreign_key, *details))


def broken_contract(context: ActionContext, staged: Staged[Reader], merged: Merged) -> Findings:
    """Hold the written rows to the contract, as `haulwork run` does. That check reports its own findings."""
    check_written = context.settings.check_written
    if check_written and staged.load.needs_written_sql and merged.written_sql:
        check_written(context, merged.written_sql)
    return ()


def lost_children(context: ActionContext, staged: Staged[RowReader], merged: Merged) -> Findings:
    """Find rows that `within` has deleted because no record has the list of `extract`, as after a rename."""
    reader = staged.reading.reader
    action = reader.action
    if merged.stored.deleted and action.within and not reader.marked and (missing := reader.lost_list()):
        message = f"no record has `{action.extract}`, so `within` would delete the stored rows of each"
        remedy = f"{missing.hint()} If the API leaves out an empty list, add `empty-record` to `ignore`."
        yield DataFinding(rule("empty-record", action.source.at("extract"), message, remedy))


def vanished_rows(context: ActionContext, staged: Staged[RowReader], merged: Merged) -> Findings:
    """Find a table that is empty although rows went in, as when a trigger drops them."""
    reader = staged.reading.reader
    if staged.layout.stores_all or context.may_load_nothing or reader.marked:
        return
    if reader.rows and context.store.table().is_empty():
        message = f"{counted(reader.rows, 'row')} went in, but {context.task.table_name} is empty"
        yield NothingToDo(staged.load.where, message, "check the table's triggers, or set `contract.min_rows: 0`")


BEFORE_READING = (
    keychecks.missing_key_constraint,
    keychecks.pkcols_outside_key,
    keychecks.unfilled_key_columns,
    dropped_offsets,
)
BEFORE_MERGE = (
    keychecks.null_keys_of_markers,
    nothing_loaded,
    drifted_fields,  # before the NULL keys, which a wrong path explains
    keychecks.null_keys,
    keychecks.key_collisions,
    empty_records,
    older_versions,
)
AFTER_MERGE = (
    keychecks.key_collisions_in_table,
    child_before_parent,
    broken_contract,
    lost_children,
    vanished_rows,
)

# For all that the API has sent.
JSON_CHECKS: Checks[RowReader] = Checks((*BEFORE_READING, keychecks.options_without_key), BEFORE_MERGE, AFTER_MERGE)

# For the rows of a query.
EXPORT_CHECKS: Checks[Reader] = Checks(
    BEFORE_READING,
    before_merge=(keychecks.null_keys, keychecks.key_collisions),
    after_merge=(keychecks.key_collisions_in_table, child_before_parent),
)

# For one made-up reply, which need not have any record or field.
SINGLE_REPLY_CHECKS: Checks[RowReader] = Checks(
    JSON_CHECKS.before_reading,
    before_merge=(keychecks.null_keys_of_markers, *EXPORT_CHECKS.before_merge, empty_records),
    after_merge=EXPORT_CHECKS.after_merge,
)
