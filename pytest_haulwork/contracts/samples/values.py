"""Made-up values: those that a column should take, and those that a schema allows."""

import base64
import math
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from pytest_haulwork.contracts.schemas.forms import listed_values
from pytest_haulwork.contracts.schemas.keywords import Schema
from pytest_haulwork.database.tables.table import TableColumn
from pytest_haulwork.definitions.columns.kind import Kind
from pytest_haulwork.definitions.columns.types import ColumnType, kind_of_format

LONGEST_TEXT = 100_000

WHOLE_NUMBERS = {
    "int32": (-(2**31), 2**31 - 1),
    "int64": (-(2**63), 2**63 - 1),
    "uint32": (0, 2**32 - 1),
    "uint64": (0, 2**64 - 1),
}
_FRACTIONS = ("decimal", "double", "float", "number")
_FREE_TEXT = ("", "password", "binary", "string", "text", "html", "markdown")
_ADDRESSES = ("uri", "url", "iri", "uri-reference", "iri-reference", "uri-template")
_TEMPLATES = {
    **dict.fromkeys(["email", "idn-email"], "user{padding}{n}@example.com"),
    **dict.fromkeys(_ADDRESSES, "https://example.com/{padding}{n}"),
    **dict.fromkeys(["hostname", "idn-hostname"], "host{padding}{n}.example.com"),
    "json-pointer": "/{padding}{n}",
    "ipv4": "10.0.{high}.{low}",
    "ipv6": "2001:db8::{high}:{low}",
    "duration": "P{n}D",
}
_LONGEST = {"ipv4": "192.168.100.200", "ipv6": "2001:db8:aaaa:bbbb:cccc:dddd:eeee:ffff"}


def fitting_values(declared: ColumnType, target: TableColumn | None, limits: str, number: int) -> list[Any]:
    """Return values that a column is likely to take, the likeliest first.

    `limits` is the SQL of its CHECK constraints and of its enum's labels.
    """
    values = [] if declared.format else list(_within_limits(declared.sampled_kind(target), limits, number))
    values.append(declared.sample(number, target))
    is_array = declared.is_array or (target is not None and target.is_array)
    return [[value] for value in values] if is_array else values


def limit_numbers(limits: str) -> list[Decimal]:
    """Return the numbers that the SQL of a column's limits mentions."""
    return [Decimal(text) for text in re.findall(r"(?<![\w.])-?\d+(?:\.\d+)?", limits)]


def _within_limits(kind: Kind, limits: str, number: int) -> Iterator[Any]:
    if kind.is_number:
        bounds = list(map(int, limit_numbers(limits)))
        if bounds and "ANY" not in limits:
            inside = min(bounds) + number
            has_no_top = len(bounds) == 1 and ">" in limits
            yield inside if has_no_top or inside < max(bounds) else min(bounds) + 1
        yield from bounds
    elif re.search(r"(?<![<>!])= \(*(ANY|')", limits):
        yield from (text.replace("''", "'") for text in re.findall(r"'((?:[^']|'')*)'", limits))
    elif "@" in limits:
        yield in_format({"format": "email"}, number)
    elif length := re.search(r"length\(.*?\) >?= (\d{1,4})", limits):
        yield str(number).rjust(int(length[1]), "1")


def format_of(form: Schema) -> str:
    """Return a schema's `format`, or "" if it has none."""
    return str(form.get("format", ""))


def is_free_text(form: Schema) -> bool:
    """Whether a schema's `format` allows any text."""
    return format_of(form) in _FREE_TEXT


def is_numeric(form: Schema) -> bool:
    """Whether a schema's `format` is that of a number, such as `int64`."""
    return format_of(form) in _FRACTIONS or format_of(form) in WHOLE_NUMBERS


def has_fixed_length(form: Schema) -> bool:
    """Whether a schema's `format` limits the length of its texts, as `uuid` does."""
    return kind_of_format(format_of(form)) is not None or format_of(form) in _LONGEST


def in_format(form: Schema, number: int, padding: int = 0) -> str | None:
    """Return a text in a schema's `format` that differs for each number.

    It is None for free text, for numbers, and for a format that we do not know.
    """
    name = format_of(form)
    if kind := kind_of_format(name):
        return str(kind.sample(number))
    if name == "byte":
        return base64.b64encode(f"{number:0{padding + 1}}".encode()).decode()
    if name not in _TEMPLATES:
        return None
    return _TEMPLATES[name].format(n=number, high=number // 256 % 256, low=number % 256, padding="a" * padding)


def format_variants(form: Schema, lengths: list[int]) -> Iterator[str]:
    """Yield texts of a known format: the usual one, longer spellings, and one of each length that it allows."""
    usual = in_format(form, 1)
    if usual is None:
        return
    yield usual
    if format_of(form) == "date-time":
        yield from (usual.replace("Z", ending) for ending in ("+02:00", ".123+02:00"))
    if format_of(form) in _LONGEST:
        yield _LONGEST[format_of(form)]
    for length in lengths:
        if length > len(usual):
            yield in_format(form, 1, length - len(usual)) or usual


def is_whole(form: Schema) -> bool:
    """Whether a schema allows only whole numbers."""
    return form.get("type") == "integer" or format_of(form) in WHOLE_NUMBERS


def number_range(form: Schema) -> tuple[Any, Any]:
    """Return the least and the greatest number that a schema allows. Each is None if there is no such bound."""
    step = 1 if is_whole(form) else Decimal("0.01")
    least, greatest = WHOLE_NUMBERS.get(format_of(form), (None, None))
    lows = [least, form.get("minimum")]
    highs = [greatest, form.get("maximum")]
    if "exclusiveMinimum" in form:
        lows.append(form["exclusiveMinimum"] + step)
    if "exclusiveMaximum" in form:
        highs.append(form["exclusiveMaximum"] - step)
    low = max((bound for bound in lows if bound is not None), default=None)
    high = min((bound for bound in highs if bound is not None), default=None)
    if is_whole(form):
        low = None if low is None else math.ceil(low)
        high = None if high is None else math.floor(high)
    return low, high


def least_length(form: Schema) -> int:
    """Return a schema's `minLength`, but no more than LONGEST_TEXT."""
    return min(int(form.get("minLength", 0)), LONGEST_TEXT)


def allowed_scalars(form: Schema, kind: str | None, number: int) -> Iterator[Any]:
    """Yield values that a schema is likely to allow. The caller validates them."""
    if (listed := listed_values(form)) is not None:
        yield from sorted(listed, key=lambda value: value is None)
    elif kind in ("integer", "number"):
        yield from _allowed_numbers(form, number)
    elif kind == "boolean":
        yield True
    elif kind == "null":
        yield None
    else:
        yield from _allowed_texts(form, number)


def _allowed_numbers(form: Schema, number: int) -> Iterator[Any]:
    low, high = number_range(form)
    yield number
    if low is not None:
        yield from (low + number, low)
    if high is not None:
        yield high
    step = form.get("multipleOf", 1)
    yield from (math.ceil((low or 0) / step + extra) * step for extra in (number, 0))


def _allowed_texts(form: Schema, number: int) -> Iterator[Any]:
    examples = [form["example"]] if "example" in form else form.get("examples", [])
    if usual := in_format(form, number):
        yield usual
        yield in_format(form, number, padding=max(least_length(form) - len(usual), 0))
    else:
        yield str(number).rjust(least_length(form), "1")
    yield from examples
    if is_numeric(form):
        yield from (f"{number}.{'0' * digits}" for digits in range(1, 7))
    yield str(number)[: int(form.get("maxLength", 9))]
    if "pattern" in form:
        from pytest_haulwork.contracts.samples.patterns import simplest_match

        yield simplest_match(form["pattern"], least_length(form))
        # Python cannot read every pattern, and those that it cannot are mostly classes of letters, as in \p{L}+.
        yield from (text.ljust(least_length(form), text[-1]) for text in ("a", "A", "Aa"))
