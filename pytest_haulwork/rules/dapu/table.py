"""Findings about what dapu needs of a table. It merges one row at a time, and skips each that PostgreSQL refuses."""

from collections.abc import Iterable

from pytest_haulwork.core.findings import Finding, Position
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.rules.codes import LOADS_NOTHING, OR_SWITCH, rule
from pytest_haulwork.rules.dapu.names import spelled_for_sql


def missing_constraint(task: Task, keys: Iterable[str], where: Position) -> Finding:
    """Return the finding for a table that lacks `task.constraint`."""
    columns = ", ".join(map(spelled_for_sql, keys)) or "..."
    message = f"{task.table_name} has no constraint {task.constraint}, so dapu would {LOADS_NOTHING}"
    remedy = f"in a new ver/ file: ALTER TABLE {task.table_name} ADD CONSTRAINT {task.constraint} UNIQUE ({columns})"
    return rule("dapu-constraint", where, message, remedy)


def all_keys(where: Position) -> Finding:
    """Return the finding for a merge that has no column to update."""
    message = f"`pkcols` cover every column, so dapu would write invalid SQL, {LOADS_NOTHING}"
    return rule("dapu-all-pkcols", where, message, "remove `pkcols`: dapu merges on the table's constraint either way")


def child_before_parent(where: Position, constraint: str, *details: str) -> Finding:
    """Return the finding for a row whose parent, in the same table, comes later in the load."""
    message = f"a row comes before the parent that {constraint} needs, so dapu would drop it and report success"
    remedy = f"have the API send parents first, or drop the foreign key, {OR_SWITCH}"
    return rule("dapu-row-order", where, message, remedy, *details)
