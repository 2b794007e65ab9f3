"""A project's files, each read at most once and only when asked for."""

import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import TypeVar

from msgspec import Struct

from pytest_haulwork.core.findings import Fault
from pytest_haulwork.definitions.actions import Place, SqlFile, sql_files
from pytest_haulwork.definitions.restapi import RestApi
from pytest_haulwork.definitions.schemacheck.validation import CheckedFile, check_file, check_if_present
from pytest_haulwork.definitions.task import DEFINITION_FILE, RECORDING_FILE, TEST_FILE, Task
from pytest_haulwork.definitions.taskid import TaskId
from pytest_haulwork.definitions.testfiles.testfile import Tests
from pytest_haulwork.definitions.yamlfile import Map, load_yaml

Node = TypeVar("Node")

DATABASE_FILES = ("sql.yaml", "profiles.yaml")  # dapu reads the first that has content
FOLDER_FILE = "file.yaml"


class Conf:
    """dapu's settings and profiles in conf/. Profiles hold passwords, so they are read late and never shown."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.file = check_if_present(folder / "conf.yaml", "conf")
        settings = self.file.content  # a value that is missing or invalid gets dapu's default
        self.schema: str = settings.get("DAPU_SCHEMA", "meta").strip()
        self.prefix: str = settings.get("DAPU_PREFIX", "").strip()
        # The file in routes/ that lists the tasks which dapu is to forget.
        self.deletions = str(settings.get("FILENAME_FOR_DELETION", "tasks_to_delete.txt"))

    def meta_table(self, name: str) -> str:
        """Return the full name of one of dapu's own tables, such as `registry`. It is written without quotes."""
        return f"{self.schema}.{self.prefix}{name}"

    @cached_property
    def databases(self) -> Map | None:
        """The profiles of databases, by alias. None where the checkout does not have them."""
        candidates = (_read_profiles(self.folder / name) for name in DATABASE_FILES)
        return next(filter(None, candidates), None)

    @cached_property
    def folders(self) -> Map | None:
        """The profiles of folders with workbooks, by alias. None where the checkout does not have them."""
        return _read_profiles(self.folder / FOLDER_FILE)

    def driver_of(self, alias: str) -> str | None:
        """Return the driver of a database's profile, such as `pg`, or None if it is not known."""
        driver = self.databases.child(alias).get("driver") if self.databases else None
        return driver if isinstance(driver, str) else None


def _read_profiles(path: Path) -> Map | None:
    try:
        profiles = load_yaml(path, as_dapu=True).value
    except Fault:  # it may be absent, encrypted, or a template that a deployment fills
        return None
    return profiles if isinstance(profiles, Map) else None


class Version(Struct, frozen=True, order=True):
    """A file in a task's ver/ folder."""

    number: int
    path: Path


class ServerSpec(Struct, frozen=True):
    """The key `postgres`, which describes production's server. What it does not state is None."""

    version: int | None
    locale: str | None
    source: Map


class TaskFiles(Struct, frozen=True, dict=True):
    """A task with its checked files. The test file and the recording are read on first need."""

    project: "Project"
    task: Task
    definition: CheckedFile
    route: CheckedFile

    @cached_property
    def tests(self) -> Tests:
        recording = self._recording_file.content if self._recording_file else None
        return Tests(self._test_file.content, self.task.folder, recording)

    @property
    def checked(self) -> list[CheckedFile]:
        """Every YAML file that the task depends on."""
        project = self.project
        shared = [project.settings, project.changes, project.agents, project.conf.file]
        files = [self.definition, self.route, self._test_file, *shared]
        return [*files, self._recording_file] if self._recording_file else files

    @cached_property
    def _test_file(self) -> CheckedFile:
        return check_if_present(self.task.folder / TEST_FILE, "test")

    @cached_property
    def _recording_file(self) -> CheckedFile | None:
        path = self.task.folder / RECORDING_FILE
        return check_file(path, "recording") if os.path.exists(path) else None

    @property
    def ignored(self) -> set[str]:
        """The codes of the rules that the task's or the project's `ignore` switches off."""
        holders = (self.tests.source, self.project.settings.content)
        return {code for holder in holders for code, _ in holder.entries("ignore")}

    @property
    def has_schema(self) -> bool:
        """Whether any reply is checked against a `response_schema` or an OpenAPI document."""
        has_document = any(fetch.validation != "off" for fetch in self.task.fetches)
        return bool(self.tests.contract.response_schema) or has_document

    @property
    def versions(self) -> list[Version]:
        """The ver/ files to apply."""
        last = self.task.last_version
        return [version for version in self.project.versions(self.task.id) if last is None or version.number <= last]


class Project:
    """The tasks in a routes/ folder, and the settings and SQL files that they share."""

    def __init__(self, routes: Path) -> None:
        self.routes = routes
        self.root = routes.parent
        self._tasks: dict[str, TaskFiles] = {}
        self._routes: dict[str, CheckedFile] = {}
        self._versions: dict[str, list[Version]] = {}
        self._outside_cycles: set[str] = set()

    def folder_of(self, task_id: str) -> Path:
        """Return the folder that a task with this id has, or would have."""
        return self.routes.joinpath(*task_id.split("."))

    def has_task(self, task_id: str) -> bool:
        """Return whether the text is the id of one of the project's tasks."""
        parts = task_id.split(".")
        is_id = len(parts) == 3 and all(parts) and "/" not in task_id
        return is_id and (task_id in self._tasks or os.path.isfile(self.folder_of(task_id) / DEFINITION_FILE))

    @cached_property
    def task_ids(self) -> list[str]:
        """The ids of all tasks, sorted."""
        folders = [(str(self.routes), "")]
        for _ in range(3):
            folders = [
                (entry.path, f"{prefix}.{entry.name}")
                for folder, prefix in folders
                for entry in os.scandir(folder)
                if entry.is_dir() and "." not in entry.name
            ]
        return sorted(name[1:] for folder, name in folders if os.path.isfile(f"{folder}/{DEFINITION_FILE}"))

    def files(self, task_id: str) -> TaskFiles:
        """Return a task with its files, reading them on the first call."""
        if task_id not in self._tasks:
            self._tasks[task_id] = self._read(task_id)
        return self._tasks[task_id]

    def forget(self, task_id: str) -> None:
        """Drop what was read of a task, because its files have changed."""
        self._tasks.pop(task_id, None)

    def _read(self, task_id: str) -> TaskFiles:
        folder = self.folder_of(task_id)
        route_name = TaskId.parse(task_id).route
        if route_name not in self._routes:
            self._routes[route_name] = check_if_present(self.routes / route_name / "route.yaml", "route")
        route = self._routes[route_name]
        definition = check_file(folder / DEFINITION_FILE, "definition")
        return TaskFiles(self, Task(task_id, folder, definition.content, route.content), definition, route)

    def read_definitions(self) -> None:
        """Read now what building the warehouse will need."""
        for task_id in self.task_ids:
            self.files(task_id)

    @cached_property
    def settings(self) -> CheckedFile:
        """The project's own test file, routes/haulwork.test.yaml."""
        return check_if_present(self.routes / TEST_FILE, "project")

    @cached_property
    def conf(self) -> Conf:
        return Conf(self.root / "conf")

    @cached_property
    def agents(self) -> CheckedFile:
        """The file conf/agents.yaml, which lists the actions that the project adds to dapu."""
        return check_if_present(self.root / "conf" / "agents.yaml", "agents")

    @cached_property
    def changes(self) -> CheckedFile:
        """The file ver/changes.yaml, which lists the project's own SQL files."""
        return check_if_present(self.root / "ver" / "changes.yaml", "changes")

    @cached_property
    def sql_files(self) -> list[SqlFile]:
        """The files that ver/changes.yaml lists, in its order."""
        steps = self.changes.content.entries("files")
        return [SqlFile(self.root / "ver" / step["file"], where) for step, where in steps if "file" in step]

    @cached_property
    def setup(self) -> tuple[SqlFile, ...]:
        """The files of the project's `setup`, which stand for what a DBA did by hand."""
        return sql_files(self.settings.content, "setup", self.routes)

    @cached_property
    def sources(self) -> dict[str, tuple[SqlFile, ...]]:
        """The files that build each source database, by the alias of the routes that read it."""
        listed = self.settings.content.child("sources")
        return {alias: sql_files(listed, alias, self.routes) for alias in listed}

    @cached_property
    def postgres(self) -> ServerSpec:
        stated = self.settings.content.child("postgres")
        version = stated.get("version")
        return ServerSpec(None if version is None else int(version), stated.get("locale"), stated)

    @property
    def has_sql(self) -> bool:
        """Whether there is SQL that belongs to no task."""
        return bool(self.sql_files or self.setup)

    def has_ddl(self, task: Task) -> bool:
        """Return whether ver/ files describe the task's table: its own, or those of another route's task."""
        if self.versions(task.id):
            return True
        loaders = self.tasks_by_table.get((task.schema, task.table), [])
        return any(self.versions(other) and self.files(other).task.is_built for other in loaders)

    def versions(self, task_id: str) -> list[Version]:
        """Return the numbered files in a task's ver/ folder, in their order."""
        if task_id not in self._versions:
            folder = os.path.join(self.routes, *TaskId.parse(task_id), "ver")
            names = os.listdir(folder) if os.path.isdir(folder) else []
            self._versions[task_id] = versions_among(folder, names)
        return self._versions[task_id]

    @cached_property
    def written_places(self) -> dict[Place, list[tuple[str, bool | None]]]:
        """For each file that an action writes: the tasks that do, and whether as an index (None if unknown)."""
        places: dict[Place, list[tuple[str, bool | None]]] = {}
        for task_id in self.task_ids:
            for action in self.files(task_id).task.actions:
                if action.output:
                    is_index = action.repeated if isinstance(action, RestApi) else None
                    places.setdefault(action.output.place, []).append((task_id, is_index))
        return places

    @cached_property
    def read_places(self) -> dict[Place, list[str]]:
        """For each file that an action reads: the tasks that do."""
        places: dict[Place, list[str]] = {}
        for task_id in self.task_ids:
            for action in self.files(task_id).task.actions:
                if action.origin:
                    places.setdefault(action.origin.place, []).append(task_id)
        return places

    def depends(self, task_id: str) -> list[str]:
        """Return the tasks that a task's `depends` names, leaving out those that do not exist."""
        return [other for other in self.files(task_id).task.depends if self.has_task(other)]

    @cached_property
    def active_task_ids(self) -> list[str]:
        return [task_id for task_id in self.task_ids if self.files(task_id).task.is_active]

    @cached_property
    def built_task_ids(self) -> list[str]:
        return [task_id for task_id in self.task_ids if self.files(task_id).task.is_built]

    @cached_property
    def tasks_by_table(self) -> dict[tuple[str, str], list[str]]:
        """The ids of the tasks that load each table, by its schema and name. Several routes may load one table."""
        tasks: dict[tuple[str, str], list[str]] = {}
        for task_id in self.task_ids:
            parts = TaskId.parse(task_id)
            tasks.setdefault((parts.schema, parts.table), []).append(task_id)
        return tasks

    def in_dependency_order(self, task_ids: Iterable[str]) -> list[str]:
        """Sort tasks so that each comes after all that it depends on, and otherwise as given. A cycle is cut."""
        wanted = dict.fromkeys(task_ids)
        return [task_id for task_id in self.with_dependencies(wanted) if task_id in wanted]

    def with_dependencies(self, task_ids: Iterable[str]) -> list[str]:
        """Return these tasks and all that they depend on, in dependency order."""
        return list(depth_first(task_ids, self.depends))

    def cycle_through(self, task_id: str) -> list[str] | None:
        return shortest_cycle(task_id, self.depends, self._outside_cycles)


def depth_first(starts: Iterable[Node], needs: Callable[[Node], list[Node]]) -> Iterator[Node]:
    """Yield the nodes and all that they need, each once and after what it needs. A cycle is cut."""
    seen = set()
    pending = [(node, False) for node in reversed(list(starts))]
    while pending:
        node, is_ready = pending.pop()
        if is_ready:
            yield node
        elif node not in seen:
            seen.add(node)
            pending.append((node, True))
            pending += [(other, False) for other in reversed(needs(node))]


def shortest_cycle(start: Node, needs: Callable[[Node], list[Node]], outside: set[Node]) -> list[Node] | None:
    """Return the shortest way from a node back to itself, or None.

    Nodes that are found to be in no cycle are added to `outside`, so that a long chain is walked only once.
    """
    came_from: dict[Node, Node] = {}
    graph: dict[Node, list[Node]] = {}
    queue = deque([start])
    while queue:
        current = queue.popleft()
        graph[current] = [other for other in needs(current) if other not in outside]
        for other in graph[current]:
            if other == start:
                cycle = [start, current]
                while cycle[-1] != start:
                    cycle.append(came_from[cycle[-1]])
                return cycle[::-1]
            if other not in came_from:
                came_from[other] = current
                queue.append(other)
    try:
        outside.update(TopologicalSorter(graph).static_order())
    except CycleError:
        outside.add(start)
    return None


def versions_among(folder: str | Path, names: Iterable[str]) -> list[Version]:
    """Return the numbered SQL files among the names in a ver/ folder, in their order."""
    numbered = filter(None, (re.fullmatch(r"([0-9]+)(?:[._].*)?\.sql", name) for name in names))
    return sorted(Version(int(name[1]), Path(folder, name[0])) for name in numbered)


def locate_task(folder: Path) -> tuple[Path, str] | None:
    """Return the routes folder and the id of a task in `folder`, or None if no task can lie there."""
    if len(folder.parts) < 5 or any("." in name for name in folder.parts[-3:]):
        return None
    routes = folder.parents[2]
    in_place = routes.name == "routes" or (folder.parents[1] / "route.yaml").exists()
    return (routes, ".".join(folder.parts[-3:])) if in_place else None


def find_routes(start: Path) -> Path | None:
    """Return the routes folder of the project that `start` lies in, or None."""
    return next((folder / "routes" for folder in (start, *start.parents) if (folder / "routes").is_dir()), None)
