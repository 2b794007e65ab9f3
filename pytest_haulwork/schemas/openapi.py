"""Finding a request's operation, and a reply's schema, in Swagger 2 and OpenAPI 3."""

import re
from functools import cached_property
from typing import Any
from urllib.parse import unquote, urlsplit

from msgspec import Struct

from pytest_haulwork.core.findings import Fault, Position, short_path
from pytest_haulwork.schemas.bundle import Bundle, Resolver
from pytest_haulwork.schemas.documents import Documents, Unchecked
from pytest_haulwork.schemas.replyschema import ReplySchema

ANY_SEGMENT = "\0"  # in a path to look up, a part that is known only at run time

_METHODS = ("get", "post", "put", "patch", "delete")
_PARAMETER = re.compile(r"\{[^{}/]*\}")


class Operation(Struct, frozen=True):
    method: str
    path: str
    bases: tuple[str, ...]
    node: dict[str, Any]
    location: str

    def __str__(self) -> str:
        return f"{self.method} {self.path}"


class OpenApi:
    def __init__(self, documents: Documents, location: str, named_at: Position) -> None:
        self._root = documents.load(location, named_at)
        self.name, self._location = short_path(location), location
        if not (isinstance(self._root, dict) and self._root.keys() & {"openapi", "swagger"}):
            raise Fault(named_at, f"{self.name} is no OpenAPI document: it lacks `openapi` or `swagger`", "name one")
        self._resolver = Resolver(documents, location, self._root, named_at)
        self._schemas: dict[int, ReplySchema] = {}
        self._found: dict[tuple[str, str, str], Operation | None] = {}

    @cached_property
    def operations(self) -> list[Operation]:
        """Exact paths come before templates."""
        operations = []
        for path, listed in _mapping(self._root, "paths").items():
            try:
                item, location = self._resolver.resolved(listed, self._location)
            except Unchecked:
                continue
            for method in _METHODS:
                if isinstance(item, dict) and isinstance(node := item.get(method), dict):
                    operations.append(Operation(method.upper(), path, self._bases(node, item), node, location))
        return sorted(operations, key=lambda found: [_vagueness(part) for part in found.path.split("/")])

    def by_id(self, operation_id: str) -> Operation | None:
        return next((found for found in self.operations if found.node.get("operationId") == operation_id), None)

    def find(self, method: str, base: str, path: str) -> Operation | None:
        """`base` is the path of the alias's URL, which may be a stand-in or a gateway's; `path` follows it."""
        if (method, base, path) not in self._found:
            self._found[method, base, path] = self._find(method, _segments(base), _segments(path))
        return self._found[method, base, path]

    def _find(self, method: str, base: list[str], path: list[str]) -> Operation | None:
        candidates = [operation for operation in self.operations if operation.method == method]
        for start in range(len(base) + 1):
            wanted = [*base[start:], *path]
            for with_base in (True, False):
                for operation in candidates:
                    prefixes = operation.bases if with_base else ("",)
                    if any(_matches(_segments(prefix + operation.path), wanted) for prefix in prefixes):
                        return operation
        return None

    def success_status(self, operation: Operation) -> int:
        listed = (int(code) for code in _mapping(operation.node, "responses") if re.fullmatch(r"2\d\d", code))
        return min(listed, default=200)

    def describes(self, operation: Operation, status: int) -> bool:
        return self._response(operation, status) is not None

    def schema_for(self, operation: Operation, status: int, content_type: str = "") -> ReplySchema:
        response, location = self._resolver.resolved(self._response(operation, status), operation.location)
        holder = response if "swagger" in self._root else _media(_mapping(response, "content"), content_type)
        node = holder.get("schema") if isinstance(holder, dict) else None
        if node is None:
            raise Unchecked(f"{self.name} gives no JSON schema for a {status} to {operation}")
        if id(node) not in self._schemas:
            is_modern = str(self._root.get("openapi", "2")) >= "3.1"
            bundle = Bundle(self._resolver, node, location, ref_stands_alone=not is_modern)
            self._schemas[id(node)] = ReplySchema(bundle, self._resolver.position(node))
        return self._schemas[id(node)]

    def _response(self, operation: Operation, status: int) -> Any:
        responses = {code.upper(): value for code, value in _mapping(operation.node, "responses").items()}
        return next(
            (responses[code] for code in (str(status), f"{status // 100}XX", "DEFAULT") if code in responses), None
        )

    def _bases(self, *holders: dict[str, Any]) -> tuple[str, ...]:
        servers: Any = next((holder["servers"] for holder in (*holders, self._root) if holder.get("servers")), [])
        urls = [_server_url(server) for server in servers if isinstance(server, dict)]
        return tuple(url.rstrip("/") for url in urls or [str(self._root.get("basePath", ""))])


def _mapping(node: Any, key: str) -> dict[str, Any]:
    value = node.get(key) if isinstance(node, dict) else None
    return value if isinstance(value, dict) else {}


def _server_url(server: dict[str, Any]) -> str:
    """The URL's path. A variable that stands for one segment stays a template."""
    url = str(server.get("url", ""))
    for name, variable in _mapping(server, "variables").items():
        default = str(variable.get("default", "")) if isinstance(variable, dict) else ""
        if "/" in default or f"/{{{name}}}" not in url or f"//{{{name}}}" in url:
            url = url.replace(f"{{{name}}}", default)
    return re.sub(r"^[^/]*//[^/]*", "", url)


def _media(content: dict[str, Any], content_type: str) -> Any:
    by_type = {name.partition(";")[0].strip().lower(): media for name, media in content.items()}
    exact = content_type.partition(";")[0].strip().lower()
    names = [exact] if "json" in exact else []
    names += ["application/json", *(name for name in by_type if name.endswith("json")), "application/*", "*/*"]
    return next((by_type[name] for name in names if name in by_type), None)


def _segments(path: str) -> list[str]:
    return [unquote(part) for part in path.split("/") if part]


def _vagueness(segment: str) -> int:
    return 2 if _PARAMETER.fullmatch(segment) else int("{" in segment)


def _matches(templates: list[str], segments: list[str]) -> bool:
    return len(templates) == len(segments) and all(
        template == segment
        or ("{" in template and re.fullmatch(".+".join(map(re.escape, _PARAMETER.split(template))), segment, re.DOTALL))
        for template, segment in zip(templates, segments, strict=True)
    )


def url_path(url: str) -> str:
    try:
        return urlsplit(url).path
    except ValueError:
        return ""
