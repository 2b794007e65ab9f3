"""Merging incoming rows: all at once, unless something could tell that from one by one."""

from collections.abc import Callable
from functools import partial

import psycopg

from pytest_haulwork.columns.numbers import INT
from pytest_haulwork.tables.incoming import NUMBER, Incoming, field_of
from pytest_haulwork.tables.job import CHECK_CONSTRAINTS, FEW_ROWS, Job
from pytest_haulwork.tables.mergesql import ALL_ROWS, LOOP_RESULT, among
from pytest_haulwork.tables.refusals import FOREIGN_KEY
from pytest_haulwork.tables.statements import first_refused, parsed, refusal_of
from pytest_haulwork.tables.table import Batch, Origins, Row

StatementFor = Callable[[str], str]  # the SQL that merges the rows of a relation


class Merger:
    """Merges the rows that have come. `unchecked` holds those whose values PostgreSQL has not read yet."""

    def __init__(self, job: Job, incoming: Incoming, origins: Origins, unchecked: list[Batch]) -> None:
        self._job = job
        self._database = job.database
        self._table = job.table
        self._sql = job.sql
        self._blame = job.blame
        self._incoming = incoming
        self._origins = origins
        self._unchecked = unchecked
        self._everything = incoming.relation(incoming.rows)

    def run(self) -> int:
        """Gives the number of rows stored."""
        groups = self._repeated_keys()
        replaces = self._job.load.strategy == "replace" and self._sql.knows_keys
        is_deferrable = any(constraint.is_deferrable for constraint in self._table.constraints.values())
        if is_deferrable and self._job.commits_each_row:
            self._database.execute(CHECK_CONSTRAINTS)
        # Rows that are gone make way for new ones, unless a row that stays may still refer to them.
        # A trigger may change a new row's key, which would then look gone too.
        deletes_last = replaces and self._table.refers_to_itself and not self._table.has_row_triggers
        if replaces:
            self._blame.check_values(self._unchecked)
            self._job.delete(self._sql.delete_keyless())
        if replaces and not deletes_last:
            self._delete_what_is_gone()
        stored = self._one_by_one(groups) if self._goes_one_by_one(groups) else self._at_once(groups)
        if deletes_last:
            self._delete_what_is_gone()
        if is_deferrable and (error := self._job.refusal(CHECK_CONSTRAINTS)):
            self._check_parents(error)
            raise error
        return stored

    def _repeated_keys(self) -> list[list[int]]:
        if not self._sql.knows_keys or self._keys_plainly_differ():
            return []
        groups: list[list[int]] = []

        def find() -> None:
            cursor = self._database.execute(self._sql.repeated_keys(self._everything))
            groups.extend(sorted(rows) for (rows,) in cursor.fetchall())

        if error := refusal_of(self._database, find):
            self._blame.check_values(self._unchecked)
            raise error
        if groups:
            self._blame.check_values(self._unchecked)
        self._tell_of(groups)
        return groups

    def _keys_plainly_differ(self) -> bool:
        """Saves asking PostgreSQL, in the usual case of a few rows with a whole number for a key."""
        if len(self._unchecked) != 1:
            return False
        batch = self._unchecked[0]
        for column, values in zip(self._job.load.value_columns, batch.columns, strict=True):
            is_exact = column.type.converter is INT and self._table.columns[column.name].kind is INT
            if is_exact and column.name in self._sql.key and not column.type.is_array:
                return len(set(values)) == batch.size
        return batch.size == 1

    def _tell_of(self, groups: list[list[int]]) -> None:
        if groups:
            self._job.watcher.keys_repeat(sorted(groups), self._read)

    def _read(self, rows: list[int]) -> dict[int, Row]:
        targets = [self._table.columns[column.name] for column in self._job.load.value_columns]
        selected = [target.selected(field_of(place)) for place, target in enumerate(targets)]
        query = f"SELECT {', '.join(selected)} FROM {self._everything} WHERE {among(rows)} ORDER BY {NUMBER}"
        return dict(zip(sorted(rows), parsed(targets, self._database.execute(query).fetchall()), strict=False))

    def _delete_what_is_gone(self) -> None:
        self._job.delete(self._sql.delete_all_but(self._everything))
        if self._table.is_table and not self._job.key_is_unique:
            self._job.delete(self._sql.delete_doubles())

    @property
    def _finds_a_row_quickly(self) -> bool:
        key = self._sql.key
        if not key or self._sql.on_constraint or len(self._incoming.rows) <= FEW_ROWS:
            return True
        return self._job.key_is_unique or any(set(index.columns) == set(key) for index in self._table.indexes)

    def _goes_one_by_one(self, groups: list[list[int]]) -> bool:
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
        return any(index.is_unique and updated.intersection(index.columns) for index in self._table.indexes)

    def _one_by_one(self, groups: list[list[int]]) -> int:
        statement_for = partial(self._sql.one_by_one, chosen=ALL_ROWS)
        if error := self._job.refusal(statement_for(self._everything)):
            constraint = self._blame.own_foreign_key(error)
            if constraint and constraint.refers_to_own_table:
                return self._with_children_first(groups, error)
            self._explain(error, statement_for)
        written, met = self._database.execute(LOOP_RESULT).fetchall()[0][0]
        if self._sql.loop_tells_keys:
            self._tell_of(met)
            return int(written) - _repeats_in(met)
        distinct = len(self._incoming.rows) - _repeats_in(groups)
        if self._sql.key and not self._sql.updated:  # a row that is there already is not written
            return distinct
        return min(int(written), distinct)

    def _at_once(self, groups: list[list[int]]) -> int:
        """One statement cannot touch a row twice, so the rows that repeat a key follow the others."""
        repeats = [row for group in groups for row in group[1:]]
        self._apply(partial(self._sql.at_once, chosen=f"NOT {among(repeats)}" if repeats else ALL_ROWS))
        if repeats and (self._finds_a_row_quickly or self._job.order_matters):
            self._apply(partial(self._sql.one_by_one, chosen=among(repeats)))
        elif repeats:
            self._apply(partial(self._sql.at_once, chosen=among(group[-1] for group in groups)))
        return len(self._incoming.rows) - len(repeats)

    def _with_children_first(self, groups: list[list[int]], error: psycopg.Error) -> int:
        """A row lacked its parent. If all pass at once, then that parent only came later."""
        stored = self._at_once(groups)
        row = self._blame.orphan_of(self._incoming, error)
        self._job.watcher.child_came_first(error.diag.constraint_name or "", row)
        return stored

    def _apply(self, statement_for: StatementFor) -> None:
        if error := self._job.refusal(statement_for(self._everything)):
            self._explain(error, statement_for)

    def _explain(self, error: psycopg.Error, statement_for: StatementFor) -> None:
        """Raises for the first row that is refused. Returns where the rows have passed after all, in smaller parts."""
        self._blame.check_values(self._unchecked)
        self._check_parents(error)

        orphaned: list[range] = []

        def refusal(rows: range) -> psycopg.Error | None:
            own_error = self._job.refusal(statement_for(self._incoming.relation(rows)))
            if own_error and own_error.sqlstate == FOREIGN_KEY:  # its parent may be in a later part
                orphaned.append(rows)
                return None
            return own_error

        if refused := first_refused(self._incoming.rows, refusal):
            raise self._blame.bad_row(self._incoming, self._origins, *refused)
        if orphaned:
            raise error

    def _check_parents(self, error: psycopg.Error) -> None:
        if error.sqlstate == FOREIGN_KEY:
            raise self._blame.missing_parent(self._incoming, self._origins, error)


def _repeats_in(groups: list[list[int]]) -> int:
    return sum(map(len, groups)) - len(groups)
