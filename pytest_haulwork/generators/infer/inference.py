"""The work of `haulwork infer`: proposing loads, finding where `cols` disagree with the replies, and adding columns."""

import re
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

from pytest_haulwork import HaulworkError
from pytest_haulwork.contracts.schemas.definitioncheck import check_contracts
from pytest_haulwork.contracts.schemas.documents import Documents
from pytest_haulwork.contracts.schemas.fields import RecordField
from pytest_haulwork.contracts.schemas.sources import Contracts
from pytest_haulwork.core.findings import Fault, Finding, counted, listing, short_path, suggest
from pytest_haulwork.core.textfiles import read_bytes
from pytest_haulwork.definitions.actions import Column, JsonLoad
from pytest_haulwork.definitions.columns.texts import JSON
from pytest_haulwork.definitions.columns.types import column_type
from pytest_haulwork.definitions.expressions.paths import SEARCH_ERRORS, json_path
from pytest_haulwork.definitions.expressions.reads import Read, missing_from
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.yamledit import NotEditable, with_items
from pytest_haulwork.generators.infer import spelling
from pytest_haulwork.generators.infer.evidence import Evidence, from_samples, from_schema
from pytest_haulwork.generators.infer.proposal import LoadProposal, ProposedColumn, tells_apart
from pytest_haulwork.generators.trials import Edits, collect_replies, reopen_task, start_alone, try_task
from pytest_haulwork.scenarios.checking import check_definition
from pytest_haulwork.scenarios.session import Session

_PASTE = "run `haulwork infer` without --write, and paste what you need"


def propose_loads(session: Session, tasks: list[TaskFiles]) -> Iterator[tuple[TaskFiles, list[LoadProposal]]]:
    """Yield each task with its proposals. An OpenAPI document may be fetched, but no data.

    Raises HaulworkError for a task whose files cannot be read, or of whose records nothing is known. Other faults
    pass, since a task that needs its columns inferred is seldom complete.
    """
    online = Contracts(Documents(session.network))
    for files in tasks:
        errors = check_definition(session, files).errors
        has_bad_path = any(finding.code == "bad-jmespath" for finding in errors)
        if has_bad_path or not all(checked.whole for checked in files.checked):
            raise HaulworkError("\n".join(["correct these first:", *map(str, errors)]))
        proposals = list(_proposals(session, online, files))
        if not proposals:
            raise HaulworkError(_why_nothing_is_known(online, files))
        yield files, proposals


def _proposals(session: Session, online: Contracts, files: TaskFiles) -> Iterator[LoadProposal]:
    scenarios = [files.tests.recorded] if files.tests.recorded else []
    scenarios += [scenario for scenario in files.tests.written if not scenario.failing_action]
    for fetch in files.task.fetches:
        samples = {scenario.name: collect_replies(session, files, scenario, fetch).replies for scenario in scenarios}
        for load in tuple(files.task.loads_of(fetch)) or (None,):
            sampled = from_samples(samples, files, fetch, load)
            described = (from_schema(source, files, fetch, load, sampled) for source in (session.contracts, online))
            evidence = next(filter(None, described), sampled)
            if evidence.records.fields:
                yield LoadProposal(files.task, fetch, load, evidence)


def _why_nothing_is_known(online: Contracts, files: TaskFiles) -> str:
    lead = f"no field of the records of {files.task.id} is known"
    if problems := [str(finding) for finding in check_contracts(online, files) if finding.code != "request-mismatch"]:
        return "\n".join([f"{lead}:", *problems])
    if files.has_schema or files.tests.written or files.tests.recording:
        return (
            f"{lead}: its schema and its scenarios show no record that is an object. "
            'Point `records_path` at the objects, or make some, as in `records_path: "[].{value: @}"`'
        )
    return f"{lead}: add `openapi`, a `response_schema` or a scenario with fakes, or run pytest --haulwork-record"


def conflicts(load: JsonLoad, evidence: Evidence) -> Iterator[Finding]:
    """Yield a finding for each column whose path or type the evidence contradicts, and for a key that repeats."""
    for column in load.columns:
        with suppress(*SEARCH_ERRORS):
            reads = json_path(column.path).reads if column.path else ()
            found = (_column_conflict(column, read, evidence) for read in reads)
            if first := next(filter(None, found), None):
                yield first
    with suppress(*SEARCH_ERRORS):
        yield from _key_conflicts(load, evidence)


def _column_conflict(column: Column, read: Read, evidence: Evidence) -> Finding | None:
    level = evidence.level(column.origin)
    fields = {inner.keys: inner for field in level.fields for inner in field.with_inner_fields()}
    leaves = [field for field in fields.values() if not field.fields]
    field = next((field for keys, field in fields.items() if keys == read.steps), None)
    if field is None:
        if not fields or any(read.steps[: len(leaf.keys)] == leaf.keys for leaf in leaves):
            return None
        message = f"column `{column.name}` reads `{column.path}`, which is not in {evidence.source}"
        remedy = suggest(column.data, (leaf.path for leaf in leaves), "correct it")
        return Finding(column.source.at("data"), message, remedy)
    if not read.is_result or _fits(field, column):
        return None
    message = f"column `{column.name}` has `type: {column.type.name}`, but `{column.path}` is {field.type}"
    return Finding(column.source.at("type"), message, f"use `type: {field.type}`")


def _fits(field: RecordField, column: Column) -> bool:
    declared = column.type
    if field.is_guessed or declared.format:
        return True
    if not declared.is_array and (declared.kind.takes_any_text or declared.kind is JSON):
        return True
    inferred = column_type(field.type)
    return inferred.is_array == declared.is_array and declared.kind.holds(inferred.kind)


def _key_conflicts(load: JsonLoad, evidence: Evidence) -> Iterator[Finding]:
    key = [column for column in load.columns if column.name in load.keys]
    origin = "extract" if load.extract else "data"
    paths = [column.path for column in key if column.origin == origin and column.path]
    if key and not tells_apart(paths, evidence.level(origin).each_list):
        message = f"`pkcols` do not tell rows apart: in {evidence.source}, the key is missing or repeats"
        yield Finding(load.source.at("pkcols"), message, "add a column that tells them apart to `pkcols`")


def write_additions(session: Session, files: TaskFiles, proposals: list[LoadProposal]) -> list[str]:
    """Add the proposed columns to the task, and return the lines that say what was added and what was not.

    What is there is never changed. The task's own tests judge each attempt, and a column that they blame is left out
    of the next.
    """
    writer = _Additions(session, files, proposals)
    before = _findings_by_scenario(session, files)
    while True:
        with closing(Edits()) as edits:
            lines = writer.write(edits)
            findings = list(_new_findings(session, files, before)) if edits.paths else []
            if writer.leave_out_blamed(findings):
                continue
            if errors := [finding for _, finding in findings if not finding.warning]:
                message = "the additions would make a test fail, so nothing was added"
                raise Fault.of([Finding(files.task.where, message, _PASTE), *errors])
            edits.keep()
            return [*(f"not added: `{name}`, since {reason}" for name, reason in writer.left_out.items()), *lines]


def _findings_by_scenario(session: Session, files: TaskFiles) -> dict[str, list[Finding]]:
    """Try the task, and those that depend on it, since a new column changes what their `SELECT *` gives."""
    project = files.project
    outcomes = try_task(session, files)
    for other in project.active_task_ids:
        if other != files.task.id and files.task.id in project.with_dependencies([other]):
            outcomes |= {f"{other}::{name}": steps for name, steps in try_task(session, project.files(other)).items()}
    findings: dict[str, list[Finding]] = {}
    for name, steps in outcomes.items():
        findings[name] = [finding for step in steps for finding in (*step.errors, *step.warnings)]
    return findings


def _new_findings(session: Session, files: TaskFiles, old: dict[str, list[Finding]]) -> Iterator[tuple[str, Finding]]:
    """Yield what the scenarios that passed before have come to say, each finding with its scenario."""
    with reopen_task(session, files.project.routes, files.task.id) as (fresh, edited):
        new = _findings_by_scenario(fresh, edited)
    for name, findings in old.items():
        if all(finding.warning for finding in findings):
            said = {finding.message for finding in findings}
            yield from ((name, finding) for finding in new.get(name, []) if finding.message not in said)


class _Additions:
    """Writes the new columns into a task's files, without those that an earlier attempt has ruled out."""

    def __init__(self, session: Session, files: TaskFiles, proposals: list[LoadProposal]) -> None:
        self._files = files
        with start_alone(session, files, files.tests.synthetic) as run:  # None where the table is made from `cols`
            self._in_table = set(run.store.table().columns()) if run.store.knows_table else None
        self.left_out: dict[str, str] = {}  # each column's reason
        self._added: dict[str, ProposedColumn] = {}
        self._proposals = [proposal for proposal in proposals if proposal.load]
        if not files.task.loads:
            self._proposals = [_sole_proposal(files, proposals, self._in_table)]

    def leave_out_blamed(self, findings: list[tuple[str, Finding]]) -> bool:
        """Rule out each new column that a finding names and the task can do without. Return whether there was one."""
        keys = {name for proposal in self._proposals for name in proposal.key}
        known = len(self.left_out)
        for scenario, finding in findings:
            for name in re.findall(r'[`"](\w+)[`"]', finding.message):
                if name in self._added and name not in keys:
                    self.left_out.setdefault(name, f"`{scenario}` would then say: {finding.message}")
                    break
        return len(self.left_out) > known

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
                action = spelling.json_action(proposal)
                text = _with_added_items(text, proposal, ("actions",), [action], proposal.fetch.number)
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
            if column.name in self.left_out or (proposal.load and not column.is_new):
                continue
            if reason := self._objection(proposal, column):
                self.left_out[column.name] = reason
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
                remedy = "add it there, or list it in `contract.optional`"
                return f"the scenario `{scenario}` lacks `{column.data}`: {remedy}"
        return None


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
