"""Which tasks can matter to an upgrade. Loading the others would only take time."""

import re
from collections.abc import Collection, Iterable
from contextlib import suppress

from pytest_haulwork.checks.upgrade.excerpt import left_out_tasks, without_tasks
from pytest_haulwork.checks.upgrade.revisions.base import Base, active_task
from pytest_haulwork.core.findings import Fault
from pytest_haulwork.database.sql.scripts import read_task_script
from pytest_haulwork.definitions.actions import Shadow
from pytest_haulwork.definitions.analysis.given import Planner, Source, takes_files_from_others
from pytest_haulwork.definitions.project import Project, TaskFiles
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.definitions.taskid import TaskId
from pytest_haulwork.scenarios.runner import definition_of
from pytest_haulwork.scenarios.session import Session

# SQL that starts so may use a table without naming it.
_OPAQUE_VERBS = ("do", "call", "select")
_ANY_WORD = ""
# With these words, a task that is not selected may leave something that depends on a changed table.
_MAY_HOLD_ON = (_ANY_WORD, "view", "references", "trigger", "function", "procedure", "rule", "policy", "inherits")


class UpgradeScope:
    """The selected and the changed tasks, those whose SQL names one of their tables, and all that they build on."""

    def __init__(self, base: Base, selected: Collection[str]) -> None:
        self._base = base
        self._project = project = base.project
        self._selected = selected
        self.affected = [task_id for task_id in project.active_task_ids if base.is_affected(task_id)]
        self.task_ids: set[str] = set()
        self.readers: set[str] = set()  # a change may break them, though `depends` does not lead to it
        self.owners: set[str] = set()  # of the tables that the new files use
        self._readers_by_word: dict[str, list[str]] = {}
        self._wanted = {*selected, *filter(base.differs, self.affected)}
        self._projects: tuple[Project, Project] | None = None
        self._leaves_tables_out = True
        affected = set(self.affected)
        for task_id in set(project.active_task_ids) - self._wanted:
            words = words_in_sql(project.files(task_id).task)
            if task_id not in affected:
                for word in words:
                    self._readers_by_word.setdefault(word, []).append(task_id)
            elif not words.isdisjoint(_MAY_HOLD_ON):
                self._wanted.add(task_id)
        self.widen([], [_ANY_WORD, *map(_table_of, self.affected)])

    def widen(self, owners: Iterable[str], names: Iterable[str]) -> bool:
        """Take in the owners of more tables, and the tasks whose SQL has one of the names. Gives whether any is new."""
        self.owners.update(task_id for task_id in owners if active_task(self._project, task_id))
        self.readers |= self.owners
        for name in names:
            self.readers.update(self._readers_by_word.get(name.lower(), []))
        wanted = self._wanted | self.readers
        wanted.update(source.files.task.id for source in usual_sources(self._project, wanted))
        if wanted <= self.task_ids:
            return False
        self.task_ids |= wanted
        self._projects = None
        return True

    def projects(self) -> tuple[Project, Project]:
        """The base and the project, for warehouses that have at least the tables which these tasks can meet."""
        if not self._leaves_tables_out:
            return self._base.old, self._project
        if self._projects is None:
            old_ids = {source.files.task.id for source in usual_sources(self._base.old, self.task_ids)}
            left_out = left_out_tasks(self._base, self.task_ids | set(filter(self._project.has_task, old_ids)))
            self._projects = without_tasks(self._base.old, left_out), without_tasks(self._project, left_out)
        return self._projects

    def take_whole_projects(self) -> bool:
        """Leave out no table from now on, since a file that fails may need one. Gives whether any was left out."""
        were_whole = self.projects()[1] is self._project
        self._leaves_tables_out = False
        self._projects = None
        return not were_whole

    def is_read_by(self, task_id: str, reader: str) -> bool:
        """Whether the reader's SQL names the task's table."""
        return reader in self._readers_by_word.get(_table_of(task_id), [])

    def second_night(self) -> list[Source]:
        """Return the scenarios that run after the new files."""
        project = self._project
        sources = usual_sources(project, {*self._selected, *self.readers})
        running = {*self.affected, *self.readers}
        for source in reversed(sources):
            if source.files.task.id in running and takes_files_from_others(source.files):
                running.update(source.files.task.depends)
        return [source for source in sources if source.files.task.id in running]


def words_in_sql(task: Task) -> set[str]:
    """Return the words of a task's SQL in lower case. They only widen what is tried, and decide no verdict."""
    queries = [fetch.repeat_sql for fetch in task.fetches]
    queries += [action.query for action in task.actions if isinstance(action, Shadow)]
    words = set()
    for file in task.sql_files:
        with suppress(Fault):
            script = read_task_script(file, task.id)
            words.update(re.findall(r"\w+", script.text.lower()))
            if file not in queries and any(statement.verb in _OPAQUE_VERBS for statement in script.statements):
                words.add(_ANY_WORD)
    return words


def _table_of(task_id: str) -> str:
    return TaskId.parse(task_id).table


def passes_gate(session: Session, files: TaskFiles) -> bool:
    """Whether the task's item `definition` passes."""
    return definition_of(session, files).status == "passed"


def has_new_seeds(base: Base, source: Source) -> bool:
    """Whether the scenario's `setup` is not what the base's night has run."""
    deployed = base.deployed(source.files.task.id)
    names = [file.path.name for file in source.scenario.setup]
    if deployed is None:
        return bool(names)
    if names != [file.path.name for file in deployed.tests.usual.setup]:
        return True
    return any(base.has_changed(file.path) for file in source.scenario.setup)


def usual_sources(project: Project, task_ids: Collection[str]) -> list[Source]:
    """Return the usual scenarios of these tasks and of all above them, each after what it is given."""
    present = sorted(task_id for task_id in task_ids if active_task(project, task_id))
    tasks = [project.files(task_id) for task_id in project.with_dependencies(present)]
    plan = Planner.of(project).plan([Source(files, files.tests.usual) for files in tasks if files.task.is_active])
    return [source for source in plan.values() if source.files.task.is_active]
