"""Which request a waiting reply answers, so that the same request fetched again is not loaded twice.

Only replies that outlive their run need this: those in a shared index, and what an earlier release has left. A file's
name says where it comes from, so that the index stays in dapu's format.
"""

import hashlib
import itertools
import os
import re

from msgspec import Struct

from pytest_haulwork.actions.context import ActionContext
from pytest_haulwork.actions.replies.index import Entry
from pytest_haulwork.actions.workspace import Workspace
from pytest_haulwork.core import jsontext
from pytest_haulwork.definitions.actions.restapi import RestApi
from pytest_haulwork.definitions.window import Window
from pytest_haulwork.http.variables import uses_of

_MOMENT = "%Y%m%dT%H%M%S"
_NAME = re.compile(
    r"restapi_(?P<run>\d{8}_\d{6}_\d{6})_\d+_\d+_(?P<task>[0-9a-f]{6})(?P<request>[0-9a-f]{16})"
    r"(?:_(?P<start>\d{8}T\d{6})-(?P<end>\d{8}T\d{6}))?\.json"
)


class ReplyProvenance(Struct, frozen=True):
    run: str
    task: str  # a digest, as is `request`
    request: str
    window: Window | None

    @staticmethod
    def in_name(name: str) -> "ReplyProvenance | None":
        """None for a name that dapu, a person or version 0.1 gave."""
        found = _NAME.fullmatch(os.path.basename(name))
        if found is None:
            return None
        window = Window.parse(found["start"], found["end"]) if found["start"] else None
        return ReplyProvenance(found["run"], found["task"], found["request"], window)


class ReplyNames:
    """Names the replies of one action. Files on users' disks hold these digests, so they must not change."""

    def __init__(self, context: ActionContext, fetch: RestApi, with_window: bool = False) -> None:
        window = context.settings.window
        self._start = f"restapi_{context.state.started:%Y%m%d_%H%M%S_%f}_{fetch.number}"
        self._end = f"_{window.start:{_MOMENT}}-{window.end:{_MOMENT}}.json" if with_window else ".json"
        self._numbers = itertools.count(1)
        self._task = _digest(context.task.id.encode())[:6]
        # A new token asks for the same data, and a digest of a weak one could be guessed.
        variables = {name: context.variables(name) for name, use in uses_of([fetch]).items() if not use.is_secret}
        settings = [(setting.key, setting.value) for setting in fetch.request.settings]
        self._request = jsontext.dumps([fetch.request.method, settings, variables, window.values()])

    def request(self, params: dict[str, object]) -> str:
        """The digest of the request with these params."""
        return _digest(self._request + jsontext.dumps(sorted(params.items())))

    def next(self, params: dict[str, object]) -> str:
        return f"{self._start}_{next(self._numbers)}_{self._task}{self.request(params)}{self._end}"


def not_superseded(workspace: Workspace, entries: list[Entry]) -> list[Entry]:
    """Of replies in the order of their saving, those that no later run has fetched again."""
    known = _provenances(entries)
    last_runs = {source.request: source.run for source in known.values()}
    twins: dict[object, str] = {}
    if len(known) < len(entries):
        twins = {jsontext.frozen(entry.params): entry.file for entry in entries if entry.file in known}

    def is_current(entry: Entry) -> bool:
        if source := known.get(entry.file):
            return source.run == last_runs[source.request]
        # Its request is unknown, so only the same content proves that nothing is lost with it.
        twin = twins.get(jsontext.frozen(entry.params))
        return not (twin and have_same_content(workspace.readable(entry.file), workspace.readable(twin)))

    return list(filter(is_current, entries))


def of_last_runs(entries: list[Entry]) -> list[Entry]:
    """What each task read when it last ran."""
    known = _provenances(entries)
    last_runs = {source.task: source.run for source in known.values()}
    current: list[Entry] = []
    unknown: list[Entry] = []  # these count only where they are the newest of all
    for entry in entries:
        source = known.get(entry.file)
        if source is None:
            unknown.append(entry)
            continue
        unknown.clear()
        if source.run == last_runs[source.task]:
            current.append(entry)
    return unknown or current


def have_same_content(one: str | None, other: str | None) -> bool:
    import filecmp

    return bool(one and other and filecmp.cmp(one, other, shallow=False))


def _provenances(entries: list[Entry]) -> dict[str, ReplyProvenance]:
    return {entry.file: source for entry in entries if (source := ReplyProvenance.in_name(entry.file))}


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
