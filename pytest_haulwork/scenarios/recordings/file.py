"""Writing haulwork.recorded.yaml: a record to a line, and large values in files beside it."""

import hashlib
import re
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

import msgspec

from pytest_haulwork.core import jsontext
from pytest_haulwork.core.textfiles import MEGABYTE, replace_file
from pytest_haulwork.definitions.task import RECORDING_FILE
from pytest_haulwork.definitions.testfiles.testfile import listed_replies
from pytest_haulwork.definitions.yamledit import yaml_on_one_line

SIDE_FOLDER = "haulwork.recorded"

_HEADER = "# Written by --haulwork-record. After a change to the task, --haulwork-update rewrites the rows."
_DRAFT = "draft-"
_TEMPORARY_NAME = f"{_DRAFT}{0:016}.json"  # of the same form as the others, so that one left by a kill is tidied away
_ITEMS_A_PIECE = 5000
_WIDTH = 120
_LARGEST_INLINE = 20_000
_ALL_INLINE = 4 * MEGABYTE
_PLAIN_KEY = re.compile(r"[A-Za-z_][A-Za-z0-9_-]*")
# Up to format 3, a side file was named by the digest of its content alone.
_SIDE_FILE = re.compile(rf"(?:(?:{_DRAFT})?[0-9a-f]{{16}}|(?:reply|rows)-[0-9]+)\.(?:json|ndjson|csv)")
_LONG_KEY = re.compile(rb'"[^"]{500,}":')


def reply_sequence(replies: list[Any]) -> Any:
    """Return a fake's `reply` for these replies. The last one repeats anyway, and a single one needs no list."""
    end = len(replies)
    while end > 1 and replies[end - 1] == replies[end - 2]:
        end -= 1
    return replies[:end] if end > 1 else replies[0]


def yaml_lines(value: dict[str, Any], indent: str = "") -> Iterator[str]:
    """Yield a mapping as YAML: blocks for the outline and for what is too wide, and JSON on one line for the rest."""
    for key, item in value.items():
        name = key if _PLAIN_KEY.fullmatch(key) else yaml_on_one_line(key)
        is_scenario = isinstance(item, dict) and "fakes" in item
        is_outline = len(indent) <= 4 and (key in ("fakes", "expect", "rows", "queried") or is_scenario)
        has_members = bool(item) and isinstance(item, dict | list)
        if not has_members or (not is_outline and len(yaml_on_one_line(item)) <= _WIDTH - len(indent)):
            yield f"{indent}{name}: {yaml_on_one_line(item)}"
            continue
        yield f"{indent}{name}:"
        if isinstance(item, dict):
            yield from yaml_lines(item, indent + "  ")
            continue
        for element in item:
            if key in ("fakes", "queried") and is_outline and isinstance(element, dict) and element:
                first, *rest = yaml_lines(element, indent + "    ")
                yield from (f"{indent}  - {first.lstrip()}", *rest)
            else:
                yield f"{indent}  - {yaml_on_one_line(element)}"


class RecordingFile:
    """A task's haulwork.recorded.yaml, and the side files that hold its large values.

    A new side file is a draft, named by its content, so the old recording stays whole until the new one replaces it.
    """

    def __init__(self, folder: Path) -> None:
        self.path = folder / RECORDING_FILE
        self._side = folder / SIDE_FOLDER
        self._inline = 0

    def text(self, recording: dict[str, Any]) -> str:
        return "\n".join([_HEADER, *yaml_lines(recording), ""])

    def save(self, recording: dict[str, Any], earlier: dict[str, Any] | None) -> None:
        """Replace the `earlier` recording by this one, whose drafts take over the names of its side files."""
        self._write(recording)  # with the drafts, so that a kill at any step leaves a whole recording
        uses = _side_files_in(recording)
        names = _lasting_names(uses, _side_files_in(earlier or {}))
        for draft, name in names.items():
            shutil.copyfile(self.path.parent / draft, self.path.parent / name)
        for use in uses:
            use.holder[use.key] = names.get(use.name, use.name)
        if names:
            self._write(recording)

    def _write(self, recording: dict[str, Any]) -> None:
        with replace_file(self.path) as file:
            file.write(self.text(recording).encode())

    def store_if_large(self, value: Any) -> str | None:
        """Store a value in a side file and return that file's name. Return None if the value fits inline."""
        if self._fits_inline(value):
            return None
        if isinstance(value, list):
            return self._store(_list_pieces(value))
        return self._store([msgspec.json.format(jsontext.dumps(value), indent=1)])

    def store_text_if_large(self, text: str, suffix: str) -> str | None:
        """Do as `store_if_large` does, for a reply that is not JSON."""
        if len(text) <= _LARGEST_INLINE and self._fits_inline(text):
            return None
        return self._store([text.removesuffix("\n").encode()], suffix)

    def rows(self, names: list[str], rows: Sequence[tuple[Any, ...]]) -> list[dict[str, Any]] | str:
        """Return the value of `expect.rows`: the rows as mappings, or the name of a side file that holds them."""
        named = (dict(zip(names, row, strict=True)) for row in rows)
        if len(rows) > _LARGEST_INLINE:
            return self._store(_list_pieces(named))
        listed = list(named)
        return self.store_if_large(listed) or listed

    def _store(self, pieces: Iterable[bytes], suffix: str = "json") -> str:
        self._side.mkdir(exist_ok=True)
        unnamed = self._side / _TEMPORARY_NAME
        digest = hashlib.sha256()
        with replace_file(unnamed) as file:
            for piece in pieces:
                digest.update(piece)
                file.write(piece)
            file.write(b"\n")
        named = unnamed.replace(self._side / f"{_DRAFT}{digest.hexdigest()[:16]}.{suffix}")
        return f"{SIDE_FOLDER}/{named.name}"

    def _fits_inline(self, value: Any) -> bool:
        if self._inline >= _ALL_INLINE or (isinstance(value, list) and len(value) > _LARGEST_INLINE):
            return False
        data = jsontext.dumps(value)
        if len(data) > _LARGEST_INLINE or _LONG_KEY.search(data):
            return False
        self._inline += len(data)
        return True

    @contextmanager
    def tidied_afterwards(self) -> Iterator[None]:
        """On leaving, remove the side files that the recording, new or old, does not name."""
        try:
            yield
        finally:
            if self._side.is_dir():
                used = set(_SIDE_FILE.findall(self.path.read_text("utf-8") if self.path.exists() else ""))
                for file in self._side.iterdir():
                    if _SIDE_FILE.fullmatch(file.name) and file.name not in used:
                        file.unlink()
                with suppress(OSError):
                    self._side.rmdir()


class _SideFile(msgspec.Struct, frozen=True):
    """A place where a recording names a side file."""

    name: str
    holder: dict[str, Any]
    key: str
    kind: str  # `reply` or `rows`
    request: bytes = b""

    @property
    def is_draft(self) -> bool:
        return self.name.startswith(f"{SIDE_FOLDER}/{_DRAFT}")


def _side_files_in(recording: dict[str, Any]) -> list[_SideFile]:
    found = []
    for fake in recording.get("fakes") or ():
        request = jsontext.dumps({key: value for key, value in fake.items() if key != "reply"})
        replies = (reply for reply in listed_replies(fake) if "file" in reply)
        found += [_SideFile(reply["file"], reply, "file", "reply", request) for reply in replies]
    expect = recording.get("expect") or {}
    if isinstance(expect.get("rows"), str):
        found.append(_SideFile(expect["rows"], expect, "rows", "rows"))
    return found


def _lasting_names(uses: list[_SideFile], earlier: list[_SideFile]) -> dict[str, str]:
    """Return a name for each draft: that of the same request before, or else the next free one of its kind.

    A cursor or a window makes another request of the same page, which so gets that page's name.
    """
    by_request = defaultdict(list)
    by_kind = defaultdict(list)
    for old in earlier:
        folder, _, file = old.name.partition("/")
        if folder == SIDE_FOLDER and _SIDE_FILE.fullmatch(file) and not old.is_draft:
            by_request[old.request, Path(file).suffix].append(old.name)
            by_kind[old.kind, Path(file).suffix].append(old.name)
    drafts = [(use, Path(use.name).suffix) for use in uses if use.is_draft]
    taken = {use.name for use in uses}
    names: dict[str, str] = {}

    def give_first_free(draft: str, candidates: Iterable[str]) -> None:
        if draft not in names and (name := next((name for name in candidates if name not in taken), None)):
            names[draft] = name
            taken.add(name)

    for use, suffix in drafts:
        give_first_free(use.name, by_request[use.request, suffix])
    untried: dict[tuple[str, str], Iterator[str]] = {}
    for use, suffix in drafts:
        new_names = map(f"{SIDE_FOLDER}/{use.kind}-{{}}{suffix}".format, count(1))
        give_first_free(use.name, untried.setdefault((use.kind, suffix), chain(by_kind[use.kind, suffix], new_names)))
    return names


def _list_pieces(items: Iterable[Any]) -> Iterator[bytes]:
    """Yield a JSON list in pieces, with an item to a line, so that it is never in memory a second time."""
    yield b"[\n"
    unwritten = iter(items)
    separator = b""
    while piece := list(islice(unwritten, _ITEMS_A_PIECE)):
        yield separator
        yield jsontext.dump_lines(piece).rstrip().replace(b"\n", b",\n")
        separator = b",\n"
    yield b"\n]"
