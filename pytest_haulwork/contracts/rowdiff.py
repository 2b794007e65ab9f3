"""Comparing a table with expected rows, in any order, and showing only what differs."""

import unicodedata
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice, zip_longest
from typing import Any

from msgspec import Struct

from pytest_haulwork.contracts.cells import UNLISTED, comparable_rows, plain, show_row, written_keys
from pytest_haulwork.contracts.tablechecks import named_column
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Fault, Position
from pytest_haulwork.core.masking import show
from pytest_haulwork.tables.table import ROWS_IN_A_PART, Row, Table, TableColumn

MAX_SHOWN = 10

_SHOWN_OF_A_VALUE = 160
_SHOWN_OF_A_LATE_DIFFERENCE = 2000


class _Part(Struct):
    """Some rows of one side. A row's key is the form in which it is compared."""

    rows: Sequence[Row]
    keys: Sequence[Row]


_Side = Callable[[], Iterable[_Part]]  # reads the expected or the stored rows anew, so that neither is held whole
_Claim = tuple[Row, int]  # an expected row, and the place of a stored one


def diff_rows(table: Table, expected: Sequence[dict[str, Any]], key: Sequence[str], where: Position) -> list[str]:
    """Lines that say how the table differs; none where it does not. A row is compared on the columns that it lists."""
    known = table.columns()
    if expected and not known:
        raise Fault(where, "rows are expected, but the task has no table", "add a `json` action")
    shapes = dict.fromkeys(map(tuple, expected))
    written = list(dict.fromkeys(name for shape in shapes for name in shape))
    columns = [named_column(known, name, where) for name in written] or list(known.values())
    names = [column.name for column in columns]
    wanted = partial(_written_parts, expected, written or names, columns)
    found = partial(_stored_parts, table, columns)
    if all(len(shape) == len(names) for shape in shapes):
        missing, extra = _cancelled(wanted(), found())
    else:
        missing, extra = _unmatched(_keys_of(wanted()), _keys_of(found()))
    return _Difference(names, key, wanted, found).lines(missing, extra)


def diff_stored(columns: list[TableColumn], before: list[Row], after: list[Row], key: Sequence[str]) -> list[str]:
    """The same, for two states of a table."""
    old = [_Part(before, comparable_rows(columns, before))]
    new = [_Part(after, comparable_rows(columns, after))]
    names = [column.name for column in columns]
    return _Difference(names, key, lambda: old, lambda: new).lines(*_cancelled(old, new))


def surplus(rows: list[Row], others: list[Row]) -> list[int]:
    """The places of the rows that `others` has too few of."""
    spare = Counter(others)
    places = []
    for index, row in enumerate(rows):
        if spare[row]:
            spare[row] -= 1
        else:
            places.append(index)
    return places


def _written_parts(expected: Iterable[dict[str, Any]], names: list[str], columns: list[TableColumn]) -> Iterator[_Part]:
    unread = iter(expected)
    while part := list(islice(unread, ROWS_IN_A_PART)):
        cells = [[row.get(name, UNLISTED) for row in part] for name in names]
        keys = map(written_keys, columns, cells)
        yield _Part(list(zip(*cells, strict=True)), list(zip(*keys, strict=True)))


def _stored_parts(table: Table, columns: list[TableColumn]) -> Iterator[_Part]:
    for rows in table.parts(columns):
        yield _Part(rows, comparable_rows(columns, rows))


def _keys_of(parts: Iterable[_Part]) -> list[Row]:
    return [key for part in parts for key in part.keys]


def _cancelled(wanted: Iterable[_Part], found: Iterable[_Part]) -> tuple[list[Row], list[Row]]:
    """The keys that are missing, and those that are extra. Only rows that have not met their equal are held."""
    owed: dict[Row, int] = {}
    for one, other in zip_longest(wanted, found, fillvalue=_Part((), ())):
        if one.keys == other.keys:
            continue
        for keys, change in ((one.keys, 1), (other.keys, -1)):
            for key in keys:
                if count := owed.pop(key, 0) + change:
                    owed[key] = count
    missing = [key for key, count in owed.items() for _ in range(count)]
    extra = [key for key, count in owed.items() for _ in range(-count)]
    return missing, extra


def _unmatched(wanted: list[Row], stored: list[Row]) -> tuple[list[Row], list[Row]]:
    """The expected and the stored rows that are left when as many as possible are paired."""
    matching = _Matching(wanted, stored)
    missing = [row for row in wanted if not matching.claim(row)]
    extra = [row for place, row in enumerate(stored) if place not in matching.holders]
    return missing, extra


class _Matching:
    """Rows that list different columns compete for the same stored row, so this is a bipartite matching."""

    def __init__(self, wanted: list[Row], stored: list[Row]) -> None:
        self.holders: dict[int, Row] = {}
        self._hopeless: set[Row] = set()
        self._fitting: dict[Row, list[int]] = {row: [] for row in wanted}
        masks = {tuple(value is UNLISTED for value in row) for row in self._fitting}
        for place, row in enumerate(stored):
            for mask in masks:
                masked = tuple(UNLISTED if is_hidden else value for is_hidden, value in zip(mask, row, strict=True))
                if masked in self._fitting:
                    self._fitting[masked].append(place)
        self._untried = {row: iter(places) for row, places in self._fitting.items()}

    def claim(self, start: Row) -> bool:
        """Find a stored row for an expected one, moving others to rows that fit them as well."""
        if start in self._hopeless:
            return False
        gave_way_to: dict[Row, _Claim | None] = {start: None}
        queue = deque([start])
        while queue:
            row = queue.popleft()
            free = next((place for place in self._untried[row] if place not in self.holders), None)
            if free is not None:
                self._shift((row, free), gave_way_to)
                return True
            for place in self._fitting[row]:
                holder = self.holders[place]
                if holder not in gave_way_to and holder not in self._hopeless:
                    gave_way_to[holder] = (row, place)
                    queue.append(holder)
        self._hopeless.update(gave_way_to)
        return False

    def _shift(self, claim: _Claim | None, gave_way_to: dict[Row, _Claim | None]) -> None:
        while claim:
            row, place = claim
            self.holders[place] = row
            claim = gave_way_to[row]


def _rows_with(keys: Iterable[Row], side: _Side) -> dict[Row, Row]:
    """A row for each of a few keys."""
    sought = set(keys)
    rows: dict[Row, Row] = {}
    for part in side() if sought else ():
        for key, row in zip(part.keys, part.rows, strict=True):
            if key in sought:
                rows.setdefault(key, row)
        if len(rows) == len(sought):
            break
    return rows


class _Difference:
    """Shows a missing and an extra row that are much alike as one changed row."""

    def __init__(self, names: list[str], key: Sequence[str], wanted: _Side, found: _Side) -> None:
        self._names = names
        self._key_places = [place for place, name in enumerate(names) if name in key]
        self._wanted = wanted
        self._found = found

    def lines(self, missing: list[Row], extra: list[Row]) -> list[str]:
        is_one_each = len(missing) == len(extra) == 1
        pairs = [(key, self._take_likest(key, extra, is_one_each)) for key in missing[:MAX_SHOWN]]
        partners = [partner for _, partner in pairs if partner is not None]
        written = _rows_with(missing[:MAX_SHOWN], self._wanted)
        stored = _rows_with([*partners, *extra[:MAX_SHOWN]], self._found)
        lines = []
        for key, partner in pairs:
            if partner is None:
                listed = [place for place, value in enumerate(key) if value is not UNLISTED]
                lines.append(f"- missing {self._shown(written[key], listed)}")
                continue
            differing = [place for place, value in enumerate(key) if value is not UNLISTED and value != partner[place]]
            lines += self._changed(written[key], stored.get(partner, partner), differing)
        # A view may give other rows the second time.
        lines += [f"+ extra   {show_row(self._names, stored.get(key, key))}" for key in extra[:MAX_SHOWN]]
        if hidden := len(missing[MAX_SHOWN:]) + len(extra[MAX_SHOWN:]):
            lines.append(f"and {hidden:,} more missing or extra rows")
        return lines

    def _take_likest(self, wanted: Row, extra: list[Row], takes_any: bool) -> Row | None:
        likeness = [self._likeness(wanted, found) for found in extra]
        if not (any(likeness) or takes_any):
            return None
        return extra.pop(likeness.index(max(likeness)))

    def _likeness(self, wanted: Row, found: Row) -> int:
        key = self._key_places
        if key and all(wanted[place] is not UNLISTED for place in key):
            return int(all(wanted[place] == found[place] for place in key))
        same = sum(one == other for one, other in zip(wanted, found, strict=True))
        listed = sum(value is not UNLISTED for value in wanted)
        return same if same * 2 >= listed else 0

    def _changed(self, wanted: Row, found: Row, differing: list[int]) -> Iterator[str]:
        telling = self._key_places or range(len(self._names))
        same = [place for place in telling if place not in differing][:3]
        yield f"~ changed {self._shown(found, same)}" if same else "~ changed row"
        for place in differing:
            expected, actual = _told_apart(plain(wanted[place]), plain(found[place]))
            yield f"    {self._names[place]}: expected {expected}, found {actual}"

    def _shown(self, row: Row, places: list[int]) -> str:
        return show_row([self._names[place] for place in places], [row[place] for place in places])


def _told_apart(one: Any, other: Any) -> list[str]:
    """Two values, shown so that their difference can be seen."""
    starts = {jsontext.spaced(value)[: _SHOWN_OF_A_VALUE - 10] for value in (one, other)}
    most = _SHOWN_OF_A_VALUE if len(starts) > 1 else _SHOWN_OF_A_LATE_DIFFERENCE
    shown = [show(one, most), show(other, most)]
    looks = {unicodedata.normalize("NFKC", text) for text in shown}
    if len(looks) > 1:
        return shown
    return [text.encode("ascii", "backslashreplace").decode() for text in shown]
