"""The schemas that a restapi action's replies must match, and the fields that its task reads in them."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from msgspec import Struct

from pytest_haulwork.contracts.schemas.documents import (
    LATEST,
    Documents,
    References,
    Unchecked,
    draft_of,
    locate_beside,
)
from pytest_haulwork.contracts.schemas.forms import ANNOTATIONS, KEYWORDS, type_of
from pytest_haulwork.contracts.schemas.openapi import OpenApi, Operation, draft_in, is_openapi, url_path
from pytest_haulwork.contracts.schemas.pathmatching import ANY_SEGMENT, PathFinder
from pytest_haulwork.contracts.schemas.replyschema import Bundle, ReplySchema, plain_copy
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Fault, Position, short_path
from pytest_haulwork.definitions.actions import FileCopy
from pytest_haulwork.definitions.analysis.feeds import Feed, Shape, deletion_feeds, paging_reads, reply_feeds
from pytest_haulwork.definitions.analysis.suppliers import all_loads_of
from pytest_haulwork.definitions.expressions.paths import json_path
from pytest_haulwork.definitions.expressions.reads import Steps, keys_of
from pytest_haulwork.definitions.expressions.templates import TemplateError, template
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.restapi import ApiDocument, RestApi
from pytest_haulwork.definitions.schemacheck.schemafaults import DRAFTS, InvalidSchema, Validator
from pytest_haulwork.http.decoding import FORMATS

_FILLED_LATER = re.compile(r"\{\{.*?\}\}|%[A-Z_][A-Z0-9_]+%")
# The drafts that are tried for a schema which names none, each with the keywords that rule it out.
_UNKNOWN_TO_DRAFT = {2020: {"$recursiveRef", "additionalItems"}, 2019: {"prefixItems", "$dynamicRef"}}


class SchemaShape(Shape):
    """Says where a reply holds lists, by its schema."""

    def __init__(self, schema: ReplySchema) -> None:
        self._schema = schema

    def is_list(self, steps: Steps, usually: bool) -> bool:
        types = {type_of(form) for form in self._schema.forms_of(steps)} - {"null", None}
        if not types or types >= {"array", "object"}:
            return usually
        return "array" in types


class Contracts:
    """The schemas and OpenAPI documents of all tasks in a run, each read once.

    Methods raise Fault for a wrong file, and Unchecked for one that is out of reach.
    """

    def __init__(self, documents: Documents) -> None:
        self.documents = documents
        self._schemas: dict[object, ReplySchema] = {}
        self._apis: dict[str, OpenApi] = {}

    def response_schema(self, files: TaskFiles, fetch: RestApi) -> ReplySchema | None:
        """Return the `response_schema` for a restapi action, or None."""
        schemas = files.tests.contract.response_schema
        schema = schemas.of_fetch(files.task.fetches.index(fetch)) if schemas else None
        if schema is None:
            return None
        given = schema.value
        key = locate_beside(schema.where.file, given) if isinstance(given, str) else (schema.where, id(given))
        if key not in self._schemas:
            self._schemas[key] = self._read_schema(given, schema.where)
        return self._schemas[key]

    def _read_schema(self, given: Any, where: Position) -> ReplySchema:
        """Read a schema that is given inline, or as the name of its file."""
        location = where.file
        root = given
        fragment = ""
        if isinstance(given, str):
            name, _, fragment = given.partition("#")
            location = locate_beside(where.file, name)
            root = self.documents.load(location, where)
        node = {"$ref": f"#{fragment}"} if fragment else root
        if not isinstance(node, dict) or not (node.keys() & KEYWORDS or node.keys() <= ANNOTATIONS):
            raise Fault(where, "`response_schema` is no JSON Schema, so it would check nothing", "give it a `type`")
        draft = draft_in(root) if is_openapi(root) else draft_of(root, LATEST)
        references = References(self.documents, location, root, where, draft)
        bundle = Bundle(references, node, references.scope)
        written = None if is_openapi(root) else _validator_as_written(references, fragment, bundle)
        return ReplySchema(bundle, where, written)

    def api(self, document: ApiDocument) -> OpenApi:
        """Return the document that an `openapi` key names. A live run prefers its `url`, and any other its `file`."""
        if document.url and (self.documents.network or not document.file):
            location = self.documents.fill_variables(document.url)
            name = document.url
            where = document.source.at("url")
        else:
            location = locate_beside(document.source.file, document.file or "")
            name = short_path(location)
            where = document.source.at("file")
        if location not in self._apis:
            self._apis[location] = OpenApi(self.documents, location, name, where)
        return self._apis[location]

    def operation(self, fetch: RestApi) -> tuple[OpenApi, Operation | None]:
        """Return an action's document, and the operation that it calls as far as its files tell."""
        assert fetch.document
        api = self.api(fetch.document)
        if fetch.document.operation_id is not None:
            return api, next((found for found in api.operations if found.id == fetch.document.operation_id), None)
        addresses = _addresses(fetch, fetch.request.url.value, api.usual_prefixes)
        found = (api.find(fetch.request.method, base, path) for base, path in addresses)
        return api, next(filter(None, found), None)

    def success_schemas(self, files: TaskFiles, fetch: RestApi) -> Iterator[tuple[ReplySchema, bool]]:
        """Yield the usable schemas of an action's successful reply, each with whether it comes from OpenAPI."""
        for from_openapi in (False, True):
            try:
                schema = self.openapi_schema(fetch) if from_openapi else self.response_schema(files, fetch)
                if schema and schema.validator:
                    yield schema, from_openapi
            except (Fault, Unchecked):
                continue

    def openapi_schema(self, fetch: RestApi) -> ReplySchema | None:
        """Return the OpenAPI schema of an action's successful reply, or None if no operation is to be checked."""
        if fetch.validation == "off":
            return None
        api, operation = self.operation(fetch)
        if operation is None:
            return None
        content_type = FORMATS[fetch.request.format].media_type if fetch.request.format in ("csv", "ndjson") else ""
        accept = next((header.value for header in fetch.request.headers if header.key.lower() == "accept"), "")
        return api.schema_for(operation, operation.success_status, jsontext.as_text(accept), content_type)


def has_moved(operation: Operation, fetch: RestApi, url: str) -> bool:
    """Return whether `operation_id` names an operation whose path the request cannot have. `url` is the alias's."""
    if fetch.document is None or fetch.document.operation_id is None:
        return False
    prefixes = [operation.path[: slash.start()] for slash in re.finditer("/|$", operation.path)]
    finder = PathFinder({operation: operation.spellings})
    addresses = list(_addresses(fetch, url, prefixes))
    if any(finder.find(base, path) for base, path in addresses):
        return False
    # What is filled in later may also be a fixed part of the operation's path.
    path = addresses[0][1].strip("/")
    pattern = "(^|/)" + ".*".join(map(re.escape, path.split(ANY_SEGMENT))) + "/?$"
    return ANY_SEGMENT not in path or not any(re.search(pattern, spelling) for spelling in operation.spellings)


def _addresses(fetch: RestApi, url: str, prefixes: list[str]) -> Iterator[tuple[str, str]]:
    """Yield each base path and path that a request may have. A variable with the host may hold a prefix too."""
    url, variables = re.subn(r"^%\w+%(?!:)", "https://host", url)
    base = url_path(_FILLED_LATER.sub(ANY_SEGMENT, url))
    paths = []
    for repeat in fetch.repeats[:1]:  # its params may select an exact path
        with suppress(TemplateError):
            paths.append(template(fetch.request.path.value).render(repeat.params, lambda _: ANY_SEGMENT))
    paths.append(_FILLED_LATER.sub(ANY_SEGMENT, fetch.request.path.value))
    for prefix in ["", *prefixes] if variables else [""]:
        yield from ((prefix + base, path.partition("?")[0]) for path in paths)


def _validator_as_written(references: References, fragment: str, bundle: Bundle) -> Validator | None:
    """Compile plain JSON Schema untouched. Return None if it borrows from OpenAPI or mixes drafts."""
    if bundle.uses_openapi_keywords or bundle.unchecked:
        return None
    schema = {"$ref": f"{references.uri}#{fragment}"} if fragment else plain_copy(references.root)
    uri = None if fragment else references.uri
    drafts = [draft for draft, unknown in _UNKNOWN_TO_DRAFT.items() if unknown.isdisjoint(bundle.keywords)]
    if declared := draft_of(references.root, 0):
        drafts = [declared] if declared in DRAFTS else []
    for draft in drafts:
        with suppress(InvalidSchema):
            return Validator(schema, draft, uri, lambda address: plain_copy(references.document(address)))
    return None


class Reader(Struct, frozen=True):
    """A key of a task's definition, with one field that it reads."""

    name: str  # for messages
    where: Position
    feed: Feed
    leads_to_rows: bool = False  # so it reads nothing inside the field


def readers_of(files: TaskFiles, fetch: RestApi, schema: ReplySchema) -> Iterator[Reader]:
    """Yield a reader for each field of a restapi action's replies that its task reads, or another that loads them."""
    shape = SchemaShape(schema)
    loads = all_loads_of(files, fetch)
    for feed in reply_feeds(fetch, loads, shape):
        leads_to_rows = feed.read.is_result and not feed.read.optional
        if feed.column:
            yield Reader(f"column `{feed.column.name}`", feed.column.source.at("data"), feed)
        elif feed.load:
            yield Reader("`extract`", feed.load.source.at("extract"), feed, leads_to_rows)
        else:
            yield Reader("`records_path`", fetch.request.source.at("records_path"), feed, leads_to_rows)
    for load in loads:
        for feeds in deletion_feeds(fetch, load, shape):
            yield from (Reader("`deleted`", load.source.at("deleted"), feed) for feed in feeds)
    for mark, reads in paging_reads(fetch).items():
        yield from (Reader(f"`{mark.key}`", mark.where, Feed(read.steps, read, None)) for read in reads)


def read_fields_test(files: TaskFiles, fetch: RestApi, schema: ReplySchema) -> Callable[[Steps], bool]:
    """Return a test for whether a place in a reply is a field that is read, holds one, or lies inside one."""
    task = files.task
    loads = task.loads_of(fetch)
    paths = [fetch.records_path, *(load.extract for load in loads)]
    paths += [column.path for load in loads for column in load.columns if column.origin in ("data", "extract")]
    names_no_field = any(not json_path(path).reads for path in paths if path and path != "@")  # as in `values(@)`
    another_task_may_load = not loads or any(isinstance(action, FileCopy) for action in task.actions)
    if names_no_field or another_task_may_load:
        return lambda _: True
    readers = list(readers_of(files, fetch, schema))
    read = [keys_of(reader.feed.steps) for reader in readers]
    on_the_way = {keys[:depth] for keys in read for depth in range(len(keys) + 1)}
    whole = {keys_of(reader.feed.steps) for reader in readers if not reader.leads_to_rows}

    def is_read(steps: Steps) -> bool:
        keys = keys_of(steps)
        return keys in on_the_way or any(keys[:depth] in whole for depth in range(len(keys) + 1))

    return is_read
