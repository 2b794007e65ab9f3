"""The list of changes: what readers of the warehouse will see, in its rows and in its catalog."""

from collections.abc import Iterator

from pytest_haulwork.checks.upgrade.bases import NOT_COMPARED
from pytest_haulwork.checks.upgrade.history import TableHistory, TableState, Trial
from pytest_haulwork.checks.upgrade.loadmode import LoadMode
from pytest_haulwork.checks.upgrade.nights import loads_from_outside
from pytest_haulwork.checks.upgrade.revisions.base import Change
from pytest_haulwork.checks.upgrade.scope import table_of
from pytest_haulwork.core.findings import counted, listing
from pytest_haulwork.core.masking import excerpt
from pytest_haulwork.database.catalog.diff import Difference, default_of, diff_snapshots
from pytest_haulwork.database.catalog.model import CatalogColumn, CatalogConstraint, CatalogTable
from pytest_haulwork.database.versions import PROJECT
from pytest_haulwork.definitions.actions import Shadow
from pytest_haulwork.scenarios.origins import Origin

_KEYS = ("primary key", "unique", "foreign key", "unique index")
_UNSEEN = ("sequence", "schema")  # they come and go with tables, which are listed
_EFFECTS = {"TRUNCATE": "empties the table", "DROP": "takes a partition away"}
_NEWLY_REBUILT = "each run now replaces all its rows, so those that the source no longer gives will go"
_NO_CHANGE = "no change for readers of the warehouse"


def changes_of(trial: Trial, usual: Trial) -> list[Change]:
    """Return the list of changes. `usual` is the trial on the base's usual rows, which may be the same one."""
    project = trial.start.base.project
    order = {task_id: number for number, task_id in enumerate(trial.last_runs)}
    tables = sorted(trial.tables.values(), key=lambda one: order.get(one.writers[0].task.id, -1) if one.writers else -1)
    changes = []
    for table in tables:
        if table.is_newly_rebuilt:
            changes.append(Change(table.full_name, _NEWLY_REBUILT))
        changes += [*_of_rows(trial, table, usual), *_of_files(table)]
    for name, counts in trial.new_tables.items():
        if counts is None:
            changes.append(Change(".".join(name), "not compared, as it cannot be read"))
        elif counts.rows:
            changes.append(Change(".".join(name), f"{counted(counts.rows, 'row')} added", added=counts.rows))
    for task_id, reason in trial.not_compared.items():
        task = project.files(task_id).task
        if (task.sql_actions or task_id not in trial.last_runs) and (task.schema, task.table) not in trial.tables:
            changes.append(Change(task.table_name, f"not compared, as {reason}"))
    return list(dict.fromkeys([*changes, *_of_structure(trial)]))


def verdict_of(trial: Trial, usual: Trial) -> str:
    """Return what to say where the list of changes has no line."""
    if PROJECT in trial.migration.built.faults:
        return f"{NOT_COMPARED}, as a new ver/ file of the project fails"
    for task_id, run in trial.last_runs.items():
        if run.has_failed and not run.lacks_fakes and task_id not in trial.not_compared:
            return f"{NOT_COMPARED}, as {task_id} does not run to its end"
    present = {table.oid for table in trial.migration.catalog.tables.values()}
    guessed = trial.start.catalog.only(sorted(trial.left_out)).tables.values()
    if names := [table.full_name for table in guessed if table.oid not in present]:
        return f"{NOT_COMPARED} for {listing(names, 3)}, as no ver/ file of the base describes that"
    origins = {table.origin for table in trial.tables.values() if table.before.rows}
    if not trial.tables:
        return "no table of the base changes"
    if not origins:
        holder = "the base leaves" if trial is usual else "production has"
        return f"{NOT_COMPARED}, as {holder} none in the tables that the change touches"
    if trial is not usual:
        changed = [run.files for run in usual.last_runs.values() if trial.start.base.edited_files(run.files)]
        incremental = [table.name for table in trial.tables.values() if table.load_mode is LoadMode.INCREMENTAL]
        # No load has run on production's rows, and what an incremental task adds to them is not compared.
        if any(loads_from_outside(files.task) or table_of(files) in incremental for files in changed):
            return verdict_of(usual, usual)
        return f"{_NO_CHANGE}, on production's rows"
    return f"{_NO_CHANGE}, on made-up rows" if origins == {Origin.MADE_UP} else f"{_NO_CHANGE}, on the base's replies"


def _of_rows(trial: Trial, table: TableHistory, usual: Trial) -> Iterator[Change]:
    """Yield how the table's rows differ from the base's. For an incremental task, also how its next ones will."""
    name = table.full_name
    redefined = [files.task for files in table.writers if trial.start.base.is_redefined(files)]
    is_incremental = table.load_mode is LoadMode.INCREMENTAL
    if table.not_copied:
        yield Change(name, f"not compared, as it was not copied: {table.not_copied}")
    elif table.not_compared:
        yield Change(name, f"not compared, as {table.not_compared}")
    elif table.as_readers_see_it.diff:
        yield _of_state(table, table.as_readers_see_it, "")
    elif not redefined:
        return
    elif not table.before.rows:
        yield Change(name, "not compared, as the base leaves no row there")
    elif trial is not usual:  # no load runs on production's rows, so only the usual ones show what it now stores
        other = usual.tables.get(table.name)
        has_run = not (is_incremental or loads_from_outside(redefined[0]))
        differs = other and (other.as_readers_see_it.diff or other.in_new_warehouse.diff or other.not_compared)
        if not has_run and (differs or redefined[0].id in trial.unanswered):
            yield Change(name, f"not compared, as only the next run of {redefined[0].id} loads its rows")
    elif redefined[0].id in trial.unanswered or (is_incremental and table.in_new_warehouse.diff is None):
        yield Change(name, "its next rows are not compared, as its task cannot be given the base's replies")
    elif (diff := table.in_new_warehouse.diff) and (table.has_real_rows or diff.added or diff.changed):
        may_purge = diff.removed and redefined[0].sql_actions
        lead = "" if may_purge else "old rows stay, but "
        yield _of_state(table, table.in_new_warehouse, f"{lead}the same replies would now give ")


def _of_state(table: TableHistory, state: TableState, lead: str) -> Change:
    diff = state.diff
    assert diff
    text = f"{lead}{diff.summary()}{_on_made_up_rows(table)}"
    columns = tuple(name for name in diff.names if name in diff.columns)
    return Change(table.full_name, text, False, diff.added, diff.removed, diff.changed, columns, state.examples)


def _of_files(table: TableHistory) -> Iterator[Change]:
    """Yield each statement that deletes or updates rows, and a rewrite, which keeps readers out while it lasts."""
    old = table.old
    for file, write in table.writes:
        hit = counted(write.rows_hit, "row") + _on_made_up_rows(table)
        effect = _EFFECTS.get(write.verb, f"hits {hit}")
        yield Change(table.full_name, f"the {write.verb} at {file.step.name}:{write.where.line} {effect}")
    is_truncated = any(write.verb == "TRUNCATE" for _, write in table.deletions)  # which takes no time
    if table.is_same_table and table.is_rewritten and not is_truncated:
        names = [file.step.name for file in table.files if old.oid in file.relations("AccessExclusiveLock")]
        yield Change(table.full_name, f"the table is rewritten under an exclusive lock, by {listing(names, 3)}")


def _on_made_up_rows(table: TableHistory) -> str:
    return ", on made-up rows" if table.origin is Origin.MADE_UP else ""


def _of_structure(trial: Trial) -> Iterator[Change]:
    before, after = (catalog.without(trial.left_out) for catalog in (trial.start.catalog, trial.catalog))
    outlived_files = {table.oid for table in trial.migration.catalog.tables.values()}
    for difference in diff_snapshots(before, after, follow_renames=True):
        subject = difference.subject
        table = trial.tables.get((subject.schema, subject.name)) if isinstance(subject, CatalogTable) else None
        if difference.part:
            remarks = _values_of(table, difference) + _when(table) if table else ""
            yield Change(subject.full_name, _of_part(difference) + remarks)
        elif difference.aspect == "recreated":  # a task's run may make its table anew every time
            if subject.kind == "table" and difference.old.oid not in outlived_files:
                yield Change(subject.full_name, "the table is dropped and created again")
        elif subject.kind not in _UNSEEN:
            yield _of_subject(difference)


def _values_of(table: TableHistory, difference: Difference) -> str:
    """Return how many values a dropped column held, or how many rows an added one fills."""
    if difference.part != "column" or table.not_compared or table.not_copied:
        return ""
    counts = table.as_readers_see_it.counts
    if difference.aspect == "dropped" and difference.name in table.before.values:
        return f", and held {counted(table.before.values[difference.name], 'value')}{_on_made_up_rows(table)}"
    awaits_a_run = table.load_mode is not LoadMode.INCREMENTAL and table.after_next_run is None
    if difference.aspect == "added" and difference.name in table.gained and awaits_a_run:
        return ", and filled by the next run"
    if difference.aspect == "added" and difference.name in counts.values:
        return f", and filled in {counts.values[difference.name]:,} of {counted(counts.rows, 'row')}"
    return ""


def _when(table: TableHistory) -> str:
    """dapu keeps a shadow with `pkcol` as it is for as long as its rows are the same."""
    tasks = [files.task for files in table.writers if files.task.is_under_dapu and table.new and not table.files]
    is_kept = any(isinstance(action, Shadow) and action.keys for task in tasks for action in task.actions)
    return "; under dapu, this comes with the next change of rows" if is_kept else ""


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
    if difference.aspect == "row security":
        text = f"row security is now {difference.new.row_security}, and was {old.row_security}"
        return Change(subject.full_name, text)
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
        default = f", default {default_of(new)}" if new.default else ""
        return f"is added ({new.type}{'' if new.nullable else ', NOT NULL'}{default})"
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
