"""A task's live run, repeated from its saved replies for the tasks that depend on it."""

import os

from pytest_haulwork.actions.builtin import is_from_plugin
from pytest_haulwork.actions.context import ActionContext, ActionRunner, Observer, RunSettings, Suppliers
from pytest_haulwork.actions.outcome import Outcome, blocker_among
from pytest_haulwork.core.findings import CheckedOnly, Fault, NotRun
from pytest_haulwork.definitions.actions.base import Action
from pytest_haulwork.definitions.actions.filecopy import FileCopy
from pytest_haulwork.definitions.actions.restapi import RestApi
from pytest_haulwork.fakes.api import FakeTransport
from pytest_haulwork.http.auth import AuthFactory
from pytest_haulwork.http.messages import Transport
from pytest_haulwork.scenarios.given import Delivery
from pytest_haulwork.scenarios.kinds.live import Live


class Fed(Live):
    """Loads what a task's live run has saved, and sends nothing."""

    def settings(self) -> RunSettings:
        return RunSettings(window=self.scenario.window, environment=os.environ.get, may_load_nothing=True)

    def transport(self) -> Transport:
        return FakeTransport(self.sandbox.api, self.files.task)

    def observers(self) -> list[Observer]:
        return [self]

    def suppliers(self) -> Suppliers:
        return self

    def action(self, name: str) -> ActionRunner | None:
        runner = self.session.plugins.action(name)
        if is_from_plugin(runner):
            return _pass_over
        return self.session.live_runs.restore_replies if name == "restapi" else runner

    def auth(self, method: str) -> AuthFactory | None:
        return None

    @property
    def leaves_usual_rows(self) -> bool:
        return True

    def delivery(self, blocker: Outcome | None, outcomes: list[Outcome]) -> Delivery:
        live = [self._live_outcomes[action.name] for action in self.files.task.actions]
        return super().delivery(blocker_among(live) or blocker, [*live, *outcomes])

    def before(self, context: ActionContext, action: Action) -> None:
        live = self._live_outcomes[action.name]
        if live.errors:
            raise Fault.of(live.errors)
        if live.status == "skipped" and not live.lets_others_run:
            raise NotRun(live.reason)
        if not isinstance(action, RestApi | FileCopy):
            self.store.excuse_missing_parents()  # the live run has judged them

    def after(self, context: ActionContext, action: Action) -> None:
        pass

    @property
    def _live_outcomes(self) -> dict[str, Outcome]:
        return self.session.live_runs.outcomes_of(self.files.task)

    def _was_sampled(self) -> bool:
        return self.session.live_runs.was_sampled(self.files.task)


def _pass_over(context: ActionContext, action: Action) -> None:
    raise CheckedOnly("a plugin's action runs live only once")
