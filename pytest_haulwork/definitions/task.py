"""The model of a task's haulwork.yaml. Each part keeps the mapping it was read from, which knows its lines."""

import os
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from pytest_haulwork.core.findings import Position
from pytest_haulwork.definitions.actions import (
    Action,
    ActionOwner,
    FileCopy,
    Import,
    JsonLoad,
    Place,
    Shadow,
    SqlAction,
    SqlFile,
    read_excel,
    read_export,
    read_filecopy,
    read_history,
    read_json_load,
    read_runsql,
    read_shadow,
)
from pytest_haulwork.definitions.keys.task import PARTS_OF_THE_DAY, REPLACEABLE_ACTIONS
from pytest_haulwork.definitions.restapi import RestApi, read_restapi, runner_of
from pytest_haulwork.definitions.schemacheck.validation import check_action
from pytest_haulwork.definitions.sqlnames import sql_name
from pytest_haulwork.definitions.taskid import TaskId
from pytest_haulwork.definitions.window import Windowing, read_windowing
from pytest_haulwork.definitions.yamlfile import Map

DEFINITION_FILE = "haulwork.yaml"
TEST_FILE = "haulwork.test.yaml"
RECORDING_FILE = "haulwork.recorded.yaml"

_READERS: dict[str, Callable[[int, Map, ActionOwner], Action]] = {
    "restapi": read_restapi,
    "json": read_json_load,
    "runsql": read_runsql,
    "filecopy": read_filecopy,
    "shadow": read_shadow,
    "history": read_history,
    "export": read_export,
    "excel": read_excel,
}

USUAL_PAUSE = "23 hours"

_WORDS_FOR_TRUE = ("true", "t", "yes", "y", "jah", "j", "on")


class Schedule(Struct, frozen=True):
    """A task's `run`, which says when dapu starts it."""

    keep_pause: Any  # as YAML gave it
    priority: int
    parts_of_the_day: tuple[str, ...]
    source: Map


class Task(Struct, frozen=True, dict=True):
    """The model of one haulwork.yaml."""

    id: str
    folder: Path
    runner: str
    actions: tuple[Action, ...]
    depends: tuple[str, ...]
    source: Map

    @property
    def is_under_dapu(self) -> bool:
        """Whether dapu runs the task's route, and not `haulwork run`."""
        return self.runner == "dapu"

    @property
    def route(self) -> str:
        """The name of the task's route."""
        return TaskId.parse(self.id).route

    @cached_property
    def schema(self) -> str:
        """The schema of the task's table."""
        return self.folder.parent.name

    @property
    def table(self) -> str:
        """The name of the task's table, without its schema."""
        return self.folder.name

    @property
    def table_name(self) -> str:
        """The task's table as `schema.table`."""
        return f"{self.schema}.{self.table}"

    @property
    def constraint(self) -> str:
        """The name of the unique constraint that dapu merges on."""
        return sql_name(f"ak_{self.table}_4_uniq")

    @property
    def status(self) -> Any:
        """The task's `status` as YAML gave it, by default `active`."""
        return self.source.get("status", "active")

    @property
    def is_active(self) -> bool:
        """Whether the task runs. Any status but `active` switches it off."""
        return bool(self.status == "active")

    @property
    def schedule(self) -> Schedule:
        """The task's `run`."""
        return _read_schedule(self.source)

    @property
    def windowing(self) -> Windowing:
        """The task's `window`."""
        return read_windowing(self.source)

    @property
    def last_version(self) -> int | None:
        """The last ver/ number to apply, where `upgrade` gives one."""
        return self.source.get("upgrade")

    @property
    def upgrade_after(self) -> int | None:
        """The ver/ number that dapu starts after at each change, in place of the one that it has recorded."""
        return self.source.get("upgrade_after")

    @property
    def where(self) -> Position:
        """The line of the task's `actions`."""
        return self.source.at("actions")

    @cached_property
    def fetches(self) -> list[RestApi]:
        """The restapi actions."""
        return [action for action in self.actions if isinstance(action, RestApi)]

    @cached_property
    def loads(self) -> list[JsonLoad]:
        """The json actions."""
        return [action for action in self.actions if isinstance(action, JsonLoad)]

    @property
    def sql_actions(self) -> list[SqlAction]:
        """The runsql, shadow and history actions."""
        return [action for action in self.actions if isinstance(action, SqlAction)]

    @property
    def imports(self) -> list[Import]:
        """The export and excel actions."""
        return [action for action in self.actions if isinstance(action, Import)]

    @property
    def sql_files(self) -> list[SqlFile]:
        """The files that the actions run in the warehouse."""
        queries = [fetch.repeat_sql for fetch in self.fetches if fetch.repeat_sql]
        return queries + [file for action in self.sql_actions for file in action.files]

    @property
    def makes_table(self) -> bool:
        """Whether an action creates the table, so that it needs no ver/ file."""
        return any(isinstance(action, Shadow) for action in self.actions)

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
            elif isinstance(action, FileCopy) and action.origin and action.destination:
                held[action.destination.place] = held.get(action.origin.place, [])
            elif isinstance(action, JsonLoad) and action.origin:
                held.pop(action.origin.place, None)
        return held.get(load.origin.place, []) if load.origin else []

    def loads_of(self, fetch: RestApi) -> list[JsonLoad]:
        """Return the json actions that load a restapi action's replies."""
        return [load for load in self.loads if fetch in self.fetches_for(load)]


def build_task(task_id: str, folder: Path, source: Map, route: Map) -> Task:
    """Return the model of a checked haulwork.yaml, given its route's checked route.yaml."""
    owner = ActionOwner(task_id, folder, route)
    listed = enumerate(source.get("actions") or [], 1)
    return Task(
        id=task_id,
        folder=folder,
        runner=runner_of(route),
        actions=tuple(_read_action(number, action, owner) for number, action in listed if action is not None),
        depends=tuple(name.lower() for name, _ in source.entries("depends")),
        source=source,
    )


def _read_action(number: int, source: Map, owner: ActionOwner) -> Action:
    name = source.get("do", "")
    if name in REPLACEABLE_ACTIONS:
        action = _READERS[name](number, check_action(source).content, owner)
        return replace(action, source=source)  # a plugin that replaces it gets every key
    if name in _READERS:
        return _READERS[name](number, source, owner)
    return Action(number, name, source)


def _read_schedule(definition: Map) -> Schedule:
    """Return a definition's `run`, with dapu's defaults for what it does not state."""
    source = definition.child("run")
    by_default = "depends" not in definition  # the key alone counts, even with no value
    return Schedule(
        keep_pause=source.get("keep_pause", USUAL_PAUSE),
        priority=source.get("priority", 3),
        parts_of_the_day=tuple(part for part in PARTS_OF_THE_DAY if _is_true(source.get(part, by_default))),
        source=source,
    )


def _is_true(flag: Any) -> bool:
    if isinstance(flag, str):
        return flag.strip().lower() in _WORDS_FOR_TRUE
    return bool(flag)
