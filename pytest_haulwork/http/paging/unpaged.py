"""Requests without `pagination`: the pages that they leave unread, and the `pagination` that would fetch those.

A repeat may ask for each page by itself, so requests are judged together.
"""

import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any
from urllib.parse import unquote, urljoin

from msgspec import Struct
from msgspec.structs import replace

from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Finding, counted
from pytest_haulwork.definitions.restapi import RestApi
from pytest_haulwork.http.messages import Request
from pytest_haulwork.http.paging.envelope import Envelope
from pytest_haulwork.http.paging.shortfalls import Shortfall
from pytest_haulwork.http.paging.signs import ReplyField, Sign, means
from pytest_haulwork.rules.codes import rule

_Query = frozenset[tuple[str, tuple[str, ...]]]

_NUMBERS_A_PAGE = r"(?i)page|offset|skip|start|^(?:p|from|first)$"
_POINTS_AT_A_PAGE = r"(?i)cursor|marker|^after$|(?:page|next).?token"
_PAGE_IN_A_PATH = r"(?i)(?<=page)s?[/=_-]?\d+"

Keys = dict[str, Any]  # of `pagination`

_UNKNOWN = "..."
_SELDOM_A_POSITION = ("from", "start", "number")  # as often a time or an id
_CURSOR_PARAMS = ("cursor", "after", "start_cursor")
_OFFSET_PARAMS = ("offset", "skip", "from")
_RARER_OFFSET_PARAMS = ("start", "$skip", "page[offset]")


def find_unread_pages(fetch: RestApi, asked: Sequence[tuple[Request, Envelope]]) -> dict[int, Shortfall]:
    """Return a shortfall for each request whose reply shows more than all the requests have read, by its index."""
    walks = _Walks(asked)
    shortfalls = {}
    for index, (request, envelope) in enumerate(asked):
        if not envelope.shows_more:
            continue
        sign = envelope.clearest_sign
        if sign and walks.follow(request, sign):
            continue
        if envelope.doubt and _walk_of(request) in walks.surely_ended:
            envelope = replace(envelope, doubt=None)
        items, pages = walks.items_and_pages(request, envelope)
        if shortfall := _judge(fetch, request, envelope, items, pages):
            shortfalls[index] = shortfall
    return shortfalls


def _judge(fetch: RestApi, request: Request, envelope: Envelope, items: int, pages: int) -> Shortfall | None:
    """Return why a request's read was not whole. `items` and `pages` count all requests for the same list."""

    def finding(shown_by: ReplyField, message: str, afterthought: str = "") -> Finding:
        keys = propose_pagination(envelope, KnownParams(request.query))
        remedy = f"add `pagination: {in_yaml(keys)}` to `api_source`"
        if not (shown_by.is_header or shown_by is envelope.doubt or fetch.records_path):
            remedy += ", with `records_path` if the rows are the items of a list"
        if fetch.request.is_under_dapu:
            remedy = f"ask for every page with `repeat`, or set `runner: haulwork` and {remedy}"
        remedy += "; if one page is all that you want, add the rule to `ignore`"
        return rule("paging-cut-short", fetch.request.where, message, remedy + afterthought)

    if sign := envelope.clearest_sign:
        subject = "the status 206" if sign.value is None else str(sign)
        message = f"{subject} of the reply to {request} says that there is a next page, which is never asked for"
        return Shortfall(finding(sign, message))
    if length := envelope.unreached(items, pages):
        message = f"{length} of the reply to {request} says {length.number}, but only {counted(items, 'item')} came"
        if_data = "" if envelope.is_of_a_page else "; if that number is data, let a column read it"
        return Shortfall(finding(length, message, if_data))
    doubt = envelope.doubt
    if doubt is None or envelope.is_whole(items, pages):
        return None
    found = f"has a value in {doubt}"
    if doubt.means("limit"):
        found = f"has as many items as its {doubt} allows, {doubt.number}"
    message = f"the reply to {request} {found}, so there may be a next page, which is never asked for"
    warning = replace(finding(doubt, message), warning=True)  # since a last page may look the same
    return Shortfall(warning, is_inferred=True, outcome="may have a next page")


class _Walks:
    """An action's requests in walks. A walk is the requests that differ only in the page that they ask for."""

    def __init__(self, asked: Sequence[tuple[Request, Envelope]]) -> None:
        self._asked = {(_path(request), _query(request)) for request, _ in asked}
        self._names = {name for _, query in self._asked for name, _ in query}
        self._ended = set()  # the walks that have a reply with no sign of more
        self.surely_ended = set()  # those that have one with no doubt either, such as a short page
        self._pages: dict[object, dict[object, int]] = {}  # the items on each page of a walk
        for request, envelope in asked:
            walk = _walk_of(request)
            if not envelope.signs:
                self._ended.add(walk)
            if not (envelope.signs or envelope.doubt):
                self.surely_ended.add(walk)
            if envelope.states_length:
                self._pages.setdefault(walk, {})[request.url, request.body] = envelope.items
                if envelope.position:
                    by_position = self._pages.setdefault((envelope.total, envelope.pages), {})
                    by_position[envelope.position.number] = envelope.items

    def items_and_pages(self, request: Request, envelope: Envelope) -> tuple[int, int]:
        """Count what a request's walk has read. Replies that give one total and other positions are a walk too."""
        if not envelope.states_length:
            return envelope.items, 1
        walks = [self._pages[_walk_of(request)]]
        if envelope.position:
            walks.append(self._pages[envelope.total, envelope.pages])
        return max((sum(pages.values()), len(pages)) for pages in walks)

    def follow(self, request: Request, sign: Sign) -> bool:
        """Return whether another request has asked for the page that a sign shows."""
        next_pages = self._spellings(request, sign.value) if sign.kind == "url" else set()
        if next_pages & self._asked:
            return True
        is_told_by_query = any(path == _path(request) for path, _ in next_pages)
        return not is_told_by_query and _walk_of(request) in self._ended

    def _spellings(self, request: Request, url: str) -> set[tuple[str, _Query]]:
        """Return the ways in which the repeat could ask for a next URL, whose path and params may not be its own."""
        try:
            target = replace(request, url=urljoin(request.url, url))
        except ValueError:
            return set()
        query = _query(request)
        known = frozenset(pair for pair in _query(target) if pair[0] in self._names)
        spellings = set()
        if _path(target) != _path(request):
            spellings = {(_path(target), known), (_path(target), query)}
        elif known - query:
            spellings = {(_path(request), known)}
        for name, values in known - query:
            moved = dict(query) | {name: values}
            spellings.add((_path(request), frozenset(moved.items())))
        return spellings


def _path(request: Request) -> str:
    return unquote(request.path).rstrip("/")


def _query(request: Request) -> _Query:
    return frozenset((name, tuple(values)) for name, values in request.query.items())


def _walk_of(request: Request) -> object:
    """Return a request's path and params, without those that ask for a page."""
    body = request.json
    lasting = []
    for name, value in jsontext.leaves([request.query, request.form if body is None else body]):
        text = jsontext.as_text(value)
        is_small_number = text.isdecimal() and len(text) < len("20260101")
        if not (re.search(_POINTS_AT_A_PAGE, name) or (is_small_number and re.search(_NUMBERS_A_PAGE, name))):
            lasting.append((name, text))
    return re.sub(_PAGE_IN_A_PATH, "", _path(request)), tuple(lasting)


class KnownParams(Struct, frozen=True):
    """The query params that the API is known to take, from a request or from an OpenAPI document."""

    names: Collection[str]
    cursor: str | None = None  # the one that takes a cursor
    from_zero: Collection[str] = ()  # those that count from 0


def propose_pagination(envelope: Envelope, params: KnownParams) -> Keys:
    """Return the `pagination` that would fetch the page after this one, with three dots for what is not known."""
    sign = envelope.clearest_sign
    if envelope.doubt and not (sign or envelope.doubt.means("limit")):
        sign = Sign.of("token", envelope.doubt)
    if sign and sign.kind == "url":
        return {"type": "next_url", _key("next_url", sign): sign.name}
    if sign and sign.kind == "range":
        return {"type": "offset", **_numbered_by_param(params), "total_header": sign.name}
    numbered = _numbered_by_param(params) or _numbered_by_position(envelope.position)
    if sign and sign.kind == "token" and not (numbered and sign.number):
        keys = {"type": "cursor", _key("cursor", sign): sign.name, "cursor_param": params.cursor or _param_for(sign)}
    else:
        keys = (numbered or {"type": _UNKNOWN}) | _total_key(envelope)
    return keys | _flag_key(envelope)


def is_complete(keys: Keys) -> bool:
    """Return whether a proposal leaves nothing for the user to fill in."""
    return _UNKNOWN not in keys.values()


def guess_paginations(envelope: Envelope, pointers: Iterable[Sign], taken: Collection[str]) -> list[Keys]:
    """Return each `pagination` to try where a reply does not name the param. Those in `taken` mean something else."""
    guesses: list[Keys] = []
    if sign := next((sign for sign in pointers if sign.kind == "token"), None):
        names = [sign.key, *(["page"] if isinstance(sign.value, int) else _CURSOR_PARAMS)]
        cursor = {"type": "cursor", _key("cursor", sign): sign.name}
        guesses += [cursor | {"cursor_param": name} for name in dict.fromkeys(names) if name not in taken]
    # The rarer names are worth their requests only where the reply shows more.
    offsets = _OFFSET_PARAMS + _RARER_OFFSET_PARAMS if envelope.shows_more else _OFFSET_PARAMS
    numbered: list[Keys] = [{"type": "offset", "offset_param": name} for name in offsets if name not in taken]
    if "page" not in taken:
        numbered += [{"type": "page_number"}, {"type": "page_number", "start_page": 0}]
    guesses += [keys | _total_key(envelope) for keys in numbered]
    return [keys | _flag_key(envelope) for keys in guesses]


def in_yaml(keys: Keys) -> str:
    """Return the keys as a YAML mapping on one line."""
    pairs = []
    for key, value in keys.items():
        is_plain = re.fullmatch(r"[\w.-]+", str(value))
        pairs.append(f"{key}: {value if is_plain else jsontext.one_line(value)}")
    return "{" + ", ".join(pairs) + "}"


def _key(stem: str, field: ReplyField) -> str:
    return f"{stem}_{'header' if field.is_header else 'path'}"


def _total_key(envelope: Envelope) -> Keys:
    total = envelope.total
    return {_key("total", total): total.name} if total and not envelope.counts_own_items else {}


def _flag_key(envelope: Envelope) -> Keys:
    flag = next((sign for sign in envelope.signs if sign.kind == "flag"), None)
    return {"has_more_path": flag.name if flag.value else f"!{flag.name}"} if flag else {}


def _numbered_by_param(params: KnownParams) -> Keys:
    for name in params.names:
        if name in _SELDOM_A_POSITION:
            continue
        if means(name, "offset"):
            return {"type": "offset", "offset_param": name}
        if means(name, "page"):
            start = {"start_page": 0} if name in params.from_zero else {}
            return {"type": "page_number", "page_param": name, **start}
    return {}


def _numbered_by_position(position: ReplyField | None) -> Keys:
    """Take the param's name from the field in which the reply gives its offset or its page."""
    if position is None:
        return {}
    if position.means("offset"):
        is_first = position.number == 0  # else the offset that is sent may count otherwise
        return {"type": "offset", "offset_param": position.key if is_first else _UNKNOWN}
    is_a_params_name = position.key.lower().startswith("page") and not position.is_header
    keys: Keys = {"type": "page_number", "page_param": position.key if is_a_params_name else "page"}
    if position.number != 1:
        keys["start_page"] = position.number
    return keys


def _param_for(sign: Sign) -> str:
    """Guess a cursor's param: what comes as `nextPageToken` is sent as `pageToken`. A bare token goes by many names."""
    name = sign.name.lower() if sign.is_header else sign.name
    found = re.search(r"(?i)next[._-]?(cursor|offset|marker|after|page|page_?token)$", name)
    return found[1][0].lower() + found[1][1:] if found else _UNKNOWN
