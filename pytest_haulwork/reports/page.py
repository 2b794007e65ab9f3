"""The report as one self-contained HTML page."""

from graphlib import CycleError, TopologicalSorter
from importlib.resources import files
from typing import Any

from jinja2 import Environment

_BOX_HEIGHT, _ROW_HEIGHT, _GAP, _CHARACTER = 26, 34, 56, 7.4


def render_page(report: dict[str, Any]) -> str:
    source = files(__package__).joinpath("page.html").read_text("utf-8")
    environment = Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(source).render(report=report, graph=_graph(report["tasks"]))


def _graph(tasks: list[dict[str, Any]]) -> dict[str, Any]:
    """Each group of connected tasks gets a band of rows, with every task to the right of those that it needs."""
    status = {task["id"]: task["status"] for task in tasks}
    needs = {task["id"]: task["depends"] for task in tasks if task["depends"]}
    column = _columns(needs)
    widths: dict[int, float] = {}
    for name, place in column.items():
        widths[place] = max(widths.get(place, 0), len(name) * _CHARACTER + 20)
    lefts, left = {}, 2.0
    for place in sorted(widths):
        lefts[place], left = left, left + widths[place] + _GAP
    boxes, top = {}, 0
    for group in _groups(needs, list(status)):
        filled: dict[int, int] = {}
        for name in group:
            row = filled[column[name]] = filled.get(column[name], -1) + 1
            frame = {"x": lefts[column[name]], "y": (top + row) * _ROW_HEIGHT + 2, "width": widths[column[name]]}
            boxes[name] = {"id": name, "status": status.get(name, "absent"), **frame}
        top += max(filled.values()) + 1
    return {
        "boxes": list(boxes.values()),
        "arrows": [_arrow(boxes[needed], boxes[name]) for name, all_needed in needs.items() for needed in all_needed],
        "alone": [task for task in tasks if task["id"] not in boxes],
        "width": left - _GAP + 4,
        "height": top * _ROW_HEIGHT,
        "box_height": _BOX_HEIGHT,
    }


def _columns(needs: dict[str, list[str]]) -> dict[str, int]:
    acyclic = {name: list(needed) for name, needed in needs.items()}
    while True:
        try:
            order = list(TopologicalSorter(acyclic).static_order())
            break
        except CycleError as cycle:
            acyclic[cycle.args[1][1]].remove(cycle.args[1][0])
    column: dict[str, int] = {}
    for name in order:
        column[name] = 1 + max((column[needed] for needed in acyclic.get(name, [])), default=-1)
    return column


def _groups(needs: dict[str, list[str]], worst_first: list[str]) -> list[list[str]]:
    neighbours: dict[str, list[str]] = {}
    for name, all_needed in needs.items():
        for needed in all_needed:
            neighbours.setdefault(name, []).append(needed)
            neighbours.setdefault(needed, []).append(name)
    groups, seen = [], set()
    for start in worst_first:
        if start in neighbours and start not in seen:
            group = [start]
            seen.add(start)
            for name in group:
                fresh = [other for other in dict.fromkeys(neighbours[name]) if other not in seen]
                seen.update(fresh)
                group += fresh
            groups.append(group)
    return groups


def _arrow(start: dict[str, Any], end: dict[str, Any]) -> str:
    x1, y1 = start["x"] + start["width"], start["y"] + _BOX_HEIGHT / 2
    x2, y2 = end["x"], end["y"] + _BOX_HEIGHT / 2
    return f"M{x1:.0f} {y1:.0f}C{x1 + _GAP / 2:.0f} {y1:.0f} {x2 - _GAP / 2:.0f} {y2:.0f} {x2:.0f} {y2:.0f}"
