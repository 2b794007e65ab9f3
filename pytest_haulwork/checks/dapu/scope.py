"""Which tasks get the item `dapu`, and which of them only dapu can run."""

import os
from pathlib import Path

from pytest_haulwork.actions.plugins import is_from_plugin
from pytest_haulwork.definitions.actions import Excel
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.testfiles.testfile import Scenario
from pytest_haulwork.scenarios.session import Session


def has_dapu_item(session: Session, files: TaskFiles) -> bool:
    return session.options.dapu and files.task.is_under_dapu


def is_judged_by_dapu(session: Session, files: TaskFiles, scenario: Scenario) -> bool:
    """Whether the item `dapu` holds the scenario's `expect` and the contract to dapu's table, since we make none."""
    if not has_dapu_item(session, files) or scenario is not files.tests.usual:
        return False
    actions = files.task.actions
    has_workbook = any(isinstance(action, Excel) and given_workbook(action, scenario) for action in actions)
    agents = [action.do for action in actions if action.do in files.project.agents.content]
    return has_workbook or any(not is_from_plugin(session.plugins.action(name)) for name in agents)


def workbook_name(excel: Excel) -> str:
    return str(excel.source.child("source").get("name", ""))


def given_workbook(excel: Excel, scenario: Scenario) -> Path | None:
    """Return the file in the scenario's `files` that stands for the action's workbook."""
    name = os.path.basename(workbook_name(excel))
    return next((placed.content for placed in scenario.files if os.path.basename(placed.name) == name), None)
