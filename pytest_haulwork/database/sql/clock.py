"""A scenario's `now` in SQL. PostgreSQL's clock cannot be set, so each reading of it is replaced by a constant."""

import re
from collections.abc import Iterator, Sequence
from datetime import datetime

from pytest_haulwork.core import sqltext
from pytest_haulwork.core.sqltext import Statement, Token

_FUNCTIONS = ("now", "transaction_timestamp", "statement_timestamp", "clock_timestamp")
_KEY_WORDS = {
    "current_timestamp": "timestamptz",
    "localtimestamp": "timestamp",
    "current_date": "date",
    "current_time": "timetz",
    "localtime": "time",
}
_DAYS = {"'yesterday'": -1, "'today'": 0, "'tomorrow'": 1}
_TIME_TYPES = ("date", "timestamp", "timestamptz")
_COMPARISON = r"[^<>=#-]+ ([<>]|between)|[<>] ="  # before a bare 'today'; `->` and `<>` may well have a text


_Edit = tuple[int, int, str]  # the start and end of a part of the SQL, and the text that replaces it


def with_fixed_clock(sql: str, now: datetime) -> str:
    """Return SQL that sees `now` wherever it reads the clock. Every line keeps its number."""
    parts = []
    position = 0
    for statement in sqltext.statements(sql):
        for start, end, text in _edits_of(statement, now):
            lost_lines = sql.count("\n", start, end) - text.count("\n")
            parts += [sql[position:start], text, "\n" * lost_lines]
            position = end
    return "".join([*parts, sql[position:]])


def _edits_of(statement: Statement, now: datetime) -> Iterator[_Edit]:
    moment = f"'{now.isoformat()}'::timestamptz"
    # The expression for a literal such as 'today', should it be read as a time.
    specials = {"'now'": moment} | {literal: f"({moment}::date + {days})" for literal, days in _DAYS.items()}
    tokens = statement.tokens
    words = statement.words
    has_code = statement.verb == "do" or (statement.verb == "create" and {"function", "procedure"} & set(words[:4]))
    is_in_query = False
    for index, token in enumerate(tokens):
        is_in_query = is_in_query or token.word in ("select", "returning")
        before = [other.word or other.text for other in tokens[max(index - 2, 0) : index]]
        after = [other.word or other.text for other in tokens[index + 1 : index + 4]]
        is_qualified = before == ["pg_catalog", "."]
        if before[-1:] == ["."] and not is_qualified:
            continue
        start = tokens[index - 2 if is_qualified else index].offset
        if before[-1:] != ["as"] and (reading := _reading(token.word, after)):
            cast, length = reading
            value = f"{moment}::{cast}"
            # A subquery gives its column the name that the function would. A DEFAULT may not hold one.
            text = f'(SELECT {value} AS "{token.word}")' if is_in_query else f"({value})"
            if before[-1:] in (["from"], ["join"]):  # there a subquery would be a row, and not a value
                text = f"CAST({moment} AS {cast})"
            yield start, tokens[index + length].end, text
        elif token.word == "age" and after[:1] == ["("] and _has_one_argument(tokens, index + 1):
            yield tokens[index + 1].end, tokens[index + 1].end, f"{moment}::date, "
        elif special := specials.get(token.text.lower()):
            if before[-1:] and before[-1] in _TIME_TYPES:
                yield tokens[index - 1].offset, token.end, f"({special}::{before[-1]})"
            elif _is_cast_to_time(before, after) or _is_compared(tokens[:index], before):
                yield token.offset, token.end, special
        elif has_code and token.kind == "string" and token.text.startswith("$"):
            tag = token.text[: token.text.index("$", 1) + 1]
            body = token.text.removeprefix(tag).removesuffix(tag)
            yield token.offset + len(tag), token.offset + len(tag) + len(body), with_fixed_clock(body, now)


def _reading(word: str, after: list[str]) -> tuple[str, int] | None:
    """Return the type that a word of the clock gives, and how many of the tokens after it belong to it."""
    if word in _FUNCTIONS and after[:2] == ["(", ")"]:
        return "timestamptz", 2
    if word not in _KEY_WORDS:
        return None
    if after[::2] == ["(", ")"]:
        return f"{_KEY_WORDS[word]}({after[1]})", 3
    return _KEY_WORDS[word], 0


def _is_cast_to_time(before: list[str], after: list[str]) -> bool:
    """Whether the words around a literal make it `'today'::date`, `CAST('today' AS date)` or the like."""
    is_in_cast = before == ["cast", "("]
    return any(after == [":", ":", name] or (is_in_cast and after[:2] == ["as", name]) for name in _TIME_TYPES)


def _is_compared(earlier: Sequence[Token], before: list[str]) -> bool:
    """Whether a bare literal is a bound, after `<`, `>`, BETWEEN or the AND that belongs to that."""
    joining = [token.word for token in earlier if token.word in ("between", "and")]
    is_upper_bound = before[-1:] == ["and"] and joining[-2:] == ["between", "and"]
    return is_upper_bound or bool(re.fullmatch(_COMPARISON, " ".join(before)))


def _has_one_argument(tokens: Sequence[Token], opening: int) -> bool:
    depth = 0
    for index in range(opening, len(tokens)):
        text = tokens[index].text
        depth += (text == "(") - (text == ")")
        if depth == 0 or (depth == 1 and text == ","):
            return depth == 0
    return False
