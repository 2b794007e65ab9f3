"""A reply's schema: converting it from any dialect, validating with it, and seeing what it allows at a path."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any

from pytest_haulwork.contracts.schemas.documents import References, ReferenceScope, Unchecked
from pytest_haulwork.contracts.schemas.forms import (
    HOLD_LISTS,
    HOLD_MAPS,
    HOLD_ONE,
    HOLD_VALUES,
    REFERENCES,
    Flattener,
    Schema,
    definition_name,
    is_null,
    limit_forms,
    list_at,
    mapping_at,
    part_of,
    respell_as_2020,
    subschemas,
)
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Fault, Position
from pytest_haulwork.core.masking import excerpt
from pytest_haulwork.definitions.expressions.reads import Steps
from pytest_haulwork.definitions.schemacheck.schemafaults import (
    Explanation,
    InvalidSchema,
    SchemaFault,
    Validator,
    explain_briefly,
)

_SAME_VALUE = ("allOf", "anyOf", "oneOf", "then", "else")  # their schemas describe the value that their holder does

Names = frozenset[str]
_NO_NAMES: Names = frozenset()

_LONGEST_EXPLAINED = 2**18  # bytes; jsonschema would take seconds over a longer reply

IsExempt = Callable[[Steps], bool]


class Bundle:
    """A schema as one self-contained JSON Schema 2020-12.

    Replies are made up from it. They are also checked against it, unless their schema is plain JSON Schema.
    """

    def __init__(self, references: References, node: Any, scope: ReferenceScope) -> None:
        self.unchecked: list[str] = []  # what could not be followed or understood; anything passes there
        self.keywords: set[str] = set()  # as written
        self.uses_openapi_keywords = False  # whether a keyword had a meaning that JSON Schema does not give it
        self._references = references
        self._names: dict[tuple[int, Names], str] = {}
        self._pending: list[tuple[str, Any, ReferenceScope, Names]] = []
        if scope.draft == 3:
            self.unchecked.append("draft 3 of JSON Schema is read as draft 4, without its `required` and `extends`")
        root = self._convert(node, scope, _NO_NAMES)
        definitions = {}
        while self._pending:
            name, target, target_scope, hidden = self._pending.pop()
            definitions[name] = self._convert(target, target_scope, hidden)
        if not isinstance(root, dict):
            root = {"allOf": [root]}
        self.schema: Schema = root | {"$defs": definitions}

    def _convert(self, node: Any, scope: ReferenceScope, hidden: Names) -> Any:
        """Convert one schema. `hidden` names the fields that an enclosing schema marks `writeOnly`."""
        if not isinstance(node, dict):
            return node
        self.keywords.update(node)
        reference = next((node[key] for key in REFERENCES if isinstance(node.get(key), str)), None)
        if reference and scope.draft <= 7:  # there a reference stands alone
            schema = {"writeOnly": True} if node.get("writeOnly") is True else {}
        else:
            hidden |= self._write_only_fields(node, scope)
            schema = self._keywords(respell_as_2020(node), scope, hidden)
        if reference:
            schema |= self._reference(reference, node, scope, hidden)
        if node.get("deprecated") is True:
            schema["deprecated"] = True
        if self._is_nullable(node, scope):
            self.uses_openapi_keywords = True
            return {"if": {"type": "null"}, "else": schema}  # unlike anyOf, this keeps the inner error
        return schema

    def _keywords(self, node: Schema, scope: ReferenceScope, hidden: Names) -> Schema:
        def converted(key: str, part: Any) -> Any:
            still_hidden = hidden if key in _SAME_VALUE else _NO_NAMES
            return self._convert(part, self._references.scope_inside(part, scope), still_hidden)

        if "discriminator" in node and "oneOf" in node and "anyOf" not in node:
            self.uses_openapi_keywords = True
            node["anyOf"] = node.pop("oneOf")  # its branches may overlap, since a field tells them apart
        kept = [name for name in list_at(node, "required") if not (isinstance(name, str) and name in hidden)]
        if kept != list_at(node, "required"):
            self.uses_openapi_keywords = True
            node["required"] = kept
        schema: Schema = {}
        for key, value in node.items():
            if key in HOLD_LISTS and isinstance(value, list):
                schema[key] = [converted(key, part) for part in value]
            elif key in HOLD_MAPS and isinstance(value, dict):
                schema[key] = {name: converted(key, part) for name, part in value.items()}
            elif key in HOLD_ONE:
                schema[key] = converted(key, value)
            elif key in HOLD_VALUES or key in HOLD_LISTS or key in HOLD_MAPS:
                schema[key] = plain_copy(value)
        return schema

    def _reference(self, reference: str, node: Schema, scope: ReferenceScope, hidden: Names) -> Schema:
        try:
            target, scope = self._references.follow(reference, scope, self._references.position(node))
            self._references.dereference(target, scope)
        except Unchecked as reason:
            self.unchecked.append(f"`$ref` {reason}")
            return {}
        key = (id(target), hidden)
        if key not in self._names:
            label = re.sub(r"[^A-Za-z0-9]", "", reference.rpartition("/")[2])
            self._names[key] = f"{label}_{len(self._names)}"
            self._pending.append((self._names[key], target, scope, hidden))
        return {"$ref": f"#/$defs/{self._names[key]}"}

    def _is_nullable(self, node: Schema, scope: ReferenceScope) -> bool:
        """Return whether a schema or one of its members is `nullable`, which generators mean for the whole."""
        members = [node]
        for member in (*list_at(node, "allOf"), *list_at(node, "oneOf")):
            members.append(member)
            with suppress(Unchecked):
                members.append(self._references.dereference(member, self._references.scope_inside(member, scope))[0])
        schemas = (member for member in members if isinstance(member, dict))
        return any(schema.get("nullable") is True or schema.get("x-nullable") is True for schema in schemas)

    def _write_only_fields(self, node: Schema, scope: ReferenceScope) -> Names:
        if not node.keys() & {"required", "properties", "allOf"}:
            return _NO_NAMES
        names = set()
        for holder, holder_scope in self._conjuncts(node, scope):
            for name, part in mapping_at(holder, "properties").items():
                conjuncts = self._conjuncts(part, self._references.scope_inside(part, holder_scope))
                if any(conjunct.get("writeOnly") is True for conjunct, _ in conjuncts):
                    names.add(name)
        return frozenset(names)

    def _conjuncts(self, node: Any, scope: ReferenceScope) -> Iterator[tuple[Schema, ReferenceScope]]:
        """Yield a schema, and those that apply with it through `$ref` and `allOf`."""
        pending = [(node, scope)]
        seen = set()
        while pending:
            node, scope = pending.pop()
            if not isinstance(node, dict) or id(node) in seen:
                continue
            seen.add(id(node))
            yield node, scope
            pending += [(member, self._references.scope_inside(member, scope)) for member in list_at(node, "allOf")]
            if isinstance(node.get("$ref"), str):
                with suppress(Unchecked):
                    pending.append(self._references.follow(node["$ref"], scope, self._references.position(node)))


def plain_copy(value: Any) -> Any:
    """Return a copy made of plain dicts and lists. The validator does not take a `Map` or a `Seq`."""
    return jsontext.loads(jsontext.dumps(value)) if isinstance(value, dict | list) else value


class ReplySchema:
    """The schema of a reply or a parameter. `written` validates in place of the bundle, for plain JSON Schema."""

    def __init__(self, bundle: Bundle, where: Position, written: Validator | None = None) -> None:
        self.root = bundle.schema
        self.unchecked = list(dict.fromkeys(bundle.unchecked))
        self.keywords = bundle.keywords
        self.where = where
        self.forms = Flattener(self.root["$defs"]).forms
        self._written = written
        self._validators: dict[int, tuple[Any, Validator]] = {}  # keeps the part, and so its id

    @cached_property
    def validator(self) -> Validator:
        """The compiled schema. Raises Fault if the schema is invalid."""
        try:
            return self._written or Validator(self.root)
        except InvalidSchema as error:
            at_path = f" at {error.path}" if error.path else ""
            message = f"the schema is invalid{at_path}: {excerpt(str(error), 300)}"
            raise Fault(self.where, message, "correct the schema") from None

    def allows(self, part: Any, value: Any) -> bool:
        """Return whether a part of `root`, or a form of one, allows a value."""
        if not isinstance(part, dict):
            return part is not False
        if id(part) not in self._validators:
            whole = part | {"$defs": self._definitions_for(part)}
            self._validators[id(part)] = part, _part_validator(jsontext.dumps(whole))
        return self._validators[id(part)][1].is_valid(value)

    def mismatches(self, value: Any, most: int, is_exempt: IsExempt = lambda _: False) -> list[str]:
        """Return a line for each kind of fault in a value, up to `most`, but for those at exempt paths."""
        if self.validator.is_valid(value):
            return []
        lines: dict[object, str] = {}
        for explanation in self._explain(value, is_exempt):
            if explanation.kind not in lines:
                path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in explanation.path)
                place = path.removeprefix(".") or "the reply"
                lines[explanation.kind] = f"{place}: {excerpt(explanation.message, 300)}"
            if len(lines) == most:
                break
        return list(lines.values())

    def _explain(self, value: Any, is_exempt: IsExempt) -> Iterator[Explanation]:
        """Explain the faults that are not exempt. A long value is explained by its first fault alone."""

        def counts(fault: SchemaFault | Explanation) -> bool:
            if isinstance(fault, SchemaFault) and not all(any(map(counts, branch)) for branch in fault.branches):
                return False
            places = [(*fault.path, key) for key in fault.keys] or [fault.path]
            return not all(map(is_exempt, places))

        validator = self.validator
        if len(jsontext.dumps(value)) <= _LONGEST_EXPLAINED:
            faults = list(filter(counts, validator.faults(value)))
            return filter(counts, validator.explain(value, faults) if faults else [])
        if (first := validator.first_fault(value)) and counts(first):
            return iter([explain_briefly(first)])
        return map(explain_briefly, filter(counts, validator.faults(value)))

    def is_deprecated(self, steps: Steps = ()) -> bool:
        """Return whether the schema has `deprecated: true` at a path, on each alternative other than null."""
        return {form.get("deprecated") for form in self.forms_of(steps) if not is_null(form)} == {True}

    def forms_of(self, steps: Steps = ()) -> list[Schema]:
        """Return the forms at a path. There are none if the schema has no such field."""
        forms, depth = self.forms_at(steps)
        return forms if depth == len(steps) else []

    def forms_at(self, steps: Steps) -> tuple[list[Schema], int]:
        """Return the forms at a path and the number of steps taken, which is fewer if the schema has no such field."""
        forms = self.forms(self.root)
        for depth, step in enumerate(steps):
            inner = [found for form in forms for found in self.forms(part_of(form, step))]
            if not inner:
                return forms, depth
            forms = limit_forms(inner)
        return forms, len(steps)

    def _definitions_for(self, part: Schema) -> dict[str, Any]:
        """Return only the definitions that a part reaches, since its validator holds a copy of each."""
        needed: dict[str, Any] = {}
        pending = [part]
        while pending:
            node = pending.pop()
            pending += subschemas(node)
            if "$ref" in node and (name := definition_name(node)) not in needed:
                needed[name] = self.root["$defs"][name]
                if isinstance(needed[name], dict):
                    pending.append(needed[name])
        return needed


@lru_cache(maxsize=256)
def _part_validator(schema: bytes) -> Validator:
    """Compile a schema from its text. The text is the cache's key, since most parts of most schemas are alike."""
    return Validator(jsontext.loads(schema))
