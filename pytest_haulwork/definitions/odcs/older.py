"""ODCS 3.0 in the spelling of 3.1, which is the only one that the standard's schema still takes."""

from collections.abc import Iterator
from typing import Any

from pytest_haulwork.core.findings import Position
from pytest_haulwork.definitions.requirements import COMPARISONS
from pytest_haulwork.definitions.yamlfile import Map, empty_map

_METRICS = {
    "nullCheck": "nullValues",
    "nullValues": "nullValues",
    "duplicateCount": "duplicateValues",
    "validValues": "invalidValues",
    "rowCount": "rowCount",
}
_EXCLUSIVE = {"exclusiveMinimum": "minimum", "exclusiveMaximum": "maximum"}


def is_older(content: Map) -> bool:
    """Whether the file is in ODCS 3.0."""
    return str(content["apiVersion"]).startswith("v3.0.")


def respell_older(content: Map) -> Iterator[tuple[Position, str]]:
    """Changes the content in place, and gives the rules that it had to drop. The content is not validated yet."""
    if not is_older(content):
        return
    for element in _elements(content.get("schema")):
        _respell_bounds(element.child("logicalTypeOptions"))
        for rule in _mappings(element.get("quality")):
            if "rule" in rule and "metric" not in rule and not _respell_rule(rule):
                yield rule.at("rule"), f"`{rule['rule']}` is no metric of the standard's library"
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
        if not isinstance(options.get(flag), bool):
            continue
        if options.pop(flag) and bound in options:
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
