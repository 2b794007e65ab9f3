"""The layout of the report's picture of tasks and their dependencies."""

from collections import Counter
from graphlib import CycleError, TopologicalSorter

from msgspec import Struct

Needs = dict[str, list[str]]  # what each task depends on

# In pixels.
_BOX_HEIGHT = 26
_ROW_HEIGHT = 38
_GAP = 56
_MARGIN = 8
_PADDING = 10
_CHARACTER = 7.4


class Box(Struct, frozen=True):
    """A task in the picture."""

    id: str
    x: float
    y: float
    width: float
    height: float = _BOX_HEIGHT


class Arrow(Struct, frozen=True):
    """Leads from a task to one that depends on it."""

    start: str
    end: str
    path: str  # in SVG's notation


class Graph(Struct, frozen=True):
    boxes: list[Box]
    arrows: list[Arrow]
    width: float
    height: float


def draw_graph(needs: Needs) -> Graph:
    """Each group of connected tasks gets a band of rows, with every task to the right of those that it needs.

    The groups come in the order of `needs`. A task that is connected to none is left out.
    """
    groups = _groups(needs)
    columns = _columns({name: needed for name, needed in needs.items() if needed})
    widths = _widths(columns)
    lefts = [_MARGIN]
    for width in widths:
        lefts.append(lefts[-1] + width + _GAP)
    boxes = {}
    top = 0
    for group in groups:
        filled: Counter[int] = Counter()
        for name in group:
            column = columns[name]
            y = (top + filled[column]) * _ROW_HEIGHT + _MARGIN
            boxes[name] = Box(name, x=lefts[column], y=y, width=widths[column])
            filled[column] += 1
        top += max(filled.values())
    arrows = []
    for name, all_needed in needs.items():
        for needed in all_needed:
            arrows.append(Arrow(needed, name, _path(boxes[needed], boxes[name])))
    return Graph(list(boxes.values()), arrows, width=lefts[-1] - _GAP / 2, height=top * _ROW_HEIGHT + _MARGIN)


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


def _groups(needs: Needs) -> list[list[str]]:
    neighbours: dict[str, list[str]] = {}
    for name, all_needed in needs.items():
        for needed in all_needed:
            neighbours.setdefault(name, []).append(needed)
            neighbours.setdefault(needed, []).append(name)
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


def _path(start: Box, end: Box) -> str:
    """An arrow changes its row only between two columns, and passes a column in the space above its target's row."""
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
