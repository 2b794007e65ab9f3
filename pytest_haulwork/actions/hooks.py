"""The hooks through which actions, auth methods and checks are supplied, the built-in ones too."""

from collections.abc import Callable, Iterable
from typing import Any

import pluggy

from pytest_haulwork.actions.context import ActionContext
from pytest_haulwork.core.findings import Finding
from pytest_haulwork.definitions.model import Task
from pytest_haulwork.http.auth import AuthContext, Authenticator
from pytest_haulwork.tables.table import Table

ActionRunner = Callable[[ActionContext, Any], None]
AuthFactory = Callable[[AuthContext], Authenticator]

hookimpl = pluggy.HookimplMarker("haulwork")
_hookspec = pluggy.HookspecMarker("haulwork")


class Hooks:
    @_hookspec(firstresult=True)
    def haulwork_action(self, name: str) -> ActionRunner | None:
        """The function that runs `do: name`, called with the context and the action."""

    @_hookspec(firstresult=True)
    def haulwork_auth(self, method: str) -> AuthFactory | None:
        """The Authenticator class for `auth.method`, which is given in lower case."""

    @_hookspec
    def haulwork_check(self, task: Task, table: Table) -> Iterable[Finding] | None:
        """Findings about a table after a scenario. They go to its `result` item."""


class Plugins:
    def __init__(self) -> None:
        from pytest_haulwork.actions import builtin

        self._manager = pluggy.PluginManager("haulwork")
        self._manager.add_hookspecs(Hooks)
        self._manager.register(builtin)
        self._manager.load_setuptools_entrypoints("haulwork")

    def register(self, plugin: object) -> None:
        if not self._manager.is_registered(plugin):
            self._manager.register(plugin, name=str(id(plugin)))

    def action(self, name: str) -> ActionRunner | None:
        runner: ActionRunner | None = self._manager.hook.haulwork_action(name=name)
        return runner

    def auth(self, method: str) -> AuthFactory | None:
        factory: AuthFactory | None = self._manager.hook.haulwork_auth(method=method)
        return factory

    @property
    def has_checks(self) -> bool:
        return bool(self._manager.hook.haulwork_check.get_hookimpls())

    def check(self, task: Task, table: Table) -> list[Finding]:
        return [finding for found in self._manager.hook.haulwork_check(task=task, table=table) for finding in found]
