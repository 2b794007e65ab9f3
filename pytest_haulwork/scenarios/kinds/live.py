"""The scenario `live`, and its repeat from the saved replies for the tasks that depend on it."""

import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from pytest_haulwork.actions.context import ActionContext, ActionRunner, Observer, PluginLookup, RunSettings
from pytest_haulwork.actions.outcome import Outcome, blocker_among
from pytest_haulwork.actions.plugins import is_from_plugin
from pytest_haulwork.contracts.drift.sunset import SunsetWatcher
from pytest_haulwork.core.findings import CheckedOnly, Fault, Finding, NotRun, SetupFault
from pytest_haulwork.definitions.actions import Action, FileCopy, JsonLoad
from pytest_haulwork.definitions.restapi import Repeat, RestApi
from pytest_haulwork.definitions.testfiles.testfile import Params
from pytest_haulwork.http.auth import AuthFactory
from pytest_haulwork.http.building import uses_window
from pytest_haulwork.http.messages import Transport
from pytest_haulwork.scenarios.origins import Origin, TaskRows
from pytest_haulwork.scenarios.run import ScenarioRun
from pytest_haulwork.scenarios.session import Session

if TYPE_CHECKING:
    from pytest_haulwork.database.warehouse.images import Relation


class Live(ScenarioRun):
    """A run against the real API. It guards what may be sent, and keeps the replies that other tasks will need."""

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
        if self.store.in_postgres and not self.plan:
            self.session.postgres.prepare_meanwhile(self.files.project)
        return self.session.network()

    def observers(self) -> list[Observer]:
        return [SunsetWatcher(), *self._drift_watchers()] if self._is_the_live_check else []

    def _drift_watchers(self) -> Iterator[Observer]:
        for supplier in self.suppliers:
            expected = supplier.files.tests.recorded or supplier.files.tests.usual
            if expected.has_made_up_replies:
                continue
            from pytest_haulwork.contracts.drift.watcher import DriftWatcher, Purpose

            is_recorded_anew = self.session.options.record and self._is_selected(supplier.files.task.id)
            yield DriftWatcher(supplier, expected, Purpose.RECORD if is_recorded_anew else Purpose.LIVE)

    def begin(self, transport: Transport) -> None:
        super().begin(transport)
        for source in self.plan.values():
            self.session.live_runs.restore_secrets(self.context, source.files.task)

    @property
    def has_all_rows(self) -> bool:
        task = self.files.task
        has_query = any(fetch.repeat_sql for fetch in task.fetches)
        sources = [*self.reads.others, *task.depends] if has_query or not task.fetches else list(self.reads.others)
        has_whole_inputs = all(self.sandbox.origins.of_task(source) in (None, Origin.REAL) for source in sources)
        return super().has_all_rows and has_whole_inputs

    def origin(self, outcomes: list[Outcome]) -> Origin:
        if blocker_among(outcomes) or (self.own_origin() and not any(outcome.rows for outcome in outcomes)):
            return Origin.ABSENT
        if all(outcome.status == "passed" for outcome in outcomes) and self._reads_everything(outcomes):
            return Origin.REAL
        return Origin.PARTIAL

    def before(self, context: ActionContext, action: Action) -> None:
        super().before(context, action)
        if self.files.tests.stays_offline:
            raise NotRun("`live.skip` keeps the task offline")
        failed = (rows.task_id for rows in self.sandbox.origins.unfinished if rows.causes())
        context.state.outcome.failed_dependencies = list(filter(self._is_selected, failed))
        if isinstance(action, RestApi):
            self._check_request(context, action)
            return
        if isinstance(action, JsonLoad | FileCopy):
            self._check_input_file(context, action)
        if not isinstance(action, FileCopy):
            self.store.excuse_missing_parents(self._has_all_production_rows)

    def after(self, context: ActionContext, action: Action) -> None:
        if isinstance(action, RestApi) and self._is_the_live_check and self.session.feeds_others(self.files):
            self.session.live_runs.keep_replies(context, action)

    def queried(self, context: ActionContext, fetch: RestApi, repeats: list[Repeat]) -> list[Repeat]:
        if repeats or fetch.repeats:
            return repeats
        remedy = "list the task that loads it in `depends`, or fill it with `live.setup` in haulwork.test.yaml"
        if self.plan:
            remedy = "the tasks in `depends` loaded no row for it, so add some with `live.setup` in haulwork.test.yaml"
        raise self._lack_of_input(fetch, f"`repeat_sql` finds its scratch table empty: {remedy}")

    def expected_failures(self, action: Action) -> Callable[[Params, int], bool]:
        """Expect the params that failed in the recording, if each fails with the status that it had there."""
        recorded = self.files.tests.recorded
        if not (recorded and self._is_the_live_check and isinstance(action, RestApi)):
            return super().expected_failures(action)
        from pytest_haulwork.contracts.drift.expectation import recorded_failures

        return recorded_failures(self.files.task, action, recorded)

    @property
    def _is_the_live_check(self) -> bool:
        """Whether this is the scenario `live`, and not the read that `reconcile` makes."""
        return self.scenario is self.files.tests.live

    def _check_request(self, context: ActionContext, fetch: RestApi) -> None:
        allowed = self.files.tests.live_methods
        method = fetch.request.method
        if method not in allowed:
            remedy = f"`live.allow: [{method}]` in haulwork.test.yaml"
            raise NotRun(f"{method} may change data, so it is sent only with {remedy}")
        sent = [other for other in context.task.fetches if other.request.method in allowed]
        if missing := context.variables.missing(sent):
            raise SetupFault.of(missing)

    def _check_input_file(self, context: ActionContext, action: JsonLoad | FileCopy) -> None:
        if action.origin is None or (isinstance(action, JsonLoad) and context.task.fetches_for(action)):
            return
        place = action.origin.place
        if not context.workspace.readable(context.workspace.path_of(place)):
            raise self._lack_of_input(action, f"{place.file} comes from outside the task: supply it with `live.files`")

    def _lack_of_input(self, action: Action, otherwise: str) -> Exception:
        """Return what to raise for an action without input: a failure if no item shows the cause, or else a skip."""
        trouble = next(iter(self.sandbox.origins.unfinished), None)
        if trouble is None:
            return NotRun(otherwise)
        reason = f"the action has no input, because {trouble.trouble()}"
        if self._is_selected(trouble.task_id) or not trouble.causes():
            return NotRun(reason)
        return SetupFault.of([Finding(action.where, f"{reason}:"), *trouble.causes()])

    def _is_selected(self, task_id: str) -> bool:
        return self.files.project.folder_of(task_id) in self.session.selected

    def _has_all_production_rows(self, parent: "Relation") -> bool:
        """Whether every row that production would have in this table is here."""
        owners = self.files.project.tasks_by_table.get((parent.schema, parent.name), [])
        if self.files.task.id in owners:
            return len(owners) == 1 and self._reads_everything([])
        loaders = [owner for owner in owners if self.files.project.files(owner).task.actions]
        return all(self.sandbox.origins.of_task(loader) is Origin.REAL for loader in loaders)

    def _reads_everything(self, outcomes: list[Outcome]) -> bool:
        if self.context.state.failed_params or self.scenario.setup or uses_window(self.files.task):
            return False
        return self.has_all_rows and not any(outcome.is_cut_short for outcome in outcomes)


class Fed(ScenarioRun):
    """A repeat of a task's live run. It loads the replies that the live run has saved, and sends nothing."""

    def settings(self) -> RunSettings:
        return RunSettings(window=self.scenario.window, environment=os.environ.get, may_load_nothing=True)

    def transport(self) -> Transport:
        from pytest_haulwork.http.fakes.api import FakeTransport

        return FakeTransport(self.sandbox.api, self.files.task)

    def plugins(self) -> PluginLookup:
        return _SavedReplies(self.session)

    def begin(self, transport: Transport) -> None:
        super().begin(transport)
        self.session.live_runs.restore_secrets(self.context, self.files.task)

    def origin(self, outcomes: list[Outcome]) -> Origin:
        if not outcomes:
            return super().origin(outcomes)
        if blocker_among(outcomes):
            return Origin.ABSENT
        live = Origin(self._live_outcomes()[-1].rows_origin or Origin.ABSENT)
        if live is Origin.REAL and any(outcome.status != "passed" for outcome in outcomes):
            return Origin.PARTIAL
        return live

    def leave_rows(self, outcomes: list[Outcome]) -> TaskRows:
        """Leave the rows, and blame whatever has stopped the live run before anything in its repeat."""
        blocker = blocker_among(self._live_outcomes())
        return super().leave_rows([blocker, *outcomes] if blocker else outcomes)

    def before(self, context: ActionContext, action: Action) -> None:
        super().before(context, action)
        live = self._live_outcomes()[action.number - 1]
        if live.errors:
            raise Fault.of(live.errors)
        if live.status == "skipped" and not live.lets_others_run:
            raise NotRun(live.reason)
        if not isinstance(action, RestApi | FileCopy):
            self.store.excuse_missing_parents()  # the live run has judged them

    def _live_outcomes(self) -> list[Outcome]:
        outcomes = self.session.live_runs.outcomes[self.files.task.folder]
        return [outcomes[action.name] for action in self.files.task.actions]


class _SavedReplies:
    """Supplies the actions of a repeat, in which nothing reaches the outside."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def action(self, name: str) -> ActionRunner | None:
        runner = self._session.plugins.action(name)
        if is_from_plugin(runner):
            return _skip_plugin_action
        return self._session.live_runs.restore_replies if name == "restapi" else runner

    def auth(self, method: str) -> AuthFactory | None:
        return None


def _skip_plugin_action(context: ActionContext, action: Action) -> None:
    reason = "a plugin's action is not run a second time to give other tasks its live rows"
    raise CheckedOnly(f"{reason}, so give those tasks rows with `live.setup`")
