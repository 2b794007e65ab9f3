"""A task's runs in `haulwork run`: where each one saves its replies, and how a later one resumes it."""

import os
from collections.abc import Callable, Collection
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from pytest_haulwork.actions.context import ActionContext, Observer
from pytest_haulwork.actions.replies.files import PARTIAL, partial_reason, read_index
from pytest_haulwork.actions.replies.inbox import (
    Inbox,
    Read,
    ReplyName,
    ReplyNamer,
    check_window,
    gather_replies_of_0_2,
    have_same_content,
    is_copy,
)
from pytest_haulwork.actions.replies.pointers import leaves_a_receipt, loader_of, loads_fed_by
from pytest_haulwork.actions.replies.statefolder import (
    COPY,
    KEPT_FOR,
    Manifest,
    RunFolder,
    committed_load_note,
    path_in_project,
)
from pytest_haulwork.actions.workspace import Workspace
from pytest_haulwork.core.findings import Fault, short_path
from pytest_haulwork.definitions.actions import Action, JsonLoad
from pytest_haulwork.definitions.analysis.windowuse import windowed_actions
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.restapi import RestApi
from pytest_haulwork.definitions.window import Window

if TYPE_CHECKING:
    from pytest_haulwork.database.sql.database import Database

_MOST_NAMED = 10


class TaskReplies:
    """Finds the kept reads of one task, and starts and resumes its runs. A run must hold the task's locks."""

    def __init__(
        self, files: TaskFiles, database: Callable[[], "Database"], is_loaded: Callable[[Window], bool]
    ) -> None:
        self._inbox = Inbox(files, database)
        self._task = files.task
        self._project = files.project
        self._database = database
        self._is_loaded = is_loaded
        self._is_tidy = False

    def kept(self) -> list[Read]:
        """Return the reads that `--resume` would load, the oldest first. One whose window is loaded is removed."""
        reads = []
        for folder, manifest in _manifests(self._inbox):
            if manifest and manifest.is_obsolete(self._is_loaded):
                folder.remove()
            elif waiting := self._still_waiting(folder, manifest):
                reads.append(Read(window=waiting.window, saved_at=folder.started, folder=folder))
        return reads + [read for _, read in self._kept_at_pointers()]

    def notices(self) -> list[str]:
        """Return the lines that tell the user what is kept."""
        reads = self.kept()
        lines = [_describe_kept(read) for read in reads[:_MOST_NAMED]]
        if len(reads) > _MOST_NAMED:
            lines.append(f"so are {len(reads) - _MOST_NAMED:,} more")
        if reads:
            lines.append(f"`haulwork run {self._task.id} --resume` loads what is kept; delete it if it is of no use")
        for folder in _run_folders(self._inbox):
            try:
                folder.read_manifest()
            except ValueError as reason:
                lines.append(f"this version cannot load the read that is kept in {folder.path}: {reason}")
        return [f"{self._task.id}: {line}" for line in lines]

    def new_run(self, window: Window | None) -> "closing[Run]":
        """Start a run at the task's first action. `window` is None for a task that uses none."""
        self._remove_what_kills_left()
        if not self._inbox.work_paths:
            return closing(Run(self._inbox, None, Manifest(window=window)))
        manifest = Manifest(window=window, was_loaded=bool(window and self._is_loaded(window)))
        return closing(Run(self._inbox, self._inbox.state.new_folder(self._task.id), manifest))

    def resume(self, read: Read) -> "closing[Run]":
        """Start a run where the one that left this read had stopped. It has no actions if the read is gone."""
        self._remove_what_kills_left()
        folder = read.folder or self._inbox.state.new_folder(self._task.id)
        # The read is looked up again, because another run may have had the locks meanwhile.
        manifest = self._manifest_for(read) or Manifest(done=len(self._task.actions))
        return closing(Run(self._inbox, folder, manifest))

    def _manifest_for(self, read: Read) -> Manifest | None:
        if read.folder:
            return self._still_waiting(read.folder, read.folder.read_manifest())
        for load, waiting in self._kept_at_pointers():
            if (waiting.pointer, waiting.window) == (read.pointer, read.window):
                return Manifest.before(self._task, load, read.window)
        return None

    def _remove_what_kills_left(self) -> None:
        """Remove, once, the folders in which nothing waits. A copy of a reply at its pointer would else load twice."""
        if self._is_tidy:
            return
        self._is_tidy = True
        for folder, manifest in _manifests(self._inbox):
            if not self._still_waiting(folder, manifest):
                folder.remove()

    def _kept_at_pointers(self) -> list[tuple[JsonLoad, Read]]:
        """Return the whole reads that runs for this database have left at shared pointers, each with its load."""
        found: dict[str, tuple[JsonLoad, Read]] = {}
        for load in self._task.loads:
            read = self._inbox.read_at_pointer(load)
            if read and read.saved_at and not read.partial and read.pointer not in self._inbox.work_paths:
                found.setdefault(read.pointer, (load, read))
        return list(found.values())

    def _still_waiting(self, folder: RunFolder, manifest: Manifest | None) -> Manifest | None:
        """Return the manifest without what a kill has left in it, or None if no record waits in the folder."""
        if manifest is None:
            return None
        waiting = {}
        for key, name in manifest.files.items():
            file = folder.path / name
            is_loaded = not file.is_file() or committed_load_note(self._database(), str(file))
            pointer = os.path.normpath(self._project.root / key)
            if not (is_loaded or (name == COPY and self._is_still_at(pointer, folder))):
                waiting[key] = name
        loads_done = len(manifest.files) - len(waiting)
        corrected = replace(manifest, files=waiting, done=manifest.done + loads_done)
        return corrected if folder.holds_records(corrected) else None

    def _is_still_at(self, pointer: str, copy: RunFolder) -> bool:
        """Whether a kill has left the read that `Inbox.keep` has copied at its pointer, or listed in that index."""
        disk = Workspace(self._project)
        first_listed = copy.path / "restapi_1.json"
        if not first_listed.is_file():
            originals = [Path(pointer), *Path(f"{pointer}.kept").glob("restapi_*.json")]  # version 0.2 had these
            has_original = any(is_copy(copy.path / COPY, original) for original in originals)
            return has_original and not partial_reason(disk, pointer)
        with suppress(Fault):  # the load reports a damaged index
            return any(is_copy(first_listed, entry.file) for entry in read_index(disk, pointer, self._task.where))
        return False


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
        work_files = {path: str(folder.path / name) for path, name in self._names.items()} if folder else {}
        work_files |= {path + PARTIAL: file + PARTIAL for path, file in work_files.items()}
        self.workspace = Workspace(self._project, work_files, is_overtaken=manifest.overtaken)

        # The kept files that the task, as it is now, does not read.
        self._unread = sorted(kept.keys() - map(self.workspace.origin_of, self._task.actions))
        self.actions = self._actions_to_resume(kept) if kept else list(self._task.actions[manifest.done :])

    def before(self, context: ActionContext, action: Action) -> None:
        if self._unread:
            message = f"the kept read is for {short_path(self._unread[0])}, which no action loads any more"
            raise Fault(self._task.where, message, "give the file its old name for this run")
        path = self.workspace.output_of(action)
        if isinstance(action, JsonLoad):
            window = self._manifest.window
            is_shared_reply = not action.is_index and self.workspace.outlives_run(self.workspace.origin_of(action))
            if window and is_shared_reply and (read := self._inbox.read_at_pointer(action)):
                check_window(context.files, action, read, window)
        elif path and self.workspace.outlives_run(path):
            self._keep_before_overwriting(context, action, path)

    def after(self, context: ActionContext, action: Action) -> None:
        if self._folder:
            self._manifest.actions = [action.do for action in self._task.actions]
            self._manifest.done = action.number
            self._manifest.files = self._whole_reads(after=action.number)
            self._folder.write_manifest(self._manifest)
        self._drop_needless_copy()
        path = self.workspace.output_of(action)
        if isinstance(action, JsonLoad):
            self._overtake_earlier_reads(replaced_all_rows=action.strategy == "replace" and not action.within)
        elif path and self.workspace.exists(path):
            if self.workspace.outlives_run(path) and not leaves_a_receipt(context, path):
                self._inbox.state.write_pointer_note(path, self._manifest.window)  # for the task that loads it
            # This deletes leftovers, so it comes after the manifest has made the run's own read safe.
            if isinstance(action, RestApi) and not action.repeated and not partial_reason(self.workspace, path):
                self._delete_repeated_leftovers(context, action, self.workspace.stored(path))

    def close(self) -> None:
        """Remove the run's folder, unless it holds a read to keep."""
        self._drop_needless_copy()
        if self._folder and not self._folder.holds_records(self._manifest):
            self._folder.remove()

    def _actions_to_resume(self, kept: Collection[str]) -> list[Action]:
        """Return the actions that the stopped run had left. `kept` are the paths of its kept files."""
        actions = list(self._task.actions)
        if self._unread:
            return actions  # `before` fails the first of them
        done = self._manifest.done
        if self._manifest.actions != [action.do for action in actions]:  # the task has been edited
            done = next(action.number for action in actions if self.workspace.origin_of(action) in kept) - 1
        if self._manifest.window is None and self._task.runner == "haulwork" and windowed_actions(self._inbox.files):
            # The actions after the first load would run for a window that is not the read's.
            first_load = next((load.number for load in self._task.loads if load.number > done), None)
            return actions[done:first_load]
        return actions[done:]

    def _whole_reads(self, after: int) -> dict[str, str]:
        """Return the whole work files that the actions after this number are to read, as a manifest lists them."""
        reads = {}
        for path in map(self.workspace.origin_of, self._task.actions[after:]):
            if path in self._names and self.workspace.exists(path) and not partial_reason(self.workspace, path):
                reads[path_in_project(self._project, path)] = self._names[path]
        return reads

    def _keep_before_overwriting(self, context: ActionContext, action: Action, path: str) -> None:
        """Keep a copy of the single reply at a shared pointer, if a load still waits for it."""
        gather_replies_of_0_2(path)
        if not os.path.isfile(path) or leaves_a_receipt(context, path):
            return
        # Within one run, an action replaces what an earlier one wrote, as it does in tests.
        if path in map(self.workspace.output_of, self._task.actions[: action.number - 1]):
            return
        if loader := loader_of(context, path):
            task, load = loader
            read = None if load.is_index else self._inbox.read_at_pointer(load)
            if read and not read.partial:
                self._overwritten = self._inbox.keep(read, task, load), path

    def _drop_needless_copy(self) -> None:
        """Remove that copy if the pointer still holds the same, because the action failed or read it again."""
        if self._overwritten:
            copy, pointer = self._overwritten
            if os.path.isfile(pointer) and have_same_content(pointer, str(copy.path / COPY)):
                copy.remove()
        self._overwritten = None

    def _delete_repeated_leftovers(self, context: ActionContext, fetch: RestApi, fetched: str) -> None:
        """Delete the single replies that were left for the same request, or with the same content."""
        for load in loads_fed_by(context, fetch):
            leftovers = {} if load.is_index else self._inbox.leftovers(context, load)
            for file in [entry.file for entries in leftovers.values() for entry in entries]:
                if name := ReplyName.parse(file):
                    is_repeated = name.request == ReplyNamer(context, fetch).request_digest({})
                else:
                    is_repeated = have_same_content(file, fetched)
                if is_repeated:
                    os.unlink(file)

    def _overtake_earlier_reads(self, *, replaced_all_rows: bool) -> None:
        """Mark the reads from before the one that was loaded as out of date, or remove them after a `replace`."""
        for folder, manifest in _manifests(self._inbox):
            if folder == self._folder and self._is_resumed:
                break
            if folder == self._folder or manifest is None:
                continue
            if replaced_all_rows:
                folder.remove()
            elif not manifest.overtaken:
                folder.mark_overtaken()


def _run_folders(inbox: Inbox) -> list[RunFolder]:
    task = inbox.files.task
    return inbox.state.folders_of(task.id) if task.loads else []


def _manifests(inbox: Inbox) -> list[tuple[RunFolder, Manifest | None]]:
    """Return each run folder with its manifest, the oldest first. One that this version cannot read is left alone."""
    manifests = []
    for folder in _run_folders(inbox):
        with suppress(ValueError):
            manifests.append((folder, folder.read_manifest()))
    return manifests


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
