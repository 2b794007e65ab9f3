"""The item `ver`: DDL that no action would reach."""

from contextlib import closing

from pytest_haulwork.actions.outcome import Outcome
from pytest_haulwork.definitions.actions.jsonload import JsonLoad
from pytest_haulwork.definitions.actions.runsql import RunSql
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.scenarios.runner import ScenarioRun
from pytest_haulwork.scenarios.sandbox import Sandbox
from pytest_haulwork.scenarios.session import Session


def needs_ver(session: Session, files: TaskFiles) -> bool:
    actions = files.task.actions
    uses_table = any(isinstance(action, JsonLoad | RunSql) for action in actions)
    all_run = all(session.plugins.action(action.do) for action in actions)
    return bool(files.versions) and not (uses_table and all_run)


def run_ver(sandbox: Sandbox, files: TaskFiles) -> Outcome:
    with closing(ScenarioRun(sandbox, files, files.tests.synthetic)) as run:
        return run.check("ver", run.store.database)
