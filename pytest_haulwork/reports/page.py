"""The report as one self-contained HTML page."""

from importlib.resources import files
from typing import Any

from jinja2 import Environment

from pytest_haulwork.core.findings import counted
from pytest_haulwork.reports.graph import draw_graph

_SEEN_AT_A_GLANCE = 30  # boxes
_ORDER_OF_TOTALS = ("failed", "passed", "skipped", "deselected", "xfailed", "xpassed", "warnings", "error")
_NOUNS = {"warnings": "warning", "error": "error"}


def render_page(report: dict[str, Any]) -> str:
    """The page for what `build_report` gave."""
    source = files(__package__).joinpath("page.html").read_text("utf-8")
    template = Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True).from_string(source)
    tasks = {task["id"]: task for task in report["tasks"]}
    needs = {task_id: task["depends"] for task_id, task in tasks.items()}
    graph = draw_graph(needs)
    drawn = {box.id for box in graph.boxes}
    at_risk = {task_id for task in tasks.values() for task_id in task["dependents_at_risk"]}
    troubled = at_risk | {task_id for task_id, task in tasks.items() if task["status"] == "failed"}
    is_large = len(drawn) > _SEEN_AT_A_GLANCE
    return template.render(
        report=report,
        run=report["run"],
        totals=_totals(report["run"]["totals"]),
        tasks=tasks,
        at_risk=at_risk,
        troubled=troubled,
        graph=graph,
        graph_of_failures=draw_graph(_among(needs, troubled)) if is_large and at_risk else None,
        is_large=is_large,
        alone=[task_id for task_id in tasks if task_id not in drawn],
        counted=counted,
    )


def _among(needs: dict[str, list[str]], task_ids: set[str]) -> dict[str, list[str]]:
    kept = {}
    for task_id, needed in needs.items():
        if task_id in task_ids:
            kept[task_id] = [other for other in needed if other in task_ids]
    return kept


def _totals(totals: dict[str, int]) -> dict[str, str]:
    """Each of pytest's totals in its words, and in its order."""
    texts = {}
    for name in dict.fromkeys([*_ORDER_OF_TOTALS, *totals]):
        if count := totals.get(name):
            texts[name] = counted(count, _NOUNS[name]) if name in _NOUNS else f"{count:,} {name}"
    return texts
