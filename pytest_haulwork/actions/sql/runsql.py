"""The runsql action."""

from pytest_haulwork.actions.context import ActionContext
from pytest_haulwork.definitions.actions.base import SqlFile
from pytest_haulwork.definitions.actions.runsql import RunSql, SqlAction
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.sql.scripts import Script, read_task_script


def script_of(task: Task, action: SqlAction, file: SqlFile) -> Script:
    """One of an action's files, with its placeholders filled."""
    replacements = {"{{" + name + "}}": value for name, value in action.placeholders.items()}
    return read_task_script(file, task.id, replacements)


def scripts_of(task: Task, action: SqlAction) -> list[Script]:
    return [script_of(task, action, file) for file in action.files]


def run_runsql(context: ActionContext, action: RunSql) -> None:
    database = context.store.database()
    for script in scripts_of(context.task, action):
        database.run(script)
