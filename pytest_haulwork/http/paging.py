"""Reading all pages of one request."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import urljoin

from msgspec.structs import replace

from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Finding, RequestFault, counted
from pytest_haulwork.core.masking import excerpt, show
from pytest_haulwork.definitions.actions.restapi import RestApi
from pytest_haulwork.definitions.paths import SEARCH_ERRORS, json_path
from pytest_haulwork.definitions.reads import missing_from
from pytest_haulwork.definitions.yamlfile import Map
from pytest_haulwork.http.client import Client, status_text
from pytest_haulwork.http.messages import Reply, Request, origin_of, sendable, with_params
from pytest_haulwork.rules.codes import rule

MAX_PAGES = 10_000

_LINK = re.compile(r'<([^>]*)>((?:[^,"<]|"[^"]*")*)')
_LEADS_ON = re.compile(r"(?i)next|cursor|after$|continuation|page_?token")
_LEADS_BACK = re.compile(r"(?i)prev|before|start|current|self|sync")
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


def _ways_on(reply: Reply) -> Iterator[str]:
    """The headers, and the fields outside lists, that look as if they lead to a next page."""
    for name, value in reply.headers:
        if next_url_in(name, value) and (name == "link" or _LEADS_ON.search(name)):
            yield name.title()
    objects = [("", reply.json)] if isinstance(reply.json, dict) else []
    for path, fields in objects:
        for name, value in fields.items():
            if isinstance(value, dict):
                objects.append((f"{path}{name}.", value))
            elif (
                value
                and type(value) in (str, int)
                and _LEADS_ON.search(path + name)
                and not _LEADS_BACK.search(path + name)
            ):
                yield path + name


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
            received = self._count_before_filter(page, records)
            self._offset += received
            yield records
            url = self._next_url(answered_at, reply, received > 0) if self._kind else None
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
        given = self._first.query.get(rules.get("page_param", "page"), [""])[0]
        self._first_page = int(rules.get("start_page", given if given.isdecimal() else 1))
        return self._numbered_url() if self._kind in ("page_number", "offset") else url

    def _numbered_url(self) -> str:
        if self._kind == "offset":
            return with_params(self._start, {self._rules.get("offset_param", "offset"): self._offset})
        number = self._first_page + self._count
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
        if path and page is None:
            message = f"the reply to {self._request} is null, so it has no `{path}`"
            raise RequestFault(source.at("records_path"), message, "check the API")
        is_unexplained = records is None and not (page == {} and self._count > 1)
        if path and is_unexplained and (missing := missing_from(json_path(path).reads, [page])):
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

    def _count_before_filter(self, page: Any, records: list[Any]) -> int:
        """A page is not empty just because a filter in `records_path` took nothing from it."""
        source, filtered, _ = (self._fetch.records_path or "").partition("[?")
        with suppress(*SEARCH_ERRORS):
            if filtered and isinstance(items := json_path(source or "@").search(page), list):
                return len(items)
        return len(records)

    def _next_url(self, answered_at: str, reply: Reply, had_records: bool) -> str | None:
        has_more = self._search(self._rules, "has_more_path", reply.json) if "has_more_path" in self._rules else None
        if has_more in (False, "false"):
            return None
        says_more = has_more in (True, "true")
        if self._kind in ("page_number", "offset"):
            if not had_records and says_more:
                self._cut("has_more_path", "a page has no records, though it says that there are more", "check the API")
            return self._numbered_url() if had_records else None
        key = "cursor_path" if self._kind == "cursor" else "next_url_path"
        token = self._search(self._rules, key, reply.json) if key in self._rules else self._from_header(reply)
        if token is None or token == "" or token is False:
            self._check_the_end(key, reply, says_more)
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

    def _check_the_end(self, key: str, reply: Reply, has_more: bool) -> None:
        """A mistyped name looks just like the last page, unless the page shows another way on."""
        if key in self._rules:
            missing = missing_from(json_path(self._rules[key]).reads, [reply.json])
            name, is_absent = self._rules[key], missing is not None
        else:
            key, name = "next_url_header", self._rules.get("next_url_header", "Link")
            is_absent = reply.header(name) is None
        lead = next(_ways_on(reply), None) if is_absent else None
        remedy = f"did you mean `{lead}`?" if lead else f"check `{key}`"
        if has_more:
            self._cut(key, "the API says that there is more, but gives no way to the next page", remedy)
        elif lead and self._count == 1:
            self._cut(key, f"the first page has no `{name}`", remedy)

    def _within_origin(self, answered_at: str, given: str) -> str:
        self._client.mask_query(given)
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
