"""Which actions write and read each pointer, and so which files belong to one run and which are shared.

The action that reads a file may belong to another task than the action that writes it.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import chain
from pathlib import Path

from pytest_haulwork.actions.context import ActionContext
from pytest_haulwork.actions.workspace import Workspace
from pytest_haulwork.core.findings import Fault, short_path
from pytest_haulwork.definitions.actions import Action, FileCopy, JsonLoad
from pytest_haulwork.definitions.project import Project, TaskFiles
from pytest_haulwork.definitions.restapi import RestApi
from pytest_haulwork.definitions.task import DEFINITION_FILE, Task


def work_paths(files: TaskFiles) -> list[str]:
    """Return the paths of the task's work files: replies that the task loads itself, and no other task names."""
    workspace = Workspace(files.project)
    passed: dict[str, set[str]] = {}  # for each file that holds the task's replies, the paths that they have passed
    work: set[str] = set()
    shared: set[str] = set()
    for action in files.task.actions:
        origin = workspace.origin_of(action)
        output = workspace.output_of(action)
        if isinstance(action, RestApi) and output:
            passed[output] = {output}
        elif origin and output:
            passed[output] = {*passed[origin], output} if passed.get(origin) else set()
        elif isinstance(action, JsonLoad) and (paths := passed.pop(origin, None)):
            own = paths - _named_from_outside(files.project)
            work |= own
            if action.is_index and own != paths:  # an index that outlives the run must not list files that do not
                shared |= paths
    return sorted(work - shared)


def shared_folders(files: TaskFiles) -> list[Path]:
    """Return the folders that a run must lock, because another run may use them.

    They are sorted, so that no two runs each hold what the other waits for.
    """
    path_of = Workspace(files.project).path_of
    work = work_paths(files)
    folders = {files.task.folder.resolve()}
    for action in files.task.actions:
        for pointer in action.pointers:
            if (path := path_of(pointer.place)) not in work:
                folders.add(Path(path).parent.resolve())
    return sorted(folders)


def loads_fed_by(context: ActionContext, fetch: RestApi) -> list[JsonLoad]:
    """Return the json actions that load the replies of a request, or copies of them."""
    if fetch.output is None:
        return []
    if own := context.task.loads_of(fetch):
        return own  # which saves opening every task
    workspace = context.workspace
    actions: list[Action] = [action for action in context.task.actions if isinstance(action, FileCopy)]
    for task in _other_tasks(context):
        actions += task.actions
    loads = []
    paths = [workspace.output_of(fetch)]
    for path in paths:
        for reader in (action for action in actions if workspace.origin_of(action) == path):
            if isinstance(reader, JsonLoad):
                loads.append(reader)
            elif (copy := workspace.output_of(reader)) and copy not in paths:
                paths.append(copy)
    return loads


def loader_of(context: ActionContext, path: str) -> tuple[Task, JsonLoad] | None:
    """Return an action that loads the file itself, and so deletes it, with its task."""
    for task in chain([context.task], _other_tasks(context)):
        for load in task.loads:
            if context.workspace.origin_of(load) == path:
                return task, load
    return None


def leaves_a_receipt(context: ActionContext, path: str) -> bool:
    """Whether the task writes the file again after loading it, as with the reply to a closing POST.

    What lies there between runs is then no data.
    """
    was_loaded = False
    is_written = False
    for action in context.task.actions:
        if isinstance(action, JsonLoad) and context.workspace.origin_of(action) == path:
            was_loaded = bool(context.task.fetches_for(action))
            is_written = False
        elif context.workspace.output_of(action) == path:
            is_written = True
    return was_loaded and is_written


def missing_file(context: ActionContext, action: JsonLoad | FileCopy) -> Fault:
    """Return the fault of an action whose `origin` does not exist."""
    assert action.origin
    place = action.origin.place
    path = context.workspace.path_of(place)
    remedy = "write it in an earlier action or task"
    if context.workspace.is_scratch:
        is_own = place.in_task and place.folder == context.task.id
        remedy += f", or list `{place.file if is_own else path}` under the scenario's `files`"
    return Fault(action.origin.where, f"there is no file {short_path(path)}", remedy)


@lru_cache(maxsize=1)
def _named_from_outside(project: Project) -> set[str]:
    """Return the paths that some task names in a folder that is not its own."""
    path_of = Workspace(project).path_of
    paths = set()
    for task_id in project.task_ids:
        if not _may_point_outside(project.folder_of(task_id) / DEFINITION_FILE):
            continue
        for action in project.files(task_id).task.actions:
            for pointer in action.pointers:
                if not (pointer.place.in_task and pointer.place.folder == task_id):
                    paths.add(path_of(pointer.place))
    return paths


def _may_point_outside(definition: Path) -> bool:
    """Whether a definition's text has `dir` or `fs`, without which no pointer leads out of the task.

    Looking for those is far quicker than parsing every task.
    """
    with suppress(OSError):
        text = definition.read_bytes()
        return b"dir" in text or b"fs" in text
    return False


def _other_tasks(context: ActionContext) -> Iterator[Task]:
    project = context.files.project
    return (project.files(task_id).task for task_id in project.task_ids if task_id != context.task.id)
