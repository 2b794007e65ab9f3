"""Which tasks dapu runs for the item `dapu`, and whose rows count where only one side can bring them."""

from pytest_haulwork.actions.builtin import is_from_plugin
from pytest_haulwork.definitions.actions.base import Action
from pytest_haulwork.definitions.actions.imports import Excel
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.testfile import Scenario
from pytest_haulwork.scenarios.session import Session


def has_dapu_item(session: Session, files: TaskFiles) -> bool:
    return session.options.dapu and files.task.runner == "dapu"


def is_judged_by_dapu(session: Session, files: TaskFiles, scenario: Scenario) -> bool:
    """Whether the item `dapu` holds the scenario's `expect` and the contract to dapu's table, since we make none."""
    if not has_dapu_item(session, files) or scenario is not files.tests.usual:
        return False
    actions = files.task.actions
    has_workbook = any(isinstance(action, Excel) and has_its_workbook(action, scenario) for action in actions)
    return has_workbook or any(is_own_agent(session, files, action) for action in actions)


def is_own_agent(session: Session, files: TaskFiles, action: Action) -> bool:
    """Whether only an agent of the project's can run the action."""
    return action.do in files.project.agents.content and not is_from_plugin(session.plugins.action(action.do))


def workbook_name(excel: Excel) -> str:
    return str(excel.source.child("source").get("name", ""))


def has_its_workbook(excel: Excel, scenario: Scenario) -> bool:
    name = workbook_name(excel)
    return any(name.endswith(placed.name) or placed.name.endswith(f"/{name}") for placed in scenario.files)
