"""Planning `haulwork run`: the steps that each task gets, and their order. Nothing here touches a database."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime, timedelta
from operator import attrgetter
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from pytest_haulwork import HaulworkError
from pytest_haulwork.actions.engine import as_fault
from pytest_haulwork.core.findings import Fault, Finding
from pytest_haulwork.definitions.project import Project, TaskFiles
from pytest_haulwork.definitions.restapi import RestApi
from pytest_haulwork.definitions.window import DAY, Length, Window, midnight_before
from pytest_haulwork.production.windows.coverage import Coverage, Spans, assume_loaded_remedy

MarkState = Literal["assumed", "forgotten"]

_MOST_CAUGHT_UP = timedelta(days=31)  # without the key `window`

# Steps are sorted by slot: a stage, and the end of a window. A task that runs once after a windowed one opens a stage.
_Slot = tuple[int, datetime]
_FIRST = datetime.min.replace(tzinfo=UTC)


class Step(Struct, frozen=True):
    """One thing to do for one task. It needs only the earlier steps of that task and of its dependencies."""

    task_id: str


class Skip(Step, frozen=True):
    """Leave out a task that the gate has skipped."""

    reason: str
    is_problem: bool  # the task is active, so it should have run


class Refuse(Step, frozen=True):
    """Leave out a task whose windows cannot be loaded as asked."""

    errors: tuple[Finding, ...]


class Prepare(Step, frozen=True):
    """Check that a task can run, and create its table if that is missing."""

    windows: tuple[Window, ...] = ()  # those that its later steps load
    tried_before: tuple[Window, ...] = ()  # the time that earlier runs have tried, and this one was not asked for
    why_not_all: str = ""  # why missing windows are left out, and what to do about that


class RunOnce(Step, frozen=True):
    """Run a task that records no windows."""

    window: Window  # what its templates see


class LoadWindow(Step, frozen=True):
    """Run a task for one of its windows."""

    window: Window
    number: int  # among the task's windows, from 1
    count: int
    is_asked: bool  # by --start and --end, or as the previous day. The others only catch up.


class Resume(Step, frozen=True):
    """Load the reads that failed runs of a task have kept, in place of fetching."""


class _Schedule(Struct, frozen=True):
    """The windows that one task gets."""

    windows: list[Window]  # the oldest first
    asked: Window  # the span that was given, or the previous day
    why_not_all: str = ""


def plan(
    tasks: list[TaskFiles],
    coverage: Mapping[str, Coverage],
    now: datetime,
    *,
    span: Window | None = None,
    resume: bool = False,
    skipped: Mapping[str, str] | None = None,
) -> list[Step]:
    """Return the steps of a run, in the order in which they are taken.

    `tasks` are of one project, in dependency order. `coverage` has those of them that record windows, and `skipped`
    the reasons of those that the gate has skipped. Without a `span`, the run catches up.
    """
    loaders = loaders_by_fetcher(coverage.values())
    schedules: dict[str, _Schedule] = {}
    other_steps: dict[str, list[Step]] = {}  # of the tasks that have no schedule
    for files in tasks:
        task = files.task
        if skipped and task.id in skipped:
            other_steps[task.id] = [Skip(task.id, skipped[task.id], is_problem=task.is_active)]
        elif resume and (task.fetches or task.loads):  # other tasks run as usual, on what these have resumed
            other_steps[task.id] = [Resume(task.id)]
        elif task.id not in coverage:
            other_steps[task.id] = [Prepare(task.id), RunOnce(task.id, span or Window.previous_day(now))]
        else:
            try:
                schedules[task.id] = _schedule(coverage[task.id], loaders.get(task.id, []), schedules, span, now)
            except Exception as error:  # even an unexpected one fails only this task
                other_steps[task.id] = [Refuse(task.id, as_fault(error, task.where).findings)]

    windows: dict[str, list[Window]] = {files.task.id: [] for files in tasks}
    windows |= {task_id: schedule.windows for task_id, schedule in schedules.items()}
    steps: list[Step] = []
    for task_id, index in _in_run_order(tasks[0].project, windows):
        if task_id in schedules:
            steps += _window_steps(coverage[task_id], schedules[task_id], index, resume=resume)
        else:
            steps += other_steps[task_id]
    return steps


def plan_marks(coverage: Mapping[str, Coverage], now: datetime, span: Window, state: MarkState) -> dict[str, Window]:
    """Return the window that --assume-loaded or --forget records for each task. Raises HaulworkError."""
    marks = {task_id: _fit_to_days(covered, span, now) for task_id, covered in coverage.items()}
    if not marks:
        raise HaulworkError(
            "none of these tasks records windows: a task does so if it has `runner: haulwork`, "
            "and uses {{ start_date }} or the like"
        )
    if state == "assumed" and any(window.end > now for window in marks.values()):
        raise HaulworkError(f"{span} has not ended yet, so it cannot have been loaded: give an --end that has passed")
    return marks


def loaders_by_fetcher(coverages: Iterable[Coverage]) -> dict[str, list[Coverage]]:
    """Return the tasks that load another task's replies, by the id of the task that fetches them."""
    loaders: dict[str, list[Coverage]] = {}
    for coverage in coverages:
        for task_id in coverage.fetching_tasks:
            loaders.setdefault(task_id, []).append(coverage)
    return loaders


def _window_steps(coverage: Coverage, schedule: _Schedule, index: int, *, resume: bool) -> Iterator[Step]:
    """Yield the step for one window of a schedule. The task's preparation comes before its first."""
    task_id = coverage.task.id
    if index == 0:
        tried_before = coverage.tried - Spans([schedule.asked])
        yield Prepare(task_id, tuple(schedule.windows), tuple(tried_before), schedule.why_not_all)
    if schedule.windows:
        window = schedule.windows[index]
        is_asked = window.end > schedule.asked.start and not resume
        yield LoadWindow(task_id, window, number=index + 1, count=len(schedule.windows), is_asked=is_asked)


def _schedule(
    coverage: Coverage, loaders: list[Coverage], earlier: Mapping[str, _Schedule], span: Window | None, now: datetime
) -> _Schedule:
    """Return one task's windows. `loaders` are the other tasks of the run that load its replies. Raises Fault."""
    _refuse_since_over_earlier_rows(coverage)
    schedule = _schedule_span(coverage, span, now) if span else _schedule_night(coverage, loaders, now)
    for loader in loaders:  # a reply that it has appended before would wait, and be appended with a later window
        parts = [part for window in schedule.windows for part in loader.split_into_parts(window)]
        schedule = replace(schedule, windows=[part for part in parts if not loader.appends_holding(part)])
    if not coverage.fetching_tasks:
        return schedule
    # It can load only what the other task has just fetched.
    if coverage.fetching_tasks[0] in earlier:
        return earlier[coverage.fetching_tasks[0]]
    return schedule if span else _Schedule([schedule.asked], schedule.asked)


def _schedule_span(coverage: Coverage, span: Window, now: datetime) -> _Schedule:
    """Return the windows for --start and --end. Raises Fault."""
    span = _fit_to_days(coverage, span, now)
    if coverage.appends and span.end > now:
        message = f"{span} has not ended yet, and `append` could not add its later records without doubling the first"
        raise Fault(coverage.task.where, message, "give an --end that has passed")
    return _Schedule(list(_split(span, _longest_window(coverage))), span)


def _schedule_night(coverage: Coverage, loaders: list[Coverage], now: datetime) -> _Schedule:
    """Return the windows of a plain run: the previous day, and whatever the task or its loaders lack."""
    previous_day = Window.previous_day(now)
    today = previous_day.end
    since = coverage.task.windowing.since
    wanted = Spans([Window(max(previous_day.start, since or previous_day.start), today)])
    why_not_all = ""
    for covered in (coverage, *loaders):
        missing = covered.missing(today)
        if why := why_not_caught_up(coverage, missing, is_loaded_by_others=bool(loaders)):
            why_not_all = why
        else:
            wanted |= missing - covered.in_doubt(missing)
    wanted = Spans(_fit_to_days(coverage, window, now) for window in wanted)
    step = _longest_window(coverage) or Length(DAY)
    return _Schedule([window for span in wanted for window in _split(span, step)], previous_day, why_not_all)


def why_not_caught_up(coverage: Coverage, missing: Spans, *, is_loaded_by_others: bool) -> str:
    """Return why a plain run leaves these windows missing, and what to do. It is empty if such a run loads them."""
    task = coverage.task
    if task.windowing.is_stated:
        return ""
    allow = "add `window: {}` to haulwork.yaml, or load them with --start and --end"
    if any(fetch.request.is_write for fetch in task.fetches):
        return f"a task that sends anything but GET is not caught up by itself: {allow}"
    if missing.length > _MOST_CAUGHT_UP:
        return f"more than {_MOST_CAUGHT_UP.days} days are not caught up by themselves: {allow}"
    leaves_replies = any(isinstance(action.action, RestApi) and action.action.output for action in coverage.actions)
    if leaves_replies and not is_loaded_by_others:
        return f"each reply would replace the last before anything has loaded it: {allow}"
    return ""


def _fit_to_days(coverage: Coverage, span: Window, now: datetime) -> Window:
    """Return the span as the task can ask for it, which is in whole days if the task uses only dates."""
    if not coverage.needs_whole_days:
        return span
    start = midnight_before(span.start)
    end = midnight_before(span.end)
    is_today = end == midnight_before(now)
    if end == span.end or (is_today and span.end <= now and start < end):
        return Window(start, end)  # today is not over, so it is left to a later run
    return Window(start, _steps_later(end, Length(DAY), 1) or end)


def _refuse_since_over_earlier_rows(coverage: Coverage) -> None:
    task = coverage.task
    since = task.windowing.since
    if since and coverage.appends and any(since < span.end for span in coverage.unrecorded):
        message = f"{task.table_name} has rows from before its windows were recorded, which `since` might append again"
        raise Fault(task.source.child("window").at("since"), message, assume_loaded_remedy(task))


def _longest_window(coverage: Coverage) -> Length | None:
    """Return the longest window that the task may read at once, or None if nothing limits it."""
    step = coverage.task.windowing.step
    if step and not step.months and step.time < DAY:
        return Length(DAY) if coverage.needs_whole_days else step
    if any(action.may_read_one_day for action in coverage.actions):
        return Length(DAY)
    if step and coverage.needs_whole_days:
        return Length(step.time // DAY * DAY, step.months)
    return step


def _split(span: Window, step: Length | None) -> Iterator[Window]:
    start = span.start
    count = 1
    while step and (end := _steps_later(span.start, step, count)) and end < span.end:
        yield Window(start, end)
        start = end
        count += 1
    yield Window(start, span.end)


def _steps_later(moment: datetime, step: Length, count: int) -> datetime | None:
    """Return the moment so many steps later, or None past the year 9999."""
    try:
        return step.added_to(moment, count)
    except (OverflowError, ValueError):
        return None


def _in_run_order(project: Project, windows: Mapping[str, list[Window]]) -> list[tuple[str, int]]:
    """Return each task with the index of each of its windows: by window, and within a window by dependency.

    A task without windows comes once, with the index 0, after all windows of its dependencies.
    """
    slots: dict[str, list[_Slot]] = {}
    parents: dict[str, set[str]] = {}  # in the run, also through tasks that are not
    steps = []
    for rank, task_id in enumerate(project.with_dependencies(windows)):
        parents[task_id] = set()
        for other in project.depends(task_id):
            parents[task_id] |= {other} if other in slots else parents.get(other, set())
        if task_id not in windows:
            continue
        stage = max((slots[parent][-1][0] for parent in parents[task_id]), default=0)
        follows_windows = any(windows[parent] for parent in parents[task_id])
        slots[task_id] = [] if windows[task_id] else [(stage + follows_windows, _FIRST)]
        for window in windows[task_id]:
            needed = [_last_needed(window, windows[parent], slots[parent]) for parent in parents[task_id]]
            slots[task_id].append(max([(stage, window.end), *needed]))
        for number, slot in enumerate(slots[task_id]):
            steps.append((slot, rank, number, task_id))
    return [(task_id, number) for _, _, number, task_id in sorted(steps)]


def _last_needed(window: Window, parents_windows: list[Window], parents_slots: list[_Slot]) -> _Slot:
    """Return the slot of the parent's last window that starts before this one ends."""
    count = bisect_left(parents_windows, window.end, key=attrgetter("start"))
    return parents_slots[count - 1] if count else (0, _FIRST)
