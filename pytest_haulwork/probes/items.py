"""Which items a task has besides `definition` and its scenarios' steps, and the function that runs each."""

from collections.abc import Callable
from importlib import import_module

from msgspec import Struct

from pytest_haulwork.actions.outcome import Outcome
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.testfile import Scenario
from pytest_haulwork.probes.ver import needs_ver
from pytest_haulwork.scenarios import steps
from pytest_haulwork.scenarios.sandbox import Sandbox
from pytest_haulwork.scenarios.session import Session


class _TaskCheck(Struct, frozen=True):
    """An item that belongs to no scenario."""

    applies: Callable[[Session, TaskFiles], bool]
    module: str  # below `probes`. It has the function `run_<item>`, and is imported only if the item runs.
    in_audit: bool = False  # an audit has these items and no others


def _always(session: Session, files: TaskFiles) -> bool:
    return True


def _can_be_fuzzed(session: Session, files: TaskFiles) -> bool:
    return session.options.fuzz and files.has_schema


def _differs_from_base(session: Session, files: TaskFiles) -> bool:
    base = None if session.options.live or session.options.update else session.bases.of(files.project)
    return base is not None and base.is_affected(files.task.id)


_TASK_CHECKS = {
    "ver": _TaskCheck(needs_ver, "ver"),
    "upgrade": _TaskCheck(_differs_from_base, "upgrade.item"),
    "fuzz": _TaskCheck(_can_be_fuzzed, "fuzz"),
    "audit": _TaskCheck(_always, "audit", in_audit=True),
}


def task_check_names(session: Session, files: TaskFiles) -> list[str]:
    """The items of an active task that belong to no scenario."""
    is_audit = bool(session.options.audit)
    return [
        name for name, check in _TASK_CHECKS.items() if check.in_audit == is_audit and check.applies(session, files)
    ]


def scenarios_of(session: Session, files: TaskFiles) -> list[Scenario]:
    """The scenarios of an active task that get items."""
    if session.options.audit:
        return []
    return steps.scenarios_of(session, files)


def run_task_check(sandbox: Sandbox, files: TaskFiles, name: str) -> Outcome:
    return _runner(_TASK_CHECKS[name].module, name)(sandbox, files)


def run_probe(sandbox: Sandbox, files: TaskFiles, scenario: Scenario, name: str) -> Outcome:
    """Run a scenario's `rerun` or `faults`."""
    return _runner(name, name)(sandbox, files, scenario)


def _runner(module: str, item: str) -> Callable[..., Outcome]:
    run: Callable[..., Outcome] = getattr(import_module(f"{__package__}.{module}"), f"run_{item}")
    return run
