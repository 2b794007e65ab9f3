"""Stepping in between dapu and all around it: its own methods, its log, the databases, the network and the files."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from io import BytesIO
from typing import Any
from unittest.mock import patch

from pytest_haulwork.checks.dapu.driver.messages import HttpReply, HttpRequest, Refusal

_SCRATCH_PREFIX = "haulwork_"
_LOOK_UPS = ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr")
_SENDS = ("socket.connect", "socket.sendto", "socket.sendmsg")
# Python's audit events, with the indexes of their paths among the arguments, and of the folder that these count from.
_CHANGES = {
    "os.mkdir": ((0,), 2),
    "os.remove": ((0,), 1),
    "os.rmdir": ((0,), 1),
    "os.rename": ((0, 1), 2),
    "os.link": ((1,), 3),
    "os.symlink": ((1,), 2),
    "os.truncate": ((0,), None),
    "shutil.rmtree": ((0,), 1),
}
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


@contextmanager
def wrapped(owner: type, **wrappers: Callable[..., Any]) -> Iterator[None]:
    """Replace methods of a class inside the block. Each wrapper gets the bound original, and then its arguments."""
    with ExitStack() as undoing:
        for name, wrapper in wrappers.items():
            undoing.enter_context(patch.object(owner, name, _calling(wrapper, getattr(owner, name))))
        yield


def _calling(wrapper: Callable[..., Any], original: Any) -> Callable[..., Any]:
    def method(self: Any, *arguments: Any, **named: Any) -> Any:
        return wrapper(original.__get__(self), *arguments, **named)

    return method


class ErrorLog:
    """Takes the place of dapu's logging, and keeps its errors."""

    def __init__(self) -> None:
        from loguru import logger

        self._lines: list[str] = []
        logger.remove()

        def keep(message: Any) -> None:
            self._lines.append(str(message.record["message"]).strip())

        logger.add(keep, level="ERROR", format=lambda _: "", backtrace=False, diagnose=False)

    def take(self) -> list[str]:
        """Return the errors since the last call."""
        lines = self._lines
        self._lines = []
        return lines


class Guards:
    """Refuses, for the rest of the process, connections to any host and writes outside the scratch folder.

    This stops mistakes, and is no sandbox: a program that an agent starts is not held.
    """

    def __init__(self, scratch: str, *, has_own_agents: bool) -> None:
        self._scratch = os.path.join(os.path.realpath(scratch), "")
        self.blocked_accesses: list[str] = []  # kept, because dapu catches what is raised
        sys.addaudithook(self._audit)
        if has_own_agents and find_spec("psycopg"):
            self._guard_psycopg()

    def check_database(self, name: str) -> None:
        """Refuse a database that is not a scratch one. Python's audit events miss libpq's own sockets."""
        if not name.startswith(_SCRATCH_PREFIX):
            self._refuse(f"opens a connection to the database `{name}`")

    def _guard_psycopg(self) -> None:
        import psycopg.connection

        module: Any = psycopg.connection
        attempts: Callable[[dict[str, Any]], Any] = module.conninfo_attempts

        def checked(settings: dict[str, Any]) -> Any:
            self.check_database(str(settings.get("dbname", "")))
            return attempts(settings)

        module.conninfo_attempts = checked

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            if arguments[2] & _WRITING:
                self._check_path(arguments[0])
        elif event in _CHANGES:
            indexes, folder = _CHANGES[event]
            counts_from_folder = folder is not None and folder < len(arguments) and arguments[folder] not in (None, -1)
            for index in () if counts_from_folder else indexes:  # as within rmtree, whose top has been checked
                self._check_path(arguments[index])
        elif event in _LOOK_UPS:
            self._refuse(f"opens a connection to {_address(arguments)}")
        elif event in _SENDS and arguments[1] is not None:
            self._refuse(f"opens a connection to {_address(arguments[1])}")

    def _check_path(self, path: Any) -> None:
        if isinstance(path, int):  # a descriptor, which was checked when it was opened
            return
        real = os.path.realpath(os.fsdecode(path))
        if real != os.devnull and not os.path.join(real, "").startswith(self._scratch):
            self._refuse(f"writes to {real}")

    def _refuse(self, access: str) -> None:
        self.blocked_accesses.append(access)
        raise PermissionError(f"it {access}, though the test is offline")


def _address(address: Any) -> str:
    return ":".join(map(str, address[:2])) if isinstance(address, tuple) else str(address)


class Databases:
    """Watches every connection that psycopg2 opens, and notes what PostgreSQL refuses before dapu passes over it."""

    def __init__(self, guards: Guards) -> None:
        import psycopg2
        from psycopg2 import extensions

        self.refusals: list[Refusal] = []
        self._open: list[Any] = []
        self._errors = (psycopg2.Error, ValueError)  # psycopg2 itself refuses a NUL
        connect = psycopg2.connect

        def execute(cursor: Any, sql: Any, values: Any = None) -> Any:
            return self._run_and_note(sql, lambda: extensions.cursor.execute(cursor, sql, values))

        def commit(connection: Any) -> Any:  # a deferred constraint fails only here
            return self._run_and_note("", lambda: extensions.connection.commit(connection))

        factories = {
            "cursor_factory": type("NotingCursor", (extensions.cursor,), {"execute": execute}),
            "connection_factory": type("NotingConnection", (extensions.connection,), {"commit": commit}),
        }

        def checked_connect(dsn: str | None = None, **named: Any) -> Any:
            settings = extensions.parse_dsn(dsn or "") | named
            guards.check_database(str(settings.get("dbname") or settings.get("database", "")))
            self._open.append(connect(dsn, **(factories | named)))
            return self._open[-1]

        psycopg2.connect = checked_connect

    def close_all(self) -> None:
        """Close every connection, since a database can be copied only while no one is connected to it."""
        while self._open:
            self._open.pop().close()

    def _run_and_note(self, sql: Any, work: Callable[[], Any]) -> Any:
        try:
            return work()
        except self._errors as error:
            facts = getattr(error, "diag", None)
            if facts is None or facts.message_primary is None:
                self.refusals.append(Refusal(str(sql), str(error).strip(), "", 0))
            else:
                offset = int(facts.statement_position or 1) - 1
                self.refusals.append(Refusal(str(sql), facts.message_primary, facts.sqlstate or "", offset))
            raise


def forward_http(ask: Callable[[HttpRequest], HttpReply]) -> None:
    """Have every call that is made with requests answered by `ask`."""
    import requests
    import urllib3

    def send(adapter: Any, request: Any, timeout: Any = None, **_: Any) -> Any:
        limits = timeout if isinstance(timeout, tuple) else (timeout, timeout)
        urllib3.Timeout(connect=limits[0], read=limits[1])  # refuses 0, as it does in a real call
        headers = {name: _as_text(value, "latin-1") for name, value in request.headers.items()}
        chunks = [request.body] if isinstance(request.body, str | bytes) else request.body
        sent = None if chunks is None else "".join(_as_text(chunk, "utf-8") for chunk in chunks)
        reply = ask(HttpRequest(0, request.method, request.url, headers, sent))
        if reply.error:
            kind = requests.ReadTimeout if reply.error == "timeout" else requests.ConnectionError
            raise kind(reply.error, request=request)
        body = BytesIO(reply.body.encode("latin-1"))
        reply_headers = urllib3.HTTPHeaderDict([(name, value) for name, value in reply.headers])
        raw = urllib3.HTTPResponse(body, reply_headers, reply.status, preload_content=False)
        return adapter.build_response(request, raw)

    adapter: Any = requests.adapters.HTTPAdapter
    adapter.send = send


def _as_text(value: str | bytes, encoding: str) -> str:
    """Return the bytes that would be sent, decoded as Latin-1."""
    data = value.encode(encoding) if isinstance(value, str) else value
    return data.decode("latin-1")
