"""Finding and replacing values in a text, under any depth of encoding: percent, backslash, HTML, SQL and Base64."""

import base64
import html
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from msgspec import Struct

MAX_DEPTH = 32  # each level is a pass over the text
_WORD = re.compile(r"[^\W\d_]+|\d+")  # a run of letters, or one of digits
_MOST_SCANS = 64  # scanning a text this often costs about as much as splitting it into words


class Edit(NamedTuple):
    """A part of a text, from `start` to `end`, and the `text` that replaces it."""

    start: int
    end: int
    text: str


Finder = Callable[[str], Iterable[Edit]]

_ESCAPE_SIGN = re.compile(r"[%\\&']")
_BYTE = r"(?:%|\\x)"
_NEXT_BYTE = rf"{_BYTE}[89ab][0-9a-f]"
_ESCAPE = rf"""(?xi) (?=[%\\&']) (?:
        (?P<utf8> {_BYTE}[cd][0-9a-f]{_NEXT_BYTE} | {_BYTE}e[0-9a-f](?:{_NEXT_BYTE}){{2}}
                | {_BYTE}f[0-4](?:{_NEXT_BYTE}){{3}} )
      | (?P<latin1> {_BYTE}[0-9a-f]{{2}} )
      | (?P<utf16> \\ud[89ab][0-9a-f]{{2}}\\ud[c-f][0-9a-f]{{2}} | \\u[0-9a-f]{{4}} )
      | (?P<entity> &\#[0-9]{{1,7}}; | &\#x[0-9a-f]{{1,6}}; | &[a-z]{{2,8}}; )
      | (?P<short> \\[\\/"'nrt] | '' )
    )"""
_CHARSETS = {"utf8": "utf-8", "latin1": "latin-1", "utf16": "utf-16-be"}
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t"}
_BASE64 = re.compile(r"[A-Za-z0-9+/_-]{11,}")
_READABLE = "[^\x00-\x09\x0b-\x1f\x7f\udc80-\udcff]{8,}"
_FOLDED = str.maketrans({"+": " ", "ς": "σ"})  # noqa: RUF001


def fold_case(text: str) -> str:
    """Return a text for comparing: in lower case, with a form's + as a space. No character moves."""
    if text.isascii():
        return text.replace("+", " ").lower()
    return text.replace("İ", "i").lower().translate(_FOLDED)


def unescape(text: str) -> str:
    """Return the text with every level of escapes undone.

    A value that holds escapes itself looks like this once the escapes around it are undone.
    """
    for _ in range(MAX_DEPTH):
        inner = _Layer(text).inner if _ESCAPE_SIGN.search(text) else text
        if inner == text:
            break
        text = inner
    return text


def rewrite(text: str, find: Finder, in_base64: Callable[[str, Edit], str]) -> str:
    """Return the text with the edits that `find` gives, at any level of encoding.

    For an edit under Base64, `in_base64` gets the characters that encode it, and returns their replacement.
    """
    edits = _Search(find, in_base64).edits(text, MAX_DEPTH)
    parts = []
    done = 0
    for edit in sorted(edits, key=lambda edit: (edit.start, -edit.end)):
        if edit.end > done:
            parts += [text[done : edit.start], edit.text]
            done = edit.end
    return "".join(parts) + text[done:]


class _Layer:
    """A text with one level of escapes undone, which can map its offsets back to the text as it was."""

    def __init__(self, outer: str) -> None:
        self._outer = outer
        self._inner_ends = [0]  # after each escape
        self._outer_ends = [0]
        self.inner = re.sub(_ESCAPE, self._undo, outer) if any(sign in outer for sign in "%\\&'") else outer

    def _undo(self, match: re.Match[str]) -> str:
        character = _character(match)
        if len(character) != 1:
            return match[0]
        plain_before = match.start() - self._outer_ends[-1]
        self._inner_ends.append(self._inner_ends[-1] + plain_before + 1)
        self._outer_ends.append(match.end())
        return character

    def outer_offset(self, inner: int) -> int:
        """Return where an offset of the inner text lies in the outer one."""
        number = bisect_right(self._inner_ends, inner) - 1
        return self._outer_ends[number] + inner - self._inner_ends[number]

    def outer_edit(self, edit: Edit) -> Edit:
        """Return the same edit for the outer text. If it keeps the length, unchanged characters keep their escapes."""
        text = edit.text
        if len(text) == edit.end - edit.start:
            text = "".join(self._outer_spelling(new, offset) for offset, new in enumerate(text, edit.start))
        return Edit(self.outer_offset(edit.start), self.outer_offset(edit.end), text)

    def _outer_spelling(self, character: str, offset: int) -> str:
        if character != self.inner[offset]:
            return character
        return self._outer[self.outer_offset(offset) : self.outer_offset(offset + 1)]


class _Search(Struct):
    """A search through a text and through each level of encoding below it."""

    find: Finder
    in_base64: Callable[[str, Edit], str]

    def edits(self, text: str, depth: int) -> list[Edit]:
        """Return the edits that are found in a text, down to `depth` levels of encoding."""
        own = list(self.find(text))
        if not depth:
            return own
        layer = _Layer(text)
        if layer.inner == text:
            return [*own, *self._under_base64(text, depth - 1)]
        deeper = [layer.outer_edit(edit) for edit in self.edits(layer.inner, depth - 1)]
        # In `%20me@x.org`, this level sees an address that starts with 20. The next knows better.
        ends = {edit.end: edit.start for edit in deeper}
        return deeper + [edit for edit in own if not _is_misread(text, edit, ends)]

    def _under_base64(self, text: str, depth: int) -> Iterator[Edit]:
        for run in _BASE64.finditer(text):
            is_one_case = run[0].islower() or run[0].isupper() or run[0].isdecimal()
            if is_one_case:  # words, ids and hashes
                continue
            # What stands before it may be of the same alphabet, so each alignment is tried.
            for start in range(run.start(), run.start() + 4):
                for edit in self._in_run(text[start : run.end()], depth):
                    yield Edit(start + edit.start, start + edit.end, edit.text)

    def _in_run(self, run: str, depth: int) -> Iterator[Edit]:
        whole = run[:-1] if len(run) % 4 == 1 else run
        decoded = base64.urlsafe_b64decode(whole + "==").decode(errors="surrogateescape")
        for readable in re.finditer(_READABLE, decoded):
            for edit in self.edits(readable[0], depth):
                start = _bytes_in(decoded[: readable.start() + edit.start]) * 4 // 3
                end = (_bytes_in(decoded[: readable.start() + edit.end]) * 4 + 2) // 3
                yield Edit(start, end, self.in_base64(run[start:end], edit))


def _is_misread(text: str, edit: Edit, starts_by_end: dict[int, int]) -> bool:
    """Whether the next level has found the same value, with a better start."""
    start = starts_by_end.get(edit.end)
    if start is None:
        return False
    escapes_before = re.compile(_ESCAPE).finditer(text, max(edit.start - 9, 0), start)
    return start <= edit.start or any(escape.start() < edit.start < escape.end() for escape in escapes_before)


def _character(escape: re.Match[str]) -> str:
    if escape.lastgroup == "entity":
        return html.unescape(escape[0])
    if escape.lastgroup == "short":
        return _CONTROLS.get(escape[0][1], escape[0][1])
    digits = re.sub(r"%|\\[xuXU]", "", escape[0])
    return bytes.fromhex(digits).decode(_CHARSETS[str(escape.lastgroup)], errors="replace")


def _bytes_in(text: str) -> int:
    return len(text.encode(errors="surrogateescape"))


class ValueIndex:
    """A set of values that can be found in a text, in any case. Values are added as `fold_case` gives them.

    A value is filed under one of its words, so a search does not slow down with the number of values.
    """

    def __init__(self) -> None:
        self._ranks: dict[str, int] = {}
        self._scanned: list[str] = []  # the values that are filed under no word
        self._by_word: dict[str, tuple[tuple[int, int], ...]] = {}  # the word's offset, and the value's length

    def add(self, value: str) -> None:
        """Find this value wherever it stands, even inside a longer word."""
        if value in self._ranks:
            return
        self._ranks[value] = len(self._ranks)
        if len(self._scanned) >= _MOST_SCANS and (word := _longest_inner_word(value)):
            self._file_under(word, value)
        else:
            self._scanned.append(value)

    def add_by_first_word(self, value: str) -> None:
        """Find this value only where its first word is a whole word of the text."""
        if word := _WORD.match(value):
            self._ranks.setdefault(value, len(self._ranks))
            self._file_under(word, value)

    def rank(self, value: str) -> int:
        """Return how many values were added before this one."""
        return self._ranks[value]

    def find(self, text: str) -> Iterator[tuple[int, int, str]]:
        """Yield the start and the end of each occurrence of a value, with that value.

        For a value that ends the text, a second end may lie beyond it. Recordings' stand-ins depend on that.
        """
        if not self._ranks:
            return
        folded = fold_case(text)
        for value in self._scanned:
            start = folded.find(value)
            while start >= 0:
                yield start, start + len(value), value
                start = folded.find(value, start + len(value))
        if not self._by_word or self._by_word.keys().isdisjoint(_WORD.findall(folded)):
            return
        for word in _WORD.finditer(folded):
            for offset, length in self._by_word.get(word[0], ()):
                start = word.start() - offset
                value = folded[start : start + length]
                if start >= 0 and value in self._ranks:
                    yield start, start + length, value

    def _file_under(self, word: re.Match[str], value: str) -> None:
        entry = (word.start(), len(value))
        entries = self._by_word.get(word[0], ())
        if entry not in entries:
            self._by_word[word[0]] = (*entries, entry)


def _longest_inner_word(value: str) -> re.Match[str] | None:
    """Return a word that is whole in any text that holds the value. One at either end may run on into the text."""
    inner = (word for word in _WORD.finditer(value) if word.start() > 0 and word.end() < len(value))
    return max(inner, key=lambda word: len(word[0]), default=None)
