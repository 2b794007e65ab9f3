"""Building a project's warehouse as production builds it. Nothing is inferred from SQL, and no error is repaired."""

from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace
from psycopg.errors import UndefinedTable

from pytest_haulwork.core.findings import Fault, Finding, Position
from pytest_haulwork.database.sql.database import FIRST_USER_OID, READING_SETTINGS, UNDEFINED, Database
from pytest_haulwork.database.sql.scripts import Script, Transaction, read_script
from pytest_haulwork.database.versions import (
    PROJECT,
    Applier,
    FileStep,
    Queues,
    as_one_transaction,
    heeds_commits,
    names_in,
    queues_of,
)
from pytest_haulwork.database.warehouse.advice import Adviser, correct_first
from pytest_haulwork.database.warehouse.scratch import ScratchDatabase
from pytest_haulwork.definitions.project import Project, TaskFiles
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.definitions.taskid import TaskId
from pytest_haulwork.rules.dapu.meta import DAPU_ROLES, meta_ddl, registration_sql

_SESSION_START = """SELECT split_part(setting, '=', 1), substr(setting, strpos(setting, '=') + 1)
    FROM pg_catalog.pg_db_role_setting, unnest(setconfig) setting
    WHERE setrole IN (0, %s::regrole)
    AND setdatabase IN (0, (SELECT oid FROM pg_catalog.pg_database WHERE datname = current_database()))
    AND split_part(setting, '=', 1) NOT IN (SELECT name FROM pg_catalog.pg_settings WHERE context <> 'user')
    ORDER BY setrole <> 0, setdatabase <> 0"""
_RELATIONS = f"""SELECT nspname, relname, pg_catalog.pg_get_expr(adbin, adrelid) FROM pg_catalog.pg_class c
    JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace LEFT JOIN pg_catalog.pg_attrdef ON adrelid = c.oid
    WHERE c.oid >= {FIRST_USER_OID} AND relkind IN ('r', 'p', 'v', 'm', 'f')"""


class BuildResult(Struct):
    """The result of applying a project's files to a scratch database."""

    faults: dict[str, Fault] = {}  # by task, or under PROJECT
    unknown_roles: dict[str, Position] = {}  # those that another run has made up, each with its first use
    relations: set[tuple[str, str]] = set()
    from_cols: set[tuple[str, str]] = set()  # the tables that no SQL has made, so that the real one is unknown
    defaults: list[tuple[str, str, str]] = []  # each column's default, after its schema and table
    settings: dict[str, str] = {}  # what a session starts with
    has_dapu: bool = False  # its own tables

    def has_real_table(self, task: Task) -> bool:
        """Whether SQL has created the task's table, as opposed to a guess from `cols`."""
        table = (task.schema, task.table)
        return table in self.relations and table not in self.from_cols

    def faults_for(self, files: TaskFiles) -> list[Finding]:
        """Return the findings that keep a task from running.

        A fault that follows from another comes with that one, which alone is structural.
        """
        task = files.task
        loaders = [task.id] if files.versions else files.project.tasks_by_table.get((task.schema, task.table), [])
        own = next((self.faults[task_id] for task_id in loaders if task_id in self.faults), None)
        project = self.faults.get(PROJECT)
        if own is None:
            return list(project.findings) if project and not self._cause_of(project) else []
        cause = self._cause_of(own)
        if cause is None and project and own.sqlstate in UNDEFINED and not self._cause_of(project):
            cause = project
        if cause is None:
            return list(own.findings)
        return [replace(own.findings[0], remedy=correct_first(cause), structural=False), *cause.findings]

    def _cause_of(self, fault: Fault) -> Fault | None:
        """Return the first fault in a chain of tasks that each lack the table of the next."""
        chain = [fault]
        while chain[-1].sqlstate == UndefinedTable.sqlstate:
            table = f".{chain[-1].missing}"
            cause = next((other for task_id, other in self.faults.items() if task_id.endswith(table)), None)
            if cause is None or cause is chain[-1]:
                break
            if cause in chain:
                return None
            chain.append(cause)
        return chain[-1] if len(chain) > 1 else None


class FileWatcher:
    """Callbacks for each ver/ file that the builder applies."""

    def before(self, step: FileStep, database: ScratchDatabase) -> None:
        """Called before each attempt at a file, so again for a file that has had to wait."""

    def committed(self, step: FileStep, database: ScratchDatabase) -> None:
        """Called when the file has been applied, while the session is as the file left it."""

    def after(self, step: FileStep, database: ScratchDatabase) -> None:
        """Called when the file has been applied and the session has been reset."""


class Builder:
    """Applies a project's `setup`, dapu's own tables and the ver/ files to a scratch database."""

    def __init__(self, project: Project, database: ScratchDatabase, *watchers: FileWatcher) -> None:
        self._project = project
        self._database = database
        self._watchers = watchers
        self._task_ids = project.built_task_ids
        under_dapu = {task_id for task_id in self._task_ids if project.files(task_id).task.is_under_dapu}
        self._uncommitted: dict[FileStep, list[Transaction]] = {}  # of the files that wait
        self._unregistered = sorted(under_dapu.intersection(project.active_task_ids))
        self.built = BuildResult(settings=dict(READING_SETTINGS), has_dapu=bool(under_dapu))
        database.advice = Adviser(project, self.built.faults)

    def build(self, dba: ScratchDatabase) -> BuildResult:
        """Build the warehouse in an empty database. `dba` is a superuser's connection to it."""
        queues = queues_of(self._project, self._database.roles.owner, self._task_ids)
        try:
            self._set_up(dba)
            self._install_dapu()
        except Fault as fault:
            self.built.faults[PROJECT] = fault.amend(structural=True)
            return self.built
        self.apply(queues)
        if self._database.roles.created:
            for name in sorted(self._database.roles.made_up_elsewhere(self._database.connection)):
                if where := names_in(queues).first_mention(name):
                    self.built.unknown_roles[name] = where
        return self.built

    def take_over(self, earlier: BuildResult) -> None:
        """Go on with a database that was built for another revision of the project. Raises Fault."""
        self.built.settings = dict(earlier.settings)
        self.built.from_cols = set(earlier.from_cols)
        if not earlier.has_dapu:
            self._install_dapu()

    def apply(self, queues: Queues) -> None:
        """Apply these files, and give each task that is still without one its schema and its table."""
        self._database.set_building(is_building=True)
        self._uncommitted.clear()
        try:
            faults = Applier(self._project, self._database, self._commit).apply(queues, self._task_ids)
            self._register()
            found = self._database.execute(_RELATIONS).fetchall()
        finally:
            self._database.set_building(is_building=False)
        self.built.relations = {(schema, name) for schema, name, _ in found}
        self.built.defaults = [(schema, name, default) for schema, name, default in found if default]
        self.built.faults |= {task_id: fault.amend(structural=True) for task_id, fault in faults.items()}

    def _set_up(self, dba: ScratchDatabase) -> None:
        def run_file(script: Script) -> None:
            dba.run(script)
            for name, default in READING_SETTINGS.items():  # what a file only sets is meant for the warehouse too
                self.built.settings[name] = dba.connection.info.parameter_status(name) or default

        run_setup(self._project, dba, self._database.roles.owner, run_file)
        self._start_session()

    def _start_session(self) -> None:
        connection = self._database.connection
        self._database.roles.were_changed = False
        self.built.settings |= dict(connection.execute(_SESSION_START, (self._database.roles.owner,)).fetchall())
        self._database.start_with(self.built.settings)

    def _install_dapu(self) -> None:
        if not self.built.has_dapu:
            return
        for role in DAPU_ROLES:
            self._database.roles.make_up(role, None)
        self._database.run(Script.at(self._project.conf.file.content.at(), meta_ddl(self._project.conf)))

    def _register(self) -> None:
        if self._unregistered:
            sql = registration_sql(self._project.conf, self._unregistered)
            self._unregistered = []
            try:
                self._database.run(Script.at(self._project.changes.content.at(), sql))
            except Fault as fault:
                self.built.faults[PROJECT] = fault.amend(structural=True)

    def _commit(self, step: FileStep) -> None:
        if step.is_from_cols:
            self._database.run(step.script())
            _, schema, table = TaskId.parse(step.task_id)
            self.built.from_cols.add((schema, table))
            return
        if step.task_id != PROJECT:
            self._register()
        for watcher in self._watchers:
            watcher.before(step, self._database)
        try:
            self._run_file(step)
            for watcher in self._watchers:
                watcher.committed(step, self._database)
        finally:
            if self._database.is_idle and self._database.roles.were_changed:
                self._start_session()
            elif self._database.is_idle:
                self._database.reset_session()
        for watcher in self._watchers:
            watcher.after(step, self._database)

    def _run_file(self, step: FileStep) -> None:
        """Run what is left of a file. dapu heeds a COMMIT, so a file that has waited goes on after its last one."""
        script = step.script()
        if step not in self._uncommitted:
            is_dapus = heeds_commits(self._project, step)
            self._uncommitted[step] = script.transactions() if is_dapus else as_one_transaction(script)
        parts = self._uncommitted[step]
        while parts:
            self._database.run_parts(script, parts[:1])
            del parts[0]


def run_setup(project: Project, dba: Database, owner: str, run_file: Callable[[Script], object]) -> None:
    """Do the DBA's work in a new database: give `public` to the owner, and have `run_file` run each `setup` file."""
    if dba.connection.info.server_version < 150000:  # from then on, it belongs to the database's owner
        dba.execute(f"ALTER SCHEMA public OWNER TO {owner}")
    for file in project.setup:
        run_file(read_script(file, {"{owner}": owner}))
        dba.execute("RESET ROLE; RESET search_path")
