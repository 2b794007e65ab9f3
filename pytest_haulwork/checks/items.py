"""The items of a task besides `definition` and its scenarios' steps: which it gets, and how each is run.

To add an item, name it in `task_check_names` and in `_function_of`. Its module is imported only if the item runs.
"""

from collections.abc import Callable
from contextlib import closing
from functools import partial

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


def task_check_names(session: Session, files: TaskFiles) -> list[str]:
    """Return the names of an active task's items that belong to no scenario."""
    options = session.options
    if options.audit:
        can_be_reconciled = options.live and files.task.fetches and files.task.keys
        return ["audit", "reconcile"] if can_be_reconciled else ["audit"]
    applies = {
        "ver": _needs_ver(session, files),
        "upgrade": needs_upgrade(session, files),
        "fuzz": options.fuzz and files.has_schema,
        "dapu": has_dapu_item(session, files),
    }
    return [name for name in applies if applies[name]]


def run_task_check(sandbox: Sandbox, files: TaskFiles, name: str) -> Outcome:
    """Run one of the items that `task_check_names` lists."""
    return run_check(name, files, lambda: _function_of(name)(sandbox, files))


def _function_of(name: str) -> Callable[[Sandbox, TaskFiles], Outcome]:
    if name == "upgrade":
        from pytest_haulwork.checks.upgrade.item import run_upgrade

        return run_upgrade
    if name == "fuzz":
        from pytest_haulwork.checks.fuzz.item import run_fuzz

        return run_fuzz
    if name == "dapu":
        from pytest_haulwork.checks.dapu.item import run_dapu

        return run_dapu
    if name == "audit":
        from pytest_haulwork.checks.audit.item import run_audit

        return run_audit
    if name == "reconcile":
        from pytest_haulwork.checks.audit.reconcile import run_reconcile

        return run_reconcile
    assert name == "ver"
    return _run_ver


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


def _run_ver(sandbox: Sandbox, files: TaskFiles) -> Outcome:
    """Apply the task's ver/ files."""

    def apply_versions() -> Outcome:
        with closing(start_scenario(sandbox, files, files.tests.synthetic)) as run:
            return run.check("ver", lambda: _open_database(run))

    return sandbox.run_isolated(apply_versions)


def _open_database(run: ScenarioRun) -> None:
    run.store.database()
    for finding in run.store.server_warnings():
        run.context.report(finding)


def run_probe(sandbox: Sandbox, files: TaskFiles, scenario: Scenario, name: str) -> Outcome:
    """Run a scenario's `rerun` or `faults`."""
    from pytest_haulwork.checks.faults.item import run_faults, run_rerun

    work = partial(run_rerun if name == "rerun" else run_faults, sandbox, files, scenario)
    return run_check(name, files, partial(sandbox.run_isolated, work))
