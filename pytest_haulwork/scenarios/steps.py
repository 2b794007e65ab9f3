"""A scenario's steps: its actions, its result and its recording."""

from collections.abc import Collection
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING

from pytest_haulwork.actions.engine import after, as_fault, attempt
from pytest_haulwork.actions.outcome import Outcome
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.masking import excerpt
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.testfile import Scenario
from pytest_haulwork.scenarios.runner import ScenarioRun
from pytest_haulwork.scenarios.sandbox import Sandbox
from pytest_haulwork.scenarios.session import Session

if TYPE_CHECKING:
    from pytest_haulwork.recordings.record import Recorder

PROBES = ("rerun", "faults")

_SAMPLE_ROWS = 5


def scenarios_of(session: Session, files: TaskFiles) -> list[Scenario]:
    return [files.tests.live] if session.options.live else files.tests.offline


def step_names(session: Session, files: TaskFiles, scenario: Scenario) -> list[str]:
    task, options = files.task, session.options
    names = [action.name for action in task.actions[: scenario.failing_action]]
    if scenario.expect or files.tests.contract.has_table_checks or (task.loads and session.plugins.has_checks):
        names.append("result")
    if options.record and task.fetches:
        names.append("record")
    if options.faults and task.actions and scenario.kind != "live" and not scenario.failing_action:
        names += PROBES
    return names


def run_steps(sandbox: Sandbox, files: TaskFiles, scenario: Scenario, wanted: Collection[str]) -> dict[str, Outcome]:
    """Run as far as the last of the wanted steps, so that nothing is sent for an item that is not selected."""
    names = [name for name in step_names(sandbox.session, files, scenario) if name not in PROBES]
    names = names[: max(index for index, name in enumerate(names, 1) if name in wanted)]
    recorder = None
    if "record" in names:
        from pytest_haulwork.recordings.record import Recorder

        recorder = Recorder(files.task)
    try:
        run = ScenarioRun(sandbox, files, scenario, observers=[recorder] if recorder else [])
    except Exception as error:
        failed = Outcome(names[0]).add(*as_fault(error, files.task.where).findings)
        return {name: after(failed, name) for name in names} | {failed.name: failed}
    with closing(run):
        outcomes = _run_steps(run, names, recorder)
    return {outcome.name: outcome.mask(run.context.secrets) for outcome in outcomes}


def _run_steps(run: ScenarioRun, names: list[str], recorder: "Recorder | None") -> list[Outcome]:
    options = run.session.options
    start = run.sandbox.fresh_copy() if recorder else run.sandbox
    updates = options.update and run.scenario.kind == "recorded" and "result" in names
    actions = run.run_actions(len([name for name in names if name not in ("result", "record")]))
    outcomes = list(actions)
    if options.keeps_samples and not (run.scenario.kind == "live" and run.files.tests.redacted):
        _keep_sample(run, actions)
    for name in names[len(actions) :]:
        if stopper := next((outcome for outcome in outcomes if outcome.status in ("failed", "skipped")), None):
            outcomes.append(after(stopper, name))
        elif name == "record" and recorder:
            from pytest_haulwork.scenarios.recording import write_recording

            outcomes.append(run.check(name, partial(write_recording, run, recorder, start)))
        else:
            from pytest_haulwork.scenarios.result import judge_result

            outcomes.append(_updated(run, actions) if updates else judge_result(run, actions))
    is_whole = len(actions) == len(run.files.task.actions[: run.scenario.failing_action])
    if is_whole and all(outcome.status in ("passed", "xfailed") for outcome in actions):
        outcomes[-1].add(*run.kind.unused_fakes())
    return outcomes


def _updated(run: ScenarioRun, actions: list[Outcome]) -> Outcome:
    from pytest_haulwork.scenarios.recording import update_recording
    from pytest_haulwork.scenarios.result import judge_result

    outcome = judge_result(run, actions, only_contract=True)
    if outcome.status != "passed":
        return outcome
    return attempt(run.context, "result", run.files.task.where, lambda: update_recording(run))


def _keep_sample(run: ScenarioRun, actions: list[Outcome]) -> None:
    from pytest_haulwork.contracts.cells import plain

    def sample() -> None:
        table = run.store.table()
        names = list(table.columns())
        for row in table.rows(names, _SAMPLE_ROWS):
            texts = (None if value is None else excerpt(jsontext.as_text(plain(value)), 200) for value in row)
            loaded[-1].sample.append(dict(zip(names, texts, strict=True)))

    if loaded := [outcome for outcome in actions if outcome.rows]:
        attempt(run.context, "", run.files.task.where, sample)
