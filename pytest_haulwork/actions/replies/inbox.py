"""The inbox, which finds, keeps and removes the reads that wait for a load.

A read waits in one of three places:

- In a run's folder, in the state folder. It is a work file while the run lasts, and a kept read after it has failed.
- At a shared pointer, in dapu's format, where another task or another program looks for it.
- In the task's folder, where dapu or an earlier release has left it.

Each step is ordered so that a kill loses no whole read, and so that the next run can tell what has been loaded.
"""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from pytest_haulwork.actions.context import ActionContext
from pytest_haulwork.actions.replies.index import Entry, mark_partial, partial_reason, read_index, write_index
from pytest_haulwork.actions.replies.pointers import (
    leaves_a_receipt,
    loader_of,
    loads_fed_by,
    missing_file,
    work_paths,
    written_path,
)
from pytest_haulwork.actions.replies.reads import (
    Read,
    ReplyName,
    ReplyNamer,
    Selection,
    files_in,
    group_into_reads,
    have_same_content,
)
from pytest_haulwork.actions.replies.statefolder import LoadNote, Manifest, RunFolder, StateFolder, path_in_project
from pytest_haulwork.actions.workspace import Workspace
from pytest_haulwork.core.findings import Fault, Finding, short_path
from pytest_haulwork.definitions.actions import Action, JsonLoad
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.restapi import RestApi
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.definitions.window import Window

if TYPE_CHECKING:
    from pytest_haulwork.database.sql.database import Database

_COPY = "read.json"  # the reply or the index, in the folder of a read that `keep` has copied


class Inbox:
    """The saved replies of one task, for one database. Whoever changes them must hold the task's locks."""

    def __init__(self, files: TaskFiles, database: Callable[[], "Database"], scratch: Workspace | None = None) -> None:
        """`database` gives the present connection, since a lost one may be replaced. Only a test has `scratch`."""
        self.files = files
        self._database = database
        self._disk = scratch or Workspace(files.project)  # unlike a run's workspace, it redirects no work file

    @staticmethod
    def of(context: ActionContext) -> "Inbox":
        """Return the inbox of the task that is running."""
        scratch = context.workspace if context.workspace.is_scratch else None
        return Inbox(context.files, context.store.database, scratch)

    @cached_property
    def state(self) -> StateFolder:
        """The database's part of the state folder."""
        return StateFolder(self._database())

    @cached_property
    def work_paths(self) -> list[str]:
        """The task's pointers whose files belong to one run."""
        return work_paths(self.files)

    # A load calls these three, in this order.

    def waiting_for(self, context: ActionContext, load: JsonLoad) -> list[Read]:
        """Return the reads that wait for the load, the oldest first. Raises Fault if there is none."""
        assert load.origin
        workspace = context.workspace
        path = workspace.path_of(load.origin.place)
        stored = workspace.stored(path)
        found = self._adopt_leftovers(context, load)
        found.setdefault(stored, []).extend(self._entries_at(context, load, stored, is_work_file=stored != path))
        reads = []
        for pointer, listed in found.items():
            entries = self._remove_loaded(load, pointer, listed)
            is_own = pointer == stored and workspace.exists(path) and not workspace.outlives_run(path)
            reads += group_into_reads(pointer, entries, is_index=load.is_index, is_own=is_own)
        if not (any(read.entries for read in reads) or workspace.exists(path)):
            raise missing_file(context, load.origin)
        return reads

    def note_loading(self, load: JsonLoad, selection: Selection) -> None:
        """Note which files the open transaction loads, in case of a kill between its commit and `clear`."""
        may_be_repeated = load.strategy != "append" and load.keys
        if may_be_repeated or self._disk.is_scratch:
            return
        left_out = files_in(selection.to_stay + selection.to_keep)
        for pointer, entries in _entries_by_pointer(selection.waiting).items():
            if entries:
                loading = [entry.file for entry in entries if entry.file not in left_out]
                LoadNote(self._database(), pointer).write(loading)

    def clear(self, load: JsonLoad, selection: Selection) -> None:
        """After a load's commit, keep the reads that it has left out, and delete the rest."""
        for read in selection.to_keep:
            self._keep(read, self.files.task, load).mark_overtaken()
        staying = files_in(selection.to_stay)
        for pointer, entries in _entries_by_pointer(selection.waiting).items():
            self._remove(load, pointer, entries, {entry.file for entry in entries} - staying)

    # `haulwork run` calls these around each action that writes a file.

    def keep_before_overwriting(self, context: ActionContext, action: Action) -> RunFolder | None:
        """Keep a copy of the single reply that the action is about to overwrite, if a load still waits for it."""
        path = written_path(context, action)
        if path is None or not context.workspace.outlives_run(path):
            return None
        _gather_replies_of_0_2(path)
        if not os.path.isfile(path) or leaves_a_receipt(context, path):
            return None
        # Within one run, an action replaces what an earlier one wrote, as it does in tests.
        if any(written_path(context, earlier) == path for earlier in context.task.actions[: action.number - 1]):
            return None
        loader = loader_of(context, path)
        if loader is None:
            return None
        task, load = loader
        read = None if load.is_index else self.read_at_pointer(load)
        if read is None or read.partial:
            return None
        return self._keep(read, task, load)

    def drop_needless_copy(self, copy: RunFolder, pointer: str) -> None:
        """Remove that copy if the pointer still holds the same, because the action failed or read it again."""
        if os.path.isfile(pointer) and have_same_content(pointer, str(copy.path / _COPY)):
            copy.remove()

    def publish(self, context: ActionContext, action: Action, window: Window | None) -> None:
        """Make what the action has written the current read of its pointer.

        At a shared pointer, its window is noted for the task that loads it. Leftovers that it repeats are deleted.
        """
        workspace = context.workspace
        path = written_path(context, action)
        if path is None or not workspace.exists(path):
            return
        if workspace.outlives_run(path) and not leaves_a_receipt(context, path):
            self.state.write_pointer_note(path, window)
        if isinstance(action, RestApi) and not action.repeated and not partial_reason(workspace, path):
            self._delete_repeated_leftovers(context, action, workspace.stored(path))

    # These serve `--resume`.

    def kept(self, is_loaded: Callable[[Window], bool]) -> list[Read]:
        """Return the whole reads that runs have left, the oldest first. One whose window is loaded is removed."""
        reads = []
        for folder, manifest in self._manifests():
            if manifest and manifest.is_obsolete(is_loaded):
                folder.remove()
            elif waiting := self.still_waiting(folder, manifest):
                pointer = self._pointer_of(next(iter(waiting.files)))
                reads.append(Read(pointer=pointer, window=waiting.window, saved_at=folder.started, folder=folder))
        return reads + [read for _, read in self.kept_at_pointers()]

    def kept_at_pointers(self) -> list[tuple[JsonLoad, Read]]:
        """Return the whole reads that runs for this database have left at shared pointers, each with its load."""
        found: dict[str, tuple[JsonLoad, Read]] = {}
        for load in self.files.task.loads:
            read = self.read_at_pointer(load)
            if read and read.saved_at and not read.partial and read.pointer not in self.work_paths:
                found.setdefault(read.pointer, (load, read))
        return list(found.values())

    def read_at_pointer(self, load: JsonLoad) -> Read | None:
        """Return the read that lies at the load's pointer itself, unless it has been loaded.

        Its window and time are known only if a run for this database has published it.
        """
        assert load.origin
        path = self._disk.path_of(load.origin.place)
        if not os.path.isfile(path):
            return None
        load_note = LoadNote(self._database(), path)
        if load_note.is_committed() if load.is_index else load_note.committed_among([path]):
            return None
        entries = [] if load.is_index else [Entry(path, {})]
        read = Read(pointer=path, entries=entries, partial=partial_reason(self._disk, path))
        if note := self.state.pointer_note(path):
            return replace(read, window=note.window, saved_at=datetime.fromtimestamp(note.modified / 1e9, UTC))
        return read

    def still_waiting(self, folder: RunFolder, manifest: Manifest | None) -> Manifest | None:
        """Return the manifest without what a kill has left in it, or None if no record waits in the folder."""
        if manifest is None:
            return None
        waiting = {}
        for key, name in manifest.files.items():
            file = str(folder.path / name)
            is_loaded = not os.path.isfile(file) or LoadNote(self._database(), file).is_committed()
            pointer = self._pointer_of(key)
            if not (is_loaded or (name == _COPY and self._is_still_at(pointer, folder))):
                waiting[key] = name
        loads_done = len(manifest.files) - len(waiting)
        corrected = replace(manifest, files=waiting, done=manifest.done + loads_done)
        return corrected if folder.holds_records(corrected) else None

    def _is_still_at(self, pointer: str, copy: RunFolder) -> bool:
        """Return whether a kill has left the read that `_keep` has copied at its pointer, or listed in that index."""
        first_listed = str(copy.path / "restapi_1.json")
        if not os.path.isfile(first_listed):
            originals = [pointer, *map(str, Path(f"{pointer}.kept").glob("restapi_*.json"))]  # version 0.2 had these
            is_copy = any(_is_copy(str(copy.path / _COPY), original) for original in originals)
            return is_copy and not partial_reason(self._disk, pointer)
        try:
            entries = read_index(self._disk, pointer, self.files.task.where)
        except Fault:  # the load reports a damaged index
            return False
        return any(_is_copy(first_listed, entry.file) for entry in entries)

    def remove_what_kills_left(self) -> None:
        """Remove the task's run folders in which nothing waits.

        Call it before any load. A copy of a reply that is still at its pointer would else be loaded as well.
        """
        for folder, manifest in self._manifests():
            if not self.still_waiting(folder, manifest):
                folder.remove()

    def overtake(self, loaded: RunFolder | None, *, is_resumed: bool, replaced_all_rows: bool) -> None:
        """Mark the reads from before the one that was loaded as out of date, or remove them after a `replace`."""
        for folder, manifest in self._manifests():
            if folder == loaded and is_resumed:
                break
            if folder == loaded or manifest is None:
                continue
            if replaced_all_rows:
                folder.remove()
            elif not manifest.overtaken:
                folder.mark_overtaken()

    def run_folders(self) -> list[RunFolder]:
        """Return the task's run folders, the oldest first."""
        task = self.files.task
        return self.state.folders_of(task.id) if task.loads else []

    def _manifests(self) -> list[tuple[RunFolder, Manifest | None]]:
        """Return each run folder with its manifest. One that this version cannot read is left alone."""
        manifests = []
        for folder in self.run_folders():
            with suppress(ValueError):
                manifests.append((folder, folder.read_manifest()))
        return manifests

    def _pointer_of(self, key: str) -> str:
        return os.path.normpath(self.files.project.root / key)

    def _adopt_leftovers(self, context: ActionContext, load: JsonLoad) -> dict[str, list[Entry]]:
        """Return what dapu or an earlier release has left for the load, by its pointer. A test ignores all that."""
        assert load.origin
        path = self._disk.path_of(load.origin.place)
        # Where the run has a work file, whatever lies at the pointer itself is not the run's.
        has_work_file = context.workspace.is_work_file(path) and path in self.work_paths
        if not (has_work_file or context.workspace.outlives_run(path)):
            return {}
        if not load.is_index:
            entries = _gather_replies_of_0_2(path)
            if has_work_file and os.path.isfile(path) and not leaves_a_receipt(context, path):
                # Spelled as the pointer spells it, the path would lead to the work file.
                entries.append(Entry(os.path.join(os.path.dirname(path), os.curdir, os.path.basename(path)), {}))
            return {path: entries}
        if not has_work_file:
            return {}
        try:
            return {path: self._entries_at(context, load, path, is_work_file=False)}
        except Fault as fault:
            damage = fault.findings[0]
            message = f"what an earlier run left is not loaded, since {damage.message}"
            context.state.outcome.add(Finding(damage.where, message, "correct the index, or delete it", warning=True))
            return {}

    def _entries_at(self, context: ActionContext, load: JsonLoad, pointer: str, *, is_work_file: bool) -> list[Entry]:
        """Return the single reply at the pointer, or the replies that its index lists."""
        assert load.origin
        if not load.is_index:
            return [Entry(pointer, {})] if self._disk.exists(pointer) else []
        where = load.origin.where
        entries = []
        for entry in read_index(self._disk, pointer, where):
            if self._disk.exists(entry.file):
                entries.append(entry)
                continue
            message = f"the index lists {short_path(entry.file)}, which does not exist"
            if self._disk.is_scratch:
                remedy = (
                    "supply the file; if another load has deleted it, "
                    "repeat the requests in this task, or fill this table with SQL from the other load's table"
                )
                raise Fault(where, message, remedy)
            if is_work_file:
                raise Fault(where, message, "fetch it again")
            # dapu deletes a file before its entry, so a kill leaves this behind. Failing would block the task for good.
            context.state.outcome.add(Finding(where, message, "fetch it again if its rows are missing", warning=True))
        return entries

    def _delete_repeated_leftovers(self, context: ActionContext, fetch: RestApi, fetched: str) -> None:
        """Delete the single replies that were left for the same request, or with the same content."""
        for load in loads_fed_by(context, fetch):
            leftovers = {} if load.is_index else self._adopt_leftovers(context, load)
            for file in [entry.file for entries in leftovers.values() for entry in entries]:
                if name := ReplyName.parse(file):
                    is_repeated = name.request == ReplyNamer(context, fetch).request_digest({})
                else:
                    is_repeated = have_same_content(file, fetched)
                if is_repeated:
                    os.unlink(file)

    def _remove_loaded(self, load: JsonLoad, pointer: str, entries: list[Entry]) -> list[Entry]:
        """Delete the replies that a killed run has loaded but not cleared, and return the others."""
        if self._disk.is_scratch:
            return entries
        loaded = LoadNote(self._database(), pointer).committed_among([entry.file for entry in entries])
        return self._remove(load, pointer, entries, loaded) if loaded else entries

    def _remove(self, load: JsonLoad, pointer: str, entries: list[Entry], files: set[str]) -> list[Entry]:
        """Delete these files among a pointer's entries, with the notes about them, and return the other entries."""
        remaining = [entry for entry in entries if entry.file not in files]
        # The index goes first: after a kill here, a stray file is harmless and a listed but missing one is not.
        if load.is_index and remaining:
            write_index(self._disk, pointer, remaining)
        elif load.is_index:
            self._disk.delete(pointer)
        for file in files:
            self._disk.delete(file)
        if not remaining:
            mark_partial(self._disk, pointer, None)
        if not self._disk.is_scratch:
            _gather_replies_of_0_2(pointer)  # which removes their empty folder
            LoadNote(self._database(), pointer).delete()
        return remaining

    def _keep(self, read: Read, task: Task, load: JsonLoad) -> RunFolder:
        """Copy a read into the state folder as a kept read of `task`, unless a killed run has done so."""
        copies = {_COPY: read.entries[0]}
        if load.is_index:
            copies = {f"restapi_{number}.json": entry for number, entry in enumerate(read.entries, 1)}
        for folder in self.state.folders_of(task.id):
            has_copies = all(_is_copy(str(folder.path / name), entry.file) for name, entry in copies.items())
            if has_copies and folder.has_manifest:
                return folder
        folder = self.state.new_folder(task.id)
        folder.path.mkdir()
        for name, entry in copies.items():
            shutil.copyfile(entry.file, folder.path / name)
            original = os.stat(entry.file)
            os.utime(folder.path / name, ns=(original.st_atime_ns, original.st_mtime_ns))
        if load.is_index:
            listed = [Entry(name, entry.params) for name, entry in copies.items()]
            write_index(self._disk, str(folder.path / _COPY), listed)
        manifest = Manifest.before(task, load, read.window)
        manifest.files = {path_in_project(self.files.project, read.pointer): _COPY}
        folder.write_manifest(manifest)
        return folder


def _entries_by_pointer(reads: list[Read]) -> dict[str, list[Entry]]:
    entries: dict[str, list[Entry]] = {}
    for read in reads:
        entries.setdefault(read.pointer, []).extend(read.entries)
    return entries


def _is_copy(copy: str, original: str) -> bool:
    """Whether `_keep` has made the one file from the other. The same reply fetched again has another time."""
    try:
        return os.stat(copy).st_mtime_ns == os.stat(original).st_mtime_ns and have_same_content(copy, original)
    except OSError:
        return False


def _gather_replies_of_0_2(path: str) -> list[Entry]:
    """Return the single replies that version 0.2 left for a pointer, the oldest first.

    It kept older ones in `FILE.kept`, and wrote the name of the newest into `FILE.request`. That one joins them here.
    """
    request_note = f"{path}.request"
    older = f"{path}.kept"
    if os.path.isfile(request_note):
        name = os.path.basename(Path(request_note).read_text("utf-8", errors="replace"))
        if ReplyName.parse(name) and os.path.isfile(path):
            os.makedirs(older, exist_ok=True)
            os.replace(path, os.path.join(older, name))
        os.unlink(request_note)
    if not os.path.isdir(older):
        return []
    with suppress(OSError):
        os.rmdir(older)  # if it is empty
    return [Entry(str(file), {}) for file in sorted(Path(older).glob("restapi_*.json"))]
