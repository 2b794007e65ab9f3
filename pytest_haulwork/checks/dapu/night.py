"""A night of dapu's, with ours beside it job by job.

Before each job both databases hold the same rows, so a difference belongs to that job's task alone.
"""

from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import partial

import psycopg
from msgspec.structs import replace
from psycopg.errors import ForeignKeyViolation

from pytest_haulwork.actions.engine import as_fault
from pytest_haulwork.actions.outcome import Outcome, blocker_among
from pytest_haulwork.actions.sql.runsql import task_scripts
from pytest_haulwork.checks.dapu.driver.messages import HttpReply, HttpRequest, JobEnded, JobInputs
from pytest_haulwork.checks.dapu.job import TwinRun, supply_source
from pytest_haulwork.checks.dapu.projectcopy import ProjectCopy
from pytest_haulwork.checks.dapu.scope import is_judged_by_dapu
from pytest_haulwork.checks.dapu.verdicts import (
    NAME,
    finding_for_structure,
    findings_for_job,
    is_about_values,
    shown_errors,
)
from pytest_haulwork.checks.upgrade.revisions.base import active_task
from pytest_haulwork.contracts.rows.diff import RowDiff, compare_rows, stored_parts
from pytest_haulwork.contracts.table.scenario import ScenarioTableChecks
from pytest_haulwork.core.findings import Finding
from pytest_haulwork.core.masking import excerpt
from pytest_haulwork.database.catalog.diff import diff_snapshots
from pytest_haulwork.database.catalog.model import CatalogTable, TableName
from pytest_haulwork.database.catalog.snapshot import describe_table, take_snapshot
from pytest_haulwork.database.sql.database import FIRST_USER_OID
from pytest_haulwork.database.sql.names import quoted, quoted_table
from pytest_haulwork.database.tables.postgres import PostgresTable
from pytest_haulwork.database.warehouse.images import copy_rows
from pytest_haulwork.database.warehouse.layers import LayeredDatabase
from pytest_haulwork.definitions.actions import Excel, Export
from pytest_haulwork.definitions.analysis.given import Source
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.rules.dapu.meta import meta_tables
from pytest_haulwork.scenarios.checking import run_check
from pytest_haulwork.scenarios.origins import Origin, TaskRows, TestedOn
from pytest_haulwork.scenarios.result import check_rows_and_requests
from pytest_haulwork.scenarios.sandbox import Sandbox
from pytest_haulwork.scenarios.stablecolumns import stable_columns_of_two_runs
from pytest_haulwork.scenarios.wholenight import run_seeds

NO_SOURCE = "haulwork_no_source"  # the database of a profile that no test describes; it does not exist
_STAY_IN = "send it with `requests`, which fakes answer, and reach databases and folders through dapu's profiles"

_STORED = f"""SELECT nspname::text, relname::text FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE c.oid >= {FIRST_USER_OID} AND relkind = 'r' AND relpersistence <> 't'"""
_SEQUENCES = """SELECT d.objid::regclass::text, pg_sequence_last_value(d.objid) FROM pg_depend d
    JOIN pg_sequence ON seqrelid = d.objid WHERE d.classid = 'pg_class'::regclass AND d.refobjid = to_regclass(%s)"""


class TwinNight:
    """Runs our side of each of dapu's jobs, serves dapu the same inputs, and compares the two tables.

    `twin` works on a copy of dapu's database. `seeded` holds the `setup` SQL that earlier nights have run.
    """

    def __init__(self, twin: Sandbox, dapus: LayeredDatabase, copy: ProjectCopy, seeded: set[object]) -> None:
        self._twin = twin
        self._ours = twin.scenario_database()
        self._dapus = dapus
        self._copy = copy
        self._seeded = seeded
        self._run: TwinRun | None = None  # of the job that is running
        self._failed: set[str] = set()
        self.outcomes: dict[str, Outcome] = {}  # by task, of its last job or of the first that has failed

    def start_job(self, task_id: str) -> JobInputs:
        """Run the task on the twin, and return the inputs that dapu needs to run it the same way."""
        self._run = None
        files = active_task(self._twin.project, task_id)
        if files is None:
            return JobInputs(is_skipped=True)  # dapu goes on running a task that it is not told to forget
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
        work = partial(twin.run.check, NAME, lambda: _JobJudge(twin, job, self._ours, self._dapus).judge())
        outcome = run_check(NAME, twin.files, work)
        if job.task_id in self._failed:
            return
        self.outcomes[job.task_id] = outcome
        # Each dependency starts a task, so an early job may lack a table that the others have yet to make.
        if outcome.errors and self.outcomes.keys() >= set(twin.files.task.depends):
            self._failed.add(job.task_id)

    def _prepare(self, files: TaskFiles) -> JobInputs:
        scenario = files.tests.usual
        self._run = twin = TwinRun(self._twin, files, scenario, self._copy)
        is_dapus_alone = is_judged_by_dapu(self._twin.session, files, scenario)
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

    def _empty(self, task: Task) -> None:
        """Empty the task's table and make dapu forget its workbook, since `expect` describes a first run."""
        registry = self._twin.project.conf.meta_table("registry")
        connection = self._dapus.restorer.connection
        connection.execute(f"UPDATE {registry} SET source_hash = NULL WHERE task_id = %s".encode(), (task.id,))
        if (task.schema, task.table) in _stored_tables(self._dapus):
            connection.execute(f"DELETE FROM {quoted_table(task)}".encode())

    def _run_seeds(self, source: Source, *, again: bool) -> None:
        seeds = (source.files.task.id, b"".join(file.path.read_bytes() for file in source.scenario.setup))
        if source.scenario.setup and (again or seeds not in self._seeded):
            self._seeded.add(seeds)
            for side in (self._ours, self._dapus):
                run_seeds(side.database, source)
                side.database.reset_session()


class _JobJudge:
    """Judges a job of dapu's beside our run, whose outcome gets the findings. Then both databases get the same rows."""

    def __init__(self, twin: TwinRun, job: JobEnded, ours: LayeredDatabase, dapus: LayeredDatabase) -> None:
        self._twin = twin
        self._task = twin.files.task
        self._table = (self._task.schema, self._task.table)
        self._job = job
        self._ours = ours
        self._dapus = dapus
        self._outcome = twin.run.context.state.outcome

    def judge(self) -> None:
        twin = self._twin
        if is_judged_by_dapu(twin.sandbox.session, twin.files, twin.scenario):
            self._judge_alone()
            return
        doubt = twin.doubt()
        rows = twin.run.leave_rows(twin.outcomes)
        self._note_origin(rows)
        others = {(one.schema, one.name) for one in self._ours.relations(rows.tables) if one.kind == "r"}
        if not self._task.is_under_dapu or twin.lacks_source_rows:  # dapu had nothing to load where we made a row up
            _copy_changed({*others, self._table}, self._ours, self._dapus)
            self._judge_ending(self._missing_source() or doubt)
            return
        self._judge_ending(doubt or self._missing_parents())
        has_same_rows = _digest(self._table, self._ours) == _digest(self._table, self._dapus)
        if self._outcome.status == "passed" and (self._task.sql_actions or not has_same_rows):
            self._outcome.add(*self._differences(has_same_rows=has_same_rows))
        if not has_same_rows:
            _copy_table(self._table, self._dapus, self._ours)
        _copy_changed(others - {self._table}, self._dapus, self._ours)

    def _judge_alone(self) -> None:
        """Judge a job that only dapu can run, by the scenario's `expect` and the contract."""
        twin = self._twin
        run = twin.run
        stored = _stored_tables(self._dapus) - meta_tables(twin.files.project)  # an agent may write anywhere
        _copy_changed({*stored, self._table}, self._dapus, self._ours)
        self._note_origin(TaskRows(self._task.id, Origin.REAL, tested_on=run.tested_on(twin.outcomes)))
        if twin.unanswered and twin.scenario.kind == "synthetic":
            self._outcome.skip(f"its agent needs a scenario with fakes: {twin.unanswered[0].message}")
        elif any(NO_SOURCE in line for line in self._job.errors):
            self._outcome.skip("its agent reads a source database: describe that in `sources`, under the route's alias")
        else:
            self._judge_ending(doubt="")
        if self._outcome.status != "passed":
            return
        unmet = check_rows_and_requests(run, twin.requests)
        findings = [replace(finding, remedy="correct the task, or `expect`") for finding in unmet]
        checks = ScenarioTableChecks(run.context)
        findings += (*checks.check_row_counts(run.session.expects_no_rows(twin.scenario)), *checks.values())
        self._outcome.add(*(replace(finding, message=f"under dapu, {finding.message}") for finding in findings))

    def _note_origin(self, rows: TaskRows) -> None:
        self._twin.sandbox.origins.add(rows)
        self._outcome.tested_on = (rows.tested_on or TestedOn.EXAMPLES).value

    def _missing_source(self) -> str:
        remedy = "give the scenario its workbook in `files`"
        if any(isinstance(action, Export) for action in self._task.actions):
            remedy = "give its route `sources`, or the scenario `source_rows`"
        not_run = [outcome.name for outcome in self._twin.outcomes if outcome.not_run]
        return f"dapu has no rows for {not_run[0]}: {remedy}" if not_run else ""

    def _missing_parents(self) -> str:
        """Return why a foreign key's failure proves nothing: other tasks' recordings need not hold the parent rows."""
        for refusal in self._job.refusals:
            if refusal.sqlstate == ForeignKeyViolation.sqlstate and self._twin.scenario.kind == "recorded":
                return f"the recorded rows refer to rows that the other tasks' test data lacks: {refusal.message}"
        return ""

    def _judge_ending(self, doubt: str) -> None:
        """`doubt` says why the rows may be to blame for a failure."""
        job = self._job
        outcome = self._outcome
        where = next((action.where for action in self._task.actions if action.number == job.action), self._task.where)
        blocker = blocker_among(self._twin.outcomes)
        refused = job.refusals
        if doubt:  # where dapu has gone on after we stopped, any error may follow from the rows
            refused = [] if blocker else [refusal for refusal in refused if not is_about_values(refusal)]
        for access in job.blocked_accesses[:1]:
            outcome.add(Finding(where, f"under dapu, the task {excerpt(access)}, though the test is offline", _STAY_IN))
        outcome.add(*self._twin.unanswered[:1], *findings_for_job(self._task, refused, is_success=job.is_success))
        if outcome.errors:
            return
        if doubt:
            outcome.skip(doubt)
        elif not job.is_success:
            remedy = "correct the error that dapu reports"
            if any("openpyxl" in line for line in job.errors):
                remedy = "install openpyxl beside dapu, which needs it for workbooks but does not bring it"
            outcome.add(Finding(where, "dapu fails the task, and logs:", remedy, shown_errors(job.errors)))
        elif blocker:
            cause = f"{blocker.errors[0].where}: {blocker.errors[0].message}" if blocker.errors else blocker.reason
            lead = f"dapu's table is not compared, since {blocker.name} does not pass in haulwork's own run"
            outcome.skip(f"{lead}. {cause}")

    def _differences(self, *, has_same_rows: bool) -> Iterator[Finding]:
        task = self._task
        ours, dapus = (take_snapshot(side.restorer.connection, [self._table]) for side in (self._ours, self._dapus))
        where = task.actions[-1].where if task.actions else task.where
        remedy = "change the column or the SQL that gives the difference shown; correct any `dapu-` warning first"
        if differences := diff_snapshots(ours, dapus):
            yield finding_for_structure(differences, where, remedy)
        elif not has_same_rows and self._table in ours.tables and (diff := self._row_diff(ours.tables[self._table])):
            message = f"dapu reports success, but its {task.table_name} differs from ours: {diff.summary()}"
            yield Finding(where, message, remedy, tuple(diff.lines(old="ours", new="dapu's")))

    def _row_diff(self, table: CatalogTable) -> RowDiff:
        """Return how dapu's rows differ from ours, without the columns that differ between any two runs."""
        task = self._task
        sql = " ".join(script.text for script in task_scripts(task))
        sides = [PostgresTable(side.database, task) for side in (self._ours, self._dapus)]
        columns = stable_columns_of_two_runs(task, sql, table, self._ours.restorer.connection, sides)
        old, new = (stored_parts(side, columns) for side in sides)
        return compare_rows([column.name for column in columns], old, new, task.keys or table.key)


def _stored_tables(database: LayeredDatabase) -> set[TableName]:
    return set(database.restorer.connection.execute(_STORED))


def _copy_table(name: TableName, source: LayeredDatabase, target: LayeredDatabase) -> None:
    """Give the target's table the source's rows, as far as its columns allow. A missing table is made."""
    reader = source.restorer.connection
    writer = target.restorer.connection
    table = describe_table(reader, *name)
    if table is None:
        return
    relation = ".".join(map(quoted, name))
    with suppress(psycopg.Error), writer.transaction():
        other = describe_table(writer, *name)
        if other is None:
            columns = ", ".join(f"{quoted(column.name)} {column.type}" for column in table.columns.values())
            owner = target.database.roles.owner
            writer.execute(f"CREATE TABLE {relation} ({columns}); ALTER TABLE {relation} OWNER TO {owner}".encode())
            other = describe_table(writer, *name)
        if other is None or other.kind != "table":
            return
        stored = [column.name for column in other.columns.values() if not column.is_generated]
        columns = ", ".join(quoted(column) for column in stored if column in table.columns)
        writer.execute(f"DELETE FROM {relation}".encode())
        copy_rows(reader, f"SELECT {columns} FROM {relation}", writer, f"{relation} ({columns})")
        for sequence, value in reader.execute(_SEQUENCES, (relation,)).fetchall():
            writer.execute("SELECT setval(to_regclass(%s), %s)", (sequence, value))


def _copy_changed(names: Collection[TableName], source: LayeredDatabase, target: LayeredDatabase) -> None:
    for name in names:
        if _digest(name, source) != _digest(name, target):
            _copy_table(name, source, target)


def _digest(name: TableName, database: LayeredDatabase) -> object:
    """Return a quick digest of a table's rows, in which a value that is only spelled otherwise is another."""
    query = f"SELECT count(*), sum(hashtextextended(ROW(whole.*)::text, 0)) FROM {'.'.join(map(quoted, name))} whole"
    try:
        return database.restorer.connection.execute(query.encode()).fetchone()
    except psycopg.Error as error:  # there is no such table, or it is a view that fails
        return error.sqlstate
