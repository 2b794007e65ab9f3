"""What a rehearsal means for each task's `upgrade`."""

from collections.abc import Callable, Iterable
from functools import cache

from msgspec.structs import replace

from pytest_haulwork.actions.outcome import Outcome
from pytest_haulwork.core.findings import DataFault, Fault, Finding, short_path
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.scenarios.origins import Blame
from pytest_haulwork.upgrade.nights import Night, NightlyRun
from pytest_haulwork.upgrade.rehearsal import Rehearsal
from pytest_haulwork.versions.plan import PROJECT

NAME = "upgrade"

_REMEDIES_FOR_OLD_ROWS = {
    "22": "convert the old values first, in an UPDATE or with USING, or keep a type that holds them",
    "23502": "give the column a DEFAULT, or fill it with an UPDATE before SET NOT NULL",
    "23503": "add the missing parents or remove their children first, or add the key as NOT VALID",
    "23505": "remove the duplicates first, in the same file",
    "23514": "correct the old rows first, in the same file, or add the check as NOT VALID",
}


class Verdicts:
    """`unchanged` gives the second night as it would have gone without the change, which takes another pass."""

    def __init__(self, rehearsal: Rehearsal, unchanged: Callable[[], Night]) -> None:
        self._rehearsal = rehearsal
        self._migration = rehearsal.migration
        self._base = rehearsal.base
        self._project = rehearsal.base.project
        self._unchanged = cache(unchanged)
        self._obstacles: dict[str, str] = {}  # why a task cannot be judged, nor those that depend on it

    def outcomes(self, task_ids: Iterable[str]) -> dict[str, Outcome]:
        outcomes = {}
        for task_id in self._project.with_dependencies(task_ids):
            outcomes[task_id] = self._of_task(self._project.files(task_id))
        for task_id, warning in self._migration.order_warnings():
            if task_id in outcomes and warning.code not in self._project.files(task_id).ignored:
                outcomes[task_id].add(warning)
        for task_id in sorted(self._rehearsal.scope.readers.difference(self._rehearsal.scope.affected)):
            self._blame_for_reader(task_id, outcomes)
        return outcomes

    def _of_task(self, files: TaskFiles) -> Outcome:
        task_id = files.task.id
        outcome = Outcome(NAME)
        if obstacle := self._broken_base(files):
            self._obstacles[task_id] = obstacle
            return outcome.skip(obstacle)
        inherited = next(filter(None, map(self._obstacles.get, files.task.depends)), "")
        holder = PROJECT if PROJECT in self._migration.built.faults else task_id
        if holder in self._migration.built.faults:
            self._obstacles[task_id] = self._stuck(holder)
            certain = self._rehearsal.certain.get(holder)
            # Any other fault may follow from a file that is stuck above.
            if certain and (holder == PROJECT or not inherited or isinstance(certain, DataFault)):
                return outcome.add(*self._file_findings(holder, certain))
            return outcome.skip(inherited or self._obstacles[task_id])
        if self._base.is_affected(task_id) and files.task.is_active and not self._rehearsal.passes_gate(task_id):
            inherited = f"the definition of {task_id} does not pass"
        if inherited:
            self._obstacles[task_id] = inherited
            return outcome.skip(inherited)
        outcome = self._of_run(self._rehearsal.second_night.runs.get(task_id))
        if outcome.errors:
            self._obstacles[task_id] = f"the upgrade of {task_id} fails"
        elif outcome.status == "passed" and self._migration.queues.get(task_id):
            self._qualify(files, outcome)
        return outcome

    def _broken_base(self, files: TaskFiles) -> str:
        findings = self._rehearsal.sandbox.warehouse.built.faults_for(files)
        run = self._rehearsal.first_night.runs.get(files.task.id)
        if not findings and run and run.blocker and run.has_failed and not run.lacks_fakes:
            findings = run.blocker.errors
        return f"the base is itself broken: {self._told(findings[0])}" if findings else ""

    def _stuck(self, holder: str) -> str:
        finding = self._migration.built.faults[holder].findings[0]
        if holder in self._rehearsal.certain:
            return f"a new file fails: {self._told(finding)}"
        return _made_up_reason(finding)

    def _file_findings(self, holder: str, fault: Fault) -> list[Finding]:
        first, *others = map(self._migration.vanished.explain, fault.findings)
        if isinstance(fault, DataFault) and first.remedy == fault.findings[0].remedy:
            remedy = _REMEDIES_FOR_OLD_ROWS.get(fault.sqlstate) or _REMEDIES_FOR_OLD_ROWS.get(fault.sqlstate[:2])
            first = replace(first, remedy=remedy or first.remedy)
        details = (*first.details, self._in_production(holder))
        # Every task meets a fault in the project's file, and one report of it is enough.
        return [replace(first, details=details, structural=holder == PROJECT), *others]

    def _in_production(self, holder: str) -> str:
        lead = f"On the warehouse of {self._base.revision.branch},"
        if holder == PROJECT and self._migration.built.has_dapu:
            return f"{lead} dapu would stop at this file, and run no task."
        if holder != PROJECT and self._project.files(holder).task.runner == "dapu":
            return f"{lead} this file would fail, be marked as applied by dapu, and never be tried again."
        return f"{lead} `haulwork deploy` would stop at this file."

    def _of_run(self, run: NightlyRun | None) -> Outcome:
        outcome = Outcome(NAME)
        if run is None or run.blocker is None:
            return outcome
        if not run.blocker.errors:
            return outcome.skip(f"{run.blocker.name} is skipped: {run.blocker.reason}")
        first = run.blocker.errors[0]
        fault = run.fault
        if not (first.structural or isinstance(fault, DataFault) or (fault and fault.sqlstate)):
            return outcome.skip(f"the task fails for another reason than its tables: {self._told(first)}")
        if run.blame is Blame.ROWS:
            return outcome.skip(_made_up_reason(first))
        if self._fails_without_change(run):
            return outcome.skip(f"the base is itself broken, as its second run fails too: {self._told(first)}")
        first, *others = map(self._migration.vanished.explain, run.blocker.errors)
        context = (
            f"{run.files.task.id} meets this when it runs on the warehouse that {self._base.revision.branch} left."
        )
        return outcome.add(replace(first, details=(*first.details, context), structural=False), *others)

    def _fails_without_change(self, run: NightlyRun) -> bool:
        if run.files.task.id not in self._rehearsal.first_night.runs:
            return False
        control = self._unchanged().runs.get(run.files.task.id)
        if not (control and control.has_failed and control.fault and run.fault):
            return False
        return control.fault.sqlstate == run.fault.sqlstate

    def _qualify(self, files: TaskFiles, outcome: Outcome) -> None:
        """Say what the new files, which have passed, were tried on."""
        task = files.task
        table = self._migration.before.get((task.schema, task.table))
        if task.id in self._rehearsal.first_night.left_empty:
            outcome.skip(f"the base leaves no row in {task.table_name} to try the new files on: add a scenario")
        elif table and any(made_up.oid == table.oid for made_up in self._rehearsal.made_up):
            outcome.notes.append("its new ver/ files met only made-up rows")

    def _blame_for_reader(self, reader: str, outcomes: dict[str, Outcome]) -> None:
        """A task that is broken though `depends` does not lead to the change has no `upgrade` of its own."""
        files = self._project.files(reader)
        if self._broken_base(files) or not (
            errors := self._of_run(self._rehearsal.second_night.runs.get(reader)).errors
        ):
            return
        scope = self._rehearsal.scope
        named = [task_id for task_id in scope.affected if scope.is_read_by(task_id, reader)]
        with_files = [task_id for task_id in scope.affected if self._migration.queues.get(task_id)]
        for task_id in self._migration.vanished.removers(errors[0]) or named or with_files:
            if task_id in outcomes and task_id not in self._obstacles:
                outcomes[task_id].add(*errors)

    def _told(self, finding: Finding) -> str:
        file = short_path(self._base.as_present(finding.where.file))
        return f"{file}:{finding.where.line}: {self._base.as_present(finding.message)}"


def _made_up_reason(finding: Finding) -> str:
    remedy = "the base needs a scenario or a recording with real replies"
    return f"made-up rows may be to blame, so {remedy}. {finding.where}: {finding.message}"
