"""Loads that get no record, or none with the field of `deleted`. A wrong path would pass, so that is `unchecked`."""

from collections.abc import Iterator
from contextlib import closing

from pytest_haulwork.actions.context import RunState
from pytest_haulwork.actions.outcome import Outcome
from pytest_haulwork.core.findings import Finding
from pytest_haulwork.definitions.actions import Action
from pytest_haulwork.definitions.expressions.reads import as_jmespath
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.definitions.testfiles.testfile import Scenario
from pytest_haulwork.rules.codes import rule
from pytest_haulwork.scenarios.run import ScenarioRun
from pytest_haulwork.scenarios.runner import start_scenario


def empty_loads(task: Task, outcomes: list[Outcome]) -> list[Action]:
    """Return the loads that have run and stored no row. `outcomes` are those of the task's first actions."""
    loads = [action for action in (*task.loads, *task.imports) if action.number <= len(outcomes)]
    return [load for load in loads if _is_empty(outcomes[load.number - 1])]


def report_empty_loads(run: ScenarioRun, outcomes: list[Outcome]) -> None:
    """Add a warning to the outcomes for each load that never gets a record. This may close the run."""
    if run.scenario.kind == "live":
        findings = _empty_in_live_run(run, outcomes)
    elif run.scenario is run.files.tests.offline[0] and run.scenario.kind != "synthetic":  # once for a task
        findings = _empty_in_all_scenarios(run, outcomes)
    else:
        return
    for load, finding in findings:
        if run.context.applies(finding.code):
            outcomes[min(load.number, len(outcomes)) - 1].add(finding)


def _is_empty(outcome: Outcome) -> bool:
    return outcome.status in ("passed", "xfailed") and not outcome.rows and not outcome.deleted


def _empty_in_live_run(run: ScenarioRun, outcomes: list[Outcome]) -> Iterator[tuple[Action, Finding]]:
    for load in empty_loads(run.files.task, outcomes):
        message = f"the API sent no record for {load.name}, so its columns were not checked"
        remedy = "set `live.window` in haulwork.test.yaml to a time that has records, or check again later"
        yield load, rule("unchecked", load.where, message, remedy)


def _empty_in_all_scenarios(run: ScenarioRun, outcomes: list[Outcome]) -> Iterator[tuple[Action, Finding]]:
    task = run.files.task
    doubted = empty_loads(task, outcomes)
    if len(outcomes) == run.scenario.failing_action and outcomes[-1].status == "passed":
        doubted += [load for load in task.loads if load.number > len(outcomes)]
    for load in doubted:
        run.close()
        if not any(_run_with_a_record(run, other, load) for other in run.files.tests.offline[1:]):
            message = f"no scenario or recording gives {load.name} a record, so its columns were never read"
            remedy = "add a scenario whose reply has a record, or run --haulwork-record on a day that has one"
            if load in task.imports:
                remedy = "give the source a row, in `sources`, `source` or `source_rows`"
            yield load, rule("unchecked", load.where, message, remedy)
        else:
            yield from _unseen_deleted(run, load)
    for load in task.loads:
        if load not in doubted and load.number in run.context.state.unseen_deleted:
            yield from _unseen_deleted(run, load)


def _unseen_deleted(run: ScenarioRun, load: Action) -> Iterator[tuple[Action, Finding]]:
    """Yield a finding if no record of any scenario has the field that the load's `deleted` reads."""
    if not (load.source.get("deleted") and run.context.applies("unchecked")):
        return
    missing = run.context.state.unseen_deleted.get(load.number)
    run.close()
    for scenario in run.files.tests.offline[1:]:
        if other := _run_with_a_record(run, scenario, load):
            if load.number not in other.unseen_deleted:
                return
            missing = missing or other.unseen_deleted[load.number]
    if missing:
        field = as_jmespath(missing.read.steps)
        message = f"no record of any scenario or recording has `{field}`, so `deleted` was never tried"
        remedy = f"{missing.hint()} If the path is right, add a scenario with a deleted record."
        yield load, rule("unchecked", load.source.at("deleted"), message, remedy)


def _run_with_a_record(run: ScenarioRun, scenario: Scenario, load: Action) -> RunState | None:
    """Run another scenario as far as the load, whether selected or not. Return its state if the load got a record."""
    if scenario.failing_action and scenario.failing_action <= load.number:
        return None
    with closing(run.sandbox.fresh_copy()) as sandbox, closing(start_scenario(sandbox, run.files, scenario)) as other:
        return None if _is_empty(other.run_actions(load.number)[-1]) else other.context.state
