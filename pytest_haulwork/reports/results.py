"""The values that reports are made from: each item's result, how the tasks relate, and the facts of the whole run."""

from collections import Counter
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from pytest_haulwork.actions.outcome import Outcome
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Finding, Position, short_path
from pytest_haulwork.definitions.analysis.secrets import secrets_of
from pytest_haulwork.definitions.project import Project, TaskFiles
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.scenarios.origins import TestedOn

if TYPE_CHECKING:
    from pytest_haulwork.scenarios.session import Session

Depends = dict[str, list[str]]  # what each task depends on
_VERDICTS = {0: "passed", 1: "failed", 2: "interrupted", 3: "crashed", 4: "could not start", 5: "no test ran"}


class ItemResult(Struct, omit_defaults=True):
    """One item's outcome, with what the summary and the report say about it."""

    task: str
    scenario: str  # empty for `definition`, `ver` and `fuzz`
    outcome: Outcome
    routes: str = ""  # the project's folder, which is filled in when the run ends
    table_unknown: bool = False
    server_version: str = ""  # of the PostgreSQL that the tests have used so far
    details: dict[str, Any] = {}  # what the report shows of the task's definition

    def to_json(self) -> str:
        """Return the result as the JSON text in which it travels from xdist's workers."""
        return msgspec.json.encode(self).decode()

    @staticmethod
    def from_json(text: str) -> "ItemResult":
        return msgspec.json.decode(text, type=ItemResult)


def item_result(
    session: "Session", task_id: str, files: TaskFiles | None, scenario: str, outcome: Outcome
) -> ItemResult:
    """Return an item's result. What only the report shows is left out unless the run writes one."""
    result = ItemResult(task_id, scenario, outcome, server_version=session.postgres.version)
    if not session.options.keeps_samples:
        result.outcome = replace(outcome, log=[], last_requests=[], declared=[])
    elif files:
        result.details = _details_of(files.task)
    if files and scenario and not outcome.blocked_by:
        result.table_unknown = bool(files.task.loads) and not session.knows_table(files)
    return result


def tasks_by_rows(results: list[ItemResult]) -> dict[str, TestedOn]:
    """Return the best kind of rows that each task was tested on.

    It is empty for a run without scenarios, such as an audit, in which no task was meant to get rows.
    """
    if not any(result.scenario for result in results):
        return {}
    origins: dict[str, set[str]] = {}
    for result in results:
        origins.setdefault(result.task, set()).add(result.outcome.tested_on)
    tested = {}
    for task_id in sorted(origins):
        tested[task_id] = next((kind for kind in TestedOn if kind in origins[task_id]), TestedOn.NOTHING)
    return tested


def tasks_tested_on(tested: dict[str, TestedOn], *kinds: TestedOn) -> list[str]:
    return [task_id for task_id, best in tested.items() if best in kinds]


def unknown_tables(results: list[ItemResult]) -> list[str]:
    """Return the ids of the tasks that load a table which no SQL describes."""
    return sorted({result.task for result in results if result.table_unknown})


def _details_of(task: Task) -> dict[str, Any]:
    secrets = secrets_of(task)
    columns = [
        {
            "column": column.name,
            "origin": f"extract {load.extract}" if column.origin == "extract" else column.origin,
            "data": "" if column.data is None else secrets.mask(jsontext.as_text(column.data)),
            "type": column.type.name,
            "is_key": column.name in load.keys,
        }
        for load in task.loads
        for column in load.columns
    ]
    file = short_path(task.source.file)
    return {"file": file, "runner": task.runner, "depends": list(task.depends), "columns": columns}


class OtherFailure(Struct, frozen=True):
    """A Python test that has failed, or a file that could not be collected."""

    name: str
    text: str


class RunFacts(Struct, kw_only=True):
    """What pytest says of the run as a whole, so that no report looks greener or more complete than the run was."""

    exit_status: int | None = None  # None until the run has ended
    time: str = field(default_factory=lambda: f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}")
    commit: str = ""
    paths: list[str] = []
    totals: dict[str, int] = {}  # as in pytest's last line
    incomplete: list[str] = []  # why some items have no verdict
    other_failures: list[OtherFailure] = []

    @property
    def verdict(self) -> str:
        if self.exit_status is None:
            return "did not finish"
        return _VERDICTS.get(self.exit_status, "failed")


def relate_tasks(results: list[ItemResult], *, with_dependencies: bool) -> Depends:
    """Correct the results' verdicts and names in place. If asked, return the dependencies in projects that fail."""
    _excuse_dependents(results)
    failing = {result.routes for result in results if result.outcome.status == "failed"} - {""}
    projects = {}
    for routes in failing if with_dependencies else ():
        project = Project(Path(routes))  # it also has the tasks outside this run
        projects[routes] = {task_id: project.depends(task_id) for task_id in project.active_task_ids}
    return _name_tasks_apart(results, projects)


def _excuse_dependents(results: list[ItemResult]) -> None:
    """Count an item as skipped if it fails only with faults that the tasks which have them report too.

    One process does that as it goes. Each of xdist's workers lets its first such item fail.
    """
    failed = [result for result in results if result.outcome.status == "failed"]
    owners: dict[tuple[Position, str], str] = {}
    for result in failed:
        for finding in result.outcome.errors:
            if _is_own_fault(result, finding):
                owners[finding.where, finding.message] = result.task
    for result in failed:
        causes = [finding for finding in result.outcome.errors if not finding.message.endswith(":")]
        tasks = [owners.get((cause.where, cause.message), result.task) for cause in causes]
        if causes and result.task not in tasks and not any(_is_own_fault(result, cause) for cause in causes):
            result.outcome.skip(f"the same fault fails {tasks[-1]}: {causes[-1].where}")


def _is_own_fault(result: ItemResult, finding: Finding) -> bool:
    """Whether a fault comes from the task's own data, or lies in its own folder."""
    folder = Path(result.routes, *result.task.split("."))
    return not finding.structural or Path(finding.where.file).is_relative_to(folder)


def _name_tasks_apart(results: list[ItemResult], projects: dict[str, Depends]) -> Depends:
    """Add its project's folder to each task id that several projects have, and return `projects` under those names."""
    tasks = {(result.routes, result.task) for result in results}
    tasks |= {(routes, task_id) for routes, depends in projects.items() for task_id in depends}
    counts = Counter(task_id for _, task_id in tasks)

    def names(routes: str, task_ids: list[str]) -> list[str]:
        return [f"{task_id} ({short_path(routes)})" if counts[task_id] > 1 else task_id for task_id in task_ids]

    for result in results:
        (result.task,) = names(result.routes, [result.task])
        if result.details:
            result.details["depends"] = names(result.routes, result.details["depends"])
    renamed = {}
    for routes, depends in projects.items():
        for task_id, needed in depends.items():
            renamed[names(routes, [task_id])[0]] = names(routes, needed)
    return renamed
