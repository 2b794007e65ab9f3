"""The base as a folder. What has not changed is a link into the working tree, so little has to be written."""

import os
from pathlib import Path

from pytest_haulwork.revisions.git import OldFile, Repository


class Mirror:
    """`folder` stands for the repository's top, or for the project's root if that is higher."""

    def __init__(self, repository: Repository, routes: Path, changed: dict[Path, OldFile | None], folder: Path) -> None:
        self._repository = repository
        self._routes = routes
        self._changed = changed
        self._old_files = {path: old for path, old in changed.items() if old and not old.is_submodule}
        self.folder = folder
        self.original = Path(os.path.commonpath([repository.top, routes.parent]))
        # `..` leads out of a linked folder into the working tree, so these folders are real, as are those of routes.
        self._real_folders = {above for path in (routes, *changed) for above in path.parents}

    def place_of(self, path: Path) -> Path:
        return self.folder / path.relative_to(self.original)

    def fill(self) -> None:
        self._link(self.original, self.folder)
        self.place_of(self._routes).mkdir(exist_ok=True)
        contents = self._repository.contents(self._old_files.values())
        for path, old in self._old_files.items():
            place = self.place_of(path)
            place.parent.mkdir(parents=True, exist_ok=True)
            if old.is_link:
                place.symlink_to(os.fsdecode(contents[old.blob]))
            else:
                place.write_bytes(contents[old.blob])

    def _link(self, source: Path, target: Path) -> None:
        target.mkdir(exist_ok=True)
        in_routes = source.is_relative_to(self._routes)
        with os.scandir(source) as entries:
            for entry in entries:
                path = source / entry.name
                place = os.path.join(target, entry.name)
                if path in self._old_files:
                    continue
                if entry.is_dir(follow_symlinks=False):
                    if in_routes or path == self._routes or path in self._real_folders:
                        self._link(path, Path(place))
                    elif entry.name != ".git":
                        os.symlink(path, place)
                elif path not in self._changed and path not in self._real_folders:
                    os.symlink(os.readlink(path) if entry.is_symlink() else path, place)
