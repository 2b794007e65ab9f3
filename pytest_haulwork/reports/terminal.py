"""Reports as text: the closing summary, the review of a change, and annotations for GitHub Actions."""

import os
import re
from collections.abc import Iterator

from pytest_haulwork.actions.outcome import one_for_each_cause
from pytest_haulwork.checks.upgrade.bases import Review
from pytest_haulwork.core.findings import Finding, counted, listing, printable
from pytest_haulwork.reports.results import ItemResult, tasks_by_rows, tasks_tested_on, unknown_tables
from pytest_haulwork.scenarios.origins import TestedOn

_ESCAPES = str.maketrans({"%": "%25", "\r": "%0D", "\n": "%0A"})  # in a GitHub Actions command
_MAX_NOTES = 40
_LINES_OF_ROWS = 8
_MOST_IN_TERMINAL = 100
_MOST_IN_MARKDOWN = 2000  # GitHub drops a step summary of more than 1 MB


def summary_lines(results: list[ItemResult]) -> Iterator[str]:
    """Yield the lines of the closing summary."""
    outcomes = [result.outcome for result in results]
    versions = sorted({result.server_version for result in results} - {""})
    failing = {result.task for result in results if result.outcome.status == "failed"}
    tested = {task_id: kind for task_id, kind in tasks_by_rows(results).items() if task_id not in failing}
    tasks = _task_counts(len({result.task for result in results}), len(failing), tested)
    yield ", ".join([tasks, *_totals(results), *(f"on PostgreSQL {version}" for version in versions)])
    yield from _gaps(tested, results, has_failures=bool(failing))
    if without_database := [outcome for outcome in outcomes if outcome.needs_database]:
        reason = without_database[0].reason.partition("is skipped: ")[2] or without_database[0].reason
        yield f"{counted(len(without_database), 'item')} could not run. {reason}"
    yield from _notes(results)


def _task_counts(total: int, failing: int, tested: dict[str, TestedOn]) -> str:
    """Return `5 tasks (1 failing, 3 tested on real data)`, or `5 tasks tested on real data` where all were."""
    tasks = counted(total, "task")
    parts = [f"{failing:,} failing"] if failing else []
    for kind, rows in ((TestedOn.REAL, "real data"), (TestedOn.EXAMPLES, "written examples")):
        count = len(tasks_tested_on(tested, kind))
        if count == total:
            return f"{tasks} tested on {rows}"
        if count:
            parts.append(f"{count:,} tested on {rows}")
    return f"{tasks} ({', '.join(parts)})" if parts else tasks


def _totals(results: list[ItemResult]) -> Iterator[str]:
    outcomes = [result.outcome for result in results]
    rows = sum(outcome.rows or 0 for outcome in outcomes)
    if not any(outcome.name == "audit" for outcome in outcomes):
        yield counted(len({(result.task, result.scenario) for result in results if result.scenario}), "scenario")
        yield counted(sum(outcome.requests for outcome in outcomes), "request")
    elif not rows:  # an audit counts rows only for a check
        return
    records = sum(outcome.records or outcome.rows or 0 for outcome in outcomes)
    yield counted(rows, "row") if records == rows else f"{counted(rows, 'row')} from {counted(records, 'record')}"
    if tolerated := sum(len(outcome.tolerated) for outcome in outcomes):
        yield counted(tolerated, "tolerated param")


def _gaps(tested: dict[str, TestedOn], results: list[ItemResult], *, has_failures: bool) -> Iterator[str]:
    """Yield a line with a remedy for each kind of task that the run shows little about. No task is named twice."""
    made_up = tasks_tested_on(tested, TestedOn.MADE_UP)
    # A failure leaves other tasks without rows, and no scenario would help them.
    without_rows = [] if has_failures else tasks_tested_on(tested, TestedOn.NOTHING)
    without_ddl = sorted(set(unknown_tables(results)).difference(made_up, without_rows))
    record = "record real replies with --haulwork-record, or write examples (`haulwork init` starts a test file)"
    add_rows = "add a scenario whose fakes, `given` or `setup` lead to rows"
    add_ddl = "put its CREATE TABLE into a ver/ file"
    for names, gap, remedy in (
        (made_up, "met only made-up data", record),
        (without_rows, "not run on any row", add_rows),
        (without_ddl, "with no ver/, so the real table is unknown", add_ddl),
    ):
        if names:
            yield f"{counted(len(names), 'task')} {gap} ({listing(names, 3)}): {remedy}"
    not_run = [result for result in results if result.outcome.not_run and result.outcome.name[0].isdigit()]
    if actions := sorted({f"{result.task} {result.outcome.name}" for result in not_run}):
        remedy = "use --haulwork-dapu, or supply a plugin"
        yield f"{counted(len(actions), 'action')} that haulwork cannot run itself ({listing(actions, 3)}): {remedy}"


def _notes(results: list[ItemResult]) -> Iterator[str]:
    """Yield the items' notes. Tasks with the same note share a line."""
    tasks_by_note: dict[str, set[str]] = {}
    for result in results:
        for note in result.outcome.notes:
            tasks_by_note.setdefault(note, set()).add(result.task)
    notes = sorted((listing(sorted(tasks), 3), note) for note, tasks in tasks_by_note.items())
    sampled = [(task, note) for task, note in notes if note.startswith("sampled")]
    for task, note in notes:
        if len(sampled) <= _MAX_NOTES or not note.startswith("sampled"):
            yield f"{task}: {note}"
    if len(sampled) > _MAX_NOTES:
        tasks = {task for _, note in sampled for task in tasks_by_note[note]}
        yield f"{counted(len(tasks), 'task')} read only a sample of the API: use --haulwork-limit=0 to read all"


def annotations(results: list[ItemResult]) -> Iterator[str]:
    """Yield a GitHub Actions command for each distinct finding, however many tasks have it."""
    outcomes = [result.outcome for result in results]
    errors = dict.fromkeys(finding for outcome in outcomes for finding in outcome.errors)
    warnings = dict.fromkeys(
        finding for outcome in outcomes for finding in (*outcome.warnings, *one_for_each_cause(outcome.tolerated))
    )
    yield from (_annotation("error", finding) for finding in errors)
    yield from (_annotation("warning", finding) for finding in warnings if finding not in errors)


def _annotation(level: str, finding: Finding) -> str:
    workspace = os.environ.get("GITHUB_WORKSPACE", "")
    root = workspace if workspace and finding.where.file.startswith(workspace + os.sep) else os.getcwd()
    file = os.path.relpath(finding.where.file, root).translate(_ESCAPES).replace(":", "%3A").replace(",", "%2C")
    return f"::{level} file={file},line={finding.where.line},title=haulwork::{finding.text.translate(_ESCAPES)}"


def review_lines(review: Review, most: int = _MOST_IN_TERMINAL) -> Iterator[str]:
    """Yield the base, the verdict on the change, and the first `most` changes that readers will see."""
    yield printable(f"{review.base}; {review.verdict}" if review.verdict else review.base)
    if review.left_out:
        yield f"--haulwork-changed left out {counted(review.left_out, 'task')}"
    if review.changes:
        yield "readers of the warehouse will see:"
    tables = sum(change.is_of_rows for change in review.changes)
    # The first tables get the examples, as far as a few lines have room.
    for_each, left_over = divmod(max(_LINES_OF_ROWS - tables, 1), tables) if tables else (0, 0)
    for index, change in enumerate(review.changes[:most]):
        yield f"  - {printable(str(change))}"  # the dash keeps a name from passing for a CI command
        for example in change.examples[: for_each + (index < left_over)]:
            yield f"      e.g. {printable(example)}"
    if len(review.changes) > most:
        yield f"  - and {len(review.changes) - most:,} more, which --haulwork-report lists"


def review_markdown(review: Review) -> str:
    """Return the review as Markdown, for GitHub's step summary."""
    text = "\n".join(review_lines(review, _MOST_IN_MARKDOWN))
    # In a fence longer than any run of backticks, no name is taken for Markdown, HTML or a link.
    fence = "```" + max(re.findall("`+", text), key=len, default="")
    return f"\n### haulwork\n\n{fence}text\n{text}\n{fence}\n"
