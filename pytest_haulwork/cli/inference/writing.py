"""`haulwork infer --write`: additions that break nothing. What is there is never changed."""

import os
import shutil
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from pytest_haulwork.cli.inference import spelling
from pytest_haulwork.cli.inference.proposal import Proposal, Proposed
from pytest_haulwork.cli.inference.yamledit import NotEditable, with_items
from pytest_haulwork.core.findings import Fault, counted, listing, short_path
from pytest_haulwork.core.textfiles import read_bytes, replacing
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.reads import Read, missing_from
from pytest_haulwork.scenarios.runner import ScenarioRun
from pytest_haulwork.scenarios.sandbox import Sandbox
from pytest_haulwork.scenarios.session import Session


def write_additions(session: Session, files: TaskFiles, proposals: list[Proposal]) -> Iterator[str]:
    """Says what it did, and what it left."""
    definition = files.task.source.file
    text = old_text = read_bytes(definition).decode()
    in_table = _columns_in_table(session, files)
    added: dict[str, Proposed] = {}
    statements = []
    for proposal in proposals:
        if proposal.load is None:
            continue
        columns = []
        for column in (column for column in proposal.columns if column.is_new):
            if reason := _objection(files, proposal, column, in_table, added):
                yield f"not added: `{column.name}`, since {reason}"
            else:
                columns.append(column)
        if columns:
            path = ("actions", proposal.load.number - 1, "cols")
            text = _edited(text, proposal, path, list(map(spelling.entry, columns)))
            added |= {column.name: column for column in columns}
            yield from spelling.absence_remarks(proposal, columns)
    if added and in_table is not None:
        statements.append(spelling.add_columns(list(added.values())))
    if not files.task.loads:
        proposal = _only_one(files, proposals, in_table)
        text = _edited(text, proposal, ("actions",), [_json_action(proposal)], proposal.fetch.number)
        added = {column.name: column for column in proposal.columns}
        statements.append(spelling.create_table(proposal))
        yield from spelling.remarks(proposal)
    if text == old_text:
        yield "nothing to add"
        return
    if statements:
        yield f"wrote {short_path(_write_version(files, statements))}"
    _replace(definition, text)
    yield f"added {counted(len(added), 'column')} to {short_path(definition)}: {listing(added, 20)}"


def _columns_in_table(session: Session, files: TaskFiles) -> set[str] | None:
    """None where the table is made from `cols`."""
    with (
        closing(Sandbox(session, files.project)) as sandbox,
        closing(ScenarioRun(sandbox, files, files.tests.synthetic)) as run,
    ):
        return set(run.store.table().columns()) if run.store.knows_table else None


def _objection(
    files: TaskFiles, proposal: Proposal, column: Proposed, in_table: set[str] | None, added: dict[str, Proposed]
) -> str | None:
    assert column.field
    if column.name in (in_table or ()):
        return "the table has a column of that name, which something else may fill"
    if column.name in added and added[column.name].type != column.type:
        return "another action gives it another type"
    if column.field.is_guessed:
        return "no value was seen, so its type is not known"
    level = proposal.evidence.level(column.origin)
    is_optional = column.name in files.tests.contract.optional_columns
    for scenario in level.lists:
        if not is_optional and missing_from([Read(column.field.keys)], level.rows_of(scenario)):
            return f"the scenario `{scenario}` lacks `{column.data}`: add it there, or list it in `contract.optional`"
    return None


def _only_one(files: TaskFiles, proposals: list[Proposal], in_table: set[str] | None) -> Proposal:
    remedy = "run `haulwork infer` without --write, and paste what you need"
    if len(proposals) > 1 or proposals[0].fetch.output is None:
        raise Fault(files.task.where, "the task has no json action, and it is not clear which reply it wants", remedy)
    if in_table is not None:
        raise Fault(files.task.where, "the task has a table but no json action, and they might not fit", remedy)
    if proposals[0].is_envelope:
        message = "the reply looks like a wrapper around its rows, so nothing was added"
        raise Fault(
            proposals[0].fetch.where, message, f"if it is the row, {remedy}", *spelling.list_remarks(proposals[0])
        )
    return proposals[0]


def _json_action(proposal: Proposal) -> str:
    fetch = proposal.fetch
    assert fetch.output
    origin = {key: value for key, value in fetch.output.source.items() if key in ("type", "dir")}
    origin["file"] = fetch.output.place.file
    if fetch.repeated:
        origin["file_is_index"] = True
    return "\n".join(["do: json", f"origin: {spelling.mapping(origin)}", *spelling.yaml_lines(proposal)])


def _edited(
    text: str, proposal: Proposal, path: tuple[str | int, ...], items: list[str], place: int | None = None
) -> str:
    try:
        return with_items(text, path, items, place)
    except NotEditable:
        message = f"`{path[-1]}` is written with YAML anchors, so nothing was added"
        where = (proposal.load or proposal.fetch).where
        raise Fault(where, message, "run `haulwork infer` without --write, and paste what you need") from None


def _write_version(files: TaskFiles, statements: list[str]) -> Path:
    versions = files.project.versions(files.task.id)
    number = versions[-1].number + 1 if versions else 1
    last = files.task.last_version
    if last is not None and last < number:
        message = "`upgrade` would keep a new ver/ file from being applied, so nothing was added"
        raise Fault(files.task.source.at("upgrade"), message, f"remove `upgrade`, or raise it to {number}")
    name = versions[-1].path.name if versions else "000"
    digits = len(name) - len(name.lstrip("0123456789"))
    path = files.task.folder / "ver" / f"{number:0{digits}}.sql"
    path.parent.mkdir(exist_ok=True)
    with replacing(path) as file:
        file.write("\n".join([*statements, ""]).encode())
    return path


def _replace(path: str, text: str) -> None:
    with replacing(os.path.realpath(path)) as file:
        file.write(text.encode())
        shutil.copymode(path, file.name)
