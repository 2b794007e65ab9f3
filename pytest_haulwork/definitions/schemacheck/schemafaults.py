"""Checking a value against a JSON Schema: a user's file, an ODCS contract, a reply or a request's parameter.

jsonschema-rs finds the faults, because it is a hundred times quicker. jsonschema words them, because it does that
better. It is slow to import, so only `Validator.explain` imports it.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from functools import cache
from typing import TYPE_CHECKING, Any

import jsonschema_rs
from msgspec import Struct

from pytest_haulwork.core.masking import show, show_value
from pytest_haulwork.definitions.keys import Schema
from pytest_haulwork.definitions.yamlfile import YamlPath

if TYPE_CHECKING:
    import jsonschema

# Each draft of JSON Schema, as both libraries name it.
DRAFTS = {4: "Draft4", 6: "Draft6", 7: "Draft7", 2019: "Draft201909", 2020: "Draft202012"}
UNKNOWN_KEY_KEYWORDS = ("additionalProperties", "unevaluatedProperties")
_PLACEHOLDER = "\0value\0"  # stands for the value in a message, so that we can mask and shorten it


class InvalidSchema(ValueError):
    """The schema itself is wrong. The text says why, and `path` says where in the schema."""

    def __init__(self, reason: str, path: str) -> None:
        super().__init__(reason)
        self.path = path


class SchemaFault(Struct, frozen=True):
    """A part of a value that breaks one keyword of the schema."""

    path: YamlPath
    value: Any  # what lies at `path`
    keyword: str
    schema_path: YamlPath  # of the keyword
    keys: tuple[str, ...]  # the unknown keys, or the one that is missing
    short_message: str  # jsonschema-rs's, with a placeholder for the value
    branches: list[list["SchemaFault"]]  # the faults under each branch, if no branch of an `anyOf` or `oneOf` fits


class Explanation(Struct, frozen=True):
    """A fault in words. Its values are masked and cut short."""

    path: YamlPath
    message: str
    kind: YamlPath  # the same for the same fault in each item of a list
    keys: tuple[str, ...]  # as in SchemaFault


def _no_document(uri: str) -> Any:
    raise LookupError(uri)


class Validator:
    """A compiled JSON Schema. Raises InvalidSchema.

    `retrieve` returns a document that the schema refers to. Without it, the libraries would fetch that themselves.
    """

    def __init__(
        self, schema: Schema, draft: int = 2020, uri: str | None = None, retrieve: Callable[[str], Any] = _no_document
    ) -> None:
        self.schema = schema
        self._draft = draft
        self._uri = uri
        self._retrieve = retrieve
        try:
            self._compiled: jsonschema_rs.Validator = getattr(jsonschema_rs, f"{DRAFTS[draft]}Validator")(
                schema, validate_formats=False, mask=_PLACEHOLDER, base_uri=uri, retriever=retrieve
            )
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            value = show(getattr(error, "instance", "a value"), 80)
            reason = str(error).splitlines()[0].replace(_PLACEHOLDER, value)
            raise InvalidSchema(reason, "/".join(map(str, getattr(error, "instance_path", [])))) from None
        self.is_valid: Callable[[Any], bool] = self._compiled.is_valid

    def faults(self, value: Any) -> Iterator[SchemaFault]:
        for error in self._compiled.iter_errors(value):
            yield _fault_of(error, value)

    def first_fault(self, value: Any) -> SchemaFault | None:
        """Return the first fault in a value. `faults` finds them all before it yields one, which can take long."""
        try:
            self._compiled.validate(value)
        except jsonschema_rs.ValidationError as error:
            return _fault_of(error, value)
        return None

    def explain(self, value: Any, faults: Iterable[SchemaFault]) -> Iterator[Explanation]:
        """Yield jsonschema's words for these faults of a value, or a short message where it has none."""
        by_path = self._explanations_by_path(value)
        for fault in faults:
            yield from by_path.get(fault.path) or [explain_briefly(fault)]

    def _explanations_by_path(self, value: Any) -> dict[YamlPath, list[Explanation]]:
        from referencing import Registry, Resource
        from referencing.exceptions import Unresolvable
        from referencing.jsonschema import specification_with

        validator_class = _jsonschema_class(self._draft)
        specification = specification_with(validator_class.ID_OF(validator_class.META_SCHEMA))

        @cache
        def retrieve(uri: str) -> Resource[Any]:
            return Resource.from_contents(self._retrieve(uri), default_specification=specification)

        schema = {"$ref": self._uri} if self._uri else self.schema
        registry: Registry[Any] = Registry(retrieve=retrieve)  # type: ignore[call-arg]
        by_path: dict[YamlPath, list[Explanation]] = defaultdict(list)
        try:
            for error in validator_class(schema, registry=registry).iter_errors(value):
                by_path[tuple(error.absolute_path)] += map(_explanation_of, _likeliest_causes(error))
        except (re.error, ArithmeticError, RecursionError, Unresolvable, AttributeError, TypeError):
            return {}  # Python's `re` lacks \p{…}, Decimal has a precision, and the library recurses
        return by_path


def explain_briefly(fault: SchemaFault) -> Explanation:
    """Return a fault in the words of jsonschema-rs, which cost nothing but name no branch of an `anyOf`."""
    message = fault.short_message.replace(_PLACEHOLDER, _show_at(fault.value, fault.path))
    return Explanation(fault.path, message, fault.schema_path, fault.keys)


def _fault_of(error: jsonschema_rs.ValidationError, root: Any) -> SchemaFault:
    value = root
    path = []
    for step in error.instance_path:
        if isinstance(value, dict) and isinstance(step, int):  # the library reports "7" and "007" as a number
            spellings = (key for key in value if re.fullmatch(rf"\+?0*{step}", key))
            step = str(step) if str(step) in value else next(spellings)
        path.append(step)
        value = value[step]
    keyword = error.kind.name
    keys = []
    if keyword in UNKNOWN_KEY_KEYWORDS:
        keys = error.kind.as_dict()["unexpected"]
    elif keyword == "required":
        keys = [error.kind.as_dict()["property"]]
    context = getattr(error.kind, "context", ())
    branches = [[_fault_of(cause, root) for cause in branch] for branch in context] if all(context) else []
    return SchemaFault(tuple(path), value, keyword, tuple(error.schema_path), tuple(keys), error.message, branches)


@cache
def _jsonschema_class(draft: int) -> Any:
    """Return jsonschema's validator for a draft, taught that the Decimal 3.0 is an integer."""
    import jsonschema

    standard = getattr(jsonschema, f"{DRAFTS[draft]}Validator")

    def is_integer(_: Any, value: Any) -> bool:
        is_whole = isinstance(value, Decimal) and value == value.to_integral_value()
        return type(value) is int or (is_whole and draft > 4)

    type_checker = standard.TYPE_CHECKER.redefine("integer", is_integer)
    return jsonschema.validators.extend(standard, type_checker=type_checker)  # type: ignore[no-untyped-call]


def _likeliest_causes(error: "jsonschema.ValidationError") -> Iterator["jsonschema.ValidationError"]:
    """Yield the errors of the `anyOf` or `oneOf` branch that got furthest, which is most likely the one meant."""
    if not error.context:
        yield error
        return
    causes = sorted(error.context, key=lambda cause: (len(cause.path), cause.validator != "type"), reverse=True)
    for cause in causes:
        if list(cause.relative_schema_path)[:1] == list(causes[0].relative_schema_path)[:1]:
            yield from _likeliest_causes(cause)


def _explanation_of(error: "jsonschema.ValidationError") -> Explanation:
    """Return the library's message, with its values spelled as JSON, masked and cut short."""
    path = tuple(error.absolute_path)
    message = error.message.replace(repr(error.instance), _show_at(error.instance, path), 1)
    expected = error.validator_value
    quoted = [expected]
    if error.validator in ("type", "required") and isinstance(expected, list):
        quoted += expected
    for value in quoted:
        message = message.replace(repr(value), show(value, 80), 1)
    kind = tuple(error.absolute_schema_path)
    if error.validator == "required":  # one error for each field
        kind += (error.message,)
    return Explanation(path, message, kind, _keys_named_by(error))


def _keys_named_by(error: "jsonschema.ValidationError") -> tuple[str, ...]:
    """Return the key that is missing, or those that are unknown. The library has them only in its message."""
    candidates: Any = ()
    if error.validator == "required":
        candidates = error.validator_value
    elif error.validator in UNKNOWN_KEY_KEYWORDS:
        candidates = error.instance
    return tuple(key for key in candidates if repr(key) in error.message)


def _show_at(value: Any, path: YamlPath) -> str:
    field = ".".join(step for step in path if isinstance(step, str))
    return show_value(value, *filter(None, [field]), most=80)
