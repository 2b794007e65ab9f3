"""The ver/ files of a project and of its tasks, as steps to apply."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

from msgspec import Struct

from pytest_haulwork.core.findings import Fault, Position, short_path
from pytest_haulwork.core.sqltext import Statement
from pytest_haulwork.database.sql.nameindex import NameIndex
from pytest_haulwork.database.sql.scripts import Script, read_script, read_task_script
from pytest_haulwork.database.tables.memory import table_from_cols
from pytest_haulwork.definitions.actions import SqlFile
from pytest_haulwork.definitions.project import Project, TaskFiles
from pytest_haulwork.definitions.task import DEFINITION_FILE
from pytest_haulwork.rules.dapu.meta import meta_schema_of

PROJECT = ""  # in place of a task's id, for the project's own files


class FileStep(Struct, frozen=True):
    """One ver/ file. It is read when it is applied, so that an unreadable one fails only its own task."""

    task_id: str
    name: str  # in its ver/ folder
    file: SqlFile
    placeholders: tuple[tuple[str, str], ...] = ()
    from_cols: Script | None = None  # in place of a file, the table that the task's `cols` describe

    @property
    def is_from_cols(self) -> bool:
        return self.from_cols is not None

    def __str__(self) -> str:
        path = short_path(self.file.path)
        return f"the `cols` of {path}" if self.is_from_cols else path

    def script(self) -> Script:
        """Read the file, and fill its placeholders. Raises Fault."""
        if self.from_cols:
            return self.from_cols
        if self.task_id == PROJECT:
            return read_script(self.file, dict(self.placeholders))
        return read_task_script(self.file, self.task_id)

    # What the text suggests only decides which file waits for which. PostgreSQL still judges every file.

    def created_tables(self) -> set[tuple[str, str]]:
        """Return the schema and name of each table and view that the file creates."""
        return NameIndex(readable_scripts([self])).created_tables()

    def created_schemas(self) -> set[str]:
        """Return the schemas that the file creates, and on which it would fail if they were there already."""
        creations = NameIndex(readable_scripts([self])).creations()
        return {creation.name for creation in creations if creation.kind == "schema" and not creation.may_exist}

    def reads_rows(self) -> bool:
        """Whether a statement of the file has a query inside it, as INSERT ... SELECT has."""
        return any({"select", "table"}.intersection(statement.words[2:]) for statement in self._statements())

    def deletes_rows(self) -> bool:
        return any(statement.verb in ("delete", "truncate") for statement in self._statements())

    def _statements(self) -> list[Statement]:
        return [statement for script in readable_scripts([self]) for statement in script.statements]


Queues = dict[str, list[FileStep]]  # by task: the project first, and each task after those that it depends on


def readable_scripts(steps: Iterable[FileStep]) -> Iterator[Script]:
    """Yield the steps' SQL. A file that cannot be read is left out, since applying it reports that."""
    for step in steps:
        with suppress(Fault):
            yield step.script()


def names_in(queues: Queues) -> NameIndex:
    return NameIndex(readable_scripts(step for steps in queues.values() for step in steps))


def project_steps(project: Project, owner: str) -> list[FileStep]:
    """Return the project's own files. `owner` is the role that applies them, as it is written in SQL."""
    place = meta_schema_of(project)
    placeholders = (("{owner}", owner), ("{schema}", place.schema), ("{prefix}", place.prefix))
    folder = f"{project.root / 'ver'}/"
    names = {str(file.path).removeprefix(folder): file for file in project.sql_files}
    return [FileStep(PROJECT, name, file, placeholders) for name, file in names.items()]


def task_steps(files: TaskFiles) -> list[FileStep]:
    """Return a task's ver/ files, in the order of their numbers."""
    paths = (version.path for version in files.versions)
    return [FileStep(files.task.id, path.name, SqlFile(path, Position(str(path)))) for path in paths]


def cols_steps(files: TaskFiles) -> list[FileStep]:
    """Return the one step that makes the table from `cols`, or none if a route has files for that table."""
    task = files.task
    script = None if files.project.has_ddl(task) else table_from_cols(task)
    if script is None:
        return []
    return [FileStep(task.id, DEFINITION_FILE, SqlFile(task.folder / DEFINITION_FILE, task.where), from_cols=script)]


def queues_of(project: Project, owner: str, task_ids: Iterable[str]) -> Queues:
    """Return the files of the project and of these tasks. A task without files gets no queue."""
    queues = {PROJECT: project_steps(project, owner)}
    for task_id in project.in_dependency_order(task_ids):
        queues[task_id] = task_steps(project.files(task_id))
    return {task_id: steps for task_id, steps in queues.items() if steps}
