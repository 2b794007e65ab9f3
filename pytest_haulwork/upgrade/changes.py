"""What readers of the warehouse will see, from the catalog before and after the upgrade."""

from collections.abc import Iterator

from pytest_haulwork.catalog.snapshot import CatalogColumn, CatalogConstraint, CatalogTable, TableName
from pytest_haulwork.core.findings import listing
from pytest_haulwork.upgrade.revisions.base import Change

Catalog = dict[TableName, CatalogTable]

_KEYS = ("primary key", "unique", "foreign key", "unique index")


def compare(before: Catalog, migrated: Catalog, after: Catalog) -> Iterator[Change]:
    """`migrated` is from between the new files and the tasks' runs, which may make their tables anew every time."""
    by_oid = {table.oid: table for table in after.values()}
    outlived_files = {table.oid for table in migrated.values()}
    old_oids = {table.oid for table in before.values()}
    added = {name: table for name, table in after.items() if table.oid not in old_oids}
    for name, old in before.items():
        new = by_oid.get(old.oid) or added.pop(name, None)
        if new is None:
            yield Change(old.full_name, f"the {old.kind} is dropped", ends_subject=True)
            continue
        if new.full_name != old.full_name:
            yield Change(old.full_name, f"the {old.kind} is renamed to {new.full_name}", ends_subject=True)
        elif new.kind != old.kind:
            yield Change(old.full_name, f"the {old.kind} becomes a {new.kind}")
        elif old.kind == "table" and old.oid not in outlived_files:
            yield Change(old.full_name, "the table is dropped and created again")
        if new != old:
            yield from (Change(new.full_name, text) for text in _within(old, new))
    for table in added.values():
        yield Change(table.full_name, f"new {table.kind} ({listing(table.columns)})")


def _within(old: CatalogTable, new: CatalogTable) -> Iterator[str]:
    by_number = {column.number: column for column in new.columns.values()} if old.oid == new.oid else {}
    kept = {name: by_number[column.number] for name, column in old.columns.items() if column.number in by_number}
    added = {name: column for name, column in new.columns.items() if column not in kept.values()}
    for name, column in old.columns.items():
        if name not in kept and name in added:
            kept[name] = added.pop(name)
            if old.oid == new.oid:
                yield f"column {name} is dropped and added again"
        if name in kept:
            yield from _of_column(column, kept[name])
        else:
            yield f"column {name} is dropped"
    for name, column in added.items():
        yield f"column {name} is added ({column.type}{'' if column.nullable else ', NOT NULL'})"
    yield from _of_keys(old, new, {name: column.name for name, column in kept.items()})


def _of_column(old: CatalogColumn, new: CatalogColumn) -> Iterator[str]:
    if new.name != old.name:
        yield f"column {old.name} is renamed to {new.name}"
    if new.type != old.type:
        yield f"column {new.name} is retyped from {old.type} to {new.type}"
    if new.nullable != old.nullable:
        yield f"column {new.name} {'may now be NULL' if new.nullable else 'becomes NOT NULL'}"


def _of_keys(old: CatalogTable, new: CatalogTable, new_names: dict[str, str]) -> Iterator[str]:
    def is_same(old_key: CatalogConstraint, new_key: CatalogConstraint) -> bool:
        if (old_key.kind, old_key.definition) == (new_key.kind, new_key.definition):
            return True
        # A key's definition follows a renamed column or table.
        columns = tuple(new_names.get(name) for name in old_key.columns)
        return (old_key.name, old_key.kind, columns) == (new_key.name, new_key.kind, new_key.columns)

    old_keys = _keys(old)
    new_keys = _keys(new)
    for key in old_keys:
        if not any(is_same(key, new_key) for new_key in new_keys):
            yield f"key {_shown(key)} is dropped"
    for key in new_keys:
        if not any(is_same(old_key, key) for old_key in old_keys):
            yield f"key {_shown(key)} is added"


def _keys(table: CatalogTable) -> list[CatalogConstraint]:
    return [key for key in (*table.constraints.values(), *table.indexes.values()) if key.kind in _KEYS]


def _shown(key: CatalogConstraint) -> str:
    return f"UNIQUE INDEX {key.definition}" if key.kind == "unique index" else key.definition
