"""Every rule's code and level. docs/rules.md has a row for each."""

from enum import Enum, auto

from pytest_haulwork.core.findings import Finding, Position


class Level(Enum):
    FATAL = auto()  # an error with which the task cannot run safely, even where the rule is switched off
    ERROR = auto()
    WARNING = auto()


LEVELS = {
    "yaml": Level.FATAL,
    "missing-key": Level.FATAL,
    "wrong-type": Level.FATAL,
    "wrong-value": Level.FATAL,
    "bad-template": Level.FATAL,
    "bad-jmespath": Level.FATAL,
    "duplicate-column": Level.FATAL,
    "column-source": Level.FATAL,
    "bad-type": Level.FATAL,
    "raw-from-data": Level.FATAL,
    "pkcol-not-in-cols": Level.FATAL,
    "pointer-escapes": Level.FATAL,
    "bad-scenario": Level.FATAL,
    "bad-schema": Level.FATAL,
    "duplicate-key": Level.ERROR,
    "unknown-key": Level.ERROR,
    "task-folder": Level.ERROR,
    "unknown-action": Level.ERROR,
    "unknown-alias": Level.ERROR,
    "unknown-auth": Level.ERROR,
    "unknown-dependency": Level.ERROR,
    "unknown-rule": Level.ERROR,
    "dependency-cycle": Level.ERROR,
    "bad-url": Level.ERROR,
    "missing-param": Level.ERROR,
    "bad-pagination": Level.ERROR,
    "nested-form": Level.ERROR,
    "no-params": Level.ERROR,
    "missing-file": Level.ERROR,
    "sql-placeholder": Level.ERROR,
    "missing-origin": Level.ERROR,
    "index-mismatch": Level.ERROR,
    "duplicate-version": Level.ERROR,
    "deployed-version": Level.ERROR,
    "error-reply": Level.ERROR,
    "key-mismatch": Level.ERROR,
    "key-collision": Level.ERROR,
    "null-key": Level.ERROR,
    "lossy-value": Level.ERROR,
    "yaml-surprise": Level.WARNING,
    "unknown-status": Level.WARNING,
    "literal-secret": Level.WARNING,
    "no-route": Level.WARNING,
    "unused-key": Level.WARNING,
    "unknown-type": Level.WARNING,
    "unnumbered-version": Level.WARNING,
    "unknown-operation": Level.WARNING,
    "path-not-in-schema": Level.WARNING,
    "unchecked": Level.WARNING,
    "reply-mismatch": Level.WARNING,
    "unused-fake": Level.WARNING,
    "whole-record": Level.WARNING,
    "paging-cut-short": Level.WARNING,
    "unbounded-field": Level.WARNING,
    "unknown-role": Level.WARNING,
    "missing-dependency": Level.WARNING,
    "emptied-table": Level.WARNING,
    "request-mismatch": Level.WARNING,
    "dapu-unsupported": Level.ERROR,
    "dapu-all-pkcols": Level.ERROR,
    "dapu-json-body": Level.ERROR,
    "dapu-date": Level.ERROR,
    "dapu-percent-escape": Level.ERROR,
    "dapu-array-type": Level.ERROR,
    "dapu-version-order": Level.ERROR,
    "dapu-header-type": Level.ERROR,
    "dapu-sql-name": Level.ERROR,
    "dapu-repeat-sql": Level.ERROR,
    "dapu-constraint": Level.ERROR,
    "dapu-number-text": Level.ERROR,
    "dapu-value-type": Level.ERROR,
    "dapu-empty-key": Level.ERROR,
    "dapu-bom": Level.ERROR,
    "dapu-interval": Level.ERROR,
    "dapu-alias-retry": Level.WARNING,
    "dapu-index-dir": Level.WARNING,
    "dapu-upgrade": Level.WARNING,
    "dapu-unencoded": Level.WARNING,
    "dapu-boolean": Level.WARNING,
    "dapu-rounding": Level.WARNING,
    "dapu-charset": Level.WARNING,
    "dapu-param-type": Level.WARNING,
    "dapu-differs": Level.WARNING,
    "dapu-never-runs": Level.WARNING,
    "dapu-deploy-order": Level.WARNING,
}


def rule(code: str, where: Position, message: str, remedy: str, *details: str) -> Finding:
    return Finding(where, message, remedy, details, code, warning=LEVELS[code] is Level.WARNING)


def is_fatal(finding: Finding) -> bool:
    return LEVELS.get(finding.code) is Level.FATAL
