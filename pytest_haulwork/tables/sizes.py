"""PostgreSQL's limits on the size of a table, a row and a key, for the in-process table."""

from collections.abc import Iterable
from typing import Any

from pytest_haulwork.columns.texts import TEXT
from pytest_haulwork.core import jsontext
from pytest_haulwork.tables.table import TableColumn

MOST_COLUMNS = 1600
MOST_KEY_COLUMNS = 32
LARGEST_ROW = 8160
LARGEST_KEY = 2704
LONGEST_UNPACKED = 24  # in a row that is too large, each longer value is compressed or moved out

_ROW_HEADER = 24
_MOVED_OUT = 18
_KEY_HEADER = 8
_SHORT = 127  # such a value has one byte for its length; a longer one has four
_COMPRESSED_FROM = 510
_WINDOW = 4095  # of pglz, PostgreSQL's compression
_SHORTEST_MATCH = 3
_LONGEST_MATCH = 273


def least_row_size(columns: Iterable[TableColumn], values: Iterable[Any]) -> int:
    """The bytes that a row takes at least."""
    size = _ROW_HEADER
    for column, value in zip(columns, values, strict=True):
        if value is None:
            continue
        width = _width(column, value)
        size += width if width <= LONGEST_UNPACKED else _MOVED_OUT
    return size


def key_size(columns: Iterable[TableColumn], values: Iterable[Any]) -> int:
    """The bytes that a key takes in its index. For text that compresses, this is an estimate."""
    size = _KEY_HEADER
    for column, value in zip(columns, values, strict=True):
        if value is None:
            continue
        width = _width(column, value)
        if width > _COMPRESSED_FROM and isinstance(value, str):
            compressed = _compressed_size(value.encode())
            if compressed < width * 3 // 4:  # a smaller gain is not taken
                width = compressed + 8
        size += width
    return size


def _width(column: TableColumn, value: Any) -> int:
    if column.is_array:
        return _MOVED_OUT
    if fixed := column.kind.width(column):
        return fixed
    length = len(jsontext.as_text(value).encode())
    if column.kind is not TEXT:  # digits are packed
        length //= 2
    return length + (1 if length < _SHORT else 4)


def _compressed_size(data: bytes) -> int:
    """As pglz does it: each piece is a byte, or the longest repetition of something shortly before."""
    bits = 0
    place = 0
    while place < len(data) and bits <= LARGEST_KEY * 8:
        length = _longest_match(data, place)
        if length < _SHORTEST_MATCH:
            bits += 9
            place += 1
        else:
            bits += 17 if length < 18 else 25
            place += length
    return bits // 8


def _longest_match(data: bytes, place: int) -> int:
    start = max(place - _WINDOW, 0)
    longest = min(_LONGEST_MATCH, len(data) - place)
    length = 0
    while length < longest and data.rfind(data[place : place + length + 1], start, place + length) >= 0:
        length += 1
    return length
