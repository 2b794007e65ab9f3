"""The json action, which puts saved replies into the table in one transaction, and the steps of any load."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, NoReturn

from pytest_haulwork.actions.context import ActionContext
from pytest_haulwork.actions.load.checks import JSON_CHECKS, SINGLE_REPLY_CHECKS, Checks
from pytest_haulwork.actions.load.records import RowReader
from pytest_haulwork.actions.replies.files import Entry, mark_partial, partial_reason
from pytest_haulwork.actions.replies.pointers import missing_file
from pytest_haulwork.core.findings import DataFault, Fault, Finding, NoDatabase, NothingToDo
from pytest_haulwork.core.sqlstates import OUT_OF_RANGE, TOO_LONG
from pytest_haulwork.database.tables.table import Doubt, Layout, Load, MissingParent, R, Staged, Stored, Table
from pytest_haulwork.definitions.actions import JsonLoad
from pytest_haulwork.rules.codes import rule

if TYPE_CHECKING:
    from pytest_haulwork.actions.replies.inbox import Read

# Where no ver/ file creates the table, its types come from `cols`.
_REMEDIES_WITHOUT_DDL = {
    TOO_LONG: "use a longer type, or `type: text`",
    OUT_OF_RANGE: "use a wider `type`, such as `decimal` or `text`",
}


@contextmanager
def checked_load(
    context: ActionContext, table: Table, load: Load, new_reader: Callable[[Layout], R], checks: Checks[R]
) -> Iterator[tuple[Staged[R], Stored]]:
    """Read, check and merge the rows. They are committed when the caller's block ends without an error."""
    try:
        with table.stage(load, new_reader) as staged:  # one transaction
            for check in checks.before_reading:
                context.report_all(check(context, staged))
            staged.read()
            for check in checks.before_merge:
                context.report_all(check(context, staged))
            merged = staged.merge()
            for last_check in checks.after_merge:
                context.report_all(last_check(context, staged, merged))
            yield staged, merged.stored
    except DataFault as fault:  # a table knows nothing of the project around it, so its remedy can be bettered
        if isinstance(fault, MissingParent):
            fault.amend(remedy=_remedy_for_parent(context, fault.parent))
        elif not context.store.knows_table and fault.sqlstate in _REMEDIES_WITHOUT_DDL:
            fault.amend(remedy=_REMEDIES_WITHOUT_DDL[fault.sqlstate])
        raise


def run_json(context: ActionContext, load: JsonLoad) -> None:
    """Load the replies that wait at the action's `origin`, and delete them."""
    workspace = context.workspace
    path = workspace.origin_of(load)
    if load.strategy == "replace" and (reason := partial_reason(workspace, path)):
        message = f"`strategy: replace` would lose rows, because the read {reason}; the old rows stay"
        remedy = "remove that cause and run again; or use `strategy: merge`, which deletes no row"
        raise Fault(load.source.at("strategy"), message, remedy)
    if load.is_index or not workspace.is_scratch:
        _load_from_inbox(context, load)
    elif workspace.exists(path):  # a test's single reply needs no inbox, which spares most runs its import
        _load_replies(context, load, [Entry(path, {})])
        workspace.delete(path)
        mark_partial(workspace, path, None)
    else:
        raise missing_file(context, load)
    context.state.partial_reads.pop(path, None)


def _load_from_inbox(context: ActionContext, load: JsonLoad) -> None:
    """Load the reads that wait. A bad one that an earlier run left is kept aside, so that it blocks no other."""
    from pytest_haulwork.actions.replies.inbox import Inbox, Selection, entries_in, select_reads

    workspace = context.workspace
    inbox = Inbox(context.files, context.store.database, workspace if workspace.is_scratch else None)

    def load_selection(selection: Selection) -> None:
        note_loading = partial(inbox.note_loading, load, selection)
        _load_replies(context, load, entries_in(selection.to_load), note_loading, is_late=workspace.is_overtaken)

    selection = select_reads(context, load, inbox.waiting_for(context, load))
    try:
        load_selection(selection)
    except Fault as fault:
        if not selection.earlier:
            raise
        refused = [read for read in selection.earlier if _is_refused(context, load, read)]
        selection = selection.without(refused or selection.earlier)  # they may be at fault only together with the last
        load_selection(selection)
        cause = fault.findings[0]
        message = f"a read that an earlier run left is not loaded, since {cause.message}"
        context.state.outcome.add(Finding(cause.where, message, cause.remedy, cause.details, warning=True))
    inbox.clear(load, selection)


class _TrialOver(Exception):
    """Undoes a load that would have been committed."""


def _is_refused(context: ActionContext, load: JsonLoad, read: "Read") -> bool:
    """Whether the read cannot be loaded even alone. The trial is rolled back."""

    def undo() -> NoReturn:
        raise _TrialOver

    try:
        with suppress(_TrialOver, NothingToDo):
            _load_replies(context, load, read.entries, before_commit=undo)
    except Fault:
        return True
    return False


def _load_replies(
    context: ActionContext,
    action: JsonLoad,
    entries: list[Entry],
    before_commit: Callable[[], None] = lambda: None,
    *,
    is_late: bool = False,
) -> None:
    """Load all that the API has sent, in one transaction.

    `is_late` is for a read that is older than the table's rows. `before_commit` may raise to undo the load.
    """
    if is_late and action.strategy == "replace" and not action.keys:
        context.state.outcome.notes.append(
            "the kept read is not loaded: it is older than the table, and there is no key to merge it by; "
            "if the table lacks its rows, run that window again"
        )
        return
    # The contract speaks of the table after the last action.
    has_contract = action is context.task.actions[-1] and context.files.tests.contract.has_table_checks
    needs_written_sql = has_contract and context.settings.check_written is not None
    load = load_of(action, is_late=is_late, needs_written_sql=needs_written_sql)
    new_reader = partial(RowReader, context, action, entries)

    def load_and_commit() -> None:
        with checked_load(context, context.store.table(), load, new_reader, JSON_CHECKS) as (staged, stored):
            before_commit()
            for observer in context.observers:
                observer.deleting(context, staged.reading.removals.markers)
                observer.before_commit(context, action)
        reader = staged.reading.reader
        count_in_outcome(context, stored, records=reader.rows + reader.marked)
        if missing := reader.missing_from_deleted():
            context.state.unseen_deleted[action.number] = missing

    try:
        load_and_commit()
    except Doubt as doubt:
        ask_postgres(context, doubt)
        load_and_commit()


def load_single_reply(context: ActionContext, action: JsonLoad, table: Table, entry: Entry) -> tuple[int, Stored]:
    """Load one made-up reply, and return how many rows it gave and what was stored. It may raise Doubt."""
    new_reader = partial(RowReader, context, action, [entry])
    with checked_load(context, table, load_of(action), new_reader, SINGLE_REPLY_CHECKS) as (staged, stored):
        return staged.reading.reader.rows + staged.reading.reader.marked, stored


def load_of(action: JsonLoad, *, is_late: bool = False, needs_written_sql: bool = False) -> Load:
    """Return what a table needs to know of a json action."""
    return Load(
        action.columns,
        action.keys,
        action.strategy,
        action.source,
        newest=action.newest,
        within=action.within,
        has_markers=action.deleted is not None,
        is_late=is_late,
        needs_written_sql=needs_written_sql,
    )


def ask_postgres(context: ActionContext, doubt: Doubt) -> None:
    """Move the store's table to PostgreSQL. Where there is none, warn and raise NoDatabase."""
    try:
        context.store.database()
    except NoDatabase as absence:
        remedy = "install PostgreSQL; or give the column a `type` or `format` that suits the value"
        context.report(rule("unchecked", doubt.where, str(doubt), remedy, *doubt.details), once=True)
        raise NoDatabase(f"{doubt}, but {absence}") from None


def count_in_outcome(context: ActionContext, stored: Stored, records: int) -> None:
    """Put a load's counts into the outcome of the running action."""
    outcome = context.state.outcome
    outcome.records = records
    outcome.rows = stored.rows
    outcome.added = stored.added
    outcome.changed = stored.changed
    outcome.deleted = stored.deleted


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
