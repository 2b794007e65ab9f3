"""Recognising replies that report an error although their status is 2xx."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import cached_property, lru_cache
from http import HTTPStatus
from typing import Any

from msgspec.structs import replace

from pytest_haulwork.actions.context import ActionContext
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Finding, RequestFault, listing
from pytest_haulwork.core.masking import excerpt, show_value
from pytest_haulwork.definitions.expressions.paths import json_path
from pytest_haulwork.definitions.expressions.reads import as_jmespath
from pytest_haulwork.definitions.restapi import RequestSpec, RestApi
from pytest_haulwork.http.client import cause_of_failure, refuses_credentials, remedy_for_refusal
from pytest_haulwork.http.decoding import Csv, Ndjson, format_of
from pytest_haulwork.http.messages import Reply, Request
from pytest_haulwork.http.paging.envelope import RecordList, WantedData
from pytest_haulwork.http.paging.records import records_in, search
from pytest_haulwork.http.paging.signs import ReplyField, means
from pytest_haulwork.rules.codes import rule, with_own_runner

Fields = frozenset[str]

_FAILURE = (
    r"error|\bfail|exception|denied|refused|rejected|invalid|unauthori[sz]ed|forbidden|expired|\bnot ?ok\b|\bko\b"
    r"|quota|throttl|rate ?limit|over .*limit|limit (?:\w+ )?reached|exceeded|too many|unavailable|maintenance"
    r"|time[d ]*out|try again|api ?key|no access|permission|not (?:allowed|authori[sz]ed|authenticated)"
    r"|\berr\b|bad request|blocked|suspended|insufficient|(?:log|sign) ?in\b"
)
# Many APIs word an empty day as an error, and success as the lack of one.
_NO_FAILURE = (
    r"^(?:0+|ok|none|null|false|success\w*|normal.*|200)\W*$|\b(?:no|0|without) errors?|not ?found"
    r"|\b(?:no|zero) (?:\w+ ){0,2}(?:results?|data|records?|rows?|items?|match\w*|found)\b|nodata"
)
_ABOUT_ACCESS = r"\bkey\b|token|auth|credential|permission|access|quota|limit|licen[cs]e|subscription"
_RECORDS_LOOKED_AT = 20


def fields_of(content: Any) -> Fields:
    """Return the top-level fields of a reply, or of the first records in it."""
    objects = content[:_RECORDS_LOOKED_AT] if isinstance(content, list) else [content]
    return frozenset(name for value in objects if isinstance(value, dict) for name in value)


def check_error_path(spec: RequestSpec, request: Request, reply: Reply) -> None:
    """Raise RequestFault if `error_path` finds an error in the reply, and NotJson if it cannot look.

    0 is no error, because that is how many APIs say that all is well.
    """
    path = spec.error_path
    if path is None or reply.is_made_up:
        return
    if error := search(path.key, path.value, path.where, request, reply.json):
        message = f"{request} failed: {excerpt(jsontext.as_text(error), 600)}"
        details = [f"reply: {reply.start()}"] if error is True and not request.is_login else []
        cause = cause_of_failure(spec.where, request, reply)
        raise RequestFault(spec.where, message, remedy_for_refusal(reply), *details, cause=cause)


class ReplyErrors:
    """Finds the errors that the successful replies of one restapi action report in their bodies."""

    def __init__(self, context: ActionContext, fetch: RestApi, wanted: WantedData) -> None:
        self._context = context
        self._fetch = fetch
        self._wanted = wanted

    def check(self, request: Request, reply: Reply, content: Any, record_list: RecordList | None) -> None:
        """Report an error that the reply tells of. `content` may be only an outline of the reply."""
        if reply.is_made_up:
            return
        check_error_path(self._fetch.request, request, reply)
        if isinstance(reply.content, Ndjson) and len(content) == 1 and _is_labelled_json(reply):
            content = content[0]
        if isinstance(content, dict):
            for name in filter(_may_tell_of_failure, content):
                field = ReplyField((name,), content[name], ())
                if _tells_of_failure(field) and name not in self._fields_read:
                    self._context.report(self._error_reply(request, reply, field))
        if record_list and not record_list.length:
            self._check_empty(request, reply, content, record_list)

    def _check_empty(self, request: Request, reply: Reply, content: Any, record_list: RecordList) -> None:
        """Report a refusal that comes with an empty list, so that it does not pass for a day without records."""
        where = self._fetch.request.where
        if isinstance(reply.content, Csv) and self._is_no_header(reply.content.names):
            message = f"the reply to {request} is one line, which names no field that a column reads"
            remedy = "change the request as the reply says"
            self._context.report(rule("error-reply", where, message, remedy, f"reply: {reply.start(200)}"))
        if not (reply.body or self._fetch.paging or _means_no_records(reply)) and self._wanted.replaces:
            message = f"the reply to {request} is empty, so `strategy: replace` would delete every row"
            signs = "status 204, a CSV header or NDJSON's Content-Type"
            remedy = f"check the API; to mean no records, a reply needs {signs}"
            self._context.report(rule("error-reply", where, message, remedy))
        if record_list.is_part_of_a_record:
            return
        fields = [field for field in record_list.beside if not field.is_header]
        statuses = {_in_words(field.value) for field in fields if field.means("status")}
        if statuses & {"ok", "success", "true"}:  # then a message such as "no failed payments" is about the data
            fields = [field for field in fields if not field.means("message")]
        for field in fields:
            if _is_a_refusal(field):
                if self._fetch.records_path:
                    records_in(self._fetch, request, content)  # a list that is missing makes it a failed request
                self._context.report(self._error_reply(request, reply, field))

    def _is_no_header(self, names: list[str]) -> bool:
        columns = [column for load in self._wanted.loads for column in load.columns if column.origin == "data"]
        paths = [self._fetch.records_path, *(column.path for column in columns)]
        read = {step for path in paths if path for read in json_path(path).reads for step in read.steps}
        return bool(names and read) and read.isdisjoint(names)

    def find_odd_replies(self, replies: Sequence[Fields]) -> list[int]:
        """Return the indexes of those among a repeat's replies that share no field with the others."""
        shapes = Counter(filter(None, replies))
        if len(shapes) < 2 or frozenset.intersection(*shapes):
            return []
        # Several failures may be alike, so the usual replies are known by what the columns read, or else by number.
        usual = [shape for shape in shapes if not shape.isdisjoint(self._fields_read)]
        if not usual:
            commonest, times = shapes.most_common(1)[0]
            loads = self._wanted.loads
            paths = [self._fetch.records_path]
            for load in loads:
                paths += [load.extract, *(column.path for column in load.columns)]
            takes_keys_for_data = any(json_path(path).reads_any_key for path in paths if path)
            if takes_keys_for_data or (times == 1 and not loads):
                return []
            usual = [commonest]
        known = frozenset().union(*usual)
        known = known.union(*(shape for shape in shapes if not shape.isdisjoint(known)))
        return [index for index, fields in enumerate(replies) if fields and fields.isdisjoint(known)]

    def odd_reply_finding(self, request: Request, fields: Fields) -> Finding:
        message = f"the reply to {request} shares no field with the other replies, so it looks like an error"
        remedy = self._remedy(as_jmespath((min(fields),)), "if it is data, let a column read one of its fields")
        return rule("error-reply", self._fetch.request.where, message, remedy, f"its fields: {listing(sorted(fields))}")

    @cached_property
    def _fields_read(self) -> Fields:
        """The top-level fields that a column or `error_path` reads. These are never taken for errors."""
        paths = [feed.steps for feed in self._wanted.feeds]
        if error_path := self._fetch.request.error_path:
            paths += [read.steps for read in json_path(error_path.value).reads]
        return frozenset(str(steps[0]) for steps in paths if steps)

    def _error_reply(self, request: Request, reply: Reply, field: ReplyField) -> Finding:
        value = show_value(field.value, field.key, most=300)
        message = f"the reply to {request} has status {reply.status}, but its {field} is {value}"
        error_path = field.name
        if not (field.means("complaint") or field.means("error text")):
            error_path = jsontext.one_line(f"{field.name} == `{jsontext.one_line(field.value)}`")
        remedy = self._remedy(excerpt(error_path), f"if it is data, let a column read {field}")
        if refuses_credentials(reply):
            remedy = remedy_for_refusal(reply)
        details = [] if field.means("complaint") else [f"reply: {reply.start()}"]
        finding = rule("error-reply", self._fetch.request.where, message, remedy, *details)
        return replace(finding, cause=cause_of_failure(finding.where, request, reply))

    def _remedy(self, error_path: str, if_data: str) -> str:
        remedy = f"change the request as the reply says; {if_data}"
        runner = self._context.task.runner
        if self._fetch.repeated:
            keys = with_own_runner(runner, f"add `error_path: {error_path}` and `continue_on_error: true`")
            return f"{remedy}; to go on without it, {keys}"
        return f"{remedy}; if it is not always an error, {with_own_runner(runner, 'say when it is with `error_path`')}"


def _is_labelled_json(reply: Reply) -> bool:
    """Whether the content type is plain JSON, in which an NDJSON API sends its errors."""
    content_type = reply.header("content-type") or ""
    return "json" in content_type and format_of(content_type) == "json"


def _means_no_records(reply: Reply) -> bool:
    """Whether an empty body is meant, and not lost on the way."""
    return reply.status == HTTPStatus.NO_CONTENT or format_of(reply.header("content-type") or "") == "ndjson"


@lru_cache(maxsize=1024)
def _may_tell_of_failure(name: str) -> bool:
    return name.isalpha() and (means(name, "complaint") or means(name, "verdict"))


def _tells_of_failure(field: ReplyField) -> bool:
    if field.means("verdict"):
        return field.value is False or field.value == "false"
    return any(leaf and leaf != "false" for _, leaf in jsontext.leaves(field.value))


def _is_a_refusal(field: ReplyField) -> bool:
    """Whether a field beside an empty list is an error's status or text."""
    if field.means("verdict"):
        return field.value in (False, "false")
    if field.means("status") and field.value is False:
        return True
    if field.means("status") and field.number is not None:
        return 400 <= field.number < 600 and field.number != HTTPStatus.NOT_FOUND
    texts = [_in_words(leaf) for _, leaf in jsontext.leaves(field.value) if leaf]
    texts = [text for text in texts if re.search(_ABOUT_ACCESS, text) or not re.search(_NO_FAILURE, text)]
    if field.means("error text"):
        return bool(texts)
    is_worded = field.means("status") or field.means("message")
    return is_worded and any(re.search(_FAILURE, text) for text in texts)


def _in_words(value: Any) -> str:
    """Return a value as lower-case words: `OVER_QUERY_LIMIT` becomes `over query limit`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|[_-]", " ", jsontext.as_text(value)[:1000])
    return spaced.lower().strip()
