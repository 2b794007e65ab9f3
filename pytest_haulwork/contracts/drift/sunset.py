"""The headers `Deprecation` (RFC 9745) and `Sunset` (RFC 8594), by which an API announces its end."""

from datetime import UTC, datetime

from pytest_haulwork.actions.context import ActionContext, Observer
from pytest_haulwork.core.masking import excerpt
from pytest_haulwork.definitions.restapi import RestApi
from pytest_haulwork.http.client import Exchange
from pytest_haulwork.http.messages import Reply
from pytest_haulwork.http.paging.signs import link_in
from pytest_haulwork.rules.codes import rule, with_ignore_hint


class SunsetWatcher(Observer):
    """Reports `deprecated` once for each action whose real replies have one of these headers."""

    def exchanged(self, context: ActionContext, fetch: RestApi, exchange: Exchange) -> None:
        reply = exchange.reply
        if not isinstance(reply, Reply) or not (announced := announcement_in(reply)):
            return
        request = fetch.request
        subject = "its login" if exchange.request.is_login else f"{request.method} /{request.path.value.lstrip('/')}"
        page = link_in(reply.header("link") or "", {"deprecation", "sunset"})
        details = [f"it says more at {excerpt(page)}"] if page else []
        message = f"the API says that {subject} {announced}"
        finding = rule("deprecated", request.where, message, "move the task to what replaces it", *details)
        context.report(with_ignore_hint(finding, "if that can wait"), once=True)


def announcement_in(reply: Reply) -> str:
    """Return what a reply's headers announce, as in `is deprecated as of 2026-01-01`, or an empty text."""
    parts = []
    deprecation = (reply.header("deprecation") or "").strip().lower()
    if deprecation in ("true", "?1"):  # as in the drafts before RFC 9745
        parts.append("is deprecated")
    elif deprecation not in ("", "false", "?0"):
        parts.append(f"is deprecated as of {_day(reply.header('deprecation') or '')}")
    if sunset := reply.header("sunset"):
        parts.append(f"may stop answering on {_day(sunset)}")
    return ", and ".join(parts)


def _day(text: str) -> str:
    """Return the day of an HTTP date, or of `@` with seconds since 1970. Any other text stays as it is."""
    from email.utils import parsedate_to_datetime

    try:
        if text.startswith("@"):
            return datetime.fromtimestamp(int(text[1:].partition(";")[0]), UTC).date().isoformat()
        return parsedate_to_datetime(text).date().isoformat()
    except (ValueError, OverflowError, OSError):
        return excerpt(text, 60)
