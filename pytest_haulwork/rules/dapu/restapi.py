"""The portability rules for restapi actions."""

import os
import re
from collections.abc import Callable, Iterator

from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Finding, Position
from pytest_haulwork.definitions.expressions.templates import OWN_FILTERS, Template, TemplateError, template
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.restapi import Auth, RequestSpec, RestApi, Setting
from pytest_haulwork.definitions.window import WINDOW_NAMES
from pytest_haulwork.definitions.yamlfile import Map
from pytest_haulwork.rules.codes import rule
from pytest_haulwork.rules.dapu.params import check_path_values
from pytest_haulwork.rules.dapu.wording import OR_SWITCH, unsupported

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


def check_request(files: TaskFiles, fetch: RestApi) -> Iterator[Finding]:
    """Yield what dapu would ignore, refuse or get wrong in a restapi action."""
    request = fetch.request
    yield from _check_keys(request)
    yield from _check_method_and_body(fetch)
    yield from _check_values(request)
    yield from _check_index(files, fetch)
    yield from _check_destination(files, fetch)
    for setting in (*request.settings, *fetch.auth.settings):
        yield from _check_texts(setting, is_path=setting is request.path)
    for repeat in fetch.repeats:
        yield from check_path_values(fetch, repeat.params, repeat.where)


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


def _check_keys(request: RequestSpec) -> Iterator[Finding]:
    for key, instead in _IGNORED_KEYS.items():
        holder = _holder(request, key)
        if key in holder:
            yield unsupported(holder.at(key), f"`{key}`", instead)
    holder = _holder(request, "format")
    if holder.get("format", "json") != "json":
        yield unsupported(holder.at("format"), "`format`", "fail on a reply that is not JSON")
    if request.retry and "retry" not in request.source:
        message = "dapu ignores `retry` on an alias, and would try once"
        yield rule("dapu-alias-retry", request.alias.at("retry"), message, "repeat it in the action's `api_source`")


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
    yield from _check_booleans(request.params)
    if "json" not in request.content_type:
        yield from _check_booleans(request.body)
    holder = _holder(request, "timeout")
    if not isinstance(holder.get("timeout"), dict) and request.timeout[0] < 1:
        message = "dapu would cut `timeout` down to 0, and fail"
        yield rule("dapu-differs", holder.at("timeout"), message, "use whole seconds, or {connect: ..., read: ...}")
    if "?" in request.url.value and request.path.value:
        message = "dapu would put `path` after the query of `url`"
        yield rule("dapu-differs", request.url.where, message, "move the query to `params`")


def _check_booleans(setting: Setting) -> Iterator[Finding]:
    for key, value in jsontext.leaves(setting.value):
        if isinstance(value, bool):
            message = f"dapu would send `{key}` as {value}, with a capital"
            yield rule("dapu-boolean", setting.where, message, f'write "{jsontext.as_text(value)}" in quotes')


def _check_index(files: TaskFiles, fetch: RestApi) -> Iterator[Finding]:
    if not (fetch.repeated and fetch.output):
        return
    place = fetch.output.place
    if place.folder != files.task.id:
        instead = "write the index in this task's folder" if place.in_task else "fail the action"
        message = f"dapu ignores `repeat_index.dir`, and would {instead}"
        yield rule("dapu-index-dir", fetch.output.source.at("dir"), message, f"remove it, {OR_SWITCH}")


def _check_destination(files: TaskFiles, fetch: RestApi) -> Iterator[Finding]:
    """Check the folder in a pointer's `file`. dapu creates a pointer's `dir`, but not such a folder."""
    if fetch.repeated or fetch.output is None:
        return
    place = fetch.output.place
    folder = os.path.dirname(place.file)
    if not folder or ".." in folder:  # pointer-escapes reports the latter
        return
    where = fetch.output.where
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
            yield from _check_path_template(parsed, where)
        elif parsed.has_values:
            yield unsupported(where, f"{{{{ }}}} in `{setting.key}`", "send it as typed")
        yield from _check_variables(setting, parsed, where)


def _check_path_template(parsed: Template, where: Position) -> Iterator[Finding]:
    for name in sorted(parsed.names.intersection(WINDOW_NAMES)):
        yield unsupported(where, f"{{{{ {name} }}}}", "send it empty")
    for name in sorted(parsed.filters.intersection(OWN_FILTERS)):
        yield unsupported(where, f"the filter `{name}`", "fail the action")


def _check_variables(setting: Setting, parsed: Template, where: Position) -> Iterator[Finding]:
    if not setting.any_case:
        for name in parsed.variables:
            yield unsupported(where, f"%{name}% in `{setting.key}`", "send it as typed")
        return
    escapes = [name for name in _VARIABLE.findall(parsed.text) if name not in parsed.variables]
    if escapes:
        message = f"dapu would take %{escapes[0][:2]}% for a variable that is not set, and fail or leave the value out"
        yield rule("dapu-percent-escape", where, message, "write the character itself instead of its escape")
