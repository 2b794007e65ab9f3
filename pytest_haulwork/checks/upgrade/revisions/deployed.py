"""The rule `deployed-version`, and the ver/ files that production has yet to apply."""

import os
from collections.abc import Iterator
from functools import lru_cache
from itertools import count
from pathlib import Path

from msgspec.structs import replace

from pytest_haulwork.checks.upgrade.revisions.base import Base
from pytest_haulwork.core.findings import Fault, Finding, Position
from pytest_haulwork.core.sqltext import Token, digest_of, tokens
from pytest_haulwork.core.textfiles import read_text
from pytest_haulwork.definitions.project import Project, TaskFiles, Version, versions_among
from pytest_haulwork.rules.codes import rule

_CODE = "deployed-version"
_NONE_APPLIED = -1


def check_deployed(base: Base, files: TaskFiles) -> Iterator[Finding]:
    """Find changes to ver/ files that production would never see, or would see twice."""
    if base.project_sql_differs:
        yield from _project_findings(base)
    if not base.versions_differ(files):
        return
    if deployed := earlier_self(base, files):
        yield from _check_task(base, files, deployed)
    paths = [version.path for version in files.versions]
    yield from _check_added_on_both_sides(base, files.task.folder / "ver", paths)


def pending_versions(base: Base, files: TaskFiles) -> list[Version]:
    """Return the task's ver/ files that production has yet to apply."""
    last = _last_applied(base, files)
    return [version for version in files.versions if version.number > last]


def repeated_versions(base: Base, files: TaskFiles) -> set[Path]:
    """Return the pending files that production has applied before. dapu repeats them after a task is moved."""
    deployed = earlier_self(base, files)
    old_paths = {version.number: version.path for version in deployed.versions} if deployed else {}
    pending = [version for version in pending_versions(base, files) if version.number in old_paths]
    return {version.path for version in pending if _is_same_sql(old_paths[version.number], version.path)}


def pending_project_files(base: Base) -> set[Path]:
    """Return the project's own ver/ files that production has yet to apply. It knows them by name."""
    applied = _project_files(base.old)
    return {path for name, path in _project_files(base.project).items() if name not in applied}


def earlier_self(base: Base, files: TaskFiles) -> TaskFiles | None:
    """Return the base's task if production has applied its ver/ files, even if it no longer runs or has moved since."""
    task_id = files.task.id
    if base.old.has_task(task_id) and base.old.files(task_id).task.status in ("active", "old"):
        return base.old.files(task_id)
    return next((gone for gone in base.retired if _is_same_table(gone, files)), None)


def _is_same_table(gone: TaskFiles, new: TaskFiles) -> bool:
    if gone.task.table_name == new.task.table_name:
        return True
    if not new.task.is_under_dapu or not (gone.versions and new.versions):
        return False
    # A renamed folder whose first file still spells out the old name. dapu gets past that file, which fails.
    first = gone.versions[0].path
    spells_out_name = all(token.word != "target_table" for token in tokens(_text(first)))
    return spells_out_name and _is_same_sql(first, new.versions[0].path)


def _last_applied(base: Base, files: TaskFiles) -> int:
    """The number after which production goes on."""
    task = files.task
    deployed = earlier_self(base, files)
    if deployed is None:
        return _NONE_APPLIED
    last = max((version.number for version in deployed.versions), default=_NONE_APPLIED)
    starts_over = task.is_under_dapu and deployed.task.id != task.id  # dapu knows a task only by its id
    if starts_over or base.repeats_versions(files):
        return min(last, task.upgrade_after or 0)
    return last


def _check_task(base: Base, files: TaskFiles, deployed: TaskFiles) -> Iterator[Finding]:
    last = _last_applied(base, files)
    present = files.project.versions(files.task.id)
    applied = [version for version in deployed.versions if version.number <= last]
    deployed_names = {version.path.name for version in deployed.versions}
    unmatched = [version for version in present if version.path.name not in deployed_names]
    by_name = {version.path.name: version for version in present}
    folder = files.task.folder / "ver"
    meanwhile = versions_among(folder, base.added_meanwhile(folder))  # production will have these first
    free_number = max([last, *(version.number for version in (*present, *meanwhile))]) + 1
    for old in applied:
        free_name = f"ver/{free_number:0{len(_digits(old))}}.sql"
        same_number = (new for new in unmatched if new.number == old.number)
        same_sql = (new for new in unmatched if _is_same_sql(old.path, new.path))
        if new := by_name.get(old.path.name) or next(same_number, None) or next(same_sql, None):
            unmatched = [version for version in unmatched if version != new]
        if new is None:
            yield _removed_file(base, folder / old.path.name, free_name)
        elif new.number != old.number:
            yield _renamed_file(base, new.path, old.path.name)
        elif not _is_same_sql(old.path, new.path):
            yield _edited_file(base, old.path, new.path, free_name)
    newest = max([*applied, *meanwhile], default=None)
    for version in unmatched:
        if newest and version.number <= newest.number and version not in meanwhile:
            name = version.path.name
            message = f"ver/{name} is new, but {base.revision.branch} has ver/{newest.path.name}"
            remedy = f"rename it to {free_number:0{len(_digits(newest))}}{name.removeprefix(_digits(version))}"
            yield rule(_CODE, Position(str(version.path)), f"{message}, so production will not apply it", remedy)
            free_number += 1


def _check_added_on_both_sides(base: Base, folder: Path, paths: list[Path]) -> Iterator[Finding]:
    """A new file that the branch has meanwhile too, as after a squashed merge, is no longer new."""
    added = {name: digest_of(text.replace("\r\n", "\n")) for name, text in base.added_meanwhile(folder).items()}
    names = {path.name for path in paths}
    for path in paths if added else ():
        if not base.is_new(path):
            continue
        code = digest_of(_text(path))
        if path.name in added and code != added[path.name]:
            message = f"{base.revision.branch} has another ver/{path.name}, so production will not apply this one"
            remedy = f"merge {base.revision.branch}, keep its file, and write the change in a new one"
            yield rule(_CODE, Position(str(path)), message, remedy)
        elif old_name := next((name for name in added if name not in names and added[name] == code), None):
            yield _renamed_file(base, path, old_name)


@lru_cache(maxsize=1)
def _project_findings(base: Base) -> list[Finding]:
    """Every task meets them, and one report is enough."""
    return [replace(finding, structural=True) for finding in _check_project(base)]


def _check_project(base: Base) -> Iterator[Finding]:
    if not base.project.changes.whole:  # the gate says why, and each file would seem to be gone
        return
    present = _project_files(base.project)
    folder = base.project.root / "ver"
    yield from _check_added_on_both_sides(base, folder, list(present.values()))
    pending = sorted(pending_project_files(base))
    for name, old in _project_files(base.old).items():
        if not os.path.isfile(old):
            continue
        names = (f"{name.removesuffix('.sql')}_{number}.sql" for number in count(2))
        free_name = next(one for one in names if not os.path.lexists(folder / one))
        new_file = f"a new file, such as ver/{free_name}, at the end of ver/changes.yaml"
        if name in present and os.path.isfile(present[name]):
            if not _is_same_sql(old, present[name]):
                yield _edited_file(base, old, present[name], new_file)
        elif renamed := next((path for path in pending if _is_same_sql(old, path)), None):
            yield _renamed_file(base, renamed, name)
        else:
            yield _removed_file(base, folder / name, new_file)


def _project_files(project: Project) -> dict[str, Path]:
    folder = project.root / "ver"
    return {os.path.relpath(file.path, folder): file.path for file in project.sql_files}


def _is_same_sql(old: Path, new: Path) -> bool:
    # In the base, a file that has not changed is a link to the present one.
    return os.path.realpath(old) == os.path.realpath(new) or digest_of(_text(old)) == digest_of(_text(new))


def _text(path: Path) -> str:
    """Empty where the file cannot be read, which the gate reports."""
    try:
        return read_text(path).replace("\r\n", "\n")
    except Fault:
        return ""


def _first_edited_line(old: Path, new: Path) -> int:
    def code_of(text: str) -> Iterator[Token]:
        return (token for token in tokens(text) if token.kind != "comment" and token.text != ";")

    text = _text(new)
    old_code = (token.word or token.text for token in code_of(_text(old)))
    edited = (token for token in code_of(text) if (token.word or token.text) != next(old_code, None))
    return next((text.count("\n", 0, token.offset) + 1 for token in edited), 1)


def _digits(version: Version) -> str:
    name = version.path.name
    return name.removesuffix(name.lstrip("0123456789"))


def _edited_file(base: Base, old: Path, path: Path, new_file: str) -> Finding:
    message = f"ver/{path.name} is edited, but {base.revision.branch} has it, so production will not apply it again"
    remedy = f"restore it from {base.revision.short}, and write the change in {new_file}"
    return rule(_CODE, Position(str(path), _first_edited_line(old, path)), message, remedy)


def _removed_file(base: Base, path: Path, new_file: str) -> Finding:
    message = f"ver/{path.name} is removed, but {base.revision.branch} has it, so production keeps what it did"
    remedy = f"restore it from {base.revision.short}, and undo its work in {new_file}"
    return rule(_CODE, Position(str(path)), message, remedy)


def _renamed_file(base: Base, path: Path, old_name: str) -> Finding:
    message = f"ver/{path.name} is ver/{old_name} on {base.revision.branch}, and production has applied it as that"
    return rule(_CODE, Position(str(path)), message, f"name it {old_name} again")
