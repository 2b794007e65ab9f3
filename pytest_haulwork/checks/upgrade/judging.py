"""The rules that judge a trial. They touch no database. Those about a table's old rows are in `oldrows`."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from pytest_haulwork.actions.sql.runsql import task_scripts
from pytest_haulwork.checks.upgrade.history import TableHistory, Trial
from pytest_haulwork.checks.upgrade.loadmode import LoadMode
from pytest_haulwork.checks.upgrade.madeup import filled_columns
from pytest_haulwork.checks.upgrade.nights import loads_from_outside
from pytest_haulwork.checks.upgrade.oldrows import broken_contract, columns_as_loaded, data_loss, needs_backfill
from pytest_haulwork.checks.upgrade.rows import holds_every_value
from pytest_haulwork.core.findings import Fault, Finding, Position, suggest
from pytest_haulwork.core.masking import excerpt
from pytest_haulwork.core.sqltext import without_comments
from pytest_haulwork.database.catalog.diff import Difference, diff_snapshots, mismatch
from pytest_haulwork.database.catalog.model import CatalogConstraint, CatalogTable, Snapshot, TableName
from pytest_haulwork.database.sql.nameindex import NameIndex
from pytest_haulwork.database.sql.scripts import Script, read_script, read_task_script
from pytest_haulwork.database.versions import PROJECT, FileStep, readable_scripts, task_steps
from pytest_haulwork.definitions.project import Project
from pytest_haulwork.rules.codes import rule
from pytest_haulwork.scenarios.dapurules import tasks_under_dapu

Found = tuple[str, Finding]  # with its task

GET_REAL_ROWS = "pass --haulwork-rows-from=URL, or give the base a scenario or a recording with real rows"
_COPY_IT = "raise --haulwork-rows-limit if it is too large; otherwise see what --haulwork-audit says of it"

_MOST_DETAILS = 5
_ALIKE = "make the two alike in a new ver/ file"
_KEPT = (
    "IF NOT EXISTS leaves the old one as it is: "
    "drop it in a new ver/ file, with IF EXISTS, so that the task makes it anew; or alter it there"
)

_ABOUT_RIGHTS = r"\b(?:grant|revoke|(?:set|alter)\s+(?:role|user)|owner\s+to|policy|authorization)\b[^;]*"


def findings_of(trial: Trial, usual: Trial) -> Iterator[Found]:
    """Yield what the rules find. `usual` is the trial on the base's usual rows, which may be the same one."""
    project = trial.start.base.project
    for name, table in trial.tables.items():
        on_usual_rows = usual.tables.get(name)
        excused = columns_as_loaded(on_usual_rows) if on_usual_rows else ()
        yield from ((file.step.task_id, finding) for file, finding in data_loss(table, excused))
        yield from _unproved_restrictions(trial, table)
        yield from _untried_change(trial, table)
        yield from _unanswered_change(usual, on_usual_rows) if on_usual_rows else ()
        backfills = list(needs_backfill(trial, table))
        if on_usual_rows and trial is not usual and not backfills:  # only replies show what a load now does
            backfills = list(needs_backfill(usual, on_usual_rows))
        yield from backfills
    for task_id in trial.breaches:
        yield from ((task_id, finding) for finding in broken_contract(trial, project.files(task_id)))
    yield from _upgrade_differs(trial)
    yield from _upgrade_differs(usual) if trial is not usual else ()
    yield from _unknown_roles(trial)
    yield from _uncopied_tables(trial)
    yield from ((PROJECT, warning) for warning in trial.start.warnings)


def dapu_warnings(trial: Trial) -> Iterator[Found]:
    """Yield what dapu's way of applying the files would change."""
    migration = trial.migration
    for file in migration.applied:
        if file.leftovers:
            for finding in file.leftovers.findings([file.step.script()], partial(_later_files, trial, file.step)):
                yield file.step.task_id, finding
    added = migration.catalog.without(migration.built.from_cols).tables.values()
    new = {table.oid: table for table in added if table.oid not in trial.start.tables}
    makers: dict[int, str] = {}  # the first file to use a new table has made it
    for file in migration.applied:
        step = file.step
        for oid in sorted(file.relations().intersection(new)):
            maker = makers.setdefault(oid, step.task_id)
            warned = step.task_id or maker
            if maker in (step.task_id, PROJECT) or not trial.start.base.project.files(warned).task.is_under_dapu:
                continue
            order = "deploys tasks in the order in which it finds their folders, and not by `depends`"
            if step.task_id == PROJECT:
                order = "applies the project's files before any task's"
            message = f"ver/{step.name} needs {new[oid].full_name}, which {maker} creates in the same change"
            remedy = f"merge and deploy {maker} first, in a change of its own"
            yield warned, rule("dapu-deploy-order", step.file.named_at, f"{message}, but dapu {order}", remedy)


def _later_files(trial: Trial, step: FileStep, word: str) -> Iterator[Script]:
    """Return the new files that may follow in dapu's session. The project's share one, and all tasks' another."""
    queues = trial.migration.queues
    own = queues[step.task_id]
    later = own[own.index(step) + 1 :]
    if step.task_id != PROJECT:  # dapu takes the tasks in the file system's order
        for task_id in sorted(tasks_under_dapu(trial.start.base.project).keys() & (queues.keys() - {step.task_id})):
            later += queues[task_id]
    return readable_scripts(later)


def _untried_change(trial: Trial, table: TableHistory) -> Iterator[Found]:
    """Yield a warning for each task that the base runs, whose own files have changed, and whose table had no rows."""
    start = trial.start
    if table.not_copied or table.as_readers_see_it.diff or (table.after_next_run or table.in_new_warehouse).counts.rows:
        return
    for files in table.writers:
        task = files.task
        edits = trial.start.base.edited_files(files)
        new_files = [] if table.is_production else trial.migration.queues.get(task.id, [])
        # Rows that were made up after the base's run can try a ver/ file, but not the task's own SQL.
        had_rows = table.before.rows and not (edits and task.id in start.topped_up and not loads_from_outside(task))
        last_run = trial.last_runs.get(task.id)
        has_failed = last_run and last_run.has_failed
        if had_rows or has_failed or not (start.run_of(files) and (edits or new_files)):
            continue
        message = f"{task.id} has changed, but {table.full_name} got no rows, so the change was not tried on any"
        remedy = "give the task rows in its usual scenario" if table.is_production else GET_REAL_ROWS
        yield task.id, rule("unchecked", Position(str(edits[0] if edits else new_files[0].file.path)), message, remedy)


def _unanswered_change(trial: Trial, table: TableHistory) -> Iterator[Found]:
    """Yield a warning for each task that could not load the base's replies, and now gets its rows otherwise.

    A task that only asks for more of the same, such as one more param or page, gets none.
    """
    for files in table.writers:
        task = files.task
        earlier = trial.start.run_of(files)
        edits = trial.start.base.edited_files(files)
        if not (task.id in trial.unanswered and earlier and edits):
            continue
        old_paths = {str(fetch.request.path.value) for fetch in earlier.files.task.fetches}
        if table.reread or all(str(fetch.request.path.value) not in old_paths for fetch in task.fetches):
            message = f"{task.id} has changed and cannot be given the base's replies, so it was compared on no rows"
            remedy = f"check that its replies give the keys and values that {table.full_name} holds"
            yield task.id, rule("unchecked", Position(str(edits[-1])), message, remedy)


def _uncopied_tables(trial: Trial) -> Iterator[Found]:
    """Yield a warning for each task that loads or reads a table which lacks production's rows."""
    start = trial.start
    project = start.base.project
    for task_id in start.scope.affected if start.not_copied else ():
        run = trial.last_runs.get(task_id)
        own_files = [file for file in trial.migration.applied if file.step.task_id in (task_id, PROJECT)]
        used = set(run.read if run else ()).union(*(file.relations() for file in own_files))
        above = {project.files(other).task.table_name for other in project.with_dependencies([task_id])}
        for name, reason in sorted(start.not_copied.items()):
            table = start.catalog.tables[name]
            if table.oid in used or table.full_name in above:
                message = f"{table.full_name} was not copied, so the upgrade of {task_id} is not tried on its rows"
                where = own_files[-1].place_of(table.name) if own_files else project.files(task_id).task.where
                yield task_id, rule("unchecked", where, message, _COPY_IT, reason)


def _unproved_restrictions(trial: Trial, table: TableHistory) -> Iterator[Found]:
    """Yield a warning for each new restriction on a table whose rows are made up or missing."""
    if table.has_real_rows or not (table.files and table.new and table.new.kind == table.old.kind == "table"):
        return
    filled = filled_columns(trial.start.base.old, table.old)
    unknown = {name for name, old in table.sources.items() if old in filled}  # production's values, that is
    for name, column in table.new.columns.items():
        if column.is_generated or any(not write.is_constant for _, write in table.writes_to(column)):
            unknown.add(name)
    states = [Snapshot({table.name: one}) for one in (table.old, table.new)]
    for difference in diff_snapshots(*states, follow_renames=True):
        if restriction := _restriction(table, difference, unknown):
            names = [difference.name, *getattr(difference.new, "columns", ())]
            file = next((file for file in reversed(table.files) if file.mention(*names)), table.files[-1])
            rows = "made-up rows" if table.before.rows else "no rows"
            message = f"this {restriction} in {table.full_name}, and it was tried on {rows}, which prove nothing"
            yield file.step.task_id, rule("unchecked", file.place_of(*names), message, GET_REAL_ROWS)


def _restriction(table: TableHistory, difference: Difference, unknown: set[str]) -> str:
    """Return the words for a restriction, or none where any old row would comply."""
    new = difference.new
    if difference.part == "column" and new:
        is_required = difference.aspect in ("added", "nullable") and not new.nullable
        may_be_null = not (table.before.rows or new.default or table.writes_to(new))
        if is_required and (new.name in unknown or may_be_null):
            return f"makes `{new.name}` NOT NULL"
        is_narrower = difference.aspect in ("type", "labels") and not holds_every_value(difference.old, new)
        if is_narrower and new.name in unknown and table.load_mode is LoadMode.REBUILT:  # elsewhere it is `data-loss`
            return f"narrows `{new.name}` to {new.type}"
    elif difference.part in ("constraint", "index") and difference.aspect in ("added", "definition"):
        columns = new.columns if all(new.columns) else unknown  # an expression may read any
        if _restricts(table, new) and not unknown.isdisjoint(columns):
            return f"adds {'a unique index ' if difference.part == 'index' else ''}{excerpt(new.definition)}"
    return ""


def _restricts(table: TableHistory, added: CatalogConstraint) -> bool:
    if added.kind == "index" or added.definition.endswith("NOT VALID"):
        return False
    old_names = {table.sources[name].name for name in added.columns if name in table.sources}
    is_implied = any(old_names.issuperset(key.columns) for key in table.old.unique_keys)
    return not (added.is_unique and is_implied)


def _upgrade_differs(trial: Trial) -> Iterator[Found]:
    """Yield an error for each table or view that the change touches, and whose structure is not a new warehouse's."""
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
        edited = trial.start.base.edited_files(run.files) if task.sql_actions and run.is_complete else []
        if edited:
            made = [(task.schema, task.table), *NameIndex(task_scripts(task)).created_tables()]
            causes |= dict.fromkeys(made, (task_id, Position(str(edited[0])), _KEPT))
        if task.makes_table:
            causes.pop((task.schema, task.table), None)
    return causes


def _matters(difference: Difference, expected: CatalogTable, old: CatalogTable | None, remedy: str) -> bool:
    if difference.part == "grant":  # ON ALL TABLES reaches other tables in each history; the list has lost ones
        return False
    if difference.aspect == "default":  # a sequence's name depends on which ones are taken, and 'now' on the moment
        is_as_deployed = remedy == _ALIKE and old and difference.new in old.columns.values()
        are_serial = all("nextval(" in (one.default or "") for one in (difference.old, difference.new))
        return not (is_as_deployed or are_serial)
    if difference.aspect == "added" and difference.part in ("index", "constraint"):  # one more each night, as before
        rules = (*expected.indexes.values(), *expected.constraints.values())
        return all(other.definition != difference.new.definition for other in rules)
    return True


def _unknown_roles(trial: Trial) -> Iterator[Found]:
    """Yield a warning for a role that production lacks or, where that is not known, that only a new file names."""
    start = trial.start
    suspects = trial.made_up_roles.difference(start.roles or ())
    if not suspects:
        return
    if start.roles is not None:
        lead, known, scripts = "production lacks", start.roles, list(_scripts_of(start.base.project))
    else:
        old_scripts = [script for _, script in _scripts_of(start.base.old)]
        known = frozenset(name for name in suspects if any(_place_of_role(name, script) for script in old_scripts))
        lead = "the base never names"
        scripts = [(file.step.task_id, file.step.script()) for file in trial.migration.applied]
    for name in sorted(suspects - known):
        for task_id, script in scripts:
            if where := _place_of_role(name, script):
                message = f"{lead} the role `{name}`, and without it this whole file fails in production"
                otherwise = "create it in a ver/ file; or, if a DBA has made it, in a `setup` file"
                remedy = suggest(name, sorted(known), otherwise)
                if start.roles is None:
                    remedy = f"pass --haulwork-rows-from=URL to learn production's roles; {remedy}"
                yield task_id, rule("unknown-role", where, message, remedy.removesuffix("?"))


def _scripts_of(project: Project) -> Iterator[tuple[str, Script]]:
    """Yield every SQL file that runs in the warehouse, with its task."""
    for file in (*project.sql_files, *project.setup):
        with suppress(Fault):
            yield PROJECT, read_script(file, {})
    for task_id in project.built_task_ids:
        files = project.files(task_id)
        for file in (*(step.file for step in task_steps(files)), *files.task.sql_files):
            with suppress(Fault):
                yield task_id, read_task_script(file, task_id)


def _place_of_role(role: str, script: Script) -> Position | None:
    """Return the line on which a statement about rights names the role. A column or a table may have that name too."""
    pattern = rf"{_ABOUT_RIGHTS}(?<![\w.]){re.escape(role)}(?![\w.])"
    if role.lower() not in script.text.lower() or not re.search(pattern, without_comments(script.text), re.IGNORECASE):
        return None
    return NameIndex([script]).first_mention(role) or Position(script.file)
