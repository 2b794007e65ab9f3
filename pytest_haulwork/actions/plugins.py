"""The hooks through which actions, auth methods and checks are supplied, the built-in plugin, and a run's plugins."""

import shutil
from collections.abc import Callable, Iterable
from functools import partial

import pluggy

from pytest_haulwork.actions.context import ActionContext, ActionRunner
from pytest_haulwork.actions.load.action import run_json
from pytest_haulwork.actions.replies.files import mark_partial, partial_reason
from pytest_haulwork.actions.replies.pointers import missing_file
from pytest_haulwork.actions.restapi.fetching import Fetcher
from pytest_haulwork.actions.sql.runsql import run_runsql
from pytest_haulwork.core.findings import Finding, OnlyInProduction
from pytest_haulwork.database.tables.table import Table
from pytest_haulwork.definitions.actions import Action, FileCopy, History, Import, Shadow
from pytest_haulwork.definitions.keys import REPLACEABLE_ACTIONS
from pytest_haulwork.definitions.restapi import RestApi
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.http.auth import BUILT_IN, AuthContext, Authenticator, AuthFactory

hookimpl = pluggy.HookimplMarker("haulwork")
_hookspec = pluggy.HookspecMarker("haulwork")


class _Hooks:
    """The specifications of the hooks that a plugin may implement."""

    @_hookspec(firstresult=True)
    def haulwork_action(self, name: str) -> ActionRunner | None:
        """Return the function that runs `do: name`. It is called with the context and the action."""

    @_hookspec(firstresult=True)
    def haulwork_auth(self, method: str) -> Callable[[AuthContext], object] | None:
        """Return what makes an Authenticator or a requests AuthBase for `auth.method`, given in lower case."""

    @_hookspec
    def haulwork_check(self, task: Task, table: Table) -> Iterable[Finding] | None:
        """Return findings about a table after a scenario. They go to its `result` item."""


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
    from pytest_haulwork.actions.exports import run_import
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


class _BuiltIn:
    """The plugin that supplies our own actions and auth methods."""

    @hookimpl
    def haulwork_action(self, name: str) -> ActionRunner | None:
        return _ACTIONS.get(name)

    @hookimpl
    def haulwork_auth(self, method: str) -> AuthFactory | None:
        return BUILT_IN.get(method)


def is_from_plugin(runner: ActionRunner | None) -> bool:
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


class Plugins:
    """The plugins of a run: the built-in one, the installed ones, and any registered later. The latest wins."""

    def __init__(self) -> None:
        self._manager = pluggy.PluginManager("haulwork")
        self._manager.add_hookspecs(_Hooks)
        self._manager.register(_BuiltIn())
        self._manager.load_setuptools_entrypoints("haulwork")

    def register(self, plugin: object) -> None:
        if not self._manager.is_registered(plugin):
            self._manager.register(plugin, name=str(id(plugin)))

    def action(self, name: str) -> ActionRunner | None:
        """Return the function that runs `do: name`, if a plugin has one."""
        runner: ActionRunner | None = self._manager.hook.haulwork_action(name=name)
        return runner

    def auth(self, method: str) -> AuthFactory | None:
        """Return what makes the authenticator of an auth method, if a plugin has one."""
        factory = self._manager.hook.haulwork_auth(method=method)
        if factory is None or (isinstance(factory, type) and issubclass(factory, Authenticator)):
            return factory
        return partial(_as_authenticator, factory)

    @property
    def has_checks(self) -> bool:
        return bool(self._manager.hook.haulwork_check.get_hookimpls())

    def check(self, task: Task, table: Table) -> list[Finding]:
        return [finding for found in self._manager.hook.haulwork_check(task=task, table=table) for finding in found]


def _as_authenticator(given: Callable[[AuthContext], object], context: AuthContext) -> Authenticator:
    from pytest_haulwork.http.wire import adapted

    return adapted(given, context)
