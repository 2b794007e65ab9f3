"""What production's own books say of a task: dapu's registry, or the ledger of `haulwork deploy`."""

from collections.abc import Iterator

import psycopg
from msgspec import Struct

from pytest_haulwork.core.findings import Finding, Position
from pytest_haulwork.definitions.coltypes import sql_name
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.production.ledger import read_ledger
from pytest_haulwork.production.standing import task_standing
from pytest_haulwork.rules.codes import rule
from pytest_haulwork.rules.dapu.meta import meta_place
from pytest_haulwork.sql.database import Database

_EXISTS = """SELECT FROM pg_catalog.pg_class JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace
    WHERE nspname = %s AND relname = %s"""
_ENTRY = """SELECT table_version, needs_versioning IS TRUE, actions IS NULL,
        (SELECT disabled FROM {route} WHERE code = split_part(task_id, '.', 1) AND disabled ~* 'manager|worker')
    FROM {registry} WHERE task_id = %s"""


class Books(Struct):
    """What the books say, where production has any."""

    findings: list[Finding] = []
    version: int | None = None  # the number of the last ver/ file that dapu takes for applied


def read_books(database: Database, files: TaskFiles, table_exists: bool) -> Books:
    """Compare the task with the books of its runner."""
    if files.task.runner == "dapu":
        return _registry(database, files)
    return Books(list(_ledger(database, files, table_exists)))


def _registry(database: Database, files: TaskFiles) -> Books:
    task = files.task
    place = meta_place(files.project)
    name = place.table("registry")
    routes = place.table("route")
    if not database.execute(_EXISTS, (sql_name(place.schema), sql_name(f"{place.prefix}registry"))).rowcount:
        return Books()
    try:
        with database.trial():
            entry = database.execute(_ENTRY.format(registry=name, route=routes), (task.id,)).fetchone()
    except psycopg.errors.InsufficientPrivilege:
        remedy = f"grant this user USAGE on its schema and SELECT on {name} and {routes}"
        return Books(
            [rule("unchecked", _top_of(files), "dapu's registry cannot be read, so it is not compared", remedy)]
        )
    if entry is None:
        remedy = "deploy the task; if that is done, dapu's log says why it was turned down"
        return Books([rule("registry-differs", _top_of(files), "dapu has not registered this task", remedy)])
    version, is_locked, has_no_actions, disabled = entry
    books = Books(list(_versions(files, version)), version)
    if is_locked:
        message = "dapu never starts this task: it is locked for versioning"
        remedy = f"make the table what ver/ says, then set `needs_versioning` to false in {name}"
        books.findings.append(rule("registry-differs", _top_of(files), message, remedy))
    elif has_no_actions:
        message = "dapu's registration of this task broke off: it holds no actions"
        books.findings.append(rule("registry-differs", _top_of(files), message, "see dapu's log for the cause"))
    if disabled:
        message = f"dapu does not run this task: its route is disabled for `{disabled}`"
        books.findings.append(rule("production-differs", _top_of(files), message, f"clear `disabled` in {routes}"))
    return books


def _top_of(files: TaskFiles) -> Position:
    return files.task.source.at()


def _versions(files: TaskFiles, applied: int) -> Iterator[Finding]:
    for version in files.versions:
        if version.number > applied:
            message = f"dapu has not applied this file: its registry has the table at version {applied}"
            remedy = "deploy the project, and let dapu register it"
            yield rule("registry-differs", Position(str(version.path)), message, remedy)
    latest = max((version.number for version in files.project.versions(files.task.id)), default=0)
    if applied > latest:
        message = f"dapu's registry has the table at version {applied}, but the last ver/ file here is number {latest}"
        remedy = f"audit the revision that is deployed; dapu passes over any new file up to number {applied}"
        yield rule("production-differs", _top_of(files), message, remedy)


def _ledger(database: Database, files: TaskFiles, table_exists: bool) -> Iterator[Finding]:
    ledger = read_ledger(database.connection, files.task.id)
    if not ledger.of(files.task.id):
        return
    standing = task_standing(files, ledger, table_exists)
    if not standing.is_unrecorded:
        for step in standing.pending:
            remedy = f"run `haulwork deploy {files.task.id}`"
            yield rule("registry-differs", step.file.named_at, "production has not had this file", remedy)
    for finding in standing.edited:
        yield rule("registry-differs", finding.where, finding.message, finding.remedy)
    for finding in standing.removed:
        yield rule("production-differs", finding.where, finding.message, finding.remedy)
