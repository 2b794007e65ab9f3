"""The model of a task's haulwork.yaml. Each part keeps the mapping it was read from, which knows its lines."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pytest_haulwork.definitions.actions import (
    Action,
    ActionOwner,
    Excel,
    Export,
    FileCopy,
    History,
    Import,
    JsonLoad,
    Place,
    RunSql,
    Shadow,
    SqlAction,
    SqlFile,
)
from pytest_haulwork.definitions.keys import PARTS_OF_THE_DAY, REPLACEABLE_ACTIONS
from pytest_haulwork.definitions.restapi import RestApi, runner_of
from pytest_haulwork.definitions.schemacheck.validation import check_action
from pytest_haulwork.definitions.sqlnames import sql_name
from pytest_haulwork.definitions.window import Windowing
from pytest_haulwork.definitions.yamlfile import Map

DEFINITION_FILE = "haulwork.yaml"
TEST_FILE = "haulwork.test.yaml"
RECORDING_FILE = "haulwork.recorded.yaml"

_MODELS: dict[str, Callable[[int, Map, ActionOwner], Action]] = {
    "restapi": RestApi,
    "json": JsonLoad,
    "runsql": RunSql,
    "filecopy": FileCopy,
    "shadow": Shadow,
    "history": History,
    "export": Export,
    "excel": Excel,
}

USUAL_PAUSE = "23 hours"

_WORDS_FOR_TRUE = ("true", "t", "yes", "y", "jah", "j", "on")


class Schedule:
    """A task's `run`, which says when dapu starts it. What it does not state has dapu's default."""

    def __init__(self, definition: Map) -> None:
        source = definition.child("run")
        self.source = source
        self.keep_pause: Any = source.get("keep_pause", USUAL_PAUSE)  # as YAML gave it
        self.priority: int = source.get("priority", 3)
        by_default = "depends" not in definition  # the key alone counts, even with no value
        self.parts_of_the_day = tuple(part for part in PARTS_OF_THE_DAY if _is_true(source.get(part, by_default)))


def _is_true(flag: Any) -> bool:
    if isinstance(flag, str):
        return flag.strip().lower() in _WORDS_FOR_TRUE
    return bool(flag)


class Task:
    """The model of one checked haulwork.yaml, given its route's checked route.yaml."""

    def __init__(self, task_id: str, folder: Path, source: Map, route: Map) -> None:
        self.id = task_id
        self.folder = folder
        self.source = source
        self.where = source.at("actions")
        self.route = task_id.partition(".")[0]
        self.schema = folder.parent.name
        self.table = folder.name
        self.table_name = f"{self.schema}.{self.table}"

        self.runner = runner_of(route)
        self.is_under_dapu = self.runner == "dapu"
        self.status: Any = source.get("status", "active")  # as YAML gave it
        self.is_active = bool(self.status == "active")
        self.is_built = self.status in ("active", "old")  # an old task no longer runs, but keeps its table
        self.depends: tuple[str, ...] = tuple(name.lower() for name, _ in source.entries("depends"))
        self.schedule = Schedule(source)
        self.windowing = Windowing(source)
        self.last_version: int | None = source.get("upgrade")  # the last ver/ number to apply
        # The ver/ number that dapu starts after at each change, in place of the one that it has recorded.
        self.upgrade_after: int | None = source.get("upgrade_after")

        owner = ActionOwner(task_id, folder, route)
        listed = enumerate(source.get("actions") or [], 1)
        self.actions = tuple(_read_action(number, action, owner) for number, action in listed if action is not None)
        self.fetches = [action for action in self.actions if isinstance(action, RestApi)]
        self.loads = [action for action in self.actions if isinstance(action, JsonLoad)]
        self.sql_actions = [action for action in self.actions if isinstance(action, SqlAction)]
        self.imports = [action for action in self.actions if isinstance(action, Import)]
        self.makes_table = any(isinstance(action, Shadow) for action in self.actions)  # so it needs no ver/ file

    @property
    def constraint(self) -> str:
        """The name of the unique constraint that dapu merges on."""
        return sql_name(f"ak_{self.table}_4_uniq")

    @property
    def sql_files(self) -> list[SqlFile]:
        """The files that the actions run in the warehouse."""
        queries = [fetch.repeat_sql for fetch in self.fetches if fetch.repeat_sql]
        return queries + [file for action in self.sql_actions for file in action.files]

    @property
    def loaded_columns(self) -> list[str]:
        """The columns that json actions fill with a value, and not with an SQL expression."""
        return list(dict.fromkeys(column.name for load in self.loads for column in load.value_columns))

    @property
    def keys(self) -> list[str]:
        """The `pkcols` of all json actions."""
        return [name for load in self.loads for name in load.keys]

    def place_of(self, name: str) -> Place:
        """Return where a scenario's `files` puts the file of this name."""
        if os.path.isabs(name):
            return Place(False, *os.path.split(name))
        return Place(True, self.id, os.path.normpath(name))

    def fetches_for(self, load: JsonLoad) -> list[RestApi]:
        """Return the restapi actions whose replies a json action loads, also through copies."""
        held: dict[Place, list[RestApi]] = {}
        for action in self.actions[: self.actions.index(load)]:
            if isinstance(action, RestApi) and action.output:
                appends = action.repeated and not action.override
                earlier = held.get(action.output.place, []) if appends else []
                held[action.output.place] = [*earlier, action]
            elif isinstance(action, FileCopy) and action.origin and action.output:
                held[action.output.place] = held.get(action.origin.place, [])
            elif isinstance(action, JsonLoad) and action.origin:
                held.pop(action.origin.place, None)
        return held.get(load.origin.place, []) if load.origin else []

    def loads_of(self, fetch: RestApi) -> list[JsonLoad]:
        """Return the json actions that load a restapi action's replies."""
        return [load for load in self.loads if fetch in self.fetches_for(load)]


def _read_action(number: int, source: Map, owner: ActionOwner) -> Action:
    name = source.get("do", "")
    if name in REPLACEABLE_ACTIONS:
        action = _MODELS[name](number, check_action(source).content, owner)
        action.source = source  # a plugin that replaces it gets every key
        return action
    return _MODELS[name](number, source, owner) if name in _MODELS else Action(number, source)
