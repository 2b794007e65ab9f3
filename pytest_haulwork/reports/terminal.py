"""The closing summary, and annotations for GitHub Actions."""

import os
from collections.abc import Iterator

from pytest_haulwork.core.findings import Finding, counted, listing
from pytest_haulwork.reports.results import ItemResult, TestedOn, tasks_by_rows, tasks_tested_on, unknown_tables

_MAX_NOTES = 40


def summary_lines(results: list[ItemResult]) -> Iterator[str]:
    outcomes = [result.outcome for result in results]
    versions = sorted({result.server_version for result in results} - {""})
    yield ", ".join([*_totals(results), *(f"on PostgreSQL {version}" for version in versions)])
    yield from _tested_on(tasks_by_rows(results))
    if names := unknown_tables(results):
        yield f"{counted(len(names), 'task')} with no ver/, so the real table is unknown ({listing(names, 3)})"
    yield from _not_run(results)
    if starved := [outcome for outcome in outcomes if outcome.needs_database]:
        reason = starved[0].reason.partition("is skipped: ")[2] or starved[0].reason
        yield f"{counted(len(starved), 'item')} could not run. {reason}"
    yield from _notes(results)


def _totals(results: list[ItemResult]) -> Iterator[str]:
    outcomes = [result.outcome for result in results]
    tasks = counted(len({result.task for result in results}), "task")
    failed = {result.task for result in results if result.outcome.status == "failed"}
    yield f"{tasks} ({len(failed):,} failing)" if failed else tasks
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


def _tested_on(tested: dict[str, TestedOn]) -> Iterator[str]:
    if names := tasks_tested_on(tested, TestedOn.REAL):
        yield f"{counted(len(names), 'task')} tested on real rows"
    if names := tasks_tested_on(tested, TestedOn.MADE_UP):
        remedy = "`haulwork init` starts a test file"
        yield f"{counted(len(names), 'task')} met only made-up data ({listing(names, 3)}): {remedy}"
    if names := tasks_tested_on(tested, TestedOn.NOTHING):
        yield f"{counted(len(names), 'task')} not run on any row ({listing(names, 3)})"


def _not_run(results: list[ItemResult]) -> Iterator[str]:
    left = [result for result in results if result.outcome.not_run and result.outcome.name[0].isdigit()]
    if actions := sorted({f"{result.task} {result.outcome.name}" for result in left}):
        yield f"{counted(len(actions), 'action')} left to dapu or a plugin ({listing(actions, 3)})"


def _notes(results: list[ItemResult]) -> Iterator[str]:
    """What several tasks say alike is one line."""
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
        yield f"{counted(len(tasks), 'task')} were only sampled (--haulwork-limit)"


def annotations(results: list[ItemResult]) -> Iterator[str]:
    """A fault in a route is found by each of its tasks, and annotated once."""
    outcomes = [result.outcome for result in results]
    errors = dict.fromkeys(finding for outcome in outcomes for finding in outcome.errors)
    warnings = dict.fromkeys(finding for outcome in outcomes for finding in (*outcome.warnings, *outcome.tolerated))
    yield from (_annotation("error", finding) for finding in errors)
    yield from (_annotation("warning", finding) for finding in warnings if finding not in errors)


def _annotation(level: str, finding: Finding) -> str:
    workspace = os.environ.get("GITHUB_WORKSPACE", "")
    root = workspace if workspace and finding.where.file.startswith(workspace + os.sep) else os.getcwd()
    file = _escaped(os.path.relpath(finding.where.file, root)).replace(":", "%3A").replace(",", "%2C")
    return f"::{level} file={file},line={finding.where.line},title=haulwork::{_escaped(finding.text)}"


def _escaped(text: str) -> str:
    return text.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")
