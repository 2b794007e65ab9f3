"""The transport of offline runs: fakes answer, and nothing leaves the process."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pytest_haulwork import HaulworkError
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Position, SetupFault
from pytest_haulwork.core.textfiles import read_bytes
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.definitions.validation import check_document
from pytest_haulwork.definitions.yamlfile import Document
from pytest_haulwork.fakes.matching import Pattern, RequestView, Selector, relative_path
from pytest_haulwork.http.messages import Reply, Request, TransportError
from pytest_haulwork.rules.scenarios import reply_problem


class Fake:
    def __init__(self, listed: dict[str, Any], where: Position, folder: Path | None) -> None:
        self.pattern, self.where, self.folder = Pattern(listed), where, folder
        self.replies: list[dict[str, Any]] = listed["reply"] if isinstance(listed["reply"], list) else [listed["reply"]]


class FakeApi:
    """The `haulwork_api` fixture."""

    def __init__(self) -> None:
        self.requests: list[Request] = []
        self.env: dict[str, str] = {}
        self.fakes: list[Fake] = []
        self.turns: dict[Fake, int] = {}

    def add(self, **fake: Any) -> None:
        """Add a fake, with the keys that it has in haulwork.test.yaml. A scenario's own fakes are asked first."""
        __tracebackhide__ = True
        caller = sys._getframe(1)
        where = Position(caller.f_code.co_filename, caller.f_lineno)
        listed = jsontext.loads(jsontext.dumps(fake))
        findings = check_document(Document(listed, [], []), where.file, "fake").findings
        problems = [f"{finding.message}; {finding.remedy}".replace("the file", "the fake") for finding in findings]
        made = None if problems else Fake(listed, where, None)
        problems += filter(None, map(reply_problem, made.replies if made else []))
        if problems or made is None:
            raise HaulworkError(f"{where}: {'. '.join(problems)}")
        self.fakes.append(made)

    def fresh_copy(self) -> "FakeApi":
        copy = FakeApi()
        copy.env, copy.fakes = self.env, self.fakes
        return copy


class FakeTransport:
    is_real = False

    def __init__(self, api: FakeApi, task: Task) -> None:
        self._api = api
        self._task = task
        self._fakes: list[Fake] = []
        self._index: dict[tuple[Selector, ...], dict[tuple[Any, ...], list[int]]] = {}
        self.otherwise: Callable[[Request], Reply] | None = None
        self.remedy = ""

    def serve(self, own: list[Fake]) -> None:
        """A scenario's own fakes come before those that fixtures added."""
        self._fakes = [*own, *self._api.fakes]
        for number, fake in enumerate(self._fakes):
            conditions = fake.pattern.conditions
            self._index.setdefault(tuple(conditions), {}).setdefault(tuple(conditions.values()), []).append(number)

    def send(self, request: Request) -> Reply:
        self._api.requests.append(request)
        view = RequestView(request)
        fake = self._first_match(view)
        if fake is None:
            if self.otherwise:
                return self.otherwise(request)
            raise self._unmatched(view)
        turn = self._api.turns.get(fake, 0)
        self._api.turns[fake] = turn + 1
        return reply_from(fake.replies[min(turn, len(fake.replies) - 1)], fake.folder or self._task.folder, fake.where)

    def _where(self, request: Request) -> Position:
        senders = (fetch.request.where for fetch in self._task.fetches if fetch.number == request.action)
        return next(senders, self._task.where)

    def _first_match(self, view: RequestView) -> Fake | None:
        first = len(self._fakes)
        for selectors, by_values in self._index.items():
            candidates = by_values.get(tuple(view[selector] for selector in selectors), ())
            first = min(first, next((n for n in candidates if self._fakes[n].pattern.fits_templates(view)), first))
        return self._fakes[first] if first < len(self._fakes) else None

    def _unmatched(self, view: RequestView) -> SetupFault:
        from difflib import SequenceMatcher

        request = view.request
        path = relative_path(request) or request.url.partition("?")[0]

        def distance(fake: Fake) -> tuple[bool, int, bool, float]:
            differences = fake.pattern.differences(view)
            likeness = SequenceMatcher(None, path, fake.pattern.path or "").quick_ratio()
            return differences[0].startswith("path:"), len(differences), fake in self._api.turns, -likeness

        details = []
        if nearest := min(self._fakes, key=distance, default=None):
            details = [f"the nearest is {nearest.where}", *(f"  {line}" for line in nearest.pattern.differences(view))]
        remedy = self.remedy or f"{'correct that one, or ' if nearest else ''}add a fake with `path: {path}`"
        return SetupFault(self._where(request), f"no fake matches {request}", remedy, *details)


def reply_from(listed: dict[str, Any], folder: Path, where: Position) -> Reply:
    if error := listed.get("error"):
        raise fake_error(error)
    content_type = "application/json"
    if "json" in listed:
        body = jsontext.dumps(listed["json"])
    elif "file" in listed:
        body = read_bytes(folder / listed["file"], where)
    else:
        body, content_type = listed.get("text", "").encode(), "text/plain; charset=utf-8"
    headers = [
        (name, jsontext.as_text(item))
        for name, value in (listed.get("headers") or {}).items()
        for item in (value if isinstance(value, list) else [value])
    ]
    if body and not any(name.lower() == "content-type" for name, _ in headers):
        headers.append(("Content-Type", content_type))
    return Reply(int(listed.get("status", 200)), headers, body)


def fake_error(kind: str) -> TransportError:
    if kind == "timeout":
        return TransportError("a timeout: the API did not answer in time", "raise `timeout`", kind=kind)
    return TransportError("the connection was lost", "check the API")
