"""Which json actions read a file. They may belong to another task than the action that writes it."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain

from pytest_haulwork.actions.context import ActionContext
from pytest_haulwork.definitions.actions.base import Action
from pytest_haulwork.definitions.actions.filecopy import FileCopy
from pytest_haulwork.definitions.actions.jsonload import JsonLoad
from pytest_haulwork.definitions.actions.restapi import RestApi
from pytest_haulwork.definitions.feeds import Feed, ObjectShape, reply_feeds
from pytest_haulwork.definitions.paths import PathError


def loads_fed_by(context: ActionContext, fetch: RestApi) -> list[JsonLoad]:
    if fetch.output is None:
        return []
    if own := context.task.loads_of(fetch):
        return own  # which saves opening every task
    path = context.workspace.path_of(fetch.output.place)
    own_copies = [action for action in context.task.actions if isinstance(action, FileCopy)]
    return _loads_among(context, [*own_copies, *_actions_of_other_tasks(context)], path)


def is_loaded_in_place(context: ActionContext, path: str) -> bool:
    """Whether some action loads the file itself, and so deletes it."""
    actions = chain(context.task.actions, _actions_of_other_tasks(context))
    return any(isinstance(reader, JsonLoad) for reader in _readers(context, actions, path))


def feeds_of_object(context: ActionContext, fetch: RestApi) -> list[Feed]:
    """What is read from a reply that is an object."""
    with suppress(PathError):  # the gate of the other task reports it
        return reply_feeds(fetch, loads_fed_by(context, fetch), ObjectShape())
    return []


def _actions_of_other_tasks(context: ActionContext) -> Iterator[Action]:
    project = context.files.project
    for task_id in project.task_ids:
        if task_id != context.task.id:
            yield from project.files(task_id).task.actions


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
