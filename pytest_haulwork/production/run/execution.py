"""`haulwork run`: planning the steps, and taking them.

What depends on how earlier steps have gone is decided here, and not in the plan.
"""

from contextlib import closing
from datetime import datetime
from functools import partial
from itertools import chain

from pytest_haulwork.actions.replies.runs import describe_read
from pytest_haulwork.core.findings import Fault, counted, listing
from pytest_haulwork.definitions.actions import JsonLoad
from pytest_haulwork.definitions.project import Project, TaskFiles
from pytest_haulwork.definitions.window import Window, midnight_before, utc_now
from pytest_haulwork.production.events import ActionsStarted, Emit, Found, Notice, Remark, RunEnded
from pytest_haulwork.production.gate import pass_gate
from pytest_haulwork.production.realdatabase import explaining_errors, reading_settings
from pytest_haulwork.production.run.jobs import PROGRAM, Jobs, RunConnection, StepQueue, related_tasks
from pytest_haulwork.production.run.plan import (
    LoadWindow,
    MarkState,
    Prepare,
    Refuse,
    Resume,
    RunOnce,
    Skip,
    Step,
    loaders_by_fetcher,
    plan,
    plan_marks,
    why_not_caught_up,
)
from pytest_haulwork.production.run.taskrunner import RunOptions, TaskRunner
from pytest_haulwork.production.windows.coverage import Coverage, Spans
from pytest_haulwork.production.windows.record import WindowRecord
from pytest_haulwork.scenarios.session import Session

_FAILURES_IN_A_ROW = 3
_SETTLE_DOUBT = "mark the days that the table holds with --assume-loaded, and load the rest with --start and --end"


def run_tasks(session: Session, tasks: list[TaskFiles], options: RunOptions, emit: Emit) -> bool:
    """Run these tasks, one project after another, and return whether all have completed. Raises HaulworkError."""
    skipped = pass_gate(session, tasks, emit, with_warnings=True)
    if skipped is None:
        return False
    by_project: dict[Project, list[str]] = {}
    for files in tasks:
        by_project.setdefault(files.project, []).append(files.task.id)
    results = []
    for project, task_ids in by_project.items():
        in_order = [project.files(task_id) for task_id in project.in_dependency_order(task_ids)]
        settings = reading_settings(project, session.postgres, options.url)
        with closing(RunConnection(options.url, settings)) as connection, explaining_errors(PROGRAM):
            jobs = Jobs(options.jobs, connection, session.network, emit)
            runners = {files.task.id: TaskRunner(session, files, jobs, options) for files in in_order}
            results.append(_run_project(runners, skipped, jobs, options))
    return all(results)


def _run_project(runners: dict[str, TaskRunner], skipped: dict[str, str], jobs: Jobs, options: RunOptions) -> bool:
    coverage = {task_id: runner.record.coverage for task_id, runner in runners.items() if runner.record}
    now = utc_now()
    if options.mark and options.span:
        for task_id, window in plan_marks(coverage, now, options.span, options.mark).items():
            _mark(runners[task_id], window, options.mark, jobs.emit, is_dry_run=options.dry_run)
        return not any(runner.result.problem for runner in runners.values())
    tasks = [runner.files for runner in runners.values()]
    steps = plan(tasks, coverage, now, span=options.span, resume=options.resume, skipped=skipped)
    executor = _Executor(tasks[0].project, runners, jobs, now)
    return executor.preview(steps) if options.dry_run else executor.execute(steps)


def _mark(runner: TaskRunner, window: Window, state: MarkState, emit: Emit, *, is_dry_run: bool) -> None:
    marked = f"{window} as {'loaded' if state == 'assumed' else 'missing'} for {runner.task.id}"
    if is_dry_run:
        emit(Notice(f"would record {marked}"))
        return
    runner.mark(window, state)
    if not runner.result.problem:
        emit(Notice(f"recorded {marked}"))
        if state == "forgotten" and runner.record and runner.record.coverage.appends:
            emit(Notice(f"delete that time's rows from {runner.task.table_name}, or the next run appends them again"))


class _Executor:
    """Hands each step to its task's runner, unless the task must wait for a dependency."""

    def __init__(self, project: Project, runners: dict[str, TaskRunner], jobs: Jobs, now: datetime) -> None:
        self._project = project
        self._runners = runners
        self._today = midnight_before(now)
        self._jobs = jobs
        self._emit = jobs.emit
        self._loaders = loaders_by_fetcher(runner.record.coverage for runner in runners.values() if runner.record)
        self._taken: set[Step] = set()
        self._last_tries: dict[tuple[str, str], Step] = {}  # by task and cause, the window that decides on giving up
        # The records of dependencies outside the run are added when they are needed.
        self._records = {task_id: runner.record for task_id, runner in runners.items()}
        self._tried_before: dict[str, Spans] = {}  # by earlier runs of a task or of its dependencies

    def execute(self, steps: list[Step]) -> bool:
        """Take the steps, and return whether every task has completed.

        `RunEnded` is emitted also after an interruption, when it matters most what is done.
        """
        tasks = [runner.files for runner in self._runners.values()]
        queue = StepQueue(steps, related_tasks(tasks) if self._jobs.count > 1 else {})
        lacking = []
        try:
            self._jobs.run(queue, self._take, partial(self._review, queue))
            self._jobs.connection.renew()
            lacking = self._report_what_is_left(steps, is_dry_run=False)
        finally:
            begun = dict.fromkeys(step.task_id for step in steps if step in self._taken)
            for task_id in begun:
                if not queue.is_done(task_id):
                    self._runners[task_id].add_problem("interrupted")
            results = [self._runners[task_id].result for task_id in begun]
            self._emit(RunEnded(results, lacking))
        return not any(result.failure for result in results)

    def preview(self, steps: list[Step]) -> bool:
        """Emit the steps without taking them, and return whether every task could start."""
        for step in steps:
            match step:
                case Skip(task_id, reason):
                    self._emit(Notice(f"would not run {task_id}: skipped: {reason}"))
                case Refuse(task_id, errors):
                    self._emit(Found(list(errors)))
                    self._emit(Notice(f"would not run {task_id}: failed at start"))
                case RunOnce(task_id):
                    self._emit(Notice(f"would run {task_id}"))
                case LoadWindow(task_id, window) if record := self._records[task_id]:
                    for part in record.coverage.split_into_parts(window):
                        note = ", without appending it again" if record.coverage.appends_holding(part) else ""
                        self._emit(Notice(f"would run {task_id} for {part}{note}"))
                case Resume(task_id):
                    for read in self._runners[task_id].replies.kept():
                        self._emit(Notice(f"would resume {task_id} with {describe_read(read)}"))
        self._report_what_is_left(steps, is_dry_run=True)
        return not any(isinstance(step, Refuse) or (isinstance(step, Skip) and step.is_problem) for step in steps)

    def _take(self, step: Step) -> None:
        runner = self._runners[step.task_id]
        is_needless = runner.is_stopped or (step in self._taken and not self._may_be_overwritten(step))
        self._taken.add(step)
        if is_needless:
            return
        match step:
            case Skip():
                status = f"skipped: {step.reason}"
                runner.stop(problem=status if step.is_problem else "", note=status)
                self._stop_if_blocked(runner)
            case Refuse():
                runner.report_error(Fault.of(step.errors))
                runner.stop()
                self._stop_if_blocked(runner)
            case Prepare():
                self._prepare(step, runner)
            case RunOnce():
                self._emit(ActionsStarted(step.task_id))
                runner.run(step.window)
            case LoadWindow():
                self._load_window(step, runner)
            case Resume():
                self._resume(step, runner)

    def _review(self, queue: StepQueue, step: Step) -> None:
        """After three windows in a row with one cause, try the newest. Give the task up if that fails so too."""
        runner = self._runners[step.task_id]
        if not (isinstance(step, LoadWindow) and runner.record and runner.tries):
            return
        window, cause = runner.tries[-1]
        if cause is None or window != step.window:  # it has succeeded, or was not run
            return
        last_try = self._last_tries.get((step.task_id, cause))
        is_a_series = [other for _, other in runner.tries[-_FAILURES_IN_A_ROW:]].count(cause) == _FAILURES_IN_A_ROW
        if not (step == last_try or (is_a_series and last_try is None)):
            return
        waiting = queue.steps_of([step.task_id])
        untried = [later for later in waiting if isinstance(later, LoadWindow) and later not in self._taken]
        missing = [later for later in untried if runner.record.coverage.gaps_in(later.window)]
        if last_try:
            queue.drop(step.task_id)
            runner.give_up([later.window for later in missing])
        elif untried:
            newest = self._last_tries[step.task_id, cause] = (missing or untried)[-1]
            self._take_next(queue, newest)

    def _take_next(self, queue: StepQueue, step: LoadWindow) -> None:
        """Bring a window forward, with that of the task's dependencies and of the tasks that load their replies."""
        needed = self._project.with_dependencies([step.task_id])
        loaders = [loader.task.id for task_id in needed for loader in self._loaders.get(task_id, [])]
        early = [
            other
            for other in queue.steps_of({*needed, *loaders})
            if not isinstance(other, LoadWindow) or Spans([other.window]) & Spans([step.window])
        ]
        queue.insert(early, ahead_of=needed)

    def _may_be_overwritten(self, step: Step) -> bool:
        """Return whether older windows were merged over one that was brought forward, so that it must run again."""
        runner = self._runners[step.task_id]
        if not (isinstance(step, LoadWindow) and runner.record):
            return False
        coverage = runner.record.coverage
        if fetcher := next((self._runners[name] for name in coverage.fetching_tasks if name in self._runners), None):
            times_run = [window for window, _ in runner.tries].count(step.window)
            return 0 < times_run < fetcher.tries.count((step.window, None))  # it has been fetched again
        sharing = [coverage, *self._loaders.get(step.task_id, [])]
        merges = any(isinstance(windowed.action, JsonLoad) for each in sharing for windowed in each.actions)
        if any(each.appends for each in sharing) or not merges:
            return False
        loaded = [window for window, cause in runner.tries if cause is None]
        return step.window in loaded and loaded[-1] < step.window

    def _prepare(self, step: Prepare, runner: TaskRunner) -> None:
        if runner.record and not runner.attempt(lambda _: self._note_tried_before(step)):
            runner.stop()
        if self._stop_if_blocked(runner) and step.windows:
            runner.record_as_tried(Window(step.windows[0].start, step.windows[-1].end))
        if not runner.is_stopped:
            runner.prepare()
        if not runner.is_stopped and len(step.windows) > 1:
            self._emit(Notice(f"{step.task_id}: {counted(len(step.windows), 'window')}, {Spans(step.windows)}"))

    def _note_tried_before(self, step: Prepare) -> None:
        """Remember which failures would not be new. This is the first to read the dependencies' records."""
        tried = Spans(step.tried_before)
        for name in self._windowed_dependencies(step.task_id):
            tried |= self._tried_before.get(name, Spans())
        self._tried_before[step.task_id] = tried

    def _load_window(self, step: LoadWindow, runner: TaskRunner) -> None:
        self._emit(ActionsStarted(step.task_id, step.window, step.number, step.count))
        awaited, why_partial = self._awaited_by(runner, step.window)
        if awaited is None:
            runner.run(step.window, why_partial=why_partial, is_last=step.number == step.count)
            return
        # An old gap is no problem where nobody has asked this run to close it.
        has_failed_now = awaited in self._runners and bool(self._runners[awaited].result.problem)
        runner.postpone(step.window, awaited, is_problem=step.is_asked or has_failed_now)

    def _resume(self, step: Resume, runner: TaskRunner) -> None:
        if self._stop_if_blocked(runner):
            return
        if not runner.replies.kept():
            runner.stop(note="ok, nothing is kept")
            return
        runner.prepare()
        if runner.is_stopped:
            return
        self._emit(ActionsStarted(step.task_id))
        for read in runner.replies.kept():
            awaited, why_partial = self._awaited_by(runner, read.window) if read.window else (None, None)
            if awaited:
                runner.add_problem(f"not run: {awaited} did not complete {read.window}")
            else:
                runner.resume(read, why_partial)

    def _stop_if_blocked(self, runner: TaskRunner) -> bool:
        """Stop the task if a dependency did not complete, and return whether that is so."""
        for name in runner.task.depends:
            if name in self._runners and self._blocks(self._runners[name], runner):
                runner.stop(problem=f"not run: {name} did not complete")
                return True
        return False

    def _blocks(self, dependency: TaskRunner, dependent: TaskRunner) -> bool:
        if not dependency.result.problem:
            return False
        if dependency.is_stopped or not dependency.record:
            return True
        if dependent.record:
            return False  # between two windowed tasks, each window is judged by itself
        # An old window that fails again must not hold the marts back on every later night.
        tried_before = self._tried_before.get(dependency.task.id)
        return tried_before is None or bool(dependency.failed - tried_before)

    def _awaited_by(self, runner: TaskRunner, window: Window) -> tuple[str | None, str | None]:
        """Return a dependency that the window must wait for, or else why the task can load only a part of it."""
        why_partial = None
        for name, coverage in self._windowed_dependencies(runner.task.id).items():
            if name in self._runners and self._runners[name].failed & Spans([window]):
                return name, None
            if gaps := coverage.gaps_to_wait_for(window):
                if gaps - coverage.partial or (runner.record and runner.record.coverage.appends):
                    return name, None
                why_partial = f"{name} has loaded only a part of that window"
        return None, why_partial

    def _windowed_dependencies(self, task_id: str) -> dict[str, Coverage]:
        """Return the nearest dependencies that record windows. A task that records none passes their gaps on."""
        found = {}
        names = list(self._project.depends(task_id))
        seen = set(names)
        while names:
            name = names.pop(0)
            if name not in self._records:
                connection = self._jobs.connection.renew().connection
                self._records[name] = WindowRecord.read_for(connection, self._project.files(name))
            if record := self._records[name]:
                found[name] = record.coverage
            else:
                names += [further for further in self._project.depends(name) if further not in seen]
                seen.update(names)
        return found

    def _report_what_is_left(self, steps: list[Step], *, is_dry_run: bool) -> list[str]:
        """Emit what is still not loaded, and return the tasks that lack windows. A dry run counts its own as done."""
        preparations = {step.task_id: step for step in steps if isinstance(step, Prepare)}
        lacking: dict[tuple[tuple[Window, ...], str], list[str]] = {}  # tasks, by their windows and the reason
        for task_id, runner in self._runners.items():
            if not runner.task.is_active:
                continue
            if runner.appended_before:
                self._emit(Notice(f"{task_id}: already appended, so not appended again: {runner.appended_before}"))
            if runner.record:
                coverage = runner.record.coverage
                prepared = preparations.get(task_id, Prepare(task_id))
                planned = Spans(prepared.windows if is_dry_run else ())
                missing = coverage.missing(self._today)
                if in_doubt := coverage.in_doubt(missing) - planned:
                    doubt = f"{task_id} may have appended {in_doubt} before its windows were recorded"
                    self._emit(Remark(f"{doubt}: {_SETTLE_DOUBT}"))
                if left := missing - in_doubt - planned:
                    why = self._why_it_stays_missing(coverage, missing, prepared)
                    lacking.setdefault((tuple(left), why), []).append(task_id)
            for text in runner.replies.notices():
                self._emit(Remark(text))
        for (windows, why), task_ids in lacking.items():
            subject = task_ids[0] if len(task_ids) == 1 else f"each of {listing(task_ids)}"
            self._emit(Remark(f"{subject} still lacks {Spans(windows)}; {why}"))
        return list(chain(*lacking.values()))

    def _why_it_stays_missing(self, coverage: Coverage, missing: Spans, prepared: Prepare) -> str:
        if fetcher := next((name for name in coverage.fetching_tasks if name not in self._runners), None):
            return f"run it together with {fetcher}, which fetches for it"
        has_loaders = coverage.task.id in self._loaders
        why = prepared.why_not_all or why_not_caught_up(coverage, missing, is_loaded_by_others=has_loaders)
        return why or "the next run without --start and --end tries to load it"
