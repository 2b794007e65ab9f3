"""The inbox, which finds, keeps and removes the reads that wait for a load.

A read waits in one of three places:

- In a run's folder, in the state folder. It is a work file while the run lasts, and a kept read after it has failed.
- At a shared pointer, in dapu's format, where another task or another program looks for it.
- In the task's folder, where dapu or an earlier release has left it.

Each step is ordered so that a kill loses no whole read, and so that the next run can tell what has been loaded.
"""

import filecmp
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
from pytest_haulwork.actions.replies.pointers import leaves_a_receipt, missing_file, work_paths
from pytest_haulwork.actions.replies.reads import (
    Read,
    ReplyName,
    Selection,
    files_in,
    group_into_reads,
)
from pytest_haulwork.actions.replies.statefolder import (
    COPY,
    LOADING,
    MANIFEST,
    Manifest,
    RunFolder,
    StateFolder,
    committed_load_note,
    path_in_project,
    write_load_note,
)
from pytest_haulwork.actions.workspace import Workspace
from pytest_haulwork.core.findings import Fault, Finding, short_path
from pytest_haulwork.definitions.actions import JsonLoad
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.task import Task

if TYPE_CHECKING:
    from pytest_haulwork.database.sql.database import Database


class Inbox:
    """The saved replies of one task, for one database. Whoever changes them must hold the task's locks.

    A load calls `waiting_for`, `note_loading` and `clear`, in this order.
    """

    def __init__(self, files: TaskFiles, database: Callable[[], "Database"], scratch: Workspace | None = None) -> None:
        """`database` gives the present connection, since a lost one may be replaced. Only a test has `scratch`."""
        self.files = files
        self._database = database
        self._disk = scratch or Workspace(files.project)  # unlike a run's workspace, it redirects no work file

    @cached_property
    def state(self) -> StateFolder:
        """The database's part of the state folder."""
        return StateFolder(self._database())

    @cached_property
    def work_paths(self) -> list[str]:
        """The task's pointers whose files belong to one run."""
        return work_paths(self.files)

    def waiting_for(self, context: ActionContext, load: JsonLoad) -> list[Read]:
        """Return the reads that wait for the load, the oldest first. Raises Fault if there is none."""
        workspace = context.workspace
        path = workspace.origin_of(load)
        stored = workspace.stored(path)
        found = self.leftovers(context, load)
        found.setdefault(stored, []).extend(self._entries_at(context, load, stored, is_work_file=stored != path))
        reads = []
        for pointer, entries in found.items():
            # A killed run may have loaded some of them, and not cleared them.
            note = None if self._disk.is_scratch else committed_load_note(self._database(), pointer)
            if note and (loaded := {entry.file for entry in entries if note.lists(entry.file)}):
                entries = self._remove(load, pointer, entries, loaded)
            is_own = pointer == stored and workspace.exists(path) and not workspace.outlives_run(path)
            reads += group_into_reads(pointer, entries, is_index=load.is_index, is_own=is_own)
        if not (any(read.entries for read in reads) or workspace.exists(path)):
            raise missing_file(context, load)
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
                write_load_note(self._database(), pointer, loading)

    def clear(self, load: JsonLoad, selection: Selection) -> None:
        """After a load's commit, keep the reads that it has left out, and delete the rest."""
        for read in selection.to_keep:
            self.keep(read, self.files.task, load).mark_overtaken()
        staying = files_in(selection.to_stay)
        for pointer, entries in _entries_by_pointer(selection.waiting).items():
            self._remove(load, pointer, entries, {entry.file for entry in entries} - staying)

    def read_at_pointer(self, load: JsonLoad) -> Read | None:
        """Return the read that lies at the load's pointer itself, unless it has been loaded.

        Its window and time are known only if a run for this database has published it.
        """
        path = self._disk.origin_of(load)
        if not os.path.isfile(path):
            return None
        load_note = committed_load_note(self._database(), path)
        if load_note and (load.is_index or load_note.lists(path)):
            return None
        entries = [] if load.is_index else [Entry(path, {})]
        read = Read(pointer=path, entries=entries, partial=partial_reason(self._disk, path))
        if note := self.state.pointer_note(path):
            return replace(read, window=note.window, saved_at=datetime.fromtimestamp(note.modified / 1e9, UTC))
        return read

    def keep(self, read: Read, task: Task, load: JsonLoad) -> RunFolder:
        """Copy a read into the state folder as a kept read of `task`, unless a killed run has done so."""
        copies = {COPY: read.entries[0]}
        if load.is_index:
            copies = {f"restapi_{number}.json": entry for number, entry in enumerate(read.entries, 1)}
        for folder in self.state.folders_of(task.id):
            has_copies = all(is_copy(folder.path / name, entry.file) for name, entry in copies.items())
            if has_copies and (folder.path / MANIFEST).is_file():
                return folder
        folder = self.state.new_folder(task.id)
        folder.path.mkdir()
        for name, entry in copies.items():
            shutil.copy2(entry.file, folder.path / name)  # with its time, which `is_copy` compares
        if load.is_index:
            listed = [Entry(name, entry.params) for name, entry in copies.items()]
            write_index(self._disk, str(folder.path / COPY), listed)
        manifest = Manifest.before(task, load, read.window)
        manifest.files = {path_in_project(self.files.project, read.pointer): COPY}
        folder.write_manifest(manifest)
        return folder

    def leftovers(self, context: ActionContext, load: JsonLoad) -> dict[str, list[Entry]]:
        """Return what dapu or an earlier release has left for the load, by its pointer. A test ignores all that."""
        path = self._disk.origin_of(load)
        # Where the run has a work file, whatever lies at the pointer itself is not the run's.
        has_work_file = context.workspace.is_work_file(path) and path in self.work_paths
        if not (has_work_file or context.workspace.outlives_run(path)):
            return {}
        if not load.is_index:
            entries = gather_replies_of_0_2(path)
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
            gather_replies_of_0_2(pointer)  # which removes their empty folder
            self._disk.delete(pointer + LOADING)
        return remaining


def _entries_by_pointer(reads: list[Read]) -> dict[str, list[Entry]]:
    entries: dict[str, list[Entry]] = {}
    for read in reads:
        entries.setdefault(read.pointer, []).extend(read.entries)
    return entries


def is_copy(copy: Path, original: str | Path) -> bool:
    """Whether `Inbox.keep` has made the one file from the other. The same reply fetched again has another time."""
    try:
        return copy.stat().st_mtime_ns == os.stat(original).st_mtime_ns and filecmp.cmp(copy, original, shallow=False)
    except OSError:
        return False


def gather_replies_of_0_2(path: str) -> list[Entry]:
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
