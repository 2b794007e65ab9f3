"""The items `rerun` and `faults`: a scenario is run again, as it is or while the API fails, and its rows compared."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from functools import partial

from msgspec import Struct

from pytest_haulwork.actions.context import ActionContext, Observer
from pytest_haulwork.actions.outcome import Outcome
from pytest_haulwork.actions.plugins import can_run
from pytest_haulwork.contracts.rows.cells import comparable_rows, sample_lines
from pytest_haulwork.contracts.rows.diff import RowPart, compare_rows
from pytest_haulwork.core.findings import Fault, Finding, NoDatabase, NothingToDo, NotRun, Position, counted
from pytest_haulwork.database.tables.table import Row, TableColumn
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.restapi import RestApi
from pytest_haulwork.definitions.testfiles.testfile import Scenario
from pytest_haulwork.http.client import Exchange, is_transient
from pytest_haulwork.http.fakes.api import fake_error
from pytest_haulwork.http.messages import Reply, Request, Transport
from pytest_haulwork.scenarios.run import ScenarioRun
from pytest_haulwork.scenarios.runner import start_scenario
from pytest_haulwork.scenarios.sandbox import Sandbox
from pytest_haulwork.scenarios.stablecolumns import stable_columns

_KINDS = {"503": "503", "429": "429", "timeout": "timeout", "connection": "dropped connection"}


def run_rerun(sandbox: Sandbox, files: TaskFiles, scenario: Scenario) -> Outcome:
    """Run the scenario twice, and check that the second run passes and leaves the same rows."""
    repeater = _ScenarioRepeater(sandbox, files, scenario)
    with repeater.fresh_run() as run:
        return run.check("rerun", lambda: repeater.compare_two_runs(run))


def run_faults(sandbox: Sandbox, files: TaskFiles, scenario: Scenario) -> Outcome:
    """Check that one failed request does not stop the task, and that an outage loses no rows."""
    injector = _FaultInjector(sandbox, files, scenario)
    attempts = _AttemptLog()
    with injector.fresh_run(attempts) as run:
        return run.check("faults", lambda: injector.inject_faults(run, attempts))


class _ScenarioRepeater:
    """Runs one scenario several times, and compares the rows that the runs leave."""

    def __init__(self, sandbox: Sandbox, files: TaskFiles, scenario: Scenario) -> None:
        self._sandbox = sandbox
        self._files = files
        self._scenario = scenario
        self.task = files.task
        self.appends = any(load.strategy == "append" for load in self.task.loads)
        self.columns: list[TableColumn] = []  # those that are compared

    @contextmanager
    def fresh_run(self, *observers: Observer) -> Iterator[ScenarioRun]:
        """Start the scenario in a copy of the sandbox, which is closed after the block."""
        with (
            closing(self._sandbox.fresh_copy()) as sandbox,
            closing(start_scenario(sandbox, self._files, self._scenario, observers=observers)) as run,
        ):
            yield run

    def run_first(self, run: ScenarioRun) -> list[Row]:
        """Run the scenario as it is, and return its rows. Raises Fault or NotRun if it does not pass."""
        last_load = max((load.number for load in self.task.loads), default=0)
        outcomes = run.run_actions()
        for action, outcome in zip(self.task.actions, outcomes, strict=True):
            if action.number > last_load > 0 and not can_run(run.context, action):
                break  # what only dapu can run comes after all that is compared
            if outcome.status == "failed":
                reason = Finding(self.task.where, f"the scenario itself fails at {outcome.name}")
                raise Fault.of([reason, *outcome.errors])
            if outcome.needs_database:
                raise NoDatabase(f"{outcome.name} is skipped: {outcome.reason}")
            if outcome.status == "skipped" and not outcome.lets_others_run:
                raise NotRun(f"{outcome.name} is skipped: {outcome.reason}")
        if all(outcome.status == "skipped" for outcome in outcomes):
            raise NotRun(f"{outcomes[0].name} is skipped: {outcomes[0].reason}")
        self.columns = stable_columns(run)
        return self.rows_of(run)

    def run_again(self, run: ScenarioRun, wrap: Callable[[Transport], Transport] = lambda same: same) -> list[Finding]:
        """Run the task again on its table, and return the errors. An incremental task that finds no work has none."""
        run.start_over(wrap)
        errors = [finding for outcome in run.run_actions() for finding in outcome.errors]
        return [] if isinstance(run.fault, NothingToDo) else errors

    def rows_of(self, run: ScenarioRun) -> list[Row]:
        """Return the table's rows, without the columns that differ between any two runs."""
        if not self.columns:
            return []
        try:
            return run.store.table().rows([column.name for column in self.columns])
        except Fault:  # the run has stopped before it made its table
            return []

    def diff_lines(self, before: list[Row], after: list[Row]) -> list[str]:
        """Return the lines that show how two sets of rows differ, or none if they are equal."""
        old, new = (RowPart(rows, comparable_rows(self.columns, rows)) for rows in (before, after))
        return compare_rows([column.name for column in self.columns], [old], [new], self.task.keys).lines()

    def compare_two_runs(self, run: ScenarioRun) -> None:
        """Raise Fault if a second run fails, or changes the rows."""
        task = self.task
        once = self.run_first(run)
        if errors := self.run_again(run):
            raise Fault.of([Finding(task.where, "the second run fails", "make the task safe to repeat"), *errors])
        lines = [] if self.appends else self.diff_lines(once, self.rows_of(run))
        if not lines:
            return
        if keyless := next((load for load in task.loads if not load.keys), None):
            where = keyless.where
            remedy = "add `pkcols`" if task.is_under_dapu else "add `pkcols`, or say `strategy: append`"
        elif task.sql_actions:
            where = task.sql_actions[-1].where
            remedy = "make the SQL safe to repeat: delete the old rows first, or merge with ON CONFLICT"
        else:
            where = [*task.loads, *task.imports][0].where
            remedy = "check the table's triggers, and keep NULL out of `pkcols`"
        raise Fault(where, "a second run changes the rows", remedy, *lines)


class _FailingTransport:
    """Fails the attempts whose numbers are in `failing`, before they reach the fakes."""

    is_real = False

    def __init__(self, failing: range, kind: str, transport: Transport) -> None:
        self._transport = transport
        self._failing = failing
        self._kind = kind
        self._sent = 0

    def send(self, request: Request) -> Reply:
        self._sent += 1
        if self._sent - 1 not in self._failing:
            return self._transport.send(request)
        if not self._kind.isdecimal():
            raise fake_error(self._kind)
        return Reply(int(self._kind), [], b"")

    def confined(self, where: Position) -> AbstractContextManager[None]:
        return self._transport.confined(where)


class _Attempt(Struct, frozen=True):
    """One request that the scenario sends. A retry is an attempt of its own."""

    number: int
    fetch: RestApi
    request: Request
    is_undisturbed: bool  # the scenario itself does not make it fail for a while
    content: object  # what was asked and answered, for comparing two runs


class _AttemptLog(Observer):
    """Notes each attempt of a run."""

    def __init__(self) -> None:
        self.seen: list[_Attempt] = []

    def exchanged(self, context: ActionContext, fetch: RestApi, exchange: Exchange) -> None:
        is_undisturbed = not is_transient(exchange.reply, fetch.request)
        reply = exchange.reply
        answer = (reply.status, reply.headers, reply.body) if isinstance(reply, Reply) else str(reply)
        content = (exchange.request.url, exchange.request.body, answer)
        self.seen.append(_Attempt(len(self.seen), fetch, exchange.request, is_undisturbed, content))

    def attempts_to_fail(self) -> Iterator[_Attempt]:
        """Yield the first, a middle and the last attempt of each action, among its undisturbed requests."""
        disturbed = {(one.request.url, one.request.body) for one in self.seen if not one.is_undisturbed}
        by_action: dict[int, list[_Attempt]] = {}
        for attempt in self.seen:
            if (attempt.request.url, attempt.request.body) not in disturbed:
                by_action.setdefault(attempt.fetch.number, []).append(attempt)
        for attempts in by_action.values():
            last = len(attempts) - 1
            yield from (attempts[index] for index in sorted({0, last // 2, last}))


class _FaultInjector(_ScenarioRepeater):
    """Runs a scenario with chosen attempts failing, and compares its rows with those of a run without faults."""

    def inject_faults(self, run: ScenarioRun, attempts: _AttemptLog) -> None:
        """Raise Fault with what goes wrong. An action gets one finding for single failures, and one for outages."""
        self._first_rows = self.run_first(run)
        self._first_attempts = list(attempts.seen)
        if not attempts.seen:
            raise NotRun("the scenario sends no request, so none can be made to fail")
        checks = (self._try_one_failure, self._try_outage)
        trials = [(attempt, check) for attempt in attempts.attempts_to_fail() for check in checks]
        trials = trials or [(attempts.seen[0], self._try_outage)]  # the scenario has a transient fault of its own
        self.run_again(run)
        self._second_rows = self.rows_of(run)
        run.close()
        findings: dict[tuple[int, object], Finding] = {}
        for attempt, check in trials:
            key = (attempt.fetch.number, check)
            if key not in findings and (found := check(attempt)):
                findings[key] = found
        if findings:
            raise Fault.of(findings.values())

    def _try_one_failure(self, attempt: _Attempt) -> Finding | None:
        fetch = attempt.fetch
        for index, (kind, words) in enumerate(_KINDS.items()):
            failing_once = partial(_FailingTransport, range(attempt.number, attempt.number + 1), kind)
            if index and self._gets_same_replies(attempt, failing_once):
                continue  # the run with the first kind has shown what becomes of those replies
            with self.fresh_run() as run:
                errors = self.run_again(run, failing_once)
                lines = self.diff_lines(self._first_rows, self.rows_of(run))
            if lines or errors:
                effect = "stops the task" if errors else "changes the final rows"
                remedy = f"add `retry: {fetch.request.retry + 2}` to the `api_source` of action {fetch.name}"
                return Finding(fetch.request.where, f"one {words} at {attempt.request} {effect}", remedy, tuple(lines))
        return None

    def _gets_same_replies(self, failed: _Attempt, failing_once: Callable[[Transport], Transport]) -> bool:
        """Whether the actions up to the failed request's own pass, and get all the replies of the first run."""
        last = failed.fetch.number
        log = _AttemptLog()
        with self.fresh_run(log) as run:
            run.start_over(failing_once)
            if any(outcome.status != "passed" for outcome in run.run_actions(last)):
                return False
        usual = [attempt.content for attempt in self._first_attempts if attempt.fetch.number <= last]
        return usual == [attempt.content for attempt in log.seen if attempt.number != failed.number]

    def _try_outage(self, attempt: _Attempt) -> Finding | None:
        outage = f"an outage from {attempt.request} on"
        where = attempt.fetch.where
        with self.fresh_run() as run:
            self.run_first(run)
            self.run_again(run, partial(_FailingTransport, range(attempt.number, sys.maxsize), "503"))
            if lost := self._lost_rows(self.rows_of(run)):
                return self._loss_finding(outage, lost, where)
            if self._scenario.has_made_up_replies:
                return None  # a request that is sent again may get another made-up reply, so the rows would differ
            errors = self.run_again(run)
            rows = self.rows_of(run)
        if errors:
            return Finding(where, f"after {outage}, the next run fails: {errors[0].message}", errors[0].remedy)
        lines = self.diff_lines(self._first_rows, rows)
        if self.appends or not lines or not self.diff_lines(self._second_rows, rows):
            return None
        remedy = "add `pkcols`, so that what is loaded again merges"
        return Finding(where, f"after {outage}, the next run does not restore the rows", remedy, tuple(lines))

    def _lost_rows(self, after: list[Row]) -> list[Row]:
        """Return the rows of the first run whose key is gone."""
        key = self.task.keys
        indexes = [index for index, column in enumerate(self.columns) if not key or column.name in key]

        def keys_of(rows: list[Row]) -> list[Row]:
            return [tuple(row[index] for index in indexes) for row in comparable_rows(self.columns, rows)]

        names = [self.columns[index].name for index in indexes]
        once, again = (RowPart(rows, keys_of(rows)) for rows in (self._first_rows, after))
        return compare_rows(names, [once], [again], names, keep=None).removed_rows

    def _loss_finding(self, outage: str, lost: list[Row], where: Position) -> Finding:
        remedy = "delete old rows only after a complete read: move that SQL below the `restapi` action"
        if self.task.runner == "haulwork":
            remedy += ", or use `strategy: replace`"
        if self.task.sql_actions:
            where = self.task.sql_actions[0].where
        message = f"{outage} loses {len(lost):,} of the table's {counted(len(self._first_rows), 'row')}"
        names = [column.name for column in self.columns]
        return Finding(where, message, remedy, tuple(sample_lines(names, lost)))
