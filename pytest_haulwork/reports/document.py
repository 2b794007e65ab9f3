"""The report's content, which the JSON file is and the page shows."""

from pathlib import Path
from typing import Any

import msgspec

from pytest_haulwork.core.findings import Finding, short_path
from pytest_haulwork.core.textfiles import replacing
from pytest_haulwork.reports.results import ItemResult
from pytest_haulwork.reports.terminal import made_up_tasks, unknown_tables

REPORT_FORMAT = 1

_WORST_FIRST = ("failed", "xfailed", "skipped", "passed")
_MAX_TOLERATED = 100


def write_report(path: Path, results: list[ItemResult]) -> None:
    report = build_report(results)
    if path.suffix.lower() == ".json":
        data = msgspec.json.format(msgspec.json.encode(report), indent=1) + b"\n"
    else:
        from pytest_haulwork.reports.page import render_page

        data = render_page(report).encode(errors="replace")
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(data)


def build_report(results: list[ItemResult]) -> dict[str, Any]:
    by_task: dict[str, list[ItemResult]] = {}
    for result in results:
        by_task.setdefault(result.task, []).append(result)
    tasks = [_task(task_id, own) for task_id, own in by_task.items()]
    return {
        "format": REPORT_FORMAT,
        "items": {status: sum(result.outcome.status == status for result in results) for status in _WORST_FIRST},
        "made_up_data_only": made_up_tasks(results),
        "table_unknown": unknown_tables(results),
        "tasks": sorted(tasks, key=lambda task: (_WORST_FIRST.index(task["status"]), task["id"])),
    }


def _task(task_id: str, results: list[ItemResult]) -> dict[str, Any]:
    details = next((result.details for result in results if result.details), None)
    failing = {result.scenario for result in results if result.outcome.status == "failed"}
    ordered = sorted(results, key=lambda result: (result.scenario not in failing, result.scenario, _place(result)))
    return {
        "id": task_id,
        "status": min((result.outcome.status for result in results), key=_WORST_FIRST.index),
        **(msgspec.to_builtins(details) if details else {"file": "", "runner": "", "depends": [], "columns": []}),
        "made_up_data_only": any(result.made_up for result in results),
        "table_unknown": any(result.table_unknown for result in results),
        "items": [_item(result) for result in ordered],
    }


def _place(result: ItemResult) -> tuple[int, int]:
    number = result.outcome.name.partition("-")[0]
    later = ("definition", "ver", "fuzz", "result", "record", "rerun", "faults")
    return (0, int(number)) if number.isdecimal() else (1, later.index(result.outcome.name))


def _item(result: ItemResult) -> dict[str, Any]:
    outcome = result.outcome
    tolerated = [*outcome.tolerated, *outcome.declared]
    return {
        "scenario": result.scenario,
        "name": outcome.name,
        "status": outcome.status,
        "reason": outcome.reason,
        "errors": list(map(_finding, outcome.errors)),
        "warnings": list(map(_finding, outcome.warnings)),
        "tolerated_count": len(tolerated),
        "tolerated": list(map(_finding, tolerated[:_MAX_TOLERATED])),
        "notes": outcome.notes,
        "request_count": outcome.requests,
        "requests": msgspec.to_builtins(outcome.log),
        "row_count": outcome.rows,
        "sample_rows": outcome.sample,
    }


def _finding(finding: Finding) -> dict[str, Any]:
    return {
        "file": short_path(finding.where.file),
        "line": finding.where.line,
        "code": finding.code,
        "message": finding.message,
        "details": list(finding.details),
        "remedy": finding.remedy,
    }
