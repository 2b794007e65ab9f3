"""A contract's references in a scenario. They are judged only against a table that has all its rows."""

from collections.abc import Iterator

from pytest_haulwork.contracts.table.conditions import target_columns
from pytest_haulwork.contracts.table.scenario import ScenarioTableChecks
from pytest_haulwork.core.findings import Finding
from pytest_haulwork.definitions.analysis.references import references_of
from pytest_haulwork.definitions.analysis.secrets import columns_with_stand_ins, hidden_in_recording
from pytest_haulwork.definitions.analysis.windowuse import windowed_actions
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.sqlnames import sql_name
from pytest_haulwork.definitions.testfiles.contract import Reference
from pytest_haulwork.scenarios.origins import Origin
from pytest_haulwork.scenarios.run import ScenarioRun


def check_references(run: ScenarioRun, checks: ScenarioTableChecks) -> Iterator[Finding]:
    """Yield the rows that break a reference. Where they cannot be judged, the target's columns must still exist."""
    for reference, target in references_of(run.files):
        if target is None:
            continue
        has_real_values = run.own_origin() is not Origin.MADE_UP and not _has_stand_ins(run, target, reference)
        if has_real_values and _has_all_rows(run, target):
            yield from checks.check_reference(reference, target.task)
        elif run.sandbox.built.has_real_table(target.task) and not target.task.sql_actions:  # SQL may add a column
            target_columns(run.store.database(), reference, target.task)


def _has_stand_ins(run: ScenarioRun, target: TaskFiles, reference: Reference) -> bool:
    """Whether the target's rows come from a recording that hides the columns. Each recording has its own stand-ins."""
    recorded = target.tests.recorded
    given = [rows.scenario.scenario for rows in run.sandbox.origins.runs if rows.scenario]
    if not (recorded and any(scenario is recorded for scenario in given)):
        return False
    hidden = columns_with_stand_ins(target, hidden_in_recording(target, recorded), target.task)
    return not hidden.isdisjoint(map(sql_name, reference.target_columns))


def _has_all_rows(run: ScenarioRun, target: TaskFiles) -> bool:
    """Whether each task that fills the table has run, and neither it nor its inputs are a sample or one window."""
    project = target.project
    owners = project.tasks_by_table[target.task.schema, target.task.table]
    loaders = [owner for owner in owners if owner == target.task.id or project.files(owner).task.actions]
    origins = run.sandbox.origins
    here = {rows.task_id for rows in origins.runs}
    samples = {rows.task_id for rows in origins.runs if rows.is_sample}
    own_id = run.files.task.id
    if own_id in loaders:
        here.add(own_id)
        if not run.has_all_rows or run.context.state.failed_params:
            return False
    if any(origins.of_task(loader) is not Origin.REAL for loader in loaders if loader != own_id):
        return False
    inputs = here.intersection(project.with_dependencies(loaders))
    return not any(task_id in samples or windowed_actions(project.files(task_id)) for task_id in inputs)
