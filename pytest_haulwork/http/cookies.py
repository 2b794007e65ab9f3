"""The standard library's cookie jar, fitted to our requests and replies."""

import urllib.request
from email.message import Message
from http.cookiejar import CookieJar
from types import SimpleNamespace

from pytest_haulwork.http.messages import Reply, Request


class Cookies:
    def __init__(self) -> None:
        self._jar = CookieJar()

    def keep(self, request: Request, reply: Reply) -> None:
        headers = Message()
        for name, value in reply.headers:
            if name == "set-cookie":
                headers[name] = value
        response = SimpleNamespace(info=lambda: headers)
        self._jar.extract_cookies(response, urllib.request.Request(request.url))  # type: ignore[arg-type]

    def header_for(self, request: Request) -> str | None:
        plain = urllib.request.Request(request.url)
        self._jar.add_cookie_header(plain)
        return plain.get_header("Cookie")
