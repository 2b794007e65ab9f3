"""A scratch database on which scenarios really commit. What one scenario does to it is that scenario's layer."""

from collections.abc import Collection
from contextlib import suppress
from functools import cached_property

import psycopg

from pytest_haulwork.database.warehouse.cluster import Cluster
from pytest_haulwork.database.warehouse.images import Name, Relation, Restorer
from pytest_haulwork.database.warehouse.scratch import Changes, ScratchDatabase

_KEY_CHECKS = """SELECT format('ALTER TABLE %%s %%%%s TRIGGER %%I', tgrelid::regclass, tgname), confrelid
    FROM pg_constraint c JOIN pg_trigger t ON tgconstraint = c.oid AND tgrelid = conrelid
    WHERE conrelid = to_regclass(%s) AND contype = 'f'
    AND tgfoid::regproc::text ~ 'RI_FKey_check' AND tgenabled = 'O'"""


class LayeredDatabase:
    """A database that a single test has to itself, and that is dropped afterwards. `SharedDatabase` serves many."""

    def __init__(self, cluster: Cluster, database: ScratchDatabase) -> None:
        self.database = database
        self._cluster = cluster
        self._switched_off: list[str] = []
        self._has_layers = False

    @cached_property
    def restorer(self) -> Restorer:
        """The superuser's connection, which is opened on first use."""
        return Restorer(self._cluster.as_superuser(self.database.name))

    def relations(self, oids: Collection[int]) -> list[Relation]:
        """Return those of these relations that exist now."""
        return self.restorer.relations(oids)

    def earlier_relations(self, oids: Collection[int]) -> list[Relation]:
        """Return these relations, perhaps as they were before the top layer, where that spares a query."""
        return self.relations(oids)

    def push(self, tables: Collection[Name], *, has_plugin: bool) -> Changes:
        """Start a layer, in what looks like a new session. A plugin's action may change what is not tracked."""
        if self._has_layers:  # else a fixture may have set something for the scenario
            self._end_session()
        self._has_layers = True
        self.database.changes = Changes(is_untracked=has_plugin)
        return self.database.changes

    def foreign_keys(self, table: str) -> dict[Relation, list[str]]:
        """Return the triggers that check a table's foreign keys, by parent table, in the form for `switch_off`."""
        rows = self.restorer.connection.execute(_KEY_CHECKS, (table,)).fetchall()
        parents = self.relations({oid for _, oid in rows})
        return {parent: [check for check, oid in rows if oid == parent.oid] for parent in parents}

    def switch_off(self, checks: list[str]) -> None:
        """Disable these checks of foreign keys until the layer ends."""
        self._switch(checks, "DISABLE")
        self._switched_off += checks

    def disconnect(self) -> None:
        """Close both connections, and keep the database."""
        self.database.connection.close()
        if restorer := self.__dict__.pop("restorer", None):
            restorer.connection.close()

    def close(self) -> None:
        """Disconnect and discard the database."""
        if not self.database.is_idle:  # an interrupt has left a statement running
            with suppress(psycopg.Error):
                self.database.connection.cancel_safe(timeout=5)
        self.disconnect()
        self._cluster.discard(self.database.name)

    def _switch(self, checks: list[str], verb: str) -> None:
        for check in checks:
            head, _, tail = check.rpartition("%s")
            with suppress(psycopg.errors.UndefinedObject, psycopg.errors.UndefinedTable):  # dropped meanwhile
                self.restorer.run(f"{head}{verb}{tail}")

    def _end_session(self) -> None:
        self.database.reset_session()
        self._switch(self._switched_off, "ENABLE")
        self._switched_off = []
