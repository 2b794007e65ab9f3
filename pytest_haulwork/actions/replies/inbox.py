"""The reads that wait for a load, and the inbox, which finds, keeps and removes them.

A read is what one run has fetched for one pointer. It waits in one of three places:

- In a run's folder, in the state folder. It is a work file while the run lasts, and a kept read after it has failed.
- At a shared pointer, in dapu's format, where another task or another program looks for it.
- In the task's folder, where dapu or an earlier release has left it.

Each step is ordered so that a kill loses no whole read, and so that the next run can tell what has been loaded.
"""

import filecmp
import hashlib
import itertools
import os
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from pytest_haulwork.actions.context import ActionContext
from pytest_haulwork.actions.replies.files import Entry, mark_partial, partial_reason, read_index, write_index
from pytest_haulwork.actions.replies.pointers import leaves_a_receipt, missing_file, work_paths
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
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Fault, Finding, short_path
from pytest_haulwork.definitions.actions import JsonLoad
from pytest_haulwork.definitions.analysis.windowuse import appends_by_window
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.restapi import RestApi
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.definitions.window import Window
from pytest_haulwork.http.building import uses_of

if TYPE_CHECKING:
    from pytest_haulwork.database.sql.database import Database

_MOMENT = "%Y%m%dT%H%M%S"
_NAME = re.compile(
    r"restapi_(?P<run>\d{8}_\d{6}_\d{6})_\d+_\d+_(?P<task>[0-9a-f]{6})(?P<request>[0-9a-f]{16})"
    r"(?:_(?P<start>\d{8}T\d{6})-(?P<end>\d{8}T\d{6}))?\.json"
)
_RUN_BOTH_TASKS = "run the task that fetches it together with this one"


class ReplyName(Struct, frozen=True):
    """What the name of a reply's file says. dapu's index has no field for it."""

    run: str  # when the run started
    task: str  # a digest of the task's id
    request: str  # a digest of the request, with its params and window
    window: Window | None

    @staticmethod
    def parse(path: str) -> "ReplyName | None":
        """Return what the file's name says, or None for a name that dapu, a person or version 0.1 gave."""
        found = _NAME.fullmatch(os.path.basename(path))
        if found is None:
            return None
        window = Window.parse(found["start"], found["end"]) if found["start"] else None
        return ReplyName(found["run"], found["task"], found["request"], window)


class ReplyNamer:
    """Names the reply files of one action. Files on users' disks hold these digests, so they must not change."""

    def __init__(self, context: ActionContext, fetch: RestApi, *, with_window: bool = False) -> None:
        window = context.settings.window
        self._start = f"restapi_{context.state.started:%Y%m%d_%H%M%S_%f}_{fetch.number}"
        self._end = f"_{window.start:{_MOMENT}}-{window.end:{_MOMENT}}.json" if with_window else ".json"
        self._numbers = itertools.count(1)
        self._task = _digest(context.task.id.encode())[:6]
        # A new token asks for the same data, and a digest of a weak one could be guessed.
        variables = {name: context.variables(name) for name, use in uses_of([fetch]).items() if not use.is_secret}
        settings = [(setting.key, setting.value) for setting in fetch.request.settings]
        self._request = jsontext.dumps([fetch.request.method, settings, variables, window.values()])

    def request_digest(self, params: dict[str, object]) -> str:
        return _digest(self._request + jsontext.dumps(sorted(params.items())))

    def next_name(self, params: dict[str, object]) -> str:
        return f"{self._start}_{next(self._numbers)}_{self._task}{self.request_digest(params)}{self._end}"


class Read(Struct, frozen=True, kw_only=True):
    """What one run has fetched for one pointer: a single reply, or its part of an index. None means unknown."""

    pointer: str = ""  # the path of the single reply, or of the index
    entries: list[Entry] = []  # the reply files
    window: Window | None = None
    name: ReplyName | None = None  # of its first file, which tells the run, the task and the request
    partial: str | None = None  # why it is not whole, as in "the read was interrupted"
    is_own: bool = False  # whether it belongs to the run that loads it
    saved_at: datetime | None = None
    folder: RunFolder | None = None  # of a kept read, whose pointers and files its manifest lists


class Selection(Struct, frozen=True):
    """What a load does with each read that waits for it. Whatever does not stay is deleted after the commit."""

    waiting: list[Read]  # all of them, the superseded ones too
    to_load: list[Read]  # the oldest first, so that the newest wins a merge
    earlier: list[Read] = []  # those of `to_load` that earlier runs left, and that the load can do without
    to_stay: list[Read] = []  # at their pointer, until their own window is loaded or fetched again
    to_keep: list[Read] = []  # these become kept reads

    def without(self, reads: list[Read]) -> "Selection":
        """Return the selection with these earlier reads not loaded, and not lost either."""
        files = _files_in(reads)
        return Selection(
            self.waiting,
            to_load=_without_files(self.to_load, files),
            earlier=_without_files(self.earlier, files),
            to_stay=self.to_stay + [read for read in reads if read.window],
            to_keep=self.to_keep + [read for read in reads if not read.window],
        )


def entries_in(reads: list[Read]) -> list[Entry]:
    return [entry for read in reads for entry in read.entries]


def _files_in(reads: list[Read]) -> set[str]:
    return {entry.file for entry in entries_in(reads)}


def _group_into_reads(pointer: str, entries: list[Entry], *, is_index: bool, is_own: bool) -> list[Read]:
    """Split what waits at a pointer by the run that fetched it. No entries at all are one read of nothing."""
    reads: list[Read] = []
    last_run = None
    for entry in entries:
        name = ReplyName.parse(entry.file)
        run = name and (name.run, name.task, name.window)
        if is_index and reads and run == last_run:
            reads[-1].entries.append(entry)
        else:
            window = name.window if name else None
            reads.append(Read(pointer=pointer, entries=[entry], window=window, name=name, is_own=is_own))
        last_run = run
    return reads or [Read(pointer=pointer, is_own=is_own)]


def select_reads(context: ActionContext, load: JsonLoad, waiting: list[Read]) -> Selection:
    """Choose which of the waiting reads the load takes. Raises Fault if all of them are of other windows."""
    may_repeat = load.is_index and len(waiting) > 1
    current = _without_files(waiting, superseded_files(context.workspace, entries_in(waiting)) if may_repeat else set())
    other_windows = _of_other_windows(context, load, current)
    current = _without_files(current, _files_in(other_windows))

    own = [read for read in waiting if read.is_own]
    latest = _latest_reads(own or current, is_index=load.is_index)
    earlier = [] if context.workspace.is_scratch else _without_files(current, _files_in(latest))
    if load.strategy != "replace":
        return Selection(waiting, current, earlier, other_windows)
    # Had an earlier read been loaded, this load would delete its rows. With `within`, only some of them.
    selection = Selection(waiting, latest, to_stay=other_windows)
    return selection.without(earlier) if load.within else selection


def check_window(files: TaskFiles, load: JsonLoad, read: Read, window: Window) -> None:
    """Raise Fault if a shared single reply cannot be loaded as the read of this window."""
    assert load.origin
    if read.window is None or read.window == window:
        return
    # A merge may take the read of a longer window. An append would store the rest of it twice.
    covers_window = read.window.start <= window.start and window.end <= read.window.end
    if not covers_window or appends_by_window(files, load):
        message = f"{short_path(read.pointer)} holds the read of {read.window}, and not of {window}"
        raise Fault(load.origin.where, message, _RUN_BOTH_TASKS)


def superseded_files(workspace: Workspace, entries: list[Entry]) -> set[str]:
    """Return the files of an index whose request a later run has sent again. The entries come oldest first."""
    names = {entry.file: name for entry in entries if (name := ReplyName.parse(entry.file))}
    last_runs = {name.request: name.run for name in names.values()}
    superseded = {file for file, name in names.items() if name.run != last_runs[name.request]}
    unnamed = [entry for entry in entries if entry.file not in names]
    if not unnamed:
        return superseded
    # Their requests are unknown, so only a named reply with the same content proves that nothing is lost.
    by_params = {jsontext.frozen(entry.params): entry.file for entry in entries if entry.file in names}
    for entry in unnamed:
        named = by_params.get(jsontext.frozen(entry.params))
        if named and have_same_content(workspace.readable(entry.file), workspace.readable(named)):
            superseded.add(entry.file)
    return superseded


def have_same_content(one: str | None, other: str | None) -> bool:
    return bool(one and other and filecmp.cmp(one, other, shallow=False))


def _of_other_windows(context: ActionContext, load: JsonLoad, reads: list[Read]) -> list[Read]:
    """Return the reads in a shared index that would be appended again when their own window is caught up."""
    wanted = context.settings.window
    others = [read for read in reads if read.window and read.window != wanted]
    is_shared_index = load.is_index and context.workspace.outlives_run(context.workspace.origin_of(load))
    if not (others and is_shared_index and appends_by_window(context.files, load)):
        return []
    if len(others) == len(reads):
        message = f"the index holds the read of {others[-1].window}, and not of {wanted}"
        raise Fault(load.where, message, _RUN_BOTH_TASKS)
    return others


def _latest_reads(reads: list[Read], *, is_index: bool) -> list[Read]:
    """Return the last read. Several tasks may fill one index, and then it is the last read of each."""
    if not (is_index and reads and reads[-1].name):
        return reads[-1:]
    last_runs = {read.name.task: read.name.run for read in reads if read.name}
    return [read for read in reads if read.name and read.name.run == last_runs[read.name.task]]


def _without_files(reads: list[Read], files: set[str]) -> list[Read]:
    """Return the reads without these files, and without each read that is then empty."""
    remaining = []
    for read in reads:
        if entries := [entry for entry in read.entries if entry.file not in files]:
            remaining.append(replace(read, entries=entries))
    return remaining


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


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
        return StateFolder(self._database())

    @cached_property
    def work_paths(self) -> list[str]:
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
            reads += _group_into_reads(pointer, entries, is_index=load.is_index, is_own=is_own)
        if not (any(read.entries for read in reads) or workspace.exists(path)):
            raise missing_file(context, load)
        return reads

    def note_loading(self, load: JsonLoad, selection: Selection) -> None:
        """Note which files the open transaction loads, in case of a kill between its commit and `clear`."""
        may_be_repeated = load.strategy != "append" and load.keys
        if may_be_repeated or self._disk.is_scratch:
            return
        left_out = _files_in(selection.to_stay + selection.to_keep)
        for pointer, entries in _entries_by_pointer(selection.waiting).items():
            if entries:
                loading = [entry.file for entry in entries if entry.file not in left_out]
                write_load_note(self._database(), pointer, loading)

    def clear(self, load: JsonLoad, selection: Selection) -> None:
        """After a load's commit, keep the reads that it has left out, and delete the rest."""
        for read in selection.to_keep:
            self.keep(read, self.files.task, load).mark_overtaken()
        staying = _files_in(selection.to_stay)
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
