"""The rules about a table's old rows: `data-loss`, `needs-backfill`, and the contract.

A loss is an error where the trial shows stored values gone, and a warning where they may go.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterator

from msgspec.structs import replace

from pytest_haulwork.checks.upgrade.history import TableHistory, TableState, Trial
from pytest_haulwork.checks.upgrade.loadmode import LoadMode
from pytest_haulwork.checks.upgrade.migration import AppliedFile
from pytest_haulwork.checks.upgrade.rows import holds_every_value, is_moment, rounds_values
from pytest_haulwork.checks.upgrade.scope import table_of
from pytest_haulwork.core.findings import Finding, Position, counted, listing
from pytest_haulwork.definitions.actions import Export
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.task import DEFINITION_FILE
from pytest_haulwork.definitions.testfiles.contract import Requirement
from pytest_haulwork.rules.codes import rule

_ALL = ""  # in place of a column's name, for whole rows
_SEE_PRODUCTION = "pass --haulwork-rows-from=URL to see what it does to production's rows"
# A column's USING clause that does more than cast it.
_CONVERSION = r'\b{0}"?\s+(set\s+data\s+)?type\b((?!\balter\b)[^;])*?\busing\s+(?!cast\b|"?{0}"?\s*(::|at\b|[,;]|$))'
_FILTERS = {"where", "distinct", "join", "group", "limit", "conflict"}
_NO_ROWS = r"\b(where\s+(false|1\s*=\s*[02]|0\s*=\s*1)|limit\s+0)\s*$"  # the ways to copy only the columns
_TRUE_OF_STAND_INS = ("nullValues", "duplicateValues")


def data_loss(table: TableHistory, excused: Collection[str]) -> Iterator[tuple[AppliedFile, Finding]]:
    """Yield the losses in a table, each with its file. `excused` are columns known to be as a new load's."""
    if table.load_mode is LoadMode.REBUILT or not table.files:
        return
    if table.new is None or table.new.kind != "table":
        yield from _dropped_table(table)
        return
    excused = {name for name in excused if not _is_rounded(table, name)} | columns_as_loaded(table)
    damaged = _lost(table, table.after_files, excused)
    gone = _still_gone(table, damaged, excused)
    shown = [name for name in gone if table.has_real_rows or _is_lost_on_any_rows(table, name)]
    errors: dict[AppliedFile, dict[str, Position]] = {}
    for name in shown:
        for file, where in _culprits(table, name):
            errors.setdefault(file, {}).setdefault(name, where)
    for file, places in errors.items():
        yield file, _error(table, next(iter(places.values())), {name: gone[name] for name in places})
    for file, where, deed in _possible_losses(table, damaged, excused):
        if file not in errors:
            yield file, _warning(table, where, deed)


def columns_as_loaded(table: TableHistory) -> set[str]:
    """Return the columns that the files have brought in line with what the task now loads."""
    state = table.after_files
    tally = state.tally
    changed = {*tally.altered, *table.reread, *table.gained} if state.is_beside_new else set()
    in_line = {name for name in changed if tally.altered[name] == tally.as_new[name] and not tally.outdated[name]}
    # The base's replies may lack the field that the task now reads, which makes NULL no better.
    return {name for name in in_line if table.in_new_warehouse.counts.values[name]}


def _is_rounded(table: TableHistory, name: str) -> bool:
    """Whether a narrower type cuts the column's numbers or times. That it cuts new ones too does not excuse it."""
    if name not in table.sources or name in table.reread:
        return False
    return rounds_values(table.sources[name], table.columns[name])


def _lost(table: TableHistory, state: TableState, excused: Collection[str]) -> Counter[str]:
    """Count the rows and values that a state lacks."""
    lost = Counter({_ALL: state.tally.removed}) + state.uncopied
    for name, altered in state.tally.altered.items():
        if name not in excused and not (name in table.columns and table.columns[name].is_generated):
            lost[name] = altered - (state.tally.as_new[name] if table.in_new_warehouse.counts.values[name] else 0)
    return +lost


def _still_gone(table: TableHistory, damaged: Counter[str], excused: Collection[str]) -> Counter[str]:
    """Count what the next run has not brought back. Where it cannot be tried, the definition tells."""
    at_stake = damaged.copy()
    if damaged[_ALL]:  # rows may come back without some of their values
        for name, old in table.sources.items():
            if table.columns[name].default is None:
                at_stake[name] += min(table.before.values[old.name], damaged[_ALL])
    if table.after_next_run:
        return at_stake & _lost(table, table.after_next_run, excused)
    if table.load_mode is LoadMode.INCREMENTAL:
        return damaged
    comes_back = {_ALL, *table.loaded, *+table.in_new_warehouse.counts.values}
    if table.gained:
        comes_back.update(table.after_files.uncopied)
    return +Counter({name: count for name, count in at_stake.items() if name not in comes_back})


def _is_lost_on_any_rows(table: TableHistory, name: str) -> bool:
    """Whether real rows would fare as the made-up ones have."""
    tally = table.after_files.tally
    if name == _ALL:
        return tally.removed == table.before.rows and not any(write.picks_rows for _, write in table.deletions)
    old = table.sources.get(name)
    if old is None or tally.altered[name] < table.before.values[old.name]:
        return False
    if any(write.picks_rows for _, write in table.writes_to(old)):
        return False
    new = table.columns[name]
    return old.type == new.type or tally.emptied[name] == tally.altered[name] or (is_moment(old) and is_moment(new))


def _culprits(table: TableHistory, name: str) -> list[tuple[AppliedFile, Position]]:
    """Return the statements that have removed rows, or changed the column's values."""
    old = table.sources.get(name)
    has_come_back_empty = old and not table.after_files.tally.altered[name]
    if not name or has_come_back_empty:
        writes = [(file, one) for file, one in table.deletions if one.rows_hit or one.verb != "DELETE"]
    else:
        writes = table.writes_to(old) if old else []
        writes = [(file, write) for file, write in writes if write.rows_hit and not write.fills_nulls]
    culprits = [(file, write.where) for file, write in writes]
    new = table.columns.get(name)
    is_made_anew = not table.is_same_table or (old and new and (old.number, old.type) != (new.number, new.type))
    if is_made_anew or not culprits:
        culprits.append(_last_mention(table, name, old.name if old else "", table.old.name))
    return culprits


def _last_mention(table: TableHistory, *names: str) -> tuple[AppliedFile, Position]:
    for name in names:
        for file in reversed(table.files):
            if where := file.mention(name):
                return file, where
    return table.files[-1], table.files[-1].place_of()


def _possible_losses(
    table: TableHistory, damaged: Counter[str], excused: Collection[str]
) -> Iterator[tuple[AppliedFile, Position, str]]:
    """Yield what has hit the trial's rows, and what may hit others. Production's own rows leave no others."""
    for name in damaged:
        for file, where in _culprits(table, name):
            yield file, where, _deed(table, [name], damaged[name])
    if table.is_production:
        return
    for file, write in table.deletions if _ALL not in damaged else ():
        if write.verb != "DROP" or table.is_same_table:
            deed = "takes a partition" if write.verb == "DROP" else "deletes"
            yield file, write.where, f"{deed} from {table.full_name}"
    if not table.is_same_table and not table.before.rows:
        yield *_last_mention(table, table.old.name), f"drops {table.full_name} and creates it again"
    elif not table.is_same_table:
        for file, where in _filtered_copies(table):
            yield file, where, f"replaces {table.full_name} with a copy that can leave rows out"
    for name, old in table.sources.items():
        new = table.columns[name]
        if name in damaged or new.is_generated:
            continue
        if not holds_every_value(old, new):
            yield *_last_mention(table, name), f"narrows `{name}` of {table.full_name} to {new.type}"
        if name in excused:
            continue
        if table.is_same_table and old.number != new.number and not table.writes_to(new):
            yield *_last_mention(table, name), f"drops `{name}` of {table.full_name} and adds it again"
        for file, write in table.writes_to(old) + ([] if table.is_same_table else table.writes_to(new)):
            if not write.fills_nulls:
                yield file, write.where, f"updates `{name}` in {table.full_name}"
        for file in table.files if table.is_rewritten else ():
            if re.search(_CONVERSION.format(re.escape(name)), file.step.script().text.strip(), re.IGNORECASE):
                yield file, file.place_of(name), f"converts `{name}` in {table.full_name}"


def _filtered_copies(table: TableHistory) -> Iterator[tuple[AppliedFile, Position]]:
    """Yield each statement that copies rows from or to the table, and has a clause that can leave some out."""
    for file in table.files:
        script = file.step.script()
        for statement in script.statements:
            words = set(statement.words)
            is_copy = "select" in words and ("into" in words or {"create", "table"} <= words)
            takes_rows = not re.search(_NO_ROWS, statement.text, re.IGNORECASE)
            if is_copy and takes_rows and words & _FILTERS and words & {table.old.name, table.name[1]}:
                yield file, script.position(statement.offset)


def _dropped_table(table: TableHistory) -> Iterator[tuple[AppliedFile, Finding]]:
    file, where = _last_mention(table, table.old.name)
    has_come_back = table.after_next_run and not table.after_next_run.tally.removed  # its task's SQL makes it anew
    if table.before.rows and not has_come_back:
        message = f"this drops {table.full_name} with its rows, and no later run brings them back"
        yield file, rule("data-loss", where, message, "keep the table, or copy its rows first")
    elif table.before.rows or not table.is_production:
        yield file, _warning(table, where, f"drops {table.full_name}")


def _deed(table: TableHistory, names: list[str], count: int) -> str:
    """Return what a file does, as in `removes 1 of 2 rows of public.items`."""
    tally = table.after_files.tally
    share = f"{count:,} of {counted(table.before.rows, 'row')}"
    if not table.has_real_rows:
        share = "every row" if _is_lost_on_any_rows(table, names[0]) else "some rows"
    if names[0] == _ALL:
        return f"removes {share} of {table.full_name}"
    columns = _quoted(names)
    if names[0] in table.after_files.uncopied:
        return f"drops {columns}, though its copy is NULL in {share} of {table.full_name}"
    is_emptied = tally.emptied[names[0]] or not tally.altered[names[0]]
    return f"{'empties' if is_emptied else 'changes'} {columns} in {share} of {table.full_name}"


def _error(table: TableHistory, where: Position, lost: dict[str, int]) -> Finding:
    first = next(iter(lost))
    message = f"this {_deed(table, list(lost), lost[first])}, and no later run brings that back"
    remedy = "keep the values, or store what the task would now load"
    if first == _ALL:
        remedy = "keep the rows, or narrow the condition"
    elif first in table.after_files.uncopied:
        remedy = "make the UPDATE copy every value before the column is dropped"
    elif _is_rounded(table, first):
        remedy = f"keep a type that holds the values, since {table.columns[first].type} rounds them"
    reason = _how_it_is_loaded(table)
    if table.load_mode is LoadMode.MERGED:
        reason = f"{table.writers[0].task.id} runs again, but does not {'fill this' if first else 'give these rows'}."
    return rule("data-loss", where, message, remedy, reason, *table.after_files.examples)


def _warning(table: TableHistory, where: Position, deed: str) -> Finding:
    reason = _how_it_is_loaded(table)
    if table.after_next_run and table.is_damaged:
        kind = table.load_mode.name.lower()
        reason = f"The next run has brought back the tried values. But the table is {kind}, so older ones may be gone."
    remedy = "keep the stored values" if table.is_production else _SEE_PRODUCTION
    if table.not_copied:
        remedy = f"try it on production's rows, which could not be copied: {table.not_copied}"
    return replace(rule("data-loss", where, f"this {deed}, which may lose stored data", remedy, reason), warning=True)


def _how_it_is_loaded(table: TableHistory) -> str:
    if not table.writers:
        return "No task loads this table."
    task_id = table.writers[0].task.id
    if table.load_mode is LoadMode.MERGED:
        return f"{task_id} merges into this table, which may hold rows that the source no longer gives."
    return f"{task_id} is incremental, so it never loads its old rows again."


def needs_backfill(trial: Trial, table: TableHistory) -> Iterator[tuple[str, Finding]]:
    """Yield what the table's old rows lack, each finding with its task."""
    base = trial.start.base
    changed = [one for one in table.writers if base.is_redefined(one) or trial.migration.queues.get(one.task.id)]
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
        yield task.id, rule("needs-backfill", _place_of_backfill(trial, table, files, lacking), message, remedy)
    if outdated:
        message = f"{task.id} now reads {_quoted(outdated)} differently, and the old rows keep the old values"
        remedy = f"convert them with an UPDATE in a new ver/ file{other_way}"
        yield task.id, rule("needs-backfill", _place_of_backfill(trial, table, files, outdated), message, remedy)


def _own_columns(table: TableHistory) -> list[str]:
    """Return the columns that the task fills, without those of a default, the clock or a history's bookkeeping."""
    new = table.in_new_warehouse
    own = []
    for name, column in table.columns.items():
        is_filled_by_sql = new.counts.values[name] and not (table.keeps_history or column.default)
        if (name in table.loaded or is_filled_by_sql) and name not in new.unstable:
            own.append(name)
    return own


def _is_lacking(table: TableHistory, state: TableState, name: str) -> bool:
    column = table.columns[name]
    if state.tally.lacking[name]:
        return True
    # The base's replies may lack a new field, and made-up ones always do.
    is_new = name in table.gained or name not in table.sources
    return is_new and not (state.counts.values[name] or column.default or table.writes_to(column))


def _is_outdated(table: TableHistory, state: TableState, name: str) -> bool:
    if state.is_beside_new or table.is_production:
        return bool(state.tally.outdated[name])
    return name in table.reread and not table.writes_to(table.sources[name])


def _place_of_backfill(trial: Trial, table: TableHistory, files: TaskFiles, names: list[str]) -> Position:
    """Return a line of an SQL file where there is one, since a comment there can accept the finding."""
    own_files = [file for file in trial.migration.applied if file.step.task_id == files.task.id]
    for file in (*table.files, *own_files):
        if where := file.mention(*names):
            return where
    if own_files:
        return own_files[-1].place_of()
    for path in trial.start.base.edited_files(files):
        if path.name != DEFINITION_FILE:
            return Position(str(path))
    columns = [column for load in files.task.loads for column in load.columns if column.name in names]
    return columns[0].where if columns else files.task.where


def _quoted(names: list[str]) -> str:
    return listing(f"`{name}`" for name in names)


def broken_contract(trial: Trial, files: TaskFiles) -> Iterator[Finding]:
    """Yield an error for each check that the task's table breaks after the change, and did not before."""
    for breach in trial.breaches[files.task.id]:
        table = trial.tables[table_of(files)]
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
    loads = filter(None, (trial.tables.get(table_of(one)) for one in above))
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
        for path in (*trial.start.base.edited_files(files.project.files(task_id)), *new_files):
            return Position(str(path))
    return next((file.place_of() for file in trial.migration.applied), None)
