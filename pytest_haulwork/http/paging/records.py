"""One page: the paging params in its request, and the records in its reply."""

from typing import Any

from msgspec.structs import replace

from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Fault, Position, RequestFault
from pytest_haulwork.core.masking import excerpt, show
from pytest_haulwork.definitions.expressions.paths import SEARCH_ERRORS, json_path
from pytest_haulwork.definitions.expressions.reads import missing_from
from pytest_haulwork.definitions.pagination import Pagination
from pytest_haulwork.definitions.restapi import RestApi
from pytest_haulwork.http.building import FORM
from pytest_haulwork.http.client import status_text
from pytest_haulwork.http.decoding import Records, Undecodable
from pytest_haulwork.http.messages import Reply, Request, split_origin, with_params


def takes_json(paging: Pagination, request: Request) -> bool:
    return paging.in_body and "json" in (request.header("content-type") or "").lower()


def given_number(paging: Pagination, request: Request) -> int | None:
    """Return the offset or page number that the task itself has put into the request."""
    if paging.param is None:
        return None
    if takes_json(paging, request):
        value: Any = _json_body(paging, request)
        for step in _steps(value, paging.param):
            value = value.get(step) if isinstance(value, dict) else None
    else:
        fields = request.form if paging.in_body else request.query
        value = fields.get(paging.param, [""])[0]
    text = jsontext.as_text(value)
    return int(text) if text.isdecimal() else None


def with_paging_params(paging: Pagination, request: Request, params: dict[str, Any]) -> Request:
    """Return the request with these params set, in its query or, with `in: body`, in its body."""
    if not paging.in_body:
        return replace(request, url=with_params(request.url, params))
    if takes_json(paging, request):
        body = _json_body(paging, request)
        for name, value in params.items():
            _set_in_body(paging, body, _steps(body, name), value)
        return replace(request, body=jsontext.dumps(body))
    form = with_params("?" + (request.body or b"").decode(), params).removeprefix("?")
    headers = request.headers if request.header("content-type") else {**request.headers, "Content-Type": FORM}
    return replace(request, body=form.encode(), headers=headers)


def _json_body(paging: Pagination, request: Request) -> dict[str, Any]:
    body = request.json if request.body else {}
    if not isinstance(body, dict):
        message = f"the body of {request} is not a JSON object, so the paging params have no place in it"
        raise Fault(paging.source.at("in"), message, "correct `body`, or remove `in: body`")
    return body


def _steps(body: dict[str, Any], name: str) -> list[str]:
    """Split a name at its dots, unless the body has a key that is spelled with them."""
    return [name] if name in body else name.split(".")


def _set_in_body(paging: Pagination, body: dict[str, Any], steps: list[str], value: Any) -> None:
    for step in steps[:-1]:
        if body.get(step) is None:
            body[step] = {}
        if not isinstance(body[step], dict):
            message = f"`{step}` in the body is {jsontext.kind_of(body[step])}, so it has no place for `{steps[-1]}`"
            raise Fault(paging.source.at("in"), message, f"make `{step}` a mapping, or name another place")
        body = body[step]
    body[steps[-1]] = value


def undecodable(fetch: RestApi, request: Request, reply: Reply, reason: jsontext.NotJson) -> RequestFault:
    """Return the fault of a reply that cannot be read in its format."""
    content = reply.content
    details = [f"status {status_text(reply.status)}, type {excerpt(reply.header('content-type') or 'not given')}"]
    if start := reply.start(200):
        details.append(f"it starts: {start}")
    line = f"in line {reason.line}, " if isinstance(content, Records) and reason.line > 1 else ""
    message = f"the reply to {request} is not {content.title}: {line}{reason}"
    remedy = f"check `path`, and ask for {content.title} with the header `Accept: {content.media_type}`"
    if isinstance(reason, Undecodable) and reason.remedy:
        remedy = reason.remedy
        if fetch.request.is_under_dapu and "`format:" in remedy:
            remedy += ", and set `runner: haulwork`"
    # A page that announces maintenance answers every task of that API.
    cause = f"{split_origin(request.url)[0]} {reason}" if start.startswith("<") else ""
    return RequestFault(fetch.request.where, message, remedy, *details, cause=cause)


def null_reply(fetch: RestApi, request: Request) -> RequestFault:
    """Return the fault of a reply that is JSON's null."""
    remedy = "check `path` and the params; in a repeat, `continue_on_error: true` goes on without it"
    if fetch.paging:
        remedy = 'if that is how the API spells an empty page, write `records_path: "@ || `[]`"`'
    return RequestFault(fetch.request.where, f"the reply to {request} is null", remedy)


def search(key: str, path: str, where: Position, request: Request, page: Any) -> Any:
    """Return the value at `path`, which is the setting `key`. Raises RequestFault where the expression fails."""
    try:
        return json_path(path).search(page)
    except SEARCH_ERRORS as error:
        message = f"`{key}` fails on the reply to {request}: {excerpt(str(error))}"
        raise RequestFault(where, message, "correct the expression") from None


def records_in(fetch: RestApi, request: Request, page: Any, is_first: bool = True) -> list[Any]:
    """Return the records at `records_path`. Raises RequestFault where it leads to no list."""
    path = fetch.records_path or "@"
    where = fetch.request.source.at("records_path")
    reads = json_path(path).reads
    if page is None and reads:
        message = f"the reply to {request} is null, so it has no `{path}`"
        raise RequestFault(where, message, "check the API")
    records = search("records_path", path, where, request, page)
    if isinstance(records, list):
        return records
    if page is None:
        raise null_reply(fetch, request)
    if records is None:
        is_bare_end = page == {} and not is_first
        if not is_bare_end and (missing := missing_from(reads, [page])):
            remedy = f"{missing.hint()} If the API leaves out an empty list, add || `[]` to the path."
            raise RequestFault(where, f"the reply to {request} has no `{path}`", remedy, f"reply: {show(page, 300)}")
        if not (is_bare_end or reads):
            message = f"the reply to {request} is {jsontext.kind_of(page)}, in which `{path}` finds nothing"
            raise RequestFault(where, message, "correct `records_path`", f"reply: {show(page, 300)}")
    if records is None or records == {}:
        return []
    # A page that is one record is never empty, so something else must be able to end the read.
    if isinstance(records, dict) and (fetch.paging is None or fetch.paging.marks or fetch.paging.end_status):
        return [records]
    message = f"the records in the reply to {request} are {jsontext.kind_of(records)}, not a list"
    remedy = "point `records_path` at the list of records"
    if not isinstance(records, dict):
        remedy += f", or make a record of the value with {jsontext.one_line(f'{{value: {path}}}')}"
    raise RequestFault(where, message, remedy, f"reply: {show(page, 300)}")


def items_in(fetch: RestApi, page: Any, records: list[Any]) -> list[Any]:
    """Return the items that the API counts and pages by, whatever `records_path` filters or flattens."""
    source = json_path(fetch.records_path or "@").search_source(page)
    if isinstance(source, dict):
        # The whole page is one record, and `extract` finds the rows.
        lists = [value for value in source.values() if isinstance(value, list)]
        source = lists[0] if len(lists) == 1 else None
    return source if isinstance(source, list) else records
