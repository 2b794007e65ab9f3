"""The server that a run makes its scratch databases on, and leaving it as it was."""

import itertools
import os
from contextlib import suppress

import psycopg

from pytest_haulwork import HaulworkError
from pytest_haulwork.sql.database import Connection, connect
from pytest_haulwork.sql.errors import reason_of
from pytest_haulwork.sql.names import quoted

PREFIX = "haulwork_run_"
ROLE_MARK = "created by pytest-haulwork"  # the comment on a role that a project's SQL has caused

_RUN_NAME = f"^{PREFIX}[0-9a-f]{{12}}"
_OPTIONS = "-c synchronous_commit=off -c track_counts=on"


class Cluster:
    """All that a run creates is named after it. Its admin connection bears that name too, as a sign of life."""

    def __init__(self, url: str, settings: dict[str, str], is_private: bool) -> None:
        __tracebackhide__ = True  # the frame holds the URL
        self._url = url
        self._settings = settings
        self.is_private = is_private
        self._run = PREFIX + os.urandom(6).hex()
        self._numbers = itertools.count()
        self._discarded: list[str] = []
        self.admin = self._connect(application_name=self._run)
        if self.admin.info.parameter_status("is_superuser") != "on":
            self.admin.close()
            raise HaulworkError("--haulwork-db needs a superuser, to stand for the DBA: use a disposable server")
        if not is_private:
            self._remove_leftovers()

    def new_name(self) -> str:
        return f"{self._run}_{next(self._numbers)}"

    def create_database(self, owner: str, template: str | None = None) -> str:
        self.drop_discarded()
        name = self.new_name()
        source = template or "template0 ENCODING 'UTF8'"
        try:
            self.admin.execute(f"CREATE DATABASE {name} OWNER {owner} TEMPLATE {source}".encode())
        except psycopg.Error as error:
            remedy = "check that the server runs and has disk left"
            raise HaulworkError(f"cannot create a scratch database: {reason_of(error)}; {remedy}") from None
        return name

    def discard(self, name: str) -> None:
        """Dropping waits for the last connection to be gone, so it is put off."""
        self._discarded.append(name)

    def drop_discarded(self) -> None:
        while self._discarded:
            self._drop("DATABASE", self._discarded.pop())

    def drop_roles(self, names: list[str]) -> None:
        """Those that another run's database still uses stay."""
        for name in names:
            self._drop("ROLE", name)

    def as_superuser(self, database: str) -> Connection:
        return self._connect(dbname=database, options=_OPTIONS)

    def as_role(self, database: str, role: str, password: str) -> Connection:
        """A real login cannot be reset to the superuser. A server with peer authentication allows none."""
        try:
            return self._connect(dbname=database, user=role, password=password, options="-c synchronous_commit=off")
        except HaulworkError:
            connection = self.as_superuser(database)
            connection.execute(f"SET SESSION AUTHORIZATION {role}".encode())
            return connection

    def close(self) -> None:
        if not self.is_private:
            with suppress(HaulworkError):
                # An interrupt may have left the admin connection in the middle of a command.
                self.admin.close()
                self.admin = self._connect()
                self._remove_leftovers()
        self.admin.close()

    def _connect(self, **overrides: str) -> Connection:
        __tracebackhide__ = True
        return connect(self._url, **(self._settings | overrides))

    def _remove_leftovers(self) -> None:
        """What this run and killed ones have made, but nothing of a run that is alive."""
        made = """SELECT 'DATABASE', datname::text FROM pg_database WHERE datname ~ %(run)s
            UNION ALL SELECT 'ROLE', rolname::text FROM pg_roles WHERE rolname ~ %(run)s ORDER BY 1"""
        running = "SELECT application_name FROM pg_stat_activity WHERE application_name ~ %(run)s"
        marked = "SELECT rolname FROM pg_roles WHERE shobj_description(oid, 'pg_authid') = %s"
        with suppress(psycopg.Error):
            self.admin.execute("SET lock_timeout = '10s'")
            objects = self.admin.execute(made, {"run": _RUN_NAME}).fetchall()
            alive = {name for (name,) in self.admin.execute(running, {"run": _RUN_NAME})} - {self._run}
            for kind, name in objects:
                if name.rpartition("_")[0] not in alive:
                    self._drop(kind, name)
            if not alive:
                self.drop_roles([name for (name,) in self.admin.execute(marked, (ROLE_MARK,))])

    def _drop(self, kind: str, name: str) -> None:
        with suppress(psycopg.Error):
            if kind == "DATABASE":
                self.admin.execute(f"DROP DATABASE IF EXISTS {quoted(name)} WITH (FORCE)".encode())
                return
            if name.startswith(PREFIX):  # from PostgreSQL 16 on, what an owner has granted would keep it
                self.admin.execute(f"DROP OWNED BY {quoted(name)}".encode())
            self.admin.execute(f"DROP ROLE IF EXISTS {quoted(name)}".encode())
