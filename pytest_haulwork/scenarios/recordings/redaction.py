"""What a recording hides (listed fields, credentials, personal data and their echoes), and its earlier stand-ins."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import permutations
from typing import Any

from msgspec import Struct

from pytest_haulwork.core import jsontext
from pytest_haulwork.core.escapes import Edit, ValueIndex, fold_case, rewrite, unescape
from pytest_haulwork.core.findings import Fault, Finding, nearest
from pytest_haulwork.core.hiding import Field, HiddenFields, Keys, ValueTest, any_of, fields_in, passes_through
from pytest_haulwork.core.masking import LONG_ENOUGH, without_scheme
from pytest_haulwork.core.sensitive import Holds, Span, credentials_in, held_by
from pytest_haulwork.definitions.analysis.secrets import column_feeds, listed_in_replies
from pytest_haulwork.definitions.analysis.suppliers import other_loaders, suppliers_of
from pytest_haulwork.definitions.expressions.reads import keys_of
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.testfiles.testfile import Scenario, read_fakes
from pytest_haulwork.http.fakes.api import reply_of
from pytest_haulwork.http.messages import TransportError

SMALLEST_ECHO = 100_000  # a smaller number is likely to be equal by chance
SEPARATOR = "\0"

_BATCH = 2000

_WITHOUT_OUTER_PUNCTUATION = re.compile(r"[^\W_].*[^\W_]", re.DOTALL)
_SPACED_NUMBER = re.compile(r"[\d ().-]{8,}")
_SHORTEST_ECHO = 4

Identity = tuple[Any, ...]
Pair = tuple[Any, Any]  # a present value, and what the earlier recording has in its place


class HiddenInRecording(HiddenFields):
    """The rule for hidden fields, together with the hidden values that it has learnt from a run's replies.

    Every reply is learnt before any is scrubbed, so an echo is found even where it comes before its field.
    """

    def __init__(self, files: TaskFiles, kept: Collection[Keys]) -> None:
        columns: dict[Keys, set[str]] = {}
        self._columns_by_index: dict[Keys, list[tuple[int, str]]] = {}  # for a path such as `cells[0]`
        for feed, column in column_feeds(files):
            last = feed.steps[-1]
            if isinstance(last, int) and not feed.read.in_list:
                self._columns_by_index.setdefault(keys_of(feed.steps), []).append((last, column))
            elif keys := keys_of(feed.steps):
                columns.setdefault(keys, set()).add(column)
        super().__init__(listed_in_replies(files), kept, columns)
        # What a task lists that has other replies too may be meant for those.
        others = [one for one in other_loaders(files) if not one.task.fetches and len(suppliers_of(one)) == 2]
        self._listed_at = {keys: where for one in (*others, files) for keys, where in one.tests.redacted.items()}
        self._hidden_by_index: dict[Keys, set[Any]] = {}
        self._echoes = ValueIndex()  # the hidden values, which are hidden too where they occur inside other texts
        self._keys_seen = {name for one in (*others, files) for name in one.task.loaded_columns}
        self._matched = {path for path in self._listed_at if ".".join(path) in self._keys_seen}

    def test_for(self, keys: Keys) -> ValueTest | None:
        """Return a test for which values of a field are hidden whole, also by their index in a list, or None."""
        by_name = self.test_for_field(keys)
        by_index = self._hidden_by_index.get(keys)
        if not by_index:
            return by_name
        return lambda value: bool(by_name and by_name(value)) or (type(value) in (str, int) and value in by_index)

    def test_for_values(self, field: Field) -> ValueTest | None:
        """Return such a test for a field of a reply. A label further up counts too, as it does in output."""
        tests = (self.test_for(keys) for keys in dict.fromkeys((field.path, field.path_with_labels)))
        return None if self.keeps(field) else any_of(list(tests))

    def lists(self, field: Field) -> bool:
        """Whether `live.redact` covers a field of a reply, by its keys or by a label above it."""
        return self.is_listed(field.path) or self.is_listed(field.path_with_labels)

    def keeps(self, field: Field) -> bool:
        """Whether `live.keep` covers a field of a reply in either way, and `live.redact` does not."""
        return (self.is_kept(field.path) or self.is_kept(field.path_with_labels)) and not self.lists(field)

    def learn(self, replies: list[Any]) -> None:
        """Collect the hidden values of these replies."""
        for field in fields_in(replies, self.is_telling, merges_maps=True):
            self._keys_seen.update(field.keys[-1:])
            self._matched.update(path for path in self._listed_at if passes_through(field.path, path))
            if not self.keeps(field):
                self._learn_field(field)

    def learn_value(self, value: Any) -> None:
        """Hide this value wherever it stands."""
        if isinstance(value, str):
            self._add_echo(without_scheme(value))
        elif not isinstance(value, bool) and abs(value) >= SMALLEST_ECHO:
            self._add_echo(jsontext.as_text(value))

    def find(self, text: str) -> Iterator[Span]:
        """Yield where a text holds something to hide."""
        yield from ((start, end) for start, end, _ in self._echoes.find(text) if _stands_alone(text, start, end))
        yield from credentials_in(text)
        yield from super().find(text)

    def check_listed_paths(self) -> list[Finding]:
        """Return a warning for each path of `live.redact` that no reply holds.

        A likely typing error raises Fault, because the recording would store the very field that was to be hidden.
        """
        warnings = []
        for keys in self._listed_at.keys() - self._matched:
            where = self._listed_at[keys]
            message = f"`live.redact` names `{'.'.join(keys)}`, which no reply holds"
            if match := nearest(keys[-1], self._keys_seen, 0.75):
                raise Fault(where, f"{message}, so nothing was recorded", f"did you mean a path to `{match}`?")
            warnings.append(Finding(where, message, "check the name", warning=True))
        return sorted(warnings, key=lambda finding: finding.message)

    def _learn_field(self, field: Field) -> None:
        for index, column in self._columns_by_index.get(field.path, ()):
            if hides := self.test_for_column(column):
                values = (value for slot, value in zip(field.slots, field.values, strict=True) if slot == index)
                self._hidden_by_index.setdefault(field.path, set()).update(filter(hides, values))
        self._learn_full_names(field)
        is_listed = self.lists(field)
        if hides := self.test_for_values(field):
            for value in filter(hides, field.values):
                if is_listed or _is_distinctive(value):
                    self.learn_value(value)
        if is_listed:
            for key in filter(is_data, field.inner_keys):
                self.learn_value(key)
        for batch in batches(field.of_type(str)):
            rewrite(SEPARATOR.join(batch), self._learn_credentials, lambda encoded, _: encoded)

    def _learn_full_names(self, field: Field) -> None:
        """Hide each pair of a person's names. One may be a common word, but two together are the person."""
        keys = [key for key in field.inner_keys if held_by(key) is Holds.PERSON_NAME]
        keys = [key for key in keys if not self.is_kept((*field.path, key))]
        for holder in field.of_type(dict) if len(keys) > 1 else ():
            parts = [holder[key] for key in keys if type(holder.get(key)) is str and holder[key]]
            for first, second in permutations(parts, 2):
                self._add_echo(f"{first} {second}")
                self._add_echo(f"{first}, {second}")

    def _learn_credentials(self, text: str) -> list[Edit]:
        for start, end in credentials_in(text):
            if _is_distinctive(text[start:end]):
                self._add_echo(text[start:end])
        return []

    def _add_echo(self, value: str) -> None:
        """Look for this value from now on, unless it is so short that it would be found by chance."""
        folded = fold_case(value)
        forms = {folded, fold_case(unescape(value))}
        if _SPACED_NUMBER.fullmatch(folded):
            forms.add("".join(filter(str.isdecimal, value)))
        for form in forms:
            trimmed = _WITHOUT_OUTER_PUNCTUATION.search(form)
            if trimmed and len(trimmed[0]) >= _SHORTEST_ECHO:
                self._echoes.add_by_first_word(trimmed[0])


def _stands_alone(text: str, start: int, end: int) -> bool:
    """Whether an occurrence counts. A short value must be a whole word, and `2026` is none in `2026-01-02`."""
    if end - start >= LONG_ENOUGH:
        return not (text[end - 1 : end + 1].isdecimal() and end < len(text))
    neighbours = text[max(start - 1, 0) : start] + text[end : end + 1]
    is_number = text[start:end].isdecimal()
    return not any(other.isalnum() or (is_number and other in "-.") for other in neighbours)


def is_data(key: str) -> bool:
    """Whether a key is a value, such as an e-mail address, and not a field's name."""
    return not key.isidentifier()


def batches(texts: Iterable[str]) -> Iterator[list[str]]:
    """Yield the distinct texts in lists, to be joined by SEPARATOR and searched at once. One that holds it is alone."""
    distinct = dict.fromkeys(texts)
    yield from ([text] for text in distinct if SEPARATOR in text)
    plain = [text for text in distinct if SEPARATOR not in text]
    for start in range(0, len(plain), _BATCH):
        yield plain[start : start + _BATCH]


def _is_distinctive(value: Any) -> bool:
    """Whether a value is rare enough to hide everywhere. A password `admin` must not hide each role of that name."""
    text = str(value)
    return len(text) >= LONG_ENOUGH or (len(text) >= 6 and not text.isalpha())


class Body(Struct, frozen=True):
    """A decoded reply, with what tells its request from others."""

    path: str
    query: dict[str, tuple[str, ...]]
    value: Any


def earlier_stand_ins(
    files: TaskFiles, earlier: Scenario, bodies: list[Body], hidden: HiddenInRecording
) -> Iterator[Pair]:
    """Yield each value to hide in the replies, with what the earlier recording has in that place of the same record."""
    old_bodies = []
    for fake in read_fakes(earlier):
        for listed in fake.replies:
            with suppress(Fault, TransportError, jsontext.NotJson):  # recording again mends a damaged side file
                old_bodies.append(Body(fake.path or "", fake.query, reply_of(listed, earlier.folder, fake.where).json))
    finder = _RecordFinder(files, hidden)
    recorded = dict(finder.records(old_bodies))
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


def _hidden_parts(present: str, old: str, hidden: HiddenInRecording) -> Iterator[Pair]:
    """Yield the hidden parts of a text. A stand-in is as long as its value, so it has the same offsets."""
    for start, end in hidden.find(present):
        if present[:start] == old[:start] or len(present) == len(old):
            yield present[start:end], old[start:end]


class _RecordFinder:
    """Finds a task's records in its replies, and gives each an identity that holds no hidden value."""

    def __init__(self, files: TaskFiles, hidden: HiddenInRecording) -> None:
        self._test_for = cache(hidden.test_for)
        self._key_fields: dict[Keys, list[Keys]] = {}  # by the field that holds the records, or their children
        task = files.task
        for feed, column in column_feeds(files):
            fields = self._key_fields.setdefault(keys_of(feed.steps[: feed.origin_depth]), [])
            if feed.load and column in feed.load.keys and not hidden.test_for(keys_of(feed.steps)):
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
