"""The `definition` item: every rule, on one task."""

import os
from collections.abc import Iterator

from pytest_haulwork.actions.engine import as_fault
from pytest_haulwork.actions.outcome import Outcome
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Fault, Finding
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.secrets import secrets_of
from pytest_haulwork.rules.codes import is_fatal
from pytest_haulwork.rules.gate import check_status, check_task
from pytest_haulwork.scenarios.session import Session


def check_definition(session: Session, files: TaskFiles) -> Outcome:
    """Where this has not passed, nothing else of the task runs."""
    outcome, secrets, ignored = Outcome("definition"), secrets_of(files.task), files.ignored
    is_active = files.task.status == "active"
    with secrets.active():
        findings = list(dict.fromkeys(_findings(session, files) if is_active else check_status(files)))
    kept = (finding for finding in findings if finding.code not in ignored)
    outcome.add(*sorted(kept, key=lambda finding: (finding.where.file != files.task.source.file, finding.where)))
    if not is_active:
        outcome.skip(f"the task's status is {jsontext.as_text(files.task.status)}")
    elif not outcome.errors and (fatal := next(filter(is_fatal, findings), None)):
        outcome.skip(f"`{fatal.code}` is switched off, but the task cannot run: {fatal.where}: {fatal.message}")
    return outcome.mask(secrets)


def _findings(session: Session, files: TaskFiles) -> Iterator[Finding]:
    plugins = session.plugins
    try:
        yield from check_task(files, lambda name: bool(plugins.action(name)), lambda name: bool(plugins.auth(name)))
        if files.has_schema:
            from pytest_haulwork.schemas.definitioncheck import check_contracts

            yield from check_contracts(session.contracts, files)
    except Exception as error:
        yield from as_fault(error, files.task.where).findings
    for scenario in files.tests.written:
        if isinstance(name := scenario.expect.get("rows"), str) and os.path.isfile(scenario.folder / name):
            try:
                session.expected_rows(scenario)
            except Fault as fault:
                yield from fault.findings
