"""The plugins of one run, and what they supply."""

from collections.abc import Callable
from functools import partial

import pluggy

from pytest_haulwork.actions import builtin
from pytest_haulwork.actions.context import ActionRunner
from pytest_haulwork.actions.hooks import Hooks
from pytest_haulwork.core.findings import Finding
from pytest_haulwork.database.tables.table import Table
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.http.auth import AuthContext, Authenticator, AuthFactory


class Plugins:
    """The plugins of a run: the built-in one, the installed ones, and any registered later. The latest wins."""

    def __init__(self) -> None:
        self._manager = pluggy.PluginManager("haulwork")
        self._manager.add_hookspecs(Hooks)
        self._manager.register(builtin)
        self._manager.load_setuptools_entrypoints("haulwork")
        self._runners: dict[str, ActionRunner | None] = {}
        self._auth_factories: dict[str, Callable[[AuthContext], object] | None] = {}

    def register(self, plugin: object) -> None:
        if not self._manager.is_registered(plugin):
            self._manager.register(plugin, name=str(id(plugin)))
            self._runners.clear()
            self._auth_factories.clear()

    def action(self, name: str) -> ActionRunner | None:
        """Return the function that runs `do: name`, if a plugin has one."""
        if name not in self._runners:
            self._runners[name] = self._manager.hook.haulwork_action(name=name)
        return self._runners[name]

    def auth(self, method: str) -> AuthFactory | None:
        """Return what makes the authenticator of an auth method, if a plugin has one."""
        if method not in self._auth_factories:
            self._auth_factories[method] = self._manager.hook.haulwork_auth(method=method)
        factory = self._auth_factories[method]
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
