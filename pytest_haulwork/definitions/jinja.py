"""Templates that do more than name a value, in Jinja's sandbox."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any

from jinja2 import StrictUndefined, Template, Undefined, meta, nodes, pass_context
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from markupsafe import Markup

from pytest_haulwork.core import jsontext
from pytest_haulwork.definitions.templatefilters import FILTERS
from pytest_haulwork.definitions.templatevalues import Escape, TemplateError, Usage, value_as_text

_MAX_FACTOR = 100_000
_GUARDS = ("default", "d", "defined", "undefined")


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        """`9**9**9` would hang the run."""
        if operator == "**":
            size = abs(right) * len(str(left))
        else:
            size = max(_repeated_length(left, right), _repeated_length(right, left))
        if size > _MAX_FACTOR:
            raise TemplateError(f"the result of {operator} is too large", "correct the expression")
        return super().call_binop(context, operator, left, right)


def _repeated_length(value: Any, times: Any) -> Any:
    return len(value) * times if isinstance(value, str | list) else 0


def usage_of(source: str) -> Usage:
    with _as_template_error():
        _compiled(source, str)
        tree = _sandbox(str).parse(source)
        names = frozenset(meta.find_undeclared_variables(tree)) - {"_variables"}
    filters = list(tree.find_all(nodes.Filter))
    calls: list[nodes.Filter | nodes.Test] = [*filters, *tree.find_all(nodes.Test)]
    guarded = set()
    for call in calls:
        if call.name in _GUARDS and isinstance(call.node, nodes.Name):
            guarded.add(call.node.name)
    return Usage(names, names - guarded, frozenset(call.name for call in filters))


def render(source: str, values: Mapping[str, Any], escape: Escape) -> str:
    with _as_template_error():
        return _compiled(source, escape).render(values)


def evaluate(expression: str, values: Mapping[str, Any]) -> Any:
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
    sandbox.policies["json.dumps_function"] = lambda value, **_: jsontext.spaced(_as_json(value))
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
