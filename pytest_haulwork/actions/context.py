"""What an action works with. Tests, live checks and `haulwork run` differ only in what they put here."""

from collections.abc import Callable, Collection, Iterable
from typing import TYPE_CHECKING, Any, Protocol

from pytest_haulwork.actions.outcome import Outcome
from pytest_haulwork.actions.workspace import Workspace
from pytest_haulwork.core.findings import Fault, Finding, Position
from pytest_haulwork.definitions.model import Action, Repeat, RestApi
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.secrets import secrets_of
from pytest_haulwork.definitions.testfile import Window
from pytest_haulwork.http.client import Exchange
from pytest_haulwork.http.messages import Transport
from pytest_haulwork.http.variables import Variables
from pytest_haulwork.tables.table import Table

if TYPE_CHECKING:
    from pytest_haulwork.actions.hooks import Plugins
    from pytest_haulwork.tables.database import Database

Progress = Callable[[str], None]


class Store(Protocol):
    def table(self) -> Table: ...

    def database(self) -> "Database": ...

    @property
    def knows_table(self) -> bool:
        """Whether the table is the real one, as opposed to one made from `cols`."""


class Observer:
    """Follows a run from above the engine. Any method may raise Fault or NotRun."""

    def before(self, context: "ActionContext", action: Action) -> None:
        pass

    def after(self, context: "ActionContext", action: Action) -> None:
        pass

    def exchanged(self, context: "ActionContext", fetch: RestApi, exchange: Exchange) -> None:
        """With `concurrency`, calls come from several threads, one at a time."""

    def found_no_params(self, context: "ActionContext", fetch: RestApi) -> list[Repeat]:
        return []


class ActionContext:
    def __init__(
        self,
        files: TaskFiles,
        plugins: "Plugins",
        transport: Transport,
        workspace: Workspace,
        store: Store,
        environment: Callable[[str], str | None],
        window: Window,
    ) -> None:
        self.files, self.task, self.plugins = files, files.task, plugins
        self.transport, self.workspace, self.store, self.window = transport, workspace, store, window
        self.secrets = secrets_of(self.task)
        self.variables = Variables(self.task, environment, self.secrets)
        self.observers: list[Observer] = []
        self.progress: Progress | None = None
        self.limit = 0  # sample this many repeats and pages; 0 for all
        self.concurrency: int | None = None
        self.may_load_nothing = files.tests.contract.get("min_rows") == 0
        self.redacted: Collection[tuple[str, ...]] = ()
        self.ignored = files.ignored
        self.outcome = Outcome("")
        self.sampled = False
        self.failed_params: list[dict[str, Any]] = []
        self.saved_files: set[str] = set()
        self.partial_reads: dict[str, str] = {}
        self._reported: set[tuple[str, Position]] = set()

    def holds_stand_in(self, steps: Iterable[str | int]) -> bool:
        """Whether a recording has redacted this field, so that its value says nothing."""
        keys = tuple(step for step in steps if isinstance(step, str))
        return any(keys[start : start + len(path)] == path for path in self.redacted for start in range(len(keys)))

    def applies(self, code: str) -> bool:
        return code not in self.ignored and (self.task.runner == "dapu" or not code.startswith("dapu-"))

    def report(self, finding: Finding, once: bool = False) -> None:
        """Note a warning or raise an error, unless its rule is off. `once` keeps one for each rule and line."""
        if not self.applies(finding.code) or (once and (finding.code, finding.where) in self._reported):
            return
        if not finding.warning:
            raise Fault.of([finding])
        self._reported.add((finding.code, finding.where))
        self.outcome.add(finding)
