"""The portability rules that only the data can show: values that we load, and dapu would drop or change."""

from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any

from pytest_haulwork.actions.context import ActionContext
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.masking import show
from pytest_haulwork.definitions.actions.jsonload import Column
from pytest_haulwork.rules.codes import rule

Problem = tuple[str, str, str]  # the rule, what dapu would do, and the remedy

_SWITCH = "or set `runner: haulwork`"


class DapuValues:
    def __init__(self, context: ActionContext) -> None:
        self._context, self._targets = context, context.store.table().columns()

    def check(self, column: Column, values: list[Any], may_round: bool, origin: Callable[[int], str]) -> None:
        if column.type.conversion in ("json", "bool", "decimal") and not (may_round or column.type.is_array):
            return
        reported = set()
        for index, value in enumerate(values):
            for code, effect, remedy in (*self._problems(column, value), *(_rounding(value) if may_round else ())):
                if code not in reported:
                    reported.add(code)
                    message = f"for column `{column.name}`, dapu would {effect}"
                    self._context.report(rule(code, column.where, message, remedy, f"in {origin(index)}"), once=True)

    def _problems(self, column: Column, value: Any) -> Iterator[Problem]:
        conversion = column.type.conversion
        if column.type.is_array:
            for item in value or ():
                yield from _item_problems(conversion, item)
        elif conversion == "int" and isinstance(value, str) and value.lower() not in ("", "none"):
            yield from _number_text(value, int)
        elif conversion == "text" and isinstance(value, int | Decimal):  # booleans too
            target = self._targets[column.name]
            if target.kind not in (
                "text",
                *(("bool",) if isinstance(value, bool) else ("int", "decimal")),
            ) and target.base not in ("citext", "money"):
                effect = f"write {show(value)} without quotes, which {target.declared} refuses, and drop the row"
                yield (
                    "dapu-value-type",
                    effect,
                    f"use `type: bool` or `type: jsonb`, or to_string() in `data`, {_SWITCH}",
                )


def _item_problems(conversion: str, item: Any) -> Iterator[Problem]:
    if conversion in ("int", "decimal") and isinstance(item, str):
        yield from _number_text(item, int if conversion == "int" else float)
    elif conversion == "int" and item is not None and not -(2**31) <= item < 2**31:
        yield "dapu-value-type", f"cast {show(item)} to integer, and drop the row", "use `type: decimal[]`"
    elif conversion == "text" and isinstance(item, bool | dict | list):
        yield "dapu-differs", f"store {show(item)} as Python spells it", f"use `type: jsonb`, {_SWITCH}"


def _number_text(text: str, read: Callable[[str], object]) -> Iterator[Problem]:
    try:
        read(text)
    except ValueError:
        yield "dapu-number-text", f"not read {show(text)} as a number", "use `type: decimal`, or to_number() in `data`"


def _rounding(value: Any) -> Iterator[Problem]:
    for _, leaf in jsontext.leaves(value):
        if isinstance(leaf, Decimal) and Decimal(repr(float(leaf))) != leaf:
            yield "dapu-rounding", f"round {leaf} to {float(leaf)!r}", f"have the API send it as text, {_SWITCH}"
