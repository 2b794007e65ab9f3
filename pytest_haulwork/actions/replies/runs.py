"""A task's runs in `haulwork run`: where each one saves its replies, and how a later one resumes it."""

import os
from collections.abc import Callable
from contextlib import closing
from typing import TYPE_CHECKING

from pytest_haulwork.actions.context import ActionContext, Observer
from pytest_haulwork.actions.replies.inbox import Inbox
from pytest_haulwork.actions.replies.index import PARTIAL, partial_reason
from pytest_haulwork.actions.replies.pointers import written_path
from pytest_haulwork.actions.replies.reads import Read, check_window
from pytest_haulwork.actions.replies.statefolder import KEPT_FOR, Manifest, RunFolder, path_in_project
from pytest_haulwork.actions.workspace import Workspace
from pytest_haulwork.core.findings import Fault, short_path
from pytest_haulwork.definitions.actions import Action, FileCopy, JsonLoad
from pytest_haulwork.definitions.analysis.windowuse import windowed_actions
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.window import Window

if TYPE_CHECKING:
    from pytest_haulwork.database.sql.database import Database

_MOST_NAMED = 10


class TaskReplies:
    """Starts and resumes the runs of one task on its inbox. A run must hold the task's locks."""

    def __init__(
        self, files: TaskFiles, database: Callable[[], "Database"], is_loaded: Callable[[Window], bool]
    ) -> None:
        self._inbox = Inbox(files, database)
        self._task = files.task
        self._is_loaded = is_loaded
        self._is_tidy = False

    def kept(self) -> list[Read]:
        """Return the reads that `--resume` would load, the oldest first."""
        return self._inbox.kept(self._is_loaded)

    def notices(self) -> list[str]:
        """Return the lines that tell the user what is kept."""
        reads = self.kept()
        lines = [_describe_kept(read) for read in reads[:_MOST_NAMED]]
        if len(reads) > _MOST_NAMED:
            lines.append(f"so are {len(reads) - _MOST_NAMED:,} more")
        if reads:
            lines.append(f"`haulwork run {self._task.id} --resume` loads what is kept; delete it if it is of no use")
        for folder in self._inbox.run_folders():
            try:
                folder.read_manifest()
            except ValueError as reason:
                lines.append(f"this version cannot load the read that is kept in {folder.path}: {reason}")
        return [f"{self._task.id}: {line}" for line in lines]

    def new_run(self, window: Window | None) -> "closing[Run]":
        """Start a run at the task's first action. `window` is None for a task that uses none."""
        inbox = self._inbox
        self._tidy_once()
        if not inbox.work_paths:
            return closing(Run(inbox, None, Manifest(window=window)))
        manifest = Manifest(window=window, was_loaded=bool(window and self._is_loaded(window)))
        return closing(Run(inbox, inbox.state.new_folder(self._task.id), manifest))

    def resume(self, read: Read) -> "closing[Run]":
        """Start a run where the one that left this read had stopped. It has no actions if the read is gone."""
        inbox = self._inbox
        self._tidy_once()
        folder = read.folder or inbox.state.new_folder(self._task.id)
        # The read is looked up again, because another run may have had the locks meanwhile.
        manifest = self._manifest_for(read) or Manifest(done=len(self._task.actions))
        return closing(Run(inbox, folder, manifest))

    def _tidy_once(self) -> None:
        if not self._is_tidy:
            self._is_tidy = True
            self._inbox.remove_what_kills_left()

    def _manifest_for(self, read: Read) -> Manifest | None:
        if read.folder:
            return self._inbox.still_waiting(read.folder, read.folder.read_manifest())
        for load, waiting in self._inbox.kept_at_pointers():
            if (waiting.pointer, waiting.window) == (read.pointer, read.window):
                return Manifest.before(self._task, load, read.window)
        return None


class Run(Observer):
    """One run of a task. After each action it notes the whole reads that still wait, so that a kill loses none."""

    def __init__(self, inbox: Inbox, folder: RunFolder | None, manifest: Manifest) -> None:
        """`folder` is None for a task without work files."""
        self._inbox = inbox
        self._folder = folder
        self._manifest = manifest
        self._project = inbox.files.project
        self._task = inbox.files.task
        self._overwritten: tuple[RunFolder, str] | None = None  # the copy of a shared reply, and its pointer

        kept = {os.path.normpath(self._project.root / key): name for key, name in manifest.files.items()}
        usual = {path: os.path.join("files", os.path.relpath(path, self._task.folder)) for path in inbox.work_paths}
        # Each work file's name in the folder. A kept one has its own, because the task may have been edited since.
        self._names = usual | kept
        self._is_resumed = bool(kept)
        self.workspace = Workspace(self._project, self._work_files(), is_overtaken=manifest.overtaken)

        readers = self._first_readers(after=0) if kept else {}
        self._unread = sorted(set(kept) - set(readers))  # kept files that the task, as it is now, does not read
        self.actions = list(self._task.actions[manifest.done :])
        if kept:
            self.actions = self._actions_to_resume([readers[path] for path in kept if path in readers])

    def before(self, context: ActionContext, action: Action) -> None:
        if self._unread:
            message = f"the kept read is for {short_path(self._unread[0])}, which no action loads any more"
            raise Fault(self._task.where, message, "give the file its old name for this run")
        if isinstance(action, JsonLoad):
            self._check_window(action)
        elif copy := self._inbox.keep_before_overwriting(context, action):
            pointer = written_path(context, action)
            assert pointer
            self._overwritten = copy, pointer

    def after(self, context: ActionContext, action: Action) -> None:
        if self._folder:
            self._manifest.actions = [action.do for action in self._task.actions]
            self._manifest.done = action.number
            self._manifest.files = self._whole_reads(after=action.number)
            self._folder.write_manifest(self._manifest)
        self._drop_needless_copy()
        # This may delete a leftover, so it comes after the manifest has made the run's own read safe.
        self._inbox.publish(context, action, self._manifest.window)
        if isinstance(action, JsonLoad):
            replaced_all_rows = action.strategy == "replace" and not action.within
            self._inbox.overtake(self._folder, is_resumed=self._is_resumed, replaced_all_rows=replaced_all_rows)

    def close(self) -> None:
        """Remove the run's folder, unless it holds a read to keep."""
        self._drop_needless_copy()
        if self._folder and not self._folder.holds_records(self._manifest):
            self._folder.remove()

    def _check_window(self, load: JsonLoad) -> None:
        assert load.origin
        window = self._manifest.window
        is_shared = self.workspace.outlives_run(self.workspace.path_of(load.origin.place))
        if window and is_shared and not load.is_index and (read := self._inbox.read_at_pointer(load)):
            check_window(self._inbox.files, load, read, window)

    def _drop_needless_copy(self) -> None:
        if self._overwritten:
            self._inbox.drop_needless_copy(*self._overwritten)
        self._overwritten = None

    def _work_files(self) -> dict[str, str]:
        files = {}
        for path, name in self._names.items():
            assert self._folder
            files[path] = str(self._folder.path / name)
            files[path + PARTIAL] = files[path] + PARTIAL
        return files

    def _actions_to_resume(self, readers: list[Action]) -> list[Action]:
        """Return the actions that the stopped run had left. `readers` are those that read its kept files."""
        actions = list(self._task.actions)
        if self._unread:
            return actions  # `before` fails the first of them
        is_edited = self._manifest.actions != [action.do for action in actions]
        done = min(reader.number for reader in readers) - 1 if is_edited else self._manifest.done
        if self._manifest.window is None and self._task.runner == "haulwork" and windowed_actions(self._inbox.files):
            return _through_first_load(actions[done:])  # the later ones would run for a window that is not the read's
        return actions[done:]

    def _first_readers(self, after: int) -> dict[str, Action]:
        """Return the first action that reads each path, among those after the action with this number."""
        readers: dict[str, Action] = {}
        for action in self._task.actions[after:]:
            if isinstance(action, JsonLoad | FileCopy) and action.origin:
                readers.setdefault(self.workspace.path_of(action.origin.place), action)
        return readers

    def _whole_reads(self, after: int) -> dict[str, str]:
        """Return the whole work files that later actions are to read, as a manifest lists them."""
        reads = {}
        for path in self._first_readers(after):
            if path in self._names and self.workspace.exists(path) and not partial_reason(self.workspace, path):
                reads[path_in_project(self._project, path)] = self._names[path]
        return reads


def _through_first_load(actions: list[Action]) -> list[Action]:
    for count, action in enumerate(actions, 1):
        if isinstance(action, JsonLoad):
            return actions[:count]
    return actions


def describe_read(read: Read) -> str:
    """Return the words for a kept read: its window, if that is known, and when it was saved."""
    saved = f"saved at {read.saved_at:%Y-%m-%d %H:%M} UTC"
    return f"a read of {read.window}, {saved}" if read.window else f"a read {saved}"


def _describe_kept(read: Read) -> str:
    subject = describe_read(read) + ("," if read.window else "")
    if read.folder is None:
        return f"{subject} was not loaded, and waits in {short_path(read.pointer)}"
    expires = read.folder.started + KEPT_FOR
    return f"{subject} was not loaded, and is kept until {expires:%Y-%m-%d} in {read.folder.path}"
