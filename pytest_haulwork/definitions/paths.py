"""JMESPath on exact numbers. The library parses; its tree is compiled to closures, which run several times faster."""

import operator
from collections.abc import Callable
from decimal import Decimal, InvalidOperation
from functools import cached_property, lru_cache
from itertools import repeat
from typing import Any

import jmespath
from jmespath import functions
from jmespath.exceptions import JMESPathError
from jmespath.visitor import Options, TreeInterpreter

from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import suggest
from pytest_haulwork.definitions.reads import Node, Read, reads_of

Search = Callable[[Any], Any]

# What a search raises on values of the wrong type; comparing text with a number is a TypeError.
SEARCH_ERRORS = (JMESPathError, TypeError, ValueError, ArithmeticError)

_ORDERINGS = {"lt": operator.lt, "lte": operator.le, "gt": operator.gt, "gte": operator.ge}
_ORDERED = (int, Decimal, float, str)


class PathError(ValueError):
    def __init__(self, message: str, remedy: str) -> None:
        super().__init__(message)
        self.remedy = remedy


class ExactFunctions(functions.Functions):
    """The standard functions, which know float but not Decimal."""

    def _get_allowed_pytypes(self, types: list[str]) -> tuple[list[str], list[list[str]]]:
        allowed, subtypes = super()._get_allowed_pytypes(types)  # type: ignore[misc]
        return _with_decimal(allowed), [_with_decimal(names) for names in subtypes]

    def _convert_to_jmespath_type(self, pyobject: str) -> str:
        name: str = super()._convert_to_jmespath_type(pyobject)  # type: ignore[misc]
        return "number" if pyobject == "Decimal" else name

    @functions.signature({"types": []})
    def _func_to_number(self, value: Any) -> Any:
        if type(value) is not str:
            return value if type(value) in _ORDERED else None
        try:
            number = Decimal(value)
        except InvalidOperation:
            return None
        return int(value) if value.lstrip("-").isdecimal() else number if number.is_finite() else None

    @functions.signature({"types": []})
    def _func_to_string(self, value: Any) -> str:
        return value if type(value) is str else jsontext.dumps(value).decode()

    @functions.signature({"types": []})
    def _func_type(self, value: Any) -> str:
        return self._convert_to_jmespath_type(type(value).__name__).replace("unknown", "null")


_FUNCTIONS: Any = ExactFunctions()
_LIBRARY: Any = TreeInterpreter(Options(custom_functions=_FUNCTIONS))


class JsonPath:
    def __init__(self, text: str) -> None:
        self.text = text
        try:
            self._tree = _checked(jmespath.compile(text).parsed)
            self.search = _compile(self._tree)
        except (JMESPathError, RecursionError) as error:
            reason = str(error).splitlines()[0].removesuffix(", for expression:").rstrip(":")
            remedy = "write a key with -, @, a space or an accent in double quotes, as '\"first-name\"'"
            raise PathError(f"`{text}` is not valid JMESPath: {reason}", remedy) from None

    @cached_property
    def reads(self) -> tuple[Read, ...]:
        return reads_of(self._tree)

    def search_each(self, values: list[Any]) -> list[Any]:
        steps = self._tree["children"] if self._tree["type"] == "subexpression" else [self._tree]
        if any(step["type"] != "field" for step in steps):
            return list(map(self.search, values))
        for step in steps:
            key = step["value"]
            try:
                values = list(map(dict.get, values, repeat(key)))
            except TypeError:  # not all are objects
                values = [value.get(key) if isinstance(value, dict) else None for value in values]
        return values


@lru_cache(maxsize=4096)
def json_path(text: str) -> JsonPath:
    return JsonPath(text)


def _with_decimal(names: Any) -> list[str]:
    return [*names, "Decimal"] if "float" in names else list(names)


def _checked(node: Any) -> Node:
    """A copy with exact literals. The library would find an unknown function only on reaching it."""
    if node["type"] == "literal":
        return {**node, "value": jsontext.loads(jsontext.dumps(node["value"]))}
    if node["type"] == "slice":
        return dict(node)
    if node["type"] == "function_expression":
        name, given = node["value"], len(node["children"])
        if name not in _FUNCTIONS.FUNCTION_TABLE:
            raise PathError(f"JMESPath has no function `{name}`", suggest(name, _FUNCTIONS.FUNCTION_TABLE))
        wanted = _FUNCTIONS.FUNCTION_TABLE[name]["signature"]
        if given < len(wanted) or (given > len(wanted) and not wanted[-1].get("variadic")):
            raise PathError(f"`{name}` takes {len(wanted)} argument(s), not {given}", "correct the call")
    return {**node, "children": [_checked(child) for child in node["children"]]}


def _is_true(value: Any) -> bool:
    return bool(value) or type(value) in (int, Decimal, float)


def _equal(left: Any, right: Any) -> bool:
    return bool(left == right) and isinstance(left, bool) == isinstance(right, bool)


def _then(first: Search, second: Search) -> Search:
    return lambda value: second(first(value))


def _project(base: Search, each: Search, keep: Search | None = None) -> Search:
    def search(value: Any) -> Any:
        items = base(value)
        if not isinstance(items, list):
            return None
        if keep:
            items = [item for item in items if _is_true(keep(item))]
        return [result for result in map(each, items) if result is not None]

    return search


def _flatten(items: Any) -> Any:
    if not isinstance(items, list):
        return None
    return [inner for item in items for inner in (item if isinstance(item, list) else (item,))]


def _compare(name: str, left: Search, right: Search) -> Search:
    if name not in _ORDERINGS:
        return lambda value: _equal(left(value), right(value)) == (name == "eq")

    def search(value: Any) -> Any:
        one, other = left(value), right(value)
        return _ORDERINGS[name](one, other) if type(one) in _ORDERED and type(other) in _ORDERED else None

    return search


def _compile(node: Node) -> Search:
    kind, own = node["type"], node.get("value", "")
    parts = [] if kind == "slice" else [_compile(child) for child in node["children"]]
    match kind:
        case "field":
            return lambda value: value.get(own) if isinstance(value, dict) else None
        case "index":
            return lambda value: value[own] if isinstance(value, list) and -len(value) <= own < len(value) else None
        case "current" | "identity":
            return lambda value: value
        case "literal":
            return lambda _: own
        case "key_val_pair":
            return parts[0]
        case "subexpression" | "index_expression" | "pipe":
            search = parts[0]
            for part in parts[1:]:
                search = _then(search, part)
            return search
        case "projection" | "filter_projection":
            return _project(*parts)
        case "flatten":
            return _then(parts[0], _flatten)
        case "comparator":
            return _compare(own, *parts)
        case "or_expression":
            return lambda value: left if _is_true(left := parts[0](value)) else parts[1](value)
        case "and_expression":
            return lambda value: parts[1](value) if _is_true(left := parts[0](value)) else left
        case "multi_select_list":
            return lambda value: None if value is None else [part(value) for part in parts]
        case "multi_select_dict":
            named = [(child["value"], part) for child, part in zip(node["children"], parts, strict=True)]
            return lambda value: None if value is None else {name: part(value) for name, part in named}
        case "function_expression":
            return lambda value: _FUNCTIONS.call_function(own, [part(value) for part in parts])
    return lambda value: _LIBRARY.visit(node, value)
