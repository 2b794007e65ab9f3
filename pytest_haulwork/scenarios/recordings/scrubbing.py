"""Replacing what is hidden in variables, replies and requests. Equal values get equal stand-ins, so all replays."""

import re
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from itertools import filterfalse
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from pytest_haulwork.actions.context import ActionContext
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.escapes import Edit, Finder, fold_case, rewrite
from pytest_haulwork.core.findings import Position
from pytest_haulwork.core.hiding import SMALLEST_PIN, Field, fields_in
from pytest_haulwork.core.masking import Secrets
from pytest_haulwork.core.sensitive import names_a_secret
from pytest_haulwork.definitions.analysis.secrets import secrets_in_text
from pytest_haulwork.definitions.restapi import RestApi
from pytest_haulwork.definitions.testfiles.testfile import read_fake
from pytest_haulwork.http.building import Use, stand_in_for
from pytest_haulwork.http.fakes.matching import Selector, body_kind, part_name, unlisted_parts
from pytest_haulwork.http.messages import Request, split_origin
from pytest_haulwork.scenarios.recordings.redaction import SEPARATOR, SMALLEST_ECHO, HiddenInRecording, batches, is_data
from pytest_haulwork.scenarios.recordings.standins import StandIns

_FIELD_NAME = re.compile(r"[^\W\d][\w -]*")

_CONDITIONS = ("query", "json", "form", "headers", "body")


class RecordedEnvironment:
    """The `env` of a recording: `values` has each variable of the live run, with a stand-in for each secret.

    `constants` are the values that a replay will find and send unchanged, beside the texts in the task's files.
    """

    def __init__(self, context: ActionContext, constants: Iterable[object], *, follows_urls: bool) -> None:
        task = context.task
        variables = context.variables
        self._secrets = context.secrets
        self._follows_urls = follows_urls
        self.made_stand_ins = StandIns()  # shared with the replies, so that no other value gets a variable's stand-in
        self._task_text = _text_of([task.source, *(fetch.request.alias for fetch in task.fetches)])
        self.public: set[str] = set()  # the values that the task's files show anyway
        self.ordinary: set[str] = set()  # those that fill no credential
        self.stand_ins: dict[str, str] = {}  # by value
        self.values = {}
        for name, value in variables.values.items():
            is_masked = variables.is_masked(name)
            self.values[name] = self._value_to_record(name, value, variables.uses[name]) if is_masked else value
        sent_unchanged = f"{self._task_text}\0{_text_of(list(constants))}"
        # The secrets whose stand-in a replay sends wherever the live run has sent them.
        self.replayed = {secret for secret in self.stand_ins if fold_case(secret) not in sent_unchanged}

    def _value_to_record(self, name: str, value: str, use: Use) -> str:
        secret = value.strip().rstrip("/") if use.is_url else value.strip()
        if fold_case(secret) in self._task_text and not (use.is_secret or secrets_in_text(value)):
            self.public.add(secret)
            return value
        if use.is_url:
            return self.stand_ins.setdefault(secret, self._stand_in_for_url(name, secret, use))
        if not use.is_secret:
            self.ordinary.add(secret)
        # A reply may echo it into a column, which has a type and a width.
        has_a_form = not use.is_secret or "@" in value or not re.search(r"[g-zG-Z]", value)
        keeps_shape = has_a_form and use.stand_in == stand_in_for(name)
        return self.stand_ins.setdefault(secret, self.made_stand_ins.text(secret) if keeps_shape else use.stand_in)

    def _stand_in_for_url(self, name: str, url: str, use: Use) -> str:
        parts = urlsplit(url)
        origin = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
        stand_in = use.stand_in
        if fold_case(origin) not in self._task_text:
            self._secrets.add(origin, f"%{name}%")
            stand_in = self.stand_ins.setdefault(origin, stand_in)
        # A next URL that is relative to the host makes sense only under the same path.
        return stand_in + parts.path if self._follows_urls and not use.is_secret else stand_in


def _text_of(values: list[object]) -> str:
    return fold_case("\n".join(jsontext.as_text(leaf) for _, leaf in jsontext.leaves(values)))


class Scrubber:
    """Puts stand-ins in place of the run's secrets, and of all that `hidden` finds.

    `names_read` are the keys that the task's paths name, which must stay whatever they look like.
    """

    def __init__(
        self, secrets: Secrets, environment: RecordedEnvironment, hidden: HiddenInRecording, names_read: Collection[str]
    ):
        self.environment = environment
        self._secrets = secrets
        self._hidden = hidden
        self._names_read = names_read
        self._stand_ins = environment.made_stand_ins
        self._params: set[str] = set()
        self.unlisted: set[str] = set()  # the fields that have changed, though `live.redact` does not list them

    def scrub_text(self, text: str) -> str:
        return self._rewrite(text, self._find_hidden)

    def as_replayed(self, sent: str) -> str | None:
        """Return what a replay sends for a part of a request, or None if that may not be stored or is not known."""
        scrubbed = self.scrub_text(sent)
        if scrubbed == sent or sent in self._params:
            return scrubbed
        return scrubbed if self._rewrite(sent, self._find_replayed_variables) == scrubbed else None

    def scrub_params(self, params: dict[str, Any]) -> dict[str, Any]:
        """Return the params that a replay will send. They are scrubbed as text, just as they are inside a request."""
        self._params.update(str(value) for value in params.values())
        return {name: jsontext.map_leaves(self._scrub_param, value) for name, value in params.items()}

    def scrub_replies(self, replies: list[Any]) -> None:
        """Scrub the replies in place, since they may be large."""
        for field in fields_in(replies, self._hidden.is_telling, merges_maps=True):
            if self._scrub_values(field) and not self._hidden.lists(field):
                self._note_unlisted(field)
            self._scrub_keys(field)

    def _scrub_param(self, value: Any) -> Any:
        if type(value) is int:
            return _as_number(self.scrub_text(str(value)))
        return self.scrub_text(value) if isinstance(value, str) else value

    def _scrub_values(self, field: Field) -> bool:
        """Replace a field's hidden values, and return whether there were any."""
        hides = self._hidden.test_for_values(field)
        find: Finder = self._find_hidden
        if self._hidden.keeps(field):  # `live.keep` exempts no credential
            find = partial(self._find_secrets, exempt=self.environment.ordinary)
        texts = field.of_type(str)
        changes: dict[Any, Any] = self._changes(filterfalse(hides, texts) if hides else texts, find)
        numbers = map(str, filter(self._may_be_hidden, field.of_type(int)))
        changes |= {int(old): _as_number(new) for old, new in self._changes(numbers, find).items()}
        if not (changes or (hides and any(map(hides, field.values)))):
            return False
        for index, value in enumerate(field.values):
            if hides and hides(value):
                field.put(index, self._stand_ins.value(value))
            elif type(value) in (str, int) and value in changes:
                field.put(index, changes[value])
        return True

    def _may_be_hidden(self, number: int) -> bool:
        return abs(number) >= SMALLEST_ECHO or (number >= SMALLEST_PIN and str(number) in self._secrets)

    def _scrub_keys(self, field: Field) -> None:
        keys = [key for key in field.inner_keys if key not in self._names_read]
        data = list(filter(is_data, keys))
        changes = self._changes(keys, self._find_secrets)
        if self._hidden.lists(field):
            changes |= {key: self._stand_ins.text(key) for key in data}
        elif not self._hidden.keeps(field):
            changes |= self._changes(data, self._find_hidden)
        if changes:
            self._note_unlisted(field)
            field.rename_keys(changes)

    def _note_unlisted(self, field: Field) -> None:
        names = (key for key in reversed(field.keys) if _FIELD_NAME.fullmatch(key) and self.scrub_text(key) == key)
        if name := next(names, None):
            self.unlisted.add(name)

    def _changes(self, texts: Iterable[str], find: Finder) -> dict[str, str]:
        changes = {}
        for batch in batches(texts):
            joined = SEPARATOR.join(batch)
            scrubbed = self._rewrite(joined, find)
            if scrubbed == joined:
                continue
            parts = scrubbed.split(SEPARATOR)
            if len(parts) != len(batch):  # something was found across two texts
                parts = [self._rewrite(text, find) for text in batch]
            changes.update({old: new for old, new in zip(batch, parts, strict=True) if old != new})
        return changes

    def _rewrite(self, text: str, find: Finder) -> str:
        return rewrite(text, find, lambda encoded, _: self._stand_ins.text(encoded))

    def _find_hidden(self, text: str) -> Iterator[Edit]:
        yield from self._find_secrets(text)
        for start, end in self._hidden.find(text):
            yield Edit(start, end, self._stand_ins.text(text[start:end]))

    def _find_secrets(self, text: str, exempt: Collection[str] = ()) -> Iterator[Edit]:
        for (start, end), secret in self._secrets.find(text):
            if secret not in self.environment.public and secret not in exempt:
                stand_in = self.environment.stand_ins.get(secret) or self._stand_ins.text(text[start:end])
                yield Edit(start, end, stand_in)

    def _find_replayed_variables(self, text: str) -> Iterator[Edit]:
        for (start, end), secret in self._secrets.find(text):
            if secret in self.environment.replayed:
                yield Edit(start, end, self.environment.stand_ins[secret])


def _as_number(text: str) -> int:
    return int(text) if text.removeprefix("-").isdecimal() else 0


def request_pattern(fetch: RestApi, request: Request, base: str, scrubber: Scrubber) -> dict[str, Any]:
    """Return the keys of a fake that matches a request, without `reply`. `base` is the alias's URL in a replay.

    Every part is named, with its value if a replay will send that again.
    """
    path = _replayed_path(fetch, request, scrubber)
    pattern: dict[str, Any] = {"path": path, "api": request.api, "method": request.method}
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
        # Only its name may give a value away, or the name itself may be hidden.
        pairs = (f"{name}={quote(text)}" for text in texts)
        is_exposed = replayed == texts and any(scrubber.scrub_text(pair) != pair for pair in pairs)
        if None not in replayed and not is_exposed:
            values[name] = replayed if len(replayed) > 1 else replayed[0]
    return values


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
