"""The table of signs: what a reply says beside its records, whether or not the action was told to look there."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, Literal

from msgspec import Struct

from pytest_haulwork.definitions.reads import Steps, spelled
from pytest_haulwork.http.messages import Reply
from pytest_haulwork.http.pagelinks import next_url_in

_NEXT = r"(?:odata|hydra)?next(?:page|records|results)?"
_THINGS = r"(?:count|(?:result|item|record|element|row|hit|object|entity)s?(?:count)?|entries|matches|found|size)"

# What a field or header means by its name: in lower case, without separators or a header's X.
SIGNS = {
    # The way to the next page.
    "link": rf"{_NEXT}(?:url|uri|link|href|path)?",
    "other link": r"next(?!js|cloud|auth).+",
    "token": rf"{_NEXT}(?:cursor|(?:continuation)?token|offset|marker|after)|nextpage(?:number)?",
    "next number": r"next(?:start|index)?",
    "possible pointer": (
        rf"{_NEXT}(?:id|key)?|(?:end|page|paging|after)?cursor|after|marker|scrollid|page(?:token|marker)"
        r"|continuation(?:token)?|following|lastevaluatedkey"
    ),
    "more": (
        r"(?:has)?more(?:pages|results?|items(?:incollection)?|records|data)?|hasnext(?:page)?|istruncated"
        r"|exceededtransferlimit"
    ),
    "last": r"(?:is)?last(?:page)?|endof(?:records|stream)",
    # How long the list is, and where this page lies in it.
    "total": (
        rf"(?:wp|hydra|pagination)?total{_THINGS}?|total(?:number|num)of{_THINGS}|(?:odata|paginationitem)count"
        r"|(?:result|row)s?total|numfound|numbermatched|nbhits|recordsfiltered|totalavailable"
    ),
    "count": r"count|(?:result|item|record|hit)s?count|num(?:results|items|records)|found",
    "pages": (
        r"(?:wp|pagination)?(?:totalpages?|totalpagecount|pagecount)|(?:num|nb|(?:total)?numberof)?pages"
        r"|(?:last|max)page|pagestotal"
    ),
    "offset": r"offset|skip|start(?:at|index|position)?|from",
    "page": r"(?:pagination)?(?:current)?page(?:number|num|no|index)?|number",
    "size": r"limit|(?:page)?size|(?:items|hits|results|pagination)?perpage|max(?:results|items)|rows|top|take",
    "a record's own": r"total|count|pages|(?:total)?size|number",  # as an order's or a book's
    # A refusal.
    "complaint": r"errors?",
    "verdict": r"ok|success",
    "error text": (
        r"(?:has|is)?err(?:ors?)?(?:messages?|msg|text|description|details?|reason|type|code|no)?|exception|fault"
        r"|timedout|failure(?:message|reason)?"
    ),
    "status": (
        r"(?:result|response|return)?(?:status|code|statuscode)|state?|statustext|result|response"
        r"|(?:is)?(?:ok|success(?:ful)?)"
    ),
    "message": r"(?:status|result|response)?(?:messages?|msg)|detail|reason|note|information|remark|warning",
    # An object that speaks of the list beside it. Any other, such as `_shards` or `likes`, speaks of itself.
    "envelope": (
        r"(?:response|search)?(?:meta|metadata|header|information)|pag(?:e|es|er|ing|ination)|(?:page|result)?info"
        r"|resultset|results|attr|status|total|additionaldata"
    ),
    "only envelope": r"meta|metadata|pag(?:ing|ination)|pageinfo",  # even where it holds a list of its own
}
# Each name of a way to the next page, and `links`, holds one of these. So most replies need no pattern compiled.
_STEMS = r"next|more|trunc|last|endof|cursor|after|marker|scroll|page|continu|follow|link|exceed"
_URL = r"(?i)https?://|[/?]|[\w./-]+\?[^\s=]+="
_RANGE = r"\d{1,18}-(\d{1,18})/(\d{1,18})"
_NO_TOKEN = (0, -1, "", "0", "-1")

SignKind = Literal["url", "token", "flag", "range"]


class ReplyField(Struct, frozen=True):
    """A header, or a value outside lists."""

    steps: Steps
    value: Any
    # The nearest object that holds a list: the field is about that list. None for a header.
    owner: Steps | None = None

    @property
    def is_header(self) -> bool:
        return self.owner is None

    @property
    def key(self) -> str:
        return str(self.steps[-1])

    @property
    def name(self) -> str:
        """A JMESPath, or a header."""
        if self.is_header:
            return self.key.title()
        return spelled(self.steps).replace("[]", "[0]", 1) if self.steps[0] == 0 else spelled(self.steps)

    @property
    def number(self) -> int | None:
        """The whole number that it holds or spells."""
        if type(self.value) is str and self.value.isdecimal() and len(self.value) < 19:
            return int(self.value)
        return self.value if type(self.value) is int else None

    def means(self, meaning: str) -> bool:
        return means(self.key, meaning)

    def __str__(self) -> str:
        return f"the header `{self.name}`" if self.is_header else f"`{self.name}`"


class Sign(ReplyField, frozen=True, kw_only=True):
    """A field that leads to a next page, or says that there is one."""

    kind: SignKind
    may_be_data: bool = False  # its name is an ordinary one, so it is no sign where a column reads it
    among_links: str = ""  # the rest of the path, where the field is a list of links

    @classmethod
    def of(cls, kind: SignKind, field: ReplyField, may_be_data: bool = False) -> "Sign":
        return cls(field.steps, field.value, field.owner, kind=kind, may_be_data=may_be_data)

    @property
    def name(self) -> str:
        return super().name + self.among_links


@lru_cache(maxsize=4096)
def means(name: str, meaning: str) -> bool:
    """Whether the table gives a name that meaning."""
    return re.fullmatch(SIGNS[meaning], _bare(name)) is not None


def signs_of_more(reply: Reply, page: Any) -> list[Sign]:
    signs = list(_in_headers(reply))
    if not _may_hold_a_sign(page):
        return signs
    for field in _open_fields(page):
        if _flag(field):
            signs.append(Sign.of("flag", field))
        elif isinstance(field.value, list):
            signs += _among_links(field)
        elif sign := _way_on(field):
            signs.append(sign)
    return signs


def possible_pointers(reply: Reply, page: Any, url: str) -> Iterator[Sign]:
    """What may be a cursor or a next URL. That alone proves nothing, but it does where the expected one is absent."""
    yield from (sign for sign in signs_of_more(reply, page) if sign.kind in ("url", "token"))
    for field in header_fields(reply):
        if field.value and _leads_on_as(field, "possible pointer"):
            yield Sign.of("token", field)
    for field in _open_fields(page):
        if type(field.value) not in (str, int) or field.value in _NO_TOKEN:
            continue
        if _leads_on_as(field, "possible pointer") or _is_another_page(field, url):
            kind: SignKind = "url" if re.match(_URL, str(field.value)) else "token"
            yield Sign.of(kind, field)


def lists_in(page: Any) -> Iterator[Steps]:
    """Where a page has a list of records, outside other lists."""
    for field in fields_in(page):
        if isinstance(field.value, list) and field.value and isinstance(field.value[0], dict | list):
            yield field.steps


def header_fields(reply: Reply) -> list[ReplyField]:
    return [ReplyField((name,), value) for name, value in reply.headers]


def fields_in(page: Any) -> Iterator[ReplyField]:
    """The values outside lists."""
    objects = [ReplyField((), page, ())] if isinstance(page, dict) else []
    if isinstance(page, list) and [type(item) is dict for item in page[:3]] == [True, False]:
        objects = [ReplyField((0,), page[0], ())]  # a pair of an envelope and the records, as the World Bank has it
    for parent in objects:
        owner = parent.steps if _owns_a_list(parent) else parent.owner
        for name, value in parent.value.items():
            field = ReplyField((*parent.steps, name), value, owner)
            if isinstance(value, dict):
                objects.append(field)
            else:
                yield field


def fields_beside(page: Any, records: Steps) -> Iterator[ReplyField]:
    """The fields that speak of the list at those steps: in the objects around it, and in their envelopes."""
    for field in fields_in(page):
        shared = 0
        while shared < len(records) and field.steps[shared : shared + 1] == records[shared : shared + 1]:
            shared += 1
        apart = field.steps[shared:-1]
        is_among_records = shared == len(records) and field.steps[0] != 0
        if not is_among_records and all(step == 0 or means(str(step), "envelope") for step in apart):
            yield field


def _owns_a_list(parent: ReplyField) -> bool:
    if not any(isinstance(value, list) for value in parent.value.values()):
        return False
    return not (parent.steps and parent.means("only envelope"))


def _in_headers(reply: Reply) -> Iterator[Sign]:
    part = None
    for name, value in reply.headers:
        if name == "link":
            if url := next_url_in(name, value):
                yield Sign((name,), url, kind="url")
        elif name == "content-range":
            part = re.search(_RANGE, value)
        elif _has_stem(name) and (sign := _way_on(ReplyField((name,), value))):
            yield sign
    if part and int(part[1]) + 1 < int(part[2]):
        yield Sign(("content-range",), part[0], kind="range")
    elif reply.status == 206 and not part:
        yield Sign(("content-range",), None, kind="range")


def _way_on(field: ReplyField) -> Sign | None:
    """The field as a next URL or a cursor."""
    value = field.value
    if type(value) not in (str, int) or value in _NO_TOKEN or not _has_stem(str(field.steps[-2:])):
        return None
    is_url = isinstance(value, str) and re.match(_URL, value)
    if is_url and _leads_on_as(field, "link"):
        return Sign.of("url", field)
    if _leads_on_as(field, "token"):
        return Sign.of("token", field)
    if is_url and (field.means("other link") or _is_link_inside_next(field)):
        return Sign.of("url", field, may_be_data=True)
    if field.number and field.means("next number"):
        return Sign.of("token", field, may_be_data=True)
    return None


def _is_link_inside_next(field: ReplyField) -> bool:
    """As `_links.nextBatch.href`. The picture of a next episode leads to no page."""
    return field.key in ("href", "url", "uri", "link") and len(field.steps) > 1 and _leads_on_as(field, "other link")


def _leads_on_as(field: ReplyField, meaning: str) -> bool:
    """The parent may be part of the name, as in `_links.next.href`."""
    names = (field.key, "".join(map(str, field.steps[-2:])))
    return any(_has_stem(name) and means(name, meaning) for name in names)


def _among_links(field: ReplyField) -> Iterator[Sign]:
    """`links: [{rel: next, href: ...}]`, as OGC and FHIR have it."""
    if field.key not in ("links", "link", "_links"):
        return
    for link in field.value:
        for relation, target in (("rel", "href"), ("relation", "url")):
            if isinstance(link, dict) and link.get(relation) == "next" and isinstance(link.get(target), str):
                path = f"[?{relation} == 'next'].{target} | [0]"
                yield Sign(field.steps, link[target], field.owner, kind="url", among_links=path)


def _is_another_page(field: ReplyField, url: str) -> bool:
    """A URL with the request's own path and another query, under a name that does not lead back."""
    if not isinstance(field.value, str) or re.search("(?i)prev|before|first|last|self|current", field.name):
        return False
    address, _, query = field.value.partition("?")
    own_address, _, own_query = url.partition("?")
    is_elsewhere = bool(query) and not set(query.split("&")) <= set(own_query.split("&"))
    return is_elsewhere and bool(re.match(_URL, field.value)) and own_address.endswith(address)


def _may_hold_a_sign(page: Any) -> bool:
    """A quick look at the names, which settles most replies."""
    objects = [page] if isinstance(page, dict) else []
    for fields in objects:
        if any(map(_has_stem, fields)):
            return True
        objects += [value for value in fields.values() if type(value) is dict]
    return False


def _flag(field: ReplyField) -> bool | None:
    """Whether the field says that there is more; None where it is no such flag."""
    if not isinstance(field.value, bool):
        return None
    if _leads_on_as(field, "more"):
        return field.value
    return not field.value if _leads_on_as(field, "last") else None


def _open_fields(page: Any) -> list[ReplyField]:
    """Where a flag says that nothing is left, a cursor or URL beside it is only for a later poll."""
    fields = list(fields_in(page))
    ended = {field.owner for field in fields if _flag(field) is False}
    return [field for field in fields if field.owner not in ended]


@lru_cache(maxsize=1024)
def _has_stem(name: str) -> bool:
    return re.search(_STEMS, _bare(name)) is not None


def _bare(name: str) -> str:
    return "".join(filter(str.isalpha, name.lower().removeprefix("x-")))
