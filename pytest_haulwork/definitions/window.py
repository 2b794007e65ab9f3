"""The span of time that a run is for."""

import calendar
import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from msgspec import Struct

from pytest_haulwork.definitions.yamlfile import Map

WINDOW_NAMES = ("start_timestamp", "end_timestamp", "start_date", "end_date")
DAY = timedelta(days=1)

LENGTH_PATTERN = r"^ *([1-9][0-9]{0,3}) *(minute|hour|day|week|month|year)s? *$"
LENGTH_FORM = "a whole number of minutes, hours, days, weeks, months or years, such as `7 days`"

SQL_PLACEHOLDER = r"\{\{ *(" + "|".join(WINDOW_NAMES) + r") *\}\}"
_MONTHS_IN = {"month": 1, "year": 12}


class Length(Struct, frozen=True):
    """A length of time, in which months are calendar months."""

    time: timedelta = timedelta()
    months: int = 0

    @staticmethod
    def parse(text: str) -> "Length":
        """Read a length such as `7 days`. Raises ValueError."""
        match = re.match(LENGTH_PATTERN, text)
        if match is None:
            raise ValueError(f"`{text}` is not {LENGTH_FORM}")
        number = int(match[1])
        unit = match[2]
        if unit in _MONTHS_IN:
            return Length(months=number * _MONTHS_IN[unit])
        return Length(timedelta(**{f"{unit}s": number}))

    def added_to(self, moment: datetime, times: int = 1) -> datetime:
        """Return the moment this length later, `times` over. Raises ValueError or OverflowError beyond the calendar."""
        if self.months:
            moment = months_later(moment, self.months * times)
        return moment + self.time * times


class Window(Struct, frozen=True, order=True):
    """The time from `start` up to, but not including, `end`."""

    start: datetime
    end: datetime

    @staticmethod
    def parse(start: str, end: str) -> "Window":
        """Read a window from two dates or times in ISO 8601. Raises ValueError."""
        window = Window(parse_utc(start), parse_utc(end))
        if window.end < window.start:
            raise ValueError("its end is before its start")
        return window

    @staticmethod
    def previous_day(now: datetime | None = None) -> "Window":
        """Return yesterday in UTC, which is the default window."""
        return Window.last(Length(DAY), now)

    @staticmethod
    def last(length: Length, now: datetime | None = None) -> "Window":
        """Return the window of this length that ends at the last midnight in UTC, or now if it is not whole days."""
        end = (now or utc_now()).replace(second=0, microsecond=0)
        if not length.time % DAY:
            end = midnight_before(end)
        return Window(length.added_to(end, -1), end)

    @staticmethod
    def of_scenario(source: Map, now: datetime | None = None) -> "Window":
        """Read the `window` of a scenario or of `live`, by default the previous day. Raises ValueError."""
        if "last" not in source:
            if not source:
                return Window.previous_day(now)
            if "start" not in source or "end" not in source:
                raise ValueError("it needs both `start` and `end`")
            return Window.parse(source["start"], source["end"])
        if "start" in source or "end" in source:
            raise ValueError("it has `last` beside `start` or `end`")
        return Window.last(Length.parse(source["last"]), now)

    def __str__(self) -> str:
        return f"{_as_option(self.start)} to {_as_option(self.end)}"

    def as_options(self) -> str:
        """Return the options of `haulwork run` that ask for this window."""
        return f"--start {_as_option(self.start)} --end {_as_option(self.end)}"

    def values(self) -> dict[str, str]:
        """Return the window's four values for templates, by their names."""
        start = timestamp_text(self.start)
        end = timestamp_text(self.end)
        return dict(zip(WINDOW_NAMES, (start, end, start[:10], end[:10]), strict=True))

    def fill(self, sql: str) -> str:
        """Return SQL with this window's values in its placeholders."""
        if "{{" not in sql:
            return sql
        values = self.values()
        return re.sub(SQL_PLACEHOLDER, lambda match: values[match[1]], sql)


class Windowing:
    """A task's key `window`. A value that cannot be read is None, and the gate reports it."""

    since: datetime | None = None
    step: Length | None = None

    def __init__(self, definition: Map) -> None:
        self.is_stated = "window" in definition
        source = definition.child("window")
        with suppress(KeyError, ValueError):
            self.since = parse_utc(source["since"])
        with suppress(KeyError, ValueError):
            self.step = Length.parse(source["step"])


def utc_now() -> datetime:
    return datetime.now(UTC)


def parse_time(text: str) -> datetime:
    """Read ISO 8601 text. A date is its midnight, and a time without a zone is in UTC. Raises ValueError."""
    moment = datetime.fromisoformat(text)
    return moment.replace(tzinfo=moment.tzinfo or UTC)


def parse_utc(text: str) -> datetime:
    """Read ISO 8601 text as `parse_time` does, and convert it to UTC. Raises ValueError."""
    try:
        return parse_time(text).astimezone(UTC)
    except OverflowError as error:
        raise ValueError(error) from None


def timestamp_text(moment: datetime) -> str:
    """Return a time in ISO 8601, with microseconds and with Z for UTC."""
    return moment.isoformat(timespec="microseconds").replace("+00:00", "Z")


def midnight_before(moment: datetime) -> datetime:
    return moment.replace(hour=0, minute=0, second=0, microsecond=0)


def months_later(moment: datetime, months: int) -> datetime:
    """Return the same day some months later, or the last day of a month that is too short."""
    year, month_from_zero = divmod(moment.year * 12 + moment.month - 1 + months, 12)
    month = month_from_zero + 1
    last_day = calendar.monthrange(year, month)[1]
    return moment.replace(year=year, month=month, day=min(moment.day, last_day))


def _as_option(moment: datetime) -> str:
    if moment == midnight_before(moment):
        return moment.date().isoformat()
    return moment.isoformat().replace("+00:00", "Z")
