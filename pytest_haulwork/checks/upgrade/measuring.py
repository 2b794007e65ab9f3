"""Measuring one table at each moment of a trial, for its `TableHistory`."""

from collections import Counter
from collections.abc import Collection, Sequence

import psycopg
from msgspec.structs import replace

from pytest_haulwork.checks.upgrade.comparison import Comparison, column_sources
from pytest_haulwork.checks.upgrade.history import Reading, TableHistory, TableState, readings_of
from pytest_haulwork.checks.upgrade.loadmode import LoadMode
from pytest_haulwork.checks.upgrade.migration import Migration
from pytest_haulwork.checks.upgrade.newwarehouse import NewWarehouse
from pytest_haulwork.checks.upgrade.retyping import is_moment
from pytest_haulwork.checks.upgrade.revisions.deployed import earlier_self
from pytest_haulwork.checks.upgrade.rows import Counts, Rows, present_rows
from pytest_haulwork.checks.upgrade.start import OldTable, Start
from pytest_haulwork.database.catalog.model import CatalogTable
from pytest_haulwork.definitions.actions import History, Import, Shadow

_IS_CURRENT = "dwh_effective_current::text::boolean"
_UNREADABLE = "it cannot be read"


class Measurer:
    """Compares the tables of one trial with the base's rows, and with a new warehouse's."""

    def __init__(self, start: Start, migration: Migration, new_warehouse: NewWarehouse) -> None:
        self._start = start
        self._store = start.store
        self._migration = migration
        self._new_warehouse = new_warehouse
        self._has_real_values = start.sandbox.has_real_values

    def after_files(self, old: OldTable, new: CatalogTable | None) -> TableHistory:
        """Return a table's history up to the end of the new files."""
        table = self._describe(old, new)
        has_other_rows = self._migration.may_have_changed_rows(old.table, new)
        if old.rows and (has_other_rows or old.table.kind != "table" or table.load_mode is LoadMode.REBUILT):
            table = replace(table, before=self._store.count(old.rows) or table.before)
        if not (new and old.table.kind == new.kind == "table"):
            return table
        is_changed = table.gained or table.reread or new.columns.keys() - table.sources.keys()
        is_redefined = any(map(self._start.base.is_redefined, table.writers))
        is_incremental = table.load_mode is LoadMode.INCREMENTAL
        if not (has_other_rows or (is_incremental and (is_changed or is_redefined))):
            counts = self._store.count(present_rows(new)) if is_changed else None
            return replace(table, after_files=TableState(counts or Counts(old.count)))
        fresh, fresh_counts = self._new_rows(table, new)
        if old.rows is None:
            state = TableState(self._store.count(present_rows(new)) or Counts())
        else:
            state = self._compare(table, old.rows, present_rows(new), _stamped_columns(table), fresh)
        next_rows = TableState()
        if fresh and old.rows and is_incremental and is_redefined:
            next_rows = self._compare_runs(table, old.rows, fresh, None)
        # A column that chance fills can never be backfilled to what a new warehouse has.
        suspects = [
            name for name in +fresh_counts.values if not state.counts.values[name] or state.tally.outdated[name]
        ]
        unstable = next_rows.unstable | self._new_warehouse.chance_columns(
            table.name, suspects if is_incremental else ()
        )
        in_new_warehouse = replace(next_rows, counts=fresh_counts, unstable=unstable)
        return replace(table, after_files=state, in_new_warehouse=in_new_warehouse)

    def after_run(self, table: TableHistory, now: CatalogTable) -> TableHistory:
        """Return the history with the table's state after its tasks' next run."""
        old_rows = self._start.tables[table.old.oid].rows
        rows = present_rows(now)
        if old_rows is None:
            return replace(table, after_next_run=TableState(self._store.count(rows) or Counts()))
        is_beside_new = table.keeps_history or table.after_files.is_beside_new
        fresh = self._new_rows(table, now)[0] if is_beside_new else None
        if table.keeps_history and not table.is_damaged:  # only its current rows can need a backfill
            old_rows, rows, fresh = (
                old_rows.where(_IS_CURRENT),
                rows.where(_IS_CURRENT),
                fresh and fresh.where(_IS_CURRENT),
            )
        try:
            return replace(table, after_next_run=self._compare_runs(table, old_rows, rows, fresh))
        except psycopg.Error:
            return replace(table, not_compared=_UNREADABLE)

    def _describe(self, old: OldTable, new: CatalogTable | None) -> TableHistory:
        start = self._start
        old_name = (old.table.schema, old.table.name)
        name = (new.schema, new.name) if new else old_name
        writers = self._new_warehouse.writers_of(name)
        load_mode = self._new_warehouse.load_mode(name)
        if old.table.kind != "table" or (not writers and start.retired_modes.get(old_name) is LoadMode.REBUILT):
            load_mode = LoadMode.REBUILT
        elif any(files.task.id in self._migration.reset_watermarks for files in writers):
            load_mode = LoadMode.MERGED
        sources = column_sources(old.table, new) if new else {}
        readings: dict[str, Reading] = {}
        on_base: dict[str, Reading] = {}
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
            is_production=self._has_real_values and old_name not in start.not_copied,
            not_copied=start.not_copied.get(old_name, ""),
            load_mode=load_mode,
            writers=writers,
            files=self._migration.files_by_table.get(old.table.oid, []),
            loaded=frozenset(readings),
            gained=frozenset(readings.keys() - old_readings.keys()),
            reread=frozenset(name for name, reading in readings.items() if old_readings.get(name, reading) != reading),
            before=Counts(old.count),
        )

    def _new_rows(self, table: TableHistory, new: CatalogTable) -> tuple[Rows | None, Counts]:
        """Return the rows that a new warehouse has from the same replies, if it has any, and its counts in any case."""
        warehouse = self._new_warehouse
        fresh = warehouse.catalog.tables.get(table.name)
        counts = (warehouse.store.count(present_rows(fresh)) if fresh else None) or Counts()
        if self._has_real_values or not (fresh and counts.rows and warehouse.has_same_replies(table.name)):
            return None, counts
        rows = self._store.bring(warehouse.store, fresh)
        # Under the upgraded table's description, a renamed column is still known.
        return replace(rows, table=new) if fresh.columns.keys() >= new.columns.keys() else rows, counts

    def _compare_runs(self, table: TableHistory, old: Rows, new: Rows, fresh: Rows | None) -> TableState:
        """Compare the rows of two runs, without the columns that differ between any two."""
        unstable = self._new_warehouse.unstable_columns(table.name, self._store, [old, new])
        state = self._compare(table, old, new, unstable, fresh)
        if state.diff:
            suspects = state.diff.names if state.diff.added and state.diff.removed else state.diff.columns
            if by_chance := self._new_warehouse.chance_columns(table.name, suspects):
                return self._compare(table, old, new, unstable | by_chance, fresh)
        return state

    def _compare(self, table: TableHistory, old: Rows, new: Rows, left_out: set[str], fresh: Rows | None) -> TableState:
        comparison = Comparison(self._store, old, new, _keys_of(table, new.table), left_out)
        shows_values = not self._has_real_values
        diff = comparison.diff(with_examples=shows_values)
        secrets = self._start.secrets
        with secrets.active():
            examples = tuple(map(secrets.mask, diff.examples())) if shows_values else ()
        state = TableState(
            self._store.count(new) or Counts(), diff=diff, examples=examples, unstable=frozenset(left_out)
        )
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
    if not (table.new and table.new.oid == table.old.oid and table.old.triggers):
        return set()
    untouched = [name for name, old in table.sources.items() if old == table.new.columns[name] and is_moment(old)]
    return {name for name in untouched if name not in table.loaded and not table.writes_to(table.sources[name].number)}


def _copies_of(table: TableHistory) -> dict[str, Collection[str]]:
    """Return each dropped column that an UPDATE has read, with the new columns that it has filled."""
    if table.new is None:
        return {}
    added = [column for name, column in table.new.columns.items() if name not in table.sources]
    copies: dict[str, Collection[str]] = {}
    for name in table.old.columns.keys() - {column.name for column in table.sources.values()}:
        filled = [one.name for one in added if any(name in write.names for _, write in table.writes_to(one.number))]
        if filled:
            copies[name] = filled
    return copies
