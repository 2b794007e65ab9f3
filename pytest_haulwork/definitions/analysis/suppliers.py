"""Whose requests bring the replies that a task loads, and who loads the replies that a task gets."""

from collections.abc import Sequence

from msgspec import Struct

from pytest_haulwork.definitions.actions import Action, FileCopy, JsonLoad, Place
from pytest_haulwork.definitions.expressions.paths import PathError, json_path
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.restapi import RestApi


class Supplier(Struct, frozen=True):
    """A task that sends requests, with the json actions of one task that load their replies."""

    files: TaskFiles
    fetches_by_load: dict[JsonLoad, list[RestApi]]

    def loads_of(self, fetch: RestApi) -> list[JsonLoad]:
        return [load for load, fetches in self.fetches_by_load.items() if fetch in fetches]


class Loader(Struct, frozen=True):
    """A task, with those of its json actions that load the replies of one restapi action."""

    files: TaskFiles
    loads: list[JsonLoad]


def loaders_of(files: TaskFiles, fetch: RestApi) -> list[Loader]:
    """Return the task that has a restapi action, and then each other task that loads the action's replies.

    Another task's json actions are left out if they cannot run. What that task hides must still be hidden.
    """
    task = files.task
    loaders = [Loader(files, task.loads_of(fetch))]
    if loaders[0].loads and not any(isinstance(action, FileCopy) for action in task.actions):
        return loaders  # a load uses its file up, so no other definition need be read
    written = [action.output.place for action in task.actions if action.output]
    readers = {task_id for place in written for task_id in files.project.read_places.get(place, [])}
    for other in map(files.project.files, sorted(readers - {task.id})):
        loads = [load for load in other.task.loads if (task.id, fetch) in fetches_feeding(other, load)]
        if loads:
            loaders.append(Loader(other, list(filter(_has_valid_paths, loads)) if other.task.is_active else []))
    return loaders


def _has_valid_paths(load: JsonLoad) -> bool:
    try:
        for path in filter(None, [load.extract, load.deleted, *(column.path for column in load.columns)]):
            json_path(path)
    except PathError:  # its own task fails with that
        return False
    return True


def all_loads_of(files: TaskFiles, fetch: RestApi) -> list[JsonLoad]:
    """Return the json actions of any task that load a restapi action's replies."""
    return [load for loader in loaders_of(files, fetch) for load in loader.loads]


def other_loaders(files: TaskFiles) -> list[TaskFiles]:
    """Return the other tasks that load some of this task's replies."""
    loaders = (loader for fetch in files.task.fetches for loader in loaders_of(files, fetch)[1:])
    return list({loader.files.task.id: loader.files for loader in loaders}.values())


def suppliers_of(files: TaskFiles) -> list[Supplier]:
    """Return the task itself, and then each other task whose replies it loads."""
    by_task: dict[str, dict[JsonLoad, list[RestApi]]] = {}
    for load in files.task.loads:
        for task_id, fetch in fetches_feeding(files, load):
            by_task.setdefault(task_id, {}).setdefault(load, []).append(fetch)
    own = Supplier(files, by_task.pop(files.task.id, {}))
    return [own, *(Supplier(files.project.files(task_id), fetches) for task_id, fetches in by_task.items())]


def fetches_feeding(files: TaskFiles, load: JsonLoad) -> list[tuple[str, RestApi]]:
    """Return the restapi actions whose replies a json action loads, each with the id of its task."""
    task = files.task
    own = [(task.id, fetch) for fetch in task.fetches_for(load)]
    if own or load.origin is None:
        return own
    _, original = copies_into(load.origin.place, task.actions[: task.actions.index(load)])
    return _fetches_of_others(files, original)


def copies_into(place: Place, actions: Sequence[Action]) -> tuple[list[Action], Place]:
    """Return the filecopy actions that lead to a file, and the file that the first of them copies."""
    copies: list[Action] = []
    for action in reversed(actions):
        if isinstance(action, FileCopy) and action.origin and action.output and action.output.place == place:
            copies.append(action)
            place = action.origin.place
    return copies, place


def _fetches_of_others(files: TaskFiles, place: Place) -> list[tuple[str, RestApi]]:
    """Return the other tasks' requests whose reply is saved in a file, or is copied to it."""
    fetches = []
    for task_id in dict(files.project.written_places.get(place, [])):
        task = files.project.files(task_id).task
        _, original = copies_into(place, task.actions)
        for fetch in task.fetches:
            if task_id != files.task.id and task.is_active and fetch.output and fetch.output.place == original:
                fetches.append((task_id, fetch))
    return fetches
