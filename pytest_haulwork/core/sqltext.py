"""The one tokeniser of SQL text. It tells where tokens and statements are; what they mean is asked of PostgreSQL."""

import re
import sys
from collections.abc import Iterator
from itertools import islice
from typing import Literal, NamedTuple

from msgspec import Struct

TokenKind = Literal["comment", "string", "name", "word", "number", "symbol"]

_TOKEN = r"""(?P<comment>--[^\n\r]*|/\*)
    |(?P<string>[eE]'(?:[^'\\]|\\.|'')*+'|'(?:[^']|'')*+'|\$(?P<tag>(?:[^\W\d]\w*)?)\$.*?(?:\$(?P=tag)\$|\Z))
    |(?P<name>"(?:[^"]|"")*+")
    |(?P<word>(?:[A-Za-z_]|[^\x00-\x7f])(?:[\w$]|[^\x00-\x7f])*+)
    |(?P<number>(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)
    |(?P<symbol>[^ \t\n\r\f\v])"""
_COMMENT_EDGE = re.compile(r"/\*|\*/")
_ASCII_LOWER = str.maketrans("ABCDEFGHIJKLMNOPQRSTUVWXYZ", "abcdefghijklmnopqrstuvwxyz")


class Token(NamedTuple):
    """A token of SQL, with its offset in the text."""

    kind: TokenKind  # a `name` is quoted, and a `word` is not
    text: str
    offset: int

    @property
    def end(self) -> int:
        return self.offset + len(self.text)

    @property
    def word(self) -> str:
        """The key word or unquoted name, folded as PostgreSQL folds it. It is empty for any other token."""
        return self.text.translate(_ASCII_LOWER) if self.kind == "word" else ""

    @property
    def identifier(self) -> str:
        """The name that the token spells, quoted or not. It is empty for a token that can be no name."""
        return self.text[1:-1].replace('""', '"') if self.kind == "name" else self.word


class Statement(Struct, frozen=True, gc=False):
    """One statement of a SQL text. It stores no tokens, which would take many times the size of a large file."""

    text: str
    offset: int
    verb: str  # its first word; empty where it starts with something else

    @property
    def tokens(self) -> tuple[Token, ...]:
        """The statement's tokens, without comments. Their offsets are in the whole text."""
        return tuple(self.scan())

    @property
    def words(self) -> list[str]:
        return [token.word for token in self.scan()]

    def scan(self) -> Iterator[Token]:
        """Yield the statement's tokens one at a time."""
        for kind, text, offset in tokens(self.text):
            if kind != "comment":
                yield Token(kind, text, self.offset + offset)


def tokens(text: str) -> Iterator[Token]:
    """Yield every token of a SQL text, comments included."""
    search = re.compile(_TOKEN, re.DOTALL | re.VERBOSE).search  # on first use, since it takes milliseconds
    position = 0
    while match := search(text, position):
        start = match.start()
        position = match.end()
        kind: TokenKind = match.lastgroup  # type: ignore[assignment]
        if match[0] == "/*":
            end = _comment_end(text, start)
            kind = "comment" if end else "symbol"  # one that never closes is left for PostgreSQL to refuse
            position = end or len(text)
        yield Token(kind, text[start:position], start)


def without_comments(text: str) -> str:
    """Return a SQL text with a space in place of each comment."""
    parts = []
    start = 0
    for token in tokens(text):
        if token.kind == "comment":
            parts.append(text[start : token.offset])
            start = token.end
    return " ".join([*parts, text[start:]])


def code_of(text: str) -> list[str]:
    """Return the tokens without comments and empty statements. Equal lists mean the same SQL."""
    return list(_code(text))


def digest_of(text: str) -> str:
    """Return the SHA-256 of `code_of` as JSON. The ledger stores it, so it must never change."""
    import hashlib
    import json

    digest = hashlib.sha256(b"[")
    code = _code(text)
    separator = ""
    while part := list(islice(code, 10_000)):
        digest.update((separator + json.dumps(part)[1:-1]).encode())
        separator = ", "
    digest.update(b"]")
    return digest.hexdigest()


def statements(text: str) -> Iterator[Statement]:
    """Yield each statement of a SQL text that is not empty."""
    first = last = None
    for token in _tokens_and_ends(text):
        if token:
            first = first or token
            last = token
        elif first and last:
            yield Statement(text[first.offset : last.end], first.offset, sys.intern(first.word))
            first = None


def _code(text: str) -> Iterator[str]:
    for token in _tokens_and_ends(text):
        yield ";" if token is None else token.word or token.text


def _tokens_and_ends(text: str) -> Iterator[Token | None]:
    """Yield the tokens of each statement that is not empty, without comments, and then None for its end."""
    previous = None
    brackets = 0
    blocks = 0  # of BEGIN ATOMIC, and of CASE inside that
    for token in tokens(text):
        if token.kind == "comment":
            continue
        if token.text == ";" and brackets <= 0 and not blocks:
            if previous:
                yield None
            previous = None
            brackets = 0
            continue
        if token.kind == "symbol":
            brackets += (token.text == "(") - (token.text == ")")
        elif blocks:
            blocks += (token.word == "case") - (token.word == "end")
        elif len(token.text) == len("atomic") and token.word == "atomic" and previous and previous.word == "begin":
            blocks = 1
        yield token
        previous = token
    if previous:
        yield None


def _comment_end(text: str, start: int) -> int:
    """Return where a block comment ends, or 0 if it never does. Comments nest."""
    depth = 0
    for edge in _COMMENT_EDGE.finditer(text, start):
        depth += 1 if edge[0] == "/*" else -1
        if not depth:
            return edge.end()
    return 0
