"""Reading an ODCS file, and checking it against the standard's own schema.

That schema takes only the spelling of ODCS 3.1, so a file in 3.0 is respelled first.
"""

import json
from collections.abc import Iterator
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from pytest_haulwork import HaulworkError
from pytest_haulwork.core.findings import Fault, Finding, Position, suggest
from pytest_haulwork.core.textfiles import read_text
from pytest_haulwork.definitions.schemacheck.schemafaults import UNKNOWN_KEY_KEYWORDS, SchemaFault, Validator
from pytest_haulwork.definitions.schemacheck.validation import CheckedValue
from pytest_haulwork.definitions.testfiles.contract import COMPARISONS, OdcsFile, UncheckedPart
from pytest_haulwork.definitions.yamlfile import Map, YamlPath, empty_map, parse_yaml

_ABOUT_OTHER_THINGS = ("team", "roles", "support", "price", "servers")  # they have no bearing on the table

_METRICS = {
    "nullCheck": "nullValues",
    "nullValues": "nullValues",
    "duplicateCount": "duplicateValues",
    "validValues": "invalidValues",
    "rowCount": "rowCount",
}
_EXCLUSIVE = {"exclusiveMinimum": "minimum", "exclusiveMaximum": "maximum"}


def read_document(file: OdcsFile) -> tuple[Map, list[UncheckedPart]]:
    """Return an ODCS file in the spelling of version 3.1, and what had to be left out. Raises Fault."""
    content, unchecked, findings = _parse(read_text(file.path, file.named_at), str(file.path.resolve()))
    if findings:
        raise Fault.of(findings)
    return content, unchecked


@lru_cache(maxsize=32)  # many tasks may share one file
def _parse(text: str, file: str) -> tuple[Map, list[UncheckedPart], list[Finding]]:
    parsed = parse_yaml(text, file)
    content = parsed.value
    if not isinstance(content, Map) or not str(content.get("apiVersion")).startswith("v3."):
        where = content.at("apiVersion") if isinstance(content, Map) else Position(file)
        remedy = "give it `apiVersion: v3.1.0`; `haulwork odcs TASK` prints a contract to start from"
        raise Fault(where, "the file is not a contract in the Open Data Contract Standard 3", remedy)
    unchecked = list(_respell_version_3_0(content)) if is_version_3_0(content) else []
    findings = list(parsed.duplicates)
    checked = CheckedValue(content, _validator(), content.at(), "the contract")
    for fault in _root_causes(list(_validator().faults(content))):
        if fault.keyword in UNKNOWN_KEY_KEYWORDS and is_version_3_0(content):  # 3.0 allowed any key
            unchecked += [UncheckedPart(finding.where, finding.message) for finding in _findings(checked, fault)]
            for key in fault.keys:
                fault.value.pop(key, None)
        else:
            findings += _findings(checked, fault)
    return content, unchecked, findings


@cache
def _validator() -> Validator:
    """Compile the standard's schema. Its package is not imported, because that would import pydantic."""
    package = find_spec("open_data_contract_standard")
    if package is None or package.origin is None:
        raise HaulworkError("reading ODCS needs a package that is missing: pip install open-data-contract-standard")
    schema: dict[str, Any] = json.loads(Path(package.origin).with_name("schema.json").read_bytes())
    # `logicalType` is optional, but the schema takes a property without one for a map, and demands `map` of it.
    for branch in schema["$defs"]["SchemaBaseProperty"]["allOf"]:
        if "required" in branch.get("then", {}):
            branch["if"]["required"] = ["logicalType"]
    return Validator(schema, draft=2019)


@cache
def _known_keys() -> set[str]:
    keys = set()
    pending = [_validator().schema]
    while pending:
        part = pending.pop()
        keys.update(part.get("properties", ()))
        for value in part.values():
            items = value if isinstance(value, list) else [value]
            pending += [item for item in items if isinstance(item, dict)]
    return keys


def _root_causes(faults: list[SchemaFault]) -> Iterator[SchemaFault]:
    """Yield the faults that no other fault has caused. One fault makes every key around it count as unknown."""
    closest: dict[YamlPath, SchemaFault] = {}
    around_a_fault: set[YamlPath] = set()
    of_wrong_type = {fault.path for fault in faults if fault.keyword == "type"}
    for fault in faults:
        path = fault.path
        if path in of_wrong_type and fault.keyword != "type":
            continue
        around_a_fault.update(path[:length] for length in range(len(path)))
        if fault.keyword != "unevaluatedProperties":
            around_a_fault.add(path)
            yield fault
        elif path not in closest or len(fault.keys) < len(closest[path].keys):
            closest[path] = fault
    yield from (fault for path, fault in closest.items() if path not in around_a_fault)


def _findings(checked: CheckedValue, fault: SchemaFault) -> list[Finding]:
    """Word a fault as in any YAML file, apart from two kinds for which the standard has a better remedy."""
    if fault.keyword in UNKNOWN_KEY_KEYWORDS:
        return [_unknown_key(fault.value, key) for key in fault.keys]
    if fault.keyword == "oneOf" and fault.path[-2:-1] == ("quality",):
        message = "a quality rule needs exactly one comparison with a number"
        return [Finding(checked.position_of(fault.path), message, f"give it one of {', '.join(COMPARISONS)}")]
    return [replace(finding, message=f"in ODCS, {finding.message}", code="") for finding in checked.findings(fault)]


def _unknown_key(mapping: Map, key: str) -> Finding:
    remedy = suggest(key, _known_keys() - {key}, "remove it, or move it to `customProperties`")
    if key in _known_keys():
        remedy = "move it to where the standard has it, or correct the `logicalType` or `type` beside it"
    return Finding(mapping.at(key), f"ODCS has no key `{key}` here", remedy)


def is_version_3_0(content: Map) -> bool:
    return str(content["apiVersion"]).startswith("v3.0.")


def _respell_version_3_0(content: Map) -> Iterator[UncheckedPart]:
    """Rewrite ODCS 3.0 as 3.1 in place, and yield each rule that had to be dropped. The content may be invalid."""
    for key in _ABOUT_OTHER_THINGS:  # 3.0 has these in other forms, and with any further keys
        content.pop(key, None)
    for element in _elements(content.get("schema")):
        _respell_bounds(element.child("logicalTypeOptions"))
        for rule in _mappings(element.get("quality")):
            if "rule" in rule and "metric" not in rule and not _respell_rule(rule):
                yield UncheckedPart(rule.at("rule"), f"`{rule['rule']}` is not a metric of the standard's library")
                rule.clear()


def _mappings(value: Any) -> list[Map]:
    items = value if isinstance(value, list) else [value]
    return [item for item in items if isinstance(item, Map)]


def _elements(value: Any) -> Iterator[Map]:
    for element in _mappings(value):
        yield element
        yield from _elements(element.get("properties"))
        yield from _elements(element.get("items"))


def _respell_bounds(options: Map) -> None:
    for flag, bound in _EXCLUSIVE.items():
        is_flag = isinstance(options.get(flag), bool)
        if is_flag and options.pop(flag) and bound in options:
            options[flag] = options.pop(bound)


def _respell_rule(rule: Map) -> bool:
    metric = _METRICS.get(str(rule["rule"]))
    if metric is None:
        return False
    rule["metric"] = metric
    if "validValues" in rule:
        rule["arguments"] = empty_map(rule.at("validValues"))
        rule["arguments"]["validValues"] = rule.pop("validValues")
    if metric != "rowCount" and rule.keys().isdisjoint(COMPARISONS):
        rule["mustBe"] = 0
    return True
