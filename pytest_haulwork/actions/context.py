"""What an action works with. Tests, live checks and `haulwork run` differ only in what they put here."""

from collections.abc import Callable, Collection, Iterable, Sequence
from datetime import UTC, datetime
from logging import DEBUG, INFO
from typing import TYPE_CHECKING, Any, Final, Protocol

from msgspec import Struct, field
from msgspec.structs import replace

from pytest_haulwork.actions.hiding import secrets_for
from pytest_haulwork.actions.outcome import Outcome
from pytest_haulwork.actions.workspace import Workspace
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import DataFault, Fault, Finding, Position, counted, printable
from pytest_haulwork.core.masking import Secrets, excerpt, show
from pytest_haulwork.core.process import LOGGER
from pytest_haulwork.database.tables.table import Markers, Staged, Table
from pytest_haulwork.definitions.actions import Action, Column, Export, JsonLoad
from pytest_haulwork.definitions.expressions.reads import FieldSearch, keys_of
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.restapi import Repeat, RestApi
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.definitions.window import Window
from pytest_haulwork.http.auth import AuthFactory
from pytest_haulwork.http.building import Variables
from pytest_haulwork.http.client import Exchange
from pytest_haulwork.http.messages import Reply, Request, Transport
from pytest_haulwork.rules.codes import applies_to, is_ignored

if TYPE_CHECKING:
    from pytest_haulwork.database.sql.database import Database
    from pytest_haulwork.database.sql.scripts import Script

Progress = Callable[[str], None]
SourceOf = Callable[[str, int], Any]  # what a row of a batch has for a column's `from`

_SHOWN_OF_A_BODY = 10_000


class Store(Protocol):
    """Where a task's rows go: a table in the process, or one in PostgreSQL."""

    def table(self) -> Table:
        """Return the task's table."""

    def database(self) -> "Database":
        """Return the PostgreSQL database that holds the table. Raises NoDatabase if there is none."""

    def open_database(self) -> "Database | None":
        """Return the database if it is open already, and never open it."""

    @property
    def knows_table(self) -> bool:
        """Whether the table is the real one, as opposed to one made from `cols`."""


class RecordWatcher(Protocol):
    """Compares the records of one load with what the task expects."""

    def note(self, columns: dict[str, list[Any]], size: int, source_of: SourceOf, unsure: list[str]) -> None:
        """Take in a batch, given as each column's values as they came. Those of `unsure` columns may have any type."""

    def note_records(self, records: list[Any]) -> None:
        """Take in some records of a load with `deleted`, markers included."""

    def expects(self, column: Column) -> bool:
        """Whether some expected record has a field that the column reads."""

    def changed_types(self) -> list[Finding]:
        """Return the changes of type so far, which explain why a value does not fit its column."""

    def findings(self, staged: Staged[Any], absent: Collection[str]) -> list[Finding]:
        """Return what the whole load shows. `absent` are the columns whose path no record has."""


class Observer:
    """A listener to each step of a run. Any method may raise Fault or NotRun to stop the action."""

    def before(self, context: "ActionContext", action: Action) -> None:
        """Called before an action runs."""

    def after(self, context: "ActionContext", action: Action) -> None:
        """Called after an action has succeeded."""

    def before_commit(self, context: "ActionContext", action: Action) -> None:
        """Called when a load's rows are written, and its transaction is still open."""

    def deleting(self, context: "ActionContext", markers: list[Markers]) -> None:
        """Called with the records of a load that delete rows."""

    def exchanged(self, context: "ActionContext", fetch: RestApi, exchange: Exchange) -> None:
        """Called after each request. With `concurrency`, calls come from several threads, one at a time."""

    def watch_records(self, context: "ActionContext", load: JsonLoad) -> RecordWatcher | None:
        """Return what compares a load's records with the expected ones, if this observer does that."""
        return None

    def sparse_columns(self, context: "ActionContext", load: JsonLoad) -> Collection[str]:
        """Return the columns that count as `optional`, because only some recorded records have their field."""
        return ()

    def queried(self, context: "ActionContext", fetch: RestApi, repeats: list[Repeat]) -> list[Repeat]:
        """Return the params to use in place of those that `repeat_sql` found."""
        return repeats


class PluginLookup(Protocol):
    """Finds the code that plugins supply for actions and auth methods."""

    def action(self, name: str) -> "ActionRunner | None":
        """Return the function that runs `do: name`, if a plugin has one."""

    def auth(self, method: str) -> AuthFactory | None:
        """Return what makes the authenticator of an auth method, if a plugin has one."""


class ExportedRows(Struct, frozen=True):
    """The rows that an export's query returns, as a list for each column.

    A value is text, a number, a boolean, a list, a mapping or None.
    """

    columns: list[list[Any]]
    label: str  # what a finding calls them
    where: Position
    names: Sequence[str] = ()  # of the query's columns; none where the rows are written in a scenario
    types: Sequence[int] = ()  # PostgreSQL's OIDs, likewise

    @property
    def size(self) -> int:
        return len(self.columns[0]) if self.columns else 0

    @property
    def is_from_query(self) -> bool:
        """Whether PostgreSQL has run the query, as opposed to the rows being written in a scenario."""
        return bool(self.types)


class ExportSource(Protocol):
    """A scenario's stand-in for the database that an export reads."""

    @property
    def exists(self) -> bool:
        """Whether the scenario has anything to read from."""

    def read(self, export: Export, query: "Script") -> ExportedRows:
        """Return the rows of the export's query. Raises Fault."""


class RunSettings(Struct, frozen=True, kw_only=True):
    """The options of one run of a task."""

    window: Window
    environment: Callable[[str], str | None]  # the value of a %VARIABLE%
    now: datetime | None = None  # the time that the task's SQL files see; None for the real clock
    limit: int = 0  # sample this many repeats and pages; 0 for all
    concurrency: int | None = None
    progress: Progress | None = None
    may_load_nothing: bool = False
    has_real_values: bool = True  # as opposed to those of test files
    redacted: Collection[tuple[str, ...]] = ()  # the fields that hold a recording's stand-ins
    ignored: frozenset[str] = frozenset()  # rules that are off, beside those in the task's `ignore`
    lenient: frozenset[str] = frozenset()  # errors that only warn, because the scenario states their outcome
    export_source: ExportSource | None = None  # only a test has one
    check_written: Callable[["ActionContext", str], None] | None = None  # gets the rows that a load has written, as SQL


class RunState(Struct):
    """What one action leaves for the next."""

    outcome: Outcome = field(default_factory=lambda: Outcome(""))  # of the action that is running
    started: datetime = field(default_factory=lambda: datetime.now(UTC))
    sampled: bool = False  # whether `limit` has left out repeats or pages
    failed_params: list[dict[str, Any]] = []
    failed_statuses: list[int] = []  # the HTTP status of each, or 0 where it has failed in another way
    partial_reads: dict[str, str] = {}  # why the read in each index is not whole
    sparse: set[str] = set()  # the fields that a new recording must remember as sparse
    unseen_deleted: dict[int, FieldSearch] = {}  # by a load's number, the field of `deleted` that no record had
    reported: set[tuple[str, Position]] = set()


class DataFinding(Struct, frozen=True):
    """A rule's finding that other values in `columns` might not have caused."""

    finding: Finding
    columns: Sequence[str] = ()


# What a check gives. A rule's finding may be a warning, or be ignored. A Fault always stops the action.
Findings = Iterable[Finding | DataFinding | Fault]


class ActionContext:
    """What an action works with. Only `state` changes during a run."""

    def __init__(
        self,
        files: TaskFiles,
        settings: RunSettings,
        *,
        plugins: PluginLookup,
        transport: Transport,
        workspace: Workspace,
        store: Store,
        observers: Iterable[Observer] = (),
    ) -> None:
        self.files: Final = files
        self.task: Final = files.task
        self.settings: Final = settings
        self.plugins: Final = plugins
        self.transport: Final = transport
        self.workspace: Final = workspace
        self.store: Final = store
        self.observers: Final = tuple(observers)
        self.secrets: Final = secrets_for(files, settings.environment, has_real_values=settings.has_real_values)
        self.variables: Final = Variables(files.task, settings.environment, self.secrets)
        self.state: Final = RunState()
        self.log: Final = RunLog(self.task, self.secrets) if LOGGER.isEnabledFor(INFO) else None
        self._ignored = files.ignored | settings.ignored

    @property
    def may_load_nothing(self) -> bool:
        return self.settings.may_load_nothing or self.files.tests.contract.may_be_empty

    def holds_stand_in(self, steps: Iterable[str | int]) -> bool:
        """Whether a recording has redacted this field, so that its value says nothing."""
        keys = keys_of(steps)
        starts = range(len(keys))
        return any(keys[start : start + len(path)] == path for path in self.settings.redacted for start in starts)

    def applies(self, code: str) -> bool:
        """Whether the rule with this code is on for the task."""
        return code not in self._ignored and applies_to(self.task.runner, code)

    def report(self, finding: Finding, once: bool = False, is_strict: bool = False) -> None:
        """Note a warning or raise an error, unless its rule is off.

        `once` keeps one for each rule and line. `is_strict` is for an error that no expected outcome excuses.
        """
        key = (finding.code, finding.where)
        if not self.applies(finding.code) or (once and key in self.state.reported) or is_ignored(self.files, finding):
            return
        if finding.code in self.settings.lenient and not is_strict:
            finding = replace(finding, warning=True)
        if not finding.warning:
            raise Fault.of([finding])
        self.state.reported.add(key)
        self.state.outcome.add(finding)

    def report_data_finding(self, finding: Finding, columns: Iterable[str] = (), is_strict: bool = False) -> None:
        """Report, once, a finding that the values in these columns have caused. An error is raised as DataFault."""
        try:
            self.report(finding, once=True, is_strict=is_strict)
        except Fault as error:
            raise DataFault.of(error.findings).in_columns(columns) from None

    def report_all(self, findings: Findings) -> None:
        """Report what a check gives, once for each rule and line."""
        for found in findings:
            if isinstance(found, Fault):
                raise found
            if isinstance(found, DataFinding):
                self.report_data_finding(found.finding, found.columns)
            else:
                self.report(found, once=True)


ActionRunner = Callable[[ActionContext, Any], None]


class RunLog:
    """Logs one run of a task, with its values hidden: actions and requests at INFO, and bodies at DEBUG."""

    def __init__(self, task: Task, secrets: Secrets) -> None:
        self._task = task
        self._secrets = secrets
        # Showing a value teaches the active secrets what it hides, and that must not change a recording.
        self._seen_in_bodies = Secrets()
        if secrets.has_real_values:
            self._seen_in_bodies.hide_fields(lambda: secrets.hidden_fields)
        # Only the tables tell which params of `repeat_sql` are hidden, and they are asked when the action has ended.
        self._holds_back = secrets.has_real_values and any(fetch.repeat_sql for fetch in task.fetches)
        self.held: list[tuple[int, str]] = []

    def exchanged(self, action_name: str, exchange: Exchange) -> None:
        """Log a request, with its body and its reply's."""
        request = exchange.request
        reply = exchange.reply
        lead = f"{self._task.id} {action_name}:"
        status = reply.status if isinstance(reply, Reply) else reply.kind
        self._add(INFO, f"{lead} {request} -> {status} in {exchange.seconds * 1000:.0f} ms")
        if request.is_login or not LOGGER.isEnabledFor(DEBUG):  # a login's bodies hold secrets that are not known yet
            return
        with self._seen_in_bodies.active():
            if request.body:
                self._add(DEBUG, f"{lead} sent {_shown_request(request)}")
            if isinstance(reply, Reply) and reply.body:
                self._add(DEBUG, f"{lead} reply {_shown_reply(reply)}")

    def ended(self, outcome: Outcome) -> None:
        """Log the lines that were held back, and then how an action has ended."""
        for level, text in self.held:
            self._write(level, text)
        self.held.clear()
        parts: list[str] = [outcome.status]
        if outcome.requests:
            parts.append(counted(outcome.requests, "request"))
        if outcome.rows is not None:
            parts.append(counted(outcome.rows, "row"))
        self._write(INFO, f"{self._task.id} {outcome.name}: {', '.join(parts)}")

    def _add(self, level: int, text: str) -> None:
        if self._holds_back:
            self.held.append((level, text))
        else:
            self._write(level, text)

    def _write(self, level: int, text: str) -> None:
        LOGGER.log(level, "%s", printable(self._secrets.mask(text)))


def _shown_request(request: Request) -> str:
    if (value := request.json) is not None:
        return show(value, _SHOWN_OF_A_BODY)
    return excerpt((request.body or b"").decode(errors="replace"), _SHOWN_OF_A_BODY)


def _shown_reply(reply: Reply) -> str:
    try:
        return show(reply.json, _SHOWN_OF_A_BODY)
    except jsontext.NotJson:
        return reply.start(_SHOWN_OF_A_BODY)
