"""The schemas that one restapi action's replies must keep to."""

import re
from collections.abc import Iterator
from typing import Any

from pytest_haulwork.core.findings import Fault, Position
from pytest_haulwork.definitions.actions.restapi import RestApi
from pytest_haulwork.definitions.feeds import Shape
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.reads import Steps
from pytest_haulwork.definitions.templates import TemplateError, template
from pytest_haulwork.definitions.yamlfile import Map, Seq
from pytest_haulwork.schemas.bundle import KEYWORDS, Bundle, Resolver
from pytest_haulwork.schemas.documents import Documents, Unchecked, beside
from pytest_haulwork.schemas.openapi import ANY_SEGMENT, OpenApi, Operation, url_path
from pytest_haulwork.schemas.replyschema import ReplySchema, type_of

_ANNOTATIONS = {"$schema", "$id", "title", "description"}
_FILLED_LATER = re.compile(r"\{\{.*?\}\}|%[A-Z_][A-Z0-9_]+%")


class SchemaShape(Shape):
    def __init__(self, schema: ReplySchema) -> None:
        self._schema = schema

    def is_list(self, steps: Steps, usually: bool) -> bool:
        forms, depth = self._schema.forms_at(steps)
        types = {type_of(form) for form in forms} - {"null", None}
        return usually if depth < len(steps) or not types or types >= {"array", "object"} else "array" in types


class Contracts:
    """Shared by all tasks of a run. Methods raise Fault for a wrong file, and Unchecked for one out of reach."""

    def __init__(self, documents: Documents) -> None:
        self._documents = documents
        self._schemas: dict[object, ReplySchema] = {}
        self._apis: dict[str, OpenApi] = {}

    def response_schema(self, files: TaskFiles, fetch: RestApi) -> ReplySchema | None:
        contract = files.tests.contract
        given, where = contract.get("response_schema"), contract.at("response_schema")
        if isinstance(given, Seq):
            index = files.task.fetches.index(fetch)
            given, where = (given[index], given.at(index)) if index < len(given) else (None, where)
        if given is None:
            return None
        key = beside(where.file, given) if isinstance(given, str) else (where, id(given))
        if key not in self._schemas:
            self._schemas[key] = self._read_schema(given, where)
        return self._schemas[key]

    def _read_schema(self, given: Any, where: Position) -> ReplySchema:
        location, root, node = where.file, given, given
        if isinstance(given, str):
            name, _, fragment = given.partition("#")
            location = beside(where.file, name)
            root = self._documents.load(location, where)
            node = {"$ref": f"#{fragment}"} if fragment else root
        if not isinstance(node, dict) or not (node.keys() & KEYWORDS or node.keys() <= _ANNOTATIONS):
            raise Fault(where, "`response_schema` is no JSON Schema, so it would check nothing", "give it a `type`")
        is_old = bool(re.search(r"draft-0[3-7]", str(root.get("$schema")))) if isinstance(root, dict) else False
        return ReplySchema(Bundle(Resolver(self._documents, location, root, where), node, location, is_old), where)

    def api(self, settings: Map) -> OpenApi:
        key = "url" if "url" in settings and (self._documents.network or "file" not in settings) else "file"
        location = beside(settings.file, settings[key])
        if location not in self._apis:
            self._apis[location] = OpenApi(self._documents, location, settings.at(key))
        return self._apis[location]

    def operation(self, fetch: RestApi) -> tuple[OpenApi, Operation | None]:
        """The operation that an action calls, as far as its files tell."""
        assert fetch.openapi
        api = self.api(fetch.openapi)
        if "operation_id" in fetch.openapi:
            return api, api.by_id(fetch.openapi["operation_id"])
        url = fetch.request.url.value
        base = url_path(_FILLED_LATER.sub(ANY_SEGMENT, re.sub(r"^%\w+%(?!:)", "https://host", url)))
        found = (api.find(fetch.request.method, base, path.partition("?")[0]) for path in _paths(fetch))
        return api, next(filter(None, found), None)

    def success_schemas(self, files: TaskFiles, fetch: RestApi) -> Iterator[tuple[ReplySchema, bool]]:
        """What a good reply looks like, each with whether it comes from OpenAPI. Passes over what the gate reports."""
        for from_openapi in (False, True):
            try:
                schema = self.openapi_schema(fetch) if from_openapi else self.response_schema(files, fetch)
                if schema and schema.validator:
                    yield schema, from_openapi
            except (Fault, Unchecked):
                continue

    def openapi_schema(self, fetch: RestApi) -> ReplySchema | None:
        if fetch.validation == "off":
            return None
        api, operation = self.operation(fetch)
        return api.schema_for(operation, api.success_status(operation)) if operation else None


def _paths(fetch: RestApi) -> Iterator[str]:
    """With the first params where there are any, since a value may select an exact path; then with placeholders."""
    path = fetch.request.path.value
    for repeat in fetch.repeats[:1]:
        try:
            yield template(path).render(repeat.params, lambda _: ANY_SEGMENT)
        except TemplateError:
            break
    yield _FILLED_LATER.sub(ANY_SEGMENT, path)
