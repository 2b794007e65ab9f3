"""Which actions write and read each pointer, and so which files belong to one run and which are shared.

The action that reads a file may belong to another task than the action that writes it.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain
from pathlib import Path

from pytest_haulwork.actions.context import ActionContext
from pytest_haulwork.actions.workspace import Workspace
from pytest_haulwork.core.findings import Fault, short_path
from pytest_haulwork.definitions.actions import Action, FileCopy, JsonLoad, Place, Pointer
from pytest_haulwork.definitions.project import Project, TaskFiles
from pytest_haulwork.definitions.restapi import RestApi
from pytest_haulwork.definitions.task import DEFINITION_FILE, Task
from pytest_haulwork.rules.flow import pointers_of


def work_paths(files: TaskFiles) -> list[str]:
    """Return the paths of the task's work files: replies that the task loads itself, and no other task names."""
    task = files.task
    chains = _places_before_loads(task)
    if not chains:
        return []
    path_of = Workspace(files.project).path_of
    named = _named_from_outside(files.project)
    work: set[Place] = set()
    shared: set[Place] = set()
    for places, is_index in chains:
        own = {place for place in places if path_of(place) not in named}
        # An index that outlives the run must not list files that do not.
        if is_index and own != places:
            shared |= places
        work |= own
    return sorted(map(path_of, work - shared))


def shared_folders(files: TaskFiles) -> list[Path]:
    """Return the folders that a run must lock, because another run may use them.

    They are sorted, so that no two runs each hold what the other waits for.
    """
    path_of = Workspace(files.project).path_of
    work = work_paths(files)
    folders = {files.task.folder.resolve()}
    for action in files.task.actions:
        for pointer in pointers_of(action):
            if (path := path_of(pointer.place)) not in work:
                folders.add(Path(path).parent.resolve())
    return sorted(folders)


def loads_fed_by(context: ActionContext, fetch: RestApi) -> list[JsonLoad]:
    """Return the json actions that load the replies of a request, or copies of them."""
    if fetch.output is None:
        return []
    if own := context.task.loads_of(fetch):
        return own  # which saves opening every task
    path = context.workspace.path_of(fetch.output.place)
    actions: list[Action] = [action for action in context.task.actions if isinstance(action, FileCopy)]
    for task in _other_tasks(context):
        actions += task.actions
    return _loads_among(context, actions, path)


def loader_of(context: ActionContext, path: str) -> tuple[Task, JsonLoad] | None:
    """Return an action that loads the file itself, and so deletes it, with its task."""
    for task in chain([context.task], _other_tasks(context)):
        for reader in _readers(context, task.actions, path):
            if isinstance(reader, JsonLoad):
                return task, reader
    return None


def leaves_a_receipt(context: ActionContext, path: str) -> bool:
    """Whether the task writes the file again after loading it, as with the reply to a closing POST.

    What lies there between runs is then no data.
    """
    was_loaded = False
    is_written = False
    for action in context.task.actions:
        if isinstance(action, JsonLoad) and any(_readers(context, [action], path)):
            was_loaded = bool(context.task.fetches_for(action))
            is_written = False
        elif written_path(context, action) == path:
            is_written = True
    return was_loaded and is_written


def written_path(context: ActionContext, action: Action) -> str | None:
    """Return the path of the file that an action writes, if it writes one."""
    pointer = None
    if isinstance(action, RestApi):
        pointer = action.output
    elif isinstance(action, FileCopy):
        pointer = action.destination
    return context.workspace.path_of(pointer.place) if pointer else None


def missing_file(context: ActionContext, origin: Pointer) -> Fault:
    """Return the fault of an action whose `origin` does not exist."""
    path = context.workspace.path_of(origin.place)
    remedy = "write it in an earlier action or task"
    if context.workspace.is_scratch:
        is_own = origin.place.in_task and origin.place.folder == context.task.id
        remedy += f", or list `{origin.place.file if is_own else path}` under the scenario's `files`"
    return Fault(origin.where, f"there is no file {short_path(path)}", remedy)


def _places_before_loads(task: Task) -> list[tuple[set[Place], bool]]:
    """Return, for each load of the task's own replies, the places that they pass and whether it reads an index."""
    chains = []
    passed: dict[Place, set[Place]] = {}
    for action in task.actions:
        if isinstance(action, RestApi) and action.output:
            passed[action.output.place] = {action.output.place}
        elif isinstance(action, FileCopy) and action.origin and action.destination:
            earlier = passed.get(action.origin.place)
            passed[action.destination.place] = {*earlier, action.destination.place} if earlier else set()
        elif isinstance(action, JsonLoad) and action.origin and (places := passed.pop(action.origin.place, None)):
            chains.append((places, action.is_index))
    return chains


@lru_cache(maxsize=1)
def _named_from_outside(project: Project) -> set[str]:
    """Return the paths that some task names in a folder that is not its own."""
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
    """Whether a definition's text has `dir` or `fs`, without which no pointer leads out of the task.

    Looking for those is far quicker than parsing every task.
    """
    with suppress(OSError):
        text = definition.read_bytes()
        return b"dir" in text or b"fs" in text
    return False


def _other_tasks(context: ActionContext) -> Iterator[Task]:
    project = context.files.project
    for task_id in project.task_ids:
        if task_id != context.task.id:
            yield project.files(task_id).task


def _loads_among(context: ActionContext, actions: Sequence[Action], path: str) -> list[JsonLoad]:
    """Return those of the actions that load the file, or a copy of it."""
    loads = []
    paths = [path]
    for current in paths:
        for action in _readers(context, actions, current):
            if isinstance(action, JsonLoad):
                loads.append(action)
            elif action.destination:
                copy = context.workspace.path_of(action.destination.place)
                if copy not in paths:
                    paths.append(copy)
    return loads


def _readers(context: ActionContext, actions: Iterable[Action], path: str) -> Iterator[JsonLoad | FileCopy]:
    for action in actions:
        if isinstance(action, JsonLoad | FileCopy) and action.origin:
            origin = context.workspace.path_of(action.origin.place)
            if origin == path:
                yield action
