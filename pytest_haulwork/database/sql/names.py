"""Quoting names and text for SQL."""

from pytest_haulwork.definitions.task import Task


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def quoted_table(task: Task) -> str:
    """Return the task's table as `"schema"."table"`."""
    return f"{quoted(task.schema)}.{quoted(task.table)}"


def text_literal(text: str) -> str:
    """Return the text as a string constant that means the same whatever `standard_conforming_strings` says."""
    escaped = text.replace("\\", "\\\\").replace("'", "''")
    return f"E'{escaped}'"
