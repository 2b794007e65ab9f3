"""`haulwork init`, `infer`, `odcs` and `pact`: printing what the generators make of existing tasks.

Each command imports its own generator, since some of those import much that the others do not need.
"""

import re
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_haulwork import HaulworkError
from pytest_haulwork.cli.selection import select_tasks
from pytest_haulwork.core.findings import listing, printable, short_path
from pytest_haulwork.core.textfiles import replace_file
from pytest_haulwork.scenarios.session import Session

if TYPE_CHECKING:
    from pytest_haulwork.generators.infer.proposal import LoadProposal


def init_command(session: Session, arguments: Namespace) -> int:
    """Print a line for each task, and return the exit status."""
    from pytest_haulwork.generators.init import write_test_files

    status = 0
    for result in write_test_files(session, select_tasks(session, arguments.tasks or ["."])):
        if result.existed:
            print(f"kept {short_path(result.path)}: it exists")
        elif result.obstacle is None:
            print(f"wrote {short_path(result.path)}")
        elif result.obstacle.errors:
            print(f"{result.task_id} has faults to correct first:", *result.obstacle.errors, sep="\n", file=sys.stderr)
            status = 1
        else:
            print(f"left out {result.task_id}: {result.obstacle.reason}")
    return status


def infer_command(session: Session, arguments: Namespace) -> int:
    """Print each proposal, or with --write what was added to the task's files. Return the exit status."""
    from pytest_haulwork.generators.infer.inference import conflicts, propose_loads, write_additions

    for files, proposals in propose_loads(session, select_tasks(session, arguments.tasks)):
        if arguments.write:
            for line in write_additions(session, files, proposals):
                print(printable(line))
        for proposal in proposals:
            found = list(map(str, conflicts(proposal.load, proposal.evidence))) if proposal.load else []
            conflict_lines = ["Conflicts with the present cols:", *found] if found else []
            for line in conflict_lines if arguments.write else _proposal_lines(proposal, conflict_lines):
                print(line)
    return 0


def _proposal_lines(proposal: "LoadProposal", conflict_lines: list[str]) -> Iterator[str]:
    from pytest_haulwork.generators.infer import spelling

    yield f"# {proposal.task.id}, action {proposal.fetch.name}: from {proposal.evidence.source}"
    for remark in spelling.remarks(proposal):
        yield f"# {printable(remark)}"
    yield from spelling.yaml_lines(proposal)
    yield "\n-- ver/001.sql"
    yield spelling.create_table(proposal)
    if proposal.load:
        yield ""
        lines = conflict_lines or ["No conflict with the present cols."]
        yield from (f"-- {part}" for line in lines for part in line.splitlines())


def odcs_command(session: Session, arguments: Namespace) -> int:
    """Print the contract, and return the exit status."""
    from pytest_haulwork.generators.odcs import export_odcs

    export = export_odcs(session, select_tasks(session, arguments.tasks))
    for name, reason in export.left_out:
        print(f"left out {name}: {reason}", file=sys.stderr)
    if export.faults:
        print("there are faults to correct first:", *export.faults, sep="\n", file=sys.stderr)
    if export.text is None:
        return 1
    print(export.text, end="")
    return 0


def pact_command(session: Session, arguments: Namespace) -> int:
    """Print the one pact, or write each into --dir. Return the exit status."""
    from pytest_haulwork.generators.pact import export_pacts

    export = export_pacts(session, select_tasks(session, arguments.tasks))
    for note in export.notes:
        print(note, file=sys.stderr)
    if export.faults:  # half a pact could pass for a whole one
        print("there are faults to correct first:", *dict.fromkeys(export.faults), sep="\n", file=sys.stderr)
    if export.faults or not export.pacts:
        return 1
    if arguments.dir is not None:
        for pact in export.pacts:
            path = Path(arguments.dir, re.sub(r"[^\w.-]", "_", f"{pact.route}-{pact.alias}.json"))
            _write(path, pact.text())
            print(f"wrote {path}")
    elif len(export.pacts) > 1:
        aliases = listing([f"`{pact.alias}` of {pact.route}" for pact in export.pacts])
        raise HaulworkError(f"the tasks call several APIs: {aliases}; add --dir FOLDER to get a file for each")
    else:
        print(export.pacts[0].text(), end="")
    return 0


def _write(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replace_file(path) as file:
            file.write(text.encode())
    except OSError as error:
        raise HaulworkError(f"cannot write {path}: {error.strerror}") from None
