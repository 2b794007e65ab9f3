"""The restapi action: requests in, response files and an index out."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from pytest_haulwork.actions.context import ActionContext
from pytest_haulwork.actions.replies.index import mark_partial
from pytest_haulwork.actions.replies.readers import loads_fed_by
from pytest_haulwork.actions.replies.saved import ReplyNames, SingleReply
from pytest_haulwork.actions.restapi.fetching import CUT_SHORT, Fetched, Fetcher
from pytest_haulwork.core.textfiles import replacing
from pytest_haulwork.definitions.actions.restapi import RestApi


def run_restapi(context: ActionContext, fetch: RestApi) -> None:
    fetcher = Fetcher(context, fetch)
    if fetch.repeated:
        from pytest_haulwork.actions.restapi.repeated import Repeater

        Repeater(context, fetch, fetcher).run()
        return
    fetched = fetcher.prepare({})
    fetcher.save(fetched, lambda: _destination(context, fetch, fetched))
    if not fetched.has_content and loads_fed_by(context, fetch):
        # The load must meet this run's lack of records, and not take an earlier reply for this run's.
        with _destination(context, fetch, fetched) as file:
            file.write(b"[]")


@contextmanager
def _destination(context: ActionContext, fetch: RestApi, fetched: Fetched) -> Iterator[BinaryIO]:
    if fetch.output is None:
        with open(os.devnull, "wb") as file:
            yield file
        return
    workspace = context.workspace
    path = workspace.path_of(fetch.output.place)
    stored = workspace.writable(path)
    # Only a later page can fail halfway, and a scratch file outlives no kill.
    in_place = workspace.is_scratch and not fetch.paging
    with open(stored, "wb") if in_place else replacing(stored) as file:
        yield file
        if not workspace.is_scratch:
            name = ReplyNames(context, fetch).next({}) if loads_fed_by(context, fetch) else None
            SingleReply(context, path).make_room(name)
        # Marked before and cleared after, so that a kill in between never passes a part off as whole.
        if fetched.cut_short:
            mark_partial(workspace, path, CUT_SHORT)
    if not fetched.cut_short:
        mark_partial(workspace, path, None)
