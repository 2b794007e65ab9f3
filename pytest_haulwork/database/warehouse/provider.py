"""How a test gets its database: the run's server, and a lease on the shared database.

Importing psycopg and starting a server are slow, so both wait until a test asks for the database.
"""

import threading
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

from msgspec import Struct

from pytest_haulwork import HaulworkError
from pytest_haulwork.core.findings import Finding, NoDatabase
from pytest_haulwork.definitions.project import Project

if TYPE_CHECKING:
    from pytest_haulwork.database.warehouse.build import BuildResult
    from pytest_haulwork.database.warehouse.cluster import Cluster
    from pytest_haulwork.database.warehouse.databases import Warehouse
    from pytest_haulwork.database.warehouse.images import Name
    from pytest_haulwork.database.warehouse.layers import SharedDatabase
    from pytest_haulwork.database.warehouse.scratch import Changes
    from pytest_haulwork.database.warehouse.server import PrivateServer

_Result = TypeVar("_Result")
_ATTEMPTS_AMONG_OTHERS = 2


class Postgres:
    """The server of `--haulwork-db`, or else a private one, with a warehouse for each project."""

    def __init__(self, url: str | None, timeout: int) -> None:
        self._url = url
        self._timeout = timeout
        self._server: PrivateServer | None = None
        self._cluster: Cluster | None = None
        self._warehouses: dict[Project, Warehouse] = {}
        self._failure: HaulworkError | None = None
        self._preparing: threading.Thread | None = None
        self.version = ""  # as in `15.4`, once a server has been used

    def start(self, project: Project | None = None) -> None:
        """Start the private server in the background, so that it comes up while the first requests run.

        It gets the version that the project states. A server that is in use already stays.
        """
        version = project.postgres.version if project else None
        is_building = self._preparing is not None and self._preparing.is_alive()
        if self._url or self._failure or (self._server and (is_building or self._warehouses or not version)):
            return
        from pytest_haulwork.database.warehouse.server import PrivateServer, find_programs

        if self._server and find_programs(version) != self._server.programs:
            self._shut_down()
        try:
            self._server = self._server or PrivateServer(version)
        except NoDatabase as failure:
            self._failure = failure

    @property
    def is_available(self) -> bool:
        """Whether there is a server to use. Asking starts the private one."""
        self.start()
        return not isinstance(self._failure, NoDatabase)

    def server_mismatches(self, project: Project) -> list[Finding]:
        """Return a warning for each way in which the server in use differs from the project's `postgres`."""
        return list(self._cluster.server_mismatches(project.postgres)) if self._cluster else []

    def prepare_meanwhile(self, project: Project) -> None:
        """Build the warehouse in a thread, for a run that is about to wait for an API."""

        def prepare() -> None:
            with suppress(Exception):  # it comes again when the warehouse is asked for
                self._build_once(project)

        if self._preparing is None and project not in self._warehouses:
            self.start(project)
            self._preparing = threading.Thread(target=prepare, daemon=True)
            self._preparing.start()

    def warehouse(self, project: Project) -> "Warehouse":
        """Return the project's warehouse, which is built on first use. Raises NoDatabase."""
        __tracebackhide__ = True
        if self._preparing:
            self._preparing.join()
        return self._build_once(project)

    def built(self, project: Project) -> "BuildResult | None":
        """Return the result of building the project's warehouse, or None if it is not built yet."""
        warehouse = self._warehouses.get(project)
        return warehouse.built if warehouse else None

    def release(self, project: Project) -> None:
        """Discard a project's warehouse, when no more of its scenarios will run."""
        if warehouse := self._warehouses.pop(project, None):
            warehouse.close()

    def close(self) -> None:
        """Discard all warehouses, and stop the private server."""
        try:
            if self._preparing:
                self._preparing.join()
        finally:
            self._shut_down()

    def _build_once(self, project: Project) -> "Warehouse":
        __tracebackhide__ = True
        if self._cluster and self._cluster.admin.closed:  # the server has died; a private one is started again
            self._shut_down()
        if project not in self._warehouses:
            self.start(project)
            project.read_definitions()  # while the server starts
            from pytest_haulwork.database.warehouse.databases import Warehouse

            self._warehouses[project] = Warehouse(self._connect(), project, self._timeout)
        return self._warehouses[project]

    def _connect(self) -> "Cluster":
        __tracebackhide__ = True
        if self._failure:
            raise self._failure.with_traceback(None)
        if self._cluster is None:
            from pytest_haulwork.database.warehouse.cluster import Cluster

            try:
                if self._server:
                    self._server.wait_until_ready()
                settings = self._server.settings if self._server else {}
                self._cluster = Cluster(self._url or "", settings, is_private=self._server is not None)
                self.version = (self._cluster.admin.info.parameter_status("server_version") or "").partition(" ")[0]
            except HaulworkError as failure:
                self._failure = failure
                raise
        return self._cluster

    def _shut_down(self) -> None:
        try:
            while self._warehouses:
                self._warehouses.popitem()[1].close()
            if self._cluster:
                self._cluster.close()
        finally:
            if self._server:
                self._server.stop()
            self._cluster = self._server = None


class _GivenRowsLost(HaulworkError):
    """The database that held the rows of the given scenarios has had to be replaced."""


class _Attempt(Struct):
    """One attempt at some work, which may start layers on several leases."""

    is_repeatable: bool = False  # otherwise, other tests' layers are undone before each of its own
    had_interference: bool = False


class Lease:
    """One test's use of the shared database, which is borrowed when it is first needed.

    A test first runs without undoing what other tests have left, since it seldom reads any of that. If it has, it runs
    again. Its last attempt has the database to itself, as has work outside `run`. So each verdict is what it would be
    on a database of its own.
    """

    def __init__(self, warehouse: Callable[[], "Warehouse"], on_release: Callable[[], None]) -> None:
        """`on_release` is called when the database is given back, and with it all the rows of the test."""
        self._warehouse = warehouse
        self._on_release = on_release
        self._shared: SharedDatabase | None = None
        self._can_share = True
        self._attempt = _Attempt()
        self._attempt_of_layer = self._attempt  # the one that has started the top layer

    def join(self, other: "Lease") -> None:
        """Count this lease's layers as part of the work that `other` is running."""
        self._attempt = other._attempt

    def run(
        self, work: Callable[[], _Result], *, is_repeatable: bool, start_over: Callable[[], None] = lambda: None
    ) -> _Result:
        """Return the result of the first attempt at `work` that has read no other test's rows.

        `start_over` is called between attempts, to reset what the work keeps outside the database.
        """
        for _ in range(_ATTEMPTS_AMONG_OTHERS if is_repeatable else 0):
            attempt = _Attempt(is_repeatable=True)
            result = self._try(work, attempt)
            if not attempt.had_interference:
                return result
            start_over()
        return self._try(work, _Attempt())

    def reuse_or_run(self, key: Hashable, work: Callable[[], _Result]) -> _Result:
        """Build on the layer that an earlier test has kept under `key`, or else run `work` to make it."""
        kept: _Result | None = self.database().reuse(key)
        return self.run(work, is_repeatable=True) if kept is None else kept

    def run_given(self, given: Callable[[], _Result], *, can_share: bool) -> _Result:
        """Run all that a scenario is given. If those rows are lost midway, make them once more on a clean database.

        `can_share` says that they are the tasks' usual rows, so that no other test's usual rows need be undone.
        """
        self.database(can_share=can_share)
        try:
            return given()
        except _GivenRowsLost:
            if not self.database(can_share=can_share).undo_all():
                self.release()
                self.database(can_share=can_share)
            return given()

    def database(self, *, can_share: bool = True) -> "SharedDatabase":
        """Return the borrowed database. `can_share` counts only if none is borrowed yet; see `Warehouse.lend`."""
        if self._shared is None:
            self._shared = self._warehouse().lend(can_share=can_share)
            self._can_share = can_share
        return self._shared

    def start_layer(self, tables: Sequence["Name"], *, has_plugin: bool, is_given_rows: bool) -> "Changes":
        """Start a scenario's layer. `tables` are its task's own, and then those of the tasks that it depends on."""
        self._finish_layer()
        is_repeatable = self._attempt.is_repeatable
        # A scenario that is given nothing, although its task has dependencies, needs their usual rows undone.
        shared = self.database(can_share=is_repeatable and len(tables) == 1)
        while not shared.make_room(tables, is_alone=has_plugin or not is_repeatable):
            self.release()
            if is_given_rows:
                raise _GivenRowsLost("a task that runs before this one has left the database unusable: correct it")
            shared = self.database(can_share=self._can_share)
        self._attempt_of_layer = self._attempt
        return shared.push(tables, has_plugin=has_plugin)

    def release(self) -> None:
        """Finish the top layer and give the database back, if one is borrowed."""
        shared = self._shared
        if shared is None:
            return
        try:
            self._finish_layer()
        finally:
            self._shared = None
            self._on_release()
            self._warehouse().take_back(shared)

    def _try(self, work: Callable[[], _Result], attempt: _Attempt) -> _Result:
        outer = self._attempt
        self._attempt = attempt
        try:
            result = work()
            self._finish_layer()
            return result
        finally:
            self._attempt = outer

    def _finish_layer(self) -> None:
        """Interference is only noted here, since the work may be cleaning up, or may turn errors into findings."""
        if self._shared is None:
            return
        from pytest_haulwork.database.warehouse.layers import Interference

        try:
            self._shared.finish()
        except Interference:
            self._attempt_of_layer.had_interference = True
