"""The item `reconcile`: production's rows, held to the API's present records."""

import copy
from collections.abc import Iterator
from contextlib import closing
from functools import partial

import psycopg
from msgspec.structs import replace

from pytest_haulwork.actions.engine import as_fault
from pytest_haulwork.actions.outcome import MAX_LOGGED_REQUESTS, Outcome, blocker_among
from pytest_haulwork.checks.audit.item import in_an_audit
from pytest_haulwork.checks.audit.production import production_of
from pytest_haulwork.checks.audit.productionrows import CountedRows, ProductionRows
from pytest_haulwork.checks.audit.sourcerows import NamedRows, SourceRows, actions_to_run, keyed_load
from pytest_haulwork.contracts.rows.cells import sample_lines
from pytest_haulwork.core.findings import Fault, Finding, NotRun, counted, listing
from pytest_haulwork.database.catalog.snapshot import describe_table
from pytest_haulwork.database.sql.database import fault_from, remedy_for
from pytest_haulwork.database.tables.postgres import PostgresTable
from pytest_haulwork.definitions.analysis.given import takes_files_from_others
from pytest_haulwork.definitions.analysis.windowuse import has_both_ends, names_in_request
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.testfiles.testfile import Scenario
from pytest_haulwork.definitions.window import Window, timestamp_text
from pytest_haulwork.definitions.yamlfile import empty_map
from pytest_haulwork.production.windows.record import WindowRecord
from pytest_haulwork.rules.codes import rule
from pytest_haulwork.scenarios.origins import Origin
from pytest_haulwork.scenarios.run import ScenarioRun
from pytest_haulwork.scenarios.runner import start_scenario
from pytest_haulwork.scenarios.sandbox import Sandbox
from pytest_haulwork.scenarios.steps import run_dependencies

NAME = "reconcile"

_MAY_HAVE_CHANGED = (
    "the source may have changed since the last load; look into it if it is still there after the next load"
)


def run_reconcile(sandbox: Sandbox, files: TaskFiles) -> Outcome:
    """Compare production's rows with the API's records. No transaction is open while the API is read."""
    __tracebackhide__ = True
    task = files.task
    source = SourceRows(task)
    try:
        window = _loaded_window(sandbox, files)
    except (Fault, psycopg.Error) as error:
        raise Fault.of(in_an_audit(as_fault(error, task.where))) from None
    scenario = _live_scenario(files, window)
    # Otherwise the task's dependencies would be fetched for nothing.
    with_given = bool(task.sql_files or task.sql_actions or takes_files_from_others(files))
    notes = run_dependencies(sandbox.session, files, scenario) if with_given else []
    run = start_scenario(sandbox, files, scenario, observers=[source], may_load_nothing=True, with_given=with_given)
    with closing(run):
        actions = run.run_actions(actions_to_run(task))
        outcome = run.check(NAME, partial(_Reconciler(run, source, window).judge, actions))
    outcome.notes += notes
    outcome.requests = sum(action.requests for action in actions)
    outcome.log = [request for action in actions for request in action.log][:MAX_LOGGED_REQUESTS]
    return outcome


def _loaded_window(sandbox: Sandbox, files: TaskFiles) -> Window | None:
    """Return the window to read, if production has loaded it: `live.window`, or else the last one that was loaded.

    Raises Fault where production has no table, so that no request is sent in vain.
    """
    __tracebackhide__ = True
    task = files.task
    with production_of(sandbox.session).reading() as production:
        if describe_table(production.connection, task.schema, task.table) is None:
            message = f"production has no table {task.table_name}, so there is nothing to compare"
            raise Fault(task.where, message, "deploy the task, and let it load")
        is_windowed = any(map(names_in_request, task.fetches))
        record = WindowRecord.read_for(production.connection, files) if is_windowed else None
    if record is None:
        return None
    if "window" not in files.tests.live.source:
        return record.coverage.last_loaded()
    stated = files.tests.live.window
    return None if record.coverage.gaps_in(stated) else stated


def _live_scenario(files: TaskFiles, window: Window | None) -> Scenario:
    live = files.tests.live
    source = copy.copy(live.source)
    if window:
        source["window"] = empty_map(source.at())
        source["window"].update(start=timestamp_text(window.start), end=timestamp_text(window.end))
    return Scenario(live.name, source, live.folder, live.kind)


class _Reconciler:
    """The judge of one read. `loaded` is the window that was read, if production has recorded it as loaded."""

    def __init__(self, run: ScenarioRun, source: SourceRows, loaded: Window | None) -> None:
        self._run = run
        self._task = run.files.task
        self._load = keyed_load(self._task)
        self._source = source
        self._loaded = loaded
        self._is_windowed = any(map(names_in_request, self._task.fetches))

    def judge(self, actions: list[Outcome]) -> None:
        __tracebackhide__ = True
        outcome = self._run.context.state.outcome
        if blocker := blocker_among(actions):
            outcome.add(*blocker.errors)
            outcome.was_stopped = True
            outcome.needs_database = blocker.needs_database
            if not blocker.errors:
                outcome.skip(f"{blocker.name} is skipped: {blocker.reason}")
        else:
            outcome.add(*self._gaps(actions), *self._in_production(actions))

    def _gaps(self, actions: list[Outcome]) -> Iterator[Finding]:
        """Yield a warning for records that the read has missed, through a failed request or paging that ended early."""
        for action in actions:
            yield from (finding for finding in action.warnings if finding.code == "paging-cut-short")
            if action.tolerated:
                first = action.tolerated[0]
                message = f"{counted(len(action.tolerated), 'request')} failed, so those records are not compared"
                yield rule("unchecked", first.where, message, "run it again", first.message)

    def _in_production(self, actions: list[Outcome]) -> list[Finding]:
        __tracebackhide__ = True
        if raw := [name for name in self._load.keys if name not in self._task.loaded_columns]:
            raise NotRun(f"the key column `{raw[0]}` does not come from the API, so no record can be looked up")
        has_other_loaders = len(self._run.files.project.tasks_by_table[self._task.schema, self._task.table]) > 1
        is_whole = self._run.origin(actions) is Origin.REAL and not has_other_loaders
        records = self._source.records(self._run.context)
        with production_of(self._run.session).reading(one_snapshot=True) as database:
            try:
                production = ProductionRows(PostgresTable(database, self._task), self._load)
                return list(self._compare(production, records, is_whole))
            except psycopg.Error as error:
                lead = f"the API's records cannot be compared with {self._task.table_name}"
                return in_an_audit(fault_from(error, self._load.where, lead, remedy_for(error)))

    def _compare(self, production: ProductionRows, records: NamedRows, is_whole: bool) -> Iterator[Finding]:
        if lacking := [name for name in records.names if name not in production.columns]:
            message = f"production lacks the column `{lacking[0]}`, so {self._task.table_name} cannot be compared"
            raise Fault(self._load.where, message, "deploy the task")
        self._run.context.state.outcome.rows = len(records.rows)
        if not (records.rows or any(markers.rows for markers in self._source.deletions)):
            remedy = "run this again when the API has records to compare"
            yield rule(
                "unchecked", self._load.where, f"the API gave no record{self._scope}, so none is compared", remedy
            )
        yield from self._missing_and_stale(production, records)
        keys = self._source.all_keys()
        if is_whole:
            gone = self._finding(production.without_keys(keys), "production has {} that the source no longer has")
            if self._load.strategy == "replace" and not self._load.within:
                yield from gone
                return
            for finding in gone:  # a merge is meant to keep them
                self._run.context.state.outcome.notes.append(f"{finding.message}: {', '.join(finding.details)}")
        for markers in self._source.deletions:
            yield from self._finding(production.deleted(markers, keys), "production has {} that the source has deleted")

    def _missing_and_stale(self, production: ProductionRows, records: NamedRows) -> Iterator[Finding]:
        of_all = f"of the API's {counted(len(records.rows), 'record')}{self._scope}"
        fetches = [fetch for fetch in self._task.fetches if names_in_request(fetch)]
        has_closed_window = bool(self._loaded) and all(map(has_both_ends, fetches))
        for are_old in (True, False):
            missing, stale = production.compare(records, are_old=are_old)
            proof = f"records with the same or a later `{self._load.newest}` are loaded" if are_old else ""
            in_window = "`haulwork run` has recorded that window as loaded" if has_closed_window else ""
            yield from self._finding(missing, f"production lacks {{}} {of_all}", proof or in_window)
            yield from self._finding(stale, f"production has {{}} whose values differ from those {of_all}", proof)

    def _finding(self, rows: CountedRows, template: str, proof: str = "") -> Iterator[Finding]:
        """Yield a finding about these rows: an error if `proof` says why the last load should have seen them."""
        if not rows.count:
            return
        message = template.format(counted(rows.count, "row"))
        if rows.columns:
            message += f", in {listing(f'`{name}`' for name in rows.columns)}"
        keys = sample_lines(self._load.keys, rows.keys, rows.count)
        finding = rule("source-differs", self._load.where, message, _MAY_HAVE_CHANGED, *keys)
        if proof:
            remedy = f"{proof}, so find out what has lost or changed the rows, and {self._reload}"
            yield replace(finding, remedy=remedy)
        else:
            yield replace(finding, warning=True)

    @property
    def _scope(self) -> str:
        return f" for {self._run.context.settings.window}" if self._is_windowed else ""

    @property
    def _reload(self) -> str:
        if self._loaded is None or self._load.strategy == "append":  # which loads no window twice
            return "load them again"
        return f"load them with `haulwork run {self._task.id} --db URL {self._loaded.as_options()}`"
