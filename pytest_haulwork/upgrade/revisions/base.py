"""A project's base: the project as it was, and which tasks differ from it."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from pytest_haulwork.core.findings import Fault, Position
from pytest_haulwork.definitions.project import Project, TaskFiles
from pytest_haulwork.definitions.task import DEFINITION_FILE
from pytest_haulwork.rules.sqlfiles import files_of
from pytest_haulwork.upgrade.revisions.branch import find_revision
from pytest_haulwork.upgrade.revisions.downstream import Downstream
from pytest_haulwork.upgrade.revisions.git import NoBase, Repository
from pytest_haulwork.upgrade.revisions.mirror import TASK_DEPTH, Mirror
from pytest_haulwork.upgrade.revisions.places import Places


class Change(Struct, frozen=True):
    """One thing that readers of the warehouse will see."""

    subject: str  # a table's name, or a task's id
    text: str
    ends_subject: bool = False  # nothing has that name any more

    def __str__(self) -> str:
        return f"{self.subject}: {self.text}"


class Base:
    """Raises NoBase where there is none."""

    def __init__(self, project: Project, ref: str, new_folder: Callable[[], Path]) -> None:
        self.project = project
        self.places = Places()
        self._routes = self.places.real(project.routes)
        self._new_folder = new_folder
        self.repository = Repository(self._routes)
        self.revision = find_revision(self.repository, ref)
        root = self._routes.parent
        # A file that git ignores still counts here: the tests read it, and the base does not have it.
        self.changed = self.repository.differences(
            self.revision.commit, root, [self._routes, root / "ver"], with_ignored=True
        )
        self._changed_folders = {folder for path in self.changed for folder in path.parents}
        self._affected = Downstream(self._differs, project.depends)
        self.changes_to_tables: list[Change] = []  # known once the upgrade has been tried

    def is_affected(self, task_id: str) -> bool:
        """Whether the definition, route or SQL differs, of this task or of one that it depends on."""
        return bool(self.changed) and self._affected.includes(task_id)

    @cached_property
    def project_sql_differs(self) -> bool:
        project = self.project
        paths = [Path(project.changes.content.file), *(file.path for file in project.sql_files)]
        return bool(self.changed) and any(map(self.has_changed, paths))

    def versions_differ(self, files: TaskFiles) -> bool:
        """Whether anything differs that decides which ver/ files production has applied."""
        if not self.changed:
            return False
        folder = files.task.folder
        paths = [folder, folder / "ver", folder / DEFINITION_FILE, *(version.path for version in files.versions)]
        return self.places.real(folder / "ver") in self._changed_folders or any(map(self.has_changed, paths))

    def repeats_versions(self, files: TaskFiles) -> bool:
        """Whenever any file in a task's folder changes, dapu applies the files after `upgrade_after`."""
        task = files.task
        if task.runner != "dapu" or task.upgrade_after is None:
            return False
        has_later_file = any(version.number > task.upgrade_after for version in files.versions)
        return has_later_file and self.places.real(task.folder) in self._changed_folders

    def has_changed(self, path: Path) -> bool:
        return any(place in self.changed for place in self.places.of(path))

    def added_meanwhile(self, folder: Path) -> list[str]:
        """The names that a folder has gained on the branch since the base."""
        return self._added_meanwhile.get(self.places.real(folder), [])

    def changed_task_ids(self) -> list[str]:
        """The tasks whose haulwork.yaml differs, also those that only the base has."""
        folders = [path.parent for path in self.changed if path.name == DEFINITION_FILE]
        names = [folder.relative_to(self._routes).parts for folder in folders if folder.is_relative_to(self._routes)]
        return sorted(".".join(parts) for parts in names if len(parts) == TASK_DEPTH)

    @cached_property
    def retired(self) -> list[TaskFiles]:
        """The tasks that production runs, and that the project has removed, moved or made inactive."""
        task_ids = [task_id for task_id in self.changed_task_ids() if not active_task(self.project, task_id)]
        return list(filter(None, map(self.deployed, task_ids)))

    @cached_property
    def old(self) -> Project:
        """The project as the base has it."""
        return _OldProject(self._mirror.place_of(self._routes), self.project, self._is_as_it_was)

    def deployed(self, task_id: str) -> TaskFiles | None:
        """A task as production runs it, if it does."""
        return active_task(self.old, task_id)

    def as_present(self, text: str) -> str:
        """Text that names the base's files, with the names that they have in the project."""
        return text.replace(str(self._mirror.folder), str(self._mirror.original))

    @cached_property
    def _added_meanwhile(self) -> dict[Path, list[str]]:
        names: dict[Path, list[str]] = {}
        for path in self.repository.added(self.revision.commit, self.revision.tip, self._routes):
            names.setdefault(path.parent, []).append(path.name)
        return names

    @cached_property
    def _mirror(self) -> Mirror:
        mirror = Mirror(self.repository, self._routes, self.changed, self._new_folder())
        try:
            mirror.fill()
        except (NoBase, OSError) as error:
            where = Position(str(self.project.routes))
            raise Fault(where, f"the base cannot be read: {error}", "or pass --haulwork-base=none") from None
        return mirror

    def _is_as_it_was(self, task_id: str) -> bool:
        route = self.project.routes / task_id.partition(".")[0] / "route.yaml"
        return task_id in self._mirror.unchanged_tasks and not self.has_changed(route)

    def _differs(self, task_id: str) -> bool:
        files = self.project.files(task_id)
        if self.project_sql_differs or self.versions_differ(files) or self.repeats_versions(files):
            return True
        sql_paths = [file.path for action in files.task.actions for file in files_of(action)]
        paths = [Path(files.route.content.file), *sql_paths]
        return any(map(self.has_changed, paths))


class _OldProject(Project):
    """A task that has not changed is not read a second time."""

    def __init__(self, routes: Path, present: Project, is_unchanged: Callable[[str], bool]) -> None:
        super().__init__(routes)
        self._present = present
        self._is_unchanged = is_unchanged
        self.setup = present.setup  # a DBA does that before the change is deployed

    def _read(self, task_id: str) -> TaskFiles:
        if self._is_unchanged(task_id):
            return replace(self._present.files(task_id), project=self)
        return super()._read(task_id)


class Bases:
    """The base of each project in a run. `ref` is as for --haulwork-base, and empty to have the branch found."""

    def __init__(self, ref: str, new_folder: Callable[[], Path]) -> None:
        self._ref = ref
        self._new_folder = new_folder
        self.found: dict[Project, Base] = {}
        self.missing: dict[Project, str] = {}  # with the reason

    def of(self, project: Project) -> Base | None:
        if project not in self.found and project not in self.missing:
            try:
                self.found[project] = self._find(project)
            except NoBase as reason:
                self.missing[project] = str(reason)
        return self.found.get(project)

    def _find(self, project: Project) -> Base:
        if self._ref == "none":
            raise NoBase("--haulwork-base is `none`")
        return Base(project, self._ref, self._new_folder)


def active_task(project: Project, task_id: str) -> TaskFiles | None:
    if project.has_task(task_id) and project.files(task_id).task.is_active:
        return project.files(task_id)
    return None
