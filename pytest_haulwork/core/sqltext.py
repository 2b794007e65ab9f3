"""The one tokeniser of SQL text. It tells where tokens and statements are; what they mean is asked of PostgreSQL."""

import re
from collections.abc import Iterator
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
    kind: TokenKind  # a `name` is quoted, and a `word` is not
    text: str
    offset: int

    @property
    def end(self) -> int:
        return self.offset + len(self.text)

    @property
    def word(self) -> str:
        """A key word or an unquoted name, folded as PostgreSQL folds it; else empty."""
        return self.text.translate(_ASCII_LOWER) if self.kind == "word" else ""

    @property
    def identifier(self) -> str:
        """The name that the token would be; empty for what can be none."""
        return self.text[1:-1].replace('""', '"') if self.kind == "name" else self.word


class Statement(Struct, frozen=True):
    text: str
    offset: int
    tokens: tuple[Token, ...]  # without comments; their offsets are in the whole text

    @property
    def verb(self) -> str:
        return self.tokens[0].word

    @property
    def words(self) -> list[str]:
        return [token.word for token in self.tokens]


def tokens(text: str) -> Iterator[Token]:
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
    parts = []
    start = 0
    for token in tokens(text):
        if token.kind == "comment":
            parts.append(text[start : token.offset])
            start = token.end
    return " ".join([*parts, text[start:]])


def code_of(text: str) -> list[str]:
    """What is left without comments, white space and empty statements. Equal lists mean the same SQL."""
    code = []
    for statement in statements(text):
        code += [token.word or token.text for token in statement.tokens]
        code.append(";")
    return code


def statements(text: str) -> Iterator[Statement]:
    current: list[Token] = []
    brackets = 0
    blocks = 0  # of BEGIN ATOMIC, and of CASE inside that
    for token in tokens(text):
        if token.kind == "comment":
            continue
        if token.text == ";" and brackets <= 0 and not blocks:
            yield from _statement(text, current)
            current = []
            brackets = 0
            continue
        if token.kind == "symbol":
            brackets += (token.text == "(") - (token.text == ")")
        elif blocks:
            blocks += (token.word == "case") - (token.word == "end")
        elif len(token.text) == len("atomic") and token.word == "atomic" and current and current[-1].word == "begin":
            blocks = 1
        current.append(token)
    yield from _statement(text, current)


def _statement(text: str, found: list[Token]) -> Iterator[Statement]:
    if found:
        start = found[0].offset
        yield Statement(text[start : found[-1].end], start, tuple(found))


def _comment_end(text: str, start: int) -> int:
    """Comments nest. Gives 0 where this one never closes."""
    depth = 0
    for edge in _COMMENT_EDGE.finditer(text, start):
        depth += 1 if edge[0] == "/*" else -1
        if not depth:
            return edge.end()
    return 0
