"""Checking a YAML file against its schema: its faults as findings, and its content without what is invalid.

Any value could be a secret, so the usual faults are worded without it. jsonschema words the others.
"""

import os
import re
from collections.abc import Iterator
from copy import deepcopy
from functools import cache
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Fault, Finding, Position, nearest, suggest
from pytest_haulwork.core.masking import excerpt
from pytest_haulwork.definitions.keys import (
    BY_NAME,
    DEFINITION_WITHOUT_REPLACEABLE,
    REPLACEABLE_ACTIONS,
    ROUTE,
    ROUTE_SCALARS,
    Schema,
)
from pytest_haulwork.definitions.schemacheck.schemafaults import SchemaFault, Validator
from pytest_haulwork.definitions.yamlfile import Document, Map, Seq, Surprise, YamlPath, empty_map, load_yaml, value_at

_SCHEMAS = BY_NAME | REPLACEABLE_ACTIONS | {"definition": DEFINITION_WITHOUT_REPLACEABLE}
_READ_BY_DAPU = ("definition", "route", "conf", "changes")
_KEY_ERRORS = ("additionalProperties", "required")
_MAY_BE_QUOTED = ("retry", "timeout")  # dapu passes them through int()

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


class CheckedFile(Struct, frozen=True):
    """A file's content without its invalid values, so that the rest can still be judged."""

    content: Map
    findings: tuple[Finding, ...] = ()
    surprises: tuple[Surprise, ...] = ()  # among the valid values
    whole: bool = True  # nothing was missing or had to be left out


def check_file(path: Path, schema: str) -> CheckedFile:
    """Read a YAML file, and check it against the schema of that name."""
    try:
        document = load_yaml(path, as_dapu=schema in _READ_BY_DAPU)
    except Fault as fault:
        finding = replace(fault.findings[0], code="yaml")
        return CheckedFile(empty_map(Position(str(path))), (finding,), whole=False)
    return check_document(document, str(path), schema)


def check_if_present(path: Path, schema: str) -> CheckedFile:
    """Check a file that may be absent, and then counts as empty."""
    return check_file(path, schema) if os.path.exists(path) else CheckedFile(empty_map(Position(str(path))))


def check_document(document: Document, file: str, schema: str) -> CheckedFile:
    return _check(document, schema, Position(file), "the file")


def check_action(source: Map) -> CheckedFile:
    """Check a copy of one of `REPLACEABLE_ACTIONS`."""
    name = source["do"]
    return _check(Document(deepcopy(source), [], []), name, source.at("do"), f"the {name} action")


def _check(document: Document, schema: str, where: Position, subject: str) -> CheckedFile:
    root = empty_map(where) if document.value is None else document.value
    validator = _validator(schema)
    faults = list(validator.faults(root))
    if schema in _READ_BY_DAPU and _unquote_numbers(root, [fault.path for fault in faults]):
        faults = list(validator.faults(root))
    checked = CheckedValue(root, validator, where, subject, tuple(document.surprises))
    findings = [finding for fault in faults for finding in checked.findings(fault)]

    invalid = {fault.path for fault in faults if fault.keyword not in _KEY_ERRORS}
    for path in sorted(filter(None, invalid), key=len, reverse=True):
        parent = value_at(root, path[:-1])  # None where it is gone already, through an alias
        if isinstance(parent, dict):
            parent.pop(path[-1], None)
        elif isinstance(parent, list):
            parent[int(path[-1])] = None
    return CheckedFile(
        content=root if isinstance(root, Map) else empty_map(where),
        findings=tuple(dict.fromkeys([*findings, *document.duplicates])),
        surprises=tuple(surprise for surprise in document.surprises if surprise.path not in invalid),
        whole=all(fault.keyword == "additionalProperties" for fault in faults),
    )


@cache
def _validator(schema: str) -> Validator:
    return Validator(_SCHEMAS[schema], draft=7)


def _unquote_numbers(root: Any, refused: list[YamlPath]) -> bool:
    """Turn `retry: "2"` into its number, and return whether anything changed."""
    changed = False
    for path in refused:
        value = value_at(root, path)
        is_short_number = isinstance(value, str) and value.strip().isdecimal() and len(value) < 20
        if path and path[-1] in _MAY_BE_QUOTED and is_short_number:
            value_at(root, path[:-1])[path[-1]] = int(value)
            changed = True
    return changed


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
            key = fault.keys[0]
            misspelt = nearest(key, fault.value.keys() - schema.get("properties", {}).keys(), 0.75)
            remedy = f"did you mean `{key}` for `{misspelt}`?" if misspelt else f"add `{key}`"
            yield Finding(where, f"{name} lacks `{key}`", remedy, code="missing-key")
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


def _distinct_choices(choices: list[Any]) -> list[str]:
    """The first spelling of each word."""
    by_lower_case: dict[str, str] = {}
    for choice in filter(None, choices):
        by_lower_case.setdefault(str(choice).lower(), str(choice))
    return list(by_lower_case.values())
