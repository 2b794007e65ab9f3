"""What the `referencing` library needs to know of our documents. Importing it takes time, so few runs do."""

# The library's own class decorator hides its constructors from mypy.
# mypy: disable-error-code="call-arg"

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from referencing import Anchor, Registry, Resource, Specification
from referencing.exceptions import Unresolvable

from pytest_haulwork.contracts.schemas.forms import subschemas

LOOKUP_ERRORS = (Unresolvable, ValueError, TypeError, AttributeError)  # the last three: a pointer into a scalar


def root_resolver(uri: str, root: Any, draft: int, retrieve: Callable[[str], tuple[Any, int]]) -> Any:
    """Return the library's resolver for a root document. `retrieve` returns another document and its draft."""
    registry: Registry[Any] = Registry(retrieve=lambda address: resource(*retrieve(address)))
    registry = registry.with_resource(uri, resource(root, draft))
    if resource(root, draft).id():  # else the library would search for that name on each lookup
        registry = registry.crawl()
    return registry.resolver(uri).in_subresource(resource(root, draft))


def resource(node: Any, draft: int) -> Resource[Any]:
    """Return a schema as the library's resource."""
    return _specification(draft).create_resource(node)


def meta_schema(uri: str) -> Any:
    """Return the schema that the standard publishes at an address, or None."""
    from jsonschema_specifications import REGISTRY  # type: ignore[import-untyped]

    return REGISTRY.contents(uri) if uri in REGISTRY else None


@cache
def _specification(draft: int) -> Specification[Any]:
    """Return a draft's rules for ids and anchors. The library's own fail on mixed drafts, as in OpenAPI."""

    def written_id(node: Any) -> str:
        if not isinstance(node, dict) or (draft <= 7 and "$ref" in node):
            return ""
        written = node.get("id" if draft <= 4 else "$id")
        return written if isinstance(written, str) else ""

    def id_of(node: Any) -> str | None:
        written = written_id(node)
        return written if written and not written.startswith("#") else None

    def anchors_in(specification: Specification[Any], node: Any) -> Iterator[Anchor[Any]]:
        if not isinstance(node, dict):
            return
        for name in (node.get("$anchor"), node.get("$dynamicAnchor"), written_id(node).partition("#")[2]):
            if name and isinstance(name, str):
                yield Anchor(name=name, resource=specification.create_resource(node))

    return Specification(
        name=f"lenient draft {draft}",
        id_of=id_of,
        subresources_of=subschemas,
        anchors_in=anchors_in,
        maybe_in_subresource=lambda segments, resolver, subresource: resolver.in_subresource(subresource),
    )
