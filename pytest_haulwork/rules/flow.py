"""Rules for the files that pass from action to action."""

import os
from collections.abc import Iterator

from pytest_haulwork.core.findings import Finding, suggest
from pytest_haulwork.definitions.actions import Action, FileCopy, Import, JsonLoad, Place, Pointer, SqlAction
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.restapi import RestApi
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.rules.codes import rule


def leaves_its_folder(name: str) -> bool:
    """Return whether a file's name is absolute or otherwise names no file inside its folder."""
    return os.path.isabs(name) or os.path.normpath(name).split(os.sep)[0] in ("..", ".") or "\0" in name


def pointers_of(action: Action) -> list[Pointer]:
    """Return the pointers to the files that an action reads or writes."""
    pointers = (getattr(action, name, None) for name in ("origin", "output", "destination"))
    return [pointer for pointer in pointers if pointer]


def check_flow(files: TaskFiles) -> Iterator[Finding]:
    """Yield what is wrong with a task's pointers, such as a read of a file that nothing has written."""
    flow = _Flow(files)
    for action in files.task.actions:
        for pointer in pointers_of(action):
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
        elif isinstance(action, FileCopy) and action.origin and action.destination:
            yield from self.check_read(action.origin)
            self.is_index[action.destination.place] = self.is_index.get(action.origin.place)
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
        written = getattr(action, "output", None) or getattr(action, "destination", None)
        if type(action) is Action or (written and written.place == place):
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
