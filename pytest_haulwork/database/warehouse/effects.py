"""What a scenario has done to the warehouse, by the names of its relations, and undoing that.

Digests of what the catalogs hold prove that its DDL has been undone.
"""

import re
from collections.abc import Callable, Collection, Iterable
from itertools import chain

import psycopg
from msgspec import Struct
from psycopg.sql import SQL

from pytest_haulwork.database.sql.database import FIRST_USER_OID, Lock, results_of
from pytest_haulwork.database.warehouse.images import Image, Name, Relation, Restorer
from pytest_haulwork.database.warehouse.scratch import LEAVES_NO_LOCK, LOCKS_WITH_CATALOGS, Changes, ScratchDatabase

CreateAgain = Callable[[ScratchDatabase, Collection[Name]], None]  # applies the ver/ files of these tables' tasks

# In the order in which they can be dropped.
_KINDS = {
    "v": "VIEW",
    "m": "MATERIALIZED VIEW",
    "r": "TABLE",
    "p": "TABLE",
    "f": "FOREIGN TABLE",
    "S": "SEQUENCE",
    "c": "TYPE",
    "I": "INDEX",
    "i": "INDEX",
}

# It holds no OID of the relation or of its parts, so one that is created again has the same digest.
_STRUCTURES = """SELECT c.oid, md5(concat_ws('|',
        row(relkind, relowner, relacl, relpersistence, relrowsecurity, relforcerowsecurity, reloptions, relreplident),
        pg_get_expr(relpartbound, c.oid),
        ARRAY(SELECT row(attname, atttypid, atttypmod, attnotnull, attidentity, attgenerated, attcollation, attacl,
            attstattarget, attstorage) FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 ORDER BY attnum),
        ARRAY(SELECT adnum || pg_get_expr(adbin, adrelid) FROM pg_attrdef WHERE adrelid = c.oid ORDER BY 1),
        ARRAY(SELECT conname || pg_get_constraintdef(oid) FROM pg_constraint WHERE conrelid = c.oid ORDER BY 1),
        ARRAY(SELECT pg_get_indexdef(indexrelid) || indisclustered FROM pg_index WHERE indrelid = c.oid ORDER BY 1),
        CASE WHEN relhastriggers THEN nullif(ARRAY(SELECT pg_get_triggerdef(oid) || tgenabled::text FROM pg_trigger
            WHERE tgrelid = c.oid AND (NOT tgisinternal OR tgenabled <> 'O') ORDER BY 1), '{}') END,
        CASE WHEN relhasrules THEN nullif(ARRAY(SELECT pg_get_ruledef(oid) FROM pg_rewrite
            WHERE ev_class = c.oid AND rulename <> '_RETURN' ORDER BY 1), '{}') END,
        ARRAY(SELECT row(polname, polcmd, polpermissive, polroles, pg_get_expr(polqual, c.oid),
            pg_get_expr(polwithcheck, c.oid)) FROM pg_policy WHERE polrelid = c.oid ORDER BY polname),
        ARRAY(SELECT objsubid || description FROM pg_description
            WHERE objoid = c.oid AND classoid = c.tableoid ORDER BY 1),
        ARRAY(SELECT obj_description(indexrelid, 'pg_class') FROM pg_index WHERE indrelid = c.oid ORDER BY 1),
        ARRAY(SELECT inhparent::regclass::text FROM pg_inherits WHERE inhrelid = c.oid ORDER BY 1),
        (SELECT row(seqtypid, seqstart, seqincrement, seqmax, seqmin, seqcycle, seqcache)
            FROM pg_sequence WHERE seqrelid = c.oid),
        (SELECT min(refobjid::regclass::text || refobjsubid) FROM pg_depend
            WHERE relkind = 'S' AND classid = c.tableoid AND objid = c.oid AND refclassid = c.tableoid)
    )),
    CASE WHEN relkind IN ('v', 'm') THEN pg_get_viewdef(c.oid) ELSE '' END,
    coalesce(array_to_string(reloptions, ', '), ''), relpages, reltuples,
    (SELECT md5(string_agg(row(staattnum, stanullfrac, stawidth, stadistinct, stavalues1::text)::text, ''
        ORDER BY staattnum, stainherit)) FROM pg_statistic WHERE starelid = c.oid)
    FROM pg_class c WHERE c.oid = ANY(%s::oid[])"""
_FORGET_STATISTICS = """DELETE FROM pg_statistic
        WHERE starelid = ANY({0} || ARRAY(SELECT indexrelid FROM pg_index WHERE indrelid = {0}));
    DELETE FROM pg_statistic_ext_data WHERE stxoid IN (SELECT oid FROM pg_statistic_ext WHERE stxrelid = {0})"""

# What these hold is part of some relation's structure.
_OF_TABLES = ("pg_class", "pg_attribute", "pg_attrdef", "pg_index", "pg_trigger", "pg_rewrite", "pg_policy")
_OF_RELATIONS = {*_OF_TABLES, "pg_inherits", "pg_sequence", "pg_partitioned_table", "pg_depend"}
_PUBLIC_SCHEMA = 2200  # its OID
# A row's xmin tells that it was replaced. These catalogs also have rows that are no concern here.
_DIGESTS = {
    "pg_type": f"pg_type WHERE oid >= {FIRST_USER_OID} AND typrelid = 0 AND typelem = 0",
    "pg_constraint": "pg_constraint WHERE conrelid = 0",
    "pg_description": f"""pg_description WHERE (objoid >= {FIRST_USER_OID} OR objoid = {_PUBLIC_SCHEMA})
        AND classoid <> 'pg_class'::regclass""",
    "pg_namespace": "pg_namespace WHERE nspname !~ '^pg_(toast_)?temp_'",
    "pg_database": "pg_database WHERE datname = current_database()",
}
_HOLDING_ANYTHING = f"""SELECT oid FROM pg_class WHERE oid >= {FIRST_USER_OID} AND relpersistence <> 't'
    AND (relkind IN ('S', 'm') OR (relkind = 'r' AND pg_relation_size(oid) > 0))"""
_SEQUENCE_VALUES = """SELECT seqrelid, pg_sequence_last_value(seqrelid) FROM pg_sequence
    JOIN pg_class c ON c.oid = seqrelid WHERE relpersistence <> 't'"""
_FUNCTIONS = f"""SELECT proname, pg_get_functiondef(oid) FROM pg_proc p
    WHERE oid >= {FIRST_USER_OID} AND prokind IN ('f', 'p')
    AND NOT EXISTS (SELECT FROM pg_depend WHERE classid = p.tableoid AND objid = p.oid AND deptype = 'e')"""
# The index of a constraint can be dropped only with its table.
_IS_INTERNAL = "SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = {} AND deptype = 'i'"
_NEWEST = """SELECT greatest((SELECT max(oid) FROM pg_type), (SELECT max(oid) FROM pg_proc),
    (SELECT max(oid) FROM pg_namespace))"""
_NEWER_OBJECTS = """SELECT format('DROP %s IF EXISTS %s CASCADE', type, identity) FROM (
        SELECT 1, tableoid, oid FROM pg_namespace WHERE oid > {0}::oid AND nspname !~ '^pg_'
        UNION ALL SELECT 2, tableoid, oid FROM pg_type WHERE oid > {0}::oid AND typtype IN ('d', 'e', 'r')
        UNION ALL SELECT 3, tableoid, oid FROM pg_proc WHERE oid > {0}::oid
    ) AS made (rank, catalog, id), pg_identify_object(catalog, id, 0) ORDER BY rank"""


class Effect(Struct):
    """What one layer has used and changed. Relations are given by name, since undoing may create them again."""

    used: set[Name] = set()
    written: set[Name] = set()  # their rows or their structure
    defined: set[Name] = set()  # created, dropped or perhaps altered
    earlier_digests: dict[str, str] = {}  # of the catalogs of functions, types and the like that it has changed
    earlier_object: int = 0  # the OID of the newest such object before it
    is_global: bool = False  # it may affect SQL that locks none of `written`


class _Structure(Struct, frozen=True):
    """Everything about a relation except its rows."""

    digest: str
    query: str  # of a view
    options: str
    pages: int  # and `rows`: what the planner takes its size to be
    rows: float
    statistics: str | None  # a digest of what ANALYZE has found

    def is_like(self, other: "_Structure") -> bool:
        """Whether both are the same, apart from the planner's sizes."""
        return (self.digest, self.query, self.statistics) == (other.digest, other.query, other.statistics)


class WarehouseState:
    """The relations of a shared database as it was built and as it is now. It finds effects and undoes them."""

    def __init__(self, database: ScratchDatabase, restorer: Restorer, create_again: CreateAgain) -> None:
        self._database = database
        self._restorer = restorer
        self._create_again = create_again
        self._by_oid: dict[int, Relation] = {}
        self._by_name: dict[Name, Relation] = {}
        self._learn(restorer.relations())
        self._built_names = set(self._by_name)
        self._built_structures = self._structures(self._built_names)
        self._built_images = restorer.save(self.with_oids(oid for (oid,) in restorer.run(_HOLDING_ANYTHING)))
        self._digests = self._digests_of_other_objects(database.local_catalogs)
        [(self._newest_object,)] = restorer.run(_NEWEST)
        self._sequence_values: dict[Name, int | None] = {}  # None for one that has given no value
        self._note_sequences(self._built_images)

    def effect_of(self, changes: Changes, tables: Iterable[Name]) -> Effect:
        """Work out a layer's effect from its changes. Call it once, right after the layer.

        `tables` count as used, since they may be read outside a transaction.
        """
        effect = Effect(used={*tables, *self._names(changes.used)}, written=self._names(changes.written))
        if changes.altered or changes.catalogs:
            self._note_definitions(changes, effect)
        if changes.catalogs:
            self._note_other_objects(changes, effect)
        for view in self._named(tables):
            if view.kind == "v":
                effect.used |= self._under_view(view, changes)
        if changes.rolled_back and self._sequence_values:
            values: dict[int, int | None] = dict(self._restorer.run(_SEQUENCE_VALUES).fetchall())
            moved = (one for one in self.with_oids(values) if values[one.oid] != self._sequence_values.get(one.key))
            effect.written.update(sequence.key for sequence in moved)
        sequences = [relation for relation in self._named(effect.written) if relation.kind == "S"]
        self._note_sequences(self._restorer.save(sequences))
        effect.used |= effect.written
        return effect

    def untraceable_names(self) -> set[str]:
        """Return the functions and views that may use a relation without locking it, and their callers."""
        views = [(name, one.query) for (_, name), one in self._built_structures.items() if one.query]
        bodies = [(name.lower(), body.lower()) for name, body in (*views, *self._restorer.run(_FUNCTIONS))]
        names: set[str] = set()
        found = {name for name, body in bodies if LEAVES_NO_LOCK.search(body)}
        while found:
            names |= found
            found = {name for name, body in bodies if not found.isdisjoint(re.findall(r"\w+", body))} - names
        return names

    def save_images(self, effect: Effect) -> dict[Name, Image]:
        """Return the present contents of the relations that an effect has written."""
        return self._restorer.save(self._named(effect.written))

    def undo(self, effects: list[Effect], images_below: Callable[[Name], dict[Name, Image] | None]) -> bool:
        """Undo these effects, and return whether that has worked. If not, the database is of no more use.

        They must be the newest on their relations, and the only ones to have defined them. `images_below` gives
        the images of the effect that is then the newest on a relation.
        """
        written = set().union(*(effect.written for effect in effects))
        defined = set().union(*(effect.defined for effect in effects))
        if not self._undo_other_objects(effects):
            return False
        self._drop(defined - self._built_names, "CASCADE")
        if damaged := self._mend_and_find_damaged(defined):
            repair = self._repair(damaged, defined)
            if repair is None or any(images_below(name) is not None for name in repair.written - written):
                return False
            written |= repair.written
        images = {}
        for relation in self._named(written):
            if relation.kind in ("r", "m", "S"):
                below = images_below(relation.key)
                images[relation] = (self._built_images if below is None else below).get(relation.key, [])
        self._restorer.restore(images)
        self._note_sequences({relation.key: image for relation, image in images.items()})
        return True

    def _under_view(self, view: Relation, changes: Changes) -> set[Name]:
        """Return what a view is made from, as the locks of reading it tell."""
        try:
            cursor = self._restorer.run(f"SELECT FROM {view.sql_name} LIMIT 0; {LOCKS_WITH_CATALOGS}")
        except psycopg.Error:  # as for one on a materialized view that was never filled
            changes.may_have_used_all = True
            return set()
        locks = [Lock(*row) for row in results_of(cursor)[-1]]
        changes.note_catalog_reads(locks)
        return self._names(lock.relation for lock in locks)

    def _note_definitions(self, changes: Changes, effect: Effect) -> None:
        changed = []
        if "pg_class" in changes.catalogs and changes.first_transaction:  # a GRANT locks nothing
            changed = self._restorer.changed_since(changes.first_transaction)
        oids = changes.altered | {relation.oid for relation in changed}
        earlier_names = self._names(oids, with_indexes=True)
        self._forget(oids)
        self._learn(changed)
        self._learn(self._restorer.relations(oids.difference(self._by_oid)))
        effect.defined = earlier_names | self._names(oids, with_indexes=True)
        effect.written |= effect.defined
        has_removed_a_name = any(name in self._built_structures for name in earlier_names.difference(self._by_name))
        has_made_a_type = any(relation.kind == "c" for relation in self._named(effect.defined))
        effect.is_global = has_removed_a_name or has_made_a_type

    def _note_other_objects(self, changes: Changes, effect: Effect) -> None:
        for catalog, digest in self._digests_of_other_objects(changes.catalogs).items():
            if digest != self._digests[catalog]:
                effect.earlier_digests[catalog] = self._digests[catalog]
                self._digests[catalog] = digest
        if effect.earlier_digests:
            effect.is_global = True
            effect.earlier_object = self._newest_object
            [(self._newest_object,)] = self._restorer.run(_NEWEST)

    def _undo_other_objects(self, effects: list[Effect]) -> bool:
        """Drop new functions, types and schemas. Return False if an old one was changed, which cannot be undone."""
        makers = [effect for effect in effects if effect.earlier_digests]
        if not makers:
            return True
        expected: dict[str, str] = {}
        for effect in reversed(makers):
            expected |= effect.earlier_digests
        self._newest_object = makers[0].earlier_object
        for (statement,) in self._restorer.run(_NEWER_OBJECTS.format(self._newest_object)):
            self._restorer.run(statement)
        self._digests |= expected
        self._refresh(set().union(*(effect.defined for effect in effects)))
        return self._digests_of_other_objects(expected) == expected

    def _drop(self, names: Collection[Name], behaviour: str) -> None:
        relations = self._named(names)
        tables = {relation.oid for relation in relations}
        drops = []
        for kind, word in _KINDS.items():
            listed = [one for one in relations if one.kind == kind and one.table not in tables]
            if word == "INDEX":
                listed = [one for one in listed if not self._restorer.run(_IS_INTERNAL.format(one.oid)).rowcount]
            if listed:
                drops.append(f"DROP {word} IF EXISTS {', '.join(one.sql_name for one in listed)} {behaviour}")
        if drops:  # in a DO block, since psycopg would forget its prepared queries if it saw a DROP
            self._restorer.connection.execute(SQL("DO {}").format(f"BEGIN {'; '.join(drops)}; END"))
            self._refresh(names)

    def _mend_and_find_damaged(self, names: Collection[Name]) -> set[Name]:
        """Mend what is easy, and return the built relations that are still missing or different."""
        wanted = {name: self._built_structures[name] for name in names if name in self._built_structures}
        found = self._structures(wanted)
        steps = {name: _mending_sql(self._by_name[name], found[name], wanted[name]) for name in found}
        for step in chain(*steps.values()):
            self._restorer.run(step)
        found |= self._structures(name for name in steps if steps[name])
        return {name for name in wanted if name not in found or not found[name].is_like(wanted[name])}

    def _structures(self, names: Iterable[Name]) -> dict[Name, _Structure]:
        """Return the structures of these relations. An index has none, since it is part of its table's."""
        oids = [relation.oid for relation in self._named(names) if not relation.table]
        rows = self._restorer.run_prepared(_STRUCTURES, oids) if oids else []
        return {self._by_oid[oid].key: _Structure(*parts) for oid, *parts in rows}

    def _digests_of_other_objects(self, catalogs: Iterable[str]) -> dict[str, str]:
        """Return a digest of each catalog's objects that belong to no relation: functions, types and so on."""
        digest = "concat(count(*), ' ', sum(xmin::text::bigint))"
        names = sorted(set(catalogs) - _OF_RELATIONS)
        queries = [f"SELECT '{name}', {digest} FROM {_DIGESTS.get(name, name)}" for name in names]
        return dict(self._restorer.run_prepared(" UNION ALL ".join(queries))) if queries else {}

    def _repair(self, damaged: set[Name], defined: set[Name]) -> Effect | None:
        """Create the relations again from their files. Return the effect, if they are then as they were built."""
        views = {relation.key for relation in self._named(defined) if relation.kind in ("v", "m")}
        self._drop(damaged | views, "RESTRICT")
        self._refresh(defined)
        changes = self._database.changes = Changes()
        self._create_again(self._database, damaged | views)
        effect = self.effect_of(changes, ())
        if changes.is_untracked or effect.earlier_digests or self._named(effect.defined - self._built_names):
            return None
        return None if self._mend_and_find_damaged(defined | effect.defined) else effect

    def _note_sequences(self, images: dict[Name, Image]) -> None:
        for name, image in images.items():
            if isinstance(image, tuple):
                value, is_called = image
                self._sequence_values[name] = value if is_called else None

    def _names(self, oids: Iterable[int], with_indexes: bool = False) -> set[Name]:
        """Return the names of these relations. Indexes are left out, or else come with their tables."""
        names = set()
        for relation in self.with_oids(oids):
            if with_indexes or not relation.table:
                names.add(relation.key)
            if with_indexes and relation.table in self._by_oid:
                names.add(self._by_oid[relation.table].key)
        return names

    def with_oids(self, oids: Iterable[int]) -> list[Relation]:
        return [self._by_oid[oid] for oid in oids if oid in self._by_oid]

    def _named(self, names: Iterable[Name]) -> list[Relation]:
        return [self._by_name[name] for name in names if name in self._by_name]

    def _refresh(self, names: Collection[Name]) -> None:
        oids = [relation.oid for relation in self._named(names)]
        self._forget(oids)
        self._learn(self._restorer.relations(oids))

    def _learn(self, relations: Iterable[Relation]) -> None:
        for relation in relations:
            self._by_oid[relation.oid] = relation
            self._by_name[relation.key] = relation

    def _forget(self, oids: Iterable[int]) -> None:
        for relation in self.with_oids(oids):
            del self._by_oid[relation.oid]
            if self._by_name.get(relation.key) is relation:
                del self._by_name[relation.key]


def _mending_sql(relation: Relation, found: _Structure, wanted: _Structure) -> list[str]:
    """Return the statements that put back what ANALYZE or CREATE OR REPLACE VIEW has changed."""
    steps = []
    if found.statistics and not wanted.statistics:
        steps.append(_FORGET_STATISTICS.format(f"{relation.oid}::oid"))
    if (found.pages, found.rows) != (wanted.pages, wanted.rows):
        sizes = f"relpages = {wanted.pages}, reltuples = {wanted.rows}"
        steps.append(f"UPDATE pg_class SET {sizes} WHERE oid = {relation.oid}")
    if relation.kind == "v" and found.digest == wanted.digest and found.query != wanted.query:
        options = f"WITH ({wanted.options})" if wanted.options else ""
        steps.append(f"CREATE OR REPLACE VIEW {relation.sql_name} {options} AS {wanted.query}")
    return steps
