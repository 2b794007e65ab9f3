"""Deciding whether a text is a PostgreSQL interval.

The `definition` item has no server to ask. A test compares the answers with PostgreSQL's.
"""

import re
from enum import Enum, auto

_SPELLINGS = {
    "microsecond": "us usec usecs usecond useconds microsecon",
    "millisecond": "ms msec msecs msecond mseconds millisecon",
    "second": "s sec secs second seconds",
    "minute": "m min mins minute minutes",
    "hour": "h hr hrs hour hours",
    "day": "d day days",
    "week": "w week weeks",
    "month": "mon mons month months",
    "year": "y yr yrs year years",
    "decade": "dec decs decade decades",
    "century": "c cent century centuries",
    "millennium": "mil mils millennia millennium",
}
_UNITS = {spelling: unit for unit, spellings in _SPELLINGS.items() for spelling in spellings.split()}
_COMPARED_LETTERS = 10  # PostgreSQL looks no further into a word
_CLOCK_UNITS = ("hour", "minute", "second", "millisecond", "microsecond")
_BELOW_A_SECOND = ("millisecond", "microsecond")

_NUMBER = r"(?:[0-9]{1,9}(?:\.[0-9]*)?|\.[0-9]+)"
_FIELD = rf"""(?x)[\s,;@]*(?:[-+]\s*)?(?:
        (?P<clock>[0-9]{{1,9}}:[0-5]?[0-9](?::(?:[0-5]?[0-9]|60))?(?:\.[0-9]+)?)(?![0-9:.])
        |(?P<months>[0-9]{{1,8}}-(?:1[01]|0?[0-9]))(?![-0-9.])
        |(?P<number>{_NUMBER})(?![-0-9:.])\s*
            (?P<word>[a-z]*+(?![-+/.0-9])|(?:[dhmsy]|mon|dec)(?=[+0-9])|(?![a-z]))  # few may touch the next number
    )"""
_ISO_NUMBER = rf"-?{_NUMBER}"
_ISO = (
    rf"P(?=.)(?:{_ISO_NUMBER}[YMWD])*(?:T(?:{_ISO_NUMBER}[HMS])*)?"
    r"|P[0-9]{4}-?[0-9]{2}-?[0-9]{2}(?:T[0-9]{2}:?[0-9]{2}:?[0-9]{2})?"
)


class Reading(Enum):
    """How PostgreSQL reads a text that should be an interval."""

    INTERVAL = auto()
    BARE_SECONDS = auto()  # an interval whose last number has no unit
    NO_INTERVAL = auto()


def read_interval(text: str) -> Reading:
    """Return how PostgreSQL would read the text as an interval."""
    if re.fullmatch(_ISO, text):
        return Reading.INTERVAL
    fields = _fields(text)
    if not fields:
        return Reading.NO_INTERVAL
    units: list[str | None] = []
    for field, following in zip(fields, [*fields[1:], None], strict=True):
        units += _units_of(field, following)
    if None in units or len(set(units)) < len(units):
        return Reading.NO_INTERVAL
    is_bare = fields[-1]["number"] and not fields[-1]["word"]
    if not is_bare:
        return Reading.INTERVAL
    return Reading.NO_INTERVAL if "ago" in text.lower() else Reading.BARE_SECONDS


def _fields(text: str) -> list[re.Match[str]]:
    """Split an interval into its fields. Return none if any text is left over."""
    text = text.lower().rstrip(" ,;").removesuffix(" ago").rstrip()
    fields = []
    position = 0
    while position < len(text):
        field = re.compile(_FIELD).match(text, position)
        if field is None:
            return []
        fields.append(field)
        position = field.end()
    return fields


def _units_of(field: re.Match[str], following: re.Match[str] | None) -> tuple[str | None, ...]:
    """Return the units that a field sets, with None for an unknown one. An interval may set each unit once."""
    if field["clock"]:
        return _CLOCK_UNITS
    if field["months"]:
        return ("month",)
    unit = None
    if field["word"]:
        unit = _UNITS.get(field["word"][:_COMPARED_LETTERS])
    elif following is None:
        unit = "second"
    elif following["clock"] or _UNITS.get(following["word"]) == "hour":
        unit = "day"
    has_fraction = bool(field["number"].partition(".")[2].strip("0"))
    if unit == "second" and has_fraction:
        return (unit, *_BELOW_A_SECOND)
    return (unit,)
