"""The table under fuzz: loading replies into it and undoing that, and the rules by which it may refuse a row."""

import re
from collections.abc import Iterable
from typing import Any

from msgspec import Struct

from pytest_haulwork.actions.load.action import ask_postgres, load_single_reply
from pytest_haulwork.actions.replies.files import Entry
from pytest_haulwork.contracts.table.scenario import ScenarioTableChecks
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import DataFault, Fault, Finding, NoDatabase
from pytest_haulwork.database.tables.memory import MemoryTable
from pytest_haulwork.database.tables.table import Doubt, Table
from pytest_haulwork.definitions.actions import JsonLoad
from pytest_haulwork.definitions.expressions.paths import SEARCH_ERRORS, json_path
from pytest_haulwork.definitions.restapi import RestApi
from pytest_haulwork.definitions.sqlnames import sql_name
from pytest_haulwork.scenarios.run import ScenarioRun

_TRIGGER_CODE = "SELECT pg_get_functiondef(tgfoid) FROM pg_trigger WHERE tgrelid = %s::oid AND NOT tgisinternal"
_ABOUT_ANY_VALUE = ("nullValues", "duplicateValues", "rowCount")


class Failure(Struct, frozen=True):
    """One way in which a reply has failed to load, or has broken the contract."""

    finding: Finding
    columns: tuple[str, ...] = ()
    sqlstate: str = ""
    is_of_contract: bool = False

    @property
    def kind(self) -> tuple[object, ...]:
        """What tells one fault from another."""
        if self.is_of_contract:
            return self.finding.where, re.sub(r"\d+|s\b", "", self.finding.message)  # whatever it counts
        return self.columns or self.finding.where, self.sqlstate, self.finding.code


class TrialResult(Struct, frozen=True):
    """What came of loading one reply."""

    failures: tuple[Failure, ...] = ()
    rows: int = 0  # that were read
    stored: int = 0


class Trials:
    """Loads replies through one json action, each into an empty table."""

    def __init__(self, run: ScenarioRun, fetch: RestApi, load: JsonLoad, params: dict[str, Any]) -> None:
        self._run = run
        self._fetch = fetch
        self._load = load
        place = run.files.task.place_of("the reply")  # messages name the file
        self._entry = Entry(run.context.workspace.path_of(place), params)
        self._results: dict[bytes, TrialResult] = {}
        self._real_table = run.store.table() if run.store.in_postgres else None
        # What a later action does to the rows is not tried, and the contract speaks of the table after it.
        self._checks_contract = load is run.files.task.actions[-1] and len(run.files.task.loads) == 1
        self.rules = _read_table_rules(run, with_contract=self._checks_contract)

    def result(self, reply: Any) -> TrialResult:
        """Return what comes of loading this reply. Each distinct reply is loaded once."""
        data = jsontext.dumps(reply)
        if data not in self._results:
            self._results[data] = self._try(self._records_of(reply))
        return self._results[data]

    def load_together(self, replies: list[Any]) -> bool:
        """Load the records of all these replies at once. Return whether each row was stored, without a failure."""
        records = []
        for part in map(self._records_of, replies):
            records += part if isinstance(part, list) else [part]
        try:
            result = self._try(records)
        except Fault:  # if one reply is to blame, it raises this again when it is tried alone
            return False
        return not result.failures and result.stored == result.rows > 0

    def _records_of(self, reply: Any) -> Any:
        path = self._fetch.records_path
        try:
            records = json_path(path).search(reply) if path else reply
        except SEARCH_ERRORS:
            return []
        return [] if records is None else records

    def _try(self, records: Any) -> TrialResult:
        context = self._run.context
        with context.workspace.create(self._entry.file, is_small=True) as file:
            file.write(jsontext.dumps(records))
        try:
            if self._real_table is None:
                return self._load_into(MemoryTable(self._run.files.task))
            with self._run.store.database().trial():
                return self._load_into(self._real_table)
        except Doubt as doubt:
            return self._try_in_postgres(records, doubt)
        except DataFault as fault:
            return TrialResult((Failure(fault.findings[0], fault.columns, fault.sqlstate),))

    def _load_into(self, table: Table) -> TrialResult:
        context = self._run.context
        rows, stored = load_single_reply(context, self._load, table, self._entry)
        failures = []
        if self._checks_contract:
            for finding, requirement in ScenarioTableChecks(context, table).breaches():
                columns = tuple(map(sql_name, requirement.columns)) if requirement else ()
                failures.append(Failure(finding, columns, is_of_contract=True))
        return TrialResult(tuple(failures), rows, stored.rows)

    def _try_in_postgres(self, records: Any, doubt: Doubt) -> TrialResult:
        try:
            ask_postgres(self._run.context, doubt)
        except NoDatabase:
            return TrialResult()
        self._real_table = self._run.store.table()
        return self._try(records)


class TableRules(Struct):
    """What may refuse a row, apart from each column's own type, NOT NULL and CHECK."""

    unique_keys: list[set[str]]
    linked: set[str] = set()  # columns that SQL reads beside others, or computes with
    contracted: set[str] = set()  # columns whose values the contract limits
    has_trigger: bool = False
    may_read_anything: bool = False  # some SQL may read any column or row, as a file of `contract.sql` does


def _read_table_rules(run: ScenarioRun, *, with_contract: bool) -> TableRules:
    rules = _rules_in_catalog(run) if run.store.in_postgres else TableRules([])
    if not with_contract:
        return rules
    contract = run.files.tests.contract
    rules.may_read_anything |= bool(contract.sql)
    requirements = list(contract.requirements)
    if contract.odcs:
        from pytest_haulwork.definitions.odcs.table import read_odcs

        requirements += read_odcs(contract.odcs, run.files.task).requirements
    for requirement in requirements:
        columns = set(map(sql_name, requirement.columns))
        if requirement.measure == "sql":
            rules.may_read_anything = True
        elif requirement.measure == "duplicateValues":
            rules.unique_keys.append(columns)
        elif requirement.measure not in _ABOUT_ANY_VALUE:
            rules.contracted |= columns
    return rules


def _rules_in_catalog(run: ScenarioRun) -> TableRules:
    from pytest_haulwork.database.catalog.snapshot import describe_table

    database = run.store.database()
    task = run.files.task
    table = describe_table(database.connection, task.schema, task.table)
    if table is None or table.kind != "table":
        return TableRules([], may_read_anything=True)
    unique_keys = []
    linking_sql = [column.default or "" for column in table.columns.values() if column.is_generated]
    for rule in (*table.constraints.values(), *table.indexes.values()):
        if rule.is_unique:
            unique_keys.append(_named_in(rule.definition, table.columns))
        has_expression = rule.is_partial or not all(rule.columns)
        if has_expression or (rule.kind in ("check", "exclusion") and len(rule.columns) > 1):
            linking_sql.append(rule.definition)
    triggers = [trigger for trigger in table.triggers.values() if trigger.fires_for]
    code = " ".join(text for (text,) in database.execute(_TRIGGER_CODE, (table.oid,))) if triggers else ""
    linking_sql += [code, *(trigger.definition for trigger in triggers)]
    sees_other_rows = any(trigger.fires_for == "statement" for trigger in triggers) or _named_in(code, [table.name])
    checks_whole_row = any(not all(rule.columns) for rule in table.constraints.values())
    moves_rows = table.has_children or table.is_partition or table.has_rules or table.has_row_security
    return TableRules(
        unique_keys,
        linked=_named_in(" ".join(linking_sql), table.columns),
        has_trigger=bool(triggers),
        may_read_anything=bool(sees_other_rows or checks_whole_row or moves_rows),
    )


def _named_in(sql: str, names: Iterable[str]) -> set[str]:
    """Return those of the names that stand in the SQL. One too many only costs time."""
    sql = sql.replace('""', '"')
    return {name for name in names if re.search(rf"(?i)(?<!\w){re.escape(name)}(?!\w)", sql)}
