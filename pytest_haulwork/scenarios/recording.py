"""Recording a live run as the scenario `recorded`, and updating its rows."""

from contextlib import closing
from decimal import Decimal
from typing import Any

from pytest_haulwork.actions.context import ActionContext, Observer
from pytest_haulwork.contracts.rowdiff import diff_rows
from pytest_haulwork.contracts.written import plain_rows
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Fault, Finding, counted, short_path
from pytest_haulwork.definitions.model import RestApi
from pytest_haulwork.definitions.paths import json_path
from pytest_haulwork.definitions.schemas import RECORDING_FORMAT
from pytest_haulwork.definitions.templates import WINDOW_NAMES, template
from pytest_haulwork.definitions.testfile import Scenario
from pytest_haulwork.definitions.yamlfile import parse_yaml
from pytest_haulwork.http.client import PASSING_STATUSES, Exchange
from pytest_haulwork.http.messages import Reply, Request
from pytest_haulwork.scenarios.recordfile import RecordingFile, in_turn
from pytest_haulwork.scenarios.redaction import Redactor, may_hold_credentials
from pytest_haulwork.scenarios.run import ScenarioRun
from pytest_haulwork.scenarios.scrubbing import Scrubber
from pytest_haulwork.scenarios.synthetic import made_up_login


class Recorder(Observer):
    def __init__(self, run: ScenarioRun) -> None:
        self._run, self._task = run, run.files.task
        self._exchanges: list[tuple[RestApi, Exchange]] = []
        self._start = run.sandbox.fresh_copy()
        run.context.observers.append(self)
        run.context.concurrency = 1  # so that the file comes out the same each time

    def exchanged(self, context: ActionContext, fetch: RestApi, exchange: Exchange) -> None:
        # An attempt that was then repeated is weather, not part of the API.
        earlier = [
            index for index in range(len(self._exchanges))[-3:] if _is_retry_of(exchange, self._exchanges[index][1])
        ]
        for index in reversed(earlier):
            del self._exchanges[index]
        self._exchanges.append((fetch, exchange))

    def write(self) -> None:
        run, file = self._run, RecordingFile(self._task.folder)
        run.close()
        with file.tidied_afterwards():
            recording = self._without_rows(file)
            scenario = Scenario(
                "recorded", parse_yaml(file.text(recording), str(file.path)).value, self._task.folder, "recorded"
            )
            with closing(ScenarioRun(self._start, run.files, scenario)) as replay:
                replay.context.may_load_nothing = True
                _require_replay(replay)
                recording["expect"] = _expectation(replay, file)
            file.save(recording)
        run.context.outcome.notes.append(
            f"recorded {counted(len(self._exchanges), 'request')} in {short_path(file.path)}"
        )

    def _without_rows(self, file: RecordingFile) -> dict[str, Any]:
        context, live = self._run.context, self._run.scenario.source
        replies = [exchange.reply for _, exchange in self._exchanges if isinstance(exchange.reply, Reply)]
        follows_urls = any(300 <= reply.status < 400 for reply in replies) or any(
            fetch.pagination and fetch.pagination["type"] == "next_url" for fetch in self._task.fetches
        )
        redactor = Redactor(context.files.tests.redacted)
        for reply in replies:
            if redactor.paths or may_hold_credentials(reply.body):
                redactor.learn(_json_of(reply))
        context.outcome.add(*redactor.check())
        scrubber = Scrubber(context, redactor, follows_urls, self._keys_read())
        stamps = list(context.window.values().values())
        parts = {
            "format": RECORDING_FORMAT,
            "limit": context.limit,
            "window": {"start": stamps[0], "end": stamps[1]} if self._uses_window() else None,
            "env": scrubber.env,
            "setup": live.get("setup"),
            "files": live.get("files"),
        }
        return {key: value for key, value in parts.items() if value or key == "limit"} | {
            "fakes": self._fakes(scrubber, file)
        }

    def _fakes(self, scrubber: Scrubber, file: RecordingFile) -> list[dict[str, Any]]:
        fakes: dict[bytes, dict[str, Any]] = {}
        for fetch, exchange in self._exchanges:
            pattern = _pattern(fetch, exchange.request, scrubber)
            fake = fakes.setdefault(jsontext.dumps(pattern), pattern | {"reply": []})
            if not exchange.request.is_login:
                fake.setdefault("restapi", self._task.fetches.index(fetch) + 1)
            fake["reply"].append(_reply(fetch, exchange, scrubber, file))
        for fake in fakes.values():
            fake["reply"] = in_turn(fake.pop("reply"))
        # The first fake that matches answers, so page two must stand above the plainer page one.
        return sorted(fakes.values(), key=_plainness)

    def _uses_window(self) -> bool:
        settings = (setting for fetch in self._task.fetches for setting in fetch.settings)
        templates = (template(text, s.any_case, s.jinja) for s in settings for _, text, _ in s.texts())
        return any(parsed.names.intersection(WINDOW_NAMES) for parsed in templates)

    def _keys_read(self) -> set[str]:
        paths = [
            path for load in self._task.loads for path in (load.extract, *(column.path for column in load.columns))
        ]
        paths += [fetch.records_path for fetch in self._task.fetches]
        return {str(step) for path in paths if path for read in json_path(path).reads for step in read.steps}


def update_recording(run: ScenarioRun) -> None:
    file, old = RecordingFile(run.files.task.folder), run.session.expected_rows(run.scenario) or []
    notes, table, names = run.context.outcome.notes, run.store.table(), run.files.task.loaded_columns
    gone = [name for name in (old[0] if old else ()) if name not in names]
    changes = [f"- column {name}" for name in gone] + [
        f"+ column {name}" for name in names if old and name not in old[0]
    ]
    kept = [{name: value for name, value in row.items() if name not in gone} for row in old]
    key = run.files.task.keys
    changes += diff_rows(table, kept, key, run.scenario.expect.at("rows")) if names else []
    if changes or run.context.failed_params != run.scenario.expect.get("failed_params"):
        with file.tidied_afterwards():
            file.save({**run.scenario.source, "expect": _expectation(run, file)})
        notes.append("\n    ".join([f"updated {short_path(file.path)}", *changes]))


def _require_replay(replay: ScenarioRun) -> None:
    for outcome in replay.run_actions():
        if outcome.status in ("failed", "skipped"):
            message = f"the scrubbed replies do not replay, so nothing was recorded: {outcome.name} {outcome.status}"
            remedy = "check that `live.redact` and the variables hide nothing that the task needs"
            raise Fault.of([Finding(replay.files.task.where, message, remedy), *outcome.errors])


def _expectation(run: ScenarioRun, file: RecordingFile) -> dict[str, Any]:
    task, expect = run.files.task, {"failed_params": run.context.failed_params}
    if not (names := task.loaded_columns):
        return expect
    rows = plain_rows(run.store.table(), names)
    key = [name for name in task.keys if name in names] or names
    rows.sort(key=lambda row: [(0, v, "") if type(v) in (int, Decimal) else (1, 0, str(v)) for v in map(row.get, key)])
    return {**expect, "rows": file.aside(rows) or rows}


def _is_retry_of(later: Exchange, earlier: Exchange) -> bool:
    failed = not isinstance(earlier.reply, Reply) or earlier.reply.status in (401, *PASSING_STATUSES)
    return failed and all(
        getattr(later.request, part) == getattr(earlier.request, part) for part in ("method", "url", "body")
    )


def _plainness(fake: dict[str, Any]) -> tuple[bool, int]:
    listed = sum(len(list(jsontext.leaves(fake[key]))) for key in ("query", "json", "form", "headers") if key in fake)
    return "{" in fake["path"], -listed


def _pattern(fetch: RestApi, request: Request, scrubber: Scrubber) -> dict[str, Any]:
    """What tells this request from the others, without whatever a replay would send differently."""
    is_token_url = request.is_login and not fetch.auth.login
    address, base = request.url.partition("?")[0], request.base.rstrip("/")
    is_inside = not is_token_url and (address == base or address.startswith(base + "/"))
    path = address.removeprefix(base) or "/" if is_inside else address
    if not scrubber.replays(path):
        path = "/".join(part if scrubber.replays(part) else "{hidden}" for part in path.split("/"))
    path = scrubber.text(path)
    pattern: dict[str, Any] = {"path": path, "api": request.api, "method": request.method}
    if request.is_login:
        return pattern

    def replayable(values: dict[str, list[str]]) -> dict[str, Any]:
        kept = {
            name: list(map(scrubber.text, texts)) for name, texts in values.items() if all(map(scrubber.replays, texts))
        }
        return {name: texts if len(texts) > 1 else texts[0] for name, texts in kept.items()}

    templated = [header.key for header in fetch.request.headers if "{{" in str(header.value)]
    query = request.query
    if fetch.auth.method not in ("none", "basic", "bearer"):
        query.pop(fetch.auth.source.get("name", ""), None)
    listed = {
        "query": replayable(query),
        "headers": replayable({name: [value] for name in templated if (value := request.header(name))}),
    }
    if isinstance(body := request.json, dict):
        texts = {key: jsontext.spaced(value) for key, value in body.items()}
        listed["json"] = {key: body[key] for key, text in texts.items() if scrubber.text(text) == text}
    elif "form-urlencoded" in (request.header("content-type") or ""):
        listed["form"] = replayable(request.form)
    return pattern | {key: value for key, value in listed.items() if value}


def _reply(fetch: RestApi, exchange: Exchange, scrubber: Scrubber, file: RecordingFile) -> dict[str, Any]:
    reply = exchange.reply
    if not isinstance(reply, Reply):
        return {"error": reply.kind}
    listed: dict[str, Any] = {} if reply.status == 200 else {"status": reply.status}
    names = ["Location"] if 300 <= reply.status < 400 else []
    if fetch.pagination and fetch.pagination["type"] == "next_url" and "next_url_path" not in fetch.pagination:
        names.append(fetch.pagination.get("next_url_header", "Link"))
    if headers := {name: scrubber.text(value) for name in names if (value := reply.header(name))}:
        listed["headers"] = headers
    if exchange.request.is_login:
        return listed | {"json": made_up_login(fetch)}
    if (value := _json_of(reply)) is None and reply.body.strip() != b"null":
        return listed  # a body that is not JSON cannot be redacted, and an empty one fails just the same
    value = scrubber.reply(value)
    return listed | ({"file": name} if (name := file.aside(value)) else {"json": value})


def _json_of(reply: Reply) -> Any:
    try:
        return reply.json
    except jsontext.NotJson:
        return None
