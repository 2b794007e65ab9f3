"""Finding the stand-ins of the recording that a new one replaces, so that each stays with its record."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from typing import Any

from msgspec import Struct

from pytest_haulwork.core import jsontext
from pytest_haulwork.core.fields import Keys
from pytest_haulwork.core.findings import Fault
from pytest_haulwork.definitions.analysis.secrets import column_feeds
from pytest_haulwork.definitions.expressions.reads import keys_of
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.definitions.testfiles.testfile import Scenario, read_fakes
from pytest_haulwork.http.fakes.api import reply_of
from pytest_haulwork.http.messages import TransportError
from pytest_haulwork.scenarios.recordings.redaction import HiddenInRecording

Identity = tuple[Any, ...]
Pair = tuple[Any, Any]  # a present value, and what the earlier recording has in its place


class Body(Struct, frozen=True):
    """A decoded reply, with what tells its request from others."""

    path: str
    query: dict[str, tuple[str, ...]]
    value: Any


def earlier_stand_ins(task: Task, earlier: Scenario, bodies: list[Body], hidden: HiddenInRecording) -> Iterator[Pair]:
    """Yield each value to hide in the replies, with what the earlier recording has in that place of the same record."""
    finder = _RecordFinder(task, hidden)
    recorded = dict(finder.records(_bodies_of(earlier)))
    test_for = cache(hidden.test_for)
    by_field: dict[Keys, list[Pair]] = defaultdict(list)
    for (keys, identity), record in finder.records(bodies):
        for field, present, old in finder.paired_values(record, recorded.get((keys, identity)), keys):
            if (hides := test_for(field)) and hides(present):
                by_field[field].append((present, old))
            elif present != old:
                yield from _hidden_parts(jsontext.as_text(present), jsontext.as_text(old), hidden)
    for pairs in by_field.values():
        was_in_the_clear = 2 * sum(present == old for present, old in pairs) > len(pairs)
        if not was_in_the_clear:
            yield from pairs


def _bodies_of(recording: Scenario) -> Iterator[Body]:
    for fake in read_fakes(recording):
        for listed in fake.replies:
            with suppress(Fault, TransportError, jsontext.NotJson):  # recording again mends a damaged side file
                yield Body(fake.path or "", fake.query, reply_of(listed, recording.folder, fake.where).json)


def _hidden_parts(present: str, old: str, hidden: HiddenInRecording) -> Iterator[Pair]:
    """Yield the hidden parts of a text. A stand-in is as long as its value, so it has the same offsets."""
    for start, end in hidden.find(present):
        if present[:start] == old[:start] or len(present) == len(old):
            yield present[start:end], old[start:end]


class _RecordFinder:
    """Finds a task's records in its replies, and gives each an identity that holds no hidden value."""

    def __init__(self, task: Task, hidden: HiddenInRecording) -> None:
        self._test_for = cache(hidden.test_for)
        self._key_fields: dict[Keys, list[Keys]] = {}  # by the field that holds the records, or their children
        for feed, column in column_feeds(task):
            fields = self._key_fields.setdefault(keys_of(feed.steps[: feed.origin_depth]), [])
            if column in task.keys and not hidden.test_for(keys_of(feed.steps)):
                fields.append(keys_of(feed.steps[feed.origin_depth :]))
        self._ways_down: dict[Keys, dict[str, None]] = defaultdict(dict)  # the keys that lead on to such a field
        for field in self._key_fields:
            for depth, key in enumerate(field):
                self._ways_down[field[:depth]][key] = None
        from_params = {column.name for load in task.loads for column in load.columns if column.origin == "params"}
        self._has_key_in_request = not from_params.isdisjoint(task.keys)

    def records(self, bodies: Iterable[Body]) -> Iterator[tuple[tuple[Keys, Identity], Any]]:
        """Yield each record, and each reply as a whole, under its field and identity. Namesakes are numbered."""
        seen: Counter[tuple[Keys, Identity]] = Counter()
        for body in bodies:
            request = (body.path, *sorted(body.query.items())) if self._has_key_in_request else ()
            found = self._records_in(body.value, (), request)
            if () not in self._key_fields:
                found = iter([((), request, body.value), *found])
            for keys, identity, record in found:
                seen[keys, identity] += 1
                yield (keys, (*identity, seen[keys, identity])), record

    def paired_values(self, present: Any, old: Any, keys: Keys) -> Iterator[tuple[Keys, Any, Any]]:
        """Yield the plain values in the same places of two records, and the keys that differ, each with its field."""
        if isinstance(present, dict) and isinstance(old, dict):
            only_present = [key for key in present if key not in old]
            only_old = [key for key in old if key not in present]
            renamed = dict(zip(only_present, only_old, strict=False))
            yield from ((keys, key, old_key) for key, old_key in renamed.items())
            for key, value in present.items():
                if (*keys, key) not in self._key_fields:  # those are records of their own
                    yield from self.paired_values(value, old.get(renamed.get(key, key)), (*keys, key))
        elif isinstance(present, list) and isinstance(old, list):
            for item, old_item in zip(present, old, strict=False):
                yield from self.paired_values(item, old_item, keys)
        elif _is_plain(present) and _is_plain(old):
            yield keys, present, old

    def _records_in(self, value: Any, keys: Keys, parent: Identity) -> Iterator[tuple[Keys, Identity, Any]]:
        if isinstance(value, list):
            for item in value:
                yield from self._records_in(item, keys, parent)
        elif isinstance(value, dict):
            if keys in self._key_fields:
                parent = (*parent, *self._identity_of(value, keys))
                yield keys, parent, value
            for key in self._ways_down[keys]:
                yield from self._records_in(value.get(key), (*keys, key), parent)

    def _identity_of(self, record: dict[str, Any], keys: Keys) -> Iterator[Any]:
        """Yield the values of a record's key. Where that is hidden or missing, its open values have to serve."""
        for field in self._key_fields[keys]:
            value: Any = record
            for key in field:
                value = value.get(key) if isinstance(value, dict) else None
            yield jsontext.as_text(value)
        if not (self._key_fields[keys] or self._has_key_in_request):
            for key, value in record.items():
                if _is_plain(value) and not self._test_for((*keys, key)):
                    yield value


def _is_plain(value: Any) -> bool:
    return value is not None and not isinstance(value, dict | list | bool)
