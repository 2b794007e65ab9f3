"""What a reply says about further pages, whether or not the action was told to look there."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, Literal

from msgspec import Struct

from pytest_haulwork.definitions.reads import Steps, spelled
from pytest_haulwork.http.messages import Reply
from pytest_haulwork.http.pagelinks import next_url_in

Kind = Literal["url", "token", "flag", "range"]

# Names are matched in lower case, without separators or a header's X.
_NEXT = r"(?:odata|hydra)?next(?:page|records|results)?"
_MEANINGS = {
    "url": rf"{_NEXT}(?:url|uri|link|href|path)?",
    "token": rf"{_NEXT}(?:cursor|token|offset|marker|after)|nextpage(?:number)?",
    "more": r"(?:has)?more(?:pages|results|items|records|data)?|hasnext(?:page)?|istruncated",
    "last": r"(?:is)?last(?:page)?",
    "lead": (
        rf"{_NEXT}(?:id|key)?|(?:end|page|paging|after)?cursor|after|marker|scrollid|page(?:token|marker)"
        r"|continuation(?:token)?|following|lastevaluatedkey"
    ),
}
# Each of those names, and `links`, holds one of these, so most replies need none of the patterns compiled.
_STEMS = ("next", "more", "trunc", "last", "cursor", "after", "marker", "scroll", "page", "continu", "follow", "link")
_URL = r"(?i)https?://|[/?]"
_RANGE = r"\d{1,18}-(\d{1,18})/(\d{1,18})"
_NO_TOKEN = (0, -1, "", "0", "-1")


class Sign(Struct, frozen=True):
    """Something in a reply that leads to a next page, or says that there is one."""

    kind: Kind
    name: str  # a JMESPath or a header
    value: Any = None
    # The nearest object that holds a list: the sign is about that list. None for a header.
    owner: Steps | None = None

    @property
    def is_header(self) -> bool:
        return self.owner is None

    def __str__(self) -> str:
        return f"the header `{self.name}`" if self.is_header else f"`{self.name}`"


class _Field(Struct, frozen=True):
    steps: Steps
    value: Any
    owner: Steps
    meanings: frozenset[str] = frozenset()


def signs_of_more(reply: Reply, page: Any) -> list[Sign]:
    signs = list(_in_headers(reply))
    if not _may_hold_a_sign(page):
        return signs
    for field in _open_fields(page):
        if _flag(field):
            signs.append(Sign("flag", spelled(field.steps), field.value, field.owner))
        elif isinstance(field.value, list):
            signs += _among_links(field)
        elif field.meanings and (kind := _kind(field.meanings, field.value)):
            signs.append(Sign(kind, spelled(field.steps), field.value, field.owner))
    return signs


def possible_leads(reply: Reply, page: Any, url: str) -> Iterator[Sign]:
    """What may be a cursor or a next URL. That alone proves nothing, but it does where the expected one is absent."""
    yield from (sign for sign in signs_of_more(reply, page) if sign.kind in ("url", "token"))
    for name, value in reply.headers:
        if value and "lead" in _meanings(name):
            yield Sign("token", name.title(), value)
    for field in _open_fields(page):
        if type(field.value) not in (str, int) or field.value in _NO_TOKEN:
            continue
        if "lead" in field.meanings or _is_another_page(field, url):
            kind: Kind = "url" if re.match(_URL, str(field.value)) else "token"
            yield Sign(kind, spelled(field.steps), field.value, field.owner)


def lists_in(page: Any) -> Iterator[Steps]:
    """Where a page has a list of records, outside other lists."""
    for field in _fields(page):
        if isinstance(field.value, list) and field.value and isinstance(field.value[0], dict | list):
            yield field.steps


def _in_headers(reply: Reply) -> Iterator[Sign]:
    part = None
    for name, value in reply.headers:
        if name == "link":
            if url := next_url_in(name, value):
                yield Sign("url", "Link", url)
        elif name == "content-range":
            part = re.search(_RANGE, value)
        elif (meanings := _meanings(name)) and (kind := _kind(meanings, value)):
            yield Sign(kind, name.title(), value)
    if part and int(part[1]) + 1 < int(part[2]):
        yield Sign("range", "Content-Range", part[0])
    elif reply.status == 206 and not part:
        yield Sign("range", "Content-Range")


def _kind(meanings: frozenset[str], value: Any) -> Kind | None:
    if "url" in meanings and isinstance(value, str) and re.match(_URL, value):
        return "url"
    if "token" in meanings and type(value) in (str, int) and value not in _NO_TOKEN:
        return "token"
    return None


def _among_links(field: _Field) -> Iterator[Sign]:
    """`links: [{rel: next, href: ...}]`, as OGC and FHIR have it."""
    if field.steps[-1] not in ("links", "link", "_links"):
        return
    for link in field.value:
        for relation, target in (("rel", "href"), ("relation", "url")):
            if isinstance(link, dict) and link.get(relation) == "next" and isinstance(link.get(target), str):
                path = f"{spelled(field.steps)}[?{relation} == 'next'].{target} | [0]"
                yield Sign("url", path, link[target], field.owner)


def _is_another_page(field: _Field, url: str) -> bool:
    """A URL with the request's own path and another query, under a name that does not lead back."""
    if not isinstance(field.value, str) or re.search("(?i)prev|before|first|last|self|current", spelled(field.steps)):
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


def _flag(field: _Field) -> bool | None:
    """Whether the field says that there is more; None where it is no such flag."""
    if not isinstance(field.value, bool) or field.meanings.isdisjoint(["more", "last"]):
        return None
    return field.value if "more" in field.meanings else not field.value


def _open_fields(page: Any) -> list[_Field]:
    """Where a flag says that nothing is left, a cursor or URL beside it is only for a later poll."""
    fields = list(_fields(page))
    ended = {field.owner for field in fields if _flag(field) is False}
    return [field for field in fields if field.owner not in ended]


def _fields(page: Any) -> Iterator[_Field]:
    """The values outside lists."""
    objects = [_Field((), page, ())] if isinstance(page, dict) else []
    for parent in objects:
        holds_list = any(isinstance(value, list) for value in parent.value.values())
        owner = parent.steps if holds_list else parent.owner
        for name, value in parent.value.items():
            steps = (*parent.steps, name)
            field = _Field(steps, value, owner, _meanings_at(steps))
            if isinstance(value, dict):
                objects.append(field)
            else:
                yield field


def _meanings_at(steps: Steps) -> frozenset[str]:
    """The parent may be part of the name, as in `_links.next.href`."""
    meanings = _meanings(str(steps[-1]))
    if len(steps) > 1:
        meanings |= _meanings(f"{steps[-2]}{steps[-1]}")
    return meanings


@lru_cache(maxsize=1024)
def _meanings(name: str) -> frozenset[str]:
    if not _has_stem(name):
        return frozenset()
    bare = "".join(filter(str.isalpha, name.lower().removeprefix("x-")))
    return frozenset(meaning for meaning, pattern in _MEANINGS.items() if re.fullmatch(pattern, bare))


@lru_cache(maxsize=1024)
def _has_stem(name: str) -> bool:
    return any(stem in name.lower() for stem in _STEMS)
