"""The json action: saved replies into the table, in one transaction."""

from typing import TYPE_CHECKING, NoReturn

from pytest_haulwork.actions.context import ActionContext
from pytest_haulwork.actions.load.checked import load_replies
from pytest_haulwork.actions.replies.filecopy import missing_file
from pytest_haulwork.actions.replies.index import Entry, mark_partial, partial_reason
from pytest_haulwork.core.findings import Fault, Finding, NothingToDo
from pytest_haulwork.definitions.actions.jsonload import JsonLoad

if TYPE_CHECKING:
    from pytest_haulwork.actions.replies.waiting import Waiting


def run_json(context: ActionContext, load: JsonLoad) -> None:
    assert load.origin
    workspace = context.workspace
    path = workspace.path_of(load.origin.place)
    if load.strategy == "replace" and (reason := partial_reason(workspace, path)):
        message = f"`strategy: replace` would lose rows, because the read {reason}; the old rows stay"
        raise Fault(load.source.at("strategy"), message, "make the read complete, or use `strategy: merge`")
    if load.is_index or not workspace.is_scratch:
        from pytest_haulwork.actions.replies.waiting import Waiting

        _load_waiting(context, load, Waiting(context, load, path))
    elif workspace.exists(path):
        load_replies(context, load, [Entry(path, {})])
        workspace.delete(path)
        mark_partial(workspace, path, None)
    else:
        raise missing_file(context, load.origin)
    context.state.partial_reads.pop(path, None)


def _load_waiting(context: ActionContext, load: JsonLoad, waiting: "Waiting") -> None:
    """A bad reply that an earlier run left must not block this one, so the load is tried again without it."""
    is_late = context.workspace.is_overtaken
    try:
        load_replies(context, load, waiting.entries, only_new_keys=is_late, before_commit=waiting.before_commit)
    except Fault as fault:
        earlier = waiting.earlier_reads()
        if not earlier:
            raise
        refused = [read for read in earlier if _is_refused(context, load, read)]
        waiting.leave_out(refused or earlier)  # they may be at fault only together with the last
        load_replies(context, load, waiting.entries, only_new_keys=is_late, before_commit=waiting.before_commit)
        cause = fault.findings[0]
        message = f"a read that an earlier run left is not loaded, since {cause.message}"
        context.state.outcome.add(Finding(cause.where, message, cause.remedy, cause.details, warning=True))
    waiting.clear()


class _Rehearsed(Exception):
    """Undoes a load that would have been committed."""


def _is_refused(context: ActionContext, load: JsonLoad, read: list[Entry]) -> bool:
    def undo() -> NoReturn:
        raise _Rehearsed

    try:
        load_replies(context, load, read, before_commit=undo)
    except (_Rehearsed, NothingToDo):
        pass
    except Fault:
        return True
    return False
