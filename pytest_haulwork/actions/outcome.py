"""The outcome of an action or an item, from which all reports are made."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from pytest_haulwork.core.findings import Finding, cause_of, counted, listing, printable
from pytest_haulwork.core.masking import MASK, Secrets
from pytest_haulwork.core.sensitive import is_credential

Status = Literal["passed", "failed", "skipped", "xfailed"]

MAX_LOGGED_REQUESTS = 100
LAST_REQUESTS = 10


class LoggedRequest(Struct):
    """One request, as the report lists it."""

    method: str
    url: str
    status: str  # the number, `timeout` or `connection`
    milliseconds: int

    def __str__(self) -> str:
        return f"{self.method} {self.url} -> {self.status}"


class Outcome(Struct, omit_defaults=True):
    """The status, findings and counts of one action or item."""

    name: str
    status: Status = "passed"
    reason: str = ""  # why it was skipped or xfailed
    errors: list[Finding] = []
    warnings: list[Finding] = []
    tolerated: list[Finding] = []  # one for each failed param
    declared: list[Finding] = []  # the same, for those that the scenario expects
    notes: list[str] = []  # for the closing summary
    blocked_by: str = ""  # the earlier action that failed
    failed_dependencies: list[str] = []  # the tasks whose live rows it has lacked, and whose own items are to fail
    was_stopped: bool = False  # its errors have ended the work early
    needs_database: bool = False
    not_run: bool = False  # an action that only production can run
    lets_others_run: bool = False  # though it was skipped
    requests: int = 0
    log: list[LoggedRequest] = []  # the first requests, for the report
    last_requests: list[LoggedRequest] = []  # for a failure's section
    rows: int | None = None  # stored
    records: int | None = None  # read
    added: int | None = None  # rows, by a load
    changed: int | None = None
    deleted: int | None = None
    rows_origin: str = ""  # of the rows that the scenario has left: a value of `Origin`
    tested_on: str = ""  # what those rows show: a value of `TestedOn`
    sample: list[dict[str, Any]] = []

    @property
    def stops_others(self) -> bool:
        return self.status in ("failed", "skipped") and not self.lets_others_run

    @property
    def is_cut_short(self) -> bool:
        """Whether it warns that the API may have more records than were read."""
        return any(finding.code == "paging-cut-short" for finding in self.warnings)

    def add(self, *findings: Finding) -> "Outcome":
        """Add errors and warnings, and return the outcome. An error makes it fail."""
        for finding in findings:
            if finding.warning:
                self.warnings.append(finding)
            else:
                self.errors.append(finding)
        if self.errors:
            self.status = "failed"
        return self

    def skip(self, reason: str) -> "Outcome":
        self.status = "skipped"
        self.reason = reason
        return self

    def texts(self) -> Iterator[object]:
        """Yield every finding and text that may quote a value."""
        yield from (*self.errors, *self.warnings, *self.tolerated, *self.declared, self.reason, *self.notes)
        yield from (request.url for request in (*self.log, *self.last_requests))

    def mask(self, secrets: Secrets) -> "Outcome":
        """Mask the secrets in all its texts, in place, and return the outcome."""
        for findings in (self.errors, self.warnings, self.tolerated, self.declared):
            findings[:] = map(secrets.mask_finding, findings)
        self.reason = secrets.mask(self.reason)
        self.notes = list(map(secrets.mask, self.notes))
        for request in (*self.log, *self.last_requests):
            request.url = secrets.mask_foreign(request.url) if secrets.has_real_values else secrets.mask(request.url)
        for row in self.sample:
            for name, text in row.items():
                if text:
                    row[name] = MASK if is_credential(name, text) else secrets.mask(text)
        return self


def blocker_among(outcomes: Iterable[Outcome]) -> Outcome | None:
    """Return the first outcome that stops the steps after it."""
    return next((outcome for outcome in outcomes if outcome.stops_others), None)


def last_requests(outcomes: Iterable[Outcome]) -> list[LoggedRequest]:
    return [request for outcome in outcomes for request in outcome.last_requests][-LAST_REQUESTS:]


def requests_section(outcomes: Collection[Outcome]) -> str:
    """Return the text that shows the last requests of these steps below a failure."""
    last = last_requests(outcomes)
    sent = sum(outcome.requests for outcome in outcomes)
    heading = [f"the last {len(last)} of {sent:,} requests:"] if sent > len(last) > 0 else []
    return "\n".join([*heading, *(printable(str(request)) for request in last)])


def one_for_each_cause(tolerated: Iterable[Finding]) -> list[Finding]:
    """Return the first of the tolerated failures of each cause, with a line that names the other params."""
    by_cause: dict[str, list[Finding]] = {}
    for finding in tolerated:
        by_cause.setdefault(cause_of(finding), []).append(finding)
    findings = []
    for first, *others in by_cause.values():
        line = f"{counted(len(others), 'more param')} failed in the same way: {listing(one.params for one in others)}"
        findings.append(replace(first, details=(*first.details, line)) if others else first)
    return findings
