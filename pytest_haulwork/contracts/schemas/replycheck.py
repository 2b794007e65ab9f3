"""Checking every exchange, real or fake, against its schemas."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from decimal import Decimal
from itertools import islice
from typing import Any

from msgspec.structs import replace

from pytest_haulwork.actions.context import ActionContext, Observer
from pytest_haulwork.contracts.schemas.definitioncheck import RequestCheck, moved_operation, unchecked, with_severity
from pytest_haulwork.contracts.schemas.documents import Unchecked
from pytest_haulwork.contracts.schemas.forms import type_of
from pytest_haulwork.contracts.schemas.openapi import OpenApi, Operation, url_path
from pytest_haulwork.contracts.schemas.replyschema import IsExempt, ReplySchema
from pytest_haulwork.contracts.schemas.sources import Contracts, has_moved, read_fields_test
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Finding
from pytest_haulwork.definitions.expressions.reads import Steps
from pytest_haulwork.definitions.restapi import RestApi
from pytest_haulwork.http.client import Exchange
from pytest_haulwork.http.decoding import Content, Csv, Records
from pytest_haulwork.http.messages import Reply, Request
from pytest_haulwork.rules.codes import rule

_SHOWN = 5


class ReplyChecker(Observer):
    """Checks each request and reply of a run, without repeating what the gate has said of a document."""

    def __init__(self, contracts: Contracts) -> None:
        self._contracts = contracts
        self._usual: dict[int, tuple[OpenApi, Operation | None]] = {}
        self._request_checks: dict[tuple[int, Operation], RequestCheck] = {}
        self._is_read: dict[tuple[int, ReplySchema], Callable[[Steps], bool]] = {}
        self._listed: set[int] = set()  # the actions whose mismatches in unread fields are listed

    def exchanged(self, context: ActionContext, fetch: RestApi, exchange: Exchange) -> None:
        request = exchange.request
        reply = exchange.reply
        if request.is_login or not isinstance(reply, Reply) or 300 <= reply.status < 400:
            return
        # A reply that cannot be decoded fails its request anyway.
        with suppress(jsontext.NotJson, Unchecked):
            schema = self._contracts.response_schema(context.files, fetch) if reply.ok and _has_content(reply) else None
            is_exempt = context.holds_stand_in
            if schema and (finding := _mismatch(fetch, request, reply, schema, "`response_schema`", is_exempt)):
                context.report(replace(finding, warning=False))
            is_json = not isinstance(reply.content, Records)
            if schema and is_json and isinstance(reply.json, list) and _describes_only_objects(schema):
                reason = "the reply is a list, and `response_schema` describes only the fields of an object"
                remedy = "put the schema of a record under `items`, beside `type: array`"
                context.report(unchecked(schema.where, reason, remedy), once=True)
        if fetch.validation != "off":
            with suppress(jsontext.NotJson, Unchecked):
                self._check_against_openapi(context, fetch, request, reply)

    def _check_against_openapi(self, context: ActionContext, fetch: RestApi, request: Request, reply: Reply) -> None:
        api, operation = self._called_operation(context, fetch, request)
        if operation is None:
            return
        has_stand_in_params = fetch.repeat_sql and (reply.is_made_up or context.settings.redacted)
        if not has_stand_in_params:
            with suppress(Unchecked):
                key = (fetch.number, operation)
                if key not in self._request_checks:
                    self._request_checks[key] = RequestCheck(api, operation, fetch)
                for wrong in self._request_checks[key].check_sent(request, context.variables.values):
                    context.report(wrong, once=True)
        is_reported = ("reply-mismatch", fetch.request.where) in context.state.reported
        if is_reported or not _has_content(reply):
            return
        try:
            if finding := self._check_against_operation(context, fetch, request, reply, api, operation):
                context.report(with_severity(finding, fetch), once=True)
        except Unchecked as reason:
            _, usual = self._usual[fetch.number]
            is_unknown_to_gate = operation is not usual or reply.status != operation.success_status
            if reply.ok and reply.body and is_unknown_to_gate:
                context.report(unchecked(fetch.request.where, reason), once=True)

    def _called_operation(
        self, context: ActionContext, fetch: RestApi, request: Request
    ) -> tuple[OpenApi, Operation | None]:
        """Return what a sent request calls. A value in its path may select another operation than the files suggest."""
        assert fetch.document
        if fetch.number not in self._usual:
            api, usual = self._contracts.operation(fetch)
            self._usual[fetch.number] = api, usual
            # The gate cannot see a move under a prefix, since a variable in `url` might hold that.
            moved = usual and context.transport.is_real and has_moved(usual, fetch, request.base)
            if usual and moved and not has_moved(usual, fetch, fetch.request.url.value):
                context.report(moved_operation(api, usual, fetch))
        api, usual = self._usual[fetch.number]
        base = url_path(request.base).rstrip("/")
        path = request.path
        if fetch.document.operation_id is not None or not path.startswith(base):
            return api, usual
        return api, api.find(request.method, base, path.removeprefix(base)) or usual

    def _check_against_operation(
        self, context: ActionContext, fetch: RestApi, request: Request, reply: Reply, api: OpenApi, operation: Operation
    ) -> Finding | None:
        if operation.response(reply.status) is None:
            message = f"{request} got {reply.status}, which {api.name} does not list for {operation}"
            unlisted = rule("reply-mismatch", fetch.request.where, message, "correct the document, or the fake")
            return unlisted if reply.ok else None
        accept = request.header("accept") or ""
        content_type = reply.content.media_type if isinstance(reply.content, Records) else reply.header("content-type")
        schema = api.schema_for(operation, reply.status, accept, content_type or "")
        name = f"{api.name} ({operation}, {reply.status})"
        if fetch.validation == "error":
            return _mismatch(fetch, request, reply, schema, name, context.holds_stand_in)
        key = (fetch.number, schema)
        if key not in self._is_read:
            self._is_read[key] = read_fields_test(context.files, fetch, schema)
        is_read = self._is_read[key]

        def is_exempt(steps: Steps) -> bool:
            return context.holds_stand_in(steps) or not is_read(steps)

        finding = _mismatch(fetch, request, reply, schema, name, is_exempt)
        if finding or fetch.number in self._listed or not context.applies("reply-mismatch"):
            return finding
        if unread := _mismatch(fetch, request, reply, schema, name, context.holds_stand_in):
            self._listed.add(fetch.number)
            note = f"fields that nothing reads do not match {api.name}: {'; '.join(unread.details)}"
            context.state.outcome.notes.append(note)
        return None


def _has_content(reply: Reply) -> bool:
    return not reply.is_made_up and reply.status != 204


def _describes_only_objects(schema: ReplySchema) -> bool:
    """Return whether a schema describes only objects. Without a `type`, such a schema lets any list pass."""
    return all(type_of(form) == "object" and "items" not in form for form in schema.forms_of())


def _mismatch(
    fetch: RestApi, request: Request, reply: Reply, schema: ReplySchema, name: str, is_exempt: IsExempt
) -> Finding | None:
    value = reply.json
    try:
        problems = list(islice(_problems(reply.content, value, schema, is_exempt), _SHOWN + 1))
    except ValueError as error:  # the validator has a nesting limit of its own
        return unchecked(fetch.request.where, error)
    if not problems:
        return None
    if len(problems) > _SHOWN:
        problems[_SHOWN] = "and more"
    message = f"the reply to {request} does not match {name}"
    remedy = f"if the reply is right, correct the schema ({schema.where}); if it is a fake, correct that"
    return rule("reply-mismatch", fetch.request.where, message, remedy, *problems)


def _problems(content: Content, value: Any, schema: ReplySchema, is_exempt: IsExempt) -> Iterator[str]:
    """Yield a line for each mismatch. The schema of NDJSON or CSV may describe the list of records, or one record."""
    is_of_a_record = isinstance(content, Records) and _describes_only_objects(schema)
    if isinstance(content, Csv):
        value = _typed_cells(value, schema, () if is_of_a_record else (0,))
    if not is_of_a_record:
        yield from schema.mismatches(value, _SHOWN + 1, is_exempt)
        return
    for number, record in enumerate(value, 1):
        for line in schema.mismatches(record, _SHOWN, is_exempt):
            yield f"record {number}: {line}"


def _typed_cells(records: list[dict[str, Any]], schema: ReplySchema, record_steps: Steps) -> list[dict[str, Any]]:
    """Return CSV records with each cell as the number or boolean that the schema wants. An empty cell is absent."""
    typed = [dict(record) for record in records]
    for name in records[0] if records else ():
        if not (forms := schema.forms_of((*record_steps, name))):
            continue
        takes_null = any(schema.allows(form, None) for form in forms)
        is_parsed = any(type_of(form) in ("integer", "number", "boolean") for form in forms)
        takes_text = any(type_of(form) == "string" for form in forms)
        for record in typed:
            if record[name] is None and not takes_null:
                del record[name]
            elif record[name] and is_parsed and not takes_text:
                with suppress(jsontext.NotJson):
                    if isinstance(value := jsontext.loads(record[name].lower()), int | Decimal):
                        record[name] = value
    return typed
