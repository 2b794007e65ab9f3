"""A task's definition. Each part keeps the mapping it was read from, which knows its lines."""

import os
from pathlib import Path
from typing import Any

from msgspec import Struct

from pytest_haulwork.core.findings import Position
from pytest_haulwork.definitions.actions.base import Action, Place
from pytest_haulwork.definitions.actions.filecopy import FileCopy
from pytest_haulwork.definitions.actions.jsonload import JsonLoad
from pytest_haulwork.definitions.actions.restapi import RestApi
from pytest_haulwork.definitions.coltypes import sql_name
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
    def where(self) -> Position:
        return self.source.at("actions")

    @property
    def fetches(self) -> list[RestApi]:
        return [action for action in self.actions if isinstance(action, RestApi)]

    @property
    def loads(self) -> list[JsonLoad]:
        return [action for action in self.actions if isinstance(action, JsonLoad)]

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
                earlier = held.get(action.output.place, []) if action.repeated and not action.override else []
                held[action.output.place] = [*earlier, action]
            elif isinstance(action, FileCopy) and action.origin and action.destination:
                held[action.destination.place] = held.get(action.origin.place, [])
            elif isinstance(action, JsonLoad) and action.origin:
                held.pop(action.origin.place, None)
        return held.get(load.origin.place, []) if load.origin else []

    def loads_of(self, fetch: RestApi) -> list[JsonLoad]:
        return [load for load in self.loads if fetch in self.fetches_for(load)]
