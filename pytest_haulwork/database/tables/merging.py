"""Merging incoming rows in PostgreSQL: in bulk, or row by row where the table would notice the difference."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial

import psycopg
from msgspec import Struct
from psycopg import errors

from pytest_haulwork.database.sql.names import quoted
from pytest_haulwork.database.tables.incoming import NUMBER, IncomingRows, RemainingRows, is_among
from pytest_haulwork.database.tables.job import CHECK_CONSTRAINTS, FEW_ROWS, LoadJob
from pytest_haulwork.database.tables.mergesql import ALL_ROWS, LOOP_RESULT
from pytest_haulwork.database.tables.removalsql import RemovalSql
from pytest_haulwork.database.tables.statements import find_refused_row, try_in_savepoint
from pytest_haulwork.database.tables.table import (
    Batch,
    EarlyChild,
    Matches,
    Merged,
    Removals,
    Row,
    RowOrigins,
    Stored,
    parse_rows,
)
from pytest_haulwork.definitions.columns.numbers import INT

StatementFor = Callable[[str], str]  # the SQL that merges the rows of a relation

_MANY_UNCHANGED = 1000  # from here on, finding the rows that are unchanged is quicker than writing them
# A savepoint has a later number than its transaction. Rows from before a wraparound seem later still.
_WRITTEN_NOW = "age(xmin) BETWEEN -1000000 AND 0"


class _Written(Struct, frozen=True):
    """How many rows were written, and what came to light in writing them."""

    rows: int
    repeated_keys: list[list[int]] = []
    early_child: EarlyChild | None = None


class Merger:
    """Merges one load's rows. `unchecked` holds the batches whose values PostgreSQL has not read yet."""

    def __init__(
        self, job: LoadJob, incoming: IncomingRows, origins: RowOrigins, removals: Removals, unchecked: list[Batch]
    ) -> None:
        self._job = job
        self._database = job.database
        self._table = job.table
        self._sql = job.sql
        self._explainer = job.explainer
        self._origins = origins
        self._removals = removals
        self._unchecked = unchecked
        self._removal_sql = RemovalSql(job.load, job.sql)
        self._source_with_outdated = incoming.relation(incoming.rows)
        # These three leave out the rows that turn out to be outdated.
        self._incoming = incoming
        self._source = self._source_with_outdated
        self._size = len(incoming.rows)
        self._matched = 0  # rows whose key is stored
        self._changed = 0  # those of them that differ from their row

    def match(self) -> Matches:
        """Delete the rows that are marked as deleted, leave out the outdated ones, and find those that share a key."""
        job = self._job
        if self._table.has_deferrable_checks and job.commits_each_row:
            self._database.execute(CHECK_CONSTRAINTS)
        self._check_selectors()
        for markers in self._removals.markers:
            job.delete(self._removal_sql.delete_marked_sql(markers), "deleted")
        if not self._sql.knows_keys:
            return Matches([], self._read_incoming, self._read_stored)
        self._leave_out(self._removal_sql.superseded_rows_sql(self._source, self._removals))
        self._source_with_outdated = self._source  # so that `replace` deletes what only a superseded parent brings
        self._leave_out(self._removal_sql.outdated_rows_sql(self._source, self._removals))
        groups = self._repeated_keys()
        self._count_matches(groups)
        return Matches(groups, self._read_incoming, self._read_stored)

    def merge(self, groups: list[list[int]]) -> Merged:
        """Write the rows, and delete those that `replace` has not brought. `groups` are the repeated keys."""
        job = self._job
        # Rows that are gone make way for new ones, unless a row that stays may still refer to them.
        # A trigger may change a new row's key, which would then look gone too.
        deletes_last = self._table.refers_to_itself and not self._table.has_row_triggers
        if job.load.replaces:
            self._delete_keyless_rows()
        if job.load.replaces and not deletes_last:
            self._delete_missing_rows()
        written = self._write_row_by_row(groups) if self._must_go_row_by_row(groups) else self._write_in_bulk(groups)
        if job.load.replaces and deletes_last:
            self._delete_missing_rows()
        if self._table.has_deferrable_checks and (error := job.refusal(CHECK_CONSTRAINTS)):
            self._check_parents(error)
            raise error
        added = max(written.rows - self._matched, 0)
        stored = Stored(written.rows, added=added, changed=self._changed, deleted=job.deleted)
        written_sql = self._written_sql() if job.load.needs_written_sql else None
        return Merged(stored, written.repeated_keys, written.early_child, written_sql)

    def _query(self, query: str) -> list[Row]:
        """Run a query on the incoming rows. It may be the first to read a bad value, which it then explains."""
        rows: list[Row] = []
        if error := try_in_savepoint(self._database, lambda: rows.extend(self._database.execute(query))):
            self._explainer.check_values(self._unchecked)
            raise error
        return rows

    def _check_selectors(self) -> None:
        removals = self._removals
        for selectors in (*removals.markers, removals.scopes):
            if selectors:
                self._explainer.check_values([selectors.batch], selectors.columns)

    def _leave_out(self, query: str) -> None:
        """Leave out the incoming rows whose numbers a query gives. An empty query gives none."""
        outdated = [number for (number,) in self._query(query)] if query else []
        if outdated:
            self._incoming = RemainingRows(self._incoming, outdated)
            self._source = self._incoming.relation(self._incoming.rows)
            self._size -= len(outdated)

    def _repeated_keys(self) -> list[list[int]]:
        if self._keys_plainly_differ():
            return []
        groups = sorted(sorted(rows) for (rows,) in self._query(self._sql.repeated_keys_sql(self._source)))
        if groups:
            self._explainer.check_values(self._unchecked)
        return groups

    def _count_matches(self, groups: list[list[int]]) -> None:
        overwritten = [row for group in groups for row in group[:-1]]
        where = f"NOT {is_among(overwritten)}" if overwritten else ALL_ROWS
        query = self._sql.count_matches_sql(self._source, where, is_unique=self._job.key_is_unique)
        ((self._matched, self._changed),) = self._query(query)

    def _keys_plainly_differ(self) -> bool:
        """Whether no key repeats, as far as can be seen without asking: a few rows with a whole number as key."""
        if len(self._unchecked) != 1:
            return False
        batch = self._unchecked[0]
        for column, values in zip(self._job.load.value_columns, batch.columns, strict=True):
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
        targets = [self._table.columns[name] for name in values]
        selected = ", ".join(target.select_sql(values[target.name]) for target in targets)
        found = self._query(f"SELECT {selected}, {NUMBER} FROM {source} WHERE {is_among(rows)}")
        return dict(zip((row[-1] for row in found), parse_rows(targets, found), strict=True))

    @cached_property
    def _scope(self) -> str:
        return self._removal_sql.scope_condition(self._removals.scopes)

    def _delete_keyless_rows(self) -> None:
        self._explainer.check_values(self._unchecked)
        if self._sql.knows_keys:
            self._job.delete(self._sql.delete_keyless_sql(self._scope))
        elif self._job.load.within:  # without it, the table was emptied before the rows were read
            self._job.delete(f"DELETE FROM {self._sql.table} t WHERE {self._scope}")

    def _delete_missing_rows(self) -> None:
        if not self._sql.knows_keys:
            return
        self._job.delete(self._sql.delete_missing_sql(self._source_with_outdated, self._scope))
        if self._table.is_table and not self._job.key_is_unique:
            self._job.delete(self._sql.delete_duplicates_sql(self._scope))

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

    @property
    def _finds_a_row_quickly(self) -> bool:
        key = self._sql.key
        if not key or self._sql.on_constraint or len(self._incoming.rows) <= FEW_ROWS:
            return True
        return self._job.key_is_unique or any(set(index.columns) == set(key) for index in self._table.indexes)

    def _must_go_row_by_row(self, groups: list[list[int]]) -> bool:
        if not self._finds_a_row_quickly:
            return False
        if self._job.order_matters or (self._sql.key and not self._sql.knows_keys):
            return True
        # ON CONFLICT keeps the order of rows with different keys, but an UPDATE and an INSERT do not.
        keeps_order = not self._sql.key or (self._sql.on_constraint and not groups)
        return self._has_another_key and not keeps_order

    @property
    def _has_another_key(self) -> bool:
        """Whether one row may take a unique value that another gives up."""
        updated = set(self._sql.updated) - set(self._sql.key)
        return any(updated.intersection(index.columns) for index in self._table.unique_indexes)

    def _write_row_by_row(self, groups: list[list[int]]) -> _Written:
        statement_for = partial(self._sql.row_by_row_sql, where=ALL_ROWS)
        if error := self._job.refusal(statement_for(self._source)):
            constraint = self._explainer.own_foreign_key(error)
            if constraint and constraint.parent == self._table.oid:
                return self._write_with_early_child(groups, error)
            self._explain(error, statement_for)
        count, repeated_keys = self._database.execute(LOOP_RESULT).fetchall()[0][0]
        if self._sql.loop_reports_keys:
            return _Written(int(count) - _repeats_in(repeated_keys), sorted(repeated_keys))
        distinct = self._size - _repeats_in(groups)
        if self._sql.key and not self._sql.updated:  # a row that is there already is not written
            return _Written(distinct)
        return _Written(min(int(count), distinct))

    def _write_in_bulk(self, groups: list[list[int]]) -> _Written:
        """Write the rows as a set. One statement cannot touch a row twice, so repeats of a key come after."""
        repeats = [row for group in groups for row in group[1:]]
        where = f"NOT {is_among(repeats)}" if repeats else ALL_ROWS
        if self._skips_stored_rows:
            where += f" AND {self._sql.is_not_stored}"
        self._apply(partial(self._sql.bulk_merge_sql, where=where))
        if repeats and (self._finds_a_row_quickly or self._job.order_matters):
            self._apply(partial(self._sql.row_by_row_sql, where=is_among(repeats)))
        elif repeats:
            self._apply(partial(self._sql.bulk_merge_sql, where=is_among(group[-1] for group in groups)))
        return _Written(self._size - len(repeats))

    @property
    def _skips_stored_rows(self) -> bool:
        """Whether many rows are there as they came, and nothing would notice that they are not written again."""
        has_expressions = len(self._sql.fields) < len(self._sql.values)
        return self._matched - self._changed > _MANY_UNCHANGED and self._table.stores_all and not has_expressions

    def _write_with_early_child(self, groups: list[list[int]], error: psycopg.Error) -> _Written:
        """Write in bulk after a row has lacked its parent. If that passes, then the parent only came later."""
        written = self._write_in_bulk(groups)
        row = self._explainer.find_orphan(self._incoming, error)
        return _Written(written.rows, early_child=EarlyChild(error.diag.constraint_name or "", row))

    def _apply(self, statement_for: StatementFor) -> None:
        if error := self._job.refusal(statement_for(self._source)):
            self._explain(error, statement_for)

    def _explain(self, error: psycopg.Error, statement_for: StatementFor) -> None:
        """Raise for the first row that is refused. Return where the rows have passed after all, in smaller parts."""
        self._explainer.check_values(self._unchecked)
        self._check_parents(error)

        orphaned: list[range] = []

        def refusal(rows: range) -> psycopg.Error | None:
            own_error = self._job.refusal(statement_for(self._incoming.relation(rows)))
            if isinstance(own_error, errors.ForeignKeyViolation):  # its parent may be in a later part
                orphaned.append(rows)
                return None
            return own_error

        if refused := find_refused_row(self._incoming.rows, refusal):
            raise self._explainer.bad_row(self._incoming, self._origins, *refused)
        if orphaned:
            raise error

    def _check_parents(self, error: psycopg.Error) -> None:
        if isinstance(error, errors.ForeignKeyViolation):
            raise self._explainer.missing_parent(self._incoming, self._origins, error)


def _repeats_in(groups: list[list[int]]) -> int:
    return sum(map(len, groups)) - len(groups)
