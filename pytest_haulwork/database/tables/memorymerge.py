"""Merging rows into the in-process table, with the same result as `merging.py` has in PostgreSQL."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from pytest_haulwork.core import jsontext
from pytest_haulwork.database.tables.table import (
    Doubt,
    Layout,
    Load,
    Markers,
    Matches,
    Removals,
    Row,
    Selectors,
    Stored,
    TableColumn,
    apply_to_items,
)
from pytest_haulwork.definitions.columns.kind import DoubtfulValue
from pytest_haulwork.definitions.columns.moments import TIMESTAMPTZ
from pytest_haulwork.definitions.columns.texts import TEXT

Cells = dict[str, list[Any]]  # rows as the in-process table holds them: a list for each column
Version = tuple[Any, ...]  # the value of `newest`; empty for a NULL, which is earlier than any


class MemoryMerger:
    """Merges one load. It leaves the result in `table`, and changes no list that it was given."""

    def __init__(self, load: Load, layout: Layout, stored: Cells, incoming: Cells) -> None:
        self.table = stored
        self._load = load
        self._targets = layout.columns
        self._key = layout.key
        self._incoming = incoming
        self._keys = self._keys_in(incoming)
        self._rows: Sequence[int] = range(len(self._keys))  # the incoming rows that are not outdated
        self._brought: Sequence[int] = self._rows  # those whose keys `replace` keeps
        self._index_of_key: dict[Any, int] = {}  # the index in the table of each key
        self._deleted = 0

    def match(self, removals: Removals) -> Matches:
        """Delete the rows that must go, leave out the outdated ones, and find those that share a key."""
        if removals.scopes and removals.scope_is_one_parent:
            self._leave_out_superseded(removals.scopes)
        for markers in removals.markers:
            self._apply_markers(markers)
        within = self._current_scopes(removals.scopes) if removals.scopes else set()
        if self._load.replaces:
            self._delete_missing_rows(within)
        self._index_of_key = {key: row for row, key in enumerate(self._keys_in(self.table)) if key is not None}
        if self._load.newest or self._load.is_late:
            self._leave_out_outdated()
        return Matches(self._repeated_keys(), self._read_incoming, self._read_stored)

    def merge(self, groups: list[list[int]]) -> Stored:
        """Add and update the rows. `groups` are the repeated keys, of which the last row counts."""
        overwritten = {row for group in groups for row in group[:-1]}
        added = []
        updates = []
        for row in self._rows:
            if row in overwritten:
                continue
            if self._keys[row] in self._index_of_key:
                updates.append((self._index_of_key[self._keys[row]], row))
            else:
                added.append(row)
        new = self._incoming if len(added) == len(self._keys) else _pick_rows(self._incoming, added)
        self.table = {name: values + new.get(name, [None] * len(added)) for name, values in self.table.items()}
        changed = self._update(updates)
        return Stored(len(added) + len(updates), added=len(added), changed=changed, deleted=self._deleted)

    def _keys_in(self, cells: Cells) -> list[Any]:
        """Return the key of each row; None for one that holds a NULL, and so matches no other."""
        if not self._key:
            return [None] * _size_of(cells)
        if len(self._key) == 1:
            return cells[self._key[0]]
        return [None if None in key else key for key in _tuples_of(cells, self._key)]

    def _versions_in(self, cells: Cells) -> list[Version]:
        name = self._load.newest
        if name is None or name not in cells:
            return [()] * _size_of(cells)
        column = next(column for column in self._load.columns if column.name == name)
        values = cells[name]
        if self._targets[name].kind is TEXT:
            try:
                values = TIMESTAMPTZ.store(values, self._targets[name])
            except DoubtfulValue as doubtful:
                raise Doubt(column, values[doubtful.index]) from None
        for value in values:
            if isinstance(value, str) or value != value:  # a year beyond Python's, or NaN
                raise Doubt(column, str(value))
        return [() if value is None else (value,) for value in values]

    def _apply_markers(self, markers: Markers) -> None:
        """Delete the stored rows that the markers pick, and leave out the incoming ones that they follow."""
        cells = to_cells(self._targets, markers)
        names = [name for name in self._key if name in cells]
        marks: dict[Row, list[tuple[Version, int]]] = {}
        marked_keys = _tuples_of(cells, names)
        for key, version, rows_before in zip(marked_keys, self._versions_in(cells), markers.rows_before, strict=True):
            if None not in key:
                marks.setdefault(key, []).append((version, rows_before))

        def deletes_stored(key: Row, version: Version) -> bool:
            return any(marked >= version if marked else not self._load.is_late for marked, _ in marks.get(key, ()))

        def follows(row: int, key: Row, version: Version) -> bool:
            """Whether a marker is later than the row. Without a version, or with the row's own, their order decides."""
            return any((marked or version, before) > (version, row) for marked, before in marks.get(key, ()))

        self._delete(list(map(deletes_stored, _tuples_of(self.table, names), self._versions_in(self.table))))
        keys = _tuples_of(self._incoming, names)
        versions = self._versions_in(self._incoming)
        self._rows = [row for row in self._rows if not follows(row, keys[row], versions[row])]

    def _leave_out_superseded(self, scopes: Selectors) -> None:
        """Forget the children of a parent's version if a later version has come in the same read."""
        latest = self._latest_by_scope(to_cells(self._targets, scopes))
        own = _tuples_of(self._incoming, self._load.within)
        versions = self._versions_in(self._incoming)
        self._rows = [row for row in self._rows if versions[row] >= latest.get(own[row], ())]
        self._brought = self._rows

    def _current_scopes(self, scopes: Selectors) -> set[Row]:
        """Return the parents to replace. One that is older than its stored rows is left out, with its children."""
        cells = to_cells(self._targets, scopes)
        incoming = self._latest_by_scope(cells)
        if self._load.newest not in cells:
            return set(incoming)
        stored = self._latest_by_scope(self.table)
        current = {scope for scope, version in incoming.items() if version >= stored.get(scope, ())}
        own = _tuples_of(self._incoming, self._load.within)
        self._rows = [row for row in self._rows if own[row] in current]
        return current

    def _latest_by_scope(self, cells: Cells) -> dict[Row, Version]:
        latest: dict[Row, Version] = {}
        for scope, version in zip(_tuples_of(cells, self._load.within), self._versions_in(cells), strict=True):
            latest[scope] = max(latest.get(scope, ()), version)
        return latest

    def _delete_missing_rows(self, within: set[Row]) -> None:
        incoming = {self._keys[row] for row in self._brought} - {None}
        is_gone = [key not in incoming for key in self._keys_in(self.table)]
        if names := self._load.within:
            is_gone = [
                gone and scope in within for gone, scope in zip(is_gone, _tuples_of(self.table, names), strict=True)
            ]
        self._delete(is_gone)

    def _delete(self, is_gone: list[bool]) -> None:
        self._deleted += sum(is_gone)
        self.table = _pick_rows(self.table, [row for row, gone in enumerate(is_gone) if not gone])

    def _leave_out_outdated(self) -> None:
        if self._load.keeps_stored_rows:
            self._rows = [row for row in self._rows if self._keys[row] not in self._index_of_key]
            return
        versions = self._versions_in(self._incoming)
        latest = dict(zip(self._keys_in(self.table), self._versions_in(self.table), strict=True))
        for key, version in zip(self._keys, versions, strict=True):
            latest[key] = max(latest.get(key, ()), version)
        latest[None] = ()
        self._rows = [row for row in self._rows if versions[row] >= latest[self._keys[row]]]

    def _repeated_keys(self) -> list[list[int]]:
        """Return the rows of each key that comes more than once."""
        if not self._key or len(set(self._keys)) == len(self._keys):
            return []
        rows_of: dict[Any, list[int]] = {}
        for row in self._rows:
            rows_of.setdefault(self._keys[row], []).append(row)
        rows_of.pop(None, None)
        return [rows for rows in rows_of.values() if len(rows) > 1]

    def _read_incoming(self, rows: Sequence[int], names: Sequence[str]) -> dict[int, Row]:
        current = set(self._rows)
        rows = [row for row in rows if row in current]
        return dict(zip(rows, self._rows_from(self._incoming, rows, names), strict=True))

    def _read_stored(self, rows: Sequence[int], names: Sequence[str]) -> dict[int, Row]:
        if not self._index_of_key:
            return {}
        current = set(self._rows)
        matched = [row for row in rows if row in current and self._keys[row] in self._index_of_key]
        indexes = [self._index_of_key[self._keys[row]] for row in matched]
        return dict(zip(matched, self._rows_from(self.table, indexes, names), strict=True))

    def _rows_from(self, cells: Cells, rows: Sequence[int], names: Sequence[str]) -> list[Row]:
        return to_rows(self._targets, _pick_rows({name: cells[name] for name in names}, rows), names)

    def _update(self, updates: list[tuple[int, int]]) -> int:
        """Overwrite stored rows with incoming ones, and return how many have changed."""
        changed = set()
        for name in self._incoming.keys() - self._key:
            stored = self.table[name]
            for index, row in updates:
                value = self._incoming[name][row]
                if value != stored[index] and not self._is_same_jsonb(name, value, stored[index]):
                    changed.add(index)
                stored[index] = value
        return len(changed)

    def _is_same_jsonb(self, name: str, one: Any, other: Any) -> bool:
        if self._targets[name].base != "jsonb":
            return False
        first, second = to_rows(self._targets, {name: [one, other]}, [name])
        return bool(jsontext.frozen(first[0]) == jsontext.frozen(second[0]))


def to_cells(targets: dict[str, TableColumn], rows: Selectors) -> Cells:
    """Return converted values as the in-process table keeps them. Raises Doubt."""
    cells = {}
    for column, values in zip(rows.columns, rows.batch.columns, strict=True):
        target = targets[column.name]
        try:
            cells[column.name] = list(apply_to_items(target, partial(target.kind.store, target=target), values))
        except DoubtfulValue as doubtful:
            value = column.type.converter.unconverted(values[doubtful.index])
            raise Doubt(column, value, rows.batch.origins.describe(doubtful.index)) from None
    return cells


def to_rows(targets: dict[str, TableColumn], cells: Cells, names: Sequence[str]) -> list[Row]:
    """Return rows of the named columns, as PostgreSQL's table would give them."""
    columns = [apply_to_items(targets[name], targets[name].kind.restore, cells[name]) for name in names]
    return list(zip(*columns, strict=True))


def _pick_rows(cells: Cells, rows: Sequence[int]) -> Cells:
    return {name: [values[row] for row in rows] for name, values in cells.items()}


def _tuples_of(cells: Cells, names: Sequence[str]) -> list[Row]:
    """Return what each row has in the named columns."""
    return list(zip(*(cells[name] for name in names), strict=True))


def _size_of(cells: Cells) -> int:
    return len(next(iter(cells.values()), ()))
