"""Replies that we read, and dapu would refuse or garble."""

import codecs
from collections.abc import Iterator

from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Finding
from pytest_haulwork.definitions.restapi import RestApi
from pytest_haulwork.rules.codes import rule
from pytest_haulwork.rules.dapu.wording import OR_SWITCH, unsupported


def check_reply(fetch: RestApi, request: str, body: bytes, content_type: str | None) -> Iterator[Finding]:
    """Yield a finding if dapu would refuse or garble a 2xx reply. `request` is how messages show the request."""
    where = fetch.request.where
    if not body and fetch.request.method != "GET":
        yield unsupported(where, f"an empty reply, as to {request}", "fail the action", "have the API reply with JSON")
    if body.isascii():
        return
    charset = _charset(content_type)
    if charset is None:  # it is told from the bytes
        return
    if body.startswith(jsontext.BOM) and charset != "utf-8-sig":
        message = f"the reply to {request} starts with a BOM, so dapu would refuse it as not JSON"
        yield rule("dapu-bom", where, message, f"have the API send it without a BOM, {OR_SWITCH}")
    elif not charset.startswith("utf-8") and _is_utf8(body):
        message = f"the reply to {request} is UTF-8, but by its Content-Type dapu would garble it as {charset}"
        yield rule("dapu-charset", where, message, f"ask for `Accept: application/json`, {OR_SWITCH}")


def _charset(content_type: str | None) -> str | None:
    """Return the charset that dapu's HTTP library would choose. It takes text/* without one for Latin-1."""
    from requests.utils import get_encoding_from_headers

    name = get_encoding_from_headers({"content-type": content_type or ""})
    try:
        codec = codecs.lookup(name).name if name else None
    except (LookupError, ValueError):
        return "utf-8"
    return "latin-1" if codec == "iso8859-1" else codec


def _is_utf8(body: bytes) -> bool:
    try:
        body.decode()
    except UnicodeError:
        return False
    return True
