"""Checking a file against its schema, and leaving out what is invalid so that the rest can be judged."""

import os
from collections.abc import Sequence
from copy import deepcopy
from functools import cache
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from pytest_haulwork.core.findings import Fault, Finding, Position
from pytest_haulwork.definitions.keys.files import BY_NAME
from pytest_haulwork.definitions.keys.task import DEFINITION_WITHOUT_REPLACEABLE, REPLACEABLE_ACTIONS
from pytest_haulwork.definitions.schemacheck.schemafaults import Validator
from pytest_haulwork.definitions.yamlfile import Document, Map, Surprise, YamlPath, empty_map, load_yaml, value_at

_SCHEMAS = BY_NAME | REPLACEABLE_ACTIONS | {"definition": DEFINITION_WITHOUT_REPLACEABLE}
_READ_BY_DAPU = ("definition", "route", "conf", "changes")
_KEY_ERRORS = ("additionalProperties", "required")
_MAY_BE_QUOTED = ("retry", "timeout")  # dapu passes them through int()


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
    """Check parsed YAML against the schema of that name."""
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
    findings = []
    if faults:
        from pytest_haulwork.definitions.schemacheck.yamlfaults import CheckedValue

        checked = CheckedValue(root, validator, where, subject, tuple(document.surprises))
        findings = [finding for fault in faults for finding in checked.findings(fault)]

    invalid = {fault.path for fault in faults if fault.keyword not in _KEY_ERRORS}
    for path in sorted(invalid, key=len, reverse=True):
        _remove(root, path)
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


def _remove(root: Any, path: Sequence[Any]) -> None:
    if not path:
        return
    parent = value_at(root, path[:-1])  # None where it is gone already, through an alias
    if isinstance(parent, dict):
        parent.pop(path[-1], None)
    elif isinstance(parent, list):
        parent[path[-1]] = None
