"""The runsql action."""

from pytest_haulwork.actions.context import ActionContext
from pytest_haulwork.definitions.actions.runsql import RunSql
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.sql.scripts import Script, read_task_script


def scripts_of(task: Task, action: RunSql) -> list[Script]:
    lists = {f"{{{{{key}}}}}": ", ".join(action.source.get(key) or []) for key in ("key_columns", "data_columns")}
    return [read_task_script(file, task.id, lists) for file in action.files]


def run_runsql(context: ActionContext, action: RunSql) -> None:
    database = context.store.database()
    for script in scripts_of(context.task, action):
        database.run(script)
