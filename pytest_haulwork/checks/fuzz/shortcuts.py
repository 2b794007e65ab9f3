"""What makes fuzz quick without losing a finding.

Hypothesis leaves out the fields whose edge values are sure to show every fault. And many replies are loaded at once,
to learn that each of them passes. A failure is only ever taken from a reply that was loaded alone.
"""

import re
from typing import Any

from msgspec import Struct

from pytest_haulwork.checks.fuzz.subject import FuzzSubject, ReplyField, apply_edits
from pytest_haulwork.contracts.samples.replies import value_at
from pytest_haulwork.contracts.samples.values import has_random_values
from pytest_haulwork.contracts.schemas.forms import Schema, type_of
from pytest_haulwork.core import jsontext
from pytest_haulwork.database.tables.table import TableColumn
from pytest_haulwork.definitions.actions import Column
from pytest_haulwork.definitions.columns.numbers import DECIMAL
from pytest_haulwork.definitions.columns.texts import JSON, TEXT
from pytest_haulwork.definitions.columns.types import kind_of_type
from pytest_haulwork.definitions.expressions.paths import json_path

# CHECKs such as `price >= 0 AND price < 100`, as PostgreSQL spells them, once the parentheses are gone.
_RANGE = re.compile(r"((CHECK|AND) \w+ [<>]=? '?-?[\d.]+'?(::(integer|bigint|numeric|double precision))* ?)*")

_FEWEST = 4  # replies; fewer are as quickly tried alone


def fields_to_search(subject: FuzzSubject) -> list[ReplyField]:
    """Return the fields whose values can interact, or can fail between their edges, with the objects around them."""
    rules = subject.rules
    # A field in a filter or in `deleted` decides which rows there are.
    shapes_rows = subject.load.deleted or any(field.is_leaf and not field.columns for field in subject.fields)
    if rules.has_trigger or rules.may_read_anything or shapes_rows:
        return subject.fields
    for field in subject.fields:  # with `oneOf` or `if`, a value may be valid only when another field changes too
        if not all(subject.is_valid(subject.edited(edit)) for edit in subject.edge_edits(field)):
            return subject.fields
    linked = rules.linked.union(*(key for key in rules.unique_keys if len(key) > 1))
    chosen = []
    for column in subject.load.columns:
        if column.origin not in ("data", "extract"):
            continue
        fields = [field for field in subject.fields if column.name in field.columns]
        if column.name in linked or not _edges_suffice(subject, column, fields):
            chosen += fields or subject.fields
    return [
        field
        for field in subject.fields
        if any(field.lies_in(other.steps) or other.lies_in(field.steps) for other in chosen)
    ]


def _edges_suffice(subject: FuzzSubject, column: Column, fields: list[ReplyField]) -> bool:
    """Whether a column that takes the edge values of its fields is sure to take all their other values."""
    target = subject.targets.columns.get(column.name)
    reads = json_path(column.path).reads if column.path else ()
    is_computed = len(reads) > 1 or any(read.optional or not read.is_result for read in reads)
    if target is None or is_computed:
        return False
    limits = subject.targets.limits.get(column.name, "")
    is_domain = kind_of_type(target.declared) is not target.kind
    has_own_rule = is_domain or column.name in subject.rules.contracted
    is_converted = column.type.converter not in (TEXT, target.kind)
    forms = [form for field in fields for form in field.forms] if fields else [{"type": "object"}]
    open_forms = [form for form in forms if has_random_values(form) or type_of(form) in ("object", "array")]
    if open_forms and (has_own_rule or is_converted):
        return False
    return all(_has_plain_limits(form, column, target, limits) for form in open_forms)


def _has_plain_limits(form: Schema, column: Column, target: TableColumn, limits: str) -> bool:
    """Whether the column refuses values of this form only for their length, or for lying outside a range."""
    kind = type_of(form)
    if target.kind.is_number and kind in ("integer", "number"):
        keeps_cents = target.kind is DECIMAL and (target.scale is None or target.scale >= 2)
        is_range = _RANGE.fullmatch(re.sub(r"[()]", "", limits)) is not None
        return is_range and (kind == "integer" or keeps_cents) and "multipleOf" not in form
    if limits:
        return False
    if target.kind is TEXT:
        is_any_text = kind == "string" and not form.keys() & {"pattern", "format"}
        return is_any_text or target.length is None
    return column.type.converter is JSON or (target.is_array and kind == "array")


class _Batch(Struct):
    """Replies that differ in each unique key. Each stands beside its copy that has a key of its own."""

    replies: list[tuple[Any, Any]] = []
    keys: set[str] = set()


def try_in_batches(subject: FuzzSubject, replies: list[Any]) -> None:
    """Tell the subject which of these replies pass. The others are left for it to try alone."""
    if subject.rules.may_read_anything or not subject.passes(subject.baseline):
        return
    loaded = {column.name for column in subject.load.columns}
    # A key with a column that the table fills is taken to differ anyway.
    unique = [key for key in (set(subject.load.keys), *subject.rules.unique_keys) if key and key <= loaded]
    keys = [[field for field in subject.fields if field.is_leaf and field.columns & key] for key in unique]
    decimals = {column.name for column in subject.load.columns if column.type.converter is DECIMAL}
    distinct = {jsontext.dumps(reply): reply for reply in replies if subject.is_valid(reply)}
    batches: list[_Batch] = []
    for number, reply in enumerate(distinct.values(), start=2):
        if any("," in str(value_at(reply, field.steps)) for field in subject.fields if field.columns & decimals):
            continue  # `lossy-value` would excuse "1,250" beside "1,5"
        copy = _with_own_key(subject, reply, keys, number)
        values = {repr([(field.steps, value_at(copy, field.steps)) for field in key]) for key in keys}
        batch = next((batch for batch in batches if batch.keys.isdisjoint(values)), None)
        if batch is None:
            batches.append(batch := _Batch())
        batch.replies.append((reply, copy))
        batch.keys |= values
    for batch in batches:
        _try_halving(subject, batch.replies)


def _with_own_key(subject: FuzzSubject, reply: Any, keys: list[list[ReplyField]], number: int) -> Any:
    """Return the reply with a key made from `number`. A field stays if it is being tried, or linked to another."""
    edits = []
    for field in dict.fromkeys(field for key in keys for field in key):
        is_usual = repr(value_at(reply, field.steps)) == repr(subject.usual(field))
        if is_usual and not field.columns & subject.rules.linked:
            edits.append((field, subject.make_up_value(field, number)))
    copy = apply_edits(reply, edits)
    return copy if subject.is_valid(copy) else reply


def _try_halving(subject: FuzzSubject, replies: list[tuple[Any, Any]]) -> None:
    if len(replies) < _FEWEST:
        return
    if subject.trials.load_together([copy for _, copy in replies]):
        subject.passed_in_batch.update(jsontext.dumps(reply) for reply, _ in replies)
        return
    middle = len(replies) // 2
    _try_halving(subject, replies[:middle])
    _try_halving(subject, replies[middle:])
