"""From a checked haulwork.yaml to its model."""

from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from pytest_haulwork.definitions.actions.base import Action, Surroundings
from pytest_haulwork.definitions.actions.filecopy import read_filecopy
from pytest_haulwork.definitions.actions.history import read_history
from pytest_haulwork.definitions.actions.imports import read_excel, read_export
from pytest_haulwork.definitions.actions.jsonload import read_json_load
from pytest_haulwork.definitions.actions.restapi import read_restapi, runner_of
from pytest_haulwork.definitions.actions.runsql import read_runsql
from pytest_haulwork.definitions.actions.shadow import read_shadow
from pytest_haulwork.definitions.keys.task import REPLACEABLE_ACTIONS
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.definitions.validation import check_action
from pytest_haulwork.definitions.yamlfile import Map

_READERS: dict[str, Callable[[int, Map, Surroundings], Action]] = {
    "restapi": read_restapi,
    "json": read_json_load,
    "runsql": read_runsql,
    "filecopy": read_filecopy,
    "shadow": read_shadow,
    "history": read_history,
    "export": read_export,
    "excel": read_excel,
}


def build_task(task_id: str, folder: Path, source: Map, route: Map) -> Task:
    around = Surroundings(task_id, folder, route)
    listed = enumerate(source.get("actions") or [], 1)
    return Task(
        id=task_id,
        folder=folder,
        runner=runner_of(route),
        actions=tuple(_action(number, action, around) for number, action in listed if action is not None),
        depends=tuple(name.lower() for name, _ in source.entries("depends")),
        source=source,
    )


def _action(number: int, source: Map, around: Surroundings) -> Action:
    name = source.get("do", "")
    if name in REPLACEABLE_ACTIONS:
        action = _READERS[name](number, check_action(source).content, around)
        return replace(action, source=source)  # a plugin that replaces it gets every key
    if name in _READERS:
        return _READERS[name](number, source, around)
    return Action(number, name, source)
