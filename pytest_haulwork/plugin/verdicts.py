"""Deciding an item's verdict from its outcome, the run's options, and the faults that were reported already."""

import warnings
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from pytest_haulwork import HaulworkWarning
from pytest_haulwork.actions.outcome import Outcome, one_for_each_cause
from pytest_haulwork.core.findings import Finding, Position


class Reporter(Struct, frozen=True):
    """An item, as far as it matters for saying who reports a fault."""

    label: str
    folder: Path
    where: Position
    may_xfail: bool = False  # its failure may not count, so it reports no fault for others


class VerdictPolicy:
    """Applies --haulwork-strict and -W error, and lets only the first item with a structural fault fail."""

    def __init__(self, *, is_strict: bool, requires_database: bool) -> None:
        self._is_strict = is_strict
        self._requires_database = requires_database
        self._reported: dict[tuple[Position, str], Reporter] = {}

    def errors_in_test(self, outcome: Outcome) -> list[Finding]:
        """Return the findings that fail a Python test. Such a test judges tolerated params itself."""
        return [*outcome.errors, *(finding for finding in outcome.warnings if self._is_strict or _is_raised(finding))]

    def errors_in_item(self, outcome: Outcome) -> list[Finding]:
        """Return the findings that fail a task's item."""
        return [*self.errors_in_test(outcome), *(one_for_each_cause(outcome.tolerated) if self._is_strict else ())]

    def judge(self, outcome: Outcome, item: Reporter) -> Outcome:
        """Return the outcome with the status that the item gets."""
        errors = self.errors_in_item(outcome)
        if outcome.needs_database and self._requires_database:
            errors.append(Finding(item.where, outcome.reason))
        if not errors:
            return outcome
        if item.may_xfail:
            return replace(outcome, status="failed", errors=errors)
        if first := self._first_reporter(outcome, errors, item):
            reason = f"the same fault fails {first.label}: {errors[-1].where}"
            return replace(outcome, status="skipped", reason=reason, errors=errors, blocked_by=first.label)
        for finding in errors:
            self._reported.setdefault((finding.where, finding.message), item)
        return replace(outcome, status="failed", errors=errors)

    def judge_skipped_result(self, outcome: Outcome, item: Reporter) -> Outcome:
        """Fail a `result` that was skipped though nothing has failed, if the run is strict."""
        if not self._is_strict or outcome.needs_database:
            return outcome
        message = f"the result could not be judged: {outcome.reason}"
        remedy = "supply what the skipped action needs, or remove `expect` and the contract's checks"
        return Outcome(outcome.name).add(Finding(item.where, message, remedy))

    def _first_reporter(self, outcome: Outcome, errors: list[Finding], item: Reporter) -> Reporter | None:
        """Return the item that has already failed with the same errors, if any.

        One fault is one failure, however many scenarios have it. The task whose file holds it always reports it.
        """
        causes = [finding for finding in errors if finding.structural] if outcome.errors else errors
        if not causes or not all(finding.structural for finding in causes):
            return None
        first = None
        for finding in causes:
            first = self._reported.get((finding.where, finding.message))
            if first is None or first == item:
                return None
            if first.folder != item.folder and Path(finding.where.file).is_relative_to(item.folder):
                self._reported[finding.where, finding.message] = item
                return None
        return first


def _is_raised(finding: Finding) -> bool:
    """Whether the warning filters, such as -W error, make an error of a warning."""
    try:
        with warnings.catch_warnings(record=True):
            warnings.warn_explicit(finding.text, HaulworkWarning, finding.where.file, finding.where.line)
    except HaulworkWarning:
        return True
    return False
