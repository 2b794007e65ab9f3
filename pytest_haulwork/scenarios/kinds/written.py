"""A scenario of haulwork.test.yaml: its fakes answer, and it may expect a failure."""

import re
from collections.abc import Callable

from pytest_haulwork.actions.context import Observer, RunSettings
from pytest_haulwork.actions.outcome import Outcome
from pytest_haulwork.core.findings import Fault, Finding, SetupFault
from pytest_haulwork.definitions.actions import Action
from pytest_haulwork.definitions.testfiles.testfile import Fake, Params, params_key
from pytest_haulwork.http.fakes.api import FakeTransport
from pytest_haulwork.http.fakes.listed import fakes_of
from pytest_haulwork.http.messages import Transport
from pytest_haulwork.rules.codes import rule
from pytest_haulwork.scenarios.run import ScenarioRun

_SHOWN_BY_A_COUNT = frozenset({"key-collision", "null-key"})
_SHOWN_BY_ROWS = _SHOWN_BY_A_COUNT | {"lossy-value"}


class Written(ScenarioRun):
    """A run in which fakes answer every request."""

    remedy_for_unused_fake = "remove it, or move it above the fake that answers in its place"

    def settings(self) -> RunSettings:
        return RunSettings(
            window=self.scenario.window,
            environment=self.variable,
            has_real_values=self.sandbox.has_real_values,
            may_load_nothing=self.session.expects_no_rows(self.scenario),
            lenient=self._rules_that_expect_overrules(),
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

        return [DriftWatcher(tests.recorded, Purpose.FAKES)]

    def begin(self, transport: Transport) -> None:
        super().begin(transport)
        self._fakes = self.own_fakes()
        self.fake_transport.serve(self._fakes)

    def own_fakes(self) -> list[Fake]:
        """Return the fakes that the scenario lists."""
        return fakes_of(self.scenario, self.context.variables)

    def unused_fakes(self) -> list[Finding]:
        if not self.context.applies("unused-fake"):
            return []
        unused = (fake for fake in self._fakes if fake not in self.sandbox.api.times_used)
        return [
            rule("unused-fake", fake.where, "no request used this fake", self.remedy_for_unused_fake) for fake in unused
        ]

    def judge(self, action: Action, outcome: Outcome, fault: Fault | None) -> Outcome:
        if action.number != self.scenario.failing_action or isinstance(fault, SetupFault):
            return super().judge(action, outcome, fault)
        outcome = super().judge(action, outcome, self._unexpected_ending(action, outcome, fault))
        self._fault = fault
        return outcome

    def expected_failures(self, action: Action) -> Callable[[Params, int], bool]:
        declared = set(map(params_key, self.scenario.expected.failed_params or []))
        return lambda params, _: params_key(params) in declared

    def _rules_that_expect_overrules(self) -> frozenset[str]:
        expected = self.scenario.expected
        if expected.rows is not None:
            return _SHOWN_BY_ROWS
        return frozenset() if expected.row_count is None else _SHOWN_BY_A_COUNT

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
