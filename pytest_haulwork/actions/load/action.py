"""The json action: saved replies into the table, in one transaction."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NoReturn

from pytest_haulwork.actions.context import ActionContext
from pytest_haulwork.actions.load.checks import JSON_CHECKS, SINGLE_REPLY_CHECKS
from pytest_haulwork.actions.load.records import RowReader
from pytest_haulwork.actions.load.steps import checked_load, count_in_outcome
from pytest_haulwork.actions.replies.index import Entry, mark_partial, partial_reason
from pytest_haulwork.actions.replies.pointers import missing_file
from pytest_haulwork.core.findings import Fault, Finding, NoDatabase, NothingToDo
from pytest_haulwork.database.tables.table import Doubt, Load, Stored, Table
from pytest_haulwork.definitions.actions import JsonLoad
from pytest_haulwork.rules.codes import rule

if TYPE_CHECKING:
    from pytest_haulwork.actions.replies.reads import Read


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
        load_replies(context, load, [Entry(path, {})])
        workspace.delete(path)
        mark_partial(workspace, path, None)
    else:
        raise missing_file(context, load)
    context.state.partial_reads.pop(path, None)


def _load_from_inbox(context: ActionContext, load: JsonLoad) -> None:
    """Load the reads that wait. A bad one that an earlier run left is kept aside, so that it blocks no other."""
    from pytest_haulwork.actions.replies.inbox import Inbox
    from pytest_haulwork.actions.replies.reads import Selection, entries_in, select_reads

    inbox = Inbox(context.files, context.store.database, context.workspace if context.workspace.is_scratch else None)

    def load_selection(selection: Selection) -> None:
        load_replies(
            context,
            load,
            entries_in(selection.to_load),
            only_new_keys=context.workspace.is_overtaken,
            before_commit=lambda: inbox.note_loading(load, selection),
        )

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
        load_replies(context, load, read.entries, before_commit=undo)
    except (_TrialOver, NothingToDo):
        pass
    except Fault:
        return True
    return False


def load_replies(
    context: ActionContext,
    action: JsonLoad,
    entries: list[Entry],
    *,
    only_new_keys: bool = False,
    before_commit: Callable[[], None] | None = None,
) -> Stored:
    """Load all that the API has sent, in one transaction.

    `only_new_keys` is for a read that is older than the table's rows. `before_commit` may raise to undo the load.
    """
    if only_new_keys and action.strategy == "replace" and not action.keys:
        context.state.outcome.notes.append(
            "the kept read is not loaded: it is older than the table, and there is no key to merge it by; "
            "if the table lacks its rows, run that window again"
        )
        return Stored()
    load = load_of(action, is_late=only_new_keys, needs_written_sql=_checks_contract(context, action))
    new_reader = partial(RowReader, context, action, entries)

    def load_and_commit() -> Stored:
        with checked_load(context, context.store.table(), load, new_reader, JSON_CHECKS) as (staged, stored):
            if before_commit:
                before_commit()
            for observer in context.observers:
                observer.deleting(context, staged.reading.removals.markers)
                observer.before_commit(context, action)
        count_in_outcome(context, stored, staged.reading.reader.rows_and_markers)
        if missing := staged.reading.reader.missing_from_deleted():
            context.state.unseen_deleted[action.number] = missing
        return stored

    try:
        return load_and_commit()
    except Doubt as doubt:
        ask_postgres(context, doubt)
        return load_and_commit()


def load_single_reply(context: ActionContext, action: JsonLoad, table: Table, entry: Entry) -> tuple[int, Stored]:
    """Load one made-up reply, and return how many rows it gave and what was stored. It may raise Doubt."""
    new_reader = partial(RowReader, context, action, [entry])
    with checked_load(context, table, load_of(action), new_reader, SINGLE_REPLY_CHECKS) as (staged, stored):
        return staged.reading.reader.rows_and_markers, stored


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


def _checks_contract(context: ActionContext, action: JsonLoad) -> bool:
    """Whether the written rows are held to the contract, which speaks of the table after the last action."""
    is_last = action is context.task.actions[-1]
    return is_last and context.files.tests.contract.has_table_checks and context.settings.check_written is not None
