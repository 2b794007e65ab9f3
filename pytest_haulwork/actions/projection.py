"""Decoding only the fields that `cols` reads, which takes a large load half the time."""

from collections.abc import Callable
from decimal import Decimal
from typing import Any, TypedDict

import msgspec

from pytest_haulwork.columns.documents import JSON
from pytest_haulwork.definitions.actions.jsonload import Column, JsonLoad
from pytest_haulwork.definitions.paths import json_path
from pytest_haulwork.definitions.reads import spelled
from pytest_haulwork.tables.table import TableColumn


def projecting_decoder(
    load: JsonLoad, targets: dict[str, TableColumn], watch_fraction: Callable[[str], Decimal] | None
) -> msgspec.json.Decoder[Any] | None:
    """None where a path may read any field.

    A field that goes whole into jsonb stays undecoded, unless `watch_fraction` must see each number.
    """
    if load.extract is not None:
        return None
    fields: dict[str, Any] = {}
    for column in load.value_columns:
        if column.origin != "data":
            continue
        keys = _keys_of(column)
        if not keys:
            return None
        is_passed_on = len(keys) == 1 and _takes_json_text(column, targets[column.name]) and not watch_fraction
        is_needed_elsewhere = fields.get(keys[0]) is Any
        fields[keys[0]] = msgspec.Raw if is_passed_on and not is_needed_elsewhere else Any
    record: Any = TypedDict("record", fields, total=False)  # type: ignore[misc]
    # Whatever is no object is decoded as it is, to be refused with its value.
    other = str | int | float | bool | None
    return msgspec.json.Decoder(list[record | list[Any] | other] | record | other, float_hook=watch_fraction or Decimal)


def _keys_of(column: Column) -> list[str]:
    """The keys of a path such as `a.b`; none for any other."""
    reads = json_path(column.path).reads if column.path else ()
    if len(reads) != 1 or spelled(reads[0].steps) != column.path or "*" in column.path:
        return []
    keys = [step for step in reads[0].steps if isinstance(step, str)]
    return keys if len(keys) == len(reads[0].steps) else []


def _takes_json_text(column: Column, target: TableColumn) -> bool:
    return column.type.converter is JSON and not column.type.is_array and target.base == "jsonb"
