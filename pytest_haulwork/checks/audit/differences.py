"""Which differences between production and the warehouse matter, how much, and which are only another spelling."""

import re

import psycopg

from pytest_haulwork.core.findings import Finding, Position
from pytest_haulwork.database.catalog.diff import Difference, definition_of, mismatch
from pytest_haulwork.database.catalog.model import CatalogColumn, CatalogObject, CatalogTable
from pytest_haulwork.database.catalog.snapshot import DISABLED, SAME_SPELLING
from pytest_haulwork.database.sql.database import Database
from pytest_haulwork.database.sql.names import quoted
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.rules.codes import rule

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


def is_worth_reporting(difference: Difference) -> bool:
    """Return whether the audit reports a difference.

    Production may have functions of its own. A sequence, type or schema shows in the tables that use it.
    """
    subject = difference.subject
    if isinstance(subject, CatalogTable):
        return True
    if difference.part == "grant":
        # Every new function has this right, unless the DBA has taken it away.
        return not (difference.old and difference.old.role == "PUBLIC" and subject.kind == "function")
    return subject.kind == "function" and difference.aspect != "added"


def as_finding(difference: Difference, task: Task | None, where: Position, remedy: str, *details: str) -> Finding:
    """Turn a difference into an error, or into a warning if it cannot change which rows are stored.

    `task` is the one that loads the table, if any does.
    """
    subject = difference.subject
    text = mismatch(difference, "production")
    is_refusing = difference.part == "column" and difference.new and _refuses_rows(difference.new, task)
    if is_refusing and difference.aspect == "added":
        text = f"only production has `{difference.name}`, and as NOT NULL it refuses every new row"
    if task is None and subject.full_name not in text:
        text = f"{subject.full_name}: {text}"
    is_mild = _is_mild(difference) and not (is_refusing and difference.aspect in ("added", "default"))
    return rule("production-differs" if is_mild else "table-differs", where, text, remedy, *details)


def _is_mild(difference: Difference) -> bool:
    old = difference.old
    new = difference.new
    if difference.aspect == "added":
        return difference.part != "grant"  # a file has revoked it
    if difference.aspect == "default":
        return not (old.is_generated or new.is_generated)
    if difference.aspect == "labels":
        return set(old.labels) <= set(new.labels)
    if isinstance(old, CatalogObject):
        return False
    if isinstance(old, CatalogTable):
        return old.is_partition  # production may drop old ones
    return difference.part == "index" and old.kind == "index"


def _refuses_rows(column: CatalogColumn, task: Task | None) -> bool:
    """Whether the column needs a value that a load of the task does not give."""
    if task is None or column.nullable or column.default is not None:
        return False
    return any(column.name not in {loaded.name for loaded in load.columns} for load in task.loads)


def is_respelling(warehouse: Database, difference: Difference) -> bool:
    """Return whether both sides of a difference mean the same. Its old side must exist in `warehouse`.

    Two servers or a dump may spell them differently, so each is created there, and the parsed trees are compared.
    """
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
    noun = difference.part or "view"
    if not difference.part and subject.kind == "function":
        noun = "function" if "\n RETURNS " in text else "procedure"
    statement = _STATEMENTS[noun].format(text=text, table=table)
    with warehouse.trial():
        warehouse.execute(SAME_SPELLING)
        warehouse.connection.execute(statement.encode(), binary=True)  # this protocol takes only one statement
        return [_HOW_IT_WAS_WRITTEN.sub("", row) for (row,) in warehouse.execute(_PARSED)]
