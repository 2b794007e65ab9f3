"""`haulwork shell`: run a scenario, and open psql on the tables that it has left."""

import os
import re
import shutil
import signal
import subprocess
import sys
from argparse import Namespace
from contextlib import closing

from psycopg.conninfo import make_conninfo

from pytest_haulwork import HaulworkError
from pytest_haulwork.cli.output import print_findings, remark
from pytest_haulwork.cli.selection import select_tasks
from pytest_haulwork.core.findings import suggest
from pytest_haulwork.database.warehouse.server import find_programs
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.testfiles.testfile import Scenario
from pytest_haulwork.scenarios.runner import definition_of
from pytest_haulwork.scenarios.sandbox import Sandbox
from pytest_haulwork.scenarios.session import Session
from pytest_haulwork.scenarios.steps import run_steps, step_names

# psycopg's libpq may be newer than psql's, which refuses a parameter that it does not know.
_KNOWN_TO_ANY_PSQL = ("host", "hostaddr", "port", "user", "dbname", "sslmode", "sslrootcert", "sslcert", "sslkey")


def shell_command(session: Session, arguments: Namespace) -> int:
    """Run the scenario and then psql, and return psql's exit status."""
    name, _, scenario_name = arguments.target.partition("::")
    files, *others = select_tasks(session, [name])
    if others:
        raise HaulworkError(f"`{name}` holds several tasks: name one")
    if errors := definition_of(session, files).errors:
        print_findings(errors)
        return 1
    scenario = _scenario_named(files, scenario_name.partition("::")[0])  # an item's id goes on with its step
    with closing(Sandbox(session, files.project)) as sandbox:
        sandbox.take_database()
        _run_scenario(sandbox, files, scenario)
        return _run_psql(sandbox, files, arguments.commands)


def _scenario_named(files: TaskFiles, name: str) -> Scenario:
    if not name:
        return files.tests.usual
    scenarios = {scenario.name: scenario for scenario in files.tests.offline}
    if name not in scenarios:
        raise HaulworkError(f"{files.task.id} has no offline scenario `{name}`: {suggest(name, scenarios)}")
    return scenarios[name]


def _run_scenario(sandbox: Sandbox, files: TaskFiles, scenario: Scenario) -> None:
    label = f"{files.task.id}::{scenario.name}"
    outcomes = run_steps(sandbox, files, scenario, step_names(sandbox.session, files, scenario)).values()
    print_findings(finding for outcome in outcomes for finding in (*outcome.warnings, *outcome.errors))
    for outcome in outcomes:
        for note in outcome.notes:
            remark(note)
    stop = next((outcome for outcome in outcomes if outcome.stops_others), None)
    if stop is None:
        remark(f"{label} has passed")
    elif stop.status == "failed":
        remark(f"{label} has failed at {stop.name}; the tables are as it has left them")
    else:
        remark(f"{label} is skipped at {stop.name}: {stop.reason}")


def _run_psql(sandbox: Sandbox, files: TaskFiles, commands: list[str]) -> int:
    programs = find_programs(files.project.postgres.version)
    psql = (programs and shutil.which("psql", path=programs)) or shutil.which("psql")
    if not psql:
        raise HaulworkError("psql was not found: install PostgreSQL's client, or put its folder on PATH")
    info = sandbox.database().connection.info
    settings = (re.sub(r"([\\\s])", r"\\\1", f"{name}={value}") for name, value in sandbox.built.settings.items())
    parameters = {name: value for name, value in info.get_parameters().items() if name in _KNOWN_TO_ANY_PSQL}
    parameters["options"] = " ".join(f"-c {setting}" for setting in settings)
    # The user's own PG variables may lead to a real database.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PG")}
    environment["PGPASSWORD"] = info.password
    arguments = [psql, f"--dbname={make_conninfo('', **parameters)}"]
    if commands:
        arguments += ["--no-psqlrc", "--set=ON_ERROR_STOP=1", *(f"--command={command}" for command in commands)]
        done = subprocess.run(arguments, env=environment, capture_output=True, encoding="utf-8", errors="replace")
        print(done.stdout, end="")  # through the filter that masks secrets
        print(done.stderr, end="", file=sys.stderr)
        return done.returncode
    handler = signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is psql's, which cancels a query with it
    try:
        return subprocess.run([*arguments, f"--set=PROMPT1={files.task.id}%R> "], env=environment).returncode
    finally:
        signal.signal(signal.SIGINT, handler)
