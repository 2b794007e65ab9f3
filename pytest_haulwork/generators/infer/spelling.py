"""Writing a proposal as YAML, as SQL and as remarks for the user."""

from collections.abc import Iterator

from pytest_haulwork.core.findings import listing
from pytest_haulwork.definitions.yamledit import as_written
from pytest_haulwork.generators.infer.proposal import LoadProposal, ProposedColumn
from pytest_haulwork.rules.dapu.load import spelled_for_sql

TABLE = "{{target_schema}}.{{target_table}}"


def yaml_lines(proposal: LoadProposal) -> Iterator[str]:
    """Yield `cols`, `pkcols` and the other proposed keys of a json action."""
    yield "cols:"
    for column in proposal.columns:
        yield f"  - {entry(column)}"
    yield f"pkcols: [{', '.join(as_written(spelled_for_sql(name)) for name in proposal.key)}]"
    if proposal.newest:
        yield f"newest: {as_written(spelled_for_sql(proposal.newest))}"
    if proposal.replaces:
        yield "strategy: replace"


def json_action(proposal: LoadProposal, extract: str | None = None) -> str:
    """Return a whole json action that loads the reply of the proposal's request."""
    fetch = proposal.fetch
    assert fetch.output
    origin = {key: value for key, value in fetch.output.source.items() if key in ("type", "dir") and value}
    origin["file"] = fetch.output.place.file
    if fetch.repeated:
        origin["file_is_index"] = True
    lines = ["do: json", f"origin: {as_written(origin)}"]
    if extract:
        lines.append(f"extract: {as_written(extract)}")
    return "\n".join([*lines, *yaml_lines(proposal)])


def entry(column: ProposedColumn) -> str:
    """Return a column as an entry of `cols`."""
    parts = {"name": spelled_for_sql(column.name), "from": column.origin, "data": column.data, "type": column.type}
    return as_written(parts | {"format": column.format} if column.format else parts)


def create_table(proposal: LoadProposal) -> str:
    """Return the CREATE TABLE statement for a proposal."""
    parts = []
    for column in proposal.columns:
        is_promised = column.field is not None and column.field.is_promised
        parts.append(f"{spelled_for_sql(column.name)} {column.sql_type}{' NOT NULL' if is_promised else ''}")
    key = proposal.key
    if not key and proposal.task.is_under_dapu:  # dapu loads no table that lacks the constraint
        key = [proposal.free_name("row_id")]
        parts.append(f"{key[0]} bigint GENERATED ALWAYS AS IDENTITY")
    if key:
        constraint = spelled_for_sql(proposal.task.constraint)
        parts.append(f"CONSTRAINT {constraint} UNIQUE ({', '.join(map(spelled_for_sql, key))})")
    body = ",\n".join(f"    {part}" for part in parts)
    return f"CREATE TABLE {TABLE} (\n{body}\n);"


def add_columns(columns: list[ProposedColumn]) -> str:
    """Return the ALTER TABLE that adds these columns. None is NOT NULL, since the present rows have no value."""
    additions = (f"    ADD COLUMN {spelled_for_sql(column.name)} {column.sql_type}" for column in columns)
    return f"ALTER TABLE {TABLE}\n" + ",\n".join(additions) + ";"


def remarks(proposal: LoadProposal) -> Iterator[str]:
    """Yield all that the user has to decide about a proposal."""
    yield from list_remarks(proposal)
    if not proposal.task.is_under_dapu and any(column.data == "@" for column in proposal.columns):
        yield "If the reply is a map with a row under each key, set `extract: items(@)` and infer again."
    yield from column_remarks(proposal)
    yield from absence_remarks(proposal, proposal.columns)


def column_remarks(proposal: LoadProposal) -> Iterator[str]:
    """Yield the remarks about the key, `newest` and the types."""
    in_key = [column for column in proposal.columns if column.name in proposal.key and proposal.evidence.is_described]
    if unsure := [column.name for column in in_key if column.field and not column.field.is_promised]:
        yield f"The schema does not promise a value for the key, and a load fails without one: {listing(unsure)}."
    if not proposal.key:
        effect = "each run replaces all rows" if proposal.replaces else "each run would add them again"
        yield f"There is no key: no field is known to tell the rows apart, so {effect}."
        yield "Name one in `pkcols` and in the table's UNIQUE constraint."
        if possible := [field.path for field in proposal.possible_keys]:
            yield f"These do not repeat in the sample: {listing(possible)}."
    if proposal.newest and not (proposal.load and proposal.load.newest):
        yield newest_remark(proposal)
    if guessed := [column.name for column in proposal.columns if column.field and column.field.is_guessed]:
        yield f"No value was seen, so the type is a guess: {listing(guessed, 20)}."


def newest_remark(proposal: LoadProposal) -> str:
    return f"With `newest: {proposal.newest}`, an older version of a record never replaces a later one."


def list_remarks(proposal: LoadProposal) -> Iterator[str]:
    """Yield how to load each list of objects as the rows."""
    takes_path = not proposal.task.is_under_dapu and not proposal.fetch.records_path
    for field in proposal.lists:
        if proposal.is_envelope and takes_path:
            setting = f"`records_path: {as_written(field.path)}` in `api_source`"
        else:
            setting = f"`extract: {as_written(field.path)}` in the json action"
        yield f"If `{field.path}` lists the rows, set {setting} and infer again."


def absence_remarks(proposal: LoadProposal, columns: list[ProposedColumn]) -> Iterator[str]:
    """Yield a warning about the columns that the schema does not require, where no sample shows that they come."""
    names = [column.name for column in columns if column.field and column.field.may_be_absent]
    if names and not proposal.evidence.records.rows:
        yield f"The schema lets these be absent: {listing(names, 20)}."
        yield "A load fails where every record lacks one, unless `contract.optional` lists it."
