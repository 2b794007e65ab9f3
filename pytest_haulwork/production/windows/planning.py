"""Which windows a run loads for a task."""

from collections.abc import Iterator
from datetime import datetime, timedelta

from msgspec import Struct

from pytest_haulwork.core.findings import Fault
from pytest_haulwork.definitions.actions.restapi import RestApi
from pytest_haulwork.definitions.window import DAY, Length, Window, midnight_before
from pytest_haulwork.production.windows.earlierrows import say_what_it_holds
from pytest_haulwork.production.windows.record import WindowRecord
from pytest_haulwork.production.windows.spans import Spans

MOST_CAUGHT_UP = timedelta(days=31)  # without the key `window`


class Plan(Struct, frozen=True):
    windows: list[Window]  # the oldest first
    asked: Window  # the span that was given, or the previous day. The other windows only catch up.
    why_not_all: str = ""  # why it leaves missing windows out, and what to do


def plan_span(record: WindowRecord, span: Window, now: datetime) -> Plan:
    """For a run with --start and --end. Raises Fault."""
    _check_rows_from_before(record)
    span = fitted(record, span, now)
    if record.appends and span.end > now:
        message = f"{span} has not ended yet, and `append` could not add its later records without doubling the first"
        raise Fault(record.task.where, message, "give an --end that has passed")
    return Plan(list(_in_steps(span, _step_of(record))), span)


def plan_night(record: WindowRecord, now: datetime, loaders: list[WindowRecord]) -> Plan:
    """For a plain run. `loaders` are the other tasks in this run that load the task's replies. Raises Fault."""
    _check_rows_from_before(record)
    today = midnight_before(now)
    previous_day = Window(today - DAY, today)
    since = record.task.windowing.since
    wanted = Spans([Window(max(previous_day.start, since or previous_day.start), today)])
    why_not_all = ""
    for each in (record, *loaders):
        missing = each.coverage.missing(today)
        if why := why_not_caught_up(record, missing, is_loaded_by_others=bool(loaders)):
            why_not_all = why
        else:
            wanted |= missing - each.coverage.in_doubt(missing)
    wanted = Spans(fitted(record, window, now) for window in wanted)
    step = _step_of(record) or Length(DAY)
    return Plan([window for span in wanted for window in _in_steps(span, step)], previous_day, why_not_all)


def why_not_caught_up(record: WindowRecord, missing: Spans, is_loaded_by_others: bool) -> str:
    """Why a plain run leaves these windows missing, and what to do. Empty where it loads them."""
    task = record.task
    if task.windowing.is_stated:
        return ""
    allow = "add `window: {}` to haulwork.yaml, or load them with --start and --end"
    if any(fetch.request.is_write for fetch in task.fetches):
        return f"a task that sends anything but GET is not caught up by itself: {allow}"
    if missing.length > MOST_CAUGHT_UP:
        return f"more than {MOST_CAUGHT_UP.days} days are not caught up by themselves: {allow}"
    leaves_replies = any(isinstance(action.action, RestApi) and action.action.output for action in record.actions)
    if leaves_replies and not is_loaded_by_others:
        return f"each reply would replace the last before anything has loaded it: {allow}"
    return ""


def fitted(record: WindowRecord, span: Window, now: datetime) -> Window:
    """The span as the task can ask for it: in whole days, where it uses only dates."""
    if not record.needs_whole_days:
        return span
    start = midnight_before(span.start)
    end = midnight_before(span.end)
    is_today = end == midnight_before(now)
    if end == span.end or (is_today and span.end <= now and start < end):
        return Window(start, end)  # today is not over, so it is left to a later run
    return Window(start, _after(end, Length(DAY), 1) or end)


def _check_rows_from_before(record: WindowRecord) -> None:
    task = record.task
    since = task.windowing.since
    if since and record.appends and any(since < span.end for span in record.coverage.unrecorded):
        message = f"{task.table_name} has rows from before its windows were recorded, which `since` might append again"
        raise Fault(task.source.child("window").at("since"), message, say_what_it_holds(task))


def _step_of(record: WindowRecord) -> Length | None:
    """The longest window; None where nothing limits it."""
    step = record.task.windowing.step
    is_under_a_day = bool(step and not step.months and step.time < DAY)
    if step and is_under_a_day:
        return Length(DAY) if record.needs_whole_days else step
    if any(action.may_read_one_day for action in record.actions):
        return Length(DAY)
    if step and record.needs_whole_days:
        return Length(step.time // DAY * DAY, step.months)
    return step


def _in_steps(span: Window, step: Length | None) -> Iterator[Window]:
    start = span.start
    count = 1
    while step and (end := _after(span.start, step, count)) and end < span.end:
        yield Window(start, end)
        start = end
        count += 1
    yield Window(start, span.end)


def _after(moment: datetime, step: Length, count: int) -> datetime | None:
    """None past the year 9999."""
    try:
        return step.added_to(moment, count)
    except (OverflowError, ValueError):
        return None
