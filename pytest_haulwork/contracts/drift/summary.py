"""Plain values that sum up some records: what they hold in each field that is read, their shape, and a sample."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cache
from itertools import compress, repeat
from random import Random
from types import NoneType
from typing import Any, Literal, NamedTuple

from msgspec import UNSET, Struct
from msgspec.structs import replace

from pytest_haulwork.actions.context import SourceOf
from pytest_haulwork.actions.load.records import lacks
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Position
from pytest_haulwork.core.sensitive import addresses_in, credentials_in
from pytest_haulwork.definitions.actions import Column, JsonLoad
from pytest_haulwork.definitions.analysis.feeds import (
    ITEM,
    IntoMaps,
    Shape,
    child_steps,
    paging_reads,
    record_steps,
    reply_feeds,
    with_key,
)
from pytest_haulwork.definitions.columns.numbers import BOOL
from pytest_haulwork.definitions.columns.texts import JSON
from pytest_haulwork.definitions.expressions.paths import json_path
from pytest_haulwork.definitions.expressions.reads import ANY_KEY, PAIRS, Read, Steps, as_jmespath
from pytest_haulwork.definitions.restapi import RestApi

SAMPLE_SIZE = 1000
PLAIN_TYPES = frozenset(["text", "a number", "a boolean"])
FLAG = "a flag"  # which the field of `deleted` may be, whatever its type

Types = dict[Steps, set[str]]
IsMap = Callable[[Steps], bool]  # whether the keys of the object at a path are data, and not names of fields

_MOST_FIELDS = 500  # an object with more keys is a map
_MOST_ITEMS = 5000
_SAYS_DELETED = r"(?i)delet|remov|archiv|tombstone"
_FLAG_TEXT = r"(?i)(true|false|yes|no|[tfyn01])$|\d{4}-\d\d-\d\d"

Key = tuple[str, ...]


class ReadField(Struct, frozen=True, eq=False):
    """A field that a task reads. Fields compare by identity."""

    origin: str  # where its steps start: `data` at a record, `extract` at a child, or `reply`
    read: Read
    role: Literal["column", "items", "extract", "deleted", "paging"]
    feeds: str  # for messages
    where: Position
    column: Column | None = None
    start: Steps = ()  # from a record to the child

    @property
    def name(self) -> str:
        """Its path, for messages and for a recording's `sparse`."""
        return as_jmespath(self.from_record(self.read.steps))

    def from_record(self, steps: Steps) -> Steps:
        """Return steps that start where the field's do, as steps from the record."""
        if PAIRS in self.start and steps[1:]:  # of a pair, only the value has fields
            steps = (1, *steps[1:])
        return with_key((*self.start, *steps), ANY_KEY)[0]


class FieldFacts(Struct, frozen=True):
    """What some records hold in one field."""

    present: int  # filled or null
    filled: int
    null: int  # also where an object on the way to it is null, which makes it neither present nor absent
    absent: int
    types: list[set[str]]  # at each step of its path, without null
    values: list[Any]  # the first that are filled, and one of each type

    @property
    def total(self) -> int:
        """The number of records, or of items where the field lies in a list."""
        return self.filled + self.null + self.absent

    @property
    def is_sparse(self) -> bool:
        """Whether some records have the field, and others lack it."""
        return self.present > 0 and self.absent > 0

    @property
    def is_always_there(self) -> bool:
        """Whether there are records with the field, and none without it."""
        return self.present > 0 and not self.absent

    @property
    def is_gone(self) -> bool:
        """Whether some records lack the field, and none fills it."""
        return self.absent > 0 and not self.filled


def unfit_types(column: Column, known: Collection[str], found: Collection[str], *, may_be_respelled: bool) -> set[str]:
    """Return the types in `found` that the field never had, and for which its column would store something else.

    Types are named as by `jsontext.kind_of`. `may_be_respelled` says that 5 may only have become "5", or the reverse.
    """
    fitting = set(known) - {"null"}
    if not fitting or column.type.converter is JSON:
        return set()
    alike = PLAIN_TYPES if column.type.kind is BOOL else {"text", "a number"}
    if may_be_respelled and not fitting.isdisjoint(alike):
        fitting |= alike
    return set(found) - fitting - {"null"}


def fields_of_load(load: JsonLoad, table: str) -> Iterator[ReadField]:
    """Yield the fields of records and their children that a load's columns, `extract` and `deleted` read."""
    starts = {"data": (), "extract": child_steps(load, (), IntoMaps(Shape())) or ()}
    for column in load.value_columns:
        if column.origin not in starts or not column.path:
            continue
        for read in json_path(column.path).reads:
            field = ReadField(column.origin, read, "column", *_fed_column(table, column), column, starts[column.origin])
            yield field
            if column.type.is_array and read.is_result and not read.in_list:  # of its items, only the types count
                yield replace(field, role="items", read=Read((*read.steps, ITEM), is_result=True, in_list=True))
    for read in json_path(load.extract).reads if load.extract else ():
        yield ReadField("data", read, "extract", f"the rows of `{table}`", load.source.at("extract"))
    for read in json_path(load.deleted).reads if load.deleted else ():
        for origin in starts if load.extract else ["data"]:
            yield ReadField(origin, read, "deleted", "`deleted`", load.source.at("deleted"), start=starts[origin])


def fields_of_reply(fetch: RestApi, loads: list[JsonLoad], table: str) -> Iterator[ReadField]:
    """Yield the fields that no record shows: those of `pagination`, and those that `records_path` builds records of."""
    for mark, reads in paging_reads(fetch).items():
        for read in reads:
            yield ReadField("reply", read, "paging", f"`{mark.key}`", mark.where)
    for feed in reply_feeds(fetch, loads, Shape()) if record_steps(fetch, Shape()) is None else ():
        if feed.column:
            read = Read(feed.steps, feed.read.optional, in_list=True)
            yield ReadField("reply", read, "column", *_fed_column(table, feed.column), feed.column)


def facts_of(read: Read, sources: list[Any]) -> FieldFacts:
    """Return what these records, children or replies hold in a field."""
    values = sources
    present = null = absent = 0
    types = []
    examples = []
    for step in read.steps:
        values = _step_into(values, step, takes_all_items=read.in_list)
        counts = Counter(map(type, values))
        lacking = counts.pop(type(UNSET), 0)
        present = len(values) - lacking
        absent += lacking
        null += counts.pop(type(None), 0)
        if counts.total() < len(values):
            values = [value for value in values if value is not None and value is not UNSET]
        examples = [next(value for value in values if type(value) is wanted) for wanted in counts]
        types.append(set(map(jsontext.kind_of, examples)))
    return FieldFacts(present, len(values), null, absent, types, values[:SAMPLE_SIZE] + examples)


def without_markers(load: JsonLoad, fields: Iterable[ReadField], records: list[Any], *, by_shape: bool) -> list[Any]:
    """Return the records without the deletion markers that no `deleted` names, which would make each field sparse.

    A marker lacks all that the columns read beside the key, and says that it is one. With `by_shape` it is enough
    that it is unlike the other records. That is only for expected records, since among present ones it may be drift.
    """
    paths = {field.read.steps for field in fields if field.column and field.column.name not in load.keys}
    if load.extract or load.deleted or not (load.keys and paths):
        return records
    empty = [record for record in records if all(lacks(record, steps) for steps in paths)]
    markers = set(map(id, filter(_says_deleted, empty)))
    if by_shape and len(paths) > 1 and 0 < len(empty) < len(records):
        read = {steps[0] for steps in paths}
        empty_ids = set(map(id, empty))
        usual = [record.keys() - read for record in records if id(record) not in empty_ids]
        in_each, in_any = set.intersection(*usual), set.union(*usual)
        for record in empty:
            if len(record) <= len(load.keys) + 1 or not in_each <= record.keys() - read <= in_any:
                markers.add(id(record))
    return [record for record in records if id(record) not in markers]


def _says_deleted(record: Any) -> bool:
    return any(value and re.search(_SAYS_DELETED, f"{key} {value}") for key, value in jsontext.leaves(record))


def deletion_types(fields: Iterable[ReadField], records: list[Any]) -> set[tuple[ReadField, str]]:
    """Return each field that `deleted` reads, with each type that it has in these records. One of them may be FLAG."""
    found = set()
    for field in (field for field in fields if field.role == "deleted" and field.origin == "data"):
        facts = facts_of(field.read, records)
        flags = [FLAG] if any(map(_is_flag, facts.values)) else []
        found |= {(field, name) for name in [*facts.types[-1], *flags]}
    return found


def _is_flag(value: Any) -> bool:
    """Whether a value says yes or no, or gives the time of a deletion. An API may mix these."""
    return bool(re.match(_FLAG_TEXT, value)) if isinstance(value, str) else not isinstance(value, dict | list)


def key_columns(load: JsonLoad) -> list[Column]:
    """Return the columns by which the same record is known on both sides."""
    return [column for column in load.value_columns if column.name in load.keys]


def _fed_column(table: str, column: Column) -> tuple[str, Position]:
    return f"`{table}.{column.name}`", column.source.at("data")


def _step_into(values: list[Any], step: str | int, *, takes_all_items: bool) -> list[Any]:
    """Return what the values hold at a key or an index, and UNSET for each that lacks it."""
    if isinstance(step, str):
        try:
            return list(map(dict.get, values, repeat(step), repeat(UNSET)))
        except TypeError:  # not all are objects
            return [value.get(step, UNSET) if isinstance(value, dict) else UNSET for value in values]
    inner: list[Any] = []
    for value in values:
        if not isinstance(value, list):
            inner.append(UNSET)
        elif takes_all_items and step == ITEM:
            inner += value
        else:
            inner.append(value[step] if -len(value) <= step < len(value) else None)
    return inner


def shape_of(values: list[Any], is_map: IsMap, steps: Steps = ()) -> Types:
    """Return the types at each path of some values."""
    examples = dict(zip(map(type, values), values, strict=True))
    shape = {steps: set(map(jsontext.kind_of, examples.values()))}
    objects = [value for value in values if isinstance(value, dict)] if dict in examples else []
    names = dict.fromkeys(name for value in objects for name in value)
    if names and len(names) <= _MOST_FIELDS and not is_map(steps):
        for name in filter(_may_be_shown, names):
            shape |= shape_of([value[name] for value in objects if name in value], is_map, (*steps, name))
    lists = [value for value in values if isinstance(value, list)] if list in examples else []
    if items := [item for value in lists for item in value[: _MOST_ITEMS // len(lists) + 1]]:
        shape |= shape_of(items, is_map, (*steps, ITEM))
    return shape


def envelope_of(reply: Any) -> Any:
    """Return a reply with its lists emptied, which leaves what stands around the records."""
    if isinstance(reply, dict) and len(reply) <= _MOST_FIELDS:
        return {name: envelope_of(value) for name, value in reply.items()}
    return type(reply)() if isinstance(reply, dict | list) else reply


def shape_changes(before: Types, after: Types, reported: Collection[Steps]) -> Iterator[str]:
    """Yield a line for each field that is new, is gone or has another type, unless it is `reported`."""
    for steps in before | after:
        name = f"`{as_jmespath(steps)}`"
        if not steps or steps in reported:
            continue
        if steps in before and steps in after:
            known = before[steps] - {"null"}
            if known and (added := after[steps] - known - {"null"}):
                yield f"{name} {type_change(known, added)}"
            elif after[steps] == {"null"} and "null" not in before[steps]:
                yield f"{name} is now null"
        elif all("an object" in side.get(steps[:-1], ()) for side in (before, after)):
            yield f"{name} is gone" if steps in before else f"{name} is new"


def type_change(before: Collection[str], after: Collection[str]) -> str:
    """Return the words for a change of type, as in `was text and is now an object`."""
    return f"was {one_of(before)} and is now {one_of(after)}"


def one_of(types: Collection[str]) -> str:
    """Return types for a message, as in `a number or text`."""
    return " or ".join(sorted(types))


def _may_be_shown(key: str) -> bool:
    """Whether a key is neither an address nor a credential, for which a recording has a stand-in."""
    if key.isidentifier() or "@odata." in key:
        return True
    return not (any(addresses_in(key)) or any(credentials_in(key)))


class Row(NamedTuple):
    """What one row is read from, by a column's `from`."""

    data: Any
    extract: Any = None
    params: Any = None


class Summary(Struct, frozen=True):
    """What is known of the expected records, or of the present ones. Deletion markers are not among them."""

    size: int  # all the rows
    facts: dict[ReadField, FieldFacts]
    first: list[Row]  # with all their fields, where later rows may have only those that are read
    sample: list[Row]
    keyed: dict[Key, Row]
    deletion_types: set[tuple[ReadField, str]]  # only here do the markers count too


def distinct_rows(rows: Iterable[Row], origin: str) -> list[Row]:
    """Return one row for each record or child, so that a record with several children counts once."""
    return list({id(getattr(row, origin)): row for row in rows}.values())


def sources_in(rows: Iterable[Row], origin: str) -> list[Any]:
    return [getattr(row, origin) for row in distinct_rows(rows, origin)]


def keys_in(columns: Iterable[list[Any]]) -> Iterator[Key]:
    """Yield each row's key, given the values of the key's columns. It is text, since a request's params are."""
    return zip(*(map(str, values) for values in columns), strict=True)


class Sampler:
    """Keeps a bounded number of a load's rows: the first, a random sample, and those with the keys that are wanted.

    It also keeps a row for each type of value in each column, so that a single odd record is not missed.
    """

    def __init__(self, load: JsonLoad, expected: Summary) -> None:
        self._load = load
        self._fields = list(expected.facts)
        self._key = [column.name for column in key_columns(load)]
        self._wanted = expected.keyed
        self._deletion_types: set[tuple[ReadField, str]] = set()
        self._random = Random(0)  # a fixed stride could fall in step with the records
        self._share = 1.0
        self._size = 0
        self._first: list[Row] = []
        self._sample: list[Row] = []
        self._keyed: dict[Key, Row] = {}
        self._odd: list[Row] = []
        self._types: dict[str, set[type]] = {}
        self._own_type_seen: set[str] = set()

    def note(self, columns: Mapping[str, list[Any]], size: int, source_of: SourceOf, unsure: Collection[str]) -> None:
        """Take in a batch, given as each column's values. All but `unsure` columns have only their own type."""

        @cache
        def row_at(index: int) -> Row:
            record, child = source_of("data", index), source_of("extract", index)
            # A few kept objects of each batch would scatter the free memory, and slow the whole load by a tenth.
            return Row(jsontext.dumps(record) if child is None else record, child, source_of("params", index))

        if not self._size:
            self._first = list(map(row_at, range(min(size, SAMPLE_SIZE))))
        self._size += size
        while self._size * self._share > SAMPLE_SIZE:
            self._share /= 2
            self._sample = self._random.sample(self._sample, len(self._sample) // 2)
        self._sample += map(row_at, sorted(self._random.sample(range(size), round(size * self._share))))
        if len(self._keyed) < len(self._wanted):
            keys = list(keys_in(columns[name] for name in self._key))
            for index in compress(range(size), map(self._wanted.__contains__, keys)):
                self._keyed[keys[index]] = row_at(index)
        for name, values in columns.items():
            if name in self._own_type_seen and name not in unsure:
                continue
            types = set(map(type, values))
            known = self._types.setdefault(name, set())
            self._odd += [row_at(list(map(type, values)).index(new)) for new in types - known]
            known |= types
            if name not in unsure and types != {NoneType}:
                self._own_type_seen.add(name)

    def note_records(self, records: list[Any]) -> None:
        """Take in some records as they came, before `deleted` has taken out its markers."""
        self._deletion_types |= deletion_types(self._fields, records)

    def summary(self) -> Summary:
        def decoded(row: Row) -> Row:
            return row._replace(data=jsontext.loads(row.data)) if type(row.data) is bytes else row

        first = list(map(decoded, self._first))
        sample = list(map(decoded, self._sample))
        keyed = {key: decoded(row) for key, row in self._keyed.items()}
        rows = sample if self._share == 1 else sample + list(map(decoded, self._odd))
        sources = {origin: sources_in(rows, origin) for origin in ("data", "extract")}
        sources["data"] = without_markers(self._load, self._fields, sources["data"], by_shape=False)
        facts = {field: facts_of(field.read, sources[field.origin]) for field in self._fields}
        return Summary(self._size, facts, first, sample, keyed, self._deletion_types)
