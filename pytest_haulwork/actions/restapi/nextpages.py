"""Next pages that an action without `pagination` never asks for. A repeat may walk the pages by itself."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any
from urllib.parse import unquote, urljoin

from msgspec.structs import replace

from pytest_haulwork.actions.context import ActionContext
from pytest_haulwork.actions.replies.readers import feeds_of_object
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Finding
from pytest_haulwork.definitions.actions.restapi import RestApi
from pytest_haulwork.definitions.feeds import Feed
from pytest_haulwork.definitions.reads import Steps, spelled
from pytest_haulwork.http.messages import Reply, Request
from pytest_haulwork.http.pagesigns import Sign, lists_in, signs_of_more
from pytest_haulwork.rules.codes import rule

_Query = frozenset[tuple[str, tuple[str, ...]]]

_NUMBERS_A_PAGE = r"(?i)page|offset|skip|start|^(?:p|from|first)$"
_POINTS_AT_A_PAGE = r"(?i)cursor|marker|^after$|(?:page|next).?token"
_PAGE_IN_A_QUERY = r"(?i)[?&](?:page|offset|cursor)="
_PAGE_IN_A_PATH = r"(?i)(?<=page)s?[/=_-]?\d+"


class NextPages:
    def __init__(self, context: ActionContext, fetch: RestApi) -> None:
        self._context = context
        self._fetch = fetch

    def sign_in(self, reply: Reply, content: Any) -> Sign | None:
        """What says that more of the wanted records exist. `content` may be an outline of the reply."""
        if reply.is_made_up:
            return None
        signs = [sign for sign in signs_of_more(reply, content) if self._is_about_wanted(sign, content)]
        return next((sign for sign in signs if sign.kind == "url"), signs[0] if signs else None)

    def finding(self, request: Request, sign: Sign) -> Finding:
        subject = "the status 206" if sign.value is None else str(sign)
        message = f"{subject} of the reply to {request} says that there is a next page, which is never asked for"
        remedy = f"add `pagination: {{{_pagination_for(sign)}}}` to `api_source`"
        if not (sign.is_header or self._fetch.records_path):
            remedy += ", with `records_path` if the rows are the items of a list"
        if self._context.task.runner == "dapu":
            remedy = f"ask for every page with `repeat`, or set `runner: haulwork` and {remedy}"
        remedy += "; if one page is all that you want, add the rule to `ignore`"
        return rule("paging-cut-short", self._fetch.request.where, message, remedy)

    @cached_property
    def _feeds(self) -> list[Feed]:
        return feeds_of_object(self._context, self._fetch)

    def _is_about_wanted(self, sign: Sign, content: Any) -> bool:
        """An album's reply may cut its list of tracks short, and name the next album, when only its title is wanted."""
        if sign.owner is None:
            return True
        if any(feed.column is None and _starts_with(feed.steps, sign.owner) for feed in self._feeds):
            return True
        wanted = [feed.steps for feed in self._feeds] or [()]
        is_plainly_a_page = sign.kind == "url" and not sign.owner and re.search(_PAGE_IN_A_QUERY, sign.value)
        if is_plainly_a_page and sign.name not in map(spelled, wanted):
            return True
        for records in lists_in(content):
            is_wanted = any(_starts_with(steps, records) or _starts_with(records, steps) for steps in wanted)
            if is_wanted and _starts_with(records, sign.owner):
                return True
        return False


def never_followed(asked: Sequence[tuple[Request, Sign | None]]) -> list[int]:
    """The places of those among a repeat's requests whose next page is none of the others."""
    if not any(sign for _, sign in asked):
        return []
    walks = _Walks(asked)
    return [place for place, (request, sign) in enumerate(asked) if sign and not walks.follow(request, sign)]


class _Walks:
    """A walk is the requests that differ only in the page that they ask for."""

    def __init__(self, asked: Sequence[tuple[Request, Sign | None]]) -> None:
        self._asked = {(_path(request), _query(request)) for request, _ in asked}
        self._names = {name for _, query in self._asked for name, _ in query}
        self._ended = {_walk_of(request) for request, sign in asked if sign is None}

    def follow(self, request: Request, sign: Sign) -> bool:
        next_pages = self._spellings(request, sign.value) if sign.kind == "url" else set()
        if next_pages & self._asked:
            return True
        is_told_by_query = any(path == _path(request) for path, _ in next_pages)
        return not is_told_by_query and _walk_of(request) in self._ended

    def _spellings(self, request: Request, url: str) -> set[tuple[str, _Query]]:
        """How the repeat could ask for a next URL, which may have another path and params that it never sends."""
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
    body = request.json
    values = jsontext.leaves([request.query, request.form if body is None else body])
    texts = [(name, jsontext.as_text(value)) for name, value in values]
    lasting = tuple(pair for pair in texts if not _asks_for_a_page(*pair))
    return re.sub(_PAGE_IN_A_PATH, "", _path(request)), lasting


def _asks_for_a_page(name: str, value: str) -> bool:
    is_small_number = value.isdecimal() and len(value) < len("20260101")
    return bool(re.search(_POINTS_AT_A_PAGE, name) or (is_small_number and re.search(_NUMBERS_A_PAGE, name)))


def _starts_with(steps: Steps, start: Steps) -> bool:
    return steps[: len(start)] == start


def _pagination_for(sign: Sign) -> str:
    place = "header" if sign.is_header else "path"
    name = sign.name if re.fullmatch(r"[\w.-]+", sign.name) else jsontext.spaced(sign.name)
    if sign.kind == "url":
        return f"type: next_url, next_url_{place}: {name}"
    if sign.kind == "token":
        return f"type: cursor, cursor_{place}: {name}, cursor_param: ..."
    if sign.kind == "range":
        return f"type: offset, total_header: {name}"
    return f"type: ..., has_more_path: {name if sign.value else jsontext.spaced(f'!{sign.name}')}"
