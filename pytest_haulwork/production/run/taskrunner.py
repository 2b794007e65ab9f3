"""One task in a run: its preparation, and then its actions for one window after another."""

import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial

import psycopg
from msgspec import Struct

from pytest_haulwork import HaulworkError
from pytest_haulwork.actions.context import ActionContext, Observer, RunSettings
from pytest_haulwork.actions.engine import OutcomePolicy, attempt, run_task
from pytest_haulwork.actions.outcome import Outcome, blocker_among, one_for_each_cause
from pytest_haulwork.actions.plugins import can_run
from pytest_haulwork.actions.replies.inbox import Read
from pytest_haulwork.actions.replies.pointers import shared_folders
from pytest_haulwork.actions.replies.runs import TaskReplies
from pytest_haulwork.actions.workspace import Workspace
from pytest_haulwork.contracts.drift.sunset import SunsetWatcher
from pytest_haulwork.contracts.drift.watcher import DriftWatcher, production_watchers
from pytest_haulwork.contracts.table.scenario import check_written
from pytest_haulwork.core.findings import MAX_PAGES_REACHED, Fault, Finding, cause_of, short_path
from pytest_haulwork.core.folders import locked_folder
from pytest_haulwork.database.sql.database import Connection, Database
from pytest_haulwork.database.tables.postgres import PostgresTable
from pytest_haulwork.database.versions import cols_steps
from pytest_haulwork.definitions.actions import Action
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.restapi import RestApi
from pytest_haulwork.definitions.window import Window, utc_now
from pytest_haulwork.production.events import Found, Progress, TaskResult, Waiting, WindowFailed
from pytest_haulwork.production.realdatabase import holding_lock
from pytest_haulwork.production.run.jobs import Jobs
from pytest_haulwork.production.run.plan import MarkState
from pytest_haulwork.production.run.readiness import make_ready
from pytest_haulwork.production.run.recorder import WindowRecorder
from pytest_haulwork.production.windows.coverage import Spans, WindowState
from pytest_haulwork.production.windows.record import WindowRecord
from pytest_haulwork.scenarios.session import Session

HEARTBEAT_SECONDS = 10


class RunOptions(Struct, frozen=True, kw_only=True):
    """What the command line asks of a run."""

    url: str
    span: Window | None  # None for a plain run, which catches up
    concurrency: int | None = None
    jobs: int = 1
    dry_run: bool = False
    resume: bool = False
    mark: MarkState | None = None  # what to record for the span, in place of loading it
    with_progress: bool = False  # whether actions tell how many requests and records they have done

    def __post_init__(self) -> None:
        if self.resume and self.span:
            raise HaulworkError("--resume loads each kept read for its own window: leave out --start and --end")
        if self.mark and not self.span:
            raise HaulworkError("--assume-loaded and --forget need a span: give --start and --end")


class TaskRunner:
    """Does one task's work on the real API and database, and remembers how it has gone.

    Whatever goes wrong is emitted as findings and becomes the `problem` of its `result`. It is not raised.
    """

    def __init__(self, session: Session, files: TaskFiles, jobs: Jobs, options: RunOptions) -> None:
        self.files = files
        self.task = files.task
        self.result = TaskResult(self.task.id)
        self.record = WindowRecord.read_for(jobs.connection.database.connection, files)
        self.replies = TaskReplies(files, lambda: jobs.connection.database, self._is_loaded)
        self.is_stopped = False  # none of its later steps is taken
        self.failed = Spans()  # the windows that it has not completed in this run
        self.appended_before = Spans()  # the windows that an earlier run has appended, and this one has not again
        self.tries: list[tuple[Window, str | None]] = []  # each window that has run, and the cause of its failure
        self._windows_run: set[Window] = set()
        self._cause: str | None = None  # of the last failure
        self._session = session
        self._connection = jobs.connection
        self._jobs = jobs
        self._emit = jobs.emit
        self._options = options
        self._drift: list[DriftWatcher] = []
        self._folders = shared_folders(files)

    def stop(self, *, problem: str = "", note: str = "") -> None:
        """Leave the task out of the rest of the run. A `note` stands in place of "ok", and is no failure."""
        self.is_stopped = True
        self.result.problem = problem or self.result.problem
        self.result.note = note

    def add_problem(self, problem: str) -> None:
        """Count the task as not completed. It goes on with its other windows."""
        self.result.problem = self.result.problem or problem

    def attempt(self, work: Callable[[ActionContext], object]) -> bool:
        """Do work that comes before the actions, and return whether it has succeeded."""
        context = self._context(Window.previous_day(), Workspace(self.files.project))
        outcome = attempt(context, "start", self.task.where, lambda: work(context))
        return self._report(context, [outcome])

    def report_error(self, error: Exception) -> None:
        """Report an error from outside the actions, which the engine words and masks like an action's."""

        def fail(_: ActionContext) -> None:
            raise error

        self.attempt(fail)

    def prepare(self) -> None:
        """Make the table ready. Stop the task now, before any request, if something would stop it halfway."""

        def work(context: ActionContext) -> None:
            findings = context.variables.missing(self.task.fetches)
            for action in self.task.actions:
                if not can_run(context, action):
                    message = f"`haulwork run` cannot run `{action.do}`"
                    findings.append(Finding(action.where, message, "use dapu, or a plugin that supplies it"))
            if findings:
                raise Fault.of(findings)
            self._drift = list(production_watchers(self.files))
            self._make_ready(context)

        self._connection.renew()
        with self._timed():
            if not self.attempt(work):
                self.stop()

    def run(self, window: Window, *, why_partial: str | None = None, is_last: bool = True) -> None:
        """Run the actions for a window. `why_partial` says why the rows that it builds on are not whole."""
        self._cause = None
        with self._failing_alone(window), self._locked():
            parts = self.record.coverage.split_into_parts(window) if self.record else [window]
            for part in parts:
                # The actions after an append run at least once, since they may be what failed.
                is_last_chance = is_last and part.end == window.end and not self.result.windows
                if self._has_more_than_appended(part) or is_last_chance:
                    self._run_actions(part, why_partial=why_partial)
                    if part != parts[-1]:
                        self._connection.database.reset_session()
        if is_last:
            self._drift = []  # they hold recorded records, and the run keeps every task's runner
        self.tries.append((window, self._cause))

    def resume(self, read: Read, why_partial: str | None = None) -> None:
        """Run the actions that a kept read has yet to pass."""
        window = read.window or Window.previous_day()
        with self._failing_alone(window), self._locked():
            if self.record and read.window and len(self.record.coverage.split_into_parts(window)) > 1:
                message = f"the kept read of {window} is left, because a part of that window has been appended since"
                raise Fault(self.task.where, message, "load the rest with --start and --end")
            self._run_actions(window, read, why_partial)

    def mark(self, window: Window, state: MarkState) -> None:
        """Record a window as loaded or as missing."""
        self._connection.renew()
        if self.attempt(self._make_ready):
            self._record_as(window, state)

    def record_as_tried(self, window: Window) -> None:
        """Record a window that could not start, so that it counts as missing also before the task's first night."""
        if self.record is None or window.start > utc_now():
            return
        start = self.record.coverage.start
        if start is None or window.start < start:
            with suppress(Fault):  # the task is refused for that when it starts
                self.record.check_rights(self._connection.renew(), self._emit)
                self._record_as(window, "tried")

    def postpone(self, window: Window, awaited: str, *, is_problem: bool) -> None:
        """Leave a window for a later run, because the task `awaited` has not completed it."""
        self.record_as_tried(window)
        self.result.windows += 1
        self._count_as_failed(window)
        if is_problem:
            self.add_problem(f"a window was not run: {awaited} did not complete {window}")
        else:
            self.result.note = f"ok, but some windows wait for {awaited}"

    def give_up(self, windows: list[Window]) -> None:
        """Leave these missing windows for a later run, without trying them."""
        for window in windows:
            self._count_as_failed(window)
        self.result.windows += len(windows)
        self.result.left_windows += len(windows)
        for span in Spans(windows):
            self._record_as(span, "tried")

    def _count_as_failed(self, window: Window) -> None:
        self.failed.add(window)
        self.result.failed_windows += 1

    def _record_as(self, window: Window, state: WindowState) -> None:
        assert self.record
        with self._failing_alone(window), self._locked():
            self.record.write(self._connection.database.connection, window, state)

    def _has_more_than_appended(self, part: Window) -> bool:
        """Return whether any action has work in this window, other than an append that has it."""
        if self.record is None:
            return True
        appended = self.record.coverage.appends_holding(part)
        if appended:
            self.appended_before.add(part)
        return len(appended) < len(self.record.actions)

    def _make_ready(self, context: ActionContext) -> None:
        database = self._connection.database
        if self.record:
            self.record.check_rights(database, self._emit)
        context.state.outcome.add(*make_ready(database, self.files, self._emit))

    @contextmanager
    def _timed(self) -> Iterator[None]:
        started = time.monotonic()
        try:
            yield
        finally:
            self.result.seconds += time.monotonic() - started

    @contextmanager
    def _failing_alone(self, window: Window) -> Iterator[None]:
        """Renew the connection for a window. An error around the actions then fails that window, and no other."""
        self._connection.renew()
        try:
            with self._timed():
                yield
        except BrokenPipeError:
            raise
        except Exception as error:
            self._count_as_failed(window)
            self.report_error(error)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Hold the locks of the table and of the shared folders, and keep the record of windows up to date.

        Another run may have loaded windows until now, and the tasks after this one need what this one loads.
        """
        connection = self._connection.database.connection
        with holding_lock(self._connection.database, self.task.table_name, self._emit), ExitStack() as stack:
            for folder in self._folders:
                waiting = Waiting(f"the folder {short_path(folder)}", "another run")
                stack.enter_context(locked_folder(folder, partial(self._emit, waiting)))
            if self.record:
                self.record.refresh(connection)
            yield
            if self.record:
                with suppress(psycopg.Error):  # the action that broke the connection has said so
                    self.record.refresh(connection)

    def _run_actions(self, window: Window, kept: Read | None = None, why_partial: str | None = None) -> None:
        database = self._connection.database
        record = None if kept and kept.window is None else self.record  # such a read is of no known window
        if kept or window not in self._windows_run:
            self.result.windows += 1
        self._windows_run.add(window)
        with ExitStack() as stack:
            opening = self.replies.resume(kept) if kept else self.replies.new_run(window if record else None)
            run = stack.enter_context(opening)
            observers: list[Observer] = [stack.enter_context(closing(_Heartbeat(database.connection)))]
            observers += [SunsetWatcher(), *self._session.reply_checks(self.files)]
            self._drift = self._drift or list(production_watchers(self.files))
            observers += self._drift
            actions = run.actions
            judge = OutcomePolicy()
            if record:
                read_at = kept.saved_at if kept and kept.saved_at else utc_now()
                judge = stack.enter_context(closing(WindowRecorder(record, database, window, read_at, why_partial)))
                observers.append(judge)
                actions = judge.actions_to_run(actions)
            context = self._context(window, run.workspace, [*observers, run])
            outcomes = []
            if isinstance(judge, WindowRecorder):
                outcomes.append(attempt(context, "start", self.task.where, judge.begin))
            if not blocker_among(outcomes):
                outcomes += run_task(context, actions, judge)
        if not self._report(context, outcomes):
            self._count_as_failed(window)
            if record:
                self._emit(WindowFailed(self.task.id, window))

    def _report(self, context: ActionContext, outcomes: list[Outcome]) -> bool:
        """Emit the outcomes' findings and count their work. Return whether all have passed."""
        findings: list[Finding] = []
        for outcome in outcomes:
            if outcome.warnings or outcome.tolerated or outcome.errors:
                outcome.mask(context.secrets)
                findings += [*outcome.warnings, *one_for_each_cause(outcome.tolerated), *outcome.errors]
            self.result.add_work(outcome)
        if any(finding.code == "paging-cut-short" and finding.cause != MAX_PAGES_REACHED for finding in findings):
            self.result.was_cut_short = True
        if findings:
            self._emit(Found(findings, self.task.id))
        blocker = next((outcome for outcome in outcomes if outcome.status != "passed"), None)
        if blocker:
            self.add_problem(f"failed at {blocker.name}")
            self._cause = cause_of(blocker.errors[0] if blocker.errors else Finding(self.task.where, blocker.reason))
        return blocker is None

    def _context(self, window: Window, workspace: Workspace, observers: Iterable[Observer] = ()) -> ActionContext:
        settings = RunSettings(
            window=window,
            environment=os.environ.get,
            concurrency=self._options.concurrency,
            progress=(lambda done: self._emit(Progress(done))) if self._options.with_progress else None,
            check_written=check_written,
        )
        return ActionContext(
            self.files,
            settings,
            plugins=self._session.plugins,
            transport=self._jobs,
            workspace=workspace,
            store=_RealStore(self._connection.database, self.files),
            observers=observers,
        )

    def _is_loaded(self, window: Window) -> bool:
        return self.record is not None and not self.record.coverage.gaps_in(window)


class _RealStore(Struct, frozen=True):
    """The engine's store in `haulwork run`: the task's table in the real database, which is always open."""

    real: Database
    files: TaskFiles

    @property
    def knows_table(self) -> bool:
        return not cols_steps(self.files)

    def table(self) -> PostgresTable:
        return PostgresTable(self.real, self.files.task)

    def database(self) -> Database:
        return self.real

    def open_database(self) -> Database:
        return self.real


class _Heartbeat(Observer):
    """Keeps the connection in use during requests, since a proxy or a pooler may end one that is idle."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._has_ended = threading.Event()
        self._thread: threading.Thread | None = None

    def before(self, context: ActionContext, action: Action) -> None:
        if isinstance(action, RestApi):
            self._has_ended.clear()
            self._thread = threading.Thread(target=self._beat, daemon=True)
            self._thread.start()

    def after(self, context: ActionContext, action: Action) -> None:
        self.close()

    def close(self) -> None:
        """Stop the heartbeat. The engine does not call `after` for an action that has failed."""
        if self._thread:
            self._has_ended.set()
            self._thread.join()
            self._thread = None

    def _beat(self) -> None:
        with suppress(psycopg.Error):  # the load reports a connection that is lost
            while not self._has_ended.wait(HEARTBEAT_SECONDS):
                self._connection.execute("")  # which changes nothing, also within the transaction of `repeat_sql`
