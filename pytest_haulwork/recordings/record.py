"""From a live run's exchanges to the fakes of the scenario `recorded`."""

from typing import Any

from pytest_haulwork.actions.context import ActionContext, Observer
from pytest_haulwork.core import jsontext
from pytest_haulwork.definitions.actions.restapi import Repeat, RestApi
from pytest_haulwork.definitions.paths import json_path
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.definitions.templates import WINDOW_NAMES, template
from pytest_haulwork.http.client import TRANSIENT_STATUSES, Exchange
from pytest_haulwork.http.messages import Reply, Request
from pytest_haulwork.recordings.file import RecordingFile, in_turn
from pytest_haulwork.recordings.redaction import Redactor, may_hold_credentials
from pytest_haulwork.recordings.scrubbing import Scrubber
from pytest_haulwork.samples.replies import made_up_login


class Recorder(Observer):
    def __init__(self, task: Task, keeps_params: bool = False) -> None:
        """`keeps_params` stores what `repeat_sql` found, for a replay that will not find it again."""
        self._task = task
        self._keeps_params = keeps_params
        self._queried: dict[int, list[dict[str, Any]]] = {}
        self._exchanges: list[tuple[RestApi, Exchange]] = []

    @property
    def requests(self) -> int:
        return len(self._exchanges)

    def queried(self, context: ActionContext, fetch: RestApi, repeats: list[Repeat]) -> list[Repeat]:
        limit = context.settings.limit
        sampled = repeats[: max(limit - len(fetch.repeats), 0)] if limit else repeats
        self._queried[self._task.fetches.index(fetch) + 1] = [repeat.params for repeat in sampled]
        return repeats

    def exchanged(self, context: ActionContext, fetch: RestApi, exchange: Exchange) -> None:
        # An attempt that was then repeated is weather, not part of the API.
        earlier = [
            index for index in range(len(self._exchanges))[-3:] if _is_retry_of(exchange, self._exchanges[index][1])
        ]
        for index in reversed(earlier):
            del self._exchanges[index]
        self._exchanges.append((fetch, exchange))

    def recording(self, context: ActionContext, file: RecordingFile) -> dict[str, Any]:
        """All but `expect`, which a replay gives."""
        live = context.files.tests.live.source
        replies = [exchange.reply for _, exchange in self._exchanges if isinstance(exchange.reply, Reply)]
        follows_urls = any(300 <= reply.status < 400 for reply in replies) or any(
            fetch.pagination and fetch.pagination["type"] == "next_url" for fetch in self._task.fetches
        )
        redactor = Redactor(context.files.tests.redacted)
        for reply in replies:
            if redactor.paths or may_hold_credentials(reply.body):
                redactor.learn(_json_of(reply))
        context.state.outcome.add(*redactor.check())
        scrubber = Scrubber(context, redactor, follows_urls, self._keys_read())
        stamps = list(context.settings.window.values().values())
        found = self._queried.items() if self._keeps_params else ()
        queried = [{"restapi": place, "params": scrubber.reply(params)} for place, params in found]
        parts = {
            "format": 2 if queried else 1,
            "limit": context.settings.limit,
            "window": {"start": stamps[0], "end": stamps[1]} if self._uses_window() else None,
            "env": scrubber.env,
            "setup": live.get("setup"),
            "files": live.get("files"),
            "queried": queried,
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


def _is_retry_of(later: Exchange, earlier: Exchange) -> bool:
    failed = not isinstance(earlier.reply, Reply) or earlier.reply.status in (401, *TRANSIENT_STATUSES)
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
