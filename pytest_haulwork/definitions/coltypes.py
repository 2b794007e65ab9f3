"""What a column's `type` and `name` mean."""

import re
from functools import lru_cache

from msgspec import Struct

# Types that convert the value, with the SQL type of a table made from `cols`. All others pass it as text.
_CONVERTED = {
    **dict.fromkeys(["int", "integer"], ("int", "bigint")),
    **dict.fromkeys(["dec", "decimal", "numeric", "float"], ("decimal", "numeric")),
    **dict.fromkeys(["bool", "boolean"], ("bool", "boolean")),
    "json": ("json", "json"),
    "jsonb": ("json", "jsonb"),
    **dict.fromkeys(["raw", "sql"], ("raw", "text")),
}
_KINDS = {
    **dict.fromkeys(["smallint", "integer", "bigint", "int2", "int4", "int8"], "int"),
    **dict.fromkeys(["numeric", "decimal", "real", "double precision", "float4", "float8"], "decimal"),
    **dict.fromkeys(["boolean", "bool"], "bool"),
    **dict.fromkeys(["json", "jsonb"], "json"),
    **dict.fromkeys(["text", "varchar", "character varying", "char", "character", "bpchar"], "text"),
    **dict.fromkeys(["timestamp", "timestamp without time zone"], "timestamp"),
    **dict.fromkeys(["timestamptz", "timestamp with time zone"], "timestamptz"),
    **dict.fromkeys(["time", "time without time zone"], "time"),
    "date": "date",
    "uuid": "uuid",
}
COMMON_TYPES = (*_CONVERTED, *_KINDS, "timetz", "interval", "inet", "cidr", "point", "money", "bit", "line", "citext")
TYPE_SYNTAX = re.compile(r"[a-z_][\w. ]*(\([\w, ]+\))?[a-z ]*(\[\])?")

_ASCII_LOWER = str.maketrans("ABCDEFGHIJKLMNOPQRSTUVWXYZ", "abcdefghijklmnopqrstuvwxyz")


class ColumnType(Struct, frozen=True):
    name: str  # as written, in lower case
    conversion: str  # int, decimal, bool, json, raw or text
    is_array: bool
    sql: str


@lru_cache(maxsize=256)
def column_type(written: str) -> ColumnType:
    name = " ".join(written.lower().split())
    base = name.removesuffix("[]").strip()
    conversion, sql = _CONVERTED.get(base, ("text", base))
    is_array = name.endswith("[]")
    return ColumnType(name, conversion, is_array, sql + "[]" * is_array)


def kind_of_type(sql: str) -> str:
    """The kind of values that an SQL type, or an array of it, holds; `other` where only PostgreSQL knows."""
    return _KINDS.get(re.sub(r" ?\(.*\)|\[\]", "", sql), "other")


def sql_name(written: str) -> str:
    """The name that PostgreSQL sees when `written` stands in a statement, as dapu puts it there."""
    written = written.strip()
    quoted = len(written) > 2 and written[0] == written[-1] == '"'
    name = written[1:-1].replace('""', '"') if quoted else written.translate(_ASCII_LOWER)
    return name.encode()[:63].decode(errors="ignore")
