"""Checking a task's definition against its schemas, before any request is sent."""

from collections.abc import Iterator
from itertools import groupby

from msgspec.structs import replace

from pytest_haulwork.contracts.schemas.documents import Unchecked
from pytest_haulwork.contracts.schemas.forms import type_of
from pytest_haulwork.contracts.schemas.keywords import misspelt_keywords
from pytest_haulwork.contracts.schemas.openapi import OpenApi
from pytest_haulwork.contracts.schemas.readfields import reader_of, readers_of
from pytest_haulwork.contracts.schemas.replyschema import ReplySchema
from pytest_haulwork.contracts.schemas.requestcheck import RequestCheck
from pytest_haulwork.contracts.schemas.sources import Contracts, SchemaShape, has_moved
from pytest_haulwork.contracts.schemas.verdicts import deprecated, moved_operation, unchecked, with_severity
from pytest_haulwork.core.findings import Fault, Finding, Position, listing, nearest, suggest
from pytest_haulwork.definitions.analysis.feeds import Feed, deletion_feeds, feeds_of, paging_reads
from pytest_haulwork.definitions.expressions.paths import PathError
from pytest_haulwork.definitions.expressions.reads import as_jmespath, missing_reads
from pytest_haulwork.definitions.expressions.templates import TemplateError
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.restapi import RestApi
from pytest_haulwork.rules.codes import rule


def check_contracts(contracts: Contracts, files: TaskFiles) -> Iterator[Finding]:
    """Yield what the schemas show of each restapi action: a bad schema, a wrong request, a path to no field."""
    for fetch in files.task.fetches:
        for check in (_check_response_schema, _check_openapi):
            try:
                yield from check(contracts, files, fetch)
            except Fault as fault:
                yield from (replace(finding, code="bad-schema") for finding in fault.findings)
            except Unchecked as reason:
                where = fetch.document.where if fetch.document and check is _check_openapi else fetch.where
                yield unchecked(where, reason)
            except (PathError, TemplateError):  # other rules report these
                continue


def _check_response_schema(contracts: Contracts, files: TaskFiles, fetch: RestApi) -> Iterator[Finding]:
    schema = contracts.response_schema(files, fetch)
    if schema and schema.validator:
        yield from (unchecked(schema.where, reason) for reason in schema.unchecked)
        for word, meant in misspelt_keywords(schema.keywords).items():
            yield unchecked(schema.where, f"`{word}` is no keyword of JSON Schema", f"did you mean `{meant}`?")
        yield from _check_paths(files, fetch, schema)
        yield from _deprecated_fields(files, fetch, schema, "`response_schema`")


def _check_openapi(contracts: Contracts, files: TaskFiles, fetch: RestApi) -> Iterator[Finding]:
    if fetch.validation == "off" or not fetch.document:
        return
    try:
        api, operation = contracts.operation(fetch)
    except Unchecked as reason:
        save_it = "save a copy of the document, and name it in `openapi.file`"
        yield unchecked(fetch.document.where, reason, "check `openapi.url`" if fetch.document.file else save_it)
        return
    if operation is None:
        yield with_severity(_unknown_operation(api, fetch), fetch)
        return
    if operation.method != fetch.request.method:
        message = f"`operation_id` names {operation}, but the request's method is {fetch.request.method}"
        yield with_severity(rule("unknown-operation", fetch.request.where, message, "correct one of them"), fetch)
        return
    if has_moved(operation, fetch, fetch.request.url.value):
        yield moved_operation(api, operation, fetch)
    if operation.node.get("deprecated") is True:
        yield deprecated(fetch.request.where, f"{api.name} marks {operation}")
    try:
        yield from RequestCheck(api, operation, fetch).check_definition()
    except Unchecked as reason:
        yield rule("unchecked", fetch.request.where, f"requests are not checked: {reason}", "complete the document")
    is_unread = fetch.request.is_write and fetch.output is None
    try:
        schema = contracts.openapi_schema(fetch)
    except Unchecked:
        if operation.success_status == 204 or is_unread:
            return
        raise
    if schema and schema.validator:
        yield from (unchecked(fetch.document.where, reason) for reason in schema.unchecked)
        yield from (with_severity(finding, fetch) for finding in _check_paths(files, fetch, schema))
        yield from _deprecated_fields(files, fetch, schema, api.name)


def _deprecated_fields(files: TaskFiles, fetch: RestApi, schema: ReplySchema, name: str) -> Iterator[Finding]:
    """Yield `deprecated` for each reader whose field is marked so, or lies in an object that is."""
    for reader in readers_of(files.task, fetch, schema):
        feed = reader.feed
        for depth in range(feed.origin_depth + 1, len(feed.steps) + 1):
            if schema.is_deprecated(feed.steps[:depth]):
                field = as_jmespath(feed.steps[feed.origin_depth : depth])
                yield deprecated(reader.where, f"{reader.name} reads `{field}`, which {name} marks")
                break


def _unknown_operation(api: OpenApi, fetch: RestApi) -> Finding:
    assert fetch.document
    if wanted := fetch.document.operation_id:
        ids = [operation.id for operation in api.operations if operation.id]
        remedy = suggest(wanted, ids, "remove `operation_id`")
    else:
        wanted = f"{fetch.request.method} /{fetch.request.path.value.lstrip('/')}"
        remedy = suggest(wanted, map(str, api.operations), "correct `path`, or name it with `openapi.operation_id`")
    return rule("unknown-operation", fetch.request.where, f"{api.name} has no operation {wanted}", remedy)


def _check_paths(files: TaskFiles, fetch: RestApi, schema: ReplySchema) -> Iterator[Finding]:
    feeds = feeds_of(files.task, fetch, SchemaShape(schema))
    for _, group in groupby(feeds, lambda feed: (id(feed.load), id(feed.column))):
        if feed := _first_lacking(list(group), schema):
            reader = reader_of(feed, fetch)
            yield _not_in_schema(feed, schema, reader.name, reader.where)
    for load in files.task.loads_of(fetch):
        lacks = [_first_lacking(reads, schema) for reads in deletion_feeds(fetch, load, SchemaShape(schema))]
        if lacks and lacks[0] and all(lacks):
            yield _not_in_schema(lacks[0], schema, "`deleted`", load.source.at("deleted"))
    for mark, reads in paging_reads(fetch).items():
        if feed := _first_lacking([Feed(read.steps, read, None) for read in reads], schema):
            yield _not_in_schema(feed, schema, f"`{mark.key}`", mark.where)


def _first_lacking(feeds: list[Feed], schema: ReplySchema) -> Feed | None:
    """Return the first of one path's feeds whose field the schema lacks, or None."""
    by_read = {feed.read: feed for feed in feeds}
    depths = {read: schema.forms_at(feed.steps)[1] for read, feed in by_read.items()}
    missing = {read.steps: depths[read] < len(feed.steps) for read, feed in by_read.items()}
    for read in missing_reads(by_read, missing):
        if depths[read] >= by_read[read].origin_depth:  # else the path to the rows is at fault, and says so
            return by_read[read]
    return None


def _not_in_schema(feed: Feed, schema: ReplySchema, reader: str, where: Position) -> Finding:
    forms, depth = schema.forms_at(feed.steps)
    fields = list(dict.fromkeys(name for form in forms for name in form.get("properties", {})))
    lead = f"correct the path: in the schema, `{as_jmespath(feed.steps[:depth])}`"
    if match := nearest(str(feed.steps[depth]), fields):
        corrected = (*feed.steps[feed.origin_depth : depth], match, *feed.steps[depth + 1 :])
        remedy = f"did you mean `{as_jmespath(corrected)}`?"
    elif fields:
        remedy = f"{lead} has {listing((f'`{name}`' for name in fields), 12)}"
    else:
        remedy = f"{lead} is {' or '.join(str(type_of(form)) for form in forms)}"
    message = f"{reader} reads `{as_jmespath(feed.read.steps)}`, which the response schema lacks"
    return rule("path-not-in-schema", where, message, remedy)
