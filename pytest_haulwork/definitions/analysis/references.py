"""Which task's table each reference of a contract leads to."""

from collections.abc import Iterator
from contextlib import suppress

from pytest_haulwork.core.findings import Fault
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.testfiles.contract import Reference


def references_of(files: TaskFiles) -> Iterator[tuple[Reference, TaskFiles | None]]:
    """Yield the task's `references` and ODCS relationships, each with the task that it names, or None."""
    project = files.project
    contract = files.tests.contract
    for reference in contract.references:
        yield reference, project.files(reference.target) if project.has_task(reference.target) else None
    if contract.odcs:
        from pytest_haulwork.definitions.odcs.table import read_odcs

        with suppress(Fault):  # the gate reports a file that cannot be read
            for reference in read_odcs(contract.odcs, files.task).references:
                yield reference, _task_of_table(files, reference.target.lower())


def _task_of_table(files: TaskFiles, name: str) -> TaskFiles | None:
    """Return a task that loads the named table. Among namesakes, the one in this task's schema is meant."""
    project = files.project
    if project.has_task(name):
        return project.files(name)
    schema, _, table = name.rpartition(".")
    own_first = (schema or files.task.schema, table)
    found = [own_first] if own_first in project.tasks_by_table else []
    if not (found or schema):
        found = [known for known in project.tasks_by_table if known[1] == table]
    return project.files(project.tasks_by_table[found[0]][0]) if len(found) == 1 else None
