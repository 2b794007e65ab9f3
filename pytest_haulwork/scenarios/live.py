"""The scenario `live`: what may reach the real API."""

from pytest_haulwork.actions.context import ActionContext, Observer
from pytest_haulwork.core.findings import NotRun, SetupFault
from pytest_haulwork.definitions.model import Action, FileCopy, JsonLoad, Repeat, RestApi
from pytest_haulwork.definitions.project import TaskFiles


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
