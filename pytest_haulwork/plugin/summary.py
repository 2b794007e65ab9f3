"""The end of a run: the summary's lines, annotations and the report."""

import os

import pytest

from pytest_haulwork.plugin import setting
from pytest_haulwork.reports.results import ItemResult
from pytest_haulwork.reports.terminal import annotations, summary_lines


def finish(session: pytest.Session, texts: list[str]) -> list[str]:
    config, results = session.config, list(map(ItemResult.from_json, texts))
    lines = list(summary_lines(results))
    if name := setting(config, "report"):
        from pytest_haulwork.reports.document import write_report

        folder = config.invocation_params.dir if config.getoption("haulwork_report") else config.rootpath
        try:
            write_report(folder / os.path.expanduser(name), results)
            lines.append(f"report: {name}")
        except OSError as error:
            lines.append(f"the report {name} could not be written: {error.strerror}")
            session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR
    if os.environ.get("GITHUB_ACTIONS") == "true":
        lines += annotations(results)
    return lines
