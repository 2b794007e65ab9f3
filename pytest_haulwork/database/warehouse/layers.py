"""Scratch databases on which scenarios really commit. What one scenario does to such a database is its layer.

A run's scenarios share one, so that a task's usual rows are made only once. There a layer stays after its scenario. It
is visible to a later scenario that is given it, and hidden from any other. A hidden layer is still in the database,
which does no harm until it is read. PostgreSQL's locks tell what a layer has read. If that was a hidden layer, both
are undone, and `finish` raises `Interference`.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable
from contextlib import suppress
from functools import cached_property
from itertools import count
from typing import Any, Self

import psycopg
from msgspec import Struct, field
from psycopg.sql import Composable

from pytest_haulwork.core.findings import Fault
from pytest_haulwork.database.sql.database import FIRST_USER_OID, Cursor
from pytest_haulwork.database.warehouse.cluster import Cluster
from pytest_haulwork.database.warehouse.effects import CreateAgain, Effect, WarehouseState
from pytest_haulwork.database.warehouse.images import Image, Name, Relation, Restorer
from pytest_haulwork.database.warehouse.scratch import Changes, ScratchDatabase

_KEY_CHECKS = """SELECT tgrelid::regclass::text, quote_ident(tgname), confrelid
    FROM pg_constraint c JOIN pg_trigger t ON tgconstraint = c.oid AND tgrelid = conrelid
    WHERE conrelid = to_regclass(%s) AND contype = 'f'
    AND tgfoid::regproc::text ~ 'RI_FKey_check' AND tgenabled = 'O'"""


_OUR_CONNECTIONS = 2
REPORT_STATISTICS = "SELECT pg_catalog.pg_stat_force_next_flush() WHERE current_setting('track_counts')::bool"
_DATABASE = """SELECT pg_stat_get_db_numbackends(oid), pg_snapshot_xmax(pg_current_snapshot())::xid::text,
        pg_stat_get_tuples_updated('pg_attribute'::regclass),
        concat(xmin, shobj_description(oid, 'pg_database'),
            ARRAY(SELECT xmin::text FROM pg_db_role_setting WHERE setdatabase = d.oid ORDER BY 1))
    FROM pg_database d WHERE datname = current_database()"""
# A sequence has no rows to count, but each use reads its block.
_WRITES = """SELECT oid, relname, writes FROM pg_class, LATERAL (SELECT CASE relkind
        WHEN 'S' THEN pg_stat_get_blocks_fetched(oid)
        ELSE pg_stat_get_tuples_inserted(oid) + pg_stat_get_tuples_updated(oid) + pg_stat_get_tuples_deleted(oid)
    END OFFSET 0) AS counted (writes) WHERE relkind IN ('r', 'm', 'S') AND NOT relisshared AND writes > 0"""
# The catalogs that hold parts of a relation's definition, each with the column that names the relation.
_PARTS = {
    "pg_class": "oid",
    "pg_attrdef": "adrelid",
    "pg_constraint": "conrelid",
    "pg_description": "objoid",
    "pg_index": "indrelid",
    "pg_inherits": "inhrelid",
    "pg_policy": "polrelid",
    "pg_rewrite": "ev_class",
    "pg_sequence": "seqrelid",
    "pg_statistic": "starelid",
    "pg_trigger": "tgrelid",
}
_DEFINITIONS = " UNION ALL ".join(
    f"SELECT {column}, xmin FROM {catalog} WHERE {column} >= {FIRST_USER_OID}" for catalog, column in _PARTS.items()
)
# pg_attribute is too large to fetch. It gains or loses a row only together with a change in pg_class.
_WITH_CHANGED_COLUMNS = "SELECT attrelid FROM pg_attribute WHERE age(xmin) <= (SELECT age(%s::text::xid))"


class LayeredDatabase:
    """A database that a single test has to itself, and that is dropped afterwards. `SharedDatabase` serves many."""

    def __init__(self, cluster: Cluster, database: ScratchDatabase) -> None:
        self.database = database
        self._cluster = cluster
        self._switching_on: list[str] = []  # the SQL that checks foreign keys again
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

    def switch_off_foreign_keys(self, table: str, unless: Callable[[Relation], bool]) -> None:
        """Stop checking a table's foreign keys until the layer ends. `unless` is asked about each parent table."""
        checks = self.restorer.connection.execute(_KEY_CHECKS, (table,)).fetchall()
        excused = {parent.oid for parent in self.relations({oid for _, _, oid in checks}) if not unless(parent)}
        for child, trigger, parent in checks:
            if parent in excused:
                self.restorer.run(f"ALTER TABLE {child} DISABLE TRIGGER {trigger}")
                self._switching_on.append(f"ALTER TABLE {child} ENABLE TRIGGER {trigger}")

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

    def _end_session(self) -> None:
        self.database.reset_session()
        while self._switching_on:
            with suppress(psycopg.errors.UndefinedObject, psycopg.errors.UndefinedTable):  # dropped meanwhile
                self.restorer.run(self._switching_on.pop())


class Interference(Exception):
    """A layer has read another test's rows, or cannot be shown not to have. Its work must be done again."""


class _Layer(Struct, eq=False):
    """What one scenario has done to the database, and how that relates to other layers."""

    tables: Collection[Name]  # its task's own comes first
    changes: Changes
    number: int = field(default_factory=count().__next__)
    effect: Effect = field(default_factory=Effect)
    key: Hashable = None
    result: Any = None  # of the work that made it, for the test that reuses it
    images: dict[Name, Image] | None = None  # of what it has written; taken when another is laid on it
    inputs: "set[_Layer]" = set()  # the layers whose work it has read
    readers: "set[_Layer]" = set()  # the layers that have read its work
    later_writers: "set[_Layer]" = set()  # the layers that have since written what it has used

    @property
    def may_have_read_all(self) -> bool:
        return self.changes.may_have_used_all or self.changes.is_untracked

    def names_written(self) -> set[Name]:
        return self.effect.written | _as_words(name for _, name in self.effect.defined)

    def names_used(self) -> set[Name]:
        return self.effect.used | _as_words(self.changes.words)


class SharedDatabase(LayeredDatabase):
    """A database that holds the layers of many scenarios, and can undo them."""

    def __init__(self, cluster: Cluster, database: ScratchDatabase, create_again: CreateAgain) -> None:
        super().__init__(cluster, database)
        self._create_again = create_again
        self.is_unusable = False  # something could not be undone
        self.has_untracked_changes = False
        self.layers: set[_Layer] = set()
        self._top: _Layer | None = None
        self._kept: dict[Hashable, _Layer] = {}
        self._writers: dict[Name, list[_Layer]] = defaultdict(list)  # from the oldest
        self._users: dict[Name, set[_Layer]] = defaultdict(set)
        self._global_layers: set[_Layer] = set()  # any SQL may be affected by these, without taking a lock
        self._contended: set[Name] = set()  # such as a table to which all tasks log
        self._likely_to_interfere: set[_Layer] = set()  # while hidden, these are undone before any new layer
        self.start_scenario()

    def start_scenario(self) -> None:
        """From now on, every layer is hidden until it is reused."""
        self._visible: set[_Layer] = set()
        self._lacking_images: list[_Layer] = []
        self._has_lost_a_layer = False

    def relations(self, oids: Collection[int]) -> list[Relation]:
        return super().relations(oids) if self.database.changes.catalogs else self.earlier_relations(oids)

    def earlier_relations(self, oids: Collection[int]) -> list[Relation]:
        return self._state.with_oids(oids) if oids else []

    def make_room(self, tables: Collection[Name], *, is_alone: bool) -> bool:
        """Undo the hidden layers that a layer on these tables is likely to read, or all of them if `is_alone`.

        Return whether the visible layers are still whole. If not, the scenario needs another database.
        """
        likely = self._likely_to_interfere.union(*(self._writers.get(table, ()) for table in tables))
        self._undo((self.layers if is_alone else likely) - self._visible)
        return not (self.is_unusable or self._has_lost_a_layer)

    def push(self, tables: Collection[Name], *, has_plugin: bool) -> Changes:
        """Start a layer on the visible ones. The layer before it must have been finished."""
        state = self._state
        for layer in self._lacking_images:
            layer.images = state.save_images(layer.effect)
        self._lacking_images = []
        self.database.changes = Changes(is_untracked=has_plugin)
        self._top = _Layer(tables, self.database.changes)
        return self.database.changes

    def keep(self, key: Hashable, result: object) -> None:
        """Let later scenarios reuse the top layer under this key."""
        assert self._top
        self._top.key = key
        self._top.result = result

    def reuse(self, key: Hashable) -> Any:
        """Make a kept layer visible, and return its result. Return None if its work must be done again."""
        layer = self._kept.get(key)
        if layer is None or self.is_unusable or not self._would_be_the_same(layer):
            return None
        self._make_visible(layer)
        return layer.result

    def finish(self) -> None:
        """End the top layer, if there is one. Raise `Interference` if it may have read a hidden layer."""
        layer = self._top
        if layer is None:
            return
        self._top = None
        self.has_untracked_changes |= layer.changes.is_untracked
        if not self._attempt(lambda: self._find_effect(layer)):
            if self.layers - self._visible:  # there is no telling what it has read
                raise Interference
            return
        self._add(layer)
        if hidden := layer.inputs - self._visible:
            for other in hidden:  # a table that is not its writer's own will cause interference again
                self._contended |= (other.effect.written & layer.effect.used).difference(list(other.tables)[:1])
            self._undo({layer, *hidden})
            raise Interference
        self._make_visible(layer)

    def undo_all(self) -> bool:
        """Undo every layer. Return whether the database is as it was built."""
        self.start_scenario()
        return self.make_room((), is_alone=True)

    @cached_property
    def _state(self) -> WarehouseState:
        self._end_session()
        state = WarehouseState(self.database, self.restorer, self._create_again)
        self.database.untraceable_names = state.untraceable_names()
        return state

    def _would_be_the_same(self, layer: _Layer) -> bool:
        """Whether the layer would read the same if it were made now, on the visible layers."""
        visible = self._visible
        if not (layer.inputs <= visible and layer.later_writers.isdisjoint(visible)):
            return False
        if layer.may_have_read_all:
            return len(layer.inputs) == len(visible)
        return not self._global_layers or self._global_layers & visible <= layer.inputs

    def _make_visible(self, layer: _Layer) -> None:
        self._visible.add(layer)
        if layer.images is None:
            self._lacking_images.append(layer)

    def _find_effect(self, layer: _Layer) -> bool:
        self._end_session()
        layer.effect = self._state.effect_of(layer.changes, layer.tables)
        return True

    def _add(self, layer: _Layer) -> None:
        """Record a finished layer, with the layers that it has read."""
        layer.inputs = set(self.layers if layer.may_have_read_all else self._global_layers)
        for name in layer.names_used():
            layer.inputs.update(self._writers.get(name, ()))
        for name in layer.names_written():
            self._writers[name].append(layer)
            for user in self._users.get(name, ()):
                user.later_writers.add(layer)
        for name in layer.names_used():
            self._users[name].add(layer)
        for other in layer.inputs:
            other.readers.add(layer)
        self.layers.add(layer)
        if layer.key is not None:
            self._kept[layer.key] = layer
        if layer.effect.is_global or layer.changes.is_untracked:
            self._global_layers.add(layer)
        if layer in self._global_layers or not self._contended.isdisjoint(layer.effect.written):
            self._likely_to_interfere.add(layer)

    def _undo(self, layers: set[_Layer]) -> None:
        if not layers or self.is_unusable:
            return
        undone = sorted(self._with_entangled(layers), key=lambda layer: layer.number)
        for layer in undone:
            self._remove(layer)
        self.is_unusable = self.has_untracked_changes  # those cannot be undone, so nothing is attempted
        self._attempt(lambda: self._state.undo([layer.effect for layer in undone], self._images_below))

    def _with_entangled(self, layers: set[_Layer]) -> set[_Layer]:
        """Return these layers, those that build on them, and those that they have overwritten for good."""
        found = set(layers)
        pending = list(layers)
        while pending:
            layer = pending.pop()
            entangled = set(layer.readers)
            for below in layer.inputs:
                is_overwritten = below.images is None and not below.effect.written.isdisjoint(layer.effect.written)
                if is_overwritten or not below.effect.defined.isdisjoint(layer.effect.defined):
                    entangled.add(below)
            pending += entangled - found
            found |= entangled
        return found

    def _remove(self, layer: _Layer) -> None:
        self._has_lost_a_layer |= layer in self._visible
        for members in (self.layers, self._visible, self._global_layers, self._likely_to_interfere):
            members.discard(layer)
        for name in layer.names_written():
            self._writers[name].remove(layer)
        for name in layer.names_used():
            self._users[name].discard(layer)
        for other in layer.inputs:
            other.readers.discard(layer)
        if self._kept.get(layer.key) is layer:
            del self._kept[layer.key]
        layer.images = None

    def _images_below(self, name: Name) -> dict[Name, Image] | None:
        writers = self._writers.get(name)
        return (writers[-1].images or {}) if writers else None

    def _attempt(self, work: Callable[[], bool]) -> bool:
        """Do work on the database, and return whether it has succeeded. If not, the database is unusable."""
        was_usable = not self.is_unusable and self.database.is_idle
        self.is_unusable = True  # also after an interrupt
        with suppress(psycopg.Error, Fault):
            self.is_unusable = not (was_usable and work())
        return not self.is_unusable


def _as_words(words: Iterable[str]) -> set[Name]:
    """Return names without a schema. Each stands for the relations of that name in any schema."""
    return {("", word.lower()) for word in words}


class _Status(Struct, frozen=True):
    """What PostgreSQL says of a database at one moment."""

    connections: int  # counted first, because one that has ended has reported its writes
    next_transaction: str
    column_changes: int
    properties: str  # changes with the database's own grants, settings and comment
    writes: set[tuple[int, str, int]]  # the OID, name and count of each relation that was ever written


class BorrowedDatabase(LayeredDatabase):
    """A shared database without layers, which a Python test uses as if it were a copy of its own.

    Its SQL commits without showing us its locks. So PostgreSQL's statistics tell which tables it has written, and the
    catalogs tell what it has defined. All of that is one layer, and is undone as a scenario's is.
    """

    def __init__(self, cluster: Cluster, shared: SharedDatabase) -> None:
        super().__init__(cluster, shared.database)
        self.restorer = shared.restorer
        self._shared = shared
        self._changes = shared.push((), has_plugin=False)
        self.restorer.compact()
        self._status = self._read_status()
        self._definitions = Counter(self.restorer.run_prepared(_DEFINITIONS))
        # The test may hold a cursor, so its connection is not replaced before it ends.
        self._log_in_again = self.database.log_in_again
        self.database.log_in_again = None
        self.database.connection.cursor_factory = _noting_settings(self.database)

    def push(self, tables: Collection[Name], *, has_plugin: bool) -> Changes:
        self.database.needs_new_session |= has_plugin
        return super().push(tables, has_plugin=has_plugin)

    def give_back(self) -> SharedDatabase:
        """Undo all that the test has done, and return the shared database. It is unusable if that has failed."""
        shared = self._shared
        self._changes.is_untracked = True
        if self.database is not shared.database:  # the test has closed the first connection
            self.database.connection.close()
        elif self.database.is_idle:
            with suppress(psycopg.Error):
                self._end_session()
                self._changes.is_untracked = not self._note_changes()
        shared.database.connection.cursor_factory = psycopg.Cursor
        shared.database.log_in_again = self._log_in_again
        shared.finish()
        shared.undo_all()
        return shared

    def _read_status(self) -> _Status:
        [(connections, next_transaction, column_changes, properties)] = self.restorer.run_prepared(_DATABASE)
        writes = set(self.restorer.run_prepared(_WRITES))
        return _Status(connections, next_transaction, column_changes, properties, writes)

    def _note_changes(self) -> bool:
        """Note what has changed since the start. Return False if that cannot be told, or cannot be undone."""
        is_counted = self.database.connection.execute(REPORT_STATISTICS).rowcount > 0
        before = self._status
        after = self._read_status()
        if not is_counted or after.connections > _OUR_CONNECTIONS or after.properties != before.properties:
            return False
        written = after.writes - before.writes
        catalogs = {name for oid, name, _ in written if oid < FIRST_USER_OID}
        self._changes.written = {oid for oid, _, _ in written if oid >= FIRST_USER_OID}
        self._changes.catalogs = catalogs & self.database.local_catalogs
        if catalogs:
            definitions = Counter(self.restorer.run_prepared(_DEFINITIONS))
            changed = definitions.items() ^ self._definitions.items()
            self._changes.altered = {oid for (oid, _), _ in changed}
        if after.column_changes != before.column_changes:
            tables = self.restorer.run_prepared(_WITH_CHANGED_COLUMNS, before.next_transaction)
            self._changes.altered.update(oid for (oid,) in tables)
        return True


def _noting_settings(database: ScratchDatabase) -> type[Cursor]:
    """Return a cursor class that looks for custom settings in its SQL. PostgreSQL lists them nowhere."""

    class NotingCursor(Cursor):
        def execute(self, query: Any, *params: Any, **options: Any) -> Self:
            text = query.as_bytes(self) if isinstance(query, Composable) else query
            database.note_settings(text.decode(errors="replace") if isinstance(text, bytes) else str(text))
            return super().execute(query, *params, **options)

    return NotingCursor
