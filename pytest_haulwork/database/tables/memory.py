"""The table that only `cols` and `pkcols` describe: its DDL, and its stand-in in the process for a task without SQL.

A load into that has the same result as `merging.py` has in PostgreSQL. It refuses no value: where it is not sure what
PostgreSQL would store, it raises Doubt.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from pytest_haulwork.core import jsontext
from pytest_haulwork.database.sql.names import quoted, quoted_table
from pytest_haulwork.database.sql.scripts import Script
from pytest_haulwork.database.tables.table import (
    ROWS_IN_A_PART,
    Batch,
    Doubt,
    Layout,
    Load,
    Markers,
    Matches,
    Merged,
    R,
    Row,
    Selectors,
    Staged,
    Stored,
    Table,
    TableColumn,
    apply_to_items,
)
from pytest_haulwork.definitions.actions import Column
from pytest_haulwork.definitions.columns.kind import DoubtfulValue
from pytest_haulwork.definitions.columns.moments import TIMESTAMPTZ
from pytest_haulwork.definitions.columns.numbers import DECIMAL
from pytest_haulwork.definitions.columns.texts import TEXT
from pytest_haulwork.definitions.task import Task

Cells = dict[str, list[Any]]  # rows as the in-process table holds them: a list for each column
Version = tuple[Any, ...]  # the value of `newest`; empty for a NULL, which is earlier than any

# Below these, PostgreSQL has room for any row and any key.
_FEW_COLUMNS = 300
_FEW_KEY_COLUMNS = 32
_SHORT_KEY = 500  # characters


def key_of(task: Task) -> tuple[str, ...]:
    """Return the table's unique key, which is the first `pkcols` that rows are merged on."""
    return next((load.keys for load in task.loads if load.keys and load.strategy != "append"), ())


def columns_of(task: Task) -> dict[str, Column]:
    """Return the table's columns. Where several actions list one, the first decides."""
    columns: dict[str, Column] = {}
    for load in task.loads:
        for column in load.columns:
            columns.setdefault(column.name, column)
    return columns


def table_from_cols(task: Task) -> Script | None:
    """Return the table's DDL, in which each line is blamed on the line of the definition that it comes from."""
    columns = columns_of(task).values()
    if not columns:
        return None
    action_line = task.loads[0].where.line
    parts = [f"{quoted(column.name)} {column.type.sql}" for column in columns]
    lines = [action_line, *(column.source.at("type").line for column in columns)]
    if key := key_of(task):
        parts.append(f"CONSTRAINT {quoted(task.constraint)} UNIQUE ({', '.join(map(quoted, key))})")
        lines.append(action_line)
    body = ",\n".join(part.replace("\n", " ") for part in parts)
    return Script(task.source.file, f"CREATE TABLE IF NOT EXISTS {quoted_table(task)} (\n{body})", tuple(lines))


def fits_in_memory(task: Task) -> bool:
    """Whether the in-process table would store the task's usual rows as PostgreSQL does."""
    key = key_of(task)
    first = columns_of(task)
    if len(first) > _FEW_COLUMNS or len(key) > _FEW_KEY_COLUMNS:
        return False
    for load in task.loads:
        names = {column.name for column in load.columns}
        if key and (load.strategy == "append" or load.keys != key or not names.issuperset(key)):
            return False
        for column in load.columns:
            declared = column.type
            if not declared.fits_in_process or declared.sql != first[column.name].type.sql:
                return False
            is_compared = column.name in key or column.name in load.within
            if is_compared and (declared.is_array or not declared.kind.can_be_key):
                return False
    return True


class MemoryTable(Table):
    """A table that is held in the process, for a task that `fits_in_memory`."""

    def __init__(self, task: Task) -> None:
        self._columns: dict[str, TableColumn] = {}
        for name, column in columns_of(task).items():
            declared = column.type
            self._columns[name] = TableColumn(
                name, declared.sql, declared.base, declared.is_array, declared.length, reads_month_first=True
            )
        self._key = key_of(task)
        self._values: Cells = {name: [] for name in self._columns}

    def columns(self) -> dict[str, TableColumn]:
        return self._columns

    def limits(self) -> dict[str, str]:
        return {}

    def is_empty(self) -> bool:
        return not self.count()

    def count(self) -> int:
        return _size_of(self._values)

    def rows(self, names: Sequence[str], limit: int | None = None) -> list[Row]:
        return _to_rows(self._columns, {name: self._values[name][:limit] for name in names}, names)

    def parts(self, columns: Sequence[TableColumn]) -> Iterator[list[Row]]:
        names = [column.name for column in columns]
        for start in range(0, self.count(), ROWS_IN_A_PART):
            cells = {name: self._values[name][start : start + ROWS_IN_A_PART] for name in names}
            yield _to_rows(self._columns, cells, names)

    def stored(self) -> Cells:
        """Return the values by column, in forms that PostgreSQL takes as parameters."""
        return self._values

    @contextmanager
    def stage(self, load: Load, new_reader: Callable[[Layout], R]) -> Iterator[Staged[R]]:
        layout = Layout(self._columns, self._key, has_constraint=bool(self._key))
        staged = _MemoryLoad(load, layout, new_reader, self._values)
        yield staged
        self._values = staged.table


class _MemoryLoad(Staged[R]):
    """A load on its way into the in-process table. It leaves the result in `table`, and changes no stored list."""

    _incoming: Cells
    _keys: list[Any]  # of the incoming rows
    _rows: Sequence[int]  # the incoming rows that are not outdated
    _index_of_key: dict[Any, int]  # where in the table each key is

    def __init__(self, load: Load, layout: Layout, new_reader: Callable[[Layout], R], table: Cells) -> None:
        super().__init__(load, layout, new_reader)
        self.table = table
        self._targets = layout.columns
        self._key = layout.key
        self._batch = Batch.empty(len(load.columns))
        self._deleted = 0

    def read(self) -> None:
        self.reading = self._start_reading()
        for batch in self.reading:
            self._batch.extend(batch)

    def _find_matches(self) -> Matches:
        """Delete the rows that must go, leave out the outdated ones, and find those that share a key."""
        removals = self.reading.removals
        self._incoming = self._to_cells(Selectors(self.load.columns, self._batch))
        self._check_key_length()
        self._keys = self._keys_in(self._incoming)
        self._rows = range(len(self._keys))
        if removals.scopes and removals.scope_is_one_parent:
            self._leave_out_superseded(removals.scopes)
        brought = self._rows  # `replace` keeps their keys, even if they turn out to be outdated
        for markers in removals.markers:
            self._apply_markers(markers)
        within = self._current_scopes(removals.scopes) if removals.scopes else set()
        if self.load.replaces:
            self._delete_missing_rows(brought, within)
        self._index_of_key = {key: row for row, key in enumerate(self._keys_in(self.table)) if key is not None}
        if self.load.newest or self.load.is_late:
            self._leave_out_outdated()
        return Matches(self._repeated_keys(), self._read_incoming, self._read_stored)

    def merge(self) -> Merged:
        overwritten = {row for group in self.match().repeated_keys for row in group[:-1]}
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
        return Merged(Stored(len(added) + len(updates), added=len(added), changed=changed, deleted=self._deleted))

    def _to_cells(self, rows: Selectors) -> Cells:
        """Return converted values as the in-process table keeps them. Raises Doubt."""
        cells = {}
        for column, values in zip(rows.columns, rows.batch.columns, strict=True):
            target = self._targets[column.name]
            try:
                cells[column.name] = list(apply_to_items(target, partial(target.kind.store, target=target), values))
            except DoubtfulValue as doubtful:
                value = column.type.converter.unconverted(values[doubtful.index])
                raise Doubt(column, value, rows.batch.origins.describe(doubtful.index)) from None
        return cells

    def _check_key_length(self) -> None:
        """Raise Doubt for a key that may be too long for PostgreSQL's index."""
        unsized = [one for one in self.load.columns if one.name in self._key and one.type.kind in (TEXT, DECIMAL)]
        for column in unsized:
            texts = self._incoming[column.name]
            if column.type.kind is not TEXT or None in texts:
                texts = list(map(str, texts))
            longest = max(texts, key=len, default="")
            if len(longest) * len(unsized) > _SHORT_KEY:
                raise Doubt(column, longest, self._batch.origins.describe(texts.index(longest)))

    def _keys_in(self, cells: Cells) -> list[Any]:
        """Return the key of each row; None for one that holds a NULL, and so matches no other."""
        if not self._key:
            return [None] * _size_of(cells)
        if len(self._key) == 1:
            return cells[self._key[0]]
        return [None if None in key else key for key in _tuples_of(cells, self._key)]

    def _versions_in(self, cells: Cells) -> list[Version]:
        name = self.load.newest
        if name is None or name not in cells:
            return [()] * _size_of(cells)
        column = next(column for column in self.load.columns if column.name == name)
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
        cells = self._to_cells(markers)
        names = [name for name in self._key if name in cells]
        marks: dict[Row, list[tuple[Version, int]]] = {}
        marked_keys = _tuples_of(cells, names)
        for key, version, rows_before in zip(marked_keys, self._versions_in(cells), markers.rows_before, strict=True):
            if None not in key:
                marks.setdefault(key, []).append((version, rows_before))

        def deletes_stored(key: Row, version: Version) -> bool:
            return any(marked >= version if marked else not self.load.is_late for marked, _ in marks.get(key, ()))

        def follows(row: int, key: Row, version: Version) -> bool:
            """Whether a marker is later than the row. Without a version, or with the row's own, their order decides."""
            return any((marked or version, before) > (version, row) for marked, before in marks.get(key, ()))

        self._delete(list(map(deletes_stored, _tuples_of(self.table, names), self._versions_in(self.table))))
        keys = _tuples_of(self._incoming, names)
        versions = self._versions_in(self._incoming)
        self._rows = [row for row in self._rows if not follows(row, keys[row], versions[row])]

    def _leave_out_superseded(self, scopes: Selectors) -> None:
        """Forget the children of a parent's version if a later version has come in the same read."""
        latest = self._latest_by_scope(self._to_cells(scopes))
        own = _tuples_of(self._incoming, self.load.within)
        versions = self._versions_in(self._incoming)
        self._rows = [row for row in self._rows if versions[row] >= latest.get(own[row], ())]

    def _current_scopes(self, scopes: Selectors) -> set[Row]:
        """Return the parents to replace. One that is older than its stored rows is left out, with its children."""
        cells = self._to_cells(scopes)
        incoming = self._latest_by_scope(cells)
        if self.load.newest not in cells:
            return set(incoming)
        stored = self._latest_by_scope(self.table)
        current = {scope for scope, version in incoming.items() if version >= stored.get(scope, ())}
        own = _tuples_of(self._incoming, self.load.within)
        self._rows = [row for row in self._rows if own[row] in current]
        return current

    def _latest_by_scope(self, cells: Cells) -> dict[Row, Version]:
        latest: dict[Row, Version] = {}
        for scope, version in zip(_tuples_of(cells, self.load.within), self._versions_in(cells), strict=True):
            latest[scope] = max(latest.get(scope, ()), version)
        return latest

    def _delete_missing_rows(self, brought: Sequence[int], within: set[Row]) -> None:
        incoming = {self._keys[row] for row in brought} - {None}
        is_gone = [key not in incoming for key in self._keys_in(self.table)]
        if self.load.within:
            scopes = _tuples_of(self.table, self.load.within)
            is_gone = [gone and scope in within for gone, scope in zip(is_gone, scopes, strict=True)]
        self._delete(is_gone)

    def _delete(self, is_gone: list[bool]) -> None:
        self._deleted += sum(is_gone)
        self.table = _pick_rows(self.table, [row for row, gone in enumerate(is_gone) if not gone])

    def _leave_out_outdated(self) -> None:
        if self.load.keeps_stored_rows:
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
        return _to_rows(self._targets, _pick_rows({name: cells[name] for name in names}, rows), names)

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
        first, second = _to_rows(self._targets, {name: [one, other]}, [name])
        return bool(jsontext.frozen(first[0]) == jsontext.frozen(second[0]))


def _to_rows(targets: dict[str, TableColumn], cells: Cells, names: Sequence[str]) -> list[Row]:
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
