"""The single replies that version 0.2 left waiting: `FILE`, named by `FILE.request`, and older ones in `FILE.kept`."""

import os
from contextlib import suppress
from pathlib import Path

from pytest_haulwork.actions.replies.index import Entry
from pytest_haulwork.actions.replies.provenance import ReplyProvenance


def gather_leftovers(path: str) -> list[Entry]:
    """Move the file among the older ones, as 0.2 did before it overwrote one. Gives them all, the oldest first."""
    note = Path(f"{path}.request")
    folder = Path(f"{path}.kept")
    if note.is_file():
        name = os.path.basename(note.read_text("utf-8", errors="replace"))
        if ReplyProvenance.in_name(name) and os.path.isfile(path):
            folder.mkdir(exist_ok=True)
            os.replace(path, folder / name)
        note.unlink()
    with suppress(OSError):
        folder.rmdir()  # if it is empty
    return [Entry(str(file), {}) for file in sorted(folder.glob("restapi_*.json"))]
