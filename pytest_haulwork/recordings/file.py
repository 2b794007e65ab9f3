"""Writing haulwork.recorded.yaml: a record to a line, and large values in files beside it."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec

from pytest_haulwork.core import jsontext
from pytest_haulwork.core.textfiles import MEGABYTE, replacing
from pytest_haulwork.definitions.task import RECORDING_FILE

SIDE_FOLDER = "haulwork.recorded"

_HEADER = "# Written by --haulwork-record. After a change to the task, --haulwork-update rewrites the rows."
_WIDTH = 120
_LARGEST_INLINE = 20_000
_ALL_INLINE = 4 * MEGABYTE
_UNFIT_FOR_YAML = re.compile("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]")
_LONG_KEY = re.compile(rb'"[^"]{500,}":')


def flow(value: Any) -> str:
    """JSON is YAML, apart from a few characters."""
    return _UNFIT_FOR_YAML.sub(lambda match: f"\\u{ord(match[0]):04x}", jsontext.spaced(value))


def in_turn(replies: list[Any]) -> Any:
    """A fake's `reply`. The last one repeats anyway, and a single one needs no list."""
    end = len(replies)
    while end > 1 and replies[end - 1] == replies[end - 2]:
        end -= 1
    return replies[:end] if end > 1 else replies[0]


def yaml_lines(value: dict[str, Any], indent: str = "") -> Iterator[str]:
    for key, item in value.items():
        name = key if re.fullmatch(r"[A-Za-z_][A-Za-z0-9_-]*", key) else flow(key)
        is_outline = len(indent) <= 4 and (
            key in ("fakes", "expect", "rows") or (isinstance(item, dict) and "fakes" in item)
        )
        if not (item and isinstance(item, dict | list)) or (not is_outline and len(flow(item)) <= _WIDTH - len(indent)):
            yield f"{indent}{name}: {flow(item)}"
            continue
        yield f"{indent}{name}:"
        if isinstance(item, dict):
            yield from yaml_lines(item, indent + "  ")
            continue
        for element in item:
            if key == "fakes" and is_outline and isinstance(element, dict) and element:
                first, *rest = yaml_lines(element, indent + "    ")
                yield from (f"{indent}  - {first.lstrip()}", *rest)
            else:
                yield f"{indent}  - {flow(element)}"


class RecordingFile:
    """Side files are named by their content, so the old recording stays whole until the new one replaces it."""

    def __init__(self, folder: Path) -> None:
        self.path, self._side = folder / RECORDING_FILE, folder / SIDE_FOLDER
        self._inline = 0

    def text(self, recording: dict[str, Any]) -> str:
        return "\n".join([_HEADER, *yaml_lines(recording), ""])

    def save(self, recording: dict[str, Any]) -> None:
        with replacing(self.path) as file:
            file.write(self.text(recording).encode())

    def aside(self, value: Any) -> str | None:
        """The name of a file that now holds the value, if it is too large to stand inline."""
        data = jsontext.dumps(value)
        if len(data) <= _LARGEST_INLINE and self._inline < _ALL_INLINE and not _LONG_KEY.search(data):
            self._inline += len(data)
            return None
        if isinstance(value, list):
            data = b"[\n" + jsontext.dump_lines(value).rstrip().replace(b"\n", b",\n") + b"\n]"
        else:
            data = msgspec.json.format(data, indent=1)
        name = f"{hashlib.sha256(data).hexdigest()[:16]}.json"
        self._side.mkdir(exist_ok=True)
        with replacing(self._side / name) as file:
            file.write(data + b"\n")
        return f"{SIDE_FOLDER}/{name}"

    @contextmanager
    def tidied_afterwards(self) -> Iterator[None]:
        try:
            yield
        finally:
            if self._side.is_dir():
                used = set(
                    re.findall(r"[0-9a-f]{16}\.json", self.path.read_text("utf-8") if self.path.exists() else "")
                )
                for file in self._side.iterdir():
                    if re.fullmatch(r"[0-9a-f]{16}\.json", file.name) and file.name not in used:
                        file.unlink()
                with suppress(OSError):
                    self._side.rmdir()
