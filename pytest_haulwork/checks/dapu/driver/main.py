"""The driver's process: it does what comes on its standard input, a deployment or a night, until that closes."""

import os
import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any
from unittest.mock import patch

from pytest_haulwork.checks.dapu.driver import messages
from pytest_haulwork.checks.dapu.driver.deploying import DapuDeployment, FirstDeployment
from pytest_haulwork.checks.dapu.driver.hooks import Databases, ErrorLog, Guards, forward_http, wrapped
from pytest_haulwork.checks.dapu.driver.messages import HttpReply, HttpRequest, JobInputs, Refusal, Setup, receive, send

_Ask = Callable[[Any], dict[str, Any]]  # sends a message, and gives the fields of the answer

_GIVEN_ROWS = "haulwork source_rows"  # in place of an alias
_MOST_REPEATS = 3  # of one query within one export
# As if every pause were over, and each part of the day had come.
_DUE_NOW = """UPDATE {registry} SET last_end_ts = NULL, (run_morning, run_workhours, run_evening) = (
    SELECT due, due, due FROM (SELECT run_morning OR run_workhours OR run_evening AS due) parts)"""


class _Endless(BaseException):
    """Ends a job that would not end by itself. dapu catches every Exception, and goes on."""


class _Workers:
    """Runs dapu's manager and workers for one night, and asks our process for each job's inputs."""

    def __init__(self, setup: Setup, ask: _Ask, databases: Databases, guards: Guards, log: ErrorLog) -> None:
        self._setup = setup
        self._ask = ask
        self._databases = databases
        self._guards = guards
        self._log = log
        self._endings: dict[str, str] = {}
        self._starts: Counter[str] = Counter()
        self._job = JobInputs()
        self._refusals: list[Refusal] = []
        self._queries: Counter[str] = Counter()
        self._is_export = False
        self._has_failed = False
        self.action = 0  # the number of the one that is running

    def run(self) -> messages.NightEnded:
        """Run every task that is due, and return how each has ended."""
        from dapu.agents import agent, agent_restapi
        from dapu.job import DapuJob
        from dbpoint.hub import Hub

        with (
            wrapped(DapuJob, run=self._run_job, task_actions_execute=self._run_actions, prepare_agent=self._agent),
            wrapped(agent.AgentGeneric, resolve_pointer=self._resolve_pointer),
            wrapped(agent_restapi.Agent, collect_repeat_params=self._repeat_params),
            wrapped(Hub, get_executed_cursor=self._cursor),
        ):
            self._work()
        return messages.NightEnded(self._endings)

    def _work(self) -> None:
        from dapu.manager import DapuManager
        from dapu.worker import DapuWorker

        manager = DapuManager([self._setup.project])
        query = manager.context.target
        registry = manager.context.find_registry_table_full_name("registry")
        agenda = manager.context.find_registry_table_full_name("agenda")
        query(_DUE_NOW.format(registry=registry), False)
        manager.run()
        self._endings = {row[0]: messages.NOT_QUEUED for row in query(f"SELECT task_id FROM {registry}")}
        while len(query(f"SELECT id FROM {agenda}")):
            DapuWorker([self._setup.project]).run()
            query(f"DELETE FROM {agenda} WHERE worker IS NOT NULL OR status <> 0", False)
            # The worker gives up at a job that it cannot read, and one task must not hide the others.
            first = f"SELECT id FROM {agenda} ORDER BY priority, id LIMIT 1"
            for job in query(f"DELETE FROM {agenda} WHERE id = ({first}) RETURNING task_id"):
                self._endings[job[0]] = messages.STOPS_WORKER

    def _run_job(self, run: Any) -> bool:
        task_id = run.__self__.task_id
        context = run.__self__.context
        self._log.take()
        self._databases.refusals.clear()
        self._guards.blocked_accesses.clear()
        self._refusals = []
        self.action = 0
        self._job = JobInputs(**self._ask(messages.JobStarts(task_id)))
        with patch.dict(os.environ, self._job.variables), _sources(context.hub, self._job.sources):
            goes_on: bool = run()
        is_success = goes_on and not self._has_failed
        self._note_refusals()
        self._endings[task_id] = messages.SUCCESS if is_success else messages.FAILURE
        blocked_accesses = list(self._guards.blocked_accesses)
        self._ask(
            messages.JobEnded(task_id, is_success, self.action, self._refusals, blocked_accesses, self._log.take())
        )
        agenda = context.find_registry_table_full_name("agenda")
        if any(agenda in refusal.sql for refusal in self._refusals):  # the other tasks would all fail for the same
            context.target("RESET ROLE; SET SESSION CHARACTERISTICS AS TRANSACTION READ WRITE", False)
        return goes_on

    def _run_actions(self, run: Any) -> bool:
        from loguru import logger

        task_id = run.__self__.task_id
        self._starts[task_id] += 1
        try:
            if self._starts[task_id] > len(self._endings) + 1:
                raise _Endless("the tasks in a cycle of `depends` start each other without end")
            with _time_limit(self._setup.job_seconds):
                self._has_failed = not (self._job.is_skipped or run())
            return self._job.may_fail or not self._has_failed
        except _Endless as reason:
            logger.error(str(reason))
            return False

    def _agent(self, prepare: Any, action: dict[str, Any]) -> Any:
        self._note_refusals()
        self._queries.clear()
        self.action = next(number for number, one in enumerate(prepare.__self__.actions, 1) if one is action)
        agent = prepare(action)
        self._is_export = action.get("do") == "export"
        if agent and self._is_export and agent.route_alias:  # without an alias, dapu reads nothing
            if str(self.action) in self._job.source_rows:
                agent.route_alias = _GIVEN_ROWS
            elif messages.SOURCE in self._job.sources:
                agent.route_alias = messages.SOURCE
        return agent

    def _note_refusals(self) -> None:
        for refusal in self._databases.refusals:
            if "d.task_id_slave" not in refusal.sql:  # what that query leaves undone shows in the dependent tasks
                self._refusals.append(replace(refusal, number=self.action))
        self._databases.refusals.clear()

    def _resolve_pointer(self, resolve: Any, pointer: Any, *others: Any, **named: Any) -> Any:
        """Resolve a pointer, with a folder outside the project moved to the same path below the scratch folder."""
        folder = pointer.get("dir") if isinstance(pointer, dict) and pointer.get("type") == "fs" else None
        if isinstance(folder, str) and os.path.isabs(folder) and not folder.startswith(self._setup.scratch):
            pointer = pointer | {"dir": self._setup.scratch + os.path.normpath(folder)}
        return resolve(pointer, *others, **named)

    def _repeat_params(self, collect: Any) -> Any:
        found = collect()
        return self._job.params.get(str(self.action), found)

    def _cursor(self, execute: Any, alias: str, sql: Any, *others: Any) -> Any:
        if alias == _GIVEN_ROWS:
            self._queries[alias] += 1
            is_first = self._queries[alias] == 1
            return _GivenRows(self._job.source_rows[str(self.action)] if is_first else [])
        if self._is_export and alias != "target":
            self._queries[str(sql)] += 1
            if self._queries[str(sql)] > _MOST_REPEATS:
                raise _Endless("the export asks for the same rows without end")
        return execute(alias, sql, *others)


class _GivenRows:
    """As much of a cursor as an export uses."""

    def __init__(self, rows: list[list[Any]]) -> None:
        self._rows = map(tuple, rows)

    def fetchone(self) -> tuple[Any, ...] | None:
        return next(self._rows, None)

    def fetchall(self) -> list[tuple[Any, ...]]:
        return list(self._rows)

    def close(self) -> None:
        pass


@contextmanager
def _sources(hub: Any, profiles: dict[str, dict[str, Any]]) -> Iterator[None]:
    before = dict(hub.profiles)
    hub.profiles.update({alias: dict(profile) for alias, profile in profiles.items()})
    try:
        yield
    finally:
        for alias in profiles:
            if connection := hub.profiles[alias].get("connection_object"):
                connection.close()
        hub.profiles = before


@contextmanager
def _time_limit(seconds: int) -> Iterator[None]:
    def stop(*_: object) -> None:
        raise _Endless(f"the job has not ended within {seconds} seconds")

    signal.signal(signal.SIGALRM, stop)
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)


def main() -> None:
    """Serve messages until the other process goes away."""
    with suppress(EOFError, BrokenPipeError, KeyboardInterrupt):
        _Driver().serve()


class _Driver:
    """Reads each message from standard input, has dapu do it, and writes the answer."""

    def __init__(self) -> None:
        # The pipes are set aside, because dapu prints some of its errors, and an agent may print anything.
        self._input = os.fdopen(os.dup(0), "rb")
        self._output = os.fdopen(os.dup(1), "wb")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        self._turn = threading.Lock()  # an agent may send requests from several threads
        self._workers: _Workers | None = None

    def serve(self) -> None:
        time.sleep = lambda seconds: None  # before dapu imports it by name
        forward_http(self._send_request)
        log = ErrorLog()
        from dapu.context import DapuContext

        setup = Setup(**receive(self._input)[1])
        os.chdir(setup.project)
        sys.path += setup.import_paths
        guards = Guards(setup.scratch, has_own_agents=os.path.exists("conf/agents.yaml"))
        databases = Databases(guards)
        applied: set[str] = set()
        with wrapped(DapuContext, prepare_notifier=_no_notifier, prepare_remotelog=lambda _: None):
            while True:
                name, fields = receive(self._input)
                if name == "Deploy":
                    deploy = messages.Deploy(**fields)
                    kind = FirstDeployment if deploy.is_history else DapuDeployment
                    deployed = kind(setup.project, deploy, databases, log, applied).run()
                    databases.close_all()
                    send(self._output, deployed)
                else:
                    self._workers = _Workers(setup, self._ask, databases, guards, log)
                    self._run_night(self._workers, databases)

    def _run_night(self, workers: _Workers, databases: Databases) -> None:
        """Run a night in a new process, as production does. dapu forgets each format of dates that fails once."""
        if child := os.fork():
            if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
                sys.exit(status)
            return
        ended = workers.run()
        databases.close_all()
        send(self._output, ended)
        os._exit(0)

    def _ask(self, message: object) -> dict[str, Any]:
        with self._turn:
            send(self._output, message)
            return receive(self._input)[1]

    def _send_request(self, request: HttpRequest) -> HttpReply:
        assert self._workers
        return HttpReply(**self._ask(replace(request, action=self._workers.action)))


def _no_notifier(prepare: Any) -> None:
    prepare.__self__.notifier = None
