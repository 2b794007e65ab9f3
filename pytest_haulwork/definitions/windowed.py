"""Whether a task loads only a window of time."""

from pytest_haulwork.definitions.task import Task
from pytest_haulwork.definitions.templates import template
from pytest_haulwork.definitions.window import WINDOW_NAMES


def uses_window(task: Task) -> bool:
    for fetch in task.fetches:
        for setting in fetch.settings:
            templates = (template(text, setting.any_case, setting.jinja) for _, text, _ in setting.texts())
            if any(parsed.names.intersection(WINDOW_NAMES) for parsed in templates):
                return True
    return False
