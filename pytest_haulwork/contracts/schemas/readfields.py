"""The fields of a reply that a task reads, as places in a schema."""

from collections.abc import Iterator

from msgspec import Struct

from pytest_haulwork.contracts.schemas.replyschema import ReplySchema
from pytest_haulwork.contracts.schemas.sources import SchemaShape
from pytest_haulwork.core.findings import Position
from pytest_haulwork.definitions.actions import FileCopy
from pytest_haulwork.definitions.analysis.feeds import Feed, deletion_feeds, feeds_of, paging_reads
from pytest_haulwork.definitions.expressions.paths import json_path
from pytest_haulwork.definitions.expressions.reads import Steps, keys_of
from pytest_haulwork.definitions.restapi import RestApi
from pytest_haulwork.definitions.task import Task


class Reader(Struct, frozen=True):
    """A key of a task's definition, with one field that it reads."""

    name: str  # for messages
    where: Position
    feed: Feed
    leads_to_rows: bool = False  # so it reads nothing inside the field


def reader_of(feed: Feed, fetch: RestApi) -> Reader:
    """Return the column, the `extract` or the `records_path` that a feed belongs to."""
    if feed.column:
        return Reader(f"column `{feed.column.name}`", feed.column.source.at("data"), feed)
    leads_to_rows = feed.read.is_result and not feed.read.optional
    if feed.load:
        return Reader("`extract`", feed.load.source.at("extract"), feed, leads_to_rows)
    return Reader("`records_path`", fetch.request.source.at("records_path"), feed, leads_to_rows)


def readers_of(task: Task, fetch: RestApi, schema: ReplySchema) -> Iterator[Reader]:
    """Yield a reader for each field that the task reads in a restapi action's replies."""
    shape = SchemaShape(schema)
    for feed in feeds_of(task, fetch, shape):
        yield reader_of(feed, fetch)
    for load in task.loads_of(fetch):
        for feeds in deletion_feeds(fetch, load, shape):
            yield from (Reader("`deleted`", load.source.at("deleted"), feed) for feed in feeds)
    for mark, reads in paging_reads(fetch).items():
        yield from (Reader(f"`{mark.key}`", mark.where, Feed(read.steps, read, None)) for read in reads)


class ReadPaths:
    """Says whether a place in a reply matters to its task. In doubt, it does."""

    def __init__(self, task: Task, fetch: RestApi, schema: ReplySchema) -> None:
        readers = list(readers_of(task, fetch, schema))
        paths = [keys_of(reader.feed.steps) for reader in readers]
        self._on_the_way = {path[:depth] for path in paths for depth in range(len(path) + 1)}
        self._whole = {keys_of(reader.feed.steps) for reader in readers if not reader.leads_to_rows}
        if _may_read_anything(task, fetch):
            self._whole.add(())

    def includes(self, steps: Steps) -> bool:
        """Return whether the place is a field that is read, holds one, or lies inside one."""
        path = keys_of(steps)
        return path in self._on_the_way or any(path[:depth] in self._whole for depth in range(len(path) + 1))


def _may_read_anything(task: Task, fetch: RestApi) -> bool:
    """Whether another task may load the replies, or a path names no field, as `values(@)` does."""
    loads = task.loads_of(fetch)
    if not loads or any(isinstance(action, FileCopy) for action in task.actions):
        return True
    paths = [fetch.records_path, *(load.extract for load in loads)]
    paths += [column.path for load in loads for column in load.columns if column.origin in ("data", "extract")]
    return any(not json_path(path).reads for path in paths if path and path != "@")
