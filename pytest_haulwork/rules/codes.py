"""Every rule's code and level, making its findings, and switching it off. docs/reference/rules.md lists the rules."""

import re
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum, auto

from msgspec.structs import replace

from pytest_haulwork.core import sqltext
from pytest_haulwork.core.findings import Fault, Finding, Position, suggest
from pytest_haulwork.core.textfiles import read_text
from pytest_haulwork.definitions.analysis.suppliers import other_loaders
from pytest_haulwork.definitions.project import TaskFiles

# Phrases that several findings about dapu share.
OR_SWITCH = "or set `runner: haulwork` in route.yaml and load with `haulwork run`"
LOADS_NOTHING = "load no row and report success"
# A task that is registered without its actions is queued all the same, and the worker gives up at it.
STOPS_WORKER = "fail to register the task's actions and stop its worker"

_COMMENT = r"(?:--|/\*)\s*haulwork:\s*ignore\b:?([^*\n]*)"


class Level(Enum):
    """How serious a rule's findings are."""

    FATAL = auto()  # an error with which the task cannot run safely, even where the rule is switched off
    ERROR = auto()
    WARNING = auto()


LEVELS = {
    "bad-jmespath": Level.FATAL,
    "bad-scenario": Level.FATAL,
    "bad-schema": Level.FATAL,
    "bad-template": Level.FATAL,
    "bad-type": Level.FATAL,
    "column-source": Level.FATAL,
    "duplicate-column": Level.FATAL,
    "missing-key": Level.FATAL,
    "pkcol-not-in-cols": Level.FATAL,
    "pointer-escapes": Level.FATAL,
    "raw-from-data": Level.FATAL,
    "wrong-type": Level.FATAL,
    "wrong-value": Level.FATAL,
    "yaml": Level.FATAL,
    "bad-pagination": Level.ERROR,
    "bad-url": Level.ERROR,
    "bad-window": Level.ERROR,
    "broken-link": Level.ERROR,
    "data-loss": Level.ERROR,
    "dependency-cycle": Level.ERROR,
    "deployed-version": Level.ERROR,
    "duplicate-key": Level.ERROR,
    "duplicate-version": Level.ERROR,
    "empty-record": Level.ERROR,
    "error-reply": Level.ERROR,
    "export-query": Level.ERROR,
    "field-drift": Level.ERROR,
    "fuzz-collision": Level.ERROR,
    "fuzz-contract": Level.ERROR,
    "fuzz-value": Level.ERROR,
    "index-mismatch": Level.ERROR,
    "key-collision": Level.ERROR,
    "key-mismatch": Level.ERROR,
    "lossy-value": Level.ERROR,
    "missing-file": Level.ERROR,
    "missing-origin": Level.ERROR,
    "missing-param": Level.ERROR,
    "nested-form": Level.ERROR,
    "no-params": Level.ERROR,
    "not-running": Level.ERROR,
    "null-key": Level.ERROR,
    "paging-cut-short": Level.ERROR,
    "registry-differs": Level.ERROR,
    "source-differs": Level.ERROR,
    "sql-placeholder": Level.ERROR,
    "table-differs": Level.ERROR,
    "task-folder": Level.ERROR,
    "unknown-action": Level.ERROR,
    "unknown-alias": Level.ERROR,
    "unknown-auth": Level.ERROR,
    "unknown-dependency": Level.ERROR,
    "unknown-key": Level.ERROR,
    "unknown-rule": Level.ERROR,
    "unknown-status": Level.ERROR,
    "upgrade-differs": Level.ERROR,
    "window-missing": Level.ERROR,
    "yaml-surprise": Level.ERROR,
    "deprecated": Level.WARNING,
    "emptied-table": Level.WARNING,
    "dropped-dependent": Level.WARNING,
    "fake-differs": Level.WARNING,
    "history-gap": Level.WARNING,
    "literal-secret": Level.WARNING,
    "missing-dependency": Level.WARNING,
    "needs-backfill": Level.WARNING,
    "no-route": Level.WARNING,
    "null-drift": Level.WARNING,
    "old-recording": Level.WARNING,
    "older-version": Level.WARNING,
    "other-server": Level.WARNING,
    "other-time-zone": Level.WARNING,
    "path-not-in-schema": Level.WARNING,
    "production-differs": Level.WARNING,
    "reply-mismatch": Level.WARNING,
    "request-mismatch": Level.WARNING,
    "token-rotated": Level.WARNING,
    "unbounded-field": Level.WARNING,
    "unchecked": Level.WARNING,
    "unknown-operation": Level.WARNING,
    "unknown-role": Level.WARNING,
    "unknown-type": Level.WARNING,
    "unnumbered-version": Level.WARNING,
    "unused-fake": Level.WARNING,
    "unused-key": Level.WARNING,
    "value-drift": Level.WARNING,
    "whole-record": Level.WARNING,
    "dapu-all-pkcols": Level.ERROR,
    "dapu-array-type": Level.ERROR,
    "dapu-bom": Level.ERROR,
    "dapu-changes": Level.ERROR,
    "dapu-charset": Level.ERROR,
    "dapu-constraint": Level.ERROR,
    "dapu-date": Level.ERROR,
    "dapu-differs": Level.ERROR,
    "dapu-empty-key": Level.ERROR,
    "dapu-excel": Level.ERROR,
    "dapu-export": Level.ERROR,
    "dapu-header-type": Level.ERROR,
    "dapu-index-dir": Level.ERROR,
    "dapu-interval": Level.ERROR,
    "dapu-json-body": Level.ERROR,
    "dapu-number-text": Level.ERROR,
    "dapu-param-type": Level.ERROR,
    "dapu-percent-escape": Level.ERROR,
    "dapu-repeat-sql": Level.ERROR,
    "dapu-rounding": Level.ERROR,
    "dapu-row-order": Level.ERROR,
    "dapu-shadow": Level.ERROR,
    "dapu-sql-name": Level.ERROR,
    "dapu-too-large": Level.ERROR,
    "dapu-unsupported": Level.ERROR,
    "dapu-value-type": Level.ERROR,
    "dapu-version-order": Level.ERROR,
    "dapu-versions": Level.ERROR,
    "dapu-alias-retry": Level.WARNING,
    "dapu-boolean": Level.WARNING,
    "dapu-deploy-order": Level.WARNING,
    "dapu-may-differ": Level.WARNING,
    "dapu-never-runs": Level.WARNING,
    "dapu-session": Level.WARNING,
    "dapu-unencoded": Level.WARNING,
    "dapu-upgrade": Level.WARNING,
}


def rule(code: str, where: Position, message: str, remedy: str, *details: str) -> Finding:
    """Return a finding with a rule's code and level."""
    return Finding(where, message, remedy, details, code, warning=LEVELS[code] is Level.WARNING)


def with_level(finding: Finding) -> Finding:
    """Give its rule's level to a finding from a layer below the rules, which knows only the code."""
    return replace(finding, warning=LEVELS[finding.code] is Level.WARNING)


def is_fatal(finding: Finding) -> bool:
    """Return whether a finding keeps the task from running, even where its rule is switched off."""
    return LEVELS.get(finding.code) is Level.FATAL


def applies_to(runner: str, code: str) -> bool:
    """Return whether a rule applies under a runner. The rules about dapu apply only where dapu runs the route."""
    return runner == "dapu" or not code.startswith("dapu-")


def unsupported(where: Position, what: str, instead: str, remedy: str = "remove it") -> Finding:
    """Return the finding for a key or a use that needs `runner: haulwork`. `instead` is what dapu would do."""
    return rule("dapu-unsupported", where, f"dapu does not know {what}: it would {instead}", f"{remedy}, {OR_SWITCH}")


def with_own_runner(runner: str, remedy: str) -> str:
    """Return a remedy that names a key which dapu lacks. Under dapu, it starts with the change of runner."""
    return f"set `runner: haulwork` and {remedy}" if runner == "dapu" else remedy


def is_ignored(files: TaskFiles, finding: Finding) -> bool:
    """Return whether the finding's rule is switched off for the task, or for the file that it lies in."""
    if not finding.code:
        return False
    if finding.code in files.ignored:
        return True
    if _lies_in_sql(finding):
        with suppress(Fault):
            return any(code == finding.code for code, _ in _codes_in(read_text(finding.where.file)))
    owners = (other for other in other_loaders(files) if other.task.source.file == finding.where.file)
    return any(finding.code in owner.ignored for owner in owners)


def with_ignore_hint(finding: Finding, condition: str) -> Finding:
    """Add to a finding's remedy how to ignore it. `condition` says when to, as in `if that is meant`."""
    if _lies_in_sql(finding):
        way_out = f"add the line `-- haulwork: ignore {finding.code}` to this file"
    else:
        way_out = f"add `ignore: [{finding.code}]` to the task's test file"
    return replace(finding, remedy=f"{finding.remedy}; or, {condition}, {way_out}")


def check_comments(file: str, text: str) -> Iterator[Finding]:
    """Yield `unknown-rule` for each `haulwork: ignore` comment that names no rule, and so switches nothing off."""
    for code, offset in _codes_in(text):
        if code not in LEVELS:
            where = Position(file, text.count("\n", 0, offset) + 1)
            message = f"there is no rule `{code}`" if code else "this comment names no rule to ignore"
            yield rule("unknown-rule", where, message, suggest(code, LEVELS, "write `-- haulwork: ignore CODE`"))


def _lies_in_sql(finding: Finding) -> bool:
    return not finding.where.file.endswith((".yaml", ".yml", ".json"))


def _codes_in(text: str) -> Iterator[tuple[str, int]]:
    """Yield each code that a comment names, with the comment's offset."""
    if "haulwork:" not in text:
        return
    for token in sqltext.tokens(text):
        match = re.match(_COMMENT, token.text) if token.kind == "comment" else None
        if match is None:
            continue
        first, *others = re.findall(r"[^\s,]+", match[1]) or [""]
        yield first.rstrip(".:;"), token.offset
        for word in others:
            if word not in LEVELS and not re.fullmatch(r"[a-z]+(-[a-z]+)+", word):  # a reason may follow the codes
                break
            yield word, token.offset
