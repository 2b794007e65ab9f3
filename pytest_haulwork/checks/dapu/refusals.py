"""Findings for the statements of dapu's that PostgreSQL has refused."""

from collections.abc import Iterator
from contextlib import suppress

from psycopg import errors

from pytest_haulwork.actions.sql.runsql import scripts_of
from pytest_haulwork.checks.dapu.driver.messages import Refusal
from pytest_haulwork.core.findings import Fault, Finding, Position, counted
from pytest_haulwork.core.masking import excerpt
from pytest_haulwork.database.sql.database import depends_on_rows
from pytest_haulwork.definitions.actions import Action, Export, SqlAction
from pytest_haulwork.definitions.project import Project
from pytest_haulwork.definitions.task import Task

_NO_TABLE = "dapu makes no table from `cols`: create it in a ver/ file, or in a `setup` file if a DBA does that"


def is_about_values(refusal: Refusal) -> bool:
    """Whether other rows might have passed. An error's position proves nothing, as dapu writes values into its SQL."""
    return depends_on_rows(refusal.sqlstate)


def finding_for_file(project: Project, refusal: Refusal) -> Finding | None:
    """Return the finding for a refused ver/ file, or None for a file that only the base has."""
    if refusal.file:
        paths = [file.path for file in project.sql_files if file.path == project.root / "ver" / refusal.file]
        message = f"dapu stops before any task, because PostgreSQL refuses this: {refusal.message}"
    else:
        paths = [version.path for version in project.versions(refusal.task_id) if version.number == refusal.number]
        message = f"dapu marks this file as applied, though PostgreSQL refuses it: {refusal.message}"
    if not paths:
        return None
    where = Position(str(paths[0]), _line_of(refusal))
    return Finding(where, message, "correct the file")


def findings_for_job(task: Task, refusals: list[Refusal], *, is_success: bool) -> Iterator[Finding]:
    """Yield a finding for each action's first error, from which others may follow. Repeats of it are counted."""
    alike: dict[int, list[Refusal]] = {}
    for refusal in refusals:
        earlier = alike.setdefault(refusal.number, [])
        if not earlier or earlier[0].sqlstate == refusal.sqlstate:
            earlier.append(refusal)
    lead = "dapu reports success, though" if is_success else "under dapu,"
    for first, *others in alike.values():
        action = next((action for action in task.actions if action.number == first.number), None)
        what = counted(len(others) + 1, "statement") if others else "this"
        message = f"{lead} PostgreSQL refuses {what}: {first.message}"
        yield Finding(_position_of(task, action, first), message, _remedy(task, first), _shown_sql(action, first))


def _position_of(task: Task, action: Action | None, refusal: Refusal) -> Position:
    if isinstance(action, SqlAction):
        with suppress(Fault):
            for script in scripts_of(task, action):
                start = refusal.sql.find(script.text)
                if start >= 0:
                    return script.position(min(max(refusal.offset - start, 0), len(script.text.rstrip())))
    if isinstance(action, Export) and action.query and not refusal.sql.lstrip().startswith(("INSERT", "UPDATE")):
        return Position(str(action.query.path), _line_of(refusal))
    return action.where if action else task.where


def _line_of(refusal: Refusal) -> int:
    """Return the refused line. An error at the end of the input counts for the last line that has any SQL."""
    return refusal.sql.rstrip().count("\n", 0, refusal.offset) + 1


def _shown_sql(action: Action | None, refusal: Refusal) -> tuple[str, ...]:
    """Return the refused line of a task's own SQL. dapu's statements are not shown, as their values may be personal."""
    if not isinstance(action, SqlAction) or not refusal.offset:
        return ()
    return (excerpt(refusal.sql.split("\n")[_line_of(refusal) - 1].strip()),)


def _remedy(task: Task, refusal: Refusal) -> str:
    if refusal.sqlstate == errors.UndefinedTable.sqlstate and task.table_name in refusal.message and task.loads:
        return _NO_TABLE
    if is_about_values(refusal):
        return "correct the table or the task, so that it takes these rows"
    return "correct the SQL, or the table that it needs"
