"""Any dialect of schema, with its references, as one self-contained JSON Schema 2020-12."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Fault, Position, short_path
from pytest_haulwork.definitions.yamlfile import Map
from pytest_haulwork.schemas.documents import Documents, Unchecked, beside, is_url

Schema = dict[str, Any]

_LONGEST_CHAIN = 50
_ONE = {"items", "additionalProperties", "not", "if", "then", "else", "contains", "propertyNames"}
_ONE |= {"unevaluatedItems", "unevaluatedProperties"}
_LISTS = {"allOf", "anyOf", "oneOf", "prefixItems"}
_MAPS = {"properties", "patternProperties", "dependentSchemas"}
_VALUES = {"type", "enum", "const", "required", "format", "pattern", "multipleOf", "dependentRequired", "uniqueItems"}
_VALUES |= {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "example", "examples"}
_VALUES |= {bound + what for bound in ("min", "max") for what in ("Length", "Items", "Properties", "Contains")}
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
KEYWORDS = _ONE | _LISTS | _MAPS | _VALUES | set(_REFERENCES)


class Resolver:
    """Follows `$ref` from one root document, which may be inline."""

    def __init__(self, documents: Documents, location: str, root: Any, named_at: Position) -> None:
        self._documents, self.named_at = documents, named_at
        self._roots = {location: root}

    def follow(self, reference: str, location: str, where: Position) -> tuple[Any, str]:
        address, _, fragment = reference.partition("#")
        if address:
            location = self._locate(address, location, where)
        node = self._roots[location]
        try:
            if fragment and not fragment.startswith("/"):
                return next(part for part in _objects(node) if fragment in _anchors(part)), location
            for step in unquote(fragment).split("/")[1:]:
                node = node[int(step) if isinstance(node, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, ValueError, TypeError, StopIteration):
            raise Fault(where, f"`$ref: {reference}` leads nowhere in {short_path(location)}", "correct it") from None
        return node, location

    def resolved(self, node: Any, location: str) -> tuple[Any, str]:
        """An OpenAPI object that may be only a reference to one."""
        for _ in range(_LONGEST_CHAIN):
            if not (isinstance(node, dict) and isinstance(node.get("$ref"), str)):
                return node, location
            node, location = self.follow(node["$ref"], location, self.position(node))
        raise Fault(self.position(node), f"`$ref: {node['$ref']}` only leads back to itself", "point it at a schema")

    def position(self, node: Any) -> Position:
        return node.at("$ref") if isinstance(node, Map) and not is_url(node.file) else self.named_at

    def _locate(self, address: str, location: str, where: Position) -> str:
        target = beside(location, address)
        if target not in self._roots:
            named = (part for part in _objects(self._roots[location]) if part.get("$id") in (address, target))
            self._roots[target] = next(named, None) or self._documents.load(target, where)
        return target


class Bundle:
    """`unchecked` lists the references that could not be followed; anything passes there."""

    def __init__(self, resolver: Resolver, node: Any, location: str, ref_stands_alone: bool) -> None:
        self._resolver, self._ref_stands_alone = resolver, ref_stands_alone
        self._names: dict[int, str] = {}
        self._pending: list[tuple[str, Any, str]] = []
        self.unchecked: list[str] = []
        root, definitions = self._convert(node, location), {}
        while self._pending:
            name, target, target_location = self._pending.pop()
            definitions[name] = self._convert(target, target_location)
        self.schema: Schema = {**(root if isinstance(root, dict) else {"allOf": [root]}), "$defs": definitions}

    def _convert(self, node: Any, location: str) -> Any:
        if not isinstance(node, dict):
            return node
        reference = next((node[key] for key in _REFERENCES if isinstance(node.get(key), str)), None)
        schema = {} if reference and self._ref_stands_alone else self._keywords(_modernized(node), location)
        if reference:
            schema |= self._reference(reference, location, self._resolver.position(node))
        if self._is_nullable(node, location):
            return {"if": {"type": "null"}, "else": schema}  # unlike anyOf, this keeps the inner error
        return schema

    def _is_nullable(self, node: Schema, location: str) -> bool:
        """One nullable member makes the whole so, as generators mean it."""
        members = [node]
        for member in (member for key in ("allOf", "oneOf") if isinstance(node.get(key), list) for member in node[key]):
            with suppress(Unchecked):
                members += [member, self._resolver.resolved(member, location)[0]]
        return any(
            isinstance(member, dict) and True in (member.get("nullable"), member.get("x-nullable"))
            for member in members
        )

    def _keywords(self, node: Schema, location: str) -> Schema:
        schema: Schema = {}
        for key, value in node.items():
            if key in _ONE:
                schema[key] = self._convert(value, location)
            elif key in _LISTS and isinstance(value, list):
                schema[key] = [self._convert(item, location) for item in value]
            elif key in _MAPS and isinstance(value, dict):
                schema[key] = {name: self._convert(item, location) for name, item in value.items()}
            elif key in KEYWORDS and key not in _REFERENCES:
                schema[key] = jsontext.loads(jsontext.dumps(value))  # the validator takes no list with lines
        return schema

    def _reference(self, reference: str, location: str, where: Position) -> Schema:
        try:
            target, location = self._resolver.follow(reference, location, where)
            self._resolver.resolved(target, location)
        except Unchecked as reason:
            self.unchecked.append(f"`$ref` {reason}")
            return {}
        if id(target) not in self._names:
            label = re.sub(r"[^A-Za-z0-9]", "", reference.rpartition("/")[2])
            self._names[id(target)] = f"{label}_{len(self._names)}"
            self._pending.append((self._names[id(target)], target, location))
        return {"$ref": f"#/$defs/{self._names[id(target)]}"}


def _modernized(node: Schema) -> Schema:
    """Drafts 4 to 7, Swagger 2 and OpenAPI 3.0 spell some keywords in older ways."""
    node = dict(node)
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:
            node[exclusive] = node.pop(bound)
    if isinstance(node.get("items"), list):
        node["prefixItems"], node["items"] = node["items"], node.get("additionalItems", True)
    for name, needs in node["dependencies"].items() if isinstance(node.get("dependencies"), dict) else ():
        node.setdefault("dependentRequired" if isinstance(needs, list) else "dependentSchemas", {})[name] = needs
    if isinstance(node.get("type"), list):
        node["type"] = [name or "null" for name in node["type"]]  # YAML reads an unquoted null as nothing
    if "discriminator" in node and "oneOf" in node and "anyOf" not in node:
        node["anyOf"] = node.pop("oneOf")  # its branches may overlap, since a field tells them apart
    if isinstance(node.get("pattern"), str):  # JavaScript allows [\w-.], and the validator does not
        node["pattern"] = re.sub(r"(\[[^\]]*\\[wds])-", r"\1\\-", node["pattern"])
    if node.get("type") == "file":
        del node["type"]
    if isinstance(node.get("required"), bool):
        del node["required"]
    if not isinstance(node.get("examples", []), list):
        del node["examples"]
    if isinstance(node.get("required"), list) and isinstance(properties := node.get("properties"), dict):
        hidden = [name for name, part in properties.items() if isinstance(part, dict) and part.get("writeOnly")]
        node["required"] = [name for name in node["required"] if name not in hidden]
    return node


def _objects(node: Any) -> Iterator[Schema]:
    if isinstance(node, dict):
        yield node
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from _objects(child)


def _anchors(node: Schema) -> list[Any]:
    return [node.get("$anchor"), node.get("$dynamicAnchor"), str(node.get("$id", "")).removeprefix("#")]
