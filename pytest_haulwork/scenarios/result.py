"""The `result` item: a scenario's `expect` and the table checks of `contract`."""

from collections import Counter
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from pytest_haulwork.actions.engine import attempt, skipped_after
from pytest_haulwork.actions.outcome import LoggedRequest, Outcome
from pytest_haulwork.contracts.rows.diff import diff_rows
from pytest_haulwork.contracts.table.scenario import ScenarioTableChecks
from pytest_haulwork.core.findings import Fault, Finding, OnlyInProduction, counted
from pytest_haulwork.core.masking import show
from pytest_haulwork.database.sql.names import quoted_table
from pytest_haulwork.definitions.testfiles.testfile import params_key
from pytest_haulwork.scenarios.run import ScenarioRun

_SHOWN_REQUESTS = 10
_SHOWN_PARAMS = 20


def judge_result(
    run: ScenarioRun, actions: list[Outcome], *, only_contract: bool = False, with_rows: bool = True
) -> Outcome:
    """Return the outcome of `result`, for a run whose actions have all run."""

    def judge() -> None:
        run.take_given()
        findings: list[Finding] = []
        if not only_contract:
            sent = sum(outcome.requests for outcome in actions)
            log = [request for outcome in actions for request in outcome.log]
            findings += check_rows_and_requests(run, sent, log, with_rows=with_rows)
            findings += _check_failed_params(run)
        findings += _check_contract(run)
        if run.session.plugins.has_checks and run.files.task.loads:
            findings += run.session.plugins.check(run.files.task, run.store.table())
        not_run = next((outcome for outcome in actions if outcome.not_run), None)
        if not_run and not run.scenario.setup and (findings or not run.scenario.expected.source):
            raise OnlyInProduction(f"{not_run.name} was not run, so its rows are missing: supply them with `setup`")
        run.check_result(findings, actions)
        run.context.state.outcome.add(*findings)

    return attempt(run.context, "result", run.scenario.source.at("expect"), judge)


def judge_contract(run: ScenarioRun, actions: list[Outcome]) -> Outcome:
    """Return the outcome of the contract's table checks alone, for a Python test that judges the rest itself."""

    def judge() -> None:
        run.take_given()
        findings = list(_check_contract(run))
        run.check_result(findings, actions)
        run.context.state.outcome.add(*findings)

    return run.check("result", judge)


def unjudged_result(run: ScenarioRun, blocker: Outcome) -> Outcome:
    """Return the outcome of `result` where an action has stopped the run. Only the table's structure is checked."""
    outcome = skipped_after(blocker, "result")
    outcome.not_run = blocker.not_run
    if blocker.status == "failed" or blocker.needs_database or not run.store.has_layer:
        return outcome
    structure = run.check("result", ScenarioTableChecks(run.context).structure)
    return structure if structure.errors and not run.files.task.makes_table else outcome


def check_rows_and_requests(
    run: ScenarioRun, sent: int, log: Sequence[LoggedRequest] = (), *, with_rows: bool = True
) -> Iterator[Finding]:
    """Hold the run's table, and the number of requests that were sent, to the scenario's `expect`."""
    expected = run.scenario.expected
    if with_rows:
        yield from _check_rows(run)
    if expected.row_count is not None and (count := run.store.table().count()) != expected.row_count:
        message = f"{run.files.task.table_name} has {counted(count, 'row')}, not {expected.row_count:,}"
        remedy = "check `pkcols` and the fakes" if run.files.task.loads else "check the SQL and the rows that it reads"
        remedy = _remedy_for_no_rows(run) or f"{remedy}, or correct `row_count`"
        yield Finding(expected.source.at("row_count"), message, remedy)
    if expected.requests is not None and sent != expected.requests:
        message = f"the task sent {counted(sent, 'request')}, not {expected.requests:,}"
        remedy = "correct the task or `requests`, which also counts retries, logins and redirects"
        yield Finding(expected.source.at("requests"), message, remedy, tuple(map(str, log[:_SHOWN_REQUESTS])))


def _check_rows(run: ScenarioRun) -> Iterator[Finding]:
    rows = run.session.expected_rows(run.scenario)
    if rows is None:
        return
    task = run.files.task
    where = run.scenario.expected.source.at("rows")
    table = run.store.table()
    is_recorded = run.scenario.kind == "recorded"  # nobody edits a recording's rows
    try:
        diff, first_wrong = diff_rows(table, rows, task.keys, where)
    except Fault as fault:
        if not is_recorded:
            raise
        own = run.scenario.source.file
        advised = (replace(one, remedy=run.remedy_for_rows) if one.where.file == own else one for one in fault.findings)
        raise Fault.of(advised) from None
    written = run.scenario.expected.rows
    if written and first_wrong is not None and not is_recorded:
        from pytest_haulwork.contracts.rows.files import position_of_row

        where = position_of_row(written, first_wrong)
    if lines := diff.lines():
        message = f"{task.table_name} differs from the expected rows ({len(rows):,} expected, {table.count():,} found)"
        yield Finding(where, message, _remedy_for_no_rows(run) or run.remedy_for_rows, tuple(lines))


def inputs_to_give(run: ScenarioRun) -> list[str]:
    """Return the tasks whose tables were read empty, if a written scenario has no `given` and has left no row."""
    if run.scenario.kind != "written" or "given" in run.scenario.source or run.store.has_rows():
        return []
    read = map(run.files.project.files, sorted(run.reads.others))
    return [files.task.id for files in read if not run.store.has_rows(quoted_table(files.task))]


def _remedy_for_no_rows(run: ScenarioRun) -> str:
    missing = ", ".join(inputs_to_give(run))
    return missing and f"the task read empty tables, since `depends` runs nothing here: add `given: [{missing}]`"


def _check_failed_params(run: ScenarioRun) -> Iterator[Finding]:
    declared = run.scenario.expected.failed_params
    if declared is None:
        return
    failed = run.context.state.failed_params
    shown = {params_key(params): show(params) for params in (*declared, *failed)}
    wanted = Counter(map(params_key, declared))
    found = Counter(map(params_key, failed))
    lines = [f"- did not fail: {shown[key]}" for key in wanted - found]
    lines += [f"+ failed: {shown[key]}" for key in found - wanted]
    if lines:
        where = run.scenario.expected.source.at("failed_params")
        message = "the params that failed are not those in `failed_params`"
        yield Finding(where, message, "correct the fakes, or `failed_params`", tuple(lines[:_SHOWN_PARAMS]))


def _check_contract(run: ScenarioRun) -> Iterator[Finding]:
    checks = ScenarioTableChecks(run.context)
    if run.has_all_rows and not run.scenario.failing_action:
        yield from checks.check_row_counts(run.session.expects_no_rows(run.scenario))
    yield from checks.values()
    contract = run.files.tests.contract
    if contract.references or contract.odcs:
        from pytest_haulwork.scenarios.references import check_references

        yield from check_references(run, checks)
