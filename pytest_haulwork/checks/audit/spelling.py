"""Whether two definitions mean the same, though two servers or a dump have spelt them differently.

Each is created in the scratch warehouse, and the trees that PostgreSQL has parsed are compared.
"""

import re

import psycopg

from pytest_haulwork.database.catalog.diff import Difference, Subject, definition_of
from pytest_haulwork.database.catalog.snapshot import DISABLED, SAME_SPELLING
from pytest_haulwork.database.sql.database import Database
from pytest_haulwork.database.sql.names import quoted

_NAME = "haulwork_spelling"
_STATEMENTS = {
    "view": f"CREATE TEMPORARY VIEW {_NAME} AS {{text}}",
    "column": f"CREATE TEMPORARY VIEW {_NAME} AS SELECT ({{text}}) AS value FROM {{table}}",
    "function": f"CREATE FUNCTION pg_temp.{_NAME} {{text}}",
    "procedure": f"CREATE PROCEDURE pg_temp.{_NAME} {{text}}",
    "constraint": f"ALTER TABLE {{table}} ADD CONSTRAINT {_NAME} {{text}}",
    "index": f"CREATE INDEX {_NAME} ON {{table}} {{text}}",
    "trigger": f"CREATE TRIGGER {_NAME} {{text}}",
    "rule": f"CREATE RULE {_NAME} AS {{text}}",
    "policy": f"CREATE POLICY {_NAME} ON {{table}} {{text}}",
}
# The catalog's rows of the new thing, without its own identity.
_PARSED = f"""
    SELECT replace((to_jsonb(r) - 'oid' - 'ev_class')::text, ':relid ' || ev_class || ' ', '') FROM pg_rewrite r
        WHERE rulename = '{_NAME}' OR ev_class = to_regclass('pg_temp.{_NAME}')
    UNION ALL SELECT (to_jsonb(p) - 'oid' - 'pronamespace')::text FROM pg_proc p WHERE proname = '{_NAME}'
    UNION ALL SELECT (to_jsonb(k) - 'oid' - 'conindid')::text FROM pg_constraint k WHERE conname = '{_NAME}'
    UNION ALL SELECT concat(to_jsonb(i) - 'indexrelid', relam, reloptions)
        FROM pg_index i JOIN pg_class c ON c.oid = indexrelid WHERE relname = '{_NAME}'
    UNION ALL SELECT (to_jsonb(g) - 'oid')::text FROM pg_trigger g WHERE tgname = '{_NAME}'
    UNION ALL SELECT (to_jsonb(p) - 'oid')::text FROM pg_policy p WHERE polname = '{_NAME}'
    ORDER BY 1"""
# A parsed tree notes where each part was written, and whether in SQL's own syntax or as a call.
_HOW_IT_WAS_WRITTEN = re.compile(r":\w*(?:location|format|stmt_len|list_start|list_end) -?\d+")
# Up to PostgreSQL 13, EXTRACT became a call of `date_part`, which gives a float and takes a date as it is.
_EXTRACT = re.compile(r"\bEXTRACT\((\w+) FROM ")
_NOT_VALID = " NOT VALID"
_FLOAT = "::double precision"
_LINE_END = re.compile(r"[ \t\r]+$", re.MULTILINE)


def is_respelling(warehouse: Database, difference: Difference) -> bool:
    """Return whether both sides of a difference mean the same. Its old side must exist in `warehouse`."""
    if not difference.part:
        texts = [definition_of(difference.old), definition_of(difference.new)]
    elif difference.part == "column" and difference.old.is_generated == difference.new.is_generated:
        texts = [difference.old.default, difference.new.default]
    elif difference.part != "column" and difference.old.kind == difference.new.kind:
        texts = [*_without_state(difference.old.definition, difference.new.definition)]
    else:
        return False
    if None in texts:
        return False
    expected, real = _in_one_dialect([text or "" for text in texts])
    if expected == real:
        return True
    try:
        return _parsed(warehouse, difference, expected) == _parsed(warehouse, difference, real)
    except psycopg.Error:
        return False


def _without_state(expected: str, real: str) -> tuple[str, str]:
    """Return both definitions without NOT VALID, or without a DISABLED that they share.

    Production may have validated a constraint, and being switched off is no part of a trigger's SQL.
    """
    if expected.endswith(_NOT_VALID):
        return expected.removesuffix(_NOT_VALID), real.removesuffix(_NOT_VALID)
    if expected.startswith(DISABLED) and real.startswith(DISABLED):
        return expected.removeprefix(DISABLED), real.removeprefix(DISABLED)
    return expected, real


def _in_one_dialect(texts: list[str]) -> list[str]:
    texts = [_LINE_END.sub("", text) for text in texts]  # a checkout on Windows changes a function's text
    if not any("date_part(" in text for text in texts):
        return texts
    calls = [_EXTRACT.sub(lambda found: f"date_part('{found[1].lower()}'::text, ", text) for text in texts]
    return [text.replace(_FLOAT, "::numeric") for text in calls]


def _parsed(warehouse: Database, difference: Difference, text: str) -> list[str]:
    subject = difference.subject
    table = f"{quoted(subject.schema)}.{quoted(subject.name)}"
    statement = _STATEMENTS[difference.part or _noun(subject, text)].format(text=text, table=table)
    with warehouse.trial():
        warehouse.execute(SAME_SPELLING)
        warehouse.connection.execute(statement.encode(), binary=True)  # this protocol takes only one statement
        return [_HOW_IT_WAS_WRITTEN.sub("", row) for (row,) in warehouse.execute(_PARSED)]


def _noun(subject: Subject, text: str) -> str:
    if subject.kind != "function":
        return "view"
    return "function" if "\n RETURNS " in text else "procedure"
