"""The model of a restapi action."""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Position
from pytest_haulwork.definitions.actions import Action, ActionOwner, Pointer, SqlFile, sql_files
from pytest_haulwork.definitions.pagination import Pagination, read_pagination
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


class RequestSpec(Struct, frozen=True):
    """An `api_source` or a login, merged with its alias."""

    api: str
    method: str
    url: Setting
    path: Setting
    params: Setting
    headers: tuple[Setting, ...]
    body: Setting
    timeout: tuple[float, float]
    retry: int
    source: Map
    alias: Map
    retry_on: frozenset[int] = frozenset()  # statuses to retry, beside the usual ones
    error_path: Setting | None = None
    format: str | None = None  # of the replies; None where Content-Type tells
    skip_status: frozenset[int] = frozenset()  # statuses that mean "no such record"
    runner: str = "dapu"  # the route's, so that a remedy names only keys that work there

    @property
    def is_under_dapu(self) -> bool:
        """Whether dapu runs the request's route."""
        return self.runner == "dapu"

    @property
    def where(self) -> Position:
        """The line of the request's `path`."""
        return self.path.where

    @property
    def has_own_authorization(self) -> bool:
        """Whether the action's own `headers`, and not just the alias's, have an Authorization header."""
        return any(name.lower() == "authorization" for name in self.source.child("headers"))

    @property
    def is_write(self) -> bool:
        """Whether the method is anything but GET, so that the request may change something."""
        return self.method != "GET"

    @property
    def reply_format(self) -> str | None:
        """The format that replies are read in, or None if Content-Type decides. dapu reads all as JSON."""
        return self.format or ("json" if self.is_under_dapu else None)

    @property
    def settings(self) -> tuple[Setting, ...]:
        """The parts that may hold templates and variables: the URL, path, params, headers and body."""
        return self.url, self.path, self.params, *self.headers, self.body

    @property
    def content_type(self) -> str:
        """The request's Content-Type header in lower case, or an empty text."""
        header = next((header for header in self.headers if header.key.lower() == "content-type"), None)
        return jsontext.as_text(header.value).lower() if header else ""


class Auth(Struct, frozen=True):
    """An alias's `auth`. `method` has one spelling for each method, and `login` is a session's request."""

    method: str
    source: Map
    login: RequestSpec | None
    token_path: str | None  # the JMESPath to the token in the reply to a session's login
    location: str | None  # `in`: where an API key or OAuth2's client credentials are sent
    token_header: str  # the header that takes the token from a login
    token_prefix: str  # the word before the token in that header

    @property
    def settings(self) -> tuple[Setting, ...]:
        """The values that the method uses, which may hold variables."""
        source = self.source
        keys = _AUTH_SETTINGS.get(self.method, tuple(source))  # a plugin's method may use any key
        given = [key for key in keys if key in source]
        return tuple(Setting(key, source[key], source.at(key), any_case=True, jinja=False) for key in given)


class Repeat(Struct, frozen=True):
    """The params for one request of a repeat."""

    params: dict[str, Any]
    where: Position


class ApiDocument(Struct, frozen=True):
    """An action's `openapi`, merged with its alias's."""

    file: str | None  # relative to `source.file`
    url: str | None
    operation_id: str | None
    validation: str  # warn, error or off
    source: Map  # the mapping that names the document

    @property
    def where(self) -> Position:
        """The line of the `openapi` mapping that names the document."""
        return self.source.at()

    @property
    def is_named(self) -> bool:
        """Whether `file` or `url` names a document."""
        return bool(self.file or self.url)


class RestApi(Action, frozen=True):
    """A restapi action, which sends one request or one for each repeat, and saves the replies."""

    request: RequestSpec
    auth: Auth
    records_path: str | None
    concurrency: int
    repeated: bool
    repeats: tuple[Repeat, ...]
    repeat_sql: SqlFile | None
    mapping: dict[str, int]
    output: Pointer | None  # the reply's file, or the index of a repeat
    override: bool
    continue_on_error: bool
    paging: Pagination | None
    document: ApiDocument | None

    @property
    def validation(self) -> str:
        """What a mismatch with the OpenAPI document does: warn, error or off."""
        if self.document and self.document.is_named:
            return self.document.validation
        return "off"

    def mapped_at(self, name: str) -> Position:
        """Return the position of a name in the `mapping` of `repeat_sql`."""
        return self.source.child("repeat_sql").child("mapping").at(name)

    @property
    def headers_read(self) -> list[str]:
        """The reply headers that decide where a read ends, and so must be recorded."""
        own = self.paging.headers if self.paging else []
        return [*own, "Content-Range"]

    @property
    def settings(self) -> tuple[Setting, ...]:
        """All that may hold templates and variables: in the request, in `auth` and in the login."""
        login = self.auth.login.settings if self.auth.login else ()
        return *self.request.settings, *self.auth.settings, *login


def read_restapi(number: int, source: Map, owner: ActionOwner) -> RestApi:
    """Return the model of a restapi action, merged with its alias in route.yaml."""
    api_source = source.child("api_source")
    repeat_sql = source.child("repeat_sql")
    index = source.child("repeat_index")
    request = _request(owner.route, api_source.get("api", ""), api_source)
    repeated = "repeat" in source or "repeat_sql" in source
    if repeated:
        output = owner.pointer(index, "unprocessed_files.json")
    else:
        output = owner.pointer(source.child("single_destination"))
    return RestApi(
        number,
        "restapi",
        source,
        request=request,
        auth=_auth(owner.route, request),
        records_path=api_source.get("records_path"),
        concurrency=int(api_source.get("concurrency", 1)),
        repeated=repeated,
        repeats=tuple(Repeat(item["params"], at) for item, at in source.entries("repeat") if "params" in item),
        repeat_sql=next(iter(sql_files(repeat_sql, "file", owner.folder)), None),
        mapping={name: int(number) for name, number in repeat_sql.child("mapping").items()},
        output=output,
        override=index.get("mode") == "override",
        continue_on_error=source.get("continue_on_error", False),
        paging=read_pagination(api_source.child("pagination")),
        document=_document(api_source.child("openapi"), request.alias.child("openapi")),
    )


def runner_of(route: Map) -> str:
    """Return who runs a route: `haulwork`, or by default `dapu`."""
    return "haulwork" if route.get("runner") == "haulwork" else "dapu"


def _request(route: Map, api: str, source: Map, *, inherits: bool = True) -> RequestSpec:
    alias = route.child(api)

    def holder_of(key: str) -> Map:
        may_inherit = inherits or key in ("timeout", "error_path")
        return alias if may_inherit and key not in source else source

    def setting(key: str, *, any_case: bool) -> Setting:
        return Setting(key, holder_of(key).get(key), holder_of(key).at(key), any_case)

    headers = {}
    for holder in (alias, source):
        listed = holder.child("headers")
        for name, value in listed.items():
            headers[name.lower()] = Setting(name, value, listed.at(name), any_case=holder is alias)
    error_path = setting("error_path", any_case=False)
    return RequestSpec(
        api,
        method=holder_of("method").get("method", "GET").upper(),
        url=Setting("url", alias.get("url", ""), alias.at("url"), any_case=True, jinja=False),
        path=Setting("path", source.get("path") or "", source.at("path")),
        params=setting("params", any_case=False),
        headers=tuple(header for header in headers.values() if header.value is not None),
        body=setting("body", any_case=True),
        timeout=_timeout(holder_of("timeout").get("timeout", 30)),
        retry=int(holder_of("retry").get("retry", 0)),
        source=source,
        alias=alias,
        runner=runner_of(route),
        retry_on=frozenset(int(status) for status, _ in holder_of("retry_on").entries("retry_on")),
        format=source.get("format"),
        skip_status=frozenset(int(status) for status, _ in source.entries("skip_status")),
        error_path=error_path if error_path.value else None,
    )


def _auth(route: Map, request: RequestSpec) -> Auth:
    source = request.alias.child("auth")
    method = source.get("method", "public").lower()
    login = None
    if method == "session":
        # The alias's method, params and body describe its data requests, not the login.
        keys = source.child("login")
        login = _request(route, keys.get("api", request.api), keys, inherits=False)
    return Auth(
        _AUTH_SYNONYMS.get(method, method),
        source,
        login,
        token_path=source.get("token_path"),
        location=source.get("in"),
        token_header=source.get("token_header", "Authorization"),
        token_prefix=source.get("token_prefix", "Bearer"),
    )


def _timeout(value: Any) -> tuple[float, float]:
    if isinstance(value, dict):
        return float(value.get("connect", 10)), float(value.get("read", 50))
    return float(value), float(value)


def _document(own: Map, inherited: Map) -> ApiDocument | None:
    """Merge an action's `openapi` with its alias's. An action may give only `operation_id` or `validation`."""
    stands_alone = "file" in own or "url" in own or not inherited
    source = own if stands_alone else inherited
    keys = {**source, **own}
    if not keys:
        return None
    return ApiDocument(
        file=keys.get("file"),
        url=keys.get("url"),
        operation_id=keys.get("operation_id"),
        validation=keys.get("validation", "warn") or "off",  # YAML 1.1 reads off as false
        source=source,
    )
