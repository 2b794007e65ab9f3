"""Running tasks one after another on one database, as a night in production does."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from msgspec import Struct, field
from msgspec.structs import replace

from pytest_haulwork.actions.engine import as_fault, run_task
from pytest_haulwork.actions.outcome import Outcome
from pytest_haulwork.core.findings import Fault, Finding, NothingToDo, Position, SetupFault
from pytest_haulwork.core.masking import Secrets
from pytest_haulwork.definitions.actions import Action, Shadow
from pytest_haulwork.definitions.analysis.given import Source
from pytest_haulwork.definitions.analysis.secrets import secrets_of
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.http.messages import Reply, Request, Transport
from pytest_haulwork.rules.codes import LEVELS
from pytest_haulwork.scenarios.kinds.synthetic import origins_involved
from pytest_haulwork.scenarios.origins import Blame, judge_fault
from pytest_haulwork.scenarios.runner import start_scenario
from pytest_haulwork.scenarios.sandbox import Sandbox
from pytest_haulwork.scenarios.wholenight import run_seeds


class _Relay(Struct):
    """A transport that stands in front of another."""

    send: Callable[[Request], Reply]
    confined: Callable[[Position], AbstractContextManager[None]]
    is_real: bool = False


class ReplyLog:
    """What one task was answered in the base's night, which the changed task is then given again."""

    def __init__(self) -> None:
        self._replies: defaultdict[object, list[Reply]] = defaultdict(list)

    def noting(self, transport: Transport) -> Transport:
        """Return a transport that adds each reply to this log."""

        def send(request: Request) -> Reply:
            reply = transport.send(request)
            for key in _keys_of(request):
                self._replies[key].append(_copy_of(reply))
            return reply

        return _Relay(send, transport.confined)

    def replaying(self, transport: Transport) -> Transport:
        """Return a transport that answers from this log, and passes only logins on."""
        asked: Counter[object] = Counter()

        def send(request: Request) -> Reply:
            if request.is_login:
                return transport.send(request)
            whole, address = _keys_of(request)
            asked.update([whole, address])
            if replies := self._replies[whole]:
                return _copy_of(replies[min(asked[whole], len(replies)) - 1])
            if asked[address] <= len(self._replies[address]):  # other params get the next reply of their address
                return _copy_of(self._replies[address][asked[address] - 1])
            raise SetupFault(Position(""), f"the base never sent {request}")

        return _Relay(send, transport.confined)


def _keys_of(request: Request) -> tuple[object, object]:
    """Return the whole request, and its address without the alias's URL, which may have moved."""
    path = request.url.removeprefix(request.base).partition("?")[0]
    return (request.method, request.url, request.body), (request.method, path)


def _copy_of(reply: Reply) -> Reply:
    """A reply keeps how the task has read it."""
    return Reply(reply.status, reply.headers, reply.body)


class NightlyRun(Struct, frozen=True):
    """How one task's run has ended."""

    source: Source
    blocker: Outcome | None = None  # the first step that failed, or else one that could not run
    fault: Fault | None = None
    blame: Blame = Blame.TASK
    is_complete: bool = False  # every action has really run
    read: frozenset[int] = frozenset()  # the OIDs of relations
    written: frozenset[int] = frozenset()
    replies: ReplyLog = field(default_factory=ReplyLog)

    @property
    def files(self) -> TaskFiles:
        return self.source.files

    @property
    def has_failed(self) -> bool:
        return bool(self.blocker and self.blocker.errors)

    @property
    def lacks_fakes(self) -> bool:
        """Whether the test is incomplete here, which says nothing of the task."""
        return isinstance(self.fault, SetupFault)


def loads_from_outside(task: Task) -> bool:
    """Whether it has any action but SQL in the warehouse."""
    return len(task.sql_actions) < len(task.actions)


class Night:
    """Runs tasks in a sandbox, and adds the secrets of their scenarios to `secrets`.

    Each `shadow` is swapped, as it will be in production once its rows change.
    """

    def __init__(self, sandbox: Sandbox, secrets: Secrets) -> None:
        self._sandbox = sandbox
        self.secrets = secrets
        self.runs: dict[str, NightlyRun] = {}

    def run(self, source: Source, *, with_seeds: bool) -> None:
        """Run a task with a scenario's replies."""
        if with_seeds:
            run_seeds(self._sandbox.database(), source)
        run = self._run(source, source.files.task.actions)
        # Among other tasks' rows, a task may ask for what its own fakes do not know.
        if run.lacks_fakes and source.scenario.kind != "synthetic":
            again = self._run(Source(source.files, source.files.tests.synthetic), source.files.task.actions)
            run = run if again.lacks_fakes else again
        known = self.runs.get(source.files.task.id)
        if not (known and known.has_failed):
            self.runs[source.files.task.id] = run

    def replay(self, files: TaskFiles, earlier: NightlyRun) -> bool:
        """Run a task with the replies that its base got. Return whether it could load them."""
        run = self._run(Source(files, earlier.source.scenario), files.task.actions, earlier.replies)
        if run.is_complete:
            self.runs[files.task.id] = run
        return run.is_complete

    def run_sql(self, files: TaskFiles) -> None:
        """Run only a task's SQL actions."""
        self.runs[files.task.id] = self._run(Source(files, files.tests.synthetic), files.task.sql_actions)

    def refuse(self, source: Source, findings: Sequence[Finding]) -> None:
        """Note that a task cannot run at all."""
        blocker = Outcome("").add(*findings).mask(secrets_of(source.files.task))
        self.runs[source.files.task.id] = NightlyRun(source, blocker)

    def has_completed(self, task_id: str) -> bool:
        return task_id in self.runs and self.runs[task_id].is_complete

    def _run(self, source: Source, actions: Sequence[Action], replayed: ReplyLog | None = None) -> NightlyRun:
        actions = [one.changed(keys=()) if isinstance(one, Shadow) else one for one in actions]
        try:
            with self._sandbox.hiding_requests():
                return self._try(source, actions[: source.scenario.failing_action], replayed)
        except Exception as error:
            task = source.files.task
            fault = as_fault(error, task.where)
            return NightlyRun(source, Outcome("").add(*fault.findings).mask(secrets_of(task)), fault)

    def _try(self, source: Source, actions: Sequence[Action], replayed: ReplyLog | None) -> NightlyRun:
        origins = self._sandbox.origins
        replies = ReplyLog()
        run = start_scenario(
            self._sandbox,
            source.files,
            source.scenario,
            with_given=False,
            with_setup=False,
            may_load_nothing=True,
            ignored=frozenset(LEVELS if replayed else ()),  # those replies were not meant for it: only the rows count
            wrap=replayed.replaying if replayed else replies.noting,
        )
        outcomes = [outcome.mask(run.context.secrets) for outcome in run_task(run.context, actions, run)]
        for secret, label in run.context.secrets.labels_by_secret().items():
            self.secrets.add(secret, label)
        read = frozenset(run.reads.relations)
        fault = run.fault
        if isinstance(fault, NothingToDo):  # a task that fetches only what it lacks
            rows = run.leave_rows([])
            origins.add(rows)
            return NightlyRun(source, is_complete=True, read=read, written=rows.tables, replies=replies)
        rows = run.leave_rows(outcomes)
        is_complete = all(outcome.status in ("passed", "xfailed") for outcome in outcomes)
        result = NightlyRun(source, rows.blocker, fault, Blame.TASK, is_complete, read, rows.tables, replies)
        for action, outcome in zip(actions, outcomes, strict=False):
            if outcome.errors:
                blame = judge_fault(fault, origins_involved(run, action, fault), origins) if fault else Blame.TASK
                result = replace(result, blocker=outcome, blame=blame)
                break
        if run.is_unjudged and not result.has_failed:
            result = replace(result, blame=Blame.ROWS)
        if not result.lacks_fakes and (is_complete or not replayed):
            origins.add(rows)
        return result
