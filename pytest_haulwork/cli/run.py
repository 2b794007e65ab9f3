"""The arguments and the output of `haulwork run` and `haulwork deploy`."""

import sys
import time
from argparse import Namespace
from typing import assert_never

from pytest_haulwork import HaulworkError
from pytest_haulwork.cli.output import print_findings, remark, say
from pytest_haulwork.cli.selection import select_tasks
from pytest_haulwork.core.findings import cause_of, counted, listing
from pytest_haulwork.definitions.window import Window
from pytest_haulwork.production import events
from pytest_haulwork.reports.progress import ProgressLine
from pytest_haulwork.scenarios.session import Session

_SECONDS_BETWEEN_LOG_LINES = 10


def deploy_command(session: Session, arguments: Namespace) -> int:
    """Deploy the tasks, print what happens, and return the exit status."""
    from pytest_haulwork.production.deploy import deploy_tasks

    tasks = select_tasks(session, arguments.tasks)
    if len({files.project for files in tasks}) > 1:
        raise HaulworkError("these tasks belong to several projects: name those of one")
    emit = _Printer(is_quiet=False).print_event
    has_succeeded = deploy_tasks(
        session, tasks, arguments.db, emit, dry_run=arguments.dry_run, assume_applied=arguments.assume_applied
    )
    return 0 if has_succeeded else 1


def run_command(session: Session, arguments: Namespace) -> int:
    """Run the tasks, print what happens, and return the exit status."""
    from pytest_haulwork.production.run.execution import run_tasks
    from pytest_haulwork.production.run.taskrunner import RunOptions

    tasks = select_tasks(session, arguments.tasks)
    options = RunOptions(
        url=arguments.db,
        span=_parse_span(arguments.start, arguments.end),
        concurrency=arguments.concurrency,
        dry_run=arguments.dry_run,
        resume=arguments.resume,
        mark=arguments.mark,
        jobs=arguments.jobs,
        with_progress=sys.stderr.isatty() and arguments.jobs == 1 and not arguments.quiet,
    )
    printer = _Printer(is_quiet=arguments.quiet and not arguments.dry_run)
    has_succeeded = run_tasks(session, tasks, options, printer.print_event)
    printer.print_verdict()
    return 0 if has_succeeded else 1


def _parse_span(start: str | None, end: str | None) -> Window | None:
    if start is None and end is None:
        return None
    if start is None or end is None:
        raise HaulworkError("give both --start and --end, or neither to load what is missing")
    try:
        span = Window.parse(start, end)
    except ValueError as error:
        raise HaulworkError(f"invalid window: {error}; write 2026-07-09 or 2026-07-09T08:00:00Z") from None
    if span.start == span.end:
        raise HaulworkError(
            "the window is empty, because --end is not included: to load one day, give the next day as --end"
        )
    return span


class _Printer:
    """Prints the events of a command. It keeps the line of progress, and knows which causes it has printed."""

    def __init__(self, *, is_quiet: bool) -> None:
        self._is_quiet = is_quiet
        self._progress = ProgressLine(lambda text: print(text, end="", file=sys.stderr, flush=True), quiet_seconds=0)
        self._logged_at = time.monotonic()
        self._first_tasks: dict[str, str] = {}  # the task for which each cause was printed
        self._same_as: dict[str, str] = {}  # for a task whose error was printed for another, that task
        self._with_new_error: set[str] = set()  # the tasks whose last findings held an error that was printed
        self._lacking: list[str] = []
        self._results: list[events.TaskResult] = []

    def print_event(self, event: events.Event) -> None:
        """Print an event, unless it only repeats a cause, or --quiet hides it."""
        if not isinstance(event, events.Progress):
            self._progress.clear()
        match event:
            case events.Progress(done):
                self._progress(done)
            case events.ActionsStarted():
                if not self._is_quiet:
                    self._start_progress(event)
            case events.Notice(text, is_warning):
                if is_warning or not self._is_quiet:
                    say(text)
            case events.Remark(text):
                remark(text)
            case events.Waiting(locked, holder):
                if not self._is_quiet:
                    remark(f"waiting for {locked}, which {holder} is using")
            case events.Found(_, task_id) if task_id:
                self._print_new_causes(event)
            case events.Found(findings):
                print_findings(findings)
            case events.WindowFailed(task_id, window):
                if task_id in self._with_new_error:
                    remark(f"{task_id} has failed for {window}")
            case events.RunEnded(results, lacking):
                self._results += results
                self._lacking += lacking
                self._print_results([result for result in results if result.failure or not self._is_quiet])
            case _:
                assert_never(event)

    def print_verdict(self) -> None:
        """End the output of a run that has taken steps with one line."""
        tasks = counted(len(self._results), "task")
        if failed := [result.task_id for result in self._results if result.failure]:
            say(f"failed: {len(failed):,} of {tasks} did not complete: {listing(failed, 3)}")
        elif self._results and not self._is_quiet:
            reservation = f", but windows are still missing in {listing(self._lacking, 3)}" if self._lacking else ""
            say(f"ok: {tasks} completed{reservation}")

    def _print_new_causes(self, found: events.Found) -> None:
        self._with_new_error.discard(found.task_id)
        known = dict(self._first_tasks)  # findings that come together are all printed, as they may differ in details
        for finding in dict.fromkeys(found.findings):
            cause = cause_of(finding)
            if cause not in known:
                print_findings([finding])
                self._first_tasks[cause] = found.task_id
                if not finding.warning:
                    self._with_new_error.add(found.task_id)
            elif known[cause] != found.task_id and not finding.warning:
                self._same_as.setdefault(found.task_id, known[cause])

    def _print_results(self, results: list[events.TaskResult]) -> None:
        width = max((len(result.task_id) for result in results), default=0)
        for result in results:
            work = f"{counted(result.requests, 'request'):>15}  {result.seconds:6.1f} s"
            say(f"{result.task_id:<{width}}  {work}  {_describe_result(result, self._same_as.get(result.task_id))}")

    def _start_progress(self, started: events.ActionsStarted) -> None:
        """Show which window is loading: on a terminal in a line that is written over, and in a log now and then."""
        if started.count == 1:
            self._progress.start(f"{started.task_id}:")
            return
        label = f"{started.task_id}: window {started.number:,} of {started.count:,},"
        self._progress.start(label)
        if sys.stderr.isatty():
            self._progress(str(started.window))
        elif time.monotonic() > self._logged_at + _SECONDS_BETWEEN_LOG_LINES:
            self._logged_at = time.monotonic()
            remark(f"{label} {started.window}")


def _describe_result(result: events.TaskResult, same_as: str | None) -> str:
    parts = [result.failure or result.note or "ok"]
    if same_as:
        parts.append(f"with the same error as {same_as}")
    if result.windows > 1 and result.failed_windows:
        parts.append(f"{result.failed_windows:,} of {result.windows:,} windows not completed")
    elif result.windows > 1:
        parts.append(f"{result.windows:,} windows")
    if result.left_windows:
        parts.append(f"{result.left_windows:,} of them not tried")
    if result.loads:
        parts.append(f"{result.added:,} added, {result.changed:,} changed, {result.deleted:,} deleted")
        parts.append(f"{counted(result.records, 'record')} read")
    elif result.rows is not None:
        parts.append(counted(result.rows, "row"))
    if result.tolerated:
        parts.append(counted(result.tolerated, "tolerated param"))
    return ", ".join(parts)
