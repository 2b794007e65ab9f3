"""Columns for the fields that a schema describes or replies hold."""

import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from msgspec import Struct

from pytest_haulwork.definitions.reads import Steps
from pytest_haulwork.schemas.forms import type_of
from pytest_haulwork.schemas.keywords import Schema
from pytest_haulwork.schemas.replyschema import ReplySchema
from pytest_haulwork.tables.isotime import parse_moment

_MAX_DEPTH = 3
_BY_FORMAT = {"date": "date", "date-time": "timestamptz", "uuid": "uuid"}
_BY_JSON_TYPE = {"integer": "int", "number": "decimal", "boolean": "bool", "string": "text"}


class Field(Struct, frozen=True):
    keys: tuple[str, ...]
    type: str  # as `cols` writes it

    @property
    def path(self) -> str:
        plain = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
        return ".".join(
            key if plain.fullmatch(key) else '"' + re.sub(r'(["\\])', r"\\\1", key) + '"' for key in self.keys
        )

    @property
    def name(self) -> str:
        words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|\W+", "_", "_".join(self.keys)).strip("_").lower() or "value"
        is_unfit = words[0].isdigit() or words in ("cmax", "cmin", "ctid", "tableoid", "xmax", "xmin")
        return (f"f_{words}" if is_unfit else words).encode()[:50].decode(errors="ignore")


def fields_in_values(records: list[Any], keys: tuple[str, ...] = ()) -> Iterator[Field]:
    objects = [record for record in records if isinstance(record, dict)]
    for key in dict.fromkeys(key for record in objects for key in record):
        values = [record[key] for record in objects if record.get(key) is not None]
        if values and all(value and isinstance(value, dict) for value in values) and len(keys) < _MAX_DEPTH:
            yield from fields_in_values(values, (*keys, key))
        elif values and all(isinstance(value, list) for value in values):
            yield Field(
                (*keys, key), _list_of({_type_of_value(item) for value in values for item in value if item is not None})
            )
        else:
            yield Field((*keys, key), _common(set(map(_type_of_value, values))))


def fields_in_schema(schema: ReplySchema, steps: Steps, keys: tuple[str, ...] = ()) -> Iterator[Field]:
    for key in dict.fromkeys(key for form in _forms(schema, steps) for key in form.get("properties", {})):
        forms = _forms(schema, (*steps, key))
        if forms and all(form.get("properties") for form in forms) and len(keys) < _MAX_DEPTH:
            yield from fields_in_schema(schema, (*steps, key), (*keys, key))
        elif forms and all(type_of(form) == "array" for form in forms):
            yield Field((*keys, key), _list_of(set(map(_type_of_form, _forms(schema, (*steps, key, 0))))))
        else:
            yield Field((*keys, key), _common(set(map(_type_of_form, forms))))


def _forms(schema: ReplySchema, steps: Steps) -> list[Schema]:
    forms, depth = schema.forms_at(steps)
    return [form for form in forms if form.get("type") != "null"] if depth == len(steps) else []


def _type_of_form(form: Schema) -> str:
    if "enum" in form and not type_of(form):
        return _common({_type_of_value(value) for value in form["enum"] if value is not None})
    return _BY_FORMAT.get(form.get("format", "")) or _BY_JSON_TYPE.get(type_of(form) or "", "jsonb")


def _type_of_value(value: Any) -> str:
    if not isinstance(value, str):
        is_huge = type(value) is int and abs(value) >= 2**63
        return "decimal" if is_huge else {bool: "bool", int: "int", Decimal: "decimal"}.get(type(value), "jsonb")
    if value[4:5] == "-" and parse_moment("timestamp", value):
        return (
            "date" if len(value) == 10 else "timestamptz" if re.search(r"Z|[-+]\d\d:?\d*$", value[11:]) else "timestamp"
        )
    return "text"


def _common(types: set[str]) -> str:
    if len(types) == 1:
        return types.pop()
    return "decimal" if types == {"int", "decimal"} else "jsonb" if "jsonb" in types else "text"


def _list_of(types: set[str]) -> str:
    item = _common(types) if types else "jsonb"
    return item if item == "jsonb" else f"{item if item in ('int', 'decimal', 'bool') else 'text'}[]"
