"""The fields that a load reads, what some records hold in one, and the rule about types."""

from collections import Counter
from collections.abc import Collection, Iterator
from itertools import repeat
from typing import Any, Literal

from msgspec import UNSET, Struct
from msgspec.structs import replace

from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Position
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
from pytest_haulwork.definitions.columns.documents import JSON
from pytest_haulwork.definitions.columns.numbers import BOOL
from pytest_haulwork.definitions.expressions.paths import json_path
from pytest_haulwork.definitions.expressions.reads import ANY_KEY, PAIRS, Read, Steps, as_jmespath
from pytest_haulwork.definitions.restapi import RestApi

SAMPLE_SIZE = 1000
PLAIN_TYPES = frozenset(["text", "a number", "a boolean"])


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
