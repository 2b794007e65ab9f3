"""The values, among those that a schema allows, that are most likely to break a column."""

import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from hypothesis import strategies

from pytest_haulwork.samples.patterns import CHARACTERS, matching
from pytest_haulwork.samples.values import allowed_scalars, in_format, limit_numbers, number_range
from pytest_haulwork.schemas.forms import type_of
from pytest_haulwork.schemas.keywords import Schema
from pytest_haulwork.tables.table import TableColumn

_FEW_VALUES: dict[str, list[Any]] = {"null": [None], "boolean": [True, False], "array": [[]]}
_LONGEST = 100_000
_FIXED_FORMATS = ("date", "date-time", "time", "uuid", "ipv4", "ipv6")


def edge_values(form: Schema, column: TableColumn | None, limits: str) -> Iterator[Any]:
    """The smallest offender comes first. The caller validates each."""
    kind = type_of(form)
    if "enum" in form or "const" in form:
        yield from allowed_scalars(form, kind, 1)
    elif kind in ("integer", "number"):
        yield from _numbers(form, column, limits)
    elif kind == "string":
        yield from _texts(form, column, limits)
    elif kind is not None:
        yield from _FEW_VALUES.get(kind, [])


def _numbers(form: Schema, column: TableColumn | None, limits: str) -> Iterator[Any]:
    low, high = number_range(form)
    if column and (bounds := column.bounds):
        yield from (bounds[1] + 1, bounds[0] - 1)
    if column and column.length and column.length < 100:
        yield 10**column.length
    yield from (int(number) + offset for number in limit_numbers(limits) for offset in (0, 1, -1))
    if form.get("type") != "integer":
        if column and column.scale and (bounds := column.bounds):  # rounds up past the greatest that fits
            yield bounds[1] + 1 - Decimal(10) ** -(column.scale + 1)
        step = form.get("multipleOf", Decimal("0.5"))
        yield from (start + step for start in (0, low, None if high is None else high - 1) if start is not None)
    yield from (number for number in (0, 1, 2, -1, low, high) if number is not None)


def _texts(form: Schema, column: TableColumn | None, limits: str) -> Iterator[str]:
    usual = [text for text in allowed_scalars(form, "string", 1) if isinstance(text, str)]
    if form.get("format") in _FIXED_FORMATS:
        yield usual[0]
        yield from (usual[0].replace("Z", ending) for ending in ("+02:00", ".123+02:00") if usual[0].endswith("Z"))
        return
    lengths = [column.length + 1] if column and column.length else []
    lengths += [int(number) + 1 for number in limit_numbers(limits) if "length" in limits]
    seeds = usual[:1] if in_format(form, 1) else ["a", *usual]
    for length in (*lengths, *([int(form["maxLength"])] if lengths and "maxLength" in form else [])):
        for seed in filter(None, seeds) if length <= _LONGEST else ():
            yield from (seed.ljust(length, seed[-1]), seed.rjust(length, seed[0]))
    yield from seeds
    if not in_format(form, 1):
        yield from ("a" * min(int(form.get("minLength", 1)), _LONGEST), "")


def random_values(form: Schema) -> strategies.SearchStrategy[Any]:
    kind = None if "enum" in form or "const" in form else type_of(form)
    if kind == "string" and "pattern" in form:
        return matching(form["pattern"])
    if kind == "string" and not in_format(form, 1):
        least = min(int(form.get("minLength", 0)), 200)
        return strategies.text(
            CHARACTERS, min_size=least, max_size=max(min(int(form.get("maxLength", 200)), 200), least)
        )
    if kind in ("integer", "number"):
        scale = 1 if kind == "integer" else 100
        low, high = (None if bound is None else int(bound * scale) for bound in number_range(form))
        if low is None or high is None or low <= high:
            numbers = strategies.integers(low, high)
            return numbers if kind == "integer" else numbers.map(lambda number: Decimal(number) / scale)
    return strategies.nothing()


def keeps_format(forms: list[Schema], value: Any) -> bool:
    """To a validator `format: int32` is only a remark, but the API does promise it."""
    numeric = [form for form in forms if type_of(form) in ("integer", "number")]
    if type(value) is not int or not numeric:
        return True
    ranges = map(number_range, numeric)
    return any((low is None or low <= value) and (high is None or value <= high) for low, high in ranges)


def is_stated(forms: list[Schema], value: Any, fitting: Any) -> bool:
    """Whether the schema bounds the field on the side where `value` lies, seen from a value that fits."""
    if isinstance(value, list):
        return False
    kinds = ("string",) if isinstance(value, str) else ("integer", "number")
    for form in forms:
        if value is None or isinstance(value, bool) or value in form.get("enum", [form.get("const")]):
            return True
        if type_of(form) not in kinds:
            continue
        if isinstance(value, str):
            is_finite = not re.search(r"(?<!\\)[+*]|,\}", form.get("pattern", "+"))
            is_longer = len(value) > len(str(fitting)) or value == fitting
            if is_finite or form.get("format") in _FIXED_FORMATS or ("maxLength" if is_longer else "minLength") in form:
                return True
        else:
            is_above = not isinstance(fitting, int | Decimal) or value >= fitting
            if number_range(form)[is_above] is not None:
                return True
    return False
