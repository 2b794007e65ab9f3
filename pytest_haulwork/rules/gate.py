"""All that can be said of a task from its own files."""

from collections.abc import Callable, Iterator

from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Finding, suggest
from pytest_haulwork.definitions.actions.jsonload import JsonLoad
from pytest_haulwork.definitions.actions.restapi import RestApi
from pytest_haulwork.definitions.keys.task import ACTIONS_NOT_RUN, BUILT_IN_ACTIONS
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.rules.codes import rule
from pytest_haulwork.rules.columns import check_load
from pytest_haulwork.rules.dapu.tasks import check_portability
from pytest_haulwork.rules.flow import check_flow
from pytest_haulwork.rules.layout import check_layout
from pytest_haulwork.rules.restapi import check_fetch
from pytest_haulwork.rules.scenarios import check_tests

Knows = Callable[[str], bool]


def check_status(files: TaskFiles) -> Iterator[Finding]:
    status = jsontext.as_text(files.task.status)
    if status not in ("active", "draft", "old"):
        message = f"`status: {status}` skips the task, as anything but `active` does"
        yield rule(
            "unknown-status", files.task.source.at("status"), message, suggest(status, ("active", "draft", "old"))
        )


def check_task(files: TaskFiles, knows_action: Knows, knows_auth: Knows) -> Iterator[Finding]:
    task = files.task
    for checked in files.checked:
        yield from checked.findings
    yield from check_layout(files)
    listed = (*BUILT_IN_ACTIONS, *ACTIONS_NOT_RUN, *files.project.agents.content)
    known = {action.do for action in task.actions if action.do in listed or knows_action(action.do)}
    for action in task.actions:
        if isinstance(action, RestApi):
            yield from check_fetch(files, action, knows_auth)
        elif isinstance(action, JsonLoad):
            yield from check_load(task, action)
        elif action.do and action.do not in known:
            yield rule("unknown-action", action.where, f"unknown action `{action.do}`", suggest(action.do, listed))
    yield from check_flow(files)
    yield from check_tests(files)
    if task.runner == "dapu":
        yield from check_portability(files, known)
