"""Running one action, and turning whatever happens into an outcome."""

import gc
import traceback
from collections.abc import Callable

from pytest_haulwork import HaulworkError
from pytest_haulwork.actions.context import ActionContext
from pytest_haulwork.actions.outcome import Outcome
from pytest_haulwork.core.findings import Fault, NoDatabase, NotRun, Position, SetupFault, short_path
from pytest_haulwork.definitions.model import Action


def run_action(context: ActionContext, action: Action) -> tuple[Outcome, Fault | None]:
    def run() -> None:
        runner = context.plugins.action(action.do)
        if runner is None:
            raise NotRun(f"`{action.do}` is valid, but only dapu or a plugin can run it")
        for observer in context.observers:
            observer.before(context, action)
        runner(context, action)
        for observer in context.observers:
            observer.after(context, action)

    return attempt(context, action.name, action.where, run)


def attempt(
    context: ActionContext, name: str, where: Position, work: Callable[[], None]
) -> tuple[Outcome, Fault | None]:
    """The outcome is not masked yet: a later action may reveal a secret that it holds."""
    outcome = context.outcome = Outcome(name)
    # Parsed JSON has no cycles, and looking for them every 700 objects takes a third of a large load's time.
    thresholds = gc.get_threshold()
    gc.set_threshold(500_000, 100)
    try:
        with context.secrets.active():
            work()
    except NotRun as reason:
        outcome.needs_database = isinstance(reason, NoDatabase)
        return outcome.skip(str(reason)), None
    except Exception as error:
        fault = as_fault(error, where)
        return outcome.add(*fault.findings), fault
    finally:
        gc.set_threshold(*thresholds)
    return outcome, None


def as_fault(error: Exception, where: Position) -> Fault:
    if isinstance(error, Fault):
        return error
    if isinstance(error, HaulworkError):
        return SetupFault(where, str(error))
    if isinstance(error, OSError) and error.filename:
        return Fault(where, f"{short_path(error.filename)}: {error.strerror}", "check the pointer and its folder")
    if isinstance(error, RecursionError):
        return Fault(where, "a value is nested too deeply", "load a flatter part of it")
    # Caught so that it is masked: pytest's own traceback could show a secret among the locals.
    frames = [f"{frame.filename}:{frame.lineno} in {frame.name}" for frame in traceback.extract_tb(error.__traceback__)]
    remedy = "report it to the authors of the last file above"
    return SetupFault(where, f"unexpected {type(error).__name__}: {error}", remedy, *frames[-4:])
