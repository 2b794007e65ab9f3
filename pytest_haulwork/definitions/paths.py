"""JMESPath on exact numbers. The library parses; its tree is compiled to closures, which run several times faster."""

import operator
from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache
from itertools import repeat
from typing import Any

import jmespath
from jmespath.exceptions import JMESPathError
from jmespath.visitor import Options, TreeInterpreter

from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import suggest
from pytest_haulwork.definitions.pathfunctions import NUMBERS, ExactFunctions
from pytest_haulwork.definitions.pathsource import for_field, source_of
from pytest_haulwork.definitions.reads import Node, Read, reads_of, up_to_maps

Search = Callable[[Any], Any]

# What a search raises on values of the wrong type; comparing text with a number is a TypeError.
SEARCH_ERRORS = (JMESPathError, TypeError, ValueError, ArithmeticError)

_ORDERINGS = {"lt": operator.lt, "lte": operator.le, "gt": operator.gt, "gte": operator.ge}
_ORDERED = (*NUMBERS, str)


class PathError(ValueError):
    def __init__(self, message: str, remedy: str) -> None:
        super().__init__(message)
        self.remedy = remedy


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
        """A map that `items` takes apart counts as one value."""
        return up_to_maps(self.reads_into_maps)

    @cached_property
    def reads_into_maps(self) -> tuple[Read, ...]:
        return reads_of(self._tree)

    def reads_for_field(self, name: str) -> tuple[Read, ...]:
        """Of a path that ends by building objects, as `rows[].{day: d}`: what it reads for one of their fields."""
        tree = for_field(self._tree, name)
        return reads_of(tree) if tree else ()

    @cached_property
    def functions(self) -> frozenset[str]:
        calls = (node for node in _nodes(self._tree) if node["type"] == "function_expression")
        return frozenset(call["value"] for call in calls)

    @cached_property
    def compared_names(self) -> list[str]:
        """The bare names that it compares something other than a literal with, such as `true` in `gone == true`."""
        names = []
        for node in _nodes(self._tree):
            if node["type"] == "comparator" and node["value"] in ("eq", "ne"):
                left, right = node["children"]
                if right["type"] == "field" and left["type"] != "literal":
                    names.append(right["value"])
        return names

    @cached_property
    def reads_any_key(self) -> bool:
        """Whether it takes an object's keys for data."""
        has_wildcard = any(node["type"] == "value_projection" for node in _nodes(self._tree))
        return has_wildcard or not self.functions.isdisjoint(["items", "keys", "values"])

    @cached_property
    def search_source(self) -> Search:
        """Finds the list that the result is made from, before any filter, slice or flattening."""
        return _compile(source_of(self._tree))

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


def _nodes(node: Node) -> Iterator[Node]:
    yield node
    if node["type"] != "slice":  # whose children are numbers
        for child in node["children"]:
            yield from _nodes(child)


def _checked(node: Any) -> Node:
    """A copy with exact literals. The library would find an unknown function only on reaching it."""
    if node["type"] == "literal":
        return {**node, "value": jsontext.loads(jsontext.dumps(node["value"]))}
    if node["type"] == "slice":
        return dict(node)
    if node["type"] == "function_expression":
        name = node["value"]
        given = len(node["children"])
        if name not in _FUNCTIONS.FUNCTION_TABLE:
            raise PathError(f"JMESPath has no function `{name}`", suggest(name, _FUNCTIONS.FUNCTION_TABLE))
        wanted = _FUNCTIONS.FUNCTION_TABLE[name]["signature"]
        if given < len(wanted) or (given > len(wanted) and not wanted[-1].get("variadic")):
            raise PathError(f"`{name}` takes {len(wanted)} argument(s), not {given}", "correct the call")
    return {**node, "children": [_checked(child) for child in node["children"]]}


def _is_true(value: Any) -> bool:
    return bool(value) or type(value) in NUMBERS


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
    flat = []
    for item in items:
        if isinstance(item, list):
            flat += item
        else:
            flat.append(item)
    return flat


def _compare(name: str, left: Search, right: Search) -> Search:
    if name not in _ORDERINGS:
        return lambda value: _equal(left(value), right(value)) == (name == "eq")

    def search(value: Any) -> Any:
        one = left(value)
        other = right(value)
        if type(one) in _ORDERED and type(other) in _ORDERED:
            return _ORDERINGS[name](one, other)
        return None

    return search


def _compile(node: Node) -> Search:
    kind = node["type"]
    own = node.get("value", "")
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
