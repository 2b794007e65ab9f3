"""The layout of the report's picture of tasks and their dependencies."""

from collections import Counter
from graphlib import CycleError, TopologicalSorter
from typing import Any

from msgspec import Struct

Needs = dict[str, list[str]]  # what each task depends on

# In pixels.
_BOX_HEIGHT = 26
_ROW_HEIGHT = 34
_GAP = 56
_MARGIN = 2
_PADDING = 10
_CHARACTER = 7.4


class Box(Struct, frozen=True):
    """A task in the picture."""

    id: str
    status: str
    x: float
    y: float
    width: float
    height: float = _BOX_HEIGHT


class Graph(Struct, frozen=True):
    """The picture. Each arrow is an SVG path."""

    boxes: list[Box]
    arrows: list[str]
    alone: list[dict[str, Any]]  # the tasks that are connected to none
    width: float
    height: float


def draw_graph(tasks: list[dict[str, Any]]) -> Graph:
    """Each group of connected tasks gets a band of rows, with every task to the right of those that it needs."""
    status = {task["id"]: task["status"] for task in tasks}
    needs = {task["id"]: task["depends"] for task in tasks if task["depends"]}
    columns = _columns(needs)
    widths = _widths(columns)
    lefts = [_MARGIN]
    for width in widths:
        lefts.append(lefts[-1] + width + _GAP)
    boxes = {}
    top = 0
    for group in _groups(needs, list(status)):
        filled: Counter[int] = Counter()
        for name in group:
            column = columns[name]
            y = (top + filled[column]) * _ROW_HEIGHT + _MARGIN
            boxes[name] = Box(name, status.get(name, "absent"), x=lefts[column], y=y, width=widths[column])
            filled[column] += 1
        top += max(filled.values())
    return Graph(
        boxes=list(boxes.values()),
        arrows=[_arrow(boxes[needed], boxes[name]) for name in needs for needed in needs[name]],
        alone=[task for task in tasks if task["id"] not in boxes],
        width=lefts[-1] - _GAP + 2 * _MARGIN,
        height=top * _ROW_HEIGHT,
    )


def _columns(needs: Needs) -> dict[str, int]:
    """A cycle is cut at one of its arrows."""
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


def _widths(columns: dict[str, int]) -> list[int]:
    longest: dict[int, int] = {}
    for name, column in columns.items():
        longest[column] = max(longest.get(column, 0), len(name))
    return [round(longest[column] * _CHARACTER) + 2 * _PADDING for column in sorted(longest)]


def _groups(needs: Needs, worst_first: list[str]) -> list[list[str]]:
    neighbours: dict[str, list[str]] = {}
    for name, all_needed in needs.items():
        for needed in all_needed:
            neighbours.setdefault(name, []).append(needed)
            neighbours.setdefault(needed, []).append(name)
    groups = []
    seen = set()
    for start in worst_first:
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


def _arrow(start: Box, end: Box) -> str:
    start_x = start.x + start.width
    start_y = start.y + start.height / 2
    end_y = end.y + end.height / 2
    bend = _GAP / 2
    curve = f"{start_x + bend:.0f} {start_y:.0f} {end.x - bend:.0f} {end_y:.0f} {end.x:.0f} {end_y:.0f}"
    return f"M{start_x:.0f} {start_y:.0f}C{curve}"
