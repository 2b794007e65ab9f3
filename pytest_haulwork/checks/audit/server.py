"""Production's server: the audit's one connection to it, and whether it is like the one that tests run on."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psycopg
from msgspec import Struct

from pytest_haulwork.core.findings import Finding, Position
from pytest_haulwork.database.sql.database import READING_SETTINGS, Connection
from pytest_haulwork.database.sql.readonly import ReadOnlyDatabase, connect_to_read
from pytest_haulwork.database.warehouse.cluster import major_version
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.rules.codes import rule
from pytest_haulwork.scenarios.session import Session

# Words whose order tells languages apart. Punctuation is left out, as the libraries of one language disagree on it.
_ASCII_WORDS = ["apple", "Zebra", "Apple", "zebra", "aa", "ab", "ch", "cz", "d", "i", "j", "t", "y", "10", "9"]
_OTHER_WORDS = ["åa", "äa", "ća", "éa", "ña", "nz", "õa", "öa", "oz", "ša", "sz", "üa", "uz", "ža"]
# The column of ICU's locale has had two names.
_FACTS = """SELECT coalesce(to_jsonb(d) ->> 'daticulocale', to_jsonb(d) ->> 'datlocale', datcollate::text),
        ARRAY(SELECT word FROM unnest(%s::text[]) AS word ORDER BY word), current_setting('TimeZone'), ARRAY(
            SELECT extract(timezone FROM now() + week * interval '168 hours')::int FROM generate_series(0, 51) AS week)
    FROM pg_catalog.pg_database d WHERE datname = current_database()"""


class Zone(Struct, frozen=True):
    """A time zone. One zone has many names, so it is compared by its offsets through the coming year."""

    name: str
    offsets: set[int]


class Server(Struct, frozen=True):
    """The settings of a server that make the same SQL give other results."""

    version: int
    locale: str
    sorted_words: list[str]
    zone: Zone


USUAL_ZONE = Zone(READING_SETTINGS["TimeZone"], {0})


def read_server(connection: Connection) -> Server:
    """Read the version, sort order and time zone that this connection has."""
    has_unicode = connection.info.parameter_status("server_encoding") == "UTF8"
    words = _ASCII_WORDS + _OTHER_WORDS if has_unicode else _ASCII_WORDS
    ((locale, sorted_words, zone, offsets),) = connection.execute(_FACTS, (words,))
    return Server(major_version(connection), locale, sorted_words, Zone(zone, set(offsets)))


class Production:
    """The audited database, which is only read."""

    def __init__(self, session: Session) -> None:
        self._options = session.options
        self._last: ReadOnlyDatabase | None = None
        self._server: Server | None = None

    @contextmanager
    def reading(self, *, one_snapshot: bool = False) -> Iterator[ReadOnlyDatabase]:
        """Open a read-only transaction. Raises HaulworkError if the server cannot be reached."""
        __tracebackhide__ = True
        database = self._last = self._begin(one_snapshot)
        try:
            yield database
        finally:
            with suppress(psycopg.Error):
                database.execute("ROLLBACK")

    def server(self, database: ReadOnlyDatabase) -> Server:
        """Return the server's version, sort order and time zone, which are read once."""
        self._server = self._server or read_server(database.connection)
        return self._server

    def close(self) -> None:
        if self._last:
            self._last.connection.close()

    def _begin(self, one_snapshot: bool) -> ReadOnlyDatabase:
        __tracebackhide__ = True
        timeout = self._options.sql_timeout
        if self._last and self._last.is_idle:
            with suppress(psycopg.Error):  # the server has closed it meanwhile
                return ReadOnlyDatabase(self._last.connection, timeout, one_snapshot)
        self.close()
        assert self._options.audit
        return ReadOnlyDatabase(connect_to_read(self._options.audit), timeout, one_snapshot)


def production_of(session: Session) -> Production:
    """Return the run's one connection to the audited database."""
    return session.once("production", lambda: Production(session))


def other_server(files: TaskFiles, production: Server, tested: Server | None) -> Iterator[Finding]:
    """Warn if production has another version or sort order than the tests' server.

    `tested` is None for a task whose tests need no server.
    """
    stated = files.project.postgres
    version = production.version
    remedy = f"put `postgres: {{version: {version}}}` in routes/haulwork.test.yaml, and install that version"
    if stated.version not in (None, version):
        message = f"production runs PostgreSQL {version}, but `postgres` says {stated.version}"
        yield rule("other-server", stated.source.at("version"), message, remedy)
    elif tested and tested.version != version:
        message = f"production runs PostgreSQL {version}, but tests run on {tested.version}"
        yield rule("other-server", _settings_line(files, "postgres"), message, remedy)
    if tested and (swapped := _first_swap(production.sorted_words, tested.sorted_words)):
        message = f"production sorts text as `{production.locale}`, but tests as `{tested.locale}`"
        example = "production puts {!r} before {!r}, but the tests sort them the other way round".format(*swapped)
        remedy = f"put `postgres: {{locale: {production.locale}}}` in routes/haulwork.test.yaml"
        if stated.locale == production.locale:
            remedy = "install that locale on the machine that runs the tests"
        yield rule("other-server", _settings_line(files, "postgres"), message, remedy, example)


def other_zone(files: TaskFiles, production: Zone, tested: Zone) -> Iterator[Finding]:
    """Warn if production has another time zone than the tests."""
    if production.offsets != tested.offsets:
        message = f"production's time zone is {production.name}, but tests run in {tested.name}"
        remedy = f"put SET TIME ZONE '{production.name}' in a file of `setup` in routes/haulwork.test.yaml"
        yield rule("other-time-zone", _settings_line(files, "setup"), message, remedy)


def _first_swap(real: list[str], tested: list[str]) -> tuple[str, str] | None:
    """Return two words that the lists have in opposite orders."""
    pairs = zip([word for word in real if word in tested], [word for word in tested if word in real], strict=True)
    return next((pair for pair in pairs if pair[0] != pair[1]), None)


def _settings_line(files: TaskFiles, key: str) -> Position:
    settings = files.project.settings.content
    return settings.at(key) if settings else files.task.source.at()
