"""Which items a task has, and working out their outcomes."""

from pytest_haulwork.actions.outcome import Outcome
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.testfile import Scenario
from pytest_haulwork.probes.ver import needs_ver, run_ver
from pytest_haulwork.scenarios.sandbox import Sandbox
from pytest_haulwork.scenarios.session import Session


def task_check_names(session: Session, files: TaskFiles) -> list[str]:
    """Items that belong to no scenario."""
    names = []
    if needs_ver(session, files):
        names.append("ver")
    if session.options.fuzz and files.has_schema:
        names.append("fuzz")
    return names


def run_probe(sandbox: Sandbox, files: TaskFiles, scenario: Scenario, name: str) -> Outcome:
    from pytest_haulwork.probes.faults import Prober

    return Prober(sandbox, files, scenario).outcome(name)


def run_task_check(sandbox: Sandbox, files: TaskFiles, name: str) -> Outcome:
    if name == "fuzz":
        from pytest_haulwork.probes.fuzz import run_fuzz

        return run_fuzz(sandbox, files)
    return run_ver(sandbox, files)
