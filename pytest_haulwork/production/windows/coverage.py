"""What a task's lines add up to: the time that each of its actions has loaded, and the time that is missing."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from itertools import pairwise
from operator import attrgetter
from typing import Literal

from msgspec import Struct

from pytest_haulwork.core.findings import listing
from pytest_haulwork.definitions.actions import JsonLoad
from pytest_haulwork.definitions.analysis.windowuse import WindowedAction
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.definitions.window import Window

_START = attrgetter("start")
_END = attrgetter("end")

WindowState = Literal["tried", "loaded", "partial", "assumed", "forgotten", "unrecorded"]

_LAST_NIGHTS = timedelta(days=7)


class Spans:
    """A set of moments. It yields them as windows in order, of which no two touch."""

    def __init__(self, windows: Iterable[Window] = ()) -> None:
        self._windows: list[Window] = []
        for window in windows:
            self.add(window)

    def __iter__(self) -> Iterator[Window]:
        return iter(self._windows)

    def __bool__(self) -> bool:
        return bool(self._windows)

    def __str__(self) -> str:
        return listing(map(str, self._windows))

    def __or__(self, other: "Spans") -> "Spans":
        return Spans([*self, *other])

    def __sub__(self, other: "Spans") -> "Spans":
        return Spans(gap for window in self for gap in other.gaps_in(window))

    def __and__(self, other: "Spans") -> "Spans":
        return self - (self - other)

    @property
    def length(self) -> timedelta:
        return sum((window.end - window.start for window in self), timedelta())

    def add(self, window: Window) -> None:
        """Add a window, joining it with those that it overlaps or touches."""
        if window.end <= window.start:
            return
        first = bisect_left(self._windows, window.start, key=_END)
        after_last = bisect_right(self._windows, window.end, key=_START)
        joined = [window, *self._windows[first:after_last]]
        self._windows[first:after_last] = [Window(min(map(_START, joined)), max(map(_END, joined)))]

    def remove(self, window: Window) -> None:
        """Take a window's time out, which may cut another window in two."""
        first, after_last = self._overlapping(window)
        rest = Spans(self._windows[first:after_last]) - Spans([window])
        self._windows[first:after_last] = rest

    def gaps_in(self, window: Window) -> "Spans":
        """Return the parts of a window that are not in this set."""
        gaps = Spans()
        first, after_last = self._overlapping(window)
        start = window.start
        for held in self._windows[first:after_last]:
            gaps.add(Window(start, held.start))
            start = held.end
        gaps.add(Window(start, window.end))
        return gaps

    def _overlapping(self, window: Window) -> tuple[int, int]:
        first = bisect_right(self._windows, window.start, key=_END)
        return first, max(first, bisect_left(self._windows, window.end, key=_START))


class WindowLine(Struct, frozen=True):
    """One line of the record: what has happened to a window."""

    id: int
    action: str  # empty where the line is about the whole task
    window: Window
    state: WindowState
    relation: int | None  # the task's table at that time


class Coverage:
    """The time that each of a task's actions has loaded, added up from the lines of its record."""

    def __init__(self, task: Task, actions: list[WindowedAction]) -> None:
        self.task = task
        self.actions = actions
        self.appends = any(action.appends for action in actions)
        self.needs_whole_days = any(action.needs_whole_days for action in actions)
        self.fetching_tasks = [task_id for action in actions for task_id in action.other_tasks]
        self._since = task.windowing.since
        self._loaded = {action.name: Spans() for action in actions}
        self._first_start: datetime | None = None
        self._forgotten = Spans()
        self.tried = Spans()
        self._wanted = Spans()  # tried, and not forgotten since
        self._loads: dict[Window, None] = {}  # the windows as they were loaded
        self.partial = Spans()  # the last try has loaded some of their records
        self.unrecorded = Spans()  # an earlier release may have appended these
        self.is_empty = True

    def add_line(self, line: WindowLine) -> None:
        """Take in the next line of the record. It overrules the earlier ones."""
        window = line.window
        self.is_empty = False
        if line.state == "unrecorded":
            self.unrecorded.add(window)
            return
        self._first_start = self._first_start or window.start
        self.tried.add(window)
        self._wanted.add(window)
        if line.state == "partial":
            self.partial.add(window)
        elif line.state == "tried":
            self.partial.remove(window)
        elif line.state == "loaded" and line.action in self._loaded:
            self._loaded[line.action].add(window)
            self._loads[window] = None
        elif line.state == "assumed":
            self.unrecorded = Spans()
            for loaded in self._loaded.values():
                loaded.add(window)
        elif line.state == "forgotten":
            self._forgotten.add(window)
            self._wanted.remove(window)
            self.partial.remove(window)
            for loaded in self._loaded.values():
                loaded.remove(window)

    @property
    def start(self) -> datetime | None:
        """The moment from which windows count as missing. It is None until a first try, unless there is `since`."""
        return self._since or self._first_start

    def gaps_in(self, window: Window) -> Spans:
        """Return the parts of a window that any action lacks."""
        gaps = Spans()
        for action in self.actions:
            gaps |= self._gaps_of(action, window)
        return gaps

    def missing(self, until: datetime) -> Spans:
        """Return the time before `until` that is not loaded, from `start` on or wherever it was tried."""
        counted = Spans([Window(self.start, until)] if self.start else []) | self._wanted
        if not self._since:
            counted |= self._forgotten
        return Spans(gap for window in counted for gap in self.gaps_in(Window(window.start, min(window.end, until))))

    def gaps_to_wait_for(self, window: Window) -> Spans:
        """Return the parts of a window that a dependent task must wait for: those missing, or tried in vain."""
        gaps = self.gaps_in(window)
        if not gaps or self.start is None:
            return Spans()
        return (gaps & Spans([Window(self.start, window.end)])) | (gaps & self.tried)

    def in_doubt(self, missing: Spans) -> Spans:
        """Return the missing windows whose rows may be in the table from before the record."""
        return (missing & self.unrecorded) - self.tried

    def may_have_appended(self, window: Window) -> bool:
        """Return whether the last week before the record may have brought the window's rows.

        Only that week is suspected, because looking for the rows takes two scans of the table.
        """
        last_nights = Spans(Window(span.end - _LAST_NIGHTS, span.end) for span in self.unrecorded)
        return bool((Spans([window]) & last_nights) - self._forgotten)

    def appends_holding(self, window: Window) -> list[WindowedAction]:
        """Return the appending actions that have all of this window."""
        return [action for action in self.actions if action.appends and not self._loaded[action.name].gaps_in(window)]

    def split_into_parts(self, window: Window) -> list[Window]:
        """Cut a window so that each appending action has either all of a part or nothing of it."""
        cuts = {window.start, window.end}
        for action in self.actions:
            for gap in self._loaded[action.name].gaps_in(window) if action.appends else ():
                cuts |= {gap.start, gap.end}
        return [Window(start, end) for start, end in pairwise(sorted(cuts))]

    def last_loaded(self) -> Window | None:
        """Return the latest window that every action has, as it was loaded."""
        latest_first = sorted(self._loads, key=lambda window: (window.end, window.start), reverse=True)
        return next((window for window in latest_first if not self.gaps_in(window)), None)

    def last_loaded_moment(self) -> datetime | None:
        """Return the end of the latest time that every action has."""
        by_any = Spans(window for loaded in self._loaded.values() for window in loaded)
        ends = [whole.end for window in by_any for whole in Spans([window]) - self.gaps_in(window)]
        return max(ends, default=None)

    def _gaps_of(self, action: WindowedAction, window: Window) -> Spans:
        gaps = self._loaded[action.name].gaps_in(window)
        if isinstance(action.action, JsonLoad):
            return gaps
        for later in self.actions:  # what prepares for an append is never repeated without it
            if later.appends and later.action.number > action.action.number:
                gaps -= self._loaded[later.name]
        return gaps


def assume_loaded_remedy(task: Task) -> str:
    """Return the remedy for a table that has rows from before its windows were recorded."""
    command = f"haulwork run {task.id} --db URL --assume-loaded --start FIRST --end AFTER_LAST"
    return f"say which days the table holds: {command}"
