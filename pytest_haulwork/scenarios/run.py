"""One run of one scenario. The kinds of scenario are its subclasses, which say how it is served and judged."""

import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain

from msgspec import Struct
from msgspec.structs import replace

from pytest_haulwork.actions.context import ActionContext, Observer, PluginLookup, RunSettings
from pytest_haulwork.actions.engine import OutcomePolicy, attempt, run_task, skipped_after
from pytest_haulwork.actions.outcome import Outcome, blocker_among
from pytest_haulwork.actions.sql.runsql import scripts_of
from pytest_haulwork.core.findings import Fault, Finding, NotRun, counted
from pytest_haulwork.definitions.actions import Action, JsonLoad, SqlAction
from pytest_haulwork.definitions.analysis.given import Plan, Source
from pytest_haulwork.definitions.analysis.secrets import hidden_in_recording
from pytest_haulwork.definitions.analysis.suppliers import suppliers_of
from pytest_haulwork.definitions.restapi import RestApi
from pytest_haulwork.definitions.testfiles.testfile import Params, Scenario
from pytest_haulwork.http.messages import Transport
from pytest_haulwork.scenarios.origins import Blame, Origin, TaskRows, TestedOn, combine_origins, judge_fault
from pytest_haulwork.scenarios.sqlrules import LoadedRows, ReadTables
from pytest_haulwork.scenarios.store import ScratchStore

_CODES_OF_STRUCTURE = ("", "dapu-constraint", "key-mismatch")


class RunOptions(Struct, frozen=True):
    """What holds for a run and its repeats, whatever the kind of scenario."""

    observers: Sequence[Observer]
    ignored: frozenset[str]  # the codes of rules that are not applied
    may_load_nothing: bool
    wrap: Callable[[Transport], Transport]  # for the first pass through the actions
    run_given: Callable[[Outcome], None] | None  # called with the step that first needs the given rows


class ScenarioRun(OutcomePolicy, Observer):
    """One scenario of one task, ready to run its actions.

    `runner.start_scenario` makes one. Close it to give its database back.
    """

    remedy_for_rows = "correct the task or `expect.rows`; if the change is meant, run --haulwork-update"
    context: ActionContext

    def __init__(self, store: ScratchStore, scenario: Scenario, plan: Plan, options: RunOptions) -> None:
        self.store = store
        self.sandbox = store.sandbox
        self.session = store.sandbox.session
        self.files = store.files
        self.scenario = scenario
        self.plan = plan
        self.suppliers = suppliers_of(self.files)  # the task itself is the first
        self.reads = ReadTables(store)
        self._run_given = options.run_given
        export_source = None
        if self.files.task.imports:
            from pytest_haulwork.scenarios.sources import ScenarioSource

            export_source = ScenarioSource(self.sandbox, self.files, scenario)
        settings = self.settings()
        self._settings = replace(
            settings,
            ignored=settings.ignored | options.ignored,
            may_load_nothing=settings.may_load_nothing or options.may_load_nothing,
            redacted=[*settings.redacted, *self._hidden_by_suppliers()],
            now=store.now,
            export_source=export_source,
        )
        self._observers = [self.reads, *self._rules_in_postgres(), *options.observers]
        self.begin(options.wrap(self.transport()))

    def start_over(self, wrap: Callable[[Transport], Transport]) -> None:
        """Get ready to run the task again. The table and the files stay; fakes answer from their first reply."""
        self.sandbox.api.times_used.clear()
        if database := self.store.open_database():
            database.reset_session()
        self.begin(wrap(self.transport()))

    def close(self) -> None:
        self.sandbox.give_back()

    def run_actions(self, last: int | None = None) -> list[Outcome]:
        """Run the task's actions, up to number `last` or the one expected to fail, and return their outcomes."""
        actions = self.files.task.actions[: self.scenario.failing_action]
        return run_task(self.context, actions[:last], self)

    def take_given(self) -> None:
        """Run what the scenario is given, unless that is done. Its first action does so, if it has any."""
        if run_given := self._run_given:
            self._run_given = None
            run_given(self.context.state.outcome)

    def check(self, name: str, work: Callable[[], object]) -> Outcome:
        """Run a step that is not an action, and return its outcome."""
        return attempt(self.context, name, self.files.task.where, work)

    # Where the rows have come from.

    def origin(self, outcomes: list[Outcome]) -> Origin:
        """Return the origin of the rows that the task's actions have left, with these outcomes."""
        if self.own_origin() is Origin.MADE_UP:
            return Origin.MADE_UP
        if blocker_among(outcomes):
            return Origin.ABSENT
        if origins := list(self._origins_of_inputs(outcomes)):
            return combine_origins(origins)
        return Origin.REAL if self.store.has_rows() else Origin.ABSENT

    def tested_on(self, outcomes: list[Outcome]) -> TestedOn | None:
        """Return what the rows of the task's own actions show, or None if its SQL makes them from no input."""
        task = self.files.task
        if any(outcome.errors for outcome in outcomes):
            return TestedOn.NOTHING
        if not any(outcome.rows for outcome in outcomes) and (task.loads or not self.store.has_new_rows()):
            return TestedOn.NOTHING
        own = self.own_origin()
        if own is Origin.MADE_UP:
            return TestedOn.MADE_UP
        if own and all(scenario.kind in ("live", "fed", "recorded") for scenario in self.reply_scenarios):
            return TestedOn.REAL
        if own or self.scenario.setup:
            return TestedOn.EXAMPLES
        return self.sandbox.origins.weakest_of(self.reads.others if task.actions else task.depends)

    def own_origin(self) -> Origin | None:
        """Return the origin of the rows that the task brings from outside, or None if it brings none."""
        task = self.files.task
        if task.loads and any(scenario.has_made_up_replies for scenario in self.reply_scenarios):
            return Origin.MADE_UP
        return Origin.REAL if task.loads or task.imports else None

    @cached_property
    def supplying(self) -> list[Source]:
        """The other tasks' scenarios that run before this one, and whose replies it loads."""
        task_ids = {supplier.files.task.id for supplier in self.suppliers[1:]}
        earlier = chain(self.plan.values(), (rows.scenario for rows in self.sandbox.origins.runs)) if task_ids else ()
        return [source for source in earlier if source and source.files.task.id in task_ids]

    @property
    def supplied_rows(self) -> list[TaskRows]:
        """What those scenarios have left, as far as they have run."""
        return [rows for rows in self.sandbox.origins.runs if rows.scenario in self.supplying] if self.supplying else []

    @property
    def reply_scenarios(self) -> list[Scenario]:
        """The scenarios whose replies or files the task loads."""
        others = [source.scenario for source in self.supplying]
        supplied = {load for supplier in self.suppliers[1:] for load in supplier.fetches_by_load}
        return others if others and len(supplied) == len(self.files.task.loads) else [self.scenario, *others]

    def doubts(self, action: Action, fault: Fault) -> Iterable[Origin]:
        """Return the origins of the rows that might excuse a fault. The rows of a written scenario excuse none."""
        return ()

    def leave_rows(self, outcomes: list[Outcome]) -> TaskRows:
        """Describe the rows that the actions have left, and keep them for the scenarios that are given this one."""
        source = Source(self.files, self.scenario)
        if blocker := blocker_among(outcomes):
            blocker.mask(self.context.secrets)  # a later item may show it, and will not know this run's secrets
        rows = TaskRows(
            self.files.task.id,
            self.origin(outcomes),
            blocker,
            self.store.written_tables,
            source,
            self.tested_on(outcomes),
            is_sample=not self.has_all_rows or bool(self.context.state.failed_params),
            is_cut_short=any(outcome.is_cut_short for outcome in outcomes),
        )
        is_as_if_given = not (self.scenario.kind == "live" and self.scenario.setup)  # a repeat runs no `setup`
        if self.store.has_layer and is_as_if_given and self.sandbox.can_share_rows:
            self.sandbox.lease.database().keep(self.sandbox.key_of(source), rows)
        return rows

    # What a kind of scenario may change.

    def settings(self) -> RunSettings:
        """Return the window, variables and limits with which the actions run."""
        raise NotImplementedError

    def transport(self) -> Transport:
        """Return what answers the task's requests: fakes, or the network."""
        raise NotImplementedError

    def plugins(self) -> PluginLookup:
        """Return what supplies the code of actions and of auth methods."""
        return self.session.plugins

    def observers(self) -> list[Observer]:
        return []

    def begin(self, transport: Transport) -> None:
        """Make the context in which the actions run from the first."""
        self.fault: Fault | None = None  # of the last action that ran
        self.is_unjudged = False  # whether a fault was put down to the rows, because real ones might have passed
        self._judged_params = 0
        self.context = ActionContext(
            self.files,
            self._settings,
            plugins=self.plugins(),
            transport=transport,
            workspace=self.sandbox.workspace(self.files.task),
            store=self.store,
            observers=[self, *self.observers(), *self.session.reply_checks(self.files), *self._observers],
        )

    def before(self, context: ActionContext, action: Action) -> None:
        if action is not context.task.actions[0]:
            return
        self.take_given()
        for placed in self.scenario.files:
            path = context.workspace.path_of(context.task.place_of(placed.name))
            shutil.copyfile(placed.content, context.workspace.writable(path))

    def sparse_columns(self, context: ActionContext, load: JsonLoad) -> Collection[str]:
        sparse: set[str] = set()
        for supplier in self.suppliers:
            is_replayed = self.scenario.kind == "recorded" and supplier.files is self.files
            if recorded := self.scenario if is_replayed else supplier.files.tests.recorded:
                from pytest_haulwork.contracts.drift.expectation import read_expectation

                sparse |= read_expectation(context.task, supplier, recorded).sparse_columns(load)
        return sparse

    def unused_fakes(self) -> list[Finding]:
        return []

    def expected_failures(self, action: Action) -> Callable[[Params, int], bool]:
        """Return a test for whether the action is expected to fail for some params, with an HTTP status or 0."""
        return lambda params, status: False

    def check_result(self, findings: list[Finding], actions: list[Outcome]) -> None:
        """Raise NotRun if the findings of the `result` item prove nothing."""

    def unjudged_reason(self, finding: Finding) -> str:
        """Return the reason for skipping an item whose finding the rows may have caused."""
        lead = "made-up data may be to blame, so add a scenario with real replies"
        return f"{lead}. {finding.where}: {finding.message}"

    @property
    def has_all_rows(self) -> bool:
        """Whether the table's rows can be counted: neither they nor those that they come from are a sample."""
        return not (self.context.state.sampled or any(rows.is_sample for rows in self.supplied_rows))

    def judge(self, action: Action, outcome: Outcome, fault: Fault | None) -> Outcome:
        self.fault = fault
        self._set_expected_failures_apart(action, outcome)
        if fault:
            return self._with_fault(action, outcome, fault)
        if outcome.tolerated and outcome.status == "passed":
            outcome.status = "xfailed"
            outcome.reason = f"continue_on_error tolerated {counted(len(outcome.tolerated), 'failed param')}"
        return outcome

    def stopped(self, action: Action, blocker: Outcome) -> Outcome:
        """Return the outcome of an action that an earlier one has stopped. Its SQL is still checked for syntax."""
        outcome = skipped_after(blocker, action.name)
        if blocker.status == "failed" or blocker.needs_database or not isinstance(action, SqlAction):
            return outcome

        def check_syntax() -> None:
            for script in scripts_of(self.files.task, action):
                self.store.database().check_syntax(script)
            raise NotRun(outcome.reason)

        return attempt(self.context, action.name, action.where, check_syntax)

    def _set_expected_failures_apart(self, action: Action, outcome: Outcome) -> None:
        state = self.context.state
        failures = list(zip(state.failed_params, state.failed_statuses, strict=True))[self._judged_params :]
        self._judged_params += len(failures)
        if not failures:
            return
        is_expected = self.expected_failures(action)
        pairs = zip(outcome.tolerated, failures, strict=False)
        outcome.declared = [finding for finding, failure in pairs if is_expected(*failure)]
        known = set(outcome.declared)
        outcome.tolerated = [finding for finding in outcome.tolerated if finding not in known]

    def _with_fault(self, action: Action, outcome: Outcome, fault: Fault) -> Outcome:
        if fault.sqlstate:
            from pytest_haulwork.database.warehouse.advice import with_function_file

            fault.findings = tuple(with_function_file(self.files.project, finding) for finding in fault.findings)
        origins = self.sandbox.origins
        blame = judge_fault(fault, self.doubts(action, fault), origins)
        if blame is Blame.ROWS:
            self.is_unjudged = True
            return outcome.skip(self.unjudged_reason(fault.findings[0]))
        if blame is Blame.OTHER_TASK:
            maker = origins.unfinished_maker(fault)
            assert maker
            if not maker.causes():
                return outcome.skip(f"it needs {fault.missing}, and {maker.trouble()}")
            reason = Finding(action.where, f"{action.name} needs {fault.missing}, and {maker.trouble()}:")
            return outcome.add(reason, *maker.causes())
        if _is_structural(action, fault):
            fault.amend(structural=True)
        return outcome.add(*fault.findings)

    def _origins_of_inputs(self, outcomes: list[Outcome]) -> Iterator[Origin]:
        task = self.files.task
        if own := self.own_origin():
            has_loaded = not outcomes or any(outcome.rows for outcome in outcomes)
            yield own if has_loaded else Origin.ABSENT
        if self.scenario.setup:
            yield Origin.REAL
        for source in self.reads.others if task.actions else task.depends:  # without actions, it is a view
            if origin := self.sandbox.origins.of_task(source):
                yield origin
            elif not self.scenario.setup:
                yield Origin.ABSENT

    def _hidden_by_suppliers(self) -> Iterator[tuple[str, ...]]:
        for source in self.supplying:
            if source.scenario.kind == "recorded":
                yield from hidden_in_recording(source.files, source.scenario)

    def _rules_in_postgres(self) -> Iterator[Observer]:
        task = self.files.task
        if task.loads and task.sql_actions and task.sql_actions[-1].number > task.loads[-1].number:
            yield LoadedRows(self.store, is_made_up=self.own_origin() is Origin.MADE_UP)
        if task.is_under_dapu and self.store.in_postgres and (task.sql_actions or task.depends):
            from pytest_haulwork.scenarios.dapurules import DapuRules

            yield DapuRules()


def _is_structural(action: Action, fault: Fault) -> bool:
    """Whether any scenario would have this fault, as neither rows nor a reply cause it."""
    if type(fault) is not Fault or any(finding.structural for finding in fault.findings):
        return False
    if isinstance(action, RestApi) or type(action) is Action:
        return bool(fault.sqlstate)
    return all(finding.code in _CODES_OF_STRUCTURE for finding in fault.findings)
