"""`needs-backfill`: what a new warehouse has, and an incremental table's old rows will never get."""

from collections.abc import Iterator

from pytest_haulwork.checks.upgrade.history import TableHistory, TableState, Trial
from pytest_haulwork.checks.upgrade.loadmode import LoadMode
from pytest_haulwork.core.findings import Finding, Position, listing
from pytest_haulwork.definitions.actions import Export
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.task import DEFINITION_FILE
from pytest_haulwork.rules.codes import rule


def needs_backfill(trial: Trial, table: TableHistory) -> Iterator[tuple[str, Finding]]:
    """Yield what the table's old rows lack, each finding with its task."""
    base = trial.start.base
    changed = [
        files for files in table.writers if base.is_redefined(files) or trial.migration.queues.get(files.task.id)
    ]
    state = table.after_next_run if table.keeps_history else table.after_files
    if table.load_mode is not LoadMode.INCREMENTAL or table.not_compared or not (changed and table.new and state):
        return
    if not state.counts.rows and (table.is_production or table.before.rows):  # no old row is left
        return
    files = changed[0]
    task = files.task
    other_way = ""
    if any(isinstance(action, Export) for action in task.actions):
        other_way = ", or reset the watermark there"
    elif task.runner == "haulwork" and task.fetches:
        other_way = ", or load the old days again with `haulwork run --start`"
    outdated = [name for name in _own_columns(table) if _is_outdated(table, state, name)]
    lacking = [name for name in _own_columns(table) if _is_lacking(table, state, name) and name not in outdated]
    if lacking:
        message = f"{task.id} now fills {_quoted(lacking)}, which the old rows of {table.full_name} lack"
        remedy = f"fill them with an UPDATE in a new ver/ file{other_way}"
        yield task.id, rule("needs-backfill", _place(trial, table, files, lacking), message, remedy)
    if outdated:
        message = f"{task.id} now reads {_quoted(outdated)} differently, and the old rows keep the old values"
        remedy = f"convert them with an UPDATE in a new ver/ file{other_way}"
        yield task.id, rule("needs-backfill", _place(trial, table, files, outdated), message, remedy)


def _own_columns(table: TableHistory) -> list[str]:
    """Return the columns that the task fills, without those of a default, the clock or a history's bookkeeping."""
    assert table.new
    new = table.in_new_warehouse
    own = []
    for name, column in table.new.columns.items():
        is_filled_by_sql = new.counts.values[name] and not (table.keeps_history or column.default)
        if (name in table.loaded or is_filled_by_sql) and name not in new.unstable:
            own.append(name)
    return own


def _is_lacking(table: TableHistory, state: TableState, name: str) -> bool:
    assert table.new
    column = table.new.columns[name]
    if state.tally.lacking[name]:
        return True
    # The base's replies may lack a new field, and made-up ones always do.
    is_new = name in table.gained or name not in table.sources
    return is_new and not (state.counts.values[name] or column.default or table.writes_to(column.number))


def _is_outdated(table: TableHistory, state: TableState, name: str) -> bool:
    if state.is_beside_new or table.is_production:
        return bool(state.tally.outdated[name])
    return name in table.reread and not table.writes_to(table.sources[name].number)


def _place(trial: Trial, table: TableHistory, files: TaskFiles, names: list[str]) -> Position:
    """Return a line of an SQL file where there is one, since a comment there can accept the finding."""
    own_files = [file for file in trial.migration.applied if file.step.task_id == files.task.id]
    for file in (*table.files, *own_files):
        if where := file.mention(*names):
            return where
    if own_files:
        return own_files[-1].place_of()
    for path in trial.edited_files(files):
        if path.name != DEFINITION_FILE:
            return Position(str(path))
    columns = [column for load in files.task.loads for column in load.columns if column.name in names]
    return columns[0].where if columns else files.task.where


def _quoted(names: list[str]) -> str:
    return listing(f"`{name}`" for name in names)
