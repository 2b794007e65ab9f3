"""The replies that wait for a load: this run's own, and those that dapu or an earlier run left at the pointer."""

import os

from pytest_haulwork.actions.context import ActionContext
from pytest_haulwork.actions.replies.index import Entry, mark_partial, read_index, write_index
from pytest_haulwork.actions.replies.leftovers import SideFiles
from pytest_haulwork.actions.replies.loadnote import LoadNote
from pytest_haulwork.actions.replies.provenance import (
    ReplyNames,
    ReplyProvenance,
    SavedReply,
    not_superseded,
    of_last_runs,
)
from pytest_haulwork.actions.replies.readers import leaves_a_receipt
from pytest_haulwork.actions.replies.workfiles import work_paths
from pytest_haulwork.actions.workspace import Workspace
from pytest_haulwork.core.findings import Fault, Finding, short_path
from pytest_haulwork.definitions.actions.jsonload import JsonLoad


class Waiting:
    def __init__(self, context: ActionContext, load: JsonLoad) -> None:
        assert load.origin
        workspace = context.workspace
        path = workspace.path_of(load.origin.place)
        self._places = [_Pointer(context, load, workspace, path)]
        if workspace.is_work_file(path) and path in work_paths(context.files):
            self._places.insert(0, _Pointer(context, load, Workspace(context.files.project), path))
        replies = [reply for place in self._places for reply in place.replies]
        if len(replies) > 1 and not load.is_index:
            replies[-1] = _with_own_request(context, load, replies[-1])
        if load.strategy == "replace":
            # Had an earlier read been loaded, this load would delete its rows.
            replies = self._places[-1].replies if workspace.exists(path) else replies
            self._current = of_last_runs(replies) if load.is_index else replies[-1:]
        else:
            self._current = not_superseded(context, replies)
        self.current = [reply.entry for reply in self._current]

    def left_earlier(self) -> list[str]:
        """The files to load that are not from the last run."""
        newest = {reply.entry.file for reply in of_last_runs(self._current)}
        return [entry.file for entry in self.current if entry.file not in newest]

    def before_commit(self) -> None:
        for place in self._places:
            place.before_commit()

    def clear(self) -> None:
        for place in self._places:
            place.clear()


def _with_own_request(context: ActionContext, load: JsonLoad, reply: SavedReply) -> SavedReply:
    """A single reply that this run has fetched has no name that says so."""
    for fetch in context.task.fetches_for(load):
        return SavedReply(reply.entry, ReplyProvenance.in_name(ReplyNames(context, fetch).next({})))
    return reply


class _Pointer:
    """What waits at one path of one workspace."""

    def __init__(self, context: ActionContext, load: JsonLoad, workspace: Workspace, path: str) -> None:
        self._context = context
        self._load = load
        self._workspace = workspace
        self._path = path
        self._leftovers = SideFiles(path) if workspace.outlives_run(path) else None
        self._holds_receipt = False
        self.replies = self._listed() if load.is_index else self._single()
        self._note = None
        if not workspace.is_scratch:
            self._note = LoadNote(context.store.database(), workspace.stored(path))
            self._drop_loaded(self._note)

    def before_commit(self) -> None:
        # A merge by keys and a replace may be repeated without harm.
        adds_again = self._load.strategy == "append" or not self._load.keys
        if self._note and self.replies and adds_again:
            self._note.write([reply.entry.file for reply in self.replies])

    def clear(self) -> None:
        # The index goes first: after a kill here, a stray file is harmless and a listed but missing one is not.
        if not self._holds_receipt:
            self._workspace.delete(self._path)
        for reply in self.replies:
            self._workspace.delete(reply.entry.file)
        self.replies = []
        mark_partial(self._workspace, self._path, None)
        if self._leftovers:
            self._leftovers.tidy()
        if self._note:
            self._note.delete()

    def _single(self) -> list[SavedReply]:
        replies = self._leftovers.older_replies() if self._leftovers else []
        stored = self._workspace.readable(self._path)
        if stored is None:
            return replies
        name = self._leftovers.noted_name() if self._leftovers else ""
        if self._workspace is not self._context.workspace:
            self._holds_receipt = not name and leaves_a_receipt(self._context, self._path)
            if self._holds_receipt:
                return replies
            # Spelled as the pointer spells it, the name would lead to this run's work file.
            stored = os.path.join(os.path.dirname(stored), os.curdir, os.path.basename(stored))
        return [*replies, SavedReply(Entry(stored, {}), ReplyProvenance.in_name(name))]

    def _listed(self) -> list[SavedReply]:
        assert self._load.origin
        where = self._load.origin.where
        replies = []
        for entry in read_index(self._workspace, self._path, where):
            if self._workspace.exists(entry.file):
                replies.append(SavedReply.of(entry))
                continue
            message = f"the index lists {short_path(entry.file)}, which does not exist"
            if self._workspace.is_scratch:
                raise Fault(where, message, "supply the file; a load deletes it, so a copied index is no use")
            if self._workspace.is_work_file(self._path):
                raise Fault(where, message, "fetch it again")
            # dapu deletes a file before its entry, so a kill leaves this behind. Failing would block the task for good.
            warning = Finding(where, message, "fetch it again if its rows are missing", warning=True)
            self._context.state.outcome.add(warning)
        return replies

    def _drop_loaded(self, note: LoadNote) -> None:
        """Finish the clearing of a run that was killed after its commit."""
        loaded = note.committed_among([reply.entry.file for reply in self.replies])
        if not loaded:
            return
        if len(loaded) == len(self.replies):
            self.clear()
            return
        self.replies = [reply for reply in self.replies if reply.entry.file not in loaded]
        if self._load.is_index:
            write_index(self._workspace, self._path, [reply.entry for reply in self.replies])
        for file in loaded:
            self._workspace.delete(file)
