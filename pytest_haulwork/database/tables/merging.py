"""A load into PostgreSQL: sending its rows, and merging them.

A few rows travel inside the statement that merges them. Many are copied: straight into the table where none can match
another, else into a temporary table. They merge in bulk, or row by row where the table would notice the difference.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from itertools import chain, islice

import psycopg
from msgspec.structs import replace
from psycopg import errors

from pytest_haulwork.database.sql.database import Database
from pytest_haulwork.database.sql.names import quoted
from pytest_haulwork.database.tables.explaining import RefusalExplainer, find_refused_row, try_in_savepoint
from pytest_haulwork.database.tables.incoming import ALIAS, NUMBER, copy_batches, filtered, inline_source, is_among
from pytest_haulwork.database.tables.mergesql import ALL_ROWS, LOOP_RESULT, MergeSql, RemovalSql, TableTraits
from pytest_haulwork.database.tables.table import (
    Batch,
    EarlyChild,
    Layout,
    Load,
    Matches,
    Merged,
    R,
    Row,
    Staged,
    Stored,
    parse_rows,
)
from pytest_haulwork.definitions.columns.numbers import INT
from pytest_haulwork.definitions.task import Task

FEW_ROWS = 1000

_TEMPORARY = "pg_temp.haulwork_stage"
_CHECK_CONSTRAINTS = "SET CONSTRAINTS ALL IMMEDIATE"
_MANY_UNCHANGED = 1000  # from here on, finding the rows that are unchanged is quicker than writing them
# A savepoint has a later number than its transaction. Rows from before a wraparound seem later still.
_WRITTEN_NOW = "age(xmin) BETWEEN -1000000 AND 0"


class PostgresLoad(Staged[R]):
    """A load on its way into a table of PostgreSQL. Raises Fault at once if its columns do not fit the table."""

    def __init__(
        self, database: Database, task: Task, load: Load, table: TableTraits, new_reader: Callable[[Layout], R]
    ) -> None:
        self._sql = MergeSql(task, load, table)
        super().__init__(load, self._sql.layout, new_reader)
        self._database = database
        self._table = table
        self._removal_sql = RemovalSql(load, self._sql)
        self._explainer = RefusalExplainer(database, task, load, table, self._sql)
        self._explainer.check_columns()
        self._commits_each_row = task.is_under_dapu  # in production
        self._is_copied = False  # as opposed to travelling inside the statement
        self._has_temporary_table = False
        self._copy_error: psycopg.Error | None = None
        self._unchecked: list[Batch] = []  # the batch whose values PostgreSQL has not read yet
        self._source = ""  # without the outdated rows; empty where there is nothing to merge, or COPY has stored it all
        self._brought = ""  # the source of the rows whose keys `replace` keeps
        self._outdated = 0
        self._matched = 0  # rows whose key is stored
        self._changed = 0  # those of them that differ from their row
        self._deleted = 0

    def read(self) -> None:
        """Keep a few rows for the merging statement, or send many by COPY."""
        self.reading = self._start_reading()
        first = list(islice(self.reading, 2))
        removals = self.reading.removals
        self._is_copied = len(first) > 1 or self.reading.size > FEW_ROWS
        if self._is_copied:
            self._empty_table_for_replace()
            batches = chain(first, self.reading)
            if not self._may_copy_straight():
                self._copy_to_temporary_table(batches)
            elif try_in_savepoint(self._database, partial(self._copy_straight, batches)):
                self.reading = self._start_reading()
                self._copy_to_temporary_table(self.reading)
        elif first or removals.markers or removals.scopes:
            self._unchecked = first or [Batch.empty(len(self.load.value_columns))]
            self._source = inline_source(self.load.value_columns, self.layout.columns, self._unchecked[0])

    def merge(self) -> Merged:
        """Write the rows, and delete those that `replace` has not brought."""
        groups = self.match().repeated_keys
        if not self._source:
            copied = self.reading.size
            stored = Stored(copied, added=copied, deleted=self._deleted)
            return Merged(stored, written_sql=f"{self._sql.table} written" if copied else None)
        # Rows that are gone make way for new ones, unless a row that stays may still refer to them.
        # A trigger may change a new row's key, which would then look gone too.
        deletes_last = self._table.refers_to_itself and not self._table.has_row_triggers
        if self.load.replaces:
            self._delete_keyless_rows()
        if self.load.replaces and not deletes_last:
            self._delete_missing_rows()
        merged = self._write_row_by_row(groups) if self._must_go_row_by_row(groups) else self._write_in_bulk(groups)
        if self.load.replaces and deletes_last:
            self._delete_missing_rows()
        if self._table.has_deferrable_checks and (error := self._explainer.refusal_of(_CHECK_CONSTRAINTS)):
            self._check_parents(error)
            raise error
        rows = merged.stored.rows
        stored = Stored(rows, added=max(rows - self._matched, 0), changed=self._changed, deleted=self._deleted)
        return replace(merged, stored=stored, written_sql=self._written_sql() if self.load.needs_written_sql else None)

    def close(self) -> None:
        if self._has_temporary_table:
            self._database.execute(f"DROP TABLE {_TEMPORARY}")

    @property
    def _order_matters(self) -> bool:
        """Whether the table would notice rows that come all at once."""
        if self._commits_each_row:
            return self._table.has_triggers or self._table.refers_to_itself
        return self._table.has_row_triggers

    def _may_copy_straight(self) -> bool:
        """Whether COPY into the table itself gives what a merge would give, or else is refused."""
        load = self.load
        if self._order_matters or load.has_markers or any(column.type.is_raw for column in load.columns):
            return False
        if self._sql.key and not self._sql.key_is_unique:
            return False
        needs_empty_table = self._sql.key or load.within or load.needs_written_sql
        return not (needs_empty_table and self._database.execute(f"SELECT FROM {self._sql.table} LIMIT 1").rowcount)

    def _copy_straight(self, batches: Iterable[Batch]) -> None:
        target = f"{self._sql.table} ({', '.join(map(quoted, self._sql.fields))})"
        copy_batches(self._database, target, self.load.value_columns, batches, numbered=False)
        self._database.execute(_CHECK_CONSTRAINTS)

    def _copy_to_temporary_table(self, batches: Iterable[Batch]) -> None:
        sql = self._sql
        selected = ", ".join([f"0 AS {NUMBER}", *(f"{quoted(name)} AS {field}" for name, field in sql.fields.items())])
        self._database.execute(f"CREATE TEMP TABLE {_TEMPORARY} AS SELECT {selected} FROM {sql.table} WITH NO DATA")
        self._has_temporary_table = True
        fill = partial(copy_batches, self._database, _TEMPORARY, self.load.value_columns, batches, numbered=True)
        self._copy_error = try_in_savepoint(self._database, fill)
        if self._copy_error:
            for _ in self.reading:  # the checks before the merge speak of all the rows
                pass
            return
        key_fields = [field for name, field in sql.fields.items() if name in sql.key]
        self._database.execute(f"ANALYZE {_TEMPORARY} ({', '.join([NUMBER, *key_fields])})")
        self._source = f"{_TEMPORARY} {ALIAS}"

    def _find_matches(self) -> Matches:
        if self._copy_error:
            self._explainer.check_values(self._start_reading(), self.load.value_columns)
            raise self._copy_error
        if not self._is_copied:
            self._empty_table_for_replace()
        return Matches(self._match_source() if self._source else [], self._read_incoming, self._read_stored)

    def _match_source(self) -> list[list[int]]:
        """Delete the rows that are marked as deleted, leave out the outdated ones, and return the repeated keys."""
        if self._table.has_deferrable_checks and self._commits_each_row:
            self._database.execute(_CHECK_CONSTRAINTS)
        removals = self.reading.removals
        for selectors in filter(None, (*removals.markers, removals.scopes)):
            self._explainer.check_values([selectors.batch], selectors.columns)
        for markers in removals.markers:
            self._delete(self._removal_sql.delete_marked_sql(markers), "deleted")
        if not self._sql.knows_keys:
            return []
        self._leave_out(self._removal_sql.superseded_rows_sql(self._source, removals))
        self._brought = self._source  # so that `replace` deletes what only a superseded parent brings
        self._leave_out(self._removal_sql.outdated_rows_sql(self._source, removals))
        groups = self._repeated_keys()
        overwritten = [row for group in groups for row in group[:-1]]
        [(self._matched, self._changed)] = self._query(self._sql.count_matches_sql(self._source, _all_but(overwritten)))
        return groups

    def _check_values(self) -> None:
        self._explainer.check_values(self._unchecked, self.load.value_columns)

    def _query(self, query: str) -> list[Row]:
        """Run a query on the incoming rows. It may be the first to read a bad value, which it then explains."""
        rows: list[Row] = []
        if error := try_in_savepoint(self._database, lambda: rows.extend(self._database.execute(query))):
            self._check_values()
            raise error
        return rows

    def _leave_out(self, query: str) -> None:
        """Leave out the incoming rows whose numbers a query gives. An empty query gives none."""
        if query and (outdated := [number for (number,) in self._query(query)]):
            self._source = filtered(self._source, _all_but(outdated))
            self._outdated += len(outdated)

    def _repeated_keys(self) -> list[list[int]]:
        if self._unchecked and self._keys_plainly_differ(self._unchecked[0]):
            return []
        groups = sorted(sorted(rows) for (rows,) in self._query(self._sql.repeated_keys_sql(self._source)))
        if groups:
            self._check_values()
        return groups

    def _keys_plainly_differ(self, batch: Batch) -> bool:
        """Whether no key repeats, as far as can be seen without asking: a few rows with a whole number as key."""
        for column, values in zip(self.load.value_columns, batch.columns, strict=True):
            is_exact = column.type.converter is INT and self._table.columns[column.name].kind is INT
            if is_exact and column.name in self._sql.key and not column.type.is_array:
                return len(set(values)) == batch.size
        return batch.size <= 1

    def _read_incoming(self, rows: Sequence[int], names: Sequence[str]) -> dict[int, Row]:
        return self._select(rows, {name: self._sql.values[name] for name in names}, self._source)

    def _read_stored(self, rows: Sequence[int], names: Sequence[str]) -> dict[int, Row]:
        if not self._matched:
            return {}
        joined = f"{self._source} JOIN {self._sql.table} t ON {self._sql.same_key}"
        return self._select(rows, {name: f"t.{quoted(name)}" for name in names}, joined)

    def _select(self, rows: Sequence[int], values: dict[str, str], source: str) -> dict[int, Row]:
        if not (rows and self._source):
            return {}
        targets = [self._table.columns[name] for name in values]
        selected = ", ".join(target.select_sql(values[target.name]) for target in targets)
        found = self._query(f"SELECT {selected}, {NUMBER} FROM {source} WHERE {is_among(rows)}")
        return dict(zip((row[-1] for row in found), parse_rows(targets, found), strict=True))

    def _delete(self, statement: str, key: str = "strategy") -> None:
        """Run a DELETE, and count its rows. `key` is the action's key that asks for it."""

        def run() -> None:
            self._deleted += self._database.execute(statement).rowcount

        if error := try_in_savepoint(self._database, run):
            raise self._explainer.row_still_needed(error, key)

    def _empty_table_for_replace(self) -> None:
        """Delete all stored rows, where `replace` has no incoming keys by which to keep some."""
        has_keys = self.reading.size and self._sql.knows_keys
        if self.load.replaces and not self.load.within and not has_keys:
            self._delete(f"DELETE FROM {self._sql.table}")

    @cached_property
    def _scope(self) -> str:
        return self._removal_sql.scope_condition(self.reading.removals.scopes)

    def _delete_keyless_rows(self) -> None:
        self._check_values()
        if self._sql.knows_keys:
            self._delete(self._sql.delete_keyless_sql(self._scope))
        elif self.load.within:  # without it, the table was emptied before the rows were read
            self._delete(f"DELETE FROM {self._sql.table} t WHERE {self._scope}")

    def _delete_missing_rows(self) -> None:
        if not self._sql.knows_keys:
            return
        self._delete(self._sql.delete_missing_sql(self._brought, self._scope))
        if self._table.is_table and not self._sql.key_is_unique:
            self._delete(self._sql.delete_duplicates_sql(self._scope))

    @property
    def _finds_a_row_quickly(self) -> bool:
        sql = self._sql
        if not sql.key or sql.on_constraint or self.reading.size <= FEW_ROWS:
            return True
        return sql.key_is_unique or any(set(index.columns) == set(sql.key) for index in self._table.indexes)

    def _must_go_row_by_row(self, groups: list[list[int]]) -> bool:
        sql = self._sql
        if not self._finds_a_row_quickly:
            return False
        if self._order_matters or (sql.key and not sql.knows_keys):
            return True
        # ON CONFLICT keeps the order of rows with different keys, but an UPDATE and an INSERT do not.
        keeps_order = not sql.key or (sql.on_constraint and not groups)
        # With another key, one row may take a unique value that another gives up.
        updated = set(sql.updated) - set(sql.key)
        return not keeps_order and any(updated.intersection(index.columns) for index in self._table.unique_indexes)

    def _write_row_by_row(self, groups: list[list[int]]) -> Merged:
        statement_for = partial(self._sql.row_by_row_sql, where=ALL_ROWS)
        if error := self._explainer.refusal_of(statement_for(self._source)):
            constraint = self._explainer.own_foreign_key(error)
            if constraint and constraint.parent == self._table.oid:
                merged = self._write_in_bulk(groups)  # if that passes, then the parent only came later
                orphan = self._explainer.find_orphan(self._source, error)
                return replace(merged, early_child=EarlyChild(constraint.name, orphan))
            self._explain(error, statement_for)
        count, repeated_keys = self._database.execute(LOOP_RESULT).fetchall()[0][0]
        if self._sql.loop_reports_keys:
            return Merged(Stored(int(count) - len(_repeats_in(repeated_keys))), sorted(repeated_keys))
        distinct = self.reading.size - self._outdated - len(_repeats_in(groups))
        if self._sql.key and not self._sql.updated:  # a row that is there already is not written
            return Merged(Stored(distinct))
        return Merged(Stored(min(int(count), distinct)))

    def _write_in_bulk(self, groups: list[list[int]]) -> Merged:
        """Write the rows as a set. One statement cannot touch a row twice, so repeats of a key come after."""
        sql = self._sql
        repeats = _repeats_in(groups)
        where = _all_but(repeats)
        would_notice_skipping = not self._table.stores_all or len(sql.fields) < len(sql.values)
        if self._matched - self._changed > _MANY_UNCHANGED and not would_notice_skipping:
            where += f" AND {sql.is_not_stored}"
        self._apply(partial(sql.bulk_merge_sql, where=where))
        if repeats and (self._finds_a_row_quickly or self._order_matters):
            self._apply(partial(sql.row_by_row_sql, where=is_among(repeats)))
        elif repeats:
            self._apply(partial(sql.bulk_merge_sql, where=is_among(group[-1] for group in groups)))
        return Merged(Stored(self.reading.size - self._outdated - len(repeats)))

    def _apply(self, statement_for: Callable[[str], str]) -> None:
        if error := self._explainer.refusal_of(statement_for(self._source)):
            self._explain(error, statement_for)

    def _explain(self, error: psycopg.Error, statement_for: Callable[[str], str]) -> None:
        """Raise for the first row that is refused. Return where the rows have passed after all, in smaller parts."""
        self._check_values()
        self._check_parents(error)
        orphaned: list[range] = []

        def refusal(rows: range) -> psycopg.Error | None:
            own_error = self._explainer.refusal_of(statement_for(filtered(self._source, is_among(rows))))
            if isinstance(own_error, errors.ForeignKeyViolation):  # its parent may be in a later part
                orphaned.append(rows)
                return None
            return own_error

        if refused := find_refused_row(range(self.reading.size), refusal):
            raise self._explainer.bad_row(self._source, self.reading.origins, *refused)
        if orphaned:
            raise error

    def _check_parents(self, error: psycopg.Error) -> None:
        if isinstance(error, errors.ForeignKeyViolation):
            raise self._explainer.missing_parent(self._source, self.reading.origins, error)

    def _written_sql(self) -> str:
        """Return a FROM item for the written rows. Where it can, it reads what defaults and triggers made of them."""
        sql = self._sql
        if self._table.has_row_triggers and self._table.is_table and not sql.knows_keys:
            query = f"SELECT * FROM {sql.table} WHERE {_WRITTEN_NOW}"
        elif sql.knows_keys:
            query = f"SELECT * FROM {sql.table} t WHERE EXISTS (SELECT FROM {self._source} WHERE {sql.same_key})"
        else:
            named = ", ".join(f"{field} AS {quoted(name)}" for name, field in sql.fields.items())
            query = f"SELECT {named} FROM {self._source}"
        return f"({query}) written"


def _all_but(rows: list[int]) -> str:
    return f"NOT {is_among(rows)}" if rows else ALL_ROWS


def _repeats_in(groups: list[list[int]]) -> list[int]:
    """Return the rows whose key has come before."""
    return [row for group in groups for row in group[1:]]
