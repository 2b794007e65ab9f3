"""A request's operation, its parameters and its replies' schemas, in Swagger 2 and OpenAPI 3."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from decimal import Decimal
from functools import cached_property, lru_cache
from typing import Any
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct

from pytest_haulwork.contracts.schemas.documents import LATEST, Documents, References, ReferenceScope, Unchecked, is_url
from pytest_haulwork.contracts.schemas.forms import is_null, list_at, mapping_at, part_of, type_of
from pytest_haulwork.contracts.schemas.pathmatching import PathFinder
from pytest_haulwork.contracts.schemas.replyschema import Bundle, ReplySchema
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Fault, Position
from pytest_haulwork.core.masking import show
from pytest_haulwork.definitions.columns.moments import read_moment
from pytest_haulwork.http.decoding import format_of

_NUMBER = re.compile(r"[-+]?\d{1,100}(\.\d+)?([eE][-+]?\d{1,3})?", re.ASCII)
_BOOLEANS = {"true": True, "false": False, "1": True, "0": False}

_METHODS = ("get", "post", "put", "patch", "delete")
_SEPARATORS = {"spaceDelimited": " ", "pipeDelimited": "|", "ssv": " ", "tsv": "\t", "pipes": "|"}
_USUAL_ORDER = ("application/json", "json", "application/*", "*/*")


class Parameter(Struct, frozen=True):
    """A parameter of an operation."""

    name: str
    location: str  # query, header or path
    is_required: bool
    schema: ReplySchema
    separator: str | None  # of a list's items, where the document names one
    is_spread: bool  # an object's fields would be sent under their own names
    may_be_empty: bool
    is_deprecated: bool
    default: Any = None

    def takes(self, name: str) -> bool:
        """Return whether a name in a query belongs to this parameter, as `filter[id]` does to `filter`."""
        if name == self.name or name.startswith(f"{self.name}["):
            return True
        objects = (form for form in self.schema.forms_of() if type_of(form) == "object")
        return self.is_spread and any(part_of(form, name) is not False for form in objects)

    def reason_to_refuse(self, texts: list[str]) -> str | None:
        """Return why the parameter does not allow these values, or None.

        A query holds only text, so it is enough that one reading of it, such as a number or a list, is allowed.
        """
        if self.may_be_empty and texts == [""]:
            return None
        types = {type_of(form) for form in self.schema.forms_of()}
        if "object" in types:  # these have too many spellings to judge
            return None
        readings = self._as_lists(texts) if "array" in types else []
        if types - {"array", "null"} or not readings:
            readings += _readings(texts[0]) if len(texts) == 1 else [texts]
        if any(map(self.schema.validator.is_valid, readings)):
            return self._wrong_moment(texts[0])
        reasons = [self.schema.mismatches(reading, 1)[0] for reading in readings]
        informative = (reason for reason in reasons if "is not of type" not in reason)
        return next(informative, reasons[0]).partition(": ")[2]

    def _wrong_moment(self, text: str) -> str | None:
        """Object to a day for a time or the reverse, the usual slip with a window. No other `format` is checked."""
        formats = {form.get("format") for form in self.schema.forms_of() if not is_null(form)}
        if len(formats) != 1 or not formats <= {"date", "date-time"}:
            return None
        wanted = formats.pop()
        has_clock = len(text) > len("2026-01-01")
        is_right = read_moment(text) is not None and has_clock == (wanted == "date-time")
        return None if is_right else f"{show(text)} is not a {wanted}"

    def _as_lists(self, texts: list[str]) -> list[Any]:
        forms, _ = self.schema.forms_at((0,))

        def as_item(text: str) -> Any:
            readings = _readings(text)
            allowed = (reading for reading in readings if any(self.schema.allows(form, reading) for form in forms))
            return next(allowed, readings[1] if _NUMBER.fullmatch(text) else text)

        # Servers differ from their documents on whether a name is repeated or its values are joined.
        split = [item for text in texts for item in text.split(self.separator or ",")]
        return [list(map(as_item, items)) for items in (split, texts)]


def _readings(text: str) -> list[Any]:
    readings: list[Any] = [text]
    if _NUMBER.fullmatch(text):
        readings.append(int(text) if text.lstrip("+-").isdecimal() else Decimal(text))
    if text.lower() in _BOOLEANS:
        readings.append(_BOOLEANS[text.lower()])
    return readings


class Operation(Struct, frozen=True, eq=False):
    """One method on one path of an OpenAPI document."""

    method: str
    path: str
    spellings: tuple[str, ...]  # the path behind each server's base path, and alone
    servers: list[dict[str, Any]]
    node: dict[str, Any]
    path_item: dict[str, Any]
    scope: ReferenceScope

    def __str__(self) -> str:
        return f"{self.method} {self.path}"

    @property
    def id(self) -> str | None:
        return str(self.node["operationId"]) if "operationId" in self.node else None

    @property
    def success_status(self) -> int:
        """The lowest 2xx status that the operation lists, by default 200."""
        listed = (int(code) for code in mapping_at(self.node, "responses") if re.fullmatch(r"2\d\d", code))
        return min(listed, default=200)

    def response(self, status: int) -> Any:
        """Return the response that the operation lists for a status, its range or `default`. None if there is none."""
        responses = {code.upper(): value for code, value in mapping_at(self.node, "responses").items()}
        codes = (str(status), f"{status // 100}XX", "DEFAULT")
        return next((responses[code] for code in codes if code in responses), None)


def is_openapi(document: Any) -> bool:
    return isinstance(document, dict) and bool(document.keys() & {"openapi", "swagger"})


def draft_in(document: dict[str, Any]) -> int:
    """Return the draft of JSON Schema whose rules for references a document's schemas follow."""
    return LATEST if str(document.get("openapi", "2")) >= "3.1" else 7


class OpenApi:
    """An OpenAPI or Swagger document. Raises Fault if the file is something else."""

    def __init__(self, documents: Documents, location: str, name: str, named_at: Position) -> None:
        self.name = name
        self.document = documents.load(location, named_at)
        self._yaml_text = documents.yaml_texts.get(location)
        if not is_openapi(self.document):
            raise Fault(named_at, f"{name} is no OpenAPI document: it lacks `openapi` or `swagger`", "name one")
        self._references = References(documents, location, self.document, named_at, draft_in(self.document))
        self._schemas: dict[int, tuple[Any, ReplySchema]] = {}  # keeps the node, so that its id stays its own
        self._parameters: dict[Operation, list[Parameter]] = {}
        self._finders: dict[str, PathFinder[Operation]] = {}
        components = mapping_at(self.document, "components")
        schemes = mapping_at(self.document, "securityDefinitions") | mapping_at(components, "securitySchemes")
        self._security_schemes = {name: node for name, node in schemes.items() if isinstance(node, dict)}
        in_query = [node for node in self._security_schemes.values() if node.get("in") == "query"]
        self.query_credentials = {str(node.get("name")) for node in in_query}  # any operation may get these API keys

    @cached_property
    def operations(self) -> list[Operation]:
        """All operations, but for those whose path refers to a document that is out of reach."""
        operations = []
        for path, listed in mapping_at(self.document, "paths").items():
            try:
                item, scope = self._references.dereference(listed, self._references.scope)
            except Unchecked:
                continue
            for method in _METHODS:
                if isinstance(item, dict) and isinstance(item.get(method), dict):
                    operations.append(self._operation(method, path, item, scope))
        return operations

    @cached_property
    def usual_prefixes(self) -> list[str]:
        """The beginnings, such as /api/v2, that most paths share; the shortest first."""
        paths = {operation.path for operation in self.operations}
        counts = Counter(path[: slash.start()] for path in paths for slash in re.finditer(r"(?<=.)/(?=.)", path))
        return sorted((prefix for prefix, count in counts.items() if 2 * count > len(paths)), key=len)

    @property
    def names_other_files(self) -> bool:
        """Whether a `$ref` names a file beside the document, which a copy of the document would lack."""
        own = {posixpath.basename(name) for name in _addresses_under("$id", self.document)}
        relative = (address for address in _addresses_under("$ref", self.document) if not is_url(address))
        return any(posixpath.basename(address) not in own for address in relative)

    def text_for(self, file: str) -> str:
        """Return the document as the text of a file: the vendor's own YAML if that suits, or else indented JSON."""
        if self._yaml_text and not file.lower().endswith(".json"):
            return self._yaml_text
        return msgspec.json.format(jsontext.dumps(self.document), indent=1).decode() + "\n"

    def find(self, method: str, base: str, path: str) -> Operation | None:
        """Return the operation that fits `path` best. `base` is the path of the alias's URL, perhaps a gateway's."""
        if method not in self._finders:
            operations = [operation for operation in self.operations if operation.method == method]
            self._finders[method] = PathFinder({operation: operation.spellings for operation in operations})
        return self._finders[method].find(base, path)

    def server_of(self, operation: Operation) -> str:
        """Return the URL of the operation's first server. It is relative if the document names no host."""
        if "swagger" in self.document:
            schemes = list_at(self.document, "schemes")
            scheme = "http" if "http" in schemes and "https" not in schemes else "https"
            origin = f"{scheme}://{self.document['host']}" if "host" in self.document else ""
            return origin + str(self.document.get("basePath", ""))
        return _server_url(operation.servers[0]) if operation.servers else ""

    def security_of(self, operation: Operation) -> list[dict[str, Any]]:
        """Return the security schemes of which the operation needs one. There are none if it needs no credentials."""
        choices = list_at(operation.node if "security" in operation.node else self.document, "security")
        if not all(isinstance(choice, dict) and choice for choice in choices):
            return []
        known = self._security_schemes
        return [known[name] for choice in choices for name in choice if name in known]

    def reply_headers(self, operation: Operation) -> list[str]:
        response, _ = self._references.dereference(operation.response(operation.success_status), operation.scope)
        return list(mapping_at(response, "headers"))

    def item_parameter(self, operation: Operation) -> str | None:
        """Return the name of the path parameter that picks one of an operation's items, as `id` in /pets/{id}."""
        collection = re.sub(r"/\{[^{}/]*\}/?$|/$", "", operation.path)
        pattern = re.compile(re.escape(collection) + r"/\{([^{}/]*)\}/?")
        matches = (pattern.fullmatch(other.path) for other in (operation, *self.operations))
        return next((match[1] for match in matches if match), None)

    def schema_for(self, operation: Operation, status: int, accept: str, content_type: str = "") -> ReplySchema:
        """Return the schema of the operation's reply with this status. Raises Unchecked if there is none."""
        holder, scope = self._references.dereference(operation.response(status), operation.scope)
        if "swagger" not in self.document:
            content = mapping_at(holder, "content")
            holder = content.get(_best_media_type(content, content_type, accept) or "")
        if not isinstance(holder, dict) or holder.get("schema") is None:
            raise Unchecked(f"{self.name} gives no JSON schema for a {status} to {operation}")
        # Documents mostly say no more of CSV than that it is text.
        if format_of(content_type) != "json" and mapping_at(holder, "schema").get("type") in ("string", "file"):
            raise Unchecked(f"{self.name} does not describe the records in a {status} to {operation}")
        return self._schema(holder["schema"], scope)

    def parameters(self, operation: Operation) -> list[Parameter]:
        """Return the operation's query, header and path parameters, with its path item's. Raises only Unchecked."""
        if operation not in self._parameters:
            by_location = {}
            for listed in (*list_at(operation.path_item, "parameters"), *list_at(operation.node, "parameters")):
                try:
                    node, scope = self._references.dereference(listed, operation.scope)
                except Fault as fault:  # a flaw here is no reason to stop checking replies
                    raise Unchecked(f"in a parameter of {operation}, {fault.findings[0].message}") from None
                if isinstance(node, dict) and "name" in node and node.get("in") in ("query", "header", "path"):
                    by_location[node["in"], str(node["name"])] = self._parameter(node, scope)
            self._parameters[operation] = list(by_location.values())
        return self._parameters[operation]

    def _operation(self, method: str, path: str, item: dict[str, Any], scope: ReferenceScope) -> Operation:
        node = item[method]
        listed = list_at(node, "servers") or list_at(item, "servers") or list_at(self.document, "servers")
        servers = [server for server in listed if isinstance(server, dict)]
        bases = [re.sub(r"^[^/]*//[^/]*", "", _server_url(server, keeps_segments=True)) for server in servers]
        spellings = [base.rstrip("/") + path for base in bases or [str(self.document.get("basePath", ""))]]
        return Operation(method.upper(), path, (*spellings, path), servers, node, item, scope)

    def _parameter(self, node: dict[str, Any], scope: ReferenceScope) -> Parameter:
        style = str(node.get("style", node.get("collectionFormat", "form")))
        try:
            # In Swagger 2 a parameter is its own schema.
            schema = self._schema(node if "swagger" in self.document else node.get("schema", True), scope)
            _ = schema.validator
        except Fault:  # its name can still be checked
            schema = self._schema(True, scope)
        return Parameter(
            name=str(node["name"]),
            location=node["in"],
            is_required=node.get("required") is True,
            schema=schema,
            separator=_SEPARATORS.get(style),
            is_spread=style == "form" and node.get("explode") is not False,
            may_be_empty=node.get("allowEmptyValue") is True,
            is_deprecated=node.get("deprecated") is True or schema.is_deprecated(),
            default=node.get("default", mapping_at(node, "schema").get("default")),
        )

    def _schema(self, node: Any, scope: ReferenceScope) -> ReplySchema:
        if id(node) not in self._schemas:
            bundle = Bundle(self._references, node, self._references.scope_inside(node, scope))
            self._schemas[id(node)] = node, ReplySchema(bundle, self._references.position(node))
        return self._schemas[id(node)][1]


def _addresses_under(keyword: str, node: Any) -> Iterator[str]:
    """Yield the address in each `$ref` or `$id`, without its fragment. Those in examples are only data."""
    if isinstance(node, list):
        for item in node:
            yield from _addresses_under(keyword, item)
    elif isinstance(node, dict):
        if isinstance(node.get(keyword), str) and (address := node[keyword].partition("#")[0]):
            yield address
        for key in node.keys() - {"example", "examples"}:
            yield from _addresses_under(keyword, node[key])


def _server_url(server: dict[str, Any], *, keeps_segments: bool = False) -> str:
    """Return a server's URL with its defaults. With `keeps_segments`, a variable for one segment stays a template."""
    url = str(server.get("url", ""))
    for name in mapping_at(server, "variables"):
        default = str(mapping_at(server["variables"], name).get("default", ""))
        is_segment = f"/{{{name}}}" in url and f"//{{{name}}}" not in url and "/" not in default
        if not (is_segment and keeps_segments):
            url = url.replace(f"{{{name}}}", default)
    return url


def url_path(url: str) -> str:
    """Return the path of a URL, or an empty text if the URL is invalid."""
    try:
        return urlsplit(url).path
    except ValueError:
        return ""


class _MediaType(Struct, frozen=True):
    """A media type from a Content-Type or an Accept header, or from a response's `content`."""

    name: str
    parameters: dict[str, str]  # without those that choose no schema
    quality: float
    rank: int  # in _USUAL_ORDER, or beyond it for a type that is not JSON

    def agreement(self, other: "_MediaType") -> int:
        """Return 0 if the two types differ, and else 1 plus the number of parameters that they share."""
        shared = self.parameters.keys() & other.parameters.keys()
        if self.name != other.name or any(self.parameters[key] != other.parameters[key] for key in shared):
            return 0
        return 1 + len(shared)


def _best_media_type(listed: Iterable[str], content_type: str, accept: str) -> str | None:
    """Return the listed media type that describes a reply, or None.

    What the request asked for counts most, since a fake says `application/json` unless it is told otherwise.
    """
    sent = _parse_media_type(content_type)
    asked = [_parse_media_type(text) for text in accept.split(",")]

    def preference(text: str) -> tuple[float, ...]:
        media = _parse_media_type(text)
        wishes = [(wish.quality, media.agreement(wish)) for wish in asked if media.agreement(wish)]
        quality, as_asked = max(wishes, default=(0, 0))
        return quality > 0, media.agreement(sent), quality, as_asked, -media.rank, -len(media.parameters)

    if (sent_format := format_of(content_type)) != "json":
        return max((text for text in listed if format_of(text) == sent_format), key=preference, default=None)
    in_json = [text for text in listed if _parse_media_type(text).rank < len(_USUAL_ORDER)]
    return max(in_json, key=preference, default=None)


@lru_cache(maxsize=256)
def _parse_media_type(text: str) -> _MediaType:
    name, *pairs = text.lower().split(";")
    parameters = {}
    for pair in pairs:
        key, _, value = pair.partition("=")
        parameters[key.strip()] = value.strip().strip('"')
    parameters.pop("charset", None)
    try:
        quality = float(parameters.pop("q", 1))
    except ValueError:
        quality = 1
    ranks = (rank for rank, ending in enumerate(_USUAL_ORDER) if name.strip().endswith(ending))
    return _MediaType(name.strip(), parameters, quality, next(ranks, len(_USUAL_ORDER)))
