"""How the shape of live replies differs from the recording's. Values never count."""

from collections.abc import Iterator
from typing import Any

from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Finding, nearest
from pytest_haulwork.definitions.actions.jsonload import JsonLoad
from pytest_haulwork.definitions.actions.restapi import RestApi
from pytest_haulwork.definitions.feeds import ITEM, Feed, Shape, feeds_of, record_steps
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.reads import Steps, any_item, spelled

_MAX_FIELDS = 500  # an object with more keys than this is a dictionary of values, not a shape


class SeenShape(Shape):
    """The kinds of value seen at each path of many replies."""

    def __init__(self) -> None:
        self.kinds: dict[Steps, set[str]] = {}
        self.fields: dict[Steps, dict[str, None]] = {}

    def add(self, values: list[Any], steps: Steps = ()) -> None:
        examples = {type(value): value for value in values}
        self.kinds.setdefault(steps, set()).update(map(jsontext.kind_of, examples.values()))
        if objects := [value for value in values if isinstance(value, dict)]:
            fields = self.fields.setdefault(steps, {})
            for name in dict.fromkeys(name for value in objects for name in value):
                if name in fields or len(fields) < _MAX_FIELDS:
                    fields[name] = None
                    self.add([value[name] for value in objects if name in value], (*steps, name))
        if items := [item for value in values if isinstance(value, list) for item in value]:
            self.add(items, (*steps, ITEM))

    def is_list(self, steps: Steps, usually: bool) -> bool:
        kinds = self.kinds_at(any_item(steps))
        return "a list" in kinds if kinds else usually

    def kinds_at(self, steps: Steps) -> set[str]:
        return self.kinds.get(steps, set()) - {"null"}


class Drift:
    def __init__(self, files: TaskFiles, fetch: RestApi, recorded: SeenShape, live: SeenShape) -> None:
        self._files, self._recorded, self._live = files, recorded, live
        self._feeds = feeds_of(files.task, fetch, recorded)
        self._record = record_steps(fetch, recorded) or ()
        self._optional = files.tests.optional

    def breaks(self, load: JsonLoad) -> Iterator[Finding]:
        reported = set()
        for feed in self._feeds:
            if (
                feed.load is load
                and (steps := self._first_change(feed)) is not None
                and (steps, id(feed.column)) not in reported
            ):
                reported.add((steps, id(feed.column)))
                yield self._finding(load, feed, steps)

    def others(self) -> list[str]:
        """The changes that break no column."""
        breaking = {self._first_change(feed) for feed in self._feeds if feed.load}
        paths = dict.fromkeys([*self._recorded.kinds, *self._live.kinds])
        changes = ((steps, self._change(steps)) for steps in paths if steps not in breaking)
        return [f"`{self._name(steps)}` {change}" for steps, change in changes if change]

    def _change(self, steps: Steps) -> str | None:
        before, now = self._recorded.kinds_at(steps), self._live.kinds_at(steps)
        if before and now - before:
            return f"was {' or '.join(sorted(before))} and is now {' or '.join(sorted(now - before))}"
        # A field says nothing where its parent was seen only as null or in empty lists.
        if (
            steps
            and isinstance(steps[-1], str)
            and all(steps[:-1] in shape.fields for shape in (self._recorded, self._live))
        ):
            was, exists = steps in self._recorded.kinds, steps in self._live.kinds
            return None if was == exists else "is gone" if was else "is new"
        return None

    def _first_change(self, feed: Feed) -> Steps | None:
        steps = any_item(feed.steps) + (ITEM,) * bool(feed.column and feed.column.type.is_array)
        for depth in range(min(len(self._record), len(steps)), len(steps) + 1):
            change = self._change(steps[:depth])
            if change and change != "is new" and not (change == "is gone" and self._may_be_gone(feed, steps[:depth])):
                return steps[:depth]
        return None

    def _may_be_gone(self, feed: Feed, steps: Steps) -> bool:
        """A sample may lack a field that is allowed to be absent. But with a successor there, it was renamed."""
        if feed.column is None or feed.column.name in self._optional:
            return self._namesake(steps) is None
        return feed.read.optional and self._successor(steps) is None

    def _name(self, steps: Steps) -> str:
        inside = len(steps) > len(self._record) and steps[: len(self._record)] == self._record
        return spelled(steps[len(self._record) :] if inside else steps)

    def _finding(self, load: JsonLoad, feed: Feed, steps: Steps) -> Finding:
        table = self._files.task.table_name
        where = feed.column.source.at("data") if feed.column else load.source.at("extract")
        fed = f"`{table}.{feed.column.name}`" if feed.column else f"the rows of `{table}`"
        remedy = "adapt the path or the type, then record again with --haulwork-record"
        if steps not in self._live.kinds and (successor := self._successor(steps)):
            remedy = f"it is likely `{self._name(successor)}` now: {remedy}"
        return Finding(where, f"`{self._name(steps)}` {self._change(steps)}; it feeds {fed}", remedy)

    def _new_fields(self) -> list[Steps]:
        return [
            steps
            for steps in self._live.kinds
            if steps not in self._recorded.kinds and steps and isinstance(steps[-1], str)
        ]

    def _namesake(self, gone: Steps) -> Steps | None:
        by_name, name = {str(steps[-1]): steps for steps in reversed(self._new_fields())}, str(gone[-1])
        match = nearest(name, by_name) or next((other for other in by_name if name.lower() in other.lower()), None)
        return by_name[match] if match else None

    def _successor(self, gone: Steps) -> Steps | None:
        """A new field with a similar name, or else the only new one beside it that holds the same kind of value."""
        kinds = self._recorded.kinds_at(gone)
        alike = [
            steps for steps in self._new_fields() if steps[:-1] == gone[:-1] and self._live.kinds_at(steps) == kinds
        ]
        return self._namesake(gone) or (alike[0] if len(alike) == 1 else None)
