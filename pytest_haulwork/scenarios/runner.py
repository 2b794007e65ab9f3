"""Starting a scenario, and running the scenarios that it is given so that their rows are there first."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import datetime
from functools import partial

from pytest_haulwork.actions.context import Observer
from pytest_haulwork.actions.outcome import Outcome
from pytest_haulwork.core.findings import Fault, Finding, NoDatabase, NotRun, SetupFault, listing
from pytest_haulwork.definitions.analysis.given import Plan, Planner, Source, sources_of, takes_files_from_others
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.testfiles.testfile import Scenario
from pytest_haulwork.http.messages import Transport
from pytest_haulwork.scenarios.checking import check_definition
from pytest_haulwork.scenarios.origins import Origin, TaskRows
from pytest_haulwork.scenarios.run import RunOptions, ScenarioRun
from pytest_haulwork.scenarios.sandbox import Sandbox
from pytest_haulwork.scenarios.session import Session
from pytest_haulwork.scenarios.store import ScratchStore, needs_postgres


def definition_of(session: Session, files: TaskFiles) -> Outcome:
    """Return the outcome of the task's item `definition`, which is worked out once."""
    return session.once(("definition", files.task.folder), partial(check_definition, session, files))


def start_scenario(
    sandbox: Sandbox,
    files: TaskFiles,
    scenario: Scenario,
    *,
    observers: Iterable[Observer] = (),
    ignored: frozenset[str] = frozenset(),
    may_load_nothing: bool = False,
    with_given: bool = True,
    with_setup: bool = True,
    with_now: bool = True,
    in_postgres: bool = False,
    wrap: Callable[[Transport], Transport] = lambda same: same,
) -> ScenarioRun:
    """Return a run that is ready for its first action. `in_postgres` puts even a table without SQL there."""
    session = sandbox.session
    plan = plan_of(session, files, scenario) if with_given else {}
    in_postgres = in_postgres or runs_in_postgres(session, files, scenario, plan)
    setup = scenario.setup if with_setup and scenario.kind != "fed" else ()  # seed rows must lead to no request
    now = scenario.now if with_now else None
    if now and now == scenario.recorded_at and _rows_get_the_real_time(sandbox, files, now):
        now = None
    store = ScratchStore(sandbox, files, setup, needs_sql=in_postgres, now=now)
    if store.in_postgres:
        sandbox.start_postgres()
    run_given = partial(_run_plan, store, scenario, plan) if plan else None
    options = RunOptions(list(observers), ignored, may_load_nothing, wrap, run_given)
    return _class_of(scenario)(store, scenario, plan, options)


def _rows_get_the_real_time(sandbox: Sandbox, files: TaskFiles, now: datetime) -> bool:
    """Whether a default or a raw column reads the clock. SQL that saw an earlier time would misjudge those rows."""
    task = files.task
    if not (task.sql_files or files.tests.contract.sql or files.tests.contract.odcs):
        return False
    from pytest_haulwork.database.sql.clock import with_fixed_clock

    expressions = [column.expression or "" for load in task.loads for column in load.columns if column.type.is_raw]
    if files.project.has_ddl(task) or files.project.has_sql:
        with suppress(NoDatabase, Fault):  # the first action reports it
            defaults = sandbox.built.defaults
            expressions += [sql for schema, table, sql in defaults if (schema, table) == (task.schema, task.table)]
    return any(with_fixed_clock(sql, now) != sql for sql in expressions)


def runs_in_postgres(session: Session, files: TaskFiles, scenario: Scenario, plan: Plan) -> bool:
    """Whether a scenario, its contract or a scenario that runs before it needs PostgreSQL."""
    if files.tests.contract.references or files.tests.contract.odcs:
        from pytest_haulwork.definitions.analysis.references import references_of

        if any(target for _, target in references_of(files)):  # only PostgreSQL can compare two tables
            return True
    sources = [Source(files, scenario), *plan.values()]
    return any(needs_postgres(session, source.files, source.scenario) for source in sources)


def _class_of(scenario: Scenario) -> type[ScenarioRun]:
    """Return the class for a kind of scenario, which is imported only now to save start-up time."""
    if scenario.kind == "synthetic":
        from pytest_haulwork.scenarios.kinds.synthetic import Synthetic

        return Synthetic
    if scenario.kind in ("live", "fed"):
        from pytest_haulwork.scenarios.kinds.live import Fed, Live

        return Live if scenario.kind == "live" else Fed
    from pytest_haulwork.scenarios.kinds.written import Recorded, Written

    return Recorded if scenario.kind == "recorded" else Written


def plan_of(session: Session, files: TaskFiles, scenario: Scenario) -> Plan:
    """Return the scenarios that run before this one, in order."""
    sources = sources_of(files, scenario)
    if not sources:
        return {}
    takes_files = takes_files_from_others(files)
    if not (scenario.given or takes_files or runs_in_postgres(session, files, scenario, {})):
        return {}  # it could see nothing of them
    if scenario.kind == "recorded" and not (takes_files or scenario.given):
        # A recording stands alone, and needs only the tables that no DDL makes.
        sources = [source for source in sources if source.files.task.sql_actions and not source.files.versions]
    return Planner.of(files.project).plan(sources)


def _run_plan(store: ScratchStore, scenario: Scenario, plan: Plan, step: Outcome) -> None:
    """Run the scenarios that this one is given, and start its own layer on their rows.

    Raises where a scenario that `given` names fails. One that `depends` only implies may be lacking, as `step` is told.
    """
    sandbox = store.sandbox
    sources = list(plan.values())
    run_all = partial(_run_sources, store, sources)
    if store.needs_sql and not sandbox.has_database:
        left = sandbox.lease.run_given(run_all, can_share=all(source.is_usual for source in sources))
    else:
        left = run_all()
    if unfinished := [rows for rows in left if rows.blocker]:
        _require_given(scenario, unfinished)
        troubles = listing([rows.trouble() for rows in unfinished], 2)
        step.notes.append(f"the scenario `{scenario.name}` ran on incomplete rows, because {troubles}")
    where = store.files.task.source.at("depends")
    for rows in unfinished:
        causes = rows.causes()
        if causes and store.files.project.folder_of(rows.task_id) not in sandbox.session.selected:  # no item shows it
            message = f"the scenario `{scenario.name}` runs without the rows of a task in `depends`: {rows.trouble()}"
            details = (f"{causes[0].where}: {causes[0].message}",)
            step.add(Finding(where, message, "correct that task", details, warning=True))


def _require_given(scenario: Scenario, unfinished: list[TaskRows]) -> None:
    for rows in unfinished:
        if rows.blocker and rows.blocker.needs_database:
            raise NoDatabase(rows.blocker.reason)
        named = next((item for item in scenario.given if item.task_id == rows.task_id), None)
        reason = f"the rows of `given` cannot be loaded, because {rows.trouble()}"
        if scenario.given and rows.causes():
            raise SetupFault.of([Finding((named or scenario.given[0]).where, f"{reason}:"), *rows.causes()])
        if named:
            raise NotRun(reason)


def _run_sources(store: ScratchStore, sources: list[Source]) -> list[TaskRows]:
    sandbox = store.sandbox
    can_reuse = store.needs_sql and sandbox.can_share_rows and not _passes_files(store.files, sources)
    left = []
    for source in sources:
        work = partial(_run_source, sandbox, source, in_postgres=store.needs_sql)
        if can_reuse:
            rows = sandbox.lease.reuse_or_run(sandbox.key_of(source), work)
        else:
            rows = sandbox.lease.run(work, is_repeatable=False)
        sandbox.origins.add(rows)
        left.append(rows)
    if store.needs_sql:
        store.start_layer()
    return left


def _run_source(sandbox: Sandbox, source: Source, *, in_postgres: bool) -> TaskRows:
    """Run one scenario of a plan, on top of those before it."""
    files = source.files
    definition = definition_of(sandbox.session, files)
    if definition.status != "passed":
        return TaskRows(files.task.id, Origin.ABSENT, definition)
    with sandbox.hiding_requests():
        run = start_scenario(sandbox, files, source.scenario, with_given=False, in_postgres=in_postgres)
        if run.store.in_postgres:
            run.store.start_layer()
        return run.leave_rows(run.run_actions())


def _passes_files(files: TaskFiles, sources: list[Source]) -> bool:
    """Whether a scenario reads files that an earlier one leaves. A reused layer has only the rows."""
    if sources[-1].files is files or takes_files_from_others(files):
        return True
    return Planner.of(files.project).passes_files and any(takes_files_from_others(one.files) for one in sources)
