"""A scenario's steps: its actions, its result and its recording, and the warnings of loads that get no record."""

from collections.abc import Collection, Iterator
from contextlib import closing
from functools import partial

from pytest_haulwork.actions.context import RunState
from pytest_haulwork.actions.engine import skipped_after
from pytest_haulwork.actions.outcome import Outcome, blocker_among
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Finding
from pytest_haulwork.core.masking import excerpt, hide_value
from pytest_haulwork.definitions.actions import Action
from pytest_haulwork.definitions.expressions.reads import as_jmespath
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.definitions.testfiles.testfile import Scenario, is_meant_to_pass
from pytest_haulwork.rules.codes import rule
from pytest_haulwork.scenarios.checking import Outcomes, run_check_in_steps
from pytest_haulwork.scenarios.origins import TestedOn
from pytest_haulwork.scenarios.run import ScenarioRun
from pytest_haulwork.scenarios.runner import definition_of, plan_of, start_scenario
from pytest_haulwork.scenarios.sandbox import Sandbox
from pytest_haulwork.scenarios.session import Session

PROBES = ("rerun", "faults")

_SAMPLE_ROWS = 5


def scenarios_of(session: Session, files: TaskFiles) -> list[Scenario]:
    """Return the task's scenarios in this run: `live`, the offline ones, or none in an audit."""
    if session.options.audit:
        return []
    return [files.tests.live] if session.options.live else files.tests.offline


def step_names(session: Session, files: TaskFiles, scenario: Scenario) -> list[str]:
    """Return the names of a scenario's items, in the order in which they run."""
    task = files.task
    options = session.options
    names = [action.name for action in task.actions[: scenario.failing_action]]
    is_written = scenario.kind == "written" and bool(task.actions)
    if is_written or has_result_checks(session, files, scenario):
        names.append("result")
    if options.record and task.fetches:
        names.append("record")
    if options.faults and task.actions and not options.live and not scenario.failing_action:
        names += PROBES if task.fetches else ["rerun"]  # only a request can meet the API's faults
    return names


def has_result_checks(session: Session, files: TaskFiles, scenario: Scenario) -> bool:
    """Return whether `expect`, the contract or a plugin checks the table. If not, `result` only sums up the actions."""
    has_plugin_checks = bool(files.task.loads) and session.plugins.has_checks
    return bool(scenario.expected.source) or files.tests.contract.has_table_checks or has_plugin_checks


def run_steps(
    sandbox: Sandbox, files: TaskFiles, scenario: Scenario, wanted: Collection[str], *, again: bool = False
) -> Outcomes:
    """Run as far as the last of the wanted steps, so that nothing is sent for an item that is not selected.

    A live scenario runs once, unless it is asked for `again`.
    """
    session = sandbox.session
    if not session.options.live:
        return _run_steps(sandbox, files, scenario, wanted)
    notes = run_dependencies(session, files, scenario)
    outcomes = session.live_runs.once(files.task, partial(_run_live, sandbox, files, wanted), again=again)
    next(iter(outcomes.values())).notes += notes
    return outcomes


def run_dependencies(session: Session, files: TaskFiles, scenario: Scenario) -> list[str]:
    """Run the tasks that feed the scenario live, each once. Return a note for each that was not selected."""
    notes = []
    for source in plan_of(session, files, scenario).values():
        if definition_of(session, source.files).status == "passed":
            session.live_runs.once(source.files.task, partial(_run_dependency, session, source.files))
            if source.files.task.folder not in session.selected:
                notes.append(f"ran {source.files.task.id} live first, for its rows")
    return notes


def _run_dependency(session: Session, files: TaskFiles) -> Outcomes:
    with closing(Sandbox(session, files.project)) as sandbox:
        return _run_live(sandbox, files, session.selected.names_in(files.task.folder, "live"))


def _run_live(sandbox: Sandbox, files: TaskFiles, wanted: Collection[str]) -> Outcomes:
    if sandbox.session.feeds_others(files):
        wanted = {*wanted, *(action.name for action in files.task.actions)}
    return _run_steps(sandbox, files, files.tests.live, wanted)


def _run_steps(sandbox: Sandbox, files: TaskFiles, scenario: Scenario, wanted: Collection[str]) -> Outcomes:
    options = sandbox.session.options
    names = [name for name in step_names(sandbox.session, files, scenario) if name not in PROBES]
    while names and names[-1] not in wanted:
        names.pop()
    if not names:
        return {}
    work = partial(_run_steps_once, sandbox, files, scenario, names)
    sends_requests = options.live and bool(files.task.fetches)
    if not (sends_requests or _is_updated(sandbox.session, scenario)):
        work = partial(sandbox.run_isolated, work)
    return run_check_in_steps(names, files, work)


def _is_updated(session: Session, scenario: Scenario) -> bool:
    """Whether the run may rewrite the scenario's expected rows. Those of an `xfail` are right, and the task is not."""
    has_rows = scenario.kind == "recorded" or scenario.expected.rows is not None
    return session.options.update and has_rows and is_meant_to_pass(scenario.source)


def _run_steps_once(sandbox: Sandbox, files: TaskFiles, scenario: Scenario, names: list[str]) -> Outcomes:
    session = sandbox.session
    recorders = []
    if "record" in names:
        from pytest_haulwork.scenarios.recordings.record import Recorder

        keeps_params = bool(plan_of(session, files, files.tests.live))
        recorders.append(Recorder(files.task, sandbox.fresh_copy(), keeps_params=keeps_params))
    with closing(start_scenario(sandbox, files, scenario, observers=recorders)) as run:
        actions = run.run_actions(len([name for name in names if name not in ("result", "record")]))
        outcomes = _with_result(run, actions, has_result="result" in names)
        if scenario.setup and sandbox.has_database:  # someone may look at it, though no action has come to use it
            run.check("setup", run.store.database)
        _report_empty_loads(run, actions)
        if session.options.live and session.feeds_others(files):
            session.live_runs.keep_secrets(run.context)
        for recorder in recorders:
            outcomes.append(_why_not_recorded(files, outcomes) or run.check("record", partial(recorder.save, run)))
    is_clean = all(outcome.status == "passed" and not outcome.warnings for outcome in outcomes)
    for outcome in outcomes:
        if not session.options.keeps_samples:
            outcome.log = []  # only the report shows it, and masking it takes time
        if is_clean:
            outcome.last_requests = []  # only a failure shows them
    return {outcome.name: outcome for outcome in outcomes}


def _with_result(run: ScenarioRun, actions: list[Outcome], *, has_result: bool) -> list[Outcome]:
    writes = run.store.writing_commits
    outcomes = list(actions)
    if run.session.options.keeps_samples and not run.context.secrets.has_real_values:
        _keep_sample(run, actions)
    has_checks = has_result and has_result_checks(run.session, run.files, run.scenario)
    if has_checks:
        outcomes.append(_result(run, actions))
    elif has_result:
        blocker = blocker_among(actions)
        outcomes.append(skipped_after(blocker, "result") if blocker else Outcome("result"))
    has_run_all = len(actions) >= len(run.files.task.actions[: run.scenario.failing_action])
    left = None
    if has_run_all and run.store.has_layer and run.store.writing_commits == writes:
        left = run.leave_rows(actions)
    origin = left.origin if left else run.origin(actions)
    tested_on = left.tested_on if left else run.tested_on(actions)
    for outcome in outcomes:
        outcome.rows_origin = origin.value
        outcome.tested_on = (tested_on or TestedOn.EXAMPLES).value
    if has_run_all and all(outcome.status in ("passed", "xfailed") for outcome in actions):
        (outcomes if has_checks else actions)[-1].add(*run.unused_fakes())
    return outcomes


def _result(run: ScenarioRun, actions: list[Outcome]) -> Outcome:
    from pytest_haulwork.scenarios.result import judge_result, unjudged_result

    if blocker := blocker_among(actions):
        return unjudged_result(run, blocker)
    if not _is_updated(run.session, run.scenario):
        return judge_result(run, actions)
    from pytest_haulwork.scenarios.snapshots import judge_and_update

    return judge_and_update(run, actions)


def _why_not_recorded(files: TaskFiles, earlier: list[Outcome]) -> Outcome | None:
    """Return the outcome of `record` if that must be skipped."""
    if blocker := blocker_among(earlier):
        return skipped_after(blocker, "record")
    if files.tests.recording is not None and (empty := _empty_loads(files.task, earlier)):
        reason = f"{empty[0].name} got no record, so the recording stays as it is; delete it to record an empty read"
        return Outcome("record").skip(reason)
    return None


def _keep_sample(run: ScenarioRun, actions: list[Outcome]) -> None:
    from pytest_haulwork.contracts.rows.cells import as_json_value

    def as_shown(name: str, value: object) -> str | None:
        return None if value is None else excerpt(jsontext.as_text(hide_value(as_json_value(value), name)), 200)

    def sample() -> None:
        table = run.store.table()
        names = list(table.columns())
        for row in table.rows(names, _SAMPLE_ROWS):
            loaded[-1].sample.append({name: as_shown(name, value) for name, value in zip(names, row, strict=True)})

    if loaded := [outcome for outcome in actions if outcome.rows]:
        run.check("", sample)


def _empty_loads(task: Task, outcomes: list[Outcome]) -> list[Action]:
    """Return the loads that have run and stored no row. `outcomes` are those of the task's first actions."""
    loads = [action for action in (*task.loads, *task.imports) if action.number <= len(outcomes)]
    return [load for load in loads if _is_empty(outcomes[load.number - 1])]


def _report_empty_loads(run: ScenarioRun, outcomes: list[Outcome]) -> None:
    """Warn of each load that never gets a record, since a wrong path would pass. This may close the run."""
    if not run.context.applies("unchecked"):
        return
    if run.scenario.kind == "live":
        for load in _empty_loads(run.files.task, outcomes):
            message = f"the API sent no record for {load.name}, so its columns were not checked"
            remedy = "set `live.window` in haulwork.test.yaml to a time that has records, or check again later"
            outcomes[load.number - 1].add(rule("unchecked", load.where, message, remedy))
    elif run.scenario is run.files.tests.offline[0] and run.scenario.kind != "synthetic":  # once for a task
        _report_empty_in_all_scenarios(run, outcomes)


def _report_empty_in_all_scenarios(run: ScenarioRun, outcomes: list[Outcome]) -> None:
    task = run.files.task
    doubted = _empty_loads(task, outcomes)
    if len(outcomes) == run.scenario.failing_action and outcomes[-1].status == "passed":
        doubted += [load for load in task.loads if load.number > len(outcomes)]
    unmarked = [load for load in task.loads if load not in doubted and load.number in run.context.state.unseen_deleted]
    for load in (*doubted, *unmarked):
        run.close()
        outcome = outcomes[min(load.number, len(outcomes)) - 1]
        if load in doubted and not any(_run_with_a_record(run, other, load) for other in run.files.tests.offline[1:]):
            message = f"no scenario or recording gives {load.name} a record, so its columns were never read"
            remedy = "add a scenario whose reply has a record, or run --haulwork-record on a day that has one"
            if load in task.imports:
                remedy = "give the source a row, in `sources`, `source` or `source_rows`"
            outcome.add(rule("unchecked", load.where, message, remedy))
        elif load.source.get("deleted"):
            outcome.add(*_unseen_deleted(run, load))


def _unseen_deleted(run: ScenarioRun, load: Action) -> Iterator[Finding]:
    """Yield a finding if no record of any scenario has the field that the load's `deleted` reads."""
    missing = run.context.state.unseen_deleted.get(load.number)
    for scenario in run.files.tests.offline[1:]:
        if other := _run_with_a_record(run, scenario, load):
            if load.number not in other.unseen_deleted:
                return
            missing = missing or other.unseen_deleted[load.number]
    if missing:
        field = as_jmespath(missing.read.steps)
        message = f"no record of any scenario or recording has `{field}`, so `deleted` was never tried"
        remedy = f"{missing.hint()} If the path is right, add a scenario with a deleted record."
        yield rule("unchecked", load.source.at("deleted"), message, remedy)


def _is_empty(outcome: Outcome) -> bool:
    return outcome.status in ("passed", "xfailed") and not outcome.rows and not outcome.deleted


def _run_with_a_record(run: ScenarioRun, scenario: Scenario, load: Action) -> RunState | None:
    """Run another scenario as far as the load, whether selected or not. Return its state if the load got a record."""
    if scenario.failing_action and scenario.failing_action <= load.number:
        return None
    with closing(run.sandbox.fresh_copy()) as sandbox, closing(start_scenario(sandbox, run.files, scenario)) as other:
        return None if _is_empty(other.run_actions(load.number)[-1]) else other.context.state
