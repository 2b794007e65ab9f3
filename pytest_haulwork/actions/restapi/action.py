"""The restapi action, which sends requests and saves their replies."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from pytest_haulwork.actions.context import ActionContext
from pytest_haulwork.actions.replies.index import mark_partial
from pytest_haulwork.actions.restapi.fetching import Fetched, Fetcher
from pytest_haulwork.definitions.restapi import RestApi


def run_restapi(context: ActionContext, fetch: RestApi) -> None:
    """Send the action's request, or one for each set of params, and save the replies."""
    fetcher = Fetcher(context, fetch)
    if fetch.repeated:
        from pytest_haulwork.actions.restapi.repeated import RepeatedFetch

        RepeatedFetch(context, fetch, fetcher).run()
        return
    fetched = fetcher.prepare({})
    fetcher.save(fetched, lambda: _open_destination(context, fetch, fetcher, fetched))


@contextmanager
def _open_destination(context: ActionContext, fetch: RestApi, fetcher: Fetcher, fetched: Fetched) -> Iterator[BinaryIO]:
    """Open the file of a single reply, and afterwards mark whether the read is whole."""
    if fetch.output is None:
        with open(os.devnull, "wb") as file:
            yield file
        return
    workspace = context.workspace
    path = workspace.path_of(fetch.output.place)
    with workspace.replace(path, is_small=fetcher.may_stay_in_memory(fetched)) as file:
        yield file
        # Marked before and cleared after, so that a kill in between never passes a part off as whole.
        if fetched.partial:
            mark_partial(workspace, path, fetched.partial)
    if not fetched.partial:
        mark_partial(workspace, path, None)
