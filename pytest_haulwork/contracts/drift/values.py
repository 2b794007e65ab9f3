"""The rules of `value-drift`. Values change every day, so each rule looks for one cause that explains the change."""

import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from math import isfinite
from statistics import median, median_low
from typing import Any

from msgspec import Struct

from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import counted, listing
from pytest_haulwork.core.masking import show_value
from pytest_haulwork.definitions.actions import Column
from pytest_haulwork.definitions.columns.kind import BadValue
from pytest_haulwork.definitions.columns.moments import read_moment
from pytest_haulwork.definitions.columns.numbers import parse_number
from pytest_haulwork.definitions.columns.texts import UUID

FEWEST_RECORDS = 3
NEARLY_ALL = 0.9

_FEWEST_FOR_A_MEDIAN = 5
_MEDIAN_FACTOR = 30
_ORDINARY_FACTORS = (0.8, 1.25)
_TOLERANCE = 0.01
_COARSEST_ROUNDING = 0.05  # as a share of the usual value
_LONGEST_SHIFT = timedelta(hours=14)
_MINUTE = timedelta(minutes=1)
_MOST_DECIMALS = 20
_FEW_VALUES = 10
_MOST_TIMES_READ = 200
_ID = r"(?i:(?:^|[\W_])(?:ids?|key|code|no|nr|number))$|[a-z](?:I[Dd]s?|Key|Code|No|Number)$"
_FRACTIONS = {"10": "a tenth", "100": "a hundredth", "1000": "a thousandth"}

Pair = tuple[Any, Any]


class ColumnValues(Struct, frozen=True):
    """A column's values on both sides, as the API sent them. Nulls are left out."""

    column: Column
    before: list[Any]
    after: list[Any]
    pairs: list[Pair]  # of the records with the same keys
    has_common_keys: bool
    is_key: bool

    def show(self, value: Any) -> str:
        return show_value(value, self.column.name, self.column.path or "", most=40)

    def explain(self, change: str, changed: list[Pair], compared: int) -> str | None:
        """Return the words for a change with an example, if it holds in nearly all of the compared records."""
        if compared < FEWEST_RECORDS or len(changed) < NEARLY_ALL * compared:
            return None
        old, new = changed[0]
        return f"{self.show(old)} → {self.show(new)}, {change} in {len(changed):,} of {counted(compared, 'record')}"


def changed_meaning(values: ColumnValues) -> str | None:
    """Return how a column's values have changed their meaning, or None if no rule explains a change."""
    has_changed = any(old != new for old, new in values.pairs)
    of_pairs = [_emptied, _factor, _shift, _letter_case, _respelling] if has_changed else []
    rules = [_offset, *of_pairs, _median]
    return next(filter(None, (rule(values) for rule in rules)), None)


def new_values(values: ColumnValues) -> str | None:
    """Return the new texts of a column that had only a few different ones, or None."""
    known = {value for value in values.before if type(value) is str}
    if not 0 < len(known) <= min(_FEW_VALUES, len(values.before) / 2) or any(map(read_moment, known)):
        return None
    new = dict.fromkeys(value for value in values.after if type(value) is str and value not in known)
    return listing(map(values.show, new), 3) or None


def _offset(values: ColumnValues) -> str | None:
    had_offset = _have_offset(values.before)
    if had_offset is None or _have_offset(values.after) in (None, had_offset):
        return None
    old, new = next(iter(values.pairs), (values.before[0], values.after[0]))
    change = "had an offset and now have none" if had_offset else "had no offset and now have one"
    return f"{values.show(old)} → {values.show(new)}, its times {change}"


def _emptied(values: ColumnValues) -> str | None:
    if not all(value == "" or _number(value) == 0 for value in values.after):
        return None
    change = "empty" if values.after[0] == "" else "zero"
    # The example should be of a value that was not empty.
    pairs = sorted(values.pairs, key=lambda pair: pair[0] == pair[1])
    return values.explain(change, pairs, len(pairs)) if _differed(pairs) else None


def _factor(values: ColumnValues) -> str | None:
    numbers = [(pair, old, new) for pair, old, new in _read_pairs(values, _number) if old or new]
    scaled = sorted((abs(old), new / old) for _, old, new in numbers if old)
    is_one_step = len({new - old for _, old, new in numbers}) == 1  # as in a countdown
    if is_one_step or not _differed([pair for pair, old, _ in numbers if old]):
        return None
    factor = median_low(ratio for _, ratio in scaled[len(scaled) // 2 :])  # rounding changes large numbers least
    if not factor or _ORDINARY_FACTORS[0] <= factor <= _ORDINARY_FACTORS[1]:
        return None
    rounding = min(_rounding(new) for _, _, new in numbers)
    is_coarse = rounding > _COARSEST_ROUNDING * median(abs(new) for _, _, new in numbers)
    if is_coarse and abs(factor) >= 1 / _MEDIAN_FACTOR:  # small counts would fit some factor by chance
        rounding = 0
    changed = [pair for pair, old, new in numbers if abs(new - old * factor) <= abs(new) * _TOLERANCE + rounding]
    words = _FRACTIONS.get(f"{1 / factor:.4g}") or f"{factor:,.4g} times as much"
    return values.explain(words, changed, len(numbers))


def _shift(values: ColumnValues) -> str | None:
    times = _read_pairs(values, lambda value: _moment(values.column, value))
    moved = [(pair, old, new) for pair, old, new in times if old != new]
    if not (moved and _differed([pair for pair, _, _ in times])):
        return None
    of_instants = [(pair, new - old) for pair, old, new in moved]
    # Local times that get a `Z` each move by their own offset, so only their clocks show the one cause.
    of_clocks = [(pair, new.replace(tzinfo=None) - old.replace(tzinfo=None)) for pair, old, new in moved]
    for shifts, addition in [(of_instants, ""), (of_clocks, " with another offset")]:
        [(shift, _)] = Counter(own for _, own in shifts).most_common(1)
        if shift % _MINUTE or abs(shift) > _LONGEST_SHIFT:  # no time zone is odd seconds away
            continue
        changed = [pair for pair, own in shifts if own == shift]
        if change := values.explain(_shift_as_words(shift) + addition, changed, len(times)):
            return change
    return None


def _letter_case(values: ColumnValues) -> str | None:
    texts = [(old, new) for old, new in _text_pairs(values) if old != old.swapcase()]
    changed = [(old, new) for old, new in texts if old != new and old.casefold() == new.casefold()]
    return values.explain("another letter case", changed, len(texts))


def _respelling(values: ColumnValues) -> str | None:
    texts = _text_pairs(values)
    known = {value for value in values.before if type(value) is str}
    changed = [(old, new) for old, new in texts if new not in known and not _has_moved_on(old, new)]
    mapping = set(texts)
    is_one_to_one = len(mapping) == len({old for old, _ in mapping}) == len({new for _, new in mapping})
    if not (is_one_to_one and 2 <= len(set(changed)) < len(changed)):
        return None
    return values.explain("a new text for each old one", changed, len(texts))


def _median(values: ColumnValues) -> str | None:
    column = values.column
    is_id = values.is_key or any(re.search(_ID, name or "") for name in (column.name, column.path))
    is_number = column.type.kind.is_number or str not in map(type, values.before)
    if values.has_common_keys or is_id or not is_number:
        return None
    medians = []
    ranges = []
    for side in (values.before, values.after):
        numbers = [number for number in map(_number, side) if number is not None]
        if len(numbers) < _FEWEST_FOR_A_MEDIAN or min(numbers) < 0:
            return None
        medians.append(median(numbers))
        ranges.append(f"{min(numbers):,.14g} to {max(numbers):,.14g}")
    if not min(medians) or max(medians) < _MEDIAN_FACTOR * min(medians):
        return None
    old, new = medians
    change = f"its median has gone from {old:,.14g} to {new:,.14g}, in records with other keys"
    return f"{change}; its range was {ranges[0]}, and is now {ranges[1]}"


def _read_pairs(values: ColumnValues, read: Callable[[Any], Any]) -> list[tuple[Pair, Any, Any]]:
    """Return each pair whose two values `read` understands, with what it makes of them."""
    readings = ((pair, read(pair[0]), read(pair[1])) for pair in values.pairs)
    return [(pair, old, new) for pair, old, new in readings if old is not None and new is not None]


def _text_pairs(values: ColumnValues) -> list[tuple[str, str]]:
    """Return the pairs as texts, unless their column reads them as numbers, booleans or times."""
    kind = values.column.type.kind
    if not (kind.takes_any_text or kind is UUID):
        return []
    plain = [pair for pair in values.pairs if not any(isinstance(value, dict | list) for value in pair)]
    return [(jsontext.as_text(old), jsontext.as_text(new)) for old, new in plain]


def _has_moved_on(old: str, new: str) -> bool:
    """Whether both texts hold numbers, and other ones, as the next date, version or hash does."""
    before, after = (sorted(re.findall(r"\d+", text)) for text in (old, new))
    return bool(before and after) and before != after


def _differed(pairs: list[Pair]) -> bool:
    """Whether the recorded values were not all the same."""
    return any(old != pairs[0][0] for old, _ in pairs)


def _number(value: Any) -> float | None:
    number = parse_number(value.replace(",", ".")) if type(value) is str else value
    if number is None or type(number) not in (int, Decimal):
        return None
    rough = float(Decimal(number))
    return rough if isfinite(rough) else None


def _rounding(number: float) -> float:
    """Return how far a number may have been rounded: half a unit of its last decimal."""
    decimals = next((count for count in range(_MOST_DECIMALS) if round(number, count) == number), _MOST_DECIMALS)
    return 0.5 / 10.0**decimals


def _shift_as_words(shift: timedelta) -> str:
    hours, minutes = divmod(abs(shift) // _MINUTE, 60)
    length = " ".join(counted(number, unit) for number, unit in [(hours, "hour"), (minutes, "minute")] if number)
    return f"{length} {'later' if shift > timedelta() else 'earlier'}" if shift else "the same clock time"


def _moment(column: Column, value: Any) -> datetime | None:
    """Return the time that a value stands for, or None. One without an offset is in UTC."""
    if column.type.format:
        with suppress(BadValue):
            if isinstance(moment := column.type.format.read(value), datetime):
                return moment.replace(tzinfo=moment.tzinfo or UTC)
    elif type(value) is str and (reading := read_moment(value)) and isinstance(local := reading.local(), datetime):
        return local.replace(tzinfo=timezone(reading.offset or timedelta()))
    return None


def _have_offset(values: list[Any]) -> bool | None:
    """Whether times have an offset. None if only some have one, or if the values are not times."""
    answers = set()
    for value in filter(None, values[:_MOST_TIMES_READ]):
        reading = read_moment(value) if type(value) is str and ":" in value else None
        if reading is None:
            return None
        answers.add(reading.offset is not None)
    return answers.pop() if len(answers) == 1 else None
