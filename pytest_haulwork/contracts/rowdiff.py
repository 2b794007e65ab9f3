"""Comparing a table with expected rows, in any order, and showing only what differs."""

import unicodedata
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from typing import Any

from pytest_haulwork.contracts.cells import UNLISTED, comparable_rows, plain, show_row, written_keys
from pytest_haulwork.contracts.tablechecks import named_column
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Position
from pytest_haulwork.core.masking import show
from pytest_haulwork.tables.table import Row, Table, TableColumn

MAX_SHOWN = 10


def diff_rows(table: Table, expected: Sequence[dict[str, Any]], key: Sequence[str], where: Position) -> list[str]:
    """Lines that say how the table differs; none where it does not. A row is compared on the columns that it lists."""
    known = table.columns()
    written = list(dict.fromkeys(name for row in expected for name in row))
    columns = [named_column(known, name, where) for name in written] or list(known.values())
    names = [column.name for column in columns]
    cells = [[row.get(name, UNLISTED) for row in expected] for name in written or names]
    wanted = list(zip(*cells, strict=True))
    actual = table.rows(names)
    wanted_keys = list(zip(*map(written_keys, columns, cells), strict=True))
    actual_keys = comparable_rows(columns, actual)
    if any(len(row) < len(names) for row in expected):
        missing, extra = _unmatched(wanted_keys, actual_keys)
    else:
        missing = surplus(wanted_keys, actual_keys)
        extra = surplus(actual_keys, wanted_keys) if missing or len(actual) != len(wanted) else []
    return _lines(
        names,
        [(wanted[index], wanted_keys[index]) for index in missing],
        [(actual[index], actual_keys[index]) for index in extra],
        key,
    )


def diff_stored(columns: list[TableColumn], before: list[Row], after: list[Row], key: Sequence[str]) -> list[str]:
    old, new = comparable_rows(columns, before), comparable_rows(columns, after)
    missing = [(before[index], old[index]) for index in surplus(old, new)]
    extra = [(after[index], new[index]) for index in surplus(new, old)]
    return _lines([column.name for column in columns], missing, extra, key)


def surplus(rows: list[Row], others: list[Row]) -> list[int]:
    """The places of the rows that `others` has too few of."""
    if rows == others:
        return []
    spare, places = Counter(others), []
    for index, row in enumerate(rows):
        if spare[row]:
            spare[row] -= 1
        else:
            places.append(index)
    return places


def _unmatched(wanted: list[Row], actual: list[Row]) -> tuple[list[int], list[int]]:
    """Rows that list different columns compete for the same stored row, so this is a bipartite matching."""
    masks = {tuple(value is UNLISTED for value in row) for row in wanted}
    fitting: dict[Row, list[int]] = {}
    for index, row in enumerate(actual):
        for mask in masks:
            fitting.setdefault(tuple(UNLISTED if hide else v for hide, v in zip(mask, row, strict=True)), []).append(
                index
            )
    untried = {row: iter(places) for row, places in fitting.items()}
    holder: dict[int, Row] = {}
    hopeless: set[Row] = set()

    def claim(start: Row) -> bool:
        gave_way: dict[Row, tuple[Row, int] | None] = {start: None}
        queue = deque([start])
        while queue:
            row = queue.popleft()
            free = next((place for place in untried.get(row, ()) if place not in holder), None)
            if free is not None:
                step: tuple[Row, int] | None = (row, free)
                while step:
                    holder[step[1]] = step[0]
                    step = gave_way[step[0]]
                return True
            for place in fitting.get(row, []):
                if holder[place] not in gave_way and holder[place] not in hopeless:
                    gave_way[holder[place]] = (row, place)
                    queue.append(holder[place])
        hopeless.update(gave_way)
        return False

    missing = [index for index, row in enumerate(wanted) if row in hopeless or not claim(row)]
    return missing, [index for index in range(len(actual)) if index not in holder]


def _lines(
    names: list[str], missing: list[tuple[Row, Row]], extra: list[tuple[Row, Row]], key: Sequence[str]
) -> list[str]:
    """Each row comes with its comparable form. A missing and an extra row that are much alike are shown as one."""
    places = [index for index, name in enumerate(names) if name in key]
    lines: list[str] = []
    extra, shown = list(extra), 0
    for row, wanted in missing[:MAX_SHOWN]:
        shown += 1
        likeness = [_likeness(wanted, found, places) for _, found in extra]
        if likeness and (max(likeness) > 0 or len(missing) == len(extra) == 1):
            lines += _changed(names, (row, wanted), extra.pop(likeness.index(max(likeness))), places)
        else:
            listed = [index for index, value in enumerate(row) if value is not UNLISTED]
            lines.append(f"- missing {show_row((names[i] for i in listed), (row[i] for i in listed))}")
    lines += [f"+ extra   {show_row(names, row)}" for row, _ in extra[:MAX_SHOWN]]
    hidden = len(missing) - shown + max(len(extra) - MAX_SHOWN, 0)
    return lines + [f"and {hidden:,} more missing or extra rows"] * bool(hidden)


def _likeness(wanted: Row, found: Row, key: list[int]) -> int:
    if key and all(wanted[index] is not UNLISTED for index in key):
        return int(all(wanted[index] == found[index] for index in key))
    same = sum(one == other for one, other in zip(wanted, found, strict=True))
    return same if same * 2 >= sum(value is not UNLISTED for value in wanted) else 0


def _changed(names: list[str], wanted: tuple[Row, Row], found: tuple[Row, Row], key: list[int]) -> Iterator[str]:
    differing = [i for i, value in enumerate(wanted[1]) if value is not UNLISTED and value != found[1][i]]
    same = [index for index in key or range(len(names)) if index not in differing][:3]
    yield f"~ changed {show_row((names[i] for i in same), (found[0][i] for i in same)) if same else 'row'}"
    for index in differing:
        one, other = (plain(str(v) if isinstance(v, str) else v) for v in (wanted[0][index], found[0][index]))
        most = 160 if jsontext.spaced(one)[:150] != jsontext.spaced(other)[:150] else 2000
        shown = [show(one, most), show(other, most)]
        if len({unicodedata.normalize("NFKC", text) for text in shown}) == 1:  # they look the same
            shown = [text.encode("ascii", "backslashreplace").decode() for text in shown]
        yield f"    {names[index]}: expected {shown[0]}, found {shown[1]}"
