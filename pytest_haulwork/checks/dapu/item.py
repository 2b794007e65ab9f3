"""The item `dapu`. The first to run has dapu run the whole project, for all of them."""

import os
import sys
from collections.abc import Collection
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from psycopg import sql

from pytest_haulwork.actions.outcome import Outcome
from pytest_haulwork.checks.dapu.driver.messages import Deploy, Deployed, NightEnded
from pytest_haulwork.checks.dapu.night import NO_SOURCE, TwinNight
from pytest_haulwork.checks.dapu.process import DapuProcess, find_dapu
from pytest_haulwork.checks.dapu.projectcopy import ProjectCopy, profile_of, without_server_wide
from pytest_haulwork.checks.dapu.verdicts import NAME, BaseNight, TaskVerdicts, stop_of
from pytest_haulwork.checks.upgrade.bases import bases_of
from pytest_haulwork.checks.upgrade.revisions.base import Base
from pytest_haulwork.core.findings import Finding
from pytest_haulwork.database.catalog.snapshot import take_snapshot
from pytest_haulwork.database.sql.database import Connection, Database
from pytest_haulwork.database.sql.names import quoted
from pytest_haulwork.database.sql.scripts import Script
from pytest_haulwork.database.warehouse.build import run_setup
from pytest_haulwork.database.warehouse.databases import Warehouse
from pytest_haulwork.database.warehouse.layers import LayeredDatabase
from pytest_haulwork.database.warehouse.scratch import ScratchDatabase
from pytest_haulwork.definitions.actions import Export
from pytest_haulwork.definitions.project import Project, TaskFiles
from pytest_haulwork.rules.codes import is_fatal
from pytest_haulwork.scenarios.checking import Outcomes, gate_findings, run_check_of_project
from pytest_haulwork.scenarios.origins import RowOrigins
from pytest_haulwork.scenarios.runner import definition_of
from pytest_haulwork.scenarios.sandbox import Sandbox
from pytest_haulwork.scenarios.wholenight import fixture_source

_JOB_TIME = 5  # how many times a statement's limit one job may take
# How the test server is reached, beyond what a profile can say.
_LIBPQ_KEYS = ("sslmode", "sslrootcert", "sslcert", "sslkey", "gssencmode")


def run_dapu(sandbox: Sandbox, files: TaskFiles) -> Outcome:
    """Return the task's outcome from dapu's run of its project."""
    key = (NAME, files.project.routes, fixture_source(files))
    work = partial(run_check_of_project, NAME, files.project, partial(_run_project, sandbox))
    return sandbox.session.once(key, work, shared_as=Outcomes)[files.task.id]


def _run_project(fixtures: Sandbox) -> Outcomes:
    with ExitStack() as cleanups:
        return DapuRun(fixtures, cleanups).outcomes()


class DapuRun:
    """dapu's whole run on one project: it deploys the base and runs a night, and then does so for the change.

    `fixtures` is an item's sandbox, whose fakes and variables it borrows.
    """

    def __init__(self, fixtures: Sandbox, cleanups: ExitStack) -> None:
        self._fixtures = fixtures
        self._session = session = fixtures.session
        self._project = project = fixtures.project
        self._origins = RowOrigins()
        self._seeded: set[object] = set()
        with closing(Sandbox(session, project)) as sandbox:
            connection = sandbox.scenario_database().database.connection
            self._warehouse = sandbox.warehouse
            variables = _libpq_variables(connection, self._warehouse.roles.owner)
            scratch = session.folders.new_path()
            cleanups.callback(session.folders.release, scratch)
            self._dapu = cleanups.enter_context(closing(DapuProcess(find_dapu(), scratch, variables)))
            self._expected = take_snapshot(sandbox.scenario_database().restorer.connection)
        self._copy = ProjectCopy(scratch, project.root)
        self._dapus = _new_database(self._warehouse, project, session.options.sql_timeout)
        cleanups.callback(self._dapus.close)
        connection = self._dapus.database.connection
        self._copy.write_conf(project, _profile_for(connection), _profile_for(connection, NO_SOURCE))
        self._dapu.open_project(self._copy.root, _import_paths(project), session.options.sql_timeout * _JOB_TIME)

    def outcomes(self) -> dict[str, Outcome]:
        """Run dapu, and return the outcome of each active task. Raises HaulworkError if dapu can run none."""
        project = self._project
        base = bases_of(self._session).of(project)
        base_night = self._run_base(base) if base else None
        unsafe = self._tasks_that_cannot_run(project)
        deployed = self._deploy(project, base.old if base and base_night else None, unsafe)
        if deployed.stop:
            raise stop_of(project, base_night, deployed)
        real = take_snapshot(self._dapus.restorer.connection)
        verdicts = TaskVerdicts(project, base_night, deployed, self._warehouse.built, self._expected, real)
        return verdicts.outcomes(*self._run_night(project), unsafe)

    def _run_base(self, base: Base) -> BaseNight | None:
        """Deploy the base and run its night. Return None if dapu runs nothing of the base."""
        old = base.old
        if not old.active_task_ids:
            return None
        deployed = self._deploy(old, None, self._tasks_that_cannot_run(old))
        if deployed.stop:
            return None
        outcomes, _ = self._run_night(old)
        origins = {task_id: self._origins.of_task(task_id) for task_id in old.active_task_ids}
        unchanged = {}
        for files in map(self._project.files, self._project.active_task_ids):
            task_id = files.task.id
            if task_id in outcomes and _is_as_in_base(base, files):
                unchanged[task_id] = outcomes[task_id]
            elif any(isinstance(action, Export) for action in files.task.actions):
                # It must read from the start, as it would otherwise get only newer rows, which may be none.
                registry = self._project.conf.meta_table("registry")
                update = f"UPDATE {registry} SET synced_until_ts = NULL WHERE task_id = %s"
                self._dapus.restorer.connection.execute(update.encode(), (task_id,))
        return BaseNight(deployed.refusals, origins, unchanged)

    def _deploy(self, project: Project, earlier: Project | None, left_out: Collection[str]) -> Deployed:
        """Have dapu deploy this revision. `earlier` is the revision that the database has, if any."""
        # A new database lacks the tables that retired tasks have left in production.
        task_ids = project.active_task_ids if earlier else project.built_task_ids
        deploy = Deploy(order=project.in_dependency_order(task_ids), is_history=earlier is None)
        known = set(earlier.active_task_ids if earlier else ())
        for task in (project.files(task_id).task for task_id in deploy.order):
            if not task.is_under_dapu or not task.is_active:
                deploy.with_schema.append(task.id)
            elif task.upgrade_after and task.id not in known:
                deploy.taken_over.append(task.id)
        self._copy.fill(project, left_out, stand_ins=set(deploy.with_schema))
        return self._dapu.deploy(deploy)

    def _tasks_that_cannot_run(self, project: Project) -> dict[str, list[Finding]]:
        """Return the fatal errors of each task that has any. Production runs one that breaks a lesser rule."""
        unsafe = {}
        for task_id in project.active_task_ids:
            files = project.files(task_id)
            is_as_now = files.task.folder == self._project.folder_of(task_id)
            if is_as_now and definition_of(self._session, self._project.files(task_id)).status == "passed":
                continue
            if errors := list(filter(is_fatal, gate_findings(self._session, files))):
                unsafe[task_id] = errors
        return unsafe

    def _run_night(self, project: Project) -> tuple[dict[str, Outcome], NightEnded]:
        with closing(self._fixtures.with_same_fakes(self._project)) as twin:
            twin.start_from(self._dapus, self._origins)
            twin.switch_to(project, replace(self._warehouse.built, faults={}))
            night = TwinNight(twin, self._dapus, self._copy, self._seeded)
            ended = self._dapu.night(night)
            return night.outcomes, ended


def _is_as_in_base(base: Base, files: TaskFiles) -> bool:
    """Whether the task, its scenarios and the sources are the base's."""
    project = files.project
    if base.is_affected(files.task.id) or base.old.files(files.task.id).task.folder != files.task.folder:
        return False
    sources = [file.path for listed in project.sources.values() for file in listed]
    return not any(map(base.has_changed, [Path(project.settings.content.file), *sources]))


def _import_paths(project: Project) -> list[str]:
    """Return where the project's agents may be: its root, PYTHONPATH, and what pytest's `pythonpath` names in it."""
    named = [os.path.abspath(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    inside = [path for path in sys.path if path.startswith(str(project.root)) and not path.startswith(sys.prefix)]
    return list(dict.fromkeys([str(project.root), *inside, *named]))


def _new_database(warehouse: Warehouse, project: Project, timeout: int) -> LayeredDatabase:
    """Create a database for the warehouse's owner, in which only the DBA's `setup` has run. Raises Fault."""
    cluster = warehouse.cluster
    roles = warehouse.roles
    name = cluster.create_database(roles.owner, locale=project.postgres.locale)
    try:
        with closing(cluster.as_superuser(name)) as superuser:
            _set_up(Database(superuser), warehouse, project, timeout)
    except BaseException:
        cluster.discard(name)
        raise
    connection = cluster.as_role(name, roles.owner, roles.password)
    database = ScratchDatabase(connection, roles, warehouse.built.settings, timeout)
    return LayeredDatabase(cluster, database)


def _set_up(dba: Database, warehouse: Warehouse, project: Project, timeout: int) -> None:
    owner = warehouse.roles.owner
    run_setup(project, dba, owner, lambda script: dba.run(Script(script.file, without_server_wide(script.text))))
    for role, used_at in warehouse.roles.made_up.items():
        if used_at:  # it needs this right to be given a table, and what a DBA has granted it is unknown
            dba.execute(f"ALTER DEFAULT PRIVILEGES FOR ROLE {owner} GRANT CREATE ON SCHEMAS TO {quoted(role)}")
            dba.execute(f"GRANT CREATE ON SCHEMA public TO {quoted(role)}")
    for name, value in (warehouse.built.settings | {"statement_timeout": f"{timeout}s"}).items():
        dba.execute(f"SELECT pg_catalog.set_config({sql.quote(name)}, {sql.quote(value)}, false)")
        dba.execute(f"ALTER DATABASE {dba.name} SET {quoted(name)} FROM CURRENT")
        dba.execute("RESET ALL")


def _profile_for(connection: Connection, database: str | None = None) -> dict[str, Any]:
    """Return a profile for dapu that logs in as this connection did."""
    info = connection.info
    return profile_of(info.host, info.port, info.user, info.password or "", database or info.dbname)


def _libpq_variables(connection: Connection, owner: str) -> dict[str, str]:
    """Return the environment variables that dapu needs, beside its profile, to reach the test server as `owner`."""
    parameters = connection.info.get_parameters()
    variables = {f"PG{key.upper()}": parameters[key] for key in _LIBPQ_KEYS if key in parameters}
    options = "-c synchronous_commit=off"
    if connection.info.user != owner:  # a server with peer authentication lets only the superuser in
        options += f" -c role={owner}"
    return variables | {"PGOPTIONS": options}
