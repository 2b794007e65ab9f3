"""The files that a missing table might build on: the project's, and those of other tasks whose table is missing too.

They come as queues: a task's files under its id, and each of the project's files under its path.
"""

from collections.abc import Iterable
from itertools import islice

from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.production.applying import tasks_of_table
from pytest_haulwork.production.ledger import read_ledger
from pytest_haulwork.production.realdatabase import RealDatabase
from pytest_haulwork.production.standing import project_standing, task_standing
from pytest_haulwork.production.steps import cols_steps
from pytest_haulwork.versions.plan import Queues, Step, project_steps

_MOST_STRANGERS = 50  # of the tasks that neither `depends` nor PostgreSQL's error points to


class Unapplied:
    def __init__(self, database: RealDatabase, files: TaskFiles) -> None:
        self._database = database
        self._task = files.task
        self._project = files.project
        steps = project_steps(files.project, database.owner)
        ledger = read_ledger(database.connection, files.task.id)
        pending = project_standing(files.project, steps, ledger).pending
        self.project_files: Queues = {str(step.file.path): [step] for step in pending}
        self.routes = files.project.tasks_by_table[files.task.schema, files.task.table]

    def of_the_table(self) -> Queues:
        """The task's files, and those of other routes that load its table."""
        others = [task_id for task_id in self.routes if task_id != self._task.id and self._is_active(task_id)]
        return _filled({task_id: self._history_of(task_id) for task_id in (self._task.id, *others)})

    def of_dependencies(self) -> Queues:
        return self._of_tasks(self._project.with_dependencies([self._task.id]))

    def of_the_schema(self) -> Queues:
        schema = self._task.schema
        return self._of_tasks(task_id for task_id in self._project.task_ids if task_id.split(".")[1] == schema)

    def of_tables(self, names: Iterable[str]) -> Queues:
        return self._of_tasks(task_id for name in names for task_id in tasks_of_table(self._project, name))

    def likeliest_first(self, missing_names: Iterable[str]) -> Queues:
        words = {part for name in missing_names for part in name.split(".")}
        task_ids = self._project.task_ids
        hinted = self._of_tasks(task_id for task_id in task_ids if words.intersection(task_id.split(".")[1:]))
        near = self.project_files | self.of_dependencies() | hinted
        strangers = self._of_tasks((task_id for task_id in task_ids if task_id not in near), _MOST_STRANGERS)
        return near | strangers

    def in_order(self, queues: Queues) -> Queues:
        """As in the warehouse: the project's files, then each task after those that it depends on."""
        project_files = [name for name in self.project_files if name in queues]
        task_ids = self._project.in_dependency_order(name for name in queues if name not in self.project_files)
        return _filled({name: queues[name] for name in (*project_files, *task_ids)})

    def _of_tasks(self, task_ids: Iterable[str], most: int | None = None) -> Queues:
        others = [task_id for task_id in task_ids if task_id not in self.routes]
        existing = self._database.with_tables(others)
        missing = (task_id for task_id in others if task_id not in existing and self._is_active(task_id))
        queues = {}
        for task_id in islice(missing, most):
            queues[task_id] = self._history_of(task_id) or cols_steps(self._project.files(task_id))
        return _filled(queues)

    def _history_of(self, task_id: str) -> list[Step]:
        """All of a task's files; none where it has had some, since going on from there is for `haulwork deploy`."""
        ledger = read_ledger(self._database.connection, task_id)
        standing = task_standing(self._project.files(task_id), ledger, table_exists=False)
        return [] if standing.is_begun else standing.pending

    def _is_active(self, task_id: str) -> bool:
        return self._project.files(task_id).task.is_active


def _filled(queues: Queues) -> Queues:
    return {name: steps for name, steps in queues.items() if steps}
