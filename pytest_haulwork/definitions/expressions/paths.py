"""JMESPath on exact numbers.

The library parses and evaluates. Only a plain path, such as `a.b[0]` or `lines[]`, is followed here, because a
load searches each record for each column. A property test compares that shortcut with the library.
"""

from collections.abc import Iterator
from decimal import MAX_EMAX, MIN_EMIN, ROUND_CEILING, ROUND_FLOOR, Context, Decimal, InvalidOperation, localcontext
from functools import cached_property, lru_cache
from itertools import repeat
from typing import Any

import jmespath
from jmespath import functions
from jmespath.exceptions import JMESPathError
from jmespath.visitor import Options, TreeInterpreter

from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import suggest
from pytest_haulwork.definitions.expressions.reads import (
    Node,
    Read,
    Steps,
    cut_at_maps,
    reads_of,
    tree_for_field,
    tree_of_source,
)

# What a search raises on values of the wrong type; comparing text with a number is a TypeError.
SEARCH_ERRORS = (JMESPathError, TypeError, ValueError, ArithmeticError, RecursionError)

_NUMBERS = (int, Decimal, float)

# Making an int of more digits takes time by their square, so such a number stays a Decimal.
_MAX_DIGITS = 4000
_FOR_SUMS = Context(prec=_MAX_DIGITS, Emax=MAX_EMAX, Emin=MIN_EMIN)
_FOR_QUOTIENTS = Context(prec=28, Emax=MAX_EMAX, Emin=MIN_EMIN)
_EXACT_IN_A_FLOAT = 2**53

# JMESPath takes these for true. An API that sends them means the opposite, and all its rows would be deleted.
_SAYS_NO = frozenset(["", "0", "f", "false", "n", "no", "none", "null"])
_NO_TIME = ("0000-00-00", "0001-01-01")


class PathError(ValueError):
    """A path is not valid JMESPath. It carries the remedy."""

    def __init__(self, message: str, remedy: str) -> None:
        super().__init__(message)
        self.remedy = remedy


class ExactFunctions(functions.Functions):
    """JMESPath's functions, taught to compute with Decimal, and our own function `items`."""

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
            return value if type(value) in _NUMBERS else None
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


_FUNCTIONS: Any = ExactFunctions()
_INTERPRETER: Any = TreeInterpreter(Options(custom_functions=_FUNCTIONS))


class JsonPath:
    """A parsed JMESPath: what it finds in a value, and which fields it reads. Raises PathError."""

    def __init__(self, text: str) -> None:
        self.text = text
        try:
            self._tree = _prepare_tree(jmespath.compile(text).parsed)
        except (JMESPathError, RecursionError) as error:
            reason = str(error).splitlines()[0].removesuffix(", for expression:").rstrip(":")
            remedy = "write a key with -, @, a space or an accent in double quotes, as '\"first-name\"'"
            raise PathError(f"`{text}` is not valid JMESPath: {reason}", remedy) from None
        match self._tree:
            case {"type": "projection", "children": [{"type": "flatten"} as flatten, {"type": "identity"}]}:  # `a.b[]`
                self._ends_in_brackets = True
                self._plain_steps = _plain_steps(flatten["children"][0])
            case _:
                self._ends_in_brackets = False
                self._plain_steps = _plain_steps(self._tree)

    def search(self, value: Any) -> Any:
        """Return what the path finds in a value. Raises one of SEARCH_ERRORS."""
        if self._plain_steps is not None:
            found = value
            for step in self._plain_steps:
                found = found.get(step) if isinstance(found, dict) else _list_item(found, step)
            if not self._ends_in_brackets:
                return found
            if isinstance(found, list) and {dict}.issuperset(map(type, found)):  # `[]` has nothing to flatten or drop
                return list(found)
        return _INTERPRETER.visit(self._tree, value)

    def search_each(self, values: list[Any]) -> list[Any]:
        """Return what the path finds in each of the values. Raises one of SEARCH_ERRORS."""
        if self._plain_steps is None or self._ends_in_brackets:
            return list(map(self.search, values))
        found = values if self._plain_steps else list(values)
        for step in self._plain_steps:
            found = _step_into_each(found, step)
        return found

    def search_source(self, value: Any) -> Any:
        """Return the list that the path makes its result from, before any filter, slice or flattening."""
        return _INTERPRETER.visit(self._source_tree, value)

    @cached_property
    def reads(self) -> tuple[Read, ...]:
        """The fields that the path reads. A map that `items` takes apart counts as one field."""
        return cut_at_maps(self.reads_into_maps)

    @cached_property
    def reads_into_maps(self) -> tuple[Read, ...]:
        """The fields that the path reads, including those inside the pairs that `items` makes."""
        return reads_of(self._tree)

    def reads_for_field(self, name: str) -> tuple[Read, ...]:
        """Return what a path that builds objects, such as `rows[].{day: d}`, reads for one of their fields."""
        tree = tree_for_field(self._tree, name)
        return reads_of(tree) if tree else ()

    @cached_property
    def functions(self) -> frozenset[str]:
        calls = (node for node in _nodes(self._tree) if node["type"] == "function_expression")
        return frozenset(call["value"] for call in calls)

    @cached_property
    def compared_names(self) -> list[str]:
        """The bare names on the right of == or != that may be meant as literals, as in `gone == true`."""
        names = []
        for node in _nodes(self._tree):
            if node["type"] == "comparator" and node["value"] in ("eq", "ne"):
                left, right = node["children"]
                if right["type"] == "field" and left["type"] != "literal":
                    names.append(right["value"])
        return names

    @cached_property
    def reads_any_key(self) -> bool:
        """Whether the path goes through all keys of an object, with `*`, `items`, `keys` or `values`."""
        has_wildcard = any(node["type"] == "value_projection" for node in _nodes(self._tree))
        return has_wildcard or not self.functions.isdisjoint(["items", "keys", "values"])

    @cached_property
    def _source_tree(self) -> Node:
        return tree_of_source(self._tree)


@lru_cache(maxsize=4096)
def json_path(text: str) -> JsonPath:
    """Return the parsed path for a text, from a cache. Raises PathError."""
    return JsonPath(text)


def _nodes(node: Node) -> Iterator[Node]:
    yield node
    if node["type"] != "slice":  # whose children are numbers
        for child in node["children"]:
            yield from _nodes(child)


def _prepare_tree(node: Any) -> Node:
    """Return a copy of the library's tree with exact literals, and raise PathError for a wrong call.

    The library would notice an unknown function only when a record reaches it.
    """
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
    return {**node, "children": [_prepare_tree(child) for child in node["children"]]}


def _plain_steps(node: Node) -> Steps | None:
    """Return the keys and indexes of a path such as `a.b[0]`, or None for a path that does anything more."""
    match node["type"]:
        case "field" | "index":
            return (node["value"],)
        case "current" | "identity":
            return ()
        case "subexpression" | "index_expression":
            steps: Steps = ()
            for child in node["children"]:
                inner = _plain_steps(child)
                if inner is None:
                    return None
                steps += inner
            return steps
    return None


def _step_into_each(values: list[Any], step: str | int) -> list[Any]:
    """Return what each value holds at a key or an index, and None for a value that holds nothing there."""
    try:
        return list(map(dict.get, values, repeat(step)))
    except TypeError:  # not all are objects
        return [value.get(step) if isinstance(value, dict) else _list_item(value, step) for value in values]


def _list_item(value: Any, step: str | int) -> Any:
    if isinstance(value, list) and isinstance(step, int) and -len(value) <= step < len(value):
        return value[step]
    return None


class Deletion:
    """A json action's `deleted` path."""

    def __init__(self, path: str) -> None:
        self.path = json_path(path)
        self._fields = {read.steps[0] for read in self.path.reads}

    def marks_deleted(self, value: Any) -> bool:
        """Return whether the path marks this record or child as deleted. Raises one of SEARCH_ERRORS."""
        result = self.path.search(value)
        if isinstance(result, str):
            return result.strip().lower() not in _SAYS_NO and not result.startswith(_NO_TIME)
        return bool(result)

    def applies_to(self, record: dict[str, Any]) -> bool:
        """Return whether a record has a field that the path reads. If not, the path is for its children."""
        return not self._fields.isdisjoint(record)
