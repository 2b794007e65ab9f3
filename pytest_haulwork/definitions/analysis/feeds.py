"""Which fields of a reply feed which columns."""

from collections.abc import Iterator

from msgspec import Struct

from pytest_haulwork.definitions.actions import Column, JsonLoad
from pytest_haulwork.definitions.expressions.paths import json_path
from pytest_haulwork.definitions.expressions.reads import PAIRS, Read, Steps
from pytest_haulwork.definitions.pagination import Mark
from pytest_haulwork.definitions.restapi import RestApi

ITEM = 0


class Feed(Struct, frozen=True):
    """A field of a reply that a column reads, or that `records_path` or `extract` reads on the way to the rows.

    `steps` lead to it from the top of the reply.
    """

    steps: Steps
    read: Read
    load: JsonLoad | None
    column: Column | None = None
    origin_depth: int = 0  # how many of the steps lead to the record or child


class Shape:
    """Says where a reply holds lists. This base class knows nothing of the reply, and assumes the usual."""

    def is_list(self, steps: Steps, usually: bool) -> bool:
        """Return whether the reply holds a list at `steps`. `usually` is the answer where that is not known."""
        return usually

    def reads(self, path: str) -> tuple[Read, ...]:
        return json_path(path).reads


class IntoMaps(Shape):
    """A shape that follows reads into the pairs which `items()` makes of a map. See also `with_key`."""

    def __init__(self, shape: Shape) -> None:
        self._shape = shape

    def is_list(self, steps: Steps, usually: bool) -> bool:
        if PAIRS in steps:
            return steps[-1] == PAIRS or usually
        return self._shape.is_list(steps, usually)

    def reads(self, path: str) -> tuple[Read, ...]:
        return json_path(path).reads_into_maps


class ObjectShape(IntoMaps):
    """The shape of a reply that is known to be an object, and not a list."""

    def __init__(self) -> None:
        super().__init__(Shape())

    def is_list(self, steps: Steps, usually: bool) -> bool:
        return bool(steps) and super().is_list(steps, usually)


def with_key(steps: Steps, key: str) -> tuple[Steps, bool]:
    """Turn steps through the pairs of `items()` into steps through the map's entry `key`.

    Also return whether they lead to the entry's value, and not to its key or the whole pair.
    """
    if PAIRS not in steps:
        return steps, True
    depth = steps.index(PAIRS)
    entry = (*steps[:depth], key)
    in_pair = steps[depth + 2 :]
    if in_pair[:1] != (1,):
        return entry, False
    return with_key((*entry, *in_pair[1:]), key)


def rows_at(path: str | None, start: Steps, shape: Shape, usually_list: bool) -> Steps | None:
    """Return the steps to one of the rows that a path gives, or None if the path computes its rows."""
    read = next((read for read in _reads(path, shape) if read.is_result), None)
    if read is None:
        return None
    steps = (*start, *read.steps)
    return (*steps, ITEM) if shape.is_list(steps, usually_list and not read.in_list) else steps


def record_steps(fetch: RestApi | None, shape: Shape) -> Steps | None:
    """Return the steps from the top of a reply to one record, or None if `records_path` computes the records."""
    if fetch is None:
        return rows_at(None, (), shape, usually_list=True)
    is_list = bool(fetch.records_path or fetch.paging) or fetch.request.format in ("csv", "ndjson")
    return rows_at(fetch.records_path, (), shape, usually_list=is_list or not fetch.repeated)


def child_steps(load: JsonLoad, record: Steps, shape: Shape) -> Steps | None:
    """Return the steps from the top of a reply to one child of `extract`, or None if no steps lead to one."""
    return rows_at(load.extract, record, shape, usually_list=load.extract != "@") if load.extract else None


def reply_feeds(fetch: RestApi, loads: list[JsonLoad], shape: Shape) -> list[Feed]:
    """Return the feeds of a restapi action's replies, for the given json actions."""
    reads = shape.reads(fetch.records_path) if fetch.records_path else ()
    feeds = [Feed(read.steps, read, None) for read in reads]
    record = record_steps(fetch, shape)
    for load in loads:
        if record is not None:
            feeds += load_feeds(load, record, shape)
        elif fetch.records_path:
            feeds += _through_built_records(fetch.records_path, load, shape)
    return feeds


def _through_built_records(records_path: str, load: JsonLoad, shape: Shape) -> Iterator[Feed]:
    """Yield a load's feeds where `records_path` builds the records, as `rows[].{day: d}` does."""
    for column in load.columns:
        for read in _reads(column.path, shape) if column.origin == "data" else ():
            name = str(read.steps[0]) if read.steps else ""
            for source in json_path(records_path).reads_for_field(name):
                if source.is_result and (isinstance(shape, IntoMaps) or PAIRS not in source.steps):
                    steps = (*source.steps, *read.steps[1:])
                    # A field that is missing on the way there is a fault of `records_path`.
                    yield Feed(steps, read, load, column, origin_depth=len(source.steps))


def paging_reads(fetch: RestApi) -> dict[Mark, tuple[Read, ...]]:
    """Return the fields that each path of `pagination` reads, from the top of the reply."""
    marks = fetch.paging.paths if fetch.paging else []
    return {mark: json_path(mark.name).reads for mark in marks}


def load_feeds(load: JsonLoad, record: Steps, shape: Shape) -> Iterator[Feed]:
    """Yield the feeds of a json action's `extract` and columns. `record` has the steps to one record."""
    origins = {"data": record, "extract": child_steps(load, record, shape)}
    if load.extract:
        for read in shape.reads(load.extract):
            yield Feed((*record, *read.steps), read, load, None, len(record))
    for column in load.columns:
        if (start := origins.get(column.origin)) is not None:
            for read in _reads(column.path, shape):
                yield Feed((*start, *read.steps), read, load, column, len(start))


def deletion_feeds(fetch: RestApi, load: JsonLoad, shape: Shape) -> list[list[Feed]]:
    """Return what `deleted` reads of a record and, with `extract`, what it would read of a child."""
    record = record_steps(fetch, shape)
    if load.deleted is None or record is None:
        return []
    starts = [start for start in (record, child_steps(load, record, shape)) if start is not None]
    reads = shape.reads(load.deleted)
    return [[Feed((*start, *read.steps), read, load, None, len(start)) for read in reads] for start in starts]


def _reads(path: str | None, shape: Shape) -> tuple[Read, ...]:
    if not path or path == "@":
        return (Read((), is_result=True),)
    return shape.reads(path)
