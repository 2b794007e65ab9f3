"""ISO 8601 dates and times, read as PostgreSQL reads them in UTC."""

import re
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from functools import lru_cache

MOMENT_KINDS = ("date", "time", "timestamp", "timestamptz")

_DAY = r"(?P<day>\d{4}-\d\d-\d\d|\d{8})"
_CLOCK = r"(?P<hours>\d\d)(?P<colon>:?)(?P<minutes>\d\d)(?:(?P=colon)(?P<seconds>\d\d(?:\.\d{1,30})?))?"
_ZONE = r" ?(?P<zone>[Zz]|UTC|(?P<sign>[-+])(?P<zone_hours>0\d|1[0-5])(?::?(?P<zone_minutes>[0-5]\d))?)?"
_MOMENT = re.compile(rf"{_DAY}(?:[Tt ]{_CLOCK}{_ZONE})?", re.ASCII)
_TIME = re.compile(rf"(?:{_DAY} |T)?{_CLOCK}{_ZONE}", re.ASCII)


@lru_cache(maxsize=4096)
def parse_moment(kind: str, text: str, exactly: bool = False) -> date | time | None:
    """None where the text is no such value; with `exactly`, also where storing it would drop a part of it."""
    match = (_TIME if kind == "time" else _MOMENT).fullmatch(text.strip())
    if not match or (clock := _clock(match)) is None:
        return None
    offset = timedelta(hours=int(match["zone_hours"] or 0), minutes=int(match["zone_minutes"] or 0))
    too_precise = len((match["seconds"] or "").rstrip("0")) > len("59.999999")
    if exactly and (too_precise or (offset and kind != "timestamptz") or (clock and kind == "date")):
        return None
    try:
        day = date.fromisoformat(match["day"] or "2000-01-01")
        moment = datetime.combine(day, time()) + clock
        if kind == "timestamptz":
            return (moment + offset if match["sign"] == "-" else moment - offset).replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        return None
    if kind == "time":
        return moment.time() if moment.date() == day else None
    return day if kind == "date" else moment


def _clock(match: re.Match[str]) -> timedelta | None:
    hours, minutes = int(match["hours"] or 0), int(match["minutes"] or 0)
    microseconds = round(Decimal(match["seconds"] or 0) * 10**6)
    clock = timedelta(hours=hours, minutes=minutes, microseconds=microseconds)
    return clock if minutes < 60 and microseconds < 61 * 10**6 and clock <= timedelta(days=1) else None
