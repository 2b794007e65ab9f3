"""Editing a list in a YAML file's text, so that its comments and layout stay."""

import re
from collections.abc import Iterator, Sequence
from functools import reduce
from operator import getitem
from textwrap import indent
from typing import Any

import yaml
from msgspec import Struct

from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Fault
from pytest_haulwork.definitions.yamlfile import YamlPath, parse_yaml

_UNFIT_FOR_YAML = re.compile("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]")
_COMMA = re.compile(r"\s*,(?:\s*(?=[^\s#\]]))?")  # with the space up to the next item
_PLAIN = re.compile(r"(?!(?i:null|true|false|yes|no|on|off)$)(?:[^\W\d]|/)(?:[\w ./-]*[\w/])?")

_Replacement = tuple[int, int, str]  # from, to, and the new text


class NotEditable(Exception):
    """The list is shared through an anchor, or is written in a way that takes no such edit."""


class ListEdit(Struct):
    """Changes to a list of mappings. The indexes are those of the old list."""

    changed: dict[int, dict[str, Any]] = {}  # the new values of an item's keys
    removed: set[int] = set()
    added: list[dict[str, Any]] = []

    def applied_to(self, items: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
        kept = (item | self.changed.get(index, {}) for index, item in enumerate(items) if index not in self.removed)
        return [*kept, *self.added]


def yaml_on_one_line(value: Any) -> str:
    """Return a value as YAML on one line. That is its JSON, with a few more characters escaped."""
    return _UNFIT_FOR_YAML.sub(lambda match: f"\\u{ord(match[0]):04x}", jsontext.one_line(value))


def with_edit(text: str, path: YamlPath, edit: ListEdit) -> str:
    """Return the text with the list of mappings at `path` edited. Every comment stays, and so does all else."""
    sequence = _sequence_at(text, path)
    added = [as_written(item) for item in edit.added]
    expected = _value(text, as_dapu=False)
    items = reduce(getitem, path, expected)
    items[:] = jsontext.loads(jsontext.dumps(edit.applied_to(items)))
    if added and path and not sequence.value and not _node_at(text, path[:-1]).flow_style:
        edited = _replaced(text, _filling(text, sequence, added))
    else:
        edited = with_items(text, path, added) if added else text
        sequence = _sequence_at(edited, path)
        remove = _removals_in_brackets if sequence.flow_style else _removals_in_block
        removals = remove(edited, sequence.value, edit.removed)
        edited = _replaced(edited, [*_new_values(edited, sequence, edit), *removals])
    if _value(edited, as_dapu=False) != expected:
        raise NotEditable
    return edited


def with_items(text: str, path: YamlPath, items: list[str], index: int | None = None) -> str:
    """Return the text with `items`, which are YAML, in the list at `path`: after `index` items, or else after all."""
    sequence = _sequence_at(text, path)
    index = len(sequence.value) if index is None else index
    insert = _in_brackets if sequence.flow_style else _in_block
    offset, addition = insert(text, sequence, index, items)
    edited = _replaced(text, [(offset, offset, addition)])
    expected = _value(text)
    reduce(getitem, path, expected)[index:index] = map(_value, items)
    if _value(edited) != expected:
        raise NotEditable
    return edited


def _node_at(text: str, path: YamlPath) -> Any:
    try:
        return reduce(_child, path, yaml.compose(text, yaml.SafeLoader))
    except yaml.YAMLError:  # such as an anchor's name that is used twice
        raise NotEditable from None


def _sequence_at(text: str, path: YamlPath) -> Any:
    sequence = _node_at(text, path)
    if not isinstance(sequence, yaml.SequenceNode):
        raise NotEditable
    return sequence


def _replaced(text: str, replacements: list[_Replacement]) -> str:
    newline = "\r\n" if "\r\n" in text else "\n"
    parts = []
    position = 0
    for start, end, new in sorted(replacements):
        parts += [text[position:start], new.replace("\n", newline)]
        position = end
    return "".join([*parts, text[position:]])


def as_written(value: Any) -> str:
    """Return a value on one line as a person would write it, without needless quotes."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{as_written(key)}: {as_written(item)}" for key, item in value.items()) + "}"
    return value if isinstance(value, str) and _PLAIN.fullmatch(value) else yaml_on_one_line(value)


def _filling(text: str, empty: Any, items: list[str]) -> list[_Replacement]:
    """Return what puts a block with an item to a line in the place of `[]`."""
    start = empty.start_mark.index
    line = text[text.rfind("\n", 0, start) + 1 : start]
    margin = " " * (len(line) - len(line.lstrip()) + 2)
    end = _end_of_line(text, empty.end_mark.index)
    block = "".join(f"\n{margin}- {item}" for item in items)
    return [(start - line.endswith(" "), empty.end_mark.index, ""), (end, end, block)]


def _new_values(text: str, sequence: Any, edit: ListEdit) -> Iterator[_Replacement]:
    for index, values in edit.changed.items():
        for key, node in sequence.value[index].value:
            if key.value in values:
                yield key.end_mark.index, _end_of(text, node), f": {as_written(values[key.value])}"


def _removals_in_brackets(text: str, nodes: list[Any], indexes: set[int]) -> Iterator[_Replacement]:
    """Yield what removes these items, each with its comma, and the comma that would then end the list."""
    last_kept = max(set(range(len(nodes))) - indexes, default=-1)
    for index in indexes:
        start = nodes[index].start_mark.index
        end = nodes[index].end_mark.index
        comma = _COMMA.match(text, end)
        yield start, comma.end() if comma else end, ""
        if index and index == last_kept + 1 and "#" not in text[nodes[last_kept].end_mark.index : start]:
            yield nodes[last_kept].end_mark.index, start, ""


def _removals_in_block(text: str, nodes: list[Any], indexes: set[int]) -> Iterator[_Replacement]:
    """Yield what removes the lines of these items, and leaves their comments."""
    for index in indexes:
        dash = text.rfind("-", 0, nodes[index].start_mark.index)
        start = text.rfind("\n", 0, dash) + 1
        end = _end_of_line(text, _end_of(text, nodes[index]))
        lines = _comments_in(text, nodes[index], dash, end)
        if index == 0 and len(indexes) == len(nodes):
            lines.insert(0, "  []")
        yield start, text.find("\n", end) + 1 or len(text), "".join(f"{text[start:dash]}{line}\n" for line in lines)


def _comments_in(text: str, node: Any, start: int, end: int) -> list[str]:
    """Return the comments in the text of one item, which are what starts with # outside its scalars."""
    scalars = [(one.start_mark.index - start, one.end_mark.index - start, " ") for one in _scalars_in(node)]
    return re.findall(r"#[^\r\n]*", _replaced(text[start:end], [span for span in scalars if span[0] >= 0]))


def _scalars_in(node: Any) -> Iterator[Any]:
    if isinstance(node, yaml.ScalarNode):
        yield node
        return
    for member in node.value:
        for child in member if isinstance(member, tuple) else [member]:
            yield from _scalars_in(child)


def _end_of_line(text: str, offset: int) -> int:
    line_break = re.compile(r"\r?\n").search(text, offset)
    return line_break.start() if line_break else len(text)


def _child(node: Any, step: str | int) -> Any:
    if isinstance(node, yaml.SequenceNode) and isinstance(step, int):
        return node.value[step]
    pairs = node.value if isinstance(node, yaml.MappingNode) else []
    return next((value for key, value in pairs if key.value == step), None)


def _in_block(text: str, sequence: Any, index: int, items: list[str]) -> tuple[int, str]:
    last = sequence.value[index - 1]
    dash = text.rfind("-", 0, last.start_mark.index)
    margin = " " * (dash - text.rfind("\n", 0, dash) - 1)
    addition = "".join(f"\n{margin}- {indent(item, margin + '  ').lstrip()}" for item in items)
    return _end_of_line(text, _end_of(text, last)), addition


def _in_brackets(text: str, sequence: Any, index: int, items: list[str]) -> tuple[int, str]:
    items = [jsontext.one_line(_value(item)) if "\n" in item else item for item in items]
    if not sequence.value:
        return sequence.end_mark.index - 1, ", ".join(items)
    last = sequence.value[index - 1]
    is_on_own_line = last.start_mark.line > sequence.start_mark.line
    gap = "\n" + " " * last.start_mark.column if is_on_own_line else " "
    return last.end_mark.index, "".join(f",{gap}{item}" for item in items)


def _end_of(text: str, node: Any) -> int:
    """Return where a node's last value ends. A block's own end lies behind the comments that follow it."""
    while isinstance(node, yaml.CollectionNode) and not node.flow_style:
        last = node.value[-1]
        node = last[1] if isinstance(node, yaml.MappingNode) else last
    end: int = node.end_mark.index
    while text[end - 1].isspace():  # a block scalar ends behind its line breaks
        end -= 1
    return end


def _value(text: str, *, as_dapu: bool = True) -> Any:
    """Parse YAML into plain values, of which none is shared through an anchor."""
    try:
        return jsontext.loads(jsontext.dumps(parse_yaml(text.removeprefix("\ufeff"), "", as_dapu=as_dapu).value))
    except Fault:
        raise NotEditable from None
