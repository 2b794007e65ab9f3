"""The scenarios that fakes answer: those of haulwork.test.yaml, and `recorded`, which replays a live run."""

import hashlib
import re
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from pytest_haulwork.actions.context import ActionContext, Observer, RunSettings
from pytest_haulwork.actions.outcome import Outcome
from pytest_haulwork.core import sqltext
from pytest_haulwork.core.findings import DataFault, Fault, Finding, NotRun, SetupFault, listing
from pytest_haulwork.database.sql.scripts import read_task_script
from pytest_haulwork.definitions.actions import Action, FileCopy, SqlFile
from pytest_haulwork.definitions.analysis.secrets import hidden_in_recording
from pytest_haulwork.definitions.restapi import Repeat, RestApi
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.definitions.testfiles.testfile import Params, params_key
from pytest_haulwork.definitions.window import Window
from pytest_haulwork.http.fakes.api import FakeTransport
from pytest_haulwork.http.fakes.matching import fakes_of
from pytest_haulwork.http.messages import Transport
from pytest_haulwork.rules.codes import rule
from pytest_haulwork.scenarios.origins import Origin
from pytest_haulwork.scenarios.run import ScenarioRun

# These rules only warn where `expect` states their effect.
_SHOWN_BY_A_COUNT = frozenset({"key-collision", "null-key"})
_SHOWN_BY_ROWS = _SHOWN_BY_A_COUNT | {"lossy-value"}


class Written(ScenarioRun):
    """A run in which fakes answer every request."""

    remedy_for_unused_fake = "remove it, or move it above the fake that answers in its place"

    def settings(self) -> RunSettings:
        lenient = frozenset() if self.scenario.expected.row_count is None else _SHOWN_BY_A_COUNT
        return RunSettings(
            window=self.scenario.window,
            environment=self.variable,
            has_real_values=self.sandbox.has_real_values,
            may_load_nothing=self.session.expects_no_rows(self.scenario),
            lenient=lenient if self.scenario.expected.rows is None else _SHOWN_BY_ROWS,
        )

    def variable(self, name: str) -> str | None:
        """Return a variable's value from the scenario's `env`, or else from fixtures."""
        if name in self.scenario.env:
            return self.scenario.env[name]
        return self.sandbox.api.env.get(name, self.sandbox.environment(name))

    def transport(self) -> Transport:
        self.fake_transport = FakeTransport(self.sandbox.api, self.files.task)
        return self.fake_transport

    def observers(self) -> list[Observer]:
        tests = self.files.tests
        is_usual = self.scenario is tests.usual and self.scenario.kind == "written"
        if not (tests.recorded and is_usual) or self.scenario.has_made_up_replies:
            return []
        from pytest_haulwork.contracts.drift.watcher import DriftWatcher, Purpose

        return [DriftWatcher(self.suppliers[0], tests.recorded, Purpose.FAKES)]

    def begin(self, transport: Transport) -> None:
        super().begin(transport)
        self._fakes = fakes_of(self.scenario, None if self.scenario.kind == "recorded" else self.context.variables)
        self.fake_transport.serve(self._fakes)

    def unused_fakes(self) -> list[Finding]:
        if not self.context.applies("unused-fake"):
            return []
        unused = (fake for fake in self._fakes if fake not in self.sandbox.api.times_used)
        remedy = self.remedy_for_unused_fake
        return [rule("unused-fake", fake.where, "no request used this fake", remedy) for fake in unused]

    def judge(self, action: Action, outcome: Outcome, fault: Fault | None) -> Outcome:
        if action.number != self.scenario.failing_action or isinstance(fault, SetupFault):
            return super().judge(action, outcome, fault)
        outcome = super().judge(action, outcome, self._unexpected_ending(action, outcome, fault))
        self.fault = fault
        return outcome

    def expected_failures(self, action: Action) -> Callable[[Params, int], bool]:
        declared = set(map(params_key, self.scenario.expected.failed_params or []))
        return lambda params, _: params_key(params) in declared

    def _unexpected_ending(self, action: Action, outcome: Outcome, fault: Fault | None) -> Fault | None:
        """Return a fault if the action that should fail has passed, or has failed in another way."""
        expected = self.scenario.expected.error
        assert expected
        if outcome.status == "skipped":
            return None
        if fault is None:
            message = f"action {action.name} is expected to fail, but it passed"
            return Fault(expected.source.at("action"), message, "correct the fakes, or remove `expect.error`")
        match = expected.match
        text = "\n".join(line for found in fault.findings for line in (found.message, *found.details, found.code))
        if _matches(text, match):
            outcome.tolerated.clear()
            return None
        message = f"action {action.name} fails, but not with {match!r}"
        mismatch = Finding(expected.source.at("match"), message, "correct `match`, or the failure below")
        return Fault.of([mismatch, *fault.findings])


def _matches(text: str, match: str) -> bool:
    try:
        return match in text or re.search(match, text) is not None
    except re.error:
        return False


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
            redacted=hidden_in_recording(self.files, self.scenario),
            lenient=frozenset(),
            ignored=frozenset({"emptied-table"} if self._lacks_dependency_rows else ()),
        )

    def variable(self, name: str) -> str | None:
        return self.scenario.env.get(name)

    def transport(self) -> Transport:
        super().transport()
        self.fake_transport.remedy = "the task has changed since it was recorded: record again with --haulwork-record"
        return self.fake_transport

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
            remedy = "record again, with --haulwork-record"
            context.report(rule("unchecked", fetch.repeat_sql.named_at, message, remedy))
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
