"""Which replies a json action is to load, and clearing them afterwards."""

import os

from msgspec.structs import replace

from pytest_haulwork.actions.context import ActionContext
from pytest_haulwork.actions.replies.filecopy import missing_file
from pytest_haulwork.actions.replies.index import Entry, mark_partial, partial_read
from pytest_haulwork.core.findings import Fault, Finding, short_path
from pytest_haulwork.definitions.actions.jsonload import JsonLoad


class Unloaded:
    """Raises Fault where there is nothing to load, or where `replace` would meet an incomplete read."""

    def __init__(self, context: ActionContext, load: JsonLoad) -> None:
        assert load.origin
        self._context = context
        self._path = context.workspace.path_of(load.origin.place)
        self._waiting = None
        self.entries: list[Entry] = []  # the oldest first, so that the newest wins a merge
        if load.is_index or not context.workspace.is_scratch:
            from pytest_haulwork.actions.replies.waiting import Waiting

            self._waiting = Waiting(context, load)
            self.entries = self._waiting.current
        elif context.workspace.exists(self._path):
            self.entries = [Entry(self._path, {})]
        if not (self.entries or context.workspace.exists(self._path)):
            raise missing_file(context, load.origin)
        if load.strategy == "replace" and (reason := partial_read(context, load)):
            message = f"`strategy: replace` would lose rows, because the read {reason}; the old rows stay"
            raise Fault(load.source.at("strategy"), message, "make the read complete, or use `strategy: merge`")

    @property
    def only_new_keys(self) -> bool:
        """Whether the table may hold later data than these replies do."""
        return self._context.workspace.is_overtaken

    def explain(self, finding: Finding) -> Finding:
        """A bad reply that an earlier run left would stop every later run, so its finding names the way out."""
        for file in self._waiting.left_earlier() if self._waiting else ():
            if f" {os.path.basename(file)}" in finding.text:
                remedy = f"{finding.remedy}; if it is in {short_path(file)}, which an earlier run left, delete that"
                return replace(finding, remedy=remedy)
        return finding

    def before_commit(self) -> None:
        """Call inside the load's transaction."""
        if self._waiting:
            self._waiting.before_commit()

    def clear(self) -> None:
        """Call after the commit."""
        if self._waiting:
            self._waiting.clear()
        else:
            self._context.workspace.delete(self._path)
            mark_partial(self._context.workspace, self._path, None)
        self._context.state.partial_reads.pop(self._path, None)
