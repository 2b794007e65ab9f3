"""Text with `{{ values }}` and `%VARIABLES%`. Both are filled in one pass, so neither's result is expanded."""

import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from pytest_haulwork.definitions.expressions.templatevalues import Escape as Escape
from pytest_haulwork.definitions.expressions.templatevalues import TemplateError as TemplateError
from pytest_haulwork.definitions.expressions.templatevalues import value_as_text

Lookup = Callable[[str], str]

OWN_FILTERS = frozenset(["epoch", "strftime", "shift", "tz"])  # those that plain Jinja lacks

_JINJA = r"\{\{.*?\}\}|\{%.*?%\}"
# A character in UTF-8, or two escapes in a row, is percent-encoding even where it reads like a name.
_ESCAPES = r"(?i:%[c-f][0-9a-f](?:%[89ab][0-9a-f])+|%[0-9a-f]{2}(?:%[0-9a-f]{2}(?![a-z0-9_]*%(?![0-9a-f]{2})))+)"
_TOKEN = rf"(?s){_JINJA}|{_ESCAPES}|%([A-Za-z_][A-Za-z0-9_]*)%"
_PLAIN_NAME = r"\{\{ *(?!(?:[Tt]rue|[Ff]alse|[Nn]one|not|self)\b)([A-Za-z_][A-Za-z0-9_]*) *\}\}"
_ONE_EXPRESSION = re.compile(r"\{\{((?:(?!\{\{|\}\}).)*)\}\}", re.DOTALL)
_NEEDS_JINJA = re.compile(r"\{[{%#]|\{$")


class Template:
    """A parsed text with values and variables to fill in. Raises TemplateError.

    `any_case` says whether a lower-case %name% is a variable, and `jinja` whether {{ }} means anything.
    """

    def __init__(self, text: str, any_case: bool, jinja: bool = True) -> None:
        self.text = text
        self.variables: list[str] = []
        self.has_values = jinja and ("{{" in text or "{%" in text)
        literals = self._split_at_variables(any_case) if "%" in text else [text]
        # Between two variables, text and the names of values take turns.
        self._pieces = [re.split(_PLAIN_NAME, literal) if self.has_values else [literal] for literal in literals]
        self._source = self._jinja_source(literals)
        self.names = frozenset(name for pieces in self._pieces for name in pieces[1::2])
        self.required = self.names  # those that it cannot do without
        self.filters: frozenset[str] = frozenset()
        if self._source is not None:
            from pytest_haulwork.definitions.expressions.jinja import usage_of

            self.names, self.required, self.filters = usage_of(self._source)

    def _split_at_variables(self, any_case: bool) -> list[str]:
        literals = []
        start = 0
        for match in re.finditer(_TOKEN, self.text):
            if (name := match[1]) and (any_case or name.isupper()):
                literals.append(self.text[start : match.start()])
                self.variables.append(name)
                start = match.end()
        return [*literals, self.text[start:]]

    def _jinja_source(self, literals: list[str]) -> str | None:
        """Return the text for Jinja, or None if it only names values. Most do, and Jinja is slow to import and call."""
        texts = (text for pieces in self._pieces for text in pieces[::2])
        if not (self.has_values and any(map(_NEEDS_JINJA.search, texts))):
            return None
        source = literals[0]
        for index, literal in enumerate(literals[1:]):
            source += f"{{{{ _variables[{index}] | safe }}}}{literal}"
        return source

    def render(self, values: Mapping[str, Any], lookup: Lookup, escape: Escape = str) -> str:
        """Return the filled text. `escape` is applied to values, and a variable goes in as `lookup` gives it."""
        variables = [lookup(name) for name in self.variables]
        if self._source is not None:
            from pytest_haulwork.definitions.expressions import jinja

            return jinja.render(self._source, {**values, "_variables": variables}, escape)
        parts = []
        for number, pieces in enumerate(self._pieces):
            if number:
                parts.append(variables[number - 1])
            parts.append(pieces[0])
            for name, text in zip(pieces[1::2], pieces[2::2], strict=True):
                parts.append(escape(value_as_text(_value(values, name), name)))
                parts.append(text)
        return "".join(parts)

    def evaluate(self, values: Mapping[str, Any], lookup: Lookup) -> Any:
        """Return the filled text, or for a text that is only `{{ x }}` that value with its own type."""
        if not (self.has_values and (expression := _ONE_EXPRESSION.fullmatch(self.text))):
            return self.render(values, lookup)
        if self._source is None:
            return _value(values, expression[1].strip())
        from pytest_haulwork.definitions.expressions import jinja

        return jinja.evaluate(expression[1].strip("-"), values)


@lru_cache(maxsize=4096)
def template(text: str, any_case: bool = False, jinja: bool = True) -> Template:
    """Return the parsed template for a text, from a cache. Raises TemplateError."""
    return Template(text, any_case, jinja)


def _value(values: Mapping[str, Any], name: str) -> Any:
    if name not in values:
        raise TemplateError(f"'{name}' is undefined")
    return values[name]
