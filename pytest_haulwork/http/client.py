"""One action's requests: auth, redirects, retry and back-off."""

import threading
import time
from collections.abc import Callable
from datetime import UTC, datetime
from http import HTTPStatus
from urllib.parse import unquote, urljoin

from msgspec import Struct
from msgspec.structs import replace

from pytest_haulwork.core.findings import RequestFault
from pytest_haulwork.core.masking import LONG_ENOUGH, Secrets, excerpt, names_a_secret
from pytest_haulwork.definitions.actions.restapi import RequestSpec
from pytest_haulwork.definitions.secrets import secrets_in_text
from pytest_haulwork.http.auth import Authenticator
from pytest_haulwork.http.messages import Reply, Request, Transport, TransportError, origin_of, sendable

TRANSIENT_STATUSES = (429, 500, 502, 503, 504)
MAX_WAIT_SECONDS = 60
MAX_REDIRECTS = 20

_REDIRECTS = (301, 302, 303, 307, 308)
_HEADERS_FOR_ANYONE = ("accept", "accept-language", "user-agent")
_REMEDIES = {
    401: "check the credentials in the alias's `auth`",
    403: "check that the credentials may read this",
    404: "check `path` and the alias's `url`; in a repeat, `continue_on_error: true` goes on without it",
    405: "check `method`",
}


class Exchange(Struct):
    """One attempt."""

    request: Request
    reply: Reply | TransportError
    seconds: float


class Stopped(Exception):
    """Another request has failed the action, so this one was not sent."""


class Client:
    auth: Authenticator

    def __init__(self, spec: RequestSpec, transport: Transport, secrets: Secrets, observe: Callable[[Exchange], None]):
        self._spec, self._transport, self._secrets, self._observe = spec, transport, secrets, observe
        self.stopping = threading.Event()
        self._paused_until = 0.0

    def send(self, request: Request) -> Reply:
        """Gives a 2xx reply, or raises RequestFault."""
        return self.fetch(request)[1]

    def fetch(self, request: Request) -> tuple[str, Reply]:
        """As `send`, with the URL that answered after any redirects."""
        attempt, renewed = 1, request.is_login
        while True:
            url, outcome = self._follow(request)
            if isinstance(outcome, Reply):
                if outcome.ok:
                    return url, outcome
                if outcome.status == 401 and not renewed and self.auth.renew(request):
                    renewed = True
                    continue
            transient = outcome.status in TRANSIENT_STATUSES if isinstance(outcome, Reply) else outcome.transient
            wait = _seconds_to_wait(outcome, attempt) if transient else 0
            if isinstance(outcome, Reply) and outcome.status == 429:
                self._paused_until = max(self._paused_until, time.monotonic() + wait)
            if not transient or attempt > self._spec.retry:
                raise self._failure(replace(request, url=url), outcome, attempt, transient)
            self._wait(wait)
            attempt += 1

    def mask_query(self, url: str) -> None:
        """A URL that the API gives may carry a token or a signature of its own."""
        for _, value in secrets_in_text(url):
            if len(value) >= LONG_ENOUGH:
                self._secrets.add(unquote(value))

    def _wait(self, seconds: float) -> None:
        if self._transport.is_real and seconds > 0:
            self.stopping.wait(seconds)

    def _follow(self, request: Request) -> tuple[str, Reply | TransportError]:
        trusted = True
        for _ in range(MAX_REDIRECTS + 1):
            outcome = self._attempt(request, trusted)
            location = isinstance(outcome, Reply) and outcome.status in _REDIRECTS and outcome.header("location")
            if not (location and isinstance(outcome, Reply)):
                return request.url, outcome
            try:
                target = sendable(urljoin(request.url, location))
                trusted = trusted and _keeps_origin(request.url, target)
            except ValueError:
                return request.url, TransportError(f"it redirects to {excerpt(location)}", "check the URL", False)
            if outcome.status == 303 or (outcome.status < 303 and request.method == "POST"):
                headers = {name: value for name, value in request.headers.items() if name.lower() != "content-type"}
                request = replace(request, method="GET", body=None, headers=headers)
            if not trusted:
                if request.body:
                    reason = f"it redirects its body to another origin, {excerpt(target)}"
                    return request.url, TransportError(reason, "put that address in the alias's `url`", False)
                headers = {
                    name: value for name, value in request.headers.items() if name.lower() in _HEADERS_FOR_ANYONE
                }
                request = replace(request, headers=headers)
            self.mask_query(target)
            request = replace(request, url=target)
        return request.url, TransportError(f"it redirects more than {MAX_REDIRECTS} times", "check the URL", False)

    def _attempt(self, request: Request, trusted: bool) -> Reply | TransportError:
        while self._transport.is_real and not self.stopping.is_set() and time.monotonic() < self._paused_until:
            self._wait(self._paused_until - time.monotonic())
        if self.stopping.is_set():
            raise Stopped
        signed = self.auth.sign(request) if trusted else request
        started = time.perf_counter()
        outcome: Reply | TransportError
        try:
            outcome = self._transport.send(signed)
        except TransportError as error:
            outcome = error
        seconds = time.perf_counter() - started
        if isinstance(outcome, Reply):
            self._mask_cookies(outcome)
            if trusted:
                self.auth.saw(signed, outcome)
        self._observe(Exchange(signed, outcome, seconds))
        return outcome

    def _mask_cookies(self, reply: Reply) -> None:
        for header, cookie in reply.headers:
            if header == "set-cookie":
                name, _, value = cookie.partition(";")[0].partition("=")
                if len(value) >= LONG_ENOUGH or (len(value) > 3 and (names_a_secret(name) or "sid" in name.lower())):
                    self._secrets.add(value.strip('"'))

    def _failure(
        self, request: Request, outcome: Reply | TransportError, attempts: int, transient: bool
    ) -> RequestFault:
        after = f" after {attempts} attempts" if attempts > 1 else ""
        retry = "raise `retry`, or run it later" if attempts > 1 else "add `retry: 2` to `api_source`"
        if isinstance(outcome, TransportError):
            remedy = f"{outcome.remedy}; if it passes, {retry}" if transient else outcome.remedy
            return RequestFault(self._spec.where, f"{request} failed{after}: {outcome}", remedy)
        remedy = retry if transient else _REMEDIES.get(outcome.status, "change the request as the reply says")
        details = [f"reply: {outcome.start()}"] if outcome.body.strip() else []
        return RequestFault(self._spec.where, f"{request} got {status_text(outcome.status)}{after}", remedy, *details)


def status_text(status: int) -> str:
    try:
        return f"{status} {HTTPStatus(status).phrase}"
    except ValueError:
        return str(status)


def _keeps_origin(url: str, target: str) -> bool:
    before, after = origin_of(url), origin_of(target)
    return before == after or (before, after) == (("http", before[1], 80), ("https", before[1], 443))


def _seconds_to_wait(outcome: Reply | TransportError, attempt: int) -> float:
    seconds = 0.5 * 2.0 ** min(attempt - 1, 10)
    if isinstance(outcome, Reply) and (asked := outcome.header("retry-after")):
        from email.utils import parsedate_to_datetime

        try:
            if asked.replace(".", "", 1).strip().isdecimal():
                seconds = float(asked)
            else:
                seconds = (parsedate_to_datetime(asked) - datetime.now(UTC)).total_seconds()
        except (ValueError, TypeError):
            pass
    return min(seconds, MAX_WAIT_SECONDS)
