"""Which saved replies a json action is to load, and clearing them afterwards."""

import os

from msgspec.structs import replace

from pytest_haulwork.actions.context import ActionContext
from pytest_haulwork.actions.replies.filecopy import existing_file
from pytest_haulwork.actions.replies.index import Entry, mark_partial, partial_reason, read_index, write_index
from pytest_haulwork.actions.replies.loadnote import LoadNote
from pytest_haulwork.actions.replies.saved import SavedReply, SingleReply, not_superseded, of_last_runs
from pytest_haulwork.core.findings import Fault, Finding, short_path
from pytest_haulwork.definitions.actions.base import Pointer
from pytest_haulwork.definitions.actions.jsonload import JsonLoad


class Unloaded:
    """Raises Fault where there is nothing to load, or where `replace` would meet an incomplete read."""

    def __init__(self, context: ActionContext, load: JsonLoad) -> None:
        assert load.origin
        self._context = context
        self._path = context.workspace.path_of(load.origin.place)
        self._single = SingleReply(context, self._path)
        self._all = self._listed(load.origin) if load.is_index else self._single.waiting()
        self._note: LoadNote | None = None
        if not context.workspace.is_scratch and load.strategy != "replace":
            self._note = LoadNote(context, self._path)
            self._drop_loaded(self._note, load.is_index)
        if load.strategy == "replace" or not self._all:
            existing_file(context, load.origin)
        if load.strategy == "replace":
            self._require_whole_read(load)
            # Had an earlier read been loaded, this load would delete its rows.
            self._current = of_last_runs(self._all) if load.is_index else self._all[-1:]
        else:
            self._current = not_superseded(context.workspace, self._all)

    @property
    def entries(self) -> list[Entry]:
        """The oldest first, so that the newest wins a merge."""
        return [reply.entry for reply in self._current]

    def explain(self, finding: Finding) -> Finding:
        """A bad reply that an earlier run left would stop every later run, so its finding names the way out."""
        newest = of_last_runs(self._current)
        newest_files = {reply.entry.file for reply in newest}
        for entry in self.entries:
            if entry.file not in newest_files and os.path.basename(entry.file) in finding.text:
                remedy = f"{finding.remedy}; or delete {short_path(entry.file)}, which an earlier run left"
                return replace(finding, remedy=remedy)
        return finding

    def before_commit(self) -> None:
        """Call inside the load's transaction."""
        if self._note:
            self._note.write([reply.entry.file for reply in self._all])

    def clear(self) -> None:
        """Call after the commit."""
        workspace = self._context.workspace
        # The index goes first: after a kill here, a stray file is harmless and a listed but missing one is not.
        files = [reply.entry.file for reply in self._all]
        if self._path not in files:
            files.insert(0, self._path)
        for file in files:
            workspace.delete(file)
        self._single.forget()
        if self._note:
            self._note.delete()
        mark_partial(workspace, self._path, None)
        self._context.state.partial_reads.pop(self._path, None)

    def _drop_loaded(self, note: LoadNote, is_index: bool) -> None:
        """Finish the clearing of a run that was killed after its commit."""
        loaded = note.committed_among([reply.entry.file for reply in self._all])
        if not loaded:
            return
        if all(reply.entry.file in loaded for reply in self._all):
            self.clear()
            self._all = []
            return
        self._all = [reply for reply in self._all if reply.entry.file not in loaded]
        if is_index:
            write_index(self._context.workspace, self._path, [reply.entry for reply in self._all])
        for file in loaded:
            self._context.workspace.delete(file)

    def _listed(self, origin: Pointer) -> list[SavedReply]:
        workspace = self._context.workspace
        replies = []
        for entry in read_index(workspace, self._path, origin.where):
            if workspace.readable(entry.file):
                replies.append(SavedReply.of(entry))
                continue
            message = f"the index lists {short_path(entry.file)}, which does not exist"
            if workspace.is_scratch:
                raise Fault(origin.where, message, "supply the file; a load deletes it, so a copied index is no use")
            # dapu deletes a file before its entry, so a kill leaves this behind. Failing would block the task for good.
            warning = Finding(origin.where, message, "fetch it again if its rows are missing", warning=True)
            self._context.state.outcome.add(warning)
        return replies

    def _require_whole_read(self, load: JsonLoad) -> None:
        if reason := partial_reason(self._context.workspace, self._path):
            message = f"`strategy: replace` would lose rows, because the read {reason}; the old rows stay"
            raise Fault(load.source.at("strategy"), message, "make the read complete, or use `strategy: merge`")
