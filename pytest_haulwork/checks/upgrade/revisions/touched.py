"""What --haulwork-changed keeps: the tasks with any changed file, and those that depend on them."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from pytest_haulwork.checks.upgrade.revisions.base import Base, Downstream
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Fault
from pytest_haulwork.core.textfiles import read_text
from pytest_haulwork.definitions.project import TaskFiles

_DOCUMENTS = (".json", ".yaml", ".yml")
_LONGEST_PATH = 4096
_REFERENCE = re.compile(r"""\$ref["']?\s*:\s*["']?([^#"'\s,}]+)""")


class TouchedTasks:
    """The tasks that --haulwork-changed keeps. In doubt, it keeps a task."""

    def __init__(self, base: Base) -> None:
        self._base = base
        self._project = base.project
        # Tests may read files from anywhere in the repository, such as another team's OpenAPI document.
        top = base.repository.top
        candidates = base.repository.possible_changes(base.revision.commit, top, [top], with_ignored=False)
        self._changed = set(base.repository.confirm_changes(candidates))
        self._changed_folders = {folder for path in self._changed for folder in path.parents}
        self._redefined = set(base.changed_task_ids())
        self._reaches_change = cache(lambda path: not self._changed.isdisjoint(_with_references(path, base)))
        self._downstream = Downstream(self._has_changed_file, self._parents)

    def includes(self, task_id: str) -> bool:
        """Return whether a file of the task has changed, or one of a task that it needs."""
        return self._base.is_affected(task_id) or (bool(self._changed) and self._downstream.includes(task_id))

    def _parents(self, task_id: str) -> list[str]:
        return [name for name in _named_tasks(self._project.files(task_id)) if self._project.has_task(name)]

    def _has_changed_file(self, task_id: str) -> bool:
        files = self._project.files(task_id)
        folder = self._base.real_path(files.task.folder)
        if folder in self._changed_folders or self._base.is_affected(task_id):
            return True
        if not self._redefined.isdisjoint(_named_tasks(files)):  # such a task may be gone
            return True
        # git names a changed submodule, and not the files in it.
        if any(above in self._changed or above / "conftest.py" in self._changed for above in (folder, *folder.parents)):
            return True
        if self._base.real_path(self._project.root / "conf") in self._changed_folders:
            return True
        return any(map(self._reaches_change, _named_paths(files)))


def _named_tasks(files: TaskFiles) -> set[str]:
    """The tasks in `depends`, and any that the test file names, as it does in `given`."""
    return {*files.task.depends, *(text.partition("::")[0] for text in _texts(files.tests.source))}


def _named_paths(files: TaskFiles) -> Iterator[Path]:
    """A task's YAML files, and each text in them taken as a file's name, so that no key can be forgotten here."""
    for checked in files.checked:
        path = Path(checked.content.file)
        yield path
        if checked.content is files.tests.recording:
            continue
        for text in _texts(checked.content):
            if "." in text and text.isprintable() and len(text) < _LONGEST_PATH:
                yield path.parent / text


def _with_references(path: Path, base: Base) -> set[Path]:
    """Return the real paths of a file, and of the documents that it refers to."""
    found: set[Path] = set()
    waiting = [path]
    while waiting:
        unseen = [real for real in base.with_link_target(waiting.pop()) if real not in found]
        found.update(unseen)
        if unseen and unseen[0].suffix in _DOCUMENTS and os.path.isfile(unseen[0]):
            with suppress(Fault):
                names = set(_REFERENCE.findall(read_text(unseen[0])))
                waiting += [unseen[0].parent / unquote(name) for name in names if unquote(name).isprintable()]
    return found


def _texts(content: Any) -> set[str]:
    return {value for _, value in jsontext.leaves(content) if isinstance(value, str)}
