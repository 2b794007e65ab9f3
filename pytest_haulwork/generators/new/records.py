"""Where the records stand in a reply, and the json action and the table that a new task gets for them."""

import re
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from pytest_haulwork.contracts.schemas.fields import snake_case
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import counted, listing
from pytest_haulwork.definitions.expressions.reads import Steps, as_jmespath
from pytest_haulwork.generators.infer import spelling
from pytest_haulwork.generators.infer.proposal import LoadProposal
from pytest_haulwork.generators.new.draft import Draft

_USUAL_NAMES = {
    *("data", "items", "results", "result", "records", "rows", "objects", "entries", "entry", "value", "values"),
    *("features", "hits", "docs", "nodes", "edges", "content", "elements", "list", "member", "resources"),
}
_ABOUT_THE_REPLY = {
    *("links", "link", "included", "includes", "errors", "warnings", "facets", "aggregations", "meta", "metadata"),
    *("pagination", "paging", "sort", "filters", "columns", "schema", "context"),
}
_NEVER_A_PART = ("data", "results", "records", "entry", "features")  # an id beside these is the reply's own
_OWN_ID = ("id", "uuid", "guid", "pk")
_DEEPEST = 3


class FoundRecords(Struct, frozen=True):
    """Where a reply's records are, or why that cannot be told."""

    path: str | None = None  # None where they are the reply itself
    note: str = ""  # what was guessed
    doubt: str = ""  # why they cannot be told


def find_records(value: Any, nouns: list[str]) -> FoundRecords:
    """Guess where a reply's records are. `nouns` are what the task and the request call them."""
    if isinstance(value, list):
        if kinds := [jsontext.kind_of(item) for item in value if not isinstance(item, dict)]:
            return FoundRecords(doubt=f"the reply is a list that holds {kinds[0]}, and a record is an object")
        return FoundRecords(doubt="" if value else "the reply is an empty list")
    if not isinstance(value, dict) or not value:
        return FoundRecords(doubt="no field of the reply is known")
    lists = _lists_in(value)
    wanted = {snake_case(noun) for noun in nouns}
    for names in (wanted, _USUAL_NAMES):
        named = [steps for steps in lists if _word(steps) in names]
        if len(named) != 1:
            continue
        if names is wanted or _word(named[0]) in _NEVER_A_PART or not _has_own_id(value, named[0]):
            return _in_list(named[0], lists)
    filled = [steps for steps, items in lists.items() if items and not _has_own_id(value, steps)]
    if len(filled) > 1:
        return FoundRecords(doubt=f"any of {listing(f'`{as_jmespath(steps)}`' for steps in filled)} may hold them")
    if filled:
        return _in_list(filled[0], lists)
    return _single_record(value, lists, wanted | _USUAL_NAMES)


def _in_list(steps: Steps, lists: dict[Steps, list[Any]]) -> FoundRecords:
    path = as_jmespath(steps)
    if not lists[steps]:
        return FoundRecords(doubt=f"`{path}` is empty")
    note = f"The records are the items of `{path}`."
    if others := [f"`{as_jmespath(other)}`" for other, items in lists.items() if items and other != steps]:
        note += f" Nothing is loaded of {listing(others)}."
    return FoundRecords(path, note)


def _single_record(value: dict[str, Any], lists: dict[Steps, list[Any]], names: set[str]) -> FoundRecords:
    """Judge a reply without a list of records: it is one record, wraps one, or needs a person's eye."""
    if _has_own_id(value, ()):
        return FoundRecords(note="The reply is one record.")
    objects = {name: inner for name, inner in value.items() if isinstance(inner, dict) and inner}
    with_id = [name for name, inner in objects.items() if _has_own_id(inner, ())]
    if len(with_id) == 1:
        return FoundRecords(as_jmespath((with_id[0],)), f"The reply holds one record, in `{with_id[0]}`.")
    if len(objects) == len(value) > 1:
        doubt = "the reply may be a map with a record under each key, which `extract: items(@)` reads"
        return FoundRecords(doubt=doubt)
    if empty := [f"`{as_jmespath(steps)}`" for steps, items in lists.items() if not items]:
        return FoundRecords(doubt=f"{listing(empty)} holds nothing")
    if named := [name for name, inner in value.items() if isinstance(inner, list) and _word((name,)) in names]:
        return FoundRecords(doubt=f"the items of `{named[0]}` are not objects")
    return FoundRecords(note="The reply has no list of objects, so it is one record.")


def _lists_in(value: dict[str, Any]) -> dict[Steps, list[Any]]:
    """The lists of objects outside other lists, and the empty lists."""
    lists = {}
    objects: list[tuple[Steps, dict[str, Any]]] = [((), value)]
    for steps, fields in objects:
        for name, inner in fields.items():
            if _word((name,)) in _ABOUT_THE_REPLY:
                continue
            if isinstance(inner, dict) and len(steps) < _DEEPEST:
                objects.append(((*steps, name), inner))
            elif isinstance(inner, list) and all(isinstance(item, dict) for item in inner):
                lists[(*steps, name)] = inner
    return lists


def _has_own_id(value: dict[str, Any], steps: Steps) -> bool:
    """Whether an object on the way to these steps is a record itself, so that a list there is only a part of it."""
    for step in (*steps[:-1], None):
        if any(snake_case(name) in _OWN_ID and not name.startswith("@") for name in value):
            return True
        value = value[str(step)] if step is not None else value
    return False


def _word(steps: Steps) -> str:
    """A list's name without a prefix such as `hydra:`."""
    return snake_case(re.sub(r"^\w+:", "", str(steps[-1])))


def take_records(draft: Draft, records: FoundRecords) -> None:
    """Write into the draft where the records are, or that they were not found.

    dapu has no `records_path`, so under dapu the json action's `extract` leads to them.
    """
    if records.doubt:
        draft.doubt_records(records.doubt)
    elif not draft.is_under_dapu:
        draft.source["records_path"] = records.path
    if records.note:
        draft.notes.append(records.note)
    draft.write()


def write_load(draft: Draft, proposal: LoadProposal, records: FoundRecords) -> None:
    """Write the task's json action, with the key's columns first, and note what was guessed."""
    extract = records.path if draft.is_under_dapu else None
    draft.notes += _notes(proposal)
    columns = sorted(proposal.columns, key=lambda column: column.name not in proposal.key)
    if extract:
        columns = [replace(column, origin="extract") if column.field else column for column in columns]
    proposal.keep_only(columns)
    draft.write(spelling.json_action(proposal, extract))


def write_table(draft: Draft, proposal: LoadProposal) -> None:
    draft.edits.write(draft.folder / "ver" / "001.sql", spelling.create_table(proposal) + "\n")


def _notes(proposal: LoadProposal) -> list[str]:
    evidence = proposal.evidence
    rows = evidence.records.rows
    source = evidence.source if evidence.is_described else counted(len(rows), "record")
    notes = [f"The table has {counted(len(proposal.columns), 'column')}, whose types come from {source}."]
    if proposal.key:
        notes.append(f"The key is {listing(f'`{name}`' for name in proposal.key)}.")
        notes.append("Each run merges by the key. A merge leaves deleted records in the table.")
    notes += spelling.column_remarks(proposal)
    if lists := [f"`{field.path}`" for field in proposal.lists]:
        notes.append(f"These lists of objects are stored as jsonb: {listing(lists)}.")
    return notes
