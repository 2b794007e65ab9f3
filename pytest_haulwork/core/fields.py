"""The one walk through a tree of values, for hiding parts of it in output and in recordings.

It goes a field at a time, so what holds for a field is decided once, and not for each record.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain, islice, repeat
from operator import getitem
from typing import Any

Keys = tuple[str, ...]  # the keys that lead to a field, without the indexes of lists
NameTest = Callable[[str], bool]

# In `{"name": "phone", "value": …}`, the label `phone` tells what the value is.
_VALUE_KEYS = ("value", "values")
_LABEL_KEYS = ("name", "key", "type", "field", "label")

_MOST_FIELDS = 1000  # an object with more keys is a map, such as records by their id
_ANY_KEY = "*"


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
