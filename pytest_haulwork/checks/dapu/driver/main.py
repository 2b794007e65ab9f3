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
from pytest_haulwork.checks.dapu.driver.hooks import Databases, ErrorLog, Guards, forward_http, wrapped
from pytest_haulwork.checks.dapu.driver.messages import (
    Deploy,
    Deployed,
    HttpReply,
    HttpRequest,
    JobEnded,
    JobInputs,
    JobStarts,
    NightEnded,
    Refusal,
    Setup,
    receive,
    send,
)
from pytest_haulwork.definitions.taskid import TaskId

_NEW_SESSION = "RESET ROLE; RESET ALL; DISCARD TEMP"

_Ask = Callable[[Any], dict[str, Any]]  # sends a message, and gives the fields of the answer

_GIVEN_ROWS = "haulwork source_rows"  # in place of an alias
_MOST_REPEATS = 3  # of one query within one export
# As if every pause were over, and each part of the day had come.
_DUE_NOW = """UPDATE {registry} SET last_end_ts = NULL, (run_morning, run_workhours, run_evening) = (
    SELECT due, due, due FROM (SELECT run_morning OR run_workhours OR run_evening AS due) parts)"""


class _DapuDeployment:
    """One run of dapu's enabler and registrar, which notes the files that PostgreSQL refuses.

    `applied` holds the SQL of the files that have done their work, also in an earlier deployment.
    """

    def __init__(self, project: str, deploy: Deploy, databases: Databases, log: ErrorLog, applied: set[str]) -> None:
        self._project = project
        self._deploy = deploy
        self._databases = databases
        self._log = log
        self._applied = applied
        self._refusals: dict[tuple[str, object], Refusal] = {}  # by task and file, as of the last try
        self._errors: dict[str, list[str]] = {}
        self._registrar: Any = None

    def run(self) -> Deployed:
        """Deploy the project, and return what went wrong."""
        stop = self._apply_files()
        return Deployed(stop, list(self._refusals.values()), self._errors)

    def _apply_files(self) -> str:
        """Run the enabler and the registrar. Return why dapu has stopped, if it has."""
        return self._enable() or self._register()

    def _enable(self) -> str:
        from dapu.enabler import DapuEnabler

        with wrapped(DapuEnabler, apply_ver=self._apply_project_file):
            return self._stop_of(lambda: DapuEnabler([self._project]).run())

    def _register(self) -> str:
        from dapu.registrar import DapuRegistrar

        def register() -> None:
            self._registrar = DapuRegistrar([self._project])
            self._registrar.run()

        with wrapped(
            DapuRegistrar,
            analyze_project_sub_dirs=self._in_order,
            refresh_registry_with_task=self._register_task,
            check_and_perform_versioning=self._upgrade_task,
            apply_version=self._apply_task_file,
        ):
            return self._stop_of(register)

    def _stop_of(self, work: Callable[[], object]) -> str:
        self._log.take()
        try:
            work()
        except SystemExit:
            return " ".join(self._log.take()[-1:]) or "it gives no reason"
        except Exception as error:
            return f"{type(error).__name__}: {error}"
        return ""

    def _in_order(self, find: Callable[[], list[tuple[str, str]]]) -> list[tuple[str, str]]:
        indexes = {task_id: index for index, task_id in enumerate(self._deploy.order)}
        return sorted(find(), key=lambda task: (indexes.get(task[0], len(indexes)), task[0]))

    def _register_task(self, register: Callable[[str, str], int], task_id: str, task_hash: str) -> int:
        if task_id in self._deploy.with_schema:
            self._registrar.context.check_for_schema(TaskId.parse(task_id).schema, create_if_missing=True)
        self._log.take()
        try:
            changes = register(task_id, task_hash)
        except Exception as error:
            self._errors[task_id] = [f"{type(error).__name__}: {error}"]
            raise
        self._errors[task_id] = self._log.take()
        return changes

    def _upgrade_task(self, upgrade: Callable[..., bool], task_id: str, start: int, *others: Any) -> bool:
        """Apply a task's files, starting before `upgrade_after` if production's table is missing here."""
        if task_id in self._deploy.taken_over:
            table = TaskId.parse(task_id).table_name
            if self._registrar.context.target(f"SELECT to_regclass('{table}')")[0][0] is None:
                start = 0
        return upgrade(task_id, start, *others)

    def _apply_project_file(self, apply: Any, sql: str, alias: str, name: str, *others: Any) -> bool:
        self._databases.refusals.clear()
        is_applied: bool = apply(sql, alias, name, *others)
        self._note_refusal(("", name), file=name)
        return is_applied

    def _apply_task_file(self, apply: Any, task_id: str, number: int, sql: str) -> bool:
        self._databases.refusals.clear()
        is_recorded: bool = apply(task_id, number, sql)
        if not self._databases.refusals:
            self._applied.add(sql)
        elif sql in self._applied:  # `upgrade_after` repeats it, and it has done its work before
            self._databases.refusals.clear()
        self._note_refusal((task_id, number), task_id=task_id, number=number)
        return is_recorded

    def _note_refusal(self, key: tuple[str, object], **origin: Any) -> None:
        self._refusals.pop(key, None)
        if self._databases.refusals:
            self._refusals[key] = replace(self._databases.refusals[0], **origin)


class _FirstDeployment(_DapuDeployment):
    """The deployment to a new database of files that production got one by one, in an order that is not known.

    So each file has a new session, and every task's first file comes before every second one. A file that fails waits
    for the others.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._files: dict[str, list[tuple[int, str]]] = {}  # the number and the SQL of each, by task
        self._tried: Counter[str] = Counter()  # how many of them are behind it

    def _apply_files(self) -> str:
        stop = self._enable()
        if stop and not self._refusals:
            return stop
        stop = self._register() or stop
        depth = 1
        while depth <= max(map(len, self._files.values()), default=0):
            if not self._apply_up_to(depth):
                depth += 1
            elif stop:  # a file of the project may have waited for a task's table
                stop = self._enable()
                stop = self._register() or stop
            elif any("Schema is missing" in line for lines in self._errors.values() for line in lines):
                self._register()  # a task may have waited for its schema
        for task_id, files in self._files.items():  # dapu goes on after a file that fails
            for number, sql in files[self._tried[task_id] :]:
                self._try(task_id, number, sql)
        return stop

    def _apply_up_to(self, depth: int) -> bool:
        """Try each task's files up to this count, and return whether any was applied."""
        has_progressed = False
        for task_id, files in self._files.items():
            for number, sql in files[self._tried[task_id] : depth]:
                if not self._try(task_id, number, sql):
                    break
                self._tried[task_id] += 1
                has_progressed = True
        return has_progressed

    def _try(self, task_id: str, number: int, sql: str) -> bool:
        super()._apply_task_file(self._registrar.apply_version, task_id, number, sql)
        self._registrar.context.target(_NEW_SESSION, False)
        return (task_id, number) not in self._refusals

    def _apply_project_file(self, apply: Any, sql: str, alias: str, name: str, *others: Any) -> bool:
        is_applied = super()._apply_project_file(apply, sql, alias, name, *others)
        apply.__self__.context.target(_NEW_SESSION, False)
        return is_applied

    def _apply_task_file(self, apply: Any, task_id: str, number: int, sql: str) -> bool:
        """Only note the file. `_apply_files` applies it later."""
        files = self._files.setdefault(task_id, [])
        if (number, sql) not in files:  # a task that is listed for deletion is registered each time
            files.append((number, sql))
        return True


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

    def run(self) -> NightEnded:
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
        return NightEnded(self._endings)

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
        self._job = JobInputs(**self._ask(JobStarts(task_id)))
        with patch.dict(os.environ, self._job.variables), _sources(context.hub, self._job.sources):
            goes_on: bool = run()
        is_success = goes_on and not self._has_failed
        self._note_refusals()
        self._endings[task_id] = messages.SUCCESS if is_success else messages.FAILURE
        blocked_accesses = list(self._guards.blocked_accesses)
        self._ask(JobEnded(task_id, is_success, self.action, self._refusals, blocked_accesses, self._log.take()))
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
                    deploy = Deploy(**fields)
                    kind = _FirstDeployment if deploy.is_history else _DapuDeployment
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
