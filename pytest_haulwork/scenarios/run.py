"""Running a scenario's actions in a sandbox."""

import os
import re
import shutil
from collections import Counter
from typing import TYPE_CHECKING, Any

from pytest_haulwork.actions.context import ActionContext
from pytest_haulwork.actions.engine import attempt, run_action
from pytest_haulwork.actions.outcome import Outcome
from pytest_haulwork.actions.runsql import scripts_of
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Fault, Finding, NotRun, Position, SetupFault, counted
from pytest_haulwork.definitions.model import Action, RunSql
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.rules.codes import rule
from pytest_haulwork.definitions.templates import template
from pytest_haulwork.definitions.testfile import Scenario
from pytest_haulwork.http.messages import Request
from pytest_haulwork.scenarios.fakes import Fake, FakeTransport
from pytest_haulwork.scenarios.live import LiveGuard
from pytest_haulwork.scenarios.sandbox import Sandbox
from pytest_haulwork.scenarios.store import ScratchStore

if TYPE_CHECKING:
    from pytest_haulwork.scenarios.synthetic import MadeUpData


def params_key(params: dict[str, Any]) -> Any:
    """As text, because a definition and a test file read some scalars differently."""
    return frozenset((name, jsontext.as_text(value)) for name, value in params.items())


class ScenarioRun:
    """Close it to release its database. `run_actions` may be called again, as production runs a task again."""

    def __init__(self, sandbox: Sandbox, files: TaskFiles, scenario: Scenario, lasting: bool = False) -> None:
        self.sandbox, self.files, self.scenario, self.session = sandbox, files, scenario, sandbox.session
        self.store = ScratchStore(sandbox, files, scenario.setup, lasting)
        self.store.warm_up(scenario.kind == "live")
        self.fault: Fault | None = None
        self.made_up: MadeUpData | None = None
        self.fakes: list[Fake] = []
        self.context = self._new_context()

    def start_over(self) -> None:
        """The table and the files stay; fakes answer from their first reply again."""
        self.sandbox.api.turns.clear()
        made_up, self.fault = self.made_up, None
        self.context = self._new_context()
        if made_up and self.made_up:
            self.made_up.numbers = made_up.numbers

    def close(self) -> None:
        self.store.close()

    def run_actions(self, last: int | None = None) -> list[Outcome]:
        outcomes: list[Outcome] = []
        stopper: Outcome | None = None
        for action in self.files.task.actions[: self.scenario.failing_action][:last]:
            outcome = self._run(action) if stopper is None else self._after(stopper, action)
            if stopper is None and outcome.status in ("failed", "skipped"):
                stopper = outcome
            outcomes.append(outcome)
        return outcomes

    def unused_fakes(self) -> list[Finding]:
        unused = [
            fake for fake in self.fakes if fake not in self.sandbox.api.turns and self.context.applies("unused-fake")
        ]
        remedy = (
            "record again" if self.scenario.kind == "recorded" else "remove it, or move it above a fake that hides it"
        )
        return [rule("unused-fake", fake.where, "no request used this fake", remedy) for fake in unused]

    def _new_context(self) -> ActionContext:
        session, files, scenario = self.session, self.files, self.scenario
        offline = None if scenario.kind == "live" else FakeTransport(self.sandbox.api, scenario.folder, self._position)
        context = ActionContext(
            files,
            session.plugins,
            offline or session.network(),
            self.sandbox.workspace(files.task),
            self.store,
            self._variable,
            scenario.window,
        )
        if offline is None:
            context.limit, context.concurrency = session.options.limit, session.options.concurrency
            context.progress = session.progress
            context.observers.append(LiveGuard(files))
            if files.tests.recording:
                from pytest_haulwork.scenarios.driftwatch import DriftWatcher

                context.observers.append(DriftWatcher(files, may_break=not session.options.record))
        else:
            self._serve_fakes(context, offline)
            context.limit = int(scenario.source.get("limit", 0))
        if files.has_schema:
            from pytest_haulwork.contracts.replies import ReplyChecker

            context.observers.append(ReplyChecker(session.contracts))
        return context

    def _serve_fakes(self, context: ActionContext, transport: FakeTransport) -> None:
        scenario = self.scenario
        is_recorded = scenario.kind == "recorded"
        self.fakes = [
            Fake(listed if is_recorded else _expanded(listed, context), where, scenario.folder)
            for listed, where in scenario.source.entries("fakes")
        ]
        transport.serve(self.fakes)
        if is_recorded:
            context.redacted = self.files.tests.redacted
            transport.remedy = "the task has changed since it was recorded: run --haulwork-record"
        if scenario.kind == "synthetic":
            from pytest_haulwork.scenarios.synthetic import MadeUpData

            self.made_up = MadeUpData(context, self.session.contracts)
            transport.otherwise = self.made_up.reply_to
            context.observers.append(self.made_up)

    def _variable(self, name: str) -> str | None:
        if name in (given := self.scenario.source.child("env")):
            return jsontext.as_text(given[name])
        if self.scenario.kind == "recorded":
            return None
        if self.scenario.kind == "live":
            return os.environ.get(name)
        return self.sandbox.api.env.get(name, self.sandbox.environment(name))

    def _position(self, request: Request) -> Position:
        fetches = self.files.task.fetches
        return next((fetch.request.where for fetch in fetches if fetch.number == request.action), self.files.task.where)

    def _prepare(self) -> None:
        workspace, scenario = self.context.workspace, self.scenario
        for name, source in scenario.source.child("files").items():
            shutil.copyfile(
                scenario.folder / source, workspace.writable(workspace.path_of(self.files.task.place_of(name)))
            )
        self.context.may_load_nothing |= self.expects_no_rows

    @property
    def expects_no_rows(self) -> bool:
        return self.scenario.expect.get("row_count") == 0 or self.session.expected_rows(self.scenario) == []

    def _run(self, action: Action) -> Outcome:
        if action.number == 1:
            outcome, fault = attempt(self.context, action.name, action.where, self._prepare)
            if fault:
                return outcome
        failed_before = len(self.context.failed_params)
        outcome, self.fault = run_action(self.context, action)
        if action.number == self.scenario.failing_action:
            self._judge_expected_error(action, outcome)
        elif self.fault and self.made_up and self.made_up.may_be_to_blame(action, self.fault):
            outcome.skip(made_up_reason(outcome.errors[0]))
            outcome.errors, self.made_up.was_blamed = [], True
        self._judge_tolerated(outcome, self.context.failed_params[failed_before:])
        return outcome

    def _judge_expected_error(self, action: Action, outcome: Outcome) -> None:
        expected = self.scenario.expect.child("error")
        match = str(expected.get("match", ""))
        if self.fault is None and outcome.status == "passed":
            message = f"action {action.name} is expected to fail, but it passed"
            outcome.add(Finding(expected.at("action"), message, "correct the fakes, or remove `expect.error`"))
        elif self.fault and not isinstance(self.fault, SetupFault):
            said = "\n".join(line for finding in outcome.errors for line in (finding.message, *finding.details))
            if _holds(said, match):
                outcome.errors, outcome.status = [], "passed"
            else:
                message = f"action {action.name} fails, but not with {match!r}"
                outcome.errors.insert(
                    0, Finding(expected.at("match"), message, "correct `match`, or the failure below")
                )

    def _judge_tolerated(self, outcome: Outcome, failed: list[dict[str, Any]]) -> None:
        declared = Counter(map(params_key, self.scenario.expect.get("failed_params", [])))
        pairs = zip(outcome.tolerated, failed, strict=False)
        outcome.declared = [finding for finding, params in pairs if params_key(params) in declared]
        known = set(outcome.declared)
        outcome.tolerated = [finding for finding in outcome.tolerated if finding not in known]
        if outcome.tolerated and outcome.status == "passed":
            outcome.status = "xfailed"
            outcome.reason = f"continue_on_error tolerated {counted(len(outcome.tolerated), 'failed param')}"

    def _after(self, stopper: Outcome, action: Action) -> Outcome:
        """Where an action could not be tried, faults of structure in later ones still count."""
        outcome = after(stopper, action.name)
        if stopper.status == "failed" or stopper.needs_database:
            return outcome
        if self.made_up and self.made_up.was_blamed and self.session.plugins.action(action.do):
            tried = self._run(action)
            return tried if tried.status == "failed" else outcome
        if isinstance(action, RunSql):

            def check_syntax() -> None:
                for script in scripts_of(self.files.task, action):
                    self.store.database().check_syntax(script)
                raise NotRun(outcome.reason)

            return attempt(self.context, action.name, action.where, check_syntax)[0]
        return outcome


def made_up_reason(finding: Finding) -> str:
    return f"made-up data may be to blame, so add a scenario with real replies. {finding.where}: {finding.message}"


def after(stopper: Outcome, name: str) -> Outcome:
    if stopper.status == "failed":
        return Outcome(name, "skipped", f"{stopper.name} failed", blocked_by=stopper.name)
    return Outcome(
        name, "skipped", f"{stopper.name} is skipped: {stopper.reason}", needs_database=stopper.needs_database
    )


def _expanded(fake: dict[str, Any], context: ActionContext) -> dict[str, Any]:
    """A fake may name a variable just as the request does."""

    def expand(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: expand(item) for key, item in value.items()}
        if not (isinstance(value, str) and "%" in value):
            return value
        parsed = template(value, jinja=False)
        return parsed.render({}, context.variables) if context.variables.uses.keys() >= {*parsed.variables} else value

    return {key: value if key == "reply" else expand(value) for key, value in fake.items()}


def _holds(text: str, match: str) -> bool:
    try:
        return match in text or re.search(match, text) is not None
    except re.error:
        return False
