"""Reading all pages of one request."""

from collections.abc import Callable, Iterator
from functools import cached_property
from http import HTTPStatus
from typing import Any
from urllib.parse import urljoin, urlsplit

from msgspec.structs import replace

from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Finding, RequestFault, counted, listing
from pytest_haulwork.core.masking import excerpt
from pytest_haulwork.definitions.actions.restapi import RestApi
from pytest_haulwork.http.client import Client, StatusFault
from pytest_haulwork.http.messages import Reply, Request, origin_of, sendable
from pytest_haulwork.http.pagecontent import items_in, records_in, undecodable
from pytest_haulwork.http.pageends import Page, ReadSoFar, Shortfall, identities_of, said_to_go_on, shown_to_go_on
from pytest_haulwork.http.pagelinks import next_url_in
from pytest_haulwork.http.pageparams import given_number, takes_json, with_paging_params
from pytest_haulwork.http.pagesigns import means
from pytest_haulwork.http.redirects import keeps_origin
from pytest_haulwork.http.wanted import RecordList, WantedData
from pytest_haulwork.rules.codes import rule

MAX_PAGES = 10_000

_MAY_MEAN_THE_END = (400, 404, 410, 416, 422)

Inspect = Callable[[Request, Reply, Any, RecordList | None], None]


class Pages:
    """Yields each page's records. Afterwards `shortfall` and `sampled` say whether more was left.

    `inspect` sees each reply and its value first. `sample` is a number of pages, or 0 for all.
    """

    def __init__(
        self, fetch: RestApi, wanted: WantedData, client: Client, first: Request, inspect: Inspect, sample: int
    ) -> None:
        assert fetch.paging
        self._wanted = wanted
        self._fetch = fetch
        self._paging = fetch.paging
        self._client = client
        self._first = first
        self._inspect = inspect
        self._sample = sample
        self._count = 0
        self._last: Page | None = None
        self._so_far = ReadSoFar(fetch.paging, wanted.key_paths)
        self._seen: set[tuple[str, bytes | None]] = set()
        self._before_a_stay: set[int] = set()  # the pages that led to a cursor which stayed the same
        self.shortfall: Shortfall | None = None
        self.finding: Finding | None = None  # of the shortfall
        self.unchecked: Finding | None = None
        self.sampled = False
        self.is_skipped = False  # whether the first reply said that there is no such list

    def __iter__(self) -> Iterator[list[Any]]:
        place = self._paging.first_place(given_number(self._paging, self._first))
        request = self._request_for(place)
        while answer := self._ask(request):
            answered_at, reply = answer
            records, page = self._read(request, reply)
            if self._comes_again(page, place):
                return
            self._count_in(page, place)
            yield records
            place = self._next_place(place, page)
            if place is None:
                self._judge_the_end(page)
                return
            if self._paging.follows_urls:
                request = replace(request, url=self._within_origin(answered_at, place))
            else:
                request = self._request_for(place)
            if not self._may_go_on(request, page):
                return
        if self._last:
            self._end(self._so_far.shortfall() or said_to_go_on(self._paging, self._last))
        self.is_skipped = self._last is None and bool(self._fetch.request.skip_status)

    def _request_for(self, place: Any) -> Request:
        paging = self._paging
        params = {}
        if paging.limit is not None:
            params[paging.limit_param] = paging.limit
        if paging.param and place is not None:
            params[paging.param] = place
        if params or paging.in_body:
            return with_paging_params(paging, self._first, params)
        return self._first

    def _ask(self, request: Request) -> tuple[str, Reply] | None:
        """The reply and the URL that gave it; None where its status ends the read."""
        self._seen.add((request.url, request.body))
        endings = self._paging.end_status if self._count else self._fetch.request.skip_status
        try:
            answered_at, reply = self._client.fetch(request, endings)
        except StatusFault as refusal:
            if self._last and not self._last.has_more and refusal.status in _MAY_MEAN_THE_END:
                remedy = f"if that is the API's answer past its last page, add `end_status: [{refusal.status}]`"
                refusal.findings = (replace(refusal.findings[0], remedy=f"{remedy} to `pagination`"),)
            raise
        if reply.status == HTTPStatus.NO_CONTENT or reply.status in endings:
            return None
        return answered_at, reply

    def _read(self, request: Request, reply: Reply) -> tuple[list[Any], Page]:
        try:
            content = reply.json
        except jsontext.NotJson as reason:
            raise undecodable(self._fetch, request, reply, reason) from None
        record_list = self._wanted.record_list(request, reply, content)
        self._inspect(request, reply, content, record_list)
        records = records_in(self._fetch, request, content, is_first=self._last is None)
        items = items_in(self._fetch, content, records)
        counts_the_items = record_list and record_list.length == len(items) and self._starts_at_a_known_place
        count = self._wanted.count(record_list, content) if counts_the_items else None
        return records, Page(self._paging, request, reply, items, count)

    @cached_property
    def _starts_at_a_known_place(self) -> bool:
        """An offset or a page in the params of a read by pointers leaves out items that a total counts."""
        if self._paging.is_numbered:
            return True
        for name, values in self._first.query.items():
            if (means(name, "offset") or means(name, "page")) and values[0].isdecimal() and int(values[0]) > 1:
                return False
        return True

    def _comes_again(self, page: Page, place: Any) -> bool:
        """Whether the API has not moved on. That ends the read, without this page."""
        paging = self._paging
        if self._last is None:
            return False
        if paging.is_numbered and page.items == self._last.items:
            remedy = f"{self._check_the_param()}; if it repeats its last page, add `total_path` or `has_more_path`"
            self._cut(Shortfall(paging.source.at(paging.param_key), "the next page equals the one before", remedy))
            return True
        stays = not paging.is_numbered and self._pointer_on(page) == place
        if not (stays and (page.items or page.has_more)):
            return False
        self._before_a_stay.add(self._fingerprint(self._last))
        if self._fingerprint(page) not in self._before_a_stay:
            return False
        self._cut_at_a_cycle()
        return True

    def _fingerprint(self, page: Page) -> int:
        """By the keys where there are any, since a page that comes again may have a new timestamp."""
        keys = identities_of(page.items, self._wanted.key_paths)
        return hash(frozenset(keys) if keys else jsontext.dumps(page.items))

    def _count_in(self, page: Page, place: Any) -> None:
        if self._last is None:
            self._so_far.start_after(self._paging.items_before(place, len(page.items)), len(page.items))
        self._so_far.add(page, self._last)
        self._count += 1
        self._last = page

    def _next_place(self, place: Any, page: Page) -> Any:
        has_all = self._so_far.is_met_exactly if self._paging.pointer else self._so_far.is_reached
        if page.has_more is False or (has_all and not page.has_more):
            return None
        pointer = self._pointer_on(page)
        if pointer == place and not (page.items or page.has_more):
            return None  # as Solr ends: with no items, and the cursor that it was given
        return self._paging.next_place(place, len(page.items), pointer)

    def _pointer_on(self, page: Page) -> Any:
        paging = self._paging
        if paging.pointer is None:
            return None
        pointer = page.value_at(paging.pointer)
        if pointer and paging.follows_urls and paging.pointer.is_header:
            pointer = next_url_in(paging.pointer.name, pointer)
        if pointer is None or pointer is False or pointer == "":
            return None
        if isinstance(pointer, dict | list) and takes_json(paging, self._first) and not paging.follows_urls:
            return pointer or None  # such as the sort values of the last hit
        if isinstance(pointer, dict | list | bool) or (paging.follows_urls and not isinstance(pointer, str)):
            raise page.wrong_value(paging.pointer, pointer, "point it at the value itself")
        return pointer

    def _judge_the_end(self, page: Page) -> None:
        paging = self._paging
        shortfall = said_to_go_on(paging, page) or self._so_far.shortfall()
        if shortfall is None and page.has_more is None:
            shortfall = shown_to_go_on(self._fetch, self._wanted, page, self._count == 1, self._so_far.is_met_exactly)
        self._end(shortfall)
        if paging.total and self._so_far.total is None and self._so_far.read and not page.reply.is_made_up:
            message = f"no page of {self._first} has its total at `{paging.total.name}`, so the read is not checked"
            self.unchecked = rule("unchecked", paging.total.where, message, f"correct `{paging.total.key}`")

    def _within_origin(self, answered_at: str, given: str) -> str:
        self._client.mask_query(given)
        try:
            url = _on_origin(sendable(urljoin(answered_at, given.strip())), self._first.url)
        except ValueError:
            url = None
        if url is None:
            message = f"the next URL, {excerpt(given, 300)}, leaves the alias's origin, so it was not requested"
            raise RequestFault(
                self._paging.where, message, "if that origin is the API's own, put it in the alias's `url`"
            )
        return url

    def _may_go_on(self, request: Request, page: Page) -> bool:
        paging = self._paging
        asked = (request.url, request.body)
        if asked in self._seen and asked != (page.request.url, page.request.body):
            self._cut_at_a_cycle()
            return False
        if self._count == paging.max_pages:
            reason = "`max_pages` is reached, and more may be left"
            self._cut(Shortfall(paging.source.at("max_pages"), reason, "raise `max_pages`, or remove it"), warning=True)
            return False
        if self._count >= MAX_PAGES and paging.max_pages is None:
            remedy = f"{self._check_the_param()}; if there are that many pages, set `max_pages`"
            raise RequestFault(paging.where, f"{self._first} has not ended after {MAX_PAGES:,} pages", remedy)
        self.sampled = self._count == self._sample
        return not self.sampled

    def _check_the_param(self) -> str:
        """The start of a remedy for an API that does not move on."""
        paging = self._paging
        if paging.param is None:
            return "check the API's paging"
        keys = listing(f"`{key}`" for key in paging.own_keys if not key.endswith(("_path", "_header")))
        remedy = f"check that the API takes `{paging.param}` as it is sent (see {keys})"
        if not paging.in_body and (self._first.body or self._fetch.request.is_write):
            remedy += ", and add `in: body` if it looks for it there"
        return remedy

    def _end(self, shortfall: Shortfall | None) -> None:
        """For a read that has come to its last page."""
        if found := shortfall or self._so_far.stated_shortfall():
            self._cut(found)
        else:
            self._cut(self._so_far.movement(), warning=True)

    def _cut_at_a_cycle(self) -> None:
        what = "next URL" if self._paging.follows_urls else "cursor"
        remedy = f"{self._check_the_param()}, or add `has_more_path`"
        reason = f"the API gave a {what} for the second time"
        if missing := self._so_far.shortfall() or self._so_far.stated_shortfall():
            reason += f", and {missing.reason}"
        self._cut(Shortfall(self._paging.where, reason, remedy), warning=True)  # some APIs end in this way

    def _cut(self, shortfall: Shortfall | None, warning: bool = False) -> None:
        # What a made-up page says beside its records is chance.
        if shortfall is None or (self._last and self._last.reply.is_made_up):
            return
        message = f"{self._first} stopped after {counted(self._count, 'page')}: {shortfall.reason}"
        finding = rule("paging-cut-short", shortfall.where, message, shortfall.remedy)
        self.shortfall = shortfall
        self.finding = replace(finding, warning=warning)


def _on_origin(url: str, first: str) -> str | None:
    """The URL to ask for, if it is the API's own. Raises ValueError."""
    if keeps_origin(first, url):
        return url
    scheme, host, port = origin_of(first)
    # A server behind a proxy does not know that it was asked over https.
    if scheme == "https" and origin_of(url) in (("http", host, 80), ("http", host, port)):
        return urlsplit(url)._replace(scheme="https", netloc=urlsplit(first).netloc).geturl()
    return None
