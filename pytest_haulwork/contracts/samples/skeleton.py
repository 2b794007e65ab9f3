"""Making up a reply that fills every column, by working backwards from the paths and from the schema, if any."""

import re
from collections.abc import Iterable
from decimal import Decimal
from itertools import chain
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from pytest_haulwork.contracts.samples.values import allowed_scalars, fitting_values, in_format, is_numeric
from pytest_haulwork.contracts.schemas.forms import Schema, is_null, listed_values, part_of, type_of
from pytest_haulwork.contracts.schemas.replyschema import ReplySchema
from pytest_haulwork.core import jsontext
from pytest_haulwork.database.tables.table import TableColumn
from pytest_haulwork.definitions.actions import JsonLoad
from pytest_haulwork.definitions.analysis.feeds import (
    ITEM,
    Feed,
    IntoMaps,
    Shape,
    child_steps,
    load_feeds,
    record_steps,
    reply_feeds,
    with_key,
)
from pytest_haulwork.definitions.columns.moments import TIMESTAMPTZ
from pytest_haulwork.definitions.columns.numbers import parse_number
from pytest_haulwork.definitions.columns.texts import TEXT
from pytest_haulwork.definitions.expressions.paths import SEARCH_ERRORS, json_path
from pytest_haulwork.definitions.expressions.reads import PAIRS, Read, Steps
from pytest_haulwork.definitions.restapi import RestApi
from pytest_haulwork.definitions.sqlnames import sql_name
from pytest_haulwork.definitions.testfiles.contract import Contract

ABSENT: Any = type("Absent", (), {})()

_MAX_DEPTH = 12
_MAX_ITEMS = 1000


class WantedTree(Struct, eq=False):
    """A tree of the fields and items that a made-up reply must have, with the values preferred for each."""

    fields: dict[str, "WantedTree"] = {}
    item: "WantedTree | None" = None
    later_items: dict[int, "WantedTree"] = {}  # those that a path names by their place, as in a row of cells
    length: int = 0
    values: list[Any] = []

    def at(self, steps: Steps) -> "WantedTree":
        """Return the node at a path, and add it if it is not there."""
        node = self
        for step in steps:
            if isinstance(step, str):
                node = node.fields.setdefault(step, WantedTree())
            else:
                needed = step + 1 if step >= 0 else -step
                node.length = max(node.length, min(needed, _MAX_ITEMS))
                node.item = node.item or WantedTree()
                node = node.later_items.setdefault(step, WantedTree()) if step > 0 else node.item
        return node

    def within(self, form: Schema) -> "WantedTree":
        """Return this tree without the fields that one alternative of a schema lacks."""
        fields = {name: field for name, field in self.fields.items() if part_of(form, name) is not False}
        return replace(self, fields=fields)

    def item_at(self, index: int) -> "WantedTree":
        """Return what is wanted of the item at an index of this list."""
        usual = self.item or WantedTree()
        if index not in self.later_items:
            return usual
        own = self.later_items[index]
        # A path to the first item may mean each.
        return replace(own, fields=usual.fields | own.fields) if own.fields else own


class TargetColumns:
    """What is known of the table's columns: their types, their limits and their accepted values."""

    def __init__(
        self, columns: dict[str, TableColumn], limits: dict[str, str], contract: Contract | None = None
    ) -> None:
        self.columns = columns
        self.limits = limits
        requirements = contract.requirements if contract else ()
        listed = (requirement for requirement in requirements if requirement.measure == "invalidValues")
        self.preferred = {sql_name(requirement.columns[0]): requirement.argument for requirement in listed}

    def values_for(self, feed: Feed, number: int) -> list[Any]:
        """Return values for the field that a feed reads, the likeliest to fit its column first."""
        if feed.read.example is not None:
            return [feed.read.example]
        if not (feed.column and feed.read.is_result):
            return []
        name = feed.column.name
        values = [value for value in self.preferred.get(name, []) if value is not None]
        values += fitting_values(feed.column.type, self.columns.get(name), self.limits.get(name, ""), number)
        if feed.read.in_list:
            return [value[0] if isinstance(value, list) and value else value for value in values]
        return values


def wanted_by(feeds: Iterable[Feed], targets: TargetColumns, number: int) -> WantedTree:
    root = WantedTree()
    for feed in feeds:
        node = root.at(feed.steps)
        values = targets.values_for(feed, number)
        # Of two columns that read one field, the pickier decides; plain digits suit any text column.
        is_pickier = feed.read.example is not None or node.values[:1] == [str(number)]
        node.values = [*values, *node.values] if is_pickier else [*node.values, *values]
    return root


def wanted_reply(
    fetch: RestApi | None, loads: list[JsonLoad], shape: Shape, targets: TargetColumns, number: int
) -> WantedTree:
    """Return what a reply must have for these loads. Without `fetch`, it is a file's content.

    It has a record and a child even where no column reads a field of them.
    """
    feeds = sample_feeds(fetch, loads, shape, targets, number)
    root = wanted_by(feeds, targets, number)
    if (record := record_steps(fetch, shape)) is not None:
        children = [child_steps(load, record, shape) for load in loads]
        for row in (record, *filter(None, children)):
            root.at(row).values.append({"n": number})
        for path in sorted({load.deleted for load in loads if load.deleted}):
            _keep_the_row(path, root.at(record))
    for feed in feeds:
        column = feed.column
        is_version = column and feed.load and column.name == feed.load.newest and feed.read.is_result
        if column and is_version and column.type.sampled_kind(targets.columns.get(column.name)) is TEXT:
            root.at(feed.steps).values.insert(0, TIMESTAMPTZ.sample(number))  # `newest` wants a time
    return root


def _keep_the_row(path: str, record: WantedTree) -> None:
    """Prefer values for which `deleted` is false. A record that deleted its row would leave the columns untried."""
    from pytest_haulwork.definitions.expressions.paths import Deletion

    deletion = Deletion(path)

    def keeps(steps: Steps, value: Any) -> bool:
        try:
            return not deletion.marks_deleted(with_value({}, steps, value))
        except SEARCH_ERRORS:
            return False

    literals = re.findall(r"'([^']*)'", path)
    for read in deletion.path.reads:
        if all(isinstance(step, str) for step in read.steps):
            field = record.at(read.steps)
            candidates = [*field.values, None, False, True, *literals]
            field.values = [value for value in candidates if keeps(read.steps, value)] or field.values


def sample_feeds(
    fetch: RestApi | None, loads: list[JsonLoad], shape: Shape, targets: TargetColumns, number: int
) -> list[Feed]:
    """Return the feeds of these loads. A map that `items` reads gets one entry, under a key that fits its column."""
    shape = IntoMaps(shape)
    if fetch:
        feeds = reply_feeds(fetch, loads, shape)
    else:
        feeds = [feed for load in loads for feed in load_feeds(load, (ITEM,), shape)]
    of_keys = (feed for feed in feeds if feed.steps[-3:-2] == (PAIRS,) and feed.steps[-1] == 0)
    keys = [value for feed in of_keys for value in targets.values_for(feed, number)]
    key = jsontext.as_text(keys[0] if keys else number)
    in_reply = []
    for feed in feeds:
        steps, reads_value = with_key(feed.steps, key)
        in_reply.append(replace(feed, steps=steps) if reads_value else Feed(steps, Read(steps), feed.load))
    return in_reply


def made_up_params(loads: list[JsonLoad], names: Iterable[str], targets: TargetColumns) -> dict[str, Any]:
    """Return a value for each of these params, and for each param that a column reads."""
    columns = [column for load in loads for column in load.columns if column.origin == "params" and column.path]
    feeds = [Feed(read.steps, read, None, column) for column in columns for read in json_path(column.data).reads]
    read_by_columns = wanted_by(feeds, targets, 1).fields
    return dict.fromkeys(names, 1) | {name: make_up(field, None, 1) for name, field in read_by_columns.items()}


def with_value(value: Any, steps: Steps, new: Any) -> Any:
    """Return a copy with another value, or ABSENT, at a path. Where the path cannot be, nothing changes."""
    if not steps:
        return new
    step = steps[0]
    if isinstance(step, str) and isinstance(value, dict):
        inner = with_value(value.get(step, {}), steps[1:], new)
        return {key: item for key, item in (value | {step: inner}).items() if item is not ABSENT}
    if isinstance(step, int) and isinstance(value, list) and -len(value) <= step < len(value):
        items = list(value)
        items[step] = with_value(items[step], steps[1:], new)
        return [item for item in items if item is not ABSENT]
    return value


def value_at(value: Any, steps: Steps) -> Any:
    """Return the value at a path, or ABSENT."""
    for step in steps:
        if isinstance(step, str) and isinstance(value, dict):
            value = value.get(step, ABSENT)
        elif isinstance(step, int) and isinstance(value, list) and -len(value) <= step < len(value):
            value = value[step]
        else:
            return ABSENT
    return value


def make_up(wanted: WantedTree, schema: ReplySchema | None, number: int) -> Any:
    """Return a value that has all that is wanted, and that the schema allows if there is one."""
    if schema:
        return ValueMaker(schema, number).value(schema.root, wanted)
    if wanted.fields:
        return {name: make_up(field, None, number) for name, field in wanted.fields.items()}
    if wanted.item:
        return [make_up(wanted.item_at(index), None, number) for index in range(wanted.length)]
    return wanted.values[0] if wanted.values else str(number)


class ValueMaker(Struct, frozen=True):
    """Makes values that a schema allows. They differ for each `number`, as far as it lets them."""

    schema: ReplySchema
    number: int

    def value(self, part: Any, wanted: WantedTree, depth: int = 0) -> Any:
        """Return a value for the first of the schema's alternatives that has what is wanted and turns out valid."""
        steps: Steps = (*wanted.fields, ITEM) if wanted.item else tuple(wanted.fields)
        forms = sorted(self.schema.forms(part), key=is_null)
        forms.sort(key=lambda form: sum(part_of(form, step) is False for step in steps))
        is_wanted = wanted.fields or wanted.item or wanted.values
        if not is_wanted and depth > _MAX_DEPTH // 2:
            forms.sort(key=lambda form: not is_null(form))  # ends a recursive schema
        invalid = []
        # The fields of other alternatives may be what keeps a value from being exactly one of them.
        attempts = chain(((form, wanted) for form in forms), ((form, wanted.within(form)) for form in forms))
        for form, wanted_here in attempts:
            value = self.of_form(form, wanted_here, depth)
            if len(forms) == 1 or self.schema.allows(part, value):
                return value
            invalid.append(value)
        return invalid[0] if invalid else None

    def of_form(self, form: Schema, wanted: WantedTree, depth: int = 0) -> Any:
        kind = type_of(form)
        if not form or depth > 2 * _MAX_DEPTH:
            return make_up(wanted, None, self.number)
        if listed_values(form) is None:
            if kind == "object" or (kind is None and wanted.fields):
                return self._object(form, wanted, depth)
            if kind == "array" or (kind is None and wanted.item):
                return self._array(form, wanted, depth)
        candidates = chain(_preferred_values(form, wanted), allowed_scalars(form, kind, self.number))
        return next((value for value in candidates if self.schema.allows(form, value)), None)

    def _object(self, form: Schema, wanted: WantedTree, depth: int) -> dict[str, Any]:
        names = list(dict.fromkeys([*wanted.fields, *form.get("required", [])]))
        is_open = not form.get("properties") and isinstance(form.get("additionalProperties"), dict)
        spare = [name for name in form.get("properties", {}) if name not in names]
        least = int(form.get("minProperties", 0))
        if is_open:
            spare = [f"key{index}" for index in range(min(least, _MAX_ITEMS))]
        names += spare[: max(least - len(names), 0)]
        made = {}
        for name in names:
            part = part_of(form, name)
            if part is not False or form.get("additionalProperties") is not False:
                made[name] = self.value(part or True, wanted.fields.get(name, WantedTree()), depth + 1)
        return made

    def _array(self, form: Schema, wanted: WantedTree, depth: int) -> list[Any]:
        examples = [value[0] for value in wanted.values if isinstance(value, list) and value]
        if examples and not wanted.item:
            wanted = WantedTree(item=WantedTree(values=examples), length=1)
        length = max(wanted.length, int(form.get("minItems", 0)), len(form.get("prefixItems", [])))
        length = min(length, int(form.get("maxItems", _MAX_ITEMS)), _MAX_ITEMS)
        items = []
        for index in range(length):
            maker = ValueMaker(self.schema, self.number + index)
            items.append(maker.value(part_of(form, index), wanted.item_at(index), depth + 1))
        return items


def _preferred_values(form: Schema, wanted: WantedTree) -> list[Any]:
    """Return the wanted values that suit a schema's `format`, for which a validator would pass any text."""
    values = [*wanted.values, *map(_other_spelling, wanted.values)]
    if listed_values(form) is not None:
        return values
    if in_format(form, 0):
        return []
    if is_numeric(form):
        return [value for value in values if parse_number(jsontext.as_text(value)) is not None]
    return values


def _other_spelling(value: Any) -> Any:
    """Return 1 for "1", and "1" for 1. A column takes both alike, so whichever the schema allows will do."""
    if isinstance(value, str):
        return int(value) if value.isdecimal() else value
    return jsontext.as_text(value) if isinstance(value, int | Decimal) else value
