"""A project's files and the base's: which of them differ, and a folder that holds the base's."""

import os
from collections import Counter
from contextlib import suppress
from pathlib import Path

import yaml

from pytest_haulwork.checks.upgrade.revisions.git import SUBMODULE, Edited, FileChange, NoBase, Repository
from pytest_haulwork.core.sqltext import digest_of
from pytest_haulwork.definitions.task import DEFINITION_FILE, TEST_FILE

TASK_DEPTH = 3  # routes/<route>/<schema>/<table>

_NOWHERE = "a file outside the repository"


class ProjectFiles:
    """Finds the project's files that differ from a commit, also after a move of its folder or a squashed merge."""

    def __init__(self, repository: Repository, routes: Path) -> None:
        self._repository = repository
        self._routes = routes
        self._root = routes.parent
        self.folders = [routes, self._root / "ver", self._root / "conf"]
        self._known: dict[str, Edited] = {}

    def is_unchanged_since(self, commit: str) -> bool:
        """Return whether the project's YAML and SQL are those of a commit.

        What a CI job leaves in its checkout, such as bytecode, a report or its own profiles, is no change.
        """
        texts = [path for path in self._edited_since(commit) if path.suffix in (".sql", ".yaml")]
        return all(path.is_relative_to(self._root / "conf") for path in texts)

    def with_merged_work(self, commit: str, on_branch: list[FileChange]) -> Edited:
        """Return the files that differ from a commit, allowing for work that the main branch has taken by a squash."""
        edited = self._edited_since(commit)
        if not on_branch:
            return edited
        written_here = {(change.path, change.new) for change in self._repository.history(commit, self.folders)}
        merged = {change.path: change.new for change in on_branch if (change.path, change.new) in written_here}
        others = {path: old for path, old in edited.items() if path not in merged}
        present = {path: old for path, old in merged.items() if old or os.path.lexists(path)}
        return others | self._repository.confirm_changes(present)

    def _edited_since(self, commit: str) -> Edited:
        """Return the files that differ from a commit.

        A file that git ignores still counts, because the tests read it and the commit does not have it.
        """
        if commit not in self._known:
            candidates = self._repository.possible_changes(commit, self._root, self.folders[:2], with_ignored=True)
            definitions = [path for path in candidates if path.name == DEFINITION_FILE and self._is_inside(path)]
            all_are_new = definitions and not any(candidates[path] for path in definitions)
            if all_are_new and not self._repository.has_folder(commit, self._routes):
                candidates = self._before_move(commit, candidates)
            self._known[commit] = self._repository.confirm_changes(self._own(candidates))
        return self._known[commit]

    def _before_move(self, commit: str, candidates: Edited) -> Edited:
        """The commit's files at the places that they would have now, if the project was elsewhere then."""
        old_files = self._repository.files(commit)
        tables = {path.parts[-3:-1] for path in self._routes.glob(f"*/*/*/{DEFINITION_FILE}")}
        alike = [path for path in old_files if path.name == DEFINITION_FILE and path.parts[-3:-1] in tables]
        gone = Counter(path.parents[TASK_DEPTH] for path in alike if not os.path.lexists(path))
        if not gone:
            return candidates
        [(old_routes, _)] = gone.most_common(1)  # the folder that shares the most tables with the project
        moved: Edited = {path: old for path, old in candidates.items() if self._is_inside(path)}
        for path, old in old_files.items():
            if path.is_relative_to(old_routes):
                moved[self._routes / path.relative_to(old_routes)] = old
            elif path.is_relative_to(old_routes.parent):
                moved[self._root / path.relative_to(old_routes.parent)] = old
        return moved

    def _own(self, candidates: Edited) -> Edited:
        """Return the files in the project's folders, and those that its YAML or its links name, now or before."""
        inside = {path: old for path, old in candidates.items() if self._is_inside(path)}
        if len(inside) == len(candidates):
            return inside
        texts, link_targets = _ways_out_of(self.folders[:2])
        naming = [old for path, old in inside.items() if old and (old.is_link or path.suffix == ".yaml")]
        with suppress(NoBase):  # it comes again when the base is read
            texts += self._repository.contents(naming).values()
        mentions = b"\n".join(texts)
        named = {}
        for path, old in candidates.items():
            if os.fsencode(path.name) in mentions or not link_targets.isdisjoint((path, *path.parents)):
                named[path] = old
        return inside | named

    def _is_inside(self, path: Path) -> bool:
        return any(map(path.is_relative_to, self.folders))


def _ways_out_of(folders: list[Path]) -> tuple[list[bytes], set[Path]]:
    """Return the texts of the YAML files that may name a file outside their folder, and the targets of all links."""
    texts = []
    link_targets = set()
    for top in folders:
        for folder, subfolders, names in os.walk(top):
            for entry in (os.path.join(folder, name) for name in (*subfolders, *names)):
                if os.path.islink(entry):
                    link_targets.add(Path(os.path.realpath(entry)))
                if entry.endswith(".yaml"):
                    with suppress(OSError):
                        texts.append(Path(entry).read_bytes())
    return [text for text in texts if b".." in text], link_targets


def says_the_same(path: Path, old: bytes) -> bool:
    """Return whether a file differs from its old text only in comments and layout."""
    content_of = _yaml_content if path.suffix == ".yaml" else digest_of
    try:
        before, now = (data.decode("utf-8-sig").replace("\r\n", "\n") for data in (old, path.read_bytes()))
        return content_of(before) == content_of(now)
    except (OSError, UnicodeDecodeError, yaml.YAMLError):
        return False


def _yaml_content(text: str) -> list[tuple[object, ...]]:
    """Events, and not values, since `1`, `1.0` and `true` are equal in Python."""
    facts = ("value", "tag", "implicit", "anchor")
    events = yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    return [(type(event), *(getattr(event, fact, None) for fact in facts)) for event in events]


class Mirror:
    """A folder with the base's files. It stands for the repository's top, or for the project's root if that is higher.

    What has not changed is a link into the working tree, so little has to be written. Creating one raises NoBase or
    OSError if it cannot be filled.
    """

    def __init__(self, repository: Repository, routes: Path, changed: Edited, folder: Path) -> None:
        self._routes = routes
        self._changed = changed
        self._old_files = {path: old for path, old in changed.items() if old and old.mode != SUBMODULE}
        self._folder = folder
        self._original = Path(os.path.commonpath([repository.top, routes.parent]))
        self.unchanged_tasks: set[str] = set()  # none of their own files has changed, and they name no other
        self._real_folders = {above for path in (routes, *changed) for above in path.parents}
        self._link(self._original, folder)
        self.mirrored_path(routes).mkdir(exist_ok=True)
        self._write_old_files(repository.contents(self._old_files.values()))

    def mirrored_path(self, path: Path) -> Path:
        """Return where a path of the working tree lies in the mirror."""
        return self._folder / path.relative_to(self._original)

    def as_present(self, text: str) -> str:
        """Replace the paths of the base's files in a text with their paths in the working tree."""
        return text.replace(str(self._folder), str(self._original))

    def is_outside(self, path: Path) -> bool:
        """Return whether a file that the base names lies outside the repository. Such a file is never read."""
        real = Path(os.path.realpath(path))
        return not (real.is_relative_to(self._original) or real.is_relative_to(os.path.realpath(self._folder)))

    def _write_old_files(self, contents: dict[str, bytes]) -> None:
        for path, old in self._old_files.items():
            mirrored = self.mirrored_path(path)
            mirrored.parent.mkdir(parents=True, exist_ok=True)
            if not old.is_link:
                mirrored.write_bytes(contents[old.blob])
                continue
            target = os.fsdecode(contents[old.blob])
            # A link that leads out of the repository stays, as a broken one.
            mirrored.symlink_to(_NOWHERE if self.is_outside(mirrored.parent / target) else target)

    def _link(self, source: Path, target: Path) -> None:
        target.mkdir(exist_ok=True)
        with os.scandir(source) as entries:
            for entry in entries:
                path = source / entry.name
                if path in self._old_files or entry.name == ".git":
                    continue
                if not entry.is_dir(follow_symlinks=False):
                    if path not in self._changed and path not in self._real_folders:
                        os.symlink(os.readlink(path) if entry.is_symlink() else path, target / entry.name)
                elif self._must_be_real(path):
                    self._link(path, target / entry.name)
                else:
                    os.symlink(path, target / entry.name)

    def _must_be_real(self, folder: Path) -> bool:
        """`..` leads out of a linked folder into the working tree, where it may meet a file that has changed."""
        if folder in self._real_folders:
            return True
        if not folder.is_relative_to(self._routes):
            return False
        is_a_tasks = len(folder.parts) - len(self._routes.parts) == TASK_DEPTH
        if is_a_tasks and not _may_lead_out(folder):
            self.unchanged_tasks.add(".".join(folder.parts[-TASK_DEPTH:]))
            return False
        return True


def _may_lead_out(folder: str | Path) -> bool:
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_symlink() or (entry.is_dir() and _may_lead_out(entry.path)):
                return True
            if entry.name in (DEFINITION_FILE, TEST_FILE) and b".." in Path(entry.path).read_bytes():
                return True
    return False
