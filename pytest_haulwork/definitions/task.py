"""A task's definition. Each part keeps the mapping it was read from, which knows its lines."""

import os
from pathlib import Path
from typing import Any

from msgspec import Struct

from pytest_haulwork.core.findings import Position
from pytest_haulwork.definitions.actions.base import Action, Place, SqlFile
from pytest_haulwork.definitions.actions.filecopy import FileCopy
from pytest_haulwork.definitions.actions.imports import Import
from pytest_haulwork.definitions.actions.jsonload import JsonLoad
from pytest_haulwork.definitions.actions.restapi import RestApi
from pytest_haulwork.definitions.actions.runsql import SqlAction
from pytest_haulwork.definitions.actions.shadow import Shadow
from pytest_haulwork.definitions.coltypes import sql_name
from pytest_haulwork.definitions.schedule import Schedule, read_schedule
from pytest_haulwork.definitions.taskid import TaskId
from pytest_haulwork.definitions.window import Windowing, read_windowing
from pytest_haulwork.definitions.yamlfile import Map

DEFINITION_FILE = "haulwork.yaml"
TEST_FILE = "haulwork.test.yaml"
RECORDING_FILE = "haulwork.recorded.yaml"


class Task(Struct, frozen=True):
    id: str
    folder: Path
    runner: str
    actions: tuple[Action, ...]
    depends: tuple[str, ...]
    source: Map

    @property
    def is_under_dapu(self) -> bool:
        return self.runner == "dapu"

    @property
    def route(self) -> str:
        return TaskId.parse(self.id).route

    @property
    def schema(self) -> str:
        return self.folder.parent.name

    @property
    def table(self) -> str:
        return self.folder.name

    @property
    def table_name(self) -> str:
        return f"{self.schema}.{self.table}"

    @property
    def constraint(self) -> str:
        return sql_name(f"ak_{self.table}_4_uniq")

    @property
    def status(self) -> Any:
        return self.source.get("status", "active")

    @property
    def is_active(self) -> bool:
        return bool(self.status == "active")

    @property
    def schedule(self) -> Schedule:
        return read_schedule(self.source)

    @property
    def windowing(self) -> Windowing:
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
        return self.source.at("actions")

    @property
    def fetches(self) -> list[RestApi]:
        return [action for action in self.actions if isinstance(action, RestApi)]

    @property
    def loads(self) -> list[JsonLoad]:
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
        """The columns whose values follow from the replies."""
        return list(dict.fromkeys(column.name for load in self.loads for column in load.value_columns))

    @property
    def keys(self) -> list[str]:
        return [name for load in self.loads for name in load.keys]

    def place_of(self, name: str) -> Place:
        """Where a scenario's `files` puts a name."""
        if os.path.isabs(name):
            return Place(False, *os.path.split(name))
        return Place(True, self.id, os.path.normpath(name))

    def fetches_for(self, load: JsonLoad) -> list[RestApi]:
        """The restapi actions whose replies a json action loads, also through copies."""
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
        return [load for load in self.loads if fetch in self.fetches_for(load)]
