"""Made-up values: those that a column should take, those that a schema allows, and those likely to break a column."""

import base64
import math
import re
from collections.abc import Iterator
from decimal import Decimal
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from pytest_haulwork.contracts.schemas.forms import Schema, listed_values, type_of
from pytest_haulwork.core import jsontext
from pytest_haulwork.database.tables.table import TableColumn
from pytest_haulwork.definitions.columns.kind import Kind
from pytest_haulwork.definitions.columns.types import ColumnType, kind_of_format

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

_LONGEST_TEXT = 100_000
_LONGEST_RANDOM_TEXT = 200
_WHOLE_NUMBERS = {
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

_FEW_VALUES: dict[str | None, list[Any]] = {"null": [None], "boolean": [True, False], "array": [[]]}


def fitting_values(declared: ColumnType, target: TableColumn | None, limits: str, number: int) -> list[Any]:
    """Return values that a column is likely to take, the likeliest first.

    `limits` is the SQL of its CHECK constraints and of its enum's labels.
    """
    values = [] if declared.format else list(_within_limits(declared.sampled_kind(target), limits, number))
    values.append(declared.sample(number, target))
    is_array = declared.is_array or (target is not None and target.is_array)
    return [[value] for value in values] if is_array else values


def _limit_numbers(limits: str) -> list[Decimal]:
    return [Decimal(text) for text in re.findall(r"(?<![\w.])-?\d+(?:\.\d+)?", limits)]


def _within_limits(kind: Kind, limits: str, number: int) -> Iterator[Any]:
    if kind.is_number:
        bounds = list(map(int, _limit_numbers(limits)))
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
    return str(form.get("format", ""))


def is_free_text(form: Schema) -> bool:
    return format_of(form) in _FREE_TEXT


def is_numeric(form: Schema) -> bool:
    """Whether a schema's `format` is that of a number, such as `int64`."""
    return format_of(form) in _FRACTIONS or format_of(form) in _WHOLE_NUMBERS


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


def _format_variants(form: Schema, lengths: list[int]) -> Iterator[str]:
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


def _is_whole(form: Schema) -> bool:
    return form.get("type") == "integer" or format_of(form) in _WHOLE_NUMBERS


def number_range(form: Schema) -> tuple[Any, Any]:
    """Return the least and the greatest number that a schema allows. Each is None if there is no such bound."""
    step = 1 if _is_whole(form) else Decimal("0.01")
    least, greatest = _WHOLE_NUMBERS.get(format_of(form), (None, None))
    lows = [least, form.get("minimum")]
    highs = [greatest, form.get("maximum")]
    if "exclusiveMinimum" in form:
        lows.append(form["exclusiveMinimum"] + step)
    if "exclusiveMaximum" in form:
        highs.append(form["exclusiveMaximum"] - step)
    low = max((bound for bound in lows if bound is not None), default=None)
    high = min((bound for bound in highs if bound is not None), default=None)
    if _is_whole(form):
        low = None if low is None else math.ceil(low)
        high = None if high is None else math.floor(high)
    return low, high


def _least_length(form: Schema) -> int:
    return min(int(form.get("minLength", 0)), _LONGEST_TEXT)


def allowed_scalars(form: Schema, kind: str | None, number: int) -> Iterator[Any]:
    """Yield values that a schema is likely to allow. The caller validates them."""
    if (listed := listed_values(form)) is not None:
        yield from sorted(listed, key=lambda value: value is None)
    elif kind in ("integer", "number"):
        low, high = number_range(form)
        yield number
        if low is not None:
            yield from (low + number, low)
        if high is not None:
            yield high
        step = form.get("multipleOf", 1)
        yield from (math.ceil((low or 0) / step + extra) * step for extra in (number, 0))
    elif kind in ("boolean", "null"):
        yield True if kind == "boolean" else None
    else:
        yield from _allowed_texts(form, number)


def _allowed_texts(form: Schema, number: int) -> Iterator[Any]:
    examples = [form["example"]] if "example" in form else form.get("examples", [])
    if usual := in_format(form, number):
        yield usual
        yield in_format(form, number, padding=max(_least_length(form) - len(usual), 0))
    else:
        yield str(number).rjust(_least_length(form), "1")
    yield from examples
    if is_numeric(form):
        yield from (f"{number}.{'0' * digits}" for digits in range(1, 7))
    yield str(number)[: int(form.get("maxLength", 9))]
    if "pattern" in form:
        yield _simplest_match(form["pattern"], _least_length(form))
        # Python cannot read every pattern, and those that it cannot are mostly classes of letters, as in \p{L}+.
        yield from (text.ljust(_least_length(form), text[-1]) for text in ("a", "A", "Aa"))


def is_open(form: Schema) -> bool:
    """Whether a schema allows more values than can be listed."""
    return listed_values(form) is None and type_of(form) in ("integer", "number", "string")


def edge_values(form: Schema, column: TableColumn | None, limits: str) -> Iterator[Any]:
    """Yield the values most likely to break a column, the smallest first. The caller validates each."""
    kind = type_of(form)
    if listed_values(form) is not None:
        yield from allowed_scalars(form, kind, 1)
    elif kind in ("integer", "number") or (kind == "string" and is_numeric(form)):
        least, greatest = _plausible_range(form)
        # A fraction may lie closer to an exclusive bound, so within one of a bound the validator judges.
        numbers = (number for number in _boundary_numbers(form, column, limits) if least - 1 < number < greatest + 1)
        yield from map(jsontext.as_text, numbers) if kind == "string" else numbers
    elif kind != "string":
        yield from _FEW_VALUES.get(kind, [])
    elif is_free_text(form):
        yield from _free_texts(form, _lengths(form, column, limits))
    else:
        yield from _format_variants(form, _lengths(form, column, limits))


def _plausible_range(form: Schema) -> tuple[Any, Any]:
    """Return the range of numbers that an API may send: that of the schema and its `format`, or else 64 bits."""
    low, high = number_range(form)
    least, greatest = _WHOLE_NUMBERS["int64"]
    return least if low is None else low, greatest if high is None else high


def _boundary_numbers(form: Schema, column: TableColumn | None, limits: str) -> Iterator[Any]:
    low, high = number_range(form)
    bounds = column.bounds if column else None
    if bounds:
        yield from (bounds[1] + 1, bounds[0] - 1)
    if column and column.length and column.length < 100:
        yield 10**column.length
    for number in _limit_numbers(limits):
        yield from (int(number) + offset for offset in (0, 1, -1))
    if not _is_whole(form):
        if column and column.scale and bounds:  # rounds up past the greatest that fits
            yield bounds[1] + 1 - Decimal(10) ** -(column.scale + 1)
        step = form.get("multipleOf", Decimal("0.5"))
        starts = (0, low, None if high is None else high - 1)
        yield from (start + step for start in starts if start is not None)
    yield from (number for number in (0, 1, 2, -1, low, high) if number is not None)


def _lengths(form: Schema, column: TableColumn | None, limits: str) -> list[int]:
    """Return the lengths just past what the column takes, and the longest that the schema allows."""
    lengths = [column.length + 1] if column and column.length else []
    if "length" in limits:
        lengths += [int(number) + 1 for number in _limit_numbers(limits)]
    if lengths and "maxLength" in form:
        lengths.append(int(form["maxLength"]))
    return [length for length in lengths if length <= _LONGEST_TEXT]


def _free_texts(form: Schema, lengths: list[int]) -> Iterator[str]:
    seeds = ["a", *(text for text in allowed_scalars(form, "string", 1) if text and isinstance(text, str))]
    for length in lengths:
        for seed in seeds:
            yield seed.ljust(length, seed[-1])
            yield seed.rjust(length, seed[0])
    yield from seeds
    yield "a" * max(_least_length(form), 1)
    yield "a" * min(int(form.get("maxLength", 1)), _LONGEST_RANDOM_TEXT)
    yield ""


def has_random_values(form: Schema) -> bool:
    """Whether more than a schema's edge values can be tried. Only those surely keep to a `format` such as `date`."""
    return is_open(form) and (type_of(form) != "string" or is_numeric(form) or is_free_text(form))


def random_values(form: Schema) -> "SearchStrategy[Any]":
    """Return a strategy for the values that a schema allows. It may be empty."""
    from hypothesis import strategies

    if not has_random_values(form):
        return strategies.nothing()
    if type_of(form) == "string" and not is_numeric(form):
        least = min(_least_length(form), _LONGEST_RANDOM_TEXT)
        most = min(int(form.get("maxLength", _LONGEST_RANDOM_TEXT)), _LONGEST_RANDOM_TEXT)
        return _random_texts(form.get("pattern"), least, max(most, least))
    scale = 1 if _is_whole(form) else 100
    low, high = (int(bound * scale) for bound in _plausible_range(form))
    if low > high:
        return strategies.nothing()
    numbers: SearchStrategy[Any] = strategies.integers(low, high)
    if scale > 1:
        numbers = numbers.map(lambda number: Decimal(number) / scale)
    return numbers.map(jsontext.as_text) if type_of(form) == "string" else numbers


def _random_texts(pattern: str | None, least: int = 0, most: int | None = None) -> "SearchStrategy[str]":
    """Return a strategy for texts with a pattern, or else of a length. A pattern that Python refuses gives none."""
    from hypothesis import errors, strategies

    # No user could act on a NUL or a lone surrogate. `codec="utf-8"` says the same, but takes 200 MB to work out.
    characters = strategies.characters(exclude_categories=["Cs"], exclude_characters="\0")
    if pattern is None:
        return strategies.text(characters, min_size=least, max_size=most)
    try:
        compiled = re.compile(pattern, re.ASCII)  # as in JSON Schema, where \d is 0-9
        texts = strategies.from_regex(compiled, fullmatch=True, alphabet=characters)
        texts.validate()
    except (re.error, errors.HypothesisException):
        return strategies.nothing()
    return texts


@lru_cache(maxsize=256)
def _simplest_match(pattern: str, min_length: int) -> str:
    """Return the simplest text of at least this length that matches a pattern, or "" if none is found."""
    from hypothesis import HealthCheck, Phase, errors, find, settings

    quick = settings(
        database=None,
        derandomize=True,
        max_examples=200,
        phases=[Phase.generate, Phase.shrink],
        suppress_health_check=list(HealthCheck),
    )
    try:
        return find(_random_texts(pattern), lambda text: len(text) >= max(min_length, 1), settings=quick)
    except errors.HypothesisException:
        return ""
