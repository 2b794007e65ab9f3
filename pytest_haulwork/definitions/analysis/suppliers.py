"""Which task's requests bring the replies that a task loads: its own, or those of a task that it depends on."""

from msgspec import Struct

from pytest_haulwork.definitions.actions import JsonLoad
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.restapi import RestApi


class Supplier(Struct, frozen=True):
    """A task that sends requests, with the json actions of one task that load their replies."""

    files: TaskFiles
    fetches_by_load: dict[JsonLoad, list[RestApi]]

    def loads_of(self, fetch: RestApi) -> list[JsonLoad]:
        return [load for load, fetches in self.fetches_by_load.items() if fetch in fetches]


def suppliers_of(files: TaskFiles) -> list[Supplier]:
    """Return the task itself, and then each other task whose replies it loads."""
    task = files.task
    own = Supplier(files, {load: task.fetches_for(load) for load in task.loads})
    loads_of_others = [load for load, fetches in own.fetches_by_load.items() if not fetches]
    if not loads_of_others:
        return [own]
    project = files.project
    above = [project.files(task_id) for task_id in project.with_dependencies(project.depends(task.id))]
    earlier_actions = [action for other in above for action in other.task.actions]
    fetched = {load: task.fetches_for(load, earlier_actions) for load in loads_of_others}
    suppliers = [own]
    for other in above:
        theirs = {load: [one for one in fetches if one in other.task.fetches] for load, fetches in fetched.items()}
        if any(theirs.values()):
            suppliers.append(Supplier(other, theirs))
    return suppliers
