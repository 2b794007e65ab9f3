"""The scenario `recorded`: a live run, replayed. It needs neither the API nor the rows of the tasks that fed it."""

import hashlib
from collections.abc import Iterator

from msgspec.structs import replace

from pytest_haulwork.actions.context import ActionContext, RunSettings
from pytest_haulwork.actions.outcome import Outcome
from pytest_haulwork.core import sqltext
from pytest_haulwork.core.findings import DataFault, Fault, Finding, NotRun, listing
from pytest_haulwork.database.sql.scripts import read_task_script
from pytest_haulwork.definitions.actions import Action, FileCopy, SqlFile
from pytest_haulwork.definitions.restapi import Repeat, RestApi
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.definitions.testfiles.testfile import Fake
from pytest_haulwork.definitions.window import Window
from pytest_haulwork.http.fakes.listed import fakes_of
from pytest_haulwork.http.messages import Transport
from pytest_haulwork.rules.codes import rule
from pytest_haulwork.scenarios.kinds.written import Written
from pytest_haulwork.scenarios.origins import Origin


def query_digest(file: SqlFile, task: Task) -> str:
    """Return a digest of a `repeat_sql` file that ignores its comments and spacing."""
    code = sqltext.code_of(read_task_script(file, task.id).text)
    return hashlib.sha256(" ".join(code).encode()).hexdigest()[:12]


class Recorded(Written):
    """A replay of a recording, whose replies serve as fakes."""

    remedy_for_rows = "if the change is meant, run --haulwork-update"
    remedy_for_unused_fake = "record again"

    def settings(self) -> RunSettings:
        """Return the recording's settings. Nobody wrote its expected rows, so they excuse no loss."""
        return replace(
            super().settings(),
            window=Window.of_scenario(self.scenario.source.child("window"), self.store.now),
            limit=self.scenario.limit,
            redacted=[*self.files.tests.redacted, *self.scenario.redacted],
            lenient=frozenset(),
            ignored=frozenset({"emptied-table"} if self._lacks_dependency_rows else ()),
        )

    def variable(self, name: str) -> str | None:
        return self.scenario.env.get(name)

    def transport(self) -> Transport:
        super().transport()
        self.fake_transport.remedy = "the task has changed since it was recorded: record again with --haulwork-record"
        return self.fake_transport

    def own_fakes(self) -> list[Fake]:
        return fakes_of(self.scenario)

    def before(self, context: ActionContext, action: Action) -> None:
        super().before(context, action)
        if not isinstance(action, RestApi | FileCopy):
            self.store.excuse_missing_parents()

    def queried(self, context: ActionContext, fetch: RestApi, repeats: list[Repeat]) -> list[Repeat]:
        recorded = self.scenario.queried.get(context.task.fetches.index(fetch) + 1)
        if recorded is None or fetch.repeat_sql is None:
            return repeats
        if recorded.digest not in (None, query_digest(fetch.repeat_sql, context.task)):
            message = f"{fetch.repeat_sql.path.name} has changed since the recording, so its new query was not tested"
            context.report(
                rule("unchecked", fetch.repeat_sql.named_at, message, "record again, with --haulwork-record")
            )
        return [Repeat(params, fetch.repeat_sql.named_at) for params in recorded.params]

    def doubts(self, action: Action, fault: Fault) -> Iterator[Origin]:
        """Yield ABSENT for each other task's table that the failing SQL has read, since a replay lacks those rows."""
        if not (self._lacks_dependency_rows and isinstance(fault, DataFault) and fault.tables_read):
            return
        task = self.files.task
        for table in self.store.relations(fault.tables_read):
            name = (table.schema, table.name)
            if name != (task.schema, task.table) and name in self.files.project.tasks_by_table:
                yield Origin.ABSENT

    @property
    def has_all_rows(self) -> bool:
        return super().has_all_rows and not self.scenario.queried

    def rows_fault(self, fault: Fault) -> Fault:
        """Advise updating the recording, since nobody edits one by hand."""
        own = self.scenario.source.file
        return Fault.of(
            replace(one, remedy=self.remedy_for_rows) if one.where.file == own else one for one in fault.findings
        )

    def check_result(self, findings: list[Finding], actions: list[Outcome]) -> None:
        if not (findings and self._lacks_dependency_rows and self.reads.feeds_rows):
            return
        if all(finding.where.file != self.scenario.source.file for finding in findings):
            raise NotRun(self.unjudged_reason(findings[0]))

    def unjudged_reason(self, finding: Finding) -> str:
        lacking = listing(self.files.task.depends, 3)
        lead = f"a recording replays without the rows of {lacking}, which may be the only cause"
        return f"{lead}; to find out, write a scenario with `given`. {finding.where}: {finding.message}"

    @property
    def _lacks_dependency_rows(self) -> bool:
        return bool(self.files.task.depends) and not self.scenario.setup
