"""Rules for column names, which dapu puts in SQL as they are written."""

import re
from collections.abc import Iterator

from pytest_haulwork.core.findings import Finding, Position
from pytest_haulwork.definitions.sqlnames import sql_name
from pytest_haulwork.rules.codes import LOADS_NOTHING, rule

_PLAIN = re.compile(r"[^\W\d][\w$]*")
# PostgreSQL's reserved key words, which no unquoted column can be named.
_RESERVED_WORDS = """
    all analyse analyze and any array as asc asymmetric authorization binary both case cast check collate collation
    column concurrently constraint create cross current_catalog current_date current_role current_schema current_time
    current_timestamp current_user default deferrable desc distinct do else end except false fetch for foreign freeze
    from full grant group having ilike in initially inner intersect into is isnull join lateral leading left like
    limit localtime localtimestamp natural not notnull null offset on only or order outer overlaps placing primary
    references returning right select session_user similar some symmetric table tablesample then to trailing true
    union unique user using variadic verbose when where window with
"""
_RESERVED = frozenset(_RESERVED_WORDS.split())


def spelled_for_sql(name: str) -> str:
    """Return a name as SQL must have it, quoted only where it needs that."""
    if name == name.lower() and not _needs_quotes(name):
        return name
    return '"' + name.replace('"', '""') + '"'


def _needs_quotes(name: str) -> bool:
    return name in _RESERVED or not _PLAIN.fullmatch(name)


def check_column_name(written: str, where: Position) -> Iterator[Finding]:
    """Yield `dapu-sql-name` if a column's name needs quotes and is written without them."""
    written = written.strip()
    if not written.startswith('"') and _needs_quotes(sql_name(written)):
        message = f"dapu would put `{written}` in SQL unquoted, {LOADS_NOTHING}"
        yield rule("dapu-sql-name", where, message, f"write the name as '\"{written}\"'")
