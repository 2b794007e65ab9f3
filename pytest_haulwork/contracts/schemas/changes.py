"""What a new version of a schema changes in the fields that a task reads."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from msgspec import Struct

from pytest_haulwork.contracts.drift.summary import type_change, unfit_types
from pytest_haulwork.contracts.schemas.documents import Unchecked
from pytest_haulwork.contracts.schemas.fields import NUMBER_FORMATS
from pytest_haulwork.contracts.schemas.forms import is_null, listed_values, type_of
from pytest_haulwork.contracts.schemas.replyschema import ReplySchema
from pytest_haulwork.contracts.schemas.sources import Contracts, Reader, readers_of
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Fault, Finding, listing
from pytest_haulwork.core.masking import show
from pytest_haulwork.definitions.actions import Column
from pytest_haulwork.definitions.analysis.feeds import ITEM
from pytest_haulwork.definitions.columns.numbers import BOOL, DECIMAL, INT, parse_number
from pytest_haulwork.definitions.columns.texts import TEXT
from pytest_haulwork.definitions.expressions.paths import PathError
from pytest_haulwork.definitions.expressions.reads import Steps, as_jmespath
from pytest_haulwork.definitions.expressions.templates import TemplateError
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.restapi import RestApi
from pytest_haulwork.rules.codes import rule, with_ignore_hint

_EXAMPLES = {"string": "", "integer": 0, "number": 0, "boolean": True, "object": {}, "array": []}
_NUMERALS = ["1.50", *("1" * length for length in range(1, 21))]


class SchemaVersion(Struct, frozen=True):
    """A task, with the schemas that it has at one time."""

    files: TaskFiles
    contracts: Contracts


class SchemaChange(Struct, frozen=True):
    """A change to a field that a task reads. It has a finding if the task would now store something else."""

    text: str
    finding: Finding | None = None


class _Field(Struct, frozen=True):
    """What a schema says of a field that is read, or of an object on the way to one."""

    reader: Reader
    steps: Steps
    types: set[str]  # as `jsontext.kind_of` names them; none if the schema allows any
    values: list[Any] | None  # those that its `enum` lists, or None if it allows others too
    text_formats: set[str | None]
    is_whole_number: bool
    is_nullable: bool
    is_required: bool
    takes_numerals: bool  # whether a text such as "15" may stand there


def schema_changes(old: SchemaVersion, new: SchemaVersion, source: str) -> list[SchemaChange]:
    """Return what differs for the fields that both versions read. `source` names the new schema in messages."""
    changes: dict[str, SchemaChange] = {}
    earlier = old.files.task.fetches
    for position, fetch in enumerate(new.files.task.fetches):
        # An action's earlier self has the same path, or else the same position.
        in_position = [earlier[position]] if len(earlier) == len(new.files.task.fetches) else []
        same = [other for other in (*in_position, *earlier) if other.request.path.value == fetch.request.path.value]
        if not (old_fetch := next(iter(same + in_position), None)):
            continue
        with suppress(Fault, Unchecked, PathError, TemplateError):  # other rules report these
            before = _fields(old, old_fetch)
            for key, after in _fields(new, fetch).items():
                for change in _changes(before[key], after, source) if key in before else ():
                    changes.setdefault(change.text, change)
    return list(changes.values())


def _fields(version: SchemaVersion, fetch: RestApi) -> dict[object, _Field]:
    """Return the fields that each schema of an action describes, by their schema, their reader and their path."""
    fields: dict[object, _Field] = {}
    for schema, from_openapi in version.contracts.success_schemas(version.files, fetch):
        for reader in readers_of(version.files, fetch, schema):
            feed = reader.feed
            holds_items = feed.column and feed.column.type.is_array and not feed.read.in_list
            steps = (*feed.steps, ITEM) if holds_items else feed.steps
            for depth in range(feed.origin_depth + 1, len(steps) + 1):
                if schema.forms_of(steps[:depth]):
                    key = (from_openapi, reader.name, steps[feed.origin_depth : depth])
                    fields[key] = _field(schema, reader, steps[:depth])
    return fields


def _field(schema: ReplySchema, reader: Reader, steps: Steps) -> _Field:
    forms = schema.forms_of(steps)
    filled = [form for form in forms if not is_null(form)]
    examples = [listed_values(form) or [_EXAMPLES.get(type_of(form) or "")] for form in filled]
    values = [value for own in examples for value in own if value is not None]
    holders = [form for form in schema.forms_of(steps[:-1]) if not is_null(form)]
    return _Field(
        reader=reader,
        steps=steps,
        types=set() if [None] in examples else set(map(jsontext.kind_of, values)),
        values=values if all(map(listed_values, filled)) else None,
        text_formats={form.get("format") for form in filled if type_of(form) == "string"},
        is_whole_number={type_of(form) for form in filled} == {"integer"},
        is_nullable=any(is_null(form) or schema.allows(form, None) for form in forms),
        is_required=all(steps[-1] in form.get("required", ()) for form in holders),
        takes_numerals=any(schema.allows(form, text) for form in forms for text in _NUMERALS),
    )


def _changes(before: _Field, after: _Field, source: str) -> Iterator[SchemaChange]:
    reader = after.reader
    name = as_jmespath(after.steps[reader.feed.origin_depth :])
    subject = f"in {source}, `{name}`"
    if before.types and after.types - before.types:
        text = f"{subject} {type_change(before.types, after.types)}; it feeds {reader.name}"
        finding = rule("field-drift", reader.where, text, "adapt the column's path or type")
        yield SchemaChange(text, with_ignore_hint(finding, "if they still fit") if _is_unfit(before, after) else None)
        return
    words = []
    if before.is_whole_number and not (after.is_whole_number or after.values):
        words.append("may now have a fraction")
    if after.is_nullable and not before.is_nullable:
        words.append("may now be null")
    if before.is_required and not after.is_required:
        words.append("may now be absent")
    if before.values and after.values is None:
        words.append("may now have any value")
    elif before.values and (added := [value for value in after.values or () if value not in before.values]):
        words.append(f"has new values ({listing(map(show, added), 8)})")
    if words:
        yield SchemaChange(f"{subject} {' and '.join(words)}; it feeds {reader.name}")


def _is_unfit(before: _Field, after: _Field) -> bool:
    """Whether a column would store something else. One that has been changed with the schema is taken to fit."""
    feed = after.reader.feed
    column, old = feed.column, before.reader.feed.column
    if not (column and old) or (column.path, column.source.get("type")) != (old.path, old.source.get("type")):
        return False
    if len(after.steps) < len(feed.steps):
        return before.types.isdisjoint(after.types) and not feed.read.optional
    may_be_respelled = feed.read.is_result and _may_be_respelled(column, before, after)
    return bool(unfit_types(column, before.types, after.types, may_be_respelled=may_be_respelled))


def _may_be_respelled(column: Column, before: _Field, after: _Field) -> bool:
    """Whether 5 may only have become "5", or the reverse, as far as the schemas and the column tell."""
    kind = column.type.kind
    was_text = "text" in before.types
    if kind is BOOL or (was_text and kind in (INT, DECIMAL)):
        return True
    texts = before if was_text else after
    if texts.values:
        return all(parse_number(value) is not None for value in texts.values if isinstance(value, str))
    formats = texts.text_formats
    return formats <= NUMBER_FORMATS.keys() or (formats == {None} and kind is TEXT and texts.takes_numerals)
