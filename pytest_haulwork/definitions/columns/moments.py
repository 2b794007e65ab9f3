"""Dates and times: in ISO 8601, read as PostgreSQL reads them in UTC, or in a column's `format`."""

import re
from collections.abc import Sequence
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from functools import lru_cache
from typing import Any

from msgspec import Struct

from pytest_haulwork.core import jsontext
from pytest_haulwork.definitions.columns.kind import EMPTY_AS_NULL, BadValue, DoubtfulValue, Kind, Target, convert_each
from pytest_haulwork.definitions.columns.numbers import as_number

_DAY = r"(?P<day>\d{4}-\d\d-\d\d|\d{8})"
_SECONDS = r"(?P<seconds>\d\d)(?P<fraction>\.\d{1,30})?"
_CLOCK = rf"(?P<hours>\d\d)(?P<colon>:?)(?P<minutes>\d\d)(?:(?P=colon){_SECONDS})?"
_OFFSET = r"(?P<sign>[-+])(?P<zone_hours>0\d|1[0-5])(?::?(?P<zone_minutes>[0-5]\d)(?::(?P<zone_seconds>\d\d))?)?"
_ZONE = rf" ?(?P<zone>[Zz]|UTC|{_OFFSET})?"
_MOMENT = rf"(?a){_DAY}(?:[Tt ]{_CLOCK}{_ZONE})?"
_TIME = rf"(?a)(?:{_DAY} |T)?{_CLOCK}{_ZONE}"
_MICROSECOND_DIGITS = len(".999999")

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECONDS_IN = {"epoch": 10**6, "epoch_ms": 10**3}
_LEAST_MILLISECONDS = 10**11  # as seconds, this would be after the year 5000
_A_MOMENT = datetime(2026, 11, 23, 14, 35, 46, tzinfo=UTC)
_BAD_DATETIME = "22007"

_DAYS = ("%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%Y/%m/%d", "%d %b %Y", "%b %d, %Y", "%B %d, %Y")
_CLOCKS = ("%H:%M:%S", "%H:%M", "%H.%M", "%I:%M %p")
_USUAL_PATTERNS = (
    *_DAYS,
    *(f"{day} {clock}" for day in _DAYS for clock in _CLOCKS),
    "%a, %d %b %Y %H:%M:%S %Z",
    "%a, %d %b %Y %H:%M:%S %z",
    "%a %b %d %H:%M:%S %z %Y",
)

_FIRST_SAMPLE = datetime(2026, 1, 1, 12, tzinfo=UTC)
_LEAST_EPOCH = 10**8  # a smaller number may be a date such as 20260102


class IsoTime(Struct, frozen=True):
    """The day, clock and offset that an ISO 8601 text gives."""

    day: date
    clock: timedelta  # up to a whole day, as in 24:00
    offset: timedelta | None
    is_rounded: bool  # it had more than microseconds

    def local(self) -> datetime | str:
        """Return the day and the clock, without the offset."""
        try:
            return datetime.combine(self.day, time()) + self.clock
        except OverflowError:
            return self._beyond_python(self.clock, "")

    def in_utc(self) -> datetime | str:
        """Return the instant. Without an offset, the clock is UTC's."""
        since_midnight = self.clock - (self.offset or timedelta())
        try:
            return datetime.combine(self.day, time(), UTC) + since_midnight
        except OverflowError:
            return self._beyond_python(since_midnight, "+00")

    def _beyond_python(self, since_midnight: timedelta, zone: str) -> str:
        """Return PostgreSQL's text for a time just outside the years 1 to 9999, as .NET's extremes end up."""
        clock = (datetime(2000, 1, 1) + since_midnight).time()
        shown = clock.isoformat().rstrip("0") if clock.microsecond else clock.isoformat()
        if self.day == date.max:
            return f"10000-01-01 {shown}{zone}"
        return f"0001-12-31 {shown}{zone} BC"


def read_moment(text: str) -> IsoTime | None:
    """Read a day, with or without a time. Return None for any other text."""
    return _reading(re.fullmatch(_MOMENT, text.strip()))


def _reading(match: re.Match[str] | None) -> IsoTime | None:
    if match is None:
        return None
    minutes = int(match["minutes"] or 0)
    seconds = int(match["seconds"] or 0)
    microseconds = round(float(match["fraction"] or 0) * 10**6)  # PostgreSQL too rounds a float
    clock = timedelta(hours=int(match["hours"] or 0), minutes=minutes, seconds=seconds, microseconds=microseconds)
    if minutes >= 60 or seconds > 60 or clock > timedelta(days=1):
        return None
    try:
        day = date.fromisoformat(match["day"] or "2000-01-01")
    except ValueError:
        return None
    fraction = (match["fraction"] or "").rstrip("0")
    return IsoTime(day, clock, _offset(match), is_rounded=len(fraction) > _MICROSECOND_DIGITS)


def _offset(match: re.Match[str]) -> timedelta | None:
    if not match["zone"]:
        return None
    hours, minutes, seconds = (int(match[f"zone_{unit}"] or 0) for unit in ("hours", "minutes", "seconds"))
    offset = timedelta(hours=hours, minutes=minutes, seconds=seconds)
    return -offset if match["sign"] == "-" else offset


class TimeFormat(Struct, frozen=True):
    """A column's `format`: seconds or milliseconds since 1970 in UTC, or a pattern for strptime."""

    text: str

    def read(self, value: Any) -> datetime:
        """Return the moment that a value stands for. Raises BadValue."""
        moment = self._from_epoch(value) if self.text in _MICROSECONDS_IN else _from_pattern(value, self.text)
        if moment is not None:
            return moment
        remedy = "correct `format`, or the path"
        if value == "":
            remedy = EMPTY_AS_NULL
        elif guess := guess_format(value, has_day=True):
            remedy = f"correct it: `format: {guess}` would read this value"
        raise BadValue(f"it does not fit `format: {self.text}`", remedy, _BAD_DATETIME)

    def _from_epoch(self, value: Any) -> datetime | None:
        number = as_number(value)
        if number is None:
            return None
        try:
            if number.adjusted() < 20:  # rounding a vast number takes long
                return _EPOCH + timedelta(microseconds=round(number * _MICROSECONDS_IN[self.text]))
        except OverflowError:
            pass
        remedy = "use `format: epoch_ms`" if self.text == "epoch" else "correct the path"
        raise BadValue(f"as `{self.text}` it is outside the years 1 to 9999", remedy, "22008")

    def write(self, moment: datetime) -> Any:
        """Return the value that an API would send for a moment."""
        if self.text in _MICROSECONDS_IN:
            return (moment - _EPOCH) // timedelta(microseconds=_MICROSECONDS_IN[self.text])
        return moment.strftime(self.text)

    def flaw(self, needs_day: bool) -> str | None:
        """Return why the format could read no value rightly, if that is so."""
        if self.text in _MICROSECONDS_IN:
            return None
        directives = set(re.findall("%(.)", self.text))
        if not directives - {"%"}:
            return "it is neither `epoch` nor `epoch_ms`, and has no directive such as %Y"
        if needs_day and not directives & set("YyGcx"):
            return "it has no year, so every value would be in 1900"
        try:
            moment = datetime.strptime(self.write(_A_MOMENT), self.text)
        except re.error:
            return "it has a directive twice"
        except ValueError as error:
            return f"strptime refuses it: {error}"
        if "I" in directives and moment.hour != _A_MOMENT.hour:
            return "it has %I without %p, so every time would be before noon"
        if needs_day and "d" in directives and moment.month != _A_MOMENT.month:
            return "it has a day but no month, which is %m"
        return None


def _from_pattern(value: Any, pattern: str) -> datetime | None:
    text = jsontext.as_text(value).strip()
    try:
        moment = datetime.strptime(text, pattern)
    except ValueError:
        return None
    if moment.tzinfo or "%Z" not in pattern:
        return moment
    # %Z also matches the name of this machine's zone, and gives no offset for any name.
    return moment.replace(tzinfo=UTC) if re.search("UTC|GMT", text, re.IGNORECASE) else None


def guess_format(value: Any, *, has_day: bool) -> str | None:
    """Return a `format` that reads this value, as it is written in YAML; None if no usual one does."""
    number = as_number(value)
    if number is not None and has_day:
        return "epoch" if -_LEAST_MILLISECONDS < number < _LEAST_MILLISECONDS else "epoch_ms"
    patterns = _USUAL_PATTERNS if has_day else _CLOCKS
    return next((f'"{pattern}"' for pattern in patterns if _from_pattern(value, pattern)), None)


class Moment(Kind):
    """What dates and times share. A value that Python cannot hold stays the text that PostgreSQL prints for it."""

    is_plain = False
    has_day = True

    def stored_value(self, reading: IsoTime) -> date | time | str:
        """Return the value that PostgreSQL stores for a text that says this."""
        raise NotImplementedError

    def drops_part_of(self, reading: IsoTime) -> bool:
        """Whether storing it loses something that the text says."""
        return reading.is_rounded or bool(reading.offset)

    def spell(self, moment: datetime) -> str:
        """Return ISO 8601 for the part of a moment that the kind holds."""
        return moment.isoformat()

    def read(self, text: str) -> IsoTime | None:
        """Return what an ISO 8601 text says, or None. A kind without a day takes a time alone too."""
        return _reading(re.fullmatch(_MOMENT if self.has_day else _TIME, text.strip()))

    def sample_moment(self, number: int) -> datetime:
        """Return a moment in UTC whose stored part differs for each number."""
        return _FIRST_SAMPLE + timedelta(days=number % 15_000)

    def as_text(self, value: Any) -> str:
        # PostgreSQL would read 1767221201 as a day in the year 176722.
        if isinstance(value, int | Decimal) and not -_LEAST_EPOCH < value < _LEAST_EPOCH:
            raise BadValue(f"a number is not a {self.name}", "correct the path, or the column's type", _BAD_DATETIME)
        return super().as_text(value)

    def format_for(self, value: Any) -> str | None:
        return guess_format(value, has_day=self.has_day)

    def store(self, values: list[Any], target: Target) -> list[Any]:
        return convert_each(self._stored, values)

    def select_sql(self, expression: str, brackets: str) -> str:
        # JSON has ISO 8601, whatever the DateStyle. Python's types would not do: they have no `infinity`.
        return f"to_json({expression})" if brackets else f"to_json({expression}) #>> '{{}}'"

    def parse(self, values: Sequence[Any]) -> Sequence[Any]:
        def value_or_text(text: str) -> date | time | str:
            return _value_of(self, text) or text.replace("T", " ").replace("+00:00", "+00")  # as psql prints it

        return convert_each(value_or_text, values)

    def read_written(self, value: Any, target: Target) -> Any:
        return _exact_value_of(self, jsontext.as_text(value))

    def sample(self, number: int) -> Any:
        return self.spell(self.sample_moment(number).replace(tzinfo=None))

    def _stored(self, text: str) -> date | time | str:
        value = _value_of(self, text)
        if value is None:
            raise DoubtfulValue
        return value


class Date(Moment):
    """date, which drops any time of day."""

    name = "date"
    sql_types = ("date",)
    string_format = "date"
    wider = ("timestamp", "timestamptz")
    in_process = sql_types

    def stored_value(self, reading: IsoTime) -> date:
        return reading.day

    def drops_part_of(self, reading: IsoTime) -> bool:
        return bool(reading.clock) or super().drops_part_of(reading)

    def spell(self, moment: datetime) -> str:
        return moment.date().isoformat()


class Time(Moment):
    """time without time zone, which drops any day and offset."""

    name = "time"
    sql_types = ("time", "time without time zone")
    string_format = "time"
    also_read_by = ("timestamp",)
    in_process = ("time",)
    has_day = False

    def stored_value(self, reading: IsoTime) -> time | str:
        if reading.clock == timedelta(days=1):
            return "24:00:00"
        return (datetime.min + reading.clock).time()

    def spell(self, moment: datetime) -> str:
        return moment.time().isoformat()

    def sample_moment(self, number: int) -> datetime:
        return _FIRST_SAMPLE + timedelta(seconds=number % 3600)


class Timestamp(Moment):
    """timestamp without time zone, which drops any offset."""

    name = "timestamp"
    sql_types = ("timestamp", "timestamp without time zone")
    wider = ("timestamptz",)
    also_read_by = ("time",)
    in_process = sql_types

    def stored_value(self, reading: IsoTime) -> datetime | str:
        return reading.local()


class Instant(Moment):
    """timestamp with time zone."""

    name = "timestamptz"
    sql_types = ("timestamptz", "timestamp with time zone")
    string_format = "date-time"
    in_process = sql_types

    def stored_value(self, reading: IsoTime) -> datetime | str:
        return reading.in_utc()

    def drops_part_of(self, reading: IsoTime) -> bool:
        return reading.is_rounded

    def read_written(self, value: Any, target: Target) -> Any:
        """Return an expected instant. Without an offset it is in the database's zone, as it would be in a reply."""
        instant = super().read_written(value, target)
        if target.zone is UTC or not isinstance(instant, datetime):
            return instant
        reading = self.read(jsontext.as_text(value))
        if reading is None or reading.offset is not None:
            return instant
        # Where the clocks change, PostgreSQL takes the later of two instants.
        return max(instant.replace(tzinfo=target.zone, fold=fold).astimezone(UTC) for fold in (0, 1))

    def sample(self, number: int) -> Any:
        return f"{super().sample(number)}Z"


@lru_cache(maxsize=4096)
def _value_of(kind: Moment, text: str) -> date | time | str | None:
    reading = kind.read(text)
    return None if reading is None else kind.stored_value(reading)


@lru_cache(maxsize=4096)
def _exact_value_of(kind: Moment, text: str) -> date | time | str:
    reading = kind.read(text)
    if reading is None or kind.drops_part_of(reading):
        return text
    return kind.stored_value(reading)


DATE = Date()
TIME = Time()
TIMESTAMP = Timestamp()
TIMESTAMPTZ = Instant()
KINDS = (DATE, TIME, TIMESTAMP, TIMESTAMPTZ)
