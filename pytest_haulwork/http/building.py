"""Building a request from an `api_source`: filling in its templates and its %VARIABLES%."""

import base64
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any
from urllib.parse import quote, quote_plus, unquote

from msgspec import Struct

from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Fault, Finding, Position, UnbuildableRequest
from pytest_haulwork.core.masking import LONG_ENOUGH, Secrets, excerpt, show
from pytest_haulwork.core.sensitive import names_a_secret
from pytest_haulwork.definitions.analysis.secrets import holds_secret, secrets_in_text
from pytest_haulwork.definitions.expressions.templates import Escape, Lookup, TemplateError, template
from pytest_haulwork.definitions.restapi import RequestSpec, RestApi, Setting
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.definitions.window import WINDOW_NAMES
from pytest_haulwork.http.messages import Request, encoded, in_query, origin_of, sendable, split_origin, with_query

FORM = "application/x-www-form-urlencoded"

_USER_INFO = re.compile(r"(?<=//)([^/?#:@]*)(?::([^/?#]*))?@")
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_UNFIT_FOR_HEADER = re.compile(r"[^\t -~\x80-\xff]")

_NAME_BEFORE = re.compile(r"([\w-]+)(?:=|\"\s*:\s*\")$")
_ENDS_BEFORE_PORT = re.compile(r"[^/]*//[^/]*:")


def basic_credentials(username: str, password: str) -> str:
    """Return the base64 text of basic auth. It is in Latin-1 where that fits, as requests sends it for dapu."""
    pair = f"{username}:{password}"
    charset = "latin-1" if max(pair) <= "\xff" else "utf-8"
    return base64.b64encode(pair.encode(charset)).decode()


def with_header(headers: dict[str, str], name: str, value: str, where: Position) -> dict[str, str]:
    """Return the headers with one set. Raises a Fault for a name or a value that cannot be sent."""
    if not _HEADER_NAME.fullmatch(name):
        raise Fault(where, f"`{excerpt(name)}` cannot be a header's name", "use letters, digits and -")
    value = value.strip(" \t")
    if _UNFIT_FOR_HEADER.search(value):
        message = f"the header `{name}` would hold a line break, or a character beyond Latin-1"
        raise UnbuildableRequest(where, message, "check the value for a trailing line break, or add `| urlencode`")
    others = {key: old for key, old in headers.items() if key.lower() != name.lower()}
    return others | {name: value}


def checked_url(url: str, where: Position) -> str:
    """Return the URL as it is. Raises Fault unless it has an HTTP scheme and a host."""
    try:
        origin_of(url)
    except ValueError as error:
        raise Fault(where, f"{excerpt(url)} is not a URL: {error}", "correct it, or its variable's value") from None
    return url


class RequestBuilder:
    """Fills in the templates and variables of one `api_source` or login."""

    def __init__(self, spec: RequestSpec, action: int, lookup: Lookup, is_login: bool = False) -> None:
        self._spec = spec
        self._action = action
        self._lookup = lookup
        self._is_login = is_login
        url = checked_url(self._text(spec.url, spec.url.value, {}).strip(), spec.url.where)
        self._headers = {}
        if user := _USER_INFO.search(url.partition("?")[0]):
            url = url.replace(user[0], "", 1)
            credentials = basic_credentials(unquote(user[1]), unquote(user[2] or ""))
            self._headers["Authorization"] = f"Basic {credentials}"
        self.base, _, self._base_query = url.partition("?")

    def build(self, values: Mapping[str, Any]) -> Request:
        """Return the request for one set of values: the window's, and a repeat's params."""
        spec = self._spec
        headers = self._headers
        for header in spec.headers:
            value = self._text(header, jsontext.as_text(header.value), values)
            headers = with_header(headers, header.key, value, header.where)
        if isinstance(spec.body.value, dict) and not spec.content_type:
            headers = headers | {"Content-Type": FORM}
        return Request(
            spec.method,
            self._url(values),
            headers,
            body=self._body(values),
            timeout=spec.timeout,
            api=spec.api,
            base=self.base,
            action=self._action,
            is_login=self._is_login,
            as_dapu=spec.is_under_dapu,
        )

    def _url(self, values: Mapping[str, Any]) -> str:
        spec = self._spec
        is_under_dapu = spec.is_under_dapu
        escape = partial(_in_url, unencoded=_left_by_dapu(spec.path.value) if is_under_dapu else "")
        path = self._text(spec.path, spec.path.value, values, escape)
        url = f"{self.base.rstrip('/')}/{path.lstrip('/')}" if path else self.base
        url = with_query(url, self._base_query)
        query = self._form(spec.params, values, quote_plus if is_under_dapu else in_query)
        # requests respells only escapes and dots. A value of `..` must not leave its place.
        if is_under_dapu and re.search(r"%|/\.", url + query) and "%2E" not in path:
            return _as_requests_spells(url, query)
        return sendable(with_query(url, query))

    def _body(self, values: Mapping[str, Any]) -> bytes | None:
        body = self._spec.body
        content_type = self._spec.content_type
        if body.value is None:
            return None
        if isinstance(body.value, str):
            escape: Escape = quote_plus if FORM in content_type else str
            if "json" in content_type:
                escape = _in_json
            return str(self._text(body, body.value, values, escape)).encode()
        if "json" in content_type:
            return jsontext.dumps(self._fill_in(body, values))
        return self._form(body, values, quote_plus).encode()

    def _form(self, setting: Setting, values: Mapping[str, Any], escape: Escape) -> str:
        if isinstance(setting.value, str):
            return str(self._text(setting, setting.value, values, escape))
        if not setting.value:
            return ""
        return encoded(self._fill_in(setting, values).items(), escape)

    def _fill_in(self, setting: Setting, values: Mapping[str, Any]) -> Any:
        def fill(leaf: Any) -> Any:
            return self._text(setting, leaf, values, None) if isinstance(leaf, str) else leaf

        return jsontext.map_leaves(fill, setting.value)

    def _variable(self, setting: Setting, escape: Escape, name: str) -> str:
        """Return a variable's value, escaped for where it stands.

        In a string body it stands as it is, as under dapu. In a path it may be several segments.
        """
        value = self._lookup(name)
        if setting is self._spec.body:
            return value
        if setting is self._spec.path and "?" not in setting.value.partition(f"%{name}%")[0]:
            return "/".join(map(escape, value.split("/")))
        return escape(value)

    def _text(self, setting: Setting, text: str, values: Mapping[str, Any], escape: Escape | None = str) -> Any:
        """Fill in one template. Without `escape`, a lone `{{ x }}` keeps its type."""
        try:
            parsed = template(text, setting.any_case, setting.jinja)
            if escape is None:
                return parsed.evaluate(values, self._lookup)
            return parsed.render(values, partial(self._variable, setting, escape), escape)
        except TemplateError as error:
            raise UnbuildableRequest(setting.where, f"cannot fill {show(text)}: {error}", error.remedy) from None


def _in_url(text: str, unencoded: str) -> str:
    return text.replace(".", "%2E") if text in (".", "..") else quote(text, safe=unencoded)


def _in_json(text: str) -> str:
    return jsontext.dumps(text).decode()[1:-1]


def _left_by_dapu(path: str) -> str:
    """Return the punctuation that stays unencoded in a path's values.

    dapu encodes none of it. We encode only what would change the URL's meaning.
    """
    address, _, query = path.partition("?")
    unencoded = "!$'()*,:;=@"
    if "{" not in address:
        unencoded += "/?"
    if not query:
        unencoded += "&+"
    return unencoded


def _as_requests_spells(url: str, query: str) -> str:
    from requests import PreparedRequest

    origin, target = split_origin(url)
    prepared = PreparedRequest()
    prepared.prepare_url(f"http://host{target}", query)
    return origin + prepared.path_url


class Use(Struct):
    """How a task uses a variable."""

    where: Position
    stand_in: str
    is_secret: bool = False

    @property
    def is_url(self) -> bool:
        """Whether the variable holds the start of a URL, with its host."""
        return self.stand_in.startswith("https://")


class Variables:
    """The values of one task's variables. Called with a name, it gives the value or a stand-in."""

    def __init__(self, task: Task, given: Callable[[str], str | None], secrets: Secrets) -> None:
        self.uses = uses_of(task.fetches)
        self._given = given
        self.values = {name: value for name in self.uses if (value := given(name)) is not None}
        for name in filter(self.is_masked, self.values):
            value = self.values[name]
            secrets.add(value.rstrip("/") if self.uses[name].is_url else value, f"%{name}%")
            for _, inner in secrets_in_text(value):
                secrets.add(inner)
            if self.uses[name].is_secret:
                secrets.add_credential(value)

    def is_masked(self, name: str) -> bool:
        """Return whether a variable's value is hidden in output: it is a secret, or long enough to be one."""
        return self.uses[name].is_secret or len(self.values[name]) >= LONG_ENOUGH

    def __call__(self, name: str) -> str:
        if name in self.values:
            return self.values[name]
        if name in self.uses:
            return self.uses[name].stand_in
        return self._given(name) or stand_in_for(name)

    def missing(self, fetches: list[RestApi]) -> list[Finding]:
        """Return a finding for each variable that is not set.

        An empty secret counts too, since CI systems give an empty text for a secret that is not set.
        """
        findings = []
        for name, use in uses_of(fetches).items():
            if name not in self.values:
                findings.append(Finding(use.where, f"the variable {name} is not set", f"export {name}"))
            elif not self.values[name] and (use.is_secret or use.is_url):
                findings.append(Finding(use.where, f"the variable {name} is empty", f"export {name}"))
        return findings


def stand_in_for(name: str) -> str:
    """Return the value that a variable has in an offline run."""
    return f"stand-in-{name.lower().replace('_', '-').strip('-')}"


def uses_of(fetches: list[RestApi]) -> dict[str, Use]:
    """Return how these actions use each of their variables, by its name."""
    uses: dict[str, Use] = {}
    for fetch in fetches:
        for setting in fetch.settings:
            _note_uses(setting, uses)
    return uses


def _note_uses(setting: Setting, uses: dict[str, Use]) -> None:
    for key, text, where in setting.texts():
        if "%" not in text:
            continue
        for name in template(text, setting.any_case, setting.jinja).variables:
            use = uses.setdefault(name, Use(where, stand_in_for(name)))
            before, _, after = text.partition(f"%{name}%")
            named = _NAME_BEFORE.search(before)
            fills_a_secret = holds_secret(key, setting) or bool(named and names_a_secret(named[1]))
            use.is_secret |= fills_a_secret or names_a_secret(name)
            # A stand-in must make a valid URL, also where the variable is the scheme, the whole origin or the port.
            is_in_url = key in ("url", "token_url") and not setting.jinja
            if is_in_url and not before:
                use.stand_in = "https" if after.startswith(":/") else f"https://{stand_in_for(name)}.invalid"
            elif is_in_url and _ENDS_BEFORE_PORT.fullmatch(before) and "@" not in text:
                use.stand_in = "443"


def uses_window(task: Task) -> bool:
    """Return whether any request depends on the window, also through its login or its `repeat_sql`."""
    from pytest_haulwork.definitions.analysis.windowuse import names_in_request

    if any(map(names_in_request, task.fetches)):
        return True
    logins = [fetch.auth.login for fetch in task.fetches if fetch.auth.login]
    names: set[str] = set()
    for setting in (setting for login in logins for setting in login.settings):
        for _, text, _ in setting.texts():
            names.update(template(text, setting.any_case, setting.jinja).names)
    return not names.isdisjoint(WINDOW_NAMES)
