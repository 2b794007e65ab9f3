"""Rendering templates that do more than name a value, in Jinja's sandbox and with our filters.

The filters write times as an API wants them, and refuse to turn a bad number into 0.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import cache, lru_cache
from typing import Any
from zoneinfo import ZoneInfo

from jinja2 import StrictUndefined, Template, Undefined, meta, nodes, pass_context
from jinja2.filters import do_float, do_int
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from markupsafe import Markup

from pytest_haulwork.core import jsontext
from pytest_haulwork.core.masking import show
from pytest_haulwork.definitions.expressions.templatevalues import Escape, TemplateError, value_as_text
from pytest_haulwork.definitions.window import months_later, parse_time, timestamp_text

_MAX_FACTOR = 100_000
_GUARDS = ("default", "d", "defined", "undefined")

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_MAX_DIGITS = 4000
_UNITS = ("years", "months", "weeks", "days", "hours", "minutes", "seconds")


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox, with a limit on the size of what `*` and `**` make."""

    intercepted_binops = frozenset({"*", "**"})

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        """Apply an operator unless its result would be huge: `9**9**9` would hang the run."""
        if operator == "**":
            size = abs(right) * len(str(left))
        else:
            size = max(_repeated_length(left, right), _repeated_length(right, left))
        if size > _MAX_FACTOR:
            raise TemplateError(f"the result of {operator} is too large", "correct the expression")
        return super().call_binop(context, operator, left, right)


def _repeated_length(value: Any, times: Any) -> Any:
    return len(value) * times if isinstance(value, str | list) else 0


def usage_of(source: str) -> tuple[frozenset[str], frozenset[str], frozenset[str]]:
    """Return a template's names, those of them that have no default, and its filters. Raises TemplateError."""
    with _as_template_error():
        _compiled(source, str)
        tree = _sandbox(str).parse(source)
        names = frozenset(meta.find_undeclared_variables(tree)) - {"_variables"}
    filters = list(tree.find_all(nodes.Filter))
    calls: list[nodes.Filter | nodes.Test] = [*filters, *tree.find_all(nodes.Test)]
    guarded = {call.node.name for call in calls if call.name in _GUARDS and isinstance(call.node, nodes.Name)}
    return names, names - guarded, frozenset(call.name for call in filters)


def render(source: str, values: Mapping[str, Any], escape: Escape) -> str:
    """Return a template's text, with `escape` applied to each value. Raises TemplateError."""
    with _as_template_error():
        return _compiled(source, escape).render(values)


def evaluate(expression: str, values: Mapping[str, Any]) -> Any:
    """Return the value of one expression, in JSON's types. Raises TemplateError."""
    with _as_template_error():
        return _as_json(_expression(expression)(values))


@contextmanager
def _as_template_error() -> Iterator[None]:
    try:
        yield
    except TemplateError:
        raise
    except Exception as error:  # an expression can raise whatever Python can
        raise TemplateError(re.sub(r"'[\w.]+ object'", "the value", str(error))) from None


@cache
def _sandbox(escape: Escape) -> _Sandbox:
    @pass_context  # keeps Jinja from applying it to constants while compiling
    def finalize(_: Context, value: Any) -> str:
        if isinstance(value, Markup):
            return value
        return escape(value_as_text(_as_json(value)))

    sandbox = _Sandbox(undefined=StrictUndefined, finalize=finalize, keep_trailing_newline=True)
    sandbox.filters.update(FILTERS)
    urlencode = sandbox.filters["urlencode"]
    sandbox.filters["urlencode"] = lambda value: Markup(urlencode(value))  # so that it is encoded once
    sandbox.policies["json.dumps_function"] = lambda value, **_: jsontext.one_line(_as_json(value))
    return sandbox


@lru_cache(maxsize=1024)
def _compiled(source: str, escape: Escape) -> Template:
    return _sandbox(escape).from_string(source)


@lru_cache(maxsize=1024)
def _expression(source: str) -> Any:
    return _sandbox(str).compile_expression(source, undefined_to_none=False)


def _as_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, Undefined | str):
        return str.__str__(str(value))  # raises for an undefined name, and drops Markup's class
    return value


class _Time(str):
    """A time that a filter has written as text. It keeps its zone, so that a later `shift` counts local days."""

    _moment: datetime


def epoch(value: Any) -> int:
    """Return a time as whole seconds since 1970."""
    return (_moment_of(value) - _EPOCH) // timedelta(seconds=1)


def strftime(value: Any, pattern: str) -> str:
    """Return a time in the form of a pattern such as `%d.%m.%Y`."""
    if "%" not in pattern:
        raise TemplateError(f"the pattern {show(pattern)} has no % code", "write it as in strftime('%Y-%m-%d')")
    # The C library would work out %s in this machine's zone.
    portable = re.sub("%.", lambda code: str(epoch(value)) if code[0] == "%s" else code[0], pattern)
    return _moment_of(value).strftime(portable)


def shift(value: Any, *unnamed: Any, **by: Any) -> str:
    """Return a time moved by some units. Days and longer units follow its zone's calendar; shorter ones elapse."""
    if unnamed or not by or not by.keys() <= set(_UNITS):
        raise TemplateError(f"`shift` takes {', '.join(_UNITS)}", "name the unit, as in shift(days=-2)")
    amounts = {unit: float(by.get(unit, 0)) for unit in _UNITS}
    months = amounts["years"] * 12 + amounts["months"]
    if not months.is_integer():
        raise TemplateError("`shift` takes whole months", "count in days")
    moment = months_later(_moment_of(value), int(months))
    moment += timedelta(weeks=amounts["weeks"], days=amounts["days"])
    passing = timedelta(hours=amounts["hours"], minutes=amounts["minutes"], seconds=amounts["seconds"])
    moment = (moment.astimezone(UTC) + passing).astimezone(moment.tzinfo)
    if _DATE.fullmatch(value) and moment.time() == datetime.min.time():
        return moment.date().isoformat()
    return _as_time(moment)


def tz(value: Any, name: str) -> str:
    """Return the same instant, as the clocks of a zone show it."""
    try:
        zone = ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise TemplateError(f"there is no time zone {show(name)}", "name one such as 'Europe/Tallinn'") from None
    return _as_time(_moment_of(value).astimezone(zone))


def whole_number(value: Any, default: Any = None, base: int = 10) -> Any:
    """Convert as Jinja's `int` does, but raise where that would give 0 for something that is no number."""
    if isinstance(value, Decimal) and value.adjusted() > _MAX_DIGITS:
        raise TemplateError(f"{show(value)} is too large for `int`", "leave out the filter")
    return _or_error("int", value, do_int(value, default, base))


def fraction(value: Any, default: Any = None) -> Any:
    """Convert as Jinja's `float` does, but raise where that would give 0 for something that is no number."""
    return _or_error("float", value, do_float(value, default))


FILTERS: dict[str, Callable[..., Any]] = {
    "epoch": epoch,
    "strftime": strftime,
    "shift": shift,
    "tz": tz,
    "int": whole_number,
    "float": fraction,
}


def _or_error(name: str, value: Any, number: Any) -> Any:
    if number is not None:
        return number
    if isinstance(value, str) and _DATE.match(value):
        remedy = "for seconds since 1970, write `| epoch`, which needs `runner: haulwork`"
    else:
        remedy = f"give it a number, or a default as in `| {name}(0)`"
    raise TemplateError(f"`{name}` got {show(value)}, which is not a number", remedy)


def _moment_of(value: Any) -> datetime:
    if isinstance(value, _Time):
        return value._moment
    if isinstance(value, Undefined):
        value = str(value)  # raises, with the name
    try:
        return parse_time(value)
    except (TypeError, ValueError):
        remedy = "give it a value of the window, or ISO 8601 text; `epoch` and `strftime` come last"
        raise TemplateError(f"{show(value)} is not a date or time", remedy) from None


def _as_time(moment: datetime) -> _Time:
    time = _Time(timestamp_text(moment))
    time._moment = moment
    return time
