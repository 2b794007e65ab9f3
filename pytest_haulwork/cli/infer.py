"""`haulwork infer`: print `cols` and DDL for a task, and how its present `cols` conflict with its replies."""

from collections.abc import Iterator

from pytest_haulwork.core.findings import printable
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.generators.infer import spelling
from pytest_haulwork.generators.infer.inference import conflicts, propose_loads, write_additions
from pytest_haulwork.generators.infer.proposal import LoadProposal
from pytest_haulwork.scenarios.session import Session


def infer_tasks(session: Session, tasks: list[TaskFiles], *, write: bool) -> int:
    """Print each proposal, or with `write` what was added to the task's files. Return the exit status."""
    for files, proposals in propose_loads(session, tasks):
        if write:
            for line in write_additions(session, files, proposals):
                print(printable(line))
        for proposal in proposals:
            for line in _conflict_lines(proposal) if write else _proposal_lines(proposal):
                print(line)
    return 0


def _proposal_lines(proposal: LoadProposal) -> Iterator[str]:
    yield f"# {proposal.task.id}, action {proposal.fetch.name}: from {proposal.evidence.source}"
    for remark in spelling.remarks(proposal):
        yield f"# {printable(remark)}"
    yield from spelling.yaml_lines(proposal)
    yield "\n-- ver/001.sql"
    yield spelling.create_table(proposal)
    if proposal.load:
        yield ""
        lines = list(_conflict_lines(proposal)) or ["No conflict with the present cols."]
        yield from (f"-- {part}" for line in lines for part in line.splitlines())


def _conflict_lines(proposal: LoadProposal) -> Iterator[str]:
    found = list(conflicts(proposal.load, proposal.evidence)) if proposal.load else []
    if found:
        yield "Conflicts with the present cols:"
        yield from map(str, found)
