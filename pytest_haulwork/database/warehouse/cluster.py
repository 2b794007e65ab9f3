"""The server that a run makes its scratch databases and roles on, and leaving it as it was."""

import itertools
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache

import psycopg
from msgspec.structs import replace
from psycopg import errors

from pytest_haulwork import HaulworkError
from pytest_haulwork.core.findings import Fault, Finding, Position
from pytest_haulwork.database.sql.database import Connection, connect, name_in, reason_of
from pytest_haulwork.database.sql.names import quoted, text_literal
from pytest_haulwork.definitions.project import ServerSpec
from pytest_haulwork.rules.codes import rule

_PREFIX = "haulwork_run_"
_ROLE_MARK = "created by pytest-haulwork"  # the comment on a role that a project's SQL has caused
MARKED_ROLES = f"SELECT rolname FROM pg_catalog.pg_roles WHERE shobj_description(oid, 'pg_authid') = '{_ROLE_MARK}'"

_RUN_NAME = f"^{_PREFIX}[0-9a-f]{{12}}"
_OPTIONS = "-c synchronous_commit=off -c track_counts=on"

_SYSTEM_LOCALE = """SELECT collcollate FROM pg_catalog.pg_collation
    WHERE collprovider = 'c' AND collname = %s AND collencoding IN (-1, pg_char_to_encoding('UTF8'))"""
_ICU_LOCALE = "SELECT FROM pg_catalog.pg_collation WHERE collprovider = 'i' AND lower(collname) = lower(%s) || '-x-icu'"

_REACH_OUTSIDE = ("pg_execute_server_program", "pg_read_server_files", "pg_write_server_files")
_STATE = """
    SELECT 'role', rolname::text, '', row(rolsuper, rolinherit, rolcreaterole, rolcreatedb, rolcanlogin, rolconnlimit,
        rolvaliduntil IS NULL, rolbypassrls)::text FROM pg_catalog.pg_roles
    UNION ALL SELECT 'member', pg_get_userbyid(member), pg_get_userbyid(roleid), '' FROM pg_catalog.pg_auth_members
    UNION ALL SELECT 'setting', CASE WHEN setrole = 0 THEN 'ALL' ELSE pg_get_userbyid(setrole) END,
        coalesce(datname, ''), setconfig::text
        FROM pg_catalog.pg_db_role_setting LEFT JOIN pg_catalog.pg_database d ON d.oid = setdatabase"""
_REFERRED_ROLES = f"""{MARKED_ROLES} AND oid IN (SELECT refobjid FROM pg_catalog.pg_shdepend
    WHERE dbid = (SELECT oid FROM pg_catalog.pg_database WHERE datname = current_database()))"""


def major_version(connection: Connection) -> int:
    """Return the server's major version, such as 15."""
    return connection.info.server_version // 10000


class Cluster:
    """A PostgreSQL server, and the databases and roles that this run creates on it.

    Their names start with the run's. The admin connection has that name too, so other runs can see that it is alive.
    """

    def __init__(self, url: str, settings: dict[str, str], is_private: bool) -> None:
        __tracebackhide__ = True  # the frame holds the URL
        self._url = url
        self._settings = settings
        self.is_private = is_private
        self._run = _PREFIX + os.urandom(6).hex()
        self._numbers = itertools.count()
        self._discarded: list[str] = []
        self._locale_clause = cache(self._find_locale_clause)
        self.admin = self._connect(application_name=self._run)
        if self.admin.info.parameter_status("is_superuser") != "on":
            self.admin.close()
            raise HaulworkError("--haulwork-db needs a superuser, who runs the `setup` files: use a disposable server")
        if not is_private:
            self._remove_leftovers()

    def new_name(self) -> str:
        """Return an unused name for a database or role of this run."""
        return f"{self._run}_{next(self._numbers)}"

    def create_database(self, owner: str, template: str | None = None, locale: str | None = None) -> str:
        """Create a database and return its name. `locale` is ignored for a copy, or if the server lacks it."""
        self.drop_discarded()
        name = self.new_name()
        source = template or "template0 ENCODING 'UTF8'"
        try:
            if locale and not template:
                source += f" {self._locale_clause(locale) or ''}"
            self.admin.execute(f"CREATE DATABASE {name} OWNER {owner} TEMPLATE {source}".encode())
        except psycopg.Error as error:
            remedy = "check that the server runs and has disk left"
            raise HaulworkError(f"cannot create a scratch database: {reason_of(error)}; {remedy}") from None
        return name

    def server_mismatches(self, stated: ServerSpec) -> Iterator[Finding]:
        """Yield a warning for each way in which this server differs from what `postgres` says of production."""
        version = major_version(self.admin)
        if stated.version not in (None, version):
            message = f"production runs PostgreSQL {stated.version}, but these tests ran on {version}"
            remedy = f"install PostgreSQL {stated.version}, or name its programs' folder in HAULWORK_PG_BIN"
            if not self.is_private:
                remedy = f"give --haulwork-db a server of version {stated.version}"
            yield replace(rule("unchecked", stated.source.at("version"), message, remedy), structural=True)
        if stated.locale and self._locale_clause(stated.locale) is None:
            message = f"the test server has no locale `{stated.locale}`, so text is not sorted as in production"
            remedy = "correct the name, install the locale, or use PostgreSQL 15 or later with ICU"
            yield replace(rule("unchecked", stated.source.at("locale"), message, remedy), structural=True)

    def discard(self, name: str) -> None:
        """Mark a database to be dropped later, since dropping waits for its last connection to end."""
        self._discarded.append(name)

    def drop_discarded(self) -> None:
        while self._discarded:
            self.drop("DATABASE", self._discarded.pop())

    def drop(self, kind: str, name: str) -> None:
        """Drop a DATABASE, or a ROLE unless another run's database still uses it."""
        with suppress(psycopg.Error):
            if kind == "ROLE" and name.startswith(_PREFIX):  # from PostgreSQL 16 on, what it has granted would keep it
                self.admin.execute(f"DROP OWNED BY {quoted(name)}".encode())
            force = "WITH (FORCE)" if kind == "DATABASE" else ""
            self.admin.execute(f"DROP {kind} IF EXISTS {quoted(name)} {force}".encode())

    def marked_roles(self) -> set[str]:
        return {name for (name,) in self.admin.execute(MARKED_ROLES)}

    def as_superuser(self, database: str) -> Connection:
        return self._connect(dbname=database, options=_OPTIONS)

    def as_role(self, database: str, role: str, password: str) -> Connection:
        """Connect to a database as a role.

        A real login is preferred, as SQL cannot reset it to the superuser. Peer authentication allows none.
        """
        try:
            return self._connect(dbname=database, user=role, password=password, options="-c synchronous_commit=off")
        except HaulworkError:
            connection = self.as_superuser(database)
            connection.execute(f"SET SESSION AUTHORIZATION {role}".encode())
            return connection

    def close(self) -> None:
        """Disconnect, and remove what this run has created on a server that is not its own."""
        if not self.is_private:
            with suppress(HaulworkError):
                # An interrupt may have left the admin connection in the middle of a command.
                self.admin.close()
                self.admin = self._connect()
                self._remove_leftovers()
        self.admin.close()

    def _find_locale_clause(self, locale: str) -> str | None:
        """Return the clause of CREATE DATABASE for a locale, or None where the server has nothing like it.

        `en-US` is ICU's name and `en_US.UTF-8` the system's. Each stands in for the other, since they sort words alike.
        """
        name = locale.partition(".")[0]
        has_providers = major_version(self.admin) >= 15
        libc = "LOCALE_PROVIDER libc " if has_providers else ""
        if name.upper() in ("C", "POSIX"):
            is_sorted_so = self.admin.execute("SELECT 'a' > 'B' AND 'é' > 'z'").fetchone() == (True,)
            return "" if is_sorted_so else f"{libc}LC_COLLATE 'C'"
        tag = name.replace("_", "-")
        language = tag.partition("-u-")[0].partition("@")[0]
        # ICU accepts any name, so it is looked for among the collations.
        is_in_icu = has_providers and self.admin.execute(_ICU_LOCALE, (language,)).rowcount
        of_icu = f"LOCALE_PROVIDER icu ICU_LOCALE {text_literal(tag)}" if is_in_icu else None
        found = self.admin.execute(_SYSTEM_LOCALE, (name.replace("-", "_"),)).fetchone()
        of_system = f"{libc}LOCALE {text_literal(found[0])}" if found else None
        return (of_system or of_icu) if "_" in name else (of_icu or of_system)

    def _connect(self, **overrides: str) -> Connection:
        __tracebackhide__ = True
        return connect(self._url, **(self._settings | overrides))

    def _remove_leftovers(self) -> None:
        """Drop what this run and killed ones have made, but nothing of a run that is alive."""
        made = """SELECT 'DATABASE', datname::text FROM pg_database WHERE datname ~ %(run)s
            UNION ALL SELECT 'ROLE', rolname::text FROM pg_roles WHERE rolname ~ %(run)s ORDER BY 1"""
        running = "SELECT application_name FROM pg_stat_activity WHERE application_name ~ %(run)s"
        with suppress(psycopg.Error):
            self.admin.execute("SET lock_timeout = '10s'")
            objects = self.admin.execute(made, {"run": _RUN_NAME}).fetchall()
            alive = {name for (name,) in self.admin.execute(running, {"run": _RUN_NAME})} - {self._run}
            for kind, name in objects:
                if name.rpartition("_")[0] not in alive:
                    self.drop(kind, name)
            if not alive:
                for name in self.marked_roles():
                    self.drop("ROLE", name)


class Roles:
    """The role that owns a warehouse, those that its SQL creates, and those made up because its SQL uses them.

    Roles are server-wide, so other runs and other warehouses may have made the same ones.
    """

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self.owner = cluster.new_name()
        self.password = os.urandom(16).hex()
        self.created: set[str] = set()  # by the project's own SQL
        self.made_up: dict[str, Position | None] = {}  # each with its first use; None where it is known to exist
        self.were_changed = False
        cluster.admin.execute(f"CREATE ROLE {self.owner} CREATEROLE".encode())
        self.restore_login()

    def restore_login(self) -> None:
        """Let the owner log in with our password, which a ver/ file may have changed."""
        password = "" if self._cluster.is_private else f"PASSWORD '{self.password}'"  # hashing it takes 10 ms
        self._cluster.admin.execute(f"ALTER ROLE {self.owner} LOGIN {password}".encode())

    def state(self) -> set[tuple[str, ...]]:
        """Return the attributes and settings of these roles, to tell later whether anything has changed them."""
        names = {self.owner, *self.created}
        return {row for row in self._cluster.admin.execute(_STATE) if row[1] in names and row[0] != "member"}

    def drop(self) -> None:
        """Drop the owner, and the roles that were created for this warehouse."""
        for name in [self.owner, *sorted(self.created.union(self.made_up) & self._cluster.marked_roles())]:
            self._cluster.drop("ROLE", name)

    def missing_role(self, error: psycopg.Error) -> str | None:
        """Return the role that an error says is missing, or that another run has made up and the owner cannot use."""
        name = name_in(error)
        if not name or name in self.made_up:
            return None
        if isinstance(error, errors.InsufficientPrivilege):
            return name if name in self._cluster.marked_roles() - self.created else None
        if not isinstance(error, errors.UndefinedObject | errors.InvalidParameterValue):
            return None
        is_role = error.diag.source_function in ("get_role_oid", "get_rolespec_tuple")
        return name if is_role or (error.diag.message_primary or "").startswith("role ") else None

    def make_up(self, name: str, used_at: Position | None) -> None:
        """Create a role that production is taken to have, and let the owner act as it."""
        admin = self._cluster.admin
        self.made_up[name] = used_at
        with suppress(errors.DuplicateObject, errors.UniqueViolation, errors.ReservedName), admin.transaction():
            admin.execute(f"CREATE ROLE {quoted(name)}".encode())
            admin.execute(_marking_sql(name))
        self._let_owner_use(name)

    def adopt_existing(self, error: psycopg.Error) -> bool:
        """Count a failed CREATE ROLE as done if only the shared server has made it fail. Return whether it was."""
        if not isinstance(error, errors.DuplicateObject) or error.diag.source_function != "CreateRole":
            return False
        name = name_in(error) or self.owner
        if name in self.created or name == self.owner:
            return False
        self.created.add(name)
        self._let_owner_use(name)
        return True

    def check(self, connection: Connection, where: Position) -> None:
        """Note what an open transaction does to roles. Raises Fault if it changes one that the server had before."""
        before = set(self._cluster.admin.execute(_STATE))
        after = set(connection.execute(_STATE))
        marked = self._cluster.marked_roles()
        known = {row[1] for row in before if row[0] == "role"}
        present = {row[1] for row in after if row[0] == "role"}
        new = {name for name in present - known - marked if not name.startswith(_PREFIX)}
        ours = marked | new | self.created.intersection(self.made_up)
        is_superuser = connection.info.parameter_status("is_superuser") == "on"
        for kind, name, other, _ in before ^ after:
            if kind == "member" and other in _REACH_OUTSIDE and name == self.owner and not is_superuser:
                message = f"the role {other} gives access to the server's files or programs"
                raise Fault(where, message, "grant it in a `setup` file of routes/haulwork.test.yaml")
            if not any(part in ours or part.startswith(_PREFIX) for part in (name, other)):
                message = f"this would change the role {name}, which was on the test server before"
                raise Fault(where, message, "give --haulwork-db a server without that role, or use the private one")
        self.created = (self.created - (known - present)) | new
        self.were_changed = True
        for name in (new | (marked & self.created & present)) - {name for (name,) in connection.execute(MARKED_ROLES)}:
            connection.execute(_marking_sql(name))

    def made_up_elsewhere(self, connection: Connection) -> set[str]:
        """Return the roles that the database refers to, and that another run had made up before."""
        return {name for (name,) in connection.execute(_REFERRED_ROLES)} - self.created - self.made_up.keys()

    def _let_owner_use(self, name: str) -> None:
        if name in self._cluster.marked_roles():
            with suppress(errors.InvalidGrantOperation):
                self._cluster.admin.execute(f"GRANT {quoted(name)} TO {self.owner} WITH ADMIN OPTION".encode())


def _marking_sql(name: str) -> bytes:
    return f"COMMENT ON ROLE {quoted(name)} IS '{_ROLE_MARK}'".encode()
