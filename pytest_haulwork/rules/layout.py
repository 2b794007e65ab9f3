"""Rules for a task's place in the project, and for the files in its folder."""

import os
import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

from pytest_haulwork.core.findings import Finding, Position, short_path, suggest
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.task import DEFINITION_FILE, TEST_FILE
from pytest_haulwork.rules.codes import rule

_MAX_NAME_BYTES = 63
_ROUTE_NAME = re.compile(r"[\w-]+")
_SQL_NAME = re.compile(r"[^\W\d]\w*")
_LIKE_TEST_FILE = re.compile(r"haulwork[._-]tests?\.ya?ml", re.IGNORECASE)


def misplaced_definition(path: Path) -> Finding:
    """Return the finding for a definition that gives no task, or for a broken link where a task's folder could be."""
    where = Position(str(path))
    if not os.path.exists(path):
        return _broken_link(str(path))
    if path.name != DEFINITION_FILE:
        return rule("task-folder", where, f"{path.name} is never read", f"rename it to {DEFINITION_FILE}")
    has_dot = any("." in name for name in path.parts[-4:-1])
    problem = "has a dot in its name" if has_dot else "is at the wrong depth"
    message = f"the folder {problem}, so it gives no task id"
    return rule("task-folder", where, message, "move it to routes/<route>/<schema>/<table>/")


def check_layout(files: TaskFiles) -> Iterator[Finding]:
    """Yield what is wrong with a task's folder names, its file names, its `depends` and its ver/ numbers."""
    task = files.task
    where = task.source.at()
    for name, pattern in ((task.route, _ROUTE_NAME), (task.schema, _SQL_NAME), (task.table, _SQL_NAME)):
        if name != name.lower() or not pattern.fullmatch(name):
            remedy = "rename it with lower-case letters, digits and _; a schema or table starts with no digit"
            yield rule("task-folder", where, f"the folder name `{name}` cannot be part of a task's id", remedy)
    for kind, name in (("schema", task.schema), ("table", task.table)):
        size = len(os.fsencode(name))
        if size > _MAX_NAME_BYTES:
            message = f"the {kind}'s name has {size} bytes, and PostgreSQL would cut it to {_MAX_NAME_BYTES}"
            yield rule("task-folder", where, message, f"give the folder `{name}` a shorter name")
    for name in os.listdir(task.folder):
        if name != TEST_FILE and _LIKE_TEST_FILE.fullmatch(name):
            where = Position(str(task.folder / name))
            yield rule("task-folder", where, f"{name} is never read", f"rename it to {TEST_FILE}")
    yield from _check_depends(files)
    yield from _check_versions(files)


def check_exists(path: Path, named_at: Position) -> Iterator[Finding]:
    """Yield `missing-file` if there is no file at the path."""
    if not os.path.isfile(path):
        siblings = os.listdir(path.parent) if os.path.isdir(path.parent) else []
        remedy = suggest(path.name, set(siblings) - {path.name}, "create it, or correct the name")
        yield rule("missing-file", named_at, f"there is no file {short_path(path)}", remedy)


def check_links(files: TaskFiles) -> Iterator[Finding]:
    """Yield a finding for each broken link. It would otherwise pass for an optional file that is absent."""
    folder = str(files.task.folder)
    absent = [checked.content.file for checked in files.checked if not checked.content]
    shared_links = [path for path in absent if not path.startswith(folder) and os.path.islink(path)]
    for path in (*_links_in(folder), *shared_links):
        if not os.path.exists(path):
            yield _broken_link(path)


def _links_in(folder: str) -> Iterator[str]:
    pending = [folder]
    followed = set()
    while pending:
        try:
            entries = list(os.scandir(pending.pop()))
        except OSError:  # whatever needs a file in it says so
            continue
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                pending.append(entry.path)
            elif entry.is_symlink():
                yield entry.path
                target = os.path.realpath(entry.path)
                if os.path.isdir(target) and target not in followed:
                    followed.add(target)
                    pending.append(entry.path)


def _broken_link(path: str) -> Finding:
    message = f"{os.path.basename(path)} is a broken link to {os.readlink(path)}"
    return rule("broken-link", Position(path), message, "restore what it points to, or delete the link")


def _check_depends(files: TaskFiles) -> Iterator[Finding]:
    project = files.project
    task = files.task
    for name, where in task.source.entries("depends"):
        if not project.has_task(name.lower()):
            remedy = suggest(name, project.task_ids, "give a task's id, as route.schema.table")
            yield rule("unknown-dependency", where, f"there is no task `{name}`", remedy)
    if task.depends and (cycle := project.cycle_through(task.id)):
        message = f"dependency cycle: {' -> '.join(cycle)}"
        yield rule("dependency-cycle", task.source.at("depends"), message, "remove one of these dependencies")


def _check_versions(files: TaskFiles) -> Iterator[Finding]:
    versions = files.project.versions(files.task.id)
    for earlier, later in pairwise(versions):
        if earlier.number == later.number:
            message = f"ver/{later.path.name} has the same number as ver/{earlier.path.name}"
            yield rule("duplicate-version", Position(str(later.path)), message, "give it the next free number")
    folder = files.task.folder / "ver"
    if not os.path.isdir(folder):
        return
    numbered = {version.path.name for version in versions}
    for name in sorted(os.listdir(folder)):
        if name.lower().endswith(".sql") and name not in numbered:
            where = Position(str(folder / name))
            yield rule("unnumbered-version", where, f"ver/{name} is never applied", "name it like 002.sql or 002_x.sql")
