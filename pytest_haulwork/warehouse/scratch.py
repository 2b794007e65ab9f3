"""Scratch databases, on the private server or on the one that --haulwork-db names."""

import itertools
import os
from contextlib import suppress

import psycopg
from psycopg import errors

from pytest_haulwork import HaulworkError
from pytest_haulwork.core.findings import Fault
from pytest_haulwork.sql.database import Connection, Database, connect, reason_of
from pytest_haulwork.sql.names import quoted
from pytest_haulwork.warehouse.ddl import ProjectDdl

_ROLE_MARK = "created by pytest-haulwork"
_SESSION = "-c TimeZone=UTC -c DateStyle=ISO,MDY -c synchronous_commit=off"


class ScratchDatabases:
    """A base database holds the project's own DDL. Scenarios roll back in it, or get a copy where they must commit."""

    def __init__(self, url: str, settings: dict[str, str]) -> None:
        self._url, self._settings = url, settings
        self._admin = connect(url, **settings)
        self._names = (f"haulwork_{os.urandom(6).hex()}_{number}" for number in itertools.count())
        self._created: list[str] = []
        self._discarded: list[str] = []
        self._templates: dict[tuple[ProjectDdl, bool], str] = {}
        self._shared: dict[ProjectDdl, tuple[Database, str]] = {}
        self._met_roles = False
        self.ddl_faults: dict[ProjectDdl, dict[str, Fault]] = {}  # of the databases that hold every table

    def base(self, ddl: ProjectDdl) -> Database:
        if ddl not in self._shared or self._shared[ddl][0].connection.closed:
            self._shared[ddl] = self._open_base(ddl)
        return self._shared[ddl][0]

    def shared(self, ddl: ProjectDdl) -> Database:
        """The base database, inside a transaction for `release_shared` to roll back."""
        database = self.base(ddl)
        database.execute("BEGIN")
        return database

    def release_shared(self, ddl: ProjectDdl) -> None:
        database, restore_sequences = self._shared[ddl]
        if not database.connection.closed:
            database.execute(f"ROLLBACK; {restore_sequences}")

    def own(self, ddl: ProjectDdl, with_every_table: bool = False) -> Database:
        if (ddl, with_every_table) not in self._templates:
            database = self._build(ddl)
            if with_every_table:
                self.ddl_faults[ddl] = database.apply(ddl.everything())
            self._templates[ddl, with_every_table] = database.name
            database.connection.close()
        return self.copy(self._templates[ddl, with_every_table])

    def copy(self, template: str) -> Database:
        # Dropping waits for the last connection to be gone, so it is put off until now.
        while self._discarded:
            self._drop(self._discarded.pop())
        name = next(self._names)
        self._created.append(name)
        encoding = " ENCODING 'UTF8'" if template == "template0" else ""
        try:
            self._admin.execute(f"CREATE DATABASE {name} TEMPLATE {template}{encoding}".encode())
        except psycopg.Error as error:
            remedy = "give --haulwork-db a user with CREATEDB on a disposable server"
            raise HaulworkError(f"cannot create a scratch database: {reason_of(error)}; {remedy}") from None
        return self.open(name)

    def open(self, name: str) -> Database:
        return Database(self._connect(name), self._create_role)

    def discard(self, database: Database) -> None:
        database.connection.close()
        self._discarded.append(database.name)

    def close(self, clean_up: bool) -> None:
        for database, _ in self._shared.values():
            database.connection.close()
        with self._admin, suppress(psycopg.Error):
            for name in list(self._created) if clean_up else []:
                self._drop(name)
            if clean_up and self._met_roles:
                self._drop_roles()

    def _connect(self, name: str) -> Connection:
        return connect(self._url, **{**self._settings, "dbname": name, "options": _SESSION})

    def _build(self, ddl: ProjectDdl) -> Database:
        database = self.copy("template0")
        try:
            database.execute("CREATE SCHEMA meta")
            database.try_each(ddl.extensions())
            for script in ddl.project_scripts(quoted(database.connection.info.user)):
                database.apply_file(script)
        except BaseException:
            self.discard(database)
            raise
        return database

    def _open_base(self, ddl: ProjectDdl) -> tuple[Database, str]:
        database = self._build(ddl)
        # A rollback does not turn a sequence back.
        restore = """SELECT string_agg(format('SELECT setval(%L, %s, %L)', format('%I.%I', schemaname, sequencename),
            coalesce(last_value, start_value), last_value IS NOT NULL), ';') FROM pg_sequences"""
        return database, database.execute(restore).fetchall()[0][0] or ""

    def _drop(self, name: str) -> None:
        self._admin.execute(f"DROP DATABASE IF EXISTS {name} WITH (FORCE)".encode())
        self._created.remove(name)

    def _create_role(self, name: str) -> None:
        """Committed at once and marked, so that parallel workers share it and the last one drops it."""
        self._met_roles = True
        with suppress(errors.DuplicateObject, errors.UniqueViolation), self._admin.transaction():
            self._admin.execute(f"CREATE ROLE {quoted(name)} ROLE CURRENT_USER".encode())
            self._admin.execute(f"COMMENT ON ROLE {quoted(name)} IS '{_ROLE_MARK}'".encode())

    def _drop_roles(self) -> None:
        self._admin.execute("SET lock_timeout = '2s'")
        marked = "SELECT rolname FROM pg_roles WHERE shobj_description(oid, 'pg_authid') = %s"
        for (name,) in self._admin.execute(marked, (_ROLE_MARK,)).fetchall():
            with suppress(psycopg.Error):  # another run still uses it
                self._admin.execute(f"DROP ROLE {quoted(name)}".encode())
