"""What can be wrong with a single value. Each condition has a form for Python and one for SQL, side by side."""

import operator
from collections.abc import Callable, Iterable
from datetime import date, time
from decimal import Decimal
from fractions import Fraction
from typing import Any

from msgspec import Struct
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

_OPERATORS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_NUMBERS = (INT, DECIMAL)
_ORDERED = (*_NUMBERS, *moments.KINDS)
_TEXTS = (TEXT, UUID, OTHER)

_COMPARED_AS: dict[Kind, str] = {INT: "numeric", DECIMAL: "numeric", BOOL: "boolean", JSON: "jsonb"}
_SPECIAL_NUMBERS = ("NaN", "Infinity", "-Infinity")
_SPECIAL_DAYS = ("infinity", "-infinity")
_BIGINT = range(-(2**63), 2**63)


class WrongColumnType(Exception):
    """A condition means nothing for the column's type. The message says which type it needs."""


class Condition(Struct, frozen=True):
    """A rule for each value of one column."""

    column: TableColumn
    is_broken_by: Callable[[Any], bool]  # takes a stored value in its comparable form, and never None
    sql: Callable[[], str]  # returns an expression that is true in the rows that break it
    words: str = ""  # what follows the column's name in a message, unless the requirement says it
    refuses_null: bool = False

    def breaches(self, values: Iterable[Any]) -> list[bool]:
        """Return for each stored value whether it breaks the condition."""
        keys = comparable_stored(self.column, values)
        return [self.refuses_null if key is None else self.is_broken_by(key) for key in keys]


def _missing_value(column: TableColumn, requirement: Requirement) -> Condition:
    """The value is NULL, or one of the values that the contract counts as missing."""
    listed = [value for value in requirement.argument or () if value is not None]
    return Condition(
        column,
        set(comparable_written(column, listed)).__contains__,
        lambda: f"{quoted(column.name)} IS NULL OR {_is_among_sql(column, listed)}",
        words=f"is NULL or one of {show(listed)}" if listed else "is NULL",
        refuses_null=True,
    )


def _invalid_value(column: TableColumn, requirement: Requirement) -> Condition:
    """The value is not among the listed ones, or does not match the pattern."""
    listed = requirement.argument
    valid = None if listed is None else set(comparable_written(column, listed))
    words = [] if listed is None else [f"is outside {show(listed)}"]
    regex = None
    if requirement.pattern is not None:
        _require_kind(column, (*_TEXTS, INT), "text")
        regex = compile_portable(requirement.pattern)
        words.append(f"does not match {excerpt(requirement.pattern)}")

    def is_broken_by(key: Any) -> bool:
        return (valid is not None and key not in valid) or (regex is not None and not regex.search(str(key)))

    def sql() -> str:
        name = quoted(column.name)
        tests = [] if listed is None else [_is_among_sql(column, listed)]
        if regex is not None:
            tests.append(f'{name}::text COLLATE "C" ~ {text_literal(regex.pattern)}')
        return f"{name} IS NOT NULL AND NOT ({' AND '.join(tests)})"

    return Condition(column, is_broken_by, sql, " or ".join(words))


def _out_of_bounds(column: TableColumn, requirement: Requirement) -> Condition:
    """The number, date or time is beyond its bound. NaN is beyond every bound."""
    _require_kind(column, _ORDERED, "a number, a date or a time")
    symbol = _breaking_operator(requirement)
    (bound,) = comparable_written(column, [requirement.argument])
    if isinstance(bound, str | tuple):
        raise WrongColumnType(f"a type that has the value {show(requirement.argument)}")

    def is_broken_by(key: Any) -> bool:
        if isinstance(key, str):  # a date or time that lies beyond all of Python's
            is_early = key.startswith("-") or key.endswith("BC")
            return is_early == symbol.startswith("<")
        return bool(_OPERATORS[symbol](key, bound))

    def sql() -> str:
        value = comparable_sql(column)
        test = f"{value} {symbol} {literal_sql(column, requirement.argument)}"
        return f"{test} OR {value} = 'NaN'" if column.kind is DECIMAL else test

    return Condition(column, is_broken_by, sql)


def _not_a_multiple(column: TableColumn, requirement: Requirement) -> Condition:
    _require_kind(column, _NUMBERS, "a number")
    return Condition(
        column,
        lambda key: Fraction(key) % Fraction(requirement.argument) != 0,
        lambda: f"mod({comparable_sql(column)}::numeric, {literal_sql(column, requirement.argument)}) <> 0",
    )


def _wrong_length(column: TableColumn, requirement: Requirement) -> Condition:
    """The text has too few or too many characters, or the array too few or too many items."""
    if requirement.measure.endswith("Length"):
        _require_kind(column, _TEXTS, "text")
        length = f"char_length({comparable_sql(column)})"
    elif column.is_array:
        name = quoted(column.name)
        length = f"{name} IS NOT NULL AND coalesce(array_length({name}, 1), 0)"
    else:
        raise WrongColumnType("an array")
    symbol = _breaking_operator(requirement)
    limit = requirement.argument
    return Condition(column, lambda key: _OPERATORS[symbol](len(key), limit), lambda: f"{length} {symbol} {int(limit)}")


def _repeated_item(column: TableColumn, requirement: Requirement) -> Condition:
    if not column.is_array:
        raise WrongColumnType("an array")
    repeated = f"SELECT FROM unnest({comparable_sql(column)}) AS items (item) GROUP BY item HAVING count(*) > 1"
    return Condition(column, lambda key: len(set(key)) < len(key), lambda: f"EXISTS ({repeated})")


# By a requirement's measure, what makes its condition for a column. Each raises WrongColumnType.
CONDITIONS: dict[str, Callable[[TableColumn, Requirement], Condition]] = {
    **dict.fromkeys(["nullValues", "missingValues"], _missing_value),
    "invalidValues": _invalid_value,
    **dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], _out_of_bounds),
    "multipleOf": _not_a_multiple,
    **dict.fromkeys(["minLength", "maxLength", "minItems", "maxItems"], _wrong_length),
    "uniqueItems": _repeated_item,
}


def _require_kind(column: TableColumn, kinds: tuple[Kind, ...], needed: str) -> None:
    if column.is_array or column.kind not in kinds:
        raise WrongColumnType(needed)


def _breaking_operator(limit: Requirement) -> str:
    """Return how a value that breaks a minimum or a maximum compares with it."""
    direction = "<" if "min" in limit.measure.lower() else ">"
    return f"{direction}=" if limit.measure.startswith("exclusive") else direction


def _is_among_sql(column: TableColumn, values: list[Any]) -> str:
    constants = [text for value in values if value is not None and (text := literal_sql(column, value))]
    return f"{comparable_sql(column)} IN ({', '.join(constants)})" if constants else "false"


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
