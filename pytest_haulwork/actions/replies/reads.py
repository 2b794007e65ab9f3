"""A read, which is what one run has fetched for one pointer, and the choice of the reads that a load takes."""

import filecmp
import hashlib
import itertools
import os
import re
from datetime import datetime
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from pytest_haulwork.actions.context import ActionContext
from pytest_haulwork.actions.replies.index import Entry
from pytest_haulwork.actions.workspace import Workspace
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Fault, short_path
from pytest_haulwork.definitions.actions import JsonLoad
from pytest_haulwork.definitions.analysis.windowuse import appends_by_window
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.restapi import RestApi
from pytest_haulwork.definitions.window import Window
from pytest_haulwork.http.variables import uses_of

if TYPE_CHECKING:
    from pytest_haulwork.actions.replies.statefolder import RunFolder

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
        """Return a new file name for the reply to the request with these params."""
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
    folder: "RunFolder | None" = None  # of a kept read, whose pointers and files its manifest lists


class Selection(Struct, frozen=True):
    """What a load does with each read that waits for it. Whatever does not stay is deleted after the commit."""

    waiting: list[Read]  # all of them, the superseded ones too
    to_load: list[Read]  # the oldest first, so that the newest wins a merge
    earlier: list[Read] = []  # those of `to_load` that earlier runs left, and that the load can do without
    to_stay: list[Read] = []  # at their pointer, until their own window is loaded or fetched again
    to_keep: list[Read] = []  # these become kept reads

    def without(self, reads: list[Read]) -> "Selection":
        """Return the selection with these earlier reads not loaded, and not lost either."""
        files = files_in(reads)
        return Selection(
            self.waiting,
            to_load=_without_files(self.to_load, files),
            earlier=_without_files(self.earlier, files),
            to_stay=self.to_stay + [read for read in reads if read.window],
            to_keep=self.to_keep + [read for read in reads if not read.window],
        )


def entries_in(reads: list[Read]) -> list[Entry]:
    return [entry for read in reads for entry in read.entries]


def files_in(reads: list[Read]) -> set[str]:
    return {entry.file for entry in entries_in(reads)}


def group_into_reads(pointer: str, entries: list[Entry], *, is_index: bool, is_own: bool) -> list[Read]:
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
    current = _without_files(current, files_in(other_windows))

    own = [read for read in waiting if read.is_own]
    latest = _latest_reads(own or current, is_index=load.is_index)
    earlier = [] if context.workspace.is_scratch else _without_files(current, files_in(latest))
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
    """Whether both paths are given, and their files hold the same bytes."""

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
