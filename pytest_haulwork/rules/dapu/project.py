"""Rules for how dapu registers and deploys a project: ver/ files, route.yaml, and what it remembers of the base."""

import os
import re
from collections.abc import Iterator
from functools import lru_cache

from msgspec.structs import replace

from pytest_haulwork.core import sqltext
from pytest_haulwork.core.findings import Fault, Finding, Position, listing, short_path, suggest
from pytest_haulwork.core.textfiles import read_bytes, read_text
from pytest_haulwork.definitions.actions import Action, Excel, Shadow, SqlFile
from pytest_haulwork.definitions.project import Project, TaskFiles, Version
from pytest_haulwork.definitions.restapi import RestApi
from pytest_haulwork.definitions.schemacheck.validation import CheckedFile
from pytest_haulwork.definitions.window import WINDOW_NAMES
from pytest_haulwork.definitions.yamlfile import Map
from pytest_haulwork.rules.codes import OR_SWITCH, rule, unsupported
from pytest_haulwork.rules.dapu.actions import check_not_empty
from pytest_haulwork.rules.dapu.meta import SMALLINTS
from pytest_haulwork.rules.files import files_of, placeholders_in, version_files

_STOPS = "dapu would stop before any task"
_UNREGISTERED = "dapu would register none of the route's tasks"
_MOST_IN_ROUTE = {"name": 200, "type": 50, "alias": 50}

# An empty file ends such a step, but not the action.
_LENIENT_SHADOW_STEPS = ("before", "update", "hash_before", "hash_after")

_MAKES_A_SCHEMA = re.compile(r"(create|alter)\s+schema", re.IGNORECASE)


@lru_cache(maxsize=2)
def check_project(project: Project) -> list[Finding]:
    """Return what would stop dapu in the project's own ver/ folder. It is worked out once for all tasks."""
    return [*_check_changes(project.changes), *_check_sql_files(project)]


def check_route(files: TaskFiles) -> Iterator[Finding]:
    """Yield what would keep dapu from registering or running the task's route."""
    task = files.task
    route = files.route.content
    if not task.fetches and files.route.whole and not route:  # with a fetch, unknown-alias says more
        message = "the route has no route.yaml with any content, without which dapu registers none of its tasks"
        yield rule("no-route", task.source.at(), message, f"create {short_path(route.file)} with a `name`")
    yield from _check_length("the route's folder name", task.route, 50, route.at(), _UNREGISTERED)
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


def _check_changes(changes: CheckedFile) -> Iterator[Finding]:
    content = changes.content
    if not (content and changes.whole):  # absent, or reported already
        return
    dates = {surprise.path for surprise in changes.surprises if surprise.is_date}
    if not isinstance(content.get("alias"), str) or ("alias",) in dates or not content["alias"].strip("' "):
        remedy = "add `alias: NAME` as text, and keep it: dapu remembers the applied files under it"
        yield rule("dapu-changes", content.at("alias"), f"without an `alias`, {_STOPS}", remedy)
    else:
        yield from _check_length("`alias`", content["alias"], 100, content.at("alias"), _STOPS)
    if not content["files"]:
        remedy = "list a file, if only one that holds `SELECT 1`"
        yield rule("dapu-changes", content.at("files"), f"with no `files`, {_STOPS}", remedy)
    for index, (step, _) in enumerate(content.entries("files")):
        yield from _check_length("the file's name", step["file"], 200, step.at("file"), _STOPS)
        if not isinstance(step.get("remarks", ""), str) or ("files", index, "remarks") in dates:
            message = f"`remarks` is empty or not text, so {_STOPS}"
            yield rule("dapu-changes", step.at("remarks"), message, "write a remark in quotes, or remove the key")


def _check_sql_files(project: Project) -> Iterator[Finding]:
    folder = project.root / "ver"
    if not os.path.lexists(folder / "changes.yaml") and (first := min(folder.glob("*.sql"), default=None)):
        message = f"there is no ver/changes.yaml to list this file, so {_STOPS}"
        remedy = f"create it, with `alias: NAME` and `files: [{{file: {first.name}}}]`"
        yield rule("dapu-changes", Position(str(first)), message, remedy)
    seen = set()
    for file in project.sql_files:
        name = os.path.basename(file.path)
        if file.path in seen:
            message = f"{name} is listed twice: it would be applied twice, and then {_STOPS}"
            yield rule("dapu-changes", file.named_at, message, "list it once")
        seen.add(file.path)
        text = _text_of(file)
        if text is None:
            continue
        yield from _check_bom(file, text)
        if not any(sqltext.statements(text)):
            message = f"{name} holds no statement, so {_STOPS}"
            yield rule("dapu-changes", file.named_at, message, "put `SELECT 1` in it, or take it off the list")


def _check_length(subject: str, text: str, most: int, where: Position, effect: str) -> Iterator[Finding]:
    """Check that a text fits the column of `most` characters in which dapu keeps it."""
    if len(text) > most:
        message = f"{subject} has {len(text)} characters, too many for dapu's table, so {effect}"
        yield rule("dapu-too-large", where, message, f"shorten it to {most}")


def _text_of(file: SqlFile) -> str | None:
    """Return a file's text with any BOM, or None if it cannot be read, which another rule reports."""
    try:
        return read_bytes(file.path).decode()
    except (Fault, UnicodeError):
        return None


def _check_bom(file: SqlFile, text: str) -> Iterator[Finding]:
    if text.startswith("\ufeff"):
        message = f"{file.path.name} starts with a BOM, which dapu would send to PostgreSQL as SQL"
        yield rule("dapu-bom", Position(str(file.path)), message, "save it as UTF-8 without a BOM")


def check_versions(files: TaskFiles) -> Iterator[Finding]:
    """Yield what would make dapu apply a task's ver/ files wrongly, or not at all."""
    task = files.task
    versions = files.project.versions(task.id)
    if (task.last_version or 0) > max((version.number for version in versions), default=0):
        message = f"there is no file number {task.last_version}: dapu would wait for it, and stop starting the task"
        yield rule("dapu-upgrade", task.source.at("upgrade"), message, "remove `upgrade`")
    if not versions:
        return
    yield from _check_numbers(versions)
    yield from check_not_empty(task.source, "upgrade_nondata", "never start the task after it applies a ver/ file")
    last = versions[-1]
    if task.last_version and task.last_version < last.number:
        message = f"dapu would not stop at {task.last_version}: it applies every file, up to {last.path.name}"
        yield rule("dapu-upgrade", task.source.at("upgrade"), message, "move the later files out of ver/")
    for file in version_files(files):
        yield from _check_bom(file, _text_of(file) or "")


def check_action_files(action: Action) -> Iterator[Finding]:
    """Yield what dapu would get wrong in an action's SQL files: a BOM, an unfilled placeholder, an empty file."""
    steps = [action.steps[step] for step in _LENIENT_SHADOW_STEPS] if isinstance(action, Shadow) else []
    may_be_empty = [files[-1] for files in steps if files]
    for file in files_of(action):
        text = _text_of(file)
        if text is None:
            continue
        yield from _check_bom(file, text)
        yield from _check_placeholders(file, text, is_repeat_sql=isinstance(action, RestApi))
        if not (text.strip() or isinstance(action, RestApi) or file in may_be_empty):
            message = f"dapu would fail on the empty {file.path.name}"
            yield rule("dapu-differs", file.named_at, message, "put SQL in it, or take it off the list")


def _check_placeholders(file: SqlFile, text: str, *, is_repeat_sql: bool) -> Iterator[Finding]:
    placeholders = list(placeholders_in(file, text))
    for name, where in placeholders:
        if name in WINDOW_NAMES:
            yield unsupported(where, f"{{{{{name}}}}}", "send it to the database as typed", "use `current_date`")
    for name, where in placeholders:
        if is_repeat_sql and name in ("target_schema", "target_table"):
            message = f"dapu does not fill {{{{{name}}}}} in `repeat_sql`, so the query would give no params"
            yield rule("dapu-repeat-sql", where, message, f"write the value in place of the placeholder, {OR_SWITCH}")
            return


def _check_numbers(versions: list[Version]) -> Iterator[Finding]:
    first = versions[0]
    if first.number == 0:
        message = f"dapu starts after number 0, and would never apply {first.path.name}"
        yield rule("dapu-version-order", Position(str(first.path)), message, "number the files from 1")
    for version in versions:
        if version.number not in SMALLINTS:
            message = f"dapu cannot record the number {version.number}, and would apply the file again at each change"
            remedy = f"number the files from 1; the most is {SMALLINTS[-1]}"
            yield rule("dapu-too-large", Position(str(version.path)), message, remedy)
    in_name_order = sorted(versions, key=lambda version: version.path.name)
    for by_number, by_name in zip(versions, in_name_order, strict=True):
        if by_number.number != by_name.number:
            message = f"dapu sorts by name, and would apply {by_name.path.name} before {by_number.path.name}"
            yield rule("dapu-version-order", Position(str(by_name.path)), message, "pad the numbers with zeros")
            return


def check_deploy(files: TaskFiles, base: Project) -> Iterator[Finding]:
    """Yield what dapu would get wrong in deploying an active task. `base` is the project as production runs it."""
    changes = files.project.changes.content
    old = str(base.changes.content.get("alias", "")).strip()
    new = str(changes.get("alias", "")).strip()
    applied = {file.path.name for file in base.sql_files}
    again = [file.path.name for file in files.project.sql_files if file.path.name in applied]
    if old and new and old != new and again:
        message = f"dapu remembers the applied files under `{old}`, so it would apply {listing(again, 3)} again"
        finding = rule("dapu-versions", changes.at("alias"), message, f"write `alias: {old}` again")
        yield replace(finding, structural=True)
    task_id = files.task.id
    if base.has_task(task_id) and base.files(task_id).task.is_active:
        yield from _check_deployed_task(files, base.files(task_id))
    else:
        yield from _check_schema_exists(files, base)


def _check_deployed_task(files: TaskFiles, deployed: TaskFiles) -> Iterator[Finding]:
    start = files.task.upgrade_after or 0
    last = max((version.number for version in deployed.versions), default=0)
    passed = [version.path.name for version in files.versions if last < version.number <= start]
    if last and passed:  # with no deployed file, the files describe a table that production has already
        message = f"dapu starts after number {start}, so it would never apply the new {listing(passed, 3)}"
        yield rule("dapu-versions", files.task.source.at("upgrade_after"), message, "remove `upgrade_after`")
    old = deployed.route.content.get("alias", "")
    new = files.route.content.get("alias", "")
    if not (files.task.imports and deployed.route.content and new != old):
        return
    texts = (_text_of(file) or "" for file in files.project.sql_files)
    if not any("route" in text and f"'{new}'" in text for text in texts):  # which would update it
        message = f"dapu reads `alias` only when it first meets a route, so it would go on using `{old}`"
        remedy = "update `alias` in dapu's table `route` too, in a new file of the project's ver/"
        yield replace(rule("dapu-may-differ", files.route.content.at("alias"), message, remedy), structural=True)


def _check_schema_exists(files: TaskFiles, base: Project) -> Iterator[Finding]:
    """Check that something creates a new task's schema. A project with no SQL of its own leaves that to a DBA."""
    project = files.project
    schema = files.task.schema
    is_in_use = schema in ("public", project.conf.schema) or any(other == schema for other, _ in base.tasks_by_table)
    if not project.sql_files or is_in_use or _is_created(files):
        return
    message = f"nothing creates the schema `{schema}` before this task, so dapu would not register it"
    remedy = f"add `CREATE SCHEMA {schema}` in a new file of the project's ver/, or in a `setup` file if a DBA does it"
    yield rule("dapu-never-runs", files.task.source.at(), message, remedy)


def _is_created(files: TaskFiles) -> bool:
    """Return whether an SQL file creates the task's schema. Its own tasks do not count: dapu runs them only later."""
    project = files.project
    schema = files.task.schema
    candidates = [*project.sql_files, *project.setup]
    for other in map(project.files, project.active_task_ids):
        if other.task.schema != schema:
            candidates += version_files(other)
    name = re.compile(rf"\b{re.escape(schema)}\b", re.IGNORECASE)
    for file in candidates:
        text = _text_of(file) or ""
        if not name.search(text):
            continue
        for statement in sqltext.statements(text):
            if _MAKES_A_SCHEMA.search(statement.text) and name.search(statement.text):
                return True
    return False
