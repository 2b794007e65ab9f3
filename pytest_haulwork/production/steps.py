"""Steps beyond the ver/ files as they are, and what the ledger keeps of a step."""

from itertools import pairwise

from pytest_haulwork.definitions.actions.base import SqlFile
from pytest_haulwork.definitions.project import Project, TaskFiles
from pytest_haulwork.definitions.task import DEFINITION_FILE, Task
from pytest_haulwork.production.ledger import How, Line, hash_of
from pytest_haulwork.sql.scripts import Script
from pytest_haulwork.tables.fromcols import table_from_cols
from pytest_haulwork.versions.plan import PROJECT, Step


class GeneratedStep(Step, frozen=True):
    """A step whose SQL is not simply its file's."""

    sql: Script | None = None

    def script(self) -> Script:
        assert self.sql is not None
        return self.sql


def cols_steps(files: TaskFiles) -> list[Step]:
    """The step that makes the table from `cols`, where no route has files for it."""
    task = files.task
    if files.project.has_ddl(task):
        return []
    script = table_from_cols(task)
    if script is None:
        return []
    file = SqlFile(task.folder / DEFINITION_FILE, task.where)
    return [GeneratedStep(task.id, DEFINITION_FILE, file, sql=script)]


def is_from_cols(step: Step) -> bool:
    return step.task_id != PROJECT and step.name == DEFINITION_FILE


def line_for(project: Project, step: Step, tables: list[str], how: How) -> Line:
    if is_from_cols(step):
        return Line(step.task_id, step.name, None, "", tuple(tables), how)
    versions = [] if step.task_id == PROJECT else project.versions(step.task_id)
    number = next((version.number for version in versions if version.path.name == step.name), None)
    return Line(step.task_id, step.name, number, hash_of(step), tuple(tables), how)


def seems_to_create(step: Step, task: Task) -> bool:
    """A hint from the text, for a file that PostgreSQL cannot be asked about."""
    heads = (statement.tokens[:10] for statement in step.script().statements if statement.verb == "create")
    pairs = (pair for head in heads for pair in pairwise(head))
    return any(name.identifier == task.table and (after.text == "(" or after.word == "as") for name, after in pairs)
