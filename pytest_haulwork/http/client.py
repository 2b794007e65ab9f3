"""Sending one action's requests, with auth, redirects, retry and back-off."""

import re
import threading
import time
from collections.abc import Callable, Container
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from http import HTTPStatus
from urllib.parse import urljoin

from msgspec import Struct
from msgspec.structs import replace

from pytest_haulwork.core.findings import Fault, Position, RequestFault, without_urls_and_numbers
from pytest_haulwork.core.masking import LONG_ENOUGH, Secrets, excerpt
from pytest_haulwork.core.sensitive import names_a_secret
from pytest_haulwork.definitions.restapi import RequestSpec
from pytest_haulwork.http.auth import Authenticator
from pytest_haulwork.http.messages import Reply, Request, Transport, TransportError, origin_of, sendable, split_origin
from pytest_haulwork.rules.codes import with_own_runner

TRANSIENT_STATUSES = (429, 500, 502, 503, 504)
MAX_BACK_OFF_SECONDS = 60
MAX_RETRY_AFTER_SECONDS = 15 * 60

_REMEDIES = {
    401: "check the credentials in the alias's `auth`",
    403: "check that the credentials may read this",
    404: "check `path` and the alias's `url`",
    405: "check `method`",
}
_BAD_CREDENTIALS = (
    r"(?is)^(?!.*(page|next|continuation|sync).?token)"
    r"(?=.*(token|api.?key|credential|auth(?!or\b)|_grant|_client))(?=.*(expired|invalid|revoked|unauthori))"
)
_OFTEN_TRANSIENT = (408, 409, 420, 423, 425, 509, 520, 521, 522, 523, 524, 529)

MAX_REDIRECTS = 20

_REDIRECTS = (301, 302, 303, 307, 308)
_HEADERS_FOR_ANYONE = ("accept", "accept-language", "user-agent")


class Exchange(Struct):
    """One attempt: a request, and its reply or the reason that none came."""

    request: Request
    reply: Reply | TransportError
    seconds: float


class StatusFault(RequestFault):
    """The API answered, but not with 2xx."""

    status = 0


class Stopped(Exception):
    """Another request has failed the action, so this one was not sent."""


class Client:
    """Sends one action's requests, follows their redirects, and tries them again where that may help.

    Set `auth` before the first request. It is made later, because its logins are sent through here.
    """

    auth: Authenticator

    def __init__(self, spec: RequestSpec, transport: Transport, secrets: Secrets, observe: Callable[[Exchange], None]):
        self._spec = spec
        self._transport = transport
        self._secrets = secrets
        self._observe = observe
        self._paused_until = 0.0
        self.stopping = threading.Event()

    def send(self, request: Request, accepted: Container[int] = ()) -> Reply:
        """Return a reply with 2xx or an `accepted` status, or raise RequestFault."""
        attempt = 1
        may_renew = not request.is_login
        while True:
            last, outcome = _follow(request, partial(self._send_step, request))
            if isinstance(outcome, Reply):
                outcome.url = last.url
                if is_transient(outcome, self._spec):
                    self._respect_limit(last, outcome, attempt)
                elif outcome.ok:
                    return outcome
                if outcome.status == 401 and may_renew and self.auth.renew(request):
                    may_renew = False
                    continue
            if not is_transient(outcome, self._spec) or attempt > self._spec.retry:
                if isinstance(outcome, Reply) and outcome.status in accepted:
                    return outcome
                raise self._failure(last, outcome, attempt)
            self._wait(seconds_to_wait(outcome, attempt))
            attempt += 1

    def mask_query(self, url: str) -> None:
        """Mask the secrets in the query of a URL that the API has given."""
        self._secrets.add_from_url(url)

    def _wait(self, seconds: float) -> None:
        if self._transport.is_real and seconds > 0:
            self.stopping.wait(seconds)

    def _respect_limit(self, request: Request, reply: Reply, attempt: int) -> None:
        """Make every thread wait after a rate limit, or fail where Retry-After is too long to wait.

        Asking earlier would be refused again, and may prolong a ban.
        """
        seconds = seconds_to_wait(reply, attempt)
        if seconds > MAX_RETRY_AFTER_SECONDS:
            then = datetime.now(UTC) + timedelta(seconds=min(seconds, 10**11))
            wait = f"{seconds:.0f} s, until {then:%Y-%m-%d %H:%M:%S} UTC"
            message = f"{request} got {status_text(reply.status)}, and Retry-After says to wait {wait}"
            remedy = f"run it again then; a run waits at most {MAX_RETRY_AFTER_SECONDS // 60} minutes"
            kind = Fault if _is_rate_limit(reply) else RequestFault  # a rate limit holds for every param
            cause = cause_of_failure(self._spec.where, request, reply)
            raise kind(self._spec.where, message, remedy, *reply_details(reply), cause=cause)
        if _is_rate_limit(reply):
            self._paused_until = max(self._paused_until, time.monotonic() + seconds)

    def _send_step(self, first: Request, request: Request, is_first_origin: bool) -> Reply:
        if request is not first:
            self.mask_query(request.url)
        while self._transport.is_real and not self.stopping.is_set() and time.monotonic() < self._paused_until:
            self._wait(self._paused_until - time.monotonic())
        if self.stopping.is_set():
            raise Stopped
        attempt = partial(self._attempt, request)
        return self.auth.send_signed(request, attempt) if is_first_origin else attempt(request)

    def _attempt(self, unsigned: Request, request: Request) -> Reply:
        if request is not unsigned:
            request = replace(request, unsigned=unsigned)
        started = time.perf_counter()
        try:
            reply = self._transport.send(request)
        except TransportError as error:
            self._observe(Exchange(request, error, time.perf_counter() - started))
            raise
        if reply.ok and not request.is_login:
            reply.is_pending = reply.status == HTTPStatus.ACCEPTED and not self._spec.is_write
            reply.declared_format = self._spec.reply_format
        self._mask_cookies(reply)
        self._observe(Exchange(request, reply, time.perf_counter() - started))
        return reply

    def _mask_cookies(self, reply: Reply) -> None:
        for header, cookie in reply.headers:
            if header == "set-cookie":
                name, _, value = cookie.partition(";")[0].partition("=")
                is_session = names_a_secret(name) or "sid" in name.lower()
                if len(value) >= (4 if is_session else LONG_ENOUGH):
                    self._secrets.add(value.strip('"'))

    def _failure(self, request: Request, outcome: Reply | TransportError, attempts: int) -> RequestFault:
        after = f" after {attempts} attempts" if attempts > 1 else ""
        retry = "raise `retry`, or run it later" if attempts > 1 else "add `retry: 2` to `api_source`"
        cause = cause_of_failure(self._spec.where, request, outcome)
        if isinstance(outcome, TransportError):
            remedy = f"{outcome.remedy}; if the fault is temporary, {retry}" if outcome.transient else outcome.remedy
            return RequestFault(self._spec.where, f"{request} failed{after}: {outcome}", remedy, cause=cause)
        remedy = retry if is_transient(outcome, self._spec) else self._remedy(request, outcome)
        message = f"{request} got {status_text(outcome.status)}{after}"
        if outcome.is_pending:
            message += ", so its data is not ready"
        refusal = StatusFault(self._spec.where, message, remedy, *reply_details(outcome), cause=cause)
        refusal.status = outcome.status
        return refusal

    def _remedy(self, request: Request, reply: Reply) -> str:
        if reply.status in _OFTEN_TRANSIENT or _is_rate_limit(reply):
            keys = with_own_runner(self._spec.runner, f"add `retry_on: [{reply.status}]` beside `retry`")
            return f"if waiting helps, {keys}"
        remedy = _REMEDIES.get(reply.status) or remedy_for_refusal(reply)
        if reply.status in (404, 410) and not request.is_login:
            if self._spec.is_under_dapu:
                return f"{remedy}; in a repeat, `continue_on_error: true` goes on without it"
            return f"{remedy}; if it means that there is no such record, add `skip_status: [{reply.status}]`"
        if reply.status in (401, 403) and not request.is_login and self.auth.refusal_hint:
            return f"{remedy}; {self.auth.refusal_hint}"
        return remedy


def cause_of_failure(where: Position, request: Request, outcome: Reply | TransportError) -> str:
    """Return a failed request's `Finding.cause`. It is the same for all tasks where the API would fail any of them."""
    api, _ = split_origin(request.url)
    if isinstance(outcome, TransportError):
        return f"{api} {without_urls_and_numbers(str(outcome))}"
    if outcome.status == HTTPStatus.UNAUTHORIZED or refuses_credentials(outcome):
        return f"{api} credentials"
    if outcome.ok:
        return ""  # only the words of its error tell one from another
    if outcome.status >= HTTPStatus.INTERNAL_SERVER_ERROR:  # an outage, or the crash of one endpoint
        return f"{api} {outcome.status} {without_urls_and_numbers(outcome.start())}"
    is_of_the_api = request.is_login or _is_rate_limit(outcome)
    return f"{api if is_of_the_api else where} {outcome.status}"


def refuses_credentials(reply: Reply) -> bool:
    """Return whether an error reply speaks of a bad token. Many APIs send that with 400, or even with 200."""
    return bool(re.match(_BAD_CREDENTIALS, reply.body[:1000].decode(errors="replace")))


def remedy_for_refusal(reply: Reply) -> str:
    """Return what to do about a reply whose body holds an error."""
    return _REMEDIES[401] if refuses_credentials(reply) else "change the request as the reply says"


def is_transient(outcome: Reply | TransportError, spec: RequestSpec) -> bool:
    """Return whether `retry` sends the request again."""
    if isinstance(outcome, TransportError):
        return outcome.transient
    return outcome.is_pending or outcome.status in TRANSIENT_STATUSES or outcome.status in spec.retry_on


def status_text(status: int) -> str:
    """Return a status with its phrase, such as `404 Not Found`."""
    try:
        return f"{status} {HTTPStatus(status).phrase}"
    except ValueError:
        return str(status)


def reply_details(reply: Reply) -> list[str]:
    """Return the line of a finding that quotes a reply, or no line if it has no text."""
    start = reply.start()
    return [f"reply: {start}"] if start else []


def _is_rate_limit(reply: Reply) -> bool:
    if reply.status != 403:
        return reply.status == 429
    has_header = reply.header("retry-after") is not None or reply.header("x-ratelimit-remaining") == "0"
    return has_header or b"rate limit" in reply.body[:1000].lower()


def seconds_to_wait(outcome: Reply | TransportError, attempt: int) -> float:
    """Return the pause after a failed attempt: what Retry-After says, or else twice as long each time."""
    from email.utils import parsedate_to_datetime

    if isinstance(outcome, Reply) and (retry_after := outcome.header("retry-after")):
        if retry_after.strip().replace(".", "", 1).isdecimal():
            return float(retry_after)
        with suppress(ValueError, TypeError):
            return (parsedate_to_datetime(retry_after) - datetime.now(UTC)).total_seconds()
    return min(0.5 * 2.0 ** min(attempt - 1, 10), MAX_BACK_OFF_SECONDS)


def _follow(request: Request, send: Callable[[Request, bool], Reply]) -> tuple[Request, Reply | TransportError]:
    """Follow a request's redirects, and return the last request with its reply or its error.

    `send` is told whether the request is still on the first origin.
    """
    is_first_origin = True
    try:
        for _ in range(MAX_REDIRECTS + 1):
            reply = send(request, is_first_origin)
            location = reply.header("location") if reply.status in _REDIRECTS else None
            if location is None:
                return request, reply
            redirected = _next_request(request, reply, location)
            if not keeps_origin(request.url, redirected.url):
                redirected = _without_credentials(redirected)
                is_first_origin = False
            request = redirected
    except TransportError as error:
        return request, error
    reason = f"it redirects more than {MAX_REDIRECTS} times"
    return request, TransportError(reason, "check the URL", transient=False)


def fetch_document(transport: Transport, url: str) -> Reply:
    """GET a URL without credentials. Raises TransportError for all but a 2xx reply."""
    first = Request("GET", _resolve_url(url, url), {})
    _, outcome = _follow(first, lambda request, _: transport.send(request))
    if isinstance(outcome, TransportError):
        raise outcome
    if not outcome.ok:
        raise TransportError(f"it got {outcome.status}", "check the URL", transient=False)
    return outcome


def _resolve_url(base: str, reference: str) -> str:
    try:
        url = sendable(urljoin(base, reference))
        origin_of(url)
    except ValueError:
        reason = f"it leads to {excerpt(reference)}, which is not an HTTP URL"
        raise TransportError(reason, "check the URL", transient=False) from None
    return url


def _next_request(request: Request, reply: Reply, location: str) -> Request:
    cookies = reply.cookies if request.cookies is None else request.cookies
    request = replace(request, url=_resolve_url(request.url, location), cookies=cookies)
    becomes_get = reply.status == 303 or (reply.status < 303 and request.method == "POST")
    if not becomes_get:
        return request
    headers = {name: value for name, value in request.headers.items() if name.lower() != "content-type"}
    return replace(request, method="GET", body=None, headers=headers)


def _without_credentials(request: Request) -> Request:
    if request.body:
        reason = f"it redirects its body to another origin, {excerpt(request.url)}"
        raise TransportError(reason, "put that address in the alias's `url`", transient=False)
    headers = {name: value for name, value in request.headers.items() if name.lower() in _HEADERS_FOR_ANYONE}
    return replace(request, headers=headers, cookies=None)


def keeps_origin(url: str, target: str) -> bool:
    """Return whether `target` has the origin of `url`, or only changes it from http to https."""
    before = origin_of(url)
    after = origin_of(target)
    host = before[1]
    is_upgrade = before == ("http", host, 80) and after == ("https", host, 443)
    return before == after or is_upgrade
