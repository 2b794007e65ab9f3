"""Where pointers lead: to the real folders, to a run's work files, or to a test's scratch copy."""

import io
import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import BinaryIO

from pytest_haulwork.core.textfiles import replace_file
from pytest_haulwork.definitions.actions import Action, Place
from pytest_haulwork.definitions.project import Project


class Workspace:
    """Reads and writes files by the paths that pointers name, wherever each file really is."""

    is_scratch = False

    def __init__(
        self, project: Project, work_files: Mapping[str, str] | None = None, *, is_overtaken: bool = False
    ) -> None:
        """`work_files` maps each path that belongs to one run to its file outside the project."""
        self.is_overtaken = is_overtaken  # whether its replies are older than others that have been loaded since
        self._root = str(project.root)
        self._routes = str(project.routes)
        self._work_files = work_files or {}

    def path_of(self, place: Place) -> str:
        """Return the absolute path that a pointer names."""
        folder = (self._routes, *place.folder.split(".")) if place.in_task else (self._root, place.folder)
        return os.path.normpath(os.path.join(*folder, place.file))

    def origin_of(self, action: Action) -> str:
        """Return the path of the file that an action reads, or an empty text if it reads none."""
        return self.path_of(action.origin.place) if action.origin else ""

    def output_of(self, action: Action) -> str:
        """Return the path of the file that an action writes, or an empty text if it writes none."""
        return self.path_of(action.output.place) if action.output else ""

    def readable(self, path: str) -> str | None:
        """Return the path to open for reading, or None if there is no such file."""
        stored = self.stored(path)
        return stored if os.path.isfile(stored) else None

    def writable(self, path: str) -> str:
        """Return the path to open for writing, and make its folder."""
        return _in_a_folder(self.stored(path))

    def stored(self, path: str) -> str:
        """Return where a work file lies. Any other path stays as it is."""
        return self._work_files.get(os.fspath(path), path)

    def is_work_file(self, path: str) -> bool:
        """Whether the file at this path belongs to one run, and so lies in that run's folder."""
        return path in self._work_files

    def outlives_run(self, path: str) -> bool:
        """Whether a later run finds at this path what is written to it now."""
        return not (self.is_scratch or self.is_work_file(path))

    def exists(self, path: str) -> bool:
        return self.readable(path) is not None

    def open(self, path: str) -> BinaryIO:
        return open(self.readable(path) or path, "rb")

    @contextmanager
    def create(self, path: str, is_small: bool = False) -> Iterator[BinaryIO]:
        """Write a file, and remove it if that fails. `is_small` says that it would fit in memory."""
        try:
            with open(self.writable(path), "wb") as file:
                yield file
        except BaseException:
            self.delete(path)
            raise

    def replace(self, path: str, is_small: bool = False) -> AbstractContextManager[BinaryIO]:
        """Write a file so that no later run can find half of it."""
        return self.create(path, is_small) if self.is_scratch else replace_file(self.writable(path))

    def delete(self, path: str) -> None:
        """Delete a file, if it is there."""
        stored = self.stored(path)
        if os.path.lexists(stored):  # a read-only checkout refuses to delete even what is not there
            os.unlink(stored)

    def ignore_leftover(self, path: str) -> None:
        """In a test, hide what a real run has left at this path."""

    def listed_file(self, name: str, index: str) -> str:
        """Return the file that an index entry means.

        dapu writes absolute names, so after a folder has moved, the file is looked for beside the index.
        """
        if os.path.isabs(name) and self.exists(name):
            return os.path.normpath(name)
        beside = os.path.dirname(self.stored(index))
        candidates = [os.path.join(folder, name) for folder in (beside, self._root, os.getcwd())]
        candidates.append(os.path.join(beside, os.path.basename(name)))
        return os.path.normpath(next(filter(self.exists, candidates), candidates[0]))


class ScratchWorkspace(Workspace):
    """A test's workspace, which reads the project's files but never changes them.

    Writes and deletions go to a scratch folder, so nothing needs copying up front. Small files are held in memory
    until somebody asks for a file's path, as a plugin does.
    """

    is_scratch = True

    def __init__(self, project: Project, task_folder: Path, task_copy: Path, elsewhere: Path) -> None:
        super().__init__(project)
        self._task_folder = f"{task_folder}{os.sep}"
        self._task_copy = task_copy
        self._elsewhere = elsewhere
        self._hidden: set[str] = set()  # real files that were deleted or replaced
        self._written: set[str] = set()
        self._held: dict[str, bytes] = {}
        self._uses_disk = os.path.isdir(task_copy)  # a fixture has made it, and may look into it

    def readable(self, path: str) -> str | None:
        self._write_out()
        return self._on_disk(path)

    def writable(self, path: str) -> str:
        self._write_out()
        self._written.add(path)
        return _in_a_folder(self._copy_of(path))

    def exists(self, path: str) -> bool:
        return path in self._held or self._on_disk(path) is not None

    def open(self, path: str) -> BinaryIO:
        if path in self._held:
            return io.BytesIO(self._held[path])
        return open(self._on_disk(path) or path, "rb")

    @contextmanager
    def create(self, path: str, is_small: bool = False) -> Iterator[BinaryIO]:
        if self._uses_disk or not is_small:
            with super().create(path) as file:
                yield file
            return
        content = io.BytesIO()
        yield content
        self._held[path] = content.getvalue()
        self._written.add(path)

    def delete(self, path: str) -> None:
        self._hidden.add(path)
        self._held.pop(path, None)
        if self._uses_disk:
            super().delete(self._copy_of(path))

    def ignore_leftover(self, path: str) -> None:
        self._hidden.add(path)
        if self._uses_disk and path not in self._written:
            copy = self._copy_of(path)
            # A Python test gets a copy of the whole folder. What it has put there itself differs from the original.
            if os.path.isfile(copy) and os.path.isfile(path) and Path(copy).read_bytes() == Path(path).read_bytes():
                os.unlink(copy)

    def _on_disk(self, path: str) -> str | None:
        if self._uses_disk and os.path.isfile(copy := self._copy_of(path)):
            return copy
        return path if path not in self._hidden and os.path.isfile(path) else None

    def _write_out(self) -> None:
        """Move the files that are held in memory to the scratch folder."""
        self._uses_disk = True
        while self._held:
            path, content = self._held.popitem()
            Path(_in_a_folder(self._copy_of(path))).write_bytes(content)

    def _copy_of(self, path: str) -> str:
        path = os.path.normpath(path)
        if path.startswith(self._task_folder):
            return f"{self._task_copy}{os.sep}{path.removeprefix(self._task_folder)}"
        return f"{self._elsewhere}{os.sep}{path.replace(':', '').lstrip(os.sep)}"


def _in_a_folder(path: str) -> str:
    folder = os.path.dirname(path)
    if not os.path.isdir(folder):
        os.makedirs(folder, exist_ok=True)
    return path
