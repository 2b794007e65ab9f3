"""Decoding only the fields that `cols` reads, into structs, which takes half the time of whole records as dicts."""

from collections.abc import Callable
from decimal import Decimal
from functools import partial
from operator import attrgetter
from typing import Any

import msgspec

from pytest_haulwork.core import jsontext
from pytest_haulwork.database.tables.table import TableColumn
from pytest_haulwork.definitions.actions import Column, JsonLoad
from pytest_haulwork.definitions.columns.documents import JSON
from pytest_haulwork.definitions.expressions.paths import json_path
from pytest_haulwork.definitions.expressions.reads import as_jmespath, keys_of

_SCALAR = str | int | float | bool | None


def can_project(load: JsonLoad) -> bool:
    """Whether each path into a record is a plain one, such as `a.b`."""
    return load.extract is None and all(map(_plain_path, _from_records(load)))


class Projection:
    """A decoder that keeps only the fields that `cols` reads, and the means to get their values.

    A field that goes whole into jsonb stays undecoded, unless `watch_fraction` must see each number.
    """

    def __init__(
        self, load: JsonLoad, targets: dict[str, TableColumn], watch_fraction: Callable[[str], Decimal] | None
    ) -> None:
        self._keys = {column.name: _plain_path(column) for column in _from_records(load)}
        self._attributes = {keys[0]: f"field_{index}" for index, keys in enumerate(self._keys.values())}
        types: dict[str, Any] = dict.fromkeys(self._attributes, msgspec.Raw)
        for column in _from_records(load):
            first, *inner = self._keys[column.name]
            if inner or watch_fraction or not _takes_json_text(column, targets[column.name]):
                types[first] = Any
        self._sometimes_absent: set[str] = set()
        fields = []
        for key, attribute in self._attributes.items():
            fields.append((attribute, types[key], msgspec.field(default_factory=partial(self._absent, key))))
        keys = {attribute: key for key, attribute in self._attributes.items()}
        record: Any = msgspec.defstruct("Record", fields, rename=keys, gc=False)
        self.record_type: type = record
        # What is no object is decoded as it is, to be refused with its value.
        reply = list[record | list[Any] | _SCALAR] | record | _SCALAR
        self.decoder: msgspec.json.Decoder[Any] = msgspec.json.Decoder(reply, float_hook=watch_fraction or Decimal)

    def values(self, column: Column, records: list[Any]) -> list[Any]:
        """Return what the column's path gives for each record."""
        first, *inner = self._keys[column.name]
        values = list(map(attrgetter(self._attributes[first]), records))
        if first in self._sometimes_absent:
            values = [None if value is msgspec.UNSET else value for value in values]
        return json_path(as_jmespath(tuple(inner))).search_each(values) if inner else values

    def as_object(self, record: Any) -> dict[str, Any]:
        """Return a record as a dict of the fields that it has, among those that are read."""
        fields = {key: getattr(record, attribute) for key, attribute in self._attributes.items()}
        return {key: value for key, value in fields.items() if value is not msgspec.UNSET}

    def _absent(self, key: str) -> Any:
        """Return the value for a field that a record lacks, and note that its column must be searched for it."""
        self._sometimes_absent.add(key)
        return msgspec.UNSET


def _from_records(load: JsonLoad) -> list[Column]:
    return [column for column in load.value_columns if column.origin == "data"]


def _plain_path(column: Column) -> list[str]:
    """Return the keys of a plain path such as `a.b`, and none for any other."""
    reads = json_path(column.path).reads if column.path else ()
    if len(reads) != 1 or as_jmespath(reads[0].steps) != column.path or "*" in column.path:
        return []
    keys = list(keys_of(reads[0].steps))
    needs_escapes = b"\\" in jsontext.dumps(keys)  # a struct's field cannot have such a name
    return keys if len(keys) == len(reads[0].steps) and not needs_escapes else []


def _takes_json_text(column: Column, target: TableColumn) -> bool:
    return column.type.converter is JSON and not column.type.is_array and target.base == "jsonb"
