"""The gate: running every rule that a task's files alone decide."""

from collections.abc import Callable, Iterator
from decimal import Decimal

from msgspec.structs import replace

from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Finding, suggest
from pytest_haulwork.definitions.actions import Action, JsonLoad
from pytest_haulwork.definitions.columns.numbers import BOOL, DECIMAL
from pytest_haulwork.definitions.keys import ACTIONS, REPLACEABLE_ACTIONS, STATUSES
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.restapi import RestApi
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.definitions.yamlfile import Surprise, value_at
from pytest_haulwork.rules.actions import check_fetch, check_load
from pytest_haulwork.rules.codes import rule, with_level
from pytest_haulwork.rules.files import check_flow, check_layout, check_links, check_sql_files
from pytest_haulwork.rules.scenarios import check_tests

Knows = Callable[[str], bool]

_SENT = ("params", "headers", "body", "auth", "pagination")
_FREE_FORM = frozenset(["params", "headers", "body", "data", "auth", "mapping"])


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
    yield from _check_surprises(files)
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


def _check_surprises(files: TaskFiles) -> Iterator[Finding]:
    """Yield a finding for each changed value: an error if it is sent or stored, and otherwise a warning."""
    task = files.task
    surprises = [(surprise, _matters_in_task(task, surprise)) for surprise in files.definition.surprises]
    surprises += [(surprise, _matters_in_route(task, surprise)) for surprise in files.route.surprises]
    # Through an alias, one written value may have several uses.
    mattering = {(surprise.where, surprise.written) for surprise, matters in surprises if matters}
    for surprise, _ in surprises:
        if not _is_meant(surprise):
            finding = rule("yaml-surprise", surprise.where, surprise.reading, "put quotes around it")
            yield replace(finding, warning=(surprise.where, surprise.written) not in mattering)


def _is_meant(surprise: Surprise) -> bool:
    if surprise.is_date:  # it stays as it is written
        return True
    if isinstance(surprise.value, bool):  # where a key asks for a boolean, `yes` and `off` mean what they say
        return _FREE_FORM.isdisjoint(surprise.path)
    is_seconds = "timeout" in surprise.path and _FREE_FORM.isdisjoint(surprise.path)
    return is_seconds and ":" not in surprise.written


def _matters_in_task(task: Task, surprise: Surprise) -> bool:
    match surprise.path:
        case ("actions", _, "api_source", key, *_):
            return key in _SENT
        case ("actions", _, "repeat", _, "params", *_):
            return True
        case ("actions", _, "cols", _, "data", *_):
            return not _keeps_its_meaning(task, surprise)
    return False


def _keeps_its_meaning(task: Task, surprise: Surprise) -> bool:
    """Return whether a constant is stored as meant: `yes` in a boolean column, or `1.10` in a decimal one."""
    source = value_at(task.source, surprise.path[:4])
    converters = {column.type.converter for load in task.loads for column in load.columns if column.source is source}
    if isinstance(surprise.value, bool):
        return BOOL in converters
    return DECIMAL in converters and isinstance(surprise.value, Decimal) and ":" not in surprise.written


def _matters_in_route(task: Task, surprise: Surprise) -> bool:
    """Return whether a changed value in route.yaml is sent by one of this task's requests."""
    logins = [fetch.auth.login for fetch in task.fetches if fetch.auth.login]
    aliases = {request.api for request in (*logins, *(fetch.request for fetch in task.fetches))}
    return len(surprise.path) > 1 and surprise.path[0] in aliases and surprise.path[1] in _SENT
