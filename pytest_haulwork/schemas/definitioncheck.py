"""What schemas say about a definition before any request."""

from collections.abc import Iterator
from itertools import groupby

from msgspec.structs import replace

from pytest_haulwork.core.findings import Fault, Finding, Position, listing, nearest, suggest
from pytest_haulwork.definitions.actions.restapi import RestApi
from pytest_haulwork.definitions.feeds import Feed, feeds_of
from pytest_haulwork.definitions.paths import PathError
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.reads import lacking, spelled
from pytest_haulwork.rules.codes import rule
from pytest_haulwork.schemas.documents import Unchecked
from pytest_haulwork.schemas.openapi import OpenApi
from pytest_haulwork.schemas.replyschema import ReplySchema, type_of
from pytest_haulwork.schemas.sources import Contracts, SchemaShape


def with_severity(finding: Finding, fetch: RestApi) -> Finding:
    return replace(finding, warning=fetch.validation != "error")


def unchecked(where: Position, reason: object) -> Finding:
    return rule("unchecked", where, f"replies are not fully checked: {reason}", "give a local, complete document")


def check_contracts(contracts: Contracts, files: TaskFiles) -> Iterator[Finding]:
    for fetch in files.task.fetches:
        for check in (_response_schema, _openapi):
            try:
                yield from check(contracts, files, fetch)
            except Fault as fault:
                yield from (replace(finding, code="bad-schema") for finding in fault.findings)
            except Unchecked as reason:
                is_openapi = check is _openapi and fetch.openapi
                yield unchecked(fetch.openapi.at() if fetch.openapi and is_openapi else fetch.where, reason)
            except PathError:  # bad-jmespath reports it
                continue


def _response_schema(contracts: Contracts, files: TaskFiles, fetch: RestApi) -> Iterator[Finding]:
    if (schema := contracts.response_schema(files, fetch)) and schema.validator:
        yield from (unchecked(schema.where, reason) for reason in schema.unchecked)
        yield from _paths(files, fetch, schema)


def _openapi(contracts: Contracts, files: TaskFiles, fetch: RestApi) -> Iterator[Finding]:
    if fetch.validation == "off" or not fetch.openapi:
        return
    api, operation = contracts.operation(fetch)
    if operation is None:
        yield with_severity(unknown_operation(api, fetch, fetch.request.path.value), fetch)
    elif operation.method != fetch.request.method:
        message = f"`operation_id` names {operation}, but the request's method is {fetch.request.method}"
        yield with_severity(rule("unknown-operation", fetch.request.where, message, "correct one of them"), fetch)
    elif api.success_status(operation) != 204 and (schema := contracts.openapi_schema(fetch)) and schema.validator:
        yield from (unchecked(fetch.openapi.at(), reason) for reason in schema.unchecked)
        yield from (with_severity(finding, fetch) for finding in _paths(files, fetch, schema))


def unknown_operation(api: OpenApi, fetch: RestApi, path: str) -> Finding:
    assert fetch.openapi
    if wanted := fetch.openapi.get("operation_id"):
        ids = [str(operation.node["operationId"]) for operation in api.operations if "operationId" in operation.node]
        remedy = suggest(wanted, ids, "remove `operation_id`")
    else:
        wanted = f"{fetch.request.method} /{path.lstrip('/')}"
        remedy = suggest(wanted, map(str, api.operations), "correct `path`, or name it with `openapi.operation_id`")
    return rule("unknown-operation", fetch.request.where, f"{api.name} has no operation {wanted}", remedy)


def _paths(files: TaskFiles, fetch: RestApi, schema: ReplySchema) -> Iterator[Finding]:
    feeds = feeds_of(files.task, fetch, SchemaShape(schema))
    for _, group in groupby(feeds, lambda feed: (id(feed.load), id(feed.column))):
        by_read = {feed.read: feed for feed in group}
        depths = {read: schema.forms_at(feed.steps)[1] for read, feed in by_read.items()}
        missing = {read.steps: depths[read] < len(feed.steps) for read, feed in by_read.items()}
        for read in lacking(by_read, missing):
            if depths[read] >= by_read[read].origin_depth:  # else the path to the rows is at fault, and says so
                yield _not_in_schema(fetch, by_read[read], schema)
                break


def _not_in_schema(fetch: RestApi, feed: Feed, schema: ReplySchema) -> Finding:
    forms, depth = schema.forms_at(feed.steps)
    fields = list(dict.fromkeys(name for form in forms for name in form.get("properties", {})))
    if match := nearest(str(feed.steps[depth]), fields):
        remedy = f"did you mean `{spelled((*feed.steps[feed.origin_depth : depth], match, *feed.steps[depth + 1 :]))}`?"
    else:
        has = f"has {listing(fields, 12)}" if fields else f"is {' or '.join(str(type_of(form)) for form in forms)}"
        remedy = f"correct the path: in the schema, `{spelled(feed.steps[:depth])}` {has}"
    if feed.column:
        subject, where = f"column `{feed.column.name}`", feed.column.source.at("data")
    elif feed.load:
        subject, where = "`extract`", feed.load.source.at("extract")
    else:
        subject, where = "`records_path`", fetch.request.source.at("records_path")
    message = f"{subject} reads `{spelled(feed.read.steps)}`, which the response schema lacks"
    return rule("path-not-in-schema", where, message, remedy)
