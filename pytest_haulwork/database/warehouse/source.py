"""A scratch database that stands for the source of a route's exports."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

import psycopg
from msgspec.structs import replace

from pytest_haulwork.core.findings import Fault, Finding, Position, SetupFault
from pytest_haulwork.core.sqldump import COPY_WITH_ROWS, PSQL_COMMAND, is_of_the_real_server
from pytest_haulwork.core.sqltext import Statement
from pytest_haulwork.core.textfiles import MAX_DATA_BYTES, read_text
from pytest_haulwork.database.sql.database import Database, QueryResult, fault_from
from pytest_haulwork.database.sql.names import text_literal
from pytest_haulwork.database.sql.scripts import Script, Transaction
from pytest_haulwork.database.warehouse.cluster import Cluster, major_version
from pytest_haulwork.definitions.actions import SqlFile

_SEQUENCES = """SELECT format('SELECT pg_catalog.setval(%L, %s, %L)',
        format('%I.%I', schemaname, sequencename), coalesce(last_value, start_value), last_value IS NOT NULL)
    FROM pg_catalog.pg_sequences WHERE sequenceowner = current_user"""

_DATABASE_SETTING = re.compile(r"(?is)alter\s+database\s+\S+\s+(set\s+(?!tablespace).*)")


class SourceDatabase:
    """A source database that is built once. Scenarios' files run in one transaction that is never committed.

    A later night keeps the changes of the nights before it, so that it reads the same generated ids and times.
    """

    def __init__(self, cluster: Cluster, files: Sequence[SqlFile], settings: dict[str, str]) -> None:
        """Build it from these files, as a user who has no right outside this database. Raises SetupFault."""
        self._cluster = cluster
        self.user = cluster.new_name()
        self.password = os.urandom(16).hex()
        password = "" if cluster.is_private else f"PASSWORD '{self.password}'"
        cluster.admin.execute(f"CREATE ROLE {self.user} LOGIN {password}".encode())
        self.name = cluster.create_database(self.user)
        if major_version(cluster.admin) < 15:  # from then on, it belongs to the database's owner
            with closing(cluster.as_superuser(self.name)) as connection:
                connection.execute(f"ALTER SCHEMA public OWNER TO {self.user}".encode())
        self._database = Database(cluster.as_role(self.name, self.user, self.password))
        self._settings = [f"SET {name} = {text_literal(value)}" for name, value in settings.items()]
        # Each file that has run under a savepoint, with the SQL that puts the sequences back, as a rollback does not.
        self._changes: list[tuple[Path, str]] = []
        self._database.execute("; ".join(self._settings))
        try:
            for file in files:
                self._run(file)
            for setting in self._settings:  # for whoever else connects
                self._database.run(Script.at(Position(self.name), f"ALTER DATABASE {self.name} {setting}"))
        except BaseException:
            self.close()
            raise

    @property
    def is_open(self) -> bool:
        return not self._database.connection.closed

    def query(self, changes: Sequence[SqlFile], script: Script) -> QueryResult:
        """Return the last result of a script, run after these files. Each value is PostgreSQL's text for it."""
        self.bring_to(changes)
        with self._database.trial():
            try:
                cursors = self._database.run(script)
            except Fault as fault:
                remedy = "correct the query, or update the files of `sources` if the real source has changed"
                raise Fault.of(_reworded_for_source(fault, remedy)) from None
        result = cursors[-1].pgresult if cursors else None
        if result is None:
            raise Fault(script.position(0), "the file holds no query", "write a SELECT")
        columns = cursors[-1].description or []
        indexes = range(len(columns))
        rows = [tuple(_text(result.get_value(row, index)) for index in indexes) for row in range(result.ntuples)]
        return QueryResult([column.name for column in columns], [column.type_code for column in columns], rows)

    def close(self) -> None:
        self._database.connection.close()
        self._cluster.discard(self.name)

    def bring_to(self, files: Sequence[SqlFile]) -> None:
        """Roll back and run files until the database holds the changes of exactly these."""
        kept = 0
        while kept < min(len(files), len(self._changes)) and self._changes[kept][0] == files[kept].path:
            kept += 1
        self._rewind(kept)
        for file in files[kept:]:
            if self._database.is_idle:
                self._database.execute("BEGIN")
            sequences = "; ".join(sql for (sql,) in self._database.execute(_SEQUENCES))
            self._database.execute(f"SAVEPOINT change_{len(self._changes)}")
            self._changes.append((file.path, sequences))
            try:
                self._run(file)
            except Fault:
                self._rewind(len(self._changes) - 1)
                raise

    def _rewind(self, depth: int) -> None:
        if depth == len(self._changes):
            return
        _, sequences = self._changes[depth]
        self._database.execute(f"ROLLBACK TO change_{depth}" if depth else "ROLLBACK")
        self._database.execute(sequences or "SELECT")
        del self._changes[depth:]

    def _run(self, file: SqlFile) -> None:
        """Run a file, which may be pg_dump's output. That leaves an empty search path, so the session is reset."""
        settings: list[str] = []
        try:
            text = read_text(file.path, file.named_at, MAX_DATA_BYTES).replace("\r\n", "\n")
            for script, rows in _split_dump(str(file.path), text):
                if rows is None:
                    settings += self._run_statements(script)
                else:
                    self._copy(script, rows)
        except Fault as fault:
            remedy = "correct the file, or dump the source again with all that it needs"
            raise SetupFault.of(_reworded_for_source(fault, remedy)) from None
        if settings:  # dapu's driver has dates printed in ISO 8601, whatever the database says
            self._settings += [*settings, "SET DateStyle = 'ISO'"]
        self._database.run(Script.at(file.named_at, ";\n".join(["RESET ALL", *self._settings])))

    def _run_statements(self, script: Script) -> list[str]:
        """Run the statements that some row may depend on. Return a SET for each setting that they give the database."""
        settings = []
        waiting: list[Statement] = []
        is_building = not self._changes
        for statement in script.statements:
            if setting := _DATABASE_SETTING.match(statement.text):
                settings.append(setting[1])
            elif is_building and statement.verb == "create" and statement.words[1:2] == ["extension"]:
                self._database.run_parts(script, [Transaction(waiting)] if waiting else [])
                waiting = []
                with closing(self._cluster.as_superuser(self.name)) as connection:
                    Database(connection).run_parts(script, [Transaction([statement])])
            elif not is_of_the_real_server(statement):
                waiting.append(statement)
        self._database.run_parts(script, [Transaction(waiting)] if waiting else [])
        return settings

    def _copy(self, script: Script, rows: str) -> None:
        try:
            with self._database.transaction(), self._database.connection.cursor().copy(script.text.encode()) as copy:
                copy.write(rows)
        except psycopg.Error as error:
            raise fault_from(error, script.position(0), "PostgreSQL refuses these rows", "correct them") from None


def _text(data: bytes | None) -> str | None:
    return None if data is None else data.decode()


def _reworded_for_source(fault: Fault, remedy: str) -> Iterator[Finding]:
    """Yield the findings in words that fit a source. The usual remedies speak of ver/ files."""
    for finding in fault.findings:
        message = finding.message.replace("PostgreSQL refuses", "the source database refuses")
        is_unfit = fault.sqlstate and "ver/" in finding.remedy
        yield replace(finding, message=message, remedy=remedy if is_unfit else finding.remedy)


def _split_dump(file: str, text: str) -> Iterator[tuple[Script, str | None]]:
    """Yield the SQL between the COPY statements, and each of those with its rows."""
    line = 1
    start = 0
    for copy in (*re.finditer(COPY_WITH_ROWS, text), None):
        sql = re.sub(PSQL_COMMAND, "", text[start : copy.start() if copy else None])
        last = line + sql.count("\n")
        yield Script(file, sql, tuple(range(line, last + 1))), None
        if copy:
            yield Script(file, copy["statement"], (last,)), copy["rows"]
            line = last + copy[0].count("\n")
            start = copy.end()
