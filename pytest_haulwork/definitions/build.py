"""From a checked haulwork.yaml to its model. Anything may be missing here, because the gate judges broken files too."""

import os
from pathlib import Path
from typing import Any

from pytest_haulwork.definitions.coltypes import column_type, sql_name
from pytest_haulwork.definitions.model import (
    Action,
    Auth,
    Column,
    FileCopy,
    JsonLoad,
    Place,
    Pointer,
    Repeat,
    RequestSpec,
    RestApi,
    RunSql,
    Setting,
    SqlFile,
    Task,
)
from pytest_haulwork.definitions.yamlfile import Map, empty_map

_AUTH_SYNONYMS = {"public": "none", "token": "bearer", "bearer_token": "bearer"}


def build_task(task_id: str, folder: Path, source: Map, route: Map) -> Task:
    builder = _Builder(task_id, folder, route)
    listed = enumerate(source.get("actions") or [], 1)
    actions = tuple(builder.action(number, action) for number, action in listed if action is not None)
    runner = "haulwork" if route.get("runner") == "haulwork" else "dapu"
    return Task(task_id, folder, runner, actions, tuple(name.lower() for name, _ in source.entries("depends")), source)


def sql_files(source: Map, key: str, folder: Path) -> tuple[SqlFile, ...]:
    return tuple(SqlFile(folder / name, where) for name, where in source.entries(key))


class _Builder:
    def __init__(self, task_id: str, folder: Path, route: Map) -> None:
        self.task_id, self.folder, self.route = task_id, folder, route

    def action(self, number: int, source: Map) -> Action:
        match do := source.get("do", ""):
            case "restapi":
                return self.restapi(number, source)
            case "json":
                return self.json(number, source)
            case "runsql":
                return RunSql(number, do, source, sql_files(source, "file", self.folder))
            case "filecopy":
                origin = self.pointer(source.child("origin"))
                name = os.path.basename(origin.place.file) if origin else None
                return FileCopy(number, do, source, origin, self.pointer(source.child("destination"), name))
        return Action(number, do, source)

    def pointer(self, source: Map, default_file: str | None = None) -> Pointer | None:
        file = source.get("file", default_file)
        if file is None:
            return None
        if source.get("type") == "fs":
            return Pointer(Place(False, source.get("dir", "."), os.path.normpath(file)), source)
        return Pointer(Place(True, source.get("dir", "").lower() or self.task_id, os.path.normpath(file)), source)

    def restapi(self, number: int, source: Map) -> RestApi:
        api_source, repeat_sql, index = map(source.child, ("api_source", "repeat_sql", "repeat_index"))
        request = self.request(api_source.get("api", ""), api_source)
        repeated = "repeat" in source or "repeat_sql" in source
        if repeated:
            output = self.pointer(index, "unprocessed_files.json")
        else:
            output = self.pointer(source.child("single_destination"))
        return RestApi(
            number,
            "restapi",
            source,
            request=request,
            auth=self.auth(request),
            records_path=api_source.get("records_path"),
            pagination=api_source.get("pagination"),
            concurrency=int(api_source.get("concurrency", 1)),
            openapi=_merged_openapi(request.alias, api_source),
            repeated=repeated,
            repeats=tuple(Repeat(item["params"], at) for item, at in source.entries("repeat") if "params" in item),
            repeat_sql=next(iter(sql_files(repeat_sql, "file", self.folder)), None),
            mapping={name: int(place) for name, place in repeat_sql.child("mapping").items()},
            output=output,
            override=index.get("mode") == "override",
            continue_on_error=source.get("continue_on_error", False),
        )

    def request(self, api: str, source: Map, inherits: bool = True) -> RequestSpec:
        alias = self.route.child(api)

        def owner(key: str) -> Map:
            return source if key in source or not (inherits or key == "timeout") else alias

        def setting(key: str, any_case: bool) -> Setting:
            return Setting(key, owner(key).get(key), owner(key).at(key), any_case)

        headers = {
            name.lower(): Setting(name, value, holder.child("headers").at(name), any_case=holder is alias)
            for holder in (alias, source)
            for name, value in holder.child("headers").items()
        }
        return RequestSpec(
            api,
            method=owner("method").get("method", "GET").upper(),
            url=Setting("url", alias.get("url", ""), alias.at("url"), any_case=True, jinja=False),
            path=Setting("path", source.get("path") or "", source.at("path")),
            params=setting("params", any_case=False),
            headers=tuple(header for header in headers.values() if header.value is not None),
            body=setting("body", any_case=True),
            timeout=_timeout(owner("timeout").get("timeout", 30)),
            retry=int(owner("retry").get("retry", 0)),
            source=source,
            alias=alias,
        )

    def auth(self, request: RequestSpec) -> Auth:
        source = request.alias.child("auth")
        method = source.get("method", "public").lower()
        login = None
        if method == "session":
            # The alias's method, params and body describe its data requests, not the login.
            login = self.request(source.child("login").get("api", request.api), source.child("login"), inherits=False)
        return Auth(_AUTH_SYNONYMS.get(method, method), source, login)

    def json(self, number: int, source: Map) -> JsonLoad:
        columns = tuple(
            Column(
                sql_name(col["name"]), col.get("from", ""), col.get("data"), column_type(col.get("type", "text")), col
            )
            for col, _ in source.entries("cols")
            if "name" in col
        )
        return JsonLoad(
            number,
            "json",
            source,
            origin=self.pointer(source.child("origin")),
            is_index=source.child("origin").get("file_is_index", False),
            extract=source.get("extract"),
            columns=columns,
            keys=tuple(dict.fromkeys(sql_name(name) for name, _ in source.entries("pkcols"))),
            strategy=source.get("strategy", "merge"),
        )


def _timeout(value: Any) -> tuple[float, float]:
    if isinstance(value, dict):
        return float(value.get("connect", 10)), float(value.get("read", 50))
    return float(value), float(value)


def _merged_openapi(alias: Map, source: Map) -> Map | None:
    """An action may give only `operation_id` or `validation`, and take the document from its alias."""
    own, inherited = source.child("openapi"), alias.child("openapi")
    if "file" in own or "url" in own or not inherited:
        return own or None
    merged = empty_map(inherited.at())
    merged.update({**inherited, **own})
    merged.lines = inherited.lines
    return merged
