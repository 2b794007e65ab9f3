"""The restapi action: requests in, response files and an index out."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from pytest_haulwork.actions.context import ActionContext
from pytest_haulwork.actions.replies.index import mark_partial
from pytest_haulwork.actions.restapi.fetching import Fetched, Fetcher
from pytest_haulwork.definitions.actions.restapi import RestApi


def run_restapi(context: ActionContext, fetch: RestApi) -> None:
    fetcher = Fetcher(context, fetch)
    if fetch.repeated:
        from pytest_haulwork.actions.restapi.repeated import RepeatedFetch

        RepeatedFetch(context, fetch, fetcher).run()
        return
    fetched = fetcher.prepare({})
    fetcher.save(fetched, lambda: _destination(context, fetch, fetcher, fetched))


@contextmanager
def _destination(context: ActionContext, fetch: RestApi, fetcher: Fetcher, fetched: Fetched) -> Iterator[BinaryIO]:
    if fetch.output is None:
        with open(os.devnull, "wb") as file:
            yield file
        return
    workspace = context.workspace
    path = workspace.path_of(fetch.output.place)
    with workspace.replace(path, is_small=fetcher.may_hold(fetched)) as file:
        yield file
        # Marked before and cleared after, so that a kill in between never passes a part off as whole.
        if fetched.partial:
            mark_partial(workspace, path, fetched.partial)
    if not fetched.partial:
        mark_partial(workspace, path, None)
