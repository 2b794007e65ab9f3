"""Which values of replies and tables are hidden, in output and in recordings alike.

`HiddenFields` is the one rule, and `fields_in` the one walk through a tree of values. The walk goes a field at a time,
so what holds for a field is decided once, and not for each record.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import chain, islice, repeat
from operator import getitem
from typing import Any

from pytest_haulwork.core.sensitive import (
    Holds,
    Span,
    account_numbers_in,
    addresses_in,
    held_by,
    is_credential,
    pairs_in,
)

Keys = tuple[str, ...]  # the keys that lead to a field, without the indexes of lists
NameTest = Callable[[str], bool]

# In `{"name": "phone", "value": …}`, the label `phone` tells what the value is.
_VALUE_KEYS = ("value", "values")
_LABEL_KEYS = ("name", "key", "type", "field", "label")

_MOST_FIELDS = 1000  # an object with more keys is a map, such as records by their id
_ANY_KEY = "*"

ValueTest = Callable[[Any], bool]

SMALLEST_PIN = 1000
_DIGITS_OF_A_PHONE = 7

# As in PostgreSQL's `Key (a, b)=(1, 2) already exists`.
_KEY_AND_VALUES = r"\(([^=]{1,400})\)=\((.*)\)"
_NAMED_CONTAINER = r'"([^"\\]{1,60})" *: *[\[{]'


class Field:
    """All the values that the same keys lead to. Lists on the way do not count.

    `path` is `keys` and then the field's own label, if it has one. `path_with_labels` has every label on the way.
    """

    def __init__(
        self,
        holders: Sequence[Any],
        slots: Sequence[str | int],
        keys: Keys = (),
        path: Keys = (),
        path_with_labels: Keys = (),
    ) -> None:
        self._holders = holders  # the object or list that each value is in
        self.slots = slots  # its key or index there
        self.keys = keys
        self.path = path
        self.path_with_labels = path_with_labels
        self.values: list[Any] = list(map(getitem, holders, slots))
        self._types = set(map(type, self.values))

    def of_type(self, wanted: type) -> list[Any]:
        if wanted not in self._types:
            return []
        if len(self._types) == 1:
            return self.values
        return [value for value in self.values if type(value) is wanted]

    @cached_property
    def inner_keys(self) -> list[str]:
        """The keys of the field's objects, each once."""
        return list(dict.fromkeys(chain.from_iterable(self.of_type(dict))))

    def put(self, index: int, value: Any) -> None:
        self._holders[index][self.slots[index]] = value

    def rename_keys(self, new_names: Mapping[str, str]) -> None:
        """Rename keys in each of the field's objects, which keep their order."""
        for holder in self.of_type(dict):
            renamed = {new_names.get(key, key): value for key, value in holder.items()}
            holder.clear()
            holder.update(renamed)

    def inner_fields(self, is_telling: NameTest, *, merges_maps: bool) -> Iterator["Field"]:
        """Yield the fields one level down: the items of the lists, and then each key of the objects."""
        if lists := self.of_type(list):
            lengths = list(map(len, lists))
            holders = list(chain.from_iterable(map(repeat, lists, lengths)))
            indexes = list(chain.from_iterable(map(range, lengths)))
            yield Field(holders, indexes, self.keys, self.path, self.path_with_labels)
        is_map = merges_maps and len(self.inner_keys) > _MOST_FIELDS
        maps: list[Any] = []
        map_keys: list[str] = []
        for key, objects in self._objects_by_key().items():
            if is_map and not is_telling(key):
                maps += objects
                map_keys += repeat(key, len(objects))
            else:
                for label, holders in _by_label(key, objects, is_telling).items():
                    yield self._under(key, label, holders, [key] * len(holders))
        if maps:
            yield self._under(_ANY_KEY, (), maps, map_keys)

    def _under(self, key: str, label: Keys, holders: list[Any], slots: list[str]) -> "Field":
        keys = (*self.keys, key)
        return Field(holders, slots, keys, (*keys, *label), (*self.path_with_labels, key, *label))

    def _objects_by_key(self) -> dict[str, list[Any]]:
        objects = self.of_type(dict)
        each_has_all = sum(map(len, objects)) == len(objects) * len(self.inner_keys)
        if each_has_all:
            return dict.fromkeys(self.inner_keys, objects)
        by_key = defaultdict(list)
        for holder in objects:
            for key in holder:
                by_key[key].append(holder)
        return by_key


def fields_in(trees: list[Any], is_telling: NameTest, *, merges_maps: bool) -> Iterator[Field]:
    """Yield every field of the trees. Each comes after those inside it, so its keys may be renamed.

    `is_telling` says whether a key or a label can decide what is hidden. With `merges_maps`, the values of a large map
    are one field, apart from those under such a key.
    """

    def walk(field: Field) -> Iterator[Field]:
        for inner in field.inner_fields(is_telling, merges_maps=merges_maps):
            yield from walk(inner)
        yield field

    return walk(Field([trees] * len(trees), range(len(trees))))


def copy_start(tree: Any, most_parts: int) -> Any:
    """Return a copy of a tree's first parts, made of plain lists and objects, with "…" for the later ones.

    An object keeps its labels wherever they stand, since they tell what is hidden before the cut.
    """
    room = most_parts

    def copy(value: Any) -> Any:
        nonlocal room
        room -= 1
        if room < 0:
            return "…"
        if isinstance(value, list | tuple):
            return list(map(copy, value[:room]))
        if not isinstance(value, dict):
            return value
        start = {str(key): copy(item) for key, item in islice(value.items(), room)}
        if any(key.lower() in _VALUE_KEYS for key in start):
            start.update(_labels_in(value))
        return start

    return copy(tree)


def _by_label(key: str, objects: list[Any], is_telling: NameTest) -> dict[Keys, list[Any]]:
    if key.lower() not in _VALUE_KEYS:
        return {(): objects}
    by_label: dict[Keys, list[Any]] = defaultdict(list)
    for holder in objects:
        telling = ((label,) for _, label in _labels_in(holder) if is_telling(label))
        by_label[next(telling, ())].append(holder)
    return by_label


def _labels_in(holder: dict[Any, Any]) -> Iterator[tuple[str, str]]:
    for key, text in holder.items():
        if type(text) is str and str(key).lower().endswith(_LABEL_KEYS):
            yield str(key), text


class HiddenFields:
    """The rule that says which fields and columns of a task hold values to hide.

    `listed` and `kept` are the paths of `live.redact` and `live.keep`. `columns` gives the columns that each
    field feeds, since either name may show that a value is personal.
    """

    def __init__(
        self, listed: Collection[Keys] = (), kept: Collection[Keys] = (), columns: Mapping[Keys, set[str]] | None = None
    ) -> None:
        self._listed = listed
        self._kept = kept
        self._columns = columns or {}

    def is_listed(self, keys: Keys) -> bool:
        """Whether `live.redact` covers a field."""
        return any(passes_through(keys, path) for path in self._listed)

    def is_kept(self, keys: Keys) -> bool:
        """Whether `live.keep` covers a field, and `live.redact` does not."""
        return any(passes_through(keys, path) for path in self._kept) and not self.is_listed(keys)

    def is_telling(self, key: str) -> bool:
        """Whether a key can decide what is hidden under it, by its name or as part of a listed path."""
        return any(key in path for path in (*self._listed, *self._kept)) or held_by(key) is not Holds.DATA

    def test_for_field(self, keys: Keys) -> ValueTest | None:
        """Return a test for which values of a field are hidden whole, or None if none are."""
        if self.is_kept(keys):
            return None
        tests = [self._by_name(keys)]
        for length in range(1, len(keys) + 1):
            tests += [self._by_name((column,)) for column in self._columns.get(keys[:length], ())]
        return any_of(tests)

    def test_for_column(self, column: str) -> ValueTest | None:
        """Return such a test for a column, by its own name and by those of the fields that feed it."""
        if self.is_kept_column(column):
            return None
        return any_of([self._by_name(keys) for keys in self._names_of(column)])

    def is_kept_column(self, column: str) -> bool:
        """Whether `live.keep` covers a column or a field that feeds it, and `live.redact` covers neither."""
        names = self._names_of(column)
        return any(map(self.is_kept, names)) and not any(map(self.is_listed, names))

    def is_kept_in_value(self, keys: Keys, names: Collection[str]) -> bool:
        """Whether a field inside a shown value is exempt. `names` are its column and that column's fields."""
        paths = _paths_in_value(keys, names)
        if any(map(self.is_listed, paths)):
            return False
        return any(map(self.is_kept, paths)) or any(map(self.is_kept_column, (*names, *keys[:1])))

    def test_in_value(self, keys: Keys, names: Collection[str]) -> ValueTest | None:
        """Return the test for a field inside a shown value. That may be a row, whose keys are columns."""
        if self.is_kept_in_value(keys, names):
            return None
        by_field = map(self.test_for_field, _paths_in_value(keys, names))
        by_column = map(self.test_for_column, (*names, *keys[:1]))
        return any_of([*by_field, *by_column])

    def find(self, text: str) -> Iterator[Span]:
        """Yield where a text holds personal data or a listed field, known by its shape or by the name before it."""
        yield from addresses_in(text)
        yield from account_numbers_in(text)
        for name, (start, end) in pairs_in(text, self._tests_in_text):
            if any(test(text[start:end]) for test in self._tests_in_text(name)):
                yield start, end

    def find_in_message(self, text: str) -> Iterator[Span]:
        """Yield what `find` does, and wider spans where a value's ends are unclear, as in `Key (a, b)=(1, 2)`."""
        yield from self.find(text)
        for match in re.finditer(_KEY_AND_VALUES, text):
            names = re.findall(r'"([^"]+)"|(\w+)', match[1])
            tests = [test for quoted, bare in names for test in self._tests_in_text(quoted or bare)]
            if any(test(match[2]) for test in tests):
                yield match.span(2)
        for match in re.finditer(_NAMED_CONTAINER, text):
            feeds_hidden_column = any(keys[-1] == match[1] and self.test_for_field(keys) for keys in self._columns)
            if feeds_hidden_column or any(path[-1] == match[1] for path in self._listed):
                yield match.end(), len(text)

    def _names_of(self, column: str) -> list[Keys]:
        return [(column,), *(keys for keys, columns in self._columns.items() if column in columns)]

    def _tests_in_text(self, name: str) -> list[ValueTest]:
        """Return the tests for a name in a text, which shows only the last key of a path."""
        paths = [path for path in (*self._listed, *self._kept, *self._columns) if path[-1] == name]
        if any(map(self.is_kept, paths)):
            return []
        tests = [self.test_for_column(name), *map(self.test_for_field, paths)]
        return [test for test in tests if test]

    def _by_name(self, keys: Keys) -> ValueTest | None:
        if self.is_listed(keys):
            return _is_filled
        if not keys or self.is_kept(keys):
            return None
        # Together with the key above, so that `phone.number` reads as `phone_number`.
        for name in (keys[-1], "_".join(keys[-2:])):
            holds = held_by(name)
            if holds is Holds.MAYBE_CREDENTIAL:
                return partial(_looks_like_credential, name)
            if holds is not Holds.DATA:
                return _TESTS[holds]
        # `tokens` may also be a count, or words.
        if any(held_by(key.removesuffix("s")) is Holds.CREDENTIAL for key in keys[-2:]):
            return partial(_looks_like_credential, "auth")
        return None


def passes_through(keys: Keys, path: Keys) -> bool:
    """Whether a path of `live.redact` or `live.keep` covers a field. It matches at any depth."""
    return any(keys[start : start + len(path)] == path for start in range(len(keys)))


def _paths_in_value(keys: Keys, names: Collection[str]) -> list[Keys]:
    return [keys, *((*name.split("."), *keys) for name in names)]


def any_of(tests: list[ValueTest | None]) -> ValueTest | None:
    """Return a test that holds where any of these does, or None if there are none."""
    given = [test for test in dict.fromkeys(tests) if test]
    if len(given) <= 1:
        return next(iter(given), None)
    return lambda value: any(test(value) for test in given)


def _is_filled(value: Any) -> bool:
    return value is not None and value != "" and not isinstance(value, dict | list)


def _is_text(value: Any) -> bool:
    return type(value) is str and value != ""


def _may_be_a_credential(value: Any) -> bool:
    if type(value) is int:
        return value >= SMALLEST_PIN
    return _is_text(value)


def _may_be_a_number(value: Any) -> bool:
    """Whether a value has digits. `unknown` is nobody's phone number."""
    if type(value) is str:
        return any(map(str.isdecimal, value))
    return _may_be_a_credential(value)


def _is_a_long_number(value: Any) -> bool:
    return type(value) in (str, int) and sum(map(str.isdecimal, str(value))) >= _DIGITS_OF_A_PHONE


def _may_be_an_email(value: Any) -> bool:
    """Whether a value may be an address, even a mistyped one. A single word is a status, such as `bounced`."""
    return type(value) is str and not value.isalpha() and bool(re.search(r"@|[^\W\d]{2}", value))


def _may_be_a_date(value: Any) -> bool:
    """Whether a value may be a birth date. As seconds since 1970, many of those are negative."""
    if type(value) is int:
        return abs(value) >= SMALLEST_PIN
    return _may_be_a_number(value)


def _may_be_a_name(value: Any) -> bool:
    """Whether a value may be a person's name. A repository's `full_name`, such as `owner/project`, is none."""
    return type(value) is str and any(map(str.isalpha, value)) and not re.fullmatch(r"[\w.-]+/[\w./-]+", value)


def _looks_like_a_street(value: Any) -> bool:
    """Whether a value has several words. The `address` of a host or a wallet has only one."""
    return type(value) is str and " " in value.strip() and any(map(str.isalpha, value))


def _looks_like_credential(name: str, value: Any) -> bool:
    return type(value) is str and is_credential(name, value)


_TESTS: dict[Holds, ValueTest] = {
    Holds.CREDENTIAL: _may_be_a_credential,
    Holds.PERSONAL_NUMBER: _may_be_a_number,
    Holds.MAYBE_PERSONAL_NUMBER: _is_a_long_number,
    Holds.EMAIL: _may_be_an_email,
    Holds.PERSON_NAME: _may_be_a_name,
    Holds.BIRTH_DATE: _may_be_a_date,
    Holds.STREET: _is_text,
    Holds.MAYBE_STREET: _looks_like_a_street,
}
