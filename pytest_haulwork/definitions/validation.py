"""Checking a file against its schema, in words that name the line and the remedy."""

import re
from collections.abc import Iterator, Sequence
from functools import cache, reduce
from operator import getitem
from pathlib import Path
from typing import Any

import jsonschema_rs
from msgspec import Struct

from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Fault, Finding, Position, nearest, suggest
from pytest_haulwork.definitions.keys import files, parts, route
from pytest_haulwork.definitions.yamlfile import Document, Map, Seq, Surprise, empty_map, load_yaml

_TYPE_WORDS = {
    "object": "a mapping",
    "array": "a list",
    "string": "text",
    "integer": "a whole number",
    "number": "a number",
    "boolean": "true or false",
}
_BOUNDS = {"minimum": "at least", "exclusiveMinimum": "more than", "maximum": "at most"}
_FREE_FORM = {"params", "headers", "body", "data", "auth", "mapping"}


class CheckedFile(Struct, frozen=True):
    """A file's content without its invalid values, so that the rest can still be judged."""

    content: Map
    findings: tuple[Finding, ...] = ()
    dates: tuple[Surprise, ...] = ()
    whole: bool = True  # nothing was missing or had to be left out


def check_file(path: Path, schema: str) -> CheckedFile:
    try:
        document = load_yaml(path, as_dapu=schema in ("definition", "route", "conf"))
    except Fault as fault:
        finding = fault.findings[0]
        findings = (Finding(finding.where, finding.message, finding.remedy, code="yaml"),)
        return CheckedFile(empty_map(Position(str(path))), findings, whole=False)
    return check_document(document, str(path), schema)


def check_document(document: Document, file: str, schema: str) -> CheckedFile:
    root = empty_map(Position(file)) if document.value is None else document.value
    errors = list(_validator(schema).iter_errors(root))
    explainer = _Explainer(root, file, files.BY_NAME[schema], document.surprises)
    findings = [finding for error in errors for finding in explainer.explain(error)]
    invalid = {tuple(explainer.path_of(error)) for error in errors if error.kind.name not in _KEY_ERRORS}
    for path in sorted(invalid, key=len, reverse=True):
        _remove(root, path)
    findings += [*document.duplicates, *_surprise_findings(document.surprises, invalid)]
    return CheckedFile(
        root if isinstance(root, Map) else empty_map(Position(file)),
        tuple(dict.fromkeys(findings)),
        tuple(surprise for surprise in document.surprises if surprise.is_date),
        whole=all(error.kind.name == "additionalProperties" for error in errors),
    )


_KEY_ERRORS = ("additionalProperties", "required")


@cache
def _validator(schema: str) -> jsonschema_rs.Validator:
    return jsonschema_rs.Draft7Validator(files.BY_NAME[schema])


def _remove(root: Any, path: Sequence[Any]) -> None:
    try:
        parent = reduce(getitem, path[:-1], root)
    except (LookupError, TypeError):  # through an alias, it is gone already
        return
    if path and isinstance(parent, dict):
        parent.pop(path[-1], None)
    elif path and isinstance(parent, list):
        parent[path[-1]] = None


def _surprise_findings(surprises: list[Surprise], invalid: set[tuple[Any, ...]]) -> Iterator[Finding]:
    for surprise in surprises:
        # Where the schema asks for a boolean, `yes` and `off` mean what they say.
        meant = isinstance(surprise.value, bool) and not _FREE_FORM.intersection(surprise.path)
        meant = meant or ("timeout" in surprise.path and ":" not in surprise.written)
        if not (surprise.is_date or meant or surprise.path in invalid):
            message = _reading(surprise)
            yield Finding(surprise.where, message, "put quotes around it", code="yaml-surprise", warning=True)


def _reading(surprise: Surprise) -> str:
    if "auth" in surprise.path:
        return f"YAML 1.1 reads this unquoted value as {jsontext.kind_of(surprise.value)}, which changes it"
    return f"YAML 1.1 reads {surprise.written} as {jsontext.as_text(surprise.value)}"


class _Explainer:
    """Values are never quoted back, apart from a wrong choice: any of them could be a secret."""

    def __init__(self, root: Any, file: str, schema: parts.Schema, surprises: list[Surprise]) -> None:
        self.root, self.file, self.schema = root, file, schema
        self.surprises = {surprise.path: surprise for surprise in surprises}

    def path_of(self, error: jsonschema_rs.ValidationError) -> list[Any]:
        """The validator reports a key of digits as a number."""
        path: list[Any] = []
        value = self.root
        for step in error.instance_path:
            if isinstance(value, dict) and step not in value:
                step = next(key for key in value if key.lstrip("+").isdecimal() and int(key) == step)
            path.append(step)
            value = value[step]
        return path

    def explain(self, error: jsonschema_rs.ValidationError) -> Iterator[Finding]:
        path = self.path_of(error)
        value = reduce(getitem, path, self.root)
        parent = reduce(getitem, path[:-1], self.root) if path else None
        where = parent.at(path[-1]) if isinstance(parent, Map | Seq) else Position(self.file)
        schema: Any = reduce(getitem, error.schema_path[:-1], self.schema)  # type: ignore[arg-type]
        name = _name(path)
        match error.kind.name:
            case "additionalProperties":
                for key in error.kind.as_dict()["unexpected"]:
                    yield _unknown_key(value.at(key) if isinstance(value, Map) else where, key, name, schema)
            case "required":
                key = error.kind.as_dict()["property"]
                misspelt = nearest(key, value.keys() - schema.get("properties", {}).keys(), 0.75)
                remedy = f"did you mean `{key}` for `{misspelt}`?" if misspelt else f"add `{key}`"
                yield Finding(where, f"{name} lacks `{key}`", remedy, code="missing-key")
            case "type":
                yield self.wrong_type(where, path, value, schema)
            case keyword:
                yield _wrong_value(where, name, value, keyword, schema)

    def wrong_type(self, where: Position, path: list[Any], value: Any, schema: parts.Schema) -> Finding:
        types = [schema["type"]] if isinstance(schema["type"], str) else schema["type"]
        wanted = " or ".join(_TYPE_WORDS[name] for name in types if name != "null")
        found = {"an object": "a mapping", "null": "empty"}.get(jsontext.kind_of(value), jsontext.kind_of(value))
        remedy = f"write {wanted}"
        if surprise := self.surprises.get(tuple(path)):
            remedy = f"{_reading(surprise)}: {'put quotes around it' if 'string' in types else remedy}"
        elif "string" in types and found in ("a number", "a boolean"):
            remedy = "put quotes around it"
        elif isinstance(value, str) and "\xa0" in value:
            remedy = "replace the no-break spaces with plain spaces"
        elif self.schema is route.ROUTE and len(path) == 1:
            remedy = suggest(path[0], route.ROUTE_SCALARS, "an API alias is a mapping with `url`")
        return Finding(where, f"{_name(path)} is {found}, not {wanted}", remedy, code="wrong-type")


def _name(path: list[Any]) -> str:
    if not path:
        return "the file"
    return f"item {path[-1] + 1} of {_name(path[:-1])}" if isinstance(path[-1], int) else f"`{_key_only(path[-1])}`"


def _key_only(key: str) -> str:
    """`{token:abc}` is one key to YAML, so what follows a separator may be a secret."""
    return re.sub(r"([:= ]).+", r"\1…", key, flags=re.DOTALL)


def _unknown_key(where: Position, key: str, parent: str, schema: parts.Schema) -> Finding:
    if not key.isprintable():
        remedy = "retype it: it holds an invisible character, such as a no-break space"
    else:
        remedy = "put a space after the colon" if ":" in key else suggest(key, schema["properties"])
    return Finding(where, f"unknown key `{_key_only(key)}` in {parent}", remedy, code="unknown-key")


def _wrong_value(where: Position, name: str, value: Any, keyword: str, schema: parts.Schema) -> Finding:
    if keyword == "enum":
        choices = list({str(choice).lower(): choice for choice in schema["enum"][::-1] if choice}.values())[::-1]
        shown = _key_only(jsontext.as_text(value))[:40]
        message = f"{name} cannot be `{shown}`: it is one of {', '.join(choices)}"
        return Finding(where, message, suggest(shown, choices), code="wrong-value")
    if keyword in _BOUNDS:
        bound = f"{_BOUNDS[keyword]} {schema[keyword]}"
        return Finding(where, f"{name} is {value}, not {bound}", f"make it {bound}", code="wrong-value")
    if keyword == "pattern":
        remedy = "use letters, digits and _, and start with no digit"
        return Finding(where, f"{name} is no plain SQL name", remedy, code="wrong-value")
    return Finding(where, f"{name} is empty", "fill it in", code="wrong-value")
