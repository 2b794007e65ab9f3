"""A database on which scenarios really commit, and which is then put back.

What is done to it lies in layers: the warehouse as built, each scenario that is given, and the scenario itself.
The next scenario keeps the layers that it would be given too, so that a chain of tasks is loaded only once.
"""

from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import psycopg

from pytest_haulwork.warehouse.cluster import Cluster
from pytest_haulwork.warehouse.images import Image, Relation, Restorer
from pytest_haulwork.warehouse.scratch import Changes, ScratchDatabase

_KEY_CHECKS = """SELECT format('ALTER TABLE %%s %%%%s TRIGGER %%I', tgrelid::regclass, tgname), confrelid
    FROM pg_constraint c JOIN pg_trigger t ON tgconstraint = c.oid AND tgrelid = conrelid
    WHERE conrelid = to_regclass(%s) AND contype = 'f'
    AND tgfoid::regproc::text ~ 'RI_FKey_check' AND tgenabled = 'O'"""


class Layer:
    def __init__(self) -> None:
        self.changes = Changes()
        self.note: Any = None  # what came of it, for whoever finds it again
        # The state after it, as far as it differs from the layer below. It is taken when another is laid on top.
        self.images: dict[int, Image] | None = None
        self.fingerprints: dict[str, str] = {}
        self.newest_object = 0


class LayeredDatabase:
    def __init__(self, cluster: Cluster, database: ScratchDatabase, is_reused: bool) -> None:
        self.database = database
        self._cluster = cluster
        self._is_reused = is_reused
        self._switched_off: list[str] = []
        self._base = Layer()
        self.layers: list[Layer] = []
        self._keys: list[str | None] = []
        self._images: dict[int, list[Image]] = {}  # each relation's, from the lowest layer up
        if is_reused:
            self._base.changes = Changes(
                written=set(self.restorer.holding_anything()), catalogs=database.local_catalogs
            )

    @cached_property
    def restorer(self) -> Restorer:
        return Restorer(self._cluster.as_superuser(self.database.name))

    def relations(self, oids: Collection[int]) -> list[Relation]:
        if self.database.changes.catalogs:
            self.restorer.forget_names()
        return self.restorer.relations(oids)

    def push(self) -> Layer:
        """What is done from now on belongs to a new layer, and to what looks like a new session."""
        below = self.layers[-1] if self.layers else self._base
        if below.images is None:
            self._end_session()
            below.images = self._take_images(below) if self._is_reused else {}
        layer = Layer()
        self.layers.append(layer)
        self._keys.append(None)
        self.database.changes = layer.changes
        return layer

    def keep(self, key: str | None, note: object) -> None:
        """Let a later scenario find the top layer by this key."""
        self._keys[-1] = key
        self.layers[-1].note = note

    def common_layers(self, keys: Sequence[str]) -> int:
        """How many of the layers are the first of `keys`."""
        most = min(len(keys), len(self._keys))
        if self._keys[:most] == list(keys[:most]):
            return most
        return next(index for index in range(most) if self._keys[index] != keys[index])

    def rewind(self, depth: int) -> bool:
        """Undo all layers but the first `depth`. After a no, the database is of no more use."""
        undone = self.layers[depth:]
        if not self.database.is_idle or any(layer.changes.unseen for layer in undone):
            return False
        if not undone:
            return True
        del self.layers[depth:], self._keys[depth:]
        for layer in undone:
            for oid in layer.images or ():
                self._images[oid].pop()
        try:
            self._end_session()
            return self._undo_ddl(undone) and self._undo_rows(undone)
        except psycopg.Error:
            return False

    def foreign_keys(self, table: str) -> dict[Relation, list[str]]:
        """The checks of a table's foreign keys, by the table that they refer to."""
        rows = self.restorer.connection.execute(_KEY_CHECKS, (table,)).fetchall()
        parents = self.relations({oid for _, oid in rows})
        return {parent: [check for check, oid in rows if oid == parent.oid] for parent in parents}

    def switch_off(self, checks: list[str]) -> None:
        """Until the layer ends."""
        self._switch(checks, "DISABLE")
        self._switched_off += checks

    def disconnect(self) -> None:
        self.database.connection.close()
        if restorer := self.__dict__.pop("restorer", None):
            restorer.connection.close()

    def close(self) -> None:
        if not self.database.is_idle:  # an interrupt has left a statement running
            with suppress(psycopg.Error):
                self.database.connection.cancel_safe(timeout=5)
        self.disconnect()
        self._cluster.discard(self.database.name)

    def _switch(self, checks: list[str], verb: str) -> None:
        for check in checks:
            head, _, tail = check.rpartition("%s")
            with suppress(psycopg.errors.UndefinedObject, psycopg.errors.UndefinedTable):  # dropped meanwhile
                self.restorer.connection.execute(f"{head}{verb}{tail}".encode())

    def _end_session(self) -> None:
        if self._is_reused or self.layers:  # else a fixture may have set something for the scenario
            self.database.reset_session()
        self._switch(self._switched_off, "ENABLE")
        self._switched_off = []

    def _touched(self, layers: list[Layer]) -> set[int]:
        written = set().union(*(layer.changes.written for layer in layers))
        if any(layer.changes.rolled_back for layer in layers):
            return written | self.restorer.sequences()
        return written

    def _take_images(self, layer: Layer) -> dict[int, Image]:
        touched = self._touched([layer])
        if layer.changes.catalogs:
            self.restorer.forget_names()
            layer.fingerprints = self.restorer.fingerprints(layer.changes.catalogs)
            layer.newest_object = self.restorer.newest_object()
        if layer is self._base:
            self.restorer.learn_names()
        images = self.restorer.take(self.restorer.relations(touched))
        for oid, image in images.items():
            self._images.setdefault(oid, []).append(image)
        return images

    def _undo_ddl(self, undone: list[Layer]) -> bool:
        """New objects are dropped. A change to an old one cannot be undone, and shows in the fingerprints."""
        catalogs = set().union(*(layer.changes.catalogs for layer in undone))
        if not catalogs:
            return True
        expected: dict[str, str] = {}
        newest = 0
        for layer in (self._base, *self.layers):
            expected |= layer.fingerprints
            newest = max(newest, layer.newest_object)
        self.restorer.drop_newer_than(newest)
        return self.restorer.fingerprints(catalogs).items() <= expected.items()

    def _undo_rows(self, undone: list[Layer]) -> bool:
        images: list[tuple[Relation, Image]] = []
        for relation in self.restorer.relations(self._touched(undone)):
            known = self._images.get(relation.oid)
            if relation.kind == "m" or (relation.kind == "S" and not known):
                return False
            if relation.kind in ("r", "S"):
                images.append((relation, known[-1] if known else b""))
        self.restorer.restore(images)
        return True
