"""The scenario `synthetic`: replies, params and input files are made up from the task itself."""

import os
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from functools import cached_property
from typing import Any

from pytest_haulwork import HaulworkError
from pytest_haulwork.actions.context import ActionContext, Observer, Store
from pytest_haulwork.contracts.samples.skeleton import (
    ABSENT,
    TargetColumns,
    WantedTree,
    made_up_params,
    make_up,
    wanted_reply,
    with_value,
)
from pytest_haulwork.contracts.schemas.replyschema import ReplySchema
from pytest_haulwork.contracts.schemas.sources import Contracts, SchemaShape
from pytest_haulwork.core import jsontext
from pytest_haulwork.definitions.actions import Action, FileCopy, JsonLoad
from pytest_haulwork.definitions.analysis.feeds import Shape
from pytest_haulwork.definitions.expressions.paths import SEARCH_ERRORS, json_path
from pytest_haulwork.definitions.expressions.reads import Steps
from pytest_haulwork.definitions.pagination import Mark
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.restapi import Repeat, RestApi
from pytest_haulwork.http.decoding.content import decode
from pytest_haulwork.http.fakes.matching import listed_body
from pytest_haulwork.http.messages import Reply, Request
from pytest_haulwork.http.paging.records import items_in, with_paging_params


class MadeUpData(Observer):
    """Supplies a task with made-up replies, params and input files, and remembers which it has made."""

    def __init__(self, files: TaskFiles, store: Store, contracts: Callable[[], Contracts]) -> None:
        self._files = files
        self._task = files.task
        self._store = store
        self._contracts = contracts
        self.numbers: dict[object, int] = {}
        self._first_pages: dict[object, object] = {}
        self.most_distinct = 2**31
        self.has_made_up_inputs = False  # params or input files
        self.has_made_up_params = False
        self.has_made_up_rows = False

    @cached_property
    def targets(self) -> TargetColumns:
        """What is known of the columns that the made-up values must fit."""
        if self._task.loads:
            with suppress(HaulworkError):  # the `json` action will say so
                table = self._store.table()
                return TargetColumns(table.columns(), table.limits(), self._files.tests.contract)
        return TargetColumns({}, {})

    def reply_to(self, request: Request) -> Reply:
        """Return a made-up reply to a request: a token for a login, and else one page of records."""
        fetch = next(fetch for fetch in self._task.fetches if fetch.number == request.action)
        content = decode(b"", declared=None if request.is_login else fetch.request.format)
        headers = {"Content-Type": content.media_type}
        if request.is_login:
            value = made_up_login(fetch)
        else:
            # The same request gets the same number, so that a rerun gets the same data.
            number = self.numbers.setdefault((request.action, request.url, request.body), len(self.numbers) + 1)
            value = self.page(fetch, min(number, self.most_distinct))
            headers |= _last_page_headers(fetch, value)
            if self._is_later_page(fetch, request):
                value = _empty_page(fetch, value)
        reply = Reply(200, headers.items(), content.encode(value))
        reply.is_made_up = True
        return reply

    def page(self, fetch: RestApi, number: int) -> Any:
        """Return the body of a last page, whose values differ for each `number`."""
        self.has_made_up_rows = True
        schema: ReplySchema | None = None
        if self._files.has_schema:
            schema = next((schema for schema, _ in self._contracts().success_schemas(self._files, fetch)), None)
        shape = SchemaShape(schema) if schema else Shape()
        wanted = wanted_reply(fetch, self._task.loads_of(fetch), shape, self.targets, number)
        return _as_last_page(fetch, make_up(wanted, schema, number))

    def queried(self, context: ActionContext, fetch: RestApi, repeats: list[Repeat]) -> list[Repeat]:
        if repeats or fetch.repeats:
            return repeats
        self.has_made_up_params = True
        self.has_made_up_inputs = True
        params = made_up_params(self._task.loads_of(fetch), fetch.mapping, self.targets)
        return [Repeat(params, fetch.source.at("repeat_sql"))]

    def before(self, context: ActionContext, action: Action) -> None:
        if not (isinstance(action, JsonLoad | FileCopy) and action.origin):
            return
        workspace = context.workspace
        path = workspace.path_of(action.origin.place)
        if workspace.exists(path):
            return
        self.has_made_up_rows = True
        self.has_made_up_inputs = True
        load = self._load_fed_by(action)
        contents: dict[str, Any] = {path: []}
        if load:
            number = self.numbers.setdefault(load.number, len(self.numbers) + 1)
            contents[path] = make_up(wanted_reply(None, [load], Shape(), self.targets, number), None, number)
        if load and load.is_index:
            self.has_made_up_params = True
            data = os.path.join(os.path.dirname(path), "made_up.json")
            index = [{"file": data, "params": made_up_params([load], (), self.targets)}]
            contents = {data: contents[path], path: index}
        for name, content in contents.items():
            with workspace.create(name, is_small=True) as file:
                file.write(jsontext.dumps(content))

    def _is_later_page(self, fetch: RestApi, request: Request) -> bool:
        paging = fetch.paging
        if paging is None:
            return False
        asked = (request.url, request.body)
        if paging.param:
            request = with_paging_params(paging, request, {paging.param: None})
        return self._first_pages.setdefault((request.action, request.url, request.body), asked) != asked

    def _load_fed_by(self, action: JsonLoad | FileCopy) -> JsonLoad | None:
        if isinstance(action, JsonLoad):
            return action
        copy = action.destination.place if action.destination else None
        for later in self._task.actions[action.number :]:
            if isinstance(later, JsonLoad | FileCopy) and later.origin and later.origin.place == copy:
                return self._load_fed_by(later)
        return None


def made_up_login(fetch: RestApi) -> Any:
    """Return a login's reply, with a stand-in token where the task looks for one."""
    wanted = WantedTree()
    wanted.at(_result_steps(fetch.auth.token_path) or ("access_token",)).values.append("stand-in-token")
    return make_up(wanted, None, 0)


def _result_steps(path: str | None) -> Steps | None:
    """Return where a value must be for a JMESPath expression to give it."""
    reads = json_path(path).reads if path else ()
    return next((read.steps for read in reads if read.is_result), None)


def _as_last_page(fetch: RestApi, reply: Any, nothing: Any = None) -> Any:
    """Return a reply that says that no page follows. `nothing` is None or ABSENT, for a null or a missing cursor."""
    for mark, value in _marks(fetch, reply).items():
        steps = None if mark.is_header else _result_steps(mark.name)
        # A cursor inside a list is a record's own field. The next page then comes empty.
        if steps and all(isinstance(step, str) for step in steps):
            reply = with_value(reply, steps, nothing if value is None else value)
    return reply


def _last_page_headers(fetch: RestApi, reply: Any) -> dict[str, str]:
    marks = _marks(fetch, reply)
    return {mark.name: str(value) for mark, value in marks.items() if mark.is_header and value is not None}


def _empty_page(fetch: RestApi, reply: Any) -> Any:
    """Return a copy of a reply without its records, as the page after the last."""
    page = deepcopy(reply)
    _items(fetch, page).clear()
    return page


def only_page_fakes(fetch: RestApi, reply: Any, is_valid: Callable[[Any], bool]) -> list[dict[str, Any]]:
    """Return a fake's `reply` list, which serves these records and then ends the read."""
    endings = (_as_last_page(fetch, reply, nothing) for nothing in (None, ABSENT))
    page = next(filter(is_valid, endings), reply)
    first = listed_body(fetch, page)
    if headers := _last_page_headers(fetch, reply):
        first["headers"] = headers
    if fetch.paging and fetch.paging.is_numbered:
        return [first, listed_body(fetch, _empty_page(fetch, page))]
    return [first]


def _marks(fetch: RestApi, reply: Any) -> dict[Mark, Any]:
    return fetch.paging.last_page(len(_items(fetch, reply))) if fetch.paging else {}


def _items(fetch: RestApi, reply: Any) -> list[Any]:
    with suppress(*SEARCH_ERRORS):  # the request will say so
        return items_in(fetch, reply, [reply])
    return []
