"""Checking a task's definition against its schemas: its requests, and the paths that it reads."""

import re
from collections.abc import Container, Iterator
from itertools import groupby
from typing import Any
from urllib.parse import unquote_plus

from msgspec import Struct
from msgspec.structs import replace

from pytest_haulwork.contracts.schemas.documents import Unchecked
from pytest_haulwork.contracts.schemas.forms import field_names, misspelt_keywords, type_of
from pytest_haulwork.contracts.schemas.openapi import OpenApi, Operation, Parameter
from pytest_haulwork.contracts.schemas.replyschema import ReplySchema
from pytest_haulwork.contracts.schemas.sources import Contracts, has_moved, readers_of
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Fault, Finding, Position, listing, nearest, suggest
from pytest_haulwork.core.sensitive import names_a_secret
from pytest_haulwork.definitions.analysis.feeds import Feed
from pytest_haulwork.definitions.expressions.paths import PathError
from pytest_haulwork.definitions.expressions.reads import as_jmespath, missing_reads
from pytest_haulwork.definitions.expressions.templates import TemplateError, template
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.restapi import RestApi, Setting
from pytest_haulwork.definitions.yamlfile import Map
from pytest_haulwork.http.messages import Request
from pytest_haulwork.rules.codes import rule, with_ignore_hint

_JINJA = re.compile(r"\{\{.*?\}\}|\{%.*?%\}", re.DOTALL)
_FILLED = "{{ value }}"
_SAVE_THE_FILES = "save the document and the files that it refers to in the project"
# OpenAPI says to pass over the first three; the HTTP library sends the others.
IMPLIED_HEADERS = ("accept", "content-type", "authorization", "user-agent", "host", "content-length", "cookie")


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
    if operation is None or operation.method != fetch.request.method:
        yield with_severity(_unknown_operation(api, operation, fetch), fetch)
        return
    if has_moved(operation, fetch, fetch.request.url.value):
        yield moved_operation(api, operation, fetch)
    if operation.node.get("deprecated") is True:
        yield _deprecated(fetch.request.where, f"{api.name} marks {operation}")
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
    for reader in readers_of(files, fetch, schema):
        feed = reader.feed
        for depth in range(feed.origin_depth + 1, len(feed.steps) + 1):
            if schema.is_deprecated(feed.steps[:depth]):
                field = as_jmespath(feed.steps[feed.origin_depth : depth])
                yield _deprecated(reader.where, f"{reader.name} reads `{field}`, which {name} marks")
                break


def _unknown_operation(api: OpenApi, operation: Operation | None, fetch: RestApi) -> Finding:
    assert fetch.document
    request = fetch.request
    if operation:
        message = f"`operation_id` names {operation}, but the request's method is {request.method}"
        return rule("unknown-operation", request.where, message, "correct one of them")
    if wanted := fetch.document.operation_id:
        remedy = suggest(wanted, (known.id for known in api.operations if known.id), "remove `operation_id`")
    else:
        wanted = f"{request.method} /{request.path.value.lstrip('/')}"
        remedy = suggest(wanted, map(str, api.operations), "correct `path`, or name it with `openapi.operation_id`")
    return rule("unknown-operation", request.where, f"{api.name} has no operation {wanted}", remedy)


def _check_paths(files: TaskFiles, fetch: RestApi, schema: ReplySchema) -> Iterator[Finding]:
    """Yield `path-not-in-schema` for each key of the definition that reads a field which the schema lacks."""
    readers = readers_of(files, fetch, schema)
    for (name, where, _), own in groupby(readers, lambda reader: (reader.name, reader.where, id(reader.feed.load))):
        choices = [[reader.feed for reader in own]]
        if name == "`deleted`":  # it may read the record or the child
            choices = [list(feeds) for _, feeds in groupby(choices[0], lambda feed: feed.origin_depth)]
        lacks = [_first_lacking(feeds, schema) for feeds in choices]
        if lacks[0] and all(lacks):
            yield _not_in_schema(lacks[0], schema, name, where)


def _first_lacking(feeds: list[Feed], schema: ReplySchema) -> Feed | None:
    by_read = {feed.read: feed for feed in feeds}
    depths = {read: schema.forms_at(feed.steps)[1] for read, feed in by_read.items()}
    missing = {read.steps: depths[read] < len(feed.steps) for read, feed in by_read.items()}
    for read in missing_reads(by_read, missing):
        if depths[read] >= by_read[read].origin_depth:  # else the path to the rows is at fault, and says so
            return by_read[read]
    return None


def _not_in_schema(feed: Feed, schema: ReplySchema, reader: str, where: Position) -> Finding:
    forms, depth = schema.forms_at(feed.steps)
    fields = field_names(forms)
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


class _QueryName(Struct, frozen=True):
    """A name in the query, as the files give it."""

    name: str
    where: Position
    texts: list[str] | None = None  # None where the value is known only at run time
    variables: tuple[str, ...] = ()
    is_template: bool = False


class RequestCheck:
    """Checks one action's requests: what its files say at the gate, and what templates fill in when it is sent."""

    def __init__(self, api: OpenApi, operation: Operation, fetch: RestApi) -> None:
        self._api = api
        self._operation = operation
        self._fetch = fetch
        self._parameters = api.parameters(operation)
        self._in_query = {parameter.name: parameter for parameter in self._parameters if parameter.location == "query"}
        self._given = list(_query_of(fetch))
        # In another method's settings, such as a plugin's, `name` may mean anything.
        self._key_name = str(fetch.auth.source.get("name", "")).lower() if fetch.auth.method == "api_key" else None
        self._key_location = fetch.auth.location or "header"
        self._allowed: set[tuple[str, ...]] = set()

    def check_definition(self) -> Iterator[Finding]:
        """Yield the mismatches that the task's files alone show."""
        named = [given for given in self._given if not _is_filled(given.name)]
        for given in named:
            is_known = any(parameter.takes(given.name) for parameter in self._in_query.values())
            if not is_known and given.name not in self._api.query_credentials:
                takes = f"it takes {listing(self._in_query, 12) or 'none'}"
                remedy = suggest(given.name, self._in_query, f"remove it, or add it to the document: {takes}")
                yield self._finding(given.where, f"has no query parameter `{given.name}`", remedy)
            elif given.texts and (finding := self._wrong_value(given, given.texts)):
                yield finding
        knows_every_name = len(named) == len(self._given)
        for parameter in self._parameters:
            if parameter.is_required and knows_every_name and not self._is_supplied(parameter):
                yield self._missing_parameter(parameter, self._fetch.request.where)
            if parameter.is_deprecated and (where := self._sent_at(parameter)):
                yield _deprecated(
                    where, f"{self._api.name} marks the parameter `{parameter.name}` of {self._operation}"
                )

    def check_sent(self, request: Request, set_variables: Container[str]) -> Iterator[Finding]:
        """Yield the mismatches in what templates put in a request. A value with an unset variable is not checked."""
        templates = (given for given in self._given if given.is_template)
        filled = [given for given in templates if all(name in set_variables for name in given.variables)]
        query = request.query if filled else {}
        is_our_url = not (self._fetch.paging and self._fetch.paging.follows_urls)  # else the API may have made it
        for given in filled:
            parameter = self._in_query.get(given.name)
            if given.name in query:
                if finding := self._wrong_value(given, query[given.name]):
                    yield finding
            elif parameter and parameter.is_required and is_our_url:
                yield self._missing_parameter(parameter, given.where)

    def _sent_at(self, parameter: Parameter) -> Position | None:
        request = self._fetch.request
        is_api_key = (parameter.name.lower(), parameter.location) == (self._key_name, self._key_location)
        if parameter.location == "path" or is_api_key:
            return request.where
        if parameter.location == "header":
            return {header.key.lower(): header.where for header in request.headers}.get(parameter.name.lower())
        own = (given for given in self._given if self._in_query.get(given.name, parameter) is parameter)
        return next((given.where for given in own if parameter.takes(given.name)), None)

    def _is_supplied(self, parameter: Parameter) -> bool:
        # Some documents list the credential as a parameter, wherever it may go. An API key says where it goes.
        is_credential = self._fetch.auth.method != "none" and names_a_secret(parameter.name)
        if (is_credential and parameter.name.lower() != self._key_name) or self._sent_at(parameter):
            return True
        if parameter.location == "header":
            return parameter.name.lower() in IMPLIED_HEADERS
        return any(parameter.takes(given.name) for given in self._given)

    def _wrong_value(self, given: _QueryName, texts: list[str]) -> Finding | None:
        parameter = self._in_query.get(given.name)
        if parameter is None or (given.name, *texts) in self._allowed:
            return None
        if (reason := parameter.reason_to_refuse(texts)) is None:
            self._allowed.add((given.name, *texts))
            return None
        says = f"does not allow this `{given.name}`: {reason}"
        return self._finding(given.where, says, "correct the value, or the document")

    def _missing_parameter(self, parameter: Parameter, where: Position) -> Finding:
        noun, key = ("header", "headers") if parameter.location == "header" else ("query parameter", "params")
        remedy = f"give it a value in `{key}`"
        if parameter.name.lower() == self._key_name:
            remedy = f"send the API key there, with `in: {parameter.location}` in `auth`"
        return self._finding(where, f"requires the {noun} `{parameter.name}`", remedy)

    def _finding(self, where: Position, says: str, remedy: str) -> Finding:
        message = f"in {self._api.name}, {self._operation} {says}"
        return with_severity(rule("request-mismatch", where, message, remedy), self._fetch)


def _query_of(fetch: RestApi) -> Iterator[_QueryName]:
    request = fetch.request
    for setting in (request.url, request.path):
        yield from _pairs_in(_JINJA.sub(_FILLED, setting.value).partition("?")[2], setting)
    params = request.params.value
    if isinstance(params, str):
        yield from _pairs_in(_JINJA.sub(_FILLED, params), request.params)
    elif isinstance(params, Map):
        for name, value in params.items():
            values = value if isinstance(value, list) else [value]
            texts = [jsontext.as_text(item) for item in values if item is not None]
            if texts:
                yield _query_name(name, texts, params.at(name), request.params)
    paging = fetch.paging
    if paging and not paging.in_body:
        if paging.param:
            yield _QueryName(paging.param, paging.source.at(paging.param_key))
        if paging.limit is not None:
            yield _QueryName(paging.limit_param, paging.source.at("limit"), [str(paging.limit)])


def _pairs_in(query: str, setting: Setting) -> Iterator[_QueryName]:
    by_name: dict[str, list[str]] = {}
    for pair in filter(None, query.split("&")):
        name, value = (text if _is_filled(text) else unquote_plus(text) for text in pair.partition("=")[::2])
        by_name.setdefault(name, []).append(value)
    for name, texts in by_name.items():
        yield _query_name(name, texts, setting.where, setting)


def _is_filled(text: str) -> bool:
    parsed = template(text, any_case=True)
    return parsed.has_values or bool(parsed.variables)


def _query_name(name: str, texts: list[Any], where: Position, setting: Setting) -> _QueryName:
    templates = [template(text, setting.any_case) for text in texts]
    variables = tuple(variable for parsed in templates for variable in parsed.variables)
    if variables or any(parsed.has_values for parsed in templates):
        return _QueryName(name, where, variables=variables, is_template=True)
    return _QueryName(name, where, texts)


def with_severity(finding: Finding, fetch: RestApi) -> Finding:
    """Return the finding as an error or a warning, as the action's `validation` says."""
    return replace(finding, warning=fetch.validation != "error")


def _deprecated(where: Position, who_marks_what: str) -> Finding:
    """Return the warning that a schema has `deprecated: true` on something that the task uses."""
    finding = rule("deprecated", where, f"{who_marks_what} as deprecated", "move the task to what replaces it")
    return with_ignore_hint(finding, "if that can wait")


def moved_operation(api: OpenApi, operation: Operation, fetch: RestApi) -> Finding:
    """Return the finding for an `operation_id` whose operation has another path than the request."""
    path = f"/{fetch.request.path.value.lstrip('/')}"
    message = f"in {api.name}, `{operation.id}` is {operation}, but the request's path is {path}"
    remedy = "if the operation has moved, correct `path`; a prefix that the document lacks belongs in the alias's `url`"
    return with_severity(rule("unknown-operation", fetch.request.where, message, remedy), fetch)


def unchecked(where: Position, reason: object, remedy: str = _SAVE_THE_FILES) -> Finding:
    """Return the warning that replies are not fully checked, and why."""
    return rule("unchecked", where, f"replies are not fully checked: {reason}", remedy)
