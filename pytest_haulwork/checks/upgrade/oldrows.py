"""The contract on an upgraded table: which newly broken checks its rows can be held to, and whom to blame."""

from collections.abc import Iterator

from msgspec.structs import replace

from pytest_haulwork.checks.upgrade.history import TableHistory, Trial
from pytest_haulwork.checks.upgrade.loadmode import LoadMode
from pytest_haulwork.core.findings import Finding, Position
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.testfiles.contract import Requirement

_TRUE_OF_STAND_INS = ("nullValues", "duplicateValues")


def broken_contract(trial: Trial, files: TaskFiles) -> Iterator[Finding]:
    """Yield an error for each check that the task's table breaks after the change, and did not before."""
    for breach in trial.breaches[files.task.id]:
        table = trial.tables[files.task.schema, files.task.table]
        if not _can_be_judged(trial, files, table, breach.check):
            continue
        finding = breach.finding
        broken = f"{table.full_name} breaks its contract: {finding.message}"
        if table.load_mode is LoadMode.REBUILT:
            details = (f"The check is at {finding.where}.", *finding.details)
            finding = replace(finding, where=_changed_file(trial, files) or finding.where, details=details)
            yield replace(finding, message=f"after this change, {broken}", remedy="correct it, or relax the check")
        else:
            remedy = "correct the old rows in a new ver/ file, or relax the check"
            yield replace(finding, message=f"with its old rows, {broken}", remedy=remedy)


def _can_be_judged(trial: Trial, files: TaskFiles, table: TableHistory, check: Requirement | None) -> bool:
    project = files.project
    above = [project.files(task_id) for task_id in project.with_dependencies([files.task.id])]
    runs = map(trial.start.run_of, above)
    has_stand_ins = any(run and run.source.scenario.kind == "recorded" for run in runs)
    loads = filter(None, (trial.tables.get((one.task.schema, one.task.table)) for one in above))
    # The base's replies may lack a field that only the next load brings.
    awaits_replies = table.load_mode is not LoadMode.INCREMENTAL and any(
        one.load_mode is not LoadMode.INCREMENTAL and (one.gained or one.reread) for one in loads
    )
    if check is None or not check.columns:  # a query may read any column
        return table.has_real_rows and not (awaits_replies or has_stand_ins)
    known = table.sources.keys() | table.old.columns.keys() | table.loaded
    names = {name if name in known else name.lower() for name in check.columns}
    with_old_values = table.loaded - table.gained or set(table.sources)
    if awaits_replies and not names <= with_old_values - table.reread:
        return False
    if not table.has_real_rows:  # only a column that old rows never had is NULL whatever they hold
        return check.measure == "nullValues" and names.isdisjoint(with_old_values)
    return check.measure in _TRUE_OF_STAND_INS or not has_stand_ins


def _changed_file(trial: Trial, files: TaskFiles) -> Position | None:
    """Return a changed file of the task, or else of the nearest task above it, or of the project."""
    for task_id in reversed(files.project.with_dependencies([files.task.id])):
        new_files = [step.file.path for step in trial.migration.queues.get(task_id, [])]
        for path in (*trial.edited_files(files.project.files(task_id)), *new_files):
            return Position(str(path))
    return next((file.place_of() for file in trial.migration.applied), None)
