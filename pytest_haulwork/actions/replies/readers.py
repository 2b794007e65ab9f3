"""Which json actions read a file. They may belong to another task than the action that writes it."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from pytest_haulwork.actions.context import ActionContext
from pytest_haulwork.definitions.actions.base import Action
from pytest_haulwork.definitions.actions.filecopy import FileCopy
from pytest_haulwork.definitions.actions.jsonload import JsonLoad
from pytest_haulwork.definitions.actions.restapi import RestApi
from pytest_haulwork.definitions.task import Task


def loads_fed_by(context: ActionContext, fetch: RestApi) -> list[JsonLoad]:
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
    """An action that loads the file itself, and so deletes it, with its task."""
    for task in chain([context.task], _other_tasks(context)):
        for reader in _readers(context, task.actions, path):
            if isinstance(reader, JsonLoad):
                return task, reader
    return None


def leaves_a_receipt(context: ActionContext, path: str) -> bool:
    """Whether the task writes the file again after loading it, so that what lies there between runs is no data."""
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
    pointer = None
    if isinstance(action, RestApi):
        pointer = action.output
    elif isinstance(action, FileCopy):
        pointer = action.destination
    return context.workspace.path_of(pointer.place) if pointer else None


def _other_tasks(context: ActionContext) -> Iterator[Task]:
    project = context.files.project
    for task_id in project.task_ids:
        if task_id != context.task.id:
            yield project.files(task_id).task


def _loads_among(context: ActionContext, actions: Sequence[Action], path: str) -> list[JsonLoad]:
    """Also those that load a copy."""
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
