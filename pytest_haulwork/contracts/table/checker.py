"""Checking a table against its contract, in the same way in tests and in production."""

import re
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from functools import cached_property
from typing import TYPE_CHECKING, Any

from msgspec import Struct
from msgspec.structs import replace

from pytest_haulwork.contracts.rows.cells import sample_lines, show_cell
from pytest_haulwork.contracts.table.conditions import CONDITIONS, Condition, WrongColumnType
from pytest_haulwork.contracts.table.counting import MemoryRowCounter, RowCounter
from pytest_haulwork.core.findings import Fault, Finding, Position, counted, suggest
from pytest_haulwork.database.sql.names import quoted, quoted_table
from pytest_haulwork.database.sql.scripts import Script, read_task_script
from pytest_haulwork.database.tables.memory import MemoryTable
from pytest_haulwork.database.tables.table import Row, Table, TableColumn, find_column
from pytest_haulwork.definitions.actions import SqlFile
from pytest_haulwork.definitions.columns.documents import JSON
from pytest_haulwork.definitions.columns.kind import Kind
from pytest_haulwork.definitions.columns.moments import DATE, TIME, TIMESTAMP, TIMESTAMPTZ
from pytest_haulwork.definitions.columns.numbers import BOOL, DECIMAL, INT
from pytest_haulwork.definitions.sqlnames import sql_name
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.definitions.testfiles.contract import NONE_ALLOWED, Contract, Reference, Requirement
from pytest_haulwork.rules.scenarios import unchecked

if TYPE_CHECKING:
    from pytest_haulwork.database.sql.database import Database
    from pytest_haulwork.definitions.odcs.table import OdcsTable, Property, StatedType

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

# A query's names, at least its first rows, and the number of all.
QueryResult = tuple[list[str], list[tuple[Any, ...]], int]
RunScript = Callable[[Script], list[QueryResult]]

_TABLE = r'(?:"?\$?\{schema\}"?\.)?"?\$?\{(?:object|table|model)\}"?'
_PLACEHOLDER = re.compile(
    rf'(?P<table>{_TABLE})|(?P<column>"?\$?\{{(?:property|column|field)\}}"?)|"?\$?\{{schema\}}"?'
)


class CheckedTable(Struct, frozen=True, kw_only=True):
    """A task's table, and the ways to query it."""

    task: Task
    table: Table
    database: Callable[[], "Database"]
    run_script: RunScript
    has_real_types: bool  # as opposed to those that `cols` suggests
    key: Sequence[str] = ()  # tells rows apart, where the task has no `pkcols`
    relation: str | None = None  # SQL for the rows to count, where those are not the whole table


class ContractChecker:
    """Checks one table against a contract, wherever that table is: in a scenario, an upgrade or production."""

    def __init__(self, checked: CheckedTable, contract: Contract) -> None:
        self._checked = checked
        self._task = checked.task
        self._contract = contract
        self.odcs: OdcsTable | None = None
        self.requirements = list(contract.requirements)
        self._references = list(contract.references)
        self.fresh = [contract.fresh] if contract.fresh else []
        self.row_count: int | None = None  # once a check has counted them
        if contract.odcs:
            from pytest_haulwork.definitions.odcs.table import read_odcs

            self.odcs = read_odcs(contract.odcs, checked.task)
            self.requirements += self.odcs.requirements
            self._references += self.odcs.references
            self.fresh += self.odcs.fresh

    @cached_property
    def columns(self) -> dict[str, TableColumn]:
        """The table's columns, by name."""
        return self._checked.table.columns()

    def check_columns(self) -> Iterator[Finding]:
        """Yield missing columns and wrong types, and a warning for each check that does not suit its column."""
        properties = self.odcs.properties if self.odcs else []
        named = [(prop.column, prop.where) for prop in properties]
        named += [(name, requirement.where) for requirement in self.requirements for name in requirement.columns]
        named += [(name, reference.where) for reference in self._references for name in reference.columns]
        yield from self._missing_columns(named)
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
        countable = [requirement for requirement in requirements if requirement.measure != "sql"]
        if countable:
            yield from self._check_counts(countable)
        for requirement in requirements:
            if requirement.measure != "sql":
                continue
            if breach := rule_breach(requirement, self._task, self._checked.run_script):
                yield _finding(requirement, breach)

    def check_sql_files(self) -> Iterator[Finding]:
        """Yield the violations that the files of `contract.sql` find."""
        for file in self._contract.sql:
            yield from file_violations(file, self._task, self._checked.run_script)

    def check_reference(self, reference: Reference, target: Task) -> Iterator[Finding]:
        """Yield the rows whose values the target's table lacks. Raises Fault if that lacks a column."""
        from pytest_haulwork.contracts.table.references import count_orphans, target_columns

        database = self._checked.database()
        theirs = target_columns(database, reference, target)
        own = self._columns_of(reference)
        if not own:
            return
        names = self._sample_columns(own)
        count, sample = count_orphans(database, self._task, own, target, theirs, names)
        if count:
            message = (
                f"`{', '.join(reference.columns)}` has a value that is not in "
                f"`{', '.join(reference.target_columns)}` of {target.table_name}, in {counted(count, 'row')}"
            )
            remedy = f"correct this task's rows, or find out why {target.id} lacks those values"
            yield Finding(reference.where, message, remedy, sample_lines(names, sample, count))

    def _missing_columns(self, named: list[tuple[str, Position]]) -> Iterator[Finding]:
        first_positions = dict(reversed(named))
        for name, where in reversed(first_positions.items()):
            if find_column(self.columns, name) is None:
                is_in_odcs = self.odcs and where.file == self.odcs.where.file
                remedy = suggest(name, self.columns, _KEEP_THE_CONTRACT if is_in_odcs else "")
                yield Finding(where, f"the table has no column `{name}`", remedy, structural=True)

    def _wrong_types(self, prop: "Property", column: TableColumn) -> Iterator[Finding]:
        assert self.odcs
        mismatches = list(logical_mismatches(prop, column, self.odcs.dates_have_times))
        for where, stated in mismatches:
            yield self._wrong_type(where, column, stated)
        if prop.physical_type and not mismatches:
            yield from self._wrong_physical_type(prop.physical_type, column)

    def _wrong_physical_type(self, stated: "StatedType", column: TableColumn) -> Iterator[Finding]:
        if stated.name.lower() == column.declared:
            return
        if not self._checked.has_real_types:
            yield unchecked(stated.where, "no ver/ file gives the column's type", "add the table's DDL in ver/")
            return
        is_same = is_same_type(self._checked.database(), stated.name, column.declared)
        if is_same is None:
            yield unchecked(stated.where, f"PostgreSQL has no type `{stated.name}`", f"write `{column.declared}`")
        elif not is_same:
            yield self._wrong_type(stated.where, column, f"`physicalType: {stated.name}`")

    def _wrong_type(self, where: Position, column: TableColumn, stated: str) -> Finding:
        message = f"`{column.name}` is {column.declared}, but the contract has {stated}"
        remedy = _KEEP_THE_CONTRACT
        if not self._checked.has_real_types:
            remedy = "give the column that `type` in `cols`, or add the table's DDL in ver/"
        return Finding(where, message, remedy, structural=True)

    def _columns_of(self, requirement: Requirement | Reference) -> list[TableColumn]:
        """Return a requirement's columns, or none if any of them is missing."""
        found = [column for name in requirement.columns if (column := find_column(self.columns, name))]
        return found if len(found) == len(requirement.columns) else []

    def _condition(self, requirement: Requirement) -> Condition | None:
        columns = self._columns_of(requirement)
        if requirement.measure not in CONDITIONS or not columns:
            return None
        return CONDITIONS[requirement.measure](columns[0], requirement)

    def _counter(self, where: Position) -> RowCounter:
        if isinstance(self._checked.table, MemoryTable):
            return MemoryRowCounter(self._checked.table)
        from pytest_haulwork.contracts.table.sqlcounting import SqlRowCounter

        return SqlRowCounter(self._checked.database(), self._task, where, self._checked.relation)

    def _check_counts(self, requirements: list[Requirement]) -> Iterator[Finding]:
        conditions: dict[int, Condition] = {}
        for index, requirement in enumerate(requirements):
            try:
                if condition := self._condition(requirement):
                    conditions[index] = condition
            except WrongColumnType:
                continue
        counter = self._counter(requirements[0].where)
        total, counts = counter.count(list(conditions.values()))
        self.row_count = total
        broken = dict(zip(conditions, counts, strict=True))
        for index, requirement in enumerate(requirements):
            if requirement.measure == "rowCount":
                yield from _check_row_count(requirement, total)
            elif requirement.measure == "duplicateValues":
                yield from self._check_duplicates(requirement, counter, total)
            elif index in broken and not requirement.tolerance.allows(broken[index], total):
                condition = conditions[index]
                names = self._sample_columns([condition.column])
                sample = counter.sample(condition, names)
                message = (
                    f"`{requirement.columns[0]}` {condition.describe()} in {broken[index]:,} of {counted(total, 'row')}"
                )
                yield _finding(requirement, _with_tolerance(message, requirement), names, sample, broken[index])

    def _check_duplicates(self, requirement: Requirement, counter: RowCounter, total: int) -> Iterator[Finding]:
        key = self._columns_of(requirement)
        if not key:
            return
        found = counter.count_duplicates(key)
        if requirement.tolerance.allows(found.values, total):
            return
        names = self._sample_columns(key)
        shared = f"{counted(found.rows, 'row')} share {counted(found.values, 'value')}"
        message = _with_tolerance(f"`{', '.join(requirement.columns)}` is not unique: {shared}", requirement)
        yield _finding(requirement, message, names, counter.sample_duplicates(key, names), found.rows)

    def _sample_columns(self, columns: list[TableColumn]) -> list[str]:
        """Return the columns that a sample shows: the checked ones, and then a few that tell the rows apart."""
        identifying = self._task.keys or self._checked.key or self._task.loaded_columns[:2] or list(self.columns)[:2]
        names = [*(column.name for column in columns), *identifying]
        return [name for name in dict.fromkeys(names) if name in self.columns]


def _check_row_count(requirement: Requirement, total: int) -> Iterator[Finding]:
    if not requirement.tolerance.allows(total, total):
        breach = requirement.breach or f"which breaks {requirement.tolerance}"
        yield _finding(requirement, f"the table has {counted(total, 'row')}, {breach}")


def _with_tolerance(message: str, requirement: Requirement) -> str:
    if requirement.tolerance == NONE_ALLOWED:
        return message
    return f"{message}, which breaks {requirement.tolerance}"


def _finding(
    requirement: Requirement, message: str, names: Sequence[str] = (), sample: Sequence[Row] = (), count: int = 0
) -> Finding:
    details = sample_lines(names, sample, count)
    return Finding(requirement.where, message, requirement.remedy, details, warning=requirement.is_warning)


def logical_types(column: TableColumn) -> tuple[str, ...]:
    """Return the values of ODCS's `logicalType` that are true of a column, the closest first."""
    if column.is_array:
        return ("array", "vector")
    if column.kind is DECIMAL and column.scale == 0:
        return ("number", "integer")
    type_name = column.base.rpartition(".")[2].partition("(")[0]
    return _BY_KIND.get(column.kind) or _BY_TYPE.get(type_name, ("string",))


def logical_mismatches(prop: "Property", column: TableColumn, dates_have_times: bool) -> Iterator[tuple[Position, str]]:
    """Yield each statement of an ODCS property that is false of the column, with its position."""
    if prop.logical_type and not _is_true_of(prop.logical_type, column, dates_have_times):
        yield prop.logical_type.where, f"`logicalType: {prop.logical_type.name}`"
        return
    item = replace(column, is_array=False)
    if prop.item_type and column.is_array and not _is_true_of(prop.item_type, item, dates_have_times):
        yield prop.item_type.where, f"items of `logicalType: {prop.item_type.name}`"
    if prop.has_zone is not None and prop.has_zone != (column.base in _WITH_ZONE):
        yield prop.where, f"`timezone: {str(prop.has_zone).lower()}`"


def _is_true_of(stated: "StatedType", column: TableColumn, dates_have_times: bool) -> bool:
    true_types = logical_types(column)
    if dates_have_times and stated.name == "date":
        return true_types[0] in ("date", "time", "timestamp")
    return stated.name in true_types


def is_same_type(database: "Database", stated: str, declared: str) -> bool | None:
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


def file_violations(file: SqlFile, task: Task, run: RunScript) -> Iterator[Finding]:
    """Yield a finding for each query of a file that returns rows. Each row is a violation."""
    for names, rows, count in run(read_task_script(file, task.id)):
        if count:
            message = f"{file.path.name} finds {counted(count, 'violation')}"
            yield Finding(file.named_at, message, "correct the load, or the check", sample_lines(names, rows, count))


def rule_breach(requirement: Requirement, task: Task, run: RunScript) -> str | None:
    """Run an ODCS rule's query, and return a message if its one number is not tolerated."""
    text = f"SET LOCAL search_path = {quoted(task.schema)}, public; {filled_query(requirement, task)}"
    names, rows, count = run(Script.at(requirement.where, text))[-1]
    if count != 1 or len(names) != 1:
        message = f"the query gives {counted(count, 'row')} of {counted(len(names), 'column')}, not one number"
        raise Fault(requirement.where, message, "select a single value, such as count(*)")
    value = rows[0][0]
    number = Decimal(str(value)) if type(value) is float else value
    is_number = isinstance(number, int | Decimal) and Decimal(number).is_finite()
    if is_number and requirement.tolerance.allows(number):
        return None
    return f"the query gives {show_cell(names[0], number)}, which breaks {requirement.tolerance}"


def filled_query(requirement: Requirement, task: Task) -> str:
    """Return an ODCS rule's query, with names in place of the standard's placeholders."""

    def name(placeholder: re.Match[str]) -> str:
        if placeholder["table"]:
            return quoted_table(task)
        if not placeholder["column"]:
            return quoted(task.schema)
        return quoted(sql_name(requirement.columns[0])) if requirement.columns else placeholder[0]

    return _PLACEHOLDER.sub(name, requirement.argument)
