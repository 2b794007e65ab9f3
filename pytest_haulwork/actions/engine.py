"""Running a task's actions, and turning whatever happens into an outcome."""

import gc
import traceback
from collections.abc import Callable, Iterable
from contextlib import nullcontext

from msgspec.structs import replace

from pytest_haulwork import HaulworkError
from pytest_haulwork.actions.context import ActionContext
from pytest_haulwork.actions.hiding import hide_stored_values
from pytest_haulwork.actions.outcome import Outcome
from pytest_haulwork.actions.plugins import is_from_plugin
from pytest_haulwork.core.findings import (
    CheckedOnly,
    Fault,
    NoDatabase,
    NotRun,
    OnlyInProduction,
    Position,
    SetupFault,
    short_path,
)
from pytest_haulwork.definitions.actions import Action
from pytest_haulwork.definitions.restapi import RestApi
from pytest_haulwork.http.auth import BUILT_IN


class OutcomePolicy:
    """Decides each action's final outcome. This default turns a fault into errors, and skips the actions after it."""

    def judge(self, action: Action, outcome: Outcome, fault: Fault | None) -> Outcome:
        """Return the final outcome of an action that has run. Its errors are still in `fault`, not in `outcome`."""
        return outcome.add(*fault.findings) if fault else outcome

    def stopped(self, action: Action, blocker: Outcome) -> Outcome:
        """Return the outcome of an action after one that failed or was skipped."""
        return skipped_after(blocker, action.name)


def run_task(context: ActionContext, actions: Iterable[Action], judge: OutcomePolicy) -> list[Outcome]:
    """Run actions in order until one fails or is skipped, and return an outcome for each of them."""
    outcomes: list[Outcome] = []
    blocker: Outcome | None = None
    for action in actions:
        if blocker is not None:
            outcomes.append(judge.stopped(action, blocker))
            continue
        outcome = judge.judge(action, *run_action(context, action))
        outcome.was_stopped = outcome.status == "failed"
        if context.log:
            context.log.ended(outcome)
        if outcome.stops_others:
            blocker = outcome
        outcomes.append(outcome)
    return outcomes


def skipped_after(blocker: Outcome, name: str) -> Outcome:
    """Return the outcome of the step `name`, which cannot run because `blocker` has failed or was skipped."""
    if blocker.status == "failed":
        return Outcome(name, "skipped", f"{blocker.name} failed", blocked_by=blocker.name)
    reason = f"{blocker.name} is skipped: {blocker.reason}"
    return Outcome(name, "skipped", reason, needs_database=blocker.needs_database)


def run_action(context: ActionContext, action: Action) -> tuple[Outcome, Fault | None]:
    """Run one action, and return its outcome and the fault that has stopped it, if any."""

    def run() -> None:
        runner = context.plugins.action(action.do)
        if runner is None:
            raise OnlyInProduction(f"`{action.do}` is valid, but only dapu or a plugin can run it")
        for observer in context.observers:
            observer.before(context, action)
        # A plugin's requests are held to the transport. Our own code sends in no other way.
        auth = context.plugins.auth(action.auth.method) if isinstance(action, RestApi) else None
        runs_plugin = is_from_plugin(runner) or (auth is not None and auth not in BUILT_IN.values())
        with context.transport.confined(action.where) if runs_plugin else nullcontext():
            runner(context, action)
        for observer in context.observers:
            observer.after(context, action)

    return _caught(context, action.name, action.where, run)


def attempt(context: ActionContext, name: str, where: Position, work: Callable[[], object]) -> Outcome:
    """Run work that is not an action, and return its outcome."""
    outcome, fault = _caught(context, name, where, work)
    return outcome.add(*fault.findings) if fault else outcome


def _caught(
    context: ActionContext, name: str, where: Position, work: Callable[[], object]
) -> tuple[Outcome, Fault | None]:
    """Run work, and catch what it raises.

    The outcome is not masked yet, because a later action may reveal that one of its values is a secret.
    """
    outcome = context.state.outcome = Outcome(name)
    # Parsed JSON has no cycles, and looking for them every 700 objects takes a third of a large load's time.
    thresholds = gc.get_threshold()
    gc.set_threshold(500_000, 100)
    fault = None
    try:
        with context.secrets.active():
            work()
    except NotRun as reason:
        _skip(outcome, reason)
    except Exception as error:
        fault = as_fault(error, where)
        outcome.was_stopped = True
    finally:
        gc.set_threshold(*thresholds)
    if context.secrets.has_real_values:
        _hide_stored_values(context, outcome, fault)
    return outcome, fault


def _hide_stored_values(context: ActionContext, outcome: Outcome, fault: Fault | None) -> None:
    """Learn which hidden values of the tables the messages quote. A request can hold one only through `repeat_sql`."""
    queries_params = any(fetch.repeat_sql for fetch in context.task.fetches)
    shown = outcome if queries_params else replace(outcome, log=[], last_requests=[])
    texts = [text for text in (*shown.texts(), *(fault.findings if fault else ())) if text]
    if context.log:
        texts += [text for _, text in context.log.held]
    if texts and (database := context.store.open_database()):
        hide_stored_values(context.secrets, context.files, database, texts)


def _skip(outcome: Outcome, reason: NotRun) -> Outcome:
    outcome.needs_database = isinstance(reason, NoDatabase)
    outcome.not_run = isinstance(reason, OnlyInProduction)
    outcome.lets_others_run = isinstance(reason, CheckedOnly)
    return outcome.skip(str(reason))


def outcome_of_error(name: str, error: Exception, where: Position) -> Outcome:
    """Return the outcome of work that an error has stopped: a skip if it cannot run here, and else a failure."""
    if isinstance(error, NotRun):
        return _skip(Outcome(name), error)
    return Outcome(name, was_stopped=True).add(*as_fault(error, where).findings)


def as_fault(error: Exception, where: Position) -> Fault:
    """Return any error as a Fault with a position and a remedy. `where` is used if the error has no position."""
    if isinstance(error, Fault):
        return error
    if isinstance(error, HaulworkError):
        return SetupFault(where, str(error))
    if isinstance(error, OSError) and error.filename:
        return Fault(where, f"{short_path(error.filename)}: {error.strerror}", "check the pointer and its folder")
    if getattr(type(error), "__module__", "").startswith("psycopg"):  # it is imported only where there is SQL
        from pytest_haulwork.database.sql.database import unplaced_fault

        return unplaced_fault(error, where)
    if isinstance(error, RecursionError):
        return Fault(where, "a value is nested too deeply", "load a flatter part of it")
    # Caught so that it is masked: pytest's own traceback could show a secret among the locals.
    frames = [f"{frame.filename}:{frame.lineno} in {frame.name}" for frame in traceback.extract_tb(error.__traceback__)]
    remedy = "report it to the authors of the last file above"
    return SetupFault(where, f"unexpected {type(error).__name__}: {error}", remedy, *frames[-4:])
