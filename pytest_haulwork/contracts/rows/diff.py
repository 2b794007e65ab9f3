"""Comparing two sets of rows, in any order, and showing only what differs."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress, islice, zip_longest
from operator import eq, itemgetter
from typing import Any, NamedTuple

from msgspec import Struct, field

from pytest_haulwork.contracts.rows.cells import (
    UNLISTED,
    as_json_value,
    comparable_rows,
    comparable_written,
    named_column,
    show_cell,
    show_row,
)
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Fault, Position, counted, listing
from pytest_haulwork.database.tables.table import ROWS_IN_A_PART, Row, Table, TableColumn

_MAX_SHOWN = 10
_SHOWN_OF_A_VALUE = 160
_SHOWN_OF_A_LATE_DIFFERENCE = 2000
_MOST_PAIRS_TRIED = 100_000
_TELLING_COLUMNS = 3


class RowPart(NamedTuple):
    """Some rows of one side, and the hashable forms in which they are compared."""

    rows: Sequence[Row]
    forms: Sequence[Row]


class _RowWithForm(NamedTuple):
    """A row, and the hashable form in which it is compared."""

    row: Row
    form: Row


class RowDiff(Struct, eq=False):
    """How the new rows differ from the old: all differences are counted, and the first are kept. True if any."""

    names: Sequence[str]
    key: Sequence[str]
    keep: int | None  # how many rows of each kind, or None for all
    added: int = 0
    removed: int = 0
    changed: int = 0
    columns: Counter[str] = field(default_factory=Counter)  # in how many of the changed rows each one differs
    added_rows: list[Row] = []
    removed_rows: list[Row] = []
    changed_rows: list[tuple[Row, Row]] = []  # old and new
    differing: list[list[int]] = []  # for each changed row, the indexes of the columns that differ

    def __bool__(self) -> bool:
        return bool(self.added or self.removed or self.changed)

    def summary(self) -> str:
        """Return the counts and the changed columns, without any value."""
        counts = {"added": self.added, "removed": self.removed, "changed": self.changed}
        parts: list[str] = []
        for verb, count in counts.items():
            if count:
                parts.append(f"{count:,} {verb}" if parts else f"{counted(count, 'row')} {verb}")
        columns = f" in {listing(name for name in self.names if name in self.columns)}" if self.changed else ""
        return ", ".join(parts) + columns if parts else "no change"

    def examples(self, most: int = 3) -> list[str]:
        """Return a line for each of a few rows, as in `{id: 1} total: 30 → 3000`."""
        lines = []
        for (old, new), indexes in zip(self.changed_rows[:most], self.differing, strict=False):
            changes = [f"{name}: {before} → {after}" for name, before, after in self._changes(old, new, indexes)]
            lines.append(f"{self._show_identity(old, indexes)} {listing(changes, _TELLING_COLUMNS)}".strip())
        lines += [f"removed {self._show_listed_cells(row)}" for row in self.removed_rows[:most]]
        lines += [f"added {self._show_listed_cells(row)}" for row in self.added_rows[:most]]
        return lines[:most]

    def lines(self, old: str = "expected", new: str = "found", most: int = _MAX_SHOWN) -> list[str]:
        """Return the first missing, changed and extra rows in full. `old` and `new` are the words for the sides."""
        removed = self.removed_rows[:most]
        changed = self.changed_rows[:most]
        added = self.added_rows[:most]
        lines = [f"- missing {self._show_listed_cells(row)}" for row in removed]
        for (old_row, new_row), indexes in zip(changed, self.differing, strict=False):
            lines.append(f"~ changed {self._show_identity(new_row, indexes) or 'row'}")
            for name, before, after in self._changes(old_row, new_row, indexes):
                lines.append(f"    {name}: {old} {before}, {new} {after}")
        lines += [f"+ extra   {self._show_listed_cells(row)}" for row in added]
        if hidden := self.removed + self.changed + self.added - len(removed) - len(changed) - len(added):
            lines.append(f"and {hidden:,} more missing, changed or extra rows")
        return lines

    def _show_identity(self, row: Row, differing: list[int]) -> str:
        """Return the key of a changed row, or else its first columns that are the same."""
        indexes = [index for index, name in enumerate(self.names) if name in self.key] or range(len(self.names))
        same = [index for index in indexes if index not in differing][:_TELLING_COLUMNS]
        return show_row([self.names[index] for index in same], [row[index] for index in same]) if same else ""

    def _show_listed_cells(self, row: Row) -> str:
        cells = {name: value for name, value in zip(self.names, row, strict=True) if value is not UNLISTED}
        return show_row(cells, cells.values())

    def _changes(self, old: Row, new: Row, indexes: list[int]) -> Iterator[tuple[str, str, str]]:
        for index in indexes:
            name = self.names[index]
            yield name, *_show_difference(name, old[index], new[index])


def compare_rows(
    names: Sequence[str],
    old: Iterable[RowPart],
    new: Iterable[RowPart],
    key: Sequence[str] = (),
    *,
    keep: int | None = _MAX_SHOWN,
) -> RowDiff:
    """Return how two sets of rows differ. `keep` is how many rows of each kind to keep, or None for all.

    Two rows are one changed row if they share the key or, without a key, most of their values. The sides are read
    in step, and only the rows that have no equal yet are held in memory.
    """
    removed, added = _drop_equal_rows(old, new)
    return _pair_and_count(RowDiff(list(names), key, keep), removed, added, key)


def stored_parts(table: Table, columns: list[TableColumn]) -> Iterator[RowPart]:
    for rows in table.parts(columns):
        yield RowPart(rows, comparable_rows(columns, rows))


def diff_rows(
    table: Table, expected: Sequence[dict[str, Any]], key: Sequence[str], where: Position, keep: int | None = _MAX_SHOWN
) -> tuple[RowDiff, int | None]:
    """Compare a table with the expected rows, each on the columns that it lists. `keep` is as for `compare_rows`.

    Return the differences, and the index of the first expected row that the table lacks.
    """
    known = table.columns()
    if expected and not known:
        raise Fault(where, "rows are expected, but the task has no table", "add a `json` action")
    shapes = dict.fromkeys(map(tuple, expected))
    written = list(dict.fromkeys(name for shape in shapes for name in shape))
    columns = [named_column(known, name, where) for name in written] or list(known.values())
    names = [column.name for column in columns]
    wanted = _written_parts(expected, written or names, columns)
    found = stored_parts(table, columns)
    if all(len(shape) == len(names) for shape in shapes):
        missing, extra = _drop_equal_rows(wanted, found)
    else:
        missing, extra = _drop_matched_rows(wanted, found)
    in_key = [name in key for name in names]
    lacks_key = any(value is UNLISTED for entry in missing for value in compress(entry.form, in_key))
    # A mistyped key is best shown beside the one row that is left over.
    pairs_by = () if lacks_key or len(missing) == len(extra) == 1 else key
    diff = _pair_and_count(RowDiff(names, key, keep), missing, extra, pairs_by)
    if not missing:
        return diff, None
    wrong = {entry.form for entry in missing}
    forms = (form for part in _written_parts(expected, written or names, columns) for form in part.forms)
    return diff, next((index for index, form in enumerate(forms) if form in wrong), None)


def _written_parts(rows: Iterable[dict[str, Any]], names: list[str], columns: list[TableColumn]) -> Iterator[RowPart]:
    unread = iter(rows)
    while part := list(islice(unread, ROWS_IN_A_PART)):
        cells = [[row.get(name, UNLISTED) for row in part] for name in names]
        forms = map(comparable_written, columns, cells)
        yield RowPart(list(zip(*cells, strict=True)), list(zip(*forms, strict=True)))


def _drop_equal_rows(old: Iterable[RowPart], new: Iterable[RowPart]) -> tuple[list[_RowWithForm], list[_RowWithForm]]:
    """Return the rows that only the old side has, and those that only the new side has."""
    surplus: dict[Row, tuple[int, Row]] = {}  # by form: how many more such rows the old side has, and one of them

    def count_rows(part: RowPart, change: int) -> None:
        for row, form in zip(part.rows, part.forms, strict=True):
            count, first = surplus.pop(form, (0, row))
            if count + change:
                surplus[form] = (count + change, first)

    for old_part, new_part in zip_longest(old, new, fillvalue=RowPart((), ())):
        if old_part.forms != new_part.forms:
            count_rows(old_part, 1)
            count_rows(new_part, -1)
    removed = []
    added = []
    for form, (count, row) in surplus.items():
        removed += [_RowWithForm(row, form)] * count
        added += [_RowWithForm(row, form)] * -count
    return removed, added


def _drop_matched_rows(old: Iterable[RowPart], new: Iterable[RowPart]) -> tuple[list[_RowWithForm], list[_RowWithForm]]:
    """Return the expected and the stored rows that are left when as many as possible are paired.

    Expected rows that list different columns compete for the same stored row, so this is a bipartite matching.
    """
    wanted = [entry for part in old for entry in map(_RowWithForm, part.rows, part.forms)]
    stored = [entry for part in new for entry in map(_RowWithForm, part.rows, part.forms)]
    candidates: dict[Row, list[int]] = {entry.form: [] for entry in wanted}  # the stored rows that fit each
    for mask in {tuple(value is UNLISTED for value in form) for form in candidates}:
        for index, entry in enumerate(stored):
            masked = tuple(UNLISTED if hides else value for hides, value in zip(mask, entry.form, strict=True))
            if masked in candidates:
                candidates[masked].append(index)
    matching = _Matching(candidates)
    missing = [entry for entry in wanted if not matching.claim(entry.form)]
    return missing, [entry for index, entry in enumerate(stored) if index not in matching.holders]


class _Matching:
    """Gives each expected row one of its candidates, which are indexes of stored rows."""

    def __init__(self, candidates: dict[Row, list[int]]) -> None:
        self.holders: dict[int, Row] = {}
        self._unmatchable: set[Row] = set()
        self._candidates = candidates
        self._untried = {row: iter(indexes) for row, indexes in candidates.items()}

    def claim(self, start: Row) -> bool:
        """Find a stored row for an expected one, moving others to rows that fit them as well."""
        if start in self._unmatchable:
            return False
        gave_way_to: dict[Row, tuple[Row, int]] = {}
        queue = [start]
        for row in queue:
            free = next((index for index in self._untried[row] if index not in self.holders), None)
            if free is not None:
                self.holders[free] = row
                while row in gave_way_to:
                    row, index = gave_way_to[row]
                    self.holders[index] = row
                return True
            for index in self._candidates[row]:
                holder = self.holders[index]
                if holder != start and holder not in gave_way_to and holder not in self._unmatchable:
                    gave_way_to[holder] = (row, index)
                    queue.append(holder)
        self._unmatchable.update(queue)
        return False


def _pair_and_count(
    diff: RowDiff, removed: list[_RowWithForm], added: list[_RowWithForm], key: Sequence[str]
) -> RowDiff:
    """Pair removed rows with the added rows that they have become, and return `diff` with all of them counted."""
    if key and set(key) <= set(diff.names):
        partners = _partners_by_key(removed, added, [diff.names.index(name) for name in key])
    elif len(removed) * len(added) <= _MOST_PAIRS_TRIED:
        partners = _partners_by_likeness(removed, added)
    else:
        partners = _partners_by_key(removed, added, _key_like_indexes(removed, added))
    diff.changed = len(partners)
    diff.removed = len(removed) - len(partners)
    diff.added = len(added) - len(partners)
    taken = set(partners.values())
    diff.removed_rows = [entry.row for number, entry in enumerate(removed) if number not in partners][: diff.keep]
    diff.added_rows = [entry.row for number, entry in enumerate(added) if number not in taken][: diff.keep]
    for number, other in sorted(partners.items()):
        cells = enumerate(zip(removed[number].form, added[other].form, strict=True))
        differing = [index for index, (old, new) in cells if old != new and old is not UNLISTED]
        diff.columns.update(diff.names[index] for index in differing)
        if diff.keep is None or len(diff.changed_rows) < diff.keep:
            diff.changed_rows.append((removed[number].row, added[other].row))
            diff.differing.append(differing)
    return diff


def _partners_by_key(removed: list[_RowWithForm], added: list[_RowWithForm], indexes: list[int]) -> dict[int, int]:
    """Map the index of each removed row to that of an added row with the same key."""
    if not (indexes and removed):
        return {}
    key_of = itemgetter(*indexes)
    spare: dict[object, list[int]] = {}
    for number in reversed(range(len(added))):
        spare.setdefault(key_of(added[number].form), []).append(number)
    partners = {}
    for number, entry in enumerate(removed):
        if candidates := spare.get(key_of(entry.form)):
            partners[number] = candidates.pop()
    return partners


def _partners_by_likeness(removed: list[_RowWithForm], added: list[_RowWithForm]) -> dict[int, int]:
    """Map the index of each removed row to that of an added row that shares at least half of its values."""
    if len(removed) == len(added) == 1:
        return {0: 0}
    pairs = []
    for number, old in enumerate(removed):
        listed = sum(value is not UNLISTED for value in old.form)
        for other, new in enumerate(added):
            same = sum(map(eq, old.form, new.form))
            if same and same * 2 >= listed:
                pairs.append((-same, number, other))
    partners: dict[int, int] = {}
    taken = set()
    for _, number, other in sorted(pairs):
        if number not in partners and other not in taken:
            partners[number] = other
            taken.add(other)
    return partners


def _key_like_indexes(removed: list[_RowWithForm], added: list[_RowWithForm]) -> list[int]:
    """Return the columns that can stand for a key: most of their values on the smaller side are on the other too."""
    indexes = []
    for index in range(len(removed[0].form)):
        old_values = Counter(entry.form[index] for entry in removed)
        new_values = Counter(entry.form[index] for entry in added)
        if (old_values & new_values).total() >= 0.9 * min(len(removed), len(added)):
            indexes.append(index)
    return indexes if len(indexes) * 2 >= len(removed[0].form) else []


def _show_difference(name: str, old: Any, new: Any) -> tuple[str, str]:
    """Return two values of a column, shown so that their difference can be seen."""
    starts = {jsontext.one_line(as_json_value(value))[: _SHOWN_OF_A_VALUE - 10] for value in (old, new)}
    most = _SHOWN_OF_A_VALUE if len(starts) > 1 else _SHOWN_OF_A_LATE_DIFFERENCE
    before = show_cell(name, old, most)
    after = show_cell(name, new, most)
    if unicodedata.normalize("NFKC", before) != unicodedata.normalize("NFKC", after):
        return before, after
    return before.encode("ascii", "backslashreplace").decode(), after.encode("ascii", "backslashreplace").decode()
