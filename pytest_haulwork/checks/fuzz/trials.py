"""Loading replies into the empty table, and undoing that."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from msgspec import Struct

from pytest_haulwork.actions.load.action import ask_postgres, load_single_reply
from pytest_haulwork.actions.replies.index import Entry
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
        self.checks_contract = load is run.files.task.actions[-1] and len(run.files.task.loads) == 1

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
            with self._empty_table() as table:
                rows, stored = load_single_reply(context, self._load, table, self._entry)
                return TrialResult(tuple(self._contract_failures(table)), rows, stored.rows)
        except Doubt as doubt:
            return self._try_in_postgres(records, doubt)
        except DataFault as fault:
            return TrialResult((Failure(fault.findings[0], fault.columns, fault.sqlstate),))

    def _try_in_postgres(self, records: Any, doubt: Doubt) -> TrialResult:
        try:
            ask_postgres(self._run.context, doubt)
        except NoDatabase:
            return TrialResult()
        self._real_table = self._run.store.table()
        return self._try(records)

    @contextmanager
    def _empty_table(self) -> Iterator[Table]:
        if self._real_table is None:
            yield MemoryTable(self._run.files.task)
            return
        with self._run.store.database().trial():
            yield self._real_table

    def _contract_failures(self, table: Table) -> Iterator[Failure]:
        if self.checks_contract:
            for finding, requirement in ScenarioTableChecks(self._run.context, table).breaches():
                columns = tuple(map(sql_name, requirement.columns)) if requirement else ()
                yield Failure(finding, columns, is_of_contract=True)
