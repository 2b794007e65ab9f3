"""A task's live run, repeated from its saved replies for the tasks that depend on it."""

import os

from pytest_haulwork.actions.builtin import is_from_plugin
from pytest_haulwork.actions.context import ActionContext, ActionRunner, PluginLookup, RunSettings
from pytest_haulwork.actions.outcome import Outcome, blocker_among
from pytest_haulwork.core.findings import CheckedOnly, Fault, NotRun
from pytest_haulwork.definitions.actions import Action, FileCopy
from pytest_haulwork.definitions.restapi import RestApi
from pytest_haulwork.http.auth import AuthFactory
from pytest_haulwork.http.fakes.api import FakeTransport
from pytest_haulwork.http.messages import Transport
from pytest_haulwork.scenarios.origins import Origin, TaskRows
from pytest_haulwork.scenarios.run import ScenarioRun
from pytest_haulwork.scenarios.session import Session


class Fed(ScenarioRun):
    """A repeat of a task's live run. It loads the replies that the live run has saved, and sends nothing."""

    def settings(self) -> RunSettings:
        return RunSettings(window=self.scenario.window, environment=os.environ.get, may_load_nothing=True)

    def transport(self) -> Transport:
        return FakeTransport(self.sandbox.api, self.files.task)

    def suppliers(self) -> PluginLookup:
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
        task = self.files.task
        return [self.session.live_runs.outcomes_of(task)[action.name] for action in task.actions]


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
