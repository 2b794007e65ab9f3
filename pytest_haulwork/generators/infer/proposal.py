"""The columns and the key that suit what is known of the records."""

import re
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from msgspec import Struct

from pytest_haulwork.actions.load.checks import is_version_name
from pytest_haulwork.contracts.schemas.fields import RecordField, field_of_values, snake_case
from pytest_haulwork.core import jsontext
from pytest_haulwork.definitions.actions import Column, JsonLoad
from pytest_haulwork.definitions.columns.types import column_type
from pytest_haulwork.definitions.expressions.paths import json_path
from pytest_haulwork.definitions.expressions.reads import PAIRS, Steps
from pytest_haulwork.definitions.restapi import RestApi
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.generators.infer.evidence import Evidence, RowLevel
from pytest_haulwork.http.building import uses_window

_WIDEST_FLATTENED = 12  # columns for one nested object
_DEEPEST_FLATTENED = 3
_NO_NOUNS = ("search", "list", "all", "query", "bulk", "export", "json", "csv", "ndjson", "jsonl", "data", "results")

_SURE_NAMES = ("id", "uuid", "guid", "pk", "rowid", "uid", "gid", "objectid", "object_id")
_REGISTERED_NAMES = ("doi", "isbn", "pmid", "orcid", "arn", "urn", "identifier")
_LIKELY_NAMES = ("key", "sku", "code", "slug", "number", "nr", "no", "line", "line_no", "line_number", "position")
# A record of any kind may hold the id of one of these, and then only refers to it.
_OFTEN_REFERRED_TO = re.compile(
    r"(?:^|_)(?:user|customer|client|account|owner|author|parent|tenant|org|organi[sz]ation|company|group|team|project"
    r"|product|item|order|store|shop|category|type|status|country|device|sensor|station|session|employee|member)_id$"
)
_ENOUGH_NUMBERS = 10  # a few small numbers differ by chance
_WRAPPERS = ("node", "attributes", "fields", "properties")  # of GraphQL, JSON:API, Airtable and GeoJSON
_KEY_TYPES = ("int", "text", "uuid")


class ProposedColumn(Struct, frozen=True):
    """One proposed entry of `cols`."""

    name: str
    origin: str
    data: Any
    type: str
    format: str | None = None
    field: RecordField | None = None  # where it is inferred
    is_new: bool = False  # no present column reads its field

    @property
    def sql_type(self) -> str:
        return "timestamptz" if self == _LOADED_AT else column_type(self.type).sql


_LOADED_AT = ProposedColumn("loaded_at", "const", "now()", "raw")


class LoadProposal:
    """The columns and the key that are proposed for loading one action's replies. `load` is the present json action."""

    def __init__(self, task: Task, fetch: RestApi, load: JsonLoad | None, evidence: Evidence) -> None:
        self.task = task
        self.fetch = fetch
        self.load = load
        self.evidence = evidence
        self._present = load.columns if load else ()
        kept = filter(self._keeps_as_written, self._present)
        self.columns = [ProposedColumn(one.name, one.origin, one.data, one.type.name, _format_of(one)) for one in kept]
        for origin in ("extract", "data"):
            for field in _flatten(evidence.level(origin).fields):
                if not (origin == "data" and self._holds_children(field)):
                    self._add(origin, field)
        given_key = list(load.keys) if load else []
        has_key = given_key and {column.name for column in self.columns}.issuperset(given_key)
        self.key = given_key if has_key else self._choose_key()
        self.keep_only(self.columns)

    def keep_only(self, columns: list[ProposedColumn]) -> None:
        """Narrow the proposal to these columns."""
        self.columns = columns
        if self.task.is_under_dapu and len(columns) == len(self.key):  # dapu needs a column to update
            columns.append(_LOADED_AT)

    @property
    def newest(self) -> str | None:
        """The column that says which version of a record is the later one."""
        if self.load and self.load.newest:
            return self.load.newest
        merges = self.load is None or self.load.strategy == "merge"
        if self.task.is_under_dapu or not (self.key and merges):
            return None
        # The shortest name speaks of the whole record, and not of its price or its password.
        for column in sorted(self.columns, key=lambda column: len(column.name)):
            level = self.evidence.level(column.origin)
            if not (column.field and column.type.startswith("timestamp") and is_version_name(column.field.word)):
                continue
            is_filled = all(json_path(column.data).search(row) is not None for row in level.rows)
            if is_filled and column.field in own_fields(level):
                return column.name
        return None

    @property
    def replaces(self) -> bool:
        """Whether a new action should replace the table: without a key, each whole read would add its rows again."""
        is_whole = not (self.fetch.repeated or uses_window(self.task))
        return is_whole and not (self.key or self.load or self.task.is_under_dapu)

    @property
    def possible_keys(self) -> list[RecordField]:
        """The fields that do not repeat in the samples, if those are large enough to show a repeat."""
        level = self.evidence.children if self.evidence.children.fields else self.evidence.records
        lists = [level.rows_of(scenario) for scenario in level.lists]
        if not any(len(_distinct(rows)) > 1 for rows in lists):
            return []
        return [field for field in _candidates(level) if tells_apart([field.path], lists)]

    @property
    def lists(self) -> list[RecordField]:
        """The fields that are lists of objects, and so might hold the rows."""
        if self.evidence.children.fields:
            return []
        return [column.field for column in self.columns if column.field and column.field.lists_objects]

    @property
    def is_envelope(self) -> bool:
        """Whether the reply looks like no record, but a wrapper around a list of them."""
        return bool(self.lists) and self.evidence.records.is_single and not self.key

    def _keeps_as_written(self, column: Column) -> bool:
        """Return whether a present column stays unchanged: a param, a constant, an expression or a part of the key."""
        fields = _flatten(self.evidence.level(column.origin).fields)
        if any(field.keys == _only_read(column) for field in fields):
            return False
        is_key = self.load is not None and column.name in self.load.keys
        return is_key or column.origin in ("params", "const") or _only_read(column) is None

    def _holds_children(self, field: RecordField) -> bool:
        extract = self.load.extract if self.load else None
        reads = json_path(extract).reads_into_maps if extract else ()
        return any(_overlap(tuple(takewhile(lambda step: step != PAIRS, read.steps)), field.keys) for read in reads)

    def _add(self, origin: str, field: RecordField) -> None:
        readers = [column for column in self._present if column.origin == origin]
        same = [column for column in readers if _only_read(column) == field.keys]
        for column in same:
            type_name = column.type.name if column.type.format else field.type
            self.columns.append(ProposedColumn(column.name, origin, field.path, type_name, _format_of(column), field))
        if not same:
            is_read = any(_overlap(steps, field.keys) for column in readers for steps in _reads(column.path))
            name = self.free_name(field.name, origin)
            self.columns.append(ProposedColumn(name, origin, field.path, field.type, field=field, is_new=not is_read))

    def free_name(self, name: str, origin: str = "") -> str:
        """Return this name, or a variant of it that no column has."""
        taken = {column.name for column in self.columns} | {column.name for column in self._present}
        if name in taken and origin == "data" and self.evidence.children.fields:
            name = f"parent_{name}"
        numbered = (f"{name}_{number}" for number in range(2, len(taken) + 3))
        return next(free for free in (name, *numbered) if free not in taken)

    def _choose_key(self) -> list[str]:
        records = self._record_key()
        children = self.evidence.children
        if not children.fields or children.is_single:
            return records
        assert self.load
        nouns = [str(step) for steps in _reads(self.load.extract) for step in steps]
        own = _key_field(children, children.each_list, [self.task.table, *nouns], None)
        has_one_parent = self.evidence.records.is_single and not self.fetch.repeated
        if own is None or not (records or has_one_parent):
            return []
        return [*records, *self._names_of("extract", own)]  # a child's number may start again in each parent

    def _record_key(self) -> list[str]:
        records = self.evidence.records
        nouns = [self.task.table, *_last_noun(self.fetch.request.path.value), *_last_noun(self.fetch.records_path)]
        whole_runs = [records.rows_of(scenario) for scenario in records.lists]
        if field := _key_field(records, whole_runs, nouns, self.evidence.item_name):
            return self._names_of("data", field)
        if not self.fetch.repeated:
            return []
        if records.is_single:
            return self._params()
        field = _key_field(records, records.each_list, nouns, self.evidence.item_name)
        params = self._params()  # also without a key, since any key will need them
        return [*params, *self._names_of("data", field)] if field else []

    def _names_of(self, origin: str, field: RecordField) -> list[str]:
        return [column.name for column in self.columns if (column.origin, column.field) == (origin, field)][:1]

    def _params(self) -> list[str]:
        """Add a column for each param of the repeat, since those tell its replies apart, and return their names."""
        repeats = self.fetch.repeats
        names: list[str] = []
        for param in dict.fromkeys([*(name for repeat in repeats for name in repeat.params), *self.fetch.mapping]):
            field = field_of_values((param,), [repeat.params.get(param) for repeat in repeats])
            column = next((own for own in self.columns if (own.origin, own.data) == ("params", field.path)), None)
            if column is None:
                column = ProposedColumn(self.free_name(field.name), "params", field.path, field.type)
                self.columns.insert(len(names), column)
            names.append(column.name)
        return names


def _last_noun(path: str | None) -> list[str]:
    """What a URL's path or a JMESPath calls the things that it gives, as `paper` in `/paper/search`."""
    words = re.findall(r"\w+", (path or "").partition("?")[0])
    return [word for word in words if word.lower() not in _NO_NOUNS][-1:]


def _flatten(fields: tuple[RecordField, ...]) -> Iterator[RecordField]:
    """Yield the fields that get a column.

    A small object gets one for each of its fields. A wide or recursive one gets a single column, and one for its id.
    """
    for field in fields:
        if not field.fields or len(field.keys) > _DEEPEST_FLATTENED:
            yield field
            continue
        inner = list(_flatten(field.fields))
        is_main_part = len(field.fields) > len(fields)
        if not field.is_recursive and (len(inner) <= _WIDEST_FLATTENED or is_main_part):
            yield from inner
            continue
        yield from (own for own in field.fields if own.word == "id" and own.is_scalar)
        yield field


def _format_of(column: Column) -> str | None:
    return column.type.format.text if column.type.format else None


def _reads(path: str | None) -> list[Steps]:
    return [read.steps for read in json_path(path).reads] if path else []


def _only_read(column: Column) -> Steps | None:
    """The field that a column takes as it is."""
    if len(_reads(column.path)) != 1:
        return None
    read = json_path(column.data).reads[0]
    return read.steps if read.is_result and not (read.optional or read.in_list) else None


def _overlap(one: Steps, other: Steps) -> bool:
    return one[: len(other)] == other[: len(one)]


def _key_field(level: RowLevel, lists: list[list[Any]], nouns: list[str], item_name: str | None) -> RecordField | None:
    """Return the field that is named like a key and tells apart the rows of each of `lists`.

    A wrong key loses rows in silence, so it needs both. `nouns` are what the rows may be called.
    """
    if level.fields and level.fields[0].keys == (0,):  # of a map's entry
        return level.fields[0]
    by_name = {field.word: field for field in reversed(_candidates(level))}
    names = list(_SURE_NAMES)
    for noun in map(snake_case, nouns):
        singulars = (noun, noun.removesuffix("s"), noun.removesuffix("es"), f"{noun.removesuffix('ies')}y")
        names += [f"{singular}_id" for singular in singulars]
    if item_name:
        names.append(snake_case(item_name))
    names += _REGISTERED_NAMES
    most_rows = max((len(_distinct(rows)) for rows in lists), default=0)
    if most_rows > 1:
        names += [*_own_id(level, most_rows), *_LIKELY_NAMES]
    candidates = (by_name[name] for name in names if name in by_name)
    return next((field for field in candidates if tells_apart([field.path], lists)), None)


def tells_apart(paths: list[str], lists: list[list[Any]]) -> bool:
    """Return whether no row lacks these values, and no rows of one list differ and share them."""
    for rows in map(_distinct, lists):
        keys = {tuple(jsontext.frozen(json_path(path).search(row)) for path in paths) for row in rows}
        if len(keys) < len(rows) or any(None in key for key in keys):
            return False
    return True


def _own_id(level: RowLevel, rows: int) -> list[str]:
    """Return the name of a record's own id, such as `paperId`: its first field, or its only id."""
    ids = [field for field in level.fields if field.word.endswith("_id")]
    if not ids or (len(ids) > 1 and ids[0] is not level.fields[0]) or _OFTEN_REFERRED_TO.search(ids[0].word):
        return []
    if ids[0].type == "int" and rows < _ENOUGH_NUMBERS:
        return []
    return [ids[0].word]


def own_fields(level: RowLevel) -> list[RecordField]:
    """Return the fields that describe the record itself: its own, and those of an object that only wraps it."""
    objects = [field for field in level.fields if field.fields]
    is_envelope = level.is_single and len(objects) == 1 and len(objects[0].fields) > len(level.fields)
    wrappers = [field for field in objects if is_envelope or field.word in _WRAPPERS]
    return [*level.fields, *(inner for wrapper in wrappers for inner in wrapper.fields)]


def _candidates(level: RowLevel) -> list[RecordField]:
    return [field for field in own_fields(level) if field.type in _KEY_TYPES]


def _distinct(rows: list[Any]) -> list[Any]:
    return list({jsontext.frozen(row): row for row in rows}.values())
