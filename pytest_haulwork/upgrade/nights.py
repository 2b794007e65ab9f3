"""Running tasks one after another on one database, as a night in production does."""

from contextlib import suppress
from itertools import product

from msgspec import Struct
from msgspec.structs import replace

from pytest_haulwork.actions.engine import as_fault
from pytest_haulwork.actions.outcome import Outcome
from pytest_haulwork.catalog.snapshot import describe_table
from pytest_haulwork.core.findings import DataFault, Fault, NothingToDo, SetupFault
from pytest_haulwork.definitions.given import Source
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.secrets import secrets_of
from pytest_haulwork.rules.codes import is_fatal
from pytest_haulwork.scenarios.definition import gate_findings
from pytest_haulwork.scenarios.madeuprow import insert_made_up_row
from pytest_haulwork.scenarios.origins import Blame, Origin, TaskRows, judge_fault
from pytest_haulwork.scenarios.rowsmet import origins_met
from pytest_haulwork.scenarios.runner import start_scenario
from pytest_haulwork.scenarios.sandbox import Sandbox
from pytest_haulwork.sql.database import Database
from pytest_haulwork.sql.scripts import Script, read_task_script
from pytest_haulwork.tables.postgres import PostgresTable
from pytest_haulwork.upgrade.madeup import filled_columns, holds_made_up_rows

_ENOUGH_ROWS = 2
_TRIES = 3  # a row may have the key of one that is there


class NightlyRun(Struct, frozen=True):
    """How one task's run has ended."""

    files: TaskFiles
    blocker: Outcome | None = None  # the first step that failed, or else one that could not run
    fault: Fault | None = None
    blame: Blame = Blame.TASK

    @property
    def has_failed(self) -> bool:
        return bool(self.blocker and self.blocker.errors)

    @property
    def lacks_fakes(self) -> bool:
        """Whether the test is incomplete here, which says nothing of the task."""
        return isinstance(self.fault, SetupFault)


class Night:
    """Runs tasks in a sandbox, whose `origins` tell where the rows have come from, also those of an earlier night."""

    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        self.runs: dict[str, NightlyRun] = {}
        self.left_empty: set[str] = set()  # the tasks whose tables took no row

    def run(self, source: Source, with_seeds: bool) -> None:
        files = source.files
        try:
            if with_seeds:
                _run_seeds(self._sandbox.database(), source)
            run = self._run(source)
            # Among other tasks' rows, a task may ask for what its own fakes do not know.
            if run.lacks_fakes and source.scenario.kind != "synthetic":
                again = self._run(Source(files, files.tests.synthetic))
                run = run if again.lacks_fakes else again
        except Exception as error:
            fault = as_fault(error, files.task.where)
            run = NightlyRun(files, Outcome("").add(*fault.findings).mask(secrets_of(files.task)), fault)
        known = self.runs.get(files.task.id)
        if not (known and known.has_failed):
            self.runs[files.task.id] = run

    def refuses(self, files: TaskFiles) -> bool:
        """Whether a task cannot run at all. Production runs one that only breaks a lesser rule."""
        try:
            fatal = list(filter(is_fatal, gate_findings(self._sandbox.session, files)))
        except Exception as error:
            fatal = list(as_fault(error, files.task.where).findings)
        if fatal:
            self.runs[files.task.id] = NightlyRun(files, Outcome("").add(*fatal).mask(secrets_of(files.task)))
        return bool(fatal)

    def top_up(self, files: TaskFiles) -> None:
        """Any new file would pass on an empty table, and any unique key on a single row."""
        task = files.task
        database = self._sandbox.database()
        described = describe_table(database.connection, task.schema, task.table)
        if described is None or described.kind != "table":
            return
        table = PostgresTable(database, task)
        if not (table.is_empty() or holds_made_up_rows(self._sandbox.origins, described.oid)):
            return
        columns = [column for column in filled_columns(files.project, described) if column.default is None]
        every_name = [column.name for column in columns]
        required_names = [column.name for column in columns if not column.nullable]
        for names, number in product((every_name, required_names), range(1, _TRIES + 1)):
            if table.count() < _ENOUGH_ROWS:
                insert_made_up_row(database, task, table, names, number)
        if table.is_empty():
            self.left_empty.add(task.id)
        else:
            self._sandbox.origins.add(TaskRows(task.id, Origin.MADE_UP, tables=frozenset({described.oid})))

    def _run(self, source: Source) -> NightlyRun:
        origins = self._sandbox.origins
        with self._sandbox.unwatched():
            run = start_scenario(
                self._sandbox, source.files, source.scenario, with_given=False, with_setup=False, may_load_nothing=True
            )
            outcomes = [outcome.mask(run.context.secrets) for outcome in run.run_actions()]
        fault = run.fault
        if isinstance(fault, NothingToDo):  # a task that fetches only what it lacks
            origins.add(run.leave_rows([]))
            return NightlyRun(source.files)
        rows = run.leave_rows(outcomes)
        result = NightlyRun(source.files, rows.blocker, fault)
        for action, outcome in zip(source.files.task.actions, outcomes, strict=False):
            if outcome.errors:
                blame = judge_fault(fault, origins_met(run, action, fault), origins) if fault else Blame.TASK
                result = replace(result, blocker=outcome, blame=blame)
                break
        if not result.lacks_fakes:
            origins.add(rows)
        return result


def _run_seeds(database: Database, source: Source) -> None:
    """Run a scenario's `setup`. It was written for empty tables, so what it would add may be there already."""
    for file in source.scenario.setup:
        script = read_task_script(file, source.files.task.id)
        for statement in script.statements:
            with suppress(Fault):
                try:
                    database.run(Script(script.file, statement.text))
                except DataFault:
                    database.run(Script(script.file, f"{statement.text} ON CONFLICT DO NOTHING"))
