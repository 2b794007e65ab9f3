"""What pytest says of the run as a whole, so that no report looks greener or more complete than the run was."""

from datetime import UTC, datetime

from msgspec import Struct, field

_VERDICTS = {0: "passed", 1: "failed", 2: "interrupted", 3: "crashed", 4: "could not start", 5: "no test ran"}


class OtherFailure(Struct, frozen=True):
    """A Python test that has failed, or a file that could not be collected."""

    name: str
    text: str


class RunFacts(Struct, kw_only=True):
    exit_status: int | None = None  # None until the run has ended
    time: str = field(default_factory=lambda: f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}")
    commit: str = ""
    paths: list[str] = []
    totals: dict[str, int] = {}  # as in pytest's last line
    incomplete: list[str] = []  # why some items have no verdict
    other_failures: list[OtherFailure] = []

    @property
    def verdict(self) -> str:
        if self.exit_status is None:
            return "did not finish"
        return _VERDICTS.get(self.exit_status, "failed")
