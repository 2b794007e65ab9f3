"""The portability rules that only the data can show: values that we load, and dapu would drop or change."""

from collections.abc import Callable, Iterator
from decimal import ROUND_HALF_UP, Context, Decimal
from typing import Any, NamedTuple

from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Finding
from pytest_haulwork.core.masking import show
from pytest_haulwork.definitions.actions import Column, JsonLoad
from pytest_haulwork.definitions.columns.documents import JSON
from pytest_haulwork.definitions.columns.kind import Kind, Target
from pytest_haulwork.definitions.columns.numbers import BOOL, DECIMAL, INT, not_finite
from pytest_haulwork.definitions.columns.texts import TEXT
from pytest_haulwork.rules.codes import OR_SWITCH, rule

# The rules that a single odd value can set off.
ABOUT_VALUES = frozenset(["dapu-number-text", "dapu-rounding", "dapu-value-type", "dapu-differs", "dapu-may-differ"])

_FLOAT_TYPES = ("real", "double precision", "float4", "float8")
_INTEGERS = range(-(2**31), 2**31)
_AS_POSTGRESQL_ROUNDS = Context(prec=2000, rounding=ROUND_HALF_UP, traps=[])


class _Problem(NamedTuple):
    """What dapu would do wrong with one value."""

    code: str
    effect: str  # what dapu would do
    remedy: str


def file_with_bom(load: JsonLoad, name: str) -> Finding:
    """Return the finding for a JSON file that starts with a BOM."""
    message = f"{name} starts with a BOM, so dapu would refuse it as not JSON"
    return rule("dapu-bom", load.source.at("origin"), message, "save it without a BOM")


def check_values(
    column: Column, target: Target, values: list[Any], may_round: bool, origin: Callable[[int], str]
) -> Iterator[Finding]:
    """Yield a finding for the first value that breaks each rule.

    `may_round` says that some number has more digits than a float keeps.
    """
    may_round = may_round and target.base not in _FLOAT_TYPES
    is_plain = column.type.converter in (JSON, BOOL, DECIMAL) and column.type.name != "float"
    if is_plain and not (may_round or column.type.is_array):
        return
    reported = set()
    for index, value in enumerate(values):
        for problem in _problems(column, target, value, may_round=may_round):
            if problem.code not in reported:
                reported.add(problem.code)
                message = f"for column `{column.name}`, dapu would {problem.effect}"
                yield rule(problem.code, column.where, message, problem.remedy, f"in {origin(index)}")


def _problems(column: Column, target: Target, value: Any, *, may_round: bool) -> Iterator[_Problem]:
    converter = column.type.converter
    if column.type.is_array:
        for item in value or ():
            yield from _item_problems(converter, item)
    elif converter is INT and isinstance(value, str) and value.lower() not in ("", "none"):
        yield from _number_text_problems(value, int)
    elif converter is DECIMAL:
        yield from _not_finite_problems(value)
    elif converter is TEXT and isinstance(value, int | Decimal):  # booleans too
        yield from _unquoted_problems(target, value)
    if may_round:
        yield from _rounding_problems(target, value)


def _unquoted_problems(target: Target, value: int | Decimal) -> Iterator[_Problem]:
    kinds = (TEXT, BOOL) if isinstance(value, bool) else (TEXT, INT, DECIMAL)
    if target.kind not in kinds and target.base not in ("citext", "money"):
        effect = f"write {show(value)} without quotes, which {target.base} refuses, and drop the row"
        remedy = f"use `type: bool` or `type: jsonb`, or to_string() in `data`, {OR_SWITCH}"
        yield _Problem("dapu-value-type", effect, remedy)
    elif target.kind is TEXT and isinstance(value, Decimal):
        as_float = Decimal(repr(float(value)))
        spelling = jsontext.as_text(as_float)
        if as_float == value and spelling != jsontext.as_text(value):  # where they are unequal, it is rounding
            effect = f"store {show(value)} as the text {spelling}"
            yield _Problem("dapu-may-differ", effect, "use a numeric column, or have the API send it as text")


def _item_problems(converter: Kind, item: Any) -> Iterator[_Problem]:
    if converter is INT and isinstance(item, str):
        yield from _number_text_problems(item, int)
    elif converter is DECIMAL and isinstance(item, str) and item.lower() != "null":
        yield from _number_text_problems(item, float)
        yield from _not_finite_problems(item)
    elif converter is INT and item is not None and int(item) not in _INTEGERS:
        yield _Problem("dapu-value-type", f"cast {show(item)} to integer, and drop the row", "use `type: decimal[]`")
    elif converter is TEXT and isinstance(item, bool | dict | list):
        yield _Problem("dapu-differs", f"store {show(item)} as Python spells it", f"use `type: jsonb`, {OR_SWITCH}")


def _number_text_problems(text: str, read: Callable[[str], object]) -> Iterator[_Problem]:
    try:
        read(text)
    except ValueError:
        remedy = "use `type: decimal`, or to_number() in `data`"
        yield _Problem("dapu-number-text", f"not read {show(text)} as a number", remedy)


def _not_finite_problems(value: Any) -> Iterator[_Problem]:
    if spelling := not_finite(value):
        remedy = f"use `type: float8`, {OR_SWITCH}"
        yield _Problem("dapu-number-text", f"write {spelling} without quotes, and drop the row", remedy)


def _rounding_problems(target: Target, value: Any) -> Iterator[_Problem]:
    for _, leaf in jsontext.leaves(value):
        if not isinstance(leaf, Decimal):
            continue
        as_float = repr(float(leaf))
        if _as_stored(target, Decimal(as_float)) != _as_stored(target, leaf):
            remedy = f"have the API send it as text, or give the column a scale or a floating type, {OR_SWITCH}"
            yield _Problem("dapu-rounding", f"round {leaf} to {as_float}", remedy)


def _as_stored(target: Target, number: Decimal) -> Decimal:
    if target.scale is None:
        return number
    return number.quantize(Decimal(1).scaleb(-target.scale), context=_AS_POSTGRESQL_ROUNDS)
