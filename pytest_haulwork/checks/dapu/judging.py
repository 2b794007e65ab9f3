"""Judging one job of dapu's against our run of the same task."""

from collections.abc import Iterator
from contextlib import suppress

from msgspec.structs import replace
from psycopg.errors import ForeignKeyViolation

from pytest_haulwork.actions.outcome import blocker_among
from pytest_haulwork.actions.sql.runsql import scripts_of
from pytest_haulwork.checks.dapu import refusals, tables
from pytest_haulwork.checks.dapu.driver.messages import JobEnded
from pytest_haulwork.checks.dapu.job import TwinRun
from pytest_haulwork.contracts.table.scenario import ScenarioTableChecks
from pytest_haulwork.core.findings import Fault, Finding, Position
from pytest_haulwork.core.masking import excerpt
from pytest_haulwork.database.catalog.diff import diff_snapshots, mismatch
from pytest_haulwork.database.catalog.snapshot import take_snapshot
from pytest_haulwork.database.warehouse.layers import LayeredDatabase
from pytest_haulwork.definitions.actions import Export
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.scenarios.result import check_rows_and_requests

DAPUS_DATABASE = "dapu's database"
NO_SOURCE = "haulwork_no_source"  # the database of a profile that no test describes; it does not exist

_SHOWN_ERRORS = 3


class JobComparison:
    """Compares a job of dapu's with our run, and adds its findings to that run's outcome.

    Each public method is for one kind of job.
    """

    def __init__(self, twin: TwinRun, job: JobEnded, ours: LayeredDatabase, dapus: LayeredDatabase) -> None:
        self._twin = twin
        self._task = twin.files.task
        self._job = job
        self._ours = ours
        self._dapus = dapus
        self._outcome = twin.run.context.state.outcome

    def compare(self, doubt: str, *, has_same_rows: bool) -> None:
        """Judge a job that both sides have run. `doubt` says why the rows may be to blame for a failure."""
        if not doubt and self._twin.scenario.kind == "recorded":
            doubt = _lacks_parents(self._job)
        self._judge_ending(doubt)
        if self._outcome.status == "passed":
            self._outcome.add(*self._differences(has_same_rows))

    def judge_without_rows(self, doubt: str) -> None:
        """Judge only how the job has ended, since dapu had nothing to load where we made a row up."""
        if not_run := next((outcome for outcome in self._twin.outcomes if outcome.not_run), None):
            doubt = f"dapu has no rows for {not_run.name}: {_how_to_supply(self._twin)}"
        self._judge_ending(doubt)

    def judge_alone(self) -> None:
        """Judge a job that only dapu can run, by the scenario's `expect` and the contract."""
        twin = self._twin
        if twin.unanswered and twin.scenario.kind == "synthetic":
            self._outcome.skip(f"its agent needs a scenario with fakes: {twin.unanswered[0].message}")
        elif any(NO_SOURCE in line for line in self._job.errors):
            self._outcome.skip("its agent reads a source database: describe that in `sources`, under the route's alias")
        else:
            self._judge_ending(doubt="")
        if self._outcome.status == "passed":
            self._outcome.add(*self._unmet_expectations())

    def _judge_ending(self, doubt: str) -> None:
        job = self._job
        outcome = self._outcome
        blocker = blocker_among(self._twin.outcomes)
        refused = job.refusals
        if doubt and blocker:  # dapu has gone on where we stopped, so any error may follow from the rows
            refused = []
        elif doubt:
            refused = [refusal for refusal in refused if not refusals.is_about_values(refusal)]
        outcome.add(*_blocked_accesses(self._task, job), *self._twin.unanswered[:1])
        outcome.add(*refusals.findings_for_job(self._task, refused, is_success=job.is_success))
        if outcome.errors:
            return
        if doubt:
            outcome.skip(doubt)
        elif not job.is_success:
            outcome.add(_failure(self._task, job))
        elif blocker:
            cause = f"{blocker.errors[0].where}: {blocker.errors[0].message}" if blocker.errors else blocker.reason
            outcome.skip(
                f"dapu's table is not compared, since {blocker.name} does not pass in haulwork's own run. {cause}"
            )

    def _unmet_expectations(self) -> Iterator[Finding]:
        """Hold dapu's rows, which the twin's table has by now, to `expect` and the contract."""
        twin = self._twin
        run = twin.run
        for finding in check_rows_and_requests(run, twin.requests):
            yield replace(finding, message=f"under dapu, {finding.message}", remedy="correct the task, or `expect`")
        checks = ScenarioTableChecks(run.context)
        for finding in (*checks.check_row_counts(run.session.expects_no_rows(twin.scenario)), *checks.values()):
            yield replace(finding, message=f"under dapu, {finding.message}")

    def _differences(self, has_same_rows: bool) -> Iterator[Finding]:
        task = self._task
        name = (task.schema, task.table)
        if has_same_rows and not task.sql_actions:
            return
        ours, dapus = (take_snapshot(side.restorer.connection, [name]) for side in (self._ours, self._dapus))
        where = task.actions[-1].where if task.actions else task.where
        remedy = "change the column or the SQL that gives the difference shown; correct any `dapu-` warning first"
        if differences := diff_snapshots(ours, dapus):
            first, *others = (mismatch(difference, DAPUS_DATABASE) for difference in differences[:_SHOWN_ERRORS])
            yield Finding(where, first, remedy, tuple(others))
        elif not has_same_rows and name in ours.tables:
            diff = tables.row_differences(task, ours.tables[name], self._ours, self._dapus, _sql_of(task))
            if diff:
                message = f"dapu reports success, but its {task.table_name} differs from ours: {diff.summary()}"
                yield Finding(where, message, remedy, tuple(diff.lines(old="ours", new="dapu's")))


def _sql_of(task: Task) -> str:
    with suppress(Fault):
        return " ".join(script.text for action in task.sql_actions for script in scripts_of(task, action))
    return ""


def _how_to_supply(twin: TwinRun) -> str:
    if any(isinstance(action, Export) for action in twin.files.task.actions):
        return "give its route `sources`, or the scenario `source_rows`"
    return "give the scenario its workbook in `files`"


def _lacks_parents(job: JobEnded) -> str:
    """Return why a foreign key's failure proves nothing: other tasks' recordings need not hold the parent rows."""
    for refusal in job.refusals:
        if refusal.sqlstate == ForeignKeyViolation.sqlstate:
            return f"the recorded rows refer to rows that the other tasks' test data lacks: {refusal.message}"
    return ""


def _blocked_accesses(task: Task, job: JobEnded) -> Iterator[Finding]:
    for access in job.blocked_accesses[:1]:
        remedy = "send it with `requests`, which fakes answer, and reach databases and folders through dapu's profiles"
        message = f"under dapu, the task {excerpt(access)}, though the test is offline"
        yield Finding(_position_of(task, job), message, remedy)


def log_lines(errors: list[str]) -> list[str]:
    """Return the errors that dapu has logged, each once and on one line."""
    return list(dict.fromkeys(excerpt(" ".join(line.split()), 300) for line in errors))


def _failure(task: Task, job: JobEnded) -> Finding:
    lines = log_lines(job.errors)
    remedy = "correct the error that dapu reports"
    if any("openpyxl" in line for line in lines):
        remedy = "install openpyxl beside dapu, which needs it for workbooks but does not bring it"
    return Finding(_position_of(task, job), "dapu fails the task, and logs:", remedy, tuple(lines[:_SHOWN_ERRORS]))


def _position_of(task: Task, job: JobEnded) -> Position:
    return next((action.where for action in task.actions if action.number == job.action), task.where)
