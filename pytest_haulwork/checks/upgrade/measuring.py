"""Measuring a table at each moment of a trial, beside the base's rows and those of a new warehouse."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from contextlib import ExitStack, closing, suppress
from functools import cached_property

import psycopg
from msgspec import Struct
from msgspec.structs import replace

from pytest_haulwork.checks.upgrade.history import TableHistory, TableState, readings_of
from pytest_haulwork.checks.upgrade.loadmode import LoadMode, load_mode_of
from pytest_haulwork.checks.upgrade.migration import Migration
from pytest_haulwork.checks.upgrade.nights import Night, loads_from_outside
from pytest_haulwork.checks.upgrade.revisions.deployed import earlier_self
from pytest_haulwork.checks.upgrade.rows import (
    Comparison,
    Counts,
    Rows,
    RowStore,
    column_sources,
    is_moment,
    present_rows,
    sql_name,
)
from pytest_haulwork.checks.upgrade.scope import has_new_seeds, passes_gate, table_of, usual_sources, words_in_sql
from pytest_haulwork.checks.upgrade.start import OldTable, Start
from pytest_haulwork.database.catalog.model import CatalogTable, TableName
from pytest_haulwork.database.catalog.snapshot import take_snapshot
from pytest_haulwork.database.sql.names import quoted
from pytest_haulwork.definitions.actions import History, Import, Shadow
from pytest_haulwork.definitions.analysis.given import Source
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.scenarios.sandbox import Sandbox
from pytest_haulwork.scenarios.stablecolumns import Filling, fillings_of, varies
from pytest_haulwork.scenarios.wholenight import run_seeds

_IS_CURRENT = "dwh_effective_current::text::boolean"


def may_load_otherwise(start: Start, migration: Migration, files: TaskFiles) -> bool:
    """Whether a run on the base's replies could change any table. For a plain, unchanged load it could not."""
    task = files.task
    old = start.catalog.tables.get(table_of(files))
    new = migration.catalog.tables.get(table_of(files))
    if not (old and new) or len(task.fetches) + len(task.loads) < len(task.actions):
        return True
    return bool(new.triggers) or start.base.is_redefined(files) or migration.may_have_changed_rows(old, new)


class NewWarehouse:
    """The changed project after a first night on the base's replies. Nothing changes it afterwards."""

    def __init__(self, fixtures: Sandbox, start: Start, migration: Migration, cleanups: ExitStack) -> None:
        self._fixtures = fixtures
        self._start = start
        self._cleanups = cleanups
        self._project = project = start.base.project
        self._modes: dict[TableName, LoadMode] = {}
        wanted = [one for one in start.scope.task_ids if may_load_otherwise(start, migration, project.files(one))]
        self._sources = usual_sources(project, wanted)
        self.unanswered: set[str] = set()  # the tasks that could not load the base's replies
        self._sandbox, self.night, self._unlike = self._load()
        self.built = self._sandbox.built
        self.catalog = take_snapshot(self._sandbox.database().connection)
        self.creates_roles = bool(self._sandbox.warehouse.roles.created)
        self.store = cleanups.enter_context(closing(RowStore(self._sandbox)))

    def writers_of(self, name: TableName) -> list[TaskFiles]:
        """Return the tasks that load a table: its own, or else those whose runs write there."""
        own = [self._project.files(task_id) for task_id in self._project.tasks_by_table.get(name, [])]
        if loaders := [one for one in own if one.task.is_active and len(one.task.fetches) < len(one.task.actions)]:
            return loaders
        table = self.catalog.tables.get(name)
        return [run.files for run in self.night.runs.values() if table and table.oid in run.written]

    def load_mode(self, name: TableName) -> LoadMode:
        """Return what later runs do with a table's old rows."""
        if name not in self._modes:
            writers = self.writers_of(name)
            if table := self.catalog.tables.get(name):
                runs = self.night.runs
                modes = [load_mode_of(self._sandbox, files, table, runs.get(files.task.id)) for files in writers]
            else:  # the task has not come to make it
                modes = [LoadMode.REBUILT for files in writers if files.task.makes_table]
            self._modes[name] = max(modes, default=LoadMode.INCREMENTAL)
        return self._modes[name]

    def has_same_replies(self, name: TableName) -> bool:
        """Whether tasks have loaded the table from the base's replies."""
        writers = [files.task.id for files in self.writers_of(name)]
        return bool(writers) and all(map(self.night.has_completed, writers)) and self._unlike.isdisjoint(writers)

    def unstable_columns(self, name: TableName, store: RowStore, states: list[Rows]) -> set[str]:
        """Return the columns that a default or the clock fills anew. `states` are the table before and after a run."""
        unstable = set()
        for column, filling in self._fillings(name).items():
            if filling.by_varying_default:
                unstable.add(column)
            elif filling.by_clock:
                ends = ", ".join(f"{end}({quoted(column)})::text::timestamptz" for end in ("min", "max"))
                with suppress(psycopg.Error):
                    runs = [list(store.one_row(f"SELECT {ends} FROM {rows.relation}")) for rows in states]
                    unstable.update([column] if varies(Filling(by_clock=True), runs) else [])
        return unstable

    def chance_columns(self, name: TableName, suspects: Iterable[str]) -> set[str]:
        """Return those of the columns that chance fills. If any may be, a second warehouse is loaded to tell."""
        fillings = self._fillings(name)
        found = set()
        for column in (column for column in suspects if column in fillings and fillings[column].by_chance):
            query = f"SELECT {quoted(column)}::text FROM {sql_name(self.catalog.tables[name])}".encode()
            with suppress(psycopg.Error):
                runs = [[value for (value,) in side.connection.execute(query)] for side in (self.store, self._twin)]
                found.update([column] if varies(Filling(by_chance=True), runs) else [])
        return found

    def _fillings(self, name: TableName) -> dict[str, Filling]:
        table = self.catalog.tables.get(name)
        if table is None:
            return {}
        writers = [files.task for files in self.writers_of(name)]
        above = self._project.with_dependencies(task.id for task in writers)  # a value may be copied from those
        words = {word for task_id in above for word in words_in_sql(self._project.files(task_id).task)}
        return fillings_of(writers, " ".join([*words, table.query or ""]), table, self.store.connection)

    @cached_property
    def _twin(self) -> RowStore:
        return self._cleanups.enter_context(closing(RowStore(self._load()[0])))

    def _load(self) -> tuple[Sandbox, Night, set[str]]:
        """Also returns the tasks that have not had the base's replies, with those that build on them."""
        excerpt = self._start.scope.projects[1]
        sandbox = self._cleanups.enter_context(closing(self._fixtures.with_same_fakes(excerpt)))
        if excerpt is not self._project:  # the project's own warehouse is built once, for all items
            sandbox.take_database()
        sandbox.database()
        night = Night(sandbox, self._start.night.secrets)
        unlike: set[str] = set()
        for source in self._sources:
            task = source.files.task
            has_run_alike = passes_gate(sandbox.session, source.files) and self._run_alike(sandbox, night, source)
            has_same_inputs = unlike.isdisjoint(task.depends) and self._start.topped_up.isdisjoint(task.depends)
            if not (has_run_alike and has_same_inputs):
                unlike.add(task.id)
        return sandbox, night, unlike

    def _run_alike(self, sandbox: Sandbox, night: Night, source: Source) -> bool:
        """Run a task, and return whether it has had the same replies and seeds as on the base."""
        files = source.files
        is_deployed = self._start.run_of(files) is not None
        is_loader = loads_from_outside(files.task)
        if is_deployed or is_loader:  # the seeds of a new mart would add to its sources
            run_seeds(sandbox.database(), source)
        earlier = self._start.replayable_run(files) if is_loader else None
        if not (earlier and night.replay(files, earlier)):
            night.run(source, with_seeds=False)
            if earlier:
                self.unanswered.add(files.task.id)
            if is_loader and is_deployed:
                return False
        return night.has_completed(files.task.id) and not (is_deployed and has_new_seeds(self._start.base, source))


class Measurer(Struct, frozen=True):
    """Compares the tables of one trial with the base's rows, and with a new warehouse's."""

    start: Start
    migration: Migration
    new_warehouse: NewWarehouse

    def after_files(self, old: OldTable, new: CatalogTable | None) -> TableHistory:
        """Return a table's history up to the end of the new files."""
        table = self._describe(old, new)
        has_other_rows = self.migration.may_have_changed_rows(old.table, new)
        if old.rows and (has_other_rows or old.table.kind != "table" or table.load_mode is LoadMode.REBUILT):
            table = replace(table, before=self.start.store.count(old.rows) or table.before)
        if not (new and old.table.kind == new.kind == "table"):
            return table
        is_changed = table.gained or table.reread or new.columns.keys() - table.sources.keys()
        is_redefined = any(map(self.start.base.is_redefined, table.writers))
        is_incremental = table.load_mode is LoadMode.INCREMENTAL
        if not (has_other_rows or (is_incremental and (is_changed or is_redefined))):
            counts = self.start.store.count(present_rows(new)) if is_changed else None
            return replace(table, after_files=TableState(counts or Counts(old.count)))
        fresh, fresh_counts = self._new_rows(table, new)
        if old.rows is None:
            state = TableState(self.start.store.count(present_rows(new)) or Counts())
        else:
            state = self._compare(table, old.rows, present_rows(new), _stamped_columns(table), fresh)
        next_rows = TableState()
        if fresh and old.rows and is_incremental and is_redefined:
            next_rows = self._compare_runs(table, old.rows, fresh, None)
        # A column that chance fills can never be backfilled to what a new warehouse has.
        filled = +fresh_counts.values if is_incremental else ()
        suspects = [name for name in filled if not state.counts.values[name] or state.tally.outdated[name]]
        unstable = next_rows.unstable | self.new_warehouse.chance_columns(table.name, suspects)
        in_new_warehouse = replace(next_rows, counts=fresh_counts, unstable=unstable)
        return replace(table, after_files=state, in_new_warehouse=in_new_warehouse)

    def after_run(self, table: TableHistory, now: CatalogTable) -> TableHistory:
        """Return the history with the table's state after its tasks' next run."""
        old_rows = self.start.tables[table.old.oid].rows
        rows = present_rows(now)
        if old_rows is None:
            return replace(table, after_next_run=TableState(self.start.store.count(rows) or Counts()))
        is_beside_new = table.keeps_history or table.after_files.is_beside_new
        fresh = self._new_rows(table, now)[0] if is_beside_new else None
        if table.keeps_history and not table.is_damaged:  # only its current rows can need a backfill
            old_rows = old_rows.where(_IS_CURRENT)
            rows = rows.where(_IS_CURRENT)
            fresh = fresh and fresh.where(_IS_CURRENT)
        try:
            return replace(table, after_next_run=self._compare_runs(table, old_rows, rows, fresh))
        except psycopg.Error:
            return replace(table, not_compared="it cannot be read")

    def _describe(self, old: OldTable, new: CatalogTable | None) -> TableHistory:
        start = self.start
        old_name = (old.table.schema, old.table.name)
        name = (new.schema, new.name) if new else old_name
        writers = self.new_warehouse.writers_of(name)
        load_mode = self.new_warehouse.load_mode(name)
        old_mode = start.old_modes.get(old_name, load_mode) if old.table.kind == "table" else LoadMode.REBUILT
        if old.table.kind != "table" or (not writers and old_mode is LoadMode.REBUILT):
            load_mode = LoadMode.REBUILT
        elif any(files.task.id in self.migration.reset_watermarks for files in writers):
            load_mode = LoadMode.MERGED
        sources = column_sources(old.table, new) if new else {}
        readings: dict[str, object] = {}
        on_base: dict[str, object] = {}
        for files in writers:
            readings |= readings_of(files.task)
            if deployed := earlier_self(start.base, files):
                on_base |= readings_of(deployed.task)
        old_readings = {name: on_base[column.name] for name, column in sources.items() if column.name in on_base}
        return TableHistory(
            old=old.table,
            new=new,
            sources=sources,
            origin=old.origin,
            is_production=self.start.sandbox.has_real_values and old_name not in start.not_copied,
            not_copied=start.not_copied.get(old_name, ""),
            load_mode=load_mode,
            is_newly_rebuilt=bool(writers) and load_mode is LoadMode.REBUILT and old_mode is not load_mode,
            writers=writers,
            files=self.migration.files_by_table.get(old.table.oid, []),
            loaded=frozenset(readings),
            gained=frozenset(readings.keys() - old_readings.keys()),
            reread=frozenset(name for name, reading in readings.items() if old_readings.get(name, reading) != reading),
            before=Counts(old.count),
        )

    def _new_rows(self, table: TableHistory, new: CatalogTable) -> tuple[Rows | None, Counts]:
        """Return the rows that a new warehouse has from the same replies, if it has any, and its counts in any case."""
        warehouse = self.new_warehouse
        fresh = warehouse.catalog.tables.get(table.name)
        counts = (warehouse.store.count(present_rows(fresh)) if fresh else None) or Counts()
        if self.start.sandbox.has_real_values or not (fresh and counts.rows and warehouse.has_same_replies(table.name)):
            return None, counts
        rows = self.start.store.bring(warehouse.store, fresh)
        # Under the upgraded table's description, a renamed column is still known.
        return replace(rows, table=new) if fresh.columns.keys() >= new.columns.keys() else rows, counts

    def _compare_runs(self, table: TableHistory, old: Rows, new: Rows, fresh: Rows | None) -> TableState:
        """Compare the rows of two runs, without the columns that differ between any two."""
        unstable = self.new_warehouse.unstable_columns(table.name, self.start.store, [old, new])
        state = self._compare(table, old, new, unstable, fresh)
        if state.diff:
            suspects = state.diff.names if state.diff.added and state.diff.removed else state.diff.columns
            if by_chance := self.new_warehouse.chance_columns(table.name, suspects):
                return self._compare(table, old, new, unstable | by_chance, fresh)
        return state

    def _compare(self, table: TableHistory, old: Rows, new: Rows, left_out: set[str], fresh: Rows | None) -> TableState:
        comparison = Comparison(self.start.store, old, new, _keys_of(table, new.table), left_out)
        shows_values = not self.start.sandbox.has_real_values
        diff = comparison.diff(with_examples=shows_values)
        secrets = self.start.night.secrets
        with secrets.active():
            examples = tuple(map(secrets.mask, diff.examples())) if shows_values else ()
        counts = self.start.store.count(new) or Counts()
        state = TableState(counts, diff=diff, examples=examples, unstable=frozenset(left_out))
        if not (table.files or fresh):
            return state
        uncopied = {name: comparison.count_uncopied(name, copies) for name, copies in _copies_of(table).items()}
        return replace(state, tally=comparison.tally(fresh), uncopied=+Counter(uncopied), is_beside_new=bool(fresh))


def _keys_of(table: TableHistory, new: CatalogTable) -> list[Sequence[str]]:
    """Return the columns that may tell the rows apart. Those come last that a default fills anew in each load."""
    keys: list[Sequence[str]] = []
    for task in (files.task for files in table.writers):
        keys.append(task.keys)
        keys += [[key.name for key in one.keys] for one in task.actions if isinstance(one, Import | Shadow | History)]
    unique = [key.columns for key in new.unique_keys]
    return [*keys, *sorted(unique, key=lambda key: any(new.columns[name].default for name in key))]


def _stamped_columns(table: TableHistory) -> set[str]:
    """Return the times that only a trigger can have changed, as `updated_at` is when a file fills another column."""
    if not (table.is_same_table and table.old.triggers):
        return set()
    untouched = [name for name, old in table.sources.items() if old == table.columns[name] and is_moment(old)]
    return {name for name in untouched if name not in table.loaded and not table.writes_to(table.sources[name])}


def _copies_of(table: TableHistory) -> dict[str, Collection[str]]:
    """Return each dropped column that an UPDATE has read, with the new columns that it has filled."""
    added = [column for name, column in table.columns.items() if name not in table.sources]
    copies: dict[str, Collection[str]] = {}
    for name in table.old.columns.keys() - {column.name for column in table.sources.values()}:
        filled = [one.name for one in added if any(name in write.names for _, write in table.writes_to(one))]
        if filled:
            copies[name] = filled
    return copies
