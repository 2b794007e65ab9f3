"""The runsql action."""

from contextlib import suppress

from pytest_haulwork.actions.context import ActionContext
from pytest_haulwork.core.findings import Fault
from pytest_haulwork.database.sql.scripts import Script, read_task_script
from pytest_haulwork.definitions.actions import RunSql, SqlAction, SqlFile
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.definitions.window import Window


def script_of(task: Task, action: SqlAction, file: SqlFile, window: Window | None = None) -> Script:
    """Return one of an action's files, with its placeholders filled. To only check it, give no `window`."""
    replacements = {"{{" + name + "}}": value for name, value in action.placeholders.items()}
    return read_task_script(file, task.id, replacements, window or Window.previous_day())


def scripts_of(task: Task, action: SqlAction) -> list[Script]:
    """Return all of an action's files for checking, with their placeholders filled as for yesterday."""
    return [script_of(task, action, file) for file in action.files]


def task_scripts(task: Task) -> list[Script]:
    """Return those of all the task's SQL actions that can be read. Its `definition` reports the others."""
    scripts = []
    for action in task.sql_actions:
        with suppress(Fault):
            scripts += scripts_of(task, action)
    return scripts


def run_runsql(context: ActionContext, action: RunSql) -> None:
    """Read all of the action's files, and then run them in order."""
    database = context.store.database()
    scripts = [script_of(context.task, action, file, context.settings.window) for file in action.files]
    for script in scripts:
        database.run(script.at_time(context.settings.now))
