"""The plugins of one run, and what they supply."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, cast

import pluggy

from pytest_haulwork.actions import builtin
from pytest_haulwork.actions.context import ActionContext, ActionRunner
from pytest_haulwork.actions.hooks import Hooks
from pytest_haulwork.core.findings import Finding
from pytest_haulwork.definitions.actions.base import Action
from pytest_haulwork.definitions.actions.restapi import RestApi
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.http.auth import BUILT_IN, AuthContext, Authenticator, AuthFactory
from pytest_haulwork.tables.table import Table


class Plugins:
    """The built-in plugin, those that are installed, and those that are registered later, which come first."""

    def __init__(self) -> None:
        self._manager = pluggy.PluginManager("haulwork")
        self._manager.add_hookspecs(Hooks)
        self._manager.register(builtin)
        self._manager.load_setuptools_entrypoints("haulwork")

    def register(self, plugin: object) -> None:
        if not self._manager.is_registered(plugin):
            self._manager.register(plugin, name=str(id(plugin)))

    def action(self, name: str) -> ActionRunner | None:
        runner: ActionRunner | None = self._manager.hook.haulwork_action(name=name)
        may_run_plugin_code = builtin.is_from_plugin(runner) or name == "restapi"
        return partial(self._run, runner) if runner and may_run_plugin_code else runner

    def auth(self, method: str) -> AuthFactory | None:
        factory = self._manager.hook.haulwork_auth(method=method)
        return None if factory is None else partial(_authenticator, factory)

    @property
    def has_checks(self) -> bool:
        return bool(self._manager.hook.haulwork_check.get_hookimpls())

    def check(self, task: Task, table: Table) -> list[Finding]:
        return [finding for found in self._manager.hook.haulwork_check(task=task, table=table) for finding in found]

    def _run(self, runner: ActionRunner, context: ActionContext, action: Action) -> None:
        """Our own code sends only through the transport. A plugin's is held to it."""
        is_ours = not builtin.is_from_plugin(runner) and not self._has_plugins_auth(action)
        with nullcontext() if is_ours else cast(Any, context.transport).confined(action.where):
            runner(context, action)

    def _has_plugins_auth(self, action: Action) -> bool:
        if not isinstance(action, RestApi):
            return False
        return self._manager.hook.haulwork_auth(method=action.auth.method) not in BUILT_IN.values()


def _authenticator(factory: Callable[[AuthContext], Any], context: AuthContext) -> Authenticator:
    if isinstance(factory, type) and issubclass(factory, Authenticator):
        return factory(context)
    from pytest_haulwork.http.authbase import adapted

    return adapted(factory, context)
