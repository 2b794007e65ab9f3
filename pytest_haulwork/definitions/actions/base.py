"""What every action has. Each part keeps the mapping it was read from, which knows its lines."""

import os
from pathlib import Path

from msgspec import Struct

from pytest_haulwork.core.findings import Position
from pytest_haulwork.definitions.yamlfile import Map


class Place(Struct, frozen=True):
    """A file, as a pointer resolves it."""

    in_task: bool
    folder: str  # a task's id, or any folder
    file: str


class Pointer(Struct, frozen=True):
    place: Place
    source: Map

    @property
    def where(self) -> Position:
        return self.source.at("file")


class SqlFile(Struct, frozen=True):
    path: Path
    named_at: Position


class Action(Struct, frozen=True):
    number: int
    do: str
    source: Map

    @property
    def name(self) -> str:
        return f"{self.number}-{self.do}"

    @property
    def where(self) -> Position:
        return self.source.at("do")


class Surroundings(Struct, frozen=True):
    """What an action's keys refer to."""

    task_id: str
    folder: Path
    route: Map

    def pointer(self, source: Map, default_file: str | None = None) -> Pointer | None:
        file = source.get("file", default_file)
        if file is None:
            return None
        file = os.path.normpath(file)
        if source.get("type") == "fs":
            return Pointer(Place(False, source.get("dir", "."), file), source)
        task_id = source.get("dir", "").lower() or self.task_id
        return Pointer(Place(True, task_id, file), source)


def sql_files(source: Map, key: str, folder: Path) -> tuple[SqlFile, ...]:
    return tuple(SqlFile(folder / name, where) for name, where in source.entries(key))
