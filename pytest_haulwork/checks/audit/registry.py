"""What its runner has recorded of a task in production: dapu's registry, or the ledger of `haulwork deploy`."""

from collections.abc import Iterator

import psycopg
from msgspec import Struct

from pytest_haulwork.checks.audit.scheduler import RegistryEntry, Scheduler
from pytest_haulwork.core.findings import Finding, Position
from pytest_haulwork.database.sql.database import Database, reason_of
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.production.filestate import state_of_task
from pytest_haulwork.production.ledger import GRANT_READING, read_ledger
from pytest_haulwork.rules.codes import rule
from pytest_haulwork.rules.dapu.meta import MetaSchema


class RunnerRecord(Struct):
    """What dapu's registry or our ledger says of a task. It is empty if production has neither."""

    findings: list[Finding] = []
    version: int | None = None  # the number of the last ver/ file that dapu takes for applied


def read_record(database: Database, files: TaskFiles, table_exists: bool) -> RunnerRecord:
    """Compare the task's files with what its runner has recorded in production."""
    if files.task.is_under_dapu:
        return _registry(database, files)
    return RunnerRecord(list(_ledger(database, files, table_exists)))


def _registry(database: Database, files: TaskFiles) -> RunnerRecord:
    scheduler = Scheduler(database, files.project)
    if not scheduler.has("registry"):
        return RunnerRecord()
    record = RunnerRecord()
    try:
        with database.trial():
            entry = scheduler.entry_of(files.task.id)
            if entry is None:
                remedy = "deploy the task; if it is deployed already, dapu's log says why it was refused"
                message = "dapu has not registered this task"
                return RunnerRecord([rule("registry-differs", _top_of(files), message, remedy)])
            record.version = entry.table_version
            record.findings += _versions(files, entry.table_version)
            record.findings += _registration(files, entry, scheduler.place)
            record.findings += scheduler.not_running(files.task, entry)
    except psycopg.errors.InsufficientPrivilege as error:
        what = "scheduler" if record.version is not None else "registry"
        message = f"dapu's {what} cannot be read, so it is not compared: {reason_of(error)}"
        remedy = f"grant this user USAGE on the schema {scheduler.place.schema}, and SELECT on its tables"
        record.findings.append(rule("unchecked", _top_of(files), message, remedy))
    return record


def _registration(files: TaskFiles, entry: RegistryEntry, place: MetaSchema) -> Iterator[Finding]:
    if entry.needs_versioning:
        message = "dapu never starts this task: it is locked for versioning, as dapu did not finish its ver/ files"
        remedy = f"finish those files by hand, then set `needs_versioning` to false in {place.table('registry')}"
        yield rule("registry-differs", _top_of(files), message, remedy)
    elif not entry.has_actions:
        message = "dapu did not finish registering this task: its registry holds no actions for it"
        remedy = f"search dapu's log for {files.task.id}, and correct the error that stopped it"
        yield rule("registry-differs", _top_of(files), message, remedy)


def _top_of(files: TaskFiles) -> Position:
    return files.task.source.at()


def _versions(files: TaskFiles, applied: int) -> Iterator[Finding]:
    passed_over = files.task.upgrade_after or 0  # dapu starts after these, and does not record them
    for version in files.versions:
        if version.number > max(applied, passed_over):
            message = f"dapu has not applied this file: its registry has the table at version {applied}"
            remedy = "deploy the project, and let dapu register it"
            yield rule("registry-differs", Position(str(version.path)), message, remedy)
    latest = max((version.number for version in files.project.versions(files.task.id)), default=0)
    if applied > latest:
        message = f"dapu's registry has the table at version {applied}, but the last ver/ file here is number {latest}"
        remedy = f"audit the revision that is deployed; dapu will skip any new file whose number is {applied} or lower"
        yield rule("production-differs", _top_of(files), message, remedy)


def _ledger(database: Database, files: TaskFiles, table_exists: bool) -> Iterator[Finding]:
    ledger = read_ledger(database.connection, files.task.id)
    if ledger.is_unreadable:
        message = "this user may not read the ledger, so pending ver/ files go unseen"
        yield rule("unchecked", _top_of(files), message, GRANT_READING)
    if not ledger.of(files.task.id):
        return
    state = state_of_task(files, ledger, table_exists)
    if not state.is_unrecorded:
        for step in state.pending:
            remedy = f"run `haulwork deploy {files.task.id}`"
            yield rule("registry-differs", step.file.named_at, "this file has not been applied in production", remedy)
    for finding in state.edited:
        yield rule("registry-differs", finding.where, finding.message, finding.remedy)
    for finding in state.removed:
        yield rule("production-differs", finding.where, finding.message, finding.remedy)
