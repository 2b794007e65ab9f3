"""Whether a read was cut short. Each rule here is one way to know that, and words its own `paging-cut-short`."""

from collections.abc import Callable
from itertools import pairwise
from typing import TYPE_CHECKING, Literal

from msgspec import Struct
from msgspec.structs import replace

from pytest_haulwork.core.causes import MAX_PAGES_REACHED
from pytest_haulwork.core.findings import Finding, Position, counted, listing
from pytest_haulwork.core.masking import show
from pytest_haulwork.definitions.analysis.feeds import paging_reads
from pytest_haulwork.definitions.pagination import Mark, Pagination
from pytest_haulwork.definitions.restapi import RestApi
from pytest_haulwork.http.messages import Request
from pytest_haulwork.http.paging.envelope import Envelope
from pytest_haulwork.http.paging.proposal import KnownParams, in_yaml, propose_pagination
from pytest_haulwork.http.paging.signs import ReplyField, Sign, possible_pointers
from pytest_haulwork.http.paging.wanted import WantedData
from pytest_haulwork.rules.codes import rule

if TYPE_CHECKING:
    from pytest_haulwork.http.paging.pages import Page, Tally

Ending = Literal["last page", "status", "same page", "cycle", "max_pages", "sample"]


class UnpagedRead(Struct, frozen=True):
    """One request of an action without `pagination`, whose next page no other request has asked for."""

    fetch: RestApi
    request: Request
    envelope: Envelope
    items: int  # with those of a repeat's other requests for the same list
    pages: int


class PagedRead(Struct, frozen=True):
    """A read by `pagination` that has ended."""

    fetch: RestApi
    paging: Pagination
    wanted: WantedData
    first: Request
    last: "Page"
    tally: "Tally"
    ending: Ending


class Shortfall(Struct, frozen=True):
    """Why a read cannot have been whole."""

    finding: Finding
    is_inferred: bool = False  # from a sign that an API may also give of a whole read, so `ignore` overrules it
    outcome: str = "was cut short before its last page"  # as the end of a sentence about the read


def judge_read(read: UnpagedRead | PagedRead) -> Shortfall | None:
    """Return why a read was not whole, by the first rule that finds a reason. The rules are listed at the end."""
    if isinstance(read, UnpagedRead):
        found = (check(read) for check in _RULES_WITHOUT_PAGINATION)
    else:
        found = (check(read) for check in _RULES_BY_ENDING[read.ending])
    return next(filter(None, found), None)


def unchecked_total(read: PagedRead) -> Finding | None:
    """Return the `unchecked` finding of a read in which no page had the total that `pagination` names."""
    total = read.paging.total
    if read.ending != "last page" or total is None or read.tally.named_total is not None or not read.tally.items:
        return None
    message = f"no page of {read.first} has its total at `{total.name}`, so the read is not checked"
    return rule("unchecked", total.where, message, f"correct `{total.key}`")


def check_the_param(fetch: RestApi, first: Request) -> str:
    """Return the start of the remedy for an API that does not move on."""
    paging = fetch.paging
    if paging is None or paging.param is None:
        return "check the API's paging"
    keys = listing(f"`{key}`" for key in paging.own_keys if not key.endswith(("_path", "_header")))
    remedy = f"check that the API takes `{paging.param}` as it is sent (see {keys})"
    if not paging.in_body and (first.body or fetch.request.is_write):
        remedy += ", and add `in: body` if it looks for it there"
    return remedy


# Without `pagination`.


def _next_page_is_never_asked_for(read: UnpagedRead) -> Shortfall | None:
    sign = read.envelope.clearest_sign
    if sign is None:
        return None
    subject = "the status 206" if sign.value is None else str(sign)
    message = f"{subject} of the reply to {read.request} says that there is a next page, which is never asked for"
    return Shortfall(_lacks_pagination(read, sign, message))


def _fewer_items_came_than_stated(read: UnpagedRead) -> Shortfall | None:
    field = read.envelope.unreached(read.items, read.pages)
    if field is None:
        return None
    message = f"{field} of the reply to {read.request} says {field.number}, but only {counted(read.items, 'item')} came"
    finding = _lacks_pagination(read, field, message)
    if not read.envelope.is_of_a_page:
        finding = replace(finding, remedy=f"{finding.remedy}; if that number is data, let a column read it")
    return Shortfall(finding)


def _more_may_follow(read: UnpagedRead) -> Shortfall | None:
    """Find a cursor or a full page. That only warns, because a last page may look the same."""
    field = read.envelope.doubt
    if field is None or read.envelope.is_whole(read.items, read.pages):
        return None
    found = f"has a value in {field}"
    if field.means("limit"):
        found = f"has as many items as its {field} allows, {field.number}"
    message = f"the reply to {read.request} {found}, so there may be a next page, which is never asked for"
    finding = replace(_lacks_pagination(read, field, message), warning=True)
    return Shortfall(finding, is_inferred=True, outcome="may have a next page")


def _lacks_pagination(read: UnpagedRead, shown_by: ReplyField, message: str) -> Finding:
    keys = propose_pagination(read.envelope, KnownParams(read.request.query))
    remedy = f"add `pagination: {in_yaml(keys)}` to `api_source`"
    if not (shown_by.is_header or shown_by is read.envelope.doubt or read.fetch.records_path):
        remedy += ", with `records_path` if the rows are the items of a list"
    if read.fetch.request.is_under_dapu:
        remedy = f"ask for every page with `repeat`, or set `runner: haulwork` and {remedy}"
    remedy += "; if one page is all that you want, add the rule to `ignore`"
    return rule("paging-cut-short", read.fetch.request.where, message, remedy)


# With `pagination`.


def _has_more_is_true(read: PagedRead) -> Shortfall | None:
    paging, page = read.paging, read.last
    if not (paging.has_more and page.has_more):
        return None
    if paging.pointer is None:
        remedy = "check the path; if the API does give empty pages before its last, use its cursor or next URL"
        return Shortfall(_stopped(read, paging.has_more.where, "the last page says that there is more", remedy))
    other = next(possible_pointers(page.reply, page.reply.json, page.request.url), None)
    remedy = f"check `{paging.pointer.key}`"
    if other and page.lacks(paging.pointer):
        remedy = _did_you_mean(paging.pointer, other)
    reason = "the API says that there is more, but gives no way to the next page"
    return Shortfall(_stopped(read, paging.pointer.where, reason, remedy))


def _named_total_is_not_reached(read: PagedRead) -> Shortfall | None:
    reason = _gap_to_named_total(read)
    if reason is None or read.paging.total is None:
        return None
    remedy = "check where the read starts, and that the total counts just these items"
    return Shortfall(_stopped(read, read.paging.total.where, reason, remedy))


def _pointer_is_misnamed(read: PagedRead) -> Shortfall | None:
    """Find a mistyped or renamed pointer. It looks just like the last page, unless the page shows another."""
    pointer, page = read.paging.pointer, read.last
    if pointer is None or page.has_more is not None or read.tally.equals_total or not page.lacks(pointer):
        return None
    is_first = read.tally.requested_pages == 1
    if not (is_first or _unexplained_signs(read)):
        return None
    for other in possible_pointers(page.reply, page.reply.json, page.request.url):
        is_of_its_kind = other.kind == "url" or not read.paging.follows_urls  # some APIs give cursors beside URLs
        if is_of_its_kind and _is_unexplained(read, other) and read.wanted.is_concerned(other, page.reply.json):
            reason = f"the {'first' if is_first else 'last'} page has no `{pointer.name}`"
            return Shortfall(_stopped(read, pointer.where, reason, _did_you_mean(pointer, other)))
    if spelling := page.other_spelling(pointer):
        return Shortfall(_stopped(read, pointer.where, f"no page has `{pointer.name}`", f"did you mean `{spelling}`?"))
    return None


def _last_page_shows_more(read: PagedRead) -> Shortfall | None:
    """Find a sign outside the places that `pagination` names. Only a flag outweighs a total that is met."""
    if read.last.has_more is not None:
        return None
    signs = [sign for sign in _unexplained_signs(read) if sign.kind == "flag" or not read.tally.equals_total]
    if not signs:
        return None
    remedy = (
        "check the `type` of `pagination`, and its path to the next page; "
        "if the API says so even on an empty last page, point `has_more_path` at the list of records"
    )
    return Shortfall(_stopped(read, read.paging.where, f"{signs[0]} of the last page says that there is more", remedy))


def _stated_length_is_not_reached(read: PagedRead) -> Shortfall | None:
    reason = _gap_to_stated_length(read)
    if reason is None:
        return None
    remedy = (
        "check where the read starts; if the API serves only its first results, ask for less at a time; "
        "if that number counts something else, add the rule to `ignore`"
    )
    return Shortfall(_stopped(read, read.paging.where, reason, remedy), is_inferred=True)


def _list_was_changing(read: PagedRead) -> Shortfall | None:
    """Find a list that changed under a numbered read, where an item may slide on to a page that was read already."""
    tally = read.tally
    if not (read.paging.is_numbered and tally.totals):
        return None
    twice = tally.repeated_items
    shrinks = [(before, after) for before, after in pairwise(tally.totals) if after < before]
    if shrinks:
        change = f"its total shrank from {shrinks[0][0]} to {shrinks[0][1]}"
    elif twice and tally.items - twice < tally.totals[-1]:
        change = f"it reached its total of {tally.totals[-1]} with {counted(twice, 'item')} that came twice"
    else:
        return None
    remedy = "run it again; to prevent it, sort by a field that never changes, or page by a cursor"
    reason = f"{change}, so the list changed during the read and an item may have been passed over"
    finding = _stopped(read, read.paging.where, reason, remedy, is_warning=True)
    return Shortfall(finding, is_inferred=True, outcome="may have missed items of a changing list")


def _page_came_again(read: PagedRead) -> Shortfall:
    where = read.paging.source.at(read.paging.param_key)
    remedy = (
        f"{check_the_param(read.fetch, read.first)}; if it repeats its last page, add `total_path` or `has_more_path`"
    )
    return Shortfall(_stopped(read, where, "the next page equals the one before", remedy))


def _pointer_came_again(read: PagedRead) -> Shortfall:
    """Report a cycle. That is only a warning, because some APIs end in this way."""
    reason = f"the API gave a {'next URL' if read.paging.follows_urls else 'cursor'} for the second time"
    if gap := _gap_to_named_total(read) or _gap_to_stated_length(read):
        reason += f", and {gap}"
    remedy = f"{check_the_param(read.fetch, read.first)}, or add `has_more_path`"
    return Shortfall(_stopped(read, read.paging.where, reason, remedy, is_warning=True))


def _max_pages_is_reached(read: PagedRead) -> Shortfall:
    where = read.paging.source.at("max_pages")
    reason = "`max_pages` is reached, and more may be left"
    finding = _stopped(read, where, reason, "raise `max_pages`, or remove it", is_warning=True)
    return Shortfall(replace(finding, cause=MAX_PAGES_REACHED))


def _gap_to_named_total(read: PagedRead) -> str | None:
    mark, tally = read.paging.total, read.tally
    if mark is None or tally.named_total is None or tally.items >= tally.named_total:
        return None
    return f"it has {counted(tally.items, 'item')}, but `{mark.name}` says {show(tally.named_total)}"


def _gap_to_stated_length(read: PagedRead) -> str | None:
    tally = read.tally
    field = tally.lowest_stated.unreached(tally.items, tally.pages)
    if field is None or tally.named_total is not None:
        return None
    return f"it has {counted(tally.items, 'item')}, but {field} says {field.number}"


def _unexplained_signs(read: PagedRead) -> list[Sign]:
    return [sign for sign in read.last.envelope.signs if _is_unexplained(read, sign)]


def _is_unexplained(read: PagedRead, sign: Sign) -> bool:
    """Return whether a sign on the last page has no harmless reason to be there."""
    if sign.value is None:  # a bare 206, which some APIs give for every page
        return False
    if sign.kind == "token" and sign.number and not read.last.items:  # often just its own number plus one
        return False
    # What the task's own expressions read, they have judged.
    return not any(own.steps == sign.steps for reads in paging_reads(read.fetch).values() for own in reads)


def _did_you_mean(mark: Mark, pointer: Sign) -> str:
    if pointer.is_header == mark.is_header:
        return f"did you mean `{pointer.name}`?"
    stem = mark.key.rpartition("_")[0]
    return f"did you mean `{stem}_{'header' if pointer.is_header else 'path'}: {pointer.name}`?"


def _stopped(read: PagedRead, where: Position, reason: str, remedy: str, *, is_warning: bool = False) -> Finding:
    message = f"{read.first} stopped after {counted(read.tally.requested_pages, 'page')}: {reason}"
    return replace(rule("paging-cut-short", where, message, remedy), warning=is_warning)


_RULES_WITHOUT_PAGINATION = (_next_page_is_never_asked_for, _fewer_items_came_than_stated, _more_may_follow)

_RULES_BY_ENDING: dict[Ending, tuple[Callable[[PagedRead], Shortfall | None], ...]] = {
    "last page": (
        _has_more_is_true,
        _named_total_is_not_reached,
        _pointer_is_misnamed,
        _last_page_shows_more,
        _stated_length_is_not_reached,
        _list_was_changing,
    ),
    # The page before an ending status may well have led on, so its signs say nothing.
    "status": (_named_total_is_not_reached, _has_more_is_true, _stated_length_is_not_reached, _list_was_changing),
    "same page": (_page_came_again,),
    "cycle": (_pointer_came_again,),
    "max_pages": (_max_pages_is_reached,),
    "sample": (),
}
