"""What dapu would ignore, refuse or get wrong, as far as a task's files show it."""

from collections.abc import Callable, Iterator

import yaml

from pytest_haulwork.core.findings import Finding
from pytest_haulwork.definitions.actions import Action, Import, JsonLoad
from pytest_haulwork.definitions.keys.task import ACTIONS
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.restapi import RestApi
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.definitions.yamlfile import Surprise
from pytest_haulwork.rules.codes import rule
from pytest_haulwork.rules.dapu.actions import check_empty_keys, check_import
from pytest_haulwork.rules.dapu.jsonload import check_load
from pytest_haulwork.rules.dapu.project import check_deletions, check_project, check_route
from pytest_haulwork.rules.dapu.restapi import check_auth, check_request
from pytest_haulwork.rules.dapu.schedule import check_schedule
from pytest_haulwork.rules.dapu.sqlfiles import check_action_files, check_versions
from pytest_haulwork.rules.dapu.wording import OR_SWITCH, STOPS_WORKER, unsupported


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
    yield from check_schedule(files)
    yield from _check_dates(files)
    yield from check_versions(files)
    if "window" in files.task.source:
        yield unsupported(files.task.source.at("window"), "`window`", "keep no record of the days that it has missed")
    for action in actions:
        yield from check_empty_keys(action)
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
    for date in filter(_is_date, files.definition.surprises):
        if _as_python_spells_it(date) is None:
            yield _date_finding(date, "fail to read the file")
        elif date.path[0] == "actions":
            yield _date_finding(date, STOPS_WORKER)
    for date in filter(_is_date, files.route.surprises):
        if effect := _effect_in_route(files.task, date):
            yield _date_finding(date, effect)


def _is_date(surprise: Surprise) -> bool:
    return surprise.is_date and bool(surprise.path)


def _as_python_spells_it(date: Surprise) -> str | None:
    """Return a date as Python prints it, or None for what only looks like one, such as 2026-02-30."""
    try:
        return str(yaml.safe_load(date.written))
    except ValueError:
        return None


def _effect_in_route(task: Task, date: Surprise) -> str | None:
    spelled = _as_python_spells_it(date)
    if spelled is None:
        return "fail to read the file"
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


def _date_finding(date: Surprise, effect: str) -> Finding:
    subject = "this unquoted value" if "auth" in date.path else date.written
    message = f"{subject} is a date to YAML, and dapu would {effect}"
    return rule("dapu-date", date.where, message, "put quotes around it")
