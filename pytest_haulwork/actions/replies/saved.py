"""A saved reply belongs to its request and window: the same again supersedes it, and any other is kept.

The name of a repeat's file says where it comes from, so that the index stays in dapu's format. A single reply has the
name that the task gives it, and a note beside it holds the telling name under which it would be kept.
"""

import hashlib
import itertools
import os
import re
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from msgspec import Struct

from pytest_haulwork.actions.context import ActionContext
from pytest_haulwork.actions.replies.index import Entry
from pytest_haulwork.actions.replies.readers import is_loaded_in_place
from pytest_haulwork.actions.workspace import Workspace
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.textfiles import replacing
from pytest_haulwork.definitions.actions.restapi import RestApi
from pytest_haulwork.http.variables import uses_of

_STAMP = "%Y%m%d_%H%M%S_%f"
_TELLING_NAME = re.compile(r"restapi_(\d{8}_\d{6}_\d{6})_\d+_\d+_([0-9a-f]{6})([0-9a-f]{16})\.json")


class Provenance(Struct, frozen=True):
    run: str
    task: str  # a digest, as is `request`
    request: str


class SavedReply(Struct, frozen=True):
    entry: Entry
    provenance: Provenance | None  # unknown for what dapu, a person or an older version wrote

    @staticmethod
    def of(entry: Entry, name: str | None = None) -> "SavedReply":
        told = _TELLING_NAME.fullmatch(name or os.path.basename(entry.file))
        return SavedReply(entry, Provenance(*told.groups()) if told else None)


class ReplyNames:
    """Gives the replies of one action their telling names."""

    def __init__(self, context: ActionContext, fetch: RestApi) -> None:
        self._start = f"restapi_{context.state.started:{_STAMP}}_{fetch.number}"
        self._numbers = itertools.count(1)
        self._task = _digest(context.task.id.encode())[:6]
        # A new token asks for the same data, and a digest of a weak one could be guessed.
        variables = {name: context.variables(name) for name, use in uses_of([fetch]).items() if not use.is_secret}
        settings = [(setting.key, setting.value) for setting in fetch.request.settings]
        self._request = jsontext.dumps([fetch.request.method, settings, variables, context.settings.window.values()])

    def next(self, params: dict[str, Any]) -> str:
        request = _digest(self._request + jsontext.dumps(sorted(params.items())))
        return f"{self._start}_{next(self._numbers)}_{self._task}{request}.json"


def not_superseded(workspace: Workspace, replies: Sequence[SavedReply]) -> list[SavedReply]:
    """Of replies in the order of their saving, those that no later run has fetched again."""
    last_runs = {reply.provenance.request: reply.provenance.run for reply in replies if reply.provenance}
    twins: dict[object, str] = {}
    if not all(reply.provenance for reply in replies):
        twins = {jsontext.frozen(reply.entry.params): reply.entry.file for reply in replies if reply.provenance}

    def is_current(reply: SavedReply) -> bool:
        if reply.provenance:
            return reply.provenance.run == last_runs[reply.provenance.request]
        # Its request is unknown, so only the same content proves that nothing is lost with it.
        twin = twins.get(jsontext.frozen(reply.entry.params))
        return not (twin and _have_same_content(workspace, reply.entry.file, twin))

    return list(filter(is_current, replies))


def of_last_runs(replies: Sequence[SavedReply]) -> list[SavedReply]:
    """What each task read when it last ran."""
    last_runs = {reply.provenance.task: reply.provenance.run for reply in replies if reply.provenance}
    current: list[SavedReply] = []
    unknown: list[SavedReply] = []  # these count only where they are the newest of all
    for reply in replies:
        if reply.provenance is None:
            unknown.append(reply)
            continue
        unknown.clear()
        if reply.provenance.run == last_runs[reply.provenance.task]:
            current.append(reply)
    return unknown or current


class SingleReply:
    """The file of a single reply, with the replies of other requests that were there and still wait for a load.

    Nothing is kept in a scratch workspace: a test must not load what a real run left.
    """

    def __init__(self, context: ActionContext, path: str) -> None:
        self._context = context
        self._path = path
        self._note = Path(f"{path}.request")
        self._folder = Path(f"{path}.kept")
        self._is_real = not context.workspace.is_scratch

    def name(self) -> str | None:
        """The telling name of what the file holds."""
        if not (self._is_real and self._note.is_file()):
            return None
        name = self._note.read_text("utf-8", errors="replace")
        return name if _TELLING_NAME.fullmatch(name) else None

    def waiting(self) -> list[SavedReply]:
        """The kept replies from the oldest on, and then the file itself."""
        kept = sorted(self._folder.glob("restapi_*.json")) if self._is_real else []
        replies = [SavedReply.of(Entry(str(file), {})) for file in kept]
        if self._context.workspace.readable(self._path):
            replies.append(SavedReply.of(Entry(self._path, {}), self.name()))
        return replies

    def make_room(self, name: str | None) -> None:
        """Call just before the file is replaced. Without `name`, what comes is no reply that waits for a load."""
        if not self._is_real:
            return
        if self._holds_another_request(name):
            modified = datetime.fromtimestamp(os.path.getmtime(self._path), UTC)
            self._folder.mkdir(exist_ok=True)
            os.replace(self._path, self._folder / (self.name() or f"restapi_{modified:{_STAMP}}.json"))
        self._context.state.saved_files.add(self._path)
        if name:
            with replacing(self._note) as file:
                file.write(name.encode())
        else:
            self._note.unlink(missing_ok=True)

    def forget(self) -> None:
        """Call after the replies are loaded and deleted."""
        if not self._is_real:
            return
        self._note.unlink(missing_ok=True)
        if self._folder.is_dir() and not any(self._folder.iterdir()):
            self._folder.rmdir()

    def _holds_another_request(self, name: str | None) -> bool:
        # Within one run, an action replaces what an earlier one wrote, as it does in tests.
        if self._path in self._context.state.saved_files or not os.path.isfile(self._path):
            return False
        held = self.name()
        if _request_in(held) == _request_in(name):
            return False
        # A file without a note is from an older version or from dapu, unless another action leaves a receipt there.
        if held is None and self._has_several_writers():
            return False
        # Only a load deletes the file, so one that is merely copied says nothing by being there.
        return is_loaded_in_place(self._context, self._path)

    def _has_several_writers(self) -> bool:
        path_of = self._context.workspace.path_of
        places = self._context.files.project.written_places
        return sum(len(writers) for place, writers in places.items() if path_of(place) == self._path) > 1


def _request_in(name: str | None) -> str | None:
    told = _TELLING_NAME.fullmatch(name or "")
    return told[3] if told else None


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _have_same_content(workspace: Workspace, one: str, other: str) -> bool:
    import filecmp

    first = workspace.readable(one)
    second = workspace.readable(other)
    return bool(first and second and filecmp.cmp(first, second, shallow=False))
