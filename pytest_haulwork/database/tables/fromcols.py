"""The table that only `cols` and `pkcols` describe."""

from pytest_haulwork.database.sql.names import quoted, quoted_table
from pytest_haulwork.database.sql.scripts import Script
from pytest_haulwork.definitions.actions import Column
from pytest_haulwork.definitions.task import Task


def key_of(task: Task) -> tuple[str, ...]:
    """Return the table's unique key, which is the first `pkcols` that rows are merged on."""
    return next((load.keys for load in task.loads if load.keys and load.strategy != "append"), ())


def columns_of(task: Task) -> dict[str, Column]:
    """Return the table's columns. Where several actions list one, the first decides."""
    columns: dict[str, Column] = {}
    for load in task.loads:
        for column in load.columns:
            columns.setdefault(column.name, column)
    return columns


def table_from_cols(task: Task) -> Script | None:
    """Return the table's DDL, in which each line is blamed on the line of the definition that it comes from."""
    columns = columns_of(task).values()
    if not columns:
        return None
    action_line = task.loads[0].where.line
    parts = [f"{quoted(column.name)} {column.type.sql}" for column in columns]
    lines = [action_line, *(column.source.at("type").line for column in columns)]
    if key := key_of(task):
        parts.append(f"CONSTRAINT {quoted(task.constraint)} UNIQUE ({', '.join(map(quoted, key))})")
        lines.append(action_line)
    body = ",\n".join(part.replace("\n", " ") for part in parts)
    return Script(task.source.file, f"CREATE TABLE IF NOT EXISTS {quoted_table(task)} (\n{body})", tuple(lines))
