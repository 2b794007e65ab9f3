"""The rule `bad-window`: a use of the window that loses or doubles rows between one night and the next."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta

from msgspec.structs import replace

from pytest_haulwork.core.findings import Finding, counted
from pytest_haulwork.definitions.actions import JsonLoad
from pytest_haulwork.definitions.analysis.windowuse import TimeUse, has_both_ends, time_uses, windowed_actions
from pytest_haulwork.definitions.expressions.templates import template
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.restapi import RestApi
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.definitions.window import DAY, Window, midnight_before, parse_time, parse_utc
from pytest_haulwork.rules.codes import rule

_MIDNIGHT = datetime(2026, 1, 15, tzinfo=UTC)  # between two nights, far from a month's end and a change of clocks
_SECOND = timedelta(seconds=1)
_LOWER_BOUNDS = {"since", "from", "after", "start", "begin", "min", "newer", "oldest", "gt", "gte", "ge", ">"}
_LOWER_BOUNDS |= {"starttime", "startdate", "fromdate", "datefrom"}
_WORD = r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|>"  # in a name such as `updatedSince` or `created[gte]`
_LENGTHS = {"days", "hours", "duration"}  # such a param is an end too
# A name, the filters that move it, and those that only write it.
_PLAIN_USE = r"""(?x)\{\{-?\s*\(?\s*
    (?P<moved>(?:start|end)_\w+(?:\s*\|\s*(?:shift|tz)\([^()]*\))*)
    (?:\s*\|\s*(?:strftime\([^()]*\)|epoch|int|string|urlencode))*
    \s*\)?\s*(?:\*\s*1000+\s*)?-?\}\}"""


def check_windows(files: TaskFiles) -> Iterator[Finding]:
    """Yield what is wrong with a task's `window`, and with how its requests and loads use the window."""
    task = files.task
    actions = windowed_actions(files)
    if task.windowing.is_stated:
        yield from _check_key(task, is_used=bool(actions))
    appended = set()
    for windowed in actions:
        load = windowed.action
        if isinstance(load, JsonLoad) and load.strategy == "replace" and not load.within:
            message = "`replace` on a windowed read would delete the rows of every other window"
            remedy = "merge by `pkcols`; or add `within: [day]` or the like, to replace only the days that were read"
            yield rule("bad-window", load.source.at("strategy"), message, remedy)
        if isinstance(load, JsonLoad) and windowed.appends:
            appended |= {fetch.number for fetch in task.fetches_for(load)}
    for fetch in task.fetches:
        yield from _check_shifts(fetch, is_appended=fetch.number in appended)
        if fetch.number in appended:
            yield from _check_open_end(fetch)


def _check_key(task: Task, *, is_used: bool) -> Iterator[Finding]:
    source = task.source.child("window")
    if not is_used:
        message = "`window` does nothing here, since no request and no SQL file uses the window"
        remedy = "use {{ start_date }} and {{ end_date }} in a request, or remove the key"
        yield replace(rule("bad-window", task.source.at("window"), message, remedy), warning=True)
    if "since" in source:
        try:
            parse_utc(source["since"])
        except ValueError:
            remedy = "write it as 2026-07-09 or 2026-07-09T08:00:00Z"
            yield rule("bad-window", source.at("since"), "`since` is not a date or time", remedy)


def _check_open_end(fetch: RestApi) -> Iterator[Finding]:
    """Check that an appended request does not read on to the present."""
    uses = list(time_uses(fetch))
    params = fetch.request.params.value
    has_length = isinstance(params, dict) and any(name.lower() in _LENGTHS for name in params)
    if not uses or has_length or has_both_ends(fetch):
        return
    if all(_LOWER_BOUNDS & {word.lower() for word in re.findall(_WORD, use.label)} for use in uses):
        message = f"`{uses[0].label}` has no end, so the API reads on to the present, and `append` stores records twice"
        remedy = "send the window's end too, as {{ end_date }} or {{ end_timestamp }}, or merge by `pkcols`"
        yield rule("bad-window", uses[0].where, message, remedy)


def _check_shifts(fetch: RestApi, *, is_appended: bool) -> Iterator[Finding]:
    """Check that one night's request ends where the next night's starts."""
    starts: dict[datetime | None, TimeUse] = {}
    ends: dict[datetime | None, TimeUse] = {}
    for use in time_uses(fetch):
        is_start = any(name.startswith("start") for name in use.names)
        (starts if is_start else ends).setdefault(_value_at_midnight(use), use)
    if len(starts) != 1 or len(ends) != 1:
        return
    (next_start, start), (last_end, end) = starts.popitem(), ends.popitem()
    if next_start is None or last_end is None:
        return
    gap = next_start - last_end
    allowed = DAY if _is_date(end) else _SECOND  # as an API with inclusive ends needs it
    if gap > allowed:
        message = f"each night's request ends {_in_words(gap)} before the next one starts, so that time is never read"
        yield rule("bad-window", end.where, message, "shift the start and the end by the same amount")
    elif gap < timedelta() and is_appended:
        message = (
            f"each night's request overlaps the last by {_in_words(-gap)}, and `append` stores those records again"
        )
        yield rule("bad-window", start.where, message, "shift both ends alike, or merge by `pkcols`")


def _value_at_midnight(use: TimeUse) -> datetime | None:
    """Return an expression's time for a window at midnight. None if it does more than move and write the time."""
    plain = re.fullmatch(_PLAIN_USE, use.expression)
    if plain is None:
        return None
    try:
        moment = parse_time(template("{{ " + plain["moved"] + " }}").render(Window(_MIDNIGHT, _MIDNIGHT).values(), str))
    except ValueError:  # another rule reports the template
        return None
    if _is_date(use) and "strftime" in use.expression:
        return midnight_before(moment).replace(tzinfo=UTC)
    return moment


def _is_date(use: TimeUse) -> bool:
    """Return whether an expression gives a day, and not a time. `epoch` makes a time of a date."""
    return "epoch" not in use.expression and all(name.endswith("date") for name in use.names)


def _in_words(length: timedelta) -> str:
    for unit in ("day", "hour", "minute"):
        count, rest = divmod(length, timedelta(**{f"{unit}s": 1}))
        if not rest:
            return counted(count, unit)
    return f"{length.total_seconds():g} s"
