"""Running tasks for a test that is written in Python, and judging the fakes that it adds."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any

import pytest

from pytest_haulwork import HaulworkError
from pytest_haulwork.actions.outcome import Outcome, blocker_among, requests_section
from pytest_haulwork.core.findings import Fault, Finding, Position
from pytest_haulwork.database.tables.table import rows_as_dicts
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.testfiles.testfile import Fake, Scenario
from pytest_haulwork.http.fakes.matching import FakeIndex
from pytest_haulwork.plugin.fixtures import own_database
from pytest_haulwork.plugin.state import State, state_of
from pytest_haulwork.plugin.taskrunner import TaskResult
from pytest_haulwork.rules.codes import rule
from pytest_haulwork.scenarios.arguments import scenario_from, task_named
from pytest_haulwork.scenarios.checking import Outcomes, run_check_in_steps
from pytest_haulwork.scenarios.result import inputs_to_give, judge_contract
from pytest_haulwork.scenarios.run import ScenarioRun
from pytest_haulwork.scenarios.runner import definition_of, plan_of, runs_in_postgres, start_scenario
from pytest_haulwork.scenarios.sandbox import Sandbox

_TEST = pytest.StashKey["PythonTest"]()
_PLUGIN_NAME = "haulwork-python-tests"


class PythonTest:
    """The runs of one Python test, in its sandbox."""

    def __init__(self, state: State, sandbox: Sandbox) -> None:
        self._state = state
        self._sandbox = sandbox
        self.last_outcomes: Outcomes = {}  # of its latest run
        self.notes: list[str] = []  # for the closing summary
        self._tasks: dict[str, TaskFiles] = {}  # those that the test has run itself

    def run(self, task_id: object, name: object, arguments: Mapping[str, Any], where: Position) -> TaskResult:
        """Run a task as `TaskRunner` describes. `where` is the line of the call."""
        __tracebackhide__ = True
        sandbox = self._sandbox
        session = sandbox.session
        try:
            files = task_named(sandbox.project, task_id, where)
            self._conclude(definition_of(session, files))
            scenario = scenario_from(session, files, name, arguments, where)
        except Fault as fault:
            raise _error_of(fault.findings) from None
        self._tasks[files.task.id] = files
        if not sandbox.has_workspace:
            sandbox.copy_task_folder(files.task.folder)
            sandbox.workspace(files.task)
        if runs_in_postgres(session, files, scenario, plan_of(session, files, scenario)):
            own_database(self._state, sandbox)  # so that the rows last
        return self._run_scenario(files, scenario)

    @contextmanager
    def judging_fakes(self) -> Iterator[None]:
        """Report the fakes that are added in the block and that no request uses, unless the block raises."""
        __tracebackhide__ = True
        fakes_of_fixtures = list(self._sandbox.api.fakes)
        yield
        settled = self._sandbox.api.ever_used.union(fakes_of_fixtures)
        unused = [fake for fake in self._sandbox.api.fakes if fake not in settled]
        if not unused or "unused-fake" in self._ignored_codes():
            return
        outcome = Outcome("unused-fake").add(*map(self._unused_fake, unused))
        if errors := self._state.verdicts.errors_in_test(outcome):
            pytest.fail("\n".join(map(str, errors)), pytrace=False)
        self._conclude(outcome)

    def _run_scenario(self, files: TaskFiles, scenario: Scenario) -> TaskResult:
        __tracebackhide__ = True
        api = self._sandbox.api
        earlier_requests = len(api.requests)
        rows: list[dict[str, Any]] = []
        failed_params: list[dict[str, Any]] = []

        def run_actions() -> Outcomes:
            with closing(start_scenario(self._sandbox, files, scenario)) as run:
                outcomes = run.run_actions()
                if not blocker_among(outcomes):
                    outcomes.append(judge_contract(run, outcomes))
                if not blocker_among(outcomes):
                    rows.extend(_rows_of(run))
                    failed_params.extend(run.context.state.failed_params)
                    self._explain_missing_rows(run)
                    self._sandbox.origins.add(run.leave_rows(outcomes))  # a later run's `references` may lead here
            return {outcome.name: outcome for outcome in outcomes}

        api.errors.clear()
        outcomes = self.last_outcomes = run_check_in_steps(["haulwork_run"], files, run_actions)
        if api.errors:  # the test's own, such as a failed assert in a fake's function
            raise api.errors[0]
        for outcome in outcomes.values():
            self._conclude(outcome)
        return TaskResult(rows, failed_params, api.requests[earlier_requests:])

    def _conclude(self, outcome: Outcome) -> None:
        __tracebackhide__ = True
        if outcome.needs_database:
            raise self._state.without_database(outcome.reason)
        if errors := self._state.verdicts.errors_in_test(outcome):
            raise _error_of(errors)
        if outcome.stops_others:
            raise HaulworkError(outcome.reason)
        self._state.warn(outcome.warnings)

    def _explain_missing_rows(self, run: ScenarioRun) -> None:
        if missing := [task_id for task_id in inputs_to_give(run) if task_id not in self._tasks]:
            self.notes.append(f"{run.files.task.id} gave no row, because it read empty tables: add given={missing}")

    def _ignored_codes(self) -> Iterator[str]:
        yield from (code for code, _ in self._sandbox.project.settings.content.entries("ignore"))
        for files in self._tasks.values():
            yield from files.ignored

    def _unused_fake(self, fake: Fake) -> Finding:
        if not any(map(FakeIndex([fake]).first_match, self._sandbox.api.requests)):
            remedy = "remove it, or make it match what the task sends"
            return rule("unused-fake", fake.where, "no request used this fake", remedy)
        remedy = (
            "give one fake a list of replies, or call `haulwork_api.reset()` first; a scenario's own fakes answer first"
        )
        return rule("unused-fake", fake.where, "no request used this fake, because an earlier one answered", remedy)


class _Hooks:
    """The hooks that only a run with Python tests needs."""

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        """Give the test's report its notes and, after a failure, the last requests."""
        report = yield
        if report.when == "call" and _TEST in item.stash:
            test = item.stash[_TEST]
            report.haulwork_notes = test.notes  # type: ignore[attr-defined]
            if report.failed and (section := requests_section(test.last_outcomes.values())):
                report.sections.append(("Captured requests call", section))
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        """Look for unused fakes when the test's body has passed, so that the test itself can fail."""
        if _TEST not in item.stash:
            return (yield)
        with item.stash[_TEST].judging_fakes():
            return (yield)


def start_python_test(node: pytest.Item, sandbox: Sandbox) -> PythonTest:
    """Return what runs the test's tasks, and have its fakes judged."""
    plugins = node.config.pluginmanager
    if not plugins.has_plugin(_PLUGIN_NAME):
        plugins.register(_Hooks(), _PLUGIN_NAME)
    node.stash[_TEST] = PythonTest(state_of(node.config), sandbox)
    return node.stash[_TEST]


def _error_of(findings: Sequence[Finding]) -> HaulworkError:
    error = HaulworkError("\n".join(map(str, findings)))
    error.findings = list(findings)
    return error


def _rows_of(run: ScenarioRun) -> list[dict[str, Any]]:
    task = run.files.task
    if not (task.loads or task.imports or task.makes_table or run.store.knows_table):
        return []
    return rows_as_dicts(run.store.table())
