"""A repeat's index, in dapu's format: a JSON list of `{"file": ..., "params": {...}}`."""

import os
from typing import Any

from msgspec import Struct

from pytest_haulwork.actions.workspace import Workspace
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Fault, Position, short_path
from pytest_haulwork.core.textfiles import read_json, replacing

_END = b"\n]\n"


class Entry(Struct, frozen=True):
    file: str
    params: dict[str, Any]


def read_index(workspace: Workspace, path: str, named_at: Position) -> list[Entry]:
    stored = workspace.readable(path)
    listed = read_json(stored, named_at, shown_as=path) if stored else []
    if not (isinstance(listed, list) and all(map(_is_entry, listed))):
        message = f'{short_path(path)} is not an index, which is a list of {{"file": ..., "params": {{...}}}}'
        raise Fault(named_at, message, "name a repeat's index; a file of data is read without `file_is_index`")
    return [Entry(workspace.listed_file(entry["file"], path), entry.get("params") or {}) for entry in listed]


def _is_entry(entry: Any) -> bool:
    if not isinstance(entry, dict):
        return False
    return isinstance(entry.get("file"), str) and isinstance(entry.get("params") or {}, dict)


def write_index(workspace: Workspace, path: str, entries: list[Entry]) -> None:
    with replacing(workspace.writable(path)) as file:
        file.write(b"[\n" + b",\n".join(map(jsontext.dumps, entries)) + _END)


class IndexWriter:
    """Each entry overwrites the closing bracket in one write, so the index is always whole and never rewritten."""

    def __init__(self, workspace: Workspace, path: str, earlier: list[Entry]) -> None:
        self._workspace = workspace
        self._path = path
        self._earlier = earlier
        self._descriptor: int | None = None

    def add(self, entry: Entry) -> None:
        if self._descriptor is None:
            write_index(self._workspace, self._path, [*self._earlier, entry])
            stored = self._workspace.writable(self._path)
            self._descriptor = os.open(stored, os.O_WRONLY | getattr(os, "O_BINARY", 0))
            return
        end = os.lseek(self._descriptor, -len(_END), os.SEEK_END)
        data = b",\n" + jsontext.dumps(entry) + _END
        if os.write(self._descriptor, data) < len(data):
            os.ftruncate(self._descriptor, end)
            os.lseek(self._descriptor, end, os.SEEK_SET)
            os.write(self._descriptor, _END)
            raise OSError(0, "the disk is full", self._path)

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)


def mark_partial(workspace: Workspace, path: str, reason: str | None) -> None:
    """A note beside a reply or index that is not a whole read. It outlives the process, as the file does."""
    if reason is None:
        workspace.delete(f"{path}.partial")
    else:
        with open(workspace.writable(f"{path}.partial"), "wb") as file:
            file.write(reason.encode())


def partial_reason(workspace: Workspace, path: str) -> str | None:
    if (note := workspace.readable(f"{path}.partial")) is None:
        return None
    with open(note, encoding="utf-8") as file:
        return file.read() or "was interrupted"
