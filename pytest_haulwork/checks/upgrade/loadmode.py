"""What later runs do with a table's old rows. For SQL, PostgreSQL is asked: the rows are aged, and the task is run."""

import re
from contextlib import suppress
from enum import IntEnum

import psycopg
from msgspec import Struct

from pytest_haulwork.actions.engine import run_action
from pytest_haulwork.actions.sql.runsql import task_scripts
from pytest_haulwork.checks.upgrade.madeup import fill_with_made_up_rows
from pytest_haulwork.checks.upgrade.nights import NightlyRun
from pytest_haulwork.checks.upgrade.rows import is_moment, is_number, is_text, sql_name
from pytest_haulwork.core.findings import Fault
from pytest_haulwork.database.catalog.model import CatalogColumn, CatalogTable
from pytest_haulwork.database.sql.database import Database
from pytest_haulwork.database.sql.names import quoted, quoted_table
from pytest_haulwork.definitions.actions import Excel, Export, History, Shadow
from pytest_haulwork.definitions.analysis.windowuse import windowed_actions
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.definitions.testfiles.testfile import Scenario
from pytest_haulwork.definitions.yamlfile import as_if_written
from pytest_haulwork.rules.codes import LEVELS
from pytest_haulwork.scenarios.runner import start_scenario
from pytest_haulwork.scenarios.sandbox import Sandbox

# SQL may delete only the last 30 days, or only what is older than a year. Rows of other dates then outlive its run.
_EARLIER = ("-2 days", "-28 years")
_ANY_TIME = (*_EARLIER, "28 years")
_VIEWS_AMONG = "SELECT FROM pg_catalog.pg_class WHERE oid = ANY(%s::oid[]) AND relkind IN ('v', 'm')"
_FAR_FUTURE = "2200-01-01T00:00:00Z"


class LoadMode(IntEnum):
    """What a task's runs do with a table's old rows. Where several tasks load one table, the highest holds."""

    REBUILT = 1  # each run replaces all rows
    MERGED = 2  # each run reads without a window, and adds to the table
    INCREMENTAL = 3  # no run loads the old rows again, or no task loads the table


class _Ageing(Struct, frozen=True):
    """How a table's rows are made to look like an earlier night's."""

    columns: list[CatalogColumn]
    shifts: tuple[str, ...]  # each is tried on the times; numbers and texts move the same way
    kept_days: frozenset[str] = frozenset()  # columns of the key, whose values a run in the far future must keep


def load_mode_of(sandbox: Sandbox, files: TaskFiles, table: CatalogTable, run: NightlyRun | None) -> LoadMode:
    """Return what a task's runs do with a table that it writes. `run` is its first one, in this sandbox."""
    task = files.task
    is_own = (table.schema, table.name) == (task.schema, task.table)
    if table.kind != "table" or (is_own and _is_plain_shadow(task)):
        return LoadMode.REBUILT
    if is_own and any(isinstance(action, History) for action in task.actions):
        return LoadMode.INCREMENTAL
    replaces_all = any(load.strategy == "replace" and not load.within for load in task.loads)
    deletes_all = any(isinstance(action, Excel) and action.source.get("delete") == "all" for action in task.imports)
    if is_own and (replaces_all or deletes_all):
        return LoadMode.REBUILT
    every_column = _Ageing(list(table.columns.values()), _ANY_TIME)
    if task.sql_actions and not _keeps_earlier_rows(sandbox, files, table, every_column):
        return LoadMode.REBUILT
    if windowed_actions(files):
        return LoadMode.INCREMENTAL
    if is_own and (task.loads or task.imports or not task.sql_actions):
        merges = _loads_merge(task, table)
    else:
        merges = bool(task.sql_actions) and _sql_merges(sandbox, files, table, run)
    return LoadMode.MERGED if merges else LoadMode.INCREMENTAL


def _loads_merge(task: Task, table: CatalogTable) -> bool:
    constraint = table.constraints.get(task.constraint)
    for load in task.loads:
        key = constraint.columns if constraint else load.keys
        # A key with a serial number or the date of the load meets no old row.
        meets_old_rows = bool(key) and {column.name for column in load.value_columns}.issuperset(key)
        if load.strategy == "append" or (load.strategy == "merge" and not meets_old_rows):
            return False
    for action in task.imports:
        if isinstance(action, Export) and (action.is_incremental or (action.is_direct and not action.keys)):
            return False
        if isinstance(action, Excel) and action.date_column:
            return False
    return True


def _sql_merges(sandbox: Sandbox, files: TaskFiles, table: CatalogTable, run: NightlyRun | None) -> bool:
    """Whether aged rows, with their keys left as they are, get all their values back."""
    if any(map(_holds_one_window, map(files.project.files, files.project.depends(files.task.id)))):
        return False
    keys = {name for key in table.unique_keys for name in key.columns}
    values = [column for column in table.columns.values() if column.name not in keys and column.default is None]
    days = [column for column in table.columns.values() if column.name in keys and is_moment(column)]
    ageing = _Ageing([*values, *days], _EARLIER)
    # Totals by day may all be computed anew. A run in the far future tells whether the clock picks the days.
    if days and run and not any(day.default for day in days) and _reads_every_day(sandbox, files, table, run):
        ageing = _Ageing(values, _EARLIER, frozenset(day.name for day in days))
    return not _keeps_earlier_rows(sandbox, files, table, ageing)


def _reads_every_day(sandbox: Sandbox, files: TaskFiles, table: CatalogTable, run: NightlyRun) -> bool:
    """Whether the SQL's sources keep their old rows, and neither a view nor a last day may pick among those."""
    sources = [files.project.files(task_id).task for task_id in files.project.depends(files.task.id)]
    if any(source.sql_actions or any(load.strategy == "replace" for load in source.loads) for source in sources):
        return False
    words = {word for script in task_scripts(files.task) for statement in script.statements for word in statement.words}
    views = sandbox.database().execute(_VIEWS_AMONG, (list(run.read),))
    return table.oid not in run.read and not views.rowcount and words.isdisjoint({"max", "limit"})


def _holds_one_window(files: TaskFiles) -> bool:
    """Whether its table may be a staging one, from which earlier days are gone."""
    task = files.task
    may_empty = bool(task.sql_actions) or any(load.strategy == "replace" for load in task.loads)
    return may_empty and bool(windowed_actions(files))


def _is_plain_shadow(task: Task) -> bool:
    """Spares most marts the trial: a shadow can keep earlier rows only if its files name its table."""
    if len(task.actions) != 1 or not isinstance(task.actions[0], Shadow):
        return False
    name = re.compile(rf"\b{re.escape(task.table)}\b", re.IGNORECASE)
    return not any(name.search(script.text) for script in task_scripts(task))


def _keeps_earlier_rows(sandbox: Sandbox, files: TaskFiles, table: CatalogTable, ageing: _Ageing) -> bool:
    """Whether any aged value outlives a run of the task's SQL. Where that cannot be tried, it is taken to."""
    database = sandbox.database()
    sources = [files.project.files(task_id).task for task_id in files.project.depends(files.task.id)]
    for emptied in ([], sources):  # their made-up rows may make the SQL fail
        with suppress(psycopg.Error, Fault), database.trial():
            for source in emptied:
                with suppress(psycopg.Error), database.transaction():
                    database.execute(f"DELETE FROM {quoted_table(source)}")
            for shift in ageing.shifts:
                with database.trial():
                    if _outlives_a_run(sandbox, files, table, ageing, shift):
                        return True
            return False
    return True


def _outlives_a_run(sandbox: Sandbox, files: TaskFiles, table: CatalogTable, ageing: _Ageing, shift: str) -> bool:
    """Age the rows, run the SQL, and return whether any aged value is left. Raises Fault where the run fails."""
    database = sandbox.database()
    clock = as_if_written({"now": _FAR_FUTURE} if ageing.kept_days else {}, files.task.where)
    scenario = Scenario("synthetic", clock, files.task.folder, "synthetic")
    run = start_scenario(sandbox, files, scenario, with_given=False, with_setup=False, ignored=frozenset(LEVELS))
    if not _values_of(database, table):
        fill_with_made_up_rows(database, files.project, table)
    usual = _values_of(database, table)
    refusing = [column for column in ageing.columns if not _age(database, table, column, shift)]
    if any(is_moment(column) and not column.is_generated for column in refusing) and _picks_what_to_delete(files.task):
        return True  # partitions or a CHECK have no room for the dates that would tell
    aged = _values_of(database, table) - usual
    for action in files.task.sql_actions:
        _, fault = run_action(run.context, action)
        if fault:
            raise fault
    left = _values_of(database, table)
    days = {(name, value) for name, value in usual if name in ageing.kept_days}
    return not (aged and aged.isdisjoint(left) and days <= left)


def _picks_what_to_delete(task: Task) -> bool:
    """Whether the task's SQL has a DELETE with a condition, and nothing that empties a table."""
    statements = [statement for script in task_scripts(task) for statement in script.statements]
    removals = [statement for statement in statements if statement.verb in ("delete", "truncate")]
    return bool(removals) and all("where" in statement.words for statement in removals)


def _age(database: Database, table: CatalogTable, column: CatalogColumn, shift: str) -> bool:
    """Give a column values such as another night might have left. Return whether the table has allowed that."""
    name = quoted(column.name)
    # A period may be a number or a text, such as 20260301 or '2026-03'.
    sign, first_letter = ("-", "0") if shift.startswith("-") else ("+", "z")
    values = []
    if is_moment(column):
        values = [f"{name} + interval '{shift}'"]
    elif is_number(column):
        values = [f"{name} {sign} 10007", f"{name} {sign} 1", f"{name} + 1"]
    elif is_text(column):
        values = [f"left('{first_letter}' || md5({name}), length({name}))"]
    for value in values:
        with suppress(psycopg.Error), database.transaction():
            database.execute(f"UPDATE {sql_name(table)} SET {name} = {value}")
            return True
    return False


def _values_of(database: Database, table: CatalogTable) -> set[tuple[str, str]]:
    """Return the table's distinct values, each with its column."""
    query = f"SELECT DISTINCT key, value FROM {sql_name(table)} whole, jsonb_each_text(to_jsonb(whole.*))"
    return set(database.execute(query))
