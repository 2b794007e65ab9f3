"""What a real run does about the files that lie at its pointers, in the checkout or in a `type: fs` folder."""

import os
from collections.abc import Callable

from pytest_haulwork.actions.context import ActionContext, Observer
from pytest_haulwork.actions.replies.index import partial_reason
from pytest_haulwork.actions.replies.leftovers import gather_leftovers
from pytest_haulwork.actions.replies.provenance import ReplyNames, ReplyProvenance, have_same_content
from pytest_haulwork.actions.replies.readers import leaves_a_receipt, loads_fed_by, written_path
from pytest_haulwork.actions.replies.setaside import KEPT_FILE, set_aside_before
from pytest_haulwork.actions.replies.statefolder import RunFolder, StateFolder
from pytest_haulwork.core.findings import Fault, short_path
from pytest_haulwork.definitions.actions.base import Action, Pointer
from pytest_haulwork.definitions.actions.jsonload import JsonLoad
from pytest_haulwork.definitions.actions.restapi import RestApi
from pytest_haulwork.definitions.window import Window
from pytest_haulwork.definitions.windowuse import appends_by_window


class PointerKeeper(Observer):
    """No reply that waits at a pointer is overwritten, loaded twice, or taken for another window's."""

    def __init__(self, state: Callable[[], StateFolder], window: Window | None) -> None:
        self._state = state
        self._window = window
        self._overwritten: tuple[str, RunFolder] | None = None  # a path, and the copy of what it held

    def before(self, context: ActionContext, action: Action) -> None:
        if isinstance(action, JsonLoad) and action.origin and not action.is_index:
            self._check_window(context, action, action.origin)
        path = written_path(context, action)
        if path and context.workspace.outlives_run(path):
            gather_leftovers(path)
            if copy := set_aside_before(context, action, path, self._state()):
                self._overwritten = path, copy

    def after(self, context: ActionContext, action: Action) -> None:
        self.settle()
        path = written_path(context, action)
        if path is None or not context.workspace.exists(path):
            return
        if context.workspace.outlives_run(path) and not leaves_a_receipt(context, path):
            self._state().note_read(path, self._window)
        if isinstance(action, RestApi) and not action.repeated and not partial_reason(context.workspace, path):
            _supersede_leftovers(context, action, context.workspace.stored(path))

    def settle(self) -> None:
        """The copy is of no use where the pointer still holds the same, because the action failed or read it again."""
        if self._overwritten:
            path, copy = self._overwritten
            if os.path.isfile(path) and have_same_content(path, str(copy.path / KEPT_FILE)):
                copy.remove()
        self._overwritten = None

    def _check_window(self, context: ActionContext, load: JsonLoad, origin: Pointer) -> None:
        """A merge may take the read of a longer window. An append would store the rest of it twice."""
        path = context.workspace.path_of(origin.place)
        window = self._window
        if window is None or not context.workspace.outlives_run(path):
            return
        note = self._state().note_about(path)
        if note is None or note.window in (None, window):
            return
        assert note.window
        holds_it = note.window.start <= window.start and window.end <= note.window.end
        if not holds_it or appends_by_window(context.files, load):
            message = f"{short_path(path)} holds the read of {note.window}, and not of {window}"
            raise Fault(origin.where, message, "run the task that fetches it together with this one")


def _supersede_leftovers(context: ActionContext, fetch: RestApi, fetched: str) -> None:
    """Delete what dapu or an earlier release left for the same request, or with the same content."""
    workspace = context.workspace
    for load in loads_fed_by(context, fetch):
        assert load.origin
        path = workspace.path_of(load.origin.place)
        files = [entry.file for entry in gather_leftovers(path)]
        if workspace.is_work_file(path) and os.path.isfile(path):
            files.append(path)
        for file in files:
            if source := ReplyProvenance.in_name(file):
                is_repeated = source.request == ReplyNames(context, fetch).request({})
            else:
                is_repeated = have_same_content(file, fetched)
            if is_repeated:
                os.unlink(file)
