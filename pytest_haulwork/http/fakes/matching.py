"""The fakes that a scenario or Python code describes, and which of them answers a request.

Each fake is a set of conditions, so thousands are searched by hash, not one by one.
"""

import re
from collections.abc import Container, Iterator, Mapping
from functools import cached_property
from typing import Any
from urllib.parse import parse_qs, unquote

from msgspec import UNSET
from msgspec.structs import replace

from pytest_haulwork import HaulworkError
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Finding, Position
from pytest_haulwork.core.masking import MASK, excerpt, show_value
from pytest_haulwork.core.sensitive import names_a_secret
from pytest_haulwork.definitions.expressions.templates import template
from pytest_haulwork.definitions.restapi import RestApi
from pytest_haulwork.definitions.schemacheck.validation import check_document
from pytest_haulwork.definitions.testfiles.testfile import Fake, Scenario, listed_replies, read_fake, read_fakes
from pytest_haulwork.definitions.yamlfile import Document
from pytest_haulwork.http.building import FORM, Variables
from pytest_haulwork.http.decoding import Records, decode
from pytest_haulwork.http.messages import Request, origin_of
from pytest_haulwork.rules.scenarios import reply_problem

Selector = tuple[Any, ...]  # what to look at: ("query", name), ("json", "a", 0), ("path", 2), ...

_PARAMETER = re.compile(r"\{\{.*?\}\}|\{[^{}/]*\}")
_WHOLE_URL = re.compile(r"https?://", re.IGNORECASE)
_NOTHING = ("nothing",)
_MOST_PARTS_SHOWN = 8


def fakes_of(scenario: Scenario, variables: Variables | None = None) -> list[Fake]:
    """Return a scenario's fakes. With `variables`, those that a fake names are filled in as in the request."""
    fakes = read_fakes(scenario)
    if variables is None or not variables.uses:
        return fakes

    def fill(leaf: Any) -> Any:
        if not (isinstance(leaf, str) and "%" in leaf):
            return leaf
        parsed = template(leaf, jinja=False)
        is_known = variables.uses.keys() >= set(parsed.variables)
        return parsed.render({}, variables) if is_known else leaf

    filled = []
    for fake in fakes:
        parts = {part: getattr(fake, part) for part in ("path", "query", "form", "headers", "json")}
        filled.append(replace(fake, **jsontext.map_leaves(fill, parts)))
    return filled


def checked_fake(keys: Mapping[str, Any], where: Position) -> Fake:
    """Return the fake that Python code describes with these keys. Raises HaulworkError."""
    __tracebackhide__ = True
    function = keys["reply"] if callable(keys.get("reply")) else None
    listed = jsontext.loads(jsontext.dumps({**keys, "reply": {}} if function else keys))
    if isinstance(keys.get("reply"), list | tuple) and any(map(callable, keys["reply"])):
        problems = ["`reply` has a function in a list; give one function that returns each reply in turn"]
    elif findings := check_document(Document(listed, [], []), where.file, "fake").findings:
        problems = [f"{finding.message}; {finding.remedy}".replace("the file", "the fake") for finding in findings]
    else:
        problems = [problem for reply in listed_replies(listed) if (problem := reply_problem(reply))]
    if problems:
        error = HaulworkError(f"{where}: {'. '.join(problems)}")
        error.findings = [Finding(where, problem) for problem in problems]
        raise error
    return replace(read_fake(listed, where, None), function=function)


def listed_body(fetch: RestApi, value: Any) -> dict[str, Any]:
    """Return the keys of a fake's reply that give this value, in the format that the action reads."""
    content = decode(b"", declared=fetch.request.format)
    return {"text": content.encode(value).decode()} if isinstance(content, Records) else {"json": value}


class FakeIndex:
    """A list of fakes, indexed by what each asks of a request."""

    def __init__(self, fakes: list[Fake]) -> None:
        self.fakes = fakes
        self._patterns = [_Pattern(fake) for fake in fakes]
        self._numbers: dict[tuple[Selector, ...], dict[tuple[Any, ...], list[int]]] = {}
        for number, pattern in enumerate(self._patterns):
            by_values = self._numbers.setdefault(tuple(pattern.conditions), {})
            by_values.setdefault(tuple(pattern.conditions.values()), []).append(number)

    def first_match(self, request: Request) -> Fake | None:
        """Return the earliest fake that matches the request."""
        view = _RequestView(request)
        matches = []
        for selectors, by_values in self._numbers.items():
            values = tuple(view[selector] for selector in selectors)
            for number in by_values.get(values, ()):
                pattern = self._patterns[number]
                if pattern.fits_templates(view) and not pattern.other_parts(view):
                    matches.append(number)
                    break
        return self.fakes[min(matches)] if matches else None

    def nearest_miss(self, request: Request, used: Container[Fake]) -> list[str]:
        """Return lines that tell how the fake which was likely meant differs from the request."""
        from difflib import SequenceMatcher

        view = _RequestView(request)
        path = fake_path(request)

        def distance(pattern: _Pattern) -> tuple[bool, int, bool, float]:
            differences = pattern.differences(view)
            likeness = SequenceMatcher(None, path, pattern.fake.path or "").quick_ratio()
            return differences[0].startswith("path:"), len(differences), pattern.fake in used, -likeness

        nearest = min(self._patterns, key=distance, default=None)
        if nearest is None:
            return []
        return [f"the nearest is {nearest.fake.where}", *(f"  {line}" for line in nearest.differences(view))]


def fake_path(request: Request) -> str:
    """Return the `path` of a fake for this request."""
    return _relative_path(request) or request.address


def body_kind(request: Request) -> str | None:
    """Return the key by which a fake asks for this request's body: `json`, `form` or `body`."""
    if not request.body:
        return None
    if isinstance(request.json, dict | list):
        return "json"
    return "form" if FORM in (request.header("content-type") or "") else "body"


def unlisted_parts(fake: Fake, request: Request) -> list[Selector]:
    """Return the params, headers and parts of the body that the request has and the fake does not ask for."""
    return _Pattern(fake).unlisted(_RequestView(request))


def part_name(selector: Selector) -> str:
    """Return the name of a request's part, as messages and a recorded fake's `hidden` have it."""
    return f"{selector[0]} {'.'.join(map(str, selector[1:]))}".strip()


def _relative_path(request: Request) -> str | None:
    """The path as `api_source` would write it; None on another origin."""
    address = request.address
    base = request.base.rstrip("/")
    if address == base or address.startswith(base + "/"):
        return address.removeprefix(base) or "/"
    if origin_of(address) != origin_of(base):
        return None
    own = request.path.lstrip("/").split("/")
    prefix = _whole_url(base)[1:]
    if list(map(unquote, own[: len(prefix)])) == prefix:
        own = own[len(prefix) :]
    return "/" + "/".join(own)


class _RequestView:
    """Gives a request's value for a selector."""

    def __init__(self, request: Request) -> None:
        self.request = request

    @cached_property
    def path(self) -> list[str]:
        path = _relative_path(self.request)
        return [] if path is None else _segments(path)

    @cached_property
    def url(self) -> list[str]:
        return _whole_url(self.request.address)

    @cached_property
    def query(self) -> dict[str, list[str]]:
        return self.request.query

    @cached_property
    def form(self) -> dict[str, list[str]]:
        return self.request.form

    @cached_property
    def json(self) -> dict[Selector, Any]:
        return dict(_json_conditions(self.request.json, ("json",)))

    @cached_property
    def parts(self) -> list[Selector]:
        """What the task has put into the request. What auth adds may differ from run to run."""
        own = self.request.unsigned or self.request
        parts: list[Selector] = [("query", name) for name in own.query]
        parts += [("header", name.lower()) for name in own.headers]
        match body_kind(own):
            case "json":
                parts += [selector for selector, _ in _json_conditions(own.json, ("json",))]
            case "form":
                parts += [("form", name) for name in own.form]
            case "body":
                parts.append(("body",))
        return parts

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
            case ("base",):
                return self.request.base.rstrip("/")
            case ("body",):
                return (self.request.body or b"").decode(errors="replace")
        return self.json.get(selector, _NOTHING)


class _Pattern:
    """What a fake asks of a request."""

    def __init__(self, fake: Fake) -> None:
        self.fake = fake
        self.conditions: dict[Selector, Any] = {}
        self._templates: dict[Selector, re.Pattern[str]] = {}
        if fake.path is not None:
            address, _, query = fake.path.partition("?")
            self._add_path(address)
            for name, values in parse_qs(query, keep_blank_values=True).items():
                if not _PARAMETER.search(values[0]):
                    self.conditions["query", name] = tuple(values)
        for part, listed in (("query", fake.query), ("form", fake.form)):
            self.conditions.update({(part, name): value for name, value in listed.items()})
        self.conditions.update({("header", name.lower()): value for name, value in fake.headers.items()})
        if fake.base:
            self.conditions["base",] = fake.base
        if fake.body is not None:
            self.conditions["body",] = fake.body
        if fake.json is not UNSET:
            self.conditions.update(_json_conditions(fake.json, ("json",)))
        if fake.method:
            self.conditions["method",] = fake.method
        if fake.api:
            self.conditions["api",] = fake.api

    def _add_path(self, address: str) -> None:
        if _WHOLE_URL.match(address):
            part = "url"
            written = address.split("/")[2:]
            segments = _whole_url(address)
        else:
            part = "path"
            written = address.lstrip("/").split("/")
            segments = _segments(address)
        self.conditions[part, None] = len(segments)
        for index, segment in enumerate(segments):
            if index < len(written) and _PARAMETER.search(written[index]):
                literals = map(re.escape, _PARAMETER.split(segment))
                self._templates[part, index] = re.compile(".+".join(literals), re.DOTALL)
            else:
                self.conditions[part, index] = segment

    def unlisted(self, view: _RequestView) -> list[Selector]:
        return [selector for selector in view.parts if selector not in self.conditions]

    def other_parts(self, view: _RequestView) -> list[str]:
        """How the request's parts differ from those that were recorded."""
        if self.fake.base is None:
            return []
        hidden = self.fake.hidden
        lines = []
        for name in map(part_name, self.unlisted(view)):
            if not any(_is_within(name, outer) for outer in hidden):
                lines.append(f"{excerpt(name)}: the request has it, and the recorded one had not")
        for outer in hidden:
            if not any(_is_within(part_name(selector), outer) for selector in view.parts):
                lines.append(f"{outer}: the recorded request had it, and this one has not")
        return lines

    def fits_templates(self, view: _RequestView) -> bool:
        return all(pattern.fullmatch(view[selector] or "") for selector, pattern in self._templates.items())

    def differences(self, view: _RequestView) -> list[str]:
        lines = []
        has_other_path = not self.fits_templates(view)
        for selector, wanted in self.conditions.items():
            if view[selector] == wanted:
                continue
            if selector[0] in ("path", "url"):
                has_other_path = True
            else:
                lines.append(_difference(selector, wanted, view[selector]))
        if has_other_path:
            actual = view.request.address if ("url", None) in self.conditions else fake_path(view.request)
            lines.insert(0, f"path: the fake has {excerpt(self.fake.path or '')}, the request {excerpt(actual)}")
        return lines + self.other_parts(view)[:_MOST_PARTS_SHOWN]


def _is_within(name: str, outer: str) -> bool:
    return name == outer or name.startswith(f"{outer}." if " " in outer else f"{outer} ")


def _segments(path: str) -> list[str]:
    return [unquote(part) for part in path.lstrip("/").split("/")]


def _whole_url(address: str) -> list[str]:
    scheme, _, rest = address.partition("://")
    host, _, path = rest.partition("/")
    default_port = ":443" if scheme.lower() == "https" else ":80"
    return [f"{scheme}://{host.removesuffix(default_port)}".lower(), *_segments(path)]


def _json_conditions(value: Any, at: Selector) -> Iterator[tuple[Selector, Any]]:
    """Yield each part of a JSON value. What is no number or text is described in a tuple, so that `true` is not 1."""
    if isinstance(value, dict):
        yield at, ("an object",)
        for key, item in value.items():
            yield from _json_conditions(item, (*at, key))
    elif isinstance(value, list):
        yield at, (f"a list of {len(value)}",)
        for index, item in enumerate(value):
            yield from _json_conditions(item, (*at, index))
    elif isinstance(value, bool) or value is None:
        yield at, (jsontext.one_line(value),)
    else:
        yield at, value


def _difference(selector: Selector, wanted: Any, found: Any) -> str:
    def shown(value: Any) -> str:
        if value in (None, (), _NOTHING):
            return "none"
        if names_a_secret(str(selector[-1])):
            return MASK
        if selector[0] == "json" and isinstance(value, tuple):
            return str(value[0])
        return show_value(value[0] if isinstance(value, tuple) and len(value) == 1 else value, *map(str, selector[1:]))

    name = part_name(selector)
    if shown(wanted) == shown(found):
        return f"{name}: the request has another value; give its variable in the scenario's `env`"
    return f"{name}: the fake has {shown(wanted)}, the request {shown(found)}"
