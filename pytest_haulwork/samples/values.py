"""Made-up values: those that a column should take, and those that a schema allows."""

import math
import re
from collections.abc import Iterator
from datetime import date, timedelta
from decimal import Decimal
from typing import Any

from pytest_haulwork.definitions.coltypes import ColumnType, kind_of_type
from pytest_haulwork.schemas.keywords import Schema
from pytest_haulwork.tables.table import TableColumn

_BY_TYPE = {
    "interval": "1 day",
    "inet": "192.0.2.1",
    "cidr": "192.0.2.0/24",
    "macaddr": "00:00:5e:00:53:01",
    "timetz": "12:00:00+00",
    "point": "(1,1)",
    "hstore": "a=>1",
    "xml": "<a/>",
    "bytea": "\\x01",
    "geometry": "POINT(1 1)",
    "geography": "POINT(1 1)",
    "daterange": "[2026-01-01,2026-01-02)",
    "tsrange": "[2026-01-01,2026-01-02)",
    "tstzrange": "[2026-01-01,2026-01-02)",
    **dict.fromkeys(["int4range", "int8range", "numrange"], "[1,2)"),
}
_KIND_OF_FORMAT = {"date": "date", "date-time": "timestamptz", "time": "time", "uuid": "uuid"}
_BY_FORMAT = {
    "email": "user{n}@example.com",
    "uri": "https://example.com/{n}",
    "url": "https://example.com/{n}",
    "hostname": "host{n}.example.com",
    "ipv4": "192.0.2.{n}",
    "ipv6": "2001:db8::{n}",
    "duration": "P{n}D",
}
FORMAT_BITS = {"int32": 32, "int64": 64}


def of_kind(kind: str, number: int) -> Any:
    """A value that differs for each number."""
    day = date(2026, 1, 1) + timedelta(days=number % 30_000)
    return {
        "int": number,
        "decimal": number,
        "bool": bool(number % 2),
        "json": {"n": number},
        "date": day.isoformat(),
        "timestamp": f"{day}T12:00:00",
        "timestamptz": f"{day}T12:00:00Z",
        "time": f"12:{number // 60 % 60:02}:{number % 60:02}",
        "uuid": f"00000000-0000-4000-8000-{number:012}",
    }.get(kind, str(number))


def fitting_values(declared: ColumnType, target: TableColumn | None, limits: str, number: int) -> list[Any]:
    """Values that the column is likely to take, the likeliest first. `limits` is the SQL of its CHECKs and labels."""
    kind = declared.conversion if declared.conversion != "text" else kind_of_type(declared.sql)
    if target and kind in ("text", "other"):
        kind = target.kind
    values = list(_within_limits(kind, limits, number))
    if kind == "other":
        values.append(_BY_TYPE.get(target.base if target else declared.sql, str(number)))
    elif kind == "text" and target and target.length:
        values.append(str(number)[-target.length :])
    elif kind in ("int", "decimal") and target and (bounds := target.bounds):
        values.append(number % (bounds[1] + 1))
    else:
        values.append(of_kind(kind, number))
    return [[value] for value in values] if declared.is_array or (target and target.is_array) else values


def limit_numbers(limits: str) -> list[Decimal]:
    return [Decimal(text) for text in re.findall(r"(?<![\w.])-?\d+(?:\.\d+)?", limits)]


def _within_limits(kind: str, limits: str, number: int) -> Iterator[Any]:
    if kind in ("int", "decimal"):
        bounds = list(map(int, limit_numbers(limits)))
        if bounds and "ANY" not in limits:
            inside = min(bounds) + number
            yield inside if inside < max(bounds) or (len(bounds) == 1 and ">" in limits) else min(bounds) + 1
        yield from bounds
    elif re.search(r"(?<![<>!])= \(*(ANY|')", limits):
        yield from (text.replace("''", "'") for text in re.findall(r"'((?:[^']|'')*)'", limits))
    elif "@" in limits:
        yield _BY_FORMAT["email"].format(n=number)
    elif length := re.search(r"length\(.*?\) >?= (\d{1,4})", limits):
        yield str(number).rjust(int(length[1]), "1")


def number_range(form: Schema) -> tuple[Any, Any]:
    """The least and the greatest number that a schema states, or None."""
    step = 1 if form.get("type") == "integer" else Decimal("0.01")
    bits = FORMAT_BITS.get(form.get("format", ""))
    lows = [form.get("minimum"), form["exclusiveMinimum"] + step if "exclusiveMinimum" in form else None]
    highs = [form.get("maximum"), form["exclusiveMaximum"] - step if "exclusiveMaximum" in form else None]
    low = max((n for n in [*lows, -(2 ** (bits - 1)) if bits else None] if n is not None), default=None)
    high = min((n for n in [*highs, 2 ** (bits - 1) - 1 if bits else None] if n is not None), default=None)
    if form.get("type") == "integer":
        return low if low is None else math.ceil(low), high if high is None else math.floor(high)
    return low, high


def in_format(form: Schema, number: int) -> str | None:
    name = form.get("format", "")
    if name in _KIND_OF_FORMAT:
        return str(of_kind(_KIND_OF_FORMAT[name], number))
    return _BY_FORMAT[name].format(n=number % 250) if name in _BY_FORMAT else None


def allowed_scalars(form: Schema, kind: str | None, number: int) -> Iterator[Any]:
    """Values that a schema is likely to allow; the caller validates them."""
    if "const" in form or "enum" in form:
        yield from sorted(form.get("enum", [form.get("const")]), key=lambda value: value is None)
    elif kind in ("integer", "number"):
        low, high = number_range(form)
        step = form.get("multipleOf", 1)
        yield from (n for n in (number, low and low + number, low, high) if n is not None)
        yield from (math.ceil((low or 0) / step + extra) * step for extra in (number, 0))
    elif kind in ("boolean", "null"):
        yield True if kind == "boolean" else None
    else:
        yield in_format(form, number) or str(number).rjust(min(int(form.get("minLength", 0)), 100_000), "1")
        yield from [form["example"]] if "example" in form else form.get("examples", [])
        yield str(number)[: int(form.get("maxLength", 9))]
        if "pattern" in form:
            from pytest_haulwork.samples.patterns import simplest_match

            yield simplest_match(form["pattern"], int(form.get("minLength", 0)))
