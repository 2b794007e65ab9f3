"""The steps of any load, from top to bottom, whatever its rows are read from."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Generic, NamedTuple

from msgspec import Struct

from pytest_haulwork.actions.context import ActionContext
from pytest_haulwork.core.findings import DataFault, Fault, Finding
from pytest_haulwork.core.sqlstates import OUT_OF_RANGE, TOO_LONG
from pytest_haulwork.database.tables.table import Layout, Load, Merged, MissingParent, R, Staged, Stored, Table

# Where no ver/ file creates the table, its types come from `cols`.
_REMEDIES_WITHOUT_DDL = {
    TOO_LONG: "use a longer type, or `type: text`",
    OUT_OF_RANGE: "use a wider `type`, such as `decimal` or `text`",
}


class DataFinding(Struct, frozen=True):
    """A rule's finding that other values in `columns` might not have caused."""

    finding: Finding
    columns: Sequence[str] = ()


# What a check gives. A rule's finding may be a warning, or be ignored. A Fault always undoes the load.
Findings = Iterable[Finding | DataFinding | Fault]


class Checks(NamedTuple, Generic[R]):
    """The checks of one kind of load. They run in order, and the first error undoes the load."""

    before_reading: Sequence[Callable[[ActionContext, Staged[R]], Findings]]
    before_merge: Sequence[Callable[[ActionContext, Staged[R]], Findings]]
    after_merge: Sequence[Callable[[ActionContext, Staged[R], Merged], Findings]]


@contextmanager
def checked_load(
    context: ActionContext, table: Table, load: Load, new_reader: Callable[[Layout], R], checks: Checks[R]
) -> Iterator[tuple[Staged[R], Stored]]:
    """Read, check and merge the rows. They are committed when the caller's block ends without an error."""
    with _with_better_remedies(context), table.stage(load, new_reader) as staged:  # one transaction
        for check in checks.before_reading:
            _report_all(context, check(context, staged))
        staged.read()
        for check in checks.before_merge:
            _report_all(context, check(context, staged))
        merged = staged.merge()
        for last_check in checks.after_merge:
            _report_all(context, last_check(context, staged, merged))
        yield staged, merged.stored


def count_in_outcome(context: ActionContext, stored: Stored, records: int) -> None:
    """Put a load's counts into the outcome of the running action."""
    outcome = context.state.outcome
    outcome.records = records
    outcome.rows = stored.rows
    outcome.added = stored.added
    outcome.changed = stored.changed
    outcome.deleted = stored.deleted


def _report_all(context: ActionContext, findings: Findings) -> None:
    for found in findings:
        if isinstance(found, Fault):
            raise found
        if isinstance(found, DataFinding):
            context.report_data_finding(found.finding, found.columns)
        else:
            context.report(found, once=True)


@contextmanager
def _with_better_remedies(context: ActionContext) -> Iterator[None]:
    """Reword the remedy of a table's refusal, since a table knows nothing of the project around it."""
    try:
        yield
    except DataFault as fault:
        if remedy := _better_remedy(context, fault):
            fault.amend(remedy=remedy)
        raise


def _better_remedy(context: ActionContext, fault: DataFault) -> str | None:
    if isinstance(fault, MissingParent):
        return _remedy_for_parent(context, fault.parent)
    return None if context.store.knows_table else _REMEDIES_WITHOUT_DDL.get(fault.sqlstate)


def _remedy_for_parent(context: ActionContext, parent: str) -> str:
    task = context.task
    if parent == task.table_name:
        return "have the API send that row too, or drop the foreign key"
    project = context.files.project
    schema, _, table = parent.partition(".")
    loaders = project.tasks_by_table.get((schema, table), [])
    in_a_test = context.workspace.is_scratch
    if not loaders:
        file = "a ver/ file, or a scenario's `setup`" if in_a_test else "a new ver/ file"
        return f"no task loads {parent}, so insert that row in {file}"
    reached = project.with_dependencies([task.id])
    loader = next((task_id for task_id in loaders if task_id in reached), loaders[0])
    remedy = f"{loader} loads that table: "
    if loader in reached:
        remedy += "check that its request or its fakes bring that row"
    else:
        remedy += "list it in `depends`"
    return f"{remedy}. A written scenario gets its rows by `given`" if in_a_test else remedy
