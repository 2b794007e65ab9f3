"""What is known of an action's records: from a schema, from the recording, or from fakes."""

import re
from contextlib import suppress
from decimal import Decimal
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from pytest_haulwork.contracts.schemas.fields import (
    RecordField,
    fields_in_schema,
    fields_in_values,
    pair_in_schema,
    pair_in_values,
    snake_case,
)
from pytest_haulwork.contracts.schemas.forms import type_of
from pytest_haulwork.contracts.schemas.replyschema import ReplySchema
from pytest_haulwork.contracts.schemas.sources import Contracts, SchemaShape
from pytest_haulwork.definitions.actions import JsonLoad
from pytest_haulwork.definitions.analysis.feeds import child_steps, record_steps
from pytest_haulwork.definitions.expressions.paths import SEARCH_ERRORS, json_path
from pytest_haulwork.definitions.expressions.reads import PAIRS, Steps
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.restapi import RestApi
from pytest_haulwork.http.messages import Reply

Samples = dict[str, list[Any]]  # each scenario's replies

_WHOLE = RecordField(keys=(), type="jsonb")

# What the cells of a CSV reply may spell.
_WHOLE_NUMBER = re.compile(r"0|-?[1-9]\d{0,17}", re.ASCII)
_FRACTION = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?", re.ASCII)
_BOOLEANS = {"true": True, "false": False}
# A later value may start with a zero or hold a letter.
_CODE_WORDS = {"zip", "zipcode", "postcode", "code", "phone", "tel", "fax", "sku", "ean", "isbn", "number", "version"}


class RowLevel(Struct, frozen=True):
    """The fields and sample rows of the records, or of the children that `extract` gives."""

    fields: tuple[RecordField, ...] = ()
    lists: dict[str, list[list[Any]]] = {}  # by scenario: those of each reply, or of each parent
    is_single: bool = False  # a reply, or a parent, holds one

    def rows_of(self, scenario: str) -> list[Any]:
        return [row for rows in self.lists[scenario] for row in rows]

    @property
    def each_list(self) -> list[list[Any]]:
        """The rows of each reply or parent, from all scenarios."""
        return [rows for lists in self.lists.values() for rows in lists]

    @property
    def rows(self) -> list[Any]:
        return [row for scenario in self.lists for row in self.rows_of(scenario)]


class Evidence(Struct, frozen=True):
    """What is known of an action's records and their children, and where that comes from."""

    source: str  # for people
    records: RowLevel
    children: RowLevel
    is_described: bool = False  # by a schema
    item_name: str | None = None  # what an OpenAPI path calls the value that picks one record

    def level(self, origin: str) -> RowLevel:
        """Return the rows that a column with this `from` reads."""
        return {"data": self.records, "extract": self.children}.get(origin, RowLevel())


def from_samples(replies: dict[str, list[Reply]], files: TaskFiles, fetch: RestApi, load: JsonLoad | None) -> Evidence:
    """Return the evidence that the replies of some scenarios give."""
    samples: Samples = {scenario: [] for scenario in replies}
    for scenario, values in samples.items():
        for reply in replies[scenario]:
            with suppress(ValueError):
                values.append(_with_typed_cells(reply.json) if reply.content.format == "csv" else reply.json)
    records = _sampled_level(samples, fetch.records_path)
    children = RowLevel()
    if load and load.extract:
        children = _sampled_level({scenario: records.rows_of(scenario) for scenario in samples}, load.extract)
    return Evidence("the recording" if files.tests.recording else "the fakes", records, children)


def from_schema(
    contracts: Contracts, files: TaskFiles, fetch: RestApi, load: JsonLoad | None, sampled: Evidence
) -> Evidence | None:
    """Return the evidence that the action's schema gives, if it has one. The samples still tell which fields repeat."""
    with suppress(*SEARCH_ERRORS):
        for schema, from_openapi in contracts.success_schemas(files, fetch):
            record = record_steps(fetch, SchemaShape(schema))
            if record is None or not (records := _described_level(schema, record, sampled.records)).fields:
                continue
            children = _described_children(schema, load, record, sampled.children) if load else RowLevel()
            if not from_openapi:
                return Evidence("`response_schema`", records, children, is_described=True)
            api, operation = contracts.operation(fetch)
            assert operation
            item_name = api.item_parameter(operation)
            return Evidence("the OpenAPI document", records, children, is_described=True, item_name=item_name)
    return None


def _described_children(schema: ReplySchema, load: JsonLoad, record: Steps, sampled: RowLevel) -> RowLevel:
    if (to_map := _map_of_pairs(load.extract)) is not None:
        return RowLevel(pair_in_schema(schema, (*record, *to_map)) or sampled.fields, sampled.lists)
    child = child_steps(load, record, SchemaShape(schema))
    return _described_level(schema, child, sampled) if child else sampled


def _map_of_pairs(path: str | None) -> Steps | None:
    """The steps to the map, where a path gives its pairs."""
    results = [read.steps for read in json_path(path).reads_into_maps if read.is_result] if path else []
    return results[0][:-1] if results and results[0][-1] == PAIRS else None


def _described_level(schema: ReplySchema, steps: Steps, sampled: RowLevel) -> RowLevel:
    seen = {inner.keys: inner for field in sampled.fields for inner in field.with_inner_fields()}
    fields = tuple(_with_sampled_types(field, seen) for field in fields_in_schema(schema, steps))
    forms, depth = schema.forms_at(steps)
    if not fields and depth == len(steps) and any(type_of(form) == "object" for form in forms):
        fields = sampled.fields or (_WHOLE,)  # the schema lists none
    return RowLevel(fields, sampled.lists, is_single=not (steps and isinstance(steps[-1], int)))


def _with_sampled_types(field: RecordField, seen: dict[Steps, RecordField]) -> RecordField:
    """Correct a schema's `date-time` where the samples have no offset, as with many APIs."""
    if field.type == "timestamptz" and field.keys in seen and seen[field.keys].type == "timestamp":
        return replace(field, type="timestamp")
    return replace(field, fields=tuple(_with_sampled_types(inner, seen) for inner in field.fields))


def _sampled_level(holders: Samples, path: str | None) -> RowLevel:
    lists = {}
    is_single = True
    for scenario, values in holders.items():
        found = []
        for value in values:
            with suppress(*SEARCH_ERRORS):
                found.append(json_path(path).search(value) if path else value)
        is_single &= not any(isinstance(rows, list) for rows in found)
        lists[scenario] = [rows if isinstance(rows, list) else [rows] for rows in found if rows is not None]
    level = RowLevel(lists=lists, is_single=is_single)
    with suppress(*SEARCH_ERRORS):
        if level.rows and _map_of_pairs(path) is not None:
            return replace(level, fields=pair_in_values(level.rows))
    return replace(level, fields=fields_in_values(level.rows))


def _with_typed_cells(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return CSV rows in which a column's cells are numbers or booleans, where all of them spell one."""
    typed = [dict(row) for row in rows]
    for name in dict.fromkeys(name for row in rows for name in row):
        filled = [row for row in typed if row.get(name) is not None]
        for row, value in zip(filled, _typed_cells(name, [row[name] for row in filled]), strict=True):
            row[name] = value
    return typed


def _typed_cells(name: str, texts: list[str]) -> list[Any]:
    if all(text.lower() in _BOOLEANS for text in texts):
        return [_BOOLEANS[text.lower()] for text in texts]
    if snake_case(name).rpartition("_")[2] in _CODE_WORDS:
        return texts
    if all(map(_WHOLE_NUMBER.fullmatch, texts)):
        return list(map(int, texts))
    if all(map(_FRACTION.fullmatch, texts)):
        return list(map(Decimal, texts))
    return texts
