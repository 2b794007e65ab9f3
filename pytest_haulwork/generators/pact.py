"""The work of `haulwork pact`: files with which an API's own team can check what the tasks need of it."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from decimal import Decimal
from itertools import takewhile
from typing import Any
from urllib.parse import urlsplit

import msgspec
from msgspec import UNSET, Struct

from pytest_haulwork.actions.context import ActionContext, Observer
from pytest_haulwork.actions.outcome import blocker_among
from pytest_haulwork.contracts.drift.expectation import Expectation, read_expectation
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Fault, Finding, listing
from pytest_haulwork.core.hiding import Keys
from pytest_haulwork.definitions.actions import JsonLoad
from pytest_haulwork.definitions.analysis.feeds import Shape, deletion_feeds, paging_reads, record_steps, reply_feeds
from pytest_haulwork.definitions.analysis.suppliers import other_loaders, suppliers_of
from pytest_haulwork.definitions.expressions.reads import ANY_KEY, Steps, keys_of
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.restapi import Repeat, RestApi
from pytest_haulwork.generators.trials import LeftOut, require_definition, start_alone
from pytest_haulwork.http.client import Exchange
from pytest_haulwork.http.decoding import Records
from pytest_haulwork.http.messages import Reply, Request, encoded
from pytest_haulwork.scenarios.recordings.record import replayed_base
from pytest_haulwork.scenarios.recordings.redaction import HiddenInRecording
from pytest_haulwork.scenarios.recordings.scrubbing import RecordedEnvironment, Scrubber, request_pattern
from pytest_haulwork.scenarios.run import ScenarioRun
from pytest_haulwork.scenarios.runner import definition_of
from pytest_haulwork.scenarios.session import Session

Json = dict[str, Any]

# Only types are matched, so no real value need leave the project.
_EXAMPLES = {str: "text", bool: True, int: 1, Decimal: 1}


class Pact(Struct):
    """What the tasks of one route need of one of its API aliases."""

    route: str
    alias: str
    interactions: list[Json] = []

    def text(self) -> str:
        """Return the Pact file, in specification 3."""
        document = {
            "consumer": {"name": self.route},
            "provider": {"name": self.alias},
            "interactions": self.interactions,
            "metadata": {"pactSpecification": {"version": "3.0.0"}},
        }
        return msgspec.json.format(jsontext.dumps(document), indent=2).decode() + "\n"


class PactExport(Struct):
    """The pacts of some tasks, with what their reader should know."""

    pacts: list[Pact] = []
    notes: list[str] = []
    faults: list[Finding] = []


class _Reader(Struct, frozen=True):
    """A task that loads the replies of the task whose pact is written. That may be the same task."""

    loads_of: Callable[[RestApi], list[JsonLoad]]
    optional_columns: set[str]
    expectation: Expectation


class _Answers(Observer):
    """Keeps each restapi action's first successful request, its successful replies and its params."""

    def __init__(self) -> None:
        self.requests: dict[int, Request] = {}  # by the action's number
        self.statuses: dict[int, int] = {}
        self.bodies: dict[int, list[Any]] = {}  # of the replies that are JSON
        self.repeats: list[Repeat] = []

    def queried(self, context: ActionContext, fetch: RestApi, repeats: list[Repeat]) -> list[Repeat]:
        self.repeats += repeats
        return repeats

    def exchanged(self, context: ActionContext, fetch: RestApi, exchange: Exchange) -> None:
        reply = exchange.reply
        if isinstance(reply, Reply) and reply.ok and not (reply.is_made_up or exchange.request.is_login):
            self.requests.setdefault(fetch.number, exchange.request)
            self.statuses.setdefault(fetch.number, reply.status)
            bodies = self.bodies.setdefault(fetch.number, [])
            with suppress(jsontext.NotJson):
                if not isinstance(reply.content, Records):
                    bodies.append(reply.json)


def export_pacts(session: Session, tasks: list[TaskFiles]) -> PactExport:
    """Return a pact for each alias that the tasks call."""
    export = PactExport()
    pacts: dict[tuple[str, str], Pact] = {}
    for files in tasks:
        try:
            run, answers = _run_requests(session, files)
        except LeftOut as reason:
            export.notes.append(f"left out {files.task.id}: {reason}")
        except Fault as fault:
            export.faults += fault.findings
        else:
            for fetch, interaction in _interactions(run, answers, export.notes):
                key = (files.task.route, fetch.request.api)
                pacts.setdefault(key, Pact(*key)).interactions.append(interaction)
    export.pacts += pacts.values()
    return export


def _run_requests(session: Session, files: TaskFiles) -> tuple[ScenarioRun, _Answers]:
    """Run a task's recording or usual scenario as far as its last request. Raises Fault if it fails."""
    require_definition(session, files)
    if not files.task.fetches:
        raise LeftOut("it has no restapi action")
    for other in other_loaders(files):
        if errors := definition_of(session, other).errors:
            raise Fault.of(errors)
    scenario = files.tests.recorded or files.tests.usual
    if scenario.has_made_up_replies:
        raise LeftOut("its replies are made up; record it with --haulwork-record, or write a scenario")
    answers = _Answers()
    with start_alone(session, files, scenario, answers) as run:
        blocker = blocker_among(run.run_actions(files.task.fetches[-1].number))
    if blocker:
        blocker.mask(run.context.secrets)
        raise Fault.of(blocker.errors or [Finding(files.task.where, f"{blocker.name} is skipped: {blocker.reason}")])
    return run, answers


def _interactions(run: ScenarioRun, answers: _Answers, notes: list[str]) -> Iterator[tuple[RestApi, Json]]:
    context = run.context
    task = context.task
    repeats = [*answers.repeats, *(repeat for fetch in task.fetches for repeat in fetch.repeats)]
    params = [repeat.params for repeat in repeats]
    hidden = HiddenInRecording(context.files, kept=())  # `live.keep` is for the project's own files
    hidden.learn([*answers.bodies.values(), params])
    environment = RecordedEnvironment(context, (), follows_urls=False)
    scrubber = Scrubber(context.secrets, environment, hidden, ())
    for of_repeat in params:
        scrubber.scrub_params(of_repeat)
    readers = list(_readers_of(run))
    for fetch in task.fetches:
        name = f"{task.id} {fetch.name}"
        if fetch.number not in answers.requests:
            notes.append(f"left out {name}: none of its requests has a successful reply")
            continue
        base = scrubber.scrub_text(replayed_base(fetch, environment))
        request = answers.requests[fetch.number]
        pattern = request_pattern(fetch, request, base, scrubber)
        credentials = ["the credentials of `auth`"] if request.unsigned else []
        if secret_parts := [*credentials, *pattern.get("hidden", ())]:
            notes.append(f"{name}: the verifier must add what is secret: {listing(secret_parts)}")
        body = _BodyWriter(fetch, readers).body(answers.bodies[fetch.number])
        if not body:
            notes.append(f"{name}: only the status is checked, as its replies are not JSON of one shape")
        elif not all(one.expectation.records[load.number].size for one in readers for load in one.loads_of(fetch)):
            notes.append(f"{name}: its replies hold no record, so the pact asks for none of a record's fields")
        response = {"status": answers.statuses[fetch.number], **body}
        yield fetch, {"description": name, "request": _request(pattern, base), "response": response}


def _readers_of(run: ScenarioRun) -> Iterator[_Reader]:
    """Yield the task of the run, and each active task that loads its replies."""
    for files in (run.files, *(other for other in other_loaders(run.files) if other.task.is_active)):
        supplier = next(one for one in suppliers_of(files) if one.files.task.id == run.files.task.id)
        expectation = read_expectation(files.task, supplier, run.scenario)
        yield _Reader(supplier.loads_of, files.tests.contract.optional_columns, expectation)


def _request(pattern: Json, base: str) -> Json:
    """Return a recording's pattern of a request as Pact states it. The verifier is told the host."""
    url = pattern["path"] if "://" in pattern["path"] else base.rstrip("/") + pattern["path"]
    request = {"method": pattern["method"], "path": urlsplit(url).path}
    if query := pattern.get("query"):
        request["query"] = {name: value if isinstance(value, list) else [value] for name, value in query.items()}
    if "headers" in pattern:
        request["headers"] = pattern["headers"]
    if "form" in pattern:
        request["body"] = encoded(pattern["form"].items())
    elif "json" in pattern or "body" in pattern:
        request["body"] = pattern.get("json", pattern.get("body"))
    return request


class _BodyWriter:
    """Builds the body of a Pact reply: the fields that a task reads and that are always there, matched by type."""

    def __init__(self, fetch: RestApi, readers: list[_Reader]) -> None:
        feeds = reply_feeds(fetch, [], Shape())
        for reader in readers:
            for load in reader.loads_of(fetch):
                optional = reader.optional_columns | reader.expectation.sparse_columns(load)
                feeds += [
                    one
                    for one in reply_feeds(fetch, [load], Shape())
                    if not (one.column and one.column.name in optional)
                ]
                feeds += [feed for of_row in deletion_feeds(fetch, load, Shape()) for feed in of_row]
        feeds = [feed for feed in feeds if not feed.read.optional]
        paging = [read for reads in paging_reads(fetch).values() for read in reads if not read.optional]
        self._paging = {_keys(read.steps) for read in paging}  # these may be null on a last page
        fields = self._paging | {_keys(feed.steps) for feed in feeds}
        self._needed = {keys[:length] for keys in fields for length in range(1, len(keys) + 1)}
        record = record_steps(fetch, Shape())
        self._records = None if record is None else _keys(record)
        self._rules: Json = {}

    def body(self, replies: list[Any]) -> Json:
        """Return a Pact reply's `body` and `matchingRules`, which all these replies meet."""
        body = self._example_of(replies, (), "$")
        return {} if body is UNSET else {"body": body, "matchingRules": {"body": dict(sorted(self._rules.items()))}}

    def _example_of(self, values: list[Any], keys: Keys, path: str) -> Any:
        """Return an example of the values, and add its rule. Return UNSET where they have no one type."""
        filled = [value for value in values if value is not None]
        matchers: list[Json] = [{"match": "type"}]
        example: Any
        if filled and all(isinstance(value, dict) for value in values):
            example = self._members_of(values, keys, path)
        elif filled and all(isinstance(value, list) for value in values):
            item = self._example_of([item for value in values for item in value], keys, f"{path}[*]")
            example = [] if item is UNSET else [item]
            if keys == self._records and example and values[0]:  # else an empty list would pass
                matchers = [{"match": "type", "min": 1}]
        else:
            examples = [_EXAMPLES.get(type(value), UNSET) for value in filled]
            if len(set(map(type, examples))) != 1 or examples[0] is UNSET:
                return UNSET
            example = examples[0]
            if len(filled) < len(values) or keys in self._paging:
                matchers.append({"match": "null"})
        self._rules[path] = {"combine": "OR" if len(matchers) > 1 else "AND", "matchers": matchers}
        return example

    def _members_of(self, objects: list[Json], keys: Keys, path: str) -> Json:
        members = {}
        for key in objects[0]:
            if (*keys, key) in self._needed and all(key in one for one in objects):
                step = f".{key}" if key.isascii() and key.isidentifier() else f"['{key}']"
                members[key] = self._example_of([one[key] for one in objects], (*keys, key), path + step)
        return {key: example for key, example in members.items() if example is not UNSET}


def _keys(steps: Steps) -> Keys:
    """Return the keys up to the first that Pact cannot name: any key of a map, or one with a quote."""
    return tuple(takewhile(lambda key: key != ANY_KEY and "'" not in key, keys_of(steps)))
