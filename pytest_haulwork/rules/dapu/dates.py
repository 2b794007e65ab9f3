"""An unquoted date stays text here, but dapu's YAML reader makes it a Python object."""

from collections.abc import Iterator

import yaml

from pytest_haulwork.core.findings import Finding
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.definitions.yamlfile import Surprise
from pytest_haulwork.rules.codes import rule
from pytest_haulwork.rules.dapu.wording import STOPS_WORKER


def check_dates(files: TaskFiles) -> Iterator[Finding]:
    for date in filter(_is_date, files.definition.surprises):
        if _as_python_spells_it(date) is None:
            yield _finding(date, "fail to read the file")
        elif date.path[0] == "actions":
            yield _finding(date, STOPS_WORKER)
    for date in filter(_is_date, files.route.surprises):
        if effect := _effect_in_route(files.task, date):
            yield _finding(date, effect)


def _is_date(surprise: Surprise) -> bool:
    return surprise.is_date and bool(surprise.path)


def _as_python_spells_it(date: Surprise) -> str | None:
    """None for what only looks like a date, such as 2026-02-30."""
    try:
        return str(yaml.safe_load(date.written))
    except ValueError:
        return None


def _effect_in_route(task: Task, date: Surprise) -> str | None:
    spelled = _as_python_spells_it(date)
    if spelled is None:
        return "fail to read the file"
    requests = [fetch.request for fetch in task.fetches if fetch.request.api == date.path[0]]
    match date.path:
        case ("name" | "type" | "alias",):
            return "fail to register the route"
        case (_, "headers", _) if requests:
            return "fail on the header"
        case (_, "params" | "body" as key, *_) if spelled != date.written:
            is_sent = any(key not in request.source for request in requests)
            return f"send it as {spelled}" if is_sent else None
    return None


def _finding(date: Surprise, effect: str) -> Finding:
    subject = "this unquoted value" if "auth" in date.path else date.written
    message = f"{subject} is a date to YAML, and dapu would {effect}"
    return rule("dapu-date", date.where, message, "put quotes around it")
