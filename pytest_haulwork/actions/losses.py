"""Values that a column takes, but with another meaning than they had: the rule `lossy-value`."""

import re
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Any, Protocol

from pytest_haulwork.actions.context import ActionContext
from pytest_haulwork.columns.moments import TIMESTAMP, TIMESTAMPTZ
from pytest_haulwork.columns.numbers import DECIMAL
from pytest_haulwork.core.findings import DataFault, Fault, Finding
from pytest_haulwork.core.masking import show
from pytest_haulwork.definitions.actions.jsonload import Column
from pytest_haulwork.rules.codes import rule
from pytest_haulwork.tables.table import Origins, TableColumn

_MAY_BE_THOUSANDS = re.compile(r"\s*[-+]?[1-9][0-9]{0,2},[0-9]{3}\s*")
_OFFSET = re.compile(r"\d\d:?\d\d(?:[.:]\d+)* ?(Z|UTC|GMT|([-+])(\d\d?)(?::?(\d\d))?)\s*$", re.IGNORECASE)


class Watch(Protocol):
    """Sees all the values of one column in one load."""

    def look(self, values: list[Any], converted: list[Any], first_row: int) -> None: ...

    def loss(self, origins: Origins) -> Finding | None: ...


def watch_for(column: Column, target: TableColumn) -> Watch | None:
    """None where no value can change its meaning."""
    if column.type.converter is DECIMAL:
        return _DecimalComma(column)
    if target.kind is TIMESTAMP and column.type.kind is not TIMESTAMPTZ:
        return _MixedOffsets(column)
    return None


def dropped_offset(column: Column, target: TableColumn) -> Finding | None:
    """For instants that go into a column which keeps only their clock."""
    if not (column.type.kind is TIMESTAMPTZ and target.kind is TIMESTAMP):
        return None
    message = f"column `{column.name}` has `type: timestamptz`, but the table's timestamp drops each value's offset"
    remedy = "make the column timestamptz in a new ver/ file; or use `type: timestamp` if all values have one offset"
    return rule("lossy-value", column.source.at("type"), message, remedy)


def report_of_data(context: ActionContext, finding: Finding, columns: Iterable[str]) -> None:
    """Report what other values in these columns might not have caused."""
    try:
        context.report(finding, once=True)
    except Fault as error:
        fault = DataFault.of(error.findings)
        fault.columns = tuple(columns)
        raise fault from None


class _DecimalComma:
    """A comma is read as the decimal point, but in "1,250" it may part thousands."""

    def __init__(self, column: Column) -> None:
        self._column = column
        self._doubtful: tuple[int, str] | None = None
        self._is_proven = False

    def look(self, values: list[Any], converted: list[Any], first_row: int) -> None:
        if self._is_proven or converted is values:  # only numbers pass unchanged
            return
        for row, text in _texts(values, first_row):
            if "," not in text:
                continue
            if not _MAY_BE_THOUSANDS.fullmatch(text):
                self._is_proven = True
                return
            self._doubtful = self._doubtful or (row, text)

    def loss(self, origins: Origins) -> Finding | None:
        if self._is_proven or self._doubtful is None:
            return None
        row, text = self._doubtful
        name = self._column.name
        message = (
            f"column `{name}` would store {show(text)} as {text.strip().replace(',', '.')}, "
            "and no other value shows that its comma is a decimal point"
        )
        remedy = (
            "if it parts thousands, load it as text and convert it in a `runsql`; "
            "if it is the decimal point, add `lossy-value` to `ignore`"
        )
        return rule("lossy-value", self._column.where, message, remedy, f"in {origins.describe(row)}")


class _MixedOffsets:
    """A timestamp keeps the clock and drops the offset. That is harmless only while all offsets are the same."""

    def __init__(self, column: Column) -> None:
        self._column = column
        self._first_with: dict[timedelta, tuple[int, str]] = {}
        self._ending = ""  # how the last offset was spelled

    def look(self, values: list[Any], converted: list[Any], first_row: int) -> None:
        if len(self._first_with) > 1 or self._has_nothing_new(converted):
            return
        for row, text in _texts(converted, first_row):
            if found := _OFFSET.search(text, pos=len("20260102")):
                self._ending = found[1]
                self._first_with.setdefault(_as_duration(found), (row, text))

    def loss(self, origins: Origins) -> Finding | None:
        examples = list(self._first_with.values())[:2]
        if len(examples) < 2:
            return None
        message = f"column `{self._column.name}` is a timestamp, which drops offsets, but its values' offsets differ"
        remedy = "use `type: timestamptz`, and a timestamptz column"
        details = [f"{show(text)} in {origins.describe(row)}" for row, text in examples]
        return rule("lossy-value", self._column.where, message, remedy, *details)

    def _has_nothing_new(self, texts: list[Any]) -> bool:
        """Whether all end in the last offset, or none has any. Counting is far quicker than matching each."""
        if self._column.type.is_array:
            return False
        present = list(filter(None, texts))
        joined = "\n".join(present) + "\n"
        if self._ending:
            return joined.count(f"{self._ending}\n") == len(present)
        has_two_hyphens_each = joined.count("-") == 2 * len(present)
        return has_two_hyphens_each and not any(sign in joined for sign in "+ZzUuGg/")


def _texts(values: list[Any], first_row: int) -> Iterator[tuple[int, str]]:
    """Each text, also in arrays, with its row."""
    for row, value in enumerate(values, first_row):
        if isinstance(value, str):
            yield row, value
        elif isinstance(value, list):
            yield from ((row, item) for item in value if isinstance(item, str))


def _as_duration(offset: re.Match[str]) -> timedelta:
    _, sign, hours, minutes = offset.groups()
    duration = timedelta(hours=int(hours or 0), minutes=int(minutes or 0))
    return -duration if sign == "-" else duration
