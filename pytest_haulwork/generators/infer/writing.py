"""`haulwork infer --write`: additions that break nothing. What is there is never changed."""

import re
from contextlib import closing
from pathlib import Path

from pytest_haulwork.actions.outcome import Outcome
from pytest_haulwork.core.findings import Fault, Finding, counted, listing, short_path
from pytest_haulwork.core.textfiles import read_bytes
from pytest_haulwork.definitions.expressions.reads import Read, missing_from
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.yamledit import NotEditable, with_items
from pytest_haulwork.generators.infer import spelling
from pytest_haulwork.generators.infer.proposal import LoadProposal, ProposedColumn
from pytest_haulwork.generators.infer.trials import Edits, findings_in, reopen_task, try_task
from pytest_haulwork.scenarios.runner import start_scenario
from pytest_haulwork.scenarios.sandbox import Sandbox
from pytest_haulwork.scenarios.session import Session

_PASTE = "run `haulwork infer` without --write, and paste what you need"


def write_additions(session: Session, files: TaskFiles, proposals: list[LoadProposal]) -> list[str]:
    """Add the proposed columns to the task, and return the lines that say what was added and what was not.

    The task's own tests judge each attempt, and a column that they blame is left out of the next.
    """
    writer = _Additions(session, files, proposals)
    before = _outcomes(session, files)
    while True:
        with closing(Edits()) as edits:
            lines = writer.write(edits)
            findings = _new_findings(session, files, before) if edits.paths else []
            if writer.leave_out_blamed(findings):
                continue
            if errors := [finding for _, finding in findings if not finding.warning]:
                message = "the additions would make a test fail, so nothing was added"
                raise Fault.of([Finding(files.task.where, message, _PASTE), *errors])
            edits.keep()
            return [*writer.left_out_lines(), *lines]


def _outcomes(session: Session, files: TaskFiles) -> dict[str, list[Outcome]]:
    """Try the task, and those that depend on it, since a new column changes what their `SELECT *` gives."""
    outcomes = try_task(session, files)
    project = files.project
    for other in project.active_task_ids:
        if other != files.task.id and files.task.id in project.with_dependencies([other]):
            for name, steps in try_task(session, project.files(other)).items():
                outcomes[f"{other}::{name}"] = steps
    return outcomes


def _new_findings(session: Session, files: TaskFiles, before: dict[str, list[Outcome]]) -> list[tuple[str, Finding]]:
    """What the scenarios that passed before have come to say, each finding with its scenario."""
    with reopen_task(session, files.project.routes, files.task.id) as (fresh, edited):
        after = _outcomes(fresh, edited)
    findings = []
    for name, outcomes in before.items():
        if any(outcome.errors for outcome in outcomes):
            continue
        said = {finding.message for finding in findings_in(outcomes)}
        findings += [(name, finding) for finding in findings_in(after.get(name, [])) if finding.message not in said]
    return findings


class _Additions:
    """Writes the new columns into a task's files, without those that an earlier attempt has ruled out."""

    def __init__(self, session: Session, files: TaskFiles, proposals: list[LoadProposal]) -> None:
        self._files = files
        self._in_table = _columns_in_table(session, files)
        self._left_out: dict[str, str] = {}  # each column's reason
        self._added: dict[str, ProposedColumn] = {}
        self._proposals = [proposal for proposal in proposals if proposal.load]
        if not files.task.loads:
            self._proposals = [_sole_proposal(files, proposals, self._in_table)]

    def left_out_lines(self) -> list[str]:
        return [f"not added: `{name}`, since {reason}" for name, reason in self._left_out.items()]

    def leave_out_blamed(self, findings: list[tuple[str, Finding]]) -> bool:
        """Rule out each new column that a finding names and the task can do without. Return whether there was one."""
        keys = {name for proposal in self._proposals for name in proposal.key}
        known = len(self._left_out)
        for scenario, finding in findings:
            for name in re.findall(r'[`"](\w+)[`"]', finding.message):
                if name in self._added and name not in keys:
                    self._left_out.setdefault(name, f"`{scenario}` would then say: {finding.message}")
                    break
        return len(self._left_out) > known

    def write(self, edits: Edits) -> list[str]:
        definition = Path(self._files.task.source.file)
        text = read_bytes(definition).decode()
        self._added = {}
        lines: list[str] = []
        statement = None
        for proposal in self._proposals:
            columns = self._columns_to_add(proposal)
            if proposal.load and not proposal.load.newest and proposal.newest:
                lines.append(spelling.newest_remark(proposal))
            if not columns:
                continue
            if proposal.load:
                path = ("actions", proposal.load.number - 1, "cols")
                text = _with_added_items(text, proposal, path, list(map(spelling.entry, columns)))
                lines += spelling.absence_remarks(proposal, columns)
            else:
                proposal.keep_only(columns)
                text = _with_added_items(
                    text, proposal, ("actions",), [spelling.json_action(proposal)], proposal.fetch.number
                )
                statement = spelling.create_table(proposal)
                lines += spelling.remarks(proposal)
        if not self._added:
            return [*lines, "nothing to add"]
        if self._in_table is not None:
            statement = spelling.add_columns(list(self._added.values()))
        if statement:
            version = _next_version(self._files)
            edits.write(version, statement + "\n")
            lines.append(f"wrote {short_path(version)}")
        edits.write(definition, text)
        columns_added = counted(len(self._added), "column")
        return [*lines, f"added {columns_added} to {short_path(definition)}: {listing(self._added, 20)}"]

    def _columns_to_add(self, proposal: LoadProposal) -> list[ProposedColumn]:
        columns = []
        for column in proposal.columns:
            if column.name in self._left_out or (proposal.load and not column.is_new):
                continue
            if reason := self._objection(proposal, column):
                self._left_out[column.name] = reason
            else:
                columns.append(column)
        self._added |= {column.name: column for column in columns}
        return columns

    def _objection(self, proposal: LoadProposal, column: ProposedColumn) -> str | None:
        if column.field is None or column.name in proposal.key:
            return None
        if column.name in (self._in_table or ()):
            return "the table has a column of that name, which something else may fill"
        if column.name in self._added and self._added[column.name].type != column.type:
            return "another action gives it another type"
        if column.field.is_guessed and proposal.load:
            return "no value was seen, so its type is not known"
        if column.name in self._files.tests.contract.optional_columns:
            return None
        level = proposal.evidence.level(column.origin)
        for scenario in level.lists:
            if missing_from([Read(column.field.keys)], level.rows_of(scenario)):
                return (
                    f"the scenario `{scenario}` lacks `{column.data}`: add it there, or list it in `contract.optional`"
                )
        return None


def _columns_in_table(session: Session, files: TaskFiles) -> set[str] | None:
    """Return the names of the table's columns, or None where the table is made from `cols`."""
    with (
        closing(Sandbox(session, files.project)) as sandbox,
        closing(start_scenario(sandbox, files, files.tests.synthetic)) as run,
    ):
        return set(run.store.table().columns()) if run.store.knows_table else None


def _sole_proposal(files: TaskFiles, proposals: list[LoadProposal], in_table: set[str] | None) -> LoadProposal:
    if len(proposals) > 1 or proposals[0].fetch.output is None:
        raise Fault(files.task.where, "the task has no json action, and it is not clear which reply to load", _PASTE)
    if in_table is not None:
        message = "the task has a table but no json action, and a generated action might not fit that table"
        raise Fault(files.task.where, message, _PASTE)
    if proposals[0].is_envelope:
        message = "the reply looks like a wrapper around its rows, so nothing was added"
        remarks = spelling.list_remarks(proposals[0])
        raise Fault(proposals[0].fetch.where, message, f"if it is the row, {_PASTE}", *remarks)
    return proposals[0]


def _with_added_items(
    text: str, proposal: LoadProposal, path: tuple[str | int, ...], items: list[str], index: int | None = None
) -> str:
    try:
        return with_items(text, path, items, index)
    except NotEditable:
        message = f"`{path[-1]}` is written with YAML anchors, so nothing was added"
        raise Fault((proposal.load or proposal.fetch).where, message, _PASTE) from None


def _next_version(files: TaskFiles) -> Path:
    versions = files.project.versions(files.task.id)
    number = versions[-1].number + 1 if versions else 1
    last = files.task.last_version
    if last is not None and last < number:
        message = "`upgrade` would keep a new ver/ file from being applied, so nothing was added"
        raise Fault(files.task.source.at("upgrade"), message, f"remove `upgrade`, or raise it to {number}")
    name = versions[-1].path.name if versions else "000"
    digits = len(name) - len(name.lstrip("0123456789"))
    return files.task.folder / "ver" / f"{number:0{digits}}.sql"
