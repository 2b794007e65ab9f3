"""From a checked haulwork.yaml to its model."""

from collections.abc import Callable
from pathlib import Path

from pytest_haulwork.definitions.actions.base import Action, Surroundings
from pytest_haulwork.definitions.actions.filecopy import read_filecopy
from pytest_haulwork.definitions.actions.jsonload import read_json_load
from pytest_haulwork.definitions.actions.restapi import read_restapi
from pytest_haulwork.definitions.actions.runsql import read_runsql
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.definitions.yamlfile import Map

_READERS: dict[str, Callable[[int, Map, Surroundings], Action]] = {
    "restapi": read_restapi,
    "json": read_json_load,
    "runsql": read_runsql,
    "filecopy": read_filecopy,
}


def build_task(task_id: str, folder: Path, source: Map, route: Map) -> Task:
    around = Surroundings(task_id, folder, route)
    listed = enumerate(source.get("actions") or [], 1)
    actions = tuple(_action(number, action, around) for number, action in listed if action is not None)
    runner = "haulwork" if route.get("runner") == "haulwork" else "dapu"
    depends = tuple(name.lower() for name, _ in source.entries("depends"))
    return Task(task_id, folder, runner, actions, depends, source)


def _action(number: int, source: Map, around: Surroundings) -> Action:
    name = source.get("do", "")
    if name in _READERS:
        return _READERS[name](number, source, around)
    return Action(number, name, source)
