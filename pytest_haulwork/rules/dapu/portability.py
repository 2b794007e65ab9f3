"""What dapu would ignore, refuse or get wrong in a task, and whether it would ever start it."""

from collections.abc import Callable, Iterator

import yaml

from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Finding
from pytest_haulwork.definitions.actions import COLUMN_LISTS, Action, Import, JsonLoad
from pytest_haulwork.definitions.expressions.intervals import Reading, read_interval
from pytest_haulwork.definitions.keys import ACTIONS
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.restapi import RestApi
from pytest_haulwork.definitions.task import USUAL_PAUSE, Schedule, Task
from pytest_haulwork.definitions.yamlfile import Surprise
from pytest_haulwork.rules.codes import OR_SWITCH, STOPS_WORKER, rule, unsupported
from pytest_haulwork.rules.dapu.actions import check_import, check_not_empty
from pytest_haulwork.rules.dapu.load import check_load
from pytest_haulwork.rules.dapu.meta import SMALLINTS
from pytest_haulwork.rules.dapu.project import (
    check_action_files,
    check_deletions,
    check_project,
    check_route,
    check_versions,
)
from pytest_haulwork.rules.dapu.restapi import check_auth, check_request

_MAY_NOT_BE_EMPTY = {"json": ("pkcols",), "export": ("pkcols",), "runsql": COLUMN_LISTS, "history": COLUMN_LISTS}


def check_portability(
    files: TaskFiles,
    actions: list[Action],
    plugin_supplies: Callable[[str], bool],
    knows_auth: Callable[[str], bool],
) -> Iterator[Finding]:
    """Yield the findings of all static dapu rules. `actions` are those whose keys have their usual meaning."""
    yield from check_project(files.project)
    yield from check_route(files)
    yield from check_deletions(files)
    yield from _check_schedule(files)
    yield from _check_dates(files)
    yield from check_versions(files)
    if "window" in files.task.source:
        yield unsupported(files.task.source.at("window"), "`window`", "keep no record of the days that it has missed")
    for action in actions:
        for key in _MAY_NOT_BE_EMPTY.get(action.do, ()):
            yield from check_not_empty(action.source, key)
        yield from check_action_files(action)
        if isinstance(action, RestApi):
            yield from check_request(files, action)
            yield from check_auth(action.auth, knows_auth)
        elif isinstance(action, JsonLoad):
            yield from check_load(action)
        elif isinstance(action, Import):
            yield from check_import(files.task, action)
    for action in files.task.actions:
        is_dapus = action.do in ACTIONS or action.do in files.project.agents.content
        if not is_dapus and plugin_supplies(action.do):
            message = f"dapu would fail on `{action.do}`, which only a plugin supplies"
            yield rule("dapu-unsupported", action.where, message, f"list it in conf/agents.yaml, {OR_SWITCH}")


def _check_dates(files: TaskFiles) -> Iterator[Finding]:
    """Yield a finding for each unquoted date that dapu would fail on or change. It reads one as a Python object."""
    for file in (files.definition, files.route):
        for date in (surprise for surprise in file.surprises if surprise.is_date and surprise.path):
            if effect := _effect_of_date(files.task, date, is_in_route=file is files.route):
                subject = "this unquoted value" if "auth" in date.path else date.written
                message = f"{subject} is a date to YAML, and dapu would {effect}"
                yield rule("dapu-date", date.where, message, "put quotes around it")


def _effect_of_date(task: Task, date: Surprise, *, is_in_route: bool) -> str | None:
    try:
        spelled = str(yaml.safe_load(date.written))
    except ValueError:  # it only looks like a date, as 2026-02-30 does
        return "fail to read the file"
    if not is_in_route:
        return STOPS_WORKER if date.path[0] == "actions" else None
    requests = [fetch.request for fetch in task.fetches if fetch.request.api == date.path[0]]
    match date.path:
        case ("name" | "type" | "alias",):
            return "fail to register the route"
        case (_, "headers", _) if requests:
            return "fail on the header"
        case (_, "params" | "body" as key, *_) if spelled != date.written:
            is_sent = any(key not in request.source for request in requests)
            return f"send it as {spelled}" if is_sent else None
    return None


def _check_schedule(files: TaskFiles) -> Iterator[Finding]:
    schedule = files.task.schedule
    yield from check_not_empty(files.task.source, "run", STOPS_WORKER)
    if schedule.keep_pause != USUAL_PAUSE and (message := _pause_problem(schedule.keep_pause)):
        remedy = "write numbers with their units, such as `15 minutes` or `1 day 6 hours`"
        yield rule("dapu-interval", schedule.source.at("keep_pause"), message, remedy)
    yield from _check_ever_starts(files, schedule)
    if schedule.priority not in SMALLINTS:
        message = f"`priority` does not fit dapu's table, so it would {STOPS_WORKER}"
        yield rule("dapu-too-large", schedule.source.at("priority"), message, "use a small number; the default is 3")


def _pause_problem(pause: object) -> str | None:
    if not isinstance(pause, str):
        return f"`keep_pause` {'is empty' if pause is None else 'has no unit'}, so dapu would {STOPS_WORKER}"
    reading = read_interval(pause)
    if reading is Reading.NO_INTERVAL:
        return f"`keep_pause: {pause}` is not an interval, so dapu would wait {USUAL_PAUSE} instead"
    if reading is Reading.BARE_SECONDS:
        return f"`keep_pause: {pause}` has a number with no unit, which dapu would take for seconds"
    return None


def _check_ever_starts(files: TaskFiles, schedule: Schedule) -> Iterator[Finding]:
    project = files.project
    source = files.task.source
    dependencies = [(name.lower(), where) for name, where in source.entries("depends")]
    for task_id, where in dependencies:
        if project.has_task(task_id) and not (other := project.files(task_id).task).is_active:
            status = jsontext.as_text(other.status)
            message = f"{task_id} has the status {status}, so on a new database dapu would never start this task"
            yield rule("dapu-never-runs", where, message, f"make {task_id} active, or take it out of `depends`")
    if dependencies or schedule.parts_of_the_day or not files.definition.whole:
        return
    if "depends" in source:
        message = "with an empty `depends`, dapu would wait for nothing and never start the task"
        yield rule("dapu-never-runs", source.at("depends"), message, "remove the key")
    else:
        message = "`run` allows no part of the day and `depends` names no task, so dapu would never start this one"
        remedy = "set `morning`, `workhours` or `evening` to true, or write `status: draft`"
        yield rule("dapu-never-runs", source.at("run"), message, remedy)
