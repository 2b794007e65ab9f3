"""The scenario `recorded`: a live run, replayed. It needs neither the API nor the rows of the tasks that fed it."""

import hashlib

from msgspec.structs import replace

from pytest_haulwork.actions.context import ActionContext, Observer, RunSettings
from pytest_haulwork.actions.outcome import Outcome
from pytest_haulwork.core import sqltext
from pytest_haulwork.core.findings import DataFault, Fault, Finding, NotRun, listing
from pytest_haulwork.definitions.actions.base import Action, SqlFile
from pytest_haulwork.definitions.actions.filecopy import FileCopy
from pytest_haulwork.definitions.actions.restapi import Repeat, RestApi
from pytest_haulwork.definitions.fakes import Fake
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.fakes.listed import fakes_of
from pytest_haulwork.http.messages import Transport
from pytest_haulwork.rules.codes import rule
from pytest_haulwork.scenarios.kinds.written import Written
from pytest_haulwork.sql.scripts import read_task_script


def query_digest(file: SqlFile, task: Task) -> str:
    code = sqltext.code_of(read_task_script(file, task.id).text)
    return hashlib.sha256(" ".join(code).encode()).hexdigest()[:12]


class Recorded(Written, Observer):
    remedy_for_rows = "if the change is meant, run --haulwork-update"
    remedy_for_unused_fake = "record again"

    def settings(self) -> RunSettings:
        """Nobody wrote a recording's rows, so they excuse no loss."""
        return replace(
            super().settings(),
            limit=self.scenario.limit,
            redacted=[*self.files.tests.redacted, *self.scenario.redacted],
            lenient=frozenset(),
            ignored=frozenset({"emptied-table"} if self._was_fed else ()),
        )

    def variable(self, name: str) -> str | None:
        return self.scenario.env.get(name)

    def transport(self) -> Transport:
        super().transport()
        self.fake_transport.remedy = "the task has changed since it was recorded: run --haulwork-record"
        return self.fake_transport

    def observers(self) -> list[Observer]:
        return [self]

    def own_fakes(self) -> list[Fake]:
        return fakes_of(self.scenario)

    def before(self, context: ActionContext, action: Action) -> None:
        if not isinstance(action, RestApi | FileCopy):
            self.store.excuse_missing_parents()

    def queried(self, context: ActionContext, fetch: RestApi, repeats: list[Repeat]) -> list[Repeat]:
        recorded = self.scenario.queried.get(context.task.fetches.index(fetch) + 1)
        if recorded is None or fetch.repeat_sql is None:
            return repeats
        if recorded.digest not in (None, query_digest(fetch.repeat_sql, context.task)):
            message = f"{fetch.repeat_sql.path.name} has changed, and the replay uses the params that it found before"
            context.report(
                rule("unchecked", fetch.repeat_sql.named_at, message, "record again, with --haulwork-record")
            )
        return [Repeat(params, fetch.repeat_sql.named_at) for params in recorded.params]

    def judge(self, action: Action, outcome: Outcome, fault: Fault | None) -> Outcome:
        if self._was_fed and isinstance(fault, DataFault) and fault.tables_read and self._is_of_others(fault):
            self.fault = fault
            return outcome.skip(self._unfed_reason(fault.findings[0]))
        return super().judge(action, outcome, fault)

    @property
    def has_all_rows(self) -> bool:
        return super().has_all_rows and not self.scenario.queried

    def rows_fault(self, fault: Fault) -> Fault:
        """Nobody edits a recording."""
        own = self.scenario.source.file
        return Fault.of(
            replace(one, remedy=self.remedy_for_rows) if one.where.file == own else one for one in fault.findings
        )

    def check_result(self, findings: list[Finding]) -> None:
        recording = self.scenario.source.file
        if (
            self._was_fed
            and self.reads.feeds_rows
            and findings
            and all(one.where.file != recording for one in findings)
        ):
            raise NotRun(self._unfed_reason(findings[0]))

    @property
    def _was_fed(self) -> bool:
        return bool(self.files.task.depends) and not self.scenario.setup

    def _is_of_others(self, fault: DataFault) -> bool:
        task = self.files.task
        tables = {(table.schema, table.name) for table in self.store.bench.relations(fault.tables_read or ())}
        return bool(tables.intersection(self.files.project.tasks_by_table) - {(task.schema, task.table)})

    def _unfed_reason(self, finding: Finding) -> str:
        lacking = listing(self.files.task.depends, 3)
        return f"a replay lacks the rows of {lacking}: test this with `given`. {finding.where}: {finding.message}"
