"""The model of a test file's `contract`, and what it or an ODCS file asks of a table's rows."""

import operator
from collections.abc import Callable, Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import Struct

from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Position
from pytest_haulwork.definitions.actions import sql_files
from pytest_haulwork.definitions.sqlnames import written_names
from pytest_haulwork.definitions.yamlfile import Map, Seq

Number = int | Decimal


COMPARISONS: dict[str, Callable[[Number, Any], bool]] = {
    "mustBe": operator.eq,
    "mustNotBe": operator.ne,
    "mustBeGreaterThan": operator.gt,
    "mustBeGreaterOrEqualTo": operator.ge,
    "mustBeLessThan": operator.lt,
    "mustBeLessOrEqualTo": operator.le,
    "mustBeBetween": lambda number, ends: min(ends) <= number <= max(ends),
    "mustNotBeBetween": lambda number, ends: not min(ends) <= number <= max(ends),
}


class Tolerance(Struct, frozen=True):
    """The counts that a requirement accepts. By default it accepts only 0."""

    comparison: str = "mustBe"
    limit: Any = 0
    in_percent: bool = False  # of the table's rows

    def allows(self, count: Number, rows: int = 0) -> bool:
        """Return whether a count is accepted. `rows` is the table's size, for a limit in percent."""
        if self.in_percent:
            count = Decimal(100 * count) / rows if rows else 0
        return COMPARISONS[self.comparison](count, self.limit)

    def __str__(self) -> str:
        unit = " percent" if self.in_percent else ""
        return f"`{self.comparison}: {jsontext.as_text(self.limit)}`{unit}"


NONE_ALLOWED = Tolerance()


class Requirement(Struct, frozen=True, kw_only=True):
    """Something to count in a table, and the counts that are accepted.

    `measure` has the ODCS name: a library metric such as `nullValues`, an option such as `minimum`, or `sql`.
    """

    measure: str
    where: Position
    columns: tuple[str, ...] = ()  # as written
    argument: Any = None  # an option's value, a metric's list of values, or a query
    pattern: str | None = None
    tolerance: Tolerance = NONE_ALLOWED
    is_warning: bool = False
    breach: str = ""  # the words for a count that is not tolerated, where the user did not write a tolerance
    remedy: str = "correct the load, or agree on a new contract with the table's readers"

    @property
    def is_absolute(self) -> bool:
        """Whether a single row that breaks it is an error."""
        return self.tolerance == NONE_ALLOWED and not self.is_warning


class Freshness(Struct, frozen=True):
    """The requirement that the newest value of `column` is at most `within` old."""

    column: str
    within: str  # a PostgreSQL interval
    where: Position


class Reference(Struct, frozen=True):
    """The requirement that the values of `columns` are in `target_columns` of another table. All are as written."""

    columns: tuple[str, ...]
    target: str  # a task's id, or in ODCS a table's name
    target_columns: tuple[str, ...]
    where: Position


class UncheckedPart(NamedTuple):
    """A part of a contract that is not checked, with the reason."""

    where: Position
    reason: str
    remedy: str = "state it as a library metric, or as `type: sql`"


class RowLimit(Struct, frozen=True):
    """The value of `min_rows` or `max_rows`, with its line."""

    rows: int
    where: Position


class OdcsFile(Struct, frozen=True):
    """The file that `odcs` names: a contract in the Open Data Contract Standard."""

    path: Path
    named_at: Position


class GivenSchema(Struct, frozen=True):
    """One schema of `response_schema`."""

    value: Any  # a file's name, or the schema itself
    where: Position


class ResponseSchemas:
    """The value of `response_schema`: one schema for all restapi actions, or a list with one for each."""

    def __init__(self, given: Any, where: Position) -> None:
        self.where = where
        self.is_list = isinstance(given, Seq)
        items = [(item, given.at(index)) for index, item in enumerate(given)] if self.is_list else [(given, where)]
        self.schemas = [None if item is None else GivenSchema(item, at) for item, at in items]

    def of_fetch(self, index: int) -> GivenSchema | None:
        """Return the schema for the task's restapi action with this index, counted from 0."""
        if not self.is_list:
            return self.schemas[0]
        return self.schemas[index] if index < len(self.schemas) else None


class Contract:
    """What a task's table and replies must satisfy in every scenario, live and in production."""

    def __init__(self, source: Map, folder: Path) -> None:
        given = source.get("response_schema")
        self.response_schema = None if given is None else ResponseSchemas(given, source.at("response_schema"))
        self.optional = written_names(source, "optional")
        self.min_rows = _row_limit(source, "min_rows")
        self.max_rows = _row_limit(source, "max_rows")
        self.may_be_empty = self.min_rows is not None and self.min_rows.rows == 0
        self.requirements = (*_row_counts(self.min_rows, self.max_rows), *_value_requirements(source))
        self.references = tuple(_references(source.child("references")))
        self.sql = sql_files(source, "sql", folder)
        self.odcs = OdcsFile(folder / source["odcs"], source.at("odcs")) if "odcs" in source else None
        fresh = source.child("fresh")
        is_whole = "column" in fresh and "within" in fresh
        self.fresh = Freshness(fresh["column"], fresh["within"], source.at("fresh")) if is_whole else None

    @property
    def has_table_checks(self) -> bool:
        """Whether there is anything to check on a scenario's table. `fresh` applies only in production."""
        return bool(self.min_rows or self.requirements or self.references or self.sql or self.odcs)

    @property
    def needs_table(self) -> bool:
        """Whether the contract is about the task's own table. The files of `sql` may be about any table."""
        return bool(self.requirements or self.references or self.odcs or self.fresh)

    @property
    def optional_columns(self) -> set[str]:
        """The names in `optional`, as PostgreSQL sees them."""
        return {column.name for column in self.optional}


def _row_limit(source: Map, key: str) -> RowLimit | None:
    return RowLimit(int(source[key]), source.at(key)) if key in source else None


def _row_counts(least: RowLimit | None, most: RowLimit | None) -> Iterator[Requirement]:
    if least and least.rows:
        yield Requirement(
            measure="rowCount",
            where=least.where,
            tolerance=Tolerance("mustBeGreaterOrEqualTo", least.rows),
            breach=f"fewer than `min_rows: {least.rows}`",
            remedy="find the missing rows, or lower `min_rows`",
        )
    if most:
        yield Requirement(
            measure="rowCount",
            where=most.where,
            tolerance=Tolerance("mustBeLessOrEqualTo", most.rows),
            breach=f"more than `max_rows: {most.rows}`",
            remedy="check `pkcols` and the request, or raise `max_rows`",
        )


def _value_requirements(source: Map) -> Iterator[Requirement]:
    for name, where in source.entries("not_null"):
        remedy = "correct its path, or drop it from `not_null`"
        yield Requirement(measure="nullValues", where=where, columns=(name,), remedy=remedy)
    for key, where in source.entries("unique"):
        names = [key] if isinstance(key, str) else filter(None, key)
        remedy = "make it `pkcols`, or drop it from `unique`"
        yield Requirement(measure="duplicateValues", where=where, columns=tuple(names), remedy=remedy)
    accepted = source.child("accepted_values")
    for name, values in accepted.items():
        remedy = "add the value, or correct the path"
        yield Requirement(
            measure="invalidValues", where=accepted.at(name), columns=(name,), argument=values, remedy=remedy
        )


def _references(listed: Map) -> Iterator[Reference]:
    for name, written in listed.items():
        task_id, _, column = written.strip().rpartition(".")
        yield Reference((name,), task_id.lower(), (column,), listed.at(name))
