"""The fields that a schema describes or replies hold, each with the column type that suits it."""

import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from pytest_haulwork.contracts.schemas.forms import Schema, is_null, listed_values, type_of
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
        """Whether the field holds a single value, and neither an object nor a list."""
        return self.type != "jsonb" and not self.type.endswith("[]")

    def with_inner_fields(self) -> Iterator["RecordField"]:
        """Yield this field and all the fields inside it."""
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


def fields_in_schema(schema: ReplySchema, steps: Steps) -> tuple[RecordField, ...]:
    """Return the fields that a schema gives the records at a path."""
    forms, depth = schema.forms_at(steps)
    objects = [form for form in forms if type_of(form) == "object"] if depth == len(steps) else []
    return _SchemaReader(schema, steps).fields_of(objects, RecordField(keys=(), type="jsonb", is_promised=True), [])


def pair_in_schema(schema: ReplySchema, to_map: Steps) -> tuple[RecordField, ...]:
    """Return the key and the value of the pairs that `items` makes of the schema's map at a path."""
    maps, _ = schema.forms_at(to_map)
    entry = next((name for form in maps for name in form.get("properties", {})), "any key")
    forms, depth = schema.forms_at((*to_map, entry))
    if depth <= len(to_map):
        return ()
    value = _SchemaReader(schema, (*to_map, entry)).field((), forms, is_required=True, above=[])
    return RecordField(keys=(0,), type="text", is_promised=True), _with_prefix(value, (1,))


def pair_in_values(pairs: list[Any]) -> tuple[RecordField, ...]:
    """Return the key and the value of the pairs that `items` has made of a map."""
    return RecordField(keys=(0,), type="text"), field_of_values((1,), [value for _, value in pairs])


def _as_optional(field: RecordField) -> RecordField:
    return replace(field, may_be_absent=True, fields=tuple(map(_as_optional, field.fields)))


def _with_prefix(field: RecordField, start: Steps) -> RecordField:
    return replace(
        field, keys=(*start, *field.keys), fields=tuple(_with_prefix(inner, start) for inner in field.fields)
    )


class _SchemaReader:
    """Reads the fields of the records at one path of a schema."""

    def __init__(self, schema: ReplySchema, record: Steps) -> None:
        self._schema = schema
        self._record = record

    def fields_of(self, objects: list[Schema], holder: RecordField, above: list[set[str]]) -> tuple[RecordField, ...]:
        """Return the fields of some object forms. `above` has the field names of each object on the way here."""
        names = _names_in(objects)
        fields = []
        for name in names:
            is_required = all(name in form.get("required", []) for form in objects)
            keys = (*holder.keys, name)
            forms, depth = self._schema.forms_at((*self._record, *keys))
            is_sent = depth == len(self._record) + len(keys) and not any(form.get("writeOnly") for form in forms)
            if is_sent:
                field = self.field(
                    keys, forms, is_required=holder.is_promised and is_required, above=[*above, set(names)]
                )
                fields.append(field if is_required else _as_optional(field))
        return tuple(fields)

    def field(self, keys: Steps, forms: list[Schema], *, is_required: bool, above: list[set[str]]) -> RecordField:
        is_promised = is_required and not any(self._schema.allows(form, None) for form in forms)
        forms = [form for form in forms if not is_null(form)]
        types = set(map(type_of, forms))
        if types == {"array"}:
            items = [form for form in self._schema.forms_at((*self._record, *keys, 0))[0] if not is_null(form)]
            has_objects = any(type_of(form) == "object" for form in items)
            item_type = _list_of(set(map(self._type_of, items)))
            return RecordField(keys=keys, type=item_type, is_promised=is_promised, lists_objects=has_objects)
        field = RecordField(keys=keys, type=_common_type(set(map(self._type_of, forms))), is_promised=is_promised)
        if types != {"object"} or len(keys) > _MAX_DEPTH:
            return field
        is_recursive = set(_names_in(forms)) in above
        return replace(field, is_recursive=is_recursive, fields=self.fields_of(forms, field, above))

    def _type_of(self, form: Schema) -> str:
        if type_of(form) == "string" and "pattern" in form and "format" not in form:  # as Pydantic describes a Decimal
            takes_numbers = all(self._schema.allows(form, text) for text in ("1", "1.5"))
            if takes_numbers and not any(self._schema.allows(form, text) for text in _NO_NUMBERS):
                return "decimal"
        return _type_of_form(form)


def _names_in(objects: list[Schema]) -> list[str]:
    return list(dict.fromkeys(name for form in objects for name in form.get("properties", {})))


def _type_of_form(form: Schema) -> str:
    kind = type_of(form)
    if kind is None and (values := listed_values(form)):
        return _common_type({_type_of_value(value) for value in values if value is not None})
    if kind == "string":
        return _BY_STRING_FORMAT.get(form.get("format", ""), "text")
    is_huge = max(abs(form.get("maximum", 0)), abs(form.get("minimum", 0))) > 2**63 or form.get("format") == "uint64"
    if kind == "integer" and is_huge:
        return "decimal"
    return _BY_JSON_TYPE.get(kind or "", "jsonb")


def _type_of_value(value: Any) -> str:
    if isinstance(value, str):
        return _type_of_text(value)
    if type(value) is int and abs(value) >= 2**63:
        return "decimal"
    return _BY_PYTHON_TYPE.get(type(value), "jsonb")


def _type_of_text(text: str) -> str:
    if _UUID.fullmatch(text):
        return "uuid"
    reading = read_moment(text) if text[4:5] == "-" else None
    if reading is None:
        return "text"
    if len(text) == len("2026-01-01"):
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
