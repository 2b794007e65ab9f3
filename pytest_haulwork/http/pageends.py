"""What pages say about the end of a read, and whether an end contradicts them."""

from decimal import Decimal
from functools import cached_property
from http import HTTPStatus
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Position, RequestFault, counted
from pytest_haulwork.core.masking import show
from pytest_haulwork.definitions.actions.restapi import RestApi
from pytest_haulwork.definitions.feeds import paging_reads
from pytest_haulwork.definitions.pagination import Mark, Pagination
from pytest_haulwork.definitions.paths import json_path
from pytest_haulwork.definitions.reads import missing_from, spelled
from pytest_haulwork.http.messages import Reply, Request
from pytest_haulwork.http.pagecontent import search
from pytest_haulwork.http.pagesigns import Sign, possible_leads, signs_of_more

_NO = ("false", "no", "0", "")
_FAILED = ("error", "fail", "failed", "failure")


class Shortfall(Struct, frozen=True):
    """Why a read cannot have been complete."""

    where: Position
    reason: str
    remedy: str


class Page:
    def __init__(self, paging: Pagination, request: Request, reply: Reply, items: list[Any]) -> None:
        self._paging = paging
        self.request = request
        self.reply = reply
        self.items = items

    def value_at(self, mark: Mark) -> Any:
        if mark.is_header:
            return self.reply.header(mark.name)
        return search(mark.key, mark.name, mark.where, self.request, self.reply.json)

    def lacks(self, mark: Mark) -> bool:
        """As opposed to holding null."""
        if mark.is_header:
            return all(name != mark.name.lower() for name, _ in self.reply.headers)
        return missing_from(json_path(mark.name).reads, [self.reply.json]) is not None

    def other_spelling(self, mark: Mark) -> str | None:
        """A field with a value, and with nearly the name of one that the page lacks."""
        missing = None if mark.is_header else missing_from(json_path(mark.name).reads, [self.reply.json])
        path = missing and missing.respelled(cutoff=0.85)
        return path if path and json_path(path).search(self.reply.json) else None

    @cached_property
    def has_more(self) -> bool | None:
        """None where the page does not say, so that a mistyped path never ends a read."""
        mark = self._paging.has_more
        if mark is None:
            return None
        value = self.value_at(mark)
        says_more = value.lower() not in _NO if isinstance(value, str) else bool(value)
        if not says_more and self.lacks(mark):
            return None
        return says_more

    @cached_property
    def total(self) -> Decimal | None:
        mark = self._paging.total
        value = self.value_at(mark) if mark else None
        if mark is None or value is None or self._is_lower_bound(mark):
            return None
        if isinstance(value, str):
            value = value.rpartition("/")[2].strip()  # Content-Range has it after the slash
            if value in ("*", ""):
                return None
            if value.removeprefix("-").isdecimal():
                return Decimal(value)
        elif type(value) in (int, Decimal):
            return Decimal(value)
        raise self.wrong_value(mark, value, "point it at the number of items")

    def _is_lower_bound(self, total: Mark) -> bool:
        """Elasticsearch stops counting at 10,000, and says so beside the number."""
        parent, _, name = total.name.rpartition(".")
        if total.is_header or not parent or name != "value":
            return False
        return bool(self.value_at(replace(total, name=f"{parent}.relation")) == "gte")

    def wrong_value(self, mark: Mark, value: Any, remedy: str) -> RequestFault:
        message = f"`{mark.key}` gives {jsontext.kind_of(value)} in the reply to {self.request}: {show(value)}"
        return RequestFault(mark.where, message, remedy)


class Tally:
    """The items read, against the total. Rows may come and go during a read, so the total may change."""

    def __init__(self) -> None:
        self.read = 0
        self.total: Decimal | None = None
        self._highest = Decimal(0)
        self._repeated = 0

    def add(self, page: Page, before: Page | None) -> None:
        self.read += len(page.items)
        total = page.total
        if before and self.total is not None:
            self._repeated += _overlap(before.items, page.items)
        # A number below the page's own size counts something else, and some APIs say 0 past the last page.
        if total is None or total < len(page.items) or (before and not page.items):
            return
        self.total = total
        self._highest = max(self._highest, total)

    @property
    def is_reached(self) -> bool:
        return self.total is not None and self.read - self._repeated >= self._highest

    @property
    def is_met_exactly(self) -> bool:
        """A total that is passed may count something else, so it does not outweigh a page that leads on."""
        return self.total is not None and self.read - self._repeated == self._highest

    def shortfall(self, paging: Pagination) -> Shortfall | None:
        if paging.total is None or self.total is None or self.read >= self.total:
            return None
        reason = f"it has {counted(self.read, 'item')}, but `{paging.total.name}` says {show(self.total)}"
        remedy = "check where the read starts, and that the total counts just these items"
        return Shortfall(paging.total.where, reason, remedy)


def _overlap(before: list[Any], items: list[Any]) -> int:
    """A row that is added during the read pushes the end of one page on to the start of the next."""
    if not items or items[0] not in before:
        return 0
    end = before[before.index(items[0]) :]
    return len(end) if items[: len(end)] == end else 0


def no_real_page(paging: Pagination, page: Page) -> Shortfall | None:
    """An empty page that stands for a delay or a failure, and not for the end."""
    if page.items:
        return None
    content = page.reply.json
    status = content.get("status") if isinstance(content, dict) else None
    if page.reply.status == HTTPStatus.ACCEPTED:
        return Shortfall(paging.where, "its last reply is a 202, so that page is not ready", "run it later")
    if isinstance(status, str) and status.lower() in _FAILED:
        reason = f"its last page is empty and has the status {show(status)}: {page.reply.start(300)}"
        return Shortfall(paging.where, reason, "change the request as the reply says")
    return None


def said_to_go_on(paging: Pagination, page: Page) -> Shortfall | None:
    if not (paging.has_more and page.has_more):
        return None
    if paging.lead is None:
        remedy = "check the path; if the API does give empty pages before its last, use its cursor or next URL"
        return Shortfall(paging.has_more.where, "the last page says that there is more", remedy)
    lead = next(possible_leads(page.reply, page.reply.json, page.request.url), None)
    remedy = _meant(paging.lead, lead) if lead and page.lacks(paging.lead) else f"check `{paging.lead.key}`"
    reason = "the API says that there is more, but gives no way to the next page"
    return Shortfall(paging.lead.where, reason, remedy)


def shown_to_go_on(fetch: RestApi, page: Page, is_first: bool, met_total: bool) -> Shortfall | None:
    """What the last page shows outside the places that `pagination` names."""
    paging = fetch.paging
    assert paging
    signs = [sign for sign in signs_of_more(page.reply, page.reply.json) if _counts(fetch, page, sign)]
    if met_total:
        signs = [sign for sign in signs if sign.kind == "flag"]
    elif paging.lead and page.lacks(paging.lead) and (is_first or signs):
        # A mistyped or renamed lead looks just like the last page, unless the page shows another.
        for lead in possible_leads(page.reply, page.reply.json, page.request.url):
            # Beside next URLs, some APIs give cursors on every page.
            if _counts(fetch, page, lead) and (lead.kind == "url" or not paging.follows_urls):
                which = "first" if is_first else "last"
                reason = f"the {which} page has no `{paging.lead.name}`"
                return Shortfall(paging.lead.where, reason, _meant(paging.lead, lead))
        if spelling := page.other_spelling(paging.lead):
            return Shortfall(paging.lead.where, f"no page has `{paging.lead.name}`", f"did you mean `{spelling}`?")
    if not signs:
        return None
    remedy = "page by what the API gives; if it says so on every page, point `has_more_path` at the page's list"
    return Shortfall(paging.where, f"{signs[0]} of the last page says that there is more", remedy)


def _counts(fetch: RestApi, page: Page, sign: Sign) -> bool:
    if sign.value is None:  # a bare 206, which some APIs give for every page
        return False
    if sign.kind == "token" and type(sign.value) is int and not page.items:  # often just its own place plus one
        return False
    paths_read = {spelled(read.steps) for reads in paging_reads(fetch).values() for read in reads}
    if not sign.is_header and sign.name in paths_read:  # the task's own expression has judged it
        return False
    reads = json_path(fetch.records_path or "@").reads
    if not (sign.owner and reads):
        return True
    return any(read.steps[: len(sign.owner)] == sign.owner for read in reads)


def _meant(mark: Mark, lead: Sign) -> str:
    if lead.is_header == mark.is_header:
        return f"did you mean `{lead.name}`?"
    stem = mark.key.rpartition("_")[0]
    return f"did you mean `{stem}_{'header' if lead.is_header else 'path'}: {lead.name}`?"
