"""A schema's errors, in words that name the line and the remedy.

Values are never quoted back, apart from a wrong choice: any of them could be a secret.
"""

import re
from collections.abc import Iterator
from typing import Any

import jsonschema_rs

from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Finding, Position, nearest, suggest
from pytest_haulwork.definitions.keys.parts import Schema
from pytest_haulwork.definitions.keys.route import ROUTE, ROUTE_SCALARS
from pytest_haulwork.definitions.yamlfile import Map, Seq, Surprise, YamlPath, value_at

_TYPE_WORDS = {
    "object": "a mapping",
    "array": "a list",
    "string": "text",
    "integer": "a whole number",
    "number": "a number",
    "boolean": "true or false",
}
_YAML_WORDS = {"an object": "a mapping", "null": "empty"}
_BOUNDS = {"minimum": "at least", "exclusiveMinimum": "more than", "maximum": "at most"}


class Explainer:
    """Explains the errors of one value. `subject` is what to call the value itself, which lies at `where`."""

    def __init__(self, root: Any, where: Position, subject: str, schema: Schema, surprises: list[Surprise]) -> None:
        self._root = root
        self._where = where
        self._subject = subject
        self._schema = schema
        self._surprises = {surprise.path: surprise for surprise in surprises}

    def path_of(self, error: jsonschema_rs.ValidationError) -> YamlPath:
        """The validator reports a key of digits as a number, and this gives the key."""
        path = []
        value = self._root
        for step in error.instance_path:
            if isinstance(value, dict) and step not in value:
                step = next(key for key in value if key.lstrip("+").isdecimal() and int(key) == step)
            path.append(step)
            value = value[step]
        return tuple(path)

    def explain(self, error: jsonschema_rs.ValidationError) -> Iterator[Finding]:
        path = self.path_of(error)
        value = value_at(self._root, path)
        where = self._position(path)
        name = self._name(path)
        schema = value_at(self._schema, error.schema_path[:-1])
        match error.kind.name:
            case "additionalProperties":
                for key in error.kind.as_dict()["unexpected"]:
                    key_at = value.at(key) if isinstance(value, Map) else where
                    yield _unknown_key(key_at, key, name, schema)
            case "required":
                yield _missing_key(where, name, value, error.kind.as_dict()["property"], schema)
            case "type":
                yield self._wrong_type(where, path, value, schema)
            case keyword:
                yield _wrong_value(where, name, value, keyword, schema)

    def _position(self, path: YamlPath) -> Position:
        parent: Any = value_at(self._root, path[:-1])
        if path and isinstance(parent, Map | Seq):
            return parent.at(path[-1])  # type: ignore[arg-type]
        return self._where

    def _name(self, path: YamlPath) -> str:
        if not path:
            return self._subject
        if isinstance(path[-1], int):
            return f"item {path[-1] + 1} of {self._name(path[:-1])}"
        return f"`{_key_only(path[-1])}`"

    def _wrong_type(self, where: Position, path: YamlPath, value: Any, schema: Schema) -> Finding:
        types = [schema["type"]] if isinstance(schema["type"], str) else schema["type"]
        wanted = " or ".join(_TYPE_WORDS[name] for name in types if name != "null")
        kind = jsontext.kind_of(value)
        found = _YAML_WORDS.get(kind, kind)
        remedy = f"write {wanted}"
        if "string" in types and found in ("a number", "a boolean"):
            remedy = "put quotes around it"
        if surprise := self._surprises.get(path):
            remedy = f"{surprise.reading}: {remedy}"
        elif isinstance(value, str) and "\xa0" in value:
            remedy = "replace the no-break spaces with plain spaces"
        elif self._schema is ROUTE and len(path) == 1 and "object" in types:
            remedy = suggest(str(path[0]), ROUTE_SCALARS, "an API alias is a mapping with `url`")
        return Finding(where, f"{self._name(path)} is {found}, not {wanted}", remedy, code="wrong-type")


def _key_only(key: str) -> str:
    """`{token:abc}` is one key to YAML, so what follows a separator may be a secret."""
    return re.sub(r"([:= ]).+", r"\1…", key, flags=re.DOTALL)


def _unknown_key(where: Position, key: str, parent: str, schema: Schema) -> Finding:
    if not key.isprintable():
        remedy = "retype it: it holds an invisible character, such as a no-break space"
    elif ":" in key:
        remedy = "put a space after the colon"
    else:
        remedy = suggest(key, schema["properties"])
    return Finding(where, f"unknown key `{_key_only(key)}` in {parent}", remedy, code="unknown-key")


def _missing_key(where: Position, name: str, mapping: dict[str, Any], key: str, schema: Schema) -> Finding:
    unknown_keys = mapping.keys() - schema.get("properties", {}).keys()
    misspelt = nearest(key, unknown_keys, 0.75)
    remedy = f"did you mean `{key}` for `{misspelt}`?" if misspelt else f"add `{key}`"
    return Finding(where, f"{name} lacks `{key}`", remedy, code="missing-key")


def _wrong_value(where: Position, name: str, value: Any, keyword: str, schema: Schema) -> Finding:
    if keyword == "enum":
        choices = _distinct_choices(schema["enum"])
        shown = _key_only(jsontext.as_text(value))[:40]
        message = f"{name} cannot be `{shown}`: it is one of {', '.join(choices)}"
        remedy = suggest(shown, choices)
    elif keyword in _BOUNDS:
        bound = f"{_BOUNDS[keyword]} {schema[keyword]}"
        message = f"{name} is {value}, not {bound}"
        remedy = f"make it {bound}"
    elif keyword == "pattern":
        message = f"{name} has the wrong form"
        remedy = f"write {schema.get('patternErrorMessage', 'text that matches ' + schema['pattern'])}"
    else:
        message = f"{name} is empty"
        remedy = "fill it in"
    return Finding(where, message, remedy, code="wrong-value")


def _distinct_choices(choices: list[Any]) -> list[str]:
    """The first spelling of each word."""
    by_lower_case: dict[str, str] = {}
    for choice in filter(None, choices):
        by_lower_case.setdefault(str(choice).lower(), str(choice))
    return list(by_lower_case.values())
