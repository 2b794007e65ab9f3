"""PostgreSQL on first need. Importing psycopg and starting a server are slow, so neither happens before."""

import threading
from contextlib import suppress
from typing import TYPE_CHECKING

from pytest_haulwork import HaulworkError
from pytest_haulwork.core.findings import NoDatabase
from pytest_haulwork.warehouse.ddl import ProjectDdl

if TYPE_CHECKING:
    from pytest_haulwork.warehouse.scratch import ScratchDatabases
    from pytest_haulwork.warehouse.server import PrivateServer


class Postgres:
    def __init__(self, url: str | None) -> None:
        self._url = url
        self._server: PrivateServer | None = None
        self._databases: ScratchDatabases | None = None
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

    def prepare_meanwhile(self, ddl: ProjectDdl) -> None:
        """Connect and build the base database in a thread, for a run that is about to wait for an API."""

        def prepare() -> None:
            with suppress(HaulworkError):  # it comes again when the database is asked for
                self._connected().base(ddl)

        if self._preparing is None:
            self._preparing = threading.Thread(target=prepare)
            self._preparing.start()

    def databases(self) -> "ScratchDatabases":
        if self._preparing:
            self._preparing.join()
        return self._connected()

    def _connected(self) -> "ScratchDatabases":
        self.start()
        if self._failure:
            raise self._failure.with_traceback(None)
        if self._databases is None:
            from pytest_haulwork.warehouse.scratch import ScratchDatabases

            try:
                if self._server:
                    self._server.wait_until_ready()
                self._databases = ScratchDatabases(self._url or "", self._server.settings if self._server else {})
            except HaulworkError as failure:
                self._failure = failure
                raise
        return self._databases

    def close(self) -> None:
        try:
            if self._preparing:
                self._preparing.join()
            if self._databases:
                self._databases.close(clean_up=self._server is None)
        finally:
            if self._server:
                self._server.stop()
            self._server = self._databases = None
