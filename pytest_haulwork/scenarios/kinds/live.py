"""The scenario `live`: what may reach the real API."""

import os

from pytest_haulwork.actions.context import ActionContext, Observer, RunSettings
from pytest_haulwork.core.findings import NotRun, SetupFault
from pytest_haulwork.definitions.actions.base import Action
from pytest_haulwork.definitions.actions.filecopy import FileCopy
from pytest_haulwork.definitions.actions.jsonload import JsonLoad
from pytest_haulwork.definitions.actions.restapi import Repeat, RestApi
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.http.messages import Transport
from pytest_haulwork.scenarios.kinds.base import Kind


class Live(Kind):
    def settings(self) -> RunSettings:
        options = self.session.options
        return RunSettings(
            window=self.scenario.window,
            environment=os.environ.get,
            limit=options.limit,
            concurrency=1 if options.record else options.concurrency,  # a recording comes out the same each time
            progress=self.session.progress,
        )

    def transport(self) -> Transport:
        self.store.prepare_meanwhile()
        return self.session.network()

    def observers(self) -> list[Observer]:
        observers: list[Observer] = [LiveGuard(self.files)]
        if self.files.tests.recording:
            from pytest_haulwork.recordings.driftwatch import DriftWatcher

            observers.append(DriftWatcher(self.files, may_break=not self.session.options.record))
        return observers


class LiveGuard(Observer):
    def __init__(self, files: TaskFiles) -> None:
        self._settings = files.tests.live.source
        self._allowed = {"GET", *(method.upper() for method, _ in self._settings.entries("allow"))}

    def before(self, context: ActionContext, action: Action) -> None:
        if self._settings.get("skip"):
            raise NotRun("`live.skip` keeps the task offline")
        if isinstance(action, RestApi):
            self._check_request(context, action)
        elif isinstance(action, JsonLoad | FileCopy) and action.origin:
            workspace, place = context.workspace, action.origin.place
            is_own = isinstance(action, JsonLoad) and context.task.fetches_for(action)
            if not (is_own or workspace.readable(workspace.path_of(place))):
                raise NotRun(f"{place.file} comes from outside the task: supply it with `live.files`")

    def queried(self, context: ActionContext, fetch: RestApi, repeats: list[Repeat]) -> list[Repeat]:
        if repeats or fetch.repeats:
            return repeats
        raise NotRun("`repeat_sql` finds its scratch table empty: fill it with `live.setup` in haulwork.test.yaml")

    def _check_request(self, context: ActionContext, fetch: RestApi) -> None:
        if (method := fetch.request.method) not in self._allowed:
            raise NotRun(
                f"{method} may change data, so it is sent only with `live.allow: [{method}]` in haulwork.test.yaml"
            )
        allowed = [other for other in context.task.fetches if other.request.method in self._allowed]
        if missing := context.variables.missing(allowed):
            raise SetupFault.of(missing)
