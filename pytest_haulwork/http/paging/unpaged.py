"""The reads of an action without `pagination`, whose repeat may ask for each page by itself."""

import re
from collections.abc import Sequence
from urllib.parse import unquote, urljoin

from msgspec.structs import replace

from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Finding, counted
from pytest_haulwork.definitions.restapi import RestApi
from pytest_haulwork.http.messages import Request
from pytest_haulwork.http.paging.envelope import Envelope
from pytest_haulwork.http.paging.proposal import KnownParams, in_yaml, propose_pagination
from pytest_haulwork.http.paging.shortfalls import Shortfall
from pytest_haulwork.http.paging.signs import ReplyField, Sign
from pytest_haulwork.rules.codes import rule

_Query = frozenset[tuple[str, tuple[str, ...]]]

_NUMBERS_A_PAGE = r"(?i)page|offset|skip|start|^(?:p|from|first)$"
_POINTS_AT_A_PAGE = r"(?i)cursor|marker|^after$|(?:page|next).?token"
_PAGE_IN_A_PATH = r"(?i)(?<=page)s?[/=_-]?\d+"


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
                    self._pages.setdefault((envelope.total, envelope.pages), {})[envelope.position.number] = (
                        envelope.items
                    )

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
