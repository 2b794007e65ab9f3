"""Each task runs live once, however many tasks depend on it and however many workers hold its items."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path

import msgspec

from pytest_haulwork.actions.outcome import Outcome
from pytest_haulwork.core.locks import locked_folder
from pytest_haulwork.definitions.task import Task

Outcomes = dict[str, Outcome]


class LiveRuns:
    def __init__(self, folder: Path, is_shared: bool) -> None:
        """`is_shared` says that other processes use the folder too."""
        self._folder = folder
        self._is_shared = is_shared
        self._outcomes: dict[Path, Outcomes] = {}

    def folder_of(self, task: Task) -> Path:
        return self._folder / hashlib.sha256(os.fsencode(task.folder)).hexdigest()

    def replies_of(self, task: Task, action: int) -> Path:
        """Where the files that a restapi action saved are kept for the tasks that depend on it."""
        return self.folder_of(task) / str(action)

    def outcomes_of(self, task: Task) -> Outcomes:
        return self._outcomes[task.folder]

    def once(self, task: Task, run: Callable[[], Outcomes], again: bool = False) -> Outcomes:
        if again or task.folder not in self._outcomes:
            self._outcomes[task.folder] = self._among_workers(task, run, again) if self._is_shared else run()
        return self._outcomes[task.folder]

    def _among_workers(self, task: Task, run: Callable[[], Outcomes], again: bool) -> Outcomes:
        stored = self.folder_of(task) / "outcomes.json"
        with locked_folder(stored.parent):
            if again or not stored.exists():
                stored.write_bytes(msgspec.json.encode(run()))
            return msgspec.json.decode(stored.read_bytes(), type=Outcomes)
