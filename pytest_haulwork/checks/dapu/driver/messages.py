"""What the two processes tell each other. Each message is a line of JSON with its class's name."""

import json
from dataclasses import asdict, dataclass, field
from typing import IO, Any

# How a task's night has ended.
SUCCESS = "success"
FAILURE = "failure"
STOPS_WORKER = "stops the worker"
NOT_QUEUED = "not queued"

SOURCE = "haulwork source"  # the alias under which a job's exports find their database


@dataclass
class Setup:
    """The first message to the driver."""

    project: str
    scratch: str  # the only folder that may be written to
    import_paths: list[str]  # for the project's own agents
    job_seconds: int  # 0 for no limit


@dataclass
class Deploy:
    """Asks for a run of dapu's enabler and registrar."""

    order: list[str] = field(default_factory=list)  # of the tasks, in place of the file system's
    is_history: bool = False  # the files came one by one, in an order that is not known
    taken_over: list[str] = field(default_factory=list)  # tasks whose `upgrade_after` speaks of a table made elsewhere
    with_schema: list[str] = field(default_factory=list)  # tasks that get their schema unasked


@dataclass
class Refusal:
    """A statement that PostgreSQL has refused."""

    sql: str
    message: str
    sqlstate: str
    offset: int  # in the SQL
    task_id: str = ""
    number: int = 0  # of the action, or of the task's ver/ file
    file: str = ""  # of the project's ver/


@dataclass
class Deployed:
    """The answer to Deploy."""

    stop: str  # why dapu did not get as far as the tasks; empty if it did
    refusals: list[Refusal]
    errors: dict[str, list[str]]  # what dapu has logged, by task


@dataclass
class RunJobs:
    """Asks for a night's run of dapu's manager and workers. As the answer to JobEnded, it lets that go on."""


@dataclass
class JobStarts:
    """Says that dapu is about to run a task."""

    task_id: str


@dataclass
class JobInputs:
    """The answer to JobStarts."""

    is_skipped: bool = False  # it counts as a success
    may_fail: bool = False  # the test's rows would be to blame, so its dependents start all the same
    variables: dict[str, str] = field(default_factory=dict)
    params: dict[str, list[dict[str, Any]]] = field(default_factory=dict)  # for `repeat_sql`, by the action's number
    sources: dict[str, dict[str, Any]] = field(default_factory=dict)  # profiles, by alias
    source_rows: dict[str, list[list[Any]]] = field(default_factory=dict)  # for a query's, by the export's number


@dataclass
class HttpRequest:
    """A request that dapu or an agent wants to send."""

    action: int
    method: str
    url: str
    headers: dict[str, str]
    body: str | None  # bytes, as Latin-1


@dataclass
class HttpReply:
    """The answer to HttpRequest."""

    status: int = 0
    headers: list[tuple[str, str]] = field(default_factory=list)
    body: str = ""  # bytes, as Latin-1
    error: str = ""  # `timeout` or `connection`, in place of a reply


@dataclass
class JobEnded:
    """Says how a job has ended."""

    task_id: str
    is_success: bool
    action: int  # the last one that was started
    refusals: list[Refusal]
    blocked_accesses: list[str]  # what the guards have refused
    errors: list[str]  # what dapu has logged


@dataclass
class NightEnded:
    """The last answer to RunJobs."""

    endings: dict[str, str]  # of the registered tasks


def send(pipe: IO[bytes], message: Any) -> None:
    line = json.dumps([type(message).__name__, asdict(message)], default=str)
    pipe.write(line.encode() + b"\n")
    pipe.flush()


def receive(pipe: IO[bytes]) -> tuple[str, dict[str, Any]]:
    """Read one message, as its class's name and its fields. Raises EOFError once the other process has gone."""
    line = pipe.readline()
    if not line.endswith(b"\n"):
        raise EOFError
    name, fields = json.loads(line)
    return name, fields
