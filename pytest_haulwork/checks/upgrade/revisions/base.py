"""A project's base: the project as it was, and which tasks differ from it."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, cached_property
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from pytest_haulwork.checks.upgrade.revisions.files import TASK_DEPTH, Mirror, ProjectFiles, says_the_same
from pytest_haulwork.checks.upgrade.revisions.git import NoBase, Repository, find_revision
from pytest_haulwork.core.findings import Fault, Position
from pytest_haulwork.definitions.project import Project, TaskFiles
from pytest_haulwork.definitions.task import DEFINITION_FILE, RECORDING_FILE, TEST_FILE
from pytest_haulwork.definitions.taskid import TaskId
from pytest_haulwork.rules.files import files_of

_TEST_FILES = (TEST_FILE, RECORDING_FILE)  # they decide nothing in production, and may be large


class Change(Struct, frozen=True):
    """One line in the list of changes: something that readers of the warehouse will see."""

    subject: str  # a table's name, or a task's id
    text: str
    ends_subject: bool = False  # nothing has that name any more
    added: int = 0  # rows
    removed: int = 0
    changed: int = 0
    columns: tuple[str, ...] = ()  # in which the changed rows differ
    examples: tuple[str, ...] = ()  # none from production's rows

    @property
    def is_of_rows(self) -> bool:
        """Whether the change is about a table's rows, and not its structure."""
        return bool(self.added or self.removed or self.changed)

    def __str__(self) -> str:
        return f"{self.subject}: {self.text}"


class Base:
    """The project at the commit that production runs, and how the working tree differs from it.

    Creating one raises NoBase if git has no such commit.
    """

    def __init__(self, project: Project, ref: str, new_folder: Callable[[], Path]) -> None:
        self.project = project
        self.real_path: Callable[[Path], Path] = cache(lambda path: Path(os.path.realpath(path)))
        self._routes = self.real_path(project.routes)
        self._new_folder = new_folder
        self.repository = Repository(self._routes)
        files = ProjectFiles(self.repository, self._routes)
        self.revision = find_revision(self.repository, ref, files.is_unchanged_since)
        self._changes_on_branch = self.repository.changes(self.revision.commit, self.revision.tip, files.folders)
        self.changed = files.with_merged_work(self.revision.commit, self._changes_on_branch)
        self._changed_folders = {folder for path in self.changed for folder in path.parents}
        tests = [path for path in self.changed if path.suffix != ".sql" and path.name != DEFINITION_FILE]
        self._folders_with_changed_tests = {folder for path in tests for folder in path.parents}
        self._affected = Downstream(self.differs, project.depends)
        self.changes_to_tables: list[Change] = []
        self.changes_to_schemas: list[Change] = []
        self.verdict = ""  # for an empty list of changes, once the upgrade has been tried

    def with_link_target(self, path: Path) -> list[Path]:
        """Return the real path of a file and, if the file is a link, that of its target too."""
        own_path = self.real_path(path.parent) / path.name
        return [own_path, self.real_path(path)] if os.path.islink(own_path) else [own_path]

    def is_affected(self, task_id: str) -> bool:
        """Return whether the definition, route or SQL has changed, in this task or in one that it depends on."""
        return bool(self.changed) and self._affected.includes(task_id)

    def differs(self, task_id: str) -> bool:
        """Return whether the task's own definition, route or SQL has changed, or the project's SQL has."""
        files = self.project.files(task_id)
        if self.project_sql_differs or self.versions_differ(files) or self.repeats_versions(files):
            return True
        return self.is_redefined(files)

    @cached_property
    def project_sql_differs(self) -> bool:
        """Whether the project's own ver/ folder has changed."""
        project = self.project
        paths = [Path(project.changes.content.file), *(file.path for file in project.sql_files)]
        return bool(self.changed) and any(map(self.has_changed, paths))

    def versions_differ(self, files: TaskFiles) -> bool:
        """Return whether anything has changed that decides which of the task's ver/ files production has applied."""
        folder = files.task.folder
        paths = [folder, folder / "ver", folder / DEFINITION_FILE, *(version.path for version in files.versions)]
        return self.real_path(folder / "ver") in self._edited_folders or any(map(self.has_changed, paths))

    def repeats_versions(self, files: TaskFiles) -> bool:
        """Return whether dapu will apply some of the task's ver/ files again.

        It applies those after `upgrade_after` whenever any file in the task's folder changes.
        """
        task = files.task
        if not task.is_under_dapu or task.upgrade_after is None:
            return False
        has_later_file = any(version.number > task.upgrade_after for version in files.versions)
        return has_later_file and self.real_path(task.folder) in self._changed_folders

    def has_changed(self, path: Path) -> bool:
        """Return whether a file differs from the base in more than comments and layout."""
        return any(real in self._edited for real in self.with_link_target(path))

    def is_redefined(self, files: TaskFiles) -> bool:
        """Return whether the task's definition, its route or the SQL of its actions has changed."""
        return bool(self.edited_files(files)) or self.has_changed(Path(files.route.content.file))

    def edited_files(self, files: TaskFiles) -> list[Path]:
        """Return those of a task's SQL files and its definition that have changed, without its ver/ files."""
        paths = [file.path for action in files.task.actions for file in files_of(action)]
        return list(filter(self.has_changed, [*paths, files.task.folder / DEFINITION_FILE]))

    def has_changed_tests(self, files: TaskFiles) -> bool:
        """Return whether a file in the task's folder has changed that is neither its definition nor SQL."""
        return self.real_path(files.task.folder) in self._folders_with_changed_tests

    def is_new(self, path: Path) -> bool:
        real = self.with_link_target(path)[0]
        return real in self.changed and self.changed[real] is None

    def added_meanwhile(self, folder: Path) -> dict[str, str]:
        """Return the names and texts of the SQL files that the main branch has added to a folder since the base."""
        return self._added_meanwhile.get(self.real_path(folder), {})

    def changed_task_ids(self) -> list[str]:
        """Return the tasks whose haulwork.yaml has changed, including those that only the base has."""
        folders = [path.parent for path in self.changed if path.name == DEFINITION_FILE]
        names = [folder.relative_to(self._routes).parts for folder in folders if folder.is_relative_to(self._routes)]
        return sorted(".".join(parts) for parts in names if len(parts) == TASK_DEPTH)

    @cached_property
    def retired(self) -> list[TaskFiles]:
        """The tasks that production runs, and that the project has removed, moved or made inactive."""
        task_ids = [task_id for task_id in self.changed_task_ids() if not active_task(self.project, task_id)]
        return list(filter(None, map(self.deployed, task_ids)))

    @cached_property
    def mirror(self) -> Mirror:
        """The folder with the base's files. Raises Fault where the clone lacks them."""
        with self._reading():
            return Mirror(self.repository, self._routes, self.changed, self._new_folder())

    @cached_property
    def old(self) -> Project:
        """The project as the base has it."""
        return _OldProject(self, self.mirror.mirrored_path(self._routes))

    def deployed(self, task_id: str) -> TaskFiles | None:
        """Return the task as production runs it, or None if production does not run it."""
        return active_task(self.old, task_id)

    @cached_property
    def _edited(self) -> set[Path]:
        texts = {}
        for path, old in self.changed.items():
            if old and not old.is_link and path.suffix in (".sql", ".yaml") and path.name not in _TEST_FILES:
                texts[path] = old
        try:
            contents = self.repository.contents(texts.values())
        except NoBase:  # the items say that the base cannot be read
            return set(self.changed)
        return set(self.changed) - {path for path, old in texts.items() if says_the_same(path, contents[old.blob])}

    @cached_property
    def _edited_folders(self) -> set[Path]:
        return {path.parent for path in self._edited if path.suffix == ".sql"}

    @cached_property
    def _added_meanwhile(self) -> dict[Path, dict[str, str]]:
        added = {path: new for path, old, new in self._changes_on_branch if new and not old and path.suffix == ".sql"}
        with self._reading():
            contents = self.repository.contents(added.values())
        texts: dict[Path, dict[str, str]] = {}
        for path, file in added.items():
            texts.setdefault(path.parent, {})[path.name] = contents[file.blob].decode("utf-8-sig", "replace")
        return texts

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (NoBase, OSError) as error:
            where = Position(str(self.project.routes))
            raise Fault(where, f"the base cannot be read: {error}", "or pass --haulwork-base=none") from None


class _OldProject(Project):
    """The project as the base has it. A task that has not changed is not read a second time."""

    def __init__(self, base: Base, routes: Path) -> None:
        super().__init__(routes)
        self._base = base
        self.setup = base.project.setup  # a DBA does that before the change is deployed
        if base.has_changed(Path(base.project.changes.content.file)):
            self.sql_files = [file for file in self.sql_files if not base.mirror.is_outside(file.path)]

    def _read(self, task_id: str) -> TaskFiles:
        base = self._base
        route = base.project.routes / TaskId.parse(task_id).route / "route.yaml"
        if task_id in base.mirror.unchanged_tasks and not base.has_changed(route):
            return replace(base.project.files(task_id), project=self)
        return super()._read(task_id)


def active_task(project: Project, task_id: str) -> TaskFiles | None:
    if project.has_task(task_id) and project.files(task_id).task.is_active:
        return project.files(task_id)
    return None


class Downstream:
    """The tasks for which `is_source` holds, and all that depend on them.

    Only the tasks that are asked about and their dependencies are read, each once.
    """

    def __init__(self, is_source: Callable[[str], bool], parents_of: Callable[[str], Iterable[str]]) -> None:
        self._is_source = is_source
        self._parents_of = parents_of
        self._known: dict[str, bool] = {}

    def includes(self, task_id: str) -> bool:
        """Return whether the task is a source, or depends on one at any distance."""
        if task_id not in self._known:
            self._decide(task_id)
        return self._known[task_id]

    def _decide(self, task_id: str) -> None:
        children: dict[str, list[str]] = {task_id: []}
        included = []
        waiting = [task_id]
        while waiting:
            current = waiting.pop()
            if self._known.get(current) or (current not in self._known and self._is_source(current)):
                included.append(current)
            elif current not in self._known:
                for parent in self._parents_of(current):
                    if parent not in children:
                        waiting.append(parent)
                    children.setdefault(parent, []).append(current)
        self._known |= dict.fromkeys(children, False)
        while included:
            current = included.pop()
            self._known[current] = True
            included += children.pop(current, [])
