"""The service levels of an ODCS contract that say how new a table's rows must be."""

import re
from collections.abc import Iterator

from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import nearest, suggest
from pytest_haulwork.definitions.requirements import Freshness, UncheckedPart
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.definitions.yamlfile import Map

_CHECKED = ("latency", "freshness")  # the standard's word, and the usual one
_SYNONYMS = {"ly": "latency", "re": "retention"}
_TIME_UNITS = {"d": "days", "h": "hours", "hr": "hours", "m": "minutes", "min": "minutes", "y": "years", "yr": "years"}
_HOW_TO_NAME = "write `element: OBJECT.PROPERTY`, with a date or timestamp"


def physical_name(element: Map) -> str:
    """The name of an object's table, or of a property's column."""
    return str(element.get("physicalName") or element["name"])


def read_service_levels(content: Map, own: Map, task: Task) -> Iterator[Freshness | UncheckedPart]:
    """Those of the task's object `own`, and those that are of no object, since no other task would check them."""
    elements = _Elements(content.get("schema", []), own, task)
    for level in content.get("slaProperties", []):
        name = level["property"].strip().lower()
        name = _SYNONYMS.get(name, name)
        meant = nearest(name, _CHECKED, cutoff=0.8)
        if not (meant or name == "retention"):
            continue
        listed = level.get("element") or content.get("slaDefaultElement", "")
        for element in listed.strip(", ").split(","):
            found = elements.column_of(element, level)
            if found is None:
                continue
            if name not in _CHECKED:
                reason = f"of the service levels, only `latency` and `freshness` are checked, not `{name}`"
                yield UncheckedPart(
                    level.at(), reason, f"did you mean `{meant}`?" if meant else "state it as `type: sql`"
                )
            elif isinstance(found, UncheckedPart):
                yield found
            else:
                yield Freshness(found, _interval(level), level.at())


class _Elements:
    """Reads `property`, `object.property` and `schema.table.column`, in any case."""

    def __init__(self, objects: list[Map], own: Map, task: Task) -> None:
        self._objects = objects
        self._others = [other for other in objects if other is not own]
        self._own_names = {*_names_of(own), task.table.lower(), task.table_name.lower()}
        self._columns = _columns_of(own)

    def column_of(self, element: str, level: Map) -> str | UncheckedPart | None:
        """None where the element is another object's."""
        parts = [part.strip().strip('"`') for part in element.split(".")]
        name = parts[-1]
        whole = ".".join(parts[-2:]).lower()
        owner = ".".join(parts[-3:-1]).lower()
        if owner in self._own_names or (not owner and name.lower() in self._columns):
            return self._columns.get(name.lower(), name)
        if not name or whole in self._own_names:
            return UncheckedPart(level.at(), f"`{level['property']}` names no column in `element`", _HOW_TO_NAME)
        if not owner and not self._others:
            return name
        if any(_is_of(other, owner, name.lower()) for other in self._others):
            return None
        if not owner:
            return UncheckedPart(level.at(), f"no object of the contract has the property `{name}`", _HOW_TO_NAME)
        remedy = suggest(owner, [one["name"] for one in self._objects], _HOW_TO_NAME)
        return UncheckedPart(level.at(), f"the contract has no object `{owner}`, which `element` names", remedy)


def _is_of(source: Map, owner: str, name: str) -> bool:
    names = _names_of(source)
    if not owner:
        return name in names or name in _columns_of(source)
    return owner in names or owner.rpartition(".")[2] in names


def _names_of(source: Map) -> set[str]:
    return {str(source["name"]).lower(), physical_name(source).lower()}


def _columns_of(source: Map) -> dict[str, str]:
    """Each column, by the names of its property."""
    return {name: physical_name(prop) for prop in source.get("properties", []) for name in _names_of(prop)}


def _interval(level: Map) -> str:
    """A service level's length as PostgreSQL reads it: a number with a unit, or an ISO 8601 duration."""
    value = jsontext.as_text(level["value"])
    if not re.fullmatch(r"[0-9.]+", value):
        return value
    unit = level.get("unit", "d").lower()
    word = _TIME_UNITS.get(unit, unit)
    return f"1 {word.removesuffix('s')}" if value == "1" and unit in _TIME_UNITS else f"{value} {word}"
