"""A project's warehouse: built once, lent to one scenario after another, and copied where that will not do."""

from collections.abc import Collection, Iterator
from contextlib import closing
from functools import partial

from msgspec.structs import replace

from pytest_haulwork.core.findings import Finding, suggest
from pytest_haulwork.database.sql.database import READING_SETTINGS
from pytest_haulwork.database.versions import cols_steps, task_steps
from pytest_haulwork.database.warehouse.advice import Adviser
from pytest_haulwork.database.warehouse.build import Builder, BuildResult, FileWatcher
from pytest_haulwork.database.warehouse.cluster import Cluster, Roles, major_version
from pytest_haulwork.database.warehouse.images import Name
from pytest_haulwork.database.warehouse.layers import (
    REPORT_STATISTICS,
    BorrowedDatabase,
    LayeredDatabase,
    SharedDatabase,
)
from pytest_haulwork.database.warehouse.scratch import ScratchDatabase
from pytest_haulwork.definitions.project import Project
from pytest_haulwork.rules.codes import rule

_FEW_LAYERS = 20  # undoing more, and making them again, takes longer than another build
# CREATE DATABASE copies neither the template's grants nor its settings.
_GRANTS_AND_SETTINGS = """SELECT format('REVOKE ALL ON DATABASE %%I FROM PUBLIC', %(copy)s::text)
        FROM pg_database WHERE datname = %(original)s AND datacl IS NOT NULL
    UNION ALL SELECT format('GRANT %%s ON DATABASE %%I TO %%s %%s', privilege_type, %(copy)s::text,
            coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC'), CASE WHEN is_grantable THEN 'WITH GRANT OPTION' END)
        FROM pg_database, aclexplode(datacl) WHERE datname = %(original)s
    UNION ALL SELECT format('INSERT INTO pg_db_role_setting SELECT oid, %%s, %%L FROM pg_database WHERE datname = %%L',
            setrole, setconfig, %(copy)s::text)
        FROM pg_db_role_setting JOIN pg_database d ON d.oid = setdatabase WHERE datname = %(original)s"""


class Warehouse:
    """The scratch databases that hold one project's tables: the shared one, and copies.

    Most runs need only the shared one, so the template for copies is made when it is first needed.
    """

    def __init__(self, cluster: Cluster, project: Project, timeout: int) -> None:
        self.cluster = cluster
        self._project = project
        self._timeout = timeout
        self._has_prompt_statistics = major_version(cluster.admin) >= 15  # earlier, another process collects them
        self._template: str | None = None
        self._free: dict[str, SharedDatabase] = {}  # the `first` one, and a `second` one that spares its rows
        self._lent: dict[LayeredDatabase, str] = {}
        self._start()

    def lend(self, *, can_share: bool = True) -> SharedDatabase:
        """Lend a shared database, with the layers that earlier scenarios have left. `Lease` is its borrower.

        Without `can_share`, the scenario would undo other tasks' usual rows. If there are many, it gets a second one.
        """
        self._start_again_if_roles_changed()
        has_many = "first" in self._free and len(self._free["first"].layers) > _FEW_LAYERS
        which = "second" if has_many and not can_share else "first"
        shared = self._free.pop(which, None) or self._as_shared(self._copy_of(self._template_name()))
        shared.start_scenario()
        self._lent[shared] = which
        return shared

    def borrow(self) -> LayeredDatabase:
        """Return a database like `copy`, but by undoing the layers of a shared one, which is much quicker."""
        if not self._has_prompt_statistics:
            return self.copy()
        while not (shared := self.lend(can_share=False)).undo_all():
            self.take_back(shared)
        return BorrowedDatabase(self.cluster, shared)

    def take(self) -> LayeredDatabase:
        """Return a database like `copy`, but give away the built one if it is unused. For a warehouse used once."""
        unused = self._free.get("first")
        if unused is None or unused.layers or self.roles.were_changed:
            return self.copy()
        self._free.pop("first").disconnect()
        return LayeredDatabase(self.cluster, self._open(unused.database.name))

    def copy(self, original: LayeredDatabase | None = None) -> LayeredDatabase:
        """Return a copy of the warehouse, or of `original`, in which anything may be done."""
        if original is None:
            self._start_again_if_roles_changed()
            database = self._copy_of(self._template_name())
        else:
            original.disconnect()  # a database in use cannot be copied
            database = self._copy_of(original.database.name)
            self.reconnect(original)
        return LayeredDatabase(self.cluster, database)

    def reconnect(self, layered: LayeredDatabase) -> None:
        """Open a new connection for a copy whose connection was closed."""
        layered.database = self._open(layered.database.name)

    def unknown_roles(self) -> Iterator[Finding]:
        """Yield a finding for each made-up role, if the project creates roles itself. It is probably misspelt."""
        created = self.roles.created
        for name, where in (self.roles.made_up | self.built.unknown_roles).items():
            if created and where and name not in created:
                remedy = suggest(name, sorted(created), "create it in a ver/ file, or in a `setup` file")
                yield replace(
                    rule("unknown-role", where, f"nothing creates the role `{name}`", remedy), structural=True
                )

    def take_back(self, layered: LayeredDatabase) -> None:
        """Take back a database. A shared one is kept if it is still usable, and any other is dropped."""
        may_have_changed_roles = not isinstance(layered, SharedDatabase) or layered.has_untracked_changes
        if isinstance(layered, BorrowedDatabase):
            layered = layered.give_back()
        which = self._lent.pop(layered, "first")
        is_wanted = which not in self._free and layered.database.is_idle
        if is_wanted and isinstance(layered, SharedDatabase) and not layered.is_unusable:
            self._free[which] = layered
        else:
            layered.close()
        if may_have_changed_roles and not self.cluster.admin.closed and self.roles.state() != self._role_state:
            self.roles.were_changed = True

    def replay(self, watcher: FileWatcher) -> None:
        """Build the warehouse once more in a throwaway database, to let the watcher see what each file does."""
        database, _ = self._build(Roles(self.cluster), watcher)
        database.connection.close()
        self.cluster.discard(database.name)

    def close(self) -> None:
        for layered in (*self._free.values(), *self._lent):
            layered.close()
        self._free.clear()

    def _start(self) -> None:
        self.roles = Roles(self.cluster)
        database, self.built = self._build(self.roles)
        if self._has_prompt_statistics:  # else the build's counts would cost each transaction a query, for a second
            database.execute(REPORT_STATISTICS)
        self._role_state = self.roles.state()
        self._custom_settings = database.custom_settings
        self._free["first"] = self._as_shared(database)

    def _start_again_if_roles_changed(self) -> None:
        """Build anew if a scenario has changed a role, which no copy of a database undoes."""
        if not self.roles.were_changed or self._lent:
            return
        self.close()
        if self._template:
            self.cluster.discard(self._template)
            self._template = None
        self.cluster.drop_discarded()
        self.roles.drop()
        self._start()

    def _build(self, roles: Roles, *watchers: FileWatcher) -> tuple[ScratchDatabase, BuildResult]:
        name = self.cluster.create_database(roles.owner, locale=self._project.postgres.locale)
        connection = self.cluster.as_role(name, roles.owner, roles.password)
        database = ScratchDatabase(connection, roles, READING_SETTINGS, self._timeout)
        try:
            with closing(self.cluster.as_superuser(name)) as superuser:
                dba = ScratchDatabase(superuser, roles, READING_SETTINGS, self._timeout)
                database.logs_sql = dba.logs_sql = False  # a whole project's DDL would drown the task's own SQL
                built = Builder(self._project, database, *watchers).build(dba)
                database.logs_sql = True
        except BaseException:
            connection.close()
            self.cluster.discard(name)
            raise
        roles.restore_login()
        roles.were_changed = False
        return database, built

    def _template_name(self) -> str:
        if self._template is not None:
            return self._template
        shared = self._free.get("first")
        if shared and len(shared.layers) <= _FEW_LAYERS:
            del self._free["first"]
            if shared.undo_all():
                shared.disconnect()
                self._template = shared.database.name
                return self._template
            shared.close()
        self.roles.created = set()  # they exist by now, so the build adopts them
        database, _ = self._build(self.roles)
        database.connection.close()
        self._template = database.name
        return self._template

    def _copy_of(self, original: str) -> ScratchDatabase:
        copy = self.cluster.create_database(self.roles.owner, original)
        admin = self.cluster.admin
        for (statement,) in admin.execute(_GRANTS_AND_SETTINGS, {"original": original, "copy": copy}).fetchall():
            admin.execute(statement.encode())
        return self._open(copy)

    def _as_shared(self, database: ScratchDatabase) -> SharedDatabase:
        database.log_in_again = partial(self.cluster.as_role, database.name, self.roles.owner, self.roles.password)
        return SharedDatabase(self.cluster, database, self._create_again)

    def _create_again(self, database: ScratchDatabase, tables: Collection[Name]) -> None:
        """Apply once more the files of the tasks that own these tables."""
        owners = {task_id for table in tables for task_id in self._project.tasks_by_table.get(table, [])}
        for task_id in self._project.in_dependency_order(sorted(owners)):
            files = self._project.files(task_id)
            from_cols = (files.task.schema, files.task.table) in self.built.from_cols
            for step in cols_steps(files) if from_cols else task_steps(files):
                database.run(step.script())
                database.reset_session()

    def _open(self, name: str) -> ScratchDatabase:
        connection = self.cluster.as_role(name, self.roles.owner, self.roles.password)
        database = ScratchDatabase(connection, self.roles, self.built.settings, self._timeout)
        database.advice = Adviser(self._project, self.built.faults)
        database.custom_settings = self._custom_settings
        return database
