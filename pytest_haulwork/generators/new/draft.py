"""A new task's route and request. A secret in its URL, headers or body becomes a variable, and so reaches no file."""

import os
import re
from textwrap import indent
from typing import Any
from urllib.parse import quote, unquote, unquote_plus

import yaml

from pytest_haulwork import HaulworkError
from pytest_haulwork.contracts.schemas.fields import snake_case
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import short_path
from pytest_haulwork.core.masking import LONG_ENOUGH, without_scheme
from pytest_haulwork.core.sensitive import credentials_in, names_a_secret
from pytest_haulwork.core.textfiles import read_bytes
from pytest_haulwork.definitions.expressions.templates import template
from pytest_haulwork.definitions.keys import ROUTE_SCALARS
from pytest_haulwork.definitions.project import Project
from pytest_haulwork.definitions.restapi import runner_of
from pytest_haulwork.definitions.schemacheck.validation import check_file
from pytest_haulwork.definitions.task import DEFINITION_FILE, TEST_FILE
from pytest_haulwork.definitions.taskid import TaskId
from pytest_haulwork.definitions.yamledit import as_written
from pytest_haulwork.definitions.yamlfile import Map
from pytest_haulwork.generators.trials import Edits
from pytest_haulwork.http.messages import origin_of, split_origin

_RETRIES = 2
_KEY_ORDER = (
    *("api", "path", "method", "params", "headers", "body"),
    *("format", "retry", "openapi", "records_path", "pagination"),
)

Keys = dict[str, Any]

_LEADING_VARIABLE = re.compile(r"%[A-Z_][A-Z0-9_]*%")


class Draft:
    """A new task as it takes shape: its route, its request, and what the user should be told of it."""

    def __init__(self, project: Project, task_id: str, edits: Edits) -> None:
        """Raises HaulworkError where no task of this name can be made."""
        other_tasks = project.task_ids if project.routes.is_dir() else []
        _check_name(project, task_id, other_tasks)
        self.project = project
        self.edits = edits
        self.task_id = task_id
        self.name = TaskId.parse(task_id)
        self.folder = project.folder_of(task_id)
        self.route_file = project.routes / self.name.route / "route.yaml"
        self.source: dict[str, Any] = {"retry": _RETRIES}  # the keys of `api_source`
        self.auth: dict[str, Any] | None = None
        self.variables: dict[str, str] = {}  # the secrets of the request, by the names that stand for them in the files
        self.notes: list[str] = []  # what was guessed
        self.doubts: list[str] = []  # what could not be told, and keeps the task from being whole
        self.is_usable = True  # whether it loads a table, and leaves out no record that the API shows
        self._todo = ""  # what a comment in the task's file says is left
        self._new_alias: dict[str, Any] | None = None
        self._route_text = ""
        self._route: dict[str, Any] = {}
        self.aliases: dict[str, Map] = {}  # those that the route has already
        self.is_under_dapu = False  # if so, it may use only the keys that dapu knows
        if self.route_file.exists():
            self._read_route()
        elif any(TaskId.parse(other).route == self.name.route for other in other_tasks):
            self.is_under_dapu = True  # like the tasks that are there, which a new `runner` would take from dapu
        else:
            self._route_text = "runner: haulwork\n"

    @property
    def nouns(self) -> list[str]:
        """What the task and its request may call the records."""
        return [self.name.table, *re.findall(r"[^\W\d]\w*", self.source["path"].partition("?")[0])[-2:]]

    def add_alias(self, url: str, auth: dict[str, Any] | None) -> None:
        """Send the request through a new alias, which is named after the route."""
        name = self.name.route.replace("-", "_")
        taken = {*self._route, *ROUTE_SCALARS}
        numbered = (f"{name}_{number}" for number in range(2, len(taken) + 3))
        self.source["api"] = next(free for free in (name, *numbered) if free not in taken)
        self.auth = auth
        self._new_alias = {"url": url, "auth": auth} if auth else {"url": url}

    def add_param(self, name: str, value: Any) -> None:
        """Add a param to the request. An action's params replace the alias's, so those are copied too."""
        inherited = self._route.get(self.source["api"], {}).get("params")
        params = self.source.setdefault("params", dict(inherited) if isinstance(inherited, dict) else {})
        params[name] = value

    def add_header(self, name: str, value: str, *, is_shared: bool = False) -> None:
        """Set a header of the request. One that `is_shared` goes into a new alias, where it serves later tasks too."""
        holder = self._new_alias if is_shared and self._new_alias else self.source
        others = {known: old for known, old in holder.get("headers", {}).items() if known.lower() != name.lower()}
        holder["headers"] = others | {name: value}

    def doubt_paging(self, reason: str) -> None:
        """Note that the API has more pages, and that the task does not ask for them."""
        if self.is_under_dapu:
            doubt = "the API has pages, and dapu loads only the first: use `repeat`, or set `runner: haulwork`."
        else:
            doubt = f"the paging could not be worked out, since {reason}."
            doubt += "\nAdd `pagination` to `api_source`, with the params that the API's documentation names."
        doubt += "\nUntil then, a real reply that shows a next page fails with `paging-cut-short`."
        self.doubts.append(f"{doubt} If one page is all that you want, add that rule to `ignore`.")
        self._todo = "This reads only the first page."

    def doubt_records(self, reason: str) -> None:
        """Note that the records were not found, so that the task only fetches."""
        key = "`extract` in a json action" if self.is_under_dapu else "`records_path` in `api_source`"
        self.doubts.append(
            f"the records could not be found, since {reason}. So the task only fetches.\n"
            f"Set {key}, or change the request.\n"
            f"Once there is a recording or a schema, `haulwork infer {self.task_id} --write` adds the table."
        )
        self.is_usable = False
        self._todo = "This only fetches, and loads nothing."

    def variable_for(self, word: str) -> str:
        """Return the name of an environment variable for this route."""
        route = snake_case(self.name.route)
        words = f"{route}_{snake_case(word).removeprefix(f'{route}_')}"
        name = re.sub(r"[^a-z0-9]+", "_", words).strip("_").upper()
        return name if name[:1].isalpha() else f"API_{name}"

    def write(self, load: str = "") -> None:
        """Write the task's definition, and any new alias. `load` is the text of the json action."""
        if self._new_alias:
            self.edits.write(self.route_file, self._with_alias(self._new_alias))
        lines = ["do: restapi", "api_source:"]
        lines += [f"  {key}: {as_written(self.source[key])}" for key in _KEY_ORDER if self.source.get(key)]
        lines.append(f"single_destination: {as_written({'file': f'{self.name.table}.json'})}")
        items = [f"  - {indent(action, '    ').lstrip()}\n" for action in ("\n".join(lines), load) if action]
        comment = f"# TODO: {self._todo}\n" if self._todo else ""
        self.edits.write(self.folder / DEFINITION_FILE, f"{comment}actions:\n" + "\n".join(items))

    def _read_route(self) -> None:
        checked = check_file(self.route_file, "route")
        if not checked.whole:
            raise HaulworkError("\n".join(["correct these first:", *map(str, checked.findings)]))
        self._route = checked.content
        self.aliases = {name: keys for name, keys in self._route.items() if isinstance(keys, Map) and "url" in keys}
        self._route_text = read_bytes(self.route_file).decode()
        self.is_under_dapu = runner_of(checked.content) == "dapu"

    def _with_alias(self, keys: dict[str, Any]) -> str:
        """The route's text with one more alias. What was there stays as it is."""
        text = self._route_text
        name = as_written(self.source["api"])
        top = yaml.compose(text, yaml.SafeLoader)
        if isinstance(top, yaml.MappingNode) and top.flow_style:
            start = text.index("{", top.start_mark.index) + 1
            return f"{text[:start]}{name}: {as_written(keys)}, {text[start:]}"
        if top is not None and not isinstance(top, yaml.MappingNode):
            raise HaulworkError(f"{short_path(self.route_file)} holds no keys: empty it, or delete it")
        lines = [f"{name}:", *(f"  {key}: {as_written(value)}" for key, value in keys.items())]
        addition = indent("\n".join(lines), " " * top.start_mark.column if top else "") + "\n"
        if text.strip():
            addition = ("\n" if text.endswith("\n") else "\n\n") + addition
        return text + addition.replace("\n", "\r\n" if "\r\n" in text else "\n")


def _check_name(project: Project, task_id: str, other_tasks: list[str]) -> None:
    if not re.fullmatch(r"[\w-]+(\.[^\W\d]\w*){2}", task_id) or task_id != task_id.lower():
        form = "ROUTE.SCHEMA.TABLE, in lower-case letters, digits and _"
        raise HaulworkError(f"name the task {form}, as in shop.raw.orders")
    folder = project.folder_of(task_id)
    if project.has_task(task_id):
        raise HaulworkError(f"the task {task_id} exists: choose another name, or see `haulwork infer {task_id}`")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise HaulworkError(f"{short_path(folder)} exists and is not empty: choose another name, or remove it")
    table = TaskId.parse(task_id).table_name
    for other in other_tasks:
        if TaskId.parse(other).table_name == table:
            raise HaulworkError(f"the task {other} loads {table} already: choose another schema or table")


def bearer(variable: str) -> Keys:
    """Return the `auth` that sends a variable's value as a bearer token."""
    return {"method": "bearer", "token": f"%{variable}%"}


def set_address(draft: Draft, url: str, auth: Keys | None, usual_auth: Keys | None = None, base: str = "") -> None:
    """Fill in where the draft's request goes.

    `auth` is the user's choice. A new alias otherwise gets `usual_auth`, and its URL is `base` or else the origin.
    """
    location, _, query = url.strip().partition("#")[0].partition("?")
    origin, path = _split(location)
    origin, basic = _without_user(draft, origin)
    auth = auth or basic
    name, path = _existing_alias(draft, origin, path, auth)
    path = _without_secrets(draft, path)
    params, spelled_out = _params(draft, query)
    if name is None:
        auth = auth or _key_among(params) or usual_auth
        prefix = _without_secrets(draft, _split(base)[1]) if base else ""
        path = path.removeprefix(prefix)
        draft.add_alias(origin + prefix, auth)
    else:
        _use_alias(draft, name, params)
    draft.source["path"] = "?".join(filter(None, [path or "/" * bool(spelled_out), spelled_out]))
    for key, value in params.items():
        draft.add_param(key, value)


def document_url(draft: Draft, url: str) -> str:
    """Return the URL of an OpenAPI document as a file may hold it. A user and a password are never sent for one."""
    location, _, query = url.partition("#")[0].partition("?")
    pairs = []
    for pair in filter(None, query.split("&")):
        name, _, value = pair.partition("=")
        is_secret = _is_secret(unquote_plus(name), unquote_plus(value))
        pairs.append(f"{name}={_variable(draft, name, value)}" if is_secret else pair)
    location = re.sub(r"(?<=//)[^/]*@", "", location, count=1)
    return _without_secrets(draft, f"{location}?{'&'.join(pairs)}" if pairs else location)


def set_header(draft: Draft, name: str, value: str) -> None:
    """Add a header to the draft's request. A scheme such as `Bearer` stays before the variable of its secret."""
    credential = without_scheme(value)
    if _is_secret(name, credential) and not _is_filled_later(value):
        word = "token" if name.lower() == "authorization" else name.lower().removeprefix("x-")
        value = value.removesuffix(credential) + _variable(draft, word, credential)
    value = _without_secrets(draft, value)
    draft.add_header(name, value, is_shared=bool(_LEADING_VARIABLE.search(value)))


def set_json_body(draft: Draft, body: Any) -> None:
    """Make the draft's request a POST of this JSON value."""
    draft.source["method"] = "POST"
    draft.add_header("Content-Type", "application/json")
    draft.add_header("Accept", "application/json")
    body = _value_without_secrets(draft, "", body)
    text = jsontext.one_line(body)
    # In a body, a search for `%kettle%` would be a variable. JSON's own escape keeps it text.
    escaped = re.sub(r"(%[A-Z_][A-Z0-9_]*%)|%(?=\w+%)", lambda found: found[1] or r"\u0025", text)
    may_be_mapping = isinstance(body, dict) and body and escaped == text and not draft.is_under_dapu
    draft.source["body"] = body if may_be_mapping else escaped
    draft.edits.write(draft.folder / TEST_FILE, "live:\n  allow: [POST]\n")
    draft.notes.append(f"The POST is assumed to change nothing, so {TEST_FILE} lets live tests send it.")


def _value_without_secrets(draft: Draft, name: str, value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _value_without_secrets(draft, key, inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_value_without_secrets(draft, name, item) for item in value]
    if not isinstance(value, str) or _is_filled_later(value):
        return value
    return _variable(draft, name, value) if _is_secret(name, value) else _without_secrets(draft, value)


def _split(location: str) -> tuple[str, str]:
    if variable := _LEADING_VARIABLE.match(location):
        return variable[0], location[variable.end() :]
    origin, path = split_origin(location)
    try:
        origin_of(origin)
    except ValueError:
        raise HaulworkError("give a whole URL, which starts with http:// or https:// and a host") from None
    return origin, path


def _without_user(draft: Draft, origin: str) -> tuple[str, Keys | None]:
    scheme, _, authority = origin.partition("://")
    user, has_user, host = authority.rpartition("@")
    if not has_user:
        return origin, None
    name, _, password = user.partition(":")
    auth = {"method": "basic", "username": _variable(draft, "user", unquote(name)), "password": ""}
    if password:
        auth["password"] = _variable(draft, "password", unquote(password))
    return f"{scheme}://{host}", auth


def _existing_alias(draft: Draft, origin: str, path: str, auth: Keys | None) -> tuple[str | None, str]:
    """The alias that covers most of the URL, and the rest of the path."""
    found: tuple[str | None, str] = None, path
    for name, alias in draft.aliases.items():
        rest = _rest_after(str(alias["url"]), origin, path)
        has_other_auth = auth is not None and not auth.items() - {("method", "bearer")} <= alias.child("auth").items()
        if rest is not None and not has_other_auth and (found[0] is None or len(rest) < len(found[1])):
            found = name, rest
    return found


def _rest_after(written: str, origin: str, path: str) -> str | None:
    """Return the path after an alias's URL, if that has the same origin: its credentials must go nowhere else."""
    written = written.partition("?")[0]
    filled = template(written, any_case=True, jinja=False).render({}, lambda name: os.environ.get(name, ""))
    for base in (written, filled):
        try:
            own_origin, own_path = _split(base.strip())
            is_same = own_origin == origin or origin_of(own_origin) == origin_of(origin)
        except (HaulworkError, ValueError):
            continue
        own_path = own_path.rstrip("/")
        if is_same and f"{path}/".startswith(f"{own_path}/"):
            return path.removeprefix(own_path)
    return None


def _use_alias(draft: Draft, name: str, params: Keys) -> None:
    alias = draft.aliases[name]
    draft.source["api"] = name
    draft.auth = alias.child("auth") or None
    draft.notes.append(f"The request uses the alias `{name}`{' and its auth' if alias.child('auth') else ''}.")
    if str(alias.get("method", "GET")).upper() != "GET":
        draft.source["method"] = "GET"
    if "retry" in alias and not draft.is_under_dapu:
        del draft.source["retry"]
    if alias.child("auth").get("in") == "query":
        key = str(params.pop(alias["auth"].get("name"), ""))
        draft.variables.pop(key.strip("%"), None)


def _params(draft: Draft, query: str) -> tuple[Keys, str]:
    """The query as `params`, and the part that must stay as it is spelled, since `params` would send another."""
    params: Keys = {}
    spelled_out = []
    for pair in filter(None, query.split("&")):
        written_name, has_value, written = pair.partition("=")
        name = unquote_plus(written_name)
        value = unquote_plus(written)
        if _is_filled_later(written):
            value = written
        elif _is_secret(name, value):
            value = _variable(draft, name, value)
        elif not has_value or _is_filled_later(value) or "\ufffd" in name + value or any(credentials_in(value)):
            spelled_out.append(_without_secrets(draft, pair))
            continue
        params.setdefault(name, []).append(value)
    return {name: values if len(values) > 1 else values[0] for name, values in params.items()}, "&".join(spelled_out)


def _is_filled_later(text: str) -> bool:
    return "{{" in text or "{%" in text or bool(template(text, any_case=False, jinja=False).variables)


def _is_secret(name: str, value: str) -> bool:
    if not value or (name.lower() == "key" and len(value) < LONG_ENOUGH):  # a project's key, or a sort key
        return False
    is_whole_credential = any(span == (0, len(value)) for span in credentials_in(value))
    return names_a_secret(name) or is_whole_credential or value in _secrets_of_the_shell().values()


def _key_among(params: Keys) -> Keys | None:
    """Move an API key from the params into `auth`. There it is also sent for each next URL, and serves later tasks."""
    keys = [name for name, value in params.items() if names_a_secret(name) and _LEADING_VARIABLE.fullmatch(str(value))]
    if len(keys) != 1:
        return None
    return {"method": "api_key", "in": "query", "name": keys[0], "value": params.pop(keys[0])}


def _without_secrets(draft: Draft, text: str) -> str:
    for name, value in _secrets_of_the_shell().items():
        for spelling in (value, quote(value, safe="")):
            text = text.replace(spelling, f"%{name}%")
    for start, end in sorted(set(credentials_in(text)), reverse=True):
        text = text[:start] + _variable(draft, "secret", unquote(text[start:end])) + text[end:]
    return text


def _variable(draft: Draft, word: str, value: str) -> str:
    """What stands for a secret in the files: the user's own variable if one holds it, or else a new one."""
    if _LEADING_VARIABLE.fullmatch(value):
        return value
    known = _secrets_of_the_shell() | draft.variables
    name = next((name for name in known if known[name] == value), None)
    if name is None:
        name = draft.variable_for(word)
        while draft.variables.get(name, os.environ.get(name, value)) != value:
            name += "_2"
        draft.variables[name] = value
    return f"%{name}%"


def _secrets_of_the_shell() -> dict[str, str]:
    secrets = {}
    for name, value in os.environ.items():
        is_a_path = os.path.isabs(value) and os.path.exists(value)  # as in PWD
        is_usable = _LEADING_VARIABLE.fullmatch(f"%{name}%") and len(value) >= LONG_ENOUGH
        if is_usable and names_a_secret(name) and not is_a_path:
            secrets[name] = value
    return secrets
