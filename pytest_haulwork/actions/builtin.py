"""The built-in actions and auth methods, as a plugin."""

import shutil

from pytest_haulwork.actions.context import ActionContext, ActionRunner
from pytest_haulwork.actions.hooks import hookimpl
from pytest_haulwork.actions.load.action import run_json
from pytest_haulwork.actions.replies.index import mark_partial, partial_reason
from pytest_haulwork.actions.replies.pointers import missing_file
from pytest_haulwork.actions.restapi.fetching import Fetcher
from pytest_haulwork.actions.sql.runsql import run_runsql
from pytest_haulwork.core.findings import OnlyInProduction
from pytest_haulwork.definitions.actions import Action, FileCopy, History, Import, Shadow
from pytest_haulwork.definitions.keys.task import REPLACEABLE_ACTIONS
from pytest_haulwork.definitions.restapi import RestApi
from pytest_haulwork.http import auth


def _run_restapi(context: ActionContext, fetch: RestApi) -> None:
    if fetch.repeated:
        from pytest_haulwork.actions.restapi.repeated import RepeatedFetch

        RepeatedFetch(context, fetch).run()
    else:
        Fetcher(context, fetch).save_single_reply()


def _run_filecopy(context: ActionContext, action: FileCopy) -> None:
    """Copy `origin` to `destination`. The copy of a partial read is partial too."""
    workspace = context.workspace
    origin = workspace.origin_of(action)
    destination = workspace.output_of(action)
    if not workspace.exists(origin):
        raise missing_file(context, action)
    if destination == origin:
        return
    mark_partial(workspace, destination, partial_reason(workspace, origin))
    with workspace.open(origin) as source, workspace.replace(destination) as target:
        shutil.copyfileobj(source, target)


def _run_replaceable(context: ActionContext, action: Action) -> None:
    """Run one of dapu's actions that `conf/agents.yaml` may replace with other code."""
    if _has_agent(context, action):
        raise OnlyInProduction(f"conf/agents.yaml replaces `{action.do}`, so only dapu or a plugin can run it")
    # These are imported late, because most projects have none of these actions.
    from pytest_haulwork.actions.imports.export import run_import
    from pytest_haulwork.actions.sql import history, shadow

    if isinstance(action, Shadow):
        shadow.Rebuild(context, action).run()
    elif isinstance(action, History):
        history.run_history(context, action)
    elif isinstance(action, Import):
        run_import(context, action)


_ACTIONS: dict[str, ActionRunner] = {
    "restapi": _run_restapi,
    "json": run_json,
    "runsql": run_runsql,
    "filecopy": _run_filecopy,
    **dict.fromkeys(REPLACEABLE_ACTIONS, _run_replaceable),
}


@hookimpl
def haulwork_action(name: str) -> ActionRunner | None:
    return _ACTIONS.get(name)


@hookimpl
def haulwork_auth(method: str) -> auth.AuthFactory | None:
    return auth.BUILT_IN.get(method)


def is_from_plugin(runner: ActionRunner | None) -> bool:
    """Whether a user's plugin supplies this runner."""
    return runner is not None and runner not in _ACTIONS.values()


def can_run(context: ActionContext, action: Action) -> bool:
    """Whether the action would really run here, and not be skipped or only checked."""
    runner = context.plugins.action(action.do)
    if runner is _run_replaceable:
        return not (isinstance(action, Import) or _has_agent(context, action))
    return runner is not None


def _has_agent(context: ActionContext, action: Action) -> bool:
    """Whether `conf/agents.yaml` replaces the action."""
    return action.do in context.files.project.agents.content
