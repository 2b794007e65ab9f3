"""The filecopy action."""

import shutil

from pytest_haulwork.actions.context import ActionContext
from pytest_haulwork.actions.replies.index import mark_partial, partial_reason
from pytest_haulwork.actions.replies.saved import SingleReply
from pytest_haulwork.core.findings import Fault, short_path
from pytest_haulwork.core.textfiles import replacing
from pytest_haulwork.definitions.actions.base import Pointer
from pytest_haulwork.definitions.actions.filecopy import FileCopy


def existing_file(context: ActionContext, origin: Pointer) -> tuple[str, str]:
    """The path that a pointer names, and where its content is."""
    path = context.workspace.path_of(origin.place)
    if stored := context.workspace.readable(path):
        return path, stored
    remedy = "write it in an earlier action or task"
    if context.workspace.is_scratch:
        is_own = origin.place.in_task and origin.place.folder == context.task.id
        remedy += f", or list `{origin.place.file if is_own else path}` under the scenario's `files`"
    raise Fault(origin.where, f"there is no file {short_path(path)}", remedy)


def run_filecopy(context: ActionContext, action: FileCopy) -> None:
    assert action.origin
    assert action.destination
    workspace = context.workspace
    origin, stored = existing_file(context, action.origin)
    destination = workspace.path_of(action.destination.place)
    mark_partial(workspace, destination, partial_reason(workspace, origin))
    with replacing(workspace.writable(destination)) as target, open(stored, "rb") as source:
        shutil.copyfileobj(source, target)
        SingleReply(context, destination).make_room(SingleReply(context, origin).name())
