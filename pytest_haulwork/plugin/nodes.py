"""A haulwork.yaml as pytest's collectors and items."""

import os
import warnings
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import pytest
from msgspec.structs import replace

from pytest_haulwork.actions.engine import skipped_after
from pytest_haulwork.actions.outcome import Outcome, last_requests, one_for_each_cause, requests_section
from pytest_haulwork.checks import items
from pytest_haulwork.checks.dapu.scope import is_judged_by_dapu
from pytest_haulwork.core.findings import Finding, Position
from pytest_haulwork.definitions.project import TaskFiles, locate_task
from pytest_haulwork.definitions.testfiles.testfile import Mark, Scenario, marks_of
from pytest_haulwork.plugin.fixtures import CONNECTION, KeptRun, close_unless_kept, fail_for_debugger
from pytest_haulwork.plugin.startup import plain_imports
from pytest_haulwork.plugin.state import ITEM_ID, RESULT, TASK, session_of, state_of
from pytest_haulwork.plugin.verdicts import Reporter
from pytest_haulwork.reports.results import item_result
from pytest_haulwork.rules.files import misplaced_definition
from pytest_haulwork.scenarios import steps
from pytest_haulwork.scenarios.checking import Outcomes
from pytest_haulwork.scenarios.runner import definition_of
from pytest_haulwork.scenarios.sandbox import Sandbox
from pytest_haulwork.scenarios.session import ItemId


class TaskFile(pytest.Module):
    """Collects a task's items and scenarios from its haulwork.yaml.

    It is a Module, and its items are Functions, because only those get autouse and overridden fixtures.
    """

    @plain_imports()
    def collect(self) -> list[pytest.Item | pytest.Collector]:
        """Return `definition`, and for an active task its other items and its scenarios."""
        self.obj = ModuleType("haulwork")
        session = session_of(self.config)
        located = locate_task(self.path.parent) if self.path.suffix == ".yaml" else None
        files = session.project(located[0]).files(located[1]) if located else None
        definition = DefinitionItem.from_parent(self, name="definition")
        definition.add_marker("haulwork_definition")
        if files:
            definition.belong_to(files)
            self.extra_keyword_matches.add(files.task.id)
        if not (files and files.task.is_active):
            return [definition]
        state_of(self.config).start_server_for(files)
        checks = [_step_item(self, files, name) for name in items.task_check_names(session, files)]
        scenarios = [
            ScenarioNode.from_parent(self, name=scenario.name, files=files, scenario=scenario)
            for scenario in steps.scenarios_of(session, files)
        ]
        return [definition, *checks, *scenarios]

    def setup(self) -> None:
        """Note which items will run, which is settled only once the first of them starts."""
        state_of(self.config).note_selection(self.session.items)


class ScenarioNode(pytest.Collector):
    """Collects the steps of one scenario, and runs it once for all of them."""

    def __init__(self, *, files: TaskFiles, scenario: Scenario, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._files = files
        self._scenario = scenario
        self._outcomes: Outcomes = {}
        self._reported: set[str] = set()  # the steps whose items have had their outcome
        self._skipped: set[str] = set()  # the steps whose items may have been skipped because an earlier one failed
        self._was_repeated = False
        self._is_on_worker = hasattr(self.config, "workerinput")
        self._is_debugged: bool = self.config.getoption("usepdb", default=False)
        self._kept: KeptRun | None = None

    @plain_imports()
    def collect(self) -> list[pytest.Item]:
        """Return an item for each step."""
        for mark in marks_of(self._scenario.source).values():
            self.add_marker(_pytest_mark(mark))
        return [_step_item(self, self._files, name, self.name) for name in self._step_names]

    def outcome_for(self, item: "StepItem") -> Outcome:
        """Return the outcome of one step. The first item to ask runs all, so each is right alone and in any order."""
        if item.name in steps.PROBES:
            outcome = items.run_probe(item.sandbox(), self._files, self._scenario, item.name)
            if self._kept and self._kept.suits(item.sandbox()):
                self._kept.show_in(item, item.sandbox())
        else:
            outcome = self._outcome_of_step(item)
        if (xfail := marks_of(self._scenario.source).get("xfail")) and self._bears_xfail(item, outcome):
            item.add_marker(pytest.mark.xfail(reason=xfail.reason))
        return outcome

    def fail(self, item: pytest.Item, message: str) -> NoReturn:
        """Fail an item, with a section of the last requests, and under --pdb with what the scenario has left."""
        outcomes = self._outcomes.values()
        item.add_report_section("call", "requests", requests_section(outcomes))
        if not (self._is_debugged and self._kept) or self._kept.is_closed:
            pytest.fail(message, pytrace=False)
        sandbox = self._kept.sandbox
        fail_for_debugger(message, sandbox, self._files, list(sandbox.api.requests or last_requests(outcomes)))

    def _outcome_of_step(self, item: "StepItem") -> Outcome:
        is_repeated = item.name in self._reported  # as by --reruns
        kept = self._kept
        wants_own_run = kept is not None and not kept.suits(item.sandbox())
        needs_own_run = wants_own_run and not session_of(self.config).options.live
        if is_repeated or needs_own_run or item.name not in self._outcomes:
            self._reported.clear()
            self._outcomes = self._run(item, again=is_repeated)
        elif kept:
            kept.show_in(item, item.sandbox())
        self._reported.add(item.name)
        outcome = self._outcomes[item.name]
        if outcome.blocked_by:
            self._skipped.add(item.name)
            is_shown = self._shows_failure_of(outcome.blocked_by)
            return item.blocked_by(self._outcomes[outcome.blocked_by], is_shown=is_shown)
        if self._is_on_worker:  # the other workers skip the blocked steps unseen
            self._skipped.update(name for name, other in self._outcomes.items() if other.blocked_by)
        if is_repeated:
            outcome = self._with_errors_of_skipped(outcome, item)
        return self._judged(outcome, item)

    def _judged(self, outcome: Outcome, item: "StepItem") -> Outcome:
        if outcome.name == "result" and outcome.status == "skipped" and not self._may_skip(outcome):
            return state_of(self.config).verdicts.judge_skipped_result(outcome, item.as_reporter)
        return outcome

    def _shows_failure_of(self, name: str) -> bool:
        """Whether the item of a failed step is sure to fail, which it is not if it may have seen another run."""
        session = session_of(self.config)
        if name in self._reported:
            return True
        runs_in_each_worker = self._is_on_worker and session.options.live and not session.options.shared_folder
        if self._was_repeated or runs_in_each_worker:
            return False
        return name in self._selected

    def _with_errors_of_skipped(self, outcome: Outcome, item: "StepItem") -> Outcome:
        """Return a second try's outcome, with the errors of the steps that were skipped after the first try."""
        verdicts = state_of(self.config).verdicts
        outcome = replace(outcome, errors=list(outcome.errors))
        for name, later in self._outcomes.items():
            is_unreported = name != item.name and name in self._skipped & self._selected and not later.blocked_by
            if is_unreported and (errors := verdicts.errors_in_item(self._judged(later, item))):
                lead = f"{name} was skipped after an earlier try of {item.name}, and now fails:"
                outcome.add(Finding(item.as_reporter.where, lead), *(replace(one, warning=False) for one in errors))
        return outcome

    def _bears_xfail(self, item: "StepItem", outcome: Outcome) -> bool:
        """Whether the item shows how the scenario's `xfail` went: one that fails does, or else the last as XPASS."""
        errors_in = state_of(self.config).verdicts.errors_in_item
        if errors_in(outcome):
            return not outcome.needs_database
        is_last = item.name == self._step_names[-1] and item.name not in steps.PROBES
        return is_last and outcome.status == "passed" and not any(map(errors_in, self._outcomes.values()))

    @property
    def _selected(self) -> set[str]:
        return session_of(self.config).selected.names_in(self._files.task.folder, self.name)

    @property
    def _step_names(self) -> list[str]:
        return steps.step_names(session_of(self.config), self._files, self._scenario)

    def _run(self, item: "StepItem", *, again: bool) -> Outcomes:
        self._was_repeated |= again
        wanted = {item.name, *self._selected}
        is_looked_at = self._is_debugged or item.has_fixture_to_look_with
        runs_often = self._is_on_worker or is_looked_at
        if runs_often and session_of(self.config).options.update and item.name != "result":
            wanted.discard("result")  # only the run that reports it may rewrite the expected rows
        sandbox = item.sandbox()
        if self._is_debugged or CONNECTION in item.stash:
            sandbox.keep_rows_for_fixtures()
        try:
            with state_of(self.config).showing_progress(self._files.task.id):
                return steps.run_steps(sandbox, self._files, self._scenario, wanted, again=again)
        except pytest.fail.Exception as stop:  # as from pytest-timeout; the other items must not wait for it again
            stopped = Outcome(item.name).add(Finding(item.as_reporter.where, str(stop)))
            return {name: skipped_after(stopped, name) for name in wanted} | {item.name: stopped}
        finally:
            if self._kept:
                self._kept.close()
            self._kept = KeptRun(item, sandbox) if is_looked_at else None

    def _may_skip(self, result: Outcome) -> bool:
        """Whether a skipped `result` is by choice, as with `live.skip`, has nothing to judge, or is left to `dapu`."""
        if self._scenario is self._files.tests.live and not result.not_run:
            return True
        if not steps.has_result_checks(session_of(self.config), self._files, self._scenario):
            return True
        return is_judged_by_dapu(session_of(self.config), self._files, self._scenario)


class _TaskItem(pytest.Item):
    """An item of a task. It turns an outcome into pytest's verdict."""

    _files: TaskFiles | None = None  # None for a haulwork.yaml in the wrong place
    _scenario_name = ""

    def belong_to(self, files: TaskFiles, scenario_name: str = "") -> None:
        """Mark the item as that task's, so that the hooks which order and select items know it."""
        self._files = files
        self._scenario_name = scenario_name
        self.stash[TASK] = files
        self.stash[ITEM_ID] = ItemId(files.task.folder, scenario_name, self.name)

    @cached_property
    def location(self) -> tuple[str, int | None, str]:
        """What `reportinfo` gives, with a relative path. pytest's slower way is used only outside the rootdir."""
        path, line, label = self.reportinfo()
        relative = str(path).removeprefix(f"{self.config.rootpath}{os.sep}")
        return super().location if relative == str(path) else (relative, line, label)

    def reportinfo(self) -> tuple[Path, int, str]:
        """Return the item's file, line and label. An action's item has the line of that action."""
        actions = self._files.task.actions if self._files and self.name[0].isdigit() else ()
        line = next((action.where.line for action in actions if action.name == self.name), 1)
        label = " ".join(filter(None, [self._task_id, self._scenario_name, self.name]))
        return self.path, line - 1, label

    @property
    def as_reporter(self) -> Reporter:
        """The item as the verdict policy knows it."""
        path, line, label = self.reportinfo()
        return Reporter(label, path.parent, Position(str(path), line + 1), may_xfail=any(self.iter_markers("xfail")))

    @property
    def _task_id(self) -> str:
        return self._files.task.id if self._files else self.nodeid.partition("::")[0]

    def conclude(self, outcome: Outcome) -> None:
        """Keep the outcome for the reports, show its warnings, and fail, skip or xfail as it says."""
        state = state_of(self.config)
        if outcome.errors or outcome.warnings or outcome.status != "passed":
            outcome = state.verdicts.judge(outcome, self.as_reporter)
        result = item_result(state.session, self._task_id, self._files, self._scenario_name, outcome)
        self.stash[RESULT] = result.to_json()
        warnings = [finding for finding in outcome.warnings if finding not in outcome.errors]
        state.warn((*warnings, *one_for_each_cause(outcome.tolerated)))
        if outcome.status == "failed":
            message = "\n".join(map(str, outcome.errors))
            if isinstance(self.parent, ScenarioNode) and self.name not in steps.PROBES:
                self.parent.fail(self, message)
            pytest.fail(message, pytrace=False)
        if outcome.status == "skipped":
            pytest.skip(outcome.reason)
        if outcome.status == "xfailed":
            pytest.xfail(outcome.reason)

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        """Return the findings as plain text, whatever --tb and --showlocals say: a frame's locals may hold a secret."""
        if RESULT in self.stash and isinstance(excinfo.value, pytest.fail.Exception):
            return excinfo.value.msg
        return super().repr_failure(excinfo)


class DefinitionItem(_TaskItem):
    """The item `definition`, which needs no fixtures."""

    @plain_imports()
    def runtest(self) -> None:
        """Hold the task's files to the rules."""
        if self._files:
            self.conclude(definition_of(session_of(self.config), self._files))
        else:
            self.conclude(Outcome(self.name).add(misplaced_definition(self.path)))


class StepItem(_TaskItem, pytest.Function):
    """Any other item of a task: a scenario's step, or a check such as `upgrade`."""

    @property
    def nofuncargs(self) -> bool:
        """Whether pytest may spare itself reading the signature, which is half the cost of making an item."""
        return self.obj is _without_fixtures

    @plain_imports()
    def runtest(self) -> None:
        """Run the item, if the task's definition has passed."""
        files = self.stash[TASK]
        definition = definition_of(session_of(self.config), files)
        if definition.status == "failed":
            is_shown = definition.name in session_of(self.config).selected.names_in(self.path.parent)
            outcome = self.blocked_by(definition, is_shown=is_shown)
        elif definition.status == "skipped":
            outcome = Outcome(self.name).skip(definition.reason)
        elif isinstance(self.parent, ScenarioNode):
            outcome = self.parent.outcome_for(self)
        else:
            outcome = items.run_task_check(self.sandbox(), files, self.name)
        self.conclude(outcome)

    @property
    def has_fixture_to_look_with(self) -> bool:
        """Whether a fixture has asked for `haulwork_db` or `haulwork_task_dir`."""
        return not self.funcargs.keys().isdisjoint(("haulwork_db", "haulwork_task_dir"))

    def sandbox(self) -> Sandbox:
        """Return the sandbox that the item's fixtures have prepared, or a new one if none has asked for it."""
        fixtures: dict[str, Any] = self.funcargs
        sandbox: Sandbox | None = fixtures.get("_haulwork_sandbox")
        if sandbox is None:
            sandbox = state_of(self.config).sandbox_for(self)
            self.addfinalizer(partial(close_unless_kept, self, sandbox))
        sandbox.use_fixtures(fixtures.get("haulwork_api"), fixtures.get("haulwork_task_dir"))
        return sandbox

    def blocked_by(self, failed: Outcome, *, is_shown: bool) -> Outcome:
        """Return the item's outcome after an earlier one has failed.

        That is a skip only where the run also shows the failure. Otherwise this item fails with its errors.
        """
        outcome = Outcome(self.name, blocked_by=failed.name)
        if is_shown:
            return outcome.skip(f"{failed.name} failed")
        reason = Finding(self.as_reporter.where, f"{self.name} cannot run, because {failed.name} fails:")
        return outcome.add(reason, *failed.errors)


def _step_item(parent: pytest.Collector, files: TaskFiles, name: str, scenario_name: str = "") -> StepItem:
    # Autouse fixtures come unasked. Asking for ours takes time, so it is done only where one is overridden.
    fixtures: Callable[..., None] = _without_fixtures
    if overridden := state_of(parent.config).overridden:
        fixtures = _with_all_fixtures if "haulwork_db" in overridden else _with_fakes_and_files
    item = StepItem.from_parent(parent, name=name, callobj=fixtures)
    item.belong_to(files, scenario_name)
    return item


def _with_all_fixtures(haulwork_api: object, haulwork_task_dir: object, haulwork_db: object) -> None:
    """Never called: pytest reads the signature."""


def _with_fakes_and_files(haulwork_api: object, haulwork_task_dir: object) -> None:
    pass


def _without_fixtures() -> None:
    pass


def _pytest_mark(mark: Mark) -> pytest.MarkDecorator:
    """Return the mark to put on a scenario. pytest's warning about an unknown one points at the test file."""
    if mark.name == "xfail":  # this one lets -m select the scenario, and an item that fails gets one that holds
        return pytest.mark.xfail(False, reason=mark.reason)
    if mark.name == "skip":
        return pytest.mark.skip(reason=mark.reason)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        decorator: pytest.MarkDecorator = getattr(pytest.mark, mark.name)
    for warning in caught:
        warnings.warn_explicit(warning.message, warning.category, mark.where.file, mark.where.line)
    return decorator
