"""The scenario `synthetic`: replies, params and input files are made up from the task itself."""

import os
from functools import cached_property
from typing import Any

from pytest_haulwork import HaulworkError
from pytest_haulwork.actions.context import ActionContext, Observer
from pytest_haulwork.contracts.feeds import Shape, feeds_of, load_feeds, record_steps
from pytest_haulwork.contracts.makeup import Targets, made_up_params, make_up, wanted_rows, with_value
from pytest_haulwork.contracts.schema import ReplySchema
from pytest_haulwork.contracts.sources import Contracts, SchemaShape
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import DataFault, Fault, RequestFault, UnbuildableRequest
from pytest_haulwork.definitions.model import Action, FileCopy, JsonLoad, Repeat, RestApi
from pytest_haulwork.definitions.paths import json_path
from pytest_haulwork.definitions.reads import Steps
from pytest_haulwork.http.messages import Reply, Request, with_params

_FOREIGN_KEY, _DUPLICATE = "23503", "23505"


def targets_of(context: ActionContext) -> Targets:
    """A table that cannot be had fails the json action, not the request before it."""
    try:
        table = context.store.table()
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
    def __init__(self, context: ActionContext, contracts: Contracts) -> None:
        self._context, self._contracts, self._task = context, contracts, context.task
        self.numbers: dict[object, int] = {}
        self._first_pages: dict[object, str] = {}
        self.most_distinct = 2**31
        self._has_made_up_files = False
        self._has_made_up_params = self._has_made_up_rows = self.was_blamed = False

    @cached_property
    def _targets(self) -> Targets:
        return targets_of(self._context) if self._task.loads else Targets({}, {})

    @property
    def has_made_up_inputs(self) -> bool:
        return self._has_made_up_params or self._has_made_up_files

    def reply_to(self, request: Request) -> Reply:
        fetch = next(fetch for fetch in self._task.fetches if fetch.number == request.action)
        value = made_up_login(fetch) if request.is_login else self.page(fetch, self._number(request), request)
        reply = Reply(200, [("Content-Type", "application/json")], jsontext.dumps(value))
        reply.is_made_up = True
        return reply

    def page(self, fetch: RestApi, number: int, request: Request | None = None) -> Any:
        self._has_made_up_rows = True
        schema: ReplySchema | None = None
        if self._context.files.has_schema:
            schema = next((schema for schema, _ in self._contracts.success_schemas(self._context.files, fetch)), None)
        shape = SchemaShape(schema) if schema else Shape()
        record, loads = record_steps(fetch, shape) or (), self._task.loads_of(fetch)
        wanted = wanted_rows(feeds_of(self._task, fetch, shape), loads, record, shape, self._targets, number)
        reply = with_last_page_marks(fetch, make_up(wanted, schema, number))
        return without_records(reply, record) if request and self._is_later_page(fetch, request) else reply

    def found_no_params(self, context: ActionContext, fetch: RestApi) -> list[Repeat]:
        self._has_made_up_params = True
        params = made_up_params(self._task.loads_of(fetch), fetch.mapping, self._targets, 1)
        return [Repeat(params, fetch.source.at("repeat_sql"))]

    def before(self, context: ActionContext, action: Action) -> None:
        if not (isinstance(action, JsonLoad | FileCopy) and action.origin):
            return
        workspace = context.workspace
        path = workspace.path_of(action.origin.place)
        if workspace.readable(path):
            return
        self._has_made_up_rows = self._has_made_up_files = True
        load = self._load_fed_by(action)
        content = self._records(load) if load else []
        if load and load.is_index:
            self._has_made_up_params = True
            data = os.path.join(os.path.dirname(path), "made_up.json")
            self._write(data, content)
            content = [{"file": data, "params": made_up_params([load], (), self._targets, 1)}]
        self._write(path, content)

    def may_be_to_blame(self, action: Action, fault: Fault) -> bool:
        if isinstance(fault, RequestFault):
            return self._has_made_up_params or (self._has_made_up_rows and not isinstance(fault, UnbuildableRequest))
        if not isinstance(fault, DataFault):
            return False
        if fault.sqlstate == _FOREIGN_KEY:  # the other table is empty here
            return True
        if not isinstance(action, JsonLoad):
            return fault.depends_on_tables or (self._has_made_up_rows and fault.sqlstate == _DUPLICATE)
        columns = [column for column in action.columns if column.name in fault.columns]
        if any((target := self._targets.columns.get(c.name)) and target.is_array > c.type.is_array for c in columns):
            return False
        made_up = {"params": self._has_made_up_params, "const": False}
        return (
            any(made_up.get(c.origin, self._has_made_up_rows) for c in columns) if columns else self._has_made_up_rows
        )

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
        wanted = wanted_rows(list(load_feeds(load, (0,), shape)), [load], (0,), shape, self._targets, number)
        return make_up(wanted, None, number)

    def _write(self, path: str, value: Any) -> None:
        with open(self._context.workspace.writable(path), "wb") as file:
            file.write(jsontext.dumps(value))


def made_up_login(fetch: RestApi) -> Any:
    steps = result_steps(fetch.auth.source.get("token_path", "access_token")) or ("access_token",)
    value: Any = "stand-in-token"
    for step in reversed(steps):
        value = {step: value} if isinstance(step, str) else [value] * (step + 1 if step >= 0 else -step)
    return value
