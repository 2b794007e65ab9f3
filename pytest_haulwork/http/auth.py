"""The built-in auth methods, and the base class of a plugin's."""

import hashlib
import os
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote_plus

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Fault, Finding, Position, RequestFault
from pytest_haulwork.core.folders import locked_folder, state_folder
from pytest_haulwork.core.masking import Secrets
from pytest_haulwork.core.process import is_in_ci
from pytest_haulwork.core.sensitive import names_a_secret
from pytest_haulwork.core.textfiles import replace_file
from pytest_haulwork.definitions.expressions.paths import SEARCH_ERRORS, json_path
from pytest_haulwork.definitions.expressions.templates import Lookup
from pytest_haulwork.definitions.restapi import RestApi
from pytest_haulwork.http.building import FORM, RequestBuilder, basic_credentials, checked_url, with_header
from pytest_haulwork.http.messages import Reply, Request, encoded, with_params
from pytest_haulwork.rules.codes import rule

Send = Callable[[Request], Reply]

_TOKEN_FORMAT = 1


class AuthContext(Struct):
    """What an auth method works with."""

    fetch: RestApi
    settings: dict[str, Any]  # the alias's `auth`, with variables filled in
    secrets: Secrets  # add every token that is obtained
    send: Send  # for logins: retries, and raises unless the reply is 2xx
    lookup: Lookup
    window: Mapping[str, str]
    report: Callable[[Finding], None] = lambda _: None
    keeps_tokens: bool = False  # in the state folder, which only a run against the real API may touch


class Authenticator:
    """Adds credentials to an action's requests. This base class adds none.

    One is made for each action. With `concurrency`, several threads call it.
    """

    refusal_hint = ""  # what else to check after a 401 or 403, beside the credentials

    def __init__(self, context: AuthContext) -> None:
        self.context = context

    def sign(self, request: Request) -> Request:
        """Return the request with its credentials. It is called before every attempt at the alias's origin."""
        return request

    def renew(self, refused: Request) -> bool:
        """Get new credentials after a 401, and return True to have the request sent once more."""
        return False

    def send_signed(self, request: Request, send: Send) -> Reply:
        """Sign and send one request. Each call of `send` counts as an attempt."""
        return send(self.sign(request))

    def with_header(self, request: Request, name: str, value: str) -> Request:
        """Return a copy of the request with that header set."""
        headers = with_header(request.headers, name, value, self.context.fetch.auth.source.at())
        return replace(request, headers=headers)


AuthFactory = Callable[[AuthContext], Authenticator]


class Basic(Authenticator):
    """`method: basic`: a user name and a password in `Authorization`."""

    def sign(self, request: Request) -> Request:
        credentials = basic_credentials(self.context.settings["username"], self.context.settings["password"])
        self.context.secrets.add(credentials)
        return self.with_header(request, "Authorization", f"Basic {credentials}")


class Bearer(Authenticator):
    """`method: bearer`: a fixed token in `Authorization`."""

    def sign(self, request: Request) -> Request:
        if self.context.fetch.request.has_own_authorization:
            return request  # the action's own header wins, as under dapu
        return self.with_header(request, "Authorization", f"Bearer {self.context.settings['token']}")


class ApiKey(Authenticator):
    """`method: api_key`: a key in a header or in the query."""

    def sign(self, request: Request) -> Request:
        name = self.context.settings["name"]
        value = self.context.settings["value"]
        if self.context.fetch.auth.location != "query":
            return self.with_header(request, name, value)
        if request.query.get(name) == [value]:  # a next URL often has it
            return request
        return replace(request, url=with_params(request.url, {name: value}))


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
        """Log in, and return the token if there is one."""
        raise NotImplementedError

    def sign(self, request: Request) -> Request:
        if request.is_login:
            return request
        with self._lock:
            if not self._logins:
                self._log_in()
            self._signed_after.logins = self._logins
            token = self._token
        if not token:
            return request
        auth = self.context.fetch.auth
        return self.with_header(request, auth.token_header, f"{auth.token_prefix} {token}")

    def send_signed(self, request: Request, send: Send) -> Reply:
        reply = super().send_signed(request, send)
        if reply.ok and not request.is_login and self._signed_after.logins == self._logins:
            self._worked = True
        return reply

    def renew(self, refused: Request) -> bool:
        with self._lock:
            if self._signed_after.logins == self._logins:  # else another thread has logged in since
                if self._logins > 1 and not self._worked:
                    return False
                self._log_in()
            return True

    def _log_in(self) -> None:
        """Log in, unless that has failed before: trying again for each param could lock the account."""
        try:
            if self._failure is None:
                self._token = self.log_in()
                self._logins += 1
                self._worked = False
                return
        except RequestFault as fault:
            finding = fault.findings[0]
            where = self.context.fetch.auth.source.at()
            self._failure = Fault(where, f"the login failed: {finding.message}", finding.remedy, *finding.details)
        raise Fault.of(self._failure.findings)

    def token_from(self, request: Request, reply: Reply, path: str) -> str:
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
    """`method: oauth2`: a token from the client's credentials, or from a refresh token."""

    def __init__(self, context: AuthContext) -> None:
        super().__init__(context)
        self._refresh_token: str | None = context.settings.get("refresh_token")

    def log_in(self) -> str:
        """Use the latest refresh token that any run has got, and keep the one that comes in its place."""
        if not (self._refresh_token and self.context.keeps_tokens):
            return self._ask_for_token()
        configured = self.context.settings["refresh_token"]
        where = self.context.fetch.auth.source.at("refresh_token")
        path = state_folder() / "tokens" / hashlib.sha256(os.fsencode(configured)).hexdigest() / "token.json"
        with locked_folder(path.parent):  # other runs wait, since a token may work only once
            sent = self._refresh_token = _read_token(path, where) or self._refresh_token
            try:
                return self._ask_for_token()
            except RequestFault as fault:
                if sent != configured:
                    note = f"the refresh token came from {path}; if the server no longer takes it, configure a new one"
                    fault.amend(details=(*fault.findings[0].details, note))
                raise
            finally:
                if self._refresh_token and self._refresh_token != sent:
                    self._keep(path, self._refresh_token, where)

    def _keep(self, path: Path, token: str, where: Position) -> None:
        """Write a new refresh token where only this user can read it, and warn if it may get lost."""
        risk = "the state folder that keeps it may not outlast this CI job" if is_in_ci() else None
        try:
            with replace_file(path) as file:
                os.fchmod(file.fileno(), 0o600)
                file.write(msgspec.json.encode(_KeptToken(_TOKEN_FORMAT, token)))
                file.flush()
                os.fsync(file.fileno())  # it is the only copy
        except OSError as error:
            risk = f"it cannot be kept in {path} ({error.strerror})"
        if risk:
            message = f"the server gave a new refresh token, and {risk}, so the next run may be refused"
            remedy = (
                "set XDG_STATE_HOME to a folder that lasts, or switch off the rotation for this client; "
                "if the folder lasts or the old token stays valid, add the rule to `ignore`"
            )
            self.context.report(rule("token-rotated", where, message, remedy))

    def _ask_for_token(self) -> str:
        settings = self.context.settings
        fetch = self.context.fetch
        scope = settings.get("scope")
        form = {"grant_type": "client_credentials", "scope": " ".join(scope) if isinstance(scope, list) else scope}
        if refresh_token := self._refresh_token:
            self.context.secrets.add(refresh_token)
            form |= {"grant_type": "refresh_token", "refresh_token": refresh_token}
        headers = {"Content-Type": FORM, "Accept": "application/json"}
        client = {key: settings.get(key) for key in ("client_id", "client_secret")}  # a public client has no secret
        if fetch.auth.location == "header":
            credentials = basic_credentials(*(quote_plus(part or "") for part in client.values()))  # RFC 6749, 2.3.1
            self.context.secrets.add(credentials)
            headers["Authorization"] = f"Basic {credentials}"
        else:
            form |= client
        login = Request(
            "POST",
            checked_url(settings["token_url"], fetch.auth.source.at("token_url")),
            headers,
            body=encoded(form.items()).encode(),
            timeout=fetch.request.timeout,
            api=fetch.request.api,
            base=RequestBuilder(fetch.request, fetch.number, self.context.lookup).base,
            action=fetch.number,
            is_login=True,
        )
        reply = self.context.send(login)
        token = self.token_from(login, reply, "access_token")
        given = reply.json.get("refresh_token")
        if refresh_token and given:
            self._refresh_token = jsontext.as_text(given)
        return token


class _KeptToken(Struct):
    """A refresh token that the server has given in place of the configured one, as its file holds it."""

    format: int
    refresh_token: str = ""


def _read_token(path: Path, where: Position) -> str | None:
    try:
        kept = msgspec.json.decode(path.read_bytes(), type=_KeptToken)
        if kept.format > _TOKEN_FORMAT:
            raise ValueError(f"a later release has written it, in format {kept.format}")
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        message = f"the refresh token that is kept in {path} cannot be read: {error}"
        raise Fault(where, message, "configure a new refresh token") from None
    return kept.refresh_token


class SessionLogin(_Login):
    """`method: session`: a login request, whose cookies and token go with the later requests."""

    refusal_hint = "if the login's reply holds a token, check `token_path`, `token_header` and `token_prefix`"

    def __init__(self, context: AuthContext) -> None:
        from requests.cookies import RequestsCookieJar

        super().__init__(context)
        self._cookies = RequestsCookieJar()

    def log_in(self) -> str | None:
        fetch = self.context.fetch
        assert fetch.auth.login
        builder = RequestBuilder(fetch.auth.login, fetch.number, self.context.lookup, is_login=True)
        login = builder.build(self.context.window)
        reply = self.context.send(login)
        return self.token_from(login, reply, fetch.auth.token_path) if fetch.auth.token_path else None

    def sign(self, request: Request) -> Request:
        return replace(super().sign(request), cookies=self._cookies)


BUILT_IN: dict[str, type[Authenticator]] = {
    "none": Authenticator,
    "basic": Basic,
    "bearer": Bearer,
    "api_key": ApiKey,
    "oauth2": OAuth2,
    "session": SessionLogin,
}
