"""Going through replies a field at a time, so that what holds for a field is decided once, not for each record."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import Any

Keys = tuple[str, ...]


class Field:
    """All the values that the same keys lead to. Lists on the way do not count."""

    def __init__(self, keys: Keys, holders: Sequence[Any], slots: Sequence[str | int]) -> None:
        self.keys = keys
        self._holders = holders
        self._slots = slots
        self.values: list[Any] = [holder[slot] for holder, slot in zip(holders, slots, strict=True)]

    def put(self, number: int, value: Any) -> None:
        """Replace a value in the reply that holds it."""
        self._holders[number][self._slots[number]] = value

    @property
    def objects(self) -> list[dict[str, Any]]:
        return [value for value in self.values if type(value) is dict]


def fields_in(replies: list[Any]) -> Iterator[Field]:
    """A field comes after those inside it, so the keys of its objects may be changed."""
    return _with_inner(Field((), [replies] * len(replies), range(len(replies))))


def _with_inner(field: Field) -> Iterator[Field]:
    holders_by_key: dict[str, list[Any]] = defaultdict(list)
    lists: list[Any] = []
    indexes: list[int] = []
    for value in field.values:
        if type(value) is dict:
            for key in value:
                holders_by_key[key].append(value)
        elif type(value) is list:
            lists += repeat(value, len(value))
            indexes += range(len(value))
    if lists:
        yield from _with_inner(Field(field.keys, lists, indexes))
    for key, holders in holders_by_key.items():
        yield from _with_inner(Field((*field.keys, key), holders, [key] * len(holders)))
    yield field
