"""Which differences between production and the warehouse matter, and how much."""

from pytest_haulwork.core.findings import Finding, Position
from pytest_haulwork.database.catalog.diff import Difference, mismatch
from pytest_haulwork.database.catalog.model import CatalogColumn, CatalogObject, CatalogTable
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.rules.codes import rule


def is_worth_reporting(difference: Difference) -> bool:
    """Return whether the audit reports a difference.

    Production may have functions of its own. A sequence, type or schema shows in the tables that use it.
    """
    subject = difference.subject
    if isinstance(subject, CatalogTable):
        return True
    if difference.part == "grant":
        # Every new function has this right, unless the DBA has taken it away.
        return not (difference.old and difference.old.role == "PUBLIC" and subject.kind == "function")
    return subject.kind == "function" and difference.aspect != "added"


def as_finding(difference: Difference, task: Task | None, where: Position, remedy: str, *details: str) -> Finding:
    """Turn a difference into an error, or into a warning if it cannot change which rows are stored.

    `task` is the one that loads the table, if any does.
    """
    subject = difference.subject
    text = mismatch(difference, "production")
    is_refusing = difference.part == "column" and difference.new and _refuses_rows(difference.new, task)
    if is_refusing and difference.aspect == "added":
        text = f"only production has `{difference.name}`, and as NOT NULL it refuses every new row"
    if task is None and subject.full_name not in text:
        text = f"{subject.full_name}: {text}"
    is_mild = _is_mild(difference) and not (is_refusing and difference.aspect in ("added", "default"))
    return rule("production-differs" if is_mild else "table-differs", where, text, remedy, *details)


def _is_mild(difference: Difference) -> bool:
    old = difference.old
    new = difference.new
    if difference.aspect == "added":
        return difference.part != "grant"  # a file has revoked it
    if difference.aspect == "default":
        return not (old.is_generated or new.is_generated)
    if difference.aspect == "labels":
        return set(old.labels) <= set(new.labels)
    if isinstance(old, CatalogObject):
        return False
    if isinstance(old, CatalogTable):
        return old.is_partition  # production may drop old ones
    return difference.part == "index" and old.kind == "index"


def _refuses_rows(column: CatalogColumn, task: Task | None) -> bool:
    """Whether the column needs a value that a load of the task does not give."""
    if task is None or column.nullable or column.default is not None:
        return False
    return any(column.name not in {loaded.name for loaded in load.columns} for load in task.loads)
