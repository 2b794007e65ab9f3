"""Whole numbers, decimals and booleans."""

import re
from collections.abc import Iterable, Sequence
from decimal import Decimal
from types import MappingProxyType
from typing import Any

from pytest_haulwork.core import jsontext
from pytest_haulwork.definitions.columns.kind import (
    USE_TEXT,
    BadValue,
    DoubtfulValue,
    Kind,
    Target,
    convert_each,
    never_equal,
    types_in,
)

_NUMBER = r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]{1,9})?"
_WHOLE_NUMBER = r"(?a)\s*[-+]?[0-9]{1,100}\s*"
_PRINTABLE_DIGITS = 4000  # Python refuses to print a longer integer
_DIGITS_BEFORE_THE_POINT = 131_072  # the range of PostgreSQL's numeric
_DIGITS_AFTER_THE_POINT = 16_383
_BITS = {"smallint": 16, "int2": 16, "integer": 32, "int4": 32, "bigint": 64, "int8": 64}
_NOT_FINITE = {"nan": "NaN", "inf": "Infinity", "infinity": "Infinity", "-inf": "-Infinity", "-infinity": "-Infinity"}
_TRUE = ("true", "t", "1", "yes", "y")
_FALSE = ("false", "f", "0", "no", "n")
_TRUTH = dict.fromkeys(_TRUE, True) | dict.fromkeys(_FALSE, False)
_WRITTEN_TRUTH = {"true": True, "t": True, "false": False, "f": False}


def parse_number(text: str) -> Decimal | None:
    text = text.strip()
    return Decimal(text) if re.fullmatch(_NUMBER, text) else None


def not_finite(value: Any) -> str | None:
    """Return PostgreSQL's spelling of a text that means NaN or an infinity, or None."""
    return _NOT_FINITE.get(value.strip().lower().removeprefix("+")) if isinstance(value, str) else None


def overflows(number: Decimal) -> bool:
    """Whether a number is beyond PostgreSQL's numeric, which jsonb uses too."""
    if number and number.adjusted() >= _DIGITS_BEFORE_THE_POINT:
        return True
    return int(number.as_tuple().exponent) < -_DIGITS_AFTER_THE_POINT


def as_number(value: Any) -> Decimal | None:
    """Return the number that a JSON value is or spells, or None."""
    if type(value) is int:
        return Decimal(value)
    if isinstance(value, str | float):
        return parse_number(str(value))
    return value if isinstance(value, Decimal) else None


def _spelled_numbers(values: list[Any], characters: bytes) -> list[Any] | None:
    """Return the JSON numbers that texts spell, in one call to the decoder. None unless each is one, or NULL."""
    if types_in(values) != {str} or "" in values:
        return None
    texts = ",".join([text or "null" for text in values] if None in values else values).encode()
    if texts.translate(None, characters + b",nul"):
        return None
    try:
        numbers: list[Any] = jsontext.loads(b"[%b]" % texts)
    except jsontext.NotJson:
        return None
    # A comma in a text would give two numbers, and the word null one more NULL.
    return numbers if len(numbers) == len(values) and texts.count(b"null") == values.count(None) else None


class _Number(Kind):
    """What whole numbers and decimals share."""

    is_number = True

    def read_written(self, value: Any, target: Target) -> Any:
        if not isinstance(value, str):
            return value if type(value) in (int, Decimal) else never_equal(value)
        number = parse_number(value)
        if number is None:
            return not_finite(value) or value
        return number

    def sample(self, number: int) -> Any:
        return number

    def sample_for(self, target: Target, number: int) -> Any:
        bounds = self.bounds(target)
        return number % (bounds[1] + 1) if bounds else number


class WholeNumber(_Number):
    """smallint, integer and bigint."""

    name = "int"
    type_name = "int"
    sql_types = tuple(_BITS)
    converted_types = MappingProxyType({"int": "bigint", "integer": "bigint"})
    wider = ("decimal",)
    in_process = ("bigint", "smallint")

    def bounds(self, target: Target) -> tuple[int, int]:
        half = 1 << (_BITS[target.base] - 1)
        return -half, half - 1

    def convert(self, value: Any, target: Target) -> int | None:
        if isinstance(value, int):
            return int(value)
        if isinstance(value, str) and value.lower() in ("", "none"):
            return None
        number = as_number(value)
        if number is None:
            raise BadValue("it is not a whole number", USE_TEXT)
        if number != number.to_integral_value():
            raise BadValue("it is not a whole number", "use `type: decimal` and a numeric column, or floor() in `data`")
        if number.adjusted() > _PRINTABLE_DIGITS:
            raise BadValue("it has too many digits", "use `type: text`")
        return int(number)

    def convert_in_bulk(self, values: list[Any], target: Target) -> list[Any] | None:
        return values if types_in(values) <= {int} else _spelled_numbers(values, b"-0123456789")

    def as_text(self, value: Any) -> str:
        # 3.0 fits. 3.5 is left for the table to refuse.
        if isinstance(value, Decimal) and value == value.to_integral_value():
            value = value.to_integral_value()
        return super().as_text(value)

    def store(self, values: list[Any], target: Target) -> list[Any]:
        least, greatest = self.bounds(target)

        def in_range(value: int | str) -> int:
            if isinstance(value, str) and not re.fullmatch(_WHOLE_NUMBER, value):
                raise DoubtfulValue
            number = int(value)
            if not least <= number <= greatest:
                raise DoubtfulValue
            return number

        return convert_each(in_range, values)

    def select_sql(self, expression: str, brackets: str) -> str:
        return expression

    def directly_comparable_types(self, target: Target) -> set[type]:
        return {int}


class DecimalNumber(_Number):
    """numeric, real and double precision. Their values are read as Decimal, so that no digit is lost."""

    name = "decimal"
    type_name = "decimal"
    sql_types = ("numeric", "decimal", "real", "double precision", "float4", "float8")
    converted_types = MappingProxyType(dict.fromkeys(["dec", "decimal", "numeric", "float"], "numeric"))
    in_process = ("numeric",)
    is_plain = False

    def bounds(self, target: Target) -> tuple[int, int] | None:
        if target.precision is None:
            return None
        whole_digits = max(target.precision - (target.scale or 0), 0)
        greatest = 10**whole_digits - 1
        return -greatest, greatest

    def convert(self, value: Any, target: Target) -> Any:
        if isinstance(value, str):
            if value.lower() in ("", "none", "null"):
                return None
            value = value.replace(",", ".")
        number = value if type(value) is int else as_number(value)
        if not_finite(value):
            raise BadValue("it is not a finite number", "use `type: float8`, which holds NaN and Infinity")
        if number is None:
            raise BadValue("it is not a number", USE_TEXT)
        return number if target.kind is self else target.kind.as_text(number)

    def convert_in_bulk(self, values: list[Any], target: Target) -> list[Any] | None:
        if target.kind is not self:
            return None
        if types_in(values) <= {int, Decimal}:
            return values
        numbers = _spelled_numbers(values, b"-.0123456789")
        return convert_each(Decimal, values) if numbers and int in types_in(numbers) else numbers

    def store(self, values: list[Any], target: Target) -> list[Any]:
        def in_range(value: int | Decimal | str) -> int | Decimal:
            number = Decimal(value) if isinstance(value, str) else value
            if isinstance(number, Decimal) and number.is_finite() and overflows(number):
                raise DoubtfulValue
            return number

        return convert_each(in_range, values)

    def select_sql(self, expression: str, brackets: str) -> str:
        # Through text, so that a float comes with the digits that it is printed with.
        return f"{expression}::text{brackets}::numeric{brackets}"

    def restore(self, values: Sequence[Any]) -> Sequence[Any]:
        return convert_each(Decimal, values)

    def comparable(self, values: Iterable[Any], target: Target) -> Iterable[Any]:
        # NaN equals nothing, not even itself.
        return (value if value is None or value.is_finite() else str(value) for value in values)

    def directly_comparable_types(self, target: Target) -> set[type]:
        return {int, Decimal}


class Boolean(Kind):
    """boolean. It also takes 0 and 1, and words such as "yes"."""

    name = "bool"
    type_name = "bool"
    sql_types = ("boolean", "bool")
    converted_types = MappingProxyType({"bool": "boolean", "boolean": "boolean"})
    in_process = ("boolean",)

    def convert(self, value: Any, target: Target) -> bool:
        if isinstance(value, str) and value.lower() in _TRUTH:
            return _TRUTH[value.lower()]
        if value in (0, 1):
            return bool(value)
        raise BadValue("it is not a boolean", "compare in `data`, as in \"state == 'on'\", or use `type: text`")

    def convert_in_bulk(self, values: list[Any], target: Target) -> list[Any] | None:
        types = types_in(values)
        if types <= {bool}:
            return values
        if types == {str} and all(text is None or text.lower() in _TRUTH for text in set(values)):
            truths = {text: text and _TRUTH[text.lower()] for text in set(values)}
            return list(map(truths.__getitem__, values))
        return None

    def select_sql(self, expression: str, brackets: str) -> str:
        return expression

    def directly_comparable_types(self, target: Target) -> set[type]:
        return {bool}

    def read_written(self, value: Any, target: Target) -> Any:
        if isinstance(value, str):
            return _WRITTEN_TRUTH.get(value.lower(), value)
        return value if isinstance(value, bool) else never_equal(value)

    def sample(self, number: int) -> Any:
        return bool(number % 2)


INT = WholeNumber()
DECIMAL = DecimalNumber()
BOOL = Boolean()
KINDS = (INT, DECIMAL, BOOL)
