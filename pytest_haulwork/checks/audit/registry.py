"""What its runner has recorded of a task in production: dapu's own tables, or our ledger and record of windows."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import timedelta
from typing import Any

import psycopg
from msgspec import Struct
from msgspec.structs import replace

from pytest_haulwork.core.findings import Finding, Position, counted
from pytest_haulwork.core.masking import excerpt
from pytest_haulwork.database.sql.database import Connection, Database, reason_of
from pytest_haulwork.definitions.keys import PARTS_OF_THE_DAY
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.sqlnames import sql_name
from pytest_haulwork.definitions.task import USUAL_PAUSE, Task
from pytest_haulwork.definitions.window import DAY, midnight_before, utc_now
from pytest_haulwork.production.ledger import GRANT_READING, Access, Ledger
from pytest_haulwork.production.windows.record import WINDOWS, WindowRecord
from pytest_haulwork.rules.codes import rule
from pytest_haulwork.rules.dapu.meta import meta_tables

_HOUR = timedelta(hours=1)
_CLOCKS_DIFFER_BY = timedelta(minutes=5)
# A watermark is the source's own time, which dapu stores as if it were the warehouse's.
_FURTHEST_ZONE = timedelta(hours=14)

# The statuses of a job in dapu's agenda. One that has failed waits again, until its third failure.
_WAITING = 0
_RUNNING = -1
_DONE = 1
_GIVEN_UP = {13: "has failed", 14: "was cut off", 31: "could not find the task's files"}

_TABLES = """SELECT relname FROM pg_catalog.pg_class JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace
    WHERE nspname = %s AND relname = ANY(%s::name[])"""
# Rows are read through JSON, so that a column which an older dapu lacks is NULL.
_ENTRY = f"""SELECT coalesce(e.table_version, 0), e.needs_versioning IS TRUE, r.actions IS NOT NULL,
        coalesce(e.keep_pause, '{USUAL_PAUSE}')::text, ARRAY[e.run_morning, e.run_workhours, e.run_evening],
        now() - e.last_end_ts, now() - coalesce(e.def_ts, e.last_start_ts, e.created_ts),
        e.synced_until_ts::text, extract(epoch FROM e.synced_until_ts)::float8 - extract(epoch FROM now())::float8
    FROM {{}} r, jsonb_to_record(to_jsonb(r)) AS e (table_version int, needs_versioning bool, keep_pause interval,
        run_morning bool, run_workhours bool, run_evening bool, last_start_ts timestamptz, last_end_ts timestamptz,
        def_ts timestamptz, created_ts timestamptz, synced_until_ts timestamptz)
    WHERE r.task_id = %s"""
_JOBS = """SELECT j.status, coalesce(j.failure_count, 0),
        now() - coalesce(j.last_end_ts, j.last_start_ts, j.created_ts)
    FROM {} a, jsonb_to_record(to_jsonb(a)) AS j (id int8, status int, failure_count int,
        created_ts timestamptz, last_start_ts timestamptz, last_end_ts timestamptz)
    WHERE a.task_id = %s ORDER BY coalesce(j.last_start_ts, j.created_ts) DESC NULLS LAST, j.id DESC LIMIT 100"""
_OVERRIDES = "SELECT task_option, task_newvalue FROM {} WHERE task_id = %s AND task_newvalue IS NOT NULL"
_PAUSED = "SELECT to_jsonb(s) ->> 'paused' = '1' FROM {} s ORDER BY to_jsonb(s) -> 'id' DESC LIMIT 1"
_DISABLED = "SELECT disabled FROM {} WHERE code = %s AND disabled ~* 'manager|worker'"

_Cause = tuple[str, str]  # a message and its remedy


def check_windows(connection: Connection, files: TaskFiles) -> Iterator[Finding]:
    """Yield `window-missing` for the windows that a run should have loaded by now."""
    record = WindowRecord.read_for(connection, files)
    if record is None:
        return
    task = files.task
    if record.is_unreadable:
        message = f"this user may not read {WINDOWS}, so missing windows go unseen"
        grant = Access.of(connection, WINDOWS).grant(["SELECT"])
        yield rule("unchecked", task.where, message, f"have a DBA run: {grant}")
        return
    today = midnight_before(utc_now())
    due = today - DAY  # a run is given a day to come, or `step` if that is longer
    if step := task.windowing.step:
        with suppress(ValueError):  # a step of thousands of years
            due = min(due, step.added_to(today, -1))
    last = record.coverage.last_loaded_moment()
    if missing := record.coverage.missing(max(due, last or due)):
        first = next(iter(missing))
        command = f"haulwork run {task.id} --db URL {first.as_options()}"
        remedy = f"load each span, as with `{command}`; add --assume-loaded if its rows are there, or are gone for good"
        if last is None or last < due:
            remedy = f"find out why the nightly run has stopped or fails; then {remedy}"
        yield rule("window-missing", task.where, f"{task.table_name} has not been loaded for {missing}", remedy)


def check_ledger(database: Database, files: TaskFiles, *, table_exists: bool) -> Iterator[Finding]:
    """Yield how the task's ver/ files differ from those that `haulwork deploy` has recorded."""
    ledger = Ledger(database.connection, files.task.id)
    if ledger.is_unreadable:
        message = "this user may not read the ledger, so pending ver/ files go unseen"
        yield rule("unchecked", files.task.source.at(), message, GRANT_READING)
    if not ledger.of(files.task.id):
        return
    state = ledger.state_of_task(files, table_exists=table_exists)
    if not state.is_unrecorded:
        for step in state.pending:
            remedy = f"run `haulwork deploy {files.task.id}`"
            yield rule("registry-differs", step.file.named_at, "this file has not been applied in production", remedy)
    for finding in state.edited:
        yield rule("registry-differs", finding.where, finding.message, finding.remedy)
    for finding in state.removed:
        yield rule("production-differs", finding.where, finding.message, finding.remedy)


class _RegistryEntry(Struct, frozen=True):
    """A task's row in the registry."""

    table_version: int
    needs_versioning: bool
    has_actions: bool
    keep_pause: str
    parts_of_the_day: list[bool | None]
    since_end: timedelta | None  # of the last run, failed or not; None after each change to the task
    since_change: timedelta | None
    watermark: str | None
    watermark_lead: float | None  # in seconds from now; it may be infinite


class _Job(Struct, frozen=True):
    """One row of dapu's agenda."""

    status: int
    failures: int
    age: timedelta | None

    @property
    def has_failed(self) -> bool:
        return self.status in _GIVEN_UP or (self.status != _DONE and self.failures > 0)


class DapuTables:
    """dapu's own tables in production, and what they say of one task."""

    def __init__(self, database: Database, files: TaskFiles) -> None:
        self._database = database
        self._files = files
        self._task = files.task
        self._where = files.task.source.at()
        self._conf = files.project.conf
        self._name = self._conf.meta_table
        names = [name for _, name in meta_tables(files.project)]
        self._present = {name for (name,) in database.execute(_TABLES, (sql_name(self._conf.schema), names))}
        self.version: int | None = None  # of the last ver/ file that dapu takes for applied, once `check` has read it

    def check(self) -> Iterator[Finding]:
        """Yield how the registry differs from the task's files, and why dapu does not run the task."""
        if not self._has("registry"):
            return
        try:
            with self._database.trial():
                entry = self._entry_of(self._task.id)
                if entry is None:
                    remedy = "deploy the task; if it is deployed already, dapu's log says why it was refused"
                    yield rule("registry-differs", self._where, "dapu has not registered this task", remedy)
                    return
                self.version = entry.table_version
                yield from self._versions(entry.table_version)
                yield from self._registration(entry)
                yield from self._future_watermark(entry)
                for message, remedy in self._why_not_running(entry):
                    yield rule("not-running", self._where, message, remedy)
        except psycopg.errors.InsufficientPrivilege as error:
            what = "registry" if self.version is None else "scheduler"
            message = f"dapu's {what} cannot be read, so it is not compared: {reason_of(error)}"
            remedy = f"grant this user USAGE on the schema {self._conf.schema}, and SELECT on its tables"
            yield rule("unchecked", self._where, message, remedy)

    def _versions(self, applied: int) -> Iterator[Finding]:
        passed_over = self._task.upgrade_after or 0  # dapu starts after these, and does not record them
        has_it = f"registry has the table at version {applied}"
        for version in self._files.versions:
            if version.number > max(applied, passed_over):
                message = f"dapu has not applied this file: its {has_it}"
                remedy = "deploy the project, and let dapu register it"
                yield rule("registry-differs", Position(str(version.path)), message, remedy)
        latest = max((version.number for version in self._files.project.versions(self._task.id)), default=0)
        if applied > latest:
            message = f"dapu's {has_it}, but the last ver/ file here is number {latest}"
            skips = f"dapu will skip any new file whose number is {applied} or lower"
            yield rule("production-differs", self._where, message, f"audit the revision that is deployed; {skips}")

    def _registration(self, entry: _RegistryEntry) -> Iterator[Finding]:
        if entry.needs_versioning:
            message = "dapu never starts this task: it is locked for versioning, as dapu did not finish its ver/ files"
            remedy = f"finish those files by hand, then set `needs_versioning` to false in {self._name('registry')}"
            yield rule("registry-differs", self._where, message, remedy)
        elif not entry.has_actions:
            message = "dapu did not finish registering this task: its registry holds no actions for it"
            remedy = f"search dapu's log for {self._task.id}, and correct the error that stopped it"
            yield rule("registry-differs", self._where, message, remedy)

    def _future_watermark(self, entry: _RegistryEntry) -> Iterator[Finding]:
        """Report a watermark in the future. It only warns if the source's time zone would explain it."""
        lead = entry.watermark_lead or 0
        message = f"the task's watermark, {entry.watermark}, lies in the future, and dapu exports only later rows"
        remedy = f"correct the source's row of that time, and set `synced_until_ts` back in {self._name('registry')}"
        finding = rule("not-running", self._where, message, remedy)
        if lead > _FURTHEST_ZONE.total_seconds():
            yield finding
        elif lead > _CLOCKS_DIFFER_BY.total_seconds():
            yield replace(finding, remedy=f"unless the source's time zone is that far ahead, {remedy}", warning=True)

    def _why_not_running(self, entry: _RegistryEntry) -> Iterable[_Cause]:
        """Return why dapu does not run the task: it is stopped or failing, or else merely late."""
        overrides = dict(self._read("reconf", _OVERRIDES, self._task.id))
        jobs = self._jobs_of(self._task.id)
        causes = [*self._stops(overrides), *_failures(jobs)]
        if causes or entry.needs_versioning or not entry.has_actions:
            return causes
        return self._lateness(entry, overrides, jobs)

    def _stops(self, overrides: dict[str, str]) -> Iterator[_Cause]:
        if self._read("stopper", _PAUSED) == [(True,)]:
            yield "dapu is paused, so it runs no task", f"resume it, or set `paused` to 0 in {self._name('stopper')}"
        for (disabled,) in self._read("route", _DISABLED, self._task.route):
            message = f"dapu does not run this task: its route is disabled for `{excerpt(disabled)}`"
            yield message, f"clear `disabled` in {self._name('route')}"
        if overrides.get("blacklist", "").lower() == "yes":
            message = "dapu does not run this task: it is blacklisted"
            yield message, f"delete the task's `blacklist` row in {self._name('reconf')}"

    def _lateness(self, entry: _RegistryEntry, overrides: dict[str, str], jobs: list[_Job]) -> Iterator[_Cause]:
        idle = entry.since_change if entry.since_end is None else entry.since_end
        if idle is None:
            return
        pause = overrides.get("keep_pause", entry.keep_pause)
        ((allowed,),) = self._database.execute("SELECT 3 * %s::interval + '1 day'", (pause,))
        remedy = "see whether dapu's manager and worker run, and what their log says of the task"
        lead = f"dapu has not finished this task for {_in_words(idle)}"
        if not self._task.depends or _starts_by_the_clock(self._task, entry, overrides):
            if idle > allowed:
                yield f"{lead}, though its `keep_pause` is {pause}", remedy
            return
        if any(job.status in (_WAITING, _RUNNING) and (job.age or _HOUR) < DAY for job in jobs):
            return
        for dependency in self._task.depends:
            since = self._since_success(dependency)
            if since is not None and idle - since > (_HOUR if since > DAY else allowed):
                yield f"{lead}, though {dependency}, which starts it, ended {_in_words(since)} ago", remedy
                return

    def _since_success(self, task_id: str) -> timedelta | None:
        """Only a success starts the tasks that depend on a task, and the registry notes a failed run too."""
        if jobs := self._jobs_of(task_id):
            return next((job.age for job in jobs if job.status == _DONE), None)
        entry = self._entry_of(task_id)
        return entry.since_end if entry else None

    def _entry_of(self, task_id: str) -> _RegistryEntry | None:
        rows = self._read("registry", _ENTRY, task_id)
        return _RegistryEntry(*rows[0]) if rows else None

    def _jobs_of(self, task_id: str) -> list[_Job]:
        """Return the task's jobs, the latest first."""
        return [_Job(*row) for row in self._read("agenda", _JOBS, task_id)]

    def _has(self, table: str) -> bool:
        return sql_name(self._conf.prefix + table) in self._present

    def _read(self, table: str, query: str, *params: object) -> list[tuple[Any, ...]]:
        return self._database.execute(query.format(self._name(table)), params).fetchall() if self._has(table) else []


def _failures(jobs: list[_Job]) -> Iterator[_Cause]:
    last = next((job for job in jobs if job.status == _DONE or job.has_failed), None)
    if last is None or not last.has_failed:
        return
    message = f"the task is failing under dapu: its last job {_GIVEN_UP.get(last.status, 'has failed')}"
    if last.failures > 1:
        message += f", after {last.failures} tries"
    success = next((job for job in jobs if job.status == _DONE), None)
    if success and success.age:
        message += f"; it last succeeded {_in_words(success.age)} ago"
    yield message, "see dapu's log for the cause"


def _starts_by_the_clock(task: Task, entry: _RegistryEntry, overrides: dict[str, str]) -> bool:
    for part, is_registered in zip(PARTS_OF_THE_DAY, entry.parts_of_the_day, strict=True):
        is_on = part in task.schedule.parts_of_the_day if is_registered is None else is_registered
        if overrides.get(part, "yes" if is_on else "no").lower() == "yes":
            return True
    return False


def _in_words(span: timedelta) -> str:
    return counted(span.days, "day") if span >= 2 * DAY else counted(span // _HOUR, "hour")
