"""Where pointers lead: to the real folders, or to a scratch copy of them."""

import os
from pathlib import Path

from pytest_haulwork.definitions.actions.base import Place
from pytest_haulwork.definitions.project import Project


class Workspace:
    """Works on real paths, and says where each is to be read and written."""

    is_scratch = False

    def __init__(self, project: Project) -> None:
        self._root = str(project.root)
        self._routes = str(project.routes)

    def path_of(self, place: Place) -> str:
        folder = (self._routes, *place.folder.split(".")) if place.in_task else (self._root, place.folder)
        return os.path.normpath(os.path.join(*folder, place.file))

    def readable(self, path: str) -> str | None:
        return path if os.path.isfile(path) else None

    def writable(self, path: str) -> str:
        folder = os.path.dirname(path)
        if not os.path.isdir(folder):
            os.makedirs(folder, exist_ok=True)
        return path

    def delete(self, path: str) -> None:
        try:
            os.unlink(path)
        except FileNotFoundError:
            return

    def listed_file(self, name: str, index: str) -> str:
        """The file that an index entry means. dapu writes absolute names; a moved folder keeps its files beside it."""
        if os.path.isabs(name) and self.readable(name):
            return os.path.normpath(name)
        beside = os.path.dirname(index)
        candidates = [os.path.join(folder, name) for folder in (beside, self._root, os.getcwd())]
        candidates.append(os.path.join(beside, os.path.basename(name)))
        return os.path.normpath(next(filter(self.readable, candidates), candidates[0]))


class ScratchWorkspace(Workspace):
    """Reads fall through to the real files; writes and deletions stay here. Nothing needs copying up front."""

    is_scratch = True

    def __init__(self, project: Project, task_folder: Path, task_copy: Path, elsewhere: Path) -> None:
        super().__init__(project)
        self._task_folder = f"{task_folder}{os.sep}"
        self._task_copy = task_copy
        self._elsewhere = elsewhere
        self._deleted: set[str] = set()
        self._copies: dict[str, str] = {}

    def readable(self, path: str) -> str | None:
        if copy := super().readable(self._copy_of(path)):
            return copy
        return None if path in self._deleted else super().readable(path)

    def writable(self, path: str) -> str:
        return super().writable(self._copy_of(path))

    def delete(self, path: str) -> None:
        self._deleted.add(path)
        super().delete(self._copy_of(path))

    def _copy_of(self, path: str) -> str:
        if path not in self._copies:
            self._copies[path] = self._place_for(os.path.normpath(path))
        return self._copies[path]

    def _place_for(self, path: str) -> str:
        if path.startswith(self._task_folder):
            return f"{self._task_copy}{os.sep}{path.removeprefix(self._task_folder)}"
        return f"{self._elsewhere}{os.sep}{path.replace(':', '').lstrip(os.sep)}"
