"""What dapu would ignore, refuse or get wrong, as far as a task's files show it."""

from collections.abc import Callable, Iterator

from pytest_haulwork.core.findings import Finding
from pytest_haulwork.definitions.actions.base import Action
from pytest_haulwork.definitions.actions.imports import Import
from pytest_haulwork.definitions.actions.jsonload import JsonLoad
from pytest_haulwork.definitions.actions.restapi import RestApi
from pytest_haulwork.definitions.keys.task import ACTIONS
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.rules.codes import rule
from pytest_haulwork.rules.dapu.actions import check_empty_keys, check_import
from pytest_haulwork.rules.dapu.dates import check_dates
from pytest_haulwork.rules.dapu.jsonload import check_load
from pytest_haulwork.rules.dapu.project import check_deletions, check_project, check_route
from pytest_haulwork.rules.dapu.restapi import check_auth, check_request
from pytest_haulwork.rules.dapu.schedule import check_schedule
from pytest_haulwork.rules.dapu.sqlfiles import check_action_files, check_versions
from pytest_haulwork.rules.dapu.wording import OR_SWITCH, unsupported


def check_portability(
    files: TaskFiles,
    actions: list[Action],
    plugin_supplies: Callable[[str], bool],
    knows_auth: Callable[[str], bool],
) -> Iterator[Finding]:
    """`actions` are those of the task whose keys have their usual meaning."""
    yield from check_project(files.project)
    yield from check_route(files)
    yield from check_deletions(files)
    yield from check_schedule(files)
    yield from check_dates(files)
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
