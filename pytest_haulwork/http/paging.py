"""Reading all pages of one request."""

import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import urljoin

from msgspec.structs import replace

from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Finding, RequestFault, counted, nearest
from pytest_haulwork.core.masking import excerpt, show
from pytest_haulwork.definitions.model import RestApi
from pytest_haulwork.definitions.paths import SEARCH_ERRORS, json_path
from pytest_haulwork.definitions.reads import Sighting, sighted_missing
from pytest_haulwork.definitions.rules.codes import rule
from pytest_haulwork.definitions.yamlfile import Map
from pytest_haulwork.http.client import Client, status_text
from pytest_haulwork.http.messages import Reply, Request, origin_of, sendable, with_params

MAX_PAGES = 10_000

_LINK = re.compile(r'<([^>]*)>((?:[^,"<]|"[^"]*")*)')
_REL = re.compile(r';\s*rel\s*=\s*(?:"([^"]*)"|([^\s;]+))', re.IGNORECASE)


def not_json(fetch: RestApi, request: Request, reply: Reply, reason: jsontext.NotJson) -> RequestFault:
    return RequestFault(
        fetch.request.where,
        f"the reply to {request} is not JSON: {reason}",
        "check `path`, and ask for JSON with the header `Accept: application/json`",
        f"status {status_text(reply.status)}, type {excerpt(reply.header('content-type') or 'not given')}",
        *([f"it starts: {reply.start(200)}"] if reply.body.strip() else []),
    )


def has_no_content(request: Request, reply: Reply) -> bool:
    return reply.status == 204 and request.method in ("PUT", "PATCH", "DELETE")


def next_url_in(header: str, value: str) -> str | None:
    if header.lower() != "link" and not value.startswith("<"):
        return value.strip()
    for url, parameters in _LINK.findall(value):
        if any("next" in (quoted or bare).lower().split() for quoted, bare in _REL.findall(parameters)):
            return str(url)
    return None


class Pages:
    """Yields each page's records. Afterwards `cut_short` and `sampled` say whether more was left."""

    def __init__(self, fetch: RestApi, client: Client, first: Request, sample: int) -> None:
        self._fetch, self._client, self._sample = fetch, client, sample
        self._rules: Map = fetch.request.source.child("pagination")
        self._kind = self._rules.get("type")
        self._first = self._request = first
        self._count = self._offset = 0
        self._seen: set[str] = set()
        self.cut_short: Finding | None = None
        self.sampled = self.no_content = False

    def __iter__(self) -> Iterator[list[Any]]:
        url: str | None = self._first_url()
        while url is not None:
            self._seen.add(url)
            self._request = replace(self._first, url=url)
            answered_at, reply = self._client.fetch(self._request)
            self._count += 1
            if has_no_content(self._request, reply):
                self.no_content = self._count == 1
                return
            try:
                page = reply.json
            except jsontext.NotJson as reason:
                raise not_json(self._fetch, self._request, reply, reason) from None
            records = self._records(page)
            self._offset += len(records)
            yield records
            url = self._next_url(answered_at, reply, bool(records)) if self._kind else None
            if url is not None and not self._may_go_on(url):
                return

    def _first_url(self) -> str:
        rules, url = self._rules, self._first.url
        if "limit" in rules:
            url = with_params(url, {rules.get("limit_param", "limit"): int(rules["limit"])})
        self._start = url
        if self._kind == "offset":
            given = self._first.query.get(rules.get("offset_param", "offset"), [""])[0]
            self._offset = int(given) if given.isdecimal() else 0
        return self._numbered_url() if self._kind in ("page_number", "offset") else url

    def _numbered_url(self) -> str:
        if self._kind == "offset":
            return with_params(self._start, {self._rules.get("offset_param", "offset"): self._offset})
        number = int(self._rules.get("start_page", 1)) + self._count
        return with_params(self._start, {self._rules.get("page_param", "page"): number})

    def _search(self, source: Map, key: str, page: Any) -> Any:
        try:
            return json_path(source[key]).search(page)
        except SEARCH_ERRORS as error:
            message = f"`{key}` fails on the reply to {self._request}: {excerpt(str(error))}"
            raise RequestFault(source.at(key), message, "correct the expression") from None

    def _records(self, page: Any) -> list[Any]:
        source, path = self._fetch.request.source, self._fetch.records_path
        records = self._search(source, "records_path", page) if path else page
        is_unexplained = records is None and not (page == {} and self._count > 1)
        if path and is_unexplained and (missing := sighted_missing(json_path(path).reads, [page])):
            message = f"the reply to {self._request} has no `{path}`"
            remedy = f"{missing.hint()} If the API leaves out an empty list, add || `[]` to the path."
            raise RequestFault(source.at("records_path"), message, remedy, f"reply: {show(page, 300)}")
        if records is None or isinstance(records, list):
            return records or []
        can_end = self._kind not in ("page_number", "offset") or "has_more_path" in self._rules
        if isinstance(records, dict) and (can_end or not records):
            return [records] if records else []
        message = f"the records in the reply to {self._request} are {jsontext.kind_of(records)}, not a list"
        raise RequestFault(source.at("records_path"), message, "point `records_path` at the list of records")

    def _next_url(self, answered_at: str, reply: Reply, had_records: bool) -> str | None:
        has_more = self._search(self._rules, "has_more_path", reply.json) if "has_more_path" in self._rules else None
        if has_more in (False, "false"):
            return None
        if self._kind in ("page_number", "offset"):
            if not had_records and has_more is True:
                self._cut("has_more_path", "a page has no records, though it says that there are more", "check the API")
            return self._numbered_url() if had_records else None
        key = "cursor_path" if self._kind == "cursor" else "next_url_path"
        token = self._search(self._rules, key, reply.json) if key in self._rules else self._from_header(reply)
        if token is None or token == "" or token is False:
            self._check_the_end(key, reply.json, has_more is True)
            return None
        if isinstance(token, dict | list | bool) or (self._kind == "next_url" and not isinstance(token, str)):
            message = f"`{key}` gives {jsontext.kind_of(token)} in the reply to {self._request}: {show(token)}"
            raise RequestFault(self._rules.at(key), message, "point it at the value itself")
        if self._kind == "cursor":
            return with_params(self._start, {self._rules.get("cursor_param", "cursor"): token})
        return self._within_origin(answered_at, token)

    def _from_header(self, reply: Reply) -> str | None:
        header = self._rules.get("next_url_header", "Link")
        return next_url_in(header, reply.header(header) or "")

    def _check_the_end(self, key: str, page: Any, has_more: bool) -> None:
        """A mistyped path looks just like the last page."""
        missing: Sighting | None = None
        if key in self._rules and self._count == 1:
            missing = sighted_missing(json_path(self._rules[key]).reads, [page])
        if has_more:
            remedy = missing.hint() if missing else f"check `{key}`"
            self._cut(key, "the API says that there is more, but gives no way to the next page", remedy)
        elif missing and (nearest(str(missing.step), missing.keys) or nearest("next", missing.keys, 0.5)):
            self._cut(key, f"the first page has no `{self._rules[key]}`", missing.hint())

    def _within_origin(self, answered_at: str, given: str) -> str:
        try:
            url = sendable(urljoin(answered_at, given.strip()))
            if origin_of(url) == origin_of(self._first.url):
                return url
        except ValueError:
            pass
        message = f"the next URL, {excerpt(given, 300)}, leaves the alias's origin, so it was not requested"
        raise RequestFault(self._rules.at(), message, "if that origin is the API's own, put it in the alias's `url`")

    def _may_go_on(self, url: str) -> bool:
        if url in self._seen:
            what = "cursor" if self._kind == "cursor" else "next URL"
            self._cut(
                None, f"the API gave a {what} for the second time", "check the API's paging, or add `has_more_path`"
            )
        elif self._count >= self._rules.get("max_pages", float("inf")):
            self._cut("max_pages", "`max_pages` is reached, and more may be left", "raise `max_pages`, or remove it")
        elif self._count == self._sample:
            self.sampled = True
        elif self._count >= MAX_PAGES and "max_pages" not in self._rules:
            remedy = "check that the API knows the paging parameter; if there are that many pages, set `max_pages`"
            raise RequestFault(self._rules.at(), f"{self._first} has not ended after {MAX_PAGES:,} pages", remedy)
        return not (self.cut_short or self.sampled)

    def _cut(self, key: str | None, reason: str, remedy: str) -> None:
        message = f"{self._first} stopped after {counted(self._count, 'page')}: {reason}"
        self.cut_short = rule("paging-cut-short", self._rules.at(key), message, remedy)
