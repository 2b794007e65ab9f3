"""The replies that wait for a load: this run's own, and those that dapu or an earlier run left at the pointer."""

import os

from pytest_haulwork.actions.context import ActionContext
from pytest_haulwork.actions.replies.filecopy import missing_file
from pytest_haulwork.actions.replies.index import Entry, mark_partial, read_index, write_index
from pytest_haulwork.actions.replies.leftovers import gather_leftovers
from pytest_haulwork.actions.replies.loadnote import LoadNote
from pytest_haulwork.actions.replies.provenance import ReplyProvenance, not_superseded, of_last_runs
from pytest_haulwork.actions.replies.readers import leaves_a_receipt
from pytest_haulwork.actions.replies.workfiles import work_paths
from pytest_haulwork.actions.workspace import Workspace
from pytest_haulwork.core.findings import Fault, Finding, short_path
from pytest_haulwork.definitions.actions.jsonload import JsonLoad
from pytest_haulwork.definitions.window import Window
from pytest_haulwork.definitions.windowuse import appends_by_window

Read = list[Entry]  # what one run fetched


class Waiting:
    """Raises Fault where there is nothing to load."""

    def __init__(self, context: ActionContext, load: JsonLoad, path: str) -> None:
        assert load.origin
        self._context = context
        self._load = load
        self._staying: set[str] = set()  # in a shared index, for a load of their own window
        self._aside: list[Read] = []
        workspace = context.workspace
        self._path = path
        self._pointers = [*self._in_checkout(path), _Pointer(context, load, workspace, path)]
        entries = [entry for pointer in self._pointers for entry in pointer.entries]
        if not (entries or workspace.exists(path)):
            raise missing_file(context, load.origin)
        if load.is_index:
            entries = self._without_other_windows(not_superseded(workspace, entries))
        self.entries = entries  # the oldest first, so that the newest wins a merge
        if load.strategy == "replace":
            # Had an earlier read been loaded, this load would delete its rows, or with `within` only some of them.
            if load.within:
                self.leave_out(self.earlier_reads())
            self.entries = self._last_read()

    def earlier_reads(self) -> list[Read]:
        """Those among `entries` that came before the last one. A test has none."""
        if self._context.workspace.is_scratch:
            return []
        latest = {entry.file for entry in self._last_read()}
        reads: dict[str, Read] = {}
        for entry in self.entries:
            if entry.file not in latest:
                reads.setdefault(self._read_name(entry), []).append(entry)
        return list(reads.values())

    def leave_out(self, reads: list[Read]) -> None:
        """`clear` will make kept reads of them. One whose window is known waits until that is fetched again."""
        files = {entry.file for read in reads for entry in read}
        self.entries = [entry for entry in self.entries if entry.file not in files]
        for read in reads:
            if _window_of(read[0]):
                self._staying.update(entry.file for entry in read)
            else:
                self._aside.append(read)

    def before_commit(self) -> None:
        """Call inside the load's transaction."""
        # A merge by keys and a replace may be repeated without harm.
        if self._load.strategy == "append" or not self._load.keys:
            left_out = self._staying.union(entry.file for read in self._aside for entry in read)
            for pointer in self._pointers:
                pointer.note_loading(left_out)

    def clear(self) -> None:
        """Call after the commit."""
        for read in self._aside:
            from pytest_haulwork.actions.replies.setaside import set_aside

            set_aside(self._context, self._context.task, self._load, read).mark_overtaken()
        for pointer in self._pointers:
            pointer.keep_only(self._staying)

    def _in_checkout(self, path: str) -> list["_Pointer"]:
        """Where the run has a work file for a path, dapu or an earlier release may have left replies at the path."""
        context = self._context
        if not (context.workspace.is_work_file(path) and path in work_paths(context.files)):
            return []
        try:
            return [_Pointer(context, self._load, Workspace(context.files.project), path)]
        except Fault as fault:
            damage = fault.findings[0]
            message = f"what an earlier run left is not loaded, since {damage.message}"
            context.state.outcome.add(Finding(damage.where, message, "correct the index, or delete it", warning=True))
            return []

    def _without_other_windows(self, entries: list[Entry]) -> list[Entry]:
        """Another window's replies would be appended again when that window is caught up."""
        if not self._context.workspace.outlives_run(self._path):
            return entries
        windows = {entry.file: window for entry in entries if (window := _window_of(entry))}
        if not (windows and appends_by_window(self._context.files, self._load)):
            return entries
        wanted = self._context.settings.window
        self._staying = {file for file, window in windows.items() if window != wanted}
        if len(self._staying) == len(entries):
            message = f"the index holds the read of {windows[entries[-1].file]}, and not of {wanted}"
            raise Fault(self._load.where, message, "run the task that fetches it together with this one")
        return [entry for entry in entries if entry.file not in self._staying]

    def _last_read(self) -> Read:
        """This run's own, where it has one, though that may be an empty index."""
        workspace = self._context.workspace
        has_own = workspace.exists(self._path) and not workspace.outlives_run(self._path)
        entries = self._pointers[-1].entries if has_own else self.entries
        return of_last_runs(entries) if self._load.is_index else entries[-1:]

    def _read_name(self, entry: Entry) -> str:
        if not self._load.is_index:
            return entry.file
        source = ReplyProvenance.in_name(entry.file)
        return source.run if source else ""


def _window_of(entry: Entry) -> Window | None:
    source = ReplyProvenance.in_name(entry.file)
    return source.window if source else None


class _Pointer:
    """What waits at one path of one workspace."""

    def __init__(self, context: ActionContext, load: JsonLoad, workspace: Workspace, path: str) -> None:
        self._context = context
        self._load = load
        self._workspace = workspace
        self._path = path
        self.entries = self._listed() if load.is_index else self._single()
        self._note = None
        if not workspace.is_scratch:
            self._note = LoadNote(context.store.database(), workspace.stored(path))
            files = [entry.file for entry in self.entries]
            if loaded := self._note.committed_among(files):  # a run was killed before it could clear them
                self.keep_only(set(files) - loaded)

    def note_loading(self, left_out: set[str]) -> None:
        if self._note and self.entries:
            self._note.write([entry.file for entry in self.entries if entry.file not in left_out])

    def keep_only(self, files: set[str]) -> None:
        """Delete the other replies."""
        workspace = self._workspace
        gone = [entry.file for entry in self.entries if entry.file not in files]
        self.entries = [entry for entry in self.entries if entry.file in files]
        # The index goes first: after a kill here, a stray file is harmless and a listed but missing one is not.
        if self._load.is_index and self.entries:
            write_index(workspace, self._path, self.entries)
        elif self._load.is_index:
            workspace.delete(self._path)
        for file in gone:
            workspace.delete(file)
        if not self.entries:
            mark_partial(workspace, self._path, None)
        if workspace.outlives_run(self._path) and not self._load.is_index:
            gather_leftovers(self._path)  # which removes their empty folder
        if self._note:
            self._note.delete()

    def _single(self) -> list[Entry]:
        entries = gather_leftovers(self._path) if self._workspace.outlives_run(self._path) else []
        stored = self._workspace.readable(self._path)
        if stored is None:
            return entries
        if self._workspace is not self._context.workspace:
            if leaves_a_receipt(self._context, self._path):
                return entries
            # Spelled as the pointer spells it, the name would lead to this run's work file.
            stored = os.path.join(os.path.dirname(stored), os.curdir, os.path.basename(stored))
        return [*entries, Entry(stored, {})]

    def _listed(self) -> list[Entry]:
        assert self._load.origin
        where = self._load.origin.where
        entries = []
        for entry in read_index(self._workspace, self._path, where):
            if self._workspace.exists(entry.file):
                entries.append(entry)
                continue
            message = f"the index lists {short_path(entry.file)}, which does not exist"
            if self._workspace.is_scratch:
                raise Fault(where, message, "supply the file; a load deletes it, so a copied index is no use")
            if self._workspace.is_work_file(self._path):
                raise Fault(where, message, "fetch it again")
            # dapu deletes a file before its entry, so a kill leaves this behind. Failing would block the task for good.
            warning = Finding(where, message, "fetch it again if its rows are missing", warning=True)
            self._context.state.outcome.add(warning)
        return entries
