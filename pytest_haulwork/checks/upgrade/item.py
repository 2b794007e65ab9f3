"""The item `upgrade`. The first to run tries the whole change, for all of them."""

from contextlib import ExitStack
from functools import partial

from pytest_haulwork.actions.hiding import hide_stored_values
from pytest_haulwork.actions.outcome import Outcome
from pytest_haulwork.checks.upgrade.bases import bases_of, missing_base
from pytest_haulwork.checks.upgrade.changes import changes_of, verdict_of
from pytest_haulwork.checks.upgrade.history import Trial, readings_of
from pytest_haulwork.checks.upgrade.measuring import NewWarehouse
from pytest_haulwork.checks.upgrade.migration import Migration, has_other_cols, migrate
from pytest_haulwork.checks.upgrade.nights import Night, NightlyRun
from pytest_haulwork.checks.upgrade.rehearsal import Rehearsal
from pytest_haulwork.checks.upgrade.revisions.base import Base
from pytest_haulwork.checks.upgrade.scope import UpgradeScope
from pytest_haulwork.checks.upgrade.start import Start, load_usual_rows
from pytest_haulwork.checks.upgrade.verdicts import NAME, Verdicts
from pytest_haulwork.database.sql.database import UNDEFINED
from pytest_haulwork.database.warehouse.advice import with_function_file
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.scenarios.checking import Outcomes, run_check_of_project
from pytest_haulwork.scenarios.origins import Blame
from pytest_haulwork.scenarios.sandbox import Sandbox
from pytest_haulwork.scenarios.session import Session
from pytest_haulwork.scenarios.store import needs_postgres
from pytest_haulwork.scenarios.wholenight import fixture_source


def run_upgrade(sandbox: Sandbox, files: TaskFiles) -> Outcome:
    """Return the task's outcome from trying the change on the warehouse that the base has left."""
    session = sandbox.session
    task = files.task
    base = bases_of(session).of(files.project)
    if base is None:
        return Outcome(NAME).add(missing_base(session, files.project))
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
        outcomes = Verdicts(trial, usual, _run_unchanged(fixtures, trial, usual)).outcomes(task_ids)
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
    runs = [run for one in trials for task_id, run in one.last_runs.items() if task_id in one.start.night.runs]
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
