"""Errors that come with a 2xx status."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from pytest_haulwork.actions.context import ActionContext
from pytest_haulwork.actions.replies.readers import feeds_of_object, loads_fed_by
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Finding, RequestFault, listing
from pytest_haulwork.core.masking import excerpt, show
from pytest_haulwork.definitions.actions.jsonload import JsonLoad
from pytest_haulwork.definitions.actions.restapi import RequestSpec, RestApi
from pytest_haulwork.definitions.paths import json_path
from pytest_haulwork.definitions.reads import spelled
from pytest_haulwork.http.messages import Reply, Request
from pytest_haulwork.http.pagecontent import search
from pytest_haulwork.rules.codes import rule

Fields = frozenset[str]

_COMPLAINTS = ("errors", "error", "Errors", "Error")
_VERDICTS = ("ok", "success", "Ok", "OK", "Success")
_TELLING = frozenset([*_COMPLAINTS, *_VERDICTS])
_RECORDS_LOOKED_AT = 20


def fields_of(content: Any) -> Fields:
    """The top-level fields of a reply, or of the first records in it."""
    objects = content[:_RECORDS_LOOKED_AT] if isinstance(content, list) else [content]
    return frozenset(name for value in objects if isinstance(value, dict) for name in value)


def check_error_path(spec: RequestSpec, request: Request, reply: Reply) -> None:
    """Raises RequestFault, or NotJson. 0 is how many APIs say that all is well."""
    path = spec.error_path
    if path is None or reply.is_made_up:
        return
    if error := search(path.key, path.value, path.where, request, reply.json):
        message = f"{request} failed: {excerpt(jsontext.as_text(error), 600)}"
        details = [f"reply: {reply.start()}"] if error is True and not request.is_login else []
        raise RequestFault(spec.where, message, "change the request as the reply says", *details)


class ReplyErrors:
    def __init__(self, context: ActionContext, fetch: RestApi) -> None:
        self._context = context
        self._fetch = fetch

    def check(self, request: Request, reply: Reply, content: Any) -> None:
        """`content` may be an outline of the reply."""
        if reply.is_made_up:
            return
        check_error_path(self._fetch.request, request, reply)
        if not isinstance(content, dict):
            return
        for name, value in content.items():
            if name in _TELLING and _tells_of_failure(name, value) and name not in self._fields_read:
                self._context.report(self._error_reply(request, reply, name, value))

    def odd_ones(self, replies: Sequence[Fields]) -> list[int]:
        """The places of those among a repeat's replies that share no field with the others."""
        shapes = Counter(filter(None, replies))
        if len(shapes) < 2 or frozenset.intersection(*shapes):
            return []
        # Several failures may be alike, so the usual replies are known by what the columns read, or else by number.
        usual = [shape for shape in shapes if not shape.isdisjoint(self._fields_read)]
        if not usual:
            commonest, times = shapes.most_common(1)[0]
            loads = loads_fed_by(self._context, self._fetch)
            is_unjudgeable = times == 1 and not loads
            if is_unjudgeable or self._takes_keys_for_data(loads):
                return []
            usual = [commonest]
        known = frozenset().union(*usual)
        known = known.union(*(shape for shape in shapes if not shape.isdisjoint(known)))
        return [place for place, fields in enumerate(replies) if fields and fields.isdisjoint(known)]

    def odd_reply(self, request: Request, fields: Fields) -> Finding:
        message = f"the reply to {request} shares no field with the other replies, so it looks like an error"
        remedy = self._remedy(spelled((min(fields),)), "if it is data, let a column read one of its fields")
        return rule("error-reply", self._fetch.request.where, message, remedy, f"its fields: {listing(sorted(fields))}")

    @cached_property
    def _fields_read(self) -> Fields:
        """At the top of a reply. What `error_path` reads is for that to judge."""
        paths = [feed.steps for feed in feeds_of_object(self._context, self._fetch)]
        if error_path := self._fetch.request.error_path:
            paths += [read.steps for read in json_path(error_path.value).reads]
        return frozenset(str(steps[0]) for steps in paths if steps)

    def _takes_keys_for_data(self, loads: list[JsonLoad]) -> bool:
        paths = [self._fetch.records_path]
        for load in loads:
            paths += [load.extract, *(column.path for column in load.columns)]
        return any(json_path(path).reads_any_key for path in paths if path)

    def _error_reply(self, request: Request, reply: Reply, name: str, value: Any) -> Finding:
        message = f"the reply to {request} has status {reply.status}, but its `{name}` is {show(value, 300)}"
        error_path = name if name in _COMPLAINTS else f'"{name} == `false`"'
        remedy = self._remedy(error_path, f"if it is data, let a column read `{name}`")
        details = [f"reply: {reply.start()}"] if name in _VERDICTS else []
        return rule("error-reply", self._fetch.request.where, message, remedy, *details)

    def _remedy(self, error_path: str, if_data: str) -> str:
        remedy = f"change the request as the reply says; {if_data}"
        runner = "" if self._context.task.runner == "haulwork" else "set `runner: haulwork` and "
        if self._fetch.repeated:
            return (
                f"{remedy}; to go on without it, {runner}add `error_path: {error_path}` and `continue_on_error: true`"
            )
        return f"{remedy}; if it is not always an error, {runner}say when it is with `error_path`"


def _tells_of_failure(name: str, value: Any) -> bool:
    if name in _VERDICTS:
        return value is False or value == "false"
    return any(leaf and leaf != "false" for _, leaf in jsontext.leaves(value))
