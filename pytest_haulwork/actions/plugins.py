"""The plugins of one run, and what they supply."""

import pluggy

from pytest_haulwork.actions import builtin
from pytest_haulwork.actions.context import ActionRunner
from pytest_haulwork.actions.hooks import Hooks
from pytest_haulwork.core.findings import Finding
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.http.auth import AuthFactory
from pytest_haulwork.tables.table import Table


class Plugins:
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
        return runner

    def auth(self, method: str) -> AuthFactory | None:
        factory: AuthFactory | None = self._manager.hook.haulwork_auth(method=method)
        return factory

    @property
    def has_checks(self) -> bool:
        return bool(self._manager.hook.haulwork_check.get_hookimpls())

    def check(self, task: Task, table: Table) -> list[Finding]:
        return [finding for found in self._manager.hook.haulwork_check(task=task, table=table) for finding in found]
