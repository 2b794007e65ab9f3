"""A YAML file's schema faults as findings, each with its line and a remedy.

Any value could be a secret, so the usual faults are worded without it. jsonschema words the others.
"""

import re
from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Finding, Position, nearest, suggest
from pytest_haulwork.core.masking import excerpt
from pytest_haulwork.definitions.keys.parts import Schema
from pytest_haulwork.definitions.keys.task import ROUTE, ROUTE_SCALARS
from pytest_haulwork.definitions.schemacheck.schemafaults import SchemaFault, Validator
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


class CheckedValue(Struct, frozen=True):
    """A value from a YAML file, with the validator that has found faults in it."""

    root: Any
    validator: Validator
    where: Position
    subject: str  # what messages call the whole value, such as "the file"
    surprises: tuple[Surprise, ...] = ()

    def findings(self, fault: SchemaFault) -> Iterator[Finding]:
        """Yield the findings for one fault: one for each unknown key, and otherwise just one."""
        where = self.position_of(fault.path)
        name = self._name_of(fault.path)
        schema = value_at(self.validator.schema, fault.schema_path[:-1])
        if fault.keyword == "additionalProperties":
            for key in fault.keys:
                yield _unknown_key(self.position_of((*fault.path, key)), key, name, schema)
        elif fault.keyword == "required":
            yield _missing_key(where, name, fault.value, fault.keys[0], schema)
        elif fault.keyword == "type":
            yield self._wrong_type(where, fault.path, fault.value, schema)
        else:
            yield self._wrong_value(where, name, fault, schema)

    def position_of(self, path: YamlPath) -> Position:
        """Return the line of the key or item that a path leads to."""
        parent = value_at(self.root, path[:-1])
        if path and isinstance(parent, Map | Seq):
            return parent.at(path[-1])  # type: ignore[arg-type]
        return self.where

    def _name_of(self, path: YamlPath) -> str:
        if not path:
            return self.subject
        if isinstance(path[-1], int):
            return f"item {path[-1] + 1} of {self._name_of(path[:-1])}"
        return f"`{_up_to_separator(path[-1])}`"

    def _wrong_type(self, where: Position, path: YamlPath, value: Any, schema: Schema) -> Finding:
        types = [schema["type"]] if isinstance(schema["type"], str) else schema["type"]
        wanted = " or ".join(_TYPE_WORDS[name] for name in types if name != "null")
        kind = jsontext.kind_of(value)
        found = _YAML_WORDS.get(kind, kind)
        remedy = f"write {wanted}"
        if "string" in types and found in ("a number", "a boolean"):
            remedy = "put quotes around it"
        if surprise := next((surprise for surprise in self.surprises if surprise.path == path), None):
            remedy = f"{surprise.reading}: {remedy}"
        elif isinstance(value, str) and "\xa0" in value:
            remedy = "replace the no-break spaces with plain spaces"
        elif self.validator.schema is ROUTE and len(path) == 1 and "object" in types:
            remedy = suggest(str(path[0]), ROUTE_SCALARS, "an API alias is a mapping with `url`")
        return Finding(where, f"{self._name_of(path)} is {found}, not {wanted}", remedy, code="wrong-type")

    def _wrong_value(self, where: Position, name: str, fault: SchemaFault, schema: Schema) -> Finding:
        if fault.keyword == "enum":
            choices = _distinct_choices(schema["enum"])
            shown = _up_to_separator(jsontext.as_text(fault.value))[:40]
            message = f"{name} cannot be `{shown}`: it is one of {', '.join(choices)}"
            remedy = suggest(shown, choices)
        elif fault.keyword in _BOUNDS:
            bound = f"{_BOUNDS[fault.keyword]} {schema[fault.keyword]}"
            message = f"{name} is {fault.value}, not {bound}"
            remedy = f"make it {bound}"
        elif fault.keyword == "pattern":
            message = f"{name} has the wrong form"
            remedy = f"write {schema.get('patternErrorMessage', 'text that matches ' + schema['pattern'])}"
        elif fault.value in (None, "", [], {}):
            message = f"{name} is empty"
            remedy = "fill it in"
        else:
            explanation = next(self.validator.explain(self.root, [fault]))
            where = self.position_of(explanation.path)
            message = f"{self._name_of(explanation.path)} is not valid: {excerpt(explanation.message)}"
            remedy = "correct it"
        return Finding(where, message, remedy, code="wrong-value")


def _up_to_separator(key: str) -> str:
    """Cut a key at its first separator. `{token:abc}` is one key to YAML, so what follows may be a secret."""
    return re.sub(r"([:= ]).+", r"\1…", key, flags=re.DOTALL)


def _unknown_key(where: Position, key: str, parent: str, schema: Schema) -> Finding:
    if not key.isprintable():
        remedy = "retype it: it holds an invisible character, such as a no-break space"
    elif ":" in key:
        remedy = "put a space after the colon"
    else:
        remedy = suggest(key, schema["properties"])
    return Finding(where, f"unknown key `{_up_to_separator(key)}` in {parent}", remedy, code="unknown-key")


def _missing_key(where: Position, name: str, mapping: dict[str, Any], key: str, schema: Schema) -> Finding:
    unknown_keys = mapping.keys() - schema.get("properties", {}).keys()
    misspelt = nearest(key, unknown_keys, 0.75)
    remedy = f"did you mean `{key}` for `{misspelt}`?" if misspelt else f"add `{key}`"
    return Finding(where, f"{name} lacks `{key}`", remedy, code="missing-key")


def _distinct_choices(choices: list[Any]) -> list[str]:
    """The first spelling of each word."""
    by_lower_case: dict[str, str] = {}
    for choice in filter(None, choices):
        by_lower_case.setdefault(str(choice).lower(), str(choice))
    return list(by_lower_case.values())
