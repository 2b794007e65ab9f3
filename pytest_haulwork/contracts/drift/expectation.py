"""What a task expects: the records of its recording, or of a written scenario."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from http import HTTPStatus
from typing import Any
from urllib.parse import unquote

from msgspec import Struct

from pytest_haulwork.contracts.drift.summary import (
    SAMPLE_SIZE,
    FieldFacts,
    Key,
    ReadField,
    Row,
    Summary,
    deletion_types,
    envelope_of,
    facts_of,
    fields_of_load,
    fields_of_reply,
    key_columns,
    keys_in,
    without_markers,
)
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Fault
from pytest_haulwork.definitions.actions import Column, JsonLoad
from pytest_haulwork.definitions.analysis.secrets import hidden_in_recording
from pytest_haulwork.definitions.analysis.suppliers import Supplier
from pytest_haulwork.definitions.expressions.paths import SEARCH_ERRORS, Deletion, json_path
from pytest_haulwork.definitions.restapi import RestApi
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.definitions.testfiles.testfile import Fake, Params, Scenario, params_key, read_fakes
from pytest_haulwork.definitions.window import WINDOW_NAMES
from pytest_haulwork.http.fakes.api import reply_of

_PLACEHOLDER = r"\{\{.*?\}\}|%[A-Z_]\w+%"
_PLAIN_PARAM = r"\{\{\s*(\w+)\s*\}\}"


class ExpectedReplies(Struct, frozen=True):
    """What the replies of one restapi action hold outside their records."""

    facts: dict[ReadField, FieldFacts]
    envelopes: list[Any]
    page_length: int  # of the longest


class Expectation(Struct, frozen=True):
    """What a task expects of its API."""

    supplier: Task  # the task itself, or the one whose replies it loads
    scenario: Scenario  # of the supplier
    replies: dict[int, ExpectedReplies]  # by the number of the action, for the task's own requests
    records: dict[int, Summary]
    redacted: list[tuple[str, ...]]  # the fields that have stand-ins, if the scenario is a recording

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


def read_expectation(task: Task, supplier: Supplier, scenario: Scenario) -> Expectation:
    """Return what a supplier's scenario leads a task to expect. Raises Fault if a recorded reply is unreadable."""
    replies = {}
    records = {}
    for fetch, fakes in _fakes_by_action(supplier.files.task, scenario):
        loads = supplier.loads_of(fetch)
        answers = [answer for fake in fakes for answer in _answers(fetch, fake, scenario)] if loads else []
        records[fetch] = [(records_of(fetch, body), params) for body, params in answers]
        if fetch in task.fetches:
            bodies = [body for body, _ in answers]
            facts = {field: facts_of(field.read, bodies) for field in fields_of_reply(fetch, loads, task.table_name)}
            page_length = max((len(page) for page, _ in records[fetch]), default=0)
            replies[fetch.number] = ExpectedReplies(facts, list(map(envelope_of, bodies[:SAMPLE_SIZE])), page_length)
    summaries = {}
    for load in task.loads:
        pages = [page for fetch in supplier.fetches_by_load.get(load, ()) for page in records[fetch]]
        summaries[load.number] = _summary(task, load, pages)
    redacted = hidden_in_recording(supplier.files, scenario)
    return Expectation(supplier.files.task, scenario, replies, summaries, redacted)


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
    sources["data"] = without_markers(load, fields, sources["data"], by_shape=True)
    facts = {}
    for field in fields:
        facts[field] = facts_of(field.read, records if field.role == "extract" else sources[field.origin])
    key_values = [column_values(column, first) for column in key_columns(load)]
    keyed: dict[Key, Row] = {}
    if key_values and not any(None in values for values in key_values):
        keyed = dict(zip(keys_in(key_values), first, strict=True))
    every_record = [record for page, _ in pages for record in page] if load.deleted else []
    size = len(children if load.extract else records)
    return Summary(size, facts, first, first, keyed, deletion_types(fields, every_record))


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


def records_of(fetch: RestApi, body: Any) -> list[Any]:
    """Return the records in a reply, or none if `records_path` fails on it."""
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
    """Return the params of a repeat that a fake's request shows. A row's key may come from them."""
    params: dict[str, str] = {}
    for template, sent in _filled_templates(fetch, fake):
        parts = re.split(_PLAIN_PARAM, template)  # literal texts and names, in turn
        if found := re.fullmatch("(.+?)".join(map(re.escape, parts[::2])), sent, re.DOTALL):
            params.update(zip(parts[1::2], found.groups(), strict=True))
    return {name: value for name, value in params.items() if name not in WINDOW_NAMES}


def _filled_templates(fetch: RestApi, fake: Fake) -> Iterator[tuple[str, str]]:
    """Yield each template in the request's path, query, headers and body, with what a fake has in its place."""
    request = fetch.request
    path, _, query = request.path.value.partition("?")
    if match := _in_path(fetch, fake):
        yield from zip(re.findall(_PLACEHOLDER, path), map(unquote, match.groups()), strict=True)
    templates = [pair.partition("=")[::2] for pair in query.split("&")]
    for setting in (request.params, request.body, *request.headers):
        templates += [(key, text) for key, text, _ in setting.texts()]
    for name, value in jsontext.leaves([fake.query, fake.form, fake.headers, fake.json or {}]):
        for key, text in templates:
            if "{{" in text and key.lower() == name.lower() and (key, value) not in templates:
                yield text, jsontext.as_text(value)
