"""`haulwork pact`: print or write what the tasks need of their APIs, as Pact files."""

import re
import sys
from pathlib import Path

from pytest_haulwork import HaulworkError
from pytest_haulwork.core.findings import listing
from pytest_haulwork.core.textfiles import replace_file
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.generators.pact import Pact, export_pacts
from pytest_haulwork.scenarios.session import Session


def pact_command(session: Session, tasks: list[TaskFiles], folder: str | None) -> int:
    """Print the one pact, or write each into `folder`. Return the exit status."""
    export = export_pacts(session, tasks)
    for note in export.notes:
        print(note, file=sys.stderr)
    if export.faults:  # half a pact could pass for a whole one
        print("there are faults to correct first:", *dict.fromkeys(export.faults), sep="\n", file=sys.stderr)
    if export.faults or not export.pacts:
        return 1
    if folder is not None:
        for pact in export.pacts:
            print(f"wrote {_write(pact, Path(folder))}")
    elif len(export.pacts) > 1:
        aliases = listing([f"`{pact.alias}` of {pact.route}" for pact in export.pacts])
        raise HaulworkError(f"the tasks call several APIs: {aliases}; add --dir FOLDER to get a file for each")
    else:
        print(export.pacts[0].text(), end="")
    return 0


def _write(pact: Pact, folder: Path) -> Path:
    path = folder / re.sub(r"[^\w.-]", "_", f"{pact.route}-{pact.alias}.json")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with replace_file(path) as file:
            file.write(pact.text().encode())
    except OSError as error:
        raise HaulworkError(f"cannot write {path}: {error.strerror}") from None
    return path
