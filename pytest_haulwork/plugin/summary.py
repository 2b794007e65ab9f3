"""The end of a run: the summary's lines, annotations and the report."""

import os
from pathlib import Path

import pytest

from pytest_haulwork.reports.results import ItemResult
from pytest_haulwork.reports.terminal import annotations, summary_lines


def finish(session: pytest.Session, texts: list[str]) -> list[str]:
    """Write what the options ask for, and give the summary's lines."""
    results = [ItemResult.from_json(text) for text in texts]
    lines = list(summary_lines(results))
    if session.config.option.haulwork_report:
        lines.append(_write_report(session, results))
    if os.environ.get("GITHUB_ACTIONS") == "true":
        lines += annotations(results)
    return lines


def _write_report(session: pytest.Session, results: list[ItemResult]) -> str:
    from pytest_haulwork.reports.document import write_report

    options = session.config.option
    name = options.haulwork_report
    try:
        write_report(Path(options.haulwork_report_folder, os.path.expanduser(name)), results)
    except OSError as error:
        session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR
        return f"the report {name} could not be written: {error.strerror}"
    return f"report: {name}"
