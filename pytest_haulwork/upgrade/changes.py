"""What readers of the warehouse will see, from the catalog before and after the upgrade."""

from collections.abc import Iterator

from pytest_haulwork.catalog.diff import Difference, diff_snapshots
from pytest_haulwork.catalog.model import CatalogColumn, CatalogConstraint, CatalogTable, Snapshot, TableName
from pytest_haulwork.catalog.wording import default_of
from pytest_haulwork.core.findings import listing
from pytest_haulwork.core.masking import excerpt
from pytest_haulwork.upgrade.revisions.base import Change

Catalog = Snapshot | dict[TableName, CatalogTable]

_KEYS = ("primary key", "unique", "foreign key", "unique index")
_UNSEEN = ("sequence", "schema")  # they come and go with tables, which are listed


def compare(before: Catalog, migrated: Catalog, after: Catalog) -> Iterator[Change]:
    """`migrated` is from between the new files and the tasks' runs, which may make their tables anew every time."""
    before, migrated, after = (one if isinstance(one, Snapshot) else Snapshot(one) for one in (before, migrated, after))
    outlived_files = {table.oid for table in migrated.tables.values()}
    for difference in diff_snapshots(before, after, follow_renames=True):
        subject = difference.subject
        if difference.part:
            yield Change(subject.full_name, _of_part(difference))
        elif difference.aspect == "recreated":
            if subject.kind == "table" and difference.old.oid not in outlived_files:
                yield Change(subject.full_name, "the table is dropped and created again")
        elif subject.kind not in _UNSEEN:
            yield _of_subject(difference)


def _of_subject(difference: Difference) -> Change:
    subject = difference.subject
    old = difference.old
    if difference.aspect == "added":
        columns = f" ({listing(subject.columns)})" if isinstance(subject, CatalogTable) else ""
        return Change(subject.full_name, f"new {subject.kind}{columns}")
    if difference.aspect == "dropped":
        return Change(old.full_name, f"the {old.kind} is dropped", ends_subject=True)
    if difference.aspect == "renamed":
        return Change(old.full_name, f"the {old.kind} is renamed to {subject.full_name}", ends_subject=True)
    if difference.aspect == "kind":
        return Change(old.full_name, f"the {old.kind} becomes a {subject.kind}")
    noun = "query" if isinstance(subject, CatalogTable) else "definition"
    return Change(subject.full_name, f"the {subject.kind} gets another {noun}")


def _of_part(difference: Difference) -> str:
    old = difference.old
    new = difference.new
    if difference.part == "grant":
        return f"the grant of {difference.name} is {'lost' if old else 'added'}"
    if difference.aspect == "renamed":
        return f"{difference.part} {old.name} is renamed to {new.name}"
    if difference.part == "column":
        return f"column {difference.name} {_of_column(difference.aspect, old, new)}"
    if difference.aspect == "definition":
        return f"{_rule(old)} becomes {excerpt(new.definition)}"
    return f"{_rule(old or new)} is {difference.aspect}"


def _of_column(aspect: str, old: CatalogColumn, new: CatalogColumn) -> str:
    if aspect == "added":
        return f"is added ({new.type}{'' if new.nullable else ', NOT NULL'})"
    if aspect == "dropped":
        return "is dropped"
    if aspect == "recreated":
        return "is dropped and added again"
    if aspect == "type":
        return f"is retyped from {old.full_type} to {new.full_type}"
    if aspect == "nullable":
        return "may now be NULL" if new.nullable else "becomes NOT NULL"
    if aspect == "labels":
        return f"now takes {listing(new.labels)}"
    return f"changes its default from {default_of(old)} to {default_of(new)}"


def _rule(rule: CatalogConstraint) -> str:
    if rule.kind == "unique index":
        return f"key UNIQUE INDEX {rule.name} {excerpt(rule.definition)}"
    if rule.kind in _KEYS:
        return f"key {excerpt(rule.definition)}"
    return f"{rule.part} {rule.name} ({excerpt(rule.definition)})"
