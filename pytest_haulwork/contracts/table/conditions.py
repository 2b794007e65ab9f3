"""What can be wrong with a single value. Each condition has a form for Python and one for SQL, side by side."""

import operator
from collections.abc import Callable, Iterable
from datetime import date, time
from decimal import Decimal
from fractions import Fraction
from typing import Any

from msgspec.structs import replace

from pytest_haulwork.contracts.rows.cells import comparable_stored, comparable_written
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.masking import excerpt, show
from pytest_haulwork.core.patterns import compile_portable
from pytest_haulwork.database.sql.names import quoted, text_literal
from pytest_haulwork.database.tables.table import TableColumn
from pytest_haulwork.definitions.columns import moments
from pytest_haulwork.definitions.columns.documents import JSON
from pytest_haulwork.definitions.columns.kind import Kind
from pytest_haulwork.definitions.columns.moments import Moment
from pytest_haulwork.definitions.columns.numbers import BOOL, DECIMAL, INT
from pytest_haulwork.definitions.columns.texts import OTHER, TEXT, UUID
from pytest_haulwork.definitions.testfiles.contract import Requirement

_OPERATORS: dict[str, Callable[[Any, Any], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_NUMBERS = (INT, DECIMAL)
_ORDERED = (*_NUMBERS, *moments.KINDS)
_TEXTS = (TEXT, UUID, OTHER)

_COMPARED_AS: dict[Kind, str] = {INT: "numeric", DECIMAL: "numeric", BOOL: "boolean", JSON: "jsonb"}
_SPECIAL_NUMBERS = ("NaN", "Infinity", "-Infinity")
_SPECIAL_DAYS = ("infinity", "-infinity")
_BIGINT = range(-(2**63), 2**63)


class WrongColumnType(Exception):
    """A condition means nothing for the column's type. The message says which type it needs."""


class Condition:
    """A rule for each value of one column. NULL breaks only the conditions that are about NULL."""

    def __init__(self, column: TableColumn, requirement: Requirement) -> None:
        self.column = column
        self.measure = requirement.measure
        self.argument = requirement.argument
        self.pattern = requirement.pattern
        self.prepare()

    def prepare(self) -> None:
        """Work out what the checks need, once. Raises WrongColumnType."""

    def describe(self) -> str:
        """Return the words that follow the column's name in a message."""
        return f"breaks `{self.measure}: {excerpt(jsontext.as_text(self.argument))}`"

    def is_broken_by(self, key: Any) -> bool:
        """Whether a stored value breaks the condition. `key` is its comparable form, and never None."""
        raise NotImplementedError

    def breaches(self, values: Iterable[Any]) -> list[bool]:
        """Return for each stored value whether it breaks the condition."""
        return [key is not None and self.is_broken_by(key) for key in comparable_stored(self.column, values)]

    def sql(self) -> str:
        """Return an expression that is true in the rows that break the condition."""
        raise NotImplementedError

    def _require_kind(self, kinds: tuple[Kind, ...], needed: str) -> None:
        if self.column.is_array or self.column.kind not in kinds:
            raise WrongColumnType(needed)

    def _require_array(self) -> None:
        if not self.column.is_array:
            raise WrongColumnType("an array")

    def _is_among_sql(self, values: list[Any]) -> str:
        constants = [text for value in values if value is not None and (text := literal_sql(self.column, value))]
        return f"{comparable_sql(self.column)} IN ({', '.join(constants)})" if constants else "false"


class MissingValue(Condition):
    """The value is NULL, or one of the values that the contract counts as missing."""

    def prepare(self) -> None:
        self._missing_values = [value for value in self.argument or () if value is not None]

    def describe(self) -> str:
        return f"is NULL or one of {show(self._missing_values)}" if self._missing_values else "is NULL"

    def breaches(self, values: Iterable[Any]) -> list[bool]:
        missing = {None, *comparable_written(self.column, self._missing_values)}
        return [key in missing for key in comparable_stored(self.column, values)]

    def sql(self) -> str:
        return f"{quoted(self.column.name)} IS NULL OR {self._is_among_sql(self._missing_values)}"


class InvalidValue(Condition):
    """The value is not among the listed ones, or does not match the pattern."""

    def prepare(self) -> None:
        if self.pattern is not None:
            self._require_kind((*_TEXTS, INT), "text")
        self._regex = None if self.pattern is None else compile_portable(self.pattern)
        self._valid = None if self.argument is None else set(comparable_written(self.column, self.argument))

    def describe(self) -> str:
        parts = []
        if self.argument is not None:
            parts.append(f"is outside {show(self.argument)}")
        if self.pattern is not None:
            parts.append(f"does not match {excerpt(self.pattern)}")
        return " or ".join(parts)

    def is_broken_by(self, key: Any) -> bool:
        if self._valid is not None and key not in self._valid:
            return True
        return self._regex is not None and not self._regex.search(str(key))

    def sql(self) -> str:
        name = quoted(self.column.name)
        tests = []
        if self.argument is not None:
            tests.append(self._is_among_sql(self.argument))
        if self._regex is not None:
            tests.append(f'{name}::text COLLATE "C" ~ {text_literal(self._regex.pattern)}')
        return f"{name} IS NOT NULL AND NOT ({' AND '.join(tests)})"


class _Limit(Condition):
    """A condition with a minimum or a maximum."""

    @property
    def symbol(self) -> str:
        """How a value that breaks the limit compares with it."""
        direction = "<" if "min" in self.measure.lower() else ">"
        return f"{direction}=" if self.measure.startswith("exclusive") else direction


class OutOfBounds(_Limit):
    """The number, date or time is beyond its bound. NaN is beyond every bound."""

    def prepare(self) -> None:
        self._require_kind(_ORDERED, "a number, a date or a time")
        (self._bound,) = comparable_written(self.column, [self.argument])
        if isinstance(self._bound, str | tuple):
            raise WrongColumnType(f"a type that has the value {show(self.argument)}")

    def is_broken_by(self, key: Any) -> bool:
        if isinstance(key, str):  # a date or time that lies beyond all of Python's
            is_early = key.startswith("-") or key.endswith("BC")
            return is_early == self.symbol.startswith("<")
        return _OPERATORS[self.symbol](key, self._bound)

    def sql(self) -> str:
        value = comparable_sql(self.column)
        test = f"{value} {self.symbol} {literal_sql(self.column, self.argument)}"
        return f"{test} OR {value} = 'NaN'" if self.column.kind is DECIMAL else test


class NotAMultiple(Condition):
    """The number is no whole multiple of the stated one."""

    def prepare(self) -> None:
        self._require_kind(_NUMBERS, "a number")

    def is_broken_by(self, key: Any) -> bool:
        return Fraction(key) % Fraction(self.argument) != 0

    def sql(self) -> str:
        return f"mod({comparable_sql(self.column)}::numeric, {literal_sql(self.column, self.argument)}) <> 0"


class WrongLength(_Limit):
    """The text has too few or too many characters."""

    def prepare(self) -> None:
        self._require_kind(_TEXTS, "text")

    def is_broken_by(self, key: Any) -> bool:
        return _OPERATORS[self.symbol](len(key), self.argument)

    def sql(self) -> str:
        return f"char_length({comparable_sql(self.column)}) {self.symbol} {int(self.argument)}"


class WrongItemCount(WrongLength):
    """The array has too few or too many items."""

    def prepare(self) -> None:
        self._require_array()

    def sql(self) -> str:
        name = quoted(self.column.name)
        return f"{name} IS NOT NULL AND coalesce(array_length({name}, 1), 0) {self.symbol} {int(self.argument)}"


class RepeatedItem(Condition):
    """The array has an item twice."""

    def prepare(self) -> None:
        self._require_array()

    def is_broken_by(self, key: Any) -> bool:
        return len(set(key)) < len(key)

    def sql(self) -> str:
        items = f"unnest({comparable_sql(self.column)}) AS items (item)"
        return f"EXISTS (SELECT FROM {items} GROUP BY item HAVING count(*) > 1)"


CONDITIONS: dict[str, type[Condition]] = {
    "nullValues": MissingValue,
    "missingValues": MissingValue,
    "invalidValues": InvalidValue,
    "minimum": OutOfBounds,
    "maximum": OutOfBounds,
    "exclusiveMinimum": OutOfBounds,
    "exclusiveMaximum": OutOfBounds,
    "multipleOf": NotAMultiple,
    "minLength": WrongLength,
    "maxLength": WrongLength,
    "minItems": WrongItemCount,
    "maxItems": WrongItemCount,
    "uniqueItems": RepeatedItem,
}


def comparable_sql(column: TableColumn) -> str:
    """Return SQL for a column that compares as it does in the process. An unknown type compares as its text."""
    name = quoted(column.name)
    if column.kind is INT and not column.is_array:
        return name
    if column.kind is DECIMAL and column.base != "numeric":
        name += "::text[]" if column.is_array else "::text"  # a direct cast would round a float
    sql_type = _compared_as(column)
    collation = ' COLLATE "C"' if sql_type.startswith("text") else ""  # by bytes, as in the process, and the quickest
    return f"{name}::{sql_type}{collation}"


def literal_sql(column: TableColumn, value: Any) -> str | None:
    """Return a written value as a constant to compare with `comparable_sql`, or None if the column cannot hold it."""
    if column.is_array:
        return _array_literal(column, value)
    text = _stored_text(column, value)
    if text is None:
        return None
    if column.kind is INT and text.lstrip("-").isdecimal() and len(text) < 21 and int(text) in _BIGINT:
        return text  # so that the column need not be cast in every row
    return f"{text_literal(text)}::{_compared_as(column)}"


def _stored_text(column: TableColumn, value: Any) -> str | None:
    """Return a written value as PostgreSQL reads it for a column that is no array, or None if it does not fit."""
    if column.kind is JSON:
        text = jsontext.one_line(value)
        return None if "\\u0000" in text else text
    (key,) = comparable_written(column, [value])
    if not isinstance(key, str):
        return str(key) if isinstance(key, bool | int | Decimal | date | time) else None
    if _compared_as(column) == "text":
        return None if "\0" in key else key
    kind = column.kind
    if isinstance(kind, Moment) and kind.has_day:
        return key if key in _SPECIAL_DAYS else None
    return key if kind is DECIMAL and key in _SPECIAL_NUMBERS else None


def _compared_as(column: TableColumn) -> str:
    name = column.kind.name if isinstance(column.kind, Moment) else _COMPARED_AS.get(column.kind, "text")
    return f"{name}[]" if column.is_array else name


def _array_literal(column: TableColumn, value: Any) -> str | None:
    if not isinstance(value, list):
        return None
    scalar = replace(column, is_array=False)
    items = []
    for item in value:
        is_nested = isinstance(item, list) and column.kind is not JSON
        text = "NULL" if item is None else literal_sql(column if is_nested else scalar, item)
        if text is None:
            return None
        items.append(text)
    return f"ARRAY[{', '.join(items)}]::{_compared_as(column)}"
