"""The kinds whose values travel as text: JSON documents, text itself, and the types that only PostgreSQL knows."""

import re
from collections.abc import Iterable, Sequence
from decimal import Decimal
from types import MappingProxyType
from typing import Any

from pytest_haulwork.core import jsontext
from pytest_haulwork.definitions.columns.kind import BadValue, DoubtfulValue, Kind, Target, convert_each
from pytest_haulwork.definitions.columns.numbers import overflows

_NUL_ESCAPE = r"(?<!\\)(?:\\\\)*\\u0000"
_LARGE_EXPONENT = r"[eE][-+]?\d{4}"
_FEW_DIGITS = 10_000  # in a shorter text, only a large exponent can overflow

_PADDED = "bpchar"  # char(n), in which trailing spaces do not count
_DAYS = "[2026-01-01,2026-01-02)"
_SAMPLES = {
    "interval": "1 day",
    "inet": "192.0.2.1",
    "cidr": "192.0.2.0/24",
    "macaddr": "00:00:5e:00:53:01",
    "timetz": "12:00:00+00",
    "point": "(1,1)",
    "hstore": "a=>1",
    "xml": "<a/>",
    "bytea": "\\x01",
    "geometry": "POINT(1 1)",
    "geography": "POINT(1 1)",
    "daterange": _DAYS,
    "tsrange": _DAYS,
    "tstzrange": _DAYS,
    "int4range": "[1,2)",
    "int8range": "[1,2)",
    "numrange": "[1,2)",
}


class JsonDocument(Kind):
    """json and jsonb. Their values travel as JSON text."""

    name = "json"
    type_name = "jsonb"
    sql_types = ("json", "jsonb")
    converted_types = MappingProxyType({"json": "json", "jsonb": "jsonb"})
    takes_any_text = True
    can_be_key = False
    in_process = ("json", "jsonb")

    def convert(self, value: Any, target: Target) -> str | None:
        try:
            text = jsontext.one_line(value)
        except UnicodeDecodeError:  # in a field that was passed on undecoded
            raise BadValue("it is not UTF-8", "correct the file, or fetch it again") from None
        return None if text == "null" else text

    def convert_in_bulk(self, values: list[Any], target: Target) -> list[Any] | None:
        if target.base != "jsonb":  # which alone drops the spaces
            return None
        try:
            lines = jsontext.dump_lines(values).decode().split("\n")
        except UnicodeDecodeError:
            return None
        lines.pop()
        if len(lines) != len(values):  # an undecoded field has line breaks
            return None
        if "null" not in lines:
            return lines
        return [None if line == "null" else line for line in lines]

    def unconverted(self, value: Any) -> Any:
        return jsontext.loads(value) if isinstance(value, str) else value

    def store(self, values: list[Any], target: Target) -> list[Any]:
        return convert_each(_plain_jsonb, values) if target.base == "jsonb" else values

    def restore(self, values: Sequence[Any]) -> Sequence[Any]:
        return self.parse(values)

    def parse(self, values: Sequence[Any]) -> Sequence[Any]:
        return jsontext.loads_each(values)

    def comparable(self, values: Iterable[Any], target: Target) -> Iterable[Any]:
        return map(jsontext.frozen, values)

    def read_written(self, value: Any, target: Target) -> Any:
        return jsontext.frozen(value)

    def read_cell(self, text: str) -> Any:
        try:
            return jsontext.loads(text)
        except jsontext.NotJson:
            return text

    def sample(self, number: int) -> Any:
        return {"n": number}


def _plain_jsonb(text: str) -> str:
    if "\\u0000" in text and re.search(_NUL_ESCAPE, text):
        raise DoubtfulValue
    if len(text) > _FEW_DIGITS or re.search(_LARGE_EXPONENT, text):
        for _, leaf in jsontext.leaves(jsontext.loads(text)):
            if isinstance(leaf, Decimal) and overflows(leaf):
                raise DoubtfulValue
    return text


JSON = JsonDocument()


class Text(Kind):
    """text, varchar and char."""

    name = "text"
    type_name = "text"
    sql_types = ("text", "varchar", "character varying", "char", "character", _PADDED)
    takes_any_text = True
    in_process = ("text", "varchar", "character varying")
    in_process_with_length = ("varchar", "character varying")

    def store(self, values: list[Any], target: Target) -> list[Any]:
        length = target.length
        if length is None:
            return values

        def short_enough(value: str) -> str:
            if len(value.rstrip(" ")) > length:
                raise DoubtfulValue
            return value[:length]

        return convert_each(short_enough, values)

    def comparable(self, values: Iterable[Any], target: Target) -> Iterable[Any]:
        if target.base != _PADDED:
            return values
        return (value and value.rstrip(" ") for value in values)

    def directly_comparable_types(self, target: Target) -> set[type]:
        return set() if target.base == _PADDED else {str}

    def read_written(self, value: Any, target: Target) -> Any:
        text = jsontext.as_text(value)
        return text.rstrip(" ") if target.base == _PADDED else text

    def sample_for(self, target: Target, number: int) -> Any:
        text = str(number)
        return text[-target.length :] if target.length else text


class Uuid(Kind):
    """uuid, which PostgreSQL prints in lower case."""

    name = "uuid"
    sql_types = ("uuid",)
    string_format = "uuid"

    def read_written(self, value: Any, target: Target) -> Any:
        return jsontext.as_text(value).lower()

    def sample(self, number: int) -> Any:
        return f"00000000-0000-4000-8000-{number:012}"


class Other(Kind):
    """Any type that no other kind lists: enums, ranges, an extension's types."""

    name = "other"
    sql_types = ("timetz", "interval", "inet", "cidr", "point", "money", "bit", "line", "citext")
    takes_any_text = True

    def sample_for(self, target: Target, number: int) -> Any:
        return _SAMPLES.get(target.base, str(number))


class Expression(Kind):
    """SQL that stands in the statement in place of a value."""

    name = "raw"
    converted_types = MappingProxyType({"raw": "text", "sql": "text"})


TEXT = Text()
UUID = Uuid()
OTHER = Other()
RAW = Expression()
KINDS = (JSON, TEXT, UUID, OTHER, RAW)
