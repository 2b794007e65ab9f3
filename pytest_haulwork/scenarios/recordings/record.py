"""From a live run's exchanges to the scenario `recorded`, which is saved once it has replayed."""

from collections.abc import Iterator
from contextlib import closing
from datetime import UTC, datetime
from decimal import Decimal
from functools import partial
from typing import Any

from msgspec import UNSET, Struct

from pytest_haulwork.actions.context import ActionContext, Observer
from pytest_haulwork.actions.hiding import stored_hidden_values
from pytest_haulwork.contracts.rows.cells import read_json_rows
from pytest_haulwork.contracts.rows.diff import diff_rows
from pytest_haulwork.contracts.samples.replies import made_up_login
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Fault, Finding, counted, listing, short_path
from pytest_haulwork.database.tables.table import Row
from pytest_haulwork.definitions.analysis.feeds import paging_reads
from pytest_haulwork.definitions.analysis.secrets import hidden_in_recording
from pytest_haulwork.definitions.analysis.suppliers import all_loads_of, other_loaders
from pytest_haulwork.definitions.expressions.paths import json_path
from pytest_haulwork.definitions.keys import RECORDING_FORMAT
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.restapi import Repeat, RestApi
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.definitions.testfiles.testfile import Scenario
from pytest_haulwork.definitions.yamlfile import parse_yaml
from pytest_haulwork.http.building import RequestBuilder, uses_of, uses_window
from pytest_haulwork.http.client import Exchange, is_transient
from pytest_haulwork.http.decoding import FORMATS, Content, Records
from pytest_haulwork.http.messages import Reply, Request, TransportError
from pytest_haulwork.scenarios.kinds.written import query_digest
from pytest_haulwork.scenarios.recordings.file import RecordingFile, reply_sequence
from pytest_haulwork.scenarios.recordings.redaction import Body, HiddenInRecording, earlier_stand_ins
from pytest_haulwork.scenarios.recordings.scrubbing import (
    RecordedEnvironment,
    Scrubber,
    matching_order,
    request_pattern,
)
from pytest_haulwork.scenarios.run import ScenarioRun
from pytest_haulwork.scenarios.runner import definition_of, start_scenario
from pytest_haulwork.scenarios.sandbox import Sandbox
from pytest_haulwork.scenarios.vendordocuments import refresh_documents

_RETRY_DISTANCE = 3  # a login and its redirect may come between an attempt and its repetition


class _SeenExchange(Struct):
    """A request of the live run, and its reply."""

    fetch: RestApi
    request: Request
    reply: Reply | TransportError
    empty_content: Content | None = None  # an NDJSON or CSV reply, without its records

    @property
    def is_redirect(self) -> bool:
        return isinstance(self.reply, Reply) and 300 <= self.reply.status < 400

    def is_repeated_by(self, later: Request) -> bool:
        """Whether a later request is a retry of this one."""
        is_refused = isinstance(self.reply, TransportError) or self.reply.status == 401
        is_same = _identity_of(later) == _identity_of(self.request)
        return is_same and (is_refused or is_transient(self.reply, self.fetch.request))

    def take_body(self) -> Any:
        """Return the decoded body, and drop it from the reply.

        It is UNSET if it cannot be decoded. Such a body cannot be redacted, and an empty one replays the same.
        """
        if isinstance(self.reply, TransportError) or self.request.is_login:
            return UNSET
        whole = self.reply
        self.reply = Reply(whole.status, whole.headers, b"")  # a large one is not kept twice
        try:
            if isinstance(whole.content, Records):
                self.empty_content = FORMATS[whole.content.format](whole.content.encode([]))
            return whole.json
        except jsontext.NotJson:
            return UNSET


class Recorder(Observer):
    """Watches one live run, and makes a recording of it.

    The replay runs in `start`, which holds what fixtures had prepared before the live run. With `keeps_params` it
    stores the params that `repeat_sql` found, for a replay that will not find them.
    """

    def __init__(self, task: Task, start: Sandbox, *, keeps_params: bool) -> None:
        self._task = task
        self._start = start
        self._keeps_params = keeps_params
        self._positions = {fetch.number: position for position, fetch in enumerate(task.fetches, 1)}
        self._queried: dict[int, list[dict[str, Any]]] = {}  # by the action's position among the `restapi` actions
        self._inherited: list[Any] = []  # params that other tasks' recordings hide
        self._exchanges: list[_SeenExchange] = []
        self._began = datetime.now(UTC)

    def queried(self, context: ActionContext, fetch: RestApi, repeats: list[Repeat]) -> list[Repeat]:
        limit = context.settings.limit
        sampled = repeats[: max(limit - len(fetch.repeats), 0)] if limit else repeats
        self._queried[self._positions[fetch.number]] = [repeat.params for repeat in sampled]
        if self._keeps_params:
            project = context.files.project
            values = [value for repeat in sampled for _, value in jsontext.leaves(repeat.params)]
            text = "\n".join(jsontext.as_text(value) for value in values if value is not None)
            for task_id in project.with_dependencies(project.depends(self._task.id)):
                self._inherited += stored_hidden_values(project.files(task_id), context.store.database(), text)
        return repeats

    def exchanged(self, context: ActionContext, fetch: RestApi, exchange: Exchange) -> None:
        """Keep an exchange, in place of any failed attempt that it repeats."""
        request = exchange.request
        recent = self._exchanges[-_RETRY_DISTANCE:]
        self._exchanges[-_RETRY_DISTANCE:] = [seen for seen in recent if not seen.is_repeated_by(request)]
        self._exchanges.append(_SeenExchange(fetch, request, exchange.reply))

    def save(self, run: ScenarioRun) -> None:
        """Replay what the live run has recorded, and save it with the replay's rows. This uses up the replies."""
        file = RecordingFile(self._task.folder)
        requests = counted(len(self._exchanges), "request")
        run.close()
        _require_valid_loaders(run)
        with file.tidied_afterwards():
            recording = self._recording(run.context, file)
            source = parse_yaml(file.text(recording), str(file.path)).value
            scenario = Scenario("recorded", source, self._task.folder, "recorded")
            with closing(start_scenario(self._start, run.files, scenario, may_load_nothing=True)) as replay:
                _require_replay(replay)
                recording["expect"] = _expectation(replay, file)
            file.save(recording, run.files.tests.recording)
        run.context.state.outcome.notes.append(f"recorded {requests} in {short_path(file.path)}")
        run.context.state.outcome.notes += refresh_documents(run.session, run.files)

    def _recording(self, context: ActionContext, file: RecordingFile) -> dict[str, Any]:
        """Return the recording without `expect`, which a replay gives."""
        bodies = [seen.take_body() for seen in self._exchanges]
        scrubber = self._scrubber(context, bodies)
        scrubber.scrub_replies(bodies)
        live = context.files.tests.live.source
        window = context.settings.window.values()
        ends = {"start": str(window["start_timestamp"]), "end": str(window["end_timestamp"])}
        optional = {
            "window": ends if uses_window(self._task) else None,  # else the file would change from day to day
            "env": scrubber.environment.values,
            "setup": live.get("setup"),
            "files": live.get("files"),
            "redacted": sorted(scrubber.unlisted),
            "sparse": sorted(context.state.sparse),
            "queried": list(self._queries(scrubber)) if self._keeps_params else None,
        }
        given = {key: value for key, value in optional.items() if value}
        fakes = self._fakes(bodies, scrubber, file)
        self._exchanges.clear()
        if scrubber.unlisted:
            names = listing((f"`{name}`" for name in sorted(scrubber.unlisted)), 20)
            note = f"redacted in the recording: {names}; to keep a field's real values, list it in `live.keep`"
            context.state.outcome.notes.append(note)
        heading = {"format": RECORDING_FORMAT, "recorded_at": f"{self._began:%Y-%m-%dT%H:%M:%SZ}"}
        return {**heading, "limit": context.settings.limit, **given, "fakes": fakes}

    def _scrubber(self, context: ActionContext, bodies: list[Any]) -> Scrubber:
        """Return a scrubber that has learnt all that the run has to hide, and the earlier recording's stand-ins."""
        files = context.files
        recorded = files.tests.recorded
        params = [found for of_action in self._queried.values() for found in of_action]
        pages_by_url = any(fetch.paging and fetch.paging.follows_urls for fetch in self._task.fetches)
        follows_urls = pages_by_url or any(seen.is_redirect for seen in self._exchanges)
        environment = RecordedEnvironment(context, () if self._keeps_params else params, follows_urls=follows_urls)
        hidden = HiddenInRecording(files, files.tests.kept)
        hidden.learn([*bodies, *params])
        for value in self._inherited:
            hidden.learn_value(value)
        context.state.outcome.add(*hidden.check_listed_paths())
        if recorded and hidden_in_recording(files, recorded):
            present = list(self._decoded(bodies))
            environment.made_stand_ins.keep(earlier_stand_ins(files, recorded, present, hidden))
        return Scrubber(context.secrets, environment, hidden, _names_read(files))

    def _decoded(self, bodies: list[Any]) -> Iterator[Body]:
        for seen, body in zip(self._exchanges, bodies, strict=True):
            request = seen.request.unsigned or seen.request
            if body is not UNSET:
                query = {name: tuple(texts) for name, texts in request.query.items()}
                yield Body(request.address.removeprefix(request.base.rstrip("/")), query, body)

    def _queries(self, scrubber: Scrubber) -> Iterator[dict[str, Any]]:
        for position, found in self._queried.items():
            query: dict[str, Any] = {"restapi": position, "params": list(map(scrubber.scrub_params, found))}
            if sql := self._task.fetches[position - 1].repeat_sql:
                query["sql"] = query_digest(sql, self._task)
            yield query

    def _fakes(self, bodies: list[Any], scrubber: Scrubber, file: RecordingFile) -> list[dict[str, Any]]:
        bases = {fetch.number: replayed_base(fetch, scrubber.environment) for fetch in self._task.fetches}
        fakes: dict[bytes, dict[str, Any]] = {}
        for seen, body in zip(self._exchanges, bodies, strict=True):
            pattern = request_pattern(seen.fetch, seen.request, bases[seen.fetch.number], scrubber)
            fake = fakes.setdefault(jsontext.dumps(pattern), pattern | {"reply": []})
            if not seen.request.is_login:
                fake.setdefault("restapi", self._positions[seen.fetch.number])
            fake["reply"].append(_reply(seen, body, scrubber, file))
        for fake in fakes.values():
            fake["reply"] = reply_sequence(fake.pop("reply"))
        return sorted(fakes.values(), key=matching_order)


def _names_read(files: TaskFiles) -> set[str]:
    paths = [fetch.records_path for fetch in files.task.fetches]
    for load in [*files.task.loads, *(load for fetch in files.task.fetches for load in all_loads_of(files, fetch))]:
        paths += [load.extract, *(column.path for column in load.columns)]
    reads = [read for path in paths if path for read in json_path(path).reads]
    for fetch in files.task.fetches:
        reads += [read for of_mark in paging_reads(fetch).values() for read in of_mark]
    return {str(step) for read in reads for step in read.steps}


def _identity_of(request: Request) -> object:
    """Return what a retry has in common with a request. What auth adds, such as a nonce, may differ."""
    own = request.unsigned or request
    return own.method, own.url, own.body


def replayed_base(fetch: RestApi, environment: RecordedEnvironment) -> str:
    """Return the URL of an action's alias, with the stand-ins of its variables."""

    def variable(name: str) -> str:
        return environment.values.get(name) or uses_of([fetch])[name].stand_in

    return RequestBuilder(fetch.request, fetch.number, variable).base


def _reply(seen: _SeenExchange, body: Any, scrubber: Scrubber, file: RecordingFile) -> dict[str, Any]:
    reply = seen.reply
    if isinstance(reply, TransportError):
        return {"error": reply.kind}
    listed: dict[str, Any] = {} if reply.status == 200 else {"status": reply.status}
    names = ["Location"] if seen.is_redirect else seen.fetch.headers_read
    if headers := {name: scrubber.scrub_text(value) for name in names if (value := reply.header(name))}:
        listed["headers"] = headers
    if seen.request.is_login:
        return listed | {"json": made_up_login(seen.fetch)}
    if body is UNSET:
        return listed
    if empty := seen.empty_content:
        media_type = (reply.header("content-type") or "application/octet-stream").partition(";")[0]
        listed["headers"] = headers | {"Content-Type": media_type}
        text = empty.encode(body).decode() if body else scrubber.scrub_text(empty.utf8.decode())
        side_file = file.store_text_if_large(text, empty.format)
        return listed | ({"file": side_file} if side_file else {"text": text})
    side_file = file.store_if_large(body)
    return listed | ({"file": side_file} if side_file else {"json": body})


def update_recording(run: ScenarioRun) -> None:
    """Save the rows and failed params of a replay as the recording's `expect`, if they differ from it."""
    file = RecordingFile(run.files.task.folder)
    state = run.context.state
    changes = _changed_lines(run)
    if changes or state.failed_params != run.scenario.expected.failed_params:
        with file.tidied_afterwards():
            file.save({**run.scenario.source, "expect": _expectation(run, file)}, run.scenario.source)
        state.outcome.notes.append("\n    ".join([f"updated {short_path(file.path)}", *changes]))


def _changed_lines(run: ScenarioRun) -> list[str]:
    task = run.files.task
    old = run.session.expected_rows(run.scenario) or []
    names = task.loaded_columns
    old_names = list(old[0]) if old else names
    gone = [name for name in old_names if name not in names]
    lines = [f"- column {name}" for name in gone]
    lines += [f"+ column {name}" for name in names if name not in old_names]
    if names:
        kept = [{name: value for name, value in row.items() if name not in gone} for row in old]
        diff, _ = diff_rows(run.store.table(), kept, task.keys, run.scenario.expected.source.at("rows"))
        lines += diff.lines()
    return lines


def _require_valid_loaders(run: ScenarioRun) -> None:
    """Raise Fault if another task loads the replies, and its files cannot tell what is to be hidden in them."""
    for other in other_loaders(run.files):
        if errors := definition_of(run.session, other).errors:
            message = f"nothing was recorded, because {other.task.id} loads these replies, and its definition fails:"
            raise Fault.of([Finding(run.files.task.where, message), *errors])


def _require_replay(replay: ScenarioRun) -> None:
    for outcome in replay.run_actions():
        if outcome.stops_others and replay.is_unjudged:
            message = f"nothing was recorded, because {outcome.name} fails in a replay"
            remedy = "add the rows that it needs with `live.setup`, or let its SQL cope with empty tables"
            raise Fault(replay.files.task.where, message, remedy, outcome.reason)
        if outcome.stops_others:
            lead = "the replies do not replay after their secret and personal values are replaced"
            message = f"{lead}, so nothing was recorded: {outcome.name} {outcome.status}"
            remedy = (
                "if the error below shows that a made-up value (a stand-in) is refused, list its field in `live.keep`; "
                "else check that `live.redact` and the variables hide nothing that the task needs"
            )
            details = (outcome.reason,) if outcome.reason else ()
            raise Fault.of([Finding(replay.files.task.where, message, remedy, details), *outcome.errors])


def _expectation(run: ScenarioRun, file: RecordingFile) -> dict[str, Any]:
    task = run.files.task
    expect = {"failed_params": run.context.state.failed_params}
    names = task.loaded_columns
    if not names:
        return expect
    rows = read_json_rows(run.store.table(), names)
    key = [name for name in task.keys if name in names] or names
    for name in reversed(key):  # each sort keeps the order of the one before
        rows.sort(key=partial(_sort_key, names.index(name)))
    return {**expect, "rows": file.rows(names, rows)}


def _sort_key(index: int, row: Row) -> tuple[bool, Any]:
    """Return a key that sorts numbers by value, and then all else as text."""
    value = row[index]
    if type(value) in (int, Decimal):
        return False, value
    return True, str(value)
