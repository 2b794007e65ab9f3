"""Schema files and OpenAPI documents, each parsed once a run."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urljoin

from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Fault, Position, short_path, suggest
from pytest_haulwork.core.masking import excerpt
from pytest_haulwork.core.textfiles import read_json
from pytest_haulwork.definitions.yamlfile import load_yaml, parse_yaml
from pytest_haulwork.http.messages import Request, Transport, TransportError


class Unchecked(Exception):
    """A check cannot be made, though nobody's file is wrong. The text says why."""


def is_url(location: str) -> bool:
    return location.startswith(("http://", "https://"))


def beside(location: str, reference: str) -> str:
    if is_url(location) or is_url(reference):
        return urljoin(location, reference)
    return os.path.normpath(os.path.join(os.path.dirname(location), unquote(reference)))


class Documents:
    def __init__(self, network: Callable[[], Transport] | None) -> None:
        self.network = network  # None offline
        self._loaded: dict[str, Any] = {}

    def load(self, location: str, named_at: Position) -> Any:
        if location not in self._loaded:
            try:
                self._loaded[location] = self._fetch(location) if is_url(location) else _read(location, named_at)
            except Unchecked as reason:
                self._loaded[location] = reason
        if isinstance(document := self._loaded[location], Unchecked):
            raise document.with_traceback(None)
        return document

    def _fetch(self, url: str) -> Any:
        if self.network is None:
            raise Unchecked(f"{url} is fetched only when live")
        try:
            for _ in range(5):
                reply = self.network().send(Request("GET", url, {}))
                if reply.ok or not (location := reply.header("location")):
                    break
                url = urljoin(url, location)
            if not reply.ok:
                raise Unchecked(f"GET {url} got {reply.status}")
            return reply.json if reply.utf8.lstrip().startswith(b"{") else parse_yaml(reply.utf8.decode(), url).value
        except (TransportError, jsontext.NotJson, Fault) as error:
            raise Unchecked(f"{url} could not be read: {excerpt(str(error).splitlines()[0])}") from None


def _read(path: str, named_at: Position) -> Any:
    if not os.path.isfile(path):
        siblings = os.listdir(folder) if os.path.isdir(folder := os.path.dirname(path)) else []
        remedy = suggest(os.path.basename(path), siblings, "name it relative to the file that refers to it")
        raise Fault(named_at, f"there is no file {short_path(path)}", remedy)
    return (
        read_json(path, named_at) if Path(path).suffix.lower() == ".json" else load_yaml(path, named_at=named_at).value
    )
