"""What urllib3's connections do not notice: a reply that trickles, and a kept connection that the server gave up."""

import http.client
import io
import socket
import time
from functools import cache
from typing import Any

from urllib3.connection import HTTPConnection


class Trickling(TimeoutError):
    """Bytes keep coming, so the socket's own timeout never fires."""


class StaleConnection(ConnectionResetError):
    """A connection that had served before was closed without a byte in reply."""


class PacedReader(io.RawIOBase):
    """Reads a socket until a deadline, which only `extend` moves."""

    def __init__(self, raw: io.RawIOBase, seconds: float) -> None:
        self._raw = raw
        self._seconds = seconds
        self.has_read = False
        self.extend()

    def extend(self) -> None:
        self._deadline = time.monotonic() + self._seconds

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int | None:
        if time.monotonic() > self._deadline:
            raise Trickling
        size = self._raw.readinto(buffer)
        self.has_read |= bool(size)
        return size

    def close(self) -> None:
        self._raw.close()
        super().close()


class Watched(HTTPConnection):
    """Mixed into the class of a pool's connections."""

    reader: PacedReader | None = None
    _has_served = False

    def response_class(self, sock: socket.socket, *arguments: Any, **named: Any) -> http.client.HTTPResponse:  # type: ignore[override]
        """http.client makes each response through this, also a proxy's answer to CONNECT."""
        response = http.client.HTTPResponse(sock, *arguments, **named)
        self.reader = PacedReader(response.fp.detach(), sock.gettimeout() or float("inf"))
        response.fp = io.BufferedReader(self.reader)
        return response

    def connect(self) -> None:
        self._has_served = False
        super().connect()

    def getresponse(self) -> Any:
        try:
            response = super().getresponse()
        except ConnectionError as error:
            if self._has_served and not (self.reader and self.reader.has_read):
                raise StaleConnection from error
            raise
        self._has_served = True
        return response


@cache
def watched(base: type) -> type:
    """`base` is urllib3's class for plain, TLS or SOCKS connections."""
    return Watched if base is HTTPConnection else type(base.__name__, (Watched, base), {})
