"""The built-in auth methods, and the base class of a plugin's."""

import threading
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import quote_plus

from msgspec import Struct
from msgspec.structs import replace

from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Fault, RequestFault
from pytest_haulwork.core.masking import Secrets, names_a_secret
from pytest_haulwork.definitions.actions.restapi import RestApi
from pytest_haulwork.definitions.paths import SEARCH_ERRORS, json_path
from pytest_haulwork.definitions.templates import Lookup
from pytest_haulwork.http.building import FORM, RequestBuilder, basic_credentials, checked_url, with_header
from pytest_haulwork.http.messages import Reply, Request, encoded, with_params


class AuthContext(Struct):
    fetch: RestApi
    settings: dict[str, Any]  # the alias's `auth`, with variables filled in
    secrets: Secrets  # add every token that is obtained
    send: Callable[[Request], Reply]  # for logins: retries, and raises unless the reply is 2xx
    lookup: Lookup
    window: Mapping[str, str]


class Authenticator:
    """One is made for each action. With `concurrency`, several threads call it."""

    def __init__(self, context: AuthContext) -> None:
        self.context = context

    def sign(self, request: Request) -> Request:
        """Called before every attempt that goes to the alias's origin."""
        return request

    def saw(self, request: Request, reply: Reply) -> None:
        """Called with every reply to a signed request or a login."""

    def renew(self, refused: Request) -> bool:
        """Called after a 401. True sends the request once more."""
        return False

    def with_header(self, request: Request, name: str, value: str) -> Request:
        return replace(request, headers=with_header(request.headers, name, value, self.context.fetch.auth.source.at()))


AuthFactory = Callable[[AuthContext], Authenticator]


class Basic(Authenticator):
    def sign(self, request: Request) -> Request:
        credentials = basic_credentials(self.context.settings["username"], self.context.settings["password"])
        self.context.secrets.add(credentials)
        return self.with_header(request, "Authorization", f"Basic {credentials}")


class Bearer(Authenticator):
    def sign(self, request: Request) -> Request:
        if "authorization" in map(str.lower, self.context.fetch.request.source.child("headers")):
            return request  # the action's own header wins, as under dapu
        return self.with_header(request, "Authorization", f"Bearer {self.context.settings['token']}")


class ApiKey(Authenticator):
    def sign(self, request: Request) -> Request:
        name, value = self.context.settings["name"], self.context.settings["value"]
        if self.context.fetch.auth.source.get("in") != "query":
            return self.with_header(request, name, value)
        has_it = request.query.get(name) == [value]  # a next URL often does
        return request if has_it else replace(request, url=with_params(request.url, {name: value}))


class _Login(Authenticator):
    """Logs in before the first request, and again after a 401, unless the last renewal helped no request."""

    def __init__(self, context: AuthContext) -> None:
        super().__init__(context)
        self._lock = threading.RLock()
        self._signed_after = threading.local()
        self._logins = 0
        self._worked = False
        self._failure: Fault | None = None
        self._token: str | None = None

    def log_in(self) -> str | None:
        """Gives the bearer token, if there is one."""
        raise NotImplementedError

    def sign(self, request: Request) -> Request:
        if request.is_login:
            return request
        with self._lock:
            if not self._logins:
                self._log_in()
            self._signed_after.logins = self._logins
            return self.with_header(request, "Authorization", f"Bearer {self._token}") if self._token else request

    def saw(self, request: Request, reply: Reply) -> None:
        self._worked |= reply.ok and not request.is_login and self._signed_after.logins == self._logins

    def renew(self, refused: Request) -> bool:
        with self._lock:
            if self._signed_after.logins == self._logins:  # else another thread has logged in since
                if self._logins > 1 and not self._worked:
                    return False
                self._log_in()
            return True

    def _log_in(self) -> None:
        """A failed login is not one param's failure, and repeating it could lock the account."""
        try:
            if self._failure is None:
                self._token = self.log_in()
                self._logins, self._worked = self._logins + 1, False
                return
        except RequestFault as fault:
            finding = fault.findings[0]
            where = self.context.fetch.auth.source.at()
            self._failure = Fault(where, f"the login failed: {finding.message}", finding.remedy, *finding.details)
        raise Fault.of(self._failure.findings)

    def token_from(self, request: Request, path: str) -> str:
        reply = self.context.send(request)
        try:
            token = json_path(path).search(reply.json)
        except SEARCH_ERRORS:
            token = None
        if not token or isinstance(token, dict | list | bool):
            # The reply is not shown: it may hold the token under another name.
            message = f"the reply to {request} holds no token at `{path}`"
            raise RequestFault(self.context.fetch.where, message, "check `token_path` and the login's URL")
        self.context.secrets.add(token)
        for key, value in jsontext.leaves(reply.json):
            if isinstance(value, str) and names_a_secret(key):
                self.context.secrets.add(value)
        return jsontext.as_text(token)


class OAuth2(_Login):
    def log_in(self) -> str:
        settings, fetch = self.context.settings, self.context.fetch
        url = checked_url(settings["token_url"], fetch.auth.source.at("token_url"))
        scope = settings.get("scope")
        form = {"grant_type": "client_credentials", "scope": " ".join(scope) if isinstance(scope, list) else scope}
        headers = {"Content-Type": FORM, "Accept": "application/json"}
        client = {key: settings[key] for key in ("client_id", "client_secret")}
        if fetch.auth.source.get("in") == "header":
            credentials = basic_credentials(*map(quote_plus, client.values()))  # encoded first: RFC 6749, 2.3.1
            self.context.secrets.add(credentials)
            headers["Authorization"] = f"Basic {credentials}"
        else:
            form |= client
        base = RequestBuilder(fetch.request, fetch.number, self.context.lookup).base
        body = encoded(form.items()).encode()
        login = Request("POST", url, headers, body, fetch.request.timeout, fetch.request.api, base, fetch.number, True)
        return self.token_from(login, "access_token")


class SessionLogin(_Login):
    def __init__(self, context: AuthContext) -> None:
        from pytest_haulwork.http.cookies import Cookies

        super().__init__(context)
        self._cookies = Cookies()

    def log_in(self) -> str | None:
        fetch = self.context.fetch
        assert fetch.auth.login
        login = RequestBuilder(fetch.auth.login, fetch.number, self.context.lookup, True).build(self.context.window)
        if path := fetch.auth.source.get("token_path"):
            return self.token_from(login, path)
        self.context.send(login)
        return None

    def sign(self, request: Request) -> Request:
        request = super().sign(request)
        cookies = self._cookies.header_for(request)
        if not cookies:
            return request
        return self.with_header(request, "Cookie", "; ".join(filter(None, [request.header("Cookie"), cookies])))

    def saw(self, request: Request, reply: Reply) -> None:
        super().saw(request, reply)
        self._cookies.keep(request, reply)


BUILT_IN: dict[str, type[Authenticator]] = {
    "none": Authenticator,
    "basic": Basic,
    "bearer": Bearer,
    "api_key": ApiKey,
    "oauth2": OAuth2,
    "session": SessionLogin,
}
