"""What a recording hides: listed fields, credentials and personal data, and their echoes in other texts."""

import re
from collections.abc import Collection, Iterable, Iterator
from itertools import permutations
from typing import Any

from pytest_haulwork.core import jsontext
from pytest_haulwork.core.escapes import Edit, fold_case, rewrite, unescape
from pytest_haulwork.core.fields import Field, Keys, fields_in
from pytest_haulwork.core.findings import Fault, Finding, Position, nearest
from pytest_haulwork.core.hiding import HiddenFields, ValueTest, any_of, passes_through
from pytest_haulwork.core.masking import LONG_ENOUGH, without_scheme
from pytest_haulwork.core.secretnames import Holds, held_by
from pytest_haulwork.core.sensitive import Span, credentials_in
from pytest_haulwork.core.valueindex import ValueIndex
from pytest_haulwork.definitions.analysis.secrets import column_feeds
from pytest_haulwork.definitions.expressions.reads import keys_of
from pytest_haulwork.definitions.task import Task

SMALLEST_ECHO = 100_000  # a smaller number is likely to be equal by chance
SEPARATOR = "\0"

_BATCH = 2000

_WITHOUT_OUTER_PUNCTUATION = re.compile(r"[^\W_].*[^\W_]", re.DOTALL)
_SPACED_NUMBER = re.compile(r"[\d ().-]{8,}")
_SHORTEST_ECHO = 4


class HiddenInRecording(HiddenFields):
    """The rule for hidden fields, together with the hidden values that it has learnt from a run's replies.

    Every reply is learnt before any is scrubbed, so an echo is found even where it comes before its field.
    """

    def __init__(self, listed: dict[Keys, Position], kept: Collection[Keys], task: Task) -> None:
        columns: dict[Keys, set[str]] = {}
        self._columns_by_index: dict[Keys, list[tuple[int, str]]] = {}  # for a path such as `cells[0]`
        for feed, column in column_feeds(task):
            last = feed.steps[-1]
            if isinstance(last, int) and not feed.read.in_list:
                self._columns_by_index.setdefault(keys_of(feed.steps), []).append((last, column))
            elif keys := keys_of(feed.steps):
                columns.setdefault(keys, set()).add(column)
        super().__init__(listed, kept, columns)
        self._listed_at = listed
        self._hidden_by_index: dict[Keys, set[Any]] = {}
        self._echoes = _Echoes()
        self._keys_seen = set(task.loaded_columns)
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
            self._echoes.add(without_scheme(value))
        elif not isinstance(value, bool) and abs(value) >= SMALLEST_ECHO:
            self._echoes.add(jsontext.as_text(value))

    def find(self, text: str) -> Iterator[Span]:
        """Yield where a text holds something to hide."""
        yield from self._echoes.find(text)
        yield from credentials_in(text)
        yield from super().find(text)

    def check_listed_paths(self) -> list[Finding]:
        """Return a warning for each path of `live.redact` that no reply holds.

        A likely typing error raises Fault, because the recording would store the very field that was to be
        hidden.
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
        self._learn_by_index(field)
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

    def _learn_by_index(self, field: Field) -> None:
        for index, column in self._columns_by_index.get(field.path, ()):
            if hides := self.test_for_column(column):
                values = (value for slot, value in zip(field.slots, field.values, strict=True) if slot == index)
                self._hidden_by_index.setdefault(field.path, set()).update(filter(hides, values))

    def _learn_full_names(self, field: Field) -> None:
        """Hide each pair of a person's names. One may be a common word, but two together are the person."""
        keys = [key for key in field.inner_keys if held_by(key) is Holds.PERSON_NAME]
        keys = [key for key in keys if not self.is_kept((*field.path, key))]
        for holder in field.of_type(dict) if len(keys) > 1 else ():
            parts = [holder[key] for key in keys if type(holder.get(key)) is str and holder[key]]
            for first, second in permutations(parts, 2):
                self._echoes.add(f"{first} {second}")
                self._echoes.add(f"{first}, {second}")

    def _learn_credentials(self, text: str) -> list[Edit]:
        for start, end in credentials_in(text):
            if _is_distinctive(text[start:end]):
                self._echoes.add(text[start:end])
        return []


class _Echoes:
    """The hidden values, which are hidden too where they occur inside other texts."""

    def __init__(self) -> None:
        self._index = ValueIndex()

    def add(self, value: str) -> None:
        """Look for this value from now on, unless it is so short that it would be found by chance."""
        folded = fold_case(value)
        forms = {folded, fold_case(unescape(value))}
        if _SPACED_NUMBER.fullmatch(folded):
            forms.add("".join(filter(str.isdecimal, value)))
        for form in forms:
            trimmed = _WITHOUT_OUTER_PUNCTUATION.search(form)
            if trimmed and len(trimmed[0]) >= _SHORTEST_ECHO:
                self._index.add_by_first_word(trimmed[0])

    def find(self, text: str) -> Iterator[Span]:
        """Yield where each of the values stands in a text."""
        for start, end, _ in self._index.find(text):
            if _stands_alone(text, start, end):
                yield start, end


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
