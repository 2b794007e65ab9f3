"""What every kind of scenario says."""

from pytest_haulwork.actions.context import ActionContext, Observer, RunSettings
from pytest_haulwork.actions.engine import Referee, after, attempt
from pytest_haulwork.actions.outcome import Outcome
from pytest_haulwork.actions.runsql import scripts_of
from pytest_haulwork.core.findings import Fault, Finding, NotRun, counted
from pytest_haulwork.definitions.actions.base import Action
from pytest_haulwork.definitions.actions.runsql import RunSql
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.testfile import Scenario
from pytest_haulwork.http.messages import Transport
from pytest_haulwork.scenarios.sandbox import Sandbox
from pytest_haulwork.scenarios.store import ScratchStore


class Kind(Referee):
    """One is made for each run of a scenario, and serves that run's repeats too."""

    remedy_for_rows = "correct the task, or `expect.rows`"
    context: ActionContext

    def __init__(self, sandbox: Sandbox, files: TaskFiles, scenario: Scenario, store: ScratchStore) -> None:
        self.sandbox = sandbox
        self.session = sandbox.session
        self.files = files
        self.scenario = scenario
        self.store = store
        self.fault: Fault | None = None  # of the last action that ran
        self.was_blamed = False  # whether a fault was put down to made-up data

    def settings(self) -> RunSettings:
        raise NotImplementedError

    def transport(self) -> Transport:
        raise NotImplementedError

    def observers(self) -> list[Observer]:
        return []

    def begin(self, context: ActionContext) -> None:
        """The actions are about to run from the first, in this context."""
        self.context = context
        self.fault = None

    def unused_fakes(self) -> list[Finding]:
        return []

    def check_result(self, findings: list[Finding]) -> None:
        """Raises NotRun where what the `result` item found proves nothing."""

    def judge(self, action: Action, outcome: Outcome, fault: Fault | None) -> Outcome:
        self.fault = fault
        outcome = super().judge(action, outcome, fault)
        if outcome.tolerated and outcome.status == "passed":
            outcome.status = "xfailed"
            outcome.reason = f"continue_on_error tolerated {counted(len(outcome.tolerated), 'failed param')}"
        return outcome

    def stopped(self, action: Action, stopper: Outcome) -> Outcome:
        """Where an action could not be tried, a later file's syntax still counts."""
        outcome = after(stopper, action.name)
        if stopper.status == "failed" or stopper.needs_database or not isinstance(action, RunSql):
            return outcome

        def check_syntax() -> None:
            for script in scripts_of(self.files.task, action):
                self.store.database().check_syntax(script)
            raise NotRun(outcome.reason)

        return attempt(self.context, action.name, action.where, check_syntax)
