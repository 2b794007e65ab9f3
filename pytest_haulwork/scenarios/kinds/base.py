"""What every kind of scenario says."""

from msgspec import Struct
from msgspec.structs import replace

from pytest_haulwork.actions.context import ActionContext, Observer, RunSettings, Suppliers
from pytest_haulwork.actions.engine import OutcomeJudge, after, attempt
from pytest_haulwork.actions.outcome import Outcome
from pytest_haulwork.actions.sql.runsql import scripts_of
from pytest_haulwork.core.findings import Fault, Finding, NotRun, counted
from pytest_haulwork.definitions.actions.base import Action
from pytest_haulwork.definitions.actions.restapi import RestApi
from pytest_haulwork.definitions.actions.runsql import SqlAction
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.testfile import Scenario
from pytest_haulwork.http.messages import Transport
from pytest_haulwork.scenarios.given import Delivery, Supply
from pytest_haulwork.scenarios.sandbox import Sandbox
from pytest_haulwork.scenarios.sqlrules import ReadTables
from pytest_haulwork.scenarios.store import ScratchStore

_CODES_OF_STRUCTURE = ("", "dapu-constraint", "key-mismatch")


class Stage(Struct, frozen=True):
    """What a run of a scenario stands on."""

    sandbox: Sandbox
    files: TaskFiles
    scenario: Scenario
    store: ScratchStore
    supply: Supply
    reads: ReadTables


class Kind(OutcomeJudge):
    """One is made for each run of a scenario, and serves that run's repeats too."""

    remedy_for_rows = "correct the task, or `expect.rows`"
    makes_up_data = False
    context: ActionContext

    def __init__(self, stage: Stage) -> None:
        self.sandbox = stage.sandbox
        self.session = stage.sandbox.session
        self.files = stage.files
        self.scenario = stage.scenario
        self.store = stage.store
        self.supply = stage.supply
        self.reads = stage.reads
        self.fault: Fault | None = None  # of the last action that ran
        self.was_blamed = False  # whether a fault was put down to made-up data

    def settings(self) -> RunSettings:
        raise NotImplementedError

    def transport(self) -> Transport:
        raise NotImplementedError

    def suppliers(self) -> Suppliers:
        return self.session.plugins

    def observers(self) -> list[Observer]:
        return []

    def begin(self, context: ActionContext) -> None:
        """The actions are about to run from the first, in this context."""
        self.context = context
        self.fault = None

    def unused_fakes(self) -> list[Finding]:
        return []

    def rows_fault(self, fault: Fault) -> Fault:
        """What to say where the expected rows do not fit the table."""
        return fault

    def check_result(self, findings: list[Finding]) -> None:
        """Raises NotRun where what the `result` item found proves nothing."""

    @property
    def has_all_rows(self) -> bool:
        """Whether the table's rows can be counted: neither they nor those that they come from are a sample."""
        return not self.context.state.sampled

    @property
    def leaves_usual_rows(self) -> bool:
        """Whether the database is now as it would be had this scenario been given."""
        return True

    def delivery(self, blocker: Outcome | None, outcomes: list[Outcome]) -> Delivery:
        task = self.files.task
        sources = list(self.reads.others if task.actions else task.depends)
        is_made_up = any(not delivery.is_sound for delivery in self.supply.delivered_by(sources))
        return Delivery(self.files.task.id, blocker, is_made_up)

    def judge(self, action: Action, outcome: Outcome, fault: Fault | None) -> Outcome:
        self.fault = fault
        if fault and (absent := self._absent_source(fault)):
            if not absent.causes():
                return outcome.skip(f"it needs {fault.missing}, and {absent.trouble()}")
            lead = Finding(action.where, f"{action.name} needs {fault.missing}, and {absent.trouble()}:")
            return outcome.add(lead, *absent.causes())
        if fault and _is_structural(action, fault):
            fault.findings = tuple(replace(finding, structural=True) for finding in fault.findings)
        outcome = super().judge(action, outcome, fault)
        if outcome.tolerated and outcome.status == "passed":
            outcome.status = "xfailed"
            outcome.reason = f"continue_on_error tolerated {counted(len(outcome.tolerated), 'failed param')}"
        return outcome

    def stopped(self, action: Action, blocker: Outcome) -> Outcome:
        """Where an action could not be tried, a later file's syntax still counts."""
        outcome = after(blocker, action.name)
        if blocker.status == "failed" or blocker.needs_database or not isinstance(action, SqlAction):
            return outcome

        def check_syntax() -> None:
            for script in scripts_of(self.files.task, action):
                self.store.database().check_syntax(script)
            raise NotRun(outcome.reason)

        return attempt(self.context, action.name, action.where, check_syntax)

    def _absent_source(self, fault: Fault) -> Delivery | None:
        """The given task that would have made the table that is missing, had it run to its end."""
        if fault.sqlstate != "42P01":
            return None
        name = f".{fault.missing}"
        return next((delivery for delivery in self.supply.troubles if delivery.task_id.endswith(name)), None)


def _is_structural(action: Action, fault: Fault) -> bool:
    """Whether any scenario would meet it: it is neither the data's nor a reply's."""
    if type(fault) is not Fault or any(finding.structural for finding in fault.findings):
        return False
    if isinstance(action, RestApi) or type(action) is Action:
        return bool(fault.sqlstate)
    return all(finding.code in _CODES_OF_STRUCTURE for finding in fault.findings)
