"""Turning the arguments of `haulwork_run` into a task and a scenario."""

from collections.abc import Mapping, Sequence
from datetime import date
from typing import Any

from pytest_haulwork.core.findings import Fault, Position, suggest
from pytest_haulwork.definitions.project import Project, TaskFiles
from pytest_haulwork.definitions.testfiles.testfile import Scenario
from pytest_haulwork.definitions.yamlfile import Map, as_if_written, empty_map
from pytest_haulwork.rules.scenarios import check_stage
from pytest_haulwork.scenarios.session import Session

_NAME = "haulwork_run"
_EXAMPLES = {
    "given": '["shop.raw.orders", "shop.raw.rates::happy"]',
    "env": '{"TOKEN": "abc"}',
    "window": '("2026-07-08", "2026-07-09") or {"last": "7 days"}',
    "now": '"2026-07-09T08:00:00Z" or a datetime',
}


def task_named(project: Project, task_id: object, where: Position) -> TaskFiles:
    """Return the files of the task with this id. Raises Fault."""
    if isinstance(task_id, str) and project.has_task(task_id):
        return project.files(task_id)
    known = project.task_ids if project.routes.is_dir() else []
    remedy = suggest(str(task_id), known, "give `task_id` as route.schema.table")
    if "::" in str(task_id):
        remedy = "name the scenario with `scenario=`"
    raise Fault(where, f"{project.routes} has no task `{task_id}`", remedy)


def scenario_from(
    session: Session, files: TaskFiles, name: object, arguments: Mapping[str, Any], where: Position
) -> Scenario:
    """Return the named scenario without its `expect`, and with the arguments that are not None. Raises Fault."""
    listed = {key: _as_in_a_file(key, value, where) for key, value in arguments.items() if value is not None}
    stated: Map = as_if_written(listed, where)
    own = Scenario(_NAME, stated, files.task.folder)
    if findings := list(check_stage(files, own)):
        raise Fault.of(findings)
    if name is None:
        return own
    scenarios = {scenario.name: scenario for scenario in files.tests.offline}
    if not (isinstance(name, str) and name in scenarios):
        remedy = "record one with --haulwork-record" if name == "recorded" else suggest(str(name), scenarios)
        raise Fault(where, f"{files.task.id} has no scenario `{name}`", remedy)
    named = scenarios[name]
    source = empty_map(named.source.at())
    source.lines = named.source.lines
    source.update(named.source | stated)
    source["env"] = as_if_written(named.env | own.env, where)
    # Of `expect`, only this matters to the run: a load may then get no record.
    source["expect"] = as_if_written({"row_count": 0} if session.expects_no_rows(named) else {}, where)
    return Scenario(_NAME, source, named.folder, named.kind)


def _as_in_a_file(key: str, value: object, where: Position) -> Any:
    """Return an argument as a test file would hold it. Raises Fault if it has another form."""
    match key, value:
        case "given", str():
            return value
        case "given", Sequence() as names if all(isinstance(name, str) for name in names):
            return list(names)
        case "env", Mapping() as variables if all(isinstance(name, str) for name in variables):
            if not any(item is None or isinstance(item, Mapping | list) for item in variables.values()):
                return dict(variables)
        case "window", [str() | date() as start, str() | date() as end]:
            return {"start": str(start), "end": str(end)}
        case "window", Mapping() as parts if parts.keys() <= {"start", "end", "last"}:
            return {name: str(part) for name, part in parts.items()}
        case "now", str() | date():
            return str(value)
    raise Fault(where, f"`{key}` does not have the right form", f"write it as {key}={_EXAMPLES[key]}")
