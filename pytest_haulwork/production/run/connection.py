"""The connection of a run, which lasts through slow requests and is replaced when it is lost."""

import threading
from collections.abc import Mapping
from contextlib import suppress

import psycopg

from pytest_haulwork.actions.context import ActionContext, Observer
from pytest_haulwork.database.sql.database import Connection
from pytest_haulwork.definitions.actions import Action
from pytest_haulwork.definitions.restapi import RestApi
from pytest_haulwork.production.realdatabase import RealDatabase, open_real_database

PROGRAM = "haulwork run"
HEARTBEAT_SECONDS = 10


class RunConnection:
    """Holds the database of a run. Each thread has its own `database`, and gets another after a lost connection."""

    def __init__(self, url: str, settings: Mapping[str, str]) -> None:
        self._url = url
        self._settings = settings
        self._by_thread: dict[int, RealDatabase] = {}
        self.server_processes: set[int] = set()  # of all its connections
        self._open()

    @property
    def database(self) -> RealDatabase:
        """This thread's database."""
        return self._by_thread.get(threading.get_ident()) or self._open()

    def renew(self) -> RealDatabase:
        """Return the database with a session that has no setting, lock or temporary table from earlier work."""
        if self.database.is_idle:
            with suppress(psycopg.Error):
                self.database.discard_all()
                return self.database
        self.close()
        return self._open()

    def close(self) -> None:
        """Close this thread's connection."""
        if database := self._by_thread.pop(threading.get_ident(), None):
            database.close()

    def _open(self) -> RealDatabase:
        database = self._by_thread[threading.get_ident()] = open_real_database(self._url, PROGRAM, self._settings)
        self.server_processes.add(database.connection.info.backend_pid)
        return database


class Heartbeat(Observer):
    """Keeps the connection in use during requests, since a proxy or a pooler may end one that is idle."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._has_ended = threading.Event()
        self._thread: threading.Thread | None = None

    def before(self, context: ActionContext, action: Action) -> None:
        if isinstance(action, RestApi):
            self._has_ended.clear()
            self._thread = threading.Thread(target=self._beat, daemon=True)
            self._thread.start()

    def after(self, context: ActionContext, action: Action) -> None:
        self.close()

    def close(self) -> None:
        """Stop the heartbeat. The engine does not call `after` for an action that has failed."""
        if self._thread:
            self._has_ended.set()
            self._thread.join()
            self._thread = None

    def _beat(self) -> None:
        with suppress(psycopg.Error):  # the load reports a connection that is lost
            while not self._has_ended.wait(HEARTBEAT_SECONDS):
                self._connection.execute("")  # which changes nothing, also within the transaction of `repeat_sql`
