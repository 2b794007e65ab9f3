"""The fields that Hypothesis searches: all but those for which the edge values are sure to show every fault."""

import re

from pytest_haulwork.checks.fuzz.fields import ReplyField, apply_edits
from pytest_haulwork.checks.fuzz.subject import FuzzSubject
from pytest_haulwork.contracts.samples.values import has_random_values
from pytest_haulwork.contracts.schemas.forms import Schema, type_of
from pytest_haulwork.database.tables.table import TableColumn
from pytest_haulwork.definitions.actions import Column
from pytest_haulwork.definitions.columns.documents import JSON
from pytest_haulwork.definitions.columns.numbers import DECIMAL
from pytest_haulwork.definitions.columns.texts import TEXT
from pytest_haulwork.definitions.columns.types import kind_of_type
from pytest_haulwork.definitions.expressions.paths import json_path

# CHECKs such as `price >= 0 AND price < 100`, as PostgreSQL spells them, once the parentheses are gone.
_RANGE = re.compile(r"((CHECK|AND) \w+ [<>]=? '?-?[\d.]+'?(::(integer|bigint|numeric|double precision))* ?)*")


def fields_to_search(subject: FuzzSubject) -> list[ReplyField]:
    """Return the fields whose values can interact, or can fail between their edges, with the objects around them."""
    rules = subject.rules
    if rules.has_trigger or rules.may_read_anything or _shapes_rows(subject) or _has_conditions(subject):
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


def _shapes_rows(subject: FuzzSubject) -> bool:
    """Whether a field decides which rows there are, as one in a filter or in `deleted` does."""
    return bool(subject.load.deleted) or any(field.is_leaf and not field.columns for field in subject.fields)


def _has_conditions(subject: FuzzSubject) -> bool:
    """Whether the schema allows some edge value only when another field changes too, as with `oneOf` or `if`."""
    edits = filter(subject.allows, ((field, value) for field in subject.fields for value in field.edges))
    return not all(subject.is_valid(apply_edits(subject.baseline, [edit])) for edit in edits)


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
