"""Writing a recording once it has replayed, and updating its rows."""

from contextlib import closing
from decimal import Decimal
from typing import Any

from pytest_haulwork.contracts.cells import plain_rows
from pytest_haulwork.contracts.rowdiff import diff_rows
from pytest_haulwork.core.findings import Fault, Finding, counted, short_path
from pytest_haulwork.definitions.testfile import Scenario
from pytest_haulwork.definitions.yamlfile import parse_yaml
from pytest_haulwork.recordings.file import RecordingFile
from pytest_haulwork.recordings.record import Recorder
from pytest_haulwork.scenarios.runner import ScenarioRun
from pytest_haulwork.scenarios.sandbox import Sandbox


def write_recording(run: ScenarioRun, recorder: Recorder, start: Sandbox) -> None:
    """`start` is what fixtures had prepared before the live run."""
    folder = run.files.task.folder
    file = RecordingFile(folder)
    run.close()
    with file.tidied_afterwards():
        recording = recorder.recording(run.context, file)
        source = parse_yaml(file.text(recording), str(file.path)).value
        scenario = Scenario("recorded", source, folder, "recorded")
        with closing(ScenarioRun(start, run.files, scenario, may_load_nothing=True)) as replay:
            _require_replay(replay)
            recording["expect"] = _expectation(replay, file)
        file.save(recording)
    run.context.state.outcome.notes.append(
        f"recorded {counted(recorder.requests, 'request')} in {short_path(file.path)}"
    )


def update_recording(run: ScenarioRun) -> None:
    file, old = RecordingFile(run.files.task.folder), run.session.expected_rows(run.scenario) or []
    notes, table, names = run.context.state.outcome.notes, run.store.table(), run.files.task.loaded_columns
    gone = [name for name in (old[0] if old else ()) if name not in names]
    changes = [f"- column {name}" for name in gone] + [
        f"+ column {name}" for name in names if old and name not in old[0]
    ]
    kept = [{name: value for name, value in row.items() if name not in gone} for row in old]
    key = run.files.task.keys
    changes += diff_rows(table, kept, key, run.scenario.expect.at("rows")) if names else []
    if changes or run.context.state.failed_params != run.scenario.expect.get("failed_params"):
        with file.tidied_afterwards():
            file.save({**run.scenario.source, "expect": _expectation(run, file)})
        notes.append("\n    ".join([f"updated {short_path(file.path)}", *changes]))


def _require_replay(replay: ScenarioRun) -> None:
    for outcome in replay.run_actions():
        if outcome.status in ("failed", "skipped"):
            message = f"the scrubbed replies do not replay, so nothing was recorded: {outcome.name} {outcome.status}"
            remedy = "check that `live.redact` and the variables hide nothing that the task needs"
            raise Fault.of([Finding(replay.files.task.where, message, remedy), *outcome.errors])


def _expectation(run: ScenarioRun, file: RecordingFile) -> dict[str, Any]:
    task, expect = run.files.task, {"failed_params": run.context.state.failed_params}
    if not (names := task.loaded_columns):
        return expect
    rows = plain_rows(run.store.table(), names)
    key = [name for name in task.keys if name in names] or names
    rows.sort(key=lambda row: [(0, v, "") if type(v) in (int, Decimal) else (1, 0, str(v)) for v in map(row.get, key)])
    return {**expect, "rows": file.aside(rows) or rows}
