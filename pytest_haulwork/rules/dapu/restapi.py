"""The portability rules for restapi actions."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote

from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Finding, Position
from pytest_haulwork.core.masking import show
from pytest_haulwork.definitions.actions.restapi import RestApi, Setting
from pytest_haulwork.definitions.templates import WINDOW_NAMES, TemplateError, template
from pytest_haulwork.rules.codes import rule

OR_SWITCH = "or set `runner: haulwork` in route.yaml and load with `haulwork run`"

_IGNORED_KEYS = {
    "records_path": "save the whole reply as one record",
    "pagination": "read the first page only",
    "concurrency": "send one request at a time",
}
# dapu's HTTP library encodes spaces and accents itself, but not what has a meaning in a URL.
_MEANS_SOMETHING = {False: re.compile(r"[/?#%]"), True: re.compile(r"[#%&+]")}  # in the path, and in the query


def unsupported(where: Position, what: str, instead: str) -> Finding:
    return rule("dapu-unsupported", where, f"dapu does not know {what}: it would {instead}", f"remove it, {OR_SWITCH}")


def check_request(fetch: RestApi, task_id: str) -> Iterator[Finding]:
    yield from _beyond_dapu(fetch)
    yield from _values(fetch)
    yield from _files(fetch, task_id)
    for setting in (*fetch.request.settings, *fetch.auth.settings):
        for _, text, where in setting.texts():
            try:
                yield from _text(setting, text, where, is_path=setting is fetch.request.path)
            except TemplateError:  # bad-template reports it
                continue
    for repeat in fetch.repeats:
        yield from check_path_values(fetch, repeat.params, repeat.where)


def _beyond_dapu(fetch: RestApi) -> Iterator[Finding]:
    request, source = fetch.request, fetch.request.source
    for key, instead in _IGNORED_KEYS.items():
        if key in source:
            yield unsupported(source.at(key), f"`{key}`", instead)
    if request.method not in ("GET", "POST"):
        where = (source if "method" in source else request.alias).at("method")
        yield unsupported(where, f"the method {request.method}", "fail the action")
    if request.method == "GET" and request.body.value:
        yield unsupported(request.body.where, "a `body` with GET", "send no body")
    elif isinstance(request.body.value, dict | list) and "json" in request.content_type:
        instead = "send this `body` as a form" if isinstance(request.body.value, dict) else "fail on a list as `body`"
        message = f"dapu would {instead}, although Content-Type says JSON"
        yield rule("dapu-json-body", request.body.where, message, f"write the JSON as a string, {OR_SWITCH}")
    if fetch.auth.method in ("api_key", "oauth2", "session"):
        yield unsupported(fetch.auth.source.at("method"), f"the auth method `{fetch.auth.method}`", "fail the action")
    if request.alias.get("retry") and "retry" not in source:
        message = "dapu ignores `retry` on an alias, and would try once"
        yield rule("dapu-alias-retry", request.alias.at("retry"), message, "repeat it in the action's `api_source`")


def _values(fetch: RestApi) -> Iterator[Finding]:
    request = fetch.request
    for header in request.headers:
        if not isinstance(header.value, str) or header.value[:1].isspace():
            message = f"dapu would fail on the header `{header.key}`, whose value is not text or starts with a space"
            yield rule("dapu-header-type", header.where, message, "put quotes tightly around the value")
    for setting in (request.params, request.body):
        for key, value in jsontext.leaves(setting.value):
            if isinstance(value, bool) and (setting is request.params or "json" not in request.content_type):
                message = f"dapu would send `{key}` as {value}, with a capital"
                yield rule("dapu-boolean", setting.where, message, f'write "{jsontext.as_text(value)}" in quotes')
    holder = request.source if "timeout" in request.source else request.alias
    if not isinstance(holder.get("timeout"), dict) and request.timeout[0] < 1:
        message = "dapu would cut `timeout` down to 0, and fail"
        yield rule("dapu-differs", holder.at("timeout"), message, "use whole seconds, or {connect: ..., read: ...}")
    if "?" in request.url.value and request.path.value:
        message = "dapu would put `path` after the query of `url`"
        yield rule("dapu-differs", request.url.where, message, "move the query to `params`")


def _files(fetch: RestApi, task_id: str) -> Iterator[Finding]:
    index = fetch.source.child("repeat_index")
    if index.get("dir", task_id) != task_id:
        instead = "fail the action" if index.get("type") == "fs" else "write the index in this task's folder"
        message = f"dapu ignores `repeat_index.dir`, and would {instead}"
        yield rule("dapu-index-dir", index.at("dir"), message, f"remove it, {OR_SWITCH}")
    if (
        fetch.output
        and not fetch.repeated
        and (folder := os.path.dirname(fetch.output.place.file))
        and ".." not in folder
    ):
        message = f"dapu would fail wherever the folder {folder} does not exist"
        yield rule("dapu-differs", fetch.output.where, message, "name a file without a folder")


def _text(setting: Setting, text: str, where: Position, is_path: bool) -> Iterator[Finding]:
    parsed = template(text, setting.any_case, setting.jinja)
    if parsed.has_values and not is_path:
        yield unsupported(where, f"{{{{ }}}} in `{setting.key}`", "send it as typed")
    for name in sorted(parsed.names.intersection(WINDOW_NAMES)) if is_path else ():
        yield unsupported(where, f"{{{{ {name} }}}}", "send it empty")
    if not setting.any_case:
        for name in parsed.variables:
            yield unsupported(where, f"%{name}% in `{setting.key}`", "send it as typed")
    elif escapes := [name for name in re.findall(r"%([A-Za-z_][A-Za-z0-9_]*)%", text) if name not in parsed.variables]:
        message = f"dapu would take %{escapes[0][:2]}% for a variable that is not set, and fail or leave the value out"
        yield rule("dapu-percent-escape", where, message, "write the character itself instead of its escape")


def check_path_values(fetch: RestApi, params: Mapping[str, Any], where: Position) -> Iterator[Finding]:
    if not any(isinstance(value, bool) or re.search(r"[/?#%&+]", str(value)) for value in params.values()):
        return
    try:
        parsed = template(fetch.request.path.value)
        parts = parsed.render(params, lambda _: "", _marked).split("\0")
    except TemplateError:
        return
    for index in range(1, len(parts), 2):
        value, in_query = parts[index], "?" in "".join(parts[:index:2])
        if _MEANS_SOMETHING[in_query].search(value):
            message = f"dapu would put {show(value)} in the URL unencoded, where it should be {quote(value, safe='')}"
            remedy = "add `| urlencode`, which keeps a slash; or `| safe` if it is meant as it is"
            yield rule("dapu-unencoded", where, message, remedy)
        elif value in ("true", "false") and any(isinstance(params.get(name), bool) for name in parsed.names):
            message = f"dapu would not spell the boolean in the URL as {value}"
            yield rule("dapu-boolean", where, message, "make the param text")


def _marked(value: str) -> str:
    return f"\0{value}\0"
