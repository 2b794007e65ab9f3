"""The fields that a schema describes or replies hold, each with the column type that suits it."""

import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from pytest_haulwork.contracts.schemas.forms import Schema, field_names, is_null, listed_values, type_of
from pytest_haulwork.contracts.schemas.replyschema import ReplySchema
from pytest_haulwork.definitions.columns.moments import read_moment
from pytest_haulwork.definitions.expressions.reads import Steps, as_jmespath

_MAX_DEPTH = 3
NUMBER_FORMATS = {"decimal": "decimal", "double": "decimal", "float": "decimal", "int32": "int", "int64": "int"}
_BY_STRING_FORMAT = {"date": "date", "date-time": "timestamptz", "uuid": "uuid", **NUMBER_FORMATS}
_BY_JSON_TYPE = {"integer": "int", "number": "decimal", "boolean": "bool", "string": "text"}
_BY_PYTHON_TYPE = {bool: "bool", int: "int", Decimal: "decimal"}
_NO_NUMBERS = ("", "a", "-", ".", "1.2.3", "1,5", "1-1", "1 1")
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_SYSTEM_COLUMNS = ("cmax", "cmin", "ctid", "tableoid", "xmax", "xmin")


class RecordField(Struct, frozen=True, kw_only=True):
    """A field of a record, with the type and the name that a column for it would get."""

    keys: Steps  # a number is an index in a pair of `items`
    type: str  # as `cols` writes it
    is_promised: bool = False  # a schema says that every record has a value here
    may_be_absent: bool = False  # a schema does not require it
    is_guessed: bool = False  # no value was seen
    lists_objects: bool = False
    is_recursive: bool = False  # an object like one that holds it
    fields: tuple["RecordField", ...] = ()  # of an object

    @property
    def path(self) -> str:
        """The JMESPath from the record to the field."""
        steps = (f"[{key}]" if isinstance(key, int) else f".{as_jmespath((key,))}" for key in self.keys)
        return "".join(steps).removeprefix(".") or "@"

    @property
    def word(self) -> str:
        """The field's own key, in snake case."""
        return snake_case(str(self.keys[-1])) if self.keys else ""

    @property
    def name(self) -> str:
        """A name for the field's column, made of all its keys."""
        names = [key for key in self.keys if isinstance(key, str)]
        words = snake_case("_".join(names)) or ("key" if self.keys == (0,) else "value")
        if words[0].isdigit() or words in _SYSTEM_COLUMNS:
            words = f"f_{words}"
        return words.encode()[:50].decode(errors="ignore")

    @property
    def is_scalar(self) -> bool:
        return self.type != "jsonb" and not self.type.endswith("[]")

    def with_inner_fields(self) -> Iterator["RecordField"]:
        yield self
        for field in self.fields:
            yield from field.with_inner_fields()


def snake_case(name: str) -> str:
    """Return a name in lower case with _ between its words, as `first_name` for `firstName`."""
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|\W+", "_", name).strip("_").lower()


def fields_in_values(records: list[Any], keys: Steps = ()) -> tuple[RecordField, ...]:
    """Return the fields that any of the records has. `keys` lead to those records."""
    objects = [record for record in records if isinstance(record, dict)]
    names = dict.fromkeys(name for record in objects for name in record)
    return tuple(field_of_values((*keys, name), [record.get(name) for record in objects]) for name in names)


def field_of_values(keys: Steps, seen: list[Any]) -> RecordField:
    """Return the field at `keys`, with a type that suits all the values that were seen there."""
    values = [value for value in seen if value is not None]
    if not values:
        return RecordField(keys=keys, type="text", is_guessed=True)
    if all(isinstance(value, dict) for value in values):
        inner = fields_in_values(values, keys) if len(keys) <= _MAX_DEPTH else ()
        return RecordField(keys=keys, type="jsonb", fields=inner)
    if all(isinstance(value, list) for value in values):
        items = [item for value in values for item in value if item is not None]
        has_objects = any(isinstance(item, dict) for item in items)
        return RecordField(keys=keys, type=_list_of(set(map(_type_of_value, items))), lists_objects=has_objects)
    return RecordField(keys=keys, type=_common_type(set(map(_type_of_value, values))))


def pair_in_values(pairs: list[Any]) -> tuple[RecordField, ...]:
    """Return the key and the value of the pairs that `items` has made of a map."""
    return RecordField(keys=(0,), type="text"), field_of_values((1,), [value for _, value in pairs])


def fields_in_schema(schema: ReplySchema, steps: Steps) -> tuple[RecordField, ...]:
    """Return the fields that a schema gives the records at a path."""
    objects = [form for form in schema.forms_of(steps) if type_of(form) == "object"]
    return _inner_fields(schema, steps, objects, RecordField(keys=(), type="jsonb", is_promised=True), above=[])


def pair_in_schema(schema: ReplySchema, to_map: Steps) -> tuple[RecordField, ...]:
    """Return the key and the value of the pairs that `items` makes of the schema's map at a path."""
    to_value = (*to_map, next(iter(field_names(schema.forms_of(to_map))), "any key"))
    if not schema.forms_of(to_value):
        return ()
    value = _described(schema, to_value, RecordField(keys=(1,), type="", is_promised=True), above=[])
    return RecordField(keys=(0,), type="text", is_promised=True), value


def _inner_fields(
    schema: ReplySchema, steps: Steps, objects: list[Schema], holder: RecordField, above: list[set[str]]
) -> tuple[RecordField, ...]:
    """Return the fields of the object forms at `steps`. `above` has the field names of each object on the way here."""
    names = field_names(objects)
    fields = []
    for name in names:
        forms = schema.forms_of((*steps, name))
        if forms and not any(form.get("writeOnly") for form in forms):
            is_required = all(name in form.get("required", []) for form in objects)
            field = RecordField(
                keys=(*holder.keys, name),
                type="",
                is_promised=holder.is_promised and is_required,
                may_be_absent=holder.may_be_absent or not is_required,
            )
            fields.append(_described(schema, (*steps, name), field, [*above, set(names)]))
    return tuple(fields)


def _described(schema: ReplySchema, steps: Steps, field: RecordField, above: list[set[str]]) -> RecordField:
    """Return a field with what its own schema adds: its type, its inner fields, and whether it may be null."""
    forms = schema.forms_of(steps)
    if field.is_promised and any(schema.allows(form, None) for form in forms):
        field = replace(field, is_promised=False)
    forms = [form for form in forms if not is_null(form)]
    types = set(map(type_of, forms))
    if types == {"array"}:
        items = [form for form in schema.forms_at((*steps, 0))[0] if not is_null(form)]
        item_type = _list_of({_type_of_form(schema, form) for form in items})
        return replace(field, type=item_type, lists_objects=any(type_of(form) == "object" for form in items))
    field = replace(field, type=_common_type({_type_of_form(schema, form) for form in forms}))
    if types != {"object"} or len(above) > _MAX_DEPTH:
        return field
    is_recursive = set(field_names(forms)) in above
    return replace(field, is_recursive=is_recursive, fields=_inner_fields(schema, steps, forms, field, above))


def _type_of_form(schema: ReplySchema, form: Schema) -> str:
    kind = type_of(form)
    if kind is None and (values := listed_values(form)):
        return _common_type({_type_of_value(value) for value in values if value is not None})
    if kind == "string" and "pattern" in form and "format" not in form:  # as Pydantic describes a Decimal
        takes_numbers = all(schema.allows(form, text) for text in ("1", "1.5"))
        return "decimal" if takes_numbers and not any(schema.allows(form, text) for text in _NO_NUMBERS) else "text"
    if kind == "string":
        return _BY_STRING_FORMAT.get(form.get("format", ""), "text")
    is_huge = max(abs(form.get("maximum", 0)), abs(form.get("minimum", 0))) > 2**63 or form.get("format") == "uint64"
    return "decimal" if kind == "integer" and is_huge else _BY_JSON_TYPE.get(kind or "", "jsonb")


def _type_of_value(value: Any) -> str:
    if type(value) is int and abs(value) >= 2**63:
        return "decimal"
    if not isinstance(value, str):
        return _BY_PYTHON_TYPE.get(type(value), "jsonb")
    if _UUID.fullmatch(value):
        return "uuid"
    reading = read_moment(value) if value[4:5] == "-" else None
    if reading is None:
        return "text"
    if len(value) == len("2026-01-01"):
        return "date"
    return "timestamp" if reading.offset is None else "timestamptz"


def _common_type(types: set[str]) -> str:
    """Return a column type that holds the values of all these types."""
    if len(types) == 1:
        return next(iter(types))
    if types == {"int", "decimal"}:
        return "decimal"
    return "jsonb" if "jsonb" in types else "text"


def _list_of(types: set[str]) -> str:
    item = _common_type(types) if types else "jsonb"
    if item == "jsonb":
        return item
    return f"{item}[]" if item in ("int", "decimal", "bool") else "text[]"
