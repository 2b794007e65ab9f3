"""A single reply that still waits at a shared pointer is kept for its loader before another takes its place."""

import filecmp
import os
import shutil
from collections.abc import Callable

from msgspec import Struct

from pytest_haulwork.actions.context import ActionContext
from pytest_haulwork.actions.replies.index import partial_reason
from pytest_haulwork.actions.replies.leftovers import SideFiles
from pytest_haulwork.actions.replies.provenance import ReplyNames, ReplyProvenance
from pytest_haulwork.actions.replies.readers import leaves_a_receipt, loader_of, written_path
from pytest_haulwork.actions.replies.statefolder import Manifest, RunFolder, StateFolder, path_in_project
from pytest_haulwork.definitions.actions.base import Action
from pytest_haulwork.definitions.actions.restapi import RestApi


class SetAside(Struct, frozen=True):
    folder: RunFolder
    path: str

    def drop_if_unchanged(self) -> None:
        """The copy is of no use where the pointer still holds the same, because the action failed or read it again."""
        copy = self.folder.path / os.path.basename(self.path)
        if os.path.isfile(self.path) and filecmp.cmp(copy, self.path, shallow=False):
            self.folder.remove()


def shared_reply_of(context: ActionContext, action: Action) -> str | None:
    """The path of the single reply or copy that the action writes, if that stays at its pointer."""
    path = written_path(context, action)
    is_index = isinstance(action, RestApi) and action.repeated
    return path if path and context.workspace.outlives_run(path) and not is_index else None


def set_aside(context: ActionContext, action: Action, state: Callable[[], StateFolder]) -> SetAside | None:
    """Keep a copy of the reply that the action is about to overwrite, if a load still waits for it."""
    workspace = context.workspace
    path = shared_reply_of(context, action)
    if path is None:
        return None
    leftovers = SideFiles(path)
    if isinstance(action, RestApi) and (leftovers.noted_name() or leftovers.older_replies()):
        leftovers.make_way(path, ReplyProvenance.in_name(ReplyNames(context, action).next({})))
    leftovers.tidy()
    if not workspace.exists(path) or partial_reason(workspace, path) or leaves_a_receipt(context, path):
        return None
    # Within one run, an action replaces what an earlier one wrote, as it does in tests.
    if any(written_path(context, earlier) == path for earlier in context.task.actions[: action.number - 1]):
        return None
    loader = loader_of(context, path)
    if loader is None or loader[1].is_index:
        return None
    task, load = loader
    name = os.path.basename(path)
    folder = state().new_folder(task.id)
    folder.path.mkdir()
    shutil.copyfile(path, folder.path / name)
    files = {path_in_project(context.files.project, path): name}
    actions = [action.do for action in task.actions]
    folder.write(Manifest(window=state().window_of(path), actions=actions, done=load.number - 1, files=files))
    return SetAside(folder, path)
