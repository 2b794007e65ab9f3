"""Which path of an OpenAPI document fits the path of a request best."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Generic, TypeVar
from urllib.parse import unquote

ANY_SEGMENT = "\0"  # in a path to look up, a part that is known only at run time

T = TypeVar("T")
Segments = tuple[str, ...]
Rank = tuple[int, ...]  # the least is the best

_PARAMETER = re.compile(r"\{[^{}/]*\}")


class PathFinder(Generic[T]):
    """Finds the thing whose path template fits a request's path best. `paths` has the templates of each thing."""

    def __init__(self, paths: Mapping[T, Iterable[str]]) -> None:
        self._routes = [(_segments(path), thing) for thing, spellings in paths.items() for path in spellings]
        templates = {template for route, _ in self._routes for template in route}
        self._fixed = {template for template in templates if "{" not in template}
        self._partly_fixed = {text for template in templates - self._fixed for text in _PARAMETER.split(template)}
        self._partly_fixed.discard("")
        self._found: dict[tuple[str, Segments], T | None] = {}

    def find(self, base: str, path: str) -> T | None:
        """Return the thing that fits `path` best, or None. `base` is the path of the alias's URL, before `path`."""
        # No template tells one id from another, so a repeat's thousands of paths are looked up once.
        wanted = tuple(segment if self._may_select(segment) else ANY_SEGMENT for segment in _segments(path))
        if (base, wanted) not in self._found:
            self._found[base, wanted] = self._best(_segments(base), wanted)
        return self._found[base, wanted]

    def _may_select(self, segment: str) -> bool:
        return segment in self._fixed or any(text in segment for text in self._partly_fixed)

    def _best(self, base: Segments, path: Segments) -> T | None:
        for ranking in (_rank, _rank_with_slashes):
            ranks = {index: ranking(route, base, path) for index, (route, _) in enumerate(self._routes)}
            fitting = [(rank, index) for index, rank in ranks.items() if rank is not None]
            if fitting:
                _, best = min(fitting)
                return self._routes[best][1]
        return None


def _segments(path: str) -> Segments:
    return tuple(unquote(part) for part in path.split("/") if part)


def _rank(templates: Segments, base: Segments, path: Segments) -> Rank | None:
    """Rank how well templates fit a path, or return None. They may reach back into `base`, or leave it to a gateway."""
    shared = len(templates) - len(path)
    if not 0 <= shared <= len(base):
        return None
    wanted = (*base[len(base) - shared :], *path)
    for template, segment in zip(templates, wanted, strict=True):
        if template != segment and not ("{" in template and _pattern(template).fullmatch(segment)):
            return None
    swallowed = sum("{" in template for template in templates[:shared])
    confirmed = shared - swallowed
    return -confirmed, swallowed, *map(_vagueness, templates[shared:])


def _rank_with_slashes(templates: Segments, base: Segments, path: Segments) -> Rank | None:
    """Rank as `_rank` does, but let one parameter hold several segments of `path`."""
    ranks = []
    for index, template in enumerate(templates):
        if "{" not in template:
            continue
        after = len(templates) - index - 1
        end = len(path) - after
        for start in range(end - 1):
            joined = (*path[:start], "/".join(path[start:end]), *path[end:])
            fixed = sum("{" not in own for own in templates[-len(joined) :])
            found = _rank(templates, base, joined)
            if found is not None and fixed:  # without a fixed segment, every misspelt path would fit
                ranks.append((-fixed, *found))
    return min(ranks, default=None)


@lru_cache(maxsize=1024)
def _pattern(template: str) -> re.Pattern[str]:
    return re.compile(".+".join(map(re.escape, _PARAMETER.split(template))), re.DOTALL)


def _vagueness(template: str) -> int:
    if _PARAMETER.fullmatch(template):
        return 2
    return 1 if "{" in template else 0
