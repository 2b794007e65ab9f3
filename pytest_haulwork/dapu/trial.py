"""dapu's whole run on one project: the base and a night, then the project and a night."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing

from msgspec.structs import replace

from pytest_haulwork.actions.outcome import Outcome
from pytest_haulwork.catalog.diff import diff_snapshots
from pytest_haulwork.catalog.snapshot import take_snapshot
from pytest_haulwork.catalog.wording import mismatch
from pytest_haulwork.core.findings import Fault, Finding, Position
from pytest_haulwork.core.masking import excerpt
from pytest_haulwork.dapu import refusals
from pytest_haulwork.dapu.database import libpq_variables, new_database, profile_for
from pytest_haulwork.dapu.driver import messages
from pytest_haulwork.dapu.driver.messages import Deploy, Deployed, Refusal
from pytest_haulwork.dapu.installed import find_dapu
from pytest_haulwork.dapu.judging import NO_SOURCE, PLACE
from pytest_haulwork.dapu.night import NAME, Night
from pytest_haulwork.dapu.process import DapuProcess
from pytest_haulwork.dapu.projectcopy import ProjectCopy
from pytest_haulwork.definitions.project import Project, TaskFiles
from pytest_haulwork.rules.codes import is_fatal
from pytest_haulwork.rules.dapu.meta import meta_place
from pytest_haulwork.scenarios.definition import gate_findings
from pytest_haulwork.scenarios.origins import Origin, RowOrigins
from pytest_haulwork.scenarios.runner import definition_of
from pytest_haulwork.scenarios.sandbox import Sandbox
from pytest_haulwork.upgrade.bases import bases_of
from pytest_haulwork.upgrade.revisions.base import Base

_JOB_TIME = 5  # how many times a statement's limit one job may take
_SHOWN = 3


class Trial:
    """`fixtures` is an item's sandbox, whose fakes and variables it borrows. Close it to end dapu."""

    def __init__(self, fixtures: Sandbox) -> None:
        self._fixtures = fixtures
        self._session = fixtures.session
        self._project = fixtures.project
        self._cleanups = ExitStack()
        self._origins = RowOrigins()
        self._seeded: set[tuple[str, bytes]] = set()
        self._file_refusals: list[Refusal] = []
        self._old_origins: dict[str, Origin | None] = {}  # of the rows that each task's new files have met
        self._first_night: dict[str, Outcome] = {}  # of the tasks that the base has just so
        self._base: Project | None = None  # as far as dapu has deployed it

    def close(self) -> None:
        self._cleanups.close()

    def outcomes(self) -> dict[str, Outcome]:
        """For each active task under dapu. Raises HaulworkError for what keeps dapu from all of them."""
        project = self._project
        self._start()
        if base := bases_of(self._session).of(project):
            self._run_base(base)
        deployed = self._deploy(project)
        if deployed.stop:
            raise Fault.of([self._stop(deployed)])
        self._real = take_snapshot(self._dapus.restorer.connection)
        night, ended = self._night(project)
        outcomes: dict[str, Outcome] = {}
        undeployed = set()
        for files in map(project.files, project.in_dependency_order(project.active_task_ids)):
            task = files.task
            outcome = self._of_deployment(files, deployed, ended.endings.get(task.id, messages.NOT_REGISTERED))
            if outcome.status != "passed":
                undeployed.add(task.id)
            elif task.id in night.outcomes:
                outcome = self._of_nights(task.id, night.outcomes[task.id])
            else:
                outcome = _not_started(files, ended, deployed)
            has_run = task.id in night.outcomes
            causes = [other for other in project.depends(task.id) if other in undeployed or not has_run]
            outcomes[task.id] = _unless_following(files, outcome, {other: outcomes.get(other) for other in causes})
        return outcomes

    def _start(self) -> None:
        options = self._session.options
        project = self._project
        with closing(Sandbox(self._session, project)) as sandbox:
            connection = sandbox.layered().database.connection
            self._warehouse = sandbox.warehouse
            variables = libpq_variables(connection, self._warehouse.roles.owner)
            scratch = self._session.folders.new_path()
            self._cleanups.callback(self._session.folders.release, scratch)
            self._dapu = self._cleanups.enter_context(closing(DapuProcess(find_dapu(), scratch, variables)))
            self._expected = take_snapshot(sandbox.layered().restorer.connection)
        self._copy = ProjectCopy(scratch, project.root)
        self._dapus = self._cleanups.enter_context(closing(new_database(self._warehouse, project, options.sql_timeout)))
        connection = self._dapus.database.connection
        self._copy.write_conf(project, profile_for(connection), profile_for(connection, NO_SOURCE))
        self._dapu.open_project(self._copy.root, _import_paths(project), options.sql_timeout * _JOB_TIME)

    def _run_base(self, base: Base) -> None:
        old = base.old
        if not old.active_task_ids or self._deploy(old).stop:
            return
        self._base = old
        night, _ = self._night(old)
        self._old_origins = {task_id: self._origins.of_task(task_id) for task_id in old.active_task_ids}
        changed = []
        for task_id in self._project.active_task_ids:
            if base.is_affected(task_id):
                changed.append(task_id)
            elif task_id in night.outcomes and old.files(task_id).task.folder == self._project.folder_of(task_id):
                self._first_night[task_id] = night.outcomes[task_id]
        # A changed export would otherwise meet only the rows after its watermark, which may be none.
        forget = f"UPDATE {meta_place(old).table('registry')} SET synced_until_ts = NULL WHERE task_id = ANY(%s)"
        self._dapus.restorer.connection.execute(forget.encode(), (changed,))

    def _of_nights(self, task_id: str, last: Outcome) -> Outcome:
        """An unchanged task has met its rows in the base's night, and may have had nothing left to do since."""
        first = self._first_night.get(task_id)
        if first and not last.errors and (first.errors or last.status == "skipped"):
            return first
        return last

    def _deploy(self, project: Project) -> Deployed:
        # A new database lacks the tables that retired tasks have left in production.
        task_ids = project.active_task_ids if self._base else project.built_task_ids
        deploy = Deploy(order=project.in_dependency_order(task_ids), is_history=self._base is None)
        known = set(self._base.active_task_ids if self._base else ())
        left_out = set()
        for files in map(project.files, deploy.order):
            task = files.task
            if task.is_active and not self._is_safe(files):
                left_out.add(task.id)
            elif task.runner != "dapu" or not task.is_active:
                deploy.with_schema.append(task.id)
            elif task.upgrade_after and task.id not in known:
                deploy.taken_over.append(task.id)
        self._copy.fill(project, left_out, stand_ins=set(deploy.with_schema))
        deployed = self._dapu.deploy(deploy)
        self._file_refusals += [refusal for refusal in deployed.refusals if not refusal.file]
        return deployed

    def _is_safe(self, files: TaskFiles) -> bool:
        """Whether the task can run at all. Production runs one that only breaks a lesser rule."""
        is_as_now = files.task.folder == self._project.folder_of(files.task.id)
        if is_as_now and definition_of(self._session, self._project.files(files.task.id)).status == "passed":
            return True
        return not any(map(is_fatal, gate_findings(self._session, files)))

    def _night(self, project: Project) -> tuple[Night, messages.NightEnded]:
        with closing(Sandbox(self._session, self._project)) as twin:
            twin.api = self._fixtures.api.fresh_copy()
            twin.environment = self._fixtures.environment
            twin.origins = self._origins
            twin.start_from(self._dapus)
            twin.switch_to(project, replace(self._warehouse.built, faults={}))
            night = Night(twin, self._dapus, self._copy, self._seeded)
            return night, self._dapu.night(night)

    def _stop(self, deployed: Deployed) -> Finding:
        project = self._project
        for refusal in deployed.refusals:
            if refusal.file and (finding := refusals.of_file(project, refusal)):
                return finding
        where = Position(project.changes.content.file)
        if not os.path.exists(where.file):
            remedy = "create it, with `alias: NAME` and one file under `files`, if only one that holds `SELECT 1`"
            return Finding(
                where, "dapu stops before any task, since there is no ver/changes.yaml", remedy, structural=True
            )
        return Finding(where, f"dapu stops before any task: {excerpt(deployed.stop, 300)}", structural=True)

    def _of_deployment(self, files: TaskFiles, deployed: Deployed, ending: str) -> Outcome:
        task = files.task
        outcome = Outcome(NAME)
        if ending == messages.NOT_REGISTERED and not self._is_safe(files):
            return outcome.add(*filter(is_fatal, gate_findings(self._session, files)))
        if ending == messages.NOT_REGISTERED:
            return outcome.add(_not_registered(files, deployed.errors.get(task.id, [])))
        for refusal in self._file_refusals:
            if refusal.task_id != task.id or not (finding := refusals.of_file(self._project, refusal)):
                continue
            if refusals.is_about_values(refusal) and self._old_origins.get(task.id) not in (None, Origin.REAL):
                return outcome.skip(f"made-up rows may be to blame. {finding.where}: {finding.message}")
            return outcome.add(finding)
        return outcome.add(*self._other_structure(files))

    def _other_structure(self, files: TaskFiles) -> Iterator[Finding]:
        """How the table that dapu has made of the ver/ files differs from ours."""
        task = files.task
        name = (task.schema, task.table)
        built = self._warehouse.built
        if name not in self._expected.tables or not built.has_real_table(task) or built.faults_for(files):
            return
        differences = diff_snapshots(self._expected.only([name]), self._real.only([name]))
        if self._base and task.makes_table:  # the base's night has replaced it
            return
        if self._base and task.sql_actions:  # their SQL may have added to it
            differences = [difference for difference in differences if difference.aspect != "added"]
        if differences:
            first, *others = (mismatch(difference, PLACE) for difference in differences[:_SHOWN])
            where = Position(str(files.versions[-1].path)) if files.versions else task.where
            remedy = "check `upgrade`, `upgrade_after` and the files' numbers: dapu never applies a number twice"
            yield Finding(where, first, remedy, tuple(others))


def _not_registered(files: TaskFiles, errors: list[str]) -> Finding:
    schema = files.task.schema
    remedy = "correct what dapu names"
    if any("Schema is missing" in line for line in errors):
        remedy = f"add `CREATE SCHEMA {schema}` to the project's ver/, or to a `setup` file if a DBA does that"
    return Finding(files.task.source.at(), "dapu does not register the task, and logs:", remedy, _shown(errors))


def _not_started(files: TaskFiles, ended: messages.NightEnded, deployed: Deployed) -> Outcome:
    task = files.task
    errors = _shown(deployed.errors.get(task.id, []))
    if ended.endings.get(task.id) == messages.STOPS_WORKER:
        finding = Finding(task.where, "dapu's worker stops at this task", "correct what dapu names", errors)
    elif task.depends:
        remedy = "check that each task in `depends` runs, and has an ordinary table or a view of its name"
        finding = Finding(task.source.at("depends"), "dapu never starts the task", remedy, errors)
    else:
        finding = Finding(task.source.at("run"), "dapu never starts the task", "check `run` and `upgrade`", errors)
    return Outcome(NAME).add(finding)


def _unless_following(files: TaskFiles, outcome: Outcome, causes: dict[str, Outcome | None]) -> Outcome:
    """One fault is one failure. So a task that may fail only because a dependency does gives that one's errors."""
    for task_id, cause in causes.items():
        if outcome.errors and cause and cause.errors:
            reason = Finding(files.task.source.at("depends"), f"dapu does not get through {task_id}:")
            errors = [error for error in cause.errors if error.structural] or cause.errors
            return Outcome(NAME).add(reason, *(replace(error, structural=True) for error in errors))
    return outcome


def _shown(errors: list[str]) -> tuple[str, ...]:
    return tuple(excerpt(" ".join(line.split()), 300) for line in list(dict.fromkeys(errors))[:_SHOWN])


def _import_paths(project: Project) -> list[str]:
    """Where the project's agents may lie: its root, PYTHONPATH, and what pytest's `pythonpath` names in it."""
    named = [os.path.abspath(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    inside = [path for path in sys.path if path.startswith(str(project.root)) and not path.startswith(sys.prefix)]
    return list(dict.fromkeys([str(project.root), *inside, *named]))
