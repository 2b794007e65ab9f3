"""Reading all pages of one request, as its `pagination` says."""

from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from functools import cached_property
from http import HTTPStatus
from typing import Any
from urllib.parse import urljoin, urlsplit

from msgspec.structs import replace

from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Finding, RequestFault
from pytest_haulwork.core.masking import excerpt
from pytest_haulwork.definitions.pagination import NO_TOKEN, Token
from pytest_haulwork.definitions.restapi import RestApi
from pytest_haulwork.http.client import Client, StatusFault, keeps_origin
from pytest_haulwork.http.messages import Reply, Request, origin_of, sendable
from pytest_haulwork.http.paging.envelope import Envelope, WantedData
from pytest_haulwork.http.paging.records import given_number, items_in, records_in, with_paging_params
from pytest_haulwork.http.paging.shortfalls import (
    Ending,
    Page,
    PagedRead,
    Shortfall,
    Tally,
    check_the_param,
    identities_of,
    judge_read,
    unchecked_total,
)
from pytest_haulwork.http.paging.signs import means

MAX_PAGES = 10_000

_MAY_MEAN_THE_END = (400, 404, 410, 416, 422)

CheckReply = Callable[[Request, Reply], Envelope]


class Pages:
    """Yields each page's records. Afterwards `shortfall` and `sampled` say whether more was left.

    `check` sees each reply first, and gives its envelope. `sample` is a number of pages, or 0 for all.
    """

    def __init__(
        self, fetch: RestApi, wanted: WantedData, client: Client, first: Request, check: CheckReply, sample: int
    ) -> None:
        assert fetch.paging
        self._wanted = wanted
        self._fetch = fetch
        self._paging = fetch.paging
        self._client = client
        self._first = first
        self._check = check
        self._sample = sample
        self._last: Page | None = None
        self._tally = Tally(fetch.paging, wanted.key_paths)
        self._asked: set[tuple[str, bytes | None]] = set()
        self._pages_of_same_cursor: set[int] = set()  # their fingerprints
        self.shortfall: Shortfall | None = None
        self.unchecked: Finding | None = None
        self.sampled = False
        self.is_skipped = False  # whether the first reply said that there is no such list

    def __iter__(self) -> Iterator[list[Any]]:
        ending = yield from self._read_pages()
        self.sampled = ending == "sample"
        if self._last is None:
            self.is_skipped = bool(self._fetch.request.skip_status)
        elif not self._last.reply.is_made_up:  # what a made-up page says beside its records is chance
            read = PagedRead(self._fetch, self._paging, self._wanted, self._first, self._last, self._tally, ending)
            self.shortfall = judge_read(read)
            self.unchecked = unchecked_total(read)

    def _read_pages(self) -> Generator[list[Any], None, Ending]:
        """Yield each page's records, and return what has ended the read."""
        paging = self._paging
        token = paging.first_token(given_number(paging, self._first))
        request = self._request_for(token)
        while reply := self._ask(request):
            records, page = self._read_page(request, reply)
            if self._comes_again(page, token):
                if self._tally.has_every_page(page):
                    return "last page"
                return "same page" if paging.is_numbered else "cycle"
            self._tally.add(page, token, self._last)
            self._last = page
            yield records
            following = self._next_token(token, page)
            if following is None:
                return "last page"
            token = following
            if paging.follows_urls:
                request = replace(request, url=self._within_origin(reply.url, str(token)))
            else:
                request = self._request_for(token)
            if ending := self._reason_not_to_ask(request, page):
                return ending
        return "status"

    def _request_for(self, token: Token) -> Request:
        paging = self._paging
        params: dict[str, Token] = {}
        if paging.limit is not None:
            params[paging.limit_param] = paging.limit
        if paging.param and token != NO_TOKEN:
            params[paging.param] = token
        if params or paging.in_body:
            return with_paging_params(paging, self._first, params)
        return self._first

    def _ask(self, request: Request) -> Reply | None:
        """Return the reply, or None where its status ends the read."""
        self._asked.add((request.url, request.body))
        endings = self._paging.end_status if self._last else self._fetch.request.skip_status
        try:
            reply = self._client.send(request, endings)
        except StatusFault as refusal:
            if self._last and not self._last.has_more and refusal.status in _MAY_MEAN_THE_END:
                remedy = f"if that is the API's answer past its last page, add `end_status: [{refusal.status}]`"
                refusal.amend(remedy=f"{remedy} to `pagination`")
            raise
        if reply.status == HTTPStatus.NO_CONTENT or reply.status in endings:
            return None
        return reply

    def _read_page(self, request: Request, reply: Reply) -> tuple[list[Any], Page]:
        envelope = self._check(request, reply)
        records = records_in(self._fetch, request, reply.json, is_first=self._last is None)
        items = items_in(self._fetch, reply.json, records)
        if envelope.items != len(items) or not self._starts_at_a_known_item:
            envelope = Envelope(envelope.signs)  # its numbers cannot be held against the tally
        return records, Page(self._paging, request, reply, items, envelope)

    @cached_property
    def _starts_at_a_known_item(self) -> bool:
        """Whether the items before the read can be counted. Beside a cursor, an offset in the params skips some."""
        if self._paging.is_numbered:
            return True
        for name, values in self._first.query.items():
            if (means(name, "offset") or means(name, "page")) and values[0].isdecimal() and int(values[0]) > 1:
                return False
        return True

    def _comes_again(self, page: Page, token: Token) -> bool:
        """Return whether the API has sent this page before. That ends the read, without this page."""
        if self._last is None:
            return False
        if self._paging.is_numbered:
            return page.items == self._last.items
        # Some APIs keep one cursor for the whole read, so only the items tell whether they move on.
        if page.pointer != token or not (page.items or page.has_more):
            return False
        self._pages_of_same_cursor.add(self._fingerprint(self._last))
        return self._fingerprint(page) in self._pages_of_same_cursor

    def _fingerprint(self, page: Page) -> int:
        """Hash the items: by their keys where they have any, since a page that comes again may have a new timestamp."""
        keys = identities_of(page.items, self._wanted.key_paths)
        return hash(frozenset(keys) if keys else jsontext.dumps(page.items))

    def _next_token(self, current: Token, page: Page) -> Token | None:
        has_all = self._tally.equals_total if self._paging.pointer else self._tally.reaches_total
        if page.has_more is False or (has_all and not (page.has_more or self._tally.doubts_total)):
            return None
        if page.pointer == current and not (page.items or page.has_more):
            return None  # as Solr ends: with no items, and the cursor that it was given
        return self._paging.next_token(current, page)

    def _within_origin(self, answered_at: str, given: str) -> str:
        """Return the next URL to ask for. Raises RequestFault unless it is the API's own."""
        self._client.mask_query(given)
        first = self._first.url
        with suppress(ValueError):
            url = sendable(urljoin(answered_at, given.strip()))
            if keeps_origin(first, url):
                return url
            scheme, host, port = origin_of(first)
            # A server behind a proxy does not know that it was asked over https.
            if scheme == "https" and origin_of(url) in (("http", host, 80), ("http", host, port)):
                return urlsplit(url)._replace(scheme="https", netloc=urlsplit(first).netloc).geturl()
        message = f"the next URL, {excerpt(given, 300)}, leaves the alias's origin, so it was not requested"
        raise RequestFault(self._paging.where, message, "if that origin is the API's own, put it in the alias's `url`")

    def _reason_not_to_ask(self, request: Request, last: Page) -> Ending | None:
        paging = self._paging
        pages = self._tally.requested_pages
        asked = (request.url, request.body)
        if asked in self._asked and asked != (last.request.url, last.request.body):
            return "cycle"
        if pages == paging.max_pages:
            return "max_pages"
        if pages >= MAX_PAGES and paging.max_pages is None:
            remedy = f"{check_the_param(self._fetch, self._first)}; if there are that many pages, set `max_pages`"
            raise RequestFault(paging.where, f"{self._first} has not ended after {MAX_PAGES:,} pages", remedy)
        return "sample" if pages == self._sample else None
