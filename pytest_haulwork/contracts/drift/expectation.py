"""What a task expects: the records of its recording, or of a written scenario."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from http import HTTPStatus
from itertools import filterfalse
from typing import Any
from urllib.parse import unquote

from msgspec import Struct

from pytest_haulwork.actions.load.records import lacks
from pytest_haulwork.contracts.drift.summary import (
    SAMPLE_SIZE,
    FieldFacts,
    Key,
    ReadField,
    Row,
    Summary,
    envelope_of,
    facts_of,
    fields_of_load,
    fields_of_reply,
    keys_in,
)
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Fault
from pytest_haulwork.definitions.actions import Column, JsonLoad
from pytest_haulwork.definitions.expressions.paths import SEARCH_ERRORS, Deletion, json_path
from pytest_haulwork.definitions.restapi import RestApi
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.definitions.testfiles.testfile import Fake, Params, Scenario, params_key, read_fakes
from pytest_haulwork.http.fakes.api import reply_of

_PLACEHOLDER = r"\{\{.*?\}\}|%[A-Z_]\w+%"
_SAYS_DELETED = r"(?i)delet|remov|tombstone"
_PLAIN_PARAM = r"\{\{\s*(\w+)\s*\}\}"


class ExpectedReplies(Struct, frozen=True):
    """What the replies of one restapi action hold outside their records."""

    facts: dict[ReadField, FieldFacts]
    envelopes: list[Any]


class Expectation(Struct, frozen=True):
    """What a task expects of its API."""

    scenario: Scenario
    replies: dict[int, ExpectedReplies]  # by the number of the action
    records: dict[int, Summary]

    @property
    def facts(self) -> dict[ReadField, FieldFacts]:
        parts: list[ExpectedReplies | Summary] = [*self.replies.values(), *self.records.values()]
        return {field: facts for part in parts for field, facts in part.facts.items()}

    @property
    def sparse(self) -> list[ReadField]:
        """The columns' fields that only some records have, here or in a recording that this one has replaced."""
        remembered = self.scenario.sparse
        of_columns = [(field, facts) for field, facts in self.facts.items() if field.role == "column"]
        return [field for field, facts in of_columns if facts.is_sparse or field.name in remembered]

    def sparse_columns(self, load: JsonLoad) -> set[str]:
        """Return the columns of a load that count as `optional`, because they read a sparse field."""
        return {field.column.name for field in self.sparse if field.column and field.column in load.columns}


def read_expectation(task: Task, scenario: Scenario) -> Expectation:
    """Return what a scenario's replies lead a task to expect. Raises Fault for a recorded reply that is unreadable."""
    replies = {}
    records = {}
    for fetch, fakes in _fakes_by_action(task, scenario):
        loads = task.loads_of(fetch)
        answers = [answer for fake in fakes for answer in _answers(fetch, fake, scenario)] if loads else []
        bodies = [body for body, _ in answers]
        facts = {field: facts_of(field.read, bodies) for field in fields_of_reply(fetch, loads, task.table_name)}
        replies[fetch.number] = ExpectedReplies(facts, list(map(envelope_of, bodies[:SAMPLE_SIZE])))
        records[fetch.number] = [(_records(fetch, body), params) for body, params in answers]
    summaries = {}
    for load in task.loads:
        pages = [page for fetch in task.fetches_for(load) for page in records[fetch.number]]
        summaries[load.number] = _summary(task, load, pages)
    return Expectation(scenario, replies, summaries)


def recorded_failures(task: Task, fetch: RestApi, recorded: Scenario) -> Callable[[Params, int], bool]:
    """Return a test for whether some params have failed in a recording, and with that HTTP status or 0."""
    failed = set(map(params_key, recorded.expected.failed_params or []))
    position = task.fetches.index(fetch) + 1
    statuses = defaultdict(set)  # by the params that the request shows
    for fake in read_fakes(recorded) if failed else ():
        reply = fake.replies[-1]
        if fake.restapi == position and (reply.error or reply.status >= HTTPStatus.BAD_REQUEST):
            statuses[frozenset(_params(fetch, fake).items())].add(0 if reply.error else reply.status)
    names = {name for shown in statuses for name, _ in shown}
    of_any = set().union(*statuses.values()) or {0}

    def has_failed(params: Params, status: int) -> bool:
        shown = frozenset((name, str(params.get(name))) for name in names)
        return params_key(params) in failed and status in statuses.get(shown, of_any)

    return has_failed


def column_values(column: Column, rows: list[Row]) -> list[Any]:
    """Return what a column's path gives for each row, or only None if the path fails."""
    if column.origin == "const":
        return [column.data] * len(rows)
    try:
        return json_path(column.path or "@").search_each([getattr(row, column.origin) for row in rows])
    except SEARCH_ERRORS:
        return [None] * len(rows)


def key_columns(load: JsonLoad) -> list[Column]:
    """Return the columns by which the same record is known on both sides."""
    return [column for column in load.value_columns if column.name in load.keys]


def _summary(task: Task, load: JsonLoad, pages: list[tuple[list[Any], dict[str, str]]]) -> Summary:
    records: list[Any] = []
    parents: list[Any] = []  # only those that give a row
    children: list[Any] = []
    first: list[Row] = []
    for page, params in pages:
        if not (load.extract or load.deleted):
            records += page
            first += [Row(record, None, params) for record in page[: SAMPLE_SIZE - len(first)]]
            continue
        for record, own in _with_children(load, page):
            records.append(record)
            parents += [record] if own else []
            children += own
            first += [Row(record, child, params) for child in own[: SAMPLE_SIZE - len(first)]]
    sources = {"data": parents if load.extract else records, "extract": children}
    fields = list(fields_of_load(load, task.table_name))
    if not (load.extract or load.deleted):
        sources["data"] = _without_markers(load, fields, records)
    facts = {}
    for field in fields:
        facts[field] = facts_of(field.read, records if field.role == "extract" else sources[field.origin])
    key_values = [column_values(column, first) for column in key_columns(load)]
    keyed: dict[Key, Row] = {}
    if key_values and not any(None in values for values in key_values):
        keyed = dict(zip(keys_in(key_values), first, strict=True))
    return Summary(len(children if load.extract else records), facts, first, first, keyed)


def _without_markers(load: JsonLoad, fields: list[ReadField], records: list[Any]) -> list[Any]:
    """Return the records without the deletion markers that no `deleted` names, which would make each field sparse.

    A marker lacks all that the columns read beside the key. Where that is one field, it must also say that it is one.
    """
    paths = {field.read.steps for field in fields if field.column and field.column.name not in load.keys}

    def is_marker(record: dict[str, Any]) -> bool:
        if not all(lacks(record, steps) for steps in paths):
            return False
        return len(paths) > 1 or bool(re.search(_SAYS_DELETED, jsontext.one_line(record)))

    return list(filterfalse(is_marker, records)) if load.keys and paths else records


def _with_children(load: JsonLoad, records: list[Any]) -> Iterator[tuple[Any, list[Any]]]:
    """Yield each record with its children, without deletion markers. Without `extract`, a record is its own child."""
    deletion = Deletion(load.deleted) if load.deleted else None
    for record in records:
        with suppress(*SEARCH_ERRORS):
            children = _as_list(json_path(load.extract or "@").search(record))
            if deletion is None:
                yield record, children
            elif not deletion.applies_to(record):
                yield record, [child for child in children if not deletion.marks_deleted(child)]
            elif not deletion.marks_deleted(record):
                yield record, children


def _records(fetch: RestApi, body: Any) -> list[Any]:
    with suppress(*SEARCH_ERRORS):
        found = _as_list(json_path(fetch.records_path or "@").search(body))
        return [record for record in found if isinstance(record, dict)]
    return []


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return [value]
    return value if isinstance(value, list) else []


def _answers(fetch: RestApi, fake: Fake, scenario: Scenario) -> Iterator[tuple[Any, dict[str, str]]]:
    """Yield the decoded body of each of a fake's successful replies, with its params."""
    params = _params(fetch, fake)
    failed = ({name: str(one.get(name)) for name in params} for one in scenario.expected.failed_params or [])
    if params and params in failed:  # its error may have come as a 200
        return
    for listed in fake.replies:
        if listed.error or listed.status == HTTPStatus.ACCEPTED:
            continue
        reply = reply_of(listed, scenario.folder, fake.where)
        if scenario.kind != "recorded" or "Content-Type" in dict(listed.headers):  # as NDJSON and CSV are recorded
            reply.declared_format = fetch.request.format
        try:
            if reply.ok and reply.body:
                yield reply.json, params
        except jsontext.NotJson as reason:
            if scenario.kind == "recorded":
                message = f"the recorded reply {f'in {listed.file} ' if listed.file else ''}cannot be read: {reason}"
                raise Fault(fake.where, message, "restore the file, or record again with --haulwork-record") from None


def _fakes_by_action(task: Task, scenario: Scenario) -> Iterator[tuple[RestApi, list[Fake]]]:
    """Yield each restapi action with the fakes that answer it: by their path, or else by their recorded position."""
    fakes = read_fakes(scenario)
    by_position = dict(enumerate(task.fetches, 1))
    owners: dict[int | None, RestApi] = {}
    for fake in fakes:
        if fake.restapi and fake.restapi not in owners:
            fitting = [fetch for fetch in task.fetches if _could_send(fetch, fake)]
            if by_position.get(fake.restapi) in fitting:
                owners[fake.restapi] = by_position[fake.restapi]
            elif fitting:
                owners[fake.restapi] = fitting[0]
    for position, fetch in by_position.items():
        if scenario.kind != "recorded":
            by_path = [fake for fake in fakes if _could_send(fetch, fake)]
            yield fetch, by_path or [fake for fake in fakes if fake.path is None]
            continue
        if fetch not in owners.values():
            owners.setdefault(position, fetch)
        yield fetch, [fake for fake in fakes if owners.get(fake.restapi) is fetch]


def _could_send(fetch: RestApi, fake: Fake) -> bool:
    request = fetch.request
    return fake.api in (None, request.api) and fake.method in (None, request.method) and bool(_in_path(fetch, fake))


def _in_path(fetch: RestApi, fake: Fake) -> re.Match[str] | None:
    """Match a fake's path to the action's, with a group for each placeholder."""
    literals = re.split(_PLACEHOLDER, fetch.request.path.value.partition("?")[0].strip("/"))
    return re.fullmatch("([^/]+)".join(map(re.escape, literals)), (fake.path or "").strip("/"))


def _params(fetch: RestApi, fake: Fake) -> dict[str, str]:
    """Return the params of a repeat that a fake's path and query show. A row's key may come from them."""
    path, _, query = fetch.request.path.value.partition("?")
    match = _in_path(fetch, fake)
    sent = list(zip(re.findall(_PLACEHOLDER, path), map(unquote, match.groups()), strict=True)) if match else []
    templates = [(key, text) for key, text, _ in fetch.request.params.texts()]
    templates += [pair.partition("=")[::2] for pair in query.split("&")]
    sent += [(text, value) for key, text in templates for value in fake.query.get(key, ())]
    return {plain[1]: value for text, value in sent if (plain := re.fullmatch(_PLAIN_PARAM, text))}
