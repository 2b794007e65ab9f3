"""Rules for what dapu 0.8.10 would ignore, refuse or get wrong. tests/dapu checks each claim against dapu itself."""

import os
import re
from collections.abc import Iterator
from urllib.parse import quote

from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Fault, Finding, Position
from pytest_haulwork.core.textfiles import read_bytes
from pytest_haulwork.definitions.model import JsonLoad, RestApi, Setting
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.rules.codes import rule
from pytest_haulwork.definitions.rules.layout import task_sql_files
from pytest_haulwork.definitions.schemas import ACTIONS_NOT_RUN, BUILT_IN_ACTIONS
from pytest_haulwork.definitions.templates import WINDOW_NAMES, TemplateError, template

OR_SWITCH = "or set `runner: haulwork` in route.yaml and load with `haulwork run`"

_IGNORED_KEYS = {
    "records_path": "save the whole reply as one record",
    "pagination": "read the first page only",
    "concurrency": "send one request at a time",
}
_ARRAY_TYPES = {"text", "varchar", "int", "integer", "dec", "decimal", "numeric", "float", "bool", "boolean"}
# PostgreSQL's reserved key words, which no unquoted column can be named.
_RESERVED = re.compile(
    "all|analyse|analyze|and|any|array|as|asc|asymmetric|authorization|binary|both|case|cast|check|collate|collation|"
    "column|concurrently|constraint|create|cross|current_(catalog|date|role|schema|time|timestamp|user)|default|"
    "deferrable|desc|distinct|do|else|end|except|false|fetch|for|foreign|freeze|from|full|grant|group|having|ilike|in|"
    "initially|inner|intersect|into|is|isnull|join|lateral|leading|left|like|limit|localtime|localtimestamp|natural|"
    "not|notnull|null|offset|on|only|or|order|outer|overlaps|placing|primary|references|returning|right|select|"
    "session_user|similar|some|symmetric|table|tablesample|then|to|trailing|true|union|unique|user|using|variadic|"
    "verbose|when|where|window|with"
)


def check_portability(files: TaskFiles, known_actions: set[str]) -> Iterator[Finding]:
    task = files.task
    for date in files.definition.dates:
        if date.path[:1] == ("actions",):
            message = f"{date.written} is a date to YAML, and dapu would fail to register the task's actions"
            yield rule("dapu-date", date.where, message, "put quotes around it")
    for action in task.actions:
        if isinstance(action, RestApi):
            yield from _request(action)
            yield from _texts(action)
            yield from _repeats(action)
        elif isinstance(action, JsonLoad):
            yield from _load(action)
        elif action.do in known_actions - {*BUILT_IN_ACTIONS, *ACTIONS_NOT_RUN, *files.project.agents.content}:
            message = f"dapu would fail on `{action.do}`, which only a plugin supplies"
            yield rule("dapu-unsupported", action.where, message, f"list it in conf/agents.yaml, {OR_SWITCH}")
    yield from _versions(files)
    yield from _sql(files)


def _unsupported(where: Position, what: str, instead: str) -> Finding:
    return rule("dapu-unsupported", where, f"dapu does not know {what}: it would {instead}", f"remove it, {OR_SWITCH}")


def _request(fetch: RestApi) -> Iterator[Finding]:
    request, source = fetch.request, fetch.request.source
    for key, instead in _IGNORED_KEYS.items():
        if key in source:
            yield _unsupported(source.at(key), f"`{key}`", instead)
    if request.method not in ("GET", "POST"):
        where = (source if "method" in source else request.alias).at("method")
        yield _unsupported(where, f"the method {request.method}", "fail the action")
    if request.method == "GET" and request.body.value:
        yield _unsupported(request.body.where, "a `body` with GET", "send no body")
    elif isinstance(request.body.value, dict | list) and "json" in request.content_type:
        message = "dapu would send this `body` as a form, although Content-Type says JSON"
        yield rule("dapu-json-body", request.body.where, message, f"write the JSON as a string, {OR_SWITCH}")
    if fetch.auth.method in ("api_key", "oauth2", "session") or "login" in fetch.auth.source:
        yield _unsupported(fetch.auth.source.at("method"), f"the auth method `{fetch.auth.method}`", "fail the action")
    if request.alias.get("retry") and "retry" not in source:
        message = "dapu ignores `retry` on an alias, and would try once"
        yield rule("dapu-alias-retry", request.alias.at("retry"), message, "repeat it in the action's `api_source`")
    for header in request.headers:
        if not isinstance(header.value, str):
            message = f"dapu would fail on the header `{header.key}`, whose value is not text"
            yield rule("dapu-header-type", header.where, message, "put quotes around the value")
    for setting in (request.params, request.body):
        for key, value in jsontext.leaves(setting.value):
            if isinstance(value, bool) and (setting is request.params or "json" not in request.content_type):
                message = f"dapu would send `{key}` as {value}, with a capital"
                yield rule("dapu-boolean", setting.where, message, f'write "{jsontext.as_text(value)}" in quotes')


def _texts(fetch: RestApi) -> Iterator[Finding]:
    for setting in fetch.request.settings:
        for _, text, where in setting.texts():
            try:
                yield from _text(setting, text, where, is_path=setting is fetch.request.path)
            except TemplateError:  # bad-template reports it
                continue


def _text(setting: Setting, text: str, where: Position, is_path: bool) -> Iterator[Finding]:
    parsed = template(text, setting.any_case, setting.jinja)
    if parsed.has_values and not is_path:
        yield _unsupported(where, f"{{{{ }}}} in `{setting.key}`", "send it as typed")
    for name in sorted(parsed.names.intersection(WINDOW_NAMES)) if is_path else ():
        yield _unsupported(where, f"{{{{ {name} }}}}", "send it empty")
    if not setting.any_case:
        for name in parsed.variables:
            yield _unsupported(where, f"%{name}% in `{setting.key}`", "send it as typed")
    elif escapes := [name for name in re.findall(r"%([A-Za-z_][A-Za-z0-9_]*)%", text) if name not in parsed.variables]:
        message = f"dapu would take %{escapes[0]}% for a variable, and fail because it is not set"
        yield rule("dapu-percent-escape", where, message, "write the character itself instead of its escape")


def _repeats(fetch: RestApi) -> Iterator[Finding]:
    index = fetch.source.child("repeat_index")
    if "dir" in index:
        instead = "fail the action" if index.get("type") == "fs" else "write the index in this task's folder"
        message = f"dapu ignores `repeat_index.dir`, and would {instead}"
        yield rule("dapu-index-dir", index.at("dir"), message, f"remove it, {OR_SWITCH}")
    for repeat in fetch.repeats:
        yield from list(unencoded_values(fetch, repeat.params, repeat.where))[:1]


def unencoded_values(fetch: RestApi, params: dict[str, object], where: Position) -> Iterator[Finding]:
    path = fetch.request.path.value
    for name, value in params.items():
        # dapu's HTTP library encodes spaces and accents itself, but not what has a meaning in a URL.
        if isinstance(value, str) and re.search(r"[/?#&+%]|^\.\.?$", value):
            used = re.search(rf"\{{\{{\s*{re.escape(name)}\s*\}}\}}", path)
            if used and ("?" in path[: used.start()] or re.search(r"[/?#%]|^\.\.?$", value)):
                message = f"dapu would put `{name}` in the URL unencoded, where it should be {quote(value, safe='')}"
                remedy = f"write {{{{ {name} | urlencode }}}}, or {{{{ {name} | safe }}}} if that is meant"
                yield rule("dapu-unencoded", where, message, remedy)


def _load(load: JsonLoad) -> Iterator[Finding]:
    if "strategy" in load.source:
        yield _unsupported(load.source.at("strategy"), "`strategy`", "merge the rows")
    if load.columns and {column.name for column in load.columns} <= set(load.keys):
        message = "`pkcols` cover every column, so dapu would write invalid SQL, load no row and report success"
        yield rule("dapu-all-pkcols", load.source.at("pkcols"), message, f"add a column outside `pkcols`, {OR_SWITCH}")
    for column in load.columns:
        if column.type.is_array and column.type.name.removesuffix("[]") not in _ARRAY_TYPES:
            message = f"dapu lacks the array type `{column.type.name}`, and would fail the action"
            remedy = f"use text[], int[], decimal[], bool[] or jsonb, {OR_SWITCH}"
            yield rule("dapu-array-type", column.source.at("type"), message, remedy)
        written = column.source["name"].strip()
        if not written.startswith('"') and needs_quotes(column.name):
            message = f"dapu would put `{written}` in SQL unquoted, load no row and report success"
            yield rule("dapu-sql-name", column.where, message, f"write the name as '\"{written}\"'")


def needs_quotes(name: str) -> bool:
    return bool(_RESERVED.fullmatch(name)) or not re.fullmatch(r"[^\W\d][\w$]*", name)


def _versions(files: TaskFiles) -> Iterator[Finding]:
    versions, source = files.project.versions(files.task.id), files.task.source
    by_text = sorted(versions, key=lambda version: version.path.name)
    for by_number, by_name in zip(versions, by_text, strict=True):
        if by_number.number != by_name.number:
            message = f"dapu sorts by name, and would apply {by_name.path.name} before {by_number.path.name}"
            yield rule("dapu-version-order", Position(str(by_name.path)), message, "pad the numbers with zeros")
            break
    if versions and 0 < source.get("upgrade", 0) < versions[-1].number:
        message = f"dapu would not stop at {source['upgrade']}: it applies every file, up to {versions[-1].path.name}"
        yield rule("dapu-upgrade", source.at("upgrade"), message, "move the later files out of ver/")


def _sql(files: TaskFiles) -> Iterator[Finding]:
    queries = {fetch.repeat_sql for fetch in files.task.fetches}
    for file in task_sql_files(files):
        try:
            data = read_bytes(file.path)
        except Fault:  # missing-file reports it
            continue
        if data.startswith(jsontext.BOM):
            message = f"{os.path.basename(file.path)} starts with a BOM, which dapu would send to PostgreSQL as SQL"
            yield rule("dapu-bom", Position(str(file.path)), message, "save it as UTF-8 without a BOM")
        if file in queries and (found := re.search(rb"(?m)^(?:(?!--).)*?(\{\{target_\w+\}\})", data)):
            where = Position(str(file.path), data.count(b"\n", 0, found.start()) + 1)
            message = f"dapu does not fill {found[1].decode()} in `repeat_sql`, so the query would give no params"
            yield rule("dapu-repeat-sql", where, message, f"write the name out, {OR_SWITCH}")
