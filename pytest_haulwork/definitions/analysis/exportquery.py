"""Reading the select list, order and limit of an export's query, in any dialect of SQL.

The source's database may be out of reach, so only the text is read. What it does not show plainly is left
unknown.
"""

import re
from itertools import pairwise

from msgspec import Struct

from pytest_haulwork.core import sqltext
from pytest_haulwork.core.findings import Position
from pytest_haulwork.core.sqltext import Token
from pytest_haulwork.core.textfiles import read_text
from pytest_haulwork.definitions.actions import Export

WATERMARK = "{{last_ts_value}}"

_ENDS_A_LIST = r"(?:from|into|where|union|except|intersect) .*|(?:order|group) by|limit \d+"
_JOINS_QUERIES = ("union", "all", "distinct", "except", "intersect", "minus")
_ENDS_AN_ORDER = frozenset([",", "asc", "desc", "nulls", "limit", "offset", "fetch", "for", "option"])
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
        statements = [list(statement.tokens) for statement in sqltext.statements(self._text)]
        self._code = " ".join(map(_join_tokens, statements))
        self._tokens = statements[-1] if statements else []
        self._outer = _outside_brackets(self._tokens)

        self.where = self._position(0) if self._tokens else Position(self._file)
        self.uses_watermark = WATERMARK in self._code
        self.selected = self._select_list()
        self.order = self._order()
        self.limit = self._limit()

    @property
    def skips_watermark(self) -> bool:
        """Whether the query asks only for rows later than the watermark, and so for none at that very time."""
        looks_back = re.search(rf"{re.escape(WATERMARK)}'?[\w:) ]*-", self._code)
        return not looks_back and len(re.findall(_STRICTLY_LATER, self._code)) == self._code.count(WATERMARK) > 0

    @property
    def may_order_inside(self) -> bool:
        """Whether the rows may be ordered by a procedure, or by a subquery as Oracle's ROWNUM needs."""
        is_call = not any(token.word == "select" for token in self._tokens)
        return is_call or bool(re.search(r"(?i)\( ?select\b.*\border by\b", self._code))

    def _select_list(self) -> list[Selected] | None:
        """Return the items of the outer select list, or None if it has a `*` or cannot be read."""
        start = self._after_select()
        if start is None:
            return None
        ends = (index for index in self._outer if index >= start and self._ends_the_list(index))
        end = next(ends, len(self._tokens))
        commas = [index for index, word in self._outer.items() if word == "," and start <= index < end]
        items = [self._tokens[before + 1 : after] for before, after in pairwise([start - 1, *commas, end])]
        if not all(item and item[-1].text != "*" for item in items):
            return None
        return [_read_item(item) for item in items]

    def _after_select(self) -> int | None:
        """Return the index of the token that starts the outer select list."""
        words = list(self._outer.values())
        starts = [word_index for word_index, word in enumerate(words) if word == "select"]
        # T-SQL needs no semicolon between statements, so a further SELECT may be the one that counts.
        if not starts or any(words[word_index - 1] not in _JOINS_QUERIES for word_index in starts[1:]):
            return None
        word_index = starts[0] + 1
        modifiers = re.match(_MODIFIERS, " ".join(words[word_index:]) + " ")
        assert modifiers
        word_index += len(modifiers[0].split())
        return list(self._outer)[word_index] if word_index < len(words) else None

    def _ends_the_list(self, index: int) -> bool:
        before = self._tokens[index - 1]
        is_no_clause = before.text in (".", "`") or before.word in ("as", "distinct")
        return not is_no_clause and re.fullmatch(_ENDS_A_LIST, self._two_words_at(index)) is not None

    def _order(self) -> Order | None:
        """Return the first item of the outer query's ORDER BY, or None if it has none."""
        start = max((index for index in self._outer if self._two_words_at(index) == "order by"), default=None)
        if start is None:
            return None
        ends = (index for index, word in self._outer.items() if index > start + 1 and word in _ENDS_AN_ORDER)
        end = next(ends, len(self._tokens))
        item = self._tokens[start + 2 : end]
        return Order(self._position(start), _read_item(item), self._outer.get(end) == "desc") if item else None

    def _limit(self) -> tuple[int, Position] | None:
        """Return the outer query's row limit and its line. None if it has none, or goes on WITH TIES."""
        if re.search(r"(?i)\bwith ties\b", self._code):
            return None
        for index, word in self._outer.items():
            if word in ("limit", "top", "first", "next"):
                number = re.match(r" ?\(?(\d+)", _join_tokens(self._tokens[index + 1 : index + 3]))
                if number:
                    return int(number[1]), self._position(index)
        return None

    def _two_words_at(self, index: int) -> str:
        return " ".join(token.word or token.text for token in self._tokens[index : index + 2])

    def _position(self, index: int) -> Position:
        return Position(self._file, self._text.count("\n", 0, self._tokens[index].offset) + 1)


def _outside_brackets(tokens: list[Token]) -> dict[int, str]:
    """Return the word or text of each token outside all brackets, by its index. A bracket is outside itself."""
    outer = {}
    depth = 0
    for index, token in enumerate(tokens):
        depth -= token.text in (")", "]")
        if depth == 0:
            outer[index] = token.word or token.text
        depth += token.text in ("(", "[")
    return outer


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
