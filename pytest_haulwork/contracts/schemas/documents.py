"""Schema files and OpenAPI documents, each parsed once a run, and following `$ref` within them and between them."""

import os
import posixpath
import re
from collections.abc import Callable, Iterator
from functools import cache, cached_property
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from msgspec import Struct

from pytest_haulwork.contracts.schemas.forms import subschemas
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Fault, Position, short_path, suggest
from pytest_haulwork.core.masking import Secrets, excerpt
from pytest_haulwork.core.textfiles import read_json
from pytest_haulwork.definitions.expressions.templates import template
from pytest_haulwork.definitions.yamlfile import Map, load_yaml, parse_yaml
from pytest_haulwork.http.client import fetch_document
from pytest_haulwork.http.messages import Transport, TransportError

LATEST = 2020

_LONGEST_CHAIN = 50


class Unchecked(Exception):
    """A check cannot be made, though nobody's file is wrong. The text says why."""


def is_url(location: str) -> bool:
    return location.startswith(("http://", "https://"))


def locate_beside(file: str, name: str) -> str:
    """Return the location that `name` means when it is written in `file`."""
    if is_url(name):
        return name
    return os.path.normpath(os.path.join(os.path.dirname(file), unquote(name)))


class Documents:
    """Reads documents from files and URLs, each once. Without `network`, a URL is out of reach."""

    def __init__(self, network: Callable[[], Transport] | None) -> None:
        self.network = network
        self.yaml_texts: dict[str, str] = {}  # of the YAML documents at URLs
        self._loaded: dict[str, Any] = {}
        self._secrets = Secrets()

    def fill_variables(self, url: str) -> str:
        """Return a URL with its %VARIABLES% filled in. Messages go on showing their names."""
        if self.network is None:
            raise _offline(url)
        filled = template(url, any_case=True, jinja=False).render({}, self._variable)
        if not is_url(filled):
            raise Unchecked(f"{url} does not start with http:// or https://")
        return filled

    def load(self, location: str, named_at: Position) -> Any:
        """Return a parsed document. Raises Fault for a bad file, and Unchecked for a URL that cannot be read."""
        if location not in self._loaded:
            try:
                self._loaded[location] = self._fetch(location) if is_url(location) else _read(location, named_at)
            except Unchecked as reason:
                self._loaded[location] = Unchecked(self._secrets.mask(str(reason)))
        document = self._loaded[location]
        if isinstance(document, Unchecked):
            raise document.with_traceback(None)
        return document

    def _variable(self, name: str) -> str:
        value = os.environ.get(name)
        if not value:
            raise Unchecked(f"the variable {name} is not set")
        self._secrets.add(value, f"%{name}%")
        return value

    def _fetch(self, url: str) -> Any:
        if self.network is None:
            raise _offline(url)
        try:
            reply = fetch_document(self.network(), url)
            if reply.utf8.lstrip().startswith(b"{"):
                return reply.json
            self.yaml_texts[url] = reply.utf8.decode()
            return parse_yaml(self.yaml_texts[url], url).value
        except (TransportError, jsontext.NotJson, Fault) as error:
            reason = self._secrets.mask(str(error)).splitlines()[0]
            raise Unchecked(f"{url} could not be read: {excerpt(reason)}") from None


def _offline(url: str) -> Unchecked:
    return Unchecked(f"{url} is fetched only with --haulwork-live")


def _read(path: str, named_at: Position) -> Any:
    if not os.path.isfile(path):
        folder = os.path.dirname(path)
        siblings = os.listdir(folder) if os.path.isdir(folder) else []
        remedy = suggest(os.path.basename(path), siblings, "name it relative to the file that refers to it")
        raise Fault(named_at, f"there is no file {short_path(path)}", remedy)
    if Path(path).suffix.lower() == ".json":
        return read_json(path, named_at)
    return load_yaml(path, named_at=named_at).value


class ReferenceScope(Struct, frozen=True, eq=False):
    """Where a part of a document stands, which decides what its references mean."""

    draft: int  # 3, 4, 6, 7, 2019 or 2020
    resolver: Any = None  # the library's; None at the top of the root document


def draft_of(node: Any, otherwise: int) -> int:
    """Return the draft that a schema's `$schema` names, or else `otherwise`."""
    declared = node.get("$schema") if isinstance(node, dict) else None
    found = re.search(r"json-schema\.org/draft[-/](\d+)", str(declared))
    return int(found[1]) if found else otherwise


class References:
    """Follows the references of one root document, which may be inline."""

    def __init__(self, documents: Documents, location: str, root: Any, named_at: Position, draft: int) -> None:
        self.root = root
        self.uri = location if is_url(location) else Path(os.path.abspath(location)).as_uri()
        self.scope = ReferenceScope(draft)
        self._documents = documents
        self._named_at = named_at
        self._asked_at = named_at
        self._followed: dict[tuple[ReferenceScope, str], tuple[Any, ReferenceScope]] = {}
        self._published: dict[str, str] = {}  # an `$id` that is a URL, and the file that has it
        self._note_id(root, location)

    def follow(self, reference: str, scope: ReferenceScope, where: Position) -> tuple[Any, ReferenceScope]:
        """Return a reference's target and scope. Raises Fault if there is none, and Unchecked if out of reach."""
        if (scope, reference) not in self._followed:
            self._asked_at = where
            found = self._look_up(reference, scope)
            if found is None and reference.startswith("#/"):
                # Generators give a component an `$id` and still point from the top of the document.
                found = self._look_up(reference, self.scope)
            if found is None:
                raise Fault(where, f"`$ref: {reference}` leads nowhere", "correct it")
            self._followed[scope, reference] = found
        return self._followed[scope, reference]

    def dereference(self, node: Any, scope: ReferenceScope) -> tuple[Any, ReferenceScope]:
        """Return an object and its scope, after following any `$ref` that stands in its place."""
        for _ in range(_LONGEST_CHAIN):
            if not (isinstance(node, dict) and isinstance(node.get("$ref"), str)):
                return node, scope
            node, scope = self.follow(node["$ref"], scope, self.position(node))
        raise Fault(self.position(node), f"`$ref: {node['$ref']}` only leads back to itself", "point it at a schema")

    def scope_inside(self, node: Any, scope: ReferenceScope) -> ReferenceScope:
        """Return the scope of a schema that stands directly in another. An `$id` starts a new one."""
        if not (isinstance(node, dict) and ("$id" in node or "id" in node)):
            return scope
        draft = draft_of(node, scope.draft)
        resource = _specification(draft).create_resource(node)
        return ReferenceScope(draft, (scope.resolver or self._root_resolver).in_subresource(resource))

    def position(self, node: Any) -> Position:
        """Return the line of a node's `$ref`, or else the line that names the document."""
        if isinstance(node, Map) and not is_url(node.file):
            return node.at("$ref")
        return self._named_at

    def document(self, uri: str) -> Any:
        """Return the document at an absolute address."""
        if uri == self.uri:
            return self.root
        if urlsplit(uri).hostname == "json-schema.org":
            from jsonschema_specifications import REGISTRY  # type: ignore[import-untyped]

            if uri in REGISTRY:
                return REGISTRY.contents(uri)
        if is_url(uri):
            location = self._local_copy(uri) or uri
        elif uri.startswith("file:") and not is_url(self.uri):
            from urllib.request import url2pathname

            location = url2pathname(urlsplit(uri).path)
        else:
            raise LookupError(uri)
        document = self._documents.load(location, self._asked_at)
        self._note_id(document, location)
        return document

    def _look_up(self, reference: str, scope: ReferenceScope) -> tuple[Any, ReferenceScope] | None:
        from referencing.exceptions import Unresolvable

        address, _, fragment = reference.partition("#")
        if address and fragment:
            _, scope = self.follow(address, scope, self._asked_at)
            reference = f"#{fragment}"
        try:
            found = (scope.resolver or self._root_resolver).lookup(reference)
        except (Unresolvable, ValueError, TypeError, AttributeError) as error:  # the last three: it leads into a scalar
            _raise_own_cause(error)
            return None
        draft = draft_of(found.contents, scope.draft)
        target = _specification(draft).create_resource(found.contents)
        # A document that was found by its location still answers to its `$id`.
        is_renamed = not fragment and urlsplit(target.id() or "").scheme
        resolver = found.resolver.in_subresource(target) if is_renamed else found.resolver
        return found.contents, ReferenceScope(draft, resolver)

    @cached_property
    def _root_resolver(self) -> Any:
        from referencing import Registry  # importing it takes time, so few runs do

        def retrieve(uri: str) -> Any:
            document = self.document(uri)
            return _specification(draft_of(document, self.scope.draft)).create_resource(document)

        root = _specification(self.scope.draft).create_resource(self.root)
        registry = Registry(retrieve=retrieve).with_resource(self.uri, root)  # type: ignore[call-arg]
        if root.id():  # else the library would search for that name on each lookup
            registry = registry.crawl()
        return registry.resolver(self.uri).in_subresource(root)

    def _note_id(self, document: Any, location: str) -> None:
        name = document.get("$id", document.get("id")) if isinstance(document, dict) else None
        if isinstance(name, str) and is_url(name) and not is_url(location):
            self._published[name] = location

    def _local_copy(self, url: str) -> str | None:
        """Return the local file for a URL, assuming that files lie beside each other as their `$id`s do."""
        wanted = urlsplit(url)
        for name, path in self._published.items():
            published = urlsplit(name)
            if published.netloc == wanted.netloc:
                relative = posixpath.relpath(wanted.path or "/", posixpath.dirname(published.path) or "/")
                copy = os.path.normpath(os.path.join(os.path.dirname(path), unquote(relative)))
                if os.path.isfile(copy):
                    return copy
        return None


def _raise_own_cause(error: BaseException | None) -> None:
    """Raise the Fault or Unchecked from reading a document, if the library has wrapped one in `error`."""
    while error is not None:
        if isinstance(error, Fault | Unchecked):
            raise error from None
        error = error.__cause__


@cache
def _specification(draft: int) -> Any:
    """Return a draft's rules for ids and anchors. The library's own fail on mixed drafts, as in OpenAPI."""
    from referencing import Anchor, Specification

    def written_id(node: Any) -> str:
        if not isinstance(node, dict) or (draft <= 7 and "$ref" in node):
            return ""
        written = node.get("id" if draft <= 4 else "$id")
        return written if isinstance(written, str) else ""

    def anchors_in(specification: Any, node: Any) -> Iterator[Any]:
        if not isinstance(node, dict):
            return
        for name in (node.get("$anchor"), node.get("$dynamicAnchor"), written_id(node).partition("#")[2]):
            if name and isinstance(name, str):
                yield Anchor(name=name, resource=specification.create_resource(node))  # type: ignore[call-arg]

    return Specification(  # type: ignore[call-arg]
        name=f"lenient draft {draft}",
        id_of=lambda node: written_id(node) if written_id(node).partition("#")[0] else None,
        subresources_of=subschemas,
        anchors_in=anchors_in,
        maybe_in_subresource=lambda segments, resolver, subresource: resolver.in_subresource(subresource),
    )
