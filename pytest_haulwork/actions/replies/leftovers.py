"""What version 0.2 left beside a single reply's file: its name in `FILE.request`, and older replies in `FILE.kept`."""

import os
from contextlib import suppress
from pathlib import Path

from pytest_haulwork.actions.replies.index import Entry
from pytest_haulwork.actions.replies.provenance import ReplyProvenance, SavedReply


class SideFiles:
    def __init__(self, path: str) -> None:
        self._note = Path(f"{path}.request")
        self._folder = Path(f"{path}.kept")

    def noted_name(self) -> str:
        """The name that says which request the file itself answers, or an empty text."""
        with suppress(FileNotFoundError):
            name = self._note.read_text("utf-8", errors="replace")
            if ReplyProvenance.in_name(name):
                return os.path.basename(name)
        return ""

    def older_replies(self) -> list[SavedReply]:
        files = sorted(self._folder.glob("restapi_*.json"))
        return [SavedReply.of(Entry(str(file), {})) for file in files]

    def make_way(self, path: str, new: ReplyProvenance | None) -> None:
        """The file at `path` is about to be replaced. What the new reply does not supersede goes on waiting."""
        name = self.noted_name()
        if name and os.path.isfile(path):
            self._folder.mkdir(exist_ok=True)
            os.replace(path, self._folder / name)
        for reply in self.older_replies():
            if new and reply.provenance and reply.provenance.request == new.request:
                os.unlink(reply.entry.file)
        self.tidy()

    def tidy(self) -> None:
        """Remove the note, and the folder if it is empty."""
        if self._note.exists():
            self._note.unlink()
        with suppress(OSError):
            self._folder.rmdir()
