"""A night of dapu's, with ours beside it job by job.

Before each job both databases hold the same rows, so a difference belongs to that job's task alone.
"""

from collections.abc import Iterator
from contextlib import suppress

from msgspec.structs import replace
from psycopg.errors import ForeignKeyViolation

from pytest_haulwork.actions.engine import as_fault
from pytest_haulwork.actions.outcome import Outcome, blocker_among
from pytest_haulwork.actions.sql.runsql import scripts_of
from pytest_haulwork.catalog.diff import diff_snapshots
from pytest_haulwork.catalog.snapshot import take_snapshot
from pytest_haulwork.catalog.wording import mismatch
from pytest_haulwork.contracts.rowdiff import diff_rows
from pytest_haulwork.contracts.tablechecks import TableChecks
from pytest_haulwork.core.findings import Fault, Finding, Position, counted
from pytest_haulwork.core.masking import excerpt
from pytest_haulwork.dapu import refusals, tables
from pytest_haulwork.dapu.driver.messages import HttpReply, HttpRequest, Job, JobEnded
from pytest_haulwork.dapu.job import TwinRun
from pytest_haulwork.dapu.projectcopy import ProjectCopy
from pytest_haulwork.dapu.scope import is_judged_by_dapu
from pytest_haulwork.dapu.sources import supply_source
from pytest_haulwork.definitions.actions.imports import Export
from pytest_haulwork.definitions.given import Source
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.rules.dapu.meta import meta_place
from pytest_haulwork.scenarios.origins import Origin, TaskRows
from pytest_haulwork.scenarios.sandbox import Sandbox
from pytest_haulwork.scenarios.wholenight import run_seeds
from pytest_haulwork.sql.names import quoted_table
from pytest_haulwork.warehouse.layers import LayeredDatabase

NAME = "dapu"
PLACE = "dapu's database"
NO_SOURCE = "haulwork_no_source"  # the database of a profile that no test describes; it does not exist

_SHOWN_ERRORS = 3


class Night:
    """`twin` works on a copy of dapu's database. `seeded` holds the `setup` SQL that earlier nights have run."""

    def __init__(
        self, twin: Sandbox, dapus: LayeredDatabase, copy: ProjectCopy, seeded: set[tuple[str, bytes]]
    ) -> None:
        self._twin = twin
        self._ours = twin.layered()
        self._dapus = dapus
        self._copy = copy
        self._seeded = seeded
        self._project = twin.project
        self._run: TwinRun | None = None  # of the job that is running
        self._failed: set[str] = set()
        self.outcomes: dict[str, Outcome] = {}  # by task, of its last job or of the first that has failed

    def start_job(self, task_id: str) -> Job:
        self._run = None
        if not self._project.has_task(task_id) or not self._project.files(task_id).task.is_active:
            return Job(is_skipped=True)  # dapu goes on running a task that it is not told to forget
        files = self._project.files(task_id)
        try:
            return self._prepare(files)
        except Exception as error:
            self._run = None
            self.outcomes[task_id] = Outcome(NAME).add(*as_fault(error, files.task.where).findings)
            return Job(is_skipped=True)

    def answer(self, request: HttpRequest) -> HttpReply:
        return self._run.answer(request) if self._run else HttpReply(error="connection")

    def end_job(self, job: JobEnded) -> None:
        twin = self._run
        if twin is None:
            return
        outcome = twin.run.check(NAME, lambda: self._judge(twin, job))
        outcome.rows_origin = self._origin(twin).value
        if job.task_id in self._failed:
            return
        self.outcomes[job.task_id] = outcome
        # Each dependency starts a task, so an early job may lack a table that the others have yet to make.
        if outcome.errors and self.outcomes.keys() >= set(twin.files.task.depends):
            self._failed.add(job.task_id)

    def _prepare(self, files: TaskFiles) -> Job:
        scenario = files.tests.usual
        self._run = twin = TwinRun(self._twin, files, scenario, self._copy)
        is_dapus_alone = self._is_dapus_alone(twin)
        if is_dapus_alone and scenario.expected.source:
            self._empty(files.task)
        self._run_seeds(Source(files, scenario), again=is_dapus_alone and bool(scenario.expected.source))
        job = Job()
        supply_source(job, self._twin, files, scenario)  # first, so that our exports read the same database
        if not is_dapus_alone:
            twin.run_actions()
        if twin.lacks_fakes:
            self._run = twin = TwinRun(self._twin, files, files.tests.synthetic, self._copy)
            twin.run_actions()
        if files.task.runner != "dapu":
            return Job(is_skipped=True)
        twin.supply(job)
        job.may_fail = bool(twin.doubt()) or is_dapus_alone
        return job

    def _is_dapus_alone(self, twin: TwinRun) -> bool:
        return is_judged_by_dapu(self._twin.session, twin.files, twin.scenario)

    def _empty(self, task: Task) -> None:
        """`expect` says what one run leaves in a new table, so the base's rows must go."""
        registry = meta_place(self._project).table("registry")
        connection = self._dapus.restorer.connection
        connection.execute(f"UPDATE {registry} SET source_hash = NULL WHERE task_id = %s".encode(), (task.id,))
        if (task.schema, task.table) in tables.stored_tables(self._dapus):
            connection.execute(f"DELETE FROM {quoted_table(task)}".encode())

    def _run_seeds(self, source: Source, again: bool) -> None:
        seeds = (source.files.task.id, b"".join(file.path.read_bytes() for file in source.scenario.setup))
        if source.scenario.setup and (again or seeds not in self._seeded):
            self._seeded.add(seeds)
            for side in (self._ours, self._dapus):
                run_seeds(side.database, source)
                side.database.reset_session()

    def _origin(self, twin: TwinRun) -> Origin:
        return Origin.REAL if self._is_dapus_alone(twin) else twin.run.origin(twin.outcomes)

    def _judge(self, twin: TwinRun, job: JobEnded) -> None:
        outcome = twin.run.context.state.outcome
        task = twin.files.task
        if self._is_dapus_alone(twin):
            meta = meta_place(self._project).schema.lower()
            stored = [table for table in tables.stored_tables(self._dapus) if table[0] != meta or meta == "public"]
            tables.copy_changed({*stored, (task.schema, task.table)}, self._dapus, self._ours)
            self._twin.origins.add(TaskRows(task.id, Origin.REAL))
            self._judge_alone(twin, job, outcome)
            return
        rows = twin.run.leave_rows(twin.outcomes)
        doubt = twin.doubt()
        self._twin.origins.add(rows)
        written = {(table.schema, table.name) for table in self._ours.relations(rows.tables) if table.kind == "r"}
        written.discard((task.schema, task.table))
        not_run = next((one for one in twin.outcomes if one.not_run), None)
        if task.runner != "dapu" or not_run:
            tables.copy_changed([(task.schema, task.table), *written], self._ours, self._dapus)
            doubt = doubt or (f"dapu has no rows for {not_run.name}: {_how_to_supply(twin)}" if not_run else "")
            self._judge_ending(twin, job, outcome, doubt)
            return
        self._judge_ending(twin, job, outcome, doubt)
        is_same = tables.has_same_rows((task.schema, task.table), self._ours, self._dapus)
        if outcome.status == "passed":
            outcome.add(*self._differences(twin, is_same))
        if not is_same:
            tables.copy_rows((task.schema, task.table), self._dapus, self._ours)
        tables.copy_changed(written, self._dapus, self._ours)

    def _judge_ending(self, twin: TwinRun, job: JobEnded, outcome: Outcome, doubt: str) -> None:
        """`doubt` says why the rows may be to blame for a failure."""
        task = twin.files.task
        refused = job.refusals
        if not doubt and twin.scenario.kind == "recorded":
            doubt = _lacks_parents(job)
        if doubt:
            refused = [refusal for refusal in refused if not refusals.is_about_values(refusal)]
            refused = [] if blocker_among(twin.outcomes) else refused
        outcome.add(*_trespasses(task, job), *twin.unanswered[:1], *refusals.of_job(task, refused, job.is_success))
        if outcome.errors:
            return
        if doubt:
            outcome.skip(doubt)
        elif not job.is_success:
            outcome.add(_failure(task, job))
        elif blocker := blocker_among(twin.outcomes):
            cause = f"{blocker.errors[0].where}: {blocker.errors[0].message}" if blocker.errors else blocker.reason
            outcome.skip(f"there is no table of ours to compare, since {blocker.name} does not pass here. {cause}")

    def _judge_alone(self, twin: TwinRun, job: JobEnded, outcome: Outcome) -> None:
        if twin.unanswered and twin.scenario.kind == "synthetic":
            outcome.skip(f"its agent needs a scenario with fakes: {twin.unanswered[0].message}")
            return
        if any(NO_SOURCE in line for line in job.errors):
            outcome.skip("its agent reads a source database: describe that in `sources`, under the route's alias")
            return
        self._judge_ending(twin, job, outcome, doubt="")
        if not outcome.errors:
            outcome.add(*self._unmet_expectations(twin))

    def _unmet_expectations(self, twin: TwinRun) -> Iterator[Finding]:
        """The twin's table holds dapu's rows by now."""
        run = twin.run
        expected = twin.scenario.expected
        name = twin.files.task.table_name
        remedy = "correct the task, or `expect`"
        rows = run.session.expected_rows(twin.scenario)
        if rows is not None:
            where = expected.source.at("rows")
            if lines := diff_rows(run.store.table(), rows, (), where):
                yield Finding(where, f"under dapu, {name} differs from the expected rows", remedy, tuple(lines))
        if expected.row_count is not None and (count := run.store.table().count()) != expected.row_count:
            message = f"under dapu, {name} has {counted(count, 'row')}, not {expected.row_count:,}"
            yield Finding(expected.source.at("row_count"), message, remedy)
        if expected.requests not in (None, twin.requests):
            message = f"under dapu, the task sent {counted(twin.requests, 'request')}, not {expected.requests:,}"
            yield Finding(expected.source.at("requests"), message, remedy)
        checks = TableChecks(run.context)
        for finding in (*checks.row_counts(run.session.expects_no_rows(twin.scenario)), *checks.values()):
            yield replace(finding, message=f"under dapu, {finding.message}")

    def _differences(self, twin: TwinRun, has_same_rows: bool) -> Iterator[Finding]:
        task = twin.files.task
        name = (task.schema, task.table)
        if has_same_rows and not task.sql_actions:
            return
        ours, dapus = (take_snapshot(side.restorer.connection, [name]) for side in (self._ours, self._dapus))
        where = task.actions[-1].where if task.actions else task.where
        remedy = "write the task so that dapu does what is meant; the rules about dapu name the known causes"
        if differences := diff_snapshots(ours, dapus):
            first, *others = (mismatch(difference, PLACE) for difference in differences[:_SHOWN_ERRORS])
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
    """A recording stands alone, so its rows need not have their parents in other tasks' recordings."""
    for refusal in job.refusals:
        if refusal.sqlstate == ForeignKeyViolation.sqlstate:
            return f"the other tasks' rows lack the parents of the recorded ones: {refusal.message}"
    return ""


def _trespasses(task: Task, job: JobEnded) -> Iterator[Finding]:
    for deed in job.trespasses[:1]:
        remedy = "send it with `requests`, which fakes answer, and reach databases and folders through dapu's profiles"
        yield Finding(_place_of(task, job), f"under dapu, the task {excerpt(deed)}, though the test is offline", remedy)


def _failure(task: Task, job: JobEnded) -> Finding:
    lines = list(dict.fromkeys(excerpt(" ".join(line.split()), 300) for line in job.errors))
    remedy = "correct what dapu names"
    if any("openpyxl" in line for line in lines):
        remedy = "install openpyxl beside dapu, which needs it for workbooks but does not bring it"
    return Finding(_place_of(task, job), "dapu fails the task, and logs:", remedy, tuple(lines[:_SHOWN_ERRORS]))


def _place_of(task: Task, job: JobEnded) -> Position:
    return next((action.where for action in task.actions if action.number == job.action), task.where)
