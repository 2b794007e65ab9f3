"""`upgrade-differs`: a table or view that the change touches, and whose structure is not a new warehouse's."""

from collections.abc import Iterator

from pytest_haulwork.actions.sql.runsql import scripts_of
from pytest_haulwork.checks.upgrade.history import Trial
from pytest_haulwork.core.findings import Finding, Position
from pytest_haulwork.database.catalog.diff import Difference, diff_snapshots, mismatch
from pytest_haulwork.database.catalog.model import CatalogTable, TableName
from pytest_haulwork.database.sql.nameindex import NameIndex
from pytest_haulwork.rules.codes import rule

_MOST_DETAILS = 5
_ALIKE = "make the two alike in a new ver/ file"
_KEPT = (
    "IF NOT EXISTS leaves the old one as it is: "
    "drop it in a new ver/ file, with IF EXISTS, so that the task makes it anew; or alter it there"
)


def upgrade_differs(trial: Trial) -> Iterator[tuple[str, Finding]]:
    """Yield an error for each such table, with the task that it is for."""
    causes = _causes(trial)
    names = [name for name in trial.expected.tables if name in causes]
    lines: dict[TableName, list[str]] = {}
    for difference in diff_snapshots(trial.expected.only(names), trial.catalog.only(names)):
        name = (difference.subject.schema, difference.subject.name)
        if _matters(difference, trial.expected.tables[name], trial.start.catalog.tables.get(name), causes[name][2]):
            lines.setdefault(name, []).append(mismatch(difference, "the upgraded warehouse"))
    for name, details in lines.items():
        if len(details) > _MOST_DETAILS:
            details[_MOST_DETAILS:] = [f"and {len(details) - _MOST_DETAILS} more"]
        task_id, where, remedy = causes[name]
        message = f"after the next night, {'.'.join(name)} is not what a new warehouse, built from nothing, has"
        yield task_id, rule("upgrade-differs", where, message, remedy, *details)


def _causes(trial: Trial) -> dict[TableName, tuple[str, Position, str]]:
    """Return the tables that the change touches, each with a task, a file and a remedy."""
    start = trial.start
    causes = {}
    for name, table in (*start.catalog.tables.items(), *trial.migration.catalog.tables.items()):
        for file in trial.migration.files_by_table.get(table.oid, [])[-1:]:
            causes[name] = (file.step.task_id, file.place_of(table.name), _ALIKE)
    for task_id, run in trial.last_runs.items():
        task = run.files.task
        edited = trial.edited_files(run.files) if task.sql_actions and run.is_complete else []
        if edited:
            scripts = [script for action in task.sql_actions for script in scripts_of(task, action)]
            made = [(task.schema, task.table), *NameIndex(scripts).created_tables()]
            causes |= dict.fromkeys(made, (task_id, Position(str(edited[0])), _KEPT))
        if task.makes_table:
            causes.pop((task.schema, task.table), None)
    return causes


def _matters(difference: Difference, expected: CatalogTable, old: CatalogTable | None, remedy: str) -> bool:
    if difference.part == "grant":  # ON ALL TABLES reaches other tables in each history; the list has lost ones
        return False
    if difference.aspect == "default":  # a sequence's name depends on which ones are taken, and 'now' on the moment
        is_as_deployed = remedy == _ALIKE and old and difference.new in old.columns.values()
        return not (
            is_as_deployed or all("nextval(" in (one.default or "") for one in (difference.old, difference.new))
        )
    if difference.aspect == "added" and difference.part in ("index", "constraint"):  # one more each night, as before
        rules = (*expected.indexes.values(), *expected.constraints.values())
        return all(other.definition != difference.new.definition for other in rules)
    return True
