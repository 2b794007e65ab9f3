"""One message for all the tolerated params that have failed in the same way."""

from collections.abc import Iterable

from msgspec.structs import replace

from pytest_haulwork.core.findings import Finding, cause_of, counted, listing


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
