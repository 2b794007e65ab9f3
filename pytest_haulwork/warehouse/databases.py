"""A project's warehouse: built once, lent to one scenario after another, and copied where that will not do."""

from collections.abc import Sequence
from contextlib import closing

from msgspec.structs import replace

from pytest_haulwork.core.findings import Finding, suggest
from pytest_haulwork.definitions.project import Project
from pytest_haulwork.rules.codes import rule
from pytest_haulwork.sql.database import READING_SETTINGS, Connection
from pytest_haulwork.warehouse.advice import Adviser
from pytest_haulwork.warehouse.build import Builder, Built, Watcher
from pytest_haulwork.warehouse.cluster import Cluster
from pytest_haulwork.warehouse.layers import LayeredDatabase
from pytest_haulwork.warehouse.roles import Roles
from pytest_haulwork.warehouse.scratch import ScratchDatabase


class Warehouse:
    """Most runs need one database only, so a template for copies is made on first need."""

    def __init__(self, cluster: Cluster, project: Project, timeout: int) -> None:
        self.cluster = cluster
        self._project = project
        self._timeout = timeout
        self._template: str | None = None
        self._free: LayeredDatabase | None = None
        self._lent: set[LayeredDatabase] = set()
        self._start()

    def lend(self, keys: Sequence[str] = ()) -> LayeredDatabase:
        """A database that holds the warehouse and, as far as an earlier scenario has left them, the layers `keys`."""
        self._start_again_if_roles_changed()
        layered = self._free
        self._free = None
        if layered and not layered.rewind(layered.common_layers(keys)):
            layered.close()
            layered = None
        layered = layered or LayeredDatabase(self.cluster, self._copy_of(self._made_template()), is_reused=True)
        self._lent.add(layered)
        return layered

    def copy(self, original: LayeredDatabase | None = None) -> LayeredDatabase:
        """A database in which anything may be done, since it is dropped afterwards."""
        if original is None:
            self._start_again_if_roles_changed()
            database = self._copy_of(self._made_template())
        else:
            original.disconnect()  # a database in use cannot be copied
            database = self._copy_of(original.database.name)
            self.reconnect(original)
        database.changes.unseen = True
        return LayeredDatabase(self.cluster, database, is_reused=False)

    def reconnect(self, layered: LayeredDatabase) -> None:
        layered.database = self._open(layered.database.name)

    def as_dba(self, database: ScratchDatabase) -> Connection:
        """A superuser's connection to a scratch database. The caller closes it."""
        return self.cluster.as_superuser(database.name)

    def unknown_roles(self) -> list[Finding]:
        """Where the project creates roles itself, one that had to be made up is probably misspelt."""
        roles = self.roles
        if not roles.created:
            return []
        findings = []
        for name, where in (roles.made_up | self.built.unknown_roles).items():
            if where and name not in roles.created:
                remedy = suggest(name, sorted(roles.created), "create it in a ver/ file, or in a `setup` file")
                finding = rule("unknown-role", where, f"nothing creates the role `{name}`", remedy)
                findings.append(replace(finding, structural=True))
        return findings

    def take_back(self, layered: LayeredDatabase) -> None:
        was_lent = layered in self._lent
        self._lent.discard(layered)
        is_unseen = layered.database.changes.unseen or not was_lent
        if was_lent and self._free is None and layered.database.is_idle and not is_unseen:
            self._free = layered
            return
        layered.close()
        if is_unseen and not self.cluster.admin.closed and self.roles.state() != self._role_state:
            self.roles.were_changed = True

    def replay(self, watcher: Watcher) -> None:
        """Build it once more, to see what each file does."""
        database, _ = self._build(Roles(self.cluster), watcher)
        database.connection.close()
        self.cluster.discard(database.name)

    def close(self) -> None:
        for layered in filter(None, (self._free, *self._lent)):
            layered.close()
        self._free = None

    def _start(self) -> None:
        self.roles = Roles(self.cluster)
        database, self.built = self._build(self.roles)
        self._role_state = self.roles.state()
        self._free = LayeredDatabase(self.cluster, database, is_reused=True)

    def _start_again_if_roles_changed(self) -> None:
        """No copy of a database undoes what a scenario did to a role."""
        if not self.roles.were_changed or self._lent:
            return
        self.close()
        if self._template:
            self.cluster.discard(self._template)
            self._template = None
        self.cluster.drop_discarded()
        self.roles.drop()
        self._start()

    def _build(self, roles: Roles, watcher: Watcher | None = None) -> tuple[ScratchDatabase, Built]:
        name = self.cluster.create_database(roles.owner, locale=self._project.postgres.locale)
        connection = self.cluster.as_role(name, roles.owner, roles.password)
        database = ScratchDatabase(connection, roles, READING_SETTINGS, self._timeout)
        try:
            builder = Builder(self._project, database, watcher)
            database.advice = Adviser(self._project, builder.built.faults)
            with closing(self.cluster.as_superuser(name)) as superuser:
                built = builder.build(ScratchDatabase(superuser, roles, READING_SETTINGS, self._timeout))
        except BaseException:
            connection.close()
            self.cluster.discard(name)
            raise
        roles.restore_login()
        roles.were_changed = False
        return database, built

    def _made_template(self) -> str:
        if self._template is not None:
            return self._template
        layered = self._free
        self._free = None
        if layered and layered.rewind(0):
            layered.disconnect()
            self._template = layered.database.name
            return self._template
        if layered:
            layered.close()
        self.roles.created = set()  # so that they count as made elsewhere
        database, _ = self._build(self.roles)
        database.connection.close()
        self._template = database.name
        return self._template

    def _copy_of(self, template: str) -> ScratchDatabase:
        return self._open(self.cluster.create_database(self.roles.owner, template))

    def _open(self, name: str) -> ScratchDatabase:
        connection = self.cluster.as_role(name, self.roles.owner, self.roles.password)
        database = ScratchDatabase(connection, self.roles, self.built.settings, self._timeout)
        database.advice = Adviser(self._project, self.built.faults)
        return database
