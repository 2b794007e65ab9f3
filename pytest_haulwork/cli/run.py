"""`haulwork run`: the engine on the real folder, the real API and the given database."""

import os
import sys
import time
from contextlib import ExitStack
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

from msgspec import Struct

from pytest_haulwork import HaulworkError
from pytest_haulwork.actions.context import ActionContext, RunSettings
from pytest_haulwork.actions.engine import Referee, attempt, run_task
from pytest_haulwork.actions.outcome import Outcome
from pytest_haulwork.actions.workspace import Workspace
from pytest_haulwork.cli.realstore import RealStore
from pytest_haulwork.core.findings import Fault, Finding, counted
from pytest_haulwork.core.locks import locked_folder
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.window import Window
from pytest_haulwork.reports.progress import ProgressLine
from pytest_haulwork.rules.flow import pointers_of
from pytest_haulwork.scenarios.definition import check_definition
from pytest_haulwork.scenarios.session import Session
from pytest_haulwork.sql.database import Database, connect


class _Tally(Struct):
    status: str
    outcomes: list[Outcome] = []
    seconds: float = 0


def run_tasks(
    session: Session, tasks: list[TaskFiles], url: str, start: str | None, end: str | None, concurrency: int | None
) -> int:
    window = _window(start, end)
    gates = {files.task.id: check_definition(session, files) for files in tasks}
    _print_findings(list(gates.values()))
    if any(gate.errors for gate in gates.values()):
        print("haulwork: nothing was run, because a definition has faults", file=sys.stderr)
        return 1
    connect(url).close()
    tallies: dict[str, _Tally] = {}
    unsound: set[str] = set()
    for files in _in_dependency_order(tasks):
        task = files.task
        if blocker := next((name for name in task.depends if name in unsound), None):
            tallies[task.id] = _Tally(f"not run: {blocker} did not complete")
        elif gates[task.id].status == "skipped":
            tallies[task.id] = _Tally(f"skipped: {gates[task.id].reason}")
        else:
            tallies[task.id] = _TaskRun(session, files, window, concurrency).run(url)
        if tallies[task.id].status != "ok" and (task.status == "active" or blocker):
            unsound.add(task.id)
    _print_totals(tallies)
    return int(bool(unsound))


def _window(start: str | None, end: str | None) -> Window:
    if start is None and end is None:
        return Window.previous_day()
    if start is None or end is None:
        raise HaulworkError("give both --start and --end, or neither for the previous day")
    try:
        return Window.parse(start, end)
    except ValueError as error:
        raise HaulworkError(f"invalid window: {error}; write 2026-07-09 or 2026-07-09T08:00:00Z") from None


def _in_dependency_order(tasks: list[TaskFiles]) -> list[TaskFiles]:
    """Also through tasks that were not asked for, which are not run."""
    chosen = {files.task.id: files for files in tasks}
    graph: dict[str, list[str]] = {}
    pending = [(files.project, name) for name, files in reversed(chosen.items())]
    while pending:
        project, name = pending.pop()
        if name not in graph:
            graph[name] = project.depends(name)
            pending += [(project, other) for other in graph[name]]
    try:
        return [chosen[name] for name in TopologicalSorter(graph).static_order() if name in chosen]
    except CycleError as cycle:
        raise HaulworkError(f"dependency cycle: {' -> '.join(cycle.args[1])}") from None


class _TaskRun:
    def __init__(self, session: Session, files: TaskFiles, window: Window, concurrency: int | None) -> None:
        self._session, self._files, self._window, self._concurrency = session, files, window, concurrency
        self._progress = ProgressLine(lambda text: print(text, end="", file=sys.stderr, flush=True), 0)

    def run(self, url: str) -> _Tally:
        session, files, started = self._session, self._files, time.monotonic()
        with ExitStack() as stack:
            # A connection for each task, so that no SET or temporary table reaches the next.
            database = Database(stack.enter_context(connect(url)))
            store = RealStore(database, session.ddl(files.project), files)
            context = self._context(store)
            outcomes = [attempt(context, "start", files.task.where, lambda: self._prepare(context, store, stack))]
            if outcomes[0].status == "passed":
                outcomes += run_task(context, files.task.actions, Referee())
            self._progress.clear()
        _print_findings([outcome.mask(context.secrets) for outcome in outcomes])
        stopper = next((outcome for outcome in outcomes if outcome.status != "passed"), None)
        status = f"failed at {stopper.name}" if stopper else "ok"
        return _Tally(status, outcomes, time.monotonic() - started)

    def _context(self, store: RealStore) -> ActionContext:
        session, files = self._session, self._files
        self._progress.start(f"{files.task.id}:")
        settings = RunSettings(
            window=self._window,
            environment=os.environ.get,
            concurrency=self._concurrency,
            progress=self._progress if sys.stderr.isatty() else None,
        )
        return ActionContext(
            files,
            settings,
            plugins=session.plugins,
            transport=session.network(),
            workspace=Workspace(files.project),
            store=store,
            observers=session.reply_checks(files),
        )

    def _prepare(self, context: ActionContext, store: RealStore, stack: ExitStack) -> None:
        """Whatever would stop the task halfway stops it here, before any request."""
        task = context.task
        findings = context.variables.missing(task.fetches) + [
            Finding(action.where, f"`haulwork run` cannot run `{action.do}`", "use dapu, or a plugin that supplies it")
            for action in task.actions
            if not context.plugins.action(action.do)
        ]
        if findings:
            raise Fault.of(findings)
        places = (pointer.place for action in task.actions for pointer in pointers_of(action))
        folders = {task.folder, *(Path(context.workspace.path_of(place)).parent for place in places)}
        for folder in sorted({folder.resolve() for folder in folders}):
            stack.enter_context(locked_folder(folder))
        if store.create_if_missing():
            print(f"created {task.table_name}")


def _print_findings(outcomes: list[Outcome]) -> None:
    findings = (finding for outcome in outcomes for finding in (*outcome.warnings, *outcome.tolerated, *outcome.errors))
    for finding in dict.fromkeys(findings):
        print(f"{finding.where}: {'warning: ' * finding.warning}{finding.text}", file=sys.stderr)


def _print_totals(tallies: dict[str, _Tally]) -> None:
    width = max(map(len, tallies))
    for name, tally in tallies.items():
        rows = counted(sum(outcome.rows or 0 for outcome in tally.outcomes), "row")
        requests = counted(sum(outcome.requests for outcome in tally.outcomes), "request")
        tolerated = sum(len(outcome.tolerated) for outcome in tally.outcomes)
        status = tally.status + (f", {counted(tolerated, 'tolerated param')}" if tolerated else "")
        print(f"{name:<{width}}  {rows:>14}  {requests:>15}  {tally.seconds:6.1f} s  {status}")
