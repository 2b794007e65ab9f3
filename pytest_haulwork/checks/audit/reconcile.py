"""The item `reconcile`: production's rows, held to the API's present records.

The records are loaded into a scratch table, as any live run loads them. They are then sent to production, so that
PostgreSQL gives them the types of the real columns.
"""

import copy
from collections.abc import Iterator
from contextlib import closing
from functools import partial

import psycopg
from msgspec import Struct
from msgspec.structs import replace

from pytest_haulwork.actions.context import ActionContext, Observer
from pytest_haulwork.actions.engine import as_fault
from pytest_haulwork.actions.outcome import MAX_LOGGED_REQUESTS, Outcome, blocker_among
from pytest_haulwork.checks.audit.item import in_an_audit
from pytest_haulwork.checks.audit.server import production_of
from pytest_haulwork.contracts.rows.cells import SAMPLE, as_json_value, comparable_rows, sample_lines
from pytest_haulwork.contracts.rows.diff import RowPart, compare_rows, stored_parts
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Fault, Finding, NotRun, counted, listing
from pytest_haulwork.database.catalog.snapshot import describe_table
from pytest_haulwork.database.sql.database import fault_from, remedy_for
from pytest_haulwork.database.sql.names import quoted, text_literal
from pytest_haulwork.database.tables.postgres import PostgresTable
from pytest_haulwork.database.tables.table import Markers, Row, TableColumn, parse_rows
from pytest_haulwork.definitions.actions import Action, JsonLoad, SqlAction
from pytest_haulwork.definitions.analysis.given import takes_files_from_others
from pytest_haulwork.definitions.analysis.windowuse import has_both_ends, names_in_request
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.task import Task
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

# A table without an index on its key is scanned once for each.
_RECORDS_IN_A_QUERY = 50_000

_MAY_HAVE_CHANGED = (
    "the source may have changed since the last load; look into it if it is still there after the next load"
)


def run_reconcile(sandbox: Sandbox, files: TaskFiles) -> Outcome:
    """Compare production's rows with the API's records. No transaction is open while the API is read."""
    __tracebackhide__ = True
    task = files.task
    source = _SourceRows(task)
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
        actions = run.run_actions(_actions_to_run(task))
        outcome = run.check("reconcile", partial(_Reconciler(run, source, window).judge, actions))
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


class _NamedRows(Struct):
    """Rows of some of the table's columns."""

    names: list[str]
    rows: list[Row]

    def only(self, names: list[str]) -> "_NamedRows":
        indexes = [self.names.index(name) for name in names]
        return _NamedRows(names, [tuple([row[index] for index in indexes]) for row in self.rows])


def _keyed_load(task: Task) -> JsonLoad:
    return [load for load in task.loads if load.keys][-1]


def _actions_to_run(task: Task) -> int:
    """Return how many actions bear on the rows: those up to the last load, and the SQL just after it."""
    count = task.loads[-1].number
    while count < len(task.actions) and isinstance(task.actions[count], SqlAction):
        count += 1
    return count


class _SourceRows(Observer):
    """Follows a live run, to tell the rows that the API gave from those that SQL has put there."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._key = list(_keyed_load(task).keys)
        self._columns: list[TableColumn] = []
        self._names: list[str] = []
        self._seeded: list[RowPart] = []
        self._loaded: list[RowPart] = []
        self.deletions: list[_NamedRows] = []

    def before(self, context: ActionContext, action: Action) -> None:
        if action is self._task.loads[0]:
            known = context.store.table().columns()
            self._columns = [known[name] for name in self._task.loaded_columns if name in known]
            self._names = [column.name for column in self._columns]
            self._seeded = self._read(context)

    def after(self, context: ActionContext, action: Action) -> None:
        if action is self._task.loads[-1]:
            self._loaded = self._read(context)

    def deleting(self, context: ActionContext, markers: list[Markers]) -> None:
        for marked in markers:
            rows = list(zip(*marked.batch.columns, strict=True))
            self.deletions.append(_NamedRows([column.name for column in marked.columns], rows))

    def all_keys(self) -> _NamedRows:
        """Return the key of every row that the loads have left, including rows that SQL put there first."""
        return _NamedRows(self._names, [row for part in self._loaded for row in part.rows]).only(self._key)

    def records(self, context: ActionContext) -> _NamedRows:
        """Return the rows that the API gave, without those rows and columns that the task's SQL has changed since."""
        names = self._names
        by_loads = compare_rows(names, self._seeded, self._loaded, self._key, keep=None)
        loaded = _NamedRows(names, by_loads.added_rows + [row for _, row in by_loads.changed_rows])
        if _actions_to_run(self._task) == self._task.loads[-1].number:
            return loaded
        by_sql = compare_rows(names, self._loaded, self._read(context), self._key, keep=None)
        removed = set(_NamedRows(names, by_sql.removed_rows).only(self._key).rows)
        keys = loaded.only(self._key).rows
        rows = [row for row, key in zip(loaded.rows, keys, strict=True) if key not in removed]
        return _NamedRows(names, rows).only([name for name in names if name not in by_sql.columns])

    def _read(self, context: ActionContext) -> list[RowPart]:
        table = context.store.table()
        has_columns = table.columns().keys() >= set(self._names)
        return list(stored_parts(table, self._columns)) if has_columns else []


class _CountedRows(Struct):
    """A number of rows, with the first few of their keys."""

    count: int = 0
    keys: list[Row] = []
    columns: dict[str, None] = {}  # in which they differ

    def add(self, count: int, keys: list[Row]) -> None:
        """Count more rows, and keep their keys while there is room."""
        self.count += count
        self.keys = [*self.keys, *keys][:SAMPLE]


class _ProductionRows:
    """A task's table in production. `load` gives the key, and the column `newest`."""

    def __init__(self, table: PostgresTable, load: JsonLoad) -> None:
        self._database = table.database
        self._table = table.sql_name
        self.columns = table.columns()
        self._key = list(load.keys)
        self._newest = load.newest if load.newest in self.columns else None
        self._is_later = "coalesce(stored.{0} > source.{0}, false)".format(quoted(self._newest or ""))

    def compare(self, records: _NamedRows, *, are_old: bool) -> tuple[_CountedRows, _CountedRows]:
        """Return the records that production lacks, and those that it holds with other values.

        `are_old` chooses the records that are no later than the table's latest `newest`, or else the rest.
        """
        missing = _CountedRows()
        stale = _CountedRows()
        if are_old and self._newest not in records.names:
            return missing, stale
        indexes = [records.names.index(name) for name in self._key]
        for start in range(0, len(records.rows), _RECORDS_IN_A_QUERY):
            sent = _NamedRows(records.names, records.rows[start : start + _RECORDS_IN_A_QUERY])
            source, stored = self._sides(sent, are_old)
            diff = compare_rows(records.names, [source], [stored], self._key, keep=SAMPLE)
            missing.add(diff.removed, [tuple(row[index] for index in indexes) for row in diff.removed_rows])
            stale.add(diff.changed, [tuple(row[index] for index in indexes) for row, _ in diff.changed_rows])
            stale.columns |= dict.fromkeys(diff.columns)
        return missing, stale

    def deleted(self, markers: _NamedRows, kept: _NamedRows) -> _CountedRows:
        """Return the rows that deletion markers name, unless a later record or a later version has them."""
        matched = [name for name in markers.names if name in self._key]
        test = self._is_same(matched)
        if self._newest in markers.names:
            test += f" AND NOT {self._is_later}"
        return self._counted(f"EXISTS (SELECT FROM {self._relation(markers)} WHERE {test}) AND {self._is_not_in(kept)}")

    def without_keys(self, keys: _NamedRows) -> _CountedRows:
        return self._counted(self._is_not_in(keys))

    def _sides(self, records: _NamedRows, are_old: bool) -> Iterator[RowPart]:
        """The records in production's types, and then its rows of their keys."""
        tests = [f"source.{quoted(name)} IS NOT NULL" for name in self._key]
        same_key = self._is_same(self._key)
        if self._newest in records.names:
            newest = quoted(self._newest or "")
            is_old = f"source.{newest} <= (SELECT max({newest}) FROM {self._table})"
            tests.append(f"({is_old}) IS {'TRUE' if are_old else 'NOT TRUE'}")
            # No load would put a record in place of a later version.
            tests.append(f"NOT EXISTS (SELECT FROM {self._table} AS stored WHERE {same_key} AND {self._is_later})")
        query = f"""WITH source AS MATERIALIZED (SELECT * FROM {self._relation(records)} WHERE {" AND ".join(tests)})
            SELECT true, {self._selected("source", records.names)} FROM source
            UNION ALL SELECT false, {self._selected("stored", records.names)} FROM {self._table} AS stored
                WHERE EXISTS (SELECT FROM source WHERE {same_key})"""
        found = self._database.execute(query).fetchall()
        columns = [self.columns[name] for name in records.names]
        for is_source in (True, False):
            rows = parse_rows(columns, [row[1:] for row in found if row[0] is is_source])
            yield RowPart(rows, comparable_rows(columns, rows))

    def _counted(self, test: str) -> _CountedRows:
        keys = ", ".join(f"to_json(stored.{quoted(name)})" for name in self._key)
        order = ", ".join(f"stored.{quoted(name)}" for name in self._key)
        query = f"SELECT count(*) OVER (), {keys} FROM {self._table} AS stored WHERE {test} ORDER BY {order}"
        rows = self._database.execute(f"{query} LIMIT {SAMPLE}").fetchall()
        return _CountedRows(rows[0][0], [row[1:] for row in rows]) if rows else _CountedRows()

    def _relation(self, records: _NamedRows) -> str:
        columns = ", ".join(f"{quoted(name)} {self.columns[name].declared}" for name in records.names)
        objects = [dict(zip(records.names, map(as_json_value, row), strict=True)) for row in records.rows]
        return f"jsonb_to_recordset({text_literal(jsontext.one_line(objects))}) AS source ({columns})"

    def _selected(self, side: str, names: list[str]) -> str:
        return ", ".join(self.columns[name].select_sql(f"{side}.{quoted(name)}") for name in names)

    def _is_same(self, names: list[str]) -> str:
        return " AND ".join(f"stored.{quoted(name)} = source.{quoted(name)}" for name in names)

    def _is_not_in(self, keys: _NamedRows) -> str:
        return f"NOT EXISTS (SELECT FROM {self._relation(keys)} WHERE {self._is_same(self._key)})"


class _Reconciler:
    """The judge of one read. `loaded` is the window that was read, if production has recorded it as loaded."""

    def __init__(self, run: ScenarioRun, source: _SourceRows, loaded: Window | None) -> None:
        self._run = run
        self._task = run.files.task
        self._load = _keyed_load(self._task)
        self._source = source
        self._loaded = loaded
        self._windowed_fetches = [fetch for fetch in self._task.fetches if names_in_request(fetch)]
        self._scope = f" for {run.context.settings.window}" if self._windowed_fetches else ""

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
                production = _ProductionRows(PostgresTable(database, self._task), self._load)
                return list(self._compare(production, records, is_whole))
            except psycopg.Error as error:
                lead = f"the API's records cannot be compared with {self._task.table_name}"
                return in_an_audit(fault_from(error, self._load.where, lead, remedy_for(error)))

    def _compare(self, production: _ProductionRows, records: _NamedRows, is_whole: bool) -> Iterator[Finding]:
        if lacking := [name for name in records.names if name not in production.columns]:
            message = f"production lacks the column `{lacking[0]}`, so {self._task.table_name} cannot be compared"
            raise Fault(self._load.where, message, "deploy the task")
        self._run.context.state.outcome.rows = len(records.rows)
        if not (records.rows or any(markers.rows for markers in self._source.deletions)):
            message = f"the API gave no record{self._scope}, so none is compared"
            yield rule("unchecked", self._load.where, message, "run this again when the API has records to compare")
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

    def _missing_and_stale(self, production: _ProductionRows, records: _NamedRows) -> Iterator[Finding]:
        of_all = f"of the API's {counted(len(records.rows), 'record')}{self._scope}"
        has_closed_window = bool(self._loaded) and all(map(has_both_ends, self._windowed_fetches))
        for are_old in (True, False):
            missing, stale = production.compare(records, are_old=are_old)
            proof = f"records with the same or a later `{self._load.newest}` are loaded" if are_old else ""
            in_window = "`haulwork run` has recorded that window as loaded" if has_closed_window else ""
            yield from self._finding(missing, f"production lacks {{}} {of_all}", proof or in_window)
            yield from self._finding(stale, f"production has {{}} whose values differ from those {of_all}", proof)

    def _finding(self, rows: _CountedRows, template: str, proof: str = "") -> Iterator[Finding]:
        """Yield a finding about these rows: an error if `proof` says why the last load should have seen them."""
        if not rows.count:
            return
        message = template.format(counted(rows.count, "row"))
        if rows.columns:
            message += f", in {listing(f'`{name}`' for name in rows.columns)}"
        keys = sample_lines(self._load.keys, rows.keys, rows.count)
        finding = rule("source-differs", self._load.where, message, _MAY_HAVE_CHANGED, *keys)
        if not proof:
            yield replace(finding, warning=True)
            return
        reload = "load them again"
        if self._loaded and self._load.strategy != "append":  # which loads no window twice
            reload = f"load them with `haulwork run {self._task.id} --db URL {self._loaded.as_options()}`"
        yield replace(finding, remedy=f"{proof}, so find out what has lost or changed the rows, and {reload}")
