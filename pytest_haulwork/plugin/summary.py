"""The end of a run: the summary's lines, annotations, GitHub's step summary and the report."""

import os
from pathlib import Path

import pytest

from pytest_haulwork.reports.results import ItemResult
from pytest_haulwork.reports.reviewing import review_lines, review_markdown
from pytest_haulwork.reports.terminal import annotations, summary_lines
from pytest_haulwork.upgrade.revisions.review import Review, merged


def finish(session: pytest.Session, result_texts: list[str], review_texts: list[str]) -> list[str]:
    """Write what the options and the CI ask for, and give the summary's lines."""
    results = [ItemResult.from_json(text) for text in result_texts]
    reviews = merged(review_texts)
    is_unchanged = session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED and any(one.left_out for one in reviews)
    if is_unchanged:
        session.exitstatus = pytest.ExitCode.OK
    elif not results:
        return []
    lines = list(summary_lines(results)) if results else []
    for review in reviews:
        lines += review_lines(review)
    if session.config.option.haulwork_report:
        lines.append(_write_report(session, results, reviews))
    if name := os.environ.get("GITHUB_STEP_SUMMARY"):
        lines += _add_to_step_summary(name, reviews)
    if os.environ.get("GITHUB_ACTIONS") == "true":
        lines += annotations(results)
    return lines


def _write_report(session: pytest.Session, results: list[ItemResult], reviews: list[Review]) -> str:
    from pytest_haulwork.reports.document import write_report

    options = session.config.option
    name = options.haulwork_report
    try:
        write_report(Path(options.haulwork_report_folder, os.path.expanduser(name)), results, reviews)
    except OSError as error:
        session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR
        return f"the report {name} could not be written: {error.strerror}"
    return f"report: {name}"


def _add_to_step_summary(name: str, reviews: list[Review]) -> list[str]:
    """Gives a line for the summary if that fails, as it does in a container that was given only the variable."""
    try:
        with open(name, "a", encoding="utf-8") as file:
            file.writelines(map(review_markdown, reviews))
    except OSError as error:
        return [f"GitHub's step summary could not be written: {error.strerror}"]
    return []
