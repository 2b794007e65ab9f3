"""Which fake answers a request. Each fake is a set of conditions, so thousands are searched by hash, not one by one."""

import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from pytest_haulwork.core import jsontext
from pytest_haulwork.core.masking import MASK, excerpt, names_a_secret, show
from pytest_haulwork.http.messages import Request, grouped, origin_of

Selector = tuple[Any, ...]  # what to look at: ("query", name), ("json", "a", 0), ("path", 2), ...

_PARAMETER = re.compile(r"\{\{.*?\}\}|\{[^{}/]*\}")
_NOTHING = ("nothing",)


def _segments(path: str) -> list[str]:
    return [unquote(part) for part in path.lstrip("/").split("/")]


def _whole_url(address: str) -> list[str]:
    scheme, _, rest = address.partition("://")
    host, _, path = rest.partition("/")
    default_port = ":443" if scheme.lower() == "https" else ":80"
    return [f"{scheme}://{host.removesuffix(default_port)}".lower(), *_segments(path)]


def relative_path(request: Request) -> str | None:
    """The path as `api_source` would write it; None on another origin."""
    address, base = request.url.partition("?")[0], request.base.rstrip("/")
    if address == base or address.startswith(base + "/"):
        return address.removeprefix(base) or "/"
    if origin_of(address) != origin_of(base):
        return None
    own, prefix = request.path.lstrip("/").split("/"), _whole_url(base)[1:]
    is_inside = list(map(unquote, own[: len(prefix)])) == prefix
    return "/" + "/".join(own[len(prefix) :] if is_inside else own)


class RequestView:
    def __init__(self, request: Request) -> None:
        self.request = request

    @cached_property
    def path(self) -> list[str]:
        return [] if (path := relative_path(self.request)) is None else _segments(path)

    @cached_property
    def url(self) -> list[str]:
        return _whole_url(self.request.url.partition("?")[0])

    @cached_property
    def query(self) -> dict[str, list[str]]:
        return self.request.query

    @cached_property
    def form(self) -> dict[str, list[str]]:
        return self.request.form

    @cached_property
    def json(self) -> dict[Selector, Any]:
        return dict(_json_conditions(self.request.json, ("json",)))

    def __getitem__(self, selector: Selector) -> Any:
        match selector:
            case ("path" | "url" as part, None):
                return len(getattr(self, part))
            case ("path" | "url" as part, index):
                return next(iter(getattr(self, part)[index:]), None)
            case ("query" | "form" as part, name):
                return tuple(getattr(self, part).get(name, ()))
            case ("header", name):
                return self.request.header(name)
            case ("method" | "api" as name,):
                return getattr(self.request, name)
        return self.json.get(selector, _NOTHING)


class Pattern:
    """What a fake lists."""

    def __init__(self, fake: dict[str, Any]) -> None:
        self.conditions: dict[Selector, Any] = {}
        self._templates: dict[Selector, re.Pattern[str]] = {}
        self.path: str | None = fake.get("path")
        query = {}
        if self.path is not None:
            address, _, written = self.path.partition("?")
            query = {name: values for name, values in grouped(written).items() if not _PARAMETER.search(values[0])}
            self._add_path(address)
        for part, listed in (("query", query | (fake.get("query") or {})), ("form", fake.get("form") or {})):
            for name, value in listed.items():
                values = value if isinstance(value, list) else [value]
                self.conditions[part, name] = tuple(jsontext.as_text(item) for item in values if item is not None)
        for name, value in (fake.get("headers") or {}).items():
            self.conditions["header", name] = None if value is None else jsontext.as_text(value)
        if "json" in fake:
            self.conditions.update(_json_conditions(fake["json"], ("json",)))
        if "method" in fake:
            self.conditions["method",] = fake["method"].upper()
        if "api" in fake:
            self.conditions["api",] = fake["api"]

    def _add_path(self, address: str) -> None:
        part = "url" if re.match(r"(?i)https?://", address) else "path"
        written = address.split("/")[2:] if part == "url" else address.lstrip("/").split("/")
        segments = _whole_url(address) if part == "url" else _segments(address)
        self.conditions[part, None] = len(segments)
        for index, segment in enumerate(segments):
            if _PARAMETER.search(written[index] if index < len(written) else ""):
                self._templates[part, index] = re.compile(
                    ".+".join(map(re.escape, _PARAMETER.split(segment))), re.DOTALL
                )
            else:
                self.conditions[part, index] = segment

    def fits_templates(self, view: RequestView) -> bool:
        return all(pattern.fullmatch(view[selector] or "") for selector, pattern in self._templates.items())

    def differences(self, view: RequestView) -> list[str]:
        differing = {selector: value for selector, value in self.conditions.items() if view[selector] != value}
        lines = [_difference(s, value, view[s]) for s, value in differing.items() if s[0] not in ("path", "url")]
        if len(lines) < len(differing) or not self.fits_templates(view):
            actual = (("url", None) not in self.conditions and relative_path(view.request)) or view.request.url
            lines.insert(
                0, f"path: the fake has {excerpt(self.path or '')}, the request {excerpt(actual.partition('?')[0])}"
            )
        return lines


def _json_conditions(value: Any, at: Selector) -> Iterator[tuple[Selector, Any]]:
    if isinstance(value, dict | list):
        yield at, ("an object",) if isinstance(value, dict) else (f"a list of {len(value)}",)
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _json_conditions(item, (*at, key))
    else:
        yield at, (jsontext.spaced(value),) if isinstance(value, bool) or value is None else value


def _difference(selector: Selector, wanted: Any, found: Any) -> str:
    def shown(value: Any) -> str:
        if value in (None, (), _NOTHING):
            return "none"
        if names_a_secret(str(selector[-1])):
            return MASK
        if selector[0] == "json" and isinstance(value, tuple):
            return str(value[0])
        return show(value[0] if isinstance(value, tuple) and len(value) == 1 else value)

    name = f"{selector[0]} {'.'.join(map(str, selector[1:]))}".strip()
    if shown(wanted) == shown(found):
        return f"{name}: the request has another value; give its variable in the scenario's `env`"
    return f"{name}: the fake has {shown(wanted)}, the request {shown(found)}"
