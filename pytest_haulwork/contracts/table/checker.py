"""Checking a table against its contract, in the same way in tests and in production."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from decimal import Decimal
from functools import cached_property
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from pytest_haulwork.contracts.rows.cells import SAMPLE, named_column, sample_lines, show_cell
from pytest_haulwork.contracts.table.conditions import (
    CONDITIONS,
    Condition,
    MemoryRowCounter,
    SqlRowCounter,
    WrongColumnType,
    count_orphans,
    target_columns,
)
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Fault, Finding, Position, counted, suggest
from pytest_haulwork.core.masking import excerpt, hide_value
from pytest_haulwork.database.sql.names import quoted, quoted_table
from pytest_haulwork.database.sql.scripts import Script, read_task_script
from pytest_haulwork.database.tables.memory import MemoryTable
from pytest_haulwork.database.tables.table import Table, TableColumn, find_column
from pytest_haulwork.definitions.columns.kind import Kind
from pytest_haulwork.definitions.columns.moments import DATE, TIME, TIMESTAMP, TIMESTAMPTZ, Moment
from pytest_haulwork.definitions.columns.numbers import BOOL, DECIMAL, INT
from pytest_haulwork.definitions.columns.texts import JSON
from pytest_haulwork.definitions.sqlnames import sql_name
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.definitions.testfiles.contract import NONE_ALLOWED, Contract, Freshness, Reference, Requirement
from pytest_haulwork.rules.scenarios import unchecked

if TYPE_CHECKING:
    from pytest_haulwork.database.sql.database import Database
    from pytest_haulwork.definitions.odcs.table import OdcsTable, Property

_KEEP_THE_CONTRACT = "keep the column as the contract has it, or agree on a new contract with the table's readers"


_BY_KIND: dict[Kind, tuple[str, ...]] = {
    INT: ("integer", "number"),
    DECIMAL: ("number",),
    BOOL: ("boolean",),
    JSON: ("object", "array", "map"),
    DATE: ("date",),
    TIME: ("time",),
    TIMESTAMP: ("timestamp",),
    TIMESTAMPTZ: ("timestamp",),
}
_BY_TYPE = {
    "timetz": ("time",),
    "money": ("number", "string"),
    "hstore": ("object", "map"),
    "vector": ("vector", "array"),
}
_WITH_ZONE = ("timestamptz", "timestamp with time zone", "timetz")

_TABLE = r'(?:"?\$?\{schema\}"?\.)?"?\$?\{(?:object|table|model)\}"?'
_PLACEHOLDER = re.compile(
    rf'(?P<table>{_TABLE})|(?P<column>"?\$?\{{(?:property|column|field)\}}"?)|"?\$?\{{schema\}}"?'
)


class ContractChecker(Struct, kw_only=True, dict=True):
    """Checks one table against a contract, wherever that table is: in a scenario, an upgrade or production."""

    task: Task
    contract: Contract
    table: Table
    database: Callable[[], "Database"]
    now: datetime | None = None  # the time that the contract's SQL sees, where that is a scenario's
    has_real_types: bool = True  # as opposed to those that `cols` suggests
    key: Sequence[str] = ()  # tells rows apart, where the task has no `pkcols`
    relation: str | None = None  # SQL for the rows to count, where those are not the whole table
    row_count: int | None = None  # once a check has counted them

    def __post_init__(self) -> None:
        self._odcs: OdcsTable | None = None
        self.requirements = list(self.contract.requirements)
        self._references = list(self.contract.references)
        self.fresh = [self.contract.fresh] if self.contract.fresh else []
        if self.contract.odcs:
            from pytest_haulwork.definitions.odcs.table import read_odcs

            self._odcs = read_odcs(self.contract.odcs, self.task)
            self.requirements += self._odcs.requirements
            self._references += self._odcs.references
            self.fresh += self._odcs.fresh

    @cached_property
    def columns(self) -> dict[str, TableColumn]:
        return self.table.columns()

    def check_columns(self) -> Iterator[Finding]:
        """Yield missing columns and wrong types, and a warning for each check that does not suit its column."""
        properties = self._odcs.properties if self._odcs else []
        named = [(prop.column, prop.where) for prop in properties]
        named += [(name, requirement.where) for requirement in self.requirements for name in requirement.columns]
        named += [(name, reference.where) for reference in self._references for name in reference.columns]
        for name, where in reversed(dict(reversed(named)).items()):  # each at its first line
            if find_column(self.columns, name) is None:
                is_in_odcs = self._odcs and where.file == self._odcs.where.file
                remedy = suggest(name, self.columns, _KEEP_THE_CONTRACT if is_in_odcs else "")
                yield Finding(where, f"the table has no column `{name}`", remedy, structural=True)
        for prop in properties:
            if column := find_column(self.columns, prop.column):
                yield from self._wrong_types(prop, column)
        for requirement in self.requirements:
            try:
                self._condition(requirement)
            except WrongColumnType as needed:
                reason = f"it needs {needed}, and `{requirement.columns[0]}` has another type"
                yield unchecked(requirement.where, reason, "remove it, or state it as `type: sql`")

    def check_rows(self, requirements: list[Requirement]) -> Iterator[Finding]:
        """Yield the requirements that the rows break. Those that `check_columns` reports are passed over."""
        if countable := [requirement for requirement in requirements if requirement.measure != "sql"]:
            yield from self._check_counts(countable)
        for requirement in requirements:
            if requirement.measure == "sql":
                yield from self._check_query(requirement)

    def check_sql_files(self) -> Iterator[Finding]:
        """Yield a finding for each query in the files of `contract.sql` that returns rows. Each is a violation."""
        for file in self.contract.sql:
            script = read_task_script(file, self.task.id).at_time(self.now)
            for names, rows, count in self.database().first_rows(script, SAMPLE):
                if count:
                    message = f"{file.path.name} finds {counted(count, 'violation')}"
                    details = sample_lines(names, rows, count)
                    yield Finding(file.named_at, message, "correct the load, or the check", details)

    def check_reference(self, reference: Reference, target: Task) -> Iterator[Finding]:
        """Yield the rows whose values the target's table lacks. Raises Fault if that lacks a column."""
        database = self.database()
        theirs = target_columns(database, reference, target)
        own = self._columns_of(reference)
        if not own:
            return
        names = self._sample_columns(own)
        count, sample = count_orphans(database, self.task, own, target, theirs, names)
        if count:
            message = (
                f"`{', '.join(reference.columns)}` has a value that is not in "
                f"`{', '.join(reference.target_columns)}` of {target.table_name}, in {counted(count, 'row')}"
            )
            remedy = f"correct this task's rows, or find out why {target.id} lacks those values"
            yield Finding(reference.where, message, remedy, sample_lines(names, sample, count))

    def check_freshness(self) -> Iterator[Finding]:
        """Yield a finding for each `fresh` whose newest row is too old, by the database's clock and time zone.

        A date counts until its day ends, and `infinity` is no date.
        """
        database = self.database()
        remedy = "find out why the task loads nothing new, or allow a longer time"
        for fresh in self.fresh:
            column = self.fresh_column(fresh)
            name = quoted(column.name)
            oldest_allowed = "(now() - %s::interval)::date" if column.kind is DATE else "now() - %s::interval"
            newest = f"SELECT max({name}) FROM {quoted_table(self.task)} WHERE {name} < 'infinity'".replace("%", "%%")
            query = f"SELECT newest::text, newest >= {oldest_allowed} FROM ({newest}) AS found (newest)"
            with database.trial():
                ((shown, is_fresh),) = database.execute(query, (fresh.within,))
            if shown is None:
                yield Finding(fresh.where, f"the table is stale: no row has a value in `{column.name}`", remedy)
            elif not is_fresh:
                shown = hide_value(shown, column.name)
                message = f"the table is stale: its newest `{column.name}` is {shown}, more than {fresh.within} ago"
                yield Finding(fresh.where, message, remedy)

    def fresh_column(self, fresh: Freshness) -> TableColumn:
        """Return the column that `fresh` names. Raises Fault unless the table has it, and it holds dates."""
        column = named_column(self.columns, fresh.column, fresh.where)
        if column.is_array or not (isinstance(column.kind, Moment) and column.kind.has_day):
            message = f"`{column.name}` is {column.declared}, so it cannot show how fresh the table is"
            raise Fault(fresh.where, message, "name a date or timestamp column")
        return column

    def _wrong_types(self, prop: "Property", column: TableColumn) -> Iterator[Finding]:
        false_statements = list(self._logical_mismatches(prop, column))
        physical = prop.physical_type
        if physical and not false_statements and physical.name.lower() != column.declared:
            where = physical.where
            if not self.has_real_types:
                yield unchecked(where, "no ver/ file gives the column's type", "add the table's DDL in ver/")
            elif (is_same := _is_same_type(self.database(), physical.name, column.declared)) is None:
                yield unchecked(where, f"PostgreSQL has no type `{physical.name}`", f"write `{column.declared}`")
            elif not is_same:
                false_statements.append((where, f"`physicalType: {physical.name}`"))
        state_the_type = "give the column that `type` in `cols`, or add the table's DDL in ver/"
        for where, stated in false_statements:
            message = f"`{column.name}` is {column.declared}, but the contract has {stated}"
            yield Finding(
                where, message, _KEEP_THE_CONTRACT if self.has_real_types else state_the_type, structural=True
            )

    def _logical_mismatches(self, prop: "Property", column: TableColumn) -> Iterator[tuple[Position, str]]:
        """Yield each statement of an ODCS property that is false of the column, with its position."""
        if prop.logical_type and not self._has_type(column, prop.logical_type.name):
            yield prop.logical_type.where, f"`logicalType: {prop.logical_type.name}`"
            return
        item = replace(column, is_array=False)
        if prop.item_type and column.is_array and not self._has_type(item, prop.item_type.name):
            yield prop.item_type.where, f"items of `logicalType: {prop.item_type.name}`"
        if prop.has_zone is not None and prop.has_zone != (column.base in _WITH_ZONE):
            yield prop.where, f"`timezone: {str(prop.has_zone).lower()}`"

    def _has_type(self, column: TableColumn, logical_type: str) -> bool:
        if logical_type == "date" and self._odcs and self._odcs.dates_have_times:
            return logical_types(column)[0] in ("date", "time", "timestamp")
        return logical_type in logical_types(column)

    def _columns_of(self, requirement: Requirement | Reference) -> list[TableColumn]:
        """Return a requirement's columns, or none if any of them is missing."""
        found = [column for name in requirement.columns if (column := find_column(self.columns, name))]
        return found if len(found) == len(requirement.columns) else []

    def _condition(self, requirement: Requirement) -> Condition | None:
        columns = self._columns_of(requirement)
        if requirement.measure not in CONDITIONS or not columns:
            return None
        return CONDITIONS[requirement.measure](columns[0], requirement)

    def _check_counts(self, requirements: list[Requirement]) -> Iterator[Finding]:
        conditions: dict[int, Condition] = {}
        for index, requirement in enumerate(requirements):
            with suppress(WrongColumnType):
                if condition := self._condition(requirement):
                    conditions[index] = condition
        counter: MemoryRowCounter | SqlRowCounter = MemoryRowCounter(self.table)
        if not isinstance(self.table, MemoryTable):
            relation = self.relation or quoted_table(self.task)
            counter = SqlRowCounter(self.database(), self.task, requirements[0].where, relation)
        total, counts = counter.count(list(conditions.values()))
        self.row_count = total
        broken = dict(zip(conditions, counts, strict=True))
        for index, requirement in enumerate(requirements):
            tolerance = requirement.tolerance
            if requirement.measure == "rowCount" and not tolerance.allows(total, total):
                breach = requirement.breach or f"which breaks {tolerance}"
                yield _finding(requirement, f"the table has {counted(total, 'row')}, {breach}")
            elif requirement.measure == "duplicateValues" and (key := self._columns_of(requirement)):
                values, rows = counter.count_duplicates(key)
                if not tolerance.allows(values, total):
                    names = self._sample_columns(key)
                    details = sample_lines(names, counter.sample_duplicates(key, names), rows)
                    words = f"is not unique: {counted(rows, 'row')} share {counted(values, 'value')}"
                    yield _rows_finding(requirement, words, details)
            elif index in broken and not tolerance.allows(broken[index], total):
                condition = conditions[index]
                names = self._sample_columns([condition.column])
                details = sample_lines(names, counter.sample(condition, names), broken[index])
                stated = f"breaks `{requirement.measure}: {excerpt(jsontext.as_text(requirement.argument))}`"
                words = f"{condition.words or stated} in {broken[index]:,} of {counted(total, 'row')}"
                yield _rows_finding(requirement, words, details)

    def _check_query(self, requirement: Requirement) -> Iterator[Finding]:
        """Run an ODCS rule's query, and yield a finding if its one number is not tolerated."""
        text = f"SET LOCAL search_path = {quoted(self.task.schema)}, public; {filled_query(requirement, self.task)}"
        script = Script.at(requirement.where, text).at_time(self.now)
        names, rows, count = self.database().first_rows(script, SAMPLE)[-1]
        if count != 1 or len(names) != 1:
            message = f"the query gives {counted(count, 'row')} of {counted(len(names), 'column')}, not one number"
            raise Fault(requirement.where, message, "select a single value, such as count(*)")
        value = rows[0][0]
        number = Decimal(str(value)) if type(value) is float else value
        is_number = isinstance(number, int | Decimal) and Decimal(number).is_finite()
        if not (is_number and requirement.tolerance.allows(number)):
            shown = show_cell(names[0], number)
            yield _finding(requirement, f"the query gives {shown}, which breaks {requirement.tolerance}")

    def _sample_columns(self, columns: list[TableColumn]) -> list[str]:
        """Return the columns that a sample shows: the checked ones, and then a few that tell the rows apart."""
        identifying = self.task.keys or self.key or self.task.loaded_columns[:2] or list(self.columns)[:2]
        names = [*(column.name for column in columns), *identifying]
        return [name for name in dict.fromkeys(names) if name in self.columns]


def _finding(requirement: Requirement, message: str, details: tuple[str, ...] = ()) -> Finding:
    return Finding(requirement.where, message, requirement.remedy, details, warning=requirement.is_warning)


def _rows_finding(requirement: Requirement, words: str, details: tuple[str, ...]) -> Finding:
    tolerance = "" if requirement.tolerance == NONE_ALLOWED else f", which breaks {requirement.tolerance}"
    return _finding(requirement, f"`{', '.join(requirement.columns)}` {words}{tolerance}", details)


def logical_types(column: TableColumn) -> tuple[str, ...]:
    """Return the values of ODCS's `logicalType` that are true of a column, the closest first."""
    if column.is_array:
        return ("array", "vector")
    if column.kind is DECIMAL and column.scale == 0:
        return ("number", "integer")
    type_name = column.base.rpartition(".")[2].partition("(")[0]
    return _BY_KIND.get(column.kind) or _BY_TYPE.get(type_name, ("string",))


def _is_same_type(database: "Database", stated: str, declared: str) -> bool | None:
    """Whether two type names mean the same to PostgreSQL, or None if it has no type of the stated name.

    A size counts only where it is stated.
    """
    import psycopg

    try:
        with database.trial():
            # Only a text that is a type's name, and nothing else, gets past this.
            database.execute("SELECT %s::regtype", (stated,))
            result = database.execute(f"SELECT NULL::{stated}\n, NULL::{declared}").pgresult
    except (psycopg.ProgrammingError, psycopg.DataError, psycopg.NotSupportedError):
        return None
    assert result
    return result.ftype(0) == result.ftype(1) and result.fmod(0) in (-1, result.fmod(1))


def filled_query(requirement: Requirement, task: Task) -> str:
    """Return an ODCS rule's query, with names in place of the standard's placeholders."""

    def name(placeholder: re.Match[str]) -> str:
        if placeholder["table"]:
            return quoted_table(task)
        if not placeholder["column"]:
            return quoted(task.schema)
        return quoted(sql_name(requirement.columns[0])) if requirement.columns else placeholder[0]

    return _PLACEHOLDER.sub(name, requirement.argument)
