"""What `haulwork run` and `haulwork deploy` both say."""

import sys
from collections.abc import Iterable

from pytest_haulwork.actions.outcome import Outcome
from pytest_haulwork.core.findings import Finding, printable
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.scenarios.definition import check_definition
from pytest_haulwork.scenarios.session import Session


def say(text: str) -> None:
    """At once, so that a log is in order and holds what was done before a kill."""
    print(printable(text), flush=True)


def remark(text: str) -> None:
    print(f"haulwork: {printable(text)}", file=sys.stderr, flush=True)


def print_findings(findings: Iterable[Finding]) -> None:
    for finding in dict.fromkeys(findings):
        level = "warning: " if finding.warning else ""
        print(f"{finding.where}: {level}{finding.text}", file=sys.stderr)


def findings_in(outcomes: Iterable[Outcome]) -> list[Finding]:
    findings: list[Finding] = []
    for outcome in outcomes:
        findings += [*outcome.warnings, *outcome.tolerated, *outcome.errors]
    return findings


def pass_the_gate(session: Session, tasks: list[TaskFiles], with_warnings: bool) -> dict[str, Outcome] | None:
    """Each task's `definition` outcome, or None where one has an error."""
    gates = {files.task.id: check_definition(session, files) for files in tasks}
    if with_warnings:
        print_findings(findings_in(gates.values()))
    else:
        print_findings(finding for gate in gates.values() for finding in gate.errors)
    if any(gate.errors for gate in gates.values()):
        remark("nothing was run, because a definition has faults")
        return None
    return gates
