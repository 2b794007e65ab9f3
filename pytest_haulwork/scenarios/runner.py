"""Running a scenario's actions in a sandbox."""

import shutil
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from pytest_haulwork.actions.context import ActionContext, Observer
from pytest_haulwork.actions.engine import attempt, run_task
from pytest_haulwork.actions.outcome import Outcome
from pytest_haulwork.definitions.actions.base import Action
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.testfile import Scenario
from pytest_haulwork.http.messages import Transport
from pytest_haulwork.scenarios.kinds.base import Kind
from pytest_haulwork.scenarios.kinds.live import Live
from pytest_haulwork.scenarios.kinds.recorded import Recorded
from pytest_haulwork.scenarios.kinds.written import Written
from pytest_haulwork.scenarios.sandbox import Sandbox
from pytest_haulwork.scenarios.store import ScratchStore


def _kind_of(scenario: Scenario) -> type[Kind]:
    if scenario.kind == "synthetic":
        from pytest_haulwork.scenarios.kinds.synthetic import Synthetic

        return Synthetic
    return {"fakes": Written, "recorded": Recorded, "live": Live}[scenario.kind]


class ScenarioRun:
    """Close it to release its database. After `start_over`, `run_actions` runs the task again, as production does."""

    def __init__(
        self,
        sandbox: Sandbox,
        files: TaskFiles,
        scenario: Scenario,
        *,
        observers: Iterable[Observer] = (),
        ignored: frozenset[str] = frozenset(),
        may_load_nothing: bool = False,
        lasting: bool = False,
    ) -> None:
        self.sandbox = sandbox
        self.session = sandbox.session
        self.files = files
        self.scenario = scenario
        self.store = ScratchStore(sandbox, files, scenario.setup, lasting)
        self.store.warm_up()
        self.kind = _kind_of(scenario)(sandbox, files, scenario, self.store)
        settings = self.kind.settings()
        self._settings = replace(
            settings,
            ignored=settings.ignored | ignored,
            may_load_nothing=settings.may_load_nothing or may_load_nothing,
        )
        self._observers = list(observers)
        self.context = self._new_context(self.kind.transport())

    def start_over(self, wrap: Callable[[Transport], Transport]) -> None:
        """The table and the files stay; fakes answer from their first reply again."""
        self.sandbox.api.turns.clear()
        self.context = self._new_context(wrap(self.kind.transport()))

    def close(self) -> None:
        self.store.close()

    def run_actions(self, last: int | None = None) -> list[Outcome]:
        actions = self.files.task.actions[: self.scenario.failing_action]
        return run_task(self.context, actions[:last], self.kind)

    def check(self, name: str, work: Callable[[], object]) -> Outcome:
        """The masked outcome of a step that is no action."""
        return attempt(self.context, name, self.files.task.where, work).mask(self.context.secrets)

    def _new_context(self, transport: Transport) -> ActionContext:
        observers = [
            _PlacedFiles(self.scenario),
            *self.kind.observers(),
            *self.session.reply_checks(self.files),
            *self._observers,
        ]
        context = ActionContext(
            self.files,
            self._settings,
            plugins=self.session.plugins,
            transport=transport,
            workspace=self.sandbox.workspace(self.files.task),
            store=self.store,
            observers=observers,
        )
        self.kind.begin(context)
        return context


class _PlacedFiles(Observer):
    """Puts a scenario's `files` where its first action will find them."""

    def __init__(self, scenario: Scenario) -> None:
        self._scenario = scenario

    def before(self, context: ActionContext, action: Action) -> None:
        if action is not context.task.actions[0]:
            return
        workspace = context.workspace
        for name, source in self._scenario.source.child("files").items():
            path = workspace.path_of(context.task.place_of(name))
            shutil.copyfile(self._scenario.folder / source, workspace.writable(path))
