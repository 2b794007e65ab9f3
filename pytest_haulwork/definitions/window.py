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
    """A length of time. Months are the calendar's."""

    time: timedelta = timedelta()
    months: int = 0

    @staticmethod
    def parse(text: str) -> "Length":
        """Raises ValueError."""
        match = re.match(LENGTH_PATTERN, text)
        if match is None:
            raise ValueError(f"`{text}` is not {LENGTH_FORM}")
        number = int(match[1])
        unit = match[2]
        if unit in _MONTHS_IN:
            return Length(months=number * _MONTHS_IN[unit])
        return Length(timedelta(**{f"{unit}s": number}))

    def added_to(self, moment: datetime, times: int = 1) -> datetime:
        """Raises ValueError or OverflowError outside the years 1 to 9999."""
        return months_later(moment, self.months * times) + self.time * times


class Window(Struct, frozen=True, order=True):
    """From `start` up to `end`, which is not in it."""

    start: datetime
    end: datetime

    @staticmethod
    def parse(start: str, end: str) -> "Window":
        """Raises ValueError."""
        window = Window(parse_utc(start), parse_utc(end))
        if window.end < window.start:
            raise ValueError("its end is before its start")
        return window

    @staticmethod
    def previous_day() -> "Window":
        return Window.last(Length(DAY))

    @staticmethod
    def last(length: Length) -> "Window":
        """The window that ends at the last midnight, in UTC. One that is not in whole days ends now."""
        end = utc_now().replace(second=0, microsecond=0)
        if not length.time % DAY:
            end = midnight_before(end)
        return Window(length.added_to(end, -1), end)

    @staticmethod
    def of_scenario(source: Map) -> "Window":
        """The `window` of a scenario or of `live`, by default the previous day. Raises ValueError."""
        if "last" not in source:
            if not source:
                return Window.previous_day()
            if "start" not in source or "end" not in source:
                raise ValueError("it needs both `start` and `end`")
            return Window.parse(source["start"], source["end"])
        if "start" in source or "end" in source:
            raise ValueError("it has `last` beside `start` or `end`")
        return Window.last(Length.parse(source["last"]))

    def __str__(self) -> str:
        return f"{_shown(self.start)} to {_shown(self.end)}"

    def as_options(self) -> str:
        return f"--start {_shown(self.start)} --end {_shown(self.end)}"

    def values(self) -> dict[str, str]:
        """What templates see."""
        start = timestamp_text(self.start)
        end = timestamp_text(self.end)
        return dict(zip(WINDOW_NAMES, (start, end, start[:10], end[:10]), strict=True))

    def fill(self, sql: str) -> str:
        """The text of an SQL file with this window in its placeholders."""
        if "{{" not in sql:
            return sql
        values = self.values()
        return re.sub(SQL_PLACEHOLDER, lambda match: values[match[1]], sql)


class Windowing(Struct, frozen=True):
    """A task's key `window`."""

    is_stated: bool = False
    since: datetime | None = None
    step: Length | None = None


def read_windowing(definition: Map) -> Windowing:
    source = definition.child("window")
    since = step = None
    with suppress(KeyError, ValueError):  # the gate reports what cannot be read
        since = parse_utc(source["since"])
    with suppress(KeyError, ValueError):
        step = Length.parse(source["step"])
    return Windowing("window" in definition, since, step)


def utc_now() -> datetime:
    return datetime.now(UTC)


def parse_time(text: str) -> datetime:
    """Raises ValueError. A date is its midnight, and a time without a zone is in UTC."""
    moment = datetime.fromisoformat(text)
    return moment.replace(tzinfo=moment.tzinfo or UTC)


def parse_utc(text: str) -> datetime:
    """Raises ValueError."""
    try:
        return parse_time(text).astimezone(UTC)
    except OverflowError as error:
        raise ValueError(error) from None


def timestamp_text(moment: datetime) -> str:
    return moment.isoformat(timespec="microseconds").replace("+00:00", "Z")


def midnight_before(moment: datetime) -> datetime:
    """A midnight stays as it is."""
    return moment.replace(hour=0, minute=0, second=0, microsecond=0)


def months_later(moment: datetime, months: int) -> datetime:
    """On the same day of the month, or on the last where the month is shorter."""
    year, month_from_zero = divmod(moment.year * 12 + moment.month - 1 + months, 12)
    month = month_from_zero + 1
    last_day = calendar.monthrange(year, month)[1]
    return moment.replace(year=year, month=month, day=min(moment.day, last_day))


def _shown(moment: datetime) -> str:
    """As --start and --end take it."""
    if moment == midnight_before(moment):
        return moment.date().isoformat()
    return moment.isoformat().replace("+00:00", "Z")
