"""The model of haulwork.test.yaml and haulwork.recorded.yaml: scenarios and their fakes."""

import re
import zlib
from collections.abc import Callable
from copy import copy
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from msgspec import UNSET, Struct

from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Position
from pytest_haulwork.definitions.actions import sql_files
from pytest_haulwork.definitions.keys import TEST
from pytest_haulwork.definitions.testfiles.contract import Contract
from pytest_haulwork.definitions.window import Window, parse_utc
from pytest_haulwork.definitions.yamlfile import Map, empty_map

if TYPE_CHECKING:
    from pytest_haulwork.core.hiding import Keys

Params = dict[str, Any]
Values = dict[str, tuple[str, ...]]  # none for a name that must be absent
ScenarioKind = Literal["written", "recorded", "synthetic", "live", "fed"]  # `fed` repeats a live run's loads

_LIVE_KEYS = TEST["properties"]["live"]["properties"].keys()


def params_key(params: Params) -> Any:
    """Return a key that compares params as text, since definitions and test files read some scalars differently."""
    return frozenset((name, jsontext.as_text(value)) for name, value in params.items())


class Given(Struct, frozen=True):
    """An item of `given`."""

    task_id: str
    scenario: str | None  # None for the task's usual rows
    where: Position

    @classmethod
    def parse(cls, text: str, where: Position) -> "Given":
        task_id, separator, scenario = text.partition("::")
        return cls(task_id.strip().lower(), scenario if separator else None, where)


class ExpectedError(Struct, frozen=True):
    """A scenario's `expect.error`: the number of the action that must fail, and what its error must match."""

    action: int
    match: str
    source: Map


class Expected:
    """A scenario's `expect`. What it does not state is None."""

    def __init__(self, source: Map, folder: Path) -> None:
        self.source = source
        self.rows = _rows_or_file(source.get("rows"), folder)
        self.row_count: int | None = source.get("row_count")
        self.requests: int | None = source.get("requests")
        self.failed_params: list[Params] | None = source.get("failed_params")
        error = source.child("error")
        match = str(error.get("match", ""))
        self.error = ExpectedError(int(error["action"]), match, error) if "action" in error else None


def _rows_or_file(rows: list[dict[str, Any]] | str | None, folder: Path) -> list[dict[str, Any]] | Path | None:
    return folder / rows if isinstance(rows, str) else rows


class QueriedParams(Struct, frozen=True):
    """The params that a `repeat_sql` found when a recording was made."""

    params: list[Params]
    digest: str | None  # of the query


class PlacedFile(Struct, frozen=True):
    """An entry of `files`."""

    name: str
    content: Path
    where: Position


class Mark(Struct, frozen=True):
    """One of pytest's marks. Only `xfail` and `skip` use their reason."""

    name: str
    reason: str
    where: Position


def marks_of(scenario: Map) -> dict[str, Mark]:
    """Return a scenario's marks by their names."""
    marks: dict[str, Mark] = {}
    for item, where in scenario.entries("marks"):
        reasons = {item: f"the scenario is marked `{item}`"} if isinstance(item, str) else item
        marks |= {name: Mark(name, reason, where) for name, reason in reasons.items() if not name.startswith("x-")}
    return marks


def is_meant_to_pass(scenario: Map) -> bool:
    return marks_of(scenario).keys().isdisjoint(("xfail", "skip"))


def checksum_of_replies(scenario: Map) -> str:
    """Return the value of `made_up` for the replies of a scenario's fakes. Their layout in the file does not count."""
    replies = [fake.get("reply") for fake, _ in scenario.entries("fakes") if isinstance(fake, Map)]
    return f"crc-{zlib.crc32(jsontext.one_line(replies).encode(errors='replace')):08x}"


class Scenario:
    """One run of a task in a test: written by the user, recorded, synthetic or live."""

    def __init__(self, name: str, source: Map, folder: Path, kind: ScenarioKind = "written") -> None:
        self.name = name
        self.source = source
        self.folder = folder
        self.kind = kind

        self.given = tuple(Given.parse(text, where) for text, where in source.entries("given"))
        self.setup = sql_files(source, "setup", folder)
        self.source_files = sql_files(source, "source", folder)  # they run on an export's source database
        self.source_rows = _rows_or_file(source.get("source_rows"), folder)  # they stand for an export's result
        placed = source.child("files")
        self.files = [PlacedFile(file, folder / content, placed.at(file)) for file, content in placed.items()]
        self.env = {variable: jsontext.as_text(value) for variable, value in source.child("env").items()}
        self.expected = Expected(source.child("expect"), folder)
        self.failing_action = self.expected.error.action if self.expected.error else None

    @cached_property
    def has_made_up_replies(self) -> bool:
        """Whether its replies are made up: it is `synthetic`, or `haulwork init` wrote them and nobody edited them."""
        if "made_up" in self.source:
            return str(self.source["made_up"]) == checksum_of_replies(self.source)
        return self.kind == "synthetic"

    @property
    def now(self) -> datetime | None:
        """The time that the task's SQL sees, in UTC, or None for the real clock. Raises ValueError."""
        return parse_utc(self.source["now"]) if "now" in self.source else self.recorded_at

    @property
    def recorded_at(self) -> datetime | None:
        """When a recording was made, or None before format 4. Raises ValueError."""
        return parse_utc(self.source["recorded_at"]) if "recorded_at" in self.source else None

    @property
    def window(self) -> Window:
        """The window that the scenario runs for. Raises ValueError."""
        return Window.of_scenario(self.source.child("window"), self.now)

    @property
    def limit(self) -> int:
        """How many repeats and pages a recording has sampled; 0 for all."""
        return int(self.source.get("limit", 0))

    @property
    def redacted(self) -> list["Keys"]:
        """The fields that a recording has replaced although `live.redact` does not list them."""
        return [(name,) for name, _ in self.source.entries("redacted")]

    @property
    def sparse(self) -> list[str]:
        """The fields that only some records had in the recording that this one has replaced."""
        return [name for name, _ in self.source.entries("sparse")]

    @property
    def queried(self) -> dict[int, QueriedParams]:
        """What each `repeat_sql` found in a recording, by the number of its action among the restapi ones."""
        listed = (query for query, _ in self.source.entries("queried"))
        return {int(query["restapi"]): QueriedParams(query["params"], query.get("sql")) for query in listed}


class Tests:
    """The model of a task's test file, together with its recording."""

    def __init__(self, source: Map, folder: Path, recording: Map | None) -> None:
        self.source = source
        self.recording = recording
        self.contract = Contract(source.child("contract"), folder)

        named = source.child("scenarios")
        self.written = [Scenario(name, named.child(name), folder) for name in named]
        self.recorded = None if recording is None else Scenario("recorded", recording, folder, "recorded")
        self.synthetic = Scenario("synthetic", empty_map(source.at()), folder, "synthetic")
        stated = [*self.written, self.recorded] if self.recorded else self.written
        self.offline = stated or [self.synthetic]  # the scenarios of a plain run

        live = copy(source.child("live"))
        for key in live.keys() - _LIVE_KEYS:  # the gate reports it as unknown, and has not checked its value
            del live[key]
        self.live = Scenario("live", live, folder, "live")
        # It loads the live run's saved replies again, for a task that depends on this one.
        self.fed = Scenario("live", live, folder, "fed")
        self.stays_offline = bool(live.get("skip"))
        self.live_methods = {"GET", *(method.upper() for method, _ in live.entries("allow"))}
        self.redacted = _fields(live, "redact")
        self.kept = _fields(live, "keep")

    @property
    def usual(self) -> Scenario:
        """The scenario that gives the task's usual rows."""
        whole = [scenario for scenario in self.offline if not scenario.failing_action] or [self.synthetic]
        return next((scenario for scenario in whole if is_meant_to_pass(scenario.source)), whole[0])


def _fields(live: Map, key: str) -> dict["Keys", Position]:
    return {tuple(re.sub(r'\[\*?\]|"', "", path).strip(".").split(".")): where for path, where in live.entries(key)}


class FakeReply(Struct, frozen=True):
    """One reply of a fake. At most one of `json`, `file`, `text` and `error` is given."""

    status: int
    headers: list[tuple[str, str]]
    json: Any  # UNSET where it is not given, because null is a body too
    file: str | None
    text: str
    error: str | None


class Fake(Struct, frozen=True, eq=False, kw_only=True):
    """The conditions that a request must meet, and the replies to give in turn. Fakes compare by identity."""

    where: Position
    folder: Path | None  # of its reply files; None for the task's
    path: str | None
    api: str | None
    method: str | None
    query: Values
    form: Values
    headers: dict[str, str | None]
    json: Any  # UNSET where it is not given
    replies: list[FakeReply]
    restapi: int | None  # in a recording: which restapi action asked, from 1
    base: str | None  # in a recording: the alias's URL. Such a fake takes no request with a part that it does not name.
    body: str | None  # one that is neither JSON nor a form
    hidden: tuple[str, ...]  # the parts that the request must have, with any value
    function: Callable[..., Any] | None = None  # of a fake from Python: it answers in place of `replies`


def read_fakes(scenario: Scenario) -> list[Fake]:
    return [read_fake(listed, where, scenario.folder) for listed, where in scenario.source.entries("fakes")]


def read_fake(listed: dict[str, Any], where: Position, folder: Path | None) -> Fake:
    """Return the model of one checked item of `fakes`."""
    headers = _values(listed.get("headers"))
    return Fake(
        where=where,
        folder=folder,
        path=listed.get("path"),
        api=listed.get("api"),
        method=listed["method"].upper() if "method" in listed else None,
        query=_values(listed.get("query")),
        form=_values(listed.get("form")),
        headers={name: next(iter(texts), None) for name, texts in headers.items()},
        json=listed.get("json", UNSET),
        replies=[_reply(reply) for reply in listed_replies(listed)],
        restapi=listed.get("restapi"),
        base=listed.get("base"),
        body=listed.get("body"),
        hidden=tuple(listed.get("hidden", ())),
    )


def listed_replies(listed: dict[str, Any]) -> list[dict[str, Any]]:
    """Return a fake's `reply` as a list, whether it is written as one reply or as several."""
    return _as_list(listed["reply"])


def _reply(listed: dict[str, Any]) -> FakeReply:
    headers = _values(listed.get("headers"))
    return FakeReply(
        status=int(listed.get("status", 200)),
        headers=[(name, text) for name, texts in headers.items() for text in texts],
        json=listed.get("json", UNSET),
        file=listed.get("file"),
        text=listed.get("text", ""),
        error=listed.get("error"),
    )


def _values(listed: dict[str, Any] | None) -> Values:
    values = {}
    for name, value in (listed or {}).items():
        values[name] = tuple(jsontext.as_text(item) for item in _as_list(value) if item is not None)
    return values


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
