"""The `result` item: a scenario's `expect` and the table checks of `contract`."""

from collections import Counter
from collections.abc import Iterator

from pytest_haulwork.actions.engine import attempt
from pytest_haulwork.actions.outcome import Outcome
from pytest_haulwork.contracts.rowdiff import diff_rows
from pytest_haulwork.contracts.tablechecks import TableChecks
from pytest_haulwork.core.findings import Fault, Finding, counted
from pytest_haulwork.core.masking import show
from pytest_haulwork.scenarios.kinds.written import params_key
from pytest_haulwork.scenarios.runner import ScenarioRun


def judge_result(run: ScenarioRun, actions: list[Outcome], only_contract: bool = False) -> Outcome:
    def judge() -> None:
        findings = [*(() if only_contract else _expectations(run, actions)), *_contract(run)]
        run.kind.check_result(findings)
        run.context.state.outcome.add(*findings)

    return attempt(run.context, "result", run.scenario.source.at("expect"), judge)


def _expectations(run: ScenarioRun, actions: list[Outcome]) -> Iterator[Finding]:
    expect, task = run.scenario.expect, run.files.task
    if (rows := run.session.expected_rows(run.scenario)) is not None:
        key = task.keys
        table = run.store.table()
        if rows and not table.columns():
            raise Fault(expect.at("rows"), "rows are expected, but the task has no table", "add a `json` action")
        if lines := diff_rows(table, rows, key, expect.at("rows")):
            message = (
                f"{task.table_name} differs from the expected rows ({len(rows):,} expected, {table.count():,} found)"
            )
            yield Finding(expect.at("rows"), message, run.kind.remedy_for_rows, tuple(lines))
    if "row_count" in expect and (count := run.store.table().count()) != expect["row_count"]:
        message = f"{task.table_name} has {counted(count, 'row')}, not {expect['row_count']:,}"
        yield Finding(expect.at("row_count"), message, "check `pkcols` and the fakes, or correct `row_count`")
    if "requests" in expect and (sent := sum(outcome.requests for outcome in actions)) != expect["requests"]:
        log = [f"{entry.method} {entry.url} -> {entry.status}" for outcome in actions for entry in outcome.log]
        message = f"the task sent {counted(sent, 'request')}, not {expect['requests']:,}"
        yield Finding(expect.at("requests"), message, "count attempts and logins too", tuple(log[:10]))
    if "failed_params" in expect:
        yield from _failed_params(run)


def _failed_params(run: ScenarioRun) -> Iterator[Finding]:
    declared, failed = run.scenario.expect["failed_params"], run.context.state.failed_params
    shown = {params_key(params): show(params) for params in (*declared, *failed)}
    wanted, found = Counter(map(params_key, declared)), Counter(map(params_key, failed))
    lines = [f"- did not fail: {shown[key]}" for key in wanted - found] + [
        f"+ failed: {shown[key]}" for key in found - wanted
    ]
    if lines:
        where = run.scenario.expect.at("failed_params")
        yield Finding(
            where, "other params failed than expected", "correct the fakes, or `failed_params`", (*lines[:20],)
        )


def _contract(run: ScenarioRun) -> Iterator[Finding]:
    checks = TableChecks(run.context)
    if not (run.context.state.sampled or run.scenario.failing_action):
        yield from checks.row_counts(run.session.expects_no_rows(run.scenario))
    yield from checks.values()
    if run.session.plugins.has_checks and run.files.task.loads:
        yield from run.session.plugins.check(run.files.task, run.store.table())
