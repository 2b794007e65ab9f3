"""Which request a waiting reply answers, so that the same request fetched again is not loaded twice.

Only replies that outlive their run need this: those in a shared index, and what an earlier release has left. A file's
name says where it comes from, so that the index stays in dapu's format.
"""

import hashlib
import itertools
import os
import re
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from pytest_haulwork.actions.context import ActionContext
from pytest_haulwork.actions.replies.index import Entry
from pytest_haulwork.core import jsontext
from pytest_haulwork.definitions.actions.restapi import RestApi
from pytest_haulwork.http.variables import uses_of

_NAME = re.compile(r"restapi_(\d{8}_\d{6}_\d{6})_\d+_\d+_([0-9a-f]{6})([0-9a-f]{16})\.json")


class ReplyProvenance(Struct, frozen=True):
    run: str
    task: str  # a digest, as is `request`
    request: str

    @staticmethod
    def in_name(name: str) -> "ReplyProvenance | None":
        """None for a name that dapu, a person or version 0.1 gave."""
        match = _NAME.fullmatch(os.path.basename(name))
        return ReplyProvenance(*match.groups()) if match else None


class SavedReply(Struct, frozen=True):
    entry: Entry
    provenance: ReplyProvenance | None

    @staticmethod
    def of(entry: Entry) -> "SavedReply":
        return SavedReply(entry, ReplyProvenance.in_name(entry.file))


class ReplyNames:
    """Names the replies of one action. Files on users' disks hold these digests, so they must not change."""

    def __init__(self, context: ActionContext, fetch: RestApi) -> None:
        self._start = f"restapi_{context.state.started:%Y%m%d_%H%M%S_%f}_{fetch.number}"
        self._numbers = itertools.count(1)
        self._task = _digest(context.task.id.encode())[:6]
        # A new token asks for the same data, and a digest of a weak one could be guessed.
        variables = {name: context.variables(name) for name, use in uses_of([fetch]).items() if not use.is_secret}
        settings = [(setting.key, setting.value) for setting in fetch.request.settings]
        self._request = jsontext.dumps([fetch.request.method, settings, variables, context.settings.window.values()])

    def next(self, params: dict[str, Any]) -> str:
        request = _digest(self._request + jsontext.dumps(sorted(params.items())))
        return f"{self._start}_{next(self._numbers)}_{self._task}{request}.json"


def not_superseded(context: ActionContext, replies: Sequence[SavedReply]) -> list[SavedReply]:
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
        return not (twin and _have_same_content(context, reply.entry.file, twin))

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


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _have_same_content(context: ActionContext, one: str, other: str) -> bool:
    import filecmp

    first = context.workspace.readable(one)
    second = context.workspace.readable(other)
    return bool(first and second and filecmp.cmp(first, second, shallow=False))
