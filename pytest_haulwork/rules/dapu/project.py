"""Rules for what dapu reads before a task: the project's ver/, route.yaml, and the list of deletions."""

import os
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from msgspec.structs import replace

from pytest_haulwork.core import sqltext
from pytest_haulwork.core.findings import Fault, Finding, Position, listing, short_path, suggest
from pytest_haulwork.core.textfiles import read_text
from pytest_haulwork.definitions.actions import Excel
from pytest_haulwork.definitions.project import Project, TaskFiles
from pytest_haulwork.definitions.schemacheck.validation import CheckedFile
from pytest_haulwork.definitions.yamlfile import Map, YamlPath
from pytest_haulwork.rules.codes import rule
from pytest_haulwork.rules.dapu.sqlfiles import check_bom, text_of

_STOPS = "dapu would stop before any task"
_UNREGISTERED = "dapu would register none of the route's tasks"
# The sizes of the columns that dapu keeps them in.
_MOST_CHARACTERS = {"alias": 100, "file": 200}
_MOST_IN_ROUTE = {"name": 200, "type": 50, "alias": 50}
_MOST_IN_ROUTE_FOLDER = 50


@lru_cache(maxsize=2)
def check_project(project: Project) -> list[Finding]:
    """Return what would stop dapu in the project's own ver/ folder. It is worked out once for all tasks."""
    return [*_check_changes(project.changes), *_check_unlisted_files(project), *_check_sql_files(project)]


def check_route(files: TaskFiles) -> Iterator[Finding]:
    """Yield what would keep dapu from registering or running the task's route."""
    task = files.task
    route = files.route.content
    if not task.fetches and files.route.whole and not route:  # with a fetch, unknown-alias says more
        message = "the route has no route.yaml with any content, without which dapu registers none of its tasks"
        yield rule("no-route", task.source.at(), message, f"create {short_path(route.file)} with a `name`")
    yield from _check_length("the route's folder name", task.route, _MOST_IN_ROUTE_FOLDER, route.at(), _UNREGISTERED)
    for key, most in _MOST_IN_ROUTE.items():
        if isinstance(route.get(key), Map):
            message = f"`{key}` describes the route to dapu; with an API of that name, {_UNREGISTERED}"
            yield rule("dapu-differs", route.at(key), message, "give the API another name")
        else:
            yield from _check_length(f"`{key}`", route.get(key, ""), most, route.at(key), _UNREGISTERED)
    yield from _check_profile(files)


def check_deletions(files: TaskFiles) -> Iterator[Finding]:
    """Yield a finding if an active task is listed for deletion. dapu would forget it, and register it anew."""
    task = files.task
    where = listed_for_deletion(files.project).get(task.id)
    again = [version.path.name for version in files.versions if version.number > (task.upgrade_after or 0)]
    if where and again:
        message = f"{task.id} is active, so dapu would register it anew and apply {listing(again, 3)} again"
        remedy = "take it off this list, or give it `status: old`"
        yield rule("dapu-versions", where, message, remedy)


@lru_cache(maxsize=2)
def listed_for_deletion(project: Project) -> dict[str, Position]:
    """Return the tasks that dapu is told to forget, each with its line."""
    path = project.routes / project.conf.deletions
    try:
        lines = read_text(path).splitlines()
    except Fault:
        return {}
    return {line.strip().lower(): Position(str(path), number) for number, line in enumerate(lines, 1)}


def _check_profile(files: TaskFiles) -> Iterator[Finding]:
    route = files.route.content
    alias = route.get("alias")
    conf = files.project.conf
    if not (alias and isinstance(alias, str)):
        return
    if route.get("type", "sql") == "sql":
        known, effect = conf.databases, _UNREGISTERED
    elif any(isinstance(action, Excel) for action in files.task.actions):
        known, effect = conf.folders, "dapu would find no workbook"
    else:
        return
    if known and not known.get(alias) and conf.driver_of(alias) is None:
        message = f"{short_path(known.file)} has no profile `{alias}`, so {effect}"
        finding = rule("dapu-never-runs", route.at("alias"), message, suggest(alias, known, "add it there"))
        yield replace(finding, structural=True)


def _check_unlisted_files(project: Project) -> Iterator[Finding]:
    folder = project.root / "ver"
    if not os.path.lexists(folder / "changes.yaml") and (first := min(folder.glob("*.sql"), default=None)):
        message = f"there is no ver/changes.yaml to list this file, so {_STOPS}"
        remedy = f"create it, with `alias: NAME` and `files: [{{file: {first.name}}}]`"
        yield rule("dapu-changes", Position(str(first)), message, remedy)


def _check_changes(changes: CheckedFile) -> Iterator[Finding]:
    content = changes.content
    if not (content and changes.whole):  # absent, or reported already
        return
    dates = {surprise.path for surprise in changes.surprises if surprise.is_date}
    if not _is_text(content.get("alias"), ("alias",), dates) or not content["alias"].strip("' "):
        remedy = "add `alias: NAME` as text, and keep it: dapu remembers the applied files under it"
        yield rule("dapu-changes", content.at("alias"), f"without an `alias`, {_STOPS}", remedy)
    else:
        yield from _check_length("`alias`", content["alias"], _MOST_CHARACTERS["alias"], content.at("alias"), _STOPS)
    if not content["files"]:
        remedy = "list a file, if only one that holds `SELECT 1`"
        yield rule("dapu-changes", content.at("files"), f"with no `files`, {_STOPS}", remedy)
    for index, (step, _) in enumerate(content.entries("files")):
        yield from _check_length("the file's name", step["file"], _MOST_CHARACTERS["file"], step.at("file"), _STOPS)
        if not _is_text(step.get("remarks", ""), ("files", index, "remarks"), dates):
            message = f"`remarks` is empty or not text, so {_STOPS}"
            yield rule("dapu-changes", step.at("remarks"), message, "write a remark in quotes, or remove the key")


def _is_text(value: Any, path: YamlPath, dates: set[YamlPath]) -> bool:
    return isinstance(value, str) and path not in dates


def _check_sql_files(project: Project) -> Iterator[Finding]:
    seen = set()
    for file in project.sql_files:
        name = os.path.basename(file.path)
        if file.path in seen:
            message = f"{name} is listed twice: it would be applied twice, and then {_STOPS}"
            yield rule("dapu-changes", file.named_at, message, "list it once")
        seen.add(file.path)
        text = text_of(file)
        if text is None:
            continue
        yield from check_bom(file, text)
        if not any(sqltext.statements(text)):
            message = f"{name} holds no statement, so {_STOPS}"
            yield rule("dapu-changes", file.named_at, message, "put `SELECT 1` in it, or take it off the list")


def _check_length(subject: str, text: str, most: int, where: Position, effect: str) -> Iterator[Finding]:
    if len(text) > most:
        message = f"{subject} has {len(text)} characters, too many for dapu's table, so {effect}"
        yield rule("dapu-too-large", where, message, f"shorten it to {most}")
