"""The value of the fixture `haulwork_api`. Test files import it for its type, so its own imports wait."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NotRequired, TypedDict, Unpack

if TYPE_CHECKING:
    from pytest_haulwork.definitions.testfiles.testfile import Fake
    from pytest_haulwork.http.messages import Request


@dataclass(frozen=True)
class FakeRequest:
    """What a fake's function is asked. A value in `query` or `form` is text, or a list if its name is repeated."""

    method: str
    url: str
    path: str
    query: dict[str, Any]
    headers: Mapping[str, str]  # by name, in any case
    body: bytes | None
    json: Any
    form: dict[str, Any]


ReplyFunction = Callable[[FakeRequest], Mapping[str, Any]]


class FakeKeys(TypedDict):
    """The keys of a fake, as in haulwork.test.yaml."""

    reply: Mapping[str, Any] | Sequence[Mapping[str, Any]] | ReplyFunction
    path: NotRequired[str]
    api: NotRequired[str]
    method: NotRequired[str]
    query: NotRequired[Mapping[str, Any]]
    headers: NotRequired[Mapping[str, Any]]
    json: NotRequired[Any]
    form: NotRequired[Mapping[str, Any]]


class FakeApi:
    """A test's fakes and variables, and the requests that its tasks have sent."""

    def __init__(self) -> None:
        self.requests: list[Request] = []
        self.env: dict[str, str] = {}
        self.fakes: list[Fake] = []
        self.times_used: dict[Fake, int] = {}
        self.ever_used: set[Fake] = set()  # also by the scenarios that a run is given
        self.errors: list[Exception] = []  # raised by the test's own code while it answered

    def add(self, **fake: Unpack[FakeKeys]) -> None:
        """Add a fake. `reply` holds a reply's keys, a list of replies, or a function from the request to a reply."""
        __tracebackhide__ = True
        from pytest_haulwork.core.findings import Position
        from pytest_haulwork.http.fakes.matching import checked_fake

        caller = sys._getframe(1)
        self.fakes.append(checked_fake(fake, Position(caller.f_code.co_filename, caller.f_lineno)))

    def reset(self) -> None:
        """Forget all fakes and requests. `env` stays."""
        for kept in (self.requests, self.fakes, self.times_used, self.ever_used, self.errors):
            kept.clear()

    def fresh_copy(self) -> "FakeApi":
        """Return an API with the same fakes and variables, of which nothing has been asked yet."""
        copy = FakeApi()
        copy.env = self.env
        copy.fakes = self.fakes
        copy.ever_used = self.ever_used
        copy.errors = self.errors
        return copy
