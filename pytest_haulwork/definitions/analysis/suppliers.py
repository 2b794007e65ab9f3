"""Which task's requests bring the replies that a task loads: its own, or another task's."""

from collections.abc import Sequence

from msgspec import Struct

from pytest_haulwork.definitions.actions import Action, FileCopy, JsonLoad, Place
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.restapi import RestApi


class Supplier(Struct, frozen=True):
    """A task that sends requests, with the json actions of one task that load their replies."""

    files: TaskFiles
    fetches_by_load: dict[JsonLoad, list[RestApi]]

    def loads_of(self, fetch: RestApi) -> list[JsonLoad]:
        return [load for load, fetches in self.fetches_by_load.items() if fetch in fetches]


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
