"""Whether the real table is the one that the tests showed, so that `haulwork run` may load it."""

from collections.abc import Callable
from contextlib import suppress

import psycopg
from msgspec.structs import replace

from pytest_haulwork.core.findings import Fault, Finding, Position, counted
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.production.creation import Creation
from pytest_haulwork.production.ledger import OPEN_IT, Ledger, read_ledger
from pytest_haulwork.production.realdatabase import RealDatabase
from pytest_haulwork.production.standing import Standing, project_standing, task_standing
from pytest_haulwork.production.turns import DDL, turn
from pytest_haulwork.sql.errors import fault_from, remedy_for
from pytest_haulwork.versions.plan import PROJECT, Step, project_steps


def make_ready(
    database: RealDatabase, files: TaskFiles, say: Callable[[str], None], say_waiting: Callable[[str], None]
) -> list[Finding]:
    """Create the table if it is missing. Gives warnings, and raises Fault where files are pending or edited."""
    try:
        return _make_ready(database, files, say, say_waiting)
    except psycopg.Error as error:
        raise fault_from(
            error, files.task.where, "PostgreSQL refuses to prepare the table", remedy_for(error)
        ) from None


def _make_ready(
    database: RealDatabase, files: TaskFiles, say: Callable[[str], None], say_waiting: Callable[[str], None]
) -> list[Finding]:
    findings = _findings(database, files)
    if database.has_table(files.task) and all(finding.warning for finding in findings):
        return findings
    # A deploy may be under way, or another run may be creating the table.
    with turn(database.connection, DDL, say_waiting):
        findings = _findings(database, files)
        if errors := [finding for finding in findings if not finding.warning]:
            raise Fault.of(errors)
        if database.has_table(files.task):
            return findings
        ledger = read_ledger(database.connection, files.task.id)
        if task_standing(files, ledger, table_exists=False).is_dropped:
            say(f"{files.task.table_name} has been dropped, so its files are applied again")
        creation = Creation(database, files)
        creation.create()
    for table in dict.fromkeys(table for line in creation.applied for table in line.tables):
        say(f"created {table}")
    return findings + creation.warnings


def _findings(database: RealDatabase, files: TaskFiles) -> list[Finding]:
    ledger = read_ledger(database.connection, files.task.id)
    if ledger.is_closed:
        message = "this user may not read the ledger, so pending ver/ files go unseen"
        return [Finding(files.task.where, message, OPEN_IT, warning=True)]
    findings = _against_the_ledger(database, files, ledger)
    with suppress(psycopg.errors.InsufficientPrivilege):
        if findings and files.task.id in database.registered_by_dapu(files.project):
            return []  # dapu applies its files now, and keeps its own record
    return findings


def _against_the_ledger(database: RealDatabase, files: TaskFiles, ledger: Ledger) -> list[Finding]:
    """The files of every route that loads the table describe it."""
    task = files.task
    table_exists = database.has_table(task)
    findings = []
    is_recorded = not table_exists
    for route in map(files.project.files, files.project.tasks_by_table[task.schema, task.table]):
        standing = task_standing(route, ledger, table_exists)
        if not route.task.is_active or (standing.is_unrecorded and not standing.is_from_cols):
            continue
        is_recorded = True
        findings += _conflicts(standing)
        if standing.pending and (table_exists or standing.is_begun):
            findings.append(_pending(standing.pending, route.task.id))
    return findings + _of_the_project(database, files, ledger) if is_recorded else []


def _of_the_project(database: RealDatabase, files: TaskFiles, ledger: Ledger) -> list[Finding]:
    """Until a first deploy, the project's files are applied only as tables need them, and the rest are no fault."""
    steps = project_steps(files.project, database.owner)
    standing = project_standing(files.project, steps, ledger)
    findings = _conflicts(standing)
    if not standing.pending:
        return findings
    pending = _pending(standing.pending, files.task.id)
    if any(line.how != "run" for line in ledger.lines):
        if not _is_dapus(database, files):
            findings.append(pending)
    elif any(line.source == PROJECT for line in ledger.naming(files.task.table_name)):
        findings.append(replace(pending, warning=True))
    return findings


def _is_dapus(database: RealDatabase, files: TaskFiles) -> bool:
    """Whether dapu applies the project's own files here. A registry that this user may not read counts."""
    try:
        return bool(database.registered_by_dapu(files.project))
    except psycopg.errors.InsufficientPrivilege:
        return True


def _conflicts(standing: Standing) -> list[Finding]:
    """An older checkout may go on loading while a newer one is being rolled out."""
    return standing.edited + [replace(finding, warning=True) for finding in standing.removed]


def _pending(steps: list[Step], task_id: str) -> Finding:
    remedy = f"run `haulwork deploy {task_id} --db URL` first"
    later = f", nor {counted(len(steps) - 1, 'later one')}" if len(steps) > 1 else ""
    return Finding(Position(str(steps[0].file.path)), f"the database has not had this file{later}", remedy)
