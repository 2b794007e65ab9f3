"""The filecopy action."""

import shutil

from pytest_haulwork.actions.context import ActionContext
from pytest_haulwork.actions.replies.index import mark_partial, partial_reason
from pytest_haulwork.core.findings import Fault, short_path
from pytest_haulwork.definitions.actions.base import Pointer
from pytest_haulwork.definitions.actions.filecopy import FileCopy


def missing_file(context: ActionContext, origin: Pointer) -> Fault:
    path = context.workspace.path_of(origin.place)
    remedy = "write it in an earlier action or task"
    if context.workspace.is_scratch:
        is_own = origin.place.in_task and origin.place.folder == context.task.id
        remedy += f", or list `{origin.place.file if is_own else path}` under the scenario's `files`"
    return Fault(origin.where, f"there is no file {short_path(path)}", remedy)


def run_filecopy(context: ActionContext, action: FileCopy) -> None:
    assert action.origin
    assert action.destination
    workspace = context.workspace
    origin = workspace.path_of(action.origin.place)
    destination = workspace.path_of(action.destination.place)
    if not workspace.exists(origin):
        raise missing_file(context, action.origin)
    if destination == origin:
        return
    mark_partial(workspace, destination, partial_reason(workspace, origin))
    with workspace.open(origin) as source, workspace.replace(destination) as target:
        shutil.copyfileobj(source, target)
