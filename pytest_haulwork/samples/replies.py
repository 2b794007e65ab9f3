"""The scenario `synthetic`: replies, params and input files are made up from the task itself."""

import os
from collections.abc import Callable
from functools import cached_property
from typing import Any

from pytest_haulwork import HaulworkError
from pytest_haulwork.actions.context import ActionContext, Observer, Store
from pytest_haulwork.core import jsontext
from pytest_haulwork.definitions.actions.base import Action
from pytest_haulwork.definitions.actions.filecopy import FileCopy
from pytest_haulwork.definitions.actions.jsonload import JsonLoad
from pytest_haulwork.definitions.actions.restapi import Repeat, RestApi
from pytest_haulwork.definitions.feeds import Shape, feeds_of, load_feeds, record_steps
from pytest_haulwork.definitions.paths import json_path
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.reads import Steps
from pytest_haulwork.http.messages import Reply, Request, with_params
from pytest_haulwork.samples.skeleton import Targets, made_up_params, make_up, wanted_rows, with_value
from pytest_haulwork.schemas.replyschema import ReplySchema
from pytest_haulwork.schemas.sources import Contracts, SchemaShape


def targets_of(store: Store) -> Targets:
    """A table that cannot be had fails the json action, not the request before it."""
    try:
        table = store.table()
        return Targets(table.columns(), table.limits())
    except HaulworkError:
        return Targets({}, {})


def result_steps(path: str | None) -> Steps | None:
    return next((read.steps for read in json_path(path).reads if read.is_result), None) if path else None


def with_last_page_marks(fetch: RestApi, reply: Any) -> Any:
    rules = fetch.request.source.child("pagination")
    for key, value in (("cursor_path", None), ("next_url_path", None), ("has_more_path", False)):
        # A cursor inside a list is a record's own field. The next page then comes empty.
        if (steps := result_steps(rules.get(key))) and all(isinstance(step, str) for step in steps):
            reply = with_value(reply, steps, value)
    return reply


def without_records(reply: Any, record: Steps) -> Any:
    return with_value(reply, record[:-1] if record and isinstance(record[-1], int) else record, [])


class MadeUpData(Observer):
    def __init__(self, files: TaskFiles, store: Store, contracts: Callable[[], Contracts]) -> None:
        self._files = files
        self._task = files.task
        self._store = store
        self._contracts = contracts
        self.numbers: dict[object, int] = {}
        self._first_pages: dict[object, str] = {}
        self.most_distinct = 2**31
        self.has_made_up_files = False
        self.has_made_up_params = self.has_made_up_rows = False

    @cached_property
    def targets(self) -> Targets:
        return targets_of(self._store) if self._task.loads else Targets({}, {})

    @property
    def has_made_up_inputs(self) -> bool:
        return self.has_made_up_params or self.has_made_up_files

    def reply_to(self, request: Request) -> Reply:
        fetch = next(fetch for fetch in self._task.fetches if fetch.number == request.action)
        value = made_up_login(fetch) if request.is_login else self.page(fetch, self._number(request), request)
        reply = Reply(200, [("Content-Type", "application/json")], jsontext.dumps(value))
        reply.is_made_up = True
        return reply

    def page(self, fetch: RestApi, number: int, request: Request | None = None) -> Any:
        self.has_made_up_rows = True
        schema: ReplySchema | None = None
        if self._files.has_schema:
            schema = next((schema for schema, _ in self._contracts().success_schemas(self._files, fetch)), None)
        shape = SchemaShape(schema) if schema else Shape()
        record, loads = record_steps(fetch, shape) or (), self._task.loads_of(fetch)
        wanted = wanted_rows(feeds_of(self._task, fetch, shape), loads, record, shape, self.targets, number)
        reply = with_last_page_marks(fetch, make_up(wanted, schema, number))
        return without_records(reply, record) if request and self._is_later_page(fetch, request) else reply

    def queried(self, context: ActionContext, fetch: RestApi, repeats: list[Repeat]) -> list[Repeat]:
        if repeats or fetch.repeats:
            return repeats
        self.has_made_up_params = True
        params = made_up_params(self._task.loads_of(fetch), fetch.mapping, self.targets, 1)
        return [Repeat(params, fetch.source.at("repeat_sql"))]

    def before(self, context: ActionContext, action: Action) -> None:
        if not (isinstance(action, JsonLoad | FileCopy) and action.origin):
            return
        workspace = context.workspace
        path = workspace.path_of(action.origin.place)
        if workspace.readable(path):
            return
        self.has_made_up_rows = self.has_made_up_files = True
        load = self._load_fed_by(action)
        content = self._records(load) if load else []
        if load and load.is_index:
            self.has_made_up_params = True
            data = os.path.join(os.path.dirname(path), "made_up.json")
            _write(context, data, content)
            content = [{"file": data, "params": made_up_params([load], (), self.targets, 1)}]
        _write(context, path, content)

    def _is_later_page(self, fetch: RestApi, request: Request) -> bool:
        if not fetch.pagination:
            return False
        name = {"page_number": "page"}.get(kind := fetch.pagination["type"], kind)
        without_place = with_params(request.url, {fetch.pagination.get(f"{name}_param", name): None})
        return self._first_pages.setdefault((without_place, request.body), request.url) != request.url

    def _number(self, request: Request) -> int:
        """The same for the same request, so that a rerun meets the same data."""
        number = self.numbers.setdefault((request.action, request.url, request.body), len(self.numbers) + 1)
        return min(number, self.most_distinct)

    def _load_fed_by(self, action: JsonLoad | FileCopy) -> JsonLoad | None:
        if isinstance(action, JsonLoad):
            return action
        copy = action.destination.place if action.destination else None
        for later in self._task.actions[action.number :]:
            if isinstance(later, JsonLoad | FileCopy) and later.origin and later.origin.place == copy:
                return self._load_fed_by(later)
        return None

    def _records(self, load: JsonLoad) -> Any:
        shape, number = Shape(), self.numbers.setdefault(load.number, len(self.numbers) + 1)
        wanted = wanted_rows(list(load_feeds(load, (0,), shape)), [load], (0,), shape, self.targets, number)
        return make_up(wanted, None, number)


def _write(context: ActionContext, path: str, value: Any) -> None:
    with open(context.workspace.writable(path), "wb") as file:
        file.write(jsontext.dumps(value))


def made_up_login(fetch: RestApi) -> Any:
    steps = result_steps(fetch.auth.source.get("token_path", "access_token")) or ("access_token",)
    value: Any = "stand-in-token"
    for step in reversed(steps):
        value = {step: value} if isinstance(step, str) else [value] * (step + 1 if step >= 0 else -step)
    return value
