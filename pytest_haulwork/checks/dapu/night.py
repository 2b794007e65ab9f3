"""A night of dapu's, with ours beside it job by job.

Before each job both databases hold the same rows, so a difference belongs to that job's task alone.
"""

from pytest_haulwork.actions.engine import as_fault
from pytest_haulwork.actions.outcome import Outcome
from pytest_haulwork.checks.dapu import tables
from pytest_haulwork.checks.dapu.driver.messages import HttpReply, HttpRequest, JobEnded, JobInputs
from pytest_haulwork.checks.dapu.job import TwinRun, supply_source
from pytest_haulwork.checks.dapu.judging import JobComparison
from pytest_haulwork.checks.dapu.projectcopy import ProjectCopy
from pytest_haulwork.checks.dapu.scope import is_judged_by_dapu
from pytest_haulwork.database.sql.names import quoted_table
from pytest_haulwork.database.warehouse.layers import LayeredDatabase
from pytest_haulwork.definitions.actions import Excel
from pytest_haulwork.definitions.analysis.given import Source
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.rules.dapu.meta import meta_schema_of, meta_tables
from pytest_haulwork.scenarios.checking import run_check
from pytest_haulwork.scenarios.origins import Origin, TaskRows, TestedOn
from pytest_haulwork.scenarios.sandbox import Sandbox
from pytest_haulwork.scenarios.wholenight import run_seeds

NAME = "dapu"


class TwinNight:
    """Runs our side of each of dapu's jobs, serves dapu the same inputs, and compares the two tables.

    `twin` works on a copy of dapu's database. `seeded` holds the `setup` SQL that earlier nights have run.
    """

    def __init__(
        self, twin: Sandbox, dapus: LayeredDatabase, copy: ProjectCopy, seeded: set[tuple[str, bytes]]
    ) -> None:
        self._twin = twin
        self._ours = twin.scenario_database()
        self._dapus = dapus
        self._copy = copy
        self._seeded = seeded
        self._project = twin.project
        self._run: TwinRun | None = None  # of the job that is running
        self._failed: set[str] = set()
        self.outcomes: dict[str, Outcome] = {}  # by task, of its last job or of the first that has failed

    def start_job(self, task_id: str) -> JobInputs:
        """Run the task on the twin, and return the inputs that dapu needs to run it the same way."""
        self._run = None
        if not self._project.has_task(task_id) or not self._project.files(task_id).task.is_active:
            return JobInputs(is_skipped=True)  # dapu goes on running a task that it is not told to forget
        files = self._project.files(task_id)
        try:
            return self._prepare(files)
        except Exception as error:  # the other tasks go on
            self._run = None
            self.outcomes[task_id] = Outcome(NAME, was_stopped=True).add(*as_fault(error, files.task.where).findings)
            return JobInputs(is_skipped=True)

    def answer(self, request: HttpRequest) -> HttpReply:
        """Answer a request of the running job."""
        return self._run.answer(request) if self._run else HttpReply(error="connection")

    def end_job(self, job: JobEnded) -> None:
        """Compare the job's table with ours, and keep the outcome."""
        twin = self._run
        if twin is None:
            return
        outcome = run_check(NAME, twin.files, lambda: twin.run.check(NAME, lambda: self._judge(twin, job)))
        if job.task_id in self._failed:
            return
        self.outcomes[job.task_id] = outcome
        # Each dependency starts a task, so an early job may lack a table that the others have yet to make.
        if outcome.errors and self.outcomes.keys() >= set(twin.files.task.depends):
            self._failed.add(job.task_id)

    def _prepare(self, files: TaskFiles) -> JobInputs:
        scenario = files.tests.usual
        self._run = twin = TwinRun(self._twin, files, scenario, self._copy)
        is_dapus_alone = self._is_dapus_alone(twin)
        has_workbook = any(isinstance(action, Excel) for action in files.task.actions)
        starts_anew = is_dapus_alone and (has_workbook or bool(scenario.expected.source))
        if starts_anew:
            self._empty(files.task)
        self._run_seeds(Source(files, scenario), again=starts_anew)
        job = JobInputs()
        supply_source(job, self._twin, files, scenario)  # first, so that our exports read the same database
        if not is_dapus_alone:
            twin.run_actions()
        if twin.lacks_fakes:
            self._run = twin = TwinRun(self._twin, files, files.tests.synthetic, self._copy)
            twin.run_actions()
        if not files.task.is_under_dapu:
            return JobInputs(is_skipped=True)
        twin.supply(job)
        job.may_fail = bool(twin.doubt()) or is_dapus_alone
        return job

    def _is_dapus_alone(self, twin: TwinRun) -> bool:
        return is_judged_by_dapu(self._twin.session, twin.files, twin.scenario)

    def _empty(self, task: Task) -> None:
        """Empty the task's table and make dapu forget its workbook, since `expect` describes a first run."""
        registry = meta_schema_of(self._project).table("registry")
        connection = self._dapus.restorer.connection
        connection.execute(f"UPDATE {registry} SET source_hash = NULL WHERE task_id = %s".encode(), (task.id,))
        if (task.schema, task.table) in tables.stored_tables(self._dapus):
            connection.execute(f"DELETE FROM {quoted_table(task)}".encode())

    def _run_seeds(self, source: Source, *, again: bool) -> None:
        seeds = (source.files.task.id, b"".join(file.path.read_bytes() for file in source.scenario.setup))
        if source.scenario.setup and (again or seeds not in self._seeded):
            self._seeded.add(seeds)
            for side in (self._ours, self._dapus):
                run_seeds(side.database, source)
                side.database.reset_session()

    def _judge(self, twin: TwinRun, job: JobEnded) -> None:
        """Judge the job, and then give both databases the same rows again."""
        task = twin.files.task
        table = (task.schema, task.table)
        comparison = JobComparison(twin, job, self._ours, self._dapus)
        if self._is_dapus_alone(twin):  # an agent may write anywhere
            stored = set(tables.stored_tables(self._dapus)) - meta_tables(self._project)
            tables.copy_changed({*stored, table}, self._dapus, self._ours)
            self._note_origin(twin, TaskRows(task.id, Origin.REAL, tested_on=twin.run.tested_on(twin.outcomes)))
            comparison.judge_alone()
            return
        doubt = twin.doubt()
        rows = twin.run.leave_rows(twin.outcomes)
        self._note_origin(twin, rows)
        others = {(one.schema, one.name) for one in self._ours.relations(rows.tables) if one.kind == "r"} - {table}
        if not task.is_under_dapu or twin.lacks_source_rows:
            tables.copy_changed({*others, table}, self._ours, self._dapus)
            comparison.judge_without_rows(doubt)
            return
        has_same_rows = tables.has_same_rows(table, self._ours, self._dapus)
        comparison.compare(doubt, has_same_rows=has_same_rows)
        if not has_same_rows:
            tables.copy_rows(table, self._dapus, self._ours)
        tables.copy_changed(others, self._dapus, self._ours)

    def _note_origin(self, twin: TwinRun, rows: TaskRows) -> None:
        self._twin.origins.add(rows)
        twin.run.context.state.outcome.tested_on = (rows.tested_on or TestedOn.EXAMPLES).value
