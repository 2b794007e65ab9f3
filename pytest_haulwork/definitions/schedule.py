"""A task's `run`: when dapu starts it."""

from typing import Any

from msgspec import Struct

from pytest_haulwork.definitions.keys.task import PARTS_OF_THE_DAY
from pytest_haulwork.definitions.yamlfile import Map

USUAL_PAUSE = "23 hours"

_WORDS_FOR_TRUE = ("true", "t", "yes", "y", "jah", "j", "on")


class Schedule(Struct, frozen=True):
    keep_pause: Any  # as YAML gave it
    priority: int
    parts_of_the_day: tuple[str, ...]
    source: Map


def read_schedule(definition: Map) -> Schedule:
    source = definition.child("run")
    by_default = "depends" not in definition  # the key alone counts, even with no value
    return Schedule(
        keep_pause=source.get("keep_pause", USUAL_PAUSE),
        priority=source.get("priority", 3),
        parts_of_the_day=tuple(part for part in PARTS_OF_THE_DAY if _is_true(source.get(part, by_default))),
        source=source,
    )


def _is_true(flag: Any) -> bool:
    if isinstance(flag, str):
        return flag.strip().lower() in _WORDS_FOR_TRUE
    return bool(flag)
