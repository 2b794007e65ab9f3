"""Proposing a load for each request of a task, and finding where its present `cols` disagree with its replies."""

from collections.abc import Iterator
from contextlib import suppress

from pytest_haulwork import HaulworkError
from pytest_haulwork.contracts.schemas.definitioncheck import check_contracts
from pytest_haulwork.contracts.schemas.documents import Documents
from pytest_haulwork.contracts.schemas.fields import RecordField
from pytest_haulwork.contracts.schemas.sources import Contracts
from pytest_haulwork.core.findings import Finding, suggest
from pytest_haulwork.definitions.actions import Column, JsonLoad
from pytest_haulwork.definitions.columns.documents import JSON
from pytest_haulwork.definitions.columns.types import column_type
from pytest_haulwork.definitions.expressions.paths import SEARCH_ERRORS, json_path
from pytest_haulwork.definitions.expressions.reads import Read
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.generators.infer.evidence import Evidence, from_samples, from_schema, sampled_replies
from pytest_haulwork.generators.infer.proposal import LoadProposal, tells_apart
from pytest_haulwork.scenarios.checking import check_definition
from pytest_haulwork.scenarios.session import Session


def propose_loads(session: Session, tasks: list[TaskFiles]) -> Iterator[tuple[TaskFiles, list[LoadProposal]]]:
    """Yield each task with its proposals. An OpenAPI document may be fetched, but no data.

    Raises HaulworkError for a task whose files cannot be read, or of whose records nothing is known.
    """
    online = Contracts(Documents(session.network))
    for files in tasks:
        _require_readable(session, files)
        proposals = list(_proposals(session, online, files))
        if not proposals:
            raise HaulworkError(_why_nothing_is_known(online, files))
        yield files, proposals


def _require_readable(session: Session, files: TaskFiles) -> None:
    """Raise unless the task's files can be read.

    Other faults pass, since a task that needs its columns inferred is seldom complete.
    """
    errors = check_definition(session, files).errors
    has_bad_path = any(finding.code == "bad-jmespath" for finding in errors)
    if has_bad_path or not all(checked.whole for checked in files.checked):
        raise HaulworkError("\n".join(["correct these first:", *map(str, errors)]))


def _proposals(session: Session, online: Contracts, files: TaskFiles) -> Iterator[LoadProposal]:
    for fetch in files.task.fetches:
        samples = sampled_replies(session, files, fetch)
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
