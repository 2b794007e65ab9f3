"""JMESPath's functions on exact numbers, and `items`."""

from decimal import MAX_EMAX, MIN_EMIN, ROUND_CEILING, ROUND_FLOOR, Context, Decimal, InvalidOperation, localcontext
from typing import Any

from jmespath import functions

from pytest_haulwork.core import jsontext

NUMBERS = (int, Decimal, float)

# Making an int of more digits takes time by their square, so such a number stays a Decimal.
_MAX_DIGITS = 4000
_FOR_SUMS = Context(prec=_MAX_DIGITS, Emax=MAX_EMAX, Emin=MIN_EMIN)
_FOR_QUOTIENTS = Context(prec=28, Emax=MAX_EMAX, Emin=MIN_EMIN)
_EXACT_IN_A_FLOAT = 2**53


class ExactFunctions(functions.Functions):
    """The standard functions know float but not Decimal."""

    def _get_allowed_pytypes(self, types: list[str]) -> tuple[list[str], list[list[str]]]:
        allowed, subtypes = super()._get_allowed_pytypes(types)  # type: ignore[misc]
        return _with_decimal(allowed), [_with_decimal(names) for names in subtypes]

    def _convert_to_jmespath_type(self, pyobject: str) -> str:
        name: str = super()._convert_to_jmespath_type(pyobject)  # type: ignore[misc]
        return "number" if pyobject == "Decimal" else name

    @functions.signature({"types": ["object"]})
    def _func_items(self, value: dict[str, Any]) -> list[list[Any]]:
        return [list(pair) for pair in value.items()]

    @functions.signature({"types": ["number"]})
    def _func_abs(self, value: Any) -> Any:
        return value.copy_abs() if isinstance(value, Decimal) else abs(value)

    @functions.signature({"types": ["number"]})
    def _func_floor(self, value: Any) -> Any:
        return _whole(Decimal(value).to_integral_value(ROUND_FLOOR))

    @functions.signature({"types": ["number"]})
    def _func_ceil(self, value: Any) -> Any:
        return _whole(Decimal(value).to_integral_value(ROUND_CEILING))

    @functions.signature({"types": ["array-number"]})
    def _func_sum(self, values: list[Any]) -> Any:
        with localcontext(_FOR_SUMS):
            return sum(values)

    @functions.signature({"types": ["array-number"]})
    def _func_avg(self, values: list[Any]) -> Any:
        if not values:
            return None
        total = self._func_sum(values)
        if isinstance(total, int) and abs(total) < _EXACT_IN_A_FLOAT:
            return Decimal(repr(total / len(values)))  # the digits that dapu stores
        return _FOR_QUOTIENTS.divide(total, len(values))

    @functions.signature({"types": []})
    def _func_to_number(self, value: Any) -> Any:
        if type(value) is not str:
            return value if type(value) in NUMBERS else None
        try:
            number = Decimal(value)
        except InvalidOperation:
            return None
        if not number.is_finite():
            return None
        return _whole(number) if value.lstrip("-").isdecimal() else number

    @functions.signature({"types": []})
    def _func_to_string(self, value: Any) -> str:
        return value if type(value) is str else jsontext.dumps(value).decode()

    @functions.signature({"types": []})
    def _func_type(self, value: Any) -> str:
        return self._convert_to_jmespath_type(type(value).__name__).replace("unknown", "null")


def _with_decimal(names: Any) -> list[str]:
    return [*names, "Decimal"] if "float" in names else list(names)


def _whole(number: Decimal) -> int | Decimal:
    return int(number) if number.adjusted() < _MAX_DIGITS else number
