"""Next pages that an action without `pagination` never asks for. A repeat may walk the pages by itself."""

import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote, urljoin

from msgspec import Struct
from msgspec.structs import replace

from pytest_haulwork.actions.context import ActionContext
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Finding, counted
from pytest_haulwork.definitions.actions.restapi import RestApi
from pytest_haulwork.http.messages import Reply, Request
from pytest_haulwork.http.pagesigns import ReplyField, Sign, signs_of_more
from pytest_haulwork.http.wanted import Count, RecordList, WantedData
from pytest_haulwork.rules.codes import rule

_Query = frozenset[tuple[str, tuple[str, ...]]]

_NUMBERS_A_PAGE = r"(?i)page|offset|skip|start|^(?:p|from|first)$"
_POINTS_AT_A_PAGE = r"(?i)cursor|marker|^after$|(?:page|next).?token"
_PAGE_IN_A_PATH = r"(?i)(?<=page)s?[/=_-]?\d+"


class More(Struct, frozen=True):
    """What one reply shows of the records that it does not hold."""

    signs: list[Sign]
    count: Count | None


Asked = tuple[Request, More | None]


class NextPages:
    def __init__(self, context: ActionContext, fetch: RestApi, wanted: WantedData) -> None:
        self._context = context
        self._fetch = fetch
        self._wanted = wanted

    def shown_in(self, reply: Reply, content: Any, record_list: RecordList | None) -> More | None:
        """`content` may be an outline of the reply."""
        if reply.is_made_up:
            return None
        count = self._wanted.count(record_list, content)
        signs = [sign for sign in signs_of_more(reply, content) if self._wanted.is_concerned(sign, content)]
        if count and not count.beyond(count.items, 1):  # then a number under `next` is only where the list ends
            signs = [sign for sign in signs if not (sign.may_be_data and sign.kind == "token")]
        return More(signs, count) if signs or count else None

    def never_asked_for(self, asked: Sequence[Asked]) -> dict[int, Finding]:
        """By their places, the requests whose next page is none of the others."""
        if not any(more for _, more in asked):
            return {}
        walks = _Walks(asked)
        findings = {}
        for place, (request, more) in enumerate(asked):
            if more and (finding := self._finding(request, more, walks)):
                findings[place] = finding
        return findings

    def _finding(self, request: Request, more: More, walks: "_Walks") -> Finding | None:
        from pytest_haulwork.http.proposal import best_sign

        sign = best_sign(more.signs)
        if sign and not walks.follow(request, sign):
            subject = "the status 206" if sign.value is None else str(sign)
            message = f"{subject} of the reply to {request} says that there is a next page, which is never asked for"
            return self._cut_short(request, more, sign, message)
        if sign or more.count is None:
            return None
        items, pages = walks.read_with(request, more.count)
        field = more.count.beyond(items, pages)
        if field is None:
            return None
        message = f"{field} of the reply to {request} says {field.number}, but only {counted(items, 'item')} came"
        finding = self._cut_short(request, more, field, message)
        if more.count.is_of_a_page:
            return finding
        return replace(finding, warning=True, remedy=f"{finding.remedy}; if that number is data, let a column read it")

    def _cut_short(self, request: Request, more: More, shown_by: ReplyField, message: str) -> Finding:
        from pytest_haulwork.http.proposal import in_yaml, pagination_for

        remedy = f"add `pagination: {in_yaml(pagination_for(request, more.signs, more.count))}` to `api_source`"
        if not (shown_by.is_header or self._fetch.records_path):
            remedy += ", with `records_path` if the rows are the items of a list"
        if self._context.task.is_under_dapu:
            remedy = f"ask for every page with `repeat`, or set `runner: haulwork` and {remedy}"
        remedy += "; if one page is all that you want, add the rule to `ignore`"
        return rule("paging-cut-short", self._fetch.request.where, message, remedy)


class _Walks:
    """A walk is the requests that differ only in the page that they ask for."""

    def __init__(self, asked: Sequence[Asked]) -> None:
        self._asked = {(_path(request), _query(request)) for request, _ in asked}
        self._names = {name for _, query in self._asked for name, _ in query}
        self._ended = set()
        self._pages: dict[object, dict[object, int]] = {}  # the items on each page of a walk
        for request, more in asked:
            walk = _walk_of(request)
            if more is None or not more.signs:
                self._ended.add(walk)
            if more and more.count:
                self._pages.setdefault(walk, {})[request.url, request.body] = more.count.items
                if more.count.place:
                    self._pages.setdefault(_stated_by(more.count), {})[more.count.place.number] = more.count.items

    def read_with(self, request: Request, count: Count) -> tuple[int, int]:
        """The items and pages of a request's walk. Replies that give one total and other places are a walk too."""
        walks = [self._pages[_walk_of(request)]]
        if count.place:
            walks.append(self._pages[_stated_by(count)])
        return max((sum(pages.values()), len(pages)) for pages in walks)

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


def _stated_by(count: Count) -> object:
    return count.total, count.pages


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
