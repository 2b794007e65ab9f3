"""The database that a run's scenarios share, so that a task's usual rows are made only once.

What one scenario has done to the database is its layer, and that stays after it. A layer is visible to a later
scenario that is given it, and hidden from any other. A hidden layer is still in the database, which does no harm
until it is read. PostgreSQL's locks tell what a layer has read. If that was a hidden layer, both are undone, and
`finish` raises `Interference`.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable
from functools import cached_property
from itertools import count
from typing import Any

import psycopg

from pytest_haulwork.core.findings import Fault
from pytest_haulwork.database.warehouse.cluster import Cluster
from pytest_haulwork.database.warehouse.effects import Effect, WarehouseState
from pytest_haulwork.database.warehouse.images import Image, Name, Relation
from pytest_haulwork.database.warehouse.layers import LayeredDatabase
from pytest_haulwork.database.warehouse.scratch import Changes, ScratchDatabase

_numbers = count()


class Interference(Exception):
    """A layer has read another test's rows, or cannot be shown not to have. Its work must be done again."""


class _Layer:
    """What one scenario has done to the database, and how that relates to other layers."""

    def __init__(self, tables: Collection[Name]) -> None:
        self.number = next(_numbers)
        self.tables = tables  # its task's own comes first
        self.changes = Changes()
        self.effect = Effect()
        self.key: Hashable = None
        self.result: Any = None  # of the work that made it, for the test that reuses it
        self.images: dict[Name, Image] | None = None  # of what it has written; taken when another is laid on it
        self.inputs: set[_Layer] = set()  # the layers whose work it has read
        self.readers: set[_Layer] = set()  # the layers that have read its work
        self.later_writers: set[_Layer] = set()  # the layers that have since written what it has used

    @property
    def may_have_read_all(self) -> bool:
        return self.changes.may_have_used_all or self.changes.is_untracked

    def names_written(self) -> set[Name]:
        return self.effect.written | _as_words(name for _, name in self.effect.defined)

    def names_used(self) -> set[Name]:
        return self.effect.used | _as_words(self.changes.words)


class SharedDatabase(LayeredDatabase):
    """A database that holds the layers of many scenarios, and can undo them."""

    def __init__(
        self,
        cluster: Cluster,
        database: ScratchDatabase,
        create_again: Callable[[ScratchDatabase, Collection[Name]], None],
    ) -> None:
        """`create_again` applies the ver/ files of the tasks that own some tables."""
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
        return [self._state.by_oid[oid] for oid in oids if oid in self._state.by_oid]

    def make_room(self, tables: Collection[Name], *, is_alone: bool) -> bool:
        """Undo the hidden layers that a layer on these tables is likely to read, or all of them if `is_alone`.

        Return whether the visible layers are still whole. If not, the scenario needs another database.
        """
        if is_alone:
            unwanted = self.layers
        else:
            unwanted = self._likely_to_interfere.union(*(self._writers.get(table, ()) for table in tables))
        self._undo(unwanted - self._visible)
        return not (self.is_unusable or self._has_lost_a_layer)

    def push(self, tables: Collection[Name], *, has_plugin: bool) -> Changes:
        """Start a layer on the visible ones. The layer before it must have been finished."""
        state = self._state
        for layer in self._lacking_images:
            layer.images = state.save_images(layer.effect)
        self._lacking_images = []
        self._top = _Layer(tables)
        self._top.changes.is_untracked = has_plugin
        self.database.changes = self._top.changes
        return self._top.changes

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
            self._note_contention(layer, hidden)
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
        state = WarehouseState(self.restorer, self.database.local_catalogs, self._changes_of_creating)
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

    def _note_contention(self, layer: _Layer, hidden: set[_Layer]) -> None:
        """Remember the tables that have caused interference and are not their writer's own, since they will again."""
        for other in hidden:
            shared = other.effect.written & layer.effect.used
            self._contended |= shared.difference(list(other.tables)[:1])

    def _undo(self, layers: set[_Layer]) -> None:
        if not layers or self.is_unusable:
            return
        undone = sorted(self._with_entangled(layers), key=lambda layer: layer.number)
        for layer in undone:
            self._remove(layer)
        if self.has_untracked_changes:
            self.is_unusable = True
            return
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

    def _changes_of_creating(self, tables: Collection[Name]) -> Changes:
        changes = self.database.changes = Changes()
        self._create_again(self.database, tables)
        return changes

    def _attempt(self, work: Callable[[], bool]) -> bool:
        """Do work on the database, and return whether it has succeeded. If not, the database is unusable."""
        was_unusable = self.is_unusable or not self.database.is_idle
        self.is_unusable = True  # also after an interrupt
        try:
            self.is_unusable = was_unusable or not work()
        except (psycopg.Error, Fault):
            return False
        return not self.is_unusable


def _as_words(words: Iterable[str]) -> set[Name]:
    """Return names without a schema. Each stands for the relations of that name in any schema."""
    return {("", word.lower()) for word in words}
