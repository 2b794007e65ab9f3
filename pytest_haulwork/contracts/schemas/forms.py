"""JSON Schema's keywords, and splitting a schema into its forms.

A form is one alternative that a schema allows. It has no references and no combinations, and at most one `type`.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from typing import Any

from pytest_haulwork.core.findings import nearest
from pytest_haulwork.definitions.schemacheck.schemafaults import Validator

Schema = dict[str, Any]

HOLD_ONE = frozenset(
    {"items", "additionalProperties", "not", "if", "then", "else", "contains", "propertyNames"}
    | {"unevaluatedItems", "unevaluatedProperties"}
)
HOLD_LISTS = frozenset({"allOf", "anyOf", "oneOf", "prefixItems"})
HOLD_MAPS = frozenset({"properties", "patternProperties", "dependentSchemas"})
HOLD_VALUES = frozenset(
    {"type", "enum", "const", "required", "format", "pattern", "multipleOf", "dependentRequired", "uniqueItems"}
    | {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "example", "examples", "writeOnly"}
    | {"minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"}
    | {"minContains", "maxContains"}
)
REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
KEYWORDS = HOLD_ONE | HOLD_LISTS | HOLD_MAPS | HOLD_VALUES | {*REFERENCES, "dependencies", "additionalItems"}
ANNOTATIONS = frozenset(
    {"$schema", "$id", "$comment", "title", "description", "contentEncoding", "contentMediaType", "contentSchema"}
)
_OTHERS = frozenset(
    {"$defs", "definitions", "$anchor", "$dynamicAnchor", "$recursiveAnchor", "$vocabulary", "id", "default"}
    | {"readOnly", "deprecated", "nullable", "discriminator"}
)

_MAX_FORMS = 24
_MAX_NESTING = 12
_TIGHTER = {
    **dict.fromkeys(["minimum", "exclusiveMinimum", "minLength", "minItems"], max),
    **dict.fromkeys(["maximum", "exclusiveMaximum", "maxLength", "maxItems"], min),
}
_COMBINING = ("$ref", "allOf", "anyOf", "oneOf", "if", "then", "else", "$defs")
_IMPLIED_TYPES = {"properties": "object", "required": "object", "items": "array", "maxLength": "string"}


def misspelt_keywords(keywords: set[str]) -> dict[str, str]:
    """Return the unknown keywords that are close to a real one, each with that one. Validators ignore them."""
    unknown = sorted(word for word in keywords - KEYWORDS - ANNOTATIONS - _OTHERS if not word.startswith("x-"))
    return {word: meant for word in unknown if (meant := nearest(word, KEYWORDS | {"nullable"}, 0.8))}


def mapping_at(node: Any, key: str) -> dict[str, Any]:
    """Return the mapping under a key. Documents are not always well formed, so anything else counts as empty."""
    value = node.get(key) if isinstance(node, dict) else None
    return value if isinstance(value, dict) else {}


def list_at(node: Any, key: str) -> list[Any]:
    value = node.get(key) if isinstance(node, dict) else None
    return value if isinstance(value, list) else []


def subschemas(node: Any) -> Iterator[Schema]:
    """Yield the schemas one level inside a schema of any draft, or among an OpenAPI document's components."""
    if not isinstance(node, dict):
        return
    parts = [node.get(key) for key in (*HOLD_ONE, "additionalItems")]
    for key in (*HOLD_LISTS, "items"):
        parts += list_at(node, key)
    for key in (*HOLD_MAPS, "$defs", "definitions", "dependencies"):
        parts += mapping_at(node, key).values()
    parts += mapping_at(node.get("components"), "schemas").values()
    yield from (part for part in parts if isinstance(part, dict))


def respell_as_2020(node: Schema) -> Schema:
    """Return a copy of one level of a schema, spelled as in 2020-12."""
    node = dict(node)
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(node.get(exclusive), bool):
            is_exclusive = node.pop(exclusive)
            if is_exclusive and bound in node:
                node[exclusive] = node.pop(bound)
    if isinstance(node.get("items"), list):
        node["prefixItems"] = node["items"]
        node["items"] = node.get("additionalItems", True)
    for name, needs in mapping_at(node, "dependencies").items():
        key = "dependentRequired" if isinstance(needs, list) else "dependentSchemas"
        node[key] = mapping_at(node, key) | {name: needs}
    if isinstance(node.get("type"), list):
        node["type"] = [name or "null" for name in node["type"]]  # YAML reads an unquoted null as nothing
    if isinstance(node.get("pattern"), str):  # JavaScript allows [\w-.], and the validator does not
        node["pattern"] = re.sub(r"(\[[^\]]*\\[wds])-", r"\1\\-", node["pattern"])
    if node.get("type") == "file":
        del node["type"]
    if isinstance(node.get("required"), bool):
        del node["required"]
    if not isinstance(node.get("examples", []), list):
        del node["examples"]
    return node


class Flattener:
    """Gives the forms of the parts of one bundle."""

    def __init__(self, definitions: dict[str, Any]) -> None:
        self._definitions = definitions
        self._known: dict[int, tuple[Any, list[Schema]]] = {}  # keeps the part, so that its id stays its own

    def forms(self, part: Any, depth: int = 0) -> list[Schema]:
        """Return the forms that a part of the bundle allows, with null last."""
        if part is False:
            return []
        if not isinstance(part, dict) or depth > _MAX_NESTING:
            return [{}]
        if id(part) not in self._known:
            forms: list[Schema] = [{}]
            for factor in self._factors(part, depth + 1):
                merged = (_merge_forms(form, other) for form in forms for other in factor)
                possible = (form for form in merged if form is not None)
                forms = limit_forms(list(islice(possible, _MAX_FORMS**2)))
            self._known[id(part)] = part, forms
        return self._known[id(part)][1]

    def _factors(self, part: Schema, depth: int) -> list[list[Schema]]:
        """Return the lists of forms that a part combines. A value must fit one form of each list."""
        factors = [self._own_forms(part, depth)]
        if "$ref" in part:
            factors.append(self.forms(self._definitions[definition_name(part)], depth))
        factors += [self.forms(member, depth) for member in part.get("allOf", [])]
        factors += [self._any_of(part[key], depth) for key in ("anyOf", "oneOf") if key in part]
        if part.get("if") == {"type": "null"} and "then" not in part:
            factors.append([*self.forms(part.get("else"), depth), {"type": "null"}])
        elif "if" in part:
            factors.append(self._any_of([part.get("then"), part.get("else")], depth))
        return factors

    def _own_forms(self, part: Schema, depth: int) -> list[Schema]:
        own = {key: value for key, value in part.items() if key not in _COMBINING}
        if isinstance(own.get("type"), list):
            return [own | {"type": name} for name in own["type"]]
        if "items" in own and "type" not in own and "properties" not in own:
            # Without a `type` this allows objects too, and some documents, Slack's for one, describe them so.
            members = self._any_of(own.get("prefixItems", [own["items"]]), depth)
            return [own, *(form for form in members if type_of(form) == "object")]
        return [own]

    def _any_of(self, parts: list[Any], depth: int) -> list[Schema]:
        return [form for part in parts for form in self.forms(part, depth)]


def limit_forms(forms: list[Schema]) -> list[Schema]:
    """Return the first forms, and null if it is among them, since it decides whether a value is promised."""
    nulls = [form for form in forms if is_null(form)]
    others = [form for form in forms if not is_null(form)]
    return others[:_MAX_FORMS] + nulls[:1]


def definition_name(part: Schema) -> str:
    """Return the key in a bundle's `$defs` that a part refers to."""
    return str(part["$ref"]).rpartition("/")[2]


def is_null(form: Schema) -> bool:
    return form.get("type") == "null"


def listed_values(form: Schema) -> list[Any] | None:
    return [form["const"]] if "const" in form else form.get("enum")


def type_of(form: Schema) -> str | None:
    """Return the type that a form states or that its keywords imply, or None."""
    implied = (name for key, name in _IMPLIED_TYPES.items() if key in form)
    return form.get("type") or next(implied, None)


def field_names(forms: list[Schema]) -> list[str]:
    return list(dict.fromkeys(name for form in forms for name in form.get("properties", {})))


def part_of(form: Schema, step: str | int) -> Any:
    """Return the schema of a form's field or item. False if the form is of another type, or lists other fields only."""
    container = "array" if isinstance(step, int) else "object"
    if type_of(form) not in (None, container):
        return False
    if isinstance(step, int):
        first_items = form.get("prefixItems", [])
        return first_items[step] if 0 <= step < len(first_items) else form.get("items", True)
    properties = form.get("properties", {})
    if step in properties:
        return properties[step]
    for pattern, part in form.get("patternProperties", {}).items():
        if _matcher(pattern).is_valid(step):
            return part
    is_expected = not properties or step in form.get("required", [])
    return form.get("additionalProperties", is_expected)


@lru_cache(maxsize=64)
def _matcher(pattern: str) -> Validator:
    return Validator({"pattern": pattern})


def _merge_forms(one: Schema, other: Schema) -> Schema | None:
    """Return the form that allows what both allow, or None if their types exclude each other."""
    merged = one | other
    for key in one.keys() & other.keys():
        first = one[key]
        second = other[key]
        if key == "type" and first != second:
            if {first, second} != {"integer", "number"}:
                return None
            merged[key] = "integer"
        elif key == "properties":
            shared = {name: {"allOf": [first[name], second[name]]} for name in first if name in second}
            merged[key] = first | second | shared
        elif key == "required":
            merged[key] = list(dict.fromkeys([*first, *second]))
        elif key == "items":
            merged[key] = {"allOf": [first, second]}
        elif key == "enum":
            merged[key] = [value for value in first if value in second]
        elif key in _TIGHTER:
            merged[key] = _TIGHTER[key](first, second)
    return merged
