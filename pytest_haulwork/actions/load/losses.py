"""Converting a column's values, and the rule `lossy-value`: no value may change its meaning on the way."""

import re
from datetime import timedelta
from decimal import Decimal
from functools import cached_property
from typing import Any

import msgspec

from pytest_haulwork.actions.context import ActionContext
from pytest_haulwork.core.masking import hide_value, show_value
from pytest_haulwork.core.sqltext import code_of
from pytest_haulwork.database.tables.table import Batch, RowOrigins, TableColumn, cannot_hold
from pytest_haulwork.definitions.actions import Column, LoadColumn
from pytest_haulwork.definitions.columns.kind import BadValue, types_in
from pytest_haulwork.definitions.columns.moments import DATE, TIME, TIMESTAMP, TIMESTAMPTZ, guess_format
from pytest_haulwork.definitions.columns.numbers import DECIMAL, as_number
from pytest_haulwork.definitions.columns.texts import TEXT
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.rules.codes import rule, with_own_runner

_MAY_BE_THOUSANDS = r"\s*[-+]?[1-9][0-9]{0,2}[,.][0-9]{3}\s*"
_OFFSET = r"(?i)(?:\d:\d\d|T\d{4,6}|\d \d{4,6})(?:[.:]\d+)* ?(Z|UTC|GMT|([-+])(\d\d?)(?::?(\d\d))?)\s*$"
_DAY_AND_MONTH = r"\s*(\d\d?)([./-])(\d\d?)\2(\d{4}|\d\d)(?!\d)"
_RECENT_SECONDS = range(10**9, 4 * 10**9)  # as milliseconds, these are five weeks of 1970


def drops_offset(column: LoadColumn, target: TableColumn) -> bool:
    """Whether `type: timestamptz` fills a timestamp column."""
    return column.type.kind is TIMESTAMPTZ and target.kind is TIMESTAMP


class ColumnConverter:
    """Converts the values of one column in one load, and checks them for losses.

    `is_version` says that the column is the one that `newest` names.
    """

    def __init__(
        self, context: ActionContext, column: LoadColumn, target: TableColumn, *, is_version: bool = False
    ) -> None:
        self._task = context.task
        self._column = column
        self._target = target
        self._checks = [check(context, column, target) for check in _checks_for(column, target, is_version=is_version)]

    def convert(self, values: list[Any], batch: Batch) -> list[Any]:
        """Return the converted values for `batch`, which is the same list where nothing changes."""
        try:
            converted = self._column.type.convert_column(values, self._target)
        except BadValue as error:
            value = values[error.index]
            if isinstance(value, msgspec.Raw):
                value = bytes(value).decode(errors="replace")
            origin = batch.describe(error.index)
            raise cannot_hold(self._task, self._column, self._target, value, error, origin) from None
        for check in self._checks:
            check.note(values, converted, batch.first_row)
        return converted

    def report_losses(self, origins: RowOrigins) -> None:
        """Report the values that may have changed their meaning. Call it after the last value."""
        for check in self._checks:
            check.report(origins)


class _LossCheck:
    """Looks for one kind of loss in a column. It puts values in categories, and keeps the first of each."""

    is_strict = False  # whether the loss is an error even in a scenario that expects those rows
    is_warning = False

    def __init__(self, context: ActionContext, column: LoadColumn, target: TableColumn) -> None:
        self._context = context
        self._column = column
        self._target = target
        self._examples: dict[Any, tuple[int, Any]] = {}

    def note(self, values: list[Any], converted: list[Any], first_row: int) -> None:
        """Note one batch of values, as they came and as they were converted."""
        for row, cell in enumerate(self._values_to_note(values, converted), first_row):
            for value in cell if isinstance(cell, list) else (cell,):
                if value is not None and (category := self._category_of(value)) is not None:
                    self._examples.setdefault(category, (row, value))

    def report(self, origins: RowOrigins) -> None:
        """Report the loss, if the examples show one. Call it after the last value."""
        categories = self._lossy_categories()
        if not categories:
            return
        examples = [self._examples[category] for category in categories]
        problem, remedy = self._explain(examples[0][1])
        details = [f"{self._show(value)} in {origins.describe(row)}" for row, value in examples]
        finding = rule("lossy-value", self._column.where, f"column `{self._column.name}` {problem}", remedy, *details)
        finding = msgspec.structs.replace(finding, warning=self.is_warning)
        self._context.report_data_finding(finding, [self._column.name], is_strict=self.is_strict)

    def _show(self, value: Any) -> str:
        return show_value(value, self._column.name)

    def _values_to_note(self, values: list[Any], converted: list[Any]) -> list[Any]:
        """Return the values to put in categories, or none where a quicker test shows that they add nothing."""
        return converted

    def _category_of(self, value: Any) -> Any:
        """Return the category of a value, or None where it says nothing about this loss."""
        raise NotImplementedError

    def _lossy_categories(self) -> list[Any]:
        """Return the categories that show a loss. By default a doubt does, unless another value is a proof."""
        return ["doubt"] if "doubt" in self._examples and "proof" not in self._examples else []

    def _explain(self, example: Any) -> tuple[str, str]:
        """Return what the column would do to the example, and the remedy."""
        raise NotImplementedError


def _checks_for(column: LoadColumn, target: TableColumn, *, is_version: bool) -> list[type[_LossCheck]]:
    """Return a check for each way in which the column's values could change their meaning."""
    declared = column.type
    checks: list[type[_LossCheck]] = []
    if declared.converter is DECIMAL:
        checks.append(_DecimalMarks)
    if target.kind is DECIMAL and target.precision is not None:
        checks.append(_RoundedToZero)
    if declared.format and declared.format.text == "epoch_ms":
        checks.append(_SecondsForMilliseconds)
    # An export's offsets are those of the warehouse's own zone.
    if isinstance(column, Column) and target.kind in (TIME, TIMESTAMP) and not drops_offset(column, target):
        checks.append(_MixedOffsets)
    if target.kind in (DATE, TIMESTAMP, TIMESTAMPTZ) and target.reads_month_first and not declared.format:
        checks.append(_DayForMonth)
    if is_version and target.kind is TEXT:
        checks.append(_UnorderedText)
    return checks


class _DecimalMarks(_LossCheck):
    """Finds a comma or dot that is read as the decimal point, but may part thousands, as in "1,250"."""

    def _values_to_note(self, values: list[Any], converted: list[Any]) -> list[Any]:
        if converted is values:  # only numbers pass unchanged
            return []
        # Once a dot has proved to be the decimal point, only a comma can teach more.
        is_settled = (".", "proof") in self._examples and types_in(values) == {str} and "," not in _as_lines(values)
        return [] if is_settled else values

    def _category_of(self, value: Any) -> Any:
        if not isinstance(value, str):
            return None
        mark = "," if "," in value else "."
        if mark not in value:
            return None
        is_doubtful = value.rstrip()[-4:-3] == mark and re.fullmatch(_MAY_BE_THOUSANDS, value)
        return mark, "doubt" if is_doubtful else "proof"

    def _lossy_categories(self) -> list[Any]:
        seen = self._examples
        if (",", "proof") not in seen:
            return [(",", "doubt")] if (",", "doubt") in seen else []
        if (".", "doubt") in seen and (".", "proof") not in seen:
            return [(".", "doubt"), (",", "proof")]
        return []

    def _explain(self, example: Any) -> tuple[str, str]:
        why = "no other value shows that its comma is a decimal point"
        if "." in example:
            why = "other values have a decimal comma"
        stored = hide_value(example.strip().replace(",", "."), self._column.name)
        problem = f"would store {self._show(example)} as {stored}, but {why}"
        remedy = "if the mark separates thousands, load it as text and convert it in a `runsql`"
        return problem, f"{remedy}; if it is the decimal point, add `lossy-value` to `ignore`"


class _RoundedToZero(_LossCheck):
    """Finds a number that the column's scale rounds to zero, as numeric(10,2) does with 0.0042."""

    is_warning = True

    @cached_property
    def _least_kept(self) -> Decimal:
        return Decimal("0.5").scaleb(-(self._target.scale or 0))

    def _values_to_note(self, values: list[Any], converted: list[Any]) -> list[Any]:
        if self._examples:
            return []
        if not types_in(converted) <= {int, Decimal}:  # texts or arrays
            return converted
        least = min(map(abs, filter(None, converted)), default=self._least_kept)
        return converted if least < self._least_kept else []

    def _category_of(self, value: Any) -> Any:
        number = as_number(value)
        return "doubt" if number and number.copy_abs() < self._least_kept else None

    def _explain(self, example: Any) -> tuple[str, str]:
        problem = f"is {self._target.declared}, which rounds {self._show(example)} to zero"
        return problem, "give the column more digits after the point, in a new ver/ file or in its `type`"


class _SecondsForMilliseconds(_LossCheck):
    """Finds seconds in a column with `format: epoch_ms`."""

    def _values_to_note(self, values: list[Any], converted: list[Any]) -> list[Any]:
        return [] if "proof" in self._examples else values

    def _category_of(self, value: Any) -> Any:
        number = abs(int(as_number(value) or 0))
        if number in _RECENT_SECONDS:
            return "doubt"
        return "proof" if number >= _RECENT_SECONDS.stop else None

    def _explain(self, example: Any) -> tuple[str, str]:
        return f"would store {self._show(example)} as a day in early 1970: it looks like seconds", "use `format: epoch`"


class _DayForMonth(_LossCheck):
    """Finds dates such as 01/02/2026, in which nothing says which is the month.

    12/31/2026 counts too, so that the first test already fails.
    """

    is_strict = True

    def _values_to_note(self, values: list[Any], converted: list[Any]) -> list[Any]:
        if self._examples:
            return []
        may_hold_one = self._column.type.is_array or re.search(r"\n *\d\d?[./-]", _as_lines(converted))
        return converted if may_hold_one else []

    def _category_of(self, value: Any) -> Any:
        return "doubt" if re.match(_DAY_AND_MONTH, value) else None

    def _lossy_categories(self) -> list[Any]:
        return ["doubt"] if self._examples and not _setup_says_month_first(self._context.files) else []

    def _explain(self, example: Any) -> tuple[str, str]:
        remedy = "convert it in the query, as with to_date()"
        if isinstance(self._column, Column):
            remedy = self._format_remedy(example)
        remedy += "; or set DateStyle in the `setup` of routes/haulwork.test.yaml, as production has it"
        problem = "PostgreSQL reads the month first, so day and month may be swapped"
        return f"gets {self._show(example)}, and nothing gives its order: {problem}", remedy

    def _format_remedy(self, example: str) -> str:
        found = re.match(_DAY_AND_MONTH, example)
        assert found
        first, mark, second, year = found.groups()
        end = f"{mark}%Y" if len(year) == 4 else f"{mark}%y"
        clock = example[found.end() :]
        if clock.strip() and (guess := guess_format(clock, has_day=False)):
            end += " " + guess.strip('"')
        formats = []
        if int(second) <= 12:
            formats.append(f'`format: "%d{mark}%m{end}"`')
        if int(first) <= 12:
            formats.append(f'`format: "%m{mark}%d{end}"`')
        remedy = f"give the order with {' or '.join(formats) or '`format`'}"
        if self._column.type.kind is not self._target.kind:
            remedy += f" and `type: {self._target.kind.name}`"
        return with_own_runner(self._context.task.runner, remedy)


class _UnorderedText(_LossCheck):
    """Finds text in the column of `newest` that is no time. As text, 9 would be later than 10."""

    def _category_of(self, value: Any) -> Any:
        return None if re.match(r"\s*\d{4}-\d\d-\d\d", value) else "doubt"

    def _explain(self, example: Any) -> tuple[str, str]:
        problem = f"is `newest`, but its text {self._show(example)} is not a time in ISO 8601, and so has no order"
        return problem, "make it a column of numbers or times, with a `type` and if need be a `format`"


class _MixedOffsets(_LossCheck):
    """Finds offsets that differ in a timestamp or time column, which keeps the clock and drops the offset."""

    _ending = ""  # how the last offset was spelled

    def _values_to_note(self, values: list[Any], converted: list[Any]) -> list[Any]:
        if self._column.type.is_array:
            return converted
        lines = _as_lines(converted)
        count = len(converted) - converted.count(None)
        if self._ending:
            is_known = lines.count(f"{self._ending}\n") == count
        else:
            hyphens = 0 if self._target.kind is TIME else 2 * count
            is_known = lines.count("-") == hyphens and not any(sign in lines for sign in "+ZzUuGg/")
        return [] if is_known else converted

    def _category_of(self, value: Any) -> Any:
        found = re.search(_OFFSET, value)
        if found is None:
            return None
        self._ending, sign, hours, minutes = found.groups()
        offset = timedelta(hours=int(hours or 0), minutes=int(minutes or 0))
        return -offset if sign == "-" else offset

    def _lossy_categories(self) -> list[Any]:
        return list(self._examples)[:2] if len(self._examples) > 1 else []

    def _explain(self, example: Any) -> tuple[str, str]:
        name = self._target.kind.name
        problem = f"is a {name}, which drops offsets, but its values' offsets differ"
        return problem, f"use `type: {name}tz`, and a {name}tz column"


def _setup_says_month_first(files: TaskFiles) -> bool:
    """Whether a `setup` sets DateStyle to month first. The session cannot tell, since that is the default."""
    from pytest_haulwork.database.sql.scripts import read_script

    setup = [file for scenario in files.tests.written for file in scenario.setup]
    for file in (*files.project.setup, *setup):
        if re.search(r"(?i)datestyle[^;]*\b(mdy|us|noneuro(pean)?)\b", " ".join(code_of(read_script(file, {}).text))):
            return True
    return False


def _as_lines(converted: list[Any]) -> str:
    """Return the texts as one, since searching that is far quicker than matching each."""
    return "\n" + "\n".join(filter(None, converted)) + "\n"
