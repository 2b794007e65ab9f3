"""ECMA-262 patterns, respelled so that Python and PostgreSQL both read them as the standard does.

The three dialects differ in `$`, `.`, `\\b`, `\\d`, `\\s` and `\\w`, so every one of those is spelled out.
"""

import re
from collections.abc import Iterator
from functools import lru_cache

Span = tuple[int, int]  # of code points, with both ends

MOST_REPEATS = 255  # PostgreSQL's limit

_LAST_CODE_POINT = 0x10FFFF
_LINE_ENDS = [(0x0A, 0x0A), (0x0D, 0x0D), (0x2028, 0x2029)]
_SPACES = [0x20, 0xA0, 0x1680, 0x2028, 0x2029, 0x202F, 0x205F, 0x3000, 0xFEFF]
_CLASSES = {
    "d": [(0x30, 0x39)],
    "w": [(0x30, 0x39), (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A)],
    "s": [(0x09, 0x0D), (0x2000, 0x200A), *((space, space) for space in _SPACES)],
}
_CONTROLS = {"t": 0x09, "n": 0x0A, "v": 0x0B, "f": 0x0C, "r": 0x0D}
_WORD = "[0-9A-Z_a-z]"
_ANCHORS = {
    "$": r"\Z",
    r"\b": f"(?:(?<={_WORD})(?!{_WORD})|(?<!{_WORD})(?={_WORD}))",
    r"\B": f"(?:(?<={_WORD})(?={_WORD})|(?<!{_WORD})(?!{_WORD}))",
}
_IGNORE_CASE = "(?i)"
_CHARACTER = r"\\u[0-9a-fA-F]{4}|\\x[0-9a-fA-F]{2}|\\.|."
_SET_ITEM = re.compile(rf"({_CHARACTER})(?:-({_CHARACTER}))?", re.DOTALL)
_TOKEN = re.compile(
    rf"""\[(?P<negated>\^?)(?P<set>(?:\\.|[^\]\\])*)\]
    |(?P<repeat>(?:[*+?]|\{{[0-9]+(?:,[0-9]*)?\}})[?+]?)
    |(?P<syntax>\(\?(?:[:=!]|<[=!])|[)|^])
    |(?P<group>\((?:\?P?<\w+>)?)
    |{_CHARACTER}""",
    re.DOTALL | re.VERBOSE,
)


class UnportablePattern(ValueError):
    """A pattern cannot be checked in both Python and PostgreSQL. The message says which part of it."""


@lru_cache(maxsize=256)
def compile_portable(pattern: str) -> re.Pattern[str]:
    """Compile an ECMA-262 pattern. The result's `pattern` also suits PostgreSQL's `~` under the collation "C"."""
    body = pattern.removeprefix(_IGNORE_CASE)
    flags = pattern.removesuffix(body)
    respelled = "".join(map(_respell, _TOKEN.finditer(body)))
    try:
        return re.compile(flags + respelled, re.ASCII)
    except re.error as error:
        raise UnportablePattern(error.msg) from None


def _respell(token: re.Match[str]) -> str:
    text = token[0]
    if token["set"] is not None:
        return _as_set(list(_set_spans(token["set"])), negated=bool(token["negated"]))
    if token["repeat"]:
        return _repeat(text)
    if token["syntax"]:
        return text
    if token["group"]:
        return "(?:"
    if text == ".":
        return _as_set(_LINE_ENDS, negated=True)
    if text == "[":
        raise UnportablePattern("a [ is never closed")
    return _ANCHORS.get(text) or _as_set(_spans(text))


def _repeat(text: str) -> str:
    if len(text) > 1 and text.endswith("+"):
        raise UnportablePattern(f"{text} is not supported")
    if any(int(count) > MOST_REPEATS for count in re.findall("[0-9]+", text)):
        raise UnportablePattern(f"PostgreSQL repeats at most {MOST_REPEATS} times")
    return text


def _set_spans(content: str) -> Iterator[Span]:
    if "[:" in content:
        raise UnportablePattern("a class such as [:alpha:] is not ECMA-262")
    for first, last in _SET_ITEM.findall(content):
        if not last:
            yield from _spans(first)
        elif _is_class(first) or _is_class(last):
            yield from (*_spans(first), *_spans("-"), *_spans(last))
        else:
            yield _code_point(first), _code_point(last)


def _is_class(character: str) -> bool:
    return character[1:].lower() in _CLASSES


def _spans(character: str) -> list[Span]:
    if not _is_class(character):
        return [(_code_point(character), _code_point(character))]
    letter = character[1]
    return _CLASSES[letter] if letter.islower() else list(_all_but(_CLASSES[letter.lower()]))


def _code_point(character: str) -> int:
    if character == "\\":
        raise UnportablePattern("it ends with a backslash")
    if len(character) == 1:
        return ord(character)
    if len(character) > 2:
        return int(character[2:], 16)
    letter = character[1]
    if letter.isascii() and letter.isalnum() and letter not in _CONTROLS:
        raise UnportablePattern(f"{character} is not supported")
    return _CONTROLS.get(letter, ord(letter))


def _all_but(spans: list[Span]) -> Iterator[Span]:
    start = 0
    for first, last in sorted(spans):
        if first > start:
            yield start, first - 1
        start = last + 1
    yield start, _LAST_CODE_POINT


def _as_set(spans: list[Span], *, negated: bool = False) -> str:
    if not spans:
        return _as_set([(0, _LAST_CODE_POINT)], negated=not negated)
    ranges = "".join(rf"\U{first:08x}-\U{last:08x}" for first, last in spans)
    return f"[^{ranges}]" if negated else f"[{ranges}]"
