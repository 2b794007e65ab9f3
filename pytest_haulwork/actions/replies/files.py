"""The formats of saved replies: a reply's file, a repeat's index, and the `.partial` file of a read that is not whole.

A reply is written and read a part at a time, so that memory follows the part and not the file. The index has dapu's
format: a JSON list of `{"file": ..., "params": {...}}`.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from typing import Any, BinaryIO

import msgspec
from msgspec import Struct

from pytest_haulwork.actions.workspace import Workspace
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Fault, Position, short_path
from pytest_haulwork.core.textfiles import MAX_DATA_BYTES, MEGABYTE

PART_SIZE = 1000  # so that a batch fits in a socket's buffer, and sending it does not wait for the server

# A file with this odd first line has a page on each further line. It is still ordinary JSON.
_PAGED = b"[ \t \n"
_FIRST_READ = 2**16
_EXACT_IN_A_FLOAT = 15  # digits

PARTIAL = ".partial"
INDEX_START = b'[\n{"file":'  # as `write_index` begins one that lists anything
_END = b"\n]\n"


def write_pages(file: BinaryIO, pages: Iterable[list[Any]]) -> None:
    """Write the records of all pages as one JSON list."""
    write_parts(file, (jsontext.dumps(records)[1:-1] for records in pages if records))


def write_parts(file: BinaryIO, parts: Iterable[bytes]) -> None:
    """Write parts that are JSON already as one list. Each part is one line of records, with commas between them."""
    file.write(_PAGED)
    separator = b""
    for part in parts:
        file.write(b"%b%b\n" % (separator, part))
        separator = b","
    file.write(b"]\n")


class DataReader:
    """Decodes reply files, and notes what dapu would read differently: long fractions and a byte order mark."""

    def __init__(self, start_page: Callable[[], None] = lambda: None) -> None:
        """`start_page` is called before each reply or page. A large one comes in several parts."""
        self._start_page = start_page
        self.has_long_fraction = False
        self.has_bom = False
        # Between parts, a load may put in a decoder that skips the fields which no column reads.
        self.decoder: msgspec.json.Decoder[Any] = msgspec.json.Decoder(float_hook=self.fraction)

    def parts(self, file: BinaryIO) -> Iterator[Any]:
        """Yield a file's list as several shorter lists, or any other value whole. Raises NotJson."""
        data = file.read(_FIRST_READ)
        if data.startswith(_PAGED):
            file.seek(len(_PAGED))
            for line in file:
                if line.rstrip() == b"]":
                    return
                yield from self._decode_page(b"[%b]" % line.removeprefix(b","))
            raise jsontext.NotJson("it is cut off")
        if len(data) == _FIRST_READ:
            if file.seek(0, os.SEEK_END) > MAX_DATA_BYTES:
                message = f"{short_path(file.name)} is larger than the limit of {MAX_DATA_BYTES // MEGABYTE} MB"
                raise Fault(Position(file.name), message, "split it")
            file.seek(0)
            data = file.read()
        self.has_bom |= data.startswith(jsontext.BOM)
        yield from self._decode_page(data.removeprefix(jsontext.BOM))

    def _decode_page(self, data: bytes) -> Iterator[Any]:
        self._start_page()
        if len(data) > MEGABYTE and data[:100].lstrip().startswith(b"["):
            items = jsontext.split_list(data)
            for start in range(0, len(items), PART_SIZE):
                yield jsontext.loads(b"[%b]" % b",".join(items[start : start + PART_SIZE]), self.decoder.decode)
        else:
            yield jsontext.loads(data, self.decoder.decode)

    def fraction(self, text: str) -> Decimal:
        """Return a fraction with all its digits, and note if a float might lose some of them."""
        if len(text) > _EXACT_IN_A_FLOAT:
            self.has_long_fraction = True
        return Decimal(text)


class Entry(Struct, frozen=True):
    """One reply file, with the params of its request."""

    file: str
    params: dict[str, Any]


def read_index(workspace: Workspace, path: str, named_at: Position) -> list[Entry]:
    """Return the entries of an index, or none if there is no such file. Raises Fault if it is no index."""
    if not workspace.exists(path):
        return []
    try:
        with workspace.open(path) as file:
            listed = jsontext.loads(file.read().removeprefix(jsontext.BOM))
    except jsontext.NotJson as error:
        raise Fault(Position(path, error.line), f"the file is not JSON: {error}", "correct it") from None
    if not (isinstance(listed, list) and all(map(_is_entry, listed))):
        message = f'{short_path(path)} is not an index, which is a list of {{"file": ..., "params": {{...}}}}'
        raise Fault(named_at, message, "name a repeat's index; a file of data is read without `file_is_index`")
    return [Entry(workspace.listed_file(entry["file"], path), entry.get("params") or {}) for entry in listed]


def _is_entry(entry: Any) -> bool:
    has_file = isinstance(entry, dict) and isinstance(entry.get("file"), str)
    return has_file and isinstance(entry.get("params") or {}, dict)


def write_index(workspace: Workspace, path: str, entries: list[Entry]) -> None:
    """Write a whole index, so that a kill leaves either the old one or the new."""
    with workspace.replace(path, is_small=True) as file:
        file.write(b"[\n" + b",\n".join(map(jsontext.dumps, entries)) + _END)


class IndexWriter:
    """Adds entries to an index as their replies come.

    Each entry overwrites the closing bracket in one write, so the index is always whole and never rewritten.
    """

    def __init__(self, workspace: Workspace, path: str, earlier: list[Entry]) -> None:
        self._workspace = workspace
        self._path = path
        self._earlier = earlier
        self._descriptor: int | None = None

    def add(self, entry: Entry) -> None:
        """List one more reply. The first call also writes the earlier entries."""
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
    """Put a note beside a reply or an index that is not a whole read. Without a reason, take the note away."""
    if reason is None:
        workspace.delete(path + PARTIAL)
        return
    with workspace.create(path + PARTIAL, is_small=True) as file:
        file.write(reason.encode())


def partial_reason(workspace: Workspace, path: str) -> str | None:
    """Return why the reply or index at this path is not a whole read, or None if it is whole."""
    if not workspace.exists(path + PARTIAL):
        return None
    with workspace.open(path + PARTIAL) as file:
        return file.read().decode(errors="replace") or "was interrupted"
