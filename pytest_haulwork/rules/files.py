"""Rules for a task's files: its folder, the SQL files that it names, and the files that pass from action to action."""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise
from pathlib import Path

from pytest_haulwork.core import sqltext
from pytest_haulwork.core.findings import Fault, Finding, Position, short_path, suggest
from pytest_haulwork.core.textfiles import read_text
from pytest_haulwork.definitions.actions import (
    COLUMN_LISTS,
    Action,
    Export,
    FileCopy,
    Import,
    JsonLoad,
    Place,
    Pointer,
    SqlAction,
    SqlFile,
)
from pytest_haulwork.definitions.project import Project, TaskFiles
from pytest_haulwork.definitions.restapi import RestApi
from pytest_haulwork.definitions.task import DEFINITION_FILE, TEST_FILE, Task
from pytest_haulwork.definitions.window import WINDOW_NAMES
from pytest_haulwork.rules.codes import check_comments, rule

_MAX_NAME_BYTES = 63
_ROUTE_NAME = re.compile(r"[\w-]+")
_SQL_NAME = re.compile(r"[^\W\d]\w*")
_LIKE_TEST_FILE = re.compile(r"haulwork[._-]tests?\.ya?ml", re.IGNORECASE)

_PLACEHOLDER = re.compile(r"\{\{( *\w+ *| *(?:start|end)_\w+ *\|[^{}]*)\}\}")
_EVERYWHERE = ("target_schema", "target_table")
_ONLY_IN = {
    "target_table_shadow": "use it only in the files of a shadow action",
    "ts_column": "use it only in an export with `changedetection: ts` and `ts_col`",
    "last_ts_value": "use it only in an export with `changedetection: ts`",
    **dict.fromkeys(WINDOW_NAMES, "use it only in the files of `repeat_sql`, runsql and shadow"),
    **{name: f"list `{name}` in the runsql action" for name in COLUMN_LISTS},
}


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
    with suppress(OSError):  # whatever needs a file in it says so
        for entry in list(os.scandir(folder)):
            if entry.is_symlink():
                yield entry.path
            elif entry.is_dir():
                yield from _links_in(entry.path)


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


def check_sql_files(files: TaskFiles, actions: list[Action]) -> Iterator[Finding]:
    """Yield what is wrong with the SQL files of the project, of a task's ver/ and tests, and of these actions."""
    tests = files.tests
    yield from _check_project_files(files.project)
    setups = [file for scenario in (*tests.offline, tests.live) for file in scenario.setup]
    for file in (*version_files(files), *tests.contract.sql, *setups):
        yield from _check_file(file, _EVERYWHERE)
    for action in actions:
        for file in files_of(action):
            yield from _check_file(file, (*_EVERYWHERE, *_placeholders_of(action)))


@lru_cache(maxsize=1)
def _check_project_files(project: Project) -> list[Finding]:
    """Check the project's own SQL files, once for all tasks."""
    findings: list[Finding] = []
    for file in project.sql_files:
        findings += check_exists(file.path, file.named_at)
        with suppress(Fault):  # applying it says why it cannot be read
            findings += check_comments(str(file.path), read_text(file.path))
    for file in project.setup:
        findings += _check_file(file, ())
    return findings


def version_files(files: TaskFiles) -> list[SqlFile]:
    """Return the task's ver/ files that are applied."""
    return [SqlFile(version.path, Position(str(version.path))) for version in files.versions]


def files_of(action: Action) -> tuple[SqlFile, ...]:
    """Return the SQL files that an action reads, for the warehouse or for its source."""
    if isinstance(action, SqlAction):
        return action.files
    if isinstance(action, RestApi) and action.repeat_sql:
        return (action.repeat_sql,)
    if isinstance(action, Export) and action.query:
        return (action.query,)
    return ()


def placeholders_in(file: SqlFile, text: str) -> Iterator[tuple[str, Position]]:
    """Yield each name in `{{ }}` outside comments. In a string only known names count, as '{{a}}' is an array."""
    if "{{" not in text:
        return
    quiet = (token for token in sqltext.tokens(text) if token.kind in ("comment", "string"))
    token = next(quiet, None)
    line = 1
    counted_to = 0
    for match in _PLACEHOLDER.finditer(text):
        while token and token.end <= match.start():
            token = next(quiet, None)
        if token is None or token.offset > match.start() or _counts_inside(token, match[1].strip()):
            line += text.count("\n", counted_to, match.start())
            counted_to = match.start()
            name = match[1]
            if name.strip() in WINDOW_NAMES:  # these may have spaces, as in a request
                name = name.strip()
            yield name, Position(str(file.path), line)


def _counts_inside(token: sqltext.Token, name: str) -> bool:
    is_meant = name in _EVERYWHERE or name in _ONLY_IN or name.startswith(("start_", "end_"))
    return token.kind == "string" and is_meant


def _placeholders_of(action: Action) -> list[str]:
    if isinstance(action, SqlAction):
        return [*WINDOW_NAMES, *(name for name, value in action.placeholders.items() if value)]
    if isinstance(action, RestApi):
        return list(WINDOW_NAMES)
    if isinstance(action, Export) and action.is_incremental:
        return ["ts_column", "last_ts_value"] if action.time_column else ["last_ts_value"]
    return []


def _check_file(file: SqlFile, filled: Collection[str]) -> Iterator[Finding]:
    if missing := list(check_exists(file.path, file.named_at)):
        yield from missing
        return
    try:
        text = file.read() if file.may_be_a_dump else read_text(file.path)
    except Fault as fault:
        yield from fault.findings
        return
    yield from check_comments(str(file.path), text)
    if all(name in filled for name in _PLACEHOLDER.findall(text)):  # as in most files, which need no tokenising then
        return
    for name, where in placeholders_in(file, text):
        if name in filled:
            continue
        if not filled:
            remedy = "write the value itself: the project's `setup` fills only {owner}"
        elif "|" in name:
            remedy = "an SQL file takes no filters: compute it in SQL, as in date '{{start_date}}' - 1"
        else:
            remedy = _ONLY_IN.get(name) or suggest(name, filled)
        yield rule("sql-placeholder", where, f"nothing fills {{{{{name}}}}}", remedy)


def leaves_its_folder(name: str) -> bool:
    """Return whether a file's name is absolute or otherwise names no file inside its folder."""
    return os.path.isabs(name) or os.path.normpath(name).split(os.sep)[0] in ("..", ".") or "\0" in name


def check_flow(files: TaskFiles) -> Iterator[Finding]:
    """Yield what is wrong with a task's pointers, such as a read of a file that nothing has written."""
    flow = _Flow(files)
    for action in files.task.actions:
        for pointer in action.pointers:
            place = pointer.place
            if leaves_its_folder(place.file) or "\0" in place.folder:
                remedy = "name a file inside it; `dir` chooses another task, or with `type: fs` any folder"
                yield rule("pointer-escapes", pointer.where, f"`{place.file}` leaves its folder", remedy)
            if place.in_task and place.folder != files.task.id and not files.project.has_task(place.folder):
                remedy = "give a task's id, or add `type: fs` for a folder"
                remedy = suggest(place.folder, files.project.task_ids, remedy)
                yield rule("unknown-dependency", pointer.source.at("dir"), f"there is no task `{place.folder}`", remedy)
        yield from flow.check_action(action)


class _Flow:
    """Follows a task's actions in order, and remembers which files exist and which of them are indexes."""

    def __init__(self, files: TaskFiles) -> None:
        self.files = files
        self.is_index: dict[Place, bool | None] = {}
        self.consumed: dict[Place, Action] = {}
        self.anything_may_exist = False

    def check_action(self, action: Action) -> Iterator[Finding]:
        if isinstance(action, RestApi) and action.output:
            self.is_index[action.output.place] = action.repeated
        elif isinstance(action, FileCopy) and action.origin and action.output:
            yield from self.check_read(action.origin)
            self.is_index[action.output.place] = self.is_index.get(action.origin.place)
        elif isinstance(action, JsonLoad) and (origin := action.origin):
            yield from self.check_read(origin)
            self.consumed[origin.place] = action
            is_index = self.is_index.pop(origin.place, None)
            if is_index and not action.is_index:
                message = f"`{origin.place.file}` is a repeat's index, but it is read as data"
                yield rule("index-mismatch", origin.where, message, "add `file_is_index: true` to `origin`")
            elif is_index is False and action.is_index:
                message = f"`{origin.place.file}` is a single reply, but it is read as an index"
                yield rule("index-mismatch", origin.source.at("file_is_index"), message, "remove `file_is_index`")
        elif not isinstance(action, SqlAction | Import | JsonLoad):
            self.anything_may_exist = True

    def check_read(self, origin: Pointer) -> Iterator[Finding]:
        place = origin.place
        if place in self.is_index or self.anything_may_exist or leaves_its_folder(place.file):
            return
        if place in self.consumed:
            message = f"`{place.file}` is gone by now: action {self.consumed[place].name} deletes it after loading"
            yield rule("missing-origin", origin.where, message, "`filecopy` it first, and load the copy here")
        elif consumer := _consumer_before(self.files, place):
            yield _consumed_by_another_task(self.files.task, origin, *consumer)
        elif place.in_task and self.files.project.has_task(place.folder) and not self.is_supplied(place):
            written = [known.file for known in self.is_index]
            remedy = suggest(place.file, written, "write it in an earlier action, or add it to a scenario's `files`")
            message = f"no action, task, file or scenario supplies `{place.file}`"
            yield rule("missing-origin", origin.where, message, remedy)

    def is_supplied(self, place: Place) -> bool:
        project = self.files.project
        task = self.files.task
        tests = self.files.tests
        if os.path.exists(project.folder_of(place.folder) / place.file):
            return True
        scenarios = (*tests.offline, tests.live)
        if any(task.place_of(file.name) == place for scenario in scenarios for file in scenario.files):
            return True
        kinds = {is_index for writer, is_index in project.written_places.get(place, []) if writer != task.id}
        if len(kinds) == 1:
            self.is_index[place] = next(iter(kinds))
        owner = project.files(place.folder).task
        has_unknown_action = any(type(action) is Action for action in owner.actions)
        return bool(kinds) or (owner is not task and has_unknown_action)


def _consumer_before(files: TaskFiles, place: Place) -> tuple[Task, JsonLoad] | None:
    """Return another task and its json action that have always deleted a file by the time that this task runs."""
    project = files.project
    own_id = files.task.id
    if not files.task.depends and place.folder == own_id:
        return None
    earlier = project.with_dependencies(project.depends(own_id))
    owners = [place.folder] if place.in_task and project.has_task(place.folder) else []
    for task_id in dict.fromkeys([*earlier, *owners]):
        task = project.files(task_id).task
        load = _last_load_of(task, place)
        if load is None or task_id == own_id:
            continue
        writers = {writer for writer, _ in project.written_places.get(place, [])}
        follows_all_writers = task_id in earlier and writers <= set(project.with_dependencies([task_id]))
        if follows_all_writers or writers == {task_id}:
            return task, load
    return None


def _last_load_of(task: Task, place: Place) -> JsonLoad | None:
    """Return the action that loads and deletes a file, unless a later action may write it again."""
    for action in reversed(task.actions):
        if isinstance(action, JsonLoad) and action.origin and action.origin.place == place:
            return action
        if type(action) is Action or (action.output and action.output.place == place):
            return None
    return None


def _consumed_by_another_task(task: Task, origin: Pointer, other: Task, load: JsonLoad) -> Finding:
    name = origin.place.file
    message = f"`{name}` is gone when this task runs: action {load.name} of {other.id} deletes it after loading"
    if load.is_index:
        remedy = (
            f"the replies of a repeat can be loaded only once, so have {other.id} store the children "
            "in a jsonb column, and fill this table from that with a `shadow` or `runsql`"
        )
        return rule("missing-origin", origin.where, message, remedy)
    assert load.origin
    copy = f"{task.id.rpartition('.')[2]}_{os.path.basename(name)}"
    source = ", ".join(f"{key}: {value}" for key, value in load.origin.source.items())
    remedy = (
        f"to share the reply, add `{{do: filecopy, origin: {{{source}}}, destination: {{file: {copy}}}}}` "
        f"before that action, and read `origin: {{file: {copy}, dir: {other.id}}}` here"
    )
    return rule("missing-origin", origin.where, message, remedy)
