"""`haulwork run`: the engine on the real folder, the real API and the given database."""

import os
import sys
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from msgspec import Struct

from pytest_haulwork import HaulworkError
from pytest_haulwork.actions.builtin import can_run
from pytest_haulwork.actions.context import ActionContext, RunSettings
from pytest_haulwork.actions.engine import OutcomeJudge, attempt, run_task
from pytest_haulwork.actions.outcome import Outcome
from pytest_haulwork.actions.workspace import Workspace
from pytest_haulwork.cli.output import pass_the_gate, print_outcomes, remark, say
from pytest_haulwork.core.findings import Fault, Finding, counted, short_path
from pytest_haulwork.core.locks import locked_folder
from pytest_haulwork.definitions.project import Project, TaskFiles
from pytest_haulwork.definitions.window import Window
from pytest_haulwork.production.locks import holding_lock
from pytest_haulwork.production.readiness import make_ready
from pytest_haulwork.production.realdatabase import RealDatabase, real_database
from pytest_haulwork.production.settings import reading_settings
from pytest_haulwork.production.store import RealStore
from pytest_haulwork.reports.progress import ProgressLine
from pytest_haulwork.rules.flow import pointers_of
from pytest_haulwork.scenarios.session import Session
from pytest_haulwork.sql.database import connect


class RunOptions(Struct, frozen=True, kw_only=True):
    url: str
    window: Window
    concurrency: int | None


class _Tally(Struct):
    status: str
    outcomes: list[Outcome] = []
    seconds: float = 0


def window_from(start: str | None, end: str | None) -> Window:
    if start is None and end is None:
        return Window.previous_day()
    if start is None or end is None:
        raise HaulworkError("give both --start and --end, or neither for the previous day")
    try:
        return Window.parse(start, end)
    except ValueError as error:
        raise HaulworkError(f"invalid window: {error}; write 2026-07-09 or 2026-07-09T08:00:00Z") from None


def run_tasks(session: Session, tasks: list[TaskFiles], options: RunOptions) -> int:
    gates = pass_the_gate(session, tasks, with_warnings=True)
    if gates is None:
        return 1
    connect(options.url).close()
    projects = {files.project for files in tasks}
    settings = {project: reading_settings(project, session.postgres) for project in projects}
    tallies: dict[str, _Tally] = {}
    unsound: set[str] = set()
    try:
        for files in _in_dependency_order(tasks):
            task = files.task
            blocker = next((name for name in task.depends if name in unsound), None)
            if blocker:
                tally = _Tally(f"not run: {blocker} did not complete")
            elif gates[task.id].status == "skipped":
                tally = _Tally(f"skipped: {gates[task.id].reason}")
            else:
                tally = _TaskRun(session, files, options).run(settings[files.project])
            if tally.status != "ok" and (task.is_active or blocker):
                unsound.add(task.id)
            tallies[task.id] = tally
    finally:
        _print_totals(tallies)  # also after an interruption, when it matters most which tasks are done
    return 1 if unsound else 0


def _in_dependency_order(tasks: list[TaskFiles]) -> list[TaskFiles]:
    """Also through tasks that were not asked for, which are not run."""
    by_project: dict[Project, list[str]] = {}
    for files in tasks:
        by_project.setdefault(files.project, []).append(files.task.id)
    ordered = []
    for project, task_ids in by_project.items():
        ordered += [project.files(task_id) for task_id in project.in_dependency_order(task_ids)]
    return ordered


class _TaskRun:
    def __init__(self, session: Session, files: TaskFiles, options: RunOptions) -> None:
        self._session = session
        self._files = files
        self._options = options
        self._progress = ProgressLine(lambda text: print(text, end="", file=sys.stderr, flush=True), 0)

    def run(self, settings: dict[str, str]) -> _Tally:
        task = self._files.task
        started = time.monotonic()
        with ExitStack() as stack:
            # A connection for each task, so that no SET or temporary table reaches the next.
            database = stack.enter_context(real_database(self._options.url, "haulwork run", settings))
            stack.callback(self._progress.clear)
            context = self._context(database)
            outcomes = [attempt(context, "start", task.where, lambda: self._prepare(context, database, stack))]
            if outcomes[0].status == "passed":
                outcomes += run_task(context, task.actions, OutcomeJudge())
        print_outcomes([outcome.mask(context.secrets) for outcome in outcomes])
        blocker = next((outcome for outcome in outcomes if outcome.status != "passed"), None)
        status = f"failed at {blocker.name}" if blocker else "ok"
        return _Tally(status, outcomes, time.monotonic() - started)

    def _context(self, database: RealDatabase) -> ActionContext:
        session = self._session
        files = self._files
        self._progress.start(f"{files.task.id}:")
        settings = RunSettings(
            window=self._options.window,
            environment=os.environ.get,
            concurrency=self._options.concurrency,
            progress=self._progress if sys.stderr.isatty() else None,
        )
        return ActionContext(
            files,
            settings,
            plugins=session.plugins,
            transport=session.network(),
            workspace=Workspace(files.project),
            store=RealStore(database, files),
            observers=session.reply_checks(files),
        )

    def _prepare(self, context: ActionContext, database: RealDatabase, stack: ExitStack) -> None:
        """Whatever would stop the task halfway stops it here, before any request."""
        _check_that_it_can_run(context)
        context.state.outcome.add(*make_ready(database, self._files, say, remark))
        stack.enter_context(holding_lock(database.connection, context.task.table_name, remark))
        for folder in _folders_of(context):
            waiting = f"waiting for the folder {short_path(folder)}, which another run is using"
            stack.enter_context(locked_folder(folder, partial(remark, waiting)))


def _check_that_it_can_run(context: ActionContext) -> None:
    task = context.task
    findings = context.variables.missing(task.fetches)
    for action in task.actions:
        if not can_run(context, action):
            message = f"`haulwork run` cannot run `{action.do}`"
            findings.append(Finding(action.where, message, "use dapu, or a plugin that supplies it"))
    if findings:
        raise Fault.of(findings)


def _folders_of(context: ActionContext) -> list[Path]:
    """Sorted, so that no two runs each hold what the other waits for."""
    folders = {context.task.folder}
    for action in context.task.actions:
        for pointer in pointers_of(action):
            folders.add(Path(context.workspace.path_of(pointer.place)).parent)
    return sorted({folder.resolve() for folder in folders})


def _print_totals(tallies: dict[str, _Tally]) -> None:
    width = max(map(len, tallies), default=0)
    for name, tally in tallies.items():
        rows = sum(outcome.rows or 0 for outcome in tally.outcomes)
        requests = sum(outcome.requests for outcome in tally.outcomes)
        counts = f"{counted(rows, 'row'):>14}  {counted(requests, 'request'):>15}"
        say(f"{name:<{width}}  {counts}  {tally.seconds:6.1f} s  {_status_of(tally)}")


def _status_of(tally: _Tally) -> str:
    parts = [tally.status]
    loads = [outcome for outcome in tally.outcomes if outcome.records is not None]
    if any(outcome.records != outcome.rows for outcome in loads):
        records = sum(outcome.records or 0 for outcome in loads)
        parts.append(f"{counted(records, 'record')} read")
    if tolerated := sum(len(outcome.tolerated) for outcome in tally.outcomes):
        parts.append(counted(tolerated, "tolerated param"))
    return ", ".join(parts)
