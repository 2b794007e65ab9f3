"""Where the present `cols` and `pkcols` disagree with what is known of the records."""

from collections.abc import Iterator
from contextlib import suppress

from pytest_haulwork.contracts.schemas.fields import RecordField
from pytest_haulwork.core.findings import Finding, suggest
from pytest_haulwork.definitions.actions import Column, JsonLoad
from pytest_haulwork.definitions.columns.documents import JSON
from pytest_haulwork.definitions.columns.types import column_type
from pytest_haulwork.definitions.expressions.paths import SEARCH_ERRORS, json_path
from pytest_haulwork.definitions.expressions.reads import Read
from pytest_haulwork.generators.infer.evidence import Evidence
from pytest_haulwork.generators.infer.keys import tells_apart


def conflicts(load: JsonLoad, evidence: Evidence) -> Iterator[Finding]:
    """Yield a finding for each column whose path or type the evidence contradicts, and for a key that repeats."""
    for column in load.columns:
        with suppress(*SEARCH_ERRORS):
            reads = json_path(column.path).reads if column.path else ()
            found = (_column_conflict(column, read, evidence) for read in reads)
            if first := next(filter(None, found), None):
                yield first
    with suppress(*SEARCH_ERRORS):
        yield from _key_conflicts(load, evidence)


def _column_conflict(column: Column, read: Read, evidence: Evidence) -> Finding | None:
    level = evidence.level(column.origin)
    fields = {inner.keys: inner for field in level.fields for inner in field.with_inner_fields()}
    leaves = [field for field in fields.values() if not field.fields]
    field = next((field for keys, field in fields.items() if keys == read.steps), None)
    if field is None:
        if not fields or any(read.steps[: len(leaf.keys)] == leaf.keys for leaf in leaves):
            return None
        message = f"column `{column.name}` reads `{column.path}`, which is not in {evidence.source}"
        remedy = suggest(column.data, (leaf.path for leaf in leaves), "correct it")
        return Finding(column.source.at("data"), message, remedy)
    if not read.is_result or _fits(field, column):
        return None
    message = f"column `{column.name}` has `type: {column.type.name}`, but `{column.path}` is {field.type}"
    return Finding(column.source.at("type"), message, f"use `type: {field.type}`")


def _fits(field: RecordField, column: Column) -> bool:
    declared = column.type
    if field.is_guessed or declared.format:
        return True
    if not declared.is_array and (declared.kind.takes_any_text or declared.kind is JSON):
        return True
    inferred = column_type(field.type)
    return inferred.is_array == declared.is_array and declared.kind.holds(inferred.kind)


def _key_conflicts(load: JsonLoad, evidence: Evidence) -> Iterator[Finding]:
    key = [column for column in load.columns if column.name in load.keys]
    origin = "extract" if load.extract else "data"
    paths = [column.path for column in key if column.origin == origin and column.path]
    if key and not tells_apart(paths, evidence.level(origin).each_list):
        message = f"`pkcols` do not tell rows apart: in {evidence.source}, the key is missing or repeats"
        yield Finding(load.source.at("pkcols"), message, "add a column that tells them apart to `pkcols`")
