"""What an ODCS contract says of one task's table: its columns, its quality rules and how new its rows must be."""

import re
from decimal import Decimal
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Fault, Position, listing, nearest, suggest
from pytest_haulwork.core.patterns import UnportablePattern, compile_portable
from pytest_haulwork.definitions.odcs.document import is_version_3_0, read_document
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.definitions.testfiles.contract import (
    COMPARISONS,
    Freshness,
    OdcsFile,
    Reference,
    Requirement,
    Tolerance,
    UncheckedPart,
)
from pytest_haulwork.definitions.yamlfile import Map

# The keys of `logicalTypeOptions` that hold each value to a limit.
LIMITS = (
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "minItems", "maxItems", "uniqueItems"),
)
# The argument in which a metric lists values.
LISTED_VALUES = {"invalidValues": "validValues", "missingValues": "missingValues"}

_MILD = ("info", "warning", "warn", "low", "minor", "trivial")
_PERCENT = ("percent", "percentage", "%")
_ONLY_DESCRIBES = ("defaultTimezone", "distanceMetric", "embeddingModel", "embeddingModelVersion")
_HOLDS_VALUES = ("required", "unique", "enum", "logicalTypeOptions", "quality", "properties", "items", "map")

_CHECKED = ("latency", "freshness")  # the standard's word, and the usual one
_SYNONYMS = {"ly": "latency", "re": "retention"}
_TIME_UNITS = {"d": "days", "h": "hours", "hr": "hours", "m": "minutes", "min": "minutes", "y": "years", "yr": "years"}
_HOW_TO_NAME = "write `element: OBJECT.PROPERTY`, with a date or timestamp"


class StatedType(Struct, frozen=True):
    """A `logicalType` or a `physicalType`."""

    name: str
    where: Position


class Property:
    """A column that the table must have."""

    def __init__(self, source: Map) -> None:
        self.column = _physical_name(source)
        self.where = source.at("name")
        self.logical_type = _stated_type(source, "logicalType")
        self.physical_type = _stated_type(source, "physicalType")
        self.item_type = _stated_type(source.child("items"), "logicalType")  # of an array
        self.has_zone: bool | None = source.child("logicalTypeOptions").get("timezone")  # of a timestamp or a time


def _stated_type(source: Map, key: str) -> StatedType | None:
    return StatedType(source[key], source.at(key)) if key in source else None


def read_odcs(file: OdcsFile, task: Task) -> "OdcsTable":
    """Read what an ODCS file requires of a task's table. Raises Fault if it is invalid or lacks that table."""
    content, left_out = read_document(file)
    return OdcsTable(content, left_out, task)


class OdcsTable:
    """What a valid ODCS contract requires of one table, and which of its parts are not checked."""

    def __init__(self, content: Map, left_out: list[UncheckedPart], task: Task) -> None:
        self._objects: list[Map] = content.get("schema", [])
        self._source = _object_of(content, task)
        self._properties: list[Map] = self._source.get("properties", [])
        self._own_names = {*_names_of(self._source), task.table.lower(), task.table_name.lower()}

        self.where = self._source.at()
        self.dates_have_times = is_version_3_0(content)  # ODCS 3.0 has only `date`
        self.properties = [Property(prop) for prop in self._properties]
        self.requirements: list[Requirement] = []
        self.references: list[Reference] = []
        self.fresh: list[Freshness] = []
        self.unchecked = list(left_out)

        for prop in self._properties:
            self._read_property(prop)
        self._read_primary_key()
        self._read_quality(self._source, ())
        for element in (self._source, *self._properties):
            self._read_relationships(element)
        for level in content.get("slaProperties", []):
            self._read_service_level(level, content.get("slaDefaultElement", ""))

    def _skip(self, where: Position, reason: str, *remedy: str) -> None:
        self.unchecked.append(UncheckedPart(where, reason, *remedy))

    def _require(self, requirement: Requirement) -> None:
        try:
            compile_portable(requirement.pattern or "")
        except UnportablePattern as error:
            self._skip(requirement.where, f"the pattern cannot be used: {error}")
        else:
            self.requirements.append(requirement)

    def _read_property(self, prop: Map) -> None:
        columns = (_physical_name(prop),)
        if key := next((key for key in ("required", "primaryKey") if prop.get(key)), None):
            self._require(Requirement(measure="nullValues", where=prop.at(key), columns=columns))
        if prop.get("unique"):
            self._require(Requirement(measure="duplicateValues", where=prop.at("unique"), columns=columns))
        if "enum" in prop:
            values = [entry["value"] for entry in prop["enum"]]
            self._require(Requirement(measure="invalidValues", where=prop.at("enum"), columns=columns, argument=values))
        self._read_options(prop, columns)
        self._read_quality(prop, columns)
        for key in ("properties", "map"):
            if prop.get(key):
                self._skip(prop.at(key), f"what is nested in `{columns[0]}` is not looked at")
        if any(map(prop.child("items").get, _HOLDS_VALUES)):
            self._skip(prop.at("items"), f"of the items of `{columns[0]}`, only the type is looked at")

    def _read_options(self, prop: Map, columns: tuple[str, ...]) -> None:
        options = prop.child("logicalTypeOptions")
        for key, value in options.items():
            requirement = Requirement(measure=key, where=options.at(key), columns=columns, argument=value)
            if value is False or key == "timezone" or key in _ONLY_DESCRIBES:
                continue
            if key in LIMITS:
                self._require(requirement)
            elif key == "pattern":
                self._require(replace(requirement, measure="invalidValues", argument=None, pattern=value))
            elif key == "format":
                self._read_format(requirement, prop.get("logicalType"))
            else:
                self._skip(options.at(key), f"`{key}` is not looked at")

    def _read_format(self, requirement: Requirement, logical_type: str | None) -> None:
        """Read a `format`. For an integer it is a range; a stored date or number has none."""
        if logical_type == "integer":
            bits = int(requirement.argument[1:])
            least = -(2 ** (bits - 1)) if requirement.argument.startswith("i") else 0
            self._require(replace(requirement, measure="minimum", argument=least))
            self._require(replace(requirement, measure="maximum", argument=least + 2**bits - 1))
        elif logical_type in ("string", None):
            self._skip(requirement.where, f"`format: {requirement.argument}` has no fixed meaning, unlike a `pattern`")

    def _read_primary_key(self) -> None:
        parts = [prop for prop in self._properties if prop.get("primaryKey")]
        if not parts or any(prop.get("unique") for prop in parts):
            return
        parts.sort(key=lambda prop: prop.get("primaryKeyPosition", 0))
        columns = tuple(map(_physical_name, parts))
        self._require(Requirement(measure="duplicateValues", where=parts[0].at("primaryKey"), columns=columns))

    def _read_quality(self, element: Map, columns: tuple[str, ...]) -> None:
        for rule in filter(None, element.get("quality", [])):
            measure = "sql" if rule.get("type") == "sql" else rule.get("metric")
            if measure is None:
                self._skip(rule.at(), "the rule is neither a library metric nor SQL")
                continue
            comparison = next(key for key in COMPARISONS if key in rule)
            in_percent = measure != "sql" and rule.get("unit", "").lower() in _PERCENT
            requirement = Requirement(
                measure=measure,
                where=rule.at(),
                columns=columns,
                tolerance=Tolerance(comparison, rule[comparison], in_percent),
                is_warning=rule.get("severity", "").lower() in _MILD,
            )
            try:
                self._require(self._with_arguments(requirement, rule))
            except _Uncheckable as reason:
                self._skip(rule.at(), str(reason))

    def _with_arguments(self, requirement: Requirement, rule: Map) -> Requirement:
        measure = requirement.measure
        arguments = rule.child("arguments")
        if not _is_numeric(requirement.tolerance.limit):
            raise _Uncheckable("the rule compares with something that is not a number")
        if measure == "sql":
            return replace(requirement, argument=rule["query"])
        if measure == "rowCount":
            return replace(requirement, columns=())
        if measure == "duplicateValues" and (names := _list_argument(arguments, "properties")):
            columns = {prop["name"]: _physical_name(prop) for prop in self._properties}
            return replace(requirement, columns=tuple(columns.get(name, name) for name in map(str, names)))
        if not requirement.columns:
            raise _Uncheckable(f"`{measure}` names no property")
        if measure not in LISTED_VALUES:
            return requirement
        values = _list_argument(arguments, LISTED_VALUES[measure])
        pattern = jsontext.as_text(arguments["pattern"]) if "pattern" in arguments else None
        if measure == "invalidValues" and values is None and pattern is None:
            raise _Uncheckable("`invalidValues` has neither `validValues` nor a `pattern`")
        return replace(requirement, argument=values, pattern=pattern)

    def _read_relationships(self, element: Map) -> None:
        own_table = _physical_name(self._source)
        for relationship, where in element.entries("relationships"):
            sources = [_named_column(self._objects, text) for text, _ in relationship.entries("from")]
            sources = sources or [(own_table, _physical_name(element))]
            targets = [_named_column(self._objects, text) for text, _ in relationship.entries("to")]
            tables, columns = zip(*sources, strict=True)
            target_tables, target_columns = zip(*targets, strict=True)
            if not all(target_tables):
                reason = "`to` is in another file, or names no `id` in this one"
                self._skip(where, reason, "write it as `schema.table.column`")
            elif set(tables) != {own_table} or len(set(target_tables)) > 1 or len(sources) != len(targets):
                remedy = "list columns of this table in `from`, and the same number of columns of one table in `to`"
                self._skip(where, "the two sides of this ODCS relationship do not fit", remedy)
            else:
                self.references.append(Reference(columns, target_tables[0], target_columns, where))

    def _read_service_level(self, level: Map, default_element: str) -> None:
        """Read a service level for the task's object, and for an element of no object, which no task would check."""
        name = level["property"].strip().lower()
        name = _SYNONYMS.get(name, name)
        meant = nearest(name, _CHECKED, cutoff=0.8)
        if not (meant or name == "retention"):
            return
        listed = level.get("element") or default_element
        for element in listed.strip(", ").split(","):
            found = self._column_of(element, level)
            if found is None:
                continue
            if name not in _CHECKED:
                reason = f"of the service levels, only `latency` and `freshness` are checked, not `{name}`"
                self._skip(level.at(), reason, f"did you mean `{meant}`?" if meant else "state it as `type: sql`")
            elif isinstance(found, UncheckedPart):
                self.unchecked.append(found)
            else:
                self.fresh.append(Freshness(found, _interval(level), level.at()))

    def _column_of(self, element: str, level: Map) -> str | UncheckedPart | None:
        """Return the column that an element names, or why it names none. None if it is another object's.

        An element is written as `property`, `object.property` or `schema.table.column`.
        """
        parts = [part.strip().strip('"`') for part in element.split(".")]
        name = parts[-1]
        whole = ".".join(parts[-2:]).lower()
        owner = ".".join(parts[-3:-1]).lower()
        columns = _columns_of(self._source)
        others = [other for other in self._objects if other is not self._source]
        if owner in self._own_names or (not owner and name.lower() in columns):
            return columns.get(name.lower(), name)
        if not name or whole in self._own_names:
            return UncheckedPart(level.at(), f"`{level['property']}` names no column in `element`", _HOW_TO_NAME)
        if not owner and not others:
            return name
        if any(_is_element_of(other, owner, name.lower()) for other in others):
            return None
        if not owner:
            return UncheckedPart(level.at(), f"no object of the contract has the property `{name}`", _HOW_TO_NAME)
        remedy = suggest(owner, [one["name"] for one in self._objects], _HOW_TO_NAME)
        return UncheckedPart(level.at(), f"the contract has no object `{owner}`, which `element` names", remedy)


def _object_of(content: Map, task: Task) -> Map:
    objects: list[Map] = content.get("schema", [])
    for wanted in (task.table_name, task.table):
        matching = [source for source in objects if _physical_name(source).lower() == wanted.lower()]
        if len(matching) > 1:
            message = f"the contract has several objects for the table {wanted}"
            raise Fault(matching[1].at(), message, "give each a `physicalName` with its schema")
        if matching:
            return matching[0]
    if len(objects) == 1 and "physicalName" not in objects[0]:
        return objects[0]
    details = [f"it has {listing(map(_physical_name, objects))}"] if objects else []
    message = f"the contract has no object for the table {task.table_name}"
    remedy = f"give one of the objects under `schema` the `physicalName` {task.table}"
    raise Fault(content.at("schema"), message, remedy, *details)


class _Uncheckable(Exception):
    """A quality rule cannot be checked. The text says why."""


def _list_argument(arguments: Map, key: str) -> list[Any] | None:
    values = arguments.get(key)
    if values is None or isinstance(values, list):
        return values
    raise _Uncheckable(f"`{key}` is not a list")


def _is_numeric(limit: Any) -> bool:
    numbers = limit if isinstance(limit, list) and limit else [limit]
    return all(type(number) in (int, Decimal) for number in numbers)


def _physical_name(element: Map) -> str:
    """Return the name of an object's table, or of a property's column."""
    return str(element.get("physicalName") or element["name"])


def _named_column(objects: list[Map], text: str) -> tuple[str, str]:
    """Return the table and column of `object.property` or `schema/ID/properties/ID`. Both are empty if unknown."""
    if "/" in text:
        for source in objects:
            for prop in source.get("properties", []):
                if text.lstrip("/") == f"schema/{source.get('id')}/properties/{prop.get('id')}":
                    return _physical_name(source), _physical_name(prop)
        return "", ""
    owner, _, name = text.rpartition(".")
    for source in objects:
        if owner.lower() in _names_of(source):
            return _physical_name(source), _columns_of(source).get(name.lower(), name)
    return owner, name


def _is_element_of(source: Map, owner: str, name: str) -> bool:
    names = _names_of(source)
    if not owner:
        return name in names or name in _columns_of(source)
    return owner in names or owner.rpartition(".")[2] in names


def _names_of(source: Map) -> set[str]:
    return {str(source["name"]).lower(), _physical_name(source).lower()}


def _columns_of(source: Map) -> dict[str, str]:
    """Return the column of each property, by the property's logical and physical names."""
    return {name: _physical_name(prop) for prop in source.get("properties", []) for name in _names_of(prop)}


def _interval(level: Map) -> str:
    """Return a service level's length for PostgreSQL: a number with a unit, or an ISO 8601 duration."""
    value = jsontext.as_text(level["value"])
    if not re.fullmatch(r"[0-9.]+", value):
        return value
    unit = level.get("unit", "d").lower()
    word = _TIME_UNITS.get(unit, unit)
    return f"1 {word.removesuffix('s')}" if value == "1" and unit in _TIME_UNITS else f"{value} {word}"
