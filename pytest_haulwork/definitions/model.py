"""A task's definition. Each part keeps the mapping it was read from, which knows its lines."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec import Struct

from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Position
from pytest_haulwork.definitions.coltypes import ColumnType, sql_name
from pytest_haulwork.definitions.yamlfile import Map

DEFINITION_FILE = "haulwork.yaml"
TEST_FILE = "haulwork.test.yaml"
RECORDING_FILE = "haulwork.recorded.yaml"


class Setting(Struct, frozen=True):
    """A value that may hold templates and variables."""

    key: str
    value: Any
    where: Position
    any_case: bool = False  # whether a lower-case %name% is a variable here
    jinja: bool = True

    def texts(self) -> Iterator[tuple[str, str, Position]]:
        """Each text inside the value, with its nearest key and its line."""
        pending = [(self.key, self.value, self.where)]
        while pending:
            key, value, where = pending.pop()
            if isinstance(value, str):
                yield key, value, where
            elif isinstance(value, Map):
                pending += [(name, item, value.at(name)) for name, item in reversed(value.items())]
            elif isinstance(value, list):
                pending += [(key, item, where) for item in reversed(value)]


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


class RequestSpec(Struct, frozen=True):
    """An `api_source` or a login, merged with its alias."""

    api: str
    method: str
    url: Setting
    path: Setting
    params: Setting
    headers: tuple[Setting, ...]
    body: Setting
    timeout: tuple[float, float]
    retry: int
    source: Map
    alias: Map

    @property
    def where(self) -> Position:
        return self.path.where

    @property
    def settings(self) -> tuple[Setting, ...]:
        return self.url, self.path, self.params, *self.headers, self.body

    @property
    def content_type(self) -> str:
        header = next((header for header in self.headers if header.key.lower() == "content-type"), None)
        return jsontext.as_text(header.value).lower() if header else ""


class Auth(Struct, frozen=True):
    method: str
    source: Map
    login: RequestSpec | None = None

    @property
    def settings(self) -> tuple[Setting, ...]:
        keys = {
            "none": (),
            "basic": ("username", "password"),
            "bearer": ("token",),
            "api_key": ("name", "value"),
            "oauth2": ("token_url", "client_id", "client_secret", "scope"),
            "session": (),
        }.get(self.method, tuple(self.source))
        source = self.source
        return tuple(Setting(key, source[key], source.at(key), True, False) for key in keys if key in source)


class Repeat(Struct, frozen=True):
    params: dict[str, Any]
    where: Position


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


class RestApi(Action, frozen=True):
    request: RequestSpec
    auth: Auth
    records_path: str | None
    pagination: Map | None
    concurrency: int
    openapi: Map | None
    repeated: bool
    repeats: tuple[Repeat, ...]
    repeat_sql: SqlFile | None
    mapping: dict[str, int]
    output: Pointer | None  # the reply's file, or the index of a repeat
    override: bool
    continue_on_error: bool

    @property
    def validation(self) -> str:
        """What a mismatch with the OpenAPI document does: warn, error or off."""
        if not (self.openapi and self.openapi.keys() & {"file", "url"}):
            return "off"
        return self.openapi.get("validation", "warn") or "off"  # YAML 1.1 reads off as false

    @property
    def settings(self) -> tuple[Setting, ...]:
        login = self.auth.login.settings if self.auth.login else ()
        return *self.request.settings, *self.auth.settings, *login


class Column(Struct, frozen=True):
    name: str
    origin: str
    data: Any
    type: ColumnType
    source: Map

    @property
    def where(self) -> Position:
        return self.source.at("name")

    @property
    def path(self) -> str | None:
        return None if self.origin == "const" else self.data


class JsonLoad(Action, frozen=True):
    origin: Pointer | None
    is_index: bool
    extract: str | None
    columns: tuple[Column, ...]
    keys: tuple[str, ...]
    strategy: str

    @property
    def value_columns(self) -> tuple[Column, ...]:
        """The columns that get a value, as opposed to an SQL expression."""
        return tuple(column for column in self.columns if column.type.conversion != "raw")


class RunSql(Action, frozen=True):
    files: tuple[SqlFile, ...]


class FileCopy(Action, frozen=True):
    origin: Pointer | None
    destination: Pointer | None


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
