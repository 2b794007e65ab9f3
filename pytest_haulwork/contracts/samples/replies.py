"""Making up replies that fill every column, by working backwards from the paths and from the schema, if any.

The scenario `synthetic` also gets its params and input files from here.
"""

import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from copy import deepcopy
from decimal import Decimal
from functools import cached_property
from itertools import chain
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from pytest_haulwork import HaulworkError
from pytest_haulwork.actions.context import ActionContext, Observer, Store
from pytest_haulwork.contracts.samples.values import allowed_scalars, fitting_values, in_format, is_numeric
from pytest_haulwork.contracts.schemas.forms import Schema, is_null, listed_values, part_of, type_of
from pytest_haulwork.contracts.schemas.replyschema import ReplySchema
from pytest_haulwork.contracts.schemas.sources import Contracts, SchemaShape
from pytest_haulwork.core import jsontext
from pytest_haulwork.database.tables.table import TableColumn
from pytest_haulwork.definitions.actions import Action, FileCopy, JsonLoad
from pytest_haulwork.definitions.analysis.feeds import (
    ITEM,
    Feed,
    IntoMaps,
    Shape,
    child_steps,
    load_feeds,
    record_steps,
    reply_feeds,
    with_key,
)
from pytest_haulwork.definitions.analysis.suppliers import all_loads_of
from pytest_haulwork.definitions.columns.moments import TIMESTAMPTZ
from pytest_haulwork.definitions.columns.numbers import parse_number
from pytest_haulwork.definitions.columns.texts import TEXT
from pytest_haulwork.definitions.expressions.paths import SEARCH_ERRORS, Deletion, json_path
from pytest_haulwork.definitions.expressions.reads import PAIRS, Read, Steps
from pytest_haulwork.definitions.pagination import Mark
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.restapi import Repeat, RestApi
from pytest_haulwork.definitions.sqlnames import sql_name
from pytest_haulwork.definitions.testfiles.contract import Contract
from pytest_haulwork.http.decoding import decode
from pytest_haulwork.http.fakes.matching import listed_body
from pytest_haulwork.http.messages import Reply, Request
from pytest_haulwork.http.paging.records import items_in, with_paging_params

ABSENT: Any = type("Absent", (), {})()

_MAX_DEPTH = 12
_MAX_ITEMS = 1000


class WantedTree(Struct, eq=False):
    """A tree of the fields and items that a made-up reply must have, with the values preferred for each."""

    fields: dict[str, "WantedTree"] = {}
    item: "WantedTree | None" = None
    later_items: dict[int, "WantedTree"] = {}  # those that a path names by their place, as in a row of cells
    length: int = 0
    values: list[Any] = []

    def at(self, steps: Steps) -> "WantedTree":
        """Return the node at a path, and add it if it is not there."""
        node = self
        for step in steps:
            if isinstance(step, str):
                node = node.fields.setdefault(step, WantedTree())
            else:
                needed = step + 1 if step >= 0 else -step
                node.length = max(node.length, min(needed, _MAX_ITEMS))
                node.item = node.item or WantedTree()
                node = node.later_items.setdefault(step, WantedTree()) if step > 0 else node.item
        return node

    def within(self, form: Schema) -> "WantedTree":
        """Return this tree without the fields that one alternative of a schema lacks."""
        fields = {name: field for name, field in self.fields.items() if part_of(form, name) is not False}
        return replace(self, fields=fields)

    def item_at(self, index: int) -> "WantedTree":
        """Return what is wanted of the item at an index of this list."""
        usual = self.item or WantedTree()
        if index not in self.later_items:
            return usual
        own = self.later_items[index]
        # A path to the first item may mean each.
        return replace(own, fields=usual.fields | own.fields) if own.fields else own


class TargetColumns:
    """What is known of the table's columns: their types, their limits and their accepted values."""

    def __init__(
        self, columns: dict[str, TableColumn], limits: dict[str, str], contract: Contract | None = None
    ) -> None:
        self.columns = columns
        self.limits = limits
        requirements = contract.requirements if contract else ()
        listed = (requirement for requirement in requirements if requirement.measure == "invalidValues")
        self.preferred = {sql_name(requirement.columns[0]): requirement.argument for requirement in listed}

    def values_for(self, feed: Feed, number: int) -> list[Any]:
        """Return values for the field that a feed reads, the likeliest to fit its column first."""
        if feed.read.example is not None:
            return [feed.read.example]
        if not (feed.column and feed.read.is_result):
            return []
        name = feed.column.name
        values = [value for value in self.preferred.get(name, []) if value is not None]
        values += fitting_values(feed.column.type, self.columns.get(name), self.limits.get(name, ""), number)
        if feed.read.in_list:
            return [value[0] if isinstance(value, list) and value else value for value in values]
        return values


def wanted_by(feeds: Iterable[Feed], targets: TargetColumns, number: int) -> WantedTree:
    """Return the tree of the fields that these feeds read."""
    root = WantedTree()
    for feed in feeds:
        node = root.at(feed.steps)
        values = targets.values_for(feed, number)
        # Of two columns that read one field, the pickier decides; plain digits suit any text column.
        is_pickier = feed.read.example is not None or node.values[:1] == [str(number)]
        node.values = [*values, *node.values] if is_pickier else [*node.values, *values]
    return root


def wanted_reply(
    fetch: RestApi | None, loads: list[JsonLoad], shape: Shape, targets: TargetColumns, number: int
) -> WantedTree:
    """Return what a reply must have for these loads. Without `fetch`, it is a file's content.

    It has a record and a child even where no column reads a field of them.
    """
    feeds = sample_feeds(fetch, loads, shape, targets, number)
    root = wanted_by(feeds, targets, number)
    if (record := record_steps(fetch, shape)) is not None:
        children = [child_steps(load, record, shape) for load in loads]
        for row in (record, *filter(None, children)):
            root.at(row).values.append({"n": number})
        for path in sorted({load.deleted for load in loads if load.deleted}):
            _keep_the_row(path, root.at(record))
    for feed in feeds:
        column = feed.column
        is_version = column and feed.load and column.name == feed.load.newest and feed.read.is_result
        if column and is_version and column.type.sampled_kind(targets.columns.get(column.name)) is TEXT:
            root.at(feed.steps).values.insert(0, TIMESTAMPTZ.sample(number))  # `newest` wants a time
    return root


def _keep_the_row(path: str, record: WantedTree) -> None:
    """Prefer values for which `deleted` is false. A record that deleted its row would leave the columns untried."""
    deletion = Deletion(path)

    def keeps(steps: Steps, value: Any) -> bool:
        try:
            return not deletion.marks_deleted(with_value({}, steps, value))
        except SEARCH_ERRORS:
            return False

    literals = re.findall(r"'([^']*)'", path)
    for read in deletion.path.reads:
        if all(isinstance(step, str) for step in read.steps):
            field = record.at(read.steps)
            candidates = [*field.values, None, False, True, *literals]
            field.values = [value for value in candidates if keeps(read.steps, value)] or field.values


def sample_feeds(
    fetch: RestApi | None, loads: list[JsonLoad], shape: Shape, targets: TargetColumns, number: int
) -> list[Feed]:
    """Return the feeds of these loads. A map that `items` reads gets one entry, under a key that fits its column."""
    shape = IntoMaps(shape)
    if fetch:
        feeds = reply_feeds(fetch, loads, shape)
    else:
        feeds = [feed for load in loads for feed in load_feeds(load, (ITEM,), shape)]
    of_keys = (feed for feed in feeds if feed.steps[-3:-2] == (PAIRS,) and feed.steps[-1] == 0)
    keys = [value for feed in of_keys for value in targets.values_for(feed, number)]
    key = jsontext.as_text(keys[0] if keys else number)
    in_reply = []
    for feed in feeds:
        steps, reads_value = with_key(feed.steps, key)
        in_reply.append(replace(feed, steps=steps) if reads_value else Feed(steps, Read(steps), feed.load))
    return in_reply


def made_up_params(loads: list[JsonLoad], names: Iterable[str], targets: TargetColumns) -> dict[str, Any]:
    """Return a value for each of these params, and for each param that a column reads."""
    columns = [column for load in loads for column in load.columns if column.origin == "params" and column.path]
    feeds = [Feed(read.steps, read, None, column) for column in columns for read in json_path(column.data).reads]
    read_by_columns = wanted_by(feeds, targets, 1).fields
    return dict.fromkeys(names, 1) | {name: make_up(field, None, 1) for name, field in read_by_columns.items()}


def with_value(value: Any, steps: Steps, new: Any) -> Any:
    """Return a copy with another value, or ABSENT, at a path. Where the path cannot be, nothing changes."""
    if not steps:
        return new
    step = steps[0]
    if isinstance(step, str) and isinstance(value, dict):
        inner = with_value(value.get(step, {}), steps[1:], new)
        return {key: item for key, item in (value | {step: inner}).items() if item is not ABSENT}
    if isinstance(step, int) and isinstance(value, list) and -len(value) <= step < len(value):
        items = list(value)
        items[step] = with_value(items[step], steps[1:], new)
        return [item for item in items if item is not ABSENT]
    return value


def value_at(value: Any, steps: Steps) -> Any:
    """Return the value at a path, or ABSENT."""
    for step in steps:
        if isinstance(step, str) and isinstance(value, dict):
            value = value.get(step, ABSENT)
        elif isinstance(step, int) and isinstance(value, list) and -len(value) <= step < len(value):
            value = value[step]
        else:
            return ABSENT
    return value


def make_up(wanted: WantedTree, schema: ReplySchema | None, number: int) -> Any:
    """Return a value that has all that is wanted, and that the schema allows if there is one."""
    if schema:
        return ValueMaker(schema, number).value(schema.root, wanted)
    if wanted.fields:
        return {name: make_up(field, None, number) for name, field in wanted.fields.items()}
    if wanted.item:
        return [make_up(wanted.item_at(index), None, number) for index in range(wanted.length)]
    return wanted.values[0] if wanted.values else str(number)


class ValueMaker(Struct, frozen=True):
    """Makes values that a schema allows. They differ for each `number`, as far as it lets them."""

    schema: ReplySchema
    number: int

    def value(self, part: Any, wanted: WantedTree, depth: int = 0) -> Any:
        """Return a value for the first of the schema's alternatives that has what is wanted and turns out valid."""
        steps: Steps = (*wanted.fields, ITEM) if wanted.item else tuple(wanted.fields)
        forms = sorted(self.schema.forms(part), key=is_null)
        forms.sort(key=lambda form: sum(part_of(form, step) is False for step in steps))  # by what each lacks
        is_wanted = wanted.fields or wanted.item or wanted.values
        if not is_wanted and depth > _MAX_DEPTH // 2:
            forms.sort(key=lambda form: not is_null(form))  # ends a recursive schema
        invalid = []
        # The fields of other alternatives may be what keeps a value from being exactly one of them.
        attempts = chain(((form, wanted) for form in forms), ((form, wanted.within(form)) for form in forms))
        for form, wanted_here in attempts:
            value = self.of_form(form, wanted_here, depth)
            if len(forms) == 1 or self.schema.allows(part, value):
                return value
            invalid.append(value)
        return invalid[0] if invalid else None

    def of_form(self, form: Schema, wanted: WantedTree, depth: int = 0) -> Any:
        """Return a value for one alternative of the schema."""
        kind = type_of(form)
        if not form or depth > 2 * _MAX_DEPTH:
            return make_up(wanted, None, self.number)
        if listed_values(form) is None:
            if kind == "object" or (kind is None and wanted.fields):
                return self._object(form, wanted, depth)
            if kind == "array" or (kind is None and wanted.item):
                return self._array(form, wanted, depth)
        candidates = chain(_preferred_values(form, wanted), allowed_scalars(form, kind, self.number))
        return next((value for value in candidates if self.schema.allows(form, value)), None)

    def _object(self, form: Schema, wanted: WantedTree, depth: int) -> dict[str, Any]:
        made = {}
        for name in dict.fromkeys([*wanted.fields, *form.get("required", [])]):
            part = part_of(form, name)
            if part is not False or form.get("additionalProperties") is not False:
                made[name] = self.value(part or True, wanted.fields.get(name, WantedTree()), depth + 1)
        return made

    def _array(self, form: Schema, wanted: WantedTree, depth: int) -> list[Any]:
        examples = [value[0] for value in wanted.values if isinstance(value, list) and value]
        if examples and not wanted.item:
            wanted = WantedTree(item=WantedTree(values=examples), length=1)
        length = max(wanted.length, int(form.get("minItems", 0)), len(form.get("prefixItems", [])))
        length = min(length, int(form.get("maxItems", _MAX_ITEMS)), _MAX_ITEMS)
        items = []
        for index in range(length):
            maker = ValueMaker(self.schema, self.number + index)
            items.append(maker.value(part_of(form, index), wanted.item_at(index), depth + 1))
        return items


def _preferred_values(form: Schema, wanted: WantedTree) -> list[Any]:
    """Return the wanted values that suit a schema's `format`, for which a validator would pass any text."""
    values = [*wanted.values, *map(_other_spelling, wanted.values)]
    if listed_values(form) is not None:
        return values
    if in_format(form, 0):
        return []
    if is_numeric(form):
        return [value for value in values if parse_number(jsontext.as_text(value)) is not None]
    return values


def _other_spelling(value: Any) -> Any:
    """Return 1 for "1", and "1" for 1. A column takes both alike, so whichever the schema allows will do."""
    if isinstance(value, str):
        return int(value) if value.isdecimal() else value
    return jsontext.as_text(value) if isinstance(value, int | Decimal) else value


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
        wanted = wanted_reply(fetch, all_loads_of(self._files, fetch), shape, self.targets, number)
        return _as_last_page(fetch, make_up(wanted, schema, number))

    def queried(self, context: ActionContext, fetch: RestApi, repeats: list[Repeat]) -> list[Repeat]:
        if repeats or fetch.repeats:
            return repeats
        self.has_made_up_params = True
        self.has_made_up_inputs = True
        params = made_up_params(all_loads_of(self._files, fetch), fetch.mapping, self.targets)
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
        copy = action.output.place if action.output else None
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
