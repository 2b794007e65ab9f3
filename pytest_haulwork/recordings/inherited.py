"""What one task's recording hides must not show in that of a task whose `repeat_sql` reads it."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import psycopg

from pytest_haulwork.actions.context import ActionContext
from pytest_haulwork.core import jsontext
from pytest_haulwork.definitions.paths import json_path
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.recordings.redaction import Redactor
from pytest_haulwork.sql.names import quoted, quoted_table


def hidden_by_dependencies(context: ActionContext, values: list[Any]) -> list[Any]:
    """Those of the values that stand in a redacted column of a task that this one depends on."""
    project = context.files.project
    database = context.store.database()
    by_text = {jsontext.as_text(value): value for value in values if value is not None}
    hidden: list[Any] = []
    for task_id in project.with_dependencies(project.depends(context.task.id)):
        files = project.files(task_id)
        for name, hides in _redacted_columns(files):
            column = f"{quoted(name)}::text"
            query = f"SELECT DISTINCT {column} FROM {quoted_table(files.task)} WHERE {column}".replace("%", "%%")
            with suppress(psycopg.errors.UndefinedTable, psycopg.errors.UndefinedColumn), database.trial():
                rows = database.execute(f"{query} = ANY(%s)", (list(by_text),))
                hidden += filter(hides, (by_text[text] for (text,) in rows))
    return hidden


def _redacted_columns(files: TaskFiles) -> Iterator[tuple[str, Callable[[Any], bool]]]:
    # A column's path starts at a record, and one in `live.redact` may start above it.
    listed = {keys[-1:]: where for keys, where in files.tests.redacted.items()}
    redactor = Redactor(listed, files.tests.kept)
    for column in (column for load in files.task.loads for column in load.columns if column.path):
        for read in json_path(str(column.path)).reads:
            keys = tuple(step for step in read.steps if isinstance(step, str))
            if hides := redactor.test_for(keys):
                yield column.name, hides
