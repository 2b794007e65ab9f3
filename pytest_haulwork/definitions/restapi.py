"""The model of a restapi action."""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Position
from pytest_haulwork.definitions.actions import Action, ActionOwner, sql_files
from pytest_haulwork.definitions.pagination import read_pagination
from pytest_haulwork.definitions.yamlfile import Map

_AUTH_SYNONYMS = {"public": "none", "token": "bearer", "bearer_token": "bearer"}
_AUTH_SETTINGS = {
    "none": (),
    "basic": ("username", "password"),
    "bearer": ("token",),
    "api_key": ("name", "value"),
    "oauth2": ("token_url", "client_id", "client_secret", "scope", "refresh_token"),
    "session": (),
}


class Setting(Struct, frozen=True):
    """A value that may hold templates and variables."""

    key: str
    value: Any
    where: Position
    any_case: bool = False  # whether a lower-case %name% is a variable here
    jinja: bool = True

    def texts(self) -> Iterator[tuple[str, str, Position]]:
        """Yield each text inside the value, with its nearest key and its line."""
        pending = [(self.key, self.value, self.where)]
        while pending:
            key, value, where = pending.pop()
            if isinstance(value, str):
                yield key, value, where
            elif isinstance(value, Map):
                pending += [(name, item, value.at(name)) for name, item in reversed(value.items())]
            elif isinstance(value, list):
                pending += [(key, item, where) for item in reversed(value)]


class RequestSpec:
    """An `api_source` or a login, merged with its alias in route.yaml."""

    def __init__(self, route: Map, api: str, source: Map, *, is_login: bool = False) -> None:
        alias = route.child(api)

        def holder_of(key: str) -> Map:
            # The alias's method, params and body describe its data requests, not the login.
            may_inherit = not is_login or key in ("timeout", "error_path")
            return alias if may_inherit and key not in source else source

        def setting(key: str, *, any_case: bool = False) -> Setting:
            return Setting(key, holder_of(key).get(key), holder_of(key).at(key), any_case)

        self.api = api
        self.source = source
        self.alias = alias
        self.where = source.at("path")
        self.runner = runner_of(route)  # so that a remedy names only keys that work there
        self.is_under_dapu = self.runner == "dapu"
        self.method: str = holder_of("method").get("method", "GET").upper()
        self.is_write = self.method != "GET"

        self.url = Setting("url", alias.get("url", ""), alias.at("url"), any_case=True, jinja=False)
        self.path = Setting("path", source.get("path") or "", self.where)
        self.params = setting("params")
        self.headers = _headers(alias, source)
        self.body = setting("body", any_case=True)
        self.settings = (self.url, self.path, self.params, *self.headers, self.body)

        self.timeout = _timeout(holder_of("timeout").get("timeout", 30))
        self.retry = int(holder_of("retry").get("retry", 0))
        self.retry_on = frozenset(int(status) for status, _ in holder_of("retry_on").entries("retry_on"))
        self.skip_status = frozenset(int(status) for status, _ in source.entries("skip_status"))
        error_path = setting("error_path")
        self.error_path = error_path if error_path.value else None
        self.format: str | None = source.get("format")  # of the replies, as written

    @property
    def reply_format(self) -> str | None:
        """The format that replies are read in, or None if Content-Type decides. dapu reads all as JSON."""
        return self.format or ("json" if self.is_under_dapu else None)

    @property
    def has_own_authorization(self) -> bool:
        """Whether the action's own `headers`, and not just the alias's, have an Authorization header."""
        return any(name.lower() == "authorization" for name in self.source.child("headers"))

    @property
    def content_type(self) -> str:
        """The request's Content-Type header in lower case, or an empty text."""
        header = next((header for header in self.headers if header.key.lower() == "content-type"), None)
        return jsontext.as_text(header.value).lower() if header else ""


def runner_of(route: Map) -> str:
    """Return who runs a route: `haulwork`, or by default `dapu`."""
    return "haulwork" if route.get("runner") == "haulwork" else "dapu"


def _headers(alias: Map, source: Map) -> tuple[Setting, ...]:
    """Merge a request's headers with its alias's. A null removes one."""
    headers = {}
    for holder in (alias, source):
        listed = holder.child("headers")
        for name, value in listed.items():
            headers[name.lower()] = Setting(name, value, listed.at(name), any_case=holder is alias)
    return tuple(header for header in headers.values() if header.value is not None)


def _timeout(value: Any) -> tuple[float, float]:
    if isinstance(value, dict):
        return float(value.get("connect", 10)), float(value.get("read", 50))
    return float(value), float(value)


class Auth:
    """The `auth` of a request's alias. `settings` are the values that its method uses."""

    def __init__(self, route: Map, request: RequestSpec) -> None:
        source = request.alias.child("auth")
        self.source = source
        spelling: str = source.get("method", "public").lower()
        self.method = _AUTH_SYNONYMS.get(spelling, spelling)
        keys = _AUTH_SETTINGS.get(self.method, tuple(source))  # a plugin's method may use any key
        given = [key for key in keys if key in source]
        self.settings = tuple(Setting(key, source[key], source.at(key), any_case=True, jinja=False) for key in given)
        self.location: str | None = source.get("in")  # where an API key or OAuth2's client credentials are sent

        self.login: RequestSpec | None = None
        if self.method == "session":
            login = source.child("login")
            self.login = RequestSpec(route, login.get("api", request.api), login, is_login=True)
        self.token_path: str | None = source.get("token_path")  # the JMESPath to the token in the login's reply
        self.token_header: str = source.get("token_header", "Authorization")
        self.token_prefix: str = source.get("token_prefix", "Bearer")


class ApiDocument:
    """An action's `openapi`, merged with its alias's. An action may give only `operation_id` or `validation`."""

    def __init__(self, own: Map, inherited: Map) -> None:
        stands_alone = "file" in own or "url" in own or not inherited
        self.source = own if stands_alone else inherited  # the mapping that names the document
        self.where = self.source.at()
        keys = {**self.source, **own}
        self.file: str | None = keys.get("file")  # relative to `source.file`
        self.url: str | None = keys.get("url")
        self.is_named = bool(self.file or self.url)
        self.operation_id: str | None = keys.get("operation_id")
        self.validation: str = keys.get("validation", "warn") or "off"  # YAML 1.1 reads off as false


class Repeat(Struct, frozen=True):
    """The params for one request of a repeat."""

    params: dict[str, Any]
    where: Position


class RestApi(Action):
    """A restapi action, which sends one request or one for each repeat, and saves the replies."""

    def __init__(self, number: int, source: Map, owner: ActionOwner) -> None:
        super().__init__(number, source)
        api_source = source.child("api_source")
        self.request = RequestSpec(owner.route, api_source.get("api", ""), api_source)
        self.auth = Auth(owner.route, self.request)
        login = self.auth.login.settings if self.auth.login else ()
        self.settings = (*self.request.settings, *self.auth.settings, *login)
        self.records_path: str | None = api_source.get("records_path")
        self.paging = read_pagination(api_source.child("pagination"))

        own = api_source.child("openapi")
        inherited = self.request.alias.child("openapi")
        self.document = ApiDocument(own, inherited) if own or inherited else None
        # What a mismatch with the document does: warn, error or off.
        self.validation = self.document.validation if self.document and self.document.is_named else "off"

        repeat_sql = source.child("repeat_sql")
        index = source.child("repeat_index")
        self.repeated = "repeat" in source or "repeat_sql" in source
        self.repeats = tuple(Repeat(item["params"], at) for item, at in source.entries("repeat") if "params" in item)
        self.repeat_sql = next(iter(sql_files(repeat_sql, "file", owner.folder)), None)
        self.mapping = {name: int(column) for name, column in repeat_sql.child("mapping").items()}
        self.concurrency = int(api_source.get("concurrency", 1))
        self.continue_on_error: bool = source.get("continue_on_error", False)
        self.override = index.get("mode") == "override"
        if self.repeated:
            self.output = owner.pointer(index, "unprocessed_files.json")
        else:
            self.output = owner.pointer(source.child("single_destination"))

    def mapped_at(self, name: str) -> Position:
        """Return the position of a name in the `mapping` of `repeat_sql`."""
        return self.source.child("repeat_sql").child("mapping").at(name)

    @property
    def headers_read(self) -> list[str]:
        """The reply headers that decide where a read ends, and so must be recorded."""
        marks = self.paging.marks if self.paging else []
        return [*(mark.name for mark in marks if mark.is_header), "Content-Range"]
