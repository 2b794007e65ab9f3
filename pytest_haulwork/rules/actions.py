"""Rules for the keys of restapi and json actions."""

import re
from collections.abc import Callable, Iterable, Iterator

from pytest_haulwork.core.findings import Finding, Position, nearest, short_path, suggest
from pytest_haulwork.definitions.actions import Column, JsonLoad
from pytest_haulwork.definitions.analysis.secrets import literal_secrets
from pytest_haulwork.definitions.columns.moments import Moment
from pytest_haulwork.definitions.columns.texts import TEXT
from pytest_haulwork.definitions.columns.types import COMMON_TYPES, KINDS, TYPE_SYNTAX
from pytest_haulwork.definitions.expressions.paths import PathError, json_path
from pytest_haulwork.definitions.expressions.templates import TemplateError, template
from pytest_haulwork.definitions.keys import AUTH_KEYS
from pytest_haulwork.definitions.pagination import TYPES, Pagination
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.restapi import RequestSpec, RestApi
from pytest_haulwork.definitions.sqlnames import WrittenName, sql_name
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.definitions.window import WINDOW_NAMES
from pytest_haulwork.definitions.yamlfile import Map
from pytest_haulwork.rules.codes import rule


def check_fetch(files: TaskFiles, fetch: RestApi, knows_auth: Callable[[str], bool]) -> Iterator[Finding]:
    """Yield what is wrong with a restapi action or its alias, whatever the API replies."""
    for request in filter(None, (fetch.request, fetch.auth.login)):
        yield from _check_request(files, request)
    yield from _check_auth(fetch, knows_auth)
    yield from _check_destination(fetch)
    yield from _check_templates(fetch)
    yield from _check_path_at(fetch.request.source, "records_path")
    if fetch.paging:
        yield from _check_pagination(fetch.paging, fetch.request)
    if fetch.document and not fetch.document.is_named:
        yield rule("missing-key", fetch.document.where, "`openapi` names no document", "add `file` or `url`")
    for key, _, where in literal_secrets(fetch):
        yield rule("literal-secret", where, f"`{key}` is a secret written in the file", "write it as %VARIABLE%")


def _check_path_at(source: Map, key: str) -> Iterator[Finding]:
    if isinstance(source.get(key), str):
        yield from _check_path(source[key], source.at(key))


def _check_path(text: str, where: Position) -> Iterator[Finding]:
    try:
        json_path(text)
    except PathError as error:
        yield rule("bad-jmespath", where, str(error), error.remedy)


def _check_request(files: TaskFiles, request: RequestSpec) -> Iterator[Finding]:
    route = files.route.content
    url = request.url.value
    aliases = [name for name, value in route.items() if isinstance(value, Map)]
    if request.api and request.api not in aliases and (aliases or files.route.whole):
        message = f"{short_path(route.file)} has no alias `{request.api}`"
        remedy = suggest(request.api, aliases, "" if aliases else "add it there, with its `url`")
        yield rule("unknown-alias", request.source.at("api"), message, remedy)
    if "{{" in url:
        yield rule("bad-url", request.url.where, "{{ }} is not filled in `url`", "move that part to `path`")
    elif url and not re.match(r"https?://[^/\s]|%\w+%", url, re.IGNORECASE):
        yield rule("bad-url", request.url.where, "`url` is not a web address", "start it with https://")
    if re.match(r"https?://", request.path.value):
        message = "`path` is a whole URL, but it is joined to the alias's `url`"
        yield rule("bad-url", request.where, message, "keep only the part after the alias's `url`")
    body = request.body.value
    if isinstance(body, dict | list) and "json" not in request.content_type and not _is_flat(body):
        remedy = "add the header `Content-Type: application/json`, or flatten the body"
        yield rule("nested-form", request.body.where, "a nested `body` cannot be sent as a form", remedy)
    if request.error_path:
        yield from _check_path(request.error_path.value, request.error_path.where)


def _is_flat(body: object) -> bool:
    if not isinstance(body, dict):
        return False
    for value in body.values():
        items = value if isinstance(value, list) else [value]
        if any(isinstance(item, dict | list) for item in items):
            return False
    return True


def _check_auth(fetch: RestApi, knows_auth: Callable[[str], bool]) -> Iterator[Finding]:
    source = fetch.auth.source
    if not knows_auth(fetch.auth.method):
        method = fetch.auth.method.split(" ")[0]
        yield rule("unknown-auth", source.at("method"), f"unknown auth method `{method}`", suggest(method, AUTH_KEYS))
    elif source and "method" not in source:
        message = "`auth` has no `method`, so its credentials are never sent"
        yield rule("unused-key", source.at(), message, "add `method`, such as `bearer` or `basic`")
    elif fetch.auth.method == "oauth2" and not ("client_secret" in source.lines or "refresh_token" in source.lines):
        yield rule("missing-key", source.at(), "`auth` lacks `client_secret`", "add it, or a `refresh_token`")
    yield from _check_path_at(source, "token_path")


def _check_destination(fetch: RestApi) -> Iterator[Finding]:
    source = fetch.source
    if not (fetch.repeated or fetch.request.is_write or "single_destination" in source.lines):
        remedy = "add `single_destination: {type: task, file: reply.json}`, or `repeat`"
        yield rule("missing-key", fetch.where, "a single request lacks `single_destination`", remedy)
    if fetch.repeated and not source.get("repeat") and "repeat_sql" not in source.lines:
        yield rule("no-params", source.at("repeat"), "`repeat` is empty, so the action fails", "add `- params: {...}`")
    kind = "repeated" if fetch.repeated else "single"
    unused = ("single_destination",) if fetch.repeated else ("repeat_index", "continue_on_error")
    for key in filter(source.get, unused):
        yield rule("unused-key", source.at(key), f"`{key}` does nothing in a {kind} request", "remove it")


def _check_templates(fetch: RestApi) -> Iterator[Finding]:
    login = fetch.auth.login.settings if fetch.auth.login else ()
    for setting in (*fetch.request.settings, *login):
        for _, text, where in setting.texts():
            try:
                required = template(text, setting.any_case, setting.jinja).required
            except TemplateError as error:
                yield rule("bad-template", where, f"invalid template: {error}", "correct the text between {{ and }}")
                continue
            for name in sorted(required.difference(WINDOW_NAMES)):
                in_login = setting not in fetch.request.settings
                yield from _report_missing_param(fetch, name, where, in_login=in_login)


def _report_missing_param(fetch: RestApi, name: str, used_at: Position, *, in_login: bool) -> Iterator[Finding]:
    lacks = f"{{{{ {name} }}}} has no value"
    if in_login or not fetch.repeated:
        remedy = "give it a value with `repeat` or `repeat_sql`"
        if in_login:
            remedy = "a login cannot use the params of a repeat, so write the value out, or use a %VARIABLE%"
        yield rule("missing-param", used_at, lacks, suggest(name, WINDOW_NAMES, remedy))
        return
    givers = [(repeat.params, repeat.where, "these params lack") for repeat in fetch.repeats]
    if fetch.mapping:
        givers.append((fetch.mapping, fetch.source.child("repeat_sql").at("mapping"), "`mapping` lacks"))
    lacking = [(params, where, subject) for params, where, subject in givers if name not in params]
    for params, where, subject in lacking:
        message = f"{lacks}: {subject} `{name}`"
        if len(lacking) == len(givers):  # so the template is more likely at fault
            yield rule("missing-param", used_at, f"{message} (see {where})", suggest(name, params, f"add `{name}`"))
            return
        yield rule("missing-param", where, f"{message} (see {used_at})", f"add `{name}` beside {', '.join(params)}")


def _check_pagination(paging: Pagination, request: RequestSpec) -> Iterator[Finding]:
    source = paging.source
    for mark in paging.paths:
        yield from _check_path(mark.name, mark.where)
    if paging.needs_one_of and not any(key in source.lines for key in paging.needs_one_of):
        wanted = " or ".join(f"`{key}`" for key in paging.needs_one_of)
        yield rule("missing-key", paging.where, f"`pagination` lacks {wanted}", "add one of them")
    for kind in TYPES.values():
        for key in kind.own_keys:
            if key in source and key not in paging.own_keys:
                message = f"`{key}` belongs to `type: {kind.type}`, not `{paging.type}`"
                yield rule("bad-pagination", source.at(key), message, "remove it, or change `type`")
    for mark in paging.paths:
        header_key = mark.key.replace("_path", "_header")
        if header_key in source:
            message = f"`{mark.key}` and `{header_key}` name two places for one value"
            yield rule("bad-pagination", source.at(header_key), message, "keep one of the two keys")
    has_fields = "json" in request.content_type or "form-urlencoded" in request.content_type
    if paging.in_body and isinstance(request.body.value, str) and not has_fields:
        message = "`in: body` needs a body of JSON or a form, and Content-Type says neither"
        yield rule("bad-pagination", source.at("in"), message, "add the header `Content-Type: application/json`")


def check_load(task: Task, load: JsonLoad) -> Iterator[Finding]:
    """Yield what is wrong with a json action, whatever its data."""
    yield from _check_path_at(load.source, "extract")
    yield from _check_deleted(load)
    yield from _check_merging(load)
    yield from check_duplicates(load.columns)
    names = {column.name for column in load.columns}
    for column in load.columns:
        yield from _check_type(column)
        yield from _check_format(column)
        if column.origin == "const":
            continue
        if bad_paths := list(_check_path_at(column.source, "data")):
            yield from bad_paths
        else:
            yield from _check_source(task, load, column)
    for key in ("pkcols", "newest", "within"):
        for name, where in load.source.entries(key):
            if names and sql_name(name) not in names:
                message = f"`{key}` names `{name}`, which is not in `cols`"
                yield rule("pkcol-not-in-cols", where, message, suggest(name, names))


def check_duplicates(columns: Iterable[Column | WrittenName]) -> Iterator[Finding]:
    """Yield a finding for each column that is listed a second time."""
    seen = set()
    for column in columns:
        if column.name in seen:
            yield rule("duplicate-column", column.where, f"column `{column.name}` is listed twice", "keep one")
        seen.add(column.name)


def _check_deleted(load: JsonLoad) -> Iterator[Finding]:
    if bad_paths := list(_check_path_at(load.source, "deleted")):
        yield from bad_paths
    elif load.deleted:
        for name in sorted(set(json_path(load.deleted).compared_names) - {"null"}):  # which works, by luck
            literal = f"`{name}`, with the backticks" if name in ("true", "false") else f"'{name}'"
            message = (
                f"JMESPath takes {name} for a field's name and not for a value, so the wrong rows would be deleted"
            )
            remedy = f"write {literal}; or @.{name} if a field is meant"
            yield rule("bad-jmespath", load.source.at("deleted"), message, remedy)


def _check_merging(load: JsonLoad) -> Iterator[Finding]:
    at = load.source.at
    for key in ("deleted", "newest"):
        if key in load.source and load.strategy == "append":
            message = f"`{key}` acts on stored rows, which `strategy: append` never touches"
            yield rule("wrong-value", at(key), message, "remove one of the two")
        elif key in load.source and not load.keys:
            yield rule("missing-key", at(key), f"`{key}` needs `pkcols`, to find a record's row", "add `pkcols`")
    if load.within and load.strategy != "replace":
        message = "`within` limits what `strategy: replace` deletes, and no other strategy deletes rows"
        yield rule("wrong-value", at("within"), message, "add `strategy: replace`, or remove `within`")
    for column in load.columns:
        if column.name == load.newest and (flaw := _flaw_as_version(load, column)):
            message = f"`newest` cannot tell versions apart by `{column.name}`: {flaw}"
            remedy = "name a column that holds the time of the last change, or a version number"
            yield rule("wrong-value", at("newest"), message, remedy)
        if column.name in load.within and column.type.is_raw:
            message = f"`within` names `{column.name}`, whose value comes from SQL and not from the records"
            remedy = "give the column a `type` other than `raw` or `sql`; a fixed value needs only `from: const`"
            yield rule("wrong-value", at("within"), message, remedy)


def _flaw_as_version(load: JsonLoad, column: Column) -> str | None:
    declared = column.type
    if column.name in load.keys:
        return "it is in the key, so all versions of a row have the same value there"
    if column.origin == "const":
        return "it is a constant"
    if declared.is_array or not (declared.kind.is_number or declared.kind is TEXT or isinstance(declared.kind, Moment)):
        return f"values of `type: {declared.name}` have no order"
    return None


def _check_type(column: Column) -> Iterator[Finding]:
    name = column.type.name
    where = column.source.at("type")
    base = name.removesuffix("[]")
    if not TYPE_SYNTAX.fullmatch(name):
        yield rule("bad-type", where, f"`{name}` is not a type's name", suggest(name, COMMON_TYPES, "use `text`"))
    elif column.type.is_raw and column.origin not in ("const", ""):
        message = f"`type: {name}` would run the API's text as SQL"
        yield rule("raw-from-data", where, message, "use it only with `from: const`, or choose another type")
    elif base not in COMMON_TYPES and base.isalpha() and (match := nearest(base, COMMON_TYPES, 0.8)):
        message = f"`{base}` is not a common type, so the value is passed as text"
        yield rule("unknown-type", where, message, f"did you mean `{match}`?")


def _check_format(column: Column) -> Iterator[Finding]:
    written_as = column.type.format
    if written_as is None:
        return
    where = column.source.at("format")
    kind = column.type.kind
    if not isinstance(kind, Moment):
        message = f"`format` is for dates and times, but column `{column.name}` has `type: {column.type.name}`"
        fitting = ", ".join(other.name for other in KINDS if isinstance(other, Moment))
        yield rule("bad-type", where, message, f"set `type` to one of {fitting}; or remove `format`")
    elif flaw := written_as.flaw(needs_day=kind.has_day):
        remedy = 'use `epoch`, `epoch_ms`, or a strptime pattern such as "%d.%m.%Y %H:%M"'
        yield rule("bad-type", where, f"`{written_as.text}` is not a usable `format`: {flaw}", remedy)


def _check_source(task: Task, load: JsonLoad, column: Column) -> Iterator[Finding]:
    where = column.source.at("from")
    subject = f"column `{column.name}`"
    if column.origin == "extract" and "extract" not in load.source.lines:
        message = f"{subject} is `from: extract`, but the action has no `extract`"
        yield rule("column-source", where, message, "add `extract`, or use `from: data`")
    takes_objects = column.type.kind.takes_any_text and not column.type.is_array
    if column.origin in ("data", "params") and "data" not in column.source.lines and not takes_objects:
        message = f"{subject} has no `data`, so it gets a whole object, which is not a valid {column.type.name}"
        yield rule("column-source", column.where, message, f"add `data: {column.name}`, or the field's path")
    if column.origin == "params" and not load.is_index:
        message = f"{subject} is `from: params`, but only an index holds params, and `origin` is not one"
        yield rule("column-source", where, message, "load a repeat's index with `file_is_index: true`")
    elif column.origin == "params" and column.path:
        given: set[str] = set()
        for fetch in task.fetches_for(load):
            given.update(fetch.mapping, *(repeat.params for repeat in fetch.repeats))
        for read in json_path(column.path).reads:
            name = str(read.steps[0]) if read.steps else None
            if given and name and not read.optional and name not in given:
                message = f"{subject} reads the param `{name}`, which no repeat gives"
                yield rule("missing-param", column.source.at("data"), message, suggest(name, given))
