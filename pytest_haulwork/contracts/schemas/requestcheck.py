"""Checking a restapi action's requests against their OpenAPI operation."""

import re
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote_plus

from msgspec import Struct

from pytest_haulwork.contracts.schemas.openapi import OpenApi, Operation
from pytest_haulwork.contracts.schemas.parameters import Parameter
from pytest_haulwork.contracts.schemas.verdicts import deprecated, with_severity
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Finding, Position, listing, suggest
from pytest_haulwork.core.secretnames import names_a_secret
from pytest_haulwork.definitions.expressions.templates import template
from pytest_haulwork.definitions.restapi import RestApi, Setting
from pytest_haulwork.definitions.yamlfile import Map
from pytest_haulwork.http.messages import Request
from pytest_haulwork.rules.codes import rule

_JINJA = re.compile(r"\{\{.*?\}\}|\{%.*?%\}", re.DOTALL)
_FILLED = "{{ value }}"
# OpenAPI says to pass over the first three; the HTTP library sends the others.
IMPLIED_HEADERS = ("accept", "content-type", "authorization", "user-agent", "host", "content-length", "cookie")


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
        self._allowed: set[tuple[str, ...]] = set()

    def check_definition(self) -> Iterator[Finding]:
        """Yield the mismatches that the task's files alone show."""
        named = [given for given in self._given if not _is_filled(given.name)]
        for given in named:
            if not self._is_known(given.name):
                yield self._unknown_name(given)
            elif given.texts and (finding := self._wrong_value(given, given.texts)):
                yield finding
        knows_every_name = len(named) == len(self._given)
        for parameter in self._parameters:
            if parameter.is_required and knows_every_name and not self._is_supplied(parameter):
                yield self._missing_parameter(parameter, self._fetch.request.where)
            if parameter.is_deprecated and (where := self._sent_at(parameter)):
                yield deprecated(where, f"{self._api.name} marks the parameter `{parameter.name}` of {self._operation}")

    def check_sent(self, request: Request, is_set: Callable[[str], bool]) -> Iterator[Finding]:
        """Yield the mismatches in what templates put in a request. A value with an unset variable is not checked."""
        filled = [given for given in self._given if given.is_template and all(map(is_set, given.variables))]
        query = request.query if filled else {}
        is_our_url = not (self._fetch.paging and self._fetch.paging.follows_urls)  # else the API may have made it
        for given in filled:
            parameter = self._in_query.get(given.name)
            if given.name in query:
                if finding := self._wrong_value(given, query[given.name]):
                    yield finding
            elif parameter and parameter.is_required and is_our_url:
                yield self._missing_parameter(parameter, given.where)

    def _is_known(self, name: str) -> bool:
        return name in self._api.query_credentials or any(known.takes(name) for known in self._in_query.values())

    def _sent_at(self, parameter: Parameter) -> Position | None:
        """Return the line that sends a parameter, or None if the task does not send it."""
        request = self._fetch.request
        if parameter.location == "path" or parameter.name.lower() == _key_name(self._fetch).lower():
            return request.where
        if parameter.location == "header":
            return {header.key.lower(): header.where for header in request.headers}.get(parameter.name.lower())
        own = (given for given in self._given if self._in_query.get(given.name, parameter) is parameter)
        return next((given.where for given in own if parameter.takes(given.name)), None)

    def _is_supplied(self, parameter: Parameter) -> bool:
        fetch = self._fetch
        if parameter.location == "path":
            return True
        if fetch.auth.method != "none" and names_a_secret(parameter.name):
            return True  # some documents list the credential as a parameter, wherever it may go
        if fetch.auth.method == "api_key" and parameter.name.lower() == _key_name(fetch).lower():
            return True
        if parameter.location == "header":
            headers = (header.key.lower() for header in fetch.request.headers)
            return parameter.name.lower() in (*IMPLIED_HEADERS, *headers)
        return any(parameter.takes(given.name) for given in self._given)

    def _unknown_name(self, given: _QueryName) -> Finding:
        takes = f"it takes {listing(self._in_query, 12)}" if self._in_query else "it takes none"
        remedy = suggest(given.name, self._in_query, f"remove it, or add it to the document: {takes}")
        return self._finding(given.where, f"has no query parameter `{given.name}`", remedy)

    def _wrong_value(self, given: _QueryName, texts: list[str]) -> Finding | None:
        parameter = self._in_query.get(given.name)
        if parameter is None or (given.name, *texts) in self._allowed:
            return None
        if (reason := parameter.reason_to_refuse(texts)) is None:
            self._allowed.add((given.name, *texts))
            return None
        return self._finding(
            given.where, f"does not allow this `{given.name}`: {reason}", "correct the value, or the document"
        )

    def _missing_parameter(self, parameter: Parameter, where: Position) -> Finding:
        if parameter.location == "header":
            return self._finding(where, f"requires the header `{parameter.name}`", "give it a value in `headers`")
        return self._finding(where, f"requires the query parameter `{parameter.name}`", "give it a value in `params`")

    def _finding(self, where: Position, says: str, remedy: str) -> Finding:
        message = f"in {self._api.name}, {self._operation} {says}"
        return with_severity(rule("request-mismatch", where, message, remedy), self._fetch)


def _key_name(fetch: RestApi) -> str:
    return next((str(setting.value) for setting in fetch.auth.settings if setting.key == "name"), "")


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
        name, _, text = pair.partition("=")
        by_name.setdefault(name, []).append(text)
    for name, texts in by_name.items():
        yield _query_name(_decode(name), list(map(_decode, texts)), setting.where, setting)


def _decode(text: str) -> str:
    return text if _is_filled(text) else unquote_plus(text)


def _is_filled(text: str) -> bool:
    parsed = template(text, any_case=True)
    return parsed.has_values or bool(parsed.variables)


def _query_name(name: str, texts: list[Any], where: Position, setting: Setting) -> _QueryName:
    templates = [template(text, setting.any_case) for text in texts]
    variables = tuple(variable for parsed in templates for variable in parsed.variables)
    if variables or any(parsed.has_values for parsed in templates):
        return _QueryName(name, where, variables=variables, is_template=True)
    return _QueryName(name, where, texts)
