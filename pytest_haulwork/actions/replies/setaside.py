"""Turning replies that wait at a pointer into a kept read, where they would be lost or would block a load."""

import os
import shutil

from pytest_haulwork.actions.context import ActionContext
from pytest_haulwork.actions.replies.index import Entry, partial_reason, write_index
from pytest_haulwork.actions.replies.readers import leaves_a_receipt, loader_of, written_path
from pytest_haulwork.actions.replies.statefolder import Manifest, RunFolder, StateFolder, path_in_project
from pytest_haulwork.definitions.actions.base import Action
from pytest_haulwork.definitions.actions.jsonload import JsonLoad
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.definitions.window import Window

KEPT_FILE = "read.json"  # the reply, or the index


def set_aside(
    context: ActionContext, task: Task, load: JsonLoad, entries: list[Entry], window: Window | None = None
) -> RunFolder:
    """Copy one read into the state folder. `load` is the action of `task` that is to load it."""
    assert load.origin
    folder = StateFolder(context.store.database()).new_folder(task.id)
    folder.path.mkdir()
    copies = []
    for number, entry in enumerate(entries, 1):
        name = f"restapi_{number}.json" if load.is_index else KEPT_FILE
        shutil.copyfile(entry.file, folder.path / name)
        copies.append(Entry(name, entry.params))
    if load.is_index:
        write_index(context.workspace, str(folder.path / KEPT_FILE), copies)
    manifest = Manifest.before(task, load, window)
    pointer = context.workspace.path_of(load.origin.place)
    manifest.files = {path_in_project(context.files.project, pointer): KEPT_FILE}
    folder.write(manifest)
    return folder


def set_aside_before(context: ActionContext, action: Action, path: str, state: StateFolder) -> RunFolder | None:
    """Keep the single reply that the action is about to overwrite at a shared pointer, if a load waits for it."""
    if not os.path.isfile(path) or partial_reason(context.workspace, path) or leaves_a_receipt(context, path):
        return None
    # Within one run, an action replaces what an earlier one wrote, as it does in tests.
    if any(written_path(context, earlier) == path for earlier in context.task.actions[: action.number - 1]):
        return None
    loader = loader_of(context, path)
    if loader is None or loader[1].is_index:
        return None
    note = state.note_about(path)
    return set_aside(context, *loader, [Entry(path, {})], note.window if note else None)
