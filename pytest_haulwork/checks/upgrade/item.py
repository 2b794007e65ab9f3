"""The item `upgrade`. The first to run tries the whole change, and decides the outcomes of all."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial

from msgspec.structs import replace
from psycopg import errors

from pytest_haulwork.actions.hiding import hide_stored_values
from pytest_haulwork.actions.outcome import Outcome
from pytest_haulwork.checks.upgrade.bases import bases_of
from pytest_haulwork.checks.upgrade.changes import changes_of, verdict_of
from pytest_haulwork.checks.upgrade.history import Trial, readings_of
from pytest_haulwork.checks.upgrade.judging import GET_REAL_ROWS, Found, dapu_warnings, findings_of
from pytest_haulwork.checks.upgrade.measuring import NewWarehouse
from pytest_haulwork.checks.upgrade.migration import AppliedFile, Migration, has_other_cols, migrate
from pytest_haulwork.checks.upgrade.nights import Night, NightlyRun, loads_from_outside
from pytest_haulwork.checks.upgrade.rehearsal import Rehearsal
from pytest_haulwork.checks.upgrade.revisions.base import Base
from pytest_haulwork.checks.upgrade.scope import UpgradeScope, table_of
from pytest_haulwork.checks.upgrade.start import Start, load_usual_rows
from pytest_haulwork.core.findings import DataFault, Fault, Finding, Position, short_path
from pytest_haulwork.database.sql.database import UNDEFINED
from pytest_haulwork.database.sql.nameindex import NameIndex
from pytest_haulwork.database.versions import PROJECT
from pytest_haulwork.database.warehouse.advice import with_function_file
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.rules.codes import is_ignored, rule, with_ignore_hint
from pytest_haulwork.scenarios.checking import Outcomes, run_check_of_project
from pytest_haulwork.scenarios.origins import Blame, Origin, TestedOn
from pytest_haulwork.scenarios.sandbox import Sandbox
from pytest_haulwork.scenarios.session import Session
from pytest_haulwork.scenarios.store import needs_postgres
from pytest_haulwork.scenarios.wholenight import fixture_source

NAME = "upgrade"

_NO_BASE = "there is no base (the git revision that production runs), so new ver/ files are not tried on its tables"
# How messages set a name apart: "name", `name`, table.name, name(…).
_MENTION = re.compile(r"""["`]([^"`]+)["`]|\.(\w+)|(\w+)\(""")
_WHEN_TO_ACCEPT = {
    "data-loss": "if that is meant",
    "unchecked": "once you have checked production's rows",
    "needs-backfill": "if old rows may stay so",
    "upgrade-differs": "if it may stay so",
    "unknown-role": "if production will have it",
}
_REMEDIES_FOR_OLD_ROWS = {
    errors.DataException: "convert the old values first, in an UPDATE or with USING, or keep a type that holds them",
    errors.NotNullViolation: "give the column a DEFAULT, or fill it with an UPDATE before SET NOT NULL",
    errors.ForeignKeyViolation: "add the missing parents or remove their children first, or add the key as NOT VALID",
    errors.UniqueViolation: "remove the duplicates first, in the same file",
    errors.CheckViolation: "correct the old rows first, in the same file, or add the check as NOT VALID",
}


def run_upgrade(sandbox: Sandbox, files: TaskFiles) -> Outcome:
    """Return the task's outcome from trying the change on the warehouse that the base has left."""
    session = sandbox.session
    task = files.task
    base = bases_of(session).of(files.project)
    if base is None:
        message = f"{_NO_BASE}: {bases_of(session).missing[files.project]}"
        remedy = "do that, or pass --haulwork-base=none to go without this check"
        return Outcome(NAME).add(Finding(Position(str(files.project.routes)), message, remedy, structural=True))
    outcome = Outcome(NAME)
    if _can_be_tried(session, base, files):
        key = (NAME, base, fixture_source(files))
        work = partial(run_check_of_project, NAME, base.project, partial(_try_upgrade, sandbox, base, task.id))
        # Each item takes its outcome out, so that an item that is run again is worked out again.
        if task.id not in session.once(key, work):
            session.forget(key)
        outcome = session.once(key, work).pop(task.id)
    if not session.knows_table(files) and has_other_cols(base, task):
        outcome.notes.append("its `cols` describe another table than before, but no ver/ file changes the real one")
    return outcome


def _can_be_tried(session: Session, base: Base, files: TaskFiles) -> bool:
    """Without any SQL the task's table is unknown, but other values in the same table are still worth a server."""
    if files.project.sql_files or needs_postgres(session, files, files.tests.usual):
        return True
    deployed = base.deployed(files.task.id)
    if deployed is None or has_other_cols(base, files.task):
        return False
    return readings_of(deployed.task) != readings_of(files.task) and session.postgres.is_available


def _try_upgrade(fixtures: Sandbox, base: Base, first_task_id: str) -> Outcomes:
    """Gather a trial on the usual rows, and one on production's if they are given. Then judge the last."""
    session = fixtures.session
    project = base.project
    task_ids = {one for one in project.task_ids if NAME in session.selected.names_in(project.folder_of(one))}
    task_ids.add(first_task_id)
    session.postgres.start(project)
    scope = UpgradeScope(base, task_ids)
    with ExitStack() as cleanups:
        start, migration = _migrate_usual_rows(fixtures, scope, cleanups)
        new_warehouse = NewWarehouse(fixtures, start, migration, cleanups)
        trial = usual = Rehearsal(start, migration, new_warehouse).run()
        if session.options.rows_from:
            trial = _rehearse_on_production_rows(fixtures, usual, new_warehouse, cleanups)
        outcomes = _Verdicts(trial, usual, _run_unchanged(fixtures, trial, usual)).outcomes(task_ids)
        base.changes_to_tables += changes_of(trial, usual)
        base.verdict = verdict_of(trial, usual)
        for task_id, outcome in outcomes.items():
            _prepare_to_show(trial.start, project.files(task_id), outcome)
        return outcomes


def _migrate_usual_rows(fixtures: Sandbox, scope: UpgradeScope, cleanups: ExitStack) -> tuple[Start, Migration]:
    """Only the new files tell which other tasks' rows they need. If they need more, the base is loaded again."""
    while True:
        with ExitStack() as attempt:
            start = load_usual_rows(fixtures, scope, attempt)
            migration = migrate(start)
            faults = [*start.sandbox.built.faults.values(), *migration.built.faults.values()]
            faults += [run.fault for run in start.night.runs.values() if run.fault]
            lacks_a_name = any(fault.sqlstate in UNDEFINED for fault in faults)
            if not ((lacks_a_name and scope.take_whole_projects()) or _widen_scope(start, migration)):
                cleanups.push(attempt.pop_all())
                return start, migration


def _rehearse_on_production_rows(fixtures: Sandbox, usual: Trial, new: NewWarehouse, cleanups: ExitStack) -> Trial:
    """The files meet the tables that mattered on usual rows. If they reach more, those are copied too."""
    from pytest_haulwork.checks.upgrade.production import ProductionRehearsal, load_production_rows, tables_at_stake

    tables = tables_at_stake(usual)
    project = usual.start.base.project
    while True:
        with ExitStack() as attempt:
            start = load_production_rows(fixtures, usual, tables, attempt)
            with start.secrets_of(project.files(min(start.scope.task_ids))).active():  # an error may quote a row
                migration = migrate(start)
            wider = tables.with_files(start, migration)
            if not _widen_scope(start, migration) and wider == tables:
                cleanups.push(attempt.pop_all())
                return ProductionRehearsal(start, migration, new).run()
            tables = wider


def _widen_scope(start: Start, migration: Migration) -> bool:
    """Take in the tasks whose tables the new files have used, and their readers. Return whether any is new."""
    used = migration.used_tables
    owners = [task_id for name in used for task_id in start.base.project.tasks_by_table.get(name, [])]
    removed = [removal.old.name for removal in migration.removals if not removal.part]
    return start.scope.widen(owners, [*(table for _, table in used), *removed])


def _run_unchanged(fixtures: Sandbox, *trials: Trial) -> dict[str, NightlyRun]:
    """Return the base's second night as it would go without the change, if a task that ran on the base now fails."""
    runs = []
    for trial in trials:
        runs += [run for task_id, run in trial.last_runs.items() if task_id in trial.start.night.runs]
    if not any(run.has_failed and run.fault and not run.lacks_fakes and run.blame is not Blame.ROWS for run in runs):
        return {}
    with ExitStack() as cleanups:
        start = load_usual_rows(fixtures, trials[0].start.scope, cleanups)
        night = Night(start.sandbox, start.night.secrets)
        for run in start.night.runs.values():
            if not run.has_failed:
                night.run(run.source, with_seeds=False)
        return night.runs


def _prepare_to_show(start: Start, files: TaskFiles, outcome: Outcome) -> None:
    """Name the file of a function that has failed, and hide the stored values that a message quotes."""
    if any(outcome.texts()):
        outcome.errors = [with_function_file(files.project, finding) for finding in outcome.errors]
        secrets = start.secrets_of(files)
        hide_stored_values(secrets, files, start.sandbox.database(), outcome.texts())
        outcome.mask(secrets)


class _Verdicts:
    """What a trial means for each task: which SQL has failed, whose fault that is, and who reports it."""

    def __init__(self, trial: Trial, usual: Trial, unchanged: dict[str, NightlyRun]) -> None:
        """`usual` is the trial on the base's usual rows, and `unchanged` the result of `_run_unchanged`."""
        self._trial = trial
        self._usual = usual
        self._unchanged = unchanged
        self._migration = trial.migration
        self._faults = trial.migration.built.faults
        self._base = trial.start.base
        self._project = trial.start.base.project
        self._affected = set(trial.start.scope.affected)
        self._obstacles: dict[str, str] = {}  # why a task cannot be judged, nor those that depend on it
        self._unjudged: list[Found] = []

    def outcomes(self, task_ids: set[str]) -> dict[str, Outcome]:
        """Return the outcome of each of these tasks."""
        project = self._project
        outcomes = {one: self._of_task(project.files(one)) for one in project.with_dependencies(sorted(task_ids))}
        for task_id in sorted(self._trial.start.scope.readers - self._affected):
            self._blame_for_reader(task_id, outcomes)
        judged = [found for found in findings_of(self._trial, self._usual) if not self._is_half_applied(found[0])]
        # The project's files and an unchanged task have no item of their own.
        stand_in = min(task_ids, key=lambda task_id: (not self._migration.queues.get(task_id), task_id))
        reported = []
        for task_id, finding in (*self._unjudged, *dapu_warnings(self._trial), *judged):
            reporter = task_id if task_id in self._affected else stand_in
            if reporter in task_ids and not is_ignored(project.files(reporter), finding):
                reported.append((reporter, finding))
        for task_id, finding in _grouped_by_file(reported):
            outcomes[task_id].add(finding)
        return {task_id: outcomes[task_id] for task_id in task_ids}

    def _is_half_applied(self, task_id: str) -> bool:
        """A later file, which has failed, may have been meant to complete what an earlier one began."""
        if PROJECT in self._faults or task_id in self._faults:
            return True
        return task_id != PROJECT and bool(self._broken_base(self._project.files(task_id)))

    def _of_task(self, files: TaskFiles) -> Outcome:
        task_id = files.task.id
        if obstacle := self._broken_base(files):
            self._obstacles[task_id] = obstacle
            return Outcome(NAME).skip(obstacle)
        inherited = next(filter(None, map(self._obstacles.get, files.task.depends)), "")
        if PROJECT in self._faults or task_id in self._faults:
            return self._of_failed_file(task_id, inherited)
        if task_id in self._affected and task_id not in self._migration.queues:
            inherited = f"the definition of {task_id} does not pass"
        if inherited:
            self._obstacles[task_id] = inherited
            return Outcome(NAME).skip(inherited)
        outcome = self._of_night(task_id)
        table = self._trial.tables.get(table_of(files))
        has_new_files = bool(self._migration.queues.get(task_id))
        if outcome.errors:
            self._obstacles[task_id] = f"the upgrade of {task_id} fails"
        elif outcome.status == "passed" and has_new_files and table and table.files and not table.has_real_rows:
            rows = "no" if table.origin is Origin.ABSENT else "only made-up"
            outcome.notes.append(f"its new ver/ files met {rows} rows")
        if task_id in self._trial.tested_on_production:
            outcome.tested_on = TestedOn.REAL.value
        return outcome

    def _broken_base(self, files: TaskFiles) -> str:
        start = self._usual.start
        findings = start.sandbox.warehouse.built.faults_for(files)
        run = start.night.runs.get(files.task.id)
        is_excused = self._trial is not self._usual and run and run.fault  # production's own rows need no load
        if not (findings or is_excused) and run and run.blocker and run.has_failed and not run.lacks_fakes:
            findings = run.blocker.errors
        return f"the base is itself broken: {self._told(findings[0])}" if findings else ""

    def _of_failed_file(self, task_id: str, inherited: str) -> Outcome:
        holder = PROJECT if PROJECT in self._faults else task_id
        failure = self._faults[holder].findings[0]
        certain = self._migration.certain.get(holder)
        self._obstacles[task_id] = f"a new file fails: {self._told(failure)}" if certain else _made_up_reason(failure)
        if not (certain or inherited):
            self._unjudged.append((task_id, _unjudged(failure)))
        # Any fault but one of values may follow from a file that is stuck above.
        if not certain or (inherited and holder != PROJECT and not isinstance(certain, DataFault)):
            return Outcome(NAME).skip(inherited or self._obstacles[task_id])
        first, *others = self._explained(certain.findings, certain)
        remedies = {kind.sqlstate: remedy for kind, remedy in _REMEDIES_FOR_OLD_ROWS.items()}
        remedy = remedies.get(certain.sqlstate) or remedies.get(f"{certain.sqlstate[:2]}000") or first.remedy
        details = (*first.details, f"On the warehouse of {self._base.revision.branch}, {self._in_production(holder)}.")
        # Every task meets a fault in the project's file, and one report of it is enough.
        return Outcome(NAME).add(replace(first, remedy=remedy, details=details, structural=holder == PROJECT), *others)

    def _in_production(self, holder: str) -> str:
        if holder == PROJECT and self._migration.built.has_dapu:
            return "dapu would stop at this file, and run no task"
        if holder != PROJECT and self._project.files(holder).task.is_under_dapu:
            return "this file would fail, be marked as applied by dapu, and never be tried again"
        return "`haulwork deploy` would stop at this file"

    def _of_night(self, task_id: str) -> Outcome:
        if self._trial is self._usual or not loads_from_outside(self._project.files(task_id).task):
            return self._of_run(self._trial, task_id)
        run = self._usual.last_runs.get(task_id)  # no load has run on production's rows
        fails_on_any_rows = run and run.has_failed and not isinstance(run.fault, DataFault)
        return Outcome(NAME).add(*self._of_run(self._usual, task_id).errors) if fails_on_any_rows else Outcome(NAME)

    def _of_run(self, trial: Trial, task_id: str) -> Outcome:
        outcome = Outcome(NAME)
        run = trial.last_runs.get(task_id)
        if run is None or run.blocker is None:
            return outcome
        fault = run.fault
        first_run = trial.start.night.runs.get(task_id)
        if run.blame is Blame.ROWS and fault and first_run and first_run.is_complete:
            self._unjudged.append((task_id, _unjudged(fault.findings[0])))
        if not run.blocker.errors:
            return outcome.skip(f"{run.blocker.name} is skipped: {run.blocker.reason}")
        first = run.blocker.errors[0]
        if not (first.structural or isinstance(fault, DataFault) or (fault and fault.sqlstate)):
            return outcome.skip(f"the task fails for another reason than its tables: {self._told(first)}")
        if run.blame is Blame.ROWS:
            return outcome.skip(_made_up_reason(first))
        control = self._unchanged.get(task_id) if first_run else None
        if control and control.has_failed and control.fault and fault and control.fault.sqlstate == fault.sqlstate:
            return outcome.skip(f"the base is itself broken, as its second run fails too: {self._told(first)}")
        first, *others = self._explained(run.blocker.errors, fault)
        context = f"{task_id} gets this error on the tables and rows that {self._base.revision.branch} has left."
        return outcome.add(replace(first, details=(*first.details, context), structural=False), *others)

    def _blame_for_reader(self, reader: str, outcomes: dict[str, Outcome]) -> None:
        """A task that is broken though `depends` does not lead to the change has no `upgrade` of its own."""
        errors = [] if self._broken_base(self._project.files(reader)) else self._of_night(reader).errors
        if not errors:
            return
        scope = self._trial.start.scope
        removers = [file.step.task_id for file, _ in _removals_in(self._migration, errors[0])]
        named = [task_id for task_id in scope.affected if scope.is_read_by(task_id, reader)]
        with_files = [task_id for task_id in scope.affected if self._migration.queues.get(task_id)]
        for task_id in dict.fromkeys(removers or named or with_files):
            if task_id in outcomes and task_id not in self._obstacles:
                outcomes[task_id].add(*errors)

    def _explained(self, findings: Sequence[Finding], fault: Fault | None) -> Iterator[Finding]:
        """Add a line for each name in a finding that a new file has removed."""
        for finding in findings:
            removals = [] if isinstance(fault, DataFault) else list(_removals_in(self._migration, finding))
            stories = [f"{file.step} {deed}" for file, deed in removals]
            remedy = "bring this file up to date, or keep the old name until nothing uses it"
            yield replace(finding, details=(*finding.details, *stories), remedy=remedy) if stories else finding

    def _told(self, finding: Finding) -> str:
        file = short_path(self._base.mirror.as_present(finding.where.file))
        return f"{file}:{finding.where.line}: {self._base.mirror.as_present(finding.message)}"


def _grouped_by_file(findings: Iterable[Found]) -> Iterator[Found]:
    """Join a file's warnings of one code, and add to each remedy the comment that accepts all in that file."""
    groups: dict[tuple[object, ...], list[Found]] = {}
    codes: dict[str, dict[str, None]] = {}
    for task_id, finding in dict.fromkeys(findings):
        can_be_accepted = finding.code in _WHEN_TO_ACCEPT or (finding.code and finding.warning)
        if can_be_accepted:
            codes.setdefault(finding.where.file, {})[finding.code] = None
        key = (finding.where.file, finding.code) if can_be_accepted and finding.warning else (task_id, finding)
        groups.setdefault(key, []).append((task_id, finding))
    for group in groups.values():
        (task_id, first), *others = sorted(group, key=lambda found: found[1].where)
        lines = [f"and at line {other.where.line}, {other.message}" for _, other in others]
        first = replace(first, details=(*dict.fromkeys(lines), *first.details))
        if first.code in _WHEN_TO_ACCEPT:
            accepted = codes[first.where.file]
            condition = _WHEN_TO_ACCEPT[first.code] if len(accepted) == 1 else "to accept all findings in this file"
            remedy = with_ignore_hint(replace(first, code=", ".join(accepted)), condition).remedy
            first = replace(first, remedy=remedy)
        yield task_id, first


def _removals_in(migration: Migration, finding: Finding) -> Iterator[tuple[AppliedFile, str]]:
    """Yield each file that has dropped or renamed something that a finding names, with the words for that."""
    names = {"".join(groups).rpartition(".")[2] for groups in _MENTION.findall(finding.message)}
    for removal in migration.removals:
        old, new = removal.old, removal.new
        if removal.part not in ("", "column", "constraint") or old.name not in names:
            continue
        files = migration.files_by_table.get((removal.subject if removal.part else old).oid) or migration.applied
        naming = [file for file in files if NameIndex([file.step.script()]).removals(old.name)]
        name = f"{removal.subject.full_name}.{old.name}" if removal.part else old.full_name
        deed = f"renamed {name} to {new.name if removal.part else new.full_name}" if new else f"dropped {name}"
        yield from ((file, deed) for file in (naming or files)[-1:])


def _made_up_reason(finding: Finding) -> str:
    return f"made-up rows may be to blame. {finding.where}: {finding.message}"


def _unjudged(failure: Finding) -> Finding:
    message = f"this fails, but on rows that are made up or missing, which prove nothing: {failure.message}"
    return rule("unchecked", failure.where, message, GET_REAL_ROWS, *failure.details)
