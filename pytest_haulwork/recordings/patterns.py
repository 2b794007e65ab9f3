"""What a recorded fake asks of a request: all that tells it from the others, and that a replay will send again."""

from typing import Any
from urllib.parse import quote, unquote

from pytest_haulwork.core import jsontext
from pytest_haulwork.definitions.actions.restapi import RestApi
from pytest_haulwork.http.building import FORM
from pytest_haulwork.http.messages import Request, split_origin
from pytest_haulwork.recordings.scrubbing import Scrubber

_CONDITIONS = ("query", "json", "form", "headers")


def pattern_of(fetch: RestApi, request: Request, scrubber: Scrubber) -> dict[str, Any]:
    """A fake's keys, without `reply`."""
    pattern = {"path": _path(fetch, request, scrubber), "api": request.api, "method": request.method}
    if request.is_login:
        return pattern
    templated = [header.key for header in fetch.request.headers if "{{" in str(header.value)]
    headers = {name: [value] for name in templated if (value := request.header(name))}
    conditions = {"query": _values(request.query, scrubber), "headers": _values(headers, scrubber)}
    if isinstance(body := request.json, dict):
        conditions["json"] = _members(body, scrubber)
    elif FORM in (request.header("content-type") or ""):
        conditions["form"] = _values(request.form, scrubber)
    return pattern | {key: value for key, value in conditions.items() if value}


def plainness(fake: dict[str, Any]) -> tuple[bool, int]:
    """The first fake that matches answers, so page two must stand above the plainer page one."""
    conditions = [fake[key] for key in _CONDITIONS if key in fake]
    return "{" in fake["path"], -len(list(jsontext.leaves(conditions)))


def _path(fetch: RestApi, request: Request, scrubber: Scrubber) -> str:
    address = request.url.partition("?")[0]
    base = request.base.rstrip("/")
    is_token_url = request.is_login and not fetch.auth.login
    if not is_token_url and (address == base or address.startswith(base + "/")):
        address = address.removeprefix(base) or "/"
    if (whole := scrubber.as_replayed(address)) is not None:
        return whole
    origin, path = split_origin(address) if "://" in address else ("", address)
    segments = [_segment(segment, scrubber) for segment in path.split("/")]
    if "/".join(segments) == path:  # what is to be hidden spans several
        segments = [segment and "{hidden}" for segment in segments]
    return scrubber.text(origin) + "/".join(segments)


def _segment(segment: str, scrubber: Scrubber) -> str:
    replayed = scrubber.as_replayed(unquote(segment))
    if replayed is None:
        return "{hidden}"
    return segment if replayed == unquote(segment) else quote(replayed, safe="")


def _values(sent: dict[str, list[str]], scrubber: Scrubber) -> dict[str, Any]:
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
    return any(scrubber.text(pair) != pair for pair in pairs)


def _members(body: dict[str, Any], scrubber: Scrubber) -> dict[str, Any]:
    """A fake may list only some keys of an object, but a list must be whole."""
    members: dict[str, Any] = {}
    for key, value in body.items():
        if isinstance(value, dict):
            if scrubber.text(key) == key:
                members[key] = _members(value, scrubber)
        elif isinstance(value, str):
            members |= _values({key: [value]}, scrubber)
        elif scrubber.text(text := jsontext.spaced({key: value})) == text:
            members[key] = value
    return members
