"""A reply's schema: validating with it, and seeing what it allows at a path."""

from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import islice
from typing import Any

import jsonschema_rs

from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Fault, Position
from pytest_haulwork.core.masking import excerpt, show
from pytest_haulwork.definitions.reads import Steps
from pytest_haulwork.schemas.bundle import Bundle, Schema

_MAX_FORMS = 24
_MAX_NESTING = 12
_TIGHTER = {
    **dict.fromkeys(["minimum", "exclusiveMinimum", "minLength", "minItems"], max),
    **dict.fromkeys(["maximum", "exclusiveMaximum", "maxLength", "maxItems"], min),
}
_COMBINING = ("$ref", "allOf", "anyOf", "oneOf", "if", "then", "else", "$defs")
_IMPLIED_TYPES = {"properties": "object", "required": "object", "items": "array", "maxLength": "string"}


class ReplySchema:
    def __init__(self, bundle: Bundle, where: Position) -> None:
        self.root, self.unchecked, self.where = bundle.schema, bundle.unchecked, where
        self._forms: dict[int, tuple[Any, list[Schema]]] = {}
        self._validators: dict[int, tuple[Any, jsonschema_rs.Validator]] = {}

    @cached_property
    def validator(self) -> jsonschema_rs.Validator:
        try:
            return _compiled(self.root)
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            path = "/".join(map(str, getattr(error, "instance_path", [])))
            reason = str(error).splitlines()[0].replace(_PLACEHOLDER, show(getattr(error, "instance", "a value"), 80))
            message = f"the schema is invalid{f' at {path}' if path else ''}: {excerpt(reason, 300)}"
            raise Fault(self.where, message, "correct the schema") from None

    def allows(self, form: Any, value: Any) -> bool:
        if not isinstance(form, dict):
            return form is not False
        if id(form) not in self._validators:
            self._validators[id(form)] = form, _compiled({**form, "$defs": self.root["$defs"]})
        return self._validators[id(form)][1].is_valid(value)

    def mismatches(self, value: Any, most: int, is_exempt: Callable[[list[Any]], bool]) -> list[str]:
        if self.validator.is_valid(value):
            return []
        return list(islice(self._explained(value, is_exempt), most + 1))

    def _explained(self, value: Any, is_exempt: Callable[[list[Any]], bool]) -> Iterator[str]:
        # The validator gathers all errors before it gives one, so a long list is narrowed down first.
        errors = self.validator.iter_errors(value) if len(jsontext.dumps(value)) < 2**20 else self._first_error(value)
        seen = set()
        for error in map(_deepest, errors):
            path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in error.instance_path)
            if (kind := tuple(error.schema_path)) not in seen and not is_exempt(error.instance_path):
                seen.add(kind)
                message = error.message.replace(_PLACEHOLDER, show(_at(value, error.instance_path), 80))
                yield f"{path.removeprefix('.') or 'the reply'}: {excerpt(message, 300)}"

    def _first_error(self, value: Any) -> Iterator[jsonschema_rs.ValidationError]:
        try:
            self.validator.validate(value)
        except jsonschema_rs.ValidationError as error:
            yield error

    def forms(self, schema: Any, depth: int = 0) -> list[Schema]:
        """The alternatives that a schema allows, each free of references and combinations, with at most one `type`."""
        if not isinstance(schema, dict) or depth > _MAX_NESTING:
            return [] if schema is False else [{}]
        if id(schema) not in self._forms:
            self._forms[id(schema)] = schema, self._flattened(schema, depth)
        return self._forms[id(schema)][1]

    def _flattened(self, schema: Schema, depth: int) -> list[Schema]:
        own = {key: value for key, value in schema.items() if key not in _COMBINING}
        types = own.get("type")
        factors = [[own | {"type": name} for name in types] if isinstance(types, list) else [own]]
        if types is None and "items" in own and "properties" not in own:
            # Without a `type` this allows objects too, and some documents, Slack's for one, describe them so.
            members = (form for part in own.get("prefixItems", [own["items"]]) for form in self.forms(part, depth + 1))
            factors[0] += [form for form in members if type_of(form) == "object"]
        if "$ref" in schema:
            factors.append(self.forms(self.root["$defs"][schema["$ref"].rpartition("/")[2]], depth + 1))
        factors += [self.forms(part, depth + 1) for part in schema.get("allOf", [])]
        for key in ("anyOf", "oneOf"):
            if key in schema:
                factors.append([form for part in schema[key] for form in self.forms(part, depth + 1)])
        if schema.get("if") == {"type": "null"} and "then" not in schema:
            factors.append([*self.forms(schema.get("else"), depth + 1), {"type": "null"}])
        elif "if" in schema:
            factors.append([form for key in ("then", "else") for form in self.forms(schema.get(key), depth + 1)])
        forms: list[Schema] = [{}]
        for factor in factors:
            merged = (_merged(form, other) for form in forms for other in factor)
            forms = list(islice((form for form in merged if form is not None), _MAX_FORMS))
        return sorted(forms, key=lambda form: form.get("type") == "null")

    def forms_at(self, steps: Steps) -> tuple[list[Schema], int]:
        """What may stand at a path, and how many steps were taken: fewer where the schema has no such place."""
        forms = self.forms(self.root)
        for depth, step in enumerate(steps):
            inner = [found for form in forms for found in self.forms(part_of(form, step))][:_MAX_FORMS]
            if not inner:
                return forms, depth
            forms = inner
        return forms, len(steps)


def type_of(form: Schema) -> str | None:
    implied = (name for key, name in _IMPLIED_TYPES.items() if key in form)
    return form.get("type") or next(implied, None)


def part_of(form: Schema, step: str | int) -> Any:
    """The schema one step inside. False where the form lists its fields without this one, or is of another type."""
    if type_of(form) not in (None, "array" if isinstance(step, int) else "object"):
        return False
    if isinstance(step, int):
        return form["prefixItems"][step] if 0 <= step < len(form.get("prefixItems", [])) else form.get("items", True)
    properties = form.get("properties", {})
    if step in properties:
        return properties[step]
    patterns = form.get("patternProperties", {})
    matching = (part for pattern, part in patterns.items() if _compiled({"pattern": pattern}).is_valid(step))
    return next(matching, form.get("additionalProperties", not properties or step in form.get("required", [])))


_PLACEHOLDER = "\0value\0"


def _compiled(schema: Schema) -> jsonschema_rs.Validator:
    """Messages get a placeholder for the value, which is then masked and shortened here."""
    return jsonschema_rs.Draft202012Validator(schema, validate_formats=False, mask=_PLACEHOLDER)


def _at(value: Any, path: list[str | int]) -> Any:
    for step in path:
        value = value.get(str(step)) if isinstance(value, dict) else value and value[int(step)]
    return value


def _deepest(error: jsonschema_rs.ValidationError) -> jsonschema_rs.ValidationError:
    """Of anyOf's and oneOf's branches, the one that got furthest is most likely the one meant."""
    branches = error.kind.as_dict().get("context") if error.kind.name in ("anyOf", "oneOf") else None
    inner = [branch[0] for branch in branches or [] if branch]
    if not inner or len(inner) < len(branches or []):
        return error
    return _deepest(max(inner, key=lambda cause: (len(cause.instance_path), cause.kind.name != "type")))


def _merged(one: Schema, other: Schema) -> Schema | None:
    """Both at once; None where their types exclude each other."""
    merged = one | other
    for key in one.keys() & other.keys():
        first, second = one[key], other[key]
        if key == "type" and first != second:
            if {first, second} != {"integer", "number"}:
                return None
            merged[key] = "integer"
        elif key == "properties":
            merged[key] = (
                first | second | {name: {"allOf": [first[name], second[name]]} for name in first if name in second}
            )
        elif key == "required":
            merged[key] = list(dict.fromkeys([*first, *second]))
        elif key == "items":
            merged[key] = {"allOf": [first, second]}
        elif key == "enum":
            merged[key] = [value for value in first if value in second]
        elif key in _TIGHTER:
            merged[key] = _TIGHTER[key](first, second)
    return merged
