"""The table of a `shadow` with `status: old`. Production keeps it, but no ver/ file and no run makes it here."""

import re
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache

from pytest_haulwork.actions.sql.runsql import script_of
from pytest_haulwork.core.findings import Fault
from pytest_haulwork.database.sql.database import Database
from pytest_haulwork.database.sql.nameindex import NameIndex
from pytest_haulwork.database.sql.names import quoted_table
from pytest_haulwork.database.sql.scripts import Script, read_task_script
from pytest_haulwork.definitions.actions import Shadow, SqlFile
from pytest_haulwork.definitions.project import Project, TaskFiles
from pytest_haulwork.definitions.task import Task


def create_old_tables(database: Database, files: TaskFiles, setup: Iterable[SqlFile]) -> None:
    """Create, without rows, the old shadows' tables that the scenario's SQL names and does not create."""
    project = files.project
    old = _old_shadows(project)
    if not old:
        return
    needed = _tables_needed(files.task, setup)
    named = [task.id for task in old.values() if task.table.lower() in needed]
    for task_id in project.with_dependencies(named):
        if task_id in old:
            with suppress(Fault):  # whoever reads the table then says that it is missing
                database.run(_create_table_script(old[task_id]))


@lru_cache(maxsize=4)
def _old_shadows(project: Project) -> dict[str, Task]:
    """Return, by id, the old shadows whose table no other route loads."""
    old = {}
    for task_id in project.built_task_ids:
        task = project.files(task_id).task
        if task.is_active or not task.makes_table:
            continue
        loaders = project.tasks_by_table[task.schema, task.table]
        if not any(project.files(loader).task.is_active for loader in loaders):
            old[task_id] = task
    return old


def _tables_needed(task: Task, setup: Iterable[SqlFile]) -> set[str]:
    """Return all words of the SQL, apart from the names of the tables and views that it creates."""
    scripts = []
    for file in (*setup, *task.sql_files):
        with suppress(Fault):
            scripts.append(read_task_script(file, task.id))
    words = {word for script in scripts for word in re.findall(r"\w+", script.text.lower())}
    return words - {name.lower() for _, name in NameIndex(scripts).created_tables()}


def _create_table_script(task: Task) -> Script:
    shadow = next(action for action in reversed(task.actions) if isinstance(action, Shadow))
    query = script_of(task, shadow, shadow.query).text if shadow.query else ""
    return Script.at(shadow.where, f"CREATE TABLE IF NOT EXISTS {quoted_table(task)} AS (\n{query}\n) WITH NO DATA")
