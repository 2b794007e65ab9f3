"""What dapu would get wrong in a restapi action: in its keys, its params and its replies."""

import codecs
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import quote

from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Finding, Position
from pytest_haulwork.core.masking import show
from pytest_haulwork.definitions.actions import Pointer
from pytest_haulwork.definitions.columns.numbers import BOOL
from pytest_haulwork.definitions.columns.texts import JSON
from pytest_haulwork.definitions.expressions.templates import OWN_FILTERS, TemplateError, template
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.restapi import Auth, Repeat, RequestSpec, RestApi, Setting
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.definitions.window import WINDOW_NAMES
from pytest_haulwork.definitions.yamlfile import Map
from pytest_haulwork.rules.codes import OR_SWITCH, rule, unsupported

# With what dapu would do instead.
_IGNORED_KEYS = {
    "records_path": "save the whole reply as one record",
    "pagination": "read the first page only",
    "concurrency": "send one request at a time",
    "error_path": "load a reply that holds an error",
    "retry_on": "fail at once on those statuses",
    "skip_status": "count those statuses as failures",
}
_AUTH_METHODS = ("none", "basic", "bearer")
_VARIABLE = re.compile(r"%([A-Za-z_][A-Za-z0-9_]*)%")

# dapu's HTTP library encodes spaces and accents itself, but not what has a meaning in a URL.
_SPECIAL_IN_PATH = re.compile(r"[/?#%]")
_SPECIAL_IN_QUERY = re.compile(r"[#%&+]")
_SPECIAL = re.compile(r"[/?#%&+]")

# By the OID of PostgreSQL's type.
_BOOLEAN = 16
_JSON_TYPES = (114, 3802, 199, 3807)
_NOT_WRITTEN_AS_JSON = {
    **dict.fromkeys([1700, 1231], "a decimal"),
    **dict.fromkeys([17, 1001], "bytes"),
    **dict.fromkeys([1182, 1183, 1115, 1185, 1270, 1187], "an array of dates or times"),
}
_ARRAYS_AS_LISTS = (1000, 1002, 1003, 1005, 1007, 1009, 1014, 1015, 1016, 1021, 1022, 1028, 1040, 1041, 651)


def check_request(files: TaskFiles, fetch: RestApi) -> Iterator[Finding]:
    """Yield what dapu would ignore, refuse or get wrong in a restapi action."""
    request = fetch.request
    for key, instead in _IGNORED_KEYS.items():
        if key in _holder(request, key):
            yield unsupported(_holder(request, key).at(key), f"`{key}`", instead)
    holder = _holder(request, "format")
    if holder.get("format", "json") != "json":
        yield unsupported(holder.at("format"), "`format`", "fail on a reply that is not JSON")
    if request.retry and "retry" not in request.source:
        message = "dapu ignores `retry` on an alias, and would try once"
        yield rule("dapu-alias-retry", request.alias.at("retry"), message, "repeat it in the action's `api_source`")
    yield from _check_method_and_body(fetch)
    yield from _check_values(request)
    if fetch.output:
        yield from _check_output(files, fetch, fetch.output)
    for setting in (*request.settings, *fetch.auth.settings):
        yield from _check_texts(setting, is_path=setting is request.path)
    for repeat in fetch.repeats:
        yield from _check_path_values(fetch, repeat.params, repeat.where)


def check_auth(auth: Auth, knows_auth: Callable[[str], bool]) -> Iterator[Finding]:
    """Yield a finding for an auth method or key that dapu lacks."""
    source = auth.source
    if auth.method in _AUTH_METHODS:
        for key in ("token_header", "token_prefix"):
            if key in source:
                yield unsupported(source.at(key), f"`{key}`", "ignore it")
    elif knows_auth(auth.method):  # else unknown-auth reports it
        what = f"the auth method `{auth.method}`"
        yield unsupported(source.at("method"), what, "fail the action", "use `basic` or `bearer`")


def _holder(request: RequestSpec, key: str) -> Map:
    """Return the mapping that a request takes a key from: the action's `api_source`, or else its alias."""
    return request.source if key in request.source else request.alias


def _check_method_and_body(fetch: RestApi) -> Iterator[Finding]:
    request = fetch.request
    body = request.body
    if request.method not in ("GET", "POST"):
        where = _holder(request, "method").at("method")
        yield unsupported(where, f"the method {request.method}", "fail the action")
    elif request.method == "POST" and not fetch.repeated and "single_destination" not in fetch.source.lines:
        yield unsupported(fetch.where, "a request without `single_destination`", "fail the action", "add it")
    if request.method == "GET" and body.value:
        yield unsupported(body.where, "a `body` with GET", "send no body")
    elif isinstance(body.value, dict | list) and "json" in request.content_type:
        instead = "send this `body` as a form" if isinstance(body.value, dict) else "fail on a list as `body`"
        message = f"dapu would {instead}, although Content-Type says JSON"
        yield rule("dapu-json-body", body.where, message, f"write the JSON as a string, {OR_SWITCH}")


def _check_values(request: RequestSpec) -> Iterator[Finding]:
    for header in request.headers:
        if not isinstance(header.value, str) or header.value[:1].isspace():
            message = f"dapu would fail on the header `{header.key}`, whose value is not text or starts with a space"
            yield rule("dapu-header-type", header.where, message, "put the value in quotes, with no space at its start")
    forms = [request.params] if "json" in request.content_type else [request.params, request.body]
    for form in forms:
        for key, value in jsontext.leaves(form.value):
            if isinstance(value, bool):
                message = f"dapu would send `{key}` as {value}, with a capital"
                yield rule("dapu-boolean", form.where, message, f'write "{jsontext.as_text(value)}" in quotes')
    holder = _holder(request, "timeout")
    if not isinstance(holder.get("timeout"), dict) and request.timeout[0] < 1:
        message = "dapu would cut `timeout` down to 0, and fail"
        yield rule("dapu-differs", holder.at("timeout"), message, "use whole seconds, or {connect: ..., read: ...}")
    if "?" in request.url.value and request.path.value:
        message = "dapu would put `path` after the query of `url`"
        yield rule("dapu-differs", request.url.where, message, "move the query to `params`")


def _check_output(files: TaskFiles, fetch: RestApi, output: Pointer) -> Iterator[Finding]:
    place = output.place
    if fetch.repeated and place.folder != files.task.id:
        instead = "write the index in this task's folder" if place.in_task else "fail the action"
        message = f"dapu ignores `repeat_index.dir`, and would {instead}"
        yield rule("dapu-index-dir", output.source.at("dir"), message, f"remove it, {OR_SWITCH}")
    folder = os.path.dirname(place.file)  # dapu creates a pointer's `dir`, but not a folder in its `file`
    if fetch.repeated or not folder or ".." in folder:  # pointer-escapes reports the last
        return
    where = output.where
    remedy = "name a file without a folder"
    if not place.in_task:
        yield rule("dapu-may-differ", where, f"dapu would fail wherever the folder {folder} does not exist", remedy)
    elif not os.path.isdir(files.project.folder_of(place.folder) / folder):
        yield rule("dapu-differs", where, f"dapu would fail, because the folder {folder} does not exist", remedy)


def _check_texts(setting: Setting, *, is_path: bool) -> Iterator[Finding]:
    for _, text, where in setting.texts():
        try:
            parsed = template(text, setting.any_case, setting.jinja)
        except TemplateError:  # bad-template reports it
            continue
        if is_path:
            for name in sorted(parsed.names.intersection(WINDOW_NAMES)):
                yield unsupported(where, f"{{{{ {name} }}}}", "send it empty")
            for name in sorted(parsed.filters.intersection(OWN_FILTERS)):
                yield unsupported(where, f"the filter `{name}`", "fail the action")
        elif parsed.has_values:
            yield unsupported(where, f"{{{{ }}}} in `{setting.key}`", "send it as typed")
        if not setting.any_case:
            for name in parsed.variables:
                yield unsupported(where, f"%{name}% in `{setting.key}`", "send it as typed")
        elif escapes := [name[:2] for name in _VARIABLE.findall(parsed.text) if name not in parsed.variables]:
            message = f"dapu would take %{escapes[0]}% for a variable that is not set, and fail or leave the value out"
            yield rule("dapu-percent-escape", where, message, "write the character itself instead of its escape")


def check_queried_params(
    task: Task, fetch: RestApi, type_oids: Sequence[int], repeats: Sequence[Repeat]
) -> Iterator[Finding]:
    """Yield what dapu would get wrong in the params of `repeat_sql`. `type_oids` has the type of each column."""
    for name, number in fetch.mapping.items():
        sample = next((repeat.params for repeat in repeats if repeat.params[name] is not None), None)
        if sample and (effect := _effect_of_type(task, fetch, name, type_oids[number - 1], sample)):
            remedy = "make it text or a whole number in the query, as with `::text`"
            yield rule("dapu-param-type", fetch.mapped_at(name), f"dapu would {effect}", remedy)
    for repeat in repeats:
        yield from _check_path_values(fetch, repeat.params, repeat.where)


def _check_path_values(fetch: RestApi, params: Mapping[str, Any], where: Position) -> Iterator[Finding]:
    """Yield a finding for each param that dapu would put in the URL unencoded or misspelt."""
    if not any(isinstance(value, bool) or _SPECIAL.search(str(value)) for value in params.values()):
        return
    parts = _path_parts(fetch, params)
    for index in range(1, len(parts), 2):
        value = parts[index]
        is_in_query = "?" in "".join(parts[:index:2])
        special = _SPECIAL_IN_QUERY if is_in_query else _SPECIAL_IN_PATH
        if special.search(value):
            message = f"dapu would put {show(value)} in the URL unencoded, where it should be {quote(value, safe='')}"
            remedy = "add `| urlencode`, which encodes all but a slash; or add `| safe` if it should stay unencoded"
            yield rule("dapu-unencoded", where, message, remedy)
        elif value in ("true", "false") and any(isinstance(params.get(name), bool) for name in _path_names(fetch)):
            message = f"dapu would not spell the boolean in the URL as {value}"
            yield rule("dapu-boolean", where, message, "make the param text")


def _effect_of_type(task: Task, fetch: RestApi, name: str, oid: int, sample: Mapping[str, Any]) -> str | None:
    if oid in _NOT_WRITTEN_AS_JSON:
        return f"fail to write `{name}`, {_NOT_WRITTEN_AS_JSON[oid]}, to its index"
    word = re.compile(rf"\b{re.escape(name)}\b")
    from_params = [column for load in task.loads_of(fetch) for column in load.columns if column.origin == "params"]
    columns = [column for column in from_params if column.path is None or word.search(column.path)]
    is_in_path = name in _path_names(fetch)
    if oid == _BOOLEAN:
        if is_in_path and _decides_path(fetch, name, sample):
            return f"get the boolean `{name}` as the text t or f, both of which a template takes for true"
        if any(column.type.converter is not BOOL or column.path != name for column in columns):
            return f"get the boolean `{name}` as the text t or f, and store that"
    elif is_in_path or columns:
        value = sample[name]
        loads_as_its_text = type(value) is int and all(column.type.converter is not JSON for column in columns)
        if oid in _JSON_TYPES and not loads_as_its_text:
            return f"get `{name}` as JSON text, with its quotes and brackets, and not as a value"
        if isinstance(value, list) and oid not in _ARRAYS_AS_LISTS:
            return f"get the array `{name}` as text, in braces"
    return None


def _decides_path(fetch: RestApi, name: str, sample: Mapping[str, Any]) -> bool:
    """Return whether the path differs under dapu in more than the boolean's spelling."""
    for value, letter in ((True, "t"), (False, "f")):
        ours = _path_parts(fetch, {**sample, name: value})
        dapus = _path_parts(fetch, {**sample, name: letter})
        spellings = {letter, str(value).lower()}
        if len(ours) != len(dapus) or any(a != b and {a, b} != spellings for a, b in zip(ours, dapus, strict=True)):
            return True
    return False


def _path_names(fetch: RestApi) -> frozenset[str]:
    try:
        return template(fetch.request.path.value).names
    except TemplateError:  # bad-template reports it
        return frozenset()


def _path_parts(fetch: RestApi, params: Mapping[str, Any]) -> list[str]:
    """Return the pieces of the filled path: its own text and the values in it, by turns."""
    try:
        marked = template(fetch.request.path.value).render(params, lambda _: "", lambda value: f"\0{value}\0")
    except TemplateError:
        return []
    return marked.split("\0")


def check_reply(fetch: RestApi, request: str, body: bytes, content_type: str | None) -> Iterator[Finding]:
    """Yield a finding if dapu would refuse or garble a 2xx reply. `request` is how messages show the request."""
    where = fetch.request.where
    if not body and fetch.request.method != "GET":
        yield unsupported(where, f"an empty reply, as to {request}", "fail the action", "have the API reply with JSON")
    if body.isascii():
        return
    charset = _charset(content_type)
    if charset is None:  # it is told from the bytes
        return
    if body.startswith(jsontext.BOM) and charset != "utf-8-sig":
        message = f"the reply to {request} starts with a BOM, so dapu would refuse it as not JSON"
        yield rule("dapu-bom", where, message, f"have the API send it without a BOM, {OR_SWITCH}")
    elif not charset.startswith("utf-8"):
        try:
            body.decode()
        except UnicodeError:  # so the charset is right
            return
        message = f"the reply to {request} is UTF-8, but by its Content-Type dapu would garble it as {charset}"
        yield rule("dapu-charset", where, message, f"ask for `Accept: application/json`, {OR_SWITCH}")


def _charset(content_type: str | None) -> str | None:
    """Return the charset that dapu's HTTP library would choose. It takes text/* without one for Latin-1."""
    from requests.utils import get_encoding_from_headers

    name = get_encoding_from_headers({"content-type": content_type or ""})
    try:
        codec = codecs.lookup(name).name if name else None
    except (LookupError, ValueError):
        return "utf-8"
    return "latin-1" if codec == "iso8859-1" else codec
