"""The table of signs: what the fields and headers beside a reply's records mean, by their names."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, Literal

from msgspec import Struct

from pytest_haulwork.definitions.expressions.reads import Steps, as_jmespath
from pytest_haulwork.http.messages import Reply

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
    # These may stand on a last page too, so they only raise a doubt.
    "cursor": r"(?:end|page|paging|after)?cursor|(?:page)?marker|pagetoken|continuation(?:token)?",
    "limit": r"(?:page|sysparm)?limit|pagesize|(?:items|hits|results)?perpage|max(?:results|items|records)|top|take",
    # Whether there is a next page.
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
# Each name of a way to the next page, and `links`, must hold one of these. So most replies need no pattern compiled.
_STEMS = r"next|more|trunc|last|endof|cursor|after|marker|scroll|page|continu|follow|link|exceed"
_URL = r"(?i)https?://|[/?]|[\w./-]+\?[^\s=]+="
_RANGE = r"\d{1,18}-(\d{1,18})/(\d{1,18})"
_NO_TOKEN = (0, -1, "", "0", "-1")

# The Link header, by RFC 8288. A quoted string may hold commas, semicolons and escaped quotes.
_QUOTED = r'"(?:[^"\\]|\\.)*+"'
_LINK = rf'<([^<>]*+)>((?:[^,"<]|{_QUOTED})*+)'
_PARAMETER = rf";\s*+([^\s;=]++)\s*+(?:=\s*+({_QUOTED}|[^;]*+))?"

SignKind = Literal["url", "token", "flag", "range"]


class ReplyField(Struct, frozen=True):
    """A header of a reply, or a value in its body that stands outside all lists."""

    steps: Steps
    value: Any
    # The nearest object that holds a list: the field is about that list. None for a header.
    owner: Steps | None = None

    @property
    def is_header(self) -> bool:
        return self.owner is None

    @property
    def key(self) -> str:
        """Its own name, without those of the objects around it."""
        return str(self.steps[-1])

    @property
    def name(self) -> str:
        """Its JMESPath, or the header's name, as `pagination` would give it."""
        if self.is_header:
            return self.key.title()
        return as_jmespath(self.steps).replace("[]", "[0]", 1) if self.steps[0] == 0 else as_jmespath(self.steps)

    @property
    def number(self) -> int | None:
        """The whole number that it holds, also as text."""
        if type(self.value) is str and self.value.isdecimal() and len(self.value) < 19:
            return int(self.value)
        return self.value if type(self.value) is int else None

    def means(self, meaning: str) -> bool:
        return means(self.key, meaning)

    def leads_on_as(self, meaning: str) -> bool:
        """Return whether it is named like that way to a next page, alone or with its parent, as `next.href` is."""
        names = (self.key, "".join(map(str, self.steps[-2:])))
        return any(_has_stem(name) and means(name, meaning) for name in names)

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
    """Return whether `SIGNS` gives a name that meaning."""
    return re.fullmatch(SIGNS[meaning], _letters_of(name)) is not None


def find_signs(reply: Reply, page: Any) -> list[Sign]:
    """Return the fields and headers of a reply that show a next page. `page` is its value, or an outline."""
    signs = list(_signs_in_headers(reply))
    if not _may_hold_a_sign(page):
        return signs
    for field in _fields_of_unfinished_lists(page):
        if flag_says_more(field):
            signs.append(Sign.of("flag", field))
        elif isinstance(field.value, list):
            signs += _signs_among_links(field)
        elif sign := _as_url_or_token(field):
            signs.append(sign)
    return signs


def possible_pointers(reply: Reply, page: Any, url: str) -> Iterator[Sign]:
    """Yield the fields that may be a cursor or a next URL.

    One of them alone proves nothing, but it does where the pointer that `pagination` names is absent.
    """
    yield from (sign for sign in find_signs(reply, page) if sign.kind in ("url", "token"))
    for field in header_fields(reply):
        if field.value and field.leads_on_as("possible pointer"):
            yield Sign.of("token", field)
    for field in _fields_of_unfinished_lists(page):
        if type(field.value) not in (str, int) or field.value in _NO_TOKEN:
            continue
        if field.leads_on_as("possible pointer") or is_bare_cursor(field) or _is_another_page(field, url):
            kind: SignKind = "url" if re.match(_URL, str(field.value)) else "token"
            yield Sign.of(kind, field)


def is_bare_cursor(field: ReplyField) -> bool:
    """Return whether it is a `cursor` or `marker` with a value, or an `offset` that is text, as Airtable has it."""
    value = field.value
    if type(value) not in (str, int) or value in _NO_TOKEN:
        return False
    if field.key == "offset":
        return isinstance(value, str) and not value.startswith(("+", "-"))  # with a sign, it is a time zone's
    return field.leads_on_as("cursor")


def flag_says_more(field: ReplyField) -> bool | None:
    """Return whether a flag such as `has_more` says that there is more, or None if the field is no such flag."""
    if not isinstance(field.value, bool):
        return None
    if field.leads_on_as("more"):
        return field.value
    return not field.value if field.leads_on_as("last") else None


def next_url_in(header: str, value: str) -> str | None:
    """Return the next page's URL in a header. One that is not `Link` may hold links too, or the bare URL."""
    if header.lower() != "link" and not value.startswith("<"):
        return value.strip()
    return link_in(value, {"next"})


def link_in(value: str, relations: set[str]) -> str | None:
    """Return the first URL in a `Link` header's value that has one of these relations."""
    for url, parameters in re.findall(_LINK, value):
        # Only a link's first `rel` counts.
        rel = next((text for name, text in re.findall(_PARAMETER, parameters) if name.lower() == "rel"), "")
        unescaped = re.sub(r"\\(.)", r"\1", rel.strip().strip("\"'"))
        if relations.intersection(unescaped.lower().split()):
            return str(url)
    return None


def lists_in(page: Any) -> Iterator[Steps]:
    """Yield the steps to each list of records that stands outside other lists."""
    for field in fields_in(page):
        if isinstance(field.value, list) and field.value and isinstance(field.value[0], dict | list):
            yield field.steps


def header_fields(reply: Reply) -> list[ReplyField]:
    return [ReplyField((name,), value) for name, value in reply.headers]


def fields_in(page: Any) -> Iterator[ReplyField]:
    """Yield the values that stand outside all lists, the shallowest first."""
    objects = [ReplyField((), page, ())] if isinstance(page, dict) else []
    if isinstance(page, list) and [type(item) is dict for item in page[:3]] == [True, False]:
        objects = [ReplyField((0,), page[0], ())]  # a pair of an envelope and the records, as the World Bank has it
    for parent in objects:
        holds_a_list = any(isinstance(value, list) for value in parent.value.values())
        owns_it = holds_a_list and not (parent.steps and parent.means("only envelope"))
        owner = parent.steps if owns_it else parent.owner
        for name, value in parent.value.items():
            field = ReplyField((*parent.steps, name), value, owner)
            if isinstance(value, dict):
                objects.append(field)
            else:
                yield field


def fields_beside(page: Any, records: Steps) -> Iterator[ReplyField]:
    """Yield the fields that speak of the list at `records`: in the objects around it, and in their envelopes."""
    for field in fields_in(page):
        shared = 0
        while shared < len(records) and field.steps[shared : shared + 1] == records[shared : shared + 1]:
            shared += 1
        apart = field.steps[shared:-1]
        is_among_records = shared == len(records) and field.steps[0] != 0
        if not is_among_records and all(step == 0 or means(str(step), "envelope") for step in apart):
            yield field


def _signs_in_headers(reply: Reply) -> Iterator[Sign]:
    part = None
    for name, value in reply.headers:
        if name == "link":
            if url := next_url_in(name, value):
                yield Sign((name,), url, kind="url")
        elif name == "content-range":
            part = re.search(_RANGE, value)
        elif _has_stem(name) and (sign := _as_url_or_token(ReplyField((name,), value))):
            yield sign
    if part and int(part[1]) + 1 < int(part[2]):
        yield Sign(("content-range",), part[0], kind="range")
    elif reply.status == 206 and not part:
        yield Sign(("content-range",), None, kind="range")


def _as_url_or_token(field: ReplyField) -> Sign | None:
    """Return the field as a sign, if it is a next URL or a cursor."""
    value = field.value
    if type(value) not in (str, int) or value in _NO_TOKEN or not _has_stem(str(field.steps[-2:])):
        return None
    is_url = isinstance(value, str) and re.match(_URL, value)
    if is_url and field.leads_on_as("link"):
        return Sign.of("url", field)
    if field.leads_on_as("token"):
        return Sign.of("token", field)
    is_href = field.key in ("href", "url", "uri", "link")  # as in `_links.nextBatch.href`, not a next episode's picture
    if is_url and (field.means("other link") or (is_href and field.leads_on_as("other link"))):
        return Sign.of("url", field, may_be_data=True)
    if field.number and field.means("next number"):
        return Sign.of("token", field, may_be_data=True)
    return None


def _signs_among_links(field: ReplyField) -> Iterator[Sign]:
    """Yield the next URL in `links: [{rel: next, href: ...}]`, as OGC and FHIR have it."""
    if field.key not in ("links", "link", "_links"):
        return
    for link in field.value:
        for relation, target in (("rel", "href"), ("relation", "url")):
            if isinstance(link, dict) and link.get(relation) == "next" and isinstance(link.get(target), str):
                path = f"[?{relation} == 'next'].{target} | [0]"
                yield Sign(field.steps, link[target], field.owner, kind="url", among_links=path)


def _is_another_page(field: ReplyField, url: str) -> bool:
    """Return whether it is a URL with the request's path and another query, under a name that does not lead back."""
    if not isinstance(field.value, str) or re.search("(?i)prev|before|first|last|self|current", field.name):
        return False
    address, _, query = field.value.partition("?")
    own_address, _, own_query = url.partition("?")
    is_elsewhere = bool(query) and not set(query.split("&")) <= set(own_query.split("&"))
    return is_elsewhere and bool(re.match(_URL, field.value)) and own_address.endswith(address)


def _may_hold_a_sign(page: Any) -> bool:
    """Take a quick look at the names, which settles most replies."""
    objects = [page] if isinstance(page, dict) else []
    for fields in objects:
        if any(map(_has_stem, fields)):
            return True
        objects += [value for value in fields.values() if type(value) is dict]
    return False


def _fields_of_unfinished_lists(page: Any) -> list[ReplyField]:
    """Return all fields but those beside a flag that says that nothing is left.

    A cursor or URL beside such a flag is only for a later poll.
    """
    fields = list(fields_in(page))
    ended = {field.owner for field in fields if flag_says_more(field) is False}
    return [field for field in fields if field.owner not in ended]


@lru_cache(maxsize=1024)
def _has_stem(name: str) -> bool:
    return re.search(_STEMS, _letters_of(name)) is not None


def _letters_of(name: str) -> str:
    return "".join(filter(str.isalpha, name.lower().removeprefix("x-")))
