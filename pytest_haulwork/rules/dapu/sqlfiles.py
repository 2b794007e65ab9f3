"""Rules for how dapu finds, orders and reads SQL files."""

from collections.abc import Iterator

from pytest_haulwork.core.findings import Fault, Finding, Position
from pytest_haulwork.core.textfiles import read_bytes
from pytest_haulwork.definitions.actions import Action, Shadow, SqlFile
from pytest_haulwork.definitions.project import TaskFiles, Version
from pytest_haulwork.definitions.restapi import RestApi
from pytest_haulwork.definitions.window import WINDOW_NAMES
from pytest_haulwork.rules.codes import rule
from pytest_haulwork.rules.dapu.actions import check_not_empty
from pytest_haulwork.rules.dapu.meta import SMALLINTS
from pytest_haulwork.rules.dapu.wording import OR_SWITCH, unsupported
from pytest_haulwork.rules.sqlfiles import files_of, placeholders_in, version_files

# An empty file ends such a step, but not the action.
_LENIENT_SHADOW_STEPS = ("before", "update", "hash_before", "hash_after")


def text_of(file: SqlFile) -> str | None:
    """Return a file's text with any BOM, or None if it cannot be read, which another rule reports."""
    try:
        return read_bytes(file.path).decode()
    except (Fault, UnicodeError):
        return None


def check_bom(file: SqlFile, text: str) -> Iterator[Finding]:
    """Yield `dapu-bom` if an SQL file starts with a BOM."""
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
    yield from _check_order(versions)
    yield from check_not_empty(task.source, "upgrade_nondata", "never start the task after it applies a ver/ file")
    last = versions[-1]
    if task.last_version and task.last_version < last.number:
        message = f"dapu would not stop at {task.last_version}: it applies every file, up to {last.path.name}"
        yield rule("dapu-upgrade", task.source.at("upgrade"), message, "move the later files out of ver/")
    for file in version_files(files):
        yield from check_bom(file, text_of(file) or "")


def check_action_files(action: Action) -> Iterator[Finding]:
    """Yield what dapu would get wrong in an action's SQL files: a BOM, an unfilled placeholder, an empty file."""
    for file in files_of(action):
        text = text_of(file)
        if text is None:
            continue
        yield from check_bom(file, text)
        yield from _check_window_names(file, text)
        if isinstance(action, RestApi):
            yield from _check_repeat_sql(file, text)
        elif not text.strip() and not _may_be_empty(action, file):
            message = f"dapu would fail on the empty {file.path.name}"
            yield rule("dapu-differs", file.named_at, message, "put SQL in it, or take it off the list")


def _may_be_empty(action: Action, file: SqlFile) -> bool:
    if not isinstance(action, Shadow):
        return False
    return any(action.steps[step][-1:] == (file,) for step in _LENIENT_SHADOW_STEPS)


def _check_window_names(file: SqlFile, text: str) -> Iterator[Finding]:
    for name, where in placeholders_in(file, text):
        if name in WINDOW_NAMES:
            yield unsupported(where, f"{{{{{name}}}}}", "send it to the database as typed", "use `current_date`")


def _check_repeat_sql(file: SqlFile, text: str) -> Iterator[Finding]:
    for name, where in placeholders_in(file, text):
        if name in ("target_schema", "target_table"):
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


def _check_order(versions: list[Version]) -> Iterator[Finding]:
    in_name_order = sorted(versions, key=lambda version: version.path.name)
    for by_number, by_name in zip(versions, in_name_order, strict=True):
        if by_number.number != by_name.number:
            message = f"dapu sorts by name, and would apply {by_name.path.name} before {by_number.path.name}"
            yield rule("dapu-version-order", Position(str(by_name.path)), message, "pad the numbers with zeros")
            return
