"""`haulwork deploy`: the pending ver/ files of some tasks, applied to the given database."""

from contextlib import closing, nullcontext

from pytest_haulwork.cli.output import pass_the_gate, print_findings, remark, say
from pytest_haulwork.cli.selection import only_project
from pytest_haulwork.core.findings import Fault, counted
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.production.deployer import Deployer
from pytest_haulwork.production.deployment import Deployment
from pytest_haulwork.production.locks import LEDGER_LOCK, holding_lock
from pytest_haulwork.production.realdatabase import RealDatabase, errors_explained, open_real_database
from pytest_haulwork.production.settings import reading_settings
from pytest_haulwork.production.windows.record import recorded_actions
from pytest_haulwork.production.windows.table import create_if_missing
from pytest_haulwork.scenarios.session import Session

_PROGRAM = "haulwork deploy"


def deploy_tasks(session: Session, tasks: list[TaskFiles], url: str, *, dry_run: bool, assume_applied: bool) -> int:
    project = only_project(tasks)
    gates = pass_the_gate(session, tasks, with_warnings=False)  # they are about requests and loads
    if gates is None:
        return 1
    task_ids = []
    retired = []
    for task_id, gate in gates.items():
        if gate.status == "skipped" and project.files(task_id).task.status == "old":
            retired.append(task_id)
        elif gate.status == "skipped":
            say(f"skipped {task_id}: {gate.reason}")
        else:
            task_ids.append(task_id)
    with (
        closing(open_real_database(url, _PROGRAM, reading_settings(project, session.postgres, url))) as database,
        errors_explained(_PROGRAM),
        nullcontext() if dry_run else holding_lock(database.connection, LEDGER_LOCK, remark),
    ):
        deployment = Deployment(database, project, task_ids, retired, assume_applied)
        if deployment.refusals:
            print_findings(deployment.refusals)
            remark("nothing was applied")
            return 1
        for note in deployment.notes:
            say(note)
        if not dry_run and any(map(recorded_actions, tasks)):
            create_if_missing(database.connection)  # so that a user who only loads can be granted it
        if not (deployment.to_apply or deployment.to_assume):
            say("nothing to apply")
            return 0
        return _show(deployment) if dry_run else _carry_out(database, deployment)


def _show(deployment: Deployment) -> int:
    for step in deployment.to_assume:
        say(f"would assume {step}")
    for steps in deployment.to_apply.values():
        for step in steps:
            say(f"would apply {step}")
    return 0


def _carry_out(database: RealDatabase, deployment: Deployment) -> int:
    deployer = Deployer(database, deployment, say, remark)
    try:
        faults = list(deployer.carry_out().values())
    except Fault as fault:
        faults = [fault]
    print_findings(finding for fault in faults for finding in fault.findings)
    totals = [f"{counted(deployer.applied, 'file')} applied"]
    if deployment.to_assume:
        totals.append(f"{len(deployment.to_assume):,} assumed")
    if faults:
        pending = sum(map(len, deployment.to_apply.values())) - deployer.applied
        totals.append(f"{pending:,} still pending")
    say(", ".join(totals))
    return 1 if faults else 0
