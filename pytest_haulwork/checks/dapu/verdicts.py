"""What dapu's deployments and nights, and the statements that PostgreSQL has refused there, mean for each task."""

import os
from collections.abc import Iterator
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace
from psycopg.errors import UndefinedTable

from pytest_haulwork.actions.outcome import Outcome
from pytest_haulwork.actions.sql.runsql import scripts_of
from pytest_haulwork.checks.dapu.driver.messages import STOPS_WORKER, Deployed, NightEnded, Refusal
from pytest_haulwork.core.findings import Fault, Finding, NotRun, Position, counted
from pytest_haulwork.core.masking import excerpt
from pytest_haulwork.database.catalog.diff import Difference, diff_snapshots, mismatch
from pytest_haulwork.database.catalog.model import Snapshot
from pytest_haulwork.database.sql.database import depends_on_rows
from pytest_haulwork.database.warehouse.build import BuildResult
from pytest_haulwork.definitions.actions import Action, Export, SqlAction
from pytest_haulwork.definitions.project import Project, TaskFiles
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.scenarios.checking import Outcomes
from pytest_haulwork.scenarios.origins import Origin

NAME = "dapu"
_SHOWN = 3
_NO_SCHEMA = "add `CREATE SCHEMA {}` to the project's ver/, or to a `setup` file if a DBA does that"
_NO_TABLE = "dapu makes no table from `cols`: create it in a ver/ file, or in a `setup` file if a DBA does that"


class BaseNight(Struct):
    """The results of the base's deployment and night that matter for judging the change."""

    refusals: list[Refusal]  # of the tasks' ver/ files
    origins: dict[str, Origin | None]  # of each task's rows, which its new files meet
    outcomes: dict[str, Outcome]  # of the tasks that the change leaves as they are


class TaskVerdicts(Struct, frozen=True):
    """Decides each task's outcome from dapu's deployments and nights."""

    project: Project
    base: BaseNight | None
    deployed: Deployed
    built: BuildResult  # our own warehouse
    expected: Snapshot  # its catalog
    real: Snapshot  # dapu's, before its last night

    def outcomes(self, of_jobs: Outcomes, ended: NightEnded, unsafe: dict[str, list[Finding]]) -> Outcomes:
        """Return the outcome of each active task. `unsafe` has the errors of the tasks that dapu was not given."""
        project = self.project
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
                outcome = _not_started(files, ended, self.deployed)
            causes = [other for other in project.depends(task_id) if other in undeployed or task_id not in of_jobs]
            outcomes[task_id] = _blame_dependency(files, outcome, {other: outcomes.get(other) for other in causes})
        return outcomes

    def _outcome_of_nights(self, task_id: str, last: Outcome) -> Outcome:
        """Return the outcome of the night that says more. An unchanged task may have no work in the last."""
        first = self.base.outcomes.get(task_id) if self.base else None
        if first and not last.errors and (first.errors or last.status == "skipped"):
            return first
        return last

    def _outcome_of_deployment(self, files: TaskFiles, ended: NightEnded) -> Outcome:
        task = files.task
        outcome = Outcome(NAME)
        if task.id not in ended.endings:
            logged = self.deployed.errors.get(task.id, [])
            remedy = "correct the error that dapu reports"
            if any("Schema is missing" in line for line in logged):
                remedy = _NO_SCHEMA.format(task.schema)
            message = "dapu does not register the task, and logs:"
            return outcome.add(Finding(task.source.at(), message, remedy, shown_errors(logged)))
        origin = self.base.origins.get(task.id) if self.base else None
        earlier = self.base.refusals if self.base else []
        for refusal in (*earlier, *self.deployed.refusals):
            if refusal.task_id != task.id or not (finding := _finding_for_file(self.project, refusal)):
                continue
            if refusal not in earlier and is_about_values(refusal) and origin not in (None, Origin.REAL):
                return outcome.skip(_made_up_reason(finding))
            return outcome.add(finding)
        return outcome.add(*self._structure_differences(files))

    def _structure_differences(self, files: TaskFiles) -> Iterator[Finding]:
        """Yield how the table that dapu has made from the ver/ files differs from ours."""
        task = files.task
        name = (task.schema, task.table)
        built = self.built
        if name not in self.expected.tables or not built.has_real_table(task) or built.faults_for(files):
            return
        differences = diff_snapshots(self.expected.only([name]), self.real.only([name]))
        if self.base and task.makes_table:  # the base's night has replaced it
            return
        if self.base and task.sql_actions:  # their SQL may have added to it
            differences = [difference for difference in differences if difference.aspect != "added"]
        if differences:
            where = Position(str(files.versions[-1].path)) if files.versions else task.where
            remedy = "check `upgrade`, `upgrade_after` and the files' numbers: dapu never applies a number twice"
            yield finding_for_structure(differences, where, remedy)


def stop_of(project: Project, base: BaseNight | None, deployed: Deployed) -> Fault | NotRun:
    """Return the error to raise if dapu has stopped before any task."""
    for refusal in deployed.refusals:
        if refusal.file and (finding := _finding_for_file(project, refusal)):
            has_made_up_rows = base is not None and Origin.MADE_UP in base.origins.values()
            if has_made_up_rows and is_about_values(refusal):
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


def _not_started(files: TaskFiles, ended: NightEnded, deployed: Deployed) -> Outcome:
    task = files.task
    logged = shown_errors(deployed.errors.get(task.id, []))
    if ended.endings.get(task.id) == STOPS_WORKER:
        finding = Finding(task.where, "dapu's worker stops at this task", "correct the error that dapu reports", logged)
    elif task.depends:
        remedy = "check that each task in `depends` runs, and has an ordinary table or a view of its name"
        finding = Finding(task.source.at("depends"), "dapu never starts the task", remedy, logged)
    else:
        finding = Finding(task.source.at("run"), "dapu never starts the task", "check `run` and `upgrade`", logged)
    return Outcome(NAME).add(finding)


def _blame_dependency(files: TaskFiles, outcome: Outcome, causes: dict[str, Outcome | None]) -> Outcome:
    """Return a failed dependency's errors in place of the task's own, so that one fault is one failure."""
    for task_id, cause in causes.items():
        if outcome.errors and cause and cause.errors:
            reason = Finding(files.task.source.at("depends"), f"dapu fails on {task_id}, which this task depends on:")
            errors = [error for error in cause.errors if error.structural] or cause.errors
            return Outcome(NAME).add(reason, *(replace(error, structural=True) for error in errors))
    return outcome


def finding_for_structure(differences: list[Difference], where: Position, remedy: str) -> Finding:
    """Return the finding for the first few ways in which dapu's table is not built like ours."""
    first, *others = (mismatch(difference, "dapu's database") for difference in differences[:_SHOWN])
    return Finding(where, first, remedy, tuple(others))


def shown_errors(logged: list[str]) -> tuple[str, ...]:
    """Return the first few errors that dapu has logged, each once and on one line."""
    return tuple(dict.fromkeys(excerpt(" ".join(line.split()), 300) for line in logged))[:_SHOWN]


def is_about_values(refusal: Refusal) -> bool:
    """Whether other rows might have passed. An error's position proves nothing, as dapu writes values into its SQL."""
    return depends_on_rows(refusal.sqlstate)


def _finding_for_file(project: Project, refusal: Refusal) -> Finding | None:
    """Return the finding for a refused ver/ file, or None for a file that only the base has."""
    if refusal.file:
        paths = [file.path for file in project.sql_files if file.path == project.root / "ver" / refusal.file]
        message = f"dapu stops before any task, because PostgreSQL refuses this: {refusal.message}"
    else:
        paths = [version.path for version in project.versions(refusal.task_id) if version.number == refusal.number]
        message = f"dapu marks this file as applied, though PostgreSQL refuses it: {refusal.message}"
    return Finding(Position(str(paths[0]), _line_of(refusal)), message, "correct the file") if paths else None


def findings_for_job(task: Task, refusals: list[Refusal], *, is_success: bool) -> Iterator[Finding]:
    """Yield a finding for each action's first error, from which others may follow. Repeats of it are counted."""
    alike: dict[int, list[Refusal]] = {}
    for refusal in refusals:
        earlier = alike.setdefault(refusal.number, [])
        if not earlier or earlier[0].sqlstate == refusal.sqlstate:
            earlier.append(refusal)
    lead = "dapu reports success, though" if is_success else "under dapu,"
    for first, *others in alike.values():
        action = next((action for action in task.actions if action.number == first.number), None)
        what = counted(len(others) + 1, "statement") if others else "this"
        message = f"{lead} PostgreSQL refuses {what}: {first.message}"
        remedy = "correct the SQL, or the table that it needs"
        if first.sqlstate == UndefinedTable.sqlstate and task.table_name in first.message and task.loads:
            remedy = _NO_TABLE
        elif is_about_values(first):
            remedy = "correct the table or the task, so that it takes these rows"
        lines = []
        if isinstance(action, SqlAction) and first.offset:  # dapu's own statements may hold personal values
            lines = [excerpt(first.sql.split("\n")[_line_of(first) - 1].strip())]
        yield Finding(_position_of(task, action, first), message, remedy, tuple(lines))


def _position_of(task: Task, action: Action | None, refusal: Refusal) -> Position:
    if isinstance(action, SqlAction):
        with suppress(Fault):
            for script in scripts_of(task, action):
                start = refusal.sql.find(script.text)
                if start >= 0:
                    return script.position(min(max(refusal.offset - start, 0), len(script.text.rstrip())))
    if isinstance(action, Export) and action.query and not refusal.sql.lstrip().startswith(("INSERT", "UPDATE")):
        return Position(str(action.query.path), _line_of(refusal))
    return action.where if action else task.where


def _line_of(refusal: Refusal) -> int:
    """Return the refused line. An error at the end of the input counts for the last line that has any SQL."""
    return refusal.sql.rstrip().count("\n", 0, refusal.offset) + 1
