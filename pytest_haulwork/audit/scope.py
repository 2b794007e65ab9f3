"""Which tasks can be reconciled. Collection asks this, so it imports nothing heavy."""

from pytest_haulwork.definitions.project import TaskFiles


def can_be_reconciled(files: TaskFiles) -> bool:
    """Whether the task fetches, and loads by a key."""
    task = files.task
    return bool(task.fetches and task.keys)
