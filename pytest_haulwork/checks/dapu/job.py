"""One job of dapu's. We run the task first, on a twin of dapu's database, and then serve dapu the same inputs."""

import shutil
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from pytest_haulwork.actions.context import ActionContext, Observer
from pytest_haulwork.actions.outcome import Outcome
from pytest_haulwork.checks.dapu.driver.messages import SOURCE, HttpReply, HttpRequest, JobInputs
from pytest_haulwork.checks.dapu.projectcopy import ProjectCopy, profile_of
from pytest_haulwork.checks.dapu.scope import given_workbook
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Finding, NothingToDo, SetupFault
from pytest_haulwork.definitions.actions import Action, Excel, Export, FileCopy, JsonLoad
from pytest_haulwork.definitions.expressions.templates import template
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.restapi import Repeat, RestApi
from pytest_haulwork.definitions.testfiles.testfile import Scenario
from pytest_haulwork.http.client import Exchange
from pytest_haulwork.http.messages import Reply, Request, TransportError, split_origin
from pytest_haulwork.http.wire import wire_headers
from pytest_haulwork.rules.codes import LEVELS
from pytest_haulwork.scenarios.kinds.synthetic import Synthetic, origins_involved
from pytest_haulwork.scenarios.kinds.written import Written
from pytest_haulwork.scenarios.origins import Blame, Origin, judge_fault
from pytest_haulwork.scenarios.runner import start_scenario
from pytest_haulwork.scenarios.sandbox import Sandbox
from pytest_haulwork.scenarios.sources import ScenarioSource, alias_of, written_rows

# Our run shows what the task should leave, and dapu's shows what it does. So no rule about dapu may stop ours.
_ABOUT_DAPU = frozenset(code for code in LEVELS if code.startswith("dapu-"))


class TwinRun(Observer):
    """Our run of a task on the twin database. It notes each of its inputs, so that dapu gets the same."""

    def __init__(self, sandbox: Sandbox, files: TaskFiles, scenario: Scenario, copy: ProjectCopy) -> None:
        self.files = files
        self.scenario = scenario
        self.sandbox = sandbox
        self._copy = copy
        self._made_up_replies: deque[Reply] = deque()
        self._params: dict[str, list[dict[str, Any]]] = {}
        self._own_headers: dict[int, set[str]] = {}  # by action; a recording has none of those that requests adds
        self._rewritten_indexes: set[Path] = set()  # the indexes that are rewritten for the copy
        self.outcomes: list[Outcome] = []
        self.requests = 0  # dapu's
        self.unanswered: list[Finding] = []  # dapu's requests that no fake matches
        sandbox.api.times_used.clear()
        run = start_scenario(
            sandbox,
            files,
            scenario,
            observers=[self],
            ignored=_ABOUT_DAPU,
            may_load_nothing=True,
            with_given=False,
            with_setup=False,
            with_now=False,  # dapu's SQL sees the real clock
        )
        assert isinstance(run, Written)
        self.run = run

    def run_actions(self) -> None:
        """Run our side of the job. The fakes then answer dapu from their first reply again."""
        self.outcomes = self.run.run_actions()
        self.sandbox.api.times_used.clear()

    @property
    def lacks_fakes(self) -> bool:
        """Whether the task has asked for what its fakes do not know, as it may among other tasks' rows."""
        return isinstance(self.run.fault, SetupFault) and self.scenario.kind != "synthetic"

    @property
    def lacks_source_rows(self) -> bool:
        """Whether an export or a workbook had no source, or got a made-up row because its source is empty."""
        task = self.files.task
        has_made_up_row = bool(task.imports) and not task.loads and self.run.own_origin() is Origin.MADE_UP
        return has_made_up_row or any(outcome.not_run for outcome in self.outcomes)

    def doubt(self) -> str:
        """Return why the rows may be to blame for our run's fault, or nothing if they cannot be."""
        fault = self.run.fault
        if fault is None:
            return ""
        first = fault.findings[0]
        if isinstance(fault, NothingToDo):
            return f"the rows that the other tasks have loaded leave it nothing to do. {first.where}: {first.message}"
        stopped = next(number for number, outcome in enumerate(self.outcomes) if outcome.stops_others)
        origins = origins_involved(self.run, self.files.task.actions[stopped], fault)
        if self.run.is_unjudged or judge_fault(fault, origins, self.sandbox.origins) is not Blame.TASK:
            return self.run.unjudged_reason(first)
        project = self.files.project
        named = [given for given in self.scenario.given if given.scenario and project.has_task(given.task_id)]
        if any(given.scenario != project.files(given.task_id).tests.usual.name for given in named):
            lead = "dapu runs only each task's usual scenario, so the rows of `given` are missing"
            remedy = "to test this with dapu too, put such rows in those tasks' usual scenarios"
            return f"{lead}; {remedy}. {first.where}: {first.message}"
        return ""

    def supply(self, job: JobInputs) -> None:
        """Give dapu the variables and params of our run, and put the scenario's files in place."""
        context = self.run.context
        for placed in self.scenario.files:
            path = context.workspace.path_of(context.task.place_of(placed.name))
            self._copy_input(placed.content, self._path_in_copy(path))
        for action in context.task.actions:
            if isinstance(action, Excel) and (workbook := given_workbook(action, self.scenario)):
                self._copy_input(workbook, self._copy.workbook_of(action))
        variables = {name: context.variables(name) for name in context.variables.uses}
        job.variables = self.sandbox.api.env | self.scenario.env | variables
        job.params = self._params

    def answer(self, asked: HttpRequest) -> HttpReply:
        """Answer a request of dapu's with the reply that our run got, or from the same fakes."""
        self.requests += 1
        try:
            reply = self._reply_to(asked)
        except TransportError as error:
            return HttpReply(error=error.kind or "connection")
        except SetupFault as fault:
            self.unanswered += [replace(one, message=f"under dapu, {one.message}") for one in fault.findings]
            return HttpReply(error="connection")
        return HttpReply(reply.status, wire_headers(reply), reply.body.decode("latin-1"))

    def before(self, context: ActionContext, action: Action) -> None:
        """Copy an input file that no task writes into dapu's copy of the project."""
        if not (isinstance(action, JsonLoad | FileCopy) and action.origin):
            return
        path = context.workspace.path_of(action.origin.place)
        content = context.workspace.readable(path)
        writers = [task_id for task_id, _ in self.files.project.written_places.get(action.origin.place, [])]
        if content is None or context.task.id in writers or (writers and self._path_in_copy(path).exists()):
            return
        self._copy_input(Path(content), self._path_in_copy(path))
        if isinstance(action, JsonLoad) and action.is_index:
            self._copy_listed_files(context, path)

    def exchanged(self, context: ActionContext, fetch: RestApi, exchange: Exchange) -> None:
        self._own_headers[fetch.number] = set(map(str.lower, (exchange.request.unsigned or exchange.request).headers))
        if isinstance(exchange.reply, Reply) and exchange.reply.is_made_up:
            self._made_up_replies.append(exchange.reply)

    def queried(self, context: ActionContext, fetch: RestApi, repeats: list[Repeat]) -> list[Repeat]:
        is_made_up = isinstance(self.run, Synthetic) and self.run.made_up.has_made_up_params
        if self.scenario.kind == "recorded" or is_made_up:
            self._params[str(fetch.number)] = [one.params for one in (*fetch.repeats, *repeats)]
        return repeats

    def _reply_to(self, asked: HttpRequest) -> Reply:
        fetch = next((fetch for fetch in self.files.task.fetches if fetch.number == asked.action), None)
        if fetch and self._made_up_replies:
            return self._made_up_replies.popleft()
        body = None if asked.body is None else asked.body.encode("latin-1")
        request = Request(asked.method, asked.url, asked.headers, body, base=split_origin(asked.url)[0])
        if fetch:
            url = fetch.request.url
            base = template(url.value, url.any_case, url.jinja).render({}, self.run.context.variables)
            request = replace(request, api=fetch.request.api, base=base.partition("?")[0], action=fetch.number)
            named = self._own_headers.get(fetch.number, {header.key.lower() for header in fetch.request.headers})
            own = {name: value for name, value in asked.headers.items() if name.lower() in named}
            request = replace(request, unsigned=replace(request, headers=own))
        transport = self.run.fake_transport
        made_up = transport.otherwise
        transport.otherwise = made_up if fetch else None  # nothing tells what an agent's reply should hold
        try:
            return transport.send(request)
        finally:
            transport.otherwise = made_up

    def _copy_listed_files(self, context: ActionContext, index: str) -> None:
        """Copy the files that an index lists, and rewrite its absolute paths so that they lead into the copy."""
        with suppress(jsontext.NotJson, TypeError, KeyError):  # our own load says what is wrong with it
            entries = jsontext.loads(self._path_in_copy(index).read_bytes())
            for entry in entries:
                listed = context.workspace.listed_file(entry["file"], index)
                entry["file"] = str(self._path_in_copy(listed))
                if content := context.workspace.readable(listed):
                    self._copy_input(Path(content), self._path_in_copy(listed))
            self._path_in_copy(index).write_bytes(jsontext.dumps(entries))
            self._rewritten_indexes.add(self._path_in_copy(index))

    def _path_in_copy(self, path: str) -> Path:
        return self._copy.path_in(self.files.project, path)

    def _copy_input(self, content: Path, target: Path) -> None:
        if target not in self._rewritten_indexes:
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(content, target)


def supply_source(job: JobInputs, sandbox: Sandbox, files: TaskFiles, scenario: Scenario) -> None:
    """Give dapu's exports and agents the scenario's source. An export without one gets no rows. Raises SetupFault."""
    source = ScenarioSource(sandbox, files, scenario)
    if not source.exists or scenario.source_rows is not None:
        for export in files.task.imports:
            if isinstance(export, Export):
                written = written_rows(export, scenario)
                rows = zip(*written.columns, strict=True) if written is not None else ()
                job.source_rows[str(export.number)] = [list(map(_as_a_driver_gives_it, row)) for row in rows]
        return
    readers = {"export", *files.project.agents.content}
    if readers.isdisjoint(action.do for action in files.task.actions):
        return
    database = source.committed()
    server = sandbox.database().connection.info
    job.sources[SOURCE] = profile_of(server.host, server.port, database.user, database.password, database.name)
    if alias_of(files) not in ("", "target"):
        job.sources[alias_of(files)] = job.sources[SOURCE]


def _as_a_driver_gives_it(value: Any) -> Any:
    """dapu's database drivers leave JSON as text."""
    return jsontext.as_text(value) if isinstance(value, dict | list) else value
