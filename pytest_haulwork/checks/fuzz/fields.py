"""The fields of a reply that fuzz changes, and what the schema says of each."""

import re
from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from pytest_haulwork.contracts.samples.replies import (
    ABSENT,
    TargetColumns,
    ValueMaker,
    WantedTree,
    value_at,
    with_value,
)
from pytest_haulwork.contracts.samples.values import edge_values, is_open
from pytest_haulwork.contracts.schemas.forms import Schema, part_of, type_of
from pytest_haulwork.contracts.schemas.replyschema import ReplySchema
from pytest_haulwork.definitions.analysis.feeds import Feed
from pytest_haulwork.definitions.expressions.reads import Steps

_NAMES_AN_IDENTITY = re.compile(r"_?(id|uuid|guid|pk)", re.IGNORECASE)


class ReplyField(Struct, frozen=True, eq=False):
    """One value in a reply, with the edge values to try in its place."""

    steps: Steps
    forms: list[Schema]  # whose values are tried
    columns: frozenset[str]  # that it feeds
    edges: list[Any]  # the last is the usual value
    is_leaf: bool  # no other field lies inside it
    is_required: bool  # by each alternative of the object around it

    @property
    def is_identity(self) -> bool:
        """Whether its name says that no two records share a value."""
        return bool(self.steps) and _NAMES_AN_IDENTITY.fullmatch(str(self.steps[-1])) is not None

    def lies_in(self, steps: Steps) -> bool:
        """Whether the field is at these steps, or inside what is there."""
        return self.steps[: len(steps)] == steps


Edit = tuple[ReplyField, Any]


def apply_edits(reply: Any, edits: list[Edit]) -> Any:
    """Return the reply with these fields changed. A field that it lacks stays absent."""
    for field, value in edits:
        if value_at(reply, field.steps) is not ABSENT:
            reply = with_value(reply, field.steps, value)
    return reply


def find_fields(
    schema: ReplySchema, feeds: list[Feed], record: Steps, reply: Any, targets: TargetColumns
) -> list[ReplyField]:
    """Return the fields that the feeds read, and the objects and lists between the record and those fields."""
    fed = _feeds_by_steps(feeds, record, reply)
    holders = {steps[:-1] for steps in fed if steps}
    fields = []
    for steps, own_feeds in fed.items():
        forms, depth = schema.forms_at(steps)
        usual = value_at(reply, steps)
        if depth < len(steps) or usual is ABSENT:  # of a field that the schema lacks, the gate speaks
            continue
        if any(type_of(form) == "object" for form in forms):  # then `items` without a type means no list
            forms = [form for form in forms if "type" in form or "items" not in form]
        columns = [feed.column for feed in own_feeds if feed.column]
        if any(column.type.format for column in columns):  # which says more of the values than a schema can
            forms = [form for form in forms if not is_open(form)]
        names = frozenset(column.name for column in columns)
        edges = [*_edges(schema, steps, forms, names, targets, usual), usual]
        is_leaf = steps not in holders
        fields.append(ReplyField(steps, forms, names, edges, is_leaf=is_leaf, is_required=_is_required(schema, steps)))
    return fields


def _feeds_by_steps(feeds: list[Feed], record: Steps, reply: Any) -> dict[Steps, list[Feed]]:
    fed: dict[Steps, list[Feed]] = {}
    for feed in feeds:
        is_list = isinstance(value_at(reply, feed.steps), list)
        steps = (*feed.steps, 0) if is_list else feed.steps
        for depth in range(len(record), len(steps) + 1):
            own = fed.setdefault(steps[:depth], [])
            if depth >= len(feed.steps):
                own.append(feed)
    return fed


def _edges(
    schema: ReplySchema, steps: Steps, forms: list[Schema], columns: frozenset[str], targets: TargetColumns, usual: Any
) -> Iterator[Any]:
    if steps and isinstance(steps[-1], str):
        yield ABSENT
    for form in forms:
        for name in sorted(columns) or [""]:
            yield from edge_values(form, targets.columns.get(name), targets.limits.get(name, ""))
        if type_of(form) == "object":
            yield from _objects(schema, form, usual if isinstance(usual, dict) else {})
    if steps and forms == [{}] and _is_listed(schema, steps):  # of any type
        yield from (None, "a")


def _objects(schema: ReplySchema, form: Schema, usual: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield an object of this form with its required fields only, and one that also has the fields that are read.

    The usual values stay wherever the form allows them, since they are known to fit.
    """

    def value_of(name: str) -> Any:
        part = part_of(form, name) or True
        is_kept = name in usual and schema.allows(part, usual[name])
        return usual[name] if is_kept else ValueMaker(schema, 1).value(part, WantedTree())

    bare = {name: value_of(name) for name in form.get("required", [])}
    yield bare
    yield bare | {name: value_of(name) for name in usual if part_of(form, name) is not False}


def _is_required(schema: ReplySchema, steps: Steps) -> bool:
    holders, _ = schema.forms_at(steps[:-1])
    objects = [form for form in holders if type_of(form) != "null"]
    return bool(steps and objects) and all(steps[-1] in form.get("required", []) for form in objects)


def _is_listed(schema: ReplySchema, steps: Steps) -> bool:
    holders, _ = schema.forms_at(steps[:-1])
    return any(steps[-1] in form.get("properties", {}) for form in holders)
