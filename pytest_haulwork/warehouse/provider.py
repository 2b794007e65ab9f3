"""PostgreSQL on first need. Importing psycopg and starting a server are slow, so neither happens before."""

import threading
from contextlib import suppress
from typing import TYPE_CHECKING

from pytest_haulwork import HaulworkError
from pytest_haulwork.core.findings import NoDatabase
from pytest_haulwork.definitions.project import Project

if TYPE_CHECKING:
    from pytest_haulwork.warehouse.build import Built
    from pytest_haulwork.warehouse.cluster import Cluster
    from pytest_haulwork.warehouse.databases import Warehouse
    from pytest_haulwork.warehouse.server import PrivateServer


class Postgres:
    def __init__(self, url: str | None, timeout: int) -> None:
        self._url = url
        self._timeout = timeout
        self._server: PrivateServer | None = None
        self._cluster: Cluster | None = None
        self._warehouses: dict[Project, Warehouse] = {}
        self._failure: HaulworkError | None = None
        self._preparing: threading.Thread | None = None

    def start(self) -> None:
        """Returns at once: the server comes up while the first requests run."""
        if self._url or self._server or self._failure:
            return
        from pytest_haulwork.warehouse.server import PrivateServer

        try:
            self._server = PrivateServer()
        except NoDatabase as failure:
            self._failure = failure

    @property
    def is_available(self) -> bool:
        self.start()
        return not isinstance(self._failure, NoDatabase)

    def prepare_meanwhile(self, project: Project) -> None:
        """Build the warehouse in a thread, for a run that is about to wait for an API."""

        def prepare() -> None:
            with suppress(Exception):  # it comes again when the warehouse is asked for
                self._built(project)

        if self._preparing is None and project not in self._warehouses:
            self._preparing = threading.Thread(target=prepare, daemon=True)
            self._preparing.start()

    def warehouse(self, project: Project) -> "Warehouse":
        __tracebackhide__ = True
        if self._preparing:
            self._preparing.join()
        return self._built(project)

    def built(self, project: Project) -> "Built | None":
        """Starts nothing."""
        warehouse = self._warehouses.get(project)
        return warehouse.built if warehouse else None

    def release(self, project: Project) -> None:
        """No more scenarios of this project will run."""
        if warehouse := self._warehouses.pop(project, None):
            warehouse.close()

    def close(self) -> None:
        try:
            if self._preparing:
                self._preparing.join()
            self._disconnect()
        finally:
            self._stop_server()

    def _built(self, project: Project) -> "Warehouse":
        __tracebackhide__ = True
        if self._cluster and self._cluster.admin.closed:  # the server has died; a private one is started again
            self._disconnect()
            self._stop_server()
        if project not in self._warehouses:
            self.start()
            project.active_task_ids  # noqa: B018 - read while the server starts
            from pytest_haulwork.warehouse.databases import Warehouse

            self._warehouses[project] = Warehouse(self._connected(), project, self._timeout)
        return self._warehouses[project]

    def _connected(self) -> "Cluster":
        __tracebackhide__ = True
        if self._failure:
            raise self._failure.with_traceback(None)
        if self._cluster is None:
            from pytest_haulwork.warehouse.cluster import Cluster

            try:
                if self._server:
                    self._server.wait_until_ready()
                settings = self._server.settings if self._server else {}
                self._cluster = Cluster(self._url or "", settings, is_private=self._server is not None)
            except HaulworkError as failure:
                self._failure = failure
                raise
        return self._cluster

    def _disconnect(self) -> None:
        while self._warehouses:
            self._warehouses.popitem()[1].close()
        if self._cluster:
            self._cluster.close()
            self._cluster = None

    def _stop_server(self) -> None:
        if self._server:
            self._server.stop()
            self._server = None
