"""YAML as plain values whose mappings and lists remember their lines.

Values are built from the parser's events, so that limits apply before anything is expanded or recursed into.
"""

import re
from collections.abc import Iterable
from decimal import Decimal
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml
from msgspec import Struct
from msgspec.structs import replace

from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Fault, Finding, Position
from pytest_haulwork.core.textfiles import read_text

YamlPath = tuple[str | int, ...]

MAX_DEPTH = 100
MAX_ALIASED_VALUES = 1_000_000

_Parser = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_TAG = "tag:yaml.org,2002:"
_WORDS = {
    **dict.fromkeys(["", "~", "null", "Null", "NULL"]),
    **dict.fromkeys(["true", "True", "TRUE"], True),
    **dict.fromkeys(["false", "False", "FALSE"], False),
}
_SPECIAL_WORDS = frozenset(["null", "true", "false", "yes", "no", "on", "off"])
_NUMBER = re.compile(r"[-+]?(?:0|[1-9][0-9]{0,999})(\.[0-9]+)?([eE][-+]?[0-9]{1,6})?")
_MERGE = object()
_NO_KEY = object()


class Map(dict[str, Any]):
    """A YAML mapping that knows its file, its own line and the line of each key."""

    __slots__ = ("file", "line", "lines")
    file: str
    line: int
    lines: dict[str, int]

    def at(self, key: str | None = None) -> Position:
        """Return the position of a key, or of the mapping itself if it has no such key."""
        return Position(self.file, self.lines.get(key or "", self.line))

    def child(self, key: str) -> "Map":
        """Return the mapping under a key, or else an empty one at the key's position."""
        value = self.get(key)
        return value if isinstance(value, Map) else empty_map(self.at(key))

    def entries(self, key: str) -> list[tuple[Any, Position]]:
        """Return the items under a key that holds one value or a list, each with its position. Nulls are left out."""
        value = self.get(key)
        if isinstance(value, Seq):
            return [(item, value.at(index)) for index, item in enumerate(value) if item is not None]
        return [] if value is None else [(value, self.at(key))]


class Seq(list[Any]):
    """A YAML list that knows its file and the line of each item."""

    __slots__ = ("file", "line", "lines")
    file: str
    line: int
    lines: list[int]

    def at(self, index: int) -> Position:
        return Position(self.file, self.lines[index])


class Surprise(Struct, frozen=True):
    """An unquoted scalar that YAML 1.1 does not read the way it looks."""

    path: YamlPath  # of the value; for a key, of its mapping and then ""
    where: Position
    written: str
    value: Any  # a date stays text
    is_date: bool

    @property
    def reading(self) -> str:
        """The sentence that tells the user how YAML 1.1 reads the value."""
        if "auth" in self.path:  # a secret
            return f"YAML 1.1 reads this unquoted value as {jsontext.kind_of(self.value)}, which changes it"
        return f"YAML 1.1 reads {self.written} as {jsontext.as_text(self.value)}"


class Document(Struct):
    """A parsed YAML file: its value, its duplicate keys and its surprising scalars."""

    value: Any
    duplicates: list[Finding]
    surprises: list[Surprise]


def empty_map(where: Position) -> Map:
    mapping = Map()
    mapping.file = where.file
    mapping.line = where.line
    mapping.lines = {}
    return mapping


def as_if_written(value: Any, where: Position) -> Any:
    """Return a plain value as if a file held all of it at one position."""
    if isinstance(value, dict):
        mapping = empty_map(where)
        mapping.update({key: as_if_written(item, where) for key, item in value.items()})
        return mapping
    if isinstance(value, list):
        items = _empty_seq(where)
        items.extend(as_if_written(item, where) for item in value)
        items.lines = [where.line] * len(value)
        return items
    return value


def value_at(root: Any, path: Iterable[str | int]) -> Any:
    """Return the value that a path leads to, or None."""
    value = root
    try:
        for step in path:
            value = value[step]
    except (LookupError, TypeError):
        return None
    return value


def _empty_seq(where: Position) -> Seq:
    items = Seq()
    items.file = where.file
    items.line = where.line
    items.lines = []
    return items


def load_yaml(path: str | Path, *, as_dapu: bool = False, named_at: Position | None = None) -> Document:
    """Read and parse a YAML file, as `parse_yaml` does. Raises Fault, at `named_at` if there is no such file."""
    return parse_yaml(read_text(path, named_at), str(path), as_dapu=as_dapu)


def parse_yaml(text: str, file: str, *, as_dapu: bool = False) -> Document:
    """Parse YAML with JSON's scalars, so that `NO` and dates are text and decimals are exact. Raises Fault.

    With `as_dapu`, read scalars by YAML 1.1 as dapu does, and note those that surprise.
    """
    try:
        return _Builder(file, as_dapu=as_dapu).build(_Parser(text))
    except yaml.MarkedYAMLError as error:
        raise _syntax_fault(error, text, file) from None
    except yaml.reader.ReaderError as error:
        where = Position(file, text.encode()[: error.position].count(b"\n") + 1)
        raise Fault(where, "invalid YAML: the line holds a control character", "delete it") from None


def _syntax_fault(error: yaml.MarkedYAMLError, text: str, file: str) -> Fault:
    lines = text.splitlines() or [""]
    number = min(error.problem_mark.line + 1 if error.problem_mark else 1, len(lines))
    line = lines[number - 1]
    began = f" ({error.context} from line {error.context_mark.line + 1})" if error.context_mark else ""
    if "nesting depth" in str(error.problem):  # the scanner reads ahead, and has a higher limit of its own
        return Fault(Position(file, number), f"nesting is deeper than the limit of {MAX_DEPTH} levels", "flatten it")
    if "\t" in line:
        remedy = "indent with spaces, not tabs"
    elif line.startswith("```"):
        remedy = "remove the Markdown fence"
    elif "\xa0" in "".join(lines[max(number - 3, 0) : number]):
        remedy = "replace the no-break spaces with plain spaces"
    elif re.search(r"[:-]\s+[%@`]|\{\{", line):
        remedy = "put quotes around a value that starts with %, @ or ` or holds {{ }}"
    else:
        remedy = "check the indentation, quotes and brackets here and just above"
    return Fault(Position(file, number), f"invalid YAML: {error.problem}{began}", remedy)


def _json_scalar(text: str) -> Any:
    if text in _WORDS:
        return _WORDS[text]
    if number := _NUMBER.fullmatch(text):
        return Decimal(text) if number.lastindex else int(text)
    return text


@lru_cache(maxsize=4096)
def _dapu_scalar(text: str) -> tuple[Any, str]:
    """Return a scalar's value in YAML 1.1, and its kind if it is not what it looks like."""
    tag = yaml.resolver.Resolver().resolve(yaml.ScalarNode, text, (True, False))
    kind = tag.removeprefix(_TAG)
    if kind not in ("null", "bool", "int", "float"):
        return text, "date" if kind == "timestamp" else ""
    try:
        value = yaml.constructor.SafeConstructor().construct_document(yaml.ScalarNode(tag, text))
    except ValueError:
        return text, ""
    if kind == "float":
        value = Decimal(repr(value))
        if not value.is_finite():
            return text, ""
    looks_the_same = text in _WORDS or jsontext.as_text(value) == text
    return value, "" if looks_the_same else kind


class _OpenCollection(Struct):
    """A mapping or list whose end has not been reached."""

    value: Map | Seq
    anchor: str | None
    first_surprise: int
    key: Any = _NO_KEY
    key_line: int = 0
    depth: int = 0
    size: int = 1
    merges: list[Any] = []


class _Anchored(Struct, frozen=True):
    """A value that has an anchor, with what an alias to it counts towards the limits."""

    value: Any
    size: int
    depth: int
    surprises: list[Surprise]  # with paths from the value


class _Builder:
    """Builds a `Document` from the parser's events."""

    def __init__(self, file: str, *, as_dapu: bool) -> None:
        self.file = file
        self.as_dapu = as_dapu
        self.document = Document(None, [], [])
        self.stack: list[_OpenCollection] = []
        self.anchors: dict[str, _Anchored] = {}
        self.aliased = 0

    def build(self, parser: Any) -> Document:
        surprises = self.document.surprises
        while event := parser.get_event():
            kind = type(event)
            line = event.start_mark.line + 1
            if kind is yaml.ScalarEvent:
                text = event.value
                is_word = text[:1].isalpha() and text.lower() not in _SPECIAL_WORDS
                if is_word and event.tag is None and event.anchor is None:  # most scalars, and text in either dialect
                    self.add_value(text, line)
                    continue
                first_surprise = len(surprises)
                value = self.scalar(event, line)
                if event.anchor:
                    self.anchor(event.anchor, _Anchored(value, 1, 0, surprises[first_surprise:]))
                self.add_value(value, line)
            elif kind is yaml.MappingStartEvent or kind is yaml.SequenceStartEvent:
                self.open(event, line)
            elif kind is yaml.MappingEndEvent or kind is yaml.SequenceEndEvent:
                self.close()
            elif kind is yaml.AliasEvent:
                self.alias(event.anchor, line)
        self.document.surprises = [surprise for surprise in surprises if not self.is_overridden(surprise)]
        return self.document

    def fault(self, line: int, message: str, remedy: str) -> Fault:
        return Fault(Position(self.file, line), message, remedy)

    def next_path(self) -> YamlPath:
        """Return the path that the next value will have. What `<<` merges lies in the mapping itself."""
        path: list[str | int] = []
        is_merged = False
        for level in self.stack:
            if type(level.value) is Seq:
                if not is_merged:
                    path.append(len(level.value))
            elif level.key is not _MERGE:
                path.append("" if level.key is _NO_KEY else level.key)
            is_merged = level.key is _MERGE
        return tuple(path)

    def is_overridden(self, surprise: Surprise) -> bool:
        is_key = surprise.path[-1:] == ("",)
        return not is_key and value_at(self.document.value, surprise.path) is not surprise.value

    def scalar(self, event: Any, line: int) -> Any:
        text = event.value
        if event.tag not in (None, "!"):
            if event.tag == _TAG + "str":
                return text
            if event.tag.removeprefix(_TAG) not in ("int", "float", "bool", "null"):
                raise self.fault(line, "YAML tags are not supported", "put quotes around a value that starts with !")
        elif not event.implicit[0]:
            return text
        is_key = self.stack and self.stack[-1].key is _NO_KEY and type(self.stack[-1].value) is Map
        if is_key and text == "<<":
            return _MERGE
        if not self.as_dapu:
            return text if is_key else _json_scalar(text)
        value, kind = _dapu_scalar(text)
        if kind:
            surprise = Surprise(self.next_path(), Position(self.file, line), text, value, is_date=kind == "date")
            self.document.surprises.append(surprise)
        return value

    def open(self, event: Any, line: int) -> None:
        if len(self.stack) >= MAX_DEPTH:
            raise self.fault(line, f"nesting is deeper than the limit of {MAX_DEPTH} levels", "flatten it")
        where = Position(self.file, line)
        value = empty_map(where) if type(event) is yaml.MappingStartEvent else _empty_seq(where)
        self.stack.append(_OpenCollection(value, event.anchor, len(self.document.surprises)))

    def close(self) -> None:
        level = self.stack.pop()
        value: Any = level.value
        for merged in level.merges:
            if not isinstance(merged, Map):
                raise self.fault(value.line, "`<<` merges only mappings", "point it at an anchored mapping")
            for key in merged:
                if key not in value:
                    value[key] = merged[key]
                    value.lines[key] = merged.lines[key]
        depth = level.depth + 1
        if level.anchor:
            surprises = self.document.surprises[level.first_surprise :]
            self.anchor(level.anchor, _Anchored(value, level.size, depth, surprises))
        self.add_value(value, value.line, level.size, depth)

    def anchor(self, name: str, anchored: _Anchored) -> None:
        start = len(self.next_path())
        surprises = [replace(surprise, path=surprise.path[start:]) for surprise in anchored.surprises]
        self.anchors[name] = replace(anchored, surprises=surprises)

    def alias(self, name: str, line: int) -> None:
        if name not in self.anchors:
            message = "invalid YAML: a value that starts with * is an alias, and this one has no anchor"
            remedy = (
                "define the &anchor above its use, and not around it; or put quotes around a value that starts with *"
            )
            raise self.fault(line, message, remedy)
        anchored = self.anchors[name]
        self.aliased += anchored.size
        if self.aliased > MAX_ALIASED_VALUES or len(self.stack) + anchored.depth > MAX_DEPTH:
            message = f"aliases expand past the limit of {MAX_ALIASED_VALUES:,} values or {MAX_DEPTH} levels"
            raise self.fault(line, message, "use fewer aliases inside aliases")
        # Whether a surprise matters depends on where the value is used.
        path = self.next_path()
        self.document.surprises += [replace(surprise, path=path + surprise.path) for surprise in anchored.surprises]
        self.add_value(anchored.value, line, anchored.size, anchored.depth)

    def add_value(self, value: Any, line: int, size: int = 1, depth: int = 0) -> None:
        if not self.stack:
            if self.document.value is None:
                self.document.value = value
            elif value is not None or self.as_dapu:
                raise self.fault(line, "the file holds a second YAML document", "remove the `---` line")
            return
        level = self.stack[-1]
        level.size += size
        if depth > level.depth:
            level.depth = depth
        parent = level.value
        key = level.key
        if isinstance(parent, Seq):
            parent.append(value)
            parent.lines.append(line)
        elif key is _NO_KEY:
            level.key = value if type(value) is str else self.key_from_non_text(value, line)
            level.key_line = line
        elif key is _MERGE:
            level.key = _NO_KEY
            level.merges += value if isinstance(value, Seq) else [value]
        else:
            level.key = _NO_KEY
            if key in parent:
                message = f"duplicate key `{key}`: it silently replaces the one on line {parent.lines[key]}"
                where = Position(self.file, level.key_line)
                self.document.duplicates.append(Finding(where, message, "keep one of them", code="duplicate-key"))
            parent[key] = value
            parent.lines[key] = level.key_line

    def key_from_non_text(self, value: Any, line: int) -> Any:
        if isinstance(value, Map | Seq):
            raise self.fault(line, "a mapping or list stands where a key should", "put quotes around {{ }}")
        return value if value is _MERGE else jsontext.as_text(value)
