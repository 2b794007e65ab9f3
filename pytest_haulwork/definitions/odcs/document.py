"""Reading an ODCS file, and holding it to the standard's own schema."""

import json
from collections.abc import Iterator
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jsonschema_rs
from msgspec import Struct

from pytest_haulwork import HaulworkError
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Fault, Finding, Position, suggest
from pytest_haulwork.core.masking import excerpt
from pytest_haulwork.core.textfiles import read_text
from pytest_haulwork.definitions.contract import OdcsFile
from pytest_haulwork.definitions.odcs.older import is_older, respell_older
from pytest_haulwork.definitions.requirements import COMPARISONS
from pytest_haulwork.definitions.yamlfile import Map, Seq, parse_yaml

_UNKNOWN_KEYS = ("additionalProperties", "unevaluatedProperties")
_ABOUT_OTHER_THINGS = ("team", "roles", "support", "price", "servers")  # they have no bearing on the table
_BY_THE_STANDARD = "write it as the Open Data Contract Standard says"


class OdcsDocument(Struct, frozen=True):
    """A valid file, in the spelling of ODCS 3.1."""

    content: Map
    unchecked: tuple[tuple[Position, str], ...] = ()  # what had to be left out, and why


def read_document(file: OdcsFile) -> OdcsDocument:
    """Raises Fault for a file that is no valid contract."""
    document = _parse(read_text(file.path, file.named_at), str(file.path.resolve()))
    if isinstance(document, OdcsDocument):
        return document
    raise Fault.of(document)


@lru_cache(maxsize=32)
def _parse(text: str, file: str) -> OdcsDocument | list[Finding]:
    """Cached, because many tasks may share one file."""
    parsed = parse_yaml(text, file)
    content = parsed.value
    if not isinstance(content, Map) or not str(content.get("apiVersion")).startswith("v3."):
        where = content.at("apiVersion") if isinstance(content, Map) else Position(file)
        remedy = "give it `apiVersion: v3.1.0`; `haulwork odcs TASK` prints a contract to start from"
        return [Finding(where, "the file is no contract in the Open Data Contract Standard 3", remedy)]
    unchecked = list(respell_older(content))
    findings = list(parsed.duplicates)
    if is_older(content):  # 3.0 has these in other forms, and with any further keys
        for key in _ABOUT_OTHER_THINGS:
            content.pop(key, None)
    for error in _root_causes(list(_validator().iter_errors(content))):
        if error.kind.name in _UNKNOWN_KEYS and is_older(content):  # 3.0 allowed any key
            unchecked += [(finding.where, finding.message) for finding in _explained(error, content)]
            mapping, _, _ = _place_of(error, content)
            for key in _unknown_keys(error):
                mapping.pop(key, None)
        else:
            findings += _explained(error, content)
    return list(dict.fromkeys(findings)) or OdcsDocument(content, tuple(unchecked))


@cache
def _schema() -> dict[str, Any]:
    """Read from the standard's package without importing it, which would import pydantic."""
    package = find_spec("open_data_contract_standard")
    if package is None or package.origin is None:
        raise HaulworkError("reading ODCS needs a package that is missing: pip install open-data-contract-standard")
    schema: dict[str, Any] = json.loads(Path(package.origin).with_name("schema.json").read_bytes())
    # `logicalType` is optional, but the schema takes a property without one for a map, and demands `map` of it.
    for branch in schema["$defs"]["SchemaBaseProperty"]["allOf"]:
        if "required" in branch.get("then", {}):
            branch["if"]["required"] = ["logicalType"]
    return schema


@cache
def _validator() -> jsonschema_rs.Validator:
    return jsonschema_rs.validator_for(_schema())


@cache
def _known_keys() -> set[str]:
    keys = set()
    pending = [_schema()]
    while pending:
        part = pending.pop()
        keys.update(part.get("properties", ()))
        for value in part.values():
            items = value if isinstance(value, list) else [value]
            pending += [item for item in items if isinstance(item, dict)]
    return keys


def _root_causes(errors: list[jsonschema_rs.ValidationError]) -> Iterator[jsonschema_rs.ValidationError]:
    """One fault makes every key around it count as unknown. Those reports are left out."""
    closest: dict[tuple[Any, ...], jsonschema_rs.ValidationError] = {}
    around_a_fault: set[tuple[Any, ...]] = set()
    for error in errors:
        path = tuple(error.instance_path)
        around_a_fault.update(path[:length] for length in range(len(path)))
        if error.kind.name != "unevaluatedProperties":
            around_a_fault.add(path)
            yield error
        elif path not in closest or len(_unknown_keys(error)) < len(_unknown_keys(closest[path])):
            closest[path] = error
    yield from (error for path, error in closest.items() if path not in around_a_fault)


def _unknown_keys(error: jsonschema_rs.ValidationError) -> list[str]:
    return list(error.kind.as_dict()["unexpected"])


def _place_of(error: jsonschema_rs.ValidationError, content: Map) -> tuple[Any, Position, str]:
    """The value at fault, its line, and the key above it."""
    value: Any = content
    where = content.at()
    name = "the contract"
    for step in error.instance_path:
        if isinstance(value, Map):
            step = str(step)
            name = f"`{step}`"
        where = value.at(step)
        value = value[step]
    return value, where, name


def _explained(error: jsonschema_rs.ValidationError, content: Map) -> list[Finding]:
    value, where, name = _place_of(error, content)
    if error.kind.name in _UNKNOWN_KEYS:
        return [_unknown_key(value, key) for key in _unknown_keys(error)]
    if error.kind.name == "required":
        key = error.kind.as_dict()["property"]
        return [Finding(where, f"ODCS needs `{key}` here", f"add `{key}`")]
    if error.kind.name == "enum":
        remedy = suggest(jsontext.as_text(value), map(str, error.kind.as_dict()["options"]))
        return [Finding(where, f"in ODCS, {name} cannot be `{excerpt(jsontext.as_text(value), 40)}`", remedy)]
    if error.kind.name == "oneOf" and name == "`quality`":
        message = "a quality rule needs exactly one comparison with a number"
        return [Finding(where, message, f"give it one of {', '.join(COMPARISONS)}")]
    if value is None:
        return [Finding(where, f"{name} is empty", "fill it in, or remove it")]
    wants_text = error.kind.name == "type" and "string" in error.kind.as_dict()["types"]
    remedy = "put quotes around it" if wants_text and not isinstance(value, Map | Seq) else _BY_THE_STANDARD
    return [Finding(where, f"{name} is not valid ODCS: {excerpt(error.message)}", remedy)]


def _unknown_key(mapping: Map, key: str) -> Finding:
    remedy = suggest(key, _known_keys() - {key}, "remove it, or move it to `customProperties`")
    if key in _known_keys():
        remedy = "move it to where the standard has it, or correct the `logicalType` or `type` beside it"
    return Finding(mapping.at(key), f"ODCS has no key `{key}` here", remedy)
