"""Which of a task's files belong to one run, and which stay at their pointers for others to find."""

from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from pytest_haulwork.actions.workspace import Workspace
from pytest_haulwork.definitions.actions.base import Place
from pytest_haulwork.definitions.actions.filecopy import FileCopy
from pytest_haulwork.definitions.actions.jsonload import JsonLoad
from pytest_haulwork.definitions.actions.restapi import RestApi
from pytest_haulwork.definitions.project import Project, TaskFiles
from pytest_haulwork.definitions.task import DEFINITION_FILE, Task
from pytest_haulwork.rules.flow import pointers_of


def work_paths(files: TaskFiles) -> list[str]:
    """The paths that a reply passes on its way to a load of the same task, where nobody else looks for it."""
    task = files.task
    ways = _ways_to_loads(task)
    if not ways:
        return []
    path_of = Workspace(files.project).path_of
    named = _named_from_outside(files.project)
    work: set[Place] = set()
    shared: set[Place] = set()
    for way, is_index in ways:
        own = {place for place in way if path_of(place) not in named}
        # An index that outlives the run must not list files that do not.
        if is_index and own != way:
            shared |= way
        work |= own
    return sorted(map(path_of, work - shared))


def shared_folders(files: TaskFiles) -> list[Path]:
    """The folders in which a run may meet another. Sorted, so that no two runs each hold what the other waits for."""
    path_of = Workspace(files.project).path_of
    work = work_paths(files)
    folders = {files.task.folder.resolve()}
    for action in files.task.actions:
        for pointer in pointers_of(action):
            if (path := path_of(pointer.place)) not in work:
                folders.add(Path(path).parent.resolve())
    return sorted(folders)


def _ways_to_loads(task: Task) -> list[tuple[set[Place], bool]]:
    """For each load of the task's own replies: the places that they pass, and whether they are in an index."""
    ways = []
    passed: dict[Place, set[Place]] = {}
    for action in task.actions:
        if isinstance(action, RestApi) and action.output:
            passed[action.output.place] = {action.output.place}
        elif isinstance(action, FileCopy) and action.origin and action.destination:
            earlier = passed.get(action.origin.place)
            passed[action.destination.place] = {*earlier, action.destination.place} if earlier else set()
        elif isinstance(action, JsonLoad) and action.origin and (way := passed.pop(action.origin.place, None)):
            ways.append((way, action.is_index))
    return ways


@lru_cache(maxsize=1)
def _named_from_outside(project: Project) -> set[str]:
    """The paths that some task names in a folder that is not its own."""
    path_of = Workspace(project).path_of
    paths = set()
    for task_id in project.task_ids:
        if not _may_point_outside(project.folder_of(task_id) / DEFINITION_FILE):
            continue
        for action in project.files(task_id).task.actions:
            for pointer in pointers_of(action):
                if not (pointer.place.in_task and pointer.place.folder == task_id):
                    paths.add(path_of(pointer.place))
    return paths


def _may_point_outside(definition: Path) -> bool:
    """Only `dir` or `type: fs` leads out of a task, and looking for those is far quicker than parsing every task."""
    with suppress(OSError):
        text = definition.read_bytes()
        return b"dir" in text or b"fs" in text
    return False
