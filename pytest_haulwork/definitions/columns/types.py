"""What a column's `type` and `format` mean, and which kind a type's name stands for."""

import re
from collections.abc import Callable
from datetime import UTC, tzinfo
from functools import lru_cache, partial
from typing import Any

from pytest_haulwork.core import jsontext
from pytest_haulwork.definitions.columns import moments, numbers, texts
from pytest_haulwork.definitions.columns.kind import BadValue, Kind, Target, convert_each, types_in
from pytest_haulwork.definitions.columns.moments import Moment, TimeFormat
from pytest_haulwork.definitions.columns.numbers import not_finite
from pytest_haulwork.definitions.columns.texts import OTHER, RAW, TEXT

KINDS: tuple[Kind, ...] = (*numbers.KINDS, *moments.KINDS, *texts.KINDS)

_BY_CONVERTED_TYPE = {name: kind for kind in KINDS for name in kind.converted_types}
_BY_SQL_TYPE = {name: kind for kind in KINDS for name in kind.sql_types}
_BY_STRING_FORMAT = {kind.string_format: kind for kind in KINDS if kind.string_format}

COMMON_TYPES = (*_BY_CONVERTED_TYPE, *_BY_SQL_TYPE)

TYPE_SYNTAX = re.compile(r"[a-z_][\w. ]*(\([\w, ]+\))?[a-z ]*(\[\])?")

_SIZE = r"\((\d{1,9})(?:, ?(-?\d{1,9}))?\)"
_SIZE_OR_BRACKETS = r" ?\(.*\)|\[\]"


@lru_cache(maxsize=256)
def kind_of_type(sql: str) -> Kind:
    """Return the kind of values that an SQL type, or an array of it, holds."""
    return _BY_SQL_TYPE.get(re.sub(_SIZE_OR_BRACKETS, "", sql), OTHER)


def kind_of_format(name: str) -> Kind | None:
    """Return the kind of the strings that have this `format` in a JSON Schema, if there is one."""
    return _BY_STRING_FORMAT.get(name)


class ColumnType:
    """A column's `type` and `format`. It stands in as the `Target` where there is no table."""

    zone: tzinfo = UTC

    def __init__(self, written: str, written_format: str | None) -> None:
        self.name = " ".join(written.lower().split())
        self.format = TimeFormat(written_format) if written_format else None
        self.is_array = self.name.endswith("[]")
        item_name = self.name.removesuffix("[]").strip()
        self._is_float = item_name == "float"
        self.converter = _BY_CONVERTED_TYPE.get(item_name, TEXT)  # what becomes of a JSON value
        self.is_raw = self.converter is RAW  # `data` is an SQL expression

        item_sql = self.converter.converted_types.get(item_name, item_name)
        self.sql = f"{item_sql}[]" if self.is_array else item_sql  # in a table made from `cols`
        self.base = re.sub(_SIZE_OR_BRACKETS, "", self.sql)
        self.kind = kind_of_type(item_sql)  # what the SQL type holds

        size = re.search(_SIZE, self.sql)
        self.length = int(size[1]) if size and self.kind is TEXT else None
        self.precision = int(size[1]) if size and self.kind.is_number else None
        self.scale = int(size[2]) if size and size[2] else None
        if self.scale is None and self.precision:
            self.scale = 0

    @property
    def fits_in_process(self) -> bool:
        """Whether the in-process table can keep the usual values of this type."""
        if self.is_raw:
            return False
        if "(" not in self.sql:
            return self.base in self.kind.in_process
        has_length = self.scale is None and 0 < (self.length or 0) < 10**6
        return has_length and self.base in self.kind.in_process_with_length

    def convert_column(self, values: list[Any], target: Target) -> list[Any]:
        """Return the converted values, which is the same list where nothing changes. Raises BadValue."""
        if not (self.is_array or self.format):
            converted = self.converter.convert_in_bulk(values, target)
            if converted is not None:
                return converted
        converted = convert_each(self.conversion_to(target), values)
        if self._is_float and not self.is_array and str in types_in(converted):
            return convert_each(jsontext.as_text, converted)  # a column is sent either as numbers or as text
        return converted

    def conversion_to(self, target: Target) -> Callable[[Any], Any]:
        """Return a function that turns a JSON value into a number, a boolean, text, a list of those, or None."""
        convert = self._scalar_conversion_to(target)
        return partial(_convert_list, convert) if self.is_array else convert

    def sampled_kind(self, target: Target | None) -> Kind:
        """Return the kind that made-up values must have. Where `type` only passes text, the table decides."""
        if target and self.kind in (TEXT, OTHER):
            return target.kind
        return self.kind

    def sample(self, number: int, target: Target | None = None) -> Any:
        """Return a JSON value, or an array's item, that fits and that differs for each number."""
        kind = self.sampled_kind(target)
        if self.format and isinstance(kind, Moment):
            return self.format.write(kind.sample_moment(number))
        target = target or self
        if target.kind is kind or (kind.is_number and target.kind.is_number):
            return target.kind.sample_for(target, number)
        return kind.sample(number)

    def _scalar_conversion_to(self, target: Target) -> Callable[[Any], Any]:
        kind = self.kind
        written_as = self.format
        if written_as and isinstance(kind, Moment):
            return lambda value: kind.spell(written_as.read(value))
        convert = partial(self.converter.convert, target=target)
        if self._is_float:
            return lambda value: not_finite(value) or convert(value)
        return convert


@lru_cache(maxsize=256)
def column_type(written: str, written_format: str | None = None) -> ColumnType:
    """Return the type that a column's `type` and `format` describe, from a cache."""
    return ColumnType(written, written_format)


def _convert_list(convert: Callable[[Any], Any], value: Any) -> list[Any]:
    if not isinstance(value, list):
        raise BadValue(f"it is {jsontext.kind_of(value)}, not a list", "correct the path, or drop [] from the type")
    return convert_each(convert, value)
