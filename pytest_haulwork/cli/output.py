"""How the commands print: results to standard output, and faults and remarks to standard error."""

import sys
from collections.abc import Iterable

from pytest_haulwork.core.findings import Finding, printable


def say(text: str) -> None:
    """Print a line at once, so that a log is in order and holds what was done before a kill."""
    print(printable(text), flush=True)


def remark(text: str) -> None:
    """Print a line to standard error, after the program's name."""
    print(f"haulwork: {printable(text)}", file=sys.stderr, flush=True)


def print_findings(findings: Iterable[Finding]) -> None:
    """Print each finding once, after its file and line."""
    for finding in dict.fromkeys(findings):
        level = "warning: " if finding.warning else ""
        print(f"{finding.where}: {level}{finding.text}", file=sys.stderr)
