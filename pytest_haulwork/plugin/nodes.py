"""A haulwork.yaml as pytest's collectors and items."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

import pytest
from msgspec.structs import replace

from pytest_haulwork.actions.outcome import Outcome
from pytest_haulwork.core.findings import Finding, Position
from pytest_haulwork.definitions.project import TaskFiles, locate
from pytest_haulwork.definitions.testfile import Scenario
from pytest_haulwork.plugin.sharing import once_among_workers
from pytest_haulwork.plugin.state import RESULT, TASK, state_of
from pytest_haulwork.probes import items
from pytest_haulwork.reports.results import ItemResult, details_of
from pytest_haulwork.rules.layout import misplaced
from pytest_haulwork.scenarios import steps
from pytest_haulwork.scenarios.sandbox import Sandbox

_SELECTED = pytest.StashKey[bool]()


class TaskFile(pytest.Module):
    """A Module, and its items Functions, because only those get autouse and overridden fixtures."""

    files: TaskFiles | None = None

    @cached_property
    def selected(self) -> set[tuple[str, str]]:
        """The scenario and name of each of this file's items that the run has kept."""
        return set()

    def collect(self) -> Iterator[pytest.Item | pytest.Collector]:
        self.obj = ModuleType("haulwork")
        session = state_of(self.config).session
        located = locate(self.path.parent) if self.path.suffix == ".yaml" else None
        self.files = files = session.project(located[0]).files(located[1]) if located else None
        definition = DefinitionItem.from_parent(self, name="definition")
        definition.add_marker("haulwork_definition")
        yield definition
        if files and files.task.status == "active":
            for name in items.task_check_names(session, files):
                yield _step_item(self, name)
            for scenario in items.scenarios_of(session, files):
                yield ScenarioNode.from_parent(self, name=scenario.name, scenario=scenario)

    def setup(self) -> None:
        if _SELECTED not in self.session.stash:
            self.session.stash[_SELECTED] = True
            for item in self.session.items:
                if isinstance(item, _Reporting):
                    item.task_file.selected.add((item.scenario_name, item.name))


class ScenarioNode(pytest.Collector):
    def __init__(self, *, scenario: Scenario, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.scenario = scenario
        self.outcomes: dict[str, Outcome] = {}

    def collect(self) -> Iterator[pytest.Item]:
        assert isinstance(self.parent, TaskFile)
        assert self.parent.files
        for name in steps.step_names(state_of(self.config).session, self.parent.files, self.scenario):
            yield _step_item(self, name)


class _Reporting(pytest.Item):
    """Turns an outcome into pytest's verdict."""

    @property
    def task_file(self) -> TaskFile:
        file = self.parent.parent if isinstance(self.parent, ScenarioNode) else self.parent
        assert isinstance(file, TaskFile)
        return file

    @property
    def scenario_name(self) -> str:
        return self.parent.name if isinstance(self.parent, ScenarioNode) else ""

    def reportinfo(self) -> tuple[Path, int, str]:
        files, number = self.task_file.files, self.name.partition("-")[0]
        actions = (action for action in files.task.actions if str(action.number) == number) if files else iter(())
        line = next((action.where.line for action in actions), 1)
        return self.path, line - 1, " ".join(filter(None, [self._task_id, self.scenario_name, self.name]))

    @property
    def _task_id(self) -> str:
        files = self.task_file.files
        return files.task.id if files else self.task_file.nodeid

    def conclude(self, outcome: Outcome) -> None:
        state = state_of(self.config)
        outcome = self._as_configured(outcome)
        self.stash[RESULT] = self._result(outcome).to_json()
        if not state.strict:
            state.warn((*outcome.warnings, *outcome.tolerated), self.nodeid)
        if outcome.status == "failed":
            pytest.fail("\n".join(map(str, outcome.errors)), pytrace=False)
        if outcome.status == "skipped":
            pytest.skip(outcome.reason)
        if outcome.status == "xfailed":
            pytest.xfail(outcome.reason)

    def _as_configured(self, outcome: Outcome) -> Outcome:
        state, errors = state_of(self.config), list(outcome.errors)
        if state.strict:
            errors += [*outcome.warnings, *outcome.tolerated]
        if outcome.needs_database and state.requires_database:
            errors.append(Finding(Position(str(self.path), self.reportinfo()[1] + 1), outcome.reason))
        return replace(outcome, status="failed", errors=errors) if errors else outcome

    def _result(self, outcome: Outcome) -> ItemResult:
        files, session = self.task_file.files, state_of(self.config).session
        result = ItemResult(self._task_id, self.scenario_name, outcome)
        if not session.options.keeps_samples:
            result.outcome = replace(outcome, log=[], declared=[])
        elif files:
            result.details = details_of(files)
        if files and isinstance(self.parent, ScenarioNode) and not outcome.blocked_by:
            result.made_up = self.parent.scenario.kind == "synthetic" and bool(files.task.fetches or files.task.loads)
            result.table_unknown = bool(files.task.loads) and not session.ddl(files.project).defines(files.task)
        return result

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        """Plain text, whatever --tb and --showlocals say: a frame's locals may hold a secret."""
        if RESULT in self.stash and isinstance(excinfo.value, pytest.fail.Exception):
            return excinfo.value.msg
        return super().repr_failure(excinfo)


class DefinitionItem(_Reporting):
    def runtest(self) -> None:
        files = self.task_file.files
        self.conclude(
            state_of(self.config).definition(files) if files else Outcome(self.name).add(misplaced(self.path))
        )


class StepItem(_Reporting, pytest.Function):
    def setup(self) -> None:
        assert self.task_file.files
        self.stash[TASK] = self.task_file.files
        super().setup()

    def _sandbox(self) -> Sandbox:
        """The one that fixtures have prepared, if any has asked for it."""
        fixtures: dict[str, Any] = self.funcargs
        if (sandbox := fixtures.get("_haulwork_sandbox")) is None:
            sandbox = state_of(self.config).sandbox_for(self)
            self.addfinalizer(sandbox.close)
        sandbox.api = fixtures.get("haulwork_api", sandbox.api)
        sandbox.task_dir = fixtures.get("haulwork_task_dir", sandbox.task_dir)
        return sandbox

    def runtest(self) -> None:
        state, files = state_of(self.config), self.stash[TASK]
        definition = state.definition(files)
        if definition.status == "failed":
            outcome = self._blocked("", definition)
        elif definition.status == "skipped":
            outcome = Outcome(self.name).skip(definition.reason)
        elif isinstance(self.parent, ScenarioNode):
            outcome = self._in_scenario(self.parent, files)
        else:
            outcome = items.run_task_check(self._sandbox(), files, self.name)
        self.conclude(outcome)

    def _in_scenario(self, node: ScenarioNode, files: TaskFiles) -> Outcome:
        """The first of a scenario's items to run does the work of all, so each is right alone and in any order."""
        if self.name in steps.PROBES:
            return items.run_probe(self._sandbox(), files, node.scenario, self.name)
        if self.name not in node.outcomes:
            wanted = {self.name, *(name for scenario, name in self.task_file.selected if scenario == node.name)}
            progress = state_of(self.config).progress
            if progress:
                progress.start(files.task.id)
            node.outcomes = once_among_workers(
                self.config, node.nodeid, lambda: steps.run_steps(self._sandbox(), files, node.scenario, wanted)
            )
            if progress:
                progress.clear()
        outcome = node.outcomes[self.name]
        return self._blocked(node.name, node.outcomes[outcome.blocked_by]) if outcome.blocked_by else outcome

    def _blocked(self, scenario: str, failed: Outcome) -> Outcome:
        """A skip is honest only where the run also shows the failure."""
        outcome = Outcome(self.name, blocked_by=failed.name)
        if (scenario, failed.name) in self.task_file.selected:
            return outcome.skip(f"{failed.name} failed")
        where = Position(str(self.path), self.reportinfo()[1] + 1)
        return outcome.add(Finding(where, f"{self.name} cannot run, because {failed.name} fails:"), *failed.errors)


def _step_item(parent: pytest.Collector, name: str) -> StepItem:
    """Autouse fixtures come unasked. Asking for ours takes time, so it is done only where one is overridden."""
    fixtures = _with_fixtures if state_of(parent.config).has_overrides else _without_fixtures
    return StepItem.from_parent(parent, name=name, callobj=fixtures)


def _with_fixtures(haulwork_api: object, haulwork_task_dir: object, haulwork_db: object) -> None:
    """Never called: pytest reads the signature."""


def _without_fixtures() -> None:
    pass
