"""What dapu's deployments and nights mean for each task's item."""

import os
from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from pytest_haulwork.actions.outcome import Outcome
from pytest_haulwork.checks.dapu import refusals
from pytest_haulwork.checks.dapu.driver import messages
from pytest_haulwork.checks.dapu.driver.messages import Deployed, NightEnded, Refusal
from pytest_haulwork.checks.dapu.judging import DAPUS_DATABASE, log_lines
from pytest_haulwork.checks.dapu.night import NAME
from pytest_haulwork.core.findings import Fault, Finding, NotRun, Position
from pytest_haulwork.core.masking import excerpt
from pytest_haulwork.database.catalog.diff import diff_snapshots, mismatch
from pytest_haulwork.database.catalog.model import Snapshot
from pytest_haulwork.database.warehouse.build import BuildResult
from pytest_haulwork.definitions.project import Project, TaskFiles
from pytest_haulwork.scenarios.origins import Origin

_SHOWN = 3


class BaseNight(Struct):
    """The results of the base's deployment and night that matter for judging the change."""

    refusals: list[Refusal]  # of the tasks' ver/ files
    origins: dict[str, Origin | None]  # of each task's rows, which its new files meet
    outcomes: dict[str, Outcome]  # of the tasks that the change leaves as they are


class TaskVerdicts:
    """Decides each task's outcome from dapu's deployments and nights.

    `built` and `expected` describe our own warehouse, and `real` is dapu's catalog before its last night.
    """

    def __init__(
        self,
        project: Project,
        base: BaseNight | None,
        deployed: Deployed,
        built: BuildResult,
        expected: Snapshot,
        real: Snapshot,
    ) -> None:
        self._project = project
        self._base = base
        self._deployed = deployed
        self._built = built
        self._expected = expected
        self._real = real

    def outcomes(
        self, of_jobs: dict[str, Outcome], ended: NightEnded, unsafe: dict[str, list[Finding]]
    ) -> dict[str, Outcome]:
        """Return the outcome of each active task. `unsafe` has the errors of the tasks that dapu was not given."""
        project = self._project
        outcomes: dict[str, Outcome] = {}
        undeployed = set()
        for files in map(project.files, project.in_dependency_order(project.active_task_ids)):
            task_id = files.task.id
            if task_id in unsafe:
                outcome = Outcome(NAME).add(*unsafe[task_id])
            else:
                outcome = self._outcome_of_deployment(files, ended)
            if outcome.status != "passed":
                undeployed.add(task_id)
            elif task_id in of_jobs:
                outcome = self._outcome_of_nights(task_id, of_jobs[task_id])
            else:
                outcome = _not_started(files, ended, self._deployed)
            causes = [other for other in project.depends(task_id) if other in undeployed or task_id not in of_jobs]
            outcomes[task_id] = _blame_dependency(files, outcome, {other: outcomes.get(other) for other in causes})
        return outcomes

    def _outcome_of_nights(self, task_id: str, last: Outcome) -> Outcome:
        """Return the outcome of the night that says more. An unchanged task may have no work in the last."""
        first = self._base.outcomes.get(task_id) if self._base else None
        if first and not last.errors and (first.errors or last.status == "skipped"):
            return first
        return last

    def _outcome_of_deployment(self, files: TaskFiles, ended: NightEnded) -> Outcome:
        task = files.task
        outcome = Outcome(NAME)
        if task.id not in ended.endings:
            return outcome.add(_not_registered(files, self._deployed.errors.get(task.id, [])))
        origin = self._base.origins.get(task.id) if self._base else None
        earlier = self._base.refusals if self._base else []
        for refusal in (*earlier, *self._deployed.refusals):
            if refusal.task_id != task.id or not (finding := refusals.finding_for_file(self._project, refusal)):
                continue
            if refusal not in earlier and refusals.is_about_values(refusal) and origin not in (None, Origin.REAL):
                return outcome.skip(_made_up_reason(finding))
            return outcome.add(finding)
        return outcome.add(*self._structure_differences(files))

    def _structure_differences(self, files: TaskFiles) -> Iterator[Finding]:
        """Yield how the table that dapu has made from the ver/ files differs from ours."""
        task = files.task
        name = (task.schema, task.table)
        built = self._built
        if name not in self._expected.tables or not built.has_real_table(task) or built.faults_for(files):
            return
        differences = diff_snapshots(self._expected.only([name]), self._real.only([name]))
        if self._base and task.makes_table:  # the base's night has replaced it
            return
        if self._base and task.sql_actions:  # their SQL may have added to it
            differences = [difference for difference in differences if difference.aspect != "added"]
        if differences:
            first, *others = (mismatch(difference, DAPUS_DATABASE) for difference in differences[:_SHOWN])
            where = Position(str(files.versions[-1].path)) if files.versions else task.where
            remedy = "check `upgrade`, `upgrade_after` and the files' numbers: dapu never applies a number twice"
            yield Finding(where, first, remedy, tuple(others))


def stop_of(project: Project, base: BaseNight | None, deployed: Deployed) -> Fault | NotRun:
    """Return the error to raise if dapu has stopped before any task."""
    for refusal in deployed.refusals:
        if refusal.file and (finding := refusals.finding_for_file(project, refusal)):
            has_made_up_rows = base is not None and Origin.MADE_UP in base.origins.values()
            if has_made_up_rows and refusals.is_about_values(refusal):
                return NotRun(_made_up_reason(finding))
            return Fault.of([finding])
    where = Position(project.changes.content.file)
    if os.path.exists(where.file):
        return Fault(where, f"dapu stops before any task: {excerpt(deployed.stop, 300)}")
    remedy = "create it, with `alias: NAME` and at least one file under `files`; that file may hold just `SELECT 1`"
    return Fault(where, "dapu stops before any task, since there is no ver/changes.yaml", remedy)


def _made_up_reason(finding: Finding) -> str:
    lead = "made-up rows may be to blame, so give the tasks on the base branch a scenario or a recording"
    return f"{lead}. {finding.where}: {finding.message}"


def _not_registered(files: TaskFiles, errors: list[str]) -> Finding:
    schema = files.task.schema
    remedy = "correct the error that dapu reports"
    if any("Schema is missing" in line for line in errors):
        remedy = f"add `CREATE SCHEMA {schema}` to the project's ver/, or to a `setup` file if a DBA does that"
    return Finding(files.task.source.at(), "dapu does not register the task, and logs:", remedy, _shown(errors))


def _not_started(files: TaskFiles, ended: NightEnded, deployed: Deployed) -> Outcome:
    task = files.task
    errors = _shown(deployed.errors.get(task.id, []))
    if ended.endings.get(task.id) == messages.STOPS_WORKER:
        finding = Finding(task.where, "dapu's worker stops at this task", "correct the error that dapu reports", errors)
    elif task.depends:
        remedy = "check that each task in `depends` runs, and has an ordinary table or a view of its name"
        finding = Finding(task.source.at("depends"), "dapu never starts the task", remedy, errors)
    else:
        finding = Finding(task.source.at("run"), "dapu never starts the task", "check `run` and `upgrade`", errors)
    return Outcome(NAME).add(finding)


def _blame_dependency(files: TaskFiles, outcome: Outcome, causes: dict[str, Outcome | None]) -> Outcome:
    """Return a failed dependency's errors in place of the task's own, so that one fault is one failure."""
    for task_id, cause in causes.items():
        if outcome.errors and cause and cause.errors:
            reason = Finding(files.task.source.at("depends"), f"dapu fails on {task_id}, which this task depends on:")
            errors = [error for error in cause.errors if error.structural] or cause.errors
            return Outcome(NAME).add(reason, *(replace(error, structural=True) for error in errors))
    return outcome


def _shown(errors: list[str]) -> tuple[str, ...]:
    return tuple(log_lines(errors)[:_SHOWN])
