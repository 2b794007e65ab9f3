"""Running a scenario's actions in a sandbox, after what it is given."""

import shutil
from collections.abc import Callable, Iterable
from functools import cache, partial
from importlib import import_module

from msgspec.structs import replace

from pytest_haulwork.actions.context import ActionContext, Observer
from pytest_haulwork.actions.engine import attempt, run_task
from pytest_haulwork.actions.outcome import Outcome, blocker_among
from pytest_haulwork.definitions.actions.base import Action
from pytest_haulwork.definitions.given import Source
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.testfile import Scenario
from pytest_haulwork.http.messages import Transport
from pytest_haulwork.scenarios.definition import check_definition
from pytest_haulwork.scenarios.given import Delivery, Supply, plan_of
from pytest_haulwork.scenarios.kinds.base import Kind, Stage
from pytest_haulwork.scenarios.sandbox import Sandbox
from pytest_haulwork.scenarios.session import Session
from pytest_haulwork.scenarios.sqlrules import LoadedRows, ReadTables
from pytest_haulwork.scenarios.store import ScratchStore


def definition_of(session: Session, files: TaskFiles) -> Outcome:
    """The gate's verdict, which is worked out once."""
    if files.task.folder not in session.definitions:
        session.definitions[files.task.folder] = check_definition(session, files)
    return session.definitions[files.task.folder]


@cache
def _kind_named(name: str) -> type[Kind]:
    """Each kind is a module of its name, and a run imports only those that it meets."""
    kind: type[Kind] = getattr(import_module(f"{__package__}.kinds.{name}"), name.title())
    return kind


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
        supply: Supply | None = None,
        with_setup: bool = True,
    ) -> None:
        """`supply` is what the sandbox has been given already; the scenario's own `given` is then not run."""
        self.sandbox = sandbox
        self.session = sandbox.session
        self.files = files
        self.scenario = scenario
        self._is_supplied = supply is not None
        self.supply = supply or Supply(sandbox, files, scenario, plan_of(self.session, files, scenario))
        setup = scenario.setup if with_setup and scenario.kind != "fed" else ()  # seed rows must lead to no request
        self.store = ScratchStore(sandbox, files, setup, self.supply.in_postgres)
        if self.store.in_postgres:
            self.session.postgres.start()
        reads = ReadTables(files, self.store)
        self.kind = _kind_named(scenario.kind)(Stage(sandbox, files, scenario, self.store, self.supply, reads))
        settings = self.kind.settings()
        self._settings = replace(
            settings,
            ignored=settings.ignored | ignored,
            may_load_nothing=settings.may_load_nothing or may_load_nothing,
        )
        self._observers = [reads, *self._row_rules(), *observers]
        self.context = self._new_context(self.kind.transport())

    def start_over(self, wrap: Callable[[Transport], Transport]) -> None:
        """The table and the files stay; fakes answer from their first reply again."""
        self.sandbox.api.turns.clear()
        if self.store.layer:
            self.store.bench.database.reset_session()
        self.context = self._new_context(wrap(self.kind.transport()))

    def close(self) -> None:
        self.sandbox.give_back()

    def run_actions(self, last: int | None = None) -> list[Outcome]:
        actions = self.files.task.actions[: self.scenario.failing_action]
        return run_task(self.context, actions[:last], self.kind)

    def take_given(self) -> None:
        """Run what the scenario is given, unless that is done. Its first action does so, if it has any."""
        if self.supply.plan and not self._is_supplied:
            self._is_supplied = True
            self.supply.run(partial(run_source, self.sandbox))
            outcome = self.context.state.outcome
            outcome.notes += self.supply.notes()
            outcome.add(*self.supply.unreported_failures())

    def check(self, name: str, work: Callable[[], object]) -> Outcome:
        """The masked outcome of a step that is no action."""
        return attempt(self.context, name, self.files.task.where, work).mask(self.context.secrets)

    def deliver(self, outcomes: list[Outcome]) -> Delivery:
        """Leave the rows of these outcomes of all actions for the scenarios that are given this one."""
        delivery = self.kind.delivery(blocker_among(outcomes), outcomes)
        if self.store.layer:
            is_reusable = self.sandbox.is_plain and self.kind.leaves_usual_rows
            self.store.bench.keep(Source(self.files, self.scenario).key if is_reusable else None, delivery)
        return delivery

    def _row_rules(self) -> list[Observer]:
        task = self.files.task
        has_sql_after_load = task.loads and task.sql_actions and task.sql_actions[-1].number > task.loads[-1].number
        return [LoadedRows(self.store, self.kind.makes_up_data)] if has_sql_after_load else []

    def _prepare(self, context: ActionContext) -> None:
        self.take_given()
        workspace = context.workspace
        for placed in self.scenario.files:
            path = workspace.path_of(context.task.place_of(placed.name))
            shutil.copyfile(placed.content, workspace.writable(path))

    def _new_context(self, transport: Transport) -> ActionContext:
        observers = [
            _BeforeFirstAction(self._prepare),
            *self.kind.observers(),
            *self.session.reply_checks(self.files),
            *self._observers,
        ]
        context = ActionContext(
            self.files,
            self._settings,
            plugins=self.kind.suppliers(),
            transport=transport,
            workspace=self.sandbox.workspace(self.files.task),
            store=self.store,
            observers=observers,
        )
        self.kind.begin(context)
        return context


def run_source(sandbox: Sandbox, source: Source, supply: Supply, with_setup: bool = True) -> Delivery:
    """Run one scenario of a plan, on top of those before it."""
    files = source.files
    definition = definition_of(sandbox.session, files)
    if definition.status != "passed":
        delivery = Delivery(files.task.id, definition, is_whole=False)
        if supply.in_postgres:
            bench = sandbox.bench()
            bench.push()
            bench.keep(source.key, delivery)
        return delivery
    run = ScenarioRun(sandbox, files, source.scenario, supply=supply, with_setup=with_setup)
    if run.store.in_postgres:
        run.store.bench  # noqa: B018 - every scenario of a plan has its layer
    return run.deliver([outcome.mask(run.context.secrets) for outcome in run.run_actions()])


class _BeforeFirstAction(Observer):
    def __init__(self, prepare: Callable[[ActionContext], None]) -> None:
        self._prepare = prepare

    def before(self, context: ActionContext, action: Action) -> None:
        if action is context.task.actions[0]:
            self._prepare(context)
