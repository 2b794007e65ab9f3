"""The gate: running every rule that a task's files alone decide."""

from collections.abc import Callable, Iterator

from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Finding, suggest
from pytest_haulwork.definitions.actions import Action, JsonLoad
from pytest_haulwork.definitions.keys.task import ACTIONS, REPLACEABLE_ACTIONS, STATUSES
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.restapi import RestApi
from pytest_haulwork.rules.codes import rule, with_level
from pytest_haulwork.rules.columns import check_load
from pytest_haulwork.rules.flow import check_flow
from pytest_haulwork.rules.layout import check_layout, check_links
from pytest_haulwork.rules.restapi import check_fetch
from pytest_haulwork.rules.scenarios import check_tests
from pytest_haulwork.rules.sqlfiles import check_sql_files
from pytest_haulwork.rules.surprises import check_surprises

Knows = Callable[[str], bool]


def check_status(files: TaskFiles) -> Iterator[Finding]:
    """Yield the findings for a task that is not active: broken links, and a misspelt `status`."""
    yield from check_links(files)
    status = jsontext.as_text(files.task.status)
    if status not in STATUSES:
        message = f"`status: {status}` is not known, and any status but `active` would switch the task off"
        yield rule("unknown-status", files.task.source.at("status"), message, suggest(status, STATUSES))


def check_task(files: TaskFiles, plugin_supplies: Knows, knows_auth: Knows) -> Iterator[Finding]:
    """Yield the findings for an active task. `plugin_supplies` is true of an action that a user's plugin runs."""
    if broken_links := list(check_links(files)):
        yield from broken_links
        if any(finding.where.file == files.task.source.file for finding in broken_links):
            return
    for checked in files.checked:
        yield from map(with_level, checked.findings)
    yield from check_surprises(files)
    yield from check_layout(files)
    actions = [action for action in files.task.actions if not _has_own_keys(files, action, plugin_supplies)]
    for action in actions:
        yield from _check_action(files, action, knows_auth)
    yield from check_sql_files(files, actions)
    yield from check_flow(files)
    yield from check_tests(files)
    if files.task.is_under_dapu:
        from pytest_haulwork.rules.dapu.portability import check_portability

        yield from check_portability(files, actions, plugin_supplies, knows_auth)
    else:
        from pytest_haulwork.rules.windows import check_windows

        yield from check_windows(files)


def _has_own_keys(files: TaskFiles, action: Action, plugin_supplies: Knows) -> bool:
    """Return whether an agent or a plugin gives the action its meaning, so that we cannot check its keys."""
    if action.do in ACTIONS and action.do not in REPLACEABLE_ACTIONS:
        return False
    return action.do in files.project.agents.content or plugin_supplies(action.do)


def _check_action(files: TaskFiles, action: Action, knows_auth: Knows) -> Iterator[Finding]:
    if isinstance(action, RestApi):
        yield from check_fetch(files, action, knows_auth)
    elif isinstance(action, JsonLoad):
        yield from check_load(files.task, action)
    elif action.do in (*REPLACEABLE_ACTIONS, "stream"):
        from pytest_haulwork.rules.dapu.actions import check_keys

        yield from check_keys(action)
    elif action.do and action.do not in ACTIONS:
        remedy = suggest(action.do, [*ACTIONS, *files.project.agents.content])
        yield rule("unknown-action", action.where, f"unknown action `{action.do}`", remedy)
