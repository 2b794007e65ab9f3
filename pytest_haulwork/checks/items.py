"""The items of a task besides `definition` and its scenarios' steps: which it gets, and how each is run.

To add an item, add it to `_TASK_CHECKS`. Its module is imported only if the item runs.
"""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from pkgutil import resolve_name

from msgspec import Struct

from pytest_haulwork.actions.outcome import Outcome
from pytest_haulwork.checks.dapu.scope import has_dapu_item
from pytest_haulwork.checks.upgrade.bases import needs_upgrade
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.testfiles.testfile import Scenario
from pytest_haulwork.scenarios.checking import run_check
from pytest_haulwork.scenarios.run import ScenarioRun
from pytest_haulwork.scenarios.runner import start_scenario
from pytest_haulwork.scenarios.sandbox import Sandbox
from pytest_haulwork.scenarios.session import Session


class _TaskCheck(Struct, frozen=True):
    """A kind of item that belongs to no scenario: whether a task gets it, and the function that runs it."""

    applies: Callable[[Session, TaskFiles], bool]
    run: str  # the name of a function of a sandbox and a task's files, as `module:function`
    in_audit: bool = False  # an audit has these items and no others


def _can_be_fuzzed(session: Session, files: TaskFiles) -> bool:
    return session.options.fuzz and files.has_schema


def _can_be_reconciled(session: Session, files: TaskFiles) -> bool:
    return session.options.live and bool(files.task.fetches and files.task.keys)


def _needs_ver(session: Session, files: TaskFiles) -> bool:
    """Whether the task has ver/ files that no action of any scenario would reach."""
    task = files.task
    if not files.versions:
        return False
    if not all(session.plugins.action(action.do) for action in task.actions):
        return True
    users = [action.number for action in (*task.loads, *task.sql_actions, *task.imports)]
    reached = [scenario.failing_action or len(task.actions) for scenario in files.tests.offline]
    return not users or min(users) > max(reached)


def run_ver(sandbox: Sandbox, files: TaskFiles) -> Outcome:
    """Apply the task's ver/ files."""

    def apply_versions() -> Outcome:
        with closing(start_scenario(sandbox, files, files.tests.synthetic)) as run:
            return run.check("ver", lambda: _open_database(run))

    return sandbox.run_isolated(apply_versions)


def _open_database(run: ScenarioRun) -> None:
    run.store.database()
    for finding in run.store.server_warnings():
        run.context.report(finding)


_TASK_CHECKS = {
    "ver": _TaskCheck(_needs_ver, "pytest_haulwork.checks.items:run_ver"),
    "upgrade": _TaskCheck(needs_upgrade, "pytest_haulwork.checks.upgrade.item:run_upgrade"),
    "fuzz": _TaskCheck(_can_be_fuzzed, "pytest_haulwork.checks.fuzz.item:run_fuzz"),
    "dapu": _TaskCheck(has_dapu_item, "pytest_haulwork.checks.dapu.item:run_dapu"),
    "audit": _TaskCheck(lambda *_: True, "pytest_haulwork.checks.audit.item:run_audit", in_audit=True),
    "reconcile": _TaskCheck(_can_be_reconciled, "pytest_haulwork.checks.audit.reconcile:run_reconcile", in_audit=True),
}


def task_check_names(session: Session, files: TaskFiles) -> list[str]:
    """Return the names of an active task's items that belong to no scenario."""
    is_audit = bool(session.options.audit)
    return [
        name for name, check in _TASK_CHECKS.items() if check.in_audit == is_audit and check.applies(session, files)
    ]


def run_task_check(sandbox: Sandbox, files: TaskFiles, name: str) -> Outcome:
    """Run one of the items that `task_check_names` lists."""
    return run_check(name, files, lambda: resolve_name(_TASK_CHECKS[name].run)(sandbox, files))


def run_probe(sandbox: Sandbox, files: TaskFiles, scenario: Scenario, name: str) -> Outcome:
    """Run a scenario's `rerun` or `faults`."""
    from pytest_haulwork.checks.faults.item import run_faults, run_rerun

    work = partial(run_rerun if name == "rerun" else run_faults, sandbox, files, scenario)
    return run_check(name, files, partial(sandbox.run_isolated, work))
