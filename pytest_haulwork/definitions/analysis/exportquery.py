"""Reading the select list, order and limit of an export's query, in any dialect of SQL.

The source's database may be out of reach, so only the text is read. What it does not show plainly is left
unknown.
"""

import re
from collections.abc import Iterator
from functools import cached_property

from msgspec import Struct

from pytest_haulwork.core import sqltext
from pytest_haulwork.core.findings import Position
from pytest_haulwork.core.sqltext import Token
from pytest_haulwork.core.textfiles import read_text
from pytest_haulwork.definitions.actions import Export

WATERMARK = "{{last_ts_value}}"

_ENDS_A_LIST = r"(?:from|into|where|union|except|intersect) .*|(?:order|group) by|limit \d+"
_JOINS_QUERIES = ("union", "all", "distinct", "except", "intersect", "minus")
_ENDS_AN_ORDER = frozenset(["asc", "desc", "nulls", "limit", "offset", "fetch", "for", "option"])
_NAME = r'(?:[^\W\d][\w$#]*|"[^"]+"|\[[^\]]+\]|`[^`]+`)'
_COLUMN = rf"(?:{_NAME}\.)*(?P<name>{_NAME})"
_MODIFIERS = r"(?:all |distinct (?:on \( \) )?)?(?:top (?:\d+|\( \)) (?:percent )?(?:with ties |start at \d+ )?)?"
_CONVERSION = r"(?:timestamptz|timestamp|cast|convert|to_timestamp|to_date|datetime2?)\b[ (,]*"
_STRICTLY_LATER = rf"(?i)(?<!<)> ?(?:{_CONVERSION})*'?{re.escape(WATERMARK)}"


class Selected(Struct, frozen=True):
    """An item of a select list."""

    name: str | None  # in lower case
    column: str | None = None  # the one that it is, without more
    code: str = ""  # its expression without white space


class Order(Struct, frozen=True):
    """The first item of an ORDER BY."""

    where: Position
    item: Selected
    is_descending: bool


class ExportQuery:
    """What the text of an export's query shows. Raises Fault if its file cannot be read."""

    def __init__(self, export: Export) -> None:
        assert export.query
        self._file = str(export.query.path)
        text = read_text(export.query.path, export.query.named_at)
        self._text = text.replace("{{ts_column}}", export.time_column or "")
        statements = list(sqltext.statements(self._text))
        self._tokens = list(statements[-1].tokens) if statements else []
        self._code = " ".join(_join_tokens(list(statement.tokens)) for statement in statements)

    @property
    def where(self) -> Position:
        """The line on which the query starts."""
        return self._position(self._tokens[0]) if self._tokens else Position(self._file)

    @property
    def uses_watermark(self) -> bool:
        """Whether the query holds {{last_ts_value}} outside its comments."""
        return WATERMARK in self._code

    @property
    def skips_watermark(self) -> bool:
        """Whether the query asks only for rows later than the watermark, and so for none at that very time."""
        looks_back = re.search(rf"{re.escape(WATERMARK)}'?[\w:) ]*-", self._code)
        return not looks_back and len(re.findall(_STRICTLY_LATER, self._code)) == self._code.count(WATERMARK) > 0

    @cached_property
    def selected(self) -> list[Selected] | None:
        """The items of the outer select list, or None if it has a `*` or cannot be read."""
        start = self._after_select()
        if start is None:
            return None
        items: list[list[Token]] = [[]]
        for index, token, depth in _with_depths(self._tokens, start):
            if depth == 0 and self._ends_the_list(index):
                break
            if depth == 0 and token.text == ",":
                items.append([])
            else:
                items[-1].append(token)
        if not all(item and item[-1].text != "*" for item in items):
            return None
        return [_read_item(item) for item in items]

    @cached_property
    def order(self) -> Order | None:
        """The first item of the outer query's ORDER BY, or None if it has none."""
        outer = [
            index
            for index, _, depth in _with_depths(self._tokens)
            if depth == 0 and self._words_at(index) == "order by"
        ]
        if not outer:
            return None
        item = []
        is_descending = False
        for _, token, depth in _with_depths(self._tokens, outer[-1] + 2):
            if depth == 0 and (token.text == "," or token.word in _ENDS_AN_ORDER):
                is_descending = token.word == "desc"
                break
            item.append(token)
        return Order(self._position(self._tokens[outer[-1]]), _read_item(item), is_descending) if item else None

    @property
    def may_order_inside(self) -> bool:
        """Whether the rows may be ordered by a procedure, or by a subquery as Oracle's ROWNUM needs."""
        is_call = not any(token.word == "select" for token in self._tokens)
        return is_call or bool(re.search(r"(?i)\( ?select\b.*\border by\b", self._code))

    @cached_property
    def limit(self) -> tuple[int, Position] | None:
        """The outer query's row limit and its line. None if it has none, or goes on WITH TIES."""
        if re.search(r"(?i)\bwith ties\b", self._code):
            return None
        for index, token, depth in _with_depths(self._tokens):
            if depth == 0 and token.word in ("limit", "top", "first", "next"):
                number = re.match(r" ?\(?(\d+)", _join_tokens(self._tokens[index + 1 : index + 3]))
                if number:
                    return int(number[1]), self._position(token)
        return None

    def _words_at(self, index: int) -> str:
        """Return the text of the token at `index` and of the next one."""
        return " ".join(token.word or token.text for token in self._tokens[index : index + 2])

    def _ends_the_list(self, index: int) -> bool:
        before = self._tokens[index - 1]
        is_no_clause = before.text in (".", "`") or before.word in ("as", "distinct")
        return not is_no_clause and re.fullmatch(_ENDS_A_LIST, self._words_at(index)) is not None

    def _after_select(self) -> int | None:
        """Return the index of the token that starts the outer select list."""
        outer = [(index, token) for index, token, depth in _with_depths(self._tokens) if depth == 0]
        words = [token.word or token.text for _, token in outer]
        starts = [word_index for word_index, word in enumerate(words) if word == "select"]
        # T-SQL needs no semicolon between statements, so a further SELECT may be the one that counts.
        if not starts or any(words[word_index - 1] not in _JOINS_QUERIES for word_index in starts[1:]):
            return None
        word_index = starts[0] + 1
        modifiers = re.match(_MODIFIERS, " ".join(words[word_index:]) + " ")
        assert modifiers
        word_index += len(modifiers[0].split())
        return outer[word_index][0] if word_index < len(outer) else None

    def _position(self, token: Token) -> Position:
        return Position(self._file, self._text.count("\n", 0, token.offset) + 1)


def _with_depths(tokens: list[Token], start: int = 0) -> Iterator[tuple[int, Token, int]]:
    """Yield each token with its index and its depth in brackets. A bracket counts as outside itself."""
    depth = 0
    for index in range(start, len(tokens)):
        token = tokens[index]
        depth -= token.text in (")", "]")
        yield index, token, depth
        depth += token.text in ("(", "[")


def _join_tokens(tokens: list[Token]) -> str:
    """Join tokens, with one space wherever the text has white space or a comment."""
    parts = []
    for before, token in zip([None, *tokens], tokens, strict=False):
        parts.append(f" {token.text}" if before and before.end < token.offset else token.text)
    return "".join(parts)


def _read_item(tokens: list[Token]) -> Selected:
    text = _join_tokens(tokens)
    name = None
    aliased = re.fullmatch(rf"(?is)(.+) as ({_NAME})", text) or re.fullmatch(rf"(?s)(.+\)|[\w.]+) ({_NAME})", text)
    if aliased:
        text = aliased[1]
        name = _unquote(aliased[2])
    plain = re.fullmatch(rf"{_COLUMN}(?:::\w+)?", text)
    column = _unquote(plain["name"]) if plain else None
    return Selected(name or column, column, text.replace(" ", "").lower())


def _unquote(name: str) -> str:
    return name.strip('"[]`').lower()
