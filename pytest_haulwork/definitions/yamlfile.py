"""YAML as plain values whose mappings and lists remember their lines.

Values are built from the parser's events, so that limits apply before anything is expanded.
"""

import re
from collections.abc import Iterable
from decimal import Decimal
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

import yaml
from msgspec import Struct
from msgspec.structs import replace

from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Fault, Finding, Position
from pytest_haulwork.core.textfiles import read_text

YamlPath = tuple[str | int, ...]
_Role = Literal["value", "key", "merged"]  # `merged` is the value of `<<`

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
_TOO_DEEP = f"nesting is deeper than the limit of {MAX_DEPTH} levels"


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
        return _Builder(text, file, as_dapu=as_dapu).document()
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
        return Fault(Position(file, number), _TOO_DEEP, "flatten it")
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


class _Builder:
    """Builds a `Document` from the parser's events. Each method gets the path and the depth of what it reads."""

    def __init__(self, text: str, file: str, *, as_dapu: bool) -> None:
        self.next_event = _Parser(text).get_event
        self.file = file
        self.as_dapu = as_dapu
        self.duplicates: list[Finding] = []
        self.surprises: list[Surprise] = []
        self.anchors: dict[str, tuple[Any, list[Surprise]]] = {}  # the surprises have paths from the value
        self.aliased = 0
        self.measured: dict[int, tuple[int, int, Any]] = {}  # by id; it holds the value, so that no other gets that id

    def document(self) -> Document:
        root = None
        while event := self.next_event():
            if isinstance(event, yaml.NodeEvent):
                value = self.node(event, (), 0)
                if root is None:
                    root = value
                elif value is not None or self.as_dapu:
                    raise self.fault(event, "the file holds a second YAML document", "remove the `---` line")
        # A later key may have overridden a surprising value.
        surprises = [one for one in self.surprises if one.path[-1:] == ("",) or value_at(root, one.path) is one.value]
        return Document(root, self.duplicates, surprises)

    def position(self, event: Any) -> Position:
        return Position(self.file, event.start_mark.line + 1)

    def fault(self, event: Any, message: str, remedy: str) -> Fault:
        return Fault(self.position(event), message, remedy)

    def node(self, event: Any, path: YamlPath, depth: int, role: _Role = "value") -> Any:
        """Return the value that starts with this event."""
        kind = type(event)
        if kind is yaml.AliasEvent:
            return self.alias(event, path, depth)
        first_surprise = len(self.surprises)
        if kind is yaml.ScalarEvent:
            value = self.scalar(event, path, role)
        elif depth >= MAX_DEPTH:
            raise self.fault(event, _TOO_DEEP, "flatten it")
        elif kind is yaml.MappingStartEvent:
            value = self.mapping(event, path, depth + 1)
        else:
            value = self.sequence(event, path, depth + 1, role)
        if event.anchor:
            inside = [replace(one, path=one.path[len(path) :]) for one in self.surprises[first_surprise:]]
            self.anchors[event.anchor] = (value, inside)
        return value

    def scalar(self, event: Any, path: YamlPath, role: _Role) -> Any:
        text = event.value
        if event.tag not in (None, "!"):
            if event.tag == _TAG + "str":
                return text
            if event.tag.removeprefix(_TAG) not in ("int", "float", "bool", "null"):
                raise self.fault(event, "YAML tags are not supported", "put quotes around a value that starts with !")
        elif not event.implicit[0]:
            return text
        if not self.as_dapu:
            return text if role == "key" else _json_scalar(text)
        value, kind = _dapu_scalar(text)
        if kind:
            self.surprises.append(Surprise(path, self.position(event), text, value, is_date=kind == "date"))
        return value

    def sequence(self, start: Any, path: YamlPath, depth: int, role: _Role) -> Seq:
        items = _empty_seq(self.position(start))
        while type(event := self.next_event()) is not yaml.SequenceEndEvent:
            items.append(self.node(event, path if role == "merged" else (*path, len(items)), depth))
            items.lines.append(event.start_mark.line + 1)
        return items

    def mapping(self, start: Any, path: YamlPath, depth: int) -> Map:
        mapping = empty_map(self.position(start))
        merges: list[Any] = []
        while type(event := self.next_event()) is not yaml.MappingEndEvent:
            key = event.value if _is_word(event) else self.key(event, path, depth)
            following = self.next_event()
            if key == "<<" and type(event) is yaml.ScalarEvent and event.implicit[0]:
                merged = self.node(following, path, depth, "merged")  # what it merges lies in the mapping itself
                merges += merged if isinstance(merged, Seq) else [merged]
                continue
            value = following.value if _is_word(following) else self.node(following, (*path, key), depth)
            if key in mapping:
                message = f"duplicate key `{key}`: it silently replaces the one on line {mapping.lines[key]}"
                self.duplicates.append(Finding(self.position(event), message, "keep one of them", code="duplicate-key"))
            mapping[key] = value
            mapping.lines[key] = event.start_mark.line + 1
        for merged in merges:
            if not isinstance(merged, Map):
                raise self.fault(start, "`<<` merges only mappings", "point it at an anchored mapping")
            for key in merged:
                mapping.setdefault(key, merged[key])
                mapping.lines.setdefault(key, merged.lines[key])
        return mapping

    def key(self, event: Any, path: YamlPath, depth: int) -> str:
        key = self.node(event, (*path, ""), depth, "key")
        if isinstance(key, Map | Seq):
            raise self.fault(event, "a mapping or list stands where a key should", "put quotes around {{ }}")
        return jsontext.as_text(key)

    def alias(self, event: Any, path: YamlPath, depth: int) -> Any:
        if event.anchor not in self.anchors:
            message = "invalid YAML: a value that starts with * is an alias, and this one has no anchor"
            remedy = (
                "define the &anchor above its use, and not around it; or put quotes around a value that starts with *"
            )
            raise self.fault(event, message, remedy)
        value, surprises = self.anchors[event.anchor]
        size, levels = self.measure(value)
        self.aliased += size
        if self.aliased > MAX_ALIASED_VALUES or depth + levels > MAX_DEPTH:
            message = f"aliases expand past the limit of {MAX_ALIASED_VALUES:,} values or {MAX_DEPTH} levels"
            raise self.fault(event, message, "use fewer aliases inside aliases")
        # Whether a surprise matters depends on where the value is used.
        self.surprises += [replace(surprise, path=path + surprise.path) for surprise in surprises]
        return value

    def measure(self, value: Any) -> tuple[int, int]:
        """Return how many values and levels an alias stands for. What is shared is walked only once."""
        if not isinstance(value, Map | Seq):
            return 1, 0
        if id(value) not in self.measured:
            members = list(map(self.measure, (*value, *value.values()) if isinstance(value, Map) else value))
            size = 1 + sum(size for size, _ in members)
            levels = 1 + max((levels for _, levels in members), default=0)
            self.measured[id(value)] = size, levels, value
        return self.measured[id(value)][:2]


def _is_word(event: Any) -> bool:
    """Return whether an event is a scalar that is text in either dialect. Most are, and they need no closer look."""
    if type(event) is not yaml.ScalarEvent or event.tag is not None or event.anchor is not None:
        return False
    text: str = event.value
    return text[:1].isalpha() and text.lower() not in _SPECIAL_WORDS
