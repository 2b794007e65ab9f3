"""The DDL of a table that only `cols` describes."""

from pytest_haulwork.definitions.task import Task
from pytest_haulwork.sql.names import quoted, quoted_table
from pytest_haulwork.sql.scripts import Script
from pytest_haulwork.tables.memory import key_of


def table_from_cols(task: Task) -> Script | None:
    columns = {column.name: column for load in reversed(task.loads) for column in load.columns}
    names = dict.fromkeys(column.name for load in task.loads for column in load.columns)
    if not names:
        return None
    parts = [f"{quoted(name)} {columns[name].type.sql}" for name in names]
    lines = [task.loads[0].where.line, *(columns[name].source.at("type").line for name in names)]
    if key := key_of(task):
        parts.append(f"CONSTRAINT {quoted(task.constraint)} UNIQUE ({', '.join(map(quoted, key))})")
        lines.append(lines[0])
    text = f"CREATE TABLE IF NOT EXISTS {quoted_table(task)} (\n" + ",\n".join(
        part.replace("\n", " ") for part in parts
    )
    return Script(task.source.file, text + ")", tuple(lines))
