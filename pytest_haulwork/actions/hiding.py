"""Keeping what one task hides out of the output of the tasks that read its rows."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from pytest_haulwork.core.escapes import unescaped
from pytest_haulwork.core.masking import SHORTEST_HIDDEN, Secrets
from pytest_haulwork.definitions.hiddenfields import hidden_fields_of
from pytest_haulwork.definitions.project import Project, TaskFiles
from pytest_haulwork.definitions.secrets import literal_secrets, secrets_in_text, secrets_of
from pytest_haulwork.http.variables import uses_of

if TYPE_CHECKING:
    from pytest_haulwork.sql.database import Database

Environment = Callable[[str], str | None]

# A message may have cut a value short, so only its start is looked for.
_START = 24
_IN_COLUMN = f"""SELECT DISTINCT {{column}}::text FROM {{table}}
    WHERE length({{column}}::text) >= {SHORTEST_HIDDEN} AND strpos({{text}}, left({{column}}::text, {_START})) > 0"""
_IN_DOCUMENT = f"""SELECT DISTINCT pair ->> 'key', pair ->> 'value' FROM {{table}},
        jsonb_path_query({{column}}::jsonb, 'strict $.** ? (@.type() == "object").keyvalue()') AS pair
    WHERE jsonb_typeof(pair -> 'value') IN ('string', 'number') AND length(pair ->> 'value') >= {SHORTEST_HIDDEN}
        AND strpos({{text}}, left(pair ->> 'value', {_START})) > 0"""

_credentials: WeakKeyDictionary[Project, dict[str, tuple[set[str], set[str]]]] = WeakKeyDictionary()


def secrets_for(files: TaskFiles, environment: Environment, *, has_real_values: bool) -> Secrets:
    """What the task's output must not show: its secrets, those of the tasks that feed it, and real people's data."""
    secrets = secrets_of(files.task)
    if has_real_values:
        secrets.hide_fields(partial(hidden_fields_of, files))
    own_variables = uses_of(files.task.fetches) if files.task.depends else {}
    for source in _sources_of(files):
        values, variables = _credentials_of(source)
        for value in values:
            secrets.add_credential(value)
        for name in variables - own_variables.keys():
            secrets.add_credential(environment(name) or "")
    return secrets


def hide_stored_values(secrets: Secrets, files: TaskFiles, database: "Database", texts: Iterable[object]) -> None:
    """Have `secrets` mask each hidden value of the task's table, and of its dependencies', that the texts hold.

    SQL can give a value any name, and PostgreSQL quotes it under none, so the tables are asked.
    """
    text = "\n".join(map(str, texts))
    if not (text.strip() and secrets.has_real_values):
        return
    plain = unescaped(text)
    searched = "\n".join(dict.fromkeys([text, plain, plain.replace("+", " "), unescaped(text.replace("+", " "))]))
    for task_id in files.project.with_dependencies([files.task.id]):
        holder = files.project.files(task_id)
        for value in stored_hidden_values(holder, database, searched, in_documents=holder is not files):
            secrets.add_hidden(value)


def stored_hidden_values(files: TaskFiles, database: "Database", text: str, in_documents: bool = True) -> list[str]:
    """The hidden values of a task's table whose start stands in the text."""
    import psycopg
    from psycopg import sql

    from pytest_haulwork.sql.names import quoted, quoted_table

    hidden = hidden_fields_of(files)
    table = quoted_table(files.task)
    literal = sql.quote(re.sub("[\0\ud800-\udfff]", " ", text))
    values: list[str] = []
    # The table may be missing, or closed to this user; its rows cannot have been read then either.
    with suppress(psycopg.Error), database.trial():
        for column in database.execute(f"SELECT * FROM {table} LIMIT 0").description or []:
            parts = {"column": quoted(column.name), "table": table, "text": literal}
            if test := hidden.test_for_column(column.name):
                values += [value for (value,) in database.execute(_IN_COLUMN.format(**parts)) if test(value)]
            if column.type_display not in ("json", "jsonb") or not in_documents:
                continue
            for key, value in database.execute(_IN_DOCUMENT.format(**parts)).fetchall():
                inner_test = hidden.test_for_field((column.name, key)) or test
                if inner_test and inner_test(value):
                    values.append(value)
    return values


def _sources_of(files: TaskFiles) -> Iterator[TaskFiles]:
    """The tasks whose rows can reach this one, through `depends` and `given`."""
    project = files.project
    seen: set[str] = set()
    readers = [files]
    for reader in readers:
        given = [item.task_id for scenario in reader.tests.written for item in scenario.given]
        for task_id in (*reader.task.depends, *given):
            if task_id not in seen and project.has_task(task_id):
                seen.add(task_id)
                readers.append(project.files(task_id))
                yield readers[-1]


def _credentials_of(files: TaskFiles) -> tuple[set[str], set[str]]:
    """The credentials that the task's files spell out, and the names of the variables that hold the others."""
    known = _credentials.setdefault(files.project, {})
    if files.task.id not in known:
        fetches = files.task.fetches
        variables = {name for name, use in uses_of(fetches).items() if use.is_secret}
        values = {value for fetch in fetches for _, value, _ in literal_secrets(fetch)}
        for scenario in files.tests.written:
            for name, value in scenario.env.items():
                values.update([value] if name in variables else (inner for _, inner in secrets_in_text(value)))
        known[files.task.id] = values, variables
    return known[files.task.id]
