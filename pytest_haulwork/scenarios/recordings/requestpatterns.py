"""The request that a recorded fake answers. Every part is named, with its value if a replay will send that again."""

from typing import Any
from urllib.parse import quote, unquote

from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Position
from pytest_haulwork.core.secretnames import names_a_secret
from pytest_haulwork.definitions.restapi import RestApi
from pytest_haulwork.definitions.testfiles.testfile import read_fake
from pytest_haulwork.http.fakes.matching import Selector, body_kind, part_name, unlisted_parts
from pytest_haulwork.http.messages import Request, split_origin
from pytest_haulwork.scenarios.recordings.scrubbing import Scrubber

_CONDITIONS = ("query", "json", "form", "headers", "body")


def request_pattern(fetch: RestApi, request: Request, base: str, scrubber: Scrubber) -> dict[str, Any]:
    """Return the keys of a fake that matches a request, without `reply`. `base` is the alias's URL in a replay."""
    pattern: dict[str, Any] = {
        "path": _replayed_path(fetch, request, scrubber),
        "api": request.api,
        "method": request.method,
    }
    if request.is_login:
        return pattern
    pattern["base"] = base.rstrip("/") if scrubber.scrub_text(base) == base else ""
    own = request.unsigned or request
    if query := _replayed_values(own.query, scrubber):
        pattern["query"] = query
    if headers := _replayed_values(_stable_headers(fetch, request), scrubber):
        pattern["headers"] = headers
    pattern |= _replayed_body(request, scrubber)
    if hidden := _hidden_parts(pattern, request, scrubber):
        pattern["hidden"] = hidden
    return pattern


def matching_order(fake: dict[str, Any]) -> tuple[bool, int]:
    """Return a key that sorts the most specific fakes first. The first match answers, so page two precedes page one."""
    conditions = [fake[key] for key in _CONDITIONS if key in fake]
    return "{" in fake["path"], -len(list(jsontext.leaves(conditions)))


def _stable_headers(fetch: RestApi, request: Request) -> dict[str, list[str]]:
    """Return the headers that the task sets, but no constant credential: that may move to another variable."""
    templated = {header.key for header in fetch.request.headers if "{{" in str(header.value)}
    headers = {}
    for name, value in (request.unsigned or request).headers.items():
        if value == request.header(name) and (name in templated or not names_a_secret(name)):
            headers[name] = [value]
    return headers


def _replayed_body(request: Request, scrubber: Scrubber) -> dict[str, Any]:
    kind = body_kind(request)
    if kind == "form":
        return {"form": _replayed_values(request.form, scrubber)}
    if kind == "json" and isinstance(request.json, dict):
        return {"json": _replayed_members(request.json, scrubber)}
    if kind == "json":
        return _replayed_members({"json": request.json}, scrubber)
    if kind == "body" and request.body and request.body == (request.unsigned or request).body:
        return _replayed_values({"body": [request.body.decode(errors="replace")]}, scrubber)
    return {}


def _hidden_parts(pattern: dict[str, Any], request: Request, scrubber: Scrubber) -> list[str]:
    """Return the outermost parts whose values the pattern lacks. A part whose name is secret hides its parent."""
    fake = read_fake(pattern | {"reply": {}}, Position(""), None)
    hidden: dict[Selector, None] = {}
    for selector in unlisted_parts(fake, request):
        while scrubber.scrub_text(part_name(selector)) != part_name(selector) and len(selector) > 1:
            selector = selector[:-1]
        if not any(selector[:depth] in hidden for depth in range(1, len(selector))):
            hidden[selector] = None
    return list(map(part_name, hidden))


def _replayed_path(fetch: RestApi, request: Request, scrubber: Scrubber) -> str:
    address = request.address
    base = request.base.rstrip("/")
    is_token_url = request.is_login and not fetch.auth.login
    if not is_token_url and (address == base or address.startswith(base + "/")):
        address = address.removeprefix(base) or "/"
    if (whole := scrubber.as_replayed(address)) is not None:
        return whole
    origin, path = split_origin(address) if "://" in address else ("", address)
    segments = [_replayed_segment(segment, scrubber) for segment in path.split("/")]
    if "/".join(segments) == path:  # what is to be hidden spans several
        segments = [segment and "{hidden}" for segment in segments]
    return scrubber.scrub_text(origin) + "/".join(segments)


def _replayed_segment(segment: str, scrubber: Scrubber) -> str:
    replayed = scrubber.as_replayed(unquote(segment))
    if replayed is None:
        return "{hidden}"
    return segment if replayed == unquote(segment) else quote(replayed, safe="")


def _replayed_values(sent: dict[str, list[str]], scrubber: Scrubber) -> dict[str, Any]:
    values = {}
    for name, texts in sent.items():
        replayed = list(map(scrubber.as_replayed, texts))
        is_exposed = replayed == texts and _is_named_secret(name, texts, scrubber)
        if None not in replayed and not is_exposed:
            values[name] = replayed if len(replayed) > 1 else replayed[0]
    return values


def _is_named_secret(name: str, texts: list[str], scrubber: Scrubber) -> bool:
    """Whether only its name gives the value away, or the name itself is to be hidden."""
    pairs = (f"{name}={quote(text)}" for text in texts)
    return any(scrubber.scrub_text(pair) != pair for pair in pairs)


def _replayed_members(body: dict[str, Any], scrubber: Scrubber) -> dict[str, Any]:
    """Return what a replay sends of a JSON object. A fake may list only some keys, but a list must be whole."""
    members: dict[str, Any] = {}
    for key, value in body.items():
        if isinstance(value, dict):
            if scrubber.scrub_text(key) == key:
                members[key] = _replayed_members(value, scrubber)
        elif isinstance(value, str):
            members |= _replayed_values({key: [value]}, scrubber)
        elif scrubber.scrub_text(text := jsontext.one_line({key: value})) == text:
            members[key] = value
    return members
