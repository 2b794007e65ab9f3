"""Rules for a task's place in the project, and for the files that it names."""

import os
import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

from pytest_haulwork.core.findings import Fault, Finding, Position, short_path, suggest
from pytest_haulwork.core.textfiles import read_text
from pytest_haulwork.definitions.actions.base import SqlFile
from pytest_haulwork.definitions.actions.runsql import RunSql
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.task import DEFINITION_FILE, RECORDING_FILE, TEST_FILE
from pytest_haulwork.rules.codes import rule

_TARGET = ("target_schema", "target_table")


def misplaced(path: Path) -> Finding:
    where = Position(str(path))
    if path.name != DEFINITION_FILE:
        return rule("task-folder", where, f"{path.name} is never read", f"rename it to {DEFINITION_FILE}")
    has_dot = any("." in name for name in path.parts[-4:-1])
    message = f"the folder {'has a dot in its name' if has_dot else 'is at the wrong depth'}, so it gives no task id"
    return rule("task-folder", where, message, "move it to routes/<route>/<schema>/<table>/")


def check_layout(files: TaskFiles) -> Iterator[Finding]:
    task = files.task
    for name, pattern in zip(task.id.split("."), (r"[\w-]+", r"[^\W\d]\w*", r"[^\W\d]\w*"), strict=True):
        if name != name.lower() or not re.fullmatch(pattern, name):
            remedy = "rename it with lower-case letters, digits and _; a schema or table starts with no digit"
            yield rule(
                "task-folder", task.source.at(), f"the folder name `{name}` cannot be part of a task's id", remedy
            )
    if not task.fetches and files.route.whole and not files.route.content:
        message = "the route has no route.yaml with any content, without which dapu registers none of its tasks"
        yield rule(
            "no-route", task.source.at(), message, f"create {short_path(files.route.content.file)} with a `name`"
        )
    yield from _misnamed_test_files(task.folder)
    yield from _depends(files)
    yield from _versions(files)
    yield from _sql_files(files)


def check_exists(path: Path, named_at: Position) -> Iterator[Finding]:
    if not os.path.isfile(path):
        siblings = os.listdir(path.parent) if os.path.isdir(path.parent) else []
        remedy = suggest(path.name, set(siblings) - {path.name}, "create it, or correct the name")
        yield rule("missing-file", named_at, f"there is no file {short_path(path)}", remedy)


def task_sql_files(files: TaskFiles) -> list[SqlFile]:
    """The SQL that production runs for a task."""
    actions = [file for action in files.task.actions if isinstance(action, RunSql) for file in action.files]
    queries = [fetch.repeat_sql for fetch in files.task.fetches if fetch.repeat_sql]
    return [*(SqlFile(version.path, Position(str(version.path))) for version in files.versions), *actions, *queries]


def _misnamed_test_files(folder: Path) -> Iterator[Finding]:
    for name in os.listdir(folder):
        if name not in (TEST_FILE, RECORDING_FILE) and re.fullmatch(r"(?i)haulwork[._-]tests?\.ya?ml", name):
            yield rule(
                "task-folder", Position(str(folder / name)), f"{name} is never read", f"rename it to {TEST_FILE}"
            )


def _depends(files: TaskFiles) -> Iterator[Finding]:
    project, task = files.project, files.task
    for name, where in task.source.entries("depends"):
        if not project.has_task(name.lower()):
            remedy = suggest(name, project.task_ids, "give a task's id, as route.schema.table")
            yield rule("unknown-dependency", where, f"there is no task `{name}`", remedy)
    if task.depends and (cycle := project.cycle_through(task.id)):
        message = f"dependency cycle: {' -> '.join(cycle)}"
        yield rule("dependency-cycle", task.source.at("depends"), message, "remove one of these dependencies")


def _versions(files: TaskFiles) -> Iterator[Finding]:
    versions = files.project.versions(files.task.id)
    for earlier, later in pairwise(versions):
        if earlier.number == later.number:
            message = f"ver/{later.path.name} has the same number as ver/{earlier.path.name}"
            yield rule("duplicate-version", Position(str(later.path)), message, "give it the next free number")
    folder, applied = files.task.folder / "ver", {version.path.name for version in versions}
    for name in sorted(os.listdir(folder)) if os.path.isdir(folder) else ():
        if name.lower().endswith(".sql") and name not in applied:
            message = f"ver/{name} is never applied"
            yield rule("unnumbered-version", Position(str(folder / name)), message, "name it like 002.sql or 002_x.sql")


def _sql_files(files: TaskFiles) -> Iterator[Finding]:
    tests = files.tests
    placeholders = {
        file: (*_TARGET, *(key for key in ("key_columns", "data_columns") if action.source.get(key)))
        for action in files.task.actions
        if isinstance(action, RunSql)
        for file in action.files
    }
    setups = [file for scenario in (*tests.offline, tests.live) for file in scenario.setup]
    for file in files.project.sql_files:
        yield from check_exists(file.path, file.named_at)
    for file in (*task_sql_files(files), *tests.sql_checks, *setups):
        yield from list(check_exists(file.path, file.named_at)) or _sql_text(file, placeholders.get(file, _TARGET))


def _sql_text(file: SqlFile, known: tuple[str, ...]) -> Iterator[Finding]:
    try:
        text = read_text(file.path)
    except Fault as fault:
        yield from fault.findings
        return
    # Comments and strings are passed over: '{{a}}' is an array.
    for match in re.finditer(r"--.*|/\*[\s\S]*?\*/|'[^']*'|\{\{( *\w+ *)\}\}", text):
        if (name := match[1]) and name not in known:
            where = Position(str(file.path), text.count("\n", 0, match.start()) + 1)
            remedy = f"list `{name}` in the runsql action" if name.endswith("_columns") else suggest(name, known)
            yield rule("sql-placeholder", where, f"nothing fills {match[0]}", remedy)
