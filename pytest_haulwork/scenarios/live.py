"""The scenario `live`: what may reach the real API, and how its replies have drifted from the recording."""

from contextlib import suppress

from pytest_haulwork.actions.context import ActionContext, Observer
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Fault, NotRun, SetupFault, listing
from pytest_haulwork.definitions.model import Action, FileCopy, JsonLoad, Repeat, RestApi
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.http.client import Exchange
from pytest_haulwork.http.messages import Reply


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

    def found_no_params(self, context: ActionContext, fetch: RestApi) -> list[Repeat]:
        raise NotRun("`repeat_sql` finds its scratch table empty: fill it with `live.setup` in haulwork.test.yaml")

    def _check_request(self, context: ActionContext, fetch: RestApi) -> None:
        if (method := fetch.request.method) not in self._allowed:
            raise NotRun(
                f"{method} may change data, so it is sent only with `live.allow: [{method}]` in haulwork.test.yaml"
            )
        allowed = [other for other in context.task.fetches if other.request.method in self._allowed]
        if missing := context.variables.missing(allowed):
            raise SetupFault.of(missing)


class DriftWatcher(Observer):
    def __init__(self, files: TaskFiles, may_break: bool) -> None:
        from pytest_haulwork.contracts.drift import Drift, SeenShape
        from pytest_haulwork.scenarios.fakes import reply_from

        self._may_break = may_break
        recorded = {place: SeenShape() for place, _ in enumerate(files.task.fetches, 1)}
        for fake, where in files.tests.recording.entries("fakes") if files.tests.recording else ():
            for listed, _ in fake.entries("reply"):
                if fake.get("restapi") in recorded and "error" not in listed:
                    with suppress(jsontext.NotJson):
                        if (reply := reply_from(listed, files.task.folder, where)).ok:
                            recorded[fake["restapi"]].add([reply.json])
        self._live = {fetch.number: SeenShape() for fetch in files.task.fetches}
        self._drifts = {
            fetch.number: Drift(files, fetch, recorded[place], self._live[fetch.number])
            for place, fetch in enumerate(files.task.fetches, 1)
        }

    def exchanged(self, context: ActionContext, fetch: RestApi, exchange: Exchange) -> None:
        if isinstance(exchange.reply, Reply) and exchange.reply.ok and not exchange.request.is_login:
            with suppress(jsontext.NotJson):
                self._live[fetch.number].add([exchange.reply.json])

    def after(self, context: ActionContext, action: Action) -> None:
        if action.number in self._drifts and (changes := self._drifts[action.number].others()):
            context.outcome.notes.append(f"drift that breaks nothing: {listing(changes, 12)}")

    def before(self, context: ActionContext, action: Action) -> None:
        if not isinstance(action, JsonLoad):
            return
        breaks = [
            found for fetch in context.task.fetches_for(action) for found in self._drifts[fetch.number].breaks(action)
        ]
        context.outcome.notes += [f"drift: {finding.message}" for finding in breaks]
        if breaks and self._may_break:
            raise Fault.of(breaks)
