"""The items `rerun` and `faults`: the same scenario again, and with the API misbehaving."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager

from pytest_haulwork.actions.context import ActionContext, Observer
from pytest_haulwork.actions.engine import attempt
from pytest_haulwork.actions.outcome import Outcome
from pytest_haulwork.contracts.cells import comparable_rows
from pytest_haulwork.contracts.rowdiff import diff_stored, surplus
from pytest_haulwork.contracts.tablechecks import sample_lines
from pytest_haulwork.core.findings import Fault, Finding, NoDatabase, NothingToDo, NotRun, Position, counted
from pytest_haulwork.definitions.actions.restapi import RestApi
from pytest_haulwork.definitions.actions.runsql import RunSql
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.testfile import Scenario
from pytest_haulwork.fakes.api import fake_error
from pytest_haulwork.http.client import TRANSIENT_STATUSES, Exchange
from pytest_haulwork.http.messages import Reply, Request, Transport
from pytest_haulwork.scenarios.runner import ScenarioRun
from pytest_haulwork.scenarios.sandbox import Sandbox
from pytest_haulwork.tables.table import Row, TableColumn

_KINDS = {"503": "503", "429": "429", "timeout": "timeout", "connection": "dropped connection"}
_POINTS_PER_ACTION = 3


class _Faulty:
    """Fails the attempts whose numbers are in `failing`, before they reach the fakes."""

    is_real = False

    def __init__(self, transport: Transport, failing: range, kind: str) -> None:
        self._transport, self._failing, self._kind = transport, failing, kind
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


class _Attempts(Observer):
    def __init__(self) -> None:
        self.seen: list[tuple[RestApi, Request, bool]] = []

    def exchanged(self, context: ActionContext, fetch: RestApi, exchange: Exchange) -> None:
        is_calm = isinstance(exchange.reply, Reply) and exchange.reply.status not in TRANSIENT_STATUSES
        self.seen.append((fetch, exchange.request, is_calm))

    def points(self) -> Iterator[tuple[int, RestApi, Request]]:
        """The first, a middle and the last of each action. A request that the scenario itself upsets is left alone."""
        upset = {(request.url, request.body) for _, request, is_calm in self.seen if not is_calm}
        by_action: dict[int, list[tuple[int, RestApi, Request]]] = {}
        for number, (fetch, request, _) in enumerate(self.seen):
            if (request.url, request.body) not in upset:
                by_action.setdefault(fetch.number, []).append((number, fetch, request))
        for points in by_action.values():
            places = {(len(points) - 1) * step // (_POINTS_PER_ACTION - 1) for step in range(_POINTS_PER_ACTION)}
            yield from (points[place] for place in sorted(places))


class Prober:
    def __init__(self, sandbox: Sandbox, files: TaskFiles, scenario: Scenario) -> None:
        self._sandbox, self._files, self._scenario, self._task = sandbox, files, scenario, files.task
        self._key = self._task.keys
        self._appends = any(load.strategy == "append" for load in self._task.loads)
        self._columns: list[TableColumn] = []
        self._attempts = _Attempts()

    def outcome(self, name: str) -> Outcome:
        with self._fresh_run(self._attempts) as first:
            probe = self._rerun if name == "rerun" else self._faults
            outcome = attempt(first.context, name, self._task.where, lambda: probe(first))
            return outcome.mask(first.context.secrets)

    @contextmanager
    def _fresh_run(self, *observers: Observer) -> Iterator[ScenarioRun]:
        with (
            closing(self._sandbox.fresh_copy()) as sandbox,
            closing(ScenarioRun(sandbox, self._files, self._scenario, observers=observers)) as run,
        ):
            yield run

    def _rows(self, run: ScenarioRun) -> list[Row]:
        if not self._task.loaded_columns:
            return []
        table = run.store.table()
        known = table.columns()
        self._columns = [known[name] for name in self._task.loaded_columns if name in known]
        return table.rows([column.name for column in self._columns])

    def _diff(self, before: list[Row], after: list[Row]) -> list[str]:
        return diff_stored(self._columns, before, after, self._key)

    def _once(self, run: ScenarioRun) -> list[Row]:
        last_load = max((load.number for load in self._task.loads), default=0)
        for action, outcome in zip(self._task.actions, run.run_actions(), strict=True):
            if action.number > last_load > 0 and not run.session.plugins.action(action.do):
                break  # what only dapu can run comes after all that is compared
            if outcome.status == "failed":
                raise Fault.of(
                    [Finding(self._task.where, f"the scenario itself fails at {outcome.name}"), *outcome.errors]
                )
            if outcome.status == "skipped":
                raise (NoDatabase if outcome.needs_database else NotRun)(f"{outcome.name} is skipped: {outcome.reason}")
        return self._rows(run)

    def _again(self, run: ScenarioRun, failing: range = range(0), kind: str = "503") -> list[Finding]:
        """What fails the run. Finding no work left is how an incremental task ends."""
        run.start_over(lambda transport: _Faulty(transport, failing, kind))
        errors = [finding for outcome in run.run_actions() for finding in outcome.errors]
        return [] if isinstance(run.kind.fault, NothingToDo) else errors

    def _rerun(self, run: ScenarioRun) -> None:
        once = self._once(run)
        if errors := self._again(run):
            raise Fault.of([Finding(self._task.where, "the second run fails", "make the task safe to repeat"), *errors])
        if not self._appends and (lines := self._diff(once, self._rows(run))):
            keyless = next((load for load in self._task.loads if not load.keys), None)
            remedy = (
                "add `pkcols`, or say `strategy: append`"
                if keyless
                else "keep NULL out of `pkcols`, and make each runsql safe to repeat"
            )
            raise Fault((keyless or self._task.loads[0]).where, "a second run changes the rows", remedy, *lines)

    def _faults(self, run: ScenarioRun) -> None:
        once = self._once(run)
        points = list(self._attempts.points())
        self._again(run)
        twice = self._rows(run)
        run.close()
        findings: dict[tuple[int, str], Finding] = {}
        for point, fetch, request in points:
            for kind in _KINDS:
                if (fetch.number, "transient") not in findings and (
                    found := self._transient(once, point, fetch, request, kind)
                ):
                    findings[fetch.number, "transient"] = found
            if (fetch.number, "lasting") not in findings and (
                found := self._lasting(once, twice, point, fetch, request)
            ):
                findings[fetch.number, "lasting"] = found
        if findings:
            raise Fault.of(findings.values())

    def _transient(self, once: list[Row], point: int, fetch: RestApi, request: Request, kind: str) -> Finding | None:
        with self._fresh_run() as run:
            errors = self._again(run, range(point, point + 1), kind)
            lines = self._diff(once, self._rows(run))
        if not (lines or errors):
            return None
        effect = "stops the task" if errors else "changes the final rows"
        remedy = f"add `retry: {fetch.request.retry + 2}` to the `api_source` of action {fetch.name}"
        return Finding(fetch.request.where, f"one {_KINDS[kind]} at {request} {effect}", remedy, tuple(lines))

    def _lasting(
        self, once: list[Row], twice: list[Row], point: int, fetch: RestApi, request: Request
    ) -> Finding | None:
        outage = f"an outage from {request} on"
        with self._fresh_run() as run:
            self._once(run)
            self._again(run, range(point, 2**62))
            if lost := self._lost(once, self._rows(run)):
                earlier = [action for action in self._task.actions if isinstance(action, RunSql)]
                remedy = "delete old rows only after a complete read: move that SQL down, or use `strategy: replace`"
                names = [column.name for column in self._columns]
                message = f"{outage} loses {len(lost):,} of the table's {counted(len(once), 'row')}"
                return Finding(
                    earlier[0].where if earlier else fetch.where, message, remedy, (*sample_lines(names, lost),)
                )
            errors = self._again(run)
            rows = self._rows(run)
        if errors:
            return Finding(fetch.where, f"after {outage}, the next run fails: {errors[0].message}", errors[0].remedy)
        if self._appends or not (lines := self._diff(once, rows)) or not self._diff(twice, rows):
            return None
        remedy = "add `pkcols`, so that what is loaded again merges"
        return Finding(fetch.where, f"after {outage}, the next run does not restore the rows", remedy, tuple(lines))

    def _lost(self, before: list[Row], after: list[Row]) -> list[Row]:
        """A row whose key is still there has changed at most."""
        places = [index for index, column in enumerate(self._columns) if not self._key or column.name in self._key]
        old, new = (
            [tuple(row[i] for i in places) for row in comparable_rows(self._columns, rows)] for rows in (before, after)
        )
        return [before[index] for index in surplus(old, new)]
