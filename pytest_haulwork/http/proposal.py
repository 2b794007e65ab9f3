"""The `pagination` that would follow what a first reply shows."""

import re
from typing import Any

from msgspec import Struct

from pytest_haulwork.core import jsontext
from pytest_haulwork.http.messages import Reply, Request
from pytest_haulwork.http.pagesigns import ReplyField, Sign, means, signs_of_more
from pytest_haulwork.http.wanted import Count, count_of, record_list_at, starts_with

_UNKNOWN = "..."


class Proposal(Struct, frozen=True):
    keys: dict[str, Any] | None = None  # of `pagination`; None where there is no next page, or no way to it is known
    doubt: str = ""  # why there are no keys, though the reply shows more


def propose_pagination(request: Request, reply: Reply, records_path: str | None) -> Proposal:
    """Raises Undecodable."""
    page = reply.json
    record_list = record_list_at(request, reply, page, records_path)
    if record_list is None:
        return Proposal()
    count = count_of(record_list, page)
    signs = [sign for sign in signs_of_more(reply, page) if starts_with(record_list.steps, sign.owner or ())]
    shown = best_sign(signs) or count.beyond(record_list.length, 1)
    if shown is None:
        return Proposal()
    keys = pagination_for(request, signs, count)
    if _UNKNOWN not in keys.values():
        return Proposal(keys)
    return Proposal(doubt=f"{shown} shows more, but not how to ask for it: complete `pagination: {in_yaml(keys)}`")


def best_sign(signs: list[Sign]) -> Sign | None:
    """The one that says most about the way to the next page."""
    order = ("url", "token", "range", "flag")
    return min(signs, key=lambda sign: (sign.may_be_data, order.index(sign.kind)), default=None)


def pagination_for(request: Request, signs: list[Sign], count: Count | None) -> dict[str, Any]:
    """The keys, with three dots for what the reply does not tell."""
    sign = best_sign(signs)
    if sign and sign.kind == "url":
        return {"type": "next_url", _key("next_url", sign): sign.name}
    if sign and sign.kind == "range":
        return {"type": "offset", **_numbered(request, None), "total_header": sign.name}
    numbered = _numbered(request, count.place if count else None)
    if sign and sign.kind == "token" and not (numbered and sign.number):
        keys = {"type": "cursor", _key("cursor", sign): sign.name, "cursor_param": _param_for(sign)}
    else:
        keys = numbered or {"type": _UNKNOWN}
        if count and count.total:
            keys[_key("total", count.total)] = count.total.name
    for flag in (sign for sign in signs if sign.kind == "flag"):
        keys.setdefault("has_more_path", flag.name if flag.value else f"!{flag.name}")
    return keys


def in_yaml(keys: dict[str, Any]) -> str:
    """As a mapping on one line."""
    pairs = []
    for key, value in keys.items():
        is_plain = re.fullmatch(r"[\w.-]+", str(value))
        pairs.append(f"{key}: {value if is_plain else jsontext.spaced(value)}")
    return "{" + ", ".join(pairs) + "}"


def _key(stem: str, place: ReplyField) -> str:
    return f"{stem}_{'header' if place.is_header else 'path'}"


def _numbered(request: Request, place: ReplyField | None) -> dict[str, Any]:
    """By a param that the request has, or else by the name under which the reply gives its place."""
    for name in request.query:
        if name not in ("from", "start", "number"):  # as often a time or an id
            if means(name, "offset"):
                return {"type": "offset", "offset_param": name}
            if means(name, "page"):
                return {"type": "page_number", "page_param": name}
    if place is None:
        return {}
    if place.means("offset"):
        is_first = place.number == 0  # else the offset that is sent may count otherwise
        return {"type": "offset", "offset_param": place.key if is_first else _UNKNOWN}
    is_a_params_name = place.key.lower().startswith("page") and not place.is_header
    keys: dict[str, Any] = {"type": "page_number", "page_param": place.key if is_a_params_name else "page"}
    if place.number != 1:
        keys["start_page"] = place.number
    return keys


def _param_for(sign: Sign) -> str:
    """What comes as `nextPageToken` is sent as `pageToken`. A bare token goes by many names."""
    name = sign.name.lower() if sign.is_header else sign.name
    found = re.search(r"(?i)next[._-]?(cursor|offset|marker|after|page|page_?token)$", name)
    return found[1][0].lower() + found[1][1:] if found else _UNKNOWN
