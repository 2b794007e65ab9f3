"""The report: its content as JSON values, and the HTML page that shows them with a picture of the tasks."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from graphlib import CycleError, TopologicalSorter
from itertools import accumulate
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from pytest_haulwork.checks.upgrade.bases import Review
from pytest_haulwork.core.findings import Finding, counted, short_path
from pytest_haulwork.core.textfiles import replace_file
from pytest_haulwork.reports.results import (
    Depends,
    ItemResult,
    RunFacts,
    tasks_by_rows,
    tasks_tested_on,
    unknown_tables,
)
from pytest_haulwork.scenarios.origins import TestedOn

_REPORT_FORMAT = 1  # keys are only ever added to it

Json = dict[str, Any]

_WORST_FIRST = ("failed", "xfailed", "skipped", "passed")
_AFTER_ACTIONS = (
    "definition",
    "ver",
    "upgrade",
    "dapu",
    "audit",
    "reconcile",
    "fuzz",
    "result",
    "record",
    "rerun",
    "faults",
)
_MAX_TOLERATED = 100
_NO_DETAILS: Json = {"file": "", "runner": "", "depends": [], "columns": []}

_SEEN_AT_A_GLANCE = 30  # boxes
_ORDER_OF_TOTALS = ("failed", "passed", "skipped", "deselected", "xfailed", "xpassed", "warnings", "error")
_NOUNS = {"warnings": "warning", "error": "error"}
_KIND_TITLES = {
    "failed": "failed",
    "real": "tested on real data",
    "examples": "tested on written examples",
    "made-up": "met only made-up data",
    "not-run": "not run on any row",
    "passed": "passed",
    "xfailed": "xfailed",
    "skipped": "skipped",
    "absent": "not in this run",
}

# In pixels.
_BOX_HEIGHT = 26
_ROW_HEIGHT = 38
_GAP = 56
_MARGIN = 8
_PADDING = 10
_CHARACTER = 7.4


def write_report(path: Path, report: Json) -> None:
    """Write JSON if the name ends in .json, and else a page."""
    if path.suffix.lower() == ".json":
        data = msgspec.json.format(msgspec.json.encode(report), indent=1) + b"\n"
    else:
        data = render_page(report).encode(errors="replace")
    path.parent.mkdir(parents=True, exist_ok=True)
    with replace_file(path) as file:
        file.write(data)


def build_report(
    run: RunFacts, results: list[ItemResult], reviews: Sequence[Review] = (), depends: Depends | None = None
) -> Json:
    """Return the report as JSON values, with the worst tasks first. `depends` also has tasks outside the run."""
    by_task: dict[str, list[ItemResult]] = {}
    for result in results:
        by_task.setdefault(result.task, []).append(result)
    tested = tasks_by_rows(results)
    tasks = [_task(task_id, own, tested.get(task_id)) for task_id, own in by_task.items()]
    tasks.sort(key=lambda task: (_WORST_FIRST.index(task["status"]), task["id"]))
    _add_dependents(tasks, depends or {})
    upgrades = [
        {"base": review.base, "verdict": review.verdict, "changes": msgspec.to_builtins(review.changes)}
        for review in reviews
    ]
    statuses: Counter[str] = Counter(result.outcome.status for result in results)
    return {
        "format": _REPORT_FORMAT,
        "run": {"verdict": run.verdict, **msgspec.to_builtins(run)},
        "items": {status: statuses[status] for status in _WORST_FIRST},
        "made_up_data_only": tasks_tested_on(tested, TestedOn.MADE_UP),
        "not_run": tasks_tested_on(tested, TestedOn.NOTHING),
        "real_data": tasks_tested_on(tested, TestedOn.REAL, TestedOn.EXAMPLES),
        "tolerated_count": sum(len(result.outcome.tolerated) for result in results),
        "table_unknown": unknown_tables(results),
        "faults": _number_faults(tasks),
        "audit": [_audit(task, item) for task in tasks for item in task["items"] if item["name"] == "audit"],
        "upgrade": upgrades,
        "tasks": tasks,
    }


def _task(task_id: str, results: list[ItemResult], tested_on: TestedOn | None) -> Json:
    details = next((result.details for result in results if result.details), _NO_DETAILS)
    failing = {result.scenario for result in results if result.outcome.status == "failed"}
    ordered = sorted(results, key=lambda result: (result.scenario not in failing, result.scenario, _item_order(result)))
    return {
        "id": task_id,
        "status": min((result.outcome.status for result in results), key=_WORST_FIRST.index),
        **details,
        "made_up_data_only": tested_on is TestedOn.MADE_UP,
        "examples_only": tested_on is TestedOn.EXAMPLES,
        "tested_on": TestedOn.REAL if tested_on is TestedOn.EXAMPLES else tested_on,
        "table_unknown": any(result.table_unknown for result in results),
        "items": [_item(result) for result in ordered],
    }


def _add_dependents(tasks: list[Json], depends: Depends) -> None:
    """Give each failed task those that depend on it. The ones behind another failure are listed there."""
    failed = {task["id"] for task in tasks if task["status"] == "failed"}
    dependents: dict[str, list[str]] = {}
    for task_id, all_needed in depends.items():
        for needed in all_needed:
            dependents.setdefault(needed, []).append(task_id)
    for task in tasks:
        reached: set[str] = set()
        pending = [task["id"]] if task["id"] in failed else []
        while pending:
            new = set(dependents.get(pending.pop(), ())) - reached
            reached |= new
            pending += new - failed
        task["dependents_at_risk"] = sorted(reached - {task["id"]})


def _item_order(result: ItemResult) -> tuple[int, int]:
    """Return a sort key that puts the actions in their order, and the other items after them."""
    name = result.outcome.name
    number = name.partition("-")[0]
    if number.isdecimal():
        return 0, int(number)
    return 1, (*_AFTER_ACTIONS, name).index(name)


def _item(result: ItemResult) -> Json:
    outcome = result.outcome
    return {
        "scenario": result.scenario,
        "name": outcome.name,
        "status": outcome.status,
        "reason": outcome.reason,
        "errors": list(map(_finding, outcome.errors)),
        "warnings": list(map(_finding, outcome.warnings)),
        "tolerated_count": len(outcome.tolerated),
        "tolerated": list(map(_finding, outcome.tolerated[:_MAX_TOLERATED])),
        "declared_count": len(outcome.declared),
        "declared": list(map(_finding, outcome.declared[:_MAX_TOLERATED])),
        "notes": outcome.notes,
        "request_count": outcome.requests,
        "requests": msgspec.to_builtins(outcome.log),
        "record_count": outcome.records,
        "row_count": outcome.rows,
        "sample_rows": outcome.sample,
    }


def _finding(finding: Finding) -> Json:
    return {
        "file": short_path(finding.where.file),
        "line": finding.where.line,
        "code": finding.code,
        "message": finding.message,
        "details": list(finding.details),
        "remedy": finding.remedy,
    }


def _number_faults(tasks: list[Json]) -> list[Json]:
    """Return each distinct finding once, errors first, with the items that have it.

    Each item's own copy of the finding gets the fault's number.
    """
    faults: dict[tuple[str | int, ...], Json] = {}
    listed = set()
    items = [(task["id"], item) for task in tasks for item in task["items"]]
    items.sort(key=lambda entry: entry[1]["name"] == "upgrade")  # last, since it repeats what scenarios have found
    for level, key in (("error", "errors"), ("warning", "warnings")):
        for index, (task_id, item) in enumerate(items):
            for finding in item[key]:
                if finding["message"].endswith(":") and finding is not item[key][-1]:  # it only leads to the next
                    finding["fault"] = None
                    continue
                identity = (finding["file"], finding["line"], finding["message"], *finding["details"])
                if item["name"] == "upgrade":  # its copy of a fault has one more line
                    shorter = (identity[:line] + identity[line + 1 :] for line in range(3, len(identity)))
                    identity = next(filter(faults.__contains__, shorter), identity)
                if identity not in faults:
                    faults[identity] = {"number": len(faults) + 1, "level": level, **finding, "items": []}
                fault = faults[identity]
                finding["fault"] = fault["number"]
                if (identity, index) not in listed:
                    listed.add((identity, index))
                    fault["items"].append({"task": task_id, "scenario": item["scenario"], "name": item["name"]})
    return list(faults.values())


def _audit(task: Json, item: Json) -> Json:
    findings = [*item["errors"], *item["warnings"]]
    return {
        "task": task["id"],
        "status": item["status"],
        "reason": item["reason"],
        "row_count": item["row_count"],
        "faults": list(dict.fromkeys(finding["fault"] for finding in findings if finding["fault"])),
    }


def render_page(report: dict[str, Any]) -> str:
    """Return the HTML for what `build_report` has returned."""
    from jinja2 import Environment

    source = Path(__file__).with_name("page.html").read_text("utf-8")
    template = Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True).from_string(source)
    tasks = {task["id"]: task for task in report["tasks"]}
    needs = {task_id: task["depends"] for task_id, task in tasks.items()}
    graph = _draw_graph(needs)
    drawn = {box.id for box in graph.boxes}
    at_risk = {task_id for task in tasks.values() for task_id in task["dependents_at_risk"]}
    troubled = at_risk | {task_id for task_id, task in tasks.items() if task["status"] == "failed"}
    kinds = dict.fromkeys(sorted(drawn | at_risk), "absent") | {task_id: _kind(task) for task_id, task in tasks.items()}
    is_large = len(drawn) > _SEEN_AT_A_GLANCE
    needs_in_trouble = {name: list(filter(troubled.__contains__, needs[name])) for name in needs if name in troubled}
    return template.render(
        report=report,
        run=report["run"],
        totals=_totals(report["run"]["totals"]),
        tasks=tasks,
        kinds=kinds,
        kind_titles=_KIND_TITLES,
        at_risk=at_risk,
        troubled=troubled,
        graph=graph,
        graph_of_failures=_draw_graph(needs_in_trouble) if is_large and at_risk else None,
        is_large=is_large,
        counted=counted,
    )


def _kind(task: Json) -> str:
    """Return the list that a task is in, which is also its colour. In a run without scenarios it is its status."""
    if task["status"] == "failed" or task["tested_on"] is None:
        return str(task["status"])
    return "examples" if task["examples_only"] else str(task["tested_on"]).replace(" ", "-")


def _totals(totals: dict[str, int]) -> dict[str, str]:
    """Return pytest's totals in pytest's words and order."""
    texts = {}
    for name in dict.fromkeys([*_ORDER_OF_TOTALS, *totals]):
        if count := totals.get(name):
            texts[name] = counted(count, _NOUNS[name]) if name in _NOUNS else f"{count:,} {name}"
    return texts


class _Box(Struct, frozen=True):
    """A task in the picture."""

    id: str
    x: float
    y: float
    width: float
    height: float = _BOX_HEIGHT


class _Graph(Struct, frozen=True):
    """The laid-out picture of tasks and dependencies. Sizes are in pixels."""

    boxes: list[_Box]
    arrows: list[dict[str, str]]  # the task at the `start`, the one at the `end`, and an SVG `path`
    width: float
    height: float


def _draw_graph(needs: Depends) -> _Graph:
    """Lay the tasks out, each to the right of those that it needs.

    Each group of connected tasks gets a band of rows, in the order of `needs`. A task that is connected to none
    is left out.
    """
    columns = _columns({name: needed for name, needed in needs.items() if needed})
    widths = [0] * len(set(columns.values()))
    for name, column in columns.items():
        widths[column] = max(widths[column], round(len(name) * _CHARACTER) + 2 * _PADDING)
    lefts = list(accumulate((width + _GAP for width in widths), initial=_MARGIN))
    boxes = {}
    top = 0
    for group in _connected_groups(needs):
        filled: Counter[int] = Counter()
        for name in group:
            column = columns[name]
            y = (top + filled[column]) * _ROW_HEIGHT + _MARGIN
            boxes[name] = _Box(name, x=lefts[column], y=y, width=widths[column])
            filled[column] += 1
        top += max(filled.values())
    arrows = []
    for name, all_needed in needs.items():
        for needed in all_needed:
            arrows.append({"start": needed, "end": name, "path": _arrow_path(boxes[needed], boxes[name])})
    return _Graph(list(boxes.values()), arrows, width=lefts[-1] - _GAP / 2, height=top * _ROW_HEIGHT + _MARGIN)


def _columns(needs: Depends) -> dict[str, int]:
    """Return each task's column in the picture. A cycle is cut at one of its arrows."""
    acyclic = {name: list(needed) for name, needed in needs.items()}
    while True:
        try:
            order = list(TopologicalSorter(acyclic).static_order())
            break
        except CycleError as error:
            needed, needing, *_ = error.args[1]
            acyclic[needing].remove(needed)
    columns: dict[str, int] = {}
    for name in order:
        columns[name] = 1 + max((columns[needed] for needed in acyclic.get(name, [])), default=-1)
    return columns


def _connected_groups(needs: Depends) -> list[list[str]]:
    neighbours = defaultdict(list)
    for name, all_needed in needs.items():
        for needed in all_needed:
            neighbours[name].append(needed)
            neighbours[needed].append(name)
    groups = []
    seen = set()
    for start in needs:
        if start in seen or start not in neighbours:
            continue
        group = [start]
        seen.add(start)
        for name in group:
            unseen = [other for other in dict.fromkeys(neighbours[name]) if other not in seen]
            seen.update(unseen)
            group += unseen
        groups.append(group)
    return groups


def _arrow_path(start: _Box, end: _Box) -> str:
    """Return an SVG path that changes its row only between columns, and passes a column above its target's row."""
    x = start.x + start.width
    y = start.y + start.height / 2
    target_y = end.y + end.height / 2
    if end.x - x == _GAP:
        return f"M{x:.0f} {y:.0f}{_curve(x, y, end.x, target_y)}"
    lane = end.y - (_ROW_HEIGHT - _BOX_HEIGHT) / 2
    lane_end = end.x - _GAP / 2
    return f"M{x:.0f} {y:.0f}{_curve(x, y, x + _GAP / 2, lane)}H{lane_end:.0f}{_curve(lane_end, lane, end.x, target_y)}"


def _curve(x: float, y: float, end_x: float, end_y: float) -> str:
    middle = (x + end_x) / 2
    return f"C{middle:.0f} {y:.0f} {middle:.0f} {end_y:.0f} {end_x:.0f} {end_y:.0f}"
