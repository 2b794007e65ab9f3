"""Running what a scenario is given."""

from collections.abc import Callable, Iterator

from pytest_haulwork.core.findings import Finding, NoDatabase, NotRun, SetupFault, listing
from pytest_haulwork.definitions.given import Plan, Planner, Source, sources_of, takes_files_from_others
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.testfile import Scenario
from pytest_haulwork.scenarios.origins import TaskRows
from pytest_haulwork.scenarios.run import ScenarioRun
from pytest_haulwork.scenarios.sandbox import TRIES_AMONG_STRANGERS, GivenRowsLost, Sandbox
from pytest_haulwork.scenarios.session import Session
from pytest_haulwork.scenarios.store import needs_postgres

RunSource = Callable[[Sandbox, Source, bool, bool], TaskRows]


def plan_of(session: Session, files: TaskFiles, scenario: Scenario) -> Plan:
    """The scenarios that run before this one."""
    sources = sources_of(files, scenario)
    if not sources:
        return {}
    takes_files = takes_files_from_others(files)
    if not (scenario.given or takes_files or needs_postgres(session, files, scenario)):
        return {}  # it could see nothing of them
    if scenario.kind == "recorded" and not takes_files:
        # A recording stands alone, and needs only the tables that no DDL makes.
        sources = [source for source in sources if source.files.task.sql_actions and not source.files.versions]
    return Planner.of(files.project).plan(sources)


def give(run: ScenarioRun, run_source: RunSource) -> None:
    """Run the plan. Raises where a scenario that `given` names fails; one that `depends` implies may be lacking."""
    try:
        left = _leave_rows(run, run_source)
    except GivenRowsLost:
        run.sandbox.clear_database()
        left = _leave_rows(run, run_source)
    unfinished = [rows for rows in left if rows.blocker]
    for rows in unfinished:
        _refuse_without(run.scenario, rows)
    if unfinished:
        troubles = listing([rows.trouble() for rows in unfinished], 2)
        outcome = run.context.state.outcome
        outcome.notes.append(f"{run.scenario.name} lacks some of the rows that it builds on: {troubles}")
        outcome.add(*_unreported_failures(run, unfinished))


def _leave_rows(run: ScenarioRun, run_source: RunSource) -> list[TaskRows]:
    """Have each scenario of the plan leave its rows, and start the run's own layer on them."""
    sandbox = run.sandbox
    sources = list(run.plan.values())
    in_postgres = run.store.needs_sql
    is_shared = in_postgres and sandbox.can_share_rows and not _passes_files(run.files, sources)
    left = []
    for source in sources:
        if is_shared:
            left.append(_shared_rows(sandbox, source, run_source))
        else:
            left.append(run_source(sandbox, source, in_postgres, False))
        sandbox.origins.add(left[-1])
    if in_postgres:
        run.store.layered()
    return left


def _shared_rows(sandbox: Sandbox, source: Source, run_source: RunSource) -> TaskRows:
    """The rows that an earlier test has left are not made again."""
    kept: TaskRows | None = sandbox.layered().reveal(sandbox.key_of(source))
    if kept:
        return kept
    for _ in range(TRIES_AMONG_STRANGERS):
        rows = run_source(sandbox, source, True, True)
        if sandbox.layered().end_layer():
            return rows
    rows = run_source(sandbox, source, True, False)
    sandbox.layered().end_layer()
    return rows


def _unreported_failures(run: ScenarioRun, unfinished: list[TaskRows]) -> Iterator[Finding]:
    """A warning for each dependency whose failure no selected item shows."""
    for rows in unfinished:
        causes = rows.causes()
        if causes and run.files.project.folder_of(rows.task_id) not in run.session.selected:
            message = f"{run.scenario.name} runs without the rows that it builds on: {rows.trouble()}"
            details = (f"{causes[0].where}: {causes[0].message}",)
            yield Finding(run.files.task.source.at("depends"), message, "correct that task", details, warning=True)


def _passes_files(files: TaskFiles, sources: list[Source]) -> bool:
    """An earlier scenario's layers hold its rows, but not the files that it left."""
    if sources[-1].files is files or takes_files_from_others(files):
        return True
    return Planner.of(files.project).passes_files and any(takes_files_from_others(one.files) for one in sources)


def _refuse_without(scenario: Scenario, rows: TaskRows) -> None:
    assert rows.blocker
    if rows.blocker.needs_database:
        raise NoDatabase(rows.blocker.reason)
    named = next((item for item in scenario.given if item.task_id == rows.task_id), None)
    if scenario.given and rows.causes():
        reason = Finding((named or scenario.given[0]).where, f"`given` cannot be met, because {rows.trouble()}:")
        raise SetupFault.of([reason, *rows.causes()])
    if named:
        raise NotRun(f"`given` cannot be met, because {rows.trouble()}")
