"""From JSON values to a column's values, a whole column at a time."""

import re
from collections.abc import Callable
from decimal import Decimal
from types import NoneType
from typing import Any

from pytest_haulwork.core import jsontext
from pytest_haulwork.definitions.coltypes import ColumnType

_NUMBER = re.compile(r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]{1,6})?")
_MAX_DIGITS = 4000  # Python refuses to print a longer integer
_TRUTH = {**dict.fromkeys(["true", "t", "1", "yes", "y"], True), **dict.fromkeys(["false", "f", "0", "no", "n"], False)}


class BadValue(ValueError):
    index = 0

    def __init__(self, reason: str, remedy: str, sqlstate: str = "22P02") -> None:
        """`sqlstate` is the code that PostgreSQL would give."""
        super().__init__(reason)
        self.remedy, self.sqlstate = remedy, sqlstate


def convert_column(column_type: ColumnType, values: list[Any]) -> list[Any]:
    """Gives int, Decimal, bool, text (JSON too), lists of those, or None. Raises BadValue with the value's index."""
    present = set(map(type, values)) - {NoneType}
    if not column_type.is_array:
        if present <= _UNCHANGED[column_type.conversion] and not (str in present and _has_nul(values)):
            return values
        if column_type.sql == "jsonb":  # PostgreSQL drops the spaces anyway
            lines = jsontext.dump_lines(values).decode().split("\n")[:-1]
            return [None if line == "null" else line for line in lines] if "null" in lines else lines
    return each(converter(column_type), values)


def converter(column_type: ColumnType) -> Callable[[Any], Any]:
    convert = _CONVERTERS[column_type.conversion]
    if not column_type.is_array:
        return convert

    def convert_list(value: Any) -> list[Any]:
        if not isinstance(value, list):
            raise BadValue(f"it is {jsontext.kind_of(value)}, not a list", "correct the path, or drop [] from the type")
        return [None if item is None else convert(item) for item in value]

    return convert_list


def each(convert: Callable[[Any], Any], values: list[Any]) -> list[Any]:
    converted: list[Any] = []
    try:
        for value in values:
            converted.append(None if value is None else convert(value))
    except BadValue as error:
        error.index = len(converted)
        raise
    return converted


def parse_number(text: str) -> Decimal | None:
    return Decimal(text) if _NUMBER.fullmatch(text := text.strip()) else None


def _has_nul(texts: list[Any]) -> bool:
    return "\0" in "".join(filter(None, texts))


def _to_int(value: Any) -> int | None:
    if isinstance(value, str) and value.lower() in ("", "none"):
        return None
    number = _as_number(value)
    if isinstance(value, int):
        return int(value)
    if number is None:
        raise BadValue("it is not a whole number", "correct the path, or use `type: text`")
    if number != number.to_integral_value():
        raise BadValue("it is not a whole number", "use `type: decimal` and a numeric column, or floor() in `data`")
    if number.adjusted() > _MAX_DIGITS:
        raise BadValue("it has too many digits", "use `type: text`")
    return int(number)


def _to_decimal(value: Any) -> int | Decimal | None:
    if type(value) is int:
        return value
    if isinstance(value, str):
        if value.lower() in ("", "none", "null"):
            return None
        value = value.replace(",", ".")
    if (number := _as_number(value)) is None:
        raise BadValue("it is not a number", "correct the path, or use `type: text`")
    return number


def _as_number(value: Any) -> Decimal | None:
    if isinstance(value, str | float):
        return parse_number(str(value))
    return value if isinstance(value, Decimal) else None


def _to_bool(value: Any) -> bool:
    truth = _TRUTH.get(value.lower()) if isinstance(value, str) else bool(value) if value in (0, 1) else None
    if truth is None:
        raise BadValue("it is not a boolean", "compare in `data`, as in \"state == 'on'\", or use `type: text`")
    return truth


def _to_text(value: Any) -> str:
    text = jsontext.as_text(value)
    if "\0" in text:
        raise BadValue("it holds a NUL character, which PostgreSQL cannot store", "use `type: json` for this field")
    return text


_CONVERTERS: dict[str, Callable[[Any], Any]] = {
    "int": _to_int,
    "decimal": _to_decimal,
    "bool": _to_bool,
    "json": jsontext.spaced,
    "text": _to_text,
}
_UNCHANGED: dict[str, set[type]] = {
    "int": {int},
    "decimal": {int, Decimal},
    "bool": {bool},
    "json": set(),
    "text": {str},
}
