"""Checking every reply, real or fake, against its schemas."""

from contextlib import suppress

from msgspec.structs import replace

from pytest_haulwork.actions.context import ActionContext, Observer
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Finding
from pytest_haulwork.definitions.actions.restapi import RestApi
from pytest_haulwork.http.client import Exchange
from pytest_haulwork.http.messages import Reply, Request
from pytest_haulwork.rules.codes import rule
from pytest_haulwork.schemas.definitioncheck import unchecked, with_severity
from pytest_haulwork.schemas.documents import Unchecked
from pytest_haulwork.schemas.openapi import url_path
from pytest_haulwork.schemas.replyschema import ReplySchema
from pytest_haulwork.schemas.sources import Contracts

_SHOWN = 5


class ReplyChecker(Observer):
    """What the gate has said of a document is not said again for each reply."""

    def __init__(self, contracts: Contracts) -> None:
        self._contracts = contracts

    def exchanged(self, context: ActionContext, fetch: RestApi, exchange: Exchange) -> None:
        request, reply = exchange.request, exchange.reply
        if request.is_login or not isinstance(reply, Reply) or reply.is_made_up:
            return
        if 300 <= reply.status < 400 or reply.status == 204:
            return
        # A reply that is not JSON fails its request anyway.
        with suppress(jsontext.NotJson, Unchecked):
            schema = self._contracts.response_schema(context.files, fetch) if reply.ok else None
            if schema and (finding := _mismatch(context, fetch, request, reply, schema, "`response_schema`")):
                context.report(replace(finding, warning=False))
        with suppress(jsontext.NotJson, Unchecked):
            if fetch.validation != "off" and (finding := self._against_openapi(context, fetch, request, reply)):
                context.report(finding, once=True)

    def _against_openapi(
        self, context: ActionContext, fetch: RestApi, request: Request, reply: Reply
    ) -> Finding | None:
        assert fetch.openapi
        api, usual = self._contracts.operation(fetch)
        base, path = url_path(request.base).rstrip("/"), request.path
        operation = usual
        if "operation_id" not in fetch.openapi and path.startswith(base):
            operation = api.find(request.method, base, path.removeprefix(base)) or usual
        if operation is None:
            return None
        if not api.describes(operation, reply.status):
            message = f"{request} got {reply.status}, which {api.name} does not list for {operation}"
            finding = rule("reply-mismatch", fetch.request.where, message, "correct the document, or the fake")
            return with_severity(finding, fetch) if reply.ok else None
        try:
            schema = api.schema_for(operation, reply.status, reply.header("content-type") or "")
        except Unchecked as reason:
            is_news = reply.ok and (operation is not usual or reply.status != api.success_status(operation))
            return unchecked(fetch.request.where, reason) if is_news else None
        mismatch = _mismatch(context, fetch, request, reply, schema, f"{api.name} ({operation}, {reply.status})")
        return mismatch and with_severity(mismatch, fetch)


def _mismatch(
    context: ActionContext, fetch: RestApi, request: Request, reply: Reply, schema: ReplySchema, name: str
) -> Finding | None:
    try:
        problems = schema.mismatches(reply.json, _SHOWN, context.holds_stand_in)
    except jsontext.NotJson:
        raise
    except ValueError as error:  # the validator has a nesting limit of its own
        return unchecked(fetch.request.where, error)
    if not problems:
        return None
    details = [*problems[:_SHOWN], *["and more"] * (len(problems) > _SHOWN)]
    remedy = f"if the reply is right, correct the schema ({schema.where}); if it is a fake, correct that"
    return rule(
        "reply-mismatch", fetch.request.where, f"the reply to {request} does not match {name}", remedy, *details
    )
