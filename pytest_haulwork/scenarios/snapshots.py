"""What --haulwork-update does: it rewrites `expect.rows`, inline, in their file or in the recording."""

import os
import shutil
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from pytest_haulwork.actions.outcome import Outcome
from pytest_haulwork.contracts.rows.diff import diff_rows
from pytest_haulwork.contracts.rows.files import Written, as_cell, as_csv_file, as_json_file, csv_columns, edit_for
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Fault, listing, short_path
from pytest_haulwork.core.folders import locked_folder
from pytest_haulwork.core.masking import MASK, hide_value
from pytest_haulwork.core.textfiles import read_bytes, replace_file
from pytest_haulwork.definitions.yamledit import ListEdit, NotEditable, with_edit
from pytest_haulwork.scenarios.result import inputs_to_give, judge_result
from pytest_haulwork.scenarios.run import ScenarioRun
from pytest_haulwork.scenarios.stablecolumns import all_stable_columns

_MOST_SHOWN = 1000  # rows of each kind


def judge_and_update(run: ScenarioRun, actions: list[Outcome]) -> Outcome:
    """Return the outcome of `result`, after rewriting the expected rows. Rows that may be wrong are not accepted."""
    contract = judge_result(run, actions, only_contract=True)
    if refusal := _cut_short(run, actions):
        return _not_updated(run, actions, refusal)
    if run.scenario.kind != "written":
        from pytest_haulwork.scenarios.recordings.record import update_recording

        return run.check("result", partial(update_recording, run)) if contract.status == "passed" else contract
    if refusal := _why_not_accepted(run, actions, contract):
        return _not_updated(run, actions, refusal)
    update = run.check("result", partial(_update_rows, run))
    if update.status != "passed":
        return update
    outcome = judge_result(run, actions, with_rows=False)
    outcome.notes += update.notes
    return outcome


def _cut_short(run: ScenarioRun, actions: list[Outcome]) -> str:
    """Return words that name a read which was cut short, the task's own or that of a task which it was given."""
    task_ids = [rows.task_id for rows in run.sandbox.origins.runs if rows.is_cut_short]
    if any(outcome.is_cut_short for outcome in actions):
        task_ids.append(run.files.task.id)
    if not task_ids:
        return ""
    remedy = "correct what `paging-cut-short` warns of, or list that code under that task's `ignore`"
    return f"the read of {task_ids[0]} was cut short: {remedy}"


def _why_not_accepted(run: ScenarioRun, actions: list[Outcome], contract: Outcome) -> str:
    """Return what else keeps a written scenario from updating its rows, if anything does."""
    if unfinished := run.sandbox.origins.unfinished:
        return unfinished[0].trouble()
    if inputs_to_give(run) or (any(outcome.not_run for outcome in actions) and not run.scenario.setup):
        return "the task lacks rows that it needs"
    if contract.status != "passed":
        return "the table fails its other checks: correct those first"
    return "" if _claim_file(run) else "another scenario writes the same file: give each its own"


def _not_updated(run: ScenarioRun, actions: list[Outcome], refusal: str) -> Outcome:
    """Return the usual outcome of `result`, with the refusal in place of the advice to update."""
    result = judge_result(run, actions)
    remedy = f"the rows were not updated, because {refusal}"
    result.errors = [replace(one, remedy=remedy) if one.remedy == run.remedy_for_rows else one for one in result.errors]
    return result


def _claim_file(run: ScenarioRun) -> bool:
    """Whether the scenario may write its rows. Of those that share a file, only the first does."""
    rows = run.scenario.expected.rows
    if not isinstance(rows, Path):
        return True
    name = f"{run.files.task.id}::{run.scenario.name}"
    return run.session.once(("writer", rows.resolve()), lambda: name, shared_as=str) == name


def _update_rows(run: ScenarioRun) -> None:
    scenario = run.scenario
    where = scenario.expected.source.at("rows")
    expected = run.session.expected_rows(scenario) or []
    diff, _ = diff_rows(run.store.table(), expected, run.files.task.keys, where, keep=None)
    if not diff:
        return
    path = scenario.expected.rows if isinstance(scenario.expected.rows, Path) else Path(where.file)
    if path.suffix.lower() == ".csv":
        new_columns = csv_columns(read_bytes(path).decode())
    else:
        new_columns = [] if any(expected) else [column.name for column in all_stable_columns(run)]
    edit = edit_for(expected, diff, new_columns)
    _check_edit(run, edit, expected, is_csv=path.suffix.lower() == ".csv")
    try:
        _write(run, path, edit, expected)
    except NotEditable:
        message = "the rows were not updated, because a YAML anchor or alias shares them with another place"
        raise Fault(where, message, "write them out, or put them in a file", *diff.lines()) from None
    run.session.forget_expected_rows()
    heading = f"updated the rows of {scenario.name} in {short_path(path)}"
    if not any(expected) and (left_out := [name for name in diff.names if name not in new_columns]):
        heading += f"; left out {listing(left_out)}, which may change from run to run"
    run.context.state.outcome.notes.append("\n    ".join([heading, *diff.lines("was", "now", _MOST_SHOWN)]))


def _check_edit(run: ScenarioRun, edit: ListEdit, expected: Sequence[Written], *, is_csv: bool) -> None:
    """Raise Fault if the edit would write a hidden value, or rows that still differ from the table."""
    where = run.scenario.expected.source.at("rows")
    for cells in (*edit.changed.values(), *edit.added):
        for name, value in cells.items():
            text = jsontext.one_line(value)
            shown = jsontext.one_line(hide_value(value, name))
            if shown.count(MASK) > text.count(MASK) or run.context.secrets.mask_foreign(text) != text:
                message = f"the rows were not updated, because `{name}` holds a secret or personal value that is hidden"
                raise Fault(where, message, f"leave `{name}` out of the rows, or write them by hand")
    rows = edit.applied_to(expected)
    if is_csv:
        rows = [{name: as_cell(value) for name, value in row.items()} for row in rows]
    diff, _ = diff_rows(run.store.table(), rows, run.files.task.keys, where)
    if lines := diff.lines():
        message = "the rows were not updated, because this file cannot hold some of their values exactly"
        raise Fault(where, message, "keep the rows in a .json file" if is_csv else "write them by hand", *lines)


def _write(run: ScenarioRun, path: Path, edit: ListEdit, expected: Sequence[Written]) -> None:
    """Replace the file. It is read again under a lock, since another scenario or worker may have changed it."""
    suffix = path.suffix.lower()
    path = path.resolve()
    with locked_folder(path.parent) if os.name == "posix" else nullcontext():
        text = read_bytes(path).decode()
        if not isinstance(run.scenario.expected.rows, Path):
            text = with_edit(text, ("scenarios", run.scenario.name, "expect", "rows"), edit)
        elif suffix == ".csv":
            text = as_csv_file(text, edit.applied_to(expected))
        elif suffix == ".json":
            text = as_json_file(text, edit.applied_to(expected))
        else:
            text = with_edit(text, (), edit)
        with replace_file(path) as file:
            shutil.copymode(path, file.name)
            file.write(text.encode())
