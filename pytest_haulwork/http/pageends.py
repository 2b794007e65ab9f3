"""What pages say about the end of a read, and whether an end contradicts them."""

from decimal import Decimal
from functools import cached_property
from itertools import pairwise
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Position, RequestFault, counted
from pytest_haulwork.core.masking import show, show_value
from pytest_haulwork.definitions.actions.restapi import RestApi
from pytest_haulwork.definitions.feeds import paging_reads
from pytest_haulwork.definitions.pagination import Mark, Pagination
from pytest_haulwork.definitions.paths import SEARCH_ERRORS, json_path
from pytest_haulwork.definitions.reads import missing_from
from pytest_haulwork.http.messages import Reply, Request
from pytest_haulwork.http.pagecontent import search
from pytest_haulwork.http.pagesigns import Sign, possible_pointers, signs_of_more
from pytest_haulwork.http.wanted import Count, WantedData

_NO = ("false", "no", "0", "")


class Shortfall(Struct, frozen=True):
    """Why a read cannot have been complete."""

    where: Position
    reason: str
    remedy: str
    is_inferred: bool = False  # from a sign that an API may also give of a whole read, so `ignore` overrules it
    outcome: str = "was cut short before its last page"  # as the end of a sentence about the read


class Page:
    """One reply of a read. `count` is what it says of the list's length, whether or not `pagination` names that."""

    def __init__(
        self, paging: Pagination, request: Request, reply: Reply, items: list[Any], count: Count | None
    ) -> None:
        self.count = count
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
        shown = show_value(value, mark.name)
        message = f"`{mark.key}` gives {jsontext.kind_of(value)} in the reply to {self.request}: {shown}"
        return RequestFault(mark.where, message, remedy)


class ReadSoFar:
    """The items read, against the total. Rows may come and go during a read, so the total may change."""

    def __init__(self, paging: Pagination, key_paths: list[str]) -> None:
        self.read = 0
        self.total: Decimal | None = None  # the one that `pagination` names
        self._paging = paging
        self._highest = Decimal(0)
        self._repeated = 0
        self._pages = 0
        self._filled_pages = 0  # up to the last one with items
        self._stated: Count | None = None  # the lowest that no key names
        self._totals: list[Decimal | int] = []  # named or not
        self._key_paths = key_paths
        self._keys: set[bytes] | None = set()  # None where they do not tell the items apart
        self._keys_met_twice = 0

    def start_after(self, items: int, page_size: int) -> None:
        """For a read that starts behind the first page."""
        self.read = items
        self._pages = items // max(page_size, 1)

    def add(self, page: Page, before: Page | None) -> None:
        self.read += len(page.items)
        self._pages += 1
        if before and self._totals:
            self._repeated += _overlap(before.items, page.items)
        if before and not page.items:  # some APIs say 0 past the last page
            return
        self._filled_pages = self._pages
        # A number below the page's own size counts something else.
        if page.total is not None and page.total >= len(page.items):
            self.total = page.total
            self._highest = max(self._highest, page.total)
            self._totals.append(page.total)
        elif page.count and self.total is None:
            self._add_stated(page.count)
        if self._totals and self._paging.is_numbered:
            self._add_keys(page.items)

    @property
    def is_reached(self) -> bool:
        return self.total is not None and self.read - self._repeated >= self._highest

    @property
    def is_met_exactly(self) -> bool:
        """A total that is passed may count something else, so it does not outweigh a page that leads on."""
        return self.total is not None and self.read - self._repeated == self._highest

    def shortfall(self) -> Shortfall | None:
        paging = self._paging
        if paging.total is None or self.total is None or self.read >= self.total:
            return None
        reason = f"it has {counted(self.read, 'item')}, but `{paging.total.name}` says {show(self.total)}"
        remedy = "check where the read starts, and that the total counts just these items"
        return Shortfall(paging.total.where, reason, remedy)

    def stated_shortfall(self) -> Shortfall | None:
        """By a total or a count of pages that no key names."""
        if self.total is not None or self._stated is None:
            return None
        field = self._stated.beyond(self.read, self._filled_pages)
        if field is None:
            return None
        reason = f"it has {counted(self.read, 'item')}, but {field} says {field.number}"
        remedy = (
            "check where the read starts; if the API serves only its first results, ask for less at a time; "
            "if that number counts something else, add the rule to `ignore`"
        )
        return Shortfall(self._paging.where, reason, remedy, is_inferred=True)

    def movement(self) -> Shortfall | None:
        """Where a list changes under a numbered read, an item may slide on to a page that was read already."""
        if not (self._paging.is_numbered and self._totals):
            return None
        twice = max(self._repeated, self._keys_met_twice)
        shrinks = [(before, after) for before, after in pairwise(self._totals) if after < before]
        if shrinks:
            change = f"its total shrank from {shrinks[0][0]} to {shrinks[0][1]}"
        elif twice and self.read - twice < self._totals[-1]:
            change = f"it reached its total of {self._totals[-1]} with {counted(twice, 'item')} that came twice"
        else:
            return None
        remedy = "run it again; to prevent it, sort by a field that never changes, or page by a cursor"
        reason = f"{change}, so the list changed during the read and an item may have been passed over"
        return Shortfall(self._paging.where, reason, remedy, is_inferred=True, outcome="met a list that was changing")

    def _add_stated(self, count: Count) -> None:
        """The lowest counts, because an item that is added during the read need not be in it."""
        if self._stated is None or _stated_number(count) <= _stated_number(self._stated):
            self._stated = count
        # `count` is often the length of the page, which shrinks on the last one.
        if count.total and (total := _stated_number(count)) > count.items:
            self._totals.append(total)
        elif count.total and self._totals and count.total.means("total") and self.read > count.items:
            self._totals.append(_stated_number(count))

    def _add_keys(self, items: list[Any]) -> None:
        keys = None if self._keys is None else identities_of(items, self._key_paths)
        if keys is None or self._keys is None:
            self._keys = None
            self._keys_met_twice = 0
            return
        self._keys_met_twice += len(keys & self._keys)
        self._keys |= keys


def identities_of(items: list[Any], key_paths: list[str]) -> set[bytes] | None:
    """Each item's `id` with its key in the table. None where those do not tell the items apart."""
    try:
        columns = [json_path(path).search_each(items) for path in dict.fromkeys(["id", *key_paths])]
    except SEARCH_ERRORS:  # the load says so
        return None
    keys = set(jsontext.dump_lines(list(zip(*columns, strict=True))).splitlines())
    is_blank = jsontext.dumps([None] * len(columns)) in keys
    return keys if len(keys) == len(items) and not is_blank else None


def _stated_number(count: Count) -> int:
    field = count.total or count.pages
    return (field and field.number) or 0


def _overlap(before: list[Any], items: list[Any]) -> int:
    """A row that is added during the read pushes the end of one page on to the start of the next."""
    if not items or items[0] not in before:
        return 0
    end = before[before.index(items[0]) :]
    return len(end) if items[: len(end)] == end else 0


def said_to_go_on(paging: Pagination, page: Page) -> Shortfall | None:
    if not (paging.has_more and page.has_more):
        return None
    if paging.pointer is None:
        remedy = "check the path; if the API does give empty pages before its last, use its cursor or next URL"
        return Shortfall(paging.has_more.where, "the last page says that there is more", remedy)
    pointer = next(possible_pointers(page.reply, page.reply.json, page.request.url), None)
    remedy = (
        _meant(paging.pointer, pointer) if pointer and page.lacks(paging.pointer) else f"check `{paging.pointer.key}`"
    )
    reason = "the API says that there is more, but gives no way to the next page"
    return Shortfall(paging.pointer.where, reason, remedy)


def shown_to_go_on(fetch: RestApi, wanted: WantedData, page: Page, is_first: bool, met_total: bool) -> Shortfall | None:
    """What the last page shows outside the places that `pagination` names."""
    paging = fetch.paging
    assert paging
    signs = [sign for sign in signs_of_more(page.reply, page.reply.json) if _counts(fetch, wanted, page, sign)]
    if met_total:
        signs = [sign for sign in signs if sign.kind == "flag"]
    elif paging.pointer and page.lacks(paging.pointer) and (is_first or signs):
        # A mistyped or renamed pointer looks just like the last page, unless the page shows another.
        for pointer in possible_pointers(page.reply, page.reply.json, page.request.url):
            # Beside next URLs, some APIs give cursors on every page.
            if _counts(fetch, wanted, page, pointer) and (pointer.kind == "url" or not paging.follows_urls):
                which = "first" if is_first else "last"
                reason = f"the {which} page has no `{paging.pointer.name}`"
                return Shortfall(paging.pointer.where, reason, _meant(paging.pointer, pointer))
        if spelling := page.other_spelling(paging.pointer):
            return Shortfall(
                paging.pointer.where, f"no page has `{paging.pointer.name}`", f"did you mean `{spelling}`?"
            )
    if not signs:
        return None
    remedy = "page by what the API gives; if it says so on every page, point `has_more_path` at the page's list"
    return Shortfall(paging.where, f"{signs[0]} of the last page says that there is more", remedy)


def _counts(fetch: RestApi, wanted: WantedData, page: Page, sign: Sign) -> bool:
    if sign.value is None:  # a bare 206, which some APIs give for every page
        return False
    if sign.kind == "token" and sign.number and not page.items:  # often just its own place plus one
        return False
    if any(read.steps == sign.steps for reads in paging_reads(fetch).values() for read in reads):
        return False  # the task's own expression has judged it
    return wanted.is_concerned(sign, page.reply.json)


def _meant(mark: Mark, pointer: Sign) -> str:
    if pointer.is_header == mark.is_header:
        return f"did you mean `{pointer.name}`?"
    stem = mark.key.rpartition("_")[0]
    return f"did you mean `{stem}_{'header' if pointer.is_header else 'path'}: {pointer.name}`?"
