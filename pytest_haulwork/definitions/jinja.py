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
from pytest_haulwork.definitions.templates import Escape, TemplateError, value_as_text

_MAX_FACTOR = 100_000


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        """`9**9**9` would hang the run."""
        if operator == "**":
            too_large = abs(right) * len(str(left)) > _MAX_FACTOR
        else:
            pairs = ((left, right), (right, left))
            too_large = any(isinstance(one, str | list) and len(one) * other > _MAX_FACTOR for one, other in pairs)
        if too_large:
            raise TemplateError(f"the result of {operator} is too large")
        return super().call_binop(context, operator, left, right)


def names_in(source: str) -> tuple[frozenset[str], frozenset[str]]:
    """The names that a template reads, and those of them that it cannot do without."""
    with _as_template_error():
        _compiled(source, str)
        tree = _sandbox(str).parse(source)
        names = frozenset(meta.find_undeclared_variables(tree)) - {"_variables"}
    guarded = {
        node.node.name
        for node in tree.find_all((nodes.Filter, nodes.Test))
        if isinstance(node, nodes.Filter | nodes.Test)
        and node.name in ("default", "d", "defined", "undefined")
        and isinstance(node.node, nodes.Name)
    }
    return names, names - guarded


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
