"""What all tasks of one run share: its options, its PostgreSQL server, its live runs and its scratch folders."""

import os
import shutil
import tempfile
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from glob import escape, glob
from pathlib import Path
from typing import TYPE_CHECKING, Any, Final, NamedTuple, TypeVar

import msgspec
from msgspec import Struct

from pytest_haulwork.actions.context import ActionContext, Observer, Progress
from pytest_haulwork.actions.outcome import Outcome
from pytest_haulwork.actions.plugins import Plugins
from pytest_haulwork.core.findings import Finding
from pytest_haulwork.core.folders import locked_folder
from pytest_haulwork.database.warehouse.provider import Postgres
from pytest_haulwork.definitions.actions import Place
from pytest_haulwork.definitions.project import Project, TaskFiles
from pytest_haulwork.definitions.restapi import RestApi
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.definitions.testfiles.testfile import Scenario
from pytest_haulwork.http.messages import Transport

if TYPE_CHECKING:
    from pytest_haulwork.contracts.schemas.sources import Contracts

_Result = TypeVar("_Result")

DefinitionCheck = Callable[["Session", TaskFiles], Iterable[Finding]]

_PREFIX = "haulwork-run-"


class Options(Struct, frozen=True):
    """The options of one run, as the --haulwork options of the same names give them."""

    db: str | None = None
    live: bool = False
    record: bool = False
    update: bool = False
    limit: int = 25
    concurrency: int | None = None
    fuzz: bool = False
    faults: bool = False
    seed: str | None = None
    keeps_samples: bool = False
    audit: str | None = None  # the URL of production
    sql_timeout: int = 60
    rows_from: str | None = None  # the URL of production, for the upgrade
    rows_limit: int = 1_000_000
    dapu: bool = False
    shared_folder: str | None = None  # of xdist's workers
    base: str = "none"  # as for --haulwork-base; empty to have the branch found


class ItemId(NamedTuple):
    """Names one item of a task."""

    folder: Path  # the task's
    scenario: str  # empty for an item that belongs to none
    name: str


class Selection:
    """The items that pytest will run. `folder in selection` says whether a task has any."""

    def __init__(self, items: Iterable[ItemId] = ()) -> None:
        self._names: dict[Path, dict[str, set[str]]] = {}
        for folder, scenario, name in items:
            self._names.setdefault(folder, {}).setdefault(scenario, set()).add(name)

    def __contains__(self, folder: Path) -> bool:
        return folder in self._names

    def names_in(self, folder: Path, scenario: str = "") -> set[str]:
        """Return the names of a task's items in one scenario, or by default of those that belong to none."""
        return set(self._names.get(folder, {}).get(scenario, ()))


class Session:
    """The options, projects, PostgreSQL server and scratch folders of one run. Close it to release them.

    `definition_checks` are rules that the layers above add to the item `definition`.
    """

    def __init__(
        self, options: Options, *, progress: Progress | None = None, definition_checks: Sequence[DefinitionCheck] = ()
    ) -> None:
        self.options: Final = options
        self.progress: Final = progress
        self.definition_checks: Final = definition_checks
        self.plugins = Plugins()
        self.postgres = Postgres(options.db, options.sql_timeout)
        self.folders = ScratchFolders()
        self.selected = Selection()  # known once the first item starts
        self.transport: Transport | None = None  # if set, it stands between the tasks and the real APIs
        self._results: dict[Hashable, Any] = {}
        self._projects: dict[Path, Project] = {}
        self._last_rows: tuple[Path | None, Sequence[dict[str, Any]]] = None, []

    def once(self, key: Hashable, work: Callable[[], _Result], *, shared_as: type[_Result] | None = None) -> _Result:
        """Do the work once in a run, and return its result to everyone who asks with the same key.

        `shared_as` is the result's type. With it, only one of xdist's workers does the work, and the others read the
        result as JSON. Without it each has its own, as a connection needs. A result with `close` is closed last.
        """
        if key not in self._results:
            file = self._shared_file(key) if shared_as else None
            if file and shared_as:
                with locked_folder(file.parent):  # the first worker to come does the work, and the others wait
                    if not file.exists():
                        file.write_bytes(msgspec.json.encode(work()))
                    self._results[key] = msgspec.json.decode(file.read_bytes(), type=shared_as)
            else:
                self._results[key] = work()
        result: _Result = self._results[key]
        return result

    def has_done(self, key: Hashable) -> bool:
        return key in self._results

    def forget(self, key: Hashable) -> None:
        """Have `once` do the work of this key again."""
        self._results.pop(key, None)
        if file := self._shared_file(key):
            with locked_folder(file.parent):
                file.unlink(missing_ok=True)

    def _shared_file(self, key: Hashable) -> Path | None:
        return Path(self.options.shared_folder, _digest(key), "result.json") if self.options.shared_folder else None

    def project(self, routes: Path) -> Project:
        """Return the project in this routes folder, which is read once."""
        if routes not in self._projects:
            self._projects[routes] = Project(routes)
        return self._projects[routes]

    @cached_property
    def live_runs(self) -> "LiveRuns":
        return LiveRuns(self)

    def feeds_others(self, files: TaskFiles) -> bool:
        """Whether a selected task depends on this one, at any distance."""
        return files.task.folder in self._folders_of_dependencies

    @cached_property
    def _folders_of_dependencies(self) -> set[Path]:
        folders: set[Path] = set()
        for project in self._projects.values():
            selected = [task_id for task_id in project.task_ids if project.folder_of(task_id) in self.selected]
            parents = [parent for task_id in selected for parent in project.depends(task_id)]
            folders.update(map(project.folder_of, project.with_dependencies(parents)))
        return folders

    def knows_table(self, files: TaskFiles) -> bool:
        """Whether SQL describes the task's table, as far as this run has found out."""
        built = self.postgres.built(files.project)
        return files.project.has_ddl(files.task) or bool(built and built.has_real_table(files.task))

    def network(self) -> Transport:
        """Return the transport to real APIs, whose connections all tasks share."""
        from pytest_haulwork.http.network import Network

        return self.transport or self.once("network", Network)

    @cached_property
    def contracts(self) -> "Contracts":
        """The schemas of the APIs' replies. Only a live run fetches a document from a URL."""
        return _new_contracts(self.network) if self.options.live else self.saved_contracts

    @cached_property
    def saved_contracts(self) -> "Contracts":
        """The schemas as the project's files have them, also in a live run."""
        return _new_contracts(None)

    def reply_checks(self, files: TaskFiles) -> list[Observer]:
        """Return the observers that hold a task's replies to its schema, if it has one."""
        if not files.has_schema:
            return []
        from pytest_haulwork.contracts.schemas.replycheck import ReplyChecker

        return [ReplyChecker(self.contracts)]

    def expected_rows(self, scenario: Scenario) -> Sequence[dict[str, Any]] | None:
        """Return the rows of a scenario's `expect.rows`, read from their file if it names one."""
        rows = scenario.expected.rows
        if not isinstance(rows, Path):
            return rows
        from pytest_haulwork.contracts.rows.files import read_rows

        # The gate reads the file just before the scenario does, so one is worth keeping.
        if self._last_rows[0] != rows:
            self._last_rows = rows, read_rows(rows, scenario.expected.source.at("rows"))
        return self._last_rows[1]

    def forget_expected_rows(self) -> None:
        self._last_rows = None, []

    def expects_no_rows(self, scenario: Scenario) -> bool:
        """Whether the scenario says that the table stays empty."""
        return scenario.expected.row_count == 0 or self.expected_rows(scenario) == []

    def close(self) -> None:
        """Close the results of `once`, such as the connections, and then the server and the scratch folders."""
        try:
            for result in self._results.values():
                if hasattr(result, "close"):
                    result.close()
            self.postgres.close()
        finally:
            self.folders.close()


def _new_contracts(network: Callable[[], Transport] | None) -> "Contracts":
    from pytest_haulwork.contracts.schemas.documents import Documents
    from pytest_haulwork.contracts.schemas.sources import Contracts

    return Contracts(Documents(network))


def _digest(key: Hashable) -> str:
    from hashlib import sha256

    return sha256(ascii(key).encode()).hexdigest()


class _LiveResult(Struct):
    """The part of a live run that goes to xdist's other workers as JSON."""

    outcomes: dict[str, Outcome]
    secrets: dict[str, str]


class LiveRuns:
    """What each task's live run leaves for the tasks that depend on it: its outcomes, replies and secrets."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._folder = Path(session.options.shared_folder or session.folders.new_path())
        self._secrets: dict[Path, dict[str, str]] = {}
        self.outcomes: dict[Path, dict[str, Outcome]] = {}  # by the task's folder

    def once(self, task: Task, work: Callable[[], dict[str, Outcome]], *, again: bool = False) -> dict[str, Outcome]:
        """Do a task's live run once, however many tasks depend on it and however many workers hold its items."""

        def result_here() -> _LiveResult:
            return _LiveResult(work(), self._secrets.get(task.folder, {}))

        key = ("live", task.folder)
        if again:
            self._session.forget(key)
        result = self._session.once(key, result_here, shared_as=_LiveResult)
        self.outcomes[task.folder] = result.outcomes
        self._secrets[task.folder] = result.secrets
        return result.outcomes

    def keep_replies(self, context: ActionContext, fetch: RestApi) -> None:
        """Keep the files that a restapi action has saved."""
        if fetch.output:
            kept = self._kept_folder(context.task, fetch)
            shutil.rmtree(kept, ignore_errors=True)
            kept.mkdir(parents=True)
            _copy_files(_folder_of(context, fetch.output.place), kept)

    def restore_replies(self, context: ActionContext, fetch: RestApi) -> None:
        """Put the files that the live run has saved where the action would save them, in place of running it."""
        if fetch.output:
            _copy_files(self._kept_folder(context.task, fetch), _folder_of(context, fetch.output.place))

    def keep_secrets(self, context: ActionContext) -> None:
        """Keep what a live run has learnt to mask, such as a login's token, for the tasks that read its rows."""
        self._secrets[context.task.folder] = context.secrets.labels_by_secret()

    def restore_secrets(self, context: ActionContext, source: Task) -> None:
        """Have a run mask what the live run of `source` has learnt to mask."""
        for secret, label in self._secrets.get(source.folder, {}).items():
            context.secrets.add(secret, label)

    def _kept_folder(self, task: Task, fetch: RestApi) -> Path:
        return self._folder / _digest((task.folder, fetch.number))


def _folder_of(context: ActionContext, place: Place) -> Path:
    return Path(context.workspace.writable(context.workspace.path_of(place))).parent


def _copy_files(source: Path, target: Path) -> None:
    for entry in os.scandir(source):
        if entry.is_file():
            shutil.copyfile(entry.path, target / entry.name)


class ScratchFolders:
    """Hands out folders inside one temporary folder, and reuses the empty ones."""

    def __init__(self) -> None:
        self._root: str | None = None
        self._lock: int | None = None
        self._made = 0
        self._empty: list[Path] = []

    def new_path(self) -> Path:
        """Return the path of an unused folder, which may not exist yet."""
        if self._empty:
            return self._empty.pop()
        if self._root is None:
            self._root = self._make_root()
        self._made += 1
        return Path(f"{self._root}{os.sep}{self._made}")

    def release(self, folder: Path) -> None:
        """Remove a folder, or keep it for reuse if it is empty. Making one costs as much as a request."""
        if os.path.exists(folder) and os.listdir(folder):
            shutil.rmtree(folder, ignore_errors=True)
        else:
            self._empty.insert(0, folder)

    def close(self) -> None:
        if self._root:
            shutil.rmtree(self._root, ignore_errors=True)
        if self._lock is not None:
            os.close(self._lock)
        self._root = self._lock = None

    def _make_root(self) -> str:
        """Make the run's folder. It is named only once it is locked, so an unlocked one is a dead run's."""
        unnamed = tempfile.mkdtemp(prefix="haulwork-")
        if os.name != "posix":
            return unnamed
        self._lock = _lock_folder(unnamed)
        parent, name = os.path.split(unnamed)
        _remove_leftovers(parent)
        root = os.path.join(parent, _PREFIX + name.removeprefix("haulwork-"))
        os.rename(unnamed, root)
        return root


def _lock_folder(folder: str) -> int:
    """Return a descriptor that holds the folder's lock until it is closed or the process dies. Raises OSError."""
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _remove_leftovers(parent: str) -> None:
    for folder in glob(os.path.join(escape(parent), f"{_PREFIX}*")):
        with suppress(OSError):  # a living run holds its lock
            descriptor = _lock_folder(folder)
            if os.fstat(descriptor).st_uid == os.geteuid():
                shutil.rmtree(folder, ignore_errors=True)
            os.close(descriptor)
