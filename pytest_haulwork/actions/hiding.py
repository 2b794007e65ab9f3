"""Keeping what one task hides out of the output of the tasks that read its rows."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from pytest_haulwork.core.escapes import unescape
from pytest_haulwork.core.masking import MASK, SHORTEST_HIDDEN, Secrets
from pytest_haulwork.definitions.analysis.secrets import (
    hidden_fields_of,
    literal_secrets,
    secrets_in_env,
    secrets_in_text,
    secrets_of,
)
from pytest_haulwork.definitions.project import Project, TaskFiles
from pytest_haulwork.http.building import uses_of

if TYPE_CHECKING:
    from pytest_haulwork.database.sql.database import Database

Environment = Callable[[str], str | None]
Credentials = tuple[set[str], set[str]]  # values, and the names of variables

# A message may have cut a value short, so only its start is looked for.
_START = 24
_QUOTED = r'"((?:[^"\\\n…]|\\.)+)["…]'
_PUNCTUATION = " +-()"
# SQL often changes a value's case or drops its punctuation. Ten characters leave the day of a timestamp.
_IS_MENTIONED = f"""length(value) >= {SHORTEST_HIDDEN} AND (strpos({{text}}, left(value, {_START})) > 0
    OR {{quotes}} <> '' AND strpos(lower(translate({{quotes}}, '{_PUNCTUATION}', '')),
        lower(translate(left(value, 10), '{_PUNCTUATION}', ''))) > 0)"""
_IN_COLUMN = (
    f"SELECT DISTINCT value FROM (SELECT {{column}}::text FROM {{table}}) AS cell (value) WHERE {_IS_MENTIONED}"
)
_IN_DOCUMENT = f"""SELECT DISTINCT key, value FROM (
        SELECT pair ->> 'key', pair ->> 'value' FROM {{table}},
            jsonb_path_query({{column}}::jsonb, 'strict $.** ? (@.type() == "object").keyvalue()') AS pair
        WHERE jsonb_typeof(pair -> 'value') IN ('string', 'number')) AS field (key, value)
    WHERE {_IS_MENTIONED}"""

_credentials: WeakKeyDictionary[Project, dict[str, Credentials]] = WeakKeyDictionary()
_inherited: WeakKeyDictionary[Project, dict[str, Credentials]] = WeakKeyDictionary()


def secrets_for(files: TaskFiles, environment: Environment, *, has_real_values: bool) -> Secrets:
    """Return what a task's output must not show: its secrets, those of the tasks that feed it, and personal data."""
    secrets = secrets_of(files.task)
    if has_real_values:
        secrets.hide_fields(partial(hidden_fields_of, files))
    else:
        hide_env_secrets(secrets, files)
    own_variables = uses_of(files.task.fetches) if files.task.depends else {}
    values, variables = _inherited_credentials(files)
    for value in values:
        secrets.add_credential(value)
    for name in variables - own_variables.keys():
        secrets.add_credential(environment(name) or "")
    return secrets


def hide_env_secrets(secrets: Secrets, files: TaskFiles) -> None:
    """Have `secrets` show the variable's name for each secret in the `env` of the task's scenarios, used or not."""
    for name, value in secrets_in_env(files.tests):
        secrets.add(value, f"%{name}%")


def hide_stored_values(secrets: Secrets, files: TaskFiles, database: "Database", texts: Iterable[object]) -> None:
    """Have `secrets` mask each hidden value of the task's table, and of its dependencies', that the texts hold.

    SQL can give a value any name, and PostgreSQL quotes it under none, so the tables are asked.
    """
    text = "\n".join(map(str, texts))
    if not (text.strip() and secrets.has_real_values):
        return
    plain = unescape(text)
    searched = "\n".join(dict.fromkeys([text, plain, plain.replace("+", " "), unescape(text.replace("+", " "))]))
    for task_id in files.project.with_dependencies([files.task.id]):
        holder = files.project.files(task_id)
        for value in stored_hidden_values(holder, database, searched, in_documents=holder is not files):
            secrets.add_hidden(value)


def stored_hidden_values(files: TaskFiles, database: "Database", text: str, *, in_documents: bool = True) -> list[str]:
    """Return the hidden values of a task's table that a text holds, each as the text spells it."""
    import psycopg

    text = re.sub("[\0\ud800-\udfff]", " ", text)
    quotes = [quote for quote in re.findall(_QUOTED, text) if quote != MASK]
    try:
        with database.trial():
            values = list(_mentioned_values(files, database, text, "\n".join(quotes), in_documents=in_documents))
    except (psycopg.errors.UndefinedTable, psycopg.errors.InvalidSchemaName):
        return []
    except psycopg.Error:  # it is closed to this user, or too large, so any quoted value may be one of its own
        return quotes if any(map(hidden_fields_of(files).test_for_column, files.task.loaded_columns)) else []
    return [form for value in values for form in _spellings(value, text, "\n".join(quotes))]


def _mentioned_values(
    files: TaskFiles, database: "Database", text: str, quotes: str, *, in_documents: bool
) -> Iterator[str]:
    """Yield the hidden values, in columns and inside JSON documents, that the text seems to mention."""
    from pytest_haulwork.database.sql.names import quoted, quoted_table, text_literal

    hidden = hidden_fields_of(files)
    table = quoted_table(files.task)
    parts = {"table": table, "text": text_literal(text), "quotes": text_literal(quotes)}
    for column in database.execute(f"SELECT * FROM {table} LIMIT 0").description or []:
        parts["column"] = quoted(column.name)
        if test := hidden.test_for_column(column.name):
            yield from (value for (value,) in database.execute(_IN_COLUMN.format(**parts)) if test(value))
        if column.type_display not in ("json", "jsonb") or not in_documents:
            continue
        for key, value in database.execute(_IN_DOCUMENT.format(**parts)).fetchall():
            inner_test = hidden.test_for_field((column.name, key)) or test
            if inner_test and inner_test(value):
                yield value


def _spellings(value: str, text: str, quotes: str) -> Iterator[str]:
    """Yield the spellings of a value that the text holds.

    A changed spelling counts only inside quotes, or a person named Will would be found in our own words.
    """
    if value[:_START] in text:
        yield value
    others = [value.upper(), value.lower(), value.title(), value.replace(" ", "T"), value.partition(" 00:00:00")[0]]
    if re.fullmatch(r"[\d +()-]{8,}", value):
        others.append(re.sub(r"\D", "", value))
    yield from (other for other in others if other[:_START] in quotes)


def _inherited_credentials(files: TaskFiles) -> Credentials:
    """Return the credentials of the tasks whose rows can reach this one, through `depends` and `given`."""
    project = files.project
    known = _inherited.setdefault(project, {})
    found: list[Credentials] = []
    seen: set[str] = set()
    readers = [files]
    for reader in readers:
        if reader.task.id in known:  # so a chain of tasks is walked only once
            found.append(known[reader.task.id])
            continue
        given = [item.task_id for scenario in reader.tests.written for item in scenario.given]
        for task_id in (*reader.task.depends, *given):
            if task_id not in seen and project.has_task(task_id):
                seen.add(task_id)
                readers.append(project.files(task_id))
                found.append(_credentials_of(readers[-1]))
    values: set[str] = set()
    variables: set[str] = set()
    for their_values, their_variables in found:
        values |= their_values
        variables |= their_variables
    known[files.task.id] = values, variables
    return values, variables


def _credentials_of(files: TaskFiles) -> Credentials:
    """Return the credentials that a task's files spell out, and the names of the variables that hold the others."""
    known = _credentials.setdefault(files.project, {})
    if files.task.id not in known:
        fetches = files.task.fetches
        variables = {name for name, use in uses_of(fetches).items() if use.is_secret}
        values = {value for fetch in fetches for _, value, _ in literal_secrets(fetch)}
        values.update(value for _, value in secrets_in_env(files.tests))
        for scenario in files.tests.written:
            for name, value in scenario.env.items():
                values.update([value] if name in variables else (inner for _, inner in secrets_in_text(value)))
        known[files.task.id] = values, variables
    return known[files.task.id]
