"""Running an item, with its errors as findings and its values hidden; and the first item, `definition`."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from pytest_haulwork.actions.engine import as_fault, outcome_of_error, skipped_after
from pytest_haulwork.actions.hiding import hide_env_secrets
from pytest_haulwork.actions.outcome import Outcome
from pytest_haulwork.actions.plugins import is_from_plugin
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Fault, Finding, Position
from pytest_haulwork.core.masking import LONG_ENOUGH, Secrets, secrets_in_use
from pytest_haulwork.definitions.analysis.secrets import hidden_fields_of, secrets_of
from pytest_haulwork.definitions.project import Project, TaskFiles
from pytest_haulwork.rules.codes import is_fatal, is_ignored
from pytest_haulwork.rules.gate import check_status, check_task
from pytest_haulwork.rules.scenarios import check_recording_age
from pytest_haulwork.scenarios.session import Session

Outcomes = dict[str, Outcome]  # by the name of a step, or by the id of a task


def run_check(name: str, files: TaskFiles, work: Callable[[], Outcome]) -> Outcome:
    """Run one item of a task, and return an outcome that is fit to be shown.

    An error becomes a finding, and the rules in `ignore` are dropped. The task's secrets are hidden, and so are those
    of every scenario that the work runs, such as a token that a login has returned.
    """
    return run_check_in_steps([name], files, lambda: {name: work()})[name]


def run_check_in_steps(names: Sequence[str], files: TaskFiles, work: Callable[[], Outcomes]) -> Outcomes:
    """Do as `run_check`, for work that decides several items of one task. An error fails the first of `names`."""
    secrets = secrets_of(files.task)
    with secrets.active(), secrets_in_use() as used:
        try:
            outcomes = work()
        except Exception as error:
            first = outcome_of_error(names[0], error, files.task.where)
            outcomes = {first.name: first} | {name: skipped_after(first, name) for name in names[1:]}
    _add_secrets(secrets, used)
    if any(other.has_real_values for other in used):
        secrets.hide_fields(partial(hidden_fields_of, files))
    else:
        hide_env_secrets(secrets, files)
    for outcome in outcomes.values():
        _drop_ignored(files, outcome)
        outcome.mask(secrets)
    return outcomes


def run_check_of_project(name: str, project: Project, work: Callable[[], Outcomes]) -> Outcomes:
    """Run work that decides the item `name` of many tasks, and return the outcomes by task.

    Any task's message may quote another's rows, so each outcome loses the long secrets of all. Short ones would garble
    the other tasks' words, and are left to `run_check`, through which each item still takes its own outcome.
    """
    with secrets_in_use() as used:
        try:
            outcomes = work()
        except Exception as error:
            stop = outcome_of_error(name, error, Position(str(project.routes)))
            stop.errors = [replace(finding, structural=True) for finding in stop.errors]  # so it is reported once
            outcomes = {task_id: replace(stop, errors=list(stop.errors), notes=[]) for task_id in project.task_ids}
    secrets = Secrets()
    _add_secrets(secrets, used, shortest=LONG_ENOUGH)
    return {task_id: outcome.mask(secrets) for task_id, outcome in outcomes.items()}


def _add_secrets(secrets: Secrets, others: Sequence[Secrets], shortest: int = 0) -> None:
    for other in others:
        for value, label in other.labels_by_secret().items():
            if len(value) >= shortest:
                secrets.add(value, label)


def _drop_ignored(files: TaskFiles, outcome: Outcome) -> None:
    outcome.warnings = [finding for finding in outcome.warnings if not is_ignored(files, finding)]
    # Without the error that has stopped it, unfinished work would pass.
    if outcome.was_stopped or not outcome.errors:
        return
    outcome.errors = [finding for finding in outcome.errors if not is_ignored(files, finding)]
    if not outcome.errors:
        outcome.status = "skipped" if outcome.reason else "passed"


def check_definition(session: Session, files: TaskFiles) -> Outcome:
    """Hold a task's files to every rule. Unless they pass, nothing else of the task runs."""
    return run_check("definition", files, partial(_definition_outcome, session, files))


def _definition_outcome(session: Session, files: TaskFiles) -> Outcome:
    task = files.task
    outcome = Outcome("definition")
    findings = list(dict.fromkeys(_all_findings(session, files) if task.is_active else check_status(files)))
    fatal = list(filter(is_fatal, findings))
    if not task.is_active:
        outcome.skip(f"the task's status is {jsontext.as_text(task.status)}")
    elif ignored := next((finding for finding in fatal if is_ignored(files, finding)), None):
        outcome.skip(f"`{ignored.code}` is switched off, but the task cannot run: {ignored.where}: {ignored.message}")
    # Those in the definition come first.
    outcome.add(*sorted(findings, key=lambda finding: (finding.where.file != task.source.file, finding.where)))
    if session.options.live and task.is_active and not fatal and files.has_schema:
        from pytest_haulwork.scenarios.vendordocuments import compare_documents

        compare_documents(session, files, outcome)
    project = files.project
    if task.is_under_dapu and task.is_active and not project.changes.content and project.conf.databases:
        outcome.notes.append("the project has no ver/changes.yaml, and dapu runs no task without that file")
    return outcome


def _all_findings(session: Session, files: TaskFiles) -> Iterator[Finding]:
    for check in (gate_findings, *session.definition_checks, _check_stored_rows):
        try:
            yield from check(session, files)
        except Exception as error:  # the other checks still have their say
            yield from as_fault(error, files.task.where).findings


def _check_stored_rows(session: Session, files: TaskFiles) -> Iterator[Finding]:
    """Yield a finding for each file of rows that cannot be read, and for a recording that is too old."""
    for scenario in files.tests.written:
        rows = scenario.expected.rows
        if isinstance(rows, Path) and os.path.isfile(rows):
            try:
                session.expected_rows(scenario)
            except Fault as fault:
                yield from fault.findings
    if not session.options.record:  # that run is the remedy
        yield from check_recording_age(files)


def gate_findings(session: Session, files: TaskFiles) -> Iterator[Finding]:
    """Yield what the rules say of an active task's own files."""
    plugins = session.plugins
    yield from check_task(files, lambda do: is_from_plugin(plugins.action(do)), lambda name: bool(plugins.auth(name)))
    if files.has_schema:
        from pytest_haulwork.contracts.schemas.definitioncheck import check_contracts

        yield from check_contracts(session.contracts, files)
