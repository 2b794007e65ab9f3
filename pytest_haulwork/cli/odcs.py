"""`haulwork odcs`: print the tasks' tables and contracts in the Open Data Contract Standard."""

import sys

from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.generators.odcs import export_odcs
from pytest_haulwork.scenarios.session import Session


def print_odcs(session: Session, tasks: list[TaskFiles]) -> int:
    """Print the contract, and return the exit status."""
    export = export_odcs(session, tasks)
    for name, reason in export.left_out:
        print(f"left out {name}: {reason}", file=sys.stderr)
    if export.faults:
        print("there are faults to correct first:", *export.faults, sep="\n", file=sys.stderr)
    if export.text is None:
        return 1
    print(export.text, end="")
    return 0
