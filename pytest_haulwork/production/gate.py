"""The gate of `haulwork run` and `haulwork deploy`: neither starts while a rule finds an error."""

from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.task import RECORDING_FILE
from pytest_haulwork.production.events import Emit, Found, Remark
from pytest_haulwork.scenarios.checking import check_definition
from pytest_haulwork.scenarios.session import Session


def pass_gate(session: Session, tasks: list[TaskFiles], emit: Emit, *, with_warnings: bool) -> dict[str, str] | None:
    """Check each task's definition. Return the tasks to skip with their reasons, or None if any has an error."""
    outcomes = {}
    findings = []
    for files in tasks:
        outcome = outcomes[files.task.id] = check_definition(session, files)
        # `run` stops a task whose recording it cannot read, and no other.
        recording = str(files.task.folder / RECORDING_FILE)
        outcome.errors = [error for error in outcome.errors if error.where.file != recording]
        if with_warnings:
            findings += outcome.warnings
        findings += outcome.errors
    emit(Found(findings))
    if any(outcome.errors for outcome in outcomes.values()):
        emit(Remark("nothing was run, because a definition has faults"))
        return None
    return {task_id: outcome.reason for task_id, outcome in outcomes.items() if outcome.status == "skipped"}
