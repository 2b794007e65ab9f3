"""The end of a run: the summary's lines, annotations, GitHub's step summary and the report.

All of them are made from pytest's own reports, because pytest's verdict on an item outranks ours.
"""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import pytest

from pytest_haulwork.actions.outcome import Outcome, Status
from pytest_haulwork.checks.upgrade.bases import Review, merged
from pytest_haulwork.checks.upgrade.revisions.git import NoBase, Repository
from pytest_haulwork.core.findings import Finding, Position, counted
from pytest_haulwork.core.masking import excerpt
from pytest_haulwork.definitions.project import locate_task
from pytest_haulwork.definitions.task import DEFINITION_FILE
from pytest_haulwork.reports.results import Depends, ItemResult, OtherFailure, RunFacts, relate_tasks
from pytest_haulwork.reports.terminal import annotations, review_lines, review_markdown, summary_lines

Report = pytest.TestReport | pytest.CollectReport

_SHOWN_LINES = 30
_COMMIT = pytest.StashKey[str]()


def finish_run(
    session: pytest.Session, reports: list[Report], counts: dict[str, int], review_texts: list[str]
) -> list[str]:
    """Write what the options and the CI ask for, and return the summary's lines."""
    config = session.config
    results = _item_results(config, reports)
    if session.testsfailed > 1:
        _shorten_repeated_faults(reports)
    writes_report = config.option.haulwork_report and not config.option.collectonly
    depends: Depends = {}
    if session.testsfailed or len({result.routes for result in results}) > 1:
        depends = relate_tasks(results, with_dependencies=bool(writes_report))
    reviews = merged(review_texts)
    left_out = sum(review.left_out for review in reviews)
    is_unchanged = session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED and left_out > 0
    if is_unchanged:
        session.exitstatus = pytest.ExitCode.OK
    if results and any(review.lacks_base for review in reviews):  # also where no `upgrade` item was selected
        session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
    lines = list(summary_lines(results)) if results else []
    if unchecked := list(_unchecked_tasks(results)):
        session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
        lines += unchecked
    if results or is_unchanged:
        for review in reviews:
            lines += review_lines(review)
        if name := os.environ.get("GITHUB_STEP_SUMMARY"):
            lines += _add_to_step_summary(name, reviews)
    if writes_report:
        facts = _run_facts(session, reports, counts)
        if left_out:
            facts.incomplete.append(f"--haulwork-changed left out {counted(left_out, 'task')}")
        lines.append(_write_last_report(session, facts, results, reviews, depends))
    if os.environ.get("GITHUB_ACTIONS") == "true":
        lines += annotations(results)
    return lines


def _unchecked_tasks(results: list[ItemResult]) -> Iterator[str]:
    """Yield a line for each task that lacked another's rows for a failure which no item shows, as after --reruns."""
    failing = {result.task for result in results if _shows_failure(result.outcome)}
    pairs = {(result.task, cause) for result in results for cause in result.outcome.failed_dependencies}
    for task_id, cause in sorted(pairs):
        if cause not in failing:
            yield f"{task_id} was not checked, because {cause} failed in a try that no item shows: run both again"


def _shows_failure(outcome: Outcome) -> bool:
    is_xfailed_by_mark = outcome.status == "xfailed" and not outcome.tolerated
    return bool(outcome.errors) or is_xfailed_by_mark


def write_first_report(config: pytest.Config, path: Path, obstacle: str = "") -> None:
    """Replace the last run's report at once, since this run may never come to write its own."""
    from pytest_haulwork.reports.document import build_report, write_report

    facts = _facts_at_start(config)
    if obstacle:
        facts.exit_status = pytest.ExitCode.USAGE_ERROR
        facts.other_failures.append(OtherFailure("pytest could not start", excerpt(obstacle, 1000)))
    with suppress(OSError):  # the end of the run says so
        write_report(path, build_report(facts, []))


def _write_last_report(
    session: pytest.Session, facts: RunFacts, results: list[ItemResult], reviews: list[Review], depends: Depends
) -> str:
    from pytest_haulwork.reports.document import build_report, write_report

    options = session.config.option
    try:
        write_report(Path(options.haulwork_report_path), build_report(facts, results, reviews, depends))
    except OSError as error:
        session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR
        return f"the report {options.haulwork_report} could not be written: {error.strerror}"
    return f"report: {options.haulwork_report}"


def _add_to_step_summary(name: str, reviews: list[Review]) -> list[str]:
    """Append the reviews to GitHub's step summary, and return a line to print if that fails.

    It does fail in a container that was given the variable but not the file.
    """
    try:
        with open(name, "a", encoding="utf-8") as file:
            file.writelines(map(review_markdown, reviews))
    except OSError as error:
        return [f"GitHub's step summary could not be written: {error.strerror}"]
    return []


def _item_results(config: pytest.Config, reports: list[Report]) -> list[ItemResult]:
    """Return a result for each item of a task that has run, also where a fixture or a mark has decided it."""
    results: dict[str, ItemResult] = {}
    routes: dict[str, str] = {}  # by the name of an item's file
    for report in reports:
        if not isinstance(report, pytest.TestReport) or report.outcome not in ("passed", "failed", "skipped"):
            continue  # an attempt that is made again
        if text := getattr(report, "haulwork", None):
            results[report.nodeid] = ItemResult.from_json(text)
        elif report.passed:
            continue
        if result := results.get(report.nodeid) or _result_without_outcome(config, report):
            results[report.nodeid] = result
            if (file := report.location[0]) not in routes:
                located = _task_of(config, report)
                routes[file] = str(located[0]) if located else ""
            result.routes = routes[file]
            _take_verdict(config, result.outcome, report)
    return list(results.values())


def _run_facts(session: pytest.Session, reports: list[Report], counts: dict[str, int]) -> RunFacts:
    """Return what pytest says of the whole run. `counts` are those of its totals that come from no report."""
    config = session.config
    facts = _facts_at_start(config)
    facts.exit_status = int(session.exitstatus)
    totals = Counter(_category(config, report) for report in reports) + Counter(counts)
    facts.totals = {name: count for name, count in totals.items() if name}
    facts.incomplete = list(_why_incomplete(session, reports, counts.get("deselected", 0)))
    for report in reports:
        if report.failed and (report.when == "collect" or not _task_of(config, report)):
            facts.other_failures.append(OtherFailure(report.nodeid, "\n".join(_error_lines(report))))
    facts.other_failures = list(dict.fromkeys(facts.other_failures))  # each of xdist's workers collects
    return facts


def _facts_at_start(config: pytest.Config) -> RunFacts:
    if _COMMIT not in config.stash:
        config.stash[_COMMIT] = _head_commit(config.rootpath)
    return RunFacts(commit=config.stash[_COMMIT], paths=[excerpt(path) for path in getattr(config, "args", [])])


def _head_commit(folder: Path) -> str:
    try:
        return Repository(folder.resolve()).commits(["HEAD"]).get("HEAD", "")
    except NoBase:
        return ""


def _task_of(config: pytest.Config, report: Report) -> tuple[Path, str] | None:
    """Return the routes folder and the id of the task that a report is about, or None for any other test."""
    path = _file_of(config, report)
    return locate_task(path.parent) if path.name == DEFINITION_FILE else None


def _file_of(config: pytest.Config, report: Report) -> Path:
    name = report.location[0] if isinstance(report, pytest.TestReport) else report.fspath
    return Path(config.rootpath, name)


def _result_without_outcome(config: pytest.Config, report: pytest.TestReport) -> ItemResult | None:
    """Return a result for a task's item that ended before it had an outcome. None for any other test."""
    located = _task_of(config, report)
    if located is None:
        return None
    *scenario, name = report.nodeid.split("::")[1:]
    return ItemResult(located[1], "::".join(scenario), Outcome(name))


def _take_verdict(config: pytest.Config, outcome: Outcome, report: pytest.TestReport) -> None:
    status = _status(report)
    if status == outcome.status and report.when == "call":
        return
    outcome.status = status
    if status == "failed":
        first, *details = _error_lines(report)
        crash = getattr(report.longrepr, "reprcrash", None)
        where = Position(crash.path, crash.lineno) if crash else Position(str(_file_of(config, report)))
        lead = "" if report.when == "call" else f"a fixture's {report.when} fails: "
        outcome.errors.append(Finding(where, lead + first, details=tuple(details)))
    elif status == "xfailed":
        outcome.reason = excerpt(report.wasxfail)
        outcome.errors = []
    elif isinstance(report.longrepr, tuple):
        outcome.reason = excerpt(report.longrepr[2].removeprefix("Skipped: "))


def _status(report: pytest.TestReport) -> Status:
    if report.skipped and hasattr(report, "wasxfail"):
        return "xfailed"
    return report.outcome


def _error_lines(report: Report) -> list[str]:
    """Return a failure's message without its frames, whose locals may hold anything."""
    crash = getattr(report.longrepr, "reprcrash", None)
    lines = crash.message.splitlines()[:_SHOWN_LINES] if crash else report.longreprtext.splitlines()[-_SHOWN_LINES:]
    return [excerpt(line, 300) for line in lines] or ["it fails without a message"]


def _category(config: pytest.Config, report: Report) -> str:
    if isinstance(report, pytest.CollectReport):
        return "error" if report.failed else "skipped"
    status = config.hook.pytest_report_teststatus(report=report, config=config)
    return str(status[0]) if status else report.outcome


def _why_incomplete(session: pytest.Session, reports: list[Report], deselected: int) -> Iterator[str]:
    if broken := {report.nodeid for report in reports if report.when == "collect" and report.failed}:
        yield f"{counted(len(broken), 'file')} could not be collected"
    ended = {report.nodeid for report in reports if report.when == "teardown"}
    if len(ended) < session.testscollected:
        yield f"the run stopped after {len(ended):,} of {counted(session.testscollected, 'item')}"
    options = session.config.option
    if deselected:
        yield f"{counted(deselected, 'item')} deselected"
    elif getattr(options, "numprocesses", None) and (options.keyword or options.markexpr or options.deselect):
        yield "only the items that -k, -m or --deselect keep were run"  # xdist does not count the others


def _shorten_repeated_faults(reports: list[Report]) -> None:
    """Replace each finding that an earlier failure prints by a line that names that item. No verdict changes."""
    first_items: dict[str, str] = {}
    for report in reports:
        text = getattr(report, "haulwork", None)
        if not (text and report.failed and isinstance(report.longrepr, str)):
            continue
        for finding in ItemResult.from_json(text).outcome.errors:
            first = first_items.setdefault(str(finding), report.head_line or report.nodeid)
            leads_to_others = finding.message.endswith(":")
            if first != report.head_line and not leads_to_others:
                pointer = f"{finding.where}: the same fault as in {first}"
                report.longrepr = report.longrepr.replace(str(finding), pointer)
