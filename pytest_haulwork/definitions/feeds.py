"""Which fields of a reply feed which columns."""

from collections.abc import Iterator

from msgspec import Struct

from pytest_haulwork.definitions.actions.jsonload import Column, JsonLoad
from pytest_haulwork.definitions.actions.restapi import RestApi
from pytest_haulwork.definitions.pagination import Mark
from pytest_haulwork.definitions.paths import json_path
from pytest_haulwork.definitions.reads import Read, Steps
from pytest_haulwork.definitions.task import Task

ITEM = 0


class Feed(Struct, frozen=True):
    """A read of a column, or of a path that leads to the rows, with its steps from the top of the reply."""

    steps: Steps
    read: Read
    load: JsonLoad | None
    column: Column | None = None
    origin_depth: int = 0  # how many of the steps lead to the record or child


class Shape:
    """Knows where a reply holds lists. Without a schema or a recording, the usual is assumed."""

    def is_list(self, steps: Steps, usually: bool) -> bool:
        return usually


def rows_at(path: str | None, start: Steps, shape: Shape, usually_list: bool) -> Steps | None:
    """The steps to one of the rows that a path gives; None where it computes them."""
    read = next((read for read in json_path(path).reads if read.is_result), None) if path and path != "@" else Read(())
    if read is None:
        return None
    steps = (*start, *read.steps)
    return (*steps, ITEM) if shape.is_list(steps, usually_list and not read.in_list) else steps


def record_steps(fetch: RestApi | None, shape: Shape) -> Steps | None:
    is_paged = bool(fetch and (fetch.records_path or fetch.paging))
    return rows_at(fetch.records_path if fetch else None, (), shape, is_paged or not (fetch and fetch.repeated))


def child_steps(load: JsonLoad, record: Steps, shape: Shape) -> Steps | None:
    return rows_at(load.extract, record, shape, usually_list=load.extract != "@") if load.extract else None


def feeds_of(task: Task, fetch: RestApi, shape: Shape) -> list[Feed]:
    feeds = [
        Feed(read.steps, read, None) for read in (json_path(fetch.records_path).reads if fetch.records_path else ())
    ]
    if (record := record_steps(fetch, shape)) is not None:
        feeds += (feed for load in task.loads_of(fetch) for feed in load_feeds(load, record, shape))
    return feeds


def paging_reads(fetch: RestApi) -> dict[Mark, tuple[Read, ...]]:
    """What each path of `pagination` reads, from the top of the reply."""
    marks = fetch.paging.paths if fetch.paging else []
    return {mark: json_path(mark.name).reads for mark in marks}


def load_feeds(load: JsonLoad, record: Steps, shape: Shape) -> Iterator[Feed]:
    origins = {"data": record, "extract": child_steps(load, record, shape)}
    if load.extract:
        for read in json_path(load.extract).reads:
            yield Feed((*record, *read.steps), read, load, None, len(record))
    for column in load.columns:
        if (start := origins.get(column.origin)) is not None:
            reads = json_path(column.path).reads if column.path and column.path != "@" else [Read((), is_result=True)]
            yield from (Feed((*start, *read.steps), read, load, column, len(start)) for read in reads)
