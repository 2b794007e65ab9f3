"""A reply that fills every column, made by working backwards from the paths and, where there is one, the schema."""

from collections.abc import Iterable
from typing import Any

from pytest_haulwork.definitions.actions.jsonload import JsonLoad
from pytest_haulwork.definitions.feeds import Feed, Shape, child_steps
from pytest_haulwork.definitions.paths import json_path
from pytest_haulwork.definitions.reads import Steps
from pytest_haulwork.samples.values import allowed_scalars, fitting_values, in_format
from pytest_haulwork.schemas.forms import part_of, type_of
from pytest_haulwork.schemas.keywords import Schema
from pytest_haulwork.schemas.replyschema import ReplySchema
from pytest_haulwork.tables.table import TableColumn

ABSENT: Any = type("Absent", (), {})()

_MAX_DEPTH = 12
_MAX_ITEMS = 1000


class Wanted:
    """A tree of the places that must exist, with the values preferred at each."""

    def __init__(self) -> None:
        self.fields: dict[str, Wanted] = {}
        self.item: Wanted | None = None
        self.length = 0
        self.values: list[Any] = []

    def at(self, steps: Steps) -> "Wanted":
        node = self
        for step in steps:
            if isinstance(step, str):
                node = node.fields.setdefault(step, Wanted())
            else:
                node.length = max(node.length, min(step + 1 if step >= 0 else -step, _MAX_ITEMS))
                node.item = node.item or Wanted()
                node = node.item
        return node


class Targets:
    """What is known of the table's columns."""

    def __init__(self, columns: dict[str, TableColumn], limits: dict[str, str]) -> None:
        self.columns, self.limits = columns, limits

    def values_for(self, feed: Feed, number: int) -> list[Any]:
        if feed.read.example is not None:
            return [feed.read.example]
        if not (feed.column and feed.read.is_result):
            return []
        column = feed.column
        values = fitting_values(column.type, self.columns.get(column.name), self.limits.get(column.name, ""), number)
        return [value[0] if isinstance(value, list) else value for value in values] if feed.read.in_list else values


def wanted_by(feeds: Iterable[Feed], targets: Targets, number: int) -> Wanted:
    root = Wanted()
    for feed in feeds:
        node, values = root.at(feed.steps), targets.values_for(feed, number)
        # Of two columns that read one field, the pickier decides; plain digits suit any text column.
        is_picky = feed.read.example is not None or (node.values[:1] == [str(number)] and values)
        node.values = [*values, *node.values] if is_picky else [*node.values, *values]
    return root


def wanted_rows(
    feeds: list[Feed], loads: list[JsonLoad], record: Steps, shape: Shape, targets: Targets, number: int
) -> Wanted:
    """As `wanted_by`, and there is a record and a child even where no column reads a field of them."""
    root = wanted_by(feeds, targets, number)
    root.at(record).values = [{"n": number}]
    for load in loads:
        if child := child_steps(load, record, shape):
            root.at(child).values.append({"n": number})
    return root


def made_up_params(loads: list[JsonLoad], names: Iterable[str], targets: Targets, number: int) -> dict[str, Any]:
    feeds = (
        Feed(read.steps, read, load, column)
        for load in loads
        for column in load.columns
        if column.origin == "params" and column.path
        for read in json_path(column.path).reads
    )
    wanted = wanted_by(feeds, targets, number)
    return dict.fromkeys(names, number) | {name: _plain(field, number) for name, field in wanted.fields.items()}


def with_value(value: Any, steps: Steps, new: Any) -> Any:
    """A copy with another value, or ABSENT, at a path. Where the path cannot be, nothing changes."""
    if not steps:
        return new
    step, rest = steps[0], steps[1:]
    if isinstance(step, str) and isinstance(value, dict):
        inner = with_value(value.get(step, {}), rest, new)
        return {key: item for key, item in (value | {step: inner}).items() if item is not ABSENT}
    if isinstance(step, int) and isinstance(value, list) and -len(value) <= step < len(value):
        items = list(value)
        items[step] = with_value(items[step], rest, new)
        return [item for item in items if item is not ABSENT]
    return value


def value_at(value: Any, steps: Steps) -> Any:
    for step in steps:
        if isinstance(step, str):
            value = value.get(step, ABSENT) if isinstance(value, dict) else ABSENT
        else:
            value = value[step] if isinstance(value, list) and -len(value) <= step < len(value) else ABSENT
    return value


def make_up(wanted: Wanted, schema: ReplySchema | None, number: int) -> Any:
    return _plain(wanted, number) if schema is None else Maker(schema, number).value(schema.root, wanted)


def _plain(wanted: Wanted, number: int) -> Any:
    if wanted.fields:
        return {name: _plain(field, number) for name, field in wanted.fields.items()}
    if wanted.item:
        return [_plain(wanted.item, number) for _ in range(wanted.length)]
    return wanted.values[0] if wanted.values else str(number)


class Maker:
    def __init__(self, schema: ReplySchema, number: int) -> None:
        self._schema, self._number = schema, number

    def value(self, part: Any, wanted: Wanted, depth: int = 0) -> Any:
        """The first of the schema's alternatives that has what is wanted and turns out valid."""
        forms = sorted(self._schema.forms(part), key=lambda form: -self._suits(form, wanted))
        if not (wanted.fields or wanted.item or wanted.values) and depth > _MAX_DEPTH // 2:
            forms.sort(key=lambda form: form.get("type") != "null")  # ends a recursive schema
        first = ABSENT
        for form in forms:
            value = self.of_form(form, wanted, depth)
            if len(forms) == 1 or self._schema.allows(part, value):
                return value
            first = value if first is ABSENT else first
        return None if first is ABSENT else first

    def of_form(self, form: Schema, wanted: Wanted, depth: int = 0) -> Any:
        kind = type_of(form)
        if not form or depth > 2 * _MAX_DEPTH:
            return _plain(wanted, self._number)
        if "enum" not in form and "const" not in form:
            if kind == "object" or (kind is None and wanted.fields):
                return self._object(form, wanted, depth)
            if kind == "array" or (kind is None and wanted.item):
                return self._array(form, wanted, depth)
        preferred = [] if in_format(form, 0) else [*wanted.values, *map(_other_spelling, wanted.values)]
        for candidates in (preferred, allowed_scalars(form, kind, self._number)):
            for value in candidates:
                if self._schema.allows(form, value):
                    return value
        return None

    def _suits(self, form: Schema, wanted: Wanted) -> int:
        steps: list[str | int] = [*wanted.fields, *([0] if wanted.item else [])]
        return sum(part_of(form, step) is not False for step in steps) - (form.get("type") == "null")

    def _object(self, form: Schema, wanted: Wanted, depth: int) -> dict[str, Any]:
        required = form.get("required", [])
        names = dict.fromkeys([*wanted.fields, *required])
        spare = [name for name in form.get("properties", {}) if name not in names]
        names |= dict.fromkeys(spare[: max(int(form.get("minProperties", 0)) - len(names), 0)])
        made = {}
        for name in names:
            part, field = part_of(form, name), wanted.fields.get(name, Wanted())
            if part is False and form.get("additionalProperties") is False:
                continue
            made[name] = self.value(True if part is False else part, field, depth + 1)
        return made

    def _array(self, form: Schema, wanted: Wanted, depth: int) -> list[Any]:
        item = wanted.item or Wanted()
        if not wanted.item:
            item.values = [value[0] for value in wanted.values if isinstance(value, list) and value]
        length = max(wanted.length, int(form.get("minItems", 0)), bool(item.values), len(form.get("prefixItems", [])))
        length = min(length, int(form.get("maxItems", _MAX_ITEMS)), _MAX_ITEMS)
        makers = (Maker(self._schema, self._number + index) for index in range(length))
        return [maker.value(part_of(form, index), item, depth + 1) for index, maker in enumerate(makers)]


def _other_spelling(value: Any) -> Any:
    """A column takes 1 and "1" alike, so whichever the schema allows will do."""
    if isinstance(value, str):
        return int(value) if value.isdecimal() else value
    return str(value).lower() if isinstance(value, int) else value
